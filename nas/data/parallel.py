"""Parallelism on this machine: its usable cores and workers, and an ordered thread-pool map."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

WORKERS_PER_GPU = 4  # a small network leaves a GPU idle between its kernels
CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
WORKER_BYTES = 1 << 30
DRIVER_BYTES = 3 << 29  # the search's main process, and Ray's processes


def count_usable_cores() -> int:
    """Return the number of CPU cores on which this process may run, within its cgroups' CPU quotas, rounded up."""
    return math.ceil(min(os.process_cpu_count() or 1, _read_cpu_limit()))


def count_local_workers(*, gpus: int = 0) -> int:
    """Return the number of trial workers for this machine: one per usable core, and at least 1.

    It is limited by the cgroup's CPU quota, by `WORKER_BYTES` of memory each after `DRIVER_BYTES`, and, unless `gpus`
    is 0, to `WORKERS_PER_GPU` per GPU.
    """
    memory_bytes = min(psutil.virtual_memory().total, _read_memory_limit())
    limits = [count_usable_cores(), _read_cpu_limit(), (memory_bytes - DRIVER_BYTES) / WORKER_BYTES]
    if gpus:
        limits.append(WORKERS_PER_GPU * gpus)
    return max(1, int(min(limits)))


def count_training_threads() -> int:
    """Return the number of CPU threads for training one small network: half of `count_local_workers()`, from 1 to 4.

    More gain little, and stall whenever another process takes a core.
    """
    return min(max(1, count_local_workers() // 2), 4)


def _read_cpu_limit() -> float:
    """Return the lowest CPU quota, in cores, of this process's cgroups and their ancestors, or infinity."""
    limits = [math.inf]
    for directory in _list_cgroup_directories("cpu"):
        for file_names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2 and v1
            match _read_integers(directory, file_names):
                case [quota, period] if quota and period:
                    limits.append(quota / period)
    return min(limits)


def _read_memory_limit() -> float:
    """Return the lowest memory limit, in bytes, of this process's cgroups and their ancestors, or infinity."""
    limits = [math.inf]
    for directory in _list_cgroup_directories("memory"):
        limits += _read_integers(directory, ["memory.max", "memory.high", "memory.limit_in_bytes"])
    return min(limits)


def _list_cgroup_directories(controller: str) -> list[Path]:
    """Return the directories of this process's v1 and v2 cgroups for `controller`, and those of their ancestors.

    Some may not exist: a container mounts its own cgroup as the root, and may still be listed by the host's path.
    """
    directories = [CGROUP_DIRECTORY, CGROUP_DIRECTORY / controller]
    with suppress(OSError, ValueError):
        for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):  # the list is empty for v2
                continue
            group = Path(path.lstrip("/"))
            for mount in {controllers, controllers and controller}:
                directories += [CGROUP_DIRECTORY / mount / ancestor for ancestor in (group, *group.parents)]
    return list(dict.fromkeys(directories))


def _read_integers(directory: Path, file_names: Iterable[str]) -> list[int]:
    """Return the non-negative integers in those `file_names` that `directory` has. `max` and -1 mean no limit."""
    integers: list[int] = []
    for name in file_names:
        with suppress(OSError):
            integers += [int(field) for field in (directory / name).read_text().split() if field.isdigit()]
    return integers


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], *, threads: int | None = None
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items` in order, computed on `threads` threads (default: one per core).

    At most two items per thread are computed ahead of the consumer. `function` should release the GIL, as Pillow
    and Arrow do.
    """
    threads = threads or count_usable_cores()
    with ThreadPoolExecutor(threads) as executor:
        yield from executor.map(function, items, buffersize=2 * threads)
