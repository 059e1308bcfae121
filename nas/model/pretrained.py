"""ImageNet MobileNetV3 weights, read under timm's or torchvision's names and prepared for slicing and for int8."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from nas.errors import UserError
from nas.model.channels import equalise_relu_ranges, equalise_stem, rescale_filters, sort_channels
from nas.model.checkpoints import list_mismatches, read_checkpoint, remove_key_prefix
from nas.model.hub import download_weights
from nas.model.layers import NORM_EPSILON
from nas.model.network import Network
from nas.model.standard import from_standard_state
from nas.model.storage import get_inheritable_state
from nas.space.architecture import Architecture, Backbone, Head, load_architecture
from nas.space.graph import Op
from nas.space.lowering import lower
from nas.task import PAPER_TASKS, Task

IMAGENET = "imagenet"
NO_WEIGHTS = "none"
_TORCHVISION_NORM_EPSILON = 1e-3
_NORM_KEYS = {"gain": "weight", "bias": "bias", "mean": "running_mean", "variance": "running_var"}


class PretrainedConfig(NamedTuple):
    """A backbone's weights on huggingface.co, and the input normalisation that they were trained with."""

    repository: str
    sha256: str
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    epsilon: float = 1e-5  # of batch norm


PRETRAINED_CONFIGS: dict[Backbone, PretrainedConfig] = {
    "minimal": PretrainedConfig(
        "timm/tf_mobilenetv3_small_minimal_100.in1k",
        "cd877bd7fb69a0247174d6a7f6d5b07657654d08ad397fcefb7330875bedd5ec",
        mean=(0.5, 0.5, 0.5),
        std=(0.5, 0.5, 0.5),
        epsilon=1e-3,
    ),
    "half": PretrainedConfig(
        "timm/mobilenetv3_small_050.lamb_in1k", "2e3f6937afd4b3704450518a2710168775d6c70ebfb7a0e9aaf06200c6fbe0c4"
    ),
    "small": PretrainedConfig(
        "timm/mobilenetv3_small_100.lamb_in1k", "46d2c063b18125884c48937afa4c49e18128869e52e8db96df48bf0a4d7ff697"
    ),
    "large": PretrainedConfig(
        "timm/mobilenetv3_large_100.ra_in1k", "f425af34cc1cead2b5d6211f789a1f30b94835dc32f9c0fcc5a916e4fd2dde85"
    ),
}


@cache
def get_pretrained_architecture(backbone: Backbone) -> Architecture:
    """Return the architecture in which the ImageNet weights of `backbone` were trained."""
    return load_architecture(f"mobilenetv3_{backbone}")


def get_unpruned_architecture(base: Architecture, resolution: int) -> Architecture:
    """Return the pretrained trunk with a linear head at `resolution`, for the backbone and input channels of `base`."""
    changes = {"resolution": resolution, "channels": base.channels, "head": Head()}
    return get_pretrained_architecture(base.backbone).model_copy(update=changes)


def read_module_weights(weights: str, architecture: Architecture, tasks: Sequence[Task]) -> dict[str, Tensor]:
    """Return the state of `architecture` with heads for `tasks`, if `weights` is a checkpoint of its `model.py`.

    The result is empty for any other value of `--weights`.

    Raises:
        UserError: The file is unreadable, or is from the `model.py` of another network.
    """
    if weights.lower() in (IMAGENET, NO_WEIGHTS):
        return {}
    path = Path(weights).expanduser()
    network = from_standard_state(read_checkpoint(path), lower(architecture, tasks), path)
    return network.state_dict() if network else {}


