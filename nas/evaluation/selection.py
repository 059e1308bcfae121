"""Selecting the frames to score, so that no model with a split record is tested on a patient that it was fitted on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from pathlib import Path

import numpy as np

from nas.data.digests import add_digests
from nas.data.frames import (
    TEST,
    TRAIN,
    UNASSIGNED,
    UNNAMED_STUDY,
    VAL,
    Frames,
    format_frame_count,
    get_label_column,
    get_split_codes,
)
from nas.data.leakage import SEEN_PATIENTS_EXCLUDED, get_splits_with_duplicates
from nas.data.load import read_frames, split_frames
from nas.data.names import format_names
from nas.data.options import DataOptions, build_task_options
from nas.data.readers import read_source
from nas.data.verification import NO_RECORD, Verification
from nas.errors import UserError
from nas.evaluation.model import ModelFile
from nas.messages import Message
from nas.progress import Progress
from nas.scoring.evaluation_results import ScoredSplit

_SPLIT_CODES = {"train": TRAIN, "val": VAL, "test": TEST}


@dataclass(frozen=True)
class FrameSelection:
    """Three disjoint sets of frames, with the reasons for which others were excluded."""

    scored: Frames
    validation: Frames  # for fitting the operating point of a model that has none
    training: Frames  # for fitting the baselines
    exclusions: tuple[Message, ...]
    warnings: tuple[Message, ...]
    verifications: dict[str, Verification]  # of the held-out patients, by model name


def select_frames(
    files: Sequence[ModelFile], data: Sequence[Path], options: DataOptions, split: ScoredSplit, progress: Progress
) -> FrameSelection:
    """Read `data`, and select the frames on which to score the models.

    For "test" and "all", a patient that any model's split record shows in training or validation is excluded for every
    model. "train" and "val" do score such patients. The result also has the training and validation frames that are not
    scored.

    Args:
        files: The models. They determine the tasks that are read, and the patients that are excluded.
        data: The manifests or data sets.
        options: How to read `data`.
        split: The split to score. "all" is every patient that no model has trained or validated on.
        progress: Receives the number of decoded images.

    Raises:
        UserError: `data` cannot be read, or the exports disagree on which findings are anomalies.
    """
    options = _add_model_tasks(files, data, _add_model_anomalies(files, options))
    records = {file.name: file.split_record for file in files if file.split_record}
    merged_record = reduce(or_, records.values()) if records else None
    if split == "all":
        frames = _read_all_frames(data, options, progress)
        split_codes = np.full(len(frames), UNASSIGNED)
        if merged_record:
            frames = add_digests(frames, skip_bad=False, progress=progress)
            split_codes = get_splits_with_duplicates(merged_record, frames, progress)
        is_scored = split_codes >= TEST
    else:
        frames = split_frames(data, options, previous_split=merged_record, drop_seen_patients=True, progress=progress)
        split_codes = get_split_codes(frames.table)
        is_scored = split_codes == _SPLIT_CODES[split]
    exclusions = [warning for warning in frames.warnings if warning.code == SEEN_PATIENTS_EXCLUDED]
    warnings = [warning for warning in frames.warnings if warning.code != SEEN_PATIENTS_EXCLUDED]
    if records and split in ("test", "all"):
        codes_by_model = {name: record.get_recorded_splits(frames) for name, record in records.items()}
        model_codes = np.array(list(codes_by_model.values()))
        earliest_codes = model_codes.min(axis=0)
        is_requested = is_scored | (split == "all") | (model_codes == TEST).any(axis=0)
        is_scored = is_scored & (earliest_codes >= TEST)
        if (is_excluded := is_requested & ~is_scored).any():
            exclusions.append(_describe_exclusion(frames, is_excluded, codes_by_model))
        is_unused = (earliest_codes == UNASSIGNED) & ~is_scored
        if split == "test" and len(records) == len(files) and is_unused.any():
            text = f"No model has seen another {format_frame_count(frames, is_unused)}; --split all scores them too."
            warnings.append(Message("unscored_new_frames", text))
    is_held_out = is_scored if split in ("test", "all") else split_codes == TEST
    verifications = {name: record.verify_held_out(frames, is_held_out) for name, record in records.items()}
    return FrameSelection(
        scored=frames.take(is_scored),
        validation=frames.take((split_codes == VAL) & ~is_scored),
        training=frames.take((split_codes == TRAIN) & ~is_scored),
        exclusions=tuple(exclusions),
        warnings=tuple(warnings),
        verifications={file.name: verifications.get(file.name, NO_RECORD) for file in files},
    )


def _describe_exclusion(frames: Frames, is_excluded: np.ndarray, codes_by_model: dict[str, np.ndarray]) -> Message:
    """Return a message that counts the `frames` in the mask `is_excluded`, and names the models that caused it.

    `codes_by_model` has each model's recorded split code for each frame. A model is named if it trained or validated on
    an excluded frame. If none did, as when only near-duplicates were excluded, all are named.
    Split codes ascend in the order TRAIN, VAL, TEST, UNASSIGNED.
    """
    names = [name for name, codes in codes_by_model.items() if (codes[is_excluded] < TEST).any()]
    text = (
        f"Excluded {format_frame_count(frames, is_excluded)}, which {format_names(names or codes_by_model)} "
        "trained or validated on. Every model is scored on the rest."
    )
    return Message(SEEN_PATIENTS_EXCLUDED, text)


def _read_all_frames(data: Sequence[Path], options: DataOptions, progress: Progress) -> Frames:
    """Read `data`. Frames without study ids are grouped into contiguous blocks, which the bootstrap resamples."""
    frames = read_frames(data, options)
    has_unnamed_study = any(name.rpartition("/")[2] == UNNAMED_STUDY for name in frames.table["study"].cat.categories)
    return split_frames(data, options, progress=progress) if has_unnamed_study else frames


def _add_model_anomalies(files: Sequence[ModelFile], options: DataOptions) -> DataOptions:
    """Return `options` with the findings that the exports among `files` count as anomalies, unless it has its own.

    Raises:
        UserError: The exports disagree, and `options.anomalies` is empty.
    """
    anomalies = {
        file.name: tuple(sorted(file.manifest.anomalies))
        for file in files
        if file.manifest and file.manifest.anomalies is not None
    }
    if len(set(anomalies.values())) > 1 and not options.anomalies:
        details = "; ".join(f"{name}: {', '.join(findings) or 'any pathology'}" for name, findings in anomalies.items())
        raise UserError(f"the exports count different findings as anomalies ({details}); select them with --anomaly")
    return options.with_learned_anomalies(next(iter(anomalies.values()), None))


def _add_model_tasks(files: Sequence[ModelFile], data: Sequence[Path], options: DataOptions) -> DataOptions:
    """Return `options` with those of the models' tasks that `data` has a column for, read as in the models' runs."""
    tasks = [task for file in files for task in file.tasks]
    extended = build_task_options(tasks, options)
    if extended.columns == options.columns:
        return extended
    columns = {name for path in data for name in read_source(path, extended).table}
    return build_task_options(
        [task for task in tasks if {task.column, get_label_column(task.column)} & columns], options
    )
