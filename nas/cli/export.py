"""`nas export`."""

import shlex
from pathlib import Path
from typing import Any

import click

from nas.cli.help import GroupedCommand, group_options


def _parse_sensor_size(text: str) -> object:
    """Return `text`, such as `320x240` or one number for a square, as (width, height), or raise `ValueError`."""
    from nas.sensor import parse_size  # imports pydantic, which `--help` does not need

    return parse_size(text)


@click.command("export", cls=GroupedCommand)
@click.argument("run", type=click.Path(path_type=Path))
@group_options("Network and output")
@click.option(
    "--pick",
    default="best",
    show_default=True,
    metavar="best|knee|cheapest|ID",
    help="The network to export, as chosen on validation studies.",
)
@click.option(
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The directory to write: a new or empty one, or an earlier export.",
)
@group_options("Firmware")
@click.option(
    "--sensor",
    type=_parse_sensor_size,
    metavar="WxH",
    help="The camera's frame size.  [default: the budget's, or the data's]",
)
@click.option(
    "--min-sensitivity",
    type=click.FloatRange(0, 1, min_open=True),
    metavar="X",
    help="Lower the anomaly threshold until this sensitivity is expected on new patients.  [default: the budget's]",
)
@click.option(
    "--stride", type=click.IntRange(1, 1_000_000), metavar="K", help="Run on every K-th frame.  [default: the run's]"
)
@click.option(
    "--prefix",
    default="nas",
    show_default=True,
    help="The start of the firmware's file and symbol names, so that one firmware can hold several networks.",
)
@group_options("Privacy")
@click.option("--names", is_flag=True, help="Let the model card name the data's files and columns.")
def export_command(run: Path, out: Path, **options: Any) -> None:
    """Write a network of RUN as int8 TFLite, ONNX and C, with a model card."""
    from nas.export.check import ExportError
    from nas.export.folder import export
    from nas.report.formatting import format_estimate, sanitize_text

    try:
        result = export(run, out=out, **options)
    except ExportError as error:
        raise click.ClickException(f"the export failed its check, and wrote nothing: {error}") from error
    candidate = result.candidate
    evaluation = candidate.test or candidate.validation
    split = "test" if candidate.test else "validation"
    description = (
        candidate.architecture.format_description() if candidate.architecture else sanitize_text(candidate.label)
    )
    click.echo(f"{candidate.id}: {description or 'float network'}; {split} score {format_estimate(evaluation)}")
    if result.checks:
        click.echo("Ran the TFLite and ONNX files; their outputs agree with the trained network.")
    for warning in result.warnings:
        click.echo(warning.format_with_details())
    names = {path.relative_to(out).parts[0] + ("" if path.parent == out else "/") for path in result.paths}
    click.echo(f"Wrote {out}: {', '.join(sorted(names))}")
    click.echo(f"Next: nas predict {shlex.quote(str(out))} DATA --out predictions.csv")
