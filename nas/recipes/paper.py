"""The multi-task paper's experiment: its five recipes, scored as in its Tables 2 and 3."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from nas.data.frames import Frames
from nas.experiment.config import RunConfig, TrainConfig
from nas.experiment.dataset import read_frames
from nas.experiment.experiment import Experiment
from nas.experiment.finalists import load_stored_predictor
from nas.files import check_output_directory
from nas.inference.predictor import predict_frames
from nas.messages import Message
from nas.progress import SILENT, Progress
from nas.recipes.setup import create_recipe_experiment, resolve_data_options
from nas.recipes.train import run_training
from nas.run.records import ONNX_FILE
from nas.run.settings import RecipeTraining
from nas.scoring.labels import Labels
from nas.scoring.metrics import compute_pooled_metrics
from nas.scoring.predictions import Outputs, predict_majority_class
from nas.space.graph import Graph
from nas.space.lowering import lower
from nas.tables import write_table
from nas.task import ANOMALY, ORGAN, Task
from nas.temporal.decoder import decode_viterbi, fit_hmm_emissions

PAPER_RECIPES = ("paper_dwa_focal", "paper_dwa", "paper_uncertainty", "paper_anomaly", "paper_organ")
_TABLE_FILE = "tables.csv"
_TABLE_NUMBERS = {ORGAN: 2, ANOMALY: 3}
# Accuracy and F1 on Galar's test studies as the paper prints them, by recipe, task and whether the HMM was used.
_PUBLISHED_METRICS = {
    ("paper_organ", ORGAN, False): (0.8505, 0.6055),
    ("paper_uncertainty", ORGAN, False): (0.8096, 0.4930),
    ("paper_dwa", ORGAN, False): (0.8622, 0.6153),
    ("paper_dwa_focal", ORGAN, False): (0.8777, 0.6512),
    ("paper_uncertainty", ORGAN, True): (0.9048, 0.6622),
    ("paper_dwa", ORGAN, True): (0.9348, 0.9102),
    ("paper_dwa_focal", ORGAN, True): (0.9363, 0.9241),
    ("paper_anomaly", ANOMALY, False): (0.8491, 0.5334),
    ("paper_uncertainty", ANOMALY, False): (0.8369, 0.5294),
    ("paper_dwa", ANOMALY, False): (0.8770, 0.5438),
    ("paper_dwa_focal", ANOMALY, False): (0.8748, 0.5324),
}


@dataclass(frozen=True)
class PaperTables:
    """The results of `nas paper`.

    Attributes:
        rows: The rows of both tables. Metrics are fractions, pooled over the test frames.
        simulated: Whether the data is simulated.
        warnings: The warnings of all the runs, including their deviations from the paper.
        path: The CSV file that holds `rows`.
        runs: The run directory of each recipe.
    """

    rows: pd.DataFrame
    simulated: bool
    warnings: tuple[Message, ...]
    path: Path
    runs: tuple[Path, ...]


def run_paper(request: RunConfig, *, progress: Progress = SILENT) -> PaperTables:
    """Train each of the paper's recipes in a subdirectory of `request.run.path`, and write `tables.csv` there.

    Args:
        request: The options of `nas train`. Its `recipe` only names the default directory.
        progress: Receives progress and warnings.

    Returns:
        The tables. Recipes that are already trained are not trained again.

    Raises:
        UserError: An option or the data is invalid, or the directory holds other files.
    """
    output_directory = request.run.path
    check_output_directory(output_directory, markers=PAPER_RECIPES)
    config = resolve_data_options(TrainConfig.from_options(vars(request) | {"recipe": PAPER_RECIPES[0]}))
    frames = read_frames(config, progress, config.load_budget())
    experiments = [
        create_recipe_experiment(replace(config, recipe=name, out=output_directory / name), frames, progress)
        for name in PAPER_RECIPES
    ]
    warnings = list(dict.fromkeys(warning for experiment in experiments for warning in experiment.settings.warnings))
    if not frames.ordered:
        warnings.append(Message("hmm_rows_missing", "The HMM's rows are missing: the studies have no frame order."))
    for warning in warnings:
        progress.report_warning(warning)
    for experiment in experiments:
        run_training(experiment, frames)
    rows = pd.DataFrame(_iterate_rows(experiments, progress))
    rows = rows.sort_values(["table", "hmm"], kind="stable", ignore_index=True)
    rows["simulated"] = frames.simulated
    write_table(rows, output_directory / _TABLE_FILE)
    run_directories = tuple(experiment.run.path for experiment in experiments)
    return PaperTables(rows, frames.simulated, tuple(warnings), output_directory / _TABLE_FILE, run_directories)


def _iterate_rows(experiments: list[Experiment[TrainConfig]], progress: Progress) -> Iterator[dict[str, object]]:
    """Yield the table rows of the trained `experiments`, scored on the test frames.

    The majority-class baseline of each task comes first, and then a row for each task of each float network, in reverse
    order of `experiments`. If the organ can be decoded, its row is followed by one after Viterbi decoding, with an HMM
    fitted to the network's predictions on the training sample.
    """
    dataset = experiments[0].dataset  # the first recipe has both tasks, so its frames serve all the recipes
    train_labels = Labels.from_frames(dataset.fold.train)
    unsampled_train_labels = Labels.from_frames(dataset.frames.split("train"))
    test_labels = Labels.from_frames(dataset.test)
    for task in dataset.frames.tasks:
        predictions = predict_majority_class(task, unsampled_train_labels, len(test_labels)).class_indices
        row = {"table": _TABLE_NUMBERS[task.name], "model": "Constant answer", "hmm": False}
        yield row | _compute_metrics(task, test_labels, predictions)
    decoded_experiments = [experiment for experiment in experiments if experiment.dataset.scorer.decoded_task]
    train_logits = _predict_float_logits(decoded_experiments, dataset.fold.train, "Emissions of the HMM", progress)
    test_logits = _predict_float_logits(experiments, dataset.test, "Testing the float networks", progress)
    for experiment in reversed(experiments):
        recipe = experiment.settings.recipe
        graph = _lower_network(experiment)
        for task in experiment.settings.tasks:
            predictions = test_logits[recipe.id][task.name].argmax(1)
            yield _build_row(recipe, graph, task, _compute_metrics(task, test_labels, predictions), hmm=False)
            if task.name == ORGAN and recipe.id in train_logits:
                hmm = fit_hmm_emissions(
                    train_logits[recipe.id][ORGAN].argmax(1), train_labels.targets[ORGAN], len(task.classes)
                )
                predictions = decode_viterbi(hmm, predictions, test_labels.study)
                yield _build_row(recipe, graph, task, _compute_metrics(task, test_labels, predictions), hmm=True)


def _lower_network(experiment: Experiment[TrainConfig]) -> Graph:
    """Return the graph of the recipe's architecture in `experiment`, with a head for each of its tasks."""
    assert experiment.settings.recipe.architecture
    return lower(experiment.settings.recipe.architecture, experiment.settings.tasks)


