import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nas.data.frames import SPLITS, Frames
from nas.data.splits import NO_FOLD, assign_folds, choose_fold_count
from nas.errors import UserError
from tests.helpers.manifests import count_classes, get_study_splits, split_rows


@st.composite
def draw_manifest(draw):
    """Return a manifest whose patients have several studies and id spellings, and a split on some rows."""
    rows = []
    for patient in range(draw(st.integers(1, 12))):
        split = draw(st.sampled_from(["", "", "", *SPLITS]))
        for study in range(draw(st.integers(1, 3))):
            for _ in range(draw(st.integers(1, 3))):
                row = {"path": f"{patient}/{len(rows)}.png", "study": f"s{patient}x{study}"}
                row["patient"] = draw(st.sampled_from(["P-{:02}", "p{}", "P {:03}"])).format(patient)
                row["split"] = draw(st.sampled_from(["", split]))
                row["label"] = draw(st.sampled_from(["a", "b", "c", ""]))
                rows.append(row)
    return pd.DataFrame(rows)


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(draw_manifest(), st.integers(0, 2**32 - 1))
def test_no_patient_is_in_two_splits_or_folds(manifest, seed):
    with tempfile.TemporaryDirectory() as directory:
        frames = split_rows(Path(directory), manifest, seed=seed)
    table = frames.table.set_index("given_path")
    patients = table.index.str.split("/").str[0]
    assert sorted(table.index) == sorted(manifest["path"])
    assert set(table["split"]) <= set(SPLITS)
    assert table["split"].groupby(patients).nunique().max() == 1
    held_out = manifest[manifest["split"].isin(["val", "test"])]
    assert list(table.loc[held_out["path"], "split"]) == list(held_out["split"])
    if frames.tasks:
        folds = pd.Series(assign_folds(frames, choose_fold_count(frames)))
        assert folds.groupby(patients).nunique().max() == 1


@pytest.mark.parametrize("study_count", [12, 3000])
@pytest.mark.parametrize("seed", range(3))
def test_class_in_three_studies_reaches_every_split(tmp_path, study_count, seed):
    studies = np.repeat(np.arange(study_count), 4)
    labels = np.where(np.arange(len(studies)) % 2, "a", "b").astype(object)
    labels[[4, 8, 12]] = "rare1"
    labels[[17, 21, 25]] = "rare2"
    labels[30] = "single"
    frames = split_rows(tmp_path, {"study": studies, "label": labels}, seed=seed)
    assert all(len(splits) == 1 for splits in get_study_splits(frames).values())
    for split, fraction in (("train", 0.7), ("val", 0.15), ("test", 0.15)):
        counts = count_classes(frames.split(split), "label")
        assert (counts["rare1"], counts["rare2"], counts["single"]) == (1, 1, split == "train")
        assert len(frames.split(split)) / len(frames) == pytest.approx(fraction, abs=0.05)


def test_seed_determines_split(tmp_path):
    rows = {"study": np.arange(40) // 2, "anomaly": [0, 1] * 20}
    first, repeated, other = (get_study_splits(split_rows(tmp_path, rows, seed=seed)) for seed in (0, 0, 1))
    assert first == repeated != other


@pytest.mark.parametrize(
    ("specified", "expected_counts"),
    [
        (["train"] * 10 + ["test"] * 2, (8, 2, 2)),
        ([""] * 10 + ["test"] * 2, (8, 2, 2)),
        (["train"] * 7 + ["val"] * 5, (6, 5, 1)),
        (["train"] * 8 + ["val"] * 2 + ["test", ""], (9, 2, 1)),
        (["train"] * 12, (8, 2, 2)),
    ],
)
def test_partial_split_is_completed(tmp_path, specified, expected_counts):
    rows = {"study": np.arange(24) // 2, "split": np.repeat(specified, 2), "anomaly": [0, 1] * 12}
    assigned = list(split_rows(tmp_path, rows).table["split"][::2])
    assert tuple(map(assigned.count, SPLITS)) == expected_counts
    assert all(after == before for before, after in zip(specified, assigned, strict=True) if before in ("val", "test"))


def test_pseudo_studies_keep_adjacent_files_together(tmp_path):
    numbers = np.random.default_rng(0).permutation(400)
    rows = {"path": [f"f{number}.png" for number in numbers], "anomaly": (numbers // 7 % 3 == 0).astype(int)}
    frames = split_rows(tmp_path, rows)
    assert list(frames.table["given_path"]) == [f"f{number}.png" for number in range(400)]
    blocks = frames.table["split"].to_numpy().reshape(20, 20)
    assert (blocks == blocks[:, :1]).all()
    assert set(blocks[:, 0]) == set(SPLITS)


def make_frames(directory, splits, positive_studies) -> Frames:
    """Return a study of five frames for each of `splits`. Each of `positive_studies` has one anomalous frame."""
    rows = [
        {"study": study, "split": split, "anomaly": int(study in positive_studies and frame == 0)}
        for study, split in enumerate(splits)
        for frame in range(5)
    ]
    return split_rows(directory, rows)


def test_folds_are_stratified_by_study(tmp_path):
    frames = make_frames(tmp_path, ["train"] * 12 + ["val", "test"] * 2, positive_studies={0, 3, 6, 12, 13})
    table = frames.table.assign(fold=assign_folds(frames, 4), anomaly=frames.labels("anomaly"))
    assert (table.groupby("study")["fold"].nunique() == 1).all()
    assert table.groupby("split")["fold"].agg(set).to_dict() == {"train": {1, 2, 3}, "val": {0}, "test": {NO_FOLD}}
    assert table[table.fold > 0].groupby("fold")["anomaly"].agg(["size", "sum"]).to_numpy().tolist() == [[20, 1]] * 3


def test_only_study_with_class_is_in_no_fold(tmp_path):
    frames = make_frames(tmp_path, ["train"] * 4 + ["val", "test"], positive_studies={1, 5})
    assert set(assign_folds(frames, 4)[frames.table["study"] == "1"]) == {NO_FOLD}


def test_too_many_folds_are_rejected(tmp_path):
    frames = make_frames(tmp_path, ["train"] * 4 + ["val", "test"], positive_studies={1, 5})
    with pytest.raises(UserError, match=r"--folds 5.*at most 4"):
        assign_folds(frames, 5)


def test_pseudo_studies_form_contiguous_folds(tmp_path):
    sizes = {"a": 100, "b": 113}
    rows = [{"path": f"{name}/{index}.png", "label": name} for name in sizes for index in range(sizes[name])]
    assert np.count_nonzero(np.diff(assign_folds(split_rows(tmp_path, rows), 4))) == 2 * 5 - 1


@pytest.mark.parametrize(("train_count", "val_count", "expected"), [(30, 8, 1), (30, 7, 4), (2, 2, 3), (1, 1, 2)])
def test_few_validation_patients_give_several_folds(tmp_path, train_count, val_count, expected):
    frames = make_frames(tmp_path, ["train"] * train_count + ["val"] * val_count + ["test"], range(99))
    assert choose_fold_count(frames) == expected == np.max(assign_folds(frames, expected)) + 1
