"""Proposing each trial's parameters with an Optuna sampler, and checking the user's sampler and enqueued trials."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain
from typing import Any, override

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.samplers import BaseSampler, GPSampler, NSGAIISampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial

from nas.errors import UserError
from nas.search.feasible import FeasibleSet, Point
from nas.search.sampler import EHVISampler
from nas.settings import suggest_name
from nas.space.architecture import Architecture
from nas.space.space import Space

Params = dict[str, Any]

DEFAULT_SAMPLER = "ehvi"
OPTUNA_SAMPLERS = {"tpe": TPESampler, "nsga2": NSGAIISampler, "gp": GPSampler, "random": RandomSampler}
_POPULATION_SIZE = 8  # NSGA-II's default of 50 would make most searches random
_ENQUEUED_KEY = "fixed_params"  # Optuna's system attribute
_CHECK_TRIAL_COUNT = 12  # Optuna's samplers draw up to 10 random trials before they use their models


@contextmanager
def silence_optuna() -> Iterator[None]:
    """Hide Optuna's informational log records and its warnings inside the block."""
    logger = optuna.logging.get_logger("optuna")
    level = logger.level
    logger.setLevel(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def build_distributions(space: Space) -> dict[str, BaseDistribution]:
    """Return a categorical distribution over the options of each dimension of `space`, by name."""
    return {name: CategoricalDistribution(options) for name, options in space.dimensions.items()}


def check_sampler(sampler: object, distributions: dict[str, BaseDistribution], *, objective_count: int) -> None:
    """Check that the user's Optuna `sampler` can propose trials, by running a copy of it on a study of random scores.

    Args:
        sampler: The sampler, which is not changed. A name or None is not checked.
        distributions: The distributions of the real study's parameters.
        objective_count: The number of its objectives.

    Raises:
        UserError: `sampler` is not an Optuna sampler, enumerates a fixed list of trials, or fails on such a study.
    """
    if sampler is None or isinstance(sampler, str):
        return
    if not isinstance(sampler, BaseSampler):
        raise UserError(f"sampler is {sampler!r}; pass a sampler's name, or an instance of an Optuna sampler")
    prefix = f"sampler {type(sampler).__name__} is not supported"
    remedy = "Omit `sampler`, or pass another, such as TPESampler or GPSampler"
    if isinstance(sampler, optuna.samplers.GridSampler | optuna.samplers.BruteForceSampler):
        raise UserError(
            f"{prefix}: it enumerates its own trials and ends the study, which works only in `Study.optimize`. "
            f"{remedy}. To try every network of a grid, write the grid as a space: a search never repeats a network."
        )
    if isinstance(sampler, optuna.samplers.CmaEsSampler) and objective_count > 1:
        raise UserError(
            f"{prefix}: it needs numeric parameters and one objective, and a search has categorical parameters and "
            f"two objectives. {remedy}."
        )
    try:
        sampler_copy = deepcopy(sampler)
    except TypeError:  # it holds a lock, as the genetic samplers do; a check on the original would change its state
        return
    try:
        with silence_optuna():
            _run_dummy_study(sampler_copy, distributions, objective_count)
    except Exception as error:  # a third party's sampler can raise anything
        raise UserError(f"{prefix}: it failed with {type(error).__name__}: {error}. {remedy}.") from error


def _run_dummy_study(sampler: BaseSampler, distributions: dict[str, BaseDistribution], objective_count: int) -> None:
    """Let `sampler` propose _CHECK_TRIAL_COUNT trials from `distributions`, each with `objective_count` scores."""
    storage = optuna.storages.InMemoryStorage()
    study = optuna.create_study(storage=storage, sampler=sampler, directions=["maximize"] * objective_count)
    proposer = Proposer(distributions, lambda _: sampler)
    for number, scores in enumerate(np.random.default_rng(0).random((_CHECK_TRIAL_COUNT, objective_count))):
        study.ask()
        proposer.store_params(storage, number, proposer.propose_params(study, storage.get_trial(number)))
        study.tell(number, scores.tolist())


def get_enqueued_params(trial: FrozenTrial) -> Params:
    """Return the parameter values that were passed to `Study.enqueue_trial` for `trial`, valid or not."""
    return trial.system_attrs.get(_ENQUEUED_KEY, {})


def create_optuna_sampler(sampler: str | BaseSampler, seed: int, trial_number: int) -> BaseSampler:
    """Return the Optuna sampler named `sampler`, seeded by `seed` and `trial_number`. An instance is returned as is."""
    if not isinstance(sampler, str):
        return sampler
    options = {"population_size": _POPULATION_SIZE} if sampler == "nsga2" else {}
    trial_seed = int(np.random.default_rng([seed % 2**64, trial_number]).integers(2**31))
    return OPTUNA_SAMPLERS[sampler](seed=trial_seed, **options)


@dataclass
class Proposer:
    """Proposes the parameters of trials.

    Attributes:
        distributions: The parameters' distributions, by name.
        create_sampler: Returns the sampler for a trial number, so that a resumed run draws the same parameters.
    """

    distributions: dict[str, BaseDistribution]
    create_sampler: Callable[[int], BaseSampler]

    def is_exhausted(self, study: optuna.Study) -> bool:
        """Return whether the Optuna `study` has tried every proposal: False, unless a subclass overrides this."""
        return False

    def propose_params(self, study: optuna.Study, trial: FrozenTrial) -> Params:
        """Return the parameter values of `trial` by name: the valid enqueued ones, and others from `study.sampler`.

        `study` is the Optuna study of `trial`.
        """
        sampler = study.sampler
        params = dict(sampler.sample_relative(study, trial, sampler.infer_relative_search_space(study, trial)))
        enqueued_params = {
            name: value for name, value in get_enqueued_params(trial).items() if not self._find_problem(name, value)
        }
        params |= enqueued_params
        for name, distribution in self.distributions.items():
            if distribution.single() and name not in enqueued_params:
                params[name] = distribution.to_external_repr(0)
            elif name not in params:
                params[name] = sampler.sample_independent(study, trial, name, distribution)
        return {name: params[name] for name in self.distributions}

    def store_params(self, storage: optuna.storages.BaseStorage, number: int, params: Params) -> None:
        """Write `params` to the running trial `number` of the only study in `storage`."""
        # This is a single write, so that a crash cannot leave a partial proposal.
        storage.set_trial_system_attr(number, _ENQUEUED_KEY, params)
        for name, distribution in self.distributions.items():
            storage.set_trial_param(number, name, distribution.to_internal_repr(params[name]), distribution)

    def list_ignored_params(self, trial: FrozenTrial, params: Params) -> list[str]:
        """Return a phrase for each enqueued parameter of `trial` that its proposed `params` do not have."""
        phrases = []
        for name, value in get_enqueued_params(trial).items():
            if problem := self._find_problem(name, value):
                phrases.append(problem)
            elif params[name] != value:
                phrases.append(f"{name} is {params[name]!r}, not {value!r}, to give an untried network within budget")
        return phrases

    def _find_problem(self, name: str, value: Any) -> str | None:
        """Return a phrase that says why `value` is invalid for the parameter `name`, or None if it is valid."""
        distribution = self.distributions.get(name)
        if distribution is None:
            return f"{name!r} is not a parameter ({suggest_name(name, list(self.distributions))})"
        if isinstance(distribution, CategoricalDistribution) and value not in distribution.choices:
            return f"{name} is {value!r}, expected one of {', '.join(map(repr, distribution.choices))}"
        if isinstance(distribution, FloatDistribution):
            is_in_range = isinstance(value, int | float) and distribution.low <= value <= distribution.high
            if not is_in_range:
                return f"{name} is {value!r}, expected a number from {distribution.low:g} to {distribution.high:g}"
        return None


class FeasibleProposer(Proposer):
    """Moves each suggestion of `sampler` to a nearby untried point of `feasible`.

    Optuna's constraints are soft and its samplers repeat themselves, so neither is relied on. Odd-numbered trials that
    the user has not enqueued are fixed anchors, until all are tried: the cheapest network, and then the space's thinned
    networks that are feasible. With so few trials, samplers seldom find those.
    """

    def __init__(self, feasible: FeasibleSet, sampler: str | BaseSampler, *, seed: int, window: int) -> None:
        ehvi_sampler = EHVISampler(feasible, seed=seed, window=window)
        super().__init__(
            build_distributions(feasible.space),
            lambda number: ehvi_sampler if sampler == DEFAULT_SAMPLER else create_optuna_sampler(sampler, seed, number),
        )
        self._feasible = feasible
        self._seed = seed % 2**64
        self._remaining_points = feasible.enumerate_points()
        self._untried_point: Point | None = feasible.cheapest
        thinned_points = map(feasible.to_point, feasible.space.list_thinned_choices())
        self._anchors = [feasible.cheapest, *filter(feasible.is_within_budget, thinned_points)]

    @override
    def is_exhausted(self, study: optuna.Study) -> bool:
        """Return whether the Optuna `study` has tried every feasible architecture. Calls resume one enumeration."""
        tried = self._get_tried_architectures(study)
        while self._untried_point and self._feasible.get_architecture(self._untried_point) in tried:
            self._untried_point = next(self._remaining_points, None)
        return self._untried_point is None

    @override
    def propose_params(self, study: optuna.Study, trial: FrozenTrial) -> Params:
        """Return the options of the first candidate for `trial` that is untried in `study` and confirmed feasible.

        The candidates are, in order: the anchors if `trial` is odd-numbered and not enqueued, the sampler's suggestion
        shrunk into the budget, its neighbours, and all feasible points. `is_exhausted` must be false.

        `study` is the Optuna study, and the result holds option values by dimension name. The anchors are the cheapest
        network and the space's feasible thinned networks.
        """
        feasible = self._feasible
        tried = self._get_tried_architectures(study)
        anchors = self._anchors if trial.number % 2 and not get_enqueued_params(trial) else []
        points = chain(anchors, self._suggest_points(study, trial), [feasible.cheapest], feasible.enumerate_points())
        untried = (point for point in points if feasible.get_architecture(point) not in tried)
        return feasible.to_choices(next(filter(feasible.is_confirmed_feasible, untried)))

    def _get_tried_architectures(self, study: optuna.Study) -> set[Architecture]:
        """Return the architectures of all proposed trials of the Optuna `study`, running and failed ones included."""
        return set(map(self._feasible.get_architecture, self._feasible.get_trial_points(study).values()))

    def _suggest_points(self, study: optuna.Study, trial: FrozenTrial) -> Iterator[Point]:
        """Yield the sampler's suggestion, shrunk into the budget, and then its feasible neighbours in random order.

        Each is a tuple of option indices for `trial` of the Optuna `study`, and is feasible by its estimated cost.
        """
        feasible = self._feasible
        rng = np.random.default_rng([self._seed, trial.number])
        point = feasible.shrink_point(feasible.to_point(super().propose_params(study, trial)), rng)
        yield point
        neighbours = list(feasible.iterate_neighbours(point))
        yield from filter(feasible.is_within_budget, (neighbours[index] for index in rng.permutation(len(neighbours))))
