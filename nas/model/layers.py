"""The parameters of one convolution, and its execution in torch.

Some depthwise convolutions train through Numba kernels on the CPU, where torch's backward pass takes 40% of a
MobileNetV3 step.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor, nn
from torch.nn import functional

from nas.space.graph import DEPTHWISE, Op, Shape
from nas.space.lowering import REGION_GRID, TEXTURE, TEXTURE_FILTERS

NORM_EPSILON = 1e-5


def crop_to_shape(tensor: Tensor, shape: Shape) -> Tensor:
    """Return the view of `tensor` that a smaller layer of `shape` inherits: the first channels and the central taps.

    `shape` is (output channels, input channels, height, width). A per-channel vector uses only its first entry.
    """
    for axis, size in enumerate(shape[: tensor.ndim]):
        excess = tensor.shape[axis] - size
        if excess:
            tensor = tensor.narrow(axis, excess // 2 if axis > 1 else 0, size)
    return tensor


def adapt_input_channels(weight: Tensor, channel_count: int) -> Tensor:
    """Return the input filters `weight` for `channel_count` channels, with the same response to a greyscale frame.

    `weight` and the result are (output channels, input channels, height, width).
    """
    if weight.shape[1] == channel_count:
        return weight
    return weight.sum(1, keepdim=True).repeat(1, channel_count, 1, 1) / channel_count


def _build_constant_weight(op_name: str) -> Tensor:
    """Return the fusion head's constant filters for the op `op_name`, as (outputs, inputs, height, width).

    For `TEXTURE` they are six colour and six edge filters of 2x2 pixels. For any other name they average each of those
    12 responses over the grid's centre, and then over its periphery.
    """
    if op_name == TEXTURE:
        colours = torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 1], [2, -2, 0], [0, 2, -2], [2, 0, -2]])
        edges = torch.tensor([[[1.0, -1], [1, -1]], [[1, 1], [-1, -1]], [[1, -1], [-1, 1]]])
        # ReLU passes one sign, so each edge filter occurs with both. Its gain matches the colour filters' range.
        textures = torch.cat([edges, -edges])[:, None].expand(-1, 3, -1, -1)
        return torch.cat([colours[:, :, None, None].expand(-1, -1, 2, 2) / 4, textures / 2])
    centre = functional.pad(torch.ones(REGION_GRID - 2, REGION_GRID - 2), (1, 1, 1, 1))
    identity = torch.eye(TEXTURE_FILTERS)[:, :, None, None]
    return torch.cat([identity * region / region.sum() for region in (centre, 1 - centre)])


class ConvLayer(nn.Module):
    """The weight and bias of the convolution `op`. With batch norm, `gain` and `bias` are its scale and shift."""

    weight: Tensor
    bias: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, op: Op) -> None:
        super().__init__()
        shape = op.weight_shape
        channel_count = shape[0]
        if op.has_constant_weights:
            self.register_buffer("weight", adapt_input_channels(_build_constant_weight(op.name), shape[1]))
            self.register_buffer("bias", torch.zeros(channel_count))
            return
        std = 0.01 if op.source.startswith("task") else math.prod(shape[1:]) ** -0.5
        self.weight = nn.Parameter(torch.randn(shape) * std)
        self.bias = nn.Parameter(torch.zeros(channel_count))
        if op.has_batch_norm:
            self.gain = nn.Parameter(torch.ones(channel_count))
            self.register_buffer("mean", torch.zeros(channel_count))
            self.register_buffer("variance", torch.ones(channel_count))

    def get_folded_parameters(self, op: Op) -> tuple[Tensor, Tensor]:
        """Return the exported weight and bias, with the batch norm or the hard sigmoid's slope of `op` folded in.

        The weight is float (output channels, input channels per group, height, width), and the bias (output channels,).
        """
        if op.has_batch_norm:
            factor = self.gain * torch.rsqrt(self.variance + NORM_EPSILON)
            return self.weight * factor[:, None, None, None], self.bias - self.mean * factor
        return (self.weight / 6, self.bias / 6 + 0.5) if op.fused_activation == "gate" else (self.weight, self.bias)

    def normalise_batch(self, x: Tensor, momentum: float, variance_floor: float = 0) -> Tensor:
        """Return `x` normalised by its own statistics, and update the running statistics with `momentum`.

        `x` and the result are NCHW, and `momentum` is the weight of this batch. `variance_floor` is added to the
        batch's variance, and so to the running variance.
        """
        epsilon = NORM_EPSILON + variance_floor
        y = functional.batch_norm(x, self.mean, self.variance, self.gain, self.bias, True, momentum, epsilon)
        if variance_floor:
            self.variance.data.add_(momentum * variance_floor)
        return y


def run_convolution(op: Op, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return the convolution of the NCHW tensor `x` with `weight` and `bias`, with the stride and padding of `op`.

    `weight` is (output channels, input channels per group, height, width), and the result is NCHW.
    """
    if op.kernel == (1, 1):
        # A matrix product needs no kernel compilation for each new shape, of which a search has thousands.
        return functional.linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
    pad_before, pad_after, _, _ = op.padding
    if op.kind == DEPTHWISE and _needs_numba_kernel(op, x):
        y = DepthwiseConvolution.apply(x, weight, op.stride[0], pad_before, op.shape[0])
        return y if bias is None else y + bias[:, None, None]
    if pad_before != pad_after:
        x = functional.pad(x, (pad_before, pad_after, pad_before, pad_after))
        pad_before = 0
    groups = len(weight) if op.kind == DEPTHWISE else 1
    if groups > 1 and x.is_cuda:
        # In channels-last format, cuDNN compiles kernels for each new shape, which takes 3 to 10 s for one network.
        y = functional.conv2d(x.contiguous(), weight, bias, op.stride, pad_before, groups=groups)
        return y.contiguous(memory_format=torch.channels_last)
    return functional.conv2d(x, weight, bias, op.stride, pad_before, groups=groups)


