"""Scoring a model on stored and on perturbed frames, so that the result can be paired with any other model's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import log
from typing import override

import numpy as np

from nas.cost.cost import Cost, CountedCost
from nas.data.frames import Frames
from nas.data.pixels import stream_transformed
from nas.data.sampling import sample_validation_frames
from nas.evaluation.model import Model
from nas.inference.predictor import predict_frames
from nas.messages import Message
from nas.progress import Progress
from nas.scoring.evaluation_results import PerturbationResult
from nas.scoring.intervals import compare
from nas.scoring.kinds import Prediction
from nas.scoring.labels import Labels, compute_labels_digest
from nas.scoring.objective import Objective
from nas.scoring.predictions import Outputs, is_float, predict_majority_class, predict_per_frame
from nas.scoring.records import Evaluation, OperatingPoint
from nas.scoring.scorer import Scorer
from nas.sensor.perturbations import PERTURBATIONS, Perturbation, apply_blur, compress_jpeg
from nas.task import ALARM, LOGIT_SCALE, UNKNOWN

_MAX_ROBUSTNESS_FRAMES = 3_000


@dataclass(frozen=True, kw_only=True)
class _PartialObjective(Objective):
    """The objective of a model that lacks some tasks of `data_objective`.

    Its bootstrap has the rows and strata that all the data's tasks give, so that it pairs with that of a full model.
    """

    data_objective: Objective

    @override
    def evaluate(self, labels: Labels, predictions: Mapping[str, Prediction]) -> Evaluation:
        """Return the evaluation of `predictions`. `labels` also has the tasks that the model lacks."""
        evaluation = super().evaluate(labels, predictions)
        if evaluation.counts is None:
            return evaluation
        model_tasks = {task.name: task for task in self.tasks}
        all_tasks = tuple(model_tasks.get(task.name, task) for task in self.data_objective.tasks)
        # Strata depend only on the labels, so any prediction serves for the missing tasks.
        placeholders = {task.name: predict_majority_class(task, labels, len(labels)) for task in all_tasks}
        counts = replace(self.data_objective, tasks=all_tasks).evaluate(labels, {**placeholders, **predictions}).counts
        assert counts
        return evaluation.model_copy(update={"counts": counts.restrict_to_tasks(evaluation.tasks)})


@dataclass(frozen=True)
class ModelEvaluator:
    """Scores `model`, whose cost is `cost`, as `data_scorer` scores a run's networks.

    The model may have classes and tasks that the data lacks, so labels are translated to the model's.
    """

    model: Model
    data_scorer: Scorer
    cost: Cost | CountedCost

    @property
    def scorer(self) -> Scorer:
        """`data_scorer`, for the model's tasks."""
        objective = self.data_scorer.objective
        arguments = self.model.tasks, objective.metric, objective.weights
        if self.missing_task_names:
            return replace(self.data_scorer, objective=_PartialObjective(*arguments, data_objective=objective))
        return replace(self.data_scorer, objective=Objective(*arguments))

    @property
    def missing_task_names(self) -> list[str]:
        """The names of the data's tasks that the model does not predict."""
        predicted = {task.name for task in self.model.tasks}
        return [task.name for task in self.data_scorer.tasks if task.name not in predicted]

    @property
    def needs_validation_fit(self) -> bool:
        """Whether a threshold or a decoder must be fitted on validation studies.

        For an export, that is so only if its stored decoder is incompatible with the data. For a standalone file, it is
        so if it needs a policy, or if a task has two classes and the user gave no threshold.
        """
        if self.model.file.manifest:
            return self._has_incompatible_decoder
        has_binary_task = any(len(task.classes) == 2 for task in self.model.tasks)
        return self.scorer.needs_policy or (has_binary_task and self.model.file.options.threshold is None)

    def translate_labels(self, labels: Labels) -> Labels:
        """Return the data's `labels` as indices of the model's classes. Tasks that the data lacks are unlabelled.

        Tasks that the model lacks keep the data's indices.
        """
        data_tasks = {task.name: task for task in self.data_scorer.objective.tasks}
        targets = {name: labels.targets[name] for name in self.missing_task_names}
        for task in self.model.tasks:
            if task.name in data_tasks:
                index_map = np.array([*map(task.classes.index, data_tasks[task.name].classes), UNKNOWN])
                targets[task.name] = index_map[labels.targets[task.name]]
            else:
                targets[task.name] = np.full(len(labels), UNKNOWN)
        return replace(labels, targets=targets)

    def shift_logits(self, outputs: Outputs) -> Outputs:
        """Return `outputs` with binary logits offset, so that an integer threshold acts exactly as `--threshold`.

        The offset cancels the rounding of `_quantise_threshold`. It is added to the second column of every two-class
        output, which becomes float. Without `--threshold`, `outputs` is returned unchanged.
        `outputs` maps task names to (frames, classes) logits: float, or int8 in LOGIT_SCALE steps.
        """
        if (threshold := self.model.file.options.threshold) is None:
            return outputs
        remainder = (_quantise_threshold(threshold) - 0.5) * LOGIT_SCALE - log(threshold / (1 - threshold))
        offset = np.array([0, remainder + 1e-6], np.float32)
        shifted = dict(outputs)
        for name, logits in outputs.items():
            if logits.shape[1] == 2:
                shifted[name] = logits * np.float32(1 if is_float(logits) else LOGIT_SCALE) + offset
        return shifted

    def fit_operating_point(
        self, validation: tuple[Labels, Outputs] | None
    ) -> tuple[OperatingPoint, Evaluation | None]:
        """Complete the model's thresholds and decoder from the `validation` labels and outputs, if there are any.

        `validation` has the data's labels, and None fits nothing. An export keeps its operating point, except that a
        decoder for other classes is refitted or dropped. `--threshold` overrides the fitted binary thresholds. The
        validation result is None unless nothing came from an export or from `--threshold`.
        Its outputs are, by task name, the model's logits of shape (frames, classes).

        Returns:
            The operating point, and the cross-fitted validation result if all of it was fitted on `validation`.
        """
        manifest = self.model.file.manifest
        if manifest and not self._has_incompatible_decoder:
            return manifest.operating, None
        fitted = OperatingPoint()
        evaluation = None
        if validation and self.needs_validation_fit:
            labels, outputs = validation
            fitted, evaluation = self.scorer.fit(self.translate_labels(labels), self.shift_logits(outputs), self.cost)
            evaluation = self._align_with_data(evaluation, labels)
        if manifest:
            anomaly_threshold = manifest.operating.anomaly_threshold
            thresholds = manifest.operating.thresholds
        elif (threshold := self.model.file.options.threshold) is not None:
            steps = _quantise_threshold(threshold)
            anomaly_threshold = steps if self.scorer.alarm_task else None
            thresholds = {
                task.name: steps for task in self.model.tasks if len(task.classes) == 2 and task.kind != ALARM
            }
        else:
            return fitted, evaluation
        policy = fitted.policy and fitted.policy.model_copy(update={"anomaly_threshold": anomaly_threshold})
        changes = {"anomaly_threshold": anomaly_threshold, "thresholds": thresholds, "policy": policy}
        return fitted.model_copy(update=changes), None

    def evaluate(self, labels: Labels, outputs: Outputs, operating: OperatingPoint) -> Evaluation:
        """Score the model's `outputs` against the data's `labels` at the operating point `operating`, without fitting.

        `outputs` maps task names to (frames, classes) logits: float, or int8 in LOGIT_SCALE steps.
        """
        result = self.scorer.evaluate(
            self.translate_labels(labels), self.shift_logits(outputs), None, operating, self.cost
        )
        return self._align_with_data(result, labels)

    def evaluate_perturbations(
        self, labels: Labels, outputs: Outputs, operating: OperatingPoint, perturbations: Sequence[Perturbation | None]
    ) -> Iterator[PerturbationResult]:
        """Yield the result of each of `perturbations`, the first of which is None, from their interleaved `outputs`.

        `labels` are the data's. The thresholds of `operating` stay fixed, and no decoder hides the network's errors.

        Row `i * len(perturbations) + j` of `outputs` is frame `i` under perturbation `j`. Each result's `change` is its
        score minus the unperturbed score.
        `outputs` maps task names to logits of shape (frames × perturbations, classes).
        """
        scorer = self.scorer
        labels = self.translate_labels(labels)
        outputs = self.shift_logits(outputs)
        evaluations = []
        for index, perturbation in enumerate(perturbations):
            variant_outputs = {task: logits[index :: len(perturbations)] for task, logits in outputs.items()}
            evaluation = scorer.objective.evaluate(labels, predict_per_frame(scorer.tasks, variant_outputs, operating))
            evaluations.append(evaluation)
            assert evaluation.score is not None
            anomaly_result = evaluation.tasks.get(scorer.alarm_task.name) if scorer.alarm_task else None
            yield PerturbationResult(
                kind=perturbation.kind if perturbation else "none",
                strength=perturbation.strength if perturbation else 0,
                amount=perturbation.format_amount() if perturbation else "",
                score=evaluation.score,
                change=compare(evaluation, evaluations[0]) if perturbation else None,
                sensitivity=anomaly_result.sensitivity if anomaly_result else None,
                specificity=anomaly_result.specificity if anomaly_result else None,
            )

    def describe_operating_point(self, *, has_validation: bool) -> Iterator[Message]:
        """Yield where the thresholds and decoder came from. `has_validation` is whether validation frames exist."""
        if self._has_incompatible_decoder:
            yield Message("decoder_unused", "Its decoder is for other classes than the data's, and was not used.")
        if (threshold := self.model.file.options.threshold) is not None:
            yield Message("user_threshold", f"Its threshold is {threshold:g}, as specified.")
        if self.needs_validation_fit and has_validation:
            text = "The thresholds and decoder that it lacks were fitted on validation studies, as in a search."
            yield Message("operating_point_fitted", text)
        elif self.needs_validation_fit:
            text = "There are no validation studies, so no threshold or decoder was fitted for it."
            yield Message("operating_point_not_fitted", text)

    @property
    def _has_incompatible_decoder(self) -> bool:
        """Whether it is an export whose decoder lacks some of the data's classes."""
        manifest = self.model.file.manifest
        decoded_task = self.scorer.decoded_task
        return bool(manifest and decoded_task and decoded_task not in manifest.tasks)

    def _align_with_data(self, evaluation: Evaluation, labels: Labels) -> Evaluation:
        """Return a copy of `evaluation` that can be paired with any other model's on the data's `labels`.

        Its counts get the digest of `labels` as their key. Tasks that only the model has are removed from its warnings
        and its untested tasks.
        """
        extra_tasks = {task.name for task in self.model.tasks} - set(self.data_scorer.objective.weights)
        changes = {
            "counts": evaluation.counts and evaluation.counts.model_copy(update={"key": compute_labels_digest(labels)}),
            "untested": tuple(name for name in evaluation.untested if name not in extra_tasks),
            "warnings": tuple(warning for warning in evaluation.warnings if warning.subject not in extra_tasks),
        }
        return evaluation.model_copy(update=changes)


