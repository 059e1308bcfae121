"""Decides whether a run's best network should be deployed. Only validation results and costs take part."""

from statistics import NormalDist
from typing import TYPE_CHECKING, Literal

from nas.cost.budget import Budget
from nas.cost.cost import Cost
from nas.run.pareto import pick_candidate
from nas.scoring.chance import beats_chance, compute_chance_score, has_sensitive_alarm
from nas.scoring.intervals import compare
from nas.scoring.records import Baseline, Evaluation, Record

if TYPE_CHECKING:
    from nas.run.records import Candidate, Front

Reason = Literal[
    "selected",
    "empty_front",
    "resume_search",
    "not_scored",
    "no_gain_over_chance",
    "no_gain_over_baseline",
    "over_budget",
    "requirements_not_met",
    "rival_is_better",
]
# The codes of the warnings about work that `--time` left undone. Every trial depends on the pretraining, so only a new
# run with `--from` completes that. Repeating the command completes the rest.
TRUNCATED_PRETRAINING_CODES = ("parent_time_limited", "teacher_skipped")
_TIME_LIMIT_CODES = (*TRUNCATED_PRETRAINING_CODES, "trials_time_limited", "finalists_skipped", "finalists_time_limited")
_TAIL_PROBABILITY = 0.025  # of each side of a 95% interval
_THRESHOLD_TRIES = 10  # fitting a threshold inflates a score about as much as taking the best of this many networks
_CLEAR_EXCESS_FRACTION = 0.3  # of the distance from the chance score to 1, which selection does not explain


class Recommendation(Record):
    """The network of a run to deploy, as `front.json` stores it.

    Attributes:
        id: The network's id, or None if no network of the run should be deployed.
        reason: `selected`, or the code of the obstacle. Only `selected` and `resume_search` can have an `id`.
    """

    id: str | None
    reason: Reason


def recommend_network(front: Front) -> Recommendation:
    """Return the recommendation for `front`: its `best` point, or no network and the first obstacle that applies.

    A search that `--time` cut short has the reason `resume_search`, since more training may remove any other obstacle.
    It has an id only if there is no obstacle and that network completed its training.
    """
    if not front.front:
        return Recommendation(id=None, reason="empty_front")
    best = pick_candidate(front)
    obstacle = find_obstacle(front, best)
    if any(warning.code in _TIME_LIMIT_CODES for warning in front.warnings):
        is_deployable = obstacle is None and best.step_fraction == 1
        return Recommendation(id=best.id if is_deployable else None, reason="resume_search")
    if obstacle:
        return Recommendation(id=None, reason=obstacle)
    return Recommendation(id=best.id, reason="selected")


def find_obstacle(front: Front, candidate: Candidate) -> Reason | None:
    """Return the first reason not to deploy `candidate`, a network of `front`, or None if there is none."""
    if candidate.validation.score is None:
        return "not_scored"
    if reason := _find_score_obstacle(front, candidate.validation):
        return reason
    if candidate.validation.shortfalls:
        return "requirements_not_met"
    if candidate.over_budget:
        return "over_budget"
    if find_replacement(front, candidate):
        return "rival_is_better"
    return None


def _find_score_obstacle(front: Front, validation: Evaluation) -> Reason | None:
    """Return whichever of chance and the image-free baselines of `front` `validation` fails to beat first, or None.

    A required sensitivity lowers the alarm's threshold, which can put a good network's score below both if anomalies
    are rare. So with such a requirement, an alarm with a significantly high AUROC passes.
    """
    network_count = len(front.candidates)
    requires_sensitivity = front.budget.min_sensitivity or front.budget.min_lesion_sensitivity
    if requires_sensitivity and has_sensitive_alarm(validation, _compute_z_score(network_count)):
        return None
    if is_within_chance(validation, network_count):
        return "no_gain_over_chance"
    baseline = find_strongest_baseline(front)
    if baseline and not _is_better(validation, baseline.validation):
        return "no_gain_over_baseline"
    return None


def misses_battery_limit(candidate: Candidate, budget: Budget) -> bool:
    """Return whether the validation replay of `candidate` lasts less than the `min_battery_hours` of `budget`."""
    replay = candidate.validation.battery
    return replay is not None and replay.policy.battery_hours < (budget.min_battery_hours or 0)


def with_budget_status(candidate: Candidate, budget: Budget) -> Candidate:
    """Return `candidate` with `over_budget` set from the limits of `budget` on its cost and on its battery life.

    A candidate without a cost on the target is returned unchanged.
    """
    if not isinstance(candidate.cost, Cost):
        return candidate
    over_budget = bool(budget.get_violations(candidate.cost)) or misses_battery_limit(candidate, budget)
    return candidate.model_copy(update={"over_budget": over_budget})


def is_within_chance(validation: Evaluation, network_count: int) -> bool:
    """Return whether the best of `network_count` networks that guess could have reached the score of `validation`.

    The same frames select the network and its threshold, so `beats_chance` alone passes guessing too often. Two tests
    with a Bonferroni correction follow it: against the sampling noise of the frames, and against that of the patients.
    The result is False if the chance score is unknown.
    """
    chance_score = compute_chance_score(validation)
    if chance_score is None or validation.score is None:
        return False
    if not beats_chance(validation):
        return True
    excess = validation.score - chance_score
    frame_standard_error = (chance_score * (1 - chance_score) / max(validation.frames, 1)) ** 0.5
    if excess <= _compute_z_score(network_count * _THRESHOLD_TRIES) * frame_standard_error:
        return True
    if validation.interval is None or excess >= _CLEAR_EXCESS_FRACTION * (1 - chance_score):
        return False
    margin = (validation.score - validation.interval.low) * _compute_z_score(network_count) / _compute_z_score(1)
    return excess <= margin


def _compute_z_score(try_count: int) -> float:
    """Return the standard errors that the highest of `try_count` normal draws exceeds in `_TAIL_PROBABILITY`."""
    return NormalDist().inv_cdf(1 - _TAIL_PROBABILITY / max(try_count, 1))


def find_strongest_baseline(front: Front) -> Baseline | None:
    """Return the image-free baseline of `front` with the highest validation score, or None if it has none."""
    return max(front.baselines, key=lambda baseline: baseline.validation.score or 0, default=None)


def find_better_rivals(front: Front, candidate: Candidate) -> list[Candidate]:
    """Return the rivals of `front` that comply with its budget and significantly beat `candidate` on validation."""
    better_rivals = []
    for rival in front.rivals:
        comparison = compare(rival.validation, candidate.validation)
        is_compliant = not (rival.over_budget or rival.validation.shortfalls)
        if is_compliant and comparison and comparison.distinct and comparison.difference > 0:
            better_rivals.append(rival)
    return better_rivals


def find_replacement(front: Front, candidate: Candidate) -> Candidate | None:
    """Return the first rival of `front` that is better than `candidate` and can replace it, or None.

    Such a rival has every task, has a cost on the target, and is known not to have trained on the validation patients.
    """
    for rival in find_better_rivals(front, candidate):
        has_all_tasks = rival.validation.tasks.keys() >= candidate.validation.tasks.keys()
        if has_all_tasks and isinstance(rival.cost, Cost) and not rival.provenance_unknown:
            return rival
    return None


def _is_better(first: Evaluation, second: Evaluation) -> bool:
    """Return whether `first` scores significantly higher than `second`, or simply higher if there is no interval."""
    comparison = compare(first, second)
    if comparison and comparison.interval:
        return comparison.interval.low > 0
    return (first.score or 0) > (second.score or 0)
