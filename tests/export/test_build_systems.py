"""The exported directory in each build system. Mocks replace TFLite Micro and the SDKs' CMake commands."""

import re
from functools import cache

import pytest
import yaml

from nas.cost.target import load_target
from nas.export.firmware import generate_firmware_sources
from nas.scoring.records import OperatingPoint
from nas.space.lowering import lower
from nas.task import PAPER_TASKS
from nas.tflite.quantisation import create_random_model
from nas.tflite.writer import to_tflite
from tests.helpers.board import HEADERS, SENSOR
from tests.helpers.compilers import run_tool, write_sources
from tests.helpers.export_runs import EVERY_OP_ARCHITECTURE

RUNTIME = """
#include "mock.h"
static int8_t tensor[4096];
void MicroPrintf(const char *, ...) {}
Hooks hooks = {[](const char *) {}, [](const void *, uint8_t *, size_t) { return 0; }, [](int) { return +tensor; },
               [] { return 0; }};
"""
# It prints the arena's size, the results of `lesion_init` with one byte less and with that size, and the latency.
MAIN = """
#include <stdio.h>
#include "lesion.h"
static _Alignas(16) uint8_t arena[LESION_ARENA_BYTES];
int main(void) {
    lesion_run_board_check(arena, sizeof arena);
    printf("%d %d %d %d", LESION_ARENA_BYTES, lesion_init(arena, sizeof arena - 1), lesion_init(arena, sizeof arena),
           (int)lesion_get_board_report()->latency_us);
}
"""
SDK_HEADERS = {
    "zephyr/kernel.h": "static unsigned now;\n#define k_cycle_get_32() (now += 7)\n"
    "#define sys_clock_hw_cycles_per_sec() 1000\n",
    "esp_timer.h": "static long long now;\n#define esp_timer_get_time() (now += 9)\n",
}
PROJECT = """
cmake_minimum_required(VERSION 3.16)
project(capsule C CXX)
include_directories(.)
add_executable(capsule main.c runtime.cc)
"""
ZEPHYR = """
add_library(zephyr_interface INTERFACE)
target_compile_definitions(zephyr_interface INTERFACE __ZEPHYR__)
macro(zephyr_library)
  add_library(module)
  target_link_libraries(module zephyr_interface)
endmacro()
function(zephyr_library_sources)
  target_sources(module PRIVATE ${ARGN})
endfunction()
function(zephyr_include_directories)
  target_include_directories(zephyr_interface INTERFACE ${ARGN})
endfunction()
function(zephyr_compile_definitions)
  target_compile_definitions(zephyr_interface INTERFACE ${ARGN})
endfunction()
add_subdirectory(firmware)
target_link_libraries(capsule module)
"""
ESP_IDF = """
set(ESP_PLATFORM 1)
add_compile_definitions(ESP_PLATFORM)
macro(idf_component_register)
  cmake_parse_arguments(ARG "" "" "SRCS;INCLUDE_DIRS;PRIV_REQUIRES" ${ARGN})
  set(COMPONENT_LIB component)
  add_library(component ${ARG_SRCS})
  target_include_directories(component PUBLIC ${ARG_INCLUDE_DIRS})
endmacro()
add_subdirectory(firmware)
target_link_libraries(capsule component)
"""
UPSTREAM = """
add_library(cmsis-nn kernels.c)
add_library(tflm_micro runtime.cc)
target_compile_definitions(tflm_micro PUBLIC ${DEFINITIONS})
add_library(tflm::micro ALIAS tflm_micro)
add_subdirectory(firmware)
target_link_libraries(capsule lesion)
"""


@cache
def generate_sources(rounding="single", target_name="stm32h743_tflm"):
    graph = lower(EVERY_OP_ARCHITECTURE, PAPER_TASKS)
    target = load_target(target_name).model_copy(update={"rounding": rounding})
    content = to_tflite(create_random_model(graph))
    return generate_firmware_sources(
        content, graph, PAPER_TASKS, OperatingPoint(), sensor=SENSOR, target=target, prefix="lesion"
    )


