"""The pool of Ray actors that runs all jobs of a search, and the transfer of a job's files to other nodes.

An actor keeps its process and its GPU, so each worker imports torch once and stays on the GPU that it first used. Ray
would start new processes before and after Tune's trials, and may assign another GPU to a task's reused process.
"""

import asyncio
import os
import pickle
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import ray
from ray.exceptions import NodeDiedError, OutOfMemoryError, RayActorError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nas.errors import UserError
from nas.files import annotate_os_error
from nas.search.workers import Failure, attempt
from nas.training.watchdog import HangError

MAX_RETRIES = 2  # of a job whose worker dies
WORKER_DIED = Failure(f"its worker died {MAX_RETRIES + 1} times, typically out of memory or after a hang timed out")
# Ray schedules new workers on a dead node until its health checks time out, which can take about a minute.
_START_ATTEMPTS = 20
_START_RETRY_SECONDS = 5
_WORKER_DEATH_ERRORS = (RayActorError, OutOfMemoryError, NodeDiedError)
# After most CUDA errors a process cannot use its GPU again, and a job that hung may still hold a lock.
_FATAL_ERRORS = ("CUDA error", HangError.__name__)
_CHUNK_BYTES = 16 << 20


def get_node_id() -> str:
    """Return the id of the Ray node that runs this process."""
    return ray.get_runtime_context().get_node_id()


def get_node_options(node_id: str) -> dict[str, Any]:
    """Return the options that schedule a task or actor on the node `node_id`, without reserving a CPU."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


class FileVersion(NamedTuple):
    """Identifies the content of a file on the driver's node."""

    path: Path
    size_bytes: int
    modified_ns: int


class FileCache:
    """The actor that holds a node's copies of files. They are unlinked, so they are freed however the actor ends."""

    def __init__(self) -> None:
        self._files: dict[FileVersion, IO[bytes]] = {}

    def fetch_file(self, source_node_id: str, version: FileVersion) -> Path | OSError:
        """Return the path of a local copy of `version` from `source_node_id`, or the error that prevented it.

        The first call copies the file into the cache directory. The path is under `/proc`, and is valid while this
        actor lives.
        """
        from nas.data.disk_cache import get_cache_directory  # it imports pandas, which a worker does not need

        if version not in self._files:
            read_chunk = ray.remote(_read_chunk).options(**get_node_options(source_node_id))
            try:
                get_cache_directory().mkdir(parents=True, exist_ok=True)  # the temporary directory may be in memory
                file = tempfile.TemporaryFile(dir=get_cache_directory())  # noqa: SIM115
                with annotate_os_error(get_cache_directory()):
                    for offset in range(0, version.size_bytes, _CHUNK_BYTES):
                        file.write(ray.get(read_chunk.remote(version.path, offset)))
                    file.flush()
            except OSError as error:
                return error
            self._files[version] = file
        return Path(f"/proc/{os.getpid()}/fd/{self._files[version].fileno()}")


def _read_chunk(path: Path, offset: int) -> bytes:
    """Return up to _CHUNK_BYTES of the file `path`, from the byte `offset`."""
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(_CHUNK_BYTES)


def start_file_cache(node_id: str) -> Any:
    """Start a FileCache actor on the node `node_id`, and return its handle."""
    return ray.remote(FileCache).options(max_restarts=-1, max_task_retries=2, **get_node_options(node_id)).remote()


_get_fallback_file_cache = cache(start_file_cache)  # for a node that joined after the RemoteCall was created


@dataclass(frozen=True)
class RemoteCall:
    """A job function with its context and files.

    Attributes:
        payload: The function and the context. They stay pickled until torch can be imported with one thread.
        files: The files that the function reads, by name.
        source_node_id: The node that has those files.
        file_caches: The FileCache actor of each other node, by node id.
    """

    payload: bytes
    files: dict[str, FileVersion]
    source_node_id: str
    file_caches: dict[str, Any]

    def run(self, job: bytes) -> Any:
        """Return the result or the Failure of the pickled `job`, or else an exception for the driver to raise."""
        try:
            with ExitStack() as open_files:
                files = {name: self._locate_file(version, open_files) for name, version in self.files.items()}
                function, context = pickle.loads(self.payload)
                return attempt(function, context, files, pickle.loads(job), may_exit=True)
        except (UserError, OSError) as error:
            return error
        except (ImportError, AttributeError) as error:
            return UserError(f"a worker cannot load its job ({error}); install the same version of nas on every node")

    def _locate_file(self, version: FileVersion, open_files: ExitStack) -> Path:
        """Return a path of `version` on this node, which is valid until `open_files` closes."""
        node_id = get_node_id()
        if node_id == self.source_node_id:
            return version.path
        file_cache = self.file_caches.get(node_id) or _get_fallback_file_cache(node_id)
        path = ray.get(file_cache.fetch_file.remote(self.source_node_id, version))
        if isinstance(path, OSError):
            raise path
        file = open_files.enter_context(path.open("rb"))
        return Path(f"/proc/self/fd/{file.fileno()}")


