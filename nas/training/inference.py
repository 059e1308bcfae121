"""Forward passes over in-memory frames: batch-norm recalibration, validation logits, and the teacher's logit cache."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file, save
from torch import nn

from nas.model.network import Network
from nas.run.settings import Augment
from nas.run.transforms import NO_RULES, TransformRules
from nas.task import LOGIT_SCALE, UNKNOWN
from nas.training.augmentation import (
    MIXUP_COLUMN,
    augment_pixels,
    normalise_pixels,
    sample_transform_params,
)
from nas.training.batches import FrameDataset, OomRetry, TeacherCache

_GPU_BATCH_SIZE = 512
_CPU_BATCH_PIXELS = 64 * 64 * 64  # keeps activations in the CPU cache
# These two apply to the crops in the teacher cache.
_MIXUP_FRACTION = 0.5
_MAX_UNLABELLED_FRACTION = 0.5
_CACHE_TENSOR_NAMES = ("rows", "moves", "logits")  # the stored names of the cache's fields, in order


@torch.no_grad()
def recalibrate_statistics(
    network: Network, dataset: FrameDataset, *, batch_count: int, batch_size: int = 64, seed: int
) -> None:
    """Recompute the batch-norm statistics of `network`, and its int8 ranges if it is quantised.

    They are averaged over `batch_count` unaugmented batches of `batch_size` frames, sampled from `dataset` with `seed`.
    The network is left in evaluation mode.
    """
    frame_count = batch_count * batch_size

    def average_statistics(batch_size: int) -> None:
        """Set the statistics to their mean over about `frame_count` frames, in batches of `batch_size`."""
        network.to(dataset.device).train()
        for step in range(frame_count // batch_size):
            network.momentum = 1 / (step + 1)
            rows = dataset.sample_rows(batch_size, seed=seed, step=step)
            network(normalise_pixels(dataset.get_pixels(network.graph.resolution, rows)))

    momentum = network.momentum
    try:
        OomRetry(dataset, batch_size).run(average_statistics)
    finally:
        network.momentum = momentum
    network.eval()


def get_input_resolution(model: nn.Module, dataset: FrameDataset) -> int:
    """Return the resolution of `model` if it is a Network, and otherwise the first one of `dataset`."""
    return model.graph.resolution if isinstance(model, Network) else dataset.resolutions[0]


@torch.no_grad()
def compute_logits(
    model: nn.Module, dataset: FrameDataset, rows: np.ndarray | None = None, transform_params: np.ndarray | None = None
) -> list[np.ndarray]:
    """Return each task's logits from `model`: int8 if it is quantised, and otherwise float.

    They cover `rows` of `dataset`, by default all, after any augmentation with `transform_params`.

    Each array is (rows, classes), and `transform_params` has one row per entry of `rows`. `model` is left in evaluation
    mode, on the device of `dataset`.
    `rows` are frame indices. An int8 logit is in steps of `LOGIT_SCALE`.
    """
    resolution = get_input_resolution(model, dataset)
    rows = np.arange(len(dataset)) if rows is None else rows
    cpu_batch_size = max(4, _CPU_BATCH_PIXELS // resolution**2 // 2 * 2)  # even, for mixup pairs
    retry = OomRetry(dataset, _GPU_BATCH_SIZE if dataset.device.type == "cuda" else cpu_batch_size)

    def run_batch(batch: slice) -> list[torch.Tensor]:
        """Return each task's float logits for `rows[batch]`, with any augmentation and extra features."""
        pixels = dataset.get_pixels(resolution, rows[batch])
        if transform_params is None:
            x = normalise_pixels(pixels)
        else:
            x = augment_pixels(pixels, dataset.to_device(transform_params[batch]))
        return model(x, dataset.to_device(dataset.features[rows[batch]])) if dataset.features.size else model(x)

    def run_all_batches(batch_size: int) -> list[np.ndarray]:
        """Return each task's float logits for all `rows`, computed in evaluation mode `batch_size` at a time."""
        model.to(dataset.device).eval()
        outputs = [run_batch(slice(start, start + batch_size)) for start in range(0, len(rows), batch_size)]
        return [torch.cat(task_outputs).cpu().numpy() for task_outputs in zip(*outputs, strict=True)]

    logits = retry.run(run_all_batches)
    torch.cuda.empty_cache()  # a job ends with this call, and its worker may then be idle on a shared GPU
    is_quantised = isinstance(model, Network) and model.quantised
    return list(map(quantise_logits, logits)) if is_quantised else logits


def quantise_logits(logits: np.ndarray) -> np.ndarray:
    """Return float `logits` as the int8 values that a deployed network outputs.

    The shape is unchanged. One int8 step is `LOGIT_SCALE` logits, and values outside -128..127 saturate.
    """
    return np.rint(logits / LOGIT_SCALE).clip(-128, 127).astype(np.int8)


def build_teacher_cache(
    teacher: nn.Module,
    dataset: FrameDataset,
    *,
    crop_count: int,
    augment: Augment,
    seed: int,
    rules: TransformRules = NO_RULES,
) -> TeacherCache:
    """Return the logits of `teacher` for `crop_count` crops of `dataset`, sampled with `augment`, `rules` and `seed`.

    `crop_count` is rounded up to an even number. Unlabelled frames are added in proportion to their count, up to half
    of the crops. Unless `augment` is `none`, about half of the crops use mixup, and `capsule` gets stronger colour
    jitter than in training. Every student trains on the same crops.
    The result has each crop's frame index, (crops, 10) transform parameters, and (crops, classes of all tasks) logits.
    """
    rng = np.random.default_rng([seed, 2])
    unlabelled_rows = np.flatnonzero((dataset.labels == UNKNOWN).all(1))
    crop_count += crop_count % 2
    unlabelled_count = round(crop_count * min(_MAX_UNLABELLED_FRACTION, len(unlabelled_rows) / len(dataset)))
    unlabelled_sample = np.resize(rng.permutation(unlabelled_rows), unlabelled_count)
    labelled_sample = dataset.sample_rows(crop_count - unlabelled_count, seed=seed)
    rows = rng.permutation(np.concatenate([labelled_sample, unlabelled_sample]))
    params = sample_transform_params(augment, dataset.labels[rows], rng, rules, for_teacher=True)
    if augment != "none":
        params[:, MIXUP_COLUMN] = rng.uniform(0, 0.5, crop_count) * (rng.random(crop_count) < _MIXUP_FRACTION)
    return TeacherCache(rows, params, np.hstack(compute_logits(teacher, dataset, rows, params)))


def serialise_teacher_cache(shards: Sequence[TeacherCache]) -> bytes:
    """Return the concatenation of `shards` in the safetensors format."""
    arrays = map(np.concatenate, zip(*shards, strict=True))
    return save(dict(zip(_CACHE_TENSOR_NAMES, arrays, strict=True)))


def read_teacher_cache(path: Path) -> TeacherCache:
    """Return the teacher cache that is stored at `path`."""
    tensors = load_file(path)
    return TeacherCache(*(tensors[name] for name in _CACHE_TENSOR_NAMES))
