"""An exported board check, compiled for the host against a mock of TFLite Micro's headers."""

import ctypes
from pathlib import Path

import numpy as np

from nas.cost.target import load_target
from nas.export.firmware import generate_firmware_sources
from nas.sensor import Sensor
from nas.space.lowering import lower
from nas.tflite.writer import to_tflite
from tests.helpers.compilers import PORTABLE_HEADERS, WARNINGS, run_tool, write_sources
from tests.helpers.micro import create_micro_interpreter, run_micro
from tests.helpers.networks import build_calibrated_network

SENSOR = Sensor(size=(91, 70))
TARGET = load_target("stm32h743_tflm")
MOCK_HEADER = (Path(__file__).parent / "micro_mock.h").read_text()
HEADERS = PORTABLE_HEADERS | {"mock.h": MOCK_HEADER}
SUPPORT = """
#include <stdarg.h>
#include <stdio.h>
#include "mock.h"
Hooks hooks;
char messages[4096];
int used;
void MicroPrintf(const char *format, ...) {
    va_list values;
    va_start(values, format);
    used += vsprintf(messages + used, format, values);
    used += sprintf(messages + used, "\\n");
    va_end(values);
}
"""


class Hooks(ctypes.Structure):
    _fields_ = (
        ("add_op", ctypes.CFUNCTYPE(None, ctypes.c_char_p)),
        ("allocate_tensors", ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)),
        ("get_tensor", ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int)),
        ("invoke", ctypes.CFUNCTYPE(ctypes.c_int)),
    )


class Board:
    """The exported example, compiled for this machine, with `run_micro` behind its calls.

    Attributes:
        rounding: The interpreter's rounding, which starts as the target's.
        fault: Bits that are flipped in every logit.
    """

    def __init__(self, directory, architecture, tasks, operating, *flags, sensor=SENSOR, target=TARGET, **options):
        self.graph = lower(architecture, tasks)
        self.ops = []
        self.fault = 0
        self.rounding = target.rounding
        self.content = to_tflite(build_calibrated_network(self.graph, 0).to_quantised_model())
        create_micro_interpreter(self.content, 1 << 20)  # skips where there is none
        shapes = [(1, len(task.classes)) for task in tasks] + [(1, *self.graph.input_shape)]
        self.tensors = [np.zeros(shape, np.int8) for shape in shapes]
        self.sources = generate_firmware_sources(
            self.content, self.graph, tasks, operating, sensor=sensor, target=target, **options
        )
        write_sources(self.sources | HEADERS | {"support.cc": SUPPORT}, directory)
        self.c_files = [name for name in self.sources if name.endswith(".c")]
        run_tool("gcc", "-std=c99", *WARNINGS, "-fPIC", "-c", *self.c_files, cwd=directory)
        objects = [name[:-1] + "o" for name in self.c_files]
        build = ["-std=c++17", *WARNINGS, *flags, "-I.", "-fPIC", "-shared", "-Wl,-Bsymbolic", "-o", "board.so"]
        run_tool("g++", *build, "-DNAS_EXAMPLE_MAIN", "example.cc", "nas.cc", "support.cc", *objects, cwd=directory)
        self.library = ctypes.CDLL(str(directory / "board.so"))

    def add_op(self, op):
        self.ops.append(op.decode())

    def allocate_tensors(self, model, arena, size):
        self.embedded_content = ctypes.string_at(model, len(self.content))
        self.arena_bytes = size
        return int(model % 16 or arena % 16) > 0

    def get_tensor(self, output):
        return self.tensors[output].ctypes.data

    def invoke(self):
        *outputs, frame = self.tensors
        pixels = frame.view(np.uint8) ^ 128
        logits = run_micro(
            self.embedded_content, pixels, outputs=len(outputs), arena_bytes=self.arena_bytes, rounding=self.rounding
        )
        for output in outputs:
            output[:] = logits[:, : output.size] ^ self.fault
            logits = logits[:, output.size :]
        return 0

    def run(self):
        hooks = Hooks.in_dll(self.library, "hooks")
        for name, kind in Hooks._fields_:
            setattr(hooks, name, kind(getattr(self, name)))
        ctypes.c_int.in_dll(self.library, "used").value = 0
        return self.library.main(), (ctypes.c_char * 4096).in_dll(self.library, "messages").value.decode()
