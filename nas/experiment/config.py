"""The options of `nas search` and `nas train`, and how they are merged with the settings that a run has stored."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from hashlib import file_digest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field

from nas.cost.budget import Budget, load_budget
from nas.data.options import DataOptions
from nas.errors import UserError
from nas.evaluation.options import ModelOptions
from nas.files import check_output_directory
from nas.run.folder import LOCK_FILE, Run, get_default_run
from nas.run.records import RunSettings
from nas.run.settings import Augment, LossSettings, PositiveCount, Recipe, list_built_in_recipes, load_recipe
from nas.settings import Count, Number, validate_settings
from nas.temporal.capsule import Capsule

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler
    from ray.tune import Callback

DEFAULT_BUDGET = "capsule_1M"

# A YAML file's path or built-in name, or its keys.
type SettingsArgument = str | Path | Mapping[str, Any]

# The keys of settings.json that cannot change when a run is resumed, apart from the data and the capsule.
_FIXED_KEYS = ("budget", "space", "seed", "folds", "standalone", "training", "effort")
_MAX_LISTED_DIFFERENCES = 4
# Not imported from `nas.model.pretrained`, which loads torch: `nas report --rival` uses this module.
BUILT_IN_WEIGHTS = ("imagenet", "none")


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The options that both commands take. `merge_option` resolves those that are None.

    Attributes:
        budget: A budget's file, built-in name or keys. A recipe that exceeds it is trained, and marked as over budget.
        data: Manifests or data set directories. If empty, studies are simulated.
        options: How to read `data`.
        seed: The seed of proposals and training. It does not affect the split.
        out: The run directory.
        steps: The number of training steps.
        folds: The number of validation folds. The default is above 1 if there are few validation studies and, in a
            search, the budget requires a sensitivity.
        weights: The initial weights: `imagenet`, `none` or a path.
        augment: The augmentation mode. By default it is chosen from the training frames.
        mirror: Whether to mirror all training frames or none. By default, classes that it would erase are exempt.
        rotate: The same switch for rotation.
        random_crop: The same switch for random crops.
        colour_jitter: The same switch for brightness and colour jitter.
        sampler: A sampler's name, or an Optuna sampler.
        callbacks: Ray Tune callbacks, for every trial.
        workers: The number of concurrent trials. 0 runs them in this process, without Ray.
        address: The address of a Ray cluster.
        cpu: Whether to ignore GPUs.
        rivals: External models to compare with. If empty, the run keeps those that it has.
        model_options: How to run those of `rivals` that are raw model files.
    """

    command: ClassVar[str]

    budget: SettingsArgument | None = None
    data: Sequence[str | Path] = ()
    options: DataOptions = field(default_factory=DataOptions)
    seed: Annotated[Count, Field(ge=0, le=2**32)] | None = None
    out: str | Path | None = None
    steps: PositiveCount | None = None
    folds: Annotated[Count, Field(ge=1, le=100)] | None = None
    weights: str | None = None
    augment: Augment | None = None
    mirror: bool | None = None
    rotate: bool | None = None
    random_crop: bool | None = None
    colour_jitter: bool | None = None
    sampler: str | BaseSampler | None = None
    callbacks: Sequence[Callback] = ()
    workers: Annotated[Count, Field(ge=0)] | None = None
    address: str | None = None
    cpu: bool = False
    rivals: Sequence[str | Path] = ()
    model_options: ModelOptions = field(default_factory=ModelOptions)

    def __post_init__(self) -> None:
        """Convert a single path to a list of one, where a field takes several, and expand `~` in run directories.

        Raises:
            UserError: `folds` is below 1, there are `callbacks` and `workers` is 0, or a rival's fit has no rival.
        """
        for name in ("data", "unlabelled", "rivals"):
            if isinstance(path := getattr(self, name, None), str | Path):
                object.__setattr__(self, name, [path])
        for name in ("out", "source"):
            if str(path := getattr(self, name, "")).startswith("~"):
                object.__setattr__(self, name, Path(path).expanduser())
        if self.model_options.fit and not self.rivals:
            fit = self.model_options.fit
            raise UserError(f"--fit {fit} applies only to a --rival; for the run's networks, set `fit` in the budget")
        if self.folds is not None and self.folds < 1:
            raise UserError(f"folds is {self.folds}; pass 1 or more")
        if self.callbacks and self.workers == 0:
            raise UserError("Ray Tune's callbacks and loggers need Ray; omit --workers 0")

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Return a config with these `options`. Raise `UserError` if one is set that only the other command takes."""
        other = TrainConfig if cls is SearchConfig else SearchConfig
        other_names = _list_exclusive_options(other)
        if unsupported := [name for name in other_names if options.get(name)]:
            raise UserError(
                f"{', '.join(unsupported)}: only for `nas {other.command}`, not `nas {cls.command}`; omit it"
            )
        return cls(**{name: value for name, value in options.items() if name not in other_names})

    def load_budget(self) -> Budget:
        """Return the budget that `budget` names, or the default. Raise `UserError` if it is missing or invalid."""
        if not (isinstance(self.budget, Mapping) and self.load_inline_capsule()):
            return load_budget(DEFAULT_BUDGET if self.budget is None else self.budget)
        values = dict(self.budget)
        capsule_name = _get_stem(values.pop("capsule"), "custom")
        return load_budget(values).model_copy(update={"capsule": capsule_name})

    def load_inline_capsule(self) -> Capsule | None:
        """Return the capsule model whose keys are in `budget`, or None if `budget` refers to one by name or path.

        Raises:
            UserError: The keys are invalid.
        """
        values = self.budget.get("capsule") if isinstance(self.budget, Mapping) else None
        return validate_settings(Capsule, _drop_name(values), "capsule") if isinstance(values, Mapping) else None

    @property
    def paths(self) -> list[Path]:
        """`data`, with `~` expanded."""
        return [Path(path).expanduser() for path in self.data]

    @property
    def run(self) -> Run:
        """The run at `out` or, by default, in a directory under `reports/` that is named after the options."""
        if self.out is not None:
            return Run(Path(self.out))
        suffixes = []
        if isinstance(self.sampler, str):
            suffixes.append(self.sampler)
        if self.seed:
            suffixes.append(f"seed{self.seed}")
        return self._get_default_run(suffixes)

    def _get_default_run(self, suffixes: list[str]) -> Run:
        """Return the run to use if `out` is None, with `suffixes` in its directory name. Subclasses implement it."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class SearchConfig(RunConfig):
    """The options of `nas search`.

    Attributes:
        space: A search space's file, built-in name or keys.
        unlabelled: Additional frames, which the teacher labels.
        trials: The number of trials.
        seconds: The time limit of the whole search (`--time`).
        source: A run whose parents and scores are reused (`--from`).
        teacher: `timm:NAME`, or the weights of a MobileNetV3-Large, like `weights`. The default is `none`, or
            `imagenet` with `unlabelled`.
        teacher_weights: A checkpoint of the teacher, instead of the hub's weights.
        loss: The multi-task loss.
        standalone: Whether every candidate is fully trained, without parents.
    """

    command = "search"

    space: SettingsArgument | None = None
    unlabelled: Sequence[str | Path] = ()
    trials: Annotated[Count, Field(ge=1, le=100_000)] | None = None
    seconds: Annotated[Number, Field(gt=0)] | None = None
    source: str | Path | None = None
    teacher: str | None = None
    teacher_weights: str | None = None
    loss: LossSettings | None = None
    standalone: bool = False

    def _get_default_run(self, suffixes: list[str]) -> Run:
        """Return the run named after the budget, the data and `suffixes`.

        `suffixes` is extended in place with the name of `space` and with "standalone", if those are set.
        """
        if self.space:
            suffixes.insert(0, _get_stem(self.space, "space"))
        if self.standalone:
            suffixes.append("standalone")
        return get_default_run(_get_stem(self.budget or DEFAULT_BUDGET, "budget"), self.data, *suffixes)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(RunConfig):
    """The options of `nas train`. `epochs`, `learning_rate` and `resolution` override the recipe's values.

    Attributes:
        recipe: The file, built-in name or keys of a recipe or an architecture, or an export directory to fine-tune.
            Among its keys, `name` sets the id of the network.
        all: Whether the exported network is also trained on the validation patients.
        tune: The number of trials that tune the learning rate and weight decay.
    """

    command = "train"

    recipe: SettingsArgument = ""
    all: bool = False
    tune: Annotated[Count, Field(ge=0, le=1000)] = 0
    epochs: PositiveCount | None = None
    learning_rate: Number | None = None
    resolution: PositiveCount | None = None

    @property
    def export_directory(self) -> Path | None:
        """The export directory that `recipe` names, if any. A built-in name takes precedence over a directory."""
        if isinstance(self.recipe, Mapping) or self.recipe in ("", *list_built_in_recipes()):
            return None
        path = Path(self.recipe).expanduser()
        return path if path.is_dir() else None

    @property
    def network_id(self) -> str:
        """The id of the recipe's network in its run: the stem of `recipe`, up to 60 characters, or else "recipe".

        Each sequence of characters other than ASCII letters, digits and underscores becomes one underscore.
        """
        return re.sub(r"\W+", "_", _get_stem(self.recipe, ""), flags=re.ASCII)[:60] or "recipe"

    @property
    def recipe_name(self) -> str:
        """The recipe as an error message names it: its path or built-in name, or else its network's id."""
        return self.network_id if isinstance(self.recipe, Mapping) else str(self.recipe)

    def load_recipe(self) -> Recipe:
        """Return the recipe that `recipe` names or holds. Raise `UserError` if it is missing or invalid."""
        if not self.recipe:
            raise UserError("there is no recipe; pass a recipe, an architecture or an export directory")
        return load_recipe(_drop_name(self.recipe) if isinstance(self.recipe, Mapping) else self.recipe)

    def _get_default_run(self, suffixes: list[str]) -> Run:
        """Return the run named after `network_id`, the data and `suffixes`, to which `all` appends "all" in place."""
        if self.all:
            suffixes.append("all")
        return get_default_run(self.network_id, self.data, *suffixes)


