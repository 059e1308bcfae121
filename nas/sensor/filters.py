"""Pillow's bilinear filter as the fixed-point tables that the firmware's resize reads, one axis at a time."""

from functools import lru_cache
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import numpy as np

from nas.sensor import Framing, Layout, Sensor

WEIGHT_BITS = 22  # Pillow's fixed-point precision for 8-bit images
_MAX_UNROLLED_TAPS = 12  # limits the code's size


class ResizeWindow(NamedTuple):
    """The consecutive source pixels that one output pixel averages along one axis, with fixed-point weights."""

    first: int
    weights: tuple[int, ...]


def compute_resize_windows(source_size: int, resolution: int) -> list[ResizeWindow]:
    """Return the window of each output pixel when `source_size` pixels are resized to `resolution`.

    Both sizes are along one axis. A window is (index of its first source pixel, weights). The weights are Pillow's
    bilinear ones. Those of a window are positive, and sum to about `2**WEIGHT_BITS`.
    """
    # The floating-point operations are in Pillow's order, since reordering them can change a weight's last bit.
    scale = source_size / resolution
    support = max(scale, 1.0)
    windows = []
    for output_index in range(resolution):
        centre = (output_index + 0.5) * scale
        sources = np.arange(max(int(centre - support + 0.5), 0), min(int(centre + support + 0.5), source_size))
        triangle = np.maximum(1 - np.abs((sources - centre + 0.5) * (1 / support)), 0)
        weights = (0.5 + triangle / triangle.cumsum()[-1] * (1 << WEIGHT_BITS)).astype(int)
        windows.append(ResizeWindow(int(sources[weights > 0][0]), tuple(weights[weights > 0].tolist())))
    return windows


class Segment(NamedTuple):
    """The source pixels between the centres of two adjacent output pixels, which contribute to no others.

    Attributes:
        first: The index of the first source pixel.
        weights: For each source pixel, its weight in the left output pixel and its weight in the right one.
    """

    first: int
    weights: tuple[tuple[int, int], ...]


def compute_segments(source_size: int, resolution: int) -> list[Segment]:
    """Return the filter from `source_size` to `resolution` pixels as `resolution` + 1 segments of equal length.

    Output pixel `x` is the sum of segment `x` with its right weights and segment `x + 1` with its left weights. The
    firmware thus unpacks a source pixel once, although it is in two windows. Zero weights pad each segment, within the
    source, to a multiple of `count_unrolled_taps`.
    """
    halves: list[dict[int, int]] = [{}]  # weights by source index, before and after each output pixel's centre
    for output_index, window in enumerate(compute_resize_windows(source_size, resolution)):
        centre = (output_index + 0.5) * source_size / resolution - 0.5
        weights = dict(enumerate(window.weights, window.first))
        halves.append({index: weight for index, weight in weights.items() if index < centre})
        halves.append({index: weight for index, weight in weights.items() if index >= centre})
    halves.append({})
    pairs = list(pairwise(halves))[::2]
    spans = [range(min(left | right, default=0), max(left | right, default=0) + 1) for left, right in pairs]
    longest = max(map(len, spans))
    unrolled_count = count_unrolled_taps(longest)
    tap_count = ceil(longest / unrolled_count) * unrolled_count
    segments = []
    for (left, right), span in zip(pairs, spans, strict=True):
        first = min(span.start, source_size - tap_count)
        indices = range(first, first + tap_count)
        segments.append(Segment(first, tuple((left.get(index, 0), right.get(index, 0)) for index in indices)))
    return segments


def count_unrolled_taps(tap_count: int) -> int:
    """Return the number of source pixels per iteration of the firmware's loop over a segment of `tap_count`."""
    return ceil(tap_count / ceil(tap_count / _MAX_UNROLLED_TAPS))


class Filters(NamedTuple):
    """The firmware's resize: its `layout`, the horizontal filter's `segments` and the vertical filter's `windows`."""

    layout: Layout
    segments: list[Segment]
    windows: list[ResizeWindow]

    @property
    def tap_count(self) -> int:
        """The number of source pixels in each segment."""
        return len(self.segments[0].weights)

    @property
    def unrolled_tap_count(self) -> int:
        """The number of source pixels per iteration of the loop over a segment."""
        return count_unrolled_taps(self.tap_count)

    @property
    def open_row_count(self) -> int:
        """The largest number of output rows that one source row contributes to. It is 2 when downscaling."""
        sources = np.concatenate([np.arange(first, first + len(weights)) for first, weights in self.windows])
        return int(np.bincount(sources).max())

    def resize_source(self, frame: np.ndarray) -> np.ndarray:
        """Return `layout.source` of the uint8 `frame` (height, width, 3), resized with the firmware's arithmetic."""
        left, top, right, bottom = self.layout.source.box
        pixels = frame[top:bottom, left:right]
        half = 1 << (WEIGHT_BITS - 1)
        sums = np.stack([np.array(taps).T @ pixels[:, first : first + len(taps)] for first, taps in self.segments])
        columns = (sums[:-1, :, 1] + sums[1:, :, 0] + half) >> WEIGHT_BITS  # (width, source height, 3)
        rows = np.stack([np.array(taps) @ columns[:, first : first + len(taps)] for first, taps in self.windows])
        return ((rows + half) >> WEIGHT_BITS).astype(np.uint8)


@lru_cache(maxsize=64)
def build_filters(sensor: Sensor, resolution: int, framing: Framing) -> Filters:
    """Return the filters from the frames of `sensor` to an input of `resolution` pixels, with `framing`.

    The result is cached, so do not modify it. Raises `UserError` if `framing.roi` extends beyond the frame.
    """
    layout = framing.compute_layout(sensor.binned_size, (resolution, resolution), sensor)
    segments = compute_segments(layout.source.width, layout.destination.width)
    return Filters(layout, segments, compute_resize_windows(layout.source.height, layout.destination.height))
