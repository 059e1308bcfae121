"""The formats of earlier releases. Records are upgraded here once, as dictionaries, when they are read.

Stored files are never rewritten by reading them. A key that an earlier release did not write needs no migration if the
field's default describes that release.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from nas.errors import UserError
from nas.messages import LEGACY_CODE, Message
from nas.settings import validate_settings

FORMAT = 1

LEGACY_SUPERNET_FILE = "shared.safetensors"  # the weights that a search stored before it had parent networks
LEGACY_SPLIT_FILE = "learned.safetensors"  # release 0.1.0 recorded the digests of its training images only
LEGACY_REFERENCE_ID = "paper"  # the paper's network, which every search trained and listed next to the front

_CANDIDATE_GROUPS = ("front", "finalists", "references", "rivals", "baselines")

# Every plain-text warning of an earlier release that quotes a name from the user's data, with its shareable
# replacement. The list is closed: current code writes `Message`s.
_PRIVATE_PATTERNS = {
    r"^(Data set \d+: )?Read .* as (?=[^:]*: [\d,]+ frames in [\d,]+ studies)": r"\1Read the data as ",
    r"Columns not read: .*": "Some columns were not read.",
    r"Not read, as they are not images: .*": "Some files were not read, as they are not images.",
    r"Left out, as metadata.csv does not list them: .*": "Frames that the metadata does not list were left out.",
    r"(missing or corrupt images|also in a later split|no images were found|failed in full training)[:,] .*": r"\1.",
    r" No frames (or no labels )?for: .*": "",
    r"the capsule of .*; took": "the capsule of some studies; took",
    r"^The supernet of .* (is reused,|is where this one's)": r"The supernet of another run \1",
}

# The start of each plain-text warning that the recommendation or its caveats depend on, with its present code.
_WARNING_CODES = {
    "The time ran out after": "trials_time_limited",
    "There was no time to train and score": "finalists_skipped",
    "There was no time to train a teacher": "teacher_skipped",
    "The time allowed these": "finalists_time_limited",
    "The time allowed finalists": "finalists_time_limited",
    "The time allowed the ": "parent_time_limited",
    "There are no study ids": "pseudo_studies",
}


def read_record[RecordT: BaseModel](
    model: type[RecordT],
    path: Path,
    *,
    if_damaged: str = "copy the run directory again",
    if_other_format: str = "open it with the version that wrote it",
    restore: Callable[[dict[str, Any]], None] | None = None,
) -> RecordT:
    """Read `front.json`, `settings.json` or `export.json` of this release or an earlier one.

    Args:
        model: The record's type.
        path: The JSON file.
        if_damaged: The fix that the error message names if the file is not JSON.
        if_other_format: The fix that it names if the file's `format` is not `FORMAT`.
        restore: Modifies the JSON object in place before it is upgraded, such as to restore private names.

    Returns:
        The upgraded and validated record.

    Raises:
        UserError: The file is not JSON, has another format number, or has an invalid value.
    """
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: cannot read it as JSON ({error}); {if_damaged}") from error
    stored_format = values.get("format") if isinstance(values, dict) else None
    if stored_format != FORMAT:
        raise UserError(
            f"{path}: format is {stored_format!r}, and this version of nas reads format {FORMAT}; {if_other_format}"
        )
    if restore:
        restore(values)
    upgrade_record(values)
    return validate_settings(model, values, path)


def upgrade_record(values: dict[str, Any]) -> None:
    """Upgrade the JSON `values` of a stored record in place. Malformed values are left for validation to reject.

    Plain-text `notes` become typed `warnings` where those are missing, in the record and in its evaluations. An empty
    `effort` becomes None, and a boolean `augment` becomes a mode. A budget without `fit` took the centre crop of the
    stored pixels.
    """
    for record in (values, *_iterate_evaluations(values)):
        notes = record.get("notes")
        if "warnings" not in record and isinstance(notes, list):
            record["warnings"] = [parse_legacy_warning(str(note)) for note in notes]
    _restore_step_fractions(values)
    if isinstance(budget := values.get("budget"), dict) and "resize" not in budget:
        budget["has_latency_margin"] = False  # its limit was checked against the prediction alone
    if values.get("effort") == {}:  # `nas train` has no search effort
        values["effort"] = None
    budget = values.get("budget")
    if isinstance(budget, dict) and "fit" not in budget:
        budget |= {"fit": "crop", "as_displayed": False}
    upgrade_augment(values)  # an export has the key at the top level
    if isinstance(values.get("training"), dict):
        upgrade_augment(values["training"], default="capsule")


def _restore_step_fractions(front: dict[str, Any]) -> None:
    """Set `step_fraction` in the candidates of `front` that lack it, from a note such as `…is resumed: t001 40%.`."""
    fractions: dict[str, float] = {}
    for summary in re.findall(r"until the search is resumed: ([^']*)", str(front.get("notes"))):
        fractions |= {name: min(int(percent) / 100, 0.99) for name, percent in re.findall(r"(\S+) (\d+)%", summary)}
    for group in _CANDIDATE_GROUPS:
        candidates = front.get(group)
        for candidate in candidates if isinstance(candidates, list) else ():
            if isinstance(candidate, dict) and str(candidate.get("id")) in fractions:
                candidate.setdefault("step_fraction", fractions[candidate["id"]])


def upgrade_augment(values: dict[str, Any], *, default: str | None = None) -> None:
    """Replace a boolean `augment` in `values` with a mode: `none` for false, and `default` for true.

    In a recipe or an export, true means that the mode is chosen from the data, which is now written as None. A run
    that recorded true was trained with `capsule`.
    """
    if isinstance(values.get("augment"), bool):
        values["augment"] = default if values["augment"] else "none"


def parse_legacy_warning(text: str) -> Message:
    """Return the plain-text warning `text` of an earlier release as a `Message`.

    Its code is from `_WARNING_CODES`, or else LEGACY_CODE.

    If `text` matches one of `_PRIVATE_PATTERNS`, the message's text is a replacement without the user's names, and its
    private details are the original `text`.
    """
    for start, code in _WARNING_CODES.items():
        if text.startswith(start):
            return Message(code, text)
    shareable_text = text
    for pattern, replacement in _PRIVATE_PATTERNS.items():
        shareable_text = re.sub(pattern, replacement, shareable_text, flags=re.DOTALL)
    return Message(LEGACY_CODE, shareable_text, "" if shareable_text == text else text)


def find_legacy_initial_weights(run_directory: Path) -> Path | None:
    """Return the path of the parents' initial weights in a `run_directory` of an earlier release, or None.

    Such a directory holds a supernet, the shared weights of its search. The result is its `.pretrained.safetensors` if
    that exists, and otherwise the supernet's file. It is None without a supernet.
    """
    supernet_path = run_directory / LEGACY_SUPERNET_FILE
    if not supernet_path.exists():
        return None
    # A supernet holds only the layers of its space, and a parent needs the complete pretrained network.
    pretrained_path = run_directory / ".pretrained.safetensors"
    return pretrained_path if pretrained_path.exists() else supernet_path


def _iterate_evaluations(front: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield each evaluation in the JSON of a `front`, and its battery simulation."""
    for group in _CANDIDATE_GROUPS:
        candidates = front.get(group)
        for candidate in candidates if isinstance(candidates, list) else ():
            for evaluation in _get_children(candidate, "validation", "test"):
                yield evaluation
                yield from _get_children(evaluation, "battery")


def _get_children(parent: object, *keys: str) -> list[dict[str, Any]]:
    """Return the dictionaries that `parent` holds under `keys`; an empty list if `parent` is not a dictionary."""
    if not isinstance(parent, dict):
        return []
    return [parent[key] for key in keys if isinstance(parent.get(key), dict)]
