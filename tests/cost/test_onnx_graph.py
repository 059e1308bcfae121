from pathlib import Path
from random import Random

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from nas.cost.budget import Budget, load_budget
from nas.cost.onnx_graph import read_onnx_graph
from nas.cost.profile import profile
from nas.errors import UserError
from nas.export.onnx import to_onnx
from nas.space.lowering import lower
from nas.space.space import load_space
from nas.task import PAPER_TASKS
from nas.tflite.quantisation import create_random_model
from nas.tflite.writer import to_tflite

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class NormalisedNetwork(nn.Module):
    """Takes NHWC pixels, normalises them, and has a hard swish that is written out."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8))
        self.body = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, 1, 1, groups=8), activation)
        self.classifier = nn.Linear(8, 4)

    def forward(self, pixels):
        x = self.stem((pixels.permute(0, 3, 1, 2) - 0.5) / 0.25)
        x = self.body(x * nn.functional.relu6(x + 3) / 6).mean((2, 3), keepdim=True)
        return self.classifier(x.view(x.size(0), -1)).softmax(1)


def export_network(path: Path, activation: nn.Module, dynamic_axes: tuple[int, ...] = (0,)) -> Path:
    options = {"input_names": ["x"], "dynamic_axes": {"x": {axis: f"n{axis}" for axis in dynamic_axes}}}
    torch.onnx.export(NormalisedNetwork(activation).eval(), torch.zeros(1, 16, 16, 3), path, dynamo=False, **options)
    return path


@pytest.mark.parametrize(
    ("space_name", "target", "seed"),
    [
        *[("mobilenetv3_small", "stm32h743_tflm", seed) for seed in range(3)],
        ("mobilenetv3_minimal", "cortex_m55_tflm", 0),
        ("mobilenetv3_minimal", "ethos_u55_128", 1),
    ],
)
def test_estimate_is_within_5_percent_of_tflite(tmp_path, space_name, target, seed):
    space = load_space(space_name)
    model = create_random_model(lower(space.build_architecture(space.sample_any_size(Random(seed))), PAPER_TASKS))
    (tmp_path / "model.onnx").write_bytes(to_onnx(model, PAPER_TASKS))
    (tmp_path / "model.tflite").write_bytes(to_tflite(model))
    budget = load_budget({"target": target})
    estimate = profile(tmp_path / "model.onnx", budget).cost
    expected = profile(tmp_path / "model.tflite", budget).cost
    assert (estimate.is_estimate, expected.is_estimate, estimate.unsupported_ops) == (True, False, ())
    for key in ("latency_ms", "sram_kib", "flash_kib", "macs"):
        assert getattr(estimate, key) == pytest.approx(getattr(expected, key), rel=0.05)


def test_torch_patterns_map_to_tflite_operators(tmp_path):
    graph = read_onnx_graph(export_network(tmp_path / "model.onnx", nn.ReLU6()))
    assert [(op.kind, op.shape) for op in graph.ops] == [
        ("PAD", (18, 18, 3)),
        ("CONV_2D", (8, 8, 8)),
        ("HARD_SWISH", (8, 8, 8)),
        ("MAX_POOL_2D", (4, 4, 8)),
        ("DEPTHWISE_CONV_2D", (4, 4, 8)),
        ("AVERAGE_POOL_2D", (1, 1, 8)),
        ("CONV_2D", (1, 1, 4)),
        ("SOFTMAX", (1, 1, 4)),
        ("RESHAPE", (4,)),
    ]


def test_unsupported_operator_is_named(tmp_path):
    path = export_network(tmp_path / "model.onnx", nn.Tanh())
    result = profile(path, Budget())
    assert (result.cost.unsupported_ops, result.fits) == (("Tanh",), False)
    with pytest.raises(UserError, match="Tanh"):
        profile(path, load_budget("capsule_npu"))


def test_dynamic_size_requires_resolution(tmp_path):
    path = export_network(tmp_path / "model.onnx", nn.ReLU(), dynamic_axes=(0, 1, 2))
    assert read_onnx_graph(path, resolution=48).input_shape == (48, 48, 3)
    with pytest.raises(UserError, match="--resolution"):
        read_onnx_graph(path)


@pytest.mark.parametrize("content", [b"", b"not a model"])
def test_invalid_file_is_rejected(tmp_path, content):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(UserError, match=r"model\.onnx"):
        read_onnx_graph(tmp_path / "model.onnx")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dynamo"), [("mobilenetv3_small_050", True), ("tf_efficientnet_lite0", False)])
def test_timm_model_has_torch_mac_count(tmp_path, name, dynamo):
    import timm

    network = timm.create_model(name, num_classes=5).eval()
    example = torch.zeros(1, 3, 64, 64)
    torch.onnx.export(network, example, tmp_path / "model.onnx", dynamo=dynamo, verbose=False)
    result = profile(tmp_path / "model.onnx", Budget())
    with FlopCounterMode(display=False) as counter:
        network(example)
    assert (2 * result.cost.macs, result.cost.unsupported_ops) == (counter.get_total_flops(), ())
