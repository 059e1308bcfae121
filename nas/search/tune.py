"""Workers on Ray. Every job runs in one WorkerPool, and a Ray Tune trial waits for its job there."""

import logging
import math
import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, override
from unittest.mock import patch

import ray
from ray import tune
from ray.exceptions import RayError
from ray.tune.experiment import Trial
from ray.tune.result import RESULT_DUPLICATE
from ray.tune.schedulers import FIFOScheduler

from nas.data.parallel import WORKERS_PER_GPU
from nas.errors import UserError
from nas.host import isolate_host
from nas.run.log import TrialResult
from nas.search.guard import OBJECT_STORE_BYTES, create_private_directory, guarded
from nas.search.study import TrialQueue
from nas.search.worker_pool import (
    MAX_RETRIES,
    WORKER_DIED,
    FileVersion,
    RemoteCall,
    WorkerPool,
    get_node_id,
    get_node_options,
    start_file_cache,
)
from nas.search.workers import Files, JobFunction, Workers, to_trial_result

_EXCEPTION_KEY = "raised"  # in a Tune result, for an exception that the driver must raise
_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}


class PooledTrainable(tune.Trainable):
    """A Tune trial that submits its config, the trial's parameters, to the WorkerPool and waits for the result."""

    @override
    def setup(self, config: dict[str, Any], call: RemoteCall | None = None, pool: Any = None) -> None:
        """Store the `call` that runs a trial, and the handle of the WorkerPool `pool`."""
        self._call = call
        self._pool = pool

    @override
    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Return True, so that Tune reuses this actor for `new_config`."""
        return True

    @override
    def step(self) -> dict[str, Any]:
        """On the first call, run the job and return its metrics, or its exception under _EXCEPTION_KEY.

        The second call returns Tune's marker that ends the trial.
        """
        # A second step ends the trial, so that the next one is queued first. Tune stops an actor with no queued trial.
        if self.iteration:
            return {RESULT_DUPLICATE: True}
        result = pickle.loads(ray.get(self._pool.run_job.remote(self._call, pickle.dumps(self.config))))
        # Raised here, it would be retried, and would reach the driver only in a file that Tune syncs periodically.
        return {_EXCEPTION_KEY: result} if isinstance(result, Exception) else to_trial_result(result).to_metrics()


class _QueueSearcher(tune.search.Searcher):
    """Suggests the trials of `queue`, at most `worker_count` at a time."""

    def __init__(self, queue: TrialQueue, worker_count: int) -> None:
        super().__init__()
        self.queue = queue
        self.trial_numbers: dict[str, int] = {}  # by Tune's trial id
        self.trial_names: dict[str, str] = {}  # the run's ids, likewise
        self._worker_count = worker_count

    @override
    def suggest(self, trial_id: str) -> Any:
        """Start the queue's next trial as `trial_id` and return its parameters; None to wait, FINISHED to stop."""
        if len(self.queue.running) < self._worker_count and (proposal := self.queue.start_trial()):
            self.trial_numbers[trial_id], params = proposal
            self.trial_names[trial_id] = self.queue.get_trial_id(*proposal)
            return params
        return self.FINISHED if self.queue.stop_reason else None

    @override
    def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
        """Do nothing: _ResultCallback passes the result to the queue."""


class _ResultCallback(tune.Callback):
    """Passes results to the queue between Tune's steps, where an exception propagates unwrapped."""

    def __init__(self, searcher: _QueueSearcher) -> None:
        self._queue = searcher.queue
        self._trial_numbers = searcher.trial_numbers
        self._results: dict[int, Any] = {}

    @override
    def on_trial_result(self, iteration: int, trials: list[Trial], trial: Trial, result: dict, **info: Any) -> None:
        """Buffer the TrialResult or the exception in `result` for `on_step_end`, removing the exception from it."""
        number = self._trial_numbers[trial.trial_id]
        self._results[number] = result.pop(_EXCEPTION_KEY, None) or TrialResult.from_metrics(result)

    @override
    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """Buffer WORKER_DIED as the result of `trial`, which Tune has stopped retrying."""
        self._results[self._trial_numbers[trial.trial_id]] = WORKER_DIED

    @override
    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """Pass the buffered results of running trials to the queue, and raise any that is an exception."""
        while self._results:
            number, result = self._results.popitem()
            if isinstance(result, Exception):
                raise result
            if number in self._queue.running:  # otherwise its worker died just after it reported the result
                self._queue.finish_trial(number, to_trial_result(result))


