"""The complete search on tiny data sets, in this process and from random weights."""

import csv
import json
import logging
import os
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import save_file
from sklearn.metrics import roc_auc_score

from nas.cli.main import main
from nas.data.frames import Frames
from nas.data.load import load_frames
from nas.errors import UserError
from nas.experiment import experiment, jobs
from nas.experiment.config import SearchConfig
from nas.export.folder import export
from nas.export.predict import predict
from nas.messages import Message
from nas.model.network import Network
from nas.model.pretrained import get_pretrained_architecture
from nas.model.storage import module_to_safetensors, read_tensors
from nas.progress import SILENT
from nas.report.comparisons import select_alternatives
from nas.report.write import write_report
from nas.run.log import Trial, TrialLog
from nas.run.pareto import pick_candidate
from nas.run.records import Front, RunSettings
from nas.scoring.intervals import estimate_score_noise
from nas.search import candidates, pretraining
from nas.search import search as search_module
from nas.search.planning import compute_baselines
from nas.search.preparation import create_search_experiment, prepare_session
from nas.search.progress import Progress
from nas.search.search import Request, search
from nas.search.workers import InlineWorkers
from nas.settings import locate_settings
from nas.space.lowering import lower
from nas.training.batches import FrameDataset
from nas.training.inference import read_teacher_cache
from nas.training.probe import LinearProbeBaseline
from tests.helpers.layouts import LAYOUTS, get_finding, write_frame, write_manifest
from tests.helpers.synthetic_search import TINY_SPACE, summarise_trials


class StageRecorder(Progress):
    """Records the stages, and interrupts the search at `interrupt_at`, a stage and its count."""

    def __init__(self, interrupt_at=None):
        self.stages = set()
        self.interrupt_at = interrupt_at

    def advance(self, stage, done, total):
        self.stages.add(stage)
        if (stage, done) == self.interrupt_at:
            raise KeyboardInterrupt


def interrupt_search(config: SearchConfig, stage, done):
    with pytest.raises(KeyboardInterrupt):
        search(config, progress=StageRecorder((stage, done)))


def patch_function(monkeypatch, owner, function, replacement):
    monkeypatch.setattr(owner, function.__name__, replacement)


def write_budget(directory, text) -> Path:
    (directory / "budget.yaml").write_text(text)
    return directory / "budget.yaml"


def write_space(directory, text) -> Path:
    (directory / "space.yaml").write_text(text)
    return directory / "space.yaml"


def read_trials(config: SearchConfig) -> list[Trial]:
    return TrialLog(config.run.path).read_trials()


def resolve_settings(config: SearchConfig) -> RunSettings:
    return create_search_experiment(config, SILENT).settings


def find_warnings(front: Front, code) -> list[Message]:
    return [warning for warning in front.warnings if warning.code == code]


@pytest.fixture(scope="module", autouse=True)
def skip_reports():
    """A report takes longer than these searches, so only the command's test writes one."""

    def write_default_report(runs):
        return write_report(runs) if runs[0].parent.name == "reports" else []

    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_function(monkeypatch, experiment, write_report, write_default_report)
        yield


@pytest.fixture(scope="module")
def config(tmp_path_factory) -> SearchConfig:
    """The search whose result is `front`."""
    directory = tmp_path_factory.mktemp("search")
    options = {"trials": 4, "steps": 16, "weights": "none", "workers": 0, "cpu": True, "folds": 1}
    data = [write_manifest(directory / "data")]
    space = write_space(directory, TINY_SPACE)
    return Request(budget="capsule_1M", data=data, space=space, out=directory / "run", **options)


@pytest.fixture(scope="module")
def front(config: SearchConfig) -> Front:
    return search(config)


@pytest.fixture
def new_config(config: SearchConfig, tmp_path) -> SearchConfig:
    """The same search, in a new run directory."""
    return replace(config, out=tmp_path / "run")


