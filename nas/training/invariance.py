"""Selects the augmentation from the training frames, by measuring which transforms erase which classes' labels.

A transform erases a label if a linear classifier that is fitted and tested on transformed frames recognises the class
much less often than one that is fitted and tested on the original frames. Both are cross-validated by study.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nas.data.frames import Frames
from nas.data.names import format_names
from nas.data.pixels import stream_pixels
from nas.messages import Message
from nas.run.settings import Augment
from nas.run.transforms import NO_RULES, TRANSFORMS, ClassIndex, Transform, TransformRules
from nas.space.architecture import Architecture
from nas.space.lowering import lower
from nas.task import UNKNOWN, Task
from nas.training.augmentation import AFFINE_COLUMNS, sample_transform_params
from nas.training.batches import FrameDataset
from nas.training.probe import build_trunk, extract_features, predict_with_ridge

_SAMPLE_FRAMES = 768
_RESOLUTION = 64
_FOLD_COUNT = 4
_CROP_SIZE = 0.7  # of the tested crop, as a fraction of the frame's side
_IDENTITY = np.array([1, 0, 0, 0, 1, 0, 1, 1, 1, 0], np.float32)  # transform parameters
_MIRRORED = np.array([-1, 0, 0, 0, 1, 0, 1, 1, 1, 0], np.float32)
_INVERTED = np.array([-1, 0, 0, 0, -1, 0, 1, 1, 1, 0], np.float32)

_LAYOUT_GRID = 4  # cells per side of the brightness map that is appended to the trunk's features
_SPOT_SIZE = 4  # the side of the blocks whose extreme colours are features, in pixels
_COLOUR_FEATURE_COUNT = 12
# Added to the diagonal of the standardised features' covariance. The colour statistics are barely shrunk, so that a
# small but consistent colour difference separates two classes.
_SHRINKAGE = 2.0
_COLOUR_SHRINKAGE = 1e-3

# A class is erased if its recall drops significantly, and by enough: by a fraction of its recall above chance, or so
# that its errors multiply.
_MIN_STANDARD_ERRORS = 3
_MIN_RECALL_DROP = 0.05
_MIN_RELATIVE_DROP = 0.5
_MIN_ERROR_RATIO = 3
_MIN_CONFUSION_FRACTION = 0.25  # of an erased class's drop, for the class that it is mistaken for to be exempt too

_MAX_UPRIGHT_ACCURACY = 0.65  # at distinguishing frames from their 180-degree rotations; 0.8 on flowers
_MAX_DARK_LEVEL = 32  # the highest pixel value of a corner outside an endoscope's field of view

_TRANSFORM_NAMES: dict[Transform, str] = {
    "mirror": "Mirroring",
    "rotate": "Rotation",
    "random_crop": "Random cropping",
    "colour_jitter": "Colour jitter",
}


class _FeatureExtractor(nn.Module):
    """The pooled features of `trunk`, then a coarse brightness map, then `_COLOUR_FEATURE_COUNT` colour statistics.

    A pretrained trunk ignores position, small spots and small colour changes, all of which a fine-tuned one can learn.
    """

    def __init__(self, trunk: nn.Module) -> None:
        super().__init__()
        self.trunk = trunk

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return a list of one tensor (frames, features), for the NCHW `pixels` in 0..1."""
        cells = functional.adaptive_avg_pool2d(pixels, _LAYOUT_GRID)
        log_colour = torch.log(cells[:, :, 1:-1, 1:-1].mean((2, 3)) + 1 / 255)  # of the centre
        red, green, blue = functional.avg_pool2d(pixels, _SPOT_SIZE).flatten(2).unbind(1)
        blocks = torch.stack([green, red - green, blue - green], 1)
        contrasts = blocks - blocks.median(2, keepdim=True).values
        statistics = [log_colour, contrasts.amax(2), contrasts.amin(2), contrasts.std(2)]
        parts = [self.trunk(pixels)[0].flatten(1), cells.mean(1).flatten(1), *statistics]
        return [torch.cat(parts, 1)]


