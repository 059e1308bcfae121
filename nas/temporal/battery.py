"""Replaying studies under a policy, to measure its coverage, lesion detection and energy against baselines."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from nas.messages import Message, WarningRecord
from nas.temporal.capsule import Capsule
from nas.temporal.decoder import decode_logits
from nas.temporal.forward_filter import MIN_STUDIES
from nas.temporal.policy import (
    Policy,
    Schedule,
    build_schedule,
    compute_energy_uj,
    compute_idle_uj,
    count_operations,
    create_inside_decoding,
    select_inference_rows,
)
from nas.temporal.traces import Traces

UNFITTED_DECODER = Message(
    "unfitted_decoder",
    f"There were fewer than {MIN_STUDIES} labelled patients to fit on, so the decoder uses defaults.",
)


class TransmissionMetrics(NamedTuple):
    """Fractions of frames, as in `PolicyMetrics`."""

    coverage: float | None
    worst_coverage: float | None
    sent_share: float
    withheld_share: float | None


class PolicyMetrics(BaseModel):
    """The result of one way of running the capsule. None means that the studies have no frames to measure it on."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    energy_per_study_j: float
    battery_hours: float  # at the mean power over these studies
    coverage: float | None  # the fraction of small-intestine frames sent, averaged over studies
    worst_coverage: float | None
    battery_coverage: float | None  # `coverage`, counting only frames sent before the battery of a full study is empty
    entry_delay_s: float | None  # the mean time from entering the small intestine to sending a frame of it
    worst_entry_delay_s: float | None
    frames_sent: float  # per study
    sent_share: float  # the fraction of all frames that are sent
    withheld_share: float | None  # the fraction of other organs' frames that are not sent


class AnomalyMetrics(BaseModel):
    """Detection metrics. A lesion is a run of anomalous frames, and only a classified frame can raise an alarm."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    lesions: int
    lesions_detected: int
    lesions_sent: int
    false_alarms_per_1000: float  # recorded frames
    false_alarms_per_hour: float | None = None  # of labelled time; None in a record of an earlier release
    # Over the labelled small-intestine frames that are classified.
    inside_sensitivity: float | None
    inside_specificity: float | None
    inside_precision: float | None
    inside_auroc: float | None


class IntervalBaseline(BaseModel):
    """A capsule without a network that captures and sends every `send_interval`-th frame."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    send_interval: float  # not rounded, so that its energy is exactly the policy's
    lesions_sent: float | None  # the mean over all starting frames; None without anomaly labels


class ReplayResult(WarningRecord):
    """A policy's metrics, with those of a capsule that sends every frame and of one that has only a timer."""

    studies: int
    policy: PolicyMetrics
    send_all: PolicyMetrics
    timer: PolicyMetrics
    inference_per_study_j: float
    anomalies: AnomalyMetrics | None
    interval_baseline: IntervalBaseline | None = None  # at the policy's energy
    study_hours: float | None = None  # the duration of a real study; None in a record of an earlier release

    @property
    def saving(self) -> float:
        """The fraction of energy saved relative to sending every frame; negative if the network costs more."""
        baseline_j = self.send_all.energy_per_study_j
        return 1 - self.policy.energy_per_study_j / baseline_j if baseline_j else 0.0


def run_policy(policy: Policy, traces: Traces) -> Schedule:
    """Decode `traces` and return the decisions that firmware with `policy` makes at every row.

    A video is sampled at the policy's frame period. A row that is not captured is neither classified nor sent, and has
    the state and the organ of the last one that was.
    """
    frames = traces.resample(policy.frame_period_s)
    inference_mask = select_inference_rows(frames, policy.stride)
    if policy.decoder:
        decoded = decode_logits(policy.decoder, frames.logits[inference_mask], frames.study[inference_mask])
    else:
        decoded = create_inside_decoding(int(inference_mask.sum()))
    schedule = build_schedule(policy, frames, inference_mask, decoded)
    return schedule if frames is traces else map_to_recording(schedule, frames)


def map_to_recording(schedule: Schedule, frames: Traces) -> Schedule:
    """Return the `schedule` of the resampled `frames` with one entry per row of `frames.recording`."""
    source_rows = frames.source_rows
    if source_rows is None:
        return schedule
    recorded_rows = np.arange(len(frames.recording.study))
    latest_rows = np.searchsorted(source_rows, recorded_rows, side="right") - 1
    return Schedule(
        classified=np.isin(recorded_rows, source_rows[schedule.classified]),
        organ=schedule.organ[latest_rows],
        state=schedule.state[latest_rows],
        alarm=np.isin(recorded_rows, source_rows[schedule.alarm]),
        sent=np.isin(recorded_rows, source_rows[schedule.sent]),
    )


