"""`--config`, the `config.yaml` that a run writes, and its provenance."""

import platform
import shutil
from dataclasses import replace
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

import click
import pytest
import timm
import torch
import yaml
from safetensors.torch import save_file

from nas.cli import display
from nas.cli.training import search_command, train_command
from nas.cost.budget import load_budget
from nas.data.options import DataOptions
from nas.errors import UserError
from nas.evaluation.options import ModelOptions
from nas.experiment import experiment
from nas.experiment.config import SearchConfig, TrainConfig, get_weights_name
from nas.experiment.config_file import load_config, write_config
from nas.experiment.options import get_option_name, list_options
from nas.experiment.provenance import create_provenance, list_version_warnings
from nas.model.checkpoints import read_checkpoint
from nas.run.folder import Run
from nas.run.records import read_export_manifest
from nas.run.settings import LossSettings
from nas.search import search as search_module
from nas.settings import locate_settings
from nas.space.space import load_space
from nas.temporal.capsule import load_capsule
from tests.helpers.layouts import write_manifest
from tests.helpers.recipes import TINY_ARCHITECTURE, invoke_nas, write_yaml
from tests.helpers.run_records import make_settings
from tests.helpers.synthetic_search import TINY_SPACE


@pytest.fixture(autouse=True)
def skip_reports(monkeypatch):
    """A report takes longer than these runs."""
    monkeypatch.setattr(experiment, "write_report", lambda _: [])


def load_text(directory, text, config_type=SearchConfig, **overrides):
    (directory / "options.yaml").write_text(text)
    return load_config(config_type, overrides, directory / "options.yaml")


def write_search_config(config: SearchConfig, **fields) -> Path:
    fields = {"space": load_space("mobilenetv3_small"), "trials": 7, "window": 6, "effort": {"steps": 80}} | fields
    write_config(config, make_settings(**fields), max_resolution=512)
    return config.run.path / "config.yaml"


@pytest.mark.parametrize(("command", "config_type"), [(search_command, SearchConfig), (train_command, TrainConfig)])
def test_file_accepts_every_option_of_the_command(command: click.Command, config_type):
    flags = {parameter.opts[0].removeprefix("--") for parameter in command.params} - {"config", "verbose"}
    assert flags <= set(map(get_option_name, list_options(config_type)))


@pytest.mark.parametrize(
    "text",
    [
        "{time: 1h30m, ignore-task: 'organ,label', column: [study=Fall], ordered: 'phase=a,b', focal: anomaly, "
        "classes: ['anomaly=normal,blood'], mean: '0.5', skip-bad-images: true, trials: 1k}",
        "{seconds: 5400, ignore_tasks: [organ, label], column_headers: {study: Fall}, ordered: {phase: [a, b]}, "
        "focal: {anomaly: 2}, classes: {anomaly: [normal, blood]}, mean: 0.5, skip_bad_images: true, trials: 1000}",
    ],
)
def test_options_have_command_line_and_field_forms(tmp_path, text):
    options = {"ignore_tasks": ("organ", "label"), "ordered": {"phase": ("a", "b")}, "skip_bad_images": True}
    assert load_text(tmp_path, text) == SearchConfig(
        seconds=5400,
        trials=1000,
        options=DataOptions(column_headers={"study": "Fall"}, **options),
        model_options=ModelOptions(classes={"anomaly": ("normal", "blood")}, mean=(0.5,)),
        loss=LossSettings(focal={"anomaly": 2}),
    )


def test_overrides_replace_single_options(tmp_path):
    overrides = {"seed": 0, "trials": None, "options": DataOptions(anomalies=("blood",))}
    config = load_text(tmp_path, "{seed: 3, trials: 5, anomaly: polyp, skip-bad-images: true}", **overrides)
    assert config == SearchConfig(seed=0, trials=5, options=DataOptions(anomalies=("blood",), skip_bad_images=True))


def test_command_line_switches_override_the_file(tmp_path, monkeypatch):
    configs = []
    monkeypatch.setattr(display, "print_summary", lambda *_: None)
    monkeypatch.setattr(search_module, "search", lambda config, **_: configs.append(config))
    path = write_yaml(tmp_path / "options.yaml", budget="capsule_1M", cpu=True, standalone=True, mirror=True, bgr=True)
    invoke_nas("search", "--config", path, "--no-standalone", "--no-mirror", "--no-rotate")
    switches = {"cpu": True, "mirror": False, "rotate": False, "model_options": ModelOptions(bgr=True)}
    assert configs == [SearchConfig(budget="capsule_1M", **switches)]


