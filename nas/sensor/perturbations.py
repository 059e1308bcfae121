"""Image degradations for robustness tests. Each function takes and returns uint8 pixels (height, width, 3)."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

_GAMMA = 2.2  # stored values are linear intensity to the power 1 / 2.2


def scale_exposure(pixels: np.ndarray, gain: float) -> np.ndarray:
    """Return the uint8 RGB frame `pixels` (height, width, 3) with their linear intensity multiplied by `gain`."""
    return _apply_gains(pixels, (gain, gain, gain))


def shift_white_balance(pixels: np.ndarray, red_over_blue: float) -> np.ndarray:
    """Return `pixels` with the ratio `red_over_blue` between the red and blue gains. A ratio above 1 is warmer.

    `pixels` and the result are one uint8 RGB frame (height, width, 3).
    """
    return _apply_gains(pixels, (red_over_blue**0.5, 1, red_over_blue**-0.5))


def apply_blur(pixels: np.ndarray, sigma_fraction: float) -> np.ndarray:
    """Return `pixels` after a Gaussian blur whose standard deviation is `sigma_fraction` of the shorter side.

    `pixels` and the result are one uint8 RGB frame (height, width, 3).
    """
    return cv2.GaussianBlur(pixels, (0, 0), sigma_fraction * min(pixels.shape[:2]))


def add_noise(pixels: np.ndarray, sigma: float, rng: np.random.Generator) -> np.ndarray:
    """Return `pixels` plus Gaussian noise from `rng`, with a standard deviation of `sigma` levels out of 255.

    `pixels` and the result are one uint8 RGB frame (height, width, 3).
    """
    # After gamma encoding, a sensor's shot noise is about equally strong at every brightness.
    noisy = rng.standard_normal(pixels.shape, np.float32) * sigma + pixels
    return np.rint(noisy).clip(0, 255).astype(np.uint8)


def compress_jpeg(pixels: np.ndarray, quality: float) -> np.ndarray:
    """Return `pixels` after a JPEG round trip at libjpeg's `quality`, from 1 to 100.

    `pixels` and the result are one uint8 RGB frame (height, width, 3).
    """
    options = (cv2.IMWRITE_JPEG_QUALITY, round(quality))
    _, content = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), options)
    return np.asarray(cv2.imdecode(content, cv2.IMREAD_COLOR_RGB))


def _apply_gains(pixels: np.ndarray, gains: tuple[float, float, float]) -> np.ndarray:
    """Return `pixels` with the linear intensity of red, green and blue multiplied by `gains`, clipped to 255.

    `pixels` and the result are one gamma-encoded uint8 RGB frame (height, width, 3).
    """
    table = np.arange(256)[:, None, None] * np.power(gains, 1 / _GAMMA)
    return cv2.LUT(pixels, np.rint(table).clip(0, 255).astype(np.uint8))


@dataclass(frozen=True)
class Perturbation:
    """One kind of degradation at one strength, applied to the full frame before it is cropped and resized."""

    kind: str
    strength: int  # 1 is the mildest
    amount: float  # the argument of `function`
    amount_format: str
    function: Callable[..., np.ndarray]

    def format_amount(self) -> str:
        """Return the amount with its unit, such as "quality 50"."""
        return self.amount_format.format(self.amount)

    def perturb_pixels(self, pixels: np.ndarray, seed: int = 0) -> np.ndarray:
        """Return a degraded copy of `pixels`, one uint8 RGB frame (height, width, 3). `seed` determines any noise."""
        if self.function is add_noise:
            return add_noise(pixels, self.amount, np.random.default_rng(seed))
        return self.function(pixels, self.amount)


_KINDS: tuple[tuple[str, Callable[..., np.ndarray], tuple[float, ...], str], ...] = (
    ("dimmer light", scale_exposure, (0.7, 0.5, 0.25), "{:.0%} of the light"),
    ("warmer white balance", shift_white_balance, (1.2, 1.5, 2), "red/blue ×{:.2g}"),
    ("cooler white balance", shift_white_balance, (1 / 1.2, 1 / 1.5, 1 / 2), "red/blue ×{:.2g}"),
    ("blur", apply_blur, (0.005, 0.01, 0.02), "{:.1%} of the side"),
    ("sensor noise", add_noise, (4, 8, 16), "{:g} levels of 255"),
    ("JPEG", compress_jpeg, (50, 25, 10), "quality {:g}"),
)
PERTURBATIONS = tuple(
    Perturbation(kind, strength, amount, amount_format, function)
    for kind, function, amounts, amount_format in _KINDS
    for strength, amount in enumerate(amounts, 1)
)
