from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nas.errors import UserError
from nas.export import runtime
from nas.space.graph import ADD, CONV, HARD_SWISH, INPUT, MUL, RESHAPE, Graph, Op
from nas.space.lowering import lower
from nas.task import PAPER_TASKS
from nas.tflite.interpreter import LiteRtModel, TfliteModel
from nas.tflite.quantisation import FloatLayer, QParams, QuantizedModel, create_random_model
from nas.tflite.reader import parse_model
from nas.tflite.writer import to_tflite
from tests.helpers.export_runs import EVERY_OP_ARCHITECTURE
from tests.helpers.micro import run_micro
from tests.helpers.tflite_builder import TfliteBuilder, build_every_op_model

SHAPE = (32, 32, 3)


@pytest.fixture(scope="module")
def content() -> bytes:
    return to_tflite(create_random_model(lower(EVERY_OP_ARCHITECTURE, PAPER_TASKS)))


@pytest.fixture(scope="module")
def pixels() -> np.ndarray:
    rng = np.random.default_rng(0)
    return (rng.integers(192, size=(150, 1, 1, 3)) + rng.integers(64, size=(150, *SHAPE))).astype(np.uint8)


def create_elementwise_model(kind: str, rng: np.random.Generator) -> QuantizedModel:
    """Return a model that outputs every result of one `kind` operator, with random quantisation parameters."""
    operands = ("a",) if kind == HARD_SWISH else ("a", "b")
    ops = (
        Op("a", CONV, (INPUT,), (SHAPE,), SHAPE),
        Op("b", CONV, (INPUT,), (SHAPE,), SHAPE),
        Op("c", kind, operands, (SHAPE,) * len(operands), SHAPE),
        Op("out", RESHAPE, ("c",), (SHAPE,), (32 * 32 * 3,)),
    )
    a, b = 10 ** rng.uniform(-3, 0, 2)
    c = {HARD_SWISH: a, ADD: a + b, MUL: 100 * a * b}[kind] * 10 ** rng.uniform(-1, 0.5)
    qparams = {name: QParams(scale, int(rng.integers(-128, 128))) for name, scale in zip("abc", (a, b, c), strict=True)}
    layers = {}
    for channel_shift, name in enumerate("ab"):  # each maps the pixels onto its whole int8 range
        scale, zero_point = qparams[name]
        weight = np.roll(np.eye(3, dtype=np.float32), channel_shift, 0)[..., None, None] * 255 * scale
        layers[name] = FloatLayer(weight, np.full(3, (-128 - zero_point) * scale, np.float32))
    qparams |= {INPUT: QParams(1 / 255, -128), "out": qparams["c"]}
    return QuantizedModel(Graph(SHAPE, ops, ("out",)), layers, qparams)


@pytest.mark.parametrize("kind", [HARD_SWISH, ADD, MUL])
def test_elementwise_op_matches_tflite_micro(kind):
    rng = np.random.default_rng(0)
    for _ in range(60):
        content = to_tflite(create_elementwise_model(kind, rng))
        pixels = rng.integers(256, size=(2, *SHAPE), dtype=np.uint8)
        expected = run_micro(content, pixels, outputs=1, arena_bytes=1 << 16)
        assert np.array_equal(TfliteModel(content).run(pixels)[0], expected)


def test_sums_beyond_float32_precision_are_exact():
    ops = (
        Op("sum", CONV, (INPUT,), (SHAPE,), (1, 1, 1), (32, 32)),
        Op("out", RESHAPE, ("sum",), ((1, 1, 1),), (1,)),
    )
    pixels = np.full((4, *SHAPE), 255, np.uint8)
    pixels[:, 0, 0, 0] -= np.arange(4, dtype=np.uint8)
    weight = np.full((1, 3, 32, 32), 127, np.float32)
    weight[0, 0, 0, 0] = 1
    # The bias cancels a sum of 99 million, and the output resolves every unit of the remainder.
    layer = FloatLayer(weight, np.float32([-255 * weight.sum()]))
    qparams = {INPUT: QParams(1, -128), "sum": QParams(1, 0), "out": QParams(1, 0)}
    content = to_tflite(QuantizedModel(Graph(SHAPE, ops, ("out",)), {"sum": layer}, qparams))
    [logits] = TfliteModel(content).run(pixels)
    assert np.diff(logits[:, 0]).tolist() == [-1, -1, -1]
    assert np.array_equal(logits, run_micro(content, pixels, outputs=1, arena_bytes=1 << 16))


def test_outputs_are_independent_of_batch_order(content, pixels):
    model = TfliteModel(content)
    logits = np.hstack(model.run(pixels))
    assert len(np.unique(logits, axis=0)) > 10
    assert np.array_equal(logits[::-1], np.hstack(model.run(pixels[::-1])))


def test_empty_batch_has_empty_outputs(content, pixels):
    assert [logits.shape for logits in TfliteModel(content).run(pixels[:0])] == [(0, 5), (0, 2)]


def test_float_pixels_are_rejected(content, pixels):
    with pytest.raises(ValueError, match="uint8 frames of shape"):
        TfliteModel(content).run(pixels / 255)


def test_corrupt_file_raises_user_error(content):
    for corrupt in (b"", b"not a model at all", content[: len(content) // 2]):
        with pytest.raises(UserError):
            TfliteModel(corrupt)


def test_unsupported_op_raises_user_error():
    with pytest.raises(UserError, match="PAD"):
        TfliteModel(build_every_op_model().to_bytes())


def test_documented_import_path():
    assert runtime.TfliteModel is TfliteModel


@pytest.mark.parametrize(("dtype", "expected"), [("int8", 0.05), ("float32", 100)])
def test_litert_returns_real_values_on_any_thread(dtype, expected):
    builder = TfliteBuilder([4], dtype)
    builder.add_dense(builder.input, 2)  # sums its inputs; as int8, 100 * 0.01 rounds to one step of 0.05
    model = LiteRtModel(parse_model(builder.to_bytes()))
    with ThreadPoolExecutor(2) as pool:
        for [outputs] in pool.map(model.run, [np.full((3, 4), 25, dtype)] * 4):
            assert outputs == pytest.approx(np.full((3, 2), expected))


def test_litert_accepts_bias_with_weight_axis():
    builder = TfliteBuilder([4, 4, 2])
    builder.add_depthwise(builder.input)
    builder.tensors[builder.operators[0].inputs[2]].quantization.quantizedDimension = 3
    [outputs] = LiteRtModel(parse_model(builder.to_bytes())).run(np.zeros((1, 4, 4, 2), np.int8))
    assert outputs.shape == (1, 32)
