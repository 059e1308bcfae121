"""A bit-exact model of the firmware's preprocessing: unpacking sensor rows, and Pillow's bilinear resize."""

import numpy as np
from PIL import Image

from nas.sensor import DEFAULT_FRAMING, Framing, Layout, Sensor

# RGB565 keeps each colour's top bits, and the firmware repeats them in the low bits.
_RGB565_TABLE = [(value >> (8 - bits) << (8 - bits)) | (value >> bits) for bits in (5, 6, 5) for value in range(256)]


def prepare_input(
    image: Image.Image, size: tuple[int, int], sensor: Sensor | None = None, framing: Framing = DEFAULT_FRAMING
) -> Image.Image:
    """Return the RGB input of `size` (width, height) that the firmware makes from the RGB `image` under `framing`.

    Unless `sensor` is None, its capture of `image` is simulated first. Raises `UserError` if `framing.roi` extends
    beyond the frame.
    """
    return resize_capture(simulate_capture(image, sensor, framing), size, sensor, framing)


def simulate_capture(image: Image.Image, sensor: Sensor | None, framing: Framing = DEFAULT_FRAMING) -> Image.Image:
    """Return the RGB image that is resized, had `sensor` captured the RGB `image`. With no sensor, it is `image`.

    Bit depth has no effect, since the firmware keeps each sample's top 8 bits. A raw frame arrives with its one
    channel repeated three times, so sampling the mosaic from it recovers the raw values.

    An image of another size is first brought to the sensor's, as `framing.fit` specifies. The result has
    `sensor.binned_size`, which is half the width and height for a Bayer sensor.
    """
    if sensor is None:
        return image
    if image.size != sensor.size:
        image = _resize_to_sensor(image, sensor, framing)
    if sensor.format == "grey":
        return image.convert("L").convert("RGB")
    if sensor.mosaic:
        return _bin_mosaic(image, sensor)
    if sensor.is_packed and framing.resize == "firmware":
        return _simulate_packing(image, sensor)
    return image


def resize_capture(capture: Image.Image, size: tuple[int, int], sensor: Sensor | None, framing: Framing) -> Image.Image:
    """Return the RGB input of `size` (width, height), from the `capture` that `simulate_capture` returned.

    `sensor` and `framing` are those of that call. Raises `UserError` if `framing.roi` extends beyond the frame.
    """
    resized = _apply_layout(capture, size, framing.compute_layout(capture.size, size, sensor))
    if sensor and sensor.is_packed and framing.resize == "hardware":  # the camera resizes before it packs the pixels
        return _simulate_packing(resized, sensor)
    return resized


def _apply_layout(image: Image.Image, size: tuple[int, int], layout: Layout) -> Image.Image:
    """Return a black RGB image of `size`, with `layout.source` of `image` resized into `layout.destination`."""
    source, destination = layout
    if source.size != image.size:
        image = image.crop(source.box)
    # The firmware always filters horizontally first. One call to Pillow may choose the other order.
    image = image.resize((destination.width, source.height), Image.Resampling.BILINEAR)
    image = image.resize(destination.size, Image.Resampling.BILINEAR)
    if destination.size == size:
        return image
    padded = Image.new("RGB", size)
    padded.paste(image, destination.box)
    return padded


def _resize_to_sensor(image: Image.Image, sensor: Sensor, framing: Framing) -> Image.Image:
    """Return the RGB `image` at the size of `sensor`: cropped, stretched or padded, as `framing.fit` specifies."""
    if framing.fit != "crop":
        return _apply_layout(image, sensor.size, Framing(fit=framing.fit).compute_layout(image.size, sensor.size))
    width, height = sensor.size
    scale = min(image.width / width, image.height / height)
    left = max(image.width - scale * width, 0) / 2
    top = max(image.height - scale * height, 0) / 2
    return image.resize(sensor.size, Image.Resampling.BILINEAR, (left, top, image.width - left, image.height - top))


def _bin_mosaic(image: Image.Image, sensor: Sensor) -> Image.Image:
    """Sample the Bayer mosaic of `sensor` from the RGB `image`, and return an RGB image with one pixel per cell."""
    pixels = np.asarray(image)
    width, height = sensor.binned_size
    planes = np.zeros((3, height, width), np.uint16)
    for cell_index, channel in enumerate(map("rgb".index, sensor.mosaic)):
        planes[channel] += pixels[cell_index // 2 :: 2, cell_index % 2 :: 2, channel]
    planes[1] = (planes[1] + 1) >> 1  # the rounded mean of the two green samples
    return Image.merge("RGB", [Image.fromarray(plane) for plane in planes.astype(np.uint8)])


def _simulate_packing(image: Image.Image, sensor: Sensor) -> Image.Image:
    """Return the RGB `image` after `sensor` packs it as RGB565 or YUV422, and the firmware unpacks it.

    YUV uses the coefficients of JPEG's full-range BT.601, with 16 fractional bits. Each pair of pixels has the U and V
    of its mean colour.
    """
    if sensor.is_rgb565:
        return image.point(_RGB565_TABLE)
    pixels = np.asarray(image, np.int32).transpose(2, 0, 1)
    luma = np.asarray(image.convert("L"), np.int32)
    columns = np.arange(image.width)
    red, green, blue = pixels + pixels[..., np.minimum(columns ^ 1, image.width - 1)]  # the sums over each pair
    # These are U - 128 and V - 128. A half is rounded down, so that neither reaches 128.
    u = (-11059 * red - 21709 * green + 32768 * blue + 65535) >> 17
    v = (32768 * red - 27439 * green - 5329 * blue + 65535) >> 17
    offsets = np.dstack([91881 * v, -22554 * u - 46802 * v, 116130 * u])
    unpacked = luma[..., None] + ((offsets + 32768) >> 16)
    return Image.fromarray(unpacked.clip(0, 255).astype(np.uint8))