@dataclass(frozen=True)
class _Sample:
    """Labelled training frames in `dataset`, each one's cross-validation fold, and the `extractor` of features."""

    dataset: FrameDataset
    folds: np.ndarray
    extractor: nn.Module

    @classmethod
    def from_frames(cls, frames: Frames, architecture: Architecture, state: Mapping[str, Tensor]) -> Self:
        """Return up to `_SAMPLE_FRAMES` of `frames`, favouring rare classes, with `architecture` and its `state`."""
        labels = frames.get_label_matrix()
        weights = np.zeros(len(labels))
        for targets in labels.T:
            class_sizes = np.bincount(targets - UNKNOWN)[targets - UNKNOWN]
            weights = np.maximum(weights, (targets != UNKNOWN) / class_sizes)
        size = min(_SAMPLE_FRAMES, int(np.count_nonzero(weights)))
        # Video frames must be decoded in order.
        rows = np.sort(np.random.default_rng(0).choice(len(labels), size, replace=False, p=weights / weights.sum()))
        sample = frames.take(rows)
        [pixels] = stream_pixels(sample, [_RESOLUTION], batch_size=size)
        dataset = FrameDataset(pixels, labels[rows])
        torch.manual_seed(0)
        graph = lower(architecture.model_copy(update={"resolution": _RESOLUTION}), frames.tasks)
        studies = sample.table["study"].factorize()[0]
        groups = studies if studies.max() > 0 else np.arange(size)
        return cls(dataset, groups % _FOLD_COUNT, _FeatureExtractor(build_trunk(graph, state, dataset)))

    def compute_features(self, transform_params: np.ndarray | None = None) -> np.ndarray:
        """Return the (frames, features) after `transform_params`: one row for all frames, one for each, or None."""
        frame_count = len(self.dataset)
        if transform_params is not None and transform_params.ndim == 1:
            transform_params = np.tile(transform_params, (frame_count, 1))
        return extract_features(self.extractor, self.dataset, np.arange(frame_count), transform_params)


def select_augmentation(
    frames: Frames,
    architecture: Architecture,
    state: Mapping[str, Tensor],
    augment: Augment | None = None,
    rules: TransformRules = NO_RULES,
) -> tuple[Augment, TransformRules]:
    """Return an augmentation mode, and rules under which it erases no label. This reseeds torch's global generator.

    Args:
        frames: The training frames.
        architecture: The network whose frozen features the classifiers use.
        state: Its weights.
        augment: The mode, if it is already known. Otherwise it is `photo` for frames with a canonical orientation and
            without an endoscope's dark corners, and `capsule` for any others.
        rules: The user's switches. A transform that has one is not tested.
    """
    sample = _Sample.from_frames(frames, architecture, state)
    original = sample.compute_features()
    augment = augment or _select_mode(sample, original)
    labels = sample.dataset.labels
    baselines = [_cross_validate(original[None], targets, sample.folds) for targets in labels.T]
    exempt_classes: dict[Transform, tuple[ClassIndex, ...]] = {}
    for transform in TRANSFORMS:
        if transform in rules.switches or augment == "none":
            continue
        if transform == "mirror":
            variants = np.stack([original, sample.compute_features(_MIRRORED)])
        else:
            current_rules = TransformRules(switches=rules.switches, exempt_classes=exempt_classes)
            variants = sample.compute_features(_sample_probe_params(transform, augment, current_rules, labels))[None]
        classes = [
            (task_index, class_index)
            for task_index, (targets, baseline) in enumerate(zip(labels.T, baselines, strict=True))
            for class_index in _find_erased_classes(targets, baseline, _cross_validate(variants, targets, sample.folds))
        ]
        if classes:
            exempt_classes[transform] = tuple(classes)
    return augment, TransformRules(switches=rules.switches, exempt_classes=exempt_classes)


def _sample_probe_params(
    transform: Transform, augment: Augment, rules: TransformRules, labels: np.ndarray
) -> np.ndarray:
    """Return parameters that apply `transform` as the mode `augment` does, to the frames with `labels`.

    Rotation includes mirroring, as far as `rules` allow, since only both together turn a b into a p. Cropping takes a
    tight crop of every frame, since evidence at the edge is lost too rarely in training for a sample to show it.
    """
    rng = np.random.default_rng(0)
    if transform == "random_crop":
        params = np.tile(_IDENTITY, (len(labels), 1))
        shifts = rng.uniform(_CROP_SIZE - 1, 1 - _CROP_SIZE, (len(labels), 2, 1))
        scaling = np.broadcast_to(_CROP_SIZE * np.eye(2), (len(labels), 2, 2))
        params[:, AFFINE_COLUMNS] = np.concatenate([scaling, shifts], axis=2).reshape(-1, 6)
        return params
    applied = {transform, "mirror"} if transform == "rotate" else {transform}
    rules = rules.add_switches({name: False for name in TRANSFORMS if name not in applied})
    return sample_transform_params(augment, labels, rng, rules)


