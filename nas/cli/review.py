"""`nas review`."""

from pathlib import Path
from typing import Any

import click

from nas.cli.data import add_data_options
from nas.cli.help import GroupedCommand, group_options

_PATH = click.Path(path_type=Path)


@click.command("review", cls=GroupedCommand)
@click.argument("model", type=_PATH, metavar="EXPORT")
@click.argument("data", type=_PATH)
@group_options("Review")
@click.option("--out", required=True, type=_PATH, metavar="DIR", help="Write review.html to this directory.")
@add_data_options
def review_command(model: Path, data: Path, out: Path, **arguments: Any) -> None:
    """Replay EXPORT, a directory from `nas export`, over one study, and write a page on which to review it.

    DATA is a video or a directory of frames. It needs no labels.
    """
    from nas.cli.display import display_progress
    from nas.evaluation.review import PAGE_FILE, review_study
    from nas.report.formatting import SIMULATED_WARNING, sanitize_text
    from nas.report.review import summarise_review

    with display_progress() as progress:
        review = review_study(model, data, out=out, progress=progress, **arguments)
    lines = [f"{heading}: {sentence}" for heading, sentence in summarise_review(review).items()]
    lines += [warning.format_with_details() for warning in review.warnings]
    if review.simulated:
        lines.append(SIMULATED_WARNING)
    lines.append(f"Wrote {out / PAGE_FILE}, which holds patient images.")
    for line in lines:
        click.echo(sanitize_text(line))
