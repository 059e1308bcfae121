"""The labels and study structure of a set of frames, as plain arrays that are cheap to send to a worker."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Self

import numpy as np

if TYPE_CHECKING:
    from nas.data.frames import Frames

_MIN_GAP_S = 1e-3  # shorter differences are the rounding of timestamps


@dataclass(frozen=True, eq=False)
class Labels:
    """Everything that scoring reads from a set of frames, apart from a network's outputs.

    Each study's frames are contiguous and in order, and studies are indexed from 0 in order of appearance.
    """

    study: np.ndarray  # the study index of each frame
    study_names: tuple[str, ...]  # the name of each study
    targets: dict[str, np.ndarray]  # by task, the class index of each frame; -1 is unlabelled
    weight: np.ndarray  # the number of source frames that each sampled frame represents
    devices: tuple[str, ...]  # the capsule system of each study; an empty string if unknown
    findings: dict[str, np.ndarray] = field(default_factory=dict)  # by finding, the indices of its frames
    pseudo_studies: tuple[int, ...] = ()  # the indices of the pseudo-studies, which are contiguous blocks of files
    patients: tuple[int, ...] = ()  # the patient index of each study; empty if every patient has one study
    folds: tuple[int, ...] = ()  # the fold of each study, if there are several; the exported network predicts fold 0
    duration_s: np.ndarray | None = None  # of each video frame, and NaN for other frames; None without any video
    # Video that has no rows, because no label covers it: (frame index, seconds before it, seconds after it).
    gaps: tuple[tuple[int, float, float], ...] = ()

    @classmethod
    def from_frames(cls, frames: Frames, folds: np.ndarray | None = None) -> Self:
        """Return the labels of `frames`. `folds` holds the cross-validation fold of each frame.

        Raises:
            ValueError: The frames of a study are not contiguous.
        """
        table = frames.table
        study, study_names = table["study"].factorize()
        first_rows = np.flatnonzero(np.diff(study, prepend=-1))
        if len(first_rows) != len(study_names):
            raise ValueError(f"frames: {len(study_names)} studies form {len(first_rows)} blocks; sort them by study")
        patients = table["patient"].iloc[first_rows].factorize()[0]
        cell_indices, cells = table["findings"].factorize()
        cell_findings = [str(cell).split("|") for cell in cells]
        findings = {}
        for finding in sorted(set().union(*cell_findings) - {""}):
            matching_cells = [index for index, names in enumerate(cell_findings) if finding in names]
            findings[finding] = np.flatnonzero(np.isin(cell_indices, matching_cells))
        return cls(
            study=study.astype(np.int32),
            study_names=tuple(map(str, study_names)),
            targets={task.name: frames.labels(task.name) for task in frames.tasks},
            weight=table["weight"].to_numpy(np.float64),
            devices=tuple(device if isinstance(device, str) else "" for device in table["device"].iloc[first_rows]),
            findings=findings,
            pseudo_studies=tuple(index for index, name in enumerate(study_names) if name in frames.pseudo_studies),
            patients=tuple(patients.tolist()) if len(set(patients)) < len(study_names) else (),
            folds=tuple(folds[first_rows].tolist()) if folds is not None and folds.any() else (),
            duration_s=table["duration_s"].to_numpy(np.float64) if "duration_s" in table else None,
            gaps=_find_gaps(frames),
        )

    def __len__(self) -> int:
        return len(self.study)

    @cached_property
    def study_slices(self) -> list[slice]:
        """The slice of frames of each study."""
        boundaries = np.searchsorted(self.study, np.arange(len(self.study_names) + 1)).tolist()
        return [slice(start, stop) for start, stop in pairwise(boundaries)]

    @cached_property
    def frame_folds(self) -> np.ndarray:
        """The fold of each frame."""
        return np.array(self.folds or [0] * len(self.study_names))[self.study]

    @cached_property
    def frame_patients(self) -> np.ndarray:
        """The patient index of each frame."""
        return np.array(self.patients)[self.study] if self.patients else self.study

    @cached_property
    def gap_s(self) -> np.ndarray | None:
        """The seconds of `gaps` before and after each frame, of shape (frames, 2), or None if there are none."""
        if not self.gaps:
            return None
        gaps = np.array(self.gaps)
        gap_s = np.zeros((len(self), 2))
        gap_s[gaps[:, 0].astype(np.int64)] = gaps[:, 1:]
        return gap_s

    def sum_by_study(self, frame_values: np.ndarray) -> np.ndarray:
        """Return the sums of the per-frame `frame_values` by study index, of shape (studies,)."""
        return np.bincount(self.study, frame_values, len(self.study_names))

    def sum_by_patient(self, study_values: np.ndarray) -> np.ndarray:
        """Return the sum of `study_values`, which has one row per study, for each patient."""
        if not self.patients:
            return study_values
        sums = np.zeros((max(self.patients) + 1, *study_values.shape[1:]))
        np.add.at(sums, list(self.patients), study_values)
        return sums

    def get_sample_weights(self, task_name: str) -> np.ndarray:
        """Return frame weights that sum to 1 in every study with a label for `task_name`. Unlabelled frames get 0.

        Within a study they are proportional to `weight`. Pseudo-studies have one common normaliser and sum to 1 only on
        average, because a rare class is split into as many blocks as a frequent one.
        The result is float64 of shape (frames,).
        """
        weights = np.where(self.targets[task_name] >= 0, self.weight, 0.0)
        totals = self.sum_by_study(weights)
        if pseudo_groups := [study for study in self.pseudo_studies if totals[study]]:
            totals[pseudo_groups] = totals[pseudo_groups].mean()
        return weights / np.where(totals > 0, totals, 1)[self.study]


def _find_gaps(frames: Frames) -> tuple[tuple[int, float, float], ...]:
    """Return the parts of the videos of `frames` that have no rows, as in `Labels.gaps`.

    A weighted sample has none, because its rows are not consecutive in any case.
    """
    table = frames.table
    if "time_s" not in table or (table["weight"] != 1).any():
        return ()
    start_s = table["time_s"].to_numpy(np.float64)
    end_s = start_s + table["duration_s"].to_numpy(np.float64)
    videos = table.groupby(["study", "given_path"], observed=True).ngroup().to_numpy()
    is_first = np.diff(videos, prepend=-1) != 0
    before_s = start_s - np.where(is_first, 0, np.roll(end_s, 1))
    video_end_s = table["video_end_s"].to_numpy(np.float64) if "video_end_s" in table else end_s
    after_s = np.where(np.roll(is_first, -1), video_end_s - end_s, 0)
    gap_s = np.column_stack([before_s, after_s])
    gap_s = np.where(gap_s > _MIN_GAP_S, gap_s, 0)
    return tuple((row, gap_s[row, 0].item(), gap_s[row, 1].item()) for row in np.flatnonzero(gap_s.any(1)).tolist())


def compute_labels_digest(labels: Labels) -> str:
    """Return 16 hex digits that digest the studies, frame weights and targets of `labels`.

    Two evaluations with equal digests scored the same frames. Devices, findings, patients and folds are not included.
    """
    digest = hashlib.sha256(repr((labels.study_names, list(labels.targets))).encode())
    for values in (labels.study, labels.weight, *labels.targets.values()):
        digest.update(values.astype("<f4").tobytes())
    return digest.hexdigest()[:16]
