import hashlib

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from nas.data import simulator
from nas.data.simulator import ORGANS, simulate
from nas.errors import UserError

SMALL_SIZE = {"studies": 4, "frames": 100}
EXPECTED_COLOURS = np.array(  # the mean RGB of the centre of every hundredth frame
    [
        [215.54, 142.96, 142.3],
        [193.53, 112.22, 84.98],
        [156.22, 116.56, 52.87],
        [151.91, 105.77, 58.16],
        [165.9, 120.61, 82.53],
    ]
)
EXPECTED_STATISTICS = [95.125, 56.034, 9.558]  # mean, standard deviation, mean absolute vertical gradient


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("simulated"), **SMALL_SIZE)


def read_pixels(manifest):
    return np.stack([Image.open(manifest.parent / path) for path in pd.read_csv(manifest).path])


def test_output_matches_version_1(manifest):
    """Scores on simulated studies are comparable only while this holds. Other processors may round differently."""
    pixels = read_pixels(manifest).astype(float)
    assert simulator.VERSION == 1
    assert hashlib.sha256(manifest.read_bytes()).hexdigest()[:16] == "444d05359a287053"
    assert pixels[::100, 24:40, 24:40].mean((1, 2)) == pytest.approx(EXPECTED_COLOURS, abs=0.1)
    statistics = [pixels.mean(), pixels.std(), np.abs(np.diff(pixels, axis=1)).mean()]
    assert statistics == pytest.approx(EXPECTED_STATISTICS, abs=0.003)


def test_same_seed_gives_same_pixels(manifest, tmp_path):
    assert np.array_equal(read_pixels(simulate(tmp_path, **SMALL_SIZE)), read_pixels(manifest))


def test_different_seed_gives_different_labels(manifest, tmp_path):
    assert simulate(tmp_path, seed=1, **SMALL_SIZE).read_bytes() != manifest.read_bytes()


def test_studies_pass_through_all_organs_in_order(manifest):
    for _, study in pd.read_csv(manifest).groupby("study"):
        organs = study.organ.map(ORGANS.index)
        assert organs.is_monotonic_increasing
        assert np.bincount(organs, minlength=5).min() >= 8
        assert study.frame.tolist() == list(range(len(study)))


def test_each_study_is_in_one_split(manifest):
    splits = pd.read_csv(manifest).drop_duplicates(["study", "split"]).split
    assert splits.tolist() == ["train", "val", "train", "test"]


def test_anomalies_are_rare(manifest):
    assert 0 < pd.read_csv(manifest).anomaly.mean() < 0.15


def test_adjacent_frames_are_correlated(manifest):
    thumbnails = read_pixels(manifest)[:80].reshape(-1, 8, 8, 8, 8, 3).mean((2, 4))
    adjacent, distant = (np.abs(thumbnails[lag:] - thumbnails[:-lag]).mean() for lag in (1, 20))
    assert adjacent < distant / 2


def test_existing_output_is_reused(manifest, monkeypatch):
    monkeypatch.delattr(simulator, "_render_study")
    assert simulate(manifest.parent.parent, **SMALL_SIZE) == manifest


def test_failed_simulation_leaves_no_files(tmp_path, monkeypatch):
    def raise_disk_full(*args, **kwargs):
        raise OSError("No space left on device")

    monkeypatch.setattr(Image.Image, "save", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        simulate(tmp_path, studies=4, frames=40)
    assert not list(tmp_path.iterdir())


def test_too_few_studies_are_rejected(tmp_path):
    with pytest.raises(UserError, match="studies=3"):
        simulate(tmp_path, studies=3)
