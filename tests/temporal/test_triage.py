"""The triage policy and the replay of videos, against examples that are small enough to replay manually."""

from dataclasses import replace

import numpy as np
import pytest

from nas.temporal.battery import compute_interval_baseline, replay, run_policy
from nas.temporal.capsule import Capsule, load_capsule
from nas.temporal.policy import Policy, choose_policy
from nas.temporal.traces import Traces
from tests.helpers.traces import remove_organs, simulate_traces

RESEARCH_CAPSULE = load_capsule()
TRIAGE_CAPSULE = load_capsule("triage_capsule")
CAPSULE = Capsule(capture_uj=100, transmit_uj=1000, idle_mw=0.01, battery_j=1, seconds_per_frame=1)


def build_study(frame_count, *, flagged=(), lesion_frames=(), **fields) -> Traces:
    """Return one study without organs, in which the `flagged` frames have a positive anomaly margin."""
    frames = np.arange(frame_count)
    margins = np.where(np.isin(frames, flagged), 10, -10)
    return Traces(
        logits=np.zeros((frame_count, 0), np.int8),
        targets=np.full(frame_count, -1),
        study=np.zeros(frame_count, int),
        organs=(),
        anomaly_logits=np.column_stack([0 * frames, margins]).astype(np.int8),
        anomaly_targets=np.isin(frames, lesion_frames).astype(int),
        **fields,
    )


@pytest.mark.parametrize("send_alarms", [True, False])
def test_triage_sends_alarms_alerts_and_every_nth_normal_frame(send_alarms):
    policy = Policy(anomaly_threshold=0, alert_frames=2, send_intervals=(None, 4, None), send_alarms=send_alarms)
    schedule = run_policy(policy, build_study(16, flagged=[2]))
    # Frame 2 raises the alarm, and 3 and 4 are its alert. The normal frames are 0, 1, 5, 6, 7 and so on.
    assert np.flatnonzero(schedule.sent).tolist() == [0, 2, 3, 4, 7, 11, 15]


def test_triage_energy_counts_only_classified_or_sent_frames():
    policy = Policy(stride=2, anomaly_threshold=0, send_intervals=(None, 3, None))
    result = replay(policy, build_study(8, flagged=[2, 5], lesion_frames=[2, 5]), CAPSULE, inference_uj=7)
    # Frames 0, 2, 4 and 6 are classified. Frames 0, 2, 4 and 7 are sent.
    assert result.policy.energy_per_study_j == pytest.approx((8 * 10 + 4 * 7 + 5 * 100 + 4 * 1000) / 1e6)
    assert (result.anomalies.lesions, result.anomalies.lesions_sent) == (2, 1)


def test_triage_is_off_unless_capsule_sets_an_interval():
    traces = simulate_traces(0, study_count=4)
    default = choose_policy(traces, RESEARCH_CAPSULE, inference_uj=100, anomaly_threshold=0)
    triage = choose_policy(traces, TRIAGE_CAPSULE, inference_uj=100, anomaly_threshold=0)
    assert (default.is_triage, triage.is_triage) == (False, True)
    assert replay(default, traces, RESEARCH_CAPSULE, inference_uj=100).policy.coverage > 0.99
    result = replay(triage, traces, TRIAGE_CAPSULE, inference_uj=100)
    assert result.policy.coverage < 0.15
    assert "coverage_below_target" not in [warning.code for warning in result.warnings]


def test_triage_capsule_has_energy_figures_of_research_capsule():
    differing_keys = {key for key, value in TRIAGE_CAPSULE if value != getattr(RESEARCH_CAPSULE, key)}
    assert differing_keys == {"strides", "inside", "alert"}
    assert TRIAGE_CAPSULE.get_frame_energy_uj(TRIAGE_CAPSULE.inside) == (311.6, 585.5)


def test_weighted_sample_estimates_triage_energy():
    traces = remove_organs(simulate_traces(0, study_count=4))
    fields = ("logits", "targets", "study", "anomaly_logits", "anomaly_targets")
    sample = replace(traces, **{name: getattr(traces, name)[::7] for name in fields})
    sample = replace(sample, weight=np.full(len(sample.study), 7.0))
    policy = Policy(stride=2, anomaly_threshold=-10, send_intervals=(None, 16, None))
    full, sampled = (replay(policy, item, TRIAGE_CAPSULE, inference_uj=100).saving for item in (traces, sample))
    assert sampled == pytest.approx(full, abs=0.01)


