import numpy as np
import pytest
import torch
from torch.nn import functional

from nas.run.transforms import TRANSFORMS, TransformRules
from nas.training.augmentation import (
    AFFINE_COLUMNS,
    GAIN_COLUMNS,
    augment_pixels,
    normalise_pixels,
    sample_transform_params,
)
from nas.training.batches import Batch, FrameDataset


def sample_copies(frame, augment) -> Batch:
    """Return a batch that holds the 16 px `frame` 200 times."""
    dataset = FrameDataset({16: frame[None].astype(np.uint8)}, np.zeros((1, 1)))
    return dataset.sample_batch(16, 200, seed=0, step=0, augment=augment)


def sample_capsule_params(frame_count):
    return torch.from_numpy(sample_transform_params("capsule", np.zeros((frame_count, 1)), np.random.default_rng(0)))


def test_colours_change_only_by_their_gains():
    batch = sample_copies(np.random.default_rng(0).integers(20, 80, (16, 16, 1)) * np.array([2, 1, 1]), "capsule")
    warped = augment_pixels(batch.pixels, batch.transform_params) / batch.transform_params[:, GAIN_COLUMNS, None, None]
    torch.testing.assert_close(warped[:, 0], 2 * warped[:, 1])


def test_capsule_policy_reaches_all_eight_symmetries():
    batch = sample_copies(np.random.default_rng(0).integers(20, 160, (16, 16, 3)), "capsule")
    warped = augment_pixels(batch.pixels, batch.transform_params) / batch.transform_params[:, GAIN_COLUMNS, None, None]
    original = normalise_pixels(batch.pixels)[0]
    for image in (original, original.flip(2)):
        for quarter_turns in range(4):
            assert ((warped - torch.rot90(image, quarter_turns, (1, 2))).abs().amax((1, 2, 3)) < 1e-4).any()


@pytest.mark.parametrize("augment", ["photo", "none"])
def test_other_policies_keep_frames_upright(augment):
    batch = sample_copies(np.broadcast_to(np.linspace(200, 0, 16)[:, None, None], (16, 16, 3)), augment)
    augmented = augment_pixels(batch.pixels, batch.transform_params)
    assert (augmented[:, 0, 3, 8] > augmented[:, 0, 12, 8]).all()
    assert torch.allclose(augmented, normalise_pixels(batch.pixels), atol=1e-5) == (augment == "none")


def test_colour_jitter_skips_greyscale_frames():
    pixels = torch.tensor([[100, 100, 100], [100, 50, 100]] * 50, dtype=torch.uint8)[:, None, None].expand(-1, 8, 8, -1)
    red, _, blue = augment_pixels(pixels, sample_capsule_params(100))[:, :, 4, 4].T
    assert torch.equal(red[::2], blue[::2])
    assert red.min() < 0.6 * 100 / 255
    assert 0.15 < (red / blue)[1::2].log().abs().max() <= 0.3


def test_warp_matches_torch_affine_grid():
    pixels = torch.randint(256, (6, 24, 24, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    params = sample_capsule_params(6)
    params[:, GAIN_COLUMNS] = 1
    grid = functional.affine_grid(params[:, AFFINE_COLUMNS].reshape(-1, 2, 3), [6, 3, 24, 24], align_corners=False)
    expected = functional.grid_sample(pixels.permute(0, 3, 1, 2) / 255, grid, align_corners=False)
    torch.testing.assert_close(augment_pixels(pixels, params), expected, atol=1e-4, rtol=0)


def list_applied_transforms(params):
    """Return the names of the transforms that change at least one of the frames with `params`."""
    matrices = params[:, AFFINE_COLUMNS].reshape(-1, 2, 3)[..., :2]
    determinants = np.linalg.det(matrices)
    is_applied = {
        "mirror": determinants < 0,
        "rotate": np.abs(matrices[:, 0, 1]) > 1e-5,
        "random_crop": np.abs(np.abs(determinants) - 1) > 1e-5,
        "colour_jitter": params[:, GAIN_COLUMNS] != 1,
    }
    return {name for name, mask in is_applied.items() if mask.any()}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_switch_controls_only_its_transform(transform):
    labels = np.zeros((100, 1))
    rng = np.random.default_rng(0)
    turned_off = sample_transform_params("capsule", labels, rng, TransformRules(switches={transform: False}))
    turned_on = sample_transform_params("none", labels, rng, TransformRules(switches={transform: True}))
    assert list_applied_transforms(turned_off) == set(TRANSFORMS) - {transform}
    assert list_applied_transforms(turned_on) == {transform}


@pytest.mark.parametrize("for_teacher", [False, True])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_exempt_class_is_never_transformed(transform, for_teacher):
    labels = np.stack([np.ones(300, int), np.arange(300) % 3], axis=1)
    rules = TransformRules(exempt_classes={transform: ((1, 2),)})
    params = sample_transform_params("capsule", labels, np.random.default_rng(0), rules, for_teacher=for_teacher)
    assert list_applied_transforms(params[2::3]) == set(TRANSFORMS) - {transform}
    assert list_applied_transforms(params[1::3]) == set(TRANSFORMS)


@pytest.mark.parametrize("augment", ["capsule", "photo"])
def test_no_pixel_is_lost_without_random_crops(augment):
    frame = np.random.default_rng(0).integers(20, 160, (1, 16, 16, 3), dtype=np.uint8)
    rules = TransformRules(switches={"random_crop": False, "colour_jitter": False})
    batch = FrameDataset({16: frame}, np.zeros((1, 1))).sample_batch(
        16, 50, seed=0, step=0, augment=augment, rules=rules
    )
    augmented = augment_pixels(batch.pixels, batch.transform_params).flatten(1).sort().values
    torch.testing.assert_close(augmented, normalise_pixels(batch.pixels).flatten(1).sort().values, atol=1e-4, rtol=0)
