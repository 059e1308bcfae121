"""`nas review`: replays an export over one unlabelled study, and writes a page on which a person can review it."""

from collections.abc import Sequence
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from nas.cost.cost import Cost
from nas.data.frames import Frames
from nas.data.image_io import ImageError, map_images
from nas.data.load import read_frames
from nas.data.names import format_names
from nas.data.options import DataOptions
from nas.data.readers import find_manifests
from nas.data.video import is_video, split_frame_path
from nas.errors import UserError
from nas.files import check_output_directory, check_output_file, register_output_file, write_atomic
from nas.inference.loading import load_export_predictor
from nas.inference.predictor import predict_frames
from nas.progress import SILENT, Progress
from nas.report.review import AlarmEpisode, StudyReview, render_review_page
from nas.run.records import ExportManifest, read_export_manifest
from nas.scoring.predictions import Outputs, compute_probabilities
from nas.scoring.replay import get_firmware_policy, replay_study
from nas.task import ALARM, ORDERED, Task, find_task
from nas.temporal.capsule import Capsule, load_capsule
from nas.temporal.decoder import find_small_intestine

PAGE_FILE = "review.html"
MAX_EPISODE_GAP_S = 5.0  # alarms that are at most this far apart form one episode
MAX_THUMBNAILS = 4000
_MAX_PAGE_BYTES = 24_000_000
_MIN_THUMBNAIL_BYTES = 1000  # a JPEG file's header takes about 300
_MAX_THUMBNAIL_SIDE = 320
_JPEG_QUALITY = 70
_JPEG_BYTES_PER_PIXEL = 0.12  # typical of endoscopy at that quality
_TIMESTAMP_TOLERANCE = 0.05  # in frame periods
_DEFAULT_OPTIONS = DataOptions()


def review_study(
    model: str | Path,
    data: str | Path,
    *,
    out: str | Path,
    options: DataOptions = _DEFAULT_OPTIONS,
    progress: Progress = SILENT,
) -> StudyReview:
    """Run an export over one study as its firmware would, and write `review.html`, which only its owner can read.

    Args:
        model: The export directory.
        data: A video, a directory of frames in natural file order, or a manifest of one study. Labels are not used.
        out: The directory of the page.
        options: How to read `data`.
        progress: Receives the number of finished frames.

    Raises:
        UserError: The export or the data cannot be read, the data has several studies, or `out` holds other files.
    """
    export_directory = Path(model).expanduser()
    page_path = Path(out).expanduser() / PAGE_FILE
    manifest = read_export_manifest(export_directory)
    check_output_directory(page_path.parent, markers=[PAGE_FILE])
    check_output_file(page_path, suffixes=[page_path.suffix])
    predictor = load_export_predictor(export_directory, manifest)
    capsule = manifest.capsule or load_capsule(manifest.budget.capsule)
    frames = _read_study(Path(data).expanduser(), options.with_sensor(manifest.budget.sensor), manifest.tasks)
    frames, times_s = _select_captured_frames(frames, capsule.seconds_per_frame)
    (outputs,) = predict_frames([predictor], frames, progress=progress)
    review = _build_review(manifest, capsule, frames, times_s, outputs)
    thumbnails = _encode_thumbnails(frames, review)
    write_atomic(page_path, render_review_page(review, thumbnails), mode=0o600)
    register_output_file(page_path)
    return review


def _read_study(path: Path, options: DataOptions, tasks: Sequence[Task]) -> Frames:
    """Return the frames of the one study at `path`, read with `options` for `tasks`. Videos are read in full.

    Raises:
        UserError: `path` cannot be read, holds several studies, or has frames in several directories and no manifest.
    """
    frames = read_frames([path], options, tasks=tasks)
    table = frames.table
    study_count = table["study"].nunique()
    if study_count != 1:
        raise UserError(f"{path}: it holds {study_count} studies, expected 1; pass one video or directory of frames")
    if _has_clock(frames):
        if is_video(path.name) or (path.is_dir() and not find_manifests(path)):
            return frames
        # A manifest's rows may cover only the labelled segments of its videos.
        first_frames = table.drop_duplicates("given_path")["path"]
        videos = dict.fromkeys(Path(split_frame_path(frame)[0]) for frame in first_frames)
        return read_frames(list(videos), options, tasks=tasks)
    if frames.unidentified_mask.any() and path.is_dir() and not find_manifests(path):
        directories = table["given_path"].str.replace(r"/?[^/]*$", "/", regex=True).unique()
        if len(directories) > 1:
            raise UserError(
                f"{path}: its frames are in {len(directories)} directories ({format_names(directories, limit=3)}), "
                "which may be different studies; pass one of them, or a manifest with `study` and `frame` columns"
            )
    return frames


def _has_clock(frames: Frames) -> bool:
    """Return whether all `frames` have a duration from a video's timestamps."""
    return "duration_s" in frames.table and bool(frames.table["duration_s"].notna().all())


def _select_captured_frames(frames: Frames, period_s: float) -> tuple[Frames, np.ndarray]:
    """Return the `frames` that a capsule captures every `period_s`, and their start times followed by the end time.

    All frames are kept if they have no clock, or if the video is slower than the capsule.
    """
    if not _has_clock(frames):
        return frames, period_s * np.arange(len(frames) + 1)
    times_s = np.append(0, np.cumsum(frames.table["duration_s"].to_numpy(np.float64)))
    rows = np.unique(np.floor(times_s[:-1] / period_s + _TIMESTAMP_TOLERANCE), return_index=True)[1]
    return frames.take(rows), times_s[[*rows, -1]]


