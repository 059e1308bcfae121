"""Small synthetic runs: real architectures and costs, with synthetic logits that the real Scorer evaluates."""

from dataclasses import replace
from math import log10
from pathlib import Path
from random import Random

import numpy as np

from nas.cost.budget import Budget, load_budget
from nas.cost.cost import Cost, estimate_layer_costs
from nas.messages import Message
from nas.run.folder import Run
from nas.run.log import Trial, TrialLog, format_trial_id
from nas.run.pareto import compute_pareto_ranks, find_pareto_front, pick_candidate
from nas.run.records import Candidate, CountedCost, DataSummary, EvaluationPass, Front, RunSettings, SplitSummary
from nas.scoring.labels import Labels
from nas.scoring.objective import Objective
from nas.scoring.records import Baseline
from nas.scoring.scorer import Scorer
from nas.space.architecture import Architecture, load_architecture
from nas.space.lowering import lower
from nas.space.space import Space, load_space
from nas.task import ANOMALY, ORGAN, PAPER_TASKS, Task
from tests.helpers.synthetic_studies import generate_labels, generate_logits, to_int8

# HTML, a closing script tag, Plotly tags, Rich markup, Matplotlib mathtext, Jinja and a terminal escape.
INJECTION_NAME = '</script><img src=x onerror="window.injected=1"><a href="x">[/b]$\\x{$ {{7*7}}\x1b[2J'
INJECTION_TASKS = (
    Task(ORGAN, (INJECTION_NAME, "__proto__", "stomach", "small intestine", "结肠")),
    Task(ANOMALY, ("normal", INJECTION_NAME)),
    Task(INJECTION_NAME, ("a", "b")),
)


def write_search_run(
    path: Path,
    *,
    tasks: tuple[Task, ...] = PAPER_TASKS,
    budget: Budget | None = None,
    trial_count: int = 16,
    finalist_count: int = 5,
    study_count: int = 12,
    is_finished: bool = True,
    has_reference: bool = True,
    name: str = "study",
) -> Path:
    """Write a search whose scores increase with MACs, with one failed trial. `name` is in every user-defined text."""
    budget = budget or load_budget("capsule_1M")
    space = load_space("mobilenetv3_small").limit_resolution(128)
    scorer = SyntheticScorer(tasks, budget, study_count, name)
    warnings = (Message("example", "An example warning.", name),)
    metadata = {"budget": budget, "tasks": tasks, "simulated": True, "data": scorer.data_summary, "warnings": warnings}
    planned_count = trial_count if is_finished else 2 * trial_count + 1
    Run(path).write_settings(RunSettings(space=space, trials=planned_count, **metadata))
    trials = scorer.sample_trials(space, trial_count)
    log = TrialLog(path)
    for trial in trials:
        log.append_trial(trial)
    if trials:
        failure = {"number": trial_count, "id": format_trial_id(trial_count), "status": "failed", "score": None}
        log.append_trial(trials[0].model_copy(update=failure | {"error": name}))
    if not is_finished:
        return path
    ranks = compute_pareto_ranks([trial.score for trial in trials], [trial.cost_value for trial in trials])
    finalist_trials = sorted(trials, key=lambda trial: (ranks[trial.number], -trial.score))[:finalist_count]
    finalists = [scorer.create_candidate(trial.id, trial.architecture) for trial in finalist_trials]
    scores = [finalist.validation.score for finalist in finalists]
    front_indices = find_pareto_front(scores, [finalist.get_cost_value(budget.cost_axis) for finalist in finalists])
    dominated = [finalist for index, finalist in enumerate(finalists) if index not in front_indices]
    reference = load_architecture("mobilenetv3_small").model_copy(update={"resolution": 128})
    label = "MobileNetV3-Small (the paper's)" if name == "study" else name
    front = Front(
        front=[finalists[index] for index in front_indices],
        finalists=[finalist.model_copy(update={"test": None}) for finalist in dominated],
        references=[scorer.create_candidate("paper", reference, label=label)] if has_reference else [],
        baselines=scorer.create_baselines(),
        test_passes=[EvaluationPass(trials=trial_count, ids=tuple(finalists[index].id for index in front_indices))],
        **metadata,
    )
    Run(path).write_front(front)
    return path


def write_float_only_run(path: Path) -> Path:
    """Write what `nas train` stores for a float-only recipe: one network, with only MACs and parameters."""
    budget = load_budget("capsule_1M")
    scorer = SyntheticScorer(PAPER_TASKS[1:], budget, 12, "study")
    metadata = {"budget": budget, "tasks": scorer.tasks, "simulated": False, "data": scorer.data_summary}
    cost = CountedCost(params=11_200_000, macs=1_800_000_000)
    operating, validation = scorer.scorer.fit(scorer.validation, scorer.draw_logits(scorer.validation, cost), cost)
    logits = scorer.draw_logits(scorer.test_labels, cost)
    candidate = Candidate(
        id="resnet18_with_a_long_recipe_name",
        label="ResNet-18",
        architecture=None,
        cost=cost,
        over_budget=True,
        operating=operating,
        validation=validation,
        test=scorer.scorer.evaluate(scorer.test_labels, logits, logits, operating, cost),
    )
    Run(path).write_settings(RunSettings(**metadata))
    Run(path).write_front(Front(front=[candidate], baselines=scorer.create_baselines(), **metadata))
    return path


