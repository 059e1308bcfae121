"""The two stages that train the large networks from which candidates learn: the teacher, and the parents.

The teacher is a fine-tuned MobileNetV3-Large or timm model. Its logits for augmented crops are cached for distillation.

A parent is the unpruned network, fine-tuned over a range of resolutions, from which candidates are pruned. It trains as
a sequence of short jobs, each of which returns a checkpoint. So any kind of worker can train it, while the search
reports its steps and can be resumed.
"""

import time
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from safetensors.torch import load

from nas.errors import UserError
from nas.experiment.jobs import (
    INITIAL_WEIGHTS_KEY,
    MIN_CONVERGENCE_CHECK_FRAMES,
    TEACHER_LOGITS_KEY,
    Files,
    TrainingContext,
    TrainingJob,
    train_with_retry,
)
from nas.files import write_atomic
from nas.messages import Message
from nas.model.storage import build_network, get_inheritable_state, load_network, read_tensors, state_to_safetensors
from nas.model.teacher import TimmTeacher
from nas.search.planning import TEACHER, ParentJob, find_resolutions, get_parent_key, plan_parents, plan_teacher
from nas.search.time_budget import log_duration
from nas.search.workers import Failure
from nas.training.batches import TeacherCache
from nas.training.device import limit_threads, release_memory, retain_freed_memory
from nas.training.fitting import rank_parent_channels
from nas.training.inference import build_teacher_cache, recalibrate_statistics, serialise_teacher_cache
from nas.training.loop import DivergedError, Trainer
from nas.training.probe import RETRY_LEARNING_RATE_FACTOR, LinearProbeBaseline

if TYPE_CHECKING:  # workers import this module, and need no report or data reader
    from nas.experiment.experiment import Experiment
    from nas.search.preparation import Session

CHECKPOINT_SECONDS = 20
_TRAINED_TEACHER = "trained_teacher"
_SHARD_COUNT = 6  # of the teacher's logits, which workers compute in parallel


@log_duration("teacher")
def train_teacher(session: Session) -> None:
    """Train the teacher of `session`, if one is pending and there is time, and add its logits to the jobs' files.

    A teacher that is skipped for time, or does not converge, produces a warning and no logits. The teacher's weight
    files are deleted afterwards.

    Raises:
        UserError: One of the teacher's jobs failed.
    """
    experiment = session.experiment
    job = plan_teacher(experiment)
    if job and session.timer.has_time_for_teacher():
        _cache_teacher_logits(session, job)
    elif job:
        experiment.record_truncated_training(Message("teacher_skipped", "There was no time to train a teacher."))
    for name in (TEACHER, _TRAINED_TEACHER):
        experiment.run.get_initial_weights_path(name).unlink(missing_ok=True)
    if experiment.run.teacher_logits_path.exists():
        experiment.files[TEACHER_LOGITS_KEY] = experiment.run.teacher_logits_path


def _cache_teacher_logits(session: Session, job: TrainingJob) -> None:
    """Train the teacher of `job`, compute its logits in _SHARD_COUNT parallel jobs, and write them to the run.

    If it is worse than chance or a linear probe of its initial weights, only a warning is stored.

    Raises:
        UserError: One of the jobs failed.
    """
    experiment = session.experiment
    experiment.progress.advance("Teacher", 0, _SHARD_COUNT)
    files = experiment.files | {TEACHER: experiment.run.get_initial_weights_path(TEACHER)}
    teacher = _check_teacher_result(session.workers.submit(train_with_retry, session.context, files, job).result())
    if teacher.probe_margin < 0:
        text = "The teacher did no better than chance or its initial weights, so it was not used."
        experiment.save_settings(Message("teacher_not_converged", text))
        return
    experiment.save_settings(*teacher.warnings)
    files = experiment.files | {_TRAINED_TEACHER: experiment.run.get_initial_weights_path(_TRAINED_TEACHER)}
    write_atomic(files[_TRAINED_TEACHER], teacher.weights)
    shard_jobs = [replace(job, seed=job.seed + index) for index in range(_SHARD_COUNT)]
    shards = {}
    for shard_job, result in session.workers.map_jobs(compute_teacher_shard, session.context, files, shard_jobs):
        shards[shard_job] = _check_teacher_result(result)
        experiment.progress.advance("Teacher", len(shards), _SHARD_COUNT)
    ordered_shards = [shards[shard_job] for shard_job in shard_jobs]
    write_atomic(experiment.run.teacher_logits_path, serialise_teacher_cache(ordered_shards))


def _check_teacher_result[Result](result: Result | Failure) -> Result:
    """Return `result`. Raises UserError if it is a Failure."""
    if isinstance(result, Failure):
        raise UserError(
            f"the teacher failed: {result.error}\nFix that error, or pass --teacher none with another --out."
        )
    return result


