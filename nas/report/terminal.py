"""Terminal output of runs and evaluations. A run's summary fits `MAX_LINES` lines of 80 columns."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rich.console import Console, Group, RenderableType

from nas.cost.budget import Budget
from nas.cost.cost import Cost
from nas.data.verification import SPLIT_NOT_VERIFIED, SPLIT_VERIFIED
from nas.report import formatting as fmt
from nas.report import tables
from nas.report.comparisons import compare_networks
from nas.report.console import render_item, render_line, render_table, render_topics, render_warning_list
from nas.report.evaluation_summary import summarize_evaluation
from nas.report.privacy import format_warnings
from nas.report.runs import RunSummary, find_trial_front, get_pick_names, quote_path
from nas.report.summary import DecisionSummary, build_decision_summary, summarize_search
from nas.run.log import Trial
from nas.run.records import Candidate, Front
from nas.scoring.evaluation_results import EvaluationReport

MAX_LINES = 40
_MAX_TRIAL_ROWS = 12
_MIN_ROWS = 3  # that a table keeps before any warning is omitted
_SUMMARIZED_CODES = (SPLIT_VERIFIED, SPLIT_NOT_VERIFIED)  # warnings of a model that the summary repeats
_RESULT_COLUMNS = 6  # the most columns of costs that fit beside the scores


class _RowLimits(NamedTuple):
    """The most rows to show of each part of a summary. None shows all."""

    networks: int | None = None
    comparisons: int | None = None
    warnings: int | None = None


def print_runs(runs: Sequence[RunSummary], page_path: Path, *, verbose: bool = False) -> None:
    """Print the summary of one of `runs`, or the comparison of several, then `page_path` and the next command.

    Rows are omitted, least important first, until the output fits `MAX_LINES`. If `verbose` is true, none is omitted,
    and the details of each run come first.
    """
    console = Console(highlight=False)
    decisions = [build_decision_summary(run.front, run.capsule) if run.front else None for run in runs]
    footer = [render_line(f"Report: {page_path}"), render_line(f"Next: {_suggest_next_step(runs, decisions)}")]

    def render_summary(limits: _RowLimits) -> RenderableType:
        """Return the summary of `runs` within `limits`."""
        return (
            _render_run(runs[0], decisions[0], limits) if len(runs) == 1 else _render_overlay(runs, decisions, limits)
        )

    if verbose:
        for run, decision in zip(runs, decisions, strict=True):
            console.print(Group(*_render_details(run), ""))
            if len(runs) > 1:
                console.print(Group(_render_run(run, decision, _RowLimits()), ""))
        console.print(render_summary(_RowLimits()))
    else:
        footer_height = sum(-(-line.cell_len // console.width) for line in footer)
        console.print(_shrink_to_fit(console, render_summary, MAX_LINES - footer_height))
    for line in footer:
        console.print(line, soft_wrap=True)  # a command must stay on one line to be copied


def _shrink_to_fit(console: Console, render: Callable[[_RowLimits], RenderableType], height: int) -> RenderableType:
    """Return the fullest result of `render` that takes at most `height` lines on `console`, or else the shortest."""
    sequence = [_RowLimits(count) for count in range(MAX_LINES // 2, _MIN_ROWS, -1)]
    sequence += [_RowLimits(_MIN_ROWS, _MIN_ROWS, count) for count in range(MAX_LINES // 2, 0, -1)]
    sequence.append(_RowLimits(1, 1, 1))

    def does_fit(limits: _RowLimits) -> bool:
        """Return whether the summary within `limits` is short enough."""
        return len(console.render_lines(render(limits), pad=False)) <= height

    index = 0 if does_fit(sequence[0]) else bisect_left(sequence, True, hi=len(sequence) - 1, key=does_fit)
    return render(sequence[index])


def _suggest_next_step(runs: Sequence[RunSummary], decisions: Sequence[DecisionSummary | None]) -> str:
    """Return the command that exports the recommended network of `runs` with the highest validation score.

    Only runs that are comparable with the first such run count. If no run has a recommended network, the result
    is the advice of the first of `decisions`.
    """
    choices = [
        (run, run.best) for run in runs if run.best and run.front and run.front.recommendation.reason == "selected"
    ]
    if choices:
        comparable = [choice for choice in choices[1:] if compare_networks(choices[0][1], choice[1])]
        run, best = max([choices[0], *comparable], key=lambda choice: choice[1].validation.score or 0)
        return f"nas export {quote_path(run.path)} --pick {best.id} --out {quote_path(run.path / 'export')}"
    advice = (decision.next_step for decision in decisions if decision)
    return next(advice, "Wait for the run to finish, or repeat its command if it has stopped.")


def _render_run(run: RunSummary, decision: DecisionSummary | None, limits: _RowLimits) -> RenderableType:
    """Return the front of `run`, its `decision` and its comparisons within `limits`, or else its best trials."""
    title = ", ".join(filter(None, (run.format_progress(), f"costs on {run.budget.target.name}")))
    parts: list[RenderableType] = [render_line(f"{run.name}: {title}", "bold")]
    if not (run.front and decision):
        parts.append(render_line("This run has no front yet: no finalist has been trained or tested.", "yellow"))
        return Group(*parts, render_trials(run.trials, run.budget, simulated=run.metadata.simulated))
    if run.best:
        parts += [_render_front(run, run.front, limits.networks), ""]
    parts.append(render_line(decision.headline.text, "bold yellow" if decision.headline.is_warning else "bold green"))
    parts.append(render_topics({label: [render_line(text)] for label, text in decision.facts.items()}))
    warnings = [fmt.SIMULATED_WARNING] if run.front.simulated else []
    parts += _render_warnings([*warnings, *(item.text for item in decision.caveats)], limits.warnings)
    if run.best:
        parts += _render_comparisons(tables.build_alternative_table(run.front, run.best, with_intervals=False), limits)
    return Group(*parts, "")


def _render_front(run: RunSummary, front: Front, max_rows: int | None) -> RenderableType:
    """Return a table of at most `max_rows` points of `front`, the front of `run`, with a legend.

    The picks are kept first, then the points with the highest scores.
    """
    pick_names = get_pick_names(front)
    by_priority = sorted(
        front.front,
        key=lambda point: (point is not run.best, point.id not in pick_names, -(point.validation.score or 0)),
    )
    shown_ids = {point.id for point in by_priority[:max_rows]}
    points = [point for point in front.front if point.id in shown_ids]
    notes = {point.id: pick_names.get(point.id, ["unpruned" if point.unpruned else ""])[0] for point in points}
    if len(front.front) == 1:
        return _render_networks(run, front, points, {})
    legend = "The Pareto front: no other network is cheaper and clearly better on validation."
    if len(points) < len(front.front):
        legend = f"{len(points)} of the {len(front.front)} networks of the Pareto front; --verbose lists all."
    return Group(_render_networks(run, front, points, notes), render_line(legend, "dim"))


def _render_networks(
    run: RunSummary, front: Front, networks: Sequence[Candidate], notes: dict[str, str]
) -> RenderableType:
    """Return a table of the scores and costs of `networks`, networks of `run` and its `front`, with `notes` by id."""
    columns = tables.build_cost_columns(front, run.capsule, with_counts=False)[:_RESULT_COLUMNS]
    headers = ["Network", "Input\npx", "Val.\nscore", "Test\nscore"]
    headers += [f"{column.name}\n{column.unit}".strip() for column in columns]
    rows = []
    for network in networks:
        resolution = str(network.architecture.resolution) if network.architecture else fmt.MISSING
        scores = map(fmt.format_result_score, (network.validation, network.test))
        name = f"{network.id} {notes.get(network.id, '')}".strip()
        rows.append([name, resolution, *scores, *(column.format_cell(network) for column in columns)])
    styles = ["bold" if network is run.best else "" for network in networks]
    return render_table(tables.Table(headers, rows), styles=styles)


def _render_warnings(texts: Sequence[str], max_count: int | None) -> Iterator[RenderableType]:
    """Yield a list of at most `max_count` of the warnings `texts`, and the count of the others; nothing for none."""
    shown_texts = list(texts[:max_count])
    if len(shown_texts) < len(texts):
        shown_texts.append(f"{fmt.format_count(len(texts) - len(shown_texts), 'more warning')}: see --verbose.")
    if shown_texts:
        yield render_warning_list(shown_texts)


def _render_comparisons(table: tables.Table, limits: _RowLimits) -> Iterator[RenderableType]:
    """Yield the rows of the comparison `table` that `limits` allows, and a legend; nothing if it has no rows."""
    if table.rows:
        yield ""
        yield render_table(table._replace(rows=table.rows[: limits.comparisons]))
        yield render_line(fmt.TIE_DEFINITION, "dim")


def _render_overlay(
    runs: Sequence[RunSummary], decisions: Sequence[DecisionSummary | None], limits: _RowLimits
) -> RenderableType:
    """Return the best network of each of `runs`, their differences and the warnings of `decisions`, within `limits`."""
    overview = tables.build_run_table(runs)
    row_count = max(limits.networks, len(runs)) if limits.networks and limits.networks > 1 else limits.networks
    parts: list[RenderableType] = [render_line(f"The best network of each of {len(runs)} runs", "bold")]
    parts.append(render_table(overview._replace(rows=overview.rows[:row_count]), text_column_count=2))
    parts += _render_comparisons(tables.build_run_comparison_table(runs, with_intervals=False), limits)
    run_names_by_warning: dict[str, list[str]] = {}
    for run, decision in zip(runs, decisions, strict=True):
        texts = [fmt.SIMULATED_WARNING] if run.metadata.simulated else []
        texts += [item.text for item in (decision.headline, *decision.caveats) if item.is_warning] if decision else []
        for text in texts:
            run_names_by_warning.setdefault(text, []).append(run.name)
    warnings = [f"{', '.join(names)}: {text}" for text, names in run_names_by_warning.items()]
    return Group(*parts, *_render_warnings(warnings, limits.warnings), "")


def _render_details(run: RunSummary) -> Iterator[RenderableType]:
    """Yield what the summary of `run` omits: its other networks, the best's scores and costs, and all warnings."""
    front = run.front
    yield render_line(f"Details of {run.name}", "bold")
    if front and (others := [*front.finalists, *front.references, *front.rivals]):
        yield render_line("Networks that are not on the front:")
        yield _render_networks(run, front, others, {network.id: "*" for network in others if network.over_budget})
        for network in others:
            remarks = [fmt.get_display_name(network, front), fmt.describe_violations(network, front.budget)]
            if text := "; ".join(remark for remark in remarks if remark not in ("", network.id)):
                yield render_line(f"{network.id}: {text}.", "dim")
    if front and (best := run.best):
        yield render_line(f"The best network, {fmt.format_name_and_id(best, front)}:", "bold")
        for table in (tables.build_score_table(best), tables.build_cost_table(best, front.budget)):
            yield Group(render_table(table), "")
        yield Group(render_table(tables.build_comparison_table(best, front, with_intervals=False)), "")
        yield render_topics({topic: map(render_item, items) for topic, items in summarize_search(front).items()})
        notes = [f"{name}: {definition}." for name, definition in fmt.PICK_DEFINITIONS.items()]
        notes += [
            fmt.describe_folds(best.validation),
            fmt.describe_cost_model(front.budget) if isinstance(best.cost, Cost) else "",
        ]
        yield from (render_line(note, "dim") for note in notes if note)
    for text in format_warnings(run.metadata.warnings, names=True):
        yield render_line(text, "dim")


