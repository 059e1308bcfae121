"""Paired comparisons between a run's networks, and between the best networks of several runs."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from nas.report import formatting as fmt
from nas.report.runs import RunSummary, get_cost
from nas.run.pareto import find_cost_at_score
from nas.run.recommendation import find_strongest_baseline
from nas.run.records import BASE_EXPORT_ID, Candidate, Front
from nas.scoring.intervals import compare, estimate_score_noise
from nas.scoring.records import Baseline, Comparison, Evaluation

SPLITS = ("validation", "test")
_MIN_SCORE_DROP = 0.03

Network = Candidate | Baseline


def compare_networks(first: Network, second: Network, split: str = "validation") -> Comparison | None:
    """Return the score of `first` minus that of `second` on `split`, with its paired bootstrap interval if any.

    `split` is `validation` or `test`. The result is None unless both were scored on the same frames, with the same
    metric and task weights.
    """
    evaluations = [getattr(network, split) for network in (first, second)]
    return compare(*evaluations) if all(evaluations) else None


def classify_pair(first: Network, second: Network, split: str = "validation") -> str:
    """Return whether `first` is `better` or `worse` than `second` on `split`, a `tie`, or `MISSING` if unknown."""
    return fmt.classify_difference(compare_networks(first, second, split))


def has_test_regression(first: Network, second: Network) -> bool:
    """Return whether test contradicts validation: `first` is higher on validation, and significantly lower on test."""
    validation = compare_networks(first, second)
    return bool(validation and validation.difference > 0) and classify_pair(first, second, "test") == "worse"


def find_test_leader(front: Front, best: Candidate) -> Candidate | None:
    """Return the network of `front` within budget with the highest test score of those that contradict `best`.

    The result is None if `has_test_regression` holds for none.
    """
    networks = [*front.candidates, *front.rivals]
    leaders = [other for other in networks if not other.over_budget and has_test_regression(best, other)]
    return max(leaders, key=lambda leader: (leader.test and leader.test.score) or 0, default=None)


def find_ties(front: Front, best: Candidate) -> list[Candidate]:
    """Return the other points of `front` that `best` does not significantly beat on validation, cheapest first."""
    return [point for point in front.front if point is not best and classify_pair(best, point) != "better"]


def select_alternatives(front: Front, best: Candidate) -> list[Network]:
    """Return the networks of `front` that a user would weigh against `best`, the most relevant first.

    They are the rivals, any network that test ranks higher, fine-tuning without a search, the references, the cheapest
    tie, and the strongest image-free baseline.
    """
    cheaper_points = front.front[: front.front.index(best)]
    cheaper_ties = [point for point in find_ties(front, best) if point in cheaper_points]
    networks: list[Network | None] = [*front.rivals, find_test_leader(front, best), front.fine_tuning_baseline]
    networks += [*front.references, *cheaper_ties[:1], find_strongest_baseline(front)]
    return list({id(network): network for network in networks if network and network is not best}.values())


def compare_with_alternative(front: Front, best: Candidate, other: Network) -> list[Comparison | None]:
    """Return the score of `best` minus that of `other`, a network of `front`, on each of `SPLITS`.

    For the export that the run fine-tuned, the differences are the stored ones, which cover the shared patients.
    """
    if front.gain and other.id == BASE_EXPORT_ID:
        return [front.gain.validation, front.gain.test]
    return [compare_networks(best, other, split) for split in SPLITS]


def compare_runs(runs: Sequence[RunSummary]) -> Iterator[tuple[str, str, list[Comparison | None]]]:
    """Yield, for each pair of `runs` that have a front, their names and the differences of their best networks.

    The differences are the first's score minus the second's on each of `SPLITS`, or None on other frames.
    """
    best_networks = [(run.name, run.best) for run in runs if run.best]
    for (first_name, first), (second_name, second) in combinations(best_networks, 2):
        yield first_name, second_name, [compare_networks(first, second, split) for split in SPLITS]


def get_drop_threshold(test: Evaluation) -> float:
    """Return the score drop from validation to `test` above which a warning is reported.

    It is two standard errors for the patient count of `test`, and at least `_MIN_SCORE_DROP`.
    """
    return max(_MIN_SCORE_DROP, 2 * estimate_score_noise(test.patients or test.studies))


def compute_cost_factors(front: Front) -> dict[str, float]:
    """Return, by id, the scaling curve's cost divided by that of each searched point of `front`, at equal test score.

    The scaling curve is the unpruned network's test score against cost over its resolutions, interpolated in log cost.
    A factor above 1 means that the point is cheaper. A point that scores above the curve is compared with the curve's
    best; one below it, or without a test score or cost, is omitted. Validation chose the points, so test scores compare
    them without bias.
    """

    def get_point(candidate: Candidate) -> tuple[float, float] | None:
        """Return the test score of `candidate` and its cost on the budget's axis, or None if either is unknown."""
        score = candidate.test.score if candidate.test else None
        cost = get_cost(candidate, front.budget.cost_axis, "test")
        return (score, cost) if score is not None and cost else None

    curve = list(filter(None, map(get_point, front.scaling_baselines)))
    scores = [score for score, _ in curve]
    costs = [cost for _, cost in curve]
    factors = {}
    for candidate in front.front:
        point = get_point(candidate)
        if curve and point and not candidate.unpruned and (curve_cost := find_cost_at_score(scores, costs, point[0])):
            factors[candidate.id] = curve_cost / point[1]
    return factors
