"""Selecting torch's device and thread count, and managing the process's memory."""

import ctypes
import logging
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from threadpoolctl import threadpool_limits

from nas.data.parallel import count_training_threads
from nas.errors import UserError

# Parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def select_device(*, cpu: bool) -> str:
    """Return `cuda` if there is a usable GPU and `cpu` is false, and otherwise `cpu`."""
    return "cuda" if not cpu and torch.cuda.is_available() and _is_gpu_usable() else "cpu"


def count_local_gpus() -> int:
    """Return the number of GPUs that torch can use on this machine."""
    return torch.cuda.device_count() if select_device(cpu=False) == "cuda" else 0


@cache
def _is_gpu_usable() -> bool:
    """Return whether one kernel runs on the GPU, and log a warning if not. The result is cached.

    A GPU that torch was not built for counts as available, but raises an error at its first kernel.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's own warning repeats the error at length
            torch.ones(1, device="cuda").add_(1).item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        logging.getLogger("nas").warning("Training on the CPU, as torch cannot use the GPU: %s", cause)
        return False
    return True


@contextmanager
def limit_threads() -> Iterator[None]:
    """Limit torch and BLAS to `count_training_threads()` threads inside the block."""
    count = count_training_threads()
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count, "blas"):
            yield
    finally:
        torch.set_num_threads(previous_count)


def is_out_of_gpu_memory(error: Exception) -> bool:
    """Return whether `error` reports that the GPU is out of memory."""
    # CUDA and its libraries allocate outside torch's allocator, and report failures only in the message.
    markers = ("CUDA error: out of memory", "ALLOC_FAILED", "DEVICE_ALLOCATION_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(marker in str(error) for marker in markers)


@contextmanager
def convert_memory_errors() -> Iterator[None]:
    """Convert an out-of-memory error inside the block, on the CPU or the GPU, to a UserError."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On the CPU, torch raises a plain RuntimeError.
        if not (isinstance(error, MemoryError) or is_out_of_gpu_memory(error) or "can't allocate memory" in str(error)):
            raise
        location = "the GPU" if is_out_of_gpu_memory(error) else "this machine"
        raise UserError(
            f"{location} is out of memory. Free some memory or lower --workers, and repeat the command to resume; "
            "or start a new run at a lower resolution"
        ) from error


def retain_freed_memory() -> None:
    """Make glibc retain freed memory, so that it does not map and zero the activations again at every step."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the maximum that glibc accepts


def release_memory() -> None:
    """Return the memory that CUDA's and glibc's allocators have cached to the system, for other workers to use."""
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
