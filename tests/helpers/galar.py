"""Simulated predictions over the real Galar label sequences."""

from pathlib import Path

import numpy as np
import pandas as pd

from nas.data.names import ORGANS
from nas.temporal.decoder import to_one_hot_logits
from nas.temporal.traces import Traces

BURST_LENGTH_SAMPLERS = {
    "50": lambda rng, count: rng.geometric(1 / 50, count),
    "300": lambda rng, count: rng.geometric(1 / 300, count),
    "heavy": lambda rng, count: np.ceil(25 * rng.pareto(1.5, count)).astype(np.int64),  # mean 50, infinite variance
}
ERROR_RATE = 0.13
# The distribution of a wrong prediction (columns) in each organ (rows). These values are assumed, not measured.
CONFUSION = np.array(
    [
        [0.00, 0.50, 0.30, 0.10, 0.10],
        [0.20, 0.00, 0.50, 0.20, 0.10],
        [0.02, 0.05, 0.00, 0.63, 0.30],
        [0.01, 0.02, 0.42, 0.00, 0.55],
        [0.01, 0.01, 0.28, 0.70, 0.00],
    ]
)


def add_error_bursts(labels, lengths, rng):
    """Cut `labels` into segments of `lengths`, and make each wrong throughout with probability `ERROR_RATE`."""
    segments = np.cumsum(lengths).searchsorted(np.arange(len(labels)), "right")
    error_draws, class_draws = rng.random((2, len(labels)))[:, segments]
    wrong_classes = (CONFUSION.cumsum(axis=1)[labels, :-1] < class_draws[:, None]).sum(axis=1)
    return np.where(error_draws < ERROR_RATE, wrong_classes, labels).astype(np.int8)


class Galar:
    """Each study's organ labels, from the label runs in `galar/events.csv`."""

    organs = ORGANS

    def __init__(self, reference_data: Path):
        runs = pd.read_csv(reference_data / "galar" / "events.csv")
        runs = runs.assign(organ=runs["labels"].str.split("|")).explode("organ").query("organ in @ORGANS")
        self.labels = {
            study: np.repeat(rows["organ"].map(ORGANS.index), rows["last_index"] - rows["first_index"] + 1).to_numpy()
            for study, rows in runs.groupby("study", sort=False)
        }

    def simulate_predictions(self, seed, bursts="50", *, study_ids=None):
        """Return the predicted classes of each study, or of those in `study_ids`."""
        rng = np.random.default_rng(seed)
        return {
            study: add_error_bursts(labels, BURST_LENGTH_SAMPLERS[bursts](rng, len(labels)), rng)
            for study, labels in self.labels.items()
            if study_ids is None or study in study_ids
        }

    def build_traces(self, predictions, studies) -> Traces:
        """Return the `predictions` and labels of `studies`."""
        return Traces(
            logits=to_one_hot_logits(np.concatenate([predictions[study] for study in studies]), len(self.organs)),
            targets=np.concatenate([self.labels[study] for study in studies]).astype(np.int8),
            study=np.repeat(np.array(studies, np.int16), [len(self.labels[study]) for study in studies]),
            organs=self.organs,
        )
