"""Which architectures the samplers and the feasible proposer try, on a synthetic objective."""

from random import Random

import numpy as np
import optuna
import pytest

from nas.cost.budget import Budget, load_budget
from nas.cost.cost import Cost
from nas.errors import UserError
from nas.run.log import Trial
from nas.search.feasible import FeasibleSet
from nas.search.proposer import build_distributions, check_sampler
from nas.search.sampler import EHVISampler
from nas.search.search import SearchConfig, search
from nas.space.lowering import lower
from nas.space.space import load_space
from nas.task import PAPER_TASKS
from tests.helpers.hypervolume import compute_hypervolume
from tests.helpers.synthetic_search import (
    NARROW_SPACE,
    SyntheticObjective,
    compute_all_costs,
    create_narrow_space,
    run_synthetic_search,
)

SPACE = load_space("mobilenetv3_small")
BUDGET = load_budget("capsule_1M")
OBJECTIVE = SyntheticObjective(SPACE)
OPTUNA_SAMPLER_NAMES = {name for name in optuna.samplers.__all__ if name.endswith("Sampler") and "Base" not in name}


class LargestSampler(optuna.samplers.RandomSampler):
    """Always suggests the largest network."""

    def sample_independent(self, study, trial, name, distribution):
        return distribution.choices[-1]


def run_trials(directory, count, space=SPACE, budget=BUDGET, **options) -> list[Trial]:
    return run_synthetic_search(directory, count, SyntheticObjective(space), budget=budget, **options)[1]


def compute_cost(choices, budget: Budget = BUDGET) -> Cost:
    return budget.estimate_deployed_cost(lower(SPACE.build_architecture(choices), PAPER_TASKS), PAPER_TASKS)


@pytest.fixture(scope="module")
def trials(tmp_path_factory) -> list[Trial]:
    return run_trials(tmp_path_factory.mktemp("run"), 40)


@pytest.mark.parametrize("sampler", ["ehvi", "tpe", "nsga2", "gp", "random", LargestSampler()], ids=str)
def test_tight_budget_is_satisfied_without_repeats(tmp_path, sampler):
    budget = Budget(max_params="14k", max_latency_ms=5)
    rng = Random(0)
    assert all(budget.get_violations(compute_cost(SPACE.sample_choices(rng), budget)) for _ in range(100))
    trials = run_trials(tmp_path, 16, budget=budget, sampler=sampler)
    assert len({trial.architecture for trial in trials}) == 16
    for trial in trials:
        assert trial.architecture == SPACE.build_architecture(trial.choices)
        assert trial.cost == compute_cost(trial.choices, budget)
        assert not budget.get_violations(trial.cost)


class FailingSampler(optuna.samplers.RandomSampler):
    """Fails only once its start-up trials are over."""

    def before_trial(self, study, trial):
        if trial.number == 10:
            raise ValueError("one objective only")


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize(
    ("create_sampler", "pattern"),
    [
        (lambda: optuna.samplers.GridSampler({"resolution": [48, 64]}), "GridSampler is not supported"),
        (optuna.samplers.BruteForceSampler, "BruteForceSampler is not supported"),
        (optuna.samplers.CmaEsSampler, "CmaEsSampler is not supported"),
        (FailingSampler, "one objective only"),
        (lambda: optuna.samplers.PartialFixedSampler({"resolution": 5}, LargestSampler()), "PartialFixedSampler"),
        (lambda: optuna.samplers.TPESampler, "an instance of an Optuna sampler"),
    ],
)
def test_unsupported_sampler_is_rejected_before_reading_data(tmp_path, create_sampler, pattern):
    with pytest.raises(UserError, match=pattern):
        search(SearchConfig(data=[tmp_path / "missing.csv"], out=tmp_path / "run", sampler=create_sampler()))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize("name", sorted(OPTUNA_SAMPLER_NAMES - {"GridSampler", "BruteForceSampler", "CmaEsSampler"}))
def test_other_optuna_samplers_are_supported(tmp_path, name):
    arguments = [{"resolution": 64}, optuna.samplers.RandomSampler()] if name == "PartialFixedSampler" else []
    sampler = getattr(optuna.samplers, name)(*arguments)
    check_sampler(sampler, build_distributions(NARROW_SPACE), objective_count=2)
    assert len(run_trials(tmp_path, 13, NARROW_SPACE, sampler=sampler)) == 13


