"""The two stages that train pruned candidates: brief trials, and then the finalists and baselines in full."""

import logging
import time
import zlib
from dataclasses import replace
from typing import TYPE_CHECKING

from nas.experiment.jobs import Files, TrainingContext, train_and_predict, train_finalist
from nas.messages import Message
from nas.run.log import Trial, TrialLog, TrialResult
from nas.search.planning import JobPlanner, plan_finalists
from nas.search.proposer import Params
from nas.search.study import open_trial_queue
from nas.search.time_budget import log_duration
from nas.search.workers import Failure
from nas.space.lowering import lower

if TYPE_CHECKING:  # workers import this module, and need no report or data reader
    from nas.search.preparation import Session

_REPORT_INTERVAL_SECONDS = 60  # between rewrites of the report while trials run

_logger = logging.getLogger(__name__)


@log_duration("trials")
def run_trials(session: Session) -> list[Message]:
    """Run the trials that the run of `session` lacks, and return a warning if they stop early.

    Each trial is appended to the trial log and reported as progress, and the report is rewritten at most every
    _REPORT_INTERVAL_SECONDS. Trials stop early at the time limit, or when no untried network satisfies the budget.

    Raises:
        UserError: All trials failed, or too many in a row.
    """
    from nas.report.write import write_report

    experiment = session.experiment
    settings = experiment.settings
    report_time = time.monotonic()

    def on_trial(trial: Trial) -> None:
        """Record the finished `trial`, report progress, and rewrite the report if its interval has elapsed."""
        nonlocal report_time
        trials.append(trial)
        session.timer.report_trials(trials)
        experiment.progress.trials(settings, trials)
        if time.monotonic() > report_time + _REPORT_INTERVAL_SECONDS:
            write_report([experiment.run.path])
            report_time = time.monotonic()

    deadline = session.timer.get_trials_deadline()
    context = replace(session.context, trial_seconds=session.timer.get_trial_time_limit_s())
    sampler = experiment.config.sampler or settings.sampler
    queue = open_trial_queue(
        experiment.run, settings, sampler, deadline=deadline, on_trial=on_trial, on_warning=experiment.add_warning
    )
    trials = TrialLog(experiment.run.path).read_trials()
    session.workers.run_trials(queue, run_trial, context, experiment.files)
    if queue.stop_reason == "exhausted":
        text = f"The search stopped early: its {len(trials)} trials are all that the space and budget allow."
        return [Message("space_exhausted", text)]
    if queue.stop_reason == "time":
        return [Message("trials_time_limited", f"The time limit allowed {len(trials)} of {settings.trials} trials.")]
    return []


def run_trial(context: TrainingContext, files: Files, choices: Params) -> TrialResult:
    """On a worker, train the network of `choices` in float, and return its proxy score on validation and its cost.

    The network is pruned from its parent in `files`, or from the initial weights in a standalone search. Training takes
    at most `context.trial_seconds`, with a seed that depends only on the run's seed and the architecture.

    `choices` holds the option value of each dimension of the space, by dimension name.
    """
    start_time = time.monotonic()
    settings = context.settings
    assert settings.space
    architecture = settings.space.build_architecture(choices)
    job = JobPlanner(settings).plan_trial(architecture, seed=zlib.crc32(f"{settings.seed} {architecture}".encode()))
    job = replace(job, schedule=replace(job.schedule, time_limit_s=context.trial_seconds))
    outputs = train_and_predict(context, files, job)
    cost = settings.budget.estimate_deployed_cost(lower(architecture, settings.tasks), settings.tasks)
    proxy = context.scorer.compute_proxy_score(context.validation_labels, outputs, cost)
    axis = settings.budget.cost_axis
    return TrialResult(
        score=proxy.score,
        log_loss=proxy.log_loss,
        tasks=proxy.tasks,
        cost_value=proxy.energy_per_study_j if axis == "energy_per_study_j" else getattr(cost, axis),
        cost=cost,
        seconds=time.monotonic() - start_time,
    )


@log_duration("finalists")
def train_finalists(session: Session) -> list[Message]:
    """Train and store the finalists and baselines of `session`. Return warnings about those that are missing.

    Fully trained networks are skipped. Under `--time`, jobs that do not fit are dropped, and the others get time
    limits. Without it, a failed job is retried once, alone. A failure produces a warning, not an exception.
    """
    experiment = session.experiment
    budget = session.timer.budget
    planned_jobs = plan_finalists(experiment, TrialLog(experiment.run.path).read_trials())
    # Networks without weights take priority over those that would only train for longer.
    planned_jobs.sort(key=lambda job: experiment.read_step_fraction(job.id) > 0)
    jobs = budget.select_affordable(planned_jobs)
    warnings = []
    if dropped_ids := ", ".join(job.id for job in planned_jobs if job not in jobs):
        warnings.append(Message("finalists_skipped", f"There was no time to fully train and score {dropped_ids}."))
    if jobs:
        session.timer.report_finalists(jobs, jobs)
    unfinished_jobs = {job.id: job for job in jobs}
    failures = []
    limited_jobs = budget.allocate_seconds(jobs)
    for job, result in session.workers.map_jobs(train_finalist, session.context, experiment.files, limited_jobs):
        if isinstance(result, Failure):
            _logger.info("Finalist %s failed: %s\n%s", job.id, result.error, result.traceback)
            failures.append((job, result))
        else:
            experiment.store_network(result, job.id)
        del unfinished_jobs[job.id]
        session.timer.report_finalists(jobs, list(unfinished_jobs.values()))
    # The largest networks start together, so one that ran out of memory may succeed alone.
    for job, result in sorted(failures, key=lambda failure: failure[0].id):
        if budget.deadline is None:
            result = session.workers.submit(train_finalist, session.context, experiment.files, job).result()
        if isinstance(result, Failure):
            warnings.append(Message("finalist_failed", f"{job.id} failed in full training.", result.error, job.id))
        else:
            experiment.store_network(result, job.id)
    return warnings
