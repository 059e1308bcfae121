"""The values of the firmware templates that turn sensor rows into a network's input."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from PIL import Image

from nas.sensor import DEFAULT_FRAMING, Framing, Sensor, get_delivered_sensor
from nas.sensor.filters import WEIGHT_BITS, build_filters
from nas.sensor.preprocessing import prepare_input, resize_capture

_STRIP_BYTES = 384  # of stack, for the sums of `nas_resize`


def compute_resize_tables(sensor: Sensor, resolution: int, framing: Framing = DEFAULT_FRAMING) -> dict[str, object]:
    """Return the values of the templates that turn the rows of `sensor` into an input of `resolution` under `framing`.

    `input_module` follows `nas_` in their names: `resize`, or `unpack` if the camera resizes. `sensor` is the
    format of the rows that the firmware receives. `segments` and `windows` hold the C initialisers of the horizontal
    and the vertical filter, which refer to `tap_weights` and `row_weights`.

    Raises:
        UserError: `framing.roi` extends beyond the sensor's frame.
    """
    values: dict[str, object] = {
        "sensor": get_delivered_sensor(sensor, resolution, framing),
        "resolution": resolution,
        "framing": framing,
    }
    if framing.resize == "hardware":
        return values | {"input_module": "unpack"}
    filters = build_filters(sensor, resolution, framing)
    source, destination = filters.layout
    tap_weights, tap_offsets = _deduplicate_weights([segment.weights for segment in filters.segments])
    row_weights, row_offsets = _deduplicate_weights([window.weights for window in filters.windows])
    pixel_bytes = sensor.row_bytes // sensor.binned_size[0]
    return values | {
        "input_module": "resize",
        "source": source,
        "destination": destination,
        "weight_bits": WEIGHT_BITS,
        "tap_count": filters.tap_count,
        "unrolled_count": filters.unrolled_tap_count,
        "segments": [
            f"{{taps + {tap_offsets[weights]}, {(source.left + first) * pixel_bytes}}}"
            for first, weights in filters.segments
        ],
        "tap_weights": [f"0x{right:08x}{left:08x}u" for left, right in tap_weights],
        "windows": [f"{{{first}, {len(weights)}, {row_offsets[weights]}}}" for first, weights in filters.windows],
        "row_weights": row_weights,
        "open_row_count": filters.open_row_count,
        "strip_width": max(_STRIP_BYTES // (4 * sensor.channels * filters.open_row_count), 1),
    }


def compute_firmware_input(frame: np.ndarray, sensor: Sensor, resolution: int, framing: Framing) -> np.ndarray:
    """Return the uint8 RGB input (resolution, resolution, 3) that the firmware makes when it receives `frame`.

    `frame` is uint8 RGB, of the size that `get_delivered_sensor` returns for `sensor`, `resolution` and `framing`.
    """
    if framing.resize == "hardware":
        sensor = get_delivered_sensor(sensor, resolution, framing)
        framing = DEFAULT_FRAMING  # the camera has applied the fit and the region
    return np.asarray(prepare_input(Image.fromarray(frame), (resolution, resolution), sensor, framing))


def is_resize_exact(sensor: Sensor, resolution: int, framing: Framing) -> bool:
    """Return whether the firmware's tables and Pillow resize a noise frame of `sensor` to the same bytes.

    `resolution` and `framing` are the input's. It is true if the camera resizes.
    """
    if framing.resize == "hardware":
        return True
    filters = build_filters(sensor, resolution, framing)
    frame = np.random.default_rng(0).integers(256, size=(*sensor.binned_size[::-1], 3), dtype=np.uint8)
    expected = resize_capture(Image.fromarray(frame), (resolution, resolution), sensor, framing)
    return np.array_equal(filters.resize_source(frame), np.asarray(expected.crop(filters.layout.destination.box)))


def _deduplicate_weights[T](filters: Sequence[tuple[T, ...]]) -> tuple[list[T], dict[tuple[T, ...], int]]:
    """Return the concatenation of the distinct `filters`, and the offset of each in it.

    At an integer ratio of sizes, only the filters at the edges differ from the rest.
    """
    distinct_filters = list(dict.fromkeys(filters))
    offsets = dict(zip(distinct_filters, accumulate(map(len, distinct_filters), initial=0), strict=False))
    return [weight for weights in distinct_filters for weight in weights], offsets
