"""Checks the `.tflite` files of torch networks against TFLite Micro and the schema."""

import re
from collections.abc import Sequence
from random import Random

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from nas.cost.budget import Budget
from nas.export.check import estimate_rounding_limit, run_torch
from nas.export.firmware import generate_firmware_sources
from nas.model.network import Network
from nas.run.settings import LossSettings
from nas.scoring.records import OperatingPoint
from nas.sensor import Sensor
from nas.space.graph import Graph
from nas.space.lowering import lower
from nas.space.space import load_space
from nas.task import LOGIT_SCALE, PAPER_TASKS, Task
from nas.tflite.interpreter import TfliteModel
from nas.tflite.writer import to_tflite
from nas.training.batches import FrameDataset
from nas.training.inference import recalibrate_statistics
from nas.training.loop import TrainingSchedule, train_module
from nas.training.losses import MultiTaskLoss
from tests.helpers.export_runs import EVERY_OP_ARCHITECTURE
from tests.helpers.micro import run_micro
from tests.helpers.networks import build_calibrated_network, generate_smooth_frames

TASKS = (*PAPER_TASKS, Task("label", ("a", "b", "c")))


def get_header_arena_bytes(content: bytes, graph: Graph, tasks: Sequence[Task]) -> int:
    sensor = Sensor(size=graph.resolution)
    sources = generate_firmware_sources(content, graph, tasks, OperatingPoint(), sensor=sensor, target=Budget().target)
    return int(re.search(r"#define NAS_ARENA_BYTES (\d+)", sources["nas_model.h"])[1])


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
@pytest.mark.parametrize("head", ["linear", "projection", "fusion", "hidden"])
@pytest.mark.parametrize("space_name", ["mobilenetv3_minimal", "mobilenetv3_small", "mobilenetv3_large"])
def test_random_architecture_matches_tflite_micro(space_name: str, head: str, seed: int):
    rng = Random(f"{space_name} {head} {seed}")
    space = load_space(space_name).limit_resolution(224 if seed == 3 else 64)
    tasks = TASKS[: rng.randint(1, 3)]
    graph = lower(space.build_architecture(space.sample_choices(rng) | {"head.kind": head}), tasks)
    network: Network = build_calibrated_network(graph, seed)
    pixels = generate_smooth_frames(8, graph.resolution, seed + 100)
    content = to_tflite(network.to_quantised_model())

    expected = run_micro(content, pixels, outputs=len(tasks), arena_bytes=get_header_arena_bytes(content, graph, tasks))

    assert np.array_equal(np.hstack(TfliteModel(content).run(pixels)), expected)
    simulated = run_torch(network, pixels, quantised=True)
    difference = np.abs(expected * LOGIT_SCALE - simulated).mean()
    assert difference <= estimate_rounding_limit(network, pixels, simulated)
    assert difference < np.abs(simulated - simulated[::-1]).mean() / 3  # the logits depend on the input


def test_trained_network_predictions_match_tflite_micro():
    graph = lower(EVERY_OP_ARCHITECTURE, PAPER_TASKS[1:])
    frames = generate_smooth_frames(1000, 32, 0)
    labels = (frames[..., 0].mean((1, 2)) > frames[..., 2].mean((1, 2))).astype(int)
    examples = FrameDataset({32: frames[:500]}, labels[:500, None])
    network = Network(graph)
    network.quantised = True
    loss = MultiTaskLoss(PAPER_TASKS[1:], LossSettings(focal={}))
    train_module(
        network, loss, examples, TrainingSchedule(steps=60, learning_rate=1e-2, augment="none"), resolution=32, seed=0
    )
    recalibrate_statistics(network, examples, batch_count=2, seed=0)

    predictions = run_micro(
        to_tflite(network.to_quantised_model()), frames[500:], outputs=1, arena_bytes=1 << 20
    ).argmax(axis=1)

    assert (predictions == labels[500:]).mean() > 0.85
    assert (predictions == run_torch(network, frames[500:], quantised=True).argmax(axis=1)).mean() >= 0.98


@pytest.fixture(scope="module")
def content() -> bytes:
    network: Network = build_calibrated_network(lower(EVERY_OP_ARCHITECTURE, PAPER_TASKS), 0)
    return to_tflite(network.to_quantised_model())


def test_file_uses_expected_operators(content: bytes):
    codes = {code.builtinCode for code in schema.ModelT.InitFromPackedBuf(content).operatorCodes}
    expected = ("CONV_2D", "DEPTHWISE_CONV_2D", "HARD_SWISH", "AVERAGE_POOL_2D", "MUL", "ADD", "RESHAPE")
    assert codes == {getattr(schema.BuiltinOperator, kind) for kind in expected}


def test_tensors_are_integer_with_static_shapes(content: bytes):
    [subgraph] = schema.ModelT.InitFromPackedBuf(content).subgraphs
    assert {tensor.type for tensor in subgraph.tensors} == {schema.TensorType.INT8, schema.TensorType.INT32}
    assert subgraph.tensors[subgraph.inputs[0]].shape.tolist() == [1, 32, 32, 3]
    for index, task in zip(subgraph.outputs, PAPER_TASKS, strict=True):
        tensor = subgraph.tensors[index]
        assert tensor.shape.tolist() == [1, len(task.classes)]
        assert (tensor.quantization.scale[0], tensor.quantization.zeroPoint[0]) == (LOGIT_SCALE, 0)


def test_constants_are_aligned(content: bytes):
    base_address = np.frombuffer(content, np.uint8).ctypes.data
    buffers = schema.ModelT.InitFromPackedBuf(content).buffers[1:]
    assert {(buffer.data.ctypes.data - base_address) % 16 for buffer in buffers} == {0}
