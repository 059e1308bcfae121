"""The frames of the board check: variations of the test frame whose logits depend on the runtime's rounding."""

from itertools import batched
from typing import NamedTuple, get_args

import numpy as np

from nas.tflite.interpreter import TfliteModel
from nas.tflite.quantisation import Rounding

FRAME_COUNT = 16
_MAX_SEED_COUNT = 1024
_BATCH_SIZE = 32


class CheckFrames(NamedTuple):
    """The `seeds` of the board check's frames, and for each rounding their `logits`: (frames, classes of all tasks)."""

    seeds: list[int]
    logits: dict[Rounding, list[list[int]]]


def choose_check_frames(tflite: bytes, pixels: np.ndarray) -> CheckFrames:
    """Return `FRAME_COUNT` variations of `pixels` on which the model file `tflite` gives each rounding other logits.

    `pixels` is the network's uint8 input, of shape (height, width, channels). If too few of the first `_MAX_SEED_COUNT`
    variations tell the roundings apart, the lowest other seeds complete the result.
    """
    models = {rounding: TfliteModel(tflite, rounding) for rounding in get_args(Rounding)}
    logits: dict[Rounding, list[list[int]]] = {rounding: [] for rounding in models}
    is_identical: list[bool] = []  # by seed
    for batch in batched(range(_MAX_SEED_COUNT), _BATCH_SIZE, strict=True):
        frames = np.stack([vary_frame(pixels, seed) for seed in batch])
        for rounding, model in models.items():
            logits[rounding] += np.hstack(model.run(frames)).tolist()
        is_identical += [logits["single"][seed] == logits["double"][seed] for seed in batch]
        if is_identical.count(False) >= FRAME_COUNT:
            break
    seeds = np.argsort(is_identical, kind="stable")[:FRAME_COUNT].tolist()
    return CheckFrames(seeds, {rounding: [rows[seed] for seed in seeds] for rounding, rows in logits.items()})


def vary_frame(pixels: np.ndarray, seed: int) -> np.ndarray:
    """Return the uint8 `pixels` with the shift, brightness and noise that `seed` selects, as `fill_input` does in C."""
    shifted = np.roll(pixels.ravel(), -seed * 7919).astype(np.uint32)
    gain = 256 - seed * 37 % 160
    indices = np.arange(pixels.size, dtype=np.uint32)
    noise = (indices * indices * seed * 2654435761) >> 28
    return ((shifted * gain >> 8) ^ noise).astype(np.uint8).reshape(pixels.shape)