def compute_teacher_shard(context: TrainingContext, files: Files, job: TrainingJob) -> TeacherCache:
    """On a worker, return the logits of the teacher in `files` for crops of `context` drawn with the seed of `job`.

    The shard has 1 / _SHARD_COUNT of the training budget's `teacher_crop_count` crops of the training frames.
    """
    assert context.settings.training_budget
    tasks = context.settings.tasks
    path = files[_TRAINED_TEACHER]
    teacher: torch.nn.Module
    if job.timm_name:
        teacher = TimmTeacher(job.timm_name, tasks, read_tensors(path))
    else:
        teacher = load_network(path, job.build_graph(tasks))
    frames = context.load_training_set(files, job.architecture.resolution, use_distillation=False)
    crop_count = ceil(context.settings.training_budget.teacher_crop_count / _SHARD_COUNT)
    shard = build_teacher_cache(
        teacher,
        frames,
        crop_count=crop_count,
        augment=job.schedule.augment,
        rules=job.schedule.transforms,
        seed=job.seed,
    )
    release_memory()  # this worker may be idle while the parents train
    return shard


class ParentState(NamedTuple):
    """The state of a parent after one job."""

    tensors: bytes  # safetensors: the parent if `is_finished`, and otherwise a checkpoint
    step_count: int
    is_finished: bool = False
    attempt: int = 0  # 1 after the restart at a lower learning rate
    is_converged: bool = True


@log_duration("parents")
def train_parents(session: Session) -> None:
    """Train the parents that the run of `session` lacks, and add the parent of each resolution to the jobs' files.

    A resolution that no parent covers gets the next higher parent, or else the highest. A standalone search has none.

    Raises:
        UserError: A parent's job failed.
    """
    experiment = session.experiment
    if jobs := plan_parents(experiment):
        _run_parent_jobs(session, jobs)
    parents = experiment.run.find_parents()
    if not parents:
        return
    for resolution in find_resolutions(experiment.settings):
        nearest_range = next((covered for covered in parents if resolution < covered.stop), list(parents)[-1])
        experiment.files[get_parent_key(resolution)] = parents[nearest_range]


def _run_parent_jobs(session: Session, jobs: list[ParentJob]) -> None:
    """Run `jobs` in parallel, resubmitting each from its checkpoint until it finishes.

    Each checkpoint and finished parent is stored, and progress is reported. Under `--time`, the jobs share the parents'
    time limit.

    Raises:
        UserError: A job failed.
    """
    experiment = session.experiment
    start_time = time.monotonic()
    limit_seconds = session.timer.get_parent_time_limit_s()
    step_counts = {job.resolutions: 0 for job in jobs}
    total_steps = sum(job.schedule.steps for job in jobs)
    running: dict[Future[ParentState | Failure], ParentJob] = {}

    def submit_job(job: ParentJob) -> None:
        """Submit `job` from its stored checkpoint, if any, with its part of the remaining time; add it to `running`."""
        seconds = None
        if limit_seconds is not None:
            seconds = max(start_time + limit_seconds - time.monotonic(), 0) / ceil(len(jobs) / session.workers.count)
        path = _get_checkpoint_path(experiment, job)
        checkpoint = path.read_bytes() if path.exists() else None
        resumed = replace(job, schedule=replace(job.schedule, time_limit_s=seconds), checkpoint=checkpoint)
        running[session.workers.submit(advance_parent, session.context, experiment.files, resumed)] = job

    session.timer.report_parents(0, total_steps, 0)
    for job in jobs:
        submit_job(job)
    while running:
        for future in sorted(wait(running, return_when=FIRST_COMPLETED).done, key=list(running).index):
            job = running.pop(future)
            state = _store_parent_state(experiment, job, future.result())
            step_counts[job.resolutions] = job.schedule.steps if state.is_finished else state.step_count
            session.timer.report_parents(sum(step_counts.values()), total_steps, time.monotonic() - start_time)
            if not state.is_finished:
                submit_job(job)


def _get_checkpoint_path(experiment: Experiment, job: ParentJob) -> Path:
    """Return the path of the checkpoint of the unfinished parent `job`, next to its final weights file."""
    return experiment.run.get_parent_path(job.resolutions).with_suffix(".checkpoint")


