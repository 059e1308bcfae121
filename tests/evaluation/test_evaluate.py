import json
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image
from safetensors.numpy import save
from scipy.special import expit
from sklearn import metrics

from nas.cli.main import main
from nas.cost.budget import Budget
from nas.data.frames import Frames
from nas.data.leakage import SEEN_PATIENTS_EXCLUDED
from nas.data.load import load_frames
from nas.data.options import DataOptions
from nas.data.pixels import attach_sensor
from nas.errors import UserError
from nas.evaluation.evaluate import evaluate
from nas.evaluation.options import ModelOptions
from nas.export.folder import export
from nas.progress import Progress
from nas.report.evaluation_summary import summarize_evaluation
from nas.scoring.evaluation_results import EvaluationReport, ModelResult
from nas.scoring.records import Evaluation
from nas.sensor.perturbations import scale_exposure
from nas.task import Task
from tests.helpers.evaluation_models import RED_DETECTOR, write_colour_classifier, write_scored_export

THRESHOLD = 0.6  # of the red detector in the `compared` fixture


def compute_red_probability(frames: Frames, perturb=lambda pixels: pixels) -> np.ndarray:
    """Return the red detector's output, computed without ONNX Runtime."""
    images = (Image.fromarray(perturb(np.asarray(Image.open(path)))) for path in frames.table["path"])
    squares = [image.crop((8, 0, 56, 48)).resize((24, 24), Image.Resampling.BILINEAR) for image in images]
    weights, biases = RED_DETECTOR
    return expit(np.mean(squares, axis=(1, 2)) / 255 @ weights[1] + biases[1])


def read_manifest(manifest: Path) -> pd.DataFrame:
    """Return the manifest with absolute paths, so that a copy can be written to any directory."""
    table = pd.read_csv(manifest)
    return table.assign(path=[manifest.parent / path for path in table["path"]])


def write_manifest(table: pd.DataFrame, path: Path) -> Path:
    table.to_csv(path, index=False)
    return path


def get_summary_warning_codes(report: EvaluationReport) -> set[str]:
    return {item.code for items in summarize_evaluation(report).values() for item in items if item.is_warning}


@pytest.fixture
def report(compared) -> EvaluationReport:
    return compared[0]


@pytest.fixture
def red_result(report: EvaluationReport) -> ModelResult:
    return report.models[1]


@pytest.fixture
def held_out(frames: Frames) -> Frames:
    return frames.split("test")


def test_command_reproduces_run_scores_without_torch(exported: tuple[Path, Evaluation], manifest, tmp_path):
    directory, expected = exported
    standalone_path = shutil.copy(directory / "model.tflite", tmp_path)
    arguments = [directory, standalone_path, "--data", manifest, "--out", tmp_path / "out"]
    code = "import sys; from nas.cli.main import main; main(standalone_mode=False); assert 'torch' not in sys.modules"
    process = subprocess.run([sys.executable, "-c", code, "evaluate", *arguments], capture_output=True, text=True)
    assert not process.returncode, process.stderr
    models = json.loads((tmp_path / "out/private/evaluation.json").read_text())["models"]
    expected_json = expected.model_dump(mode="json")
    for model in models:
        for key in ("score", "interval", "tasks"):
            assert model[key] == expected_json[key]
        assert model["studies"] == expected_json["worst_studies"]
    assert [(model["name"], model["checked"]) for model in models] == [("ours", True), ("model.tflite", False)]
    assert list(models[0]["differences"]) == ["model.tflite", "constant answer", "organ from elapsed time"]
    warnings = {warning["code"]: warning["text"] for warning in models[1]["warnings"]}
    assert warnings["split_not_verified"] in " ".join(process.stdout.split())


def test_results_file_omits_private_details(exported, manifest, tmp_path):
    data = write_manifest(read_manifest(manifest).assign(ward_of_jones="x"), tmp_path / "manifest.csv")
    result = evaluate([exported[0]], [data], out=tmp_path / "out")
    assert any("ward_of_jones" in warning.private_details for warning in result.warnings)
    assert "ward_of_jones" not in (tmp_path / "out" / "evaluation.json").read_text()


def test_real_names_are_only_in_private_directory(compared):
    _, directory = compared
    for name in ("evaluation.json", "evaluation.html"):
        assert "secret" not in (directory / name).read_text()
    assert "olympus" not in (directory / "evaluation.json").read_text()
    assert "secret" in (directory / "private/evaluation.json").read_text()
    assert not (directory / "private").stat().st_mode & 0o077


def test_verification_counts_matches(report: EvaluationReport, frames: Frames):
    export_result, standalone_result = (model.verification for model in report.models)
    assert export_result.is_verified
    assert export_result.matched_images == export_result.recorded_images == len(frames)
    assert standalone_result.status == "not verified"


