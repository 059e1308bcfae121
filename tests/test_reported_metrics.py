"""A run's reported metrics are those of its firmware, of its current weights, and of held-out frames."""

import json
import shutil
import subprocess
from dataclasses import replace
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
from nas.data.leakage import select_fold_training_rows
from nas.data.load import load_frames
from nas.data.simulator import simulate
from nas.errors import UserError
from nas.experiment import experiment, jobs
from nas.experiment.config import SearchConfig, TrainConfig
from nas.export.folder import export
from nas.export.predict import predict
from nas.progress import SILENT
from nas.recipes.train import train_recipe
from nas.report.summary import describe_battery
from nas.report.write import write_report
from nas.run.folder import Run
from nas.run.outputs import Logits
from nas.run.pareto import pick_candidate
from nas.search.preparation import create_search_experiment
from nas.search.search import search
from nas.settings import to_yaml
from tests.helpers.compilers import run_tool
from tests.helpers.export_runs import MINIMAL_ARCHITECTURE, make_run
from tests.helpers.layouts import write_frame, write_manifest
from tests.helpers.micro import run_micro
from tests.helpers.synthetic_search import TINY_SPACE

ORGAN_ZONES = np.array([0, 0, 0, 1, 2])  # before, in and after the small intestine
DECODER_MAIN = """
#include <stdio.h>
#include "nas_decoder.h"
int main(void) {
    nas_decoder decoder;
    int8_t row[8]; /* 1 at the start of a study, five organ logits, two anomaly logits */
    while (fread(row, sizeof row, 1, stdin)) {
        if (row[0]) nas_decoder_init(&decoder);
        const bool infer = nas_decoder_wants_logits(&decoder);
        const nas_decision decision = nas_decoder_step(&decoder, infer ? row + 1 : NULL, infer ? row + 6 : NULL);
        printf("%d %d %d\\n", decision.organ, decision.alarm, decision.send);
    }
}
"""


@pytest.fixture(scope="module", autouse=True)
def disable_reports():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(experiment, "write_report", lambda runs: [])
        yield


@pytest.fixture(scope="module")
def train_config(tmp_path_factory) -> TrainConfig:
    directory = tmp_path_factory.mktemp("trained")
    (directory / "tiny.yaml").write_text(to_yaml(MINIMAL_ARCHITECTURE))
    (directory / "budget.yaml").write_text("min_sensitivity: 0.5\ncoverage: 0.97")
    return TrainConfig(
        data=[simulate(directory, studies=12, frames=80)],
        recipe=directory / "tiny.yaml",
        budget=directory / "budget.yaml",
        out=directory / "run",
        steps=150,
        weights="none",
        augment="none",
        cpu=True,
    )


@pytest.fixture(scope="module")
def run(train_config: TrainConfig) -> Run:
    train_recipe(train_config)
    return train_config.run


@pytest.fixture
def copied_config(train_config: TrainConfig, run: Run, tmp_path) -> TrainConfig:
    return replace(train_config, out=shutil.copytree(run.path, tmp_path / "copy"))


@pytest.fixture
def search_config(tmp_path) -> SearchConfig:
    (tmp_path / "space.yaml").write_text(TINY_SPACE)
    settings = {"trials": 2, "steps": 8, "weights": "none", "workers": 0, "cpu": True, "augment": "none"}
    return SearchConfig(
        data=[write_manifest(tmp_path / "data")], space=tmp_path / "space.yaml", out=tmp_path / "run", **settings
    )


def invoke_cli(*arguments):
    """Return the exit code, and the output with its whitespace collapsed."""
    result = CliRunner().invoke(main, list(map(str, arguments)))
    return result.exit_code, " ".join(result.output.split())


