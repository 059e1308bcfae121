"""The transmit policy: its per-frame schedule, the energy that it takes, and its selection on validation studies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

from nas.errors import UserError
from nas.temporal.capsule import Capsule
from nas.temporal.decoder import (
    AFTER,
    BEFORE,
    INSIDE,
    DecodedFrames,
    Decoder,
    compute_zones,
    cross_decode,
    find_small_intestine,
    fit_decoder,
)
from nas.temporal.forward_filter import BELIEF_ONE, MIN_STUDIES
from nas.temporal.traces import Traces

ALERT = 3  # the fourth state, after the three zones
DEFAULT_COVERAGE = 0.995
STRIDE_TOLERANCE = 0.005  # the largest loss of score that a longer stride may cause
WORST_STUDY_FACTOR = 10  # one study's missed fraction may be this many times the limit on the mean
STUDIES_PER_OUTLIER = 40  # one study in this many is exempt, or any large validation set would have one that fails
CONFIDENCE_Z = 1.645  # one-sided 95%; without this margin, new patients would miss the target half of the time
# A threshold of 0 sends every frame. The others rise in quarter octaves to a probability of one half.
THRESHOLDS = np.unique(np.concatenate(([0], BELIEF_ONE * 2 ** np.arange(-26, -0.9, 0.25)))).astype(np.int64)
FEW_STUDIES_THRESHOLD = BELIEF_ONE // 100  # the cap when there are too few studies to validate a higher threshold

_SendInterval = Annotated[int, Field(ge=1, le=1_000_000)] | None


class Policy(BaseModel):
    """The firmware's rules for when to classify and when to send, with results from the validation studies."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    stride: int = Field(default=1, ge=1, le=1_000_000)  # the network runs on every `stride`-th frame
    threshold: int = Field(default=0, ge=0, le=BELIEF_ONE)  # the lowest belief in the small intestine at which to send
    anomaly_threshold: int | None = Field(default=None, ge=-(1 << 15), lt=1 << 15)  # on logit[1] - logit[0]
    alert_frames: int = Field(default=0, ge=0, le=1_000_000)  # frames at the raised rate after an alarm
    send_alarms: bool = True
    send_before: bool = False
    send_after: bool = False
    # Before, inside and after the small intestine: send every flagged frame and every N-th normal one.
    send_intervals: tuple[_SendInterval, _SendInterval, _SendInterval] = (None, None, None)
    frame_period_s: PositiveFloat | None = None  # a video is sampled at this period; None steps once per recorded frame
    decoder: Decoder | None = None  # fitted on every `stride`-th frame; without one, the state is never BEFORE or AFTER
    coverage: float = DEFAULT_COVERAGE  # the target fraction of small-intestine frames sent
    energy_per_study_j: float | None = None  # on the validation studies, cross-fitted
    timer_s: tuple[float, float | None] = (0, None)  # when the timer-only baseline starts and stops sending

    @property
    def is_triage(self) -> bool:
        """Whether any state has a send interval."""
        return any(self.send_intervals)

    @property
    def targets_coverage(self) -> bool:
        """Whether it is meant to send `coverage` of the small intestine, which a send interval there rules out."""
        return (self.send_intervals[INSIDE] or 1) == 1


@dataclass(frozen=True)
class Schedule:
    """The firmware's decisions, with one entry per row of a `Traces`."""

    classified: NDArray[np.bool_]
    organ: NDArray[np.int8]
    state: NDArray[np.int8]  # BEFORE, INSIDE, AFTER or ALERT
    alarm: NDArray[np.bool_]
    sent: NDArray[np.bool_]


class OperationCounts(NamedTuple):
    """The numbers of inferences, captured frames and sent frames at each row. A sampled row may have several."""

    inferences: NDArray[np.float64]
    captures: NDArray[np.float64]
    transmissions: NDArray[np.float64]


class PolicyCandidate(NamedTuple):
    """The policy for one stride, and its cross-fitted schedule on the studies on which it was selected."""

    policy: Policy
    schedule: Schedule


