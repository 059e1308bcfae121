"""Grouping resolutions into parents, and selecting finalists."""

from itertools import pairwise

import pytest

from nas.run.log import Trial
from nas.search.planning import group_resolutions, select_finalists


def create_trial(number, score, cost_value, log_loss=None) -> Trial:
    return Trial.model_construct(number=number, score=score, cost_value=cost_value, log_loss=log_loss)


def select_numbers(points, max_count):
    """Return the numbers of the finalists among trials with these (score, cost) `points`."""
    trials = [create_trial(number, *point) for number, point in enumerate(points)]
    return [trial.number for trial in select_finalists(trials, max_count)]


@pytest.mark.parametrize(
    ("resolutions", "expected"), [([64], [(64,)]), ([32, 48, 64, 96, 128], [(32, 48, 64), (96, 128)])]
)
def test_resolutions_have_at_most_two_parents(resolutions, expected):
    assert group_resolutions(resolutions) == expected


def test_log_loss_breaks_score_ties():
    assert select_numbers([(1.0, 1, 0.2), (1.0, 2, 0.1), (1.0, 3, 0.3)], 1) == [1]


def test_finalists_are_ordered_best_then_furthest():
    assert select_numbers([(0.5, 1), (0.55, 1.1), (0.7, 10), (0.89, 90), (0.9, 100)], 3) == [4, 1, 2]


def test_dominated_trial_in_cost_gap_is_selected():
    assert select_numbers([(0.5, 1), (0.51, 1.05), (0.49, 10), (0.9, 100)], 3) == [3, 1, 2]


def test_failed_trials_are_not_selected():
    assert select_numbers([(None, None), (0.5, 1)], 5) == [1]


@pytest.mark.parametrize("slope", [0, -0.001])
def test_finalists_cover_cost_range_despite_flat_scores(slope):
    costs = [1.1**index for index in range(48)]
    points = [(1 + slope * index, cost) for index, cost in enumerate(costs)]
    selected_costs = sorted(costs[number] for number in select_numbers(points, 16))
    assert len(selected_costs) == 14
    assert selected_costs[0] < 1.4
    assert selected_costs[-1] > costs[-1] / 1.4
    assert max(high / low for low, high in pairwise(selected_costs)) < 1.5


@pytest.mark.parametrize(("score", "expected"), [(0.5, [3, 0, 2]), (0.78, [3, 0, 1])])
def test_only_clearly_dominated_finalist_is_replaced_by_neighbour(score, expected):
    assert select_numbers([(0.8, 1), (score, 20), (0.86, 23), (0.87, 100)], 3) == expected
