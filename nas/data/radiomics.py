"""FuseCaps' radiomics features of a frame's centre and periphery, cached by pixel digest."""

from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy import ndimage

from nas.data.disk_cache import RecordCache, fill_caches
from nas.data.frames import Frames
from nas.data.ibsi import compute_region_features
from nas.data.parallel import map_parallel
from nas.data.pixels import PILLOW_VERSION, PREPROCESSING_VERSION, read_content_keys, read_valid_records, stream_pixels
from nas.progress import SILENT, Progress
from nas.sensor import DEFAULT_FRAMING, Framing

FEATURE_COUNT = 2 * 3 * 80  # regions × (unfiltered, Laplacian of Gaussian, gradient) × features
_FEATURE_VERSION = 1  # part of the cache key: increment it with any change to a feature
_SQUARED_RADII = np.square(np.mgrid[-4:5, -4:5]).sum(0)
_LAPLACIAN_OF_GAUSSIAN = (_SQUARED_RADII - 2) * np.exp(-_SQUARED_RADII / 2) / (2 * np.pi)  # sigma is 1 px


def build_region_mask(side: int) -> np.ndarray:
    """Return a `side` × `side` mask that is 1 on the central square of half that side, and 2 around it."""
    mask = np.full((side, side), 2)
    mask[side // 4 : -(side // 4), side // 4 : -(side // 4)] = 1
    return mask


def compute_frame_features(pixels: np.ndarray) -> np.ndarray:
    """Return the float32 vector of `FEATURE_COUNT` features of one frame, the uint8 RGB `pixels` (side, side, 3).

    The order is by region (centre, periphery), then by filter (none, Laplacian of Gaussian, gradient), then by the 80
    IBSI features. An undefined feature is NaN.
    """
    grey = np.asarray(Image.fromarray(pixels).convert("L"), np.float64)
    laplacian = ndimage.convolve(grey, _LAPLACIAN_OF_GAUSSIAN, mode="mirror")
    squared_gradient = sum(ndimage.sobel(grey, axis, mode="mirror") ** 2 for axis in (0, 1))
    gradient = np.sqrt(squared_gradient, dtype=np.float32)  # as in MIRP: the precision decides the level at a bin edge
    mask = build_region_mask(len(grey))
    features: list[float] = []
    for region in (1, 2):
        for image in (grey, laplacian, gradient):
            features += compute_region_features(image, mask == region).values()
    return np.array(features, np.float32)


def radiomics(
    paths: Collection[str | Path], resolution: int, *, framing: Framing = DEFAULT_FRAMING, progress: Progress = SILENT
) -> np.ndarray:
    """Return the float32 features, of shape (frames, `FEATURE_COUNT`), of the frames at `paths` at `resolution`.

    `framing` determines how a frame becomes a square.

    Frames that are not in the cache are computed on all cores, and counted to `progress`. An unreadable frame raises
    `UserError`.
    """
    frames = Frames(pd.DataFrame({"path": list(map(str, paths))}), (), framing=framing)
    read_valid_records(frames.table["path"], progress)  # lists every unreadable frame
    keys = read_content_keys(frames.table["path"], as_displayed=framing.as_displayed)
    cache_version = _FEATURE_VERSION, PREPROCESSING_VERSION, PILLOW_VERSION, framing
    cache = RecordCache(f"radiomics/{resolution}px", cache_version, np.dtype(("<f4", (FEATURE_COUNT,))), keys)

    def compute_records(indices: np.ndarray) -> Iterator[list[bytes]]:
        """Yield a list of one record, the little-endian float32 features, for each frame at `indices`."""
        for batch in stream_pixels(frames.take(indices), [resolution]):
            for features in map_parallel(compute_frame_features, batch[resolution]):
                yield [features.astype("<f4").tobytes()]

    fill_caches([cache], compute_records, progress, "Computing radiomics")
    return cache.read_records()
