import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner

from nas.cli.main import main
from nas.messages import Message
from nas.report.formatting import STUDY_NOUN
from nas.report.privacy import anonymize_runs, create_pseudonyms, format_warnings
from nas.report.runs import load_runs
from nas.report.tables import build_subset_tables
from nas.report.write import write_report
from nas.run.folder import Run
from nas.run.log import TrialLog
from nas.run.records import Candidate
from nas.scoring.records import Evaluation, SubsetScore
from nas.settings import to_yaml
from tests.helpers.export_runs import MINIMAL_ARCHITECTURE
from tests.helpers.layouts import write_manifest
from tests.helpers.report_runs import add_rivals, write_search_run

SECRET = "surname"
REPORT_FILES = ("report.html", "pareto.png", "pareto.svg")


def run_command(*arguments) -> None:
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output


def find_files_with_secret(paths) -> list[str]:
    return [path.name for path in paths if path.is_file() and SECRET.encode() in path.read_bytes().lower()]


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory) -> Path:
    """A run whose data has `SECRET` in every name, and has the faults whose warnings quote names."""
    root = tmp_path_factory.mktemp(SECRET)
    data_directory = root / f"{SECRET} ward"
    table = pd.read_csv(write_manifest(data_directory))
    table["path"] = table["path"].str.replace("p", f"{SECRET}_", n=1)
    table = table.assign(study=SECRET + table["study"], patient=f"Mx {SECRET} " + table["study"])
    table[f"{SECRET} comment"] = 1
    table["device"] = [f"{SECRET} camera {index % 2}" for index in pd.factorize(table["study"])[0]]
    for study in range(1, 9):
        study_directory = (data_directory / f"p{study}").rename(data_directory / f"{SECRET}_{study}")
        shutil.copy(data_directory / f"{SECRET}_1/0.png", study_directory / "1.png")
    (study_directory / "2.png").write_bytes(b"truncated")
    manifest = data_directory / f"{SECRET} as list.csv"
    table.to_csv(manifest, index=False)
    (root / "tiny.yaml").write_text(to_yaml(MINIMAL_ARCHITECTURE))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        run_command(
            "train", "tiny.yaml", "--data", manifest, "--skip-bad-images", "--steps=2", "--weights=none", "--cpu"
        )
    [run] = (root / "reports").iterdir()
    assert SECRET in run.name
    assert sum(SECRET in warning.private_details for warning in Run(run).read_front().warnings) >= 4
    return run


def test_reports_and_exports_contain_no_names(trained_run, tmp_path):
    second_run = shutil.copytree(trained_run, tmp_path / f"tiny-{SECRET}")
    run_command("export", trained_run, "--out", tmp_path / "model")
    run_command("report", trained_run, second_run, "--out", tmp_path / "overlay")
    paths = [trained_run / name for name in REPORT_FILES]
    paths += [*(tmp_path / "model").rglob("*"), *(tmp_path / "overlay").iterdir()]
    assert len(paths) > 20
    assert find_files_with_secret(paths) == []


def test_names_option_shows_names(trained_run, tmp_path):
    run_command("export", trained_run, "--names", "--out", tmp_path / "model")
    run_command("report", trained_run, "--names", "--out", tmp_path)
    assert {"README.md", "report.html"} <= set(find_files_with_secret(tmp_path.rglob("*")))


def add_private_warnings(candidate: Candidate) -> Candidate:
    """Return `candidate` with a distinct private detail in the warnings of each evaluation and battery replay."""

    def create_warnings(location: str) -> dict:
        return {"warnings": (Message("any_code", f"Public {location} text.", f"{SECRET} {location} {candidate.id}"),)}

    def add_to_evaluation(evaluation: Evaluation, split: str) -> Evaluation:
        battery = evaluation.battery.model_copy(update=create_warnings(f"{split} battery"))
        return evaluation.model_copy(update=create_warnings(split) | {"battery": battery})

    validation = add_to_evaluation(candidate.validation, "validation")
    return candidate.model_copy(update={"validation": validation, "test": add_to_evaluation(candidate.test, "test")})


@pytest.fixture(scope="module")
def run_with_private_details(tmp_path_factory) -> Path:
    """A run with `SECRET` in the details of every kind of warning, in a wording of its own, and in a trial's error."""
    path = write_search_run(tmp_path_factory.mktemp("details"), trial_count=1, study_count=4, has_reference=False)
    front = add_rivals(Run(path).read_front())
    changes = {
        "warnings": (Message("any_code", "Public run text.", f"{SECRET} run"),),
        "front": list(map(add_private_warnings, front.front)),
        "rivals": list(map(add_private_warnings, front.rivals)),
    }
    Run(path).write_front(front.model_copy(update=changes))
    failure = {"number": 2, "id": "t002", "error": f"{SECRET} error with no type prefix", "traceback": SECRET}
    TrialLog(path).append_trial(TrialLog(path).read_trials()[-1].model_copy(update=failure))
    return path