def _cross_validate(variants: np.ndarray, targets: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return the class that shrinkage LDA predicts for each variant of each frame, when its fold is held out.

    `variants` is (variants, frames, features), and the result is (variants, frames). `targets` and `folds` have each
    frame's class index and fold. All classes have the same prior. The prediction is UNKNOWN where the target is, or
    where the other folds have no labelled frame.
    """
    predictions = np.full(variants.shape[:2], UNKNOWN)
    is_labelled = targets != UNKNOWN
    deviations = variants.std((0, 1))
    features = (variants - variants.mean((0, 1))) / (deviations + 0.05 * deviations.mean() + 1e-9)
    shrinkage = np.full(features.shape[2], _SHRINKAGE)
    shrinkage[-_COLOUR_FEATURE_COUNT:] = _COLOUR_SHRINKAGE
    for fold in np.unique(folds[is_labelled]):
        is_fitted = is_labelled & (folds != fold)
        if not is_fitted.any():
            continue
        x = np.vstack(list(features[:, is_fitted]))
        classes, y = np.unique(np.tile(targets[is_fitted], len(variants)), return_inverse=True)
        means = np.stack([x[y == index].mean(0) for index in range(len(classes))])
        residuals = x - means[y]
        weights = np.linalg.solve(residuals.T @ residuals / len(x) + np.diag(shrinkage), means.T)
        is_held_out = is_labelled & (folds == fold)
        scores = features[:, is_held_out] @ weights - (means * weights.T).sum(1) / 2
        predictions[:, is_held_out] = classes[scores.argmax(2)]
    return predictions


def _find_erased_classes(targets: np.ndarray, baseline: np.ndarray, transformed: np.ndarray) -> list[int]:
    """Return the sorted indices of the classes that a transform erases, and of those that they are then mistaken for.

    `targets` has each frame's class index. `baseline` and `transformed` are the predictions (variants, frames) without
    and with the transform.
    """
    classes = np.unique(targets[targets != UNKNOWN])
    erased = set()
    for class_index in classes:
        before = baseline[:, targets == class_index]
        after = transformed[:, targets == class_index]
        recall = (before == class_index).mean()
        drops = (before == class_index).mean(0) - (after == class_index).mean(0)
        drop = drops.mean()
        # One pseudo-observation keeps the error above 0 for a few frames whose drops are all equal.
        standard_error = np.sqrt((drops.var() + 1 / len(drops)) / len(drops))
        is_significant = drop > max(_MIN_STANDARD_ERRORS * standard_error, _MIN_RECALL_DROP)
        loses_signal = drop > _MIN_RELATIVE_DROP * max(recall - 1 / len(classes), 0.5)
        multiplies_errors = 1 - recall + drop > _MIN_ERROR_RATIO * (1 - recall)
        if is_significant and (loses_signal or multiplies_errors):
            increases = np.array([(after == other).mean() - (before == other).mean() for other in classes])
            erased |= {class_index, *classes[increases >= _MIN_CONFUSION_FRACTION * drop]}
    return sorted(map(int, erased))


def _select_mode(sample: _Sample, original: np.ndarray) -> Augment:
    """Return `photo` if the frames of `sample`, with the features `original`, are upright photos, or else `capsule`."""
    # An endoscope's circular field has dark corners. Its mask is rarely symmetric, so it would reveal the orientation.
    pixels = sample.dataset.get_pixels(_RESOLUTION, np.arange(len(original)))
    if _have_dark_corners(pixels):
        return "capsule"
    pairs = np.stack([original, sample.compute_features(_INVERTED)])
    return "photo" if _measure_upright_accuracy(pairs, sample.folds) > _MAX_UPRIGHT_ACCURACY else "capsule"


def _have_dark_corners(pixels: Tensor) -> bool:
    """Return whether all four corners are dark in most of the uint8 NHWC `pixels`."""
    corners = pixels[:, [0, 0, -1, -1], [0, -1, 0, -1]].amax((1, 2))
    return bool(corners.median() <= _MAX_DARK_LEVEL)


def _measure_upright_accuracy(pairs: np.ndarray, folds: np.ndarray) -> float:
    """Return a lower confidence bound on a probe's accuracy at ranking each frame above its 180-degree rotation.

    The bound is two standard errors below the mean, cross-validated over `folds`, which has each frame's fold. `pairs`
    is (2, frames, features): upright, then rotated. The accuracy is a fraction, and 0.5 is chance.
    """
    correct = np.zeros(len(folds))
    for fold in np.unique(folds):
        held_out = folds == fold
        x = np.vstack(list(pairs[:, ~held_out]))
        upright, inverted = predict_with_ridge(x, np.repeat([1, 0], len(x) // 2), 2, pairs[:, held_out])[..., 1]
        correct[held_out] = upright > inverted
    return correct.mean() - 2 * correct.std() / np.sqrt(len(correct))


def describe_mode(augment: Augment) -> Message:
    """Return the message that explains why `select_augmentation` returned the mode `augment`."""
    reason = "have a canonical orientation" if augment == "photo" else "have no canonical orientation"
    return Message("augmentation_selected", f"The frames {reason}, so the augmentation mode is {augment}.")


def describe_exemptions(rules: TransformRules, tasks: Sequence[Task]) -> list[Message]:
    """Return a message for each transform from which `rules` exempt some classes of `tasks`."""
    messages = []
    for transform, classes in rules.exempt_classes.items():
        names = [f"{tasks[task].name} {tasks[task].classes[index]}" for task, index in classes]
        option = "--" + transform.replace("_", "-")
        text = (
            f"{_TRANSFORM_NAMES[transform]} would make classes indistinguishable, so training omits it for "
            f"{format_names(names)}. Pass {option} to apply it to all frames."
        )
        messages.append(Message("transform_exempted", text, subject=transform))
    return messages
