"""Reading other programs' weight files, and matching their tensors to a model's."""

import pickle
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from zipfile import BadZipFile

import torch
from torch import Tensor

from nas.errors import UserError
from nas.model.storage import read_tensors

_TORCH_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".tar")


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Return every tensor in the safetensors, PyTorch or Lightning file at `path`. No code in the file is run.

    The keys of nested dictionaries are joined with dots, as in `state_dict.model.conv_stem.weight`.

    Raises:
        UserError: The file is unreadable, or holds objects other than tensors and plain values.
    """
    if path.suffix.lower() not in _TORCH_SUFFIXES:
        return read_tensors(path)
    try:
        with torch.serialization.safe_globals([Namespace]):  # training scripts store their arguments in one
            return _flatten_tensors(torch.load(path, map_location="cpu", weights_only=True))
    except OSError as error:
        raise UserError(f"{path}: cannot read it as weights: {error.strerror}") from error
    except (pickle.UnpicklingError, RuntimeError, EOFError, BadZipFile, LookupError, ValueError) as error:
        raise UserError(
            f"{path}: cannot read it with torch.load(weights_only=True), so it is damaged or holds Python objects; "
            "save only the weights, with torch.save(model.state_dict(), path)"
        ) from error


def _flatten_tensors(value: object, key: str = "") -> dict[str, Tensor]:
    """Return the tensors in the nested dictionaries `value`, whose own key is `key`, by their dotted keys."""
    if isinstance(value, Tensor):
        return {key: value}
    tensors: dict[str, Tensor] = {}
    if isinstance(value, Mapping):
        for name, item in value.items():
            tensors |= _flatten_tensors(item, f"{key}.{name}" if key else str(name))
    return tensors


def remove_key_prefix(state: Mapping[str, Tensor], first_key: str, path: Path) -> dict[str, Tensor] | None:
    """Return the tensors of the model in `state` that has the key `first_key`, without its wrappers' key prefix.

    Lightning, `DataParallel` and `torch.compile` each add a prefix. The result is None if no key matches.

    Raises:
        UserError: The file at `path`, which `state` is from, holds several such models with different weights.
    """
    prefixes = [key.removesuffix(first_key) for key in state if f".{key}".endswith(f".{first_key}")]
    if not prefixes:
        return None
    # A submodule can have the same key: every block of a ResNet has `conv1.weight`.
    prefixes = [
        prefix for prefix in prefixes if not any(prefix.startswith(other) for other in set(prefixes) - {prefix})
    ]
    models = {
        prefix: {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
        for prefix in prefixes
    }
    first_prefix, *other_prefixes = prefixes
    for prefix in other_prefixes:
        if not torch.equal(models[prefix][first_key], models[first_prefix][first_key]):
            raise UserError(
                f"{path}: it holds several models, under the keys {first_prefix}* and {prefix}*; "
                "save the one to use, with torch.save(model.state_dict(), path)"
            )
    return models[first_prefix]


def list_mismatches(state: Mapping[str, Tensor], expected_shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Return, in the order of `expected_shapes`, a phrase for each key that `state` lacks or has in another shape."""
    mismatches = []
    for key, shape in expected_shapes.items():
        if key not in state:
            mismatches.append(f"{key}, of shape {list(shape)}, is missing")
        elif tuple(state[key].shape) != tuple(shape):
            mismatches.append(f"{key} has shape {list(state[key].shape)}, expected {list(shape)}")
    return mismatches
