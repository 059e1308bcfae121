"""The meaning of a manifest's columns: explicit mappings, common spellings, and rejection of unread ids and times."""

import re
import shlex
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import pandas as pd

from nas.data.inputs import PATH_ROOT
from nas.data.names import LABEL, format_names
from nas.data.options import DataOptions
from nas.errors import UserError
from nas.messages import Message
from nas.settings import suggest_name
from nas.tables import read_table
from nas.task import ANOMALY, ORGAN

COLUMN_MAPPED = "column_mapped"  # the code of the message whose subject is a column that `--column` mapped
METADATA_COLUMNS = ("path", PATH_ROOT, "patient", "study", "frame", "device", "split", "findings")
SEGMENT_COLUMNS = ("start", "end", "start_frame", "end_frame", "time")

# These patterns match a header without its separators.
_ID = "(id|uid|uuid|guid|identifier|no|nr|num|number|nummer|code|key|hash|ref|name)"
_PERSON = "(anon(ymi[sz]ed)?|id)?(patient(en)?|pat|pt|subject|subj|participant|person)"
_RECORDING = "(study|video|exam|examination|recording|procedure)"
_SPELLINGS = {
    "patient": re.compile(f"{_PERSON}{_ID}?|case{_ID}|pid|mrn"),
    "study": re.compile(f"{_RECORDING}(instance)?{_ID}?"),
    "frame": re.compile("frame(no|nr|num|number|index|idx)"),
}
_ID_HEADER = re.compile(
    f"({_PERSON}|{_RECORDING}|case|record|chart|visit|session|series|encounter|accession|admission|scan|clip|sequence"
    f"|seq|group|individual|donor|capsule|animal|nhs|ssn|pid|mrn|paciente|paziente|fall)(instance)?{_ID}?s?"
    "|pseudonym"
)
_NAME_HEADER = re.compile(f"({_PERSON})?((first|last|family|given|full|sur)?name|initials|dob|dateofbirth|birthdate)")
# These match a header in snake case, word by word.
_ID_WORD = re.compile(r"(^|_)(id|ids|uid|uuid|guid|identifier|mrn)(_|$)|(_no|_nr|_num|number|nummer|uid|#)$")
_CLASS_ID = re.compile("(class|label|category|finding|organ)_?(id|no|nr|num|number)")
_TIME_WORD = re.compile(r"(^|_)(onset|offset|seconds?|secs?|pts)(_|$)|time(stamp|code)?s?(_|$)|^(start|end)(_|$)")
_VIDEO_TIME_WORD = re.compile(
    r"(^|_)(start|begin|from|first|end|stop|finish|until|last|duration|minute|position|frame)"
    r"|(^|_)(t|t0|t1|ts|tc|at|in|out|to|s|ms|min)(_|$)"
)
_MIN_ID_VALUES = 5  # a column with fewer distinct values is more likely a category than an id
_MAX_BLOCKS_PER_ID = 1.5  # the rows of one patient are usually consecutive


def read_columns(path: Path, options: DataOptions) -> tuple[pd.DataFrame, list[Message]]:
    """Return the cells of the manifest at `path` under their standard column names, and a message for each mapping.

    `options.column_headers` takes precedence over a standard name, and that over another spelling of it. The columns
    in `options.ignore_columns` are dropped. `attrs["headers"]` has the file's header of each renamed column.

    Raises:
        UserError: The table is unreadable or has no paths, or `options` map a column that does not exist.
    """
    valid_names = [*METADATA_COLUMNS, *SEGMENT_COLUMNS, ORGAN, ANOMALY, LABEL, *options.columns]
    for name, header in options.column_headers.items():
        if name not in valid_names:
            raise UserError(f"--column {name}={header}: expected NAME=HEADER; {suggest_name(name, valid_names)}")
        if header in options.ignore_columns:
            raise UserError(f"--column {name}={header}: that column is also passed to --ignore-column; pass only one")
    if "path" in options.ignore_columns and "path" not in options.column_headers:
        raise UserError("--ignore-column path: a manifest needs its paths; name another with --column path=HEADER")
    cells = _read_cells(path, options.column_headers.get("path"))
    headers = {name: header for name, header in options.column_headers.items() if header in cells}
    messages = [
        Message(COLUMN_MAPPED, f"--column selected the {name} column.", headers[name], name) for name in headers
    ]
    excluded = {*options.ignore_columns, *headers.values()}
    available = [header for header in cells if header not in excluded]
    candidates = [header for header in available if header not in options.columns]
    for name in _SPELLINGS:
        if name not in headers and (match := _find_header(cells, candidates, name)):
            headers[name] = match
    columns = {header: cells[header] for header in available if header not in headers.values()}
    columns |= {name: cells[header] for name, header in headers.items()}
    renamed = pd.DataFrame(columns, copy=False)
    renamed.attrs = {**cells.attrs, "headers": headers}
    return renamed, messages


def _read_cells(path: Path, path_header: str | None) -> pd.DataFrame:
    """Return the table at `path` whose header has `path_header`, or failing that, `path`."""
    if path_header:
        with suppress(UserError):  # another of the command's manifests may be the one that needs the mapping
            return read_table(path, required_columns={path_header})
    try:
        return read_table(path, required_columns={"path"})
    except UserError as error:
        if "no column named path" not in str(error):
            raise
        raise UserError(f"{error}; pass --column path=HEADER for the one that names the files") from error


