"""Mapping the values of a model's outputs to the classes of the data's tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from nas.data.names import ANOMALOUS, FLAGS, NORMAL, ORGANS, format_names, normalise_class, normalise_organ
from nas.errors import UserError
from nas.evaluation.options import SKIPPED, ModelOptions
from nas.inference.classifier import OutputKind, OutputSpec
from nas.scoring.predictions import is_float
from nas.settings import normalise_name, suggest_name
from nas.task import ALARM, LOGIT_SCALE, MULTI_LABEL, ORDERED, ORGAN, Task

_MISSING_CLASS_MARGIN = 30  # a class that the model lacks gets the frame's lowest logit minus this
_MIN_PROBABILITY = 1e-37
_PROBABILITY_TOLERANCE = 1e-3
_MAX_PERMUTED_TASKS = 8  # with more tasks, outputs are not matched to them by size


@dataclass(frozen=True)
class OutputHead:
    """The columns of one output that predict one task. A single column scores the second class against the first."""

    task: Task  # with every class that the model or the data has
    classes: tuple[str, ...]  # the class of each column; the probabilities of columns with one class are summed
    output_index: int
    columns: slice = slice(None)
    kind: OutputKind = "logits"
    scale: float = 0  # the output's quantisation step

    def compute_logits(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """Return the logits of `task`, as (frames, classes), from all the model's `outputs`.

        Probabilities are converted to their logarithms, a single column is expanded to two, and columns of one class
        are merged. A class that the model lacks gets the frame's lowest logit minus `_MISSING_CLASS_MARGIN`. Int8
        logits stay int8 if the model has exactly the task's classes; any other result is float.
        `outputs` has one (frames, values) array for each output of the model, in the file's order.

        Raises:
            UserError: The values are not finite, or are declared as probabilities and lie outside 0 to 1.
        """
        values = outputs[self.output_index][:, self.columns]
        if is_float(values) and not np.isfinite(values).all():
            raise UserError("some outputs are not finite; check the preprocessing options")
        if self.kind == "probabilities":
            if values.min() < -_PROBABILITY_TOLERANCE or values.max() > 1 + _PROBABILITY_TOLERANCE:
                raise UserError("some outputs lie outside 0 to 1, so are not probabilities; pass --output-kind logits")
            if values.shape[1] == 1:
                values = np.hstack([1 - values, values])
            values = np.log(np.maximum(values, self.scale / 16 or _MIN_PROBABILITY))
        elif values.shape[1] == 1:
            values = np.hstack([np.zeros_like(values), values])
        if sorted(self.classes) == sorted(self.task.classes):
            return values[:, [self.classes.index(name) for name in self.task.classes]]
        if not is_float(values):
            values = values * np.float32(LOGIT_SCALE)
        groups = [values[:, np.array(self.classes) == name] for name in self.task.classes]
        missing_logit = values.min(axis=1) - _MISSING_CLASS_MARGIN
        return np.stack([np.logaddexp.reduce(group, axis=1) if group.size else missing_logit for group in groups], 1)


def merge_classes(task: Task, model_classes: Sequence[str]) -> Task:
    """Return the data's `task`, extended by those of `model_classes` that it lacks.

    An ordered task takes the order of `ORGANS`, or else of `model_classes`. Any other takes the order of
    `model_classes` if they are a strict superset of its own, and otherwise has the new classes appended.

    Raises:
        UserError: The task is ordered, and no known order has both sets of classes.
    """
    model_classes = tuple(dict.fromkeys(model_classes))
    if set(model_classes) <= set(task.classes):
        return task
    all_classes = tuple(dict.fromkeys(task.classes + model_classes))
    if task.kind != ORDERED:
        return Task(task.name, model_classes if set(model_classes) > set(task.classes) else all_classes)
    for order in (ORGANS, model_classes):
        if set(all_classes) <= set(order):
            return Task(task.name, tuple(name for name in order if name in all_classes), ORDERED)
    raise UserError(
        f"its {task.name} classes are {format_names(model_classes)}, and the data has {format_names(task.classes)}"
    )


def match_heads(
    outputs: Sequence[OutputSpec], tasks: Sequence[Task], options: ModelOptions, *, sort_classes: bool
) -> list[OutputHead]:
    """Return a head for each of the data's `tasks` that a standalone file's `outputs` predict, in the order of `tasks`.

    Classes that neither `options` nor the file name are in the data's order. With `sort_classes` they are in the order
    of `sorted()`, as torchvision and Keras number them, except that normal (0) stays before anomaly (1).

    Raises:
        UserError: The mapping is ambiguous without further `options`, or `options` do not fit the file or the data.
    """
    classes_by_task = {normalise_name(task): classes for task, classes in options.classes.items()}
    names = [name if name == SKIPPED else normalise_name(name) for name in _match_task_names(outputs, tasks, options)]
    if unmatched := [name for name in classes_by_task if name not in names]:
        raise UserError(f"--classes: no output is for {unmatched[0]!r}; name the task of each with --outputs")
    tasks_by_name = {normalise_name(task.name): task for task in tasks}
    heads = []
    for index, (output, name) in enumerate(zip(outputs, names, strict=True)):
        if name == SKIPPED:
            continue
        if not (kind := options.output_kind or output.kind):
            raise UserError(f"output {output.name!r} could be logits or probabilities; pass --output-kind")
        if task := tasks_by_name.get(name):
            classes = _resolve_classes(task, output, classes_by_task.get(name))
            is_order_unknown = not (classes_by_task.get(name) or output.classes)
            merged_task = merge_classes(task, classes)
            if sort_classes and is_order_unknown and task.kind not in (ALARM, MULTI_LABEL):
                classes = tuple(sorted(classes))
            heads.append(OutputHead(merged_task, classes, index, slice(None), kind, output.scale))
        elif label_tasks := [task for task in tasks if task.kind == MULTI_LABEL and task.column == name]:
            if sort_classes:
                label_tasks.sort(key=lambda task: task.name)
            for column, task in _match_label_columns(label_tasks, output, classes_by_task.get(name)):
                heads.append(OutputHead(task, task.classes, index, slice(column, column + 1), kind, output.scale))
        else:
            columns = list(dict.fromkeys(task.column for task in tasks))
            raise UserError(f"--outputs: the data has no task {name!r}; {suggest_name(name, columns)}")
    task_order = [task.name for task in tasks]
    return sorted(heads, key=lambda head: task_order.index(head.task.name))


def _match_task_names(outputs: Sequence[OutputSpec], tasks: Sequence[Task], options: ModelOptions) -> Sequence[str]:
    """Return the task name of each of `outputs`, or `SKIPPED` for one that is not scored.

    The first rule that applies decides: `options.outputs`; the only key of `options.classes`, for a single output; the
    outputs' names, if any is that of one of `tasks`; or the only assignment in which all sizes match. The last needs
    outputs without class names, and at most `_MAX_PERMUTED_TASKS` tasks.

    Raises:
        UserError: No rule applies, or `options.outputs` has the wrong length or repeats a task.
    """
    output_list = format_names(f"{output.name!r} with {output.size}" for output in outputs)
    specified = options.outputs or (tuple(options.classes) if len(outputs) == len(options.classes) == 1 else ())
    if specified:
        scored = [name for name in specified if name != SKIPPED]
        if len(specified) != len(outputs) or len(scored) > len(set(scored)):
            raise UserError(f"--outputs: name a different task, or -, for each of the outputs: {output_list}")
        return specified
    task_names = {normalise_name(task.name) for task in tasks}
    if any(normalise_name(output.name) in task_names for output in outputs):
        return [output.name if normalise_name(output.name) in task_names else SKIPPED for output in outputs]
    if not any(output.classes for output in outputs) and len(tasks) <= _MAX_PERMUTED_TASKS:
        orders = permutations(tasks, len(outputs))
        matches = [order for order in orders if all(map(_has_matching_class_count, order, outputs, strict=True))]
        if len(matches) == 1:
            return [task.name for task in matches[0]]
    task_list = format_names(f"{task.name} with {len(task.classes)} classes" for task in tasks)
    raise UserError(
        f"the outputs are {output_list}, and the data has {task_list}; "
        "name the task of each with --outputs, and any other classes with --classes TASK=A,B,C"
    )


def _has_matching_class_count(task: Task, output: OutputSpec) -> bool:
    """Return whether `output.size` is the number of `output.classes`, or of `task.classes` if the file names none.

    A size of 1 counts as 2. An organ output may instead have one value for each of `ORGANS`.
    """
    return len(_get_default_classes(task, output)) == max(output.size, 2)


def _get_default_classes(task: Task, output: OutputSpec) -> tuple[str, ...]:
    """Return the classes of `output` that the file names, or else those of `task`.

    An organ output with one value for each of `ORGANS` gets all of them, even if the data has only some.
    """
    has_all_organs = task.name == ORGAN and output.size == len(ORGANS) and set(task.classes) <= set(ORGANS)
    return output.classes or (ORGANS if has_all_organs else task.classes)


def _resolve_classes(task: Task, output: OutputSpec, specified: tuple[str, ...] | None) -> tuple[str, ...]:
    """Return the normalised class of each value of `output`; two classes if it has a single value.

    `specified` is the list from --classes, and None selects the default classes. For the anomaly `task`, every name is
    mapped to normal or anomalous, so classes may repeat.

    Raises:
        UserError: The number of classes is wrong, an anomaly output has only one of its two classes, or `specified`
            both has an unknown class and omits one of `task`.
    """
    normalise_class_name = normalise_organ if task.name == ORGAN else normalise_class
    classes = tuple(map(normalise_class_name, specified)) if specified else _get_default_classes(task, output)
    if len(classes) != max(output.size, 2):
        raise UserError(
            f"output {output.name!r} has {max(output.size, 2)} classes, expected {len(classes)}: "
            f"{format_names(classes)}; list them in the output's order with --classes {task.name}=A,B,C"
        )
    if task.kind == ALARM:
        classes = tuple(FLAGS.get(name, ANOMALOUS) for name in classes)
        if len(set(classes)) < 2:
            raise UserError(f"--classes: call one class of {task.name} {NORMAL!r}; any other counts as an anomaly")
        return classes
    unknown = set(classes) - {*task.classes, *ORGANS}
    missing = set(task.classes) - set(classes)
    if specified and unknown and missing:
        name = min(unknown)
        raise UserError(f"--classes: the data has no {task.name} class {name!r}; {suggest_name(name, sorted(missing))}")
    return classes


def _match_label_columns(
    tasks: Sequence[Task], output: OutputSpec, specified: tuple[str, ...] | None
) -> list[tuple[int, Task]]:
    """Return (index in `output`, task) pairs for `tasks`, the binary tasks of one multi-label data column.

    `specified` names the label of each value, with `SKIPPED` for one to omit. None means the order of `tasks`.

    Raises:
        UserError: The number of labels differs from `output.size`, or a label has no task.
    """
    tasks_by_label = {task.name.partition(":")[2]: task for task in tasks}
    labels = [normalise_class(name) for name in specified or tasks_by_label]
    if len(labels) != output.size:
        raise UserError(f"output {output.name!r} has {output.size} values; list them with --classes {tasks[0].column}=")
    if unknown := [name for name in labels if name not in (*tasks_by_label, SKIPPED)]:
        suggestion = suggest_name(unknown[0], list(tasks_by_label))
        raise UserError(f"--classes: no frame has {unknown[0]!r}; write - for it, or {suggestion}")
    return [(index, tasks_by_label[name]) for index, name in enumerate(labels) if name != SKIPPED]
