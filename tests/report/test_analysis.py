import numpy as np
import pytest
from scipy.stats import linregress

from nas.cost.budget import Budget
from nas.report.analysis import compute_limit_usage, fit_slopes
from nas.report.comparisons import compare_networks
from nas.report.runs import load_runs
from nas.report.write import write_report
from nas.scoring.intervals import compare
from tests.helpers.report_runs import write_search_run


def test_forward_selection_ignores_correlated_choice():
    random = np.random.default_rng(0)
    design_matrix = random.integers(0, 2, (60, 20)).astype(float)
    design_matrix[:52, 1] = design_matrix[:52, 0]
    response = 0.1 * design_matrix[:, 0] + random.normal(0, 0.02, 60)
    slopes = fit_slopes(design_matrix, response)
    expected = linregress(design_matrix[:, 0], response)
    assert [index for index, slope in enumerate(slopes) if slope.is_significant] == [0]
    assert slopes[0].value == pytest.approx(expected.slope)
    assert slopes[0].abs_t_statistic == pytest.approx(expected.slope / expected.stderr)


def test_noise_is_rarely_significant():
    random = np.random.default_rng(0)
    fits = (fit_slopes(random.integers(0, 2, (32, 30)).astype(float), random.normal(size=32)) for _ in range(100))
    assert sum(any(slope.is_significant for slope in slopes) for slopes in fits) <= 10


def test_strictest_limit_is_identified(tmp_path):
    write_search_run(tmp_path, budget=Budget(max_macs=1e6, max_params=1e7), trial_count=3, is_finished=False)
    usages = {usage.key: usage for usage in compute_limit_usage(load_runs([tmp_path])[0])}
    assert usages["macs"].excluded_fraction > 0.5
    assert usages["params"].excluded_fraction == 0
    assert "The limit on MACs excludes the most" in write_report([tmp_path])[0].read_text(encoding="utf-8")


def test_comparison_uses_requested_split(finished_front):
    first, *_, second = finished_front.front
    assert compare_networks(first, second, "test") == compare(first.test, second.test)
    assert compare_networks(first, second.model_copy(update={"test": None}), "test") is None
