"""Tables of plain-text cells, for the pages, the terminal and the model card."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from nas.cost.budget import Budget
from nas.cost.cost import Cost
from nas.report import formatting as fmt
from nas.report.comparisons import (
    SPLITS,
    Network,
    classify_pair,
    compare_networks,
    compare_runs,
    compare_with_alternative,
    select_alternatives,
)
from nas.report.runs import RunSummary, get_cost
from nas.report.statements import compute_battery_hours
from nas.run.recommendation import misses_battery_limit
from nas.run.records import Candidate, DataSummary, Front
from nas.scoring.evaluation_results import EvaluationReport, ModelResult
from nas.scoring.records import Baseline, Evaluation, StudyResult, TaskResult
from nas.task import ORDERED, Task
from nas.temporal.battery import PolicyMetrics, ReplayResult
from nas.temporal.capsule import Capsule

MAX_MATRIX_CLASSES = 12  # a task with more has a list of its commonest confusions in place of a confusion matrix
_MAX_ROWS = 40  # of a table with one row for each class or finding
_SHORT_COST_NAMES = {"params": "Params", fmt.ENERGY_PER_STUDY: "Per study"}
_POOLED_METRIC_NAMES = {
    "accuracy": "Accuracy",
    "macro_f1": "Macro-F1",
    "auroc": "AUROC",
    "average_precision": "Avg. precision",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
}
_BATTERY_ROWS: dict[str, Callable[[PolicyMetrics], str]] = {
    "Energy per study, J": lambda metrics: fmt.format_number(metrics.energy_per_study_j),
    "Battery life, hours": lambda metrics: fmt.format_number(metrics.battery_hours),
    "Small intestine sent, mean": lambda metrics: fmt.format_percent(metrics.coverage, 2),
    "… in the worst study": lambda metrics: fmt.format_percent(metrics.worst_coverage, 2),
    "… within the battery life": lambda metrics: fmt.format_percent(metrics.battery_coverage, 2),
    "Delay at entry, mean, s": lambda metrics: fmt.format_number(metrics.entry_delay_s),
    "Delay at entry, worst, s": lambda metrics: fmt.format_number(metrics.worst_entry_delay_s),
    "Frames sent per study": lambda metrics: fmt.format_number(metrics.frames_sent),
    "… of all frames": lambda metrics: fmt.format_percent(metrics.sent_share),
    "Other organs' frames not sent": lambda metrics: fmt.format_percent(metrics.withheld_share),
}


class Table(NamedTuple):
    """Column headers, and rows whose first cell is the row's label."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


class CostColumn(NamedTuple):
    """One cost column of the table of networks. `format_cell` returns a network's value."""

    name: str
    unit: str
    format_cell: Callable[[Candidate], str]


def format_score_cells(network: Network, best: Candidate | None) -> list[str]:
    """Return four cells for `network`: validation score, outcome against `best`, test score and test interval.

    The outcome is on validation, and is empty if `best` is None or is `network`.
    """
    test = network.test
    outcome = classify_pair(network, best) if best and network is not best else ""
    interval = fmt.format_interval(test.interval if test else None)
    return [fmt.format_result_score(network.validation), outcome, fmt.format_result_score(test), interval]


def format_battery_cell(network: Candidate, capsule: Capsule | None) -> str:
    """Return the battery life of `network` in hours, from its replay or else `capsule`; `MISSING` if it is unknown."""
    hours = compute_battery_hours(network.test or network.validation, network.cost, capsule)
    return fmt.MISSING if hours is None else f"{hours:.1f}"


