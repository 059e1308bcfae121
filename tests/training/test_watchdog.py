"""The timeout for hung jobs. Ticks are simulated, so no test waits."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pytest

from nas.model.network import Network
from nas.training import watchdog
from nas.training.inference import compute_logits, recalibrate_statistics
from nas.training.loop import Trainer, TrainingSchedule
from tests.helpers.networks import (
    SMALL_GRAPH,
    create_colour_dataset,
    create_loss,
)

TIMEOUT_TICKS = watchdog.TIMEOUT_SECONDS


def find_timeout_tick(action, action_ticks, tick_count):
    """Return the tick at which a job of `tick_count` ticks times out, or None. It runs `action` at `action_ticks`."""
    ticks = count(1)

    def wait(_):
        tick = next(ticks)
        if tick in action_ticks:
            action()
        return tick > tick_count

    watchdog._heartbeat.clear()
    has_timed_out = watchdog._wait_for_timeout(SimpleNamespace(wait=wait), may_exit=False)
    return next(ticks) - 1 if has_timed_out else None


def test_long_job_with_heartbeats_does_not_time_out():
    assert (
        find_timeout_tick(watchdog.send_heartbeat, range(0, 101 * TIMEOUT_TICKS, TIMEOUT_TICKS), 100 * TIMEOUT_TICKS)
        is None
    )


def test_timeout_counts_from_last_heartbeat():
    assert find_timeout_tick(watchdog.send_heartbeat, [500], 100 * TIMEOUT_TICKS) == 500 + TIMEOUT_TICKS


@pytest.mark.parametrize("stage", ["training", "recalibration", "inference"])
def test_every_stage_sends_heartbeats(stage):
    network = Network(SMALL_GRAPH)
    dataset = create_colour_dataset(8)
    action = {
        "training": lambda: Trainer(
            network, create_loss(), dataset, TrainingSchedule(steps=1, batch_size=4), seed=0
        ).run_step(0, 48),
        "recalibration": lambda: recalibrate_statistics(network, dataset, batch_count=1, batch_size=4, seed=0),
        "inference": lambda: compute_logits(network, dataset),
    }[stage]
    assert find_timeout_tick(action, [7], 2 * TIMEOUT_TICKS) == 7 + TIMEOUT_TICKS


def list_threads_during_job():
    with watchdog.enforce_timeout():
        return set(threading.enumerate())


def test_thread_and_signal_handler_are_removed():
    threads = set(threading.enumerate())
    handler = signal.getsignal(signal.SIGALRM)
    started = list_threads_during_job() - threads
    assert started
    assert not any(thread.is_alive() for thread in started)
    assert signal.getsignal(signal.SIGALRM) == handler


def test_job_can_run_outside_main_thread():
    with ThreadPoolExecutor(1) as pool:
        threads = pool.submit(lambda: set(threading.enumerate())).result()
        assert pool.submit(list_threads_during_job).result() - threads
