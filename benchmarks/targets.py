"""Fits the built-in targets to the measurements, and rewrites budgets/targets/."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from statistics import median

import numpy as np
import pandas as pd
from scipy.optimize import nnls

from benchmarks.support.harness import PROJECT_DIRECTORY
from benchmarks.support.mcu_tables import get_family, read_tables
from benchmarks.support.npu_tables import ETHOS_U55_128, fit_vela_factor, read_ra8p1_results
from nas.cost.calibrate import find_calibrated_kernels, fit_speed, predict_leave_one_out, round_significant
from nas.cost.cost import KIB
from nas.cost.memory import ZERO_POINT_BYTES, estimate_arena_bytes, estimate_file_bytes
from nas.cost.target import KERNEL_TERMS, Evidence, Target, count_kernel_work
from nas.files import write_atomic
from nas.settings import to_yaml
from nas.space.graph import ADD, CONV, DEPTHWISE, Graph, Op

MIN_MACS = 500_000  # below this the interpreter overhead is significant; searches do not reach it
TFLM = "TFLite Micro with CMSIS-NN"
EMULATOR = "instructions: tflite-micro 90b983c, CMSIS-NN 4ab83cc, GCC 12.2 -O2, {} build, counted by QEMU 7.2"
# Values of the `group` column of published.csv.
H743 = "tinyengine/H743/TFLM+CMSIS-NN"
H747 = "stzoo/H747"
L4R5 = "edgemark/L4R5/TFLM+CMSIS-NN"
RA6M4 = "mlperf0.7/renesas/EK-RA6M4"
POWER_L4R5 = "mlperf0.5/reference/Nucleo-L4R5ZI"
POWER_U575 = "mlperf1.3/STMicroelectronics/NUCLEO_U575ZI_Q"
POWER_H7A3 = "mlperf1.2/STMicroelectronics/NUCLEO_H7A3ZI_Q"


@dataclass(frozen=True)
class Board:
    description: str
    runtime: str
    mhz: int
    sram_kib: int
    flash_kib: int
    latency_group: str | None  # the published rows that its speed is fitted to
    power_group: str  # the rows for its power, scaled by clock frequency if they are from another board
    memory_group: str  # the rows for the runtime's flash and SRAM overhead
    note: str = ""
    helium: bool = False
    uses_similar_chip: bool = False  # `latency_group` is another chip with the same core, scaled by clock frequency


BOARDS = {
    "stm32h743_tflm": Board(
        "STM32H743 (Cortex-M7)",
        TFLM,
        mhz=480,
        sram_kib=512,
        flash_kib=2048,
        latency_group=H743,
        power_group=POWER_H7A3,
        memory_group=H743,
        note="Every timed model is an MCUNet, and their source does not state the clock; 480 MHz is assumed.",
    ),
    "stm32l4r5_tflm": Board(
        "STM32L4R5 (Cortex-M4)",
        TFLM,
        mhz=120,
        sram_kib=640,
        flash_kib=2048,
        latency_group=L4R5,
        power_group=POWER_L4R5,
        memory_group=L4R5,
        note="The source of the timings does not state the clock; the chip runs at up to 120 MHz.",
    ),
    "stm32h747_cubeai": Board(
        "STM32H747 (Cortex-M7, 400 MHz)",
        "X-CUBE-AI 9.1",
        mhz=400,
        sram_kib=512,
        flash_kib=2048,
        latency_group=H747,
        power_group=POWER_H7A3,
        memory_group=H747,
        note="For internal memory. Larger models, probably run from external memory, were slower than predicted.",
    ),
    "stm32u575_tflm": Board(
        "STM32U575 (Cortex-M33, 160 MHz)",
        TFLM,
        mhz=160,
        sram_kib=768,
        flash_kib=2048,
        latency_group=RA6M4,
        power_group=POWER_U575,
        memory_group=L4R5,
        note="Cycles and their error are from an RA6M4, another Cortex-M33. Power is this chip's, under X-CUBE-AI.",
        uses_similar_chip=True,
    ),
    "cortex_m55_tflm": Board(
        "Cortex-M55 with Helium (250 MHz)",
        TFLM,
        mhz=250,
        sram_kib=2048,
        flash_kib=4096,
        helium=True,
        latency_group=None,
        power_group=POWER_U575,
        memory_group=L4R5,
        note="No whole model was timed. The clock and the memory are examples: name this target as a `base`, and set "
        "your chip's.",
    ),
}

# The rows of published_m55_kernels.csv that state their shape, as ops.
_FEATURE_SHAPE = (32, 32, 64)
M55_KERNELS = {
    "arm_convolve_s8 ": Op("", CONV, (), (_FEATURE_SHAPE,), _FEATURE_SHAPE, (3, 3)),
    "arm_convolve_1x1_s8_fast ": Op("", CONV, (), (_FEATURE_SHAPE,), _FEATURE_SHAPE),
    "arm_depthwise_conv_s8_opt ": Op("", DEPTHWISE, (), (_FEATURE_SHAPE,), _FEATURE_SHAPE, (3, 3)),
    "arm_elementwise_add_s8": Op("", ADD, (), ((4096,), (4096,)), (4096,)),
}


def fit_instructions(counts: Iterable[tuple[Op, int]]) -> dict[str, dict[str, float]]:
    """Return `Target.instructions` for `counts`, which pairs operators with their measured instruction counts.

    The coefficients are non-negative, and minimise the relative error over each kernel's operators.
    """
    rows: dict[str, list[np.ndarray]] = {}
    for op, instruction_count in counts:
        if work := count_kernel_work(op):
            kernel, work_counts = work
            rows.setdefault(kernel, []).append(np.array(work_counts) / instruction_count)
    instructions = {}
    for kernel, terms in KERNEL_TERMS.items():
        if kernel in rows:
            coefficients, _ = nnls(np.array(rows[kernel]), np.ones(len(rows[kernel])))
            pairs = zip(terms, coefficients, strict=True)
            instructions[kernel] = {term: round_significant(value) for term, value in pairs if value > 1e-6}
    return instructions


@cache
def fit_kernel_coefficients(build: str, excluded_family: str | None = None) -> dict[str, dict[str, float]]:
    """Return each kernel's instruction coefficients, fitted to the models of `build` outside `excluded_family`."""
    samples = []
    for model_id, op_counts in read_tables().instructions[build].items():
        if get_family(model_id) != excluded_family:
            samples += op_counts
    return fit_instructions(samples)


