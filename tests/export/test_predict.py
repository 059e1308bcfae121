import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image
from sklearn import metrics

from nas.cli.main import main
from nas.data.frames import Frames
from nas.data.load import load_frames
from nas.data.options import DataOptions
from nas.errors import UserError
from nas.export.predict import predict
from nas.progress import Progress
from nas.run.records import TFLITE_FILE, DataSummary
from nas.scoring.records import Evaluation
from nas.space.lowering import lower
from nas.space.space import load_space
from nas.task import ANOMALY, ORGAN
from tests.helpers.evaluation_models import ORGANS, write_scored_export
from tests.helpers.networks import build_calibrated_network


def invoke_predict(*arguments):
    return CliRunner().invoke(main, ["predict", *map(str, arguments)])


@pytest.fixture(scope="module")
def manifest(tmp_path_factory) -> Path:
    """Eight short studies. One class of `site` is also an organ, and the other looks like a spreadsheet formula."""
    directory = tmp_path_factory.mktemp("studies")
    rng = np.random.default_rng(0)
    rows = []
    (directory / "frames").mkdir()
    for study, split in enumerate(["train"] * 2 + ["val"] * 4 + ["test"] * 2):
        for frame, organ in enumerate(np.repeat(range(5), [1, 1, 3, 7, 3])):
            path = f"frames/{study}_{frame}.png"
            pixels = rng.integers(0, 100, (48, 48, 3)) + rng.integers(0, 150, 3)
            Image.fromarray(pixels.astype(np.uint8)).save(directory / path)
            anomaly = "" if frame == 4 else int(frame % 5 == 0)
            site = ["colon", "=1+1"][frame % 2]
            rows.append((f"./{path}", f"s{study}", frame, split, ORGANS[organ], anomaly, site))
    columns = ["path", "study", "frame", "split", "organ", "anomaly", "site"]
    pd.DataFrame(rows, columns=columns).to_csv(directory / "manifest.csv", index=False)
    return directory / "manifest.csv"


@pytest.fixture(scope="module")
def frames(manifest) -> Frames:
    return load_frames([manifest], DataOptions(tasks=("site",)))


@pytest.fixture(scope="module")
def exported(frames: Frames, tmp_path_factory) -> tuple[Path, Evaluation]:
    """The export directory of a random network, and the test result that a search would report."""
    space = load_space("mobilenetv3_small")
    network = build_calibrated_network(
        lower(space.build_architecture(space.get_smallest_choices()), frames.tasks), 0
    ).to_quantised_model()
    return write_scored_export(frames, tmp_path_factory.mktemp("export") / "model", network=network, record=False)


@pytest.fixture(scope="module")
def command_output(exported, manifest, tmp_path_factory):
    """The metrics that `nas predict --json` prints, and the table that it writes."""
    path = tmp_path_factory.mktemp("predictions") / "predictions.csv"
    result = invoke_predict(exported[0], manifest, "--out", path, "--json", "--include-seen")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["tasks"], pd.read_csv(path)


def test_table_repeats_paths_and_labels(command_output, manifest):
    _, table = command_output
    columns = ["path", "organ", "anomaly"]
    pd.testing.assert_frame_equal(table[columns], pd.read_csv(manifest)[columns])


def test_anomaly_metrics_match_scikit_learn(command_output):
    tasks, table = command_output
    labelled = table.dropna(subset="anomaly")
    network = tasks[ANOMALY]["network"]
    assert network["auroc"] == pytest.approx(metrics.roc_auc_score(labelled["anomaly"], labelled["p_anomaly"]))
    expected_f1 = metrics.f1_score(labelled["anomaly"], labelled["alarm"], average="weighted")
    assert network["weighted_f1"] == pytest.approx(expected_f1)
    assert tasks[ANOMALY]["constant"]["accuracy"] == pytest.approx(11 / 14)


def test_organ_metrics_match_scikit_learn(command_output):
    tasks, table = command_output
    for key, column in (("network", "predicted"), ("decoded", "decoded")):
        expected = metrics.f1_score(table["organ"], table[column], average="macro")
        assert tasks[ORGAN][key]["macro_f1"] == pytest.approx(expected)
    for name in ORGANS:
        expected = metrics.roc_auc_score(table["organ"] == name, table[f"p_{name}"])
        assert tasks[ORGAN]["network"]["classes"][name]["auroc"] == pytest.approx(expected)


def test_conflicting_class_names_get_task_prefix(command_output):
    _, table = command_output
    assert np.allclose(table["p_site_colon"] + table["p_site_=1+1"], 1)


def test_formula_labels_are_escaped(command_output):
    _, table = command_output
    assert set(table["site"]) == {"colon", "'=1+1"}


@pytest.mark.parametrize("use_float", [False, True])
def test_test_split_reproduces_run_scores(exported: tuple[Path, Evaluation], manifest, use_float):
    directory, reported = exported
    result = predict(directory, [manifest], split="test", use_float=use_float)
    expected = reported.float_tasks if use_float else reported.tasks
    assert result.tasks[ORGAN].decoded.confusion == expected[ORGAN].confusion
    assert result.tasks[ANOMALY].network.confusion == expected[ANOMALY].confusion
    assert result.tasks[ANOMALY].network.auroc == pytest.approx(expected[ANOMALY].auroc)
    if not use_float:
        assert result.table["transmit"].mean() == pytest.approx(reported.battery.policy.sent_share)


