"""External models (`--rival`), scored on a run's validation and test frames. This module does not import torch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nas.cost.budget import Budget
from nas.data.frames import Frames
from nas.data.leakage import assign_unseen_folds
from nas.data.names import format_names
from nas.data.options import DataOptions, build_task_options
from nas.data.splits import NO_FOLD, TEST, TRAIN
from nas.data.verification import NO_RECORD
from nas.errors import UserError
from nas.evaluation.evaluator import ModelEvaluator
from nas.evaluation.interpretation import check_interpretation
from nas.evaluation.model import Model, bind_model, read_model_file
from nas.evaluation.options import DEFAULT_MODEL_OPTIONS, ModelOptions
from nas.experiment.config import RunConfig
from nas.experiment.dataset import read_base_split, read_frames
from nas.inference.predictor import predict_frames
from nas.messages import Message
from nas.progress import SILENT, Progress
from nas.run.folder import Run, lock_run_directory
from nas.run.recommendation import with_budget_status
from nas.run.records import BASE_EXPORT_ID, Candidate, Front
from nas.scoring.labels import Labels
from nas.scoring.records import Evaluation
from nas.scoring.scorer import Scorer, evaluate_requirements

_DEFAULT_DATA_OPTIONS = DataOptions()


def load_external_model(path: Path, test: Frames, options: ModelOptions = DEFAULT_MODEL_OPTIONS) -> Model:
    """Load the model at `path` with `options`, and check that it can be scored on the `test` frames. Run nothing.

    Raises:
        UserError: The model cannot be read, has none of the tasks, or trained or validated on a test patient.
    """
    model = bind_model(read_model_file(path, options), test.tasks, test.sensor, test.framing)
    if {task.name for task in model.tasks}.isdisjoint(task.name for task in test.tasks):
        raise UserError(
            f"{path}: it predicts {format_names(task.name for task in model.tasks)}, and this run has "
            f"{format_names(task.name for task in test.tasks)}; pass a model with at least one of the run's tasks"
        )
    if (record := model.file.split_record) and (is_leaked := record.get_recorded_splits(test) < TEST).any():
        raise UserError(
            f"{path}: it trained or validated on the patients of {is_leaked.sum():,} of this run's test frames; "
            "`nas evaluate` compares it with an export on the patients that are held out from both"
        )
    return model


def score_external_model(
    model: Model,
    validation: Frames,
    test: Frames,
    budget: Budget,
    scorer: Scorer,
    *,
    network_id: str = "rival",
    all_frames: Frames | None = None,
    progress: Progress = SILENT,
) -> Candidate:
    """Score `model`, and return it as a candidate of a run.

    It is run on `validation` and `test`. Validation frames of patients that it trained on are excluded, with a warning;
    if none remain, its validation score is None. All warnings are stored in the test result. A model that lacks
    some of the run's tasks is scored on the others, and its label says so.

    Args:
        model: From `load_external_model`. An export keeps its operating point.
        validation: The run's validation frames, on which a standalone file's operating point is fitted.
        test: The run's test frames.
        budget: The run's budget, for the cost.
        scorer: The run's scorer.
        network_id: The candidate's id.
        all_frames: The run's frames of all splits, to verify its split record against. None uses `test`.
        progress: Receives the number of finished frames.

    Raises:
        UserError: Another class order, input scaling or `fit` is far better on the validation frames.
    """
    check_interpretation(model, validation, progress)
    cost, layers, cost_warnings = model.compute_cost(budget)
    evaluator = ModelEvaluator(model, scorer, cost)
    record = model.file.split_record
    frames = test if all_frames is None else all_frames
    is_held_out = frames.table["path"].isin(test.table["path"]).to_numpy()
    verification = record.verify_held_out(frames, is_held_out) if record else NO_RECORD
    warnings = [*model.warnings, *cost_warnings, verification.describe_status(network_id)]
    label = model.name
    if missing_names := evaluator.missing_task_names:
        shared = format_names(task.name for task in scorer.tasks if task.name not in missing_names)
        label += f" ({shared} only)"
        text = f"It has no output for {format_names(missing_names)}, so it is scored and compared on {shared} only."
        warnings.append(Message("rival_lacks_tasks", text, subject=network_id))
    if record and (is_trained := record.get_recorded_splits(validation) == TRAIN).any():
        text = f"Its validation score excludes {is_trained.sum():,} frames of patients that it trained on."
        warnings.append(Message("trained_on_validation_patients", text, subject=network_id))
        validation = validation.take(~is_trained)
    if len(validation):
        (outputs,) = predict_frames([model], validation, progress=progress, stage=f"Validating {network_id}")
        labels = Labels.from_frames(validation)
        operating, cross_fitted = evaluator.fit_operating_point((labels, outputs))
        validation_result = cross_fitted or evaluator.evaluate(labels, outputs, operating)
    else:
        operating, _ = evaluator.fit_operating_point(None)
        validation_result = Evaluation(score=None, stride=1)
    (outputs,) = predict_frames([model], test, progress=progress, stage=f"Testing {network_id}")
    test_result = evaluator.evaluate(Labels.from_frames(test), outputs, operating)
    warnings += evaluator.describe_operating_point(has_validation=len(validation) > 0)
    rival = Candidate(
        id=network_id,
        label=label,
        architecture=None,
        cost=cost,
        layers=list(layers),
        operating=operating,
        provenance_unknown=not verification.is_verified,
        validation=validation_result.model_copy(update={"timelines": (), "worst_studies": ()}),
        test=test_result.model_copy(update={"warnings": (*warnings, *test_result.warnings)}),
        requirements=evaluate_requirements(evaluator.scorer, validation_result, test_result),
    )
    return with_budget_status(rival, budget)


def score_rivals(
    config: RunConfig,
    validation: Frames,
    test: Frames,
    budget: Budget,
    scorer: Scorer,
    progress: Progress,
    *,
    all_frames: Frames | None = None,
) -> list[Candidate]:
    """Return a candidate for each distinct path in `config.rivals`, scored on `validation` and `test`.

    The ids are `rival1`, `rival2` and so on, or `rival` if there is one. `budget` sets the target for their cost. All
    models are loaded before any is run, so that an invalid one raises `UserError` at once. Split records are
    verified against `all_frames`, as in `score_external_model`.
    """
    models = [load_external_model(Path(path), test, config.model_options) for path in dict.fromkeys(config.rivals)]
    candidates = []
    for number, model in enumerate(models, 1):
        network_id = f"rival{number}" if len(models) > 1 else "rival"
        candidates.append(
            score_external_model(
                model, validation, test, budget, scorer, network_id=network_id, all_frames=all_frames, progress=progress
            )
        )
    return candidates


def add_rivals(
    run: Path,
    rivals: Sequence[Path],
    *,
    data: Sequence[Path] = (),
    options: DataOptions = _DEFAULT_DATA_OPTIONS,
    model_options: ModelOptions = DEFAULT_MODEL_OPTIONS,
    progress: Progress = SILENT,
) -> Front:
    """Score external models for a finished run, store them in its `front.json`, and return the new front.

    Args:
        run: The run directory.
        rivals: The models, as `nas evaluate` takes them. They replace any that were added earlier.
        data: The run's data, whose paths a run does not store.
        options: The run's data options.
        model_options: How to run the standalone files among `rivals`.
        progress: Receives the number of finished frames.

    Raises:
        UserError: `data` is missing or is not the run's, or `load_external_model` rejects a model.
    """
    stored_run = Run(run)
    settings = stored_run.read_settings()
    budget = stored_run.read_front().budget
    if settings.data.sources and not data:
        raise UserError(f"--rival: also pass the run's --data: {', '.join(settings.data.sources)}")
    options = build_task_options(settings.tasks, options).with_learned_anomalies(settings.anomalies)
    config = RunConfig(out=run, data=data, options=options, rivals=rivals, model_options=model_options)
    frames = replace(read_frames(config, progress, budget), tasks=settings.tasks)
    if frames.compute_fingerprint() != settings.fingerprint:
        raise UserError(
            f"{run}: its frames, labels or split are not those of this data; pass the run's --data and data "
            "options, or compare an export on any data with `nas evaluate`"
        )
    base_record = read_base_split(config, budget) if not settings.space else None
    is_trained = base_record.find_trained_patients(frames) if base_record else None
    validation = frames.take(assign_unseen_folds(frames, settings.folds, is_trained) != NO_FOLD)
    scorer = Scorer.from_budget(settings.tasks, budget, ordered=frames.ordered, capsule=settings.capsule)
    with lock_run_directory(run):
        candidates = score_rivals(config, validation, frames.split("test"), budget, scorer, progress, all_frames=frames)
        front = stored_run.read_front()
        base_exports = [rival for rival in front.rivals if rival.id == BASE_EXPORT_ID]
        front = front.model_copy(update={"rivals": [*base_exports, *candidates]})
        stored_run.write_front(front)
    return front