@pytest.fixture
def minimal_config(new_config: SearchConfig, tmp_path) -> SearchConfig:
    """A search with one parent, one trial, and a budget that excludes the unpruned baselines, which are slow."""
    space = write_space(tmp_path, TINY_SPACE.replace("[32, 48]", "32"))
    budget = write_budget(tmp_path, "max_params: 9k")
    return replace(new_config, space=space, budget=budget, trials=1, steps=2, augment="none")


@pytest.fixture
def copied_config(config: SearchConfig, front, tmp_path) -> SearchConfig:
    """The same search, in a copy of its finished run directory."""
    return replace(config, out=shutil.copytree(config.out, tmp_path / "copy"))


@pytest.fixture
def from_config(config: SearchConfig, front, tmp_path) -> SearchConfig:
    """The same search, in a new run directory, with `--from` the finished one."""
    return replace(config, out=tmp_path / "run", source=config.out)


def test_warm_start_keeps_trial_ids(config: SearchConfig, from_config: SearchConfig):
    experiment = create_search_experiment(replace(from_config, steps=2), SILENT)
    with experiment.open_run():
        prepare_session(experiment, InlineWorkers(), None)
    assert find_warnings(experiment.settings, "source_warm_start")
    trial_ids = from_config.run.read_settings().trial_ids
    trials = TrialLog(config.run.path).read_trials()
    assert [trial_ids.get_id(0, trial.architecture) for trial in trials] == [trial.id for trial in trials]
    assert trial_ids.offset == len(trials)


def test_front_is_stored_without_paths(config: SearchConfig, front):
    text = config.run.front_path.read_text()
    stored = json.loads(text)
    assert (stored["format"], stored["simulated"]) == (1, False)
    assert str(config.run.path.parent) not in text


def test_front_satisfies_budget(front: Front):
    assert not any(candidate.over_budget for candidate in (*front.front, front.fine_tuning_baseline))


def test_front_is_sorted_and_non_dominated(config: SearchConfig, front):
    points = json.loads(config.run.front_path.read_text())["front"]
    latencies = [point["cost"]["latency_ms"] for point in points]
    scores = [point["validation"]["score"] for point in points]
    assert len(latencies) > 1
    assert latencies == sorted(set(latencies))
    assert all(score >= max(scores[: index + 1]) - estimate_score_noise(1) for index, score in enumerate(scores))


def test_only_front_and_baselines_are_tested(front: Front):
    assert all(point.test.decoded and point.test.viterbi_organ for point in front.front)
    assert all(finalist.test is None for finalist in front.finalists if not finalist.unpruned)
    assert front.fine_tuning_baseline.test
    [test_pass] = front.test_passes
    assert set(test_pass.ids) == {"plain32", "plain", *(point.id for point in front.front)}


def test_csv_lists_all_trials(config: SearchConfig, front):
    with (config.run.path / "trials.csv").open() as file:
        assert [row["id"] for row in csv.DictReader(file)] == ["t000", "t001", "t002", "t003"]


def test_scaling_baselines_are_unpruned_at_each_resolution(config: SearchConfig, front: Front):
    stored = json.loads(config.run.front_path.read_text())["scaling_baselines"]
    resolutions = [(baseline["id"], baseline["architecture"]["resolution"]) for baseline in stored]
    assert resolutions == [("plain32", 32), ("plain", 48)]
    model = timm.create_model("mobilenetv3_small_100")
    trunk = torch.nn.Sequential(model.conv_stem, model.bn1, model.blocks)
    trunk_params = sum(parameter.numel() for parameter in trunk.parameters())
    for baseline in front.scaling_baselines:
        assert baseline.cost.params == trunk_params + (576 + 1) * (5 + 2)
        assert baseline.test.score is not None


@pytest.mark.parametrize(("limit", "resolution"), [("max_params: 1M", 48), ("max_macs: 2M", 32)])
def test_plain_is_unpruned_at_highest_feasible_resolution(new_config: SearchConfig, tmp_path, limit, resolution):
    settings = resolve_settings(replace(new_config, budget=write_budget(tmp_path, limit), augment="none"))
    plain = compute_baselines(settings)["plain"]
    assert plain.resolution == resolution
    assert lower(plain, settings.tasks).params == 931_047


