"""Error analysis: suspected label errors, and a model's most confident misclassifications with activation maps."""

import io
from base64 import b64encode
from collections.abc import Sequence

import cv2
import numpy as np
import onnx
import pandas as pd
from onnx import shape_inference
from onnx.utils import Extractor
from PIL import Image

from nas.data.frames import Frames
from nas.data.pixels import stream_transformed
from nas.evaluation.model import Model, ModelFile
from nas.inference.onnx import open_session
from nas.run.records import ONNX_FILE
from nas.scoring.evaluation_results import Misclassification
from nas.scoring.labels import Labels
from nas.scoring.predictions import Predictions
from nas.task import Task

_MIN_CONFIDENCE = 0.8  # for a suspected label error
_GALLERY_SIZE = 12
_IMAGE_WIDTH = 192
_JPEG_QUALITY = 88
_HEATMAP_OPACITY = 0.6
_MIN_FEATURE_MAP_SIZE = 4
_FINITE_DIFFERENCE_STEP = 0.02


def find_label_errors(frames: Frames, models: Sequence[tuple[Sequence[Task], Predictions]]) -> pd.DataFrame:
    """Return a table of the `frames` whose label may be wrong, most confident first.

    A frame is listed if all models predict the same other class, and their mean probability for it reaches its mean
    over the frames labelled with that class. That is the threshold of confident learning. A weak model makes it low,
    so it is at least `_MIN_CONFIDENCE`.

    There is one row per frame and task, with the columns `path`, `study`,
    `frame`, `task`, `label`, `suggested` and `probability`. A class that no frame has is never suggested.

    Args:
        frames: The scored frames.
        models: The tasks of each model, and its predictions before temporal decoding.
    """
    tables = []
    for task in frames.tasks:
        model_probabilities = []
        model_predictions = []
        for model_tasks, predictions in models:
            classes = next(model_task.classes for model_task in model_tasks if model_task.name == task.name)
            class_indices, probabilities = predictions[task.name]
            assert probabilities is not None
            model_probabilities.append(probabilities[:, [classes.index(name) for name in task.classes]])
            model_predictions.append(pd.Index(task.classes).get_indexer(classes)[class_indices])
        mean_probabilities = np.mean(model_probabilities, axis=0)
        suggested = model_predictions[0]  # -1 for a class that the data lacks
        is_unanimous = (np.array(model_predictions) == suggested).all(axis=0)

        targets = frames.labels(task.name)
        rows = np.arange(len(targets))
        is_labelled = targets >= 0
        class_counts = np.bincount(targets[is_labelled], minlength=len(task.classes))
        sums = np.bincount(targets[is_labelled], mean_probabilities[rows, targets][is_labelled], len(task.classes))
        thresholds = (sums / np.maximum(class_counts, 1)).clip(_MIN_CONFIDENCE)
        confidence = mean_probabilities[rows, suggested]
        is_suspect = is_labelled & is_unanimous & (suggested != targets) & (suggested >= 0)
        is_suspect &= (class_counts[suggested] > 0) & (confidence >= thresholds[suggested])

        class_names = np.array(task.classes)
        table = frames.table.loc[is_suspect, ["given_path", "study", "frame"]].assign(
            task=task.name,
            label=class_names[targets[is_suspect]],
            suggested=class_names[suggested[is_suspect]],
            probability=confidence[is_suspect].round(6),
        )
        tables.append(table.rename(columns={"given_path": "path"}))
    return pd.concat(tables).sort_values("probability", ascending=False, kind="stable", ignore_index=True)


