"""Training settings: those of a search, and recipes, which describe one fixed network and how to train it."""

from collections.abc import Mapping
from math import sqrt
from operator import not_
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from nas.data.options import DataOptions
from nas.errors import UserError
from nas.run.migrations import upgrade_augment
from nas.run.transforms import NO_RULES, TransformRules
from nas.settings import (
    Count,
    Number,
    Settings,
    list_built_in_names,
    locate_settings,
    read_yaml,
    suggest_name,
    validate_settings,
)
from nas.space.architecture import Architecture, Channels, Resolution, load_architecture

Augment = Literal["capsule", "photo", "none"]
PositiveCount = Annotated[Count, Field(ge=1)]

_GPU_STEP_FACTOR = 4


def get_default_steps(frame_count: int, factor: float = 32, min_steps: int = 1200, *, gpu: bool) -> int:
    """Return the default number of training steps for `frame_count` frames.

    It is `factor` * sqrt(`frame_count`), rounded to a multiple of 100 and at least `min_steps`. If `gpu` is true, that
    is multiplied by 4.
    """
    steps = max(min_steps, int(round(factor * sqrt(frame_count), -2)))
    return steps * _GPU_STEP_FACTOR if gpu else steps


class LossSettings(Settings):
    """The multi-task loss.

    Attributes:
        weighting: How the tasks' losses are weighted. `dwa` is dynamic weight averaging.
        temperature: For `dwa` only. A higher value gives more equal weights.
        focal: The exponent of each task that uses the focal loss.
    """

    weighting: Literal["equal", "uncertainty", "dwa"] = "dwa"
    temperature: Annotated[Number, Field(gt=0)] = 2.0
    focal: dict[str, Annotated[Number, Field(ge=0)]] = Field(default_factory=dict)


class TrainingBudget(Settings):
    """How much a search trains.

    Attributes:
        steps: The training steps of the highest-resolution parent. All other schedules are derived from it.
        batch: The batch size.
        validation_frames: The size of the validation sample that scores a trial.
        finalists: The maximum number of finalists.
    """

    steps: int
    batch: int = 32
    validation_frames: int = 2000
    finalists: int = 16

    @classmethod
    def get_default(cls, frame_count: int, class_count: int, *, gpu: bool) -> Self:
        """Return the default for `frame_count` training frames, whose largest task has `class_count` classes.

        `steps` is 9 * sqrt(`class_count` * `frame_count`), rounded to a multiple of 100 and at least 1,000, then
        multiplied by 4 if `gpu` is true. The validation sample has 2,000 frames, or 5,000 from 20,000 training frames.
        """
        steps = get_default_steps(frame_count, 9 * sqrt(class_count), 1000, gpu=gpu)
        return cls(steps=steps, validation_frames=2000 if frame_count < 20_000 else 5000)

    @property
    def teacher_crop_count(self) -> int:
        """The number of augmented crops whose teacher logits are cached."""
        return self.steps * self.batch * 5 // 16


class SearchTraining(Settings):
    """The settings that all networks of a search share. The defaults describe a run that did not record the key.

    Attributes:
        weights: The initial weights: `imagenet`, `none`, or a file's digest.
        teacher: The teacher's initial weights, in the same form.
        augment: The augmentation mode.
        transforms: The switches and the exempt classes of its transforms.
        loss: The loss.
        unlabelled: The fingerprint of the unlabelled frames, if there are any.
        cut_short: Whether `--time` ended the training of a parent or of the teacher early.
    """

    weights: str = "imagenet"
    teacher: str = "none"
    augment: Augment = "capsule"
    transforms: TransformRules = Field(default=NO_RULES, exclude_if=not_)
    loss: LossSettings = Field(default_factory=LossSettings)
    unlabelled: str | None = Field(default=None, exclude_if=not_)
    cut_short: bool = Field(default=False, exclude_if=not_)


class FuseCapsSettings(Settings):
    """The shape of a FuseCaps network. The defaults are the paper's, except `embedding`, which it does not state."""

    resolution: Resolution = 224
    blocks: Annotated[int, Field(ge=1, le=5)] = 3
    layers: Annotated[int, Field(ge=1, le=64)] = 16  # per block
    growth: Annotated[int, Field(ge=1, le=128)] = 24
    dropout: Annotated[Number, Field(ge=0, lt=1)] = 0.2
    embedding: Channels = 256
    radiomics: bool = True

    @model_validator(mode="after")
    def _check_resolution(self) -> Self:
        """Raise ValueError if `resolution` is below 2 ** (`blocks` + 1)."""
        min_resolution = 2 ** (self.blocks + 1)
        if self.resolution < min_resolution:
            raise ValueError(f"{self.blocks} blocks need a resolution of at least {min_resolution}")
        return self


