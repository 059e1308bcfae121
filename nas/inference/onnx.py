"""Running ONNX files with ONNX Runtime: those that `nas export` writes, and any other image classifier."""

import json
from math import prod
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, shape_inference
from onnx.checker import ValidationError

from nas.cost.cost import CountedCost
from nas.errors import UserError
from nas.host import isolate_host
from nas.inference.classifier import Classifier, OutputKind, OutputSpec, parse_input_spec

with isolate_host():  # ONNX Runtime reads its telemetry switch on import
    import onnxruntime
    from onnxruntime.capi import onnxruntime_pybind11_state as runtime_state

RUNTIME_ERRORS = (
    runtime_state.Fail,
    runtime_state.InvalidArgument,
    runtime_state.InvalidGraph,
    runtime_state.InvalidProtobuf,
    runtime_state.NotImplemented,
    runtime_state.RuntimeException,
)
_BATCH_PIXELS = 1 << 17  # keeps a batch's activations in the CPU cache, and memory use constant
# Operators that only move or average values, so that their output is of the same kind as their input.
_KIND_PRESERVING_OPS = {"QuantizeLinear", "DequantizeLinear", "Reshape", "Flatten", "Squeeze", "Transpose", "Identity"}
_KIND_PRESERVING_OPS |= {"Cast", "GlobalAveragePool", "AveragePool", "ReduceMean", "Add"}
# The index of the weights among each operator's inputs.
_WEIGHT_INDEX = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3, "Gemm": 1, "MatMul": 1, "QLinearMatMul": 3, "QGemm": 3}
_OUTPUT_KINDS: dict[str, OutputKind] = {"Softmax": "probabilities", "Sigmoid": "probabilities", "LogSoftmax": "logits"}


def open_session(content: bytes) -> onnxruntime.InferenceSession:
    """Return a single-threaded CPU session for the ONNX file `content`. Callers run batches in parallel."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # Otherwise int8 products saturate on x86 processors that lack VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


class OnnxModel:
    """Runs `content`, an ONNX file that `nas export` wrote, on camera pixels.

    Attributes:
        resolution: The width and height of the input, in pixels.
        feature_count: The radiomics features per frame that the second input takes, or 0 if there is no such input.
    """

    def __init__(self, content: bytes) -> None:
        try:
            self._session = open_session(content)
        except RUNTIME_ERRORS as error:
            raise UserError(f"the .onnx file is damaged ({error}); export again") from error
        self._image_input, *self._feature_inputs = self._session.get_inputs()
        self.resolution: int = self._image_input.shape[2]
        self.feature_count: int = self._feature_inputs[0].shape[1] if self._feature_inputs else 0

    def run(self, pixels: np.ndarray, features: np.ndarray | None = None) -> list[np.ndarray]:
        """Return float logits (frames, classes) per task, for uint8 NHWC `pixels` and their radiomics `features`.

        `pixels` is RGB from 0 to 255, of shape (frames, resolution, resolution, 3); a grey network reads only its first
        channel. `features` has shape (frames, feature_count).

        Raises:
            UserError: The network takes radiomics, and `features` is None.
        """
        if self.feature_count and features is None:
            raise UserError(
                f"this network takes {self.feature_count} radiomics features per frame as a second input; "
                "run it with ONNX Runtime as its README.md shows, or export a recipe without radiomics"
            )
        logits = [np.empty((len(pixels), output.shape[1]), np.float32) for output in self._session.get_outputs()]
        batch_size = max(1, _BATCH_PIXELS // self.resolution**2)
        pixels = pixels[..., : self._image_input.shape[1]]
        for start in range(0, len(pixels), batch_size):
            rows = slice(start, start + batch_size)
            batch = pixels[rows].transpose(0, 3, 1, 2).astype(np.float32, order="C") / np.float32(255)
            inputs = {self._image_input.name: batch}
            if features is not None and self._feature_inputs:
                inputs[self._feature_inputs[0].name] = features[rows].astype(np.float32)
            for task_logits, values in zip(logits, self._session.run(None, inputs), strict=True):
                task_logits[rows] = values
        return logits


def load_onnx_classifier(path: Path) -> Classifier:
    """Load the ONNX image classifier at `path`. Its weights may be in an external data file, as torch writes them.

    Raises:
        UserError: ONNX Runtime cannot load or run the file, or it is not an image classifier.
    """
    try:
        model = onnx.load(path, "protobuf")
        session = open_session(model.SerializeToString())
    except (DecodeError, ValidationError, *RUNTIME_ERRORS) as error:
        raise UserError(f"ONNX Runtime cannot load the file: {_summarise_error(error)}") from error
    inputs = session.get_inputs()
    if len(inputs) != 1:
        raise UserError(f"the model has {len(inputs)} inputs, expected 1; pass an image classifier, or an export")
    input_name = inputs[0].name
    shape = [size if isinstance(size, int) and size > 0 else 0 for size in inputs[0].shape]
    input_type = next(value.type for value in model.graph.input if value.name == input_name)
    input_spec = parse_input_spec(shape, helper.tensor_dtype_to_np_dtype(input_type.tensor_type.elem_type))
    fixed_batch_size = shape[0]
    batch_size = fixed_batch_size or max(1, _BATCH_PIXELS // (input_spec.width * input_spec.height))

    def run_batch(batch: np.ndarray) -> list[np.ndarray]:
        """Return a float32 (frames, size) array per output for `batch`, which is run in chunks of `batch_size`.

        `batch` holds images in the layout (NCHW or NHWC) and dtype of `input_spec`. If the model's batch size is fixed,
        the last chunk is padded, and the padding's outputs are dropped.
        """
        results = []
        for chunk in np.split(batch, range(batch_size, len(batch), batch_size)):
            padded = np.resize(chunk, shape) if fixed_batch_size else chunk
            outputs = session.run(None, {input_name: padded})
            results.append([output.reshape(len(padded), -1)[: len(chunk)] for output in outputs])
        return [np.concatenate(chunks, dtype=np.float32) for chunks in zip(*results, strict=True)]

    try:
        sample_outputs = run_batch(np.zeros((2, *shape[1:]), input_spec.dtype))
    except (AttributeError, ValueError, *RUNTIME_ERRORS) as error:
        raise UserError(f"the model returns no scores for a batch of frames: {_summarise_error(error)}") from error
    is_nas_export = model.producer_name == "nas"
    classes = json.loads(session.get_modelmeta().custom_metadata_map.get("classes", "{}")) if is_nas_export else {}
    names = [output.name for output in session.get_outputs()]
    output_specs = tuple(
        OutputSpec(name, values.shape[1], _infer_output_kind(model, name), classes=tuple(classes.get(name, ())))
        for name, values in zip(names, sample_outputs, strict=True)
    )
    return Classifier(input_spec, output_specs, run_batch, _count_cost(model), is_nas_export)


def _summarise_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, truncated to 300 characters."""
    return str(error).splitlines()[0][:300]


