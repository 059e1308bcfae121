"""`nas profile` and `nas calibrate`."""

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from nas.cli.help import GroupedCommand, group_options
from nas.task import Task

if TYPE_CHECKING:
    from rich.table import Table

    from nas.cost.budget import Budget
    from nas.cost.calibrate import Calibration
    from nas.cost.profile import LimitCheck, Profile
    from nas.run.records import ExportManifest

_COST_FORMATS = {
    "params": ("Parameters", "{:,.0f}"),
    "macs": ("MACs", "{:,.0f}"),
    "latency_ms": ("Latency", "{:,.2f} ms"),
    "sram_kib": ("SRAM", "{:,.1f} KiB"),
    "flash_kib": ("Flash", "{:,.1f} KiB"),
    "energy_uj": ("Energy", "{:,.0f} µJ"),
}
_LIMIT_STATUSES = {True: "[green]within", False: "[bold red]over", None: "[yellow]unknown"}
_POSITIVE = click.FloatRange(min=0, min_open=True)


def _parse_tasks(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[Task] | None:
    """Return a task for each `NAME=CLASS_COUNT` in `values`, or None if there are none. This is a click callback.

    The name is lower-cased, and the classes are named `0`, `1` and so on. Raise `click.BadParameter` for another
    format, or a count outside 2 to 9999.
    """
    tasks = []
    for value in values:
        match = re.fullmatch(r"(\w+)=([0-9]{1,4})", value)
        if not match or int(match[2]) < 2:
            raise click.BadParameter(f"{value!r}: expected a name and 2 to 9999 classes, such as organ=5")
        tasks.append(Task(match[1].lower(), tuple(map(str, range(int(match[2]))))))
    return tasks or None


def _resolve_budget(budget_name: str | None, target: str | None) -> Budget:
    """Load the budget `budget_name`, with `target` replacing its own if set. Each is a built-in name or a file.

    Without `budget_name`, return a budget of only the memory of `target`, or of the default target if that is None.
    """
    from nas.cost.budget import create_target_budget, load_budget

    return load_budget(budget_name, target=target) if budget_name else create_target_budget(target)


@click.command("profile", cls=GroupedCommand)
@click.argument("model")
@group_options("Hardware")
@click.option("--target", help="The target's name or file.  [default: the budget's, or stm32h743_tflm]")
@click.option(
    "--budget",
    "budget_name",
    help="The budget's name or file. The exit status is then 1 unless every limit holds.  [default: an export's]",
)
@click.option(
    "--sensor",
    "frame_size",
    metavar="WxH",
    help="Include the resize from camera frames of this size.  [default: the export's, or the budget's]",
)
@group_options("Architecture")
@click.option("--resolution", type=int, help="Set the input size of an architecture, or of an ONNX file that has none.")
@click.option(
    "--task",
    "tasks",
    multiple=True,
    callback=_parse_tasks,
    metavar="NAME=CLASSES",
    help="Give an architecture this classifier head; repeat it for each task.  [default: organ=5, anomaly=2]",
)
@group_options("Output")
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
def profile_command(
    model: str,
    target: str | None,
    budget_name: str | None,
    frame_size: str | None,
    resolution: int | None,
    tasks: list[Task] | None,
    as_json: bool,
) -> None:
    """Estimate a network's latency, memory and energy on a board, layer by layer.

    MODEL is a built-in architecture such as mobilenetv3_small, an architecture YAML, any int8 .tflite file,
    a float ONNX file, or a directory that `nas export` wrote. An export, or one of its files, is profiled as its
    firmware runs it, with the resize and the decoder.
    """
    from nas.cost.profile import profile

    manifest = _find_manifest(Path(model).expanduser())
    budget = _resolve_profile_budget(manifest, budget_name, target, frame_size)
    if manifest and not (tasks or resolution):
        from nas.run.costs import profile_export

        result = profile_export(model, budget)
    else:
        result = profile(model, budget, tasks=tasks or (manifest.tasks if manifest else None), resolution=resolution)
    if as_json:
        click.echo(result.model_dump_json(indent=2))
    else:
        _print_profile(result, budget, budget_name or ("the export's budget" if manifest else "the chip's memory"))
    if budget_name and not result.fits:
        raise SystemExit(1)


def _find_manifest(path: Path) -> ExportManifest | None:
    """Return the manifest of the int8 export that `path` is, or is a file of, if there is one."""
    directory = path if path.is_dir() else path.parent
    if not path.exists() or not (directory / "export.json").is_file():
        return None  # before importing the run's records, which takes longer than profiling
    from nas.run.costs import find_export_manifest

    return find_export_manifest(path, directory)


def _resolve_profile_budget(
    manifest: ExportManifest | None, budget_name: str | None, target: str | None, frame_size: str | None
) -> Budget:
    """Return the budget of `nas profile` for its options, and for the export `manifest` if the model is one.

    An export supplies the camera and, without `budget_name`, the limits. A named budget gets its capsule's limits.

    Raises:
        UserError: An option is invalid, or `frame_size` is passed for a budget that has a sensor.
    """
    from nas.cost.budget import Budget
    from nas.cost.target import load_target
    from nas.settings import validate_settings

    if manifest and not budget_name:
        budget = manifest.budget.with_target(load_target(target)) if target else manifest.budget
    else:
        budget = _resolve_budget(budget_name, target)
    if budget_name:
        from nas.temporal.limits import with_capsule_limits

        budget = with_capsule_limits(budget, tasks=manifest.tasks if manifest else None)
    if manifest:
        from nas.run.costs import with_export_camera

        budget = with_export_camera(budget, manifest)
    if frame_size:
        camera = {"target": budget.target, "sensor": budget.sensor, "frame_size": frame_size}
        budget = budget.with_frame_size(validate_settings(Budget, camera, "--sensor").frame_size)
    return budget


def _format_layer_table(result: Profile) -> str:
    """Return a header and an aligned line of costs for each layer of `result`. `*` marks an uncalibrated latency.

    It is plain text, because a Rich table of several hundred layers would dominate the command's run time.
    """
    rows = [("layer", "op", "output", "MACs", "params", "live KiB", "ms", "fraction", "")]
    for layer in result.layers:
        latency_cells = ("unknown", "", "")
        if layer.latency_ms is not None:
            fraction = layer.latency_ms / result.cost.inference_ms
            latency_cells = (f"{layer.latency_ms:.3f}", f"{fraction:.1%}", "" if layer.is_calibrated else "*")
        name = layer.name if len(layer.name) <= 28 else f"...{layer.name[-25:]}"
        kind = f"{layer.kind} (CPU)" if layer.is_cpu_fallback else layer.kind
        counts = (f"{layer.macs:,}", f"{layer.params:,}", f"{layer.live_kib:.1f}")
        rows.append((name, kind, "x".join(map(str, layer.shape)), *counts, *latency_cells))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    template = "  ".join(f"{{:{'<' if index < 2 else '>'}{width}}}" for index, width in enumerate(widths))
    return "\n".join(template.format(*row).rstrip() for row in rows)


def _build_totals_table(result: Profile, power_mw: float) -> Table:
    """Return a table of each total cost of `result`, with its limit and status. `power_mw` is quoted next to energy.

    With unsupported ops, each total is prefixed with `at least`, and an estimate from ONNX with `about`.
    """
    from rich.table import Column, Table

    cost = result.cost
    table = Table(
        "", Column("total", justify="right"), Column("limit", justify="right"), "", "", box=None, pad_edge=False
    )
    for column in table.columns[:4]:
        column.no_wrap = True
    remarks = {
        "latency_ms": cost.latency_note(),
        "energy_uj": f"at {'an assumed' if cost.energy_assumed else 'a measured'} {power_mw:g} mW",
    }
    if (check := result.limits.get("latency_ms")) and check.checked_value > check.value:
        remarks["latency_ms"] = f"checked as {check.checked_value:,.2f} ms; {cost.latency_note()}"
    for key, (label, template) in _COST_FORMATS.items():
        prefix = "about " if cost.is_estimate and key not in ("params", "macs") else ""
        total = ("at least " if cost.unsupported_ops else prefix) + template.format(getattr(cost, key))
        check = result.limits.get(key)
        limit_cells = (template.format(check.limit), _format_limit_status(check)) if check else ("", "")
        table.add_row(label, total, *limit_cells, remarks.get(key, ""))
        if key == "latency_ms" and cost.resize_ms:
            table.add_row("  inference", template.format(cost.inference_ms))
            table.add_row("  resize", template.format(cost.resize_ms))
    return table


def _format_limit_status(check: LimitCheck) -> str:
    """Return the outcome of `check` as one word with Rich markup."""
    return "[yellow]unverified" if check.is_satisfied and check.is_unverified else _LIMIT_STATUSES[check.is_satisfied]


def _print_profile(result: Profile, budget: Budget, budget_label: str) -> None:
    """Print the layers, totals and warnings of `result` on the target of `budget`, whether it fits, and the next step.

    `budget_label` names the limits in that output, such as `the chip's memory`.
    """
    from rich.console import Console

    target = budget.target
    click.echo(_format_layer_table(result))
    click.echo("* this kernel's latency is simulated, and was not calibrated on this target's silicon\n")
    click.echo(f"{result.model} on {target.name}: {target.board}, {target.runtime}")
    Console(highlight=False).print(_build_totals_table(result, budget.power_mw or target.power_mw))
    click.echo(f"\nEvidence: {target.evidence.format_description()}.")
    for warning in result.warnings:
        click.echo(warning.format_with_details())
    if violated := [_COST_FORMATS[key][0] for key, check in result.limits.items() if check.is_satisfied is False]:
        click.echo(f"\nOver {budget_label}: {', '.join(violated)}.")
    elif not result.fits:
        click.echo(f"\nUnknown whether it is within {budget_label}.")
    elif unverified := [_COST_FORMATS[key][0] for key, check in result.limits.items() if check.is_unverified]:
        click.echo(f"\nPredicted to be within {budget_label}, but unverified: {', '.join(unverified)}.")
    else:
        click.echo(f"\nWithin {budget_label}.")
    click.echo("Next: `nas calibrate --probes probes` to time your own board, or `nas search --budget ...`")


@click.command("calibrate", cls=GroupedCommand)
@click.argument("measurements", required=False, type=click.Path(dir_okay=False, path_type=Path))
@group_options("Fitting a target")
@click.option("--target", help="The target most similar to your board, by name or file.  [default: stm32h743_tflm]")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="The target file to write.")
@click.option("--power-mw", type=_POSITIVE, help="Your board's measured power during inference.")
@click.option("--sram-kib", type=_POSITIVE, help="Your chip's largest contiguous block of SRAM.")
@click.option("--flash-kib", type=_POSITIVE, help="Your chip's flash size.")
@click.option("--clock-mhz", type=_POSITIVE, help="Your board's CPU clock, so that other targets can derive from it.")
@group_options("Writing probe models")
@click.option("--probes", type=click.Path(path_type=Path), help="Write probe models and a harness to this directory.")
@click.option("--budget", help="Keep the probes within this budget, as well as the target's memory.")
@click.option("--space", default="mobilenetv3_small", show_default=True, help="Sample the probes from this space.")
@click.option("--count", default=12, show_default=True, type=click.IntRange(1, 99), help="The number of probes.")
@click.option("--seed", default=0, show_default=True, type=click.IntRange(min=0), help="The seed for sampling probes.")
def calibrate_command(
    measurements: Path | None,
    target: str | None,
    out: Path | None,
    probes: Path | None,
    budget: str | None,
    space: str,
    count: int,
    seed: int,
    **board_options: float | None,
) -> None:
    """Fit a target to timings from your own board.

    MEASUREMENTS is a CSV or xlsx table with the columns `file` (an int8 .tflite, relative to the table) and
    `latency_ms`. To get informative models to time, and a harness that prints those rows, start with --probes.
    """
    if probes and not measurements:
        _reject_options(("out", "power_mw", "sram_kib", "flash_kib", "clock_mhz"), "MEASUREMENTS")
        _write_probes(probes, target, budget, space, count, seed)
    elif measurements and out and not probes:
        _reject_options(("budget", "space", "count", "seed"), "--probes")
        _fit_target(measurements, target, out, board_options)
    else:
        raise click.UsageError("pass either MEASUREMENTS and --out, or --probes DIRECTORY")


