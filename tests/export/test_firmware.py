import ctypes

import pytest

from nas.export.firmware import generate_firmware_sources
from nas.scoring.records import OperatingPoint
from nas.sensor import Sensor
from nas.space.lowering import lower
from nas.task import PAPER_TASKS, Task
from nas.tflite.writer import to_tflite
from tests.helpers.board import HEADERS, TARGET, Board
from tests.helpers.compilers import CORTEX_M, WARNINGS, run_tool, write_sources
from tests.helpers.export_runs import EVERY_OP_ARCHITECTURE, MINIMAL_ARCHITECTURE, make_run
from tests.helpers.networks import build_calibrated_network

SPECIAL_NAMES = (
    '"; int x = (', "back\\", "*/ #error", "line\nbreak", "??/", "%s%n", "é7", "小腸", "\x011", "{{ 7 * 7 }}", "$x", "",
)  # fmt: skip


class CTask(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("class_count", ctypes.c_int), ("classes", ctypes.POINTER(ctypes.c_char_p)))


@pytest.fixture(scope="module")
def operating(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("run")).pick().operating


def test_board_check_passes(tmp_path, operating):
    board = Board(tmp_path, EVERY_OP_ARCHITECTURE, PAPER_TASKS, operating, "-DNESTED")
    status, messages = board.run()
    assert status == 0 and "the board check passed" in messages
    assert "latency: not measured" in messages
    assert len(board.ops) == 7
    assert bytes((ctypes.c_uint8 * len(board.content)).in_dll(board.library, "nas_model")) == board.content
    assert f"#define NAS_ANOMALY_THRESHOLD ({operating.anomaly_threshold})" in board.sources["nas_model.h"]


def test_board_check_fails_on_one_bit_error(tmp_path):
    board = Board(tmp_path, MINIMAL_ARCHITECTURE, PAPER_TASKS[1:], OperatingPoint(anomaly_threshold=-3))
    board.fault = 1
    status, messages = board.run()
    assert status == 1 and "the outputs differ" in messages
    assert "rounding: neither" in messages and "at most 1 steps" in messages


@pytest.mark.parametrize(("expected", "other"), [("single", "double"), ("double", "single")])
def test_board_check_names_rounding(tmp_path, expected, other):
    target = TARGET.model_copy(update={"rounding": expected})
    board = Board(tmp_path, MINIMAL_ARCHITECTURE, PAPER_TASKS, OperatingPoint(), target=target)
    status, messages = board.run()
    assert status == 0 and f"rounding: {expected}, expected {expected}" in messages
    board.rounding = other
    status, messages = board.run()
    assert status == 1 and f"rounding: {other}, expected {expected}" in messages
    assert f"the kernels use {other} rounding" in messages


def test_special_characters_in_names_are_escaped(tmp_path):
    board = Board(
        tmp_path, MINIMAL_ARCHITECTURE, (Task('*/"\\', SPECIAL_NAMES), Task("int", ("a", "b"))), OperatingPoint()
    )
    assert board.run()[0] == 0
    task = CTask.in_dll(board.library, "nas_tasks")
    assert task.name == b'*/"\\'
    assert tuple(name.decode() for name in task.classes[: task.class_count]) == SPECIAL_NAMES


def test_only_used_operators_are_registered(tmp_path):
    board = Board(tmp_path, MINIMAL_ARCHITECTURE, PAPER_TASKS, OperatingPoint())
    board.run()
    assert sorted(board.ops) == ["AVERAGE_POOL_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "RESHAPE"]
    assert "nas_decoder.c" not in board.sources


@pytest.mark.parametrize("tasks", [PAPER_TASKS, PAPER_TASKS[:1], PAPER_TASKS[1:]])
def test_cortex_m_build_needs_no_heap_floats_or_writable_data(tmp_path, operating, tasks):
    graph = lower(EVERY_OP_ARCHITECTURE, tasks)
    chosen = {
        PAPER_TASKS: operating,
        PAPER_TASKS[:1]: OperatingPoint(policy=operating.policy),
        PAPER_TASKS[1:]: OperatingPoint(anomaly_threshold=-3),
    }[tasks]
    sources = generate_firmware_sources(
        to_tflite(build_calibrated_network(graph, 0).to_quantised_model()),
        graph,
        tasks,
        chosen,
        sensor=Sensor(size=320, format="bayer_rggb", bits=10),
        target=TARGET,
    )
    write_sources(sources | HEADERS, tmp_path)
    c_files = [name for name in sources if name.endswith(".c")]

    run_tool("arm-none-eabi-gcc", "-std=c99", *WARNINGS, *CORTEX_M, "-c", *c_files, cwd=tmp_path)
    run_tool(
        "arm-none-eabi-g++",
        "-std=c++11",
        *WARNINGS,
        *CORTEX_M,
        "-fno-rtti",
        "-I.",
        "-DNAS_EXAMPLE_MAIN",
        "-c",
        "example.cc",
        "nas.cc",
        cwd=tmp_path,
    )

    objects = [name[:-1] + "o" for name in c_files if name != "nas_board_check.c"]  # which holds its report
    table = run_tool("arm-none-eabi-nm", "-P", *objects, cwd=tmp_path)
    symbols = [line.split()[:2] for line in table.splitlines() if not line.endswith(":") and line]
    assert {name for name, kind in symbols if kind in "UBbDdC"} <= {"memset", "memcpy", "__aeabi_uldivmod"}
