"""The disk cache: its directory, the three kinds of entry, and least-recently-used eviction.

`RecordCache` stores one fixed-size record per frame, `load_or_compute_array` stores one array, and
`DecodedFrameCache` stores full-size frames for the duration of one command. A process holds a lease (a locked file)
on each entry that it uses, and eviction skips leased entries. Entries derive from patient data, so the directories
are readable only by their owner.
"""

import io
import os
import re
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from pathlib import Path
from threading import Lock
from typing import IO
from uuid import uuid4

import numpy as np
import pandas as pd
import xxhash
from filelock import FileLock, Timeout
from PIL import Image
from pydantic import ByteSize, TypeAdapter, ValidationError

from nas.errors import ImageError, UserError
from nas.files import annotate_os_error, resolve_cache_directory, write_atomic
from nas.progress import SILENT, Progress

DEFAULT_LIMIT = "50GB"
CATEGORY_TITLES = {"pixels": "Frames for training", "images": "Digests and thumbnails", "radiomics": "Radiomics"}
_RESERVED_BYTES = 256 << 20  # disk space left free for the run's own files
_SMALL_WRITE_BYTES = 1 << 20  # a write up to this size may use the reserve
_COMMIT_INTERVAL_S = 5
_WRITE_BUFFER_BYTES = 1 << 20
_PROGRESS_INTERVAL = 32  # frames
_DECODED_MAX_BYTES = 8 << 30
_DECODED_MAX_DISK_FRACTION = 1 / 8  # of the free space
# NAS_CACHE_DIR may hold the user's own files, so only files that match these patterns are deleted.
_STEM = r"[a-z0-9]+-nas-[0-9a-f]{8}-[0-9a-f]{8,16}x?"
_SUFFIX = r"\.(records|keys|lock|npy)"
_ENTRY_PATTERN = re.compile(rf"{_STEM}{_SUFFIX}|\.{_STEM}\.npy\.\d+\.partial")
_LEGACY_PATTERNS = {  # the files of earlier releases, by category
    "pixels": re.compile(
        r"\d+px-[0-9a-f]{8}-[0-9a-f]{16}x?\.(records|keys|lock)"
        r"|[0-9a-f]{16}(\.lock|-[0-9a-f]{16}-\d+\.(npy|partial))"
    ),
    "images": re.compile(
        r"(facts|thumbnails|samples)-[0-9a-f]{8}-[0-9a-f]{16}\.(records|keys|lock)"
        r"|copies-[0-9a-f]{8}-[0-9a-f]{8}\.npy|(decoded|sampled)\.(bin|lock)"
    ),
    "radiomics": re.compile(r"(v\d+|[0-9a-f]{8})-\d+px\.sqlite(-journal|-wal|-shm)?"),
}
_LEASE_PATTERN = re.compile(r"[a-z0-9]+(-nas)?-[0-9a-f]{8}-[0-9a-f]{8,16}x?\.[0-9a-f]{32}\.lease")
_SIMULATION_PATTERN = re.compile(r"simulated-v\d+-seed0-48x300")  # the built-in studies, in the cache's root
_SIMULATED_FILE_PATTERN = re.compile(r"manifest\.csv|sim\d{3}/\d{4,}\.png")
_SIMULATION_LEASE_FILE = "images/simulation-nas-00000000-00000000.lock"


@dataclass(frozen=True)
class CacheEntry:
    """Files that are kept or evicted together."""

    files: tuple[Path, ...]
    bytes: int
    last_used: float  # Unix time
    in_use: bool


def get_cache_directory() -> Path:
    """Return `NAS_CACHE_DIR` or else the platform's cache directory, creating it if necessary."""
    directory = resolve_cache_directory()
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


def get_cache_limit() -> int:
    """Return the size limit `NAS_CACHE_LIMIT` in bytes. Raise `UserError` unless it is 0 or a size with a unit."""
    text = (os.environ.get("NAS_CACHE_LIMIT") or DEFAULT_LIMIT).strip()
    with suppress(ValidationError):
        if text == "0" or not text[-1:].isdigit():
            return int(TypeAdapter(ByteSize).validate_python(text))
    raise UserError(f"NAS_CACHE_LIMIT is {text!r}; specify a size with its unit, such as {DEFAULT_LIMIT}")


