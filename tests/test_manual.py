"""Runs the commands and snippets of the README and docs/, on tiny data and with minimal training."""

import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from nas.cli.main import main
from nas.cost.budget import load_budget
from nas.data import load, simulator
from nas.data.radiomics import FEATURE_COUNT
from nas.recipes import fusecaps
from nas.run.settings import load_recipe
from nas.search import search as search_module
from tests.helpers.layouts import write_galar, write_manifest
from tests.helpers.processes import find_isolation_prefix
from tests.helpers.videos import write_video

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ALL_PAGES = [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*/*.md")]
SMALL_NUMBERS = {"--trials": "3", "--tune": "1", "--epochs": "1", "--time": "20s"}
LOADERS = {"my_budget.yaml": load_budget, "my_recipe.yaml": load_recipe}


def find_code_blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def run_command(line):
    arguments = shlex.split(line, comments=True)[1:]
    arguments = [SMALL_NUMBERS.get(previous, word) for previous, word in zip(["", *arguments], arguments, strict=False)]
    if "--address" in arguments:  # tests/search/test_ray.py runs a real cluster
        del arguments[arguments.index("--address") : arguments.index("--address") + 2]
    if arguments[0] in ("search", "train", "paper"):
        if not Path(arguments[1], "export.json").exists():
            arguments += ["--weights", "none"]
        arguments += ["--workers", "0", "--cpu"]
        if "--folds" not in arguments:
            arguments += ["--folds", "1"]
        if "--epochs" not in arguments:
            arguments += ["--steps", "2"]
        if arguments[0] == "search" and "--trials" not in arguments:
            arguments += ["--trials", "2"]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    over_budget = arguments[0] == "profile" and result.exit_code == 1
    assert result.exit_code == 0 or over_budget, f"{line}\n{result.output}"


def write_predictions(directory):
    random = np.random.default_rng(0)
    organs = np.array(["stomach", "small intestine", "colon"])
    for names in (("train.csv", "validation.npz"), ("test.csv", "test.npz")):
        targets = np.tile(np.repeat([0, 1, 2], [50, 300, 100]), 8)
        study = np.repeat(np.arange(8), 450)
        predictions = np.where(random.random(len(targets)) < 0.1, random.integers(0, 3, len(targets)), targets)
        columns = {"study": [f"{names[0]}{n}" for n in study], "frame": np.arange(len(targets))}
        table = pd.DataFrame(columns | {"organ": organs[targets], "predicted": organs[predictions]})
        table.to_csv(directory / names[0], index=False)
        np.savez(directory / names[1], probabilities=0.05 + 0.85 * np.eye(3)[predictions], truth=targets, study=study)


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    """The files that the manual assumes a reader has."""
    directory = tmp_path_factory.mktemp("manual")
    write_manifest(directory).rename(directory / "frames.csv")
    write_galar(directory / "galar")
    write_predictions(directory)
    write_video(directory / "study.mp4")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        run_command("nas search --budget capsule_1M --data frames.csv --out reports/my_run")
        run_command("nas export reports/my_run --out capsule_model")
    shutil.copy(directory / "capsule_model" / "model.tflite", directory / "ours.tflite")
    later = pd.read_csv(write_manifest(directory / "later", studies=14)).query("study.str[1:].astype('int') > 8")
    later.assign(path="later/" + later.path).to_csv(directory / "february.csv", index=False)
    shutil.copytree(directory / "reports" / "my_run", directory / "reports" / "other_run")
    return directory


@pytest.fixture
def working_directory(example_files, tmp_path, monkeypatch):
    shutil.copytree(example_files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    search = search_module.search
    simulate = simulator.simulate
    quick = {"steps": 2, "weights": "none", "workers": 0, "cpu": True, "folds": 1}

    def quick_search(request, **options):
        return search(replace(request, trials=min(request.trials, 3), **quick), **options)

    monkeypatch.setattr(search_module, "search", quick_search)
    monkeypatch.setattr(simulator, "simulate", lambda directory, **_: simulate(directory, studies=8, frames=40))
    monkeypatch.setattr(load, "simulate", lambda _: simulator.simulate(example_files.parent))
    monkeypatch.setattr(fusecaps, "radiomics", lambda paths, *_, **__: np.ones((len(paths), FEATURE_COUNT), np.float32))


def write_probe_timings():
    """What a reader's board would print."""
    names = sorted(path.name for path in Path("probes").glob("*.tflite"))
    sizes = [Path("probes", name).stat().st_size / 1000 for name in names]
    pd.DataFrame({"file": names, "latency_ms": sizes}).to_csv("probes/measurements.csv", index=False)


def run_python(code):
    if "import ray" not in code and "from ray" not in code:
        exec(code, {})
    elif find_isolation_prefix():
        subprocess.run([*find_isolation_prefix(), sys.executable, "-c", code], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page)], ids=lambda page: page.name)
def test_page_examples_run(page, working_directory):
    for language, text in find_code_blocks(page):
        if language == "yaml" and (named := re.match(r"# (\S+\.yaml)\n", text)):
            Path(named[1]).write_text(text)
            assert LOADERS.get(named[1], Path)(named[1])
        elif language == "python":
            run_python(text)
        elif language == "sh":
            for line in re.findall(r"(?:^|&& )(nas .*)", text, re.MULTILINE):
                if "measurements.csv" in line:
                    write_probe_timings()
                run_command(line)


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
