"""The time of one training step on a CUDA GPU: eager, replayed from a CUDA graph, and on four concurrent streams."""

import time

import numpy as np
import torch

from benchmarks.support.harness import print_table
from nas.model.network import Network
from nas.run.settings import LossSettings
from nas.space.architecture import load_architecture
from nas.space.lowering import lower
from nas.task import PAPER_TASKS
from nas.training.batches import FrameDataset
from nas.training.loop import Trainer, TrainingSchedule
from nas.training.losses import MultiTaskLoss

FRAME_COUNT = 256
WARM_UP_STEPS = 3


def measure_step_ms(resolution, *, cuda_graphs, stream_count=1):
    """Return the mean time of a step of `mobilenetv3_minimal`, with one network on each of `stream_count` streams."""
    pixels = np.random.default_rng(0).integers(0, 256, (FRAME_COUNT, resolution, resolution, 3), np.uint8)
    dataset = FrameDataset({resolution: pixels}, np.zeros((FRAME_COUNT, len(PAPER_TASKS))), device="cuda")
    graph = lower(load_architecture("mobilenetv3_minimal").model_copy(update={"resolution": resolution}), PAPER_TASKS)
    trainers = []
    for _ in range(stream_count):
        loss = MultiTaskLoss(PAPER_TASKS, LossSettings())
        trainer = Trainer(Network(graph), loss, dataset, TrainingSchedule(steps=9000), seed=0, cuda_graphs=cuda_graphs)
        trainers.append((trainer, torch.cuda.Stream()))

    def run_steps(steps):
        torch.cuda.synchronize()
        start_time = time.monotonic()
        for step in steps:
            for trainer, stream in trainers:
                with torch.cuda.stream(stream):
                    trainer.run_step(step, resolution)
        torch.cuda.synchronize()
        return 1000 * (time.monotonic() - start_time) / len(steps) / stream_count

    run_steps(range(WARM_UP_STEPS))
    return run_steps(range(WARM_UP_STEPS, WARM_UP_STEPS + (150 if cuda_graphs else 40)))


def print_step_times():
    torch.set_num_threads(1)
    print_table(
        {
            "px": resolution,
            "eager": measure_step_ms(resolution, cuda_graphs=False),
            "graph": measure_step_ms(resolution, cuda_graphs=True),
            "four streams": measure_step_ms(resolution, cuda_graphs=True, stream_count=4),
        }
        for resolution in (48, 96, 192)
    )


PARTS = {"steps": print_step_times}
