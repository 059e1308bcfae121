"""Reading frames, from image files or videos, as RGB images."""

import io
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import batched, chain
from pathlib import Path

import numpy as np
import pandas as pd
import xxhash
from PIL import Image, UnidentifiedImageError

from nas.data.disk_cache import DECODED_FRAME_CACHE, DecodedFrameCache
from nas.data.geometry import GEOMETRY_KEY, apply_geometry, read_image_geometry
from nas.data.parallel import map_parallel
from nas.data.video import DecodedFrame, VideoReader, split_bit_depth, split_frame_path
from nas.errors import ImageError, UserError
from nas.sensor import RGB565

MAX_SIDE = 8_192
FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "PPM")  # detected by content: Rhode Island's .png files hold JPEG data
CHUNK_SIZE = 32  # frames per task of a worker thread
_FIRST_READ_BYTES = 1 << 16
_MAX_FILE_BYTES = 1 << 30
_MIN_THREADED_PIXELS = 96 * 96  # reading a smaller image is mostly Python code, so threads only contend for the GIL
_CACHE_WRITE_PIXELS = 1 << 20  # frames are written to the decoded-frame cache in groups of about this size
_PATH_BLOCK_SIZE = 8_192
_DARK_LEVEL = 64  # of 255: an image is dark if its brightest pixel is below this
_READER_VERSION = 2  # in every cache key; increase it when the same file gives other pixels
_MIN_DARK_IMAGES = 3  # fewer dark images may be a coincidence

# A path with its video frame or that frame's error. None stands for an image file or a cached frame.
type _PendingFrame = tuple[str, DecodedFrame | ImageError | None]


def iterate_paths(paths: pd.Series) -> Iterator[str]:
    """Yield `paths` as strings. They are converted in blocks: one at a time is slow in Arrow, and all take much RAM."""
    for start in range(0, len(paths), _PATH_BLOCK_SIZE):
        yield from paths.iloc[start : start + _PATH_BLOCK_SIZE].tolist()


def compute_stat_keys(paths: pd.Series) -> np.ndarray:
    """Return a uint64 hash of each of `paths` with its file's size and timestamps, or 0 if the file is missing."""
    return np.fromiter(map(_compute_stat_key, iterate_paths(paths)), np.uint64, len(paths))


def _compute_stat_key(path: str) -> int:
    """Return a 64-bit hash of `path` with its file's size, mtime and ctime, or 0 if `stat` fails."""
    try:
        stat = os.stat(split_frame_path(path)[0])  # noqa: PTH116  (a Path per file triples the time)
    except OSError, ValueError:
        return 0
    key = f"{path} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    return xxhash.xxh3_64_intdigest(key.encode(), seed=_READER_VERSION)


