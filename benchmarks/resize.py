"""Counts the instructions of the exported resize on an emulated Cortex-M4, and fits nas/cost/resize.py's coefficients.

It needs arm-none-eabi-gcc and qemu-system-arm.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

from nas.cost.resize import count_resize_work, estimate_resize_cost, get_resize_variant
from nas.sensor import Framing, Sensor
from tests.helpers.resize import count_resize_instructions

FORMATS = [
    ("rgb", 8),
    ("rgb", 10),
    ("rgb565", 8),
    ("rgb565_be", 8),
    ("yuv422", 8),
    ("grey", 8),
    ("grey", 10),
    ("bayer_rggb", 8),
    ("bayer_rggb", 10),
]
# Sensor size, network resolution and fit.
FIT_CASES = [
    ((96, 96), 16, "stretch"),
    ((96, 96), 48, "stretch"),
    ((128, 96), 32, "crop"),
    ((160, 160), 24, "stretch"),
    ((64, 64), 56, "stretch"),
    ((64, 64), 64, "stretch"),
    ((160, 64), 96, "stretch"),
    ((240, 240), 160, "stretch"),
    ((336, 336), 40, "stretch"),
    ((480, 270), 48, "pad"),
    ((640, 480), 24, "stretch"),
    ((512, 512), 112, "stretch"),
]
HELD_OUT_CASES = [
    ((320, 320), 32, "stretch"),
    ((320, 320), 64, "stretch"),
    ((320, 240), 96, "pad"),
    ((256, 144), 48, "stretch"),
    ((640, 480), 128, "crop"),
]


def measure_resize(sensor, resolution, framing):
    """Return the instructions that resize one frame row by row, and the bytes of flash that the resize takes."""
    with tempfile.TemporaryDirectory() as directory:
        instruction_count, _ = count_resize_instructions(Path(directory), sensor, resolution, framing)
        sizes = subprocess.check_output(["arm-none-eabi-size", "nas_resize.o"], cwd=directory, text=True)
    return instruction_count, int(sizes.splitlines()[1].split()[0])


def fit_coefficients():
    fit_count = len(FIT_CASES)
    for pixel_format, bits in FORMATS:
        cases = [
            (Sensor(size=size, format=pixel_format, bits=bits), resolution, Framing(fit=fit))
            for size, resolution, fit in FIT_CASES + HELD_OUT_CASES
        ]
        counts, flash_bytes = np.array([measure_resize(*case) for case in cases]).T
        relative_work = np.array([count_resize_work(*case) for case in cases]) / counts[:, None]
        coefficients = nnls(relative_work[:fit_count], np.ones(fit_count))[0].round(1)
        max_error = np.abs(relative_work @ coefficients - 1)[fit_count:].max()
        margin_bytes = (np.array([estimate_resize_cost(*case).flash_bytes for case in cases]) - flash_bytes).min()
        print(
            f'"{get_resize_variant(cases[0][0])}": {tuple(coefficients.tolist())},  # held-out error {max_error:.1%};',
            f"320x320 to 32 px takes {counts[fit_count]:,}; the flash estimate has a margin of {margin_bytes} bytes",
        )


PARTS = {"fit": fit_coefficients}
