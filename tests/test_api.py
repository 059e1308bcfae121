"""The top-level functions, their results, and the example notebook."""

import json
import logging
import os
import subprocess
import sys
from annotationlib import Format
from inspect import signature
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
import yaml
from nbclient import NotebookClient
from PIL import Image

import nas
from nas import api
from nas.cost.budget import Budget
from nas.data.options import DataOptions
from nas.evaluation.evaluate import evaluate
from nas.evaluation.options import ModelOptions
from nas.experiment.config import SearchConfig, TrainConfig
from nas.experiment.options import list_options, list_record_options
from nas.export.folder import export
from nas.export.predict import predict
from nas.host import isolate_host
from nas.run.folder import Run
from nas.search import search as search_module
from tests.helpers.layouts import write_manifest
from tests.helpers.recipes import TINY_ARCHITECTURE
from tests.helpers.synthetic_search import TINY_SPACE

ROOT = Path(__file__).parents[1]
STORED_RUN = ROOT / "tests" / "stored" / "cf8762a"
STORED_EXPORT = ROOT / "tests" / "stored" / "exports" / "cf8762a"
# Run before and after the code under test. The loggers exist before their libraries are imported.
SNAPSHOT_CODE = """
import logging, os
def take_snapshot():
    return dict(os.environ), {name: logging.getLogger(name).level for name in ("", "nas", "optuna", "torch.onnx")}
"""


def read_manifest(directory: Path) -> pd.DataFrame:
    table = pd.read_csv(write_manifest(directory))
    return table.assign(path=[directory / path for path in table["path"]])


def list_parameters(function) -> set[str]:
    return set(signature(function, annotation_format=Format.STRING).parameters)


def test_import_loads_no_library_and_changes_no_state():
    code = f"""{SNAPSHOT_CODE}
import sys
before = take_snapshot()
import nas
from nas import evaluate_models, export_model, load_run, predict_frames, run_search, train_model
assert take_snapshot() == before
assert not sys.modules.keys() & {{"numpy", "pandas", "torch"}}
assert "run_search" in dir(nas) and not hasattr(nas, "missing")
"""
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    subprocess.run([sys.executable, "-c", code], check=True, env=environment, cwd=ROOT)


def test_host_state_is_restored_after_an_error(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY")
    logger = logging.getLogger("host")
    environment = dict(os.environ)
    with pytest.raises(KeyboardInterrupt), isolate_host():
        assert (os.environ["ORT_DISABLE_TELEMETRY"], os.environ["HF_HUB_DISABLE_TELEMETRY"]) == ("1", "1")
        os.environ["SET_BY_A_LIBRARY"] = "1"
        logger.setLevel(logging.CRITICAL)
        raise KeyboardInterrupt
    assert (dict(os.environ), logger.level) == (environment, logging.NOTSET)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (api.SearchArguments, {*list_options(SearchConfig), "time"} - {"budget", "data", "out"}),
        (api.TrainArguments, set(list_options(TrainConfig)) - {"recipe", "budget", "data", "out"}),
        (api.ModelArguments, {*list_record_options(DataOptions), *list_record_options(ModelOptions)}),
    ],
)
def test_keyword_types_cover_every_option(arguments, expected):
    assert arguments.__optional_keys__ == expected


@pytest.mark.parametrize(
    ("function", "implementation"),
    [(api.export_model, export), (api.evaluate_models, evaluate), (api.predict_frames, predict)],
)
def test_function_has_every_parameter_of_its_implementation(function, implementation):
    assert list_parameters(implementation) - {"model_options"} <= list_parameters(function) | {"progress"}


def test_front_has_short_repr():
    front = nas.load_run(str(ROOT / "reports" / "example"))
    for text in (repr(front), str(front), repr(front.front), repr(front.front[0].test), front._repr_html_()):
        assert len(text) < 6000
    assert all(candidate.id in repr(front) for candidate in front.front)


def test_dataframe_has_stored_values():
    stored = json.loads((STORED_RUN / "front.json").read_bytes())
    front = nas.load_run(STORED_RUN)
    assert front.to_dataframe()[["id", "test_score", "latency_ms"]].values.tolist() == [
        [point["id"], point["test"]["score"], point["cost"]["latency_ms"]] for point in stored["front"]
    ]
    other_ids = [point["id"] for group in ("finalists", "references") for point in stored[group]]
    assert front.to_dataframe(include_all=True).query("role != 'front'")["id"].tolist() == other_ids
    assert str(ROOT) not in front.model_dump_json()


