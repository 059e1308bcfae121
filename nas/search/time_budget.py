"""Time estimation: measuring a worker's throughput, estimating each stage, and dividing `--time` among stages."""

import logging
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from heapq import heapify, heapreplace
from random import Random
from statistics import fmean
from timeit import repeat
from typing import TYPE_CHECKING, NamedTuple

from threadpoolctl import threadpool_limits

from nas.data.frames import Frames
from nas.data.parallel import count_local_workers
from nas.data.pixels import stream_pixels
from nas.data.splits import NO_FOLD
from nas.errors import UserError
from nas.experiment.jobs import Files, TrainingContext, TrainingJob, estimate_host_work, get_fold_steps
from nas.export.runtime import TfliteModel
from nas.model.network import Network
from nas.model.pretrained import get_unpruned_architecture
from nas.model.teacher import count_timm_macs
from nas.run.log import Trial, TrialLog
from nas.run.records import FINE_TUNING_BASELINE_ID
from nas.search.planning import (
    JobPlanner,
    count_finalists,
    find_trained_networks,
    plan_finalists,
    plan_parents,
    plan_teacher,
)
from nas.search.workers import Failure, Workers
from nas.space.graph import Graph
from nas.space.lowering import lower
from nas.task import Task
from nas.tflite.quantisation import create_random_model
from nas.tflite.writer import to_tflite
from nas.training.device import retain_freed_memory
from nas.training.loop import Trainer, TrainingSchedule, describe_cuda_graph_error, find_cuda_graph_error

if TYPE_CHECKING:  # workers import this module, and need no report or data reader
    from nas.experiment.config import SearchConfig
    from nas.experiment.experiment import Experiment

_MEASURED_FRAME_COUNT = 32
_MAX_MEASURED_RESOLUTION = 96

_JOB_SECONDS = 1.5  # for each training: refitting, counting and recalibrating
_STEP_OVERHEAD = 1.2  # on float steps: the quantisation-aware ones, and the batches that recalibrate
_SCORING_SECONDS = 0.7  # for each network: building its files and fitting its decoder
_CLOSING_SECONDS = 5.0  # stopping the workers and writing the report
_MIN_STEP_FRACTION = 0.25  # a finalist is dropped if it would leave the finalists fewer of their steps
_TIME_FACTORS = [1.01**exponent for exponent in range(-1000, 500)]  # on a job's estimate, in steps of 1%

# Under `--time`, each stage may take this fraction of the time that is left when it starts.
_TEACHER_FRACTION = 0.3  # a teacher that needs more is omitted
_PARENT_FRACTION = 0.5
_MIN_TRIALS_FRACTION = 0.25  # trials also get whatever the finalists do not need
_SINGLE_TRIAL_FRACTION = 0.1
# A time limit that the default steps and trials do not fill multiplies the steps, and gives trials a fraction of it.
_MAX_STEP_FACTOR = 10
_PLANNED_TRAINING_FRACTION = 0.7
_PLANNED_TRIALS_FRACTION = 0.15
_MAX_PLANNED_TRIALS = 1000

_logger = logging.getLogger(__name__)


@contextmanager
def log_duration(stage: str) -> Iterator[None]:
    """Log, at info level, the seconds that the enclosed block or the decorated function takes as `stage`."""
    start_time = time.monotonic()
    yield
    _logger.info("Stage %s took %.1f s", stage, time.monotonic() - start_time)


class Throughput(NamedTuple):
    """The measured speed of one worker, in seconds per frame, and the device on which it was measured."""

    overhead_seconds: float  # of training, for any network; on a GPU it dominates
    training_seconds: float  # per unit of `estimate_host_work`
    scoring_seconds: float  # of a `.tflite` file, per unit of `estimate_host_work`
    device: str = "cpu"
    cuda_graph_error: str | None = None

    def estimate_training(self, graphs: Sequence[Graph], schedule: TrainingSchedule) -> float:
        """Return the seconds that `schedule` takes when its steps cycle through `graphs`."""
        frame_seconds = self.overhead_seconds + self.training_seconds * fmean(map(estimate_host_work, graphs))
        return frame_seconds * schedule.steps * schedule.batch_size


