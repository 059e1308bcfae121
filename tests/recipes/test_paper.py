import numpy as np
import pandas as pd
import pytest
import torch
from hmmlearn.hmm import CategoricalHMM
from PIL import Image
from sklearn.metrics import accuracy_score, confusion_matrix, precision_recall_fscore_support

from nas.data.frames import Frames
from nas.data.load import load_frames
from nas.experiment.config import TrainConfig
from nas.model.storage import load_network
from nas.recipes import setup
from nas.run.settings import load_recipe
from nas.space.architecture import Architecture
from nas.space.lowering import lower
from nas.task import PAPER_TASKS
from tests.helpers.recipes import TINY_ARCHITECTURE, invoke_nas

pytestmark = pytest.mark.slow

ARCHITECTURE = Architecture(**TINY_ARCHITECTURE)


@pytest.fixture(scope="module", autouse=True)
def use_tiny_recipes():
    def load_tiny_recipe(name):
        return load_recipe(name).apply_overrides(architecture=ARCHITECTURE, learning_rate=0.03, batch=16)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(setup, "load_recipe", load_tiny_recipe)
        monkeypatch.setattr("nas.experiment.config.load_recipe", load_tiny_recipe)
        yield


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("paper")


@pytest.fixture(scope="module")
def terminal_output(manifest_path, output_directory):
    options = ["--data", manifest_path, "--out", output_directory, "--weights", "none", "--steps", 30]
    return invoke_nas("paper", *options).output


@pytest.fixture(scope="module")
def table_rows(terminal_output, output_directory):
    return pd.read_csv(output_directory / "tables.csv")


def predict_classes(network, frames: Frames):
    pixels = np.stack([Image.open(path).resize((32, 32), Image.BILINEAR) for path in frames.table.path])
    with torch.no_grad():
        return [logits.argmax(1).numpy() for logits in network(torch.tensor(pixels).permute(0, 3, 1, 2) / 255)]


def test_both_tables_are_printed(terminal_output, table_rows):
    for text in ("Table 2: localisation, % on simulated", "Table 3", "The studies are simulated", "92.41"):
        assert text in terminal_output
    assert table_rows.groupby(["table", "hmm"]).size().tolist() == [5, 4, 5]


def test_tables_match_scikit_learn_and_hmmlearn(table_rows, manifest_path, output_directory, tmp_path):
    config = TrainConfig(recipe="paper_dwa", out=tmp_path)
    dataset = setup.create_recipe_experiment(config, load_frames([manifest_path])).dataset
    weights_path = output_directory / "paper_dwa" / "weights" / "paper_dwa.float.safetensors"
    network = load_network(weights_path, lower(ARCHITECTURE, PAPER_TASKS))
    organs, anomalies = predict_classes(network, dataset.test)
    train_organs, _ = predict_classes(network, dataset.fold.train)
    counts = confusion_matrix(dataset.fold.train.labels("organ"), train_organs).clip(min=1)
    hmm = CategoricalHMM(5)
    hmm.startprob_ = np.eye(5)[0]
    hmm.emissionprob_ = counts / counts.sum(1, keepdims=True)
    hmm.transmat_ = np.diag([0.999] * 4 + [1]) + 0.001 * np.eye(5, k=1)
    decoded = hmm.predict(organs[:, None], dataset.test.table.groupby("study").size().to_numpy())
    rows = table_rows[table_rows.model == "DWA"][["accuracy", "precision", "recall", "f1"]].to_numpy()
    for row, task, predictions in zip(rows, ("organ", "organ", "anomaly"), (organs, decoded, anomalies), strict=True):
        targets = dataset.test.labels(task)
        macro_averages = precision_recall_fscore_support(targets, predictions, average="macro", zero_division=0)[:3]
        assert row == pytest.approx([accuracy_score(targets, predictions), *macro_averages])


def test_directory_with_other_files_is_rejected(tmp_path):
    (tmp_path / "thesis.txt").touch()
    assert "--out" in invoke_nas("paper", "--out", tmp_path, exit_code=2).output
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]
