"""Loading the networks of an export directory, and standalone `.tflite` and `.onnx` files."""

from collections.abc import Sequence
from math import prod
from pathlib import Path

import numpy as np

from nas.cost.cost import CountedCost
from nas.errors import UserError
from nas.files import compute_digest
from nas.inference.classifier import Classifier, OutputKind, OutputSpec, parse_input_spec
from nas.inference.onnx import OnnxModel, load_onnx_classifier
from nas.inference.predictor import Predictor, Preprocessing
from nas.messages import Message
from nas.run.records import ONNX_FILE, TFLITE_FILE, ExportManifest
from nas.sensor import DEFAULT_FRAMING, Framing, Sensor
from nas.space.graph import INPUT_ZERO_POINT, WEIGHTED_KINDS
from nas.task import Task
from nas.tflite.interpreter import LiteRtModel, TfliteModel
from nas.tflite.reader import MAX_FILE_BYTES, ParsedModel, parse_model, report_corruption

_MAX_CLASSIFIER_BYTES = 4 * MAX_FILE_BYTES  # float weights take four times the space of int8 ones
# TFLite operators that only move or average values, so that their output is of the same kind as their input.
_KIND_PRESERVING_OPS = {"QUANTIZE", "DEQUANTIZE", "RESHAPE", "SQUEEZE", "TRANSPOSE", "MEAN", "AVERAGE_POOL_2D", "ADD"}
_OUTPUT_KINDS: dict[str, OutputKind] = {
    "SOFTMAX": "probabilities",
    "LOGISTIC": "probabilities",
    "LOG_SOFTMAX": "logits",
}
_LITERT_ROUNDING = Message(
    "litert_rounding", "It ran on LiteRT's reference kernels, whose rounding can differ slightly from TFLite Micro's."
)


def create_predictor(
    model: TfliteModel | OnnxModel, tasks: Sequence[Task], sensor: Sensor | None, framing: Framing = DEFAULT_FRAMING
) -> Predictor:
    """Return the predictor of `model`, which has one output for each of `tasks` and receives frames from `sensor`.

    It takes uint8 RGB batches at the resolution of `model`, and names the outputs after `tasks`, in order. A `sensor`
    of None simulates no camera. `framing` determines how a frame becomes the input.
    """
    return Predictor(
        run_network=model.run,
        output_names=[task.name for task in tasks],
        preprocessing=Preprocessing(model.resolution, model.resolution, sensor, framing=framing),
        uses_radiomics=isinstance(model, OnnxModel) and model.feature_count > 0,
    )


def get_model_file_name(manifest: ExportManifest, *, use_float: bool = False) -> str:
    """Return the name of the int8 file in `manifest`, or of the float one if `use_float` is set or it has no other."""
    return TFLITE_FILE if manifest.int8 and not use_float else ONNX_FILE


def load_export_predictor(directory: Path, manifest: ExportManifest, *, use_float: bool = False) -> Predictor:
    """Load the network of the export in `directory`, from the file that `get_model_file_name` gives for `use_float`.

    Raises:
        UserError: The file is missing, or its digest differs from that in `manifest`.
    """
    path = directory / get_model_file_name(manifest, use_float=use_float)
    if not path.is_file():
        raise UserError(f"{path}: no such file; copy the complete export directory, or export again")
    content = path.read_bytes()
    if compute_digest(content) != manifest.files.get(path.name):
        raise UserError(f"{path}: it has changed since the export, so its thresholds may be invalid; export again")
    model = TfliteModel(content) if path.name == TFLITE_FILE else OnnxModel(content)
    return create_predictor(model, manifest.tasks, manifest.budget.sensor, manifest.budget.framing)


def load_classifier(path: Path) -> Classifier:
    """Load the `.tflite` or `.onnx` image classifier at `path`.

    Raises:
        UserError: The file is missing, damaged, too large or no image classifier. The message does not name `path`.
    """
    if not path.is_file():
        raise UserError("no such file or directory")
    if path.suffix.lower() not in (".tflite", ".lite", ".onnx"):
        raise UserError("expected a .tflite file, a .onnx file, or a directory that `nas export` wrote")
    if path.stat().st_size > _MAX_CLASSIFIER_BYTES:
        raise UserError(f"larger than {_MAX_CLASSIFIER_BYTES >> 30} GiB")
    if path.suffix.lower() == ".onnx":
        return load_onnx_classifier(path)
    with report_corruption():
        return _load_tflite_classifier(parse_model(path.read_bytes()))


def _load_tflite_classifier(model: ParsedModel) -> Classifier:
    """Return `model` as a classifier: with TFLite Micro's arithmetic if `nas export` wrote it, and else on LiteRT.

    A quantised model on LiteRT gets a warning about rounding.

    Raises:
        UserError: Vela compiled the model, or it does not have exactly one input, an image.
    """
    if model.is_compiled:
        raise UserError("it was compiled by Vela, so it runs only on an Ethos-U; pass the file from before Vela")
    if len(model.inputs) != 1:
        raise UserError(f"the model has {len(model.inputs)} inputs, expected 1; pass an image classifier")
    input_tensor = model.tensors[model.inputs[0]]
    input_spec = parse_input_spec(input_tensor.dimensions, np.dtype(input_tensor.dtype), input_tensor.qparams)
    output_specs = tuple(
        _parse_output_spec(model, index, name) for index, name in zip(model.outputs, model.output_names, strict=True)
    )
    params, macs = model.count_params_and_macs()
    cost = CountedCost(params=params, macs=macs)
    if not model.is_nas_export:
        warnings = (_LITERT_ROUNDING,) if model.is_quantised else ()
        run_litert = LiteRtModel(model).run
        return Classifier(input_spec, output_specs, run_litert, cost, is_nas_export=False, warnings=warnings)
    interpreter = TfliteModel(model.content)

    def run_batch(batch: np.ndarray) -> list[np.ndarray]:
        """Return the int8 logits of each output for the int8 NHWC `batch`, which is converted back to uint8 pixels.

        Each output has shape (frames, classes).
        """
        return interpreter.run((batch.astype(np.int16) - INPUT_ZERO_POINT).astype(np.uint8))

    return Classifier(input_spec, output_specs, run_batch, cost, is_nas_export=True)


def _parse_output_spec(model: ParsedModel, tensor_index: int, name: str) -> OutputSpec:
    """Return the size per frame, the kind and the scale of the output `tensor_index` of `model`, under `name`.

    The last operator that is not in `_KIND_PRESERVING_OPS` determines the kind, which is None if that is ambiguous.
    """
    tensor = model.tensors[tensor_index]
    last_op = next((kind for kind in model.trace_producer_kinds(tensor_index) if kind not in _KIND_PRESERVING_OPS), "")
    kind = "logits" if last_op in WEIGHTED_KINDS else _OUTPUT_KINDS.get(last_op)
    return OutputSpec(name, prod(tensor.dimensions[1:]), kind, tensor.qparams.scale if tensor.qparams else 0)
