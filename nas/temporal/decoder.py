"""The two organ decoders: the causal filter that the capsule runs, and the multi-task paper's Viterbi baseline.

`logits` are a network's int8 outputs of shape (frames, organs), in steps of `LOGIT_SCALE`. `study` has one code per
frame, with each study contiguous and in frame order. In `labels`, -1 is unknown.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple, Self

import numpy as np
from numba import njit
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator

from nas.data.names import normalise_organ
from nas.errors import UserError
from nas.task import LOGIT_SCALE
from nas.temporal.forward_filter import (
    BELIEF_ONE,
    CHANGE_UNIT,
    FACTOR_ONE,
    FRACTION_ONE,
    LOGIT_FACTOR_COUNT,
    MAX_AGE,
    MIN_STUDIES,
    FilterTables,
    StudyStatistics,
    count_events,
    find_study_bounds,
    fit_tables,
    run_filter,
)

FOLD_COUNT = 4
MAX_ORGANS = 16
BEFORE, INSIDE, AFTER = range(3)  # zones, relative to the small intestine

_Probabilities = tuple[Annotated[int, Field(ge=0, le=BELIEF_ONE)], ...]


class Decoder(BaseModel):
    """The parameters of the causal filter. Probabilities are out of `BELIEF_ONE`.

    Attributes:
        organs: The organ names, in passage order.
        fitted: False if there were too few labelled studies, so that the tables are priors.
        initial: P(first organ).
        transition: P(organ | previous organ), indexed [previous organ][organ].
        emission: P(prediction | organ), indexed [prediction][organ].
        change: P(prediction | previous prediction, organ) at age 0, indexed [previous prediction][prediction][organ].
            Where the two predictions are equal, the entry is the probability of any change.
        logit_factor: An organ's likelihood factor out of `FACTOR_ONE`, by how far its logit is below the top one.
        resample_probability: P(the prediction is redrawn on entering an organ), out of `FRACTION_ONE`.
        change_rate: Changes of prediction per frame in the fitted studies, in `CHANGE_UNIT`.
        decay_frames: The age at which an unchanged prediction's evidence per frame has halved.
    """

    model_config = ConfigDict(frozen=True, defer_build=True, validate_by_name=True, serialize_by_alias=True)

    organs: tuple[str, ...]
    fitted: bool
    initial: Annotated[_Probabilities, Field(alias="start")]
    transition: Annotated[tuple[_Probabilities, ...], Field(alias="move")]
    emission: Annotated[tuple[_Probabilities, ...], Field(alias="answer")]
    change: tuple[tuple[_Probabilities, ...], ...]
    logit_factor: Annotated[tuple[Annotated[int, Field(ge=0, le=FACTOR_ONE)], ...], Field(alias="doubt")]
    resample_probability: Annotated[int, Field(alias="redraw", ge=0, le=FRACTION_ONE)]
    change_rate: Annotated[int, Field(ge=1, le=CHANGE_UNIT)]
    decay_frames: Annotated[int, Field(alias="fade_frames", ge=1, le=MAX_AGE)]

    @model_validator(mode="after")
    def _check_tables(self) -> Self:
        """Raise ValueError if a table's shape is wrong, or `initial` or a `transition` row sums to more than 1."""
        # Neither `run_filter` nor the firmware checks an index or a sum.
        tables = self.to_tables()
        count = len(self.organs)
        shapes = [table.shape for table in tables if isinstance(table, np.ndarray)]
        if shapes != [(count,), (count,) * 2, (count,) * 2, (count,) * 3, (LOGIT_FACTOR_COUNT,)]:
            raise ValueError(f"the decoder's tables have shapes {shapes}, which do not match {count} organs")
        if max(tables.initial.sum(), tables.transition.sum(axis=1).max()) > BELIEF_ONE + (BELIEF_ONE >> 10):
            raise ValueError("the decoder's initial or transition probabilities add up to more than 1")
        return self

    def to_tables(self) -> FilterTables:
        """Return the parameters with each table as a new int64 array, in the same fixed-point units and index order."""
        tables = self.initial, self.transition, self.emission, self.change, self.logit_factor
        initial, transition, emission, change, logit_factor = (np.array(table, np.int64) for table in tables)
        scalars = self.resample_probability, self.change_rate, self.decay_frames
        return FilterTables(initial, transition, emission, change, logit_factor, *scalars)


class DecodedFrames(NamedTuple):
    """The filter's output at each frame."""

    organ: NDArray[np.int8]
    belief: NDArray[np.int32]  # P(small intestine) out of BELIEF_ONE; 0 if that is not among the organs


def find_small_intestine(organs: Sequence[str]) -> int | None:
    """Return the index of the small intestine in `organs`, or None if it is absent."""
    return next((index for index, name in enumerate(organs) if normalise_organ(name) == "small intestine"), None)


