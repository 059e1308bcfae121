import numpy as np
import pandas as pd
import pytest
from PIL import Image

from nas.data.load import load_frames
from nas.data.sampling import sample_unlabelled_frames
from nas.data.splits import assign_folds
from nas.errors import UserError
from tests.helpers.layouts import write_frame

ROWS = np.arange(120)
PATIENT = ROWS // 10
STUDY = ROWS // 5


def write_rows(path, **columns):
    table = pd.DataFrame({"path": [f"{path.stem}/{row}.png" for row in ROWS], "anomaly": ROWS % 2} | columns)
    (table.to_excel if path.suffix == ".xlsx" else table.to_csv)(path, index=False)
    return path


def count_patient_splits(frames, folds=None):
    """Return the set of how many splits, or `folds`, each true patient is in."""
    number = frames.table["path"].str.extract(r"(\d+)\.png")[0].astype(int)
    return set(pd.Series(frames.table["split"] if folds is None else folds).groupby(PATIENT[number]).nunique())


@pytest.mark.parametrize(
    "column",
    ["patient", "Patient ID", "patient_id", "PatientID", "subject", "Patient No.", "Patient #", "case_id", "MRN"],
)
def test_patient_column_is_detected(tmp_path, column):
    frames = load_frames([write_rows(tmp_path / "m.csv", study=STUDY, **{column: PATIENT})])
    assert count_patient_splits(frames) == count_patient_splits(frames, assign_folds(frames, 4)) == {1}
    assert (frames.table["study"].nunique(), frames.table["patient"].nunique()) == (24, 12)


@pytest.mark.parametrize(
    ("columns", "studies"),
    [
        ({"patient": PATIENT}, 12),
        ({"patient": PATIENT, "frame": ROWS % 5}, 12),
        ({"patient": PATIENT, "study": STUDY % 2, "frame": ROWS % 5}, 24),
        ({"patient": np.where(ROWS % 5, np.nan, PATIENT), "study": STUDY}, 24),
        (
            {"patient": [["P-{:02}", "p{}", "P {:03}"][row % 3].format(PATIENT[row]) for row in ROWS], "study": STUDY},
            24,
        ),
        ({"study": [["{:02}", "{}", "{}.0"][row % 3].format(PATIENT[row]) for row in ROWS]}, 12),
        ({"case_id": STUDY, "patient_id": PATIENT}, 12),
        ({"patient": ROWS, "study": PATIENT}, 12),
        ({"patient name": "Smith", "patient id": PATIENT}, 12),
    ],
)
@pytest.mark.parametrize("name", ["m.csv", "m.xlsx"])
def test_patient_ids_are_unified(tmp_path, name, columns, studies):
    frames = load_frames([write_rows(tmp_path / name, **columns)])
    assert count_patient_splits(frames) == {1}
    assert (frames.table["study"].nunique(), frames.table["patient"].nunique()) == (studies, 12)


def test_patient_in_two_data_sets_has_one_split(tmp_path):
    paths = [
        write_rows(tmp_path / "a.csv", study=PATIENT),
        write_rows(tmp_path / "b.csv", study=STUDY, patient=PATIENT),
    ]
    frames = load_frames(paths)
    assert count_patient_splits(frames) == count_patient_splits(frames, assign_folds(frames, 4)) == {1}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (
            {"patient": PATIENT, "split": np.where(STUDY == 1, "test", "train")},
            r"patient '0' is in train \(row 2\) and",
        ),
        ({"patient": np.where(STUDY == 1, np.nan, PATIENT)}, "row 7 .*patient is empty"),
    ],
)
def test_invalid_patient_is_rejected(tmp_path, columns, message):
    with pytest.raises(UserError, match=message):
        load_frames([write_rows(tmp_path / "m.csv", study=STUDY, **columns)])


def test_held_out_patient_is_excluded_from_unlabelled_frames(tmp_path):
    for row in ROWS:
        write_frame(tmp_path / f"m/{row}.png")
        write_frame(tmp_path / f"more/{row}.png")
    frames = load_frames([write_rows(tmp_path / "m.csv", study=STUDY, patient=PATIENT + 500)])
    more = write_rows(tmp_path / "more.csv", study=STUDY + 100, patient=PATIENT + 500)
    sampled_paths = sample_unlabelled_frames([more], frames, frames.split("train"), max_frames=999, seed=0).table[
        "path"
    ]
    assert set(sampled_paths.str.replace("/more/", "/m/")) == set(frames.split("train").table["path"])


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_dark_16_bit_images_are_rejected(tmp_path, bits, suffix):
    rng = np.random.default_rng(0)
    for row in range(24):
        pixels = rng.integers(0, 256 if row else 2, (8, 8)) << bits - 8
        (tmp_path / "ab"[row % 2]).mkdir(exist_ok=True)
        Image.fromarray(pixels.astype(np.uint16)).save(tmp_path / "ab"[row % 2] / f"{row}.{suffix}")
    if bits == 16:
        assert len(load_frames([tmp_path])) == 24
    else:
        with pytest.raises(UserError, match=f"use only about {bits} bits"):
            load_frames([tmp_path])