def _store_parent_state(experiment: Experiment, job: ParentJob, state: ParentState | Failure) -> ParentState:
    """Store and return `state`: as the checkpoint of `job`, or as its finished parent, which deletes the checkpoint.

    A finished parent gets a warning if it was time-limited, did not converge, or needed a restart.

    Raises:
        UserError: `state` is a Failure.
    """
    name = f"the parent for up to {job.resolutions[-1]} px"
    if isinstance(state, Failure):
        raise UserError(
            f"{experiment.run.path}: {name} failed: {state.error}\n"
            "Fix that error and repeat the command. If training diverged, use another --seed or --weights, "
            "with another --out."
        )
    if not state.is_finished:
        write_atomic(_get_checkpoint_path(experiment, job), state.tensors)
        return state
    if state.step_count < job.schedule.steps:
        text = (
            f"The time limit stopped {name} at step {state.step_count:,} of {job.schedule.steps:,}. "
            "To train it in full, start a new search with --from this run."
        )
        experiment.record_truncated_training(Message("parent_time_limited", text))
    if not state.is_converged:
        text = f"On validation, {name} does no better than chance or its initial weights."
        experiment.save_settings(Message("parent_not_converged", text))
    elif state.attempt:
        text = f"Training {name} failed to converge, and succeeded at a lower learning rate."
        experiment.save_settings(Message("parent_retrained", text))
    write_atomic(experiment.run.get_parent_path(job.resolutions), state.tensors)
    _get_checkpoint_path(experiment, job).unlink(missing_ok=True)
    return state


def advance_parent(context: TrainingContext, files: Files, job: ParentJob) -> ParentState:
    """On a worker, train `job` in `context` on `files` for CHECKPOINT_SECONDS, or to its end and rank its channels.

    A parent that diverges restarts once at a lower learning rate. So does one that ends below a linear probe of its
    initial weights, unless `job` has a time limit.

    Returns:
        The finished parent, or the checkpoint to resubmit `job` with. For a restart, that holds only the attempt
        number.

    Raises:
        DivergedError: The second attempt diverged too.
    """
    checkpoint = load(job.checkpoint) if job.checkpoint else {}
    attempt = int(checkpoint.get("attempt", 0))
    retry_state = ParentState(state_to_safetensors({"attempt": torch.tensor(1)}), 0)
    retain_freed_memory()
    try:
        with limit_threads():
            state = _advance_attempt(context, files, job, checkpoint, attempt)
    except DivergedError:
        if attempt:
            raise
        return retry_state
    if state.is_finished:
        release_memory()
    return retry_state if not state.is_converged and not attempt and job.schedule.time_limit_s is None else state


def _advance_attempt(
    context: TrainingContext, files: Files, job: ParentJob, checkpoint: Mapping[str, torch.Tensor], attempt: int
) -> ParentState:
    """Train `job` from `checkpoint`, or from the initial weights if that has no step, for up to CHECKPOINT_SECONDS.

    `attempt` is 0, or 1 for another seed and a learning rate multiplied by RETRY_LEARNING_RATE_FACTOR.

    Returns:
        A checkpoint if that time elapsed. Otherwise the finished parent, with recalibrated batch-norm statistics and
        ranked channels. It is converged if it is no worse than a linear probe of the initial weights on validation, or
        trained on fewer than MIN_CONVERGENCE_CHECK_FRAMES frames.

    Raises:
        DivergedError: A parameter is not finite.
    """
    seed = context.settings.seed + attempt
    start = read_tensors(files[INITIAL_WEIGHTS_KEY])
    lowest_graph = next(graph for graph in job.graphs if graph.resolution == job.resolutions[0])
    training_set = context.load_training_set(files, *(graph.resolution for graph in job.graphs), use_distillation=False)
    torch.manual_seed(seed)
    network = build_network(lowest_graph, start)
    schedule = replace(job.schedule, learning_rate=job.schedule.learning_rate * RETRY_LEARNING_RATE_FACTOR**attempt)
    trainer = Trainer(network.train(), context.create_loss(), training_set, schedule, seed=seed)
    if "step" in checkpoint:
        trainer.load_state_dict(checkpoint)
        trainer.completed_steps = int(checkpoint["step"])
    checkpoint_time = time.monotonic() + CHECKPOINT_SECONDS
    counters = None
    for step_index, progress in trainer.iterate_steps(trainer.completed_steps, float(checkpoint.get("progress", 0))):
        graph = job.graphs[step_index % len(job.graphs)]
        trainer.run_step(step_index, graph.resolution, graph)
        if time.monotonic() > checkpoint_time:
            counters = {"step": trainer.completed_steps, "progress": progress, "attempt": attempt}
            break
    trainer.release_memory()
    trainer.require_finite()
    if counters:
        tensors = {name: torch.tensor(value, dtype=torch.float64) for name, value in counters.items()}
        return ParentState(state_to_safetensors(trainer.state_dict() | tensors), trainer.completed_steps)

    recalibrate_statistics(network, training_set, batch_count=8, batch_size=schedule.batch_size, seed=seed)
    is_converged = True
    if trainer.completed_steps * schedule.batch_size >= MIN_CONVERGENCE_CHECK_FRAMES:
        validation = context.load_validation_set(files, lowest_graph.resolution)
        probe = LinearProbeBaseline(lowest_graph, start, context.settings.tasks, training_set, validation)
        is_converged = probe.compute_auroc_margin(network) >= 0
    rank_parent_channels(network, training_set)
    weights = state_to_safetensors(get_inheritable_state(network))
    return ParentState(weights, trainer.completed_steps, is_finished=True, attempt=attempt, is_converged=is_converged)
