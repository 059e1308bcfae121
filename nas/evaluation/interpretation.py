"""Rejecting a standalone model if another class order, input scaling or `fit` is far better than the assumed one."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from shlex import quote
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from nas.data.frames import Frames
from nas.errors import UserError
from nas.evaluation.heads import OutputHead
from nas.evaluation.model import Model, create_runner
from nas.evaluation.options import SKIPPED, get_input_range
from nas.inference.predictor import predict_frames
from nas.progress import SILENT, Progress
from nas.scoring.predictions import Outputs, is_float
from nas.task import LOGIT_SCALE, MULTI_LABEL, UNKNOWN

_SAMPLE_SIZE = 240  # frames, divided among the classes of all tasks
_MIN_FRAMES_PER_CLASS = 8
_MIN_GAIN = 0.1  # in balanced accuracy, over both the assumed interpretation and chance
_MIN_Z_SCORE = 2.5  # of the paired gain
_TIE_MARGIN = 0.02  # in balanced accuracy; of interpretations that are this close, the simplest is named
_MAX_LOGIT_MARGIN = 255 * LOGIT_SCALE  # no threshold can be fitted beyond this
_IMAGENET: dict[str, object] = {"input_range": (0, 1), "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_CAFFE = {"input_range": (0, 255), "mean": (103.939, 116.779, 123.68), "bgr": True}  # Keras's ResNet and VGG
_SCALINGS: tuple[dict[str, object], ...] = (
    {"input_range": (0, 1)},
    {"input_range": (0, 255)},
    {"input_range": (-1, 1)},
    _IMAGENET,
    _CAFFE,
    {"input_range": (0, 1), "bgr": True},
    {"input_range": (0, 255), "bgr": True},
)


@dataclass(frozen=True)
class _Fit:
    """How well one interpretation of an output predicts the sample.

    Attributes:
        hits: For each labelled frame, its weight if it is predicted correctly, and otherwise 0. The weights make
            their sum the balanced accuracy.
        chance: The balanced accuracy of guessing.
        class_option: The `--classes` option that selects this order, or "" for the order that the model has.
    """

    hits: np.ndarray
    chance: float
    class_option: str = ""

    @property
    def accuracy(self) -> float:
        """The balanced accuracy."""
        return float(self.hits.sum())

    def is_far_better(self, other: _Fit) -> bool:
        """Return whether it exceeds both `other` and chance by `_MIN_GAIN`, and `other` by more than sampling noise."""
        differences = self.hits - other.hits
        is_significant = differences.sum() > _MIN_Z_SCORE * np.linalg.norm(differences)
        return bool(is_significant) and self.accuracy >= max(other.accuracy, self.chance) + _MIN_GAIN


class _Interpretation(NamedTuple):
    """A `model` with the preprocessing that `option_text` selects, and the `fits` of its best class orders."""

    option_text: str
    model: Model
    fits: list[_Fit]


def check_interpretation(model: Model, frames: Frames, progress: Progress = SILENT) -> None:
    """Check the options that `model` neither records nor was given against other common ones, on a sample of `frames`.

    Nothing is selected automatically, and an option that the user specified is never varied.

    Raises:
        UserError: Another class order, input scaling or `fit` is far better. The message has its options.
    """
    if not (model.reorderable_columns or model.has_assumed_scaling or model.has_assumed_fit):
        return
    sample = _sample_frames(frames, model)
    if not len(sample):
        return
    outputs = _predict_sample(model, sample, progress)
    assumed = _fit_outputs(model, sample, outputs, reorder=False)
    if all(fit.accuracy > 1 - _MIN_GAIN for fit in assumed):
        return
    best = _Interpretation("", model, _fit_outputs(model, sample, outputs, reorder=True))
    for iterate_variants in (_iterate_scalings, _iterate_framings):  # in turn, since all pairs would take too long
        candidates = [best]
        for option_text, variant in iterate_variants(best.model):
            with suppress(UserError):  # with a wrong scaling, the outputs may overflow
                fits = _fit_outputs(variant, sample, _predict_sample(variant, sample, progress), reorder=True)
                candidates.append(_Interpretation(f"{best.option_text} {option_text}".strip(), variant, fits))
        best = _select_interpretation(candidates)
    option_text, _, fits = best
    if not any(map(_Fit.is_far_better, fits, assumed, strict=True)):
        return
    options = " ".join(filter(None, [option_text, *(fit.class_option for fit in fits)]))
    raise UserError(
        f"{model.file.path}: it appears to be misread. On {len(sample):,} labelled frames its balanced accuracy is "
        f"{_average_accuracy(assumed):.2f} as assumed, and {_average_accuracy(fits):.2f} with {options}. "
        f"Check that against its training code and pass it, or confirm the assumption with {_format_assumptions(model)}"
    )


def _select_interpretation(candidates: Sequence[_Interpretation]) -> _Interpretation:
    """Return the simplest of `candidates` within `_TIE_MARGIN` of the best accuracy. The first is the default."""
    min_accuracy = max(_average_accuracy(candidate.fits) for candidate in candidates) - _TIE_MARGIN
    return min(
        (candidate for candidate in candidates if _average_accuracy(candidate.fits) >= min_accuracy),
        key=lambda candidate: (candidate is not candidates[0]) + sum(bool(fit.class_option) for fit in candidate.fits),
    )


def _average_accuracy(fits: Sequence[_Fit]) -> float:
    """Return the mean balanced accuracy of `fits`."""
    return float(np.mean([fit.accuracy for fit in fits]))


def _sample_frames(frames: Frames, model: Model) -> Frames:
    """Return evenly spaced `frames` of each class of the tasks that `model` predicts, about `_SAMPLE_SIZE` in all."""
    task_names = {task.name for task in model.tasks}
    label_columns = [frames.labels(task.name) for task in frames.tasks if task.name in task_names]
    groups = [np.flatnonzero(labels == index) for labels in label_columns for index in set(labels) - {UNKNOWN}]
    group_size = max(_SAMPLE_SIZE // max(len(groups), 1), _MIN_FRAMES_PER_CLASS)
    rows = {row for group in groups for row in group[np.linspace(0, len(group) - 1, group_size).astype(int)]}
    return frames.take(sorted(rows))


def _predict_sample(model: Model, sample: Frames, progress: Progress) -> Outputs:
    """Return the float logits of `model` for `sample`, by task name."""
    (outputs,) = predict_frames([model], sample, progress=progress, stage="Checking class order and input scaling")
    return {name: logits if is_float(logits) else logits * LOGIT_SCALE for name, logits in outputs.items()}


def _iterate_scalings(model: Model) -> Iterator[tuple[str, Model]]:
    """Yield each other scaling that the input of `model` can represent, as option text, and the model with it."""
    if not model.file.classifier or not model.has_assumed_scaling:
        return
    for scaling in _SCALINGS:
        options = model.file.options.model_copy(update=scaling)
        if options == model.file.options.model_copy(update={"input_range": _get_assumed_range(model)}):
            continue
        try:
            run_network = create_runner(model.file.classifier, options)
        except UserError:
            continue
        option_text = " ".join(_format_option(name, value) for name, value in scaling.items())
        yield option_text, replace(model, run_network=run_network)


def _iterate_framings(model: Model) -> Iterator[tuple[str, Model]]:
    """Yield each other `--fit`, unless the user specified one for `model`, as option text, and the model with it."""
    framing = model.preprocessing.framing
    for fit in ("crop", "stretch", "pad"):
        if model.has_assumed_fit and fit != framing.fit:
            preprocessing = model.preprocessing._replace(framing=framing.model_copy(update={"fit": fit}))
            yield f"--fit {fit}", replace(model, preprocessing=preprocessing)


def _get_assumed_range(model: Model) -> tuple[float, ...]:
    """Return the input values of black and white with which the standalone `model` is run."""
    assert model.file.classifier
    return get_input_range(model.file.classifier.input_spec, model.file.options)


def _format_option(name: str, value: object) -> str:
    """Return the command-line option that sets the `ModelOptions` field `name` to a tuple of numbers or to True."""
    option = f"--{name.replace('_', '-')}"
    return f"{option} {','.join(f'{number:g}' for number in value)}" if isinstance(value, tuple) else option


def _format_classes(column: str, names: Sequence[str]) -> str:
    """Return the `--classes` option that lists `names` for the task or multi-label `column`."""
    return "--classes " + quote(f"{column}={','.join(names)}")


def _format_assumptions(model: Model) -> str:
    """Return the options that specify the scaling, the `fit` and the class orders with which `model` is run."""
    options = [_format_option("input_range", _get_assumed_range(model))] if model.has_assumed_scaling else []
    if model.has_assumed_fit:
        options.append(f"--fit {model.preprocessing.framing.fit}")
    for column in model.reorderable_columns:
        heads = [head for head in model.heads if head.task.column == column]
        options.append(_format_classes(column, _list_labels(heads) if _is_multi_label(heads) else heads[0].classes))
    return " ".join(options)


def _is_multi_label(heads: Sequence[OutputHead]) -> bool:
    """Return whether the `heads` of one column are the labels of a multi-label task."""
    return heads[0].task.kind == MULTI_LABEL


def _list_labels(heads: Sequence[OutputHead], assignment: Sequence[int] | None = None) -> list[str]:
    """Return the label of each value of a multi-label output, when head `i` takes the value of head `assignment[i]`."""
    sources = heads if assignment is None else [heads[index] for index in assignment]
    labels = {source.columns.start or 0: head.task.name for head, source in zip(heads, sources, strict=True)}
    return [labels[index].partition(":")[2] if index in labels else SKIPPED for index in range(max(labels) + 1)]


def _fit_outputs(model: Model, sample: Frames, outputs: Outputs, *, reorder: bool) -> list[_Fit]:
    """Return the fit of `outputs` to each label column of `sample` that has two classes and that `model` predicts.

    With `reorder`, each of the model's `reorderable_columns` takes the order that fits best.
    """
    heads_by_column: dict[str, list[OutputHead]] = {}
    targets = {}
    data_tasks = {task.name: task for task in sample.tasks}
    for head in model.heads:
        if task := data_tasks.get(head.task.name):
            index_map = np.array([*map(head.task.classes.index, task.classes), UNKNOWN])
            targets[task.name] = index_map[sample.labels(task.name)]
            if len(set(targets[task.name]) - {UNKNOWN}) > 1 or task.kind == MULTI_LABEL:
                heads_by_column.setdefault(task.column, []).append(head)
    fits = []
    for column, heads in heads_by_column.items():
        name = heads[0].task.name
        if _is_multi_label(heads):
            assumed, reordered = _fit_labels(heads, targets, outputs)
        else:
            assumed, reordered = _fit_classes(heads[0], targets[name], outputs[name])
        is_better = reordered.accuracy > assumed.accuracy + _TIE_MARGIN
        fits.append(reordered if reorder and is_better and column in model.reorderable_columns else assumed)
    return fits


def _weigh_frames(targets: np.ndarray) -> np.ndarray:
    """Return weights that sum to 1, with an equal total for each class in `targets`, and 0 for unlabelled frames."""
    _, inverse, counts = np.unique(targets, return_inverse=True, return_counts=True)
    weights = np.where(targets == UNKNOWN, 0, 1 / counts[inverse])
    return weights / (weights.sum() or 1)


def _weigh_hits_at_best_threshold(targets: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Return the hits of the two-class `logits` at their best threshold, since evaluation fits a threshold too."""
    margins = (logits[:, 1] - logits[:, 0]).clip(-_MAX_LOGIT_MARGIN, _MAX_LOGIT_MARGIN)
    thresholds = np.append(np.unique(margins), np.inf)
    hits = ((margins >= thresholds[:, None]) == targets) * _weigh_frames(targets)
    return hits[hits.sum(axis=1).argmax()]


