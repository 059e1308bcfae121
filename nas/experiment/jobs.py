"""Training jobs: what a worker does with one network. They are plain functions, which need no Ray."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil, prod
from pathlib import Path

import numpy as np
import torch
from torch import nn

from nas.messages import Message
from nas.model.network import Network, count_params_and_macs
from nas.model.storage import build_network, load_network, module_to_safetensors, read_tensors
from nas.model.teacher import TimmTeacher
from nas.run.records import RunSettings
from nas.run.settings import FuseCapsSettings, Recipe, RecipeTraining, get_default_steps
from nas.scoring.labels import Labels
from nas.scoring.predictions import Outputs, check_outputs
from nas.scoring.scorer import Scorer
from nas.space.architecture import Architecture
from nas.space.graph import Graph
from nas.space.lowering import lower
from nas.task import Task
from nas.training.batches import FrameDataset, LazyRowView
from nas.training.device import release_memory, retain_freed_memory, select_device
from nas.training.fitting import derive_network, fit_network
from nas.training.inference import compute_logits, quantise_logits, read_teacher_cache
from nas.training.loop import DivergedError, TrainingSchedule
from nas.training.losses import MultiTaskLoss
from nas.training.probe import RETRY_LEARNING_RATE_FACTOR, LinearProbeBaseline

# The large files of a job, by key: the three keys below, pixels such as `train96`, features such as `train_features`.
Files = Mapping[str, Path]
INITIAL_WEIGHTS_KEY = "start"  # the initial weights of a recipe, or of a search's parents
PRETRAINED_WEIGHTS_KEY = "pretrained"  # weights that were trained on none of the data, for the folds above 0
TEACHER_LOGITS_KEY = "bank"  # the teacher's cached logits

StepCallback = Callable[[int], None] | None

# A training on fewer frames may score below the linear probe for lack of steps, which a lower learning rate cannot fix.
MIN_CONVERGENCE_CHECK_FRAMES = 6400
_RECIPE_LABEL_SMOOTHING = 0.1  # a search has none: it lowered the accuracy of parents
# The steps of each fold above 0, as a fraction of the job's. A pruned network's steps do not include its parent's.
_FOLD_FRACTION = 1 / 8
_PRUNED_FOLD_FRACTION = 1 / 2
_MIN_FOLD_STEPS = 50
_MACS_PER_ACTIVATION = 40  # on a host, writing an activation takes about as long as this many MACs
_OVERHEAD_MACS = 1_500_000  # the time per frame that a step takes for any network, in MACs


@dataclass(frozen=True)
class TrainingContext:
    """The small, picklable inputs that all jobs of a run share.

    Attributes:
        settings: The run's settings.
        scorer: Scores a trial.
        train_labels: The class indices of the training sample, as (frames, tasks), with -1 for no label.
        validation_labels: The labels of the validation sample.
        pixel_rows: By file key, such as `train96`, each sampled frame's row in that pixel file, which runs share.
        fold_rows: For each fold above 0, its training rows among the concatenated training and validation samples.
        cpu: Whether to ignore GPUs.
        build_model: Builds a recipe's network if that is not an `Architecture`.
        trial_seconds: The time limit of one trial.
    """

    settings: RunSettings
    scorer: Scorer
    train_labels: np.ndarray
    validation_labels: Labels
    pixel_rows: Mapping[str, np.ndarray]
    fold_rows: tuple[np.ndarray, ...]
    cpu: bool
    build_model: Callable[[FrameDataset], nn.Module] | None = None
    trial_seconds: float | None = None

    @property
    def device(self) -> str:
        """The torch device on the calling machine: a cluster's workers may have GPUs although the driver has none."""
        return select_device(cpu=self.cpu)

    @property
    def follows_paper(self) -> bool:
        """Whether the run reproduces a paper, and so uses neither label smoothing nor retries."""
        return isinstance(self.settings.training, Recipe) and bool(self.settings.training.paper or self.build_model)

    @property
    def _is_balanced(self) -> bool:
        """Whether batches use class-balanced sampling: in a search, or in a recipe whose `sampling` is "search"."""
        return not isinstance(self.settings.training, Recipe) or self.settings.training.sampling == "search"

    @property
    def _validation_label_matrix(self) -> np.ndarray:
        """The class indices of the validation sample, as (frames, tasks), with -1 for no label."""
        return np.stack(list(self.validation_labels.targets.values()), axis=1)

    def create_loss(self) -> MultiTaskLoss:
        """Return a new instance of the run's loss, with label smoothing only for a recipe that follows no paper."""
        is_smoothed = isinstance(self.settings.training, Recipe) and not self.follows_paper
        smoothing = _RECIPE_LABEL_SMOOTHING if is_smoothed else 0
        return MultiTaskLoss(self.settings.tasks, self.settings.training.loss, smoothing=smoothing)

    def load_training_set(self, files: Files, *resolutions: int, use_distillation: bool = True) -> FrameDataset:
        """Return the training sample in `files` at `resolutions`, with any teacher logits if `use_distillation`.

        Its pixels are uint8 NHWC, its labels are (frames, tasks), and it has any radiomics features in `files`.
        """
        teacher_path = files.get(TEACHER_LOGITS_KEY) if use_distillation else None
        return FrameDataset(
            self._map_pixels(files, "train", resolutions),
            self.train_labels,
            features=_load_features(files, "train"),
            device=self.device,
            balanced=self._is_balanced,
            teacher_cache=read_teacher_cache(teacher_path) if teacher_path else None,
        )

    def load_validation_set(self, files: Files, *resolutions: int) -> FrameDataset:
        """Return the validation sample in `files` at these `resolutions`.

        Its pixels are uint8 NHWC, its labels are (frames, tasks), and it has any radiomics features in `files`.
        """
        pixels = self._map_pixels(files, "validation", resolutions)
        features = _load_features(files, "validation")
        return FrameDataset(pixels, self._validation_label_matrix, features=features, device=self.device)

    def load_fold_training_set(self, files: Files, resolution: int, fold: int) -> FrameDataset:
        """Return the frames of both samples in `files`, at `resolution`, whose studies `fold` does not hold out.

        The samples are the training and the validation sample, and `fold` must be 1 or more. The result has no teacher
        logits and no radiomics features.
        """
        rows = self.fold_rows[fold - 1]
        samples = [self._map_pixels(files, split, [resolution])[resolution] for split in ("train", "validation")]
        labels = np.concatenate([self.train_labels, self._validation_label_matrix])
        pixels = {resolution: LazyRowView(rows, *samples)}
        return FrameDataset(pixels, labels[rows], device=self.device, balanced=self._is_balanced)

    def _map_pixels(self, files: Files, split: str, resolutions: Sequence[int]) -> dict[int, LazyRowView]:
        """Return, by resolution, a read-only memory-mapped view of the `split` sample's uint8 NHWC pixels in `files`.

        `split` is "train" or "validation".
        """
        pixels = {}
        for resolution in resolutions:
            key = f"{split}{resolution}"
            rows = self.pixel_rows[key]
            shape = (int(rows.max()) + 1, resolution, resolution, 3)
            pixels[resolution] = LazyRowView(rows, np.memmap(files[key], np.uint8, "r", shape=shape))
        return pixels


