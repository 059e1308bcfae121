import numpy as np
import pytest
from scipy.stats import bootstrap, ttest_1samp
from sklearn.metrics import f1_score, roc_auc_score

from nas.scoring.intervals import MAX_ROWS, compare
from nas.scoring.kinds import Prediction
from nas.scoring.labels import Labels
from nas.scoring.metrics import score_resamples
from nas.scoring.objective import Objective
from nas.scoring.records import Evaluation
from nas.task import ANOMALY, PAPER_TASKS
from tests.helpers.synthetic_studies import make_labels


def generate_patients(patient_count, frame_count=40) -> tuple[Labels, np.ndarray]:
    """Return labels with both classes in every study, and margins whose class separation varies by patient."""
    rng = np.random.default_rng(0)
    study = np.repeat(np.arange(patient_count), frame_count)
    targets = np.tile(np.arange(frame_count) % 4 == 0, patient_count).astype(int)
    margins = (2 * targets - 1) * rng.normal(1, 0.6, patient_count)[study] + rng.normal(size=len(study))
    return make_labels({ANOMALY: targets}, study), margins


def evaluate_margins(labels, margins, metric="macro_f1") -> Evaluation:
    probabilities = 1 / (1 + np.exp(-margins))
    prediction = Prediction((margins > 0).astype(int), np.c_[1 - probabilities, probabilities])
    return Objective(PAPER_TASKS[1:], metric).evaluate(labels, {ANOMALY: prediction})


@pytest.mark.parametrize(("metric", "tolerance"), [("macro_f1", 1e-5), ("auroc", 0.01)])
def test_resampled_counts_score_like_resampled_frames(metric, tolerance):
    labels, margins = generate_patients(20)
    multiplicities = np.random.default_rng(1).multinomial(20, np.full(20, 1 / 20), 20)
    targets = labels.targets[ANOMALY]
    expected = [
        roc_auc_score(targets, margins, sample_weight=weights)
        if metric == "auroc"
        else f1_score(targets, margins > 0, average="macro", sample_weight=weights)
        for weights in multiplicities[:, labels.study]
    ]
    counts = np.array(evaluate_margins(labels, margins, metric).counts.tasks[ANOMALY])
    assert score_resamples(counts, multiplicities, metric) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("patient_count", [60, 1000])
def test_interval_matches_scipy_bootstrap(patient_count):
    labels, margins = generate_patients(patient_count)
    accuracies = ((margins > 0) == labels.targets[ANOMALY]).reshape(patient_count, -1).mean(axis=1)
    low, high = bootstrap([accuracies], np.mean, n_resamples=2000, method="percentile", rng=0).confidence_interval
    evaluation = evaluate_margins(labels, margins, "accuracy")
    assert [evaluation.interval.low, evaluation.interval.high] == pytest.approx([low, high], abs=0.1 * (high - low))
    assert len(evaluation.counts.strata) <= MAX_ROWS
    assert not evaluation.few_studies


def test_paired_comparison_separates_overlapping_intervals():
    labels, margins = generate_patients(20)
    better = evaluate_margins(labels, margins + 0.1 * (2 * labels.targets[ANOMALY] - 1))
    worse = Evaluation.model_validate_json(evaluate_margins(labels, margins).model_dump_json())
    assert better.interval.low < worse.score
    assert compare(better, worse).distinct
    assert compare(worse, better).interval.high < 0
    assert not compare(worse, worse).distinct


def test_different_metrics_are_not_compared():
    labels, margins = generate_patients(20)
    assert compare(evaluate_margins(labels, margins), evaluate_margins(labels, margins, "accuracy")) is None


@pytest.mark.parametrize(
    ("targets", "devices", "expected"),
    [
        ([0, 0, 1, 1, 0], "aaaaa", [0, 0, 1, 1, 0]),
        ([0, 0, 0, 0, 1, 1], "aabbab", [0, 0, 1, 1, 2, 2]),
        ([1, 0, 0, 0], "aaaa", [0, 0, 0, 0]),
        ([1, 0], "ab", [0, 0]),
    ],
)
def test_strata_follow_class_and_device_without_singletons(targets, devices, expected):
    labels = make_labels({ANOMALY: targets}, range(len(targets)), devices=tuple(devices))
    assert evaluate_margins(labels, np.ones(len(targets))).counts.strata == expected


def test_few_studies_produce_a_warning():
    evaluation = evaluate_margins(*generate_patients(9))
    assert evaluation.few_studies
    assert [warning.code for warning in evaluation.warnings] == ["few_studies"]


def test_interval_includes_point_estimate():
    # Each of the two studies scores lower than both together.
    targets = np.array([0, 0, 0, 1, 0, 1, 1, 1])
    study = np.repeat([0, 1], 4)
    labels = make_labels({ANOMALY: targets}, study)
    evaluation = evaluate_margins(labels, study - 0.5)
    study_score = f1_score(targets[:4], study[:4], average="macro")
    pooled_score = f1_score(targets, study, average="macro")
    assert evaluation.interval.low <= study_score < pooled_score <= evaluation.interval.high
    assert compare(evaluation, evaluate_margins(labels, targets - 0.5)).interval.high >= pooled_score - 1


def test_interval_of_four_patients_contains_students_t_interval():
    labels, margins = generate_patients(4)
    accuracies = ((margins > 0) == labels.targets[ANOMALY]).reshape(4, -1).mean(axis=1)
    low, high = ttest_1samp(accuracies, 0).confidence_interval()
    interval = evaluate_margins(labels, margins, "accuracy").interval
    assert interval.low <= low and min(high, 1) <= interval.high + 0.005


def test_perfect_score_of_few_patients_is_uncertain():
    labels, _ = generate_patients(4)
    interval = evaluate_margins(labels, labels.targets[ANOMALY] - 0.5).interval
    assert interval.low < 0.96 and interval.high == 1
