import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from nas.export.check import run_torch
from nas.export.onnx import to_onnx
from nas.inference.onnx import OnnxModel
from nas.space.lowering import lower
from nas.task import LOGIT_SCALE, Task
from tests.helpers.export_runs import EVERY_OP_ARCHITECTURE
from tests.helpers.networks import build_calibrated_network, generate_smooth_frames

# Named like the input and like layers.
TASKS = (Task("input", ("größe", 'a"b')), Task("pool", ("x", "y", "z")), Task("stem.weight", ("0", "1")))


@pytest.fixture(scope="module")
def network():
    return build_calibrated_network(lower(EVERY_OP_ARCHITECTURE, TASKS), 0)


def test_float_outputs_equal_torch(network):
    model = OnnxModel(to_onnx(network.to_quantised_model(), TASKS))
    pixels = generate_smooth_frames(150, 32, 1)
    assert np.hstack(model.run(pixels)) == pytest.approx(run_torch(network, pixels, quantised=False), abs=1e-4)
    assert [logits.shape for logits in model.run(pixels[:0])] == [(0, 2), (0, 3), (0, 2)]


def test_qdq_outputs_match_int8_simulation(network):
    deployed = network.to_quantised_model()
    pixels = generate_smooth_frames(32, 32, 1)
    content = to_onnx(deployed, TASKS, quantised=True)
    steps = np.hstack(OnnxModel(content).run(pixels)) / LOGIT_SCALE
    assert np.array_equal(steps, steps.round())
    assert np.abs(steps - run_torch(network, pixels, quantised=True) / LOGIT_SCALE).mean() < 0.5


def test_qdq_file_stores_trained_scales(network):
    deployed = network.to_quantised_model()
    content = to_onnx(deployed, TASKS, quantised=True)
    constants = {
        tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load_from_string(content).graph.initializer
    }
    for name, quant in deployed.qparams.items():
        assert (constants[f"{name}.scale"], constants[f"{name}.zero_point"]) == (
            np.float32(quant.scale),
            quant.zero_point,
        )
    assert constants["last.weight.steps"].dtype == np.int8


@pytest.mark.parametrize("quantised", [False, True])
def test_file_is_valid_and_has_metadata(network, quantised):
    model = onnx.load_from_string(to_onnx(network.to_quantised_model(), TASKS, quantised=quantised, simulated=True))
    onnx.checker.check_model(model, full_check=True)
    assert [output.name for output in model.graph.output] == [task.name for task in TASKS]
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert json.loads(metadata["classes"]) == {task.name: list(task.classes) for task in TASKS}
    assert "resize to 32×32 with Pillow's bilinear filter" in metadata["preprocessing"]
    assert metadata["simulated"] == "true"
