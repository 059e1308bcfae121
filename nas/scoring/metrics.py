"""Classification metrics: pooled from scikit-learn's confusion matrices, or study-weighted from per-study counts.

A task's counts are an array of shape (studies, count kinds, classes). Each study's labelled frames have a total weight
of 1, and every count is a sum over frames. So the counts of a bootstrap sample are a weighted sum of rows, at a cost
that is independent of the number of frames. The functions on counts do not use scikit-learn, because they are
vectorised over thousands of bootstrap samples or thresholds.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from nas.cost.budget import Metric
from nas.scoring.labels import Labels
from nas.scoring.records import ClassMetrics, FindingRecall, Metrics

# The count kinds: the weight of the frames that are labelled as a class, are predicted as it, and are both.
SUPPORT = 0
PREDICTED = 1
TRUE_POSITIVES = 2
# Only for AUROC: DeLong's placement values, summed over a class's positive frames and over its negative frames.
# A frame's placement value is the fraction of the opposite group that it is ranked correctly against.
POSITIVE_PLACEMENTS = 3
NEGATIVE_PLACEMENTS = 4


def compute_pooled_metrics(
    classes: Sequence[str],
    targets: np.ndarray,
    predictions: np.ndarray,
    *,
    probabilities: np.ndarray | None = None,
    weight: np.ndarray | None = None,
) -> Metrics | None:
    """Return metrics over the labelled frames as scikit-learn defines them (`zero_division=0`); None without any.

    Args:
        classes: The class names.
        targets: The class index of each frame; -1 is unlabelled.
        predictions: The predicted class index of each frame.
        probabilities: (frames, classes). Without them, AUROC and average precision are None.
        weight: The sample weight of each frame; 1 by default.
    """
    from sklearn import metrics  # a slow import, which commands that compute no metrics avoid

    is_labelled = targets >= 0
    if not is_labelled.any():
        return None
    targets = targets[is_labelled].astype(np.int64)
    predictions = predictions[is_labelled].astype(np.int64)
    weight = np.ones(len(targets)) if weight is None else weight[is_labelled]
    confusion = metrics.confusion_matrix(targets, predictions, labels=np.arange(len(classes)), sample_weight=weight)
    support = confusion.sum(axis=1)
    precision = divide_or_zero(confusion.diagonal(), confusion.sum(axis=0))
    recall = divide_or_zero(confusion.diagonal(), support)
    f1 = divide_or_zero(2 * confusion.diagonal(), support + confusion.sum(axis=0))
    prevalence = support / support.sum()
    is_present = support > 0
    is_averaged = support + confusion.sum(axis=0) > 0  # macro averages cover the labelled or predicted classes

    aurocs: dict[int, float] = {}
    average_precisions: dict[int, float] = {}
    if probabilities is not None and is_present.sum() > 1:
        for index in np.flatnonzero(is_present).tolist():
            # One sort serves both metrics; roc_auc_score and average_precision_score would each sort and validate.
            _, false_positives, _, true_positives, _ = metrics.confusion_matrix_at_thresholds(
                targets == index, probabilities[is_labelled, index], sample_weight=weight
            )
            recalls = np.append(0, true_positives / true_positives[-1])
            aurocs[index] = np.trapezoid(recalls, np.append(0, false_positives / false_positives[-1]))
            average_precisions[index] = np.diff(recalls) @ (true_positives / (true_positives + false_positives))
    is_binary = len(classes) == 2

    def average_classes(values: dict[int, float]) -> float | None:
        """Return the mean of the per-class `values`, or class 1's value for a binary task; None if it is empty."""
        return values.get(1) if is_binary or not values else float(np.mean(list(values.values())))

    return Metrics(
        frames=round(support.sum()),
        accuracy=confusion.trace() / support.sum(),
        balanced_accuracy=recall[is_present].mean(),
        macro_precision=precision[is_averaged].mean(),
        macro_recall=recall[is_averaged].mean(),
        macro_f1=f1[is_averaged].mean(),
        weighted_precision=precision @ prevalence,
        weighted_recall=recall @ prevalence,
        weighted_f1=f1 @ prevalence,
        auroc=average_classes(aurocs),
        average_precision=average_classes(average_precisions),
        sensitivity=recall[1] if is_binary and is_present[1] else None,
        specificity=recall[0] if is_binary and is_present[0] else None,
        classes={
            name: ClassMetrics(
                frames=round(support[index]),
                precision=precision[index],
                recall=recall[index],
                f1=f1[index],
                auroc=aurocs.get(index),
                average_precision=average_precisions.get(index),
            )
            for index, name in enumerate(classes)
        },
        confusion=np.rint(confusion).astype(np.int64).tolist(),
    )


