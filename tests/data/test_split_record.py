"""Split records match patients by keyed id and by image, and say when they cannot."""

import hmac
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
import xxhash
from safetensors.numpy import load_file, save_file

from nas.data.frames import TEST, TRAIN, UNLABELLED_STUDY, get_split_codes
from nas.data.leakage import find_seen_frames
from nas.data.load import load_frames, read_frames, split_frames
from nas.data.patient_keys import load_or_create_key, write_run_keys
from nas.data.split_record import SplitRecord
from nas.errors import UserError
from nas.experiment.dataset import _keep_stored_fingerprint
from tests.helpers.run_records import make_settings
from tests.helpers.videos import generate_texture, read_with_pyav, write_video

FRAME_COUNT = 4
# FFmpeg selects its routines on first use, so this needs a new process.
WITHOUT_SIMD_SCRIPT = """
import av, ctypes, sys
from nas.data.load import split_frames

ctypes.CDLL(sys.argv[1]).av_force_cpu_flags(0)
print(split_frames([sys.argv[2]]).compute_fingerprint())
"""


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch) -> Path:
    monkeypatch.setenv("NAS_DATA_DIR", str(tmp_path / "data"))
    return tmp_path / "data"


def write_visit(directory, name, patients, *, seed=0, id_format="P-{:02}", **columns) -> Path:
    """Write a manifest of `patients`, whose pixels depend on `seed`. They are too small to be near-duplicates."""
    rows = [(patient, frame) for patient in patients for frame in range(FRAME_COUNT)]
    table = pd.DataFrame(
        {
            "path": [f"{seed}_{patient}_{frame}.png" for patient, frame in rows],
            "patient": [id_format.format(patient) for patient, _ in rows],
            "anomaly": [frame % 2 for _, frame in rows],
        }
    )
    for path, row in zip(table["path"], rows, strict=True):
        generate_texture((seed, *row), 8).save(directory / path)
    table.assign(**columns).to_csv(directory / f"{name}.csv", index=False)
    return directory / f"{name}.csv"


def get_patient_splits(frames) -> dict[int, str]:
    numbers = frames.table["path"].str.extract(r"_(\d+)_\d+\.png$")[0].astype(int)
    return dict(zip(numbers, frames.table["split"], strict=True))


@pytest.fixture
def first_frames(tmp_path):
    return load_frames([write_visit(tmp_path, "first", range(10))])


@pytest.fixture
def record_path(tmp_path, first_frames) -> Path:
    path = tmp_path / "run" / "export" / "split.safetensors"
    path.parent.mkdir(parents=True)
    path.write_bytes(SplitRecord.from_frames(first_frames).to_bytes())
    return path


def verify_manifest(record_path, manifest):
    return find_seen_frames(SplitRecord.from_file(record_path), read_frames([manifest]))[1]


def test_patients_with_other_pixels_keep_their_split(tmp_path, first_frames, record_path):
    manifest = write_visit(tmp_path, "second", range(2, 16), seed=1, id_format="p{}")
    expected = {patient: split for patient, split in get_patient_splits(first_frames).items() if patient >= 2}
    assert not expected.items() <= get_patient_splits(load_frames([manifest])).items()
    record = SplitRecord.from_file(record_path)
    assert expected.items() <= get_patient_splits(load_frames([manifest], previous_split=record)).items()
    is_seen, verification = find_seen_frames(record, read_frames([manifest]))
    assert is_seen.tolist() == [expected.get(number, "test") != "test" for number in range(2, 16) for _ in range(4)]
    assert verification.status == "verified"
    assert (verification.matched_patients, verification.recorded_patients) == (8, 10)
    assert (verification.matched_images, verification.recorded_images) == (0, 40)