def test_search_arguments_become_a_config(tmp_path, monkeypatch):
    configs = []

    def record_config(config, **_):
        configs.append((config, pd.read_csv(config.paths[0])))
        return Run(STORED_RUN).read_front()

    monkeypatch.setattr(search_module, "search", record_config)
    table = pd.DataFrame({"path": ["a.png"], "anomaly": [1]})
    source = nas.load_run(STORED_RUN)
    options = {"time": "2h", "weights": tmp_path / "a.pth", "source": source, "anomalies": ["blood"]}
    front = nas.run_search(Budget(max_params=9000), table, out=str(tmp_path), progress=False, **options)
    ((config, manifest),) = configs
    assert manifest[["path", "anomaly"]].equals(table)
    assert not config.paths[0].exists()
    assert config.load_budget() == Budget(max_params=9000)
    assert (config.seconds, config.weights, config.options.anomalies) == (7200, str(tmp_path / "a.pth"), ("blood",))
    assert (Path(config.source), front.directory) == (STORED_RUN.resolve(), tmp_path.resolve())


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: nas.run_search(trails=3), "did you mean 'trials'"),
        (lambda: nas.run_search(trials=0), "trials: "),
        (lambda: nas.run_search({"max_parameters": 5}), "did you mean 'max_params'"),
        (lambda: nas.run_search(data=5), "data: it is a int"),
        (lambda: nas.run_search(fit="pad"), "set `fit` in the budget"),
        (lambda: nas.predict_frames(STORED_EXPORT, "frames", split="valid"), "split is 'valid'"),
        (lambda: nas.evaluate_models(STORED_EXPORT, "frames", split="valid"), "split is 'valid'"),
        (lambda: nas.review_study(STORED_EXPORT, ["a.mp4", "b.mp4"], out="out"), "2 data sets"),
        (lambda: nas.train_model(), "there is no recipe"),
        (lambda: nas.load_run("missing"), "no such directory"),
        (lambda: nas.load_run(5), "pass a path"),
        (lambda: nas.export_model(STORED_RUN, "out", stride=0), "stride is 0"),
        (lambda: nas.export_model(STORED_RUN, "out", sensor="wide"), "sensor: "),
        (lambda: nas.predict_frames(STORED_EXPORT, "frames", trials=1), "unknown option 'trials'"),
    ],
)
def test_invalid_argument_is_rejected(tmp_path, monkeypatch, call, pattern):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(nas.UserError, match=pattern):
        call()
    assert not list(tmp_path.iterdir())


def test_array_and_dataframe_give_the_same_predictions(tmp_path):
    table = read_manifest(tmp_path).head(4)
    pixels = np.stack([Image.open(path) for path in table["path"]])
    from_table = nas.predict_frames(str(STORED_EXPORT), table[["path"]], progress=False).to_dataframe()
    from_array = nas.predict_frames(STORED_EXPORT, pixels, progress=False).to_dataframe()
    assert from_table.filter(like="p_").shape[1] > 0
    pd.testing.assert_frame_equal(from_array.filter(like="p_"), from_table.filter(like="p_"))


@pytest.mark.slow
def test_array_is_reviewed_as_one_study(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 48, 48, 3), dtype=np.uint8)
    review = nas.review_study(str(STORED_EXPORT), pixels, out=str(tmp_path / "review"), progress=False)
    assert review.frame_numbers.tolist() == [0, 1, 2, 3, 4]
    assert (tmp_path / "review" / "review.html").is_file()


@pytest.mark.slow
def test_training_on_a_dataframe_resumes_from_its_manifest(tmp_path):
    options = {"out": tmp_path / "run", "steps": 2, "weights": "none", "folds": 1, "augment": "none", "cpu": True}
    front = nas.train_model(TINY_ARCHITECTURE, read_manifest(tmp_path / "data"), **options)
    config_path = front.directory / "config.yaml"
    resumed = nas.train_model(data=str(tmp_path / "data" / "manifest.csv"), config=config_path, out=front.directory)
    assert resumed.front == front.front


@pytest.mark.slow
def test_example_notebook_runs_and_leaves_host_state(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    notebook = nbformat.read(ROOT / "examples" / "quickstart.ipynb", as_version=4)
    (parameters,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    space = yaml.safe_load(TINY_SPACE) | {"resolution": 32}
    options = {"trials": 2, "steps": 4, "weights": "none", "workers": 0, "cpu": True, "space": space}
    parameters.source = f"""STUDY_COUNT, FRAMES_PER_STUDY, SEARCH_OPTIONS = 8, 40, {options}
import nas.data.simulator, matplotlib.pyplot, optuna, torch
{SNAPSHOT_CODE}
before = take_snapshot()"""
    notebook.cells.append(nbformat.v4.new_code_cell("assert take_snapshot() == before"))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    texts = [output.get("text") or output.data["text/plain"] for output in outputs]
    assert any(
        output.output_type == "display_data" and "Trials" in text for output, text in zip(outputs, texts, strict=True)
    )
    assert max(map(len, texts)) < 5000
    assert (tmp_path / "quickstart" / "model" / "model.tflite").is_file()