def prefetch_files(paths: Iterable[str], length: int, get_offset: Callable[[int], int] = lambda size: 0) -> None:
    """Ask the kernel to prefetch `length` bytes of each of `paths`, from `get_offset(file size)`, where supported."""
    if not hasattr(os, "posix_fadvise"):
        return
    for path in paths:
        with suppress(OSError, ValueError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.posix_fadvise(descriptor, get_offset(os.fstat(descriptor).st_size), length, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)


def open_image(path: str) -> Image.Image:
    """Return the image file at `path` as 8-bit RGB. Raise `ImageError` if it is missing, corrupt or too large.

    A suffix such as `#10bit` on `path` gives the bit depth of 16-bit samples. Floating-point images are rejected too.
    The pixels are as stored, and `apply_geometry` gives them as a viewer shows them.
    """
    file, bit_depth = split_bit_depth(path)
    try:
        image = Image.open(io.BytesIO(_read_file(file)), formats=FORMATS)
        if max(image.size) > MAX_SIDE:
            raise ImageError(f"{image.width} x {image.height} px; the limit is {MAX_SIDE} px per side")
        if image.mode == "F":
            raise ImageError("floating-point pixels; save it with 8 or 16 bits")
        image.load()
        geometry = read_image_geometry(image)
        rgb_image = convert_to_rgb(image.copy() if image.format == "WEBP" else image, bit_depth)  # it reads `info`
        rgb_image.info = {GEOMETRY_KEY: geometry} if bit_depth == 16 else {}  # a rotation would break a raw mosaic
        return rgb_image
    except FileNotFoundError as error:
        raise ImageError("missing") from error
    except UnidentifiedImageError as error:
        raise ImageError(f"corrupt, or none of {', '.join(FORMATS)}") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ImageError(f"too large; the limit is {MAX_SIDE} px per side") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise ImageError(getattr(error, "strerror", None) or f"corrupt ({error})") from error


def _read_file(path: str) -> bytes:
    """Return the bytes of `path`, with few system calls, since each causes a GIL switch.

    Raises `ImageError` above `_MAX_FILE_BYTES`, and `OSError` if the file is unreadable.
    """
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        content = os.read(descriptor, _FIRST_READ_BYTES)
        if len(content) < _FIRST_READ_BYTES:
            return content
        if os.fstat(descriptor).st_size > _MAX_FILE_BYTES:
            raise ImageError(f"too large; the limit is {_MAX_FILE_BYTES >> 30} GiB")
        return content + io.FileIO(descriptor, closefd=False).readall()
    finally:
        os.close(descriptor)


def convert_to_rgb(image: Image.Image, bit_depth: int = 16) -> Image.Image:
    """Return `image` as 8-bit RGB. `bit_depth` is the number of bits that 16-bit samples use, or `RGB565`."""
    if image.mode == "RGB":
        return image
    if image.mode.startswith("I") and bit_depth == RGB565:
        words = np.asarray(image)
        return Image.fromarray(np.dstack([words >> 11 << 3, words >> 5 << 2, words << 3]).astype(np.uint8))
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255
        image = Image.fromarray((np.asarray(image) >> (bit_depth - 8)).clip(0, 255).astype(np.uint8))
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    return image.convert("RGB")


def detect_bit_depth(origin: Path, paths: Sequence[str], sensor_bits: int = 8) -> int:
    """Return the number of bits that a data set's 16-bit images use: `sensor_bits` for raw frames, otherwise 16.

    Args:
        origin: The data set's path, for the error message.
        paths: A sample of its image files.
        sensor_bits: The bit depth of the budget's sensor, or `RGB565`.

    Raises:
        UserError: The images are not raw frames and leave their top bits unused, so they would read as almost black.
    """
    maxima = []  # of each 16-bit image, read by its top 8 bits
    may_be_raw = sensor_bits > 8 and sensor_bits != 16
    for path in paths:
        with (
            suppress(ImageError, OSError, SyntaxError, ValueError, Image.DecompressionBombError),
            Image.open(path, formats=FORMATS) as image,
        ):
            if image.mode.startswith("I") or ";16" in str(image.tile[:1]):
                maxima.append(int(np.asarray(open_image(path)).max()))
                may_be_raw &= image.mode.startswith("I")
    if maxima and may_be_raw and (sensor_bits == RGB565 or max(maxima) < 1 << (sensor_bits - 8)):
        return sensor_bits
    if len(maxima) >= min(len(paths), _MIN_DARK_IMAGES) > 0 and np.median(maxima) < _DARK_LEVEL:
        used_bits = min(8 + max(maxima).bit_length(), 14)
        raise UserError(
            f"{origin}: its 16-bit images use only about {used_bits} bits, so they would read as almost black; "
            "scale them all by one factor, to the full 16 bits or to 8. To read single-channel raw frames unscaled, "
            "pass a --budget whose `sensor` has their `bits`"
        )
    return 16


def map_images[Result](
    function: Callable[[Image.Image], Result],
    paths: pd.Series,
    chunk_size: int = CHUNK_SIZE,
    *,
    as_displayed: bool = True,
) -> Iterator[Result | ImageError]:
    """Read frames on all cores, and yield in order the result for each, or its `ImageError` if it is unreadable.

    Inside `cache_decoded_frames`, it reads and fills that cache. The first chunk runs on the calling thread, as do all
    others if its last image has fewer than `_MIN_THREADED_PIXELS` pixels.

    Args:
        function: Called on a worker thread with each RGB image.
        paths: The frames' paths.
        chunk_size: The number of frames per task of a worker thread, which bounds the results in memory.
        as_displayed: Whether to apply EXIF orientation, video rotation and sample aspect ratio. If False, `function`
            receives the stored pixels, and may call `get_geometry` or `apply_geometry` itself.
    """
    cache = DECODED_FRAME_CACHE.get()
    pixel_count = _MIN_THREADED_PIXELS  # of the latest image

    def process_chunk(chunk: Sequence[_PendingFrame]) -> list[Result | ImageError]:
        """Return `function(image)` or the `ImageError` for each frame of `chunk`, and update `pixel_count`.

        `chunk` holds (path, video frame or `ImageError` or None) pairs. `pixel_count` is the last image's width ×
        height.
        """
        nonlocal pixel_count
        results: list[Result | ImageError] = []
        for image in _read_chunk(chunk, cache):
            if isinstance(image, ImageError):
                results.append(image)
            else:
                results.append(function(apply_geometry(image) if as_displayed else image))
                pixel_count = image.width * image.height
        return results

    with closing(_attach_video_frames(paths, cache)) as pending_frames:
        chunks = batched(pending_frames, chunk_size, strict=False)
        yield from process_chunk(next(chunks, ()))
        if pixel_count < _MIN_THREADED_PIXELS:
            yield from chain.from_iterable(map(process_chunk, chunks))
        else:
            yield from chain.from_iterable(map_parallel(process_chunk, chunks))


def _read_chunk(chunk: Sequence[_PendingFrame], cache: DecodedFrameCache | None) -> Iterator[Image.Image | ImageError]:
    """Yield the RGB image or the `ImageError` of each frame in `chunk`, in order.

    Unless `cache` is None, frames that it holds are read from it, and the others are added to it.

    `chunk` holds pairs of a path and its decoded video frame, its `ImageError`, or None for an image file or a cached
    frame.
    """
    cached_paths = {path for path, _ in chunk if cache and path in cache}
    prefetch_files((path for path, frame in chunk if frame is None and path not in cached_paths), _FIRST_READ_BYTES)
    new_images = {}
    new_pixel_count = 0
    for path, frame in chunk:
        if cache and path in cached_paths:
            yield cache.read_image(path)
            continue
        image = _read_frame(path, frame)
        yield image
        if cache and not isinstance(image, ImageError):
            new_images[path] = image
            new_pixel_count += image.width * image.height
            if new_pixel_count > _CACHE_WRITE_PIXELS:
                cache.write_images(new_images)
                new_images = {}
                new_pixel_count = 0
    if cache:
        cache.write_images(new_images)


def _read_frame(path: str, frame: DecodedFrame | ImageError | None) -> Image.Image | ImageError:
    """Return the video `frame` as an RGB image, or the file `path` if `frame` is None. Errors are returned."""
    if frame is not None:
        return frame if isinstance(frame, ImageError) else frame.to_image()
    try:
        return open_image(path)
    except ImageError as error:
        return error


def _attach_video_frames(paths: pd.Series, cache: DecodedFrameCache | None) -> Generator[_PendingFrame]:
    """Yield each of `paths` with its decoded video frame or `ImageError`, or None for an image or a frame in `cache`.

    Videos are decoded sequentially on the calling thread, with one open at a time.
    """
    reader = VideoReader("")
    try:
        for path in iterate_paths(paths):
            file, frame_index = split_frame_path(path)
            if frame_index is None or (cache and path in cache):
                yield path, None
                continue
            if file != reader.file:
                reader.close()
                reader = VideoReader(file)
            yield path, reader.read_frame(frame_index)
    finally:
        reader.close()