@dataclass(frozen=True)
class StrideFit:
    """A `policy` without an alert, fitted to `traces` at one stride, whose alarm settings can be varied cheaply.

    `decoded` is the cross-fitted decoding of the rows in `inference_mask`.
    """

    policy: Policy
    traces: Traces
    capsule: Capsule
    inference_uj: float
    inference_mask: NDArray[np.bool_]
    decoded: DecodedFrames

    def build_candidate(self, anomaly_threshold: int | None, alert_frames: int = 0) -> PolicyCandidate:
        """Return the policy with this `anomaly_threshold` and `alert_frames`, with its energy per study."""
        policy = self.policy.model_copy(update={"anomaly_threshold": anomaly_threshold, "alert_frames": alert_frames})
        schedule = build_schedule(policy, self.traces, self.inference_mask, self.decoded)
        energy_uj = self.compute_energy_uj(PolicyCandidate(policy, schedule))
        energy_j = float(self.traces.sum_by_study(energy_uj).mean()) / 1e6
        return PolicyCandidate(policy.model_copy(update={"energy_per_study_j": energy_j}), schedule)

    def compute_energy_uj(self, candidate: PolicyCandidate) -> NDArray[np.float64]:
        """Return the energy in µJ that `candidate` takes at each row of `traces`."""
        return compute_energy_uj(candidate.policy, self.traces, candidate.schedule, self.capsule, self.inference_uj)

    def list_alert_candidates(self, anomaly_threshold: int | None) -> list[PolicyCandidate]:
        """Return the policy at `anomaly_threshold` without an alert, then with each affordable alert, shortest first.

        A replay cannot measure the benefit of a raised frame rate, so an alert is affordable if it adds at most
        `capsule.alert.max_energy_share` to the energy. A policy with neither a decoder nor a send interval has none.
        """
        candidates = [self.build_candidate(anomaly_threshold)]
        if anomaly_threshold is None or not (self.policy.decoder or self.policy.is_triage):
            return candidates
        limit_j = (candidates[0].policy.energy_per_study_j or 0) * (1 + self.capsule.alert.max_energy_share)
        for alert_frames in sorted(self.capsule.alert.frames):
            candidate = self.build_candidate(anomaly_threshold, alert_frames)
            if (candidate.policy.energy_per_study_j or 0) > limit_j:
                break
            candidates.append(candidate)
        return candidates


def select_inference_rows(traces: Traces, stride: int) -> NDArray[np.bool_]:
    """Return the mask of the rows of `traces` that the network runs on: the first of every `stride` recorded frames."""
    periods = np.floor((traces.frame_offsets + 1e-6) / stride)
    inference_mask = np.ones(len(periods), bool)
    inference_mask[1:] = periods[1:] != periods[:-1]
    inference_mask[traces.bounds[:-1]] = True
    return inference_mask


def forward_fill(values: NDArray, inference_mask: NDArray[np.bool_]) -> NDArray:
    """Expand `values`, one per true entry of `inference_mask`, to all rows by repeating each until the next.

    Rows are along the first axis. `inference_mask[0]` must be true.
    """
    return values[np.cumsum(inference_mask) - 1]


def build_schedule(
    policy: Policy, traces: Traces, inference_mask: NDArray[np.bool_], decoded: DecodedFrames
) -> Schedule:
    """Return the decisions of `policy` on `traces`. `decoded` holds only the rows in `inference_mask`.

    The state is INSIDE while the belief in the small intestine reaches `policy.threshold`, and otherwise BEFORE or
    AFTER by the decoded organ. It is ALERT for `policy.alert_frames` frames after an alarm, which only a classified
    frame can raise. Every frame is sent in INSIDE and ALERT. Elsewhere only classified frames are, as `send_before`,
    `send_after` and `send_alarms` specify. A state with a send interval N instead sends its frames that raise an alarm,
    and the first of every N others in each study.
    """
    outside_zone = np.where(decoded.organ > (find_small_intestine(traces.organs) or 0), AFTER, BEFORE)
    zone = np.where(decoded.belief >= policy.threshold, INSIDE, outside_zone).astype(np.int8)
    state = forward_fill(zone, inference_mask)
    alarm = np.zeros_like(inference_mask)
    if traces.anomaly_margins is not None and policy.anomaly_threshold is not None:
        alarm = inference_mask & (traces.anomaly_margins >= policy.anomaly_threshold)
    if policy.alert_frames:
        alarm_rows = np.maximum.accumulate(np.where(alarm, np.arange(len(alarm)), -1))
        previous_alarm_rows = np.concatenate(([-1], alarm_rows[:-1]))
        is_same_study = previous_alarm_rows >= traces.repeat_study_values(traces.bounds[:-1])
        frames_since_alarm = traces.frame_offsets - traces.frame_offsets[previous_alarm_rows]
        state[is_same_study & (frames_since_alarm <= policy.alert_frames)] = ALERT
    sent_outside = np.array([policy.send_before, False, policy.send_after, False])[state] & inference_mask
    sent = (state == INSIDE) | (state == ALERT) | sent_outside | (alarm & policy.send_alarms)
    for zone_index, interval in enumerate(policy.send_intervals):
        if interval:
            in_zone = state == zone_index
            normal_counts = traces.frame_counts * (in_zone & ~alarm)
            earlier_counts = (traces.accumulate_by_study(normal_counts) - normal_counts).round(6)
            is_due = -earlier_counts % interval < normal_counts
            sent = np.where(in_zone, alarm | is_due, sent)
    return Schedule(inference_mask, forward_fill(decoded.organ, inference_mask), state, alarm, sent)


