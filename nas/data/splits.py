"""Partitioning by patient: stratified splits, cross-validation folds, and pseudo-studies for data without study ids."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from nas.data.frames import (
    LABEL_PREFIX,
    SPLITS,
    TEST,
    TRAIN,
    UNASSIGNED,
    VAL,
    Frames,
    Source,
    get_split_codes,
    make_categorical,
    map_categories,
)
from nas.data.names import normalise_id
from nas.errors import UserError
from nas.messages import Message
from nas.task import UNKNOWN

TRAINED_COLUMN = "trained"  # optional in a Source: whether a previous network was trained on the frame's patient
TEST_FRACTION = 0.15
PSEUDO_STUDY_COUNT = 20
NO_FOLD = -1
_MIN_SINGLE_FOLD_PATIENTS = 8  # with fewer validation patients, cross-validation is the default
_DEFAULT_FOLD_COUNT = 4
_RESTART_COUNT = 6
_MAX_STEPS = 300
_MAX_STALLED_STEPS = 25
_PROPOSAL_COUNT = 128


def get_patient_splits(source: Source) -> dict[str, str]:
    """Return the split of each patient who has one in `source`, keyed by `normalise_id`."""
    pairs = pd.DataFrame({"patient": source.patients, "split": source.table["split"]}).drop_duplicates()
    return {normalise_id(patient): split for patient, split in pairs.itertuples(index=False) if split}


def assign_splits(
    source: Source, *, seed: int, fixed_splits: Mapping[str, str], final_splits: Mapping[str, str]
) -> Source:
    """Assign a split to every patient who lacks one, stratified by class, finding and device.

    A test split that the data specifies is kept. If every patient has a split but validation or test is empty, it is
    drawn from the training patients.

    A generated test split targets `TEST_FRACTION` of the frames, as does a validation split generated with it. One
    generated alone targets `source.val_fraction`. Patients marked in `TRAINED_COLUMN` are not drawn from training, and
    that column is dropped.

    Args:
        source: The data set, with a `split` column in which "" is unassigned.
        seed: The seed of the random search.
        fixed_splits: The splits that patients have in other data sets, as from `get_patient_splits`.
        final_splits: Those of them that can no longer change. These patients are not drawn from training, and they
            leave it if another data set has drawn them.

    Returns:
        `source`, with a split for every frame.
    """
    table = source.table.drop(columns=TRAINED_COLUMN, errors="ignore")
    patients, patient_ids = pd.factorize(source.patients, sort=True)
    fixed_codes = {key: SPLITS.index(name) for key, name in {**fixed_splits, **get_patient_splits(source)}.items()}
    patient_splits = np.array([fixed_codes.get(normalise_id(name), UNASSIGNED) for name in patient_ids])
    splits = get_split_codes(table)
    splits = np.where(splits == UNASSIGNED, patient_splits[patients], splits)
    final_codes = {key: SPLITS.index(name) for key, name in final_splits.items()}
    final = np.array([final_codes.get(normalise_id(name), UNASSIGNED) for name in patient_ids])[patients]
    splits = np.where(final == UNASSIGNED, splits, final)

    is_present = np.bincount(splits, minlength=4) > 0
    open_splits = [code for code in (VAL, TEST) if not is_present[code] or is_present[[UNASSIGNED, TRAIN]].all()]
    is_movable = (splits == (UNASSIGNED if is_present[UNASSIGNED] else TRAIN)) & (final == UNASSIGNED)
    if TRAINED_COLUMN in source.table and not is_present[UNASSIGNED]:
        is_movable &= np.bincount(patients, source.table[TRAINED_COLUMN])[patients] == 0
    if is_movable.any() and open_splits:
        # Each movable patient is a group, and the other frames form one fixed group for each split.
        keys, groups = np.unique(np.where(is_movable, patients, len(patient_ids) + splits), return_inverse=True)
        group_splits = np.where(keys < len(patient_ids), UNASSIGNED, keys - len(patient_ids))
        fractions = np.zeros(3)
        fractions[open_splits] = TEST_FRACTION if TEST in open_splits else source.val_fraction
        fractions[TRAIN] = 1 - fractions.sum()
        counts, weights = _count_strata(table, groups)
        rng = np.random.default_rng(seed)
        results = [_optimise_split(counts, weights, group_splits, fractions, rng) for _ in range(_RESTART_COUNT)]
        splits = min(results, key=lambda result: result[0])[1][groups]
    splits[splits == UNASSIGNED] = TRAIN
    return replace(source, table=table.assign(split=make_categorical(splits, SPLITS)))


def _count_strata(table: pd.DataFrame, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the frame counts with shape (groups, strata), and each stratum's weight. Stratum 0 is all frames.

    `groups` has the group index of each row of `table`. The other strata are the classes, findings and devices. Stratum
    0 weighs 4; the strata of a label column weigh 2 in total, and those of `findings` and `device` 1 each.
    """
    group_count = groups.max() + 1
    counts = [np.bincount(groups, minlength=group_count)[:, None]]
    weights = [np.array([4.0])]
    for name in [*table.filter(like=LABEL_PREFIX), "findings", "device"]:
        codes, values = pd.factorize(table[name], sort=True)
        value_counts = np.bincount(groups * len(values) + codes, minlength=group_count * len(values))
        indicators = pd.Series(list(values), dtype="str").str.get_dummies("|")  # a frame may have several findings
        if stratum_count := indicators.shape[1]:
            counts.append(value_counts.reshape(group_count, -1) @ indicators.to_numpy())
            weights.append(np.full(stratum_count, (2.0 if name.startswith(LABEL_PREFIX) else 1.0) / stratum_count))
    return np.hstack(counts).astype(float), np.concatenate(weights)


