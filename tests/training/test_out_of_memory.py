"""Recovery from running out of GPU memory, simulated on the CPU by raising torch's errors."""

from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from torch import nn

from nas.experiment.config import SearchConfig
from nas.model.network import Network
from nas.model.pretrained import load_pretrained_state
from nas.run.log import TrialLog
from nas.search import preparation
from nas.search.search import search
from nas.task import PAPER_TASKS
from nas.training.augmentation import MIXUP_COLUMN, sample_transform_params
from nas.training.batches import MIN_MICRO_BATCH_SIZE, Batch, FrameDataset
from nas.training.inference import compute_logits
from nas.training.loop import Trainer, TrainingSchedule, train_module
from nas.training.probe import LinearProbeBaseline
from tests.helpers.layouts import write_manifest
from tests.helpers.networks import (
    SMALL_GRAPH,
    create_colour_dataset,
    create_loss,
    fit_small_network,
    generate_colour_frames,
)
from tests.helpers.synthetic_search import TINY_SPACE


def limit_gpu_memory(monkeypatch, max_frames, error=torch.OutOfMemoryError):
    """Make networks raise `error` on batches above `max_frames`. Return a list that records every batch size."""
    forward = Network.forward
    batch_sizes = []

    def forward_with_limit(network, pixels, *graph):
        batch_sizes.append(len(pixels))
        outputs = forward(network, pixels, *graph)
        if len(pixels) > max_frames:
            raise error
        return outputs

    monkeypatch.setattr(Network, "forward", forward_with_limit)
    return batch_sizes


def test_network_learns_from_micro_batches(monkeypatch):
    batch_sizes = limit_gpu_memory(monkeypatch, 20)
    dataset = create_colour_dataset()
    network = fit_small_network(dataset, TrainingSchedule(steps=80, learning_rate=5e-3), seed=0)
    assert batch_sizes[:162] == [32, 32, *[16] * 160]
    for task, logits in enumerate(compute_logits(network, dataset)):
        assert (logits.argmax(1) == dataset.labels[:, task]).mean() > 0.95


class LinearModel(nn.Linear):
    """A model without batch norm, whose gradient is independent of the micro-batch size."""

    def __init__(self, max_frames):
        torch.manual_seed(0)
        self.class_counts = [len(task.classes) for task in PAPER_TASKS]
        self.max_frames = max_frames
        super().__init__(3, sum(self.class_counts))

    def forward(self, pixels):
        if len(pixels) > self.max_frames:
            raise torch.OutOfMemoryError
        return super().forward(pixels.mean((2, 3))).split(self.class_counts, 1)


def test_micro_batch_gradients_sum_to_batch_gradient():
    reference = LinearModel(35)
    accumulated = LinearModel(10)
    for model in (reference, accumulated):
        Trainer(
            model, create_loss(), create_colour_dataset(), TrainingSchedule(steps=1, batch_size=35), seed=0
        ).run_step(0, 48)
    torch.testing.assert_close(accumulated.weight.grad, reference.weight.grad)


@pytest.mark.parametrize("frame_count", [9, 17, 33, 64, 100])
def test_micro_batches_keep_mixup_pairs(frame_count):
    full_batch = Batch(*[torch.arange(frame_count)] * 5)
    micro_batches = [batch.pixels for batch in full_batch.split_micro_batches(MIN_MICRO_BATCH_SIZE)]
    assert torch.cat(micro_batches).tolist() == list(range(frame_count))
    assert all(batch[0] % 2 == 0 and 2 <= len(batch) <= MIN_MICRO_BATCH_SIZE + 1 for batch in micro_batches)


def test_frames_and_cuda_graphs_are_freed_before_batch_is_split(monkeypatch):
    monkeypatch.setattr(FrameDataset, "_upload_frames", lambda _, frames: torch.tensor(frames))
    batch_sizes = limit_gpu_memory(monkeypatch, 32)
    dataset = create_colour_dataset()
    trainer = Trainer(Network(SMALL_GRAPH), create_loss(), dataset, TrainingSchedule(steps=2), seed=0)
    trainer.cuda_graph_runner = MagicMock(**{"run_step.side_effect": torch.OutOfMemoryError})
    trainer.run_step(0, 48)
    trainer.run_step(1, 48)
    assert batch_sizes == [32, 32]
    assert dataset._device_pixels == {48: None}
    assert trainer.cuda_graph_runner is None


