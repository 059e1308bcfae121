"""The C and C++ sources that run one network in firmware. Users' text enters them only through `quote_c_string`."""

import re
import string
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib.resources import files
from itertools import batched
from math import ceil

import numpy as np
from jinja2 import Environment, FunctionLoader, StrictUndefined

from nas.cost.cost import estimate_cost, estimate_resources
from nas.cost.esp_nn import estimate_esp_nn_extra_bytes
from nas.cost.memory import estimate_arena_bytes
from nas.cost.target import Target
from nas.cost.vela import compile_for_npu
from nas.errors import UserError
from nas.export.board_check import choose_check_frames
from nas.export.check import draw_test_frame
from nas.export.resize import compute_firmware_input, compute_resize_tables
from nas.files import compute_digest
from nas.scoring.records import OperatingPoint
from nas.sensor import DEFAULT_FRAMING, Framing, Sensor, get_delivered_sensor
from nas.space.graph import ADD, CONV, DEPTHWISE, ETHOS_U, HARD_SWISH, MUL, POOL, RESHAPE, Graph
from nas.task import ALARM, LOGIT_SCALE, ORDERED, Task
from nas.temporal.firmware import render_decoder_sources
from nas.tflite.interpreter import TfliteModel
from nas.tflite.reader import parse_tflite

DEFAULT_PREFIX = "nas"  # of the firmware's files and symbols
_MAX_PREFIX_LENGTH = 24
_SOURCE_FILE_NAMES = (
    "nas.h",
    "nas.cc",
    "nas_model.h",
    "nas_model.c",
    "nas_ops.h",
    "nas_test_frame.h",
    "nas_test_frame.c",
    "nas_board_check.c",
    "example.cc",
)
_BUILD_FILE_NAMES = ("CMakeLists.txt", "idf_component.yml", "Kconfig", "zephyr/module.yml", "zephyr/Kconfig")
_RESOLVER_METHODS = {
    ADD: "AddAdd",
    POOL: "AddAveragePool2D",
    CONV: "AddConv2D",
    DEPTHWISE: "AddDepthwiseConv2D",
    ETHOS_U: "AddEthosU",
    HARD_SWISH: "AddHardSwish",
    MUL: "AddMul",
    RESHAPE: "AddReshape",
}
# A prefix also names a header, a namespace and a CMake target.
_RESERVED_PREFIXES = """
    all|and|arena|asm|assert|auto|bool|break|case|catch|char|class|clean|clock|complex|const|continue|ctype
    |decoder|default|delete|do|double|else|endian|enum|errno|example|exit|explicit|export|extern|fail|false|features
    |float|for|free|friend|goto|help|if|index|inline|install|int|interpreter|limits|locale|log|long|main|math|memory
    |micro|mutable|namespace|new|not|operator|or|package|private|protected|public|register|resizer|resolver|return
    |short|signal|signed|sizeof|static|std\\w*|strings?|struct|switch|template|test|tflite|tflm|this|throw|time|true
    |try|typedef|typename|union|unistd|unsigned|using|virtual|void|volatile|wchar|while|xor"""
_UNESCAPED_BYTES = frozenset((string.ascii_letters + string.digits + " _-+.,:;()<>=").encode())  # no `?`: trigraphs

# For each header, the functions that every user of it calls. Each also calls a marker that only this export defines.
_ENTRY_POINTS = {
    "": ("_init",),
    "_model": ("_answer",),
    "_resize": ("_resize", "_resize_start"),
    "_unpack": ("_resize", "_resize_start"),
    "_decoder": ("_decoder_init",),
    "_test_frame": ("_test_row",),
}
_DIGEST_CHECK = """#if {macro} != 0x{digest}
#error "these files come from different exports: copy them all from one"
#endif
"""
_DIGEST_DECLARATION = """/* Files from two exports must not build together. */
#ifndef {macro}
#define {macro} 0x{digest}
#endif
{check}void {marker}(void);
"""
# The include is optional because the decoder also builds alone.
_OPTIONAL_INCLUDE = """#ifdef __has_include
#if __has_include("{header}")
#include "{header}"
#endif
#endif
"""


def check_prefix(prefix: str) -> None:
    """Raise `UserError` unless `prefix` can start C identifiers, and name a header, a namespace and a CMake target."""
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", prefix) or len(prefix) > _MAX_PREFIX_LENGTH:
        raise UserError(
            f"--prefix {prefix}: expected up to {_MAX_PREFIX_LENGTH} lowercase letters, digits and underscores, "
            "such as lesion_net"
        )
    if re.fullmatch(_RESERVED_PREFIXES, prefix, re.VERBOSE):
        raise UserError(f"--prefix {prefix}: C or its tools reserve that name; use another, such as {prefix}_net")


