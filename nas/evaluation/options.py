"""The options that describe a standalone model file, and the input conversion that they specify."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import BeforeValidator, Field, field_validator, model_validator

from nas.errors import UserError
from nas.inference.classifier import InputSpec, OutputKind
from nas.sensor import Framing, ResolvedFit
from nas.settings import Number, Settings, read_yaml, validate_settings

SKIPPED = "-"  # written instead of a task or a label that is not to be scored

_COMMON_INPUT_RANGES = ((0, 1), (-1, 1), (0, 255))
_RANGE_TOLERANCE = 0.03  # a converter calibrates the range on sample images, which may lack pure white
_MIN_DISTINCT_LEVELS = 64  # of the 256 values of a byte, after quantisation


def _parse_list(value: object) -> object:
    """Return a number as a one-element list, a string split at commas, and any other `value` unchanged."""
    if isinstance(value, int | float):
        return [value]
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else value


# YAML reads a class that is called 0 as a number.
Names = Annotated[tuple[Annotated[str, Field(coerce_numbers_to_str=True)], ...], BeforeValidator(_parse_list)]
Numbers = Annotated[tuple[Number, ...], BeforeValidator(_parse_list)]


class ModelOptions(Settings):
    """What a standalone model file does not record. The defaults suit the files that `nas export` writes.

    Each pixel byte is mapped linearly onto `input_range`; then `mean` is subtracted, and the result divided by `std`.
    """

    outputs: Names = ()  # the task of each output, in the file's order
    classes: dict[str, Names] = Field(default_factory=dict)  # by task, in the order of its output's values
    output_kind: OutputKind | None = None
    input_range: Numbers | None = None  # the values of black and white
    mean: Numbers = (0,)  # one value, or one per channel in the network's order
    std: Numbers = (1,)
    bgr: bool = False
    fit: ResolvedFit | None = None  # overrides the budget's
    stretch: bool = False  # the same as `fit="stretch"`
    threshold: Annotated[Number, Field(gt=0, lt=1)] | None = None  # of binary tasks; None fits it on validation

    def apply_fit(self, framing: Framing) -> Framing:
        """Return the budget's `framing` with the fit that `fit` or `stretch` sets, if either does."""
        return framing.model_copy(update={"fit": self.fit or ("stretch" if self.stretch else framing.fit)})

    @property
    def has_normalisation(self) -> bool:
        """Whether `mean` or `std` changes the input."""
        return (self.mean, self.std) != ((0,), (1,))

    @field_validator("input_range")
    @classmethod
    def _validate_input_range(cls, bounds: tuple[float, ...] | None) -> tuple[float, ...] | None:
        """Return `bounds`. Raise `ValueError` unless it is None or two strictly ascending numbers."""
        if bounds is not None and (len(bounds) != 2 or bounds[0] >= bounds[1]):
            raise ValueError("expected the values of black and white in ascending order, such as 0,255 or -1,1")
        return bounds

    @model_validator(mode="after")
    def _validate_normalisation(self) -> Self:
        """Return the options, after validating `mean` and `std`.

        Raises:
            ValueError: Either has a length other than 1 or 3, `std` is not positive, or a value exceeds 1 while
                `input_range` is None.
        """
        if {len(self.mean), len(self.std)} - {1, 3} or min(self.std) <= 0:
            raise ValueError("`mean` and `std` must each have one number or three, with `std` above 0")
        if self.input_range is None and max(*self.mean, *self.std) > 1:
            raise ValueError("`mean` or `std` is too large for pixels from 0 to 1; add --input-range, such as 0,255")
        return self


DEFAULT_MODEL_OPTIONS = ModelOptions()


def resolve_model_path(path: Path, options: ModelOptions) -> tuple[Path, ModelOptions]:
    """Return `path` and `options`; or, if `path` is a YAML file, the model that its `file` key names and its options.

    Raises:
        UserError: The YAML file has no `file` key, or has an invalid option.
    """
    if path.suffix.lower() not in (".yaml", ".yml"):
        return path, options
    values = read_yaml(path)
    if not isinstance(file_name := values.pop("file", None), str):
        raise UserError(f"{path}: it names no model; add a line such as `file: model.tflite`")
    return path.parent / Path(file_name).expanduser(), validate_settings(ModelOptions, values, path)