def add_rivals(front: Front) -> Front:
    """Return `front` with two rivals: a copy of the cheapest point, and a copy of the best with no target cost."""
    external = {"architecture": None, "layers": []}
    with_cost = front.front[0].model_copy(update=external | {"id": "rival1", "label": "int8.tflite"})
    changes = external | {"id": "rival2", "label": "float.onnx", "cost": CountedCost(params=0, macs=0)}
    return front.model_copy(update={"rivals": [with_cost, pick_candidate(front).model_copy(update=changes)]})


def replace_best(front: Front, **changes) -> Front:
    """Return `front` with these `changes` to the fields of its best point."""
    best = pick_candidate(front)
    points = [point.model_copy(update=changes) if point is best else point for point in front.front]
    return front.model_copy(update={"front": points})


def cut_short(front: Front, step_fraction: float) -> Front:
    """Return `front` as if `--time` had ended its search, with the best point at `step_fraction` of its steps."""
    warning = Message("finalists_time_limited", "The time limit allowed these only part of their steps.")
    return replace_best(front, step_fraction=step_fraction).model_copy(update={"warnings": (warning,)})


class SyntheticScorer:
    """Creates scored trials and candidates from synthetic labels and logits."""

    def __init__(self, tasks: tuple[Task, ...], budget: Budget, study_count: int, name: str) -> None:
        self.tasks = tasks
        self.budget = budget
        self.scorer = Scorer(Objective(tasks), ordered=True, energy_axis=budget.cost_axis == "energy_per_study_j")
        self.train = self._draw_labels(0, study_count, name)
        self.validation = self._draw_labels(1, study_count, name)
        self.test_labels = self._draw_labels(2, study_count, name)
        splits = {"train": self.train, "val": self.validation, "test": self.test_labels}
        summaries = {split: self._summarize_split(labels) for split, labels in splits.items()}
        self.data_summary = DataSummary(sources=(f"{name}.csv",), ordered=True, splits=summaries)

    def _draw_labels(self, seed: int, study_count: int, name: str) -> Labels:
        labels = generate_labels(seed, studies=study_count)
        return replace(
            labels,
            study_names=tuple(f"{name} {number}" for number in range(study_count)),
            targets={task.name: labels.targets.get(task.name, labels.targets[ANOMALY]) for task in self.tasks},
            devices=tuple(f"{name} {device}" for device in labels.devices),
            findings={f"{finding} {name}": rows for finding, rows in labels.findings.items()},
        )

    def _summarize_split(self, labels: Labels) -> SplitSummary:
        class_counts = {
            task.name: dict(zip(task.classes, np.bincount(labels.targets[task.name]).tolist(), strict=True))
            for task in self.tasks
        }
        return SplitSummary(frames=len(labels), studies=len(labels.study_names), tasks=class_counts)

    def draw_logits(self, labels: Labels, cost: Cost | CountedCost, *, penalty: float = 0):
        """Return float logits whose accuracy increases with the MACs of `cost`, and decreases with `penalty`."""
        skill = min(1.5 + 1.5 * log10(cost.macs / 3e5), 3.2) - penalty
        return generate_logits(labels, cost.macs + len(labels), tasks=self.tasks, skill=skill)

    def sample_trials(self, space: Space, trial_count: int) -> list[Trial]:
        random = Random(0)
        trials: list[Trial] = []
        while len(trials) < trial_count:
            choices = space.sample_choices(random)
            architecture = space.build_architecture(choices)
            cost = self.budget.estimate_deployed_cost(lower(architecture, self.tasks), self.tasks)
            if self.budget.get_violations(cost):
                continue
            logits = to_int8(self.draw_logits(self.validation, cost, penalty=0.4))
            proxy = self.scorer.compute_proxy_score(self.validation, logits, cost)
            trial = Trial(
                number=len(trials),
                id=format_trial_id(len(trials)),
                choices=choices,
                architecture=architecture,
                cost=cost,
                score=proxy.score,
                tasks=proxy.tasks,
                cost_value=proxy.energy_per_study_j or getattr(cost, self.budget.cost_axis),
            )
            trials.append(trial)
        return trials

    def create_candidate(self, network_id: str, architecture: Architecture, *, label: str = "") -> Candidate:
        graph = lower(architecture, self.tasks)
        cost = self.budget.estimate_deployed_cost(graph, self.tasks)
        operating, validation = self.scorer.fit(self.validation, to_int8(self.draw_logits(self.validation, cost)), cost)
        float_logits = self.draw_logits(self.test_labels, cost)
        int8_logits = to_int8(self.draw_logits(self.test_labels, cost, penalty=0.05))
        return Candidate(
            id=network_id,
            label=label,
            architecture=architecture,
            cost=cost,
            layers=estimate_layer_costs(graph, self.budget.target),
            over_budget=bool(self.budget.get_violations(cost)),
            operating=operating,
            validation=validation,
            test=self.scorer.evaluate(self.test_labels, int8_logits, float_logits, operating, cost),
        )

    def create_baselines(self) -> list[Baseline]:
        return self.scorer.evaluate_baselines(self.train, self.validation, self.test_labels)
