"""Augmentation with explicit parameters, so that a teacher and its students get the same crop at any resolution."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nas.run.settings import Augment
from nas.run.transforms import NO_RULES, Transform, TransformRules

# The columns of a `transform_params` array, which has one row per frame.
AFFINE_COLUMNS = slice(6)  # a row-major 2 × 3 matrix
GAIN_COLUMNS = slice(6, 9)  # red, green and blue
MIXUP_COLUMN = 9  # the weight of the other frame of the pair

_PHOTO_BRIGHTNESS_JITTER = 0.15
_PHOTO_MAX_ROTATION = 0.15  # radians
_PHOTO_CROP_RANGE = (0.6, 1)  # the crop's width as a fraction of the frame's
_CAPSULE_CROP_RANGE = (0.7, 1.1)
_CAPSULE_BRIGHTNESS_RANGE = (-0.6, 0.3)
_CAPSULE_COLOUR_JITTER = 0.15
_TEACHER_BRIGHTNESS_RANGE = (-0.4, 0.4)
_TEACHER_COLOUR_JITTER = 0.2


def sample_colour_gains(
    brightness_range: tuple[float, float], colour_jitter: float, frame_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return RGB gains for `frame_count` frames, drawn from `rng`.

    A gain's logarithm is a term in `brightness_range` that all channels share, plus one within ±`colour_jitter`.
    The result is float64 (frames, 3): multipliers of red, green and blue, where 1 is no change.
    """
    log_brightness = rng.uniform(*brightness_range, (frame_count, 1))
    return np.exp(log_brightness + rng.uniform(-colour_jitter, colour_jitter, (frame_count, 3)))


def compute_transform_mask(
    transform: Transform, augment: Augment, rules: TransformRules, labels: np.ndarray
) -> np.ndarray:
    """Return whether `transform` applies to each frame, under the mode `augment` and its `rules`.

    `labels` is (frames, tasks) class indices, and the result is boolean (frames,).
    """
    mask = np.full(len(labels), rules.switches.get(transform, augment != "none"))
    for task_index, class_index in rules.exempt_classes.get(transform, ()):
        mask &= labels[:, task_index] != class_index
    return mask