def test_uploaded_frames_leave_half_of_gpu_memory_free(monkeypatch):
    pixels, labels = generate_colour_frames(8)
    dataset = FrameDataset(dict.fromkeys(range(8), pixels), labels)
    dataset.device = torch.device("cuda")
    total_bytes = 7 * pixels.nbytes
    empty = torch.empty
    allocations = []

    def allocate_on_cpu(shape, dtype, device):
        allocations.append(shape)
        return empty(shape, dtype=dtype)

    monkeypatch.setattr(dataset, "to_device", torch.from_numpy)
    monkeypatch.setattr(torch, "empty", allocate_on_cpu)
    monkeypatch.setattr(
        torch.cuda, "mem_get_info", lambda: (total_bytes - len(allocations) * pixels.nbytes, total_bytes)
    )
    dataset.get_pixels(0, np.arange(8))
    assert not allocations
    batches = [dataset.sample_batch(resolution, 4, seed=0, step=0).pixels for resolution in range(8)]
    assert len(allocations) == 3
    assert all(batch.equal(batches[0]) for batch in batches)


def test_failed_allocation_of_adam_moments_loses_no_step(monkeypatch):
    zeros_like = torch.zeros_like
    calls = []
    reference = LinearModel(32)
    interrupted = LinearModel(32)

    def fail_second_call(*arguments, **options):
        calls.append(None)
        if len(calls) == 2:
            raise torch.OutOfMemoryError
        return zeros_like(*arguments, **options)

    train_module(reference, create_loss(), create_colour_dataset(), TrainingSchedule(steps=3), resolution=48, seed=0)
    monkeypatch.setattr(torch, "zeros_like", fail_second_call)
    dataset = create_colour_dataset()
    train_module(interrupted, create_loss(), dataset, TrainingSchedule(steps=3), resolution=48, seed=0)
    assert dataset.is_streaming
    assert interrupted.weight.equal(reference.weight)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")])
def test_inference_in_smaller_batches_gives_same_logits(monkeypatch, error):
    network = Network(SMALL_GRAPH)
    params = sample_transform_params("capsule", np.zeros((128, 1)), np.random.default_rng(0))
    params[:, MIXUP_COLUMN] = 0.4
    expected = np.hstack(compute_logits(network, create_colour_dataset(), transform_params=params))
    batch_sizes = limit_gpu_memory(monkeypatch, 15, error)
    np.testing.assert_allclose(
        np.hstack(compute_logits(network, create_colour_dataset(), transform_params=params)),
        expected,
        rtol=1e-3,
        atol=1e-6,
    )
    assert batch_sizes[:5] == [112, 112, 56, 28, 14]


@pytest.mark.parametrize(
    ("error", "expected_sizes"),
    [(torch.OutOfMemoryError(), [32, 32, 16, 8]), (RuntimeError("an illegal access"), [32])],
)
def test_unrecoverable_errors_are_raised(monkeypatch, error, expected_sizes):
    batch_sizes = limit_gpu_memory(monkeypatch, 0, error)
    with pytest.raises(type(error)):
        fit_small_network(create_colour_dataset(), TrainingSchedule(steps=2), seed=0)
    assert batch_sizes == expected_sizes


@pytest.mark.slow
def test_search_completes_with_little_gpu_memory(tmp_path, monkeypatch):
    limit_gpu_memory(monkeypatch, 16)
    monkeypatch.setattr(preparation, load_pretrained_state.__name__, lambda *_, **__: {})
    monkeypatch.setattr(LinearProbeBaseline, "compute_auroc_margin", lambda *_: 1.0)  # so that the teacher is used
    space = tmp_path / "space.yaml"
    space.write_text(TINY_SPACE)
    options = {"weights": "none", "teacher": "imagenet", "steps": 4, "trials": 2, "folds": 1, "workers": 0, "cpu": True}
    config = SearchConfig(data=[write_manifest(tmp_path / "data")], space=space, out=tmp_path / "run", **options)
    front = search(config)
    assert front.front
    assert config.run.teacher_logits_path.exists()
    assert config.run.find_parents()
    assert [trial.status for trial in TrialLog(config.out).read_trials()] == ["ok", "ok"]
    assert not [warning for warning in front.warnings if warning.code.endswith("_failed")]
