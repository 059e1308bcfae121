"""`Predictor`, and the one loop that runs predictors on frames."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xxhash
from PIL import Image
from threadpoolctl import threadpool_limits

from nas.data.frames import Frames
from nas.data.geometry import apply_geometry
from nas.data.parallel import count_local_workers, map_parallel
from nas.data.pixels import inspect_images, stream_transformed
from nas.data.radiomics import radiomics
from nas.errors import UserError
from nas.progress import SILENT, Progress
from nas.scoring.predictions import Outputs
from nas.sensor import DEFAULT_FRAMING, Framing, Sensor
from nas.sensor.preprocessing import resize_capture, simulate_capture

if TYPE_CHECKING:
    from nas.sensor.perturbations import Perturbation  # imports OpenCV, which `nas predict` does not need

_BATCH_PIXELS = 1 << 22
_MAX_BATCH_SIZE = 256
_MAX_THREADS = 4  # the interpreter's many short NumPy calls contend for the GIL


class Preprocessing(NamedTuple):
    """How a stored frame becomes a network's input pixels. For a square, these are the firmware's steps."""

    width: int
    height: int
    sensor: Sensor | None = None  # the camera to simulate before resizing
    greyscale: bool = False
    framing: Framing = DEFAULT_FRAMING

    def transform_image(self, image: Image.Image) -> Image.Image:
        """Return the RGB `image` after sensor simulation, framing and resizing to `width` × `height`."""
        return self.resize_image(simulate_capture(image, self.sensor, self.framing))

    def resize_image(self, capture: Image.Image) -> Image.Image:
        """Return the RGB `capture`, to which the sensor has already been applied, framed as `width` × `height`.

        With `greyscale`, the three channels of the result are equal.
        """
        if self.greyscale:
            capture = capture.convert("L").convert("RGB")
        return resize_capture(capture, (self.width, self.height), self.sensor, self.framing)


@dataclass(frozen=True)
class Predictor:
    """A TFLite, ONNX or torch network that `predict_frames` can run.

    Attributes:
        run_network: Maps uint8 NHWC pixels, followed by their radiomics if `uses_radiomics`, to the outputs.
            It must be thread-safe.
        output_names: The name of each output, under which its logits are returned.
        preprocessing: The pixels that the network takes.
        uses_radiomics: Whether the network takes radiomics features as a second input, as FuseCaps does.
    """

    run_network: Callable[..., list[np.ndarray]]
    output_names: Sequence[str]
    preprocessing: Preprocessing
    uses_radiomics: bool = False

    def predict_batch(self, *inputs: np.ndarray) -> Outputs:
        """Run the network on one batch, and return its logits (frames, classes) under each of `output_names`.

        `inputs` are the preprocessed uint8 RGB frames (frames, height, width, 3) and, if `uses_radiomics`, their
        float32 features (frames, features). The logits keep the network's dtype: int8 or float.
        """
        return dict(zip(self.output_names, self.run_network(*inputs), strict=True))


class _Batch(NamedTuple):
    """One predictor's input for some consecutive output rows."""

    predictor_index: int
    rows: slice
    pixels: np.ndarray