def list_entries() -> list[CacheEntry]:
    """Return the cache's entries, least recently used first."""
    with _get_global_lock():
        return _scan_entries()


def evict(*, down_to: int, min_free_bytes: int = 0) -> None:
    """Delete the least recently used entries, except those in use.

    Args:
        down_to: The size in bytes to which the cache is reduced. 0 also deletes empty entries and the simulated
            studies.
        min_free_bytes: Eviction continues until the disk has this much free space.
    """
    with _get_global_lock():
        entries = _scan_entries()
        excess_bytes = max(sum(entry.bytes for entry in entries) - down_to, min_free_bytes - _get_free_bytes())
        for entry in entries:
            if (excess_bytes > 0 or not down_to) and not entry.in_use:
                for file in entry.files:
                    file.unlink(missing_ok=True)
                excess_bytes -= entry.bytes
        simulation_lease_file = get_cache_directory() / _SIMULATION_LEASE_FILE
        if not down_to and not any(entry.in_use and simulation_lease_file in entry.files for entry in entries):
            _delete_simulated_studies()


@lru_cache
def protect_simulated_studies(cache_directory: Path) -> FileLock:
    """Keep the simulated studies in `cache_directory`, the current cache, from eviction until this process exits."""
    file = cache_directory / _SIMULATION_LEASE_FILE
    _get_category_directory(file.parent.name)
    with _get_global_lock():
        return _acquire_lease(file)


def _delete_simulated_studies() -> None:
    """Delete the built-in simulated studies from the cache, unless their directory holds any other file."""
    for directory in get_cache_directory().glob("simulated-*"):
        if directory.is_symlink() or not _SIMULATION_PATTERN.fullmatch(directory.name):
            continue
        paths = [path for path in directory.rglob("*") if not path.is_dir()]
        if not all(_SIMULATED_FILE_PATTERN.fullmatch(path.relative_to(directory).as_posix()) for path in paths):
            continue  # a partly deleted directory could not be generated again
        (directory / "manifest.csv").unlink(missing_ok=True)  # first, as it marks the studies as complete
        shutil.rmtree(directory)


def _list_cache_directories() -> list[Path]:
    """Return the cache directory and, on macOS by default, the one that earlier releases used during a search."""
    directories = [get_cache_directory()]
    if sys.platform == "darwin" and not os.environ.get("NAS_CACHE_DIR"):
        directories.append(Path("~/.cache/nas").expanduser())
    return list(dict.fromkeys(directories))


def _get_category_directory(category: str) -> Path:
    """Return the cache's subdirectory `category`, creating it with owner-only permissions if necessary."""
    directory = get_cache_directory() / category
    directory.mkdir(mode=0o700, exist_ok=True)  # private even if NAS_CACHE_DIR is a shared directory
    return directory


def _get_free_bytes() -> int:
    return shutil.disk_usage(get_cache_directory()).free


def _get_global_lock() -> FileLock:
    """Return the lock that is held briefly to select and lease an entry, and to evict."""
    return FileLock(get_cache_directory() / "nas.lock")


def _acquire_lease(file: Path) -> FileLock:
    """Protect the entry of `file` until the returned lock is released or collected. Requires the global lock.

    It also creates `file` if it is missing, and updates its modification time, which marks the entry as recently used.
    """
    lease = FileLock(file.with_suffix(f".{uuid4().hex}.lease"), thread_local=False)
    lease.acquire()
    file.touch()
    return lease


