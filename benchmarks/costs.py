"""Checks the cost model against published silicon and the TFLite Micro interpreter, and times it."""

import tempfile
import time
from pathlib import Path
from random import Random
from statistics import median

import numpy as np
import pandas as pd

from benchmarks.support.mcu_tables import get_family
from benchmarks.targets import (
    BOARDS,
    H747,
    L4R5,
    compute_flash_overhead_kib,
    compute_leave_one_out_errors,
    compute_ram_overhead_kib,
    count_model_instructions,
    get_graphs,
    select_rows,
)
from nas.cost.budget import Budget, load_budget
from nas.cost.calibrate import fit_speed
from nas.cost.cost import estimate_cost
from nas.cost.memory import estimate_arena_bytes, estimate_arena_sizes, estimate_file_bytes
from nas.cost.profile import profile
from nas.cost.target import load_target
from nas.export.onnx import to_onnx
from nas.space.graph import Graph
from nas.space.lowering import lower
from nas.space.space import load_space
from nas.task import PAPER_TASKS
from nas.tflite.quantisation import create_random_model
from nas.tflite.writer import to_tflite
from tests.helpers.micro import invoke_in_arena, measure_arena_bytes

ONNX_ARCHITECTURE_COUNT = 20
ONNX_COST_KEYS = ("latency_ms", "sram_kib", "flash_kib")
ARCHITECTURE_COUNT = 200
H747_LARGE = "stzoo/H747-large"


def summarise_errors(errors: np.ndarray) -> dict[str, float]:
    return {"models": len(errors), "mean": round(abs(errors).mean(), 6), "worst": round(abs(errors).max(), 6)}


def print_row(label: str, *summaries: dict[str, float]) -> None:
    cells = "".join(f"{summary['mean']:>9.1%}{summary['worst']:>8.1%}" for summary in summaries)
    print(f"{label:<44}{summaries[0]['models']:>6}{cells}")


def compute_macs_baseline_errors(rows: pd.DataFrame) -> np.ndarray:
    """Return the leave-one-out relative errors of `a x MACs + b`, fitted to `rows` on relative error."""
    terms = np.array([[graph.macs, 1e6] for graph in get_graphs(rows)]) / rows[["latency_ms"]].values
    targets = np.ones(len(terms) - 1)
    coefficients = [np.linalg.lstsq(np.delete(terms, index, axis=0), targets)[0] for index in range(len(terms))]
    return (terms * coefficients).sum(axis=1) - 1


def compute_held_out_errors(fit_rows: pd.DataFrame, test_rows: pd.DataFrame) -> np.ndarray:
    """Return relative errors on `test_rows` of a speed fitted to `fit_rows`, with each one's family held out."""
    errors = []
    for index, row in enumerate(test_rows.itertuples()):
        family = get_family(row.model_id)
        speed = fit_speed(count_model_instructions(fit_rows, family), fit_rows.latency_ms.tolist())
        errors.append(speed.predict(count_model_instructions(test_rows, family)[index]) / row.latency_ms - 1)
    return np.array(errors)


def evaluate_latency() -> dict[str, object]:
    print(f"{'Latency, leave-one-out':<44}models     mean   worst  a x MACs + b")
    board_rows = {name: select_rows(board.latency_group) for name, board in BOARDS.items() if board.latency_group}
    board_rows["h747_with_large_models"] = select_rows(H747, H747_LARGE)
    results: dict[str, object] = {}
    for name, rows in board_rows.items():
        summary = summarise_errors(compute_leave_one_out_errors(rows))
        baseline = summarise_errors(compute_macs_baseline_errors(rows))
        print_row(name, summary, baseline)
        results[name] = summary | {"macs_baseline": baseline}
    for name, group, test_rows in (
        ("h747_large_models_only", H747, select_rows(H747_LARGE)),
        ("l4r5_below_half_a_million_macs", L4R5, select_rows(L4R5, above_min_macs=False)),
    ):
        summary = summarise_errors(compute_held_out_errors(select_rows(group), test_rows))
        print_row(name, summary)
        results[name] = summary
    return results


def compute_overhead_errors(overheads: np.ndarray) -> np.ndarray:
    """Return the error of predicting each of `overheads` as the median of the others."""
    return np.array([np.median(np.delete(overheads, index)) for index in range(len(overheads))]) - overheads


def evaluate_published_memory() -> dict[str, object]:
    """Return the memory errors, predicting each row with the runtime overhead of the other rows."""
    print(f"\n{'Published memory':<44}models     mean   worst")
    results: dict[str, object] = {}
    for name in ("stm32h743_tflm", "stm32l4r5_tflm", "stm32h747_cubeai"):
        rows = select_rows(BOARDS[name].memory_group)
        ram_overhead_kib = compute_ram_overhead_kib(rows)
        errors = {"arena": -ram_overhead_kib / rows.ram_kib.to_numpy()}
        if load_target(name).runtime_sram_kib:
            errors["arena_and_runtime"] = compute_overhead_errors(ram_overhead_kib) / rows.ram_kib.to_numpy()
        errors["flash"] = compute_overhead_errors(compute_flash_overhead_kib(rows)) / rows.flash_kib.to_numpy()
        for quantity, relative_errors in errors.items():
            summary = summarise_errors(relative_errors)
            print_row(f"{name}.{quantity}", summary)
            results[f"{name}.{quantity}"] = summary
    return results


