"""Reads `.tflite` files.

`parse_model` decodes any file into tensors and operators, without copying weights. `parse_tflite` and `read_tflite`
also validate an int8 file and convert it to a `Graph`, for the cost model.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from nas.errors import UserError
from nas.space.graph import (
    CONV,
    DEPTHWISE,
    ETHOS_U,
    INPUT,
    MAX_POOL,
    POOL,
    WEIGHTED_KINDS,
    Graph,
    Op,
    Shape,
    compute_output_size,
)
from nas.tflite.quantisation import QParams
from nas.tflite.writer import FILE_IDENTIFIER, MODEL_DESCRIPTIONS

MAX_FILE_BYTES = 256 << 20
_MAX_OPERATORS = 10_000
_MAX_TENSOR_BYTES = 1 << 31

_OPERATOR_KINDS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_DTYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
_ITEM_BYTES = {"int16": 2, "uint16": 2, "float16": 2, "int32": 4, "uint32": 4, "float32": 4, "int64": 8, "float64": 8}
_CONVERSION_HINT = "convert it with full-integer quantisation (TFLITE_BUILTINS_INT8 and a representative data set)"


class Tensor(NamedTuple):
    """One tensor of a file.

    Attributes:
        name: The name in the file, which may hold unprintable characters.
        dimensions: The shape, including the batch dimension. A scalar has (1,).
        dtype: The element type in lower case, such as `int8` or `float32`.
        data: The bytes of a constant, as a view of the file. Empty for an activation.
        scales: The quantisation scales as float64, one per tensor or per channel. Empty if the file has none.
        zero_point: The first quantisation zero point.
        quantised_axis: The axis that per-channel `scales` index.
        is_sparse: Whether `data` is stored in a sparse format.
    """

    name: str
    dimensions: Shape
    dtype: str
    data: np.ndarray
    scales: np.ndarray
    zero_point: int
    quantised_axis: int
    is_sparse: bool

    @property
    def shape(self) -> Shape:
        """`dimensions` without a leading batch dimension of 1."""
        return self.dimensions[1:] if self.dimensions[0] == 1 and len(self.dimensions) > 1 else self.dimensions

    @property
    def byte_count(self) -> int:
        """The size in memory."""
        return prod(self.dimensions) * _ITEM_BYTES.get(self.dtype, 1)

    @property
    def is_constant(self) -> bool:
        """Whether the file stores its values."""
        return self.data.size > 0

    @property
    def qparams(self) -> QParams | None:
        """The first scale and zero point, or None for a tensor that is not quantised."""
        if not self.scales.size or "float" in self.dtype:
            return None
        return QParams(float(self.scales[0]), self.zero_point)


class Operator(NamedTuple):
    """One operator of a file. `inputs` and `outputs` are tensor indices, without the omitted optional inputs."""

    kind: str  # TFLite's name for a builtin operator, or "CUSTOM <code>"
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Any  # the schema's options object, such as `Conv2DOptionsT`, or None


class ParsedModel(NamedTuple):
    """The main subgraph of any `.tflite` file.

    Attributes:
        content: The file.
        tensors: All tensors.
        operators: The operators in execution order.
        inputs: The indices of the input tensors.
        outputs: The indices of the output tensors.
        output_names: For each output, its name in a signature, or else its tensor's name.
        planned_offsets: Each tensor's arena offset, if a compiler planned the memory. Negative means unplanned.
        is_nas_export: Whether `to_tflite` wrote the file.
    """

    content: bytes
    tensors: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    output_names: tuple[str, ...]
    planned_offsets: tuple[int, ...]
    is_nas_export: bool

    @property
    def is_compiled(self) -> bool:
        """Whether Vela compiled the file, so that it runs only on an Ethos-U."""
        return any(operator.kind == ETHOS_U for operator in self.operators)

    @property
    def is_quantised(self) -> bool:
        """Whether any tensor is quantised."""
        return any(tensor.qparams for tensor in self.tensors)

    def trace_producer_kinds(self, tensor_index: int) -> Iterator[str]:
        """Yield the kinds of the operators that lead to tensor `tensor_index`, last first, along their first inputs."""
        for operator in reversed(self.operators):
            if tensor_index in operator.outputs and operator.inputs:
                tensor_index = operator.inputs[0]
                yield operator.kind

    def count_params_and_macs(self) -> tuple[int, int]:
        """Return the parameter and multiply-accumulate counts of the convolutions and fully connected layers."""
        params = 0
        macs = 0
        for operator in self.operators:
            if operator.kind in WEIGHTED_KINDS:
                sizes = [prod(self.tensors[index].dimensions) for index in operator.inputs[1:]]
                params += sum(sizes)
                macs += sizes[0] * prod(self.tensors[operator.outputs[0]].dimensions[1:-1])
        return params, macs


class TfliteFile(NamedTuple):
    """An int8 file's graph, with the sizes that a graph does not record.

    Attributes:
        graph: The main subgraph. An operator with another output type has that type appended to its kind.
        content: The file.
        planned_bytes: The size of the arena's head if a compiler planned it, and otherwise 0.
    """

    graph: Graph
    content: bytes
    planned_bytes: int

    @property
    def is_compiled(self) -> bool:
        """Whether Vela compiled the file."""
        return any(op.kind == ETHOS_U for op in self.graph.ops)


@contextmanager
def report_corruption() -> Iterator[None]:
    """Convert the exceptions that a corrupt file causes to `UserError`.

    Python has no flatbuffer verifier, so an invalid offset or index is detected only when it is dereferenced.
    """
    try:
        yield
    except (struct.error, LookupError, ValueError, TypeError, AttributeError, ArithmeticError) as error:
        raise UserError(f"the file is corrupt or truncated ({error}); copy or convert the model again") from error


@report_corruption()
def parse_model(content: bytes) -> ParsedModel:
    """Decode the main subgraph of the `.tflite` file `content`. Raise `UserError` if it is not a valid file."""
    if content[4:8] != FILE_IDENTIFIER:
        raise UserError("not a TFLite file (it lacks the TFL3 identifier); copy or convert the model again")
    root = schema.Model.GetRootAs(content)
    _check_condition(root.SubgraphsLength(), "it has no subgraph")
    subgraph = root.Subgraphs(0)
    _check_condition(subgraph.OperatorsLength() <= _MAX_OPERATORS, f"expected at most {_MAX_OPERATORS:,} operators")
    kinds = [_parse_kind(table) for table in _iterate_tables(root, "OperatorCodes")]
    buffers = [_parse_buffer(table, content) for table in _iterate_tables(root, "Buffers")] or [np.empty(0, np.uint8)]
    tensors = tuple(_parse_tensor(table, buffers) for table in _iterate_tables(subgraph, "Tensors"))
    operators = tuple(_parse_operator(table, kinds) for table in _iterate_tables(subgraph, "Operators"))
    inputs = _to_tuple(subgraph.InputsAsNumpy())
    outputs = _to_tuple(subgraph.OutputsAsNumpy())
    for indices in (inputs, outputs, *(operator.inputs + operator.outputs for operator in operators)):
        _check_condition(all(0 <= index < len(tensors) for index in indices), "a tensor index is out of range")
    signature_names: dict[int, bytes | None] = {}
    for signature in _iterate_tables(root, "SignatureDefs"):
        signature_names |= {entry.TensorIndex(): entry.Name() for entry in _iterate_tables(signature, "Outputs")}
    output_names = tuple(_decode_name(signature_names.get(index)) or tensors[index].name for index in outputs)
    planned_offsets: tuple[int, ...] = ()
    for entry in _iterate_tables(root, "Metadata"):
        if entry.Name() == b"OfflineMemoryAllocation":
            planned_offsets = _to_tuple(buffers[entry.Buffer()].view("<i4")[3:])  # skips a header of three words
    is_nas_export = root.Description() in MODEL_DESCRIPTIONS.values()
    return ParsedModel(content, tensors, operators, inputs, outputs, output_names, planned_offsets, is_nas_export)


def _check_condition(condition: object, problem: str) -> None:
    """Raise `ValueError(problem)`, which `report_corruption` converts, unless `condition` is true."""
    if not condition:
        raise ValueError(problem)


def _iterate_tables(table: Any, field: str) -> Iterator[Any]:
    """Iterate over the vector of tables `field` of the flatbuffer `table`."""
    return map(getattr(table, field), range(getattr(table, f"{field}Length")()))


def _to_tuple(vector: Any) -> tuple[Any, ...]:
    """Convert the result of a generated `...AsNumpy` accessor, which is 0 for an absent vector."""
    return () if isinstance(vector, int) else tuple(vector.tolist())


def _decode_name(name: bytes | None) -> str:
    """Decode the UTF-8 `name`, replacing invalid bytes. None becomes an empty string."""
    return (name or b"").decode(errors="replace")


def _sanitise_name(name: str) -> str:
    """Return the last 200 characters of `name`, with `?` for each unprintable one."""
    return "".join(character if character.isprintable() else "?" for character in name[-200:])


def _parse_kind(table: Any) -> str:
    """Return the kind in the operator code `table`: a builtin's name, `CUSTOM <name>`, or `operator <n>` if unknown."""
    code = max(table.BuiltinCode(), table.DeprecatedBuiltinCode())
    kind = _OPERATOR_KINDS.get(code, f"operator {code}")
    return f"CUSTOM {_sanitise_name(_decode_name(table.CustomCode()))}" if kind == "CUSTOM" else kind