def _reject_options(names: tuple[str, ...], requirement: str) -> None:
    """Raise a usage error if one of the options `names`, which apply only with `requirement`, was passed."""
    for name in names:
        if click.get_current_context().get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--{name.replace('_', '-')} only applies with {requirement}")


def _write_probes(
    directory: Path, target: str | None, budget_name: str | None, space: str, count: int, seed: int
) -> None:
    """Write `count` probe models and a timing harness to `directory`, and print the instructions for using them.

    A probe is a network to time on the user's board, sampled with `seed` from `space` (a name or a file). It fits
    `budget_name`, or the memory of `target` if that is None. A `target` of None is the budget's, or the default.
    """
    from nas.export.probes import HARNESS_FILE, MEASUREMENTS_FILE, write_probes
    from nas.space.space import load_space

    budget = _resolve_budget(budget_name, target)
    batch_count = write_probes(directory, load_space(space), budget, count=count, seed=seed)
    batches = "1 batch" if batch_count == 1 else f"{batch_count} batches"
    click.echo(f"Wrote {count} probes for {budget.target.name} to {directory}, in {batches}.")
    click.echo(f"Build {directory / HARNESS_FILE} into your firmware once per batch; its header comment explains how.")
    click.echo(f"Paste its output into {directory / MEASUREMENTS_FILE}.")
    next_command = ["nas", "calibrate", str(directory / MEASUREMENTS_FILE), "--target", target or budget.target.name]
    click.echo(f"Next: {shlex.join(next_command)} --out my_board.yaml")


