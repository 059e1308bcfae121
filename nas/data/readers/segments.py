"""The frames that each row of a video manifest selects, by times or by frame indices."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from nas.data.video import VideoIndex
from nas.tables import check_cells, parse_floats, parse_integers

# The ways in which a row can select frames. It may use only one.
_SELECTORS = (("start", "end"), ("start_frame", "end_frame"), ("time",), ("frame",))
_TIME_COLUMNS = ("start", "end", "time")
_END_OF_VIDEO = "end"  # in the `end` or `end_frame` column
_CLOCK_TIME = re.compile(
    r"(?:(?P<days>\d+) days?,? |1899-12-3[01][ t]|1900-01-(?P<date>0[01])[ t])?"  # as pandas and workbooks write it
    r"(?:(?P<h>\d{1,3}):)?(?P<m>\d{1,4}):(?P<s>[0-5]?\d(?:[.,]\d+)?)\s*(?P<meridiem>[ap]m)?",
    re.IGNORECASE,
)
_TIME_FIX = "write seconds, such as 75.5, or a clock time, such as 0:01:15.5"
_ROUNDING_S = 6e-4  # times are written to the millisecond at best
_END_TOLERANCE_S = 1.0  # a player shows a video's duration in whole seconds


def compute_frame_ranges(
    segments: pd.DataFrame, cells: pd.DataFrame, indexes: Mapping[str, VideoIndex]
) -> pd.DataFrame:
    """Return the frames that each row of a video manifest selects. A row without times or indices selects them all.

    Args:
        segments: The parsed rows, with `path` and `given_path`.
        cells: The same rows as text.
        indexes: Each video's index, by path.

    Returns:
        For each row, the frame indices `first` (inclusive) and `stop` (exclusive), and `is_open`: whether an empty
        cell extends the row to the start or the end of its video.

    Raises:
        UserError: A time or index is invalid, ambiguous or past the video's end, or a row selects no frame.
    """
    cells = cells.assign(**{name: "" for selector in _SELECTORS for name in selector if name not in cells})
    _check_one_selector(cells)
    has_start = (cells[["start", "start_frame"]] != "").any(axis=1)
    has_end = (cells[["end", "end_frame"]] != "").any(axis=1)
    is_point = (cells[["time", "frame"]] != "").any(axis=1)
    for name in ("end", "end_frame"):
        cells[name] = cells[name].mask(cells[name].str.lower() == _END_OF_VIDEO, "")
    frame_times = [indexes[file].boundaries_s for file in segments["path"]]
    frame_counts = np.array([len(times) - 1 for times in frame_times])
    time_ranges = _convert_times(segments, cells, frame_times)
    index_ranges = _parse_index_ranges(segments, cells, frame_counts)
    # Each of the two is the whole video in the rows that use the other.
    first = np.maximum(time_ranges[:, 0], index_ranges[:, 0])
    stop = np.minimum(time_ranges[:, 1], index_ranges[:, 1])
    is_open = ~is_point & ~(has_start & has_end) & ~(has_start & (first == 0))
    is_open &= (has_start | has_end | is_point).any()
    return pd.DataFrame({"first": first, "stop": stop, "is_open": is_open}, segments.index)


def check_open_segments(segments: pd.DataFrame, cells: pd.DataFrame, index: VideoIndex, is_event: pd.Series) -> None:
    """Reject a row that may mark one moment, but that an empty cell would extend to the start or end of its video.

    Args:
        segments: The rows of one video that have a label in some column, with the result of `compute_frame_ranges`.
        cells: The manifest as text.
        index: The video's index.
        is_event: For each of `segments`, whether that label is a lesion or another passing event.

    Raises:
        UserError: An event's row is open, and is neither the first nor the last in a sequence of adjoining rows.
    """
    start_s = pd.Series(index.boundaries_s[segments["first"]], segments.index)
    end_s = pd.Series(index.boundaries_s[segments["stop"]], segments.index)
    tolerance_s = _END_TOLERANCE_S + np.median(np.diff(index.boundaries_s))
    for row in segments.index[is_event & segments["is_open"]]:
        gaps_s = (start_s[row] - end_s.drop(row).max(), start_s.drop(row).min() - end_s[row])
        if any(0 <= gap_s <= tolerance_s for gap_s in gaps_s):
            continue
        columns = [name for selector in _SELECTORS for name in selector if name in cells]
        empty_column = next(name for name in columns if not cells.at[row, name])
        check_cells(
            cells,
            empty_column,
            cells.index == row,
            f"the label would cover {start_s[row]:,.1f} s to {end_s[row]:,.1f} s of {segments.at[row, 'given_path']}. "
            "Write both `start` and `end` (the word `end` is the video's end), or put one frame's time in `time`",
        )


def _check_one_selector(cells: pd.DataFrame) -> None:
    """Raise `UserError` if a row of `cells` has values in the columns of two `_SELECTORS`."""
    is_selected = np.zeros(len(cells), bool)
    for selector in _SELECTORS:
        for name in selector:
            fix = "the row also selects frames by another column; leave one empty, or dismiss it with --ignore-column"
            check_cells(cells, name, is_selected & (cells[name] != ""), fix)
        is_selected |= (cells[list(selector)] != "").any(axis=1).to_numpy()


def _parse_index_ranges(segments: pd.DataFrame, cells: pd.DataFrame, frame_counts: np.ndarray) -> np.ndarray:
    """Return the (rows, 2) ranges in `start_frame`, `end_frame` and `frame`, of videos with `frame_counts` frames.

    Raises `UserError` if an index in `cells` is invalid or too large, or if a range is empty.
    """

    def parse_indices(column: str, default: np.ndarray | int, limits: np.ndarray) -> np.ndarray:
        """Return the indices in `column`, with `default` for an empty cell. None may exceed its row's `limits`."""
        is_empty = (cells[column] == "").to_numpy()
        indices = parse_integers(cells.assign(**{column: cells[column].mask(is_empty, "0")}), column)
        row = (indices > limits).argmax()
        video = f"{segments['given_path'].iloc[row]} has {frame_counts[row]:,} frames"
        check_cells(cells, column, indices > limits, f"{video}, and indices count from 0")
        return np.where(is_empty, default, indices)

    first = parse_indices("start_frame", 0, frame_counts - 1)
    stop = parse_indices("end_frame", frame_counts, frame_counts)
    check_cells(cells, "end_frame", stop <= first, "it is exclusive, so it must be greater than start_frame")
    single = parse_indices("frame", -1, frame_counts - 1)
    return np.where(single[:, None] >= 0, single[:, None] + [0, 1], np.stack([first, stop], axis=1))


