"""Runs `.tflite` files on the host.

`TfliteModel` reproduces TFLite Micro bit for bit on exported files, with single or double rounding. It exists because
LiteRT cannot select the rounding, and its reference kernels are too slow to score every test frame. `LiteRtModel` runs
any other file.
"""

import threading
from collections.abc import Callable
from math import prod
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.lib.stride_tricks import sliding_window_view

from nas.errors import UserError
from nas.space.graph import ADD, CONV, DEPTHWISE, HARD_SWISH, MUL, POOL, RESHAPE
from nas.tflite import fixed_point
from nas.tflite.fixed_point import CENTRED_VALUES, INT8_MAX, INT8_MIN, apply_lookup_table, quantise_multiplier
from nas.tflite.quantisation import Rounding
from nas.tflite.reader import ParsedModel, Tensor, parse_model, report_corruption
from nas.tflite.writer import FILE_IDENTIFIER, MODEL_DESCRIPTIONS

Kernel = Callable[..., np.ndarray]  # its arguments and result are NHWC activations minus their zero points

_BATCH_PIXELS = 1 << 16  # keeps a batch's activations in the CPU cache, and bounds memory use
_ADD_LEFT_SHIFT = 20  # the bits of precision that TFLite's ADD gives its operands
_FLOAT32_EXACT_LIMIT = 1 << 24


def _prepare_requantisation(
    output: Tensor, factor: np.ndarray, rounding: Rounding, bias: Tensor | None = None, *, relu: bool = False
) -> Kernel:
    """Return a kernel that adds `bias` to sums, multiplies them by `factor` with `rounding`, and clips to `output`.

    `factor` is one value, or one per channel. With `relu`, the lower limit is real zero. The kernel's result is centred
    (int8 values minus the zero point), with the shape (frames, *output.shape).
    """

    def tile_to_row(values: np.ndarray | int) -> np.ndarray:
        """Broadcast `values` to a flat int32 row of `output`. A long inner loop lets narrow layers vectorise."""
        return np.array(np.broadcast_to(values, output.dimensions[2:]), np.int32).ravel()

    row_bias = tile_to_row(bias.data.view(np.int32) if bias else 0)
    multiplier = tuple(map(tile_to_row, quantise_multiplier(factor)))
    low = 0 if relu else INT8_MIN - output.zero_point
    high = INT8_MAX - output.zero_point

    def requantise_sums(sums: np.ndarray) -> np.ndarray:
        """Return the accumulators `sums`, in NHWC order, as centred activations of the shape of `output`."""
        rows = np.ascontiguousarray(sums).reshape(-1, len(row_bias))
        activations = fixed_point.requantise_rows(rows, row_bias, multiplier, low, high, rounding == "single")
        return activations.reshape(-1, *output.shape)

    return requantise_sums


