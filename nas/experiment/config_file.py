"""The `--config` file: reading one, and writing the `config.yaml` that repeats a run.

A run's `config.yaml` can be shared. Local paths and names from the data are in `private/config.yaml`, except the
data's own paths, which are never stored. The key `required` lists the options that the shared file leaves out.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from nas.cost.target import load_target
from nas.errors import UserError
from nas.experiment.config import (
    BUILT_IN_WEIGHTS,
    DEFAULT_BUDGET,
    RunConfig,
    SearchConfig,
    TrainConfig,
    get_stored_option,
)
from nas.experiment.options import (
    NESTED_RECORDS,
    Options,
    build_config,
    flatten_record,
    get_option_name,
    list_options,
    normalise_options,
)
from nas.files import PRIVATE_DIRECTORY, write_atomic, write_private
from nas.run.records import RunSettings
from nas.run.settings import list_built_in_recipes
from nas.settings import SettingsKind, list_built_in_names, read_yaml
from nas.space.space import Space, load_space
from nas.temporal.capsule import load_capsule

CONFIG_FILE = "config.yaml"
_REQUIRED_KEY = "required"
_HEADER = "# To repeat this run:"

_DATA_OPTIONS = ("data", "unlabelled")
_PATH_OPTIONS = (*_DATA_OPTIONS, "out", "source", "rivals")
_WEIGHTS_OPTIONS = ("weights", "teacher", "teacher_weights")
_NAME_OR_PATH_OPTIONS = ("budget", "space", "recipe", *_WEIGHTS_OPTIONS)
_NAME_OR_PATH_KEYS = ("target", "capsule", "base", "architecture")  # in the keys of a budget, a space or a recipe
_PRIVATE_OPTIONS = ("source", "rivals", "address", "column_headers", "ignore_columns", "devices")
_PER_COMMAND_OPTIONS = ("seconds", "cpu", "address", "workers")  # a resumed run does not inherit these


def load_config[ConfigT: RunConfig](
    config_type: type[ConfigT], overrides: Mapping[str, Any], path: str | Path | None = None
) -> ConfigT:
    """Return a config of `config_type` with the options in the file at `path`, if any, and then `overrides`.

    Args:
        config_type: `SearchConfig` or `TrainConfig`.
        overrides: Options by field name or command-line name. Those that are None are ignored.
        path: A YAML file of options. Its relative paths start from its directory.

    Raises:
        UserError: An option is unknown or invalid, or one that the file lists under `required` is missing.
    """
    command = f"nas {config_type.command}"
    options = normalise_options(overrides, list_options(config_type), command)
    if path is None:
        return build_config(config_type, options, command)
    stored, required = _read_options(config_type, Path(path).expanduser())
    replaced_names = _list_replaced_options(stored, options)
    options = {name: value for name, value in stored.items() if name not in replaced_names} | options
    required = [name for name in required if name not in replaced_names]
    if missing := [f"--{get_option_name(name)}" for name in required if not options.get(name)]:
        names = ", ".join(missing).replace("--recipe", "EXPORT")
        raise UserError(f"{path}: the run also had {names}, which this file does not store; pass {names} again")
    return build_config(config_type, options, path)


def _list_replaced_options(stored: Options, overrides: Options) -> list[str]:
    """Return the names of the options in a file's `stored` ones that contradict another option in `overrides`."""
    names = []
    if overrides.keys() & {"epochs", "steps"}:
        names += ["epochs", "steps"]
    if str(overrides.get("teacher", "")).lower() == "none":
        names.append("teacher_weights")
    if "teacher_weights" in overrides and not str(stored.get("teacher")).startswith("timm:"):
        names.append("teacher")
    return names


def _read_options(config_type: type[RunConfig], path: Path) -> tuple[Options, list[str]]:
    """Return the options of `config_type` in the file `path` and in its private part, and the names it requires.

    Raises:
        UserError: The file is missing or invalid, or has an unknown option.
    """
    values = read_yaml(path)
    required = values.pop(_REQUIRED_KEY, [])
    if not isinstance(required, list):
        raise UserError(f"{path}: {_REQUIRED_KEY} is {required!r}; expected a list of options, such as [data]")
    if config_type is SearchConfig and "recipe" in (*values, *required):
        raise UserError(f"{path}: it has a recipe, so it is for `nas train`, not `nas search`")
    valid_names = list_options(config_type)
    required_names = list(normalise_options(dict.fromkeys(map(str, required), ""), valid_names, path))
    options = normalise_options(values, valid_names, path)
    private_path = path.parent / PRIVATE_DIRECTORY / CONFIG_FILE
    if required_names and private_path.is_file():
        private = normalise_options(read_yaml(private_path), valid_names, private_path)
        options = {name: value for name, value in private.items() if name in required_names} | options
    return {name: _resolve_path(name, value, path.parent) for name, value in options.items()}, required_names


