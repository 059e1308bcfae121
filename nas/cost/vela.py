"""Runs Arm's Vela compiler, which compiles a `.tflite` file for an Ethos-U and estimates its cycles and memory."""

import csv
import io
import sys
from contextlib import redirect_stdout
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from nas.cost.target import Npu
from nas.errors import UserError
from nas.space.graph import HARD_SWISH, RESHAPE, Graph
from nas.tflite.reader import TfliteFile, parse_tflite, read_tflite

COMPILED_SUFFIX = "_vela"  # Vela appends it to the stem of a compiled file
# Vela fuses these into the preceding operator, and reports that operator under the fused one's name.
_FUSED_KINDS = (HARD_SWISH, RESHAPE, "LOGISTIC", "TANH")


class CompilationResult(NamedTuple):
    """Vela's output for one file."""

    file: TfliteFile
    cycles: tuple[int, ...]  # the NPU cycles of each operator of the source file
    source_names: tuple[str, ...]  # of those operators; one that falls back to the CPU keeps its name in `file`
    sram_bytes: int  # includes the weights, in a memory mode that stores them in SRAM
    file_bytes: int


def get_vela_options(npu: Npu) -> list[str]:
    """Return Vela's command-line options for `npu`."""
    ini_sections = ["--system-config", npu.system_config, "--memory-mode", npu.memory_mode]
    return ["--accelerator-config", npu.accelerator, "--config", "Arm/vela.ini", *ini_sections]


def get_vela_version() -> str:
    """Return the installed version of Vela."""
    return version("ethos-u-vela")


@lru_cache(maxsize=32)
def compile_for_npu(npu: Npu, content: bytes) -> CompilationResult:
    """Compile the `.tflite` file `content` for `npu`, and return the compiled file with its cycles and memory, cached.

    Vela runs in this process, because starting it takes ten times as long as compiling a small network.

    Raises:
        UserError: Vela is not installed, does not support the configuration `npu`, or cannot compile the network.
    """
    with TemporaryDirectory(prefix="nas") as name:
        directory = Path(name)
        (directory / "model.tflite").write_bytes(content)
        _run_vela(npu, directory / "model.tflite")
        [summary] = _read_report(directory, "summary_*")
        layer_rows = _read_report(directory, "per-layer")
        file = parse_tflite((directory / f"model{COMPILED_SUFFIX}.tflite").read_bytes())
    sram_bytes = round(1024 * (float(summary["sram_memory_used"]) + float(summary["on_chip_flash_memory_used"])))
    if summary["feature_map_storage_area"] == "SRAM":
        sram_bytes = max(sram_bytes, file.planned_bytes)
    source = parse_tflite(content).graph
    names = tuple(op.name for op in source.ops)
    return CompilationResult(file, _attribute_cycles(source, layer_rows), names, sram_bytes, len(file.content))


def read_source_tflite(path: Path, npu: Npu | None) -> TfliteFile:
    """Read the int8 model at `path`, or its source if it was compiled, because a compiled file has no cycle counts.

    The source of `NAME_vela.tflite` is `NAME.tflite`, provided that it compiles to the same bytes for `npu`.

    Raises:
        UserError: As `read_tflite` and `compile_for_npu` do.
    """
    file = read_tflite(path)
    source_path = path.with_stem(path.stem.removesuffix(COMPILED_SUFFIX) or path.stem)
    if npu and file.is_compiled and source_path != path and source_path.is_file():
        source = read_tflite(source_path)
        if compile_for_npu(npu, source.content).file.content == file.content:
            return source
    return file


def _run_vela(npu: Npu, path: Path) -> None:
    """Compile the file `path` for `npu` in this process, writing the result and CSV reports to the same directory.

    Vela's standard output is discarded. Raises UserError if Vela is missing, rejects `npu` or cannot compile the file.
    """
    try:
        from ethosu.vela import errors, vela
        from ethosu.vela.architecture_features import Accelerator
    except ImportError as error:
        raise UserError(f"{npu.accelerator} requires Arm's Vela; install it: pip install ethos-u-vela") from error
    if npu.accelerator not in Accelerator.member_list():
        raise UserError(f"npu.accelerator: {npu.accelerator}; choose from {', '.join(Accelerator.member_list())}")
    options = ["--verbose-performance", "--output-dir", path.parent, "--recursion-limit", sys.getrecursionlimit()]
    try:
        with redirect_stdout(io.StringIO()):
            vela.main([str(path), *get_vela_options(npu), *map(str, options)])
    except errors.VelaError as error:
        raise UserError(f"npu: {error.data.removeprefix('Error: ')}; see `vela --list-configs Arm/vela.ini`") from error
    except RuntimeError as error:
        raise UserError(f"Vela cannot compile this network for {npu.accelerator}: {error}") from error


def _read_report(directory: Path, pattern: str) -> list[dict[str, str]]:
    """Return the rows of Vela's report `model_<pattern>.csv` in `directory`, by column name, omitting incomplete rows.

    Its cells are not quoted, and the last, a layer name, may contain commas.
    """
    lines = next(directory.glob(f"model_{pattern}.csv")).read_text(encoding="utf-8", errors="replace").split("\n")
    header = next(csv.reader(lines))
    rows = (line.split(",", len(header) - 1) for line in lines[1:])
    return [dict(zip(header, row, strict=True)) for row in rows if len(row) == len(header)]


def _attribute_cycles(graph: Graph, layer_rows: list[dict[str, str]]) -> tuple[int, ...]:
    """Return the NPU cycles of each operator of `graph`, summed from Vela's per-layer report `layer_rows`.

    A row with a name that Vela generated counts for the previous row's operator, and a row named after a fused operator
    counts for the operator that it was fused into. Operators that run on the CPU have 0.
    """
    cycles = [0] * len(graph.ops)
    indices = {op.name: index for index, op in enumerate(graph.ops)}
    index = 0
    for row in layer_rows:
        index = indices.get(row["Name"], index)
        reported_kind = row["Original Operator"].upper()
        while index and (op := graph.ops[index]).kind in _FUSED_KINDS and op.kind.replace("_", "") != reported_kind:
            index = indices.get(op.inputs[0], 0) if op.inputs else 0
        if row["Target"] == "NPU":
            cycles[index] += int(row["Op Cycles"])
    return tuple(cycles)