def test_metrics_exclude_recorded_patients(frames: Frames, manifest, tmp_path):
    directory, reported = write_scored_export(frames, tmp_path / "model")
    table = pd.read_csv(manifest).drop(columns="split")
    result = predict(str(directory), table.assign(path_root=str(manifest.parent)))
    assert result.tasks[ANOMALY].network.confusion == reported.tasks[ANOMALY].confusion
    assert result.verification.is_verified
    assert set(result.to_dataframe().query("held_out == 1")["study"]) == {"s6", "s7"}
    assert len(result.table) == 120 and len(repr(result)) < 200


def test_split_column_substitutes_for_missing_record(exported: tuple[Path, Evaluation], manifest):
    result = predict(exported[0], manifest)
    assert result.tasks[ANOMALY].network.confusion == exported[1].tasks[ANOMALY].confusion
    assert result.verification.status == "not verified"


def test_array_gives_same_predictions_as_files(exported, manifest):
    expected = predict(exported[0], manifest.parent / "frames").table[:12]
    pixels = np.stack([np.asarray(Image.open(manifest.parent / "frames" / name)) for name in expected["path"]])
    pd.testing.assert_frame_equal(predict(exported[0], pixels).table, expected.drop(columns=["path", "study"]))
    with pytest.raises(UserError, match=r"float64.*uint8"):
        predict(exported[0], pixels / 255)


def test_failure_leaves_no_directory(exported, tmp_path):
    assert invoke_predict(exported[0], tmp_path / "absent.csv", "--out", tmp_path / "new/table.csv").exit_code == 2
    assert not (tmp_path / "new").exists()


def test_command_prints_metrics_and_writes_workbook(exported, manifest, tmp_path):
    output = invoke_predict(exported[0], manifest, "--out", tmp_path / "predictions.xlsx").output
    for text in ("balanced accuracy", "constant", "small intestine", "--include-seen"):
        assert text in output
    assert len(pd.read_excel(tmp_path / "predictions.xlsx", engine="openpyxl")) == 120


def test_command_imports_no_heavy_library(exported, manifest, tmp_path):
    code = "import sys; from nas.cli.main import main; main(standalone_mode=False); print(*sys.modules)"
    arguments = ["predict", exported[0], manifest, "--out", tmp_path / "predictions.csv"]
    process = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True)
    assert (tmp_path / "predictions.csv").is_file()
    assert not {"torch", "ray", "optuna", "cv2"} & set(process.stdout.split())


def test_image_directory_needs_no_labels(exported, manifest):
    result = predict(exported[0], [manifest.parent / "frames"])
    assert len(result.table) == 120
    assert not result.tasks
    assert "decoded" not in result.table
    assert "unordered_frames" in [warning.code for warning in result.warnings]


def test_predictions_ignore_labels_and_row_order(exported, manifest):
    unlabelled = manifest.with_name("unlabelled.csv")
    pd.read_csv(manifest)[["path", "study", "frame"]].sample(frac=1, random_state=0).to_csv(unlabelled, index=False)
    expected = predict(exported[0], [manifest]).table.drop(columns=["organ", "anomaly", "site", "held_out"])
    pd.testing.assert_frame_equal(predict(exported[0], [unlabelled]).table, expected)


def test_all_missing_images_are_listed(exported, manifest, tmp_path):
    (tmp_path / "manifest.csv").write_text(f"path\n{manifest.parent}/frames/0_0.png\nmissing1.png\nmissing2.png\n")
    arguments = [exported[0], tmp_path / "manifest.csv", "--out", tmp_path / "predictions.csv"]
    result = invoke_predict(*arguments)
    assert result.exit_code == 2
    assert "missing1.png" in result.output and "missing2.png" in result.output
    assert not (tmp_path / "predictions.csv").exists()
    assert invoke_predict(*arguments, "--skip-bad-images").exit_code == 0


def test_inputs_are_not_overwritten(exported, manifest):
    original = manifest.read_bytes()
    for data, output_path in ((manifest, manifest), (manifest.parent, manifest), (manifest, exported[0] / TFLITE_FILE)):
        result = invoke_predict(exported[0], data, "--out", output_path)
        assert result.exit_code == 2 and "--out" in result.output
    assert manifest.read_bytes() == original


def test_modified_model_is_rejected(exported, manifest, tmp_path):
    directory = shutil.copytree(exported[0], tmp_path / "copy")
    (directory / TFLITE_FILE).write_bytes(b"other")
    result = invoke_predict(directory, manifest, "--out", tmp_path / "predictions.csv")
    assert result.exit_code == 2 and "changed since the export" in result.output


def test_data_summary_counts_split(frames):
    summary = DataSummary.from_frames(frames).splits["test"]
    assert (summary.frames, summary.studies, summary.tasks[ANOMALY]) == (30, 2, {"normal": 22, "anomaly": 6})


def test_workbook_row_limit_is_checked_before_inference(exported, manifest, tmp_path, monkeypatch):
    monkeypatch.setattr("nas.tables.MAX_WORKBOOK_ROWS", 10)
    progress = Mock(Progress)
    with pytest.raises(UserError, match="workbook"):
        predict(exported[0], [manifest], out=tmp_path / "predictions.xlsx", progress=progress)
    progress.advance.assert_not_called()