def test_summary_compares_front_with_plain(front: Front):
    best = pick_candidate(front)
    assert front.fine_tuning_baseline in [best, *select_alternatives(front, best)]


def test_exported_onnx_reproduces_float_auroc(config: SearchConfig, front, tmp_path):
    best = export(config.out, out=tmp_path / "export").candidate
    session = onnxruntime.InferenceSession(tmp_path / "export" / "model.onnx")
    frames = load_frames(config.data).split("test")
    size = (best.architecture.resolution, best.architecture.resolution)
    pixels = np.stack([np.asarray(Image.open(path).resize(size, Image.BILINEAR)) for path in frames.table["path"]])
    [logits] = session.run(["anomaly"], {"input": pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255})
    auroc = roc_auc_score(frames.labels("anomaly"), logits[:, 1] - logits[:, 0])
    assert auroc == pytest.approx(best.test.float_tasks["anomaly"].auroc, abs=1e-3)


def test_finished_run_needs_no_workers(copied_config: SearchConfig, front, monkeypatch):
    monkeypatch.delattr(search_module, "open_workers")
    recorder = StageRecorder()
    assert search(copied_config, progress=recorder) == front
    assert recorder.stages.isdisjoint({"Caching train frames", "Parents", "Trials", "Finalists", "Testing"})


def list_files(directory):
    return {path.relative_to(directory) for path in directory.rglob("*")}


@pytest.mark.slow
@pytest.mark.parametrize("use_source", [False, True])
def test_crash_at_each_write_gives_same_run(config: SearchConfig, front, tmp_path, use_source):
    """Each attempt crashes in the first write that no earlier attempt reached, and leaves that file truncated."""
    reference_config = replace(config, out=tmp_path / "reference", source=config.out if use_source else None)
    crashing_config = replace(reference_config, out=tmp_path / "run")
    crashed_writes = set()
    fsync = os.fsync

    def crash_on_new_write(descriptor):
        path = Path(f"/proc/self/fd/{descriptor}").readlink()
        write = (path, len(path.read_bytes().splitlines()) if path.suffix == ".jsonl" else None)
        if write in crashed_writes or not path.is_relative_to(crashing_config.out):
            return fsync(descriptor)
        crashed_writes.add(write)
        os.ftruncate(descriptor, path.stat().st_size - 9)
        if path.suffix == ".partial":
            shutil.copy(path, path.with_suffix("").with_suffix(".1.partial"))
        raise KeyboardInterrupt

    resumed_front = None
    while resumed_front is None:
        with patch("os.fsync", crash_on_new_write), suppress(KeyboardInterrupt):
            resumed_front = search(crashing_config)
    assert len(crashed_writes) >= 13
    assert resumed_front == search(reference_config)
    assert list_files(crashing_config.out) == list_files(reference_config.out)
    assert summarise_trials(read_trials(crashing_config)) == summarise_trials(read_trials(reference_config))


@pytest.mark.slow
def test_interrupted_search_gives_same_front(new_config: SearchConfig, front):
    interrupt_search(new_config, "Parents", 0)
    interrupt_search(new_config, "Trials", 2)
    interrupt_search(new_config, "Finalists", 2)
    recorder = StageRecorder()
    assert search(new_config, progress=recorder) == front
    assert "Trials" not in recorder.stages


def test_extended_run_tests_only_new_points(copied_config: SearchConfig, front: Front):
    original_trials = read_trials(copied_config)
    extended = search(replace(copied_config, trials=7))
    assert read_trials(copied_config)[:4] == original_trials
    assert len(read_trials(copied_config)) == 7
    tested_ids = [network_id for test_pass in extended.test_passes for network_id in test_pass.ids]
    assert len(tested_ids) == len(set(tested_ids))
    assert extended.test_passes[0] == front.test_passes[0]
    assert all(point.test for point in extended.front)