def _convert_times(segments: pd.DataFrame, cells: pd.DataFrame, frame_times: list[np.ndarray]) -> np.ndarray:
    """Return the (rows, 2) frame ranges that `start`, `end` and `time` select. `frame_times` has each row's video's.

    A range has the frames that appear from `start` until `end`, and `time` selects the frame that is on screen then.
    Raises `UserError` if a time in `cells` is invalid, ambiguous or past the video's end, or if a range is empty.
    """
    duration_s = np.array([times[-1] for times in frame_times])
    start_s = np.nan_to_num(_parse_seconds(cells, "start"))
    end_s = _parse_seconds(cells, "end")
    point_s = _parse_seconds(cells, "time")
    _check_unambiguous_times(cells, duration_s)
    tolerance_s = np.array([_END_TOLERANCE_S + (times[-1] - times[-2]) for times in frame_times])
    late_masks = {
        "start": start_s >= duration_s,
        "end": end_s > duration_s + tolerance_s,
        "time": point_s >= duration_s,
    }
    for column, is_late in late_masks.items():
        row = is_late.argmax()
        video = f"{segments['given_path'].iloc[row]} ends after {duration_s[row]:,.1f} s"
        fix = "times count from its start, as h:mm:ss. Is it truncated?"
        if cells[column].iloc[row].isdecimal():
            names = "`frame`" if column == "time" else "`start_frame` and `end_frame`"
            fix = f"this column is in seconds. If it holds frame indices, use {names}"
        check_cells(cells, column, is_late, f"{video}; {fix}")
    check_cells(cells, "end", end_s <= start_s, "it must come after start; for one frame, use the `time` column")
    bounds_s = np.stack([start_s, np.nan_to_num(end_s, nan=np.inf)], axis=1) - _ROUNDING_S
    ranges = np.array([times[:-1].searchsorted(bounds) for times, bounds in zip(frame_times, bounds_s, strict=True)])
    check_cells(cells, "start", ranges[:, 0] == ranges[:, 1], f"no frame appears from then until its end; {_TIME_FIX}")
    for row in np.flatnonzero(~np.isnan(point_s)):
        stop = frame_times[row][:-1].searchsorted(point_s[row] + _ROUNDING_S)
        ranges[row] = stop - 1, stop
    return ranges


