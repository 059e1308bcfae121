"""The one protocol by which a long operation reports to its caller."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from nas.messages import Message

if TYPE_CHECKING:
    from nas.run.log import Trial
    from nas.run.records import RunSettings


class Progress:
    """Receives the progress of a long operation, and ignores it. Subclass it to display or record progress."""

    def note(self, text: str) -> None:
        """Receive a line of `text` that the user should read. It may name the user's files."""

    def advance(self, stage: str, done: int, total: int) -> None:
        """Receive the count `done` of the `total` steps, frames or networks of `stage`."""

    def estimate_remaining(self, seconds: float) -> None:
        """Receive the `seconds` that the whole search is now expected to need."""

    def trials(self, settings: RunSettings, trials: Sequence[Trial]) -> None:
        """Receive all finished `trials` of the run with these `settings`, each time that one finishes."""

    def report_warning(self, warning: Message) -> None:
        """Pass `warning` to `note`, with its private details."""
        self.note(warning.format_with_details())


SILENT = Progress()
