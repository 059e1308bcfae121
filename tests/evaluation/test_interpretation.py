"""A third-party model's default class order, and the rejection of a misread one."""

import re
import shlex
import shutil

import flatbuffers
import numpy as np
import pandas as pd
import pytest
from ai_edge_litert import schema_py_generated as schema
from click.testing import CliRunner
from PIL import Image, ImageOps

from nas.cli.main import main
from nas.data.frames import Frames
from nas.data.load import DataOptions, read_frames
from nas.errors import UserError
from nas.evaluation.interpretation import check_interpretation
from nas.evaluation.model import bind_model, read_model_file
from nas.evaluation.options import ModelOptions
from tests.helpers.evaluation_models import write_colour_classifier

CLASSES = np.array(["c1", "c2", "c10", "c11"])  # in the data's natural order
COLOURS = np.array([[60, 90, 200], [90, 160, 140], [150, 60, 110], [210, 130, 50]])
SORTED_ORDER = [0, 2, 3, 1]


@pytest.fixture(scope="module")
def colour_manifest(tmp_path_factory):
    directory = tmp_path_factory.mktemp("colours")
    rng = np.random.default_rng(0)
    classes = np.arange(96) % 4
    for row, index in enumerate(classes):
        Image.fromarray(np.uint8(COLOURS[index] + rng.integers(-20, 20, (24, 24, 3)))).save(directory / f"{row}.png")
    columns = {"path": [f"{row}.png" for row in range(96)], "patient": np.arange(96) // 16, "label": CLASSES[classes]}
    pd.DataFrame(columns).to_csv(directory / "manifest.csv", index=False)
    return directory / "manifest.csv"


def write_nearest_colour_model(path, centres):
    return write_colour_classifier(path, (2 * centres, -(centres**2).sum(axis=1)))


def write_nearest_colour_tflite(path, centres):
    """Write the same model with a softmax as a float TFLite file, as Keras would."""
    constants = [np.int32([1, 2]), np.float32(2 * centres), np.float32(-(centres**2).sum(axis=1))]
    tensors = [
        schema.TensorT(shape=values.shape, type=getattr(schema.TensorType, values.dtype.name.upper()), buffer=buffer)
        for buffer, values in enumerate(constants, 1)
    ]
    shapes = {"x": [1, 24, 24, 3], "colour": [1, 3], "logits": [1, len(centres)], "y": [1, len(centres)]}
    tensors += [schema.TensorT(shape=shape, name=name) for name, shape in shapes.items()]
    options = schema.BuiltinOptions
    operators = [
        schema.OperatorT(0, [3, 0], [4], options.ReducerOptions, schema.ReducerOptionsT()),
        schema.OperatorT(1, [4, 1, 2], [5], options.FullyConnectedOptions, schema.FullyConnectedOptionsT()),
        schema.OperatorT(2, [5], [6], options.SoftmaxOptions, schema.SoftmaxOptionsT(beta=1)),
    ]
    codes = [getattr(schema.BuiltinOperator, name) for name in ("MEAN", "FULLY_CONNECTED", "SOFTMAX")]
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code) for code in codes],
        subgraphs=[schema.SubGraphT(tensors, [3], [6], operators)],
        buffers=[schema.BufferT(), *(schema.BufferT(values.ravel().view(np.uint8)) for values in constants)],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


def check_model(path, frames: Frames, **options):
    check_interpretation(bind_model(read_model_file(path, ModelOptions(**options)), frames.tasks, None), frames)


@pytest.mark.parametrize(
    ("centres", "expected"),
    [
        (COLOURS[SORTED_ORDER] / 255, ""),
        (COLOURS[[3, 0, 1, 2]] / 255, "--classes label=c11,c1,c2,c10"),
        (COLOURS[SORTED_ORDER], "--input-range 0,255"),
        (COLOURS, "--input-range 0,255 --classes label=c1,c2,c10,c11"),
    ],
)
def test_named_options_make_a_perfect_model_score_1(colour_manifest, tmp_path, centres, expected):
    path = write_nearest_colour_model(tmp_path / "model.onnx", centres)
    arguments = ["evaluate", str(path), "--data", str(colour_manifest), "--out", str(tmp_path / "out")]
    if expected:
        result = CliRunner().invoke(main, arguments)
        assert result.exit_code == 2 and not (tmp_path / "out").exists()
        assert re.search(r"1\.00 with (.*)\. Check", result.stderr)[1] == expected
    assert CliRunner().invoke(main, [*arguments, *shlex.split(expected)]).exit_code == 0
    assert pd.read_json(tmp_path / "out/evaluation.json", typ="series")["models"][0]["score"] == 1


def test_class_order_of_tflite_file_is_sorted_or_named(colour_manifest, tmp_path):
    frames = read_frames([colour_manifest])
    check_model(write_nearest_colour_tflite(tmp_path / "sorted.tflite", COLOURS[SORTED_ORDER] / 255), frames)
    with pytest.raises(UserError, match=r"1\.00 with --classes label=c1,c2,c10,c11"):
        check_model(write_nearest_colour_tflite(tmp_path / "natural.tflite", COLOURS / 255), frames)


def test_model_trained_on_centre_crops_is_rejected_unless_fit_is_specified(colour_manifest, tmp_path):
    for source in colour_manifest.parent.glob("*.png"):
        ImageOps.expand(Image.open(source), (24, 0)).save(tmp_path / source.name)
    frames = read_frames([shutil.copy(colour_manifest, tmp_path)])
    path = write_nearest_colour_model(tmp_path / "model.onnx", COLOURS[SORTED_ORDER] / 255)
    with pytest.raises(UserError, match=r"1\.00 with --fit crop\. .* --fit stretch"):
        check_model(path, frames, input_range="0,1")
    check_model(path, frames, fit="crop")


def test_reversed_anomaly_output_is_rejected_unless_confirmed(colour_manifest, tmp_path):
    frames = read_frames([colour_manifest], DataOptions(anomalies=["c10", "c11"], ignore_tasks=["label"]))
    path = write_colour_classifier(tmp_path / "model.onnx", (np.array([[9, 0, 0], [0, 0, 0]]), np.array([-4, 0])))
    with pytest.raises(UserError, match="with --classes anomaly=anomaly,normal"):
        check_model(path, frames)
    check_model(path, frames, classes={"anomaly": "normal,anomaly"}, input_range="0,1")


def test_swapped_labels_are_rejected(colour_manifest, tmp_path):
    table = pd.read_csv(colour_manifest)
    table["findings"] = table.pop("label").map({"c1": "none", "c2": "green", "c10": "red", "c11": "green|red"})
    table.to_csv(colour_manifest.with_name("findings.csv"), index=False)
    frames = read_frames([colour_manifest.with_name("findings.csv")], DataOptions(tasks=["findings"]))
    path = write_colour_classifier(tmp_path / "model.onnx", (np.eye(3)[:2], np.zeros(2)))
    with pytest.raises(UserError, match="with --classes findings=red,green"):
        check_model(path, frames, outputs="findings")


@pytest.mark.parametrize("seed", range(3))
def test_uninformative_model_is_not_rejected(colour_manifest, tmp_path, seed):
    frames = read_frames([colour_manifest])
    frames.table["label:label"] = np.random.default_rng(seed).permutation(frames.labels("label"))
    check_model(write_nearest_colour_model(tmp_path / "model.onnx", COLOURS / 255), frames)
