"""Random access to video frames through PyAV. A frame's path is its video's path, `#` and its index."""

import math
import os
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash
from PIL import Image

from nas.data.geometry import GEOMETRY_KEY, Geometry, read_video_geometry
from nas.errors import ImageError, UserError

if TYPE_CHECKING:
    from av import VideoFrame

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mpg", ".mpeg", ".mkv", ".wmv")
FRAME_PATH_PATTERN = rf"(?i)({'|'.join(map(re.escape, VIDEO_SUFFIXES))})#(\d+)$"
# FFmpeg detects formats by content, and some, such as playlists, would make it open other files or the network.
_OPTIONS = {"format_whitelist": "mov,avi,mpeg,mpegts,mpegvideo,matroska,asf", "protocol_whitelist": "file"}
PLANE_DIGEST_KEY = "nas_plane_digest"  # in the `Image.info` of a video frame
_INFERRED_TIMESTAMP_FORMATS = ("avi", "mpeg", "mpegvideo")
_UNDECODABLE = "the video is damaged: this frame or one before it cannot be decoded"
_MAX_NOT_CODED_BYTES = 32  # a packet that only tells the decoder to keep showing the previous frame
_TIE_STEP_S = 2e-6  # separates frames with one timestamp, so that each has a duration
_MAX_REORDER_PACKETS = 64  # no codec delays a frame for longer


def is_video(name: str) -> bool:
    """Return whether the file `name` has a video suffix."""
    return name.lower().endswith(VIDEO_SUFFIXES)


def split_frame_path(path: str) -> tuple[str, int | None]:
    """Return the file of the frame `path`, and its frame index if that file is a video.

    For an image, the index is None and any bit-depth suffix such as `#10bit` is removed.
    """
    if "#" in path and (match := re.search(FRAME_PATH_PATTERN, path)):
        return path[: match.end(1)], int(match[2])
    return split_bit_depth(path)[0], None


def split_bit_depth(path: str) -> tuple[str, int]:
    """Return the file of the image `path`, and the bit depth in a suffix such as `#10bit` or `#565bit`, or else 16."""
    if path.endswith("bit") and (match := re.fullmatch(r"(.+)#(\d+)bit", path, re.DOTALL)):
        return match[1], int(match[2])
    return path, 16


@dataclass(frozen=True)
class VideoIndex:
    """A video's frame times and keyframes, from its packet headers alone."""

    boundaries_s: np.ndarray  # each frame's start time, from 0, followed by the last frame's end time
    is_displayed: np.ndarray  # per packet; a trimmed video keeps packets that serve only as references
    keyframes: np.ndarray  # packet indices
    frames_before: np.ndarray  # the number of displayed frames before each keyframe
    # Per packet, the number of displayed frames with an earlier timestamp; 0 if timestamps do not give display order.
    min_frame_indices: np.ndarray
    is_small: np.ndarray  # per packet, whether it may be a "not coded" frame, for which the decoder emits nothing


def read_index(file: str) -> VideoIndex:
    """Return the index of the video `file`. Raise `UserError` if it is missing, unreadable or truncated."""
    try:
        stat = Path(file).stat()
        return _build_index(file, stat.st_size, stat.st_mtime_ns)
    except (ImageError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"{file}: cannot read this video: {cause}; copy or export it again") from error


@contextmanager
def _open_video(file: str) -> Iterator[Any]:
    """Yield the video stream of `file`. FFmpeg's errors become `ImageError`."""
    import av

    try:
        with av.open(file, container_options=_OPTIONS) as container:
            if (stream := container.streams.best("video")) is None or stream.codec_context is None:
                raise ImageError("it has no video stream in a known format")
            yield stream
    except av.FFmpegError as error:
        raise ImageError(f"it is truncated or damaged ({error.strerror})") from error


def _iterate_packets(stream: Any) -> Iterator[Any]:
    """Return an iterator over the non-empty packets of `stream`."""
    return (packet for packet in stream.container.demux(stream) if packet.size)


