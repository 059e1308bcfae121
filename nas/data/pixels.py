"""From frames to network inputs: validating, hashing, resizing and caching their pixels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from itertools import batched, islice

import numpy as np
import pandas as pd
import xxhash
from PIL import Image

from nas.data.disk_cache import RecordCache, fill_caches
from nas.data.frames import Frames
from nas.data.geometry import Geometry, apply_geometry, get_geometry
from nas.data.image_io import CHUNK_SIZE, compute_stat_keys, convert_to_rgb, map_images
from nas.data.video import PLANE_DIGEST_KEY, split_frame_path
from nas.errors import ImageError, UserError
from nas.messages import Message
from nas.progress import SILENT, Progress
from nas.sensor import DEFAULT_FRAMING, Framing, ResolvedFit, Sensor
from nas.sensor.preprocessing import prepare_input, resize_capture, simulate_capture

PREPROCESSING_VERSION = 2  # part of the cache keys: increment it with any change to how frames are read or resized
PILLOW_VERSION = version("pillow")
THUMBNAIL_SIZE = 32  # pixels per side, in grey
IMAGE_RECORD_DTYPE = np.dtype([("digest", "<u8"), ("width", "<u4"), ("height", "<u4")])
# Digests of the decoded RGB pixels: as they are stored, and as they are displayed.
_CONTENT_KEY_DTYPE = np.dtype([("stored", "<u8"), ("displayed", "<u8")])
_THUMBNAIL_DTYPE = np.dtype((np.uint8, (THUMBNAIL_SIZE, THUMBNAIL_SIZE)))
_READER_VERSIONS = PREPROCESSING_VERSION, PILLOW_VERSION, version("av")
_MAX_LISTED_FILES = 20
_SENSOR_SAMPLE_SIZE = 16  # evenly spaced frames that are compared with the sensor's format
# `fit: auto` pads if more than this fraction of frames differ from the median aspect ratio by more than this factor.
_MAX_VARYING_FRACTION = 0.05
_MAX_ASPECT_FACTOR = 1.1


@dataclass(frozen=True)
class ImageSizes:
    """The shortest side of any image in a set, and the most common (width, height)."""

    min_side: int
    common_size: tuple[int, int]


def preprocess_image(
    image: Image.Image, resolution: int, sensor: Sensor | None = None, framing: Framing = DEFAULT_FRAMING
) -> np.ndarray:
    """Return `image` as the uint8 RGB input (resolution, resolution, 3) that the firmware makes under `framing`.

    Unless `sensor` is None, its capture is simulated first. Raises `UserError` if `framing.roi` is outside the frame.
    """
    return np.asarray(prepare_input(convert_to_rgb(image), (resolution, resolution), sensor, framing))


def _crop_centre(image: Image.Image) -> Image.Image:
    """Return the largest centred square of `image`, or `image` itself if it is square."""
    side = min(image.size)
    left = (image.width - side) // 2
    top = (image.height - side) // 2
    return image if image.width == image.height else image.crop((left, top, left + side, top + side))


def scan_images(paths: pd.Series, progress: Progress = SILENT) -> tuple[np.ndarray, dict[int, str], RecordCache]:
    """Hash, measure and thumbnail the frames at `paths`, reporting to `progress`. Only new or changed files are read.

    Returns:
        One `IMAGE_RECORD_DTYPE` record (pixel digest, width, height) per frame, or zeros if it is unreadable; the
        error text of each unreadable frame by its index; and the cache of uint8 grey thumbnails, each of shape
        (THUMBNAIL_SIZE, THUMBNAIL_SIZE).
    """
    (record_cache, thumbnail_cache, _), errors = _fill_scan_caches(paths, progress)
    return record_cache.read_records(), errors, thumbnail_cache


def _fill_scan_caches(paths: pd.Series, progress: Progress) -> tuple[list[RecordCache], dict[int, str]]:
    """Return the cache of each result of `_measure_image` for `paths`, and each unreadable frame's error by index."""
    keys = compute_stat_keys(paths)
    caches = [
        RecordCache("images/facts", _READER_VERSIONS, IMAGE_RECORD_DTYPE, keys),
        RecordCache("images/thumbnails", _READER_VERSIONS, _THUMBNAIL_DTYPE, keys),
        RecordCache("images/content", _READER_VERSIONS, _CONTENT_KEY_DTYPE, keys),
    ]
    errors = fill_caches(
        caches, lambda indices: map_images(_measure_image, paths.take(indices), as_displayed=False), progress
    )
    return caches, errors


