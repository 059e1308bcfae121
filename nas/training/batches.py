"""Batches of cached frames, determined by seed and step, and recovery from running out of GPU memory."""

import gc
import logging
from collections.abc import Callable, Mapping
from functools import lru_cache
from math import ceil, prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nas.run.settings import Augment
from nas.run.transforms import NO_RULES, TransformRules
from nas.task import UNKNOWN
from nas.training.augmentation import sample_transform_params
from nas.training.device import is_out_of_gpu_memory
from nas.training.watchdog import send_heartbeat

MIN_MICRO_BATCH_SIZE = 8  # batch norm's statistics are too noisy on fewer frames
_MIN_FREE_GPU_FRACTION = 0.5  # of a GPU's total memory, after uploading the frames
_UPLOAD_CHUNK_SIZE = 512
_MAX_REPEATS = 4  # of one frame in an oversampled epoch
_logger = logging.getLogger("nas")


class Batch(NamedTuple):
    """One training step's input, before augmentation. Frames 0 and 1, 2 and 3, and so on are mixup pairs."""

    pixels: Tensor  # uint8, NHWC
    labels: Tensor  # (frames, tasks); -1 is unlabelled
    features: Tensor  # (frames, features), usually with no columns
    transform_params: Tensor
    teacher_logits: Tensor  # concatenated over tasks; no columns without a teacher

    def split_micro_batches(self, size: int) -> list[Batch]:
        """Return `ceil(frame count / size)` contiguous batches of similar size, splitting no mixup pair."""
        frame_count = len(self.pixels)
        batch_count = ceil(frame_count / size)
        starts = [frame_count // 2 * index // batch_count * 2 for index in range(1, batch_count)]
        return list(map(Batch, *(tensor.tensor_split(starts) for tensor in self), strict=True)) if starts else [self]


class TeacherCache(NamedTuple):
    """A teacher's logits for augmented crops, each defined by its frame's row and its transform parameters."""

    rows: np.ndarray
    transform_params: np.ndarray
    logits: np.ndarray


@lru_cache(maxsize=4)
def _get_permutation(count: int, seed: int, epoch: int) -> np.ndarray:
    """Return the permutation of range(`count`) that `seed` and `epoch` determine. It is cached, so do not modify it."""
    return np.random.default_rng([seed, epoch, 0]).permutation(count)


def _sample_indices(count: int, batch_size: int, *, seed: int, step: int) -> np.ndarray:
    """Return the `batch_size` indices of `step`, from a permutation of range(`count`) that changes every epoch."""
    epochs, positions = np.divmod(np.arange(step * batch_size, (step + 1) * batch_size), count)
    indices = [_get_permutation(count, seed, int(epoch))[positions[epochs == epoch]] for epoch in np.unique(epochs)]
    return np.concatenate(indices)


def _oversample_rare_classes(labels: np.ndarray) -> np.ndarray:
    """Return the ascending row indices of one epoch, in which rows of rare classes are repeated.

    `labels` is (frames, tasks). A row occurs sqrt(majority class count / its class count) times, maximised over its
    tasks, capped at `_MAX_REPEATS` and rounded. A row without any label is omitted.
    """
    repeats = np.zeros(len(labels))
    for targets in labels.T:
        counts = np.bincount(targets + 1, minlength=2)
        task_repeats = np.sqrt(counts[1:].max() / counts[targets + 1])
        repeats = np.maximum(repeats, np.where(targets == UNKNOWN, 0, task_repeats))
    return np.repeat(np.arange(len(labels)), np.rint(np.minimum(repeats, _MAX_REPEATS)).astype(int))


class LazyRowView:
    """A lazy view of `rows` of the concatenation of the uint8 `arrays`, which are read only on indexing."""

    def __init__(self, rows: np.ndarray, *arrays: np.ndarray | LazyRowView) -> None:
        self._rows = rows
        self._arrays = arrays
        self.shape: tuple[int, ...] = (len(rows), *arrays[0].shape[1:])
        self.nbytes = prod(self.shape)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: np.ndarray | slice) -> np.ndarray:
        """Read and return the frames at the positions `index` of the view, in that order.

        The result is uint8 NHWC.
        """
        rows = self._rows[index]
        if len(self._arrays) == 1:
            return self._arrays[0][rows]
        pixels = np.empty((len(rows), *self.shape[1:]), np.uint8)
        for array in self._arrays:
            is_in_array = (rows >= 0) & (rows < len(array))
            pixels[is_in_array] = array[rows[is_in_array]]
            rows = rows - len(array)
        return pixels


