"""The stages of `nas train`: hyperparameter tuning, training one network, and scoring it as the only finalist."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import override

import numpy as np
import yaml
from optuna import Study
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.trial import FrozenTrial

from nas.data.disk_cache import cache_decoded_frames
from nas.data.frames import Frames
from nas.data.sampling import sample_balanced_validation, sample_validation_frames
from nas.errors import UserError
from nas.experiment.config import Request, TrainConfig
from nas.experiment.dataset import Fold, read_frames
from nas.experiment.experiment import Experiment
from nas.experiment.finalists import load_finalist, write_front
from nas.experiment.jobs import (
    INITIAL_WEIGHTS_KEY,
    Files,
    TrainingContext,
    TrainingResult,
    create_recipe_job,
    train_and_predict,
    train_finalist,
    train_with_retry,
)
from nas.files import write_atomic
from nas.host import isolate_host
from nas.model.pretrained import IMAGENET, load_pretrained_state, read_module_weights
from nas.model.storage import state_to_safetensors
from nas.progress import SILENT, Progress
from nas.recipes.base_export import BaseExport, add_score_delta
from nas.recipes.fusecaps import build_fusecaps, compute_recipe_features, load_fusecaps_finalist
from nas.recipes.setup import create_recipe_experiment, resolve_data_options
from nas.run.log import TrialResult
from nas.run.records import Front
from nas.run.settings import Recipe
from nas.scoring.metrics import compute_pooled_metrics
from nas.search.proposer import Params, Proposer, check_sampler, create_optuna_sampler
from nas.search.search import open_workers
from nas.search.study import TrialQueue
from nas.settings import read_yaml, to_yaml
from nas.training.device import limit_threads
from nas.training.loop import DivergedError

__all__ = ["Request", "TrainConfig", "run_training", "train_recipe"]

_TUNING_VALIDATION_FRAMES = 20_000  # to score tuning trials
_CONVERGENCE_VALIDATION_FRAMES = 2000  # only to detect a failure to converge
_TUNING_RANGES = {"learning_rate": (1e-5, 1e-2), "weight_decay": (1e-7, 1e-1)}
_TUNING_WINDOW = 8  # fixed, so that the result does not depend on the number of workers


@isolate_host()
@cache_decoded_frames()
def train_recipe(request: TrainConfig, *, progress: Progress = SILENT) -> Front:
    """Train and score one network, and write its run at `request.run.path`. Completed stages are not repeated.

    Args:
        request: The options. If `request.recipe` is an export, its weights are fine-tuned under its budget and split.
        progress: Receives progress and warnings.

    Returns:
        The run's results. After fine-tuning an export, `gain` compares the new network with it.

    Raises:
        UserError: An option or the data is invalid, the run directory has other settings, or training diverged.
    """
    config = TrainConfig.from_options(vars(request))
    base_export = BaseExport.read_directory(config.export_directory) if config.export_directory else None
    config = resolve_data_options(config, base_export)
    budget = base_export.select_budget(config)[0] if base_export else config.load_budget()
    frames = read_frames(config, progress, budget)
    if base_export:
        base_export = base_export.match_frames(config, frames)
    with limit_threads():
        experiment = create_recipe_experiment(config, frames, progress, base_export)
    for warning in experiment.settings.warnings:
        progress.report_warning(warning)
    return run_training(experiment, frames, base_export)


def run_training(experiment: Experiment[TrainConfig], frames: Frames, base_export: BaseExport | None = None) -> Front:
    """Run the remaining stages of `experiment`, which was created from `frames` and `base_export`; return its front.

    It locks the run directory, tunes and trains unless the weights are already stored, scores the network, and writes
    the front. With `base_export`, the front also has the score differences from that export.
    """
    recipe = experiment.settings.recipe
    if recipe.tune:
        check_sampler(experiment.config.sampler, _build_tuning_distributions(recipe), objective_count=1)
    with experiment.open_run(), tempfile.TemporaryDirectory(prefix="nas") as temporary_directory:
        if experiment.read_step_fraction(recipe.id):
            experiment.save_settings()
        else:
            context = _prepare_inputs(experiment, frames, Path(temporary_directory), base_export)
            experiment.save_settings()
            _train_and_store(experiment, context)
        if recipe.architecture:
            finalist = load_finalist(experiment, recipe.id, recipe.architecture, label=recipe.label)
        else:
            finalist = load_fusecaps_finalist(experiment)
        front = write_front(experiment, [finalist], warnings=experiment.settings.warnings)
        if base_export:
            front = add_score_delta(experiment, base_export, front)
            experiment.run.write_front(front)
        return front


def _prepare_inputs(
    experiment: Experiment[TrainConfig], frames: Frames, temporary_directory: Path, base_export: BaseExport | None
) -> TrainingContext:
    """Cache the pixels, and write the initial weights or the radiomics features to `temporary_directory`.

    Their paths are added to `experiment.files`. FuseCaps gets the features, and any other network the weights: those of
    `base_export` if it is fine-tuned, or else the pretrained ones.

    Returns:
        The context of the jobs. Its validation frames are a sample of at most _TUNING_VALIDATION_FRAMES when tuning,
        and otherwise _CONVERGENCE_VALIDATION_FRAMES. Tuning with the paper's sampling uses a balanced sample of the
        validation split of `frames` instead.
    """
    settings = experiment.settings
    recipe = settings.recipe
    if recipe.sampling == "paper" and recipe.tune:
        validation = sample_balanced_validation(frames.split("val"), seed=settings.seed)
        validation = replace(validation, tasks=settings.tasks, framing=settings.budget.framing)
    else:
        max_frames = _TUNING_VALIDATION_FRAMES if recipe.tune else _CONVERGENCE_VALIDATION_FRAMES
        validation = sample_validation_frames(experiment.dataset.fold.validation, max_frames=max_frames)
    fold = Fold(experiment.dataset.fold.train, validation)
    context = experiment.cache_fold(fold, [recipe.network.resolution])
    if not recipe.architecture:
        for split, split_frames in fold._asdict().items():
            path = temporary_directory / f"{split}.npy"
            np.save(path, compute_recipe_features(recipe, split_frames, experiment.progress))
            experiment.files[f"{split}_features"] = path
        return replace(context, build_model=partial(build_fusecaps, recipe, settings.tasks))
    if base_export and base_export.is_fine_tuned(experiment.config):
        state = base_export.transfer_weights(recipe.architecture, settings.tasks)
    else:
        weights = experiment.config.weights or IMAGENET
        state = read_module_weights(weights, recipe.architecture, settings.tasks)
        state = state or load_pretrained_state(weights, recipe.architecture.backbone, rescaled=not recipe.paper)
    experiment.files[INITIAL_WEIGHTS_KEY] = temporary_directory / "start.safetensors"
    write_atomic(experiment.files[INITIAL_WEIGHTS_KEY], state_to_safetensors(state))
    return context


def _train_and_store(experiment: Experiment[TrainConfig], context: TrainingContext) -> None:
    """Tune the hyperparameters if requested, write `recipe.yaml`, train in `context`, and store the weights.

    With `--all`, the stored network is trained again on the development sample (training plus validation frames), and
    the first one is kept for validation.

    Raises:
        UserError: Training diverged, or the tuning trials failed.
    """
    recipe = experiment.settings.recipe
    progress = experiment.progress
    dataset = experiment.dataset
    if recipe.tune:
        recipe = recipe.model_copy(update=_tune_hyperparameters(experiment, context))
    reusable_recipe = Recipe(**{key: getattr(recipe, key) for key in Recipe.model_fields})
    write_atomic(experiment.run.path / "recipe.yaml", to_yaml(reusable_recipe))

    def run_job(train: Callable[..., TrainingResult], context: TrainingContext, name: str) -> TrainingResult:
        """Return the result of `train` on the recipe's job in `context`, and report its progress as `name`."""
        job = create_recipe_job(recipe, context)
        steps = job.schedule.steps
        frame_count = len(context.train_labels)
        progress.note(f"{name}: {steps:,} steps of {recipe.batch} from {frame_count:,} frames, on {context.device}.")
        return train(context, experiment.files, job, lambda step: progress.advance(f"Training {name}", step, steps))

    try:
        result = run_job(train_finalist, context, recipe.id)
        if dataset.development:
            validation = sample_validation_frames(dataset.fold.validation, max_frames=_CONVERGENCE_VALIDATION_FRAMES)
            context = experiment.cache_fold(Fold(dataset.development, validation), [recipe.network.resolution])
            final = run_job(train_with_retry, context, f"{recipe.id} on all")
            warnings = (*result.warnings, *final.warnings)
            result = replace(
                final, warnings=warnings, fold_weights=result.fold_weights, validation_weights=result.weights
            )
    except DivergedError as error:
        raise UserError(f"{experiment.config.recipe_name}: learning_rate: {error}, with another --out") from error
    experiment.store_network(result, recipe.id)


