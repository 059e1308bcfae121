from pathlib import Path
from random import Random

import pytest

from nas.cost.cost import estimate_cost
from nas.cost.target import load_target
from nas.errors import UserError
from nas.space.lowering import lower
from nas.space.space import load_space
from nas.task import PAPER_TASKS
from nas.tflite.quantisation import create_random_model
from nas.tflite.reader import parse_model, parse_tflite, read_tflite
from nas.tflite.writer import to_tflite
from tests.helpers.tflite_builder import TfliteBuilder, build_every_op_model

TARGET = load_target("stm32h743_tflm")
EVERY_OP_MACS = 16 * 16 * (8 * 27 + 8 * 9 + 8 * 8) + 64 + 80
EVERY_OP_PARAMS = (216 + 8) + (72 + 8) + 2 * (64 + 8) + (80 + 10)


@pytest.fixture
def path(tmp_path) -> Path:
    return tmp_path / "model.tflite"


def test_exported_graph_round_trips():
    space = load_space("mobilenetv3_small")
    expected = lower(space.build_architecture(space.sample_choices(Random(0)) | {"head.kind": "fusion"}), PAPER_TASKS)
    content = to_tflite(create_random_model(expected))
    graph = parse_tflite(content).graph
    assert graph.input_shape == expected.input_shape
    assert graph.outputs == parse_model(content).output_names == ("organ", "anomaly")
    assert parse_model(content).is_nas_export
    for field in ("kind", "inputs", "input_shapes", "shape", "kernel", "stride", "same_padding"):
        assert [getattr(op, field) for op in graph.ops] == [getattr(op, field) for op in expected.ops]


def test_third_party_graph_counts():
    graph = parse_tflite(build_every_op_model().to_bytes()).graph
    assert (graph.params, graph.macs) == (EVERY_OP_PARAMS, EVERY_OP_MACS)


def test_cost_model_supports_every_common_op():
    graph = parse_tflite(build_every_op_model().to_bytes()).graph
    assert len({op.kind for op in graph.ops}) == 13
    assert estimate_cost(graph, TARGET).unsupported_ops == ()


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_parse_model_accepts_any_dtype(dtype):
    model = parse_model(build_every_op_model(dtype).to_bytes())
    assert model.count_params_and_macs() == (EVERY_OP_PARAMS, EVERY_OP_MACS)
    assert model.is_quantised == (dtype == "int8")
    assert not model.is_nas_export
    assert not model.is_compiled


def test_producer_kinds_are_listed_last_first():
    model = parse_model(build_every_op_model().to_bytes())
    assert list(model.trace_producer_kinds(model.outputs[0]))[:3] == ["SOFTMAX", "FULLY_CONNECTED", "RESHAPE"]


def test_groups_multipliers_and_dilation():
    model = TfliteBuilder([8, 8, 8])
    x = model.add_conv(model.input, 8, 3, groups=2)
    model.add_depthwise(model.add_depthwise(x, multiplier=2), dilation=2)
    ops = parse_tflite(model.to_bytes()).graph.ops
    assert [op.macs for op in ops] == [64 * 8 * 9 * 4, 64 * 16 * 9, 64 * 16 * 9]
    assert [op.dilated for op in ops] == [False, False, True]


def test_unknown_ops_keep_kinds_and_outputs():
    model = TfliteBuilder([8, 8, 8])
    x = model.add_op("SPLIT", [model.add_conv(model.input, 8)], [1, 8, 8, 4], output_count=2, name="duplicate")
    x = model.add_op("ethos-u\x1b[2J", [x], name="duplicate")
    x = model.add_op("DEQUANTIZE", [x], dtype="float32")
    model.add_op("SOFTMAX", [x], dtype="float32")
    file = parse_tflite(model.to_bytes())
    assert [op.kind for op in file.graph.ops[1:]] == ["SPLIT", "CUSTOM ethos-u?[2J", "DEQUANTIZE", "SOFTMAX (float32)"]
    assert file.graph.tensor_bytes == (512, 512, 512, 256, 1024, 1024)


def test_generated_op_name_does_not_collide():
    model = TfliteBuilder([8])
    x = model.input
    for name in ("a", "a#2", "a"):
        x = model.add_op("LOGISTIC", [x], name=name)
    assert len({op.name for op in parse_tflite(model.to_bytes()).graph.ops}) == 3


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int16"])
def test_non_int8_model_is_rejected(path, dtype):
    with pytest.raises(UserError, match=f"model.tflite: not an int8 model: a CONV_2D has {dtype} input"):
        read_tflite(build_every_op_model(dtype).write_file(path))


def test_float_model_without_weights_is_rejected():
    model = TfliteBuilder([8], "float32")
    model.add_softmax(model.input)
    with pytest.raises(UserError, match="not an int8 model"):
        parse_tflite(model.to_bytes())


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1"])
def test_other_file_format_is_rejected(content):
    with pytest.raises(UserError, match="TFL3"):
        parse_tflite(content)


def test_truncated_file_is_rejected():
    content = build_every_op_model().to_bytes()
    for size in range(8, len(content) - 16, 97):
        with pytest.raises(UserError, match="truncated"):
            parse_tflite(content[:size])


def test_corrupt_file_is_rejected_or_has_a_cost():
    content = build_every_op_model().to_bytes()
    rng = Random(0)
    rejected_count = 0
    for _ in range(300):
        corrupt = bytearray(content)
        for _ in range(4):
            corrupt[rng.randrange(len(corrupt))] = rng.choice([0, 1, 2, 255, rng.randrange(256)])
        try:
            file = parse_tflite(bytes(corrupt))
        except UserError:
            rejected_count += 1
        else:
            assert estimate_cost(file.graph, TARGET, file=file).latency_ms > 0
    assert rejected_count > 100