def build_cost_columns(front: Front, capsule: Capsule | None, *, with_counts: bool = True) -> list[CostColumn]:
    """Return a column for each main cost that at least one network of `front` has, and for the budget's cost axis.

    `capsule` gives the battery life of a network without a replay. Unless `with_counts` is true, parameters and MACs
    have columns only if no network has a cost on the target.
    """
    networks = [*front.candidates, *front.rivals]

    def build_column(key: str) -> CostColumn:
        """Return the column for `key`, a key of `COST_LABELS`."""
        name, unit = fmt.COST_LABELS[key]
        return CostColumn(_SHORT_COST_NAMES.get(key, name), unit, lambda network: format_cost_cell(network, key))

    def format_resize(network: Candidate) -> str:
        """Return the part of the latency of `network` that the resize takes, or `MISSING` if it has none."""
        return fmt.format_number((network.cost.resize_ms or None) if isinstance(network.cost, Cost) else None)

    keys = ["sram_kib", "flash_kib"]
    if with_counts or not any(isinstance(network.cost, Cost) for network in networks):
        keys += ["params", "macs"]
    if front.budget.cost_axis not in ("latency_ms", *keys):
        keys.append(front.budget.cost_axis)
    columns = [build_column("latency_ms"), CostColumn("Resize", "ms", format_resize), *map(build_column, keys)]
    columns.append(CostColumn("Battery", "hours", partial(format_battery_cell, capsule=capsule)))
    return [column for column in columns if any(column.format_cell(network) != fmt.MISSING for network in networks)]


def format_cost_cell(network: Network, key: str) -> str:
    """Return the cost `key` of `network` without its unit, after `~` if it is estimated; `MISSING` if unknown."""
    if isinstance(network, Baseline):
        return fmt.MISSING
    is_estimate = isinstance(network.cost, Cost) and network.cost.is_estimate and fmt.COST_LABELS[key].unit
    return ("~" if is_estimate else "") + fmt.format_cost_value(key, get_cost(network, key))


def build_alternative_table(front: Front, best: Candidate, *, with_intervals: bool = True) -> Table:
    """Return the score of `best` minus that of each of its alternatives in `front`, with their costs.

    The differences have their 95% intervals, and the alternatives their test scores, if `with_intervals` is true.
    """
    axis = front.budget.cost_axis
    rows = []
    for other in select_alternatives(front, best):
        name = fmt.get_display_name(other, front)
        if isinstance(other, Baseline):
            name = f"no image: {name}"
        elif other.over_budget:
            name += " (over budget)"
        elif isinstance(other.cost, Cost) and other.cost.is_estimate:
            name += " (estimated cost)"
        comparisons = compare_with_alternative(front, best, other)
        outcomes = [fmt.format_outcome(comparison, with_interval=with_intervals) for comparison in comparisons]
        scores = [fmt.format_result_score(other.test)] if with_intervals else []
        rows.append([name, *outcomes, *scores, format_cost_cell(other, axis)])
    cost_header = ", ".join(
        filter(None, (_SHORT_COST_NAMES.get(axis, fmt.COST_LABELS[axis].name), fmt.COST_LABELS[axis].unit))
    )
    score_headers = ["Its test score"] if with_intervals else []
    return Table(["Best network's score minus that of", "On validation", "On test", *score_headers, cost_header], rows)


def build_run_table(runs: Sequence[RunSummary]) -> Table:
    """Return the scores, latency and battery life of the best network of each of `runs`."""
    rows = []
    for run in runs:
        if best := run.best:
            cells = [best.id, *map(fmt.format_result_score, (best.validation, best.test))]
            cells += [format_cost_cell(best, "latency_ms"), format_battery_cell(best, run.capsule)]
        else:
            cells = ["no front yet", *[fmt.MISSING] * 4]
        rows.append([run.name, *cells])
    return Table(["Run", "Network", "Validation", "Test", "Latency, ms", "Battery, h"], rows)


def build_run_comparison_table(runs: Sequence[RunSummary], *, with_intervals: bool = True) -> Table:
    """Return the score difference between the best networks of each pair of `runs`, with intervals if requested."""
    rows = []
    for first_name, second_name, comparisons in compare_runs(runs):
        outcomes = [fmt.format_outcome(comparison, with_interval=with_intervals) for comparison in comparisons]
        rows.append([f"{first_name} minus {second_name}", *(outcomes if any(comparisons) else ["not comparable"] * 2)])
    return Table(["Best network of", "On validation", "On test"], rows)


