"""Reading and writing CSV and xlsx tables. Cells are read as text, with the file's row numbers for error messages."""

import csv
import io
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from nas.errors import UserError
from nas.files import register_output_file, write_atomic
from nas.settings import normalise_name

MAX_TABLE_BYTES = 2 << 30  # for a workbook, uncompressed; a manifest of 3.5 million frames takes 0.3 GiB
MAX_COLUMNS = 2_000
MAX_WORKBOOK_ROWS = 1_048_575
HEADER_SEARCH_ROWS = 50
DELIMITERS = ",;\t|"
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")

_FORMULA_PREFIX = r"'*[=+\-@\t\r]"  # how a cell that may need escaping starts
_UNSIGNED_NUMBER = r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3})?"
_UNCALCULATED_CELL = re.compile(rb'<c r="(\w+)"(?![^<>]*t="str")[^<>]*><f[^<>]*>[^<]*</f>(<v ?/>|<v></v>)?</c>')
_Columns = list[pa.ChunkedArray]


def read_table(
    path: Path, *, required_columns: Collection[str], required_only: bool = False, first_sheet: bool = False
) -> pd.DataFrame:
    """Read the rows under the first header that has all the required columns.

    The header must be in the first `HEADER_SEARCH_ROWS` rows, and column names are returned in snake case. Blank rows,
    repeated headers and unnamed columns are dropped. `attrs["path"]` of the result is `path`, as text.

    Args:
        path: A CSV or xlsx file.
        required_columns: The names that the header must have, compared after `normalise_name`.
        required_only: Whether to omit all other columns.
        first_sheet: Whether to read the first of several sheets that have such a header.

    Returns:
        The cells as stripped text, "" when empty, indexed by their row number in the file.

    Raises:
        UserError: The file is unreadable or too large, lacks a required column, or is ambiguous.
    """
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise UserError(f"{path}: cannot read {path.suffix} files; save it as .xlsx or CSV")
    required = {normalise_name(name) for name in required_columns}
    try:
        _check_size(path, path.stat().st_size)
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            header_row, names, columns = _read_workbook(path, required, first_sheet=first_sheet)
        else:
            header_row, names, columns = _read_csv(path, required)
    except OSError as error:
        raise UserError(f"{path}: cannot read it: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: not UTF-8 text; save it as CSV UTF-8, or as .xlsx") from error
    cells = {}
    for name, column in zip(names, columns, strict=True):
        if name in cells:
            raise UserError(f"{path}: row {header_row}: two columns are named {name!r}; rename or remove one")
        if name and (name in required or not required_only):
            cells[name] = pc.utf8_trim_whitespace(column)
    table = pa.table(cells).to_pandas()
    table.index = pd.RangeIndex(header_row + 1, header_row + 1 + len(table), name="row")
    table.attrs["path"] = str(path)
    return _drop_non_data_rows(table)


def check_cells(table: pd.DataFrame, column: str, is_invalid: np.ndarray | pd.Series, fix: str) -> None:
    """Raise `UserError` if the mask `is_invalid` selects any row of `table`, which comes from `read_table`.

    The message has the file, the first such row, its value in `column`, and `fix`. If the column was renamed,
    `table.attrs["headers"]` has its header in the file.
    """
    if not is_invalid.any():
        return
    rows = table.index[np.asarray(is_invalid)]
    value = table[column].loc[rows[0]]
    others = f" (and {len(rows) - 1:,} more)" if len(rows) > 1 else ""
    quoted = repr(value[:100]) if value else "empty"
    header = table.attrs.get("headers", {}).get(column, column)
    raise UserError(f"{table.attrs['path']}: row {rows[0]}{others}: {header} is {quoted}; {fix}")


