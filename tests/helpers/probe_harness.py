"""Compiles the calibration harness against a mock of TFLite Micro."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.helpers.compilers import PORTABLE_HEADERS, write_sources

# An inference takes 1,234,567 cycles, and the cycle counter starts just before it overflows.
MOCK_RUNTIME = """
#pragma once
#include <stddef.h>
#include <stdint.h>
inline uint32_t now = 0xFFFFFF00u;
enum TfLiteStatus { kTfLiteOk, kTfLiteError };
struct TfLiteTensor { union { int8_t *int8; } data; size_t bytes; };
namespace tflite {
struct Model;
inline const Model *GetModel(const void *bytes) { return static_cast<const Model *>(bytes); }
struct MicroOpResolver {};
template <int> struct MicroMutableOpResolver : MicroOpResolver {
  void AddAdd() {} void AddAveragePool2D() {} void AddConv2D() {} void AddDepthwiseConv2D() {}
  void AddEthosU() {} void AddHardSwish() {} void AddMul() {} void AddReshape() {}
};
struct MicroInterpreter {
  const char *file;
  TfLiteTensor tensor;
  MicroInterpreter(const Model *model, const MicroOpResolver &, uint8_t *arena, size_t)
      : file(reinterpret_cast<const char *>(model)), tensor{{reinterpret_cast<int8_t *>(arena)}, 64} {}
  TfLiteStatus AllocateTensors() { return file[4] == 'T' && file[7] == '3' ? kTfLiteOk : kTfLiteError; }
  TfLiteTensor *input(size_t) { return &tensor; }
  TfLiteStatus Invoke() { now += 1234567; return kTfLiteOk; }
};
}
"""


def compile_harness(compiler: str, probe_directory: Path, build_directory: Path, *options: str) -> None:
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    write_sources(PORTABLE_HEADERS | {"mock.h": MOCK_RUNTIME}, build_directory)
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-I."]
    subprocess.run([compiler, *flags, probe_directory / "probe_harness.cc", *options], cwd=build_directory, check=True)
