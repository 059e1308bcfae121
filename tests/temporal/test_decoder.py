from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError

from nas.temporal.decoder import (
    Decoder,
    compute_zones,
    cross_decode,
    decode_logits,
    decode_viterbi,
    fit_decoder,
    fit_hmm_emissions,
    to_logits,
    to_one_hot_logits,
)
from nas.temporal.forward_filter import BELIEF_ONE
from nas.temporal.traces import Traces
from tests.helpers.traces import ORGANS, SMALL_INTESTINE, simulate_hard_logits, simulate_soft_logits, simulate_traces

SHORT_LENGTHS = (8, 8, 30, 170, 60)


def fit_traces(traces: Traces) -> Decoder:
    return fit_decoder(traces.logits, traces.targets, traces.study, traces.organs)


def simulate_short_split(**options) -> tuple[Traces, Traces]:
    """Return short validation and test studies."""
    return simulate_traces(0, lengths=SHORT_LENGTHS, **options), simulate_traces(1, lengths=SHORT_LENGTHS, **options)


def measure_error_rate(decoder: Decoder, traces: Traces):
    return np.mean(decode_logits(decoder, traces.logits, traces.study).organ != traces.targets)


@pytest.fixture(scope="module")
def decoder() -> Decoder:
    return fit_traces(simulate_traces(0, study_count=20))


