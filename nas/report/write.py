"""Writes the report page and the Pareto plot of one or more runs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nas.files import check_output_file, check_replaceable, register_output_file, write_atomic
from nas.report.charts import render_pareto_plot
from nas.report.pages import render_run_page
from nas.report.plot_data import build_plot_data
from nas.report.privacy import anonymize_runs
from nas.report.runs import load_runs

_FILE_NAMES = ("report.html", "pareto.png", "pareto.svg")


def write_report(
    runs: Sequence[Path], *, out: Path | None = None, axis: str | None = None, names: bool = False
) -> list[Path]:
    """Write report.html, pareto.png and pareto.svg, and return their paths.

    Args:
        runs: Run directories, finished or not. Several are overlaid in one plot.
        out: The output directory. The default is the run directory, or for several runs `comparison` inside the
            first, so that its own report is not overwritten.
        axis: The cost to plot against. The default is the `cost_axis` of the first run's budget.
        names: Whether to show the names of studies, files and columns, and the error text of failed trials.

    Raises:
        UserError: A path is not a run directory, no network has a value for `axis`, or a user's file in `out` would be
            replaced.
    """
    summaries = load_runs(runs)
    default_directory = summaries[0].path if len(summaries) == 1 else summaries[0].path / "comparison"
    output_directory = out or default_directory
    paths = [output_directory / name for name in _FILE_NAMES]
    # A run directory is nas's own. Any other may hold a user's file of the same name.
    is_external = out is not None and out.resolve() not in (summaries[0].path.resolve(), default_directory.resolve())
    if is_external:
        check_replaceable(output_directory, {})
        for path in paths:
            check_output_file(path, suffixes=(path.suffix,))
    summaries = [replace(summary, show_names=True) for summary in summaries] if names else anonymize_runs(summaries)
    plot = build_plot_data(summaries, axis=axis)
    images = render_pareto_plot(plot)
    page = render_run_page(summaries, plot, png=images["png"]).encode()
    for path, content in zip(paths, (page, images["png"], images["svg"]), strict=True):
        write_atomic(path, content)
        if is_external:
            register_output_file(path)
    return paths