def _optimise_split(
    counts: np.ndarray, weights: np.ndarray, splits: np.ndarray, fractions: np.ndarray, rng: np.random.Generator
) -> tuple[float, np.ndarray]:
    """Assign the groups that are UNASSIGNED in `splits` by local search, and return the cost and each group's split.

    From a random start, each step applies the best of many random moves and swaps. The cost is the squared deviation
    of each stratum of `counts` from the target `fractions`, weighted by `weights`.

    `counts` has shape (groups, strata), and `fractions` is indexed by split code. A stratum that is absent from a split
    with a non-zero fraction adds a large penalty. The search takes at most `_MAX_STEPS`; `splits` is not modified.

    `splits` has a split code per group, and `weights` a value per stratum. `fractions` holds the requested fractions of
    train, val and test, which sum to 1.
    """
    movable = np.flatnonzero(splits == UNASSIGNED)
    open_splits = np.flatnonzero(fractions)
    counts = counts * np.isin(splits, [UNASSIGNED, *open_splits])[:, None]
    # Each stratum is balanced twice: by its frames, and by the groups that contain it.
    amounts = np.hstack([counts, counts > 0])
    amounts /= np.maximum(amounts.sum(axis=0), 1)
    weights = np.tile(weights, 2) * amounts.any(axis=0)
    # A missing stratum costs more than any imbalance: most in training, and then in test.
    absence_penalty = np.array([100.0, 20.0, 25.0])[:, None] * (fractions > 0)[:, None]
    scale = np.where(fractions > 0, 1 / np.maximum(fractions, 1e-9), 0)[:, None]

    def compute_cost(totals: np.ndarray) -> np.ndarray:
        """Return the weighted imbalance plus absence penalties of `totals`, of shape (..., 3 splits, 2 × strata).

        `totals` is the fraction of each stratum that each split holds, first by frames and then by groups. The result
        has shape (...).
        """
        return ((totals - fractions[:, None]) ** 2 * scale + (totals < 1e-12) * absence_penalty).sum(axis=-2) @ weights

    one_hot = np.eye(3)
    splits = splits.copy()
    splits[movable] = rng.choice(3, len(movable), p=fractions)
    totals = one_hot[splits].T @ amounts
    # Groups that hold much of some stratum are proposed most, which finds a rare class among thousands of studies.
    priority = amounts[movable].max(axis=1)
    last_improvement = 0
    for step in range(_MAX_STEPS):
        first = rng.choice(movable, _PROPOSAL_COUNT, p=priority / priority.sum())
        second = rng.choice(movable, _PROPOSAL_COUNT)
        is_swap = rng.random(_PROPOSAL_COUNT) < 0.5
        destinations = np.where(is_swap, splits[second], rng.choice(open_splits, _PROPOSAL_COUNT))
        transferred = amounts[first] - is_swap[:, None] * amounts[second]
        proposals = totals + (one_hot[destinations] - one_hot[splits[first]])[:, :, None] * transferred[:, None]
        costs = compute_cost(proposals)
        best = costs.argmin()
        if costs[best] < compute_cost(totals) - 1e-9:
            if is_swap[best]:
                splits[second[best]] = splits[first[best]]
            splits[first[best]] = destinations[best]
            totals = proposals[best]
            last_improvement = step
        elif step - last_improvement > _MAX_STALLED_STEPS:
            break
    return float(compute_cost(totals)), splits


