"""Serialises a `QuantizedModel` as an int8 TFLite file, with one operator for each `Op` of its graph.

The file holds one byte per weight, 12 bytes per output channel (bias, weight scale and bias scale), 8 bytes per channel
of each distinct width (zero points, which layers of equal width share), and a few hundred bytes per operator.
"""

from collections.abc import Sequence
from types import SimpleNamespace

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from nas.space.graph import ADD, CONV, DEPTHWISE, HARD_SWISH, INPUT, MUL, POOL, RESHAPE, Op
from nas.tflite.quantisation import Int8Layer, QParams, QuantizedModel, Rounding

FILE_IDENTIFIER = b"TFL3"
# A file's description shows that this module wrote it, and the rounding of the runtime that it is for.
MODEL_DESCRIPTIONS: dict[Rounding, bytes] = {"double": b"nas", "single": b"nas single rounding"}
_SCHEMA_VERSION = 3
_CONSTANT_ALIGNMENT = 16  # bytes; required by the schema and by vector units
# The first version of each operator that supports int8.
_OPERATOR_VERSIONS = {CONV: 3, DEPTHWISE: 3, POOL: 2, MUL: 2, ADD: 2, HARD_SWISH: 1, RESHAPE: 1}


def _create_options(op: Op) -> object:
    """Return the schema's builtin options object for `op`."""
    window = {
        "padding": schema.Padding.SAME if op.same_padding else schema.Padding.VALID,
        "strideH": op.stride[0],
        "strideW": op.stride[1],
    }
    # A gate is a ReLU whose output range ends at 1, so int8 saturation provides its upper clip.
    activation = (
        schema.ActivationFunctionType.NONE if op.fused_activation == "none" else schema.ActivationFunctionType.RELU
    )
    if op.kind == CONV:
        return schema.Conv2DOptionsT(fusedActivationFunction=activation, **window)
    if op.kind == DEPTHWISE:
        return schema.DepthwiseConv2DOptionsT(depthMultiplier=1, fusedActivationFunction=activation, **window)
    if op.kind == POOL:
        return schema.Pool2DOptionsT(filterHeight=op.kernel[0], filterWidth=op.kernel[1], **window)
    if op.kind == RESHAPE:
        return schema.ReshapeOptionsT(newShape=[1, *op.shape])
    return {ADD: schema.AddOptionsT, MUL: schema.MulOptionsT, HARD_SWISH: schema.HardSwishOptionsT}[op.kind]()


def _wrap_packed_table(offset: int) -> object:
    """Return an object that the schema's object API packs as the table that is already at `offset`."""
    return SimpleNamespace(Pack=lambda builder: offset)


class _TensorWriter:
    """Accumulates tensors and buffers. Each `add_` method returns tensor indices.

    It packs buffers and quantisation tables itself, because the object API can neither align nor share a vector.
    """

    def __init__(self) -> None:
        self.builder = flatbuffers.Builder(1 << 16)
        self.buffers: list[object] = [schema.BufferT()]  # by convention, buffer 0 is empty
        self.tensors: list[schema.TensorT] = []
        self.zero_point_offsets: dict[tuple[int, int], int] = {}

    def pack_quantisation(self, scales: np.ndarray, zero_point: int = 0, axis: int = 0) -> object:
        """Pack a quantisation table with `scales` along `axis`, and return the value for a tensor's `quantization`.

        Every scale has the same `zero_point`. Equal zero-point vectors are stored once.
        """
        builder = self.builder
        key = (len(scales), zero_point)
        if key not in self.zero_point_offsets:
            self.zero_point_offsets[key] = builder.CreateNumpyVector(np.full(len(scales), zero_point, np.int64))
        scales_offset = builder.CreateNumpyVector(scales.astype(np.float32))
        schema.QuantizationParametersStart(builder)
        schema.QuantizationParametersAddScale(builder, scales_offset)
        schema.QuantizationParametersAddZeroPoint(builder, self.zero_point_offsets[key])
        schema.QuantizationParametersAddQuantizedDimension(builder, axis)
        return _wrap_packed_table(schema.QuantizationParametersEnd(builder))

    def add_tensor(self, **fields: object) -> int:
        """Append a tensor with the schema's `fields`, and return its index."""
        self.tensors.append(schema.TensorT(**fields))
        return len(self.tensors) - 1

    def add_activation(self, name: str, shape: Sequence[int], qparams: QParams) -> int:
        """Add an int8 tensor of `shape` with a leading batch dimension of 1, and return its index."""
        quantisation = self.pack_quantisation(np.array([qparams.scale]), qparams.zero_point)
        return self.add_tensor(name=name, shape=[1, *shape], type=schema.TensorType.INT8, quantization=quantisation)

    def add_constant(self, values: np.ndarray, quantisation: object = None) -> int:
        """Add the int8 or int32 `values` as a tensor with a 16-byte-aligned buffer, and return the tensor's index.

        `quantisation` is a result of `pack_quantisation`, or None for a tensor that is not quantised.
        """
        self.builder.Prep(_CONSTANT_ALIGNMENT, values.nbytes)
        data_offset = self.builder.CreateByteVector(values.tobytes())
        schema.BufferStart(self.builder)
        schema.BufferAddData(self.builder, data_offset)
        buffer_index = len(self.buffers)
        self.buffers.append(_wrap_packed_table(schema.BufferEnd(self.builder)))
        dtype = schema.TensorType.INT8 if values.dtype == np.int8 else schema.TensorType.INT32
        return self.add_tensor(shape=list(values.shape), type=dtype, buffer=buffer_index, quantization=quantisation)

    def add_weight_and_bias(self, op: Op, layer: Int8Layer, input_scale: float) -> list[int]:
        """Add the weights of `layer`, in TFLite's layout for `op`, and its bias. Return both tensor indices.

        The bias has the weights' per-channel scales times `input_scale`.
        That layout is (1, height, width, channels) for a depthwise `op`, and otherwise (outputs, height, width,
        inputs). The weights' index is first.
        """
        axes = (1, 2, 3, 0) if op.kind == DEPTHWISE else (0, 2, 3, 1)
        return [
            self.add_constant(layer.weight.transpose(axes), self.pack_quantisation(layer.scales, axis=axes.index(0))),
            self.add_constant(layer.bias, self.pack_quantisation(layer.scales.astype(np.float64) * input_scale)),
        ]


