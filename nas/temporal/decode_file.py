"""Reading and decoding a table of any model's organ predictions: the API of `nas decode`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nas.data.names import ORGANS, normalise_organ
from nas.errors import UserError
from nas.files import check_output_file
from nas.messages import Message
from nas.settings import normalise_name
from nas.tables import check_cells, parse_floats, parse_integers, read_table, write_table
from nas.task import ORGAN, UNKNOWN
from nas.temporal.battery import UNFITTED_DECODER, ReplayResult, replay, run_policy
from nas.temporal.capsule import Capsule, load_capsule
from nas.temporal.decoder import (
    FOLD_COUNT,
    MAX_ORGANS,
    decode_viterbi,
    find_small_intestine,
    fit_hmm_emissions,
    to_logits,
    to_one_hot_logits,
)
from nas.temporal.forward_filter import BELIEF_ONE
from nas.temporal.policy import DEFAULT_COVERAGE, choose_policy
from nas.temporal.traces import Traces

PREDICTED = "predicted"


@dataclass(frozen=True)
class DecodeResult:
    """The result of `decode_file`, with rows sorted by study and then frame."""

    traces: Traces
    decoded: NDArray[np.int8]
    transmit: NDArray[np.bool_]
    battery: ReplayResult | None
    warnings: tuple[Message, ...]


class PredictionTable:
    """The table at `path`, with columns `study`, `frame`, and `predicted` or `p_<organ>`.

    `organ`, `patient` and `device` are optional. Rows may be in any order. The constructor and the methods
    raise `UserError` for an invalid cell.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.table = table = read_table(path, required_columns={"study", "frame"})
        if table.empty:
            raise UserError(f"{path}: there are no rows under the header")
        check_cells(table, "study", table["study"] == "", "every row needs one")
        study, study_names = pd.factorize(table["study"])
        frame = parse_integers(table, "frame")
        self.order = np.lexsort((frame, study))  # row indices, by study and then frame
        self.study = study[self.order]  # indices into `study_names`
        self.study_names: list[str] = list(study_names)
        patient = (
            table["patient"].mask(table["patient"] == "", table["study"]) if "patient" in table else table["study"]
        )
        self.study_patients: list[str] = patient.groupby(study).first().tolist()  # of each of `study_names`
        self.probability_columns = {normalise_organ(column[2:]): column for column in table if column.startswith("p_")}
        is_duplicate = np.zeros(len(table), bool)
        is_duplicate[self.order[1:]] = (np.diff(self.study) == 0) & (np.diff(frame[self.order]) == 0)
        check_cells(table, "frame", is_duplicate, "its study has that frame already; keep one row per frame")

    def list_values(self, column: str) -> list[str]:
        """Return the distinct non-empty values of `column`, or none if it is absent."""
        return [value for value in self.table[column].unique() if value] if column in self.table else []

    def has_probabilities(self, organs: Sequence[str]) -> bool:
        """Return whether each of `organs` has a `p_` column."""
        return all(normalise_organ(organ) in self.probability_columns for organ in organs)

    def to_traces(self, organs: Sequence[str], *, use_probabilities: bool) -> Traces:
        """Return the rows as frame sequences over `organs`, sorted by study and then frame.

        Logits come from the `p_` columns if every organ has one, and otherwise one-hot from `predicted`. If
        `use_probabilities` is false they are always one-hot. Raise `UserError` if the table has neither source, or a
        cell is invalid.
        """
        if self.has_probabilities(organs):
            logits = to_logits(self._parse_probabilities(organs))
            if not use_probabilities:
                logits = to_one_hot_logits(logits.argmax(axis=1), len(organs))
        elif PREDICTED in self.table:
            is_empty = self.table[PREDICTED] == ""
            check_cells(self.table, PREDICTED, is_empty, "enter the model's prediction, or remove the row")
            logits = to_one_hot_logits(self.parse_organs(PREDICTED, organs), len(organs))
        else:
            missing = ", ".join(f"p_{normalise_name(organ)}" for organ in organs if not self.has_probabilities([organ]))
            raise UserError(f"{self.path}: no column named {PREDICTED}; add it, or the columns {missing}")
        device = self.table["device"].to_numpy()[self.order] if "device" in self.table else None
        patient = pd.factorize(pd.Series(self.study_patients))[0][self.study]
        return Traces(
            logits, self.parse_organs(ORGAN, organs), self.study, tuple(organs), device=device, patient=patient
        )

    def parse_organs(self, column: str, organs: Sequence[str]) -> NDArray[np.int8]:
        """Return the names or indices in `column` as indices into `organs`, in sorted row order; -1 where empty.

        An absent `column` gives all -1. Raise `UserError` if a cell is not one of `organs`.
        """
        if column not in self.table:
            return np.full(len(self.table), UNKNOWN, np.int8)
        index_by_name = {str(index): index for index in range(len(organs))} | {"": UNKNOWN}
        index_by_name |= {normalise_organ(organ): index for index, organ in enumerate(organs)}
        name_indices, names = pd.factorize(self.table[column])
        is_invalid = np.array([normalise_organ(name) not in index_by_name for name in names])
        check_cells(self.table, column, is_invalid[name_indices], f"expected {', '.join(organs)}; or set --organs")
        return np.array([index_by_name[normalise_organ(name)] for name in names], np.int8)[name_indices[self.order]]

    def _parse_probabilities(self, organs: Sequence[str]) -> NDArray[np.float64]:
        """Return the `p_` columns of `organs`, of shape (frames, organs), in sorted row order and not normalised.

        Raise `UserError` if a value is not a number in 0..1, or a row is all 0.
        """
        columns = [self.probability_columns[normalise_organ(organ)] for organ in organs]
        values = np.stack([parse_floats(self.table, column) for column in columns], axis=1)
        for column, is_invalid in zip(columns, ~((values >= 0) & (values <= 1 + 1e-6)).T, strict=True):
            check_cells(self.table, column, is_invalid, "expected a probability from 0 to 1")
        is_zero = ~values.any(axis=1)
        check_cells(self.table, columns[0], is_zero, "every probability in this row is 0; one must be above 0")
        return values[self.order]