@pytest.mark.parametrize("capsule", [RESEARCH_CAPSULE, TRIAGE_CAPSULE])
@pytest.mark.parametrize("has_zones", [True, False])
def test_inference_limit_bounds_replayed_battery_life(capsule, has_zones):
    traces = simulate_traces(0, study_count=4)
    traces = traces if has_zones else remove_organs(traces)
    limit_uj = capsule.compute_max_inference_uj(9, has_zones=has_zones)
    assert capsule.compute_max_battery_hours(limit_uj, has_zones=has_zones) == pytest.approx(9)
    capsule = capsule.model_copy(update={"strides": (max(capsule.strides),)})
    policy = choose_policy(traces, capsule, inference_uj=limit_uj)
    hours = replay(policy, traces, capsule, inference_uj=limit_uj).policy.battery_hours
    assert (0 if has_zones else 8.9) < hours <= 9.001


def test_interval_baseline_matches_mean_over_starting_frames():
    lesions = [[3], [10, 11, 12], list(range(20, 29))]
    traces = build_study(40, lesion_frames=np.concatenate(lesions))
    baseline = compute_interval_baseline(traces, CAPSULE, (40 * 10 + 8 * 1100) / 1e6)
    sent_counts = [sum(any(frame % 5 == start for frame in lesion) for lesion in lesions) for start in range(5)]
    assert baseline.send_interval == pytest.approx(5)
    assert baseline.lesions_sent == pytest.approx(np.mean(sent_counts))
    assert compute_interval_baseline(traces, CAPSULE, 40 * 10 / 1e6) is None


@pytest.mark.parametrize(("frame_rate", "classified"), [(3, [0, 3, 6, 9]), (1, range(12)), (0.5, range(12))])
def test_video_is_replayed_at_capsule_frame_rate(frame_rate, classified):
    traces = build_study(12, duration_s=np.full(12, round(1 / frame_rate, 6)))
    policy = Policy(anomaly_threshold=0, frame_period_s=1)
    assert np.flatnonzero(run_policy(policy, traces).classified).tolist() == list(classified)
    result = replay(policy, traces, CAPSULE, inference_uj=5)
    assert result.policy.energy_per_study_j == pytest.approx(12 / frame_rate * 1115 / 1e6)
    assert result.policy.battery_hours == pytest.approx(CAPSULE.compute_battery_hours(5))


def test_lesion_between_captured_frames_is_missed():
    traces = build_study(12, flagged=[4, 6], lesion_frames=[4, 6], duration_s=np.full(12, 1 / 3))
    anomalies = replay(Policy(anomaly_threshold=0, frame_period_s=1), traces, CAPSULE, inference_uj=0).anomalies
    assert (anomalies.lesions, anomalies.lesions_detected, anomalies.lesions_sent) == (2, 1, 1)


def test_decoder_is_fitted_at_capsule_frame_rate():
    traces = simulate_traces(0, study_count=4, lengths=(10, 10, 100, 300, 100))
    fields = {name: np.repeat(getattr(traces, name), 5, axis=0) for name in ("logits", "targets", "study")}
    video = Traces(**fields, organs=traces.organs, duration_s=np.full(5 * len(traces.study), 0.1))
    expected = choose_policy(traces, RESEARCH_CAPSULE, inference_uj=100)
    assert choose_policy(video, RESEARCH_CAPSULE, inference_uj=100) == expected


def test_unlabelled_video_takes_time_and_energy():
    gap_s = np.zeros((12, 2))
    gap_s[[0, 5, 11], [0, 0, 1]] = 10, 20, 6
    traces = build_study(12, lesion_frames=[4, 5], duration_s=np.full(12, 0.5), gap_s=gap_s)
    result = replay(Policy(anomaly_threshold=0, frame_period_s=1), traces, CAPSULE, inference_uj=5)
    assert result.policy.energy_per_study_j == pytest.approx((6 + 36) * 1115 / 1e6)
    assert result.send_all.energy_per_study_j == pytest.approx((6 + 36) * 1110 / 1e6)
    assert result.anomalies.lesions == 2
    assert traces.compute_elapsed_s(CAPSULE)[[0, 4, 5]].tolist() == [10, 12, 32.5]


def test_short_study_is_judged_against_real_duration():
    traces = simulate_traces(0, study_count=4, lengths=(10, 10, 30, 200, 50))
    policy = choose_policy(traces, RESEARCH_CAPSULE, inference_uj=0, anomaly_threshold=0)
    cheap, costly = (replay(policy, traces, RESEARCH_CAPSULE, inference_uj=energy_uj) for energy_uj in (0, 6000))
    assert costly.policy.battery_hours < costly.study_hours < cheap.policy.battery_hours
    assert "battery_too_short" in [warning.code for warning in costly.warnings]
    assert costly.policy.battery_coverage < 0.2 < 0.99 < cheap.policy.battery_coverage