def _get_stem(argument: SettingsArgument, default: str) -> str:
    """Return the stem of a path or name `argument`. For keys, return their `name`, or `default` if they have none."""
    return str(argument.get("name", default)) if isinstance(argument, Mapping) else Path(argument).stem


def _drop_name(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` without the key `name`, which stands for the name of their file."""
    return {key: value for key, value in values.items() if key != "name"}


def Request(**options: Any) -> Any:  # noqa: N802 (the manual shows it as a constructor)
    """Return a `TrainConfig` if `options` sets `recipe` or another option of `nas train`, and else a `SearchConfig`.

    Raises:
        UserError: `options` mixes options of both commands, or has an invalid value.
    """
    is_training = any(options.get(name) for name in _list_exclusive_options(TrainConfig))
    return (TrainConfig if is_training else SearchConfig).from_options(options)


def _list_exclusive_options(config_type: type[RunConfig]) -> list[str]:
    """Return the names of the fields that `config_type` adds to `RunConfig`."""
    return [option.name for option in fields(config_type) if option not in fields(RunConfig)]


def merge_option(
    name: str, config: RunConfig, stored: RunSettings | None, default: Any, *, parse: Callable[[Any], Any] | None = None
) -> Any:
    """Return the value of one option: the user's if it is set, else the stored one, else the default.

    Args:
        name: The field of `config`.
        config: The user's options.
        stored: The settings of the run that is resumed or reused, if they apply to this option.
        default: The default, or a function that computes it and is called only if it is needed.
        parse: Converts the user's value or the default to the form that is stored.
    """
    value = getattr(config, name)
    if value is None and stored and (stored_value := get_stored_option(stored, name)) is not None:
        return stored_value
    if value is None:
        value = default() if callable(default) else default
    return parse(value) if parse else value


def get_stored_option(stored: RunSettings, name: str) -> Any:
    """Return the value of the option `name` in `stored`, or in `stored.training` if it is not a top-level field.

    `steps` comes from the training budget, if the run has one.
    """
    if name == "steps" and stored.training_budget:
        return stored.training_budget.steps
    return getattr(stored if name in RunSettings.model_fields else stored.training, name)


def get_weights_name(weights: str) -> str:
    """Return the name under which a run records `weights`: a built-in name in lower case, or `file <digest>`.

    A file is read to compute the first 16 hexadecimal digits of its SHA-256. Its path may change or be private.

    Raises:
        UserError: `weights` is neither a built-in name nor a file.
    """
    if weights.lower() in BUILT_IN_WEIGHTS:
        return weights.lower()
    path = Path(weights).expanduser()
    if not path.is_file():
        raise UserError(
            f"{weights}: no such weights file; pass a safetensors, .pth or .ckpt file, `imagenet` or `none`. "
            "A teacher may also be timm:NAME"
        )
    with path.open("rb") as file:
        return f"file {file_digest(file, 'sha256').hexdigest()[:16]}"


def get_loadable_weights(option: str | None, recorded: str) -> str | None:
    """Return the weights `option` or else the `recorded` name; None if that is a digest, which cannot be loaded."""
    return option or (recorded if recorded in BUILT_IN_WEIGHTS else None)


def read_stored_settings(config: RunConfig) -> RunSettings | None:
    """Return the settings in the run directory of `config`, or None for a new run.

    Raises:
        UserError: The directory holds other files, or a run of the other command.
    """
    run = config.run
    # A run that stopped while it wrote its first settings has only `private/` and hidden files, such as its lock.
    if not (run.path / LOCK_FILE).exists() or list(run.path.glob("[!.]*")) != [run.private_directory]:
        check_output_directory(run.path, markers=[run.settings_path.name])
    if not run.settings_path.exists():
        return None
    stored = run.read_settings()
    stored_command = SearchConfig.command if stored.space else TrainConfig.command
    if stored_command != config.command:
        raise UserError(f"{run.path}: `nas {stored_command}` wrote this run; choose another --out")
    return stored


def resume_settings(config: RunConfig, requested: RunSettings) -> RunSettings:
    """Return the stored settings of `config.run` with the `requested` trials and sampler, or `requested` if it is new.

    The capsule model is also taken from `requested`, and must equal the stored one if there is one. Nothing is written.

    Raises:
        UserError: The run has other data or settings. The message lists the differences.
    """
    stored = read_stored_settings(config)
    if stored is None:
        return requested
    if differences := _compare_settings(stored, requested):
        run = config.run
        summary = "; ".join(differences[:_MAX_LISTED_DIFFERENCES])
        if len(differences) > _MAX_LISTED_DIFFERENCES:
            summary += "; and more"
        hint = f", and add --from {run.path} to reuse its trained weights" if run.has_reusable_weights() else ""
        raise UserError(f"{run.path} holds another run: {summary}. Choose another --out{hint}")
    changes = {"trials": requested.trials, "sampler": requested.sampler, "capsule": requested.capsule}
    return stored.model_copy(update=changes)


def _compare_settings(stored: RunSettings, requested: RunSettings) -> list[str]:
    """Return a phrase for each difference between `stored` and `requested` that prevents resuming the run.

    It compares the data's fingerprint and tasks, `_FIXED_KEYS` except `training.cut_short`, and the capsule model if
    one is stored.
    """
    differences = []
    if (stored.fingerprint, stored.tasks) != (requested.fingerprint, requested.tasks):
        differences.append("the data differ in their frames, labels, splits or options")
    old = stored.model_dump(mode="json", exclude={"training": {"cut_short"}})
    new = requested.model_dump(mode="json", exclude={"training": {"cut_short"}})
    for key in (*_FIXED_KEYS, "capsule") if stored.capsule else _FIXED_KEYS:
        differences += _describe_differences(key, old[key], new[key])
    return differences


def _describe_differences(key_path: str, old: Any, new: Any) -> Iterator[str]:
    """Yield a phrase for each leaf that differs between the JSON values `old` and `new`.

    Each starts with the leaf's dotted path, below `key_path`. Lists of objects are compared by 1-based index, and two
    objects with different `name` values are reported by that key only.
    """
    if isinstance(old, dict) and isinstance(new, dict):
        # Two targets with different names differ in most keys, so only the name is reported.
        for key in ["name"] if old.get("name") != new.get("name") else old | new:
            yield from _describe_differences(f"{key_path}.{key}", old.get(key), new.get(key))
    elif isinstance(old, list) and isinstance(new, list) and old and isinstance(old[0], dict):
        yield from _describe_differences(key_path, dict(enumerate(old, 1)), dict(enumerate(new, 1)))
    elif old != new:
        yield f"{key_path} was {old} and is now {new}"
