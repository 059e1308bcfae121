"""An independent camera model, written from each format's definition."""

import numpy as np
from PIL import Image

# JFIF's U and V, with the 16 fractional bits of libjpeg.
_CHROMA_MATRIX = np.round(65536 * np.array([[-0.16874, -0.33126, 0.5], [0.5, -0.41869, -0.08131]])) / 65536


def simulate_sensor_rows(frame, sensor):
    """The rows that `sensor` gives of an RGB frame of its size. Bits below the top 8, and unused ones, are noise."""
    values = frame.astype(int)
    if sensor.is_rgb565:
        words = values[..., 0] // 8 * 2048 + values[..., 1] // 4 * 32 + values[..., 2] // 8
        return words.astype(">u2" if sensor.format == "rgb565_be" else "<u2")
    if sensor.format == "yuv422":
        pair_sums = values[:, ::2] + values[:, 1::2]
        chroma = np.ceil(pair_sums @ _CHROMA_MATRIX.T / 2 - 0.5) + 128
        luma = np.asarray(Image.fromarray(frame).convert("L"))
        return np.dstack([luma, chroma.reshape(luma.shape)]).astype(np.uint8)
    if sensor.format == "grey":
        values = np.asarray(Image.fromarray(frame).convert("L"), int)
    elif sensor.format != "rgb":
        cell = np.array(["rgb".index(letter) for letter in sensor.format[-4:]]).reshape(2, 2)
        colours = np.tile(cell, (len(frame) // 2, frame.shape[1] // 2))
        values = np.take_along_axis(values, colours[..., None], axis=2)[..., 0]
    if sensor.bits == 8:
        return values.astype(np.uint8)
    noise = np.random.default_rng(0).integers(1 << 16, size=values.shape) & ~(255 << sensor.bits - 8)
    return (values << sensor.bits - 8 | noise).astype("<u2")
