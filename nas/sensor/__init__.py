"""The image sensor's format, and the part of its frame that becomes a network's input.

This module does not import NumPy; its submodules do.
"""

import re
from typing import Annotated, Literal, NamedTuple, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from nas.errors import UserError
from nas.settings import Count, Settings, normalise_name

PixelFormat = Literal[
    "rgb", "rgb565", "rgb565_be", "yuv422", "grey", "bayer_rggb", "bayer_bggr", "bayer_grbg", "bayer_gbrg"
]
PIXEL_FORMATS: tuple[PixelFormat, ...] = get_args(PixelFormat)
SIDE_RANGE = range(8, 8193)  # pixels; the upper limit comes from the firmware's 16-bit tables
RGB565 = 565  # a bit depth that stands for 16-bit words with three packed colours
_FORMAT_ALIASES = {
    "gray": "grey",
    "rgb888": "rgb",
    "rgb565_le": "rgb565",
    "rgb565le": "rgb565",
    "rgb565be": "rgb565_be",
    "yuyv": "yuv422",
    "yuy2": "yuv422",
}
_PACKED_FORMAT_NAMES = {"rgb565": "RGB565", "rgb565_be": "big-endian RGB565", "yuv422": "YUV422"}


def parse_size(value: object) -> object:
    """Return a `value` such as "320x240", or one number for a square, as (width, height).

    Values other than strings and integers are returned unchanged. A malformed one raises `ValueError`.
    """
    if not isinstance(value, str | int):
        return value
    if not (match := re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX×]\s*(\d{1,9})\s*)?", str(value))):
        raise ValueError(f"{value!r} is not a size; write the width and height like 320x240")
    return int(match[1]), int(match[2] or match[1])


