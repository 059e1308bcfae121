"""The trial record, and a run's trial log: `trials.jsonl` for programs and `trials.csv` for spreadsheets.

The Optuna journal is the source of a run's trials, and the log is derived from it, so that a report needs neither
Optuna nor the search space. A run without a journal has only the log, from which a search rebuilds the journal.
"""

import csv
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from operator import not_
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError

from nas.cost.cost import Cost
from nas.errors import UserError
from nas.files import annotate_os_error, compute_digest, truncate_incomplete_line, write_atomic
from nas.scoring.records import Record
from nas.space.architecture import Architecture
from nas.space.space import Choice

COST_METRICS = ("params", "macs", "latency_ms", "sram_kib", "flash_kib", "energy_uj")


def format_trial_id(number: int) -> str:
    """Return the id of the trial with this `number`: `t017` for 17."""
    return f"t{number:03d}"


class TrialIds(Record):
    """How a run names its trials. Under `--from`, a network keeps its id, and no other network gets that id.

    Attributes:
        inherited: The ids of all trials of the `--from` run and of its own sources, by architecture digest.
        offset: Added to the number of any other trial to give its id.
    """

    inherited: dict[str, Annotated[str, Field(pattern=r"^t\d+$")]] = Field(default_factory=dict)
    offset: int = 0

    def get_id(self, number: int, architecture: Architecture) -> str:
        """Return the id of the trial with this `number` and `architecture`."""
        return self.inherited.get(_compute_architecture_digest(architecture)) or format_trial_id(number + self.offset)

    def inherit(self, trials: Sequence[Trial], reused_count: int) -> TrialIds:
        """Return the ids of a run that starts with `reused_count` of the `trials` of the run that has these ids."""
        inherited = self.inherited | {_compute_architecture_digest(trial.architecture): trial.id for trial in trials}
        indices = [int(trial_id.removeprefix("t")) for trial_id in inherited.values()]
        return TrialIds(inherited=inherited, offset=max(indices, default=-1) + 1 - reused_count)


def _compute_architecture_digest(architecture: Architecture) -> str:
    """Return a short digest of `architecture`. Defaults are omitted, so that a new field changes no stored digest."""
    return compute_digest(architecture.model_dump_json(exclude_defaults=True).encode())[:16]


