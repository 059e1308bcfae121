"""The contents of the Pareto plot. The static and the interactive plot both draw this data, so they always agree."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Literal, NamedTuple

from nas.cost.cost import Cost
from nas.errors import UserError
from nas.report import formatting as fmt
from nas.report.comparisons import SPLITS, Network
from nas.report.runs import RunSummary, find_trial_front, get_cost, get_pick_names
from nas.report.statements import format_names
from nas.run.log import Trial
from nas.run.records import Candidate, CountedCost, Front
from nas.scoring.records import Evaluation, TaskResult
from nas.settings import suggest_name

PointKind = Literal["trial", "trial_front", "finalist", "front", "reference", "rival", "over_budget"]
_LEGEND: dict[PointKind, str] = {
    "front": "Pareto front: no network is cheaper and clearly better. Bars are 95% intervals.",
    "finalist": "Finalist: trained and scored, but not on the front",
    "rival": "Rival: your own model",
    "reference": "Reference: shown for comparison only",
    "over_budget": "Over budget",
    "trial_front": "Front so far, from brief training",
    "trial": "Trial: briefly trained, with a proxy score",
}
_PANEL_TITLES = {"validation": "Validation: selects the front", "test": "Test: selects nothing"}
_MAX_TASK_AXES = 12
# The Okabe-Ito palette, which is safe for colour-blind readers.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
GREY = "#667080"
RED = "#b3261e"
_PURPLE = "#7b3fa0"
# In an overlay, colour identifies the run. With one run, it distinguishes these kinds from the front.
_KIND_COLOURS: dict[PointKind, str] = {"trial": GREY, "reference": "#1c2430", "rival": _PURPLE, "over_budget": RED}


class Score(NamedTuple):
    """A score, with the bounds of its 95% interval if it has one."""

    value: float
    low: float | None = None
    high: float | None = None


Scores = dict[str, list[Score | None]]  # by split, in the order of `PlotData.score_axes`


@dataclass(frozen=True)
class PlotPoint:
    """One network on the plot."""

    run_index: int
    id: str
    name: str
    kind: PointKind
    label: str  # drawn next to the point if there is free space
    label_priority: int  # labels are placed from the highest priority down
    costs: dict[str, dict[str, float]]  # by split and cost key
    scores: Scores
    tooltip_lines: dict[str, list[str]]  # by split
    unpruned: bool = False  # it is on the scaling curve of its run


@dataclass(frozen=True)
class ReferenceLine:
    """A horizontal line at the score of an image-free baseline or of a rival."""

    label: str
    scores: Scores
    colour: str = GREY


@dataclass(frozen=True)
class CostAxis:
    """A logarithmic axis, with labelled limits. `bounds` span the front, and `full_bounds` every point."""

    name: str
    title: str
    bounds: tuple[float, float]
    full_bounds: tuple[float, float]
    limits: list[tuple[float, str]]


@dataclass(frozen=True)
class ScoreAxis:
    """A linear axis for the overall score, or for the score of one task. Its bounds are as in `CostAxis`."""

    name: str
    title: str
    bounds: tuple[float, float]
    full_bounds: tuple[float, float]


@dataclass(frozen=True)
class RunStyle:
    """The legend entry of a run. Its front is drawn as a step line only against `cost_axis`."""

    name: str
    colour: str
    cost_axis: str


@dataclass(frozen=True)
class PlotData:
    """Everything that a Pareto plot of one or more runs shows."""

    runs: list[RunStyle]
    points: list[PlotPoint]
    reference_lines: list[ReferenceLine]
    cost_axes: dict[str, CostAxis]
    default_axis: str | None  # None if there are no points
    score_axes: list[ScoreAxis]  # the overall score, then each task if there are several
    panel_titles: dict[str, str]  # by split
    legend: dict[PointKind, str]
    scaling_curve_label: str  # empty if no run has a scaling curve
    kind_colours: dict[PointKind, str]  # these override the run's colour
    omissions: dict[str, list[str]]  # sentences on the networks that cannot be drawn, by cost key and score axis
    simulated: bool
    warnings: list[str]


def build_plot_data(runs: Sequence[RunSummary], *, axis: str | None = None) -> PlotData:
    """Return the points, lines, axes and warnings of the Pareto plot that overlays `runs`.

    The initial cost axis is `axis`. If that is None, it is the first run's cost axis or else MACs, provided that every
    point but the rivals has it, and else the first cost that any point has.

    Raises:
        UserError: No network has a value for `axis`.
    """
    tasks = list(dict.fromkeys(task.name for run in runs for task in run.metadata.tasks))
    tasks = tasks if 1 < len(tasks) <= _MAX_TASK_AXES else []
    points = [point for index, run in enumerate(runs) for point in _build_points(index, run, tasks)]
    lines = _build_reference_lines(runs, points, tasks)
    cost_axes = {key: _build_cost_axis(key, runs, points) for key in fmt.COST_LABELS if _collect_costs(points, key)}
    if axis and cost_axes and axis not in cost_axes:
        raise UserError(
            f"axis: no network in {runs[0].path} has a value for {axis}; {suggest_name(axis, list(cost_axes))}"
        )
    run_points = [point for point in points if point.kind != "rival"]
    preferred_keys = [key for key in (runs[0].budget.cost_axis, "macs") if key in cost_axes]
    complete_keys = [key for key in preferred_keys if all(key in point.costs["validation"] for point in run_points)]
    definitions = {fmt.describe_score(run.budget, run.metadata.tasks) for run in runs}
    title = f"Score: {definitions.pop()}" if len(definitions) == 1 else "Score, as each run defines it"
    score_axes = [_build_score_axis("All tasks", title, points, 0)]
    for index, task in enumerate(map(fmt.sanitize_text, tasks), 1):
        score_axes.append(_build_score_axis(task, f"Score on {task}", points, index))
    titles = {split: _PANEL_TITLES[split] for split in SPLITS if any(split in point.scores for point in points)}
    is_mixed = len({run.metadata.simulated for run in runs}) > 1
    names = [f"{run.name} (simulated)" if is_mixed and run.metadata.simulated else run.name for run in runs]
    return PlotData(
        runs=list(map(RunStyle, names, cycle(PALETTE), (run.budget.cost_axis for run in runs))),
        points=points,
        reference_lines=lines,
        cost_axes=cost_axes,
        default_axis=(axis or [*complete_keys, *cost_axes][0]) if cost_axes else None,
        score_axes=score_axes,
        panel_titles=titles if any(run.front for run in runs) else {"validation": "Validation sample: no front yet"},
        legend={kind: text for kind, text in _LEGEND.items() if any(point.kind == kind for point in points)},
        scaling_curve_label=_describe_scaling_curve(runs),
        kind_colours=_KIND_COLOURS if len(runs) == 1 else {},
        omissions={key: _describe_omissions(runs, run_points, key, score_axes) for key in cost_axes},
        simulated=any(run.metadata.simulated for run in runs),
        warnings=list(_generate_warnings(runs)),
    )


def _describe_scaling_curve(runs: Sequence[RunSummary]) -> str:
    """Return the legend entry of the scaling curves of `runs`, or an empty string if none has one."""
    architectures = [network.architecture for run in runs for network in run.candidates if network.unpruned]
    names = dict.fromkeys(fmt.BACKBONE_NAMES[item.backbone] for item in architectures if item)
    return f"Scaling curve: {' or '.join(names)}, unpruned, at each resolution" if names else ""


def _build_points(run_index: int, run: RunSummary, tasks: Sequence[str]) -> Iterator[PlotPoint]:
    """Yield a point for each scored trial of `run`, then for each of its candidates and rivals.

    Without a front, non-dominated trials have the kind `trial_front`. A candidate that exceeds the budget has the kind
    `over_budget`. `run_index` is the run's index in the plot, and `tasks` names the per-task score axes.
    """
    front_ids = set() if run.front else {trial.id for trial in find_trial_front(run.trials)}
    for trial in run.scored_trials:
        point = _build_trial_point(run_index, trial, run.budget.cost_axis, tasks)
        yield replace(point, kind="trial_front", label=trial.id) if trial.id in front_ids else point
    if front := run.front:
        groups: dict[PointKind, list[Candidate]] = {"finalist": front.finalists, "reference": front.references}
        groups |= {"rival": front.rivals, "front": front.front}
        for group, candidates in groups.items():
            for candidate in candidates:
                kind: PointKind = "over_budget" if candidate.over_budget and group != "rival" else group
                yield _build_candidate_point(run_index, front, candidate, kind, tasks)


def _build_trial_point(run_index: int, trial: Trial, cost_axis: str, tasks: Sequence[str]) -> PlotPoint:
    """Return an unlabelled, validation-only point with the proxy scores of `trial`, overall and on each of `tasks`.

    Its cost on `cost_axis` is `trial.cost_value`. Unknown and zero costs are omitted.
    """
    values = {key: getattr(trial.cost, key, None) for key in fmt.COST_LABELS} | {cost_axis: trial.cost_value}
    costs = {key: value for key, value in values.items() if value}
    scores = [None if value is None else Score(value) for value in (trial.score, *map(trial.tasks.get, tasks))]
    tooltip_lines = {"validation": [trial.architecture.format_description(), *_format_cost_lines(costs, trial.cost)]}
    return PlotPoint(
        run_index, trial.id, trial.id, "trial", "", 0, {"validation": costs}, {"validation": scores}, tooltip_lines
    )


def _build_candidate_point(
    run_index: int, front: Front, candidate: Candidate, kind: PointKind, tasks: Sequence[str]
) -> PlotPoint:
    """Return the point of `candidate` in `front`, with its costs, tooltips and scores (overall, then `tasks`) by split.

    The label priority is 2 for the best candidate; 1 for another pick, the fine-tuning baseline, or a `kind` other than
    `front` and `finalist`; and else 0. A pruned finalist with priority 0 has no label.
    """
    name = fmt.get_display_name(candidate, front)
    pick_names = get_pick_names(front)
    picks = pick_names.get(candidate.id, [])
    is_comparator = kind not in ("front", "finalist") or candidate is front.fine_tuning_baseline
    priority = 2 if "best" in picks else int(bool(picks) or is_comparator)
    label = f"{name} ({picks[0]})" if picks and len(pick_names) > 1 else name
    if candidate.unpruned and candidate.architecture and "best" not in picks:  # the legend names the network
        label = f"unpruned, {candidate.architecture.resolution} px"
    elif isinstance(candidate.cost, Cost) and candidate.cost.is_estimate:
        label = f"{name} (estimated)"
    elif kind == "finalist" and not priority:
        label = ""
    remarks = [
        candidate.architecture.format_description() if candidate.architecture else "",
        "" if isinstance(candidate.cost, Cost) else "no target cost",
        fmt.describe_violations(candidate, front.budget),
    ]
    costs = {}
    tooltip_lines = {}
    for split in SPLITS:
        costs[split] = {key: value for key in fmt.COST_LABELS if (value := get_cost(candidate, key, split))}
        tooltip_lines[split] = [*filter(None, remarks), *_format_cost_lines(costs[split], candidate.cost)]
    scores = _collect_scores(candidate, tasks)
    return PlotPoint(
        run_index, candidate.id, name, kind, label, priority, costs, scores, tooltip_lines, candidate.unpruned
    )


def _format_cost_lines(values: dict[str, float], cost: Cost | CountedCost) -> list[str]:
    """Return a `Name: value unit` tooltip line for each cost key in `values`, with the caveats recorded in `cost`."""
    return [f"{fmt.COST_LABELS[key].name}: {fmt.format_cost(key, value, cost)}" for key, value in values.items()]


def _collect_costs(points: Sequence[PlotPoint], key: str) -> list[float]:
    """Return every value of the cost `key` among `points`, one per point and split that has it."""
    return [costs[key] for point in points for costs in point.costs.values() if key in costs]


def _collect_scores(network: Network, tasks: Sequence[str]) -> Scores:
    """Return, for each evaluated split of `network`, its overall score and then that of each of `tasks`, or None."""
    scores: Scores = {}
    for split, evaluation in zip(SPLITS, (network.validation, network.test), strict=True):
        if evaluation:
            scores[split] = [_get_score(evaluation), *(_get_score(evaluation.tasks.get(task)) for task in tasks)]
    return scores


def _get_score(result: Evaluation | TaskResult | None) -> Score | None:
    """Return the score of `result` with its interval if any, or None if `result` is None or has no score."""
    if result is None or result.score is None:
        return None
    return Score(result.score, result.interval.low, result.interval.high) if result.interval else Score(result.score)


def _filter_scores(items: Sequence[PlotPoint | ReferenceLine], axis_index: int) -> list[Score]:
    """Return the scores that `items` have on the score axis `axis_index`, on any split.

    Axis 0 is the overall score, and the others are the tasks' scores.
    """
    return [score for item in items for scores in item.scores.values() if (score := scores[axis_index])]


def _describe_omissions(
    runs: Sequence[RunSummary], points: Sequence[PlotPoint], key: str, score_axes: Sequence[ScoreAxis]
) -> list[str]:
    """Return one text for each of `score_axes`, naming the `points` that lack that score or the cost `key`.

    If all points of one of `runs` lack it, the text names the run. Trials of kind `trial` are not named. The text is
    empty if there is nothing to name.
    """
    cost_name = f"value for {fmt.get_cost_noun(key)}"
    texts = []
    for index, score_axis in enumerate(score_axes):
        sentences = []
        for run_index, run in enumerate(runs):
            run_points = [point for point in points if point.run_index == run_index]
            without_cost = [point for point in run_points if not _collect_costs([point], key)]
            without_score = [point for point in run_points if not _filter_scores([point], index)]
            score_name = f"score on {score_axis.name}" if index else "score"
            for missing, omitted in ((cost_name, without_cost), (score_name, without_score)):
                if omitted and len(omitted) == len(run_points):
                    sentences.append(f"{run.name} is not shown: it has no {missing}.")
                elif names := [point.name for point in omitted if point.kind != "trial"]:
                    sentences.append(f"Not shown, with no {missing}: {fmt.format_list(names)} of {run.name}.")
        texts.append(" ".join(sentences))
    return texts


def _build_reference_lines(
    runs: Sequence[RunSummary], points: Sequence[PlotPoint], tasks: Sequence[str]
) -> list[ReferenceLine]:
    """Return lines for the image-free baselines, and for the rivals, whose cost may be unknown.

    Only the strongest baseline of each run has a line, and runs on the same studies share one line.
    The rivals are taken from `points`. A line's scores are, by split, the overall score and then one per `tasks` entry.
    """
    is_overlay = len(runs) > 1
    lines: list[ReferenceLine] = []
    lines_named_by_run = []
    for run in runs:
        baselines = sorted(run.front.baselines if run.front else [], key=lambda item: item.validation.score or 0)
        for baseline in baselines[-1:]:
            line = ReferenceLine(f"No image, {fmt.sanitize_text(baseline.label)}", _collect_scores(baseline, tasks))
            if line not in lines:
                lines.append(line)
                lines_named_by_run.append(replace(line, label=f"No image ({run.name})"))
    if is_overlay and len(lines) > 1:
        lines = lines_named_by_run
    for point in points:
        if point.kind == "rival":
            suffix = f" ({runs[point.run_index].name})" if is_overlay else ""
            lines.append(ReferenceLine(f"Rival, {point.name}{suffix}", point.scores, _PURPLE))
    return lines


def _select_focus(points: Sequence[PlotPoint]) -> list[PlotPoint]:
    """Return the `points` that the plot is scaled to: all but trials, dominated finalists and over-budget references.

    The scaling curve and each run's best network are always among them.
    """
    kinds = ("front", "trial_front", "rival", "reference")
    return [point for point in points if point.kind in kinds or point.unpruned or point.label_priority == 2]


def _build_score_axis(name: str, title: str, points: Sequence[PlotPoint], axis_index: int) -> ScoreAxis:
    """Return the axis `name`, titled `title`, of the scores that `points` have at `axis_index`.

    Axis 0 is the overall score, and the others are the tasks' scores.
    """
    all_scores = _filter_scores(points, axis_index)
    focus_scores = _filter_scores(_select_focus(points), axis_index) or all_scores
    return ScoreAxis(name, title, _compute_score_bounds(focus_scores), _compute_score_bounds(all_scores))


def _compute_score_bounds(scores: Sequence[Score]) -> tuple[float, float]:
    """Return the padded (low, high) of `scores`, or (0, 1) for none.

    Wide intervals would flatten the front, so they extend the bounds by a quarter of the scores' range or 0.05.
    """
    if not scores:
        return 0, 1
    low = min(score.value for score in scores)
    high = max(score.value for score in scores)
    reach = max((high - low) / 4, 0.05)
    values = [value for score in scores for value in score if value is not None]
    low = max(min(values), low - reach)
    high = min(max(values), high + reach)
    margin = max(high - low, 0.02) * 0.08
    return low - 1.5 * margin, high + margin


def _compute_cost_bounds(costs: Sequence[float], limits: Iterable[float], reach: float) -> tuple[float, float]:
    """Return the padded (low, high) of `costs`, and of the `limits` that are at most `reach` times the highest."""
    values = [*costs, *(limit for limit in limits if limit <= reach * max(costs))]
    margin = max(max(values) / min(values), 2) ** 0.08
    return min(values) / margin, max(values) * margin


def _build_cost_axis(key: str, runs: Sequence[RunSummary], points: Sequence[PlotPoint]) -> CostAxis:
    """Return the padded logarithmic axis of the cost `key`, which one of `points` must have, with the limits of `runs`.

    The bounds include a limit up to twice the highest cost, and the full bounds one up to ten times. Limits are in
    ascending order. Labels that would overlap are merged into the lower limit's, and the upper one is empty.
    """
    run_names_by_limit: dict[float, list[str]] = {}
    for run in runs:
        if limit := run.budget.get_limits().get(key):
            run_names_by_limit.setdefault(limit, []).append(run.name)
    limits = []
    for limit, names in sorted(run_names_by_limit.items()):
        suffix = f" ({', '.join(names)})" if len(names) < len(runs) else ""
        limits.append((limit, f"Limit {fmt.format_cost(key, limit)}{suffix}"))
    all_costs = _collect_costs(points, key)
    low, high = _compute_cost_bounds(_collect_costs(_select_focus(points), key) or all_costs, run_names_by_limit, 2)
    for index in reversed(range(1, len(limits))):
        (lower, lower_label), (upper, upper_label) = limits[index - 1 : index + 1]
        if lower > high or upper / lower < (high / low) ** 0.04:  # the labels would overlap, so merge them
            limits[index - 1] = (lower, f"{lower_label}, {upper_label.removeprefix('Limit ')}")
            limits[index] = (upper, "")
    full_bounds = _compute_cost_bounds(all_costs, run_names_by_limit, 10)
    return CostAxis(fmt.COST_LABELS[key].name, _format_axis_title(key, runs), (low, high), full_bounds, limits)


def _format_axis_title(key: str, runs: Sequence[RunSummary]) -> str:
    """Return the axis title of the cost `key`: its name and, unless it is a count, its unit and the targets of `runs`.

    Latency adds each target's model uncertainty, and energy adds `(assumed power)` where that applies.
    """
    name, unit = fmt.COST_LABELS[key]
    if not unit:
        return name
    costs_by_target: dict[str, list[Cost]] = {}
    for run in runs:
        networks: list[Trial | Candidate] = [*run.scored_trials, *run.candidates]
        for network in networks + (run.front.rivals if run.front else []):
            if isinstance(network.cost, Cost):
                costs_by_target.setdefault(fmt.sanitize_text(run.budget.target.name), []).append(network.cost)
    if key == "latency_ms":
        targets = [f"{target} ({fmt.format_latency_error(costs[0])})" for target, costs in costs_by_target.items()]
        has_resize = any(cost.resize_ms for costs in costs_by_target.values() for cost in costs)
        return f"{name}{' with the resize' if has_resize else ''}, {unit}, on " + "\nand ".join(targets)
    is_assumed = any(cost.energy_assumed for costs in costs_by_target.values() for cost in costs)
    suffix = " (assumed power)" if is_assumed and key.startswith("energy") else ""
    return f"{name}, {unit}, on {' and '.join(costs_by_target)}{suffix}"


def _generate_warnings(runs: Sequence[RunSummary]) -> Iterator[str]:
    """Yield the warnings for the plot of `runs`, from the first candidate of each.

    They cover too few studies, scores that ignore the frame interval, untested tasks, and runs that are not comparable.
    """
    candidates = [run.candidates[0] for run in runs if run.candidates]
    validations = [candidate.validation for candidate in candidates]
    tests = [candidate.test for candidate in candidates if candidate.test]
    if any(evaluation.few_studies for evaluation in validations + tests):
        yield f"Too few {fmt.get_study_noun(runs[0].metadata.warnings).plural} for reliable intervals."
    if any(validation.stride is None for validation in validations):
        yield "Scored on every frame, regardless of the firmware's frame interval."
    if untested := dict.fromkeys(task for test in tests for task in test.untested):
        yield f"Untested: {format_names(list(map(fmt.sanitize_text, untested)))}."
    all_counts = [validation.counts for validation in validations if validation.counts]
    protocols = {(counts.key, counts.metric, tuple(counts.weights.items())) for counts in all_counts}
    if len(protocols) > 1 or any(run.metadata.data.splits != runs[0].metadata.data.splits for run in runs):
        yield "These runs were scored on different frames or with different metrics, so scores are not comparable."
