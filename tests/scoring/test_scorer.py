"""The scorer, end to end. scikit-learn is the oracle for study-weighted scores, which the scorer computes itself."""

import pickle
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import mannwhitneyu
from sklearn import metrics

from nas.cost.budget import Budget
from nas.errors import UserError
from nas.scoring.intervals import compare
from nas.scoring.labels import Labels
from nas.scoring.records import Baseline, Evaluation, OperatingPoint
from nas.scoring.scorer import Scorer
from nas.scoring.thresholds import compute_margins
from nas.task import ANOMALY, ORGAN, PAPER_TASKS, Task
from nas.temporal.decoder import decode_logits
from tests.helpers.synthetic_studies import generate_labels, generate_logits, make_labels, to_int8

COST = SimpleNamespace(energy_uj=100.0)
HIGH_COST = SimpleNamespace(energy_uj=5000.0)
ORGAN_ZONES = np.array([0, 0, 0, 1, 2])
ORGAN_ONLY = PAPER_TASKS[:1]
ANOMALY_ONLY = PAPER_TASKS[1:]
VALIDATION = generate_labels(0)
VALIDATION_OUTPUTS = to_int8(generate_logits(VALIDATION, 2))
TEST = generate_labels(1)
TEST_FLOAT_OUTPUTS = generate_logits(TEST, 3)
TEST_OUTPUTS = to_int8(TEST_FLOAT_OUTPUTS)

compute_macro_f1 = partial(metrics.f1_score, average="macro")


def create_scorer(tasks=PAPER_TASKS, *, ordered=True, **budget) -> Scorer:
    return Scorer.from_budget(tasks, Budget(**budget), ordered=ordered)


def get_study_weights(labels: Labels):
    return 1 / np.bincount(labels.study)[labels.study]


def join_tracks(evaluation: Evaluation, key):
    tracks = [timeline.model_dump()[key] for timeline in evaluation.timelines]
    return np.concatenate([np.repeat(track["values"], track["lengths"]) for track in tracks])


@pytest.fixture(scope="module")
def operating_point() -> OperatingPoint:
    return create_scorer().fit(VALIDATION, VALIDATION_OUTPUTS, COST)[0]


@pytest.fixture(scope="module")
def validation_result() -> Evaluation:
    return create_scorer().fit(VALIDATION, VALIDATION_OUTPUTS, COST)[1]


@pytest.fixture(scope="module")
def result(operating_point: OperatingPoint) -> Evaluation:
    return create_scorer().evaluate(TEST, TEST_OUTPUTS, TEST_FLOAT_OUTPUTS, operating_point, COST)


@pytest.fixture(scope="module")
def decoded_organs(operating_point: OperatingPoint):
    return decode_logits(operating_point.decoder, TEST_OUTPUTS[ORGAN], TEST.study).organ


@pytest.fixture(scope="module")
def anomaly_flags(operating_point: OperatingPoint):
    return np.diff(TEST_OUTPUTS[ANOMALY].astype(int))[:, 0] >= operating_point.anomaly_threshold


@pytest.fixture(scope="module")
def baselines() -> list[Baseline]:
    return create_scorer().evaluate_baselines(generate_labels(7), VALIDATION, TEST)


def test_score_is_study_weighted_macro_f1(result: Evaluation, decoded_organs, anomaly_flags):
    weights = get_study_weights(TEST)
    organ_score = compute_macro_f1(ORGAN_ZONES[TEST.targets[ORGAN]], ORGAN_ZONES[decoded_organs], sample_weight=weights)
    anomaly_score = compute_macro_f1(TEST.targets[ANOMALY], anomaly_flags, sample_weight=weights)
    assert result.score == pytest.approx((organ_score + anomaly_score) / 2)
    assert result.interval.low < result.score < result.interval.high