def measure_throughput(context: TrainingContext, files: Files, _: None) -> Throughput:
    """On a worker, time the unpruned network of `context` at two low resolutions, on the frames in `files`.

    They are the space's lowest option and its highest up to _MAX_MEASURED_RESOLUTION. The two training times are fitted
    as an overhead plus a slope on `estimate_host_work`. The result also has the `.tflite` inference time at the higher
    resolution and, on a GPU, any error that prevents CUDA graphs.
    """
    space = context.settings.space
    assert space
    retain_freed_memory()
    options = [option for option in space.resolution if option <= _MAX_MEASURED_RESOLUTION] or space.resolution[:1]
    seconds_by_work = {}
    error = None
    for resolution in sorted({options[0], options[-1]}):
        graph = lower(get_unpruned_architecture(space.base, resolution), context.settings.tasks)
        training_set = context.load_training_set(files, resolution, use_distillation=False)
        schedule = TrainingSchedule(steps=1, batch_size=_MEASURED_FRAME_COUNT)
        trainer = Trainer(Network(graph), context.create_loss(), training_set, schedule, seed=0)
        if context.device == "cuda":
            error = find_cuda_graph_error(trainer.model, trainer.loss, training_set)

        def run_step(trainer: Trainer = trainer, resolution: int = resolution) -> None:
            """Run one training step of `trainer` at `resolution`, and wait until the device has finished it."""
            trainer.run_step(0, resolution)
            float(trainer.loss.totals[0])  # synchronises with a GPU

        seconds_by_work[estimate_host_work(graph)] = _time_frame(run_step)
        trainer.release_memory()
    low_work = min(seconds_by_work)
    high_work = max(seconds_by_work)
    high_seconds = seconds_by_work[high_work]
    slope = high_seconds / high_work  # the upper bound, with no overhead
    if high_work > low_work:
        slope = min(max((high_seconds - seconds_by_work[low_work]) / (high_work - low_work), 0), slope)
    model = TfliteModel(to_tflite(create_random_model(graph)))
    pixels = training_set.get_pixels(resolution, training_set.sample_rows(_MEASURED_FRAME_COUNT, seed=0)).cpu().numpy()
    with threadpool_limits(1, "blas"):
        scoring_seconds = _time_frame(lambda: model.run(pixels)) / high_work
    return Throughput(high_seconds - slope * high_work, slope, scoring_seconds, context.device, error)


def _measure_decoding(frames: Frames, resolutions: Sequence[int]) -> float:
    """Return the CPU seconds that decoding one of `frames` and resizing it to `resolutions` takes."""
    sample = frames.take([row % len(frames) for row in range(_MEASURED_FRAME_COUNT)])
    return _time_frame(lambda: list(stream_pixels(sample, resolutions)), time.process_time)