def test_holding_out_trained_id_is_rejected_or_dropped(tmp_path, first_frames, record_path):
    manifest = write_visit(tmp_path, "second", range(10), seed=1, split="test")
    record = SplitRecord.from_file(record_path)
    with pytest.raises(UserError, match="holds out"):
        split_frames([manifest], previous_split=record)
    frames = split_frames([manifest], previous_split=record, drop_seen_patients=True)
    assert get_patient_splits(frames) == get_patient_splits(first_frames.split("test"))


@pytest.mark.parametrize("has_patient_column", [False, True])
def test_study_id_identifies_patient_only_without_patient_column(tmp_path, has_patient_column):
    studies = [f"s{number}" for number in range(10) for _ in range(FRAME_COUNT)]
    first = load_frames([write_visit(tmp_path, "first", range(10), study=studies)])
    manifest = write_visit(tmp_path, "second", range(10), seed=1, id_format="other {}", study=studies)
    if not has_patient_column:
        pd.read_csv(manifest).drop(columns="patient").to_csv(manifest, index=False)
    is_seen, _ = find_seen_frames(SplitRecord.from_frames(first), read_frames([manifest]))
    assert is_seen.tolist() == ((get_split_codes(first.table) < TEST) & (not has_patient_column)).tolist()


def test_ids_of_unlabelled_training_patients_are_recorded(tmp_path, first_frames):
    train = first_frames.split("train")
    unlabelled_ids = read_frames([write_visit(tmp_path, "unlabelled", [20])]).ids.assign(study=UNLABELLED_STUDY)
    record = SplitRecord.from_run(first_frames, replace(train, ids=pd.concat([train.ids, unlabelled_ids])))
    is_seen, _ = find_seen_frames(record, read_frames([write_visit(tmp_path, "labelled", [20, 21], seed=1)]))
    assert is_seen.tolist() == [True] * FRAME_COUNT + [False] * FRAME_COUNT


def test_stored_ids_are_hmacs_under_private_key(record_path, data_directory):
    key_path = data_directory / "private" / "patients.key"
    key = bytes.fromhex(key_path.read_text())
    assert int.from_bytes(hmac.digest(key, b"0:p 7", "sha256")[:8]) in load_file(record_path)["ids/digest"].tolist()
    assert key not in record_path.read_bytes()
    assert key_path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("key_source", ["none", "variable", "copy", "run"])
def test_another_user_needs_the_key(tmp_path, monkeypatch, record_path, data_directory, key_source):
    key_path = data_directory / "private" / "patients.key"
    key = load_or_create_key()
    monkeypatch.setenv("NAS_DATA_DIR", str(tmp_path / "other"))
    assert load_or_create_key() != key
    if key_source == "variable":
        monkeypatch.setenv("NAS_PATIENT_KEY", str(key_path))
        assert load_or_create_key() == key
    elif key_source == "copy":
        shutil.copy(key_path, tmp_path / "other" / "private" / "team.key")
    elif key_source == "run":
        write_run_keys(tmp_path / "run", [key])
    verification = verify_manifest(record_path, write_visit(tmp_path, "second", range(12), seed=1))
    assert verification.reason == ("key_missing" if key_source == "none" else None)
    assert verify_manifest(record_path, write_visit(tmp_path, "grown", range(12))).is_verified  # by its images


def test_data_that_matches_nothing_is_not_verified(tmp_path, record_path):
    verification = verify_manifest(record_path, write_visit(tmp_path, "renamed", range(10), seed=1, id_format="x{}"))
    assert (verification.status, verification.reason) == ("not verified", "no_match")
    assert "0 of 10 recorded patient ids" in verification.describe_status().text


@pytest.mark.parametrize(
    ("id_format", "has_key", "expected"),
    [("p{}", True, None), ("P-1{}", True, None), ("p{}", False, "key_missing"), ("p12345{}", True, "no_match")],
)
def test_new_ids_in_recorded_format_are_verified(tmp_path, monkeypatch, record_path, id_format, has_key, expected):
    if not has_key:
        monkeypatch.setenv("NAS_DATA_DIR", str(tmp_path / "other"))
    verification = verify_manifest(record_path, write_visit(tmp_path, "new", range(10, 16), id_format=id_format))
    assert (verification.reason, verification.matched_patients, verification.matched_images) == (expected, 0, 0)
    assert ("verified by id only" in verification.describe_status().text) == (expected is None)


