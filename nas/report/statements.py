"""Sentences about one model's results, which the summaries of runs and of evaluations share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from nas.cost.budget import Budget
from nas.cost.cost import Cost, CountedCost
from nas.cost.profile import describe_unverified_limits
from nas.report import formatting as fmt
from nas.scoring.records import Evaluation, Requirement
from nas.task import ALARM, Task, find_task
from nas.temporal.capsule import Capsule

MIN_SENSITIVITY = 0.8  # of the anomaly task; a lower one is a warning
MIN_RECALL = 0.5  # of any other class, the normal one included
_MAX_LISTED_NAMES = 6


class SummaryItem(NamedTuple):
    """One statement of a summary. Programs branch on `code`; `text` names no patient, study or data file."""

    code: str
    text: str
    is_warning: bool = False


Summary = dict[str, list[SummaryItem]]  # by topic, in reading order


def drop_empty_topics(topics: Mapping[str, Iterable[SummaryItem]]) -> Summary:
    """Return `topics` in order, with each iterable consumed into a list, omitting those that are empty."""
    return {topic: items for topic, iterable in topics.items() if (items := list(iterable))}


def format_names(names: Sequence[str]) -> str:
    """Return the non-empty `names` as a list in prose, with a count in place of those after `_MAX_LISTED_NAMES`."""
    listed_names = list(names[:_MAX_LISTED_NAMES])
    if len(names) > len(listed_names):
        listed_names.append(f"{len(names) - len(listed_names):,} more")
    return fmt.format_list(listed_names)


def describe_errors(evaluation: Evaluation, tasks: Sequence[Task]) -> str:
    """Return a predicate on the errors in `evaluation`, such as `misses 3 of 40 anomalous frames, and flags…`.

    It counts false negatives and false positives if the alarm task of `tasks` was scored, and else names the class with
    the lowest recall. It is empty if no task was scored.
    """
    anomaly_task = find_task(tasks, ALARM)
    if anomaly_task and (result := evaluation.tasks.get(anomaly_task.name)):
        (true_negatives, false_positives), (false_negatives, true_positives) = result.confusion
        text = f"misses {false_negatives:,} of {false_negatives + true_positives:,} anomalous frames, and flags "
        text += f"{false_positives:,} of {true_negatives + false_positives:,} normal frames"
        if (evaluation.stride or 1) > 1:
            text += f". It runs on only 1 frame in {evaluation.stride}"
        return text
    recalls = _collect_recalls(evaluation)
    if not recalls:
        return ""
    worst_class = min(recalls, key=recalls.__getitem__)
    return f"has its lowest recall, {fmt.format_percent(recalls[worst_class])}, on {worst_class}"


def _collect_recalls(evaluation: Evaluation) -> dict[str, float]:
    """Return the recall of each class that has frames in `evaluation`, under the key `task: class`."""
    recalls: dict[str, float] = {}
    for task, result in evaluation.tasks.items():
        recalls |= {f"{task}: {name}": entry.recall for name, entry in result.classes.items() if entry.frames}
    return recalls


def describe_low_recall(evaluation: Evaluation, tasks: Sequence[Task]) -> Iterator[SummaryItem]:
    """Yield warnings on `evaluation`: anomaly sensitivity below `MIN_SENSITIVITY`, and recalls below `MIN_RECALL`.

    The alarm task of `tasks` is the one with a sensitivity.
    """
    recalls = _collect_recalls(evaluation)
    if anomaly_task := find_task(tasks, ALARM):
        normal_key, anomaly_key = (f"{anomaly_task.name}: {name}" for name in anomaly_task.classes)
        if (sensitivity := recalls.pop(anomaly_key, 1)) < MIN_SENSITIVITY:
            text = f"Sensitivity is low: it detects {sensitivity:.0%} of the anomalous frames."
            yield SummaryItem("low_sensitivity", text, True)
        if (specificity := recalls.pop(normal_key, 1)) < MIN_RECALL:
            text = f"Specificity is low: it flags {1 - specificity:.0%} of the normal frames."
            yield SummaryItem("low_specificity", text, True)
    if low_classes := [name for name, recall in recalls.items() if recall < MIN_RECALL]:
        worst_class = min(low_classes, key=recalls.__getitem__)
        text = f"Recall is under {MIN_RECALL:.0%} in {fmt.format_count(len(low_classes), 'class', 'classes')}, "
        yield SummaryItem("low_recall", f"{text}down to {recalls[worst_class]:.0%} on {worst_class}.", True)


def describe_untested_classes(evaluation: Evaluation) -> Iterator[SummaryItem]:
    """Yield a warning on the tasks that `evaluation` could not score, and one on the classes that have no frames."""
    if evaluation.untested:
        subject = "task is" if len(evaluation.untested) == 1 else "tasks are"
        text = f"The {format_names(evaluation.untested)} {subject} untested: the frames have fewer than two classes."
        yield SummaryItem("task_untested", text, True)
    for task, result in evaluation.tasks.items():
        if result.absent:
            text = f"Untested {task} classes, which have no frames to score: {format_names(result.absent)}."
            yield SummaryItem("classes_untested", text, True)


def describe_battery_life(evaluation: Evaluation, cost: Cost | CountedCost, capsule: Capsule | None) -> str:
    """Return sentences on the battery hours, the lesions sent and the false alarms per hour in `evaluation`.

    Without a replay of ordered frames, the hours are those of `capsule` when a network with `cost` classifies every
    frame and all are sent. If neither is available, the sentence gives the reason.
    """
    if replay := evaluation.battery:
        text = _format_hours(replay.policy.battery_hours, replay.send_all.battery_hours)
        if not (anomalies := replay.anomalies):
            return text
        clauses = []
        if anomalies.lesions:
            clauses.append(f"sends {anomalies.lesions_sent:,} of {fmt.format_count(anomalies.lesions, 'lesion')}")
        if anomalies.false_alarms_per_hour is not None:
            clauses.append(f"raises {fmt.format_number(anomalies.false_alarms_per_hour)} false alarms per hour")
        return f"{text} It {fmt.format_list(clauses)}." if clauses else text
    if not isinstance(cost, Cost):
        return "Unknown, as the model has no cost on the target."
    if capsule is None:
        return "Unknown, as the run did not record its capsule."
    text = _format_hours(capsule.compute_battery_hours(cost.energy_uj), capsule.compute_battery_hours())
    return f"{text} This assumes that all frames are sent, as there are no ordered frames to replay."


def _format_hours(hours: float, send_all_hours: float) -> str:
    """Return a sentence that compares a network's battery life, `hours`, with `send_all_hours`."""
    return f"{hours:.1f} hours, against {send_all_hours:.1f} when every frame is sent with no network."


