import shutil

import pandas as pd
import pytest

from nas.data.frames import Frames
from nas.data.load import load_frames
from nas.data.sampling import sample_unlabelled_frames
from nas.errors import UserError
from nas.task import UNKNOWN
from tests.helpers.layouts import write_frame, write_manifest
from tests.helpers.manifests import find_warning


@pytest.fixture(scope="module")
def frames(tmp_path_factory) -> Frames:
    return load_frames([write_manifest(tmp_path_factory.mktemp("labelled"))])


def get_study(frames: Frames, split):
    return frames.split(split).table["study"].iloc[0]


def sample_frames(frames: Frames, path, max_frames=1000) -> Frames:
    sample = sample_unlabelled_frames([path], frames, frames.split("train"), max_frames=max_frames, seed=0)
    assert (sample.labels("anomaly") == UNKNOWN).all()
    return sample


def list_file_names(sample: Frames):
    return sorted(path.rsplit("/", 1)[1] for path in sample.table["path"])


def test_held_out_study_is_excluded_in_any_spelling(frames, tmp_path):
    val_study = get_study(frames, "val").upper()
    test_study = get_study(frames, "test").replace("p", "p-00")
    names = [f"{letter}.png" for letter in "abcd"]
    for name in names:
        write_frame(tmp_path / name)
    table = pd.DataFrame({"path": names, "study": [get_study(frames, "train"), val_study, test_study, "new"]})
    table.to_csv(tmp_path / "more.csv")
    sample = sample_frames(frames, tmp_path / "more.csv")
    assert list_file_names(sample) == ["a.png", "d.png"]
    assert "excluded 2 " in find_warning(sample, "unlabelled_sampled").text


def test_held_out_study_is_recognised_in_paths(frames, tmp_path):
    train, val, test = (get_study(frames, split) for split in ("train", "val", "test"))
    for name in (f"{val}/a.png", f"other/{test}_0001.png", "other/c.png", f"{train}/d.png"):
        write_frame(tmp_path / "more" / name)
    sample = sample_frames(frames, tmp_path / "more")
    assert list_file_names(sample) == ["c.png", "d.png"]
    assert find_warning(sample, "unlabelled_without_ids")


def test_renamed_held_out_study_is_recognised_by_duplicates(frames, tmp_path):
    test_paths = frames.split("test").table["path"]
    for directory, duplicates in (("renamed", test_paths[:3]), ("unrelated", test_paths[3:4])):
        write_frame(tmp_path / directory / f"{directory}.png")
        for letter, path in zip("abc", duplicates, strict=False):
            shutil.copy(path, tmp_path / directory / f"{letter}.png")
    assert list_file_names(sample_frames(frames, tmp_path)) == ["unrelated.png"]


def test_sample_size_is_limited(frames, tmp_path):
    for letter in "abcdefgh":
        write_frame(tmp_path / f"{letter}.png")
    assert len(sample_frames(frames, tmp_path, max_frames=3)) == 3


def test_labelled_data_as_unlabelled_is_rejected(tmp_path):
    path = write_manifest(tmp_path)
    with pytest.raises(UserError, match=r"--unlabelled .*already in the training data"):
        sample_frames(load_frames([path]), path)