def test_changed_settings_are_rejected_by_name(copied_config: SearchConfig, tmp_path):
    budget_text = locate_settings("budget", "capsule_1M").read_text().replace("max_macs: 64M", "max_macs: 9M")
    changes = {
        r"budget\.max_macs.*64000000.*9000000": {"budget": write_budget(tmp_path, budget_text)},
        r"space\.stages\.2\.width": {"space": write_space(tmp_path, TINY_SPACE.replace("[8, 16, 24]", "[8, 16]"))},
        "data differ": {"data": [write_manifest(tmp_path / "data", studies=7)]},
        "seed.*0.*1": {"seed": 1},
    }
    for pattern, change in changes.items():
        with pytest.raises(UserError, match=f"{pattern}.*--from"):
            search(replace(copied_config, **change))


def test_edited_capsule_is_rejected(new_config: SearchConfig, tmp_path):
    capsule_path = Path(shutil.copy(locate_settings("capsule", "research_capsule"), tmp_path / "custom.yaml"))
    config = replace(new_config, budget=write_budget(tmp_path, "capsule: custom.yaml"))
    interrupt_search(config, "Parents", 0)
    capsule_path.write_text(re.sub(r"(?m)^battery_j:.*", "battery_j: 7", capsule_path.read_text()))
    with pytest.raises(UserError, match=r"capsule\.battery_j.* 7"):
        search(config)


def test_from_recomputes_costs_without_training(from_config: SearchConfig, front: Front, tmp_path):
    recorder = StageRecorder()
    slower = search(replace(from_config, budget=write_budget(tmp_path, "target: stm32l4r5_tflm")), progress=recorder)
    assert recorder.stages.isdisjoint({"Parents", "Trials", "Finalists"})
    assert find_warnings(slower, "source_reused")
    originals = {candidate.id: candidate for candidate in front.candidates}
    assert {candidate.id for candidate in slower.candidates} == originals.keys()
    for candidate in slower.candidates:
        assert candidate.validation.score == originals[candidate.id].validation.score
        assert candidate.cost.latency_ms > 3 * originals[candidate.id].cost.latency_ms


def test_from_drops_trials_over_tighter_budget(config: SearchConfig, from_config: SearchConfig, tmp_path):
    limit = max(trial.cost.params for trial in read_trials(config)) - 1
    smaller = search(replace(from_config, budget=write_budget(tmp_path, f"max_params: {limit}")))
    trials = read_trials(from_config)
    assert len({trial.architecture for trial in trials}) == 4
    assert all(network.cost.params <= limit for network in (*trials, *smaller.front, *smaller.finalists))
    kept = {trial.id: trial.architecture for trial in read_trials(config) if trial.cost.params <= limit}
    assert kept and kept.items() <= {trial.id: trial.architecture for trial in trials}.items()
    assert [trial.id for trial in trials[len(kept) :]] == ["t004", "t005", "t006"][: 4 - len(kept)]


def test_from_adds_trials_for_looser_limits(from_config: SearchConfig, tmp_path):
    config = replace(from_config, trials=None)
    assert resolve_settings(config).trials == 4
    assert resolve_settings(replace(config, budget=write_budget(tmp_path, "max_params: 2M"))).trials == 28


def test_from_with_wider_space_starts_from_source_parent(config: SearchConfig, from_config: SearchConfig, tmp_path):
    space = TINY_SPACE.replace("stem: {width: 8, activation: relu}", "stem: {width: 8, activation: [relu, hswish]}")
    interrupt_search(replace(from_config, space=write_space(tmp_path, space)), "Parents", 0)
    *_, parent_path = config.run.find_parents().values()
    torch.testing.assert_close(
        read_tensors(from_config.run.get_initial_weights_path(jobs.INITIAL_WEIGHTS_KEY)), read_tensors(parent_path)
    )


