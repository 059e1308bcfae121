import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors.numpy import save_file

from nas.data import digests
from nas.data.frames import SPLITS, Frames
from nas.data.leakage import SEEN_PATIENTS_EXCLUDED
from nas.data.load import load_frames, split_frames
from nas.data.split_record import SplitRecord
from nas.errors import UserError
from tests.helpers.layouts import write_manifest
from tests.helpers.manifests import find_warning


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """The manifest of 24 studies, with absolute paths and each study's `number`."""
    path = write_manifest(tmp_path_factory.mktemp("record"), studies=24)
    table = pd.read_csv(path)
    return table.assign(path=[str(path.parent / name) for name in table.path], number=table.study.str[1:].astype(int))


def record_run(frames: Frames) -> SplitRecord:
    return SplitRecord.from_run(frames, frames.split("train"))


def load_table(directory, table, previous: Frames | None = None) -> Frames:
    table.drop(columns="number", errors="ignore").to_csv(directory / "frames.csv", index=False)
    return load_frames([directory / "frames.csv"], previous_split=record_run(previous) if previous else None)


def get_path_splits(frames: Frames):
    return dict(zip(frames.table["path"], frames.table["split"], strict=True))


def hold_out_study(cohort, study):
    return cohort.assign(split=np.where(cohort.study == study, "test", ""))


@pytest.mark.parametrize("variant", ["plain", "renamed", "no_ids", "test_specified", "large", "becomes_large"])
def test_previous_patients_keep_their_split(cohort, tmp_path, variant, monkeypatch):
    limits = {"large": 10, "becomes_large": 300}
    monkeypatch.setattr(digests, "DECODE_LIMIT", limits.get(variant, digests.DECODE_LIMIT))
    monkeypatch.setattr(digests, "_DECODED_TOTAL", 0)
    monkeypatch.setattr(digests, "_MIN_DECODED_PER_PATIENT", 4)
    table = cohort.drop(columns=["study", "frame"]) if variant == "no_ids" else cohort
    expected_new_splits = set(SPLITS)
    if variant == "test_specified":
        table = table.assign(split=np.where(table.number % 8 == 0, "test", "train"))
        expected_new_splits.remove("val")
    previous = load_table(tmp_path, table[table.number.between(8, 16)])
    grown = table.assign(study="x" + (99 - table.number).astype(str)) if variant == "renamed" else table
    before = get_path_splits(previous)
    after = get_path_splits(load_table(tmp_path, grown, previous))
    assert not before.items() <= get_path_splits(load_table(tmp_path, grown)).items()
    assert before.items() < after.items()
    assert {after[path] for path in after.keys() - before} >= expected_new_splits


def test_record_does_not_change_same_data(cohort, tmp_path):
    previous = load_table(tmp_path, cohort)
    current = load_table(tmp_path, cohort, previous)
    assert current.compute_fingerprint() == previous.compute_fingerprint()
    assert current.warnings == previous.warnings


def test_new_study_joins_its_patients_split(cohort, tmp_path):
    table = cohort.assign(patient=cohort.number % 12)
    previous = load_table(tmp_path, table[table.number <= 12])
    current = load_table(tmp_path, table, previous)
    assert len(current) == 2 * len(previous)
    pairs = [set(zip(frames.table["patient"], frames.table["split"], strict=True)) for frames in (previous, current)]
    assert pairs[0] == pairs[1]


def test_common_blank_frame_identifies_no_patient(cohort, tmp_path):
    table = cohort.copy()
    for row in table.index[table.frame == 0]:
        table.loc[row, "path"] = str(tmp_path / f"{row}.png")
        Image.new("RGB", (48, 48)).save(tmp_path / f"{row}.png")
    previous = load_table(tmp_path, table[table.number <= 8])
    current = load_table(tmp_path, table, previous).table
    assert set(current["split"][~current["study"].isin(previous.table["study"])]) == set(SPLITS)


@pytest.mark.parametrize("is_fully_specified", [False, True])
def test_new_test_duplicates_of_training_frames_are_dropped(cohort, tmp_path, is_fully_specified):
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (2, 24, 24, 3), np.uint8)):
        Image.fromarray(pixels).resize((96, 96), Image.Resampling.BICUBIC).save(tmp_path / f"old{number}.png")
    shutil.copy(tmp_path / "old0.png", tmp_path / "new0.png")
    Image.open(tmp_path / "old1.png").save(tmp_path / "new1.png", "JPEG", quality=90)
    table = cohort.assign(split=np.select([cohort.number == 1, cohort.number > 20], ["train", "test"], ""))
    for name, study in (("old", 1), ("new", 24)):
        paths = [str(tmp_path / f"{name}{number}.png") for number in (0, 1)]
        table.loc[table.index[table.number == study][:2], "path"] = paths
    if is_fully_specified:  # and without an exact duplicate, so that no recorded image changes its split
        table["split"] = table.split.replace("", "train").mask(table.number == 2, "val")
        Image.open(tmp_path / "old0.png").save(tmp_path / "new0.png", "JPEG", quality=90)
    previous = load_table(tmp_path, table[table.number < 24])
    path_splits = get_path_splits(load_table(tmp_path, table, previous))
    splits = [path_splits.get(str(tmp_path / f"{name}.png")) for name in ("old0", "old1", "new0", "new1")]
    assert splits == ["train", "train", None, None]
    assert len(path_splits) == len(table) - 2


def test_holding_out_trained_patient_is_rejected(cohort, tmp_path):
    previous = load_table(tmp_path, cohort)
    study = previous.split("train").table["study"][0]
    with pytest.raises(UserError, match=f"holds out {study},"):
        load_table(tmp_path, hold_out_study(cohort, study), previous)


def test_held_out_trained_patient_can_be_dropped(cohort, tmp_path):
    previous = load_table(tmp_path, cohort)
    study = previous.split("train").table["study"][0]
    hold_out_study(cohort, study).to_csv(tmp_path / "frames.csv", index=False)
    frames = split_frames([tmp_path / "frames.csv"], previous_split=record_run(previous), drop_seen_patients=True)
    assert set(cohort.study) - set(frames.table["study"]) == {study}
    assert "24 frames of 1 study" in find_warning(frames, SEEN_PATIENTS_EXCLUDED).text


def test_previous_test_patient_may_move_to_training(cohort, tmp_path):
    previous = load_table(tmp_path, cohort)
    study = previous.split("test").table["study"][0]
    current = load_table(tmp_path, cohort.assign(split=np.where(cohort.study == study, "train", "")), previous)
    assert study in set(current.split("train").table["study"])
    merged = record_run(previous) | record_run(current)
    assert merged.count_training_images(previous.split("test")) == (cohort.study == study).sum()


def test_record_without_splits_holds_training_images(cohort, tmp_path):
    frames = load_table(tmp_path, cohort)
    train = frames.split("train")
    save_file({"digests": np.unique(train.table["digest"])}, path := tmp_path / "learned.safetensors")
    assert SplitRecord.from_file(path).count_training_images(frames) == len(train)


def test_truncated_record_is_rejected(tmp_path):
    path = tmp_path / "split.safetensors"
    path.write_bytes(SplitRecord.from_digests(np.arange(1, 4, dtype=np.uint64)).to_bytes()[:-3])
    with pytest.raises(UserError, match=r"split\.safetensors: it is missing or damaged"):
        SplitRecord.from_file(path)
