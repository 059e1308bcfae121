"""From a network's outputs to its evaluation. Thresholds, decoders and the policy are fitted on validation data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

from nas.cost.budget import Budget
from nas.cost.cost import Cost, CountedCost
from nas.errors import UserError
from nas.messages import Message
from nas.scoring.kinds import Prediction, get_task_kind
from nas.scoring.labels import Labels, compute_labels_digest
from nas.scoring.metrics import compute_finding_recalls
from nas.scoring.objective import MAX_STUDIES, Objective, build_timelines, evaluate_studies
from nas.scoring.predictions import (
    Outputs,
    Predictions,
    apply_stride,
    build_sequences,
    check_outputs,
    decode_viterbi_out_of_fold,
    mask_skipped_frames,
    predict_as_firmware,
    predict_from_elapsed_time,
    predict_majority_class,
    predict_per_frame,
)
from nas.scoring.records import Baseline, Evaluation, OperatingPoint, ProxyScore, Requirement, StrideResult
from nas.scoring.replay import get_firmware_policy
from nas.scoring.requirements import (
    BATTERY,
    FALSE_ALARMS,
    LESION_SENSITIVITY,
    SENSITIVITY,
    Selection,
    Targets,
    measure_requirements,
    select_operating_point,
)
from nas.scoring.thresholds import compute_margins, find_conservative_threshold, find_sensitivity_threshold
from nas.settings import suggest_name
from nas.task import ALARM, ORDERED, PAPER_TASKS, UNKNOWN, Task, find_task
from nas.temporal.battery import ReplayResult, map_to_recording, replay
from nas.temporal.capsule import Capsule, load_capsule
from nas.temporal.decoder import compute_zones, cross_decode, decode_viterbi, fit_decoder, fit_hmm_emissions
from nas.temporal.policy import (
    DEFAULT_COVERAGE,
    Policy,
    PolicyCandidate,
    Schedule,
    build_schedule,
    fit_strides,
    list_safe_strides,
    select_inference_rows,
    select_policy_candidate,
)
from nas.temporal.traces import Traces

_BaselineId = Literal["constant", "elapsed_time"]
_OptionalCost = Cost | CountedCost | None  # the battery is simulated only with a Cost, which has `energy_uj`


@dataclass(frozen=True)
class Scorer:
    """Fits operating points and scores outputs. A run uses one picklable instance, so its scores are comparable."""

    objective: Objective
    ordered: bool  # whether the frames of a study are in temporal order
    min_sensitivity: float | None = None
    coverage: float = DEFAULT_COVERAGE
    capsule: Capsule = field(default_factory=load_capsule)
    energy_axis: bool = False  # whether the cost axis is energy per study, which proxy scores must then include
    min_battery_hours: float | None = None
    min_lesion_sensitivity: float | None = None
    max_false_alarms_per_hour: float | None = None

    @classmethod
    def from_budget(
        cls, tasks: Sequence[Task], budget: Budget, *, ordered: bool, capsule: Capsule | None = None
    ) -> Self:
        """Return the scorer that `budget` specifies for `tasks`, on frames that are or are not `ordered` in time.

        `capsule` is the battery model; None loads the one that `budget` names.

        Raises:
            UserError: The budget's `task_weights`, its `cost_axis` or a requirement does not suit the data.
        """
        scorer = cls(
            objective=Objective(tuple(tasks), budget.metric, dict(budget.task_weights)),
            ordered=ordered,
            min_sensitivity=budget.min_sensitivity,
            coverage=budget.coverage,
            capsule=capsule or load_capsule(budget.capsule),
            energy_axis=budget.cost_axis == "energy_per_study_j",
            min_battery_hours=budget.min_battery_hours,
            min_lesion_sensitivity=budget.min_lesion_sensitivity,
            max_false_alarms_per_hour=budget.max_false_alarms_per_hour,
        )
        scorer._validate_settings()
        return scorer

    @property
    def tasks(self) -> tuple[Task, ...]:
        """The tasks of the objective."""
        return self.objective.tasks

    @property
    def decoded_task(self) -> Task | None:
        """The task that the temporal decoder is applied to: the ordered task, if the frames are in temporal order."""
        return find_task(self.tasks, ORDERED) if self.ordered else None

    @property
    def alarm_task(self) -> Task | None:
        """The anomaly task, if there is one."""
        return find_task(self.tasks, ALARM)

    @property
    def decoding_warnings(self) -> list[Message]:
        """A warning with the reason if no task is decoded, and otherwise an empty list."""
        reason = "the studies have no frame order" if find_task(self.tasks, ORDERED) else "there is no organ task"
        return [] if self.decoded_task else [Message("not_decoded", f"Organ sequences are not decoded: {reason}.")]

    @property
    def targets(self) -> Targets:
        """The budget's requirements on the operating point, by key."""
        values = {
            SENSITIVITY: self.min_sensitivity,
            LESION_SENSITIVITY: self.min_lesion_sensitivity,
            FALSE_ALARMS: self.max_false_alarms_per_hour,
            BATTERY: self.min_battery_hours,
        }
        return {name: value for name, value in values.items() if value is not None}

    @property
    def needs_policy(self) -> bool:
        """Whether a network needs a fitted policy, as opposed to classifying and sending every frame."""
        can_skip = any(self.capsule.send_intervals) or min(self.capsule.strides) > 1 or self.min_battery_hours
        return bool(self.decoded_task or (self.ordered and can_skip))

    def compute_proxy_score(self, labels: Labels, outputs: Outputs, cost: _OptionalCost = None) -> ProxyScore:
        """Return a trial's proxy score, from its `outputs` on the validation sample `labels`.

        It uses the shortest stride, unless the cost axis is energy per study, which needs a policy fitted for `cost`.
        `min_sensitivity` gets no safety margin at that stride: with few studies that would flag every frame, and all
        trials would tie.

        Thresholds are fitted on the same sample, and organs are decoded out of fold. `energy_per_study_j` is None
        unless that policy is fitted.
        `outputs` maps task names to (frames, classes) logits: float, or int8 in LOGIT_SCALE steps.
        """
        operating_point = self._fit_thresholds(labels, outputs, conservative=False)
        predictions = predict_per_frame(self.tasks, outputs, operating_point)
        energy_j = None
        decisions = None
        if self.energy_axis and (inference_uj := self._get_inference_uj(cost)) is not None:
            traces = self._build_traces(labels, outputs)
            selection = self._select_policy(traces, labels, predictions, operating_point, inference_uj, is_proxy=True)
            decisions = map_to_recording(selection.selected.schedule, traces)
            energy_j = selection.selected.policy.energy_per_study_j
        elif self.decoded_task:
            traces = self._build_traces(labels, outputs)
            decisions = map_to_recording(_decode_out_of_fold(traces, min(self.capsule.strides)), traces)
        if decisions:
            predictions = apply_stride(self.tasks, predictions, decisions.classified, decisions.organ)
            labels = mask_skipped_frames(self.tasks, labels, decisions)
        task_scores = self.objective.score_tasks(self.objective.count_predictions(labels, predictions))
        score = self.objective.combine_scores(task_scores)
        log_loss = self.objective.compute_log_loss(labels, predictions, task_scores)
        return ProxyScore(score=score, log_loss=log_loss, tasks=task_scores, energy_per_study_j=energy_j)

    def fit(self, labels: Labels, outputs: Outputs, cost: _OptionalCost = None) -> tuple[OperatingPoint, Evaluation]:
        """Fit the thresholds, decoders and transmit policy to the validation `labels`, `outputs` and inference `cost`.

        On unordered frames, only thresholds are fitted. If `cost` has no energy, the policy classifies and sends every
        frame. Otherwise each stride is replayed, and `select_operating_point` finds the anomaly threshold, stride and
        alert that meet the requirements. Without any, the stride is the shortest, unless the decoded task is the only
        task: then it is the lowest-energy stride that scores within STRIDE_TOLERANCE of the shortest.
        `outputs` maps task names to (frames, classes) logits: float, or int8 in LOGIT_SCALE steps.

        Returns:
            The operating point, and the validation result, in which each study is decoded out of fold.
        """
        operating_point = self._fit_thresholds(labels, outputs, conservative=True)
        per_frame = predict_per_frame(self.tasks, outputs, operating_point)
        inference_uj = self._get_inference_uj(cost)
        if inference_uj is None and not self.decoded_task:
            return operating_point, self._build_evaluation(labels, per_frame, per_frame, operating_point)

        traces = self._build_traces(labels, outputs)
        if inference_uj is None:
            policy = Policy(
                decoder=fit_decoder(*traces.select_rows(np.ones(len(traces.study), bool))),
                anomaly_threshold=operating_point.anomaly_threshold,
                frame_period_s=self.capsule.seconds_per_frame,
            )
            selection = Selection([PolicyCandidate(policy, _decode_out_of_fold(traces, 1))])
        else:
            selection = self._select_policy(traces, labels, per_frame, operating_point, inference_uj, is_proxy=False)
        battery = None
        strides = []
        if inference_uj is not None:
            for candidate in selection.candidates:
                result = replay(
                    candidate.policy, traces, self.capsule, inference_uj=inference_uj, schedule=candidate.schedule
                )
                strides.append(self._summarise_stride(candidate, result, traces, labels, per_frame))
                battery = result if candidate is selection.selected else battery

        policy, schedule = selection.selected
        changes: dict[str, Any] = {"anomaly_threshold": policy.anomaly_threshold}
        needs_firmware = policy.decoder or policy.is_triage or policy.stride > 1
        if needs_firmware:
            changes |= {"decoder": policy.decoder, "policy": policy}
        viterbi_path = None
        if task := self.decoded_task:
            organs = per_frame[task.name].class_indices
            targets = labels.targets[task.name]
            changes["hmm"] = fit_hmm_emissions(organs, targets, len(task.classes), weight=labels.weight)
            viterbi_path = decode_viterbi_out_of_fold(task, labels, organs)
        operating_point = operating_point.model_copy(update=changes)
        predictions = per_frame = predict_per_frame(self.tasks, outputs, operating_point)
        decisions = map_to_recording(schedule, traces) if needs_firmware else None
        if decisions:
            predictions = apply_stride(self.tasks, per_frame, decisions.classified, decisions.organ)
        evaluation = self._build_evaluation(
            labels, predictions, per_frame, operating_point, decisions, viterbi_path, battery
        )
        fields = {
            "strides": tuple(strides),
            "shortfalls": selection.shortfalls,
            "warnings": (*evaluation.warnings, *selection.warnings),
        }
        return operating_point, evaluation.model_copy(update=fields)

    def evaluate(
        self,
        labels: Labels,
        outputs: Outputs,
        float_outputs: Outputs | None,
        operating_point: OperatingPoint,
        cost: _OptionalCost = None,
    ) -> Evaluation:
        """Score `outputs`, and any `float_outputs`, against the held-out `labels` at the fixed `operating_point`.

        Nothing is fitted. The result includes the scores and timelines of up to MAX_STUDIES lowest-scoring studies. It
        includes a battery simulation if `cost` has an energy and the frames are ordered.
        `outputs` maps task names to (frames, classes) logits: float, or int8 in LOGIT_SCALE steps. `float_outputs` are
        those of the network before quantisation.
        """
        per_frame = predict_per_frame(self.tasks, outputs, operating_point)
        predictions, decisions = predict_as_firmware(self.tasks, operating_point, labels, outputs, ordered=self.ordered)
        viterbi_path = None
        battery = None
        if (task := self.decoded_task) and operating_point.policy and operating_point.hmm:
            viterbi_path = decode_viterbi(operating_point.hmm, per_frame[task.name].class_indices, labels.study)
        policy = get_firmware_policy(self.tasks, operating_point, self.capsule)
        if (inference_uj := self._get_inference_uj(cost)) is not None:
            traces = build_sequences(self.tasks, labels, outputs)
            battery = replay(policy, traces, self.capsule, inference_uj=inference_uj)
        evaluation = self._build_evaluation(
            labels, predictions, per_frame, operating_point, decisions, viterbi_path, battery
        )
        scored_labels = mask_skipped_frames(self.tasks, labels, decisions)
        studies = evaluate_studies(self.objective, scored_labels, predictions)
        tracks = self._collect_tracks(labels, predictions, per_frame, decisions)
        timelines = build_timelines(labels, tracks, preferred_studies=[result.study for result in studies])
        fields: dict[str, Any] = {"worst_studies": studies[:MAX_STUDIES], "timelines": timelines}
        if float_outputs is not None:
            predictions, _ = predict_as_firmware(
                self.tasks, operating_point, labels, float_outputs, ordered=self.ordered
            )
            results = self.objective.compute_task_results(scored_labels, predictions)
            fields["float_tasks"] = results
            fields["float_score"] = self.objective.combine_scores({name: results[name].score for name in results})
        return evaluation.model_copy(update=fields)

    def evaluate_baselines(
        self, train_labels: Labels, validation: Labels, test: Labels | None = None
    ) -> list[Baseline]:
        """Return the image-free baselines, fitted on all `train_labels` and scored on `validation` and `test`.

        `constant` predicts each task's majority class. `elapsed_time` predicts the decoded task from the time since the
        start of the study, and is included only if `train_labels` labels that task. Folds above 0 are predicted by a
        fit on the other folds of their split. If `test` is None, there are no test results.
        """
        titles: dict[_BaselineId, str] = {"constant": "constant answer"}
        if self.decoded_task and (train_labels.targets[self.decoded_task.name] >= 0).any():
            titles["elapsed_time"] = f"{self.decoded_task.name} from elapsed time"
        baselines = []
        for baseline_id, title in titles.items():
            validation_result = self._evaluate_baseline(baseline_id, train_labels, validation)
            test_result = self._evaluate_baseline(baseline_id, train_labels, test) if test else None
            baselines.append(Baseline(id=baseline_id, label=title, validation=validation_result, test=test_result))
        return baselines

    def _evaluate_baseline(self, baseline_id: _BaselineId, train_labels: Labels, labels: Labels) -> Evaluation:
        """Score a baseline on `labels`. It is fitted on `train_labels` for fold 0, and out of fold for the others."""

        def fit_and_predict(task: Task, fit_labels: Labels) -> Prediction:
            """Return the baseline's prediction of `task` for every frame of `labels`, fitted on `fit_labels`.

            It is the majority class, except for `elapsed_time` on an ordered task that `fit_labels` labels.
            """
            if baseline_id == "elapsed_time" and task.kind == ORDERED and (fit_labels.targets[task.name] >= 0).any():
                return predict_from_elapsed_time(task, self.objective.metric, fit_labels, labels, self.capsule)
            return predict_majority_class(task, fit_labels, len(labels))

        predictions = {}
        for task in self.tasks:
            class_indices, probabilities = map(np.array, fit_and_predict(task, train_labels))
            for fold in set(labels.folds) - {0}:
                fold_mask = labels.frame_folds == fold
                other_folds = replace(
                    labels, targets={task.name: np.where(fold_mask, UNKNOWN, labels.targets[task.name])}
                )
                fold_indices, fold_probabilities = map(np.asarray, fit_and_predict(task, other_folds))
                class_indices[fold_mask] = fold_indices[fold_mask]
                probabilities[fold_mask] = fold_probabilities[fold_mask]
            predictions[task.name] = Prediction(class_indices, probabilities)
        return self.objective.evaluate(labels, predictions)

    @property
    def _can_skip_frames(self) -> bool:
        """Whether a stride longer than the shortest may be selected without a requirement that needs it.

        That is so if the decoded task is the only task, since it can be inferred for a skipped frame. Any other task
        may be a lesion that lasts one frame.
        """
        return self.tasks == (self.decoded_task,)

    @property
    def _decodes_small_intestine(self) -> bool:
        """Whether a task is decoded and its classes include the small intestine."""
        return self.decoded_task is not None and compute_zones(self.decoded_task.classes) is not None

    def _validate_settings(self) -> None:
        """Raise `UserError` if the budget's settings do not suit the tasks.

        The errors are an unknown name in `task_weights`, weights that are all 0, and a requirement or a cost axis that
        the data cannot measure. A triage capsule also serves data without an anomaly task, for which its requirements
        on lesions and false alarms are reported as untested.
        """
        weights = self.objective.weights
        # The standard tasks are always valid, so that one budget also serves data that lacks them.
        valid_names = {*weights, *(task.column for task in self.tasks), *(task.name for task in PAPER_TASKS)}
        for name in self.objective.task_weights:
            if name not in valid_names:
                raise UserError(
                    f"budget: task_weights: the data has no task {name!r}; {suggest_name(name, list(weights))}"
                )
        if not any(weights.values()):
            raise UserError(f"budget: task_weights: every weight is 0; set one of {', '.join(weights)} above 0")
        for name in self.targets:
            is_optional = name != SENSITIVITY and any(self.capsule.send_intervals)
            if name != BATTERY and not self.alarm_task and not is_optional:
                raise UserError(f"budget: {name}: the data has no anomaly task; remove the key, or add such labels")
            if name != SENSITIVITY and not self.ordered:
                raise UserError(
                    f"budget: {name}: it is measured by replaying studies, and the data has no frame order; remove "
                    "the key, or add the columns `study` and `frame`"
                )
        if self.energy_axis and not self.ordered:
            raise UserError("budget: cost_axis: energy_per_study_j needs studies in frame order; use energy_uj instead")

    def _fit_thresholds(self, labels: Labels, outputs: Outputs, *, conservative: bool) -> OperatingPoint:
        """Return an operating point that holds only each binary task's threshold, fitted to `labels` and `outputs`.

        If `min_sensitivity` is set and there are positive frames, the anomaly threshold is lowered until they reach it.
        `conservative` lowers it further, so that new patients are expected to reach it too.
        `outputs` maps task names to (frames, classes) logits: float, or int8 in LOGIT_SCALE steps. A threshold is on
        the second logit minus the first, in LOGIT_SCALE steps.

        Raises:
            ValueError: The logits of a task have the wrong shape or dtype, or are not finite.
        """
        check_outputs(self.tasks, outputs, len(labels))
        thresholds = {}
        for task in self.tasks:
            threshold = get_task_kind(task).fit_threshold(labels, outputs[task.name], self.objective.metric)
            if threshold is not None:
                thresholds[task.name] = threshold
        anomaly_threshold = thresholds.pop(self.alarm_task.name) if self.alarm_task else None
        if (
            self.alarm_task
            and self.min_sensitivity
            and (is_positive := labels.targets[self.alarm_task.name] == 1).any()
        ):
            margins = compute_margins(outputs[self.alarm_task.name][is_positive])
            positives = margins, labels.weight[is_positive], labels.frame_patients[is_positive]
            if conservative:
                fold_mask = labels.frame_folds[is_positive] == 0
                limit = find_conservative_threshold(*positives, fold_mask, self.min_sensitivity)
            else:
                limit = find_sensitivity_threshold(*positives, self.min_sensitivity)
            anomaly_threshold = min(anomaly_threshold or 0, limit)
        return OperatingPoint(anomaly_threshold=anomaly_threshold, thresholds=thresholds)

    def _get_inference_uj(self, cost: _OptionalCost) -> float | None:
        """Return the energy of one inference in µJ from `cost`; None if it has none, or the frames are unordered."""
        return cost.energy_uj if cost and self.ordered else None

    def _build_traces(self, labels: Labels, outputs: Outputs) -> Traces:
        """Return the studies of `labels`, with the logits in `outputs`, at the capsule's frame rate."""
        return build_sequences(self.tasks, labels, outputs).resample(self.capsule.seconds_per_frame)

    def _select_policy(
        self,
        traces: Traces,
        labels: Labels,
        per_frame: Predictions,
        operating_point: OperatingPoint,
        inference_uj: float,
        *,
        is_proxy: bool,
    ) -> Selection:
        """Fit a policy to `traces` for each stride, and select one.

        Args:
            traces: The validation studies, at the capsule's frame rate.
            labels: Their labels, at the recording's frame rate.
            per_frame: The predictions for `labels` without a policy.
            operating_point: Holds the anomaly threshold to use if the requirements allow it.
            inference_uj: The energy of one inference, in µJ.
            is_proxy: Whether this is a trial. Its sample has no whole lesions, so only the battery requirement applies,
                and strides that cannot be selected are not fitted.
        """
        targets = {name: value for name, value in self.targets.items() if not is_proxy or name == BATTERY}
        safe_strides = list_safe_strides(traces, self.capsule, self.coverage)
        strides = safe_strides[:1] if is_proxy and not self._can_skip_frames else safe_strides
        if self.min_battery_hours is not None:
            strides = sorted(set(self.capsule.strides))
        fits = list(fit_strides(traces, self.capsule, inference_uj, self.coverage, strides))
        selection = select_operating_point(fits, operating_point.anomaly_threshold, targets, labels.frame_folds == 0)
        if not self._can_skip_frames:
            return selection
        safe_candidates = selection.candidates[: len(safe_strides)]
        scores = [
            self.objective.score_predictions(*self._apply_policy(candidate, traces, labels, per_frame)) or 0
            for candidate in safe_candidates
        ]
        indices = selection.index, select_policy_candidate(safe_candidates, scores)
        energies_j = [candidate.policy.energy_per_study_j or 0 for candidate in selection.candidates]
        return replace(selection, index=min(indices, key=energies_j.__getitem__))

    def _apply_policy(
        self, candidate: PolicyCandidate, traces: Traces, labels: Labels, per_frame: Predictions
    ) -> tuple[Labels, Predictions]:
        """Return the `labels` that are scored under `candidate`, and the `per_frame` predictions as it changes them.

        `traces` are the frames that its schedule refers to.
        """
        decisions = map_to_recording(candidate.schedule, traces)
        predictions = apply_stride(self.tasks, per_frame, decisions.classified, decisions.organ)
        if task := self.alarm_task:
            predictions[task.name] = predictions[task.name]._replace(class_indices=decisions.alarm.astype(np.int8))
        return mask_skipped_frames(self.tasks, labels, decisions), predictions

    def _summarise_stride(
        self, candidate: PolicyCandidate, battery: ReplayResult, traces: Traces, labels: Labels, per_frame: Predictions
    ) -> StrideResult:
        """Return the score of `candidate` on `traces`, with the metrics of its `battery` replay.

        `labels` and `per_frame` are as for `_apply_policy`. The sensitivity is the alarm task's, pooled over the scored
        frames; it is None if none is labelled positive.
        """
        labels, predictions = self._apply_policy(candidate, traces, labels, per_frame)
        sensitivity = None
        if (task := self.alarm_task) and (is_positive := labels.targets[task.name] == 1).any():
            class_indices = predictions[task.name].class_indices
            sensitivity = np.average(class_indices[is_positive], weights=labels.weight[is_positive])
        anomalies = battery.anomalies
        return StrideResult(
            stride=candidate.policy.stride,
            score=self.objective.score_predictions(labels, predictions),
            sensitivity=sensitivity,
            lesions=anomalies.lesions if anomalies else None,
            lesions_detected=anomalies.lesions_detected if anomalies else None,
            coverage=battery.policy.coverage,
            energy_per_study_j=battery.policy.energy_per_study_j,
            saving=battery.saving,
            battery_hours=battery.policy.battery_hours,
            false_alarms_per_hour=anomalies.false_alarms_per_hour if anomalies else None,
        )

    def _build_evaluation(
        self,
        labels: Labels,
        predictions: Predictions,
        per_frame: Predictions,
        operating_point: OperatingPoint,
        decisions: Schedule | None = None,
        viterbi_path: np.ndarray | None = None,
        battery: ReplayResult | None = None,
    ) -> Evaluation:
        """Return the evaluation of the firmware's `predictions` against `labels`, with the `battery` replay, if any.

        If a task is decoded and `operating_point` has a policy, add its stride and the organ metrics of the undecoded
        `per_frame` predictions and of any `viterbi_path`. With an alarm task, add each finding's recall. Add a warning
        if nothing is decoded or the decoder is not fitted.
        `viterbi_path` holds one organ index for each frame of `labels`. Frames that the policy's `decisions` skip are
        scored as `mask_skipped_frames` specifies.
        """
        scored_labels = mask_skipped_frames(self.tasks, labels, decisions)
        evaluation = self.objective.evaluate(scored_labels, predictions)
        warnings = [*evaluation.warnings, *self.decoding_warnings]
        fields: dict[str, Any] = {"stride": 1, "battery": battery}
        if decisions and operating_point.policy:
            fields["stride"] = operating_point.policy.stride
        if evaluation.counts and scored_labels is not labels:  # networks with different strides can then be compared
            fields["counts"] = evaluation.counts.model_copy(update={"key": compute_labels_digest(labels)})
        if battery:
            fields["energy_per_study_j"] = battery.policy.energy_per_study_j
        if self.decoded_task and (decoder := operating_point.policy and operating_point.policy.decoder):
            name = self.decoded_task.name
            fields["decoded"] = True
            fields["raw_organ"] = self.objective.compute_task_results(labels, {name: per_frame[name]}).get(name)
            if viterbi_path is not None:
                viterbi = {name: Prediction(viterbi_path, per_frame[name].probabilities)}
                fields["viterbi_organ"] = self.objective.compute_task_results(labels, viterbi).get(name)
            if not decoder.fitted:
                text = "There were too few validation studies to fit the decoder, so it uses default parameters."
                warnings.append(Message("decoder_not_fitted", text, subject=name))
        if task := self.alarm_task:
            alarms = predictions[task.name].class_indices
            fields["pathologies"] = compute_finding_recalls(scored_labels, task.name, alarms)
        return evaluation.model_copy(update=fields | {"warnings": tuple(warnings)})

    def _collect_tracks(
        self, labels: Labels, predictions: Predictions, per_frame: Predictions, decisions: Schedule | None
    ) -> dict[str, np.ndarray]:
        """Return the per-frame values that timelines show, keyed by the fields of Timeline.

        `anomaly` and `alarm` need an alarm task and ordered frames. `truth`, `raw` and `decoded` need a decoded task
        and `decisions`. `sent` needs `decisions` that can withhold a frame.
        Organ tracks hold class indices, and the others 0 or 1; -1 is unlabelled.
        """
        tracks: dict[str, np.ndarray] = {}
        if self.ordered and self.alarm_task:
            tracks["anomaly"] = labels.targets[self.alarm_task.name]
            tracks["alarm"] = predictions[self.alarm_task.name].class_indices
        if (task := self.decoded_task) and decisions:
            tracks["truth"] = labels.targets[task.name]
            tracks["raw"] = per_frame[task.name].class_indices
            tracks["decoded"] = decisions.organ
        if decisions and (self._decodes_small_intestine or any(self.capsule.send_intervals)):
            tracks["sent"] = decisions.sent
        return tracks


