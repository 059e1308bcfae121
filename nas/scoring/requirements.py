"""The budget's requirements: selecting the operating point that meets them on validation, and checking them on test.

Each requirement becomes a `_Criterion`: its validation value, and its shortfall with a margin for new patients, at
every anomaly threshold of one stride. The selection then ranks all pairs of stride and threshold.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import stdtrit

from nas.messages import Message
from nas.scoring.kinds import select_examined_frames
from nas.scoring.records import Evaluation, Requirement, Shortfall
from nas.scoring.thresholds import compute_safety_steps, find_conservative_threshold, sum_above
from nas.task import Task
from nas.temporal.battery import map_to_recording
from nas.temporal.policy import PolicyCandidate, StrideFit, count_operations

Targets = Mapping[str, float]  # required values, by the budget's key

BATTERY = "min_battery_hours"
SENSITIVITY = "min_sensitivity"
LESION_SENSITIVITY = "min_lesion_sensitivity"
FALSE_ALARMS = "max_false_alarms_per_hour"

_CONFIDENCE = 0.95  # one-sided, that as many new patients as there are validation patients meet a requirement
_MAX_MARGIN = 255  # of two int8 logits
_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Selection:
    """The best policy for each stride, shortest first, with the `index` of the selected one and what that misses."""

    candidates: Sequence[PolicyCandidate]
    index: int = 0
    shortfalls: tuple[Shortfall, ...] = ()
    warnings: tuple[Message, ...] = ()

    @property
    def selected(self) -> PolicyCandidate:
        """The selected policy."""
        return self.candidates[self.index]


@dataclass(frozen=True)
class _Criterion:
    """One requirement at one stride. Each array has one entry per anomaly threshold.

    Attributes:
        shortfall: How far validation is from the requirement; 0 where it is met.
        margin_shortfall: Positive where new patients may miss the requirement. Lower is nearer.
        best: The best validation value at any threshold.
        values: The validation values. None for the battery, which is replayed only at the thresholds that matter.
    """

    shortfall: np.ndarray
    margin_shortfall: np.ndarray
    best: float
    values: np.ndarray | None = None


def select_operating_point(
    fits: Sequence[StrideFit], preferred_threshold: int | None, targets: Targets, fold_mask: np.ndarray
) -> Selection:
    """Select the anomaly threshold, stride and alert that meet `targets` together, with a margin for new patients.

    Among the points that do, the threshold is the nearest to `preferred_threshold`, and the stride is the shortest
    that detects as many lesions as that threshold does. If no point does, the order of priority is battery life,
    sensitivity, and false alarms. A battery life that no point reaches is reported, and does not affect the selection.

    Args:
        fits: The policies of each stride on the validation studies, shortest first.
        preferred_threshold: The anomaly threshold to use without requirements; None if there is no anomaly task.
        targets: The requirements. One that the labels cannot measure is ignored.
        fold_mask: Which frames of the recordings the exported network predicted, as opposed to another fold's.
    """
    if not targets:
        return Selection([fit.list_alert_candidates(preferred_threshold)[-1] for fit in fits])
    preferred = preferred_threshold or 0
    thresholds = np.array([preferred])
    if preferred_threshold is not None:
        thresholds = np.arange(min(-_MAX_MARGIN, preferred), max(_MAX_MARGIN + 1, preferred) + 1)
    criteria = [dict(_build_criteria(fit, thresholds, targets, fold_mask)) for fit in fits]
    is_battery_attainable = any(BATTERY in items and not items[BATTERY].shortfall.all() for items in criteria)

    detected_counts = [(_find_lesion_peaks(fit)[:, None] >= thresholds).sum(axis=0) for fit in fits]
    sufficient_count = detected_counts[0][preferred - thresholds[0]]
    threshold_indices = []
    stride_ranks = []
    for items, counts in zip(criteria, detected_counts, strict=True):
        ranked = {name: item for name, item in items.items() if name != BATTERY or is_battery_attainable}
        keys = _build_ranking_keys(ranked, len(thresholds))
        best = int(np.lexsort([abs(thresholds - preferred), *keys[::-1]])[0])
        threshold_indices.append(best)
        stride_ranks.append((*(key[best] for key in keys), -min(counts[best], sufficient_count)))

    candidates = []
    for fit, best in zip(fits, threshold_indices, strict=True):
        without_alert, *alerts = fit.list_alert_candidates(
            None if preferred_threshold is None else int(thresholds[best])
        )
        if BATTERY in targets:
            alerts = [alert for alert in alerts if _estimate_battery_hours(fit, alert)[1] >= targets[BATTERY]]
        candidates.append(alerts[-1] if alerts else without_alert)
    index = stride_ranks.index(min(stride_ranks))

    shortfalls = []
    warnings = []
    best = threshold_indices[index]
    for name, criterion in criteria[index].items():
        if criterion.shortfall[best]:
            values = criterion.values
            achieved = _estimate_battery_hours(fits[index], candidates[index])[0] if values is None else values[best]
            best_value = (min if name == FALSE_ALARMS else max)(items[name].best for items in criteria)
            shortfalls.append(Shortfall(name=name, required=targets[name], achieved=achieved, best=best_value))
            warnings.append(_describe_shortfall(shortfalls[-1]))
        elif criterion.margin_shortfall[best]:
            text = f"Validation meets {name}: {targets[name]:g}, but without the full margin for new patients."
            warnings.append(Message("requirement_without_margin", text, subject=name))
    return Selection(candidates, index, tuple(shortfalls), tuple(warnings))


def measure_requirements(targets: Targets, test: Evaluation | None, alarm_task: Task | None) -> tuple[Requirement, ...]:
    """Return each of `targets` with its value in `test` and whether that meets it; both None if it was not measured.

    `targets` may include `coverage`. `alarm_task` is the task that `min_sensitivity` applies to.
    """
    values: dict[str, float | None] = {}
    if test and alarm_task and alarm_task.name in test.tasks:
        values[SENSITIVITY] = test.tasks[alarm_task.name].sensitivity
    if test and test.battery:
        values[BATTERY] = test.battery.policy.battery_hours
        values["coverage"] = test.battery.policy.coverage
        if anomalies := test.battery.anomalies:
            values[FALSE_ALARMS] = anomalies.false_alarms_per_hour
            values[LESION_SENSITIVITY] = anomalies.lesions_detected / anomalies.lesions if anomalies.lesions else None
    requirements = []
    for name, required in targets.items():
        value = values.get(name)
        is_met = None
        if value is not None:
            is_met = value <= required + _TOLERANCE if name == FALSE_ALARMS else value >= required - _TOLERANCE
        requirements.append(Requirement(name=name, required=required, test=value, met=is_met))
    return tuple(requirements)


def _build_ranking_keys(criteria: Mapping[str, _Criterion], threshold_count: int) -> list[np.ndarray]:
    """Return the sort keys of `threshold_count` thresholds under `criteria`, most significant first. Lower is better.

    Meeting every requirement on validation outranks any margin. Otherwise the battery's margin comes first, as it is a
    hard limit.
    """
    is_missed = np.zeros(threshold_count, bool)
    for criterion in criteria.values():
        is_missed |= criterion.shortfall > 0
    others = [criterion for name, criterion in criteria.items() if name != BATTERY]
    keys = [is_missed]
    if battery := criteria.get(BATTERY):
        keys = [battery.shortfall, is_missed, battery.margin_shortfall]
    return [*keys, *(item.shortfall for item in others), *(item.margin_shortfall for item in others)]


def _build_criteria(
    fit: StrideFit, thresholds: np.ndarray, targets: Targets, fold_mask: np.ndarray
) -> Iterator[tuple[str, _Criterion]]:
    """Yield the name and the criterion at `thresholds` of each of `targets` that the labels of `fit` can measure.

    They are in order of priority. `fold_mask` is as for `select_operating_point`.
    """
    if BATTERY in targets:
        yield BATTERY, _build_battery_criterion(fit, thresholds, targets[BATTERY])
    recording = fit.traces.recording
    if recording.anomaly_targets is None or recording.anomaly_margins is None:
        return
    patients = recording.repeat_study_values(recording.study_patients)
    if LESION_SENSITIVITY in targets and len(rows := fit.traces.lesion_rows):
        lesions = _find_lesion_peaks(fit), np.ones(len(rows)), patients[rows], fold_mask[rows]
        yield LESION_SENSITIVITY, _build_sensitivity_criterion(*lesions, thresholds, targets[LESION_SENSITIVITY])
    if SENSITIVITY in targets and len(fit.traces.lesion_rows):
        is_classified = map_to_recording(fit.build_candidate(None).schedule, fit.traces).classified
        mask = select_examined_frames(recording.lesion_ids, is_classified) & (recording.lesion_ids >= 0)
        margins = np.where(is_classified, recording.anomaly_margins, -np.inf)
        frames = margins[mask], recording.frame_counts[mask], patients[mask], fold_mask[mask]
        yield SENSITIVITY, _build_sensitivity_criterion(*frames, thresholds, targets[SENSITIVITY])
    if FALSE_ALARMS in targets and (criterion := _build_false_alarm_criterion(fit, thresholds, targets[FALSE_ALARMS])):
        yield FALSE_ALARMS, criterion


def _find_lesion_peaks(fit: StrideFit) -> np.ndarray:
    """Return the highest anomaly margin among each lesion's classified frames in `fit`, or -inf if it has none."""
    traces = fit.traces
    peaks = np.full(len(traces.lesion_rows), -np.inf)
    if traces.anomaly_margins is not None:
        mask = fit.inference_mask & (traces.lesion_ids >= 0)
        np.maximum.at(peaks, traces.lesion_ids[mask], traces.anomaly_margins[mask])
    return peaks


