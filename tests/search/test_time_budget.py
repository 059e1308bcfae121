"""Dividing `--time` among finalists, with a fixed throughput and a mock clock."""

from dataclasses import replace
from heapq import heappop, heappush
from random import Random
from types import SimpleNamespace

import pytest

from nas.experiment.jobs import TrainingJob, estimate_host_work
from nas.search import time_budget
from nas.search.time_budget import Throughput, TimeBudget, compute_makespan
from nas.space.architecture import load_architecture
from nas.space.lowering import lower
from nas.task import PAPER_TASKS
from nas.training.loop import TrainingSchedule

NETWORK = load_architecture("mobilenetv3_small")
GRAPH = lower(NETWORK, PAPER_TASKS)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(time_budget, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(time_budget, "_STEP_OVERHEAD", 1)
    return clock


def create_budget(worker_count, deadline, *, scoring_seconds=0, unscored_graphs=()) -> TimeBudget:
    """A step with a batch of 1 takes a second, and scoring NETWORK takes `scoring_seconds`."""
    throughput = Throughput(1, 0, scoring_seconds / estimate_host_work(GRAPH))
    return TimeBudget(
        throughput, PAPER_TASKS, worker_count, deadline, scored_frame_count=1, unscored_graphs=unscored_graphs
    )


def create_jobs(step_counts) -> list[TrainingJob]:
    return [
        TrainingJob(f"t{index}", NETWORK, TrainingSchedule(steps=steps, batch_size=1), 0)
        for index, steps in enumerate(step_counts)
    ]


def simulate_training(clock, budget: TimeBudget, jobs: list[TrainingJob]):
    """Start each job when a worker is idle, as `Workers.map_jobs` does. Return the steps taken, by id."""
    end_times = []
    step_counts = {}
    for job in budget.allocate_seconds(jobs):
        step_counts[job.id] = min(job.schedule.time_limit_s, job.schedule.steps)
        heappush(end_times, clock.now + step_counts[job.id] + time_budget._JOB_SECONDS)
        if len(end_times) == budget.worker_count:
            clock.now = heappop(end_times)
    clock.now = max(end_times, default=clock.now)
    return step_counts


@pytest.mark.parametrize("worker_count", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("step_counts", [[200] * 11, [900, *Random(0).sample(range(10, 200), 10)]])
def test_ample_time_allows_all_steps(clock, worker_count, step_counts):
    budget = create_budget(worker_count, 3000)
    jobs = create_jobs(step_counts)
    assert budget.select_affordable(jobs) == jobs
    assert simulate_training(clock, budget, jobs) == {job.id: job.schedule.steps for job in jobs}
    assert clock.now == pytest.approx(budget.estimate_training(jobs))


@pytest.mark.parametrize("worker_count", [2, 8, 10, 16])
def test_short_time_limit_is_used_and_met(clock, worker_count):
    budget = create_budget(worker_count, 1000)
    jobs = budget.select_affordable(create_jobs([1500] * 11))
    step_counts = simulate_training(clock, budget, jobs)
    assert 950 < clock.now + budget.estimate_scoring(jobs) <= 1000 + 1e-6
    assert min(step_counts.values()) > 0.15 * 1500


def test_only_unaffordable_finalist_is_dropped():
    small = NETWORK.model_copy(update={"resolution": 32})
    jobs = [job if job.id == "t1" else replace(job, architecture=small) for job in create_jobs([50] * 4)]
    selected = create_budget(2, 1000, scoring_seconds=2000).select_affordable(jobs)
    assert [job.id for job in selected] == ["t0", "t2", "t3"]


def test_long_finalist_does_not_shorten_others(clock):
    step_counts = simulate_training(clock, create_budget(16, 1000), create_jobs([100, 5000, 200]))
    assert (step_counts["t0"], step_counts["t2"]) == (100, 200)
    assert 950 < step_counts["t1"] < 1000


def test_time_is_reserved_for_unscored_finalists():
    budget = create_budget(2, 1000, scoring_seconds=100)
    reduced_budget = create_budget(2, 1000, scoring_seconds=100, unscored_graphs=[GRAPH])
    assert budget.get_remaining_seconds() - reduced_budget.get_remaining_seconds() == pytest.approx(100, abs=1)


def test_makespan_schedules_longest_job_first():
    assert compute_makespan([1, 1, 1, 1, 4], 2) == 4
