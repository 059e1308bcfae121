"""Channel selection and refitting, against scikit-learn and against networks whose exact pruning is known."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression

from nas.model.network import Network
from nas.model.pretrained import get_unpruned_architecture
from nas.model.pruning import rank_channels, select_channels
from nas.model.storage import build_network, get_inheritable_state
from nas.space.lowering import lower
from nas.space.space import load_space
from nas.task import PAPER_TASKS
from nas.training.augmentation import normalise_pixels
from nas.training.batches import FrameDataset
from nas.training.fitting import derive_network, rank_parent_channels
from nas.training.inference import compute_logits, recalibrate_statistics
from tests.helpers.networks import generate_smooth_frames

RESOLUTION = 64
SPACE = load_space("mobilenetv3_minimal")
UNPRUNED = SPACE.get_largest_choices() | {"resolution": RESOLUTION, "stem.stride": 2, "head.kind": "linear"}


def create_dataset(seed):
    return FrameDataset({RESOLUTION: generate_smooth_frames(256, RESOLUTION, seed)}, np.zeros((256, 2)))


def create_parent(space=SPACE) -> Network:
    torch.manual_seed(0)
    parent = Network(lower(get_unpruned_architecture(space.base, RESOLUTION), PAPER_TASKS))
    for name, layer in parent.layers.items():
        if not name.startswith("task"):
            layer.bias.data.fill_(1)  # so that, as in a trained network, small errors do not grow from layer to layer
    recalibrate_statistics(parent, create_dataset(0), batch_count=2, seed=0)
    return parent


def compute_relative_error(network, parent):
    """Return the mean squared difference of logits on new frames, over the variance of the parent's."""
    recalibrate_statistics(network, create_dataset(0), batch_count=2, seed=0)
    actual, expected = (np.hstack(compute_logits(model, create_dataset(1))) for model in (network, parent))
    return np.square(actual - expected).mean() / expected.var(0).mean()


@pytest.mark.parametrize("seed", range(3))
def test_channel_order_matches_forward_selection(seed):
    rng = np.random.default_rng(seed)
    inputs = [rng.normal(size=(500, 8)) @ rng.normal(size=(8, 8)) for _ in range(2)]
    inputs = [x + rng.normal(size=x.shape) for x in inputs]
    weights = [rng.normal(size=(3, 8)), 100 * rng.normal(size=(5, 8))]

    def sum_explained_variance(channels):
        total = 0
        for x, weight in zip(inputs, weights, strict=True):
            y = x @ weight.T
            residuals = y - LinearRegression().fit(x[:, channels], y).predict(x[:, channels])
            total += 1 - residuals.var(0).sum() / y.var(0).sum()
        return total

    expected = []
    while remaining := [channel for channel in range(8) if channel not in expected]:
        expected.append(max(remaining, key=lambda channel: sum_explained_variance([*expected, channel])))
    covariances = [torch.tensor(np.cov(x.T)) for x in inputs]
    assert select_channels(covariances, list(map(torch.tensor, weights))).tolist() == expected


def test_duplicate_and_constant_channels_come_last():
    x = np.random.default_rng(0).normal(size=(100, 2))
    covariance = torch.tensor(np.cov([np.ones(100), x[:, 0], x[:, 0], 0.1 * x[:, 1]]))
    assert select_channels([covariance], [torch.ones(1, 4)]).tolist()[:2] == [1, 3]


@pytest.mark.parametrize("space", ["mobilenetv3_minimal", "mobilenetv3_small"])
def test_ranking_reorders_channels_and_preserves_outputs(space):
    parent = create_parent(load_space(space))
    pixels = normalise_pixels(torch.from_numpy(generate_smooth_frames(32, RESOLUTION, 0)))
    expected = parent(pixels)
    stem = parent.layers["stem"].weight.clone()
    rank_channels(parent, [pixels])
    assert not torch.equal(parent.layers["stem"].weight, stem)
    torch.testing.assert_close(parent(pixels), expected, atol=1e-4, rtol=1e-3)


def test_pruning_duplicate_channels_preserves_outputs():
    """Every odd channel of one expansion repeats the even one before it, so half of them compute the same function."""
    parent = create_parent()
    for name in ("s4b1_expand", "s4b1_depthwise", "s4b2_expand", "s4b2_depthwise"):
        for tensor in parent.layers[name].state_dict().values():
            tensor[1::2] = tensor[::2]
    recalibrate_statistics(parent, create_dataset(0), batch_count=2, seed=0)
    architecture = SPACE.build_architecture(UNPRUNED | {"stage4.expansion": 0.7})
    sliced = build_network(lower(architecture, PAPER_TASKS), get_inheritable_state(parent))
    rank_parent_channels(parent, create_dataset(0))
    derived = derive_network(architecture, PAPER_TASKS, get_inheritable_state(parent), create_dataset(0))
    assert compute_relative_error(derived, parent) < 0.05
    assert compute_relative_error(sliced, parent) > 0.2


@pytest.mark.parametrize(
    "choices", [{"stage3.depth": 1}, {"stage3.width": 24}, {"last.width": 96}, {"stage5.expansion": 0.25}], ids=str
)
def test_refitting_is_closer_to_parent_than_slicing(choices):
    parent = create_parent()
    rank_parent_channels(parent, create_dataset(0))
    architecture = SPACE.build_architecture(UNPRUNED | choices)
    state = get_inheritable_state(parent)
    derived = derive_network(architecture, PAPER_TASKS, state, create_dataset(0))
    sliced = build_network(lower(architecture, PAPER_TASKS), state)
    assert compute_relative_error(derived, parent) < 0.8 * compute_relative_error(sliced, parent)