def build_cost_table(candidate: Candidate, budget: Budget) -> Table:
    """Return a row for each known cost of `candidate`: its value, its limit in `budget`, and the percentage used.

    Energy per study has a row for each split, and a latency with a resize has one for each of its two parts. The
    battery life has a row if it is limited.
    """
    rows = []
    for key, label in fmt.COST_LABELS.items():
        limit = budget.get_limits().get(key)
        for split in SPLITS if key == fmt.ENERGY_PER_STUDY else SPLITS[:1]:
            if value := get_cost(candidate, key, split):
                name = f"{label.name} ({split})" if key == fmt.ENERGY_PER_STUDY else label.name
                usage = _format_usage(candidate, budget, key) if limit else fmt.MISSING
                rows.append([name, fmt.format_cost(key, value, candidate.cost), fmt.format_cost(key, limit), usage])
        if key == "latency_ms" and isinstance(cost := candidate.cost, Cost) and cost.resize_ms:
            rows.append(["… inference", fmt.format_cost(key, cost.inference_ms), "", ""])
            rows.append(["… resize", fmt.format_cost(key, cost.resize_ms), "", ""])
    if budget.min_battery_hours and (replay := candidate.validation.battery):
        hours = f"{replay.policy.battery_hours:.1f} hours"
        usage = "missed" if misses_battery_limit(candidate, budget) else "met"
        rows.append(["Battery life (validation)", hours, f"at least {budget.min_battery_hours:g} hours", usage])
    return Table(["Cost", "Value", "Limit", "Used"], rows)


def _format_usage(candidate: Candidate, budget: Budget, key: str) -> str:
    """Return the percentage of the limit `key` of `budget` that `candidate` uses, marked if over or unverified."""
    cost = candidate.cost
    value = budget.get_checked_value(cost, key) if isinstance(cost, Cost) else getattr(cost, key)
    fraction = value / budget.get_limits()[key]
    if fraction > 1:
        return f"{fraction:.0%} (over)"
    is_unverified = isinstance(cost, Cost) and key in budget.get_unverified_limits(cost)
    return f"{fraction:.0%} (unverified)" if is_unverified else f"{fraction:.0%}"


def build_score_table(candidate: Candidate) -> Table:
    """Return the validation and test scores of `candidate`, overall and by task, with float scores if it is int8."""
    validation = candidate.validation
    test = candidate.test
    float_cells = _format_float_model_cells(test, test.float_score if test else None)
    rows = [["Score", fmt.format_estimate(validation), fmt.format_estimate(test), *float_cells]]
    tasks = dict.fromkeys([*validation.tasks, *validation.untested, *(test.tasks if test else ())])
    for task in tasks if len(tasks) > 1 else ():
        float_score = test.float_tasks[task].score if test and task in test.float_tasks else None
        float_cells = _format_float_model_cells(test.tasks.get(task) if test else None, float_score)
        rows.append([task, _format_task_estimate(validation, task), _format_task_estimate(test, task), *float_cells])
    if not isinstance(candidate.cost, Cost):
        return Table(["", "Validation", "Test"], [row[:3] for row in rows])
    return Table(["", "Validation, int8", "Test, int8", "Test, float", "int8 − float"], rows)


def _format_task_estimate(evaluation: Evaluation | None, task: str) -> str:
    """Return the score and interval of `task`: `UNTESTED` if `evaluation` lists it so, or `MISSING` if it is absent."""
    if evaluation is None:
        return fmt.MISSING
    return fmt.UNTESTED if task in evaluation.untested else fmt.format_estimate(evaluation.tasks.get(task))


def _format_float_model_cells(int8_result: Evaluation | TaskResult | None, float_score: float | None) -> list[str]:
    """Return two cells: `float_score`, and the score of `int8_result` minus it.

    Both are `MISSING` if either score is unknown.
    """
    if int8_result is None or int8_result.score is None or float_score is None:
        return [fmt.MISSING, fmt.MISSING]
    return [fmt.format_score(float_score), fmt.format_signed(int8_result.score - float_score)]


def build_comparison_table(candidate: Candidate, front: Front, *, with_intervals: bool = True) -> Table:
    """Return the score of `candidate` minus that of each other network of `front`, with the outcome, on each split.

    Dominated finalists are omitted, except the fine-tuning baseline. `with_intervals` adds the 95% intervals.
    """
    finalists = [finalist for finalist in front.finalists if finalist is front.fine_tuning_baseline]
    others: list[Network] = [*front.front, *finalists, *front.references, *front.rivals, *front.baselines]
    rows = []
    for other in (other for other in others if other is not candidate):
        outcomes = [
            fmt.format_outcome(compare_networks(candidate, other, split), with_interval=with_intervals)
            for split in SPLITS
        ]
        rows.append([fmt.get_display_name(other, front), *outcomes])
    return Table(["This network minus", "On validation", "On test"], rows)


