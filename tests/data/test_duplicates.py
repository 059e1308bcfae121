import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageEnhance, ImageOps
from sklearn.datasets import load_digits

from nas.cost.budget import load_budget
from nas.data import digests, duplicates
from nas.data.duplicates import find_near_duplicates, group_near_duplicates
from nas.data.leakage import assign_unseen_folds, drop_held_out_duplicates, select_fold_training_rows
from nas.data.load import load_frames
from nas.experiment.config import SearchConfig
from nas.experiment.dataset import Dataset
from nas.progress import SILENT
from tests.helpers.manifests import find_warning
from tests.helpers.videos import generate_texture


def reencode_image(image):
    image.resize((48, 48)).save(content := io.BytesIO(), "JPEG", quality=70)
    return Image.open(content)


TRANSFORMS = {
    "shifted": lambda image: image.crop((3, -2, 67, 62)),
    "relit": lambda image: ImageEnhance.Brightness(image).enhance(0.6),
    "mirrored": ImageOps.mirror,
    "rotated_90": lambda image: image.rotate(90),
    "rotated_23": lambda image: image.rotate(23, Image.BILINEAR),
    "reencoded": reencode_image,
}


def save_images(directory, images):
    for name, image in images.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(directory / name)
    return pd.Series([str(directory / name) for name in images], dtype="str")


@pytest.fixture
def leaky_manifest(tmp_path):
    """Six patients. The first has near-duplicates of a validation and a test frame, and the fifth of a test frame."""
    images = {f"{seed}.png": generate_texture(seed) for seed in range(60)}
    images |= {
        "0.png": ImageOps.mirror(generate_texture(45)),
        "1.png": reencode_image(generate_texture(55)),
        "40.png": generate_texture(56).rotate(90),
    }
    paths = save_images(tmp_path, images)
    table = pd.DataFrame({"path": paths, "patient": np.arange(60) // 10, "label": ["a", "b"] * 30})
    table.assign(split=["train"] * 40 + ["val"] * 10 + ["test"] * 10).to_csv(tmp_path / "manifest.csv", index=False)
    return tmp_path / "manifest.csv"


@pytest.mark.parametrize("max_exact_search", [4096, 0])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_only_transformed_images_match(tmp_path, monkeypatch, transform, max_exact_search):
    monkeypatch.setattr(duplicates, "_MAX_EXACT_SEARCH", max_exact_search)
    monkeypatch.setenv("NAS_CACHE_DIR", str(tmp_path / "cache"))
    references = save_images(tmp_path, {f"{seed}.png": generate_texture(seed) for seed in range(40)})
    queries = save_images(
        tmp_path, {f"query{seed}.png": TRANSFORMS[transform](generate_texture(seed)) for seed in range(20, 60)}
    )
    assert find_near_duplicates(queries, references).tolist() == [True] * 20 + [False] * 20


def test_duplicate_group_stays_in_one_pseudo_study(tmp_path):
    rng = np.random.default_rng(0)
    images = {}
    for seed in range(30):
        for transform in TRANSFORMS.values():
            images[f"{'ab'[seed % 2]}/{rng.bytes(6).hex()}_{seed}.png"] = transform(generate_texture(seed))
    save_images(tmp_path, images)
    frames = load_frames([tmp_path])
    groups = frames.table["path"].str.extract(r"_(\d+)\.png")[0]
    assert len(frames) == 180
    assert frames.table["study"].groupby(groups).nunique().max() == 1
    assert frames.table["split"].value_counts().min() >= 18
    assert "180 frames in 30 groups" in find_warning(frames, "duplicate_groups").text


def test_near_duplicates_stay_in_later_split(leaky_manifest, tmp_path):
    frames = load_frames([leaky_manifest])
    assert set(frames.table["path"]) == {f"{tmp_path}/{seed}.png" for seed in range(2, 60) if seed != 40}
    warning = find_warning(frames, "near_duplicates_dropped")
    assert "2 train and 1 val" in warning.text
    assert "40.png" in warning.private_details
    assert ".png" not in warning.text


def test_large_data_set_checks_training_sample(leaky_manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "DECODE_LIMIT", 10)
    frames = load_frames([leaky_manifest])
    assert find_warning(frames, "duplicate_check_deferred")
    train, warnings = drop_held_out_duplicates(frames, frames.split("train"))
    assert set(train.table["path"]) == {f"{tmp_path}/{seed}.png" for seed in range(2, 40)}
    assert [warning.code for warning in warnings] == ["near_duplicates_dropped"]


def test_run_applies_deferred_duplicate_check(leaky_manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "DECODE_LIMIT", 10)
    frames = load_frames([leaky_manifest])
    config = SearchConfig(budget="capsule_1M", data=(leaky_manifest,))
    train = Dataset.from_frames(config, frames, frames.split("train"), load_budget("capsule_1M"), 1, SILENT).fold.train
    assert set(train.table["path"]) == {f"{tmp_path}/{seed}.png" for seed in range(2, 40)}


def test_fold_excludes_duplicates_of_held_out_frames(leaky_manifest, tmp_path):
    ImageOps.mirror(generate_texture(25)).save(tmp_path / "15.png")
    frames = load_frames([leaky_manifest])
    samples = [frames.split("train"), frames.split("val")]
    paths = pd.concat([sample.table["path"] for sample in samples])
    rows_by_fold = select_fold_training_rows(frames, assign_unseen_folds(frames, 5, None), samples)
    pair = {f"{tmp_path}/15.png", f"{tmp_path}/25.png"}
    assert sorted(len(pair.intersection(paths.take(rows))) for rows in rows_by_fold) == [0, 0, 2, 2]


def test_blank_frames_and_digits_do_not_match(tmp_path):
    digits = [Image.fromarray((15 * pixels).astype(np.uint8)) for pixels in load_digits().images[:600]]
    images = {f"{index}.png": digit.resize((32, 32), Image.BILINEAR) for index, digit in enumerate(digits)}
    images |= {f"blank{shade}.png": Image.new("L", (32, 32), shade) for shade in range(20)}
    assert np.bincount(group_near_duplicates(save_images(tmp_path, images))).max() <= 2


@pytest.mark.parametrize("pattern", ["stripes", "marker"])
def test_shared_simple_pattern_does_not_match(tmp_path, pattern):
    rng = np.random.default_rng(0)
    images = {}
    for number in range(30):
        pixels = rng.normal(100, 10, (64, 64))
        if pattern == "stripes":
            pixels += 60 * np.sin(np.arange(64) + number)
        else:
            pixels[20:44, 24:30] = 250
            pixels[20:26, 24:38] = 250
        images[f"{number}.png"] = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    assert len(set(group_near_duplicates(save_images(tmp_path, images)))) == 30


def test_similar_mucosa_forms_no_large_group(reference_data):
    table = pd.read_csv(reference_data / "wcebleedgen/manifest.csv")
    sizes = np.bincount(group_near_duplicates(f"{reference_data}/wcebleedgen/" + table["path"]))
    assert sizes.max() < 0.04 * len(table)
    assert 0.3 < sizes[sizes > 1].sum() / len(table) < 0.6
