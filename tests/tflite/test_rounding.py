"""Both roundings, against the `tflite-micro` wheel, LiteRT, and outputs that were recorded from TFLite Micro."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from nas.inference.loading import load_classifier
from nas.space.lowering import lower
from nas.task import LOGIT_SCALE, PAPER_TASKS
from nas.tflite.interpreter import LiteRtModel, TfliteModel
from nas.tflite.reader import parse_model
from nas.tflite.writer import to_tflite
from tests.helpers.export_runs import EVERY_OP_ARCHITECTURE
from tests.helpers.micro import detect_wheel_rounding, run_micro
from tests.helpers.micro_reference import run_reference
from tests.helpers.networks import build_calibrated_network, generate_smooth_frames

STORED = Path(__file__).parents[1] / "stored"
ROUNDINGS = ("single", "double")
PIXELS = generate_smooth_frames(64, 32, 0)


@pytest.fixture(scope="module")
def model():
    return build_calibrated_network(lower(EVERY_OP_ARCHITECTURE, PAPER_TASKS), 0).to_quantised_model()


@pytest.mark.parametrize("name", ["conv", "depthwise", "add", "mul", "network"])
def test_outputs_match_recorded_tflite_micro(name):
    """The outputs are those of TFLite Micro 0afb624 with CMSIS-NN 8101bfd, on an emulated Cortex-M4."""
    recorded = load_file(STORED / "rounding.safetensors")
    content = recorded[f"{name}.model"].tobytes()
    pixels = recorded[f"{name}.pixels"]
    for rounding in ROUNDINGS:
        expected = recorded[f"{name}.{rounding}"]
        assert np.array_equal(np.hstack(TfliteModel(content, rounding).run(pixels)), expected)
        assert np.array_equal(run_reference(content, pixels, rounding), expected)
    assert not np.array_equal(recorded[f"{name}.single"], recorded[f"{name}.double"])


def test_wheel_matches_only_one_rounding(model):
    content = to_tflite(model, detect_wheel_rounding())
    expected = run_micro(content, PIXELS, outputs=2, arena_bytes=1 << 18)
    for rounding in ROUNDINGS:
        logits = np.hstack(TfliteModel(content, rounding).run(PIXELS))
        assert np.array_equal(logits, run_reference(content, PIXELS, rounding))
        assert np.array_equal(logits, expected) == (rounding == detect_wheel_rounding())


def test_litert_reference_kernels_match_one_rounding(model):
    content = to_tflite(model)
    logits = np.hstack(LiteRtModel(parse_model(content)).run((PIXELS ^ 128).view(np.int8))) / LOGIT_SCALE
    assert sum(np.array_equal(logits, run_reference(content, PIXELS, rounding)) for rounding in ROUNDINGS) == 1


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_standalone_file_keeps_its_rounding(model, tmp_path, rounding):
    content = to_tflite(model, rounding)
    (tmp_path / "model.tflite").write_bytes(content)
    logits = load_classifier(tmp_path / "model.tflite").run_batch((PIXELS ^ 128).view(np.int8))
    assert np.array_equal(np.hstack(logits), run_reference(content, PIXELS, rounding))


@pytest.mark.parametrize("version", ["478f362", "cf8762a"])
def test_stored_export_keeps_double_rounding(version):
    assert TfliteModel((STORED / "exports" / version / "model.tflite").read_bytes()).rounding == "double"
