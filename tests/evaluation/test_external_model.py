import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from nas.cost.budget import Budget, create_target_budget
from nas.cost.profile import profile
from nas.data import digests
from nas.data.frames import Frames
from nas.errors import UserError
from nas.experiment.rivals import load_external_model, score_external_model
from nas.run.records import Candidate
from nas.scoring.intervals import compare
from nas.scoring.records import Evaluation
from nas.scoring.scorer import Scorer
from nas.task import Task
from tests.helpers.evaluation_models import write_colour_classifier

LEAKAGE_MESSAGE = "trained or validated on the patients of"


def score_model(path, frames: Frames, *, budget=None, validation=None) -> Candidate:
    budget = budget or Budget()
    test = frames.split("test")
    scorer = Scorer.from_budget(frames.tasks, budget, ordered=frames.ordered)
    return score_external_model(
        load_external_model(path, test), validation or frames.split("val"), test, budget, scorer
    )


def test_export_reproduces_run_scores(exported: tuple[Path, Evaluation], frames):
    directory, expected = exported
    candidate = score_model(directory, frames)
    assert candidate.test.score == expected.score
    assert candidate.test.interval == expected.interval
    assert candidate.test.tasks == expected.tasks
    assert compare(candidate.test, expected).difference == 0
    assert "split_not_verified" not in [warning.code for warning in candidate.test.warnings]
    assert Candidate.model_validate_json(candidate.model_dump_json()) == candidate


def test_standalone_tflite_reproduces_run_scores(exported: tuple[Path, Evaluation], frames: Frames, tmp_path):
    directory, expected = exported
    path = shutil.copy(directory / "model.tflite", tmp_path / "model.tflite")
    candidate = score_model(path, frames)
    assert candidate.test.tasks == expected.tasks
    assert candidate.cost == profile(path, Budget(), tasks=frames.tasks).cost
    assert "split_not_verified" in [warning.code for warning in candidate.test.warnings]
    assert candidate.provenance_unknown


def test_standalone_onnx_reproduces_float_scores(exported: tuple[Path, Evaluation], frames: Frames, tmp_path):
    directory, expected = exported
    candidate = score_model(shutil.copy(directory / "model.onnx", tmp_path / "model.onnx"), frames)
    for name, result in expected.float_tasks.items():
        assert candidate.test.tasks[name].auroc == pytest.approx(result.auroc, abs=1e-9)
    assert candidate.cost.is_estimate
    assert candidate.cost.macs == pytest.approx(profile(directory, Budget(), tasks=frames.tasks).cost.macs, rel=0.01)


def test_export_is_costed_on_run_target(exported, frames: Frames):
    budget = create_target_budget("stm32l4r5_tflm")
    assert score_model(exported[0], frames, budget=budget).cost == profile(exported[0], budget, tasks=frames.tasks).cost


def test_leaked_test_patients_are_rejected(exported, frames: Frames):
    with pytest.raises(UserError, match=LEAKAGE_MESSAGE):
        load_external_model(exported[0], frames.split("val"))


def test_leakage_is_detected_in_subset_of_large_data_set(exported, frames: Frames, monkeypatch):
    monkeypatch.setattr(digests, "DECODE_LIMIT", len(frames) - 1)
    large = digests.add_digests(frames, skip_bad=False)
    assert (large.table["digest"] != frames.table["digest"]).all()
    with pytest.raises(UserError, match=LEAKAGE_MESSAGE):
        load_external_model(exported[0], large.split("val"))


def test_training_patients_are_excluded_from_validation(exported, frames: Frames):
    development = frames.take((frames.table["split"] != "test").to_numpy())
    assert score_model(exported[0], frames, validation=development).validation.frames == len(frames.split("val"))


def test_partial_model_is_compared_on_shared_tasks(exported: tuple[Path, Evaluation], frames: Frames, tmp_path):
    _, expected = exported
    path = write_colour_classifier(tmp_path / "red.onnx")
    candidate = score_model(path, frames)
    assert candidate.label == "red.onnx (anomaly only)"
    assert candidate.test.score == score_model(path, replace(frames, tasks=frames.tasks[1:])).test.score
    comparison = compare(expected, candidate.test)
    assert comparison.difference == pytest.approx(expected.tasks["anomaly"].score - candidate.test.score)
    assert comparison.interval.low <= comparison.difference <= comparison.interval.high
    assert compare(candidate.validation, score_model(exported[0], frames).validation) is not None


def test_model_without_shared_task_is_rejected(exported, frames: Frames):
    with pytest.raises(UserError, match="at least one of the run's tasks"):
        load_external_model(exported[0], replace(frames, tasks=(Task("site", ("a", "b")),)))