def test_private_details_never_reach_page(run_with_private_details, tmp_path):
    paths = write_report([run_with_private_details], out=tmp_path)
    assert find_files_with_secret(paths) == []
    page = paths[0].read_text(encoding="utf-8")
    for location in ("run", "validation", "test", "test battery"):
        assert f"Public {location} text." in page
    assert "2 trials failed" in page


def test_names_option_shows_private_details(run_with_private_details, tmp_path):
    page = write_report([run_with_private_details], out=tmp_path, names=True)[0].read_text(encoding="utf-8")
    for location in ("run", "validation", "test", "test battery", "error"):
        assert f"{SECRET} {location}" in page


@pytest.mark.parametrize(
    "text",
    [
        "Data set 2: Read surname as folders of classes: 1,200 frames in 40 studies.",
        "Data set 1: Not read, as they are not images: surname.txt.",
        "Left out, as metadata.csv does not list them: surname.jpg.",
        "Read 2 of Rhode Island's 424 studies. No frames for: surname.",
        "Read 2 of Galar's 80 studies. No frames or no labels for: surname.",
        "Only the labels are here: no images were found, such as surname/1.png.",
        "The supernet of capsule_1M-surname is reused, with the trials that still fit.",
        "t001 failed in full training: OSError: /surname\n/surname",
    ],
)
def test_legacy_warning_is_shared_without_names(text, tmp_path):
    stored = json.loads((Path(__file__).parents[1] / "stored" / "478f362" / "front.json").read_bytes())
    (tmp_path / "front.json").write_text(json.dumps(stored | {"notes": [text]}))
    [public_text] = format_warnings(Run(tmp_path).read_front().warnings, names=False)
    assert SECRET not in public_text
    assert public_text.endswith(".")


def test_pseudonym_table_lists_every_test_study(trained_run):
    table = json.loads((trained_run / "private" / "pseudonyms.json").read_text())
    assert set(table.values()) == {timeline.study for timeline in Run(trained_run).pick().test.timelines}


@pytest.mark.parametrize("keeps_key", [True, False])
def test_pseudonyms_depend_on_run_key(trained_run, tmp_path, keeps_key):
    copy = shutil.copytree(trained_run, tmp_path / "copy")
    pseudonyms = json.loads((copy / "private" / "pseudonyms.json").read_text())
    if not keeps_key:
        (copy / "private" / "pseudonyms.key").unlink()
    run_command("report", copy)
    page = (copy / "report.html").read_text(encoding="utf-8")
    assert {pseudonym in page for pseudonym in pseudonyms} == {keeps_key}


def test_pseudonym_table_accumulates(tmp_path):
    pseudonyms = create_pseudonyms(["a"], tmp_path) | create_pseudonyms(["b"], tmp_path)
    expected = {pseudonym: name for name, pseudonym in pseudonyms.items()}
    assert json.loads((tmp_path / "private" / "pseudonyms.json").read_text()) == expected


def test_pseudonym_files_of_earlier_release_become_private(tmp_path):
    expected = create_pseudonyms(["a"], tmp_path)
    for path in list((tmp_path / "private").iterdir()):
        path.rename(tmp_path / path.name)
    assert create_pseudonyms(["a"], tmp_path) == expected
    assert [path.name for path in tmp_path.iterdir()] == ["private"]
    assert (tmp_path / "private" / "pseudonyms.key").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("names", [False, True])
def test_capsule_systems_are_named_only_on_request(finished_run, names):
    [run] = load_runs([finished_run])
    devices = {f"{SECRET} {index}": SubsetScore(studies=6, frames=9, score=1, tasks={}) for index in range(2)}
    evaluation = run.best.test.model_copy(update={"devices": devices})
    *_, table = build_subset_tables(evaluation, STUDY_NOUN, names=names)
    assert [row[0] for row in table.rows] == (list(devices) if names else ["system 1", "system 2"])


def test_overlaid_runs_of_one_name_have_distinct_paths(float_only_run, tmp_path):
    paths = [shutil.copytree(float_only_run, tmp_path / parent / "run") for parent in "ab"]
    for runs in (load_runs(paths), anonymize_runs(load_runs(paths))):
        assert [str(run.display_path) for run in runs] == ["RUN_1", "RUN_2"]