def _predict_float_logits(
    experiments: list[Experiment[TrainConfig]], frames: Frames, stage: str, progress: Progress
) -> dict[str, Outputs]:
    """Return the logits of each experiment's float network on `frames`, by recipe id and then by task name.

    Each array is (frames, classes), in the order of `frames`. `stage` labels the progress.
    """
    predictors = {}
    for experiment in experiments:
        recipe_id = experiment.settings.recipe.id
        path = experiment.run.weights(f"{recipe_id}.float")
        predictors[recipe_id] = load_stored_predictor(experiment, _lower_network(experiment), path, ONNX_FILE)
    outputs = predict_frames(list(predictors.values()), frames, progress=progress, stage=stage)
    return dict(zip(predictors, outputs, strict=True))


def _build_row(
    recipe: RecipeTraining, graph: Graph, task: Task, metrics: dict[str, object], *, hmm: bool
) -> dict[str, object]:
    """Return the table row of `recipe` on `task`: its `metrics`, the size of `graph`, and the paper's values or None.

    `hmm` is whether the predictions were decoded with the HMM.
    """
    published_accuracy, published_f1 = _PUBLISHED_METRICS.get((recipe.id, task.name, hmm), (None, None))
    return {
        "table": _TABLE_NUMBERS[task.name],
        "model": recipe.label,
        "hmm": hmm,
        **metrics,
        "params": graph.params,
        "macs": graph.macs,
        "published_accuracy": published_accuracy,
        "published_f1": published_f1,
    }


def _compute_metrics(task: Task, labels: Labels, predictions: np.ndarray) -> dict[str, object]:
    """Return the accuracy and macro F1, precision and recall of the class indices `predictions` for `task`.

    They are fractions, pooled over the labelled frames. All are None if `labels` have under two classes.

    `predictions` has the shape (frames,), in the order of `labels`.
    """
    targets = labels.targets[task.name]
    class_count = len(np.unique(targets[targets >= 0]))
    metrics = compute_pooled_metrics(task.classes, targets, predictions) if class_count > 1 else None
    return {
        "accuracy": metrics and metrics.accuracy,
        "f1": metrics and metrics.macro_f1,
        "precision": metrics and metrics.macro_precision,
        "recall": metrics and metrics.macro_recall,
    }
