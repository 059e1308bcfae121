"""How often intervals and the test against chance are right, and what scoring costs. All data is simulated."""

import json
import time
from types import SimpleNamespace

import numpy as np

from nas.scoring.chance import beats_chance
from nas.scoring.intervals import build_bootstrap_counts, compare, compute_score_intervals, has_too_few_patients
from nas.scoring.kinds import Prediction
from nas.scoring.labels import Labels
from nas.scoring.objective import Objective
from nas.scoring.records import Evaluation
from nas.scoring.scorer import Scorer
from nas.task import ANOMALY, ORGAN, PAPER_TASKS

REPEAT_COUNT = 400
STUDY_COUNTS = (4, 10, 24)
# The mean and the standard deviation over patients of the class separation, and the standard deviation of their bias.
POPULATIONS = {
    "moderate": (1.2, 0.5, 0),
    "accurate": (2.6, 0.6, 0.4),
    "sparse": (1.6, 0.5, 0.4),
    "one class": (1.2, 0, 0.7),
}


def build_labels(studies: np.ndarray, targets: dict[str, np.ndarray]) -> Labels:
    names = tuple(map(str, range(studies.max() + 1)))
    return Labels(studies, names, targets, np.ones(len(studies)), ("",) * len(names))


def simulate_patients(rng: np.random.Generator, study_count: int, population: str) -> tuple[Labels, np.ndarray]:
    """Return labels and margins for studies of 100 frames, which differ in prevalence, accuracy and bias.

    In the population `sparse`, half of the patients have no anomaly. In `one class`, each has only one class.
    """
    studies = np.repeat(np.arange(study_count), 100)
    prevalence = rng.beta(1, 12, study_count) if population == "accurate" else rng.beta(2, 8, study_count)
    if population == "sparse":
        prevalence *= rng.random(study_count) < 0.5
    elif population == "one class":
        prevalence = np.arange(study_count) % 2
    targets = (rng.random(len(studies)) < prevalence[studies]).astype(int)
    separation, separation_std, bias_std = POPULATIONS[population]
    margins = (2 * targets - 1) * rng.normal(separation, separation_std, study_count)[studies]
    return build_labels(studies, {ANOMALY: targets}), margins + draw_noise(rng, studies, 1, bias_std)


def draw_noise(rng: np.random.Generator, studies: np.ndarray, frame_std: float, study_std: float) -> np.ndarray:
    return rng.normal(0, frame_std, len(studies)) + rng.normal(0, study_std, studies.max() + 1)[studies]


def evaluate_margins(objective: Objective, labels: Labels, margins: np.ndarray) -> Evaluation:
    """Return the parts of `objective.evaluate` that concern intervals, without its slower pooled metrics."""
    probabilities = 1 / (1 + np.exp(-margins))
    prediction = Prediction((margins > 0).astype(int), np.c_[1 - probabilities, probabilities])
    counts = objective.count_predictions(labels, {ANOMALY: prediction})
    if not counts:
        return Evaluation(score=None)
    rows = build_bootstrap_counts(counts, labels.devices, "", objective.metric, objective.weights)
    return Evaluation(
        score=objective.score_tasks(counts)[ANOMALY],
        interval=compute_score_intervals(rows)[0],
        few_studies=has_too_few_patients(counts[ANOMALY]),
        counts=rows,
    )


def evaluate_networks(
    rng: np.random.Generator, objective: Objective, study_count: int, population: str
) -> list[Evaluation]:
    """Return the evaluations on new patients of a network, of a noisier one, and of one that ignores the labels."""
    labels, margins = simulate_patients(rng, study_count, population)
    noisier = margins + draw_noise(rng, labels.study, 0.5, 0.3)
    # Guessing at the prevalence has the highest expected score.
    guesses = draw_noise(rng, labels.study, 1, 0.5)
    guesses -= np.quantile(guesses, 1 - labels.targets[ANOMALY].mean())
    return [evaluate_margins(objective, labels, values) for values in (margins, noisier, guesses)]


def measure_error_rates(objective: Objective, population: str) -> dict[int, dict[str, float]]:
    """Return, by study count, how often intervals hold the value on 10,000 studies, and how often chance is beaten."""
    rng = np.random.default_rng(0)
    first, second, _ = evaluate_networks(rng, objective, 10_000, population)
    true_score = first.score
    true_difference = first.score - second.score
    rates = {}
    for study_count in STUDY_COUNTS:
        outcomes = []
        while len(outcomes) < REPEAT_COUNT:
            first, second, guess = evaluate_networks(rng, objective, study_count, population)
            if first.score is not None:
                difference = compare(first, second).interval
                has_score = first.interval.low <= true_score <= first.interval.high
                has_difference = difference.low <= true_difference <= difference.high
                outcomes.append([has_score, has_difference, beats_chance(first), beats_chance(guess)])
        names = ("score", "difference", "network_beats_chance", "guess_beats_chance")
        rates[study_count] = dict(zip(names, np.mean(outcomes, axis=0).round(3).tolist(), strict=True))
    return rates


def simulate_recordings(frame_count: int) -> tuple[Labels, dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return labels, int8 logits and float logits of 20 studies. Independent noise is the timelines' worst case."""
    rng = np.random.default_rng(0)
    organs = np.tile(np.searchsorted([0.01, 0.02, 0.1, 0.8], np.linspace(0, 1, frame_count // 20)), 20)
    anomalies = (rng.random(frame_count) < 0.07).astype(int)
    labels = build_labels(np.arange(frame_count) * 20 // frame_count, {ORGAN: organs, ANOMALY: anomalies})
    float_logits = {}
    for task in PAPER_TASKS:
        one_hot = np.eye(len(task.classes))[labels.targets[task.name]]
        float_logits[task.name] = (2 * one_hot + rng.normal(size=one_hot.shape)).astype(np.float32)
    int8_logits = {name: np.rint(16 * logits).clip(-128, 127).astype(np.int8) for name, logits in float_logits.items()}
    return labels, int8_logits, float_logits


def measure_scoring_cost() -> dict[str, float]:
    scorer = Scorer(Objective(PAPER_TASKS), ordered=True)
    cost = SimpleNamespace(energy_uj=100.0)
    labels, int8_logits, float_logits = simulate_recordings(3000)
    operating, _ = scorer.fit(labels, int8_logits, cost)
    scorer.evaluate(labels, int8_logits, float_logits, operating, cost)  # warm-up: loads the compiled kernels
    start_time = time.process_time()
    for _ in range(20):
        scorer.compute_proxy_score(labels, int8_logits)
    proxy_ms = (time.process_time() - start_time) / 20 * 1000

    labels, int8_logits, float_logits = simulate_recordings(1_000_000)
    start_time = time.process_time()
    operating, _ = scorer.fit(labels, int8_logits, cost)
    fit_end_time = time.process_time()
    evaluation = scorer.evaluate(labels, int8_logits, float_logits, operating, cost)
    return {
        "quick_3000_frames_ms": round(proxy_ms, 1),
        "fit_1M_frames_s": round(fit_end_time - start_time, 2),
        "test_1M_frames_s": round(time.process_time() - fit_end_time, 2),
        "test_1M_frames_json_kib": round(len(evaluation.model_dump_json()) / 1024),
    }


def print_error_rates() -> None:
    for metric in ("macro_f1", "auroc"):
        for population in POPULATIONS:
            rates = measure_error_rates(Objective(PAPER_TASKS[1:], metric), population)
            print(json.dumps({"simulated": True, "metric": metric, "population": population, "rates": rates}))


PARTS = {"intervals": print_error_rates, "speed": measure_scoring_cost}
