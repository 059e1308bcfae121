"""Verification of an export: its model files run on synthetic frames, and are compared with the trained network."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from nas.errors import UserError
from nas.export.resize import is_resize_exact
from nas.export.torch_module import MODULE_FILE, run_module
from nas.inference.onnx import OnnxModel
from nas.messages import Message
from nas.model.network import Network
from nas.run.records import INT8_ONNX_FILE, ONNX_FILE, TFLITE_FILE
from nas.scoring.records import Evaluation
from nas.sensor import Framing, Sensor
from nas.space.graph import INPUT_ZERO_POINT
from nas.task import LOGIT_SCALE
from nas.tflite.interpreter import LiteRtModel, TfliteModel
from nas.tflite.reader import parse_model

CHECK_FRAME_COUNT = 16
SCORE_TOLERANCE = 0.01
FLOAT_TOLERANCE = 1e-3  # relative to the largest logit


class ExportError(RuntimeError):
    """The exported files do not compute what the trained network does."""


class OutputCheck(NamedTuple):
    """One comparison of two implementations' outputs. `difference` and `limit` are in logits."""

    description: str
    difference: float
    limit: float


def draw_test_frame(width: int, height: int) -> np.ndarray:
    """Return a synthetic frame as uint8 (`height`, `width`, 3), so that no patient's frame is in an export.

    It resembles lit, folded tissue with noise. `nas_test_row` draws the same frame in C.
    """
    y, x = np.ogrid[:height, :width]
    scaled_x = x * 256 // width
    scaled_y = y * 256 // height
    brightness = 255 - ((scaled_x - 100) ** 2 + (scaled_y - 140) ** 2) // 256
    fold = np.abs((2 * scaled_x + scaled_y) % 128 - 64)
    noise = (x * x * 7 + y * y * 13 + x * y) % 29
    red = brightness * 3 // 4 + noise
    green = brightness * 3 // 8 + fold // 2 + noise // 2
    blue = brightness // 4 + fold // 4 + noise // 3
    return np.stack([red, green, blue], axis=-1).astype(np.uint8)


def draw_check_frames(count: int, resolution: int) -> np.ndarray:
    """Return `count` rotated and tinted crops of the test frame, each `resolution` pixels square, as uint8 NHWC.

    The result is deterministic.
    """
    random = np.random.default_rng(0)
    frame = draw_test_frame(2 * resolution, 2 * resolution)
    corners = random.integers(resolution, size=(count, 2))
    crops = [np.rot90(frame[y : y + resolution, x : x + resolution], index) for index, (y, x) in enumerate(corners)]
    tints = random.uniform(0.6, 1.1, (count, 1, 1, 1)) * random.uniform(0.8, 1.2, (count, 1, 1, 3))
    return np.clip(np.stack(crops) * tints, 0, 255).astype(np.uint8)


@torch.no_grad()
def run_torch(network: Network, pixels: np.ndarray, *, quantised: bool) -> np.ndarray:
    """Return the logits of `network` for uint8 NHWC `pixels`, as (frames, classes of all tasks in order).

    `quantised` simulates int8 for this call only.
    The logits are float32 real values in both modes, not int8 steps.
    """
    was_quantised = network.quantised
    network.quantised = quantised
    try:
        return np.hstack([logits.numpy() for logits in network(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)])
    finally:
        network.quantised = was_quantised


def estimate_rounding_limit(network: Network, pixels: np.ndarray, int8_logits: np.ndarray) -> float:
    """Return the mean difference in logits that two correct int8 implementations of `network` may have.

    One value that rounds differently changes the rounding of all later values, and networks amplify that by very
    different amounts. Flipping the lowest bits of `pixels` has the same effect, so the resulting change from
    `int8_logits`, the logits of the unchanged pixels, measures this network's amplification.

    The limit is 2 steps of `LOGIT_SCALE` plus 4 times the mean absolute change.
    `pixels` is uint8 NHWC. `int8_logits` is (frames, classes of all tasks), in real values, not int8 steps.
    """
    flips = np.random.default_rng(0).integers(2, size=pixels.shape, dtype=np.uint8)
    noise = np.abs(run_torch(network, pixels ^ flips, quantised=True) - int8_logits).mean()
    return float(2 * LOGIT_SCALE + 4 * noise)


