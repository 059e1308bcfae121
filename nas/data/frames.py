"""The frame tables: `Source` as a reader returns it, `Frames` once it is split and encoded, and their column helpers.

Text columns are categorical, so that the helpers stay fast at millions of rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import xxhash
from numpy.typing import ArrayLike
from pandas.api.types import union_categoricals

from nas.messages import Message
from nas.sensor import DEFAULT_FRAMING, Framing, Sensor
from nas.task import Task

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
TRAIN, VAL, TEST, UNASSIGNED = range(4)  # split codes; the first three index SPLITS
LABEL_PREFIX = "label:"  # lets a task be named like another column, such as `device` or `weight`
LINKED_PATIENT_COLUMN = "linked_patient"  # optional in a Source: one name for all ids of a patient
FINGERPRINT_DIGEST_COLUMN = "fingerprint_digest"  # optional in Frames: replaces `digest` in the fingerprint
UNLABELLED_STUDY = ""  # in `Frames.ids`: the ids of unlabelled training frames, which have no study in the table
UNNAMED_STUDY = "all"  # the study that `read_frames` assigns to frames without a study id


@dataclass(frozen=True, eq=False)
class Source:
    """One data set as its reader returns it, with labels as text.

    Attributes:
        origin: The manifest, directory or file that was read.
        title: The name of the layout, for messages.
        table: A row for each frame, with `given_path` (as the data spells it) and `path` (absolute). It may have
            `frame` and the categorical `study`, `patient`, `device`, `split`, `findings` and label columns, in which
            "" is unknown. A multi-label cell has `|` before each label, or is `|` for no label. Video frames also
            have `time_s` and `duration_s`.
        ordered: Whether `frame` is the temporal order within each study.
        pathologies: If not None, the anomaly label is derived from `findings`, and these count by default.
        val_fraction: The fraction of the development frames for validation, if the data specifies the test split.
        warnings: What the reader has to report.
        has_pseudo_studies: Whether the data has no study ids, so that `study` holds blocks of the file order.
    """

    origin: Path
    title: str
    table: pd.DataFrame
    ordered: bool = False
    pathologies: tuple[str, ...] | None = None
    val_fraction: float = 0.2
    warnings: tuple[Message, ...] = ()
    has_pseudo_studies: bool = False

    @property
    def patients(self) -> pd.Series:
        """Each frame's linked patient, or else its patient, or its study if the data has no patient ids."""
        return self.table[next(name for name in (LINKED_PATIENT_COLUMN, "patient", "study") if name in self.table)]

    def add_warnings(self, *warnings: Message) -> Source:
        """Return a copy with `warnings` appended."""
        return replace(self, warnings=self.warnings + warnings)

    def assign_columns(self, **columns: object) -> Source:
        """Return a copy whose table has `columns` added or replaced."""
        return replace(self, table=self.table.assign(**columns))


@dataclass(frozen=True, eq=False)
class Frames:
    """Frames with their studies, splits and class indices, sorted by study and then by frame number.

    Attributes:
        table: A row for each frame, with `path` (absolute), `given_path`, `frame`, `weight` (the number of frames
            that it represents), `digest` (of the image; 0 if it was not read), a label column for each task, and the
            categorical `study`, `patient`, `device`, `split` and `findings` ("a|b"). Data with videos also has
            `time_s` and `duration_s`, which are NaN for images.
        tasks: The tasks that have a label column.
        ordered: Whether `frame` is the temporal order within each study.
        simulated: Whether any of the data comes from the simulator.
        warnings: What reading and splitting have to report.
        pseudo_studies: The studies that are only contiguous blocks of the file order.
        has_patient_ids: Whether the data names patients. Otherwise each study is one patient.
        has_file_digests: Whether `digest` is of the file's bytes and not of its pixels, as the data set was large.
        ids: A row for each study that has an id: its name in `table` as `study`, and the `normalise_id` keys of the
            data's own ids as `study_id` and `patient_id`, which is "" if the data names no patient. It may list
            studies that `table` no longer has.
        sensor: The sensor whose capture is simulated when the pixels are read.
        framing: How a frame becomes a network's input when the pixels are read.
    """

    table: pd.DataFrame
    tasks: tuple[Task, ...]
    ordered: bool = False
    simulated: bool = False
    warnings: tuple[Message, ...] = ()
    pseudo_studies: frozenset[str] = frozenset()
    has_patient_ids: bool = False
    has_file_digests: bool = False
    sensor: Sensor | None = None
    framing: Framing = DEFAULT_FRAMING
    ids: pd.DataFrame = field(default_factory=partial(pd.DataFrame, columns=["study", "study_id", "patient_id"]))

    def __len__(self) -> int:
        return len(self.table)

    @property
    def pseudo_study_mask(self) -> pd.Series:
        """A boolean for each frame: True if its study is a pseudo-study, and so does not identify a patient.

        A pseudo-study is a contiguous block of the file order, which substitutes for a missing study id.
        """
        return self.table["study"].isin(self.pseudo_studies)

    @property
    def unidentified_mask(self) -> np.ndarray:
        """A boolean for each frame: True if the data has neither a study id nor a patient id for it."""
        studies = self.table["study"]
        unnamed_studies = [name for name in studies.unique() if name.rpartition("/")[2] == UNNAMED_STUDY]
        return studies.isin([*self.pseudo_studies, *unnamed_studies]).to_numpy()

    def labels(self, task_name: str) -> np.ndarray:
        """Return an int64 copy of each frame's index in the classes of the task `task_name`, or UNKNOWN."""
        return self.table[get_label_column(task_name)].to_numpy(np.int64, copy=True)

    def get_label_matrix(self) -> np.ndarray:
        """Return the int16 class indices (frames, tasks), in the order of `tasks`, with UNKNOWN where unlabelled."""
        return np.stack([self.labels(task.name) for task in self.tasks], axis=1).astype(np.int16)

    def split(self, name: Split) -> Frames:
        """Return the frames of the split `name`. Raises `ValueError` unless it is "train", "val" or "test"."""
        if name not in SPLITS:
            raise ValueError(f"{name!r} is not one of {SPLITS}")
        return self.take((self.table["split"] == name).to_numpy())

    def take(self, indices: ArrayLike) -> Frames:
        """Return the frames at `indices`, in that order. `indices` may also be a boolean mask.

        The table is re-indexed from 0, and unused categories are removed.
        """
        rows = np.asarray(indices)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.int64)
        table = self.table.take(rows).reset_index(drop=True)
        for name in table.select_dtypes("category"):
            table[name] = table[name].cat.remove_unused_categories()
        return replace(self, table=table)

    def drop_rows(self, rows: np.ndarray | list[int], warning: Message) -> Frames:
        """Return the frames without those at the indices `rows`, and with the `warning` that explains why."""
        return self.take(np.delete(np.arange(len(self)), rows)).add_warnings(warning)

    def add_warnings(self, *warnings: Message) -> Frames:
        """Return a copy with `warnings` appended."""
        return replace(self, warnings=self.warnings + warnings)

    def compute_fingerprint(self) -> str:
        """Return a digest that changes with any label, split or image, but not with the location of the files.

        It covers `tasks`, `ordered` and all columns but the paths and `video_end_s`, which stored fingerprints lack.
        `patient` counts only if it groups several studies.
        """
        digest = xxhash.xxh3_128(repr((self.tasks, self.ordered)).encode())
        ignored_columns = {"path", "given_path", "video_end_s", FINGERPRINT_DIGEST_COLUMN}
        if not self.has_patient_ids or self.table["patient"].nunique() == self.table["study"].nunique():
            ignored_columns.add("patient")
        for name in sorted(set(self.table) - ignored_columns):
            column = self.table[name]
            if name == "digest":
                column = self.table.get(FINGERPRINT_DIGEST_COLUMN, column)
            if isinstance(column.dtype, pd.CategoricalDtype):
                codes, values = pd.factorize(column)
                digest.update(repr(list(values)).encode())
                digest.update(codes.astype(np.int64).tobytes())
            else:
                digest.update(column.to_numpy().tobytes())
        return digest.hexdigest()


