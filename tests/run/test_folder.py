import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from nas.cost.cost import CountedCost
from nas.errors import UserError
from nas.messages import Message
from nas.run.folder import Run, get_default_run, lock_run_directory
from nas.run.outputs import HeldOutLabels
from nas.run.records import Front
from nas.scoring.objective import Objective
from nas.scoring.scorer import Scorer
from nas.space.space import load_space
from nas.task import PAPER_TASKS
from tests.helpers.run_records import make_candidate, make_front, make_settings
from tests.helpers.synthetic_studies import generate_labels, generate_logits, to_int8

LOCK_HOLDER_SCRIPT = """
import pathlib, sys
from nas.run.folder import lock_run_directory
with lock_run_directory(pathlib.Path(sys.argv[1])):
    print("locked", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def run(tmp_path) -> Run:
    run = Run(tmp_path / "run")
    run.write_front(make_front())
    return run


@pytest.fixture(scope="module")
def scored_front() -> Front:
    scorer = Scorer(Objective(PAPER_TASKS), ordered=True)
    labels = generate_labels(0)
    candidate = make_candidate("t017", 0, 10)
    float_logits = generate_logits(labels, 0)
    operating_point, validation = scorer.fit(labels, to_int8(float_logits), candidate.cost)
    test = scorer.evaluate(labels, to_int8(float_logits), float_logits, operating_point, candidate.cost)
    candidate = candidate.model_copy(update={"operating": operating_point, "validation": validation, "test": test})
    warning = Message("example", "a\n 1\n]", "secret.csv")  # its text resembles the lists that writing joins
    return make_front(
        front=[candidate], baselines=scorer.evaluate_baselines(labels, labels, labels), warnings=[warning]
    )


def test_run_can_be_moved(run: Run, scored_front: Front, tmp_path):
    training = {"augment": "photo", "teacher": "none"}
    settings = make_settings(space=load_space("mobilenetv3_small"), effort={"steps": 80}, training=training)
    run.write_front(scored_front)
    run.write_settings(settings)
    moved = Run(run.path.rename(tmp_path / "moved"))
    assert moved.read_front() == scored_front
    assert moved.read_settings() == settings


def test_front_json_has_documented_keys(run: Run, scored_front: Front):
    run.write_front(scored_front)
    stored = json.loads(run.front_path.read_text())
    assert (stored["format"], stored["simulated"], stored["looks"]) == (1, True, [])
    assert "secret.csv" in stored["notes"][0]
    [candidate] = stored["front"]
    assert {"params", "macs", "latency_ms", "sram_kib", "flash_kib", "energy_uj"} <= candidate["cost"].keys()
    assert {"accuracy", "macro_f1", "auroc"} <= candidate["test"]["tasks"]["anomaly"].keys()
    assert 0 < candidate["validation"]["score"] < 1
    assert 0 < candidate["test"]["float_score"] < 1


def test_real_names_are_only_in_private_directory(run: Run, scored_front: Front):
    [candidate] = scored_front.front
    studies = tuple(study.model_copy(update={"study": "secret patient"}) for study in candidate.test.worst_studies)
    candidate = candidate.model_copy(update={"test": candidate.test.model_copy(update={"worst_studies": studies})})
    data = scored_front.data.model_copy(update={"sources": ("secret.csv",)})
    front = scored_front.model_copy(update={"front": [candidate], "data": data})
    run.write_front(front)
    assert studies
    assert "secret" not in run.front_path.read_text()
    assert run.read_front() == front
    shutil.rmtree(run.private_directory)
    shared_front = run.read_front()
    assert "secret" not in shared_front.model_dump_json()
    assert shared_front.front[0].test.score == candidate.test.score


def test_labels_are_readable_without_private_directory(run: Run):
    labels = generate_labels(0)
    indices = range(len(labels.study_names))
    labels = replace(
        labels, study_names=tuple(f"secret {i}" for i in indices), devices=tuple(f"secret{i % 2}" for i in indices)
    )
    HeldOutLabels(labels, labels, "digest").write_file(run.labels_path)
    assert b"secret" not in run.labels_path.read_bytes()
    restored = HeldOutLabels.read_file(run.labels_path).test
    assert (restored.study_names, restored.devices) == (labels.study_names, labels.devices)
    shutil.rmtree(run.private_directory)
    anonymous = HeldOutLabels.read_file(run.labels_path).test
    assert (len(set(anonymous.study_names)), len(set(anonymous.devices))) == (len(indices), 2)
    assert anonymous.targets["organ"].tolist() == labels.targets["organ"].tolist()


def test_float_only_network_round_trips(run: Run):
    changes = {"architecture": None, "cost": CountedCost(params=5, macs=9)}
    candidate = make_candidate("fusecaps", 0.8, 1).model_copy(update=changes)
    run.write_front(make_front(front=[candidate]))
    assert run.pick() == candidate


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "reads format 1"),
        ('"front": [', '"front": ', "cannot read it as JSON"),
        ('"front": [', '"front": [3, ', r"front\.1"),
        ('"t001"', '"../../t001"', r"front\.1\.id"),
        ('"score": 0.6', '"score": NaN', r"front\.1\.validation\.score"),
    ],
)
def test_damaged_front_is_rejected(run: Run, old, new, message):
    run.front_path.write_text(run.front_path.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        run.read_front()


def test_missing_directory_is_rejected(tmp_path):
    with pytest.raises(UserError, match="no such directory"):
        Run(tmp_path / "missing").pick()


def test_other_directory_is_rejected(tmp_path):
    with pytest.raises(UserError, match="not a run directory"):
        Run(tmp_path).read_settings()


def test_unfinished_run_suggests_resuming(tmp_path):
    Run(tmp_path).write_settings(make_settings())
    with pytest.raises(UserError, match="resume"):
        Run(tmp_path).pick()


def test_opening_run_imports_no_heavy_library(run: Run):
    script = (
        "import pathlib, sys; from nas.run.folder import Run; Run(pathlib.Path(sys.argv[1])).pick(); "
        "print(*{'torch', 'pandas', 'ray'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, run.path], text=True).strip() == ""


def test_default_run_is_named_after_data(tmp_path):
    manifest = tmp_path / "my studies" / "manifest.csv"
    manifest.parent.mkdir()
    manifest.touch()
    assert get_default_run("a", []).path.as_posix() == "reports/a-simulated"
    assert get_default_run("a", [manifest], "seed2").path.as_posix() == "reports/a-my_studies-seed2"


def test_lock_excludes_other_process_until_it_dies(tmp_path):
    run_directory = tmp_path / "new" / "run"
    command = [sys.executable, "-c", LOCK_HOLDER_SCRIPT, run_directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline().strip() == b"locked"
        with pytest.raises(UserError, match=r"another nas command.*--out"), lock_run_directory(run_directory):
            pass
        holder.kill()
    with lock_run_directory(run_directory):
        assert run_directory.is_dir()


def test_lock_is_not_reentrant_and_is_released_on_error(tmp_path):
    with pytest.raises(UserError), lock_run_directory(tmp_path), lock_run_directory(tmp_path):
        pass
    with lock_run_directory(tmp_path):
        pass