def decode_file(
    predictions: Path,
    *,
    out: Path,
    fit: Path | None = None,
    offline: bool = False,
    lag: int | None = None,
    organs: Sequence[str] | None = None,
    coverage: float = DEFAULT_COVERAGE,
    inference_uj: float | None = None,
    capsule: Capsule | None = None,
) -> DecodeResult:
    """Decode a table of predictions, and write it with `decoded` and `transmit` columns.

    Columns of those names in the input, such as the firmware's from `nas predict`, are kept. The new ones are then
    `decoded_2` and `transmit_2`, or have the next unused number.

    Args:
        predictions: The table to decode; see `PredictionTable`.
        out: The file to write.
        fit: A labelled table to fit the decoder on. By default the labels in `predictions` are cross-fitted.
        offline: Use the paper's Viterbi decoder over complete studies.
        lag: Use the paper's Viterbi decoder with this many frames of look-ahead.
        organs: The organs in passage order. By default the order is inferred.
        coverage: The fraction of small-intestine frames that must be sent.
        inference_uj: The energy of one inference. If set, the policy may skip frames, and the battery is replayed.
        capsule: The energy model for that replay. The default is `research_capsule`.

    Returns:
        The decoded organs and transmit decisions, sorted by study and frame, with any replay and the warnings.
        `out` keeps the input's row order.

    Raises:
        UserError: A table is invalid, or the options conflict.
    """
    if offline + (lag is not None) + (inference_uj is not None) > 1:
        raise UserError("--offline, --lag and --inference-uj each select a different decoder; pass one of them")
    check_output_file(out, [predictions, fit or predictions])
    table = PredictionTable(predictions)
    fit_table = PredictionTable(fit) if fit else table
    has_labels = bool(fit_table.list_values(ORGAN))
    if fit and not has_labels:
        raise UserError(f"{fit}: no frame has a true {ORGAN}; --fit needs an {ORGAN} column with labels")
    organs = _resolve_organs(fit_table, table, organs)
    use_probabilities = table.has_probabilities(organs) and fit_table.has_probabilities(organs)
    traces = table.to_traces(organs, use_probabilities=use_probabilities)
    fit_traces = fit_table.to_traces(organs, use_probabilities=use_probabilities)
    overlap = _find_shared_patients(table, fit_table) if has_labels else []
    if overlap and inference_uj is not None:
        raise UserError(f"{predictions}: a replay needs patients who are not in --fit, and {overlap[0]!r} is in both")
    warnings = list(_describe_inputs(table, fit_table, organs, overlap))

    capsule = capsule or load_capsule()
    capsule = capsule.model_copy(update={"strides": (1,)}) if inference_uj is None else capsule
    target = find_small_intestine(organs)
    decoded = np.zeros(len(traces.study), np.int8)
    transmit = np.ones(len(traces.study), bool)
    battery = None
    for mask, fold_traces in _iterate_folds(table, fit_table, fit_traces, overlap):
        if offline or lag is not None:
            decoded[mask] = _decode_with_hmm(fold_traces, traces, lag, fit_table.path)[mask]
            transmit[mask] = target is None or decoded[mask] == target
            continue
        policy = choose_policy(fold_traces, capsule, inference_uj=inference_uj or 0, coverage=coverage)
        schedule = run_policy(policy, traces)
        decoded[mask] = schedule.organ[mask]
        transmit[mask] = schedule.sent[mask]
        if policy.decoder and not policy.decoder.fitted:
            warnings.append(UNFITTED_DECODER)
        if not overlap and target is not None:
            text = f"A frame is sent when P(small intestine) is {policy.threshold / BELIEF_ONE:.2g} or more."
            warnings.append(Message("send_threshold", text))
        if inference_uj is not None:
            battery = replay(policy, traces, capsule, inference_uj=inference_uj)
            warnings += [Message("stride", f"The network runs on 1 frame in {policy.stride}."), *battery.warnings]

    inverse_order = np.argsort(table.order, kind="stable")
    decoded_names = pd.Categorical.from_codes(decoded[inverse_order], organs)
    suffix = _find_unused_suffix(list(table.table))
    if suffix:
        text = (
            f"The input's decoded and transmit columns are kept. The new ones are decoded{suffix} and transmit{suffix}."
        )
        warnings.append(Message("columns_renamed", text))
    columns = {f"decoded{suffix}": decoded_names, f"transmit{suffix}": transmit[inverse_order].astype(np.int8)}
    write_table(table.table.assign(**columns), out)
    return DecodeResult(traces, decoded, transmit, battery, tuple(dict.fromkeys(warnings)))