def build_input_converter(spec: InputSpec, options: ModelOptions) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that converts uint8 NHWC pixels to the layout and type of `spec`, scaled as `options` say.

    Raises:
        UserError: `options` do not suit the input's channels or quantisation, or the input range is unknown.
    """
    if max(len(options.mean), len(options.std)) > spec.channels:
        raise UserError("the input is greyscale; pass one number each to --mean and --std")
    low, high = get_input_range(spec, options)
    mean = np.array(options.mean)[:, None]
    std = np.array(options.std)[:, None]
    values = (low + np.arange(256) * (high - low) / 255 - mean) / std
    if spec.dtype.kind != "f":
        scale, zero_point = spec.quantisation
        limits = np.iinfo(spec.dtype)
        values = np.rint(values / scale + zero_point).clip(limits.min, limits.max)
        if (level_count := min(len(np.unique(row)) for row in values)) < _MIN_DISTINCT_LEVELS:
            raise UserError(
                f"the input represents {_format_range(*_get_representable_range(spec))}, so this preprocessing "
                f"leaves {level_count} levels per pixel; correct --input-range, --mean and --std"
            )
    lookup_tables = np.broadcast_to(values.astype(spec.dtype), (spec.channels, 256))
    channels = range(spec.channels)[:: -1 if options.bgr else 1]

    def convert_pixels(pixels: np.ndarray) -> np.ndarray:
        """Return uint8 RGB NHWC `pixels` with the model's scaling, element type, channel order and layout.

        `pixels` is a batch of shape (frames, height, width, channels). The result is NCHW if `spec.channels_first`.
        """
        planes = [table.take(pixels[..., channel]) for table, channel in zip(lookup_tables, channels, strict=True)]
        return np.stack(planes, axis=1 if spec.channels_first else 3)

    return convert_pixels


def describe_input(spec: InputSpec, options: ModelOptions, framing: Framing) -> str:
    """Return the crop, size, colour order and scaling that `spec`, `options` and `framing` give, as a phrase."""
    source = "region of interest" if framing.roi else "frame"
    region = {
        "crop": f"the centre crop of the {source}",
        "stretch": f"the whole {source}",
        "pad": f"the padded {source}",
    }[framing.fit]
    colour_order = "BGR" if options.bgr else "RGB"
    colour = "greyscale" if spec.channels == 1 else colour_order
    text = f"{region} at {spec.width}×{spec.height}, as {colour} from {_format_range(*get_input_range(spec, options))}"
    if options.has_normalisation:
        mean = ", ".join(f"{value:g}" for value in options.mean)
        std = ", ".join(f"{value:g}" for value in options.std)
        text += f", normalised with mean {mean} and std {std}"
    return text


def get_input_range(spec: InputSpec, options: ModelOptions) -> tuple[float, ...]:
    """Return the input values of black and white, before `mean` and `std` are applied.

    They are `options.input_range` if it is set, and else (0, 1) for a float input or with normalisation. Otherwise they
    are the one of `_COMMON_INPUT_RANGES` that the quantisation of `spec` matches within `_RANGE_TOLERANCE`.

    Raises:
        UserError: The quantisation matches none of them.
    """
    if options.input_range:
        return options.input_range
    if options.has_normalisation or spec.dtype.kind == "f":
        return 0, 1
    low, high = _get_representable_range(spec)
    for black, white in _COMMON_INPUT_RANGES:
        if max(abs(low - black), abs(high - white)) <= _RANGE_TOLERANCE * (white - black):
            return black, white
    raise UserError(
        f"the input represents {_format_range(low, high)}, which does not determine how pixels are scaled; "
        "pass --input-range, or --mean and --std"
    )


def _get_representable_range(spec: InputSpec) -> tuple[float, float]:
    """Return the real values of the lowest and the highest integer of the quantised input `spec`."""
    scale, zero_point = spec.quantisation
    limits = np.iinfo(spec.dtype)
    return (limits.min - zero_point) * scale, (limits.max - zero_point) * scale


def _format_range(low: float, high: float) -> str:
    return f"{low:.3g} to {high:.3g}"
