from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import precision_score, recall_score, roc_auc_score

from nas.errors import UserError
from nas.temporal.battery import ReplayResult, replay, run_policy
from nas.temporal.capsule import Capsule, load_capsule
from nas.temporal.decoder import fit_decoder, to_one_hot_logits
from nas.temporal.forward_filter import BELIEF_ONE
from nas.temporal.policy import Policy, choose_policy, choose_threshold, iterate_policy_candidates
from nas.temporal.traces import Traces
from tests.helpers.galar import Galar
from tests.helpers.traces import ORGANS, simulate_traces

CAPSULE = load_capsule()


def build_capsule(**changes) -> Capsule:
    return Capsule(**CAPSULE.model_dump() | changes)


@pytest.fixture(scope="module")
def validation() -> Traces:
    return simulate_traces(0, study_count=20)


@pytest.fixture(scope="module")
def policy(validation: Traces) -> Policy:
    return choose_policy(validation, CAPSULE, inference_uj=100, anomaly_threshold=0)


@pytest.fixture(scope="module")
def example_traces() -> Traces:
    """One study of twelve frames, which is small enough to replay manually."""
    labels = np.repeat([2, 3, 4], [3, 5, 4])
    margins = np.where(np.isin(np.arange(12), [1, 6, 8]), 10, -10)
    return Traces(
        logits=to_one_hot_logits(labels, 5),
        targets=labels,
        study=np.zeros(12),
        organs=ORGANS,
        anomaly_logits=np.stack([np.zeros(12), margins], axis=1).astype(np.int8),
        anomaly_targets=np.array([1, 0, 0, 0, 0, 1, 0, 1, 1, 0, 0, 1]),
        device=np.array(["Cam"] * 12),
    )