@lru_cache(maxsize=256)
def _build_index(file: str, *_cache_key: int) -> VideoIndex:
    """Return the index of the video `file` from its packet headers, without decoding a frame.

    `_cache_key` (size and mtime) only invalidates the memoised result. Timestamps that are missing or start again are
    replaced by a constant frame rate. Raises `ImageError` if the video has no frames, or is damaged or shorter than its
    header states.
    """
    with _open_video(file) as stream:
        rows = (
            (packet.pts, packet.duration, packet.is_keyframe, packet.is_discard, packet.is_corrupt, packet.size)
            for packet in _iterate_packets(stream)
        )
        columns: np.ndarray = np.fromiter(rows, np.dtype((float, 6))).T
        tick_s = float(stream.time_base)
        frame_rate = float(stream.guessed_rate or 25)
        header_frame_count = stream.frames
        format_name = stream.container.format.name
        may_reorder = stream.codec_context.has_b_frames
        has_duration = format_name.startswith(("matroska", "asf"))  # other formats' durations are FFmpeg's estimates
        header_duration_s = (stream.container.duration or 0) / 1e6 if has_duration else 0
    pts, durations, is_keyframe, is_discarded, is_corrupt, sizes = columns
    keyframes = np.flatnonzero(is_keyframe)
    if not len(keyframes):
        raise ImageError("it has no frames")
    is_displayed = (is_discarded == 0) & (np.arange(len(pts)) >= keyframes[0]) & ~(pts < pts[keyframes[0]])
    if not is_displayed.any():
        raise ImageError("it has no frames")
    sorted_pts = np.sort(pts[is_displayed])
    min_frame_indices = np.zeros(len(pts), int)
    if _are_timestamps_valid(pts, keyframes, format_name):
        times_s = _separate_ties(sorted_pts * tick_s, 1 / frame_rate)
        # AVI stores decoding times only, and a file that was remuxed from it has them as its timestamps.
        if not may_reorder or (format_name not in _INFERRED_TIMESTAMP_FORMATS and (np.diff(pts) < 0).any()):
            min_frame_indices = sorted_pts.searchsorted(pts)
    else:
        times_s = np.arange(len(sorted_pts)) / frame_rate
    last_frame_s = durations[is_displayed][-1] * tick_s if durations[is_displayed][-1] > 0 else 1 / frame_rate
    boundaries_s = (np.append(times_s, times_s[-1] + last_frame_s) - times_s[0]).round(6)
    frame_count = len(pts)
    if format_name == "avi":  # its header counts ticks, some of which may have no frame
        frame_count = max(frame_count, np.nanmax(pts, initial=0) + max([last_frame_s, *np.diff(times_s[-2:])]) / tick_s)
    min_end_s = header_duration_s - 2 * last_frame_s - 0.1
    ends_early = boundaries_s[-1] + times_s[0] < min_end_s and _measure_longest_stream(file) < min_end_s
    if is_corrupt.any() or frame_count < header_frame_count or ends_early:
        raise ImageError(f"it is truncated or damaged, and holds {boundaries_s[-1]:,.1f} s")
    frames_before = (np.cumsum(is_displayed) - is_displayed)[keyframes]
    is_small = sizes <= _MAX_NOT_CODED_BYTES
    return VideoIndex(boundaries_s, is_displayed, keyframes, frames_before, min_frame_indices, is_small)


def _are_timestamps_valid(pts: np.ndarray, keyframes: np.ndarray, format_name: str) -> bool:
    """Return whether every packet has a timestamp in `pts`, from one clock that never restarts at one of `keyframes`.

    A repeated timestamp is valid, unless FFmpeg inferred it because the format `format_name` does not store them all.
    """
    distinct_count = len(np.unique(pts))
    if np.isnan(pts).any() or distinct_count == 1 < len(pts):
        return False
    if distinct_count < len(pts) and format_name in _INFERRED_TIMESTAMP_FORMATS:
        return False
    return bool((pts >= np.maximum.accumulate(pts))[keyframes].all())


def _separate_ties(times_s: np.ndarray, frame_period_s: float) -> np.ndarray:
    """Return the sorted `times_s`, strictly increasing. `frame_period_s` is the nominal duration of a frame.

    If most times repeat, the clock is coarser than the frame rate, and frames are spread evenly between its ticks.
    """
    distinct_s, starts, counts = np.unique(times_s, return_index=True, return_counts=True)
    steps_s = np.append(np.diff(distinct_s) / counts[:-1], frame_period_s)
    if 2 * len(distinct_s) > len(times_s):
        steps_s = np.minimum(steps_s, _TIE_STEP_S)
    return times_s + (np.arange(len(times_s)) - starts.repeat(counts)) * steps_s.repeat(counts)


