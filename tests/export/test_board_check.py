"""The board check's logic on an emulated Cortex-M4. The interpreter is a mock that reads its logits from a file."""

import numpy as np
import pytest

from nas.cost.cost import estimate_cost
from nas.export.board_check import FRAME_COUNT, choose_check_frames
from nas.export.firmware import generate_firmware_sources
from nas.scoring.records import OperatingPoint
from nas.space.lowering import lower
from nas.task import PAPER_TASKS
from nas.tflite.quantisation import create_random_model
from nas.tflite.writer import to_tflite
from tests.helpers.board import HEADERS, SENSOR, TARGET
from tests.helpers.emulator import build_for_cortex_m, run_on_cortex_m
from tests.helpers.export_runs import EVERY_OP_ARCHITECTURE, MINIMAL_ARCHITECTURE
from tests.helpers.micro_reference import run_reference
from tests.helpers.networks import build_calibrated_network

GRAPH = lower(EVERY_OP_ARCHITECTURE, PAPER_TASKS)
INPUT_BYTES = FRAME_COUNT * 32 * 32 * 3
# It defines no MicroPrintf. The mock writes each input to stdout, and its clock overflows during the first inference.
PROGRAM = """
#include <assert.h>
#include <stdio.h>
#include <string.h>
#include "mock.h"
#include "nas.h"
enum { NONE, ALLOCATION, INPUT, NO_CLOCK };
static uint32_t options[2], now = 0xFFFFFFF0u;  // a fault, and the microseconds of an inference
static int8_t *memory;
static void add(const char *) {}
static int allocate(const void *, uint8_t *arena, size_t) {
    memory = reinterpret_cast<int8_t *>(arena);
    return options[0] == ALLOCATION;
}
static int8_t *tensor(int output) {
    if (options[0] == INPUT) memory[16] = -128;
    return memory + (output < 0 ? 16 : 5 * output);
}
static int invoke() {
    fwrite(memory + 16, NAS_INPUT_BYTES, 1, stdout);
    memset(memory + 16, 99, NAS_INPUT_BYTES);
    now += options[1];
    return fread(memory, 7, 1, stdin) != 1;
}
Hooks hooks = {add, allocate, tensor, invoke};
alignas(16) static uint8_t arena[NAS_ARENA_BYTES];
int main() {
    assert(fread(options, sizeof options, 1, stdin));
    assert(nas_run_board_check(arena + 1, sizeof arena) == NAS_BAD_ARENA);
    assert(nas_run_board_check(arena, sizeof arena - 1) == NAS_BAD_ARENA);
    if (options[0] != NO_CLOCK) nas_set_board_clock([] { return now; }, 1000000);
    const int status = nas_run_board_check(arena, sizeof arena);
    const nas_board_report *report = nas_get_board_report();
    printf("\\n%d %s %d %lu %lu %u", status, report->rounding, report->max_difference, report->latency_us,
           report->predicted_us, sizeof arena - report->arena_used_bytes);
    nas_result result;
    assert(nas_decide(&result) == NAS_NOT_INITIALISED);  // the check has released the arena
    return 0;
}
"""
FAULTS = ("none", "allocation", "input", "no clock")
STATUSES = (
    *("OK", "BAD_ARENA", "NOT_INITIALISED", "INCOMPLETE_FRAME", "RUNTIME_FAILED", "MISSING_KERNEL"),
    *("WRONG_INPUT", "WRONG_ROUNDING", "WRONG_OUTPUTS", "TOO_SLOW"),
)
PREDICTED_US = 1e3 * estimate_cost(GRAPH, TARGET).latency_ms


class EmulatedBoard:
    """An export for single rounding. `logits` has each rounding's results for the inputs that the C computes."""

    def __init__(self, directory):
        content = to_tflite(build_calibrated_network(GRAPH, 0).to_quantised_model())
        target = TARGET.model_copy(update={"rounding": "single"})
        sources = generate_firmware_sources(content, GRAPH, PAPER_TASKS, OperatingPoint(), sensor=SENSOR, target=target)
        self.program = build_for_cortex_m(sources | HEADERS | {"main.cc": PROGRAM}, directory)
        inputs = run_on_cortex_m(self.program, bytes(8 + 7 * FRAME_COUNT))[:INPUT_BYTES]
        pixels = np.frombuffer(inputs, np.uint8).reshape(-1, 32, 32, 3) ^ 128
        self.logits = {rounding: run_reference(content, pixels, rounding) for rounding in ("single", "double")}

    def run_check(self, logits, *, fault="none", latency_us=100):
        stdin = np.uint32([FAULTS.index(fault), latency_us]).tobytes() + logits.tobytes()
        status, rounding, *numbers = run_on_cortex_m(self.program, stdin).rpartition(b"\n")[2].decode().split()
        names = ("difference", "latency_us", "predicted_us", "spare_bytes")
        return {"status": STATUSES[int(status)], "rounding": rounding} | dict(
            zip(names, map(int, numbers), strict=True)
        )


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    return EmulatedBoard(tmp_path_factory.mktemp("board"))


@pytest.mark.slow
def test_check_passes_and_reports_measurements(board):
    assert board.run_check(board.logits["single"]) == {
        "status": "OK",
        "rounding": "single",
        "difference": 0,
        "latency_us": 100,
        "predicted_us": pytest.approx(PREDICTED_US, abs=1),
        "spare_bytes": 16,
    }


@pytest.mark.slow
def test_check_names_other_rounding(board):
    report = board.run_check(board.logits["double"])
    differences = np.abs(board.logits["double"].astype(int) - board.logits["single"])
    assert (report["status"], report["rounding"]) == ("WRONG_ROUNDING", "double")
    assert report["difference"] == differences.max()
    assert differences.any(axis=1).all()


@pytest.mark.slow
@pytest.mark.parametrize("frame", [0, FRAME_COUNT - 1])
def test_check_rejects_mixed_roundings(board, frame):
    logits = board.logits["single"].copy()
    logits[frame] = board.logits["double"][frame]
    report = board.run_check(logits)
    assert (report["status"], report["rounding"]) == ("WRONG_OUTPUTS", "neither")


@pytest.mark.slow
@pytest.mark.parametrize(("slowdown", "expected"), [(1.9, "OK"), (2.1, "TOO_SLOW"), (14, "TOO_SLOW")])
def test_check_compares_latency_with_prediction(board, slowdown, expected):
    assert board.run_check(board.logits["single"], latency_us=slowdown * PREDICTED_US)["status"] == expected


@pytest.mark.slow
def test_check_passes_without_cycle_counter(board):
    report = board.run_check(board.logits["single"], fault="no clock")  # QEMU's cycle counter is always 0
    assert (report["status"], report["latency_us"]) == ("OK", 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "expected"), [("allocation", "BAD_ARENA"), ("input", "WRONG_INPUT"), ("none", "RUNTIME_FAILED")]
)
def test_check_reports_early_failure(board, fault, expected):
    report = board.run_check(board.logits["single"][:3], fault=fault)
    assert (report["status"], report["rounding"]) == (expected, "unknown")


def test_constant_network_gets_complete_frame_set():
    model = create_random_model(lower(MINIMAL_ARCHITECTURE.model_copy(update={"resolution": 16}), PAPER_TASKS))
    for layer in model.layers.values():
        layer.weight[:] = 0
        layer.bias[:] = 0
    frames = choose_check_frames(to_tflite(model), np.zeros((16, 16, 3), np.uint8))
    assert frames.seeds == list(range(FRAME_COUNT))
    assert frames.logits["single"] == frames.logits["double"] == [[0] * 7] * FRAME_COUNT
