import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image
from sklearn.metrics import f1_score

from nas.data.leakage import find_seen_frames
from nas.data.load import load_frames
from nas.data.options import DataOptions
from nas.data.split_record import SplitRecord
from nas.data.verification import Verification
from nas.errors import UserError
from nas.evaluation.evaluate import evaluate
from nas.experiment import jobs
from nas.export.folder import export
from nas.export.predict import predict
from nas.model.network import Network
from nas.model.pretrained import load_pretrained_state
from nas.model.storage import module_to_safetensors
from nas.recipes import setup, train
from nas.recipes.base_export import BaseExport
from nas.recipes.train import TrainConfig, train_recipe
from nas.run.folder import Run
from nas.run.outputs import HeldOutLabels, Logits
from nas.run.records import read_export_manifest
from nas.settings import list_built_in_names, locate_settings
from nas.space.architecture import Architecture
from nas.space.lowering import lower
from nas.task import Task
from tests.helpers.layouts import write_manifest
from tests.helpers.recipes import TINY_ARCHITECTURE, invoke_nas, write_yaml

pytestmark = pytest.mark.slow

BUDGET = {"target": "stm32u575_tflm", "max_latency_ms": 321, "capsule": "custom.yaml", "sensor": {"size": "48x48"}}


def write_table_as_manifest(table, path):
    table.to_csv(path, index=False)
    return path


def make_config(export_directory, table, run_directory, **options) -> TrainConfig:
    data = [write_table_as_manifest(table, run_directory.with_suffix(".csv"))]
    return replace(TrainConfig(recipe=export_directory, data=data, out=run_directory, steps=4, cpu=True), **options)


def list_studies(export_directory, data, split):
    return set(predict(export_directory, data, split=split).table.study)


def compute_test_score(export_directory, data):
    """All studies have the same length, so pooling their frames weights them equally."""
    table = predict(export_directory, data, split="test").table
    anomaly_f1 = f1_score(table.anomaly.astype(int), table.alarm, average="macro")
    return np.mean([anomaly_f1, f1_score(table.shade, table.predicted_shade, average="macro")])


def copy_without_split(export_directory, destination):
    """Copy an export, without the files and keys that release 0.1.0 did not write."""
    shutil.copytree(export_directory, destination)
    values = json.loads((destination / "export.json").read_text())
    (destination / "split.safetensors").unlink()
    del values["files"]["split.safetensors"], values["capsule"], values["augment"], values["loss"], values["digests"]
    values["budget"]["capsule"] = "research_capsule"
    (destination / "export.json").write_text(json.dumps(values))
    return destination


@pytest.fixture(scope="module", autouse=True)
def disable_reports_and_downloads():
    def load_no_weights(_, *arguments, **options):
        return load_pretrained_state("none", *arguments, **options)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("nas.experiment.experiment.write_report", lambda _: None)
        for module in (setup, train):
            monkeypatch.setattr(module, load_pretrained_state.__name__, load_no_weights)
        yield


@pytest.fixture(scope="module")
def directory(tmp_path_factory) -> Path:
    return tmp_path_factory.mktemp("retraining")


@pytest.fixture(scope="module")
def full_table(directory):
    """The manifest rows of 30 patients, with the tasks `anomaly` and `shade`."""
    table = pd.read_csv(write_manifest(directory, studies=30))
    table = table.assign(number=table.study.str[1:].astype(int), path=[str(directory / path) for path in table.path])
    return table.assign(shade=np.where(table.organ == "colon", "green", "red")).drop(columns="organ")


@pytest.fixture(scope="module")
def old_export(directory, full_table) -> Path:
    """An export trained on the first 10 patients. Its run, budget and capsule files are deleted."""
    source = directory / "source"
    source.mkdir()
    capsule = yaml.safe_load(locate_settings("capsule", list_built_in_names("capsule")[0]).read_text())
    write_yaml(source / "custom.yaml", **capsule | {"strides": [1, 3]})
    training = {"learning_rate": 0.03, "augment": "none", "loss": {"weighting": "equal"}}
    config = TrainConfig(
        recipe=write_yaml(source / "recipe.yaml", architecture=TINY_ARCHITECTURE, **training),
        budget=write_yaml(source / "budget.yaml", **BUDGET),
        data=[write_table_as_manifest(full_table[full_table.number <= 10], directory / "first.csv")],
        options=DataOptions(tasks=["shade"]),
        out=source / "run",
        weights="none",
        steps=80,
        folds=1,
        cpu=True,
    )
    train_recipe(config)
    export(source / "run", out=directory / "old")
    shutil.rmtree(source)
    return directory / "old"