def test_epochs_override_steps(tmp_path):
    assert load_text(tmp_path, "steps: 5", TrainConfig, epochs=2) == TrainConfig(epochs=2)


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        ("{teacher: 'timm:a', teacher-weights: a.pth}", {}, ("timm:a", "a.pth")),
        ("{teacher: 'timm:a', teacher-weights: a.pth}", {"teacher": "none"}, ("none", None)),
        ("{teacher: 'timm:a', required: [teacher-weights]}", {"teacher": "none"}, ("none", None)),
        ("teacher: 'timm:a'", {"teacher_weights": "b.pth"}, ("timm:a", "b.pth")),
        ("teacher: none", {"teacher_weights": "b.pth"}, (None, "b.pth")),
    ],
)
def test_teacher_override_replaces_contradicting_option(tmp_path, text, overrides, expected):
    config = load_text(tmp_path, text, **overrides)
    assert (config.teacher, config.teacher_weights) == expected


def test_home_directory_is_expanded():
    config = SearchConfig(out="~/second", source="~/first")
    assert (config.run.path, config.source) == (Path.home() / "second", Path.home() / "first")


def test_missing_weights_file_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"resnet18: no such weights file.*timm:NAME"):
        get_weights_name("resnet18")
    with pytest.raises(UserError, match=r"absent\.pth"):
        read_checkpoint(tmp_path / "absent.pth")


def test_paths_in_inline_budget_start_from_the_file(tmp_path):
    write_yaml(tmp_path / "board.yaml", base="stm32h743_tflm", flash_kib=999)
    for target in ("board.yaml", "{base: board.yaml, clock_mhz: 100}"):
        assert load_text(tmp_path, f"budget: {{target: {target}}}").load_budget().target.flash_kib == 999


def test_earlier_releases_preprocessing_is_repeated(tmp_path):
    stored = Run(Path(__file__).parents[1] / "stored" / "cf8762a").read_settings()
    write_config(SearchConfig(out=tmp_path), stored, max_resolution=512)
    assert load_config(SearchConfig, {}, tmp_path / "config.yaml").load_budget().framing == stored.budget.framing


def test_default_loss_is_repeated_under_from(tmp_path):
    path = write_search_config(SearchConfig(out=tmp_path, source="/runs/focal", loss=LossSettings(focal={})))
    assert load_config(SearchConfig, {}, path).loss == LossSettings()


def test_relative_paths_start_from_the_file(tmp_path):
    (tmp_path / "mine.yaml").touch()
    (tmp_path / "none").touch()
    config = load_text(tmp_path, "{data: a.csv, out: run, budget: mine.yaml, space: mobilenetv3_small, weights: none}")
    assert (config.paths, config.run.path) == ([tmp_path / "a.csv"], tmp_path / "run")
    assert (config.budget, config.space, config.weights) == (str(tmp_path / "mine.yaml"), "mobilenetv3_small", "none")


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("trails: 3", "unknown option 'trails'; did you mean 'trials'"),
        ("trials: 0", "options.yaml: trials: "),
        ("trials: many", "options.yaml: trials: "),
        ("cpu: maybe", "options.yaml: cpu: "),
        ("augment: wild", "options.yaml: augment"),
        ("weighting: best", "options.yaml: weighting: "),
        ("time: 90", "not a duration"),
        ("{time: 2h, seconds: 5}", "set twice"),
        ("recipe: fusecaps", "for `nas train`"),
        ("required: [data, from]", "pass --data, --from again"),
        ("- trials", "expected `key: value` lines"),
    ],
)
def test_invalid_file_is_rejected(tmp_path, text, pattern):
    with pytest.raises(UserError, match=pattern):
        load_text(tmp_path, text)


def test_written_config_has_resolved_values(tmp_path):
    path = write_search_config(SearchConfig(out=tmp_path, seconds=5400), seed=4, training={"augment": "photo"})
    config = load_config(SearchConfig, {}, path)
    assert (config.budget, config.space, config.seconds) == ("capsule_1M", "mobilenetv3_small", 5400)
    assert (config.seed, config.trials, config.steps, config.workers, config.out) == (4, 7, 80, 3, None)


def test_users_own_file_is_not_replaced(tmp_path):
    (tmp_path / "config.yaml").write_text("trials: 3")
    assert write_search_config(SearchConfig(out=tmp_path)).read_text() == "trials: 3"


def test_paths_and_column_names_are_private(tmp_path):
    options = DataOptions(column_headers={"study": "secret_header"}, ignore_columns=("secret_column",))
    weights = str(tmp_path / "secret.pth")
    config = SearchConfig(out=tmp_path / "run", data=["secret_data.csv"], weights=weights, options=options)
    write_search_config(config, training={"weights": "file 0123"})
    path = write_search_config(replace(config, weights=None), training={"weights": "file 0123"})  # resumed
    assert "secret" not in path.read_text()
    assert "secret_data" not in (config.run.private_directory / "config.yaml").read_text()
    repeated = load_config(SearchConfig, {"data": "other.csv"}, path)
    assert (repeated.weights, repeated.options) == (weights, options)
    with pytest.raises(UserError, match="pass --data again"):
        load_config(SearchConfig, {}, path)
    shutil.rmtree(config.run.private_directory)
    with pytest.raises(UserError, match=r"pass .*--column.*--weights again"):
        load_config(SearchConfig, {"data": "other.csv"}, path)


