"""Image digests, by which duplicates are found and a changed image changes the data's fingerprint."""

import os
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from itertools import batched

import numpy as np
import pandas as pd
import xxhash
from PIL import Image

from nas.data.disk_cache import RecordCache, fill_caches
from nas.data.frames import Frames
from nas.data.image_io import compute_stat_keys, iterate_paths, map_images, prefetch_files
from nas.data.names import format_names
from nas.data.pixels import IMAGE_RECORD_DTYPE, scan_images
from nas.data.video import FRAME_PATH_PATTERN, split_frame_path
from nas.errors import ImageError, UserError
from nas.messages import Message
from nas.progress import SILENT, Progress

# Up to this many frames, images are compared by their decoded pixels. Above it, decoding frames that no search will
# use takes hours, so files are compared by a block of their bytes.
DECODE_LIMIT = 500_000
_BATCH_SIZE = 64
_BLOCK_BYTES = 4_096
_DECODED_TOTAL = 10_000  # frames of a large data set that are decoded to recognise its patients
_MIN_DECODED_PER_PATIENT = 32


def are_images_absent(paths: pd.Series) -> bool:
    """Return whether none of about 1,000 evenly spaced `paths` exists, so that only the labels are present."""
    return not any(os.path.exists(split_frame_path(path)[0]) for path in paths.iloc[:: len(paths) // 1000 + 1])  # noqa: PTH110


def exceeds_decode_limit(paths: pd.Series) -> bool:
    """Return whether there are more than `DECODE_LIMIT` `paths`, which makes a data set too large to decode in full."""
    return len(paths) > DECODE_LIMIT


def sample_paths(table: pd.DataFrame) -> list[str]:
    """Return up to 64 evenly spaced paths of `table`, whose files show what kind of data it holds."""
    return table["path"].iloc[:: len(table) // 64 + 1].tolist()


def format_paths(paths: pd.Series, *, limit: int) -> str:
    """Return the first `limit` of `paths` for a message, with each absolute one cut to its last two components."""
    shortened = paths.str.replace(r"^(?:[A-Za-z]:)?[/\\].*[/\\]([^/\\]+[/\\][^/\\]+)$", r"\1", regex=True)
    return format_names(shortened, limit=limit)


def read_digest_records(
    paths: pd.Series, *, decode_every_image: bool = False, progress: Progress = SILENT
) -> tuple[np.ndarray, dict[int, str]]:
    """Return an `IMAGE_RECORD_DTYPE` record for each of `paths`, and each unreadable image's error text by index.

    Digests are of the decoded pixels, and 0 if unreadable. Above `DECODE_LIMIT` paths, unless `decode_every_image` is
    set, only files whose byte digests collide are decoded; the others keep the byte digest, with width and height 0.

    A record has the fields `digest` (uint64), `width` and `height` (pixels).
    """
    if decode_every_image or not exceeds_decode_limit(paths):
        return scan_images(paths, progress)[:2]
    records, errors = _read_file_digests(paths, progress)
    colliding = np.flatnonzero(pd.Index(records["digest"]).duplicated(keep=False) & (records["digest"] != 0))
    records[colliding], decode_errors, _ = scan_images(paths.take(colliding), progress)
    return records, errors | {int(colliding[row]): error for row, error in decode_errors.items()}


def add_digests(frames: Frames, *, skip_bad: bool, progress: Progress = SILENT) -> Frames:
    """Return `frames` with the `digest` column filled in.

    Unreadable images keep digest 0, for `inspect_images` to report. With `skip_bad` they are dropped with a warning,
    and `UserError` is raised if no image is readable.

    Above `DECODE_LIMIT` frames and without `skip_bad`, digests are of file bytes and `has_file_digests` is set. If the
    images are absent, `frames` is returned unchanged.
    """
    table = frames.table
    if are_images_absent(table["path"]):
        return frames
    records, errors = read_digest_records(table["path"], decode_every_image=skip_bad, progress=progress)
    has_file_digests = exceeds_decode_limit(table["path"]) and not skip_bad
    frames = replace(frames, table=table.assign(digest=records["digest"]), has_file_digests=has_file_digests)
    if not (skip_bad and errors):
        return frames
    if len(errors) == len(table):
        raise UserError(f"no image can be read; the first is {table['path'].iloc[0]}: {errors[0]}")
    paths = format_paths(table["given_path"].take(list(errors)), limit=5)
    warning = Message("bad_images_dropped", f"Dropped {len(errors):,} missing or corrupt images.", paths)
    return frames.drop_rows(list(errors), warning)


def read_pixel_digests(paths: pd.Series, progress: Progress = SILENT) -> np.ndarray:
    """Return the uint64 digest of the decoded pixels of each of `paths`, or 0 for an unreadable image."""
    return scan_images(paths, progress)[0]["digest"]


def convert_to_rgb_digests(paths: pd.Series, digests: np.ndarray) -> np.ndarray:
    """Return the pixel `digests` of `paths` as earlier releases computed them, and 0 where they are 0.

    Those releases digested a video frame after its conversion to RGB, which differs between processors.
    """
    rows = np.flatnonzero((digests != 0) & (paths.str.count(FRAME_PATH_PATTERN) > 0).to_numpy())
    if not len(rows):
        return digests
    video_paths = paths.take(rows)
    cache = RecordCache("images/rgb", version("av"), np.dtype("<u8"), compute_stat_keys(video_paths))

    def compute_digest(image: Image.Image) -> list[bytes]:
        return [xxhash.xxh3_64_intdigest(image.tobytes(), seed=image.width).to_bytes(8, "little")]

    fill_caches([cache], lambda indices: map_images(compute_digest, video_paths.take(indices), as_displayed=False))
    rgb_digests = digests.copy()
    rgb_digests[rows] = cache.read_records()
    return rgb_digests


def get_pixel_digests(frames: Frames) -> np.ndarray:
    """Return a uint64 digest of the decoded pixels of each of `frames`, or 0 where it is unknown.

    This is the `digest` column, unless that holds byte digests or exceeds `DECODE_LIMIT` rows. Then the images are
    read, and above that limit only a sample of each patient has a digest.
    """
    table = frames.table
    if frames.has_file_digests or exceeds_decode_limit(table["path"]):
        return sample_pixel_digests_by_patient(table["path"], table["patient"])
    return table["digest"].to_numpy()


def sample_pixel_digests_by_patient(paths: pd.Series, patients: pd.Series) -> np.ndarray:
    """Return the uint64 pixel digest of each of `paths`, whose patient ids are `patients`, or 0 if it is unreadable.

    Above `DECODE_LIMIT` paths only a sample is decoded, and the rest are 0. It has `_DECODED_TOTAL` frames divided
    among the patients, at least `_MIN_DECODED_PER_PATIENT` each: those with the lowest byte digests, so it is stable
    under renaming and reordering.
    """
    digests = read_digest_records(paths)[0]["digest"]
    if not exceeds_decode_limit(paths):
        return digests
    patient_codes, patient_ids = pd.factorize(patients)
    order = np.argsort(digests, kind="stable")
    sample_size = max(_MIN_DECODED_PER_PATIENT, _DECODED_TOTAL // len(patient_ids))
    rows = np.sort(pd.Series(order).groupby(patient_codes[order]).head(sample_size))
    pixel_digests = np.zeros_like(digests)
    pixel_digests[rows] = read_pixel_digests(paths.take(rows))
    return pixel_digests


def _read_file_digests(paths: pd.Series, progress: Progress) -> tuple[np.ndarray, dict[int, str]]:
    """Return a cached `IMAGE_RECORD_DTYPE` record for each of `paths`, and each unreadable file's error text by index.

    A record has the digest of the file's length and middle block (0 if unreadable), with width and height 0. One thread
    reads the files, since more would contend for the GIL on system calls.
    """
    cache = RecordCache("images/samples", _BLOCK_BYTES, IMAGE_RECORD_DTYPE, compute_stat_keys(paths))

    def compute_records(indices: np.ndarray) -> Iterator[list[bytes] | ImageError]:
        """Yield a list of one serialised record for each of `paths[indices]`, or its `ImageError`."""
        for batch in batched(iterate_paths(paths.take(indices)), _BATCH_SIZE, strict=False):
            prefetch_files(batch, _BLOCK_BYTES, _get_block_offset)
            for path in batch:
                try:
                    yield [np.array((_compute_file_digest(path), 0, 0), IMAGE_RECORD_DTYPE).tobytes()]
                except OSError as error:
                    yield ImageError(error.strerror or "unreadable")

    errors = fill_caches([cache], compute_records, progress)
    return cache.read_records(), errors


def _get_block_offset(file_bytes: int) -> int:
    """Return the byte offset of the `_BLOCK_BYTES`-aligned block that holds the middle of a file of `file_bytes`."""
    return file_bytes // 2 // _BLOCK_BYTES * _BLOCK_BYTES


def _compute_file_digest(path: str) -> int:
    """Return a digest of the file's length and its middle block; headers and borders are the same across a study.

    For a video frame's `path`, the digest also depends on the frame index. Raises `OSError` if the file is unreadable.
    """
    path, frame_number = split_frame_path(path)
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        file_bytes = file.seek(0, os.SEEK_END)
        file.seek(_get_block_offset(file_bytes))
        return xxhash.xxh3_64_intdigest(file.read(_BLOCK_BYTES), seed=file_bytes + ((frame_number or 0) << 40))
