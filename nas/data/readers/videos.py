"""Expanding videos into frames: unlabelled videos, and those whose segments the rows of a manifest label."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from nas.data.frames import (
    LABEL_PREFIX,
    Source,
    concat_tables,
    get_label_column,
    make_categorical,
    make_constant,
    make_path_table,
)
from nas.data.names import ANOMALOUS, NO_FINDING_SPELLINGS, NORMAL, get_natural_key
from nas.data.readers.segments import check_open_segments, compute_frame_ranges
from nas.data.video import VIDEO_SUFFIXES, VideoIndex, read_index
from nas.errors import UserError
from nas.messages import Message
from nas.tables import check_cells
from nas.task import ANOMALY, ORGAN


def read_unlabelled_videos(origin: Path, root: Path, paths: Sequence[str]) -> Source:
    """Return the data set `origin` with every frame of the videos at `paths`, relative to `root`. Each is a study."""
    tables = []
    for name, file in make_path_table(root, paths).itertuples(index=False):
        index = read_index(file := os.path.normpath(file))
        table = _build_frame_table(name, file, index, np.arange(len(index.boundaries_s) - 1))
        study = Path(name).stem if len(paths) == 1 else name
        tables.append(table.assign(study=make_constant(study, len(table))))
    return Source(origin, "video", concat_tables(tables), ordered=True)


def is_video_manifest(cells: pd.DataFrame) -> bool:
    """Return whether a manifest's `cells` list videos. Raises `UserError` if they do, but not as valid segments."""
    is_video = cells["path"].str.lower().str.endswith(VIDEO_SUFFIXES)
    if not is_video.any():
        return False
    is_image = ~is_video & (cells["path"] != "")
    check_cells(cells, "path", is_image, "other rows name videos; list images in a separate manifest")
    for first, second in (("start", "end"), ("start_frame", "end_frame")):
        if (first in cells) != (second in cells):
            raise UserError(
                f"{cells.attrs['path']}: a video's rows take both `{first}` and `{second}`; add or map the other, "
                "or label single frames in a `time` or `frame` column"
            )
    return True


def expand_segments(
    segments: pd.DataFrame, cells: pd.DataFrame, set_columns: Sequence[str], event_columns: Sequence[str]
) -> tuple[pd.DataFrame, list[Message]]:
    """Convert a row for each video segment into a row for each frame that some segment covers.

    Args:
        segments: The parsed rows of the manifest.
        cells: The same rows as text, with their times or frame indices.
        set_columns: The columns in which overlapping segments contribute the union of their labels.
        event_columns: The columns whose labels may last for one frame, unlike an organ.

    Returns:
        The frame table, and a warning if frames are not covered.

    Raises:
        UserError: A video or a time is invalid, or overlapping segments disagree in another column.
    """
    indexes = {file: read_index(file) for file in sorted(segments["path"].unique(), key=get_natural_key)}
    segments = segments.join(compute_frame_ranges(segments, cells, indexes))
    tables = []
    for number, (file, index) in enumerate(indexes.items()):
        rows = segments[segments["path"] == file]
        for column in event_columns:
            labelled = rows[rows[column] != ""]
            check_open_segments(labelled, cells, index, _find_events(labelled[column], is_set=column in set_columns))
        # In each interval between consecutive boundaries, all frames are covered by the same rows.
        boundaries = np.unique(rows[["first", "stop"]])
        covers = (rows[["first"]].to_numpy() <= boundaries[:-1]) & (boundaries[:-1] < rows[["stop"]].to_numpy())
        intervals = np.repeat(np.arange(len(boundaries) - 1), np.diff(boundaries))
        covered = np.flatnonzero(covers.any(axis=0)[intervals])
        table = _build_frame_table(rows["given_path"].iloc[0], file, index, boundaries[0] + covered)
        for column in rows.select_dtypes("category"):
            values = [_merge_cells(rows[mask], column, cells, is_set=column in set_columns) for mask in covers.T]
            table[column] = make_categorical(intervals[covered], values)
        tables.append(table.assign(video=number))
    table = concat_tables(tables)
    # A study that was exported as several videos is numbered continuously, in the order of their names.
    lengths = table.groupby(["study", "video"])["frame"].max() + 1
    offsets = lengths.groupby("study").cumsum() - lengths
    table["frame"] += table.join(offsets.rename("offset"), on=["study", "video"])["offset"]
    uncovered_count = sum(len(index.boundaries_s) - 1 for index in indexes.values()) - len(table)
    warning = Message("uncovered_frames", f"Omitted {uncovered_count:,} video frames that no row covers.")
    return table.drop(columns="video"), [warning] if uncovered_count else []


