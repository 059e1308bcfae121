"""Deriving tasks from label text, and encoding the labels as class indices."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from nas.data.frames import LABEL_PREFIX, Source, get_label_column, map_categories
from nas.data.names import ANOMALOUS, LABEL, NORMAL, ORGANS, format_names, get_natural_key
from nas.data.options import DataOptions
from nas.data.readers.columns import COLUMN_MAPPED
from nas.errors import UserError
from nas.messages import Message
from nas.settings import normalise_name, suggest_name
from nas.task import ANOMALY, MULTI_LABEL, ORDERED, ORGAN, UNKNOWN, Task

MAX_CLASSES = 1_000
MAX_LABELS = 64
TASK_DROPPED = "task_dropped"  # the code of the warning about a task that cannot be learned


def derive_labels(sources: Sequence[Source], options: DataOptions) -> list[Source]:
    """Return `sources` with the label columns that `options` derive from findings.

    Raises `UserError` if `options` name a header, a finding or an ignored task that none of `sources` has.
    """
    _check_mapped_columns(sources, options)
    if not options.learned_anomalies:
        _check_findings(sources, options.anomalies)
    _check_compound_findings(sources, options.anomalies)
    derived = [_add_findings_task(_derive_anomaly_labels(source, options.anomalies), options) for source in sources]
    _check_ignored_tasks(derived, options.ignore_tasks)
    return derived


def _check_mapped_columns(sources: Sequence[Source], options: DataOptions) -> None:
    """Raise `UserError` if a header in `options.column_headers` is in none of `sources`."""
    mapped = {warning.subject for source in sources for warning in source.warnings if warning.code == COLUMN_MAPPED}
    for name, header in options.column_headers.items():
        if name not in mapped:
            origins = format_names(source.origin for source in sources)
            raise UserError(f"{origins}: --column {name}={header}: there is no column {header!r}; check its spelling")


def _check_compound_findings(sources: Sequence[Source], anomalies: Sequence[str]) -> None:
    """Raise `UserError` if a finding of `sources`, such as `ulcer/blood`, may be a list with one of `anomalies`.

    Such a frame would otherwise be labelled normal.
    """
    for source in sources:
        if source.title != "manifest" or source.pathologies is None:
            continue
        for name in sorted(_get_findings(source).difference(anomalies)):
            if not set(anomalies).isdisjoint(re.split(r" ?[/+&] ?| and ", name)):
                raise UserError(
                    f"{source.origin}: the finding {name!r} may be a list; separate findings with |, "
                    "or pass the whole name to --anomaly"
                )


def _check_ignored_tasks(sources: Sequence[Source], ignored_tasks: Sequence[str]) -> None:
    """Raise `UserError` if one of `ignored_tasks` is neither a standard task nor in any of `sources`.

    Otherwise a misspelt `--ignore-task` would silently leave its task in training.
    """
    task_names = {name for source in sources for name in _list_task_names(source.table)}
    valid_names = sorted(task_names | {ORGAN, ANOMALY, LABEL})
    for name in ignored_tasks:
        if name.partition(":")[0] not in valid_names and name not in valid_names:
            raise UserError(f"--ignore-task: the data has no task {name!r}; {suggest_name(name, valid_names)}")


def _check_findings(sources: Sequence[Source], anomalies: Sequence[str]) -> None:
    """Raise `UserError` if one of `anomalies` is not a finding of the `sources` that derive their anomaly label."""
    deriving_sources = [source for source in sources if source.pathologies is not None]
    valid_names = {
        name for source in deriving_sources for name in _get_findings(source).union(source.pathologies or ())
    }
    for name in anomalies:
        if deriving_sources and name not in valid_names:
            origins = format_names(source.origin for source in sources)
            raise UserError(
                f"{origins}: --anomaly: there is no finding {name!r}; {suggest_name(name, sorted(valid_names))}"
            )


def check_task_columns(sources: Sequence[Source], options: DataOptions) -> None:
    """Raise `UserError` if `options` name a task column that none of `sources` has."""
    origins = format_names(source.origin for source in sources)
    for name in options.columns:
        if name not in options.ignore_tasks and not any(get_label_column(name) in source.table for source in sources):
            option = "--task" if name in options.tasks else "--ordered"
            raise UserError(f"{origins}: {option}: there is no column {name!r}; specify a column of the manifest")


def _derive_anomaly_labels(source: Source, anomalies: Sequence[str]) -> Source:
    """Return `source` with anomaly labels derived from its findings, of which it keeps only those that count.

    The findings that count are `anomalies`, or by default `source.pathologies`. If that is None, no label changes.

    A frame with no findings text is unlabelled. A warning lists the findings that count, or says that `anomalies` had
    no effect. A `source.pathologies` of None disables the derivation even if `anomalies` is set.
    """
    if source.pathologies is None:
        warning = Message("anomaly_option_unused", "--anomaly has no effect: no label is derived from findings.")
        return source.add_warnings(warning) if anomalies else source
    counted = anomalies or source.pathologies

    def filter_findings(findings: str) -> str:
        """Return the `|`-separated `findings` without those that do not count as an anomaly."""
        return "|".join(name for name in findings.split("|") if name in counted)

    findings = source.table["findings"]
    labels = map_categories(findings, lambda text: ANOMALOUS if filter_findings(text) else text and NORMAL)
    present = format_names((name for name in counted if name in _get_findings(source)), limit=20)
    source = source.assign_columns(findings=map_categories(findings, filter_findings))
    source = source.assign_columns(**{get_label_column(ANOMALY): labels})
    return source.add_warnings(Message("anomaly_findings", f"Counted as an anomaly: {present or 'nothing'}."))


def _add_findings_task(source: Source, options: DataOptions) -> Source:
    """Return `source` with its findings as a multi-label column, if `options` ask for that task and it has none.

    It requires the `findings` and anomaly columns. A frame without an anomaly label is unlabelled for this task too.
    """
    table = source.table
    column = get_label_column("findings")
    if "findings" not in options.tasks or column in table or not {"findings", get_label_column(ANOMALY)} <= set(table):
        return source
    labels = ("|" + table["findings"].astype("str")).where(table[get_label_column(ANOMALY)] != "", "")
    return source.assign_columns(**{column: map_categories(labels)})


def find_multi_label_columns(sources: Sequence[Source]) -> tuple[str, ...]:
    """Return the names of the columns that are multi-label in any of `sources`."""
    columns = (column for source in sources for column in source.table.filter(like=LABEL_PREFIX).items())
    return tuple(name.removeprefix(LABEL_PREFIX) for name, values in columns if _is_multi_label(values.unique()))


def find_tasks(table: pd.DataFrame, options: DataOptions) -> tuple[list[Task], list[Message]]:
    """Return the tasks of `table` that have two or more classes, organ and anomaly first, and warnings for the others.

    Raises:
        UserError: A task has too many classes or one outside the order in `options`, or several tasks are ordered.
    """
    tasks: list[Task] = []
    warnings: list[Message] = []
    for name in sorted(_list_task_names(table), key=lambda name: (name != ORGAN, name != ANOMALY)):
        values = set(table[get_label_column(name)].unique()) - {""}
        if _is_multi_label(values):
            label_tasks, label_warnings = _build_label_tasks(name, values, options)
            tasks += label_tasks
            warnings += label_warnings
        elif len(classes := _sort_classes(name, values, options)) < 2:
            warnings.append(
                _build_task_dropped_warning(name, f"it needs two classes, and has {format_names(classes) or 'none'}")
            )
        else:
            tasks.append(Task(name, classes, ORDERED if name in options.ordered else ""))
    if len(ordered := [task.name for task in tasks if task.kind == ORDERED]) > 1:
        fix = f"add --ignore-task {ordered[0]}"
        raise UserError(f"--ordered: the firmware decodes one task, not {format_names(ordered)}; {fix}")
    return tasks, warnings


def encode_labels(table: pd.DataFrame, tasks: Sequence[Task]) -> tuple[pd.DataFrame, list[Message]]:
    """Return `table` with the class indices of `tasks` in place of its label text, and warnings for other classes.

    The indices are int16. An empty cell, a class that its task lacks and a missing column give UNKNOWN. The label
    columns of other tasks are dropped.
    """
    encoded = table.drop(columns=list(table.filter(like=LABEL_PREFIX)))
    warnings = []
    for task in tasks:
        column = get_label_column(task.name)
        class_indices = np.full(len(table), UNKNOWN, np.int16)
        if task.kind == MULTI_LABEL and get_label_column(task.column) in table:
            codes, values = pd.factorize(table[get_label_column(task.column)])
            label = task.name.partition(":")[2]
            class_indices[:] = np.array([label in value.split("|") if value else UNKNOWN for value in values])[codes]
        elif column in table:
            class_indices[:] = table[column].cat.set_categories(task.classes).cat.codes
            if unmatched := sorted(set(table[column].unique()) - {"", *task.classes}):
                text = f"The model has no {task.name} class for {format_names(unmatched)}; read as unlabelled."
                warnings.append(Message("unmatched_classes", text, subject=task.name))
        encoded[column] = class_indices
    return encoded, warnings


def _list_task_names(table: pd.DataFrame) -> list[str]:
    return [column.removeprefix(LABEL_PREFIX) for column in table if column.startswith(LABEL_PREFIX)]


def _get_findings(source: Source) -> set[str]:
    """Return the distinct finding names in the categories of the `findings` column of `source`."""
    return {name for text in source.table["findings"].cat.categories for name in text.split("|") if name}


def _is_multi_label(values: Collection[str]) -> bool:
    """Return whether any of a label column's `values` starts with `|`, the mark of a multi-label cell."""
    return any(value.startswith("|") for value in values)