def create_inside_decoding(frame_count: int) -> DecodedFrames:
    """Return the decoding of `frame_count` frames without an organ task, which keeps a policy in the state INSIDE."""
    return DecodedFrames(np.zeros(frame_count, np.int8), np.full(frame_count, BELIEF_ONE, np.int32))


def count_operations(policy: Policy, traces: Traces, schedule: Schedule) -> OperationCounts:
    """Return the inferences, captures and transmissions per row of `traces`, under the `schedule` of `policy`.

    A frame is captured only if it is classified or sent. For a row that represents several frames, the counts are
    expected values.
    """
    if traces.weight is None:
        masks = schedule.classified, schedule.classified | schedule.sent, schedule.sent
        return OperationCounts(*(mask.astype(np.float64) for mask in masks))
    inferences = np.where(schedule.classified, np.maximum(1, traces.frame_counts / policy.stride), 0.0)
    default_fractions = (0, 1, 0, 1)  # by state
    intervals = (*policy.send_intervals, None)
    fractions = [
        1 / interval if interval else default for interval, default in zip(intervals, default_fractions, strict=True)
    ]
    sent_fraction = np.array(fractions)[schedule.state]
    skipped_sent = np.maximum(traces.frame_counts - inferences, 0) * sent_fraction
    classified_sent = inferences * np.where(schedule.alarm | (sent_fraction == 0), schedule.sent, sent_fraction)
    return OperationCounts(inferences, inferences + skipped_sent, classified_sent + skipped_sent)


def compute_energy_uj(
    policy: Policy, traces: Traces, schedule: Schedule, capsule: Capsule, inference_uj: float
) -> NDArray[np.float64]:
    """Return the energy per row of `traces` that `capsule` takes under the `schedule` of `policy`.

    It is the sum in µJ of idle, capture and transmit energy and of `inference_uj` per inference, including the row's
    gaps. In the ALERT state, capture and transmit energy are multiplied by `capsule.alert.rate_factor`.
    """
    states = (capsule.before, capsule.inside, capsule.after, capsule.alert)
    rate_factors = [1, 1, 1, capsule.alert.rate_factor]
    capture_uj, transmit_uj = np.array([capsule.get_frame_energy_uj(state) for state in states]).T * rate_factors
    counts = count_operations(policy, traces, schedule)
    energy_uj = compute_idle_uj(traces, capsule) + counts.inferences * inference_uj
    energy_uj += counts.captures * capture_uj[schedule.state] + counts.transmissions * transmit_uj[schedule.state]
    return traces.extend_over_gaps(energy_uj, capsule)


def compute_idle_uj(traces: Traces, capsule: Capsule) -> NDArray[np.float64]:
    """Return the energy in µJ per row of `traces` that `capsule` takes with its camera off, without gaps."""
    return traces.compute_durations_s(capsule) * (capsule.idle_mw * 1e3)


def choose_policy(
    traces: Traces,
    capsule: Capsule,
    *,
    inference_uj: float,
    coverage: float = DEFAULT_COVERAGE,
    anomaly_threshold: int | None = None,
) -> Policy:
    """Return the policy to deploy, with its decoder, send threshold and stride fitted to `traces`.

    Strides are scored by the fraction of frames decoded into the correct zone (before, inside or after the small
    intestine), or the correct organ if there is no small intestine. The result is the lowest-energy one within
    STRIDE_TOLERANCE of the shortest stride's score. With an `anomaly_threshold` it is the shortest stride.

    Args:
        traces: The validation studies.
        capsule: The energy model, with the strides and alert durations to choose from.
        inference_uj: The energy of one inference, in µJ.
        coverage: The fraction of small-intestine frames that must be sent.
        anomaly_threshold: The lowest int8 anomaly logit minus normal logit that raises an alarm; None for no alarms.

    Raises:
        UserError: `coverage` is not in (0, 1].
    """
    traces = traces.resample(capsule.seconds_per_frame)
    candidates = list(iterate_policy_candidates(traces, capsule, inference_uj, coverage, anomaly_threshold))
    zones = compute_zones(traces.organs)
    if zones is None:
        zones = np.arange(len(traces.organs))
    labelled_counts = traces.frame_counts * (traces.targets >= 0)
    weights = labelled_counts / traces.repeat_study_values(np.maximum(traces.sum_by_study(labelled_counts), 1))
    if not len(zones):
        return candidates[0].policy
    is_correct = [zones[candidate.schedule.organ] == zones[traces.targets] for candidate in candidates]
    scores = [weights @ correct_mask / max(weights.sum(), 1) for correct_mask in is_correct]
    return candidates[select_policy_candidate(candidates, scores)].policy