def load_pretrained_state(
    weights: str, backbone: Backbone, *, for_int8: bool = True, rescaled: bool = True
) -> dict[str, Tensor]:
    """Return the inheritable state of a pretrained trunk, with its channels sorted by importance.

    Args:
        weights: `imagenet`, `none` (an empty state), or the path of a checkpoint with timm's or torchvision's keys.
        backbone: The backbone to load. A file may hold any with the same stages: `small` contains `minimal`.
        for_int8: Equalise the channels' activation ranges for per-tensor quantisation.
        rescaled: Normalise the filters' L2 norms, so that one learning rate suits all backbones.

    Raises:
        UserError: The weights cannot be downloaded or read, or belong to another model.
    """
    if weights.lower() == NO_WEIGHTS:
        return {}
    path = _download_weights(backbone) if weights.lower() == IMAGENET else Path(weights).expanduser()
    network, missing_layers = load_backbone(path, backbone)
    sort_channels(network)
    if for_int8:
        if network.graph.ops[0].fused_activation != "relu":
            equalise_stem(network)
        equalise_relu_ranges(network)
    if rescaled:
        rescale_filters(network)
    state = get_inheritable_state(network)
    return {name: tensor for name, tensor in state.items() if not name.startswith(("layers.task", *missing_layers))}


def load_backbone(path: Path, backbone: Backbone) -> tuple[Network, list[str]]:
    """Return the network in the checkpoint at `path`, and the key prefix of its hidden layer if the file lacks that.

    It may be any backbone with the stages of `backbone`: `large` is compatible only with itself, and the others with
    each other.

    Raises:
        UserError: None fits. The message names `path`, and the first tensor that differs from the closest backbone's.
    """
    checkpoint = read_checkpoint(path)
    family = "MobileNetV3-Large" if backbone == "large" else "MobileNetV3-Small"
    timm_state = remove_key_prefix(checkpoint, "conv_stem.weight", path)
    state = timm_state or remove_key_prefix(checkpoint, "features.0.0.weight", path) or checkpoint
    is_torchvision = "features.0.0.weight" in state
    mismatches = {}
    for other in [other for other in PRETRAINED_CONFIGS if (other == "large") == (backbone == "large")]:
        architecture = get_pretrained_architecture(other)
        network = Network(lower(architecture, PAPER_TASKS))
        keys = _map_keys(network, architecture, _get_torchvision_prefixes if is_torchvision else _get_timm_prefixes)
        shapes = {key: tuple(tensor.shape) for key, (op, tensor) in keys.items() if op.source != "hidden"}
        mismatches[other] = list_mismatches(state, shapes)
        if not mismatches[other]:
            has_hidden = all(key in state and state[key].numel() == tensor.numel() for key, (_, tensor) in keys.items())
            config = PRETRAINED_CONFIGS[other]
            if is_torchvision:
                config = PRETRAINED_CONFIGS["small"]._replace(epsilon=_TORCHVISION_NORM_EPSILON)
            for key, (op, tensor) in keys.items():
                if has_hidden or op.source != "hidden":  # fine-tuning scripts often replace the whole classifier
                    tensor.copy_(state[key].reshape(tensor.shape))
            _fold_normalisation(network, config)
            return network, [] if has_hidden else ["layers.hidden"]
    raise UserError(
        f"{path}: these are not {family} weights under timm's or torchvision's names: "
        f"{min(mismatches.values(), key=len)[0]}. "
        f"Use weights of that model, such as huggingface.co/{PRETRAINED_CONFIGS[backbone].repository}"
    )


def _download_weights(backbone: Backbone) -> Path:
    """Return the path of the verified ImageNet weights of `backbone`. Raises UserError if the download fails."""
    config = PRETRAINED_CONFIGS[backbone]
    option = "--weights PATH" if backbone != "large" else "--weights PATH (--teacher-weights PATH for the teacher)"
    remedy = f"{option}, or train from scratch with --weights none"
    return download_weights(config.repository, sha256=config.sha256, remedy=remedy)


