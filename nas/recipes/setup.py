"""From the options of `nas train` to its settings and data, with any deviations from the recipe's paper.

Invalid input is rejected here, before any training.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil

from torch import Tensor

from nas.data.frames import Frames
from nas.data.options import DataOptions, build_task_options
from nas.data.readers.directories import scan_directory
from nas.data.readers.galar import is_galar
from nas.data.sampling import SHORT_ORGANS, sample_training_frames
from nas.data.splits import choose_fold_count
from nas.errors import UserError
from nas.experiment.augmentation import resolve_augmentation
from nas.experiment.config import TrainConfig, get_weights_name, merge_option, read_stored_settings
from nas.experiment.dataset import Dataset
from nas.experiment.experiment import Experiment
from nas.messages import Message
from nas.model.pretrained import (
    IMAGENET,
    NO_WEIGHTS,
    get_pretrained_architecture,
    load_pretrained_state,
    read_module_weights,
)
from nas.progress import SILENT, Progress
from nas.recipes.base_export import BaseExport
from nas.run.records import RETRAINED_ID, RunSettings
from nas.run.settings import Recipe, RecipeTraining, get_default_steps, load_recipe
from nas.run.transforms import NO_RULES
from nas.search.preparation import resolve_sampler
from nas.search.proposer import OPTUNA_SAMPLERS
from nas.settings import suggest_name
from nas.space.architecture import Architecture
from nas.task import ORGAN, UNKNOWN
from nas.training.device import select_device
from nas.training.losses import MultiTaskLoss

_TRAINED_ON_VALIDATION = Message(
    "trained_on_validation",
    "The exported network is also trained on the validation patients. Its operating point and validation metrics "
    "come from networks that were not.",
)
_NO_PRETRAINED_WEIGHTS = Message(
    "no_pretrained_weights", "No pretrained weights were used: every layer is randomly initialised."
)

_PAPER_TRIALS = 30
_PAPER_SHORT_ORGAN_FRACTION = (1476 + 1718) / 73_489  # mouth and esophagus in the multi-task paper's Table 1
_PUBLISHED_RECIPES = {"multi_task": "paper_dwa", "fusecaps": "fusecaps"}
_PUBLISHED_KEYS = {
    "multi_task": ("sampling", "float_first"),
    "fusecaps": ("sampling", "batch", "optimiser", "learning_rate", "weight_decay"),
}
_FIXED_DEVIATIONS = {
    "multi_task": (
        "Validation holds out whole studies. The paper shuffled frames, which puts patients in both splits.",
        "The paper states no batch size, optimiser, schedule, augmentation, DWA temperature or focal exponent, "
        "and does not say how many frames it drew from each pathology; these are our choices.",
        "The ImageNet weights are timm's, with channels rescaled for int8, and convolutions pad as TFLite does.",
    ),
    "fusecaps": (
        "The paper states no centre size, feature list, embedding size or DenseNet stem; these are our choices.",
        "Gradients are clipped, and biases and batch norm have no weight decay.",
        "Scores are of held-out test studies. The paper reports its validation frames.",
    ),
}


def resolve_data_options(config: TrainConfig, base_export: BaseExport | None = None) -> TrainConfig:
    """Return `config` with the default data options that `base_export` or its recipe implies.

    With `base_export`, they read the export's tasks. Without it, they are the recipe's `galar` options if it has any
    and the data is Galar alone; otherwise `config` is unchanged. Options that the user set take precedence.

    Raises:
        UserError: `base_export` was trained on real data, and `config` names no data.
    """
    if base_export:
        manifest = base_export.manifest
        if not (config.data or manifest.simulated):
            raise UserError(f"{base_export.path}: pass --data, with the earlier patients and the new ones")
        return replace(
            config,
            options=build_task_options(manifest.tasks, config.options).with_learned_anomalies(manifest.anomalies),
        )
    galar_options = config.load_recipe().galar
    if galar_options and _is_galar_only(config):
        return replace(config, options=galar_options.model_copy(update=config.options.model_dump(exclude_unset=True)))
    return config


def create_recipe_experiment(
    config: TrainConfig, frames: Frames, progress: Progress = SILENT, base_export: BaseExport | None = None
) -> Experiment[TrainConfig]:
    """Validate everything that `config` names, and return the experiment that trains its recipe.

    A resolution above that of the frames is lowered with a warning, unless it is the export's. The settings hold all
    warnings, including deviations from the recipe's paper.

    Args:
        config: The user's options. Unset ones come from the run that is resumed, or else from the defaults.
        frames: The data, with all its tasks, even if the recipe trains only some.
        progress: Receives the progress of the checks.
        base_export: The export that `config.recipe` names, after `match_frames`.

    Raises:
        UserError: An option or the data is invalid, or the run directory has other settings.
    """
    stored = read_stored_settings(config)
    if stored and base_export and stored.recipe.export != base_export.recorded_name:
        raise UserError(f"{config.run.path} holds another run, and not one from this export; choose another --out")
    recipe = _load_configured_recipe(config, frames, base_export)
    budget, capsule = base_export.select_budget(config) if base_export else (config.load_budget(), None)
    capsule = capsule or config.load_inline_capsule()
    if recipe.architecture:
        architecture = recipe.architecture.model_copy(update={"channels": budget.channels})
        recipe = recipe.model_copy(update={"architecture": architecture})
    elif budget.sensor:
        raise UserError("--budget: sensor: FuseCaps has no firmware; pass a budget without that key")

    seed = merge_option("seed", config, stored, 0)
    tasks = tuple(task for task in frames.tasks if not recipe.tasks or task.name in recipe.tasks)
    MultiTaskLoss(tasks, recipe.loss)  # validates the task names in `loss`
    sample = _sample_training_frames(frames, recipe, seed)
    train = replace(sample, tasks=tasks)
    train = train.take((train.get_label_matrix() != UNKNOWN).any(1))
    task_frames = replace(frames, tasks=tasks)
    trained_mask = base_export.trained_mask if base_export else None
    fold_count = merge_option(
        "folds",
        config,
        stored,
        lambda: 1 if recipe.paper or recipe.fusecaps else choose_fold_count(task_frames, trained_mask),
    )
    module_weights = recipe.architecture and read_module_weights(config.weights or IMAGENET, recipe.architecture, tasks)
    dataset = Dataset.from_frames(
        config,
        task_frames,
        train,
        budget,
        fold_count,
        progress,
        capsule=capsule,
        trained_mask=trained_mask,
        has_module_weights=bool(module_weights),
    )
    warnings = [*dataset.list_warnings(), *(base_export.warnings if base_export else ())]
    if config.all:
        validation = frames.split("val")
        sample_size = ceil(len(validation) * len(sample) / len(frames.split("train")))
        validation = sample_training_frames(validation, seed=seed, max_frames=sample_size, min_frames=sample_size)
        dataset = dataset.add_development_sample(validation)
        warnings.append(_TRAINED_ON_VALIDATION)

    if recipe.network.resolution > dataset.max_resolution and (config.resolution or not base_export):
        recipe = recipe.apply_overrides(resolution=dataset.max_resolution // 8 * 8 or 1)
        warnings.append(dataset.build_resolution_limit_warning(f"the input is {recipe.network.resolution} px"))
    if recipe.architecture and (config.weights or IMAGENET).lower() == NO_WEIGHTS:
        warnings.append(_NO_PRETRAINED_WEIGHTS)
    warnings += list_deviations(
        recipe, config.options, is_galar=_is_galar_only(config), simulated=frames.simulated, trial_count=config.tune
    )
    if recipe.sampling == "paper":
        warnings += _list_organ_balance_warnings(sample)
    training, training_warnings = _resolve_training(config, recipe, dataset.fold.train, stored, base_export)
    sampler = resolve_sampler(config, stored, list(OPTUNA_SAMPLERS))  # the first is TPE
    settings = dataset.create_settings(
        seed=seed, training=training, sampler=sampler, warnings=warnings + training_warnings
    )
    return Experiment(config, settings, dataset, progress)


def _is_galar_only(config: TrainConfig) -> bool:
    """Return whether the data of `config` is a single directory that is read with the Galar layout."""
    paths = config.paths
    if len(paths) != 1 or config.options.layout not in (None, "galar"):
        return False
    return paths[0].is_dir() and is_galar(scan_directory(paths[0]))


def _load_configured_recipe(config: TrainConfig, frames: Frames, base_export: BaseExport | None) -> Recipe:
    """Return the recipe with the overrides of `config`. Raise `UserError` if it does not suit them or `frames`."""
    recipe = base_export.create_recipe(config, frames.tasks) if base_export else config.load_recipe()
    recipe = recipe.apply_overrides(
        epochs=config.epochs,
        steps=config.steps,
        learning_rate=config.learning_rate,
        resolution=config.resolution,
        augment=config.augment,
    )
    task_names = [task.name for task in frames.tasks]
    if unknown_names := set(recipe.tasks) - set(task_names):
        name = min(unknown_names)
        raise UserError(f"{config.recipe_name}: tasks: the data has no task {name!r}; {suggest_name(name, task_names)}")
    if recipe.fusecaps and config.weights not in (None, IMAGENET, NO_WEIGHTS):
        raise UserError(f"--weights {config.weights}: FuseCaps is trained from scratch; omit the option")
    if recipe.fusecaps and config.all:
        raise UserError("--all: FuseCaps is trained on the training split only; omit the option")
    if recipe.fusecaps and (config.folds or 1) > 1:
        raise UserError(f"--folds {config.folds}: FuseCaps is validated on one fold; omit the option")
    return recipe


def _sample_training_frames(frames: Frames, recipe: Recipe, seed: int) -> Frames:
    """Return the training split of `frames`, sampled with `seed` as `recipe.sampling` specifies.

    "all" keeps every frame, "paper" samples with no minimum size, and otherwise the default sampling applies. The
    labels of every task are used, so that single-task and multi-task recipes get the same frames.
    """
    train = frames.split("train")
    if recipe.sampling == "paper":
        return sample_training_frames(train, seed=seed, min_frames=0)
    return train if recipe.sampling == "all" else sample_training_frames(train, seed=seed)


def _resolve_training(
    config: TrainConfig, recipe: Recipe, train: Frames, stored: RunSettings | None, base_export: BaseExport | None
) -> tuple[RecipeTraining, list[Message]]:
    """Return `recipe` as a run's training settings, with its id, initial weights and augmentation, and any warnings.

    If `base_export` is fine-tuned and `recipe` sets neither steps nor epochs, the steps are those of the resumed run
    `stored`, or else the default for `train`. The warnings describe the augmentation, if `train` determined it.
    """
    fine_tuned = base_export if base_export and base_export.is_fine_tuned(config) else None
    weights = config.weights or IMAGENET
    if fine_tuned and not (recipe.steps or recipe.epochs):
        default_steps = get_default_steps(len(train), gpu=select_device(cpu=config.cpu) == "cuda")
        steps = merge_option("steps", config, stored, default_steps)
        recipe = recipe.apply_overrides(steps=steps)

    def load_initial_network() -> tuple[Architecture, dict[str, Tensor]]:
        """Return the architecture and the weights that training starts from."""
        architecture = recipe.architecture
        assert architecture
        if fine_tuned:
            return architecture, fine_tuned.transfer_weights(architecture, train.tasks)
        if state := read_module_weights(weights, architecture, train.tasks):
            return architecture, state
        return get_pretrained_architecture(architecture.backbone), load_pretrained_state(weights, architecture.backbone)

    fixed_mode = config.augment if base_export else recipe.augment
    if recipe.paper or not recipe.architecture:
        fixed_mode = fixed_mode or "capsule"
    augmentation = resolve_augmentation(
        config,
        train,
        load_initial_network,
        fixed_mode=fixed_mode,
        stored=(stored.recipe.augment, stored.recipe.transforms) if stored else None,
        base_mode=base_export.manifest.augment if base_export else None,
        base_rules=base_export.manifest.transforms if base_export else NO_RULES,
    )
    training = RecipeTraining(
        **dict(recipe.apply_overrides(augment=augmentation.mode)),
        transforms=augmentation.rules,
        id=RETRAINED_ID if base_export else config.network_id,
        tune=config.tune,
        weights=fine_tuned.recorded_name if fine_tuned else get_weights_name(weights),
        export=base_export.recorded_name if base_export else None,
        all=config.all,
    )
    return training, augmentation.warnings


def list_deviations(
    recipe: Recipe, options: DataOptions, *, is_galar: bool, simulated: bool, trial_count: int
) -> list[Message]:
    """Return a warning for each way in which a run deviates from the paper that its recipe names, if any.

    Args:
        recipe: The recipe, with the user's overrides.
        options: The options that the data was read with.
        is_galar: Whether the data is the Galar data set and nothing else.
        simulated: Whether the data is simulated.
        trial_count: The number of hyperparameter-tuning trials.
    """
    if recipe.paper is None:
        return []
    published = load_recipe(_PUBLISHED_RECIPES[recipe.paper])
    deviations = list(_compare_with_published(recipe, published))
    if recipe.paper == "multi_task":
        if trial_count != _PAPER_TRIALS:
            origin = f"come from {trial_count} trials" if trial_count else "are not tuned"
            text = f"The learning rate and weight decay {origin}; to follow the paper, pass --tune {_PAPER_TRIALS}."
            deviations.append(_build_deviation("tuning", text))
        if not is_galar:
            text = f"The studies are {'simulated' if simulated else 'not Galar alone'}; the paper used Galar."
            deviations.insert(0, _build_deviation("data", text))
        elif not _have_same_galar_options(options, published.galar):
            text = "Galar was read with other options than the original labels and the paper's seven findings."
            deviations.append(_build_deviation("data_options", text))
    elif trial_count:
        text = "The learning rate and weight decay were tuned; the paper fixed them."
        deviations.append(_build_deviation("tuning", text))
    return deviations + [_build_deviation("method", text) for text in _FIXED_DEVIATIONS[recipe.paper]]


def _build_deviation(topic: str, text: str) -> Message:
    """Return the warning, with the code `deviation_<topic>`, that the run deviates from its paper as `text` says."""
    return Message(f"deviation_{topic}", f"Deviation: {text}")


def _compare_with_published(recipe: Recipe, published: Recipe) -> Iterator[Message]:
    """Yield a warning for each of the resolution, network, epochs and _PUBLISHED_KEYS in which the recipes differ."""
    if recipe.network.resolution != published.network.resolution:
        text = f"The input is {recipe.network.resolution} px, not {published.network.resolution}."
        yield _build_deviation("resolution", text)
    ignored_keys = {"resolution", "embedding"}
    if recipe.network.model_dump(exclude=ignored_keys) != published.network.model_dump(exclude=ignored_keys):
        yield _build_deviation("network", "The network is not the paper's.")
    if recipe.epochs != published.epochs:
        yield _build_deviation("epochs", f"Training is not the paper's {published.epochs} epochs.")
    assert published.paper
    for key in _PUBLISHED_KEYS[published.paper]:
        if getattr(recipe, key) != getattr(published, key):
            yield _build_deviation(key, f"`{key}` is {getattr(recipe, key)}, not {getattr(published, key)}.")


def _have_same_galar_options(options: DataOptions, published: DataOptions | None) -> bool:
    """Return whether `options` have the anomalies, labels, devices and split of `published`; False if that is None."""
    if published is None or set(options.anomalies) != set(published.anomalies):
        return False
    keys = ("original_labels", "devices", "official_split")
    return all(getattr(options, key) == getattr(published, key) for key in keys)


def _list_organ_balance_warnings(sample: Frames) -> list[Message]:
    """Return a warning if mouth and esophagus are at least 5 times their fraction in the paper in `sample`.

    The paper's sampling then leaves too few normal frames of the organs that lesions occur in.
    """
    organs = next((task.classes for task in sample.tasks if task.name == ORGAN), ())
    short_indices = [index for index, name in enumerate(organs) if name in SHORT_ORGANS]
    fraction = sum((sample.labels(ORGAN) == index).mean() for index in short_indices)
    if fraction < 5 * _PAPER_SHORT_ORGAN_FRACTION:
        return []
    text = (
        f"Mouth and esophagus are {fraction:.0%} of the training sample, and were {_PAPER_SHORT_ORGAN_FRACTION:.0%} of "
        "the paper's. That leaves few normal frames of the other organs, so expect false alarms."
    )
    return [_build_deviation("organ_balance", text)]