def sample_transform_params(
    augment: Augment,
    labels: np.ndarray,
    rng: np.random.Generator,
    rules: TransformRules = NO_RULES,
    *,
    for_teacher: bool = False,
) -> np.ndarray:
    """Return random transform parameters for some frames. No mode rotates hue, because colour is diagnostic.

    Args:
        augment: The mode. `capsule` mirrors, rotates by any angle, crops, and jitters brightness and colour. `photo`
            mirrors, rotates slightly, crops and jitters brightness. `none` applies only the transforms that `rules`
            switch on, as `capsule` does.
        labels: The frames' class indices, of shape (frames, tasks).
        rng: The source of randomness.
        rules: The transforms that are switched on or off, and the classes that are exempt from each. A frame without
            random crops is rotated only by right angles, since any other angle would cut off its corners.
        for_teacher: Whether a teacher will label the results. `capsule` then jitters colour more strongly, which stops
            small students from learning patients' colours.

    Returns:
        A float32 array (frames, 10): a 2 × 3 affine matrix, RGB gains, and a mixup weight of 0.
    """
    frame_count = len(labels)
    is_mirrored = compute_transform_mask("mirror", augment, rules, labels)
    is_rotated = compute_transform_mask("rotate", augment, rules, labels)
    is_cropped = compute_transform_mask("random_crop", augment, rules, labels)
    is_jittered = compute_transform_mask("colour_jitter", augment, rules, labels)
    if augment == "photo":
        angle = rng.uniform(-_PHOTO_MAX_ROTATION, _PHOTO_MAX_ROTATION, frame_count) * is_cropped
        crop_size = np.where(is_cropped, rng.uniform(*_PHOTO_CROP_RANGE, frame_count), 1)
        brightness = rng.uniform(1 - _PHOTO_BRIGHTNESS_JITTER, 1 + _PHOTO_BRIGHTNESS_JITTER, (frame_count, 1))
        gains = brightness.repeat(3, axis=1)
    else:
        # A capsule has no canonical orientation. Half of the frames rotate by right angles, which does not blur them.
        is_interpolated = (rng.random(frame_count) < 0.5) & is_cropped
        quarter_turns = np.where(is_interpolated, rng.uniform(0, 4, frame_count), rng.integers(0, 4, frame_count))
        angle = quarter_turns * np.pi / 2
        crop_size = np.where(is_interpolated, rng.uniform(*_CAPSULE_CROP_RANGE, frame_count), 1)
        brightness_range = _TEACHER_BRIGHTNESS_RANGE if for_teacher else _CAPSULE_BRIGHTNESS_RANGE
        colour_jitter = _TEACHER_COLOUR_JITTER if for_teacher else _CAPSULE_COLOUR_JITTER
        gains = sample_colour_gains(brightness_range, colour_jitter, frame_count, rng)
    angle = np.where(is_rotated, angle, 0)
    gains = np.where(is_jittered[:, None], gains, 1)
    flip = np.where(is_mirrored, rng.choice([-1, 1], frame_count), 1)
    shift_x, shift_y = rng.uniform(-1, 1, (2, frame_count)) * np.maximum(1 - crop_size, 0)
    cos = np.cos(angle) * crop_size
    sin = np.sin(angle) * crop_size
    columns = [cos * flip, -sin, shift_x, sin * flip, cos, shift_y, *gains.T, np.zeros(frame_count)]
    return np.stack(columns, axis=1).astype(np.float32)


def normalise_pixels(pixels: Tensor) -> Tensor:
    """Return uint8 NHWC `pixels` as a network's input: NCHW in 0..1, in channels-last memory format."""
    return pixels.permute(0, 3, 1, 2).float().div_(255)


def augment_pixels(pixels: Tensor, transform_params: Tensor) -> Tensor:
    """Return uint8 NHWC `pixels` as a network's input, after the warp, colour gains and mixup of `transform_params`.

    The result is NCHW in 0..1, and black outside the frame. A greyscale frame uses its red gain for all channels. Mixup
    blends frames 0 and 1, 2 and 3, and so on.
    `transform_params` is (frames, 10): a row-major 2 × 3 matrix from output to input coordinates in -1..1, the RGB
    gains, and the mixup weight of the pair's other frame.
    """
    x = normalise_pixels(pixels)
    # This equals `affine_grid`, which takes longer than `grid_sample` itself.
    x_axis, y_axis, shift = transform_params[:, AFFINE_COLUMNS].reshape(-1, 2, 3, 1, 1).unbind(2)
    centres = (2 * torch.arange(x.shape[2], device=x.device) + 1) / x.shape[2] - 1
    grid = x_axis * centres + (y_axis * centres[:, None] + shift)
    x = functional.grid_sample(x, grid.permute(0, 2, 3, 1), align_corners=False)
    sample = pixels[:, ::4, ::4].flatten(1, 2)
    is_greyscale = (sample == sample[..., :1]).flatten(1).all(1, keepdim=True)  # such a frame gets no colour jitter
    gains = transform_params[:, GAIN_COLUMNS]
    x = x.mul_(torch.where(is_greyscale, gains[:, :1], gains)[:, :, None, None]).clamp_(0, 1)
    return x.lerp_(swap_pairs(x), transform_params[:, MIXUP_COLUMN, None, None, None])


def swap_pairs(values: Tensor) -> Tensor:
    """Return `values` with rows 0 and 1 swapped, 2 and 3, and so on. An odd last row stays."""
    return values[(torch.arange(len(values), device=values.device) ^ 1).clamp_max(len(values) - 1)]