def parse_floats(table: pd.DataFrame, column: str) -> np.ndarray:
    """Return `column` of `table` as floats, NaN where empty. Raises `UserError` for any other text.

    A decimal comma is accepted, unless it could be a thousands separator.
    """
    text = table[column]
    if text.str.contains(",", regex=False).any():
        is_ambiguous = text.str.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}")
        if not (text.str.fullmatch(r"[+-]?\d+,\d+") & ~is_ambiguous).any():
            check_cells(table, column, is_ambiguous, "write it with a decimal point and no thousands separator")
        text = text.str.replace(",", ".", regex=False)
    is_invalid = (text != "") & ~text.str.fullmatch(f"[+-]?{_UNSIGNED_NUMBER}")
    check_cells(table, column, is_invalid, "expected a plain number, such as 12.5")
    return pc.cast(pa.array(text.where(text != "")), pa.float64()).to_numpy(zero_copy_only=False)


def parse_integers(table: pd.DataFrame, column: str) -> np.ndarray:
    """Return `column` of `table` as non-negative integers. Raises `UserError` for any other text.

    `12.0` and `1e+05` are accepted. `1.000` is rejected, since it may mean a thousand.
    """
    text = table[column]
    if pc.all(pc.ascii_is_decimal(pa.array(text))).as_py() and text.str.len().max() <= 18:
        return pc.cast(pa.array(text), pa.int64()).to_numpy(zero_copy_only=False)
    is_number = text.str.fullmatch(r"[0-9]{1,15}([.,]0{1,2})?|[0-9]([.,][0-9]+)?[eE]\+?(0?[0-9]|1[0-4])")
    values = text.where(is_number).str.replace(",", ".", regex=False).astype(float).to_numpy()
    check_cells(table, column, values % 1 != 0, "expected a non-negative integer, with no separators")
    return values.astype(np.int64)


def escape_cell(value: object) -> object:
    """Return `value` with a leading `'` if a spreadsheet would evaluate it as a formula. `read_table` reverses this."""
    if isinstance(value, str) and re.match(_FORMULA_PREFIX, value) and not re.fullmatch(f"-{_UNSIGNED_NUMBER}", value):
        return f"'{value}"
    return value


def check_row_limit(path: Path, row_count: int) -> None:
    """Raise `UserError` if the file format of `path` cannot hold `row_count` rows."""
    if path.suffix.lower() == ".xlsx" and row_count > MAX_WORKBOOK_ROWS:
        raise UserError(f"{path}: {row_count:,} rows are more than a workbook holds; write a .csv file")


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write `table` to `path` as CSV, or as a workbook if it ends in .xlsx. Formula-like text is escaped.

    The write is atomic, omits the index, and is registered so that `check_output_file` lets a command replace it.
    Raises `UserError` if a workbook would exceed `MAX_WORKBOOK_ROWS`.
    """
    check_row_limit(path, len(table))
    if path.suffix.lower() == ".xlsx":
        write_atomic(path, _serialise_workbook(table))
    else:
        write_atomic(path, serialise_csv(table))
    register_output_file(path)


def serialise_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV text without its index, with formula-like text escaped."""
    escaped = table.copy(deep=False)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        if table[name].dtype != "str" or table[name].str.match(_FORMULA_PREFIX).any():  # most columns need no escaping
            escaped[name] = table[name].map(escape_cell)
    escaped.columns = [escape_cell(name) for name in table.columns]
    return escaped.to_csv(index=False, lineterminator="\n")


def _check_size(path: Path, byte_count: int) -> None:
    """Raise `UserError`, naming `path`, if `byte_count` exceeds `MAX_TABLE_BYTES`."""
    if byte_count > MAX_TABLE_BYTES:
        raise UserError(f"{path}: a table may hold at most {MAX_TABLE_BYTES >> 30} GiB; divide it into several")


