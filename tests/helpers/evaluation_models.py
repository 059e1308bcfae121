"""Short studies whose anomalies are red, exports of random networks, and ONNX files that classify by mean colour."""

from pathlib import Path

import numpy as np
import onnx
import pandas as pd
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from nas.cost.budget import Budget
from nas.data.frames import Frames
from nas.data.pixels import stream_pixels
from nas.data.split_record import SplitRecord
from nas.export.destination import write_export
from nas.export.onnx import to_onnx
from nas.inference.onnx import OnnxModel
from nas.run.records import ONNX_FILE, SPLIT_FILE, TFLITE_FILE, ExportManifest
from nas.scoring.labels import Labels
from nas.scoring.records import Evaluation
from nas.scoring.scorer import Scorer
from nas.space.lowering import lower
from nas.task import PAPER_TASKS
from nas.tflite.interpreter import TfliteModel
from nas.tflite.quantisation import QuantizedModel, create_random_model
from nas.tflite.writer import to_tflite
from tests.helpers.export_runs import EVERY_OP_ARCHITECTURE

ORGANS = PAPER_TASKS[0].classes
HTML_INJECTION_NAME = "<img src=x onerror=alert(1)> red"
LESION_FRAMES = (3, 4, 5, 9, 12, 13)  # three lesions
RED_DETECTOR = np.array([[0, 0, 0], [20, -20, 0]]), np.array([0, -2])  # weights and biases: normal, then anomaly


def write_studies(directory: Path, study_count: int = 16) -> Path:
    """Write `study_count` studies of 15 frames to `directory`, and return their manifest."""
    rng = np.random.default_rng(0)
    rows = []
    (directory / "frames").mkdir()
    for study in range(study_count):
        for frame, organ in enumerate(np.repeat(range(5), [1, 1, 3, 7, 3])):
            path = f"frames/{study}_{frame}.png"
            anomaly = int(frame in LESION_FRAMES)
            colour = rng.integers(20, 60, 3) + np.array([45 * anomaly, 0, 20 * organ])
            Image.fromarray((rng.integers(0, 100, (48, 64, 3)) + colour).astype(np.uint8)).save(directory / path)
            device = ["olympus", "pillcam"][study % 2]
            rows.append((path, f"secret{study}", frame, ORGANS[organ], anomaly, device))
    columns = ["path", "study", "frame", "organ", "anomaly", "device"]
    pd.DataFrame(rows, columns=columns).to_csv(directory / "manifest.csv", index=False)
    return directory / "manifest.csv"


def write_scored_export(
    frames: Frames,
    directory: Path,
    *,
    network: QuantizedModel | None = None,
    record: bool = True,
    budget: Budget | None = None,
) -> tuple[Path, Evaluation]:
    """Export `network`, or a random one, to `directory`; return that, and its test result on `frames`.

    The result is computed as in a run, but without `predict_frames`, so that it is an independent reference.
    `record` is whether the export has a split record.
    """
    budget = budget or Budget()
    tasks = frames.tasks
    network = network or create_random_model(lower(EVERY_OP_ARCHITECTURE, tasks), 0)
    resolution = network.graph.resolution
    cost = budget.estimate_deployed_cost(network.graph, tasks)
    files = {TFLITE_FILE: to_tflite(network), ONNX_FILE: to_onnx(network, tasks)}

    def compute_logits(model: TfliteModel | OnnxModel, split):
        (batch,) = stream_pixels(frames.split(split), [resolution])
        return dict(zip((task.name for task in tasks), model.run(batch[resolution]), strict=True))

    scorer = Scorer.from_budget(tasks, budget, ordered=frames.ordered)
    int8_model = TfliteModel(files[TFLITE_FILE])
    operating, _ = scorer.fit(Labels.from_frames(frames.split("val")), compute_logits(int8_model, "val"), cost)
    int8_logits = compute_logits(int8_model, "test")
    float_logits = compute_logits(OnnxModel(files[ONNX_FILE]), "test")
    if record:
        files[SPLIT_FILE] = SplitRecord.from_run(frames, frames.split("train")).to_bytes()
    manifest = ExportManifest(
        id="t000", simulated=False, tasks=tasks, resolution=resolution, operating=operating, cost=cost, budget=budget
    )
    write_export(directory, files, manifest)
    return directory, scorer.evaluate(
        Labels.from_frames(frames.split("test")), int8_logits, float_logits, operating, cost
    )


def write_colour_classifier(path: Path, *heads, shape=("batch", 3, 24, 24), last_op=None) -> Path:
    """Write an ONNX file in which each of `heads`, (weights, biases), acts on the mean colour, before `last_op`."""
    axes = [2, 3] if shape[1] in (1, 3) else [1, 2]
    nodes = [helper.make_node("ReduceMean", ["x"], ["colour"], axes=axes, keepdims=0)]
    constants = []
    outputs = []
    for index, (weights, biases) in enumerate(heads or [RED_DETECTOR]):
        constants.append(numpy_helper.from_array(np.float32(weights), f"weights{index}"))
        constants.append(numpy_helper.from_array(np.float32(biases), f"biases{index}"))
        nodes.append(helper.make_node("Gemm", ["colour", f"weights{index}", f"biases{index}"], [f"y{index}"], transB=1))
        nodes.append(helper.make_node(last_op or "Identity", [f"y{index}"], [f"z{index}"]))
        outputs.append(helper.make_tensor_value_info(f"z{index}", TensorProto.FLOAT, [shape[0], len(biases)]))
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)]
    graph = helper.make_graph(nodes, "external", inputs, outputs, constants)
    onnx.save(helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 14)]), path)
    return path
