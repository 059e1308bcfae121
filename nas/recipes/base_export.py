"""The export that `nas train EXPORT` fine-tunes: its budget, split and weights, and the comparison with it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from nas.cost.budget import Budget
from nas.data.frames import Frames, get_label_column
from nas.data.names import format_names
from nas.data.options import DataOptions
from nas.errors import UserError
from nas.experiment.config import TrainConfig, read_stored_settings
from nas.experiment.dataset import read_base_split
from nas.experiment.experiment import Experiment
from nas.experiment.rivals import load_external_model, score_external_model
from nas.files import compute_digest
from nas.messages import Message
from nas.model.layers import crop_to_shape
from nas.model.network import Network
from nas.model.storage import load_network
from nas.run.outputs import Logits
from nas.run.records import (
    BASE_EXPORT_ID,
    SPLIT_FILE,
    Candidate,
    ExportManifest,
    Front,
    ScoreDelta,
    read_export_manifest,
)
from nas.run.settings import LossSettings, Recipe
from nas.scoring.intervals import compare
from nas.scoring.labels import Labels
from nas.scoring.records import Evaluation
from nas.settings import list_built_in_names, normalise_name
from nas.space.architecture import Architecture, load_architecture, round_channels
from nas.space.lowering import lower
from nas.task import UNKNOWN, Task
from nas.temporal.capsule import Capsule

_ARCHITECTURE_FILE = "architecture.yaml"
_WEIGHTS_FILE = "model.safetensors"
_HEAD_PREFIX = "layers.task"
_OUTPUT_LAYERS = ("classifier", "from_statistics")  # of a head; their tensors have a row per class

_NO_EARLIER_PATIENTS = Message(
    "no_earlier_patients",
    "This data has none of the export's training patients, so the network may forget what it learned from them.",
)
_SPLIT_TRUSTED = Message(
    "export_split_trusted",
    "The export does not record its split, so the data's split is trusted: the scores are valid only if the previous "
    "network was trained on none of these validation and test patients.",
)
_SPLIT_PARTIAL = Message(
    "export_split_partial",
    "The export records only its training patients. Its validation patients may now be test patients, which would "
    "bias the scores of both networks slightly upwards.",
)
_SPLIT_UNKNOWN = Message(
    "export_split_unknown",
    "The export does not record its split, so it may have been trained on any of these patients. Its weights are "
    "not used: its architecture is trained again. To fine-tune them, specify a `split` for every frame, with all of "
    "the export's training patients in `train`.",
)


@dataclass(frozen=True, eq=False)
class BaseExport:
    """An export whose files match their digests.

    Attributes:
        path: The export directory.
        manifest: Its `export.json`.
        architecture: Its network.
        trained_mask: Which of the new frames belong to its training patients. None if that is unknown.
        warnings: How its split and tasks differ from those of the new data.
    """

    path: Path
    manifest: ExportManifest
    architecture: Architecture
    trained_mask: np.ndarray | None = None
    warnings: tuple[Message, ...] = ()

    @classmethod
    def read_directory(cls, path: Path) -> Self:
        """Return the export at `path`. Raise `UserError` if it is float-only, or a file is missing or modified."""
        manifest = read_export_manifest(path)
        if not manifest.int8:
            raise UserError(f"{path}: a FuseCaps export holds no weights to fine-tune; train its recipe again")
        names = [_ARCHITECTURE_FILE, _WEIGHTS_FILE]
        if SPLIT_FILE in manifest.files:
            names.append(SPLIT_FILE)
        for name in names:
            if not (path / name).is_file() or compute_digest((path / name).read_bytes()) != manifest.files[name]:
                raise UserError(f"{path / name}: it is missing, or has changed since the export; export again")
        return cls(path, manifest, load_architecture(path / _ARCHITECTURE_FILE))

    @property
    def recorded_name(self) -> str:
        """Its name in a run's settings: the digest of its weights, as its path may change or be private."""
        return f"export {self.manifest.files[_WEIGHTS_FILE][:16]}"

    def select_budget(self, config: TrainConfig) -> tuple[Budget, Capsule | None]:
        """Return the export's budget and capsule model, or the budget that `config` names and None.

        Raises:
            UserError: That budget's sensor has another channel count, or the export lacks its custom capsule model.
        """
        export_budget = self.manifest.budget
        if config.budget:
            budget = config.load_budget()
            if budget.channels != export_budget.channels:
                colour = "grey" if export_budget.channels == 1 else "colour"
                raise UserError(
                    f"--budget {config.budget}: the export takes {colour} frames, and this budget's sensor does not "
                    "produce them; omit the option"
                )
            return budget, None
        if not self.manifest.capsule and export_budget.capsule not in list_built_in_names("capsule"):
            raise UserError(
                f"{self.path}: it names the capsule {export_budget.capsule} but does not hold it; pass its --budget"
            )
        return export_budget, self.manifest.capsule

    def is_fine_tuned(self, config: TrainConfig) -> bool:
        """Return whether training starts from its weights: its split is known, and `config` names no other weights."""
        return self.trained_mask is not None and not config.weights

    def create_recipe(self, config: TrainConfig, tasks: Sequence[Task]) -> Recipe:
        """Return a recipe for `tasks` with the export's architecture, augmentation and loss.

        If each task has a separate hidden layer, the width per task is preserved. Focal exponents of other tasks are
        dropped. The learning rate is that of the run that `config` resumes, or else the default for ImageNet weights:
        a lower one leaves the network fitted to its earlier patients.
        """
        old_tasks = self.manifest.tasks
        head = self.architecture.head
        if head.width and not head.shared and len(tasks) != len(old_tasks):
            task_width = head.width if len(old_tasks) == 1 else round_channels(head.width / len(old_tasks))
            head = head.model_copy(update={"width": task_width * len(tasks)})
        loss = self.manifest.loss or LossSettings()
        task_names = {task.name for task in tasks} | {task.column for task in tasks}
        focal = {name: exponent for name, exponent in loss.focal.items() if name in task_names}
        recipe = Recipe(
            architecture=self.architecture.model_copy(update={"head": head}),
            augment=self.manifest.augment,
            loss=loss.model_copy(update={"focal": focal}),
        )
        stored = read_stored_settings(config)
        return recipe.apply_overrides(learning_rate=stored.recipe.learning_rate) if stored else recipe

    def match_frames(self, config: TrainConfig, frames: Frames) -> Self:
        """Return a copy with the `trained_mask` and `warnings` for `frames`, which were read with `config`.

        `trained_mask` stays None if the export's split is unknown.

        Raises:
            UserError: `frames` lack one of the export's tasks that `config` does not ignore, or all of them.
        """
        task_warnings = list(self._compare_tasks(frames.tasks, config.options))
        budget, _ = self.select_budget(config)
        split = read_base_split(config, budget)
        if not split:
            return replace(self, warnings=(_SPLIT_UNKNOWN, *task_warnings))
        trained_mask = split.find_trained_patients(frames)
        split_warnings = []
        if SPLIT_FILE not in self.manifest.files:
            split_warnings.append(_SPLIT_TRUSTED)
        elif not split.has_held_out_images:
            split_warnings.append(_SPLIT_PARTIAL)
        if not trained_mask.any():
            split_warnings.append(_NO_EARLIER_PATIENTS)
        return replace(self, trained_mask=trained_mask, warnings=(*split_warnings, *task_warnings))

    def _compare_tasks(self, tasks: Sequence[Task], options: DataOptions) -> Iterator[Message]:
        """Yield a warning for each task, or set of a task's classes, that `tasks` add to the export's or remove.

        Raises:
            UserError: `tasks` have none of the export's tasks, or lack one that `options` do not ignore and whose
                column no other task reads.
        """
        unmatched = {task.name: task for task in self.manifest.tasks}
        for task in tasks:
            old_task = unmatched.pop(task.name, None)
            if old_task is None:
                yield Message("task_added", f"The {task.name} task is new, and gets a new head.", subject=task.name)
                continue
            if added := [name for name in task.classes if name not in old_task.classes]:
                yield Message(
                    "classes_added", f"New to the {task.name} task: {format_names(added)}.", subject=task.name
                )
            if removed := [name for name in old_task.classes if name not in task.classes]:
                text = f"The data has no {format_names(removed)}, so the {task.name} task no longer predicts that."
                yield Message("classes_removed", text, subject=task.name)
        columns = {task.column for task in tasks}
        for task in unmatched.values():
            is_ignored = {task.column, normalise_name(task.name)} & set(options.ignore_tasks)
            if not is_ignored and task.column not in columns:
                raise UserError(
                    f"the export has the task {task.column}, of which the data has under two classes; "
                    f"add those labels, or pass --ignore-task {task.column} to drop it"
                )
            yield Message("task_removed", f"The {task.name} task is dropped.", subject=task.name)
        if len(unmatched) == len(self.manifest.tasks):
            raise UserError(f"the data has none of the export's tasks; train {self.path / _ARCHITECTURE_FILE} instead")

    @torch.no_grad()
    def transfer_weights(self, architecture: Architecture, tasks: Sequence[Task]) -> dict[str, Tensor]:
        """Return the export's weights as a state dictionary for `architecture` with heads for `tasks`.

        Heads and their rows are matched by task and class name. A new task's head is randomly initialised. A new class
        starts as the mean of the old ones, so that it is never the prediction until it has been trained.
        """
        old_tasks = self.manifest.tasks
        old_state = load_network(self.path / _WEIGHTS_FILE, lower(self.architecture, old_tasks)).state_dict()
        torch.manual_seed(0)
        state = Network(lower(architecture, tasks)).state_dict()
        old_indices = {task.name: index for index, task in enumerate(old_tasks)}
        for key, tensor in state.items():
            if not key.startswith(_HEAD_PREFIX):
                # Only quantisation ranges change shape with the heads, and training measures those again.
                if old_state[key].shape == tensor.shape:
                    tensor.copy_(old_state[key])
                continue
            task_index, _, layer = key.removeprefix(_HEAD_PREFIX).partition("_")
            task = tasks[int(task_index)]
            if (old_index := old_indices.get(task.name)) is None:
                continue
            source = old_state[f"{_HEAD_PREFIX}{old_index}_{layer}"]
            if layer.startswith(_OUTPUT_LAYERS):
                rows_by_class = dict(zip(old_tasks[old_index].classes, source, strict=True))
                source = torch.stack([rows_by_class.get(name, source.mean(0)) for name in task.classes])
            common_shape = tuple(map(min, tensor.shape, source.shape, strict=True))
            crop_to_shape(tensor, common_shape).copy_(crop_to_shape(source, common_shape))
        return state