def _infer_output_kind(model: onnx.ModelProto, value_name: str) -> OutputKind | None:
    """Return whether the output `value_name` of `model` holds logits or probabilities, or None if that is unknown.

    The last operator that is not in `_KIND_PRESERVING_OPS` decides: Softmax and Sigmoid give probabilities, and
    LogSoftmax, convolutions and matrix products give logits.
    """
    constants = {initializer.name for initializer in model.graph.initializer}
    for node in reversed(model.graph.node):
        if value_name not in node.output:
            continue
        if node.op_type not in _KIND_PRESERVING_OPS:
            return "logits" if node.op_type in _WEIGHT_INDEX else _OUTPUT_KINDS.get(node.op_type)
        value_name = next((name for name in node.input if name not in constants), "")
    return None


def _count_cost(model: onnx.ModelProto) -> CountedCost:
    """Return the parameters (weights and biases) and MACs per frame of the convolutions and matrix products.

    A dynamic dimension counts as 1, and a weight whose shape cannot be inferred as 0.
    """
    graph = shape_inference.infer_shapes(model, data_prop=True).graph
    shapes = {initializer.name: list(initializer.dims) for initializer in graph.initializer}
    for value in (*graph.value_info, *graph.output):
        shapes.setdefault(value.name, [size.dim_value or 1 for size in value.type.tensor_type.shape.dim])
    params = macs = 0
    for node in graph.node:
        if (weight_index := _WEIGHT_INDEX.get(node.op_type)) is None:
            continue
        weight_count = prod(shapes.get(node.input[weight_index], [0]))
        params += weight_count
        if weight_index == 1 and len(node.input) == 3:  # the third input is a bias
            params += prod(shapes.get(node.input[2], [0]))
        output_shape = shapes.get(node.output[0], [])
        macs += weight_count * prod(output_shape[2:] if "Conv" in node.op_type else output_shape[1:-1])
    return CountedCost(params=params, macs=macs)
