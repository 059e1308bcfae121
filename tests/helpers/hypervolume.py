"""The hypervolume indicator, by which tests and benchmarks compare Pareto fronts."""

from collections.abc import Sequence

from nas.run.pareto import find_pareto_front


def compute_hypervolume(
    scores: Sequence[float], costs: Sequence[float], *, max_cost: float, min_score: float = 0.0
) -> float:
    """Return the area that the points (`scores[i]`, `costs[i]`) dominate, above `min_score` and below `max_cost`."""
    area = 0.0
    best_score = min_score
    for index in find_pareto_front(scores, costs):
        if scores[index] > best_score and costs[index] < max_cost:
            area += (scores[index] - best_score) * (max_cost - costs[index])
            best_score = scores[index]
    return area
