"""Tests that need a CUDA GPU."""

import pytest
import torch

from nas.model.network import Network
from nas.training import loop
from nas.training.batches import FrameDataset
from nas.training.inference import compute_logits
from nas.training.loop import CudaGraphRunner, Trainer, TrainingSchedule
from tests.helpers.networks import (
    SMALL_GRAPH,
    create_colour_dataset,
    create_loss,
    fit_small_network,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def create_gpu_dataset() -> FrameDataset:
    return create_colour_dataset(device="cuda")


@pytest.mark.parametrize("quantised", [False, True])
def test_steps_replay_from_cuda_graphs(quantised):
    network = Network(SMALL_GRAPH)
    network.quantised = quantised
    trainer = Trainer(network, create_loss(), create_gpu_dataset(), TrainingSchedule(steps=4), seed=0)
    for step, _ in trainer.iterate_steps():
        trainer.run_step(step, 48)
    trainer.require_finite()
    assert loop.find_cuda_graph_error(network, trainer.loss, create_gpu_dataset()) is None
    assert not trainer.cuda_graph_runner.has_failed


def test_incorrect_replay_falls_back_to_eager_steps(monkeypatch, caplog):
    monkeypatch.setattr(loop, "_cuda_graph_errors", {})
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda _: None)
    trainer = Trainer(Network(SMALL_GRAPH), create_loss(), create_gpu_dataset(), TrainingSchedule(steps=4), seed=0)
    assert trainer.cuda_graph_runner is None
    assert "replayed steps differ from eager steps" in caplog.text


def test_reserved_memory_does_not_grow_across_trainings():
    reserved = []
    for seed in range(8):
        compute_logits(
            fit_small_network(create_gpu_dataset(), TrainingSchedule(steps=4, batch_size=1024), seed=seed),
            create_gpu_dataset(),
        )
        reserved.append(torch.cuda.memory_reserved() - torch.cuda.memory_allocated())
    assert reserved[-1] <= reserved[1] + (64 << 20)


def test_training_completes_in_half_its_peak_memory():
    schedule = TrainingSchedule(steps=4, batch_size=4096)
    torch.cuda.reset_peak_memory_stats()
    reserved_bytes = torch.cuda.memory_reserved()
    fit_small_network(create_gpu_dataset(), schedule, seed=0)
    limit_bytes = (reserved_bytes + torch.cuda.max_memory_allocated()) / 2
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    dataset = create_gpu_dataset()
    try:
        fit_small_network(dataset, schedule, seed=0)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert dataset.is_streaming


def test_uncapturable_step_runs_eagerly():
    runner = CudaGraphRunner()
    total = torch.zeros(1, device="cuda")
    for _ in range(4):
        runner.run_step(lambda batch, _: total.add_(batch[0]).item(), [torch.ones(1, device="cuda")], None)
    assert total.item() == 4
    assert runner.has_failed
    assert torch.rand(1, device="cuda").item() < 1
