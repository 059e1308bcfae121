"""Normalisation of the spellings of classes, organs, flags, splits and ids."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

from nas.task import PAPER_TASKS

LABEL = "label"  # the task of a generic class column or of class directories
ORGANS = PAPER_TASKS[0].classes
NORMAL, ANOMALOUS = PAPER_TASKS[1].classes
NOT_PATHOLOGIES = ("pylorus", "ileocecal valve", "ampulla of vater", "z-line", "reduced mucosal view", *ORGANS)
FLAGS = {
    **dict.fromkeys(("0", "no", "n", "false", "f", "normal", "negative"), NORMAL),
    **dict.fromkeys(("1", "yes", "y", "true", "t", "anomaly", "abnormal", "positive"), ANOMALOUS),
}
NO_FINDING_SPELLINGS = ("none", "normal", "healthy", "negative", "no finding", "no findings", "nil", "-", "0")
SPLIT_SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_ORGAN_SPELLINGS = {
    "oesophagus": "esophagus",
    **dict.fromkeys(("small bowel", "smallbowel", "smallintestine"), "small intestine"),
    **dict.fromkeys(("large bowel", "large intestine"), "colon"),
}
_NUMBER = re.compile(r"[+-]?([0-9]{1,30}([.,][0-9]*)?|[.,][0-9]+)(e[+-]?[0-9]{1,3})?")
_FINDING_SEPARATOR = re.compile(r"\||[;,\n\u3001](?![^()|]*\))")
_SCIENTIFIC = re.compile(r"[0-9]([.,][0-9]+)?e\+[0-9]{2,3}")  # without a sign, `1e5` may be a name


def normalise_class(text: str) -> str:
    """Return the class name `text` in lower case with single spaces.

    `2.0` and `2.00E+00`, which pandas and spreadsheets may write for 2, become `2`.
    """
    folded = re.sub("[\u2010-\u2014]", "-", unicodedata.normalize("NFKC", text).casefold())
    words = re.sub(r"[\s_\x00-\x1f\u200b\ufeff]+", " ", folded).strip()
    if _SCIENTIFIC.fullmatch(words):
        return _normalise_integer(words)
    return re.sub(r"^(\d+)[.,]0+$", r"\1", words)


def normalise_flag(text: str) -> str:
    """Return `normalise_class(text)`, with every spelling of an integer, such as `01` or `1e0`, as plain digits."""
    name = normalise_class(text)
    return _normalise_integer(name) if _NUMBER.fullmatch(name) else name


def _normalise_integer(number: str) -> str:
    """Return `number` as plain digits if its value is an integer, and otherwise unchanged."""
    value = Decimal(number.replace(",", "."))
    return str(int(value)) if value == int(value) else number


def normalise_organ(text: str) -> str:
    """Return the canonical organ name for `text`: `Small Bowel` and `3_small_bowel` become `small intestine`."""
    words = re.sub(r"^\d+ (?=\D)", "", normalise_class(text.replace("-", " ")))
    return _ORGAN_SPELLINGS.get(words, words)


def normalise_id(text: str) -> str:
    """Return the comparison key of the study or patient id `text`: `P-01`, `p 1` and `p01` have the same key."""
    name = normalise_class(text)
    # Combining marks, such as Devanagari's vowel signs, distinguish names, although `\w` does not match them.
    marks = "" if name.isascii() else "".join(char for char in name if unicodedata.category(char).startswith("M"))
    word_pattern = rf"\d+|(?:[^\W\d_]|[{marks}])+" if marks else r"\d+|[^\W\d_]+"
    return " ".join(word.lstrip("0") or "0" for word in re.findall(word_pattern, name)) or name


def split_findings(text: str) -> list[str]:
    """Return the normalised names in the list of findings `text`, in order and without empty ones.

    `|`, `;`, `,` and line breaks separate names, except inside parentheses. A Python or JSON list is read as well.
    """
    text = unicodedata.normalize("NFKC", text).strip()
    is_literal = text.startswith("[") and text.endswith("]")
    parts = _FINDING_SEPARATOR.split(text[1:-1] if is_literal else text)
    return [name for part in parts if (name := normalise_class(part.strip(" '\"") if is_literal else part))]


def get_natural_key(text: str) -> list[str | int]:
    """Return a sort key for `text` that compares digits as numbers, so that `frame2` precedes `frame10`."""
    parts = re.split(r"([0-9]{1,100})", text.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def format_names(names: Iterable[object], *, limit: int = 12) -> str:
    """Return the first `limit` of `names`, separated by commas, followed by the count of the others."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit:,} more" if len(texts) > limit else "")