def select_policy_candidate(candidates: Sequence[PolicyCandidate], scores: Sequence[float]) -> int:
    """Return the index of the lowest-energy candidate whose score is within `STRIDE_TOLERANCE` of the first's.

    `candidates` are in order of stride, with one of `scores` each. With an anomaly threshold the result is 0: a
    skipped frame raises no alarm, so a longer stride would lose detections.
    """
    if candidates[0].policy.anomaly_threshold is not None:
        return 0
    eligible = [index for index, score in enumerate(scores) if score >= scores[0] - STRIDE_TOLERANCE]
    return min(eligible, key=lambda index: candidates[index].policy.energy_per_study_j or 0)


def iterate_policy_candidates(
    traces: Traces, capsule: Capsule, inference_uj: float, coverage: float, anomaly_threshold: int | None
) -> Iterator[PolicyCandidate]:
    """Yield a policy fitted to `traces`, with its cross-fitted schedule, for each safe stride, shortest first.

    Each has the highest send threshold that meets `coverage`, and the longest alert that adds at most
    `capsule.alert.max_energy_share` to the energy.

    Args:
        traces: The validation studies.
        capsule: The energy model. Its shortest stride is always safe, and a longer one is if a single wrong decision
            stays within one study's limit on missed frames.
        inference_uj: The energy of one inference, in µJ.
        coverage: The fraction of small-intestine frames that must be sent.
        anomaly_threshold: The lowest int8 anomaly logit minus normal logit that raises an alarm; None for no alarms.

    Raises:
        UserError: `coverage` is not in (0, 1].
    """
    traces = traces.resample(capsule.seconds_per_frame)
    for fit in fit_strides(traces, capsule, inference_uj, coverage, list_safe_strides(traces, capsule, coverage)):
        yield fit.list_alert_candidates(anomaly_threshold)[-1]


def fit_strides(
    traces: Traces, capsule: Capsule, inference_uj: float, coverage: float, strides: Sequence[int]
) -> Iterator[StrideFit]:
    """Yield the decoder and the highest send threshold that meets `coverage` on `traces`, for each of `strides`.

    `traces` must be at the frame rate of `capsule`, and `inference_uj` is the energy of one inference in µJ. Raise
    `UserError` if `coverage` is not in (0, 1].
    """
    if not 0 < coverage <= 1:
        raise UserError(f"coverage is {coverage:g}; specify a fraction above 0 and at most 1, such as 0.995")
    timer_s = _choose_timer_window(traces, capsule, coverage)
    inference_mask = np.zeros(0, bool)
    decoder = None
    for stride in strides:
        previous_mask = inference_mask
        inference_mask = select_inference_rows(traces, stride)
        if not traces.organs:
            decoded = create_inside_decoding(int(inference_mask.sum()))
        elif not np.array_equal(inference_mask, previous_mask):  # strides below a sample's spacing select the same rows
            decoded = cross_decode(*traces.select_rows(inference_mask))
            decoder = fit_decoder(*traces.select_rows(inference_mask))
        policy = Policy(
            stride=stride,
            threshold=choose_threshold(traces, forward_fill(decoded.belief, inference_mask), coverage=coverage),
            send_alarms=capsule.send_alarms,
            send_before=capsule.before.send,
            send_after=capsule.after.send,
            send_intervals=capsule.send_intervals,
            frame_period_s=capsule.seconds_per_frame,
            decoder=decoder,
            coverage=coverage,
            timer_s=timer_s,
        )
        yield StrideFit(policy, traces, capsule, inference_uj, inference_mask, decoded)


