"""A plain int64 interpreter with either rounding: the oracle for the rounding that the `tflite-micro` wheel lacks.

It shares only the file reader and the hard-swish table, which does not depend on the rounding, with `TfliteModel`.
`tests/tflite/test_rounding.py` checks it against the wheel, and against outputs recorded from TFLite Micro.
"""

import numpy as np

from nas.tflite.fixed_point import build_hard_swish_table
from nas.tflite.reader import parse_model


def rescale(values, factor, rounding):
    fraction, exponent = np.frexp(factor)
    mantissa = np.floor(fraction * 2**31 + 0.5).astype(np.int64) * (exponent >= -31)
    exponent = np.maximum(exponent, -31).astype(np.int64)
    if rounding == "single":
        return (values * mantissa // 2 ** (30 - exponent) + 1) // 2
    high = (values * 2 ** np.maximum(exponent, 0) * mantissa + 2**30) // 2**31
    return divide_to_nearest(high, 2 ** np.maximum(-exponent, 0))


def divide_to_nearest(values, divisor):
    return np.sign(values) * ((2 * np.abs(values) + divisor) // (2 * divisor))


def iterate_taps(x, kernel, stride, output):
    """Yield each kernel position, with the input value under it for every pixel of the `output` tensor."""
    spans = [(size - 1) * stride + 1 for size in output.shape[:2]]
    totals = [max(span + size - 1 - length, 0) for span, size, length in zip(spans, kernel, x.shape[1:3], strict=True)]
    x = np.pad(x, [(0, 0), *((total // 2, total - total // 2) for total in totals), (0, 0)])
    for row, column in np.ndindex(*kernel):
        yield row, column, x[:, row : row + spans[0] : stride, column : column + spans[1] : stride]


def run_operator(operator, tensors, values, rounding):
    """Return the unclipped output of `operator`. It and the `values` by tensor index are minus their zero points."""
    output = tensors[operator.outputs[0]]
    source, *others = (tensors[index] for index in operator.inputs)
    x = values[operator.inputs[0]]
    options = operator.options
    if operator.kind == "RESHAPE":
        return x.reshape(-1, *output.shape)
    if operator.kind == "HARD_SWISH":
        return build_hard_swish_table(source.qparams, output.qparams).astype(np.int64)[x + 255]
    if operator.kind == "AVERAGE_POOL_2D":
        kernel = (options.filterHeight, options.filterWidth)
        sums = sum(taps + source.zero_point for *_, taps in iterate_taps(x, kernel, options.strideH, output))
        return divide_to_nearest(sums, np.prod(kernel)) - source.zero_point
    if operator.kind == "ADD":
        scale = 2 * max(source.scales[0], others[0].scales[0])
        terms = (rescale(values[index] * 2**20, tensors[index].scales / scale, rounding) for index in operator.inputs)
        return rescale(sum(terms), scale / 2**20 / output.scales, rounding)
    factor = source.scales * others[0].scales / output.scales
    if operator.kind == "MUL":
        return rescale(x * values[operator.inputs[1]], factor, rounding)
    weight = others[0].data.view(np.int8).reshape(others[0].dimensions).astype(np.int64)
    sums = others[1].data.view(np.int32).astype(np.int64)
    for row, column, taps in iterate_taps(x, weight.shape[1:3], options.strideH, output):
        sums = sums + (taps @ weight[:, row, column].T if operator.kind == "CONV_2D" else taps * weight[0, row, column])
    result = rescale(sums, factor, rounding)
    return np.maximum(result, 0) if options.fusedActivationFunction else result


def run_reference(content: bytes, pixels: np.ndarray, rounding: str) -> np.ndarray:
    """Return the int8 logits of all outputs, concatenated, for uint8 NHWC `pixels`."""
    model = parse_model(content)
    tensors = model.tensors
    values = {model.inputs[0]: pixels.astype(np.int64) - 128 - tensors[model.inputs[0]].zero_point}
    for operator in model.operators:
        [index] = operator.outputs
        zero_point = tensors[index].zero_point
        values[index] = np.clip(run_operator(operator, tensors, values, rounding), -128 - zero_point, 127 - zero_point)
    return np.hstack([values[index] + tensors[index].zero_point for index in model.outputs]).astype(np.int8)
