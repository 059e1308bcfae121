"""The C library as a firmware project uses it. The interpreter is a mock that reads its logits from a pipe."""

import re
import subprocess

import numpy as np
import pytest
from PIL import Image

from nas.cost.target import load_target
from nas.data.pixels import preprocess_image
from nas.errors import UserError
from nas.export.firmware import check_prefix, generate_firmware_sources
from nas.scoring.predictions import predict_as_firmware
from nas.scoring.records import OperatingPoint
from nas.sensor import Framing, Sensor
from nas.sensor.preprocessing import simulate_capture
from nas.space.lowering import lower
from nas.task import PAPER_TASKS, Task
from nas.tflite.quantisation import create_random_model
from nas.tflite.writer import to_tflite
from tests.helpers.board import HEADERS, Board
from tests.helpers.compilers import SANITISED, WARNINGS, run_sanitised, run_tool, write_sources
from tests.helpers.emulator import build_for_cortex_m, run_on_cortex_m
from tests.helpers.export_runs import MINIMAL_ARCHITECTURE, make_run
from tests.helpers.sensors import simulate_sensor_rows
from tests.helpers.synthetic_studies import generate_labels, generate_logits, to_int8

# It writes out the input that it was stdin, and then overwrites it as the real one may.
PIPE = """
#include <stdio.h>
#include <string.h>
#include "mock.h"
static int8_t *memory;
static void add(const char *) {}
static int allocate(const void *, uint8_t *arena, size_t) { return !(memory = reinterpret_cast<int8_t *>(arena)); }
static int8_t *tensor(int output) { return memory + (output < 0 ? 16 : 5 * output); }
static int invoke() {
    fwrite(memory + 16, INPUT_BYTES, 1, stdout);
    memset(memory + 16, 99, INPUT_BYTES);
    return fread(memory, 7, 1, stdin) != 1;
}
Hooks hooks = {add, allocate, tensor, invoke};
"""
STUDY = """
#include <assert.h>
#include <stdio.h>
#include "nas.h"
static uint8_t arena[NAS_ARENA_BYTES + 16] __attribute__((aligned(16))), row[NAS_SENSOR_ROW_BYTES];
int main(void) {
    nas_result result;
    assert(nas_push_row(row) && nas_decide(&result) == NAS_NOT_INITIALISED && !result.send);
    assert(nas_init(arena + 1, NAS_ARENA_BYTES) == NAS_BAD_ARENA && nas_init(arena, 16) == NAS_BAD_ARENA);
    assert(nas_init(arena, NAS_ARENA_BYTES) == NAS_OK && nas_init(arena, sizeof arena) == NAS_OK);
    assert(!nas_push_row(row) && nas_decide(&result) == NAS_INCOMPLETE_FRAME);
    for (int first; (first = getchar()) != EOF;) {
        if (first) nas_start_study();
        const bool needs_frame = nas_wants_frame();
        for (int y = 0; y < NAS_SENSOR_HEIGHT; y++) {
            assert(fread(row, sizeof row, 1, stdin));
            if (needs_frame) nas_push_row(row);
        }
        assert(nas_decide(&result) == NAS_OK);
        assert(result.classified == (result.answers[1] >= 0) && result.alarm == (result.answers[1] == 1));
        printf("%d%d%d%d", result.classified, result.organ, result.alarm, result.send);
    }
    return 0;
}
"""
SENSOR = Sensor(size=(40, 36))


@pytest.fixture(scope="module")
def operating(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("run")).pick().operating


def make_sources(operating, *, seed=0, sensor=SENSOR, tasks=PAPER_TASKS, target="stm32h743_tflm", prefix="nas"):
    graph = lower(MINIMAL_ARCHITECTURE.model_copy(update={"resolution": 16, "channels": sensor.channels}), tasks)
    content = to_tflite(create_random_model(graph, seed))
    return generate_firmware_sources(
        content, graph, tasks, operating, sensor=sensor, target=load_target(target), prefix=prefix
    )