def count_kernel_instructions(ops: tuple[Op, ...], coefficients: dict[str, dict[str, float]]) -> dict[str, float]:
    """Return the instructions of `ops` by kernel.

    A kernel without `coefficients`, which only the excluded family has, counts as 0 and adds to that family's error.
    """
    counts: dict[str, float] = {}
    for op in ops:
        kernel, amounts = count_kernel_work(op)
        term_coefficients = [coefficients.get(kernel, {}).get(term, 0) for term in KERNEL_TERMS[kernel]]
        counts[kernel] = counts.get(kernel, 0) + float(np.dot(term_coefficients, amounts))
    return counts


def get_graphs(rows: pd.DataFrame) -> list[Graph]:
    """Return the graph of the model in each of `rows`."""
    return [read_tables().graphs[model_id] for model_id in rows.model_id]


def select_rows(*groups: str, above_min_macs: bool = True) -> pd.DataFrame:
    """Return the published rows of `groups` whose models are above MIN_MACS, or else those that are not."""
    published = read_tables().published
    rows = published[published.group.isin(groups)]
    return rows[[(graph.macs > MIN_MACS) == above_min_macs for graph in get_graphs(rows)]]


def count_model_instructions(rows: pd.DataFrame, excluded_family: str | None = None) -> list[dict[str, float]]:
    """Return the Cortex-M4 instructions by kernel of the model in each of `rows`."""
    coefficients = fit_kernel_coefficients("m4", excluded_family)
    return [count_kernel_instructions(graph.ops, coefficients) for graph in get_graphs(rows)]


