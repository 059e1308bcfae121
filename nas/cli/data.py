"""The commands `nas data` and `nas cache`, and the options that all commands which read data share."""

import functools
import json
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nas.cli.display import display_progress
from nas.cli.help import GroupedCommand, group_options
from nas.errors import UserError

if TYPE_CHECKING:
    from nas.data.options import DataOptions

AUGMENT = click.Choice(["capsule", "photo", "none"])
_LAYOUTS = ("manifest", "galar", "rhode_island", "kvasir_capsule", "cv2024", "classes")
_LIST_OPTIONS = {  # DataOptions field: (option, metavar, help)
    "tasks": ("--task", "COLUMN", "A manifest column to learn, besides organ, anomaly and label."),
    "ignore_tasks": ("--ignore-task", "TASK", "A task not to learn."),
    "ignore_columns": ("--ignore-column", "HEADER", "A manifest column not to read, even if it looks like an id."),
    "anomalies": ("--anomaly", "FINDING", "A finding that counts as an anomaly.  [default: every pathology]"),
    "organs": ("--organs", "A,B,C", "The organ classes, in passage order.  [default: mouth to colon]"),
    "devices": ("--device", "NAME", "Keep only frames from this capsule system."),
}
_FLAG_OPTIONS = {
    "official_split": "Keep a public data set's official split, although it shares patients.",
    "original_labels": "Read Galar's first label release, not the corrected one.",
    "skip_bad_images": "Drop missing and corrupt images.",
}