@pytest.fixture(scope="module")
def grown_data(directory, full_table):
    return [write_table_as_manifest(full_table[full_table.number <= 20], directory / "grown.csv")]


@pytest.fixture(scope="module")
def fine_tuning_options(directory, grown_data):
    return ["--data", *grown_data, "--out", directory / "fine_tuned", "--steps", 4, "--cpu"]


@pytest.fixture(scope="module")
def fine_tuned_run(old_export, directory, fine_tuning_options) -> Run:
    assert "the previous network" in invoke_nas("train", old_export, *fine_tuning_options).output
    return Run(directory / "fine_tuned")


@pytest.fixture(scope="module")
def new_export(fine_tuned_run: Run, directory) -> Path:
    export(fine_tuned_run.path, out=directory / "new")
    return directory / "new"


def test_fine_tuning_inherits_settings(old_export, fine_tuned_run: Run):
    front = fine_tuned_run.read_front()
    settings = fine_tuned_run.read_settings()
    old_manifest = read_export_manifest(old_export)
    assert (front.budget, front.tasks, settings.capsule.strides) == (old_manifest.budget, old_manifest.tasks, (1, 3))
    assert (settings.recipe.augment, settings.recipe.loss.weighting) == ("none", "equal")


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_fine_tuning_extends_split(old_export, new_export, directory, grown_data, split):
    assert list_studies(old_export, [directory / "first.csv"], split) < list_studies(new_export, grown_data, split)


def test_folds_exclude_earlier_training_patients(old_export, new_export, fine_tuned_run: Run, directory, grown_data):
    expected = set(pd.read_csv(grown_data[0]).study)
    expected -= list_studies(old_export, [directory / "first.csv"], "train")
    expected -= list_studies(new_export, grown_data, "test")
    assert fine_tuned_run.read_settings().folds > 1
    assert set(HeldOutLabels.read_file(fine_tuned_run.labels_path).validation.study_names) == expected


def test_score_delta_matches_scikit_learn(old_export, new_export, fine_tuned_run: Run, grown_data):
    front = fine_tuned_run.read_front()
    old_score = compute_test_score(old_export, grown_data)
    new_score = compute_test_score(new_export, grown_data)
    [old_candidate] = front.rivals
    assert new_score > 0.9  # far more than 4 steps reach from random weights
    assert front.front[0].test.score == pytest.approx(new_score)
    assert old_candidate.test.score == pytest.approx(old_score)
    assert old_candidate.operating == read_export_manifest(old_export).operating
    assert front.gain.test.difference == pytest.approx(new_score - old_score)


def test_key_is_in_private_run_directory_and_not_in_export(fine_tuned_run: Run, new_export):
    key_path = fine_tuned_run.private_directory / "patients.key"
    assert [path.stat().st_mode & 0o077 for path in (key_path, key_path.parent)] == [0, 0]
    key_text = key_path.read_text().strip()
    for path in filter(Path.is_file, new_export.rglob("*")):
        assert key_text.encode() not in path.read_bytes()
        assert bytes.fromhex(key_text) not in path.read_bytes()
    verification = fine_tuned_run.read_front().data.verification
    assert (verification.status, verification.matched_patients) == ("verified", 10)


def test_resuming_keeps_front(old_export, fine_tuned_run: Run, fine_tuning_options):
    front = fine_tuned_run.read_front()
    invoke_nas("train", old_export, *fine_tuning_options)
    assert fine_tuned_run.read_front() == front


def test_resuming_from_other_export_is_rejected(new_export, fine_tuning_options):
    assert "holds another run" in invoke_nas("train", new_export, *fine_tuning_options, exit_code=2).output


