"""The training loop of parents, trials, finalists and recipes, with CUDA graphs on a GPU."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from nas.messages import Message
from nas.run.settings import Augment
from nas.run.transforms import NO_RULES, TransformRules
from nas.space.graph import Graph
from nas.training.augmentation import augment_pixels, normalise_pixels
from nas.training.batches import MIN_MICRO_BATCH_SIZE, Batch, FrameDataset, OomRetry
from nas.training.inference import get_input_resolution
from nas.training.losses import MultiTaskLoss

_StepFunction = Callable[[Batch, Graph | None], None]

_WARM_UP_FRACTION = 0.05
_MAX_GRADIENT_NORM = 5.0
_CHECK_STEPS = 4  # one eager, one that is captured, and two that only replay
_CHECK_TOLERANCE = 0.05  # of the norm of the change that eager steps make to the weights and statistics
_cuda_graph_errors: dict[tuple[type, bool], str | None] = {}  # by the model's class and whether it is quantised


class DivergedError(ArithmeticError):
    """Training produced weights that are not finite."""


@dataclass(frozen=True, kw_only=True)
class TrainingSchedule:
    """The hyperparameters of one training phase."""

    steps: int
    batch_size: int = 32
    learning_rate: float = 2e-3
    classifier_rate_factor: float = 1.0  # multiplies the learning rate of the layers named `task...`
    weight_decay: float = 1e-2
    optimiser: Literal["adamw", "adam"] = "adamw"
    cosine: bool = True  # a short warm-up and a cosine decay; otherwise a constant learning rate
    augment: Augment = "capsule"
    transforms: TransformRules = NO_RULES
    epoch_steps: int | None = None  # the steps between updates of the task weights; by default a tenth of `steps`
    time_limit_s: float | None = None  # if `steps` would take longer, the decay follows the elapsed time

    def get_learning_rate(self, progress: float) -> float:
        """Return the learning rate when the fraction `progress` of the phase is complete.

        With `cosine`, it is a linear warm-up over the first 5% (at least two steps) times a cosine decay to 0.
        Otherwise it is constant.
        """
        if not self.cosine:
            return self.learning_rate
        warm_up = min(1, (progress + 1 / self.steps) / max(2 / self.steps, _WARM_UP_FRACTION))
        return self.learning_rate * warm_up * (1 + math.cos(math.pi * progress)) / 2


class CudaGraphRunner:
    """Runs a step eagerly the first time for each `graph`, captures it the second time, and then replays it.

    Small networks are bound by kernel launches, which a replay avoids. The runner keeps no reference to the step,
    because a cycle with the step's owner would hold GPU memory after training ends.
    """

    def __init__(self) -> None:
        self.has_failed = False  # a capture raised an error, so all further steps are eager
        torch.cuda.empty_cache()  # frees the pools of a training that failed
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._captures: dict[Graph | None, tuple[torch.cuda.CUDAGraph, Batch] | None] = {}

    def run_step(self, step: _StepFunction, batch: Batch, graph: Graph | None) -> None:
        """Execute `step(batch, graph)` exactly once.

        The first call for a `graph` is eager, the second captures and replays it, and later calls copy `batch` into the
        captured inputs and replay. After a failed capture, every call is eager.
        """
        if self.has_failed:
            step(batch, graph)
        elif graph not in self._captures:
            self._run_on_side_stream(step, batch, graph, None)
            self._captures[graph] = None
        elif capture := self._captures[graph] or self._capture_step(step, batch, graph):
            cuda_graph, inputs = capture
            for captured, current in zip(inputs, batch, strict=True):
                captured.copy_(current)
            cuda_graph.replay()
        else:  # capturing runs no kernel, so the step is still to run
            self.release_memory()
            step(batch, graph)

    def release_memory(self) -> None:
        """Drop all captures at once: freeing one frees the cuBLAS workspace that the others still use."""
        torch.cuda.synchronize()
        self._captures.clear()
        torch.cuda.empty_cache()  # nothing else returns a dropped pool

    def _capture_step(
        self, step: _StepFunction, batch: Batch, graph: Graph | None
    ) -> tuple[torch.cuda.CUDAGraph, Batch] | None:
        """Capture `step(batch, graph)` without executing it. Store and return the CUDA graph and its input `batch`.

        If the capture raises RuntimeError, log a warning, set `has_failed` and return None.
        """
        cuda_graph = torch.cuda.CUDAGraph()
        try:
            self._run_on_side_stream(step, batch, graph, cuda_graph)
        except RuntimeError as error:
            logging.getLogger("nas").warning("Training eagerly, as capturing a CUDA graph failed: %s", error)
            self.has_failed = True
            # torch leaves the random number generator in capture mode, which only a successful capture ends.
            with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                torch.zeros(1, device="cuda")
            return None
        self._captures[graph] = cuda_graph, batch
        return cuda_graph, batch

    def _run_on_side_stream(
        self, step: _StepFunction, batch: Batch, graph: Graph | None, cuda_graph: torch.cuda.CUDAGraph | None
    ) -> None:
        """Capture `step(batch, graph)` into `cuda_graph`, or execute it if that is None, on the runner's stream.

        That stream waits for the current stream before the step, and the current stream waits for it afterwards.
        """
        self._stream.wait_stream(torch.cuda.current_stream())
        # `torch.cuda.graph` would also collect garbage and empty the cache, which takes longer than the capture.
        with torch.cuda.stream(self._stream):
            if cuda_graph:
                cuda_graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                step(batch, graph)
            finally:
                if cuda_graph:
                    cuda_graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)


class Trainer:
    """Trains a model one step at a time, without changing its training or evaluation mode.

    Args:
        model: It takes pixels, followed by a Graph or by the dataset's features if there are any.
        loss: The loss to minimise.
        dataset: The training frames, whose device is used.
        schedule: The hyperparameters.
        seed: The seed of the batches.
        cuda_graphs: Whether to replay steps from CUDA graphs. By default, on a GPU that passes `find_cuda_graph_error`.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: MultiTaskLoss,
        dataset: FrameDataset,
        schedule: TrainingSchedule,
        *,
        seed: int,
        cuda_graphs: bool | None = None,
    ) -> None:
        self.model = model.to(dataset.device)
        self.loss = loss.to(dataset.device)
        self.schedule = schedule
        self.completed_steps = 0
        self._dataset = dataset
        self._seed = seed
        self._parameters = [*model.parameters(), *loss.parameters()]
        self._optimiser = self._build_optimiser()
        if cuda_graphs is None:
            is_eligible = dataset.device.type == "cuda" and not dataset.is_streaming
            cuda_graphs = is_eligible and not find_cuda_graph_error(model, loss, dataset)
        self.cuda_graph_runner = CudaGraphRunner() if cuda_graphs else None
        self._retry = OomRetry(dataset, schedule.batch_size)

    def _build_optimiser(self) -> torch.optim.Adam:
        """Return a fused Adam or AdamW for the parameters of the model and the loss.

        Parameters with fewer than two dimensions have no weight decay. Each group has a `rate_factor` for its learning
        rate: `classifier_rate_factor` for the `task...` layers, and otherwise 1.
        """
        device = self._dataset.device
        classifier = {parameter for name, parameter in self.model.named_parameters() if name.startswith("layers.task")}
        parameters_by_options = defaultdict(list)
        for parameter in self._parameters:
            factor = self.schedule.classifier_rate_factor if parameter in classifier else 1.0
            decay = self.schedule.weight_decay if parameter.ndim > 1 else 0.0
            parameters_by_options[factor, decay].append(parameter)
        groups = []
        for (factor, decay), parameters in parameters_by_options.items():
            rate = torch.tensor(self.schedule.learning_rate, device=device)  # a CUDA graph reads it from a tensor
            groups.append({"params": parameters, "rate_factor": factor, "weight_decay": decay, "lr": rate})
        is_adamw = self.schedule.optimiser == "adamw"
        return torch.optim.Adam(groups, decoupled_weight_decay=is_adamw, fused=True, capturable=device.type == "cuda")

    def iterate_steps(self, first_step: int = 0, initial_progress: float = 0) -> Iterator[tuple[int, float]]:
        """Yield each step's index and the completed fraction of the schedule, after setting the learning rate.

        To resume, pass `first_step` and the fraction `initial_progress` that was complete at that step.

        With a time limit, the fraction is the larger of those by steps and by elapsed time, and iteration ends early
        when it reaches 1.
        """
        schedule = self.schedule
        start_time = time.monotonic()
        remaining = 1 - initial_progress
        was_time_limited = initial_progress > first_step / schedule.steps
        for step in range(first_step, schedule.steps):
            progress = step / schedule.steps
            if was_time_limited:
                progress = initial_progress + remaining * (step - first_step) / (schedule.steps - first_step)
            if schedule.time_limit_s is not None and step > first_step:
                elapsed_s = time.monotonic() - start_time
                progress = max(progress, initial_progress + remaining * elapsed_s / max(schedule.time_limit_s, 1e-9))
            if progress >= 1:
                return
            for group in self._optimiser.param_groups:
                group["lr"].fill_(group["rate_factor"] * schedule.get_learning_rate(progress))
            yield step, progress

    def run_step(self, index: int, resolution: int, graph: Graph | None = None) -> None:
        """Train on the batch of step `index` at `resolution`, which depends only on `index` and the seed.

        `graph`, unless None, replaces the model's, to run it at another resolution. If the GPU runs out of memory, the
        step is retried with streaming and then with smaller micro-batches. The last step of an epoch updates the task
        weights, and raises DivergedError if a parameter is not finite.
        """
        schedule = self.schedule

        def attempt_step(micro_batch_size: int) -> None:
            """Sample the step's batch and update the weights in micro-batches, through any CUDA graph runner."""
            batch = self._dataset.sample_batch(
                resolution,
                schedule.batch_size,
                seed=self._seed,
                step=index,
                augment=schedule.augment,
                rules=schedule.transforms,
            )
            if self.cuda_graph_runner:
                self.cuda_graph_runner.run_step(partial(self._update_weights, micro_batch_size), batch, graph)
            else:
                self._update_weights(micro_batch_size, batch, graph)

        self._retry.run(attempt_step, self.release_memory)
        self.completed_steps = index + 1
        if self.completed_steps % (schedule.epoch_steps or max(10, schedule.steps // 10)) == 0:
            self.loss.end_epoch()
            self.require_finite()

    def _update_weights(self, micro_batch_size: int, batch: Batch, graph: Graph | None) -> None:
        """Take one optimiser step on `batch`, with the gradient norm clipped to `_MAX_GRADIENT_NORM`.

        Gradients are accumulated over micro-batches of about `micro_batch_size` frames. `graph`, unless None, replaces
        the model's.
        """
        self._optimiser.zero_grad()
        micro_batches = batch.split_micro_batches(micro_batch_size)  # one, unless the GPU ran out of memory
        for micro_batch in micro_batches:
            loss = self._compute_loss(micro_batch, graph)
            if len(micro_batches) > 1:
                loss = loss * len(micro_batch.pixels) / len(batch.pixels)
            loss.backward()
        nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM, foreach=True)
        self._optimiser.step()

    def _compute_loss(self, batch: Batch, graph: Graph | None) -> Tensor:
        """Return the scalar loss of `batch`, after the schedule's augmentation and a forward pass.

        The model's second argument is `graph` unless that is None, or else the batch's features if it has any.
        """
        if self.schedule.augment == "none" and not self.schedule.transforms:
            pixels = normalise_pixels(batch.pixels)
        else:
            pixels = augment_pixels(batch.pixels, batch.transform_params)
        if graph:
            logits = self.model(pixels, graph)
        else:
            logits = self.model(pixels, batch.features) if batch.features.shape[1] else self.model(pixels)
        return self.loss(logits, batch.labels, batch.transform_params, batch.teacher_logits)

    def release_memory(self) -> None:
        """Free the gradients and the CUDA graphs. Any further steps are eager."""
        self._optimiser.zero_grad()
        state = self._optimiser.state
        for parameter in [parameter for parameter in state if "exp_avg_sq" not in state[parameter]]:
            del state[parameter]  # Adam ran out of memory while initialising these moments, and would not complete them
        if self.cuda_graph_runner:
            self.cuda_graph_runner.release_memory()
        self.cuda_graph_runner = None

    def require_finite(self) -> None:
        """Raise DivergedError if any parameter is not finite."""
        if not nn.utils.get_total_norm(self._parameters).isfinite():
            raise DivergedError("training diverged; try a lower learning rate")

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tensors of the model, the loss and the optimiser, by name."""
        state = dict(self.model.state_dict()) | self.loss.state_dict(prefix="loss.")
        for index, moments in self._optimiser.state_dict()["state"].items():
            state |= {f"optimiser.{index}.{name}": tensor for name, tensor in moments.items()}
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore the model, the loss and the optimiser from `state`, a result of `state_dict`."""
        self.model.load_state_dict({name: state[name] for name in self.model.state_dict()})
        self.loss.load_state_dict({name: state[f"loss.{name}"] for name in self.loss.state_dict()})
        optimiser_state = self._optimiser.state_dict()
        for key, tensor in state.items():
            if key.startswith("optimiser."):
                _, index, name = key.split(".")
                optimiser_state["state"].setdefault(int(index), {})[name] = tensor.clone()
        self._optimiser.load_state_dict(optimiser_state)


def find_cuda_graph_error(model: nn.Module, loss: MultiTaskLoss, dataset: FrameDataset) -> str | None:
    """Return why CUDA graphs must not train `model` on this GPU, or None if replayed steps match eager steps.

    Copies of `model` and `loss` take a few steps on `dataset` in both ways. Each process checks, and logs, each kind
    of model once.
    """
    kind = type(model), getattr(model, "quantised", False)
    if kind not in _cuda_graph_errors:
        try:
            error = _compare_cuda_graph_steps(model, loss, dataset)
        except RuntimeError as exception:
            error = str(exception).strip().partition("\n")[0]
        if error:
            logging.getLogger("nas").warning(describe_cuda_graph_error(error).format_with_details())
        _cuda_graph_errors[kind] = error
    return _cuda_graph_errors[kind]


def describe_cuda_graph_error(error: str) -> Message:
    """Return the warning for an `error` from `find_cuda_graph_error`."""
    return Message("cuda_graph_check_failed", "Training eagerly, as the check of CUDA graphs failed.", error)


def _compare_cuda_graph_steps(model: nn.Module, loss: MultiTaskLoss, dataset: FrameDataset) -> str | None:
    """Train copies of `model` and `loss` for `_CHECK_STEPS` steps, eagerly and with CUDA graphs, and compare them.

    Returns None if the final states differ by at most `_CHECK_TOLERANCE` of the change that the eager steps made.
    Otherwise, or if the capture failed, returns the reason as text.
    """

    def flatten_state(module: nn.Module) -> Tensor:
        """Return all parameters and buffers of `module` as one float32 vector on the CPU."""
        return torch.cat([tensor.flatten().float().cpu() for tensor in module.state_dict().values()])

    gpus = [dataset.device] if dataset.device.type == "cuda" else []
    schedule = TrainingSchedule(steps=_CHECK_STEPS, batch_size=MIN_MICRO_BATCH_SIZE, learning_rate=1e-3)
    states = []
    for cuda_graphs in (False, True):
        trainer = Trainer(deepcopy(model), deepcopy(loss), dataset, schedule, seed=0, cuda_graphs=cuda_graphs)
        with torch.random.fork_rng(gpus), torch.backends.cudnn.flags(enabled=True, deterministic=True):
            torch.manual_seed(0)
            for step, _ in trainer.iterate_steps():
                trainer.run_step(step, get_input_resolution(model, dataset))
        if cuda_graphs and (not trainer.cuda_graph_runner or trainer.cuda_graph_runner.has_failed):
            return "a step could not be captured"
        trainer.release_memory()
        states.append(flatten_state(trainer.model))
    eager, replayed = states
    difference = float((replayed - eager).norm() / (eager - flatten_state(model)).norm())
    if not difference <= _CHECK_TOLERANCE:
        return f"replayed steps differ from eager steps by {difference:.0%}, and the limit is {_CHECK_TOLERANCE:.0%}"
    return None


def train_module(
    model: nn.Module,
    loss: MultiTaskLoss,
    dataset: FrameDataset,
    schedule: TrainingSchedule,
    *,
    resolution: int,
    seed: int,
    on_step: Callable[[int], None] | None = None,
) -> None:
    """Train `model` with `loss` on `dataset` at `resolution`, for all of `schedule` and with `seed`.

    `on_step` receives the number of completed steps. Raises DivergedError if the weights become non-finite.
    """
    trainer = Trainer(model, loss, dataset, schedule, seed=seed)
    torch.manual_seed(seed)
    for step, _ in trainer.iterate_steps():
        trainer.run_step(step, resolution)
        if on_step:
            on_step(step + 1)
    trainer.release_memory()
    trainer.require_finite()
