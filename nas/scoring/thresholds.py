"""Selecting a binary task's threshold on validation data.

A threshold applies to a frame's margin: its second logit minus its first, as an integer number of LOGIT_SCALE steps.
All thresholds and all jackknife samples are scored in one vectorised pass, so scikit-learn's curves are not used.
"""

import numpy as np
from scipy.special import stdtrit

from nas.cost.budget import Metric
from nas.scoring.intervals import MAX_ROWS
from nas.scoring.metrics import score_counts
from nas.task import LOGIT_SCALE

ARGMAX_THRESHOLD = 1  # predicts the class with the larger logit, which is optimal for a calibrated network
_IMPROVEMENT_CONFIDENCE = 0.975  # that another threshold scores higher than ARGMAX_THRESHOLD
# The confidence that new patients get the required sensitivity, estimated from all folds and from fold 0 alone.
_ALL_FOLDS_CONFIDENCE = 0.95
_EXPORTED_FOLD_CONFIDENCE = 0.9
_SAFETY_STEPS = 16  # divided by the patient count: an allowance for lesions that are harder than any in validation
_MAX_MARGIN_STEPS = 4096


def compute_margins(logits: np.ndarray) -> np.ndarray:
    """Return the margin of each row of the (frames, 2) `logits`: the second logit minus the first, as int32.

    The unit is one LOGIT_SCALE step. Margins of float logits are rounded, and clipped to ±`_MAX_MARGIN_STEPS`.
    """
    if logits.dtype.kind != "f":
        return logits[:, 1].astype(np.int32) - logits[:, 0]
    steps = np.floor((logits[:, 1].astype(np.float64) - logits[:, 0]) / LOGIT_SCALE + 0.5)
    return steps.clip(-_MAX_MARGIN_STEPS, _MAX_MARGIN_STEPS).astype(np.int32)