class TrialResult(Record):
    """The fields of a Trial that a worker measures. A trial that tunes hyperparameters has only these.

    Attributes:
        score: The proxy score on the validation sample, if it is defined there.
        log_loss: The log loss on that sample, which breaks ties between scores.
        tasks: The score of each task.
        cost_value: The value on the budget's cost axis.
        cost: The cost of one inference.
        seconds: The trial's duration.
        error: The type and text of the exception, if the trial failed. The text is private.
        traceback: That exception's traceback, without the directories of source files. It ends with `error`.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    score: float | None = None
    log_loss: float | None = None
    tasks: dict[str, float] = Field(default_factory=dict)
    cost_value: Annotated[float | None, Field(alias="spent")] = None
    cost: Cost | None = None
    seconds: float = 0.0
    error: str | None = None
    traceback: str = Field(default="", exclude_if=not_, repr=False)

    def to_metrics(self) -> dict[str, Any]:
        """Return the flat dictionary that Ray Tune and the Optuna journal hold, with a key for each cost metric.

        Fields at their default values are omitted.
        """
        metrics = self.model_dump(include=set(TrialResult.model_fields) - {"cost"}, exclude_defaults=True)
        if self.cost:
            metrics |= self.cost.model_dump(include=set(COST_METRICS))
        return metrics

    @classmethod
    def from_metrics(cls, metrics: Mapping[str, Any]) -> Self:
        """Return the result that `to_metrics` flattened into `metrics`. Other keys are ignored."""
        costs = {name: metrics[name] for name in COST_METRICS if name in metrics}
        return cls.model_validate({**metrics, "cost": costs or None})


class Trial(TrialResult):
    """One architecture of a search, with the result of training it briefly."""

    number: int
    id: Annotated[str, Field(pattern=r"^\w+$", max_length=100)]  # used in file names, so it has no path separator
    choices: dict[str, Choice]
    architecture: Architecture
    cost: Cost
    status: Literal["ok", "failed"] = "ok"


class TrialLog:
    """The trial log in `run_directory`. Reading is safe at any time; writing requires the run's lock."""

    def __init__(self, run_directory: Path) -> None:
        self.path = run_directory / "trials.jsonl"
        self.csv_path = run_directory / "trials.csv"
        self._columns: dict[str, None] = {}  # of the CSV file, once this object has written it

    def read_trials(self) -> list[Trial]:
        """Return the finished trials in order of number, ignoring a last line that a crash truncated.

        Of several lines with the same number, the first is used. The result is empty if there is no log.

        Raises:
            UserError: A complete line is not a valid trial.
        """
        content = self.path.read_bytes() if self.path.exists() else b""
        complete_lines = content[: content.rfind(b"\n") + 1].splitlines()
        trials: dict[int, Trial] = {}
        for line_number, line in enumerate(complete_lines, 1):
            if not line.strip():
                continue
            try:
                trial = Trial.model_validate_json(line)
            except ValidationError as error:
                raise UserError(
                    f"{self.path}: line {line_number} is not a valid trial ({error.errors()[0]['msg']}); "
                    "delete that line, and run the search again"
                ) from error
            trials.setdefault(trial.number, trial)
        return [trials[number] for number in sorted(trials)]

    def append_trial(self, trial: Trial) -> None:
        """Append `trial` to both files. `trials.jsonl` is synced to disk before this returns.

        A truncated last line is removed first. `trials.csv` is rebuilt if it is missing, if this object has not written
        it yet, or if `trial` adds a column.
        """
        self.path.parent.mkdir(parents=True, exist_ok=True)
        truncate_incomplete_line(self.path)
        with annotate_os_error(self.path), self.path.open("ab") as file:
            file.write(trial.model_dump_json().encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        row = _build_csv_row(trial)
        if row.keys() <= self._columns.keys() and self.csv_path.exists():
            with annotate_os_error(self.csv_path), self.csv_path.open("ab") as file:
                file.write(self._encode_csv([row]))
        else:
            self.write_csv()

    def replace_trials(self, trials: Sequence[Trial]) -> None:
        """Replace the content of both files with `trials`. If there are none, delete the files."""
        self.csv_path.unlink(missing_ok=True)
        if trials:
            write_atomic(self.path, "".join(f"{trial.model_dump_json()}\n" for trial in trials))
            self.write_csv()
        else:
            self.path.unlink(missing_ok=True)

    def write_csv(self) -> None:
        """Rebuild `trials.csv` from `trials.jsonl`, in order of trial number.

        If there are no trials, nothing is written or deleted.
        """
        rows = [_build_csv_row(trial) for trial in self.read_trials()]
        if rows:
            self._columns = {name: None for row in sorted(rows, key=len, reverse=True) for name in row}
            header: dict[str, object] = {name: name for name in self._columns}
            write_atomic(self.csv_path, self._encode_csv([header, *rows]))

    def _encode_csv(self, rows: Iterable[dict[str, object]]) -> bytes:
        """Return `rows` as UTF-8 CSV lines in the order of `_columns`, with cells escaped for spreadsheets."""
        from nas.tables import escape_cell  # it imports pandas, which opening a run does not need

        text = io.StringIO()
        csv.writer(text).writerows([escape_cell(row.get(name)) for name in self._columns] for row in rows)
        return text.getvalue().encode()


def _build_csv_row(trial: Trial) -> dict[str, object]:
    """Return the `trials.csv` cells of `trial` by column: id, status, scores, costs, seconds, choices and error.

    `spent` is the value on the cost axis. The error text is joined into one line.
    """
    return {
        "id": trial.id,
        "status": trial.status,
        "score": trial.score,
        **{f"score_{task}": score for task, score in trial.tasks.items()},
        **trial.cost.model_dump(include=set(COST_METRICS)),
        "spent": trial.cost_value,
        "seconds": round(trial.seconds, 2),
        **trial.choices,
        "error": " ".join((trial.error or "").split()),
    }
