"""`nas evaluate`: scores several models on the same held-out frames, and analyses their errors and robustness."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from nas.cost.budget import Budget, load_budget
from nas.cost.cost import Cost
from nas.data.frames import Frames
from nas.data.inputs import DataArgument, PathArgument, list_paths, open_data
from nas.data.load import ensure_simulated_studies
from nas.data.names import format_names
from nas.data.options import DataOptions
from nas.data.pixels import attach_sensor, inspect_images
from nas.data.tasks import TASK_DROPPED
from nas.data.verification import Verification
from nas.errors import UserError
from nas.evaluation.curves import compute_lesion_detection, compute_task_curves
from nas.evaluation.error_analysis import find_confident_errors, find_label_errors
from nas.evaluation.evaluator import ModelEvaluator, measure_robustness, sample_robustness_frames
from nas.evaluation.interpretation import check_interpretation
from nas.evaluation.model import Model, ModelFile, bind_model, read_model_file
from nas.evaluation.options import DEFAULT_MODEL_OPTIONS, ModelOptions
from nas.evaluation.output import check_evaluation_directory, write_evaluation
from nas.evaluation.selection import FrameSelection, select_frames
from nas.inference.predictor import predict_frames
from nas.messages import Message
from nas.progress import SILENT, Progress
from nas.run.records import ExportManifest
from nas.scoring.evaluation_results import (
    EvaluationReport,
    ModelResult,
    NamedScores,
    ScoredSplit,
)
from nas.scoring.intervals import compare
from nas.scoring.labels import Labels
from nas.scoring.objective import evaluate_studies
from nas.scoring.predictions import (
    Outputs,
    Predictions,
    build_sequences,
    mask_skipped_frames,
    predict_as_firmware,
    predict_per_frame,
)
from nas.scoring.records import Evaluation, OperatingPoint
from nas.scoring.replay import get_firmware_policy
from nas.scoring.scorer import Scorer, drop_unmeasurable_requirements, evaluate_requirements
from nas.settings import list_built_in_names
from nas.task import Task
from nas.temporal.battery import run_policy
from nas.temporal.capsule import load_capsule

_DEFAULT_DATA_OPTIONS = DataOptions()
_FRAME_SIZE_SAMPLES = 64

type _BudgetArgument = PathArgument | Mapping[str, object] | Budget | None


def evaluate(
    models: PathArgument | Sequence[PathArgument],
    data: DataArgument = (),
    *,
    out: PathArgument | None = None,
    split: ScoredSplit = "test",
    budget: _BudgetArgument = None,
    options: DataOptions = _DEFAULT_DATA_OPTIONS,
    model_options: ModelOptions = DEFAULT_MODEL_OPTIONS,
    robustness: bool = False,
    gallery: bool = False,
    names: bool = False,
    progress: Progress = SILENT,
) -> EvaluationReport:
    """Score models on the tasks that all of them predict; write the page, the results and the labels to review.

    Args:
        models: Export directories, `.tflite` or `.onnx` files, or YAML files that describe one.
        data: The manifests, as files or DataFrames, or data sets. If it is empty, simulated studies are used.
        out: The output directory. If it is None, nothing is written.
        split: The split to score. "all" is every patient that no model has trained or validated on.
        budget: Sets the metric, the target and a standalone file's sensor. The default is the first export's.
        options: How to read `data`.
        model_options: How to run standalone files.
        robustness: Also score perturbed images.
        gallery: Show the most confident misclassifications, which puts patient frames on the page.
        names: Show the real names of studies and files outside `private/`.
        progress: Receives the number of finished frames.

    Raises:
        UserError: A model or the data is unusable, a standalone model appears to be misread, or a file
            in `out` would be lost.
    """
    output_directory = None if out is None else Path(out).expanduser()
    if output_directory:
        check_evaluation_directory(output_directory)
    files = _read_model_files(list_paths(models), model_options)
    budget, budget_source = _resolve_budget(budget, files)
    with open_data(data) as paths:
        report, label_errors = _evaluate_files(
            files,
            paths or [ensure_simulated_studies()],
            split=split,
            budget=budget,
            budget_source=budget_source,
            options=options,
            robustness=robustness,
            gallery=gallery,
            progress=progress,
        )
    if output_directory:
        return write_evaluation(report, label_errors, output_directory, show_names=names)
    return report


def _resolve_budget(budget: _BudgetArgument, files: Sequence[ModelFile]) -> tuple[Budget, ExportManifest | None]:
    """Return the `budget` argument as a `Budget`, and the export among `files` that supplied it, if it is None."""
    if budget is None:
        manifest = next((file.manifest for file in files if file.manifest), None)
        return manifest.budget if manifest else Budget(), manifest
    return load_budget(Path(budget) if isinstance(budget, PathLike) else budget), None


def _evaluate_files(
    files: Sequence[ModelFile],
    data: Sequence[Path],
    *,
    split: ScoredSplit,
    budget: Budget,
    budget_source: ExportManifest | None,
    options: DataOptions,
    robustness: bool,
    gallery: bool,
    progress: Progress,
) -> tuple[EvaluationReport, pd.DataFrame]:
    """Return the report of the models `files` on `data`, and the table of suspected label errors. Write nothing.

    `budget_source` is the export that `budget` came from, if any. The other arguments are those of `evaluate`.
    """
    selection = select_frames(files, data, options.with_sensor(budget.sensor), split, progress)
    _check_selection(selection, data, split)
    bound_models, tasks, task_exclusions = _bind_to_shared_tasks(files, selection, budget)
    frames = replace(selection.scored, tasks=tasks)
    validation = replace(selection.validation, tasks=tasks)
    warnings = list(selection.warnings)
    for sensor in dict.fromkeys(model.preprocessing.sensor for model in bound_models):
        warnings += attach_sensor(replace(frames, warnings=()), sensor).warnings
    labels = Labels.from_frames(frames)
    scorer = _create_scorer(frames, budget, budget_source)
    if not budget_source and not budget.frame_size:
        sample_rows = np.linspace(0, len(frames) - 1, _FRAME_SIZE_SAMPLES).astype(int)
        budget = budget.with_frame_size(inspect_images(frames.take(sample_rows)).common_size)
    evaluators = []
    for model in bound_models:
        cost, _, cost_warnings = model.compute_cost(budget)
        evaluators.append(ModelEvaluator(replace(model, warnings=(*model.warnings, *cost_warnings)), scorer, cost))

    # The frames that are scored are the last resort, since a misread model is worse than this use of them.
    labelled_frames = next(part for part in (validation, selection.training, frames) if len(part))
    for model in bound_models:
        check_interpretation(model, labelled_frames, progress)
    operating_points = _fit_operating_points(evaluators, validation, progress)
    all_outputs = predict_frames(bound_models, frames, progress=progress, stage="Scoring frames")
    sample = sample_robustness_frames(frames) if robustness else None
    perturbation_results = measure_robustness(evaluators, operating_points, sample, progress) if sample else {}
    results = []
    frame_predictions = []
    for model, evaluator, outputs in zip(bound_models, evaluators, all_outputs, strict=True):
        operating = operating_points[model.name]
        verification = selection.verifications[model.name]
        result = _score_model(
            evaluator, labels, outputs, operating, budget, verification=verification, has_validation=len(validation) > 0
        )
        predictions = predict_per_frame(model.tasks, evaluator.shift_logits(outputs), operating)
        if gallery:
            errors = find_confident_errors(model, frames, evaluator.translate_labels(labels), predictions)
            result = result.model_copy(update={"misclassifications": errors})
        results.append(result.model_copy(update={"robustness": perturbation_results.get(model.name, ())}))
        frame_predictions.append(predictions)

    baselines = _score_baselines(scorer, replace(selection.training, tasks=tasks), labels)
    evaluations = {result.name: result.evaluation for result in results} | baselines
    label_errors = _review_labels(frames, results, frame_predictions)
    report = EvaluationReport(
        simulated=frames.simulated,
        split=split,
        frames=len(frames),
        studies=len(labels.study_names),
        patients=frames.table["patient"].nunique(),
        budget=budget.model_copy(update={"capsule": Path(budget.capsule).name}),  # without the local path
        tasks=tasks,
        models=[result.model_copy(update=dict(_compare_with_others(result.name, evaluations))) for result in results],
        baselines=[_compare_with_others(name, evaluations) for name in baselines],
        robustness_frames=len(sample or ()),
        gallery=gallery,
        suspected_label_errors=len(label_errors),
        review_digest="",
        exclusions=(*selection.exclusions, *task_exclusions),
        warnings=tuple(warnings),
    )
    return report, label_errors


def _read_model_files(paths: Sequence[Path], options: ModelOptions) -> list[ModelFile]:
    """Return the model at each of `paths`, in order. `options` apply to standalone files.

    A repeated name is prefixed with its parent directory and, if it is still repeated, gets its 1-based position.

    Raises:
        UserError: `paths` is empty, a model is unreadable, or `options` are set although all models are exports.
    """
    if not paths:
        raise UserError("pass a model: an export directory, a .tflite file or a .onnx file")
    files = [read_model_file(Path(path), options) for path in paths]
    if options != DEFAULT_MODEL_OPTIONS and all(file.manifest for file in files):
        raise UserError(
            "an export has its own preprocessing, classes and thresholds; those options are for standalone files"
        )
    names = [file.name for file in files]
    names = [
        f"{file.path.resolve().parent.name}/{file.name}" if names.count(file.name) > 1 else file.name for file in files
    ]
    names = [f"{name} ({number})" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]
    return [replace(file, name=name) for file, name in zip(files, names, strict=True)]


def _check_selection(selection: FrameSelection, data: Sequence[Path], split: ScoredSplit) -> None:
    """Raise `UserError` if `selection` has no frames or no tasks to score."""
    if not len(selection.scored):
        needs_new_data = split == "all" or selection.exclusions
        advice = "pass data with new patients" if needs_new_data else "--split all scores every study"
        causes = [exclusion.format_with_details() for exclusion in selection.exclusions]
        raise UserError(" ".join([f"{format_names(data)}: there are no frames to score; {advice}.", *causes]))
    if not selection.scored.tasks:
        raise UserError(
            f"{format_names(data)}: no task has labels of two classes; `nas predict` runs an export without labels"
        )


def _bind_to_shared_tasks(
    files: Sequence[ModelFile], selection: FrameSelection, budget: Budget
) -> tuple[list[Model], tuple[Task, ...], list[Message]]:
    """Return a `Model` for each of `files`, the tasks that all of them predict, and a warning per other task.

    Each model's outputs are mapped to the tasks of `selection`. Standalone files, which have no export manifest,
    receive frames from the sensor of `budget`, and keep only the heads of the shared tasks.

    Raises:
        UserError: A model cannot be bound, or no task of `selection` is in every model.
    """
    data_tasks = selection.scored.tasks
    try:
        models = [bind_model(file, data_tasks, budget.sensor, budget.framing) for file in files]
    except UserError as error:  # the model's task may have been dropped while the data was read
        causes = [warning.format_with_details() for warning in selection.warnings if warning.code == TASK_DROPPED]
        raise UserError("\n".join([str(error), *causes])) from error
    task_names = {model.name: [task.name for task in model.tasks] for model in models}
    tasks = tuple(task for task in data_tasks if all(task.name in names for names in task_names.values()))
    if not tasks:
        details = "; ".join(f"{model_name} predicts {format_names(names)}" for model_name, names in task_names.items())
        data_names = format_names(task.name for task in data_tasks)
        raise UserError(f"no task is in the data and in every model: the data has {data_names}; {details}")
    exclusions = [
        Message("task_not_shared", f"The {task.name} task is not scored, as not every model has it.", subject=task.name)
        for task in data_tasks
        if task not in tasks
    ]
    return [model.restrict_to_tasks(tasks) for model in models], tasks, exclusions


def _create_scorer(frames: Frames, budget: Budget, budget_source: ExportManifest | None) -> Scorer:
    """Return the scorer of `frames` under `budget`, with latency as the cost axis.

    `budget_source` is the export that `budget` came from, or None if there is none. If it is set, task weights and
    requirements that `frames` cannot measure are dropped, and its stored capsule model is used. If it stores none,
    the default capsule model replaces one that is not built in.

    Raises:
        UserError: No task has two classes among `frames`.
    """
    changes: dict[str, object] = {"cost_axis": "latency_ms"}
    capsule = None
    if budget_source:
        valid_names = {name for task in frames.tasks for name in (task.name, task.column)}
        changes["task_weights"] = {name: weight for name, weight in budget.task_weights.items() if name in valid_names}
        budget = drop_unmeasurable_requirements(budget, frames.tasks, ordered=frames.ordered)
        capsule = budget_source.capsule
        if not capsule and budget.capsule not in list_built_in_names("capsule"):
            capsule = load_capsule()
    scorer = Scorer.from_budget(
        frames.tasks, budget.model_copy(update=changes), ordered=frames.ordered, capsule=capsule
    )
    labels = Labels.from_frames(frames)
    if scorer.evaluate_baselines(labels, labels)[0].validation.score is None:
        raise UserError("the frames to score have fewer than two classes of each task; --split all scores more studies")
    return scorer


def _fit_operating_points(
    evaluators: Sequence[ModelEvaluator], validation: Frames, progress: Progress
) -> dict[str, OperatingPoint]:
    """Return the operating points by model name. Only the models that lack part of one are run on `validation`."""
    models = [evaluator.model for evaluator in evaluators if evaluator.needs_validation_fit and len(validation)]
    outputs = predict_frames(models, validation, progress=progress, stage="Fitting on validation frames")
    fitting_data = {
        model.name: (Labels.from_frames(validation), logits) for model, logits in zip(models, outputs, strict=True)
    }
    return {
        evaluator.model.name: evaluator.fit_operating_point(fitting_data.get(evaluator.model.name))[0]
        for evaluator in evaluators
    }


def _score_model(
    evaluator: ModelEvaluator,
    labels: Labels,
    outputs: Outputs,
    operating: OperatingPoint,
    budget: Budget,
    *,
    verification: Verification,
    has_validation: bool,
) -> ModelResult:
    """Return one model's metrics, curves, cost and warnings, from its `outputs` and the data's `labels`.

    It is scored at the operating point `operating`, and its cost is checked against `budget`. Lesion detection is
    included only for ordered frames with a scored anomaly task. `has_validation`, whether validation frames exist,
    affects only the warnings. `verification` is that of the model's split record.
    The caller adds differences, robustness and misclassifications.
    `outputs` maps task names to (frames, classes) logits: float, or int8 in LOGIT_SCALE steps.
    """
    model = evaluator.model
    scorer = evaluator.scorer
    evaluation = evaluator.evaluate(labels, outputs, operating)
    assert evaluation.score is not None
    model_labels = evaluator.translate_labels(labels)
    logits = evaluator.shift_logits(outputs)
    predictions, schedule = predict_as_firmware(model.tasks, operating, model_labels, logits, ordered=scorer.ordered)
    scored_tasks = [task for task in model.tasks if task.name in evaluation.tasks]
    lesions = None
    if scorer.ordered and (task := scorer.alarm_task) and task in scored_tasks:
        policy = get_firmware_policy(model.tasks, operating, scorer.capsule)
        inference_mask = (schedule or run_policy(policy, build_sequences(model.tasks, model_labels, logits))).classified
        lesions = compute_lesion_detection(task, model_labels, predictions[task.name], inference_mask, scorer.capsule)
    scored_labels = mask_skipped_frames(model.tasks, model_labels, schedule)
    operating_warnings = evaluator.describe_operating_point(has_validation=has_validation)
    return ModelResult(
        name=model.name,
        score=evaluation.score,
        interval=evaluation.interval,
        tasks=evaluation.tasks,
        studies=evaluate_studies(scorer.objective, scored_labels, predictions),
        devices=evaluation.devices,
        findings=evaluation.pathologies,
        is_standalone_file=model.file.manifest is None,
        assumed_options=model.assumed_options,
        training_checked=verification.is_verified,
        validation_checked=verification.is_verified,
        verification=verification,
        cost=evaluator.cost,
        over_budget=tuple(budget.get_violations(evaluator.cost)) if isinstance(evaluator.cost, Cost) else (),
        operating=operating,
        requirements=evaluate_requirements(scorer, evaluation, evaluation),
        curves={task.name: compute_task_curves(task, scored_labels, predictions[task.name]) for task in scored_tasks},
        lesions=lesions,
        warnings=(*model.warnings, verification.describe_status(), *operating_warnings),
        evaluation=evaluation,
        model_tasks=model.tasks,
    )


def _score_baselines(scorer: Scorer, training: Frames, labels: Labels) -> dict[str, Evaluation]:
    """Return the evaluation on `labels` of each image-free baseline, by name, after fitting it on `training`.

    If `training` is empty there is only one: the majority class of `labels`.
    """
    if len(training):
        baselines = scorer.evaluate_baselines(Labels.from_frames(training), labels)
    else:
        baselines = scorer.evaluate_baselines(labels, labels)[:1]
    return {baseline.label: baseline.validation for baseline in baselines}


def _review_labels(frames: Frames, results: Sequence[ModelResult], predictions: Sequence[Predictions]) -> pd.DataFrame:
    """Return the table of suspected label errors in `frames`, most confident first.

    `results` and `predictions` have one element per model. A model is ignored if the confidence interval of its score
    minus the best model's lies below 0.
    """
    best = max(results, key=lambda result: result.score)
    reviewers = []
    for result, model_predictions in zip(results, predictions, strict=True):
        comparison = compare(result.evaluation, best.evaluation)
        is_worse = comparison and comparison.interval and comparison.interval.high < 0
        if not is_worse:
            reviewers.append((result.model_tasks, model_predictions))
    return find_label_errors(frames, reviewers)


def _compare_with_others(name: str, evaluations: dict[str, Evaluation]) -> NamedScores:
    """Return the scores of `evaluations[name]`, with its score minus that of each other evaluation, by name.

    An evaluation that cannot be paired with it is omitted.
    """
    evaluation = evaluations[name]
    assert evaluation.score is not None
    differences = {
        other_name: comparison
        for other_name, other in evaluations.items()
        if other_name != name and (comparison := compare(evaluation, other))
    }
    return NamedScores(
        name=name, score=evaluation.score, interval=evaluation.interval, tasks=evaluation.tasks, differences=differences
    )
