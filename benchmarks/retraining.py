"""Fine-tuning an export against training from ImageNet weights, when the training studies of WCEBleedGen double."""

import pandas as pd

from benchmarks.support.harness import RESULTS_DIRECTORY, get_manifest, load_or_run
from nas.export.folder import export
from nas.files import write_atomic

OUTPUT_DIRECTORY = RESULTS_DIRECTORY / "retraining"
STRATEGIES = {"export": (), "imagenet": ("--weights", "imagenet")}  # by the weights that retraining starts from
SEEDS = range(3)


def write_half_manifest(seed):
    """Write WCEBleedGen's manifest without a random half of each class's training studies, and return its path."""
    source = get_manifest("wcebleedgen")
    table = pd.read_csv(source)
    study_labels = table[table.split == "train"].groupby("study").anomaly.agg(lambda labels: labels.mode()[0])
    withheld_studies = study_labels.groupby(study_labels).sample(frac=0.5, random_state=seed).index
    table = table[~table.study.isin(withheld_studies)]
    path = OUTPUT_DIRECTORY / f"half-{seed}.csv"
    write_atomic(path, table.assign(path=[source.parent / name for name in table.path]).to_csv(index=False))
    return path


def iterate_rows(seed):
    """Yield the scores and time of the network that saw half of the studies, and of each way to retrain it."""

    def load_or_train(name, *arguments):
        run, usage = load_or_run(f"retraining/{name}-{seed}", "train", *arguments, "--seed", seed, "--folds", 1)
        [network] = run.read_front().front
        return run, {"network": name, "validation": network.validation.score, "test": network.test.score} | usage

    run, row = load_or_train("previous", "mobilenetv3_minimal", "--resolution", 48, "--data", write_half_manifest(seed))
    yield row
    export_directory = OUTPUT_DIRECTORY / f"model-{seed}"
    if not (export_directory / "export.json").exists():
        export(run.path, out=export_directory)
    for name, options in STRATEGIES.items():
        yield load_or_train(name, export_directory, "--data", get_manifest("wcebleedgen"), *options)[1]


def compare_strategies():
    table = pd.DataFrame(row for seed in SEEDS for row in iterate_rows(seed))
    print(table.groupby("network", sort=False).agg(["mean", "min", "max"]).round(3).to_string())


PARTS = {"strategies": compare_strategies}