def run_float_filter(decoder: Decoder, logits):
    """Yield the beliefs of the decoder's model, computed as a textbook forward pass."""
    tables = decoder.to_tables()
    initial, transition, emission, change = (table / BELIEF_ONE for table in tables[:4])
    stay = np.diag(transition)
    resample = decoder.resample_probability / 256
    observed_changes = expected_changes = 2
    age = 0
    previous = None
    for row in logits.astype(int):
        predicted = row.argmax()
        if previous is None:
            belief = initial * emission[predicted]
        else:
            decay = decoder.decay_frames / (decoder.decay_frames + age)
            rates = change[previous, predicted]
            rate_scale = np.clip(observed_changes / expected_changes, 1 / 8, 1)
            rate = rate_scale * (decay * rates + (1 - decay) * rates[previous])
            likelihood = 1 - rate if predicted == previous else rate
            entered = belief @ transition - belief * stay
            stayed = belief * np.where(np.arange(len(row)) == predicted, 1, stay)
            belief = stayed * likelihood + entered * (resample * emission[predicted] + (1 - resample) * likelihood)
            observed_changes += predicted != previous
            age = age + 1 if predicted == previous else 0
        belief = belief * tables.logit_factor[(row.max() - row) // 4]
        belief = belief / belief.sum()
        expected_changes += decoder.change_rate / 65536
        previous = predicted
        yield belief


@pytest.mark.parametrize("network", [simulate_hard_logits, simulate_soft_logits])
def test_fixed_point_matches_float_filter(network):
    decoder = fit_traces(simulate_traces(0, lengths=SHORT_LENGTHS, network=network))
    traces = simulate_traces(1, study_count=1, lengths=SHORT_LENGTHS, network=network)
    expected = np.array(list(run_float_filter(decoder, traces.logits)))
    belief = decode_logits(decoder, traces.logits, traces.study).belief / BELIEF_ONE
    assert np.abs(belief - expected[:, SMALL_INTESTINE]).max() < 0.01


def test_belief_depends_only_on_earlier_frames_of_its_study(decoder: Decoder):
    traces = simulate_traces(1, study_count=3)
    rows = slice(traces.bounds[1], traces.bounds[1] + 900)
    expected = decode_logits(decoder, traces.logits, traces.study).belief[rows]
    assert np.array_equal(decode_logits(decoder, traces.logits[rows], traces.study[rows]).belief, expected)


def test_outperforms_causal_viterbi_on_error_bursts(decoder: Decoder):
    validation = simulate_traces(0, study_count=20)
    test = simulate_traces(1)
    hmm = fit_hmm_emissions(validation.logits.argmax(1), validation.targets, 5)
    viterbi_organs = decode_viterbi(hmm, test.logits.argmax(1), test.study, lag=0)
    assert measure_error_rate(decoder, test) < 0.6 * np.mean(viterbi_organs != test.targets)


def test_halves_errors_on_twelve_short_studies():
    validation, test = simulate_short_split(network=simulate_soft_logits, memory=5, signal=2)
    assert measure_error_rate(fit_traces(validation), test) < 0.5 * np.mean(test.logits.argmax(1) != test.targets)


def test_probabilities_outperform_top_classes():
    validation, test = simulate_short_split(study_count=60, network=simulate_soft_logits, memory=1, signal=1)
    hard_validation = replace(validation, logits=to_one_hot_logits(validation.logits.argmax(1), 5))
    hard_test = replace(test, logits=to_one_hot_logits(test.logits.argmax(1), 5))
    assert measure_error_rate(fit_traces(validation), test) < measure_error_rate(fit_traces(hard_validation), hard_test)


@pytest.mark.parametrize(
    "organ_sequence",
    [[3, 4], [0, 2, 3, 4], [0, 1, 3], [2, 3, 2, 3, 4], [2, 3, 4, 3], [2, 4, 2, 3]],
    ids=["late start", "skipped organ", "no colon", "back to stomach", "back from colon", "back two organs"],
)
def test_tracks_unusual_organ_sequences(decoder: Decoder, organ_sequence):
    lengths = np.where(np.array(organ_sequence) < 2, 20, 1000)
    labels = np.repeat(organ_sequence, lengths)
    logits = simulate_hard_logits(np.random.default_rng(0), np.tile(labels, 10))
    organs = decode_logits(decoder, logits, np.repeat(np.arange(10), len(labels))).organ.reshape(10, -1)
    for end in lengths.cumsum()[lengths > 20]:
        assert np.mean(organs[:, end - 500 : end] == labels[end - 1]) > 0.85


def test_belief_survives_long_error_burst(decoder: Decoder):
    predicted = np.repeat([2, 3, 4, 3], [300, 1000, 60, 500])
    decoded = decode_logits(decoder, to_one_hot_logits(predicted, 5), np.zeros(len(predicted)))
    assert decoded.belief[300:].min() > BELIEF_ONE // 10
    assert (decoded.organ[1360:] == SMALL_INTESTINE).all()


@pytest.mark.parametrize("error_rate", [0, 0.13])
def test_belief_survives_hundredfold_dwell_time(error_rate):
    labels = np.repeat([2, 3], [300, 200_000])
    decoder = fit_traces(simulate_traces(0, error_rate=error_rate))
    belief = decode_logits(decoder, to_one_hot_logits(labels, 5), np.zeros(len(labels))).belief
    assert belief[310:].min() > BELIEF_ONE // 5


def test_heavy_tailed_bursts_shorten_decay():
    def simulate_pareto_bursts(rng, labels, class_count):
        lengths = np.ceil(10 * rng.pareto(1.5, len(labels))).astype(int)
        segments = np.repeat(np.arange(len(labels)), lengths)[: len(labels)]
        offsets = (rng.random(len(labels)) < 0.13) * rng.integers(1, class_count, len(labels))
        return to_one_hot_logits((labels + offsets[segments]) % class_count, class_count)

    heavy_tailed = fit_traces(simulate_traces(0, network=simulate_pareto_bursts))
    assert 4 * heavy_tailed.decay_frames < fit_traces(simulate_traces(0)).decay_frames


def test_cross_decode_ignores_labels_of_decoded_study():
    traces = simulate_traces(0, lengths=SHORT_LENGTHS, network=simulate_soft_logits)
    study_mask = traces.study == 5
    original = cross_decode(traces.logits, traces.targets, traces.study, ORGANS)
    relabelled = cross_decode(
        traces.logits, np.where(study_mask, 4 - traces.targets, traces.targets), traces.study, ORGANS
    )
    assert np.array_equal(original.belief[study_mask], relabelled.belief[study_mask])
    assert not np.array_equal(original.belief[~study_mask], relabelled.belief[~study_mask])


def test_cross_decode_separates_studies_that_share_a_code():
    traces = simulate_traces(0, lengths=SHORT_LENGTHS)
    expected = cross_decode(traces.logits, traces.targets, traces.study, ORGANS)
    actual = cross_decode(traces.logits, traces.targets, traces.study % 2, ORGANS)
    assert np.array_equal(actual.belief, expected.belief)


def test_cross_decode_halves_errors_on_weighted_sample():
    traces = simulate_traces(0, network=simulate_soft_logits, signal=2)
    weight = np.where(traces.targets < 2, 1, 12)
    mask = np.arange(len(weight)) % weight == 0
    labels = traces.targets[mask]
    organs = cross_decode(traces.logits[mask], labels, traces.study[mask], ORGANS, weight=weight[mask]).organ
    assert np.mean(organs != labels) < 0.5 * np.mean(traces.logits[mask].argmax(1) != labels)


def test_few_studies_give_prior_tables():
    traces = simulate_traces(0, study_count=2)
    decoder = fit_traces(traces)
    assert not decoder.fitted
    assert decoder == fit_decoder(traces.logits, np.full(len(traces.targets), -1), traces.study, ORGANS)


def test_prior_tables_reduce_errors():
    traces = simulate_traces(0, study_count=2)
    decoded = cross_decode(traces.logits, traces.targets, traces.study, ORGANS)
    assert np.mean(decoded.organ == traces.targets) > np.mean(traces.logits.argmax(1) == traces.targets)


def test_sparse_labels_give_same_transition_rate():
    traces = simulate_traces(0)
    sparse = replace(traces, targets=np.where(np.arange(len(traces.targets)) % 5, -1, traces.targets))
    assert fit_traces(sparse).transition[3][4] == pytest.approx(fit_traces(traces).transition[3][4], rel=0.05)


@pytest.mark.parametrize("organ_count", [1, 2, 5, 16])
@pytest.mark.parametrize("frame_count", [0, 1, 2, 50])
def test_arbitrary_logits_give_valid_beliefs(organ_count, frame_count):
    rng = np.random.default_rng(organ_count)
    organs = ("small bowel", *map(str, range(1, organ_count)))
    study = np.repeat(np.arange(5), frame_count)
    labels = rng.integers(-1, organ_count, len(study))
    shape = (len(study), organ_count)
    for logits in (rng.integers(-128, 128, shape, np.int8), np.zeros(shape, np.int8)):
        belief = decode_logits(fit_decoder(logits, labels, study, organs), logits, study).belief
        assert ((belief > 0) & (belief <= BELIEF_ONE + 1)).all()
        assert len(cross_decode(logits, labels, study, organs).organ) == len(study)


def test_json_round_trip_keeps_stored_keys(decoder: Decoder):
    assert Decoder.model_validate_json(decoder.model_dump_json()) == decoder
    assert {"start", "move", "answer", "doubt", "redraw", "fade_frames"} <= set(decoder.model_dump())


@pytest.mark.parametrize("changes", [{"start": [1, 2]}, {"start": [BELIEF_ONE] * 5}, {"redraw": 257}])
def test_invalid_tables_are_rejected(decoder: Decoder, changes):
    with pytest.raises(ValidationError):
        Decoder.model_validate(decoder.model_dump() | changes)


def test_zones_are_relative_to_small_intestine():
    assert compute_zones(["esophagus", "stomach", "small_bowel", "colon"]).tolist() == [0, 0, 1, 2]
    assert compute_zones(["stomach", "colon"]) is None


def test_to_logits_keeps_top_class():
    logits = to_logits(np.array([[0.499, 0.501, 0.0], [0.1, 0.2, 0.7]]))
    assert logits.tolist() == [[-1, 0, -128], [-31, -20, 0]]


@pytest.mark.parametrize(("patients", "is_fitted"), [([0, 1], False), ([0, 1, 2], True), ([0, 0, 1, 1], False)])
def test_fit_and_cross_fit_use_priors_for_the_same_patient_counts(patients, is_fitted):
    traces = simulate_traces(0, study_count=len(patients))
    patient = np.array(patients)[traces.study]
    arguments = traces.logits, traces.targets, traces.study, ORGANS, None, patient
    priors = fit_decoder(traces.logits, np.full(len(patient), -1), traces.study, ORGANS)
    prior_belief = decode_logits(priors, traces.logits, traces.study).belief
    assert fit_decoder(*arguments).fitted == is_fitted
    assert np.array_equal(cross_decode(*arguments).belief, prior_belief) != is_fitted


def test_cross_fit_ignores_other_studies_of_the_same_patient():
    traces = simulate_traces(0, study_count=8)
    relabelled = np.where(traces.study == 1, 4, traces.targets)
    first, second = (
        cross_decode(traces.logits, labels, traces.study, ORGANS, patient=traces.study // 2).belief
        for labels in (traces.targets, relabelled)
    )
    assert np.array_equal(first[traces.study == 0], second[traces.study == 0])
    assert not np.array_equal(first, second)
