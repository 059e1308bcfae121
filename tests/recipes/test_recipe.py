from types import SimpleNamespace

import pytest

from nas.data.options import DataOptions
from nas.data.readers.galar import PAPER_PATHOLOGIES
from nas.errors import UserError
from nas.experiment.jobs import create_recipe_job
from nas.recipes.paper import PAPER_RECIPES
from nas.recipes.setup import list_deviations
from nas.run.settings import RecipeTraining, load_recipe
from nas.settings import list_built_in_names, to_yaml
from nas.space.architecture import load_architecture
from tests.helpers.recipes import write_yaml


def make_training(name) -> RecipeTraining:
    return RecipeTraining(**dict(load_recipe(name).apply_overrides(augment="capsule")), id="network")


def make_context(device="cpu"):
    return SimpleNamespace(train_labels=range(130), settings=SimpleNamespace(seed=0), device=device)


@pytest.mark.parametrize("name", list_built_in_names("recipe"))
def test_recipe_round_trips(name, tmp_path):
    (tmp_path / "copy.yaml").write_text(to_yaml(load_recipe(name)))
    assert load_recipe(tmp_path / "copy.yaml") == load_recipe(name)


def test_paper_recipes_differ_only_in_tasks_and_loss():
    first, *others = [load_recipe(name).model_dump(exclude={"label", "tasks", "loss"}) for name in PAPER_RECIPES]
    assert all(other == first for other in others)
    assert (first["epochs"], first["architecture"]["resolution"]) == (10, 224)
    assert first["galar"]["anomalies"] == PAPER_PATHOLOGIES


def test_architecture_loads_as_recipe():
    assert load_recipe("mobilenetv3_small_linear").architecture == load_architecture("mobilenetv3_small_linear")


@pytest.mark.parametrize(("stored", "expected"), [(True, None), (False, "none")])
def test_boolean_augment_is_converted(tmp_path, stored, expected):
    assert load_recipe(write_yaml(tmp_path / "recipe.yaml", fusecaps={}, augment=stored)).augment == expected


def test_epoch_covers_every_frame():
    schedule = create_recipe_job(make_training("paper_dwa"), make_context()).schedule
    assert (schedule.steps, schedule.epoch_steps) == (30, 3)


def test_steps_replace_epochs():
    assert create_recipe_job(make_training("paper_dwa").apply_overrides(steps=7), make_context()).schedule.steps == 7


@pytest.mark.parametrize(("device", "expected"), [("cpu", 1200), ("cuda", 4800)])
def test_default_steps_depend_on_device(device, expected):
    assert create_recipe_job(make_training("mobilenetv3_small"), make_context(device)).schedule.steps == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"epochs": 3}, "one of `architecture` and `fusecaps`"),
        ({"architecture": "mobilenetv3_smal"}, "architecture: .*did you mean 'mobilenetv3_small'"),
        ({"fusecaps": {}, "epoch": 3}, "did you mean 'epochs'"),
        ({"fusecaps": {}, "epochs": 3, "steps": 3}, "one of `epochs` and `steps`"),
        ({"fusecaps": {"blocks": 5, "resolution": 32}}, "at least 64"),
        ({"fusecaps": {}, "batch": 1}, "batch"),
    ],
)
def test_invalid_recipe_error_names_file_and_key(tmp_path, values, message):
    with pytest.raises(UserError, match=f"invalid.yaml: .*{message}"):
        load_recipe(write_yaml(tmp_path / "invalid.yaml", **values))


def test_unknown_recipe_suggests_name():
    with pytest.raises(UserError, match="did you mean 'fusecaps'"):
        load_recipe("fusecap")


def test_each_deviation_from_paper_is_listed():
    recipe = load_recipe("paper_dwa")
    unavoidable = list_deviations(recipe, recipe.galar, is_galar=True, simulated=False, trial_count=30)
    recipe = recipe.apply_overrides(resolution=96, epochs=2)
    deviations = list_deviations(recipe, DataOptions(), is_galar=True, simulated=False, trial_count=0)
    added = [deviation for deviation in deviations if deviation not in unavoidable]
    expected_topics = ["resolution", "epochs", "tuning", "data_options"]
    assert [deviation.code for deviation in added] == [f"deviation_{topic}" for topic in expected_topics]
    assert "96 px, not 224" in added[0].text


def test_recipe_without_paper_has_no_deviations():
    recipe = load_recipe("mobilenetv3_small")
    assert not list_deviations(recipe, DataOptions(), is_galar=False, simulated=True, trial_count=0)