def replay(
    policy: Policy, traces: Traces, capsule: Capsule, *, inference_uj: float, schedule: Schedule | None = None
) -> ReplayResult:
    """Return the metrics of `policy` and of the baselines without a network on `traces`, with any warnings.

    Args:
        policy: The policy to evaluate.
        traces: The studies to replay.
        capsule: The energy model.
        inference_uj: The energy of one inference, in µJ.
        schedule: Decisions to use in place of running the policy. For the studies on which the policy was selected,
            pass their cross-fitted schedule, which has one entry per frame period.
    """
    traces = traces.resample(policy.frame_period_s)
    schedule = schedule or run_policy(policy, traces)
    counts = count_operations(policy, traces, schedule)
    energy_uj = compute_energy_uj(policy, traces, schedule, capsule, inference_uj)
    metrics = _compute_policy_metrics(traces, capsule, counts.transmissions, energy_uj)

    def evaluate_baseline(sent_counts: NDArray[np.float64]) -> PolicyMetrics:
        """Return the metrics of a capsule without a network that captures and sends `sent_counts` frames per row."""
        baseline_uj = compute_idle_uj(traces, capsule) + sent_counts * sum(capsule.get_frame_energy_uj(capsule.inside))
        return _compute_policy_metrics(traces, capsule, sent_counts, traces.extend_over_gaps(baseline_uj, capsule))

    elapsed_s = traces.compute_elapsed_s(capsule)
    start_s, stop_s = policy.timer_s
    in_window = (elapsed_s >= start_s) & (elapsed_s < (np.inf if stop_s is None else stop_s))
    send_all = evaluate_baseline(traces.frame_counts)
    timer = evaluate_baseline(traces.frame_counts * in_window)
    inferences_per_study = traces.sum_by_study(traces.extend_over_gaps(counts.inferences, capsule)).mean()
    return ReplayResult(
        studies=len(traces.devices),
        policy=metrics,
        send_all=send_all,
        timer=timer,
        inference_per_study_j=inferences_per_study * inference_uj / 1e6,
        anomalies=_compute_anomaly_metrics(policy, traces, schedule, capsule),
        interval_baseline=compute_interval_baseline(traces, capsule, metrics.energy_per_study_j),
        study_hours=capsule.study_hours,
        warnings=(
            *_describe_assumptions(policy, traces, capsule),
            *_iterate_result_warnings(policy, capsule, metrics, send_all, timer),
        ),
    )


def compute_interval_baseline(traces: Traces, capsule: Capsule, energy_per_study_j: float) -> IntervalBaseline | None:
    """Return the result on `traces` of sending every N-th frame with no network, for `energy_per_study_j`.

    N is at least 1. A lesion of L frames is sent with probability min(1, L / N), over the choice of the first frame.
    The result is None if `capsule` cannot send any frame for that energy.
    """
    traces = traces.resample(capsule.seconds_per_frame)
    total_uj = energy_per_study_j * 1e6 * len(traces.devices)
    available_uj = total_uj - traces.extend_over_gaps(compute_idle_uj(traces, capsule), capsule).sum()
    frame_count = traces.extend_over_gaps(traces.frame_counts, capsule).sum()
    if available_uj <= 1e-9 * total_uj:
        return None
    send_interval = max(1, frame_count * sum(capsule.get_frame_energy_uj(capsule.inside)) / available_uj)
    recording = traces.recording
    if recording.anomaly_targets is None or not (recording.anomaly_targets >= 0).any():
        return IntervalBaseline(send_interval=send_interval, lesions_sent=None)
    lengths = recording.frame_counts
    if recording.duration_s is not None:
        lengths = lengths * np.nan_to_num(recording.duration_s / capsule.seconds_per_frame, nan=1)
    lesion_lengths = np.bincount(recording.lesion_ids + 1, lengths)[1:]
    lesions_sent = np.minimum(lesion_lengths / send_interval, 1).sum()
    return IntervalBaseline(send_interval=send_interval, lesions_sent=lesions_sent)