def _fit_target(measurements: Path, base: str | None, path: Path, board_options: dict[str, float | None]) -> None:
    """Fit the target `base` (None for the default) to the table `measurements`, write it to `path` and print it.

    `board_options` has `power_mw`, `sram_kib`, `flash_kib` and `clock_mhz`, each None if not passed. Raise `UserError`
    if `path` lacks a YAML suffix, or is a file that this command did not write.
    """
    from nas.cost.budget import DEFAULT_TARGET
    from nas.cost.calibrate import calibrate
    from nas.cost.target import load_target
    from nas.files import check_output_file, register_output_file, write_atomic
    from nas.settings import to_yaml

    check_output_file(path, [measurements], suffixes=(".yaml", ".yml"))
    result = calibrate(measurements, load_target(base or DEFAULT_TARGET), name=path.stem, **board_options)
    write_atomic(path, to_yaml(result.target))
    register_output_file(path)
    _print_calibration(result)
    click.echo(f"Wrote {path}. Name it as `target:` in a budget.")
    click.echo("Next: nas search --budget YOUR_BUDGET.yaml, with --from RUN to re-cost a finished search")


def _print_calibration(result: Calibration) -> None:
    """Print the measured and predicted latency of each file in `result`, then its evidence, memory and warnings."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    headings = ("measured ms", "base target ms", "leave-one-out ms", "error")
    table = Table("file", *(Column(heading, justify="right") for heading in headings), box=None, pad_edge=False)
    for timing in result.timings:
        fit_cells = ("", "") if timing.error is None else (f"{timing.leave_one_out_ms:,.2f}", f"{timing.error:+.1%}")
        table.add_row(Text(timing.file), f"{timing.measured_ms:,.2f}", f"{timing.base_ms:,.2f}", *fit_cells)
    Console(highlight=False).print(table)
    target = result.target
    power = "" if target.power_measured else f" Power is assumed to be {target.power_mw:g} mW; set it with --power-mw."
    click.echo(f"\nEvidence: {target.evidence.format_description()}.")
    click.echo(f"Memory: {target.sram_kib:g} KiB of SRAM, {target.flash_kib:g} KiB of flash.{power}")
    for warning in result.warnings:
        click.echo(warning.format_with_details())
