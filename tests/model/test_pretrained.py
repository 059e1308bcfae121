import re
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import save_file
from torchvision import models

from nas.errors import UserError
from nas.model.channels import equalise_relu_ranges, equalise_stem, rescale_filters, sort_channels
from nas.model.network import Network
from nas.model.pretrained import load_backbone, load_pretrained_state
from nas.space.architecture import load_architecture
from nas.space.graph import INPUT
from nas.space.lowering import lower
from nas.task import PAPER_TASKS
from nas.training.augmentation import normalise_pixels
from tests.helpers.networks import generate_smooth_frames

BACKBONES = ["small", "large"]
# At 2^n + 1 px every feature map has an odd size, so TFLite's padding equals torchvision's.
RESOLUTION = 65
PIXELS = normalise_pixels(torch.from_numpy(generate_smooth_frames(16, RESOLUTION, 0)))
PIXELS[:, :, [0, -1]] = PIXELS[:, :, :, [0, -1]] = 0


def build_torchvision_model(backbone):
    """Return torchvision's model with random weights and calibrated batch-norm statistics."""
    torch.manual_seed(0)
    model = getattr(models, f"mobilenet_v3_{backbone}")()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.data.uniform_(0.1, 2)
            module.bias.data.normal_(0.5, 0.3)
    model.features[0][0].padding = (0, 0)
    model(pad_and_normalise(PIXELS))
    return model.eval()


def pad_and_normalise(pixels):
    padded = torch.nn.functional.pad(pixels, (1, 1, 1, 1))
    mean = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
    std = torch.tensor([0.229, 0.224, 0.225])[:, None, None]
    return (padded - mean) / std


def import_state(state, backbone):
    with TemporaryDirectory() as directory:
        torch.save(state, Path(directory, "weights.pth"))
        imported, _ = load_backbone(Path(directory, "weights.pth"), backbone)
    architecture = load_architecture(f"mobilenetv3_{backbone}").model_copy(update={"resolution": RESOLUTION})
    network = Network(lower(architecture, PAPER_TASKS))
    network.load_state_dict(imported.state_dict())
    return network.eval()


def import_torchvision_model(backbone) -> tuple[torch.nn.Module, Network]:
    model = build_torchvision_model(backbone)
    return model, import_state(model.state_dict(), backbone)


@torch.no_grad()
def compute_tensor(network: Network, name):
    tensors = {INPUT: PIXELS}
    for op in network.graph.ops:
        tensors[op.name] = network.run_op(op, *(tensors[source] for source in op.inputs))
        if op.name == name:
            return tensors[name]
    raise KeyError(name)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_imported_weights_match_torchvision(backbone):
    model, network = import_torchvision_model(backbone)
    with torch.no_grad():
        expected = model.classifier[:2](model.features(pad_and_normalise(PIXELS)).mean((2, 3)))
    torch.testing.assert_close(compute_tensor(network, "head.hswish").flatten(1), expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("reparameterise", [sort_channels, equalise_relu_ranges])
def test_sorting_and_equalising_preserve_outputs(backbone, reparameterise):
    _, network = import_torchvision_model(backbone)
    before = compute_tensor(network, "task0.logits")
    hidden_before = compute_tensor(network, "s2b1.expand")
    reparameterise(network)
    after = compute_tensor(network, "task0.logits")
    torch.testing.assert_close(after, before, atol=1e-2, rtol=0)  # batch norm's epsilon causes a small difference
    assert not torch.allclose(compute_tensor(network, "s2b1.expand"), hidden_before, atol=0.1)


def test_rescaling_normalises_filters_and_preserves_outputs():
    _, network = import_torchvision_model("small")
    before = compute_tensor(network, "task0.logits")
    rescale_filters(network)
    torch.testing.assert_close(compute_tensor(network, "task0.logits"), before, atol=1e-2, rtol=0)
    norms = [
        network.get_layer(op).weight.flatten(1).norm(dim=1).median() for op in network.graph.ops if op.has_batch_norm
    ]
    # The tolerance is for dead channels, which are not rescaled.
    torch.testing.assert_close(torch.stack(norms), torch.ones(len(norms)), atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("backbone", "name"), [("minimal", "tf_mobilenetv3_small_minimal_100"), ("half", "mobilenetv3_small_050")]
)
def test_compatible_backbone_is_detected_and_matches_timm(backbone, name, tmp_path):
    torch.manual_seed(0)
    model = timm.create_model(name)
    config = timm.get_pretrained_cfg(name)
    mean, std = (torch.tensor(values)[:, None, None] for values in (config.mean, config.std))
    model.conv_stem = torch.nn.Conv2d(3, 16, 3, 2, bias=False)  # the padding is in its input, where 0 is black
    inputs = (torch.nn.functional.pad(PIXELS, (1, 1, 1, 1)) - mean) / std
    torch.optim.swa_utils.update_bn([inputs], model)
    with torch.no_grad():
        expected = model.eval().forward_head(model.forward_features(inputs), pre_logits=True)
    network = import_state(model.state_dict(), backbone)
    actual = compute_tensor(network, "head" if backbone == "minimal" else "head.hswish")
    torch.testing.assert_close(actual.flatten(1), expected, atol=2e-3, rtol=2e-3)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    state = load_pretrained_state(str(tmp_path / "model.safetensors"), "small")
    assert len(state["layers.last.weight"]) == load_architecture(f"mobilenetv3_{backbone}").last_width


def test_stem_equalisation_evens_variances_and_preserves_features():
    _, network = import_torchvision_model("small")
    before = compute_tensor(network, "stem.hswish").transpose(0, 1).flatten(1)
    equalise_stem(network)
    after = compute_tensor(network, "stem.hswish").transpose(0, 1).flatten(1)
    assert before.std(1).max() / before.std(1).min() > 8
    assert after.std(1).max() / after.std(1).min() < 2.5
    assert min(torch.corrcoef(torch.stack(pair))[0, 1] for pair in zip(before, after, strict=True)) > 0.9


def test_weight_file_loads_only_for_its_backbone(tmp_path):
    state = timm.create_model("mobilenetv3_small_100").state_dict()
    save_file({name: value.contiguous() for name, value in state.items()}, tmp_path / "small.safetensors")
    pretrained_state = load_pretrained_state(str(tmp_path / "small.safetensors"), "small")
    assert pretrained_state["layers.stem.weight"].shape == (16, 3, 3, 3)
    with pytest.raises(UserError, match="not MobileNetV3-Large"):
        load_pretrained_state(str(tmp_path / "small.safetensors"), "large")


def test_no_weights_give_empty_state():
    assert load_pretrained_state("none", "small") == {}


def test_missing_weight_file_is_named(tmp_path):
    with pytest.raises(UserError, match=re.escape("absent.safetensors")):
        load_pretrained_state(str(tmp_path / "absent.safetensors"), "small")


def test_download_error_names_alternatives(monkeypatch):
    def fail_download(*_):
        raise OSError("offline") from ConnectionError("certificate verify failed")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)
    with pytest.raises(UserError, match=r"certificate verify failed.*--weights PATH.*--weights none"):
        load_pretrained_state("imagenet", "small")


