"""The correspondence between a `Network` and the standard `torch.nn` layers of an export's `model.py`."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from nas.errors import UserError
from nas.model.checkpoints import list_mismatches, remove_key_prefix
from nas.model.network import VARIANCE_FLOOR, Network, get_layer_key, has_variance_floor
from nas.space.graph import Graph, Op

_FIRST_KEY = "stem.conv.weight"
_NORM_KEYS = {"gain": "norm.weight", "bias": "norm.bias", "mean": "norm.running_mean", "variance": "norm.running_var"}


def is_linear_layer(op: Op) -> bool:
    """Return whether `model.py` has the convolution `op` as an `nn.Linear`: it is a classifier or its hidden layer."""
    return not op.has_batch_norm and op.name.startswith(("task", "head"))


def get_variance_floor(network: Network, op: Op) -> float:
    """Return the part of the running variance of `op` that `model.py` has in its epsilon, so that it trains alike."""
    is_included = has_variance_floor(op) and network.get_layer(op).variance.min() >= 0.999 * VARIANCE_FLOOR
    return VARIANCE_FLOOR if is_included else 0


def _view_tensors(network: Network) -> dict[str, Tensor]:
    """Return views of the tensors of `network`, under the keys and in the shapes that `model.py` gives them."""
    views = {}
    for op in network.graph.ops:
        if not op.weight_shape:
            continue
        name = get_layer_key(op.name)
        state = network.get_layer(op).state_dict()
        if op.has_batch_norm:
            views[f"{name}.conv.weight"] = state["weight"]
            views |= {f"{name}.{key}": state[attribute] for attribute, key in _NORM_KEYS.items()}
        else:
            views[f"{name}.weight"] = state["weight"].flatten(1) if is_linear_layer(op) else state["weight"]
            views[f"{name}.bias"] = state["bias"]
    return views


def to_standard_state(network: Network) -> dict[str, Tensor]:
    """Return the state dictionary of the module in the `model.py` of `network`."""
    state = _view_tensors(network)
    for op, layer in network.get_trained_layers():
        if op.has_batch_norm:
            prefix = f"{get_layer_key(op.name)}.norm"
            state[f"{prefix}.running_var"] = (layer.variance - get_variance_floor(network, op)).clamp_min(0)
            state[f"{prefix}.num_batches_tracked"] = torch.tensor(0)
    return state


def from_standard_state(checkpoint: Mapping[str, Tensor], graph: Graph, path: Path) -> Network | None:
    """Return the network of `graph` with the `model.py` weights in `checkpoint`, or None if it has no such weights.

    Raises:
        UserError: They are of another network. The message names `path`, which `checkpoint` was read from.
    """
    state = remove_key_prefix(checkpoint, _FIRST_KEY, path)
    if state is None:
        return None
    network = Network(graph)
    views = _view_tensors(network)
    if mismatches := list_mismatches(state, {key: tuple(view.shape) for key, view in views.items()}):
        raise UserError(
            f"{path}: these weights do not fit this architecture and the data's classes: {mismatches[0]}. "
            "Train the export whose model.py they are from, on data with the same classes"
        )
    for key, view in views.items():
        view.copy_(state[key])
    for op, layer in network.get_trained_layers():
        if has_variance_floor(op):  # `model.py` has it in its epsilon
            layer.variance += VARIANCE_FLOOR
    return network