def run_firmware(export_directory: Path, frames: Frames):
    """Return each frame's organ, alarm and transmission, from TFLite Micro and the exported C decoder."""
    (export_directory / "main.c").write_text(DECODER_MAIN)
    run_tool("cc", "-Ifirmware", "main.c", "firmware/nas_decoder.c", "-o", "run", cwd=export_directory)
    pixels = np.stack([Image.open(path).resize((32, 32), Image.BILINEAR) for path in frames.table["path"]])
    logits = run_micro((export_directory / "model.tflite").read_bytes(), pixels, outputs=2, arena_bytes=1 << 18)
    rows = np.column_stack([frames.table["frame"] == 0, logits]).astype(np.int8)
    output = subprocess.run([export_directory / "run"], input=rows.tobytes(), capture_output=True, check=True).stdout
    return np.array(output.split(), int).reshape(-1, 3).T


@pytest.mark.parametrize("options", [{}, {"stride": 3}, {"min_sensitivity": 0.9}])
def test_firmware_reproduces_reported_metrics(train_config: TrainConfig, run: Run, tmp_path, options):
    exported = export(run.path, out=tmp_path, **options).candidate
    assert (exported == run.pick()) == (not options)
    assert exported.test.stride == options.get("stride", 1)
    frames = load_frames(train_config.data).split("test")
    table = predict(tmp_path, train_config.data, split="test").table
    organ, alarm, sent = run_firmware(tmp_path, frames)
    assert alarm.any() and len(set(organ)) > 1
    assert np.array_equal([table["decoded"].cat.codes, table["alarm"], table["transmit"]], [organ, alarm, sent])

    organ_targets = frames.labels("organ")
    anomaly_targets = frames.labels("anomaly")
    study = frames.table["study"].cat.codes
    averaging = {"average": "macro", "sample_weight": 1 / np.bincount(study)[study]}
    organ_score = metrics.f1_score(ORGAN_ZONES[organ_targets], ORGAN_ZONES[organ], **averaging)
    # The alarm is scored on the classified frames, and on the first frame of each lesion that has none.
    is_scored = table["classified"].to_numpy(bool, copy=True)
    segments = (np.diff(anomaly_targets, prepend=0) != 0) | (frames.table["frame"] == 0)
    is_examined = pd.Series(is_scored).groupby(segments.cumsum()).transform("any")
    is_scored |= (segments & ~is_examined).to_numpy() & (anomaly_targets == 1)
    anomaly_targets = anomaly_targets[is_scored]
    alarm = alarm[is_scored]
    averaging["sample_weight"] = 1 / np.bincount(study[is_scored])[study[is_scored]]
    score = (organ_score + metrics.f1_score(anomaly_targets, alarm, **averaging)) / 2
    assert exported.test.score == pytest.approx(score, abs=1e-12)
    assert exported.test.tasks["anomaly"].confusion == metrics.confusion_matrix(anomaly_targets, alarm).tolist()
    assert exported.test.tasks["organ"].confusion == metrics.confusion_matrix(organ_targets, organ).tolist()
    assert f"{score:.3f}" in (tmp_path / "README.md").read_text()

    requirements = [
        ("min_sensitivity", options.get("min_sensitivity", 0.5), metrics.recall_score(anomaly_targets, alarm)),
        ("coverage", 0.97, pd.Series(sent).groupby(study.where(organ_targets == 3)).mean().mean()),
    ]
    assert json.loads((tmp_path / "export.json").read_text())["requirements"] == [
        {"name": name, "required": minimum, "test": pytest.approx(value), "met": value >= minimum}
        for name, minimum, value in requirements
    ]


def test_unmet_requirement_is_reported_in_terminal_and_card(run: Run, tmp_path):
    exit_code, output = invoke_cli("export", run.path, "--stride", 32, "--min-sensitivity", 0.9, "--out", tmp_path)
    assert exit_code == 0 and "Missed on test: sensitivity" in output
    assert "Missed on test: sensitivity" in (tmp_path / "README.md").read_text()