def compute_transmission_metrics(traces: Traces, sent_counts: NDArray[np.float64]) -> TransmissionMetrics:
    """Return coverage and the fractions sent and withheld, given the `sent_counts` of frames per row of `traces`.

    Coverage is the fraction of a study's small-intestine frames that are sent: the mean and the minimum over studies.
    The sent fraction is of all frames, and the withheld fraction is of those labelled as other organs. A value is None
    if there are no frames to measure it on.
    """
    inside_counts = traces.sum_by_study(traces.inside_counts)
    sent_inside_counts = traces.sum_by_study(sent_counts * traces.in_small_intestine)
    coverages = sent_inside_counts[inside_counts > 0] / inside_counts[inside_counts > 0]
    other = (traces.targets >= 0) & ~traces.in_small_intestine
    return TransmissionMetrics(
        coverage=float(coverages.mean()) if len(coverages) else None,
        worst_coverage=float(coverages.min()) if len(coverages) else None,
        sent_share=float(sent_counts.sum() / traces.frame_counts.sum()),
        withheld_share=float(1 - sent_counts[other].sum() / traces.frame_counts[other].sum()) if other.any() else None,
    )


def _compute_policy_metrics(
    traces: Traces, capsule: Capsule, sent_counts: NDArray[np.float64], energy_uj: NDArray[np.float64]
) -> PolicyMetrics:
    """Return the energy, battery life, coverage and entry delay of `capsule` over the studies of `traces`.

    `sent_counts` and `energy_uj` hold the frames sent and the energy used at each row. Each study starts with a full
    battery, and one that is shorter than `capsule.study_hours` is stretched to that duration to find when the battery
    is empty. If a study sends no small-intestine frame, its entry delay is its entire time in that organ.
    """
    durations_s = traces.compute_durations_s(capsule)
    study_durations_s = traces.sum_by_study(traces.extend_over_gaps(durations_s, capsule))
    stretch_factors = traces.repeat_study_values(np.maximum(1, capsule.study_hours * 3600 / study_durations_s))
    is_powered = traces.accumulate_by_study(energy_uj) * stretch_factors <= capsule.battery_j * 1e6
    inside = traces.in_small_intestine
    before_first_sent = inside & (traces.accumulate_by_study(inside & (sent_counts > 0)) == 0)
    delays_s = traces.sum_by_study(durations_s * before_first_sent)[traces.sum_by_study(inside) > 0]
    return PolicyMetrics(
        energy_per_study_j=traces.sum_by_study(energy_uj).mean() / 1e6,
        battery_hours=capsule.battery_j * 1e6 / max(energy_uj.sum(), 1e-6) * study_durations_s.sum() / 3600,
        battery_coverage=compute_transmission_metrics(traces, sent_counts * is_powered).coverage,
        entry_delay_s=delays_s.mean() if len(delays_s) else None,
        worst_entry_delay_s=delays_s.max() if len(delays_s) else None,
        frames_sent=traces.sum_by_study(sent_counts).mean(),
        **compute_transmission_metrics(traces, sent_counts)._asdict(),
    )


def _compute_anomaly_metrics(
    policy: Policy, traces: Traces, schedule: Schedule, capsule: Capsule
) -> AnomalyMetrics | None:
    """Return the lesion counts, false-alarm rate and small-intestine frame metrics of `schedule` on `traces`.

    A lesion is a run of anomalous rows in one study. It is detected if any of them raises an alarm, and sent if any is
    sent. Frame metrics are over classified frames, and `capsule` supplies the default frame rate. The result is None
    without anomaly labels, anomaly logits, or an anomaly threshold in `policy`.
    """
    labels = traces.anomaly_targets
    if labels is None or traces.anomaly_margins is None or policy.anomaly_threshold is None or not (labels >= 0).any():
        return None
    is_positive = labels == 1
    inference_counts = count_operations(policy, traces, schedule).inferences
    false_alarm_count = inference_counts[schedule.alarm & (labels == 0)].sum()

    positives = traces.in_small_intestine & schedule.classified & is_positive
    negatives = traces.in_small_intestine & schedule.classified & (labels == 0)
    positive_count = traces.frame_counts @ positives
    negative_count = traces.frame_counts @ negatives
    true_positive_count = traces.frame_counts @ (positives & schedule.alarm)
    false_positive_count = traces.frame_counts @ (negatives & schedule.alarm)
    margin_bins = traces.anomaly_margins + 255  # two int8 logits differ by -255 to 255
    positive_histogram = np.bincount(margin_bins, traces.frame_counts * positives)
    negative_histogram = np.bincount(margin_bins, traces.frame_counts * negatives)
    concordant_pairs = positive_histogram @ (negative_histogram.cumsum() - negative_histogram / 2)
    return AnomalyMetrics(
        lesions=len(traces.lesion_rows),
        lesions_detected=len(np.unique(traces.lesion_ids[is_positive & schedule.alarm])),
        lesions_sent=len(np.unique(traces.lesion_ids[is_positive & schedule.sent])),
        false_alarms_per_1000=1000 * false_alarm_count / traces.frame_counts[labels >= 0].sum(),
        false_alarms_per_hour=3600 * false_alarm_count / traces.compute_durations_s(capsule)[labels >= 0].sum(),
        inside_sensitivity=_divide_or_none(true_positive_count, positive_count),
        inside_specificity=_divide_or_none(negative_count - false_positive_count, negative_count),
        inside_precision=_divide_or_none(true_positive_count, true_positive_count + false_positive_count),
        inside_auroc=_divide_or_none(concordant_pairs, positive_histogram.sum() * negative_histogram.sum()),
    )


