import re

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import load_file

from nas.errors import UserError
from nas.model.hub import download_weights
from nas.model.teacher import TimmTeacher, get_timm_name, load_timm_state
from nas.task import PAPER_TASKS

RESNET = "resnet18.a1_in1k"


@pytest.mark.parametrize("teacher", [f"timm:{RESNET}", f"timm:timm/{RESNET}", f"timm:{RESNET} file 0123"])
def test_model_name_is_parsed(teacher):
    assert get_timm_name(teacher) == RESNET


def test_features_equal_timm_and_cached_weights_need_no_download(monkeypatch):
    reference = timm.create_model(RESNET).eval()
    reference.load_state_dict(load_file(download_weights(f"timm/{RESNET}", remedy="")))
    reference.reset_classifier(0)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    teacher = TimmTeacher(RESNET, PAPER_TASKS, load_timm_state(RESNET, None)).eval()
    pixels = torch.rand(2, 3, 64, 64)
    config = timm.data.resolve_model_data_config(reference)
    mean, std = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
    torch.testing.assert_close(teacher(pixels)[1], teacher.layers["task1"](reference((pixels - mean) / std)))


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext"])
def test_own_checkpoint_loads_and_trains(name, tmp_path):
    model = timm.create_model(name, num_classes=7)
    torch.save({"state_dict": model.state_dict(prefix="model.")}, tmp_path / "last.ckpt")
    teacher = TimmTeacher(name, PAPER_TASKS, load_timm_state(name, str(tmp_path / "last.ckpt")))
    for key, tensor in teacher.trunk.state_dict().items():
        assert torch.equal(tensor, model.state_dict()[key])
    logits = teacher(torch.rand(2, 3, 100, 100))
    assert [tuple(values.shape) for values in logits] == [(2, len(task.classes)) for task in PAPER_TASKS]
    logits[0].sum().backward()
    assert any(parameter.grad is not None for parameter in teacher.trunk.parameters())


def test_fixed_size_model_gets_resized_frames():
    with torch.device("meta"):
        logits = TimmTeacher("swin_tiny_patch4_window7_224", PAPER_TASKS, {})(torch.zeros(2, 3, 96, 96))
    assert [tuple(values.shape) for values in logits] == [(2, len(task.classes)) for task in PAPER_TASKS]


def test_other_models_checkpoint_is_rejected(tmp_path):
    state = timm.create_model("test_resnet").state_dict() | {"layer2.0.conv1.weight": torch.ones(3, 3)}
    torch.save(state, tmp_path / "weights.pth")
    with pytest.raises(UserError, match=re.escape("layer2.0.conv1.weight has shape [3, 3]")):
        load_timm_state("test_resnet", str(tmp_path / "weights.pth"))


@pytest.mark.parametrize(("name", "expected"), [("resnett18", "did you mean resnet18"), ("resnet18.absent", "absent")])
def test_unknown_model_is_rejected(name, expected):
    with pytest.raises(UserError, match=expected):
        load_timm_state(name, None)