def _build_frame_table(name: str, file: str, index: VideoIndex, frame_numbers: np.ndarray) -> pd.DataFrame:
    """Return a row for each of `frame_numbers` of the video `file`, with its times from `index`.

    `path` is `file#number`, `given_path` is `name`, and `frame` is the number. The times are `time_s`, `duration_s` and
    `video_end_s`.
    """
    paths = f"{file}#" + pd.Series(frame_numbers).astype("str")
    table = pd.DataFrame({"path": paths, "given_path": name, "frame": frame_numbers})
    return table.assign(
        time_s=index.boundaries_s[frame_numbers],
        duration_s=np.diff(index.boundaries_s).round(6)[frame_numbers],
        video_end_s=index.boundaries_s[-1],
    )


def _find_events(labels: pd.Series, *, is_set: bool) -> pd.Series:
    """Return whether each of the non-empty `labels` is an event, as opposed to normal or unknown."""
    names = labels.astype("str").map(lambda text: text.split("|") if is_set else [text])
    return names.map(lambda parts: not set(parts) <= {*NO_FINDING_SPELLINGS, "?"}).astype(bool)


def _merge_cells(rows: pd.DataFrame, column: str, cells: pd.DataFrame, *, is_set: bool) -> str:
    """Return the value in `column` of overlapping `rows`: their union if `is_set`, and else the one they agree on.

    Empty cells are ignored, and the result is "" if all are. In the anomaly column, a lesion overrides a longer normal
    row that encloses it or labels an organ. Any other conflict raises a `UserError` that names the file of `cells`.
    """
    rows = rows[rows[column] != ""]
    if is_set:
        return "|".join(dict.fromkeys(part for text in rows[column] for part in text.split("|")))
    if column == get_label_column(ANOMALY):
        rows = _drop_background_rows(rows)
    values = rows[column].drop_duplicates()
    if len(values) > 1:
        raise UserError(
            f"{cells.attrs['path']}: rows {values.index[0]} and {values.index[1]} overlap in "
            f"{rows['given_path'].iloc[0]}, and its {column.removeprefix(LABEL_PREFIX)} is {values.iloc[0]!r} in one "
            f"and {values.iloc[1]!r} in the other; correct one, or leave its cell empty"
        )
    return values.iloc[0] if len(values) else ""


def _drop_background_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Drop the normal `rows` that a shorter lesion overrides: those that enclose it, and those that label an organ.

    `rows` are overlapping segments of one video, each from frame `first` up to, but excluding, `stop`.
    """
    labels = rows[get_label_column(ANOMALY)]
    if not (labels == ANOMALOUS).any():
        return rows
    lengths = rows["stop"] - rows["first"]
    lesion = rows.loc[lengths[labels == ANOMALOUS].idxmin()]
    encloses = (rows["first"] <= lesion["first"]) & (rows["stop"] >= lesion["stop"])
    has_organ = rows[get_label_column(ORGAN)] != "" if get_label_column(ORGAN) in rows else False
    return rows[~((labels == NORMAL) & (lengths > lengths[lesion.name]) & (encloses | has_organ))]