def _resolve_path(name: str, value: Any, directory: Path) -> Any:
    """Return the `value` of the option `name`, with each relative path in it joined to `directory`."""
    if isinstance(value, list):
        return [_resolve_path(name, item, directory) for item in value]
    is_name_or_path = name in (*_NAME_OR_PATH_OPTIONS, *_NAME_OR_PATH_KEYS)
    if isinstance(value, dict) and is_name_or_path:
        return value | {key: _resolve_path(key, value[key], directory) for key in _NAME_OR_PATH_KEYS if key in value}
    if not isinstance(value, str):
        return value
    path = directory / Path(value).expanduser()
    if name in _PATH_OPTIONS:
        return str(path)
    is_reserved = value.lower() in BUILT_IN_WEIGHTS or value in list_built_in_recipes()
    if is_name_or_path and not is_reserved and (path.is_file() or (name == "recipe" and path.is_dir())):
        return str(path)
    return value


def write_config(config: RunConfig, settings: RunSettings, max_resolution: int) -> None:
    """Write the `config.yaml` that repeats a run, and its private part. A file that the user wrote is left as it is.

    Args:
        config: The user's options. Those that only an earlier command on the same run had are kept.
        settings: The run's settings.
        max_resolution: The highest input resolution that the run's frames allow, in pixels.
    """
    path = config.run.path / CONFIG_FILE
    if path.exists() and not path.read_bytes().startswith(_HEADER.encode()):
        return
    options: Options = {}
    with suppress(UserError):  # the run is new, or the user has edited the file
        options, _ = _read_options(type(config), path)
    options = {name: value for name, value in options.items() if name not in _PER_COMMAND_OPTIONS}
    options |= _get_user_options(config)
    options = _get_start_weights(settings, options) | options | _get_resolved_options(config, settings)
    if settings.space:
        options["space"] = _dump_space(settings.space, max_resolution)
        if config.run.base_split_path.exists():
            options.setdefault("source", None)
    shared, private = _split_private_options(options, list_options(type(config)))
    if private:
        write_private(config.run.private_directory / CONFIG_FILE, _format_yaml(private))
    command = f"nas {config.command} --config {CONFIG_FILE}{' --data DATA' if config.data else ''}"
    write_atomic(path, f"{_HEADER} {command}\n{_format_yaml(shared)}")


def _split_private_options(options: Options, names: list[str]) -> tuple[Options, Options]:
    """Return the contents of the shared and the private file for `options`, in the order of the field `names`.

    The data, and an option whose value is None, are in neither. They are listed as required, as the private ones are.
    """
    shared: Options = {}
    private: Options = {}
    required = []
    for name in names:
        if name not in options or name == "out":
            continue
        key = get_option_name(name)
        value = options[name]
        if name in _DATA_OPTIONS or value is None:
            required.append(key)
        elif name in _PRIVATE_OPTIONS or _is_local_path(name, value):
            private[key] = _make_absolute(name, value)
            required.append(key)
        else:
            shared[key] = f"{value:f}".rstrip("0").rstrip(".") + "s" if name == "seconds" else value
    if required:
        shared[_REQUIRED_KEY] = required
    return shared, private


def _get_user_options(config: RunConfig) -> Options:
    """Return the options of `config` that differ from their defaults, by field name, except Tune's callbacks."""
    options: Options = {}
    for field in fields(config):
        value = getattr(config, field.name)
        if field.name in NESTED_RECORDS:
            options |= flatten_record(value) if value else {}
        elif field.name != "callbacks" and value not in (field.default, []):
            options[field.name] = value
    if config.options.learned_anomalies:  # they come from the base export
        del options["anomalies"]
    return options


def _get_start_weights(settings: RunSettings, options: Options) -> Options:
    """Return the weights options that `settings` record. A file is None, as only its digest is recorded.

    The result is empty if the user's `options` name a `--from` run, from which these are inherited again.
    """
    if "source" in options:
        return {}
    weights = settings.training.weights
    recorded: Options = {}
    if not weights.startswith("export "):
        recorded["weights"] = None if weights.startswith("file ") else weights
    if settings.space:
        teacher, _, digest = settings.search.teacher.partition("file ")
        if teacher:
            recorded["teacher"] = teacher.strip()
        if digest and not _is_local_path("teacher", options.get("teacher", "none")):
            recorded["teacher_weights"] = None
    return recorded