def _find_unused_suffix(columns: Sequence[str]) -> str:
    """Return the first of "", "_2", "_3" and so on with which neither `decoded` nor `transmit` is among `columns`."""
    suffixes = ("" if number == 1 else f"_{number}" for number in count(1))
    return next(suffix for suffix in suffixes if {f"decoded{suffix}", f"transmit{suffix}"}.isdisjoint(columns))


def _find_shared_patients(table: PredictionTable, fit_table: PredictionTable) -> list[str]:
    """Return the sorted patients of `table` who are also in `fit_table`. Without a patient id, a study is a patient."""
    return sorted(set(table.study_patients) & set(_get_fit_patients(table, fit_table)))


def _get_fit_patients(table: PredictionTable, fit_table: PredictionTable) -> list[str]:
    """Return the patient of each study of `fit_table`, as `table` names it if it has that study too."""
    patients = dict(zip(table.study_names, table.study_patients, strict=True))
    return [
        patients.get(study, patient)
        for study, patient in zip(fit_table.study_names, fit_table.study_patients, strict=True)
    ]


def _iterate_folds(
    table: PredictionTable, fit_table: PredictionTable, fit_traces: Traces, overlap: list[str]
) -> Iterator[tuple[NDArray[np.bool_], Traces]]:
    """Yield masks of the rows of `table` to decode, each with `fit_traces` in which those studies have no labels.

    `overlap` names the patients who are also in `fit_table`, which are divided round-robin into at most FOLD_COUNT
    folds. All others are in the first fold, so there is always at least one.
    A mask is in sorted row order: by study, then by frame.
    """
    for fold in range(min(FOLD_COUNT, max(len(overlap), 1))):
        held_out = overlap[fold::FOLD_COUNT]
        study_mask = np.isin(table.study_patients, held_out) | ((fold == 0) & ~np.isin(table.study_patients, overlap))
        is_held_out = np.isin(_get_fit_patients(table, fit_table), held_out)
        labels = np.where(is_held_out[fit_table.study], UNKNOWN, fit_traces.targets)
        yield study_mask[table.study], replace(fit_traces, targets=labels)


def _decode_with_hmm(fit_traces: Traces, traces: Traces, lag: int | None, fit_path: Path) -> NDArray[np.int8]:
    """Return the Viterbi organ index of each row of `traces`, from an HMM fitted to the top classes of `fit_traces`.

    `lag` is the look-ahead in frames; None uses the complete study. Raise `UserError`, naming `fit_path`, if
    `fit_traces` has no labels.
    """
    if not (fit_traces.targets >= 0).any():
        raise UserError(f"{fit_path}: the paper's decoder needs labels from other studies; pass such a file as --fit")
    hmm = fit_hmm_emissions(fit_traces.logits.argmax(axis=1), fit_traces.targets, len(fit_traces.organs))
    return decode_viterbi(hmm, traces.logits.argmax(axis=1), traces.study, lag=lag)


