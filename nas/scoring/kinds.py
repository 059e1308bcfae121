"""The kinds of task. Each defines its decision rule and the classes that it is scored over.

A new kind needs a class and an entry in KINDS here, and its decision rule in `export/templates/nas_model.c.j2`.
"""

from typing import NamedTuple

import numpy as np

from nas.cost.budget import Metric
from nas.errors import UserError
from nas.scoring.labels import Labels
from nas.scoring.metrics import count_by_study
from nas.scoring.thresholds import compute_margins, select_threshold
from nas.task import ALARM, BINARY, CLASSES, MULTI_LABEL, ORDERED, Task
from nas.temporal.decoder import compute_zones
from nas.temporal.policy import forward_fill
from nas.temporal.traces import index_runs

_MIN_PROBABILITY = 1e-7  # approximately the lowest that int8 logits can represent
ZONE_NAMES = ("before the small intestine", "small intestine", "after the small intestine")


class Prediction(NamedTuple):
    """One task's predicted class index for each frame, and the (frames, classes) probabilities that AUROC ranks."""

    class_indices: np.ndarray
    probabilities: np.ndarray | None = None


def select_examined_frames(run_ids: np.ndarray, inference_mask: np.ndarray) -> np.ndarray:
    """Return `inference_mask` with the first frame added of each run that has no frame in it.

    `run_ids` holds each frame's run index, or -1.
    """
    skipped_rows = np.flatnonzero((run_ids >= 0) & ~np.isin(run_ids, run_ids[inference_mask]))
    mask = inference_mask.copy()
    mask[skipped_rows[np.unique(run_ids[skipped_rows], return_index=True)[1]]] = True
    return mask


class MulticlassTask:
    """A task in which each frame has one of several classes, and the prediction is the argmax of the logits."""

    def __init__(self, task: Task) -> None:
        self.task = task

    def fit_threshold(self, labels: Labels, logits: np.ndarray, metric: Metric) -> int | None:
        """Return None, since a multiclass task takes the argmax.

        A subclass returns the threshold that is best for `metric` on the validation `labels` and `logits`.
        """
        return None

    def predict_classes(self, logits: np.ndarray, threshold: int | None) -> np.ndarray:
        """Return the class index for each row of `logits` under `threshold`, without temporal decoding.

        `logits` has shape (frames, classes). This kind takes the argmax, and ignores `threshold`.
        """
        return logits.argmax(axis=1)

    def fill_skipped_frames(self, class_indices: np.ndarray, inference_mask: np.ndarray) -> np.ndarray:
        """Return `class_indices` with each frame outside `inference_mask` set to the last prediction before it.

        Both arrays have one entry per frame. The mask is true where the network ran, which must include the first
        frame.
        """
        return forward_fill(class_indices[inference_mask], inference_mask)

    def select_scored_frames(self, labels: Labels, inference_mask: np.ndarray) -> np.ndarray:
        """Return the mask of the frames of `labels` that are scored if the network runs only on `inference_mask`.

        This kind has a prediction for every frame, so all are scored.
        """
        return np.ones(len(labels), bool)

    def get_scored_classes(self) -> tuple[tuple[str, ...], np.ndarray]:
        """Return the names of the classes that are scored, and the index among them of each class of the task."""
        return self.task.classes, np.arange(len(self.task.classes))

    def count_predictions(self, labels: Labels, prediction: Prediction, metric: Metric) -> np.ndarray:
        """Return the counts of `prediction` against `labels`, of shape (studies, count kinds, scored classes).

        The count kinds are support, predicted and true positives, and each study has a total weight of 1. If `metric`
        is `auroc`, two kinds of placement value follow, which need `prediction.probabilities`.
        """
        names, class_map = self.get_scored_classes()
        probabilities = None
        if metric == "auroc":
            assert prediction.probabilities is not None
            probabilities = prediction.probabilities @ np.eye(len(names))[class_map]
        targets = class_map[labels.targets[self.task.name]]
        predictions = class_map[prediction.class_indices]
        weights = labels.get_sample_weights(self.task.name)
        return count_by_study(
            labels.study, targets, predictions, weights, class_count=len(names), probabilities=probabilities
        )

    def compute_log_loss(self, labels: Labels, prediction: Prediction) -> float:
        """Return the study-weighted negative log-likelihood of `labels` under the probabilities of `prediction`.

        The result is a mean in nats. Classes that are scored as one have their probabilities summed, and each
        likelihood is clipped below at `_MIN_PROBABILITY`.
        """
        assert prediction.probabilities is not None
        _, class_map = self.get_scored_classes()
        is_target = class_map == class_map[labels.targets[self.task.name], None]
        likelihoods = (prediction.probabilities * is_target).sum(axis=1)
        losses = -np.log(likelihoods.clip(_MIN_PROBABILITY))
        return float(np.average(losses, weights=labels.get_sample_weights(self.task.name)))