def _divide_or_none(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


def _describe_assumptions(policy: Policy, traces: Traces, capsule: Capsule) -> Iterator[Message]:
    """Yield messages about the assumptions of replaying `policy` on `traces`.

    The first states the frame period, from video timestamps or from `capsule`. Others
    follow for entries of `device_seconds_per_frame` that no study uses, for an alert frame rate whose benefit cannot be
    measured, and for a decoder that is not fitted.
    """
    intervals_s = {device: capsule.get_frame_interval_s(device) for device in sorted(set(traces.devices))}
    intervals = " or ".join(f"{seconds:g}" for seconds in sorted(set(intervals_s.values()))) + " s per frame"
    details = ", ".join(f"{seconds:g} s for {device}" for device, seconds in intervals_s.items() if device)
    if traces.duration_s is not None and (is_timed := ~np.isnan(traces.duration_s)).any():
        mean_s = traces.duration_s[is_timed].mean()
        text = f"The replay uses the videos' timestamps, and captures a frame every {mean_s:.3g} s."
        yield Message("video_clock", text if is_timed.all() else f"{text} For images it assumes {intervals}.")
    else:
        yield Message("assumed_clock", f"The data has no timestamps; the replay assumes {intervals}.", details)
    if traces.gap_s is not None:
        text = f"The {traces.gap_s.sum() / 60:,.1f} minutes of video without labels count at their study's mean power."
        yield Message("unlabelled_time", text)
    devices = {device.casefold() for device in traces.devices}
    if unused := ", ".join(sorted(name for name in capsule.device_seconds_per_frame if name.casefold() not in devices)):
        yield Message(
            "unused_device", "device_seconds_per_frame names a system that none of these studies has.", unused
        )
    if policy.alert_frames and capsule.alert.rate_factor > 1:
        text = "The energy of the raised frame rate after an alarm is counted, but a replay cannot measure its benefit."
        yield Message("alert_benefit_unmeasured", text)
    if policy.decoder and not policy.decoder.fitted:
        yield UNFITTED_DECODER


def _iterate_result_warnings(
    policy: Policy, capsule: Capsule, metrics: PolicyMetrics, send_all: PolicyMetrics, timer: PolicyMetrics
) -> Iterator[Message]:
    """Yield a warning for each poor result of `policy`, given its `metrics` and those of the two baselines.

    The cases are a send threshold of 0, a battery of `capsule` that does not last for a study, more energy than
    `send_all` or else than a `timer` that meets the coverage target, and coverage below that target.
    """
    if policy.threshold == 0 and metrics.coverage is not None and policy.targets_coverage:
        text = "On the validation studies, withholding frames lost too much or saved too little, so all are sent."
        yield Message("all_frames_sent", text)
    if metrics.battery_hours < capsule.study_hours:
        text = f"The battery lasts {metrics.battery_hours:.1f} hours, and a study takes {capsule.study_hours:g}."
        yield Message("battery_too_short", text)
    if metrics.energy_per_study_j > send_all.energy_per_study_j:
        text = "The network costs more energy than it saves: sending every frame is cheaper."
        yield Message("send_all_cheaper", text)
    elif metrics.energy_per_study_j > timer.energy_per_study_j and (timer.coverage or 0) >= policy.coverage:
        yield Message("timer_cheaper", "A timer alone meets the coverage target for less energy than the network.")
    if not policy.targets_coverage:
        text = f"Triage sends {metrics.sent_share:.1%} of the frames: a lesion that raises no alarm may not be sent."
        yield Message("triage", text)
    elif metrics.coverage is not None and metrics.coverage < policy.coverage:
        text = f"The policy sent {metrics.coverage:.2%} of the small intestine; the target is {policy.coverage:.2%}."
        yield Message("coverage_below_target", text)