def _measure_image(image: Image.Image) -> tuple[bytes, bytes, bytes]:
    """Return the bytes of the `IMAGE_RECORD_DTYPE` record, the thumbnail and the content keys of the stored `image`.

    The record's digest is of the stored pixels or, for a video frame, of its planes, which are the same on every
    processor. Its size and the thumbnail are of the image as displayed. The thumbnail is the centre square in grey at
    `THUMBNAIL_SIZE`, or black if the image is smaller than that.
    """
    stored_key = xxhash.xxh3_64_intdigest(image.tobytes(), seed=image.width)
    geometry = get_geometry(image)
    displayed_key = (
        stored_key if geometry == Geometry() else xxhash.xxh3_64_intdigest(repr(geometry).encode(), seed=stored_key)
    )
    content_keys = np.array((stored_key, displayed_key), _CONTENT_KEY_DTYPE).tobytes()
    digest = image.info.get(PLANE_DIGEST_KEY, stored_key)
    image = apply_geometry(image)
    record = np.array((digest, *image.size), IMAGE_RECORD_DTYPE).tobytes()
    if min(image.size) < THUMBNAIL_SIZE:
        return record, bytes(THUMBNAIL_SIZE**2), content_keys
    grey = _crop_centre(image).convert("L")
    thumbnail = grey.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR, reducing_gap=2)
    return record, thumbnail.tobytes(), content_keys


def read_content_keys(paths: pd.Series, *, as_displayed: bool, progress: Progress = SILENT) -> np.ndarray:
    """Return a uint64 digest of the RGB pixels of each of `paths`, or 0 if it is unreadable, reporting to `progress`.

    With `as_displayed`, it also depends on the frame's orientation and sample aspect ratio.
    """
    caches, _ = _fill_scan_caches(paths, progress)
    return caches[-1].read_records()["displayed" if as_displayed else "stored"].copy()


def select_fit(frames: Frames) -> ResolvedFit:
    """Return what `fit: auto` means for the training `frames`. Neither result crops any content.

    It is `stretch`, which uses every input pixel, unless the frames' aspect ratios vary. Stretching would then distort
    each frame differently, so it is `pad`. Raises `UserError` if a frame is unreadable.
    """
    if frames.framing.roi and not frames.sensor:
        return "stretch"  # the region has the same shape in every frame
    records = read_valid_records(frames.table["path"])
    log_ratios = np.log(records["width"] / records["height"])
    is_varying = np.abs(log_ratios - np.median(log_ratios)) > np.log(_MAX_ASPECT_FACTOR)
    return "pad" if is_varying.mean() > _MAX_VARYING_FRACTION else "stretch"


def inspect_images(*frame_sets: Frames, progress: Progress = SILENT) -> ImageSizes:
    """Read every frame of `frame_sets` and return their sizes. Raise `UserError`, listing any unreadable frames.

    The sizes are in pixels: the shortest side of any frame, and the most common (width, height). It also raises
    `UserError` if the first set has no sensor, and its region of interest extends beyond a frame.
    """
    paths = pd.concat([frames.table["path"] for frames in frame_sets], ignore_index=True)
    records = read_valid_records(paths, progress)
    if not frame_sets[0].sensor:
        for index in (records["width"].argmin(), records["height"].argmin()):
            size = int(records["width"][index]), int(records["height"][index])
            frame_sets[0].framing.check_frame_size(size, paths.iloc[index])
    width, height = pd.DataFrame({name: records[name] for name in ("width", "height")}).value_counts().index[0]
    return ImageSizes(int(min(records["width"].min(), records["height"].min())), (int(width), int(height)))