def build_program(directory, files, *flags, main=STUDY, input_bytes=768):
    write_sources(files | HEADERS | {"pipe.cc": PIPE, "main.c": main}, directory)
    c_files = ["main.c", *(name for name in files if name.endswith(".c"))]
    run_tool("gcc", "-std=c99", *WARNINGS, *flags, "-c", *c_files, cwd=directory)
    others = ["nas.cc", "pipe.cc", *(name[:-1] + "o" for name in c_files), f"-DINPUT_BYTES={input_bytes}"]
    run_tool("g++", "-std=c++11", *WARNINGS, *flags, "-I.", *others, "-o", "capsule", cwd=directory)
    return directory / "capsule"


def simulate_studies(operating, sensor, stride):
    """Return the sources for `sensor` and `stride`, the input of `STUDY`, and its output according to Python."""
    operating = operating.model_copy(update={"policy": operating.policy.model_copy(update={"stride": stride})})
    labels = generate_labels(5, studies=2)
    outputs = to_int8(generate_logits(labels, 0, tasks=PAPER_TASKS, skill=3))
    answers, plan = predict_as_firmware(PAPER_TASKS, operating, labels, outputs, ordered=True)
    frames = np.random.default_rng(0).integers(256, size=(len(labels), 36, 40, 3), dtype=np.uint8)
    stdin = expected = b""
    for row, frame in enumerate(frames):
        stdin += bytes([row == 0 or bool(labels.study[row] != labels.study[row - 1])])
        stdin += simulate_sensor_rows(frame, sensor).tobytes()
        if plan.classified[row]:
            stdin += outputs["organ"][row].tobytes() + outputs["anomaly"][row].tobytes()
            expected += (
                preprocess_image(simulate_capture(Image.fromarray(frame), sensor), 16)[..., : sensor.channels] ^ 128
            ).tobytes()
        decided = (
            plan.classified[row],
            answers["organ"].class_indices[row],
            answers["anomaly"].class_indices[row],
            plan.sent[row],
        )
        expected += b"%d%d%d%d" % tuple(map(int, decided))
    assert 0 < plan.sent.mean() < 1 and answers["anomaly"].class_indices.any()
    return make_sources(operating, sensor=sensor), stdin, expected


@pytest.mark.parametrize(("pixel_format", "stride"), [("rgb", 1), ("rgb565", 3), ("grey", 1), ("bayer_rggb", 2)])
def test_c_decisions_equal_python(tmp_path, operating, pixel_format, stride):
    sensor = Sensor(size=SENSOR.size, format=pixel_format, bits=10 if pixel_format.startswith("bayer") else 8)
    sources, stdin, expected = simulate_studies(operating, sensor, stride)
    program = build_program(tmp_path, sources, *SANITISED, input_bytes=256 * sensor.channels)
    assert run_sanitised(program, stdin) == expected


@pytest.mark.slow
@pytest.mark.parametrize("stride", [1, 3])
def test_cortex_m_decisions_equal_python(tmp_path, operating, stride):
    sources, stdin, expected = simulate_studies(operating, SENSOR, stride)
    program = build_for_cortex_m(sources | HEADERS | {"pipe.cc": PIPE, "main.c": STUDY}, tmp_path, "-DINPUT_BYTES=768")
    assert run_on_cortex_m(program, stdin) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pixel_format", "bits", "framing"),
    [
        ("rgb", 12, {}),
        ("rgb565", 8, {"fit": "pad"}),
        ("rgb565_be", 8, {"resize": "hardware"}),
        ("yuv422", 8, {"fit": "stretch", "roi": (2, 4, 60, 40)}),
        ("grey", 8, {"resize": "hardware"}),
        ("bayer_gbrg", 10, {}),
    ],
)
def test_board_check_passes_for_every_sensor_format(tmp_path, pixel_format, bits, framing):
    sensor = Sensor(size=(90, 70), format=pixel_format, bits=bits)
    architecture = MINIMAL_ARCHITECTURE.model_copy(update={"channels": sensor.channels})
    board = Board(tmp_path, architecture, PAPER_TASKS, OperatingPoint(), sensor=sensor, framing=Framing(**framing))
    assert board.run()[0] == 0


