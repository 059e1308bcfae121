import numpy as np
import pytest
import torch

from nas.evaluation.error_analysis import ActivationMapper
from nas.export.onnx import to_onnx
from nas.space.architecture import Block, Head
from nas.space.lowering import lower
from nas.task import PAPER_TASKS
from nas.tflite.quantisation import create_random_model
from tests.helpers.export_runs import EVERY_OP_ARCHITECTURE, MINIMAL_ARCHITECTURE

FRAME = np.random.default_rng(0).integers(0, 256, (32, 32, 3)).astype(np.uint8)


def test_linear_head_gives_class_activation_map():
    architecture = MINIMAL_ARCHITECTURE.model_copy(update={"head": Head(kind="linear", width=None)})
    network = create_random_model(lower(architecture, PAPER_TASKS))
    features = torch.tensor(FRAME).permute(2, 0, 1)[None] / 255
    for op in network.graph.ops[:4]:  # up to the pooling
        weight, bias = map(torch.tensor, network.layers[op.name])
        top, bottom, left, right = op.padding
        features = torch.nn.functional.pad(features, (left, right, top, bottom))
        features = torch.conv2d(features, weight, bias, op.stride, groups=features.shape[1] // weight.shape[1])
        features = features.relu() if op.fused_activation == "relu" else features
    normal, anomaly = network.layers["task1.classifier"].weight[..., 0, 0]
    expected = np.einsum("c,chw->hw", anomaly - normal, features[0].numpy())
    actual = ActivationMapper.from_onnx(to_onnx(network, PAPER_TASKS)).compute_map(FRAME, 1, 1, 0)
    assert actual * actual.size == pytest.approx(expected - expected.mean(), abs=0.02 * float(np.ptp(expected)))


def test_1x1_final_feature_map_uses_earlier_layer():
    strided = [Block(stage=stage, kernel=3, expanded=16, width=8, stride=2, activation="relu") for stage in (3, 4, 5)]
    architecture = EVERY_OP_ARCHITECTURE.model_copy(update={"blocks": (*EVERY_OP_ARCHITECTURE.blocks, *strided)})
    network = create_random_model(lower(architecture, PAPER_TASKS))
    activation = ActivationMapper.from_onnx(to_onnx(network, PAPER_TASKS)).compute_map(FRAME, 0, 1, 3)
    assert activation.shape == (4, 4)
    assert np.ptp(activation) > 0


def test_qdq_file_has_no_activation_map():
    network = create_random_model(lower(EVERY_OP_ARCHITECTURE, PAPER_TASKS))
    assert ActivationMapper.from_onnx(to_onnx(network, PAPER_TASKS, quantised=True)) is None