def run_tuning_trial(context: TrainingContext, files: Files, hyperparameters: Params) -> TrialResult:
    """Fully train the recipe of `context` on `files` with these `hyperparameters`, and return its validation score.

    The score is the budget's or, with the paper's sampling, the paper's: the mean macro-F1 of per-frame predictions.

    `hyperparameters` holds `learning_rate` and `weight_decay`.
    """
    start_time = time.monotonic()
    recipe = context.settings.recipe.model_copy(update=hyperparameters)
    labels = context.validation_labels
    outputs = train_and_predict(context, files, create_recipe_job(recipe, context))
    score: float | None
    if recipe.sampling == "paper":
        task_metrics = [
            compute_pooled_metrics(task.classes, labels.targets[task.name], outputs[task.name].argmax(1))
            for task in context.settings.tasks
        ]
        score = fmean(metrics.macro_f1 for metrics in task_metrics if metrics)
    else:
        score = context.scorer.compute_proxy_score(labels, outputs).score
    return TrialResult(score=score, seconds=time.monotonic() - start_time)


@dataclass
class _RecipeFirstProposer(Proposer):
    """Proposes `recipe_values` for trial 0, and samples the other trials."""

    recipe_values: Params

    @override
    def propose_params(self, study: Study, trial: FrozenTrial) -> Params:
        """Return a copy of `recipe_values` for trial 0, and otherwise values from the sampler of the Optuna `study`."""
        return super().propose_params(study, trial) if trial.number else dict(self.recipe_values)


