"""The two stages before training.

`create_search_experiment` resolves a search's options into its settings and data, and rejects invalid input.
`prepare_session` initialises the run directory, reuses the run that `--from` names, and caches the frames.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from math import inf
from pathlib import Path

from torch import Tensor

from nas.cost.budget import Budget
from nas.data.frames import Frames
from nas.data.names import format_names
from nas.data.sampling import append_frames, sample_training_frames, sample_unlabelled_frames, sample_validation_frames
from nas.data.split_record import SplitRecord
from nas.data.splits import choose_fold_count
from nas.errors import UserError
from nas.experiment.augmentation import resolve_augmentation
from nas.experiment.config import (
    RunConfig,
    SearchConfig,
    get_loadable_weights,
    get_weights_name,
    merge_option,
    read_stored_settings,
)
from nas.experiment.dataset import Dataset, Fold, read_frames
from nas.experiment.experiment import Experiment
from nas.experiment.jobs import INITIAL_WEIGHTS_KEY, PRETRAINED_WEIGHTS_KEY, TrainingContext
from nas.files import write_atomic
from nas.messages import Message
from nas.model.network import Network
from nas.model.pretrained import IMAGENET, NO_WEIGHTS, get_pretrained_architecture, load_pretrained_state
from nas.model.storage import inherit_weights, load_network, read_tensors, state_to_safetensors
from nas.progress import Progress
from nas.run.folder import Run
from nas.run.log import Trial, TrialLog
from nas.run.migrations import find_legacy_initial_weights, read_record
from nas.run.records import FINE_TUNING_BASELINE_ID, Front, RunSettings
from nas.run.settings import LossSettings, SearchTraining, TrainingBudget
from nas.search.feasible import check_feasible
from nas.search.planning import TEACHER, compute_baselines, find_resolutions, find_trained_networks, plan_teacher
from nas.search.proposer import DEFAULT_SAMPLER, OPTUNA_SAMPLERS, build_distributions, check_sampler
from nas.search.teacher_options import load_teacher_state, resolve_teacher
from nas.search.time_budget import StageTimer, log_duration, measure_time_budget
from nas.search.workers import Workers, warm_up_worker
from nas.settings import suggest_name
from nas.space.architecture import Architecture
from nas.space.lowering import lower
from nas.space.space import load_space
from nas.task import Task
from nas.training.device import release_memory, select_device
from nas.training.losses import MultiTaskLoss

DEFAULT_SPACE = "mobilenetv3_minimal"
DEFAULT_TRIALS = 48
_CHEAPEST_TASKS = (Task("label", ("a", "b")),)
_MIN_UNLABELLED_FRAMES = 1000
_MAX_LISTED_LAYERS = 6
_SCORING_KEYS = {"metric", "task_weights", "min_sensitivity"}  # of a budget


@log_duration("configure")
def create_search_experiment(config: SearchConfig, progress: Progress) -> Experiment[SearchConfig]:
    """Read and validate everything that `config` names, reporting to `progress`, and return the search's experiment.

    Unset options come from the run that is resumed, or else from the `--from` run, or else from the defaults. The
    caller sets `settings.window`, which depends on the number of workers.

    Raises:
        UserError: An option or the data is invalid, no network meets the budget, or the run has other settings.
    """
    if config.source and config.standalone:
        raise UserError("--from reuses parent networks, and --standalone has none; pass only one of them")
    stored = read_stored_settings(config)
    base = stored or _read_source_settings(config)
    budget = config.load_budget()
    space = merge_option("space", config, base, DEFAULT_SPACE, parse=load_space).with_channels(budget.channels)
    check_feasible(space, _CHEAPEST_TASKS, budget)  # before reading the data, which can take minutes
    sampler = resolve_sampler(config, stored, [DEFAULT_SAMPLER, *OPTUNA_SAMPLERS])
    check_sampler(config.sampler, build_distributions(space), objective_count=2)

    frames = read_frames(config, progress, budget)
    same_data_base = base if stored or (base and base.fingerprint == frames.compute_fingerprint()) else None
    seed = merge_option("seed", config, base, 0)
    train = sample_training_frames(frames.split("train"), seed=seed)
    # Folds do not measurably improve the choice of networks, but a required sensitivity needs their patients.
    needs_margin = budget.min_sensitivity or budget.min_lesion_sensitivity
    fold_count = merge_option("folds", config, stored, choose_fold_count(frames) if needs_margin else 1)
    if base and not stored:
        fold_count = _inherit_fold_count(config, base, fold_count, is_same_data=bool(same_data_base))
    capsule = config.load_inline_capsule()
    dataset = Dataset.from_frames(config, frames, train, budget, fold_count, progress, capsule=capsule)
    budget = dataset.budget  # it has the resize and the capsule's limits
    train = dataset.fold.train
    warnings = dataset.list_warnings()
    if space.resolution[-1] > dataset.max_resolution:
        warnings.append(dataset.build_resolution_limit_warning("no higher resolution is searched"))
    warnings += dataset.scorer.decoding_warnings
    space = space.limit_resolution(dataset.max_resolution)
    check_feasible(space, frames.tasks, budget)

    loss = merge_option("loss", config, base, LossSettings())
    MultiTaskLoss(frames.tasks, loss)  # validates the task names in `loss`
    weights = merge_option("weights", config, base, IMAGENET, parse=get_weights_name)
    teacher = resolve_teacher(config, base, weights)
    training_budget = _choose_training_budget(config, train, same_data_base)

    def load_backbone() -> tuple[Architecture, dict[str, Tensor]]:
        """Return the architecture and the initial weights of the space's backbone."""
        backbone = space.base.backbone
        state = load_pretrained_state(get_loadable_weights(config.weights, weights) or NO_WEIGHTS, backbone)
        return get_pretrained_architecture(backbone), state

    augmentation = resolve_augmentation(
        config,
        train,
        load_backbone,
        fixed_mode=config.augment,
        stored=(same_data_base.search.augment, same_data_base.search.transforms) if same_data_base else None,
    )
    warnings += augmentation.warnings
    unlabelled_fingerprint = None
    if config.unlabelled:
        if teacher == NO_WEIGHTS:
            raise UserError("--unlabelled: only a teacher can label these frames; add --teacher imagenet or timm:NAME")
        unlabelled = sample_unlabelled_frames(
            [Path(path).expanduser() for path in config.unlabelled],
            frames,
            train,
            max_frames=max(training_budget.teacher_crop_count // 2, _MIN_UNLABELLED_FRAMES),
            seed=seed,
            skip_bad=config.options.skip_bad_images,
            progress=progress,
        )
        dataset = replace(dataset, fold=Fold(append_frames(train, unlabelled), dataset.fold.validation))
        unlabelled_fingerprint = unlabelled.compute_fingerprint()
        warnings += unlabelled.warnings
    settings = dataset.create_settings(
        space=space,
        seed=seed,
        trials=merge_option("trials", config, stored, lambda: _get_default_trials(budget, base)) or DEFAULT_TRIALS,
        sampler=sampler,
        training_budget=training_budget,
        training=SearchTraining(
            weights=weights,
            teacher=teacher,
            augment=augmentation.mode,
            transforms=augmentation.rules,
            loss=loss,
            unlabelled=unlabelled_fingerprint,
        ),
        standalone=config.standalone,
        warnings=warnings,
    )
    return Experiment(config, settings, dataset, progress)


def resolve_sampler(config: RunConfig, stored: RunSettings | None, valid_names: list[str]) -> str:
    """Return the name of the sampler of `config`, or else of the `stored` one, or else the first of `valid_names`.

    A sampler instance is named by its class. A stored name that is not in `valid_names` is ignored.

    Raises:
        UserError: `config` names a sampler that is not in `valid_names`.
    """
    if stored and stored.sampler not in valid_names:
        stored = None  # a custom sampler is stored by its class name, from which it cannot be created again
    sampler = merge_option("sampler", config, stored, valid_names[0])
    if isinstance(sampler, str) and sampler not in valid_names:
        raise UserError(f"--sampler {sampler}: {suggest_name(sampler, valid_names)}")
    return sampler if isinstance(sampler, str) else type(sampler).__name__


def _read_source_settings(config: SearchConfig) -> RunSettings | None:
    """Return the settings of the `--from` run, if there is one and it is a search."""
    settings = Run(Path(config.source)).read_settings() if config.source else None
    return settings if settings and settings.space else None


def _inherit_fold_count(config: SearchConfig, source: RunSettings, default: int, *, is_same_data: bool) -> int:
    """Return the number of folds of a new run: the user's, or that of the `--from` run `source`, or `default`.

    The count of `source` applies only if it is at least `default`, and either `is_same_data` is true or no pretrained
    weights are available.

    Raises:
        UserError: The count is above 1, and there are no pretrained weights for the folds to start from.
    """
    assert config.source
    source_has_pretrained = Run(Path(config.source)).get_initial_weights_path(PRETRAINED_WEIGHTS_KEY).exists()
    has_pretrained = source_has_pretrained or get_loadable_weights(config.weights, source.search.weights)
    inherits_folds = (is_same_data or not has_pretrained) and source.folds >= default
    fold_count = merge_option("folds", config, source if inherits_folds else None, default)
    if fold_count > 1 and not has_pretrained:
        raise UserError(
            f"--folds {fold_count}: folds start from the pretrained weights; pass --weights again, or --folds 1"
        )
    return fold_count


def _choose_training_budget(config: SearchConfig, train: Frames, base: RunSettings | None) -> TrainingBudget:
    """Return the training budget in `base`, the settings of the run that is resumed or reused, or else the default.

    The default depends on the frame and class counts of `train`, and on whether a GPU is used. `config.steps`, if it is
    set, replaces the result's `steps`, which is the training length of the parent for the highest resolutions.
    """
    gpu = select_device(cpu=config.cpu) == "cuda"
    default = TrainingBudget.get_default(len(train), max(len(task.classes) for task in train.tasks), gpu=gpu)
    training_budget = (base and base.training_budget) or default
    return training_budget.model_copy(update={"steps": merge_option("steps", config, base, default.steps)})


def _get_default_trials(budget: Budget, source: RunSettings | None) -> int:
    """Return the number of trials of the `--from` run `source`, or DEFAULT_TRIALS if there is no such run or count.

    If `budget` loosens or removes any limit of `source`, half of DEFAULT_TRIALS is added to its count.
    """
    if not source or not source.trials:
        return DEFAULT_TRIALS
    limits = budget.get_limits()
    if any(limits.get(name, inf) > limit for name, limit in source.budget.get_limits().items()):
        return source.trials + DEFAULT_TRIALS // 2  # the reused trials do not cover what the looser limits allow
    return source.trials


@dataclass(frozen=True)
class Session:
    """What the training stages of one call of `search` have in common."""

    experiment: Experiment[SearchConfig]
    workers: Workers
    context: TrainingContext  # of every job
    timer: StageTimer


@log_duration("prepare")
def prepare_session(experiment: Experiment[SearchConfig], workers: Workers, deadline: float | None) -> Session:
    """Initialise the run if it is new, cache its frames, and estimate the time of its stages.

    The settings are saved and the plan is reported. For a new run without `--from`, the default steps and trials are
    raised to fill the time until `deadline`.

    Args:
        experiment: The search, whose run is locked.
        workers: The workers that will train.
        deadline: The `time.monotonic()` by which the search must end, or None.

    Raises:
        UserError: Initial weights are missing, the run of `--from` is incompatible, or a worker cannot train.
    """
    for _ in range(workers.count):
        workers.submit(warm_up_worker, None, {}, None)
    is_new = not find_start_weights(experiment.run)
    if is_new:
        _initialise_run(experiment, window=2 * workers.count)
    experiment.save_settings(*experiment.settings.warnings)
    context = _prepare_files(experiment)
    timer = StageTimer(experiment, measure_time_budget(experiment, context, workers, deadline))
    release_memory()  # that reading and caching the frames has freed
    if is_new and not experiment.config.source:
        timer.fill_time_limit()
    timer.report_plan()
    return Session(experiment, workers, replace(context, settings=experiment.settings), timer)


def find_start_weights(run: Run) -> Path | None:
    """Return the path of the weights that the parents of `run` start from, or None if it is not initialised."""
    path = run.get_initial_weights_path(INITIAL_WEIGHTS_KEY)
    return path if path.exists() else find_legacy_initial_weights(run.path)


def discard_mismatched_plain(experiment: Experiment[SearchConfig]) -> None:
    """Delete the unscored weights of `plain` in `experiment` if they have another architecture, so that it retrains.

    An interrupted run of an earlier release can hold them: its `plain` had a hidden layer if the budget allowed one.
    """
    if architecture := find_trained_networks(experiment).get(FINE_TUNING_BASELINE_ID):
        path = experiment.run.weights(FINE_TUNING_BASELINE_ID)
        try:
            load_network(path, lower(architecture, experiment.settings.tasks))
        except UserError:
            path.unlink()


def _prepare_files(experiment: Experiment[SearchConfig]) -> TrainingContext:
    """Add to `experiment.files` the initial weights, and the frames at every resolution that a job reads.

    With several folds, the pretrained weights are added too.

    Returns:
        The context of every job. Its validation frames are sampled down to the training budget's `validation_frames`.

    Raises:
        UserError: There are several folds, and the run lacks the pretrained weights.
    """
    settings = experiment.settings
    assert settings.training_budget
    resolutions = find_resolutions(settings)
    if teacher := plan_teacher(experiment):
        resolutions.add(teacher.architecture.resolution)
    fold = experiment.dataset.fold
    validation = sample_validation_frames(fold.validation, max_frames=settings.training_budget.validation_frames)
    context = experiment.cache_fold(Fold(fold.train, validation), sorted(resolutions))
    start_path = find_start_weights(experiment.run)
    assert start_path
    experiment.files[INITIAL_WEIGHTS_KEY] = start_path
    if settings.folds > 1:
        path = experiment.run.get_initial_weights_path(PRETRAINED_WEIGHTS_KEY)
        if not path.exists():
            raise UserError(f"{path}: no such file, and the folds start from it; copy the complete run directory")
        experiment.files[PRETRAINED_WEIGHTS_KEY] = path
    return context


def _initialise_run(experiment: Experiment[SearchConfig], *, window: int) -> None:
    """Write the settings of a new run, with the trial queue's `window`, and its pretrained and initial weights.

    Any teacher's weights are written too, unless its logits are reused.

    With `--from`, training starts from that run's last parent, and if it trained alike its results are copied too. The
    start weights are written last, since they mark the run as initialised.

    Raises:
        UserError: Weights cannot be loaded, or the `--from` run is incompatible.
    """
    run = experiment.run
    config = experiment.config
    settings = experiment.settings
    source = Run(Path(config.source)) if config.source else None
    states = {}
    if (pretrained := _read_pretrained_weights(experiment, source)) is not None:
        states[PRETRAINED_WEIGHTS_KEY] = pretrained
    start = _read_source_weights(source, experiment, pretrained) if source else states[PRETRAINED_WEIGHTS_KEY]
    reusable_source = source if source and _has_same_training(source.read_settings(), settings) else None
    warnings = _describe_source(source, is_reused=bool(reusable_source)) if source else []
    warnings += _describe_random_layers(settings, start)
    reuses_teacher = reusable_source and _has_reusable_teacher_logits(reusable_source, settings)
    if settings.search.teacher != NO_WEIGHTS and not reuses_teacher:
        states[TEACHER] = load_teacher_state(config, settings.search.teacher)
    for name, state in states.items():
        write_atomic(run.get_initial_weights_path(name), state_to_safetensors(state))
    experiment.settings = settings.add_warnings(*warnings)
    experiment.save_settings(window=window)
    if reusable_source:
        _copy_from_source(reusable_source, experiment)
    elif source:
        _inherit_trial_ids(source, experiment, reused_count=0)
    write_atomic(run.get_initial_weights_path(INITIAL_WEIGHTS_KEY), state_to_safetensors(start))


def _read_pretrained_weights(experiment: Experiment[SearchConfig], source: Run | None) -> dict[str, Tensor] | None:
    """Return the weights of `--weights`, or else the copy in the `--from` run `source`, or None if that has none.

    The weights are a state dictionary.

    Raises:
        UserError: The settings name the weights only by digest, `--weights` is unset, and `source` is None.
    """
    settings = experiment.settings
    assert settings.space
    if weights := get_loadable_weights(experiment.config.weights, settings.search.weights):
        return load_pretrained_state(weights, settings.space.base.backbone)
    if not source:
        raise UserError(f"{experiment.run.path}: it stopped before it had read its weights; pass --weights again")
    path = source.get_initial_weights_path(PRETRAINED_WEIGHTS_KEY)
    return read_tensors(path) if path.exists() else None


def _describe_random_layers(settings: RunSettings, start: Mapping[str, Tensor]) -> list[Message]:
    """Return a warning about the layers of the space's largest trunk that `start` does not cover, if there are any.

    It names at most _MAX_LISTED_LAYERS layers. If `start` is empty, it says that no pretrained weights were used.
    """
    space = settings.space
    assert space
    if not start:
        text = "No pretrained weights were used: every layer is randomly initialised."
        return [Message("no_pretrained_weights", text)]
    largest = space.build_architecture(space.get_largest_choices() | {"head.kind": "linear"})
    uncovered_layers = inherit_weights(Network(lower(largest, settings.tasks)), start)
    names = format_names((name for name in uncovered_layers if not name.startswith("task")), limit=_MAX_LISTED_LAYERS)
    if not names:
        return []
    text = f"The space exceeds the pretrained network, so these layers start with some or all weights random: {names}."
    return [Message("random_layers", text)]


def _describe_source(source: Run, *, is_reused: bool) -> list[Message]:
    """Return warnings that the `--from` run `source` is reused (`is_reused`) or is only a warm start.

    If `source` has a front, a second warning counts its evaluations on the test split.
    """
    if is_reused:
        warning = Message("source_reused", "The networks of the --from run are reused, with its trials that still fit.")
    else:
        warning = Message("source_warm_start", "Training starts from the weights of the --from run.")
    if not source.front_path.exists():
        return [warning]
    pass_count = len(read_record(Front, source.front_path).test_passes)
    text = f"That run had already evaluated on its test studies (passes: {pass_count})."
    return [warning, Message("source_tested", text)]


def _read_source_weights(
    source: Run, experiment: Experiment[SearchConfig], pretrained: Mapping[str, Tensor] | None
) -> dict[str, Tensor]:
    """Return the weights of the last parent of `source`, without its classifiers if the tasks differ.

    A source that stores a supernet in place of parents gives `pretrained`, which is complete, or else the supernet.

    Raises:
        UserError: `source` has no such weights, is incompatible, or trained on frames that are now held out.
    """
    settings = experiment.settings
    dataset = experiment.dataset
    source_settings = source.read_settings()
    parent_paths = list(source.find_parents().values())
    prefix = f"--from {source.path}"
    if not (parent_paths or source.supernet_path.exists()) or not source_settings.space or not settings.space:
        raise UserError(f"{prefix}: it has no parent network; pass a search that has reached its trials")
    backbone = source_settings.space.base.backbone
    if backbone != settings.space.base.backbone:
        raise UserError(
            f"{prefix}: backbone is {backbone!r}, expected {settings.space.base.backbone!r}. "
            "Use a space with the same backbone, or omit --from."
        )
    if source_settings.simulated != settings.simulated:
        fix = "omit --from" if source_settings.simulated else "pass its --data again"
        raise UserError(f"{prefix}: one run is on simulated studies and the other is not; {fix}")
    split = SplitRecord.from_file(source.find_split_path() or source.split_path)
    if leaked_count := split.count_training_images(dataset.fold.validation) + split.count_training_images(dataset.test):
        raise UserError(
            f"{prefix}: it trained on {leaked_count:,} frames that are now for validation or test; "
            "keep its split, or omit --from"
        )
    state = read_tensors(parent_paths[-1]) if parent_paths else pretrained or read_tensors(source.supernet_path)
    has_same_tasks = source_settings.tasks == settings.tasks
    return {name: tensor for name, tensor in state.items() if has_same_tasks or not name.startswith("layers.task")}


def _has_same_training(source_settings: RunSettings, settings: RunSettings) -> bool:
    """Return whether the source trained its networks as this search would, in a space that contains this one."""
    source_space = source_settings.space
    space = settings.space
    assert source_space and space
    return (
        source_settings.fingerprint == settings.fingerprint
        and source_settings.tasks == settings.tasks
        and source_settings.training_budget == settings.training_budget
        and source_settings.training == settings.training
        and source_settings.budget.sensor == settings.budget.sensor
        and source_settings.budget.framing == settings.budget.framing
        and (source_space.base, len(source_space.stages)) == (space.base, len(space.stages))
        and all(
            set(options) <= set(source_space.dimensions.get(name, ())) for name, options in space.dimensions.items()
        )
    )


def _has_reusable_teacher_logits(source: Run, settings: RunSettings) -> bool:
    """Return whether `source` has teacher logits for this seed. Their rows index one seed's training sample."""
    return source.teacher_logits_path.exists() and source.read_settings().seed == settings.seed


def _copy_from_source(source: Run, experiment: Experiment[SearchConfig]) -> None:
    """Copy to `experiment` the parents of `source`, and its teacher logits, trials and weights that are still valid.

    The trial log is replaced. Its trials keep their ids, and are numbered from 0, as Optuna requires. The weights of
    finalists and baselines are copied only if the fold counts are equal.
    """
    run = experiment.run
    settings = experiment.settings
    source_settings = source.read_settings()
    parents = source.find_parents()
    if _has_reusable_teacher_logits(source, settings):
        write_atomic(run.teacher_logits_path, source.teacher_logits_path.read_bytes())
    trials = _read_reusable_trials(source, settings)
    _inherit_trial_ids(source, experiment, reused_count=len(trials))
    TrialLog(run.path).replace_trials(trials)
    new_ids = {trial.id: trial.id for trial in trials}
    if parents:  # a run with a supernet had other baselines
        baseline_ids = {architecture: network_id for network_id, architecture in compute_baselines(settings).items()}
        for source_id, architecture in compute_baselines(source_settings).items():
            if architecture in baseline_ids:
                new_ids[source_id] = baseline_ids[architecture]
    if source_settings.folds == settings.folds:
        for source_id, fold in product(new_ids, reversed(range(settings.folds))):
            if source.weights(source_id, fold).exists():
                write_atomic(run.weights(new_ids[source_id], fold), source.weights(source_id, fold).read_bytes())
    for resolutions, path in parents.items():
        write_atomic(run.get_parent_path(resolutions), path.read_bytes())


def _inherit_trial_ids(source: Run, experiment: Experiment[SearchConfig], *, reused_count: int) -> None:
    """Store the trial ids of `source` in the settings of `experiment`, which reuses `reused_count` of its trials."""
    trial_ids = source.read_settings().trial_ids.inherit(TrialLog(source.path).read_trials(), reused_count)
    experiment.save_settings(trial_ids=trial_ids)


def _read_reusable_trials(source: Run, settings: RunSettings) -> list[Trial]:
    """Return the trials of `source` that are feasible now, with new costs and numbers.

    Only successful trials within the space and budget of `settings` qualify. The result is empty if the budgets differ
    in _SCORING_KEYS, or the cost axis is energy per study, which cannot be recomputed.
    """
    space = settings.space
    budget = settings.budget
    assert space
    source_scoring = source.read_settings().budget.model_dump(include=_SCORING_KEYS)
    if source_scoring != budget.model_dump(include=_SCORING_KEYS) or budget.cost_axis == "energy_per_study_j":
        return []
    trials: list[Trial] = []
    for trial in TrialLog(source.path).read_trials():
        is_in_space = all(trial.choices.get(name) in options for name, options in space.dimensions.items())
        if trial.status != "ok" or not is_in_space or space.build_architecture(trial.choices) != trial.architecture:
            continue
        cost = budget.estimate_deployed_cost(lower(trial.architecture, settings.tasks), settings.tasks)
        if not budget.get_violations(cost):
            cost_value = getattr(cost, budget.cost_axis)
            changes = {"number": len(trials), "cost": cost, "cost_value": cost_value}
            trials.append(Trial.model_validate(dict(trial) | changes))
    return trials