def add_score_delta(experiment: Experiment, base_export: BaseExport, front: Front) -> Front:
    """Score `base_export` on the held-out frames of `experiment`, on the tasks that both networks have.

    Returns:
        A copy of `front` that has `base_export` first among its rivals, and the score differences from it.
    """
    dataset = experiment.dataset
    (retrained,) = front.front
    base_tasks = base_export.manifest.tasks
    base_task_names = {task.name for task in base_tasks}
    tasks = tuple(task for task in front.tasks if task.name in base_task_names)
    scorer = replace(dataset.scorer, objective=replace(dataset.scorer.objective, tasks=tasks))
    logits = Logits.read_file(experiment.run.get_logits_path(retrained.id))
    validation, folds = dataset.get_validation_frames()
    validation = replace(validation, tasks=tasks)
    test = replace(dataset.test, tasks=tasks)
    base_model = load_external_model(base_export.path, test)

    def score_both_networks(frames: Frames) -> tuple[Candidate, Evaluation]:
        """Return the export's candidate with `frames` as its test split, and the retrained network's evaluation.

        `frames` must be the test frames in their order, since stored logits are used; only their labels may differ.
        """
        candidate = score_external_model(
            base_model,
            validation,
            frames,
            dataset.budget,
            scorer,
            network_id=BASE_EXPORT_ID,
            progress=experiment.progress,
        )
        assert logits.test
        return candidate, scorer.evaluate(Labels.from_frames(frames), logits.test, None, retrained.operating)

    base, retrained_test = score_both_networks(test)
    # Per-task differences use only the classes that both networks have.
    shared_test = _unlabel_new_classes(test, base_tasks)
    has_new_classes = shared_test is not test
    base_shared, retrained_shared = score_both_networks(shared_test) if has_new_classes else (base, retrained_test)
    assert base.test and base_shared.test
    task_differences = {
        name: difference
        for name in retrained_shared.tasks
        if (difference := compare(_restrict_to_task(retrained_shared, name), _restrict_to_task(base_shared.test, name)))
    }
    label = "the previous network"
    retrained_validation = retrained.validation
    if tasks != front.tasks:
        label += ", on its own tasks alone"
        _, retrained_validation = scorer.fit(Labels.from_frames(validation, folds), logits.validation, retrained.cost)
    delta = ScoreDelta(
        validation=compare(retrained_validation, base.validation),
        test=compare(retrained_test, base.test),
        tasks=task_differences,
        new_classes=has_new_classes,
        optimistically_biased=base_export.trained_mask is None,
    )
    rivals = [
        base.model_copy(update={"label": label}),
        *(rival for rival in front.rivals if rival.id != BASE_EXPORT_ID),
    ]
    return front.model_copy(update={"gain": delta, "rivals": rivals})


def _unlabel_new_classes(frames: Frames, base_tasks: Sequence[Task]) -> Frames:
    """Return `frames` with UNKNOWN for each label whose class `base_tasks` lack; `frames` itself if there is none."""
    base_classes = {task.name: task.classes for task in base_tasks}
    columns = {}
    for task in frames.tasks:
        targets = frames.labels(task.name)
        new_indices = [index for index, name in enumerate(task.classes) if name not in base_classes[task.name]]
        if (is_new := np.isin(targets, new_indices)).any():
            columns[get_label_column(task.name)] = np.where(is_new, UNKNOWN, targets)
    return replace(frames, table=frames.table.assign(**columns)) if columns else frames


def _restrict_to_task(evaluation: Evaluation, task_name: str) -> Evaluation:
    """Return `evaluation` with the score and counts that it would have if `task_name` were its only task."""
    counts = evaluation.counts
    assert counts
    counts = counts.model_copy(update={"tasks": {task_name: counts.tasks[task_name]}, "weights": {task_name: 1}})
    return evaluation.model_copy(update={"score": evaluation.tasks[task_name].score, "counts": counts})