def test_incomplete_status_survives_merging_and_storage(tmp_path, first_frames, record_path):
    record = SplitRecord.from_file(record_path)
    record_path.write_bytes((record | replace(record, is_complete=False)).to_bytes())
    assert verify_manifest(record_path, tmp_path / "first.csv").reason == "inherited"


def test_record_of_earlier_release_matches_by_image(tmp_path, first_frames, record_path):
    tensors = load_file(record_path)
    save_file({name: tensors[name] for name in ("digests", "sides")}, record_path)
    assert verify_manifest(record_path, write_visit(tmp_path, "grown", range(12))).is_verified
    assert verify_manifest(record_path, write_visit(tmp_path, "second", range(10), seed=1)).reason == "no_match"


@pytest.mark.parametrize("content", [None, "", "not a key"])
def test_invalid_shared_key_is_rejected(tmp_path, monkeypatch, content):
    if content is not None:
        (tmp_path / "team.key").write_text(content)
    monkeypatch.setenv("NAS_PATIENT_KEY", str(tmp_path / "team.key"))
    with pytest.raises(UserError, match=r"private/patients\.key"):
        load_or_create_key()


def test_unwritable_data_directory_gives_one_key_per_process(data_directory):
    data_directory.touch()
    assert load_or_create_key() == load_or_create_key()


def write_video_manifest(directory) -> Path:
    for number in range(3):
        write_video(directory / f"{number}.mp4", 14)
    rows = [f"{number}.mp4,{number},{split},{number % 2}" for number, split in enumerate(("train", "val", "test"))]
    (directory / "videos.csv").write_text("\n".join(["path,patient,split,anomaly", *rows]))
    return directory / "videos.csv"


@pytest.mark.slow
def test_video_digests_do_not_depend_on_simd(tmp_path, monkeypatch):
    manifest = write_video_manifest(tmp_path)
    expected = split_frames([manifest]).compute_fingerprint()
    [library_path] = Path(av.__file__).parents[1].glob("av*/**/libavutil*")
    monkeypatch.setenv("NAS_CACHE_DIR", str(tmp_path / "cache"))
    command = [sys.executable, "-c", WITHOUT_SIMD_SCRIPT, library_path, manifest]
    assert subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2]).strip() == expected


def test_rgb_video_digests_of_earlier_release_match(tmp_path):
    frames = split_frames([write_video_manifest(tmp_path)])
    digests = [xxhash.xxh3_64_intdigest(pixels.tobytes(), seed=64) for pixels in read_with_pyav(tmp_path / "2.mp4")]
    save_file({"digests": np.array(digests, np.uint64)}, tmp_path / "split.safetensors")
    record = SplitRecord.from_file(tmp_path / "split.safetensors")
    assert (record.get_recorded_splits(frames) == TRAIN).tolist() == (frames.table["split"] == "test").tolist()


def test_fingerprint_of_rgb_video_digests_is_kept(tmp_path):
    frames = split_frames([write_video_manifest(tmp_path)])
    pixels = np.concatenate([read_with_pyav(tmp_path / f"{number}.mp4") for number in range(3)])
    digests = np.array([xxhash.xxh3_64_intdigest(frame.tobytes(), seed=64) for frame in pixels], np.uint64)
    expected = replace(frames, table=frames.table.assign(digest=digests)).compute_fingerprint()
    stored = make_settings().model_copy(update={"tasks": frames.tasks, "fingerprint": expected})
    assert frames.compute_fingerprint() != expected
    assert _keep_stored_fingerprint(frames, stored).compute_fingerprint() == expected
