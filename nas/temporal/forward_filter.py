"""The decoder's fixed-point HMM forward filter, and the estimation of its tables from labelled studies.

The hidden state is the organ. The observation is whether the network's prediction (its top class) changed, and to
what. An unchanged prediction is weak evidence, because a capsule can rest on one misleading view for minutes. That
evidence decays as τ / (τ + age), where τ is fitted to the lengths of error bursts and is small if they have heavy
tails. It is weakened by up to 8 times more in a study whose predictions change less often than in the fitted studies.
Elapsed time never counts against the currently predicted organ.

`c/nas_decoder.c` implements `run_filter` for the firmware, and a test checks that both make identical decisions.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from nas.task import LOGIT_SCALE

BELIEF_ONE = 1 << 30  # a probability of 1
FRACTION_ONE = 1 << 8  # 1 for `resample_probability` and the rate scale
FACTOR_ONE = 1 << 16  # 1 for `logit_factor` and the decay
LOGIT_GAP_BITS = 2  # `logit_factor` has one entry per four steps of an int8 logit
LOGIT_FACTOR_COUNT = 256 >> LOGIT_GAP_BITS
CHANGE_UNIT = 1 << 16  # one change of prediction, in the counters of observed and expected changes
PRIOR_CHANGES = 2 * CHANGE_UNIT  # the pseudo-count at which both counters start
MAX_CHANGES = 256 * CHANGE_UNIT  # both counters are halved at this value, so that they never overflow
MIN_RATE_SCALE = FRACTION_ONE // 8
MAX_AGE = (1 << 16) - 1  # also the largest `decay_frames`
MIN_STUDIES = 3  # the fewest labelled studies to fit on

_MAX_TUNING_FRAMES = 150_000
# Real errors last longer than a first-order chain predicts, so the counted change rates are multiplied by one of these.
_CHANGE_SCALES = (1.0, 0.7, 0.5, 0.35, 0.25, 0.125)
# The power to which the network's probabilities are raised: about 1 / (frames per independent observation).
_EXPONENTS = (0.0, 1 / 256, 1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1.0)
_DEFAULT_CHANGE_SCALE = 0.7
_DEFAULT_EXPONENT_PER_CHANGE_RATE = 0.25
_MAX_LOGIT_PENALTY_NATS = 4.0  # networks are often confidently wrong, so no single frame may exclude an organ
_PRIOR_ERROR_RATE = 0.15
_PRIOR_RUNS = 3.0  # the weight of the prior on changes of prediction, in runs of one prediction
_MIN_PROBABILITY = 2.0**-20
_MAX_CHANGE_PROBABILITY = 0.99
_AGE_BUCKET_COUNT = 17  # ages 0, 1, 2 to 3, 4 to 7 and so on
# Candidates for τ, in mean lengths of an error burst. It is finite even if the bursts look memoryless, because a new
# patient's may be longer than any so far.
_RELATIVE_DECAYS = 2.0 ** np.arange(-4, 4.1, 0.5)


class FilterTables(NamedTuple):
    """The parameters of a `Decoder`, which documents them, with its tables as arrays."""

    initial: NDArray[np.int64]
    transition: NDArray[np.int64]
    emission: NDArray[np.int64]
    change: NDArray[np.int64]
    logit_factor: NDArray[np.int64]
    resample_probability: int
    change_rate: int
    decay_frames: int


def find_study_bounds(study: NDArray) -> NDArray[np.int64]:
    """Return the first row of each contiguous run of codes in `study`, followed by the row count.

    `study` holds the study index of each frame. The i-th study is the rows `result[i]:result[i + 1]`.
    """
    if not len(study):
        return np.zeros(1, np.int64)
    return np.concatenate(([0], np.flatnonzero(study[1:] != study[:-1]) + 1, [len(study)])).astype(np.int64)


@njit(cache=True, nogil=True, error_model="numpy")
def run_filter(
    tables: FilterTables, logits: NDArray[np.int8], bounds: NDArray[np.int64], query_organs: NDArray[np.int8]
) -> tuple[NDArray[np.int8], NDArray[np.int32]]:
    """Filter `logits` with `tables`, restarting at each study of `bounds`. No index is checked.

    `logits` is int8 of shape (frames, organs), in LOGIT_SCALE steps. `bounds` holds the first row of each study,
    followed by the row count. `query_organs` holds one organ index per frame.

    Returns:
        For each frame, the most probable organ, and the belief in that frame's entry of `query_organs`, as a
        probability out of BELIEF_ONE.
    """
    initial, transition, emission, change, logit_factor, resample_probability, change_rate, decay_frames = tables
    frame_count, organ_count = logits.shape
    decoded_organs = np.zeros(frame_count, np.int8)
    query_beliefs = np.zeros(frame_count, np.int32)
    belief = np.zeros(organ_count, np.int64)
    mass = np.zeros(organ_count, np.int64)
    for study in range(len(bounds) - 1):
        observed_changes = expected_changes = PRIOR_CHANGES
        previous = -1  # the previous frame's prediction
        age = 0
        for frame in range(bounds[study], bounds[study + 1]):
            predicted = _find_top_class(logits, frame)
            top_logit = np.int64(logits[frame, predicted])
            # Where predictions change less often than in the fitted studies, errors last longer too.
            rate_scale = FRACTION_ONE
            if observed_changes < expected_changes:
                rate_scale = max(MIN_RATE_SCALE, _divide_unsigned(observed_changes, expected_changes >> 8))
            # A long error burst is likely to continue, so an old prediction is weaker evidence with each frame.
            decay = _divide_unsigned(decay_frames * FACTOR_ONE, decay_frames + age)

            total_mass = 0
            for organ in range(organ_count):
                if previous < 0:
                    joint = initial[organ] * emission[predicted, organ]
                else:
                    # Dwell times vary a hundredfold, so elapsed time is no evidence against the predicted organ.
                    stayed = belief[organ] * (BELIEF_ONE if organ == predicted else transition[organ, organ])
                    entered = -belief[organ] * transition[organ, organ]
                    for source in range(organ_count):
                        entered += belief[source] * transition[source, organ]
                    rate = change[previous, predicted, organ] * decay
                    rate += change[previous, predicted, previous] * (FACTOR_ONE - decay)
                    rate = (rate * rate_scale) >> 24
                    stay_likelihood = BELIEF_ONE - rate if predicted == previous else rate
                    entry_likelihood = resample_probability * emission[predicted, organ]
                    entry_likelihood += (FRACTION_ONE - resample_probability) * stay_likelihood
                    joint = (stayed >> 30) * stay_likelihood + (entered >> 30) * (entry_likelihood >> 8)
                mass[organ] = (joint >> 16) * logit_factor[np.uint8(top_logit - logits[frame, organ]) >> LOGIT_GAP_BITS]
                total_mass += mass[organ]

            divisor = (total_mass >> 30) + 1
            best = 0
            for organ in range(organ_count):
                belief[organ] = _divide_unsigned(mass[organ], divisor) + 1  # never 0, so that any error is reversible
                best = organ if mass[organ] > mass[best] else best
            decoded_organs[frame] = best
            query_beliefs[frame] = belief[query_organs[frame]]

            expected_changes += change_rate
            observed_changes += CHANGE_UNIT if previous >= 0 and predicted != previous else 0
            if max(observed_changes, expected_changes) >= MAX_CHANGES:
                observed_changes >>= 1
                expected_changes >>= 1
            age = min(age + 1, MAX_AGE) if predicted == previous else 0
            previous = predicted
    return decoded_organs, query_beliefs


@njit(inline="always")
def _find_top_class(logits: NDArray[np.int8], frame: int) -> int:
    """Return the index of the largest logit in row `frame` of `logits`; the first among ties."""
    top_class = 0
    top_logit = logits[frame, 0]
    for index in range(1, logits.shape[1]):
        if logits[frame, index] > top_logit:
            top_class = index
            top_logit = logits[frame, index]
    return top_class


@njit(inline="always", error_model="numpy")
def _divide_unsigned(numerator: int, denominator: int) -> Any:
    """Return `numerator // denominator` as int64, by unsigned division as in the C code.

    Neither may be negative, and `denominator` is not checked for 0. Python's signed floor division costs a branch.
    """
    return np.int64(np.uint64(numerator) // np.uint64(denominator))


@dataclass(frozen=True)
class StudyStatistics:
    """Labelled logits with their event counts per study, so that any subset of studies is fitted by summing."""

    logits: NDArray[np.int8]
    labels: NDArray[np.int8]
    weight: NDArray[np.float64] | None
    bounds: NDArray[np.int64]
    initial_counts: NDArray[np.int64]  # [study, organ]
    transition_counts: NDArray[np.int64]  # [study, previous organ, organ]
    pair_counts: NDArray[np.int64]  # [study, whether the organ changed, previous prediction, prediction, organ]
    error_counts: NDArray[np.int64]  # [study, whether a wrong prediction ended, its age bucket]
    change_counts: NDArray[np.int64]  # [study]: changes of prediction, which need no labels

    @property
    def labelled_studies(self) -> NDArray[np.int64]:
        """The indices of the studies with at least two labelled frames."""
        return np.flatnonzero(self.transition_counts.sum(axis=(1, 2)))


@njit(cache=True, nogil=True)
def count_events(logits: NDArray[np.int8], labels: NDArray[np.int8], bounds: NDArray) -> tuple[NDArray[np.int64], ...]:
    """Return five arrays of event counts, with one row per study in `bounds`, from `logits` and organ `labels`.

    A label of -1 is unknown; such frames between labelled ones count as remaining in the earlier organ. A prediction's
    age is the number of frames for which it has been unchanged, in power-of-two buckets.
    `logits` has shape (frames, organs), and `labels` has shape (frames,). `bounds` holds the first row of each study,
    followed by the row count.

    Returns:
        The first labelled organ, one-hot: [study, organ].
        Transitions: [study, previous organ, organ].
        Prediction pairs: [study, whether the organ changed, previous prediction, prediction, organ].
        Frames after a wrong prediction: [study, whether that prediction ended, its age bucket].
        Changes of prediction: [study].
    """
    study_count = len(bounds) - 1
    organ_count = logits.shape[1]
    initial_counts = np.zeros((study_count, organ_count), np.int64)
    transition_counts = np.zeros((study_count, organ_count, organ_count), np.int64)
    pair_counts = np.zeros((study_count, 2, organ_count, organ_count, organ_count), np.int64)
    error_counts = np.zeros((study_count, 2, _AGE_BUCKET_COUNT), np.int64)
    change_counts = np.zeros(study_count, np.int64)
    for study in range(study_count):
        previous_organ = previous_prediction = -1
        age = age_bucket = unlabelled_count = 0
        for frame in range(bounds[study], bounds[study + 1]):
            predicted = _find_top_class(logits, frame)
            organ = labels[frame]
            if organ >= 0:
                if previous_organ < 0:
                    initial_counts[study, organ] = 1
                else:
                    transition_counts[study, previous_organ, previous_organ] += unlabelled_count
                    transition_counts[study, previous_organ, organ] += 1
                    pair_counts[study, int(previous_organ != organ), previous_prediction, predicted, organ] += 1
                    if previous_organ == organ != previous_prediction:
                        error_counts[study, int(predicted != previous_prediction), age_bucket] += 1
                previous_organ = organ
            unlabelled_count = 0 if organ >= 0 else unlabelled_count + 1
            if predicted != previous_prediction:
                change_counts[study] += previous_prediction >= 0
                age = age_bucket = 0
            elif age < MAX_AGE:
                age += 1
                age_bucket += age >> age_bucket
            previous_prediction = predicted
    return initial_counts, transition_counts, pair_counts, error_counts, change_counts


def fit_tables(statistics: StudyStatistics, studies: NDArray[np.int64]) -> FilterTables:
    """Return tables estimated from the counts of `studies` (indices into `statistics`), smoothed with priors.

    If `studies` is empty the priors alone are used, scaled to the study lengths and change rates in `statistics`.

    Otherwise the change scale and the logit exponent are then tuned on the filter's log loss. A study that is longer
    than the median is weighted as one of median length.
    """
    lengths = np.diff(statistics.bounds)
    reference = studies if len(studies) else np.arange(len(lengths))
    median_length = float(np.median(lengths[reference])) if len(reference) else 1.0
    change_rates = (statistics.change_counts[reference] + 1) / (lengths[reference] + 2)
    change_rate = float(np.mean(change_rates)) if len(reference) else 0.1
    # A long recording is still one patient, so it counts as one of median length.
    study_weights = np.minimum(1.0, median_length / lengths[studies])
    pair_counts = np.tensordot(study_weights, statistics.pair_counts[studies].astype(np.float64), 1)
    initial_counts = statistics.initial_counts[studies].sum(axis=0) + 0.5 ** np.arange(statistics.logits.shape[1])
    transition = _estimate_transition(statistics.transition_counts[studies], study_weights, median_length)
    emission = _estimate_emission(pair_counts.sum(axis=(0, 1)), median_length)
    change = _estimate_change(pair_counts[0], emission, change_rate)
    decay_frames, mean_decay = _estimate_decay(np.tensordot(study_weights, statistics.error_counts[studies], 1), change)
    tables = FilterTables(
        initial=_to_fixed_point(initial_counts / initial_counts.sum()),
        transition=_to_fixed_point(transition, minimum=0),
        emission=_to_fixed_point(emission),
        change=_to_fixed_point(_extrapolate_to_age_zero(change, mean_decay)),
        logit_factor=_build_logit_factors(0),
        resample_probability=_estimate_resample_probability(pair_counts[1], change_rate),
        change_rate=max(1, round(change_rate * CHANGE_UNIT)),
        decay_frames=decay_frames,
    )
    if not len(studies):
        return _apply_hyperparameters(tables, _DEFAULT_CHANGE_SCALE, _DEFAULT_EXPONENT_PER_CHANGE_RATE * change_rate)
    return _tune_hyperparameters(tables, statistics, studies)


def _to_fixed_point(probabilities: NDArray[np.float64], *, minimum: float = _MIN_PROBABILITY) -> NDArray[np.int64]:
    """Return `probabilities`, clipped below at `minimum`, as contiguous int64 out of BELIEF_ONE, rounded down."""
    return np.ascontiguousarray(np.maximum(probabilities, minimum) * BELIEF_ONE, np.int64)


def _estimate_transition(counts: NDArray[np.int64], study_weights: NDArray, median_length: float) -> NDArray:
    """Return P(next organ | organ) per frame, indexed [organ, next organ], with rows that sum to 1.

    `counts` is indexed [study, organ, next organ] and weighted by `study_weights`; each kind of transition counts once
    per study. The prior is one study that mostly advances, but may skip or go back. In it, an organ without counts
    lasts an equal fraction of `median_length` frames.
    """
    organ_count = counts.shape[1]
    step = np.arange(organ_count)[None, :] - np.arange(organ_count)[:, None]
    prior = np.select([step == 1, step > 1, step == -1], [1.0, 0.05, 0.05], 0.005)
    # A capsule can cross a valve back and forth ten times, so each transition counts once per study.
    events = np.tensordot(study_weights, counts > 0, 1) + prior
    np.fill_diagonal(events, 0)
    dwell_frames = np.tensordot(study_weights, counts.sum(axis=2), 1)
    prior_frames = np.where(dwell_frames > 0, dwell_frames / max(study_weights.sum(), 1), median_length / organ_count)
    transition = events / np.maximum(dwell_frames + prior_frames, 2 * events.sum(axis=1) + 1)[:, None]
    return transition + np.diag(1 - transition.sum(axis=1))


def _estimate_emission(confusion: NDArray[np.float64], median_length: float) -> NDArray[np.float64]:
    """Return P(prediction | organ) from the frame counts in `confusion`. Both are indexed [prediction, organ].

    The prior has an error rate of `_PRIOR_ERROR_RATE`. Its weight is a tenth of the organ's frames, at most
    `median_length` / organ count, and at least 10.
    """
    organ_count = len(confusion)
    prior = np.where(np.eye(organ_count), 1 - _PRIOR_ERROR_RATE, _PRIOR_ERROR_RATE / max(organ_count - 1, 1))
    counts = confusion + prior * np.clip(confusion.sum(axis=0) / 10, 10, max(10, median_length / organ_count))
    return counts / counts.sum(axis=0)


def _estimate_change(pair_counts: NDArray, emission: NDArray, change_rate: float) -> NDArray[np.float64]:
    """Return P(prediction | previous prediction, organ) for changed predictions, with P(any change) on the diagonal.

    The prior is a renewal process: a prediction persists until it is replaced by an independent draw from `emission`.

    `pair_counts` and the result are indexed [previous prediction, prediction, organ]. `change_rate`, in changes per
    frame, is the prior on the renewal rate. P(any change) is capped at `_MAX_CHANGE_PROBABILITY`.
    """
    is_change = ~np.eye(len(emission), dtype=bool)[:, :, None]
    frame_counts = pair_counts.sum(axis=1)  # [previous prediction, organ]
    events = pair_counts * is_change
    renewal_rate = (events.sum() + 1) / ((frame_counts * (1 - emission)).sum() + 2 * _PRIOR_ERROR_RATE / change_rate)
    prior = min(renewal_rate, 1.0) * emission[None, :, :] * is_change
    prior_frames = _PRIOR_RUNS / np.maximum(prior.sum(axis=1), _MIN_PROBABILITY)
    change = (events + prior * prior_frames[:, None, :]) / (frame_counts + prior_frames)[:, None, :]
    change[np.diag_indices(len(emission))] = np.minimum(change.sum(axis=1), _MAX_CHANGE_PROBABILITY)
    return change


def _estimate_decay(error_counts: NDArray, change: NDArray) -> tuple[int, float]:
    """Return the maximum-likelihood `decay_frames` for the ages at which errors ended, and its mean decay factor.

    The factor at an age is `decay_frames / (decay_frames + age)`. `error_counts` is indexed [whether a wrong prediction
    ended, age bucket], and `change` [previous prediction, prediction, organ]. If fewer than `_PRIOR_RUNS` errors ended,
    return a default of 4 mean error lengths, at most MAX_AGE, and a factor of 1.
    """
    continued, ended = error_counts
    frame_counts = error_counts.sum(axis=0)
    any_change = np.einsum("aao->ao", change)
    min_hazard = float(np.diag(any_change).min())
    mean_hazard = (ended.sum() + 1) / (frame_counts.sum() + 1 / max(any_change.mean(), _MIN_PROBABILITY))
    candidates = np.clip(_RELATIVE_DECAYS / mean_hazard, 1, MAX_AGE).astype(np.int64)
    if ended.sum() < _PRIOR_RUNS:
        return int(candidates[len(candidates) * 3 // 4]), 1.0
    bucket_ages = np.append(0, 1.5 * 2.0 ** np.arange(_AGE_BUCKET_COUNT - 1) - 0.5)
    decay = candidates[:, None] / (candidates[:, None] + bucket_ages)
    mean_decay = decay @ frame_counts / frame_counts.sum()
    hazard = min_hazard + (mean_hazard - min_hazard) * decay / mean_decay[:, None]
    hazard = np.clip(hazard, _MIN_PROBABILITY, _MAX_CHANGE_PROBABILITY)
    best = np.argmax(np.log(hazard) @ ended + np.log1p(-hazard) @ continued)
    return int(candidates[best]), float(mean_decay[best])


def _extrapolate_to_age_zero(change: NDArray[np.float64], mean_decay: float) -> NDArray[np.float64]:
    """Return the change probabilities at age 0, given `change`, their averages over all ages of a prediction.

    With age they tend to those of a correct prediction, so any excess over those is divided by `mean_decay`. Both
    arrays are indexed [previous prediction, prediction, organ], with P(any change) where the predictions are equal; it
    is capped at `_MAX_CHANGE_PROBABILITY`.
    """
    organs = np.arange(len(change))
    correct_rates = change[organs, :, organs][:, :, None]
    rates = np.maximum(correct_rates + (change - correct_rates) / mean_decay, change)
    rates[organs, organs] = 0
    rates *= (_MAX_CHANGE_PROBABILITY / np.maximum(rates.sum(axis=1), _MAX_CHANGE_PROBABILITY))[:, None, :]
    rates[organs, organs] = rates.sum(axis=1)
    return rates


def _estimate_resample_probability(pair_counts: NDArray[np.float64], change_rate: float) -> int:
    """Return P(the prediction is redrawn on the first frame of an organ), out of FRACTION_ONE.

    It is the rate at which the prediction changes on such frames in excess of the overall `change_rate`, clipped to
    0.1..0.95. `pair_counts` counts those frames, indexed [previous prediction, prediction, organ].
    """
    change_count = pair_counts.sum() - np.trace(pair_counts).sum()
    excess_rate = ((change_count + 1) / (pair_counts.sum() + 2) - change_rate) / max(1 - change_rate, 0.1)
    return int(np.clip(excess_rate, 0.1, 0.95) * FRACTION_ONE)


def _build_logit_factors(exponent: float) -> NDArray[np.int64]:
    """Return an organ's likelihood factor, out of FACTOR_ONE, by the gap between its logit and the top logit.

    There is one entry per four int8 steps. Each is the probability ratio, with a floor of
    exp(-`_MAX_LOGIT_PENALTY_NATS`), raised to `exponent`. An `exponent` of 0 makes every factor 1.
    The result has shape (LOGIT_FACTOR_COUNT,), starting at a gap of 0.
    """
    gaps_nats = (np.arange(LOGIT_FACTOR_COUNT) << LOGIT_GAP_BITS) * LOGIT_SCALE
    minimum = np.exp(-_MAX_LOGIT_PENALTY_NATS)
    return (FACTOR_ONE * (minimum + (1 - minimum) * np.exp(-gaps_nats)) ** exponent).astype(np.int64)


def _apply_hyperparameters(tables: FilterTables, change_scale: float, exponent: float) -> FilterTables:
    """Return a copy of `tables` with `change` multiplied by `change_scale`, and `logit_factor` built for `exponent`."""
    change = (tables.change * change_scale).astype(np.int64)
    return tables._replace(change=change, logit_factor=_build_logit_factors(exponent))


def _tune_hyperparameters(tables: FilterTables, statistics: StudyStatistics, studies: NDArray) -> FilterTables:
    """Return `tables` with the change scale and logit exponent that locally minimise the filter's log loss.

    The search moves between neighbours on the grid of `_CHANGE_SCALES` and `_EXPONENTS`. The loss gives equal weight to
    the shortest of `studies` (indices into `statistics`): those that fit in `_MAX_TUNING_FRAMES`, and at least
    MIN_STUDIES.
    """
    # The shortest studies are used first, since they have the most transitions per frame.
    lengths = np.diff(statistics.bounds)
    order = studies[np.argsort(lengths[studies], kind="stable")]
    selected = order[: max(MIN_STUDIES, int(np.searchsorted(np.cumsum(lengths[order]), _MAX_TUNING_FRAMES)))]
    rows = np.concatenate([np.arange(statistics.bounds[study], statistics.bounds[study + 1]) for study in selected])
    bounds = np.concatenate(([0], np.cumsum(lengths[selected])))
    logits = statistics.logits[rows]
    labels = np.maximum(statistics.labels[rows], 0)
    weights = (statistics.labels[rows] >= 0) * (1.0 if statistics.weight is None else statistics.weight[rows])
    weights = weights / np.repeat(np.add.reduceat(weights, bounds[:-1]), lengths[selected])

    def build_tables(point: tuple[int, int]) -> FilterTables:
        """Return the tables for `point`, a pair of indices into `_CHANGE_SCALES` and `_EXPONENTS`."""
        return _apply_hyperparameters(tables, _CHANGE_SCALES[point[0]], _EXPONENTS[point[1]])

    @cache
    def compute_loss(point: tuple[int, int]) -> float:
        """Return the filter's weighted log loss at the grid `point`, up to a constant; infinity outside the grid.

        `point` is a pair of indices into `_CHANGE_SCALES` and `_EXPONENTS`.
        """
        if not (0 <= point[0] < len(_CHANGE_SCALES) and 0 <= point[1] < len(_EXPONENTS)):
            return np.inf
        _, belief = run_filter(build_tables(point), logits, bounds, labels)
        return -float(np.log(belief.astype(np.float32)) @ weights)

    point = (0, 1)
    while True:
        row, column = point
        neighbours = [(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)]
        best = min(point, *neighbours, key=compute_loss)
        if best == point:
            return build_tables(point)
        point = best
