import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from nas.errors import UserError
from nas.export.check import check_scores
from nas.export.onnx import to_onnx
from nas.export.torch_module import generate_module_files
from nas.inference.onnx import OnnxModel
from nas.model.pretrained import read_module_weights
from nas.model.storage import build_network
from nas.scoring.records import Evaluation
from nas.space.architecture import Head, load_architecture
from nas.space.lowering import lower
from nas.task import Task
from tests.helpers.export_runs import EVERY_OP_ARCHITECTURE, MINIMAL_ARCHITECTURE
from tests.helpers.networks import build_calibrated_network, generate_smooth_frames

TASKS = (Task('a"""b\n', ("größe", "it's\\")), Task("pool", ("x", "y", "z")))
ARCHITECTURES = {
    "every_op": EVERY_OP_ARCHITECTURE,
    "grey": MINIMAL_ARCHITECTURE.model_copy(
        update={"channels": 1, "head": Head(kind="projection", width=32, shared=False)}
    ),
    "half": load_architecture("mobilenetv3_half").model_copy(update={"resolution": 32}),
}
FRAMES = generate_smooth_frames(8, 32, 1)
PIXELS = torch.from_numpy(FRAMES).permute(0, 3, 1, 2) / 255


def write_module(directory, architecture):
    network = build_calibrated_network(lower(architecture, TASKS), 0).to_float_network()
    for name, content in generate_module_files(network, TASKS, "RGB; divide by 255").items():
        (directory / name).write_bytes(content)
    return network, runpy.run_path(str(directory / "model.py"))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_module_matches_onnx(name, tmp_path):
    network, namespace = write_module(tmp_path, ARCHITECTURES[name])
    expected = OnnxModel(to_onnx(network.to_quantised_model(), TASKS)).run(FRAMES)
    with torch.no_grad():
        assert np.hstack(namespace["load_model"]()(PIXELS)) == pytest.approx(np.hstack(expected), abs=1e-3)
    assert namespace["CLASSES"] == {task.name: task.classes for task in TASKS}


def test_module_trains_as_the_network_does(tmp_path):
    network, namespace = write_module(tmp_path, EVERY_OP_ARCHITECTURE)
    model = namespace["load_model"]().train()
    leaf_types = {type(module) for module in model.modules() if not list(module.children())}
    assert leaf_types == {nn.Conv2d, nn.BatchNorm2d, nn.Linear, nn.ZeroPad2d, nn.Identity}
    for module in (model, network.train()):
        module(PIXELS)[0].square().sum().backward()
    torch.testing.assert_close(model.stem.conv.weight.grad, network.layers["stem"].weight.grad, atol=1e-3, rtol=1e-2)


def test_hard_swish_weights_round_trip(tmp_path):
    network, _ = write_module(tmp_path, EVERY_OP_ARCHITECTURE)
    assert "eps=0.03" in (tmp_path / "model.py").read_text()
    state = read_module_weights(str(tmp_path / "model_torch.safetensors"), EVERY_OP_ARCHITECTURE, TASKS)
    torch.testing.assert_close(build_network(network.graph, state).eval()(PIXELS), network.eval()(PIXELS))


def test_fine_tuned_weights_are_accepted_back(tmp_path):
    _, namespace = write_module(tmp_path, ARCHITECTURES["grey"])
    model = namespace["load_model"]().train()
    torch.hstack(model(PIXELS)).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    torch.save(model.state_dict(), tmp_path / "tuned.pth")
    state = read_module_weights(str(tmp_path / "tuned.pth"), ARCHITECTURES["grey"], TASKS)
    network = build_network(lower(ARCHITECTURES["grey"], TASKS), state).eval()
    torch.testing.assert_close(tuple(network(PIXELS)), model.eval()(PIXELS), atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match=r"stem\.conv\.weight has shape \[8, 1, 3, 3\]"):
        read_module_weights(str(tmp_path / "tuned.pth"), EVERY_OP_ARCHITECTURE, TASKS)


@pytest.mark.slow
def test_module_is_traced_and_exported_without_nas(tmp_path):
    write_module(tmp_path, EVERY_OP_ARCHITECTURE)
    script = """
import sys
sys.modules["nas"] = None
import torch
from model import load_model
model = load_model()
pixels = torch.rand(2, 3, 32, 32)
for converted in (torch.fx.symbolic_trace(model), torch.export.export(model, (pixels,)).module()):
    torch.testing.assert_close(converted(pixels), model(pixels))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("float_score", "int8_onnx_score", "expected_count"), [(0.885, 0.9, 0), (0.842, 0.89, 1), (0.842, 0.91, 2)]
)
def test_forms_over_a_point_from_tflite_get_a_warning(float_score, int8_onnx_score, expected_count):
    warnings = check_scores(Evaluation(score=0.892, float_score=float_score, int8_onnx_score=int8_onnx_score))
    assert [warning.code for warning in warnings] == ["exported_scores_differ"] * expected_count
