"""Writing a network as ONNX, in float or with its trained int8 scales."""

import json
from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, TensorProto, helper, load_from_string, numpy_helper

from nas.sensor import DEFAULT_FRAMING, Framing, Sensor
from nas.space.graph import ADD, DEPTHWISE, HARD_SWISH, INPUT, MUL, POOL, RESHAPE, Op
from nas.task import Task
from nas.tflite.quantisation import QuantizedModel

OPSET = 14  # the first with HardSwish, so that old runtimes and vendors' tools load the file
IR_VERSION = 7
_ELEMENTWISE = {ADD: "Add", MUL: "Mul", HARD_SWISH: "HardSwish", RESHAPE: "Flatten"}


class _OnnxWriter:
    """Collects the ONNX nodes and constants of `network`, in QDQ form if `quantised` is true.

    Values are passed by their ONNX names. The names of `tasks` are reserved for the outputs.
    """

    def __init__(self, network: QuantizedModel, tasks: Sequence[Task], *, quantised: bool) -> None:
        self.network = network
        self.quantised = quantised
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.used_names = {task.name for task in tasks}

    def reserve_name(self, name: str) -> str:
        """Return `name`, with underscores appended until it is unused, and mark the result as used."""
        while name in self.used_names:
            name += "_"
        self.used_names.add(name)
        return name

    def add_constant(self, name: str, values: np.ndarray) -> str:
        """Add `values` as an initialiser, and return its name: `name`, made unique."""
        self.constants.append(numpy_helper.from_array(values, self.reserve_name(name)))
        return self.constants[-1].name

    def add_node(self, kind: str, inputs: Sequence[str], name: str, **attributes: object) -> str:
        """Add a node of the ONNX operator type `kind`, and return its one output's name: `name`, made unique."""
        name = self.reserve_name(name)
        self.nodes.append(helper.make_node(kind, inputs, [name], name, None, None, None, **attributes))
        return name

    def add_quantisation(self, value: str, tensor: str) -> str:
        """Quantise and dequantise `value` with the parameters of the Graph's `tensor`, and return the result's name.

        For a float file, add nothing and return `value`.
        """
        if not self.quantised:
            return value
        scale, zero_point = self.network.qparams[tensor]
        parameters = [
            self.add_constant(f"{tensor}.scale", np.array(scale, np.float32)),
            self.add_constant(f"{tensor}.zero_point", np.array(zero_point, np.int8)),
        ]
        integers = self.add_node("QuantizeLinear", [value, *parameters], f"{tensor}.int8")
        return self.add_node("DequantizeLinear", [integers, *parameters], f"{tensor}.rounded")

    def add_quantised_constant(self, name: str, integers: np.ndarray, scales: np.ndarray) -> str:
        """Add the constant `integers`, dequantised by `scales` along axis 0, and return the float value's name."""
        inputs = [
            self.add_constant(f"{name}.steps", integers),
            self.add_constant(f"{name}.scale", scales.astype(np.float32)),
            self.add_constant(f"{name}.zero_point", np.zeros(len(scales), integers.dtype)),
        ]
        return self.add_node("DequantizeLinear", inputs, name, axis=0)

    def add_weight_and_bias(self, op: Op) -> list[str]:
        """Add the weight and the bias of `op`, as floats or as dequantised integers, and return their two names."""
        weight_name = f"{op.name}.weight"
        bias_name = f"{op.name}.bias"
        if not self.quantised:
            layer = self.network.layers[op.name]
            return [self.add_constant(weight_name, layer.weight), self.add_constant(bias_name, layer.bias)]
        int_layer = self.network.int_layers[op.name]
        bias_scales = int_layer.scales.astype(np.float64) * self.network.qparams[op.inputs[0]].scale
        return [
            self.add_quantised_constant(weight_name, int_layer.weight, int_layer.scales),
            self.add_quantised_constant(bias_name, int_layer.bias, bias_scales),
        ]

    def add_convolution(self, op: Op, value: str) -> str:
        """Add the convolution `op` of `value` and its fused activation, and return the unquantised output's name.

        The activation "gate" is a clip to the range 0 to 1.
        """
        top, bottom, left, right = op.padding
        output = self.add_node(
            "Conv",
            [value, *self.add_weight_and_bias(op)],
            op.name,
            kernel_shape=op.kernel,
            strides=op.stride,
            pads=(top, left, bottom, right),
            group=op.shape[-1] if op.kind == DEPTHWISE else 1,
        )
        if op.fused_activation == "gate":
            bounds = [self.add_constant(f"{op.name}.{bound}", np.array(bound, np.float32)) for bound in (0, 1)]
            return self.add_node("Clip", [output, *bounds], f"{op.name}.gate")
        return self.add_node("Relu", [output], f"{op.name}.relu") if op.fused_activation == "relu" else output

    def add_op(self, op: Op, inputs: Sequence[str]) -> str:
        """Add the nodes of `op` on `inputs`, with its output's quantisation if any, and return the output's name.

        `inputs` and the result are names of ONNX values.
        """
        if op.weight_shape:
            output = self.add_convolution(op, inputs[0])
        elif op.kind == POOL and op.kernel == op.input_shapes[0][:2]:
            output = self.add_node("GlobalAveragePool", inputs, op.name)
        elif op.kind == POOL:
            output = self.add_node("AveragePool", inputs, op.name, kernel_shape=op.kernel, strides=op.stride)
        else:
            output = self.add_node(_ELEMENTWISE[op.kind], inputs, op.name)
        return self.add_quantisation(output, op.name)


