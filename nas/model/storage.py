"""A network's weights: stored as safetensors files, and inherited from the first channels of another network."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from nas.errors import UserError
from nas.model.layers import adapt_input_channels, crop_to_shape
from nas.model.network import Network, get_layer_key
from nas.space.graph import INPUT, Graph

_STEP_FRACTION_KEY = "share_of_steps"  # in a file's metadata


def state_to_safetensors(state: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Return the tensors of `state`, with `metadata`, in the safetensors format."""
    return save({name: tensor.detach().cpu().contiguous() for name, tensor in state.items()}, metadata)


def module_to_safetensors(module: nn.Module, *, step_fraction: float = 1.0) -> bytes:
    """Return the state of `module` as safetensors. `step_fraction` is the completed fraction of its training steps.

    The fraction is stored in the file's metadata if it is below 1.
    """
    metadata = {_STEP_FRACTION_KEY: str(step_fraction)} if step_fraction < 1 else None
    return state_to_safetensors(module.state_dict(), metadata)


@contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    """Convert an I/O or safetensors error inside the block to a UserError that names `path`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path}: cannot read it as safetensors weights: {error}") from error


def read_step_fraction(path: Path) -> float:
    """Return the completed fraction of training steps of the weights at `path`. Raises UserError if unreadable.

    It is 1 if the file's metadata records none.
    """
    with _convert_read_errors(path), safe_open(path, "pt") as file:
        return float((file.metadata() or {}).get(_STEP_FRACTION_KEY, 1))


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return the tensors of the safetensors file `path`. Raises UserError if it is unreadable."""
    with _convert_read_errors(path):
        return load_file(path)


def load_network(path: Path, graph: Graph) -> Network:
    """Return a network for `graph` with the weights at `path`, in evaluation mode.

    Raises:
        UserError: The file is unreadable, or its tensors do not match `graph`.
    """
    network = Network(graph)
    state = read_tensors(path)
    network.float_statistics = state.get("float_statistics")
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        raise UserError(f"{path}: these weights belong to another architecture") from error
    return network.eval()


def get_inheritable_state(network: Network) -> dict[str, Tensor]:
    """Return the trained tensors of `network`, keyed by each op's `source`, as `inherit_weights` reads them."""
    return {
        f"layers.{get_layer_key(op.source)}.{name}": tensor
        for op, layer in network.get_trained_layers()
        for name, tensor in layer.state_dict().items()
    }


@torch.no_grad()
def inherit_weights(network: Network, source: Mapping[str, Tensor]) -> list[str]:
    """Copy into `network` the part of each of its layers that the inheritable state `source` has.

    A layer is looked up by its op's name, and then by its op's `source`.

    Returns the names of the layers that are missing or smaller in `source`. Their remaining weights stay randomly
    initialised, except that those of an inherited output channel are zeroed, so that its output is unchanged.
    """
    incomplete_layers: dict[str, None] = {}
    for op, layer in network.get_trained_layers():
        for name, tensor in layer.state_dict().items():
            name_key, source_key = (f"layers.{get_layer_key(layer_name)}.{name}" for layer_name in (op.name, op.source))
            source_tensor = source.get(name_key, source.get(source_key))
            if source_tensor is None:
                incomplete_layers[op.source] = None
                continue
            if INPUT in op.inputs and name == "weight":
                source_tensor = adapt_input_channels(source_tensor, tensor.shape[1])
            shared_shape = tuple(map(min, tensor.shape, source_tensor.shape, strict=True))
            if shared_shape != tensor.shape:
                incomplete_layers[op.source] = None
                tensor[: shared_shape[0]] = 0
            crop_to_shape(tensor, shared_shape).copy_(crop_to_shape(source_tensor, shared_shape))
    return list(incomplete_layers)


def build_network(graph: Graph, source: Mapping[str, Tensor], *, frozen: tuple[str, ...] = ()) -> Network:
    """Return a network for `graph` that inherits from `source`. Layers with a prefix in `frozen` are not trained.

    `source` holds tensors by layer key, as `get_inheritable_state` returns them. Each layer copies the leading channels
    and central taps that it shares with its source layer. Layers that `source` lacks stay randomly initialised.
    """
    network = Network(graph)
    inherit_weights(network, source)
    for op, layer in network.get_trained_layers():
        layer.requires_grad_(not op.name.startswith(frozen))
    return network