def select_threshold(
    margins: np.ndarray, targets: np.ndarray, patients: np.ndarray, weights: np.ndarray, metric: Metric = "macro_f1"
) -> int:
    """Return the threshold whose improvement over ARGMAX_THRESHOLD has the highest lower confidence bound.

    A frame is predicted positive if its margin is at least the threshold. The bound comes from a jackknife over
    patients. The result is ARGMAX_THRESHOLD if that ties for best, or if fewer than two patients or classes are
    labelled. Among other ties it is the median, because a threshold that is adjacent to a frame's margin would
    misclassify similar frames.

    Args:
        margins: Each frame's second logit minus its first, in integer LOGIT_SCALE steps, as the result is.
        targets: The class index of each frame; -1 is unlabelled.
        patients: The patient index of each frame.
        weights: The sample weight of each frame.
        metric: The metric to improve. AUROC does not depend on a threshold, so macro F1 replaces it.
    """
    margins, targets, patients, weights = (values[targets >= 0] for values in (margins, targets, patients, weights))
    if len(np.unique(patients)) < 2 or len(np.unique(targets)) < 2:
        return ARGMAX_THRESHOLD
    thresholds = np.arange(min(margins.min(), ARGMAX_THRESHOLD), max(margins.max(), ARGMAX_THRESHOLD) + 2)
    # The weight that is predicted positive, of shape (true classes, patients, thresholds).
    positives = np.stack([sum_above(margins, weights * (targets == label), patients, thresholds) for label in (0, 1)])

    def compute_improvements(false_positives: np.ndarray, true_positives: np.ndarray) -> np.ndarray:
        """Return each threshold's score minus that of ARGMAX_THRESHOLD.

        The arguments and the result have shape (..., thresholds). The first threshold predicts every frame positive, so
        its entries are the class totals.
        """
        false_negatives = true_positives[..., :1] - true_positives
        true_negatives = false_positives[..., :1] - false_positives
        support = [true_negatives + false_positives, true_positives + false_negatives]
        predicted = [true_negatives + false_negatives, true_positives + false_positives]
        counts = np.moveaxis(np.array([support, predicted, [true_negatives, true_positives]]), (0, 1), (-2, -1))
        scores = score_counts(counts, "macro_f1" if metric == "auroc" else metric)
        return scores - scores[..., thresholds == ARGMAX_THRESHOLD]

    degrees_of_freedom = positives.shape[1] - 1
    jackknife_samples = (positives.sum(axis=1, keepdims=True) - positives).round(9)
    standard_errors = np.sqrt(degrees_of_freedom * compute_improvements(*jackknife_samples).var(0))
    t_quantile = stdtrit(degrees_of_freedom, _IMPROVEMENT_CONFIDENCE)
    lower_bounds = compute_improvements(*positives.sum(axis=1)) - t_quantile * standard_errors
    best = thresholds[lower_bounds >= lower_bounds.max() - 1e-9]
    return ARGMAX_THRESHOLD if ARGMAX_THRESHOLD in best else int(best[len(best) // 2])


def find_sensitivity_threshold(
    margins: np.ndarray,
    weights: np.ndarray,
    patients: np.ndarray,
    min_sensitivity: float,
    confidence: float = 0.5,
    new_patient_ratio: float = 1.0,
) -> int:
    """Return the highest threshold at which the sensitivity on some positive frames reaches `min_sensitivity`.

    Args:
        margins: Each positive frame's second logit minus its first, in integer LOGIT_SCALE steps, as the result is.
        weights: The sample weight of each.
        patients: The patient index of each.
        min_sensitivity: The required sensitivity.
        confidence: Above 0.5, a prediction bound on new patients' sensitivity must reach `min_sensitivity`.
        new_patient_ratio: For that bound, the number of new patients divided by the number in `patients`.
    """
    thresholds = np.arange(margins.min(), margins.max() + 1)
    true_positives = sum_above(margins, weights, patients, thresholds)
    support = true_positives[:, :1]
    patient_count = len(true_positives)
    sensitivity = true_positives.sum(axis=0) / support.sum()
    if patient_count > 1:
        error = (true_positives - sensitivity * support).std(axis=0, ddof=1) / support.mean() / patient_count**0.5
        sensitivity -= stdtrit(patient_count - 1, confidence) * error * (1 + 1 / new_patient_ratio) ** 0.5
    return int(thresholds[np.logical_and.accumulate(sensitivity >= min_sensitivity - 1e-9)].max())


def find_conservative_threshold(
    margins: np.ndarray, weights: np.ndarray, patients: np.ndarray, fold_mask: np.ndarray, min_sensitivity: float
) -> int:
    """Return the highest threshold at which new patients are also expected to get `min_sensitivity`.

    `margins`, `weights` and `patients` describe the positive frames, and `fold_mask` selects those that the exported
    network predicted. The other folds show the variation between patients, but their networks are less confident,
    so the bound must also hold on `fold_mask` alone.

    The lower of the two bounds is reduced by a safety margin of `_SAFETY_STEPS` / patient count, rounded. If
    `fold_mask` selects no frame, only the bound on all folds is used.
    The arrays have one entry per positive frame; `patients` holds indices. A margin is the second logit minus the
    first. Margins and the result are integers, in LOGIT_SCALE steps.
    """
    patient_count = len(np.unique(patients))
    fold_ratio = max(len(np.unique(patients[fold_mask])), 1) / patient_count
    bound = find_sensitivity_threshold(margins, weights, patients, min_sensitivity, _ALL_FOLDS_CONFIDENCE, fold_ratio)
    if fold_mask.any():
        fold_frames = margins[fold_mask], weights[fold_mask], patients[fold_mask]
        bound = min(bound, find_sensitivity_threshold(*fold_frames, min_sensitivity, _EXPORTED_FOLD_CONFIDENCE))
    return bound - compute_safety_steps(patient_count)


def compute_safety_steps(patient_count: int) -> int:
    """Return the LOGIT_SCALE steps by which a threshold that was fitted on `patient_count` patients is lowered."""
    return round(_SAFETY_STEPS / patient_count)


def sum_above(margins: np.ndarray, weights: np.ndarray, patients: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return each patient's total of `weights` over the frames whose margin is at or above each threshold.

    `thresholds` are consecutive integers that span `margins`. The result has shape (patients, thresholds), except that
    more than MAX_ROWS patients are summed round-robin into MAX_ROWS rows.
    `margins`, `weights` and `patients` (indices) have one entry per frame. Rows are in ascending patient index.
    """
    rows = np.unique(patients, return_inverse=True)[1] % MAX_ROWS
    bins = rows * len(thresholds) + margins - thresholds[0]
    histograms = np.bincount(bins, weights, (rows.max() + 1) * len(thresholds)).reshape(-1, len(thresholds))
    return histograms[:, ::-1].cumsum(axis=1)[:, ::-1]
