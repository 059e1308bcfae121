# ruff: noqa: F811
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from nas.cli.main import main
from nas.data import disk_cache, eviction, pixels
from nas.data.disk_cache import (
    RecordCache,
    cache_decoded_frames,
    get_cache_directory,
    get_cache_limit,
    list_entries,
    load_or_compute_array,
)
from nas.data.frames import Frames
from nas.data.load import load_frames
from nas.data.pixels import cache_pixels, stream_pixels
from nas.errors import UserError
from nas.files import write_atomic
from nas.progress import Progress
from tests.helpers.pixels import frames, opened_paths, resize_with_pillow  # noqa: F401

LEASE_SCRIPT = """
import sys
from nas.data.load import load_frames
from nas.data.pixels import cache_pixels

caches = cache_pixels(load_frames([sys.argv[1]]), [32])
print(flush=True)
input()
"""


def count_pixel_bytes():
    return sum(file.stat().st_size for file in get_cache_directory().glob("pixels/*.records"))


def assert_pixels_match(caches: dict[int, RecordCache], frames: Frames):
    for resolution, cache in caches.items():
        np.testing.assert_array_equal(cache.read_records(), resize_with_pillow(frames, resolution))


def clear_cache():
    result = CliRunner().invoke(main, ["cache", "--clear"])
    assert result.exit_code == 0, result.output
    return result.output


def test_pixels_are_cached_once(frames: Frames, opened_paths):
    caches = cache_pixels(frames, [16, 32])
    assert cache_pixels(frames, [32])[32].path == caches[32].path
    assert len(opened_paths) == len(frames)
    assert_pixels_match(caches, frames)


def test_changed_file_is_cached_again(frames: Frames):
    cache_pixels(frames, [16])
    Image.new("RGB", (48, 48), "red").save(frames.table["path"][0])
    assert_pixels_match(cache_pixels(frames, [16]), frames)


def test_cache_directory_is_private(frames: Frames):
    assert get_cache_directory().stat().st_mode & 0o077 == 0


def test_overlapping_and_moved_sets_share_records(frames: Frames, tmp_path):
    moved = load_frames([shutil.copytree(tmp_path / "set", tmp_path / "moved")])
    for subset in (frames.take(range(1, 150)), frames.take(range(150)), moved.take([*range(149, 1, -1), 5, 5])):
        assert_pixels_match(cache_pixels(subset, [16]), subset)
    assert count_pixel_bytes() == 150 * 16 * 16 * 3


def test_exact_file_holds_no_other_frames(frames: Frames):
    for count in (100, 150, 100):
        cache_pixels(frames, [16])
        subset = frames.take(range(count))
        caches = cache_pixels(subset, [16], exact=True)
        assert_pixels_match(caches, subset)
        assert caches[16].path.stat().st_size == count * 16 * 16 * 3


@pytest.mark.parametrize(("name", "value"), [("PILLOW_VERSION", "99"), ("PREPROCESSING_VERSION", 0)])
def test_version_change_invalidates_pixels(frames: Frames, monkeypatch, name, value):
    original = cache_pixels(frames, [16])[16]
    monkeypatch.setattr(pixels, name, value)
    assert cache_pixels(frames, [16])[16].path != original.path


def test_interrupted_fill_resumes(frames: Frames, opened_paths):
    class InterruptingProgress(Progress):
        def advance(self, stage, done, total):
            if done >= 128:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache_pixels(frames, [16, 32], progress=InterruptingProgress())
    record_file = next(get_cache_directory().glob("pixels/32px*.records"))
    os.truncate(record_file, record_file.stat().st_size - 100)
    opened_paths.clear()
    caches = cache_pixels(frames, [16, 32])
    assert set(opened_paths) == set(frames.table["path"][127:])
    assert_pixels_match(caches, frames)


def test_full_disk_is_detected_before_reading(frames: Frames, opened_paths, monkeypatch):
    usage = shutil.disk_usage(get_cache_directory())._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(UserError, match="NAS_CACHE_DIR"):
        cache_pixels(frames, [48])
    assert not opened_paths


def test_least_recently_used_unleased_entry_is_evicted(frames: Frames, monkeypatch):
    leased = cache_pixels(frames, [40])[40]
    stale_path = cache_pixels(frames, [41])[41].path
    reused_path = cache_pixels(frames, [42])[42].path
    for timestamp, path in enumerate((leased.path, reused_path, stale_path)):
        for file in path.parent.glob(f"{path.stem}.*"):
            os.utime(file, (timestamp, timestamp))
    cache_pixels(frames, [42])  # makes it the most recently used entry
    monkeypatch.setenv("NAS_CACHE_LIMIT", f"{sum(entry.bytes for entry in list_entries()) + 10_000}B")
    cache_pixels(frames, [39])
    assert leased.path.exists()
    assert reused_path.exists()
    assert not stale_path.exists()
    assert sum(entry.bytes for entry in list_entries()) <= get_cache_limit()


