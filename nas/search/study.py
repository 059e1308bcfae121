"""A run's Optuna study, as the queue from which workers take trials."""

import logging
import time
from collections.abc import Callable, Mapping
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any, Literal, override

import optuna
from optuna.samplers import BaseSampler
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import TrialState

from nas.errors import UserError
from nas.files import annotate_os_error, truncate_incomplete_line
from nas.messages import Message
from nas.run.folder import Run
from nas.run.log import Trial, TrialLog, TrialResult, format_trial_id
from nas.run.records import RunSettings
from nas.search.feasible import FeasibleSet
from nas.search.proposer import FeasibleProposer, Params, Proposer, silence_optuna

StopReason = Literal["done", "exhausted", "time", "failing"]

# The consecutive failures that stop a run, before and after its first successful trial.
_MAX_INITIAL_FAILURES = 5
_MAX_LATER_FAILURES = 20

_logger = logging.getLogger(__name__)


class _NoOpLock(JournalFileOpenLock):
    """Replaces Optuna's lock file, which a crash would leave behind. The run directory is already locked."""

    @override
    def acquire(self) -> bool:
        return True

    @override
    def release(self) -> None:
        pass


class TrialQueue:
    """The trials of an Optuna study, in an order that does not depend on when each one finishes.

    Trial n starts when all up to n - `window` have finished, and the study has been told the results of exactly those.
    A result is stored at once in the trial's `result` attribute, so the journal holds the complete state.

    Args:
        path: The journal file. It is created or resumed.
        proposer: Proposes the parameters.
        trial_count: The total number of trials, finished ones included.
        window: The maximum number of consecutive trials whose results the sampler has not seen, the new one included.
        cost_axis: The name of the second objective, or None for a study of the score alone.
        imported_trials: The parameters and results, by number, of finished trials that the journal may lack.
        deadline: The `time.monotonic()` by which trials should end.
        on_result: Receives the number, the parameters and the result of each trial that finishes.
        on_warning: Receives a warning for each trial that the user added to the study and that cannot run as it is.
        get_trial_id: Returns a trial's id from its number and parameters.

    Attributes:
        running: The parameters of the running trials, by number.
        finished: The parameters and results of the finished trials, by number.
        stop_reason: Why no further trial starts, or None.
    """

    def __init__(
        self,
        path: Path,
        proposer: Proposer,
        *,
        trial_count: int,
        window: int,
        cost_axis: str | None = None,
        imported_trials: Mapping[int, tuple[Params, TrialResult]] = {},
        deadline: float | None = None,
        on_result: Callable[[int, Params, TrialResult], None] = lambda *_: None,
        on_warning: Callable[[Message], None] = lambda _: None,
        get_trial_id: Callable[[int, Params], str] = lambda number, _: format_trial_id(number),
    ) -> None:
        self.path = path
        self.get_trial_id = get_trial_id
        self.running: dict[int, Params] = {}
        self.finished: dict[int, tuple[Params, TrialResult]] = {}
        self.stop_reason: StopReason | None = None
        self._proposer = proposer
        self._trial_count = trial_count
        self._window = window
        self._cost_axis = cost_axis
        self._deadline = deadline
        self._on_result = on_result
        self._on_warning = on_warning
        self._skipped_numbers: set[int] = set()
        self._failed_numbers: list[int] = []  # since the last success
        with annotate_os_error(path):
            self._open_study(imported_trials)
            if self.finished and not self._has_success():  # all failed, and the cause may have been fixed since
                path.unlink()
                self._open_study({})

    def start_trial(self) -> tuple[int, Params] | None:
        """Return the next trial's number and parameters, or None if the queue has stopped or must wait for a result.

        The trial is the lowest number that is not finished, running or skipped. It is written to the journal and added
        to `running`. If no further trial may start, `stop_reason` is set.
        """
        self._skip_closed_trials()
        used_numbers = {*self.finished, *self.running, *self._skipped_numbers}
        number = next(number for number in count() if number not in used_numbers)
        if self.stop_reason or self._must_wait(number):
            return None
        self.stop_reason = self._find_stop_reason(number)
        if self.stop_reason:
            return None
        with annotate_os_error(self.path):
            params = self._propose_params(number)
        if params is None:
            self.stop_reason = "exhausted"
            return None
        self.running[number] = params
        return number, params

    def finish_trial(self, number: int, result: TrialResult) -> None:
        """Store the `result` of the running trial `number`, and pass it to `on_result`."""
        with annotate_os_error(self.path):
            self._storage.set_trial_user_attr(number, "result", result.to_metrics())
        params = self.running.pop(number)
        self.finished[number] = params, result
        if result.error:
            self._failed_numbers.append(number)
            _logger.info("Trial %d failed: %s\n%s", number, result.error, result.traceback)
        else:
            self._failed_numbers.clear()
            _logger.debug("Trial %d scored %s in %.1f s", number, result.score, result.seconds)
        self._on_result(number, params, result)

    def close(self) -> None:
        """Tell the Optuna study the remaining results. Raises UserError if all trials failed, or too many in a row."""
        with annotate_os_error(self.path):
            self._tell_results(last_number=self._trial_count)
        if self.stop_reason == "failing" or (self._failed_numbers and not self._has_success()):
            number = self._failed_numbers[-1]
            params, result = self.finished[number]
            scope = "the last" if self._has_success() else "all"
            error = UserError(
                f"{self.path.parent}: {scope} {len(self._failed_numbers)} trials failed, "
                f"{self.get_trial_id(number, params)} with: {result.error}\nFix that error, and repeat the command."
            )
            error.add_note(result.traceback)
            raise error

    def _open_study(self, imported_trials: Mapping[int, tuple[Params, TrialResult]]) -> None:
        """Open or create the Optuna study, append those of `imported_trials` that it lacks, and set `finished`.

        `imported_trials` holds (parameters, result) by trial number. A gap in the numbers becomes a trial still to run.
        """
        truncate_incomplete_line(self.path)
        self._storage = JournalStorage(JournalFileBackend(str(self.path), _NoOpLock(str(self.path))))
        directions: list[Any] = ["maximize", "minimize"] if self._cost_axis else ["maximize"]
        with silence_optuna():
            self.study = optuna.create_study(
                storage=self._storage, study_name="nas", directions=directions, load_if_exists=True
            )
            if not self.study.metric_names:
                self.study.set_metric_names(["score", self._cost_axis] if self._cost_axis else ["score"])
        for number in range(len(self.study.get_trials(deepcopy=False)), max(imported_trials, default=-1) + 1):
            params, result = imported_trials.get(number, ({}, None))  # a gap becomes a trial that is still to run
            distributions = {name: value for name, value in self._proposer.distributions.items() if name in params}
            self.study.add_trial(
                optuna.create_trial(
                    state=TrialState.RUNNING,
                    params={name: params[name] for name in distributions},
                    distributions=distributions,
                    user_attrs={"result": result.to_metrics()} if result else {},
                )
            )
        self.finished = {
            trial.number: (trial.params, TrialResult.from_metrics(trial.user_attrs["result"]))
            for trial in self.study.get_trials(deepcopy=False)
            if "result" in trial.user_attrs
        }

    def _skip_closed_trials(self) -> None:
        """Skip, with a warning, each trial that another program has marked as finished. Optuna cannot reopen it."""
        for trial in self.study.get_trials(deepcopy=False):
            is_known = trial.number in self.finished or trial.number in self._skipped_numbers
            if trial.state.is_finished() and not is_known:
                self._skipped_numbers.add(trial.number)
                text = f"Optuna trial {trial.number} is skipped: another program marked it as {trial.state.name}."
                self._on_warning(Message("trial_skipped", text))

    def _has_success(self) -> bool:
        """Return whether any finished trial, of this call or an earlier one, has no error."""
        return any(not result.error for _, result in self.finished.values())

    def _has_too_many_failures(self) -> bool:
        """Return whether the consecutive failures have reached their limit.

        That is _MAX_INITIAL_FAILURES until a trial has succeeded, and then _MAX_LATER_FAILURES.
        """
        return len(self._failed_numbers) >= (_MAX_LATER_FAILURES if self._has_success() else _MAX_INITIAL_FAILURES)

    def _must_wait(self, number: int) -> bool:
        """Return whether a running trial must finish before trial `number` starts or the queue stops.

        That is so if a running trial is `window` or more before `number`, too many trials have failed in a row, or the
        deadline has passed without a success.
        """
        if not self.running:
            return False
        # Failures are fast, so a slower trial that is still running may yet succeed.
        is_overdue = not self._has_success() and self._deadline is not None and time.monotonic() > self._deadline
        return is_overdue or self._has_too_many_failures() or min(self.running) <= number - self._window

    def _find_stop_reason(self, number: int) -> StopReason | None:
        """Return why trial `number` must not start, or None if it may.

        The reason is "failing" after too many consecutive failures, "done" from `trial_count` on, and "time" if the
        median duration of the last 20 successful trials would pass the deadline. So the deadline applies only once a
        trial has succeeded.
        """
        if self._has_too_many_failures():
            return "failing"
        if number >= self._trial_count:
            return "done"
        durations = [result.seconds for _, result in self.finished.values() if not result.error]
        if self._deadline is not None and durations and time.monotonic() + median(durations[-20:]) > self._deadline:
            return "time"
        return None

    def _propose_params(self, number: int) -> Params | None:
        """Return the stored or newly proposed parameters of trial `number`, or None if the proposer is exhausted.

        The Optuna study is first told the results up to `number` - `window`. New parameters are written to the journal.
        They replace any enqueued ones, so the warning about those that are ignored is given only once.
        """
        self._tell_results(last_number=number - self._window)
        self.study.sampler = self._proposer.create_sampler(number)
        trials = self.study.get_trials(deepcopy=False)
        has_params = number < len(trials) and trials[number].params
        if not has_params and self._proposer.is_exhausted(self.study):
            return None
        if number == len(trials) or trials[number].state == TrialState.WAITING:
            self.study.ask()
        trial = self._storage.get_trial(number)
        if trial.params.keys() != self._proposer.distributions.keys():
            params = self._proposer.propose_params(self.study, trial)
            if problems := self._proposer.list_ignored_params(trial, params):
                trial_id = self.get_trial_id(number, params)
                text = f"The enqueued trial {trial_id} runs with other values than requested: {'; '.join(problems)}."
                self._on_warning(Message("enqueued_trial_changed", text))
            self._proposer.store_params(self._storage, number, params)
        return self._storage.get_trial(number).params

    def _tell_results(self, *, last_number: int) -> None:
        """Tell the Optuna study the results that it lacks of finished trials up to and including `last_number`.

        A trial with an error is marked as failed, and an undefined score or cost counts as 0.
        """
        for trial in self.study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            if trial.number > last_number or trial.number not in self.finished:
                continue
            _, result = self.finished[trial.number]
            if result.error:
                self.study.tell(trial.number, state=TrialState.FAIL)
            else:
                values = [result.score or 0, result.cost_value or 0]  # an undefined score counts as 0
                self.study.tell(trial.number, values[: len(self.study.directions)])


