"""`Architecture`: the immutable description of one network as a table of blocks."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nas.settings import Settings, load_settings

Activation = Literal["relu", "hswish"]
HeadKind = Literal["linear", "hidden", "projection", "fusion"]
Backbone = Literal["minimal", "half", "small", "large"]
Channels = Annotated[int, Field(ge=1, le=4096)]
Kernel = Literal[3, 5, 7]
Stride = Literal[1, 2]
StemStride = Literal[1, 2, 3, 4]
Resolution = Annotated[int, Field(ge=16, le=512, multiple_of=8)]


class Block(Settings):
    """An inverted residual block. It inherits the weights of the block with the same `stage` and index in the stage."""

    stage: Annotated[int, Field(ge=1)]
    kernel: Kernel
    expanded: Channels | None = None  # None: there is no expansion layer before the depthwise convolution
    width: Channels
    stride: Stride = 1
    se: bool = False  # squeeze-and-excitation
    activation: Activation
    residual: bool = False


class Head(Settings):
    """The layers after global pooling. Unless `shared`, each task has a separate, equal part of `width`."""

    kind: HeadKind = "linear"
    width: Channels | None = None
    shared: bool = True
    activation: Activation = Field(default="hswish", exclude_if=lambda value: value == "hswish")  # of a `hidden` layer

    @model_validator(mode="after")
    def _validate_width(self) -> Self:
        """Raise ValueError if a linear head has a `width`, or a head of another kind has none."""
        if (self.kind == "linear") != (self.width is None):
            raise ValueError(f"width is {self.width}; a linear head has no width, and every other kind requires one")
        return self


class Architecture(Settings):
    """A MobileNetV3-style network, independent of the tasks that it classifies."""

    backbone: Backbone  # the ImageNet checkpoint that initialises it
    resolution: Resolution
    channels: Literal[1, 3] = Field(default=3, exclude_if=lambda value: value == 3)  # of the input: grey or RGB
    stem_width: Channels
    stem_activation: Activation
    stem_stride: StemStride = Field(default=2, exclude_if=lambda value: value == 2)
    blocks: Annotated[tuple[Block, ...], Field(min_length=1, max_length=100)]
    last_width: Channels
    last_activation: Activation
    head: Head

    @model_validator(mode="after")
    def _validate_blocks(self) -> Self:
        """Raise ValueError if the blocks are not sorted by stage, or a residual block changes its input's shape."""
        input_width = self.stem_width
        previous_stage = 0
        for number, block in enumerate(self.blocks, 1):
            if block.stage < previous_stage:
                raise ValueError(f"block {number}: stage {block.stage} follows {previous_stage}; sort blocks by stage")
            if block.residual and (block.stride != 1 or block.width != input_width):
                raise ValueError(f"block {number}: a residual requires stride 1 and the input's width, {input_width}")
            input_width = block.width
            previous_stage = block.stage
        return self

    def format_description(self) -> str:
        """Return the resolution, block count and head kind as one short line, for tables."""
        return f"{self.resolution} px, {len(self.blocks)} blocks, {self.head.kind} head"


def load_architecture(name: str | Path, *, relative_to: Path | None = None) -> Architecture:
    """Load the architecture `name`: a built-in name, or a path from `relative_to`. Raise `UserError` if invalid."""
    return load_settings(Architecture, "architecture", name, relative_to=relative_to)


def round_channels(channels: float) -> int:
    """Round `channels` as MobileNetV3 does: to the nearest multiple of 8 that is not more than 10% lower."""
    rounded = max(8, int(channels + 4) // 8 * 8)
    return rounded + 8 if rounded < 0.9 * channels else rounded
