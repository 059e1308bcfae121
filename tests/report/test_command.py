import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner, Result
from PIL import Image

from nas.cli.main import main
from nas.cost.budget import Budget
from nas.messages import Message
from nas.report.charts import draw_pareto_plot
from nas.report.plot_data import build_plot_data
from nas.report.runs import RunSummary, load_runs
from nas.report.terminal import print_runs
from nas.run.records import Front
from nas.task import PAPER_TASKS
from tests.helpers.report_runs import add_rivals, cut_short, write_search_run


def run_report(*arguments, exit_code: int = 0) -> str:
    """Run `nas report` in 80 columns, check its exit code, and return its output."""
    command_line = ["report", *map(str, arguments)]
    result: Result = CliRunner().invoke(main, command_line, env={"COLUMNS": "80"}, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory) -> Path:
    return tmp_path_factory.mktemp("report")


@pytest.fixture(scope="module")
def output(finished_run, output_directory) -> str:
    return run_report(finished_run, "--out", output_directory)


def test_summary_fits_80_columns(output):
    assert max(map(len, output.splitlines()[:-2])) <= 80
    assert "…" not in output


def test_table_lists_every_front_point(output, finished_front: Front):
    for candidate in finished_front.front:
        row = next(line.split() for line in output.splitlines() if line.startswith(f"{candidate.id} "))
        assert {f"{candidate.validation.score:.3f}", f"{candidate.test.score:.3f}"} <= set(row)
        assert f"{candidate.cost.latency_ms:.3g}" in row
        assert row[-1] == f"{candidate.test.battery.policy.battery_hours:.1f}"


def test_summary_ends_with_export_command(output, finished_run, finished_front: Front):
    command = shlex.split(output.splitlines()[-1])
    assert command[:6] == ["Next:", "nas", "export", str(finished_run), "--pick", finished_front.recommendation.id]
    assert all(expected in output for expected in ("Simulated", "macro-F1", "hours"))


def print_summary(capsys, runs, **options) -> list[str]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", "80")
        print_runs(runs, Path("report.html"), **options)
    return capsys.readouterr().out.splitlines()


@pytest.fixture(scope="module")
def crowded_run(finished_run) -> RunSummary:
    """A cut-short run with 30 more front points, rivals and 12 long warnings."""
    [run] = load_runs([finished_run])
    front = cut_short(add_rivals(run.front), 0)
    points = [front.front[0].model_copy(update={"id": f"t9{index:02}"}) for index in range(30)]
    warnings = [Message("below_linear_probe", f"Warning {index}. " + "Its text is long. " * 6) for index in range(12)]
    changes = {"front": [*points, *front.front], "warnings": (*front.warnings, *warnings)}
    front = front.model_copy(update=changes)
    return replace(run, front=front, metadata=front)


@pytest.mark.parametrize("run_count", [1, 6])
def test_crowded_summary_fits_40_lines(capsys, crowded_run, run_count):
    lines = print_summary(capsys, [replace(crowded_run, name=f"run{index}") for index in range(run_count)])
    assert len(lines) <= 40
    assert "more warnings" in " ".join(lines)
    assert lines[-1].startswith("Next: Resume")


def test_verbose_summary_omits_nothing(capsys, crowded_run):
    text = " ".join(print_summary(capsys, [crowded_run], verbose=True))
    assert all(candidate.id in text for candidate in crowded_run.candidates)
    assert all(f"Warning {index}." in text for index in range(12))
    assert all(expected in text for expected in ("assumed", "±", "over budget on parameters"))


def test_overlay_prints_comparison_between_runs(capsys, finished_run):
    [run] = load_runs([finished_run])
    cheapest = run.front.front[0]
    other = replace(run, name="other", front=run.front.model_copy(update={"front": [cheapest]}))
    [row] = [line for line in print_summary(capsys, [run, other]) if line.startswith("finished minus other")]
    assert f"+{run.best.validation.score - cheapest.validation.score:.3f} better" in row


def test_out_never_replaces_user_file(float_only_run, tmp_path):
    (tmp_path / "pareto.png").write_text("mine")
    assert "pareto.png" in run_report(float_only_run, "--out", tmp_path, exit_code=2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.usefixtures("output")
def test_plot_is_print_quality_and_reproducible(output_directory, finished_run):
    assert Image.open(output_directory / "pareto.png").width >= 1500
    assert (output_directory / "pareto.svg").read_bytes() == (finished_run / "pareto.svg").read_bytes()


def test_each_panel_plots_its_split(finished_run, finished_front: Front):
    panels = draw_pareto_plot(build_plot_data(load_runs([finished_run]), axis="params")).axes
    for panel, split in zip(panels, ("validation", "test"), strict=True):
        lines = {line.get_gid(): line.get_xydata().tolist() for line in panel.lines}
        expected = sorted([point.cost.params, getattr(point, split).score] for point in finished_front.front)
        assert lines["front-0"] == expected
        assert ("trial-0" in lines) == (split == "validation")
        assert "over_budget-0" in lines


def test_markup_is_escaped_in_terminal_and_svg(injection_run, tmp_path):
    output = run_report(injection_run, "--out", tmp_path)
    assert "[/b]" in output
    assert "\x1b" not in output
    tags = {element.tag.rpartition("}")[2] for element in ElementTree.parse(tmp_path / "pareto.svg").iter()}
    assert not tags & {"script", "img", "a"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"is_finished": False, "trial_count": 0}, "No trial has a score yet"),
        ({"is_finished": False}, "Front so far (simulated data)"),
        ({"trial_count": 1, "has_reference": False, "study_count": 1, "tasks": PAPER_TASKS[1:]}, "Too few studies"),
        ({"tasks": PAPER_TASKS[:1], "budget": Budget(cost_axis="energy_per_study_j")}, "Per study"),
    ],
    ids=["no trials", "unfinished", "one study", "energy axis"],
)
def test_edge_case_run_is_reported(tmp_path, options, expected):
    write_search_run(tmp_path, **{"trial_count": 2, "study_count": 4} | options)
    assert expected in run_report(tmp_path)
    assert (tmp_path / "report.html").is_file()


def test_float_only_run_is_plotted_by_macs(float_only_run, tmp_path):
    output = run_report(float_only_run, "--out", tmp_path)
    assert "1.8G" in output
    assert "Latency  " not in output
    assert build_plot_data(load_runs([float_only_run])).default_axis == "macs"


def test_axis_without_values_is_rejected(float_only_run):
    assert "latency_ms" in run_report(float_only_run, "--axis", "latency_ms", exit_code=2)


def test_overlay_is_written_to_subdirectory_with_warning(finished_run, float_only_run, tmp_path):
    first_run = shutil.copytree(float_only_run, tmp_path / "first")
    run_report(first_run, finished_run)
    assert not (first_run / "report.html").exists()
    assert "scores are not comparable" in (first_run / "comparison" / "report.html").read_text(encoding="utf-8")


def test_missing_run_directory_is_named(tmp_path):
    assert "absent: no such" in run_report(tmp_path / "absent", exit_code=2)


def test_page_contains_no_absolute_path(finished_run):
    assert str(finished_run.parent) not in (finished_run / "report.html").read_text(encoding="utf-8")


def test_report_does_not_import_torch():
    script = "import sys, nas.report.write, nas.report.terminal, nas.report.card; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
