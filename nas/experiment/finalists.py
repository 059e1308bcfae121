"""Building a `Front` from trained networks: validate the exported files, select the front, then test it once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from nas.cost.cost import estimate_layer_costs
from nas.data.frames import Frames
from nas.errors import UserError
from nas.experiment.experiment import Experiment
from nas.export.onnx import to_onnx
from nas.inference.loading import create_predictor
from nas.inference.onnx import OnnxModel
from nas.inference.predictor import Predictor, predict_frames
from nas.messages import Message
from nas.model.storage import load_network
from nas.progress import Progress
from nas.run.outputs import HeldOutLabels, Logits
from nas.run.pareto import select_front
from nas.run.recommendation import with_budget_status
from nas.run.records import (
    FINE_TUNING_BASELINE_ID,
    INT8_ONNX_FILE,
    ONNX_FILE,
    TFLITE_FILE,
    Candidate,
    CostedNetwork,
    EvaluationPass,
    Front,
    compute_weights_digest,
)
from nas.scoring.labels import Labels
from nas.scoring.predictions import Outputs
from nas.space.architecture import Architecture
from nas.space.graph import Graph
from nas.space.lowering import lower
from nas.tflite.interpreter import TfliteModel
from nas.tflite.reader import parse_tflite
from nas.tflite.writer import to_tflite


@dataclass(frozen=True)
class Finalist:
    """A trained network that is ready to be scored. Its predictors are loaded only when they are needed.

    Attributes:
        network: Its id, architecture and cost.
        load_predictor: Loads the network that is exported.
        load_float_predictor: Loads the float version, if the exported network is int8.
        fold_loaders: For each fold, loads a network that has not trained on that fold.
        is_reference: Whether it is reported for comparison only, and is never on the front.
        load_int8_onnx_predictor: Loads the QDQ form, if the exported network is int8.
    """

    network: CostedNetwork
    load_predictor: Callable[[], Predictor]
    load_float_predictor: Callable[[], Predictor] | None
    fold_loaders: Sequence[Callable[[], Predictor]]
    is_reference: bool = False
    load_int8_onnx_predictor: Callable[[], Predictor] | None = None

    @property
    def id(self) -> str:
        """The network's id."""
        return self.network.id


def load_stored_predictor(experiment: Experiment, graph: Graph, path: Path, file: str = TFLITE_FILE) -> Predictor:
    """Return a predictor, for the frames of `experiment`, of the network with this `graph` and the weights at `path`.

    It runs the `file` that an export would write: `TFLITE_FILE`, `ONNX_FILE` or `INT8_ONNX_FILE`.
    """
    tasks = experiment.settings.tasks
    network = load_network(path, graph)
    quantised = (network.to_float_network() if file == ONNX_FILE else network).to_quantised_model()
    model: TfliteModel | OnnxModel
    if file == TFLITE_FILE:
        model = TfliteModel(to_tflite(quantised, experiment.settings.budget.target.rounding))
    else:
        model = OnnxModel(to_onnx(quantised, tasks, quantised=file == INT8_ONNX_FILE))
    return create_predictor(model, tasks, experiment.dataset.frames.sensor, experiment.dataset.frames.framing)


def load_finalist(
    experiment: Experiment,
    network_id: str,
    architecture: Architecture,
    *,
    label: str = "",
    reference: bool = False,
    unpruned: bool = False,
) -> Finalist:
    """Return a stored network as a finalist that runs the `.tflite` and `.onnx` files that an export would write.

    Args:
        experiment: The experiment whose run directory holds the weights.
        network_id: The id under which they are stored.
        architecture: The network's architecture.
        label: Its description in reports.
        reference: Whether it is excluded from the front.
        unpruned: Whether it is a scaling baseline.
    """
    run = experiment.run
    tasks = experiment.settings.tasks
    budget = experiment.settings.budget
    graph = lower(architecture, tasks)
    weights_path = run.weights(network_id)
    tflite_file = None
    if budget.target.npu:  # its cost is derived from the file
        tflite_file = parse_tflite(to_tflite(load_network(weights_path, graph).to_quantised_model()))
    cost = budget.estimate_deployed_cost(graph, tasks, file=tflite_file)
    network = CostedNetwork(
        id=network_id,
        label=label,
        architecture=architecture,
        cost=cost,
        layers=estimate_layer_costs(graph, budget.target, file=tflite_file),
        over_budget=bool(budget.get_violations(cost)),
        unpruned=unpruned,
        step_fraction=experiment.read_step_fraction(network_id),
    )
    load_predictor = partial(load_stored_predictor, experiment, graph)
    fold_paths = [run.get_validation_weights_path(network_id) if experiment.dataset.development else weights_path]
    fold_paths += [run.weights(network_id, fold) for fold in range(1, experiment.settings.folds)]
    return Finalist(
        network,
        load_predictor=partial(load_predictor, weights_path),
        load_float_predictor=partial(load_predictor, weights_path, ONNX_FILE),
        load_int8_onnx_predictor=partial(load_predictor, weights_path, INT8_ONNX_FILE),
        fold_loaders=[partial(load_predictor, path) for path in fold_paths],
        is_reference=reference,
    )


