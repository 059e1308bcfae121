"""Per-frame predictions: of a network alone, of the firmware with its stride and decoder, and of image-free baselines.

A network's outputs are int8 logits in steps of LOGIT_SCALE, or float logits. Scoring and `nas predict` both convert
them to predictions here.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from nas.cost.budget import Metric
from nas.scoring.kinds import Prediction, get_task_kind
from nas.scoring.labels import Labels
from nas.scoring.metrics import divide_or_zero, score_counts
from nas.scoring.records import OperatingPoint
from nas.scoring.thresholds import compute_margins
from nas.task import ALARM, LOGIT_SCALE, ORDERED, UNKNOWN, Task, find_task
from nas.temporal.battery import run_policy
from nas.temporal.capsule import Capsule
from nas.temporal.decoder import assign_folds, decode_viterbi, fit_hmm_emissions
from nas.temporal.policy import Schedule, forward_fill
from nas.temporal.traces import Traces

Outputs = Mapping[str, np.ndarray]  # by task, logits of shape (frames, classes)
Predictions = dict[str, Prediction]  # by task

_TIME_QUANTILE_COUNT = 128
_BALANCING_EXPONENTS = (0, 0.5, 1)  # of inverse zone frequency; the one that scores best on the training data is used


def check_outputs(tasks: Sequence[Task], outputs: Outputs, frame_count: int) -> None:
    """Raise ValueError unless `outputs` has finite int8 or float logits for `frame_count` frames of all `tasks`.

    `outputs` maps each task's name to its logits, which must have shape (`frame_count`, classes).
    """
    for task in tasks:
        logits = outputs[task.name]
        shape = (frame_count, len(task.classes))
        if logits.shape != shape or not (is_float(logits) or logits.dtype == np.int8):
            raise ValueError(f"{task.name}: expected int8 or float logits {shape}, not {logits.dtype} {logits.shape}")
        if is_float(logits) and not np.isfinite(logits).all():
            raise ValueError(f"{task.name}: some logits are not finite, so training diverged")


def is_float(logits: np.ndarray) -> bool:
    """Return whether `logits` has a floating-point dtype."""
    return logits.dtype.kind == "f"


def compute_probabilities(logits: np.ndarray) -> np.ndarray:
    """Return the softmax of int8 or float `logits`, in float64 so that confident frames do not tie.

    Both arrays have shape (frames, classes). int8 logits are in steps of LOGIT_SCALE.
    """
    values = logits.astype(np.float64) * (1 if is_float(logits) else LOGIT_SCALE)
    values -= values.max(axis=1, keepdims=True)
    np.exp(values, out=values)
    values /= values.sum(axis=1, keepdims=True)
    return values


def quantise_organ_logits(logits: np.ndarray) -> np.ndarray:
    """Return `logits` as int8 in LOGIT_SCALE steps, for the decoder. int8 input is returned unchanged.

    A float row is shifted, if needed, so that its maximum is in 0..127, and is then clipped below at -128.
    Both arrays have shape (frames, organs).
    """
    if not is_float(logits):
        return logits
    steps = np.rint(logits / LOGIT_SCALE)
    maximum = steps.max(axis=1, keepdims=True)
    return np.maximum(steps - maximum + maximum.clip(0, 127), -128).astype(np.int8)


def quantise_anomaly_logits(logits: np.ndarray) -> np.ndarray:
    """Return the (frames, 2) `logits` as int8 with the same margins (second logit minus first), up to ±255 steps.

    int8 input is returned unchanged. The margin is rounded once, as rounding each logit could change it by one step.
    """
    if not is_float(logits):
        return logits
    margins = compute_margins(logits).clip(-255, 255)
    return np.stack([margins // 2 - margins, margins // 2], axis=1).astype(np.int8)


def predict_per_frame(tasks: Sequence[Task], outputs: Outputs, operating_point: OperatingPoint) -> Predictions:
    """Return the predictions for `tasks` from each frame's `outputs` alone, at the thresholds of `operating_point`.

    `outputs` maps task names to (frames, classes) logits: float, or int8 in LOGIT_SCALE steps. The result has, by task
    name, class indices of shape (frames,) and probabilities of shape (frames, classes).

    Raises:
        ValueError: The logits of a task have the wrong shape or dtype, or are not finite.
    """
    check_outputs(tasks, outputs, len(outputs[tasks[0].name]))
    predictions = {}
    for task in tasks:
        class_indices = get_task_kind(task).predict_classes(outputs[task.name], operating_point.get_threshold(task))
        predictions[task.name] = Prediction(class_indices, compute_probabilities(outputs[task.name]))
    return predictions


def apply_stride(
    tasks: Sequence[Task], predictions: Predictions, inference_mask: np.ndarray, decoded_organs: np.ndarray
) -> Predictions:
    """Return the per-frame `predictions` of `tasks` as they are if the network runs only on `inference_mask`.

    Any ordered task takes its class indices from `decoded_organs`, which has one per frame. On a skipped frame, the
    alarm and multi-label tasks are negative, and other tasks repeat their last prediction. All tasks repeat their last
    probabilities.
    `inference_mask` has one boolean per frame, and must be true at the first frame of each study.
    """
    strided = {}
    for task in tasks:
        class_indices, probabilities = predictions[task.name]
        assert probabilities is not None
        if task.kind == ORDERED:
            class_indices = decoded_organs
        else:
            class_indices = get_task_kind(task).fill_skipped_frames(class_indices, inference_mask)
        if not inference_mask.all():
            probabilities = forward_fill(probabilities[inference_mask], inference_mask)
        strided[task.name] = Prediction(class_indices, probabilities)
    return strided


def predict_as_firmware(
    tasks: Sequence[Task], operating_point: OperatingPoint, labels: Labels, outputs: Outputs, *, ordered: bool
) -> tuple[Predictions, Schedule | None]:
    """Return the firmware's predictions for `tasks` from `outputs`, and the transmit policy's per-frame decisions.

    `labels` supplies the study boundaries. The decisions are None, and nothing is decoded or skipped, unless
    `operating_point` has a policy and the frames are `ordered` in time.
    `outputs` maps task names to (frames, classes) logits: float, or int8 in LOGIT_SCALE steps.
    """
    predictions = predict_per_frame(tasks, outputs, operating_point)
    policy = operating_point.policy
    if not (ordered and policy and bool(policy.decoder) == bool(find_task(tasks, ORDERED))):
        return predictions, None
    decisions = run_policy(policy, build_sequences(tasks, labels, outputs))
    return apply_stride(tasks, predictions, decisions.classified, decisions.organ), decisions


def mask_skipped_frames(tasks: Sequence[Task], labels: Labels, decisions: Schedule | None) -> Labels:
    """Return `labels` with the frames unlabelled that `tasks` are not scored on, because `decisions` skip them.

    That concerns the alarm and multi-label tasks. With `decisions` of None, no frame is skipped.
    """
    if decisions is None or decisions.classified.all():
        return labels
    targets = dict(labels.targets)
    for task in tasks:
        is_scored = get_task_kind(task).select_scored_frames(labels, decisions.classified)
        targets[task.name] = np.where(is_scored, targets[task.name], UNKNOWN)
    return replace(labels, targets=targets)


def build_sequences(tasks: Sequence[Task], labels: Labels, outputs: Outputs) -> Traces:
    """Return the decoder's and the battery model's input: `labels` and `outputs` of the ordered and alarm `tasks`.

    Either task may be absent. Float logits are quantised to int8.
    `outputs` maps task names to (frames, classes) logits: float, or int8 in LOGIT_SCALE steps.
    """
    organ_task = find_task(tasks, ORDERED)
    alarm_task = find_task(tasks, ALARM)
    return Traces(
        logits=quantise_organ_logits(outputs[organ_task.name]) if organ_task else np.zeros((len(labels), 0), np.int8),
        targets=labels.targets[organ_task.name] if organ_task else np.full(len(labels), UNKNOWN),
        study=labels.study,
        organs=organ_task.classes if organ_task else (),
        weight=None if (labels.weight == 1).all() else labels.weight,  # the decoders have a faster path without weights
        anomaly_logits=quantise_anomaly_logits(outputs[alarm_task.name]) if alarm_task else None,
        anomaly_targets=labels.targets[alarm_task.name] if alarm_task else None,
        device=np.array(labels.devices, object)[labels.study],
        duration_s=labels.duration_s,
        patient=labels.frame_patients,
        gap_s=labels.gap_s,
    )


def decode_viterbi_out_of_fold(task: Task, labels: Labels, class_indices: np.ndarray) -> np.ndarray | None:
    """Return the Viterbi decoding of the per-frame `class_indices` of `task`, with HMMs fitted on other patients.

    The result is None if `labels` has fewer than two labelled patients.
    Otherwise it is the int8 class index of each frame of `labels`.
    """
    targets = labels.targets[task.name]
    labelled_studies = np.unique(labels.study[targets >= 0])
    study_patients = np.array(labels.patients or range(len(labels.study_names)))
    if len(np.unique(study_patients[labelled_studies])) < 2:
        return None
    study_folds = assign_folds(labelled_studies, study_patients)
    decoded = np.empty(len(labels), np.int8)
    for fold in np.unique(study_folds):
        fold_mask = study_folds[labels.study] == fold
        hmm = fit_hmm_emissions(
            class_indices, np.where(fold_mask, UNKNOWN, targets), len(task.classes), weight=labels.weight
        )
        decoded[fold_mask] = decode_viterbi(hmm, class_indices[fold_mask], labels.study[fold_mask])
    return decoded


def predict_majority_class(task: Task, train_labels: Labels, frame_count: int) -> Prediction:
    """Return `frame_count` predictions of the most frequent class of `task` in `train_labels`.

    Frequency is weighted by `train_labels.weight`. The probabilities are uniform, in a read-only array.
    """
    targets = train_labels.targets[task.name]
    class_count = len(task.classes)
    majority_class = np.bincount(targets[targets >= 0], train_labels.weight[targets >= 0], class_count).argmax()
    probabilities = np.broadcast_to(1 / class_count, (frame_count, class_count))
    return Prediction(np.full(frame_count, majority_class), probabilities)


def predict_from_elapsed_time(
    task: Task, metric: Metric, train_labels: Labels, labels: Labels, capsule: Capsule
) -> Prediction:
    """Predict the ordered `task` for the frames of `labels` from the time since the start of their study.

    The map from time to class is non-decreasing, and is selected by `metric` on `train_labels`. `capsule` supplies
    the frame rate of frames without timestamps.

    The probabilities are the class frequencies of the training frames in the same time bin.
    """
    targets = train_labels.targets[task.name]
    is_labelled = targets >= 0
    class_count = len(task.classes)
    elapsed_s = _compute_elapsed_s(train_labels, capsule)[is_labelled]
    # Uniform quantiles alone would put the mouth, the esophagus and much of the stomach in one bin.
    quantiles = np.linspace(0, 1, _TIME_QUANTILE_COUNT)
    edges = np.unique(np.quantile(elapsed_s, np.append(quantiles, quantiles**4), method="lower"))[1:]
    cells = np.searchsorted(edges, elapsed_s, side="right") * class_count + targets[is_labelled]
    weights = train_labels.get_sample_weights(task.name)[is_labelled]
    class_histogram = np.bincount(cells, weights, (len(edges) + 1) * class_count).reshape(-1, class_count)

    _, class_zones = get_task_kind(task).get_scored_classes()
    one_hot_zones = np.eye(class_zones.max() + 1)[class_zones]
    zone_histogram = class_histogram @ one_hot_zones

    def score_bin_classes(bin_classes: np.ndarray) -> float:
        """Return the training score of predicting `bin_classes[i]` in time bin i. Macro F1 replaces AUROC."""
        confusion = zone_histogram.T @ one_hot_zones[bin_classes]
        counts = np.stack([confusion.sum(axis=1), confusion.sum(axis=0), confusion.diagonal()])
        return float(score_counts(counts, "macro_f1" if metric == "auroc" else metric))

    # Zones are scored, so the class histogram only breaks ties between the classes of one zone.
    rewards = zone_histogram[:, class_zones] + 1e-6 * class_histogram
    zone_totals = zone_histogram.sum(axis=0)[class_zones]
    paths = [_find_monotonic_path(divide_or_zero(rewards, zone_totals**exponent)) for exponent in _BALANCING_EXPONENTS]
    bin_classes = max(paths, key=score_bin_classes)
    bin_probabilities = divide_or_zero(class_histogram, class_histogram.sum(axis=1, keepdims=True))
    bins = np.searchsorted(edges, _compute_elapsed_s(labels, capsule), side="right")
    return Prediction(bin_classes[bins], bin_probabilities[bins])


def _compute_elapsed_s(labels: Labels, capsule: Capsule) -> np.ndarray:
    """Return the seconds from the start of its study to the start of each frame of `labels`.

    A sampled frame lasts as long as the source frames that it represents. `capsule` supplies the frame interval where
    there are no timestamps.
    """
    return build_sequences((), labels, {}).compute_elapsed_s(capsule)


def _find_monotonic_path(rewards: np.ndarray) -> np.ndarray:
    """Return the non-decreasing column indices, one for each row of `rewards`, that maximise the total reward.

    `rewards` has shape (time bins, classes), so the result is one class index per time bin.
    """
    totals = rewards.copy()
    for row in range(1, len(totals)):
        totals[row] += np.maximum.accumulate(totals[row - 1])
    path = np.empty(len(totals), np.int64)
    column = totals.shape[1]
    for row in reversed(range(len(totals))):
        column = totals[row, : column + 1].argmax()
        path[row] = column
    return path