def read_valid_records(paths: pd.Series, progress: Progress = SILENT) -> np.ndarray:
    """Return the `IMAGE_RECORD_DTYPE` record (pixel digest, width, height) of each of `paths`, cached on disk.

    If any frame is unreadable, raises a `UserError` that lists up to `_MAX_LISTED_FILES` files.
    """
    records, errors, _ = scan_images(paths, progress)
    if not errors:
        return records
    line_by_file: dict[str, str] = {}  # a video is listed once, with its first error
    for path, error in zip(paths.take(list(errors)), errors.values(), strict=True):
        line_by_file.setdefault(split_frame_path(path)[0], f"  {path}: {error}")
    lines = list(islice(line_by_file.values(), _MAX_LISTED_FILES))
    if len(line_by_file) > _MAX_LISTED_FILES:
        lines.append(f"  and {len(line_by_file) - _MAX_LISTED_FILES:,} more, which `nas data --bad-images FILE` lists")
    remedy = "restore them, or pass --skip-bad-images to exclude them"
    if len(errors) == len(paths):
        remedy = "unpack the images next to their labels; paths in a manifest are relative to its directory"
    raise UserError("\n".join([f"{len(errors):,} of {len(paths):,} images cannot be read; {remedy}:", *lines]))


def stream_pixels(
    frames: Frames, resolutions: Sequence[int], *, batch_size: int = 256
) -> Iterator[dict[int, np.ndarray]]:
    """Yield the network inputs of `frames` in order, reading each frame once.

    Args:
        frames: The frames to read. Their `sensor` and `framing` determine how each becomes an input.
        resolutions: The side lengths to resize to.
        batch_size: The number of frames per batch.

    Yields:
        For each resolution, uint8 pixels of shape (frames, resolution, resolution, 3).

    Raises:
        UserError: A frame is unreadable.
    """
    resize = partial(_resize_image, frames, resolutions)
    for buffers in stream_transformed(frames, resize, batch_size, as_displayed=frames.framing.as_displayed):
        yield {size: buffer.reshape(-1, size, size, 3) for size, buffer in zip(resolutions, buffers, strict=True)}


def _resize_image(frames: Frames, resolutions: Sequence[int], image: Image.Image) -> list[bytes]:
    """Return the input that `image` becomes at each of `resolutions`, with the sensor and the framing of `frames`.

    Each byte string is a uint8 RGB array (resolution, resolution, 3) in C order.
    """
    capture = simulate_capture(image, frames.sensor, frames.framing)
    return [resize_capture(capture, (size, size), frames.sensor, frames.framing).tobytes() for size in resolutions]


def stream_transformed(
    frames: Frames, transform: Callable[[Image.Image], list[bytes]], batch_size: int, *, as_displayed: bool = True
) -> Iterator[list[np.ndarray]]:
    """Apply `transform`, which makes several byte strings from one RGB image, to `frames` on all cores.

    `as_displayed` is as in `map_images`.

    Yields:
        For each `batch_size` frames in order, one flat uint8 array per output of `transform`, which concatenates
        that output's bytes over the frames. The last batch may be smaller.

    Raises:
        UserError: A frame is unreadable.
    """
    outputs = _map_valid_images(transform, frames.table["path"], min(batch_size, CHUNK_SIZE), as_displayed=as_displayed)
    for batch in batched(outputs, batch_size, strict=False):
        yield [np.frombuffer(bytearray().join(parts), np.uint8) for parts in zip(*batch, strict=True)]


def _map_valid_images(
    transform: Callable[[Image.Image], list[bytes]],
    paths: pd.Series,
    chunk_size: int = CHUNK_SIZE,
    *,
    as_displayed: bool,
) -> Iterator[list[bytes]]:
    """Yield `transform(image)` for each of `paths` in order, computed on all cores in tasks of `chunk_size` frames.

    `as_displayed` is as in `map_images`. Raises `UserError` at the first unreadable frame.
    """
    for index, result in enumerate(map_images(transform, paths, chunk_size, as_displayed=as_displayed)):
        if isinstance(result, ImageError):
            raise UserError(f"{paths.iloc[index]}: {result}; restore it, or pass --skip-bad-images") from result
        yield result


