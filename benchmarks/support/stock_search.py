"""The baseline of search_speed.py: stock Ray Tune with OptunaSearch, with standard fine-tuning of every candidate.

It has our space, our costs and our slices of the ImageNet weights. Its first trial is the full pretrained network, and
it does not train a proposal that is over budget.
"""

import argparse
import json
import os
import time
from functools import partial
from pathlib import Path
from uuid import uuid4

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageOps
from torch.nn import functional

from benchmarks.support.harness import (
    PROJECT_DIRECTORY,
)
from benchmarks.support.stock import StockNetwork, export_stock_onnx, quantise_stock, run_onnx
from nas.cost.budget import Budget, load_budget
from nas.model.pretrained import load_pretrained_state
from nas.model.storage import read_tensors, state_to_safetensors
from nas.search.guard import guarded
from nas.space.graph import Graph
from nas.space.lowering import lower
from nas.space.space import Space, load_space
from nas.task import Task

BATCH_SIZE = 32
MAX_RESOLUTION = 160
FIRST_TRIAL_RESOLUTION = 96
PRETRAINED_FILE = "start.safetensors"


def augment_images(images):
    """Return `images` with a random crop, horizontal flip, small rotation and brightness change."""

    def sample_uniform(low, high):
        return torch.empty(len(images)).uniform_(low, high)

    angle = sample_uniform(-0.15, 0.15)
    zoom = sample_uniform(0.65, 1)
    flip = sample_uniform(-1, 1).sign()
    shift_x = sample_uniform(-1, 1) * (1 - zoom)
    shift_y = sample_uniform(-1, 1) * (1 - zoom)
    brightness = sample_uniform(0.85, 1.15).view(-1, 1, 1, 1)
    cos = angle.cos() * zoom
    sin = angle.sin() * zoom
    matrices = torch.stack([cos * flip, -sin, shift_x, sin * flip, cos, shift_y], 1).view(-1, 2, 3)
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    return (functional.grid_sample(images, grid, align_corners=False) * brightness).clamp(0, 1)


class ImageDataset:
    """The images of `manifest` at every resolution of the space, decoded once into `directory`."""

    def __init__(self, manifest, directory):
        table = pd.read_csv(manifest)
        labels = pd.Categorical(table.label)
        self.directory = directory
        self.space: Space = load_space("mobilenetv3_minimal").limit_resolution(MAX_RESOLUTION)
        self.tasks = (Task("label", tuple(labels.categories)),)
        self.labels = labels.codes.astype(np.int64)
        self.rows = {split: np.flatnonzero(table.split == split) for split in ("train", "val", "test")}
        missing = [resolution for resolution in self.space.resolution if not (directory / f"{resolution}.npy").exists()]
        images = [Image.open(manifest.parent / path).convert("RGB") for path in table.path] if missing else []
        for resolution in missing:
            resized = [ImageOps.fit(image, (resolution, resolution), Image.Resampling.BILINEAR) for image in images]
            np.save(directory / f"{resolution}.npy", resized)

    def build_graph(self, choices) -> Graph:
        return lower(self.space.build_architecture(choices), self.tasks)

    def create_reader(self, resolution):
        """Return a function from row indices to float NCHW images at `resolution`."""
        pixels = np.load(self.directory / f"{resolution}.npy", mmap_mode="r")
        return lambda rows: torch.from_numpy(pixels[rows]).permute(0, 3, 1, 2) / 255

    def compute_accuracy(self, compute_logits, resolution, split):
        read_images = self.create_reader(resolution)
        rows = self.rows[split]
        batches = [rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE)]
        logits = np.concatenate([compute_logits(read_images(batch)) for batch in batches])
        return float(np.mean(logits.argmax(1) == self.labels[rows]))


def fine_tune_model(model, dataset, steps):
    read_images = dataset.create_reader(model.op_graph.resolution)
    rng = np.random.default_rng(0)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-3, steps, pct_start=0.05, cycle_momentum=False)
    for _ in range(steps):
        rows = rng.choice(dataset.rows["train"], BATCH_SIZE)
        optimiser.zero_grad()
        [logits] = model(augment_images(read_images(rows)).contiguous(memory_format=torch.channels_last))
        targets = torch.from_numpy(dataset.labels[rows])
        functional.cross_entropy(logits, targets, label_smoothing=0.1).backward()
        optimiser.step()
        schedule.step()
    batches = [read_images(rng.choice(dataset.rows["train"], BATCH_SIZE)) for _ in range(30)]
    torch.optim.swa_utils.update_bn(batches, model)
    model.eval()


