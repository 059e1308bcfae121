"""`nas predict`: runs an exported network on frames, with its exported thresholds, decoder and transmit policy."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd

from nas.data.frames import Frames, Split, format_frame_count
from nas.data.inputs import DataArgument, PathArgument, open_data
from nas.data.leakage import find_seen_frames
from nas.data.load import read_frames, split_frames
from nas.data.names import format_names
from nas.data.options import DataOptions
from nas.data.pixels import attach_sensor
from nas.data.split_record import SplitRecord
from nas.data.verification import Verification
from nas.errors import UserError
from nas.files import check_output_file
from nas.inference.loading import get_model_file_name, load_export_predictor
from nas.inference.predictor import predict_frames
from nas.messages import Message
from nas.progress import SILENT, Progress
from nas.run.records import SPLIT_FILE, ExportManifest, read_export_manifest
from nas.scoring.kinds import Prediction
from nas.scoring.labels import Labels
from nas.scoring.metrics import compute_pooled_metrics
from nas.scoring.predictions import (
    Outputs,
    compute_probabilities,
    mask_skipped_frames,
    predict_as_firmware,
    predict_majority_class,
)
from nas.scoring.records import Metrics, Record, threshold_to_probability
from nas.settings import normalise_name
from nas.tables import check_row_limit, write_table
from nas.task import ALARM, MULTI_LABEL, ORDERED, UNKNOWN, Task, find_task

# Enough that no two int8 margins share a probability. Metrics use the rounded values, so the file reproduces them.
_DECIMALS = 10
_DEFAULT_OPTIONS = DataOptions()


class TaskMetrics(Record):
    """The pooled metrics of one labelled task."""

    network: Metrics  # of the firmware's predictions; for organs, of the per-frame predictions
    decoded: Metrics | None = None  # of organs after causal decoding
    constant: Metrics  # of always predicting the majority class of these frames


@dataclass(frozen=True, repr=False)
class PredictionResult:
    """The result of `predict`.

    Attributes:
        table: One row per frame.
        tasks: The metrics of each task for which the scored frames have labels of two or more classes.
        model_file: The name of the export's file that was run.
        simulated: Whether the frames, or the export's training data, are simulated.
        warnings: What a reader of the table should know.
        verification: Whether the held-out frames are shown to be of unseen patients. None if no frame has a label.
    """

    table: pd.DataFrame
    tasks: dict[str, TaskMetrics]
    model_file: str
    simulated: bool
    warnings: tuple[Message, ...]
    verification: Verification | None = None

    def __repr__(self) -> str:
        scores = {name: round((task.decoded or task.network).macro_f1, 4) for name, task in self.tasks.items()}
        return f"PredictionResult(frames={len(self.table)}, simulated={self.simulated}, macro_f1={scores})"

    def to_dataframe(self) -> pd.DataFrame:
        """Return a copy of `table`, with one row per frame."""
        return self.table.copy()


def predict(
    model: PathArgument,
    data: DataArgument,
    *,
    out: PathArgument | None = None,
    options: DataOptions = _DEFAULT_OPTIONS,
    split: Split | None = None,
    include_seen: bool = False,
    use_float: bool = False,
    progress: Progress = SILENT,
) -> PredictionResult:
    """Run an export on frames, and compute metrics on the labelled ones that it did not train or validate on.

    Args:
        model: The export directory.
        data: Manifests (files or DataFrames), data sets, image directories, videos, or a uint8 array of frames
            of shape (frames, height, width, 3). The frames of an array are independent, so organs are not decoded.
        out: The CSV or xlsx file to write the table to, if any.
        options: How to read `data`.
        split: Keep only the frames that the export's run assigned, or would assign, to this split.
        include_seen: Also score training and validation frames, as a `split` of "train" or "val" does.
        use_float: Run the float ONNX file instead of the int8 network.
        progress: Receives the number of finished frames.

    Raises:
        UserError: The export or the data cannot be read, or `out` would overwrite a file of the user's.
    """
    directory = Path(model).expanduser()
    output_path = None if out is None else Path(out).expanduser()
    manifest = read_export_manifest(directory)
    predictor = load_export_predictor(directory, manifest, use_float=use_float)
    record = SplitRecord.from_file(directory / SPLIT_FILE) if SPLIT_FILE in manifest.files else None
    with open_data(data) as paths:
        if not paths:
            raise UserError("data: it is empty; pass a manifest, a directory of images, a video or an array of frames")
        if output_path:
            check_output_file(output_path, [directory, *paths])
        frames, is_selected = _read_input_frames(manifest, record, paths, options, split)
        if output_path:
            check_row_limit(output_path, is_selected.sum())
        is_held_out = np.ones(len(frames), bool)
        verification = None
        if (frames.get_label_matrix() != UNKNOWN).any():
            is_held_out, verification = _find_held_out_frames(record, frames, progress)
        frames = attach_sensor(frames.take(is_selected), manifest.budget.sensor, manifest.budget.framing)
        (outputs,) = predict_frames([predictor], frames, progress=progress)
    is_held_out = is_held_out[is_selected]
    include_seen = include_seen or split in ("train", "val")
    table, metrics, warnings = _tabulate_outputs(manifest, frames, outputs, is_held_out | include_seen)
    if not is_held_out.all():
        table[_get_unique_name(table.columns, "held_out")] = is_held_out.astype(np.int8)
    if isinstance(data, np.ndarray):
        table = table.drop(columns=["path", "study"])  # those of temporary files; `frame` is the index in the array
    if output_path:
        write_table(table, output_path)
    warnings += _describe_seen_frames(frames, is_held_out, are_scored=include_seen)
    if verification:
        warnings.append(verification.describe_status())
    return PredictionResult(
        table=table,
        tasks=metrics,
        model_file=get_model_file_name(manifest, use_float=use_float),
        simulated=manifest.simulated or frames.simulated,
        warnings=(*frames.warnings, *warnings, *_collect_warnings(manifest, frames, split)),
        verification=verification,
    )


def _read_input_frames(
    manifest: ExportManifest,
    record: SplitRecord | None,
    data: Sequence[Path],
    options: DataOptions,
    split: Split | None,
) -> tuple[Frames, np.ndarray]:
    """Return the frames of `data`, read with the tasks, anomaly definition and sensor of `manifest`, and a mask.

    The mask selects the frames of `split`, following the export's split `record` if it has one. None selects all.

    Raises:
        UserError: `data` cannot be read, or no frame is selected.
    """
    sensor = manifest.budget.sensor
    options = options.with_sensor(sensor).with_learned_anomalies(manifest.anomalies)
    frames = read_frames(data, options, tasks=manifest.tasks)
    is_selected = np.ones(len(frames), bool)
    if split:
        selected = split_frames(data, options, previous_split=record).split(split)
        is_selected = frames.table["path"].isin(selected.table["path"]).to_numpy()
    if not is_selected.any():
        raise UserError(
            f"{format_names(data)}: there are no {split + ' ' if split else ''}frames; `nas data` shows why"
        )
    return frames, is_selected


def _find_held_out_frames(
    record: SplitRecord | None, frames: Frames, progress: Progress
) -> tuple[np.ndarray, Verification]:
    """Return a mask of the `frames` that the export with `record` did not train or validate on, and its verification.

    Where the record is absent or omits validation, the data's own `split` column is the best evidence.
    """
    is_seen, verification = find_seen_frames(record, frames, progress)
    if verification.reason in ("no_record", "training_only"):
        is_seen = is_seen | frames.table["split"].isin(["train", "val"]).to_numpy()
    return ~is_seen, verification


def _describe_seen_frames(frames: Frames, is_held_out: np.ndarray, *, are_scored: bool) -> Iterator[Message]:
    """Yield a warning if some `frames` are not held out. `are_scored` is whether the metrics include them."""
    if is_held_out.all():
        return
    seen = f"{format_frame_count(frames, ~is_held_out)} that were used in training or validation"
    if are_scored:
        yield Message("includes_training_frames", f"The metrics include {seen}, so they are optimistically biased.")
    else:
        yield Message("training_frames_not_scored", f"The metrics exclude {seen}; --include-seen scores them too.")


def _tabulate_outputs(
    manifest: ExportManifest, frames: Frames, outputs: Outputs, is_scored: np.ndarray
) -> tuple[pd.DataFrame, dict[str, TaskMetrics], list[Message]]:
    """Return the prediction table, the metrics by task, and a warning for each task with labels of only one class.

    The table has one row for each of `frames`, from its logits in `outputs` at the operating point of `manifest`. If
    organs are decoded, it also has the columns `decoded`, `transmit` and `classified`. Only tasks with labels of two or
    more classes among the frames in the mask `is_scored` have metrics.
    `outputs` maps each task's name to its (frames, classes) logits, in the order of `frames`.
    """
    labels = Labels.from_frames(frames)
    frame_ids = frames.table.filter(["given_path", "study", "frame", "time_s"]).rename(columns={"given_path": "path"})
    columns: dict[str, object] = dict(frame_ids.items())
    if manifest.simulated or frames.simulated:
        columns["simulated"] = 1
    predictions, schedule = predict_as_firmware(
        manifest.tasks, manifest.operating, labels, outputs, ordered=frames.ordered
    )
    scored_targets = {name: np.where(is_scored, targets, UNKNOWN) for name, targets in labels.targets.items()}
    scored_labels = mask_skipped_frames(manifest.tasks, replace(labels, targets=scored_targets), schedule)
    metrics = {}
    warnings = []
    for task in manifest.tasks:
        targets = scored_labels.targets[task.name]
        frame_probabilities = compute_probabilities(outputs[task.name]).round(_DECIMALS)
        prediction = predictions[task.name]
        decoded = prediction if schedule and task.kind == ORDERED else None
        if decoded:
            prediction = Prediction(outputs[task.name].argmax(axis=1), frame_probabilities)
        _add_task_columns(columns, task, frame_probabilities, prediction.class_indices, labels.targets[task.name])
        if decoded:
            _add_column(columns, "decoded", pd.Categorical.from_codes(decoded.class_indices, task.classes))
        if schedule and task == (find_task(manifest.tasks, ORDERED) or manifest.tasks[-1]):
            _add_column(columns, "transmit", schedule.sent.astype(np.int8))
            _add_column(columns, "classified", schedule.classified.astype(np.int8))
        class_count = len(np.unique(targets[targets >= 0]))
        if class_count > 1:
            metrics[task.name] = _compute_task_metrics(task, scored_labels, prediction, decoded)
        elif class_count == 1:
            accuracy = np.mean(((decoded or prediction).class_indices == targets)[targets >= 0])
            text = f"The {task.name} task is untested: these frames have one class, with accuracy {accuracy:.1%}."
            warnings.append(Message("untested_task", text, subject=task.name))
    return pd.DataFrame(columns), metrics, warnings


def _compute_task_metrics(
    task: Task, labels: Labels, prediction: Prediction, decoded: Prediction | None
) -> TaskMetrics:
    """Return the pooled metrics on `task` of `prediction`, of `decoded` and of the majority class of `labels`.

    `decoded` is the temporal decoder's prediction, or None if the task is not decoded. Some frame must be labelled.
    """

    def compute_metrics(scored: Prediction) -> Metrics:
        """Return the metrics of `scored` over all labelled frames, with probabilities rounded as in the table."""
        rounded = None if scored.probabilities is None else scored.probabilities.round(_DECIMALS)
        metrics = compute_pooled_metrics(
            task.classes, labels.targets[task.name], scored.class_indices, probabilities=rounded
        )
        assert metrics
        return metrics

    return TaskMetrics(
        network=compute_metrics(prediction),
        decoded=compute_metrics(Prediction(decoded.class_indices)) if decoded else None,
        constant=compute_metrics(predict_majority_class(task, labels, len(labels))),
    )


def _add_task_columns(
    columns: dict[str, object], task: Task, class_probabilities: np.ndarray, predicted: np.ndarray, targets: np.ndarray
) -> None:
    """Add the `class_probabilities`, the `predicted` classes and any `targets` of `task` to `columns`, in place.

    An anomaly or multi-label task gets the positive class's probability and 0/1 values. Any other gets class names, and
    a column `p_<class>` per class, or `p_<task>_<class>` if a name would conflict. `predicted` and `targets` are class
    indices; the label column is omitted if all `targets` are -1.
    `class_probabilities` is (frames, classes), and `predicted` and `targets` are (frames,).
    """
    is_flag = task.kind in (ALARM, MULTI_LABEL)
    if is_flag:
        _add_column(columns, "p_anomaly" if task.kind == ALARM else f"p_{task.name}", class_probabilities[:, 1])
        _add_column(columns, "alarm" if task.kind == ALARM else f"predicted_{task.name}", predicted.astype(np.int8))
    else:
        reserved_names = {*map(normalise_name, columns), "p_anomaly"}
        has_conflict = any(normalise_name(f"p_{name}") in reserved_names for name in task.classes)
        prefix = f"p_{task.name}_" if has_conflict else "p_"
        for index, name in enumerate(task.classes):
            _add_column(columns, prefix + name, class_probabilities[:, index])
        prediction_column = "predicted" if task.kind == ORDERED else f"predicted_{task.name}"
        _add_column(columns, prediction_column, pd.Categorical.from_codes(predicted, task.classes))
    if (targets >= 0).any():
        _add_column(columns, task.name, pd.Categorical.from_codes(targets, ("0", "1") if is_flag else task.classes))


def _add_column(columns: dict[str, object], name: str, values: object) -> None:
    """Add `values` to `columns` under `name`, or under a variant of it if that is in use."""
    columns[_get_unique_name(columns, name)] = values


def _get_unique_name(names: Container[str], name: str) -> str:
    """Return `name`, with a numeric suffix if it is in `names`. Tasks and classes may have any name."""
    variants = (f"{name}_{suffix}" if suffix > 1 else name for suffix in count(1))
    return next(variant for variant in variants if variant not in names)


def _collect_warnings(manifest: ExportManifest, frames: Frames, split: Split | None) -> Iterator[Message]:
    """Yield how the decoder and the thresholds were applied, and whether `split` is the export's own."""
    operating = manifest.operating
    if find_task(manifest.tasks, ORDERED):
        if operating.decoder is None:
            yield Message("no_decoder", "Organs were not decoded: the network was trained on unordered frames.")
        elif not frames.ordered:
            text = "Organs were not decoded: that needs a manifest with `study` and `frame` columns."
            yield Message("unordered_frames", text)
    if frames.ordered and operating.policy and operating.policy.stride > 1:
        text = f"As on the capsule, the network classifies 1 frame in {operating.policy.stride}; no other can alarm."
        yield Message("inference_stride", text)
    if (cutoff := operating.anomaly_probability) is not None:
        text = f"The alarm is raised from p_anomaly {cutoff:.6g}, the threshold selected on validation studies."
        yield Message("anomaly_threshold", text)
    for name, threshold in operating.thresholds.items():
        cutoff = threshold_to_probability(threshold)
        text = f"The second class of {name} is predicted from probability {cutoff:.6g}, as selected on validation."
        yield Message("task_threshold", text, subject=name)
    if split and SPLIT_FILE not in manifest.files:
        text = "This export records no split. If patients were added since, export it again to get held-out ones."
        yield Message("no_split_record", text)
