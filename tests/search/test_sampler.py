"""The score surrogate and the expected hypervolume improvement."""

import numpy as np
import pytest

from nas.run.log import COST_METRICS
from nas.search.sampler import Encoding, ScoreSurrogate, compute_ehvi
from tests.helpers.hypervolume import compute_hypervolume


@pytest.mark.parametrize("position", [0.0, 0.3, 0.95, 1.5])
def test_ehvi_matches_monte_carlo(position):
    scores = [0.5, 0.7, 0.6, 0.9]
    positions = [0.1, 0.4, 0.5, 0.8]
    bounds = {"max_cost": 1.2, "min_score": 0.5}
    samples = np.random.default_rng(0).normal(0.8, 0.1, 8000)
    mean_volume = np.mean(
        [compute_hypervolume([*scores, score], [*positions, position], **bounds) for score in samples]
    )
    candidate = np.array([[0.8], [0.1], [position]])
    [ehvi] = compute_ehvi(*candidate, trials=(np.array(scores), np.array(positions)), reference_position=1.2)
    assert ehvi == pytest.approx(mean_volume - compute_hypervolume(scores, positions, **bounds), rel=0.06)


def generate_trials(count, rng):
    """Return a surrogate's inputs for `count` random trials, and their scores without noise."""
    points = rng.integers(3, size=(count, 20))
    positions = rng.random(count)
    scores = 0.6 + 0.2 * np.sqrt(positions) + 0.03 * points[:, 4] - 0.02 * points[:, 9]
    return (points, np.repeat(positions[:, None], len(COST_METRICS), axis=1), positions), scores


def test_surrogate_is_robust_to_noise_and_outliers():
    rng = np.random.default_rng(0)
    training_inputs, scores = generate_trials(80, rng)
    scores += rng.normal(0, 0.01, 80)
    scores[:2] = 0.4
    test_inputs, expected = generate_trials(500, rng)
    mean, std = ScoreSurrogate(Encoding([3] * 20), *training_inputs, scores).predict(*test_inputs)
    assert np.std(mean - expected) < 0.3 * np.std(expected)
    assert np.mean(abs(mean - expected) < 2 * std) > 0.9


def test_surrogate_fits_constant_scores():
    inputs, _ = generate_trials(10, np.random.default_rng(0))
    mean, std = ScoreSurrogate(Encoding([3] * 20), *inputs, np.ones(10)).predict(*inputs)
    assert mean == pytest.approx(1)
    assert (std > 0).all()