def _build_sensitivity_criterion(
    margins: np.ndarray,
    weights: np.ndarray,
    patients: np.ndarray,
    fold_mask: np.ndarray,
    thresholds: np.ndarray,
    required: float,
) -> _Criterion:
    """Return the criterion that the `required` fraction of some lesions or frames raises an alarm at `thresholds`.

    `margins`, `weights`, `patients` and `fold_mask` have one entry for each, as for `find_conservative_threshold`. A
    margin of -inf is one that is skipped. If too many are, the nearest threshold is the one that detects all others.
    """
    is_classified = np.isfinite(margins)
    skipped_margin = thresholds[0] - 1
    margins = np.where(is_classified, margins, skipped_margin).astype(np.int64)
    detected = sum_above(margins, weights, patients, np.append(skipped_margin, thresholds)).sum(axis=0)
    values = detected[1:] / detected[0]
    limit = find_conservative_threshold(margins, weights, patients, fold_mask, required)
    safety_steps = compute_safety_steps(len(np.unique(patients)))
    is_attainable = limit + safety_steps > skipped_margin
    if not is_attainable:
        limit = margins[is_classified].min(initial=thresholds[-1]) - safety_steps
    excess_steps = np.maximum(thresholds - max(limit, thresholds[0]), 0)
    # Strides are compared by their misses, and the steps only order the thresholds that have equally many.
    misses = 1 - values + _TOLERANCE * (1 + excess_steps)
    margin_shortfall = np.where(is_attainable & (excess_steps == 0), 0, misses)
    shortfall = np.where(values >= required - _TOLERANCE, 0, required - values)
    return _Criterion(shortfall, margin_shortfall, values[0], values)


