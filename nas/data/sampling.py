"""Subsampling: a class-balanced training sample, a weighted validation sample, and unlabelled frames for a teacher."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from nas.data.digests import add_digests, read_pixel_digests
from nas.data.frames import UNLABELLED_STUDY, UNNAMED_STUDY, Frames, get_label_column
from nas.data.leakage import add_study_hints, match_held_out_ids, match_held_out_images
from nas.data.load import read_frames
from nas.data.names import format_names
from nas.data.options import DataOptions
from nas.data.pixels import read_valid_records
from nas.data.video import is_video
from nas.errors import UserError
from nas.messages import Message
from nas.progress import SILENT, Progress
from nas.task import ALARM, ORDERED, UNKNOWN, find_task

PAPER_TRAINING_FRAMES = 80_000
PAPER_VALIDATION_FRAMES = 21_500
SHORT_ORGANS = ("mouth", "esophagus")  # the capsule passes them in seconds, so they have few frames
MAX_STUDY_FRACTION = 0.1  # of the sampled anomalies; higher if fewer than 20 studies have any
_MIN_STUDY_LIMIT = 500  # that fraction never limits a study to fewer anomalous frames than this
_TRANSITION_RADIUS = 16  # frames kept before and after an organ transition, as far as `max_frames` allows


def sample_training_frames(
    frames: Frames, *, seed: int, max_frames: int = PAPER_TRAINING_FRAMES, min_frames: int = 10_000
) -> Frames:
    """Return a class-balanced sample of at most `max_frames` of `frames`, in their order, drawn with `seed`.

    As in the paper, it takes mouth and esophagus frames (up to half of `max_frames`), anomalous frames evenly over
    findings and studies, with a cap per study, and as many normal frames as anomalous ones. Further normal frames are
    added to reach `min_frames`. Frames without an anomaly label fill the remainder, evenly over their classes.

    `frames` is returned unchanged if it exceeds neither `min_frames` nor `max_frames`.
    """
    if len(frames) <= min(min_frames, max_frames):
        return frames
    rng = np.random.default_rng(seed)
    studies = pd.factorize(frames.table["study"])[0]
    anomaly_labels = _get_kind_labels(frames, ALARM)
    is_anomalous = anomaly_labels == 1
    is_unlabelled = anomaly_labels == UNKNOWN
    is_kept = np.zeros(len(frames), bool)

    def draw_frames(candidates: np.ndarray, strata: np.ndarray, target_count: int) -> None:
        """Set `is_kept` for random frames of the mask `candidates`, until `target_count` of them are kept.

        They are drawn evenly over `strata` and then over studies, and the total never exceeds `max_frames`.

        `candidates` (boolean) and `strata` (integer codes) have one entry per frame. `target_count` includes the
        candidates that are already kept.
        """
        rows = np.flatnonzero(candidates & ~is_kept)
        count = min(target_count - (candidates & is_kept).sum(), max_frames - is_kept.sum())
        for stratum_rows, stratum_quota in _allocate_evenly(_group_rows(rows, strata), count):
            for study_rows, quota in _allocate_evenly(_group_rows(stratum_rows, studies), stratum_quota):
                is_kept[rng.choice(study_rows, quota, replace=False)] = True

    one_stratum = np.zeros(len(frames), int)
    draw_frames(_find_short_organs(frames), one_stratum, max_frames // 2)
    # Frames without an anomaly label, such as a second data set's, get up to half of the sample.
    labelled_count = max_frames - min(max_frames // 2, int(is_unlabelled.sum()))
    is_eligible = _limit_per_study(is_anomalous, studies, labelled_count // 2, rng) | (is_kept & is_anomalous)
    draw_frames(is_eligible, _get_rarest_findings(frames), labelled_count // 2)
    anomaly_count = int((is_kept & is_anomalous).sum())
    draw_frames(anomaly_labels == 0, one_stratum, max(anomaly_count, min(min_frames, labelled_count) - anomaly_count))
    draw_frames(is_unlabelled, _factorize_rows([frames.labels(task.name) for task in frames.tasks]), max_frames)
    return frames.take(is_kept)


def sample_balanced_validation(frames: Frames, *, seed: int, max_frames: int = PAPER_VALIDATION_FRAMES) -> Frames:
    """Return the paper's validation set: up to `max_frames` of `frames`, balanced 1:1 with `seed`, unweighted."""
    return sample_training_frames(frames, seed=seed, max_frames=max_frames, min_frames=0)


