"""Checks the fixed-point arithmetic against exact rational arithmetic."""

from fractions import Fraction
from math import floor, nextafter

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from nas.tflite.fixed_point import (
    CENTRED_VALUES,
    Multiplier,
    apply_lookup_table,
    apply_multiplier,
    build_hard_swish_table,
    convolve_depthwise,
    quantise_multiplier,
    requantise_rows,
)
from nas.tflite.quantisation import FloatLayer, QParams, quantise_layer

deterministic = settings(derandomize=True, deadline=None, database=None)
HALF = Fraction(1, 2)
FACTORS = st.builds(lambda fraction, exponent: fraction * 2.0**exponent, st.floats(0.5, 1), st.integers(-31, 6))
SUMS = st.integers(-(2**23), 2**23)  # exact in float32, and within int32 after the largest left shift
ZERO_POINTS = st.integers(-128, 127)


def to_fraction(multiplier: Multiplier) -> Fraction:
    return int(multiplier.mantissa) * Fraction(2) ** int(multiplier.left_shift - multiplier.right_shift - 31)


def multiply_exactly(value: int, multiplier: Multiplier, rounding: str) -> int:
    """Round the exact product once with ties up, or as gemmlowp does: the high product, and then its shift."""
    if rounding == "single":
        return floor(value * to_fraction(multiplier) + HALF)
    product = floor(Fraction(value * 2 ** int(multiplier.left_shift) * int(multiplier.mantissa), 2**31) + HALF)
    magnitude = floor(Fraction(abs(product), 2 ** int(multiplier.right_shift)) + HALF)
    return -magnitude if product < 0 else magnitude


@deterministic
@given(FACTORS)
@example(nextafter(1, 0))  # the mantissa rounds up to 2**31, and carries into the exponent
def test_multiplier_is_nearest_normalised_value(factor):
    multiplier = quantise_multiplier(factor)
    assert 2**30 <= multiplier.mantissa < 2**31
    assert min(multiplier.left_shift, multiplier.right_shift) == 0
    last_bit = to_fraction(multiplier) / int(multiplier.mantissa)
    assert abs(to_fraction(multiplier) - Fraction(factor)) <= last_bit / 2


@deterministic
@given(st.floats(0, 2.0**-33))
def test_tiny_multiplier_underflows_to_zero(factor):
    assert tuple(quantise_multiplier(factor)) == (0, 0, 0)


@pytest.mark.parametrize("rounding", ["single", "double"])
@deterministic
@given(SUMS, FACTORS)
@example(-1, 0.5)  # a tie in the multiplication
@example(-2, 0.25)  # a tie in the shift
@example(1, 0.25)  # two roundings give 1, and one would give 0
def test_apply_multiplier_matches_exact_arithmetic(rounding, value, factor):
    multiplier = quantise_multiplier(factor)
    [result] = apply_multiplier(np.array([value]), multiplier, rounding).tolist()
    assert result == multiply_exactly(value, multiplier, rounding)
    assert abs(result - value * to_fraction(multiplier)) < 1


@pytest.mark.parametrize("rounding", ["single", "double"])
@deterministic
@given(st.lists(st.tuples(st.integers(-300, 300), st.integers(-(2**15), 2**15), FACTORS), min_size=1), ZERO_POINTS)
@example([(-2, 0, 0.25), (1, 0, 0.25), (-1, 0, 0.5)], 0)
def test_requantise_rows_matches_exact_arithmetic(rounding, columns, zero_point):
    # Each sum is derived from a desired output, so that most results are not clipped.
    sums = [max(-(2**23), min(round(output / factor) - bias, 2**23)) for output, bias, factor in columns]
    sums = np.array([sums, [output for output, _, _ in columns]], np.float32)
    _, biases, factors = zip(*columns, strict=True)
    low = -128 - zero_point
    high = 127 - zero_point
    multipliers = tuple(quantise_multiplier(np.array(factors)))
    result = requantise_rows(sums, np.array(biases, np.int32), multipliers, low, high, rounding == "single")
    for (row, column), value in np.ndenumerate(sums):
        expected = multiply_exactly(int(value) + biases[column], quantise_multiplier(factors[column]), rounding)
        assert result[row, column] == max(low, min(expected, high))


@settings(deterministic, max_examples=30)
@given(st.floats(0.002, 0.5), st.floats(0.2, 3), ZERO_POINTS)
def test_hard_swish_table_is_within_one_step_of_exact(input_scale, scale_ratio, zero_point):
    output_scale = input_scale * scale_ratio
    table = build_hard_swish_table(QParams(input_scale, 0), QParams(output_scale, zero_point))
    outputs = apply_lookup_table(CENTRED_VALUES.astype(np.float32), table)
    for centred, output in zip(CENTRED_VALUES.tolist(), outputs.tolist(), strict=True):
        x = centred * Fraction(input_scale)
        expected = x * max(0, min(x + 3, 6)) / 6 / Fraction(output_scale)
        assert abs(output - max(-128 - zero_point, min(expected, 127 - zero_point))) < 1


@settings(deterministic, max_examples=30)
@given(st.data(), st.sampled_from([3, 5, 7]), st.integers(1, 2), st.integers(1, 4))
def test_depthwise_sums_are_exact(data, kernel, stride, channels):
    inputs = data.draw(arrays(np.int64, (9, 9, channels), elements=st.integers(-255, 255)))
    weights = data.draw(arrays(np.int64, (kernel, kernel, channels), elements=st.integers(-127, 127)))
    taps = np.tile(weights, 10 - kernel).astype(np.float32)
    [sums] = convolve_depthwise(inputs.reshape(1, 9, -1).astype(np.float32), taps, channels, stride)
    for (row, column, channel), value in np.ndenumerate(sums.reshape(-1, 10 - kernel, channels)):
        window = inputs[row * stride : row * stride + kernel, column : column + kernel, channel]
        assert int(value) == (window * weights[..., channel]).sum()


@deterministic
@given(arrays(np.float32, (1, 4, 1, 1), elements=st.floats(-8, 8, width=32)), st.floats(-64, 64), st.floats(1e-4, 1))
@example(np.zeros((1, 4, 1, 1), np.float32), 64.0, 1e-4)  # the bias alone determines the scale
def test_quantised_layer_is_within_half_a_step(weight, bias, input_scale):
    layer = FloatLayer(weight, np.float32([bias]))
    quantised = quantise_layer(layer, input_scale)
    scale = Fraction(quantised.scales.item())
    tolerance = HALF + Fraction(1, 10_000)  # the division is in floating point
    for real, integer in zip(weight.ravel().tolist(), quantised.weight.ravel().tolist(), strict=True):
        assert abs(Fraction(real) / scale - integer) <= tolerance
    assert abs(Fraction(layer.bias.item()) / (scale * Fraction(input_scale)) - quantised.bias.item()) <= tolerance
