from dataclasses import replace
from math import log10

import optuna
import pytest
import yaml
from optuna.storages.journal import JournalFileBackend, JournalStorage

from nas.errors import UserError
from nas.recipes import train
from nas.recipes.train import TrainConfig, train_recipe
from nas.run.log import TrialResult
from nas.run.settings import load_recipe
from tests.helpers.recipes import TINY_ARCHITECTURE, write_yaml


@pytest.fixture
def config(manifest_path, tmp_path) -> TrainConfig:
    recipe = write_yaml(
        tmp_path / "tiny.yaml", architecture=TINY_ARCHITECTURE, learning_rate=1e-3, steps=2, augment="none"
    )
    return TrainConfig(recipe=recipe, data=[manifest_path], out=tmp_path / "run", weights="none", workers=0, cpu=True)


@pytest.fixture
def mock_trials(monkeypatch):
    """The hyperparameters of each trial. The mock score peaks at a learning rate of 1e-4, and high rates diverge."""
    trials = []

    def run_mock_trial(context, files, hyperparameters):
        trials.append(hyperparameters)
        if hyperparameters["learning_rate"] > 1.5e-3:
            raise ArithmeticError("diverged")
        return TrialResult(score=1 / (1 + (log10(hyperparameters["learning_rate"]) + 4) ** 2))

    monkeypatch.setattr(train, "run_tuning_trial", run_mock_trial)
    monkeypatch.setattr("nas.experiment.experiment.write_report", lambda _: None)
    return trials


def read_tuning_log(config: TrainConfig):
    return yaml.safe_load((config.run.path / "tuning.yaml").read_text())["trials"]


@pytest.mark.parametrize(
    ("sampling", "workers"), [("paper", 0), ("search", 0), pytest.param("search", 1, marks=pytest.mark.slow)]
)
def test_best_trial_sets_hyperparameters(config: TrainConfig, tmp_path, sampling, workers):
    recipe_path = write_yaml(tmp_path / "tiny.yaml", architecture=TINY_ARCHITECTURE, sampling=sampling)
    train_recipe(replace(config, recipe=recipe_path, steps=4, tune=3, workers=workers))
    trials = read_tuning_log(config)
    best_trial = max(trials, key=lambda trial: trial["score"])
    recipe = load_recipe(config.run.path / "recipe.yaml")
    assert len({trial["rates"]["learning_rate"] for trial in trials}) == 3
    assert best_trial["rates"] == {"learning_rate": recipe.learning_rate, "weight_decay": recipe.weight_decay}


def test_tuning_finds_optimum_despite_failures(mock_trials, config: TrainConfig):
    train_recipe(replace(config, tune=40))
    assert mock_trials[0] == {"learning_rate": 1e-3, "weight_decay": 1e-2}
    assert 7e-5 < load_recipe(config.run.path / "recipe.yaml").learning_rate < 1.4e-4
    assert "diverged" in (config.run.path / "tuning.yaml").read_text()
    storage = JournalStorage(JournalFileBackend(str(config.run.journal_path)))
    assert [trial.params for trial in optuna.load_study(study_name=None, storage=storage).trials] == mock_trials


def test_logged_trials_are_not_repeated_without_journal(mock_trials, config: TrainConfig):
    train_recipe(replace(config, tune=5))
    logged_trials = read_tuning_log(config)
    write_yaml(config.run.path / "tuning.yaml", trials=logged_trials[:3])
    for name in ("optuna.journal", "front.json", "weights/tiny.safetensors"):
        (config.run.path / name).unlink()
    train_recipe(replace(config, tune=5))
    assert mock_trials[5:] == mock_trials[3:5]
    assert read_tuning_log(config) == logged_trials


def test_failure_of_all_trials_reports_cause(mock_trials, config: TrainConfig):
    with pytest.raises(UserError, match=r"failed.*diverged"):
        train_recipe(replace(config, learning_rate=1.0, tune=1))
