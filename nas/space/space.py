"""`Space`: a search space, defined as per-stage options that modify a base architecture."""

from collections.abc import Mapping
from functools import cached_property
from operator import not_
from pathlib import Path
from random import Random
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from nas.errors import UserError
from nas.settings import Settings, extend_base_chain, locate_settings, merge_settings, read_yaml, validate_settings
from nas.space.architecture import (
    Activation,
    Architecture,
    Block,
    Channels,
    Head,
    HeadKind,
    Kernel,
    Resolution,
    StemStride,
    Stride,
    load_architecture,
    round_channels,
)

Choice = int | float | bool | str
Choices = Mapping[str, Choice]  # one option for each dimension of a space

_NAMED_OPTIONS_BY_COST = ["relu", "hswish", "linear", "projection", "fusion", "hidden"]


def _wrap_scalar(value: object) -> object:
    """Return `value` if it is a list or a tuple, and otherwise `[value]`."""
    return value if isinstance(value, list | tuple) else [value]


def _sort_by_cost(options: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the distinct `options`, cheapest first: names in `_NAMED_OPTIONS_BY_COST` order, others ascending."""
    key = _NAMED_OPTIONS_BY_COST.index if options and isinstance(options[0], str) else None
    return tuple(sorted(set(options), key=key))


type Options[T] = Annotated[
    tuple[T, ...], Field(min_length=1), BeforeValidator(_wrap_scalar), AfterValidator(_sort_by_cost)
]
# The largest stride is the cheapest, so it is first. If empty, the base's stride is used and is not a dimension.
type Strides[T] = Annotated[
    tuple[T, ...], BeforeValidator(_wrap_scalar), AfterValidator(lambda strides: _sort_by_cost(strides)[::-1])
]


class ConvOptions(Settings):
    """The options for the first or the last convolution."""

    width: Options[Channels]
    activation: Options[Activation]


class StemOptions(ConvOptions):
    """The options for the first convolution."""

    stride: Strides[StemStride] = Field(default=(), exclude_if=not_)


class StageOptions(Settings):
    """The options for one stage. All of its blocks use the same choices."""

    width: Options[Channels]
    depth: Options[Annotated[int, Field(ge=1, le=12)]]
    expansion: Options[Annotated[float, Field(gt=0, le=4)]]  # multiplies the base block's expansion ratio
    kernel: Options[Kernel]
    se: Options[bool]
    activation: Options[Activation]
    stride: Strides[Stride] = Field(default=(), exclude_if=not_)  # of its first block


class HeadOptions(Settings):
    """The options for the layers after global pooling."""

    kind: Options[HeadKind]
    width: Options[Channels]
    shared: Options[bool]


class Space(Settings):
    """The set of architectures that a search may propose."""

    base: Architecture
    resolution: Options[Resolution]
    stem: StemOptions
    stages: tuple[StageOptions, ...]
    last: ConvOptions
    head: HeadOptions

    @model_validator(mode="after")
    def _validate_stages(self) -> Self:
        """Raise ValueError if there are no stages or more than the base has, or if the largest network is invalid."""
        if not 1 <= len(self.stages) <= len(self._base_stages):
            raise ValueError(f"stages: {len(self.stages)} listed; the base allows 1 to {len(self._base_stages)}")
        try:
            self.build_architecture(self.get_largest_choices())
        except ValidationError as error:
            raise ValueError(
                "stages: the widest blocks expand beyond 4,096 channels; reduce a width or an expansion"
            ) from error
        return self

    @cached_property
    def _base_stages(self) -> list[list[tuple[Block, int]]]:
        """The base's blocks grouped by stage, each with its input width."""
        stages: dict[int, list[tuple[Block, int]]] = {}
        input_width = self.base.stem_width
        for block in self.base.blocks:
            stages.setdefault(block.stage, []).append((block, input_width))
            input_width = block.width
        return list(stages.values())

    @cached_property
    def dimensions(self) -> dict[str, tuple[Choice, ...]]:
        """The options of each dimension, such as `stage2.width`, cheapest first."""
        stages = {f"stage{number}": stage for number, stage in enumerate(self.stages, 1)}
        groups: dict[str, Settings] = {"stem": self.stem, **stages, "last": self.last, "head": self.head}
        dimensions: dict[str, tuple[Choice, ...]] = {"resolution": self.resolution}
        for name, group in groups.items():
            dimensions |= {f"{name}.{key}": options for key, options in group if options}
        return dimensions

    def get_smallest_choices(self) -> dict[str, Choice]:
        """Return the value of the cheapest option of each dimension, by dimension name, such as `stage2.width`."""
        return {name: options[0] for name, options in self.dimensions.items()}

    def get_largest_choices(self) -> dict[str, Choice]:
        """Return the value of each dimension's most expensive option, by dimension name, such as `stage2.width`."""
        return {name: options[-1] for name, options in self.dimensions.items()}

    def list_thinned_choices(self) -> list[dict[str, Choice]]:
        """Return the choices of the largest network with fewer expanded channels, at each resolution.

        They have the cheapest head and the middle `last.width`, but keep every block and residual width, and so most of
        the pretrained features. Those with the middle expansion option come first, highest resolution first, and then
        those with the second largest. The list may contain duplicates.
        """
        dimensions = self.dimensions
        trunk = self.get_largest_choices() | {
            name: options[0] for name, options in dimensions.items() if name.startswith("head.")
        }
        trunk["last.width"] = self.last.width[len(self.last.width) // 2]
        expansions = {name: options for name, options in dimensions.items() if name.endswith(".expansion")}
        middle = {name: options[(len(options) - 1) // 2] for name, options in expansions.items()}
        second_largest = {name: options[max(len(options) - 2, 0)] for name, options in expansions.items()}
        return [
            trunk | expansion | {"resolution": resolution}
            for expansion in (middle, second_largest)
            for resolution in reversed(self.resolution)
        ]

    def sample_choices(self, rng: Random) -> dict[str, Choice]:
        """Return the value of a uniformly random option of each dimension, drawn from `rng`, by dimension name."""
        return {name: rng.choice(options) for name, options in self.dimensions.items()}

    def sample_any_size(self, rng: Random) -> dict[str, Choice]:
        """Return random choices, drawn from `rng`, that cover small networks as well as medium ones.

        It draws one fraction in 0..1, and then each dimension's option uniformly from that cheapest fraction of its
        options. A uniform sample of all options is almost always of medium size.
        """
        fraction = rng.random()
        return {
            name: rng.choice(options[: 1 + round(fraction * len(options))]) for name, options in self.dimensions.items()
        }

    def build_architecture(self, choices: Mapping[str, Any]) -> Architecture:
        """Return the architecture for `choices`, one option per dimension. Different choices can give the same one.

        `choices` maps each dimension's name, such as `stage2.width`, to an option's value, not to its index.
        """
        head = Head()
        if (kind := choices["head.kind"]) != "linear":
            activation = self.base.head.activation if kind == "hidden" else head.activation
            head = Head(kind=kind, width=choices["head.width"], shared=choices["head.shared"], activation=activation)
        return Architecture(
            backbone=self.base.backbone,
            resolution=choices["resolution"],
            channels=self.base.channels,
            stem_width=choices["stem.width"],
            stem_activation=choices["stem.activation"],
            stem_stride=choices.get("stem.stride", self.base.stem_stride),
            blocks=self._build_blocks(choices),
            last_width=choices["last.width"],
            last_activation=choices["last.activation"],
            head=head,
        )

    def _build_blocks(self, choices: Mapping[str, Any]) -> tuple[Block, ...]:
        """Return the base's blocks with the per-stage `choices` applied, omitting stages that the space does not list.

        A stage that is deeper than the base's repeats its last block at stride 1. A block is residual if it is such a
        repeat or is residual in the base, and its output has its input's shape.
        """
        blocks = []
        input_width = choices["stem.width"]
        for number, base_blocks in enumerate(self._base_stages[: len(self.stages)], 1):
            stage: dict[str, Any] = {key: choices.get(f"stage{number}.{key}") for key in StageOptions.model_fields}
            for index in range(stage["depth"]):
                base_block, base_input_width = base_blocks[min(index, len(base_blocks) - 1)]
                is_repeat = index >= len(base_blocks)
                ratio = base_block.expanded and base_block.expanded / base_input_width * stage["expansion"]
                stride = 1 if is_repeat else base_block.stride
                if index == 0 and stage["stride"]:
                    stride = stage["stride"]
                block = Block(
                    stage=base_block.stage,
                    kernel=stage["kernel"],
                    expanded=round_channels(input_width * ratio) if ratio else None,
                    width=stage["width"],
                    stride=stride,
                    se=stage["se"],
                    activation=stage["activation"],
                    residual=(is_repeat or base_block.residual) and stride == 1 and input_width == stage["width"],
                )
                blocks.append(block)
                input_width = block.width
        return tuple(blocks)

    def with_channels(self, channels: int) -> Space:
        """Return a copy whose networks have `channels` input channels: 1 for grey, or 3 for RGB."""
        return self.model_copy(update={"base": self.base.model_copy(update={"channels": channels})})

    def limit_resolution(self, max_resolution: int) -> Space:
        """Return a copy without the resolutions above `max_resolution`. Raise `UserError` if none would remain."""
        resolutions = tuple(option for option in self.resolution if option <= max_resolution)
        if not resolutions:
            raise UserError(
                f"the smallest frame is {max_resolution} px, and the space starts at {self.resolution[0]} px; "
                "add a lower `resolution` to the space, or remove the small frames"
            )
        return Space.model_validate(self.model_dump() | {"resolution": resolutions})


def load_space(source: str | Path | Mapping[str, Any]) -> Space:
    """Return the space that `source` describes: a built-in name, a YAML file, or the keys of such a file.

    The file's `base` is also a path or a built-in name. It names either the architecture that the options modify, or
    another space, from which the file inherits every key that it omits.

    Raises:
        UserError: The file or its base is missing or invalid.
    """
    if isinstance(source, Mapping):
        return _parse_space(dict(source), "space", Path(), ())
    return _load_space_file(locate_settings("space", source), ())


def _load_space_file(path: Path, chain: tuple[Path, ...]) -> Space:
    """Return the space in the file `path`. `chain` holds the files that derive from it."""
    chain = extend_base_chain(chain, path)
    return _parse_space(read_yaml(path), path, path.parent, chain)


def _parse_space(values: dict[str, Any], source: object, directory: Path, chain: tuple[Path, ...]) -> Space:
    """Return the space with `values`, whose `base` is relative to `directory`. Errors name `source`."""
    if not isinstance(values.get("base"), str):
        return validate_settings(Space, values, source)
    try:
        if base_path := _locate_base_space(values, directory):
            values = _inherit_options(_load_space_file(base_path, chain), values)
        else:
            values["base"] = load_architecture(values["base"], relative_to=directory)
    except UserError as error:
        raise UserError(f"{source}: base: {error}") from error
    return validate_settings(Space, values, source)


def _locate_base_space(values: Mapping[str, Any], directory: Path) -> Path | None:
    """Return the file of the space that `values["base"]` names, or None if it names an architecture or nothing.

    A relative path starts at `directory`. A built-in name that is both kinds is an architecture if `values` has every
    key of a space.
    """
    name = values["base"]
    try:
        path = locate_settings("space", name, relative_to=directory)
    except UserError:
        return None
    is_built_in = path != directory / Path(name).expanduser()
    if is_built_in:
        return None if values.keys() >= Space.model_fields.keys() else path
    return path if "base" in read_yaml(path) else None


def _inherit_options(base: Space, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of `base` with `overrides` applied. The entries of `stages` are merged by position."""
    base_values = base.model_dump()
    values = merge_settings(base_values, overrides) | {"base": base.base}
    if isinstance(overrides.get("stages"), list):
        base_stages = dict(enumerate(base_values["stages"]))
        values["stages"] = [
            base_stages.get(index, {}) | stage if isinstance(stage, dict) else stage
            for index, stage in enumerate(overrides["stages"])
        ]
    return values
