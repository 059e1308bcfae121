"""Options by name, from the command line, a `--config` file or the Python API, and their conversion to records.

An option is a field of a config class or of one of its nested records, so a new field is accepted everywhere at once.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel, create_model

from nas.data.options import DataOptions
from nas.errors import UserError
from nas.evaluation.options import ModelOptions
from nas.experiment.config import RunConfig
from nas.run.settings import LossSettings
from nas.settings import Settings, suggest_name, validate_settings

type Options = dict[str, Any]

# The fields of a config that hold a record of further options.
NESTED_RECORDS: dict[str, type[Settings]] = {
    "options": DataOptions,
    "model_options": ModelOptions,
    "loss": LossSettings,
}
# The fields whose command-line option has another name.
_OPTION_NAMES = {
    "seconds": "time",
    "source": "from",
    "rivals": "rival",
    "tasks": "task",
    "ignore_tasks": "ignore_task",
    "column_headers": "column",
    "ignore_columns": "ignore_column",
    "anomalies": "anomaly",
    "devices": "device",
}
_FIELD_NAMES = {option: field for field, option in _OPTION_NAMES.items()}
_OBJECT_FIELDS = ("sampler", "callbacks")  # their types are not imported until they are used

_SECONDS_PER_UNIT = {"h": 3600, "m": 60, "s": 1}
_DURATION_TERM = r"(\d+(?:\.\d+)?) ?(h|m|s)(?:ours?|r|in(?:ute)?s?|ec(?:ond)?s?)? ?"


def get_option_name(field_name: str) -> str:
    """Return the command-line option of the field `field_name`, without its leading dashes."""
    return _OPTION_NAMES.get(field_name, field_name).replace("_", "-")


def list_record_options(record_type: type[BaseModel]) -> list[str]:
    """Return the names of the fields of `record_type` that a user may set."""
    return [name for name, field in record_type.model_fields.items() if not field.exclude]


def list_options(config_type: type[RunConfig]) -> list[str]:
    """Return the field names of all options of `config_type`, with each nested record replaced by its own."""
    names = ["tensorboard"] if config_type.command == "search" else []
    for field in fields(config_type):
        names += list_record_options(NESTED_RECORDS[field.name]) if field.name in NESTED_RECORDS else [field.name]
    return names


def parse_duration(text: object) -> float:
    """Return the seconds in `text`, such as `2h`, `1h30m` or `90s`.

    Raises:
        UserError: `text` is malformed, has no unit or totals zero.
    """
    terms = str(text).lower().strip()
    seconds = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in re.findall(_DURATION_TERM, terms))
    if not (re.fullmatch(f"(?:{_DURATION_TERM})+", terms) and seconds):
        raise UserError(f"--time: {text!r} is not a duration; write it like 2h, 45m, 1h30m or 90s")
    return seconds


def normalise_options(values: Mapping[Any, Any], valid_names: Sequence[str], source: object) -> Options:
    """Return `values` by field name, with nested records expanded, paths as strings, and without those that are None.

    Args:
        values: The options. A key is a field's name or a command-line option, with dashes or underscores.
        valid_names: The field names that are allowed.
        source: The file or function that received `values`, for error messages.

    Raises:
        UserError: A key is unknown or is given twice, or `time` is not a duration.
    """
    options: Options = {}
    for key, value in values.items():
        option = str(key).removeprefix("--").replace("-", "_")
        name = _FIELD_NAMES.get(option, option)
        if name in NESTED_RECORDS and isinstance(value, NESTED_RECORDS[name]):
            options = flatten_record(value) | options
        elif name not in valid_names:
            hint = suggest_name(str(key), [_OPTION_NAMES.get(valid_name, valid_name) for valid_name in valid_names])
            raise UserError(f"{source}: unknown option {key!r}; {hint}")
        elif value is not None and name in options:
            raise UserError(f"{source}: {key} is set twice, under different names; remove one")
        elif value is not None:
            options[name] = parse_duration(value) if option == "time" else _convert_paths(value)
    return options


def flatten_record(record: BaseModel) -> Options:
    """Return the options that were set in `record`, as JSON values. Empty mappings are omitted."""
    return {name: value for name, value in record.model_dump(mode="json", exclude_unset=True).items() if value != {}}


def parse_records(values: Mapping[str, Any], record_types: Sequence[type[BaseModel]], source: object) -> list[Any]:
    """Return a record of each of `record_types`, from the options in `values`.

    Raises:
        UserError: An option is unknown or invalid. The message starts with `source`.
    """
    valid_names = [name for record_type in record_types for name in list_record_options(record_type)]
    options = normalise_options(values, valid_names, source)
    return [_pop_record(record_type, options, source) for record_type in record_types]


def _pop_record[RecordT: BaseModel](record_type: type[RecordT], options: Options, source: object) -> RecordT:
    """Remove the options of `record_type` from `options`, and return them as a record.

    A list or a mapping may be written as on the command line: `a,b` and `name=a,b`.

    Raises:
        UserError: A value is invalid. The message starts with `source`.
    """
    values = {}
    for name in list_record_options(record_type):
        if name in options:
            values[name] = _parse_text(options.pop(name), record_type.model_fields[name].annotation)
    return validate_settings(record_type, values, source)


def build_config[ConfigT: RunConfig](config_type: type[ConfigT], options: Options, source: object) -> ConfigT:
    """Return a config of `config_type` with the `options` that `normalise_options` returned.

    Raises:
        UserError: A value is invalid. The message starts with `source`.
    """
    options = dict(options)
    types: dict[str, Any] = {field.name: field.type for field in fields(config_type)}
    objects = {name: options.pop(name) for name in _OBJECT_FIELDS if name in options}
    if options.pop("tensorboard", False):
        from ray.tune.logger import TBXLoggerCallback

        objects["callbacks"] = [*objects.get("callbacks", ()), TBXLoggerCallback()]
    if isinstance(options.get("focal"), str | list | tuple):
        from nas.training.losses import FOCAL_GAMMA

        tasks = _parse_text(options["focal"], tuple[str, ...])
        options["focal"] = {task: FOCAL_GAMMA for task in tasks if task != "none"}
    for name, record_type in NESTED_RECORDS.items():
        if options.keys() & record_type.model_fields.keys():
            objects[name] = _pop_record(record_type, options, source)
    for name, value in options.items():
        if get_origin(types[name]) is Sequence and isinstance(value, str):
            options[name] = [value]
    definitions: dict[str, Any] = {name: (types[name], ...) for name in options}
    validated = validate_settings(create_model("Options", __base__=Settings, **definitions), options, source)
    return config_type(**dict(validated), **objects)


def _convert_paths(value: object) -> object:
    """Return `value` with a path, or each path in a list or tuple, as a string."""
    if isinstance(value, list | tuple):
        return [_convert_paths(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse_text(value: Any, annotation: Any) -> Any:
    """Return `value`, converted to the tuple or dict that `annotation` names if it has the command line's form."""
    if get_origin(annotation) is Annotated:
        annotation = get_args(annotation)[0]
    if get_origin(annotation) is tuple and isinstance(value, str):
        return [item for item in value.split(",") if item.strip()]
    if get_origin(annotation) is not dict:
        return value
    assignments = [value] if isinstance(value, str) else value
    if isinstance(assignments, list) and all(isinstance(text, str) and "=" in text for text in assignments):
        value = dict(text.split("=", 1) for text in assignments)
    if isinstance(value, dict):
        return {key: _parse_text(item, get_args(annotation)[1]) for key, item in value.items()}
    return value