def _time_frame(function: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    """Return the seconds per frame on `clock` of `function`, which must process _MEASURED_FRAME_COUNT frames.

    It is the fastest of three calls, which excludes compilation and graph capture.
    """
    return min(repeat(function, timer=clock, repeat=3, number=1)) / _MEASURED_FRAME_COUNT


@dataclass(frozen=True)
class TimeBudget:
    """Estimates the seconds that jobs take, and divides the time until `deadline` among them."""

    throughput: Throughput
    tasks: Sequence[Task]
    worker_count: int
    deadline: float | None  # a `time.monotonic()`; None if only steps and trials limit the search
    scored_frame_count: int = 0  # of validation and test
    decoding_seconds: float = 0  # for each of those frames
    fold_count: int = 1
    unscored_graphs: Sequence[Graph] = ()  # of finalists that are trained but not yet scored

    def get_remaining_seconds(self, fraction: float = 1.0) -> float | None:
        """Return `fraction` of the seconds until the deadline, less those reserved for scoring; None without one.

        The result is at least 0.
        """
        if self.deadline is None:
            return None
        return fraction * max(self.deadline - self.estimate_scoring([]) - time.monotonic(), 0)

    def estimate_job(self, job: TrainingJob, fold_count: int | None = None) -> float:
        """Return the seconds of `job` on one worker, with the networks of `fold_count` folds, by default the run's."""
        steps = job.schedule.steps + ((fold_count or self.fold_count) - 1) * get_fold_steps(job)
        training = self.throughput.estimate_training([job.build_graph(self.tasks)], replace(job.schedule, steps=steps))
        return _STEP_OVERHEAD * training + _JOB_SECONDS

    def estimate_training(self, jobs: Sequence[TrainingJob]) -> float:
        """Return the wall-clock seconds of `jobs`, with their folds, when scheduled longest first on all workers."""
        return compute_makespan(list(map(self.estimate_job, jobs)), self.worker_count)

    def estimate_scoring(self, jobs: Sequence[TrainingJob]) -> float:
        """Return the seconds from the end of training to the end of the search.

        They cover decoding the frames, scoring `unscored_graphs` and the networks of `jobs`, and writing the report.
        """
        graphs = [*self.unscored_graphs, *(job.build_graph(self.tasks) for job in jobs)]
        seconds_per_work = self.throughput.scoring_seconds * self.scored_frame_count
        inference_seconds = [seconds_per_work * estimate_host_work(graph) for graph in graphs]
        cpu_seconds = sum(inference_seconds) + self.scored_frame_count * self.decoding_seconds
        parallel_seconds = max([cpu_seconds / count_local_workers(), *inference_seconds])
        return parallel_seconds + _SCORING_SECONDS * len(graphs) + _CLOSING_SECONDS

    def select_affordable(self, jobs: Sequence[TrainingJob]) -> list[TrainingJob]:
        """Return, in order, those of `jobs` that fit before the deadline, or all of them if there is none.

        The first job and the baseline `plain` are always kept. Each other is kept if the jobs selected so far, with it,
        can take _MIN_STEP_FRACTION of their steps and be scored in time.
        """
        if self.deadline is None:
            return list(jobs)
        selected = list(jobs[:1])
        for job in jobs[1:]:
            extended = [*selected, job]
            overhead = compute_makespan([_JOB_SECONDS] * len(extended), self.worker_count)
            training = overhead + _MIN_STEP_FRACTION * (self.estimate_training(extended) - overhead)
            end_time = time.monotonic() + training + self.estimate_scoring(extended)
            if job.id == FINE_TUNING_BASELINE_ID or end_time <= self.deadline:
                selected = extended
        return selected

    def allocate_seconds(self, jobs: Sequence[TrainingJob]) -> Iterator[TrainingJob]:
        """Yield `jobs`, longest first, each limited to its part of the time that is left when it is requested.

        The limit is `schedule.time_limit_s`, proportional to the job's estimate, and leaves time for scoring. Request a
        job only when a worker is idle. Without a deadline, the jobs are unchanged.
        """
        waiting = sorted(jobs, key=self.estimate_job, reverse=True)
        if self.deadline is None:
            yield from waiting
            return
        end = self.deadline - self.estimate_scoring(jobs)
        running_ends: list[float] = []
        while waiting:
            now = time.monotonic()
            running_ends = sorted(running_ends, reverse=True)[: self.worker_count - 1]  # one worker is idle
            estimates = list(map(self.estimate_job, waiting))
            busy_seconds = [max(running_end - now, 0) for running_end in running_ends]
            seconds = min(self._find_time_factor(estimates, busy_seconds, end - now) * estimates[0], end - now)
            running_ends.append(now + min(seconds, estimates[0]))
            job = waiting.pop(0)
            yield replace(job, schedule=replace(job.schedule, time_limit_s=max(seconds - _JOB_SECONDS, 0)))

    def _find_time_factor(self, estimates: Sequence[float], busy_seconds: Sequence[float], limit: float) -> float:
        """Return the largest of _TIME_FACTORS on the jobs' `estimates` with which all end within `limit` seconds.

        Each duration is capped at `limit`, and `busy_seconds` are the times for which some workers are still occupied.
        If no factor fits, the result is the smallest.
        """

        def compute_end(factor: float) -> float:
            """Return the seconds until all jobs end, if each takes `factor` times its estimate, up to `limit`."""
            durations = [min(factor * estimate, limit) for estimate in estimates]
            return compute_makespan(durations, self.worker_count, busy_seconds)

        return _TIME_FACTORS[max(bisect_right(_TIME_FACTORS, limit + 1e-6, key=compute_end) - 1, 0)]


def compute_makespan(seconds: Sequence[float], worker_count: int, busy_seconds: Sequence[float] = ()) -> float:
    """Return the seconds until all jobs, of durations `seconds`, end on `worker_count` workers, longest first.

    `busy_seconds` are the times for which some of the workers are still occupied.
    """
    ends = [*busy_seconds, *[0.0] * (worker_count - len(busy_seconds))]
    heapify(ends)
    for duration in sorted(seconds, reverse=True):
        heapreplace(ends, ends[0] + duration)
    return max(ends)


def measure_time_budget(
    experiment: Experiment, context: TrainingContext, workers: Workers, deadline: float | None
) -> TimeBudget:
    """Measure `workers` in `context`, and return the time budget of `experiment` until `deadline`.

    `deadline` is a `time.monotonic()`, or None for no limit. A warning is reported if CUDA graphs cannot be used.

    Raises:
        UserError: A worker cannot run a training step.
    """
    settings = experiment.settings
    dataset = experiment.dataset
    assert settings.space
    future = workers.submit(measure_throughput, context, experiment.files, None)
    decoding_seconds = _measure_decoding(dataset.fold.validation, settings.space.resolution)
    throughput = future.result()
    if isinstance(throughput, Failure):
        raise UserError(f"a worker cannot train: {throughput.error}\nFix that error, or pass --cpu or fewer --workers.")
    if throughput.cuda_graph_error:
        experiment.progress.report_warning(describe_cuda_graph_error(throughput.cuda_graph_error))
    unscored = find_trained_networks(experiment)
    if experiment.run.front_path.exists():
        for candidate in experiment.run.read_front().candidates:
            unscored.pop(candidate.id, None)
    return TimeBudget(
        throughput,
        settings.tasks,
        workers.count,
        deadline,
        scored_frame_count=int((dataset.fold_indices != NO_FOLD).sum()) + len(dataset.test),
        decoding_seconds=decoding_seconds,
        fold_count=settings.folds,
        unscored_graphs=[lower(architecture, settings.tasks) for architecture in unscored.values()],
    )


class StageTimer:
    """Estimates the remaining stages of `experiment`, limits each under `budget`, and reports the time that is left."""

    def __init__(self, experiment: Experiment[SearchConfig], budget: TimeBudget) -> None:
        self.budget = budget
        self._experiment = experiment
        self._estimate_stages()

    def fill_time_limit(self) -> None:
        """Raise the steps and trials of a new run so that it fills a long `--time`, unless the user set them.

        The steps grow by at most _MAX_STEP_FACTOR, and the trials to at most _MAX_PLANNED_TRIALS; neither decreases.
        The settings are saved and the stages estimated again. Without `--time`, nothing changes.
        """
        remaining_seconds = self.budget.get_remaining_seconds()
        if remaining_seconds is None:
            return
        config = self._experiment.config
        settings = self._experiment.settings
        assert settings.training_budget
        seconds = remaining_seconds - self._scoring_seconds
        training_seconds = self._teacher_seconds + self._parent_seconds + self._finalist_seconds
        step_factor = min(max(_PLANNED_TRAINING_FRACTION * seconds / training_seconds, 1), _MAX_STEP_FACTOR)
        steps = config.steps or round(settings.training_budget.steps * step_factor)
        affordable_trials = min(int(_PLANNED_TRIALS_FRACTION * seconds / self._seconds_per_trial), _MAX_PLANNED_TRIALS)
        trial_count = config.trials or max(affordable_trials, settings.trials)
        training_budget = settings.training_budget.model_copy(update={"steps": steps})
        self._experiment.save_settings(training_budget=training_budget, trials=trial_count)
        self._estimate_stages()

    def report_plan(self) -> None:
        """Report the steps, trials and folds of the search, with its estimated duration."""
        settings = self._experiment.settings
        assert settings.training_budget
        seconds = self._teacher_seconds + self._parent_seconds + self._estimate_from_trials()
        minutes = max(self._report_remaining(seconds) / 60, 1)
        count = self.budget.worker_count
        device = "GPU" if self.budget.throughput.device == "cuda" else "CPU"
        self._experiment.progress.note(
            f"Effort: --steps {settings.training_budget.steps} --trials {settings.trials} --folds {settings.folds}. "
            f"About {minutes:.0f} min with {count} {device} worker{'s' if count > 1 else ''}."
        )

    def has_time_for_teacher(self) -> bool:
        """Return whether the teacher needs at most _TEACHER_FRACTION of the remaining time; True without `--time`."""
        limit = self.budget.get_remaining_seconds(_TEACHER_FRACTION)
        return limit is None or self._teacher_seconds <= limit

    def get_parent_time_limit_s(self) -> float | None:
        """Return the seconds that all parents may take, or None without `--time`."""
        return self.budget.get_remaining_seconds(_PARENT_FRACTION)

    def get_trial_time_limit_s(self) -> float | None:
        """Return the timeout of a trial that starts now, or None without `--time`.

        It is `_SINGLE_TRIAL_FRACTION` of the remaining seconds that are not reserved for scoring, and may be 0.
        """
        return self.budget.get_remaining_seconds(_SINGLE_TRIAL_FRACTION)

    def get_trials_deadline(self) -> float | None:
        """Return the `time.monotonic()` by which all trials should end, or None without `--time`.

        It leaves the estimated time of finalists and scoring, but gives trials at least _MIN_TRIALS_FRACTION of the
        remaining time.
        """
        seconds = self.budget.get_remaining_seconds()
        if seconds is None:
            return None
        later_seconds = self._finalist_seconds + self._scoring_seconds
        return time.monotonic() + max(_MIN_TRIALS_FRACTION * seconds, seconds - later_seconds)

    def report_parents(self, step_count: int, total: int, elapsed_seconds: float) -> None:
        """Report that the parents have taken `step_count` of their `total` steps in `elapsed_seconds`."""
        fraction = step_count / total
        stage_seconds = elapsed_seconds / fraction if fraction > 0.2 else self._parent_seconds
        self._report_remaining((1 - fraction) * stage_seconds + self._estimate_from_trials())
        self._experiment.progress.advance("Parents", step_count, total)

    def report_trials(self, trials: Sequence[Trial]) -> None:
        """Report that `trials` have finished, and revise the estimate of the others from their durations."""
        total = self._experiment.settings.trials
        self._seconds_per_trial = fmean(trial.seconds for trial in trials) / self.budget.worker_count
        self._remaining_trial_count = max(total - len(trials), 0)
        self._report_remaining(self._estimate_from_trials())
        self._experiment.progress.advance("Trials", len(trials), total)

    def report_finalists(self, jobs: Sequence[TrainingJob], unfinished_jobs: Sequence[TrainingJob]) -> None:
        """Report that, of the finalists' `jobs`, only `unfinished_jobs` are left."""
        self._report_remaining(self.budget.estimate_training(unfinished_jobs) + self.budget.estimate_scoring(jobs))
        self._experiment.progress.advance("Finalists", len(jobs) - len(unfinished_jobs), len(jobs))

    def _estimate_stages(self) -> None:
        """Estimate the seconds of each stage on all workers. Random architectures represent trials still to run."""
        experiment = self._experiment
        settings = experiment.settings
        assert settings.space and settings.training_budget
        budget = self.budget
        planner = JobPlanner(settings)
        teacher = plan_teacher(experiment)
        self._teacher_seconds = budget.estimate_job(teacher, fold_count=1) if teacher else 0
        if teacher and teacher.timm_name:
            macs = count_timm_macs(teacher.timm_name, teacher.architecture.resolution)
            self._teacher_seconds *= max(macs / estimate_host_work(teacher.build_graph(settings.tasks)), 1)
        parents = [budget.throughput.estimate_training(job.graphs, job.schedule) for job in plan_parents(experiment)]
        self._parent_seconds = compute_makespan(parents, budget.worker_count)

        logged_trials = TrialLog(experiment.run.path).read_trials()
        self._remaining_trial_count = max(settings.trials - len(logged_trials), 0)
        samples = [
            settings.space.build_architecture(settings.space.sample_choices(Random(seed)))
            for seed in range(settings.training_budget.finalists)
        ]
        trials = [planner.plan_trial(architecture, 0) for architecture in samples]
        self._seconds_per_trial = fmean(budget.estimate_job(job, fold_count=1) for job in trials) / budget.worker_count

        if self._remaining_trial_count:
            sample_finalists = [planner.plan_finalist("", architecture, 0) for architecture in samples]
            finalists = plan_finalists(experiment, []) + sample_finalists[: count_finalists(settings.trials)]
        else:
            finalists = plan_finalists(experiment, logged_trials)
        self._finalist_seconds = budget.estimate_training(finalists)
        self._scoring_seconds = budget.estimate_scoring(finalists)

    def _estimate_from_trials(self) -> float:
        """Return the seconds of the remaining trials and of all later stages."""
        return self._seconds_per_trial * self._remaining_trial_count + self._finalist_seconds + self._scoring_seconds

    def _report_remaining(self, seconds: float) -> float:
        """Report and return `seconds`, or the time to the deadline if that is less."""
        if self.budget.deadline is not None:
            seconds = max(min(seconds, self.budget.deadline - time.monotonic()), 0)
        self._experiment.progress.estimate_remaining(seconds)
        return seconds