def write_front(
    experiment: Experiment, finalists: Sequence[Finalist], *, warnings: Sequence[Message], trials: int = 0
) -> Front:
    """Select the front on validation studies, test it and the baselines, and write `front.json` and the logits.

    Args:
        experiment: The experiment. Scores that its run directory already holds are reused if they are up to date.
        finalists: The trained networks.
        warnings: The warnings to store in the front.
        trials: The number of finished trials, which is recorded with each pass over the test set.
    """
    run = experiment.run
    dataset = experiment.dataset
    scorer = dataset.scorer
    labels = HeldOutLabels(
        Labels.from_frames(*dataset.get_validation_frames()),
        Labels.from_frames(dataset.test),
        experiment.settings.fingerprint,
    )
    previous_front = run.read_front() if run.front_path.exists() else None
    candidates: dict[str, Candidate] = {}
    logits: dict[str, Logits] = {}
    for candidate, stored_logits in _read_reusable_scores(experiment, previous_front):
        candidates[candidate.id] = candidate
        logits[candidate.id] = stored_logits

    unvalidated = [finalist for finalist in finalists if finalist.id not in candidates]
    for finalist, outputs in zip(unvalidated, _predict_out_of_fold(unvalidated, experiment), strict=True):
        logits[finalist.id] = Logits(compute_weights_digest(run.weights(finalist.id)), labels.fingerprint, outputs)
        candidate = logits[finalist.id].score_network(finalist.network, scorer, labels)
        candidates[finalist.id] = with_budget_status(candidate, dataset.budget)
    eligible = [candidates[finalist.id] for finalist in finalists if not finalist.is_reference]
    compliant, requirement_warnings = select_compliant_candidates(eligible)
    front_ids, tie_warnings = select_front(compliant, dataset.budget.cost_axis)

    baseline_ids = [finalist.id for finalist in finalists if finalist.is_reference or finalist.network.unpruned]
    test_ids = {*front_ids, *baseline_ids, FINE_TUNING_BASELINE_ID}
    untested = [finalist for finalist in finalists if finalist.id in test_ids and not candidates[finalist.id].test]
    for finalist, (tflite, onnx, int8_onnx) in _predict_test_split(untested, dataset.test, experiment.progress):
        logits[finalist.id] = replace(logits[finalist.id], test=tflite, test_float=onnx, test_int8_onnx=int8_onnx)
        candidates[finalist.id] = logits[finalist.id].add_test_metrics(candidates[finalist.id], scorer, labels)
    test_passes = list(previous_front.test_passes) if previous_front else []
    if untested:
        test_passes.append(EvaluationPass(trials=trials, ids=tuple(finalist.id for finalist in untested)))

    front = Front(
        simulated=dataset.frames.simulated,
        budget=dataset.budget,
        tasks=dataset.frames.tasks,
        data=dataset.summary,
        warnings=(*warnings, *requirement_warnings, *tie_warnings),
        front=[candidates[network_id] for network_id in front_ids],
        finalists=[candidates[candidate.id] for candidate in eligible if candidate.id not in front_ids],
        references=[candidates[finalist.id] for finalist in finalists if finalist.is_reference],
        rivals=experiment.rivals or (previous_front.rivals if previous_front else []),
        baselines=scorer.evaluate_baselines(
            Labels.from_frames(dataset.frames.split("train")), labels.validation, labels.test
        ),
        test_passes=test_passes,
        provenance=experiment.settings.provenance,
    )
    labels.write_file(run.labels_path)
    for network_id in dict.fromkeys(finalist.id for finalist in (*unvalidated, *untested)):
        logits[network_id].write_file(run.get_logits_path(network_id))
    run.write_front(front)
    return front


