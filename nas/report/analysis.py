"""Analysis of a search: the effect of each architecture choice, and which budget limit binds."""

from collections.abc import Sequence
from math import exp
from random import Random
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

from nas.cost.screening import create_cost_estimator
from nas.errors import UserError
from nas.report import formatting as fmt
from nas.report.runs import RunSummary, find_trial_front
from nas.run.log import Trial
from nas.run.records import Candidate
from nas.space.lowering import lower
from nas.space.space import Choice

MIN_TRIALS = 12
SAMPLE_COUNT = 200  # architectures drawn to estimate the fraction of the space that a limit excludes
BINDING_FRACTION = 0.8  # the space is coarse, so a network that a limit constrains seldom uses more of it
_FAMILY_WISE_ERROR_RATE = 0.05
_MIN_MINORITY_COUNT = 2  # trials that differ from the most common option
_MIN_DEGREES_OF_FREEDOM = 6


class Slope(NamedTuple):
    """A regression coefficient with its 95% interval. `is_significant` is Bonferroni-corrected; the interval is not."""

    value: float
    low: float
    high: float
    is_significant: bool
    abs_t_statistic: float


class ChoiceEffect(NamedTuple):
    """The change associated with moving one dimension from the cheapest option tried to the most expensive."""

    dimension: str
    change: str  # such as "3 → 5"
    score: Slope
    cost_factor: float | None  # None unless significant
    front_options: list[str]  # the options that the front uses


class LimitUsage(NamedTuple):
    """How one budget limit constrains the best network and the search space."""

    key: str
    limit: float
    value_text: str  # the best network's cost
    used_fraction: float | None
    excluded_fraction: float | None  # of the architectures in the space
    solely_excluded_fraction: float | None  # those that violate no other limit


def estimate_choice_effects(run: RunSummary) -> list[ChoiceEffect]:
    """Return the regression effect of each architecture choice on the proxy score and cost of the trials of `run`.

    Significant effects come first, then by decreasing absolute t statistic. The sampler proposes correlated choices, so
    each effect is estimated with the significant ones held constant. A choice is omitted if it is collinear with those,
    or if fewer than `_MIN_MINORITY_COUNT` trials differ from its most common value. The list is empty if `run` has no
    space or fewer than `MIN_TRIALS` scored trials.
    """
    trials = [trial for trial in run.scored_trials if trial.cost_value]
    if run.space is None or len(trials) < MIN_TRIALS:
        return []
    columns = {}
    for dimension, options in run.space.dimensions.items():
        for change, column in _encode_choices([trial.choices.get(dimension) for trial in trials], options).items():
            if len(column) - np.unique(column, return_counts=True)[1].max() >= _MIN_MINORITY_COUNT:
                columns[dimension, change] = column
    if not columns:
        return []
    design_matrix = np.stack(list(columns.values()), axis=1)
    score_slopes = fit_slopes(design_matrix, np.array([trial.score for trial in trials]))
    cost_slopes = fit_slopes(design_matrix, np.log([trial.cost_value or 1 for trial in trials]))
    front_ids = {network.id for network in (run.front.front if run.front else find_trial_front(trials))}
    effects = []
    for (dimension, change), score, cost in zip(columns, score_slopes, cost_slopes, strict=True):
        used_options = [trial.choices.get(dimension) for trial in trials if trial.id in front_ids]
        front_options = [_format_option(option) for option in run.space.dimensions[dimension] if option in used_options]
        cost_factor = exp(cost.value) if cost and cost.is_significant else None
        if score:
            effects.append(ChoiceEffect(dimension, change, score, cost_factor, front_options))
    return sorted(effects, key=lambda effect: (not effect.score.is_significant, -effect.score.abs_t_statistic))


def _format_option(option: Choice) -> str:
    """Return `option` as text: `on` or `off` for a bool, and a number without a trailing `.0`."""
    if isinstance(option, bool):
        return "on" if option else "off"
    return str(option).removesuffix(".0")


def _encode_choices(values: Sequence[Choice | None], options: Sequence[Choice]) -> dict[str, np.ndarray]:
    """Return the design-matrix columns of one dimension by label, such as `3 → 5`. `values` has each trial's choice.

    Three or more tried string `options` give a one-hot column each. Otherwise one column holds the rank among the tried
    `options`, scaled from 0 to 1. The result is empty if fewer than two were tried, or a value is not in `options`.
    """
    tried = [option for option in options if option in values]
    if len(tried) < 2 or any(value not in tried for value in values):
        return {}
    if len(tried) > 2 and isinstance(tried[0], str):
        return {f"others → {option}": np.array([value == option for value in values], float) for option in tried}
    ordinals = np.array([tried.index(value) for value in values if value is not None]) / (len(tried) - 1)
    return {f"{_format_option(tried[0])} → {_format_option(tried[-1])}": ordinals}