def get_task_results(evaluation: Evaluation, tasks: Sequence[Task]) -> dict[str, TaskResult]:
    """Return the results of `evaluation` by row label. An ordered task of `tasks` has one for each decoding method."""
    ordered_names = [task.name for task in tasks if task.kind == ORDERED]
    results: dict[str, TaskResult | None] = {}
    for name, result in evaluation.tasks.items():
        if name in ordered_names and evaluation.decoded:
            results[f"{name}, decoded causally"] = result
            results[f"{name}, raw"] = evaluation.raw_organ
            results[f"{name}, whole-study Viterbi"] = evaluation.viterbi_organ
        else:
            results[name] = result
    return {name: result for name, result in results.items() if result}


def build_metric_table(results: Mapping[str, TaskResult]) -> Table:
    """Return the score and the frame-pooled metrics of each of `results`, whose keys label the rows.

    Rows are sorted by the label up to its first comma. A metric that no result has is omitted.
    """
    keys = [key for key in _POOLED_METRIC_NAMES if any(getattr(item, key) is not None for item in results.values())]
    rows = []
    for name, result in sorted(results.items(), key=lambda item: item[0].partition(",")[0]):
        metrics = [fmt.format_score(getattr(result, key)) for key in keys]
        rows.append([name, fmt.format_score(result.score), *metrics, f"{result.frames:,}"])
    return Table(["Task", "Score", *(_POOLED_METRIC_NAMES[key] for key in keys), "Frames"], rows)


