"""Resolves a budget's `fit: auto` for a new run."""

from pathlib import Path

from nas.cost.budget import Budget
from nas.data.frames import Frames
from nas.data.pixels import select_fit
from nas.experiment.config import RunConfig, SearchConfig, TrainConfig
from nas.run.folder import Run
from nas.run.records import read_export_manifest


def resolve_fit(budget: Budget, config: RunConfig, frames: Frames, train: Frames) -> Budget:
    """Return `budget` with a `fit` other than `auto`.

    Inherited weights keep the fit that they were trained with: those of the export that `config` retrains, and those
    of its `--from` run, if that had the same `frames`. Otherwise the training sample `train` determines it.
    """
    if budget.fit != "auto":
        return budget
    if isinstance(config, TrainConfig) and config.export_directory:
        return budget.model_copy(update={"fit": read_export_manifest(config.export_directory).budget.framing.fit})
    if isinstance(config, SearchConfig) and config.source and not config.run.settings_path.exists():
        source = Run(Path(config.source)).read_settings()
        if source.fingerprint == frames.compute_fingerprint():
            framing = source.budget.framing
            as_displayed = budget.as_displayed and framing.as_displayed
            return budget.model_copy(update={"fit": framing.fit, "as_displayed": as_displayed})
    return budget.model_copy(update={"fit": select_fit(train)})
