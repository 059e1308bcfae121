"""The baseline from stock components: torch layers and ONNX Runtime's quantisation."""

import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn

import nas  # noqa: F401  (turns ONNX Runtime's telemetry off)
from nas.model.network import Network
from nas.model.storage import build_network
from nas.space.graph import ADD, DEPTHWISE, HARD_SWISH, INPUT, POOL, RESHAPE, Graph, Op


def build_layer(op: Op, network: Network):
    """Return `op` as standard torch layers, with the weights that it has in `network`."""
    if op.kind == POOL:
        return nn.AdaptiveAvgPool2d(1) if op.shape[0] == 1 else nn.AvgPool2d(op.kernel)
    if not op.weight_shape:
        return {HARD_SWISH: nn.Hardswish, RESHAPE: nn.Flatten}.get(op.kind, nn.Identity)()
    source = network.get_layer(op)
    width = op.shape[-1]
    groups = width if op.kind == DEPTHWISE else 1
    pad_before, pad_after, _, _ = op.padding
    layers: list[nn.Module] = []
    if pad_before == pad_after:
        padding = pad_before
    else:
        padding = 0
        layers.append(nn.ZeroPad2d((pad_before, pad_after, pad_before, pad_after)))
    conv = nn.Conv2d(
        op.input_shapes[0][-1], width, op.kernel, op.stride, padding, groups=groups, bias=not op.has_batch_norm
    )
    conv.load_state_dict({name: getattr(source, name) for name in conv.state_dict()})
    layers.append(conv.requires_grad_(not op.has_constant_weights))
    if op.has_batch_norm:
        batch_norm = nn.BatchNorm2d(width)
        batch_norm.weight.data = source.gain.data
        batch_norm.bias.data = source.bias.data
        layers.append(batch_norm)
    activations = {"relu": nn.ReLU(inplace=True), "gate": nn.Hardsigmoid(), "none": nn.Identity()}
    return nn.Sequential(*layers, activations[op.fused_activation])


class StockNetwork(nn.Module):
    """`graph` as standard torch layers in the default memory format, with weights sliced from `pretrained_state`."""

    def __init__(self, graph: Graph, pretrained_state):
        super().__init__()
        network = build_network(graph, pretrained_state)
        self.op_graph = graph
        self.layers = nn.ModuleList(build_layer(op, network) for op in graph.ops)

    def forward(self, images):
        tensors = {INPUT: images}
        for op, layer in zip(self.op_graph.ops, self.layers, strict=True):
            inputs = [tensors[name] for name in op.inputs]
            if len(inputs) == 1:
                tensors[op.name] = layer(inputs[0])
            elif op.kind == ADD:
                tensors[op.name] = inputs[0] + inputs[1]
            else:
                tensors[op.name] = inputs[0] * inputs[1]
        return [tensors[name] for name in self.op_graph.outputs]


def quantise_stock(onnx_content, calibration_batches):
    """Return `onnx_content` after ONNX Runtime's static per-channel quantisation on `calibration_batches`."""
    from onnxruntime import InferenceSession, quantization

    class CalibrationReader(quantization.CalibrationDataReader):
        def __init__(self, input_name):
            self.batches = ({input_name: batch} for batch in calibration_batches)

        def get_next(self):
            return next(self.batches, None)

    with tempfile.TemporaryDirectory() as directory:
        float_path = Path(directory, "float.onnx")
        int8_path = Path(directory, "int8.onnx")
        float_path.write_bytes(onnx_content)
        reader = CalibrationReader(InferenceSession(onnx_content).get_inputs()[0].name)
        quantization.quantize_static(float_path, int8_path, reader, per_channel=True)
        return int8_path.read_bytes()


def export_stock_onnx(model):
    """Return the StockNetwork `model` as the bytes of a float ONNX file."""
    resolution = model.op_graph.resolution
    example = (torch.zeros(1, 3, resolution, resolution),)
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        path = Path(directory, "model.onnx")
        torch.onnx.export(model, example, path, input_names=["x"], dynamic_axes={"x": {0: "n"}}, dynamo=False)
        return path.read_bytes()


def run_onnx(onnx_content, images):
    """Return the first task's float logits from the model `onnx_content` for the tensor `images`."""
    from onnxruntime import InferenceSession, SessionOptions

    options = SessionOptions()
    options.intra_op_num_threads = 1
    # ONNX Runtime's int8 kernels can saturate on x86 without VNNI, which would bias the results against the baseline.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = InferenceSession(onnx_content, options)
    return session.run(None, {session.get_inputs()[0].name: images.numpy()})[0]