def render_trials(trials: Sequence[Trial], budget: Budget, *, simulated: bool = False) -> RenderableType:
    """Return a table of the non-dominated `trials` on the cost axis of `budget`. `simulated` marks its title.

    It has at most `_MAX_TRIAL_ROWS` evenly spaced rows, cheapest first. If no trial has a score, the result is one line
    that says so, with the last error if any.
    """
    trial_front = find_trial_front(trials)
    if not trial_front:
        errors = [trial.error for trial in trials if trial.error]
        return render_line("No trial has a score yet." + (f" The last error: {errors[-1]}" if errors else ""), "dim")
    title = "Front so far (simulated data)" if simulated else "Front so far"
    if (point_count := len(trial_front)) > _MAX_TRIAL_ROWS:
        title += f", {_MAX_TRIAL_ROWS} of {point_count} points"
        trial_front = [trial_front[row * (point_count - 1) // (_MAX_TRIAL_ROWS - 1)] for row in range(_MAX_TRIAL_ROWS)]
    axis = budget.cost_axis
    keys = list(dict.fromkeys(["latency_ms", "sram_kib", "params", "macs", axis]))
    headers = ["Trial", "Input\npx", "Proxy\nscore", *("\n".join(fmt.COST_LABELS[key]).strip() for key in keys)]
    rows = []
    for trial in trial_front:
        values = [trial.cost_value if key == axis else getattr(trial.cost, key) for key in keys]
        costs = map(fmt.format_cost_value, keys, values, strict=True)
        rows.append([trial.id, str(trial.architecture.resolution), fmt.format_score(trial.score), *costs])
    legend = render_line("A proxy score is from brief training, and a sample of the validation frames.", "dim")
    return Group(render_line(title, "bold"), render_table(tables.Table(headers, rows)), legend)


def print_evaluation(report: EvaluationReport) -> None:
    """Print the warnings of `report` with their private details, then its scores and its summary."""
    console = Console(highlight=False)
    warnings = list(report.warnings)
    for model in report.models:
        warnings += [
            warning.add_prefix(f"{model.name}: ") for warning in model.warnings if warning.code not in _SUMMARIZED_CODES
        ]
    warnings += [exclusion for exclusion in report.exclusions if exclusion.private_details]
    for text in format_warnings(warnings, names=True):
        console.print(render_line(text, "dim"), soft_wrap=True)
    console.print(Group("", render_table(tables.build_model_score_table(report, max_task_columns=0)), ""))
    if report.simulated:
        console.print(render_line(fmt.SIMULATED_WARNING, "bold yellow"))
    summary = summarize_evaluation(report)
    console.print(render_topics({topic: map(render_item, items) for topic, items in summary.items()}))
