"""How well validation results predict test results.

`ranks` compares how one fold and four rank the finalists on WCEBleedGen. `sensitivity` counts how often a required
sensitivity holds on test, over random splits that each train a network.
"""

import sys
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.stats import kendalltau

from benchmarks.search import run_search
from benchmarks.support.harness import RESULTS_DIRECTORY, create_process_pool, get_manifest, load_or_compute
from nas.data.disk_cache import get_cache_directory
from nas.data.simulator import simulate
from nas.experiment.config import SearchConfig, TrainConfig
from nas.experiment.finalists import load_finalist
from nas.files import write_atomic
from nas.inference.predictor import predict_frames
from nas.progress import SILENT
from nas.recipes.train import train_recipe
from nas.run.outputs import HeldOutLabels, Logits
from nas.run.pareto import pick_candidate
from nas.scoring.labels import Labels
from nas.scoring.records import OperatingPoint
from nas.scoring.scorer import Scorer
from nas.scoring.thresholds import compute_margins, find_sensitivity_threshold
from nas.search.preparation import create_search_experiment

SPLIT_COUNT = 20
REQUIRED_SENSITIVITIES = (0.8, 0.9, 0.95)
RANKING_COLUMNS = ("latency", "one fold, score", "one fold, log loss", "four folds, score", "four folds, log loss")


def compare_rankings():
    """Return how validation ranks the finalists on WCEBleedGen. Unlike a search, this tests every finalist."""
    run, _ = run_search("wcebleedgen", 0, "--folds=4")
    front = run.read_front()
    manifest = get_manifest("wcebleedgen")
    experiment = create_search_experiment(SearchConfig(data=[manifest], out=run.path, cpu=True), SILENT)
    dataset = experiment.dataset
    scorer = dataset.scorer
    networks = [*front.front, *front.finalists]
    finalists = [load_finalist(experiment, network.id, network.architecture) for network in networks]
    test_logits = predict_frames([finalist.load_predictor() for finalist in finalists], dataset.test)
    _, frame_folds = dataset.get_validation_frames()
    test_labels = Labels.from_frames(dataset.test)
    rows = {}
    for network, logits in zip(networks, test_logits, strict=True):
        validation_logits = Logits.read_file(experiment.run.get_logits_path(network.id)).validation
        first_fold_logits = {task: values[frame_folds == 0] for task, values in validation_logits.items()}
        _, first_fold = scorer.fit(Labels.from_frames(dataset.fold.validation), first_fold_logits)
        test = scorer.evaluate(test_labels, logits, None, network.operating)
        rows[network.id] = {
            "latency": network.cost.latency_ms,
            "one fold, score": first_fold.score,
            "one fold, log loss": -first_fold.log_loss,
            "four folds, score": network.validation.score,
            "four folds, log loss": -network.validation.log_loss,
            "test score": test.score,
            "test AUROC": test.tasks["anomaly"].auroc,
        }
    table = pd.DataFrame(rows).T
    print(table.round(3).to_string(), file=sys.stderr)
    correlations = {}
    for column in RANKING_COLUMNS:
        correlations[column] = [
            round(kendalltau(table[column], table[target]).statistic, 2) for target in ("test score", "test AUROC")
        ]
    return {
        "finalists": len(table),
        "tau": correlations,
        "best pick, best finalist": [table["test score"][pick_candidate(front).id], table["test score"].max()],
    }


def write_random_split(name, seed, path):
    """Write to `path` a manifest of the data set `name` with a random split of studies, stratified by anomaly."""
    if name == "wcebleedgen":
        source = get_manifest("wcebleedgen")
        study_counts = {"test": 6, "val": 4}
    else:
        source = simulate(get_cache_directory())
        study_counts = {"test": 12, "val": 12}
    table = pd.read_csv(source)
    rng = np.random.default_rng(seed)
    study_labels = table.groupby("study")["anomaly"].max()
    study_splits = {}
    for _, stratum in study_labels.groupby(study_labels):
        splits = []
        for split, study_count in study_counts.items():
            splits += [split] * round(study_count * len(stratum) / len(study_labels))
        splits += ["train"] * len(stratum)
        study_splits.update(zip(rng.permutation(stratum.index), splits, strict=False))
    table = table.assign(path=f"{source.parent}/" + table["path"], split=table["study"].map(study_splits))
    write_atomic(path, table.to_csv(index=False))


def evaluate_split(name, seed):
    """Return whether test meets each required sensitivity, and its specificity, with and without the safety margin."""
    directory = RESULTS_DIRECTORY / "validation" / f"{name}-{seed}"
    manifest = directory / "manifest.csv"
    write_random_split(name, seed, manifest)
    config = TrainConfig(
        recipe="mobilenetv3_minimal",
        data=[manifest],
        out=directory / "run",
        resolution=48,
        steps=600,
        augment="capsule",
        seed=seed,
        cpu=True,
    )
    front = train_recipe(config)
    labels = HeldOutLabels.read_file(config.run.labels_path)
    logits = Logits.read_file(config.run.get_logits_path(config.network_id))
    scorer = Scorer.from_budget(front.tasks, front.budget, ordered=False)
    validation = labels.validation
    positive_mask = (validation.targets["anomaly"] == 1) & (validation.frame_folds == 0)
    positive_margins = compute_margins(logits.validation["anomaly"][positive_mask])
    rows = []
    for required in REQUIRED_SENSITIVITIES:
        threshold = find_sensitivity_threshold(
            positive_margins, validation.weight[positive_mask], validation.study[positive_mask], required
        )
        with_margin, _ = replace(scorer, min_sensitivity=required).fit(validation, logits.validation)
        for rule, operating in (("margin", with_margin), ("none", OperatingPoint(anomaly_threshold=threshold))):
            result = scorer.evaluate(labels.test, logits.test, None, operating).tasks["anomaly"]
            is_met = result.sensitivity >= required
            rows.append(
                {"data": name, "required": required, "rule": rule, "met": is_met, "specificity": result.specificity}
            )
    return rows


def load_or_evaluate_split(name, seed):
    return load_or_compute(f"validation/{name}-{seed}", lambda: evaluate_split(name, seed))


def measure_sensitivity():
    with create_process_pool() as pool:
        futures = [
            pool.submit(load_or_evaluate_split, name, seed)
            for name in ("wcebleedgen", "simulated")
            for seed in range(SPLIT_COUNT)
        ]
        table = pd.concat(pd.DataFrame(future.result()) for future in futures)
    return table.groupby(["data", "required", "rule"]).mean().round(3).reset_index().to_dict("records")


PARTS = {"ranks": compare_rankings, "sensitivity": measure_sensitivity}
