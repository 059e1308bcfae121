"""Inspection of loaded data: counts, a check of the images, and a contact sheet."""

import io
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

from nas.data.digests import are_images_absent, exceeds_decode_limit, read_digest_records
from nas.data.frames import SPLITS, Frames, Split
from nas.data.image_io import map_images
from nas.data.load import find_training_problem
from nas.errors import ImageError, UserError
from nas.files import check_output_file, register_output_file, write_atomic
from nas.progress import SILENT, Progress
from nas.sensor.preprocessing import prepare_input
from nas.tables import write_table
from nas.task import MULTI_LABEL, UNKNOWN

_MAX_LISTED_IMAGES = 20
_SHEET_COLUMNS = 10
_MAX_SHEET_CLASSES = 60  # of each task
_TILE_PX = 96
_CELL_PX = _TILE_PX + 2
_CAPTION_PX = 190


def summarise_frames(frames: Frames) -> dict[str, Any]:
    """Return the counts in each split of `frames`, with their warnings, as `nas data --json` prints them.

    `notes` also lists the classes that a split lacks, and `unusable` is the reason why training is impossible, or None.
    """
    splits = {split: _summarise_split(frames, split) for split in SPLITS}
    warnings = [warning.format_with_details() for warning in frames.warnings]
    for split, summary in splits.items():
        for task, counts in summary["tasks"].items():
            if summary["frames"] and (absent := [name for name, count in counts.items() if not count]):
                warnings.append(f"{split.capitalize()} has no {task} frames of: {', '.join(absent)}.")
    return {
        "simulated": frames.simulated,
        "frames": len(frames),
        "studies": frames.table["study"].nunique(),
        "ordered": frames.ordered,
        "tasks": {name: list(classes) for name, classes in splits["train"]["tasks"].items()},
        "splits": splits,
        "notes": warnings,
        "unusable": find_training_problem(frames),
    }


def _summarise_split(frames: Frames, split: Split) -> dict[str, Any]:
    """Return the study ids of `split`, its numbers of frames, studies and patients, and its frame counts by label.

    `tasks` counts frames by column and class (for a multi-label column, by label present), `unlabelled` by column, and
    `findings` and `devices` by name.
    """
    mask = (frames.table["split"] == split).to_numpy()
    class_counts: dict[str, dict[str, int]] = {task.column: {} for task in frames.tasks}
    unlabelled_counts = {}
    for task in frames.tasks:
        counts = np.bincount(frames.labels(task.name)[mask] - UNKNOWN, minlength=len(task.classes) + 1).tolist()
        unlabelled_counts[task.column] = counts[0]
        names = [task.name.partition(":")[2]] if task.kind == MULTI_LABEL else task.classes
        class_counts[task.column] |= zip(names, counts[-len(names) :], strict=True)
    finding_counts: Counter[str] = Counter()
    for text, count in _count_values(frames.table["findings"][mask]).items():
        finding_counts.update(dict.fromkeys(text.split("|"), count))
    studies = list(_count_values(frames.table["study"][mask]))
    return {
        "frames": int(mask.sum()),
        "studies": len(studies),
        "patients": frames.table["patient"][mask].nunique(),
        "study_ids": studies,
        "tasks": class_counts,
        "unlabelled": unlabelled_counts,
        "findings": dict(sorted(finding_counts.items())),
        "devices": dict(sorted(_count_values(frames.table["device"][mask]).items())),
    }


def _count_values(column: pd.Series) -> dict[str, int]:
    """Return the number of rows with each value of `column`, omitting "" and unused categories."""
    return {name: int(count) for name, count in column.value_counts(sort=False).items() if name and count}