def _get_resolved_options(config: RunConfig, settings: RunSettings) -> Options:
    """Return the options that the run's `settings` resolved, and the contents of the YAML files that `config` names.

    `sampler` is None if `config` has a sampler instance.
    """
    names = ["seed", "folds", "steps"]
    if not settings.provenance:  # an earlier release started the run, and may have chosen otherwise
        names.append("augment")
    options = {name: value for name in names if (value := get_stored_option(settings, name)) is not None}
    if settings.space or settings.recipe.tune:
        options["sampler"] = settings.sampler if isinstance(config.sampler, str | None) else None
    if config.budget or not (isinstance(config, TrainConfig) and config.export_directory):
        options["budget"] = _dump_budget(config, settings)
    if isinstance(config, SearchConfig):
        # The window of proposals is twice the number of workers with which the run started.
        is_inline = config.workers == 0 and settings.window <= 2
        options["workers"] = 0 if is_inline else max(settings.window // 2, 1)
        options["trials"] = settings.trials
        # Under `--from`, an omitted option would have the source's value instead of the default.
        options |= settings.search.loss.model_dump(mode="json", exclude_defaults=not config.source)
    if isinstance(config, TrainConfig) and not config.export_directory and not _is_built_in_recipe(config.recipe):
        recipe = config.load_recipe().model_dump(mode="json", exclude_defaults=True)
        options["recipe"] = {"name": config.network_id} | recipe
    return options


def _dump_budget(config: RunConfig, settings: RunSettings) -> str | Options:
    """Return the name of the budget of `config` if it is built in, and otherwise its keys, with no path among them.

    If an earlier release started the run, the keys are always returned, with the preprocessing in its `settings`.
    """
    name = config.budget or DEFAULT_BUDGET
    budget = config.load_budget()
    if not settings.provenance and not settings.budget.as_displayed:
        budget = budget.model_copy(update={"fit": settings.budget.fit, "as_displayed": False})
    elif _is_built_in("budget", name):
        return str(name)
    values = budget.model_dump(mode="json", exclude_defaults=True)
    values["target"] = budget.target.model_dump(mode="json")
    if _is_built_in("target", budget.target.name) and budget.target == load_target(budget.target.name):
        values["target"] = budget.target.name
    if not _is_built_in("capsule", budget.capsule):
        capsule = config.load_inline_capsule() or load_capsule(budget.capsule)
        values["capsule"] = {"name": Path(budget.capsule).name} | capsule.model_dump(mode="json")
    return values


def _dump_space(space: Space, max_resolution: int) -> str | Options:
    """Return the name of the built-in space that gives `space` up to `max_resolution`, or else the keys of `space`."""
    for name in list_built_in_names("space"):
        with suppress(UserError):  # all its resolutions are higher
            built_in = load_space(name).with_channels(space.base.channels).limit_resolution(max_resolution)
            if _is_built_in("space", name) and built_in == space:
                return name
    return space.model_dump(mode="json")


def _is_built_in(kind: SettingsKind, name: object) -> bool:
    """Return whether `name` is a built-in name of this `kind`, which no file in the working directory overrides."""
    return isinstance(name, str) and name in list_built_in_names(kind) and not Path(name).is_file()


def _is_built_in_recipe(name: object) -> bool:
    """Return whether `name` is that of a built-in recipe or architecture."""
    return _is_built_in("recipe", name) or _is_built_in("architecture", name)


def _is_local_path(name: str, value: object) -> bool:
    """Return whether `value`, of the option `name`, is the path of a weights file or of an export."""
    if name == "recipe":
        return isinstance(value, str | Path) and not _is_built_in_recipe(value)
    if name not in _WEIGHTS_OPTIONS:
        return False
    return str(value).lower() not in BUILT_IN_WEIGHTS and not str(value).startswith("timm:")


def _make_absolute(name: str, value: Any) -> Any:
    """Return the `value` of the option `name`, with each path in it as an absolute path in a string."""
    if name not in (*_PATH_OPTIONS, *_NAME_OR_PATH_OPTIONS):
        return value
    if isinstance(value, list | tuple):
        return [_make_absolute(name, item) for item in value]
    return str(Path(value).expanduser().resolve())


def _format_yaml(values: Options) -> str:
    """Return `values` as YAML, with one top-level key on each line."""
    sections = []
    for key, value in values.items():
        flow_style = None if isinstance(value, dict | list) else False  # None puts the innermost lists on one line
        sections.append(yaml.safe_dump({key: value}, sort_keys=False, width=120, default_flow_style=flow_style))
    return "".join(sections)