def compute_firmware_arena_bytes(tflite: bytes, graph: Graph, target: Target) -> int:
    """Return the estimated tensor arena size, in bytes, of `graph` on `target`, as a budget counts it.

    `tflite` is the model file of `graph`, and is read only if `target` has an NPU.
    """
    return estimate_resources(graph, target, parse_tflite(tflite) if target.npu else None).arena_bytes


def generate_firmware_sources(
    tflite: bytes,
    graph: Graph,
    tasks: Sequence[Task],
    operating_point: OperatingPoint,
    *,
    sensor: Sensor,
    target: Target,
    framing: Framing = DEFAULT_FRAMING,
    prefix: str = DEFAULT_PREFIX,
    simulated: bool = False,
) -> dict[str, str]:
    """Return the text of each file of an export's `firmware/` directory, by file name.

    Args:
        tflite: The int8 model file. For an NPU, the sources embed what Vela compiles from it.
        graph: The network in that file.
        tasks: The tasks, in the order of its outputs.
        operating_point: The thresholds and the transmit policy that the firmware applies.
        sensor: The camera whose rows the firmware takes.
        target: The board, which determines the arena's size, the rounding and the predicted latency.
        framing: How the camera's frame becomes the network's input.
        prefix: The start of every file name and symbol.
        simulated: Whether the network was trained on simulated studies, which the header then states.
    """
    frame = draw_test_frame(*get_delivered_sensor(sensor, graph.resolution, framing).size)
    pixels = compute_firmware_input(frame, sensor, graph.resolution, framing)
    output_indices = {task.kind: index for index, task in enumerate(tasks)}
    compiled = compile_for_npu(target.npu, tflite).file if target.npu else None
    deployed_ops = compiled.graph.ops if compiled else graph.ops
    values = compute_resize_tables(sensor, graph.resolution, framing)
    input_files = [f"nas_{values['input_module']}.{extension}" for extension in ("h", "c")]
    values |= {
        "model": compiled.content if compiled else tflite,
        "npu": target.npu,
        "simulated": simulated,
        "steps_per_logit": round(1 / LOGIT_SCALE),
        "tasks": tasks,
        "organ_output": output_indices.get(ORDERED),
        "anomaly_output": output_indices.get(ALARM),
        "anomaly_threshold": operating_point.anomaly_threshold,
        "thresholds": [operating_point.get_threshold(task) for task in tasks],
        "decoder": operating_point.policy is not None,
        "resolver_methods": sorted({_RESOLVER_METHODS[op.kind] for op in deployed_ops}),
        "test_input": (pixels[..., : graph.channels].astype(np.int16) - 128).ravel().tolist(),
        "test_outputs": [logits[0].tolist() for logits in TfliteModel(tflite, target.rounding).run(pixels[None])],
        "check_frames": choose_check_frames(tflite, pixels[..., : graph.channels]),
    }
    values |= _compute_target_values(tflite, graph, target)
    sources = {name: render_source(name, values, prefix) for name in (*_SOURCE_FILE_NAMES, *input_files)}
    if policy := operating_point.policy:
        sources |= {name: _apply_prefix(text, prefix) for name, text in render_decoder_sources(policy).items()}
    sources = {_apply_prefix(name, prefix): text for name, text in sources.items()}
    values["library_files"] = [name for name in sources if name.endswith((".c", ".cc")) and name != "example.cc"]
    build_files = {name: render_source(name, values, prefix) for name in _BUILD_FILE_NAMES}
    return build_files | _insert_export_digest(sources, prefix)


def _compute_target_values(tflite: bytes, graph: Graph, target: Target) -> dict[str, object]:
    """Return the template values that depend on `target`, for `graph` and its model file `tflite`.

    The arena's size is also computed for Helium and for ESP-NN, as the firmware may be built for another board.
    """
    arena_bytes = compute_firmware_arena_bytes(tflite, graph, target)
    cost = estimate_cost(graph, target, file=parse_tflite(tflite))
    return {
        "arena_bytes": arena_bytes,
        "helium_arena_bytes": arena_bytes if target.npu else estimate_arena_bytes(graph, helium=True),
        "esp_arena_bytes": estimate_arena_bytes(graph, helium=False) + estimate_esp_nn_extra_bytes(graph),
        "rounding": target.rounding,
        "other_rounding": "double" if target.rounding == "single" else "single",
        "predicted_us": ceil(1e3 * cost.latency_ms),
        "cpu_hz": round(1e6 * (target.clock_mhz or 0)),
    }


