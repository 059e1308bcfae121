from itertools import product

import numpy as np
import pytest
from hmmlearn.hmm import CategoricalHMM

from nas.temporal.decoder import Hmm, decode_viterbi, fit_hmm_emissions
from tests.helpers.galar import Galar


def compute_likelihood(hmm: Hmm, path, predicted):
    initial, transition, emission = hmm.to_matrices()
    path = np.array(path)
    return initial[path[0]] * transition[path[:-1], path[1:]].prod() * emission[path, predicted].prod()


def sample_hmm_and_predictions(seed, frame_count):
    rng = np.random.default_rng(seed)
    emission = rng.dirichlet(np.ones(3), 3) + np.eye(3)
    return Hmm(emission=(emission / 2).tolist(), stay=rng.uniform(0.4, 0.9)), rng.integers(0, 3, frame_count)


@pytest.mark.parametrize("seed", range(20))
def test_offline_matches_brute_force(seed):
    hmm, predicted = sample_hmm_and_predictions(seed, 1 + seed % 6)
    expected = max(compute_likelihood(hmm, path, predicted) for path in product(range(3), repeat=len(predicted)))
    path = decode_viterbi(hmm, predicted, np.zeros(len(predicted)))
    assert compute_likelihood(hmm, path, predicted) == pytest.approx(expected)


@pytest.mark.parametrize("lag", [0, 1, 4, 100])
def test_fixed_lag_matches_offline_on_each_prefix(lag):
    study = np.zeros(30)
    for seed in range(10):
        hmm, predicted = sample_hmm_and_predictions(seed, 30)
        expected = [
            decode_viterbi(hmm, predicted[: frame + lag + 1], study[: frame + lag + 1])[frame] for frame in range(30)
        ]
        assert decode_viterbi(hmm, predicted, study, lag=lag).tolist() == expected


def test_state_resets_between_studies():
    hmm, predicted = sample_hmm_and_predictions(0, 20)
    path = decode_viterbi(hmm, predicted, np.zeros(20), lag=2)
    assert decode_viterbi(hmm, np.tile(predicted, 2), np.repeat([7, 3], 20), lag=2).tolist() == [*path, *path]


def test_emission_is_confusion_matrix_with_zeros_replaced():
    hmm = fit_hmm_emissions(np.array([0, 0, 0, 1, 1, 1, 0]), np.array([0, 0, 0, 0, 1, 1, -1]), 2)
    assert np.allclose(hmm.emission, [[3 / 4, 1 / 4], [1 / 3, 2 / 3]])


def test_matches_hmmlearn_on_galar(reference_data):
    galar = Galar(reference_data)
    traces = galar.build_traces(galar.simulate_predictions(0), range(1, 81))
    predicted = traces.logits.argmax(axis=1)
    hmm = fit_hmm_emissions(predicted, traces.targets, 5)
    reference = CategoricalHMM(5, n_features=5)
    reference.startprob_, reference.transmat_, reference.emissionprob_ = hmm.to_matrices()
    _, expected = reference.decode(predicted[:, None], np.diff(traces.bounds))
    assert np.array_equal(decode_viterbi(hmm, predicted, traces.study), expected)
