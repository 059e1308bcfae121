"""YAML settings: finding a file by path or built-in name, and validating it against a typed record."""

import difflib
import re
from collections.abc import Hashable, Mapping
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from nas.errors import UserError

MAX_YAML_BYTES = 1 << 20
MAX_YAML_VALUES = 100_000
MAX_YAML_DEPTH = 100

SettingsKind = Literal["budget", "target", "capsule", "space", "architecture", "recipe"]
BUILT_IN_DIRECTORIES: dict[SettingsKind, str] = {
    "budget": "budgets",
    "target": "budgets/targets",
    "capsule": "budgets/capsules",
    "space": "search_spaces",
    "architecture": "search_spaces/architectures",
    "recipe": "search_spaces/recipes",
}
_PACKAGE_DIRECTORY = Path(__file__).resolve().parent
_BUILT_IN_ROOT = (
    _PACKAGE_DIRECTORY / "builtin" if (_PACKAGE_DIRECTORY / "builtin").is_dir() else _PACKAGE_DIRECTORY.parent
)  # a wheel, or a checkout

_NUMBER_PATTERN = re.compile(r"([+-]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d[\d_]*)?(?:\.\d+)?(?:[eE][+-]?\d{1,3})?) ?([kKMG]?)")
_SUFFIX_FACTORS = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "G": 10**9}


def parse_number(value: object) -> object:
    """Convert a string `value` such as `1_000_000`, `1,000,000`, `1e6` or `1M` to a float, or raise `ValueError`.

    The suffixes k, M and G are powers of 1,000. A bool raises `ValueError`; other types are returned unchanged.
    """
    if isinstance(value, bool):
        raise ValueError("expected a number, not yes or no")
    if not isinstance(value, str):
        return value
    match = _NUMBER_PATTERN.fullmatch(value.strip())
    if not match or not re.match(r"[+-]?\.?\d", match[1]):
        raise ValueError(f"{value!r} is not a number; write it like 1500, 1.5k, 1e6 or 1M, with no unit")
    return float(Decimal(match[1].replace(",", "").replace("_", "")) * _SUFFIX_FACTORS[match[2]])


Number = Annotated[float, BeforeValidator(parse_number)]
Count = Annotated[int, BeforeValidator(parse_number)]


@lru_cache(maxsize=4096)
def normalise_name(text: str) -> str:
    """Return `text` in snake case: `Small Intestine` and `small-intestine` both give `small_intestine`."""
    return re.sub(r"[\s_-]+", "_", text.strip().casefold())


def suggest_name(word: str, valid_names: list[str]) -> str:
    """Return a hint for the misspelt `word`: the closest of `valid_names`, or all of them if none is close."""
    matches = difflib.get_close_matches(word.lower(), valid_names, n=1) or difflib.get_close_matches(
        word, valid_names, n=1
    )
    return f"did you mean {matches[0]!r}?" if matches else f"choose from {', '.join(valid_names)}"