def compute_finding_recalls(labels: Labels, task_name: str, predictions: np.ndarray) -> dict[str, FindingRecall]:
    """Return the recall of the binary `predictions` for each finding that `task_name` only ever labels as positive.

    A finding is a named pathology in `labels.findings`. Recall is pooled over its positive frames, with `labels.weight`
    as the weights. A finding without a positive frame is omitted.
    `predictions` holds 0 or 1 for each frame of `labels`.
    """
    recalls = {}
    for finding, rows in labels.findings.items():
        targets = labels.targets[task_name][rows]
        if (targets == 1).any() and not (targets == 0).any():
            rows = rows[targets == 1]
            recalls[finding] = FindingRecall(
                frames=round(labels.weight[rows].sum()),
                studies=len(np.unique(labels.study[rows])),
                recall=np.average(predictions[rows], weights=labels.weight[rows]),
            )
    return recalls


def count_by_study(
    study: np.ndarray,
    targets: np.ndarray,
    predictions: np.ndarray,
    weights: np.ndarray,
    *,
    class_count: int,
    probabilities: np.ndarray | None = None,
) -> np.ndarray:
    """Return one task's counts, of shape (studies, count kinds, `class_count`).

    The count kinds are, in order, the total weight of the frames labelled as a class, predicted as it, and both. With
    `probabilities`, the sums of DeLong's placement values over its positive and its negative frames follow.

    Args:
        study: The study index of each frame.
        targets: The class index of each frame.
        predictions: The predicted class index of each frame.
        weights: The sample weight of each frame, which must be 0 for unlabelled frames.
        class_count: The number of classes.
        probabilities: (frames, classes). With them, the result includes the placement values that AUROC needs.
    """
    study_count = int(study.max(initial=-1)) + 1
    offsets = study.astype(np.int64) * class_count
    targets = np.maximum(targets, 0)

    def sum_by_class(class_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the sums of the per-frame `values` by study and `class_indices`, of shape (studies, classes)."""
        return np.bincount(offsets + class_indices, values, study_count * class_count).reshape(-1, class_count)

    support = sum_by_class(targets, weights)
    counts = [support, sum_by_class(predictions, weights), sum_by_class(targets, weights * (targets == predictions))]
    if probabilities is not None:
        placements = np.zeros((2, study_count, class_count))
        present_classes = np.flatnonzero(support.any(axis=0))
        for index in present_classes if len(present_classes) > 1 else ():
            positive_weights = weights * (targets == index)
            negative_weights = weights * (targets != index)
            ranks = np.unique(probabilities[:, index], return_inverse=True)[1]
            negatives_below = _compute_fraction_below(ranks, negative_weights)
            positives_above = 1 - _compute_fraction_below(ranks, positive_weights)
            placements[0, :, index] = np.bincount(study, positive_weights * negatives_below, study_count)
            placements[1, :, index] = np.bincount(study, negative_weights * positives_above, study_count)
        counts.extend(placements)
    return np.stack(counts, axis=1)


def _compute_fraction_below(ranks: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return, for each frame, the fraction of `weights` that has a lower rank. A tie counts as half.

    `ranks` (non-negative integers), `weights` and the result have shape (frames,).
    """
    rank_weights = np.bincount(ranks, weights)
    return ((rank_weights.cumsum() - rank_weights / 2) / rank_weights.sum())[ranks]


def score_counts(counts: np.ndarray, metric: Metric) -> np.ndarray:
    """Return `metric` for `counts` of shape (..., count kinds, classes), as an array of shape (...).

    Only classes with support are averaged, and the result is NaN if there are none. With one such class, AUROC is 0.5.
    The count kinds are support, predicted and true positives, followed by the placement values for AUROC.
    """
    support = counts[..., SUPPORT, :]
    true_positives = counts[..., TRUE_POSITIVES, :]
    is_present = support > 0
    if metric == "accuracy":
        return _compute_mean(divide_or_zero(true_positives, support), support)
    if metric == "balanced_accuracy":
        return _compute_mean(divide_or_zero(true_positives, support), is_present)
    if metric == "macro_f1":
        return _compute_mean(divide_or_zero(2 * true_positives, support + counts[..., PREDICTED, :]), is_present)
    # A bootstrap sample may hold only one class. Its AUROC is undefined, and counts as 0.5.
    is_defined = is_present.sum(axis=-1, keepdims=True) > 1
    aurocs = divide_or_zero(counts[..., POSITIVE_PLACEMENTS, :], support)
    return _compute_mean(np.where(is_defined, aurocs, 0.5), is_present)


def score_resamples(counts: np.ndarray, multiplicities: np.ndarray, metric: Metric) -> np.ndarray:
    """Return `metric` of one task's `counts` in each bootstrap sample, of shape (samples,).

    `counts` has shape (rows, count kinds, classes), and `multiplicities`, of shape (samples, rows), is the weight of
    each row in each sample. AUROC is a first-order approximation, clipped to 0..1.
    """
    totals = np.tensordot(multiplicities, counts, axes=1)
    scores = score_counts(totals, metric)
    if metric != "auroc":
        return scores
    # AUROC is a mean over (positive, negative) pairs. To first order, resampling changes it by the sum of the changes
    # in the positives' and in the negatives' mean placement values.
    support = totals[:, SUPPORT]
    is_present = support > 0
    negative_support = support.sum(axis=1, keepdims=True) - support
    negative_scores = _compute_mean(divide_or_zero(totals[:, NEGATIVE_PLACEMENTS], negative_support), is_present)
    linearised_scores = scores + negative_scores - score_counts(counts.sum(axis=0), metric)
    return np.where(is_present.sum(axis=1) > 1, linearised_scores.clip(0, 1), scores)


def score_studies(counts: np.ndarray, metric: Metric) -> np.ndarray:
    """Return `metric` for each study of one task's `counts`, over that study's classes; NaN if it has no labels.

    A study with one class gets its recall, because its precision is 1 whatever the network predicts. Such a study
    has no AUROC either, so for that metric every study gets its balanced accuracy.
    `counts` has shape (studies, count kinds, classes), and the result has shape (studies,).
    """
    uses_metric = ((counts[:, SUPPORT] > 0).sum(axis=1) > 1) & (metric != "auroc")
    return np.where(uses_metric, score_counts(counts, metric), score_counts(counts, "balanced_accuracy"))


def average_tasks(scores: Mapping[str, np.ndarray] | Mapping[str, float], weights: Mapping[str, float]) -> np.ndarray:
    """Return the mean of the tasks' `scores` under the tasks' `weights`, elementwise and ignoring NaN.

    Both mappings are by task name. The scores are scalars or arrays of one shape, which is that of the result. It is
    NaN where no task with a weight has a score.
    """
    values = np.stack([np.asarray(score) for score in scores.values()], axis=-1)
    return _compute_mean(np.nan_to_num(values), ~np.isnan(values) * np.array([weights[name] for name in scores]))


def divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator / denominator`, with 0 where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.inf)


def _compute_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean over the last axis, with NaN where `weights` sum to 0."""
    total_weight = weights.sum(axis=-1)
    return (values * weights).sum(axis=-1) / np.where(total_weight > 0, total_weight, np.nan)
