"""The interface of the workers that run a search's jobs, and its implementation for the current process."""

import errno
import re
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, as_completed, wait
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, override

from nas.errors import UserError
from nas.run.log import TrialResult
from nas.training.watchdog import enforce_timeout

if TYPE_CHECKING:  # a worker imports this module, and needs neither Optuna nor the sampler
    from nas.search.study import Params, TrialQueue

type Files = dict[str, Path]
# It must be defined at the top level of a module that workers can import.
type JobFunction[Context, Job, Result] = Callable[[Context, Files, Job], Result]


@dataclass(frozen=True)
class Failure:
    """Replaces the result of a job that raised an exception, hung, or repeatedly killed its worker."""

    error: str
    traceback: str = ""


def attempt[Context, Job, Result](
    function: JobFunction[Context, Job, Result], context: Context, files: Files, job: Job, *, may_exit: bool = False
) -> Result | Failure:
    """Return `function(context, files, job)`, or a Failure if it raises an exception or hangs.

    With `may_exit`, a job that hangs in native code terminates this process.

    Raises:
        UserError: The job raised it. It concerns the whole search, so it is not converted to a Failure.
        OSError: Likewise, as for a full disk or a missing file, unless the job ran out of memory.
    """
    try:
        with enforce_timeout(may_exit=may_exit):
            return function(context, files, job)
    except Exception as error:
        if isinstance(error, UserError) or (isinstance(error, OSError) and error.errno != errno.ENOMEM):
            raise
        # The traceback is stored in the run, which must not name local directories.
        stack = re.sub(r'(?<=File ")[^"\n]*[/\\]', "", traceback.format_exc())
        return Failure(f"{type(error).__name__}: {error}".removesuffix(": "), stack)


def warm_up_worker(*_: object) -> None:
    """Import the modules that training needs, which takes seconds. It is a worker's first job."""
    import torch

    torch.optim.Adam(torch.nn.Linear(1, 1).parameters())


def to_trial_result(result: TrialResult | Failure) -> TrialResult:
    """Return `result`, converted to the result of a failed trial if it is a Failure."""
    return TrialResult(error=result.error, traceback=result.traceback) if isinstance(result, Failure) else result


class Workers(ABC):
    """Runs jobs. A subclass defines `count`, the number of concurrent jobs, and `submit`."""

    count: int

    @abstractmethod
    def submit(self, function: JobFunction[Any, Any, Any], context: Any, files: Files, job: Any) -> Future[Any]:
        """Return the future of `attempt(function, context, files, job)`, with paths that the worker can read.

        Its result is the function's, or a Failure if the job raised an exception other than UserError or OSError.
        """

    def map_jobs[Context, Job, Result](
        self, function: JobFunction[Context, Job, Result], context: Context, files: Files, jobs: Iterable[Job]
    ) -> Iterator[tuple[Job, Result | Failure]]:
        """Yield each of `jobs` with its `function(context, files, job)`, in order of completion.

        The next job is taken from `jobs` only when a worker is idle.
        """
        running: dict[Future[Any], Job] = {}

        def wait_for_job() -> tuple[Job, Result | Failure]:
            """Block until a job in `running` ends, remove it, and return it with its result or Failure."""
            future = next(as_completed(running))
            return running.pop(future), future.result()

        for job in jobs:
            running[self.submit(function, context, files, job)] = job
            if len(running) == self.count:
                yield wait_for_job()
        while running:
            yield wait_for_job()

    def run_trials[Context](
        self, queue: TrialQueue, function: JobFunction[Context, Params, TrialResult], context: Context, files: Files
    ) -> None:
        """Run `function(context, files, params)` for each trial of `queue` until it stops, and then close it."""
        running: dict[Future[Any], int] = {}
        while running or not queue.stop_reason:
            proposal = queue.start_trial() if len(running) < self.count else None
            if proposal:
                number, params = proposal
                running[self.submit(function, context, files, params)] = number
            done, _ = wait(running, timeout=0 if proposal else None, return_when=FIRST_COMPLETED)
            # Results are recorded before any exception is raised, so that no finished trial is lost.
            for future in sorted(done, key=lambda future: future.exception() is not None):
                queue.finish_trial(running.pop(future), to_trial_result(future.result()))
        queue.close()


class InlineWorkers(Workers):
    """Runs each job synchronously in this process."""

    count = 1

    @override
    def submit(self, function: JobFunction[Any, Any, Any], context: Any, files: Files, job: Any) -> Future[Any]:
        """Run `attempt(function, context, files, job)` now, and return a completed future of its result."""
        future: Future[Any] = Future()
        future.set_result(attempt(function, context, files, job))
        return future
