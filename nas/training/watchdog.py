"""A timeout for hung jobs. It limits the time without progress, so it never interrupts a job that is only slow."""

import faulthandler
import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count

TIMEOUT_SECONDS = 20 * 60
GRACE_SECONDS = 60  # for a job to stop after it is interrupted
_TICK_SECONDS = 1.0
_heartbeat = threading.Event()


class HangError(Exception):
    """A job has stopped making progress."""


def send_heartbeat() -> None:
    """Record that this process's job is making progress."""
    _heartbeat.set()


@contextmanager
def enforce_timeout(*, may_exit: bool = False) -> Iterator[None]:
    """Raise HangError inside the block after TIMEOUT_SECONDS without a call of `send_heartbeat`.

    It uses SIGALRM, so on Windows or outside the main thread it only logs a warning. An exception cannot interrupt
    native code that never returns. With `may_exit`, the process exits if the block still runs GRACE_SECONDS after the
    timeout.
    """
    done = threading.Event()
    message = f"timed out after {TIMEOUT_SECONDS / 60:g} min without progress"
    is_interruptible = sys.platform != "win32" and threading.current_thread() is threading.main_thread()

    def raise_timeout(*_: object) -> None:
        """Handle SIGALRM: set `done` and raise HangError, unless `done` is already set."""
        if not done.is_set():
            done.set()
            raise HangError(message)

    def monitor_job(thread_id: int | None) -> None:
        """Wait until the block ends or times out. On a timeout, signal the thread `thread_id`, unless it is None."""
        if _wait_for_timeout(done, may_exit=may_exit):
            _interrupt_job(thread_id, done, message)

    with ExitStack() as stack:
        if is_interruptible:
            previous_handler = signal.signal(signal.SIGALRM, raise_timeout) or signal.SIG_DFL
            stack.callback(signal.signal, signal.SIGALRM, previous_handler)
        if may_exit:
            stack.callback(faulthandler.cancel_dump_traceback_later)
        thread_id = threading.get_ident() if is_interruptible else None
        monitor = threading.Thread(target=monitor_job, args=[thread_id], daemon=True)
        monitor.start()
        stack.callback(monitor.join)
        stack.callback(done.set)
        yield


def _interrupt_job(thread_id: int | None, done: threading.Event, message: str) -> None:
    """Send SIGALRM to the thread `thread_id`, unless it is None, at every tick until `done` is set.

    If that takes more than GRACE_SECONDS, one warning with `message` is logged.
    """
    for tick in count():  # repeated, as a signal that arrives just before the job blocks does not wake it
        if thread_id is not None:
            signal.pthread_kill(thread_id, signal.SIGALRM)
        if done.wait(_TICK_SECONDS):
            return
        if tick == GRACE_SECONDS // _TICK_SECONDS:
            logging.getLogger("nas").warning("A job %s and does not stop. Kill the search and resume it.", message)


def _wait_for_timeout(done: threading.Event, *, may_exit: bool) -> bool:
    """Return True after TIMEOUT_SECONDS without a heartbeat, or False as soon as `done` is set.

    It counts ticks and reads no clock, so that any suspension of the process counts as one tick.

    With `may_exit`, it also arms a timer that dumps the tracebacks and exits the process GRACE_SECONDS after the
    timeout.
    """
    idle_s = 0.0
    while idle_s < TIMEOUT_SECONDS:
        if may_exit:  # faulthandler's timer fires even while native code holds the GIL
            faulthandler.dump_traceback_later(max(TIMEOUT_SECONDS - idle_s, 0) + GRACE_SECONDS, exit=True)
        if done.wait(_TICK_SECONDS):
            return False
        idle_s += _TICK_SECONDS
        if _heartbeat.is_set():
            _heartbeat.clear()
            idle_s = 0
    return True