def _scan_entries() -> list[CacheEntry]:
    """Return the cache's entries, least recently used first, and delete stale leases. Requires the global lock."""
    stats_by_stem = defaultdict[Path, dict[Path, os.stat_result]](dict)
    leased_stems = set()
    for directory, category in product(_list_cache_directories(), CATEGORY_TITLES):
        for file in (directory / category).glob("*.*"):
            stem = file.with_name(file.name.removeprefix(".").partition(".")[0])
            if _LEASE_PATTERN.fullmatch(file.name):
                try:
                    FileLock(file, blocking=False).acquire().lock.release()
                    file.unlink(missing_ok=True)
                except Timeout:
                    leased_stems.add(stem)
            elif _ENTRY_PATTERN.fullmatch(file.name) or _LEGACY_PATTERNS[category].fullmatch(file.name):
                with suppress(FileNotFoundError):
                    stats_by_stem[stem][file] = file.stat()
    entries = []
    for stem, stats in stats_by_stem.items():
        size = sum(stat.st_size for stat in stats.values())
        last_used = max(stat.st_mtime for stat in stats.values())
        entries.append(CacheEntry(tuple(sorted(stats)), size, last_used, stem in leased_stems))
    return sorted(entries, key=lambda entry: entry.last_used)


def load_or_compute_array(name: str, key: object, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Return the array cached under `name` ("category/kind") and the repr of `key`, calling `compute` on a miss."""
    category, kind = name.split("/")
    digest = xxhash.xxh3_64_hexdigest(repr(key).encode())
    file = _get_category_directory(category) / f"{kind}-nas-{digest[:8]}-{digest[8:]}.npy"
    with _get_global_lock():
        lease = _acquire_lease(file)
    try:
        if not file.stat().st_size:
            content = io.BytesIO()
            np.save(content, compute())
            write_atomic(file, content.getvalue())
        return np.load(file)
    finally:
        lease.release()


class RecordCache:
    """Fixed-size records by key, in an append-only file that is not evicted while this object exists.

    Two sets of keys share one file if at least half of the smaller set is in the other. `fill_caches` adds the
    missing records.

    Args:
        name: "category/kind", where the category is a key of `CATEGORY_TITLES`.
        version: Everything besides the key that determines a record. Its repr is hashed into the file name.
        dtype: The type of one record.
        keys: One uint64 per frame. 0 marks a frame that cannot have a record.
        exact: Share the file only with an identical sequence of keys, so that it holds no other frames.

    Attributes:
        path: The file of records.
        rows: For each key, the index of its record in that file, or -1 if it has none.
    """

    def __init__(self, name: str, version: object, dtype: np.dtype, keys: np.ndarray, *, exact: bool = False) -> None:
        self.dtype = dtype
        self.keys = keys
        category, kind = name.split("/")
        prefix = f"{kind}-nas-{xxhash.xxh32_hexdigest(repr((version, dtype)).encode())}"
        stem = f"{prefix}-{xxhash.xxh3_64_hexdigest(keys.tobytes())}{'x' if exact else ''}"
        self.path = _get_category_directory(category) / f"{stem}.records"
        with _get_global_lock():
            if not exact:
                self.path = self._find_shared_file(prefix) or self.path
            self._lease = _acquire_lease(self.path.with_suffix(".keys"))
        self._refresh_rows()

    def read_records(self, indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the records of `keys[indices]`, with zeros for each key that has none.

        The result is a copy of type `dtype`, with one record per index along its first axis.
        """
        rows = self.rows[indices]
        records = np.zeros(len(rows), self.dtype)
        if (present := rows >= 0).any():
            records[present] = np.memmap(self.path, self.dtype, "r", shape=int(rows.max()) + 1)[rows[present]]
        return records

    def _find_shared_file(self, prefix: str) -> Path | None:
        """Return the non-exact record file named `prefix-*` that shares the most keys with `keys`, or None.

        The shared keys must be at least half of the smaller of the two key sets.
        """
        unique_keys = pd.Index(self.keys).unique()
        overlaps = {}
        for path in sorted(self.path.parent.glob(f"{prefix}-*[!x].records")):
            stored_keys = self._read_keys(path)
            overlap = int((unique_keys.get_indexer(stored_keys) >= 0).sum())
            if overlap and 2 * overlap >= min(len(stored_keys), len(unique_keys)):
                overlaps[path] = overlap
        return max(overlaps, key=overlaps.__getitem__, default=None)

    def _read_keys(self, path: Path) -> np.ndarray:
        """Return the uint64 keys of the completely written records in `path`, in file order; empty if it is missing."""
        key_path = path.with_suffix(".keys")
        if not (path.exists() and key_path.exists()):
            return np.zeros(0, np.uint64)
        record_count = min(key_path.stat().st_size // 8, path.stat().st_size // self.dtype.itemsize)
        return np.fromfile(key_path, "<u8", record_count)

    def _refresh_rows(self) -> None:
        """Recompute `rows` from the keys that are now on disk."""
        self.rows = pd.Index(self._read_keys(self.path)).get_indexer(self.keys).astype(np.int32)

    @contextmanager
    def _open_appender(self) -> Iterator[Callable[[int, bytes], None]]:
        """Yield a function that appends the record of `keys[index]` unless it is stored. Memory use stays constant.

        An incomplete tail of the files is truncated first. Records are committed every `_COMMIT_INTERVAL_S` seconds and
        on exit. The caller must hold the entry's lock, and refresh `rows` afterwards.
        """
        record_count = len(self._read_keys(self.path))
        pending_indices: list[int] = []
        commit_time = time.monotonic()
        with (
            annotate_os_error(self.path),
            self.path.open("ab", buffering=_WRITE_BUFFER_BYTES) as record_file,
            self.path.with_suffix(".keys").open("ab") as key_file,
        ):
            key_file.truncate(8 * record_count)
            record_file.truncate(record_count * self.dtype.itemsize)

            def commit_records() -> None:
                """Sync the pending records to disk, and then append their keys, which makes them visible."""
                record_file.flush()
                os.fsync(record_file.fileno())  # a key is written only after its record is on the disk
                key_file.write(self.keys[pending_indices].astype("<u8").tobytes())
                key_file.flush()
                pending_indices.clear()

            def append_record(index: int, record: bytes) -> None:
                """Buffer `record` for `keys[index]` unless it is stored, and commit if the interval has elapsed."""
                nonlocal commit_time
                if self.rows[index] < 0:
                    record_file.write(record)
                    pending_indices.append(index)
                if time.monotonic() > commit_time + _COMMIT_INTERVAL_S:
                    commit_records()
                    commit_time = time.monotonic()

            try:
                yield append_record
            finally:
                commit_records()


def fill_caches(
    caches: Sequence[RecordCache],
    compute: Callable[[np.ndarray], Iterable[Sequence[bytes] | ImageError]],
    progress: Progress = SILENT,
    stage: str = "Reading frames",
) -> dict[int, str]:
    """Compute and store the missing records. They are committed incrementally, so an interrupted call resumes.

    It may evict other entries to free space, and it updates `rows` of each cache.

    Args:
        caches: Caches that have the same keys.
        compute: Takes the indices of the keys with a missing record. For each index in order, it yields one record
            per cache, or the error of an unreadable frame.
        progress: Receives the number of frames done.
        stage: The label for `progress`.

    Returns:
        The error text of each frame that has no record, by its index in the keys.

    Raises:
        UserError: The disk is too small. Entries in use may exceed `NAS_CACHE_LIMIT`, but not the disk.
    """
    keys = caches[0].keys
    errors_by_key = {0: "missing"}

    def get_errors_by_index() -> dict[int, str]:
        """Return the error text of each key without a record in the first cache, by its index."""
        return {index: errors_by_key[int(keys[index])] for index in np.flatnonzero(caches[0].rows < 0).tolist()}

    if all(((cache.rows >= 0) | (keys == 0)).all() for cache in caches):
        return get_errors_by_index()
    with ExitStack() as stack:
        for cache in sorted(caches, key=lambda cache: cache.path):
            stack.enter_context(FileLock(cache.path.with_suffix(".lock")))
            cache._refresh_rows()  # another process may have added records
        is_missing = np.array([cache.rows < 0 for cache in caches]) & ~pd.Index(keys).duplicated() & (keys != 0)
        missing_indices = np.flatnonzero(is_missing.any(axis=0))
        _reserve_space(int(is_missing.sum(axis=1) @ [cache.dtype.itemsize for cache in caches]), len(missing_indices))
        appenders = [stack.enter_context(cache._open_appender()) for cache in caches]
        for done_count, (index, result) in enumerate(zip(missing_indices, compute(missing_indices), strict=True), 1):
            if isinstance(result, ImageError):
                errors_by_key[int(keys[index])] = str(result)
            else:
                for append_record, record in zip(appenders, result, strict=True):
                    append_record(int(index), record)
            if done_count % _PROGRESS_INTERVAL == 0 or done_count == len(missing_indices):
                progress.advance(stage, done_count, len(missing_indices))
    for cache in caches:
        cache._refresh_rows()
    return get_errors_by_index()


def _reserve_space(byte_count: int, frame_count: int) -> None:
    """Evict entries so that `byte_count` more bytes fit the cache's limit and leave `_RESERVED_BYTES` of disk free.

    Raises `UserError`, quoting `frame_count`, if the disk still lacks that space and `byte_count` exceeds
    `_SMALL_WRITE_BYTES`.
    """
    required_bytes = byte_count + _RESERVED_BYTES
    evict(down_to=get_cache_limit() - byte_count, min_free_bytes=required_bytes)
    if byte_count > _SMALL_WRITE_BYTES and required_bytes > (free_bytes := _get_free_bytes()):
        raise UserError(
            f"{get_cache_directory()}: caching {frame_count:,} frames needs {required_bytes / 2**30:.1f} GiB and "
            f"{free_bytes / 2**30:.1f} GiB is free. Set NAS_CACHE_DIR to a larger disk, or search smaller resolutions"
        )


class DecodedFrameCache:
    """Full-size RGB frames by path, in `file`. It is thread-safe, and stops growing once it has `capacity_bytes`."""

    def __init__(self, file: IO[bytes], capacity_bytes: float) -> None:
        self._file = file
        self._capacity_bytes = capacity_bytes
        self._end_offset = 0
        self._lock = Lock()
        self._metadata: dict[str, dict] = {}  # `Image.info`, with the display geometry and any plane digest
        self._locations: dict[str, tuple[int, int, int]] = {}  # offset, width, height

    def __contains__(self, path: str) -> bool:
        return path in self._locations

    def read_image(self, path: str) -> Image.Image:
        """Return the frame stored for `path`. Raise `KeyError` if there is none."""
        offset, width, height = self._locations[path]
        with self._lock:
            self._file.seek(offset)
            content = self._file.read(3 * width * height)
        image = Image.frombytes("RGB", (width, height), content)
        image.info = dict(self._metadata[path])
        return image

    def write_images(self, images: dict[str, Image.Image]) -> None:
        """Store the RGB `images` by path in one write, unless the cache is full. A failed write marks it as full."""
        if not images or self._end_offset >= self._capacity_bytes:
            return
        content = b"".join([image.tobytes() for image in images.values()])
        with self._lock:
            written_bytes = 0
            with suppress(OSError):
                self._file.seek(self._end_offset)
                written_bytes = self._file.write(content)
            if written_bytes != len(content):
                self._capacity_bytes = 0
                return
            for path, image in images.items():
                self._metadata[path] = dict(image.info)
                self._locations[path] = (self._end_offset, *image.size)
                self._end_offset += 3 * image.width * image.height


DECODED_FRAME_CACHE: ContextVar[DecodedFrameCache | None] = ContextVar("decoded_frame_cache", default=None)


@contextmanager
def cache_decoded_frames() -> Iterator[None]:
    """Make `map_images` cache decoded frames inside this context, in an unnamed file that is deleted on exit.

    The file stops growing at `_DECODED_MAX_BYTES` or `_DECODED_MAX_DISK_FRACTION` of the free disk space, whichever is
    less. Frames that do not fit are decoded on every read.
    """
    capacity_bytes = min(_DECODED_MAX_BYTES, _DECODED_MAX_DISK_FRACTION * _get_free_bytes())
    with (
        tempfile.TemporaryFile(dir=get_cache_directory(), buffering=0) as file,
        DECODED_FRAME_CACHE.set(DecodedFrameCache(file, capacity_bytes)),
    ):
        yield
