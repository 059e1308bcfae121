"""The comparison of replayed and eager steps, on the CPU, with runners that have the faults of a CUDA graph."""

from copy import deepcopy

import pytest
import torch

from nas.model.network import Network
from nas.training import loop
from tests.helpers.networks import (
    SMALL_GRAPH,
    create_colour_dataset,
    create_loss,
)


class CorrectRunner:
    has_failed = False

    def __init__(self):
        self.batches = []

    def run_step(self, step, batch, graph):
        self.batches.append(batch)
        step(self.select_batch(), graph)

    def select_batch(self):
        return self.batches[-1]

    def release_memory(self):
        self.batches.clear()


class StaleInputRunner(CorrectRunner):
    """Replays the batch of the second step, at which it captured."""

    def select_batch(self):
        return self.batches[:2][-1]


class UncapturedRunner(CorrectRunner):
    has_failed = True


class RaisingRunner(CorrectRunner):
    def select_batch(self):
        raise RuntimeError("CUDA error: operation not permitted\nSearch the documentation")


@pytest.mark.parametrize("quantised", [False, True])
@pytest.mark.parametrize(
    ("runner", "expected"),
    [
        (CorrectRunner, None),
        (StaleInputRunner, "replayed steps differ from eager steps by"),
        (UncapturedRunner, "a step could not be captured"),
        (RaisingRunner, "CUDA error: operation not permitted"),
    ],
)
def test_check_detects_faulty_runner_without_side_effects(monkeypatch, caplog, runner, expected, quantised):
    monkeypatch.setattr(loop, "CudaGraphRunner", runner)
    monkeypatch.setattr(loop, "_cuda_graph_errors", {})
    torch.manual_seed(0)
    network = Network(SMALL_GRAPH)
    network.quantised = quantised
    state = deepcopy(network.state_dict())
    rng_state = torch.get_rng_state()
    error = loop.find_cuda_graph_error(network, create_loss(), create_colour_dataset())
    if expected:
        assert error.startswith(expected)
        assert caplog.messages == [loop.describe_cuda_graph_error(error).format_with_details()]
    else:
        assert error is None
    torch.testing.assert_close(network.state_dict(), state, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_check_warning_keeps_error_private():
    warning = loop.describe_cuda_graph_error("CUDA error")
    assert (warning.code, warning.private_details) == ("cuda_graph_check_failed", "CUDA error")