def choose_fold_count(frames: Frames, trained_mask: np.ndarray | None = None) -> int:
    """Return the default number of cross-validation folds for `frames`, counting the validation split as one.

    It is 1 with at least `_MIN_SINGLE_FOLD_PATIENTS` validation patients. Otherwise it is 1 plus the training patients
    whom a fold may hold out, up to `_DEFAULT_FOLD_COUNT`. Patients with a frame in `trained_mask`, which marks what the
    initial weights were trained on, may not be held out; None excludes nobody.
    """
    if frames.split("val").table["patient"].nunique() >= _MIN_SINGLE_FOLD_PATIENTS:
        return 1
    return min(_DEFAULT_FOLD_COUNT, len(_find_fold_patients(frames, trained_mask)) + 1)


def assign_folds(frames: Frames, fold_count: int, trained_mask: np.ndarray | None = None) -> np.ndarray:
    """Assign the development patients to folds. Fold 0 is the validation split; the others divide the training split.

    Args:
        frames: The split data.
        fold_count: The number of folds, including fold 0.
        trained_mask: A boolean per frame, True if the initial weights were trained on it. No fold above 0 holds the
            patients of those frames. None excludes nobody.

    Returns:
        Each frame's fold. It is NO_FOLD for test frames, and for a patient who is the only one with some class.

    Raises:
        UserError: There are too few training patients for `fold_count`.
    """
    patients = pd.factorize(frames.table["patient"])[0]
    eligible = _find_fold_patients(frames, trained_mask) if fold_count > 1 else pd.Series(dtype=int)
    if fold_count - 1 > len(eligible):
        subject = "training patients" if trained_mask is None else "new training patients"
        raise UserError(f"--folds {fold_count}: the {subject} allow at most {len(eligible) + 1}; pass that or fewer")
    patient_folds = np.full(patients.max() + 1, NO_FOLD)
    patient_folds[eligible.index] = 1 + np.arange(len(eligible)) % max(fold_count - 1, 1)
    # Adjacent pseudo-studies hold near-duplicates, so those of one class form contiguous folds.
    pseudo_studies = eligible[eligible.index.isin(np.unique(patients[frames.pseudo_study_mask]))].sort_index()
    for members in pseudo_studies.groupby(pseudo_studies).groups.values():
        patient_folds[members] = np.sort(patient_folds[members])
    splits = get_split_codes(frames.table)
    return np.select([splits == VAL, splits == TRAIN], [0, patient_folds[patients]], NO_FOLD)


def _find_fold_patients(frames: Frames, trained_mask: np.ndarray | None) -> pd.Series:
    """Return the rarest class of each patient whom a fold may hold out, indexed by patient code.

    The order is by that class and then by frame count, so that round-robin assignment stratifies the folds. It omits
    the only development patient with some class, and any with a frame in `trained_mask` or outside training.

    Patient codes follow first appearance in `frames`. A class is an index into the concatenated classes of all tasks.
    `trained_mask` has a boolean per frame; None excludes nobody.
    """
    patients = pd.factorize(frames.table["patient"])[0]
    splits = get_split_codes(frames.table)
    presence_by_task = []
    for task in frames.tasks:
        is_present = np.zeros((patients.max() + 1, len(task.classes) + 1), bool)
        is_present[patients, np.where(splits == TEST, UNKNOWN, frames.labels(task.name)) + 1] = True
        presence_by_task.append(is_present[:, 1:])
    has_class = np.hstack(presence_by_task)
    patients_with_class = np.where(has_class, has_class.sum(axis=0), np.inf)
    is_excluded = splits != TRAIN if trained_mask is None else (splits != TRAIN) | trained_mask
    is_training_only = np.bincount(patients, is_excluded) == 0
    is_eligible = is_training_only & has_class.any(axis=1) & (patients_with_class.min(axis=1) > 1)
    rarest_class = patients_with_class.argmin(axis=1)
    order = np.lexsort((np.bincount(patients), rarest_class))
    return pd.Series(rarest_class).iloc[order[is_eligible[order]]]