def test_summary_gives_battery_life_and_requirements(run: Run, tmp_path):
    _, output = invoke_cli("report", run.path, "--out", tmp_path)
    hours = run.pick().test.battery.policy.battery_hours
    for text in (output, (tmp_path / "report.html").read_text()):
        assert all(
            phrase in text
            for phrase in (f"{hours:.1f} hours", "on test: sensitivity", "on test: small-intestine coverage")
        )


def test_default_stride_is_one_and_others_are_reported(run: Run):
    candidate = run.pick()
    first, *others = candidate.validation.strides
    assert candidate.operating.policy.stride == first.stride == 1
    assert first.score == candidate.validation.score
    assert others and all(result.energy_per_study_j < first.energy_per_study_j for result in others)


@pytest.mark.parametrize(
    ("savings", "code", "stride_text"),
    [
        ((-0.2, -0.1), "no_energy_saving", "up to 2"),
        ((-0.2, 0.1), "energy_saving_needs_stride", "--stride 2"),
        ((0.1, 0.2), "energy_saving", "frame interval 1"),
    ],
)
def test_summary_names_stride_that_saves_energy(run: Run, savings, code, stride_text):
    front = run.read_front()
    (candidate,) = front.front
    pairs = zip(candidate.validation.strides, savings, strict=False)
    strides = [result.model_copy(update={"saving": saving}) for result, saving in pairs]
    candidate = candidate.model_copy(
        update={"validation": candidate.validation.model_copy(update={"strides": strides})}
    )
    item, *_ = describe_battery(front.model_copy(update={"front": [candidate]}))
    assert item.code == code
    assert stride_text in item.text


def test_changed_weights_are_rejected_until_rescored(copied_config: TrainConfig, run: Run, tmp_path):
    other_config = replace(copied_config, out=tmp_path / "other", seed=1, steps=4)
    expected = train_recipe(other_config).front[0]
    shutil.copy(other_config.run.weights("tiny"), copied_config.run.weights("tiny"))
    for arguments in (["report"], ["export", "--out", tmp_path / "model"]):
        exit_code, output = invoke_cli(*arguments, copied_config.out)
        assert exit_code == 2 and "weights of tiny" in output
    rescored = train_recipe(copied_config).front[0]
    assert rescored.test.raw_organ == expected.test.raw_organ != run.pick().test.raw_organ


@pytest.mark.parametrize("has_digests", [True, False])
def test_retrained_weights_are_rescored(copied_config: TrainConfig, run: Run, monkeypatch, has_digests):
    copied_config.run.weights("tiny").unlink()
    if not has_digests:  # as release 0.1.0 stored it
        front = run.read_front()
        candidate = front.front[0].model_copy(update={"digests": None})
        copied_config.run.write_front(front.model_copy(update={"front": [candidate]}))
    original_train = jobs.train_network

    def train_with_other_seed(context, files, job, *args):
        return original_train(context, files, replace(job, seed=7), *args)

    monkeypatch.setattr(jobs, "train_network", train_with_other_seed)
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr("nas.recipes.train.write_front", Mock(side_effect=InterruptedError))
        train_recipe(copied_config)
    assert not copied_config.run.read_front().candidates
    assert train_recipe(copied_config).front[0].test.score != run.pick().test.score


@pytest.mark.parametrize(
    ("file_name", "key", "changed"),
    [("front.json", '"alert_frames": ', "operating point"), ("settings.json", '"fingerprint": "', "frames")],
)
def test_changed_operating_point_or_frames_are_rejected(copied_config: TrainConfig, file_name, key, changed):
    path = copied_config.out / file_name
    path.write_text(path.read_text().replace(f"{key}0,", f"{key}2,").replace(key, f"{key}1"))
    with pytest.raises(UserError, match=f"{changed} of tiny"):
        copied_config.run.read_front()


def test_incomplete_front_has_no_best_candidate(tmp_path):
    run: Run = make_run(tmp_path)
    run.invalidate_metrics("t001")
    with pytest.raises(UserError, match="one of t000"):
        run.pick("best")


