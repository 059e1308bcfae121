# ruff: noqa: F811
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image

from nas.data import digests
from nas.data.disk_cache import get_cache_directory
from nas.data.frames import Frames
from nas.data.image_io import open_image
from nas.data.load import DataOptions, load_frames
from nas.data.pixels import (
    ImageSizes,
    attach_sensor,
    cache_pixels,
    inspect_images,
    preprocess_image,
    select_fit,
    stream_pixels,
)
from nas.data.summary import write_contact_sheet
from nas.errors import UserError
from nas.sensor import Framing, Sensor
from tests.helpers.pixels import frames, opened_paths, resize_with_pillow  # noqa: F401

CROP = Framing(fit="crop")
GREY = np.random.default_rng(0).integers(0, 256, (20, 20), np.uint8)


@pytest.fixture
def error_lines(frames: Frames):
    """Damage four images, and return the start of the line that reports each."""
    missing, truncated, text, oversized = map(Path, frames.table["path"][:4])
    missing.unlink()
    truncated.write_bytes(truncated.read_bytes()[:2000])
    text.write_text("not an image")
    Image.new("1", (9000, 1)).save(oversized)
    return f"{missing}: missing", f"{truncated}: corrupt", f"{text}: corrupt", f"{oversized}: 9000 x 1 px"


@pytest.mark.parametrize(
    "image",
    [
        *(Image.fromarray(GREY).convert(mode) for mode in ("L", "LA", "P", "RGB", "RGBA")),
        Image.fromarray(GREY.astype(np.uint16) * 257),
        Image.fromarray(np.pad(GREY, ((0, 0), (3, 4)), constant_values=255)),
        Image.fromarray(np.pad(GREY, ((5, 5), (0, 0)))),
    ],
)
def test_image_modes_and_aspect_ratios_give_identical_pixels(tmp_path, image):
    image.save(tmp_path / "a.png")
    expected = Image.fromarray(GREY).convert("RGB").resize((12, 12), Image.BILINEAR)
    np.testing.assert_array_equal(preprocess_image(open_image(str(tmp_path / "a.png")), 12, framing=CROP), expected)
    np.testing.assert_array_equal(preprocess_image(image, 12, framing=CROP), expected)


def test_all_bad_images_are_listed(frames: Frames, error_lines):
    with pytest.raises(UserError, match="4 of 192 images") as error:
        inspect_images(frames)
    for line in error_lines:
        assert line in str(error.value)


def test_bad_images_are_dropped_only_on_request(frames: Frames, error_lines, tmp_path):
    assert len(load_frames([tmp_path / "set"])) == 192
    remaining = load_frames([tmp_path / "set"], DataOptions(skip_bad_images=True))
    assert len(remaining) == 188
    [warning] = [warning for warning in remaining.warnings if warning.code == "bad_images_dropped"]
    assert " 4 " in warning.text


def test_only_changed_images_are_inspected_again(frames: Frames, opened_paths):
    changed_path = frames.table["path"][5]
    Image.new("RGB", (64, 40)).save(changed_path)
    for path in get_cache_directory().glob("images/facts*"):
        with path.open("ab") as file:
            file.write(b"part")  # an incomplete record, as a crash would leave
    for _ in range(2):
        assert inspect_images(frames) == ImageSizes(min_side=40, common_size=(48, 48))
    assert opened_paths == [changed_path]


def test_stream_is_ordered_and_reads_each_frame_once(frames: Frames, opened_paths):
    batches = [batch[16] for batch in stream_pixels(frames, [16, 48], batch_size=50)]
    assert list(map(len, batches)) == [50, 50, 50, 42]
    assert len(opened_paths) == len(frames)
    np.testing.assert_array_equal(np.concatenate(batches), resize_with_pillow(frames, 16))


def test_stream_read_ahead_is_bounded(frames: Frames, opened_paths):
    next(stream_pixels(frames.take(np.zeros(200_000, int)), [16]))
    assert len(opened_paths) < 256 + 32 * (2 * os.cpu_count() + 2)