@pytest.mark.parametrize(("device", "expected"), [("cpu", 1200), ("cuda", 4800)])
def test_fine_tuning_steps_depend_on_device(old_export, full_table, tmp_path, monkeypatch, device, expected):
    monkeypatch.setattr(setup, setup.select_device.__name__, lambda cpu: device)
    monkeypatch.setattr(train, "run_training", lambda experiment, *_: experiment.settings.recipe.steps)
    assert train_recipe(make_config(old_export, full_table, tmp_path / "run", steps=None)) == expected


def test_regression_is_reported(old_export, full_table, tmp_path):
    data = write_table_as_manifest(full_table, tmp_path / "all.csv")
    options = ["--data", data, "--out", tmp_path / "run", "--steps", 2, "--weights", "none", "--folds", 1]
    assert "It scores worse than the previous network" in invoke_nas("train", old_export, *options).output
    warnings = export(tmp_path / "run", out=tmp_path / "new").warnings
    assert any("worse than the previous" in warning.text for warning in warnings)
    assert "worse than the previous" in (tmp_path / "new" / "README.md").read_text()
    export(tmp_path / "run", out=tmp_path / "moved", min_sensitivity=0.5)  # the comparison used another threshold
    assert "than the previous" not in (tmp_path / "moved" / "README.md").read_text()