def get_label_column(task_name: str) -> str:
    """Return the name of the column that holds the labels of the task `task_name`."""
    return LABEL_PREFIX + task_name


def get_split_codes(table: pd.DataFrame) -> np.ndarray:
    """Return a new int8 array with the split code of each row of `table`: TRAIN, VAL, TEST or UNASSIGNED (0 to 3)."""
    return table["split"].cat.set_categories([*SPLITS, ""]).cat.codes.to_numpy(copy=True)


def format_frame_count(frames: Frames, mask: np.ndarray) -> str:
    """Return a phrase such as "3 frames of 1 study" for the `frames` that `mask` selects."""
    studies = frames.table["study"][mask]
    frame_noun = "frame" if len(studies) == 1 else "frames"
    study_noun = "study" if studies.nunique() == 1 else "studies"
    return f"{len(studies):,} {frame_noun} of {studies.nunique():,} {study_noun}"


def make_categorical(codes: np.ndarray, names: Sequence[str]) -> pd.Categorical:
    """Return the categorical column `names[codes]`. `names` may have duplicates."""
    merged_codes, categories = pd.factorize(pd.Index(names, dtype="str"))
    return pd.Categorical.from_codes(merged_codes.astype(np.int32)[codes], categories)


def map_categories(column: pd.Series, function: Callable[[str], str] = str) -> pd.Categorical:
    """Return `column` as a categorical, with `function` applied once to each distinct value."""
    codes, values = pd.factorize(column)
    return make_categorical(codes, [function(value) for value in values])


def make_constant(value: str, row_count: int) -> pd.Categorical:
    """Return a categorical column that repeats `value` in `row_count` rows."""
    return make_categorical(np.zeros(row_count, np.int8), [value])


def concat_tables(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Return the rows of all `tables`. Where a table lacks a column, it is "" if categorical and otherwise NaN."""
    columns = {}
    for name in dict.fromkeys(name for table in tables for name in table):
        is_categorical = any(isinstance(table[name].dtype, pd.CategoricalDtype) for table in tables if name in table)
        make_missing = partial(make_constant, "") if is_categorical else partial(np.full, fill_value=np.nan)
        parts = [table[name] if name in table else pd.Series(make_missing(len(table))) for table in tables]
        columns[name] = union_categoricals(parts) if is_categorical else pd.concat(parts, ignore_index=True)
    return pd.DataFrame(columns, copy=False)


def make_path_table(root: Path, paths: pd.Series | Sequence[str]) -> pd.DataFrame:
    """Return the `given_path` and `path` columns for `paths`, absolute or relative to `root`, with either slash."""
    original = pd.Series(paths, dtype="str")
    posix = original.str.replace("\\", "/", regex=False).str.removeprefix("./")
    is_absolute = posix.str.match(r"/|[A-Za-z]:/")
    absolute = f"{root.as_posix().rstrip('/')}/" + posix
    if is_absolute.any():
        absolute = absolute.mask(is_absolute, posix)
    return pd.DataFrame({"given_path": original, "path": absolute})