def compute_battery_hours(evaluation: Evaluation, cost: Cost | CountedCost, capsule: Capsule | None) -> float | None:
    """Return the battery life in the replay of `evaluation`, else of `capsule` sending all at `cost`, or None."""
    if evaluation.battery:
        return evaluation.battery.policy.battery_hours
    return capsule.compute_battery_hours(cost.energy_uj) if capsule and isinstance(cost, Cost) else None


def describe_battery_risk(
    evaluation: Evaluation, cost: Cost | CountedCost, capsule: Capsule | None
) -> Iterator[SummaryItem]:
    """Yield a warning if the battery is empty before a real study ends. The arguments are `compute_battery_hours`'s."""
    hours = compute_battery_hours(evaluation, cost, capsule)
    study_hours = (evaluation.battery and evaluation.battery.study_hours) or (capsule and capsule.study_hours)
    if hours is not None and study_hours and hours < study_hours:
        text = f"The battery is empty after {hours:.1f} hours, and a real study takes {study_hours:g} hours."
        yield SummaryItem("battery_too_short", text, True)


def describe_requirement(requirement: Requirement) -> SummaryItem:
    """Return a statement on whether `requirement` held on test, which is a warning unless it did."""
    limit = fmt.format_requirement_value(requirement.name, requirement.required)
    name = fmt.REQUIREMENT_NAMES[requirement.name]
    bound = f"{'at most' if requirement.is_maximum else 'at least'} {limit}"
    if requirement.test is None:
        return SummaryItem("requirement_untested", f"Untested: {name} (required: {bound}).", True)
    value = fmt.format_requirement_value(requirement.name, requirement.test)
    if requirement.met:
        return SummaryItem("requirement_met", f"Met on test: {name} {value} (required: {bound}).")
    return SummaryItem("requirement_missed", f"Missed on test: {name} {value} (required: {bound}).", True)


def describe_limits(cost: Cost | CountedCost, budget: Budget) -> Iterator[SummaryItem]:
    """Yield warnings on the limits of `budget` that `cost` may exceed although its estimate does not."""
    if not isinstance(cost, Cost):
        yield SummaryItem("fit_unknown", f"It has no cost on {budget.target.name}, so it may not fit.", True)
        return
    if cost.unsupported_ops:
        text = f"Its costs are lower bounds, as these operators have no cost model: {', '.join(cost.unsupported_ops)}."
        yield SummaryItem("unsupported_ops", text, True)
    for message in describe_unverified_limits(cost, budget):
        yield SummaryItem(message.code, message.text, True)
