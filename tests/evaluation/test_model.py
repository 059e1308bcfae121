"""What is inferred from a standalone model file, and what needs an option."""

import numpy as np
import pytest
from PIL import Image
from scipy.special import expit, softmax

from nas.cost.budget import Budget
from nas.cost.profile import profile
from nas.errors import UserError
from nas.evaluation.model import bind_model, read_model_file
from nas.evaluation.options import ModelOptions
from nas.scoring.predictions import compute_probabilities
from nas.settings import validate_settings
from nas.task import MULTI_LABEL, PAPER_TASKS, Task
from tests.helpers.evaluation_models import RED_DETECTOR, write_colour_classifier
from tests.helpers.micro import create_micro_interpreter

ANOMALY_TASKS = PAPER_TASKS[1:]
THREE_CLASS_TASKS = [Task("label", ("a", "b", "c"))]
THREE_CLASS_HEAD = np.eye(3) * 4, np.zeros(3)
FRAME = Image.fromarray(np.random.default_rng(0).integers(0, [200, 160, 90], (60, 80, 3)).astype(np.uint8))


def compute_mean_colour(image):
    return np.asarray(image.resize((24, 24), Image.Resampling.BILINEAR)).mean(axis=(0, 1)) / 255


MEAN_COLOUR = compute_mean_colour(FRAME)


def predict_probabilities(path, tasks=ANOMALY_TASKS, **options):
    model = bind_model(read_model_file(path, validate_settings(ModelOptions, options, "options")), tasks, None)
    outputs = model.predict_batch(np.asarray(model.preprocessing.transform_image(FRAME))[None])
    return {task: compute_probabilities(logits)[0] for task, logits in outputs.items()}


def compute_expected(head=RED_DETECTOR, colour=MEAN_COLOUR):
    weights, biases = head
    return pytest.approx(softmax(weights @ colour + biases), abs=1e-4)


@pytest.fixture
def three_class_model(tmp_path):
    return write_colour_classifier(tmp_path / "model.onnx", THREE_CLASS_HEAD)


@pytest.mark.parametrize("last_op", [None, "Softmax", "LogSoftmax"])
@pytest.mark.parametrize("shape", [("batch", 3, 24, 24), (1, 24, 24, 3), (4, 3, 24, 24)])
def test_layout_batch_size_and_output_kind_are_inferred(tmp_path, shape, last_op):
    path = write_colour_classifier(tmp_path / "model.onnx", shape=shape, last_op=last_op)
    assert predict_probabilities(path)["anomaly"] == compute_expected()


@pytest.mark.parametrize("last_op", [None, "Sigmoid"])
def test_single_output_value_is_second_class(tmp_path, last_op):
    weights, biases = RED_DETECTOR
    path = write_colour_classifier(tmp_path / "model.onnx", (weights[1:], biases[1:]), last_op=last_op)
    assert predict_probabilities(path)["anomaly"] == compute_expected()
    assert predict_probabilities(path, classes={"anomaly": "blood,normal"})["anomaly"][::-1] == compute_expected()


def test_normalisation_options(three_class_model):
    options = {"bgr": True, "input_range": "-1,1", "mean": "0.1,0.2,0.3", "std": "0.5"}
    actual = predict_probabilities(three_class_model, THREE_CLASS_TASKS, **options)["label"]
    assert actual == compute_expected(THREE_CLASS_HEAD, (2 * MEAN_COLOUR[::-1] - 1 - [0.1, 0.2, 0.3]) / 0.5)


@pytest.mark.parametrize(("options", "box"), [({"stretch": True}, (0, 0, 80, 60)), ({"fit": "crop"}, (10, 0, 70, 60))])
def test_fit_options(three_class_model, options, box):
    actual = predict_probabilities(three_class_model, THREE_CLASS_TASKS, **options)["label"]
    assert actual == compute_expected(THREE_CLASS_HEAD, compute_mean_colour(FRAME.crop(box)))


def test_classes_option_reorders_outputs(three_class_model):
    actual = predict_probabilities(three_class_model, THREE_CLASS_TASKS, classes={"label": "C,a,b"})["label"]
    assert actual[[2, 0, 1]] == compute_expected(THREE_CLASS_HEAD)


def test_yaml_file_supplies_options(tmp_path):
    write_colour_classifier(tmp_path / "model.onnx")
    (tmp_path / "model.yaml").write_text("file: model.onnx\nbgr: true\nclasses: {anomaly: [1, 0]}\n")
    actual = predict_probabilities(tmp_path / "model.yaml")["anomaly"]
    assert actual[::-1] == compute_expected(colour=MEAN_COLOUR[::-1])


