"""The feasible set: the architectures of a space that satisfy a budget, and local search within it."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import count

import numpy as np
from optuna import Study

from nas.cost.budget import Budget
from nas.cost.cost import Cost
from nas.cost.screening import create_cost_estimator
from nas.errors import UserError
from nas.space.architecture import Architecture
from nas.space.lowering import lower
from nas.space.space import Choice, Choices, Space
from nas.task import Task

Point = tuple[int, ...]  # an option index for each dimension of a space; 0 is the smallest option

# A larger option can cost less, as when it removes a residual connection. So enumeration ends only after this many
# consecutive infeasible points beyond the boundary of the feasible set.
_MAX_INFEASIBLE_POINTS = 1000
_COMPILED_POINT_WEIGHT = 10  # a point that only the Vela compiler rejects counts as this many


class FeasibleSet:
    """The architectures of `space`, with heads for `tasks`, that satisfy `budget`.

    `estimate_cost` and `is_within_budget` are fast, and for an NPU approximate. Check `is_confirmed_feasible` before
    training a point.

    A point is a tuple with one option index per dimension, in the order of `space.dimensions`; 0 is the smallest
    option.

    Attributes:
        cost_axis: The cost metric that orders the points.
        sizes: The number of options in each dimension.
        estimate_cost: Returns the Cost of a point, cached.
        get_architecture: Returns the Architecture of a point, cached.
    """

    def __init__(self, space: Space, tasks: Sequence[Task], budget: Budget) -> None:
        self.space = space
        self.tasks = tasks
        self.budget = budget
        self.limits = budget.get_limits()
        # Energy per study is known only after training. Energy per frame is the closest closed-form cost.
        self.cost_axis = "energy_uj" if budget.cost_axis == "energy_per_study_j" else budget.cost_axis
        self.sizes = [len(options) for options in space.dimensions.values()]
        if len(tasks) == 1:  # a single head is the same network, shared or not
            self.sizes[list(space.dimensions).index("head.shared")] = 1
        estimate_graph_cost = create_cost_estimator(budget, space, tasks)
        cached = lru_cache(maxsize=10_000)
        self.get_architecture: Callable[[Point], Architecture] = cached(
            lambda point: space.build_architecture(self.to_choices(point))
        )
        self.estimate_cost: Callable[[Point], Cost] = cached(
            lambda point: estimate_graph_cost(lower(self.get_architecture(point), tasks))
        )
        self._trial_points: dict[int, Point] = {}

    def to_choices(self, point: Point) -> dict[str, Choice]:
        """Return the option values that the option indices `point` select, by dimension name."""
        dimensions = self.space.dimensions.items()
        return {name: options[index] for (name, options), index in zip(dimensions, point, strict=True)}

    def to_point(self, choices: Choices) -> Point:
        """Return the option index in each dimension of `choices`, which are option values by dimension name.

        A dimension that `sizes` reduces to one option gets index 0.
        """
        indices = (options.index(choices[name]) for name, options in self.space.dimensions.items())
        return tuple(min(index, size - 1) for index, size in zip(indices, self.sizes, strict=True))

    def get_trial_points(self, study: Study) -> dict[int, Point]:
        """Return the option indices of each trial of the Optuna `study` that has all its parameters, by trial number.

        Running and failed trials are included. The result is this object's cache, which later calls extend: do not
        modify it, and always pass the same `study`.
        """
        for trial in study.get_trials(deepcopy=False):
            if trial.number not in self._trial_points and len(trial.params) == len(self.sizes):
                with suppress(KeyError, ValueError):  # the user has added a trial that is not in the space
                    self._trial_points[trial.number] = self.to_point(trial.params)
        return self._trial_points

    def compute_exact_cost(self, point: Point) -> Cost:
        """Return the cost of the option indices `point`, compiled with Vela if the target board has an NPU."""
        if not self.budget.target.npu:
            return self.estimate_cost(point)
        return self.budget.estimate_deployed_cost(lower(self.get_architecture(point), self.tasks), self.tasks)

    def estimate_cost_value(self, point: Point) -> float:
        """Return the estimated `cost_axis` metric of the option indices `point`, in that metric's unit."""
        return getattr(self.estimate_cost(point), self.cost_axis)

    def is_within_budget(self, point: Point) -> bool:
        """Return whether the estimated cost of the option indices `point` satisfies the budget."""
        return not self.budget.get_violations(self.estimate_cost(point))

    def is_confirmed_feasible(self, point: Point) -> bool:
        """Return whether the cost of the option indices `point`, compiled if there is an NPU, satisfies the budget."""
        return not self.budget.get_violations(self.compute_exact_cost(point))

    @cached_property
    def cheapest(self) -> Point:
        """The feasible option indices that are lowest on the cost axis. Raises UserError if local search finds none."""
        point = self._find_local_minimum(
            lambda point: (self._sum_relative_violations(point), self.estimate_cost_value(point))
        )
        if self.is_confirmed_feasible(point):
            return point
        if not self._find_unreachable_limits(margin=1.1):
            feasible_point = next(self._enumerate_from(point), None)
            if feasible_point is not None:
                return feasible_point
        raise UserError(self._describe_infeasibility(point))

    def shrink_point(self, point: Point, rng: np.random.Generator, *, max_cost: float = np.inf) -> Point:
        """Return `point` if its estimated cost satisfies the budget and `max_cost`, or else a smaller point.

        `rng` draws a path from `point` to `cheapest`, which is bisected for a point that just satisfies both.
        `max_cost` is on the cost axis; if it is below the cost of `cheapest`, the result is `cheapest`.

        Points are tuples of option indices, one per dimension.
        """
        if self._is_within_cost(point, max_cost):
            return point
        path = self._sample_path(point, rng)
        over_index = 0
        within_index = len(path) - 1
        while within_index - over_index > 1:
            middle_index = (over_index + within_index) // 2
            if self._is_within_cost(path[middle_index], max_cost):
                within_index = middle_index
            else:
                over_index = middle_index
        return path[within_index]

    def sample_maximal_point(self, rng: np.random.Generator, *, max_cost: float = np.inf) -> Point:
        """Return option indices, drawn with `rng`, that are nearly as large as the budget and `max_cost` allow.

        `max_cost` limits the estimated `cost_axis` metric, in that metric's unit.
        """
        point = self.shrink_point(tuple(size - 1 for size in self.sizes), rng, max_cost=max_cost)
        # Shrinking also reduces unconstrained dimensions, such as the resolution under a limit on parameters.
        for dimension in rng.permutation(len(point)).tolist():
            for index in range(point[dimension] + 1, self.sizes[dimension]):
                larger = _replace_index(point, dimension, index)
                if not self._is_within_cost(larger, max_cost):
                    break
                point = larger
        return point

    def enumerate_points(self) -> Iterator[Point]:
        """Return a lazy iterator over the feasible points, in a deterministic order that starts with `cheapest`.

        A point is a tuple of option indices. The iterator can omit points that are separated from the others by more
        than _MAX_INFEASIBLE_POINTS infeasible ones.
        """
        return self._enumerate_from(self.cheapest)

    def iterate_neighbours(self, point: Point) -> Iterator[Point]:
        """Yield the tuples of option indices, feasible or not, that differ from `point` in exactly one dimension."""
        for dimension, size in enumerate(self.sizes):
            yield from (_replace_index(point, dimension, index) for index in range(size) if index != point[dimension])

    def _is_within_cost(self, point: Point, max_cost: float) -> bool:
        """Return whether the option indices `point` meet the budget and `max_cost` on the cost axis, by estimate."""
        return self.is_within_budget(point) and self.estimate_cost_value(point) <= max_cost

    def _sum_relative_violations(self, point: Point) -> float:
        """Return the sum of estimate / limit - 1 over the limits that the option indices `point` exceed; 0 if none."""
        return sum(value / limit - 1 for value, limit in self.budget.get_violations(self.estimate_cost(point)).values())

    def _sample_path(self, start: Point, rng: np.random.Generator) -> list[Point]:
        """Return the option indices along a path from `start` to `cheapest`, both included.

        Each step changes one index by 1, and each dimension moves at a rate drawn with `rng`.
        """
        gaps = np.subtract(self.cheapest, start)
        exponents = rng.lognormal(0, 0.7, len(gaps))
        steps = []
        for dimension, (gap, exponent) in enumerate(zip(gaps, exponents, strict=True)):
            steps += [(((step + rng.random()) / abs(gap)) ** exponent, dimension) for step in range(abs(gap))]
        path = [start]
        for _, dimension in sorted(steps):
            path.append(_replace_index(path[-1], dimension, path[-1][dimension] + int(np.sign(gaps[dimension]))))
        return path

    def _find_local_minimum(self, objective: Callable[[Point], tuple[float, ...]]) -> Point:
        """Return the option indices at which steepest descent on `objective` ends, starting from all zeros.

        Each step changes one dimension. The values of `objective` are compared lexicographically.
        """
        point = (0,) * len(self.sizes)
        while objective(best := min(self.iterate_neighbours(point), key=objective, default=point)) < objective(point):
            point = best
        return point

    def _enumerate_from(self, start: Point) -> Iterator[Point]:
        """Yield feasible points by best-first search from `start`, expanding the points of least excess first.

        Each is confirmed by its exact cost. The search ends after _MAX_INFEASIBLE_POINTS infeasible points since the
        last feasible one. Neighbours of a point within the estimated budget are not counted, and a point that only its
        exact cost rejects counts as _COMPILED_POINT_WEIGHT.

        A point is a tuple of option indices, and its excess is the sum of its relative violations of the limits.
        """
        order = count()
        queue = [(0.0, next(order), start)]
        visited = {start}
        infeasible_count = 0
        while queue and infeasible_count < _MAX_INFEASIBLE_POINTS:
            parent_excess, _, point = heapq.heappop(queue)
            excess = self._sum_relative_violations(point)
            if self.is_within_budget(point) and self.is_confirmed_feasible(point):
                infeasible_count = 0
                yield point
            elif self.is_within_budget(point):
                infeasible_count += _COMPILED_POINT_WEIGHT
            elif parent_excess:
                infeasible_count += 1
            for neighbour in self.iterate_neighbours(point):
                if neighbour not in visited:
                    visited.add(neighbour)
                    heapq.heappush(queue, (excess, next(order), neighbour))

    def _find_unreachable_limits(self, *, margin: float = 1.0) -> dict[str, float]:
        """Return, by name, the space's minimum of each cost metric for which it exceeds `margin` times the limit.

        Only the limits that the smallest options violate are checked, and each minimum is found by local search.
        """

        def get_metric(name: str, point: Point) -> tuple[float]:
            """Return the estimated cost metric `name` of the option indices `point`, as a 1-tuple sort key."""
            return (getattr(self.estimate_cost(point), name),)

        minima = {}
        for name in self.budget.get_violations(self.compute_exact_cost((0,) * len(self.sizes))):
            point = self._find_local_minimum(partial(get_metric, name))
            minima[name] = self.budget.get_checked_value(self.compute_exact_cost(point), name)
        return {name: value for name, value in minima.items() if value > self.limits[name] * margin}

    def _describe_infeasibility(self, nearest_point: Point) -> str:
        """Return the error message that lists the unreachable limits, or else those that `nearest_point` violates.

        `nearest_point` holds the option indices with the least violation that local search found.
        """
        values = self._find_unreachable_limits()
        reason = "the smallest that the space reaches is"
        if not values:
            violations = self.budget.get_violations(self.compute_exact_cost(nearest_point))
            values = {name: value for name, (value, _) in violations.items()}
            reason = "with the other limits met, the nearest architecture needs"
        lines = [f"nothing in the space meets the budget on {self.budget.target.name}:"]
        for name, value in values.items():
            rounded_up = np.ceil(value * 100) / 100  # so that a budget with this value is feasible
            lines.append(f"  {self.budget.describe_limit(name)}, and {reason} {rounded_up:,.10g}")
        if "latency_ms" in values and (remark := self.budget.describe_latency(self.compute_exact_cost(nearest_point))):
            lines.append(remark)
        return "\n".join([*lines, "Raise the limit, choose another target, or add smaller options to the space."])


def check_feasible(space: Space, tasks: Sequence[Task], budget: Budget) -> None:
    """Raise UserError, naming the limits and their minima, if no network of `space` for `tasks` satisfies `budget`."""
    _ = FeasibleSet(space, tasks, budget).cheapest


def _replace_index(point: Point, dimension: int, index: int) -> Point:
    """Return a copy of the option indices `point` with `index` at the position `dimension`."""
    return (*point[:dimension], index, *point[dimension + 1 :])