def add_data_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the command `function` with the data options, which it receives as `options: DataOptions`."""

    @functools.wraps(function)
    def call_with_options(*args: Any, layout: str | None, ordered: str | None, **values: Any) -> Any:
        """Call `function` with the data options replaced by `options`, a `DataOptions` of those that were passed."""
        from nas.data.options import DataOptions

        # Only the options that were passed are set, so that a recipe can distinguish them from the defaults.
        fields: dict[str, Any] = {name: True for name in _FLAG_OPTIONS if values.pop(name)}
        for name in _LIST_OPTIONS:
            if items := _split_commas(",".join(values.pop(name))):
                fields[name] = items
        if column_headers := values.pop("column_headers"):
            fields["column_headers"] = column_headers
        if ordered:
            task, _, classes = ordered.partition("=")
            fields["ordered"] = {task: _split_commas(classes)}
        if layout:
            fields["layout"] = layout
        return function(*args, options=DataOptions(**fields), **values)

    options = [
        click.option(option, name, multiple=True, metavar=metavar, help=text)
        for name, (option, metavar, text) in _LIST_OPTIONS.items()
    ]
    options += [click.option(_format_option(name), is_flag=True, help=text) for name, text in _FLAG_OPTIONS.items()]
    options += [
        click.option(
            "--column",
            "column_headers",
            multiple=True,
            metavar="NAME=HEADER",
            callback=_parse_column_headers,
            help="Read the manifest's column HEADER as NAME, such as patient, study, path, start or time.",
        ),
        click.option("--ordered", metavar="COLUMN=A,B,C", help="A column to learn and decode, and its class order."),
        click.option("--layout", type=click.Choice(_LAYOUTS), help="The layout of a directory.  [default: detect it]"),
    ]
    for add_option in reversed(options):
        call_with_options = add_option(call_with_options)
    return group_options("Reading the data")(call_with_options)


def _parse_column_headers(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    """Return the headers by column name in the `values` of `--column`. Raise `click.BadParameter` if one is invalid."""
    headers: dict[str, str] = {}
    for value in values:
        for pair in re.split(",(?=[^,=]+=)", value):
            name, _, header = map(str.strip, pair.partition("="))
            if not name or not header:
                raise click.BadParameter(f"{pair!r}: expected NAME=HEADER, such as patient=hospital_number")
            if headers.setdefault(name, header) != header:
                raise click.BadParameter(f"{name} is mapped to both {headers[name]!r} and {header!r}; pass one")
    return headers


def _split_commas(text: str) -> list[str]:
    """Return the comma-separated items of `text`, without blank ones. Whitespace is not stripped."""
    return [item for item in text.split(",") if item.strip()]


def _format_option(field: str) -> str:
    """Return the command-line option of the `DataOptions` `field`, such as `--task` for `tasks`."""
    return _LIST_OPTIONS[field][0] if field in _LIST_OPTIONS else f"--{field.replace('_', '-')}"


@click.command(cls=GroupedCommand)
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path))
@group_options("Reading the data")
@click.option("--data", "extra_paths", multiple=True, type=click.Path(path_type=Path), hidden=True)
@click.option("--budget", metavar="FILE|NAME", help="Read raw frames, and draw the sheet, with this budget's sensor.")
@add_data_options
@group_options("Output")
@click.option("--json", "as_json", is_flag=True, help="Print the counts as JSON.")
@click.option("--sheet", type=click.Path(path_type=Path), help="Save a contact sheet of each class (.png or .jpg).")
@click.option("--bad-images", type=click.Path(path_type=Path), help="Decode every image; list the bad ones in a table.")
def data_command(
    paths: tuple[Path, ...],
    extra_paths: tuple[Path, ...],
    budget: str | None,
    options: DataOptions,
    as_json: bool,
    sheet: Path | None,
    bad_images: Path | None,
) -> None:
    """Show what is read from PATHS: manifests or data set directories. With none, show the simulated studies.

    The exit status is 2 if no search can use the data.
    """
    from nas.cost.budget import load_budget
    from nas.data.load import split_frames
    from nas.data.pixels import attach_sensor
    from nas.data.summary import check_images, summarise_frames, write_contact_sheet
    from nas.sensor import DEFAULT_FRAMING

    paths += extra_paths
    loaded_budget = load_budget(budget) if budget else None
    sensor = loaded_budget.sensor if loaded_budget else None
    framing = loaded_budget.framing if loaded_budget else DEFAULT_FRAMING
    with display_progress() as progress:
        frames = attach_sensor(split_frames(paths, options.with_sensor(sensor), progress=progress), sensor, framing)
        images = check_images(frames, error_table_path=bad_images, progress=progress)
    summary = summarise_frames(frames) | {"images": images}
    if sheet:
        write_contact_sheet(frames, sheet)
    if as_json:
        click.echo(json.dumps(summary, indent=2))
        _check_usable(summary, paths)
        return
    _print_counts(summary)
    lines = list(summary["notes"])
    if "organ" in summary["tasks"] and not summary["ordered"]:
        lines.append("Organs will not be decoded: that needs `study` and `frame` columns.")
    lines += _describe_images(images, len(frames))
    lines += [f"Wrote {path}" for path in (sheet, bad_images) if path]
    click.echo("\n".join([*lines, _suggest_next_step(summary, paths, options, budget or "capsule_1M")]))
    _check_usable(summary, paths)


def _check_usable(summary: dict[str, Any], paths: tuple[Path, ...]) -> None:
    """Raise `UserError` if `summary` shows that no search can use the data at `paths`.

    A public data set may lack its images, since its labels are a separate download that is worth inspecting first.
    """
    from nas.data.names import format_names
    from nas.data.readers import find_manifests

    if summary["unusable"]:
        raise UserError(f"{format_names(paths)}: {summary['unusable']}")
    images = summary["images"]
    has_manifest = any(not path.is_dir() or find_manifests(path) for path in paths)
    if images["bad"] == summary["frames"] and (has_manifest or not images["absent"]):
        raise UserError(f"{format_names(paths)}: no image can be read; a manifest's paths start from its directory")


def _print_counts(summary: dict[str, Any]) -> None:
    """Print a table of the study, frame, class, finding and device counts of each split in `summary`.

    `summary` is the result of `summarise_frames`. Rows of zeros are omitted, and patients are shown only if some have
    several studies.
    """
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    splits = summary["splits"].values()
    columns = [Column(name, justify="right") for name in (*summary["splits"], "all")]
    table = Table("", "", *columns, box=box.SIMPLE_HEAD, title="Simulated studies" if summary["simulated"] else None)

    def add_section(title: str, counts_by_split: list[dict[str, int]]) -> None:
        """Add a section `title` to `table`, with a row of counts by split and their sum for each nonzero key."""
        for name in dict.fromkeys(name for counts in counts_by_split for name in counts):
            row = [counts.get(name, 0) for counts in counts_by_split]
            if sum(row):
                table.add_row(title, name, *(f"{count:,}" for count in (*row, sum(row))))
                title = ""
        table.add_section()

    has_patients = any(split["patients"] < split["studies"] for split in splits)
    units = ("patients", "studies", "frames") if has_patients else ("studies", "frames")
    add_section("", [{unit: split[unit] for unit in units} for split in splits])
    for task in summary["tasks"]:
        add_section(task, [{**split["tasks"][task], "(no label)": split["unlabelled"][task]} for split in splits])
    if "findings" not in summary["tasks"]:
        add_section("findings", [split["findings"] for split in splits])
    add_section("devices", [split["devices"] for split in splits])
    Console(markup=False, emoji=False, highlight=False).print(table)


def _describe_images(images: dict[str, Any], frame_count: int) -> list[str]:
    """Return lines on the first four sizes and the unreadable files in `images`, the result of `check_images`.

    If fewer than `frame_count` images were checked, a line that says so replaces the sizes. The list is empty if the
    images are absent.
    """
    if images["absent"]:
        return []
    lines = []
    if images["decoded"] + images["bad"] < frame_count:
        lines.append(
            "A data set this large is not decoded here. A search checks what it uses; --bad-images checks all."
        )
    elif sizes := [f"{count:,} of {size} px" for size, count in images["sizes"].items()]:
        lines.append(f"Images: {', '.join(sizes[:4])}{', and other sizes' if len(sizes) > 4 else ''}.")
    if images["bad"]:
        lines.append(f"{images['bad']:,} images cannot be read:")
        lines += [f"  {path}: {problem}" for path, problem in images["first_bad"].items()]
        if unlisted_count := images["bad"] - len(images["first_bad"]):
            lines.append(f"  and {unlisted_count:,} more, which --bad-images FILE lists")
    return lines


def _suggest_next_step(summary: dict[str, Any], paths: tuple[Path, ...], options: DataOptions, budget: str) -> str:
    """Return the last line of `nas data`: a `nas search` command for `paths`, `options` and `budget`.

    If `summary` reports unusable data, or absent or unreadable images, the line addresses that problem instead.
    """
    if summary["unusable"]:
        return f"A search cannot use this yet: {summary['unusable']}."
    if summary["images"]["absent"]:
        return "Next: unpack the images next to their labels, and run this again."
    if summary["images"]["bad"]:
        return "Next: restore those images, or pass --skip-bad-images to continue without them."
    arguments = [argument for path in paths for argument in ("--data", str(path))]
    for name, value in options.model_dump(exclude_defaults=True).items():
        if name == "column_headers":
            arguments += [word for column, header in value.items() for word in ("--column", f"{column}={header}")]
            continue
        arguments.append(_format_option(name))
        if name == "ordered":
            arguments += [f"{task}={','.join(classes)}" for task, classes in value.items()]
        elif value is not True:
            arguments.append(value if name == "layout" else ",".join(value))
    return "Next: " + shlex.join(["nas", "search", "--budget", budget, *arguments])


@click.command()
@click.option("--clear", is_flag=True, help="Delete everything that no running command is using.")
def cache_command(clear: bool) -> None:
    """Show what the cache of decoded frames holds. NAS_CACHE_DIR moves it, and NAS_CACHE_LIMIT sets its size."""
    from datetime import date

    from rich.filesize import decimal

    from nas.data.disk_cache import CATEGORY_TITLES, evict, get_cache_directory, get_cache_limit, list_entries

    limit_bytes = get_cache_limit()
    initial_bytes = sum(entry.bytes for entry in list_entries())
    if clear:
        evict(down_to=0)
    cache_entries = list_entries()
    total_bytes = sum(entry.bytes for entry in cache_entries)
    if clear:
        click.echo(f"Deleted {decimal(max(initial_bytes - total_bytes, 0))}.")
    click.echo(f"{get_cache_directory()}: {decimal(total_bytes)}, of at most {decimal(limit_bytes)}")
    for directory, title in CATEGORY_TITLES.items():
        if group := [entry for entry in cache_entries if entry.files[0].parent.name == directory]:
            size = decimal(sum(entry.bytes for entry in group))
            in_use_bytes = sum(entry.bytes for entry in group if entry.in_use)
            in_use = f"; {decimal(in_use_bytes)} in use" if in_use_bytes else ""
            click.echo(f"  {title:<24}{size:>10}   last used {date.fromtimestamp(group[-1].last_used)}{in_use}")
