"""The comparison of a front with the unpruned network's scaling curve."""

from dataclasses import replace

import pytest

from nas.report.charts import draw_pareto_plot
from nas.report.comparisons import compute_cost_factors
from nas.report.plot_data import build_plot_data
from nas.report.runs import load_runs
from nas.report.summary import describe_scaling_gain
from nas.run.pareto import find_cost_at_score
from nas.run.records import Candidate, Front

CURVE = [(10, 0.7), (40, 0.8), (80, 0.75), (160, 0.9)]  # latency in ms and test score


def create_front(front: Front, searched_points: list[tuple[float, float]]) -> Front:
    template = front.front[0]

    def create_point(network_id, latency_ms, score, **changes) -> Candidate:
        changes["cost"] = template.cost.model_copy(update={"latency_ms": latency_ms, "macs": 1000 * latency_ms})
        for split in ("validation", "test"):
            changes[split] = getattr(template, split).model_copy(update={"score": score})
        return template.model_copy(update={"id": network_id} | changes)

    points = [create_point(f"t{index:03}", *point) for index, point in enumerate(searched_points)]
    baselines = [create_point(f"plain{point[0]}", *point, unpruned=True) for point in CURVE]
    return front.model_copy(update={"front": points, "finalists": baselines})


@pytest.mark.parametrize(("score", "expected"), [(0.69, None), (0.7, 10), (0.75, 20), (0.85, 80), (0.95, 160)])
def test_cost_is_log_interpolated_and_not_extrapolated(score, expected):
    costs, scores = zip(*CURVE, strict=True)
    assert find_cost_at_score(scores, costs, score) == pytest.approx(expected)


def test_summary_reports_geometric_mean_of_cost_factors(finished_front):
    front = create_front(finished_front, [(2, 0.5), (5, 0.75), (80, 0.85)])
    assert compute_cost_factors(front) == pytest.approx({"t001": 4, "t002": 1})
    [item] = describe_scaling_gain(front)
    assert (item.code, item.is_warning) == ("scaling_gain", False)
    assert "2.0 times" in item.text


@pytest.mark.parametrize("searched_points", [[(40, 0.75)], [(2, 0.5)]], ids=["more expensive", "below the curve"])
def test_no_cost_saving_is_a_warning(finished_front, searched_points):
    [item] = describe_scaling_gain(create_front(finished_front, searched_points))
    assert (item.code, item.is_warning) == ("no_scaling_gain", True)
    assert "times cheaper" not in item.text


def test_both_panels_draw_scaling_curve(finished_run, finished_front):
    run = replace(load_runs([finished_run])[0], front=create_front(finished_front, [(5, 0.75)]))
    for axes in draw_pareto_plot(build_plot_data([run])).axes[:2]:
        assert [list(point) for point in CURVE] in [line.get_xydata().tolist() for line in axes.lines]