def _create_operator_code(kind: str) -> schema.OperatorCodeT:
    """Return the schema's entry for the builtin operator `kind`, at its first version that supports int8."""
    code = getattr(schema.BuiltinOperator, kind)
    return schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code, version=_OPERATOR_VERSIONS[kind])


def to_tflite(model: QuantizedModel, rounding: Rounding = "double") -> bytes:
    """Return the `.tflite` file of `model`: int8 from input to output, batch size 1, and one named output per task.

    The file's description records `rounding`, so that `TfliteModel` runs it as its target does. Runtimes ignore that.
    """
    graph = model.graph
    writer = _TensorWriter()
    kinds = sorted({op.kind for op in graph.ops})
    output_names = dict(zip(graph.outputs, graph.tasks or graph.outputs, strict=True))
    indices = {INPUT: writer.add_activation(INPUT, graph.input_shape, model.qparams[INPUT])}
    operators = []
    for op in graph.ops:
        inputs = [indices[name] for name in op.inputs]
        if op.weight_shape:
            inputs += writer.add_weight_and_bias(op, model.int_layers[op.name], model.qparams[op.inputs[0]].scale)
        elif op.kind == RESHAPE:
            inputs.append(writer.add_constant(np.array([1, *op.shape], np.int32)))
        indices[op.name] = writer.add_activation(output_names.get(op.name, op.name), op.shape, model.qparams[op.name])
        operator = schema.OperatorT(opcodeIndex=kinds.index(op.kind), inputs=inputs, outputs=[indices[op.name]])
        operator.builtinOptions = _create_options(op)
        options_name = type(operator.builtinOptions).__name__.removesuffix("T")
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, options_name)
        operators.append(operator)
    subgraph = schema.SubGraphT(
        name="main",
        tensors=writer.tensors,
        inputs=[indices[INPUT]],
        outputs=[indices[name] for name in graph.outputs],
        operators=operators,
    )
    signature = schema.SignatureDefT(
        signatureKey="serving_default",
        inputs=[schema.TensorMapT(name=INPUT, tensorIndex=indices[INPUT])],
        outputs=[schema.TensorMapT(name=task, tensorIndex=indices[name]) for name, task in output_names.items()],
    )
    root = schema.ModelT(
        version=_SCHEMA_VERSION,
        description=MODEL_DESCRIPTIONS[rounding],
        operatorCodes=[_create_operator_code(kind) for kind in kinds],
        subgraphs=[subgraph],
        buffers=writer.buffers,
        signatureDefs=[signature],
    )
    writer.builder.Finish(root.Pack(writer.builder), file_identifier=FILE_IDENTIFIER)
    return bytes(writer.builder.Output())