class ActivationMapper:
    """Computes HiResCAM maps (gradient times activation) at the tensor `feature_name` of a float ONNX `model`.

    At the last feature map of a network with a linear head, this equals the plain class activation map.
    """

    def __init__(self, model: onnx.ModelProto, feature_name: str) -> None:
        extractor = Extractor(model)
        output_names = [output.name for output in model.graph.output]
        self._input_name = model.graph.input[0].name
        self._feature_name = feature_name
        self._backbone = open_session(extractor.extract_model([self._input_name], [feature_name]).SerializeToString())
        head = extractor.extract_model([self._input_name, feature_name], output_names)
        self._head = open_session(head.SerializeToString())

    @classmethod
    def from_onnx(cls, content: bytes) -> ActivationMapper | None:
        """Return the mapper of `content`, an ONNX file from `nas export`, at its last feature map of 4×4 or more.

        At microcontroller resolutions the final map may be 1×1. The result is None for FuseCaps, whose operators have
        other names, and for a QDQ file, whose gradient is zero.
        """
        model = shape_inference.infer_shapes(onnx.load_from_string(content))
        shapes = {value.name: value.type.tensor_type.shape.dim for value in model.graph.value_info}
        feature_names = [
            node.input[0]
            for node in model.graph.node
            if node.name.rstrip("_") == "pool" or node.name.endswith(".depthwise")  # as the Graph names its operators
            if (shape := shapes.get(node.input[0])) and shape[-1].dim_value >= _MIN_FEATURE_MAP_SIZE
        ]
        is_quantised = any(node.op_type == "QuantizeLinear" for node in model.graph.node)
        return cls(model, feature_names[-1]) if feature_names and not is_quantised else None

    def compute_map(self, pixels: np.ndarray, output_index: int, class_index: int, contrast_index: int) -> np.ndarray:
        """Return how much more than the average position each position adds to a difference of two logits.

        The result is (height, width) of the feature map, in logits. Positive values favour `class_index`.

        Args:
            pixels: One uint8 RGB frame of shape (height, width, 3), at the model's input size.
            output_index: The index of the task's output among those of the ONNX graph.
            class_index: The class whose logit is explained.
            contrast_index: The class whose logit is subtracted from it.
        """
        channels = self._backbone.get_inputs()[0].shape[1]
        batch = pixels[None, ..., :channels].transpose(0, 3, 1, 2).astype(np.float32) / 255
        (features,) = self._backbone.run(None, {self._input_name: batch})
        shape = features.shape[2:]
        # Finite differences: row 0 of the batch is unchanged, and each other row is perturbed at one position.
        masks = np.eye(shape[0] * shape[1] + 1, dtype=np.float32)[:, 1:].reshape(-1, 1, *shape)
        perturbed = features + _FINITE_DIFFERENCE_STEP * masks * (features - features.mean(axis=(2, 3), keepdims=True))
        inputs = {self._input_name: batch.repeat(len(perturbed), axis=0), self._feature_name: perturbed}
        logits = self._head.run(None, inputs)[output_index]
        margins = logits[:, class_index] - logits[:, contrast_index]
        return ((margins[1:] - margins[0]) / _FINITE_DIFFERENCE_STEP).reshape(shape)


