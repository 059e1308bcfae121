"""Simulated capsule studies, generated from a seed. Any change to a seed's output requires a new `VERSION`."""

import re
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from PIL import Image, PngImagePlugin

from nas.data.parallel import map_parallel
from nas.errors import UserError
from nas.files import annotate_os_error
from nas.task import PAPER_TASKS

VERSION = 1
FRAME_SIZE = 64
ORGANS = PAPER_TASKS[0].classes
_MIN_ORGAN_FRAMES = 8
_SPLIT_CYCLE = ("train", "val", "train", "test")
_SOFTWARE_TAG = "nas simulator"  # stored in each PNG file, so that it survives copying and renaming

_ORGAN_FRACTIONS = np.array([0.03, 0.03, 0.11, 0.62, 0.21])
# Colour varies more between patients than between the three long organs. Texture separates those organs, and the
# finest textures need the full resolution.
_ORGAN_APPEARANCES = np.array(
    [  # red, green, blue | villi, pits, ridges, folds, vessels
        [0.80, 0.55, 0.52, 0.0, 0.5, 0.0, 0.2, 0.0],
        [0.78, 0.55, 0.47, 0.0, 0.0, 0.7, 0.0, 0.8],
        [0.78, 0.46, 0.37, 0.1, 1.0, 1.0, 0.3, 0.2],
        [0.76, 0.49, 0.32, 1.0, 0.3, 0.3, 0.7, 0.2],
        [0.71, 0.49, 0.33, 0.1, 0.3, 0.3, 0.9, 0.9],
    ]
)
_PATIENT_STD = np.array([0.02] * 3 + [0.10] * 5)
_DRIFT_STD = np.array([0.012] * 3 + [0.2] * 5)
_TEXTURE_TINTS = np.array(
    [[0.06, 0.07, 0.07], [0.04, 0.06, 0.06], [0.09, 0.11, 0.11], [0.10] * 3, [-0.06, -0.22, -0.18]]
)

_TILE_SIZE = 1024  # texels per side of a periodic texture
_TEXELS_PER_PIXEL = 4
_Y, _X = np.indices((FRAME_SIZE, FRAME_SIZE), np.float32) - (FRAME_SIZE - 1) / 2
_RADIUS = np.hypot(_X, _Y) / (FRAME_SIZE / 2)


def simulate(directory: Path, *, seed: int = 0, studies: int = 48, frames: int = 300) -> Path:
    """Generate `studies` studies of about `frames` frames from `seed`, and return the path of their manifest.

    They are written atomically to a subdirectory of `directory`, which is reused if it exists. A negative seed, or
    fewer than 4 studies or 40 frames, raises `UserError`.
    """
    if seed < 0 or studies < len(_SPLIT_CYCLE) or frames < _MIN_ORGAN_FRAMES * len(ORGANS):
        raise UserError(f"expected seed >= 0, studies >= 4 and frames >= 40, not {seed=}, {studies=} and {frames=}")
    manifest = directory / f"simulated-v{VERSION}-seed{seed}-{studies}x{frames}" / "manifest.csv"
    if manifest.is_file():
        return manifest
    directory.mkdir(parents=True, exist_ok=True)
    with annotate_os_error(directory), TemporaryDirectory(dir=directory, prefix=".simulating-") as temporary_directory:
        staging = Path(temporary_directory) / "studies"
        write_study = partial(_write_study, staging, _generate_tiles(seed), seed, frames)
        rows = map_parallel(write_study, range(studies), threads=4)
        (staging / manifest.name).write_bytes(("path,study,frame,organ,anomaly,split\n" + "".join(rows)).encode())
        try:
            staging.rename(manifest.parent)
        except OSError:
            if not manifest.is_file():  # otherwise another process generated the same studies first
                raise
    return manifest


def is_simulated(path: str) -> bool:
    """Return whether the file at `path` is a simulated frame: it has the PNG tag, or else the size and the name."""
    with suppress(OSError, SyntaxError, ValueError), PngImagePlugin.PngImageFile(path) as image:
        has_name = re.search(r"/sim\d{3,}/\d{4,}\.png$", path) is not None
        return (has_name and image.size == (FRAME_SIZE, FRAME_SIZE)) or image.info.get("Software") == _SOFTWARE_TAG
    return False