def choose_threshold(traces: Traces, belief: NDArray[np.int32], *, coverage: float = DEFAULT_COVERAGE) -> int:
    """Return the highest send threshold on the per-row, cross-fitted `belief` that meets `coverage` on `traces`.

    The result is one of THRESHOLDS, out of BELIEF_ONE. It is capped at FEW_STUDIES_THRESHOLD if MIN_STUDIES or fewer
    studies label the small intestine. If none does, it is that cap, or 0 (send every frame) if `coverage` is 1 or the
    organs lack the small intestine.
    `belief` is P(small intestine) out of BELIEF_ONE. A frame is sent if its belief is at least the threshold.
    """
    bin_indices = np.searchsorted(THRESHOLDS, belief, side="right") - 1
    histograms = traces.compute_histograms(bin_indices, traces.inside_counts, len(THRESHOLDS))
    histograms = histograms[histograms.any(axis=1)]
    if not len(histograms):
        return 0 if find_small_intestine(traces.organs) is None or coverage == 1 else FEW_STUDIES_THRESHOLD
    missed_fractions = (histograms.cumsum(axis=1) - histograms) / histograms.sum(axis=1, keepdims=True)
    threshold = int(THRESHOLDS[np.logical_and.accumulate(_meets_coverage(missed_fractions, coverage))].max())
    return threshold if len(histograms) > MIN_STUDIES else min(threshold, FEW_STUDIES_THRESHOLD)


def _meets_coverage(missed_fractions: NDArray[np.float64], coverage: float) -> NDArray[np.bool_]:
    """Return which settings meet `coverage`, given the fraction that each study (the first axis) misses under each.

    A setting must pass two tests. The one-sided 95% upper bound on the mean of `missed_fractions` is at most 1 -
    `coverage`. No study misses more than WORST_STUDY_FACTOR times that, except one in every STUDIES_PER_OUTLIER.
    `missed_fractions` has shape (studies, ...) and counts unsent small-intestine frames. The result has shape (...).
    """
    study_count = len(missed_fractions)
    standard_error = missed_fractions.std(axis=0) / np.sqrt(max(study_count - 1, 1))
    upper_bound = missed_fractions.mean(axis=0) + CONFIDENCE_Z * standard_error
    worst = np.sort(missed_fractions, axis=0)[-1 - study_count // STUDIES_PER_OUTLIER]
    limit = 1 - coverage + 1e-12
    return (upper_bound <= limit) & (worst <= WORST_STUDY_FACTOR * limit)


def list_safe_strides(traces: Traces, capsule: Capsule, coverage: float) -> list[int]:
    """Return the capsule's shortest stride, and those at which one wrong decision is within a study's limit, ascending.

    The limit is WORST_STUDY_FACTOR * (1 - `coverage`) * the median number of small-intestine frames per study in
    `traces`, or 0 without such frames. At a longer stride, losses are rare and large, so a few validation studies may
    show none by chance. Without an organ task, there is no such decision, and every stride is returned.
    """
    if not traces.organs:
        return sorted(set(capsule.strides))
    lengths = traces.sum_by_study(traces.inside_counts)
    max_stride = WORST_STUDY_FACTOR * (1 - coverage) * np.median(lengths[lengths > 0]) if lengths.any() else 0
    return sorted({min(capsule.strides), *(stride for stride in capsule.strides if stride <= max_stride)})


def _choose_timer_window(traces: Traces, capsule: Capsule, coverage: float) -> tuple[float, float | None]:
    """Return the start and stop, in seconds since a study began, of the timer baseline's sending window.

    It is the window that meets `coverage` on `traces` with the fewest frames sent. A stop of None is no end. Without
    small-intestine labels the result is (0, None). `capsule` supplies the default frame rate.
    """
    if not traces.in_small_intestine.any():
        return 0, None
    elapsed_s = traces.compute_elapsed_s(capsule)
    tails = np.linspace(0, 1, 65) ** 4  # dense near both ends, where a coverage close to 1 puts the window's edges
    edges = np.union1d(np.quantile(elapsed_s[traces.in_small_intestine], np.append(tails, 1 - tails)), [0, np.inf])
    bin_indices = np.searchsorted(edges, elapsed_s, side="right")
    # The frames before each edge.
    all_counts = traces.compute_histograms(bin_indices, traces.frame_counts, len(edges)).cumsum(axis=1).sum(axis=0)
    inside_counts = traces.compute_histograms(bin_indices, traces.inside_counts, len(edges)).cumsum(axis=1)
    inside_counts = inside_counts[inside_counts[:, -1] > 0]
    fractions = inside_counts / inside_counts[:, -1:]
    is_valid = _meets_coverage(1 - (fractions[:, None, :] - fractions[:, :, None]), coverage)  # [start, stop]
    sent_counts = np.where(is_valid, all_counts[None, :] - all_counts[:, None], np.inf)
    start, stop = np.unravel_index(sent_counts.argmin(), sent_counts.shape)
    return float(edges[start]), float(edges[stop]) if np.isfinite(edges[stop]) else None