def compute_test_accuracy(dataset, candidate):
    """Return the higher of the float and int8 test accuracies of `candidate`. This is not part of the search time."""
    model = StockNetwork(dataset.build_graph(candidate["choices"]), {}).eval()
    model.load_state_dict(torch.load(dataset.directory / candidate["file"]))
    resolution = model.op_graph.resolution
    float_content = export_stock_onnx(model)
    calibration_images = dataset.create_reader(resolution)(dataset.rows["train"][::10]).numpy()
    int8_content = quantise_stock(float_content, np.array_split(calibration_images, 8))
    return max(
        dataset.compute_accuracy(partial(run_onnx, content), resolution, "test")
        for content in (float_content, int8_content)
    )


def run_trial(choices, *, dataset, budget: Budget, steps, start_time):
    """Fine-tune and score the network of `choices`. One over `budget` is not trained, and has no `file`."""
    graph = dataset.build_graph(choices)
    cost = budget.estimate_deployed_cost(graph, dataset.tasks)
    result = {"score": 0, "latency_ms": cost.latency_ms, "file": ""}
    if not budget.get_violations(cost):
        torch.set_num_threads(1)
        torch.manual_seed(0)
        model = StockNetwork(graph, read_tensors(dataset.directory / PRETRAINED_FILE))
        model.to(memory_format=torch.channels_last)
        fine_tune_model(model, dataset, steps)
        with torch.no_grad():
            score = dataset.compute_accuracy(lambda images: model(images)[0], graph.resolution, "val")
        result |= {"score": score, "file": f"{uuid4().hex}.pt"}
        torch.save(model.state_dict(), dataset.directory / result["file"])
    return result | {"seconds": time.time() - start_time}


def search_with_ray(trial_options, space, first_choices, deadline):
    """Run trials on Ray Tune until `deadline`, and return the trained candidates."""
    with guarded() as directory:
        os.environ["PYTHONPATH"] = os.pathsep.join([str(PROJECT_DIRECTORY), os.environ.get("PYTHONPATH", ".")])
        import ray
        from ray import tune
        from ray.tune.search.optuna import OptunaSearch

        ray.init(address="local", include_dashboard=False)
        searcher = OptunaSearch(
            metric=["score", "latency_ms"], mode=["max", "min"], seed=0, points_to_evaluate=[first_choices]
        )
        results = tune.Tuner(
            tune.with_parameters(run_trial, **trial_options),
            param_space={name: tune.choice(list(options)) for name, options in space.dimensions.items()},
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                num_samples=-1,
                time_budget_s=deadline - time.time(),
                max_concurrent_trials=os.cpu_count(),
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(storage_path=str(directory), verbose=0),
        ).fit()
        if results.errors:
            raise results.errors[0]
        candidates = []
        for result in results:
            if result.metrics.get("file"):
                metrics = {key: result.metrics[key] for key in ("score", "latency_ms", "file", "seconds")}
                candidates.append({"choices": result.config} | metrics)
        ray.shutdown()
    return candidates


def main():
    start_time = time.time()
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("manifest", "budget", "out"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--seconds", type=float, required=True)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    dataset = ImageDataset(args.manifest, args.out)
    trial_options = {
        "dataset": dataset,
        "budget": load_budget(args.budget),
        "steps": args.steps,
        "start_time": start_time,
    }
    pretrained_state = load_pretrained_state("imagenet", "minimal", for_int8=False, rescaled=False)
    (args.out / PRETRAINED_FILE).write_bytes(state_to_safetensors(pretrained_state))
    first_choices = dataset.space.get_largest_choices() | {"resolution": FIRST_TRIAL_RESOLUTION, "head.kind": "linear"}
    candidates = search_with_ray(trial_options, dataset.space, first_choices, start_time + args.seconds)
    (args.out / "candidates.json").write_text(json.dumps(candidates))


if __name__ == "__main__":
    main()