@pytest.fixture(scope="module")
def example_policy(example_traces: Traces) -> Policy:
    """A policy whose decoder follows each prediction immediately."""
    decoder = fit_decoder(example_traces.logits, example_traces.targets, example_traces.study, ORGANS)
    tables = {"transition": ((BELIEF_ONE // 5,) * 5,) * 5, "logit_factor": (65536,) + (1,) * 63}
    decoder = decoder.model_copy(update=tables)
    return Policy(
        decoder=decoder, stride=2, threshold=BELIEF_ONE // 2, anomaly_threshold=0, alert_frames=1, timer_s=(4, 20)
    )


@pytest.fixture(scope="module")
def example_replay(example_policy: Policy, example_traces: Traces) -> ReplayResult:
    capsule = Capsule(
        capture_uj=100,
        transmit_uj=1000,
        idle_mw=0.001,
        battery_j=0.0024,
        seconds_per_frame=1,
        study_hours=24 / 3600,
        device_seconds_per_frame={"cam": 2},
        before={"capture_uj": 10},
        alert={"rate_factor": 3, "transmit_uj": 2000},
    )
    return replay(example_policy, example_traces, capsule, inference_uj=7)


def test_example_schedule(example_policy: Policy, example_traces: Traces):
    # Frames 0 and 2 are before, 4 to 6 inside, 7 and 9 follow an alarm, 8 is sent for its alarm, and 10 is after.
    assert np.flatnonzero(run_policy(example_policy, example_traces).sent).tolist() == [4, 5, 6, 7, 8, 9]


def test_example_energy(example_replay: ReplayResult):
    expected_uj = 12 * 2 + 6 * 7 + 2 * 10 + 3 * 1100 + 2 * 3 * 2100 + 1100 + 100
    assert example_replay.policy.energy_per_study_j == pytest.approx(expected_uj / 1e6)
    assert example_replay.policy.battery_hours == pytest.approx(2400 / expected_uj * 24 / 3600)
    assert example_replay.send_all.energy_per_study_j == pytest.approx(12 * 1102 / 1e6)
    assert example_replay.timer.energy_per_study_j == pytest.approx((24 + 8 * 1100) / 1e6)


def test_example_coverage(example_replay: ReplayResult):
    metrics = example_replay.policy
    assert metrics.coverage == 0.8
    assert metrics.battery_coverage == 0.4
    assert metrics.entry_delay_s == 2
    assert metrics.frames_sent == 6
    assert metrics.withheld_share == pytest.approx(5 / 7)


def test_example_anomaly_metrics(example_replay: ReplayResult):
    metrics = example_replay.anomalies
    assert metrics.lesions == 4
    assert metrics.lesions_detected == 1
    assert metrics.lesions_sent == 2
    assert metrics.false_alarms_per_1000 == pytest.approx(1000 / 12)


def test_example_warnings(example_replay: ReplayResult):
    assert [warning.code for warning in example_replay.warnings] == [
        "assumed_clock",
        "alert_benefit_unmeasured",
        "unfitted_decoder",
        "battery_too_short",
        "send_all_cheaper",
        "coverage_below_target",
    ]
    assert example_replay.warnings[0].private_details == "2 s for Cam"


def test_policy_covers_new_studies_and_saves_energy(validation: Traces):
    policy = choose_policy(validation, CAPSULE, inference_uj=100)
    result = replay(policy, simulate_traces(1, study_count=20), CAPSULE, inference_uj=100)
    assert result.policy.coverage > 0.99
    assert result.policy.energy_per_study_j < result.timer.energy_per_study_j < result.send_all.energy_per_study_j
    assert result.saving > 0.1


def test_policy_json_round_trip(policy: Policy):
    assert Policy.model_validate_json(policy.model_dump_json()) == policy


def test_policy_and_timer_meet_coverage_on_validation(validation: Traces, policy: Policy):
    candidate = next(iterate_policy_candidates(validation, CAPSULE, 100, 0.995, 0))
    assert candidate.policy == policy
    assert policy.stride == 1
    result = replay(policy, validation, CAPSULE, inference_uj=100, schedule=candidate.schedule)
    assert min(result.policy.coverage, result.timer.coverage) >= 0.995
    assert result.policy.energy_per_study_j == pytest.approx(policy.energy_per_study_j)


def test_anomaly_metrics_match_scikit_learn(validation: Traces, policy: Policy):
    metrics = replay(policy, validation, CAPSULE, inference_uj=0).anomalies
    labels = validation.anomaly_targets[validation.in_small_intestine]
    margins = validation.anomaly_margins[validation.in_small_intestine]
    assert metrics.inside_auroc == pytest.approx(roc_auc_score(labels, margins))
    assert metrics.inside_sensitivity == pytest.approx(recall_score(labels, margins >= 0))
    assert metrics.inside_specificity == pytest.approx(recall_score(labels, margins >= 0, pos_label=0))
    assert metrics.inside_precision == pytest.approx(precision_score(labels, margins >= 0))


def test_stride_is_limited_by_allowed_loss_per_study(validation: Traces):
    max_stride = int(0.05 * np.median(validation.sum_by_study(validation.in_small_intestine)))
    capsule = build_capsule(strides=(1, max_stride, max_stride + 1))
    candidates = iterate_policy_candidates(validation, capsule, 1e7, 0.995, None)
    assert [candidate.policy.stride for candidate in candidates] == [1, max_stride]


def test_costly_inference_gets_longer_stride_and_refitted_decoder(validation: Traces):
    cheap = choose_policy(validation, CAPSULE, inference_uj=0)
    costly = choose_policy(validation, CAPSULE, inference_uj=20_000)
    assert cheap.stride < costly.stride
    transition_ratio = costly.decoder.transition[3][4] / cheap.decoder.transition[3][4]
    assert transition_ratio == pytest.approx(costly.stride / cheap.stride, rel=0.05)


def test_alert_duration_respects_energy_limit(validation: Traces):
    def choose_with_limit(fraction) -> Policy:
        capsule = build_capsule(strides=[4], alert={"max_energy_share": fraction})
        return choose_policy(validation, capsule, inference_uj=100, anomaly_threshold=-10)

    disabled, limited, unlimited = map(choose_with_limit, (0, 0.05, 10))
    assert 0 == disabled.alert_frames < limited.alert_frames < unlimited.alert_frames == 16
    assert limited.energy_per_study_j <= 1.05 * disabled.energy_per_study_j


def test_weighted_sample_estimates_full_energy(validation: Traces):
    mask = validation.frame_offsets % 8 == 0
    weight = np.full(mask.sum(), 8.0)
    sample = Traces(validation.logits[mask], validation.targets[mask], validation.study[mask], ORGANS, weight)
    capsule = build_capsule(strides=[2])
    expected_j = choose_policy(validation, capsule, inference_uj=2000).energy_per_study_j
    assert choose_policy(sample, capsule, inference_uj=2000).energy_per_study_j == pytest.approx(expected_j, rel=0.05)


@pytest.mark.parametrize(
    ("study_length", "coverage", "expected"),
    [
        (100, 1, BELIEF_ONE >> 10),
        (100, 0.99, BELIEF_ONE >> 4),
        (100, 0.95, BELIEF_ONE >> 1),
        (200, 0.95, BELIEF_ONE // 100),
    ],
    ids=["full coverage", "99%", "95%", "capped with three studies"],
)
def test_threshold_is_highest_that_meets_coverage(study_length, coverage, expected):
    traces = Traces(np.zeros((500, 5), np.int8), np.full(500, 3), np.arange(500) // study_length, ORGANS)
    belief = np.tile(np.repeat([BELIEF_ONE >> 10, BELIEF_ONE >> 4, BELIEF_ONE], [1, 4, 95]), 5)
    assert choose_threshold(traces, belief, coverage=coverage) == expected


def test_all_frames_are_sent_without_small_intestine(validation: Traces):
    traces = replace(validation, organs=tuple("abcde"))
    assert run_policy(choose_policy(traces, CAPSULE, inference_uj=1), traces).sent.all()


@pytest.mark.parametrize(
    ("line", "key"),
    [("strides: [0]", "strides.1"), ("stride: [1]", "'strides'"), ("after: {send: maybe}", "after.send")],
)
def test_invalid_capsule_key_is_named(tmp_path, line, key):
    path = tmp_path / "capsule.yaml"
    path.write_text(f"capture_uj: 1\ntransmit_uj: 1k\nidle_mw: 0\nbattery_j: 9\nseconds_per_frame: 1\n{line}\n")
    with pytest.raises(UserError, match=key):
        load_capsule(path)


def test_policy_meets_coverage_on_galar(reference_data):
    galar = Galar(reference_data)
    predictions = galar.simulate_predictions(0, study_ids=range(1, 39))
    policy = choose_policy(galar.build_traces(predictions, range(1, 39, 2)), build_capsule(strides=[1]), inference_uj=0)
    metrics = replay(policy, galar.build_traces(predictions, range(2, 39, 2)), CAPSULE, inference_uj=0).policy
    assert metrics.coverage > 0.99
    assert metrics.withheld_share > 0.75