def compute_zones(organs: Sequence[str]) -> NDArray[np.int64] | None:
    """Return `BEFORE`, `INSIDE` or `AFTER` for each of `organs`, or None if they lack the small intestine."""
    target = find_small_intestine(organs)
    return None if target is None else np.sign(np.arange(len(organs)) - target) + INSIDE


def to_logits(probabilities: NDArray) -> NDArray[np.int8]:
    """Convert `probabilities` (frames, organs), which may be one-hot, to int8 logits with the same top class.

    Each logit is the log ratio to the row's largest probability, in LOGIT_SCALE steps. The top class gets 0, and the
    others are clipped to -128..-1.
    """
    nats = np.log(np.maximum(probabilities, 1e-30, dtype=np.float32))
    logits = np.clip(np.rint((nats - nats.max(axis=1, keepdims=True)) / LOGIT_SCALE), -128, -1).astype(np.int8)
    logits[np.arange(len(logits)), probabilities.argmax(axis=1)] = 0
    return logits


def to_one_hot_logits(class_indices: NDArray, class_count: int) -> NDArray[np.int8]:
    """Convert `class_indices` to int8 logits of shape (frames, `class_count`).

    Each row is 0 at its class and -128 elsewhere.
    """
    return to_logits(np.eye(class_count)).take(class_indices, axis=0)


def fit_decoder(
    logits: NDArray[np.int8],
    labels: NDArray,
    study: NDArray,
    organs: Sequence[str],
    weight: NDArray | None = None,
    patient: NDArray | None = None,
) -> Decoder:
    """Return a decoder for `organs`, fitted to the `logits` and `labels` of each `study`.

    Use studies that the network did not train on, at the frame rate at which it will run. `weight` is each frame's
    weight in the tuning loss, and `patient` its patient code; by default each study is a patient. With fewer than
    `MIN_STUDIES` labelled patients, the result holds priors.
    `logits` is int8 of shape (frames, organs), in LOGIT_SCALE steps. `labels` holds each frame's index into `organs`,
    or -1 if it is unknown. `study` holds each frame's study index; a study's rows must be contiguous and in frame
    order.
    """
    statistics = _collect_statistics(logits, labels, study, organs, weight)
    studies = statistics.labelled_studies
    fitted = len(np.unique(_get_study_patients(statistics, patient)[studies])) >= MIN_STUDIES
    tables = fit_tables(statistics, studies if fitted else studies[:0])
    parameters = {name: np.asarray(table).tolist() for name, table in tables._asdict().items()}
    return Decoder(organs=tuple(organs), fitted=fitted, **parameters)


def decode_logits(decoder: Decoder, logits: NDArray[np.int8], study: NDArray) -> DecodedFrames:
    """Run `decoder` over the `logits` of each `study` as the capsule would, with one step per row.

    The result holds each row's most probable organ as an int8 index, and its belief. Raise ValueError unless
    `logits` is int8 of shape (frames, organs).
    The belief is P(small intestine), as an int32 out of BELIEF_ONE; 0 if the organs lack it. `logits` is in LOGIT_SCALE
    steps. `study` holds each frame's study index; a study's rows must be contiguous and in frame order.
    """
    return _apply_tables(decoder.to_tables(), _validate_logits(logits, study, decoder.organs), study, decoder.organs)


def cross_decode(
    logits: NDArray[np.int8],
    labels: NDArray,
    study: NDArray,
    organs: Sequence[str],
    weight: NDArray | None = None,
    patient: NDArray | None = None,
) -> DecodedFrames:
    """Return each frame's organ and small-intestine belief, from a decoder fitted on other patients' labels only.

    `logits`, `labels`, `study`, `weight` and `patient` have one row per frame, and `organs` names the classes. Patients
    (by default, studies) are divided into FOLD_COUNT folds. Priors are used exactly when `fit_decoder` uses them: with
    fewer than MIN_STUDIES labelled patients.

    Subsampled frames are decoded as a recording at a lower frame rate. `weight` affects only the fit: a sampler derives
    it from the labels, so it must not reach the filter.
    `logits` is int8 of shape (frames, organs), in LOGIT_SCALE steps. `labels` holds organ indices, or -1 if unknown.
    `study` holds each frame's study index; a study's rows must be contiguous and in frame order. The result has int8
    organ indices, and int32 beliefs out of BELIEF_ONE.
    """
    statistics = _collect_statistics(logits, labels, study, organs, weight)
    labelled = statistics.labelled_studies
    study_patients = _get_study_patients(statistics, patient)
    if len(np.unique(study_patients[labelled])) < MIN_STUDIES:
        return _apply_tables(fit_tables(statistics, labelled[:0]), statistics.logits, study, organs)
    study_folds = assign_folds(labelled, study_patients)
    study = np.repeat(np.arange(len(study_folds)), np.diff(statistics.bounds))  # two studies may share a code
    organ = np.empty(len(study), np.int8)
    belief = np.empty(len(study), np.int32)
    for fold in np.unique(study_folds):
        tables = fit_tables(statistics, labelled[study_folds[labelled] != fold])
        fold_mask = study_folds[study] == fold
        organ[fold_mask], belief[fold_mask] = _apply_tables(tables, logits[fold_mask], study[fold_mask], organs)
    return DecodedFrames(organ, belief)