def test_changed_download_is_rejected(monkeypatch, tmp_path):
    save_file(timm.create_model("mobilenetv3_small_100").state_dict(), tmp_path / "model.safetensors")
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: str(tmp_path / "model.safetensors"))
    with pytest.raises(UserError, match="SHA-256"):
        load_pretrained_state("imagenet", "small")


@pytest.fixture(scope="module")
def small_state():
    return models.mobilenet_v3_small().state_dict()


def add_prefix(state, prefix):
    return {prefix + key: tensor for key, tensor in state.items()}


@pytest.mark.parametrize("prefix", ["model.", "module._orig_mod.backbone."])
def test_lightning_checkpoint_loads(small_state, prefix, tmp_path):
    checkpoint = {
        "epoch": 3,
        "state_dict": add_prefix(small_state, prefix) | {"loss.weight": torch.ones(2)},
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(3)}}}],
        "hyper_parameters": Namespace(lr=0.1),
    }
    torch.save(checkpoint, tmp_path / "last.ckpt")
    network, missing_layers = load_backbone(tmp_path / "last.ckpt", "minimal")
    assert torch.equal(network.layers["last"].weight, small_state["features.12.0.weight"])
    assert not missing_layers


def test_replaced_classifier_is_not_inherited(small_state, tmp_path):
    state = small_state | {"classifier.0.weight": torch.ones(5, 576), "classifier.0.bias": torch.ones(5)}
    torch.save(state, tmp_path / "weights.pth")
    layers = {key.split(".")[1] for key in load_pretrained_state(str(tmp_path / "weights.pth"), "small")}
    assert "last" in layers
    assert "hidden" not in layers


def test_mismatch_names_first_key_and_shapes(small_state, tmp_path):
    changes = {"features.2.block.1.0.weight": torch.ones(72, 1, 7, 7), "features.12.0.weight": torch.ones(1)}
    torch.save(small_state | changes, tmp_path / "weights.pth")
    expected = "features.2.block.1.0.weight has shape [72, 1, 7, 7], expected [72, 1, 3, 3]"
    with pytest.raises(UserError, match=re.escape(expected)):
        load_backbone(tmp_path / "weights.pth", "minimal")


def test_checkpoint_with_two_models_is_rejected(small_state, tmp_path):
    torch.save({"model": small_state, "ema": models.mobilenet_v3_small().state_dict()}, tmp_path / "weights.pth")
    with pytest.raises(UserError, match=r"model\.\* and ema\.\*"):
        load_backbone(tmp_path / "weights.pth", "small")


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_checkpoint_runs_no_code(tmp_path):
    torch.save({"state_dict": CreatesFileWhenUnpickled(tmp_path / "created")}, tmp_path / "weights.ckpt")
    with pytest.raises(UserError, match="weights_only"):
        load_backbone(tmp_path / "weights.ckpt", "small")
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("content", [b"", b"not weights", b"PK\x03\x04 truncated"])
def test_damaged_checkpoint_is_named(content, tmp_path):
    (tmp_path / "weights.pth").write_bytes(content)
    with pytest.raises(UserError, match=re.escape("weights.pth")):
        load_backbone(tmp_path / "weights.pth", "small")
