"""A network's outputs and the labels over complete studies: the input to policy selection and replay."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nas.temporal.capsule import Capsule
from nas.temporal.decoder import find_small_intestine
from nas.temporal.forward_filter import find_study_bounds

_TIMESTAMP_TOLERANCE = 0.05  # in frame periods: a frame that appears this soon after a capture time is the one captured


class DecoderInput(NamedTuple):
    """The arguments of `fit_decoder` and `cross_decode`."""

    logits: NDArray[np.int8]
    labels: NDArray
    study: NDArray
    organs: Sequence[str]
    weight: NDArray | None
    patient: NDArray | None


def fill_missing_durations(duration_s: NDArray | None, default_s: NDArray) -> NDArray[np.float64]:
    """Return the per-frame `duration_s`, with `default_s` wherever it is NaN or None."""
    return default_s if duration_s is None else np.where(np.isnan(duration_s), default_s, duration_s)


def index_runs(mask: NDArray[np.bool_], study: NDArray, gap_s: NDArray | None) -> NDArray[np.int64]:
    """Return the index of the run of consecutive true entries of `mask` that each row is in, or -1 where it is false.

    A run ends with its `study`, and at a gap. `gap_s` is as in `Traces`.
    """
    continues_run = mask[:-1] & (study[1:] == study[:-1])
    if gap_s is not None:
        continues_run &= gap_s[:-1, 1] + gap_s[1:, 0] == 0
    starts_run = mask & ~np.append(False, continues_run)
    return np.where(mask, np.cumsum(starts_run) - 1, -1)


@dataclass(frozen=True)
class Traces:
    """Frame sequences with one row per frame. Each study is contiguous and in frame order; a label of -1 is unknown."""

    logits: NDArray[np.int8]  # (frames, organs); without an organ task, there are 0 organs
    targets: NDArray  # organ labels
    study: NDArray
    organs: Sequence[str]
    weight: NDArray | None = None  # the number of recorded frames that a sampled row represents
    anomaly_logits: NDArray[np.int8] | None = None  # (frames, 2)
    anomaly_targets: NDArray | None = None
    device: NDArray | None = None  # names of capsule systems
    duration_s: NDArray | None = None  # of each recorded frame, from video timestamps; NaN for image files
    patient: NDArray | None = None  # patient codes; by default, each study is a patient
    gap_s: NDArray | None = None  # (frames, 2): the seconds of video without any row, before and after each row
    source: Traces | None = None  # the recording that `resample` took these rows from
    source_rows: NDArray | None = None  # the index in `source` of each row

    @cached_property
    def bounds(self) -> NDArray[np.int64]:
        """The first row of each study, followed by the row count."""
        return find_study_bounds(self.study)

    @cached_property
    def frame_counts(self) -> NDArray[np.float64]:
        """The number of recorded frames that each row represents."""
        return np.ones(len(self.study)) if self.weight is None else np.asarray(self.weight, np.float64)

    @cached_property
    def frame_offsets(self) -> NDArray[np.float64]:
        """The number of recorded frames before each row in its study."""
        return self.accumulate_by_study(self.frame_counts) - self.frame_counts

    @cached_property
    def in_small_intestine(self) -> NDArray[np.bool_]:
        """The mask of rows that are labelled as the small intestine."""
        target = find_small_intestine(self.organs)
        return np.zeros(len(self.study), bool) if target is None else self.targets == target

    @cached_property
    def inside_counts(self) -> NDArray[np.float64]:
        """The number of recorded small-intestine frames that each row represents."""
        return self.frame_counts * self.in_small_intestine

    @cached_property
    def anomaly_margins(self) -> NDArray[np.int16] | None:
        """Each row's anomaly logit minus its normal logit, in LOGIT_SCALE steps, or None without anomaly logits."""
        logits = self.anomaly_logits
        return None if logits is None else logits[:, 1].astype(np.int16) - logits[:, 0]

    @cached_property
    def devices(self) -> list[str]:
        """Each study's capsule system, or "" if it is unknown."""
        return ["" if self.device is None else str(self.device[row]) for row in self.bounds[:-1]]

    @cached_property
    def study_patients(self) -> NDArray[np.int64]:
        """Each study's patient, as consecutive indices from 0."""
        if self.patient is None:
            return np.arange(len(self.bounds) - 1)
        return np.unique(self.patient[self.bounds[:-1]], return_inverse=True)[1]

    @cached_property
    def lesion_ids(self) -> NDArray[np.int64]:
        """The index of each row's lesion, or -1. A lesion is a run of consecutive anomalous frames in one study."""
        if self.source is not None:
            return self.source.lesion_ids[self.source_rows]
        if self.anomaly_targets is None:
            return np.full(len(self.study), -1)
        return index_runs(self.anomaly_targets == 1, self.study, self.gap_s)

    @property
    def recording(self) -> Traces:
        """The rows before any resampling. They include the lesions that fall between two of the capsule's frames."""
        return self.source or self

    @cached_property
    def lesion_rows(self) -> NDArray[np.int64]:
        """The index in `recording` of the first row of each lesion."""
        lesion_ids, first_rows = np.unique(self.recording.lesion_ids, return_index=True)
        return first_rows[lesion_ids >= 0]

    def resample(self, interval_s: float | None) -> Traces:
        """Return the frames that a camera captures every `interval_s` seconds of each study that has timestamps.

        Frames of a faster video are dropped, and those of a slower one are repeated. A row without a timestamp is one
        frame period. The result is `self` if `interval_s` is None, or if no row would change.
        """
        if interval_s is None or self.duration_s is None or self.source is not None:
            return self
        is_timed = ~np.isnan(self.duration_s)
        ends = self.accumulate_by_study(np.where(is_timed, self.frame_counts * self.duration_s / interval_s, 1))
        end_counts = np.maximum(np.ceil(ends - _TIMESTAMP_TOLERANCE), 1).astype(np.int64)
        period_counts = np.diff(end_counts, prepend=0)
        period_counts[self.bounds[:-1]] = end_counts[self.bounds[:-1]]
        if self.weight is None and (period_counts == 1).all():
            return self
        repeats = period_counts if self.weight is None else np.minimum(period_counts, 1)
        rows = np.repeat(np.arange(len(repeats)), repeats)
        gap_s = None
        if self.gap_s is not None:
            last_rows = self.repeat_study_values(np.cumsum(repeats)[self.bounds[1:] - 1] - 1)
            gap_s = np.zeros((len(rows), 2))
            np.add.at(gap_s, np.minimum(np.cumsum(repeats) - repeats, last_rows), self.gap_s)
        row_fields = ("logits", "targets", "study", "anomaly_logits", "anomaly_targets", "device", "patient")
        return replace(
            self,
            **{name: values[rows] for name in row_fields if (values := getattr(self, name)) is not None},
            weight=None if self.weight is None else np.where(is_timed, period_counts, self.weight)[rows],
            duration_s=np.where(is_timed, interval_s, np.nan)[rows],
            gap_s=gap_s,
            source=self,
            source_rows=rows,
        )

    def select_rows(self, mask: NDArray[np.bool_]) -> DecoderInput:
        """Return the rows in `mask` as the arguments of `fit_decoder`.

        Each weight includes those of the skipped rows after it. The weights are None if `weight` is None.
        """
        weight = None if self.weight is None else np.add.reduceat(self.frame_counts, np.flatnonzero(mask))
        patient = None if self.patient is None else self.patient[mask]
        logits = self.logits.compress(mask, axis=0)
        return DecoderInput(logits, self.targets[mask], self.study[mask], self.organs, weight, patient)

    def compute_frame_intervals_s(self, capsule: Capsule) -> NDArray[np.float64]:
        """Return the seconds between recorded frames at each row, from video timestamps or else from `capsule`."""
        study_intervals_s = np.array([capsule.get_frame_interval_s(device) for device in self.devices])
        return fill_missing_durations(self.duration_s, self.repeat_study_values(study_intervals_s))

    def compute_durations_s(self, capsule: Capsule) -> NDArray[np.float64]:
        """Return the seconds that each row represents, without gaps, with `capsule`'s frame rate as the default."""
        return self.frame_counts * self.compute_frame_intervals_s(capsule)

    def compute_elapsed_s(self, capsule: Capsule) -> NDArray[np.float64]:
        """Return the seconds since the start of the study at each row, with `capsule`'s frame rate as the default."""
        before_s, after_s = (0, 0) if self.gap_s is None else self.gap_s.T
        remaining_s = self.compute_durations_s(capsule) + after_s
        return (self.accumulate_by_study(before_s + remaining_s) - remaining_s).round(4)

    def extend_over_gaps(self, values: NDArray, capsule: Capsule) -> NDArray[np.float64]:
        """Return the per-row `values`, such as energies, plus the gaps of each row at its study's mean rate per second.

        The network's outputs in a gap are unknown, so the rest of the study represents it. `capsule` supplies the
        default frame rate.
        """
        if self.gap_s is None:
            return values
        rates = self.sum_by_study(values) / self.sum_by_study(self.compute_durations_s(capsule))
        return values + self.gap_s.sum(axis=1) * self.repeat_study_values(rates)

    def sum_by_patient(self, values: NDArray) -> NDArray[np.float64]:
        """Return each patient's sum of the per-row `values`, indexed as in `study_patients`."""
        return np.bincount(self.study_patients, self.sum_by_study(values))

    def sum_by_study(self, values: NDArray) -> NDArray[np.float64]:
        """Return each study's sum of the per-row `values`, of shape (studies,), in order of appearance."""
        return np.add.reduceat(values, self.bounds[:-1], dtype=np.float64)

    def compute_histograms(self, bin_indices: NDArray, weights: NDArray, bin_count: int) -> NDArray[np.float64]:
        """Return the sums of the per-row `weights` by study and by `bin_indices`, of shape (studies, `bin_count`)."""
        study_count = len(self.bounds) - 1
        cells = self.repeat_study_values(np.arange(study_count)) * bin_count + bin_indices
        return np.bincount(cells, weights, study_count * bin_count).reshape(study_count, bin_count)

    def repeat_study_values(self, values: NDArray) -> NDArray:
        """Return `values`, of shape (studies,), repeated to shape (rows,). A row is one sampled frame."""
        return np.repeat(values, np.diff(self.bounds))

    def accumulate_by_study(self, values: NDArray) -> NDArray[np.float64]:
        """Return the cumulative sums of the per-row `values`, restarting at each study."""
        sums = np.cumsum(values, dtype=np.float64)
        return sums - self.repeat_study_values((sums - values)[self.bounds[:-1]])