def test_from_rejects_testing_on_training_patients(from_config: SearchConfig, tmp_path):
    table = load_frames(from_config.data).table
    swapped_splits = table["split"].map({"train": "test", "test": "train", "val": "val"})
    table = table.assign(split=swapped_splits, anomaly=table["label:anomaly"])
    table[["path", "study", "split", "anomaly"]].to_csv(tmp_path / "swapped.csv", index=False)
    with pytest.raises(UserError, match=r"p\d.*trained or validated on"):
        search(replace(from_config, data=[tmp_path / "swapped.csv"]))


def get_study_splits(frames: Frames):
    return dict(zip(frames.table["study"], frames.table["split"], strict=True))


@pytest.mark.slow
def test_added_patients_do_not_move_existing_splits(
    config: SearchConfig, front, minimal_config: SearchConfig, tmp_path
):
    grown_config = replace(minimal_config, source=config.out, data=[write_manifest(tmp_path / "data", studies=17)])
    old_splits = get_study_splits(load_frames(config.data))
    independent_splits = get_study_splits(load_frames(grown_config.data))
    assert any(split == "train" and independent_splits[study] == "test" for study, split in old_splits.items())

    grown_front = search(grown_config)
    new_splits = get_study_splits(create_search_experiment(grown_config, SILENT).dataset.frames)
    assert old_splits.items() < new_splits.items()
    assert {new_splits[study] for study in new_splits.keys() - old_splits} == set(old_splits.values())
    assert search(replace(grown_config, source=None)).front == grown_front.front

    for run_directory in (config.out, grown_config.out):
        export(run_directory, pick="cheapest", out=tmp_path / "model")
        predicted_studies = predict(tmp_path / "model", grown_config.data, split="test").table["study"]
        assert set(predicted_studies) == {study for study, split in new_splits.items() if split == "test"}


def test_exhausted_space_gives_warning(minimal_config: SearchConfig, tmp_path):
    space = TINY_SPACE.replace("[8, 16, 24], depth: [1, 2]", "8, depth: 1").replace("[relu, hswish]", "relu")
    space = space.replace("[16, 32]", "16").replace("[linear, projection]", "linear")
    front = search(replace(minimal_config, space=write_space(tmp_path, space), standalone=True, trials=4))
    assert find_warnings(front, "space_exhausted")
    assert len(read_trials(minimal_config)) == 2
    assert not minimal_config.run.find_parents()


@pytest.mark.slow
def test_expired_time_limit_still_gives_front(new_config: SearchConfig):
    front = search(replace(new_config, trials=None, steps=100_000, seconds=0.01))
    assert front.front
    assert find_warnings(front, "trials_time_limited")
    assert any("48 px at step 1 of 100,000" in warning.text for warning in find_warnings(front, "parent_time_limited"))
    assert "plain" in find_warnings(front, "finalists_skipped")[0].text


@pytest.mark.slow
def test_time_limited_search_resumes_and_extends(minimal_config: SearchConfig):
    config = replace(minimal_config, trials=None, seconds=0.01)
    interrupt_search(config, "Trials", 1)
    assert search(config).front
    assert search(replace(config, trials=3, seconds=None)).fine_tuning_baseline
    assert len(read_trials(config)) == 3


def test_long_time_limit_raises_default_steps_and_trials(minimal_config: SearchConfig, tmp_path):
    def plan_search(name, *, seconds=None, steps=None, trials=None):
        planned_config = replace(minimal_config, out=tmp_path / name, seconds=seconds, steps=steps, trials=trials)
        interrupt_search(planned_config, "Parents", 0)
        settings = json.loads(planned_config.run.settings_path.read_text())
        return settings["effort"]["steps"], settings["trials"]

    steps, trials = plan_search("default")
    assert plan_search("long", seconds=10**7) == (10 * steps, 1000)
    assert plan_search("explicit", seconds=10**7, steps=steps, trials=trials) == (steps, trials)