def fit_slopes(design_matrix: np.ndarray, response: np.ndarray) -> list[Slope | None]:
    """Return the least-squares slope of `response` (rows,) on each column of `design_matrix` (rows, columns).

    Forward selection adds the most significant column to the controls, until none is left or fewer than
    `_MIN_DEGREES_OF_FREEDOM` would remain. Each slope controls for the other selected columns, and is None for a column
    that is collinear with them.
    """
    selected: list[int] = []
    while True:
        slopes = [_fit_slope(design_matrix, response, index, selected) for index in range(design_matrix.shape[1])]
        significant = {index: slope for index, slope in enumerate(slopes) if slope and slope.is_significant}
        remaining = [(slope.abs_t_statistic, index) for index, slope in significant.items() if index not in selected]
        if not remaining or len(response) - len(selected) - 3 < _MIN_DEGREES_OF_FREEDOM:
            return slopes
        selected.append(max(remaining)[1])


def _fit_slope(design_matrix: np.ndarray, response: np.ndarray, index: int, selected: Sequence[int]) -> Slope | None:
    """Return the slope of `response` on column `index`, controlling for an intercept and the other `selected` columns.

    It is None if the column is collinear with those. Significance is a two-sided t-test at 5%, Bonferroni-corrected for
    the column count of `design_matrix`.
    """
    control_indices = [other for other in selected if other != index]
    controls = np.column_stack([np.ones(len(response)), design_matrix[:, control_indices]])
    variables = np.column_stack([design_matrix[:, index], response])
    x, y = (variables - controls @ np.linalg.lstsq(controls, variables, rcond=None)[0]).T
    if x @ x < 1e-9:
        return None
    slope = float(x @ y / (x @ x))
    degrees_of_freedom = len(response) - controls.shape[1] - 1
    standard_error = max(float(np.sqrt(((y - slope * x) ** 2).sum() / degrees_of_freedom / (x @ x))), 1e-9)
    margin = float(stdtrit(degrees_of_freedom, 0.975)) * standard_error
    abs_t_statistic = abs(slope) / standard_error
    corrected_p_value = 2 * float(stdtr(degrees_of_freedom, -abs_t_statistic)) * design_matrix.shape[1]
    return Slope(slope, slope - margin, slope + margin, corrected_p_value < _FAMILY_WISE_ERROR_RATE, abs_t_statistic)


def find_best_network(run: RunSummary) -> Candidate | Trial | None:
    """Return the best candidate of `run`, else its highest-scoring trial, else its first candidate, else None."""
    fallbacks: list[Candidate | Trial] = [*find_trial_front(run.trials)[-1:], *run.candidates]
    return run.best or next(iter(fallbacks), None)


def compute_limit_usage(run: RunSummary) -> list[LimitUsage]:
    """Return the usage of each limit in the budget of `run`, the most fully used first.

    Each has the cost of `find_best_network(run)` as a fraction of the limit, and the fraction of `SAMPLE_COUNT` random
    architectures that exceed the limit. A fraction that cannot be computed is None.
    """
    network = find_best_network(run)
    samples = _sample_violations(run)
    usages = []
    for key, limit in run.budget.get_limits().items():
        value = getattr(network.cost, key) if network else None
        value_text = fmt.format_cost(key, value, network.cost if network else None)
        used_fraction = None if value is None else value / limit
        excluded = sum(key in violations for violations in samples) / len(samples) if samples else None
        solely_excluded = samples.count([key]) / len(samples) if samples else None
        usages.append(LimitUsage(key, limit, value_text, used_fraction, excluded, solely_excluded))
    return sorted(usages, key=lambda usage: (-(usage.used_fraction or 0), -(usage.excluded_fraction or 0)))


def _sample_violations(run: RunSummary) -> list[list[str]]:
    """Return the keys of the violated limits for each of `SAMPLE_COUNT` architectures, drawn with a fixed seed.

    The list is empty if `run` has no space, or if cost estimation raises `UserError`, as it does without Vela.
    """
    if run.space is None:
        return []
    random = Random(0)
    tasks = run.metadata.tasks
    graphs = (lower(run.space.build_architecture(run.space.sample_choices(random)), tasks) for _ in range(SAMPLE_COUNT))
    try:
        return [
            list(run.budget.get_violations(cost))
            for cost in map(create_cost_estimator(run.budget, run.space, tasks), graphs)
        ]
    except UserError:  # a run for an NPU must open without Vela
        return []