@pytest.mark.parametrize(
    ("options", "recorded"),
    [
        ({"teacher": "timm:resnet18"}, "timm:resnet18"),
        ({"teacher": "timm:resnet18", "teacher_weights": "/models/a.ckpt"}, "timm:resnet18 file 0123"),
        ({"teacher_weights": "/models/a.ckpt"}, "file 0123"),
        ({"teacher": "/models/a.ckpt"}, "file 0123"),
        ({"source": "/runs/first"}, "file 0123"),
    ],
)
def test_teacher_is_repeated(tmp_path, options, recorded):
    path = write_search_config(SearchConfig(out=tmp_path, **options), training={"teacher": recorded})
    config = load_config(SearchConfig, {}, path)
    assert {
        name: value for name in ("teacher", "teacher_weights", "source") if (value := getattr(config, name))
    } == options
    assert "/models" not in path.read_text()


def test_custom_budget_target_and_capsule_are_written_inline(tmp_path):
    target = yaml.safe_load(locate_settings("target", "stm32h743_tflm").read_text()) | {"flash_kib": 999}
    write_yaml(tmp_path / "board.yaml", **target)
    capsule = load_capsule().model_copy(update={"battery_j": 12})
    write_yaml(tmp_path / "pill.yaml", **capsule.model_dump(mode="json"))
    budget_path = write_yaml(tmp_path / "budget.yaml", max_params="9k", target="board.yaml", capsule="pill.yaml")
    path = write_search_config(SearchConfig(out=tmp_path / "run", budget=budget_path))
    config = load_config(SearchConfig, {}, path)
    assert str(tmp_path) not in path.read_text()
    assert config.load_budget() == load_budget(budget_path).model_copy(update={"capsule": "pill.yaml"})
    assert config.load_inline_capsule() == capsule


def test_other_versions_give_warning():
    provenance = create_provenance(SearchConfig(), make_settings(space=load_space("mobilenetv3_small")))
    assert list_version_warnings(provenance) == []
    (warning,) = list_version_warnings(provenance.model_copy(update={"torch_version": "1.0"}))
    assert f"torch {torch.__version__}, not 1.0" in warning.text


@pytest.mark.slow
def test_search_is_repeated_from_its_config(tmp_path):
    data = write_manifest(tmp_path / "secret")
    space = tmp_path / "space.yaml"
    space.write_text(TINY_SPACE.replace("[32, 48]", "32"))
    budget = write_yaml(tmp_path / "budget.yaml", max_params="9k")
    options = {"budget": "budget.yaml", "space": "space.yaml", "trials": 9, "steps": 4, "weights": "none", "workers": 0}
    path = write_yaml(tmp_path / "options.yaml", **options, cpu=True, focal="anomaly", seed=3, augment="photo")
    first, second = Run(tmp_path / "first"), Run(tmp_path / "second")
    invoke_nas("search", "--config", path, "--data", data, "--trials", 2, "--out", first.path)
    space.unlink()
    budget.unlink()
    invoke_nas("search", "--config", first.path / "config.yaml", "--data", data, "--out", second.path)
    assert (first.read_settings().trials, first.read_settings().seed) == (2, 3)
    assert second.read_settings() == first.read_settings()
    assert second.read_front().front == first.read_front().front
    text = (first.path / "config.yaml").read_text()
    assert text == (second.path / "config.yaml").read_text()
    assert "secret" not in text and str(tmp_path) not in text


@pytest.mark.slow
def test_training_is_repeated_and_exports_its_provenance(tmp_path):
    weights = tmp_path / "start.safetensors"
    save_file(timm.create_model("mobilenetv3_small_100").state_dict(), weights)
    data = write_manifest(tmp_path / "data")
    recipe = write_yaml(tmp_path / "tiny.yaml", architecture=TINY_ARCHITECTURE, batch=8)
    first, second = Run(tmp_path / "first"), Run(tmp_path / "second")
    options = ["--steps", 2, "--folds", 1, "--seed", 5, "--cpu", "--weights", weights, "--augment", "none"]
    invoke_nas("train", recipe, "--data", data, *options, "--out", first.path)
    recipe.unlink()
    invoke_nas("train", "--config", first.path / "config.yaml", "--data", data, "--out", second.path)
    assert second.weights("tiny").read_bytes() == first.weights("tiny").read_bytes()
    invoke_nas("export", first.path, "--out", tmp_path / "export")
    assert read_export_manifest(tmp_path / "export").provenance.model_dump() == {
        "nas_version": version("nas"),
        "python_version": platform.python_version(),
        "torch_version": torch.__version__,
        "seed": 5,
        "data_digest": first.read_settings().fingerprint,
        "weights": "file",
        "weights_digest": sha256(weights.read_bytes()).hexdigest()[:16],
    }