def find_confident_errors(
    model: Model, frames: Frames, labels: Labels, predictions: Predictions
) -> tuple[Misclassification, ...]:
    """Return up to `_GALLERY_SIZE` confident misclassifications of `model` among `frames`, with their images.

    They are spread over tasks, classes and studies. `labels` and `predictions` use the model's class indices. Each
    result has the frame as a base64 JPEG, followed by an activation map if a float ONNX file from `nas export` can
    provide one and the model has both the labelled and the predicted class.
    """
    errors = _select_errors(model.tasks, labels, predictions)
    error_frames = frames.take(errors["row"].to_numpy())
    mapper = _load_activation_mapper(model.file)
    input_size = model.preprocessing
    display_size = input_size._replace(width=_IMAGE_WIDTH, height=_IMAGE_WIDTH * input_size.height // input_size.width)

    def resize_image(image: Image.Image) -> list[bytes]:
        """Return the RGB bytes of `image` at the model's input size, and at the display size."""
        return [size.transform_image(image).tobytes() for size in (input_size, display_size)]

    results = []
    rows = zip(errors.itertuples(), error_frames.table.itertuples(), strict=True)
    batches = stream_transformed(error_frames, resize_image, 1, as_displayed=input_size.framing.as_displayed)
    for (error, frame), buffers in zip(rows, batches, strict=True):
        head = model.heads[error.head_index]
        label = head.task.classes[error.target]
        prediction = head.task.classes[error.predicted]
        images = [buffers[1].reshape(display_size.height, display_size.width, 3)]
        if mapper and {label, prediction} <= set(head.classes):
            pixels = buffers[0].reshape(input_size.height, input_size.width, 3)
            class_indices = head.classes.index(prediction), head.classes.index(label)
            images.append(_overlay_heatmap(images[0], mapper.compute_map(pixels, head.output_index, *class_indices)))
        results.append(
            Misclassification(
                path=frame.given_path,
                study=frame.study,
                frame=frame.frame,
                task=head.task.name,
                label=label,
                prediction=prediction,
                probability=error.confidence,
                images=tuple(map(_encode_jpeg_base64, images)),
            )
        )
    return tuple(results)


def _select_errors(tasks: Sequence[Task], labels: Labels, predictions: Predictions) -> pd.DataFrame:
    """Return a table of up to `_GALLERY_SIZE` misclassified frames, sorted by task, label and label probability.

    Errors are selected round-robin over classes and over each class's studies, lowest probability of the label first.
    `row` indexes `labels` and `head_index` indexes `tasks`. `target` and `predicted` are class indices, with the
    probabilities `target_probability` and `confidence`.
    """
    tables = []
    for head_index, task in enumerate(tasks):
        targets = labels.targets[task.name]
        predicted, probabilities = predictions[task.name]
        assert probabilities is not None
        rows = np.flatnonzero((targets >= 0) & (predicted != targets))
        columns = {
            "row": rows,
            "head_index": head_index,
            "target": targets[rows],
            "predicted": predicted[rows],
            "study": labels.study[rows],
            "confidence": probabilities[rows, predicted[rows]],
            "target_probability": probabilities[rows, targets[rows]],
        }
        tables.append(pd.DataFrame(columns))
    table = pd.concat(tables, ignore_index=True).sort_values("target_probability", kind="stable")
    for keys in (["head_index", "target", "study"], ["head_index", "target"]):
        table = table.assign(rank=table.groupby(keys).cumcount()).sort_values("rank", kind="stable")
    return table.head(_GALLERY_SIZE).sort_values(["head_index", "target", "target_probability"])


def _load_activation_mapper(file: ModelFile) -> ActivationMapper | None:
    """Return the mapper of `file`, an export directory or a float ONNX file that `nas export` wrote.

    The result is None for any other model, or if the ONNX file is missing or has no usable feature map.
    """
    if file.classifier and not (file.classifier.is_nas_export and file.path.suffix.lower() == ".onnx"):
        return None
    path = file.path / ONNX_FILE if file.manifest else file.path
    return ActivationMapper.from_onnx(path.read_bytes()) if path.is_file() else None


def _overlay_heatmap(image: np.ndarray, activation: np.ndarray) -> np.ndarray:
    """Blend greyscale `image` with `activation`: yellow at its maximum, and dark where it is 0 or less.

    `image` and the result are uint8 RGB (height, width, 3). The 2-D `activation` is resized to match.
    """
    normalised = activation.clip(0) / max(activation.max(), 1e-9)
    resized = Image.fromarray(normalised.astype(np.float32)).resize(image.shape[1::-1], Image.Resampling.BILINEAR)
    heatmap = cv2.applyColorMap((np.asarray(resized) * 255).astype(np.uint8), cv2.COLORMAP_VIRIDIS)[..., ::-1]
    return (_HEATMAP_OPACITY * heatmap + (1 - _HEATMAP_OPACITY) * image.mean(axis=2, keepdims=True)).astype(np.uint8)


def _encode_jpeg_base64(pixels: np.ndarray) -> str:
    """Return `pixels`, one uint8 RGB image of shape (height, width, 3), as a base64-encoded JPEG."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=_JPEG_QUALITY)
    return b64encode(buffer.getvalue()).decode()