def test_failed_finalist_is_retried_once(copied_config: SearchConfig, front: Front, monkeypatch):
    for network_id in ("plain32", "t001"):
        copied_config.run.weights(network_id).unlink()
    copied_config.run.front_path.unlink()
    attempted_ids = []

    def train_with_memory_errors(context, files, job: jobs.TrainingJob):
        attempted_ids.append(job.id)
        if job.id == "plain32" or (job.id == "t001" and attempted_ids.count(job.id) == 1):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return jobs.train_finalist(context, files, job)

    patch_function(monkeypatch, candidates, jobs.train_finalist, train_with_memory_errors)
    retried = search(copied_config)
    expected = {candidate.id: candidate.validation for candidate in front.candidates if candidate.id != "plain32"}
    assert {candidate.id: candidate.validation for candidate in retried.candidates} == expected
    assert attempted_ids.count("plain32") == attempted_ids.count("t001") == 2
    [warning] = find_warnings(retried, "finalist_failed")
    assert (warning.subject, warning.private_details) == ("plain32", "OutOfMemoryError: CUDA out of memory")
    assert "CUDA" not in warning.text


@pytest.mark.slow
def test_standalone_finalist_recovers_at_lower_rate(new_config: SearchConfig, tmp_path, monkeypatch):
    train_network = jobs.train_network
    learning_rates = []

    def train_and_corrupt_once(context, files, job: jobs.TrainingJob, *arguments):
        if job.id != "t000":
            job = replace(job, schedule=replace(job.schedule, steps=2))
        network, float_weights = train_network(context, files, job, *arguments)
        if job.id == "t000":
            learning_rates.append(job.schedule.learning_rate)
            if len(learning_rates) == 1:
                network.layers["stem"].weight.data.zero_()
        return network, float_weights

    patch_function(monkeypatch, jobs, train_network, train_and_corrupt_once)
    budget = write_budget(tmp_path, "max_params: 9k")
    # These organs are flat colours, which the colour jitter of `capsule` would confuse.
    front = search(replace(new_config, trials=1, steps=200, augment="photo", standalone=True, budget=budget))
    [finalist] = [candidate for candidate in front.candidates if candidate.id == "t000"]
    assert finalist.validation.tasks["anomaly"].auroc > 0.9
    assert learning_rates[1] < learning_rates[0]
    assert "t000" in [warning.subject for warning in find_warnings(front, "retrained_at_lower_rate")]