def test_set_larger_than_limit_is_cached(frames: Frames, monkeypatch):
    monkeypatch.setenv("NAS_CACHE_LIMIT", "0")
    assert_pixels_match(cache_pixels(frames, [16, 32]), frames)


def test_clear_keeps_leased_entries_until_their_process_exits(frames: Frames, tmp_path):
    cache_pixels(frames, [16])
    command = [sys.executable, "-c", LEASE_SCRIPT, tmp_path / "set"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]
    ) as process:
        process.stdout.readline()
        assert "in use" in clear_cache()
        assert count_pixel_bytes() == len(frames) * 32 * 32 * 3
        process.kill()
    output = clear_cache()
    assert "0 bytes" in output
    assert "50.0 GB" in output
    assert [file.name for file in get_cache_directory().rglob("*.*") if file.name != "nas.lock"] == []


def test_clear_keeps_user_files(frames: Frames):
    names = ("images/frame-1.png", "images/labels.npy", "images/scan-20240101-1.npy", "notes.txt")
    names += ("images/20240105-p01.npy", "images/p01-20240105-12000000.npy", f"images/a.{'0' * 32}.lease")
    user_files = {get_cache_directory() / name for name in names}
    cache_pixels(frames, [16])
    for file in user_files:
        file.write_text("x")
    clear_cache()
    assert {file for file in get_cache_directory().rglob("*.*") if file.name != "nas.lock"} == user_files


def test_clear_deletes_files_of_earlier_releases_and_interrupted_writes(tmp_path, monkeypatch):
    monkeypatch.setenv("NAS_CACHE_DIR", str(tmp_path))
    digest = "0123456789abcdef"
    names = [
        *("radiomics/v1-64px.sqlite", "radiomics/v1-64px.sqlite-journal", "radiomics/0a1b2c3d-64px.sqlite"),
        *(f"pixels/{digest}-{digest}-96.npy", f"pixels/96px-0a1b2c3d-{digest}x.records", "images/decoded.bin"),
        *(f"images/facts-0a1b2c3d-{digest}.keys", "images/.copies-nas-0a1b2c3d-0a1b2c3d.npy.71.partial"),
        *("simulated-v1-seed0-48x300/manifest.csv", "simulated-v1-seed0-48x300/sim001/0001.png"),
    ]
    for name in names:
        write_atomic(tmp_path / name, "x")
    clear_cache()
    assert [file.name for file in tmp_path.rglob("*") if file.is_file() and file.name != "nas.lock"] == []


def test_clear_keeps_simulated_studies_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("NAS_CACHE_DIR", str(tmp_path))
    write_atomic(manifest := tmp_path / "simulated-v1-seed0-48x300/manifest.csv", "x")
    disk_cache.protect_simulated_studies(tmp_path)
    clear_cache()
    assert manifest.exists()


@pytest.mark.parametrize("text", ["50", "lots", "-1GB"])
def test_invalid_limit_is_rejected(monkeypatch, text):
    monkeypatch.setenv("NAS_CACHE_LIMIT", text)
    with pytest.raises(UserError, match=f"NAS_CACHE_LIMIT is '{text}'"):
        get_cache_limit()


def test_array_is_computed_once_per_key_until_evicted(tmp_path, monkeypatch):
    monkeypatch.setenv("NAS_CACHE_DIR", str(tmp_path))
    arrays = (np.array([value]) for value in range(3))

    def load_value(key):
        return load_or_compute_array("images/test", key, arrays.__next__).item()

    assert [load_value("a"), load_value("b"), load_value("a")] == [0, 1, 0]
    assert len(eviction.entries()) == 2
    eviction.evict(down_to=0)
    assert load_value("a") == 2


@pytest.mark.parametrize(("capacity_bytes", "reread_count"), [(1 << 30, 0), (1, 192 - 32)])
def test_decoded_frames_are_reused_up_to_capacity(
    frames: Frames, opened_paths, monkeypatch, capacity_bytes, reread_count
):
    monkeypatch.setattr(disk_cache, "_DECODED_MAX_BYTES", capacity_bytes)
    files_before = set(get_cache_directory().rglob("*"))
    with cache_decoded_frames():
        for resolution in (16, 32):
            batch = next(stream_pixels(frames, [resolution]))
            np.testing.assert_array_equal(batch[resolution], resize_with_pillow(frames, resolution))
        assert set(get_cache_directory().rglob("*")) == files_before
    assert len(opened_paths) == len(frames) + reread_count
