"""The tables of a network's blocks and of its latency by layer."""

import re
from collections.abc import Sequence
from itertools import groupby
from math import isclose

from nas.cost.cost import Cost, LayerCost
from nas.report import formatting as fmt
from nas.report.tables import Table
from nas.run.records import Candidate
from nas.space.architecture import Architecture
from nas.space.graph import ADD, DEPTHWISE, HARD_SWISH, MUL, Op, Shape
from nas.space.lowering import lower
from nas.task import Task

RESIZE_KIND = "RESIZE"
OVERHEAD_KIND = "OVERHEAD"


def build_architecture_table(architecture: Architecture, tasks: Sequence[Task]) -> Table:
    """Return a row for the input and for each block of the graph of `architecture`, whose outputs are `tasks`.

    A block is the operators whose names share a prefix. The layers of all tasks are one row.
    """
    graph = lower(architecture, tasks)
    rows = [["input", _format_shape(graph.input_shape), "", "", "", "", ""]]
    for name, group in groupby(graph.ops, key=_get_block_name):
        ops = list(group)
        # The first weighted layer sets the kernel and stride, except in an inverted residual block.
        window = next((op for op in ops if op.kind == DEPTHWISE), ops[0])
        expansion = next((op for op in ops if op.name == f"{name}.expand"), None)
        outputs = [op for op in ops if op.name in graph.outputs]
        kinds = {op.kind for op in ops}
        features = [text for kind, text in ((MUL, "SE"), (ADD, "residual")) if kind in kinds and not outputs]
        output = f"{sum(op.shape[0] for op in outputs):,} logits" if outputs else _format_shape(ops[-1].shape)
        expanded_width = str(expansion.shape[-1]) if expansion else ""
        sizes = [output, str(window.kernel[0]), str(window.stride[0]), expanded_width]
        rows.append([name, *sizes, _get_activation_name(ops), ", ".join(features)])
    return Table(["Block", "Output", "Kernel", "Stride", "Expanded", "Activation", "With"], rows)


def _get_block_name(op: Op) -> str:
    """Return the prefix of the name of `op`; for a task's own layers, `task heads` or `classifier`."""
    if re.match(r"task\d+\.head", op.name):
        return "task heads"
    return re.sub(r"^task\d+$", "classifier", op.name.partition(".")[0])


def _get_activation_name(ops: Sequence[Op]) -> str:
    """Return the activation function of the block `ops`, or an empty string if it has none."""
    if any(op.kind == HARD_SWISH for op in ops):
        return "hard-swish"
    return "ReLU" if any(op.fused_activation == "relu" for op in ops) else ""


def _format_shape(shape: Shape) -> str:
    """Return `shape` as `height×width×channels`."""
    return "×".join(map(str, shape))


def collect_latency_parts(network: Candidate) -> list[LayerCost]:
    """Return the resize, the layers and any overhead of `network`, whose latencies sum to that of its cost.

    The list is empty if it has no layers or no cost on a target.
    """
    cost = network.cost
    if not network.layers or not isinstance(cost, Cost):
        return []

    def create_part(name: str, kind: str, latency_ms: float) -> LayerCost:
        """Return a part of the latency that is not an operator of the network."""
        return LayerCost(name=name, kind=kind, shape=(), macs=0, params=0, latency_ms=latency_ms, live_kib=0)

    parts = [create_part("resize", RESIZE_KIND, cost.resize_ms)] if cost.resize_ms else []
    parts += network.layers
    accounted_ms = sum(part.latency_ms or 0 for part in parts)
    if not isclose(accounted_ms, cost.latency_ms, rel_tol=1e-6):
        parts.append(create_part("overhead", OVERHEAD_KIND, cost.latency_ms - accounted_ms))
    return parts


def build_layer_table(parts: Sequence[LayerCost]) -> Table:
    """Return the latency, MACs and live memory of each of the non-empty `parts`, and their total."""
    total_ms = sum(part.latency_ms or 0 for part in parts)
    rows = []
    for part in parts:
        is_operator = part.kind not in (RESIZE_KIND, OVERHEAD_KIND)
        kind = part.kind if part.is_calibrated else f"{part.kind}, uncalibrated"
        fraction = part.latency_ms / total_ms if total_ms and part.latency_ms is not None else None
        latency_cells = [fmt.format_number(part.latency_ms), fmt.format_percent(fraction)]
        operator_cells = [kind, _format_shape(part.shape), fmt.format_si(part.macs), fmt.format_number(part.live_kib)]
        rows.append([part.name, *latency_cells, *(operator_cells if is_operator else [""] * 4)])
    rows.append(
        ["Total", fmt.format_number(total_ms), "100%", "", "", fmt.format_si(sum(part.macs for part in parts)), ""]
    )
    return Table(["Layer", "Latency, ms", "Of total", "Operator", "Output", "MACs", "Live KiB"], rows)


def describe_layer_extremes(parts: Sequence[LayerCost]) -> str:
    """Return sentences on the resize and the slowest layer of the non-empty `parts`, and on the peak of memory."""
    total_ms = sum(part.latency_ms or 0 for part in parts)
    layers = [part for part in parts if part.kind not in (RESIZE_KIND, OVERHEAD_KIND)]
    slowest = max(layers, key=lambda layer: layer.latency_ms or 0)
    largest = max(layers, key=lambda layer: layer.live_kib)
    subjects = [("The resize takes", part.latency_ms) for part in parts if part.kind == RESIZE_KIND]
    subjects.append((f"The slowest layer is {slowest.name} ({slowest.kind}), with", slowest.latency_ms))
    sentences = [
        f"{subject} {fmt.format_cost('latency_ms', latency_ms)}, or {latency_ms / total_ms:.0%} of the total."
        for subject, latency_ms in subjects
        if latency_ms
    ]
    sentences.append(f"Memory peaks at {largest.name}, with {fmt.format_cost('sram_kib', largest.live_kib)}.")
    return " ".join(sentences)
