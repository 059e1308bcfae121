"""TFLite Micro's integer arithmetic, bit-exact, on centred activations: int8 values minus their zero point.

Activations are stored as float32, in which integers below 2**24 are exact, so that BLAS can multiply and accumulate.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from nas.tflite.quantisation import QParams, Rounding

INT8_MIN = -128
INT8_MAX = 127
CENTRED_VALUES = np.arange(-255, 256)  # every value of a centred activation; lookup tables have this order


class Multiplier(NamedTuple):
    """The real factor `mantissa * 2**(left_shift - right_shift - 31)`, as int32 arrays."""

    mantissa: np.ndarray
    left_shift: np.ndarray
    right_shift: np.ndarray


def quantise_multiplier(factor: np.ndarray | float) -> Multiplier:
    """Return the fixed-point form of each `factor`, as TFLite's `QuantizeMultiplier` does. Tiny factors become 0.

    The result has the int32 arrays (Q31 mantissa, left shift, right shift), each with the shape of `factor`.
    """
    fraction, exponent = np.frexp(np.asarray(factor, np.float64))
    mantissa = np.floor(fraction * 2**31 + 0.5).astype(np.int64)
    carry = mantissa == 2**31
    exponent = exponent + carry
    underflow = exponent < -31
    return Multiplier(
        mantissa=np.where(underflow, 0, mantissa >> carry).astype(np.int32),
        left_shift=np.asarray(np.maximum(exponent, 0), np.int32),
        right_shift=np.where(underflow, 0, np.maximum(-exponent, 0)).astype(np.int32),
    )


def _shift_right_rounding(values: np.ndarray, bit_count: np.ndarray) -> np.ndarray:
    """Divide `values` by `2**bit_count`, rounding ties away from zero."""
    return np.sign(values) * ((np.abs(values) + ((1 << int(bit_count)) >> 1)) >> bit_count)


def apply_multiplier(values: np.ndarray, multiplier: Multiplier, rounding: Rounding) -> np.ndarray:
    """Return the int64 `values` times the scalar `multiplier`, as TFLite's `MultiplyByQuantizedMultiplier` does.

    Single `rounding` rounds the exact product, with ties upwards. Double rounding rounds after the multiplication,
    with ties upwards, and again after the shift, with ties away from zero.
    """
    if rounding == "single":
        bit_count = int(31 + multiplier.right_shift - multiplier.left_shift)
        return (values * multiplier.mantissa + (1 << (bit_count - 1))) >> bit_count
    high_product = ((values << multiplier.left_shift) * multiplier.mantissa + (1 << 30)) >> 31
    return _shift_right_rounding(high_product, multiplier.right_shift)


def _multiply_int16(values: np.ndarray, multiplier: Multiplier) -> np.ndarray:
    """Return `values` times the mantissa of `multiplier` as a Q15 fraction, rounded. Its shifts are not applied."""
    return (values * min((int(multiplier.mantissa) + (1 << 15)) >> 16, 32767) + (1 << 14)) >> 15


def _saturate_int16(values: np.ndarray) -> np.ndarray:
    return np.clip(values, -32768, 32767)


def build_hard_swish_table(input_qparams: QParams, output_qparams: QParams) -> np.ndarray:
    """Return the centred output of TFLite's 16-bit hard-swish kernel for each of `CENTRED_VALUES`.

    The result is float32 (511,). Entry i is for the input i - 255. A centred value is int8 minus the zero point.

    Args:
        input_qparams: The quantisation of the kernel's input.
        output_qparams: The quantisation of its output.
    """
    int16_inputs = CENTRED_VALUES << 7
    int16_scale = np.float32(input_qparams.scale) / np.float32(128)
    output_multiplier = quantise_multiplier(float(int16_scale / np.float32(output_qparams.scale)))
    ramp_multiplier = quantise_multiplier(float(int16_scale / np.float32(3 / 32768)))
    if ramp_multiplier.left_shift:
        shifted_inputs = _saturate_int16(int16_inputs << (ramp_multiplier.left_shift - 1))
        ramp = _saturate_int16(_multiply_int16(shifted_inputs, ramp_multiplier) << 1)
    else:
        ramp = _shift_right_rounding(_multiply_int16(int16_inputs, ramp_multiplier), ramp_multiplier.right_shift)
    product = ((ramp + (1 << 15)) >> 1) * _multiply_int16(int16_inputs, output_multiplier)
    table = _shift_right_rounding(np.sign(product) * (np.abs(product) >> 15), output_multiplier.right_shift)
    return np.clip(table, INT8_MIN - output_qparams.zero_point, INT8_MAX - output_qparams.zero_point).astype(np.float32)


@njit(cache=True, nogil=True)
def requantise_rows(
    sums: np.ndarray, bias: np.ndarray, multiplier: tuple[np.ndarray, ...], low: int, high: int, single_rounding: bool
) -> np.ndarray:
    """Add `bias` to each row of `sums`, apply `multiplier` as `apply_multiplier` does, and clip to `low`..`high`.

    `multiplier` holds the fields of a `Multiplier` as a plain tuple, which numba dispatches faster. Those arrays and
    `bias` have one entry per column. `single_rounding` selects single rounding over double. The result is float32.
    """
    mantissa, left_shift, right_shift = multiplier
    result = np.empty(sums.shape, np.float32)
    minimum = np.int32(low)
    maximum = np.int32(high)
    for row in range(sums.shape[0]):
        if single_rounding:
            for column in range(sums.shape[1]):
                total = np.int32(np.int32(sums[row, column]) + bias[column])
                bit_count = (30 + right_shift[column] - left_shift[column]) & 63
                doubled = (np.int64(total) * np.int64(mantissa[column])) >> bit_count
                result[row, column] = min(max(np.int32((doubled + 1) >> 1), minimum), maximum)
            continue
        for column in range(sums.shape[1]):
            total = np.int32((np.int32(sums[row, column]) + bias[column]) << (left_shift[column] & 31))
            product = np.int32((np.int64(total) * np.int64(mantissa[column]) + (1 << 30)) >> 31)
            bit_count = right_shift[column] & 31
            magnitude = np.int32((np.uint32(abs(product)) + ((1 << bit_count) >> 1)) >> bit_count)
            result[row, column] = min(max(np.int32(-magnitude) if product < 0 else magnitude, minimum), maximum)
    return result


@njit(cache=True, nogil=True)
def apply_lookup_table(values: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Return the entry of `table`, which is ordered as `CENTRED_VALUES`, for each of the one-dimensional `values`.

    `values` are integers in -255..255, stored as floats, and value v selects `table[v + 255]`.
    """
    result = np.empty(len(values), table.dtype)
    for index in range(len(values)):
        result[index] = table[np.uint32(values[index] + np.float32(255))]
    return result


@njit(cache=True, nogil=True, fastmath=True)
def convolve_depthwise(padded: np.ndarray, weight: np.ndarray, channels: int, stride: int) -> np.ndarray:
    """Return the sums of a depthwise convolution at every column of every `stride`-th row.

    The result is float32 (frames, output rows, row length), where a row is its columns with interleaved channels.

    Args:
        padded: The padded input, of shape (frames, rows, columns * `channels`).
        weight: Each tap's weights tiled to a result row, of shape (kernel height, kernel width, row length).
        channels: The channel count.
        stride: The vertical stride. The caller subsamples the columns.
    """
    kernel_height, kernel_width, row_length = weight.shape
    sums = np.zeros((len(padded), (padded.shape[1] - kernel_height) // stride + 1, row_length), np.float32)
    for frame in range(sums.shape[0]):
        for row in range(sums.shape[1]):
            row_sums = sums[frame, row]
            for y in range(kernel_height):
                for x in range(kernel_width):
                    inputs = padded[frame, row * stride + y, x * channels :]
                    tap = weight[y, x]
                    for index in range(row_length):
                        row_sums[index] += inputs[index] * tap[index]
    return sums
