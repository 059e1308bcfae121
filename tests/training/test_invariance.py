from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from nas.data.load import load_frames
from nas.experiment.augmentation import resolve_augmentation
from nas.model.pretrained import get_pretrained_architecture
from nas.run.transforms import NO_RULES, TRANSFORMS, TransformRules
from tests.helpers.layouts import write_manifest

FRAME_COUNT = 150
LABELS = np.arange(FRAME_COUNT) % 3


def load_network():
    return get_pretrained_architecture("minimal"), {}


def resolve(train, *, load=load_network, fixed_mode=None, stored=None, base=(None, NO_RULES), **switches):
    config = SimpleNamespace(**(dict.fromkeys(TRANSFORMS) | switches))
    return resolve_augmentation(
        config, train, load, fixed_mode=fixed_mode, stored=stored, base_mode=base[0], base_rules=base[1]
    )


def write_training_frames(directory, images):
    paths = [f"{index}.png" for index in range(FRAME_COUNT)]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(image.astype(np.uint8)).save(directory / path)
    patients = np.arange(FRAME_COUNT) // 6
    table = pd.DataFrame({"path": paths, "patient": patients, "label": np.array(["a", "b", "c"])[LABELS]})
    table.to_csv(directory / "manifest.csv", index=False)
    return load_frames([directory / "manifest.csv"]).split("train")


def draw_backgrounds(width=32):
    """Return noise images. Those of class 0 are blue, which no transform erases."""
    images = np.random.default_rng(0).integers(70, 110, (FRAME_COUNT, 32, width, 1)) * np.array([1.5, 1, 0.8])
    images[LABELS == 0] = images[LABELS == 0] * [0.3, 1, 2.5]
    return images


def get_exempt_classes(augmentation, transform):
    return [class_index for _, class_index in augmentation.rules.exempt_classes.get(transform, ())]


def test_only_mirror_image_classes_are_exempt_from_mirroring(tmp_path):
    images = draw_backgrounds()
    images[LABELS == 1, 10:22, 6:14] = 250
    images[LABELS == 2, 10:22, 18:26] = 250
    train = write_training_frames(tmp_path, images)
    augmentation = resolve(train, base=("capsule", NO_RULES), colour_jitter=True)
    assert get_exempt_classes(augmentation, "mirror") == get_exempt_classes(augmentation, "rotate") == [1, 2]
    assert augmentation.rules.switches == {"colour_jitter": True}
    assert {"mirror", "rotate"} <= {warning.subject for warning in augmentation.warnings}


def test_only_similar_colours_are_exempt_from_jitter(tmp_path):
    images = draw_backgrounds()
    images[LABELS == 2, ..., 0] *= 0.9
    augmentation = resolve(write_training_frames(tmp_path, images))
    assert augmentation.rules.exempt_classes == {"colour_jitter": ((0, 1), (0, 2))}


def test_evidence_at_the_edge_is_exempt_from_cropping(tmp_path):
    images = draw_backgrounds(width=64)
    rng = np.random.default_rng(1)
    for index in np.flatnonzero(LABELS == 2):
        top = rng.integers(28)
        left = rng.choice([0, 58])
        images[index, top : top + 4, left : left + 6] = 255
    augmentation = resolve(write_training_frames(tmp_path, images))
    assert get_exempt_classes(augmentation, "random_crop") == [1, 2]
    assert get_exempt_classes(augmentation, "mirror") == []


@pytest.mark.slow
def test_rotation_invariant_frames_get_capsule_mode(tmp_path):
    augmentation = resolve(load_frames([write_manifest(tmp_path)]).split("train"))
    assert augmentation.mode == "capsule"
    assert not augmentation.rules.exempt_classes.keys() & {"mirror", "rotate"}


@pytest.mark.slow
@pytest.mark.parametrize(("has_circular_field", "expected"), [(False, "photo"), (True, "capsule")])
def test_oriented_frames_get_photo_mode_unless_endoscopic(tmp_path, has_circular_field, expected):
    images = draw_backgrounds()
    images[:, :10, :, 1] += 120
    if has_circular_field:
        images[:, np.hypot(*(np.indices((32, 32)) - 15.5)) > 16] = 0
    assert resolve(write_training_frames(tmp_path, images), **dict.fromkeys(TRANSFORMS, True)).mode == expected


def test_set_or_stored_mode_is_not_tested_again(tmp_path):
    train = load_frames([write_manifest(tmp_path)])
    rules = TransformRules(switches={"rotate": False}, exempt_classes={"mirror": ((0, 1),)})
    assert resolve(train, load=pytest.fail, stored=("photo", rules))[:2] == ("photo", rules)
    overridden = resolve(train, load=pytest.fail, stored=("photo", rules), mirror=True)
    assert overridden.rules == TransformRules(switches={"rotate": False, "mirror": True})
    fixed = resolve(train, load=pytest.fail, fixed_mode="capsule", base=("photo", rules))
    assert fixed[:2] == ("capsule", TransformRules(switches={"rotate": False}))
