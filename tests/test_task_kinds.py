"""User-defined binary and ordered tasks, from the manifest to the firmware."""

import ctypes
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.metrics import f1_score

from nas.cli.main import main
from nas.cost.budget import Budget
from nas.errors import UserError
from nas.export.folder import export
from nas.export.predict import predict
from nas.run.folder import Run
from nas.scoring.kinds import get_task_kind
from nas.scoring.objective import Objective
from nas.scoring.records import OperatingPoint
from nas.scoring.scorer import Scorer
from nas.space.lowering import lower
from nas.task import ANOMALY, ORDERED, ORGAN, PAPER_TASKS, Task
from tests.helpers.board import Board
from tests.helpers.export_runs import MINIMAL_ARCHITECTURE
from tests.helpers.layouts import write_manifest
from tests.helpers.synthetic_studies import generate_labels, generate_logits, make_labels, to_int8

CUSTOM_TASKS = (Task("phase", PAPER_TASKS[0].classes, ORDERED), Task("dirty", ("no", "yes")))


@pytest.fixture(scope="module")
def manifest(tmp_path_factory) -> Path:
    """A manifest with the columns `organ`, `phase` and `dirty`."""
    path = write_manifest(tmp_path_factory.mktemp("custom") / "data")
    table = pd.read_csv(path)
    table["phase"] = table.organ.map({"small intestine": "During", "colon": "After"}).fillna("Before")
    table["dirty"] = table.pop("anomaly").map({0: "no", 1: "yes"})
    table.to_csv(path, index=False)
    return path


def get_train_arguments(manifest, run_directory):
    options = "--weights none --steps 20 --cpu --resolution 32 --task dirty --ordered Phase=before,during,after"
    return ["train", "mobilenetv3_minimal", "--data", str(manifest), "--out", str(run_directory), *options.split()]


@pytest.fixture(scope="module")
def run_directory(manifest, tmp_path_factory) -> Path:
    directory = tmp_path_factory.mktemp("custom") / "run"
    arguments = [*get_train_arguments(manifest, directory), "--ignore-task", "organ"]
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    return directory


@pytest.fixture(scope="module")
def export_directory(run_directory) -> Path:
    directory = run_directory.with_name("export")
    export(run_directory, out=directory)
    return directory


def test_task_is_scored_by_kind_not_name():
    labels = generate_labels(0)
    outputs = to_int8(generate_logits(labels, 0))
    expected_point, expected = Scorer(Objective(PAPER_TASKS), ordered=True).fit(labels, outputs)
    custom_labels = make_labels({"phase": labels.targets[ORGAN], "dirty": labels.targets[ANOMALY]}, labels.study)
    custom_outputs = {"phase": outputs[ORGAN], "dirty": outputs[ANOMALY]}
    actual_point, actual = Scorer(Objective(CUSTOM_TASKS), ordered=True).fit(custom_labels, custom_outputs)
    assert actual_point.thresholds == {"dirty": expected_point.anomaly_threshold}
    assert actual_point.anomaly_threshold is None
    assert actual_point.decoder == expected_point.decoder
    assert actual.score == expected.score
    assert actual.tasks["phase"].score > actual.raw_organ.score
    assert actual.tasks["dirty"].macro_f1 > f1_score(
        labels.targets[ANOMALY], outputs[ANOMALY].argmax(1), average="macro"
    )


def test_task_is_costed_by_kind_not_name():
    actual = Budget().estimate_deployed_cost(lower(MINIMAL_ARCHITECTURE, CUSTOM_TASKS), CUSTOM_TASKS).model_dump()
    expected = Budget().estimate_deployed_cost(lower(MINIMAL_ARCHITECTURE, PAPER_TASKS), PAPER_TASKS).model_dump()
    expected["flash_kib"] = pytest.approx(expected["flash_kib"], abs=0.01)  # the model file contains the task names
    assert actual == expected


def test_unknown_kind_is_rejected():
    with pytest.raises(UserError, match="'regression'"):
        get_task_kind(Task("size", ("small", "large"), "regression"))


def test_firmware_applies_each_decision_rule(tmp_path):
    library = Board(tmp_path, MINIMAL_ARCHITECTURE, CUSTOM_TASKS, OperatingPoint(thresholds={"dirty": -5})).library
    for logits in np.random.default_rng(0).integers(-6, 6, (200, 5), np.int8):
        predictions = [library.nas_answer(output, logits.ctypes.data_as(ctypes.c_void_p)) for output in (0, 1)]
        assert predictions == [logits.argmax(), logits[1] - logits[0] >= -5]


def test_second_ordered_task_is_rejected(manifest, tmp_path):
    result = CliRunner().invoke(main, get_train_arguments(manifest, tmp_path / "run"))
    assert result.exit_code == 2
    assert "--ignore-task organ" in result.output


def test_class_missing_from_order_is_rejected(manifest):
    result = CliRunner().invoke(main, ["data", str(manifest), "--ordered", "phase=before,during"])
    assert result.exit_code == 2
    assert "--ordered" in result.output
    assert "after" in result.output


def test_custom_tasks_get_decoder_and_threshold(run_directory):
    operating_point = Run(run_directory).pick().operating
    assert operating_point.decoder.organs == ("before", "during", "after")
    assert list(operating_point.thresholds) == ["dirty"]


def test_export_includes_decoder_and_threshold(export_directory):
    assert (export_directory / "firmware" / "nas_decoder.c").exists()
    assert "dirty is yes when" in (export_directory / "README.md").read_text()


def test_export_reproduces_test_predictions(manifest, run_directory, export_directory):
    expected = Run(run_directory).pick().test.tasks
    actual = predict(export_directory, [manifest], split="test").tasks
    assert actual["phase"].decoded.confusion == expected["phase"].confusion
    assert actual["dirty"].network.confusion == expected["dirty"].confusion