def check_images(
    frames: Frames, *, error_table_path: Path | None = None, progress: Progress = SILENT
) -> dict[str, Any]:
    """Return the image sizes of `frames` and their unreadable images, as `nas data --json` prints them.

    Above `DECODE_LIMIT` frames, only those with digest 0 are checked. With `error_table_path`, every image is decoded,
    and all unreadable ones are written to that file, in the columns `path` and `problem`.

    Returns:
        `absent` (whether the images are missing altogether), `decoded` and `bad` (frame counts), `sizes` (frame
        counts by "WxH") and `first_bad` (error text by path, for the first `_MAX_LISTED_IMAGES`).

    Raises:
        UserError: `error_table_path` is not a table's name, or is a file of the user's.
    """
    if error_table_path:
        check_output_file(error_table_path, option="--bad-images")
    paths = frames.table["path"]
    if are_images_absent(paths) and not error_table_path:
        return {"absent": True, "decoded": 0, "sizes": {}, "bad": len(paths), "first_bad": {}}
    if exceeds_decode_limit(paths) and not error_table_path:  # loading has just read those that have a digest
        paths = paths[frames.table["digest"] == 0]
    records, errors = read_digest_records(paths, decode_every_image=bool(error_table_path), progress=progress)
    unreadable = pd.DataFrame({"path": paths.take(list(errors)), "problem": list(errors.values())})
    if error_table_path:
        write_table(unreadable, error_table_path)
    decoded = records[records["width"] > 0]
    sizes = pd.DataFrame({name: decoded[name] for name in ("width", "height")}).value_counts()
    return {
        "absent": set(errors.values()) == {"missing"} and len(errors) == len(frames),
        "decoded": len(decoded),
        "sizes": {f"{width}x{height}": int(count) for (width, height), count in sizes.items()},
        "bad": len(unreadable),
        "first_bad": dict(unreadable.head(_MAX_LISTED_IMAGES).itertuples(index=False)),
    }


def write_contact_sheet(frames: Frames, path: Path) -> None:
    """Write an image to `path` with a row of `frames` for each class, as the network sees them, test frames excluded.

    Raises `UserError` if `path` is not a .png or .jpg name or is a file of the user's, or if the images are absent.

    A row has up to `_SHEET_COLUMNS` evenly spaced frames, and a task has up to `_MAX_SHEET_CLASSES` rows.
    """
    paths = frames.table["path"]
    check_output_file(path, suffixes=(".png", ".jpg", ".jpeg"), option="--sheet")
    if are_images_absent(paths):
        raise UserError(f"{path}: there are no images to draw; unpack them next to their labels")
    is_development = (frames.table["split"] != "test").to_numpy()
    rows_by_title = {
        f"{task.name}\n{name}": np.flatnonzero(is_development & (frames.labels(task.name) == index))
        for task in frames.tasks
        for index, name in enumerate(task.classes[:_MAX_SHEET_CLASSES])
    } or {"unlabelled": np.flatnonzero(is_development)}
    sheet = Image.new("RGB", (_CAPTION_PX + _SHEET_COLUMNS * _CELL_PX, len(rows_by_title) * _CELL_PX), "white")
    draw = ImageDraw.Draw(sheet)
    for row_index, (title, rows) in enumerate(rows_by_title.items()):
        top = row_index * _CELL_PX
        caption = f"{title}\n{len(rows):,} {'simulated ' if frames.simulated else ''}frames"
        draw.text((8, top + 20), caption, fill="black", font_size=14)
        sampled_rows = rows[np.linspace(0, len(rows) - 1, min(_SHEET_COLUMNS, len(rows))).astype(int)]
        render_tile = partial(prepare_input, size=(_TILE_PX, _TILE_PX), sensor=frames.sensor, framing=frames.framing)
        tiles = map_images(render_tile, paths.take(sampled_rows), as_displayed=frames.framing.as_displayed)
        for column, tile in enumerate(tiles):
            left = _CAPTION_PX + column * _CELL_PX
            if isinstance(tile, ImageError):
                draw.text((left + 12, top + 40), "unreadable", fill="red", font_size=14)
            else:
                sheet.paste(tile, (left, top))
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG" if path.suffix.lower() == ".png" else "JPEG")
    write_atomic(path, buffer.getvalue())
    register_output_file(path)
