"""Probe models for timing a board, with a harness that prints the rows that `nas calibrate` reads."""

from importlib.resources import files
from itertools import islice
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

from nas.cost.budget import Budget
from nas.cost.cost import KIB, ResourceUsage, estimate_cpu_latencies, estimate_resources
from nas.cost.screening import create_cost_estimator
from nas.cost.target import Target
from nas.cost.vela import COMPILED_SUFFIX, compile_for_npu
from nas.errors import UserError
from nas.files import check_output_directory, write_atomic
from nas.space.graph import Graph
from nas.space.lowering import lower
from nas.space.space import Space
from nas.task import PAPER_TASKS
from nas.tflite.quantisation import create_random_model
from nas.tflite.reader import parse_tflite
from nas.tflite.writer import to_tflite

HARNESS_FILE = "probe_harness.cc"
MEASUREMENTS_FILE = "measurements.csv"
SAMPLE_COUNT = 600
_COMPILED_PER_PROBE = 4  # the number of sampled networks that Vela compiles for each probe
FLASH_FRACTION = 0.75  # of the free flash that a batch may fill; the rest is for the firmware around the harness


class _Probe(NamedTuple):
    """A network with random weights whose latency is measured on a board. `source` is its `.tflite` file."""

    name: str
    source: bytes
    content: bytes  # the file that the board runs: `source`, or Vela's output for an NPU
    arena_bytes: int


def _build_probe(name: str, graph: Graph, target: Target, seed: int) -> _Probe:
    """Return the probe `name`: `graph` with random weights from `seed`, compiled by Vela if `target` has an NPU."""
    source = to_tflite(create_random_model(graph, seed))
    content = compile_for_npu(target.npu, source).file.content if target.npu else source
    return _Probe(name, source, content, estimate_resources(graph, target, parse_tflite(source)).arena_bytes)


def choose_probes(space: Space, budget: Budget, *, count: int, seed: int = 0) -> list[Graph]:
    """Return `count` networks of `space` within `budget`, fastest first, sampled with `seed`.

    Farthest-point sampling makes them differ as much as possible in how their time divides among the kernels.

    The candidates are `SAMPLE_COUNT` random networks, of which at most `_COMPILED_PER_PROBE * count` are kept for an
    NPU. Times are CPU estimates, and the fastest candidate is always included.

    Raises:
        UserError: Fewer than `count` of the sampled networks meet `budget`.
    """
    random = Random(seed)
    graphs = {lower(space.build_architecture(space.sample_any_size(random)), PAPER_TASKS) for _ in range(SAMPLE_COUNT)}
    estimate = create_cost_estimator(budget, space, PAPER_TASKS)
    feasible = sorted(graph for graph in graphs if not budget.get_violations(estimate(graph)))
    if budget.target.npu:
        verified = (
            graph
            for graph in random.sample(feasible, len(feasible))
            if not budget.get_violations(budget.estimate_deployed_cost(graph, ()))
        )
        feasible = list(islice(verified, _COMPILED_PER_PROBE * count))
    if len(feasible) < count:
        raise UserError(
            f"only {len(feasible)} of {SAMPLE_COUNT} sampled networks fit {budget.target.name} and the budget, "
            f"but --count is {count}; lower --count, relax the budget or widen the space"
        )
    kernel_times = [
        ResourceUsage(estimate_cpu_latencies(graph, budget.target), 0, 0, 0).kernel_ms for graph in feasible
    ]
    kernel_ms = np.array([[times.get(kernel, 0) for kernel in budget.target.instructions] for times in kernel_times])
    total_ms = kernel_ms.sum(axis=1)
    features = np.c_[kernel_ms / total_ms[:, None], np.log10(total_ms)]
    features /= features.std(axis=0) + 0.01  # a kernel that never takes 1% should not influence the choice
    chosen = [int(total_ms.argmin())]
    distance = np.full(len(feasible), np.inf)
    while len(chosen) < count:
        distance = np.minimum(distance, np.linalg.norm(features - features[chosen[-1]], axis=1))
        distance[chosen] = -1
        chosen.append(int(distance.argmax()))
    return [feasible[index] for index in sorted(chosen, key=lambda index: total_ms[index])]


def _group_into_batches(probes: list[_Probe], capacity_bytes: float) -> list[list[_Probe]]:
    """Split `probes`, in order, into batches whose files total at most `capacity_bytes`; one per firmware build.

    A probe that exceeds `capacity_bytes` gets a batch of its own.
    """
    batches: list[list[_Probe]] = []
    for probe in probes:
        if not batches or sum(len(other.content) for other in (*batches[-1], probe)) > capacity_bytes:
            batches.append([])
        batches[-1].append(probe)
    return batches


def _format_header(batch: list[_Probe]) -> str:
    """Return the C++ header of `batch` for the harness: each model's bytes, a table of them, and the largest arena.

    It also defines `PROBE_ETHOS_U` if Vela compiled the models.
    """
    lines = [f"#define PROBE_ARENA_BYTES {max(probe.arena_bytes for probe in batch)}"]
    if batch[0].content != batch[0].source:
        lines.append("#define PROBE_ETHOS_U")
    for name, _, content, _ in batch:
        lines.append(f"alignas(16) static const unsigned char {name}[] = {{")
        lines += [",".join(map(str, content[start : start + 32])) + "," for start in range(0, len(content), 32)]
        lines.append("};")
    rows = ", ".join(f'{{"{probe.name}.tflite", {probe.name}}}' for probe in batch)
    return "\n".join([*lines, f"static const Probe probes[] = {{{rows}}};", ""])


def write_probes(out: Path, space: Space, budget: Budget, *, count: int = 12, seed: int = 0) -> int:
    """Write probe models, their harness and an empty table for their timings to the directory `out`.

    `space`, `budget`, `count` and `seed` are as for `choose_probes`.

    Returns:
        The number of firmware builds that are needed to time all the probes.

    Raises:
        UserError: `out` is not empty, or too few networks meet `budget`.
    """
    check_output_directory(out, option="--probes")
    graphs = choose_probes(space.with_channels(budget.channels), budget, count=count, seed=seed)
    probes = [_build_probe(f"probe{number:02}", graph, budget.target, seed) for number, graph in enumerate(graphs, 1)]
    free_flash_kib = budget.get_limits()["flash_kib"] - budget.target.runtime_flash_kib
    batches = _group_into_batches(probes, FLASH_FRACTION * free_flash_kib * KIB)
    for probe in probes:
        write_atomic(out / f"{probe.name}.tflite", probe.source)
        if budget.target.npu:
            write_atomic(out / f"{probe.name}{COMPILED_SUFFIX}.tflite", probe.content)
    for number, batch in enumerate(batches, 1):
        write_atomic(out / f"batch{number}.h", _format_header(batch))
    write_atomic(out / HARNESS_FILE, files("nas.export").joinpath(HARNESS_FILE).read_bytes())
    write_atomic(out / MEASUREMENTS_FILE, "file,latency_ms\n" + "".join(f"{probe.name}.tflite,\n" for probe in probes))
    return len(batches)