def open_trial_queue(
    run: Run,
    settings: RunSettings,
    sampler: str | BaseSampler,
    *,
    deadline: float | None = None,
    on_trial: Callable[[Trial], None] = lambda _: None,
    on_warning: Callable[[Message], None] = lambda _: None,
) -> TrialQueue:
    """Return the queue of a search's Optuna study, and keep its trial log equal to the journal after each trial.

    Logged trials beyond the journal's last are imported first: those of `--from`, or of a run without a journal.

    Args:
        run: The run directory, which the caller has locked.
        settings: The search's settings.
        sampler: The name of a sampler, or an instance.
        deadline: The `time.monotonic()` by which trials should end.
        on_trial: Receives each trial that finishes, once it is logged.
        on_warning: Receives the warnings about trials that the user added to the study.
    """
    assert settings.space
    log = TrialLog(run.path)
    feasible = FeasibleSet(settings.space, settings.tasks, settings.budget)

    def get_trial_id(number: int, choices: Params) -> str:
        """Return the id of trial `number`, which has these `choices`."""
        return settings.trial_ids.get_id(number, feasible.get_architecture(feasible.to_point(choices)))

    def build_trial(number: int, choices: Params, result: TrialResult) -> Trial:
        """Return the log record of trial `number`: its `result`, with the architecture and exact cost of `choices`."""
        point = feasible.to_point(choices)
        return Trial(
            **result.model_dump(exclude={"cost"}),
            number=number,
            id=get_trial_id(number, choices),
            choices=choices,
            architecture=feasible.get_architecture(point),
            cost=feasible.compute_exact_cost(point),
            status="failed" if result.error else "ok",
        )

    def log_result(number: int, choices: Params, result: TrialResult) -> None:
        """Append trial `number`, with its `choices` and `result`, to the trial log, and pass it to `on_trial`."""
        trial = build_trial(number, choices, result)
        log.append_trial(trial)
        on_trial(trial)

    logged = {trial.number: trial for trial in log.read_trials()}
    queue = TrialQueue(
        run.journal_path,
        FeasibleProposer(feasible, sampler, seed=settings.seed, window=settings.window),
        trial_count=settings.trials,
        window=settings.window,
        cost_axis=settings.budget.cost_axis,
        imported_trials={number: (trial.choices, trial) for number, trial in logged.items()},
        deadline=deadline,
        on_result=log_result,
        on_warning=on_warning,
        get_trial_id=get_trial_id,
    )
    if queue.finished.keys() != logged.keys():
        trials = [logged.get(number) or build_trial(number, *queue.finished[number]) for number in queue.finished]
        log.replace_trials(trials)
    return queue