def _build_false_alarm_criterion(fit: StrideFit, thresholds: np.ndarray, required: float) -> _Criterion | None:
    """Return the criterion that `fit` raises at most `required` false alarms an hour; None without normal frames."""
    traces = fit.traces
    assert traces.anomaly_targets is not None and traces.anomaly_margins is not None
    is_labelled = traces.anomaly_targets >= 0
    if not (traces.anomaly_targets == 0).any():
        return None
    inference_counts = count_operations(fit.policy, traces, fit.build_candidate(None).schedule).inferences
    rows = traces.repeat_study_values(traces.study_patients)[is_labelled]
    margins = traces.anomaly_margins[is_labelled].astype(np.int64)
    counts = sum_above(margins, (inference_counts * (traces.anomaly_targets == 0))[is_labelled], rows, thresholds)
    hours = sum_above(margins, traces.compute_durations_s(fit.capsule)[is_labelled] / 3600, rows, thresholds)[:, :1]
    values, upper_bounds = _bound_ratio(counts, hours)
    shortfall = np.where(values <= required + _TOLERANCE, 0, values - required)
    return _Criterion(shortfall, np.maximum(upper_bounds - required - _TOLERANCE, 0), values[-1], values)


def _build_battery_criterion(fit: StrideFit, thresholds: np.ndarray, required: float) -> _Criterion:
    """Return the criterion that the battery lasts `required` hours under `fit`, with shortfalls of 0 or 1.

    Fewer alarms take less energy, so the lowest of `thresholds` that suffices is found by bisection.
    """

    @cache
    def estimate_hours(threshold: int) -> tuple[float, float]:
        return _estimate_battery_hours(fit, fit.build_candidate(threshold))

    indices = np.arange(len(thresholds))
    values = thresholds.tolist()
    first_index = bisect_left(values, True, key=lambda threshold: estimate_hours(threshold)[0] >= required)
    first_safe_index = bisect_left(values, True, key=lambda threshold: estimate_hours(threshold)[1] >= required)
    return _Criterion(indices < first_index, indices < first_safe_index, estimate_hours(values[-1])[0])


