"""Pooled metrics, against hand-computed values and against their definitions evaluated by brute force."""

import numpy as np
import pytest

from nas.scoring.metrics import compute_pooled_metrics
from nas.scoring.predictions import compute_probabilities


def compute_auroc(is_positive, scores, weights):
    """Return the weighted fraction of (positive, negative) pairs that are ranked correctly; a tie counts as half."""
    differences = scores[is_positive, None] - scores[~is_positive]
    return np.average((np.sign(differences) + 1) / 2, weights=np.outer(weights[is_positive], weights[~is_positive]))


def compute_average_precision(is_positive, scores, weights):
    """Return the weighted mean, over the positive frames, of the precision at each one's score."""
    precisions = [np.average(is_positive, weights=weights * (scores >= score)) for score in scores[is_positive]]
    return np.average(precisions, weights=weights[is_positive])


def test_metrics_match_hand_computed_values():
    # Class c is predicted but never labelled, and class d is neither. The last frame is unlabelled.
    targets = np.array([0, 0, 0, 1, 1, -1])
    predictions = np.array([0, 0, 1, 1, 2, 3])
    metrics = compute_pooled_metrics("abcd", targets, predictions, weight=np.array([1.0, 2, 1, 1, 1, 9]))
    assert metrics.confusion == [[3, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]]
    assert metrics.frames == 6
    assert metrics.accuracy == pytest.approx(4 / 6)
    assert metrics.balanced_accuracy == pytest.approx((3 / 4 + 1 / 2) / 2)
    assert metrics.macro_precision == pytest.approx((1 + 1 / 2 + 0) / 3)
    assert metrics.macro_recall == pytest.approx((3 / 4 + 1 / 2 + 0) / 3)
    assert metrics.macro_f1 == pytest.approx((6 / 7 + 1 / 2 + 0) / 3)
    assert metrics.weighted_precision == pytest.approx((4 * 1 + 2 / 2) / 6)
    assert metrics.weighted_recall == pytest.approx(4 / 6)
    assert metrics.weighted_f1 == pytest.approx((4 * 6 / 7 + 2 / 2) / 6)
    assert [result.recall for result in metrics.classes.values()] == pytest.approx([3 / 4, 1 / 2, 0, 0])


def test_binary_task_has_sensitivity_and_specificity():
    metrics = compute_pooled_metrics(
        "ab", np.array([0, 0, 1, 1]), np.array([0, 1, 1, 0]), weight=np.array([3.0, 1, 1, 4])
    )
    assert (metrics.specificity, metrics.sensitivity) == pytest.approx((3 / 4, 1 / 5))


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("class_count", "present_count"), [(2, 2), (5, 5), (5, 3)])
def test_ranking_metrics_match_brute_force(class_count, present_count, is_weighted):
    rng = np.random.default_rng(class_count + present_count)
    targets = rng.integers(-1, present_count, 500)
    one_hot = targets[:, None] == np.arange(class_count)
    logits = (rng.integers(-3, 3, (500, class_count)) + 2 * one_hot).astype(np.int8)  # with many ties
    weights = rng.integers(1, 9, 500).astype(float) if is_weighted else np.ones(500)
    probabilities = compute_probabilities(logits)
    names = "abcde"[:class_count]
    metrics = compute_pooled_metrics(names, targets, logits.argmax(axis=1), probabilities=probabilities, weight=weights)

    rows = targets >= 0
    problems = [(one_hot[rows, index], probabilities[rows, index], weights[rows]) for index in range(present_count)]
    aurocs = [compute_auroc(*problem) for problem in problems]
    precisions = [compute_average_precision(*problem) for problem in problems]
    expected = aurocs + [None] * (class_count - present_count)
    assert [metrics.classes[name].auroc for name in names] == pytest.approx(expected)
    assert metrics.auroc == pytest.approx(aurocs[1] if class_count == 2 else np.mean(aurocs))
    assert metrics.average_precision == pytest.approx(precisions[1] if class_count == 2 else np.mean(precisions))


@pytest.mark.filterwarnings("error")
def test_undefined_metrics_are_none():
    metrics = compute_pooled_metrics("ab", np.zeros(4, int), np.array([0, 0, 0, 1]), probabilities=np.full((4, 2), 0.5))
    assert (metrics.auroc, metrics.sensitivity, metrics.specificity) == (None, None, 0.75)


def test_unlabelled_frames_have_no_metrics():
    assert compute_pooled_metrics("ab", np.full(4, -1), np.zeros(4, int)) is None