def _parse_seconds(cells: pd.DataFrame, column: str) -> np.ndarray:
    """Return the times in `column` in seconds, with NaN for an empty cell.

    A cell is a number of seconds or a clock time. A negative or malformed one raises `UserError`.
    """
    is_clock_time = cells[column].str.contains(":", regex=False)
    numbers = cells[column].mask(is_clock_time, "").str.replace(r"(?i)(\d)\s*(s|sec|seconds)$", r"\1", regex=True)
    seconds = parse_floats(cells.assign(**{column: numbers}), column).copy()
    seconds[is_clock_time] = [_parse_clock_time(text) for text in cells.loc[is_clock_time, column]]
    check_cells(cells, column, (cells[column] != "") & ~(seconds >= 0), _TIME_FIX)
    return seconds


def _parse_clock_time(text: str) -> float:
    """Return the clock time `text` in seconds, or NaN if it is invalid.

    The forms are `m:ss` and `h:mm:ss`, with an optional fraction, day prefix and am/pm. With am/pm, two fields are
    `h:mm`.
    """
    if not (match := _CLOCK_TIME.fullmatch(text)) or (match["h"] and int(match["m"]) > 59):
        return np.nan
    parts = [float((match[name] or "0").replace(",", ".")) for name in "hms"]
    if match["meridiem"]:
        parts = parts if match["h"] else [*parts[1:], 0]
        parts[0] = parts[0] % 12 + (12 if match["meridiem"].lower() == "pm" else 0)
    return float(np.dot(parts, [3600, 60, 1])) + 86_400 * int(match["days"] or match["date"] or 0)


def _check_unambiguous_times(cells: pd.DataFrame, duration_s: np.ndarray) -> None:
    """Raise `UserError` if a time in `cells` has two readings. `duration_s` is each row's video's length.

    `1:30` is m:ss in a player and h:mm in a spreadsheet. It is rejected if it fits the video as h:mm, and either all
    such cells do or the video exceeds an hour. In a video that long, `15:30.5` is rejected too, since a spreadsheet
    shows 2:15:30.5 that way.
    """
    seconds_if_hours = {
        column: 60 * np.where(cells[column].str.fullmatch(r"\d+:\d\d"), _parse_seconds(cells, column), 0)
        for column in _TIME_COLUMNS
    }
    fits_as_hours = {column: seconds <= duration_s + 60 for column, seconds in seconds_if_hours.items()}
    is_long = duration_s > 3600
    may_be_hours = is_long | np.all(list(fits_as_hours.values()))
    for column in _TIME_COLUMNS:
        is_ambiguous = (seconds_if_hours[column] > 0) & fits_as_hours[column] & may_be_hours
        check_cells(cells, column, is_ambiguous, "that may be h:mm or m:ss; write h:mm:ss, or seconds")
        is_truncated = is_long & cells[column].str.fullmatch(r"[0-5]?\d:\d\d[.,]\d+")
        check_cells(cells, column, is_truncated, "it may have lost its hours; format the column as h:mm:ss.0")