def _estimate_battery_hours(fit: StrideFit, candidate: PolicyCandidate) -> tuple[float, float]:
    """Return the battery life of `candidate` on the studies of `fit`, and its lower bound for new patients."""
    traces = fit.traces
    energy_uj = traces.sum_by_patient(fit.compute_energy_uj(candidate))
    hours = traces.sum_by_patient(traces.extend_over_gaps(traces.compute_durations_s(fit.capsule), fit.capsule)) / 3600
    mean_uj_per_hour, max_uj_per_hour = np.maximum(_bound_ratio(energy_uj, hours), 1e-6)
    battery_uj = fit.capsule.battery_j * 1e6
    return float(battery_uj / mean_uj_per_hour), float(battery_uj / max_uj_per_hour)


def _bound_ratio(numerators: np.ndarray, denominators: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ratio of the sums of `numerators` and `denominators`, and its upper prediction bound.

    Patients are along the first axis. The bound is for as many new patients, at `_CONFIDENCE`. With one patient it is
    the ratio itself.
    """
    patient_count = len(numerators)
    ratio = numerators.sum(axis=0) / denominators.sum()
    if patient_count < 2:
        return ratio, ratio
    standard_error = (numerators - ratio * denominators).std(axis=0, ddof=1) / denominators.mean() / patient_count**0.5
    return ratio, ratio + stdtrit(patient_count - 1, _CONFIDENCE) * standard_error * 2**0.5


def _describe_shortfall(shortfall: Shortfall) -> Message:
    """Return the warning that validation misses a requirement, with the nearest and the best value of `shortfall`."""
    text = f"No operating point meets {shortfall.name}: {shortfall.required:g}"
    is_attainable_alone = shortfall.name == FALSE_ALARMS or shortfall.best >= shortfall.required - _TOLERANCE
    if is_attainable_alone:
        text += f" together with the other requirements. On validation the nearest has {shortfall.achieved:.4g}."
    else:
        text += f". On validation the nearest has {shortfall.best:.4g}, and the selected one {shortfall.achieved:.4g}."
    return Message("requirement_unattainable", text, subject=shortfall.name)