def render_source(name: str, values: Mapping[str, object], prefix: str = DEFAULT_PREFIX) -> str:
    """Return the exported file `name`: its template filled with `values`, and its symbols starting with `prefix`."""
    return _create_environment(prefix).get_template(f"{name}.j2").render(values, prefix=prefix)


def quote_c_string(text: str) -> str:
    """Return a C literal for the UTF-8 of `text`. Escapes are octal, since hexadecimal ones have no fixed length."""
    return '"' + "".join(chr(byte) if byte in _UNESCAPED_BYTES else f"\\{byte:03o}" for byte in text.encode()) + '"'


def format_c_array(values: Iterable[object], values_per_line: int = 24) -> str:
    """Return `values` as the lines of a C array initialiser, without the braces."""
    return "\n".join(f"    {', '.join(map(str, line))}," for line in batched(values, values_per_line, strict=False))


@cache
def _create_environment(prefix: str) -> Environment:
    """Return the cached Jinja environment of the firmware templates, in which names start with `prefix`.

    It has the filters `c_string` and `c_array`, and an undefined variable is an error.
    """

    def read_template(name: str) -> str:
        """Return the unrendered template `name`, with `prefix` in place of `nas` in its symbols."""
        return _apply_prefix((files("nas.export") / "templates" / name).read_text(encoding="utf-8"), prefix)

    environment = Environment(
        loader=FunctionLoader(read_template),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"c_string": quote_c_string, "c_array": format_c_array}
    return environment


def _apply_prefix(source: str, prefix: str) -> str:
    """Return `source` with `prefix` in place of `nas` in names, and in upper case in place of `NAS` in macros.

    The command `nas export`, the names of templates and the macros that start with `NAS_TFLM` are kept. `source` must
    not contain user-supplied text, which would be rewritten too.
    """
    source = re.sub(r"\bnas(?![\w.]*\.j2)(?=_|\b(?! export))", prefix, source)
    return re.sub(r"\bNAS_(?!TFLM)", f"{prefix.upper()}_", source)


def _insert_export_digest(sources: dict[str, str], prefix: str) -> dict[str, str]:
    """Insert a digest of all `sources` into the C and C++ files, so that a mix of two exports fails to build.

    `sources` maps file names, which already have `prefix`, to text. It is modified in place and returned. A macro check
    fails the compilation, and a call from each of `_ENTRY_POINTS` to an empty function that is named after the digest
    fails the link.
    """
    digest = compute_digest("".join(sources.values()).encode())[:8]
    macro = f"{prefix.upper()}_EXPORT"
    check = _DIGEST_CHECK.format(macro=macro, digest=digest)
    markers = {part: f"{prefix}{part}_{digest}" for part in _ENTRY_POINTS if f"{prefix}{part}.h" in sources}

    def insert_text(name: str, anchor: str, *, before: str = "", after: str = "") -> None:
        """Insert `before` and `after` around the first `anchor` in `sources[name]`, which must contain it."""
        assert anchor in sources[name], anchor
        sources[name] = sources[name].replace(anchor, before + anchor + after, 1)

    for part, marker in markers.items():
        header = f"{prefix}{part}.h"
        functions = [prefix + suffix for suffix in _ENTRY_POINTS[part]]
        wrappers = "".join(f"#define {name}(...) ({marker}(), {name}(__VA_ARGS__))\n" for name in functions)
        declaration = _DIGEST_DECLARATION.format(macro=macro, digest=digest, check=check, marker=marker)
        insert_text(header, "#ifdef __cplusplus\n}", before=f"{declaration}{wrappers}\n")
        definition = "".join(f"#undef {name}\n" for name in functions) + f"void {marker}(void) {{}}\n"
        implementation = f"{prefix}{part}.c" if part else f"{prefix}.cc"
        insert_text(implementation, f'#include "{header}"\n', after=f"\n{check}{definition}")
    if "_decoder" in markers:
        include = _OPTIONAL_INCLUDE.format(header=f"{prefix}_model.h")
        insert_text(f"{prefix}_decoder.h", "#include <stdint.h>\n", after=include)
    insert_text(f"{prefix}_ops.h", "// TFLite Micro's classes", before=f"{check}\n")
    insert_text(f"{prefix}_ops.h", "    return true;", before=f"    {markers['_model']}();\n")
    insert_text(f"{prefix}_board_check.c", "#define FRAME_COUNT", before=f"{check}\n")
    insert_text("example.cc", "using namespace", before=f"{check}\n")
    return sources