class BinaryTask(MulticlassTask):
    """A task with two classes. The second is predicted when its logit exceeds the first's by a threshold."""

    def fit_threshold(self, labels: Labels, logits: np.ndarray, metric: Metric) -> int | None:
        """Return the best threshold for `metric` on the validation `labels` and `logits`.

        It applies to the second logit minus the first, in LOGIT_SCALE steps. It is 1, the argmax, unless another
        threshold is significantly better.
        `logits` has shape (frames, 2), and is float or int8.
        """
        weights = labels.get_sample_weights(self.task.name)
        targets = labels.targets[self.task.name]
        return select_threshold(compute_margins(logits), targets, labels.frame_patients, weights, metric)

    def predict_classes(self, logits: np.ndarray, threshold: int | None) -> np.ndarray:
        """Return 1 for each row of `logits` whose margin reaches `threshold`, else 0; without one, the argmax.

        The margin is the second logit minus the first, in LOGIT_SCALE steps.
        `logits` has shape (frames, 2), and is float or int8.
        """
        return logits.argmax(axis=1) if threshold is None else (compute_margins(logits) >= threshold).astype(np.int8)


class MultiLabelTask(BinaryTask):
    """One of several labels that a frame can have at the same time."""

    def fill_skipped_frames(self, class_indices: np.ndarray, inference_mask: np.ndarray) -> np.ndarray:
        """Return `class_indices` with each frame outside `inference_mask` predicted negative."""
        return class_indices * inference_mask

    def select_scored_frames(self, labels: Labels, inference_mask: np.ndarray) -> np.ndarray:
        """Return `inference_mask`, plus the first frame of each run of positive `labels` that it skips entirely.

        A skipped frame is not a true negative. A skipped lesion counts as one false negative.
        """
        return select_examined_frames(
            index_runs(labels.targets[self.task.name] == 1, labels.study, labels.gap_s), inference_mask
        )


class AlarmTask(MultiLabelTask):
    """The binary task that the transmit policy reads, and that `min_sensitivity` applies to."""


class OrderedTask(MulticlassTask):
    """A task whose classes occur in order in a study, so that the causal decoder can correct per-frame predictions."""

    def get_scored_classes(self) -> tuple[tuple[str, ...], np.ndarray]:
        """Return the names of the classes that are scored, and the index among them of each class of the task.

        If the task includes the small intestine, its organs are merged into up to three zones: before, inside and after
        the small intestine. Otherwise each class is scored separately.
        """
        class_zones = compute_zones(self.task.classes)
        if class_zones is None:
            return super().get_scored_classes()
        present_zones, class_map = np.unique(class_zones, return_inverse=True)
        return tuple(ZONE_NAMES[zone] for zone in present_zones), class_map


KINDS: dict[str, type[MulticlassTask]] = {
    CLASSES: MulticlassTask,
    BINARY: BinaryTask,
    MULTI_LABEL: MultiLabelTask,
    ALARM: AlarmTask,
    ORDERED: OrderedTask,
}


def get_task_kind(task: Task) -> MulticlassTask:
    """Return the implementation of the kind of `task`. Raises UserError if KINDS has none."""
    if task.kind not in KINDS:
        raise UserError(f"task {task.name}: unknown kind {task.kind!r}; this version of nas has {', '.join(KINDS)}")
    return KINDS[task.kind](task)
