"""The feasible set, against brute force."""

import re

import numpy as np
import pytest

from nas.cost.budget import Budget
from nas.errors import UserError
from nas.search.feasible import FeasibleSet, check_feasible
from nas.space.space import load_space
from nas.task import PAPER_TASKS, Task
from tests.helpers.synthetic_search import compute_all_costs, create_narrow_space

SPACE = load_space("mobilenetv3_small")
# With many classes, a small projection has fewer parameters than a linear head: the first options are not the cheapest.
MANY_CLASS_TASKS = (Task("label", tuple(map(str, range(400)))),)
TWO_HEAD_SPACE = create_narrow_space(
    resolution=[48, 64], stage3_depth=[1, 2, 3], last_width=[192, 384], head_kind=["linear", "projection"]
)


@pytest.mark.parametrize("metric", ["params", "macs", "latency_ms", "sram_kib", "flash_kib"])
def test_error_names_limit_and_minimum(metric):
    minimum = min(getattr(cost, metric) for cost in compute_all_costs(TWO_HEAD_SPACE, MANY_CLASS_TASKS).values())
    with pytest.raises(UserError, match=f"max_{metric} is") as error:
        check_feasible(TWO_HEAD_SPACE, MANY_CLASS_TASKS, Budget(**{f"max_{metric}": int(minimum * 0.95)}))
    reported = float(re.search(r"reaches is ([\d,.]+)", str(error.value))[1].replace(",", ""))
    if metric == "latency_ms":
        minimum *= 1 + Budget().target.evidence.mean_error
    assert minimum <= reported <= minimum + 0.01
    check_feasible(TWO_HEAD_SPACE, MANY_CLASS_TASKS, Budget(**{f"max_{metric}": reported}))


def test_error_names_only_unreachable_limits():
    with pytest.raises(UserError) as error:
        check_feasible(SPACE, PAPER_TASKS, Budget(max_params=100, max_macs="1G", max_latency_ms=100, reserved_ms=99.9))
    assert re.findall(r"max_\w+", str(error.value)) == ["max_params", "max_latency_ms"]
    assert "reserves leave" in str(error.value)


def test_jointly_infeasible_limits_are_rejected():
    tasks = (Task("label", tuple(map(str, range(200)))),)
    space = create_narrow_space(last_width=[96], head_kind=["linear", "projection"], head_width=[64])
    linear, projection = sorted(compute_all_costs(space, tasks).values(), key=lambda cost: cost.sram_kib)
    assert projection.params < linear.params
    assert linear.sram_kib < projection.sram_kib
    with pytest.raises(UserError, match="with the other limits met"):
        check_feasible(space, tasks, Budget(max_params=projection.params, max_sram_kib=linear.sram_kib))


def test_enumeration_matches_brute_force():
    costs = compute_all_costs(TWO_HEAD_SPACE, MANY_CLASS_TASKS)
    limit = sorted(cost.params for cost in costs.values())[9]
    feasible = FeasibleSet(TWO_HEAD_SPACE, MANY_CLASS_TASKS, Budget(max_params=limit))
    enumerated = set(map(feasible.get_architecture, feasible.enumerate_points()))
    assert enumerated == {architecture for architecture, cost in costs.items() if cost.params <= limit}


def test_shrinking_ends_near_limit_by_distinct_paths():
    feasible = FeasibleSet(SPACE, PAPER_TASKS, Budget(max_latency_ms=40))
    rng = np.random.default_rng(0)
    points = [feasible.shrink_point(feasible.to_point(SPACE.get_largest_choices()), rng) for _ in range(20)]
    latencies = [feasible.estimate_cost(point).latency_ms for point in points]
    assert max(latencies) <= 40
    assert np.median(latencies) > 30
    assert len(set(points)) == 20


def test_shrinking_keeps_feasible_point():
    feasible = FeasibleSet(SPACE, PAPER_TASKS, Budget())
    point = feasible.to_point(SPACE.get_smallest_choices() | {"resolution": 64})
    assert feasible.shrink_point(point, np.random.default_rng(0)) == point
