import numpy as np
import pytest
import torch
from sklearn.preprocessing import StandardScaler

from nas.recipes.fusecaps import FeatureScaler, FuseCaps
from nas.run.settings import load_recipe
from nas.task import Task


def test_parameter_count_matches_published_description():
    width = 48
    expected = 3 * 48 * 49 + 2 * 48
    for block in range(3):
        for _ in range(16):  # BatchNorm, 1x1 convolution to 96, BatchNorm, 3x3 convolution to 24
            expected += 2 * width + width * 96 + 2 * 96 + 9 * 96 * 24
            width += 24
        expected += 2 * width
        if block < 2:
            expected += width * (width // 2)
            width //= 2
    expected += (width + 1 + 2) * 256 + (480 + 1) * 1024 + (1024 + 1) * 256 + (512 + 1) * 10
    model = FuseCaps(load_recipe("fusecaps").fusecaps, [Task("label", tuple("abcdefghij"))], feature_count=480)
    assert sum(parameter.numel() for parameter in model.parameters()) == expected


@pytest.fixture
def features():
    """Three features, of which the first has a NaN and the last is constant."""
    values = np.random.default_rng(0).normal(1000, 50, (40, 3)).astype(np.float32)
    values[3, 0] = np.nan
    values[:, 2] = 0.1
    return values


@pytest.fixture
def scaler(features) -> FeatureScaler:
    layer = FeatureScaler(3)
    layer.fit(features)
    return layer


def test_scaler_matches_scikit_learn(scaler, features):
    expected = np.nan_to_num(StandardScaler().fit_transform(features.astype(float)))
    assert scaler(torch.tensor(features)).numpy() == pytest.approx(expected, abs=1e-4)


def test_scaler_clamps_non_finite_values(scaler):
    assert scaler(torch.tensor([[np.nan, np.inf, np.inf]])).tolist() == [[0, 10, 0]]