def build_onnx_metadata(
    tasks: Sequence[Task],
    resolution: int,
    *,
    simulated: bool,
    sensor: Sensor | None = None,
    framing: Framing = DEFAULT_FRAMING,
) -> dict[str, str]:
    """Return the metadata that makes an ONNX file usable alone.

    It gives the classes of `tasks`, the preprocessing from `sensor` to `resolution`, and whether the training data
    was `simulated`.

    A `sensor` of None means RGB frames that need no unpacking. `framing` determines how they become square.
    """
    return {
        "classes": json.dumps({task.name: task.classes for task in tasks}, ensure_ascii=False),
        "preprocessing": (
            f"{sensor.format_unpacking_steps() if sensor else 'RGB'}; "
            f"{framing.format_steps(resolution)}; divide by 255; float32 NCHW"
        ),
        "outputs": "logits, one output for each task",
        "simulated": json.dumps(simulated),
    }


def read_preprocessing(content: bytes) -> str:
    """Return the description of the preprocessing in the metadata of `content`, which `to_onnx` wrote."""
    return next(entry.value for entry in load_from_string(content).metadata_props if entry.key == "preprocessing")


def to_onnx(
    network: QuantizedModel,
    tasks: Sequence[Task],
    *,
    quantised: bool = False,
    simulated: bool = False,
    sensor: Sensor | None = None,
    framing: Framing = DEFAULT_FRAMING,
) -> bytes:
    """Return `network` as an ONNX file, which maps float32 NCHW in 0..1 to logits named after `tasks`.

    The batch size is dynamic. `quantised` writes the QDQ form; the other options go into the metadata.
    """
    graph = network.graph
    writer = _OnnxWriter(network, tasks, quantised=quantised)
    pixels = writer.reserve_name(INPUT)
    values = {INPUT: writer.add_quantisation(pixels, INPUT)}
    for op in graph.ops:
        values[op.name] = writer.add_op(op, [values[name] for name in op.inputs])
    task_names = {values[output]: task.name for output, task in zip(graph.outputs, tasks, strict=True)}
    for node in writer.nodes:
        node.output[0] = task_names.get(node.output[0], node.output[0])
    body = helper.make_graph(
        writer.nodes,
        "nas",
        [helper.make_tensor_value_info(pixels, TensorProto.FLOAT, ["batch", graph.channels, *graph.input_shape[:2]])],
        [helper.make_tensor_value_info(task.name, TensorProto.FLOAT, ["batch", len(task.classes)]) for task in tasks],
        writer.constants,
    )
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(body, producer_name="nas", ir_version=IR_VERSION, opset_imports=opsets)
    helper.set_model_props(
        model, build_onnx_metadata(tasks, graph.resolution, simulated=simulated, sensor=sensor, framing=framing)
    )
    return model.SerializeToString()
