"""The chance score, which is the highest that guessing can be expected to reach, and the test against it."""

import numpy as np

from nas.scoring.metrics import SUPPORT, average_tasks
from nas.scoring.records import Evaluation
from nas.task import ANOMALY

_MIN_EXCESS = 0.02  # allows for the choice of the threshold, and of the best of several networks, on the same studies
# If few patients have a class, an interval is too wide to tell a good network from chance. So a network also passes if
# it closes this fraction of the distance from the chance score to 1.
_LARGE_EXCESS_FRACTION = 0.3
# A required sensitivity lowers the alarm's threshold, which can put a good network's score below chance if anomalies
# are rare. So a network also passes if the alarm's sensitivity and AUROC both reach this value.
_MIN_SENSITIVE_ALARM_METRIC = 0.8


def compute_chance_score(evaluation: Evaluation) -> float | None:
    """Return the highest expected score on the labels of `evaluation` of predictions that are independent of them.

    For a task with K classes, that is 1 / K in macro-F1 and balanced accuracy, the largest class's fraction in
    accuracy, and 0.5 in AUROC. It is often above the constant answer's score. The result is None if `evaluation` has no
    score or no stored counts.
    """
    counts = evaluation.counts
    if counts is None or evaluation.score is None:
        return None
    scores = {}
    for name, rows in counts.tasks.items():
        support = np.array(rows)[:, SUPPORT].sum(axis=0)
        special_scores = {"accuracy": support.max() / support.sum(), "auroc": 0.5}
        scores[name] = special_scores.get(counts.metric, 1 / np.count_nonzero(support))
    return float(average_tasks(scores, counts.weights))


def beats_chance(evaluation: Evaluation) -> bool | None:
    """Return whether `evaluation` shows that the network learned from the images; None if its chance score is unknown.

    The score's interval must be above the chance score, or the score must be far above it. The decoder
    can infer organs from their order alone, so the score must also exceed chance without it. An alarm with a high
    sensitivity and a high AUROC passes at any score.
    """
    chance_score = compute_chance_score(evaluation)
    if chance_score is None or evaluation.score is None or evaluation.counts is None:
        return None
    if has_sensitive_alarm(evaluation):
        return True
    excess = min(evaluation.score, _compute_undecoded_score(evaluation)) - chance_score
    if excess < _MIN_EXCESS:
        return False
    if evaluation.interval and evaluation.interval.low > chance_score:
        return True
    return excess >= _LARGE_EXCESS_FRACTION * (1 - chance_score)


def has_sensitive_alarm(evaluation: Evaluation, min_z_score: float = 0) -> bool:
    """Return whether the alarm in `evaluation` has a high sensitivity and AUROC, and does not flag nearly every frame.

    The AUROC must also be `min_z_score` standard errors above that of guessing, as in the Mann-Whitney test.
    """
    alarm = evaluation.tasks.get(ANOMALY)
    if alarm is None or alarm.auroc is None or alarm.sensitivity is None or alarm.specificity is None:
        return False
    if min(alarm.sensitivity, alarm.auroc) < _MIN_SENSITIVE_ALARM_METRIC:
        return False
    if alarm.sensitivity + alarm.specificity < 1 + _MIN_EXCESS:
        return False
    normal_count, anomaly_count = map(sum, alarm.confusion)
    variance = (normal_count + anomaly_count + 1) / (12 * max(normal_count * anomaly_count, 1))
    return alarm.auroc - 0.5 >= min_z_score * variance**0.5


def _compute_undecoded_score(evaluation: Evaluation) -> float:
    """Return the score of `evaluation`, which must have counts, with per-frame organs in place of decoded ones."""
    assert evaluation.counts and evaluation.score is not None
    raw_organ = evaluation.raw_organ
    if raw_organ is None:
        return evaluation.score
    scores = {
        name: raw_organ.score if list(result.classes) == list(raw_organ.classes) else result.score
        for name, result in evaluation.tasks.items()
    }
    return float(average_tasks(scores, evaluation.counts.weights))
