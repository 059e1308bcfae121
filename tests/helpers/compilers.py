"""Building exported sources with strict warnings and sanitisers."""

import os
import shutil
import subprocess

import pytest

WARNINGS = ["-Wall", "-Wextra", "-Werror", "-Wpedantic", "-Wshadow", "-Wconversion", "-Wundef"]
SANITISED = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
CORTEX_M = ["-mcpu=cortex-m4", "-mthumb", "-Os"]
# The only headers of TFLite Micro that exported files may include. Upstream and the forks of Zephyr and Espressif all
# have these, so check all three before adding one. Each forwards to a test's mock.
PORTABLE_HEADERS = {
    f"tensorflow/lite/micro/{name}.h": '#include "mock.h"\n'
    for name in ("micro_interpreter", "micro_mutable_op_resolver", "micro_log", "system_setup")
}


def run_tool(tool, *arguments, cwd):
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")
    process = subprocess.run([tool, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stderr
    return process.stdout


def run_sanitised(program, stdin):
    """Run `program` without address randomisation, under which the address sanitiser fails on some kernels."""
    can_disable = (
        shutil.which("setarch") and not subprocess.run(["setarch", "-R", "true"], capture_output=True).returncode
    )
    launcher = ["setarch", "-R"] if can_disable else []
    env = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}  # it needs ptrace, and there is no heap
    process = subprocess.run([*launcher, program], input=stdin, capture_output=True, env=env, timeout=300)
    assert process.returncode == 0, process.stderr.decode()
    return process.stdout


def write_sources(sources, directory):
    for name, text in sources.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, encoding="ascii")
