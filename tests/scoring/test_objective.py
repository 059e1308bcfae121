import numpy as np
import pytest
from sklearn.metrics import f1_score, recall_score

from nas.scoring.kinds import Prediction
from nas.scoring.objective import Objective, encode_track, evaluate_studies
from nas.scoring.records import AlarmCounts
from nas.task import ANOMALY, PAPER_TASKS, Task
from tests.helpers.synthetic_studies import make_labels

# Study 0 is all normal, 1 is all anomalous, 2 and 3 are mixed, and 4 is unlabelled.
RNG = np.random.default_rng(0)
STUDY = np.repeat(np.arange(5), 40)
TARGETS = np.concatenate([np.zeros(40, int), np.ones(40, int), RNG.integers(-1, 2, 80), np.full(40, -1)])
PREDICTIONS = np.where(RNG.random(200) < 0.1 * (4 - STUDY), 1 - TARGETS.clip(0), TARGETS.clip(0))


def evaluate_example_studies(metric="macro_f1"):
    predictions = {ANOMALY: Prediction(PREDICTIONS, np.eye(2)[PREDICTIONS])}
    return evaluate_studies(Objective(PAPER_TASKS[1:], metric), make_labels({ANOMALY: TARGETS}, STUDY), predictions)


def select_labelled_frames(study_name):
    rows = (int(study_name[1]) == STUDY) & (TARGETS >= 0)
    return TARGETS[rows], PREDICTIONS[rows]


def test_labelled_studies_are_sorted_by_score():
    results = evaluate_example_studies()
    assert sorted(result.study for result in results) == ["s0", "s1", "s2", "s3"]
    assert [result.score for result in results] == sorted(result.score for result in results)


@pytest.mark.parametrize(("metric", "oracle"), [("macro_f1", f1_score), ("auroc", recall_score)])
def test_study_is_scored_on_its_classes(metric, oracle):
    for result in evaluate_example_studies(metric):
        targets, predictions = select_labelled_frames(result.study)
        is_mixed = len(set(targets)) > 1
        expected = oracle(targets, predictions, average="macro") if is_mixed else np.mean(targets == predictions)
        assert result.score == pytest.approx(expected)


def test_study_counts_false_negatives_and_false_positives():
    for result in evaluate_example_studies():
        targets, predictions = select_labelled_frames(result.study)
        expected = {
            "anomalies": (targets == 1).sum(),
            "missed": (targets > predictions).sum(),
            "normal": (targets == 0).sum(),
            "false_alarms": (targets < predictions).sum(),
        }
        assert isinstance(result.alarms, AlarmCounts)
        assert result.alarms.model_dump() == expected


def test_absent_class_is_not_scored_but_predicting_it_is_an_error():
    labels = make_labels({"label": [0, 0, 1, 1]}, [0, 0, 0, 0])
    predictions = {"label": Prediction(np.array([0, 0, 1, 2]), np.full((4, 3), 1 / 3))}
    evaluation = Objective((Task("label", ("a", "b", "c")),)).evaluate(labels, predictions)
    assert evaluation.score == pytest.approx((1 + 2 / 3) / 2)
    assert evaluation.tasks["label"].absent == ("c",)
    assert ("absent_classes", "label") in [(warning.code, warning.subject) for warning in evaluation.warnings]
    assert evaluation.interval is None


def test_track_within_run_limit_is_exact():
    values = np.repeat([0, 2, -1, 2, 3], [1, 500, 2, 90_000, 7])
    track = encode_track(values, max_runs=5)
    assert track.exact
    assert np.array_equal(np.repeat(track.values, track.lengths), values)
    assert not encode_track(values, max_runs=4).exact


def test_downsampled_track_preserves_class_frequency():
    values = (np.random.default_rng(0).random(100_003) < 0.2).astype(int)
    track = encode_track(values, max_runs=400)
    assert not track.exact
    assert len(track.values) <= 400
    assert sum(track.lengths) == len(values)
    assert 0.14 < np.average(track.values, weights=track.lengths) < 0.26


def test_downsampled_track_keeps_every_event():
    values = np.zeros(100_000, bool)
    values[np.random.default_rng(0).integers(0, len(values), 60)] = True
    track = encode_track(values, max_runs=50, keep_events=True)
    assert not track.exact
    assert np.repeat(track.values, track.lengths)[values].all()
