from itertools import groupby

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from nas.sensor.perturbations import (
    PERTURBATIONS,
    Perturbation,
    add_noise,
    apply_blur,
    compress_jpeg,
    scale_exposure,
    shift_white_balance,
)

FRAME = ndimage.zoom(np.random.default_rng(0).integers(40, 200, (30, 40, 3)), (4, 4, 1), order=1).astype(np.uint8)


def measure_linear_gains(pixels):
    """Return each channel's mean linear intensity in `pixels`, relative to that in `FRAME`."""
    return ((pixels / 255) ** 2.2).mean(axis=(0, 1)) / ((FRAME / 255) ** 2.2).mean(axis=(0, 1))


def measure_change(perturbation: Perturbation):
    return np.abs(perturbation.perturb_pixels(FRAME, 1) - FRAME.astype(float)).mean()


def test_exposure_scales_linear_intensity():
    assert measure_linear_gains(scale_exposure(FRAME, 0.25)) == pytest.approx([0.25] * 3, rel=0.01)


def test_white_balance_scales_linear_intensity():
    red, green, blue = measure_linear_gains(shift_white_balance(FRAME, 1.5))
    assert red / blue == pytest.approx(1.5, rel=0.01)
    assert green == pytest.approx(1, rel=0.01)


def test_blur_matches_scipy():
    expected = ndimage.gaussian_filter(FRAME.astype(float), (2.4, 2.4, 0), mode="mirror")
    assert np.abs(apply_blur(FRAME, 0.02) - expected).max() < 1.5


def test_jpeg_matches_pillow(tmp_path):
    Image.fromarray(FRAME).save(tmp_path / "frame.jpg", quality=25)
    expected = np.asarray(Image.open(tmp_path / "frame.jpg"), float)
    assert np.abs(compress_jpeg(FRAME, 25) - expected).mean() < 0.5


def test_noise_has_zero_mean_and_requested_sigma():
    noise = add_noise(FRAME, 8, np.random.default_rng(0)) - FRAME.astype(float)
    assert noise.mean() == pytest.approx(0, abs=0.15)
    assert noise.std() == pytest.approx(8, abs=0.15)


def test_change_increases_with_strength():
    for _, perturbations in groupby(PERTURBATIONS, lambda perturbation: perturbation.kind):
        mild, medium, strong = map(measure_change, perturbations)
        assert 0 < mild < medium < strong


def test_perturbations_are_deterministic_and_keep_the_format():
    for perturbation in PERTURBATIONS:
        pixels = perturbation.perturb_pixels(FRAME, 1)
        assert pixels.dtype == FRAME.dtype
        assert pixels.shape == FRAME.shape
        assert np.array_equal(pixels, perturbation.perturb_pixels(FRAME, 1))