class FrameDataset:
    """Labelled frames at one or more resolutions. Training frames are kept on the GPU if they fit, else streamed.

    Args:
        pixels: By resolution, uint8 NHWC frames.
        labels: (frames, tasks) class indices; -1 is unlabelled.
        features: (frames, features) extra inputs, such as radiomics.
        device: The device of the batches.
        balanced: Oversample rare classes, and never sample frames without any label.
        teacher_cache: A teacher's logits, for distillation.
    """

    def __init__(
        self,
        pixels: Mapping[int, np.ndarray | LazyRowView],
        labels: np.ndarray,
        *,
        features: np.ndarray | None = None,
        device: torch.device | str = "cpu",
        balanced: bool = False,
        teacher_cache: TeacherCache | None = None,
    ) -> None:
        self.device = torch.device(device)
        self.teacher_cache = teacher_cache
        self.resolutions = list(pixels)
        self.is_streaming = False  # set once the GPU has run out of memory
        self.labels = labels.astype(np.int64)
        self.features = np.zeros((len(labels), 0), np.float32) if features is None else features.astype(np.float32)
        self._pixels = pixels
        self._device_pixels: dict[int, Tensor | None] = {}  # by resolution; None if streamed
        self._epoch_rows = _oversample_rare_classes(self.labels) if balanced else np.arange(len(labels))

    def __len__(self) -> int:
        return len(self.labels)

    def sample_rows(self, batch_size: int, *, seed: int, step: int = 0) -> np.ndarray:
        """Return the `batch_size` frame indices of `step`, in the shuffled order that `seed` determines.

        The order is reshuffled every epoch, and a batch may span epochs. If the dataset is balanced, rows of rare
        classes repeat and unlabelled rows never occur.
        """
        return self._epoch_rows[_sample_indices(len(self._epoch_rows), batch_size, seed=seed, step=step)]

    def sample_batch(
        self,
        resolution: int,
        batch_size: int,
        *,
        seed: int,
        step: int,
        augment: Augment = "none",
        rules: TransformRules = NO_RULES,
    ) -> Batch:
        """Return the `batch_size` frames of `step` under `seed`, at `resolution`, with their transform parameters.

        The parameters follow the mode `augment` and its `rules`.

        With a teacher cache, two thirds of the crops come from it. The others are new, and their teacher logits are 0.

        The pixels are not yet augmented. The first call for a resolution uploads all its frames to the GPU if they fit.
        The batch is on the device: uint8 NHWC pixels, (frames, tasks) class indices, (frames, features) extra inputs,
        (frames, 10) transform parameters, and (frames, classes of all tasks) teacher logits.
        """
        if resolution not in self._device_pixels:
            self._device_pixels[resolution] = self._upload_frames(self._pixels[resolution])
        cache = self.teacher_cache
        new_crop_count = batch_size // 6 * 2 if cache else batch_size
        rows = self.sample_rows(new_crop_count, seed=seed, step=step)
        rng = np.random.default_rng([seed, step, 1])
        transform_params = sample_transform_params(augment, self.labels[rows], rng, rules)
        teacher_logits = np.zeros((new_crop_count, cache.logits.shape[1] if cache else 0), np.float32)
        if cache:
            pairs = _sample_indices(len(cache.rows) // 2, (batch_size - new_crop_count) // 2, seed=seed, step=step)
            crops = (2 * pairs[:, None] + [0, 1]).ravel()
            rows = np.concatenate([cache.rows[crops], rows])
            transform_params = np.concatenate([cache.transform_params[crops], transform_params])
            teacher_logits = np.concatenate([cache.logits[crops], teacher_logits])
        arrays = self.labels[rows], self.features[rows], transform_params, teacher_logits
        return Batch(self.get_pixels(resolution, rows), *map(self.to_device, arrays))

    def get_pixels(self, resolution: int, rows: np.ndarray) -> Tensor:
        """Return the frames at `rows` and `resolution`, as uint8 NHWC on the device.

        It also sends a heartbeat, which resets the timeout for hung jobs.
        """
        send_heartbeat()  # every training and inference batch passes through here
        device_pixels = self._device_pixels.get(resolution)
        if device_pixels is None:
            return self.to_device(np.asarray(self._pixels[resolution][rows]))
        return device_pixels[self.to_device(rows)]

    def enable_streaming(self) -> None:
        """Free the frames that are on the device, and upload only single batches from now on."""
        self._device_pixels = dict.fromkeys(self._pixels)
        self.is_streaming = True

    def to_device(self, array: np.ndarray) -> Tensor:
        """Return `array` as a tensor on the device."""
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def _upload_frames(self, frames: np.ndarray | LazyRowView) -> Tensor | None:
        """Return `frames` on the GPU, or None if there is no GPU or at most half of its memory would remain free.

        Both are uint8 NHWC.
        """
        free_bytes, total_bytes = torch.cuda.mem_get_info() if self.device.type == "cuda" else (0, 0)
        if free_bytes - frames.nbytes <= _MIN_FREE_GPU_FRACTION * total_bytes:
            return None
        device_pixels = torch.empty(frames.shape, dtype=torch.uint8, device=self.device)
        for start in range(0, len(frames), _UPLOAD_CHUNK_SIZE):
            send_heartbeat()
            chunk = slice(start, start + _UPLOAD_CHUNK_SIZE)
            device_pixels[chunk] = torch.tensor(frames[chunk])
        return device_pixels


class OomRetry:
    """Retries operations on `dataset` when the GPU runs out of memory, and keeps the `batch_size` that succeeded."""

    def __init__(self, dataset: FrameDataset, batch_size: int) -> None:
        self._dataset = dataset
        self.batch_size = batch_size

    def run[T](self, operation: Callable[[int], T], cleanup: Callable[[], None] = lambda: None) -> T:
        """Return `operation(batch_size)`. After running out of memory, call `cleanup` and retry.

        The first retry streams the frames, and each later one halves `batch_size`. The error is raised if it recurs
        at MIN_MICRO_BATCH_SIZE.
        """
        while True:
            try:
                return operation(self.batch_size)
            except RuntimeError as error:
                is_minimal = self._dataset.is_streaming and self.batch_size <= MIN_MICRO_BATCH_SIZE
                if is_minimal or not is_out_of_gpu_memory(error):
                    raise
            # The traceback references the failed attempt's tensors until the `except` block ends.
            if self._dataset.is_streaming:
                self.batch_size = max(MIN_MICRO_BATCH_SIZE, self.batch_size // 4 * 2)  # even, for mixup pairs
            self._dataset.enable_streaming()
            cleanup()
            gc.collect()
            torch.cuda.empty_cache()
            _logger.warning("The GPU ran out of memory; streaming %d frames at a time.", self.batch_size)
