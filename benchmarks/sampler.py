"""How well each sampler chooses trials.

`flowers` and `simulated` use tables of scored candidates. `space` is a whole space with synthetic scores, and has a new
landscape for each seed.
"""

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import override

import numpy as np

from benchmarks.support.harness import create_process_pool, load_or_compute
from benchmarks.support.sampler_tables import load_table
from nas.cost.budget import load_budget
from nas.run.log import TrialResult
from nas.run.records import RunSettings
from nas.search.feasible import FeasibleSet
from nas.search.proposer import DEFAULT_SAMPLER, OPTUNA_SAMPLERS, FeasibleProposer
from nas.search.study import TrialQueue
from nas.search.workers import InlineWorkers
from nas.space.space import load_space
from nas.task import PAPER_TASKS
from tests.helpers.hypervolume import compute_hypervolume
from tests.helpers.synthetic_search import SyntheticObjective

WINDOW = 4
SEED_COUNT = 10
GP_SEED_COUNT = 4  # its proposals take 40 times as long
CHECKPOINTS = (24, 48)  # trial counts


class TabularFeasibleSet(FeasibleSet):
    """A feasible set of only the rows of the table `name`. A proposal is moved to the nearest row."""

    def __init__(self, name):
        table = load_table(name)
        settings = RunSettings(**table["settings"])
        super().__init__(settings.space, settings.tasks, settings.budget)
        self.scores = {self.to_point(choices): score for choices, score in table["rows"]}
        self.points = sorted(self.scores, key=self.estimate_cost_value)
        self.cheapest = self.points[0]
        self._point_array = np.array(self.points)

    @override
    def is_within_budget(self, point):
        return point in self.scores

    @override
    def enumerate_points(self):
        return iter(self.points)

    @override
    def iterate_neighbours(self, point):
        distances = (abs(self._point_array - point) / self.sizes).sum(axis=1)
        return (self.points[row] for row in np.argsort(distances, kind="stable")[:12])

    @override
    def shrink_point(self, point, rng, *, max_cost=np.inf):
        return next(self.iterate_neighbours(point))

    @override
    def sample_maximal_point(self, rng, *, max_cost=np.inf):
        affordable_points = [point for point in self.points if self.estimate_cost_value(point) <= max_cost]
        largest_points = affordable_points[-8:] or self.points[:1]
        return largest_points[rng.integers(len(largest_points))]


def run_sampler(name, sampler, seed):
    """Return the hypervolume over score and log latency at each of CHECKPOINTS, then the CPU seconds per proposal.

    On a table, the hypervolume is relative to that of all its rows.
    """
    if name == "space":
        feasible = FeasibleSet(load_space("mobilenetv3_minimal"), PAPER_TASKS, load_budget("capsule_1M"))
        objective = SyntheticObjective(feasible.space, landscape=100 + seed)
        min_score = 0.55
        max_cost = 1000.0
    else:
        feasible = TabularFeasibleSet(name)
        min_score = min(feasible.scores.values())
        max_cost = 2 * feasible.estimate_cost_value(feasible.points[-1])

    def get_score(point):
        if isinstance(feasible, TabularFeasibleSet):
            return feasible.scores[point]
        return objective.compute_score(feasible.to_choices(point), feasible.estimate_cost(point))

    def measure_hypervolume(points):
        log_costs = np.log([feasible.estimate_cost_value(point) for point in points])
        return compute_hypervolume([*map(get_score, points)], log_costs, min_score=min_score, max_cost=np.log(max_cost))

    def run_trial(_context, _files, choices):
        point = feasible.to_point(choices)
        return TrialResult(score=get_score(point), cost_value=feasible.estimate_cost_value(point))

    full_hypervolume = measure_hypervolume(feasible.points) if isinstance(feasible, TabularFeasibleSet) else 1
    start_time = time.process_time()
    with tempfile.TemporaryDirectory() as directory:
        proposer = FeasibleProposer(feasible, sampler, seed=seed, window=WINDOW)
        queue = TrialQueue(
            Path(directory, "journal"), proposer, trial_count=CHECKPOINTS[-1], window=WINDOW, cost_axis="ms"
        )
        InlineWorkers().run_trials(queue, run_trial, None, {})
    points = [feasible.to_point(choices) for choices, _ in queue.finished.values()]
    hypervolumes = [measure_hypervolume(points[:count]) / full_hypervolume for count in CHECKPOINTS]
    return [*hypervolumes, (time.process_time() - start_time) / len(points)]


def load_or_run_sampler(name, sampler, seed):
    return load_or_compute(f"sampler/{name}-{sampler}-{seed}", partial(run_sampler, name, sampler, seed))


def compare_samplers(name):
    if name != "space":
        load_table(name)  # once, before the processes read it
    with create_process_pool() as pool:
        for sampler in (DEFAULT_SAMPLER, *OPTUNA_SAMPLERS):
            seeds = range(GP_SEED_COUNT if sampler == "gp" else SEED_COUNT)
            runs = np.array(list(pool.map(partial(load_or_run_sampler, name, sampler), seeds)))
            means = runs.mean(axis=0)
            errors = runs.std(axis=0, ddof=1) / len(runs) ** 0.5
            cells = [
                f"{trial_count} trials {means[index]:.3f} ± {errors[index]:.3f}"
                for index, trial_count in enumerate(CHECKPOINTS)
            ]
            print(f"{sampler}: {', '.join(cells)}, {1000 * means[-1]:.0f} ms per proposal", flush=True)


PARTS = {name: partial(compare_samplers, name) for name in ("flowers", "simulated", "space")}
