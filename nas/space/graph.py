"""The intermediate representation of a network: TFLite operators with shapes and stable names."""

from math import prod
from typing import Literal, NamedTuple

Shape = tuple[int, ...]  # (height, width, channels) or (channels,), without the batch dimension

INPUT = "input"  # the name of the input tensor
# The input is RGB or grey in 0..1. Its int8 value is the camera's byte minus 128.
INPUT_SCALE = 1 / 255
INPUT_ZERO_POINT = -128

CONV = "CONV_2D"
DEPTHWISE = "DEPTHWISE_CONV_2D"
FULLY_CONNECTED = "FULLY_CONNECTED"
HARD_SWISH = "HARD_SWISH"
POOL = "AVERAGE_POOL_2D"
MAX_POOL = "MAX_POOL_2D"
MUL = "MUL"
ADD = "ADD"
RESHAPE = "RESHAPE"
ETHOS_U = "CUSTOM ethos-u"  # Vela substitutes this for the operators that the NPU runs
WEIGHTED_KINDS = (CONV, DEPTHWISE, FULLY_CONNECTED)

# `gate` is the hard sigmoid, which is a clip to 0..1 once its slope and offset are folded into the weights.
FusedActivation = Literal["none", "relu", "gate"]


class Op(NamedTuple):
    """One TFLite operator.

    Attributes:
        name: The name of the operator and of its output tensor.
        kind: TFLite's name for the operator type, such as `CONV_2D`.
        inputs: The names of the input activations. Constants are omitted.
        input_shapes: The shape of each input activation.
        shape: The output shape.
        kernel: The height and width of the convolution or pooling window.
        stride: The vertical and horizontal stride.
        same_padding: Whether the padding is TFLite's SAME, as opposed to VALID.
        fused_activation: The activation function that is fused into a convolution.
        has_batch_norm: Whether it trains with batch norm instead of a bias. Batch norm is folded before export.
        has_constant_weights: Whether its weights are constants, as opposed to trainable parameters.
        source: The layer of a pretrained or parent network whose weights it inherits.
        groups: The group count of a `CONV_2D`. Only third-party files have more than one.
        dilated: Whether the convolution is dilated, which also occurs only in third-party files.
    """

    name: str
    kind: str
    inputs: tuple[str, ...]
    input_shapes: tuple[Shape, ...]
    shape: Shape
    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    same_padding: bool = False
    fused_activation: FusedActivation = "none"
    has_batch_norm: bool = False
    has_constant_weights: bool = False
    source: str = ""
    groups: int = 1
    dilated: bool = False

    @property
    def weight_shape(self) -> Shape:
        """(output channels, input channels per group, height, width), or () for an operator without weights."""
        if self.kind == DEPTHWISE:
            return (self.shape[-1], 1, *self.kernel)
        if self.kind == CONV:
            return (self.shape[-1], self.input_shapes[0][-1] // self.groups, *self.kernel)
        if self.kind == FULLY_CONNECTED:
            return (self.shape[-1], prod(self.input_shapes[0]) // prod(self.shape[:-1]), 1, 1)
        return ()

    @property
    def macs(self) -> int:
        """The multiply-accumulate count, as fvcore counts convolutions and linear layers."""
        weight_shape = self.weight_shape
        return prod(weight_shape) * prod(self.shape[:-1]) if weight_shape else 0

    @property
    def params(self) -> int:
        """The trainable parameter count, as torch counts it: batch norm has two per channel, and a bias one.

        It is 0 for an operator without weights or with constant weights.
        """
        weight_shape = self.weight_shape
        if not weight_shape or self.has_constant_weights:
            return 0
        return prod(weight_shape) + weight_shape[0] * (2 if self.has_batch_norm else 1)

    @property
    def padding(self) -> tuple[int, int, int, int]:
        """The zero padding as (top, bottom, left, right). An odd total puts the extra row or column last."""
        rows, columns = (
            max((self.shape[axis] - 1) * self.stride[axis] + self.kernel[axis] - self.input_shapes[0][axis], 0)
            for axis in (0, 1)
        )
        return rows // 2, rows - rows // 2, columns // 2, columns - columns // 2


class Graph(NamedTuple):
    """A network as a sequence of operators.

    Attributes:
        input_shape: The height, width and channel count of the input.
        ops: The operators in execution order.
        outputs: The name of each task's logits tensor.
        tasks: The task names, which an exported file uses as its output names.
        tensor_bytes: For a graph from a file, the size of the input and then of each operator's outputs. If empty,
            every tensor has one byte per element.
    """

    input_shape: Shape
    ops: tuple[Op, ...]
    outputs: tuple[str, ...]
    tasks: tuple[str, ...] = ()
    tensor_bytes: tuple[int, ...] = ()

    @property
    def resolution(self) -> int:
        """The input height in pixels."""
        return self.input_shape[0]

    @property
    def channels(self) -> int:
        """The input channel count. Grey frames are stored with three equal channels; a grey network reads the first."""
        return self.input_shape[-1]

    @property
    def macs(self) -> int:
        """The multiply-accumulate count of one inference."""
        return sum(op.macs for op in self.ops)

    @property
    def params(self) -> int:
        """The trainable parameter count."""
        return sum(op.params for op in self.ops)


def compute_output_size(input_size: int, kernel: int, stride: int, *, same_padding: bool) -> int:
    """Return the output length along one axis for a window of `kernel` and `stride` over `input_size` values."""
    return -(-input_size // stride) if same_padding else (input_size - kernel) // stride + 1