class _NewestFirstScheduler(FIFOScheduler):
    """Schedules only the newest trial.

    Under FIFO, a trial abandons its starting actor for one that becomes idle, so short trials never get a second actor.
    """

    @override
    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """Return the newest trial of `tune_controller` if it is pending, and otherwise None."""
        return next((trial for trial in tune_controller.get_trials()[-1:] if trial.status == Trial.PENDING), None)


class RayWorkers(Workers):
    """Workers on the Ray that this process is connected to.

    Args:
        count: The number of workers, or None to derive it from the cluster's resources.
        use_gpu: Whether the workers use the cluster's GPUs, if it has any.
        directory: Where Tune stores its files.
        callbacks: The user's Tune callbacks.

    Raises:
        UserError: The cluster has no CPU.
    """

    def __init__(
        self, count: int | None, *, use_gpu: bool, directory: Path, callbacks: Sequence[tune.Callback]
    ) -> None:
        resources = ray.cluster_resources()
        cpu_count = int(resources.get("CPU", 0))
        gpu_count = int(resources.get("GPU", 0)) if use_gpu else 0
        if not cpu_count:
            raise UserError("the cluster has no CPU resources; add a node with at least one CPU")
        self.count = count or (min(cpu_count, WORKERS_PER_GPU * gpu_count) if gpu_count else cpu_count)
        # Ray counts in ten-thousandths, and a fraction that was rounded up would leave no GPU for the last worker.
        gpu_fraction = 10_000 // math.ceil(self.count / gpu_count) / 10_000 if gpu_count else 0
        options = get_node_options(get_node_id())
        self._pool: Any = ray.remote(WorkerPool).options(**options).remote(self.count, gpu_fraction)
        self._directory = directory
        self._callbacks = callbacks
        self._file_caches: dict[str, Any] = {}

    def close(self) -> None:
        """Kill the workers, which frees a cluster's resources even if this process stays connected."""
        ray.kill(self._pool)

    @override
    def submit(self, function: JobFunction[Any, Any, Any], context: Any, files: Files, job: Any) -> Future[Any]:
        """Return the future of `function(context, files, job)` in the pool.

        Its result is a Failure if the job fails or repeatedly kills its worker. It raises a job's UserError or OSError.
        """
        future: Future[Any] = Future()
        task = self._pool.run_job.remote(self._create_call(function, context, files), pickle.dumps(job))
        task.future().add_done_callback(partial(_resolve_future, future))
        return future

    @override
    def run_trials(self, queue: TrialQueue, function: JobFunction[Any, Any, Any], context: Any, files: Files) -> None:
        """Run `function(context, files, params)` for each trial of `queue` as a Tune trial, and then close `queue`.

        The user's callbacks receive the trials. A job's UserError or OSError is raised here.
        """
        searcher = _QueueSearcher(queue, self.count)
        trial_names = searcher.trial_names  # Tune pickles `get_trial_name`, which must not reference the queue

        def get_trial_name(trial: Trial) -> str:
            """Return the run's id, such as `t017`, of the Ray Tune `trial`."""
            return trial_names[trial.trial_id]

        call = self._create_call(function, context, files)
        with patch.dict(os.environ, _TUNE_ENVIRONMENT, TUNE_MAX_PENDING_TRIALS_PG=str(self.count)):
            tune.run(
                tune.with_parameters(PooledTrainable, call=call, pool=self._pool),
                name="tune",
                search_alg=searcher,
                scheduler=_NewestFirstScheduler(),
                num_samples=-1,
                resources_per_trial=tune.PlacementGroupFactory([{"memory": 1}]),  # a bundle cannot be empty
                reuse_actors=True,
                max_failures=MAX_RETRIES,
                raise_on_failed_trial=False,
                callbacks=[_ResultCallback(searcher), *self._callbacks],
                trial_name_creator=get_trial_name,
                trial_dirname_creator=get_trial_name,
                storage_path=str(self._directory.absolute()),
                verbose=0,
            )
        queue.close()

    def _create_call(self, function: JobFunction[Any, Any, Any], context: Any, files: Files) -> RemoteCall:
        """Return the call of `function`, after starting a file cache on every other node that lacks one."""
        alive_node_ids = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        for node_id in alive_node_ids - {get_node_id(), *self._file_caches}:
            self._file_caches[node_id] = start_file_cache(node_id)
        versions = {
            name: FileVersion(path.absolute(), path.stat().st_size, path.stat().st_mtime_ns)
            for name, path in files.items()
        }
        return RemoteCall(pickle.dumps((function, context)), versions, get_node_id(), self._file_caches)


