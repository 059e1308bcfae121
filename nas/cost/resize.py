"""The instructions, SRAM and flash of the exported firmware's resize."""

from functools import lru_cache
from math import ceil
from operator import mul
from typing import NamedTuple

from nas.sensor import DEFAULT_FRAMING, Framing, Sensor

# Upper bounds on the code's size: a constant, and the size of each unrolled tap per instruction that it executes.
_CODE_BYTES = 1152
_BYTES_PER_TAP_INSTRUCTION = 4
_STATE_BYTES = 8  # the row counters of `nas_resizer`
# Instructions per unit of each field of `ResizeWork`, by variant. benchmarks/resize.py fits them.
_RESIZE_INSTRUCTIONS = {
    "rgb": (11.0, 18.3, 29.3, 63.0),
    "rgb wide": (14.4, 18.1, 30.5, 18.9),
    "rgb565": (18.2, 18.3, 30.4, 0.0),
    "rgb565_be": (19.1, 18.6, 30.1, 0.0),
    "yuv422": (29.4, 19.5, 31.9, 0.0),
    "grey": (4.5, 6.4, 11.4, 143.7),
    "grey wide": (5.6, 6.3, 11.9, 126.3),
    "bayer": (24.1, 19.5, 33.1, 0.0),
    "bayer wide": (36.1, 14.9, 35.2, 90.5),
}


class ResizeCost(NamedTuple):
    """The cost of `nas_resize.c` for one frame, which it receives row by row."""

    instructions: float
    sram_bytes: int
    flash_bytes: int


class ResizeWork(NamedTuple):
    """The number of times that each loop of `nas_resize.c` runs for one frame."""

    taps: int  # source pixels that are unpacked and weighted
    accumulations: int  # additions of a horizontal result to an open output row
    outputs: int  # pixels of the input that are computed
    rows: int  # source rows


def get_resize_variant(sensor: Sensor) -> str:
    """Return the key in `_RESIZE_INSTRUCTIONS` of the resize loop for `sensor`.

    It is `bayer` for a mosaic and otherwise the pixel format, with the suffix `wide` for samples of more than 8 bits.
    """
    variant = "bayer" if sensor.mosaic else sensor.format
    return f"{variant} wide" if sensor.bits > 8 and not sensor.is_packed else variant


@lru_cache(maxsize=256)
def estimate_resize_cost(sensor: Sensor, resolution: int, framing: Framing = DEFAULT_FRAMING) -> ResizeCost:
    """Return the cost of resizing one frame of `sensor` to a square of `resolution` pixels, with `framing`.

    It is zero if the camera resizes. Raises `UserError` if `framing.roi` extends beyond the sensor's frame.
    """
    if framing.resize == "hardware":
        return ResizeCost(0, 0, 0)
    from nas.sensor.filters import build_filters  # imports numpy, which only a resize requires

    filters = build_filters(sensor, resolution, framing)
    coefficients = _RESIZE_INSTRUCTIONS[get_resize_variant(sensor)]
    sums_bytes = 4 * (resolution + 1) * sensor.channels * filters.open_row_count
    row_buffer_bytes = 4 * ceil(sensor.row_bytes / 4) if sensor.mosaic else 0
    code_bytes = _CODE_BYTES + ceil(_BYTES_PER_TAP_INSTRUCTION * coefficients[0] * filters.unrolled_tap_count)
    horizontal_bytes = 8 * len(filters.segments) + 8 * sum(map(len, {weights for _, weights in filters.segments}))
    vertical_bytes = 6 * len(filters.windows) + 4 * sum(map(len, {weights for _, weights in filters.windows}))
    return ResizeCost(
        instructions=sum(map(mul, coefficients, count_resize_work(sensor, resolution, framing), strict=True)),
        sram_bytes=sums_bytes + _STATE_BYTES + row_buffer_bytes,
        flash_bytes=code_bytes + horizontal_bytes + vertical_bytes,
    )


def count_resize_work(sensor: Sensor, resolution: int, framing: Framing) -> ResizeWork:
    """Return the loop counts of resizing one frame of `sensor` to `resolution` pixels, with `framing`."""
    from nas.sensor.filters import build_filters

    filters = build_filters(sensor, resolution, framing)
    source, destination = filters.layout
    segment_count = source.height * len(filters.segments)
    return ResizeWork(
        taps=segment_count * filters.tap_count,
        accumulations=segment_count * filters.open_row_count,
        outputs=destination.width * destination.height,
        rows=source.height,
    )
