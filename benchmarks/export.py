"""How closely each runtime matches the real TFLite Micro, on the front of the search on WCEBleedGen."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from ai_edge_litert.interpreter import OpResolverType
from tflite_micro.python.tflite_micro import runtime

from benchmarks.search import run_search
from benchmarks.support.harness import get_manifest, print_table
from nas.cost.memory import estimate_arena_bytes
from nas.data.frames import Frames
from nas.data.load import load_frames
from nas.data.pixels import stream_pixels
from nas.export.check import run_torch
from nas.export.onnx import to_onnx
from nas.inference.onnx import OnnxModel
from nas.model.storage import load_network
from nas.run.folder import Run
from nas.run.records import Candidate, Front
from nas.scoring.kinds import get_task_kind
from nas.space.lowering import lower
from nas.task import ALARM, LOGIT_SCALE
from nas.tflite.interpreter import LiteRtModel, TfliteModel
from nas.tflite.reader import parse_model
from nas.tflite.writer import to_tflite

Runtime = Callable[[np.ndarray], np.ndarray]  # maps uint8 frames to logits in int8 steps, concatenated over tasks
REFERENCE_RUNTIME = "TFLite Micro"
FRAME_COUNT = 500


def to_int8(pixels: np.ndarray) -> np.ndarray:
    return (pixels ^ np.uint8(128)).view(np.int8)


def create_micro_runtime(content: bytes, arena_size: int, output_count: int) -> Runtime:
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena_size)

    def run_frame(frame: np.ndarray) -> np.ndarray:
        interpreter.set_input(to_int8(frame[None]), 0)
        interpreter.invoke()
        return np.concatenate([interpreter.get_output(index)[0] for index in range(output_count)])

    return lambda pixels: np.stack([run_frame(frame) for frame in pixels])


def create_litert_runtime(content: bytes, resolver: OpResolverType) -> Runtime:
    """Return LiteRT with the kernels of `resolver`. Each call includes loading the model."""
    model = parse_model(content)
    channel_count = model.tensors[model.inputs[0]].dimensions[-1]
    return lambda pixels: (
        np.hstack(LiteRtModel(model, resolver).run(to_int8(pixels[..., :channel_count]))) / LOGIT_SCALE
    )


def predict_classes(front: Front, candidate: Candidate, logits: np.ndarray) -> np.ndarray:
    """Return the (tasks, frames) class indices for `logits`, with anomalies at the threshold of `candidate`."""
    boundaries = np.cumsum([len(task.classes) for task in front.tasks])[:-1]
    task_logits = np.split(logits.astype(np.int8), boundaries, axis=1)
    threshold = candidate.operating.anomaly_threshold
    return np.array(
        [
            get_task_kind(task).predict_classes(values, threshold if task.kind == ALARM else None)
            for task, values in zip(front.tasks, task_logits, strict=True)
        ]
    )


def compare_runtimes(run: Run, front: Front, candidate: Candidate, frames: Frames) -> list[dict]:
    """Return each runtime's agreement with TFLite Micro for `candidate` on `frames`."""
    graph = lower(candidate.architecture, front.tasks)
    network = load_network(run.weights(candidate.id), graph)
    quantised_model = network.to_quantised_model()
    content = to_tflite(quantised_model, "double")  # as the tflite-micro package and LiteRT round
    qdq_content = to_onnx(quantised_model, front.tasks, quantised=True)
    tflite_model = TfliteModel(content)
    onnx_model = OnnxModel(qdq_content)
    arena_size = estimate_arena_bytes(graph, helium=front.budget.target.helium)
    runtimes: dict[str, Runtime] = {
        REFERENCE_RUNTIME: create_micro_runtime(content, arena_size, len(front.tasks)),
        "nas": lambda pixels: np.hstack(tflite_model.run(pixels)),
        "LiteRT reference": create_litert_runtime(content, OpResolverType.BUILTIN_REF),
        "LiteRT optimised": create_litert_runtime(content, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES),
        "LiteRT XNNPACK": create_litert_runtime(content, OpResolverType.BUILTIN),
        "ONNX Runtime QDQ": lambda pixels: np.hstack(onnx_model.run(pixels)) / LOGIT_SCALE,
        "torch int8": lambda pixels: (
            np.vstack([run_torch(network, batch, quantised=True) for batch in np.array_split(pixels, 8)]) / LOGIT_SCALE
        ),
    }
    pixels = np.concatenate([batch[graph.resolution] for batch in stream_pixels(frames, [graph.resolution])])
    logits = {name: np.rint(run_model(pixels)).astype(int) for name, run_model in runtimes.items()}
    expected_classes = predict_classes(front, candidate, logits[REFERENCE_RUNTIME])
    rows = []
    for name, values in logits.items():
        differences = np.abs(values - logits[REFERENCE_RUNTIME])
        agreement = (predict_classes(front, candidate, values) == expected_classes).all(axis=0).mean()
        rows.append(
            {
                "runtime": name,
                "equal_bytes": (differences == 0).mean(),
                "max_difference": differences.max(),
                "equal_predictions": agreement,
            }
        )
    return rows


def print_worst_agreement() -> None:
    run, _ = run_search("wcebleedgen", 0)
    front = run.read_front()
    test = load_frames([get_manifest("wcebleedgen")]).split("test")
    frames = test.take(np.unique(np.linspace(0, len(test) - 1, FRAME_COUNT).astype(int)))
    table = pd.DataFrame(row for candidate in front.front for row in compare_runtimes(run, front, candidate, frames))
    worst = table.groupby("runtime", sort=False).agg(
        {"equal_bytes": "min", "max_difference": "max", "equal_predictions": "min"}
    )
    print_table(worst.reset_index())


PARTS = {"runtimes": print_worst_agreement}
