"""Reference data paths, a result cache, and timed runs of the `nas` command."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path

import pandas as pd
import psutil

from nas.files import write_atomic
from nas.run.folder import Run

PROJECT_DIRECTORY = Path(__file__).resolve().parents[2]
RESULTS_DIRECTORY = PROJECT_DIRECTORY / "benchmarks" / "results"


def get_reference_directory():
    """Return the directory that NAS_REFERENCE_DATA names, or exit if it is not set."""
    if not os.environ.get("NAS_REFERENCE_DATA"):
        sys.exit("Set NAS_REFERENCE_DATA to the directory of reference data; see docs/benchmarks/README.md.")
    return Path(os.environ["NAS_REFERENCE_DATA"]).resolve()


def get_manifest(name):
    """Return the path of the manifest of the reference data set `name`."""
    return get_reference_directory() / name / "manifest.csv"


def write_flowers_budget():
    """Write the budget for the comparison with ST's model zoo, and return its path.

    ST times the network alone, so the budget has `resize: hardware`.
    """
    path = RESULTS_DIRECTORY / "flowers.yaml"
    write_atomic(path, "target: stm32h747_cubeai\nmax_latency_ms: 100\nmetric: accuracy\nresize: hardware\n")
    return path


def print_table(rows):
    print(pd.DataFrame(rows).round(3).to_string(index=False), "\n", flush=True)


def load_or_compute(name, compute):
    """Return the result cached in `<name>.json`, first storing that of `compute()` if there is none."""
    path = RESULTS_DIRECTORY / f"{name}.json"
    if not path.exists():
        write_atomic(path, json.dumps(compute()))
    return json.loads(path.read_text())


def load_or_run(name, *arguments) -> tuple[Run, dict]:
    """Return the run `name` with its time and memory, first creating it with `nas *arguments` unless it has finished.

    The command starts with an empty frame cache.
    """
    run = Run(RESULTS_DIRECTORY / name)

    def run_from_scratch():
        shutil.rmtree(run.path, ignore_errors=True)
        with tempfile.TemporaryDirectory() as cache_directory:
            return _measure_command([*arguments, "--out", run.path], os.environ | {"NAS_CACHE_DIR": cache_directory})

    return run, load_or_compute(name, run_from_scratch)


def create_process_pool():
    """Return a pool with one process for each core, in which torch uses one thread."""
    import torch

    return ProcessPoolExecutor(mp_context=get_context("spawn"), initializer=torch.set_num_threads, initargs=(1,))


def _measure_command(arguments, env):
    """Run `nas` with `arguments`; return its wall time and the peak proportional set size of all its processes."""
    start_time = time.monotonic()
    peak_bytes = 0
    process = psutil.Popen([sys.executable, "-m", "nas", *map(str, arguments)], stdout=sys.stderr, env=env)
    while (exit_code := process.poll()) is None:
        with suppress(psutil.Error):
            process_tree = (process, *process.children(recursive=True))
            peak_bytes = max(peak_bytes, sum(member.memory_full_info().pss for member in process_tree))
        with suppress(psutil.TimeoutExpired):
            process.wait(5)
    if exit_code:
        raise subprocess.CalledProcessError(exit_code, process.args)
    return {"seconds": round(time.monotonic() - start_time, 1), "memory_gib": round(peak_bytes / 2**30, 1)}
