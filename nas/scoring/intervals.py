"""Confidence intervals and paired comparisons, from a stratified bootstrap over patients."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtr, stdtrit

from nas.cost.budget import Metric
from nas.scoring.metrics import SUPPORT, average_tasks, score_resamples
from nas.scoring.records import Comparison, Evaluation, Interval, StudyCounts

RESAMPLE_COUNT = 2000
MIN_PATIENTS_PER_TASK = 10
MIN_PATIENTS_PER_CLASS = 3
MAX_ROWS = 100  # more patients than this are resampled in about this many groups, which keeps front.json small
_STUDY_SCORE_STD = 0.06  # approximately, of the score difference between two equally good networks on one real study
_MIN_DISTANCE_TO_BOUND = 1e-3  # of a score from 0 and 1, at which its logit is taken


class _Bounds(NamedTuple):
    """An interval that is not clipped to the range of its statistic, and t times that statistic's standard error."""

    low: float
    high: float
    half_width: float


def build_bootstrap_counts(
    counts: Mapping[str, np.ndarray], devices: Sequence[str], digest: str, metric: Metric, weights: Mapping[str, float]
) -> StudyCounts:
    """Return the input of the bootstrap: the labelled patients' counts, rounded to 6 significant digits.

    Patients without any label are dropped, and more than MAX_ROWS patients are summed into about MAX_ROWS rows. Each
    row has a stratum, which depends on the labels and the capsule system but not on the predictions.

    Args:
        counts: By task, counts of shape (patients, count kinds, classes).
        devices: The capsule system of each patient.
        digest: The digest of the labels.
        metric: The metric of the score.
        weights: The weight of each task in the score.
    """
    class_masks = [task_counts[:, SUPPORT] > 0 for task_counts in counts.values()]
    patients = np.flatnonzero(np.hstack(class_masks).any(axis=1))
    strata = _assign_strata([mask[patients] for mask in class_masks], [devices[index] for index in patients.tolist()])
    patient_rows, row_strata = _assign_rows(strata)
    tasks = {}
    for name, task_counts in counts.items():
        row_counts = np.zeros((len(row_strata), *task_counts.shape[1:]))
        np.add.at(row_counts, patient_rows, task_counts[patients])
        rounded = [float(f"{value:.6g}") for value in row_counts.flat]
        tasks[name] = np.reshape(rounded, row_counts.shape).tolist()
    task_weights = {name: weights[name] for name in tasks}
    return StudyCounts(key=digest, metric=metric, weights=task_weights, strata=row_strata, tasks=tasks)


def estimate_score_noise(study_count: int) -> float:
    """Return the approximate standard error of a score difference between two networks on `study_count` studies.

    It is `_STUDY_SCORE_STD / sqrt(study_count)`, and depends on no data.
    """
    return _STUDY_SCORE_STD / study_count**0.5


def get_tie_margin(validation: Evaluation) -> float:
    """Return the score difference below which two networks tie on `validation`.

    It is 0 for a single fold of at least MIN_PATIENTS_PER_TASK patients, and otherwise the standard error of a score
    difference at that patient count.
    """
    patient_count = validation.patients or validation.studies
    if patient_count >= MIN_PATIENTS_PER_TASK and validation.folds <= 1:
        return 0
    return estimate_score_noise(max(patient_count, 1))


def has_too_few_patients(counts: np.ndarray) -> bool:
    """Return whether one task's per-patient `counts` have too few patients for a reliable interval.

    That is fewer than MIN_PATIENTS_PER_TASK with labels, or fewer than MIN_PATIENTS_PER_CLASS in a class that occurs.
    `counts` has shape (patients, count kinds, classes).
    """
    has_class = counts[:, SUPPORT] > 0
    class_patient_counts = has_class.sum(axis=0)
    rarest_class_count = class_patient_counts[class_patient_counts > 0].min()
    return bool(has_class.any(axis=1).sum() < MIN_PATIENTS_PER_TASK or rarest_class_count < MIN_PATIENTS_PER_CLASS)