def _resolve_future(future: Future[Any], task: Future[Any]) -> None:
    """Set `future` to the unpickled result of the pool's `task`, or to its exception."""
    result: Any = task.exception() or pickle.loads(task.result())
    if isinstance(result, Exception):
        future.set_exception(result)
    else:
        future.set_result(result)


@contextmanager
def open_ray_workers(
    address: str | None,
    count: int | None,
    gpu_count: int | None,
    callbacks: Sequence[tune.Callback],
    run_directory: Path,
) -> Iterator[Workers]:
    """Start a guarded local Ray or connect to a cluster, and yield workers on it.

    Args:
        address: The cluster's address, or None to start a local Ray.
        count: The number of workers, or None to derive it from the cluster's resources.
        gpu_count: The GPUs of a local Ray. On a cluster, 0 uses none and None uses all.
        callbacks: The user's Tune callbacks.
        run_directory: Where Tune stores its files if there are `callbacks`.

    Raises:
        UserError: Ray cannot start or connect, stops, or is already connected while `address` is None.
    """
    was_connected = ray.is_initialized()
    if was_connected and not address:
        raise UserError('this process is connected to a Ray; call ray.shutdown(), or pass address="auto" to use it')
    home = str(Path.home())
    with isolate_host(), create_private_directory() if address else guarded() as temporary_directory:
        try:
            if not was_connected:
                _initialise_ray(address, count, gpu_count)
            os.environ["HOME"] = home  # Ray's processes have inherited the private one by now
            directory = run_directory if callbacks else temporary_directory
            workers = RayWorkers(count, use_gpu=gpu_count != 0, directory=directory, callbacks=callbacks)
            try:
                yield workers
            finally:
                if was_connected:
                    workers.close()
        except RayError as error:
            raise UserError(f"Ray stopped: {error}\nFinished trials are kept; repeat the command to resume.") from error
        finally:
            if not was_connected:
                ray.shutdown()


def _initialise_ray(address: str | None, cpu_count: int | None, gpu_count: int | None) -> None:
    """Connect to the cluster at `address`, or if that is None start a local Ray with `cpu_count` and `gpu_count`.

    Ray detects a count that is None. Its processes inherit `sys.path`, and use one OpenMP thread. This function does
    not isolate a local Ray: call it inside `guarded`.

    Raises:
        UserError: Ray cannot start or connect.
    """
    resources: dict[str, Any] = {}
    if not address:
        resources = {"num_cpus": cpu_count, "num_gpus": gpu_count, "object_store_memory": OBJECT_STORE_BYTES}
    python_path = os.pathsep.join(map(os.path.abspath, sys.path))
    try:
        with patch.dict(os.environ, PYTHONPATH=python_path, OMP_NUM_THREADS="1", RAY_USAGE_STATS_ENABLED="0"):
            ray.init(
                address or "local",
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.CRITICAL,
                **resources,
            )
    except (OSError, ValueError, RuntimeError, RayError) as error:
        fix = f"--address {address}: run on a node of that cluster, with its token" if address else "Ray cannot start"
        raise UserError(f"{fix}. {' '.join(str(error).split())}") from error
