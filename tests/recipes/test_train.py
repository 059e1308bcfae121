from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import Image
from safetensors.numpy import load_file
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from nas.data.options import DataOptions
from nas.data.radiomics import FEATURE_COUNT
from nas.errors import UserError
from nas.experiment import jobs
from nas.experiment.dataset import read_frames
from nas.experiment.experiment import Experiment
from nas.export.folder import export
from nas.export.predict import predict
from nas.progress import SILENT
from nas.recipes.setup import create_recipe_experiment, resolve_data_options
from nas.recipes.train import TrainConfig, train_recipe
from nas.run.folder import Run
from nas.run.settings import load_recipe
from tests.helpers.layouts import write_galar
from tests.helpers.recipes import TINY_ARCHITECTURE, invoke_nas, write_yaml

pytestmark = pytest.mark.slow

SMALL_FUSECAPS = {"resolution": 224, "blocks": 1, "layers": 1, "growth": 4, "embedding": 8}


def create_experiment(config: TrainConfig) -> Experiment:
    config = resolve_data_options(config)
    return create_recipe_experiment(config, read_frames(config, SILENT, config.load_budget()))


def read_images(paths):
    return np.stack([Image.open(path) for path in paths])


def compute_mock_radiomics(paths, resolution=64, **_):
    return read_images(paths)[:, 32:35].reshape(len(paths), -1)[:, :FEATURE_COUNT].astype(np.float32)


def list_split_paths(manifest_path, split):
    table = pd.read_csv(manifest_path)
    return [manifest_path.parent / path for path in table.path[table.split == split]]


@pytest.fixture
def config(manifest_path, tmp_path) -> TrainConfig:
    return TrainConfig(recipe="paper_dwa", data=[manifest_path], out=tmp_path / "run", weights="none", cpu=True)