@pytest.mark.parametrize("losses", [(0.1, 0.2), (0.2, 0.1)])
def test_cheaper_of_saturated_scores_is_best(tmp_path, losses):
    front = make_run(tmp_path).read_front()
    candidates = []
    for candidate, loss in zip(front.front, losses, strict=True):
        validation = candidate.validation.model_copy(update={"score": 1, "log_loss": loss})
        candidates.append(candidate.model_copy(update={"validation": validation}))
    assert pick_candidate(front.model_copy(update={"front": candidates})).id == "t000"


def test_fold_does_not_train_on_duplicates_of_its_images(search_config: SearchConfig):
    duplicates = load_frames(search_config.data).split("train").table.groupby("study")["path"].first()
    for path in duplicates.iloc[1:]:
        shutil.copy(duplicates.iloc[0], path)
    dataset = create_search_experiment(replace(search_config, folds=4), SILENT).dataset
    paths = np.concatenate([frames.table["path"] for frames in dataset.fold])
    training_rows = select_fold_training_rows(dataset.frames, dataset.fold_indices, dataset.fold)
    assert [set(paths[rows]) & set(duplicates) for rows in training_rows] == [set()] * 3


def test_released_run_is_labelled_as_scored_on_every_frame(tmp_path):
    run = Run(shutil.copytree(Path(__file__).parent / "stored" / "478f362", tmp_path / "run"))
    _, report_output = invoke_cli("report", run.path)
    _, export_output = invoke_cli("export", run.path, "--pick", "cheapest", "--out", tmp_path / "model")
    page = (run.path / "report.html").read_text()
    card = (tmp_path / "model" / "README.md").read_text()
    for text in (report_output, export_output, page, card):
        assert "scored on every frame" in text
    with pytest.raises(UserError, match="repeat the run's"):
        export(run.path, pick="cheapest", out=tmp_path / "model", min_sensitivity=0.9)


@pytest.mark.slow
def test_fold_is_scored_by_network_that_did_not_train_on_it(search_config: SearchConfig, monkeypatch):
    """Each network outputs its fold's index, and its training frames are identified by their pixels."""
    table = load_frames(search_config.data).table
    studies = {Image.open(path).tobytes(): study for path, study in zip(table["path"], table["study"], strict=True)}
    original_train = jobs.train_network
    original_fit_network = jobs.fit_network
    training_studies = {}

    def train_and_mark_fold(context, files, job, *args):
        def record_training_studies(model, loss, examples, *args, **kwargs):
            if job.id == "plain":
                pixels = examples.get_pixels(48, np.arange(len(examples))).numpy()
                training_studies[job.fold] = {studies[frame.tobytes()] for frame in pixels}
            assert not job.fold or (job.weights_key == jobs.PRETRAINED_WEIGHTS_KEY and examples.teacher_cache is None)
            return original_fit_network(model, loss, examples, *args, **kwargs)

        monkeypatch.setattr(jobs, "fit_network", record_training_studies)
        model, float_state = original_train(context, files, job, *args)
        for name, layer in model.layers.items():
            if name.startswith("task"):
                layer.weight.data.zero_()
                layer.bias.data.fill_(job.fold)
        return model, float_state

    monkeypatch.setattr(jobs, "train_network", train_and_mark_fold)
    config = replace(search_config, folds=4)
    front = search(config)
    development = table[table["split"] != "test"]
    scoring_folds = Logits.read_file(config.run.get_logits_path("plain")).validation["organ"][:, 0] // 16
    assert set(scoring_folds) == {0, 1, 2, 3}
    assert front.fine_tuning_baseline.validation.frames == len(development)
    for fold in range(4):
        assert training_studies[fold] == set(development["study"]) - set(development["study"][scoring_folds == fold])
    assert {candidate.validation.folds for candidate in (*front.candidates, *front.baselines)} == {4}
    with pytest.raises(UserError, match=r"folds.* 4 .* 2"):
        search(replace(config, folds=2))
    (config.out / ".pretrained.safetensors").unlink()  # a parent network must not be used instead
    with pytest.raises(UserError, match=r"pretrained\.safetensors"):
        search(replace(config, trials=3))


