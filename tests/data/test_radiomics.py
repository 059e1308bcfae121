import os
import shutil

import numpy as np
import pytest
from PIL import Image

from nas.data import radiomics as radiomics_module
from nas.data.disk_cache import evict, get_cache_directory
from nas.data.ibsi import compute_region_features
from nas.data.pixels import preprocess_image
from nas.data.radiomics import FEATURE_COUNT, build_region_mask, compute_frame_features, radiomics
from tests.helpers.radiomics_oracle import compare_features, compute_mirp_features

RNG = np.random.default_rng(0)
FRAMES = {
    "colour": RNG.integers(0, 256, (24, 24, 3)),
    "grey": RNG.integers(0, 3, (30, 30)),
    "tiny": RNG.integers(0, 256, (4, 4, 3)),
    "black": np.zeros((16, 16)),
    "chequered": np.indices((16, 16)).sum(0) % 2 * 255,
}


def to_rgb(frame):
    return np.asarray(Image.fromarray(frame.astype(np.uint8)).convert("RGB"))


def list_mismatches(pixels):
    """Return the names of the features that differ from MIRP's."""
    table = compute_mirp_features(pixels)
    return table.columns[~compare_features(compute_frame_features(pixels), table).all(0)].tolist()


@pytest.fixture
def paths(tmp_path, monkeypatch):
    """Uniform images with grey levels 10, 20 and 30."""
    monkeypatch.setenv("NAS_CACHE_DIR", str(tmp_path / "cache"))
    paths = [tmp_path / f"{level}.png" for level in (10, 20, 30)]
    for path in paths:
        Image.new("RGB", (16, 16), (int(path.stem),) * 3).save(path)
    return paths


@pytest.mark.parametrize("name", FRAMES)
def test_features_match_mirp(name):
    assert list_mismatches(to_rgb(FRAMES[name])) == []


@pytest.mark.parametrize(("class_name", "resolution"), [("bleeding", 224), ("non-bleeding", 64)])
def test_real_frame_features_match_mirp(reference_data, class_name, resolution):
    with Image.open(min((reference_data / "wcebleedgen" / class_name).iterdir())) as image:
        assert list_mismatches(preprocess_image(image, resolution)) == []


def test_repeated_patches_match_mirp_except_for_ties():
    """MIRP's rounding errors break ties at the percentiles that bound the robust mean absolute deviation."""
    blocks = np.random.default_rng(0).integers(0, 3, (10, 10)).repeat(3, 0).repeat(3, 1)
    assert set(list_mismatches(to_rgb(blocks))) <= {"log_s_1.0_stat_rmad"}


def test_feature_names_match_mirp():
    names = compute_region_features(np.zeros((16, 16)), build_region_mask(16) == 1)
    mirp_names = compute_mirp_features(to_rgb(FRAMES["black"])).columns
    assert all(map(str.startswith, mirp_names[: len(names)], names, strict=True))


def test_uniform_frame_has_no_texture_after_filtering():
    """MIRP filters by FFT, and so reports the texture of its own rounding errors here."""
    pixels = to_rgb(np.full((30, 30), 77))
    assert all(name.startswith("log_") for name in list_mismatches(pixels))
    names = compute_region_features(np.zeros((30, 30)), build_region_mask(30) == 1)
    unfiltered, laplacian, _ = compute_frame_features(pixels).reshape(2, 3, -1).swapaxes(0, 1)
    is_texture = [not name.startswith("stat_") for name in names]
    np.testing.assert_array_equal(laplacian[:, is_texture], unfiltered[:, is_texture])


def test_moved_and_repeated_frames_are_computed_once(paths, tmp_path, monkeypatch):
    computed_levels = []

    def record_and_compute(pixels):
        computed_levels.append(pixels[0, 0, 0])
        return compute_frame_features(pixels)

    monkeypatch.setattr(radiomics_module, "compute_frame_features", record_and_compute)
    radiomics(paths[:2], 16)
    moved_path = shutil.copy(paths[0], tmp_path / "moved.png")
    features = radiomics([paths[2], moved_path, paths[1], paths[2]], 16)
    assert features.shape == (4, FEATURE_COUNT)
    assert features[:, 0].tolist() == [30, 10, 20, 30]
    assert sorted(computed_levels) == [10, 20, 30]


def test_no_paths_give_no_features(paths):
    assert radiomics([], 16).shape == (0, FEATURE_COUNT)


def test_truncated_cache_is_repaired(paths):
    expected = radiomics(paths, 16)
    [record_file] = get_cache_directory().glob("radiomics/*.records")
    os.truncate(record_file, record_file.stat().st_size // 2)
    np.testing.assert_array_equal(radiomics(paths, 16), expected)


def test_cached_features_are_evicted(paths):
    radiomics(paths, 16)
    evict(down_to=0)
    assert not list(get_cache_directory().glob("radiomics/*"))