def compute_leave_one_out_errors(rows: pd.DataFrame) -> np.ndarray:
    """Return relative latency errors, with each model held out of the speed fit and its family out of the kernels'."""
    measured_ms = rows.latency_ms.tolist()
    predicted_ms = [
        predict_leave_one_out(count_model_instructions(rows, get_family(model_id)), measured_ms, index)
        for index, model_id in enumerate(rows.model_id)
    ]
    return np.array(predicted_ms) / measured_ms - 1


def compute_ram_overhead_kib(rows: pd.DataFrame) -> np.ndarray:
    """Return the RAM that each of `rows` reports, minus the estimated arena."""
    return rows.ram_kib.to_numpy() - [estimate_arena_bytes(graph, helium=False) / KIB for graph in get_graphs(rows)]


def estimate_converted_bytes(graph: Graph) -> int:
    """Return the file size from TensorFlow's converter, which stores separate zero points for weights and biases."""
    widths = [op.shape[-1] for op in graph.ops if op.weight_shape]
    return estimate_file_bytes(graph) + ZERO_POINT_BYTES * (2 * sum(widths) - sum(set(widths)))


def compute_flash_overhead_kib(rows: pd.DataFrame) -> np.ndarray:
    """Return the flash that each of `rows` reports, minus the estimated model file."""
    stores_file = rows.runtime.iloc[0].startswith("TFLM")  # X-CUBE-AI does not
    estimate_bytes = estimate_converted_bytes if stores_file else estimate_file_bytes
    return rows.flash_kib.to_numpy() - [estimate_bytes(graph) / KIB for graph in get_graphs(rows)]


def _format_source(quantity: str, rows: pd.DataFrame) -> str:
    row = rows.iloc[0]
    return f"{quantity}: {row.board}, github.com/{row.source_repo} at {row.source_commit[:7]}"


def _fit_silicon_speed(board: Board, group: str, sources: list[str]) -> tuple[float, Evidence]:
    """Return the nanoseconds per instruction of `board` from the whole-model timings in `group`, and the evidence."""
    rows = select_rows(group)
    instruction_counts = count_model_instructions(rows)
    errors = abs(compute_leave_one_out_errors(rows))
    clock_ratio = rows.mhz.iloc[0] / board.mhz if board.uses_similar_chip else 1
    evidence = Evidence(
        kind="similar silicon" if board.uses_similar_chip else "silicon",
        models=len(rows),
        mean_error=round(errors.mean(), 3),
        max_error=round(errors.max(), 3),
        checked=find_calibrated_kernels(instruction_counts),
        sources=(
            EMULATOR.format("Cortex-M4"),
            _format_source("speed, by the clock" if board.uses_similar_chip else "speed", rows),
            *sources,
        ),
    )
    return fit_speed(instruction_counts, rows.latency_ms.tolist()).scale * 1e6 * clock_ratio, evidence


def _fit_emulated_speed(board: Board, sources: list[str]) -> tuple[float, Evidence]:
    """Return the nanoseconds per instruction of `board` from single Cortex-M55 kernels, and the evidence."""
    kernels = read_tables().m55_kernels.query("variant == 'MVE'")
    rows = pd.concat(kernels[kernels.kernel.str.startswith(name)] for name in M55_KERNELS)
    counts = [count_kernel_instructions((op,), fit_kernel_coefficients("m55")) for op in M55_KERNELS.values()]
    sources = [EMULATOR.format("Cortex-M55"), _format_source("cycles of four single kernels", rows), *sources]
    ns_per_instruction = fit_speed(counts, rows.cycles.tolist()).scale * 1e3 / board.mhz
    return ns_per_instruction, Evidence(kind="emulator", sources=tuple(sources))