def _write_study(directory: Path, tiles: tuple[np.ndarray, np.ndarray], seed: int, frame_count: int, index: int) -> str:
    """Render the study at the 0-based `index`, save its PNG files under `directory`, and return its manifest lines.

    It has about `frame_count` frames, drawn from `seed` and the wall and fluid `tiles`. `index` selects its split.

    The lines have no header, and the columns path, study, frame, organ, anomaly and split.
    """
    rng = np.random.default_rng([seed, 1, index])
    organs = _sample_organs(rng, frame_count)
    pixels, anomalies = _render_study(rng, organs, *tiles)
    study = f"sim{index + 1:03}"
    split = _SPLIT_CYCLE[index % len(_SPLIT_CYCLE)]
    (directory / study).mkdir(parents=True)
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", _SOFTWARE_TAG)
    rows = []
    for frame, image in enumerate(pixels):
        path = f"{study}/{frame:04}.png"
        Image.fromarray(image).save(directory / path, compress_type=zlib.Z_RLE, pnginfo=metadata)
        rows.append(f"{path},{study},{frame},{ORGANS[organs[frame]]},{anomalies[frame]:d},{split}\n")
    return "".join(rows)


def _sample_organs(rng: Generator, frame_count: int) -> np.ndarray:
    """Return each frame's organ index. Transit times vary enough that elapsed time alone is a poor predictor.

    The indices ascend. Their number is only about `frame_count`, with at least `_MIN_ORGAN_FRAMES` per organ.
    """
    sigma = np.array([0.2, 0.2, 0.7, 0.35, 0.6])
    lengths = frame_count * _ORGAN_FRACTIONS * rng.lognormal(-(sigma**2) / 2, sigma)
    return np.repeat(np.arange(len(ORGANS)), np.maximum(lengths.round().astype(int), _MIN_ORGAN_FRAMES))


def _render_study(
    rng: Generator, organs: np.ndarray, wall_tile: np.ndarray, fluid_tile: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return one study's frames as uint8 NHWC, and the mask of those that show a lesion.

    `organs` has each frame's organ index. `wall_tile` and `fluid_tile` are periodic textures of shape (_TILE_SIZE,
    _TILE_SIZE, channels), with 5 and 4 channels. The frames are RGB, `FRAME_SIZE` pixels per side.
    """
    frame_count = len(organs)
    images = _render_mucosa(rng, organs, _sample_camera_views(rng, wall_tile, frame_count))
    _add_debris_and_foam(rng, images, organs, _sample_camera_views(rng, fluid_tile, frame_count))
    _add_specks(rng, images)
    anomalies = _add_lesions(rng, images, organs)
    images *= _sample_illumination(rng, frame_count)[:, None]
    images += rng.uniform(0.008, 0.016) * rng.standard_normal((frame_count, 1, FRAME_SIZE, FRAME_SIZE), np.float32)
    images *= (255 * (_RADIUS < 1.05)).astype(np.float32)
    return images.clip(0, 255, out=images).astype(np.uint8).transpose(0, 2, 3, 1), anomalies


def _generate_tiles(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return periodic tiles of the wall (its five textures) and of the fluid (debris, its grain, foam, bubbles).

    The shapes are (_TILE_SIZE, _TILE_SIZE, 5) and (_TILE_SIZE, _TILE_SIZE, 4). The wall's channels are villi, pits,
    ridges, folds and vessels.
    """
    noise = partial(_generate_band_noise, np.random.default_rng([seed, 0]))
    vessels = np.exp(-((noise(22) / 0.22) ** 2))
    vessels = 2 * (vessels - vessels.mean())
    wall = [noise(2.6, bandwidth=0.12), noise(4.2), noise(11, stretch=4), np.tanh(2 * noise(30)), vessels]
    cells = np.abs(noise(13, bandwidth=0.12))
    bubbles = np.exp(-(((cells - 0.6) / 0.2) ** 2)) - 0.35 * (cells > 0.8)
    return np.stack(wall, -1), np.stack([noise(45, bandwidth=0.6), noise(5, bandwidth=0.5), noise(60), bubbles], -1)


def _generate_band_noise(rng: Generator, period_px: float, *, bandwidth: float = 0.2, stretch: float = 1) -> np.ndarray:
    """Return a tile of unit-variance, band-pass noise with a spatial period of about `period_px`.

    The tile is periodic, with `_TILE_SIZE` texels per side. `bandwidth` is the band's standard deviation as a fraction
    of its centre frequency, and `stretch` elongates the pattern vertically.
    """
    frequency = np.hypot(np.fft.fftfreq(_TILE_SIZE)[:, None] * stretch, np.fft.rfftfreq(_TILE_SIZE))
    frequency = frequency * _TEXELS_PER_PIXEL * period_px
    phase = 2 * np.pi * rng.random(frequency.shape, np.float32)
    amplitude = np.exp(-0.5 * (((frequency - 1) / bandwidth) ** 2).clip(max=50).astype(np.float32))
    tile = np.fft.irfft2(amplitude * (np.cos(phase) + 1j * np.sin(phase)))
    return (tile - tile.mean()) / tile.std()