@pytest.mark.parametrize(("size", "code"), [(48, "native_sensor_frames"), (32, "simulated_sensor")])
def test_sensor_warning_says_whether_capture_is_simulated(frames: Frames, size, code):
    assert attach_sensor(frames, Sensor(size=size)).warnings[-1].code == code


@pytest.mark.parametrize("decode_limit", [0, digests.DECODE_LIMIT])
def test_repeated_unreadable_path_has_the_same_error_at_each_index(frames: Frames, tmp_path, monkeypatch, decode_limit):
    monkeypatch.setattr(digests, "DECODE_LIMIT", decode_limit)
    paths = pd.Series([str(tmp_path), frames.table["path"][0], str(tmp_path), str(tmp_path / "absent.png")])
    records, errors = digests.read_digest_records(paths)
    assert (records["digest"] != 0).tolist() == [False, True, False, False]
    assert errors[0] == errors[2] != errors[3] == "missing"


def test_contact_sheet_marks_unreadable_images(frames: Frames, error_lines, tmp_path):
    unlabelled = Frames(frames.table[:4].assign(split="train"), ())
    write_contact_sheet(unlabelled, tmp_path / "sheet.png")
    pixels = np.asarray(Image.open(tmp_path / "sheet.png"), int)
    assert (pixels[..., 0] - pixels[..., 1] > 128).any()  # the red text


def test_each_fit_matches_its_definition():
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 80, 3), dtype=np.uint8))
    region = image.crop((10, 5, 70, 25))
    padded = Image.new("RGB", (24, 24))
    padded.paste(region.resize((24, 8), Image.BILINEAR), (0, 8))
    expected = {
        "crop": region.crop((20, 0, 40, 20)).resize((24, 24), Image.BILINEAR),
        "stretch": region.resize((24, 24), Image.BILINEAR),
        "pad": padded,
    }
    for fit, pixels in expected.items():
        np.testing.assert_array_equal(
            preprocess_image(image, 24, framing=Framing(fit=fit, roi=[10, 5, 60, 20])), pixels
        )


@pytest.mark.parametrize("sensor", [None, Sensor(size=32), Sensor(size=(32, 64), format="bayer_rggb")])
def test_default_framing_keeps_all_corners(sensor):
    pixels = np.zeros((48, 160, 3), np.uint8)
    pixels[np.ix_([*range(8), *range(-8, 0)], [*range(16), *range(-16, 0)])] = 255
    assert preprocess_image(Image.fromarray(pixels), 16, sensor)[::15, ::15].min() > 100


def test_auto_fit_pads_only_mixed_aspect_ratios(frames: Frames):
    sample = frames.take(np.arange(10))
    assert select_fit(sample) == "stretch"
    Image.new("RGB", (96, 48)).save(sample.table["path"][0])
    assert select_fit(sample) == "pad"
    assert select_fit(replace(sample, framing=Framing(roi=[0, 0, 40, 20]))) == "stretch"


def test_roi_outside_a_frame_is_rejected(frames: Frames):
    with pytest.raises(UserError, match=r"png: roi \[20, 0, 32, 32\].*48×48"):
        attach_sensor(frames, None, Framing(roi=[20, 0, 32, 32]))
    Image.new("RGB", (39, 48)).save(frames.table["path"][1])  # not among the frames that `attach_sensor` samples
    with pytest.raises(UserError, match="39×48"):
        inspect_images(attach_sensor(frames, None, Framing(roi=[8, 0, 32, 32])))


def test_cache_distinguishes_framings_and_orientations(tmp_path, monkeypatch):
    monkeypatch.setenv("NAS_CACHE_DIR", str(tmp_path / "cache"))
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 48, 3), dtype=np.uint8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    image.save(tmp_path / "plain.png")
    image.save(tmp_path / "rotated.png", exif=exif)
    table = pd.DataFrame({"path": [str(tmp_path / "plain.png"), str(tmp_path / "rotated.png")]})
    for framing in (Framing(), CROP, Framing(as_displayed=False)):
        cached = cache_pixels(Frames(table, (), framing=framing), [16])[16].read_records()
        sources = [image, image.rotate(180) if framing.as_displayed else image]
        np.testing.assert_array_equal(cached, [preprocess_image(source, 16, framing=framing) for source in sources])
