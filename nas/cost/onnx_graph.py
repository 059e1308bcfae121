"""Converts an ONNX image classifier to the `Graph` that it would be as an int8 `.tflite` file, for the cost model.

ONNX Runtime first folds constants and batch norm. The remaining nodes then map to TFLite operators as in an export:
activations and constant scaling are fused, a linear layer is a 1x1 convolution, and a global mean is an average pool.
An operator without a cost model keeps its ONNX name, and so is reported as unsupported.
"""

from collections import Counter
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import onnx
from onnx import NodeProto, helper, shape_inference

from nas.errors import UserError
from nas.host import isolate_host
from nas.space.graph import (
    ADD,
    CONV,
    DEPTHWISE,
    HARD_SWISH,
    INPUT,
    MAX_POOL,
    MUL,
    POOL,
    RESHAPE,
    Graph,
    Op,
    Shape,
    compute_output_size,
)

with isolate_host():  # ONNX Runtime reads its telemetry switch on import
    import onnxruntime

_IMAGE_CHANNEL_COUNTS = (1, 3)
_MAX_NAME_LENGTH = 40
_TO_CHANNELS_LAST = [0, 2, 3, 1]
_TO_CHANNELS_FIRST = [0, 3, 1, 2]

# Sets of ONNX operator types.
_IDENTITIES = {"Identity", "Dropout", "Cast", "QuantizeLinear", "DequantizeLinear"}
_RESHAPES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_CLIPS = {"Relu", "Clip", "HardSigmoid"}
_ARITHMETIC_KINDS = {"Add": (ADD,), "Sub": (ADD,), "Mul": (MUL,), "Div": (MUL,), "BatchNormalization": (MUL, ADD)}
_UNARY_KINDS = {"HardSwish": HARD_SWISH, "Sigmoid": "LOGISTIC", "Softmax": "SOFTMAX", "Pad": "PAD"}
_POOL_KINDS = {"AveragePool": POOL, "MaxPool": MAX_POOL}
_GLOBAL_POOL_KINDS = {"GlobalAveragePool": POOL, "ReduceMean": POOL, "GlobalMaxPool": MAX_POOL, "ReduceMax": MAX_POOL}

# Sets of TFLite operator kinds.
_KINDS_WITH_FUSED_CLIP = {CONV, DEPTHWISE, ADD, MUL, POOL, MAX_POOL}
_KINDS_WITH_FUSED_SCALE = {CONV, DEPTHWISE, HARD_SWISH}
_NPU_KINDS = {CONV, DEPTHWISE, ADD, MUL, POOL, HARD_SWISH, RESHAPE}  # those that can be written for Vela
# An NPU runs both pools on one unit, and every activation function as a table look-up.
_NPU_SUBSTITUTES = {MAX_POOL: POOL, "LOGISTIC": HARD_SWISH, "SOFTMAX": HARD_SWISH}


class _Activation(NamedTuple):
    """An ONNX value that depends on the image.

    Attributes:
        tensor: The name of the operator that produces it, or `INPUT`.
        shape: Its (height, width, channels).
        is_channels_last: Whether ONNX stores it as NHWC, as opposed to NCHW.
        is_exclusive: Whether only one node reads it, so that this node can be fused into the producer.
    """

    tensor: str
    shape: Shape
    is_channels_last: bool
    is_exclusive: bool