def _fit_classes(head: OutputHead, targets: np.ndarray, logits: np.ndarray) -> tuple[_Fit, _Fit]:
    """Return the fit of the `logits` of `head` to `targets` in the assumed class order, and in the best other one.

    Some order of many classes fits any small sample, so each half of the frames takes the order fitted to the other.
    """
    classes = head.task.classes
    if len(classes) == 2:
        option = _format_classes(head.task.name, head.classes[::-1])
        reversed_fit = _Fit(_weigh_hits_at_best_threshold(targets, logits[:, ::-1]), 0.5, option)
        return _Fit(_weigh_hits_at_best_threshold(targets, logits), 0.5), reversed_fit
    weights = _weigh_frames(targets)
    predicted = logits.argmax(axis=1)

    def match_classes(mask: np.ndarray) -> np.ndarray:
        """Return the true class of each predicted class that is most accurate on the frames in `mask`."""
        confusion = np.eye(len(classes)) * 1e-9  # a tie keeps the assumed order
        np.add.at(confusion, (predicted[mask], targets[mask]), weights[mask])
        return linear_sum_assignment(confusion, maximize=True)[1]

    is_odd = targets.argsort(kind="stable").argsort() % 2 == 1
    cross_fitted = np.where(is_odd, match_classes(~is_odd)[predicted], match_classes(is_odd)[predicted])
    true_classes = match_classes(np.ones(len(targets), bool))
    option = _format_classes(head.task.name, [classes[true_classes[classes.index(name)]] for name in head.classes])
    chance = 1 / len(set(targets) - {UNKNOWN})
    return _Fit(weights * (predicted == targets), chance), _Fit(weights * (cross_fitted == targets), chance, option)


def _fit_labels(heads: Sequence[OutputHead], targets: dict[str, np.ndarray], outputs: Outputs) -> tuple[_Fit, _Fit]:
    """Return the fit of the multi-label `heads` to `targets` in the assumed order of `outputs`, and in the best one."""
    names = [head.task.name for head in heads]
    hits = np.array(
        [[_weigh_hits_at_best_threshold(targets[row], outputs[column]) for column in names] for row in names]
    )
    hits /= len(names)
    rows, assignment = linear_sum_assignment(hits.sum(axis=2) + np.eye(len(names)) * 1e-9, maximize=True)
    option = _format_classes(heads[0].task.column, _list_labels(heads, assignment))
    return _Fit(hits[rows, rows].ravel(), 0.5), _Fit(hits[rows, assignment].ravel(), 0.5, option)
