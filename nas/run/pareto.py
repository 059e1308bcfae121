"""The Pareto front of score (higher is better) against cost (lower is better): its members, its knee and picks."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from math import log
from typing import TYPE_CHECKING

from nas.errors import UserError
from nas.messages import Message
from nas.scoring.intervals import estimate_score_noise, get_tie_margin
from nas.settings import suggest_name

if TYPE_CHECKING:
    from nas.run.records import Candidate, Front

PICKS = ("best", "knee", "cheapest")
BEST_SCORE_TOLERANCE = 0.005  # `best` is the cheapest point whose validation score is this close to the highest


def compute_pareto_ranks(scores: Sequence[float], costs: Sequence[float]) -> list[int]:
    """Return the rank of each point (`scores[i]`, `costs[i]`) in a non-dominated sort.

    Rank 0 is the front, rank 1 the front of the remaining points, and so on. Of equal points the earlier ranks first.

    A higher score and a lower cost are better.
    """
    ranks = [0] * len(scores)
    negated_best_scores: list[float] = []  # of each rank so far; the list is ascending
    for index in _sort_by_cost(scores, costs):
        rank = bisect_right(negated_best_scores, -scores[index])
        ranks[index] = rank
        negated_best_scores[rank : rank + 1] = [-scores[index]]
    return ranks


def find_pareto_front(scores: Sequence[float], costs: Sequence[float]) -> list[int]:
    """Return the indices of the non-dominated points (`scores[i]`, `costs[i]`), in order of increasing cost.

    A higher score and a lower cost are better. Of equal points, only the first is included.
    """
    ranks = compute_pareto_ranks(scores, costs)
    return [index for index in _sort_by_cost(scores, costs) if ranks[index] == 0]


def find_front_with_ties(
    scores: Sequence[float], losses: Sequence[float], costs: Sequence[float], *, margin: float
) -> list[int]:
    """Return the indices of a front that tolerates noise in the scores, in order of strictly increasing cost.

    A point is kept if it improves on every cheaper point that was kept: either its score is higher, or its score is
    at most `margin` lower and its loss is lower. `scores`, `losses` and `costs` have one value per point.
    """

    def improves_on(index: int, other: int) -> bool:
        """Return whether point `index` outscores `other`, or is at most `margin` below it and has a lower loss."""
        is_tied = scores[index] >= scores[other] - margin
        return scores[index] > scores[other] or (is_tied and losses[index] < losses[other])

    front: list[int] = []
    for index in sorted(range(len(scores)), key=lambda index: (costs[index], -scores[index], losses[index])):
        if all(costs[index] > costs[other] and improves_on(index, other) for other in front):
            front.append(index)
    return front


def find_cost_at_score(scores: Sequence[float], costs: Sequence[float], score: float) -> float | None:
    """Return the least cost at which the front of `scores` and `costs` reaches `score`, interpolating in log cost.

    Above the front's highest score, return that score's cost, which is a lower bound. Below its lowest, return None.
    """
    front = find_pareto_front(scores, costs)
    if score < scores[front[0]]:
        return None
    for lower, upper in pairwise(front):
        if score <= scores[upper]:
            fraction = (score - scores[lower]) / (scores[upper] - scores[lower])
            return costs[lower] * (costs[upper] / costs[lower]) ** fraction
    return costs[front[-1]]


def find_knee(scores: Sequence[float], costs: Sequence[float]) -> int:
    """Return the index of the point furthest above the line that joins the ends of the front of `scores` and `costs`.

    Cost is on a log scale, unless the lowest cost is not positive. If the front has fewer than three points, or
    no point is above the line, the result is the point with the highest score.

    A point is (`scores[i]`, `costs[i]`), and the result is that `i`.
    """
    front = find_pareto_front(scores, costs)
    cheapest = front[0]
    best = front[-1]
    if len(front) < 3:
        return best
    x = {index: log(costs[index]) if costs[cheapest] > 0 else costs[index] for index in front}
    slope = (scores[best] - scores[cheapest]) / (x[best] - x[cheapest])
    heights = {index: scores[index] - scores[cheapest] - slope * (x[index] - x[cheapest]) for index in front[1:-1]}
    highest = max(heights, key=heights.__getitem__)
    return highest if heights[highest] > 0 else best


def find_validation_front(candidates: Sequence[Candidate], costs: Sequence[float]) -> list[int]:
    """Return the indices of the `candidates` on the validation front, in order of strictly increasing `costs`.

    A candidate is kept if, against every cheaper one that was kept, it has a higher score, or a lower log loss and a
    score within the tie margin. That margin is the sampling noise of the first candidate's validation set, or 0 for one
    fold of enough patients. A score or log loss of None counts as 0.

    `costs` has one value per candidate, in the same order.
    """
    scores = [candidate.validation.score or 0 for candidate in candidates]
    losses = [candidate.validation.log_loss or 0 for candidate in candidates]
    return find_front_with_ties(scores, losses, costs, margin=get_tie_margin(candidates[0].validation))


def select_front(candidates: Sequence[Candidate], cost_axis: str) -> tuple[list[str], list[Message]]:
    """Select a run's front from `candidates`, by their validation metrics and their values on `cost_axis`.

    If only one candidate is non-dominated, costlier ones within the sampling noise of its score are kept too, so that
    the user has a choice.

    Log loss decides between scores that tie. A candidate without a value on `cost_axis` uses its MACs.

    Returns:
        The ids in order of increasing cost, and a warning if they differ from the strict Pareto front.
    """
    validation = candidates[0].validation
    costs = [candidate.get_cost_value(cost_axis) or candidate.cost.macs for candidate in candidates]
    scores = [candidate.validation.score or 0 for candidate in candidates]
    indices = find_validation_front(candidates, costs)
    margin = get_tie_margin(validation)
    rule = "the lower log loss decides between them"
    if len(indices) == 1:
        margin = estimate_score_noise(validation.patients or validation.studies)
        rule = "the front keeps them all"
        indices = find_front_with_ties(scores, [-cost for cost in costs], costs, margin=margin)
    ids = [candidates[index].id for index in indices]
    if indices == find_pareto_front(scores, costs):
        return ids, []
    text = f"The validation studies ({validation.studies}) cannot rank scores within {margin:.3f} of each other"
    if not margin:
        text = "Some networks have equal validation scores"
    return ids, [Message("tied_scores", f"{text}, so {rule}.")]


def pick_candidate(front: Front, which: str = "best", *, source: object = "front.json") -> Candidate:
    """Return one candidate of `front`, using only validation metrics and costs.

    Costs are on the budget's cost axis, or are MACs if any candidate on the front has no value there. `best` is the
    cheapest point within `BEST_SCORE_TOLERANCE` of the highest score. `knee` is the point furthest above the line
    between the front's ends, in log cost. An id may also name a finalist or a reference.

    Args:
        front: The run's results.
        which: `best`, `knee`, `cheapest`, or a candidate's id.
        source: The file that error messages name.

    Raises:
        UserError: No candidate has the id `which`, or the front is empty because scoring is incomplete.
    """
    by_id = {candidate.id: candidate for candidate in front.candidates}
    if which not in PICKS:
        if which not in by_id:
            raise UserError(f"{source}: no candidate {which!r}; {suggest_name(which, [*PICKS, *by_id])}")
        return by_id[which]
    candidates = front.front
    if not candidates:
        alternative = f", or pick one of {', '.join(by_id)}" if by_id else ""
        raise UserError(
            f"{source}: there is no front until all networks are scored; repeat the run's command{alternative}"
        )
    axis_values = [candidate.get_cost_value(front.budget.cost_axis) for candidate in candidates]
    costs = [value for value in axis_values if value is not None]
    if len(costs) < len(candidates):
        costs = [candidate.cost.macs for candidate in candidates]
    scores = [candidate.validation.score or 0 for candidate in candidates]
    if which == "knee":
        return candidates[find_knee(scores, costs)]
    indices = _sort_by_cost(scores, costs)
    if which == "best":
        # Rounding keeps a difference of exactly the tolerance within it.
        indices = [index for index in indices if round(max(scores) - scores[index], 9) <= BEST_SCORE_TOLERANCE]
    return candidates[indices[0]]


def _sort_by_cost(scores: Sequence[float], costs: Sequence[float]) -> list[int]:
    """Return the indices into `scores` and `costs` by increasing cost, higher score first among equal costs."""
    return sorted(range(len(scores)), key=lambda index: (costs[index], -scores[index]))