def select_compliant_candidates(candidates: Sequence[Candidate]) -> tuple[list[Candidate], list[Message]]:
    """Return the `candidates` that may be on the front, and a warning if that is not all of them.

    They are those that meet every requirement on validation. If none does, they are those that meet
    `min_battery_hours`, which is a hard limit. If none does that, all are kept, to show how near they come.
    """
    missed = {candidate.id: {item.name for item in candidate.validation.shortfalls} for candidate in candidates}
    compliant = (
        [candidate for candidate in candidates if not missed[candidate.id]]
        or [candidate for candidate in candidates if "min_battery_hours" not in missed[candidate.id]]
        or list(candidates)
    )
    if len(compliant) == len(candidates):
        return compliant, []
    text = f"{len(candidates) - len(compliant)} of {len(candidates)} networks miss a requirement on validation"
    return compliant, [Message("requirements_exclude_networks", f"{text}, and are left off the front.")]


def _read_reusable_scores(experiment: Experiment, front: Front | None) -> Iterator[tuple[Candidate, Logits]]:
    """Yield each candidate of `front` with its stored logits, if those have the digests that its metrics record.

    The digests are of the weights and the frames. Unreadable logits are skipped, and a `front` of None yields nothing.
    """
    for candidate in front.candidates if front else ():
        with suppress(UserError):
            logits = Logits.read_file(experiment.run.get_logits_path(candidate.id))
            digests = candidate.digests
            if digests and (digests.weights, digests.frames) == (logits.weights_digest, logits.fingerprint):
                yield candidate, logits


def _predict_out_of_fold(finalists: Sequence[Finalist], experiment: Experiment) -> list[Outputs]:
    """Return each finalist's logits on the held-out frames, each from the network that has not trained on its fold.

    The list follows `finalists`. Each entry holds, by task name, an array (frames, classes) whose rows are in the order
    of `experiment.dataset.get_validation_frames()`.
    """
    frames, folds = experiment.dataset.get_validation_frames()
    fold_count = folds.max() + 1
    outputs_by_fold = []
    for fold in range(fold_count):
        predictors = [finalist.fold_loaders[fold]() for finalist in finalists]
        stage = f"Validating finalists, fold {fold + 1} of {fold_count}" if fold_count > 1 else "Validating finalists"
        fold_frames = frames.take(folds == fold)
        outputs_by_fold.append(predict_frames(predictors, fold_frames, progress=experiment.progress, stage=stage))
    frame_order = np.argsort(np.argsort(folds, kind="stable"))

    def merge_folds(fold_outputs: Sequence[Outputs]) -> Outputs:
        """Concatenate one finalist's `fold_outputs`, one per fold, and restore the order of `frames`.

        Each entry and the result hold logits of shape (frames, classes), by task name.
        """
        return {
            task: np.concatenate([outputs[task] for outputs in fold_outputs])[frame_order] for task in fold_outputs[0]
        }

    return [merge_folds(fold_outputs) for fold_outputs in zip(*outputs_by_fold, strict=True)]


def _predict_test_split(
    finalists: Sequence[Finalist], frames: Frames, progress: Progress
) -> Iterator[tuple[Finalist, list[Outputs | None]]]:
    """Yield each of `finalists` with the logits on `frames` of its deployed, float and QDQ forms; None if it lacks one.

    Logits are (frames, classes) by task name, in the order of `frames`. A TFLite file's are int8.
    """
    loaders_by_finalist = [
        (finalist.load_predictor, finalist.load_float_predictor, finalist.load_int8_onnx_predictor)
        for finalist in finalists
    ]
    predictors = [load() for loaders in loaders_by_finalist for load in loaders if load]
    outputs = iter(predict_frames(predictors, frames, progress=progress, stage="Testing"))
    for finalist, loaders in zip(finalists, loaders_by_finalist, strict=True):
        yield finalist, [next(outputs) if load else None for load in loaders]
