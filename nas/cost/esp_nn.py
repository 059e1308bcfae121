"""An upper bound on the tensor arena that ESP-NN, Espressif's kernel library, adds on an ESP32-S3."""

from math import prod

from nas.space.graph import CONV, DEPTHWISE, HARD_SWISH, Graph, Op

_VECTOR_BYTES = 16
_HARD_SWISH_TABLE_BYTES = 256
_SCRATCH_HANDLE_BYTES = 16  # per operator: a buffer's index and handle, after alignment
_SLACK_BYTES = 256  # for aligning the parts of one scratch buffer
_PANEL_BYTES = 16 << 10  # a pointwise convolution with more than _MAX_CACHED_WEIGHTS weights copies them in panels
_MAX_CACHED_WEIGHTS = 24 << 10
_IM2COL_WINDOW_COUNT = 64
_MAX_ROW_KERNEL_AREA = 31  # of the depthwise kernel that buffers only the rows under its window


def estimate_esp_nn_extra_bytes(graph: Graph) -> int:
    """Return the bytes to add to the arena of `graph`: the largest scratch buffer, and ESP-NN's persistent data."""
    table_count = sum(op.kind == HARD_SWISH for op in graph.ops)
    persistent_bytes = _HARD_SWISH_TABLE_BYTES * table_count + _SCRATCH_HANDLE_BYTES * len(graph.ops)
    return _align_size(max(map(estimate_scratch_bytes, graph.ops)) + persistent_bytes)


def estimate_scratch_bytes(op: Op) -> int:
    """Return an upper bound on the scratch buffer that ESP-NN 1.6 requests for `op` on an ESP32-S3."""
    if op.kind not in (CONV, DEPTHWISE):
        return 0
    height, width, channels = op.input_shapes[0]
    kernel_height, kernel_width = op.kernel
    area = prod(op.kernel)
    padded_width = width + kernel_width
    padded_pixels = (height + kernel_height) * padded_width
    aligned_channels = _align_size(channels)
    output_channels = op.shape[-1]
    if op.kind == DEPTHWISE and channels % 8 == 0 and channels >= _VECTOR_BYTES and area <= _MAX_ROW_KERNEL_AREA:
        size = (kernel_height * padded_width + area + 25) * aligned_channels + _VECTOR_BYTES * width
    elif op.kind == DEPTHWISE:  # 16-bit copies of the input and the weights, and a copy of the output
        size = (2 * (padded_pixels + area) + prod(op.shape[:2]) + 12) * (channels + -channels % 8)
    elif area == 1:
        size = 24 * (channels + output_channels)
        size += _PANEL_BYTES if channels * output_channels > _MAX_CACHED_WEIGHTS else 0
    else:
        window_bytes = kernel_height * _align_size(kernel_width * channels)
        uses_im2col = kernel_width * channels < _VECTOR_BYTES <= area * channels
        input_bytes = (_IM2COL_WINDOW_COUNT + 24) * window_bytes if uses_im2col else padded_pixels * channels
        size = input_bytes + (window_bytes + 24) * output_channels
    return size + _SLACK_BYTES


def _align_size(size: int) -> int:
    """Round `size` up to a multiple of `_VECTOR_BYTES`."""
    return size + -size % _VECTOR_BYTES