def cache_pixels(
    frames: Frames,
    resolutions: Sequence[int],
    *,
    exact: bool = False,
    progress: Progress = SILENT,
    stage: str = "Caching frames",
) -> dict[int, RecordCache]:
    """Store the network inputs of `frames` on disk, keyed by pixel digest so that moved files are still cache hits.

    Args:
        frames: The frames to store.
        resolutions: The side lengths to resize to.
        exact: Use files that hold no other frames; see `RecordCache`.
        progress: Receives the number of frames done.
        stage: The label for `progress`.

    Returns:
        For each resolution, a cache of uint8 (resolution, resolution, 3) records, whose file trials memory-map.

    Raises:
        UserError: A frame is unreadable, or the disk is too small.
    """
    paths = frames.table["path"]
    as_displayed = frames.framing.as_displayed
    read_valid_records(paths)  # lists every unreadable frame
    keys = read_content_keys(paths, as_displayed=as_displayed)
    cache_version = PREPROCESSING_VERSION, PILLOW_VERSION, frames.sensor, frames.framing
    caches = {}
    for resolution in resolutions:
        dtype = np.dtype((np.uint8, (int(resolution), int(resolution), 3)))
        caches[resolution] = RecordCache(f"pixels/{resolution}px", cache_version, dtype, keys, exact=exact)
    resize = partial(_resize_image, frames, list(caches))
    fill_caches(
        list(caches.values()),
        lambda indices: _map_valid_images(resize, paths.take(indices), as_displayed=as_displayed),
        progress,
        stage,
    )
    progress.advance(stage, len(frames), len(frames))
    return caches


def attach_sensor(frames: Frames, sensor: Sensor | None, framing: Framing = DEFAULT_FRAMING) -> Frames:
    """Return `frames` set to be read through `sensor`, which may be None, and with `framing`.

    With a sensor, a warning says whether its capture is simulated. Frames are native if they have the sensor's size
    and, for a grey or Bayer sensor, one channel. Up to `_SENSOR_SAMPLE_SIZE` evenly spaced frames are tested.

    Raises:
        UserError: `sensor` has a Bayer mosaic, and the frames have one channel but another size. Or there is no
            sensor, and `framing.roi` extends beyond a frame.
    """
    frames = replace(frames, sensor=sensor, framing=framing)
    if not len(frames) or not (sensor or framing.roi):
        return frames
    indices = np.unique(np.linspace(0, len(frames) - 1, _SENSOR_SAMPLE_SIZE).astype(int))
    paths = frames.table["path"].take(indices)
    results = zip(paths, map_images(_detect_format, paths, as_displayed=framing.as_displayed), strict=True)
    formats = {path: result for path, result in results if not isinstance(result, ImageError)}
    if sensor is None:
        for path, (size, _) in formats.items():
            framing.check_frame_size(size, path)
        return frames
    mismatches = [(path, size) for path, (size, is_grey) in formats.items() if is_grey and size != sensor.size]
    name = sensor.format_description()
    if sensor.mosaic and formats and len(mismatches) == len(formats):
        path, (width, height) = mismatches[0]
        raise UserError(
            f"{path}: it is {width}×{height} with one channel, and the sensor is {name}; "
            "pass raw frames of the sensor's size or colour frames, or set the sensor's format to `grey`"
        )
    needs_one_channel = bool(sensor.mosaic) or sensor.channels == 1
    if all(size == sensor.size and (is_grey or not needs_one_channel) for size, is_grey in formats.values()):
        warning = Message("native_sensor_frames", f"Frames are treated as native output of the {name} sensor.")
    else:
        warning = Message(
            "simulated_sensor",
            f"The {name} sensor is simulated: frames are resized and {'mosaicked' if sensor.mosaic else 'converted'} "
            "for it, without its own noise, colour response or gamma.",
        )
    return frames.add_warnings(warning)


def _detect_format(image: Image.Image) -> tuple[tuple[int, int], bool]:
    """Return the (width, height) of the RGB `image`, and whether its three channels are equal everywhere."""
    pixels = np.asarray(image)
    return image.size, bool((pixels == pixels[..., :1]).all())
