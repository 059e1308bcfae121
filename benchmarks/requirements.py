"""How often requirements that validation meets also hold on new patients. All logits are simulated."""

import json
from types import SimpleNamespace

import numpy as np

from nas.cost.budget import Budget
from nas.scoring.labels import Labels
from nas.scoring.scorer import Scorer, evaluate_requirements
from nas.task import ANOMALY, PAPER_TASKS

REPEAT_COUNT = 100
FRAME_COUNT = 300
COST = SimpleNamespace(energy_uj=150.0)
BUDGETS = {
    "lesions": Budget(min_lesion_sensitivity=0.9),
    "false alarms": Budget(max_false_alarms_per_hour=30),
    "triage": Budget(capsule="triage_capsule", min_battery_hours=16.7, min_lesion_sensitivity=0.95),
}


def simulate_patients(rng: np.random.Generator, study_count: int) -> tuple[Labels, dict[str, np.ndarray]]:
    """Return labels and logits of studies with lesions of 2 to 5 frames. Patients and lesions differ in difficulty."""
    targets = np.zeros((study_count, FRAME_COUNT), int)
    signal = np.zeros(targets.shape)
    for study in range(study_count):
        patient_signal = rng.normal(5, 0.5)
        for start in rng.choice(FRAME_COUNT - 5, 1 + rng.poisson(6)):
            frames = slice(start, start + rng.integers(2, 6))
            targets[study, frames] = 1
            signal[study, frames] = rng.normal(patient_signal, 1.2)
    margins = signal - 3 + rng.normal(0, 0.3, (study_count, 1)) + rng.normal(size=targets.shape)
    studies = np.repeat(np.arange(study_count), FRAME_COUNT)
    names = tuple(map(str, range(study_count)))
    labels = Labels(studies, names, {ANOMALY: targets.ravel()}, np.ones(len(studies)), ("",) * study_count)
    return labels, {ANOMALY: np.column_stack([np.zeros(len(studies)), margins.ravel()])}


def measure_hold_rates(budget: Budget, study_count: int) -> dict[str, float]:
    """Return how often each requirement holds on test, and the mean test metrics, with `study_count` in each split."""
    rng = np.random.default_rng(0)
    scorer = Scorer.from_budget(PAPER_TASKS[1:], budget, ordered=True)
    rows = []
    for _ in range(REPEAT_COUNT):
        operating_point, validation = scorer.fit(*simulate_patients(rng, study_count), COST)
        test = scorer.evaluate(*simulate_patients(rng, study_count), None, operating_point, COST)
        row = {item.name: item.met for item in evaluate_requirements(scorer, validation, test)}
        rows.append(row | {"false_alarms_per_hour": test.battery.anomalies.false_alarms_per_hour})
    return {name: round(float(np.mean([row[name] for row in rows])), 2) for name in rows[0]}


def print_hold_rates() -> None:
    for name, budget in BUDGETS.items():
        for study_count in (4, 12):
            print(json.dumps({"budget": name, "studies": study_count, **measure_hold_rates(budget, study_count)}))


PARTS = {"simulated": print_hold_rates}
