"""Builds third-party `.tflite` files, laid out as TensorFlow's converter does, with ops that exports never use."""

from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema


class TfliteBuilder:
    """Each `add_` method takes tensor indices, and returns the index of the tensor that it adds."""

    def __init__(self, shape, dtype="int8", input_dtype=None):
        self.dtype = dtype
        self.tensors = []
        self.operators = []
        self.kinds = []
        self.buffers = [schema.BufferT()]
        self.input = self.add_tensor([1, *shape], input_dtype or dtype)

    def add_tensor(self, shape, dtype, *, data=None, scales=(0.05,), zero_point=0, axis=0, name=None):
        name = name or f"model/layer{len(self.tensors)}"
        tensor = schema.TensorT(shape=list(shape), type=getattr(schema.TensorType, dtype.upper()), name=name)
        if "float32" not in (dtype, self.dtype):
            tensor.quantization = schema.QuantizationParametersT(
                scale=list(scales), zeroPoint=[zero_point] * len(scales), quantizedDimension=axis
            )
        if data is not None:
            self.buffers.append(schema.BufferT(data=np.frombuffer(np.asarray(data, dtype).tobytes(), np.uint8)))
            tensor.buffer = len(self.buffers) - 1
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def get_shape(self, x):
        return self.tensors[x].shape

    def add_op(self, kind, inputs, shape=None, options=None, *, dtype=None, output_count=1, **tensor_options):
        if kind not in self.kinds:
            self.kinds.append(kind)
        shape = shape or self.get_shape(inputs[0])
        outputs = [self.add_tensor(shape, dtype or self.dtype, **tensor_options) for _ in range(output_count)]
        operator = schema.OperatorT(opcodeIndex=self.kinds.index(kind), inputs=inputs, outputs=outputs)
        if options is not None:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
            operator.builtinOptions = options
        self.operators.append(operator)
        return outputs[-1]

    def add_weight_and_bias(self, shape, axis=0, *, per_channel=True):
        channel_count = shape[axis]
        is_float = self.dtype == "float32"
        scales = np.full(channel_count if per_channel else 1, 0.01)
        weight = self.add_tensor(
            shape, "float32" if is_float else "int8", data=np.ones(shape), scales=scales, axis=axis
        )
        bias_dtype = "float32" if is_float else "int32"
        return weight, self.add_tensor([channel_count], bias_dtype, data=np.zeros(channel_count), scales=scales * 0.05)

    def add_conv(self, x, width, kernel=1, stride=1, *, groups=1, **tensor_options):
        _, rows, columns, channels = self.get_shape(x)
        options = schema.Conv2DOptionsT(strideH=stride, strideW=stride)
        constants = self.add_weight_and_bias([width, kernel, kernel, channels // groups])
        shape = [1, -(-rows // stride), -(-columns // stride), width]
        return self.add_op("CONV_2D", [x, *constants], shape, options, **tensor_options)

    def add_depthwise(self, x, kernel=3, *, multiplier=1, dilation=1):
        *leading_shape, channels = self.get_shape(x)
        options = schema.DepthwiseConv2DOptionsT(
            strideH=1, strideW=1, depthMultiplier=multiplier, dilationHFactor=dilation, dilationWFactor=dilation
        )
        constants = self.add_weight_and_bias([1, kernel, kernel, channels * multiplier], 3)
        return self.add_op("DEPTHWISE_CONV_2D", [x, *constants], [*leading_shape, channels * multiplier], options)

    def add_dense(self, x, width, *, per_channel=True):
        constants = self.add_weight_and_bias([width, int(np.prod(self.get_shape(x)))], per_channel=per_channel)
        return self.add_op("FULLY_CONNECTED", [x, *constants], [1, width], schema.FullyConnectedOptionsT())

    def add_pool(self, x, kind="MAX_POOL_2D", size=2):
        _, rows, columns, channels = self.get_shape(x)
        options = schema.Pool2DOptionsT(padding=1, strideH=size, strideW=size, filterHeight=size, filterWidth=size)
        return self.add_op(kind, [x], [1, rows // size, columns // size, channels], options)

    def add_pad(self, x):
        _, rows, columns, channels = self.get_shape(x)
        paddings = self.add_tensor([4, 2], "int32", data=[[0, 0], [1, 1], [1, 1], [0, 0]])
        return self.add_op("PAD", [x, paddings], [1, rows + 2, columns + 2, channels], schema.PadOptionsT())

    def add_mean(self, x):
        axes = self.add_tensor([2], "int32", data=[1, 2])
        return self.add_op("MEAN", [x, axes], [1, 1, 1, self.get_shape(x)[3]], schema.ReducerOptionsT(keepDims=True))

    def add_flatten(self, x):
        shape = [1, int(np.prod(self.get_shape(x)))]
        shape_tensor = self.add_tensor([2], "int32", data=shape)
        return self.add_op("RESHAPE", [x, shape_tensor], shape, schema.ReshapeOptionsT(shape))

    def add_logistic(self, x):
        return self.add_op("LOGISTIC", [x], scales=[1 / 256], zero_point=-128)

    def add_softmax(self, x):
        return self.add_op("SOFTMAX", [x], options=schema.SoftmaxOptionsT(beta=1.0), scales=[1 / 256], zero_point=-128)

    def add_sum(self, x, y):
        return self.add_op("ADD", [x, y], options=schema.AddOptionsT())

    def add_product(self, x, y):
        return self.add_op("MUL", [x, y], options=schema.MulOptionsT())

    def to_bytes(self) -> bytes:
        codes = []
        for kind in self.kinds:
            code = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
            custom_code = kind if code == schema.BuiltinOperator.CUSTOM else None
            codes.append(schema.OperatorCodeT(min(code, 127), custom_code, 1, code))
        subgraph = schema.SubGraphT(self.tensors, [self.input], [self.operators[-1].outputs[-1]], self.operators)
        builder = flatbuffers.Builder()
        model = schema.ModelT(version=3, operatorCodes=codes, subgraphs=[subgraph], buffers=self.buffers)
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def write_file(self, path: Path) -> Path:
        path.write_bytes(self.to_bytes())
        return path


def build_every_op_model(dtype="int8") -> TfliteBuilder:
    """Return a small classifier with every operator that the cost model supports."""
    model = TfliteBuilder([30, 30, 3], dtype)
    skip = model.add_conv(model.add_pad(model.input), 8, 3, 2)
    x = model.add_op("HARD_SWISH", [model.add_depthwise(skip)])
    x = model.add_product(x, model.add_logistic(model.add_conv(model.add_mean(x), 8)))
    x = model.add_sum(model.add_conv(x, 8), skip)
    x = model.add_pool(model.add_pool(x), "AVERAGE_POOL_2D", 8)
    model.add_softmax(model.add_dense(model.add_flatten(x), 10))
    return model