def test_pooled_metrics_use_decoded_and_raw_predictions(result: Evaluation, decoded_organs):
    assert result.tasks[ORGAN].macro_f1 == pytest.approx(compute_macro_f1(TEST.targets[ORGAN], decoded_organs))
    assert result.raw_organ.accuracy == pytest.approx(np.mean(TEST_OUTPUTS[ORGAN].argmax(1) == TEST.targets[ORGAN]))


def test_recall_is_reported_by_finding(result: Evaluation, anomaly_flags):
    assert result.pathologies["ulcer"].recall == pytest.approx(anomaly_flags[TEST.findings["ulcer"]].mean())


def test_score_is_reported_by_device(result: Evaluation, anomaly_flags):
    rows = TEST.study % 2 == 1
    expected = compute_macro_f1(
        TEST.targets[ANOMALY][rows], anomaly_flags[rows], sample_weight=get_study_weights(TEST)[rows]
    )
    assert result.devices["b"].tasks[ANOMALY] == pytest.approx(expected)


def test_float_metrics_use_int8_threshold(result: Evaluation, operating_point: OperatingPoint):
    probabilities = softmax(TEST_FLOAT_OUTPUTS[ANOMALY].astype(float), axis=1)[:, 1]
    is_positive = TEST.targets[ANOMALY] == 1
    correct_pair_count = mannwhitneyu(probabilities[is_positive], probabilities[~is_positive]).statistic
    accuracy = np.mean((probabilities >= operating_point.anomaly_probability) == is_positive)
    assert result.float_tasks[ANOMALY].auroc == pytest.approx(
        correct_pair_count / is_positive.sum() / (~is_positive).sum()
    )
    assert result.float_tasks[ANOMALY].accuracy == pytest.approx(accuracy)
    assert result.float_score == pytest.approx(result.score, abs=0.01)


def test_log_loss_covers_scored_classes(result: Evaluation):
    probabilities = {name: softmax(logits / 16, axis=1) for name, logits in TEST_OUTPUTS.items()}
    log_loss = partial(metrics.log_loss, sample_weight=get_study_weights(TEST))
    organ_loss = log_loss(ORGAN_ZONES[TEST.targets[ORGAN]], probabilities[ORGAN] @ np.eye(3)[ORGAN_ZONES])
    anomaly_loss = log_loss(TEST.targets[ANOMALY], probabilities[ANOMALY])
    assert result.log_loss == pytest.approx((organ_loss + anomaly_loss) / 2)


def test_organ_only_network_gets_longest_stride_within_tolerance():
    labels = generate_labels(0, scale=10)
    outputs = to_int8(generate_logits(labels, 1, tasks=ORGAN_ONLY))
    operating_point, evaluation = create_scorer(ORGAN_ONLY).fit(labels, outputs, HIGH_COST)
    acceptable = [stride for stride in evaluation.strides if stride.score >= evaluation.strides[0].score - 0.005]
    assert 1 < len(acceptable) < len(evaluation.strides)
    assert (operating_point.policy.stride, evaluation.score) == (acceptable[-1].stride, acceptable[-1].score)


def test_any_other_task_prevents_frame_skipping():
    tasks = (PAPER_TASKS[0], Task("bleeding", ("no", "yes")))
    labels = generate_labels(0, scale=10)
    labels = replace(labels, targets={ORGAN: labels.targets[ORGAN], "bleeding": labels.targets[ANOMALY]})
    outputs = to_int8(generate_logits(labels, 1, tasks=tasks))
    operating_point, _ = create_scorer(tasks, task_weights={"bleeding": 0}).fit(labels, outputs, HIGH_COST)
    assert operating_point.policy.stride == 1


def test_baseline_is_fitted_out_of_fold():
    labels = replace(make_labels({ANOMALY: [0, 1, 1, 1, 1, 0, 0]}, [0, 0, 1, 1, 1, 2, 2]), folds=(0, 1, 2))
    train_labels = make_labels({ANOMALY: [1, 1, 1, 0, 0]}, [0, 0, 0, 1, 1])
    [constant] = create_scorer(ANOMALY_ONLY, ordered=False).evaluate_baselines(train_labels, labels)
    assert constant.validation.tasks[ANOMALY].confusion == [[0, 3], [3, 1]]


