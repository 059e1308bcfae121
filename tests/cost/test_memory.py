from random import Random

import pytest

from nas.cost.cost import estimate_cost
from nas.cost.memory import compute_live_bytes, estimate_arena_bytes, estimate_arena_sizes, estimate_file_bytes
from nas.cost.target import load_target
from nas.space.graph import ADD, CONV, DEPTHWISE, INPUT, Graph, Op, Shape
from nas.space.lowering import lower
from nas.space.space import load_space
from nas.task import PAPER_TASKS
from nas.tflite.quantisation import create_random_model
from nas.tflite.reader import parse_tflite
from nas.tflite.writer import to_tflite
from tests.helpers.micro import invoke_in_arena, measure_arena_bytes
from tests.helpers.tflite_builder import TfliteBuilder, build_every_op_model

SPACE = load_space("mobilenetv3_small")
CHOICES = {
    "smallest": SPACE.get_smallest_choices(),
    "wide head on a tiny trunk": SPACE.get_smallest_choices()
    | {"resolution": 48, "head.kind": "hidden", "head.width": 1024, "head.shared": True},
    "many tiny layers": SPACE.get_smallest_choices()
    | {"stage3.depth": 3, "stage5.depth": 3, "stage3.se": True, "stage5.se": True},
    "largest at 48 px": SPACE.get_largest_choices() | {"resolution": 48},
    **{f"random {seed}": SPACE.sample_choices(Random(seed)) for seed in range(16)},
}


@pytest.fixture(scope="module", params=CHOICES)
def graph_and_file(request) -> tuple[Graph, bytes]:
    graph = lower(SPACE.build_architecture(CHOICES[request.param]), PAPER_TASKS)
    return graph, to_tflite(create_random_model(graph))


def create_depthwise_graph(shape: Shape, kernel: int) -> Graph:
    op = Op("depthwise", DEPTHWISE, (INPUT,), (shape,), shape, (kernel, kernel), same_padding=True)
    return Graph(shape, (op,), (op.name,))


def test_arena_estimate_is_tight_upper_bound(graph_and_file):
    graph, content = graph_and_file
    host_bytes = estimate_arena_sizes(graph).host
    allocated_bytes = measure_arena_bytes(content)
    invoke_in_arena(content, host_bytes)
    assert allocated_bytes <= host_bytes <= 1.1 * allocated_bytes
    assert estimate_arena_bytes(graph) >= host_bytes


def test_file_size_estimate(graph_and_file):
    graph, content = graph_and_file
    assert estimate_file_bytes(graph) == pytest.approx(len(content), rel=0.01)


def test_arena_estimate_covers_third_party_ops():
    file = parse_tflite(build_every_op_model().to_bytes())
    host_bytes = estimate_arena_sizes(file.graph).host
    invoke_in_arena(file.content, host_bytes)
    assert host_bytes <= 1.1 * measure_arena_bytes(file.content)


def test_arena_estimate_covers_float_input():
    model = TfliteBuilder([64, 64, 3], input_dtype="float32")
    model.add_conv(model.add_op("QUANTIZE", [model.input]), 4, 3, 2)
    file = parse_tflite(model.to_bytes())
    allocated_bytes = measure_arena_bytes(file.content)
    assert allocated_bytes <= estimate_arena_bytes(file.graph) <= 1.05 * allocated_bytes


def test_only_cortex_m_needs_depthwise_scratch():
    graph = create_depthwise_graph((2, 2, 576), kernel=5)
    activation_bytes = 2 * 2304
    requantisation_bytes = 8 * 576
    scratch_bytes = 2 * 576 * 25
    assert 0 < estimate_arena_bytes(graph) - (activation_bytes + requantisation_bytes + scratch_bytes) < 2048
    assert estimate_arena_sizes(graph).host < scratch_bytes


def test_helium_needs_3x3_depthwise_scratch():
    graph = create_depthwise_graph((8, 8, 64), kernel=3)
    assert estimate_arena_sizes(graph).device - estimate_arena_sizes(graph, helium=False).device == 4 * 124 * 9
    assert estimate_cost(graph, load_target("cortex_m55_tflm")).sram_kib * 1024 == estimate_arena_bytes(graph)
    assert estimate_cost(graph, load_target("stm32h743_tflm")).sram_kib * 1024 == estimate_arena_sizes(graph).host


def test_residual_input_stays_live():
    narrow = (4, 4, 8)
    wide = (4, 4, 32)
    ops = (
        Op("expand", CONV, (INPUT,), (narrow,), wide),
        Op("project", CONV, ("expand",), (wide,), narrow),
        Op("sum", ADD, ("project", INPUT), (narrow, narrow), narrow),
    )
    assert compute_live_bytes(Graph(narrow, ops, ("sum",))) == [128 + 512, 128 + 512 + 128, 3 * 128]