def test_strings_and_dataframes_need_no_output_directory(exported: tuple[Path, Evaluation], manifest):
    result = evaluate(str(exported[0]), read_manifest(manifest))
    (row,) = result.to_dataframe().itertuples()
    assert (row.name, row.score, row.verification) == ("ours", exported[1].score, "verified")
    assert row.battery_hours == exported[1].battery.policy.battery_hours
    assert len(repr(result)) < 200 and len(str(result)) < 200


def test_multi_label_column_uses_export_sensor(manifest, tmp_path):
    table = read_manifest(manifest)
    table["findings"] = np.array(["", "blood", "blood|polyp"])[table["anomaly"] * (1 + table["frame"] % 2)]
    data = write_manifest(table, tmp_path / "manifest.csv")
    budget = Budget(sensor={"size": "64x64", "format": "bayer_rggb"})
    frames = attach_sensor(load_frames([data], DataOptions(tasks=("findings",))), budget.sensor)
    directory, expected = write_scored_export(frames, tmp_path / "export", budget=budget)
    result = evaluate([directory, shutil.copy(directory / "model.tflite", tmp_path)], [data], out=tmp_path / "out")
    assert "findings:polyp" in expected.tasks
    assert [(model.tasks, model.findings) for model in result.models] == [(expected.tasks, expected.pathologies)] * 2


def test_class_directories_keep_run_split(frames: Frames, tmp_path):
    data = tmp_path / "data"
    for path, target in zip(frames.table["path"], frames.labels("anomaly"), strict=True):
        class_directory = data / ["normal", "anomaly"][target]
        class_directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, class_directory)
    directory, expected = write_scored_export(load_frames([data]), tmp_path / "export")
    for split in ("test", "all"):
        assert evaluate([directory], [data], out=tmp_path / "out", split=split).models[0].tasks == expected.tasks


def test_only_shared_tasks_are_scored(report: EvaluationReport):
    assert [task.name for task in report.tasks] == ["anomaly"]
    assert [(message.code, message.subject) for message in report.exclusions] == [("task_not_shared", "organ")]


def test_models_are_compared_in_pairs(report: EvaluationReport, red_result: ModelResult):
    assert red_result.differences["ours"].difference == pytest.approx(red_result.score - report.models[0].score)


def test_metrics_match_scikit_learn(red_result: ModelResult, held_out: Frames):
    targets = held_out.labels("anomaly")
    probability = compute_red_probability(held_out)
    result = red_result.tasks["anomaly"]
    assert result.confusion == metrics.confusion_matrix(targets, probability >= THRESHOLD).tolist()
    assert result.auroc == pytest.approx(metrics.roc_auc_score(targets, probability))


def test_curves_match_scikit_learn(red_result: ModelResult, held_out: Frames):
    targets = held_out.labels("anomaly")
    probability = compute_red_probability(held_out)
    curves = red_result.curves["anomaly"]["anomaly"]
    expected_roc = metrics.roc_curve(targets, probability, drop_intermediate=False)[:2]
    assert np.allclose(curves.roc, np.c_[expected_roc], atol=1e-5)
    precision, recall, _ = metrics.precision_recall_curve(targets, probability)
    assert np.allclose(curves.precision_recall[1:], np.c_[recall, precision][-2::-1], atol=1e-5)
    assert curves.recall == metrics.recall_score(targets, probability >= THRESHOLD)
    assert curves.precision == metrics.precision_score(targets, probability >= THRESHOLD)
    bins = pd.DataFrame({"probability": probability, "target": targets}).groupby((probability * 10).astype(int))
    assert np.allclose(curves.calibration, bins.mean()[bins.size() >= 5], atol=0.01)


def test_lesion_detection_matches_brute_force(red_result: ModelResult, held_out: Frames):
    targets = held_out.labels("anomaly")
    probability = compute_red_probability(held_out)
    negatives = probability[targets == 0]
    hours = len(held_out) * 0.5 / 3600
    blocks = groupby(zip(held_out.table["study"], targets, probability, strict=True), lambda row: row[:2])
    peaks = np.array([max(row[2] for row in rows) for (_, is_lesion), rows in blocks if is_lesion])
    result = red_result.lesions
    assert (result.lesion_count, result.detected_count) == (len(peaks), (peaks >= THRESHOLD).sum())
    assert result.false_alarms_per_hour == pytest.approx((negatives >= THRESHOLD).sum() / hours)
    expected = [((negatives >= peak).sum() / hours, (peaks >= peak).mean()) for peak in sorted(peaks, reverse=True)]
    assert np.allclose(result.curve[1:-1], expected, atol=1e-4)


