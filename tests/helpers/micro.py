"""Runs the real TFLite Micro interpreter. A test that uses it is skipped on platforms without its wheel."""

import os
import re
import tempfile
from functools import cache

import numpy as np
import pytest

from nas.space.graph import CONV, INPUT, RESHAPE, Graph, Op
from nas.tflite.interpreter import TfliteModel
from nas.tflite.quantisation import FloatLayer, QParams, QuantizedModel
from nas.tflite.writer import to_tflite
from tests.helpers.micro_reference import run_reference


def create_micro_interpreter(content: bytes, arena_bytes: int):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    return runtime.Interpreter.from_bytes(content, arena_size=arena_bytes)


@cache
def detect_wheel_rounding() -> str:
    """Return the rounding of the installed wheel, from its result for 1 / 4: rounding twice gives 1, and once 0."""
    shape = (1, 1, 1)
    ops = (Op("conv", CONV, (INPUT,), (shape,), shape), Op("out", RESHAPE, ("conv",), (shape,), (1,)))
    layer = FloatLayer(np.full((1, 1, 1, 1), 127, np.float32), np.float32([1]))
    qparams = {INPUT: QParams(1, 0), "conv": QParams(4, 0), "out": QParams(4, 0)}
    interpreter = create_micro_interpreter(
        to_tflite(QuantizedModel(Graph(shape, ops, ("out",)), {"conv": layer}, qparams)), 1 << 14
    )
    interpreter.set_input(np.zeros((1, *shape), np.int8), 0)
    interpreter.invoke()
    return ("single", "double")[interpreter.get_output(0).item()]


def run_micro(content: bytes, pixels: np.ndarray, *, outputs: int, arena_bytes: int, rounding: str = "") -> np.ndarray:
    """Return the int8 logits of the first `outputs` outputs, concatenated, for uint8 NHWC `pixels`.

    `rounding` defaults to the one that the file records. The wheel has only one, so for the other it only checks
    `arena_bytes`, and the reference interpreter computes the logits.
    """
    interpreter = create_micro_interpreter(content, arena_bytes)
    rounding = rounding or TfliteModel(content).rounding
    if rounding != detect_wheel_rounding():
        interpreter.invoke()
        logit_count = sum(interpreter.get_output(index).size for index in range(outputs))
        return run_reference(content, pixels, rounding)[:, :logit_count]
    rows = []
    for frame in (pixels.astype(int) - 128).astype(np.int8):
        interpreter.set_input(frame[None], 0)
        interpreter.invoke()
        rows.append(np.concatenate([interpreter.get_output(index)[0] for index in range(outputs)]))
    return np.stack(rows)


def invoke_in_arena(content: bytes, arena_bytes: int) -> None:
    """Run one inference, which raises if `arena_bytes` is too small. Setup can need more than stays allocated."""
    create_micro_interpreter(content, arena_bytes).invoke()


def measure_arena_bytes(content: bytes) -> int:
    """Return the arena bytes in use after allocation, which the interpreter reports only on C's standard error."""
    interpreter = create_micro_interpreter(content, 16 << 20)
    with tempfile.TemporaryFile() as capture:
        original_stderr = os.dup(2)
        os.dup2(capture.fileno(), 2)
        try:
            interpreter.print_allocations()
        finally:
            os.dup2(original_stderr, 2)
            os.close(original_stderr)
        capture.seek(0)
        return int(re.search(rb"Arena allocation total (\d+)", capture.read())[1])
