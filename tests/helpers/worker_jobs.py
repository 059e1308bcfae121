"""Jobs that describe the worker that runs them, or inject faults into it."""

import ctypes
import errno
import json
import os
import signal
import threading
from pathlib import Path

from nas.files import write_atomic
from nas.training import watchdog
from tests.helpers.processes import wait_until
from tests.helpers.synthetic_search import NARROW_SPACE, SyntheticObjective, run_synthetic_search, run_synthetic_trial


def describe_worker(barrier, files, job):
    """Wait until `count` jobs run at once, for a `barrier` of (directory, count), and then describe this worker."""
    directory, count = barrier
    directory.mkdir(exist_ok=True)
    (directory / str(job)).touch()
    wait_until(lambda: len(list(directory.iterdir())) >= count)
    contents = {name: (path, path.read_bytes()) for name, path in files.items()}
    return {"pid": os.getpid(), "env": dict(os.environ), "files": contents}


def inject_fault(directory: Path, files, fault):
    """Cause `fault`, or return the process id for "none". Each call appends a byte to a file named `fault`."""
    with (directory / fault).open("a") as file:
        file.write("x")
    if fault == "kill" or (fault == "kill_once" and (directory / fault).read_text() == "x"):
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "cuda_error":
        raise RuntimeError(f"CUDA error: an illegal memory access in {os.getpid()}")
    if fault == "disk_full":
        raise OSError(errno.ENOSPC, "No space left on device")
    if fault.startswith("hang"):
        _simulate_hang(directory, fault)
    return os.getpid()


def _simulate_hang(directory, fault):
    """Block forever. The timeout is shortened only in this worker and only now, so no other job can reach it."""
    with (directory / "hung_pids").open("a") as file:
        file.write(f"{os.getpid()}\n")
    if fault == "hang_python":
        watchdog.TIMEOUT_SECONDS = 0
        threading.Event().wait()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    timer_started = threading.Event()
    start_timer = watchdog.faulthandler.dump_traceback_later

    def start_short_timer(_, **options):
        start_timer(2, **options)
        timer_started.set()

    watchdog.faulthandler.dump_traceback_later = start_short_timer
    timer_started.wait()
    if fault == "hang_with_gil":
        ctypes.PyDLL(None).sleep(10_000)
    watchdog.TIMEOUT_SECONDS = 0
    ctypes.CDLL(None).sleep(10_000)


def run_faulty_trial(objective: SyntheticObjective, files, choices):
    """Inject the next fault that the file `objective.start_log` lists, and then run the trial."""
    assert objective.start_log
    fault, *later_faults = json.loads(objective.start_log.read_text())
    write_atomic(objective.start_log, json.dumps(later_faults))
    inject_fault(objective.start_log.parent, files, fault)
    return run_synthetic_trial(SyntheticObjective(objective.space), files, choices)


def run_faulty_search(run_directory: Path, trial_count, faults, *, function=run_faulty_trial, workers=None):
    """Run trials whose successive attempts have these `faults`. Return the stop reason and the log."""
    fault_list_path = run_directory.parent / "faults.json"
    fault_list_path.write_text(json.dumps(faults))
    objective = SyntheticObjective(NARROW_SPACE, start_log=fault_list_path)
    return run_synthetic_search(run_directory, trial_count, objective, function=function, workers=workers)
