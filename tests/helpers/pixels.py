"""Fixtures and a reference resize for the tests of image reading and caching."""

import numpy as np
import pytest
from PIL import Image

from nas.data import image_io
from nas.data.frames import Frames
from nas.data.image_io import open_image
from nas.data.load import load_frames
from tests.helpers.layouts import write_manifest


@pytest.fixture
def frames(tmp_path, monkeypatch) -> Frames:
    """192 frames of 48 px under `tmp_path / "set"`, with a cache directory of their own."""
    monkeypatch.setenv("NAS_CACHE_DIR", str(tmp_path / "cache"))
    return load_frames([write_manifest(tmp_path / "set")])


@pytest.fixture
def opened_paths(monkeypatch):
    """A list that receives the path of each image file that is opened."""
    paths = []

    def record_and_open(path):
        paths.append(path)
        return open_image(path)

    monkeypatch.setattr(image_io, "open_image", record_and_open)
    return paths


def resize_with_pillow(frames: Frames, resolution):
    size = (resolution, resolution)
    return np.stack([Image.open(path).resize(size, Image.BILINEAR) for path in frames.table["path"]])
