"""Producing one network: deriving its initial weights from an unpruned parent, and training it through to int8."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import ceil

import numpy as np
from torch import Tensor, nn

from nas.model.network import Network
from nas.model.pretrained import get_unpruned_architecture
from nas.model.pruning import rank_channels, refit_network
from nas.model.storage import build_network, inherit_weights, module_to_safetensors
from nas.space.architecture import Architecture
from nas.space.lowering import lower
from nas.task import Task
from nas.training.augmentation import normalise_pixels
from nas.training.batches import FrameDataset, OomRetry
from nas.training.device import release_memory
from nas.training.inference import recalibrate_statistics
from nas.training.loop import TrainingSchedule, train_module
from nas.training.losses import MultiTaskLoss

_QAT_STEP_FRACTION = 0.05  # quantisation-aware steps take twice as long, so most training is in float
_RANKING_FRAMES = 768
_RANKING_BATCH_SIZE = 64
# A refit reads about this many pixels, so that the last feature maps give a few times more rows than unknowns.
_REFIT_PIXELS = 2**21
_MIN_REFIT_FRAMES = 128
_MAX_REFIT_FRAMES = 1024


def rank_parent_channels(parent: Network, dataset: FrameDataset) -> None:
    """Sort the channels of `parent` in place, most important first on at most `_RANKING_FRAMES` frames of `dataset`.

    Its outputs are preserved, and it is left in evaluation mode.
    """
    rows = dataset.sample_rows(min(_RANKING_FRAMES, len(dataset)), seed=0)
    resolution = parent.graph.resolution

    def rank_on_sample(batch_size: int) -> None:
        """Sort the channels of `parent` on the sampled rows, in batches of at most `batch_size` frames."""
        batches = np.array_split(rows, ceil(len(rows) / batch_size))
        rank_channels(parent, (normalise_pixels(dataset.get_pixels(resolution, batch)) for batch in batches))

    OomRetry(dataset, _RANKING_BATCH_SIZE).run(rank_on_sample)


def derive_network(
    architecture: Architecture, tasks: Sequence[Task], parent_state: Mapping[str, Tensor], dataset: FrameDataset
) -> Network:
    """Return a network of `architecture`, pruned from the unpruned network `parent_state` and refitted on `dataset`.

    It inherits each layer's leading channels, and its 1x1 convolutions are then solved by least squares to reproduce
    the parent's activations on at most `_MAX_REFIT_FRAMES` frames. That refit is skipped if `architecture` is the
    unpruned one, or if `parent_state` lacks part of the unpruned trunk. The result is on the device of `dataset`.
    """
    network = build_network(lower(architecture, tasks), parent_state).to(dataset.device)
    unpruned = get_unpruned_architecture(architecture, architecture.resolution)
    if architecture == unpruned:
        return network
    # With other strides at its start, the candidate matches the parent of the resolution that gives the same maps.
    resolution = architecture.resolution * _get_first_stride(unpruned) // _get_first_stride(architecture)
    parent = Network(lower(get_unpruned_architecture(architecture, resolution), tasks))
    if any(not name.startswith("task") for name in inherit_weights(parent, parent_state)):
        return network
    frame_count = int(np.clip(_REFIT_PIXELS // resolution**2, _MIN_REFIT_FRAMES, _MAX_REFIT_FRAMES))

    def refit_on_sample(batch_size: int) -> None:
        """Refit `network` to `parent` on one batch of `batch_size` frames."""
        pixels = dataset.get_pixels(architecture.resolution, dataset.sample_rows(batch_size, seed=0))
        refit_network(network, parent.to(dataset.device), normalise_pixels(pixels))

    # A refit and a training step allocate different sizes, so neither reuses the memory that the other has freed.
    release_memory()
    OomRetry(dataset, max(min(frame_count, len(dataset)), 2)).run(refit_on_sample)
    release_memory()
    return network


def _get_first_stride(architecture: Architecture) -> int:
    """Return the combined stride of the stem and the first block."""
    return architecture.stem_stride * architecture.blocks[0].stride


def fit_network(
    model: nn.Module,
    loss: MultiTaskLoss,
    dataset: FrameDataset,
    schedule: TrainingSchedule,
    *,
    seed: int,
    int8: bool = True,
    keep_float: bool = False,
    on_step: Callable[[int], None] | None = None,
) -> bytes | None:
    """Train `model` in float, then quantisation-aware, and recalibrate its statistics on unaugmented frames.

    Args:
        model: The model to train in place. Unless it is a Network, it gets only the float phase.
        loss: The loss to minimise.
        dataset: The training frames, at one resolution.
        schedule: The schedule of the float phase. Its time limit covers both phases.
        seed: The seed of the batches and of dropout.
        int8: Whether to run the quantisation-aware phase.
        keep_float: Whether to return the weights of the float phase.
        on_step: Called with the number of completed steps during the float phase.

    Returns:
        With `keep_float`, a Network's float weights in the safetensors format; otherwise None.

    Raises:
        DivergedError: The weights are no longer finite.
    """
    [resolution] = dataset.resolutions
    limit_s = schedule.time_limit_s
    float_schedule = replace(schedule, time_limit_s=limit_s and (1 - 2 * _QAT_STEP_FRACTION) * limit_s)
    train_module(model.train(), loss, dataset, float_schedule, resolution=resolution, seed=seed, on_step=on_step)
    if not isinstance(model, Network):
        return None
    batch_count = min(max(4, schedule.steps // 12), 32)
    recalibrate = partial(
        recalibrate_statistics, model, dataset, batch_count=batch_count, batch_size=schedule.batch_size, seed=seed
    )
    model.float_statistics = None
    float_weights = None
    if keep_float:
        recalibrate()
        float_weights = module_to_safetensors(model)
    if int8:
        model.quantised = True
        qat_schedule = replace(
            schedule,
            steps=max(2, round(_QAT_STEP_FRACTION * schedule.steps)),
            learning_rate=schedule.learning_rate / 10,
            cosine=True,
            time_limit_s=limit_s and 2 * _QAT_STEP_FRACTION * limit_s,
        )
        train_module(model.train(), loss, dataset, qat_schedule, resolution=resolution, seed=seed + 1)
        model.round_weights()
        model.quantised = False
        recalibrate()
        model.float_statistics = model.get_norm_statistics()
        model.quantised = True
    recalibrate()
    return float_weights
