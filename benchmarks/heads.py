"""The fusion head against the other heads, on WCEBleedGen."""

from functools import partial
from itertools import product

import pandas as pd

from benchmarks.support.harness import RESULTS_DIRECTORY, create_process_pool, get_manifest, load_or_compute
from nas.experiment.config import TrainConfig
from nas.recipes.train import train_recipe
from nas.space.space import load_space

HEADS = ("fusion", "projection", "hidden", "linear")
SEEDS = range(3)


def train_head(trunk, head, seed):
    """Return the balanced accuracies of the default space's "smallest" or "full" `trunk` with `head`, at 64 px."""
    space = load_space("mobilenetv3_minimal")
    choices = space.get_largest_choices() if trunk == "full" else space.get_smallest_choices()
    choices |= {"resolution": 64, "head.kind": head, "head.width": 256 if trunk == "full" else 64, "head.shared": True}
    name = f"heads/{trunk}-{head}-{seed}"
    config = TrainConfig(
        recipe={"architecture": space.build_architecture(choices).model_dump(mode="json")},
        budget={"metric": "balanced_accuracy"},
        data=[get_manifest("wcebleedgen")],
        out=RESULTS_DIRECTORY / name,
        folds=1,
        seed=seed,
    )

    def measure_scores():
        [network] = train_recipe(config).front
        return {"head": head, "validation": network.validation.score, "test": network.test.score}

    return load_or_compute(name, measure_scores)


def compare_heads(trunk):
    with create_process_pool() as pool:
        futures = [pool.submit(train_head, trunk, head, seed) for head, seed in product(HEADS, SEEDS)]
        table = pd.DataFrame([future.result() for future in futures])
    print(table.groupby("head", sort=False).agg(["mean", "std"]).round(3).to_string())


PARTS = {trunk: partial(compare_heads, trunk) for trunk in ("smallest", "full")}