def _get_timm_prefixes(op: Op, architecture: Architecture, has_expansion: bool) -> tuple[str, str]:
    """Return timm's key prefixes for the convolution `op` of `architecture` and for its batch norm.

    `has_expansion` is whether the block of `op` has an expansion layer, which changes timm's names. The second prefix
    is meaningless if `op` has no batch norm.
    """
    block = re.fullmatch(r"s(\d+)b(\d+)\.(.+)", op.source)
    if not block:
        last = f"blocks.{architecture.blocks[-1].stage}.0"
        prefixes = {"stem": ("conv_stem", "bn1"), "last": (f"{last}.conv", f"{last}.bn1"), "hidden": ("conv_head", "")}
        return prefixes[op.source]
    conv, norm = {
        "expand": ("conv_pw", 1),
        "depthwise": ("conv_dw", 1 + has_expansion),
        "project": ("conv_pwl" if has_expansion else "conv_pw", 2 + has_expansion),
        "se.reduce": ("se.conv_reduce", 0),
        "se.expand": ("se.conv_expand", 0),
    }[block[3]]
    prefix = f"blocks.{int(block[1]) - 1}.{int(block[2]) - 1}"
    return f"{prefix}.{conv}", f"{prefix}.bn{norm}"


def _get_torchvision_prefixes(op: Op, architecture: Architecture, has_expansion: bool) -> tuple[str, str]:
    """Return torchvision's key prefixes for the convolution `op` of `architecture` and for its batch norm.

    `has_expansion` is whether the block of `op` has an expansion layer. The second prefix is meaningless if `op` has no
    batch norm.
    """
    match = re.fullmatch(r"s(\d+)b(\d+)\.(.+)", op.source)
    if not match:
        index = 0 if op.source == "stem" else len(architecture.blocks) + 1
        return ("classifier.0", "") if op.source == "hidden" else (f"features.{index}.0", f"features.{index}.1")
    block_number = sum(block.stage < int(match[1]) for block in architecture.blocks) + int(match[2])
    se_index = has_expansion + 1
    module = {
        "expand": "0.0",
        "depthwise": f"{int(has_expansion)}.0",
        "se.reduce": f"{se_index}.fc1",
        "se.expand": f"{se_index}.fc2",
        "project": f"{se_index + architecture.blocks[block_number - 1].se}.0",
    }[match[3]]
    conv = f"features.{block_number}.block.{module}"
    return conv, f"{conv.removesuffix('.0')}.1"


def _map_keys(
    network: Network, architecture: Architecture, get_prefixes: Callable[[Op, Architecture, bool], tuple[str, str]]
) -> dict[str, tuple[Op, Tensor]]:
    """Return each tensor of `network`, except its classifiers', with its op, by its key under `get_prefixes`."""
    op_names = {op.name for op in network.graph.ops}
    tensors: dict[str, tuple[Op, Tensor]] = {}
    for op, layer in network.get_trained_layers():
        if not op.name.startswith("task"):
            conv, norm = get_prefixes(op, architecture, f"{op.name.split('.')[0]}.expand" in op_names)
            norm_keys = {name: f"{norm}.{suffix}" for name, suffix in _NORM_KEYS.items()}
            keys = {"weight": f"{conv}.weight"} | (norm_keys if op.has_batch_norm else {"bias": f"{conv}.bias"})
            state = layer.state_dict()
            tensors |= {key: (op, state[name]) for name, key in keys.items()}
    return tensors


@torch.no_grad()
def _fold_normalisation(network: Network, config: PretrainedConfig) -> None:
    """Fold the input normalisation and batch-norm epsilon of `config` into `network`, which then takes 0..1 pixels."""
    for op, layer in network.get_trained_layers():
        if op.has_batch_norm:
            layer.variance += config.epsilon - NORM_EPSILON
    stem = network.get_layer(network.graph.ops[0])
    stem.weight /= torch.tensor(config.std)[:, None, None]
    stem.mean += (stem.weight * torch.tensor(config.mean)[:, None, None]).sum((1, 2, 3))