def _find_header(cells: pd.DataFrame, headers: list[str], name: str) -> str | None:
    """Return the one of `headers` that spells the column `name` and has values in `cells`, or None.

    It prefers a person to a case, which may be one visit, then an id to a name, which has more spellings.
    """
    matches = [header for header in headers if header == name or _SPELLINGS[name].fullmatch(_strip_separators(header))]
    matches = [header for header in matches if (cells[header] != "").any()]
    if name in matches:
        return name
    return min(matches, key=lambda header: (header.startswith(("case", "pid")), "name" in header), default=None)


def _strip_separators(header: str) -> str:
    """Return `header` with only its letters and digits."""
    return re.sub(r"[\W_]", "", header)


def check_unread_columns(
    cells: pd.DataFrame, headers: Collection[str], groups: pd.Series | None, *, has_videos: bool
) -> None:
    """Reject an unread column that could change which frames a row labels, or which rows are one patient's.

    An id column passes if each of its values stays within one of `groups`, since it then cannot cross a split.

    Args:
        cells: The result of `read_columns`.
        headers: Its columns that are not read.
        groups: Each row's patient, or else its study. None if the manifest has neither.
        has_videos: Whether the rows are segments of videos.

    Raises:
        UserError: One of `headers` looks like a time or an id. The message has the options that settle it.
    """
    time_headers = []
    id_headers = []
    for header in headers:
        values = cells[header][cells[header] != ""]
        if values.empty:
            continue
        if _is_time(header, values, has_videos=has_videos):
            time_headers.append(header)
        elif _is_id(header, values, cells):
            row_groups = cells["path"] if groups is None else groups
            if (row_groups[values.index].groupby(values).nunique() > 1).any():
                id_headers.append(header)
    problems = [_describe_time_column(cells, header, has_videos=has_videos) for header in time_headers]
    problems += [
        f"{_describe_column(cells, header)} looks like an id; pass --column {shlex.quote(f'patient={header}')} or "
        f"--column {shlex.quote(f'study={header}')} to keep its rows in one split, or --ignore-column "
        f"{shlex.quote(header)}"
        for header in id_headers
    ]
    if problems:
        raise UserError("\n".join(f"{cells.attrs['path']}: {problem}" for problem in problems))


def _is_time(header: str, values: pd.Series, *, has_videos: bool) -> bool:
    """Return whether the column `header`, with the non-empty cells `values`, may hold times or a video's frames."""
    words = re.sub(r"[\W_]+", "_", header).strip("_")
    sample = values.iloc[:1000]
    if not sample.str.contains(r"\d").any():
        return False
    if _TIME_WORD.search(words):
        return True
    if not has_videos:
        return False
    return bool(_VIDEO_TIME_WORD.search(words) or sample.str.contains(r"^\d+:\d\d|^\d+[.,]\d+$").any())


def _is_id(header: str, values: pd.Series, cells: pd.DataFrame) -> bool:
    """Return whether the column `header` of `cells`, with the non-empty cells `values`, may identify patients."""
    words = re.sub(r"[^\w#]+", "_", header).strip("_")
    if _CLASS_ID.match(words):
        return False
    if _NAME_HEADER.fullmatch(_strip_separators(header)):
        return "patient" not in cells  # two patients may have the same name
    if _ID_HEADER.fullmatch(_strip_separators(header)) or _ID_WORD.search(words):
        return True
    return "patient" not in cells and "study" not in cells and _has_ids(values, cells)


def _has_ids(values: pd.Series, cells: pd.DataFrame) -> bool:
    """Return whether the non-empty cells `values` look like ids, whatever their header.

    They do if many values repeat, either in consecutive rows or in a form such as `P012`, unless they only restate a
    label column of `cells`.
    """
    value_count = values.nunique()
    if not _MIN_ID_VALUES <= value_count <= len(values) / 2:
        return False
    for name in {ORGAN, LABEL, "findings"} & set(cells):
        if cells[name].nunique() == value_count == len(cells[[name, values.name]].drop_duplicates()):
            return False
    block_count = (values != values.shift()).sum()
    return block_count <= _MAX_BLOCKS_PER_ID * value_count or values.str.fullmatch(r"\D{1,12}\d+").all()


def _describe_column(cells: pd.DataFrame, header: str) -> str:
    """Return a phrase that names the column `header` of `cells`, with its first value and that value's row."""
    row = (cells[header] != "").idxmax()
    return f"the column {header!r} (row {row}: {cells.at[row, header][:100]!r})"


def _describe_time_column(cells: pd.DataFrame, header: str, *, has_videos: bool) -> str:
    """Return the problem and the remedy for the unread time column `header` of `cells`."""
    problem = f"{_describe_column(cells, header)} looks like a time"
    dismissal = f"--ignore-column {shlex.quote(header)}"
    if not has_videos:
        return f"{problem}, but images are ordered by the integers in a `frame` column; pass {dismissal}"
    return (
        f"{problem}; pass --column {shlex.quote(f'NAME={header}')}, where NAME is start, end or time for seconds, "
        f"or start_frame, end_frame or frame for frame indices; or pass {dismissal}"
    )


def describe_unread_columns(headers: Collection[str]) -> list[Message]:
    """Return a warning that lists the unread columns `headers`, or no warning if there are none."""
    text = "Some columns were not read (--task COLUMN learns one)."
    return [Message("unread_columns", text, format_names(headers))] if headers else []