def _load_features(files: Files, split: str) -> np.ndarray | None:
    """Return the radiomics features of the `split` sample as (frames, features), or None if `files` has none."""
    path = files.get(f"{split}_features")
    return np.load(path) if path else None


@dataclass(frozen=True)
class TrainingJob:
    """One network to train.

    Attributes:
        id: The network's id in the run.
        architecture: The network.
        schedule: Its steps and optimiser settings.
        seed: The seed of its initialisation and batches.
        weights_key: The key of its initial weights among the files.
        int8: Whether training ends with quantisation-aware steps.
        keep_float: Whether the weights from before those steps are returned too.
        frozen: Layers whose names start with one of these prefixes are not updated.
        fold: The fold that it holds out.
        same_graph: Whether the initial weights are of this exact graph, instead of a larger one to slice.
        prune: Whether the initial weights are of an unpruned parent, from which it is derived by pruning.
        distil: Whether it learns from the teacher's logits, if the run has them.
        check_convergence: Whether it is retrained if it scores below a linear probe of its initial weights.
        timm_name: The timm model that is trained instead of `architecture`, which then only sets the resolution. Its
            linear probe has random features.
    """

    id: str
    architecture: Architecture | FuseCapsSettings
    schedule: TrainingSchedule
    seed: int
    weights_key: str = INITIAL_WEIGHTS_KEY
    int8: bool = True
    keep_float: bool = False
    frozen: tuple[str, ...] = ()
    fold: int = 0
    same_graph: bool = False
    prune: bool = False
    distil: bool = False
    check_convergence: bool = True
    timm_name: str | None = None

    def build_graph(self, tasks: Sequence[Task]) -> Graph:
        """Return the graph of `architecture` with heads for `tasks`."""
        assert isinstance(self.architecture, Architecture)
        return lower(self.architecture, tasks)


