"""The data arguments of the Python API: paths, strings, DataFrames and arrays of frames, all converted to paths."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

from nas.errors import UserError
from nas.files import write_atomic
from nas.settings import normalise_name
from nas.tables import serialise_csv

PATH_ROOT = "path_root"  # the manifest column with the directory that a relative `path` starts from

type PathArgument = str | os.PathLike[str]
type DataSet = PathArgument | pd.DataFrame | np.ndarray
type DataArgument = DataSet | Sequence[DataSet]


def list_paths(paths: PathArgument | Sequence[PathArgument]) -> tuple[Path, ...]:
    """Return one path or string, or a sequence of them, as a tuple of paths with `~` expanded."""
    items = [paths] if isinstance(paths, str | os.PathLike) else paths
    return tuple(Path(path).expanduser() for path in items)


@contextmanager
def open_data(data: DataArgument) -> Iterator[tuple[Path, ...]]:
    """Yield `write_data(data)`, in a temporary directory that only the user can read and that is deleted on exit."""
    with tempfile.TemporaryDirectory(prefix="nas-") as directory:
        yield write_data(data, Path(directory))


def write_data(data: DataArgument, directory: Path) -> tuple[Path, ...]:
    """Return a path for each data set in `data`, writing those that are in memory into `directory`.

    Args:
        data: One data set or a sequence of them. Each is a path, a DataFrame with a manifest's columns, or a uint8
            array of RGB or greyscale frames. A list of single frames is one data set. A DataFrame's relative paths
            start from the working directory.
        directory: Where to write. The files hold real names and pixels. It is created only if it is needed.

    Raises:
        UserError: A data set has another type, or an array has another shape or data type.
    """
    data_sets = list(data) if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    frames = [item for item in data_sets if isinstance(item, np.ndarray) and _is_single_frame(item)]
    if frames and len(frames) == len(data_sets):
        return (_write_frames(frames, directory / "array"),)
    paths: list[Path] = []
    for number, data_set in enumerate(data_sets, 1):
        suffix = f"_{number}" if len(data_sets) > 1 else ""
        if isinstance(data_set, pd.DataFrame):
            paths.append(_write_manifest(data_set, directory / f"dataframe{suffix}.csv"))
        elif isinstance(data_set, np.ndarray):
            paths.append(_write_frames(data_set, directory / f"array{suffix}"))
        elif isinstance(data_set, str | os.PathLike):
            paths += list_paths(data_set)
        else:
            type_name = type(data_set).__name__
            raise UserError(f"data: it is a {type_name}; pass a path, a pandas DataFrame or a NumPy array of frames")
    return tuple(paths)


def _write_manifest(table: pd.DataFrame, path: Path) -> Path:
    """Write `table` as the manifest `path`, and return `path`. Named index levels become columns."""
    index_names = [name for name in table.index.names if name is not None and name not in table.columns]
    table = table.reset_index(index_names).rename(columns=str)
    for name in table.select_dtypes("object", exclude="str"):
        table[name] = table[name].map(_join_labels)
    if PATH_ROOT not in map(normalise_name, table.columns):
        table[PATH_ROOT] = Path.cwd().as_posix()
    write_atomic(path, serialise_csv(table))
    return path


def _join_labels(cell: object) -> object:
    """Return a list, tuple, set or array of labels as a manifest's cell, and any other `cell` unchanged."""
    if isinstance(cell, list | tuple | set | frozenset | np.ndarray):
        return "|".join(sorted(map(str, cell))) or "none"
    return cell


def _is_single_frame(pixels: np.ndarray) -> bool:
    """Return whether `pixels` has the shape (height, width) or (height, width, 1 or 3)."""
    return pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[-1] in (1, 3))


def _write_frames(frames: np.ndarray | list[np.ndarray], directory: Path) -> Path:
    """Write `frames` losslessly into `directory`, named by their indices, and return the path of their manifest."""
    import cv2

    if not len(frames):
        raise UserError("data: the array has no frames; pass at least one")
    directory.mkdir(parents=True, exist_ok=True)
    names = [f"{index}.bmp" for index in range(len(frames))]
    for name, pixels in zip(names, frames, strict=True):
        if pixels.dtype != np.uint8 or not _is_single_frame(pixels) or not pixels.size:
            raise UserError(
                f"data: a frame is {pixels.dtype} of shape {pixels.shape}; pass uint8 values from 0 to 255, "
                "of shape (frames, height, width, 3) in RGB order, or (frames, height, width) for greyscale"
            )
        bgr_pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if pixels.shape[2:] == (3,) else pixels
        _, content = cv2.imencode(".bmp", bgr_pixels)  # it is faster than Pillow's encoder
        (directory / name).write_bytes(content.data)
    write_atomic(directory / "array.csv", serialise_csv(pd.DataFrame({"path": names})))
    return directory / "array.csv"