def test_repeated_studies_of_a_patient_do_not_narrow_interval(operating_point: OperatingPoint):
    scorer = create_scorer(ANOMALY_ONLY)
    expected = scorer.evaluate(make_labels(TEST.targets, TEST.study), TEST_OUTPUTS, None, operating_point).interval
    labels = make_labels({ANOMALY: np.tile(TEST.targets[ANOMALY], 2)}, np.append(TEST.study, TEST.study + 12))
    outputs = {ANOMALY: np.tile(TEST_OUTPUTS[ANOMALY], (2, 1))}
    actual = scorer.evaluate(replace(labels, patients=(*range(12),) * 2), outputs, None, operating_point).interval
    assert (actual.low, actual.high) == pytest.approx((expected.low, expected.high), abs=1e-5)
    assert scorer.evaluate(labels, outputs, None, operating_point).interval.low > expected.low


def test_both_decoders_improve_on_per_frame_predictions(validation_result: Evaluation, result: Evaluation):
    for evaluation in (validation_result, result):
        assert evaluation.decoded
        assert min(evaluation.tasks[ORGAN].score, evaluation.viterbi_organ.score) > evaluation.raw_organ.score


def test_timelines_match_labels_and_battery_simulation(result: Evaluation):
    assert np.array_equal(join_tracks(result, "truth"), TEST.targets[ORGAN])
    assert np.array_equal(join_tracks(result, "raw"), TEST_OUTPUTS[ORGAN].argmax(axis=1))
    assert np.mean(join_tracks(result, "decoded") == TEST.targets[ORGAN]) == pytest.approx(result.tasks[ORGAN].accuracy)
    assert join_tracks(result, "sent").mean() == pytest.approx(result.battery.policy.sent_share)


def test_only_lowest_scoring_studies_are_stored():
    scorer = create_scorer(ANOMALY_ONLY)
    labels = generate_labels(0, studies=104)
    outputs = to_int8(generate_logits(labels, 0, tasks=ANOMALY_ONLY))
    operating_point, _ = scorer.fit(labels, outputs)
    outputs[ANOMALY][labels.study_slices[-1]] //= -2
    evaluation = scorer.evaluate(labels, outputs, None, operating_point)
    names = [study.study for study in evaluation.worst_studies]
    assert len(names) == 100
    assert names[0] == "s103"
    assert {timeline.study for timeline in evaluation.timelines} == set(names)


def test_proxy_score_of_pickled_scorer_matches_full_evaluation(validation_result: Evaluation):
    scorer: Scorer = pickle.loads(pickle.dumps(create_scorer(cost_axis="energy_per_study_j")))
    proxy = scorer.compute_proxy_score(VALIDATION, VALIDATION_OUTPUTS, COST)
    assert proxy.score == validation_result.score
    assert proxy.energy_per_study_j == pytest.approx(validation_result.energy_per_study_j)


def test_evaluation_round_trips_through_json(result: Evaluation):
    assert Evaluation.model_validate_json(result.model_dump_json()) == result


def test_constant_baseline_predicts_majority_class(baselines: list[Baseline]):
    tasks = baselines[0].test.tasks
    assert tasks[ANOMALY].accuracy == pytest.approx(np.mean(TEST.targets[ANOMALY] == 0))
    assert tasks[ORGAN].accuracy == pytest.approx(np.mean(TEST.targets[ORGAN] == 3))
    assert tasks[ANOMALY].auroc == 0.5


def test_elapsed_time_ranks_between_constant_and_network(baselines: list[Baseline], result: Evaluation):
    constant, elapsed_time = baselines
    assert compare(result, elapsed_time.test).interval.low > 0
    assert compare(elapsed_time.test, constant.test).interval.low > 0


