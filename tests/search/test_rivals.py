import shutil
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
from click.testing import CliRunner

from nas.cli.main import main
from nas.errors import UserError
from nas.experiment.config import SearchConfig
from nas.export.folder import export
from nas.run.folder import Run
from nas.run.records import Candidate
from nas.scoring.intervals import compare
from nas.search.search import search
from tests.helpers.layouts import write_manifest
from tests.helpers.synthetic_search import TINY_SPACE

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def finished_config(tmp_path_factory) -> SearchConfig:
    """A finished search. Its parent directory has its best network as `model` and as `standalone.tflite`."""
    directory = tmp_path_factory.mktemp("rivals")
    (directory / "space.yaml").write_text(TINY_SPACE)
    settings = {"trials": 1, "steps": 4, "weights": "none", "workers": 0, "cpu": True, "folds": 1, "augment": "none"}
    data = [write_manifest(directory / "data")]
    config = SearchConfig(data=data, space=directory / "space.yaml", out=directory / "run", **settings)
    search(config)
    export(config.out, out=directory / "model")
    shutil.copy(directory / "model" / "model.tflite", directory / "standalone.tflite")
    return config


@pytest.fixture
def copied_config(finished_config: SearchConfig, tmp_path) -> SearchConfig:
    return replace(finished_config, out=shutil.copytree(finished_config.out, tmp_path / "run"))


@pytest.fixture
def report_arguments(finished_config: SearchConfig, copied_config: SearchConfig):
    return ["report", str(copied_config.out), "--rival", str(finished_config.out.parent / "standalone.tflite")]


def assert_matches_best_network(run: Run, rival: Candidate):
    best = run.pick("best")
    assert rival.cost.latency_ms == pytest.approx(best.cost.latency_ms)
    assert compare(rival.test, best.test).difference == 0
    assert rival.test.tasks["anomaly"].auroc == best.test.tasks["anomaly"].auroc
    assert compare(rival.validation, best.validation) is not None


def test_search_scores_and_stores_rivals(finished_config: SearchConfig, copied_config: SearchConfig):
    directory = finished_config.out.parent
    original = finished_config.run.read_front()
    front = search(replace(copied_config, rivals=[directory / "standalone.tflite", directory / "model"]))
    assert [(rival.id, rival.label) for rival in front.rivals] == [("rival1", "standalone.tflite"), ("rival2", "model")]
    for rival in front.rivals:
        assert_matches_best_network(copied_config.run, rival)
    assert (front.front, front.test_passes) == (original.front, original.test_passes)
    assert search(copied_config) == front
    with pytest.raises(UserError, match="'rival1'"):
        export(copied_config.out, pick="rival1", out=directory / "unused")


def test_invalid_rival_is_rejected_before_search(finished_config: SearchConfig, tmp_path):
    (tmp_path / "invalid.tflite").write_text("no model")
    arguments = ["search", "--budget", "capsule_1M", "--data", *finished_config.data, "--augment", "none"]
    arguments += ["--out", tmp_path / "run", "--rival", tmp_path / "invalid.tflite"]
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 2
    assert "invalid.tflite" in result.output
    assert not (tmp_path / "run").exists()


def test_report_rival_requires_run_data(copied_config: SearchConfig, report_arguments):
    assert "pass the run's --data" in CliRunner().invoke(main, report_arguments).output
    (data,) = copied_config.data
    other_data = data.with_name("other.csv")
    pd.read_csv(data)[:-1].to_csv(other_data, index=False)
    assert "not those of this data" in CliRunner().invoke(main, [*report_arguments, "--data", str(other_data)]).output
    assert not copied_config.run.read_front().rivals


def test_report_scores_rival_without_torch(copied_config: SearchConfig, report_arguments):
    code = "import sys; from nas.cli.main import main; main(standalone_mode=False); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, *report_arguments, "--data", *copied_config.data], check=True)
    (rival,) = copied_config.run.read_front().rivals
    assert_matches_best_network(copied_config.run, rival)
