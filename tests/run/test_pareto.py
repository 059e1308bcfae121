import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nas.cost.budget import Budget
from nas.cost.cost import CountedCost
from nas.errors import UserError
from nas.run.pareto import (
    compute_pareto_ranks,
    find_front_with_ties,
    find_knee,
    find_pareto_front,
    pick_candidate,
    select_front,
)
from tests.helpers.hypervolume import compute_hypervolume
from tests.helpers.run_records import make_candidate, make_front

seeded = settings(derandomize=True, deadline=None, database=None)
# Small ranges make equal scores and equal costs frequent.
point_lists = st.lists(st.tuples(st.integers(0, 8), st.integers(1, 9)), min_size=1, max_size=25)


def split_points(points):
    return [score for score, _ in points], [cost for _, cost in points]


def find_front_by_brute_force(points, indices):
    def is_dominated_by(index, other):
        if points[index] == points[other]:
            return other < index
        return points[other][0] >= points[index][0] and points[other][1] <= points[index][1]

    front = [index for index in indices if not any(is_dominated_by(index, other) for other in indices)]
    return sorted(front, key=lambda index: points[index][1])


@seeded
@given(point_lists)
def test_front_matches_brute_force(points):
    assert find_pareto_front(*split_points(points)) == find_front_by_brute_force(points, range(len(points)))


def test_front_of_no_points_is_empty():
    assert find_pareto_front([], []) == []


@seeded
@given(point_lists)
def test_ranks_match_repeated_front_removal(points):
    ranks = compute_pareto_ranks(*split_points(points))
    remaining = set(range(len(points)))
    for rank in range(max(ranks) + 1):
        front = set(find_front_by_brute_force(points, remaining))
        assert {index for index in range(len(points)) if ranks[index] == rank} == front
        remaining -= front


@seeded
@given(point_lists)
def test_hypervolume_counts_dominated_cells(points):
    cells = [(x, y) for x in range(7) for y in range(2, 9)]
    expected = sum(any(cost <= x and score > y for score, cost in points) for x, y in cells)
    assert compute_hypervolume(*split_points(points), max_cost=7, min_score=2) == expected


@seeded
@given(point_lists)
def test_knee_is_furthest_above_chord(points):
    scores, costs = np.array(points).T
    front = find_front_by_brute_force(points, range(len(points)))
    ends = [front[0], front[-1]]
    heights = scores - np.interp(np.log(costs), np.log(costs[ends]), scores[ends])
    index = find_knee(*split_points(points))
    assert index in front
    assert heights[index] == pytest.approx(heights[front].max(), abs=1e-9)


def test_knee_without_diminishing_returns_is_best_point():
    assert find_knee([0.6, 0.61, 0.9], [10, 50, 100]) == 2


@seeded
@given(point_lists)
def test_front_with_equal_losses_is_strict_front(points):
    scores, costs = split_points(points)
    assert find_front_with_ties(scores, [0] * len(points), costs, margin=2) == find_pareto_front(scores, costs)


def test_lower_loss_breaks_tie_within_margin():
    scores = [0.99, 0.98, 0.90, 0.97, 0.96, 0.99]
    costs = [1, 2, 3, 4, 4, 5]
    assert find_front_with_ties(scores, [0.5, 0.4, 0.1, 0.3, 0.2, 0.6], costs, margin=0.03) == [0, 1, 3]
    assert find_front_with_ties([1, 1, 1], [0.2, 0.3, 0.1], [1, 2, 3], margin=0) == [0, 2]


def test_strict_front_has_no_warning():
    candidates = [make_candidate("a", 0.9, 30), make_candidate("b", 0.5, 10), make_candidate("c", 0.1, 20)]
    assert select_front(candidates, "latency_ms") == (["b", "a"], [])


def test_single_point_front_keeps_tied_candidates():
    candidates = [make_candidate("a", 0.9, 10), make_candidate("b", 0.899, 20), make_candidate("c", 0.1, 30)]
    ids, [warning] = select_front(candidates, "latency_ms")
    assert (ids, warning.code) == (["a", "b"], "tied_scores")


@pytest.mark.parametrize(
    ("which", "expected"), [("best", "t003"), ("knee", "t002"), ("cheapest", "t001"), ("paper", "paper")]
)
def test_pick_uses_validation_scores(which, expected):
    assert pick_candidate(make_front(), which).id == expected


@pytest.mark.parametrize(
    ("scores", "expected"),
    [((1.0, 0.985), "t0"), ((0.9, 0.995, 1.0), "t1"), ((0.9, 0.994, 1.0), "t2"), ((0.992, 0.996, 1.0), "t1")],
)
def test_best_is_cheapest_point_near_top_score(scores, expected):
    points = []
    for index, score in enumerate(scores):
        point = make_candidate(f"t{index}", score, 10 + index)
        validation = point.validation.model_copy(update={"log_loss": 1 / (index + 1), "studies": 4})
        points.append(point.model_copy(update={"validation": validation}))
    assert pick_candidate(make_front(front=points)).id == expected


def test_pick_uses_cost_axis():
    assert pick_candidate(make_front(budget=Budget(cost_axis="macs")), "cheapest").id == "t003"


def test_unknown_pick_suggests_name():
    with pytest.raises(UserError, match="did you mean 'knee'"):
        pick_candidate(make_front(), "kne")


def test_float_only_network_can_be_picked():
    changes = {"architecture": None, "cost": CountedCost(params=5, macs=9)}
    candidate = make_candidate("fusecaps", 0.8, 1).model_copy(update=changes)
    front = make_front(front=[candidate])
    assert pick_candidate(front, "cheapest") == pick_candidate(front, "knee") == candidate