def sample_validation_frames(frames: Frames, *, max_frames: int) -> Frames:
    """Return at most `max_frames` of `frames`, in order, with weights that reproduce the class counts of all.

    Frames are stratified by study and labels, and each stratum is sampled at even steps. The frames around organ
    transitions, which determine the decoder's score, take up to a third of `max_frames`. If all of `frames` fit, it is
    returned unchanged.
    """
    if len(frames) <= max_frames:
        return frames
    studies = pd.factorize(frames.table["study"])[0]
    classes = _factorize_rows([frames.labels(task.name) for task in frames.tasks])
    is_required = _find_transition_frames(frames, studies, max_frames // 3)
    # If there are too many strata, they are merged: first across studies, and then across classes too.
    for keys in ([studies, classes, is_required], [classes, is_required], [np.zeros_like(studies)]):
        strata = _factorize_rows(keys)
        sizes = np.bincount(strata)
        minimums = np.where(np.bincount(strata, is_required) == sizes, sizes, 1)
        if minimums.sum() <= max_frames:
            break
    # Studies count equally in the score, and the square root favours the small classes that dominate macro-F1's error.
    priorities = np.sqrt(np.bincount(strata, 1 / np.bincount(studies)[studies]))
    quotas = _allocate_proportionally(priorities, minimums, sizes, max_frames)
    sample_strata = np.repeat(np.arange(len(sizes)), quotas)
    steps = np.arange(len(sample_strata)) - (np.cumsum(quotas) - quotas)[sample_strata]
    offsets = (2 * steps + 1) * sizes[sample_strata] // (2 * quotas[sample_strata])
    rows = np.sort(np.argsort(strata, kind="stable")[(np.cumsum(sizes) - sizes)[sample_strata] + offsets])
    weights = np.bincount(strata, frames.table["weight"]) / quotas
    sample = frames.take(rows)
    return replace(sample, table=sample.table.assign(weight=weights[strata[rows]]))


def sample_unlabelled_frames(
    paths: Sequence[Path],
    frames: Frames,
    train: Frames,
    *,
    max_frames: int,
    seed: int,
    skip_bad: bool = False,
    progress: Progress = SILENT,
) -> Frames:
    """Sample frames for a teacher to label, none of them from a validation or test study.

    Args:
        paths: Where to read the unlabelled frames.
        frames: The labelled, split data.
        train: Its training sample, whose images are not sampled again.
        max_frames: The maximum size of the sample.
        seed: The seed of the sample.
        skip_bad: Whether to drop unreadable images.
        progress: Receives the progress of reading the images.

    Returns:
        The sample, with only `path`, `digest` and UNKNOWN labels for the tasks of `frames`.

    Raises:
        UserError: No frame is left, or an image is unreadable and `skip_bad` is not set.
    """
    options = DataOptions().with_sensor(frames.sensor)
    sources = [read_frames([path], options, tasks=()) for path in paths]
    tables = [add_study_hints(source.table, path) for source, path in zip(sources, paths, strict=True)]
    table = pd.concat(tables, ignore_index=True)
    is_held_out = match_held_out_ids(table, frames)
    excluded_count = is_held_out.sum()
    rows = np.flatnonzero(~is_held_out & ~table["path"].isin(train.table["path"]).to_numpy())
    sample = Frames(table, ()).take(np.sort(np.random.default_rng(seed).permutation(rows)[:max_frames]))
    if len(sample):
        sample = add_digests(sample, skip_bad=skip_bad, progress=progress)
        sample.table["digest"] = read_valid_records(sample.table["path"])["digest"]
        is_held_out = match_held_out_images(sample.table, frames, progress)
        excluded_count += is_held_out.sum()
        sample = sample.take(~is_held_out & ~sample.table["digest"].isin(read_pixel_digests(train.table["path"])))
    if not len(sample):
        raise UserError(
            f"--unlabelled {format_names(paths)}: every frame is already in the training data, or belongs to a "
            "validation or test study; pass other patients' frames, or omit the option"
        )
    excluded = f", and excluded {excluded_count:,} of validation or test studies" if excluded_count else ""
    text = f"Sampled {len(sample):,} of {len(table):,} unlabelled frames{excluded}."
    sample = sample.add_warnings(Message("unlabelled_sampled", text))
    if (sample.table["study"] == UNNAMED_STUDY).any() or any(is_video(path.name) for path in paths):
        text = (
            "The unlabelled frames have no study ids, so only their paths and pixels could be checked against the "
            "validation and test studies. A manifest with a `study` column lets every one be checked."
        )
        sample = sample.add_warnings(Message("unlabelled_without_ids", text))
    labels = {get_label_column(task.name): UNKNOWN for task in frames.tasks}
    ids = pd.concat([source.ids for source in sources])
    ids = ids[ids["study"].isin(sample.table["study"].unique())].assign(study=UNLABELLED_STUDY)
    return Frames(sample.table[["path", "digest"]].assign(**labels), frames.tasks, warnings=sample.warnings, ids=ids)


def append_frames(train: Frames, unlabelled: Frames) -> Frames:
    """Return the frames of `train`, followed by those of `unlabelled`."""
    table = pd.concat([train.table, unlabelled.table], ignore_index=True)
    return replace(train, table=table, ids=pd.concat([train.ids, unlabelled.ids], ignore_index=True))


def _get_kind_labels(frames: Frames, kind: str) -> np.ndarray:
    """Return each frame's class index in the task of this `kind`, or UNKNOWN for every frame if there is none."""
    return frames.labels(task.name) if (task := find_task(frames.tasks, kind)) else np.full(len(frames), UNKNOWN)


def _factorize_rows(columns: list[np.ndarray]) -> np.ndarray:
    """Return a code for each row of the integer `columns`: equal for equal rows, in order of first appearance."""
    table = pd.DataFrame(dict(enumerate(columns)))
    return table.groupby(list(table), sort=False).ngroup().to_numpy()


def _group_rows(rows: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
    """Return `rows` grouped by `keys[rows]`, in ascending order of the key.

    `rows` are frame indices, and `keys` has an integer code per frame. Each group keeps the order of `rows`.
    """
    rows = rows[np.argsort(keys[rows], kind="stable")]
    return np.split(rows, np.flatnonzero(np.diff(keys[rows])) + 1) if len(rows) else []


def _find_short_organs(frames: Frames) -> np.ndarray:
    """Return a mask of the `frames` labelled as one of `SHORT_ORGANS`. It is all False without an ordered task."""
    organs = task.classes if (task := find_task(frames.tasks, ORDERED)) else ()
    short_indices = [index for index, name in enumerate(organs) if name in SHORT_ORGANS]
    return np.isin(_get_kind_labels(frames, ORDERED), short_indices)


def _get_rarest_findings(frames: Frames) -> np.ndarray:
    """Return a code for each frame's rarest finding, so that a frame with a polyp and blood is sampled as a polyp."""
    codes, texts = pd.factorize(frames.table["findings"])
    totals: Counter[str] = Counter()
    for text, count in zip(texts, np.bincount(codes), strict=True):
        totals.update(dict.fromkeys(text.split("|"), count))
    return pd.factorize(pd.Series([min(text.split("|"), key=totals.__getitem__) for text in texts]))[0][codes]


def _allocate_evenly(groups: list[np.ndarray], total: int) -> list[tuple[np.ndarray, int]]:
    """Return (group, quota) for each of `groups`, dividing `total` equally, with no quota above its group's size.

    Each group is an array of frame indices, and the order of `groups` is kept. What a small group cannot use goes to
    the larger ones. A negative `total` counts as 0.
    """
    quotas = [0] * len(groups)
    remaining = max(total, 0)
    for allocated_count, index in enumerate(np.argsort([len(group) for group in groups], kind="stable")):
        quotas[index] = min(len(groups[index]), remaining // (len(groups) - allocated_count))
        remaining -= quotas[index]
    return list(zip(groups, quotas, strict=True))


def _limit_per_study(mask: np.ndarray, studies: np.ndarray, target_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a copy of the frame `mask`, thinned with `rng` so that no single study dominates it.

    Each study keeps at most `max(MAX_STUDY_FRACTION, 2 / studies in the mask)` of the sample, whose size is the smaller
    of `target_count` and the thinned total. No study is cut below `_MIN_STUDY_LIMIT` frames.

    `mask` (boolean) and `studies` (the integer code of the recording) have one entry per frame. `target_count` is the
    requested number of frames.
    """
    groups = _group_rows(np.flatnonzero(mask), studies)
    sizes = np.array([len(group) for group in groups], int)
    fraction = max(MAX_STUDY_FRACTION, 2 / max(len(groups), 1))
    limit = sizes.sum()
    while limit > (lower := max(int(fraction * min(target_count, np.minimum(sizes, limit).sum())), _MIN_STUDY_LIMIT)):
        limit = lower
    thinned = np.zeros_like(mask)
    for group in groups:
        thinned[rng.choice(group, min(limit, len(group)), replace=False)] = True
    return thinned


def _find_transition_frames(frames: Frames, studies: np.ndarray, max_frames: int) -> np.ndarray:
    """Return a mask of up to `max_frames` frames around the organ transitions, the same number at each.

    Each window extends at most `_TRANSITION_RADIUS` frames each way, within its study; `studies` has each frame's study
    code. The mask is all False if `frames` is not ordered or has no ordered task.
    """
    organs = _get_kind_labels(frames, ORDERED)
    rows = np.flatnonzero(organs != UNKNOWN)
    transitions = rows[1:][(np.diff(organs[rows]) != 0) & (np.diff(studies[rows]) == 0)]
    mask = np.zeros(len(frames), bool)
    if frames.ordered and len(transitions):
        radius = min(_TRANSITION_RADIUS, max_frames // (2 * len(transitions)))
        windows = (transitions[:, None] + np.arange(-radius, radius)).clip(0, len(frames) - 1)
        mask[windows[studies[windows] == studies[transitions, None]]] = True
    return mask


def _allocate_proportionally(weights: np.ndarray, minimums: np.ndarray, maximums: np.ndarray, total: int) -> np.ndarray:
    """Return integer quotas in proportion to the positive `weights`, each clipped to its `minimums` and `maximums`.

    The three arrays and the result have one entry per stratum. Bisection finds the largest scale at which they sum to
    at most `total`. They exceed it only if `minimums` do.
    """
    low = 0.0
    high = float((maximums / weights).max())
    for _ in range(50):
        middle = (low + high) / 2
        if np.clip((middle * weights).astype(int), minimums, maximums).sum() <= total:
            low = middle
        else:
            high = middle
    return np.clip((low * weights).astype(int), minimums, maximums)