def _find_header(
    path: Path, top_rows: Mapping[str, Sequence[Sequence[str]]], required: set[str]
) -> tuple[str, int, list[str]]:
    """Return the key, row number and column names of the best header in `top_rows`, keyed by delimiter or by sheet.

    The best row has the most `required` names; ties go to the earliest row, then the widest. Rows count from 1, and
    names are normalised. Raises `UserError` if it lacks a required name or exceeds `MAX_COLUMNS`, or all rows are
    empty.
    """
    candidates = [
        (key, number, [normalise_name(cell) for cell in row[: MAX_COLUMNS + 1]])
        for key, rows in top_rows.items()
        for number, row in enumerate(rows, 1)
        if any(row)
    ]
    if not candidates:
        raise UserError(f"{path}: it is empty; expected a header with {', '.join(sorted(required))}")
    key, number, names = max(candidates, key=lambda row: (len(required & set(row[2])), -row[1], len(row[2])))
    if missing := required - set(names):
        header = ", ".join(filter(None, names))[:300]
        raise UserError(f"{path}: no column named {', '.join(sorted(missing))}; row {number} has {header!r}")
    if len(names) > MAX_COLUMNS:
        raise UserError(f"{path}: a table may have at most {MAX_COLUMNS:,} columns")
    return key, number, names


