"""The default Optuna sampler: expected hypervolume improvement (EHVI) under linear surrogates, within the budget.

Start-up trials are spread over the logarithm of the cost axis. After them, candidates are bred from the trials nearest
the front by crossover and mutation, and ranked by the hypervolume over score and log cost that they are expected to
add. Pending trials count as slightly better than predicted, so that concurrent trials differ. The best few candidates
are shrunk into the budget and costed exactly. Energy per study, which is known only after training, is ranked as energy
per frame.

A `position` is a log cost on the cost axis, scaled to 0 for the cheapest feasible point and about 1 for the costliest.
A `points` array has a row of option indices for each candidate, and `log_costs` a column for each of COST_METRICS.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, override

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import RandomSampler
from optuna.trial import FrozenTrial
from scipy.special import ndtr
from threadpoolctl import ThreadpoolController

from nas.run.log import COST_METRICS
from nas.run.pareto import compute_pareto_ranks
from nas.search.feasible import FeasibleSet, Point

_STARTUP_TRIAL_COUNT = 6  # scores that the surrogate needs
_PARENT_COUNT = 12  # trials, in order of Pareto rank, from which candidates are bred
_POOL_SIZE = 500  # candidates that are screened on predicted costs
_SHORTLIST_SIZE = 4  # candidates that are then costed exactly
# The position of the hypervolume's reference point, cycled by trial number. A distant one favours the best score.
_REFERENCE_POSITIONS = (1.05, 1.05, 1.05, 1.05, 4.0)
_EXPLORATION = 0.6  # the factor on a prediction's standard deviation, much of which is training noise

_BASIS_CENTRES = np.linspace(0, 1, 6)  # positions of the radial basis functions that model score against cost
_PRIOR_WEIGHT = 2  # of a prior variance, in observations
_FIT_ITERATIONS = 6


class Encoding:
    """Numeric features of the points of a space whose dimensions have `sizes` options."""

    def __init__(self, sizes: Sequence[int]) -> None:
        steps = [(dimension, index) for dimension, size in enumerate(sizes) for index in range(1, size)]
        self.step_dimensions, self._step_indices = np.array(steps, int).reshape(-1, 2).T
        self.sizes = np.array(sizes)

    def encode_steps(self, points: np.ndarray) -> np.ndarray:
        """Return the thermometer code of `points`: ±0.5 for each step from one option to the next."""
        return (points[:, self.step_dimensions] >= self._step_indices) - 0.5

    def encode_levels(self, points: np.ndarray) -> np.ndarray:
        """Return `points` with each dimension scaled from -0.5 at its first option to 0.5 at its last."""
        return (points / np.maximum(self.sizes - 1, 1) - 0.5) * (self.sizes > 1)


class CostSurrogate:
    """Ridge regression of `log_costs` on `points`. It predicts hundreds of costs in the time of computing one."""

    def __init__(self, encoding: Encoding, points: np.ndarray, log_costs: np.ndarray) -> None:
        self._encoding = encoding
        steps = encoding.encode_steps(points)
        self._step_mean = steps.mean(axis=0)
        self._cost_mean = log_costs.mean(axis=0)
        steps -= self._step_mean
        self._weights = np.linalg.solve(steps.T @ steps + 0.1 * np.eye(steps.shape[1]), steps.T @ log_costs)

    def predict(self, points: np.ndarray) -> np.ndarray:
        """Return the predicted log costs of `points`."""
        return (self._encoding.encode_steps(points) - self._step_mean) @ self._weights + self._cost_mean


class ScoreSurrogate:
    """Bayesian linear regression of `scores` on `points`, `log_costs` and `positions`.

    Automatic relevance determination learns how much each dimension matters.
    """

    def __init__(
        self, encoding: Encoding, points: np.ndarray, log_costs: np.ndarray, positions: np.ndarray, scores: np.ndarray
    ) -> None:
        self._encoding = encoding
        self._cost_mean = log_costs.mean(axis=0)
        self._cost_range = np.ptp(log_costs, axis=0) + 1e-9
        self._score_mean = scores.mean()
        self._score_std = scores.std() + 1e-9
        self._fit(self._build_features(points, log_costs, positions), (scores - self._score_mean) / self._score_std)

    def predict(
        self, points: np.ndarray, log_costs: np.ndarray, positions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and standard deviation of the scores of `points` with these `log_costs` and `positions`."""
        features = self._build_features(points, log_costs, positions)
        variance = ((features @ self._covariance) * features).sum(axis=1) + self._noise_variance
        return features @ self._weights * self._score_std + self._score_mean, np.sqrt(variance) * self._score_std

    def _build_features(self, points: np.ndarray, log_costs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        position = positions[:, None]
        levels = self._encoding.encode_levels(points)
        return np.hstack(
            [
                np.ones_like(position),
                position - 0.5,
                np.exp(-0.5 * ((position - _BASIS_CENTRES) / 0.2) ** 2),
                (log_costs - self._cost_mean) / self._cost_range,
                levels,
                levels * (position - 0.5),  # a dimension can matter at one end of the front only
                self._encoding.encode_steps(points),
            ]
        )

    def _build_priors(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each feature's prior standard deviation, and the index of the group that shares its scale."""
        dimensions = np.arange(len(self._encoding.sizes))
        blocks: list[tuple[float, Sequence[int] | np.ndarray]] = [
            (2.0, [0, 0]),
            (0.5, [1] * len(_BASIS_CENTRES)),
            (0.5, [2] * len(COST_METRICS)),
            (0.2, 3 + dimensions),
            (0.2, 3 + dimensions),
            (0.07, 3 + self._encoding.step_dimensions),
        ]
        prior_std = np.concatenate([np.full(len(groups), std) for std, groups in blocks])
        return prior_std, np.concatenate([groups for _, groups in blocks])

    def _fit(self, features: np.ndarray, targets: np.ndarray) -> None:
        """Apply MacKay's updates to the noise and to each group's scale, down-weighting outliers halfway through."""
        prior_std, groups = self._build_priors()
        scale = np.ones(groups.max() + 1)
        self._noise_variance = 0.2
        sample_weights = np.ones(len(targets))
        for iteration in range(_FIT_ITERATIONS):
            if iteration == _FIT_ITERATIONS // 2:  # the weights of Student's t with 4 degrees of freedom
                sample_weights = 5 / (4 + (targets - features @ self._weights) ** 2 / self._noise_variance)
            if iteration in (0, _FIT_ITERATIONS // 2):
                gram = (features.T * sample_weights) @ features
                moment = features.T @ (targets * sample_weights)
            prior_variance = prior_std**2 * scale[groups]
            self._covariance: np.ndarray = np.linalg.inv(gram / self._noise_variance + np.diag(1 / prior_variance))
            self._weights: np.ndarray = self._covariance @ moment / self._noise_variance
            determined = 1 - self._covariance.diagonal() / prior_variance  # MacKay's gamma
            squared_weights = np.bincount(groups, (self._weights / prior_std) ** 2)
            scale = (squared_weights + _PRIOR_WEIGHT) / (np.bincount(groups, determined) + _PRIOR_WEIGHT)
            squared_error = sample_weights @ (targets - features @ self._weights) ** 2
            degrees_of_freedom = len(targets) - determined.sum() + _PRIOR_WEIGHT
            self._noise_variance = (squared_error + 0.1 * _PRIOR_WEIGHT) / degrees_of_freedom


def compute_ehvi(
    mean: np.ndarray,
    std: np.ndarray,
    positions: np.ndarray,
    *,
    trials: tuple[np.ndarray, np.ndarray],
    reference_position: float,
) -> np.ndarray:
    """Return the expected hypervolume improvement of each candidate.

    Args:
        mean: The mean of each candidate's normally distributed score.
        std: Its standard deviation.
        positions: Each candidate's position.
        trials: The scores and the positions of the existing trials.
        reference_position: The position at which the hypervolume ends.
    """
    trial_scores, trial_positions = trials
    order = np.argsort(trial_positions, kind="stable")
    best_scores = np.maximum.accumulate(trial_scores[order])
    steps = np.flatnonzero(np.diff(best_scores, prepend=-np.inf) > 0)
    # The front is a step function. Below its first step, improvement is measured from the lowest score.
    heights = np.concatenate([[trial_scores.min()], best_scores[steps]])
    step_positions = np.minimum(trial_positions[order][steps], reference_position)
    edges = np.concatenate([[-np.inf], step_positions, [reference_position]])
    widths = np.clip(edges[1:] - np.maximum(edges[:-1], positions[:, None]), 0, None)
    z = (mean[:, None] - heights) / std[:, None]
    improvement = std[:, None] * (z * ndtr(z) + np.exp(-0.5 * z**2) / np.sqrt(2 * np.pi))
    return (widths * improvement).sum(axis=1)


class EHVISampler(RandomSampler):
    """Samples `feasible`. Trial n depends only on `seed`, the earlier proposals and the scores up to n - `window`."""

    def __init__(self, feasible: FeasibleSet, *, seed: int = 0, window: int = 1) -> None:
        super().__init__(seed % 2**32)
        self.feasible = feasible
        self._seed = seed % 2**64
        self._window = window
        self._encoding = Encoding(feasible.sizes)
        self._thread_pools = ThreadpoolController()

    @override
    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {name: CategoricalDistribution(options) for name, options in self.feasible.space.dimensions.items()}

    @override
    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        rng = self._create_rng(0, trial.number)
        points = self.feasible.get_trial_points(study)
        visible_trials = study.get_trials(deepcopy=False)[: max(trial.number - self._window + 1, 0)]
        observed = [visible for visible in visible_trials if visible.number in points]
        if sum(bool(other.values) for other in observed) < _STARTUP_TRIAL_COUNT:
            return self.feasible.to_choices(self._sample_startup_point(trial.number, rng))
        observed_numbers = [other.number for other in observed]
        pending_numbers = sorted(points.keys() - observed_numbers)
        tried = [points[number] for number in (*observed_numbers, *pending_numbers)]
        reference_position = _REFERENCE_POSITIONS[trial.number % len(_REFERENCE_POSITIONS)]
        with self._thread_pools.limit(limits=1, user_api="blas"):  # workers use the cores, and sums stay deterministic
            return self.feasible.to_choices(self._maximise_ehvi(tried, observed, reference_position, rng))

    def _create_rng(self, *key: int) -> np.random.Generator:
        return np.random.default_rng([*key, self._seed])

    def _compute_log_costs(self, points: list[Point]) -> np.ndarray:
        costs = map(self.feasible.estimate_cost, points)
        return np.log([[getattr(cost, name) for name in COST_METRICS] for cost in costs])

    @cached_property
    def _costliest_point(self) -> Point:
        """The largest architecture if it is feasible, and otherwise the costliest of a few maximal points."""
        rng = self._create_rng(2)
        return max((self.feasible.sample_maximal_point(rng) for _ in range(6)), key=self.feasible.estimate_cost_value)

    @cached_property
    def _log_cost_range(self) -> tuple[float, float]:
        """The log cost at position 0, and the distance from there to position 1."""
        extremes = (self.feasible.cheapest, self._costliest_point)
        low, high = np.log([self.feasible.estimate_cost_value(point) for point in extremes])
        return low, max(high - low, 0.01)

    @cached_property
    def _cost_samples(self) -> list[Point]:
        """Points in and around the feasible set, on which costs are fitted before there are many trials."""
        rng = self._create_rng(3)
        parents = [self._sample_at_position(position, rng) for position in np.linspace(0, 1, 8)]
        return self._breed_points(parents, 120, rng)

    def _compute_positions(self, log_costs: np.ndarray) -> np.ndarray:
        low, span = self._log_cost_range
        return (log_costs[:, COST_METRICS.index(self.feasible.cost_axis)] - low) / span

    def _sample_at_position(self, position: float, rng: np.random.Generator) -> Point:
        """Return a random feasible point at `position` or just below."""
        low, span = self._log_cost_range
        return self.feasible.sample_maximal_point(rng, max_cost=float(np.exp(low + position * span)))

    def _sample_startup_point(self, trial_number: int, rng: np.random.Generator) -> Point:
        """Return the costliest point for trial 0, and then points at the van der Corput positions 1/2, 1/4, 3/4, ..."""
        if not trial_number:
            return self._costliest_point
        bits = f"{(trial_number + 1) // 2:b}"
        return self._sample_at_position(int(bits[::-1], 2) / 2 ** len(bits), rng)

    def _breed_points(self, parents: list[Point], count: int, rng: np.random.Generator) -> list[Point]:
        """Return `count` children of `parents`, by uniform crossover and by mutating some options by one step."""
        first, second = np.array(parents)[rng.integers(len(parents), size=(2, count))]
        crossover_mask = rng.random(first.shape) < rng.choice([0, 0.2, 0.5], size=(count, 1))
        mutation_mask = rng.random(first.shape) < rng.uniform(0.05, 0.5, size=(count, 1))
        children = np.where(crossover_mask, second, first) + mutation_mask * rng.choice([-1, 1], size=first.shape)
        return list(map(tuple, np.clip(children, 0, np.subtract(self.feasible.sizes, 1)).tolist()))

    def _maximise_ehvi(
        self, tried: list[Point], observed: list[FrozenTrial], reference_position: float, rng: np.random.Generator
    ) -> Point:
        """Return the child of the best trials with the highest EHVI. `tried` begins with the points of `observed`."""
        feasible = self.feasible
        scored_rows = [row for row, trial in enumerate(observed) if trial.values]
        ranks = compute_pareto_ranks(*np.array([observed[row].values for row in scored_rows]).T.tolist())
        parents = [tried[scored_rows[row]] for row in np.argsort(ranks + rng.random(len(ranks)))[:_PARENT_COUNT]]
        pool = self._breed_points(parents, _POOL_SIZE, rng)
        costed = [*self._cost_samples, *tried]
        cost_surrogate = CostSurrogate(self._encoding, np.array(costed), self._compute_log_costs(costed))
        log_costs = cost_surrogate.predict(np.array(pool))
        # A point that is predicted to exceed the budget must be shrunk, which lowers its improvement.
        log_limits = np.log([feasible.limits.get(name, np.inf) for name in COST_METRICS])
        excess = np.clip(log_costs - log_limits, 0, None).max(axis=1)
        acquisition = self._fit_acquisition(tried, observed, reference_position)
        excluded = set(map(feasible.get_architecture, tried))
        shortlist: list[Point] = []
        ranked_rows = np.argsort(-acquisition(pool, log_costs) * np.exp(-20 * excess), kind="stable")
        for row in ranked_rows[: 16 * _SHORTLIST_SIZE]:
            point = feasible.shrink_point(pool[row], rng)
            if feasible.get_architecture(point) not in excluded:
                shortlist.append(point)
                excluded.add(feasible.get_architecture(point))
            if len(shortlist) == _SHORTLIST_SIZE:
                break
        if not shortlist:
            return parents[0]
        return shortlist[acquisition(shortlist, self._compute_log_costs(shortlist)).argmax()]

    def _fit_acquisition(
        self, tried: list[Point], observed: list[FrozenTrial], reference_position: float
    ) -> Callable[[list[Point], np.ndarray], np.ndarray]:
        """Return the function that maps candidates' points and log costs to their EHVI."""
        scores = np.array([trial.values[0] if trial.values else np.nan for trial in observed])
        scores = np.nan_to_num(scores, nan=np.nanmin(scores))  # a failed trial counts as the lowest score
        points = np.array(tried)
        log_costs = self._compute_log_costs(tried)
        positions = self._compute_positions(log_costs)
        count = len(observed)
        surrogate = ScoreSurrogate(self._encoding, points[:count], log_costs[:count], positions[:count], scores)
        # Pending trials get an optimistic score, so that the next proposal differs from them.
        mean, std = surrogate.predict(points[count:], log_costs[count:], positions[count:])
        trials = np.concatenate([scores, mean + 0.5 * std]), positions

        def compute_acquisition(points: list[Point], log_costs: np.ndarray) -> np.ndarray:
            positions = self._compute_positions(log_costs)
            mean, std = surrogate.predict(np.array(points), log_costs, positions)
            return compute_ehvi(
                mean, _EXPLORATION * std, positions.clip(0), trials=trials, reference_position=reference_position
            )

        return compute_acquisition
