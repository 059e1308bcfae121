"""The display geometry of a frame: its EXIF orientation or video rotation, and its sample aspect ratio."""

import math
import struct
from typing import TYPE_CHECKING, NamedTuple

from PIL import ExifTags, Image

if TYPE_CHECKING:
    from av import VideoFrame

GEOMETRY_KEY = "nas_geometry"  # in `Image.info`
_MAX_SAMPLE_ASPECT_RATIO = 8  # a larger one is a damaged header, and would exhaust the memory
_TRANSPOSITIONS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# The EXIF orientation of a display matrix (a, b, c, d), which maps (x, y) to (ax + cy, bx + dy).
_MATRIX_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


class Geometry(NamedTuple):
    """How a viewer transforms a frame's stored pixels.

    Attributes:
        orientation: The EXIF orientation, from 1 (unchanged) to 8.
        sample_aspect_ratio: The displayed width of a stored pixel, divided by its height.
    """

    orientation: int = 1
    sample_aspect_ratio: float = 1.0


def get_geometry(image: Image.Image) -> Geometry:
    """Return the geometry that has yet to be applied to `image`, which `map_images` or `open_image` returned."""
    return image.info.get(GEOMETRY_KEY, Geometry())


def apply_geometry(image: Image.Image) -> Image.Image:
    """Return `image` as a viewer shows it: resampled to square pixels at the same height, then rotated or mirrored.

    The result has no geometry left to apply. Without any, it is `image` itself.
    """
    geometry = get_geometry(image)
    if geometry == Geometry():
        return image
    width = max(round(image.width * geometry.sample_aspect_ratio), 1)
    displayed = image.resize((width, image.height), Image.Resampling.BILINEAR)
    if geometry.orientation in _TRANSPOSITIONS:
        displayed = displayed.transpose(_TRANSPOSITIONS[geometry.orientation])
    del displayed.info[GEOMETRY_KEY]
    return displayed


def read_image_geometry(image: Image.Image) -> Geometry:
    """Return the geometry in the metadata of the loaded `image`. Like a viewer, it ignores damaged metadata."""
    if not image.info.keys() & {"exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"}:
        return Geometry()
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except OSError, SyntaxError, ValueError, TypeError, struct.error, UserWarning:
        return Geometry()
    return Geometry(int(orientation)) if orientation is not None and orientation in _TRANSPOSITIONS else Geometry()


def read_video_geometry(frame: VideoFrame, sample_aspect_ratio: float) -> Geometry:
    """Return the geometry of `frame`, from its display matrix and its stream's `sample_aspect_ratio` (0 if unknown).

    A rotation is rounded to a multiple of 90 degrees.
    """
    if not 1 / _MAX_SAMPLE_ASPECT_RATIO <= sample_aspect_ratio <= _MAX_SAMPLE_ASPECT_RATIO:
        sample_aspect_ratio = 1.0
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Geometry(1, sample_aspect_ratio)
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    dominant = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)
    signs = tuple(int(math.copysign(1, value)) if value else 0 for value in dominant)
    return Geometry(_MATRIX_ORIENTATIONS.get(signs, 1), sample_aspect_ratio)  # type: ignore[arg-type]