class Recipe(Settings):
    """One network, either an `architecture` or `fusecaps`, and how to train it.

    With neither `epochs` nor `steps`, the number of steps is derived from the size of the data.
    """

    label: str = ""
    paper: Literal["multi_task", "fusecaps"] | None = None  # deviations from this paper are reported
    architecture: Architecture | None = None
    fusecaps: FuseCapsSettings | None = None
    tasks: tuple[str, ...] = ()  # empty: every task of the data
    galar: DataOptions | None = None  # default options for reading the Galar data set
    sampling: Literal["search", "paper", "all"] = "search"
    float_first: bool = False  # also store the weights from before quantisation-aware training
    epochs: PositiveCount | None = None
    steps: PositiveCount | None = None
    batch: Annotated[Count, Field(ge=2, le=4096)] = 32
    learning_rate: Annotated[Number, Field(gt=0)] = 2e-3
    weight_decay: Annotated[Number, Field(ge=0)] = 1e-2
    optimiser: Literal["adamw", "adam"] = "adamw"
    cosine: bool = True
    augment: Augment | None = None  # None: chosen from the data, or `capsule` for a paper's recipe
    loss: LossSettings = Field(default_factory=LossSettings)

    @model_validator(mode="after")
    def _check_exclusive_keys(self) -> Self:
        """Raise ValueError for both or neither of `architecture` and `fusecaps`, or both `epochs` and `steps`."""
        if (self.architecture is None) == (self.fusecaps is None):
            raise ValueError("specify exactly one of `architecture` and `fusecaps`")
        if self.epochs and self.steps:
            raise ValueError("specify only one of `epochs` and `steps`")
        return self

    @property
    def network(self) -> Architecture | FuseCapsSettings:
        """Whichever of `architecture` and `fusecaps` is set."""
        network = self.architecture or self.fusecaps
        assert network
        return network

    def apply_overrides(self, *, resolution: int | None = None, **values: object) -> Self:
        """Return a copy with the network's `resolution` and the fields in `values` replaced, unless they are None.

        A new value of `epochs` or `steps` replaces the old value of both.

        Raises:
            UserError: The resulting recipe is invalid.
        """
        changes = {key: value for key, value in values.items() if value is not None}
        if changes.keys() & {"epochs", "steps"}:
            changes = {"epochs": None, "steps": None} | changes
        if resolution:
            key = "architecture" if self.architecture else "fusecaps"
            changes[key] = self.network.model_dump() | {"resolution": resolution}
        return validate_settings(type(self), dict(self) | changes, "the recipe with these options")


class RecipeTraining(Recipe):
    """A recipe as its run records it.

    Attributes:
        transforms: The switches and the exempt classes of the augmentation's transforms.
        id: The id of the trained network.
        tune: The number of hyperparameter-tuning trials.
        weights: The initial weights: `imagenet`, `none`, or the digest of a file or an export.
        export: The digest of the export that this network is to replace, if any.
        all: Whether the exported network is also trained on the validation patients.
    """

    augment: Augment = "capsule"
    transforms: TransformRules = Field(default=NO_RULES, exclude_if=not_)
    id: str
    tune: int = 0
    weights: str = "imagenet"
    export: str | None = Field(default=None, exclude_if=not_)
    all: bool = Field(default=False, exclude_if=not_)


def load_recipe(name: str | Path | Mapping[str, Any]) -> Recipe:
    """Return the recipe with this path, built-in `name` or keys. An architecture gets the default training settings.

    Raises:
        UserError: There is no such recipe or architecture, or its file is invalid.
    """
    if isinstance(name, Mapping):
        path = Path("recipe")  # it starts the error messages, and its directory is the working directory
        values = dict(name)
    else:
        path = _locate_recipe(name)
        values = read_yaml(path)
    if values.keys() & {"backbone", "blocks"}:
        return Recipe(architecture=validate_settings(Architecture, values, path))
    if isinstance(values.get("architecture"), str):
        try:
            values["architecture"] = load_architecture(values["architecture"], relative_to=path.parent)
        except UserError as error:
            raise UserError(f"{path}: architecture: {error}") from error
    upgrade_augment(values)
    return validate_settings(Recipe, values, path)


def list_built_in_recipes() -> list[str]:
    """Return the built-in names that `load_recipe` accepts: recipes, then architectures."""
    return [*list_built_in_names("recipe"), *list_built_in_names("architecture")]


def _locate_recipe(name: str | Path) -> Path:
    """Return the file for `name`: a path, a built-in recipe, or else a built-in architecture.

    Raise `UserError`, with a spelling suggestion, if there is none.
    """
    for kind in ("recipe", "architecture"):
        try:
            return locate_settings(kind, name)
        except UserError:
            continue
    suggestion = suggest_name(Path(name).stem, list_built_in_recipes())
    raise UserError(f"{name}: no such file, or built-in recipe or architecture; {suggestion}")
