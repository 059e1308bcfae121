import numpy as np
import pytest

from nas.scoring.predictions import compute_probabilities, quantise_anomaly_logits, quantise_organ_logits
from nas.scoring.records import OperatingPoint
from nas.scoring.thresholds import compute_margins


def test_int8_margins_do_not_overflow():
    assert compute_margins(np.array([[-128, 127], [127, -128]], np.int8)).tolist() == [255, -255]


@pytest.mark.parametrize("threshold", [-40, 0, 1, 77])
def test_probability_threshold_matches_margin_threshold(threshold):
    rng = np.random.default_rng(0)
    probability = OperatingPoint(anomaly_threshold=threshold).anomaly_probability
    for logits in (rng.integers(-128, 128, (5000, 2)).astype(np.int8), rng.normal(0, 3, (5000, 2))):
        assert np.array_equal(compute_margins(logits) >= threshold, compute_probabilities(logits)[:, 1] >= probability)


def test_quantised_organ_logits_preserve_differences():
    logits = np.array([[1.0, -2.0, 0.5], [30.0, 31.0, -50.0], [-40.0, -41.0, -42.0]])
    assert quantise_organ_logits(logits).tolist() == [[16, -32, 8], [111, 127, -128], [0, -16, -32]]


def test_quantised_anomaly_logits_preserve_margins():
    logits = np.random.default_rng(0).normal(0, 2, (5000, 2))
    assert np.array_equal(compute_margins(quantise_anomaly_logits(logits)), compute_margins(logits))