@pytest.mark.slow
def test_mixed_exports_fail_to_compile(tmp_path, operating):
    current = make_sources(operating)
    other = make_sources(operating, seed=1)
    build_program(tmp_path, current)
    parts = [[f"nas_{part}.h", f"nas_{part}.c"] for part in ("model", "resize", "decoder")] + [["nas.h", "nas.cc"]]
    for names in [*parts, ["nas_ops.h"], ["nas_board_check.c"], *([name] for pair in parts for name in pair)]:
        with pytest.raises(AssertionError, match="different exports"):
            build_program(tmp_path, current | {name: other[name] for name in names})


@pytest.mark.parametrize("stale", ["nas_model", "nas_resize", "nas_decoder", "nas_test_frame", "nas_board_check"])
def test_mixed_exports_fail_to_link(tmp_path, operating, stale):
    gc_flags = ["-O2", "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"]
    for name, seed in (("current", 0), ("other", 1)):
        write_sources(make_sources(operating, seed=seed) | HEADERS, tmp_path / name)
    run_tool("gcc", *gc_flags, "-c", f"other/{stale}.c", cwd=tmp_path)
    rest = [path for path in (tmp_path / "current").glob("*.c") if path.stem != stale]
    run_tool("gcc", *gc_flags, "-c", *rest, cwd=tmp_path)
    link = ["g++", *gc_flags, "-Icurrent", "-DNAS_EXAMPLE_MAIN", *tmp_path.glob("current/*.cc"), *tmp_path.glob("*.o")]
    errors = subprocess.run(link, cwd=tmp_path, capture_output=True, text=True).stderr
    marker = "nas" if stale == "nas_board_check" else stale
    assert re.search(f"undefined reference to `{marker}_[0-9a-f]{{8}}'", errors)


@pytest.mark.slow
def test_cmake_links_two_networks(tmp_path, operating):
    lesions = make_sources(
        OperatingPoint(), tasks=(Task("nas_x", ("nas_a", "NAS_B")),), target="ethos_u55_128", prefix="lesion"
    )
    write_sources(make_sources(operating), tmp_path / "organs")
    write_sources(lesions, tmp_path / "lesions")
    main = """#include <stdio.h>
    #include "lesion.h"
    #include "nas.h"
    static _Alignas(16) uint8_t first[NAS_ARENA_BYTES], second[LESION_ARENA_BYTES];
    int main(void) {
        printf("%s %s %s", nas_tasks[0].name, lesion_tasks[0].name, lesion_tasks[0].classes[1]);
        return nas_init(first, sizeof first) != NAS_OK || lesion_init(second, sizeof second) != LESION_OK;
    }"""
    project = """cmake_minimum_required(VERSION 3.16)
    project(capsule C CXX)
    add_library(tflite-micro pipe.cc)
    target_include_directories(tflite-micro PUBLIC .)
    target_compile_definitions(tflite-micro PRIVATE INPUT_BYTES=1)
    add_library(my_tflite_micro INTERFACE)
    target_link_libraries(my_tflite_micro INTERFACE tflite-micro)
    set(NAS_TFLM my_tflite_micro)
    add_subdirectory(organs)
    get_target_property(linked nas LINK_LIBRARIES)
    if(NOT linked STREQUAL my_tflite_micro)
      message(FATAL_ERROR "nas links ${linked}")
    endif()
    unset(NAS_TFLM)
    add_subdirectory(lesions)
    add_executable(capsule main.c)
    target_link_libraries(capsule nas lesion)
    """
    write_sources(HEADERS | {"pipe.cc": PIPE, "main.c": main, "CMakeLists.txt": project}, tmp_path)

    run_tool("cmake", "-B", "build", cwd=tmp_path)
    run_tool("cmake", "--build", "build", cwd=tmp_path)

    assert run_tool(str(tmp_path / "build" / "capsule"), cwd=tmp_path) == "organ nas_x NAS_B"
    assert "AddEthosU" in lesions["lesion_ops.h"] and "AddConv2D" not in lesions["lesion_ops.h"]


@pytest.mark.parametrize("prefix", ["", "2nd", "a b", "../x", "a;b", "Net", "a__b", "int", "string", "stdint", "x\n"])
def test_invalid_prefix_is_rejected(prefix):
    with pytest.raises(UserError, match="--prefix"):
        check_prefix(prefix)