def _build_review(
    manifest: ExportManifest, capsule: Capsule, frames: Frames, times_s: np.ndarray, outputs: Outputs
) -> StudyReview:
    """Return the decisions of the firmware of `manifest`, in `capsule`, for the logits `outputs` of `frames`.

    `times_s` holds each frame's start time, followed by the end time.
    """
    tasks = manifest.tasks
    inference_uj = manifest.cost.energy_uj if isinstance(manifest.cost, Cost) else None
    # Each frame stands for a whole number of the capsule's frame periods, so that the replay skips none of them.
    period_counts = np.maximum(np.round(np.diff(times_s) / capsule.seconds_per_frame), 1)
    schedule, battery = replay_study(
        tasks,
        manifest.operating,
        outputs,
        capsule=capsule,
        inference_uj=inference_uj or 0,
        duration_s=period_counts * capsule.seconds_per_frame if _has_clock(frames) else None,
    )
    organ_task = find_task(tasks, ORDERED)
    organs = organ_task.classes if organ_task else ()
    is_decoded = get_firmware_policy(tasks, manifest.operating, capsule).decoder is not None
    entry_rows = np.flatnonzero(is_decoded & (schedule.organ == find_small_intestine(organs)))
    alarm_task = find_task(tasks, ALARM)
    probabilities = compute_probabilities(outputs[alarm_task.name])[:, 1] if alarm_task else None
    return StudyReview(
        frame_numbers=frames.table["frame"].to_numpy(),
        times_s=times_s,
        has_clock=_has_clock(frames),
        organs=organs,
        organ_indices=outputs[organ_task.name].argmax(1) if organ_task and not is_decoded else schedule.organ,
        is_decoded=is_decoded,
        entry_row=int(entry_rows[0]) if len(entry_rows) else None,
        anomaly_probabilities=probabilities,
        alarms=schedule.alarm,
        sent=schedule.sent,
        episodes=[] if probabilities is None else find_alarm_episodes(schedule.alarm, times_s, probabilities),
        battery=None if inference_uj is None else battery,
        simulated=manifest.simulated or frames.simulated,
        warnings=tuple(warning for warning in frames.warnings if warning.code != "data_read"),
    )


def find_alarm_episodes(alarms: np.ndarray, times_s: np.ndarray, probabilities: np.ndarray) -> list[AlarmEpisode]:
    """Return the groups of `alarms` that are at most `MAX_EPISODE_GAP_S` apart, with their highest `probabilities`.

    Each array has one entry per frame, except that `times_s`, the start times, is followed by the end time.
    """
    rows = np.flatnonzero(alarms)
    gaps_s = times_s[rows[1:]] - times_s[rows[:-1] + 1]
    return [
        AlarmEpisode(int(group[0]), int(group[-1]), int(group[probabilities[group].argmax()]))
        for group in np.split(rows, np.flatnonzero(gaps_s > MAX_EPISODE_GAP_S) + 1)
        if len(group)
    ]


def select_thumbnail_rows(review: StudyReview) -> list[int]:
    """Return at most `MAX_THUMBNAILS` rows of `review`, in order: all of them if they fit.

    Otherwise they are the entry to the small intestine, the most probable episodes' peaks up to three quarters of
    that limit, and evenly spaced rows.
    """
    row_count = len(review.sent)
    if row_count <= MAX_THUMBNAILS:
        return list(range(row_count))
    peaks = [episode.peak for episode in review.episodes]
    if review.anomaly_probabilities is not None:
        peaks.sort(key=review.anomaly_probabilities.item, reverse=True)
    rows = {review.entry_row or 0, *peaks[: MAX_THUMBNAILS * 3 // 4]}
    return sorted(rows.union(np.linspace(0, row_count - 1, MAX_THUMBNAILS - len(rows)).astype(int).tolist()))


def encode_thumbnail(image: Image.Image, max_bytes: int) -> bytes:
    """Return `image` as a JPEG file without metadata, reduced until it has at most `max_bytes`."""
    side = min(int((max_bytes / _JPEG_BYTES_PER_PIXEL) ** 0.5), _MAX_THUMBNAIL_SIDE)
    thumbnail = image.copy()
    thumbnail.info.clear()
    while True:
        thumbnail.thumbnail((side, side))
        buffer = BytesIO()
        thumbnail.save(buffer, "JPEG", quality=_JPEG_QUALITY, optimize=True)
        if buffer.tell() <= max_bytes:
            return buffer.getvalue()
        side = int(0.8 * max(thumbnail.size))


def compute_thumbnail_limit(review: StudyReview, rows: Sequence[int]) -> int:
    """Return the bytes that the thumbnail of each of `rows` may take, so that the page of `review` fits its limit."""
    free_bytes = _MAX_PAGE_BYTES - len(render_review_page(review, dict.fromkeys(rows, b"")).encode())
    return max(free_bytes * 3 // 4 // len(rows), _MIN_THUMBNAIL_BYTES)  # base64 stores 3 bytes in 4


def _encode_thumbnails(frames: Frames, review: StudyReview) -> dict[int, bytes]:
    """Return a JPEG file by row, for those of `frames` that the page of `review` shows."""
    rows = select_thumbnail_rows(review)
    encode = partial(encode_thumbnail, max_bytes=compute_thumbnail_limit(review, rows))
    results = zip(rows, map_images(encode, frames.table["path"].take(rows)), strict=True)
    return {row: result for row, result in results if not isinstance(result, ImageError)}