def _sample_drift(rng: Generator, frame_count: int, channel_count: int, *, timescale: float) -> np.ndarray:
    """Return unit-variance noise (frames, channels) that is correlated over about `timescale` frames."""
    kernel = np.exp(-0.5 * (np.arange(-2 * timescale, 2 * timescale + 1) / (timescale / 2)) ** 2)
    noise = rng.standard_normal((channel_count, frame_count + len(kernel) - 1))
    smoothed = [np.convolve(row, kernel / np.linalg.norm(kernel), "valid") for row in noise]
    return np.stack(smoothed, 1).astype(np.float32)


def _sample_camera_views(rng: Generator, tile: np.ndarray, frame_count: int) -> np.ndarray:
    """Return NHWC views of `tile` from a camera that translates, rotates and zooms.

    `tile` is a periodic texture (_TILE_SIZE, _TILE_SIZE, channels), and the result has shape (frame_count, FRAME_SIZE,
    FRAME_SIZE, channels).
    """
    motion = _sample_drift(rng, frame_count, 4, timescale=5)
    start = rng.uniform(0, _TILE_SIZE, 4).astype(np.float32)
    velocity = motion * [4 * _TEXELS_PER_PIXEL, 4 * _TEXELS_PER_PIXEL, 0.12, 0]
    x, y, angle, _ = (start + np.cumsum(velocity, 0, np.float32)).T[..., None, None]
    zoom = _TEXELS_PER_PIXEL * np.exp(rng.normal(0, 0.04) + 0.06 * motion[:, 3, None, None])
    cos = zoom * np.cos(angle)
    sin = zoom * np.sin(angle)
    column = (x + cos * _X - sin * _Y).astype(np.int32) & (_TILE_SIZE - 1)
    row = (y + sin * _X + cos * _Y).astype(np.int32) & (_TILE_SIZE - 1)
    return tile.reshape(_TILE_SIZE**2, -1).take(row * _TILE_SIZE + column, axis=0)


def _render_mucosa(rng: Generator, organs: np.ndarray, textures: np.ndarray) -> np.ndarray:
    """Return the clean wall as NCHW: each organ's appearance, blended at boundaries, with patient offset and drift.

    `organs` has each frame's organ index, and `textures` its view of the wall tile, (frames, FRAME_SIZE, FRAME_SIZE,
    5). The result is float RGB from about 0 to 1.
    """
    frame_count = len(organs)
    padded = _ORGAN_APPEARANCES[np.pad(organs, 1, mode="edge")]
    appearance = (padded[:-2] + 2 * padded[1:-1] + padded[2:]) / 4
    appearance += rng.normal(0, _PATIENT_STD) + _DRIFT_STD * _sample_drift(rng, frame_count, 8, timescale=6)
    colour = appearance[:, :3, None]
    texture_weights = (appearance[:, None, 3:].clip(min=0) * _TEXTURE_TINTS.T * colour).astype(np.float32)
    images = texture_weights @ textures.reshape(frame_count, FRAME_SIZE**2, -1).mT
    images += colour.astype(np.float32)
    return images.reshape(frame_count, 3, FRAME_SIZE, FRAME_SIZE)


def _add_debris_and_foam(rng: Generator, images: np.ndarray, organs: np.ndarray, fluid: np.ndarray) -> None:
    """Add episodes of debris, which resembles the colon in any organ, and of foam, which occludes the wall.

    The NCHW `images` (float RGB, 0 to 1) are modified in place. `organs` has each frame's organ index, and `fluid` its
    view of the fluid tile, (frames, height, width, 4).
    """
    debris, grain, foam, bubbles = np.moveaxis(fluid, -1, 0)
    levels = _sample_drift(rng, len(organs), 2, timescale=9) + rng.normal(0, 0.25, 2)
    debris_level = 1.4 * levels[:, 0] + np.array([-4, -4, -1.6, -1.3, -0.3])[organs]
    alpha = (1.5 * (debris + debris_level.astype(np.float32)[:, None, None])).clip(0, 1)
    _blend_colour(images, rng.normal([0.60, 0.50, 0.20], 0.02), alpha, shading=0.03 * grain)
    foam_level = (1.5 * levels[:, 1] - 1.5).astype(np.float32)
    alpha = (2 * (foam + foam_level[:, None, None])).clip(0, 0.95)
    _blend_colour(images, [0.72, 0.58, 0.38], alpha, shading=0.2 * bubbles)


