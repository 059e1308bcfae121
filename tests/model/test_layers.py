from math import ceil

import pytest
import torch
from torch.nn import functional

from nas.model.layers import DepthwiseConvolution

GEOMETRIES = [(2, 5, 1), (7, 5, 2), (8, 5, 2), (8, 3, 2), (1, 7, 1), (5, 3, 1)]


@pytest.mark.parametrize(("size", "kernel", "stride"), GEOMETRIES)
def test_depthwise_output_and_gradients_match_torch(size, kernel, stride):
    torch.manual_seed(0)
    x = torch.randn(3, 16, size, size, requires_grad=True)
    weight = torch.randn(16, 1, kernel, kernel, requires_grad=True)
    output_size = ceil(size / stride)
    padding = (output_size - 1) * stride + kernel - size
    padded = functional.pad(x, (padding // 2, padding - padding // 2) * 2)
    expected = functional.conv2d(padded, weight, None, stride, groups=16)
    actual = DepthwiseConvolution.apply(x, weight, stride, padding // 2, output_size)
    torch.testing.assert_close(actual, expected)
    output_gradient = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, weight), output_gradient) for y in (actual, expected)))