def _decode_out_of_fold(traces: Traces, stride: int) -> Schedule:
    """Return the cross-fitted decisions on `traces` of a policy that classifies at `stride` and sends every frame."""
    inference_mask = select_inference_rows(traces, stride)
    decoded = cross_decode(*traces.select_rows(inference_mask))
    return build_schedule(Policy(stride=stride), traces, inference_mask, decoded)


def drop_unmeasurable_requirements(budget: Budget, tasks: Sequence[Task], *, ordered: bool) -> Budget:
    """Return `budget` without the requirements that data with `tasks`, which is or is not `ordered`, cannot measure."""
    names = set() if find_task(tasks, ALARM) else {SENSITIVITY, LESION_SENSITIVITY, FALSE_ALARMS}
    if not ordered:
        names |= {BATTERY, LESION_SENSITIVITY, FALSE_ALARMS}
    return budget.model_copy(update=dict.fromkeys(names))


def evaluate_requirements(scorer: Scorer, validation: Evaluation, test: Evaluation | None) -> tuple[Requirement, ...]:
    """Return the budget's requirements in `scorer`, each with whether `test` meets it.

    They are those that the budget sets, and `coverage` if `validation` measured it and the capsule has no send interval
    in the small intestine. A requirement's `test` and `met` are None if `test` is None or lacks the metric.
    """
    targets = dict(scorer.targets)
    has_coverage = validation.battery and validation.battery.policy.coverage is not None
    if has_coverage and (scorer.capsule.inside.send_interval or 1) == 1:
        targets["coverage"] = scorer.coverage
    return measure_requirements(targets, test, scorer.alarm_task)
