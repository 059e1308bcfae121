"""The time to an equal front: `nas search` against stock Ray Tune with OptunaSearch, on flowers and on the CPU.

The baseline runs once for each number of steps, and the one with the best front counts. Its time is when it first had a
front that good. `nas search` runs from scratch with increasing training budgets until its front is as good. Fronts are
chosen on validation and measured on test.
"""

import json
import shutil
import subprocess
import sys
from functools import partial
from math import log10

from benchmarks.search import run_search
from benchmarks.support.harness import (
    PROJECT_DIRECTORY,
    RESULTS_DIRECTORY,
    create_process_pool,
    get_manifest,
    load_or_compute,
    write_flowers_budget,
)
from benchmarks.support.stock_search import ImageDataset, compute_test_accuracy
from nas.run.pareto import find_pareto_front
from tests.helpers.hypervolume import compute_hypervolume

REFERENCE_ACCURACY = 0.5
REFERENCE_MS = 100
STOCK_STEPS = (300, 600, 1200)
STOCK_SECONDS = 720
TRAINING_BUDGETS = ((100, 12), (200, 16), (300, 16), (400, 24), (800, 32))  # --steps and --trials


def compute_front_hypervolume(points):
    """Return the hypervolume of the (latency, test accuracy) pairs `points`, over accuracy and log10 latency."""
    log_latencies = [log10(latency_ms) for latency_ms, _ in points]
    accuracies = [accuracy for _, accuracy in points]
    return compute_hypervolume(accuracies, log_latencies, max_cost=log10(REFERENCE_MS), min_score=REFERENCE_ACCURACY)


def summarise_search(seconds, points, **details):
    return details | {
        "seconds": round(seconds),
        "hypervolume": round(compute_front_hypervolume(points), 4),
        "front": [[round(latency_ms, 1), round(accuracy, 3)] for latency_ms, accuracy in points],
    }


def load_or_compute_accuracy(name, dataset, candidate):
    return load_or_compute(f"{name}/{candidate['file']}", lambda: compute_test_accuracy(dataset, candidate))


def load_stock_candidates(steps, directory):
    """Return the stock search's candidates in order of completion, first running it if `directory` has none."""
    path = directory / "candidates.json"
    if not path.exists():
        shutil.rmtree(directory, ignore_errors=True)
        arguments = [get_manifest("flowers"), write_flowers_budget(), directory]
        arguments += [f"--steps={steps}", f"--seconds={STOCK_SECONDS}"]
        command = [sys.executable, "-m", "benchmarks.support.stock_search", *arguments]
        subprocess.run(command, check=True, stdout=sys.stderr, cwd=PROJECT_DIRECTORY)
    return sorted(json.loads(path.read_text()), key=lambda candidate: candidate["seconds"])


def measure_stock_search(steps):
    """Return the stock search's final front, and the time at which it first reached that hypervolume."""
    name = f"search_speed/stock-{steps}"
    directory = RESULTS_DIRECTORY / name
    candidates = load_stock_candidates(steps, directory)
    scores = [candidate["score"] for candidate in candidates]
    latencies = [candidate["latency_ms"] for candidate in candidates]
    front_indices = [find_pareto_front(scores[:count], latencies[:count]) for count in range(1, len(candidates) + 1)]
    tested_indices = sorted(set().union(*front_indices))
    get_accuracy = partial(load_or_compute_accuracy, name, ImageDataset(get_manifest("flowers"), directory))
    with create_process_pool() as pool:
        results = pool.map(get_accuracy, [candidates[index] for index in tested_indices])
        points = {index: (latencies[index], accuracy) for index, accuracy in zip(tested_indices, results, strict=True)}
    fronts = [[points[index] for index in indices] for indices in front_indices]
    hypervolumes = [compute_front_hypervolume(front) for front in fronts]
    first_index = next(index for index, value in enumerate(hypervolumes) if value >= hypervolumes[-1])
    return summarise_search(candidates[first_index]["seconds"], fronts[-1], steps=steps, candidates=len(candidates))


def measure_nas_search(steps, trials):
    run, usage = run_search("flowers", 0, "--cpu", f"--steps={steps}", f"--trials={trials}")
    points = [(point.cost.latency_ms, point.test.tasks["label"].accuracy) for point in run.read_front().front]
    return summarise_search(usage["seconds"], points, steps=steps, trials=trials)


def measure_speedup():
    """Return the speedup over the best stock search, which is None if no training budget matches that front."""
    baselines = []
    for steps in STOCK_STEPS:
        baselines.append(measure_stock_search(steps))
        print("stock", baselines[-1], flush=True)
    baseline = max(baselines, key=lambda summary: summary["hypervolume"])
    for steps, trials in TRAINING_BUDGETS:
        summary = measure_nas_search(steps, trials)
        print("nas", summary, flush=True)
        if summary["hypervolume"] >= baseline["hypervolume"]:
            return {"speedup": round(baseline["seconds"] / summary["seconds"], 2)}
    return {"speedup": None}


PARTS = {"flowers": measure_speedup}