class Sensor(Settings):
    """The format of a camera's rows.

    Samples of over 8 bits and `rgb565` pixels are little-endian 16-bit words, and `rgb565_be` pixels are big-endian.
    `yuv422` has the bytes Y0, U, Y1, V for each pair of pixels, in full-range BT.601.
    """

    size: Annotated[tuple[int, int], BeforeValidator(parse_size)]  # width, height
    format: PixelFormat = "rgb"
    bits: Annotated[Count, Field(ge=8, le=16)] = 8  # per sample; ignored for RGB565 and YUV422

    @field_validator("format", mode="before")
    @classmethod
    def _normalise_format(cls, value: object) -> object:
        """Return a string `value` in snake case, with `_FORMAT_ALIASES` resolved. Others are unchanged."""
        return _FORMAT_ALIASES.get(normalise_name(value), normalise_name(value)) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        """Raise `ValueError` for a side outside `SIDE_RANGE`, or a size or `bits` that the format cannot have."""
        if any(side not in SIDE_RANGE for side in self.size):
            raise ValueError(f"size: expected sides of {SIDE_RANGE[0]} to {SIDE_RANGE[-1]} pixels, not {self.size}")
        if self.mosaic and any(side % 2 for side in self.size):
            raise ValueError(f"size: a Bayer mosaic has an even width and height, not {self.size}")
        if self.format == "yuv422" and self.size[0] % 2:
            raise ValueError(f"size: a YUV422 frame has an even width, not {self.size[0]}")
        if self.is_packed and self.bits not in (8, 16):
            name = _PACKED_FORMAT_NAMES[self.format]
            raise ValueError(f"bits: each {name} pixel has 16, not {self.bits}; omit the key")
        return self

    @property
    def is_packed(self) -> bool:
        """Whether a colour pixel is packed into 16 bits, as in RGB565 and YUV422."""
        return self.format in _PACKED_FORMAT_NAMES

    @property
    def is_rgb565(self) -> bool:
        """Whether the format is RGB565, in either byte order."""
        return self.format in ("rgb565", "rgb565_be")

    @property
    def sample_bits(self) -> int:
        """The bit depth of raw frames in 16-bit files: `RGB565` for that format, 8 for YUV422, and else `bits`."""
        if self.is_rgb565:
            return RGB565
        return 8 if self.is_packed else self.bits

    @property
    def mosaic(self) -> str:
        """The colours of a Bayer cell, row by row, or "" for any other format."""
        return self.format.removeprefix("bayer_") if self.format.startswith("bayer_") else ""

    @property
    def channels(self) -> Literal[1, 3]:
        """The number of channels in the network's input."""
        return 1 if self.format == "grey" else 3

    @property
    def binned_size(self) -> tuple[int, int]:
        """The (width, height) of the image that is cropped and resized, in which a Bayer cell is one pixel."""
        return (self.size[0] // 2, self.size[1] // 2) if self.mosaic else self.size

    @property
    def row_bytes(self) -> int:
        """The size of one sensor row in bytes."""
        sample_bytes = 2 if self.bits > 8 or self.is_packed else 1
        return self.size[0] * sample_bytes * (3 if self.format == "rgb" else 1)

    def format_description(self) -> str:
        """Return a description such as "320×240 10-bit Bayer RGGB"."""
        name = f"Bayer {self.mosaic.upper()}" if self.mosaic else self.format.replace("rgb", "RGB")
        encoding = _PACKED_FORMAT_NAMES.get(self.format, f"{self.bits}-bit {name}")
        return f"{self.size[0]}×{self.size[1]} {encoding}"

    def format_unpacking_steps(self) -> str:
        """Return a description of the steps from sensor rows to the 8-bit image that is cropped and resized."""
        steps = [f"{self.format_description()} frames"]
        if self.is_rgb565:
            steps.append("widen each colour to 8 bits by repeating its top bits")
        elif self.format == "yuv422":
            steps.append("convert each pixel to RGB with its pair's U and V, as full-range BT.601")
        elif self.bits > 8:
            steps.append("keep each sample's top 8 bits")
        if self.mosaic:
            steps.append("make each 2×2 cell one RGB pixel, with G = (G1 + G2 + 1) // 2")
        return "; ".join(steps)


class Rectangle(NamedTuple):
    """A rectangle of pixels, whose origin is the image's top left corner."""

    left: int
    top: int
    width: int
    height: int

    @property
    def size(self) -> tuple[int, int]:
        """The (width, height)."""
        return self.width, self.height

    @property
    def box(self) -> tuple[int, int, int, int]:
        """The (left, top, right, bottom) that Pillow takes. The right and bottom edges are exclusive."""
        return self.left, self.top, self.left + self.width, self.top + self.height


def _parse_roi(value: object) -> object:
    """Return `value` unchanged if it is a sequence of four integers. Raise `ValueError` otherwise."""
    if not isinstance(value, list | tuple) or len(value) != 4 or any(type(number) is not int for number in value):
        raise ValueError(f"expected [left, top, width, height] in whole pixels, not {value!r}")
    return value


def _check_roi(roi: Rectangle) -> Rectangle:
    """Return `roi`. Raise `ValueError` if its origin is negative or a side is outside `SIDE_RANGE`."""
    if min(roi.left, roi.top) < 0 or any(side not in SIDE_RANGE for side in roi.size):
        raise ValueError(
            f"expected a left and top of 0 or more, and a width and height of {SIDE_RANGE[0]} to {SIDE_RANGE[-1]} "
            f"pixels, not {list(roi)}"
        )
    return roi


Roi = Annotated[Rectangle, BeforeValidator(_parse_roi), AfterValidator(_check_roi)]  # the region of interest
ResolvedFit = Literal["crop", "stretch", "pad"]
Fit = Literal["auto", "crop", "stretch", "pad"]
Resize = Literal["firmware", "hardware"]


class Layout(NamedTuple):
    """The `source` rectangle of a frame, and the `destination` rectangle of the input that it is resized to."""

    source: Rectangle
    destination: Rectangle


class Framing(Settings):
    """How a frame becomes a network's input.

    Attributes:
        fit: `crop` keeps the centre of the region, `stretch` scales its two axes independently, and `pad` scales them
            equally and fills the rest of the input with black.
        roi: The region of the frame, in the sensor's pixels if there is a sensor. None selects the full frame.
        resize: Whether the firmware resizes the frame, or the camera does before it encodes the pixels.
        as_displayed: Whether a file's EXIF orientation, video rotation and sample aspect ratio are applied first.
    """

    fit: ResolvedFit = "stretch"
    roi: Roi | None = None
    resize: Resize = "firmware"
    as_displayed: bool = True

    def check_frame_size(self, frame_size: tuple[int, int], source: object) -> None:
        """Raise a `UserError` that names `source` if `roi` extends beyond a frame of `frame_size` (width, height)."""
        if self.roi and (self.roi.box[2] > frame_size[0] or self.roi.box[3] > frame_size[1]):
            raise UserError(
                f"{source}: roi {list(self.roi)} extends beyond the {frame_size[0]}×{frame_size[1]} frame; "
                "`roi` is [left, top, width, height] in pixels, and must lie inside every frame"
            )

    def get_max_resolution(self, sensor: Sensor | None) -> int:
        """Return the shorter side of `roi` or else of `sensor`, in pixels or Bayer cells; or the limit on any side."""
        if not self.roi:
            return min(sensor.binned_size) if sensor else SIDE_RANGE[-1]
        return min(self.roi.size) // (2 if sensor and sensor.mosaic else 1)

    def compute_layout(
        self, frame_size: tuple[int, int], input_size: tuple[int, int], sensor: Sensor | None = None
    ) -> Layout:
        """Return the part of a frame that is resized, and its position in the input.

        Args:
            frame_size: The frame's (width, height). For a Bayer sensor, it and the result's source are in cells.
            input_size: The input's (width, height).
            sensor: The sensor that captured the frame, if any.

        Raises:
            UserError: `roi` extends beyond the frame.
        """
        cell_size = 2 if sensor and sensor.mosaic else 1
        self.check_frame_size((cell_size * frame_size[0], cell_size * frame_size[1]), "the budget")
        source = Rectangle(*(value // cell_size for value in self.roi)) if self.roi else Rectangle(0, 0, *frame_size)
        destination = Rectangle(0, 0, *input_size)
        if self.fit == "crop":
            source = _inscribe_rectangle(source, input_size)
        elif self.fit == "pad":
            destination = _inscribe_rectangle(destination, source.size)
        return Layout(source, destination)

    def format_steps(self, resolution: int) -> str:
        """Return a description of the steps from an 8-bit frame to an input of `resolution` pixels per side."""
        size = f"{resolution}×{resolution}"
        steps = [f"keep the region (left, top, width, height) = {tuple(self.roi)} of the frame"] if self.roi else []
        steps.append(
            {
                "crop": f"crop the centre square, and resize it to {size} with Pillow's bilinear filter",
                "stretch": f"resize to {size} with Pillow's bilinear filter, without keeping the aspect ratio",
                "pad": f"resize the longer side to {resolution} with Pillow's bilinear filter, rounding the shorter "
                f"side down, and centre the result on a black {size} square",
            }[self.fit]
        )
        return "; ".join(steps)


def _inscribe_rectangle(outer: Rectangle, aspect_ratio: tuple[int, int]) -> Rectangle:
    """Return the largest rectangle with `aspect_ratio` (width, height) that is centred in `outer`, rounded down."""
    width = max(min(outer.width, outer.height * aspect_ratio[0] // aspect_ratio[1]), 1)
    height = max(min(outer.height, outer.width * aspect_ratio[1] // aspect_ratio[0]), 1)
    return Rectangle(outer.left + (outer.width - width) // 2, outer.top + (outer.height - height) // 2, width, height)


def get_delivered_sensor(sensor: Sensor, resolution: int, framing: Framing) -> Sensor:
    """Return the format of the rows that the firmware receives from `sensor`, for an input of `resolution` pixels.

    It is `sensor` itself, unless `framing.resize` is `hardware`: then it has one pixel or Bayer cell per input pixel.
    """
    if framing.resize == "firmware":
        return sensor
    side = 2 * resolution if sensor.mosaic else resolution
    return sensor.model_copy(update={"size": (side, side)})


DEFAULT_FRAMING = Framing()
