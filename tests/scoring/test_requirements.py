"""Requirements on the operating point. The oracles count lesions and alarms directly from the logits."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.ndimage import label
from sklearn.metrics import recall_score

from nas.cost.budget import Budget, load_budget
from nas.data.load import load_frames
from nas.experiment.finalists import select_compliant_candidates
from nas.scoring.intervals import compare
from nas.scoring.labels import Labels
from nas.scoring.records import Shortfall
from nas.scoring.replay import replay_study
from nas.scoring.scorer import Scorer, drop_unmeasurable_requirements, evaluate_requirements
from nas.scoring.thresholds import compute_margins
from nas.task import ANOMALY, PAPER_TASKS
from nas.temporal.capsule import load_capsule
from tests.helpers.synthetic_studies import generate_labels, generate_logits, make_labels, to_int8
from tests.helpers.videos import write_video

COST = SimpleNamespace(energy_uj=150.0)
ANOMALY_ONLY = PAPER_TASKS[1:]
VALIDATION = generate_labels(0)
TEST = generate_labels(1)


def fit_and_test(budget, tasks=ANOMALY_ONLY, *, skill=5.0, strides=None):
    """Return the operating point, the validation and test results, the requirements by name, and the test logits."""
    capsule = load_capsule(budget.capsule)
    capsule = capsule.model_copy(update={"strides": strides or capsule.strides})
    scorer = Scorer.from_budget(tasks, budget, ordered=True, capsule=capsule)
    operating, validation = scorer.fit(VALIDATION, to_int8(generate_logits(VALIDATION, 2, skill=skill)), COST)
    outputs = to_int8(generate_logits(TEST, 3, skill=skill))
    test = scorer.evaluate(TEST, outputs, None, operating, COST)
    requirements = {item.name: item for item in evaluate_requirements(scorer, validation, test)}
    return SimpleNamespace(
        operating=operating, validation=validation, test=test, requirements=requirements, outputs=outputs
    )


def get_classified_mask(stride):
    return np.concatenate([np.arange(rows.stop - rows.start) % stride == 0 for rows in TEST.study_slices])


@pytest.mark.parametrize("tasks", [PAPER_TASKS, ANOMALY_ONLY], ids=["both", "anomaly"])
def test_triage_budget_meets_its_requirements_on_test(tasks):
    result = fit_and_test(load_budget("capsule_triage"), tasks)
    assert {name: item.met for name, item in result.requirements.items()} == {
        "min_lesion_sensitivity": True,
        "min_battery_hours": True,
    }
    assert result.operating.policy.stride == 2
    assert result.test.battery.saving > 0.4
    assert result.test.battery.anomalies.lesions_sent >= result.test.battery.interval_baseline.lesions_sent


def test_triage_budget_serves_organ_labels_alone():
    result = fit_and_test(load_budget("capsule_triage"), PAPER_TASKS[:1])
    assert result.requirements["min_battery_hours"].met
    assert result.requirements["min_lesion_sensitivity"].met is None


def test_reported_requirements_match_direct_counts():
    budget = Budget(capsule="triage_capsule", min_lesion_sensitivity=0.8, max_false_alarms_per_hour=400)
    result = fit_and_test(budget, skill=3, strides=(3,))
    alarms = get_classified_mask(3) & (compute_margins(result.outputs[ANOMALY]) >= result.operating.anomaly_threshold)
    detections = []
    for rows in TEST.study_slices:
        lesion_ids, lesion_count = label(TEST.targets[ANOMALY][rows])
        detections += [alarms[rows][lesion_ids == index + 1].any() for index in range(lesion_count)]
    false_alarm_rate = (alarms & (TEST.targets[ANOMALY] == 0)).sum() / (len(TEST) * 0.5 / 3600)
    assert result.requirements["min_lesion_sensitivity"].test == pytest.approx(np.mean(detections))
    assert result.requirements["max_false_alarms_per_hour"].test == pytest.approx(false_alarm_rate)
    assert all(item.met for item in result.requirements.values())


def test_lesion_sensitivity_needs_fewer_false_alarms_than_frame_sensitivity():
    by_frame = fit_and_test(Budget(min_sensitivity=0.9), skill=2.5).test.battery.anomalies
    by_lesion = fit_and_test(Budget(min_lesion_sensitivity=0.9), skill=2.5).test.battery.anomalies
    assert by_lesion.lesions_detected >= 0.9 * by_lesion.lesions
    assert by_lesion.false_alarms_per_hour < by_frame.false_alarms_per_hour


def test_false_alarm_limit_raises_threshold():
    default = fit_and_test(Budget(), skill=2.5)
    limited = fit_and_test(Budget(max_false_alarms_per_hour=20), skill=2.5)
    assert limited.operating.anomaly_threshold > default.operating.anomaly_threshold
    assert limited.test.battery.anomalies.false_alarms_per_hour <= 20


def test_conflicting_requirements_keep_sensitivity_and_report_nearest_point():
    result = fit_and_test(Budget(min_lesion_sensitivity=0.99, max_false_alarms_per_hour=1), skill=1.5, strides=(1,))
    (shortfall,) = result.validation.shortfalls
    anomalies = result.validation.battery.anomalies
    assert shortfall.name == "max_false_alarms_per_hour"
    assert shortfall.achieved == pytest.approx(anomalies.false_alarms_per_hour)
    assert anomalies.lesions_detected >= 0.99 * anomalies.lesions
    assert "requirement_unattainable" in [warning.code for warning in result.validation.warnings]
    assert result.requirements[shortfall.name].met is False


def test_battery_life_outranks_lesion_sensitivity():
    budget = Budget(capsule="triage_capsule", min_battery_hours=30, min_lesion_sensitivity=0.99)
    result = fit_and_test(budget, skill=2)
    assert [shortfall.name for shortfall in result.validation.shortfalls] == ["min_lesion_sensitivity"]
    assert result.requirements["min_battery_hours"].met


def test_unattainable_battery_life_is_reported_and_costs_no_detection():
    result = fit_and_test(Budget(min_battery_hours=30))
    (shortfall,) = result.validation.shortfalls
    assert shortfall.achieved == pytest.approx(load_capsule().compute_battery_hours(150))
    assert shortfall.best == pytest.approx(load_capsule().compute_battery_hours(150 / 32), rel=0.01)
    assert result.test.stride == 1


def test_sensitivity_is_attainable_at_stride_two():
    result = fit_and_test(Budget(min_sensitivity=0.9), skill=3, strides=(2,))
    mask = get_classified_mask(2)
    alarms = compute_margins(result.outputs[ANOMALY]) >= result.operating.anomaly_threshold
    specificity = recall_score(TEST.targets[ANOMALY][mask], alarms[mask], pos_label=0)
    assert result.requirements["min_sensitivity"].met
    assert result.test.tasks[ANOMALY].specificity == pytest.approx(specificity)


def test_skipped_lesions_lower_score_and_strides_can_be_compared():
    every_frame, strided = (fit_and_test(Budget(), skill=12, strides=(stride,)).test for stride in (1, 16))
    anomalies = strided.battery.anomalies
    assert strided.tasks[ANOMALY].confusion[1][0] == anomalies.lesions - anomalies.lesions_detected > 0
    assert compare(every_frame, strided).interval.low > 0


def test_anomaly_network_without_policy_has_battery_life():
    result = fit_and_test(Budget())
    assert result.operating.policy is None
    assert result.test.battery.policy.battery_hours == pytest.approx(80e6 / (311.6 + 585.5 + 215 + 150) / 7200)
    assert result.requirements == {}


def test_unlabelled_replay_matches_evaluation():
    budget = load_budget("capsule_triage")
    result = fit_and_test(budget, PAPER_TASKS)
    energies_j = []
    for rows, timeline in zip(TEST.study_slices, result.test.timelines, strict=True):
        outputs = {name: logits[rows] for name, logits in result.outputs.items()}
        capsule = load_capsule(budget.capsule)
        schedule, battery = replay_study(PAPER_TASKS, result.operating, outputs, capsule=capsule, inference_uj=150)
        assert np.array_equal(schedule.sent, np.repeat(timeline.sent.values, timeline.sent.lengths))
        energies_j.append(battery.policy.energy_per_study_j)
    assert np.mean(energies_j) == pytest.approx(result.test.energy_per_study_j)


def test_unmeasurable_requirements_are_dropped():
    budget = Budget(min_sensitivity=0.9, min_lesion_sensitivity=0.9, min_battery_hours=9)
    assert drop_unmeasurable_requirements(budget, PAPER_TASKS, ordered=False) == Budget(min_sensitivity=0.9)
    assert drop_unmeasurable_requirements(budget, PAPER_TASKS[:1], ordered=True) == Budget(min_battery_hours=9)


@pytest.mark.parametrize(
    ("missed", "expected"),
    [
        ([["min_lesion_sensitivity"], [], ["min_battery_hours"]], [1]),
        ([["min_lesion_sensitivity"], ["min_battery_hours"]], [0]),
        ([["min_battery_hours"], ["min_battery_hours"]], [0, 1]),
    ],
)
def test_front_prefers_networks_that_meet_requirements(missed, expected):
    candidates = []
    for index, names in enumerate(missed):
        shortfalls = [Shortfall(name=name, required=1, achieved=0, best=0) for name in names]
        candidates.append(SimpleNamespace(id=index, validation=SimpleNamespace(shortfalls=shortfalls)))
    assert [candidate.id for candidate in select_compliant_candidates(candidates)[0]] == expected


@pytest.mark.slow
def test_unlabelled_parts_of_videos_become_gaps(tmp_path):
    rows = []
    for name, split in (("a", "train"), ("b", "val"), ("c", "test")):
        write_video(tmp_path / f"{name}.mp4")  # 30 s
        rows += [(f"{name}.mp4", name, split, *segment) for segment in ((4, 10, 0), (15, 20, 1))]
    pd.DataFrame(rows, columns=["path", "study", "split", "start", "end", ANOMALY]).to_csv(
        tmp_path / "a.csv", index=False
    )
    labels = Labels.from_frames(load_frames([tmp_path / "a.csv"]).split("test"))
    assert np.array(labels.gaps) == pytest.approx(np.array([(0, 4, 0), (12, 5, 0), (21, 0, 10)]))


def test_single_patient_gets_an_operating_point():
    labels = replace(make_labels(TEST.targets, TEST.study), patients=(0,) * 12)
    scorer = Scorer.from_budget(PAPER_TASKS, load_budget("capsule_triage"), ordered=True)
    operating, validation = scorer.fit(labels, to_int8(generate_logits(labels, 0, skill=5)), COST)
    assert not operating.decoder.fitted
    assert validation.shortfalls == ()