def build_confusion_table(task: str, result: TaskResult) -> Table:
    """Return the commonest pairs of a label and another prediction in `result`, the result of `task`."""
    names = list(result.classes)
    errors = np.array(result.confusion)
    np.fill_diagonal(errors, 0)
    commonest = np.argsort(-errors, axis=None, kind="stable")[: min(_MAX_ROWS // 2, np.count_nonzero(errors))]
    rows = []
    for label, prediction in zip(*np.unravel_index(commonest, errors.shape), strict=True):
        frames = _format_ratio(int(errors[label, prediction]), sum(result.confusion[label]))
        rows.append([names[label], names[prediction], frames])
    return Table([f"{task}, commonest errors: label", "Prediction", "Frames"], rows)


def build_subset_tables(evaluation: Evaluation, noun: fmt.Noun, *, names: bool) -> Iterator[Table]:
    """Yield a table of the lowest recalls by finding if `evaluation` has any, then one of score by capsule system.

    `noun` names the studies. A capsule system's name may hold a serial number, so it is replaced by a number unless
    `names` is true.
    """
    if evaluation.pathologies:
        findings = sorted(evaluation.pathologies.items(), key=lambda item: item[1].recall)[:_MAX_ROWS]
        rows = [
            [name, f"{result.studies:,}", f"{result.frames:,}", fmt.format_percent(result.recall)]
            for name, result in findings
        ]
        yield Table(["Finding, lowest recall first", noun.plural.capitalize(), "Frames", "Recall"], rows)
    if len(evaluation.devices) > 1:
        rows = []
        for number, (name, subset) in enumerate(evaluation.devices.items(), 1):
            counts = [f"{subset.studies:,}", f"{subset.frames:,}"]
            rows.append([name if names else f"system {number}", *counts, fmt.format_score(subset.score)])
        yield Table(["Capsule system", noun.plural.capitalize(), "Frames", "Score"], rows)


def build_study_table(
    studies: Sequence[StudyResult], tasks: Sequence[str], pseudonyms: Mapping[str, str], noun: fmt.Noun
) -> Table:
    """Return a row for each of `studies`, which `noun` names, with its score, any alarm errors and its frame count.

    `tasks` have their own score columns if there are from two to four. A study appears under its name in `pseudonyms`,
    or under its real name if it has none.
    """
    tasks = tasks if 1 < len(tasks) <= 4 else []
    rows = []
    for result in studies:
        scores = [result.score, *map(result.tasks.get, tasks)]
        row = [pseudonyms.get(result.study, result.study), *map(fmt.format_score, scores)]
        if errors := result.alarms:
            row += [
                _format_ratio(errors.false_negatives, errors.anomalies),
                _format_ratio(errors.false_alarms, errors.normal),
            ]
        rows.append([*row, f"{result.frames:,}" if result.frames else fmt.MISSING])
    error_headers = ["False negatives", "False positives"] if any(result.alarms for result in studies) else []
    return Table([noun.singular.capitalize(), "Score", *tasks, *error_headers, "Frames"], rows)


def _format_ratio(count: int | None, total: int | None) -> str:
    """Return `count` and `total` as `3 of 40`, or `MISSING` if `total` is 0 or None."""
    return f"{count:,} of {total:,}" if total else fmt.MISSING


def build_battery_table(replay: ReplayResult) -> Table:
    """Return the energy, coverage and delay in `replay` of the network's policy, sending every frame and a timer.

    Without organ labels there is no timer, and the rows that no policy has a value for are omitted.
    """
    policies = {"This network": replay.policy, "Send every frame": replay.send_all}
    if replay.timer.coverage is not None:
        policies["Timer only"] = replay.timer
    rows = [[name, *map(format_cell, policies.values())] for name, format_cell in _BATTERY_ROWS.items()]
    return Table(["", *policies], [row for row in rows if set(row[1:]) != {fmt.MISSING}])


def build_policy_table(candidate: Candidate, replay: ReplayResult) -> Table:
    """Return the settings of the transmit policy of `candidate`, and its anomaly detection in `replay`."""
    rows = [["Inference energy per study, J", fmt.format_number(replay.inference_per_study_j)]]
    if policy := candidate.operating.policy:
        rows.append(["The network runs on", "every frame" if policy.stride == 1 else f"1 frame in {policy.stride}"])
        if policy.is_triage:
            intervals = dict.fromkeys(str(interval) for interval in policy.send_intervals if interval)
            rows.append(["Normal frames sent", f"1 in {' or '.join(intervals)}"])
        elif policy.decoder:
            rows.append(["Coverage target", fmt.format_percent(policy.coverage, 2)])
    if anomalies := replay.anomalies:
        rows += [
            ["Lesions detected", _format_ratio(anomalies.lesions_detected, anomalies.lesions)],
            ["Lesions sent", _format_ratio(anomalies.lesions_sent, anomalies.lesions)],
            ["False alarms per hour", fmt.format_number(anomalies.false_alarms_per_hour)],
            ["False alarms per 1,000 frames", fmt.format_number(anomalies.false_alarms_per_1000)],
            ["Sensitivity in the small intestine", fmt.format_score(anomalies.inside_sensitivity)],
            ["Specificity in the small intestine", fmt.format_score(anomalies.inside_specificity)],
            ["AUROC in the small intestine", fmt.format_score(anomalies.inside_auroc)],
        ]
    if (baseline := replay.interval_baseline) and baseline.lesions_sent is not None:
        label = f"Lesions sent at equal energy with no network (1 frame in {fmt.format_number(baseline.send_interval)})"
        rows.append([label, fmt.format_number(baseline.lesions_sent)])
    return Table(["Transmit policy", ""], [row for row in rows if row[1] != fmt.MISSING])


def build_stride_table(candidate: Candidate) -> Table:
    """Return the validation score, detections and energy of `candidate` at each frame interval."""
    rows = [
        [
            f"{result.stride} (selected)" if result.stride == candidate.validation.stride else str(result.stride),
            fmt.format_score(result.score),
            fmt.format_score(result.sensitivity),
            _format_ratio(result.lesions_detected, result.lesions),
            fmt.format_number(result.false_alarms_per_hour),
            fmt.format_percent(result.coverage, 2),
            fmt.format_number(result.battery_hours),
            fmt.format_energy_change(result.saving),
        ]
        for result in candidate.validation.strides
    ]
    headers = ["Frame interval", "Score", "Sensitivity", "Lesions detected", "False alarms per hour", "Coverage"]
    headers += ["Battery hours", "Energy against sending all"]
    columns = [index for index in range(len(headers)) if any(row[index] != fmt.MISSING for row in rows)]
    return Table([headers[index] for index in columns], [[row[index] for index in columns] for row in rows])


def build_data_table(data: DataSummary, noun: fmt.Noun) -> Table:
    """Return the size of each split of `data`: in studies, which `noun` names, in frames, and in frames of each class.

    A last row counts the classes beyond `_MAX_ROWS`.
    """
    columns = []
    for split in data.splits.values():
        counts = {noun.plural.capitalize(): split.studies, "Frames": split.frames}
        for task, class_counts in split.tasks.items():
            counts |= {f"{task}: {name}": count for name, count in class_counts.items()}
        columns.append(counts)
    labels = list(dict.fromkeys(label for counts in columns for label in counts))
    rows = [[label, *(f"{counts.get(label, 0):,}" for counts in columns)] for label in labels[:_MAX_ROWS]]
    if omitted := labels[_MAX_ROWS:]:
        totals = [sum(counts.get(label, 0) for label in omitted) for counts in columns]
        rows.append([f"{len(omitted):,} more classes", *(f"{total:,}" for total in totals)])
    return Table(["", *data.splits], rows)


def build_model_score_table(report: EvaluationReport, *, max_task_columns: int = 4) -> Table:
    """Return the models of `report` by score, then its baselines, each compared with the first row.

    Tasks have their own columns if there are from two to `max_task_columns` of them. On too few studies, a difference
    is not called better or worse.
    """
    best = report.ranked[0]
    tasks = list(best.tasks) if 1 < len(best.tasks) <= max_task_columns else []
    rows = []
    for entry in (*report.ranked, *sorted(report.baselines, key=lambda baseline: -baseline.score)):
        row = [entry.name, fmt.format_score(entry.score), fmt.format_interval(entry.interval)]
        row += [fmt.format_score(entry.tasks[task].score) for task in tasks]
        comparison = entry.differences.get(best.name)
        format_cell = fmt.format_difference if best.evaluation.few_studies else fmt.format_outcome
        rows.append([*row, format_cell(comparison) if comparison else ""])
    return Table(["Model", "Score", "95% interval", *tasks, "Minus the first"], rows)


def build_model_cost_table(report: EvaluationReport) -> Table:
    """Return the per-frame costs of the models of `report`. A model with unsupported ops has lower bounds."""
    keys = [key for key in fmt.COST_LABELS if any(getattr(model.cost, key, None) for model in report.models)]

    def format_cell(model: ModelResult, key: str) -> str:
        """Return the cost `key` of `model`, marked `≥` if it has unsupported ops, `(over)` or `(estimated)`."""
        prefix = "≥ " if isinstance(model.cost, Cost) and model.cost.unsupported_ops else ""
        suffix = " (over)" if key in model.over_budget else ""
        if isinstance(model.cost, Cost) and model.cost.is_estimate and fmt.COST_LABELS[key].unit:
            suffix += " (estimated)"
        return prefix + fmt.format_cost(key, getattr(model.cost, key)) + suffix

    rows = [[model.name, *(format_cell(model, key) for key in keys)] for model in report.ranked]
    return Table(["Model", *(fmt.COST_LABELS[key].name for key in keys)], rows)


def build_robustness_table(model: ModelResult) -> Table:
    """Return a row of metrics for each result in the non-empty `model.robustness`, the unperturbed one included.

    Sensitivity and specificity are omitted if the first result has no sensitivity.
    """
    rows = []
    for result in model.robustness:
        name = f"{result.kind}, {result.amount}" if result.strength else "unperturbed"
        change = fmt.format_difference(result.change) if result.change else ""
        rates = map(fmt.format_score, (result.sensitivity, result.specificity))
        rows.append([name, fmt.format_score(result.score), change, *rates])
    headers = ["Frames", "Score", "Change", "Sensitivity", "Specificity"]
    column_count = 3 if model.robustness[0].sensitivity is None else 5
    return Table(headers[:column_count], [row[:column_count] for row in rows])