def read_onnx_graph(path: Path, *, resolution: int | None = None, for_npu: bool = False) -> Graph:
    """Return the graph of TFLite operators that the ONNX file at `path` would have after conversion to int8.

    Args:
        path: An image classifier with one NCHW or NHWC input. Its weights may be in an external data file.
        resolution: The input's height and width. It is required if they are dynamic, and must match if they are not.
        for_npu: Whether Vela is to compile the graph, which must then have only operators that an export can have.

    Raises:
        UserError: The file is not such a model, or with `for_npu` has an operator that cannot be compiled.
    """
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    try:
        model = _load_simplified_model(path, resolution)
        graph = _GraphConverter(model.graph, fuses_padding=for_npu).convert_nodes()
        return _adapt_to_npu(graph) if for_npu else graph
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def _load_simplified_model(path: Path, resolution: int | None) -> onnx.ModelProto:
    """Return the model at `path` for one frame of `resolution`, with its constants folded and its shapes inferred."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC  # standard operators only
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # errors are raised
    try:
        model = onnx.load(path, "protobuf")
        _fix_input_shape(model.graph, resolution)
        with TemporaryDirectory(prefix="nas") as directory:
            options.optimized_model_filepath = str(Path(directory) / "simplified.onnx")
            onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
            simplified = onnx.load(options.optimized_model_filepath)
        _restore_node_order(simplified.graph, model.graph)
        return shape_inference.infer_shapes(simplified, data_prop=True)
    except UserError:
        raise
    except Exception as error:  # the errors of protobuf, ONNX and ONNX Runtime have no narrower base class
        reason = str(error).partition("\n")[0][:300]
        raise UserError(f"ONNX Runtime cannot load the file ({reason}); export the model again") from error


def _restore_node_order(graph: onnx.GraphProto, original: onnx.GraphProto) -> None:
    """Sort the nodes of the simplified `graph`, in place, as `original` runs them. The order affects the arena."""
    indices = {name: index for index, node in enumerate(original.node) for name in node.output if name}
    for node in graph.node:  # a node that simplification created follows its inputs
        index = max(indices.get(name, 0) for name in (*node.input, *node.output))
        indices |= dict.fromkeys(filter(None, node.output), index)
    graph.node.sort(key=lambda node: indices.get(node.output[0], 0))


def _list_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Return the inputs of `graph`, without the weights that old exporters list among them."""
    constants = {initializer.name for initializer in graph.initializer}
    return [value for value in graph.input if value.name not in constants]


def _fix_input_shape(graph: onnx.GraphProto, resolution: int | None) -> None:
    """Set a dynamic batch size of `graph` to 1, and a dynamic height and width to `resolution`, in place.

    Raises:
        UserError: The input is not one batch of images, or `resolution` is missing or differs from a fixed size.
    """
    inputs = _list_inputs(graph)
    if len(inputs) != 1:
        raise UserError(f"the model has {len(inputs)} inputs, expected 1; pass an image classifier")
    dimensions = list(inputs[0].type.tensor_type.shape.dim)
    sizes = [max(dimension.dim_value, 0) for dimension in dimensions]
    if len(sizes) != 4 or not {sizes[1], sizes[3]} & set(_IMAGE_CHANNEL_COUNTS):
        raise UserError(f"the input's shape is {sizes}, expected NCHW or NHWC images with 1 or 3 channels")
    dimensions[0].dim_value = sizes[0] or 1
    for axis in (2, 3) if sizes[1] in _IMAGE_CHANNEL_COUNTS else (1, 2):
        if not sizes[axis] and (resolution or 0) < 1:
            raise UserError("the input's height and width are dynamic; pass a positive --resolution")
        if sizes[axis] and resolution not in (None, sizes[axis]):
            raise UserError(f"the input's size is fixed at {sizes[axis]} px; omit --resolution")
        dimensions[axis].dim_value = sizes[axis] or resolution
    del graph.input[:]
    graph.input.extend(inputs)  # a weight that is also an input is not folded
    del graph.value_info[:]  # they may have the dynamic sizes


