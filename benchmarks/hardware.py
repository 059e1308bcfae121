"""The NPU and the raw sensor: Vela against silicon, the screening estimate, the gain from an NPU search, and Bayer."""

from math import log10
from random import Random

import numpy as np
import pandas as pd

from benchmarks.search import choose_within, run_search
from benchmarks.support.harness import RESULTS_DIRECTORY, get_manifest, load_or_run, print_table
from benchmarks.support.npu_tables import ETHOS_U55_128, read_published_results, read_ra8p1_results
from nas.cost.budget import Budget, load_budget
from nas.cost.screening import create_cost_estimator
from nas.files import write_atomic
from nas.model.storage import load_network
from nas.run.folder import Run
from nas.run.outputs import HeldOutLabels, Logits
from nas.run.pareto import pick_candidate
from nas.run.records import Front
from nas.scoring.scorer import Scorer
from nas.space.lowering import lower
from nas.space.space import load_space
from nas.task import PAPER_TASKS
from nas.tflite.reader import parse_tflite
from nas.tflite.writer import to_tflite
from tests.helpers.hypervolume import compute_hypervolume

OUTPUT_DIRECTORY = RESULTS_DIRECTORY / "hardware"
COST_METRICS = ("latency_ms", "sram_kib", "flash_kib")


def write_settings(name, text):
    path = OUTPUT_DIRECTORY / f"{name}.yaml"
    write_atomic(path, text)
    return path


def compare_with_silicon():
    latencies = read_ra8p1_results().eval("error = vela_ms / latency_ms - 1")
    print_table(latencies[["model_id", "latency_ms", "vela_ms", "error"]])
    energies = read_published_results(ETHOS_U55_128).dropna(subset="energy_uj")
    energies["estimated_uj"] = energies.vela_ms * load_budget("capsule_npu").target.power_mw
    energies["error"] = energies.estimated_uj / energies.energy_uj - 1
    print_table(energies[["model_id", "chip", "energy_uj", "estimated_uj", "error"]])


def evaluate_cost_estimator():
    """Print the relative errors of the screening estimate against Vela, on random architectures."""
    budget = load_budget("capsule_npu")
    rows = []
    for name in ("mobilenetv3_minimal", "mobilenetv3_small", "mobilenetv3_large"):
        space = load_space(name)
        rng = Random(1)
        estimate_cost = create_cost_estimator(budget, space, PAPER_TASKS)
        graphs = [lower(space.build_architecture(space.sample_choices(rng)), PAPER_TASKS) for _ in range(50)]
        costs = [(estimate_cost(graph), budget.estimate_deployed_cost(graph, PAPER_TASKS)) for graph in graphs]
        for metric in COST_METRICS:
            errors = np.abs([getattr(estimate, metric) / getattr(exact, metric) - 1 for estimate, exact in costs])
            rows.append({"space": name, "cost": metric, "mean": errors.mean(), "worst": errors.max()})
    print_table(rows)


def rescore_front(run: Run, budget: Budget):
    """Return the front of `run` with its costs under `budget`, and the policies that validation then chooses."""
    front = run.read_front()
    labels = HeldOutLabels.read_file(run.labels_path)
    scorer = Scorer.from_budget(front.tasks, budget, ordered=front.data.ordered)
    points = []
    for point in front.front:
        graph = lower(point.architecture, front.tasks)
        file = parse_tflite(to_tflite(load_network(run.weights(point.id), graph).to_quantised_model()))
        updated_point = point.model_copy(update={"cost": budget.estimate_deployed_cost(graph, front.tasks, file=file)})
        points.append(Logits.read_file(run.get_logits_path(point.id)).score_network(updated_point, scorer, labels))
    return front.model_copy(update={"front": points})


def summarise_front(front: Front):
    """Return one table row: the test accuracies of the points of `front` that validation chooses."""
    best = pick_candidate(front)
    scores = [point.test.score for point in front.front]
    log_latencies = [log10(point.cost.latency_ms) for point in front.front]
    row = {"hypervolume": compute_hypervolume(scores, log_latencies, max_cost=1, min_score=0.5)}
    for latency_ms in (0.1, 0.2, 0.5, 1):
        choice = choose_within(front, front.front, latency_ms)
        row[f"within {latency_ms}"] = choice.test.score if choice else None
    return row | {"best": best.test.score, "ms": best.cost.latency_ms}


def compare_fronts():
    """Print the front of a search for the NPU against that of a search for a Cortex-M, on flowers."""
    text = "target: ethos_u55_128\nmax_sram_kib: 512\nmax_flash_kib: 2048\nmetric: accuracy\nresize: hardware\n"
    budget = write_settings("flowers", text)
    npu_run, usage = load_or_run("hardware/flowers", "search", "--budget", budget, "--data", get_manifest("flowers"))
    cortex_run, cortex_usage = run_search("flowers", 0)
    rescored_front = rescore_front(cortex_run, load_budget(budget))
    print_table(
        [
            {"searched for": "the NPU"} | summarise_front(npu_run.read_front()) | usage,
            {"searched for": "a Cortex-M"} | summarise_front(rescored_front) | cortex_usage,
        ]
    )


def compare_sensor_formats():
    """Train one network with three seeds for each sensor format, at the frames' native size."""
    recipe = write_settings("plain", "architecture: mobilenetv3_minimal\nsteps: 400\n")
    rows = []
    for pixel_format in ("rgb", "bayer_rggb", "grey"):
        budget = write_settings(pixel_format, f"sensor: {{size: 224x224, format: {pixel_format}}}\n")
        arguments = ["train", recipe, "--data", get_manifest("wcebleedgen"), "--budget", budget]
        arguments += ["--resolution", 96, "--folds", 1]
        for seed in range(3):
            run, _ = load_or_run(f"hardware/{pixel_format}-{seed}", *arguments, "--seed", seed)
            [point] = run.read_front().front
            task = point.test.tasks["anomaly"]
            rows.append(
                {"format": pixel_format, "f1": task.macro_f1, "auroc": task.auroc, "resize_ms": point.cost.resize_ms}
            )
    print_table(rows)
    print_table(pd.DataFrame(rows).groupby("format", sort=False).mean().reset_index())


PARTS = {
    "silicon": compare_with_silicon,
    "estimate": evaluate_cost_estimator,
    "search": compare_fronts,
    "bayer": compare_sensor_formats,
}
