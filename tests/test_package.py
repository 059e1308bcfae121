"""The package as users get it: what it imports, what it installs, and the runs that it has stored."""

import json
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from nas.export.folder import export
from nas.export.predict import predict
from nas.report.write import write_report
from nas.run.folder import Run
from nas.run.log import TrialLog
from nas.run.records import read_export_manifest
from tests.helpers.layouts import write_manifest

ROOT = Path(__file__).parents[1]
STORED_RUNS = [*sorted(path.parent for path in ROOT.glob("tests/stored/*/front.json")), ROOT / "reports" / "example"]
STORED_EXPORTS = sorted(ROOT.glob("tests/stored/exports/*"))


def assert_contains(actual, expected, path=""):
    """Assert that the JSON value `actual` has every key and value of `expected`. Its objects may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}/{key}"
            assert_contains(actual[key], value, f"{path}/{key}")
    elif isinstance(expected, list):
        for index, (item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            assert_contains(item, expected_item, f"{path}/{index}")
    else:
        assert actual == expected, path


@pytest.mark.parametrize("arguments", ["--help", "profile mobilenetv3_small", "decode --help", "report example"])
def test_light_commands_import_neither_torch_nor_ray(arguments, tmp_path):
    shutil.copytree(ROOT / "reports" / "example", tmp_path / "example")
    command = [sys.executable, "-X", "importtime", "-m", "nas", *arguments.split()]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert process.stdout and "click" in imported
    assert not imported & {"torch", "ray"}


@pytest.mark.parametrize("stored", STORED_RUNS, ids=lambda path: path.name)
def test_stored_run_opens_and_exports(stored, tmp_path):
    run = Run(shutil.copytree(stored, tmp_path / "example"))
    assert_contains(run.read_front().model_dump(mode="json"), json.loads(run.front_path.read_bytes()))
    assert len(TrialLog(run.path).read_trials()) == run.read_settings().trials
    assert all(path.stat().st_size for path in write_report([run.path]))
    assert export(run.path, pick="cheapest", out=tmp_path / "export").candidate == run.pick("cheapest")


@pytest.mark.parametrize("stored", STORED_EXPORTS, ids=lambda path: path.name)
def test_stored_export_manifest_opens(stored):
    values = json.loads((stored / "export.json").read_bytes())
    dumped = read_export_manifest(stored).model_dump(mode="json")
    for key in ("id", "tasks", "resolution", "operating", "cost", "files"):
        assert_contains(dumped[key], values[key])


@pytest.mark.parametrize("stored", STORED_EXPORTS, ids=lambda path: path.name)
@pytest.mark.parametrize("use_float", [False, True])
def test_stored_export_predicts(stored, use_float, tmp_path):
    data = write_manifest(tmp_path)
    table = predict(stored, [data], use_float=use_float).table
    assert len(table) == len(data.read_text().splitlines()) - 1


@pytest.mark.slow
def test_wheel_and_git_installs_search_and_export(tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    pip, nas = (tmp_path / "env" / "bin" / name for name in ("pip", "nas"))
    data = write_manifest(tmp_path / "data")

    def run_command(*arguments):
        subprocess.run(arguments, cwd=tmp_path, check=True)

    def search_and_export(name, *options):
        short_search = ["--trials", "2", "--steps", "4", "--weights", "none", *options]
        run_command(nas, "search", "--budget", "capsule_1M", "--data", data, "--out", name, *short_search)
        run_command(nas, "export", name, "--out", f"{name}-export")
        assert (tmp_path / name / "report.html").exists()
        assert (tmp_path / f"{name}-export" / "firmware" / "nas_decoder.c").exists()

    try:
        run_command(pip, "wheel", "--quiet", "--no-deps", "--wheel-dir", "wheel", ROOT)
        run_command(pip, "install", "--quiet", "--no-compile", *(tmp_path / "wheel").iterdir())
        search_and_export("from_wheel")
        run_command(pip, "uninstall", "--quiet", "--yes", "nas")
        run_command(pip, "install", "--quiet", f"git+{ROOT.as_uri()}")
        search_and_export("from_git", "--workers", "0")
    finally:
        shutil.rmtree(tmp_path / "env")  # several GB