def _adapt_to_npu(graph: Graph) -> Graph:
    """Return `graph` with `_NPU_SUBSTITUTES` applied. Raise `UserError`, naming them, if other operators remain."""
    ops = tuple(op._replace(kind=_NPU_SUBSTITUTES.get(op.kind, op.kind)) for op in graph.ops)
    unsupported = {op.kind for op in ops if op.kind not in _NPU_KINDS}
    unsupported |= {"Conv (grouped or dilated)" for op in ops if op.groups > 1 or op.dilated}
    if unsupported:
        raise UserError(
            f"no NPU estimate for the operators {', '.join(sorted(unsupported))}; "
            "convert the model to an int8 .tflite file and pass that"
        )
    return graph._replace(ops=ops)


def _get_attributes(node: NodeProto) -> dict[str, Any]:
    """Return the attributes of `node` by name."""
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _sanitise_name(name: str) -> str:
    """Return the end of `name`, with `?` for each unprintable character."""
    return "".join(character if character.isprintable() else "?" for character in name[-_MAX_NAME_LENGTH:])


def _select_image_nodes(graph: onnx.GraphProto) -> tuple[list[NodeProto], set[str]]:
    """Return the nodes of `graph` that depend on the image's pixels, in order, and the names of all such values."""
    values = {_list_inputs(graph)[0].name}
    nodes = []
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and values.intersection(node.input):
            nodes.append(node)
            values.update(node.output)
    return nodes, values


def _fuse_hard_swish(nodes: list[NodeProto], image_values: set[str]) -> list[NodeProto]:
    """Return `nodes` with one HardSwish for each product of a value and a clipped affine function of that value.

    Exporters write it as `x * HardSigmoid(x)` or as `x * Clip(x + 3, 0, 6) / 6`. `image_values` are the non-constants.
    """
    operands = {node.output[0]: [name for name in node.input if name in image_values] for node in nodes}
    remaining = {node.output[0]: node for node in nodes}
    for node in nodes:
        if node.op_type != "Mul" or len(operands[node.output[0]]) != 2:
            continue
        for source, gate in (node.input, reversed(node.input)):
            chain = []
            while gate != source and gate in remaining and len(operands[gate]) == 1:
                chain.append(remaining[gate])
                gate = operands[gate][0]
            types = {link.op_type for link in chain}
            if gate == source and types & _CLIPS and types <= _CLIPS | _ARITHMETIC_KINDS.keys():
                remaining[node.output[0]] = helper.make_node("HardSwish", [source], node.output, node.name)
                for link in chain:
                    del remaining[link.output[0]]
                break
    return list(remaining.values())


