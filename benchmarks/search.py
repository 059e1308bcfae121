"""The default search against its targets and its own scaling curve, on real images and on simulated studies.

Scores are int8 test metrics of validation's choices, and latencies are the network's alone.
"""

from functools import partial
from itertools import pairwise
from math import inf, log
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import kendalltau

from benchmarks.support.harness import get_manifest, load_or_run, write_flowers_budget
from nas.report.comparisons import compute_cost_factors
from nas.run.folder import Run
from nas.run.log import TrialLog
from nas.run.pareto import find_validation_front, pick_candidate
from nas.run.records import Front


class Target(NamedTuple):
    """The minimum `metric` that validation's choice within `latency_ms` must have on test."""

    metric: str
    minimum: float
    latency_ms: float = inf


# Flowers: the int8 accuracies of STMicroelectronics/stm32ai-modelzoo, at half of their latencies on an STM32H747.
TARGETS = {
    "flowers": [Target("accuracy", 0.842, 9.0), Target("accuracy", 0.876, 16.3), Target("accuracy", 0.910, 48.4)],
    "gastrovision": [Target("macro_f1", 0.61), Target("accuracy", 0.78)],
    "wcebleedgen": [Target("macro_f1", 0.955, 9.4), Target("macro_f1", 0.97, 29)],
    "simulated": [Target("score", 0.97)],
}


def get_search_options(name):
    if name == "simulated":
        return ["--budget", "capsule_1M"]
    if name == "flowers":
        return ["--data", get_manifest("flowers"), "--budget", write_flowers_budget()]
    manifests = {
        "wcebleedgen": get_manifest("wcebleedgen"),
        "gastrovision": get_manifest("gastrovision").with_name("classes22.csv"),
        "gastrovision_organs": get_manifest("gastrovision"),
    }
    return ["--budget", "capsule_1M", "--data", manifests[name]]


def run_search(name, seed, *options) -> tuple[Run, dict]:
    """Return the search on the data set `name` with `seed` and further `options`, and its time and memory."""
    run_name = "".join([f"search/{name}-{seed}", *options])
    return load_or_run(run_name, "search", *get_search_options(name), *options, "--seed", seed)


def choose_within(front: Front, candidates, latency_ms):
    """Return the candidate that `--pick best` would take from those within `latency_ms`, or None."""
    eligible = [candidate for candidate in candidates if candidate.cost.inference_ms <= latency_ms]
    if not eligible:
        return None
    indices = find_validation_front(eligible, [candidate.cost.inference_ms for candidate in eligible])
    return pick_candidate(front.model_copy(update={"front": [eligible[index] for index in indices]}))


def compute_hypervolume(front: Front, candidates, split):
    """Return the score on `split` of validation's choice, averaged over limits that are uniform in log latency.

    The limits run from the cheapest unpruned network to the budget's limit, so points below that range add nothing.
    """
    min_ms = front.scaling_baselines[0].cost.inference_ms
    max_ms = front.budget.max_latency_ms
    latencies = [candidate.cost.inference_ms for candidate in candidates]
    limits = sorted({min_ms, max_ms, *(latency_ms for latency_ms in latencies if latency_ms > min_ms)})
    areas = [
        getattr(choice, split).score * log(upper / lower)
        for lower, upper in pairwise(limits)
        if (choice := choose_within(front, candidates, lower))
    ]
    return sum(areas) / log(max_ms / min_ms)


def compute_rank_correlations(run: Run, front: Front):
    """Return Kendall's tau between searched finalists' validation scores and what could predict them."""
    trials = {trial.id: trial for trial in TrialLog(run.path).read_trials()}
    finalists = [candidate for candidate in front.candidates if candidate.id in trials]
    final_scores = np.array([finalist.validation.score for finalist in finalists])
    trial_scores = np.array([trials[finalist.id].score for finalist in finalists])
    log_latencies = np.log([finalist.cost.inference_ms for finalist in finalists])

    def subtract_latency_trend(scores):
        return scores - np.polyval(np.polyfit(log_latencies, scores, 2), log_latencies)

    return {
        "tau of trials": kendalltau(trial_scores, final_scores).statistic,
        "tau of latency": kendalltau(log_latencies, final_scores).statistic,
        "tau at equal latency": kendalltau(*map(subtract_latency_trend, (trial_scores, final_scores))).statistic,
    }


def compute_ablations(front: Front):
    """Return the validation hypervolume that is lost without some of the trained networks."""
    candidates = sorted(front.candidates, key=lambda candidate: candidate.cost.inference_ms)
    searched = [candidate for candidate in candidates if not candidate.unpruned]
    subsets = {
        "loss with half the finalists": [searched[start::2] + front.scaling_baselines for start in (0, 1)],
        "loss without over 128 px": [
            [candidate for candidate in candidates if candidate.architecture.resolution <= 128]
        ],
    }
    full_hypervolume = compute_hypervolume(front, candidates, "validation")
    return {
        name: full_hypervolume - np.mean([compute_hypervolume(front, subset, "validation") for subset in alternatives])
        for name, alternatives in subsets.items()
    }


def get_test_metric(candidate, metric):
    if metric == "score":
        return candidate.test.score
    [task] = candidate.test.tasks.values()
    return getattr(task, metric)


def measure_run(name, seed, options):
    """Return one column of the table."""
    run, usage = run_search(name, seed, *options)
    front = run.read_front()
    metrics = {}
    for target in TARGETS.get(name, [Target("score", 0)]):
        choice = choose_within(front, front.front, target.latency_ms)
        label = f"{target.metric} within {target.latency_ms} ms" if target.latency_ms < inf else f"best {target.metric}"
        metrics[f"{label} (target {target.minimum})"] = get_test_metric(choice, target.metric)
        metrics[f"{label}: ms"] = choice.cost.inference_ms
    factors = compute_cost_factors(front).values()
    int8_losses = [point.test.float_score - point.test.score for point in front.front]
    metrics |= {
        "hypervolume": compute_hypervolume(front, front.front, "test"),
        "hypervolume of the scaling curve": compute_hypervolume(front, front.scaling_baselines, "test"),
        "hypervolume on validation": compute_hypervolume(front, front.front, "validation"),
        "times cheaper than the curve": geometric_mean(factors) if factors else np.nan,
        "mean loss to int8": np.mean(int8_losses),
        "worst loss to int8": max(int8_losses),
    }
    return metrics | compute_rank_correlations(run, front) | compute_ablations(front) | usage


def print_searches(name, seed_count=1, *options):
    table = pd.DataFrame({f"seed {seed}": measure_run(name, seed, options) for seed in range(seed_count)})
    print(table.assign(mean=table.mean(axis=1)).round(3).to_string(), flush=True)


PARTS = {
    "flowers": partial(print_searches, "flowers", 3),
    "gastrovision": partial(print_searches, "gastrovision"),
    "gastrovision_organs": partial(print_searches, "gastrovision_organs"),
    "wcebleedgen": partial(print_searches, "wcebleedgen"),
    "simulated": partial(print_searches, "simulated"),
    "teacher": partial(print_searches, "flowers", 1, "--teacher=imagenet"),
}
