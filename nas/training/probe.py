"""Linear probes on a frozen trunk, and the baseline that detects failed training with one."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor, nn

from nas.model.network import Network
from nas.model.storage import build_network
from nas.scoring.metrics import compute_pooled_metrics
from nas.scoring.predictions import compute_probabilities
from nas.space.graph import Graph
from nas.task import UNKNOWN, Task
from nas.training.batches import FrameDataset
from nas.training.inference import compute_logits, recalibrate_statistics

RETRY_LEARNING_RATE_FACTOR = 1 / 3  # for retraining a network that scored below its probe
_PROBE_FRAMES = 768
_RIDGE_PER_FEATURE = 2.0
_MIN_AUROC = 0.55  # a network below this is at chance level
_AUROC_TOLERANCE = 0.03  # the sampling noise by which a network may score below the probe


def build_trunk(graph: Graph, state: Mapping[str, Tensor], dataset: FrameDataset) -> Network:
    """Return `graph` up to its global pooling, with weights from `state` and batch norm recalibrated on `dataset`."""
    ops = graph.ops[: [op.name for op in graph.ops].index("pool") + 1]
    trunk = build_network(Graph(graph.input_shape, ops, ("pool",)), state)
    recalibrate_statistics(trunk, dataset, batch_count=4, batch_size=32, seed=0)
    return trunk


def extract_features(
    trunk: nn.Module, dataset: FrameDataset, rows: np.ndarray, transform_params: np.ndarray | None = None
) -> np.ndarray:
    """Return the pooled float64 features of `trunk` for `rows` of `dataset`, of shape (rows, channels).

    `transform_params` augments each row. With None, the frames are not augmented.
    """
    return compute_logits(trunk, dataset, rows, transform_params)[0].reshape(len(rows), -1).astype(np.float64)


def predict_with_ridge(features: np.ndarray, targets: np.ndarray, class_count: int, queries: np.ndarray) -> np.ndarray:
    """Return class scores for `queries`, by ridge regression of the one-hot `targets` on the labelled `features`.

    `features` is (rows, features) and is standardised; rows whose target is UNKNOWN are ignored. `queries` is (...,
    features), and the result is (..., `class_count`). It is all zero if no row is labelled.
    `targets` has one class index per row of `features`.
    """
    x = features[targets != UNKNOWN]
    y = np.eye(class_count)[targets[targets != UNKNOWN]]
    if not len(x):
        return np.zeros((*queries.shape[:-1], class_count))
    mean = x.mean(0)
    std = x.std(0) + 0.05 * x.std() + 1e-9
    x = (x - mean) / std
    penalty = _RIDGE_PER_FEATURE * x.shape[1] * np.eye(x.shape[1])
    weights = np.linalg.solve(x.T @ x + penalty, x.T @ (y - y.mean(0)))
    return (queries - mean) / std @ weights + y.mean(0)


class LinearProbeBaseline:
    """The validation AUROC that a trained network must reach in every task: chance level, and a linear probe's.

    The probe is fitted for `tasks` on `train`, to the features of `graph` with the untrained weights `initial_state`,
    and is scored on `validation`.
    """

    def __init__(
        self,
        graph: Graph,
        initial_state: Mapping[str, Tensor],
        tasks: Sequence[Task],
        train: FrameDataset,
        validation: FrameDataset,
    ) -> None:
        self._tasks = tasks
        self._validation = validation
        trunk = build_trunk(graph, initial_state, train)
        rows = np.unique(train.sample_rows(_PROBE_FRAMES, seed=0))
        features = extract_features(trunk, train, rows)
        queries = extract_features(trunk, validation, np.arange(len(validation)))
        scores = [
            predict_with_ridge(features, targets, len(task.classes), queries)
            for task, targets in zip(tasks, train.labels[rows].T, strict=True)
        ]
        self._min_aurocs = np.maximum(self._compute_aurocs(scores) - _AUROC_TOLERANCE, _MIN_AUROC)

    def compute_auroc_margin(self, network: nn.Module) -> float:
        """Return the minimum over tasks of the AUROC of `network` minus the baseline. Below 0, training has failed.

        A task's baseline is the probe's validation AUROC minus `_AUROC_TOLERANCE`, and at least `_MIN_AUROC`. Tasks
        whose AUROC is undefined are ignored, and the result is 1 if all are.
        """
        margins = self._compute_aurocs(compute_logits(network, self._validation)) - self._min_aurocs
        return float(np.nanmin(margins, initial=1))

    def _compute_aurocs(self, logits: Sequence[np.ndarray]) -> np.ndarray:
        """Return each task's validation AUROC from its `logits`, or NaN where the labels do not define it.

        `logits` has one (validation frames, classes) array per task, and the result is (tasks,), both in task order.
        """
        aurocs = []
        for task, scores, targets in zip(self._tasks, logits, self._validation.labels.T, strict=True):
            probabilities = compute_probabilities(scores)
            metrics = compute_pooled_metrics(task.classes, targets, scores.argmax(1), probabilities=probabilities)
            aurocs.append(metrics and metrics.auroc)
        return np.array(aurocs, float)