def _describe_inputs(
    table: PredictionTable, fit_table: PredictionTable, organs: Sequence[str], overlap: list[str]
) -> Iterator[Message]:
    """Yield a message with the order of `organs`, then one for each special case of the input.

    The cases are patients in both tables (`overlap`), probabilities in only one table, and no small intestine.
    """
    yield Message("organ_order", f"Organs in passage order: {', '.join(organs)}.")
    if overlap:
        text = f"{len(overlap)} of the patients are also fitted on, so each was decoded without their own labels."
        yield Message("cross_fitted", text)
    if table.has_probabilities(organs) != fit_table.has_probabilities(organs):
        yield Message("probabilities_ignored", "Only one of the files has probabilities, so top classes were used.")
    if find_small_intestine(organs) is None:
        yield Message("no_small_intestine", "No organ is named small intestine or small bowel, so every frame is sent.")


def _resolve_organs(fit_table: PredictionTable, table: PredictionTable, organs: Sequence[str] | None) -> list[str]:
    """Return the organs in passage order: `organs` if specified, otherwise inferred from the tables.

    Raise `UserError` if a name is empty or repeated, there are more than MAX_ORGANS, or the order cannot be inferred.
    """
    organs = list(organs or _infer_organs(fit_table, table))
    if len({normalise_organ(name) for name in organs if name}) != len(organs):
        raise UserError(f"--organs: {', '.join(organs)} has an empty or repeated name")
    if len(organs) > MAX_ORGANS:
        raise UserError(f"{fit_table.path}: {len(organs)} organs are named, and the limit is {MAX_ORGANS}; merge some")
    return organs


def _infer_organs(fit_table: PredictionTable, table: PredictionTable) -> list[str]:
    """Return the organs in the tables' `organ`, `predicted` and standard `p_` columns, each as first spelled.

    They are in anatomical order if all are standard names, and otherwise in order of the mean position of their labels
    in `fit_table`. Raise `UserError` if there are none, or the order cannot be inferred.
    """
    spellings: dict[str, str] = {}  # by canonical name
    for source in (fit_table, table):
        for name in (*source.list_values(ORGAN), *source.list_values(PREDICTED)):
            spellings.setdefault(normalise_organ(name), name)
    for name in (*fit_table.probability_columns, *table.probability_columns):
        if name in ORGANS:  # any other column may belong to another task, as p_anomaly does
            spellings.setdefault(name, name)
    if not spellings:
        raise UserError(f"{table.path}: no organs found; add a {PREDICTED} column or p_<organ> columns")
    if set(spellings) <= set(ORGANS):
        return [spellings[name] for name in ORGANS if name in spellings]
    return _sort_by_position(fit_table, table, spellings)


def _sort_by_position(fit_table: PredictionTable, table: PredictionTable, spellings: dict[str, str]) -> list[str]:
    """Return the organ names in order of the mean relative position of their labels in the studies of `fit_table`.

    `spellings` maps each normalised name to the spelling to return. Raise `UserError` if `fit_table` or `table` names
    an organ that `fit_table` never labels.
    """
    labelled_names = {normalise_organ(name) for name in fit_table.list_values(ORGAN)}
    valid_names = {*labelled_names, *ORGANS}
    for source in (fit_table, table):
        for column in (ORGAN, PREDICTED):
            if unknown := [name for name in source.list_values(column) if normalise_organ(name) not in valid_names]:
                remedy = "correct it, or list the organs in passage order with --organs"
                check_cells(source.table, column, source.table[column] == unknown[0], remedy)
    if unlabelled := [spellings[name] for name in spellings if name not in labelled_names]:
        raise UserError(f"{fit_table.path}: no frame is labelled {unlabelled[0]!r}; pass the passage order as --organs")
    names = list(spellings)
    labels = fit_table.parse_organs(ORGAN, names)
    positions = pd.Series(labels).groupby(fit_table.study).cumcount() / np.bincount(fit_table.study)[fit_table.study]
    mean_positions = positions[labels >= 0].groupby(labels[labels >= 0]).mean()
    return [spellings[names[index]] for index in mean_positions.sort_values().index]