def _measure_longest_stream(file: str) -> float:
    """Return the time in seconds at which the last packet of `file` ends. Its audio may be longer than its video."""
    with _open_video(file) as stream:
        packets = (packet for packet in stream.container.demux() if packet.pts is not None)
        return max((float((packet.pts + (packet.duration or 0)) * packet.time_base) for packet in packets), default=0)


@dataclass(frozen=True)
class DecodedFrame:
    """A video frame in its codec's pixel format, with its display geometry."""

    frame: VideoFrame
    geometry: Geometry

    def to_image(self) -> Image.Image:
        """Return the stored pixels as RGB, with the geometry and a digest of the decoded planes in `Image.info`.

        FFmpeg's conversion to RGB differs between processors, and that digest does not.
        """
        image = self.frame.to_image()
        image.info = {GEOMETRY_KEY: self.geometry, PLANE_DIGEST_KEY: self._compute_plane_digest()}
        return image

    def _compute_plane_digest(self) -> int:
        """Return a 64-bit digest of the frame's planes, without the padding at the end of each row."""
        digest = xxhash.xxh3_64(seed=self.frame.width)
        pixel_format = self.frame.format
        for index, plane in enumerate(self.frame.planes):
            component_bits = [component.bits for component in pixel_format.components if component.plane == index]
            if not component_bits:  # a palette
                digest.update(bytes(plane))
                continue
            pixel_bits = (
                8 * math.ceil(component_bits[0] / 8) if pixel_format.is_planar else pixel_format.padded_bits_per_pixel
            )
            rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)
            digest.update(rows[:, : plane.width * pixel_bits // 8].tobytes())
        return digest.intdigest()


class VideoReader:
    """Reads the frames of the video `file` in any order, and fastest in increasing order.

    Many files' timestamps are too imprecise for FFmpeg's seeking, so packets are skipped instead. Decoding starts at
    least one keyframe early, because an open group of pictures or an intra refresh depends on the previous group.
    """

    def __init__(self, file: str) -> None:
        self.file = file
        self._requested_index = 0
        self._error_text = ""
        self._lead_in_groups = 1  # the groups of pictures that are decoded before the requested one
        self._frames: Generator[tuple[int, DecodedFrame]] | None = None
        self._current: tuple[int, DecodedFrame] | None = None

    def read_frame(self, index: int) -> DecodedFrame | ImageError:
        """Return the frame at the 0-based `index`, or an `ImageError` if the video is damaged, as do later calls."""
        if self._error_text:
            return ImageError(self._error_text)
        if self._frames is None or index < self._requested_index:
            self.close()
            self._frames = self._iterate_frames()
            self._current = None
        self._requested_index = index
        try:
            while not self._current or self._current[0] < index:
                self._current = next(self._frames)
        except (ImageError, UserError, StopIteration) as error:
            self._error_text = str(error) or "the video is truncated or damaged, and ends before this frame"
            return ImageError(self._error_text)
        return self._current[1]

    def close(self) -> None:
        """Close the video file."""
        if self._frames:
            self._frames.close()

    def _iterate_frames(self) -> Generator[tuple[int, DecodedFrame]]:
        """Yield (0-based index, frame) pairs, starting again with a longer lead-in whenever one was too short."""
        while True:
            try:
                yield from self._decode_frames()
                return
            except _ShortLeadInError:
                self._lead_in_groups *= 2

    def _decode_frames(self) -> Generator[tuple[int, DecodedFrame]]:
        """Yield (0-based index, frame) pairs, skipping ahead when `_requested_index` is beyond the next keyframes."""
        index = read_index(self.file)
        seek_target = -1
        first_decoded_packet = index.keyframes[0]
        geometry = None
        with _open_video(self.file) as stream:
            codec = stream.codec_context
            codec.options = {"flags": "+bitexact"}  # no approximations that depend on the processor
            codec.thread_type = "AUTO" if (os.cpu_count() or 1) > 2 else "SLICE"  # resizing needs a core too
            packets = _iterate_packets(stream)
            sequence = _FrameSequence(index, codec.name, group=0)
            for packet_index in range(len(index.is_displayed) + 1):  # the last iteration flushes the codec
                if seek_target != self._requested_index:
                    seek_target = self._requested_index
                    group = int(np.searchsorted(index.frames_before, seek_target, side="right")) - 1
                    lead_in_packet = index.keyframes[max(group - self._lead_in_groups, 0)]
                    if lead_in_packet > max(packet_index, index.keyframes[0]):
                        first_decoded_packet = lead_in_packet
                        sequence = _FrameSequence(index, codec.name, group)
                        codec.flush_buffers()
                packet = next(packets, None)
                if packet_index < first_decoded_packet:
                    continue
                if packet is not None:
                    packet.pts = packet.dts = packet_index  # the codec copies them to the frame
                    sequence.add_packet(packet_index)
                for frame_index, frame in sequence.number_frames(codec.decode(packet), is_last=packet is None):
                    geometry = geometry or read_video_geometry(frame, float(stream.sample_aspect_ratio or 0))
                    yield frame_index, DecodedFrame(frame, geometry)


class _ShortLeadInError(Exception):
    """After a seek, the decoder had not recovered by the requested group of pictures."""


class _FrameSequence:
    """Assigns indices to the frames that the codec `codec_name` emits, from the group of pictures `group` of `index`.

    A frame is identified by its packet's timestamp. Where timestamps do not give the display order, frames are counted.
    """

    def __init__(self, index: VideoIndex, codec_name: str, group: int) -> None:
        self._index = index
        self._first_packet = index.keyframes[group]
        self._next_index = int(index.frames_before[group])
        self._needs_lead_in = group > 0
        # Without timestamps, a "not coded" frame shows as a packet that makes the decoder emit nothing.
        self._counts_packets = codec_name == "mpeg4" and not index.min_frame_indices.any()
        self._previous: VideoFrame | None = None
        self._pending: dict[int, None] = {}  # an ordered set of the packets whose frames the codec has yet to emit
        self._not_coded_count = 0  # the small packets that have been pending for too long to be emitted

    def add_packet(self, packet_index: int) -> None:
        """Record that the packet `packet_index` goes to the codec. Raises `ImageError` if a frame is overdue."""
        if packet_index >= self._first_packet and self._index.is_displayed[packet_index]:
            self._pending[packet_index] = None
        oldest = next(iter(self._pending), packet_index)
        if oldest < packet_index - _MAX_REORDER_PACKETS:
            self._check_lead_in()
            if not self._index.is_small[oldest]:
                raise ImageError(_UNDECODABLE)
            del self._pending[oldest]
            self._not_coded_count += 1

    def number_frames(self, frames: list[VideoFrame], *, is_last: bool) -> Iterator[tuple[int, VideoFrame]]:
        """Yield (index, frame) for the emitted `frames`, whose `pts` is their packet's index, and for repeats.

        A "not coded" frame repeats the previous one, as in a player. `is_last` says that the codec was flushed.
        Raises `ImageError` if a frame is corrupt or missing.
        """
        for frame in frames:
            if frame.pts in self._pending:
                del self._pending[frame.pts]
                self._check_lead_in()
                if frame.is_corrupt or frame.decode_error_flags:  # type: ignore[attr-defined, unused-ignore]
                    raise ImageError("the video is damaged at or before this frame")
                yield from self._repeat_previous(self._count_skipped_frames(frame))
                yield self._next_index, frame
                self._next_index += 1
            self._previous = frame
        if is_last:
            self._check_lead_in()
            yield from self._repeat_previous(len(self._index.boundaries_s) - 1 - self._next_index)

    def _check_lead_in(self) -> None:
        """Raise `_ShortLeadInError` if this sequence follows a seek, and the codec has not yet emitted a frame."""
        if self._needs_lead_in and self._previous is None:
            raise _ShortLeadInError

    def _count_skipped_frames(self, frame: Any) -> int:
        """Return the number of frames that the codec did not emit between the previous one and `frame`."""
        if self._counts_packets and self._previous and None not in (frame.dts, self._previous.dts):
            return sum(self._index.is_small[self._previous.dts + 1 : frame.dts])  # type: ignore[operator]
        return self._index.min_frame_indices[frame.pts] - self._next_index

    def _repeat_previous(self, count: int) -> Iterator[tuple[int, VideoFrame]]:
        """Yield the previous frame at the next `count` indices. Raises `ImageError` unless they were not coded."""
        if count <= 0:
            return
        small_count = self._not_coded_count + self._index.is_small[list(self._pending)].sum()
        if self._previous is None or small_count < count:
            raise ImageError(_UNDECODABLE)
        for _ in range(count):
            yield self._next_index, self._previous
            self._next_index += 1
