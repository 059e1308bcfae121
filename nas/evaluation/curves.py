"""Threshold sweeps: the ROC, precision-recall and calibration curves, and lesions detected against false alarms."""

import numpy as np
from sklearn.metrics import precision_recall_curve, precision_score, roc_curve

from nas.scoring.evaluation_results import ClassCurves, LesionDetection, Points
from nas.scoring.kinds import Prediction
from nas.scoring.labels import Labels
from nas.task import Task
from nas.temporal.capsule import Capsule
from nas.temporal.traces import fill_missing_durations, index_runs

_PLOT_GRID_SIZE = 250  # cells along each axis; consecutive points in one cell are merged
_CALIBRATION_BINS = 10
_MIN_BIN_FRAMES = 5  # a calibration bin with fewer frames is not plotted


def compute_task_curves(task: Task, labels: Labels, prediction: Prediction) -> dict[str, ClassCurves]:
    """Return the one-against-rest curves of `prediction`, which must have probabilities, by class name.

    A binary `task` has curves for its second class only. Unlabelled frames are ignored, and a class that no frame of
    `labels` has is omitted.
    """
    assert prediction.probabilities is not None
    is_labelled = labels.targets[task.name] >= 0
    targets = labels.targets[task.name][is_labelled]
    predicted = prediction.class_indices[is_labelled]
    class_indices = [1] if len(task.classes) == 2 else range(len(task.classes))
    return {
        task.classes[index]: _compute_class_curves(
            prediction.probabilities[is_labelled, index],
            targets == index,
            predicted == index,
            labels.weight[is_labelled],
        )
        for index in class_indices
        if (targets == index).any()
    }


def _compute_class_curves(
    probability: np.ndarray, is_positive: np.ndarray, is_predicted: np.ndarray, weight: np.ndarray
) -> ClassCurves:
    """Return one class's ROC, precision-recall and calibration curves, and its metrics at the operating point.

    Each array has one value per frame: the class's `probability`, whether it is the label (`is_positive`) and the
    prediction (`is_predicted`), and the sample `weight`. The first two curves are downsampled for plotting. A
    calibration bin with a weight below `_MIN_BIN_FRAMES` is not plotted, but counts in the calibration error.
    """
    false_positive_rates, true_positive_rates, _ = roc_curve(
        is_positive, probability, sample_weight=weight, drop_intermediate=False
    )
    precisions, recalls, _ = precision_recall_curve(is_positive, probability, sample_weight=weight)
    precisions[-1] = precisions[-2]  # scikit-learn's end point at recall 0 has precision 1, which no threshold gives
    # scikit-learn's calibration_curve takes no sample weights.
    bins = np.minimum(probability * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    bin_frames = np.bincount(bins, weight)
    expected = np.bincount(bins, weight * probability)
    observed = np.bincount(bins, weight * is_positive)
    is_plotted = bin_frames >= _MIN_BIN_FRAMES
    plotted_frames = bin_frames[is_plotted]
    return ClassCurves(
        roc=_downsample_curve(false_positive_rates, true_positive_rates),
        precision_recall=_downsample_curve(recalls[::-1], precisions[::-1]),
        calibration=_round_points(expected[is_plotted] / plotted_frames, observed[is_plotted] / plotted_frames),
        calibration_error=np.abs(expected - observed).sum() / bin_frames.sum(),
        false_positive_rate=np.average(is_predicted[~is_positive], weights=weight[~is_positive]),
        recall=np.average(is_predicted[is_positive], weights=weight[is_positive]),
        precision=precision_score(is_positive, is_predicted, sample_weight=weight, zero_division=0),
    )


def compute_lesion_detection(
    task: Task, labels: Labels, prediction: Prediction, inference_mask: np.ndarray, capsule: Capsule
) -> LesionDetection:
    """Count detected lesions and false alarms per hour, at the operating point and at every threshold.

    A lesion is a maximal sequence of consecutive positive frames in one study, and is detected if any of them is
    predicted positive. A false alarm is one negative frame that is predicted positive. `labels` must have a positive
    frame. The curve is downsampled for plotting.

    Args:
        task: The anomaly task.
        labels: The labels of ordered studies. Unlabelled frames are ignored.
        prediction: The firmware's prediction for `task`.
        inference_mask: Whether the network ran on each frame. No other frame can raise the alarm.
        capsule: Gives the duration of frames that have no timestamp.
    """
    assert prediction.probabilities is not None
    targets = labels.targets[task.name]
    probability = prediction.probabilities[:, 1]
    is_alarm = (prediction.class_indices == 1) & inference_mask
    is_positive = targets == 1
    is_negative = targets == 0
    lesion_ids = index_runs(is_positive, labels.study, labels.gap_s)
    lesion_starts = np.flatnonzero(np.diff(lesion_ids[is_positive], prepend=-1))  # among positive frames
    lesion_peaks = np.maximum.reduceat(np.where(inference_mask, probability, -1)[is_positive], lesion_starts)
    default_seconds = np.array([capsule.get_frame_interval_s(device) for device in labels.devices])[labels.study]
    hours = fill_missing_durations(labels.duration_s, default_seconds)[targets >= 0].sum() / 3600

    thresholds, lesion_counts = np.unique(lesion_peaks[lesion_peaks >= 0], return_counts=True)
    negatives = np.sort(probability[is_negative & inference_mask])
    false_alarms = np.r_[0, len(negatives) - np.searchsorted(negatives, thresholds[::-1]), len(negatives)]
    detected_fraction = np.r_[0, lesion_counts[::-1].cumsum(), lesion_counts.sum()] / len(lesion_starts)
    is_plotted = _select_distinct_points(np.log1p(false_alarms) / np.log1p(max(len(negatives), 1)), detected_fraction)
    return LesionDetection(
        lesion_count=len(lesion_starts),
        detected_count=int(np.maximum.reduceat(is_alarm[is_positive], lesion_starts).sum()),
        false_alarms_per_hour=(is_alarm & is_negative).sum() / hours,
        hours=hours,
        clock_assumed=labels.duration_s is None or bool(np.isnan(labels.duration_s).any()),
        curve=_round_points(false_alarms[is_plotted] / hours, detected_fraction[is_plotted]),
    )


def _select_distinct_points(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return a mask of the points (`x`, `y`) of a curve that enter a new grid cell, and of its first and last.

    The grid has `_PLOT_GRID_SIZE` cells along each axis of the unit square, in which the curve must lie.
    """
    mask = np.diff(np.rint(np.stack([x, y]) * _PLOT_GRID_SIZE), prepend=-1).any(axis=0)
    mask[-1] = True
    return mask


def _downsample_curve(x: np.ndarray, y: np.ndarray) -> Points:
    """Return the (`x`, `y`) pairs of a curve, rounded, with only the first in each plot grid cell and the last one."""
    mask = _select_distinct_points(x, y)
    return _round_points(x[mask], y[mask])


def _round_points(x: np.ndarray, y: np.ndarray) -> Points:
    """Return the 1-D coordinate arrays `x` and `y` as a list of (x, y) pairs, rounded to 5 decimals."""
    return list(zip(x.round(5).tolist(), y.round(5).tolist(), strict=True))