def evaluate_interpreter_memory(graphs: list[Graph]) -> dict[str, object]:
    errors: dict[str, list[float]] = {"host_arena": [], "sram": [], "sram_with_helium": [], "file_size": []}
    for graph in graphs:
        content = to_tflite(create_random_model(graph))
        predicted = estimate_arena_sizes(graph, helium=False)
        invoke_in_arena(content, predicted.host)  # raises if the arena is too small
        measured_bytes = measure_arena_bytes(content)
        errors["host_arena"].append(predicted.host / measured_bytes - 1)
        errors["sram"].append(max(predicted) / measured_bytes - 1)
        errors["sram_with_helium"].append(estimate_arena_bytes(graph) / measured_bytes - 1)
        errors["file_size"].append(estimate_file_bytes(graph) / len(content) - 1)
    print(f"\n{f'{len(graphs)} random architectures':<44}    min   median     max  above 10%")
    results: dict[str, object] = {}
    for name, values in errors.items():
        statistics = {"least": min(values), "median": median(values), "most": max(values)}
        outlier_count = sum(error > 0.1 for error in values)
        print(f"{name:<43}{' '.join(f'{value:>+8.2%}' for value in statistics.values())}{outlier_count:>8}")
        results[name] = {key: round(value, 4) for key, value in statistics.items()} | {
            "above_10_percent": outlier_count
        }
    return results


def evaluate_onnx_estimates(graphs: list[Graph]) -> dict[str, object]:
    """Return, by target and cost, the worst relative error of an ONNX file's estimate against its `.tflite` file."""
    results: dict[str, object] = {}
    print(f"\n{f'ONNX against .tflite, {len(graphs)} architectures':<44}latency     SRAM    flash")
    for target in ("stm32h743_tflm", "ethos_u55_128"):
        budget = load_budget({"target": target})
        errors = np.array([compute_onnx_errors(graph, budget) for graph in graphs])
        worst_errors = abs(errors).max(axis=0).round(4).tolist()
        print(f"{target:<43}{' '.join(f'{error:>8.2%}' for error in worst_errors)}")
        results[target] = dict(zip(ONNX_COST_KEYS, worst_errors, strict=True))
    return results


def compute_onnx_errors(graph: Graph, budget: Budget) -> list[float]:
    """Return the relative error in each of ONNX_COST_KEYS, for `graph` with random weights in both formats."""
    model = create_random_model(graph)
    with tempfile.TemporaryDirectory() as directory:
        onnx_path = Path(directory) / "model.onnx"
        onnx_path.write_bytes(to_onnx(model, PAPER_TASKS))
        tflite_path = onnx_path.with_suffix(".tflite")
        tflite_path.write_bytes(to_tflite(model))
        estimate = profile(onnx_path, budget).cost
        expected = profile(tflite_path, budget).cost
    return [getattr(estimate, key) / getattr(expected, key) - 1 for key in ONNX_COST_KEYS]


def evaluate_derived_target() -> dict[str, float]:
    """Return the nRF54L15 target's relative errors on an nRF5340, a Cortex-M33 with the same clock, in no fit."""
    rows = select_rows("mlperf1.1/Krai/NRF5340-DK_MICROTVM-CMSIS-NN")
    target = load_target("nrf54l15_tflm")
    predicted_ms = [estimate_cost(graph, target).latency_ms for graph in get_graphs(rows)]
    errors = dict(zip(rows.model_id, (predicted_ms / rows.latency_ms - 1).round(3), strict=True))
    print(f"\nnrf54l15_tflm against an nRF5340 under microTVM with CMSIS-NN: {errors}")
    return errors


def measure_speed() -> dict[str, float]:
    budget = load_budget("capsule_1M")
    graphs = sample_graphs(ARCHITECTURE_COUNT)
    start_time = time.process_time()
    for graph in graphs:
        budget.get_violations(budget.estimate_deployed_cost(graph, PAPER_TASKS))
    return {"cpu_ms_per_architecture": round((time.process_time() - start_time) / len(graphs) * 1e3, 2)}


def sample_graphs(count: int) -> list[Graph]:
    space = load_space("mobilenetv3_small")
    rng = Random(0)
    return [lower(space.build_architecture(space.sample_choices(rng)), PAPER_TASKS) for _ in range(count)]


PARTS = {
    "latency": evaluate_latency,
    "published_memory": evaluate_published_memory,
    "interpreter": lambda: evaluate_interpreter_memory(sample_graphs(ARCHITECTURE_COUNT)),
    "onnx": lambda: evaluate_onnx_estimates(sample_graphs(ONNX_ARCHITECTURE_COUNT)),
    "derived_target": evaluate_derived_target,
    "speed": measure_speed,
}
