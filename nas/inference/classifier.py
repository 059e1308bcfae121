"""A format-independent description of an image classifier file: one image input, and some output vectors."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from nas.cost.cost import CountedCost
from nas.errors import UserError
from nas.messages import Message
from nas.tflite.quantisation import QParams

OutputKind = Literal["logits", "probabilities"]

_MIN_IMAGE_SIZE = 8
_MAX_IMAGE_SIZE = 8192
_MAX_ASPECT_RATIO = 2


class InputSpec(NamedTuple):
    """The size, layout and element type of a classifier's image input."""

    width: int
    height: int
    channels: int
    dtype: np.dtype
    channels_first: bool
    quantisation: QParams  # of an integer input


class OutputSpec(NamedTuple):
    """One output vector of a classifier."""

    name: str
    size: int
    kind: OutputKind | None  # None if the last operators do not determine it
    scale: float = 0  # the quantisation step; 0 for a float output
    classes: tuple[str, ...] = ()  # empty unless the file names them


@dataclass(frozen=True)
class Classifier:
    """A loaded `.tflite` or `.onnx` image classifier.

    Attributes:
        input_spec: The image input.
        output_specs: The outputs, in the file's order.
        run_batch: Maps a batch in the layout and type of `input_spec` to a (frames, size) array per output. The values
            are real numbers, except that the int8 logits of a `nas export` file stay int8. It is thread-safe.
        counted_cost: The parameters and MACs of its convolutions and fully connected layers.
        is_nas_export: Whether `nas export` wrote the file.
        warnings: Limits on how exactly the file is run.
    """

    input_spec: InputSpec
    output_specs: tuple[OutputSpec, ...]
    run_batch: Callable[[np.ndarray], list[np.ndarray]]
    counted_cost: CountedCost
    is_nas_export: bool
    warnings: tuple[Message, ...] = ()


def parse_input_spec(shape: Iterable[int], dtype: np.dtype, quantisation: QParams | None = None) -> InputSpec:
    """Interpret a model's input tensor as an image.

    The shape is NHWC if its last dimension is 1 or 3. Each side must be from `_MIN_IMAGE_SIZE` to `_MAX_IMAGE_SIZE`, in
    a ratio of at most `_MAX_ASPECT_RATIO`. A `quantisation` of None means scale 1 and zero point 0, and is valid only
    for a float or uint8 input.

    Args:
        shape: The NCHW or NHWC shape. A dynamic dimension is 0.
        dtype: The element type.
        quantisation: The scale and zero point of an integer input.

    Raises:
        UserError: The tensor is not an RGB or greyscale image of a fixed and plausible size.
    """
    shape = tuple(shape)
    prefix = f"the input shape is {'×'.join(str(size or '?') for size in shape)}"
    sizes = shape[1:]
    if len(sizes) != 3 or not {sizes[0], sizes[2]} & {1, 3}:
        raise UserError(f"{prefix}, expected an RGB or greyscale image; pass an image classifier")
    channels_first = sizes[2] not in (1, 3)
    height, width, channels = (*sizes[1:], sizes[0]) if channels_first else sizes
    shorter, longer = sorted((width, height))
    if not shorter:
        raise UserError(f"{prefix}, with no fixed size; export the model at the size at which it will run")
    if shorter < _MIN_IMAGE_SIZE or longer > min(_MAX_ASPECT_RATIO * shorter, _MAX_IMAGE_SIZE):
        raise UserError(f"{prefix}, which is not the shape of a camera frame; pass an image classifier")
    if dtype.kind != "f" and dtype != np.uint8 and not quantisation:
        raise UserError(
            f"the input type is {dtype} with no quantisation; convert the model with a float, uint8 or quantised input"
        )
    return InputSpec(width, height, channels, dtype, channels_first, quantisation or QParams(1, 0))
