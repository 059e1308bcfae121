"""Keeps the names from the user's data out of a run's records and held-out labels, in a table in its `private/`.

The records hold a placeholder such as `study 1a2b3c4d5e6f7a8b` for each name. It is a keyed digest, so guessing names
cannot reverse it. A run that is copied without `private/` still opens, with the placeholders as its names.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nas.data.patient_keys import compute_id_digests, load_or_create_key
from nas.errors import UserError
from nas.files import PRIVATE_DIRECTORY, write_private

_TABLE_FILE = "names.json"
_STUDY = "study"
_DEVICE = "device"
_SOURCE = "data"
_DETAILS = "details"
# These hold no such names, and some are large or are keyed by task or class names.
_SKIPPED_KEYS = {
    *("architecture", "budget", "counts", "float_tasks", "layers", "operating", "pathologies", "space", "splits"),
    *("tasks", "training"),
}
_LIST_KINDS = {"sources": _SOURCE, "names": _STUDY, "devices": _DEVICE}  # the kind of name in each list of names
_PLACEHOLDER_PATTERN = re.compile(rf"({_STUDY}|{_DEVICE}|{_SOURCE}|{_DETAILS}) [0-9a-f]{{16}}")


def hide_names(values: dict[str, Any], run_directory: Path) -> None:
    """Replace the names in the JSON record `values` in place, and add them to the table of `run_directory`.

    Raises:
        UserError: The table or the user's key is damaged.
    """
    table = _read_table(run_directory)
    initial_size = len(table)
    placeholders = {(placeholder.split()[0], name): placeholder for placeholder, name in table.items()}

    def create_placeholder(kind: str, name: str) -> str:
        """Return the placeholder of `name`, which is a `kind` of name, and add it to `table` if it is new."""
        if not name or _PLACEHOLDER_PATTERN.fullmatch(name):
            return name
        if (kind, name) not in placeholders:
            [digest] = compute_id_digests(load_or_create_key(), [f"placeholder:{name}"])
            placeholders[kind, name] = f"{kind} {digest:016x}"
            table[placeholders[kind, name]] = name
        return placeholders[kind, name]

    _replace_names(values, create_placeholder)
    if len(table) > initial_size:
        write_private(_get_table_path(run_directory), json.dumps(table, indent=1, ensure_ascii=False))


def restore_names(values: dict[str, Any], run_directory: Path) -> None:
    """Replace the placeholders in the JSON record `values` in place, from the table of `run_directory`.

    Without that table, a warning loses its private details, and any other placeholder stays.

    Raises:
        UserError: The table is damaged.
    """
    table = _read_table(run_directory)

    def get_name(kind: str, placeholder: str) -> str:
        """Return the name that `placeholder`, for a `kind` of name, stands for."""
        is_details = kind == _DETAILS and _PLACEHOLDER_PATTERN.fullmatch(placeholder)
        return table.get(placeholder, "" if is_details else placeholder)

    _replace_names(values, get_name)


def _replace_names(value: Any, replace_name: Callable[[str, str], str]) -> None:
    """Replace each name in the JSON `value` in place with `replace_name(kind, name)`. `notes` lose their details.

    Values of unexpected types are skipped, and left for validation to reject.
    """
    for item in value if isinstance(value, list) else ():
        _replace_names(item, replace_name)
    if not isinstance(value, dict):
        return
    for key, item in value.items():
        match key, item:
            case "study", str():
                value[key] = replace_name(_STUDY, item)
            case "private_details", str():
                value[key] = replace_name(_DETAILS, item)
            case _, list() if kind := _LIST_KINDS.get(key):
                value[key] = [replace_name(kind, name) if isinstance(name, str) else name for name in item]
            case "devices", dict():
                value[key] = {replace_name(_DEVICE, name): score for name, score in item.items()}
            case _ if key not in _SKIPPED_KEYS:
                _replace_names(item, replace_name)
    if "notes" in value and isinstance(warnings := value.get("warnings"), list):
        value["notes"] = [warning.get("text") for warning in warnings if isinstance(warning, dict)]


def _get_table_path(run_directory: Path) -> Path:
    return run_directory / PRIVATE_DIRECTORY / _TABLE_FILE


def _read_table(run_directory: Path) -> dict[str, str]:
    """Return the names of `run_directory` by placeholder: none if the table is absent or belongs to another user.

    Raises:
        UserError: The table is damaged.
    """
    path = _get_table_path(run_directory)
    try:
        table = json.loads(path.read_bytes())
    except FileNotFoundError, PermissionError:
        return {}
    except ValueError:
        table = None
    if not isinstance(table, dict) or not all(map(_PLACEHOLDER_PATTERN.fullmatch, table)):
        raise UserError(f"{path}: it is damaged; copy it again, or delete it to open the run without real names")
    return table
