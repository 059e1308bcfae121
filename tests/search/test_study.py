"""The trial queue, its Optuna journal and the trial log, on a synthetic objective."""

import errno
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
from optuna.trial import TrialState

from nas.errors import UserError
from nas.run.log import Trial, TrialIds, TrialLog, TrialResult
from nas.search import study
from nas.search.study import StopReason
from nas.search.workers import Workers, attempt
from tests.helpers.synthetic_search import (
    NARROW_SPACE,
    SyntheticObjective,
    load_study,
    run_synthetic_search,
    run_synthetic_trial,
    summarise_trials,
)

OBJECTIVE = SyntheticObjective(NARROW_SPACE)


class ThreadWorkers(Workers):
    """A minimal subclass of Workers."""

    count = 3

    def __init__(self):
        self.executor = ThreadPoolExecutor(self.count)

    def submit(self, *arguments):
        return self.executor.submit(attempt, *arguments)


def run_search(directory, trial_count, *, objective=OBJECTIVE, **options) -> tuple[StopReason | None, list[Trial]]:
    return run_synthetic_search(directory, trial_count, objective, **options)


def create_failing_trial(call_indices, error):
    """Return a trial function that raises `error` in the calls with these indices."""
    calls = count()

    def run_failing_trial(objective, files, choices):
        if next(calls) in call_indices:
            raise error
        return run_synthetic_trial(objective, files, choices)

    return run_failing_trial


@pytest.fixture(scope="module")
def expected_trials(tmp_path_factory) -> list[Trial]:
    return run_search(tmp_path_factory.mktemp("run"), 16)[1]


def test_journal_is_readable_during_search(tmp_path):
    trial_counts = []
    run_search(tmp_path, 10, on_trial=lambda _: trial_counts.append(len(load_study(tmp_path).trials)))
    assert trial_counts == list(range(1, 11))


def test_journal_holds_score_and_cost_objectives(tmp_path):
    _, trials = run_search(tmp_path, 10)
    stored = load_study(tmp_path)
    assert [direction.name for direction in stored.directions] == ["MAXIMIZE", "MINIMIZE"]
    assert stored.metric_names == ["score", "latency_ms"]
    assert [(trial.state, trial.params, trial.values) for trial in stored.trials] == [
        (TrialState.COMPLETE, trial.choices, [trial.score, trial.cost.latency_ms]) for trial in trials
    ]
    assert [trial.user_attrs["result"]["macs"] for trial in stored.trials] == [trial.cost.macs for trial in trials]


@pytest.mark.parametrize("sampler", ["ehvi", "tpe", "nsga2", "random"])
def test_completion_order_and_interruption_do_not_change_trials(tmp_path, sampler):
    def run_uneven_trial(objective, files, choices):
        seconds = 0.1 if choices["resolution"] == 96 else 0
        return run_synthetic_trial(replace(objective, seconds=seconds), files, choices)

    with pytest.raises(KeyboardInterrupt):
        run_search(tmp_path / "run", 22, sampler=sampler, function=create_failing_trial({17}, KeyboardInterrupt))
    reason, trials = run_search(
        tmp_path / "run", 22, sampler=sampler, function=run_uneven_trial, workers=ThreadWorkers()
    )
    _, expected = run_search(tmp_path / "reference", 22, sampler=sampler)
    assert reason == "done"
    assert summarise_trials(trials) == summarise_trials(expected)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_resuming_loses_and_repeats_no_trial(tmp_path, expected_trials, error):
    objective = replace(OBJECTIVE, start_log=tmp_path / "starts")
    with pytest.raises(type(error)):
        run_search(tmp_path, 14, function=create_failing_trial({11}, error), objective=objective)
    assert run_search(tmp_path, 14, objective=objective)[0] == "done"
    assert run_search(tmp_path, 16, objective=objective) == ("done", expected_trials)
    started_choices = [json.loads(line)[0] for line in objective.start_log.read_text().splitlines()]
    assert started_choices == [trial.choices for trial in expected_trials]


