from functools import partial

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import balanced_accuracy_score, f1_score

from nas.scoring.thresholds import (
    ARGMAX_THRESHOLD,
    find_conservative_threshold,
    find_sensitivity_threshold,
    select_threshold,
)

ORACLES = {"macro_f1": partial(f1_score, average="macro"), "balanced_accuracy": balanced_accuracy_score}


def select_for_identical_patients(margins, targets, *, patient_count):
    patients = np.repeat(np.arange(patient_count), len(targets))
    weights = np.ones(len(patients))
    return select_threshold(np.tile(margins, patient_count), np.tile(targets, patient_count), patients, weights)


@pytest.mark.parametrize("metric", ORACLES)
def test_threshold_maximises_jackknife_lower_bound(metric):
    rng = np.random.default_rng(1)
    patients = np.repeat(np.arange(5), 80)
    targets = (rng.random(400) < 0.3).astype(int)
    weights = rng.random(400)
    margins = np.rint(rng.normal(6 + 6 * targets + 0.5 * patients, 2)).astype(int)

    def compute_improvement(threshold, rows):
        score = partial(ORACLES[metric], targets[rows], sample_weight=weights[rows])
        return score(margins[rows] >= threshold) - score(margins[rows] >= ARGMAX_THRESHOLD)

    def compute_lower_bound(threshold):
        error = np.std([compute_improvement(threshold, patients != omitted) for omitted in range(5)]) * 4**0.5
        return compute_improvement(threshold, patients >= 0) - stats.t.ppf(0.975, 4) * error

    expected = max(range(1, 16), key=compute_lower_bound)
    assert expected > ARGMAX_THRESHOLD
    assert select_threshold(margins, targets, patients, weights, metric) == expected


def test_improvement_must_recur_across_patients():
    targets = [0] * 50 + [1] * 50
    calibrated = [-20] * 50 + [30] * 50
    biased = [5] * 50 + [30] * 50
    margins = np.array(calibrated * 3 + biased)
    patients = np.repeat(np.arange(4), 100)
    assert select_threshold(margins, np.tile(targets, 4), patients, np.ones(400)) == ARGMAX_THRESHOLD
    assert select_for_identical_patients(biased, targets, patient_count=1) == ARGMAX_THRESHOLD
    assert select_for_identical_patients(biased, targets, patient_count=4) == 18


def test_unlabelled_frames_are_ignored():
    assert select_for_identical_patients([40, 58, 60], [0, -1, 1], patient_count=300) == 51


@pytest.mark.parametrize("label", [0, 1, -1])
def test_single_class_gives_argmax_threshold(label):
    assert select_for_identical_patients([5, 9], [label, label], patient_count=5) == ARGMAX_THRESHOLD


@pytest.mark.parametrize(("min_sensitivity", "expected"), [(1, -7), (0.9, 2), (0.75, 9), (0.7, 30)])
def test_sensitivity_threshold_is_weighted_quantile(min_sensitivity, expected):
    margins = np.array([-7, 2, 9, 30])
    assert find_sensitivity_threshold(margins, np.array([1.0, 1, 1, 7]), np.arange(4), min_sensitivity) == expected


@pytest.mark.parametrize("patient_count", [3, 8, 30])
def test_conservative_threshold_holds_on_new_patients(patient_count):
    rng = np.random.default_rng(patient_count)
    patients = np.repeat(np.arange(patient_count), 60)
    weights = np.ones(len(patients))
    successes = []
    for _ in range(300):
        validation, test = np.rint(rng.normal(rng.normal(25, 10, (2, patient_count))[:, patients], 12)).astype(int)
        conservative = find_conservative_threshold(validation, weights, patients, patients >= 0, 0.9)
        empirical = find_sensitivity_threshold(validation, weights, patients, 0.9)
        successes.append([np.mean(test >= threshold) >= 0.9 for threshold in (conservative, empirical)])
    conservative_rate, empirical_rate = np.mean(successes, axis=0)
    assert empirical_rate < 0.65
    assert 0.9 <= conservative_rate < 1


def test_other_folds_do_not_raise_exported_threshold():
    patients = np.repeat(np.arange(20), 10)
    margins = np.where(patients < 2, np.tile([-40] * 2 + [40] * 8, 20), 5)
    assert find_conservative_threshold(margins, np.ones(200), patients, patients < 2, 0.9) <= -40