def test_robustness_keeps_threshold(red_result: ModelResult, held_out: Frames):
    unperturbed, *rows = red_result.robustness
    darkest = next(row for row in rows if (row.kind, row.strength) == ("dimmer light", 3))
    predicted = compute_red_probability(held_out, lambda pixels: scale_exposure(pixels, 0.25)) >= THRESHOLD
    assert len(rows) == 18
    assert unperturbed.score == pytest.approx(red_result.score)
    assert darkest.score == pytest.approx(metrics.f1_score(held_out.labels("anomaly"), predicted, average="macro"))
    assert darkest.change.difference == pytest.approx(darkest.score - unperturbed.score)


def test_summary_warns_of_low_robustness(report: EvaluationReport):
    assert "not_robust" in get_summary_warning_codes(report)


@pytest.fixture
def biased_model(tmp_path) -> Path:
    """A red detector that predicts no anomaly unless its threshold is lowered."""
    return write_colour_classifier(tmp_path / "biased.onnx", (RED_DETECTOR[0], np.array([0, -9])))


def test_threshold_ignores_test_labels(biased_model, manifest, frames: Frames, held_out: Frames, tmp_path):
    table = read_manifest(manifest).assign(split=frames.table["split"])
    table["anomaly"] ^= table["study"].isin(held_out.table["study"].unique())
    flipped = write_manifest(table, tmp_path / "flipped.csv")
    first, second = (evaluate([biased_model], [data], out=tmp_path / "out").models[0] for data in (manifest, flipped))
    assert first.operating == second.operating


@pytest.mark.parametrize("split", ["val", "all"])
def test_threshold_is_not_fitted_on_scored_frames(biased_model, manifest, tmp_path, split):
    (model,) = evaluate([biased_model], [manifest], out=tmp_path / "out", split=split).models
    assert model.tasks["anomaly"].sensitivity == 0
    assert "operating_point_not_fitted" in [warning.code for warning in model.warnings]


@pytest.mark.slow
def test_different_splits_are_scored_on_common_held_out_patients(manifest, tmp_path):
    table = read_manifest(manifest)
    numbers = table["study"].str.removeprefix("secret").astype(int)
    manifests = []
    for name, test_studies in (("first", [8, 9, 10, 11]), ("second", [10, 11, 12])):
        splits = np.select([numbers.isin(test_studies), numbers < 3], ["test", "val"], "train")
        manifests.append(write_manifest(table.assign(split=splits), tmp_path / f"{name}.csv"))
    exports = [write_scored_export(load_frames([data]), tmp_path / data.stem)[0] for data in manifests]
    for data, split in [(manifest, "test"), (manifests[0], "test"), (manifest, "all")]:
        result = evaluate(exports, [data], out=tmp_path / "out", split=split)
        for model in result.models:
            assert {study.study for study in model.studies} == {"secret10", "secret11"}
        assert result.exclusions[0].code == SEEN_PATIENTS_EXCLUDED


def test_data_of_only_training_patients_is_rejected(exported, manifest, frames: Frames, tmp_path):
    table = read_manifest(manifest)
    is_trained = table["study"].isin(frames.split("train").table["study"].unique())
    data = write_manifest(table[is_trained], tmp_path / "trained.csv")
    with pytest.raises(UserError, match="no frames to score"):
        evaluate([exported[0]], [data], out=tmp_path / "out", split="all")


def test_models_with_different_classes_are_compared(manifest, tmp_path):
    table = read_manifest(manifest).drop(columns=["organ", "anomaly"])
    manifests = {}
    exports = []
    for classes in ("ac", "abc"):
        sites = np.array(list(classes))[table["frame"] % len(classes)]
        manifests[classes] = write_manifest(table.assign(site=sites), tmp_path / f"{classes}.csv")
        frames = load_frames([manifests[classes]], DataOptions(tasks=("site",)))
        exports.append(write_scored_export(frames, tmp_path / classes, record=False)[0])
    two_class_model, _ = evaluate(exports, [manifests["abc"]], out=tmp_path / "out").models
    assert [row[1] for row in two_class_model.tasks["site"].confusion] == [0, 0, 0]
    assert "abc" in two_class_model.differences
    _, three_class_model = evaluate(exports, [manifests["ac"]], out=tmp_path / "out").models
    assert list(three_class_model.tasks["site"].classes) == ["a", "b", "c"]
    assert "ac" in three_class_model.differences