class Worker:
    """The actor that runs one job at a time."""

    _has_fatal_error = False

    def get_device(self) -> str:
        """Return a name for this worker's node and GPU."""
        return f"{get_node_id()} {ray.get_gpu_ids()}"

    def run_job(self, call: RemoteCall, job: bytes) -> bytes:
        """Return `call.run(job)` pickled, so that the pool forwards it without importing torch.

        The job runs with one thread, and sees no GPU unless Ray assigned one. If the previous job ended with one of
        _FATAL_ERRORS, the process exits instead, so that the pool runs `job` on a new worker.
        """
        if self._has_fatal_error:  # the pool starts another worker, and runs this job again
            os._exit(1)
        os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"), "1"))
        if not ray.get_gpu_ids():  # Ray would leave all GPUs of the node visible
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        result = call.run(job)
        self._has_fatal_error = isinstance(result, Failure) and any(name in result.error for name in _FATAL_ERRORS)
        return pickle.dumps(result)


class WorkerPool:
    """The actor that owns `worker_count` workers, each with one CPU and `gpu_fraction` of a GPU.

    `run_job` waits for an idle worker. A worker that dies is replaced, and its job is retried up to MAX_RETRIES times
    before the result is WORKER_DIED.
    """

    async def __init__(self, worker_count: int, gpu_fraction: float) -> None:  # type: ignore[misc]
        self._worker_class: Any = ray.remote(num_cpus=1, num_gpus=gpu_fraction)(Worker)
        self._idle_workers: list[tuple[Any, str]] = []  # each with its device
        self._idle_count = asyncio.Semaphore(0)
        self._job_counts: Counter[str] = Counter()  # of running jobs, by device
        self._start_tasks: list[asyncio.Task[None]] = []
        for _ in range(worker_count):
            self._start_worker()

    async def run_job(self, call: RemoteCall, job: bytes) -> bytes:
        """Return, pickled, `call.run(job)` from an idle worker of the least busy device, or WORKER_DIED."""
        for _ in range(MAX_RETRIES + 1):
            await self._idle_count.acquire()
            worker, device = min(self._idle_workers, key=lambda idle: self._job_counts[idle[1]])
            self._idle_workers.remove((worker, device))
            self._job_counts[device] += 1
            try:
                result = await worker.run_job.remote(call, job)
            except _WORKER_DEATH_ERRORS:
                ray.kill(worker)
                self._start_worker()
            else:
                self._add_idle_worker(worker, device)
                return result
            finally:
                self._job_counts[device] -= 1
        return pickle.dumps(WORKER_DIED)

    def _start_worker(self) -> None:
        """Start a worker in the background. It becomes idle only once it responds, so no job waits for a dead node.

        After _START_ATTEMPTS failed starts, the dead worker is added anyway, and its first job counts the death.
        """

        async def wait_for_worker() -> None:
            """Start actors until one responds, up to _START_ATTEMPTS, and add the last one to the idle workers."""
            device = ""  # if no start succeeds, the worker's first job counts the death
            for _ in range(_START_ATTEMPTS):
                worker = self._worker_class.remote()
                try:
                    device = await worker.get_device.remote()
                    break
                except _WORKER_DEATH_ERRORS:
                    ray.kill(worker)
                    await asyncio.sleep(_START_RETRY_SECONDS)
            self._add_idle_worker(worker, device)

        self._start_tasks.append(asyncio.create_task(wait_for_worker()))

    def _add_idle_worker(self, worker: Any, device: str) -> None:
        """Make the actor `worker`, on the node and GPU named `device`, available to one waiting `run_job` call."""
        self._idle_workers.append((worker, device))
        self._idle_count.release()
