import pytest

from nas.errors import UserError
from nas.experiment.config import (
    Request,
    SearchConfig,
    TrainConfig,
    get_loadable_weights,
    get_weights_name,
    merge_option,
    read_stored_settings,
    resume_settings,
)
from nas.model.pretrained import IMAGENET, NO_WEIGHTS
from nas.space.space import load_space
from tests.helpers.run_records import make_settings


def make_search_settings(**fields):
    return make_settings(space=load_space("mobilenetv3_small"), **fields)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, SearchConfig()),
        ({"trials": 3, "tune": 0}, SearchConfig(trials=3)),
        ({"recipe": "fusecaps", "seconds": None}, TrainConfig(recipe="fusecaps")),
        ({"data": "a.csv"}, SearchConfig(data=["a.csv"])),
        ({"tune": 30}, TrainConfig(tune=30)),
    ],
)
def test_request_constructs_matching_config(options, expected):
    assert Request(**options) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "fusecaps", "trials": 3}, "trials: only for `nas search`"),
        ({"folds": 0}, "folds is 0"),
        ({"callbacks": [object()], "workers": 0}, "--workers 0"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        Request(**options)


def test_train_config_is_not_a_search_config():
    with pytest.raises(UserError, match="recipe: only for `nas train`"):
        SearchConfig.from_options(vars(TrainConfig(recipe="fusecaps")))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "capsule_1M-simulated"),
        (
            {"space": "a.yaml", "sampler": "tpe", "seed": 2, "standalone": True},
            "capsule_1M-simulated-a-tpe-seed2-standalone",
        ),
        ({"recipe": "my net.yaml", "seed": 2, "all": True}, "my_net-simulated-seed2-all"),
    ],
)
def test_default_run_is_named_after_options(options, expected):
    assert Request(**options).run.path.as_posix() == f"reports/{expected}"


def test_option_precedes_stored_value_and_default():
    stored = make_search_settings(seed=5)
    assert merge_option("seed", SearchConfig(seed=0), stored, 9) == 0
    assert merge_option("seed", SearchConfig(), stored, 9) == 5
    assert merge_option("seed", SearchConfig(), None, 9) == 9


def test_default_is_computed_only_if_needed():
    stored = make_search_settings(training={"augment": "photo"}, effort={"steps": 80})
    assert merge_option("augment", SearchConfig(), stored, pytest.fail) == "photo"
    assert merge_option("steps", SearchConfig(), stored, pytest.fail) == 80


@pytest.mark.parametrize("name", [IMAGENET, NO_WEIGHTS])
def test_built_in_weights_are_recorded_by_name(name):
    assert get_weights_name(name.upper()) == name
    assert get_loadable_weights(None, name) == name


def test_run_of_other_command_is_rejected(tmp_path):
    config = TrainConfig(recipe="fusecaps", out=tmp_path)
    config.run.write_settings(make_search_settings())
    with pytest.raises(UserError, match="`nas search` wrote this run"):
        read_stored_settings(config)


@pytest.mark.parametrize("weights_file", ["parents/32-64.safetensors", "shared.safetensors", None])
def test_changed_settings_suggest_from_if_weights_are_reusable(tmp_path, weights_file):
    config = SearchConfig(out=tmp_path)
    config.run.write_settings(make_search_settings())
    (tmp_path / "parents").mkdir()
    if weights_file:
        (tmp_path / weights_file).touch()
    with pytest.raises(UserError, match="seed was 0 and is now 1") as error:
        resume_settings(config, make_search_settings(seed=1))
    assert (f"--from {tmp_path}" in str(error.value)) == bool(weights_file)