def _build_tuning_distributions(recipe: Recipe) -> dict[str, BaseDistribution]:
    """Return the distribution of each hyperparameter: its range in _TUNING_RANGES, widened to include `recipe`'s."""
    distributions: dict[str, BaseDistribution] = {}
    for name, (low, high) in _TUNING_RANGES.items():
        value = getattr(recipe, name)
        distributions[name] = FloatDistribution(min(low, value), max(high, value), log=value > 0)
    return distributions


def _tune_hyperparameters(experiment: Experiment[TrainConfig], context: TrainingContext) -> Params:
    """Run the recipe's `tune` trials in `context`, and return the best `learning_rate` and `weight_decay`.

    Trials are sampled from _TUNING_RANGES and listed in `tuning.yaml`, and finished ones are not repeated. Trial 0 has
    the recipe's values, so the result never scores below those on validation.

    Raises:
        UserError: All trials failed, or too many in a row.
    """
    settings = experiment.settings
    recipe = settings.recipe
    recipe_values = recipe.model_dump(include=set(_TUNING_RANGES))
    log_path = experiment.run.path / "tuning.yaml"

    def write_log(*_: object) -> None:
        """Rewrite `tuning.yaml` with every finished trial, and report their count as progress."""
        rows = [
            {"number": number, "rates": params, **result.model_dump(include={"score", "error"}, exclude_none=True)}
            for number, (params, result) in sorted(queue.finished.items())
        ]
        write_atomic(log_path, yaml.safe_dump({"trials": rows}, sort_keys=False))
        experiment.progress.advance(f"Tuning {recipe.id}", len(rows), recipe.tune)

    create_sampler = partial(create_optuna_sampler, experiment.config.sampler or settings.sampler, settings.seed)
    logged_rows = read_yaml(log_path)["trials"] if log_path.exists() else []
    queue = TrialQueue(
        experiment.run.journal_path,
        _RecipeFirstProposer(_build_tuning_distributions(recipe), create_sampler, recipe_values),
        trial_count=recipe.tune,
        window=_TUNING_WINDOW,
        imported_trials={row["number"]: (row["rates"], TrialResult(**row)) for row in logged_rows},
        on_result=write_log,
        on_warning=experiment.add_warning,
    )
    with open_workers(experiment.config, max_count=min(recipe.tune, _TUNING_WINDOW)) as workers:
        workers.run_trials(queue, run_tuning_trial, context, experiment.files)
    best_trial = queue.study.best_trial
    summary = ", ".join(f"{name} {value:.2g}" for name, value in best_trial.params.items())
    experiment.progress.note(f"Tuning chose {summary}, with a validation score of {best_trial.value:.3f}.")
    return best_trial.params
