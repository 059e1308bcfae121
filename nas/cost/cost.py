"""Estimates the cost of a graph on a target, in total and per layer, with the target's CPU model or with Vela.

A `file` parameter is the `.tflite` file of the graph. It replaces predicted sizes with exact ones. Vela compresses
weights, so without a file it compiles random weights.
"""

from functools import lru_cache
from operator import mul, not_
from typing import TYPE_CHECKING, Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from nas.cost.memory import compute_live_bytes, estimate_arena_bytes, estimate_file_bytes, estimate_unplanned_bytes
from nas.cost.target import Npu, Target, count_kernel_work
from nas.space.graph import ETHOS_U, Graph

if TYPE_CHECKING:
    from nas.cost.vela import CompilationResult
    from nas.tflite.reader import TfliteFile

KIB = 1024
NPU_KERNEL = "npu"  # the kernel name of every operator that runs on the NPU

OpLatency = tuple[str, float | None]  # a kernel and milliseconds; for an unsupported operator, its kind and None


class CostRecord(BaseModel):
    """An immutable record whose JSON keys are its fields' aliases."""

    model_config = ConfigDict(frozen=True, defer_build=True, validate_by_name=True, serialize_by_alias=True)


class Cost(CostRecord):
    """The cost of one inference of an int8 network on one target.

    Attributes:
        params: The trainable parameter count.
        macs: The multiply-accumulate count.
        latency_ms: The time per frame: `inference_ms` plus `resize_ms`.
        sram_kib: The tensor arena.
        flash_kib: The model file and the runtime's code.
        energy_uj: `latency_ms` times the power.
        latency_error: The target's mean relative error on held-out models, or None if it is unknown.
        uncalibrated_fraction: The fraction of the latency in kernels that were never timed on the target's silicon.
        energy_assumed: Whether the power is an assumption, as opposed to a measurement.
        resize_ms: The part of the latency that resizing the camera's frame takes.
        is_estimate: Whether it is the cost of a float model's assumed conversion to int8.
        unsupported_ops: The operator kinds that have no cost model. If there are any, every value is a lower bound.
    """

    params: int
    macs: int
    latency_ms: float
    sram_kib: float
    flash_kib: float
    energy_uj: float
    latency_error: float | None = None
    uncalibrated_fraction: Annotated[float, Field(alias="unchecked_share")] = 0
    energy_assumed: bool = False
    resize_ms: float = Field(default=0, exclude_if=not_)
    unsupported_ops: Annotated[tuple[str, ...], Field(alias="unpriced")] = ()
    is_estimate: Annotated[bool, Field(alias="estimated", exclude_if=not_)] = False

    @property
    def inference_ms(self) -> float:
        """The latency of the network alone, without the resize."""
        return self.latency_ms - self.resize_ms

    def latency_note(self) -> str:
        """Return the uncertainty of `latency_ms` as text: the mean error and the uncalibrated fraction."""
        error = "error unknown" if self.latency_error is None else f"mean error {self.latency_error:.1%}"
        return f"{error}; {self.uncalibrated_fraction:.0%} of it from ops not calibrated on silicon"


class CountedCost(CostRecord):
    """The parameter and MAC counts of a network that has no cost on a target, such as a float model."""

    params: int
    macs: int
    latency_ms: None = None
    sram_kib: None = None
    flash_kib: None = None
    energy_uj: None = None


class LayerCost(CostRecord):
    """One operator's contribution to a `Cost`."""

    name: str
    kind: str
    shape: tuple[int, ...]
    macs: int
    params: int
    latency_ms: float | None  # None for an unsupported operator
    live_kib: float  # the activations that are live while it runs
    is_calibrated: Annotated[bool, Field(alias="checked")] = True  # its kernel was timed on the target's silicon
    is_cpu_fallback: Annotated[bool, Field(alias="falls_back", exclude_if=not_)] = False  # the NPU cannot run it


class ResourceUsage(NamedTuple):
    """The time and memory that one network needs on a target."""

    op_latencies: list[OpLatency]
    arena_bytes: int
    sram_bytes: int  # equals `arena_bytes`, except in some NPU memory modes
    file_bytes: int

    @property
    def kernel_ms(self) -> dict[str, float]:
        """The total latency in milliseconds, by kernel name. Unsupported operators are omitted."""
        totals: dict[str, float] = {}
        for kernel, latency_ms in self.op_latencies:
            if latency_ms is not None:
                totals[kernel] = totals.get(kernel, 0) + latency_ms
        return totals

    @property
    def unsupported_ops(self) -> tuple[str, ...]:
        """The operator kinds that have no latency model."""
        return tuple(sorted({kind for kind, latency_ms in self.op_latencies if latency_ms is None}))


def estimate_cost(graph: Graph, target: Target, *, file: TfliteFile | None = None) -> Cost:
    """Return the cost of `graph`, or of its `file`, on `target`. It excludes the firmware's resize and decoder."""
    return summarise_usage(graph, target, estimate_resources(graph, target, file))