class Settings(BaseModel):
    """An immutable record that users write in YAML. An unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        """Return `values` unchanged. Raise `ValueError`, with a spelling hint, if it is a dict with an unknown key."""
        if isinstance(values, dict):
            valid_names = cls.model_fields
            for key in values:
                if key not in valid_names:
                    raise ValueError(f"unknown key {key!r}; {suggest_name(str(key), list(valid_names))}")
        return values


class _Loader(yaml.CSafeLoader):
    """Rejects a repeated key, where YAML would keep the last, and reads `0500` and `1:30` as text, not numbers."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """Return the mapping of `node`. Raise `MarkedYAMLError` if a scalar key is repeated."""
        keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in keys:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
                keys.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        """Return the integer in `node`, or its text if it has a leading zero or a colon (octal or base 60 in YAML)."""
        return node.value if re.match(r"0\d|.*:", node.value) else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)


def list_built_in_names(kind: SettingsKind) -> list[str]:
    """Return the sorted names of the built-in YAML files of this `kind`."""
    return sorted(path.stem for path in (_BUILT_IN_ROOT / BUILT_IN_DIRECTORIES[kind]).glob("*.yaml"))


def get_built_in_path(kind: SettingsKind, name: str) -> Path:
    """Return the path of the built-in YAML file `name` of this `kind`, without checking that it exists."""
    return _BUILT_IN_ROOT / BUILT_IN_DIRECTORIES[kind] / f"{name}.yaml"


def locate_settings(kind: SettingsKind, name: str | Path, *, relative_to: Path | None = None) -> Path:
    """Return the path of the YAML file of this `kind` that `name`, a path or a built-in name, refers to.

    A relative path is resolved against the directory `relative_to`, or else the working directory.

    An existing file takes precedence over a built-in name.

    Raises:
        UserError: There is no such file or built-in name.
    """
    path = Path(name).expanduser()
    resolved = relative_to / path if relative_to else path
    if resolved.is_file():
        return resolved
    names = list_built_in_names(kind)
    stem = path.name.removesuffix(".yaml")
    if stem in names and path.parent in (Path(), Path(BUILT_IN_DIRECTORIES[kind])):
        return get_built_in_path(kind, stem)
    raise UserError(f"{name}: no such {kind} file or built-in {kind}; {suggest_name(stem, names)}")


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping in the YAML file `path`. Raise `UserError` if it is invalid or too large."""
    try:
        if path.stat().st_size > MAX_YAML_BYTES:
            raise UserError(f"{path}: a YAML file may hold at most {MAX_YAML_BYTES >> 20} MiB")
        content = path.read_bytes()
        _check_yaml_size(content, path)
        values = yaml.load(content, _Loader)
    except (OSError, yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{path}: cannot read it as YAML: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path}: expected `key: value` lines")
    # Aliases let a small file expand to a huge one.
    pending: list[Any] = [values]
    for item in pending:
        pending.extend(item.values() if isinstance(item, dict) else item if isinstance(item, list) else ())
        if len(pending) > MAX_YAML_VALUES:
            raise UserError(f"{path}: a YAML file may hold at most {MAX_YAML_VALUES:,} values")
    return values


def _check_yaml_size(content: bytes, path: Path) -> None:
    """Raise `UserError` if the YAML `content` of `path` has too many values, or nests them too deeply.

    It only counts the parser's events, which is fast and does not recurse.
    """
    depth = 0
    value_count = 0
    for event in yaml.parse(content, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        value_count += isinstance(event, yaml.NodeEvent)
        if value_count > MAX_YAML_VALUES:
            raise UserError(f"{path}: a YAML file may hold at most {MAX_YAML_VALUES:,} values")
        if depth > MAX_YAML_DEPTH:
            raise UserError(f"{path}: cannot read it as YAML: its values nest more than {MAX_YAML_DEPTH} levels deep")


def merge_settings(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with the keys of `overrides` replaced. Nested mappings are merged in the same way."""
    merged = dict(base)
    for key, value in overrides.items():
        is_nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = merge_settings(base[key], value) if is_nested else value
    return merged


def extend_base_chain(chain: tuple[Path, ...], path: Path) -> tuple[Path, ...]:
    """Return `chain`, the files whose `base` keys led to `path`, with `path` appended. Raise `UserError` on a cycle."""
    if path.resolve() in chain:
        raise UserError(f"{path} is its own base; name a built-in or another file as the `base`")
    return (*chain, path.resolve())


def validate_settings[S: BaseModel](model: type[S], values: object, source: object) -> S:
    """Return an instance of `model` with `values`, or raise a `UserError` that names `source` and the invalid key.

    Only the first validation error is reported, with list positions counted from 1.
    """
    try:
        return model.model_validate(values)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(str(part + 1 if isinstance(part, int) else part) for part in first_error["loc"])
        message = first_error["msg"].removeprefix("Value error, ")
        raise UserError(f"{source}: {key + ': ' if key else ''}{message}") from error


def load_settings[S: BaseModel](
    model: type[S], kind: SettingsKind, name: str | Path, *, relative_to: Path | None = None
) -> S:
    """Return the `model` in the file that `locate_settings` finds for `kind`, `name` and `relative_to`."""
    path = locate_settings(kind, name, relative_to=relative_to)
    return validate_settings(model, read_yaml(path), path)


def to_yaml(record: BaseModel) -> str:
    """Return `record` as YAML text, which `load_settings` reads back as an equal record."""
    values = record.model_dump(mode="json", exclude_none=True)
    return yaml.safe_dump(values, sort_keys=False, default_flow_style=None, allow_unicode=True, width=140)
