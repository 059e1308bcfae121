"""A run on the terminal: its messages, stage bars, remaining time and current front, and its final summary."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich import progress as bars
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.text import Text

from nas.progress import Progress

if TYPE_CHECKING:
    from nas.run.log import Trial
    from nas.run.records import RunSettings

LOG_SECONDS = 20.0  # the maximum interval between two lines of a log
_LOG_LINES = 4  # additional lines per stage, at equal fractions of it


class _TerminalProgress(Progress):
    """A `Progress` for a Rich console: live bars and the current front on a terminal, and else log lines."""

    def __init__(self, console: Console) -> None:
        columns = (bars.TextColumn("{task.description}"), bars.BarColumn(), bars.MofNCompleteColumn())
        self._bars = bars.Progress(*columns, bars.TimeElapsedColumn(), bars.TimeRemainingColumn(), console=console)
        self._console = console
        self._is_live = console.is_terminal or console.is_jupyter
        self._stages: dict[str, bars.TaskID] = {}
        self._logged_parts: dict[str, int] = {}
        self._stage = ""
        self._trials: list[RenderableType] = []
        self._expected_end: float | None = None
        self._printed_at = time.monotonic()

    def __rich__(self) -> RenderableType:
        """Return the live display: a bar for each stage, the remaining time and the current front."""
        return Group(self._bars, Text(self._describe_remaining().capitalize()), *self._trials)

    def note(self, text: str) -> None:
        """Print `text` literally, and restart the `LOG_SECONDS` interval."""
        self._printed_at = time.monotonic()
        self._console.print(text, markup=False, emoji=False, highlight=False, soft_wrap=True)

    def advance(self, stage: str, done: int, total: int) -> None:
        """Make `stage` current, and set its bar to `done` of `total`, which is 0 if unknown.

        Without a terminal, also log a line at each of `_LOG_LINES` equal fractions of `total`, or every 10 steps if it
        is unknown, except in the stage's first second.
        """
        if stage not in self._stages:
            self._stages[stage] = self._bars.add_task(stage)
        self._bars.update(self._stages[stage], completed=done, total=total or None)
        self._stage = stage
        part = _LOG_LINES * done // total if total else done // 10
        if not self._is_live and part > self._logged_parts.get(stage, 0):
            self._logged_parts[stage] = part
            if (self._bars.tasks[self._stages[stage]].elapsed or 0) >= 1:
                self._log_stage()

    def estimate_remaining(self, seconds: float) -> None:
        """Record that the whole operation is expected to end `seconds` from now."""
        self._expected_end = time.monotonic() + seconds

    def trials(self, settings: RunSettings, trials: Sequence[Trial]) -> None:
        """Show the front of `trials` under the budget of `settings` in the live display, if there is one."""
        if self._is_live:
            from nas.report.terminal import render_trials

            self._trials = [render_trials(trials, settings.budget, simulated=settings.simulated)]

    def log_until(self, stop: threading.Event) -> None:
        """Print the current stage whenever nothing has been printed for LOG_SECONDS, until `stop` is set."""
        while not stop.wait(max(self._printed_at + LOG_SECONDS - time.monotonic(), 0)):
            if time.monotonic() >= self._printed_at + LOG_SECONDS:
                self._log_stage()

    def update_notebook_until(self, stop: threading.Event) -> None:
        """Show the live display in the notebook's running cell, and update it each second until `stop` is set."""
        from IPython.display import display

        view = Padding(self, 0)  # a Rich object that IPython can display, without widgets
        handle = display(view, display_id=True)
        while not stop.wait(1):
            handle.update(view)
        self._expected_end = None
        self._trials = []
        handle.update(view)

    def _log_stage(self) -> None:
        """Print the current stage's name, counts, and elapsed and remaining time, or `Starting.` before any stage."""
        if not self._stage:
            self.note("Starting.")
            return
        task = self._bars.tasks[self._stages[self._stage]]
        total = f" of {task.total:,}" if task.total else ""
        times = filter(None, (f"{task.elapsed or 0:.0f} s", self._describe_remaining()))
        self.note(f"{self._stage}: {task.completed:,}{total} ({'; '.join(times)})")

    def _describe_remaining(self) -> str:
        """Return a phrase such as `about 5 min left in all`, or an empty string if there is no estimate."""
        if self._expected_end is None:
            return ""
        minutes = round((self._expected_end - time.monotonic()) / 60)
        return f"about {minutes} min left in all" if minutes >= 1 else "under a minute left in all"


@contextmanager
def display_progress() -> Iterator[Progress]:
    """Yield a `Progress` that writes to standard error: live bars on a terminal or in a notebook, or else log lines.

    In a log, a background thread adds a line at least every `LOG_SECONDS` until the context exits.
    """
    console = Console(stderr=True)
    progress = _TerminalProgress(console)
    if console.is_terminal:
        with Live(progress, console=console, transient=True, refresh_per_second=2):
            yield progress
        return
    stop = threading.Event()
    target = progress.update_notebook_until if console.is_jupyter else progress.log_until
    thread = threading.Thread(target=target, args=[stop], daemon=True)
    thread.start()
    try:
        yield progress
    finally:
        stop.set()
        thread.join()


def print_summary(run_directories: Sequence[Path], page_path: Path) -> None:
    """Print the summary of `run_directories`, whose report is at `page_path`. `--verbose` adds their details."""
    from nas.report.runs import load_runs
    from nas.report.terminal import print_runs

    print_runs(load_runs(run_directories), page_path, verbose=logging.getLogger("nas").isEnabledFor(logging.DEBUG))
