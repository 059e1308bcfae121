"""The `nas report` command."""

from pathlib import Path
from typing import Any

import click

from nas.cli.data import add_data_options
from nas.cli.help import GroupedCommand, group_options
from nas.cli.inference import add_rival_options

_COST_AXES = ("latency_ms", "macs", "params", "sram_kib", "flash_kib", "energy_uj", "energy_per_study_j")


@click.command("report", cls=GroupedCommand)
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=click.Path(path_type=Path))
@group_options("Output")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write the page and the plots to this directory.  [default: RUN; for several, the first's comparison/]",
)
@click.option(
    "--axis", type=click.Choice(_COST_AXES), help="Plot the scores against this cost.  [default: the budget's]"
)
@click.option("--names", is_flag=True, help="Show the real names of studies and files, and the errors of trials.")
@click.option(
    "--target",
    "targets",
    multiple=True,
    metavar="NAME|FILE",
    help="Print the front's costs on this target instead, and write no file. Repeat it to compare several chips.",
)
@add_rival_options
@group_options("Reading the data")
@click.option(
    "--data",
    multiple=True,
    type=click.Path(path_type=Path),
    help="Score each --rival on this data, which is the run's.",
)
@add_data_options
def report_command(
    runs: tuple[Path, ...],
    out: Path | None,
    axis: str | None,
    names: bool,
    targets: tuple[str, ...],
    rivals: tuple[Path, ...],
    **options: Any,
) -> None:
    """Print a run's summary, and rewrite report.html, pareto.png and pareto.svg.

    The search may still be running. Several runs are overlaid in one plot. Each --rival is scored on the first run,
    and stored in it.
    """
    if targets:
        if len(runs) > 1 or out or axis or rivals:
            raise click.UsageError("--target prints one run's table; omit other runs, --out, --axis and --rival")
        _print_target_costs(runs[0], targets)
        return

    from nas.cli.display import display_progress, print_summary
    from nas.report.runs import load_runs
    from nas.report.write import write_report

    if rivals:
        from nas.experiment.rivals import add_rivals

        load_runs(runs)  # rejects a path that is not a run before any scoring
        with display_progress() as progress:
            add_rivals(runs[0], rivals, progress=progress, **options)
    elif options["data"]:
        raise click.UsageError("--data is used only to score a --rival; omit it")
    page_path, *_ = write_report(runs, out=out, axis=axis, names=names)
    print_summary(runs, page_path)


def _print_target_costs(run: Path, target_names: tuple[str, ...]) -> None:
    """Print the costs of the front of `run` on each of `target_names`, which are built-in names or files."""
    from rich.console import Console

    from nas.cost.target import load_target
    from nas.report.targets import render_target_costs
    from nas.run.folder import Run

    targets = [load_target(name) for name in dict.fromkeys(target_names)]
    Console(highlight=False).print(render_target_costs(Run(run).read_front(), targets))