def test_failed_parent_stops_search_with_its_error(new_config: SearchConfig, monkeypatch):
    patch_function(
        monkeypatch, pretraining, pretraining.build_network, lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    with pytest.raises(UserError, match=r"parent for up to 32 px failed: .*allocate memory"):
        search(new_config)
    with pytest.raises(UserError, match=r"effort\.steps.* 16") as error:
        search(replace(new_config, steps=8))
    assert "--from" not in str(error.value)  # the run has no parent to reuse


@pytest.fixture(scope="module")
def teacher_config(config: SearchConfig, tmp_path_factory) -> SearchConfig:
    """A search with a teacher of random weights, and unlabelled frames."""
    directory = tmp_path_factory.mktemp("teacher")
    weights_path = directory / "large.safetensors"
    save_file(timm.create_model("mobilenetv3_large_100").state_dict(), weights_path)
    for number in range(40):
        write_frame(directory / "unlabelled" / f"frame{number}.png", finding=get_finding(number))
    unlabelled = [directory / "unlabelled"]
    return replace(config, out=directory / "run", teacher=str(weights_path), unlabelled=unlabelled, trials=2)


@pytest.fixture(scope="module")
def distillation(teacher_config: SearchConfig) -> tuple[Front, list[bool]]:
    """The front of `teacher_config`, and for each of its trainings whether it had teacher logits."""
    has_logits = []
    fit_network = jobs.fit_network

    def record_training(model, loss, examples: FrameDataset, *arguments, **options):
        has_logits.append(examples.teacher_cache is not None)
        return fit_network(model, loss, examples, *arguments, **options)

    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_function(monkeypatch, LinearProbeBaseline, LinearProbeBaseline.compute_auroc_margin, lambda *_: 1)
        patch_function(monkeypatch, jobs, fit_network, record_training)
        return search(teacher_config), has_logits


@pytest.mark.slow
def test_timm_teacher_labels_the_crops(config: SearchConfig, tmp_path):
    timm_config = replace(config, out=tmp_path / "run", teacher="timm:resnet18.a1_in1k", trials=1)
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_function(monkeypatch, LinearProbeBaseline, LinearProbeBaseline.compute_auroc_margin, lambda *_: 1)
        front = search(timm_config)
    assert timm_config.run.read_settings().search.teacher == "timm:resnet18.a1_in1k"
    logits = read_teacher_cache(timm_config.run.teacher_logits_path).logits
    assert logits.shape[1] == sum(len(task.classes) for task in front.tasks)
    assert logits.std(0).min() > 0


def test_all_students_use_teacher_logits(distillation):
    _, has_logits = distillation
    assert has_logits == [False] + [True] * 6  # the teacher; two each of trials, finalists and baselines


def test_teacher_labels_unlabelled_frames(teacher_config: SearchConfig, distillation: tuple[Front, list[bool]]):
    front, _ = distillation
    labelled_count = front.data.splits["train"].frames
    unlabelled_fraction = (read_teacher_cache(teacher_config.run.teacher_logits_path).rows >= labelled_count).mean()
    assert unlabelled_fraction == pytest.approx(40 / (40 + labelled_count), abs=0.03)
    assert "40 of 40" in find_warnings(front, "unlabelled_sampled")[0].text


def test_resuming_and_from_reuse_teacher(teacher_config: SearchConfig, distillation, tmp_path):
    front, _ = distillation
    recorder = StageRecorder()
    assert search(replace(teacher_config, teacher=None), progress=recorder) == front
    from_config = replace(teacher_config, out=tmp_path / "run", source=teacher_config.out)
    assert search(from_config, progress=recorder).front == front.front
    assert recorder.stages.isdisjoint({"Teacher", "Trials", "Finalists"})


def test_resuming_requires_same_unlabelled_frames(teacher_config: SearchConfig, distillation):
    with pytest.raises(UserError, match=r"training\.unlabelled"):
        search(replace(teacher_config, unlabelled=()))


@pytest.mark.slow
def test_unconverged_teacher_is_not_used(teacher_config: SearchConfig, minimal_config: SearchConfig, monkeypatch):
    patch_function(
        monkeypatch,
        LinearProbeBaseline,
        LinearProbeBaseline.compute_auroc_margin,
        lambda _, network: -1 if network.graph.params > 4e6 else 1,
    )
    config = replace(minimal_config, teacher=teacher_config.teacher, unlabelled=teacher_config.unlabelled)
    assert find_warnings(search(config), "teacher_not_converged")
    assert not config.run.teacher_logits_path.exists()


def test_unlabelled_frames_require_teacher(teacher_config: SearchConfig, tmp_path):
    with pytest.raises(UserError, match=r"--unlabelled.*--teacher"):
        search(replace(teacher_config, out=tmp_path / "run", teacher="none"))


def test_legacy_run_without_later_keys_and_files_extends(copied_config: SearchConfig):
    run = copied_config.run
    settings = json.loads(run.settings_path.read_text())
    del settings["training"]["teacher"], settings["training"]["augment"], settings["capsule"]
    run.settings_path.write_text(json.dumps(settings))
    run.get_initial_weights_path("pretrained").unlink()
    run.journal_path.unlink()
    assert search(replace(copied_config, trials=5)).front
    assert len(read_trials(copied_config)) == 5
    assert run.read_settings().capsule


@pytest.mark.parametrize("is_source", [False, True], ids=["extended", "from"])
@pytest.mark.slow
def test_legacy_supernet_run_continues(copied_config: SearchConfig, front: Front, tmp_path, is_source):
    run = copied_config.run
    for path in run.find_parents().values():
        path.replace(run.supernet_path)
    run.get_initial_weights_path(jobs.INITIAL_WEIGHTS_KEY).unlink()
    config = replace(copied_config, trials=5)
    if is_source:
        config = replace(config, source=run.path, out=tmp_path / "run")
    extended = search(config)
    assert read_trials(config)[:4] == read_trials(copied_config)[:4]
    assert len(read_trials(config)) == 5
    assert config.run.find_parents()
    assert {candidate.id for candidate in front.candidates} <= {candidate.id for candidate in extended.candidates}


def test_legacy_plain_with_hidden_layer_is_retrained(copied_config: SearchConfig, front: Front):
    copied_config.run.front_path.unlink()
    network = Network(lower(get_pretrained_architecture("small"), front.tasks))
    copied_config.run.weights("plain").write_bytes(module_to_safetensors(network))
    assert search(copied_config) == front


@pytest.mark.parametrize("layout", LAYOUTS)
def test_search_supports_layout(minimal_config: SearchConfig, layout, tmp_path):
    """Parents read the same cached pixels as trials, so only one layout trains one."""
    data = [LAYOUTS[layout](tmp_path / "data")]
    front = search(replace(minimal_config, data=data, augment=None, standalone=layout != "manifest"))
    has_organs = layout in ("manifest", "galar", "rhode_island")
    assert front.front[0].test.decoded == has_organs
    assert bool(find_warnings(front, "not_decoded")) != has_organs


def test_run_stores_sampler(minimal_config: SearchConfig):
    interrupt_search(replace(minimal_config, sampler="random"), "Parents", 0)
    assert resolve_settings(minimal_config).sampler == "random"


def test_stage_durations_are_logged(minimal_config: SearchConfig, caplog):
    with caplog.at_level(logging.INFO, "nas.search"):
        search(minimal_config)
    stages = [record.args[0] for record in caplog.records if record.name == "nas.search.time_budget"]
    assert stages == ["configure", "prepare", "teacher", "parents", "trials", "finalists", "score"]


@pytest.mark.parametrize(
    ("options", "pattern"), [({"sampler": "tp"}, "'tpe'"), ({"epochs": 3}, "epochs"), ({"callbacks": [1]}, "callbacks")]
)
def test_invalid_options_are_rejected(tmp_path, options, pattern):
    with pytest.raises(UserError, match=pattern):
        search(Request(out=tmp_path / "run", workers=0, **options))


def test_directory_with_other_files_is_rejected(config: SearchConfig, tmp_path):
    (tmp_path / "trials.csv").write_text("user data")
    with pytest.raises(UserError, match="--out"):
        search(replace(config, out=tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["trials.csv"]


def test_command_writes_default_run_directory(minimal_config: SearchConfig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [data] = minimal_config.data
    command = f"search --budget capsule_1M --data {data} --space {minimal_config.space} --trials 2 --steps 2"
    result = CliRunner().invoke(main, [*command.split(), "--weights", "none", "--workers", "0", "--weighting", "equal"])
    assert result.exit_code == 0, result.output
    directory = tmp_path / "reports" / "capsule_1M-data-space"
    assert {"front.json", "trials.csv", "pareto.png", "report.html"} <= {path.name for path in directory.iterdir()}
    assert json.loads((directory / "settings.json").read_text())["training"]["loss"]["weighting"] == "equal"
    assert "reports/capsule_1M-data-space/report.html" in result.output


def test_infeasible_budget_exits_2_before_reading_data(tmp_path):
    budget = write_budget(tmp_path, "max_params: 100")
    arguments = ["search", "--budget", str(budget), "--data", "absent", "--out", str(tmp_path / "run")]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 2
    assert "max_params is 100, and the smallest" in result.output
    assert not (tmp_path / "run").exists()