def test_truncated_journal_resumes(tmp_path, expected_trials):
    run_search(tmp_path / "complete", 14)
    content = (tmp_path / "complete" / "optuna.journal").read_bytes()
    for length in range(40, len(content), len(content) // 7):
        directory = tmp_path / str(length)
        directory.mkdir()
        (directory / "optuna.journal").write_bytes(content[:length])
        assert run_search(directory, 14) == ("done", expected_trials[:14])


def test_log_is_rebuilt_from_journal(tmp_path):
    _, trials = run_search(tmp_path, 4, function=create_failing_trial({1}, MemoryError))
    log = TrialLog(tmp_path)
    table = log.csv_path.read_text()
    log.replace_trials([])
    assert run_search(tmp_path, 4) == ("done", trials)
    assert log.csv_path.read_text() == table


def test_log_without_journal_is_imported_and_gaps_are_filled(tmp_path, expected_trials):
    TrialLog(tmp_path).replace_trials(expected_trials[:11] + expected_trials[12:14])
    new_trials = []
    _, trials = run_search(tmp_path, 16, on_trial=new_trials.append)
    assert [trial.number for trial in new_trials] == [11, 14, 15]
    assert len({trial.architecture for trial in trials}) == 16
    assert [trial.values[0] for trial in load_study(tmp_path).trials] == [trial.score for trial in trials]
    assert trials[:11] == expected_trials[:11]


def test_enqueued_trial_runs_next(tmp_path):
    run_search(tmp_path, 3)
    params = {"resolution": 64, "stage3.depth": 2, "stage5.width": 48}
    load_study(tmp_path).enqueue_trial(params)
    _, trials = run_search(tmp_path, 4)
    assert params.items() <= trials[3].choices.items()


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"resolution": 50}, "resolution is 50, expected one of 48, 64, 96"),
        ({"resolution": "64", "stage5.width": [24]}, "stage5.width is [24]"),
        ({"resolution": None}, "resolution is None"),
        ({"resolutoin": 64}, "did you mean 'resolution'"),
        ({"stem.width": 999}, "stem.width is 999"),
    ],
)
def test_invalid_enqueued_trial_warns_once_and_keeps_valid_values(tmp_path, params, expected):
    run_search(tmp_path, 2)
    load_study(tmp_path).enqueue_trial(params | {"last.width": 384})
    warnings = []
    run_search(tmp_path, 3, on_warning=warnings.append)
    reason, trials = run_search(tmp_path, 4, on_warning=warnings.append)
    assert (reason, len(trials), trials[2].choices["last.width"]) == ("done", 4, 384)
    assert [warning.code for warning in warnings] == ["enqueued_trial_changed"]
    assert expected in warnings[0].text


def test_enqueued_repeat_is_changed_with_warning(tmp_path):
    _, (first,) = run_search(tmp_path, 1)
    load_study(tmp_path).enqueue_trial(first.choices)
    warnings = []
    _, trials = run_search(tmp_path, 2, on_warning=warnings.append)
    assert trials[1].architecture != first.architecture
    assert [warning.code for warning in warnings] == ["enqueued_trial_changed"]


def test_trial_closed_by_user_is_skipped(tmp_path):
    run_search(tmp_path, 2)
    stored = load_study(tmp_path)
    stored.tell(stored.ask(), state=TrialState.FAIL)
    warnings = []
    _, trials = run_search(tmp_path, 5, on_warning=warnings.append)
    assert [trial.number for trial in trials] == [0, 1, 3, 4]
    assert [warning.code for warning in warnings] == ["trial_skipped"]


def test_inherited_ids_follow_architectures_and_are_never_reassigned(tmp_path, expected_trials):
    source_trials = expected_trials[3:9]
    trial_ids = TrialIds().inherit(source_trials, reused_count=0)
    _, trials = run_search(tmp_path, 10, trial_ids=trial_ids)
    assert trials[3:9] == source_trials
    assert [trial.id for trial in (*trials[:3], trials[9])] == ["t009", "t010", "t011", "t018"]


def test_search_continues_after_failed_trials(tmp_path):
    reason, trials = run_search(tmp_path, 16, function=create_failing_trial({0, 3}, MemoryError))
    assert (reason, len(trials)) == ("done", 16)
    errors = {trial.number: trial.error for trial in trials if trial.status == "failed"}
    assert errors == {0: "MemoryError", 3: "MemoryError"}
    assert [trial.number for trial in load_study(tmp_path).get_trials(states=[TrialState.FAIL])] == [0, 3]


def test_traceback_is_stored_and_logged_but_not_in_csv(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "nas.search"):
        _, (failed, succeeded) = run_search(tmp_path, 2, function=create_failing_trial({0}, MemoryError))
    assert "in run_failing_trial" in failed.traceback
    assert failed.traceback in caplog.text
    assert "traceback" not in succeeded.model_dump()
    assert "run_failing_trial" not in TrialLog(tmp_path).csv_path.read_text()


@pytest.mark.parametrize(("trial_count", "failure_count"), [(50, 5), (2, 2)])
def test_initial_failures_stop_search_and_are_retried(tmp_path, expected_trials, trial_count, failure_count):
    function = create_failing_trial(range(50), FloatingPointError("the loss diverged"))
    with pytest.raises(UserError, match=f"all {failure_count} trials failed.*the loss diverged"):
        run_search(tmp_path, trial_count, function=function)
    assert run_search(tmp_path, 6) == ("done", expected_trials[:6])


def test_consecutive_later_failures_stop_search(tmp_path):
    with pytest.raises(UserError, match="the last 20 trials failed"):
        run_search(tmp_path, 50, function=create_failing_trial(range(2, 50), MemoryError))


@pytest.mark.parametrize(("deadline", "expected_count"), [(45, 4), (-1, 1)])
def test_deadline_stops_trials_after_the_first(tmp_path, monkeypatch, deadline, expected_count):
    clock = SimpleNamespace(now=0)

    def run_slow_trial(*_):
        clock.now += 10
        return TrialResult(score=0.5, cost_value=1, seconds=10)

    monkeypatch.setattr(study, "time", SimpleNamespace(monotonic=lambda: clock.now))
    reason, trials = run_search(tmp_path, 16, function=run_slow_trial, deadline=deadline)
    assert (reason, len(trials)) == ("time", expected_count)
