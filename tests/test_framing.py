"""`fit`, `roi` and the augmentation's switches, from the command line to an export's predictions and firmware."""

import json
from pathlib import Path

import pytest
from PIL import Image

from nas.experiment.config import TrainConfig
from nas.export.folder import export
from nas.inference.loading import load_export_predictor
from nas.recipes.train import train_recipe
from nas.run.folder import Run
from nas.run.migrations import read_record
from nas.run.records import ExportManifest, RunSettings, read_export_manifest
from nas.sensor import Framing
from tests.helpers.layouts import write_manifest
from tests.helpers.recipes import TINY_ARCHITECTURE, write_yaml

STORED_DIRECTORY = Path(__file__).parent / "stored"


@pytest.mark.parametrize(("name", "record_type"), [("export.json", ExportManifest), ("settings.json", RunSettings)])
def test_stored_records_keep_the_centre_crop_of_stored_pixels(name, record_type):
    paths = [path for path in STORED_DIRECTORY.rglob(name) if "fit" not in json.loads(path.read_bytes())["budget"]]
    assert paths
    for path in paths:
        assert read_record(record_type, path).budget.framing == Framing(fit="crop", as_displayed=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "expected", "module"),
    [
        ({}, Framing(fit="stretch"), "nas_resize"),
        ({"fit": "pad", "roi": [48, 0, 40, 48]}, Framing(fit="pad", roi=[48, 0, 40, 48]), "nas_resize"),
        ({"resize": "hardware"}, Framing(resize="hardware"), "nas_unpack"),
    ],
)
def test_export_has_the_framing_and_switches_of_its_run(tmp_path, keys, expected, module):
    data = write_manifest(tmp_path / "data")
    for path in (tmp_path / "data").rglob("*.png"):
        Image.open(path).resize((96, 48)).save(path)
    config = TrainConfig(
        recipe=write_yaml(tmp_path / "recipe.yaml", architecture=TINY_ARCHITECTURE),
        budget=write_yaml(tmp_path / "budget.yaml", max_params=10**6, **keys),
        data=[data],
        out=tmp_path / "run",
        steps=2,
        folds=1,
        weights="none",
        workers=0,
        cpu=True,
        mirror=False,
    )

    train_recipe(config)
    export(tmp_path / "run", out=tmp_path / "export")

    manifest = read_export_manifest(tmp_path / "export")
    assert Run(tmp_path / "run").read_settings().budget.fit == manifest.budget.fit == expected.fit
    assert load_export_predictor(tmp_path / "export", manifest).preprocessing.framing == expected
    assert manifest.transforms.switches == {"mirror": False}
    modules = {path.stem for path in (tmp_path / "export/firmware").iterdir()} & {"nas_resize", "nas_unpack"}
    assert modules == {module}
    assert f"`fit: {expected.fit}`" in (tmp_path / f"export/firmware/{module}.h").read_text()
    assert (manifest.cost.resize_ms == 0) == (expected.resize == "hardware")