def assign_folds(labelled_studies: NDArray, study_patients: NDArray) -> NDArray[np.int8]:
    """Return each study's fold, from 0 to FOLD_COUNT - 1, which all studies of a patient share.

    `study_patients` holds each study's patient index. The patients of `labelled_studies`, which holds study indices,
    are assigned round-robin, and the others to fold 0.
    """
    labelled_patients = np.unique(study_patients[labelled_studies])
    patient_folds = np.zeros(study_patients.max() + 1, np.int8)
    patient_folds[labelled_patients] = np.arange(len(labelled_patients)) % FOLD_COUNT
    return patient_folds[study_patients]


def _get_study_patients(statistics: StudyStatistics, patient: NDArray | None) -> NDArray[np.int64]:
    """Return the patient index of each study of `statistics`, from each frame's `patient` code or else its study."""
    first_rows = statistics.bounds[:-1]
    return np.unique(first_rows if patient is None else patient[first_rows], return_inverse=True)[1]


def _apply_tables(tables: FilterTables, logits: NDArray, study: NDArray, organs: Sequence[str]) -> DecodedFrames:
    """Filter the `logits` of each `study` with `tables`, and return each frame's most probable organ and belief.

    The belief is P(small intestine) out of BELIEF_ONE, and is 0 if `organs` lacks the small intestine.
    `logits` is int8 of shape (frames, organs), in LOGIT_SCALE steps. `study` holds each frame's study index; a study's
    rows must be contiguous and in frame order.
    """
    target = find_small_intestine(organs)
    organ, belief = run_filter(tables, logits, find_study_bounds(study), np.full(len(logits), target or 0, np.int8))
    return DecodedFrames(organ, np.zeros_like(belief) if target is None else belief)


def _validate_logits(logits: NDArray[np.int8], study: NDArray, organs: Sequence[str]) -> NDArray[np.int8]:
    """Return `logits` as a C-contiguous, writable array, copied only if necessary.

    Raises:
        UserError: The number of `organs` is not from 1 to MAX_ORGANS.
        ValueError: `logits` is not int8 of shape (len(`study`), len(`organs`)).
    """
    if not 1 <= len(organs) <= MAX_ORGANS:
        raise UserError(f"the decoder takes 1 to {MAX_ORGANS} organs, and the data has {len(organs)}; merge some")
    shape = len(study), len(organs)
    if logits.dtype != np.int8 or logits.shape != shape:
        raise ValueError(f"expected int8 logits of shape {shape}, not {logits.dtype} {logits.shape}")
    return np.require(logits, requirements=["C", "W"])


def _collect_statistics(
    logits: NDArray[np.int8], labels: NDArray, study: NDArray, organs: Sequence[str], weight: NDArray | None
) -> StudyStatistics:
    """Validate `logits` and `labels`, and return them with `weight` and the event counts of each `study`.

    `logits` is int8 of shape (frames, organs), in LOGIT_SCALE steps. `labels` holds each frame's organ index, or -1 if
    it is unknown. `study` holds each frame's study index; a study's rows must be contiguous and in frame order.

    Raises:
        UserError: The number of `organs` is not from 1 to MAX_ORGANS.
        ValueError: `logits` or `labels` does not match `study` and `organs`, or `logits` is not int8.
    """
    if len(labels) != len(study) or labels.max(initial=0) >= len(organs):
        raise ValueError(f"labels: expected one organ index below {len(organs)} for each of {len(study)} frames")
    logits = _validate_logits(logits, study, organs)
    labels = np.ascontiguousarray(labels, np.int8)
    bounds = find_study_bounds(study)
    return StudyStatistics(logits, labels, weight, bounds, *count_events(logits, labels, bounds))