def summarise_usage(graph: Graph, target: Target, usage: ResourceUsage) -> Cost:
    """Convert the `usage` of `target` by `graph` to a `Cost`, adding the runtime's flash and the energy.

    Operators without a latency model add no time, and are listed in `unsupported_ops`.
    """
    kernel_ms = usage.kernel_ms
    latency_ms = sum(kernel_ms.values())
    uncalibrated_ms = sum(kernel_ms[kernel] for kernel in kernel_ms if kernel not in target.evidence.checked)
    return Cost(
        params=graph.params,
        macs=graph.macs,
        latency_ms=latency_ms,
        sram_kib=usage.sram_bytes / KIB,
        flash_kib=usage.file_bytes / KIB + target.runtime_flash_kib,
        energy_uj=latency_ms * target.power_mw,
        latency_error=target.evidence.mean_error,
        uncalibrated_fraction=uncalibrated_ms / latency_ms if latency_ms else 0,
        energy_assumed=not target.power_measured,
        unsupported_ops=usage.unsupported_ops,
    )


def estimate_layer_costs(graph: Graph, target: Target, *, file: TfliteFile | None = None) -> list[LayerCost]:
    """Return the cost on `target` of each operator of `graph`, or of its `file`, in execution order."""
    latencies = estimate_resources(graph, target, file).op_latencies
    return [
        LayerCost(
            name=op.name,
            kind=op.kind,
            shape=op.shape,
            macs=op.macs,
            params=op.params,
            latency_ms=latency_ms,
            live_kib=live_bytes / KIB,
            is_calibrated=kernel in target.evidence.checked,
            is_cpu_fallback=bool(target.npu) and kernel != NPU_KERNEL and op.kind != ETHOS_U,
        )
        for op, (kernel, latency_ms), live_bytes in zip(graph.ops, latencies, compute_live_bytes(graph), strict=True)
    ]


def estimate_resources(graph: Graph, target: Target, file: TfliteFile | None = None) -> ResourceUsage:
    """Return the time and memory that `graph`, or its `file`, needs on `target`. Raise `UserError` if Vela fails.

    For an NPU target, Vela compiles `file`, or `graph` with random weights if `file` is None. For a CPU target, or a
    file that is already compiled, the latencies come from the CPU model, which omits the NPU's time. `file` supplies
    the exact file size and any memory plan.
    """
    if target.npu and not (file and file.is_compiled):
        return _estimate_npu_resources(graph, target, target.npu, file)
    arena_bytes = estimate_arena_bytes(graph, helium=target.helium)
    if file and file.planned_bytes:
        planned_bytes = file.planned_bytes + estimate_unplanned_bytes(graph, helium=target.helium)
        arena_bytes = planned_bytes if file.is_compiled else max(arena_bytes, planned_bytes)
    file_bytes = len(file.content) if file else estimate_file_bytes(graph)
    return ResourceUsage(estimate_cpu_latencies(graph, target), arena_bytes, arena_bytes, file_bytes)


def estimate_cpu_latencies(graph: Graph, target: Target) -> list[OpLatency]:
    """Return the kernel and the milliseconds of each operator of `graph` on the CPU of `target`.

    An operator without a latency model has its kind and None instead.
    """
    coefficients = target.compute_coefficients_ms()
    latencies: list[OpLatency] = []
    for op in graph.ops:
        if work := count_kernel_work(op):
            kernel, counts = work
            latencies.append((kernel, sum(map(mul, coefficients[kernel], counts, strict=True))))
        else:
            latencies.append((op.kind, None))
    return latencies


@lru_cache(maxsize=4096)
def _compile_untrained(npu: Npu, graph: Graph) -> CompilationResult:
    """Compile `graph` with random weights. The result omits the file's content, so that thousands can be cached."""
    from nas.cost.vela import compile_for_npu
    from nas.tflite.quantisation import create_random_model
    from nas.tflite.writer import to_tflite

    result = compile_for_npu(npu, to_tflite(create_random_model(graph)))
    return result._replace(file=result.file._replace(content=b""))


def _estimate_npu_resources(graph: Graph, target: Target, npu: Npu, file: TfliteFile | None) -> ResourceUsage:
    """Return the time and memory from compiling `file` for `npu`, or `graph` with random weights if `file` is None.

    An NPU operator takes Vela's cycles, scaled by `npu.factor`. One that falls back to the CPU takes the time that the
    CPU model of `target` predicts. Memory is Vela's plan plus the interpreter's overhead.
    """
    from nas.cost.vela import compile_for_npu  # imports numpy, which the CPU model does not need

    result = compile_for_npu(npu, file.content) if file else _compile_untrained(npu, graph)
    compiled_graph = result.file.graph
    cpu_latencies = zip(compiled_graph.ops, estimate_cpu_latencies(compiled_graph, target), strict=True)
    fallbacks = {op.name: latency for op, latency in cpu_latencies if op.kind != ETHOS_U}
    latencies = [
        fallbacks.get(name, (NPU_KERNEL, npu.factor * cycles / npu.clock_mhz / 1e3))
        for name, cycles in zip(result.source_names, result.cycles, strict=True)
    ]
    unplanned_bytes = estimate_unplanned_bytes(compiled_graph, helium=target.helium)
    arena_bytes = result.file.planned_bytes + unplanned_bytes
    return ResourceUsage(latencies, arena_bytes, result.sram_bytes + unplanned_bytes, result.file_bytes)
