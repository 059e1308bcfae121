"""The architecture search, as the sequence of its stages."""

import sys
import time
from contextlib import AbstractContextManager, nullcontext

from nas.data.disk_cache import cache_decoded_frames
from nas.data.parallel import count_local_workers
from nas.errors import UserError
from nas.experiment.config import Request, RunConfig, SearchConfig
from nas.experiment.experiment import Experiment
from nas.experiment.finalists import Finalist, load_finalist, write_front
from nas.host import isolate_host
from nas.messages import Message
from nas.model.pretrained import get_unpruned_architecture
from nas.progress import SILENT, Progress
from nas.run.log import TrialLog
from nas.run.migrations import LEGACY_REFERENCE_ID
from nas.run.records import FINE_TUNING_BASELINE_ID, Front
from nas.search.candidates import run_trials, train_finalists
from nas.search.planning import find_trained_networks, plan_finalists
from nas.search.preparation import (
    create_search_experiment,
    discard_mismatched_plain,
    find_start_weights,
    prepare_session,
)
from nas.search.pretraining import train_parents, train_teacher
from nas.search.time_budget import log_duration
from nas.search.workers import InlineWorkers, Workers
from nas.space.architecture import Architecture
from nas.training.device import count_local_gpus, limit_threads

__all__ = ["Request", "SearchConfig", "open_workers", "search"]


@isolate_host()
@cache_decoded_frames()
@limit_threads()
def search(
    request: SearchConfig,
    *,
    progress: Progress = SILENT,
    workers: Workers | None = None,
    start_time: float | None = None,
) -> Front:
    """Run, resume or extend a search, write its run directory, and return its front.

    Each stage skips the work that the run directory already holds.

    Args:
        request: The data, budget, space and options.
        progress: Receives progress and warnings.
        workers: Where jobs run. By default, they run on Ray as `request` specifies.
        start_time: The `time.monotonic()` from which the time limit counts. The default is now.

    Raises:
        UserError: The request is invalid or conflicts with the stored run, or no finalist could be trained.
    """
    config = SearchConfig.from_options(vars(request))  # `Request` may have built a TrainConfig
    deadline = None if config.seconds is None else (start_time or time.monotonic()) + config.seconds
    if workers and config.callbacks:
        raise UserError("`callbacks` are Ray Tune's, and need Ray; omit `workers` or `callbacks`")
    experiment = create_search_experiment(config, progress)
    with experiment.open_run():
        discard_mismatched_plain(experiment)
        if _is_fully_trained(experiment):
            experiment.save_settings()
            return _score_finalists(experiment, [])
        with nullcontext(workers) if workers else open_workers(config) as active_workers:
            session = prepare_session(experiment, active_workers, deadline)
            train_teacher(session)
            train_parents(session)
            warnings = run_trials(session)
            warnings += train_finalists(session)
        return _score_finalists(experiment, warnings)


def open_workers(config: RunConfig, *, max_count: int = sys.maxsize) -> AbstractContextManager[Workers]:
    """Return a context manager for the workers of `config`: Ray's, local or on a cluster, or this process alone.

    `max_count` limits the default number of local workers.

    Raises:
        UserError: `--workers` or `--address` is invalid, or Ray does not support this platform.
    """
    address = config.address
    count = config.workers
    if count is not None and count < (1 if address else 0):
        raise UserError(f"--workers {count}: pass 1 or more, or 0 without --address to run trials in this process")
    if count == 0:
        return nullcontext(InlineWorkers())
    if sys.platform == "win32":
        raise UserError("parallel trials need Linux, macOS or WSL; pass --workers 0 to run them one at a time")
    if address is not None and ("://" in address or address in ("", "local")):
        raise UserError(f"--address {address}: pass the head's HOST:PORT or `auto`, and run on a node of the cluster")
    from nas.search.tune import open_ray_workers

    if address:
        gpu_count = 0 if config.cpu else None
    else:
        gpu_count = 0 if config.cpu else count_local_gpus()
        count = count or min(max_count, count_local_workers(gpus=gpu_count))
    return open_ray_workers(address, count, gpu_count, config.callbacks, config.run.path)


def _is_fully_trained(experiment: Experiment) -> bool:
    """Return whether only scoring is left, which needs no workers and no cached frames."""
    trials = TrialLog(experiment.run.path).read_trials()
    if not find_start_weights(experiment.run) or not any(trial.status == "ok" for trial in trials):
        return False
    has_all_trials = {trial.number for trial in trials} >= set(range(experiment.settings.trials))
    return has_all_trials and not plan_finalists(experiment, trials)


@log_duration("score")
def _score_finalists(experiment: Experiment, training_warnings: list[Message]) -> Front:
    """Score every network whose weights the run holds, and write and return the front.

    A network whose exact cost exceeds the budget is excluded, unless it is an earlier release's reference network. The
    front's warnings are the stored ones, `training_warnings`, and those about excluded or time-limited networks. The
    trials' CSV file is written too.

    Raises:
        UserError: No finalist was trained, or none meets the budget.
    """
    log = TrialLog(experiment.run.path)
    log.write_csv()
    networks = find_trained_networks(experiment)
    warnings = list(training_warnings)
    finalists = []
    for network_id, architecture in networks.items():
        finalist = _load_finalist(experiment, network_id, architecture)
        # Vela's costs depend slightly on the weights, so they are exact only now.
        if finalist.network.over_budget and not finalist.is_reference:
            text = f"{network_id} is excluded: with its trained weights, it is slightly over the budget."
            warnings.append(Message("finalist_over_budget", text, subject=network_id))
        else:
            finalists.append(finalist)
    if all(finalist.is_reference for finalist in finalists):
        problem = "meets the budget" if networks.keys() - {LEGACY_REFERENCE_ID} else "could be trained"
        details = " ".join(warning.format_with_details() for warning in warnings)
        raise UserError(f"{experiment.run.path}: no finalist {problem}. {details}")
    fractions = {network_id: experiment.read_step_fraction(network_id) for network_id in networks}
    if truncated := [f"{network_id} {fraction:.0%}" for network_id, fraction in fractions.items() if fraction < 1]:
        summary = ", ".join(truncated)
        text = f"The time limit allowed these only part of their steps, until the search is resumed: {summary}."
        warnings.append(Message("finalists_time_limited", text))
    for warning in warnings:
        experiment.progress.report_warning(warning)
    # Finalists finish in any order, so their stored warnings are sorted, after the others.
    stored_warnings = sorted(
        experiment.settings.warnings, key=lambda warning: warning.text if warning.subject in networks else ""
    )
    return write_front(experiment, finalists, warnings=[*stored_warnings, *warnings], trials=len(log.read_trials()))


def _load_finalist(experiment: Experiment, network_id: str, architecture: Architecture) -> Finalist:
    """Return the stored network `network_id`, with a label if it is a baseline."""
    unpruned_architecture = get_unpruned_architecture(architecture, architecture.resolution)
    is_unpruned = network_id.startswith(FINE_TUNING_BASELINE_ID) and architecture == unpruned_architecture
    label = ""
    if is_unpruned:
        label = f"unpruned at {architecture.resolution} px, with no search"
    elif network_id == FINE_TUNING_BASELINE_ID:
        label = "plain fine-tuning, with no search"
    is_reference = network_id == LEGACY_REFERENCE_ID
    return load_finalist(
        experiment, network_id, architecture, label=label, reference=is_reference, unpruned=is_unpruned
    )