def _parse_buffer(table: Any, content: bytes) -> np.ndarray:
    """Return the bytes of the buffer `table` as a uint8 view of the file `content`. It is empty for an activation."""
    if table.Offset() > 1:  # some converters store large constants after the flatbuffer
        return np.frombuffer(content, np.uint8, table.Size(), table.Offset())
    return table.DataAsNumpy() if table.DataLength() else np.empty(0, np.uint8)


def _parse_tensor(table: Any, buffers: list[np.ndarray]) -> Tensor:
    """Convert the flatbuffer tensor `table`, whose data is in `buffers`. Without quantisation, its scales are empty."""
    quantisation = table.Quantization()
    zero_points = _to_tuple(quantisation.ZeroPointAsNumpy()) if quantisation else ()
    return Tensor(
        name=_decode_name(table.Name()),
        dimensions=_to_tuple(table.ShapeAsNumpy()) or (1,),
        dtype=_DTYPES[table.Type()],
        data=buffers[table.Buffer()],
        scales=np.array(_to_tuple(quantisation.ScaleAsNumpy()) if quantisation else (), np.float64),
        zero_point=zero_points[0] if zero_points else 0,
        quantised_axis=quantisation.QuantizedDimension() if quantisation else 0,
        is_sparse=table.Sparsity() is not None,
    )