def test_feasible_suggestion_is_unchanged(tmp_path):
    space = create_narrow_space(resolution=[48, 64], stage3_depth=[1, 2, 3])
    assert run_trials(tmp_path, 1, space, sampler=LargestSampler())[0].choices == space.get_largest_choices()


def test_ehvi_works_in_plain_optuna_study():
    def evaluate_trial(trial):
        choices = {name: trial.suggest_categorical(name, options) for name, options in SPACE.dimensions.items()}
        cost = compute_cost(choices)
        assert not BUDGET.get_violations(cost)
        return OBJECTIVE.compute_score(choices, cost), cost.latency_ms

    sampler = EHVISampler(FeasibleSet(SPACE, PAPER_TASKS, BUDGET))
    study = optuna.create_study(directions=["maximize", "minimize"], sampler=sampler)
    study.optimize(evaluate_trial, n_trials=10)
    assert len({str(trial.params) for trial in study.trials}) == 10


def test_startup_trials_cover_cost_range(trials: list[Trial]):
    latencies = sorted(trial.cost.latency_ms for trial in trials[:9])
    assert latencies[0] <= compute_cost(SPACE.get_smallest_choices()).latency_ms
    assert latencies[-1] > 0.7 * BUDGET.max_latency_ms
    assert np.diff(np.log(latencies)).max() < np.log(latencies[-1] / latencies[0]) / 3


def test_thinned_trunk_is_tried_at_each_resolution(tmp_path):
    space = load_space("mobilenetv3_minimal").limit_resolution(64)
    architectures = [trial.architecture for trial in run_trials(tmp_path, 8, space)[3::2]]
    assert [architecture.resolution for architecture in architectures] == [64, 48, 32]
    half_expanded = [block.expanded / 2 for block in space.base.blocks[1:]]
    for architecture in architectures:
        assert [block.width for block in architecture.blocks] == [block.width for block in space.base.blocks]
        np.testing.assert_allclose([block.expanded for block in architecture.blocks[1:]], half_expanded, atol=4)


def test_seed_changes_proposals(tmp_path, trials: list[Trial]):
    assert run_trials(tmp_path, 3, seed=1)[2].choices != trials[2].choices


def test_ehvi_outperforms_twice_as_many_random_trials(trials: list[Trial]):
    def compute_volume(scores, costs):
        return compute_hypervolume(
            scores, [np.log(cost.latency_ms) for cost in costs], max_cost=np.log(1000), min_score=0.55
        )

    rng = Random(0)
    samples = [SPACE.sample_choices(rng) for _ in range(200)]
    feasible_samples = [choices for choices in samples if not BUDGET.get_violations(compute_cost(choices))][:80]
    costs = [compute_cost(choices) for choices in feasible_samples]
    random_volume = compute_volume(list(map(OBJECTIVE.compute_score, feasible_samples, costs, strict=True)), costs)
    assert compute_volume([trial.score for trial in trials], [trial.cost for trial in trials]) > random_volume


@pytest.mark.parametrize("sampler", ["ehvi", LargestSampler()], ids=str)
def test_search_stops_only_when_feasible_set_is_exhausted(tmp_path, sampler):
    # A linear head has no width, so several choices give one architecture.
    space = create_narrow_space(
        resolution=[48, 64, 96], stage3_depth=[1, 2, 3], head_kind=["linear", "hidden"], head_width=[64, 256]
    )
    costs = compute_all_costs(space, PAPER_TASKS)
    budget = Budget(max_macs=sorted(cost.macs for cost in costs.values())[19])
    for _ in range(2):
        reason, trials = run_synthetic_search(tmp_path, 100, SyntheticObjective(space), budget=budget, sampler=sampler)
        assert (reason, len(trials)) == ("exhausted", 20)
    expected = {architecture for architecture, cost in costs.items() if not budget.get_violations(cost)}
    assert {trial.architecture for trial in trials} == expected


def test_head_sharing_is_ignored_with_one_task(tmp_path):
    space = create_narrow_space(head_kind=["hidden"], head_shared=[False, True])
    assert len(run_trials(tmp_path, 5, space, tasks=PAPER_TASKS[1:])) == 1


def test_parameter_limit_keeps_high_resolution(tmp_path):
    assert run_trials(tmp_path, 1, budget=Budget(max_params="10k"))[0].choices["resolution"] >= 160