def test_finding_probabilities_sum_to_anomaly(three_class_model):
    actual = predict_probabilities(three_class_model, classes={"anomaly": "blood,normal,polyp"})["anomaly"]
    assert actual[0] == pytest.approx(softmax(4 * MEAN_COLOUR)[1], abs=1e-4)


def test_multi_label_output(tmp_path):
    tasks = [Task(f"findings:{name}", ("absent", "present"), MULTI_LABEL) for name in ("blood", "polyp")]
    path = write_colour_classifier(tmp_path / "model.onnx", THREE_CLASS_HEAD, last_op="Sigmoid")
    outputs = predict_probabilities(path, tasks, classes={"findings": "polyp,-,blood"})
    assert [present for _, present in outputs.values()] == pytest.approx(expit(4 * MEAN_COLOUR)[[2, 0]], abs=1e-4)


@pytest.mark.parametrize(
    ("heads", "file_options", "model_options", "message"),
    [
        ([], {"last_op": "Tanh"}, {}, "pass --output-kind"),
        ([], {}, {"output_kind": "probabilities", "input_range": "0,255"}, "pass --output-kind logits"),
        ([RED_DETECTOR, RED_DETECTOR], {}, {}, "name the task of each with --outputs"),
        ([RED_DETECTOR, RED_DETECTOR], {}, {"outputs": "anomaly"}, "--outputs: name a different task"),
        ([THREE_CLASS_HEAD], {}, {"outputs": "anomaly"}, "--classes anomaly=A,B,C"),
        ([], {}, {"outputs": "anomaley"}, "'anomaley'.*'anomaly'"),
        ([], {}, {"classes": {"anomaly": "healthy,blood"}}, "call one class of anomaly 'normal'"),
        ([], {}, {"mean": "124,116,104"}, "add --input-range"),
        ([], {"shape": (1, 3, "height", "width")}, {}, "no fixed size"),
    ],
)
def test_ambiguous_model_is_rejected(tmp_path, heads, file_options, model_options, message):
    path = write_colour_classifier(tmp_path / "model.onnx", *heads, **file_options)
    with pytest.raises(UserError, match=message):
        predict_probabilities(path, **model_options)


@pytest.mark.parametrize("name", ["model.onnx", "model.tflite", "model.pt"])
@pytest.mark.parametrize("content", [b"", b"not a model", b"\x10\0\0\0TFL3" + bytes(range(200))])
def test_damaged_file_is_named_in_error(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=name):
        predict_probabilities(tmp_path / name)


@pytest.fixture(params=["mlperf_ic", "mlperf_ic_large", "mlperf_vww", "nanonas_vww_L412", "tflm_person_detect"])
def published_model(reference_data, request):
    tasks = [Task("label", tuple("abcdefghij" if "_ic" in request.param else "ab"))]
    path = reference_data / "tflite" / f"{request.param}.tflite"
    return bind_model(read_model_file(path, ModelOptions()), tasks, None)


def test_published_model_matches_tflite_micro(published_model):
    path = published_model.file.path
    spec = published_model.file.classifier.input_spec
    pixels = np.asarray(published_model.preprocessing.transform_image(FRAME))[None, ..., : spec.channels].astype(int)
    interpreter = create_micro_interpreter(path.read_bytes(), 4 << 20)
    interpreter.set_input((pixels + np.iinfo(spec.dtype).min).astype(spec.dtype), 0)
    interpreter.invoke()
    quantised = interpreter.get_output(0)[0]
    expected = (quantised.astype(int) - np.iinfo(quantised.dtype).min) / 256
    assert predict_probabilities(path, published_model.tasks)["label"] == pytest.approx(expected, abs=0.03)


def test_published_model_cost_matches_profile(published_model):
    cost = published_model.compute_cost(Budget()).cost
    assert cost == profile(published_model.file.path, Budget()).cost
    assert published_model.file.classifier.counted_cost.macs == pytest.approx(cost.macs, rel=0.01)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mlperf_ad", {}, "expected an RGB or greyscale image"),
        ("mlperf_kws", {}, "not the shape of a camera frame"),
        ("tflm_person_detect_vela", {}, "from before Vela"),
        ("nanonas_vww_L412", {"input_range": "0,1"}, "leaves 2 levels per pixel"),
    ],
)
def test_unsuitable_published_model_is_rejected(reference_data, name, options, message):
    with pytest.raises(UserError, match=message):
        predict_probabilities(reference_data / "tflite" / f"{name}.tflite", **options)