def _prepare_padding(source: Tensor, weight: Tensor, output: Tensor, stride: int) -> Kernel:
    """Return a kernel that zero-pads `source`, so that convolving it with `weight` gives the shape of `output`.

    The kernel takes and returns float32 NHWC activations minus their zero point, so 0 represents real zero.
    """
    rows, columns = (
        max((output.dimensions[axis] - 1) * stride + weight.dimensions[axis] - source.dimensions[axis], 0)
        for axis in (1, 2)
    )
    height, width, channels = source.shape

    def pad_input(x: np.ndarray) -> np.ndarray:
        """Return a zero-padded copy of the NHWC `x`. An odd total puts the extra row or column last."""
        padded = np.zeros((len(x), height + rows, width + columns, channels), np.float32)
        padded[:, rows // 2 : rows // 2 + height, columns // 2 : columns // 2 + width] = x
        return padded

    return pad_input if rows or columns else lambda x: x


def _prepare_conv(
    options: Any, rounding: Rounding, output: Tensor, source: Tensor, weight: Tensor, bias: Tensor
) -> Kernel:
    """Return a kernel for the int8 `CONV_2D` from `source` to `output`, on centred NHWC activations.

    `options` has the stride and the fused ReLU. Sums are accumulated in float64 if float32 could be inexact.
    """
    stride = options.strideH
    output_channels, rows, columns, channels = weight.dimensions
    pad_input = _prepare_padding(source, weight, output, stride)
    factor = source.scales * weight.scales / output.scales
    requantise_sums = _prepare_requantisation(output, factor, rounding, bias, relu=options.fusedActivationFunction)
    matrix = weight.data.view(np.int8).reshape(output_channels, rows * columns * channels).T.astype(np.float32, "C")
    if np.abs(matrix).sum(axis=0, dtype=np.float64).max() * CENTRED_VALUES[-1] >= _FLOAT32_EXACT_LIMIT:
        matrix = matrix.astype(np.float64)

    def run_conv(x: np.ndarray) -> np.ndarray:
        """Return the requantised convolution of the centred NHWC `x`, computed as one matrix product (im2col)."""
        if (rows, columns, stride) != (1, 1, 1):
            x = sliding_window_view(pad_input(x), (rows, columns, channels), (1, 2, 3))[:, ::stride, ::stride]
        return requantise_sums(x.reshape(-1, len(matrix)) @ matrix)

    return run_conv


def _prepare_depthwise(
    options: Any, rounding: Rounding, output: Tensor, source: Tensor, weight: Tensor, bias: Tensor
) -> Kernel:
    """Return a kernel for the int8 depthwise convolution from `source` to `output`, on centred NHWC activations.

    `options` has the stride and the fused ReLU.
    """
    stride = options.strideH
    _, width, channels = output.shape
    pad_input = _prepare_padding(source, weight, output, stride)
    factor = source.scales * weight.scales / output.scales
    requantise_sums = _prepare_requantisation(output, factor, rounding, bias, relu=options.fusedActivationFunction)
    taps = np.tile(weight.data.view(np.int8).reshape(weight.shape).astype(np.float32), (width - 1) * stride + 1)

    def run_depthwise(x: np.ndarray) -> np.ndarray:
        """Return the requantised depthwise convolution of the centred NHWC `x`."""
        padded = pad_input(x)
        sums = fixed_point.convolve_depthwise(padded.reshape(*padded.shape[:2], -1), taps, channels, stride)
        return requantise_sums(sums.reshape(*sums.shape[:2], -1, channels)[:, :, ::stride])

    return run_depthwise


def _prepare_hard_swish(options: Any, rounding: Rounding, output: Tensor, source: Tensor) -> Kernel:
    """Return a lookup-table kernel for hard-swish from `source` to `output`. Raise ValueError if either is float.

    The kernel takes and returns float32 NHWC arrays of int8 values minus their zero points. It ignores `options`,
    and is the same for each `rounding`.
    """
    if not source.qparams or not output.qparams:
        raise ValueError("a HARD_SWISH has no quantisation parameters")
    table = fixed_point.build_hard_swish_table(source.qparams, output.qparams)
    return lambda x: apply_lookup_table(x.ravel(), table).reshape(x.shape)


def _prepare_add(options: Any, rounding: Rounding, output: Tensor, first: Tensor, second: Tensor) -> Kernel:
    """Return a kernel that rescales the centred `first` and `second` to one scale, adds them and requantises.

    The kernel takes two float32 NHWC arrays of int8 values minus their zero points, and returns one.
    """
    common_scale = 2 * max(first.scales[0], second.scales[0])
    shifted = CENTRED_VALUES << _ADD_LEFT_SHIFT
    multipliers = [quantise_multiplier(operand.scales[0] / common_scale) for operand in (first, second)]
    x_table, y_table = (
        fixed_point.apply_multiplier(shifted, multiplier, rounding).astype(np.float64) for multiplier in multipliers
    )
    requantise_sums = _prepare_requantisation(output, common_scale / (2**_ADD_LEFT_SHIFT * output.scales), rounding)
    return lambda x, y: requantise_sums(apply_lookup_table(x.ravel(), x_table) + apply_lookup_table(y.ravel(), y_table))


def _prepare_mul(options: Any, rounding: Rounding, output: Tensor, first: Tensor, second: Tensor) -> Kernel:
    """Return a kernel that multiplies the centred `first` and `second`, with broadcasting, and requantises.

    The kernel takes two float32 NHWC arrays of int8 values minus their zero points, and returns one.
    `options` is unused, so no fused activation is applied.
    """
    requantise_products = _prepare_requantisation(output, first.scales * second.scales / output.scales, rounding)
    return lambda x, y: requantise_products(x * y)


def _prepare_pool(options: Any, rounding: Rounding, output: Tensor, source: Tensor) -> Kernel:
    """Return a kernel that averages `source` over non-overlapping windows of the size in `options`, at its scale.

    The kernel takes and returns float32 NHWC arrays of int8 values minus their zero point.
    """
    rows, columns, channels = output.shape
    height = options.filterHeight
    width = options.filterWidth
    area = height * width

    def run_pool(x: np.ndarray) -> np.ndarray:
        """Return the centred window means of the centred NHWC `x`, rounding ties away from int8 zero."""
        windows = x[:, : rows * height, : columns * width].reshape(-1, rows, height, columns, width, channels)
        sums = windows.sum(axis=2).astype(np.int32).sum(axis=3) + source.zero_point * area
        return (np.sign(sums) * ((np.abs(sums) + area // 2) // area) - source.zero_point).astype(np.float32)

    return run_pool


# Each takes an operator's options, the rounding, its output tensor and its input tensors.
_KERNEL_FACTORIES: dict[str, Callable[..., Kernel]] = {
    CONV: _prepare_conv,
    DEPTHWISE: _prepare_depthwise,
    HARD_SWISH: _prepare_hard_swish,
    ADD: _prepare_add,
    MUL: _prepare_mul,
    POOL: _prepare_pool,
    RESHAPE: lambda options, rounding, output, *inputs: lambda x: x.reshape(-1, *output.shape),
}


def _read_rounding(content: bytes) -> Rounding:
    """Return the rounding that the description of the `.tflite` file `content` records, or else `double`."""
    return "single" if schema.Model.GetRootAs(content).Description() == MODEL_DESCRIPTIONS["single"] else "double"


class TfliteModel:
    """A bit-exact emulation of TFLite Micro for a file that `to_tflite` wrote. It is thread-safe.

    Args:
        content: The `.tflite` file.
        rounding: The arithmetic to emulate. The default is the one that the file records, which is its target's.

    Raises:
        UserError: `content` is corrupt, or has an operator or a tensor type that `to_tflite` never writes.
    """

    def __init__(self, content: bytes, rounding: Rounding | None = None) -> None:
        self._model = parse_model(content)
        tensors = self._model.tensors
        self._steps: list[tuple[Kernel, list[int], int]] = []  # a kernel, its input activations and its output
        with report_corruption():
            self.rounding = rounding or _read_rounding(content)
            self._input = tensors[self._model.inputs[0]]
            for operator in self._model.operators:
                [output] = operator.outputs
                if operator.kind not in _KERNEL_FACTORIES or tensors[output].dtype != "int8":
                    raise UserError(f"`nas export` writes no {tensors[output].dtype} {operator.kind}; export again")
                inputs = [tensors[index] for index in operator.inputs]
                kernel = _KERNEL_FACTORIES[operator.kind](operator.options, self.rounding, tensors[output], *inputs)
                activations = [index for index in operator.inputs if not tensors[index].is_constant]
                self._steps.append((kernel, activations, output))
        self._last_consumers = {index: output for _, inputs, output in self._steps for index in inputs}

    @property
    def resolution(self) -> int:
        """The input height in pixels."""
        return self._input.shape[0]

    def run(self, pixels: np.ndarray) -> list[np.ndarray]:
        """Return int8 logits of shape (frames, classes) for each task.

        Args:
            pixels: Uint8 frames of shape (frames, height, width, 3). A grey network reads the first channel.

        Raises:
            ValueError: `pixels` has another type or size.
        """
        pixels = pixels[..., : self._input.shape[-1]]
        if pixels.dtype != np.uint8 or pixels.shape[1:] != self._input.shape:
            raise ValueError(f"expected uint8 frames of shape {self._input.shape}, not {pixels.dtype} {pixels.shape}")
        tensors = self._model.tensors
        logits = [np.empty((len(pixels), tensors[index].shape[0]), np.int8) for index in self._model.outputs]
        batch_size = max(1, _BATCH_PIXELS // self.resolution**2)
        for start in range(0, len(pixels), batch_size):
            activations = self._run_batch(pixels[start : start + batch_size])
            for task_logits, index in zip(logits, self._model.outputs, strict=True):
                task_logits[start : start + batch_size] = activations[index] + tensors[index].zero_point
        return logits

    def _run_batch(self, pixels: np.ndarray) -> dict[int, np.ndarray]:
        """Run the uint8 NHWC `pixels`, and return the outputs minus their zero points, by tensor index.

        Every other activation is freed after its last use.
        """
        [input_index] = self._model.inputs
        live = {input_index: np.array(pixels, np.float32, order="C")}
        live[input_index] += INT8_MIN - self._input.zero_point
        for kernel, inputs, output in self._steps:
            live[output] = kernel(*(live[index] for index in inputs))
            for index in inputs:
                if self._last_consumers[index] == output:
                    del live[index]
        return live


def _repair_bias_axes(model: ParsedModel) -> bytes:
    """Return the file with the quantised axis of every one-dimensional tensor set to 0.

    Old converters gave a bias the quantised axis of its weights. TFLite Micro accepts that, and LiteRT rejects it.
    """
    indices = [
        index for index, tensor in enumerate(model.tensors) if tensor.quantised_axis and len(tensor.dimensions) == 1
    ]
    if not indices:
        return model.content
    root = schema.ModelT.InitFromPackedBuf(model.content)
    for index in indices:
        root.subgraphs[0].tensors[index].quantization.quantizedDimension = 0
    builder = flatbuffers.Builder(len(model.content))
    builder.Finish(root.Pack(builder), file_identifier=FILE_IDENTIFIER)
    return bytes(builder.Output())


class LiteRtModel(threading.local):
    """Google's LiteRT interpreter, for any file with one input. Each thread gets a separate interpreter.

    Args:
        model: The parsed file. LiteRT also verifies its flatbuffer.
        resolver: The `OpResolverType` that selects the kernels. The default is the optimised kernels for a float model
            and the reference kernels for a quantised one: the optimised int8 kernels take a tenth of the time, but
            changed a published model's probabilities by up to 0.28.

    Raises:
        UserError: LiteRT cannot load `model`.
    """

    def __init__(self, model: ParsedModel, resolver: Any = None) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        if resolver is None and model.is_quantised:
            resolver = OpResolverType.BUILTIN_REF
        elif resolver is None:
            resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        with report_corruption():
            content = _repair_bias_axes(model)
        try:
            interpreter = Interpreter(model_content=content, num_threads=1, experimental_op_resolver_type=resolver)
            interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            raise UserError(f"LiteRT cannot run the model: {str(error).splitlines()[0][:200]}") from error
        self._interpreter = interpreter
        [self._input] = interpreter.get_input_details()
        self._outputs = interpreter.get_output_details()

    def run(self, batch: np.ndarray) -> list[np.ndarray]:
        """Return each output as dequantised float32 (frames, size), for a `batch` in the input's layout and type.

        `batch` is (frames, *input shape without its batch dimension), already quantised if the input is an integer
        type.
        """
        results = [np.empty((len(batch), prod(output["shape"][1:])), np.float32) for output in self._outputs]
        for row, frame in enumerate(batch):
            self._interpreter.tensor(self._input["index"])()[:] = frame
            self._interpreter.invoke()
            for values, output in zip(results, self._outputs, strict=True):
                values[row] = self._interpreter.get_tensor(output["index"])[0].ravel()
                scale, zero_point = output["quantization"]
                if scale:
                    values[row] = (values[row] - zero_point) * scale
        return results
