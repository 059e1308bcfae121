"""Manifests without images, for tests of labels alone, and accessors for the frames that they give."""

from pathlib import Path

import numpy as np
import pandas as pd

from nas.data.frames import Frames
from nas.data.load import DataOptions, split_frames
from nas.data.names import ORGANS
from nas.messages import Message


def split_rows(directory: Path, rows, *, seed=0, **options) -> Frames:
    """Write `rows` as a manifest in `directory`, adding paths if it has none, and return its split frames."""
    table = pd.DataFrame(rows)
    if "path" not in table:
        table.insert(0, "path", [f"{row}.png" for row in range(len(table))])
    directory.mkdir(exist_ok=True)
    table.to_csv(directory / "manifest.csv", index=False)
    return split_frames([directory / "manifest.csv"], DataOptions(**options), seed=seed)


def make_long_studies(study_count=12, seed=0) -> pd.DataFrame:
    """Return studies with Galar's proportions. The first has blood in most frames, and polyps are rare."""
    rng = np.random.default_rng(seed)
    tables = []
    for study in range(study_count):
        organ = np.repeat(ORGANS, [8, 6, rng.integers(200, 600), rng.integers(3000, 9000), rng.integers(500, 2000)])
        findings = np.full(len(organ), "", object)
        findings[rng.random(len(organ)) < (0.02 if study else 0.8)] = "blood"
        findings[rng.random(len(organ)) < 0.002] = "polyp"
        columns = {"organ": organ, "findings": findings, "anomaly": (findings != "").astype(int)}
        tables.append(pd.DataFrame({"study": study, "frame": np.arange(len(organ)), **columns}))
    return pd.concat(tables, ignore_index=True)


def get_study_splits(frames: Frames) -> dict[str, set[str]]:
    """Return the set of splits that each study is in."""
    return {study: set(rows["split"]) for study, rows in frames.table.groupby("study")}


def count_classes(frames: Frames, task_name: str) -> dict[str, int]:
    """Return the frame count of each class of the task `task_name`."""
    task = next(task for task in frames.tasks if task.name == task_name)
    return {name: int((frames.labels(task_name) == index).sum()) for index, name in enumerate(task.classes)}


def find_warning(frames: Frames, code: str) -> Message | None:
    """Return the first warning of `frames` with this `code`, or None."""
    return next((warning for warning in frames.warnings if warning.code == code), None)