def _parse_operator(table: Any, kinds: list[str]) -> Operator:
    """Convert the flatbuffer operator `table`, dropping omitted optional inputs. `kinds` is indexed by opcode index."""
    inputs = tuple(index for index in _to_tuple(table.InputsAsNumpy()) if index >= 0)  # -1 is an omitted input
    options = schema.BuiltinOptionsCreator(table.BuiltinOptionsType(), table.BuiltinOptions())
    return Operator(kinds[table.OpcodeIndex()], inputs, _to_tuple(table.OutputsAsNumpy()), options)


def read_tflite(path: Path) -> TfliteFile:
    """Read the int8 model at `path`. Raise `UserError` if it is missing, too large, corrupt or not int8."""
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path}: larger than {MAX_FILE_BYTES >> 20} MiB, which exceeds any microcontroller's flash")
    try:
        return parse_tflite(path.read_bytes())
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


@report_corruption()
def parse_tflite(content: bytes) -> TfliteFile:
    """Convert the int8 `.tflite` file `content` to a graph. Raise `UserError` if it is corrupt or not int8.

    Each operator is named after its first output tensor, with the suffix `#<index>` if that name is empty or repeated.
    The result also has the arena size of any memory plan that a compiler stored in the file.
    """
    model = parse_model(content)
    tensors = model.tensors
    _check_condition(model.operators, "it has no operator")
    for tensor in tensors:
        _check_tensor(tensor)
    names = dict.fromkeys(model.inputs, INPUT)  # of the activations so far, by tensor index
    tensor_bytes = {INPUT: sum(tensors[index].byte_count for index in model.inputs)}
    placements = zip(model.planned_offsets, tensors, strict=False)
    planned_bytes = max((offset + tensor.byte_count for offset, tensor in placements if offset >= 0), default=0)
    ops = []
    for op_index, operator in enumerate(model.operators):
        for index in operator.inputs:
            if index not in names and not tensors[index].is_constant:  # a compiler's scratch tensor
                planned_bytes = max(planned_bytes, tensors[index].byte_count)
        name = _sanitise_name(tensors[operator.outputs[0]].name) if operator.outputs else ""
        while not name or name in tensor_bytes:
            name = f"{name}#{op_index}"
        ops.append(_convert_operator(name, operator, tensors, names))
        names |= dict.fromkeys(operator.outputs, name)
        tensor_bytes[name] = sum(tensors[index].byte_count for index in operator.outputs)
    input_tensor = tensors[model.inputs[0]]
    if not any(tensor.dtype == "int8" and not tensor.is_constant for tensor in tensors):
        raise UserError(f"not an int8 model: its activations are {input_tensor.dtype}; {_CONVERSION_HINT}")
    outputs = tuple(names[index] for index in model.outputs if not tensors[index].is_constant)
    graph = Graph(input_tensor.shape, tuple(ops), outputs, tensor_bytes=tuple(tensor_bytes.values()))
    return TfliteFile(graph, content, planned_bytes)