def compute_score_intervals(counts: StudyCounts) -> tuple[Interval | None, dict[str, Interval | None]]:
    """Return the 95% interval of the score of `counts`, and of each task's; None where too few patients have labels."""
    if len(counts.strata) < 2:
        return None, dict.fromkeys(counts.tasks)
    scores = _bootstrap_task_scores(counts)
    task_intervals = {name: _compute_score_interval(values, counts, [name]) for name, values in scores.items()}
    return _compute_score_interval(average_tasks(scores, counts.weights), counts, counts.tasks), task_intervals


def compare(first: Evaluation, second: Evaluation) -> Comparison | None:
    """Return the score of `first` minus that of `second`, with an interval from a paired bootstrap.

    The result is None unless both were scored on the same frames, with the same metric and task weights.
    If one has only some of the other's tasks, both are scored on those.

    It is also None if either has no score or no bootstrap counts. Only its `interval` is None if there are too few
    patients to resample.
    """
    if first.score is None or second.score is None or first.counts is None or second.counts is None:
        return None
    if first.counts.tasks.keys() > second.counts.tasks.keys():
        return compare(_restrict_to_tasks(first, second.counts.tasks), second)
    if first.counts.tasks.keys() < second.counts.tasks.keys():
        return compare(first, _restrict_to_tasks(second, first.counts.tasks))
    if first.counts.model_dump(exclude={"tasks"}) != second.counts.model_dump(exclude={"tasks"}):
        return None
    interval = None
    if len(first.counts.strata) > 1:
        first_scores = average_tasks(_bootstrap_task_scores(first.counts), first.counts.weights)
        second_scores = average_tasks(_bootstrap_task_scores(second.counts), second.counts.weights)
        if bounds := _compute_bounds(first_scores - second_scores, first.counts, first.counts.tasks):
            interval = Interval(low=round(max(bounds.low, -1), 6), high=round(min(bounds.high, 1), 6))
    return Comparison(difference=first.score - second.score, interval=interval, few_studies=first.few_studies)


def _restrict_to_tasks(evaluation: Evaluation, task_names: Iterable[str]) -> Evaluation:
    """Return `evaluation`, which has counts, with the score and the counts of only `task_names`."""
    assert evaluation.counts
    counts = evaluation.counts.restrict_to_tasks(task_names)
    task_scores = {name: evaluation.tasks[name].score for name in counts.tasks}
    score = float(average_tasks(task_scores, counts.weights)) if any(counts.weights.values()) else None
    return evaluation.model_copy(update={"score": score, "counts": counts})


def _assign_strata(class_masks: list[np.ndarray], devices: list[str]) -> np.ndarray:
    """Return each patient's stratum index, from the labelled tasks, the rarest class and the capsule system.

    `class_masks` holds a (patients, classes) presence mask for each task. A patient who is alone in a stratum would be
    in every bootstrap sample and add no variance, so that patient moves to a coarser stratum.
    """
    has_class = np.hstack(class_masks)
    rarest_classes = np.where(has_class, has_class.sum(axis=0), np.inf).argmin(axis=1).tolist()
    has_task = np.stack([mask.any(axis=1) for mask in class_masks], axis=1).tolist()
    keys: list[tuple[Hashable, ...]] = list(zip(map(tuple, has_task), rarest_classes, devices, strict=True))
    for key_length in (2, 1, 0):
        sizes = Counter(keys)
        keys = [key if sizes[key] > 1 else key[:key_length] for key in keys]
    sizes = Counter(keys)
    if sizes[()] == 1:
        keys[keys.index(())] = sizes.most_common(1)[0][0]
    stratum_indices = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    return np.array([stratum_indices[key] for key in keys])