def predict_frames(
    predictors: Sequence[Predictor],
    frames: Frames,
    *,
    progress: Progress = SILENT,
    stage: str = "Predicting",
    perturbations: Sequence[Perturbation | None] = (None,),
) -> list[Outputs]:
    """Run every predictor on every frame, decoding each frame once.

    Args:
        predictors: The models to run.
        frames: The frames to run them on.
        progress: Receives the number of finished frames.
        stage: The name under which `progress` is reported.
        perturbations: The variants of each frame to predict. `None` is the unperturbed frame.
            Radiomics are those of the stored frames, so a predictor that uses them supports only the default.

    Returns:
        For each predictor, its logits (rows, classes) by output name, in the network's dtype (int8 or float).
        Row `i * len(perturbations) + j` is frame `i` under perturbation `j`.

    Raises:
        UserError: An image is missing or corrupt, or a predictor rejects its own outputs.
    """
    if not predictors:
        return []
    variant_count = len(perturbations)
    features = {
        index: radiomics(
            frames.table["path"].tolist(),
            predictor.preprocessing.width,
            framing=predictor.preprocessing.framing,
            progress=progress,
        )
        for index, predictor in enumerate(predictors)
        if predictor.uses_radiomics
    }

    def run_batch(batch: _Batch) -> tuple[_Batch, Outputs]:
        """Return `batch` with its predictor's outputs, passing the radiomics of its rows if the predictor uses them.

        The outputs are logits (rows, classes) by output name.
        """
        index = batch.predictor_index
        extra_inputs = [features[index][batch.rows]] if index in features else []
        return batch, predictors[index].predict_batch(batch.pixels, *extra_inputs)

    results: list[dict[str, np.ndarray]] = [{} for _ in predictors]
    batches = _stream_batches(predictors, frames, perturbations)
    try:
        with threadpool_limits(1, "blas"):
            for batch, outputs in map_parallel(run_batch, batches, threads=min(count_local_workers(), _MAX_THREADS)):
                result = results[batch.predictor_index]
                for task, logits in outputs.items():
                    if task not in result:
                        result[task] = np.empty((len(frames) * variant_count, logits.shape[1]), logits.dtype)
                    result[task][batch.rows] = logits
                if batch.predictor_index == len(predictors) - 1:
                    progress.advance(stage, batch.rows.stop // variant_count, len(frames))
    except UserError:
        inspect_images(frames)  # lists every bad image, whereas the stream stops at the first
        raise
    return list(results)


def _stream_batches(
    predictors: Sequence[Predictor], frames: Frames, perturbations: Sequence[Perturbation | None]
) -> Iterator[_Batch]:
    """Yield the preprocessed `frames` in order, as one uint8 NHWC batch for each of `predictors` in turn.

    Each frame gives one consecutive row per element of `perturbations`. A batch has from 1 to `_MAX_BATCH_SIZE` frames,
    for about `_BATCH_PIXELS` pixels in total. Predictors with equal preprocessing share its pixels.

    Each item is (index in `predictors`, slice of the output rows, RGB array of shape (rows, height, width, 3)).
    """
    preprocessings = list(dict.fromkeys(predictor.preprocessing for predictor in predictors))
    cameras = {(preprocessing.sensor, preprocessing.framing) for preprocessing in preprocessings}
    pixels_per_frame = len(perturbations) * sum(size.width * size.height for size in preprocessings)
    batch_size = min(max(_BATCH_PIXELS // pixels_per_frame, 1), _MAX_BATCH_SIZE)

    def preprocess_image(image: Image.Image) -> list[bytes]:
        """Return, for each distinct preprocessing, the concatenated RGB bytes of all perturbed variants of `image`.

        Each byte string is a uint8 array (perturbations, height, width, 3) in C order.
        """
        variants = {
            as_displayed: _perturb_image(apply_geometry(image) if as_displayed else image, perturbations)
            for as_displayed in {framing.as_displayed for _, framing in cameras}
        }
        captures = {
            (sensor, framing): [
                simulate_capture(variant, sensor, framing) for variant in variants[framing.as_displayed]
            ]
            for sensor, framing in cameras
        }
        return [
            b"".join(
                preprocessing.resize_image(capture).tobytes()
                for capture in captures[preprocessing.sensor, preprocessing.framing]
            )
            for preprocessing in preprocessings
        ]

    start = 0
    for buffers in stream_transformed(frames, preprocess_image, batch_size, as_displayed=False):
        for index, predictor in enumerate(predictors):
            preprocessing = predictor.preprocessing
            buffer = buffers[preprocessings.index(preprocessing)]
            pixels = buffer.reshape(-1, preprocessing.height, preprocessing.width, 3)
            yield _Batch(index, slice(start, start + len(pixels)), pixels)
        start += batch_size * len(perturbations)


def _perturb_image(image: Image.Image, perturbations: Sequence[Perturbation | None]) -> list[Image.Image]:
    """Return one variant of `image` for each of `perturbations`; None gives `image` itself.

    The seed is a hash of the pixels, so the noise does not depend on other frames.
    """
    if not any(perturbations):
        return [image] * len(perturbations)
    pixels = np.asarray(image)
    seed = xxhash.xxh3_64_intdigest(pixels.data)
    return [Image.fromarray(change.perturb_pixels(pixels, seed)) if change else image for change in perturbations]