def assign_pseudo_studies(source: Source, duplicate_groups: np.ndarray) -> Source:
    """Return `source`, which has no study ids and is in natural file order, with contiguous blocks as its studies.

    `duplicate_groups` has a group number per frame. The result keeps adjacent files in one split, and also the frames
    that have the same value in `duplicate_groups`.

    Each specified split, and each class if directories hold one class each, gets up to `PSEUDO_STUDY_COUNT` blocks. If
    such classes have no split, their blocks are also assigned to train, val and test, in that order. `frame` becomes
    the row index, `has_pseudo_studies` is set, and warnings are added.
    """
    table = source.table
    studies = np.empty(len(table), object)
    splits = table["split"].to_numpy(object, copy=True)
    is_unsplit = (splits == "").all()
    for (split, class_name), rows in table.groupby([splits, _get_directory_classes(table)]).indices.items():
        blocks = _divide_into_blocks(duplicate_groups[rows])
        block_count = blocks.max() + 1
        names = [f"{class_name} {split} run {block + 1}".strip().replace("  ", " ") for block in range(block_count)]
        studies[rows] = np.array(names)[blocks]
        if class_name and is_unsplit:
            # One class needs no stratification, and three ranges have the fewest boundaries for duplicates to cross.
            test_count = max(1, round(TEST_FRACTION * block_count)) if block_count >= 3 else 0
            splits[rows] = np.repeat(SPLITS, [block_count - 2 * test_count, test_count, test_count])[blocks]
    source = source.assign_columns(
        study=map_categories(pd.Series(studies)), split=map_categories(pd.Series(splits)), frame=np.arange(len(table))
    )
    group_sizes = np.bincount(duplicate_groups)
    if len(sizes := group_sizes[group_sizes > 1]):
        text = (
            f"Found {sizes.sum():,} frames in {len(sizes):,} groups of near-duplicates, the largest of {sizes.max():,}"
        )
        source = source.add_warnings(Message("duplicate_groups", f"{text}. Each group stays in one split."))
    text = (
        "There are no study ids, so contiguous blocks of the file order serve as studies. A patient may still be "
        "in two splits; a manifest with a `study` column prevents that."
    )
    return replace(source, has_pseudo_studies=True).add_warnings(Message("pseudo_studies", text))


def _divide_into_blocks(duplicate_groups: np.ndarray) -> np.ndarray:
    """Return each frame's block. Blocks have about equal sizes, and a group goes to the block of its first frame.

    `duplicate_groups` has each frame's group of near-duplicates. There are at most `PSEUDO_STUDY_COUNT` blocks, from 0.
    """
    groups = pd.factorize(duplicate_groups)[0]
    sizes = np.bincount(groups)
    return pd.factorize((sizes.cumsum() - sizes) * min(PSEUDO_STUDY_COUNT, len(sizes)) // len(groups))[0][groups]


def _get_directory_classes(table: pd.DataFrame) -> np.ndarray:
    """Return each frame's labels as text if every directory holds one class, and otherwise "" for every frame."""
    labels = table.filter(like=LABEL_PREFIX)
    if labels.shape[1]:
        combinations = labels.groupby(list(labels)).ngroup()
        directories = table["path"].str.replace("/[^/]*$", "", regex=True)
        if combinations.groupby(directories).nunique().max() == 1:
            distinct_labels = labels.iloc[np.unique(combinations, return_index=True)[1]]
            names = [" ".join(filter(None, row)) or "unlabelled" for row in distinct_labels.itertuples(index=False)]
            return np.array(names, object)[combinations]
    return np.full(len(table), "", object)