@pytest.fixture(scope="module")
def train_arguments(manifest_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("train")
    recipe = write_yaml(directory / "my net.yaml", architecture=TINY_ARCHITECTURE, tasks=["organ"], learning_rate=0.03)
    return ["train", recipe, "--data", manifest_path, "--weights", "none", "--steps", 150, "--out", directory / "run"]


@pytest.fixture(scope="module")
def trained_run(train_arguments) -> Run:
    assert "report.html" in invoke_nas(*train_arguments, "--seed", 3).output
    return Run(train_arguments[-1])


@pytest.fixture(scope="module")
def fusecaps_run(manifest_path, tmp_path_factory):
    """A FuseCaps run that is over its budget, with its export in the subdirectory `export`."""
    directory = tmp_path_factory.mktemp("fusecaps")
    config = TrainConfig(
        recipe=write_yaml(directory / "fused.yaml", fusecaps=SMALL_FUSECAPS, sampling="all"),
        budget=write_yaml(directory / "budget.yaml", max_params=1000),
        data=[manifest_path],
        out=directory / "run",
        steps=5,
        cpu=True,
    )
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("nas.recipes.fusecaps.radiomics", compute_mock_radiomics)
        monkeypatch.setattr("nas.inference.predictor.radiomics", compute_mock_radiomics)
        train_recipe(config)
        export(config.run.path, out=config.run.path / "export")
        yield config.run


@pytest.fixture(scope="module")
def fusecaps_margins(fusecaps_run: Run, manifest_path):
    """The exported ONNX file's anomaly logit margin on each test frame."""
    paths = list_split_paths(manifest_path, "test")
    pixels = read_images(paths).transpose(0, 3, 1, 2) / np.float32(255)
    session = onnxruntime.InferenceSession(fusecaps_run.path / "export" / "model.onnx")
    [logits] = session.run(["anomaly"], {"input": pixels, "radiomics": compute_mock_radiomics(paths)})
    return logits[:, 1] - logits[:, 0]


def test_trained_network_exceeds_baseline(trained_run: Run):
    front = trained_run.read_front()
    [candidate] = front.front
    assert (candidate.id, front.simulated, list(candidate.test.tasks)) == ("my_net", True, ["organ"])
    assert candidate.test.raw_organ.accuracy > front.baselines[0].test.tasks["organ"].accuracy


def test_trained_network_exports(trained_run: Run, tmp_path):
    export(trained_run.path, out=tmp_path)
    assert load_recipe(tmp_path / "architecture.yaml").architecture == trained_run.pick().architecture


def test_resuming_uses_stored_seed_and_repeats_nothing(trained_run: Run, train_arguments, monkeypatch):
    front = trained_run.read_front()
    monkeypatch.delattr(jobs, "train_network")
    invoke_nas(*train_arguments)
    assert trained_run.read_settings().seed == 3
    assert trained_run.read_front() == front


def test_resuming_with_other_seed_is_rejected(trained_run: Run, train_arguments):
    assert "seed was 3 and is now 0" in invoke_nas(*train_arguments, "--seed", 0, exit_code=2).output


def test_resuming_uses_stored_sampler(config: TrainConfig):
    assert create_experiment(config).settings.sampler == "tpe"
    create_experiment(replace(config, sampler="random")).save_settings()
    assert create_experiment(config).settings.sampler == "random"


def test_fusecaps_is_counted_and_marked_over_budget(fusecaps_run: Run):
    candidate = fusecaps_run.pick()
    assert (candidate.over_budget, candidate.cost.latency_ms) == (True, None)


def test_resolution_is_limited_to_frame_size(fusecaps_run: Run):
    assert fusecaps_run.read_settings().recipe.network.resolution == 64
    assert "resolution_limited" in [warning.code for warning in fusecaps_run.read_front().warnings]


def test_fusecaps_standardises_by_training_features(fusecaps_run: Run, manifest_path):
    expected = compute_mock_radiomics(list_split_paths(manifest_path, "train")).mean(0)
    assert load_file(fusecaps_run.weights("fused"))["standardise.mean"] == pytest.approx(expected, rel=1e-4)


def test_fusecaps_export_has_no_stack_traces(fusecaps_run: Run):
    assert b"fusecaps.py" not in (fusecaps_run.path / "export" / "model.onnx").read_bytes()


def test_fusecaps_export_reproduces_auroc(fusecaps_run: Run, fusecaps_margins, manifest_path):
    table = pd.read_csv(manifest_path)
    auroc = roc_auc_score(table.anomaly[table.split == "test"], fusecaps_margins)
    assert auroc == pytest.approx(fusecaps_run.pick().test.tasks["anomaly"].auroc, abs=0.005)


def test_fusecaps_predictions_match_onnx_runtime(fusecaps_run: Run, fusecaps_margins, manifest_path):
    table = predict(fusecaps_run.path / "export", [manifest_path], split="test").table
    assert table.p_anomaly.to_numpy() == pytest.approx(expit(fusecaps_margins), abs=1e-4)


def test_single_task_recipe_uses_multi_task_sample(config: TrainConfig):
    multi_task_sample = create_experiment(config).dataset.fold.train
    organ_sample = create_experiment(replace(config, recipe="paper_organ")).dataset.fold.train
    assert organ_sample.table.path.tolist() == multi_task_sample.table.path.tolist()
    assert [task.name for task in organ_sample.tasks] == ["organ"]


@pytest.mark.parametrize("recipe", ["paper_dwa", "paper_organ"])
def test_short_studies_warn_of_organ_balance(config: TrainConfig, recipe):
    assert create_experiment(replace(config, recipe=recipe)).settings.warnings[-1].code == "deviation_organ_balance"


def test_invalid_input_is_rejected_before_writing(config: TrainConfig, tmp_path):
    recipe = write_yaml(tmp_path / "tiny.yaml", architecture=TINY_ARCHITECTURE, tasks=["organs"])
    with pytest.raises(UserError, match="tasks: the data has no task 'organs'; did you mean 'organ'"):
        train_recipe(replace(config, recipe=recipe))
    with pytest.raises(UserError, match="multiple of 8"):
        train_recipe(replace(config, resolution=30))
    with pytest.raises(UserError, match="holds other files"):
        train_recipe(replace(config, out=tmp_path))
    assert not config.run.path.exists()


@pytest.mark.parametrize(
    ("options", "finding"), [(DataOptions(), "ulcer"), (DataOptions(anomalies=["hematin"]), "hematin")]
)
def test_galar_options_default_to_paper(config: TrainConfig, tmp_path, options, finding):
    experiment = create_experiment(replace(config, data=[write_galar(tmp_path / "galar")], options=options))
    test = experiment.dataset.test
    assert set(test.table.findings[test.labels("anomaly") == 1]) == {finding}
    codes = [warning.code for warning in experiment.settings.warnings]
    assert ("deviation_data_options" in codes) == (finding != "ulcer")