def check_model_files(network: Network, files: Mapping[str, bytes]) -> list[OutputCheck]:
    """Compare the TFLite, ONNX and PyTorch files among `files` with `network`, and return the comparisons.

    All run on `CHECK_FRAME_COUNT` synthetic frames. Float files are checked by their largest difference, and int8
    files by their mean difference. LiteRT is also compared with TFLite Micro's arithmetic.
    `files` maps file names to their contents.

    Raises:
        ExportError: A file cannot be run, or a difference exceeds its limit or is NaN.
    """
    pixels = draw_check_frames(CHECK_FRAME_COUNT, network.graph.resolution)
    torch_float = run_torch(network.to_float_network(), pixels, quantised=False)
    torch_int8 = run_torch(network, pixels, quantised=True)
    int8_pixels = (pixels[..., : network.graph.channels].astype(np.int16) + INPUT_ZERO_POINT).astype(np.int8)
    try:
        litert = np.hstack(LiteRtModel(parse_model(files[TFLITE_FILE])).run(int8_pixels))
    except (RuntimeError, UserError) as error:
        raise ExportError(f"LiteRT cannot run {TFLITE_FILE}: {error}") from error
    micro = np.hstack(TfliteModel(files[TFLITE_FILE]).run(pixels)) * LOGIT_SCALE
    onnx_float = np.hstack(OnnxModel(files[ONNX_FILE]).run(pixels))
    onnx_int8 = np.hstack(OnnxModel(files[INT8_ONNX_FILE]).run(pixels))

    float_limit = FLOAT_TOLERANCE * max(1, np.abs(torch_float).max())
    checks = [OutputCheck(f"{ONNX_FILE} against torch, largest", np.abs(onnx_float - torch_float).max(), float_limit)]
    module_difference = np.abs(run_module(files, pixels) - onnx_float).max()
    checks.append(OutputCheck(f"{MODULE_FILE} against {ONNX_FILE}, largest", module_difference, float_limit))
    int8_limit = estimate_rounding_limit(network, pixels, torch_int8)
    for description, errors in (
        (f"{INT8_ONNX_FILE} against torch's int8", onnx_int8 - torch_int8),
        (f"{TFLITE_FILE} against torch's int8", micro - torch_int8),
        (f"{TFLITE_FILE} in LiteRT against TFLite Micro's arithmetic", litert - micro),
    ):
        checks.append(OutputCheck(f"{description}, mean", np.abs(errors).mean(), int8_limit))
    for description, difference, limit in checks:
        if not difference <= limit:
            raise ExportError(f"{description} difference: {difference:.3g} logits, expected at most {limit:.3g}")
    return checks


def check_scores(test: Evaluation | None) -> list[Message]:
    """Return a warning for each exported form whose `test` score is over `SCORE_TOLERANCE` from the TFLite file's."""
    if not test or test.score is None:
        return []
    scores = {f"{ONNX_FILE} and {MODULE_FILE}": test.float_score, INT8_ONNX_FILE: test.int8_onnx_score}
    return [
        Message(
            "exported_scores_differ",
            f"The test score is {score:.3f} for {files}, and {test.score:.3f} for {TFLITE_FILE}. "
            f"Every other figure describes {TFLITE_FILE}.",
        )
        for files, score in scores.items()
        if score is not None and abs(score - test.score) > SCORE_TOLERANCE
    ]


def check_resize(sensor: Sensor, resolution: int, framing: Framing) -> None:
    """Raise `ExportError` unless the firmware and Pillow resize `sensor` to `resolution` equally, with `framing`."""
    if not is_resize_exact(sensor, resolution, framing):
        raise ExportError("the firmware's resize differs from this build of Pillow; install `pillow` from PyPI")