class _GraphConverter:
    """Converts the simplified ONNX `graph`. With `fuses_padding`, explicit padding takes no operator, as on an NPU."""

    def __init__(self, graph: onnx.GraphProto, *, fuses_padding: bool) -> None:
        self.graph = graph
        self.fuses_padding = fuses_padding
        self.nodes = _fuse_hard_swish(*_select_image_nodes(graph))
        self.reader_counts = Counter(name for node in self.nodes for name in node.input)
        self.reader_counts.update(output.name for output in graph.output)
        self.dimensions = {initializer.name: tuple(initializer.dims) for initializer in graph.initializer}
        for value in (*graph.input, *graph.value_info, *graph.output):
            sizes = tuple(dimension.dim_value for dimension in value.type.tensor_type.shape.dim)
            if value.type.tensor_type.HasField("shape") and all(sizes):
                self.dimensions[value.name] = sizes
        self.input_name = _list_inputs(graph)[0].name
        self.activations: dict[str, _Activation] = {}
        self.ops: dict[str, Op] = {}

    def convert_nodes(self) -> Graph:
        """Return the graph. Raise `UserError` if a shape is unknown or the model has no convolution or linear layer."""
        is_channels_last = self.dimensions[self.input_name][1] not in _IMAGE_CHANNEL_COUNTS
        input_shape = self._get_shape(self.input_name, is_channels_last=is_channels_last)
        self.activations[self.input_name] = _Activation(INPUT, input_shape, is_channels_last, is_exclusive=True)
        for node in self.nodes:
            self._convert_node(node)
        if not any(op.weight_shape for op in self.ops.values()):
            kinds = ", ".join(sorted({op.kind for op in self.ops.values()})) or "none"
            raise UserError(f"the model has no float Conv, Gemm or MatMul with weights; its operators are: {kinds}")
        names = [output.name for output in self.graph.output if output.name in self.activations]
        outputs = []
        for name in names:
            logits = self.activations[name]
            outputs.append(self._add_op(f"{name}.logits", RESHAPE, [logits], (prod(logits.shape),)).tensor)
        return Graph(input_shape, tuple(self.ops.values()), tuple(outputs), tuple(map(_sanitise_name, names)))

    def _get_shape(self, value: str, *, is_channels_last: bool = False) -> Shape:
        """Return the (height, width, channels) of one frame of the ONNX `value`. Other ranks have a width of 1."""
        sizes = self.dimensions[value]
        batch_size = self.dimensions[self.input_name][0]
        if len(sizes) == 4 and sizes[0] == batch_size:
            return sizes[1:] if is_channels_last else (*sizes[2:], sizes[1])
        return max(prod(sizes[:-1]) // batch_size, 1), 1, prod(sizes[-1:])

    def _add_op(self, name: str, kind: str, inputs: list[_Activation], shape: Shape, **fields: Any) -> _Activation:
        """Add an operator of `kind` on `inputs`, with the output `shape` and the other `fields` of `Op`.

        Returns its output, in the layout of the first input. `name` is made unique.
        """
        name = _sanitise_name(name)
        while name in self.ops or name in ("", INPUT):
            name = f"{name}#{len(self.ops)}"
        tensors = tuple(value.tensor for value in inputs)
        self.ops[name] = Op(name, kind, tensors, tuple(value.shape for value in inputs), shape, **fields)
        return _Activation(name, shape, inputs[0].is_channels_last, is_exclusive=True)

    def _convert_node(self, node: NodeProto) -> None:
        """Add the operators of `node`, and record its outputs. Raise `UserError` if their shapes are unknown."""
        inputs = [self.activations[name] for name in node.input if name in self.activations]
        if not inputs or node.output[0] not in self.dimensions:
            raise UserError(
                f"cannot infer the output shape of the operator {_sanitise_name(node.op_type)}; "
                "export the model with a fixed input size, or convert it to an int8 .tflite file"
            )
        shape = self._get_shape(node.output[0], is_channels_last=inputs[0].is_channels_last)
        result = self._add_supported_node(node, inputs, shape)
        if result is None:
            result = self._add_op(node.name, _sanitise_name(node.op_type), inputs, shape)
        for name in node.output:
            is_exclusive = result.is_exclusive and self.reader_counts[name] == 1
            self.activations[name] = result._replace(is_exclusive=is_exclusive)

    def _add_supported_node(self, node: NodeProto, inputs: list[_Activation], shape: Shape) -> _Activation | None:
        """Add the operators of `node`, whose output has `shape`, and return that output; None if it is unsupported."""
        source = inputs[0]
        node_type = node.op_type
        if node_type in _ARITHMETIC_KINDS:
            return self._add_arithmetic(node, inputs, shape)
        if len(inputs) > 1 or node.input[0] not in self.activations:
            return None
        if node_type in _IDENTITIES:
            return source
        if node_type in _RESHAPES:
            return self._add_reshape(node, source, shape)
        if node_type == "Transpose":
            permutation = _get_attributes(node).get("perm")
            is_layout_change = permutation == (_TO_CHANNELS_FIRST if source.is_channels_last else _TO_CHANNELS_LAST)
            return source._replace(is_channels_last=not source.is_channels_last) if is_layout_change else None
        if node_type in _CLIPS:
            return source if self._can_fuse(source, _KINDS_WITH_FUSED_CLIP) else None
        if node_type in _UNARY_KINDS:
            return self._add_op(node.name, _UNARY_KINDS[node_type], inputs, shape)
        return self._add_layer(node, source, shape)

    def _add_layer(self, node: NodeProto, source: _Activation, shape: Shape) -> _Activation | None:
        """Add `node` if it is a convolution, a linear layer or a pool, and return its output of `shape`; else None."""
        node_type = node.op_type
        if node_type in _GLOBAL_POOL_KINDS and prod(shape) == source.shape[-1]:
            window = source.shape[:2]
            kind = _GLOBAL_POOL_KINDS[node_type]
            return self._add_op(node.name, kind, [source], (1, 1, prod(shape)), kernel=window, stride=window)
        if node_type in ("Gemm", "MatMul"):
            return self._add_op(node.name, CONV, [source], shape) if source.shape[:2] == shape[:2] else None
        if (node_type == "Conv" or node_type in _POOL_KINDS) and len(self.dimensions[node.output[0]]) == 4:
            return self._add_window_op(node, source)
        return None

    def _can_fuse(self, source: _Activation, kinds: set[str]) -> bool:
        """Return whether the only reader of `source` can be fused into its producer, which must be of `kinds`."""
        return source.is_exclusive and source.tensor in self.ops and self.ops[source.tensor].kind in kinds

    def _add_reshape(self, node: NodeProto, source: _Activation, shape: Shape) -> _Activation:
        """Return `source` reshaped to `shape`. Adding or removing axes of size 1 from a vector takes no operator."""
        if shape == source.shape or prod(shape) == source.shape[-1] == max(shape):
            return source
        return self._add_op(node.name, RESHAPE, [source], shape)

    def _add_arithmetic(self, node: NodeProto, inputs: list[_Activation], shape: Shape) -> _Activation | None:
        """Add the elementwise `node`, or fold it if it is a constant scale or offset. None if it divides by a value."""
        if node.op_type == "Div" and node.input[1] in self.activations:
            return None
        result, *others = sorted(inputs, key=lambda value: -prod(value.shape))
        if not others and (result.tensor == INPUT or self._can_fuse(result, _KINDS_WITH_FUSED_SCALE)):
            return result
        for kind in _ARITHMETIC_KINDS[node.op_type]:
            result = self._add_op(node.name, kind, [result, *(others or [result])], shape)
        return result

    def _add_window_op(self, node: NodeProto, source: _Activation) -> _Activation:
        """Add the convolution or pool `node`, after a PAD if its padding is neither TFLite's SAME nor its VALID."""
        attributes = _get_attributes(node)
        shape = self._get_shape(node.output[0])
        kernel = tuple(attributes.get("kernel_shape") or self.dimensions[node.input[1]][2:])
        groups = attributes.get("group", 1)
        kind = _POOL_KINDS.get(node.op_type, DEPTHWISE if 1 < groups == source.shape[-1] else CONV)
        stride = tuple(attributes.get("strides", (1, 1)))
        fields: dict[str, Any] = {"kernel": kernel, "stride": stride, "groups": groups if kind == CONV else 1}
        fields["dilated"] = max(attributes.get("dilations", [1])) > 1
        top, left, bottom, right = attributes.get("pads", (0, 0, 0, 0))
        same_shape = tuple(
            compute_output_size(source.shape[axis], 1, stride[axis], same_padding=True) for axis in (0, 1)
        )
        same_op = Op("", kind, (), (source.shape,), shape, **fields)
        is_same = shape[:2] == same_shape and (top, left) == same_op.padding[::2]
        is_padded = any((top, left, bottom, right))
        if is_padded and not (is_same or fields["dilated"] or self.fuses_padding):
            height, width, channels = source.shape
            padded_shape = (height + top + bottom, width + left + right, channels)
            source = self._add_op(f"{node.name}.pad", "PAD", [source], padded_shape)
        result = self._add_op(node.name, kind, [source], shape, same_padding=shape[:2] == same_shape, **fields)
        return result._replace(is_channels_last=False)