def _quantise_threshold(probability: float) -> int:
    """Return the integer threshold on the logit margin, in steps of `LOGIT_SCALE`, for a `probability` threshold.

    The margin is the second logit minus the first. Threshold `n` has its decision boundary at `n - 0.5` steps, and the
    result is the `n` whose boundary is nearest to the logit of `probability`.
    """
    return round(log(probability / (1 - probability)) / LOGIT_SCALE + 0.5)


def sample_robustness_frames(frames: Frames) -> Frames:
    """Return at most `_MAX_ROBUSTNESS_FRAMES` of the `frames` that have a label for any task.

    The sample is stratified by study and labels, and weighted to reproduce the class counts of all those frames.
    """
    labelled = frames.take((frames.get_label_matrix() >= 0).any(axis=1))
    return sample_validation_frames(labelled, max_frames=_MAX_ROBUSTNESS_FRAMES)


def measure_robustness(
    evaluators: Sequence[ModelEvaluator],
    operating_points: Mapping[str, OperatingPoint],
    sample: Frames,
    progress: Progress,
) -> dict[str, tuple[PerturbationResult, ...]]:
    """Score each of `evaluators` at its model's entry of `operating_points` on `sample`, reporting to `progress`.

    Blur and JPEG compression are skipped for all models if the frames are a raw Bayer mosaic.

    Returns:
        By model name, the unperturbed result and then one per perturbation. Models that take radiomics are omitted.
    """
    evaluators = [evaluator for evaluator in evaluators if not evaluator.model.uses_radiomics]
    models = [evaluator.model for evaluator in evaluators]
    sensors = [model.preprocessing.sensor for model in models]
    is_raw = any(sensor and sensor.mosaic for sensor in sensors) and _is_greyscale(sample)
    # Blurring or compressing a raw mosaic would mix its colours, which no lens or codec does.
    excluded = (apply_blur, compress_jpeg) if is_raw else ()
    perturbations = [None, *(change for change in PERTURBATIONS if change.function not in excluded)]
    outputs = predict_frames(models, sample, progress=progress, stage="Perturbing frames", perturbations=perturbations)
    labels = Labels.from_frames(sample)
    results = {}
    for evaluator, logits in zip(evaluators, outputs, strict=True):
        name = evaluator.model.name
        results[name] = tuple(evaluator.evaluate_perturbations(labels, logits, operating_points[name], perturbations))
    return results


def _is_greyscale(frames: Frames) -> bool:
    """Return whether the first, middle and last of `frames` have equal channels."""
    batches = stream_transformed(frames.take([0, len(frames) // 2, -1]), lambda image: [image.tobytes()], 3)
    return not any(np.ptp(pixels.reshape(-1, 3), axis=1).any() for (pixels,) in batches)