class Hmm(BaseModel):
    """The paper's left-to-right HMM over top classes. It starts in the first organ, and stays or advances by one."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    emission: tuple[tuple[PositiveFloat, ...], ...]  # [organ][prediction]
    stay: float = Field(default=0.999, gt=0, lt=1)  # the self-transition probability; the default is the authors'

    @model_validator(mode="after")
    def _check_square(self) -> Self:
        if any(len(row) != len(self.emission) for row in self.emission):
            raise ValueError("emission must be a square table")
        return self

    def to_matrices(self) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]:
        """Return the probabilities: initial [organ], transition [organ, next organ], emission [organ, prediction]."""
        organ_count = len(self.emission)
        transition = self.stay * np.eye(organ_count) + (1 - self.stay) * np.eye(organ_count, k=1)
        transition[-1, -1] = 1
        return np.eye(organ_count)[0], transition, np.array(self.emission)


def fit_hmm_emissions(predicted: NDArray, labels: NDArray, organ_count: int, *, weight: NDArray | None = None) -> Hmm:
    """Return an HMM that emits by the confusion matrix of `predicted` and `labels`, with zero counts replaced by 1.

    Both hold indices below `organ_count`, and `weight` is each frame's count in the matrix.
    All arrays have shape (frames,). Frames with a label of -1 are ignored.
    Transitions are not fitted, and keep their default.
    """
    labelled = labels >= 0
    cells = labels[labelled].astype(np.int64) * organ_count + predicted[labelled]
    counts = np.bincount(cells, None if weight is None else weight[labelled], organ_count**2).reshape(organ_count, -1)
    counts = np.where(counts > 0, counts, 1)
    return Hmm(emission=(counts / counts.sum(axis=1, keepdims=True)).tolist())


def decode_viterbi(hmm: Hmm, predicted: NDArray, study: NDArray, *, lag: int | None = None) -> NDArray[np.int8]:
    """Return each frame's organ on the most probable path of `hmm` through the `predicted` classes of each `study`.

    `lag` limits the look-ahead to that many frames: 0 is causal, and None uses the whole study.
    `predicted` and the result hold one organ index per frame. `study` holds each frame's study index; a study's rows
    must be contiguous and in frame order.

    Raises:
        ValueError: `lag` is negative, or `predicted` is not one valid class index per frame.
    """
    if lag is not None and lag < 0:
        raise ValueError(f"lag must be 0 or more, not {lag}")
    count = len(hmm.emission)
    if len(predicted) != len(study) or predicted.min(initial=0) < 0 or predicted.max(initial=0) >= count:
        raise ValueError(f"predicted: expected one class from 0 to {count - 1} for each of {len(study)} frames")
    _, transition, emission = hmm.to_matrices()
    log_stay = np.log(np.diag(transition))
    lag = len(study) if lag is None else min(lag, len(study))
    bounds = find_study_bounds(study)
    return _run_viterbi(log_stay, np.log1p(-hmm.stay), np.log(emission), predicted.astype(np.int8), bounds, lag)


@njit(cache=True, nogil=True)
def _run_viterbi(
    log_stay: NDArray, log_advance: float, log_emission: NDArray, predicted: NDArray, bounds: NDArray, lag: int
) -> NDArray[np.int8]:
    """Return each frame's organ on the best left-to-right path, given the predictions up to `lag` frames later.

    Each study starts in organ 0. With a short `lag` the result may go backwards. No index is checked.

    Args:
        log_stay: The log probability of remaining in each organ.
        log_advance: The log probability of moving to the next organ.
        log_emission: log P(prediction given organ), indexed [organ, prediction].
        predicted: The predicted class index of each frame.
        bounds: The first row of each study, followed by the row count.
        lag: The look-ahead in frames.
    """
    organ_count = len(log_stay)
    decoded = np.empty(len(predicted), np.int8)
    for study in range(len(bounds) - 1):
        first = bounds[study]
        last = bounds[study + 1] - 1
        # A left-to-right path is determined by the frame at which it entered each organ: [final organ, organ].
        entry_frames = np.full((organ_count, organ_count), last + 1, np.int64)
        entry_frames[0, 0] = first
        scores = np.full(organ_count, -np.inf)
        scores[0] = log_emission[0, predicted[first]]
        for frame in range(first, last + 1):
            if frame > first:
                for organ in range(organ_count - 1, -1, -1):
                    scores[organ] += log_stay[organ]
                    if organ and scores[organ - 1] + log_advance > scores[organ]:
                        scores[organ] = scores[organ - 1] + log_advance
                        for earlier_organ in range(organ):
                            entry_frames[organ, earlier_organ] = entry_frames[organ - 1, earlier_organ]
                        entry_frames[organ, organ] = frame
                    scores[organ] += log_emission[organ, predicted[frame]]
            if frame - lag >= first or frame == last:
                best = int(np.argmax(scores))
                for output_frame in range(max(first, frame - lag), (last if frame == last else frame - lag) + 1):
                    organ = best
                    while entry_frames[best, organ] > output_frame:
                        organ -= 1
                    decoded[output_frame] = organ
    return decoded