@pytest.mark.slow
def test_time_limited_finalists_finish_training_on_resume(search_config: SearchConfig):
    config = replace(search_config, folds=1)
    partial = search(replace(config, seconds=0.01))
    assert "finalists_time_limited" in [warning.code for warning in partial.warnings]
    resumed = search(config)
    assert "finalists_time_limited" not in [warning.code for warning in resumed.warnings]
    digests = {candidate.id: candidate.digests.weights for candidate in resumed.candidates}
    assert all(
        candidate.digests.weights != digests[candidate.id]
        for candidate in (partial.fine_tuning_baseline, *partial.front)
    )


@pytest.mark.parametrize("columns", [["anomaly"], ["organ", "anomaly"]])
@pytest.mark.slow
def test_anomaly_task_is_untested_with_one_positive_patient(search_config: SearchConfig, tmp_path, columns):
    table = pd.read_csv(search_config.data[0])
    table["anomaly"] *= table["study"] == "p1"
    table[["path", "study", "frame", *columns]].to_csv(search_config.data[0], index=False)
    front = search(replace(search_config, folds=2))
    for candidate in (*front.front, *front.baselines):
        for evaluation in (candidate.validation, candidate.test):
            assert evaluation.untested == ("anomaly",) and "anomaly" not in evaluation.tasks
            assert evaluation.score == (evaluation.tasks["organ"].score if "organ" in columns else None)
    export(search_config.out, out=tmp_path / "model")
    assert "anomaly" not in predict(tmp_path / "model", search_config.data, split="test").tasks
    with pytest.raises(UserError, match="threshold"):
        export(search_config.out, out=tmp_path / "model", min_sensitivity=0.9)
    page, *_ = write_report([search_config.out])
    assert all("anomaly task is untested" in path.read_text() for path in (page, tmp_path / "model" / "README.md"))


@pytest.mark.slow
def test_class_directories_are_scored_at_natural_prevalence(train_config: TrainConfig, tmp_path):
    for index in range(400):
        class_name = "normal" if index < 380 else "lesion"
        write_frame(tmp_path / "data" / class_name / f"{index}.png", finding=0 if index % 7 == 0 else None)
    config = replace(train_config, data=[tmp_path / "data"], budget="capsule_1M", out=tmp_path / "run", steps=30)
    front = train_recipe(config)
    for evaluation in (front.front[0].validation, front.front[0].test):
        assert evaluation.score == pytest.approx(evaluation.tasks["anomaly"].macro_f1)
    expected = metrics.f1_score([0] * 19 + [1], [0] * 20, average="macro")
    assert front.baselines[0].test.score == pytest.approx(expected)


@pytest.mark.parametrize("has_png_marker", [False, True])
def test_renamed_simulated_studies_are_still_simulated(tmp_path, has_png_marker):
    directory = simulate(tmp_path, studies=4, frames=40).parent.rename(tmp_path / "ward_7")
    if has_png_marker:
        (directory / "manifest.csv").write_text((directory / "manifest.csv").read_text().replace("sim0", "patient"))
        for study in directory.glob("sim0*"):
            study.rename(directory / study.name.replace("sim0", "patient"))
    else:  # as release 0.1.0 wrote them
        for path in directory.rglob("*.png"):
            Image.fromarray(np.asarray(Image.open(path))).save(path)
    assert load_frames([directory / "manifest.csv"]).simulated


def test_directory_name_does_not_mark_data_as_simulated(tmp_path):
    assert not load_frames([write_manifest(tmp_path / "simulated-v1")]).simulated
