"""The terminal table of `nas report --target`: a run's front with its costs on other targets."""

from collections.abc import Sequence
from itertools import groupby

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from nas.cost.target import Target
from nas.errors import UserError
from nas.report import formatting as fmt
from nas.run.costs import TargetCost, estimate_target_costs
from nas.run.records import Front

_NUMBER_HEADERS = ("infer\nms", "resize\nms", "SRAM\nKiB", "flash\nKiB", "energy\nµJ")
_LIMIT_NAMES = {"latency_ms": "latency", "sram_kib": "SRAM", "flash_kib": "flash", "energy_uj": "energy"}


def render_target_costs(front: Front, targets: Sequence[Target]) -> RenderableType:
    """Return one table with the cost of each network of `front` on each of `targets`, and the targets' evidence.

    Raises:
        UserError: The front has no int8 network, or Vela cannot compile one.
    """
    rows = estimate_target_costs(front, targets)
    if not rows:
        raise UserError("--target: the run has no int8 network to cost; omit the option")
    number_columns = [Column(header, justify="right", no_wrap=True) for header in _NUMBER_HEADERS]
    table = Table(
        Column("id\nscore", overflow="fold"),
        Column("target", overflow="fold"),
        *number_columns,
        Column("limits", overflow="fold"),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
        padding=(0, 0),
    )
    for _, group in groupby(rows, key=lambda row: row.candidate.id):
        for index, row in enumerate(group):
            score = fmt.format_result_score(row.candidate.validation)
            label = "" if index else f"{row.candidate.id} {score}"
            table.add_row(*map(_render_text, (label, *_format_cells(row))))
    notes = ["Scores are the run's, on validation. Latency is the inference plus the resize."]
    if not (front.budget.sensor or front.budget.frame_size):
        notes.append("This run did not count the resize.")
    if any(row.misses_battery_limit for row in rows):
        notes.append("The battery life is checked with the frame interval and the policy that the run selected.")
    if any("?" in _format_status(row) for row in rows):
        notes.append("A limit with ? is met by the prediction, but unverified; nas profile gives the reason.")
    notes += [_describe_target(row, front) for row in rows[: len(targets)]]
    return Group(Text("The front on each target", style="bold"), table, *map(_render_text, notes))


def _render_text(text: str) -> Text:
    """Return `text` as literal, printable Rich text."""
    return Text(fmt.sanitize_text(text))


def _format_cells(row: TargetCost) -> list[str]:
    """Return the cells of `row`: the target's name, the costs of `_NUMBER_HEADERS`, and the outcome of the limits."""
    cost = row.cost
    values = (cost.inference_ms, cost.resize_ms or None, cost.sram_kib, cost.flash_kib, cost.energy_uj)
    return [row.budget.target.name, *map(fmt.format_number, values), _format_status(row)]


def _format_status(row: TargetCost) -> str:
    """Return the limits that `row` exceeds, or else `within` and each unverified limit with a question mark."""
    violations = [_LIMIT_NAMES.get(key, key) for key in row.budget.get_violations(row.cost)]
    if row.misses_battery_limit:
        violations.append("battery")
    if violations:
        return f"over: {', '.join(violations)}"
    unverified = [f"{_LIMIT_NAMES[key]}?" for key in row.budget.get_unverified_limits(row.cost)]
    return ", ".join(["within", *unverified])


def _describe_target(row: TargetCost, front: Front) -> str:
    """Return sentences on the evidence and the power of the target of `row`, and on a rounding unlike the run's."""
    target = row.budget.target
    power = "assumed" if row.cost.energy_assumed else "measured"
    text = f"{target.name}: {target.evidence.format_description()}. Its power is {power}."
    if target.rounding != front.budget.target.rounding:
        text += f" It uses {target.rounding} rounding, unlike the run, so scores can differ slightly."
    return text