def _assign_rows(strata: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Return the bootstrap row of each patient and the stratum of each row, given the patients' `strata`.

    Up to MAX_ROWS patients get one row each. More are grouped at random, with a fixed seed, into about MAX_ROWS rows. A
    row never mixes strata, and each stratum then gets at least 2 rows.
    """
    if len(strata) <= MAX_ROWS:
        return np.arange(len(strata)), strata.tolist()
    patient_rows = np.zeros(len(strata), np.int64)
    row_strata: list[int] = []
    rng = np.random.default_rng(0)
    for stratum, size in enumerate(np.bincount(strata).tolist()):
        row_count = max(2, size * MAX_ROWS // len(strata))
        patient_rows[strata == stratum] = len(row_strata) + rng.permutation(size) % row_count
        row_strata += [stratum] * row_count
    return patient_rows, row_strata


@lru_cache(maxsize=64)  # a report compares every pair of a run's networks
def _bootstrap_task_scores(counts: StudyCounts) -> dict[str, np.ndarray]:
    """Return each task's score on the original sample, on the stratified samples, and on the unstratified ones.

    There are RESAMPLE_COUNT samples of each kind. The stratified ones keep every class, but omit the variance from the
    number of patients who have it. With fewer than MIN_PATIENTS_PER_TASK rows, an unstratified sample would often lack
    a class, so the stratified ones are repeated.

    The seed is fixed, which pairs the samples of two evaluations. The result maps each task's name to an array of shape
    (1 + 2 × RESAMPLE_COUNT,). It is cached, so callers must not modify it.
    """
    rng = np.random.default_rng(0)
    row_count = len(counts.strata)
    stratified = _draw_multiplicities(rng, counts.strata)
    unstratified = stratified
    if row_count >= MIN_PATIENTS_PER_TASK and len(set(counts.strata)) > 1:
        unstratified = _draw_multiplicities(rng, [0] * row_count)
    multiplicities = np.vstack([np.ones(row_count), stratified, unstratified])
    return {name: score_resamples(np.array(rows), multiplicities, counts.metric) for name, rows in counts.tasks.items()}


def _draw_multiplicities(rng: np.random.Generator, strata: Sequence[int]) -> np.ndarray:
    """Return each row's weight in RESAMPLE_COUNT samples from `rng`, of shape (samples, rows), given their `strata`.

    A stratum of n rows gets n - 1 draws, because n draws understate the variance by (n - 1) / n.
    """
    multiplicities = np.empty((RESAMPLE_COUNT, len(strata)))
    for stratum, size in Counter(strata).items():
        draws = rng.multinomial(size - 1, np.full(size, 1 / size), RESAMPLE_COUNT)
        multiplicities[:, np.equal(strata, stratum)] = draws * size / (size - 1)
    return multiplicities


def _compute_bounds(values: np.ndarray, counts: StudyCounts, task_names: Iterable[str]) -> _Bounds | None:
    """Return the 95% interval of the statistic `values[0]`, given its bootstrap `values[1:]`.

    It is the union of a percentile interval and Student's t interval: with few patients, no percentile reaches beyond
    the worst of them. A few patients can also agree by chance, so `_STUDY_SCORE_STD` / patients is added to the
    standard error in quadrature. The degrees of freedom are the rows of `counts` that label any of `task_names`,
    minus their strata; without any, the result is None.
    """
    is_labelled = np.any([np.any(counts.tasks[name], axis=(1, 2)) for name in task_names], axis=0)
    strata = np.array(counts.strata)[is_labelled]
    degrees_of_freedom = len(strata) - len(set(strata))
    if not degrees_of_freedom:
        return None
    estimate = values[0]
    stratified, unstratified = values[1:].reshape(2, -1)
    t_quantile = stdtrit(degrees_of_freedom, 0.975)
    low, high = np.nanquantile(stratified, ndtr([-t_quantile, t_quantile]))
    standard_error = max(np.nanmean((samples - estimate) ** 2) for samples in (stratified, unstratified)) ** 0.5
    radius = t_quantile * np.hypot(standard_error, _STUDY_SCORE_STD / len(strata))
    return _Bounds(np.fmin(low, estimate - radius), np.fmax(high, estimate + radius), t_quantile * standard_error)


def _compute_score_interval(values: np.ndarray, counts: StudyCounts, task_names: Iterable[str]) -> Interval | None:
    """Return the interval of `_compute_bounds` for a score, extended by the t interval on the logit scale.

    A sample that scores too high also varies too little, so an interval must reach further away from the nearer of 0
    and 1. The arguments and the result of None are as for `_compute_bounds`.
    """
    bounds = _compute_bounds(values, counts, task_names)
    if bounds is None:
        return None
    score = np.clip(values[0], _MIN_DISTANCE_TO_BOUND, 1 - _MIN_DISTANCE_TO_BOUND)
    radius = bounds.half_width / (score * (1 - score))
    low = np.fmin(bounds.low, expit(logit(score) - radius))
    high = np.fmax(bounds.high, expit(logit(score) + radius))
    return Interval(low=low.clip(0, 1).round(6), high=high.clip(0, 1).round(6))
