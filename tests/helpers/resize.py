"""The exported resize as a program of its own, for the host and for the emulated Cortex-M4."""

import numpy as np

from nas.export.firmware import render_source
from nas.export.resize import compute_resize_tables
from nas.sensor import DEFAULT_FRAMING
from tests.helpers.emulator import build_for_cortex_m, run_on_cortex_m

# Resizes each frame on standard input both ways, with one resizer that is never cleared.
COMPARING_MAIN = """
#include <stdio.h>
#include <string.h>
#include "module.h"
static uint8_t frame[NAS_SENSOR_HEIGHT * NAS_SENSOR_ROW_BYTES];
static int8_t buffered[NAS_INPUT_BYTES], streamed[NAS_INPUT_BYTES];
static nas_resizer resizer;
int main(void) {
    while (fread(frame, sizeof frame, 1, stdin)) {
        memset(buffered, 77, sizeof buffered);
        memset(streamed, 77, sizeof streamed);
        nas_resize(frame, buffered);
        fwrite(buffered, sizeof buffered, 1, stdout);
        nas_resize_start(&resizer);
        bool written = false;
        for (int y = 0; y < NAS_SENSOR_HEIGHT; y++) {
            if (nas_resize_row(&resizer, frame + y * NAS_SENSOR_ROW_BYTES, streamed) && !written) {
                written = fwrite(streamed, sizeof streamed, 1, stdout);
            }
        }
    }
    return 0;
}
"""
_COUNTING_MAIN = """
#include <stdio.h>
#include "emulator.h"
#include "module.h"
static uint8_t frame[NAS_SENSOR_HEIGHT * NAS_SENSOR_ROW_BYTES];
static int8_t input[NAS_INPUT_BYTES];
static nas_resizer resizer;
int main(void) {
    const unsigned long start = (unsigned long)get_instruction_count();
    nas_resize_start(&resizer);
    for (int y = 0; y < NAS_SENSOR_HEIGHT; y++) nas_resize_row(&resizer, frame + y * NAS_SENSOR_ROW_BYTES, input);
    const unsigned long middle = (unsigned long)get_instruction_count();
    nas_resize(frame, input);
    printf("%lu %lu", middle - start, (unsigned long)get_instruction_count() - middle);
    return 0;
}
"""


def render_resize_sources(sensor, resolution, framing=DEFAULT_FRAMING, *, main=COMPARING_MAIN):
    """Return the C files of a program with the source `main`, which includes the resize as `module.h`."""
    tables = compute_resize_tables(sensor, resolution, framing)
    module = f"nas_{tables['input_module']}"
    sources = {name: render_source(name, tables) for name in (f"{module}.h", f"{module}.c")}
    sizes = {"SIZE": resolution, "CHANNELS": sensor.channels, "BYTES": sensor.channels * resolution**2}
    model_header = "".join(f"#define NAS_INPUT_{key} {value}\n" for key, value in sizes.items())
    return sources | {"nas_model.h": model_header, "module.h": f'#include "{module}.h"\n', "main.c": main}


def parse_resized_frames(output, frame_count, resolution):
    """Return the inputs in the `output` of `COMPARING_MAIN`, in 0..255, after checking that both functions agree."""
    inputs = np.frombuffer(output, np.int8).reshape(frame_count, 2, resolution, resolution, -1)
    buffered, streamed = inputs.swapaxes(0, 1)
    assert np.array_equal(buffered, streamed)
    return buffered.astype(int) + 128


def count_resize_instructions(directory, sensor, resolution, framing=DEFAULT_FRAMING, flags=()):
    """Return the Cortex-M4's instruction counts for one frame: row by row, and from memory."""
    sources = render_resize_sources(sensor, resolution, framing, main=_COUNTING_MAIN)
    streamed, buffered = map(int, run_on_cortex_m(build_for_cortex_m(sources, directory, *flags)).split())
    return streamed, buffered