def _read_csv(path: Path, required: set[str]) -> tuple[int, list[str], _Columns]:
    """Return the 1-based header row number, normalised column names and text columns of the UTF-8 CSV file `path`.

    The header and delimiter are those that give the `required` names, and `escape_cell` is reversed. Raises `UserError`
    if the file is malformed or has no such header.
    """
    content = path.read_bytes()

    def iterate_lines() -> Iterator[str]:
        """Return a new iterator over the file's lines, from the first, without a byte order mark."""
        return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig", newline="")

    try:
        lines = list(islice(iterate_lines(), HEADER_SEARCH_ROWS))
        top_rows = {char: list(csv.reader(lines, delimiter=char, skipinitialspace=True)) for char in DELIMITERS}
        delimiter, header_row, names = _find_header(path, top_rows, required)
        columns = _parse_regular_csv(content, delimiter, header_row, len(names))
        if columns is None:
            rows = csv.reader(iterate_lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
            columns = _transpose_rows(path, islice(rows, header_row, None), header_row, len(names))
    except csv.Error as error:
        raise UserError(f"{path}: cannot read it as CSV ({error}); look for a quote that is never closed") from error
    if b"'" in content:
        columns = [pc.replace_substring_regex(column, f"^'({_FORMULA_PREFIX})", r"\1") for column in columns]
    return header_row, names, columns


def _parse_regular_csv(content: bytes, delimiter: str, header_row: int, column_count: int) -> _Columns | None:
    """Return the `column_count` text columns of `content` below the 1-based `header_row`, parsed by Arrow for speed.

    Returns None, so that the caller uses `csv`, if a line is not one complete row, a quote is unbalanced, or a space
    separates `delimiter` from a quote.
    """
    if f'{delimiter} "'.encode() in content or content.count(b'"') % 2:
        return None
    names = [str(index) for index in range(column_count)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(skip_rows=header_row, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid:
        return None
    line_count = content.count(b"\n") + (not content.endswith(b"\n"))
    return table.columns if table.num_rows == line_count - header_row else None


def _transpose_rows(path: Path, rows: Iterator[list[str]], header_row: int, column_count: int) -> _Columns:
    """Return `rows`, which follow row `header_row` of `path`, as `column_count` text columns.

    Short rows are padded with "". A row with text beyond the last column raises `UserError`.
    """
    chunks: list[list[pa.Array]] = [[] for _ in range(column_count)]
    numbered_rows = enumerate(rows, header_row + 1)
    while batch := list(islice(numbered_rows, 10_000)):
        for number, row in batch:
            if len(row) > column_count and any(cell.strip() for cell in row[column_count:]):
                raise UserError(
                    f"{path}: row {number} has more cells than the header's {column_count}; "
                    "name every column, and quote cells that hold the separator"
                )
            row.extend([""] * (column_count - len(row)))
        for chunk, cells in zip(chunks, zip(*(row for _, row in batch), strict=False), strict=False):
            chunk.append(pa.array(cells, pa.large_string()))
    return [pa.chunked_array(chunk, pa.large_string()) for chunk in chunks]


def _read_workbook(path: Path, required: set[str], *, first_sheet: bool) -> tuple[int, list[str], _Columns]:
    """Return the 1-based header row number, normalised column names and text columns of the workbook `path`.

    It reads the visible sheet whose header has the `required` names, and ignores cells beyond the header's width.
    Raises `UserError` if the file is invalid or no sheet matches, or if several match and `first_sheet` is False.
    """
    import openpyxl

    def iterate_rows(sheet: str) -> Iterator[list[str]]:
        """Yield each row of `sheet` as text, from the first, with "" for an empty cell."""
        workbook[sheet].reset_dimensions()  # some programs record a wrong extent
        for row in workbook[sheet].iter_rows():
            yield [_format_cell(cell) for cell in row]

    with path.open("rb") as file:
        try:
            _check_archive(path, zipfile.ZipFile(file))
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = [sheet.title for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
            top_rows = {sheet: list(islice(iterate_rows(sheet), HEADER_SEARCH_ROWS)) for sheet in sheets}
            matches = [
                name for name in sheets if any(required <= set(map(normalise_name, row)) for row in top_rows[name])
            ]
            if len(matches) > 1 and not first_sheet:
                raise UserError(f"{path}: the sheets {', '.join(matches)} each hold such a table; keep one")
            top_rows = {sheet: top_rows[sheet] for sheet in matches[:1] or sheets}
            sheet, header_row, names = _find_header(path, top_rows, required)
            body = (row[: len(names)] for row in islice(iterate_rows(sheet), header_row, None))
            return header_row, names, _transpose_rows(path, body, header_row, len(names))
        except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
            raise UserError(f"{path}: cannot read it as a workbook ({error}); save it again as .xlsx") from error


def _format_cell(cell: Any) -> str:
    """Return the value of the workbook `cell` as text, with a time that is shown as `1:30` in that form.

    A spreadsheet stores a typed `1:30` as an hour and a half. Adding its seconds would hide that it may mean 90 s.
    """
    value = cell.value
    if isinstance(value, time | timedelta) and not re.search("s|a/p|am/pm", cell.number_format.lower()):
        duration = datetime.combine(date.min, value) - datetime.min if isinstance(value, time) else value
        minutes, seconds = divmod(duration.total_seconds(), 60)
        if not seconds:
            return f"{minutes // 60:.0f}:{minutes % 60:02.0f}"
    return "" if value is None else str(value)


def _check_archive(path: Path, archive: zipfile.ZipFile) -> None:
    """Reject a workbook that is too large, or has a formula without a cached value, which would read as empty."""
    _check_size(path, sum(member.file_size for member in archive.infolist()))
    for name in archive.namelist():
        if name.startswith("xl/worksheets/") and (match := _UNCALCULATED_CELL.search(archive.read(name))):
            raise UserError(f"{path}: the formula in {match[1].decode()} has no value; open the workbook and save it")


def _drop_non_data_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Drop blank rows, and the repeats of the header that concatenating files leaves."""
    name = table.columns[0]
    headings = [bom + set_case(name) for bom in ("", "\ufeff") for set_case in (str.lower, str.upper, str.title)]
    candidates = table[table[name].isin(["", *headings])]
    if candidates.empty:
        return table
    blank_rows = candidates.index[(candidates == "").all(axis=1)]
    header_rows = [row for row, *cells in candidates[candidates[name] != ""].itertuples() if _is_header(cells, table)]
    return table.drop(index=[*blank_rows, *header_rows])


def _is_header(cells: list[str], table: pd.DataFrame) -> bool:
    """Return whether the row `cells`, once normalised and without byte order marks, equals the columns of `table`."""
    return [normalise_name(cell.lstrip("\ufeff")) for cell in cells] == list(table.columns)


def _serialise_workbook(table: pd.DataFrame) -> bytes:
    """Return `table` as the bytes of a one-sheet xlsx file, with a header and no index. Text is never a formula."""
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()

    def make_cell(value: object) -> object:
        """Return a text cell for a string, with U+FFFD for illegal characters; None for NA; otherwise `value`."""
        if not isinstance(value, str):
            return None if pd.isna(value) else value
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", value))
        cell.data_type = "s"
        return cell

    sheet.append([make_cell(name) for name in table.columns])
    for row in table.itertuples(index=False):
        sheet.append([make_cell(value) for value in row])
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()