def test_different_frames_are_not_compared(validation_result: Evaluation, result: Evaluation):
    assert compare(result, validation_result) is None


def test_elapsed_time_is_exact_for_identical_studies():
    organs = np.tile(np.repeat(np.arange(5), [1, 2, 10, 20, 10]), 4)
    labels = make_labels({ORGAN: organs}, np.repeat(np.arange(4), 43))
    _, elapsed_time = create_scorer(ORGAN_ONLY).evaluate_baselines(labels, labels)
    assert elapsed_time.validation.tasks[ORGAN].accuracy == 1


@pytest.mark.parametrize(
    ("metric", "oracle"),
    [
        ("accuracy", metrics.accuracy_score),
        ("balanced_accuracy", metrics.balanced_accuracy_score),
        ("auroc", metrics.roc_auc_score),
    ],
)
def test_budget_selects_metric_and_task_weights(metric, oracle):
    scorer = create_scorer(metric=metric, task_weights={ANOMALY: 3})
    operating_point, evaluation = scorer.fit(VALIDATION, VALIDATION_OUTPUTS)
    margins = compute_margins(VALIDATION_OUTPUTS[ANOMALY])
    predictions = margins if metric == "auroc" else margins >= operating_point.anomaly_threshold
    anomaly_score = oracle(VALIDATION.targets[ANOMALY], predictions, sample_weight=get_study_weights(VALIDATION))
    assert evaluation.score == pytest.approx((evaluation.tasks[ORGAN].score + 3 * anomaly_score) / 4)
    assert scorer.compute_proxy_score(VALIDATION, VALIDATION_OUTPUTS).score == evaluation.score
    assert evaluation.battery is None


def test_min_sensitivity_is_met_on_validation(validation_result: Evaluation):
    _, evaluation = create_scorer(min_sensitivity=0.98).fit(VALIDATION, VALIDATION_OUTPUTS)
    assert validation_result.tasks[ANOMALY].sensitivity < 0.98 <= evaluation.tasks[ANOMALY].sensitivity


def test_frame_weight_equals_repetition():
    repeats = np.random.default_rng(0).integers(1, 5, len(VALIDATION))
    targets = {name: np.repeat(class_indices, repeats) for name, class_indices in VALIDATION.targets.items()}
    outputs = {name: np.repeat(logits, repeats, axis=0) for name, logits in VALIDATION_OUTPUTS.items()}
    scorer = create_scorer(ordered=False)
    expected = scorer.compute_proxy_score(make_labels(targets, np.repeat(VALIDATION.study, repeats)), outputs)
    actual = scorer.compute_proxy_score(replace(VALIDATION, weight=repeats.astype(float)), VALIDATION_OUTPUTS)
    assert actual.tasks == pytest.approx(expected.tasks)


def test_single_class_studies_are_scored_together():
    labels = make_labels({ANOMALY: np.repeat([0, 0, 1, 1], 50)}, np.repeat(np.arange(4), 50))
    outputs = generate_logits(labels, 0, tasks=ANOMALY_ONLY)
    scorer = create_scorer(ANOMALY_ONLY, ordered=False)
    evaluation = scorer.evaluate(labels, outputs, outputs, scorer.fit(labels, outputs)[0])
    assert evaluation.score == evaluation.float_score == pytest.approx(evaluation.tasks[ANOMALY].macro_f1)
    assert evaluation.few_studies
    assert evaluation.interval.low > 0.5


def test_nothing_is_decoded_without_organ_task():
    scorer = create_scorer(ANOMALY_ONLY, ordered=False)
    operating_point, _ = scorer.fit(VALIDATION, VALIDATION_OUTPUTS, COST)
    evaluation = scorer.evaluate(TEST, TEST_OUTPUTS, None, operating_point, COST)
    assert operating_point.decoder is operating_point.policy is evaluation.battery is None
    assert [warning.code for warning in evaluation.warnings] == ["not_decoded"]
    assert [baseline.id for baseline in scorer.evaluate_baselines(VALIDATION, VALIDATION)] == ["constant"]