@pytest.mark.parametrize("has_split_column", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_all_trains_on_validation_patients(old_export, full_table, grown_data, tmp_path, monkeypatch, has_split_column):
    frames = load_frames(grown_data, previous_split=SplitRecord.from_file(old_export / "split.safetensors"))
    frame_counts = frames.table.split.value_counts()
    if has_split_column:
        splits_by_study = dict(zip(frames.table.study, frames.table.split, strict=True))
        full_table = full_table.assign(split=full_table.study.map(splits_by_study).fillna("train"))
    table = full_table[full_table.number <= 20]
    config = make_config(old_export, table, tmp_path / "run", all=True, folds=1)
    sample_sizes = []
    train_network = jobs.train_network

    def record_sample_size(context, *arguments):
        sample_sizes.append(len(context.train_labels))
        return train_network(context, *arguments)

    monkeypatch.setattr(jobs, "train_network", record_sample_size)
    [candidate] = train_recipe(config).front
    assert sample_sizes == [frame_counts["train"], frame_counts["train"] + frame_counts["val"]]
    if not has_split_column:
        [control] = train_recipe(replace(config, all=False, out=tmp_path / "control")).front
        assert (candidate.operating, candidate.validation) == (control.operating, control.validation)
        assert candidate.digests.weights != control.digests.weights
        assert Logits.read_file(config.run.get_logits_path(candidate.id)).validation["anomaly"].shape == (
            frame_counts["val"],
            2,
        )

    export_directory = tmp_path / "new"
    export(config.run.path, out=export_directory)
    record = SplitRecord.from_file(export_directory / "split.safetensors")
    assert [record.count_training_images(frames.split(name)) for name in ("val", "test")] == [frame_counts["val"], 0]
    assert candidate.test.score == pytest.approx(compute_test_score(export_directory, config.data))

    # Fine-tuning that export needs new validation patients, and keeps its test patients.
    with pytest.raises(UserError, match="held out"):
        train_recipe(replace(config, recipe=export_directory, out=tmp_path / "same"))
    later_config = make_config(export_directory, full_table, tmp_path / "later")
    train_recipe(later_config)
    labels = HeldOutLabels.read_file(later_config.run.labels_path)
    assert not set(labels.validation.study_names) & set(table.study)
    assert set(labels.test.study_names) & set(table.study) == set(frames.split("test").table.study)


def test_score_delta_excludes_new_classes_and_tasks(old_export, full_table, tmp_path):
    is_pale = (full_table.number > 10) & (full_table.frame < 3)
    table = full_table.assign(shade=full_table.shade.mask(is_pale, "pale"), half=full_table.frame // 12)
    config = make_config(old_export, table, tmp_path / "run", options=DataOptions(tasks=["half"]), folds=1)
    front = train_recipe(config)
    assert {task.name: task.classes for task in front.tasks}["shade"] == ("green", "pale", "red")
    warnings = {(warning.code, warning.subject) for warning in front.warnings}
    assert {("classes_added", "shade"), ("task_added", "half")} <= warnings
    export(config.run.path, out=tmp_path / "new")

    def compute_old_class_f1(export_directory):
        rows = predict(export_directory, config.data, split="test").table
        rows = rows[rows.path.isin(table.path[~is_pale])]
        weights = 1 / rows.groupby("study").path.transform("size")
        targets = rows.shade.astype(str)
        predictions = rows.predicted_shade.astype(str)
        return f1_score(targets, predictions, labels=["green", "red"], average="macro", sample_weight=weights)

    expected = compute_old_class_f1(tmp_path / "new") - compute_old_class_f1(old_export)
    assert front.gain.new_classes
    assert list(front.gain.tasks) == ["anomaly", "shade"]
    assert front.gain.tasks["shade"].difference == pytest.approx(expected)
    assert front.gain.test and front.gain.validation


@pytest.mark.parametrize(
    "head",
    [{"kind": "linear"}, {"kind": "fusion", "width": 16}, {"kind": "hidden", "width": 32, "shared": False}],
    ids=lambda head: head["kind"],
)
def test_weights_transfer_by_task_and_class_name(old_export, tmp_path, head):
    old_tasks = (Task("a", ("x", "y", "z")), Task("b", ("p", "q")))
    new_tasks = (Task("new", ("u", "v")), Task("b", ("q", "r", "p")), Task("a", ("z", "x")))
    old_architecture = Architecture.model_validate(TINY_ARCHITECTURE | {"head": head})
    old_network = Network(lower(old_architecture, old_tasks)).eval()
    (tmp_path / "model.safetensors").write_bytes(module_to_safetensors(old_network))
    export_manifest = read_export_manifest(old_export).model_copy(update={"tasks": old_tasks})
    base_export = BaseExport(tmp_path, export_manifest, old_architecture)
    new_architecture = base_export.create_recipe(TrainConfig(), new_tasks).architecture
    new_network = Network(lower(new_architecture, new_tasks)).eval()
    new_network.load_state_dict(base_export.transfer_weights(new_architecture, new_tasks))
    pixels = torch.rand(4, 3, 32, 32)
    old_a, old_b = old_network(pixels)
    _, new_b, new_a = new_network(pixels)
    torch.testing.assert_close(new_a, old_a[:, [2, 0]])
    torch.testing.assert_close(new_b, torch.stack([old_b[:, 1], old_b.mean(1), old_b[:, 0]], 1))


@pytest.mark.parametrize("has_split_column", [pytest.param(True, marks=pytest.mark.slow), False])
def test_export_without_split_is_fine_tuned_only_with_split_column(old_export, full_table, tmp_path, has_split_column):
    table = full_table
    if has_split_column:
        table = table.assign(split=np.select([table.number > 27, table.number > 24], ["test", "val"], "train"))
    config = make_config(copy_without_split(old_export, tmp_path / "released"), table, tmp_path / "run", augment="none")
    front = train_recipe(config)
    settings = config.run.read_settings()
    assert settings.recipe.weights.startswith("export") == has_split_column
    assert (settings.folds == 1) == has_split_column
    assert front.gain.optimistically_biased != has_split_column
    expected_code = "export_split_trusted" if has_split_column else "export_split_unknown"
    assert [warning.code for warning in front.warnings if warning.code.startswith("export_split")] == [expected_code]
    export(config.run.path, out=tmp_path / "new")
    record = SplitRecord.from_file(tmp_path / "new" / "split.safetensors")
    verification = find_seen_frames(record, load_frames(config.data))[1]
    assert verification.reason == ("inherited" if has_split_column else None)
    assert front.data.verification == (Verification(reason="inherited") if has_split_column else None)
    if has_split_column:  # the status stays with the weights, and only with them
        for weights, is_complete in ((None, False), ("none", True)):
            later = replace(config, recipe=tmp_path / "new", out=tmp_path / f"later_{weights}", weights=weights)
            train_recipe(replace(later, steps=2, folds=1))
            assert SplitRecord.from_file(later.run.split_path).is_complete == is_complete


def test_module_weights_are_not_verified(old_export, full_table, tmp_path):
    weights = shutil.copy(old_export / "model_torch.safetensors", tmp_path / "tuned.safetensors")
    config = make_config(old_export, full_table, tmp_path / "run", weights=str(weights), augment="none", folds=1)
    config = replace(config, options=DataOptions(tasks=["shade"]))
    frames = load_frames(
        config.data, config.options, previous_split=SplitRecord.from_file(old_export / "split.safetensors")
    )
    base_export = BaseExport.read_directory(old_export).match_frames(config, frames)
    verification = setup.create_recipe_experiment(config, frames, base_export=base_export).settings.data.verification
    assert (verification.reason, verification.matched_patients) == ("external_weights", 10)
    config = replace(config, recipe=old_export / "architecture.yaml")
    setup.create_recipe_experiment(config, frames).save_settings()
    assert config.run.read_settings().data.verification.reason == "external_weights"
    assert not SplitRecord.from_file(config.run.split_path).is_complete


def test_resuming_needs_key_only_if_images_differ(old_export, fine_tuned_run: Run, grown_data, tmp_path, monkeypatch):
    shutil.copytree(fine_tuned_run.path, tmp_path / "run", ignore=shutil.ignore_patterns("private"))
    monkeypatch.setenv("NAS_DATA_DIR", str(tmp_path / "other_user"))
    table = pd.read_csv(grown_data[0])
    config = make_config(old_export, table, tmp_path / "run")
    assert train_recipe(config).front[0].digests == fine_tuned_run.read_front().front[0].digests
    paths = [tmp_path / f"{row}.png" for row in table.index]
    for source, path in zip(table["path"], paths, strict=True):
        Image.open(source).point(lambda value: value ^ 1).save(path)
    with pytest.raises(UserError, match=r"private/patients\.key"):
        train_recipe(make_config(old_export, table.assign(path=paths), tmp_path / "run"))


def test_invalid_input_is_rejected_before_writing(old_export, full_table, tmp_path):
    modified_export = shutil.copytree(old_export, tmp_path / "modified")
    (modified_export / "model.safetensors").write_bytes(b"other")
    options_by_message = {
        "has changed since the export": {"recipe": modified_export},
        "has no export.json": {"recipe": tmp_path},
        "pass --data": {"data": []},
        "takes colour frames": {
            "budget": write_yaml(tmp_path / "grey.yaml", sensor={"size": "48x48", "format": "grey"})
        },
        "--folds 25": {"folds": 25},
        "--ignore-task anomaly": {
            "data": [write_table_as_manifest(full_table.drop(columns="anomaly"), tmp_path / "less.csv")]
        },
    }
    for message, options in options_by_message.items():
        with pytest.raises(UserError, match=message):
            train_recipe(make_config(old_export, full_table, tmp_path / "run", **options))
    assert not (tmp_path / "run").exists()


def test_export_keeps_anomaly_findings(old_export, full_table, tmp_path):
    is_odd = full_table.index % 2
    findings = np.where(
        full_table.anomaly == 1, np.where(is_odd, "ulcer", "polyp"), np.where(is_odd, "bubble", "clean")
    )
    table = full_table.assign(findings=findings).drop(columns="anomaly")
    recipe = write_yaml(tmp_path / "recipe.yaml", architecture=TINY_ARCHITECTURE, augment="none")
    config = make_config(recipe, table, tmp_path / "run", steps=2, folds=1)
    train_recipe(replace(config, options=DataOptions(anomalies=["ulcer", "polyp"]), weights="none"))
    export_directory = tmp_path / "model"
    export(config.run.path, out=export_directory)

    data_without_polyps = [write_table_as_manifest(table[table.findings != "polyp"], tmp_path / "no_polyps.csv")]
    assert predict(export_directory, data_without_polyps).table.anomaly.astype(int).sum() == sum(findings == "ulcer")
    front = train_recipe(replace(config, recipe=export_directory, out=tmp_path / "retrained"))
    assert Run(tmp_path / "retrained").read_settings().anomalies == ("ulcer", "polyp")
    evaluation = evaluate([export_directory], config.data, out=tmp_path / "evaluation")
    assert evaluation.models[0].score == pytest.approx(front.rivals[0].test.score)
    with pytest.raises(UserError, match=r"model: polyp.*ulcer; old: any pathology"):
        evaluate([export_directory, old_export], config.data, out=tmp_path / "both")
