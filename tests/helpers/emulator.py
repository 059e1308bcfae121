"""Builds C and C++ for a Cortex-M4, and runs it in QEMU. A test that does so is skipped without those tools.

A program has an ordinary `main`, with stdio and `assert`. `emulator.h` declares `get_instruction_count()`.
"""

import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

import pytest

from tests.helpers.compilers import WARNINGS, run_tool, write_sources

SUPPORT_DIRECTORY = Path(__file__).parent / "cortex_m"
CORTEX_M4 = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
_LANGUAGE_FLAGS = {".c": ["-std=c99"], ".cc": ["-std=c++17", "-fno-rtti", "-fno-exceptions", "-fno-threadsafe-statics"]}
_QEMU = "qemu-system-arm"


def build_for_cortex_m(sources: Mapping[str, str], directory: Path, *flags: str) -> Path:
    """Write `sources` to `directory`, compile every C and C++ file among them, and return the linked program.

    `sources` maps relative paths to text. `flags` follow `-O2` and the strict warnings, and so override them.
    """
    write_sources(sources, directory)
    options = [*CORTEX_M4, "-O2", *WARNINGS, "-ffunction-sections", "-I.", f"-I{SUPPORT_DIRECTORY}", *flags]
    paths = [*map(Path, sources), SUPPORT_DIRECTORY / "startup.c"]
    objects = []
    for suffix, language_flags in _LANGUAGE_FLAGS.items():
        if selected := [path for path in paths if path.suffix == suffix]:
            run_tool("arm-none-eabi-gcc", *language_flags, *options, "-c", *selected, cwd=directory)
            objects += [f"{path.stem}.o" for path in selected]
    link_flags = ["--specs=rdimon.specs", "-nostartfiles", f"-T{SUPPORT_DIRECTORY / 'mps2.ld'}", "-Wl,--gc-sections"]
    run_tool("arm-none-eabi-g++", *CORTEX_M4, *link_flags, *objects, "-o", "program.elf", cwd=directory)
    return directory / "program.elf"


def run_on_cortex_m(program: Path, stdin: bytes = b"") -> bytes:
    """Run `program` with the standard input `stdin`, assert that it exits with 0, and return its standard output."""
    if not shutil.which(_QEMU):
        pytest.skip(f"{_QEMU} is not installed")
    (program.parent / "stdin.bin").write_bytes(stdin)
    machine = ["-machine", "mps2-an386", "-nodefaults", "-display", "none", "-semihosting", "-icount", "shift=5"]
    command = [_QEMU, *machine, "-kernel", program.name]
    process = subprocess.run(command, cwd=program.parent, stdin=subprocess.DEVNULL, capture_output=True, timeout=300)
    assert process.returncode == 0, f"exit status {process.returncode}: {process.stderr.decode()}"
    return (program.parent / "stdout.bin").read_bytes()