def fit_target(name: str) -> Target:
    """Return the target fitted for the entry `name` of BOARDS."""
    board = BOARDS[name]
    power_rows = select_rows(board.power_group).dropna(subset="energy_uj")
    memory_rows = select_rows(board.memory_group)
    power_measured = power_rows.board.iloc[0].upper().removeprefix("NUCLEO-")[:4] in board.description
    sources = [
        _format_source("power" if power_measured else "power, assumed by the clock", power_rows),
        _format_source("the runtime's flash and SRAM", memory_rows),
    ]
    notes = [board.note] if board.note else []
    ram_overhead_kib = compute_ram_overhead_kib(memory_rows)
    if board.runtime != TFLM:
        ratios = memory_rows.ram_kib / (memory_rows.ram_kib - ram_overhead_kib)
        notes.append(
            f"SRAM is TFLite Micro's arena. "
            f"This runtime's published RAM was {ratios.min():.1f} to {ratios.max():.1f} times that."
        )
    if board.latency_group:
        ns_per_instruction, evidence = _fit_silicon_speed(board, board.latency_group, sources)
    else:
        ns_per_instruction, evidence = _fit_emulated_speed(board, sources)
    return Target(
        name=name,
        board=board.description,
        runtime=board.runtime,
        clock_mhz=board.mhz,
        helium=board.helium,
        rounding="single" if board.runtime == TFLM else "double",
        sram_kib=board.sram_kib,
        flash_kib=board.flash_kib,
        # Only the L4R5 rows count the RAM of a complete firmware image. The others report the runtime's arena.
        runtime_sram_kib=round(median(ram_overhead_kib), 1) if board.memory_group == L4R5 else 0,
        runtime_flash_kib=round(median(compute_flash_overhead_kib(memory_rows))),
        power_mw=round((power_rows.energy_uj / power_rows.latency_ms * board.mhz / power_rows.mhz).mean(), 1),
        power_measured=power_measured,
        evidence=evidence.model_copy(update={"notes": tuple(notes), "clock_mhz": float(board.mhz)}),
        instructions=fit_kernel_coefficients("m55" if board.helium else "m4"),
        ns_per_instruction=round_significant(ns_per_instruction),
    )


def fit_npu_target() -> Target:
    """Return the Ethos-U55 target: the Cortex-M55 target at the NPU's clock frequency."""
    core = fit_target("cortex_m55_tflm")
    clock_ratio = ETHOS_U55_128.clock_mhz / BOARDS[core.name].mhz
    rows = read_ra8p1_results()
    factor, signed_errors = fit_vela_factor(rows)
    errors = signed_errors.abs()
    evidence = Evidence(
        kind="similar silicon",
        clock_mhz=ETHOS_U55_128.clock_mhz,
        models=len(errors),
        mean_error=round(errors.mean(), 4),
        max_error=round(errors.max(), 4),
        notes=(
            "Cycles are Vela's, times `npu.factor`. That factor and the error are from an RA8P1, whose NPU is larger "
            "and was taken to run from SRAM.",
            "The memory is an example: name this target as a `base`, and set your chip's.",
        ),
        sources=(_format_source("Vela's error", rows.assign(board="EK-RA8P1")), *core.evidence.sources),
    )
    changes = {
        "name": "ethos_u55_128",
        "board": "Ethos-U55 with 128 MACs, and a Cortex-M55 (500 MHz)",
        "runtime": "TFLite Micro with Vela",
        "clock_mhz": ETHOS_U55_128.clock_mhz,
        "npu": ETHOS_U55_128.model_copy(update={"factor": round_significant(factor)}),
        "rounding": "double",  # the NPU's own arithmetic
        "power_mw": round(core.power_mw * clock_ratio, 1),
        "ns_per_instruction": round_significant(core.ns_per_instruction / clock_ratio),
        "evidence": evidence,
    }
    return core.model_copy(update=changes)


def write_targets() -> dict:
    output_directory = PROJECT_DIRECTORY / "budgets" / "targets"
    header = "# Written by benchmarks/targets.py. docs/budgets.md explains the keys.\n"
    targets = [*map(fit_target, BOARDS), fit_npu_target()]
    for target in targets:
        write_atomic(output_directory / f"{target.name}.yaml", header + to_yaml(target))
    return {"targets": [target.name for target in targets]}


PARTS = {"fit": write_targets}
