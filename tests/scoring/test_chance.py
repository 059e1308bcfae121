from dataclasses import replace

import numpy as np
import pytest

from nas.cost.budget import Budget
from nas.scoring.chance import beats_chance, compute_chance_score
from nas.scoring.kinds import Prediction
from nas.scoring.objective import Objective
from nas.scoring.scorer import Scorer
from nas.task import ANOMALY, PAPER_TASKS, Task
from tests.helpers.synthetic_studies import generate_labels, generate_logits, make_labels, to_int8


@pytest.mark.parametrize("metric", ["macro_f1", "balanced_accuracy", "accuracy", "auroc"])
def test_chance_score_is_best_score_of_guessing(metric):
    rng = np.random.default_rng(0)
    prevalence = [0.7, 0.2, 0.1]
    labels = make_labels({"label": rng.choice(3, 20_000, p=prevalence)}, np.arange(20_000) // 10_000)
    objective = Objective((Task("label", ("a", "b", "c")),), metric)
    evaluations = []
    for frequencies in (prevalence, [1, 0, 0], [1 / 3] * 3, [0.5, 0.3, 0.2]):
        guess = Prediction(rng.choice(3, 20_000, p=frequencies), rng.dirichlet([1] * 3, 20_000))
        evaluations.append(objective.evaluate(labels, {"label": guess}))
    best = max(evaluations, key=lambda evaluation: evaluation.score)
    assert compute_chance_score(best) == pytest.approx(best.score, abs=0.01)
    assert beats_chance(best) is False


@pytest.mark.parametrize("study_count", [1, 2, 4, 12])
@pytest.mark.parametrize("tasks", [PAPER_TASKS[:1], PAPER_TASKS[1:]], ids=["organ", "anomaly"])
def test_only_informative_logits_beat_chance(study_count, tasks):
    labels = generate_labels(0, studies=study_count)
    shuffled = {name: np.random.default_rng(0).permutation(targets) for name, targets in labels.targets.items()}
    scorer = Scorer.from_budget(tasks, Budget(), ordered=True)
    _, informative = scorer.fit(labels, to_int8(generate_logits(labels, 1)))
    _, uninformative = scorer.fit(labels, to_int8(generate_logits(replace(labels, targets=shuffled), 1)))
    assert (beats_chance(informative), beats_chance(uninformative)) == (True, False)


@pytest.mark.parametrize(("skill", "expected"), [(2.5, True), (0, False)])
def test_low_threshold_does_not_hide_a_good_network(skill, expected):
    labels = make_labels({ANOMALY: (np.arange(12_000) % 100 == 0).astype(int)}, np.arange(12_000) // 1000)
    scorer = Scorer.from_budget(PAPER_TASKS[1:], Budget(min_sensitivity=0.99), ordered=False)
    _, evaluation = scorer.fit(labels, generate_logits(labels, 0, tasks=PAPER_TASKS[1:], skill=skill))
    assert evaluation.interval.low < compute_chance_score(evaluation)
    assert beats_chance(evaluation) is expected