@dataclass(frozen=True)
class TrainingResult:
    """A trained network. All weights are the bytes of safetensors files.

    Attributes:
        weights: The weights to export.
        float_weights: The weights from before quantisation-aware training, if the job keeps them.
        warnings: Warnings about the training, whose subject is the job's id.
        probe_margin: Its validation AUROC margin over the linear probe. Below 0, it failed to converge.
        step_fraction: The fraction of its steps that the time limit allowed.
        fold_weights: The weights that score each fold above 0.
        validation_weights: The weights that score the validation split, if `weights` were trained on it.
    """

    weights: bytes
    float_weights: bytes | None = None
    warnings: tuple[Message, ...] = ()
    probe_margin: float = 0.0
    step_fraction: float = 1.0
    fold_weights: tuple[bytes, ...] = ()
    validation_weights: bytes | None = None


def estimate_host_work(graph: Graph) -> float:
    """Return a number of MACs that is proportional to the host's time to train `graph` on one frame."""
    return _OVERHEAD_MACS + graph.macs + _MACS_PER_ACTIVATION * sum(prod(op.shape) for op in graph.ops)


def create_recipe_job(recipe: RecipeTraining, context: TrainingContext) -> TrainingJob:
    """Return the job that trains `recipe` with the seed of `context`.

    Its steps are `recipe.steps`, else `recipe.epochs` passes over the training sample, else a default that depends on
    the sample's size and the device.
    """
    frame_count = len(context.train_labels)
    epoch_steps = ceil(frame_count / recipe.batch)
    steps = recipe.steps or (recipe.epochs or 0) * epoch_steps
    schedule = TrainingSchedule(
        steps=steps or get_default_steps(frame_count, gpu=context.device == "cuda"),
        epoch_steps=epoch_steps if recipe.epochs else None,
        augment=recipe.augment,
        transforms=recipe.transforms,
        batch_size=recipe.batch,
        learning_rate=recipe.learning_rate,
        weight_decay=recipe.weight_decay,
        optimiser=recipe.optimiser,
        cosine=recipe.cosine,
    )
    same_graph = recipe.weights == recipe.export
    seed = context.settings.seed
    return TrainingJob(recipe.id, recipe.network, schedule, seed, keep_float=recipe.float_first, same_graph=same_graph)


def get_fold_steps(job: TrainingJob) -> int:
    """Return the training steps of each network that scores a fold above 0 for `job`.

    They are `_FOLD_FRACTION` of the job's steps, or `_PRUNED_FOLD_FRACTION` if it prunes, but at least the lesser of
    `_MIN_FOLD_STEPS` and the job's steps.
    """
    steps = job.schedule.steps
    return max(int((_PRUNED_FOLD_FRACTION if job.prune else _FOLD_FRACTION) * steps), min(steps, _MIN_FOLD_STEPS))


