"""A synthetic objective, small spaces, and a search over them. Ray's workers import this module by name."""

import json
import os
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

from nas.cost.budget import Budget
from nas.cost.cost import Cost
from nas.messages import Message
from nas.run.folder import Run, lock_run_directory
from nas.run.log import Trial, TrialLog, TrialResult
from nas.run.records import DataSummary, RunSettings
from nas.search.study import StopReason, open_trial_queue
from nas.search.workers import InlineWorkers, Workers
from nas.space.architecture import Architecture
from nas.space.lowering import lower
from nas.space.space import Space, load_space
from nas.task import PAPER_TASKS, Task

# Small enough for real training in a test.
TINY_SPACE = """
base: mobilenetv3_small
resolution: [32, 48]
stem: {width: 8, activation: relu}
stages:
  - {width: 8, depth: 1, expansion: 1, kernel: 3, se: false, activation: relu}
  - {width: [8, 16, 24], depth: [1, 2], expansion: 0.5, kernel: 3, se: false, activation: [relu, hswish]}
last: {width: [16, 32], activation: relu}
head: {kind: [linear, projection], width: 16, shared: true}
"""


def create_narrow_space(**options) -> Space:
    """Return the small space with only the first option of each dimension, except `options` such as `stage2_depth`."""
    space = load_space("mobilenetv3_small")
    values = space.model_dump()
    for name, all_options in space.dimensions.items():
        group, _, key = name.partition(".")
        selected = options.get(name.replace(".", "_"), all_options[:1])
        if not key:
            values[name] = selected
        elif group.startswith("stage"):
            values["stages"][int(group[5:]) - 1][key] = selected
        else:
            values[group][key] = selected
    return Space.model_validate(values)


NARROW_SPACE = create_narrow_space(
    resolution=[48, 64, 96], stage3_depth=[1, 2, 3], stage5_width=[24, 48, 96], last_width=[96, 384]
)


def compute_all_costs(space: Space, tasks: Sequence[Task]) -> dict[Architecture, Cost]:
    """Return the cost of every architecture of `space`, by brute force."""
    all_choices = (dict(zip(space.dimensions, values, strict=True)) for values in product(*space.dimensions.values()))
    architectures = set(map(space.build_architecture, all_choices))
    return {
        architecture: Budget().estimate_deployed_cost(lower(architecture, tasks), tasks)
        for architecture in architectures
    }


@dataclass(frozen=True)
class SyntheticObjective:
    """A score that saturates with a capacity that is only loosely correlated with cost, plus training noise."""

    space: Space
    landscape: int = 0  # seeds the effects of the dimensions
    noise: float = 0.01
    seconds: float = 0.0  # that a trial sleeps
    start_log: Path | None = None  # gets a line for each trial that starts

    def compute_score(self, choices, cost: Cost) -> float:
        """Return the noisy score of `choices`, which is the same in every call."""
        rng = np.random.default_rng([self.landscape, zlib.crc32(repr(sorted(choices.items())).encode())])
        deviation = rng.normal() - 5 * (rng.random() < 0.03)  # a few trainings fail to converge
        return float(self._compute_mean_score(choices, cost) + self.noise * deviation)

    def _compute_mean_score(self, choices, cost: Cost) -> float:
        dimensions = {name: options for name, options in self.space.dimensions.items() if len(options) > 1}
        levels = np.array([options.index(choices[name]) / (len(options) - 1) for name, options in dimensions.items()])
        levels -= 0.5
        rng = np.random.default_rng(self.landscape)
        # A few dimensions have large effects, some are negative, and pairs interact.
        effects = rng.normal(0.3, 1, len(levels)) * rng.exponential(0.15, len(levels))
        interactions = rng.normal(0, 0.04, (len(levels), len(levels)))
        size = 0.3 * np.log(cost.params / 1e5) + 0.9 * np.log(min(choices["resolution"], 96) / 64)
        capacity = size + effects @ levels + levels @ interactions @ levels
        return 0.55 + 0.4 / (1 + np.exp(-0.8 - 1.2 * capacity))


def run_synthetic_trial(objective: SyntheticObjective, files, choices) -> TrialResult:
    """Return the result of `choices` under `objective`."""
    if objective.start_log:
        with objective.start_log.open("a") as file:
            file.write(json.dumps([choices, os.getpid()]) + "\n")
    time.sleep(objective.seconds)
    cost = Budget().estimate_deployed_cost(lower(objective.space.build_architecture(choices), PAPER_TASKS), PAPER_TASKS)
    score = objective.compute_score(choices, cost)
    return TrialResult(
        score=score, tasks={"organ": score}, cost_value=cost.latency_ms, cost=cost, seconds=objective.seconds
    )


def run_synthetic_search(
    directory: Path,
    trial_count: int,
    objective: SyntheticObjective,
    *,
    function=run_synthetic_trial,
    workers: Workers | None = None,
    sampler="ehvi",
    deadline: float | None = None,
    on_trial: Callable[[Trial], None] = lambda _: None,
    on_warning: Callable[[Message], None] = lambda _: None,
    **overrides,
) -> tuple[StopReason | None, list[Trial]]:
    """Run or resume trials in `directory`, with `overrides` of the settings. Return the stop reason and the log."""
    defaults = {"budget": Budget(), "tasks": PAPER_TASKS, "simulated": True, "data": DataSummary(), "window": 4}
    settings = RunSettings.model_validate(defaults | overrides | {"space": objective.space, "trials": trial_count})
    with lock_run_directory(directory):
        queue = open_trial_queue(
            Run(directory), settings, sampler, deadline=deadline, on_trial=on_trial, on_warning=on_warning
        )
        (workers or InlineWorkers()).run_trials(queue, function, objective, {})
    return queue.stop_reason, TrialLog(directory).read_trials()


def summarise_trials(trials: Sequence[Trial]) -> list[tuple]:
    """Return the fields of `trials` that do not depend on timing."""
    return [(trial.number, trial.choices, trial.score) for trial in trials]


def load_study(directory: Path) -> optuna.Study:
    """Open the study of the run in `directory` as optuna-dashboard does."""
    storage = JournalStorage(JournalFileBackend(str(directory / "optuna.journal")))
    return optuna.load_study(study_name=None, storage=storage)
