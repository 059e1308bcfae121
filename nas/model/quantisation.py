"""Fake quantisation: TFLite's int8 scheme simulated in float, with a straight-through estimator for the gradients.

Functions whose names end in an underscore modify their tensor in place, outside autograd.
"""

import torch
from torch import Tensor

from nas.space.graph import HARD_SWISH, INPUT, INPUT_SCALE, INPUT_ZERO_POINT, MUL, POOL, RESHAPE, Graph, Op
from nas.task import LOGIT_SCALE
from nas.tflite.quantisation import MAX_INT8_WEIGHT, QParams

INT8_STEPS = 255
MIN_RANGE_WIDTH = 1e-3
HARD_SWISH_FLOOR = -3.05  # hard-swish is zero below -3, so the range of its input need not extend further
_RESCALE_TIE_BIAS = 1e-6  # relative; rounds ties away from zero
_POOL_TIE_BIAS = 1e-4  # in steps: above float32's error, and below 1 / (the size of any pooling window)


class QuantisationPlan:
    """The source of the quantisation parameters of each tensor of `graph`.

    Attributes:
        fixed: The tensors with constant parameters, and those parameters.
        aliases: The tensors that reuse the parameters of their input, and the name of that input.
        observed: The tensors whose range is measured, and their row in `Network.ranges`.
        hard_swish_inputs: The tensors whose range is clamped to HARD_SWISH_FLOOR.
    """

    def __init__(self, graph: Graph) -> None:
        self.aliases = {op.name: op.inputs[0] for op in graph.ops if op.kind in (POOL, RESHAPE)}
        self.fixed = {INPUT: QParams(INPUT_SCALE, INPUT_ZERO_POINT)}
        self.fixed |= {op.name: QParams(1 / INT8_STEPS, -128) for op in graph.ops if op.fused_activation == "gate"}
        self.fixed |= {self.aliases[name]: QParams(LOGIT_SCALE, 0) for name in graph.outputs}
        self.hard_swish_inputs = {op.inputs[0] for op in graph.ops if op.kind == HARD_SWISH}
        observed_names = [op.name for op in graph.ops if op.name not in self.fixed and op.name not in self.aliases]
        self.observed = {name: row for row, name in enumerate(observed_names)}

    def compute_qparams(self, ranges: Tensor) -> dict[str, QParams]:
        """Return every tensor's quantisation parameters, from the (minimum, maximum) `ranges` of the observed ones.

        Each range is extended to include 0 and to a width of at least `MIN_RANGE_WIDTH`.
        `ranges` is (observed tensors, 2), in the order of `observed`. The result is (scale, zero point) by tensor name.
        """
        qparams = dict(self.fixed)
        for name, (minimum, maximum) in zip(self.observed, ranges.tolist(), strict=True):
            minimum = min(minimum, 0)
            scale = max(max(maximum, 0) - minimum, MIN_RANGE_WIDTH) / INT8_STEPS
            qparams[name] = QParams(scale, round(-minimum / scale) - 128)
        return qparams | {name: qparams[source] for name, source in self.aliases.items()}

    def fake_quantise_batch_(
        self, x: Tensor, name: str, scales: dict[str, Tensor], ranges: Tensor, momentum: float
    ) -> None:
        """Round `x`, the NCHW tensor called `name`, in place to 256 levels over the range of this training batch.

        An observed tensor adds its scale to the batch's `scales`, and updates its row of `ranges` with `momentum`. An
        alias uses its input's entry in `scales`. A tensor with fixed parameters, or an alias of one, is not rounded.
        """
        if name in self.observed:
            minimum, maximum = torch.aminmax(x.data.permute(0, 2, 3, 1))
            minimum = minimum.clamp(HARD_SWISH_FLOOR if name in self.hard_swish_inputs else None, 0)
            scales[name] = (maximum.clamp_min(MIN_RANGE_WIDTH) - minimum) / INT8_STEPS
            ranges[self.observed[name]].lerp_(torch.stack([minimum, maximum]).float(), momentum)
        scale = scales.get(self.aliases.get(name, name))
        if scale is not None:
            _round_to_scale_(x, scale)


def fake_quantise_output_(x: Tensor, op: Op, weight: Tensor | None, qparams: dict[str, QParams]) -> None:
    """Round `x`, the output of `op`, exactly as TFLite Micro's kernel does, because an error of one step propagates.

    `weight` is the folded weight of a convolution, and `qparams` holds the parameters of every tensor by name.
    `x` holds real values as floats, not int8 levels, and is modified in place. `weight` is None for other operators.
    """
    input_scales = [qparams[name].scale for name in op.inputs]
    scale, zero_point = qparams[op.name]
    if op.kind == POOL:  # ties are frequent in a mean, and TFLite Micro rounds them away from int8 zero
        steps = x.data.div_(scale).add_(zero_point)
        steps.add_(steps.sign(), alpha=_POOL_TIE_BIAS).round_().sub_(zero_point).mul_(scale)
        return
    if weight is not None:
        _rescale_accumulator_(x, input_scales[0] * _compute_weight_scales(weight)[:, None, None], scale)
    elif op.kind == MUL:
        _rescale_accumulator_(x, x.new_tensor(input_scales[0] * input_scales[1]), scale)
    x.data.div_(scale).round_().clamp_(-128 - zero_point, 127 - zero_point).mul_(scale)


def _round_to_scale_(x: Tensor, scale: Tensor) -> None:
    """Round `x` in place to the nearest multiple of `scale`, without clipping and outside autograd."""
    x.data.div_(scale).round_().mul_(scale)


def _rescale_accumulator_(x: Tensor, accumulator_scale: Tensor, output_scale: float) -> None:
    """Apply the first of TFLite Micro's two roundings to `x`, a multiple of `accumulator_scale`.

    It follows the multiplication by the mantissa of the scale ratio. Rounding to `output_scale` is then the second.
    """
    mantissa, exponent = torch.frexp(accumulator_scale / output_scale)
    shift = torch.exp2(exponent.float())
    products = x.data.div_(accumulator_scale).round_().mul_(mantissa).add_(0.5).floor_()
    products.mul_(shift * (1 + _RESCALE_TIE_BIAS)).mul_(output_scale)


def _compute_weight_scales(weight: Tensor) -> Tensor:
    """Return the symmetric int8 scale of each output channel of `weight`.

    `weight` is (outputs, inputs, height, width), and the result is (outputs,): the largest magnitude divided by 127.
    """
    return weight.data.abs().amax(dim=(1, 2, 3)).clamp_min_(1e-9).div_(MAX_INT8_WEIGHT)


def fake_quantise_weight(weight: Tensor) -> Tensor:
    """Return a copy of `weight` rounded per output channel, which commutes with folding batch norm.

    Both are float (outputs, inputs, height, width). The levels are symmetric int8, and gradients pass straight through.
    """
    weight = weight.clone(memory_format=torch.contiguous_format)
    _round_to_scale_(weight, _compute_weight_scales(weight)[:, None, None, None])
    return weight