def train_network(
    context: TrainingContext, files: Files, job: TrainingJob, on_step: StepCallback = None
) -> tuple[nn.Module, bytes | None]:
    """Train `job` once, on the data of `context` in `files`, passing the step count to `on_step`.

    The model comes from `context.build_model` if that is set. Otherwise the initial weights are loaded as they are
    (`job.same_graph`), pruned (`job.prune`) or sliced. It seeds torch's global generator with `job.seed`.

    Returns:
        The trained network, and the safetensors bytes of its float weights if `job.keep_float`, or else None.

    Raises:
        DivergedError: The loss is not finite.
    """
    retain_freed_memory()
    tasks = context.settings.tasks
    if job.fold:
        training_set = context.load_fold_training_set(files, job.architecture.resolution, job.fold)
    else:
        training_set = context.load_training_set(files, job.architecture.resolution, use_distillation=job.distil)
    torch.manual_seed(job.seed)
    if context.build_model:
        model = context.build_model(training_set)
    elif job.timm_name:
        model = TimmTeacher(job.timm_name, tasks, read_tensors(files[job.weights_key]))
    elif job.same_graph:
        model = load_network(files[job.weights_key], job.build_graph(tasks))
    elif job.prune:
        assert isinstance(job.architecture, Architecture)
        model = derive_network(job.architecture, tasks, read_tensors(files[job.weights_key]), training_set)
    else:
        model = build_network(job.build_graph(tasks), read_tensors(files[job.weights_key]), frozen=job.frozen)
    if context.follows_paper and isinstance(model, Network):
        model.variance_floor = 0
    loss = context.create_loss()
    float_weights = fit_network(
        model,
        loss,
        training_set,
        job.schedule,
        seed=job.seed,
        int8=job.int8,
        keep_float=job.keep_float,
        on_step=on_step,
    )
    return model, float_weights


def train_and_predict(context: TrainingContext, files: Files, job: TrainingJob) -> Outputs:
    """Train `job` as `train_network` does, and return its int8 logits on the validation sample of `context`.

    The logits are (frames, classes), by task name. Those of a float job are quantised after inference.
    """
    model, _ = train_network(context, files, job)
    logits = compute_logits(model, context.load_validation_set(files, job.architecture.resolution))
    outputs = {task.name: values for task, values in zip(context.settings.tasks, logits, strict=True)}
    if not job.int8:
        outputs = {name: quantise_logits(values) for name, values in outputs.items()}
    check_outputs(context.settings.tasks, outputs, len(context.validation_labels))
    return outputs


def train_finalist(
    context: TrainingContext, files: Files, job: TrainingJob, on_step: StepCallback = None
) -> TrainingResult:
    """Return the result of `train_with_retry` for `job`, with a briefly trained network for each fold above 0.

    The parents and the teacher were trained on those folds, so those networks use only the pretrained weights and the
    labels. A time limit is divided among all the networks in proportion to their steps.

    `on_step` is for the main network only. A fold's network that diverges is retrained once at a lower learning rate.

    Raises:
        RuntimeError: Torch's parameter or MAC count differs from the graph's.
        DivergedError: A network diverged, and so did its retry if it had one.
    """
    folds = range(1, context.settings.folds)
    fold_steps = get_fold_steps(job)
    total_steps = job.schedule.steps + len(folds) * fold_steps

    def allocate_schedule(steps: int) -> TrainingSchedule:
        """Return the job's schedule with `steps` steps, and `steps / total_steps` of its time limit if it has one."""
        seconds = job.schedule.time_limit_s
        return replace(job.schedule, steps=steps, time_limit_s=seconds and seconds * steps / total_steps)

    def train_fold(fold: int) -> bytes:
        """Return the safetensors weights of a network trained without `fold` and without the teacher.

        If it diverges, it is retrained once at a lower learning rate.
        """
        fold_job = replace(job, schedule=allocate_schedule(fold_steps), keep_float=False, fold=fold, distil=False)
        if job.prune:
            fold_job = replace(fold_job, weights_key=PRETRAINED_WEIGHTS_KEY)
        try:
            model, _ = train_network(context, files, fold_job)
        except DivergedError:
            model, _ = train_network(context, files, _lower_learning_rate(fold_job))
        return module_to_safetensors(model)

    if not context.build_model:
        _verify_counts(job.build_graph(context.settings.tasks))
    result = train_with_retry(context, files, replace(job, schedule=allocate_schedule(job.schedule.steps)), on_step)
    result = replace(result, fold_weights=tuple(map(train_fold, folds)))
    release_memory()  # this worker may now be idle while another needs the memory
    return result