def test_studies_may_label_different_tasks():
    has_organs = VALIDATION.study < 7
    organs = np.where(has_organs, VALIDATION.targets[ORGAN], -1)
    anomalies = np.where(has_organs, -1, VALIDATION.targets[ANOMALY])
    labels = replace(VALIDATION, targets={ORGAN: organs, ANOMALY: anomalies})
    scorer = create_scorer()
    operating_point, _ = scorer.fit(labels, VALIDATION_OUTPUTS, COST)
    evaluation = scorer.evaluate(labels, VALIDATION_OUTPUTS, None, operating_point, COST)
    assert (evaluation.tasks[ORGAN].studies, evaluation.tasks[ANOMALY].studies) == (7, 5)
    assert evaluation.battery.studies == 12
    assert evaluation.battery.anomalies.lesions > 0
    assert evaluation.tasks[ANOMALY].frames == (~has_organs).sum()


@pytest.mark.parametrize(("unlabelled", "labelled"), [(ORGAN, ANOMALY), (ANOMALY, ORGAN)])
def test_unlabelled_task_is_reported_as_untested(unlabelled, labelled):
    labels = replace(VALIDATION, targets=VALIDATION.targets | {unlabelled: np.full(len(VALIDATION), -1)})
    scorer = create_scorer()
    operating_point, validation = scorer.fit(labels, VALIDATION_OUTPUTS, COST)
    test = scorer.evaluate(labels, VALIDATION_OUTPUTS, VALIDATION_OUTPUTS, operating_point, COST)
    for evaluation in (validation, test):
        assert evaluation.score == evaluation.tasks[labelled].score
        assert evaluation.untested == (unlabelled,)
        assert [warning.subject for warning in evaluation.warnings if warning.code == "untested_task"] == [unlabelled]


def test_organs_without_small_intestine_are_not_grouped_into_zones():
    tasks = (Task(ORGAN, tuple("abcde")), PAPER_TASKS[1])
    operating_point, evaluation = create_scorer(tasks).fit(VALIDATION, VALIDATION_OUTPUTS, COST)
    predictions = VALIDATION_OUTPUTS[ORGAN].argmax(axis=1)
    expected = compute_macro_f1(VALIDATION.targets[ORGAN], predictions, sample_weight=get_study_weights(VALIDATION))
    assert evaluation.raw_organ.score == pytest.approx(expected)
    assert evaluation.battery.policy.coverage is None
    assert operating_point.policy.threshold == 0


@pytest.mark.parametrize(
    ("tasks", "budget", "pattern"),
    [
        (PAPER_TASKS, {"task_weights": {"anomally": 2}}, "'anomally'.*'anomaly'"),
        (ANOMALY_ONLY, {"task_weights": {ANOMALY: 0, ORGAN: 1}}, "task_weights: every weight is 0"),
        (ORGAN_ONLY, {"min_sensitivity": 0.9}, "min_sensitivity"),
        (ORGAN_ONLY, {"min_lesion_sensitivity": 0.9}, "min_lesion_sensitivity"),
        (ANOMALY_ONLY, {"ordered": False, "min_battery_hours": 9}, "min_battery_hours.*frame order"),
        (ANOMALY_ONLY, {"ordered": False, "cost_axis": "energy_per_study_j"}, "cost_axis.*energy_uj"),
    ],
)
def test_budget_incompatible_with_data_is_rejected(tasks, budget, pattern):
    with pytest.raises(UserError, match=pattern):
        create_scorer(tasks, **budget)


def test_non_finite_outputs_are_rejected():
    with pytest.raises(ValueError, match="not finite"):
        create_scorer().compute_proxy_score(TEST, TEST_FLOAT_OUTPUTS | {ANOMALY: TEST_FLOAT_OUTPUTS[ANOMALY] * np.nan})