def build_and_run(directory, commands, sources, *options):
    """Build `MAIN` with the CMake `commands`, and return the numbers that it prints."""
    write_sources(sources, directory / "firmware")
    files = {"CMakeLists.txt": PROJECT + commands, "main.c": MAIN, "runtime.cc": RUNTIME, "kernels.c": "int kernels;"}
    write_sources(HEADERS | SDK_HEADERS | files, directory)
    run_tool("cmake", "-B", "build", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", *options, cwd=directory)
    run_tool("cmake", "--build", "build", cwd=directory)
    return list(map(int, run_tool(str(directory / "build" / "capsule"), cwd=directory).split()))


def get_compile_command(directory, name):
    commands = yaml.safe_load((directory / "build" / "compile_commands.json").read_text())
    return next(entry["command"] for entry in commands if entry["file"].endswith(name))


def get_arena_sizes(sources):
    """Return the sizes for the target, for ESP-IDF and for Helium."""
    return list(map(int, re.findall(r"#define LESION_ARENA_BYTES (\d+)", sources["lesion_model.h"])))


@pytest.mark.slow
@pytest.mark.parametrize("definition", ["CMSIS_NN_USE_SINGLE_ROUNDING=1", "TFLITE_SINGLE_ROUNDING=0"])
def test_cmake_gives_cmsis_nn_the_runtime_rounding(tmp_path, definition):
    options = [f"-DDEFINITIONS={definition}", "-DLESION_ARENA_BYTES=8000"]
    assert build_and_run(tmp_path, UPSTREAM, generate_sources(), *options) == [8000, 1, 0, 0]
    assert ("SINGLE_ROUNDING" in get_compile_command(tmp_path, "kernels.c")) == definition.startswith("CMSIS")
    assert "-fno-rtti" in get_compile_command(tmp_path, "lesion.cc")
    run_tool("cmake", "--build", "build", "--target", "lesion_board_check", cwd=tmp_path)


@pytest.mark.slow
def test_zephyr_module_builds(tmp_path):
    options = ["-DCONFIG_LESION_MODEL=y", "-DCONFIG_LESION_SET_ROUNDING=y", "-DCONFIG_LESION_ARENA_BYTES=9000"]
    assert build_and_run(tmp_path, ZEPHYR, generate_sources(), *options) == [9000, 1, 0, 7000]
    assert "-DTFLITE_SINGLE_ROUNDING=1" in get_compile_command(tmp_path, "runtime.cc")


@pytest.mark.slow
def test_esp_idf_component_builds_with_larger_arena(tmp_path):
    sources = generate_sources("double")
    target_bytes, esp_bytes, _ = get_arena_sizes(sources)
    assert build_and_run(tmp_path, ESP_IDF, sources, "-DCONFIG_LESION_ARENA_BYTES=0") == [esp_bytes, 1, 0, 9]
    assert esp_bytes > target_bytes


@pytest.mark.slow
def test_missing_npu_kernel_is_not_an_arena_error(tmp_path):
    sources = generate_sources("double", "ethos_u55_128")
    _, _, status, _ = build_and_run(tmp_path, UPSTREAM, sources, "-DDEFINITIONS=NO_ETHOS_U")
    assert re.findall(r"^    (LESION_\w+)", sources["lesion.h"], re.MULTILINE)[status] == "LESION_MISSING_KERNEL"


def test_esp_idf_can_read_requirements_in_script_mode(tmp_path):
    script = "macro(idf_component_register)\nmessage(STATUS ${ARGN})\nendmacro()\ninclude(CMakeLists.txt)\n"
    write_sources(generate_sources("double") | {"expand.cmake": script}, tmp_path)
    assert "esp_timer" in run_tool("cmake", "-DESP_PLATFORM=1", "-P", "expand.cmake", cwd=tmp_path)


def test_manifests_name_existing_files_and_options():
    sources = generate_sources()
    module = yaml.safe_load(sources["zephyr/module.yml"])
    assert (module["name"], module["build"]["cmake"]) == ("lesion", ".")
    defined = re.findall(r"config (\w+)", sources[module["build"]["kconfig"]])
    assert set(re.findall(r"CONFIG_(\w+)", sources["CMakeLists.txt"])) == set(defined)
    assert re.findall(r"config (\w+)", sources["Kconfig"]) == ["LESION_ARENA_BYTES"]
    assert "espressif/esp-tflite-micro" in yaml.safe_load(sources["idf_component.yml"])["dependencies"]
