import pytest

from nas.cost.esp_nn import estimate_esp_nn_extra_bytes
from nas.space.graph import CONV, DEPTHWISE, INPUT, Graph, Op

# The scratch bytes that ESP-NN 1.6.0 requests on an ESP32-S3, recorded from its size functions.
RECORDED = [
    (CONV, 3, (160, 160, 3), (80, 80, 8), 3328),
    (CONV, 3, (160, 160, 1), (54, 54, 16), 27140),
    (CONV, 4, (4, 4, 12), (1, 1, 24), 4768),
    (CONV, 1, (40, 40, 16), (40, 40, 24), 1024),
    (CONV, 1, (5, 5, 96), (5, 5, 576), 27968),
    (DEPTHWISE, 3, (80, 80, 8), (40, 40, 8), 102576),
    (DEPTHWISE, 3, (40, 40, 12), (20, 20, 12), 58096),
    (DEPTHWISE, 3, (40, 40, 24), (20, 20, 24), 5344),
    (DEPTHWISE, 5, (2, 2, 288), (1, 1, 288), 21376),
]


@pytest.mark.parametrize(("kind", "kernel", "input_shape", "shape", "scratch_bytes"), RECORDED)
def test_extra_arena_bounds_recorded_scratch_buffer(kind, kernel, input_shape, shape, scratch_bytes):
    op = Op("layer", kind, (INPUT,), (input_shape,), shape, (kernel, kernel))
    assert scratch_bytes <= estimate_esp_nn_extra_bytes(Graph(input_shape, (op,), ("layer",))) <= 1.6 * scratch_bytes