def _check_tensor(tensor: Tensor) -> None:
    """Raise ValueError if `tensor` has an invalid shape, or is a dense int8 constant with less data than its shape.

    A shape is invalid with more than 8 dimensions, a negative dimension, or a size of 2 GiB or more.
    """
    is_valid = len(tensor.dimensions) <= 8 and min(tensor.dimensions) >= 0 and tensor.byte_count < _MAX_TENSOR_BYTES
    _check_condition(is_valid, "a tensor's shape is invalid")
    if tensor.is_constant and tensor.dtype == "int8" and not tensor.is_sparse:
        _check_condition(tensor.data.size >= tensor.byte_count, "a constant is smaller than its shape")


def _convert_operator(name: str, operator: Operator, tensors: tuple[Tensor, ...], names: dict[int, str]) -> Op:
    """Validate `operator` and return it as the `Op` called `name`. `names` maps tensor indices to activation names.

    A non-int8 output type is appended to the kind of an operator without weights, other than (DE)QUANTIZE, so that it
    has no cost model. Raises UserError if an operator with weights is not int8, and ValueError if its shapes are
    inconsistent.
    """
    inputs = [tensors[index] for index in operator.inputs]
    input_names = tuple(names[index] for index in operator.inputs if index in names)
    shapes = tuple(tensors[index].shape for index in operator.inputs if index in names or index == operator.inputs[0])
    output = tensors[operator.outputs[0]] if operator.outputs else None
    output_dtype = output.dtype if output else "int8"
    op = Op(name, operator.kind, input_names, shapes, output.shape if output else (1,))
    if op.kind in WEIGHTED_KINDS:
        for role, dtype in (("input", inputs[0].dtype), ("weights", inputs[1].dtype), ("output", output_dtype)):
            if dtype != "int8":
                raise UserError(f"not an int8 model: a {op.kind} has {dtype} {role}; {_CONVERSION_HINT}")
    elif output_dtype != "int8" and op.kind not in ("QUANTIZE", "DEQUANTIZE"):
        return op._replace(kind=f"{op.kind} ({output_dtype})")
    if op.kind in (CONV, DEPTHWISE, POOL, MAX_POOL):
        op = _add_window(op, operator.options, inputs)
    _check_condition(min(op.shape) > 0, f"{name} has an empty output")
    if op.kind in WEIGHTED_KINDS:
        _check_condition(prod(op.weight_shape) == inputs[1].byte_count, f"the weights of {name} have the wrong size")
    return op


def _add_window(op: Op, options: Any, inputs: list[Tensor]) -> Op:
    """Return the convolution or pool `op` with its kernel, stride, padding, dilation and groups set.

    They come from the schema's `options` and the tensors `inputs`. Raises ValueError if the kernel is empty, or if an
    undilated `op` has another output size than they imply.
    """
    op = op._replace(stride=(options.strideH, options.strideW), same_padding=options.padding == schema.Padding.SAME)
    _, *input_sizes, channels = inputs[0].dimensions
    if op.kind in WEIGHTED_KINDS:
        _, height, width, depth = inputs[1].dimensions
        dilated = max(options.dilationHFactor, options.dilationWFactor) > 1
        op = op._replace(kernel=(height, width), dilated=dilated, groups=channels // depth if op.kind == CONV else 1)
    else:
        op = op._replace(kernel=(options.filterHeight, options.filterWidth))
    for input_size, size, kernel, stride in zip(input_sizes, op.shape[-3:-1], op.kernel, op.stride, strict=True):
        expected = compute_output_size(input_size, kernel, stride, same_padding=op.same_padding)
        _check_condition(kernel > 0 and (size == expected or op.dilated), f"the shapes of {op.name} are inconsistent")
    return op
