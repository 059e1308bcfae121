"""A trained network's folded float weights, and their int8 form under TFLite's scheme. Does not import torch."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Literal, NamedTuple

import numpy as np

from nas.space.graph import INPUT, INPUT_SCALE, INPUT_ZERO_POINT, POOL, RESHAPE, Graph

# How a runtime rescales a sum: `double` rounds after the multiplication and again after the shift; `single` only once.
Rounding = Literal["single", "double"]

MAX_INT8_WEIGHT = 127
_MAX_INT32_BIAS = 2**30


class FloatLayer(NamedTuple):
    """Float32 weights of shape `Op.weight_shape` and biases, with batch norm and the hard sigmoid's slope folded in."""

    weight: np.ndarray
    bias: np.ndarray


class Int8Layer(NamedTuple):
    """Int8 weights with one float32 scale per output channel, and int32 biases at the input scale times `scales`."""

    weight: np.ndarray
    bias: np.ndarray
    scales: np.ndarray


class QParams(NamedTuple):
    """Quantisation parameters: the integer `q` represents the real value `(q - zero_point) * scale`."""

    scale: float
    zero_point: int


def quantise_layer(layer: FloatLayer, input_scale: float) -> Int8Layer:
    """Return `layer` quantised symmetrically per output channel, for input activations of scale `input_scale`.

    A channel whose weights are almost zero gets a coarser scale, so that its bias fits in 32 bits.
    The weights are (output channels, input channels per group, height, width). The result has int8 weights of that
    shape, and one int32 bias and one float32 scale per output channel.
    """
    max_magnitudes = np.abs(layer.weight).max(axis=(1, 2, 3))
    min_scales = np.maximum(np.abs(layer.bias) / (input_scale * _MAX_INT32_BIAS), 1e-9)
    scales = np.maximum(max_magnitudes / MAX_INT8_WEIGHT, min_scales).astype(np.float32)
    weight = np.rint(layer.weight / scales[:, None, None, None]).astype(np.int8)
    bias = np.rint(layer.bias / (scales.astype(np.float64) * input_scale)).astype(np.int32)
    return Int8Layer(weight, bias, scales)


@dataclass(frozen=True)
class QuantizedModel:
    """The input of the TFLite and ONNX writers.

    Attributes:
        graph: The operators.
        layers: The float weights of each weighted operator, by operator name.
        qparams: The quantisation parameters of each activation, including the input, by tensor name.
    """

    graph: Graph
    layers: dict[str, FloatLayer]
    qparams: dict[str, QParams]

    @cached_property
    def int_layers(self) -> dict[str, Int8Layer]:
        """The quantised form of `layers`."""
        return {
            op.name: quantise_layer(self.layers[op.name], self.qparams[op.inputs[0]].scale)
            for op in self.graph.ops
            if op.weight_shape
        }


def create_random_model(graph: Graph, seed: int = 0) -> QuantizedModel:
    """Return `graph` with untrained weights drawn from `seed`.

    The activations stay inside their int8 ranges, so that kernels take the same branches as for a trained network.
    """
    rng = np.random.default_rng(seed)
    layers = {}
    qparams = {INPUT: QParams(INPUT_SCALE, INPUT_ZERO_POINT)}
    activation_qparams = {"none": QParams(1 / 32, 0), "relu": QParams(1 / 64, -128), "gate": QParams(1 / 255, -128)}
    for op in graph.ops:
        if shape := op.weight_shape:
            weight = rng.standard_normal(shape, np.float32) * prod(shape[1:]) ** -0.5
            layers[op.name] = FloatLayer(weight, rng.standard_normal(shape[0], np.float32) / 2)
        qparams[op.name] = (
            qparams[op.inputs[0]] if op.kind in (POOL, RESHAPE) else activation_qparams[op.fused_activation]
        )
    return QuantizedModel(graph, layers, qparams)