def test_export_without_an_organ_gets_new_decoder(frames: Frames, manifest, tmp_path):
    organ, anomaly = frames.tasks
    table = frames.table.assign(**{"label:organ": np.maximum(frames.labels("organ") - 1, 0)})
    four_organs = replace(frames, table=table, tasks=(Task("organ", organ.classes[1:]), anomaly))
    directory, _ = write_scored_export(four_organs, tmp_path / "export")
    (model,) = evaluate([directory], [manifest], out=tmp_path / "out").models
    assert model.evaluation.decoded
    warnings = {warning.code: warning for warning in model.warnings}
    assert "mouth" in warnings["model_lacks_classes"].text
    assert "decoder_unused" in warnings


def test_export_of_released_run_is_scored(manifest, tmp_path, request):
    export(request.config.rootpath / "tests/stored/0.1.0", pick="t001", out=tmp_path / "export")
    result = evaluate([tmp_path / "export"], [manifest], out=tmp_path / "out")
    (model,) = result.models
    assert not result.simulated
    assert not model.training_checked
    assert list(model.tasks) == ["organ", "anomaly"]
    assert "trained_on_simulation" in [warning.code for warning in model.warnings]


def test_training_only_record_leaves_validation_unchecked(exported, manifest, frames: Frames, tmp_path):
    directory = shutil.copytree(exported[0], tmp_path / "older")
    training = frames.split("train")
    (directory / "split.safetensors").write_bytes(save({"digests": training.table["digest"].to_numpy()}))
    result = evaluate([directory], [manifest], out=tmp_path / "out", split="all")
    assert result.frames == len(frames) - len(training)
    assert result.models[0].verification.reason == "training_only"
    assert not result.models[0].validation_checked


def test_devices_are_scored_separately(exported, manifest, held_out: Frames, tmp_path):
    table = read_manifest(manifest)
    table["device"] = np.where(table["study"] == held_out.table["study"].iloc[0], "first", "second")
    result = evaluate([exported[0]], [write_manifest(table, tmp_path / "devices.csv")], out=tmp_path / "out")
    assert set(result.models[0].devices) == {"first", "second"}


def test_progress_reaches_total(exported, manifest, tmp_path):
    progress = Mock(Progress)
    result = evaluate([exported[0]], [manifest], out=tmp_path, progress=progress)
    progress.advance.assert_any_call("Scoring frames", result.frames, result.frames)


def test_label_errors_are_listed_for_review(manifest, frames: Frames, tmp_path):
    probability = compute_red_probability(frames)
    flipped_rows = [int(probability.argmax()), int(probability.argmin())]
    table = read_manifest(manifest)
    table["anomaly"] ^= table.index.isin(flipped_rows)
    table["study"] = "=" + table["study"]  # a spreadsheet would evaluate this as a formula
    data = write_manifest(table, tmp_path / "flipped.csv")
    evaluate([write_colour_classifier(tmp_path / "red.onnx")], [data], out=tmp_path / "out", split="all")
    review = pd.read_csv(tmp_path / "out/private/label_review.csv")
    assert list(review) == ["path", "study", "frame", "task", "label", "suggested", "probability"]
    assert set(review["path"][:2]) == set(frames.table["path"][flipped_rows])
    assert len(review) < 0.05 * len(frames)
    assert review["study"].str.startswith("'=").all()


def test_edited_review_is_not_replaced(exported, manifest, compared, tmp_path):
    directory = shutil.copytree(compared[1], tmp_path / "out")
    (directory / "private/label_review.csv").write_text("edited")
    result = CliRunner().invoke(main, ["evaluate", str(exported[0]), "--data", str(manifest), "--out", str(directory)])
    assert result.exit_code == 2
    assert "label_review.csv" in result.output
    assert (directory / "private/label_review.csv").read_text() == "edited"


@pytest.mark.parametrize("name", ["evaluation.html", "evaluation.json", "private/label_review.csv"])
def test_unrelated_file_is_not_replaced(exported, manifest, tmp_path, name):
    (tmp_path / "private").mkdir()
    (tmp_path / name).write_text("unrelated")
    with pytest.raises(UserError, match=name):
        evaluate([exported[0]], [manifest], out=tmp_path)


def test_assumed_options_are_reported(report: EvaluationReport):
    assert [model.assumed_options for model in report.models] == [(), ("--classes", "--input-range")]


def test_budget_violation_is_reported(exported, manifest, tmp_path):
    result = evaluate([exported[0]], [manifest], out=tmp_path, budget=Budget(max_params=10))
    assert result.models[0].over_budget == ("params",)
    assert "over_budget" in [item.code for item in summarize_evaluation(result)["Result"]]


def test_model_options_are_rejected_for_exports(exported, manifest, tmp_path):
    with pytest.raises(UserError, match="for standalone files"):
        evaluate([exported[0]], [manifest], out=tmp_path, model_options=ModelOptions(threshold=0.3))