def train_with_retry(
    context: TrainingContext, files: Files, job: TrainingJob, on_step: StepCallback = None
) -> TrainingResult:
    """Train `job` as `train_network` does, and retry once if it diverges or scores below a linear probe.

    The retry has a lower learning rate and no teacher. Under a time limit, only divergence causes a retry.

    A run that follows a paper has one attempt and no probe.

    Returns:
        Of the attempts that did not diverge, the one with the higher margin over the probe.

    Raises:
        DivergedError: Every attempt diverged.
    """
    if context.follows_paper:
        model, float_weights = train_network(context, files, job, on_step)
        return TrainingResult(module_to_safetensors(model), float_weights)
    probe = _fit_linear_probe(context, files, job)
    has_time_limit = job.schedule.time_limit_s is not None

    def run_attempt(job: TrainingJob, *warnings: Message) -> TrainingResult:
        """Train `job` once, and return its weights, completed step fraction and probe margin (0 without a probe).

        The result has `warnings`, unless the margin is negative: then a `below_linear_probe` warning replaces them.
        """
        step_count = 0

        def record_step(step: int) -> None:
            """Count one completed step, and pass `step` to `on_step`."""
            nonlocal step_count
            step_count += 1
            if on_step:
                on_step(step)

        model, float_weights = train_network(context, files, job, record_step if has_time_limit else on_step)
        step_fraction = step_count / job.schedule.steps if step_count else 1.0
        margin = probe.compute_auroc_margin(model) if probe else 0
        if margin < 0:
            text = f"{job.id} does no better on validation than chance or its starting weights, in some task."
            warnings = (Message("below_linear_probe", text, subject=job.id),)
        return TrainingResult(
            module_to_safetensors(model, step_fraction=step_fraction), float_weights, warnings, margin, step_fraction
        )

    attempts = []
    with suppress(DivergedError):
        attempts.append(run_attempt(job))
    if not attempts or (attempts[0].probe_margin < 0 and not has_time_limit):
        retry = replace(_lower_learning_rate(job), seed=job.seed + 2, distil=False)
        text = f"{job.id} failed to converge, and succeeded at a lower learning rate."
        try:
            attempts.append(run_attempt(retry, Message("retrained_at_lower_rate", text, subject=job.id)))
        except DivergedError:
            if not attempts:
                raise
    return max(attempts, key=lambda attempt: attempt.probe_margin)


def _fit_linear_probe(context: TrainingContext, files: Files, job: TrainingJob) -> LinearProbeBaseline | None:
    """Return a linear classifier on the features of the initial weights of `job`, as a baseline for its AUROC.

    The result is None if `job.check_convergence` is false, or if an int8 job trains on fewer than
    `MIN_CONVERGENCE_CHECK_FRAMES` frames over all its steps. Otherwise it seeds torch's global generator.
    """
    is_brief = job.int8 and job.schedule.steps * job.schedule.batch_size < MIN_CONVERGENCE_CHECK_FRAMES
    if is_brief or not job.check_convergence:
        return None
    tasks = context.settings.tasks
    training_set = context.load_training_set(files, job.architecture.resolution, use_distillation=False)
    validation_set = context.load_validation_set(files, job.architecture.resolution)
    torch.manual_seed(job.seed)
    return LinearProbeBaseline(
        job.build_graph(tasks), read_tensors(files[job.weights_key]), tasks, training_set, validation_set
    )


def _lower_learning_rate(job: TrainingJob) -> TrainingJob:
    """Return a copy of `job` with its learning rate multiplied by `RETRY_LEARNING_RATE_FACTOR`."""
    return replace(
        job, schedule=replace(job.schedule, learning_rate=RETRY_LEARNING_RATE_FACTOR * job.schedule.learning_rate)
    )


def _verify_counts(graph: Graph) -> None:
    """Raise RuntimeError unless torch's FLOP counter confirms the parameter and MAC counts of `graph`."""
    measured = count_params_and_macs(Network(graph), torch.zeros(1, 3, graph.resolution, graph.resolution))
    if measured != (graph.params, graph.macs):
        raise RuntimeError(f"torch counts {measured} parameters and MACs, not {graph.params, graph.macs}")
