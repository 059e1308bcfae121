"""Random networks that behave like trained ones, and a small training problem."""

import numpy as np
import torch
from torch.nn import functional

from nas.model.network import Network
from nas.run.settings import LossSettings
from nas.space.lowering import lower
from nas.space.space import load_space
from nas.task import PAPER_TASKS
from nas.training.batches import FrameDataset
from nas.training.fitting import fit_network
from nas.training.inference import recalibrate_statistics
from nas.training.loop import TrainingSchedule
from nas.training.losses import MultiTaskLoss

_SPACE = load_space("mobilenetv3_small").limit_resolution(48)
SMALL_GRAPH = lower(_SPACE.build_architecture(_SPACE.get_smallest_choices() | {"resolution": 48}), PAPER_TASKS)


def generate_smooth_frames(frame_count, resolution, seed) -> np.ndarray:
    """Return uint8 NHWC frames of smooth colour gradients with slight noise."""
    generator = torch.Generator().manual_seed(seed)
    frames = functional.interpolate(torch.rand(frame_count, 3, 5, 5, generator=generator), resolution, mode="bilinear")
    frames = frames * torch.rand(frame_count, 3, 1, 1, generator=generator).sqrt()
    frames += 0.03 * torch.randn(frames.shape, generator=generator)
    return (frames.clamp(0, 1) * 255).byte().permute(0, 2, 3, 1).contiguous().numpy()


def build_calibrated_network(graph, seed) -> Network:
    """Return a quantised network in evaluation mode, with statistics and ranges from `generate_smooth_frames`."""
    torch.manual_seed(seed)
    network = Network(graph)
    with torch.no_grad():
        for op in graph.ops:
            if op.params:
                layer = network.get_layer(op)
                # Mostly positive biases prevent a random network from amplifying rounding errors.
                layer.bias.normal_(1 if op.has_batch_norm else 0, 0.3)
                if op.source.startswith("task"):
                    layer.weight.normal_(0, layer.weight.shape[1] ** -0.5)
    network.quantised = True
    dataset = FrameDataset({graph.resolution: generate_smooth_frames(32, graph.resolution, seed)}, np.zeros((32, 1)))
    recalibrate_statistics(network, dataset, batch_count=1, batch_size=32, seed=seed)
    return network


def generate_colour_frames(frame_count=128) -> tuple[np.ndarray, np.ndarray]:
    """Return 48 px frames and their labels. The green channel determines the organ, and the blue one the anomaly."""
    rng = np.random.default_rng(0)
    labels = np.stack([rng.integers(2, 4, frame_count), rng.integers(0, 2, frame_count)], 1)
    colours = np.stack([np.full(frame_count, 120), 40 + 150 * (labels[:, 0] == 3), 30 + 150 * labels[:, 1]], 1)
    return (colours[:, None, None] + rng.integers(-25, 25, (frame_count, 48, 48, 3))).astype(np.uint8), labels


def create_colour_dataset(frame_count=128, device="cpu") -> FrameDataset:
    """Return `generate_colour_frames` as a dataset on `device`."""
    pixels, labels = generate_colour_frames(frame_count)
    return FrameDataset({48: pixels}, labels, device=device)


def create_loss(**settings) -> MultiTaskLoss:
    """Return a loss for the organ and anomaly tasks."""
    return MultiTaskLoss(PAPER_TASKS, LossSettings(**settings))


def fit_small_network(dataset: FrameDataset, schedule: TrainingSchedule, *, seed=0, int8=True) -> Network:
    """Return a network of SMALL_GRAPH, trained from scratch on `dataset`."""
    torch.manual_seed(seed)
    network = Network(SMALL_GRAPH)
    fit_network(network, create_loss(), dataset, schedule, seed=seed, int8=int8)
    return network
