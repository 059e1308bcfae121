"""Wall time and peak memory of each command, and its time as a warm call in Python, on a small and a large input.

`search` and `train` take only 100 steps, so their times are mostly overhead.
"""

import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from functools import cache, partial
from pathlib import Path
from random import Random
from unittest.mock import patch

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.search import run_search
from benchmarks.support.harness import RESULTS_DIRECTORY, load_or_compute
from nas.cli.main import main as run_nas
from nas.data.disk_cache import get_cache_directory
from nas.data.load import split_frames
from nas.data.simulator import simulate
from nas.run.folder import Run
from nas.run.log import Trial, TrialLog, format_trial_id
from nas.settings import to_yaml
from nas.space.lowering import lower
from nas.space.space import Space, load_space
from nas.task import PAPER_TASKS
from nas.tflite.quantisation import create_random_model
from nas.tflite.writer import to_tflite

OUTPUT_DIRECTORY = RESULTS_DIRECTORY / "commands"
NEW_PATH = "<new>"  # in a command's arguments, a placeholder for a path that does not exist yet
LARGE_FRAME_COUNT = 100_000
ORGANS = np.array(PAPER_TASKS[0].classes)
# A child inherits its parent's peak RSS, so this small wrapper is the parent. It prints the largest process's, in KiB.
PEAK_MEMORY_WRAPPER = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
print("", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)
"""


def write_deep_tflite():
    """Write a very deep network, and return its path and layer count."""
    values = load_space("mobilenetv3_large").model_dump()
    values["stages"][3]["depth"] = (10,)
    space = Space.model_validate(values)
    graph = lower(space.build_architecture(space.get_largest_choices()), PAPER_TASKS)
    path = OUTPUT_DIRECTORY / "deep.tflite"
    path.write_bytes(to_tflite(create_random_model(graph, 0)))
    return path, len(graph.ops)


def copy_run(source, name):
    shutil.rmtree(OUTPUT_DIRECTORY / name, ignore_errors=True)
    return shutil.copytree(source, OUTPUT_DIRECTORY / name)


def write_long_run(source: Path, trial_count: int):
    """Return the path of a copy of the run `source`, padded to `trial_count` with synthetic trials for timing."""
    run = Run(copy_run(source, "long"))
    settings = run.read_settings()
    trials = TrialLog(run.path).read_trials()
    rng = Random(0)
    for number in range(len(trials), trial_count):
        choices = settings.space.sample_choices(rng)
        architecture = settings.space.build_architecture(choices)
        cost = settings.budget.estimate_deployed_cost(lower(architecture, settings.tasks), settings.tasks)
        trial = trials[0].model_dump(by_alias=True)
        trial |= {"choices": choices, "architecture": architecture, "cost": cost, "spent": cost.latency_ms}
        trial |= {"number": number, "id": format_trial_id(number), "score": rng.uniform(0.7, 0.9)}
        trials.append(Trial.model_validate(trial))
    TrialLog(run.path).path.write_text("".join(trial.model_dump_json() + "\n" for trial in trials))
    return run.path


def build_organ_table(frame_count, first_study=0):
    """Return organ labels for `frame_count` frames in 50 studies."""
    indices = np.arange(frame_count)
    study_length = frame_count // 50
    frames = indices % study_length
    organs = np.searchsorted([0.01, 0.02, 0.2, 0.8], frames / study_length)
    return pd.DataFrame({"study": first_study + indices // study_length, "frame": frames, "organ": ORGANS[organs]})


def prepare_decode_command(frame_count):
    """Write noisy organ predictions, and return the arguments that decode them."""
    paths = [OUTPUT_DIRECTORY / f"{split}{frame_count}.csv" for split in ("test", "train")]
    rng = np.random.default_rng(0)
    for index, path in enumerate(paths):
        table = build_organ_table(frame_count, first_study=100 * index)
        table["predicted"] = np.where(rng.random(frame_count) < 0.1, rng.choice(ORGANS, frame_count), table.organ)
        table.to_csv(path, index=False)
    return ["decode", paths[0], "--fit", paths[1], "--out", OUTPUT_DIRECTORY / "decoded.csv"]


def write_random_frames(frame_count):
    """Write `frame_count` random 16 px frames unless they exist, and return their manifest."""
    manifest = OUTPUT_DIRECTORY / f"frames{frame_count}" / "manifest.csv"
    if not manifest.exists():
        table = build_organ_table(frame_count)
        rng = np.random.default_rng(0)
        table["path"] = table.study.astype(str) + "/" + table.frame.astype(str) + ".bmp"
        for study in table.study.unique():
            (manifest.parent / str(study)).mkdir(parents=True, exist_ok=True)
        for path in table.path:
            Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(manifest.parent / path)
        table.to_csv(manifest, index=False)
    return manifest


def prepare_evaluate_command(run, frame_count, *options):
    """Return the arguments that score the cheapest network of `run` on all frames, a tenth of them lesions."""
    model = OUTPUT_DIRECTORY / "evaluated"
    manifest = write_random_frames(frame_count).with_name("lesions.csv")
    if not model.exists():
        subprocess.run([sys.executable, "-m", "nas", "export", run, "--pick", "cheapest", "--out", model], check=True)
    if not manifest.exists():
        table = pd.read_csv(write_random_frames(frame_count))
        table.assign(anomaly=(table.frame % 20 < 2).astype(int)).to_csv(manifest, index=False)
    return ["evaluate", model, "--data", manifest, "--split", "all", "--out", NEW_PATH, *options]


def write_16px_space():
    path = OUTPUT_DIRECTORY / "space16.yaml"
    path.write_text(to_yaml(load_space("mobilenetv3_small").model_copy(update={"resolution": (16,)})))
    return path


def write_probe_timings():
    """Write calibration probes with synthetic latencies, and return the path of the latency table."""
    directory = OUTPUT_DIRECTORY / "probes"
    if not directory.exists():
        subprocess.run([sys.executable, "-m", "nas", "calibrate", "--probes", directory], check=True, stdout=sys.stderr)
    files = sorted(directory.glob("*.tflite"))
    columns = {"file": [file.name for file in files], "latency_ms": [file.stat().st_size / 1e4 for file in files]}
    pd.DataFrame(columns).to_csv(directory / "timed.csv", index=False)
    return directory / "timed.csv"


def drop_from_page_cache(directory):
    for path in directory.glob("*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def is_success(arguments, exit_code):
    """Return whether `exit_code` is a success. `profile` exits with 1 for a model that is over budget."""
    return not exit_code or (arguments[0] == "profile" and exit_code == 1)


def run_in_subprocess(arguments):
    """Run `nas` with `arguments` as a command, and return its peak memory in MiB."""
    command = [sys.executable, "-c", PEAK_MEMORY_WRAPPER, sys.executable, "-m", "nas", *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert is_success(arguments, process.returncode), process.stderr
    return int(process.stdout.split()[-1]) >> 10


def run_in_process(arguments):
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as stderr:
            run_nas(arguments)
    except SystemExit as error:
        assert is_success(arguments, error.code), stderr.getvalue()


def measure_case(arguments, *, empty_cache=False, cold_directory=None):
    """Return the seconds of `arguments` as a command and as a warm call, and the command's peak memory.

    `empty_cache` starts each run with an empty NAS_CACHE_DIR. The files in `cold_directory` are dropped from the
    page cache before each run.
    """

    def time_call(run):
        with tempfile.TemporaryDirectory() as directory, patch.dict(os.environ):
            if empty_cache:
                os.environ["NAS_CACHE_DIR"] = str(Path(directory, "cache"))
            if cold_directory:
                drop_from_page_cache(cold_directory)
            start_time = time.monotonic()
            result = run([str(argument).replace(NEW_PATH, str(Path(directory, "new"))) for argument in arguments])
            return round(time.monotonic() - start_time, 2), result

    command_seconds, memory_mib = time_call(run_in_subprocess)
    if command_seconds < 15:
        time_call(run_in_process)  # warm-up: the import time is significant only for a short command
    python_seconds, _ = time_call(run_in_process)
    return {"command": command_seconds, "python": python_seconds, "memory_mib": memory_mib}


def build_cases(run, frame_count):
    """Return, by case name, a function that prepares the case's inputs and returns its arguments."""
    deep_model, layer_count = write_deep_tflite()
    export = OUTPUT_DIRECTORY / "export"
    predictions = OUTPUT_DIRECTORY / "predicted.csv"
    size = f"{frame_count:,} frames"
    get_simulated_data = partial(simulate, get_cache_directory())

    @cache
    def get_large_data():
        manifest = write_random_frames(frame_count)
        split_frames([manifest])  # fills the cache, so that only the cases named "first read" start without it
        return manifest

    budget = ["--budget", "capsule_1M", "--cpu"]
    search = ["search", *budget, "--steps", 100, "--trials", 4, "--out", NEW_PATH]
    return {
        "--help": lambda: ["--help"],
        "profile, MobileNetV3-Small": lambda: ["profile", "mobilenetv3_small"],
        f"profile, .tflite of {layer_count} layers": lambda: ["profile", deep_model],
        "calibrate, writing 12 probes": lambda: ["calibrate", "--probes", NEW_PATH],
        "calibrate, fitting 12 timings": lambda: ["calibrate", write_probe_timings(), "--out", f"{NEW_PATH}.yaml"],
        "data, 14,758 frames": lambda: ["data", get_simulated_data()],
        f"data, {size}, first read": lambda: ["data", get_large_data()],
        f"data, {size}, first read, files in memory": lambda: ["data", get_large_data()],
        f"data, {size}": lambda: ["data", get_large_data()],
        "search, 14,758 frames": lambda: search,
        f"search, {size}, first read": lambda: [*search, "--data", get_large_data(), "--space", write_16px_space()],
        "search, finished already": lambda: ["search", *budget, "--out", copy_run(run, "again")],
        "train, 14,758 frames": lambda: ["train", "mobilenetv3_small", *budget, "--steps", 100, "--out", NEW_PATH],
        "report, 48 trials": lambda: ["report", run, "--out", OUTPUT_DIRECTORY / "report"],
        "report, 2,000 trials": lambda: ["report", write_long_run(run, 2000)],
        "export, MobileNetV3-Small": lambda: ["export", run, "--pick", "plain", "--out", export],
        "export, cheapest": lambda: ["export", run, "--pick", "cheapest", "--out", export],
        "predict, 14,758 frames": lambda: ["predict", export, get_simulated_data(), "--out", predictions],
        f"predict, {size}": lambda: ["predict", export, get_large_data(), "--out", predictions],
        "decode, 5,000 frames": lambda: prepare_decode_command(5000),
        f"decode, {size}": lambda: prepare_decode_command(frame_count),
        "evaluate, 1,000 frames": lambda: prepare_evaluate_command(run, 1000),
        "evaluate, 1,000 frames, robustness": lambda: prepare_evaluate_command(run, 1000, "--robustness"),
        f"evaluate, {size}": lambda: prepare_evaluate_command(run, frame_count),
        f"evaluate, {size}, robustness": lambda: prepare_evaluate_command(run, frame_count, "--robustness"),
    }


def time_commands():
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    run, _ = run_search("simulated", 0)
    for name, prepare_case in build_cases(run.path, LARGE_FRAME_COUNT).items():
        cold_directory = write_random_frames(LARGE_FRAME_COUNT).parent if name.endswith("first read") else None
        measure = partial(measure_case, prepare_case(), empty_cache="first read" in name, cold_directory=cold_directory)
        print(name, load_or_compute("commands/times/" + re.sub(r"\W+", "_", name), measure), flush=True)


PARTS = {"times": time_commands}