def _build_task_dropped_warning(task_name: str, reason: str) -> Message:
    """Return a `TASK_DROPPED` warning for `task_name` that states `reason`. Nothing is logged."""
    return Message(TASK_DROPPED, f"The {task_name} task was dropped: {reason}.", subject=task_name)


def _sort_classes(task_name: str, classes: set[str], options: DataOptions) -> tuple[str, ...]:
    """Return `classes` in the order that `options` or the standard task `task_name` define, or in natural order.

    Raises `UserError` if there are more than `MAX_CLASSES`, or if a defined order omits one.
    """
    if len(classes) > MAX_CLASSES:
        raise UserError(f"{task_name} has {len(classes):,} classes, and the maximum is {MAX_CLASSES:,}; is it a label?")
    standard_orders = {ORGAN: options.organs or ORGANS, ANOMALY: (NORMAL, ANOMALOUS)}
    order = options.ordered.get(task_name) or standard_orders.get(task_name)
    if order and (unlisted := sorted(classes - set(order))):
        option = "--ordered" if task_name in options.ordered else "--organs"
        raise UserError(f"{option}: the data also has {format_names(unlisted)}; list every {task_name} in order")
    return tuple(sorted(classes, key=order.index if order else get_natural_key))


def _build_label_tasks(column: str, values: Collection[str], options: DataOptions) -> tuple[list[Task], list[Message]]:
    """Return a binary task for each label in the `values` of a multi-label `column`, and warnings for constant ones.

    Tasks are named `column:label`. Labels that every labelled frame has, or that `options.ignore_tasks` names, get
    none. Raises `UserError` if more than `MAX_LABELS` are not ignored, or if an ignored label does not exist.
    """
    label_sets = [set(value.split("|")) - {""} for value in values]
    labels = {f"{column}:{label}": label for label in sorted(set().union(*label_sets), key=get_natural_key)}
    for ignored in options.ignore_tasks:
        if ignored.startswith(f"{column}:") and ignored not in map(normalise_name, labels):
            raise UserError(f"--ignore-task: the data has no task {ignored!r}; {suggest_name(ignored, list(labels))}")
    labels = {name: label for name, label in labels.items() if normalise_name(name) not in options.ignore_tasks}
    if len(labels) > MAX_LABELS:
        raise UserError(f"{column} has {len(labels):,} labels, and the maximum is {MAX_LABELS}; is it free text?")
    if not labels:
        return [], [_build_task_dropped_warning(column, "no frame has a label")]
    constant_labels = set.intersection(*label_sets)
    constant_tasks = [name for name, label in labels.items() if label in constant_labels]
    tasks = [Task(name, ("absent", "present"), MULTI_LABEL) for name in labels if name not in constant_tasks]
    return tasks, [_build_task_dropped_warning(name, "every labelled frame has it") for name in constant_tasks]
