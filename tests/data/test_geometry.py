from fractions import Fraction

import av
import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image, ImageOps

from nas.data.disk_cache import cache_decoded_frames
from nas.data.image_io import map_images
from tests.helpers.videos import generate_texture, read_with_pyav

PIXELS = np.asarray(generate_texture(0))[:32]


def read_frame(path, **arguments):
    (pixels,) = map_images(np.asarray, pd.Series([str(path)]), **arguments)
    return pixels


def write_tagged_video(path, degrees=0, *, mirror=False, sample_aspect_ratio=1):
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 2, height=32, width=64)
        stream.codec_context.sample_aspect_ratio = Fraction(sample_aspect_ratio)
        stream.set_display_rotation(degrees, hflip=mirror)
        file.mux(stream.encode(av.VideoFrame.from_ndarray(PIXELS)))
        file.mux(stream.encode())
    return path


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("orientation", range(1, 10))
def test_exif_orientation_matches_pillow(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / f"frame.{suffix}"
    Image.fromarray(PIXELS).save(path, exif=exif)
    with path.open("rb") as file:
        np.testing.assert_array_equal(read_frame(path), ImageOps.exif_transpose(Image.open(file)))


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_video_rotation_is_applied(tmp_path, degrees, mirror):
    path = write_tagged_video(tmp_path / "a.mp4", degrees, mirror=mirror)
    rotated = np.rot90(read_with_pyav(path)[0], degrees // 90)
    np.testing.assert_array_equal(read_frame(f"{path}#0"), rotated[:, ::-1] if mirror else rotated)


def test_cached_frame_keeps_its_geometry(tmp_path):
    path = write_tagged_video(tmp_path / "a.mp4", 90, sample_aspect_ratio=1.5)
    with cache_decoded_frames():
        np.testing.assert_array_equal(read_frame(f"{path}#0", as_displayed=False), read_with_pyav(path)[0])
        assert read_frame(f"{path}#0").shape == (96, 32, 3)
