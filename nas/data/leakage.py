"""The patient invariant: no patient, study, image or near-duplicate is used both to fit a model and to score it.

`nas.data.splits` partitions whole patients. This module enforces the rest: within a data set, between a data set and
the split of a previous run (`SplitRecord`), across cross-validation folds, and for unlabelled frames.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from nas.data.digests import add_digests, exceeds_decode_limit, format_paths, read_pixel_digests
from nas.data.duplicates import find_duplicate_pairs, find_near_duplicates, may_have_duplicates
from nas.data.frames import (
    SPLITS,
    TEST,
    TRAIN,
    UNASSIGNED,
    UNNAMED_STUDY,
    VAL,
    Frames,
    Source,
    format_frame_count,
    get_label_column,
    get_split_codes,
    make_categorical,
)
from nas.data.names import format_names, normalise_id
from nas.data.patients import find_aliases
from nas.data.split_record import SplitRecord
from nas.data.splits import NO_FOLD, TRAINED_COLUMN, assign_folds
from nas.data.verification import NO_RECORD, Verification
from nas.data.video import FRAME_PATH_PATTERN, is_video
from nas.errors import UserError
from nas.messages import Message
from nas.progress import SILENT, Progress
from nas.task import UNKNOWN

SEEN_PATIENTS_EXCLUDED = "seen_patients_excluded"  # the code of the warning of `exclude_seen_patients`
EXCLUDED = -1  # the split code of a frame that may be used in no split
_MAX_SHARED_IMAGES = 2  # how many blank or title frames a new patient may have in common with previous ones
_MIN_MATCHING_IMAGES = 3  # distinct held-out images that identify an unlabelled study; one may be just a black frame


def check_disjoint_splits(manifest_path: Path, table: pd.DataFrame) -> None:
    """Raise `UserError` if `table`, indexed by the rows of `manifest_path`, has a study or patient in two splits."""
    for unit in ("study", "patient"):
        if unit not in table or "split" not in table:
            continue
        pairs = table.loc[table["split"] != "", [unit, "split"]].drop_duplicates()
        if len(conflicts := pairs.loc[pairs[unit].duplicated(), unit].unique()):
            splits = pairs.loc[pairs[unit] == conflicts[0], "split"]
            locations = " and ".join(f"{split} (row {row})" for row, split in splits.items())
            others = f"; so are {format_names(conflicts[1:])}" if len(conflicts) > 1 else ""
            raise UserError(
                f"{manifest_path}: {unit} {conflicts[0]!r} is in {locations}{others}. "
                f"Put each {unit} in one split, or remove the split column to have the split generated"
            )


def check_joined_splits(sources: Sequence[Source], aliases: Sequence[tuple[str, str]]) -> None:
    """Check the patient invariant on the joined table of `sources`, whose patients are linked.

    Studies and `aliases`, the pairs of ids that share images, are linked to their patients, so this covers them too.
    Frames without a split are skipped, as they will get their patient's.

    Raises:
        UserError: A patient is in two splits.
    """
    tables = []
    for source in sources:
        manifest_ids = source.table["patient" if "patient" in source.table else "study"]
        table = pd.DataFrame({"patient": source.patients, "id": manifest_ids, "split": source.table["split"]})
        tables.append(table.drop_duplicates().astype("str").assign(file=str(source.origin)))
    if not tables:
        return
    joined = pd.concat(tables, ignore_index=True).query("split != ''")
    joined["patient"] = joined["patient"].map(normalise_id)
    conflicts = joined[joined.groupby("patient")["split"].transform("nunique") > 1]
    if conflicts.empty:
        return
    first, *others = (rows.drop_duplicates("split") for _, rows in conflicts.groupby("patient", sort=False))
    locations = " and ".join(f"{row.id!r} is in {row.split} ({row.file})" for row in first.itertuples())
    if {normalise_id(name) for pair in aliases for name in pair} & set(first["id"].map(normalise_id)):
        cause, alternative = "they share images, so they are one patient", "remove the shared images from one of them"
    else:
        cause, alternative = "they share a patient or study id", "make the ids of different people differ"
    other_ids = format_names((rows["id"].iloc[0] for rows in others), limit=3)
    more = f" The same applies to {other_ids}." if others else ""
    raise UserError(
        f"column `split`: {locations}, but {cause}.{more} Put each patient in one split, leave `split` empty, "
        f"or {alternative}"
    )


def drop_exact_duplicates(frames: Frames) -> Frames:
    """Return `frames` without those whose digest also occurs in a later split, in the order train, val, test.

    A warning counts the dropped frames. Duplicates within one split and frames with digest 0 are kept. Moving complete
    studies instead would not work: every study has the same black frame somewhere.
    """
    leaked_rows = _find_exact_duplicate_pairs(frames)["first"].to_numpy()
    return _drop_leaked_rows(frames, leaked_rows, "duplicates_dropped", "duplicate")


def _find_exact_duplicate_pairs(frames: Frames) -> pd.DataFrame:
    """Return the row `first` of each of `frames` whose digest occurs in a later split, and such a row as `second`."""
    rows = _find_repeated_images(frames)
    splits = get_split_codes(frames.table)
    digests = frames.table["digest"].to_numpy()
    latest_rows = pd.Series(splits[rows], rows).groupby(digests[rows]).transform("idxmax").to_numpy(np.int64)
    return pd.DataFrame({"first": rows, "second": latest_rows})[splits[rows] < splits[latest_rows]]


def _find_repeated_images(frames: Frames) -> np.ndarray:
    """Return the row indices of the readable `frames` whose digest occurs more than once."""
    digests = frames.table["digest"].to_numpy()
    readable_rows = np.flatnonzero(digests)
    return readable_rows[pd.Index(digests[readable_rows]).duplicated(keep=False)]


def report_label_conflicts(frames: Frames) -> Frames:
    """Return `frames` with a warning for each task in which identical images have different classes."""
    repeated = frames.table.take(_find_repeated_images(frames))
    for task in frames.tasks:
        column = get_label_column(task.name)
        labelled = repeated[repeated[column] != UNKNOWN]
        conflicts = labelled[labelled.groupby("digest")[column].transform("nunique") > 1]
        if conflicts.empty:
            continue
        count = conflicts["digest"].nunique()
        text = f"{count:,} {'image has' if count == 1 else 'images have'} copies with different {task.name} classes."
        examples = conflicts.drop_duplicates(["digest", column]).sort_values("digest", kind="stable")
        paths = format_paths(examples["given_path"], limit=6)
        frames = frames.add_warnings(Message("label_conflicts", text, paths, subject=task.name))
    return frames


def drop_near_duplicates(frames: Frames, progress: Progress = SILENT) -> Frames:
    """Return `frames` without those that have a near-duplicate in a later split, reporting to `progress`.

    For a large data set the check is deferred to `drop_held_out_duplicates`, and a warning says so.
    """
    paths = frames.table["path"]
    if exceeds_decode_limit(paths):
        text = "In a data set this large, only the frames that a search samples are checked for near-duplicates."
        return frames.add_warnings(Message("duplicate_check_deferred", text))
    leaked_rows = _find_near_duplicate_pairs(frames, progress)["first"].to_numpy()
    return _drop_leaked_rows(frames, leaked_rows, "near_duplicates_dropped", "near-duplicate")


def _find_near_duplicate_pairs(frames: Frames, progress: Progress) -> pd.DataFrame:
    """Return the row `first` of each of `frames` with a near-duplicate in a later split, and that row as `second`.

    There are none above `DECODE_LIMIT` frames.
    """
    paths = frames.table["path"]
    if exceeds_decode_limit(paths) or not may_have_duplicates(frames.table):
        return pd.DataFrame({"first": [], "second": []}, dtype=np.int64)
    splits = get_split_codes(frames.table)
    pairs = [_find_row_pairs(paths, splits == split, splits > split, progress) for split in (TRAIN, VAL)]
    return pd.concat(pairs, ignore_index=True)


def _find_row_pairs(
    paths: pd.Series, query_mask: np.ndarray, reference_mask: np.ndarray, progress: Progress
) -> pd.DataFrame:
    """Return near-duplicates as indices into `paths`: `first` is in `query_mask`, and `second` in `reference_mask`."""
    pairs = find_duplicate_pairs(paths[query_mask], paths[reference_mask], progress)
    return pd.DataFrame(
        {"first": np.flatnonzero(query_mask)[pairs[:, 0]], "second": np.flatnonzero(reference_mask)[pairs[:, 1]]}
    )


def find_split_aliases(frames: Frames, progress: Progress = SILENT) -> list[tuple[str, str]]:
    """Return the pairs of patients in different splits of `frames` whose images show that they are one person."""
    if frames.unidentified_mask.all():
        return []
    exact_pairs = _find_exact_duplicate_pairs(frames)
    # `drop_near_duplicates` searches the same frames afterwards, and finds this result in the cache.
    remaining_rows = np.delete(np.arange(len(frames)), exact_pairs["first"])
    remaining = frames.take(remaining_rows) if len(exact_pairs) else frames
    near_pairs = _find_near_duplicate_pairs(remaining, progress)
    near_pairs = pd.DataFrame(remaining_rows[near_pairs.to_numpy()], columns=near_pairs.columns)
    return find_aliases(frames, pd.concat([exact_pairs, near_pairs], ignore_index=True))


def _drop_leaked_rows(frames: Frames, rows: np.ndarray, code: str, noun: str) -> Frames:
    """Return `frames` without the indices `rows`, and with a warning `code` that counts them by split.

    `noun` names the kind of duplicate in its text. If `rows` is empty, `frames` is returned unchanged.
    """
    if not len(rows):
        return frames
    counts = frames.table["split"].take(rows).value_counts()
    split_counts = " and ".join(f"{counts[name]:,} {name}" for name in SPLITS if counts.get(name))
    paths = format_paths(frames.table["given_path"].take(rows).drop_duplicates(), limit=3)
    return frames.drop_rows(
        rows, Message(code, f"Dropped {split_counts} frames with a {noun} in a later split.", paths)
    )


def find_deferred_duplicates(
    frames: Frames, paths: pd.Series, held_out_paths: pd.Series, progress: Progress = SILENT
) -> np.ndarray:
    """Return a mask of the `paths` that have a near-duplicate in `held_out_paths`, both sampled from `frames`.

    It is all False unless `frames` is large, since `drop_near_duplicates` has checked any other data set in full.
    """
    if exceeds_decode_limit(frames.table["path"]) and may_have_duplicates(frames.table):
        return find_near_duplicates(paths, held_out_paths, progress)
    return np.zeros(len(paths), bool)


def drop_held_out_duplicates(
    frames: Frames, train: Frames, progress: Progress = SILENT
) -> tuple[Frames, list[Message]]:
    """Return the sample `train` without near-duplicates of the validation and test `frames`, and any warning.

    It checks only if `frames` exceeds `DECODE_LIMIT`, since loading has checked any smaller data set in full.
    """
    held_out_paths = pd.concat([frames.table["path"][frames.table["split"] == name] for name in ("val", "test")])
    is_duplicate = find_deferred_duplicates(frames, train.table["path"], held_out_paths, progress)
    if not is_duplicate.any():
        return train, []
    text = f"Dropped {is_duplicate.sum():,} training frames with a near-duplicate in validation or test."
    return train.take(~is_duplicate), [Message("near_duplicates_dropped", text)]


def assign_unseen_folds(frames: Frames, fold_count: int, trained_mask: np.ndarray | None) -> np.ndarray:
    """Return the fold of each of `frames`: 0 for validation, 1 to `fold_count` - 1 for training, or NO_FOLD.

    `trained_mask`, a boolean per frame, marks the frames that the initial weights were trained on, or is None if there
    are none. Their patients get NO_FOLD, as do test frames and the only patient with some class. Up to `DECODE_LIMIT`
    frames, so do their near-duplicates in training, and the folds are renumbered if one becomes empty. Raises
    `UserError` if there are too few training patients.
    """
    folds = assign_folds(frames, fold_count, trained_mask)
    paths = frames.table["path"]
    if (
        trained_mask is not None
        and fold_count > 1
        and not exceeds_decode_limit(paths)
        and may_have_duplicates(frames.table)
    ):
        rows = np.flatnonzero(folds > 0)
        folds[rows[find_near_duplicates(paths.take(rows), paths[trained_mask])]] = NO_FOLD
        folds[folds > 0] = 1 + np.unique(folds[folds > 0], return_inverse=True)[1]  # a fold may now be empty
    return folds


def select_fold_training_rows(frames: Frames, folds: np.ndarray, samples: Sequence[Frames]) -> tuple[np.ndarray, ...]:
    """Return, for each fold above 0, the row indices of the concatenated `samples` that its network may train on.

    These are the labelled rows that share no study, image or near-duplicate with the fold. `folds` holds the fold of
    each of `frames`.

    Element `i` of the result is for fold `i + 1`.
    """
    candidates = pd.concat([sample.table[["path", "study", "digest"]] for sample in samples])
    is_labelled = np.concatenate([(sample.get_label_matrix() != UNKNOWN).any(axis=1) for sample in samples])
    rows_by_fold = []
    for fold in range(1, folds.max() + 1):
        held_out = frames.table[folds == fold]
        overlaps = candidates["study"].isin(held_out["study"].unique()) | candidates["digest"].isin(held_out["digest"])
        rows = np.flatnonzero(is_labelled & ~overlaps)
        if may_have_duplicates(held_out):
            rows = rows[~find_near_duplicates(candidates["path"].take(rows), held_out["path"])]
        rows_by_fold.append(rows)
    return tuple(rows_by_fold)


def apply_recorded_split(source: Source, splits_by_path: pd.Series) -> Source:
    """Return `source` with each recorded patient in their recorded split, unless the data specifies another.

    `splits_by_path` has the recorded split code of each frame's patient, indexed by the frame's path. A patient who was
    trained on moves from validation to training, whatever the data specifies, with a warning. Without study ids, each
    frame counts as a patient. The result also has `TRAINED_COLUMN`, which marks the patients who were trained on.
    """
    table = source.table
    patients = pd.factorize(source.patients)[0] if "study" in table else np.arange(len(table))
    recorded = table["path"].map(splits_by_path).fillna(UNASSIGNED).groupby(patients).transform("min").to_numpy(np.int8)
    frame_splits = get_split_codes(table)
    specified = pd.Series(frame_splits).groupby(patients).transform("min").to_numpy()
    # If every patient has a split, any split that the data lacks was drawn from its training patients.
    was_drawn = (specified == TRAIN) & ~np.isin(recorded, frame_splits) & (UNASSIGNED not in specified)
    is_trained_val = (recorded == TRAIN) & (frame_splits == VAL)
    use_recorded = (recorded != UNASSIGNED) & ((specified == UNASSIGNED) | was_drawn | is_trained_val)
    splits = make_categorical(np.where(use_recorded, recorded, frame_splits), (*SPLITS, ""))
    source = source.assign_columns(split=splits, **{TRAINED_COLUMN: recorded == TRAIN})
    if not is_trained_val.any():
        return source
    text = f"Moved {is_trained_val.sum():,} validation frames to training, as their patients were trained on."
    return source.add_warnings(Message("validation_moved_to_training", text))


def drop_seen_duplicates(record: SplitRecord, frames: Frames, progress: Progress) -> Frames:
    """Return `frames` without held-out duplicates and near-duplicates of images that `record` has in an earlier split.

    A warning counts the dropped frames. Near-duplicates are sought only up to `DECODE_LIMIT` frames, and only of
    recorded images that are among `frames`.

    Raises:
        UserError: `frames` hold out a patient whose id `record` has in an earlier split, or more than
            `_MAX_SHARED_IMAGES` or half of whose distinct images it has there. A pseudo-study is no patient.
    """
    table = frames.table
    digests = record.read_digests(frames)
    current = get_split_codes(table)
    recorded = record.get_image_splits(digests)
    is_seen = recorded < current
    images = pd.DataFrame({"all": digests, "seen": pd.Series(digests, dtype="UInt64").where(is_seen)})
    counts = images.groupby(table["patient"]).transform("nunique")
    max_shared_counts = np.minimum(_MAX_SHARED_IMAGES, counts["all"] / 2)
    is_seen_patient = (counts["seen"] > max_shared_counts) & ~frames.pseudo_study_mask
    is_seen_patient |= record.get_id_splits(frames) < current
    if is_seen_patient.any():
        raise UserError(
            f"the data's `split` holds out {format_names(table['patient'][is_seen_patient].unique())}, whom the "
            "previous run trained or validated on; restore their previous split or leave it empty, or if they are "
            "other people, specify ids that the previous run did not use"
        )
    if not exceeds_decode_limit(paths := table["path"]):
        for split in (VAL, TEST):
            is_new = (current == split) & (recorded == UNASSIGNED)
            is_seen[is_new] = find_near_duplicates(paths[is_new], paths[recorded < split], progress)
    if not is_seen.any():
        return frames
    text = f"Dropped {is_seen.sum():,} held-out frames that duplicate a frame that the previous run used."
    return frames.drop_rows(np.flatnonzero(is_seen), Message("seen_duplicates_dropped", text))


def exclude_seen_patients(record: SplitRecord, frames: Frames) -> Frames:
    """Return `frames` without the held-out frames whose image or patient `record` has in an earlier split.

    If any are dropped, the result has the warning `SEEN_PATIENTS_EXCLUDED`.
    """
    is_seen = record.get_recorded_splits(frames) < get_split_codes(frames.table)
    if not is_seen.any():
        return frames
    text = f"Excluded {format_frame_count(frames, is_seen)} from the data's split, as a model has seen them."
    return frames.drop_rows(np.flatnonzero(is_seen), Message(SEEN_PATIENTS_EXCLUDED, text))


def get_splits_with_duplicates(record: SplitRecord, frames: Frames, progress: Progress = SILENT) -> np.ndarray:
    """Return, for each of `frames`, the earliest split code that `record` has for its image or patient.

    An unrecorded frame is UNASSIGNED, or EXCLUDED if it is a near-duplicate of one of `frames` that is recorded in
    training or validation, or if its patient is an alias of a patient who is. Near-duplicates are not sought above
    `DECODE_LIMIT` frames.
    """
    splits = record.get_recorded_splits(frames)
    paths = frames.table["path"]
    if exceeds_decode_limit(paths) or not may_have_duplicates(frames.table):
        return splits
    is_new = splits == UNASSIGNED
    pairs = _find_row_pairs(paths, is_new, splits < TEST, progress)
    aliases = [patient for patient, _ in find_aliases(frames, pairs)]
    splits[pairs["first"]] = EXCLUDED
    splits[is_new & frames.table["patient"].isin(aliases).to_numpy()] = EXCLUDED
    return splits


def find_seen_frames(
    record: SplitRecord | None, frames: Frames, progress: Progress = SILENT
) -> tuple[np.ndarray, Verification]:
    """Find the frames that a model was trained or validated on, by patient id, image or near-duplicate.

    Args:
        record: The model's split record, or None if it has none.
        frames: The frames, whose images are read unless they have digests. Their `split` column is ignored.
        progress: Receives the progress of reading the images.

    Returns:
        A boolean for each frame, which is True if it is seen, and the verification of the other frames.
    """
    if record is None:
        return np.zeros(len(frames), bool), NO_RECORD
    if not frames.table["digest"].any():
        frames = add_digests(frames, skip_bad=False, progress=progress)
    is_seen = get_splits_with_duplicates(record, frames, progress) < TEST
    return is_seen, record.verify_held_out(frames, ~is_seen)


def add_study_hints(table: pd.DataFrame, origin: Path) -> pd.DataFrame:
    """Return the `table` of unlabelled frames read from `origin`, with two columns that may identify their studies.

    `group` is the frame's study, or else its subdirectory, or "". `id_path` is the part of its path that may contain
    a study or patient id; it is "" for an image that has a study id.
    """
    studies = table["study"].astype("str")
    groups = studies.where(studies != UNNAMED_STUDY, _get_directories(table["given_path"]))
    id_paths = (origin.name + "/" + table["given_path"]).where(studies == UNNAMED_STUDY, "")
    if (is_video_frame := _find_video_frames(table["path"])).any():
        videos = _get_directories(table["path"]).str.replace(r"\.\w+$", "/", regex=True)
        root = origin.resolve() if origin.is_dir() else origin.resolve().parent
        short_paths = {video: _shorten_path(video, root) for video in videos[is_video_frame].unique()}
        id_paths = id_paths.mask(is_video_frame, videos.map(short_paths))
    return table.assign(study=studies, group=groups.mask(groups != "", f"{origin}/" + groups), id_path=id_paths)


def match_held_out_ids(table: pd.DataFrame, frames: Frames) -> np.ndarray:
    """Return a mask of the rows of `table`, from `add_study_hints`, that belong to a held-out study of `frames`.

    Rows match by split, file, directory, study id or patient id, or by such an id in their path.
    """
    held_out = frames.table[frames.table["split"] != "train"]
    train = frames.table[frames.table["split"] == "train"]
    names = [*held_out["study"].unique(), *held_out["patient"].unique()]
    names += _get_video_names(names) - _get_video_names(train["study"].unique())
    # With several data sets, studies have a prefix such as `1/`, and an unlabelled frame may belong to any of them.
    ids = {normalise_id(spelling) for name in names for spelling in (name, re.sub(r"^\d+/", "", name))}
    directories = set(_get_directories(held_out["path"]).unique()) - set(_get_directories(train["path"]).unique())
    return (
        table["split"].isin(["val", "test"])
        | table["path"].isin(held_out["path"])
        | _get_directories(table["path"]).isin(directories)
        | table["study"].isin([name for name in table["study"].unique() if normalise_id(name) in ids])
        | table["patient"].isin([name for name in table["patient"].unique() if normalise_id(name) in ids])
        | table["id_path"].isin([path for path in table["id_path"].unique() if _contains_id(path, ids)])
    ).to_numpy(bool)


def match_held_out_images(table: pd.DataFrame, frames: Frames, progress: Progress = SILENT) -> np.ndarray:
    """Return a mask of the rows of `table`, from `add_study_hints`, that match a validation or test frame of `frames`.

    `table` must have pixel digests. The mask selects duplicates and near-duplicates, and every row of each non-empty
    `group` that has at least `_MIN_MATCHING_IMAGES` distinct ones.
    """
    held_out_paths = frames.table["path"][frames.table["split"] != "train"]
    digests = table["digest"]
    is_duplicate = digests.isin(read_pixel_digests(held_out_paths, progress))
    if may_have_duplicates(table):
        is_duplicate |= find_near_duplicates(table["path"], held_out_paths, progress)
    match_counts = digests[is_duplicate].groupby(table["group"][is_duplicate]).nunique()
    matching_groups = set(match_counts.index[match_counts >= _MIN_MATCHING_IMAGES]) - {""}
    return (is_duplicate | table["group"].isin(matching_groups)).to_numpy()


def _contains_id(path: str, ids: set[str]) -> bool:
    """Return whether a directory name in `path` contains one of the normalised `ids`, or its file name starts with one.

    A directory may add words, as in `study 7`. A file name is the id, then a frame number and a suffix.
    """
    *directories, file_words = [normalise_id(part).split() for part in re.split(r"[/\\]", path)]
    spans = [file_words[:end] for end in range(1, len(file_words) - 1)]
    for words in directories:
        spans += [words[start:end] for start in range(len(words)) for end in range(start + 1, len(words) + 1)]
    return any(" ".join(span) in ids for span in spans)


def _shorten_path(directory: str, root: Path) -> str:
    """Return `directory` from the name of `root` onward, or its last two components if it is outside `root`."""
    path = Path(directory).resolve()
    return f"{path.relative_to(root.parent if path.is_relative_to(root) else path.parent.parent).as_posix()}/"


def _get_directories(paths: pd.Series) -> pd.Series:
    """Return the directory of each image in `paths`, and the video file of each video frame."""
    videos = paths.str.replace(FRAME_PATH_PATTERN, r"\1", regex=True)
    return paths.str.replace(r"[/\\]?[^/\\]*$", "", regex=True).mask(_find_video_frames(paths), videos)


def _find_video_frames(paths: pd.Series) -> pd.Series:
    """Return a mask of the `paths` that name a video frame, as `a.mp4#12` does."""
    return paths.str.count(FRAME_PATH_PATTERN) > 0


def _get_video_names(studies: Iterable[str]) -> set[str]:
    """Return the file stem and parent directory name of each study id in `studies` that is named after a video file."""
    return {part for name in studies if is_video(name) for part in name.rpartition(".")[0].split("/")[-2:]}