def _add_specks(rng: Generator, images: np.ndarray) -> None:
    """Add specular highlights and food particles of the size of lesions, as hard negatives.

    The NCHW `images` (float RGB, 0 to 1) are modified in place.
    """
    for colour in ([1.0, 0.97, 0.92], [0.45, 0.32, 0.12]):
        for start in rng.integers(0, len(images), len(images) // 10):
            clip = images[start : start + rng.integers(2, 7)]
            distance_px = _sample_spot_distances(rng, len(clip))
            _blend_colour(clip, colour, 0.85 * _compute_disc_alpha(distance_px, rng.uniform(0.8, 2.6)))


def _add_lesions(rng: Generator, images: np.ndarray, organs: np.ndarray) -> np.ndarray:
    """Add red spots and red-rimmed erosions of a few frames each, and return the mask of those frames.

    The NCHW `images` (float RGB, 0 to 1) are modified in place. `organs` has each frame's organ index. There is at
    least one lesion, and each starts in the stomach or later.
    """
    anomalies = np.zeros(len(organs), bool)
    weights = np.array([0, 0, 0.6, 1, 0.6])[organs]
    lesion_count = 1 + rng.poisson(rng.gamma(3, len(organs) / 150))  # overdispersed: some patients have many
    for start in rng.choice(len(organs), lesion_count, p=weights / weights.sum()):
        end = start + rng.integers(2, 6)
        anomalies[start:end] = True
        clip = images[start:end]
        distance_px = _sample_spot_distances(rng, len(clip))
        radius_px = rng.uniform(1.2, 6)
        red = rng.normal([0.66, 0.07, 0.10], 0.03)
        is_erosion = rng.random() < 0.35
        _blend_colour(clip, red, rng.uniform(0.65, 1) * _compute_disc_alpha(distance_px, radius_px + is_erosion))
        if is_erosion:
            _blend_colour(clip, [0.92, 0.82, 0.66], 0.9 * _compute_disc_alpha(distance_px, 0.5 * radius_px))
    return anomalies


def _sample_spot_distances(rng: Generator, frame_count: int) -> np.ndarray:
    """Return each pixel's distance from a moving elliptical spot, which stays where no rotation can crop it.

    The shape is (frame_count, FRAME_SIZE, FRAME_SIZE), and the unit is pixels.
    """
    radius = 23 * np.sqrt(rng.random(2))
    first, last = radius * np.exp(1j * rng.uniform(0, 2 * np.pi, 2))
    centres = np.linspace(first, last, frame_count)
    offset = (_X + 1j * _Y - centres[:, None, None]) * np.exp(1j * rng.uniform(0, np.pi))
    elongation = rng.uniform(1, 1.3)
    return np.hypot(offset.real * elongation, offset.imag / elongation).astype(np.float32)


def _compute_disc_alpha(distance_px: np.ndarray, radius_px: float) -> np.ndarray:
    """Return the opacity, 0 to 1, at `distance_px` from the centre of a disc of `radius_px` with a 1.5-pixel edge."""
    return ((radius_px - distance_px) / 1.5 + 0.5).clip(0, 1)


def _blend_colour(images: np.ndarray, colour: ArrayLike, alpha: np.ndarray, *, shading: np.ndarray | float = 0) -> None:
    """Composite `colour` plus `shading` over the NCHW `images` in place, with the opacity `alpha`.

    `colour` is (red, green, blue), and like `images` and `alpha` ranges from 0 to 1. `alpha` has shape (frames, height,
    width), as does `shading` unless it is a scalar; `shading` is added to all three channels.
    """
    images *= (1 - alpha)[:, None]
    for channel, value in enumerate(np.asarray(colour, np.float32)):
        images[:, channel] += alpha * (value + shading)


def _sample_illumination(rng: Generator, frame_count: int) -> np.ndarray:
    """Return per-pixel gains for exposure, vignetting and a dark lumen that drifts in and out of view.

    The gains multiply the intensity, and have shape (frame_count, FRAME_SIZE, FRAME_SIZE).
    """
    x, y, size, depth, exposure = _sample_drift(rng, frame_count, 5, timescale=5).T[..., None, None]
    lumen = np.exp(-((_X - 16 * x) ** 2 + (_Y - 16 * y) ** 2) / (220 * np.exp(0.5 * size)))
    lumen_gain = 1 - (0.35 + 0.25 * depth).clip(0, 0.7) * lumen
    return lumen_gain * (1 - 0.25 * _RADIUS**2) * np.exp(rng.normal(0, 0.06) + 0.07 * exposure)