def _needs_numba_kernel(op: Op, x: Tensor) -> bool:
    """Return whether the depthwise `op` on `x` should use Numba: on the CPU, with gradients, where torch is slow.

    Torch is slow for a kernel above 3x3, a stride above 1 with at least 32 channels, or a map of at most 3 rows.
    """
    # On feature maps smaller than the kernel, torch's backward pass takes 25 times as long as the Numba kernel.
    is_slow_in_torch = op.kernel[0] > 3 or (op.stride[0] > 1 and op.shape[-1] >= 32) or x.shape[2] <= 3
    return is_slow_in_torch and x.is_cpu and torch.is_grad_enabled()


class DepthwiseConvolution(torch.autograd.Function):
    """A depthwise convolution of square feature maps on the CPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int, padding: int, output_size: int) -> Tensor:
        """Convolve `x` with `weight` at `stride`. Zeros pad it: `padding` before, and to `output_size` after.

        `x` is NCHW and `weight` is (channels, 1, height, width). The result is NCHW, `output_size` pixels square.
        """
        x = x.permute(0, 2, 3, 1).contiguous()
        weight = weight[:, 0].permute(1, 2, 0).contiguous()
        y = x.new_zeros(len(x), output_size, output_size, x.shape[3])
        _accumulate_output(x.detach().numpy(), weight.detach().numpy(), y.numpy(), stride, padding)
        ctx.save_for_backward(x, weight)
        ctx.geometry = stride, padding
        return y.permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        """Return the gradients of the input and of the weight, from the output's `gradients`.

        They are NCHW and (channels, 1, height, width), followed by None for each integer argument of `forward`.
        """
        x, weight = ctx.saved_tensors
        dy = gradients[0].permute(0, 2, 3, 1).contiguous()
        dx = torch.zeros_like(x)
        dw = torch.zeros_like(weight)
        stride, padding = ctx.geometry
        x_array = x.detach().numpy()
        _accumulate_gradients(x_array, weight.detach().numpy(), dy.numpy(), dx.numpy(), dw.numpy(), stride, padding)
        return dx.permute(0, 3, 1, 2), dw.permute(2, 0, 1)[:, None], None, None, None


@njit(cache=True, fastmath=True, nogil=True)
def _accumulate_output(x: np.ndarray, weight: np.ndarray, y: np.ndarray, stride: int, padding: int) -> None:
    """Add the convolution of the NHWC array `x` with the (height, width, channels) `weight` to `y`.

    `y` is NHWC and is modified in place. `padding` is the count of zero rows and columns before `x`.
    """
    for frame, row, column in np.ndindex(y.shape[:3]):
        top = row * stride - padding
        left = column * stride - padding
        y_pixel = y[frame, row, column]
        for i in range(max(0, -top), min(len(weight), x.shape[1] - top)):
            for j in range(max(0, -left), min(len(weight), x.shape[1] - left)):
                x_pixel = x[frame, top + i, left + j]
                tap = weight[i, j]
                for channel in range(len(y_pixel)):
                    y_pixel[channel] += x_pixel[channel] * tap[channel]


@njit(cache=True, fastmath=True, nogil=True)
def _accumulate_gradients(
    x: np.ndarray, weight: np.ndarray, dy: np.ndarray, dx: np.ndarray, dw: np.ndarray, stride: int, padding: int
) -> None:
    """Add the gradients of `x` and `weight` to `dx` and `dw`, from the output's gradient `dy`.

    `x`, `dx` and `dy` are NHWC, and `weight` and `dw` are (height, width, channels). `padding` is the count of zero
    rows and columns before `x`.
    """
    for frame, row, column in np.ndindex(dy.shape[:3]):
        top = row * stride - padding
        left = column * stride - padding
        dy_pixel = dy[frame, row, column]
        for i in range(max(0, -top), min(len(weight), x.shape[1] - top)):
            for j in range(max(0, -left), min(len(weight), x.shape[1] - left)):
                x_pixel = x[frame, top + i, left + j]
                dx_pixel = dx[frame, top + i, left + j]
                tap = weight[i, j]
                tap_gradient = dw[i, j]
                for channel in range(len(dy_pixel)):
                    dx_pixel[channel] += dy_pixel[channel] * tap[channel]
                for channel in range(len(dy_pixel)):
                    tap_gradient[channel] += dy_pixel[channel] * x_pixel[channel]
