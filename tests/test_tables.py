import csv
import tempfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nas import tables
from nas.errors import UserError
from nas.tables import parse_floats, parse_integers, read_table, write_table

CLEAN = "path,small intestine,note\na.png,1,x\nb é.png,0,\n"


def read_content(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(tmp_path / "t.csv", required_columns={"path"})


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (CLEAN, [2, 3]),
        (CLEAN.replace(",", ";"), [2, 3]),
        (CLEAN.replace(",", "\t"), [2, 3]),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), [2, 3]),
        (CLEAN.replace("\n", "\r"), [2, 3]),
        (CLEAN.replace("path,small intestine", " PATH ,Small_Intestine"), [2, 3]),
        (CLEAN.replace(",", " ,\xa0"), [2, 3]),
        (CLEAN.replace(",x", ', "x"'), [2, 3]),
        (CLEAN.replace("x\n", "x\n\n,,\n") + "\n\n", [2, 5]),
        ("Frames, by path; 2024\n\n" + CLEAN, [4, 5]),
        ("sep=;\n" + CLEAN.replace(",", ";"), [3, 4]),
        (CLEAN.replace("0,\n", "0"), [2, 3]),
        (CLEAN.replace("\n", ",,\n"), [2, 3]),
        (CLEAN.replace("x\n", "x\nPath,small intestine,note\n"), [2, 4]),
    ],
)
def test_csv_dialects_give_same_table(tmp_path, text, rows):
    table = read_content(tmp_path, text)
    assert table.to_dict("list") == {"path": ["a.png", "b é.png"], "small_intestine": ["1", "0"], "note": ["x", ""]}
    assert list(table.index) == rows


def test_cells_stay_text(tmp_path):
    assert list(read_content(tmp_path, 'path\n007\nNA\n"a,\nb"\n')["path"]) == ["007", "NA", "a,\nb"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("file;label\na;b\n", "no column named path; row 1 has 'file, label'"),
        ("path,Path\na,b\n", "two columns are named 'path'"),
        ("path,label\na,b\nc,d,e\n", "row 3 has more cells"),
        ('path,label\na,"b\nc,d\n', "never closed"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (("path\n" + "a\n" * 20_000 + "é\n").encode("cp1252"), "not UTF-8"),
    ],
    ids=range(8),
)
def test_invalid_table_is_rejected(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read_content(tmp_path, content)


def test_size_limit_applies_to_uncompressed_workbook(tmp_path, monkeypatch):
    write_table(pd.DataFrame({"path": ["a"] * 2000}), tmp_path / "t.xlsx")
    monkeypatch.setattr(tables, "MAX_TABLE_BYTES", (tmp_path / "t.xlsx").stat().st_size + 1)
    with pytest.raises(UserError, match="at most"):
        read_table(tmp_path / "t.xlsx", required_columns={"path"})


def test_table_is_located_in_workbook(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me"])
    sheet = workbook.create_sheet("frames")
    for row in (["Our frames"], [], [None, "Path", "Frame", "Anomaly"], [None, "a.png", 3.0, True], [], [None, "b", 4]):
        sheet.append(row)
    workbook.save(tmp_path / "t.xlsx")
    table = read_table(tmp_path / "t.xlsx", required_columns={"path"})
    assert table.to_dict("index") == {
        4: {"path": "a.png", "frame": "3", "anomaly": "True"},
        6: {"path": "b", "frame": "4", "anomaly": ""},
    }


def test_workbook_with_two_tables_is_rejected(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["path"])
    workbook.copy_worksheet(workbook.active)
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(UserError, match="each hold such a table"):
        read_table(tmp_path / "t.xlsx", required_columns={"path"})


def test_uncalculated_formula_is_rejected(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["path", "anomaly"], ["a.png", "=1-0"]):
        workbook.active.append(row)
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(UserError, match="B2"):
        read_table(tmp_path / "t.xlsx", required_columns={"path"})


def test_decimal_comma_is_accepted_unless_ambiguous(tmp_path):
    table = read_content(tmp_path, "path;ms;n\na;1,5;1,500\nb;;2\nc;1,250;3.0\n")
    np.testing.assert_array_equal(parse_floats(table, "ms"), [1.5, np.nan, 1.25])
    for parse in (parse_floats, parse_integers):
        with pytest.raises(UserError, match="row 2: n is '1,500'"):
            parse(table, "n")


def test_integers_accept_spreadsheet_formats(tmp_path):
    assert list(parse_integers(read_content(tmp_path, "path\n2\n3.0\n"), "path")) == [2, 3]
    assert list(parse_integers(read_content(tmp_path, "path\n1e+05\n1.5E+03\n"), "path")) == [100_000, 1500]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_formulas_are_escaped_and_restored(tmp_path, suffix):
    texts = ["=1+1", "@a", "-b.png", "'=c", "it's"]
    path = tmp_path / f"t{suffix}"
    write_table(pd.DataFrame({"path": texts, "value": -1.5}), path)
    if suffix == ".csv":
        rows = list(csv.reader(path.read_text().splitlines()))
        assert all(row[0][0] not in "=+-@" and row[1] == "-1.5" for row in rows[1:])
    else:
        assert {cell.data_type for cell in openpyxl.load_workbook(path).active["A"]} == {"s"}
    assert list(read_table(path, required_columns={"path"})["path"]) == texts


def test_negative_numbers_are_not_escaped(tmp_path):
    write_table(read_content(tmp_path, "path,logit\n-1+2,-1.5\n'-3,-2e-3\n"), tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv").to_dict("list") == {"path": ["'-1+2", "-3"], "logit": [-1.5, -0.002]}


CELL_TEXT = st.text("ab1é .,;|\t\n\"'=+-@", max_size=6).map(str.strip)
PROPERTY_SETTINGS = settings(derandomize=True, deadline=None, database=None, max_examples=50)


def write_and_read(table, suffix):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / f"table{suffix}"
        write_table(table, path)
        return read_table(path, required_columns=set(table))


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@PROPERTY_SETTINGS
@given(rows=st.lists(st.tuples(CELL_TEXT, CELL_TEXT), min_size=1, max_size=5))
def test_text_round_trip(suffix, rows):
    table = write_and_read(pd.DataFrame(rows, columns=["path", "note"]), suffix)
    assert list(table.itertuples(index=False, name=None)) == [row for row in rows if any(row)]


@PROPERTY_SETTINGS
@given(st.lists(st.tuples(st.integers(0, 10**18 - 1), st.floats(allow_infinity=False)), min_size=1, max_size=5))
def test_number_round_trip(rows):
    expected = pd.DataFrame(rows, columns=["frame", "logit"])
    table = write_and_read(expected, ".csv")
    np.testing.assert_array_equal(parse_integers(table, "frame"), expected["frame"])
    np.testing.assert_array_equal(parse_floats(table, "logit"), expected["logit"])
