"""The model card, rendered from records alone."""

import re

import numpy as np
import pytest
from PIL import Image

from nas.cost.budget import Budget
from nas.report.card import FirmwareInfo, render_model_card
from nas.run.pareto import pick_candidate
from nas.run.records import ExportManifest, Front, Provenance
from nas.sensor import Sensor
from nas.sensor.preprocessing import prepare_input
from tests.helpers.report_runs import cut_short

RESOLUTION = 32


def render_card(front: Front, **manifest_fields) -> str:
    network = pick_candidate(front)
    fields = {"id": network.id, "simulated": False, "tasks": front.tasks, "resolution": RESOLUTION}
    fields |= {"operating": network.operating, "cost": network.cost, "budget": front.budget}
    firmware = FirmwareInfo(Sensor(size=(64, 64)), "nas", 1024)
    options = {"checks": [], "check_frame_count": 0, "warnings": [], "has_split_record": False, "names": False}
    return render_model_card(front, network, ExportManifest(**fields | manifest_fields), firmware, **options)


def test_card_opens_with_negative_recommendation(finished_front):
    introduction = render_card(cut_short(finished_front, 0.4)).partition("## Scores")[0]
    assert "No network is recommended" in introduction
    assert "40% of its steps" in introduction
    assert "recommended" not in render_card(finished_front)


def test_card_states_provenance(finished_front):
    versions = {"nas_version": "9.1", "python_version": "9.2", "torch_version": "9.3"}
    provenance = Provenance(**versions, seed=4711, data_digest="da7a", weights="file", weights_digest="be11")
    section = render_card(finished_front, provenance=provenance).partition("## Reproducibility")[2]
    assert all(expected in section for expected in ("nas 9.1", "Python 9.2", "torch 9.3", "4711", "da7a", "be11"))


def test_every_table_has_its_own_paragraph(finished_front):
    paragraphs = render_card(finished_front).split("\n\n")
    assert {paragraph.count("\n|---") for paragraph in paragraphs if "|---" in paragraph} == {1}


@pytest.mark.parametrize("fit", ["crop", "stretch", "pad"])
@pytest.mark.parametrize("roi", [None, [9, 3, 41, 60]])
def test_example_prepares_input_as_training_does(finished_front, tmp_path, monkeypatch, fit, roi):
    budget = Budget(fit=fit, roi=roi)
    frame = Image.fromarray(np.random.default_rng(0).integers(256, size=(70, 101, 3), dtype=np.uint8))
    monkeypatch.chdir(tmp_path)
    frame.save("frame.png")
    code = re.search(r"```python\n(.*?)session =", render_card(finished_front, budget=budget), re.DOTALL)[1]
    variables: dict = {}
    exec(code.replace("import onnxruntime\n", ""), variables)
    expected = prepare_input(frame, (RESOLUTION, RESOLUTION), framing=budget.framing)
    np.testing.assert_array_equal(np.asarray(variables["image"]), np.asarray(expected))
