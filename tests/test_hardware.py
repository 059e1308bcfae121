"""End-to-end searches and exports for an NPU and for raw sensors."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from nas.cost import vela
from nas.cost.budget import Budget, load_budget
from nas.cost.cost import Cost, summarise_usage
from nas.cost.profile import profile
from nas.data.load import load_frames
from nas.errors import UserError
from nas.experiment.config import SearchConfig, TrainConfig
from nas.export.folder import export
from nas.export.predict import predict
from nas.model.network import Network
from nas.model.storage import build_network, get_inheritable_state
from nas.recipes.train import train_recipe
from nas.report.write import write_report
from nas.run.folder import Run
from nas.run.log import TrialLog
from nas.run.outputs import Logits
from nas.run.records import Candidate, Front
from nas.search.search import search
from nas.sensor import Sensor
from nas.space.lowering import lower
from nas.task import PAPER_TASKS
from tests.export.test_resize import resize_in_c
from tests.helpers.export_runs import EVERY_OP_ARCHITECTURE
from tests.helpers.layouts import write_manifest
from tests.helpers.micro import run_micro
from tests.helpers.sensors import simulate_sensor_rows
from tests.helpers.vela import run_vela

pytestmark = pytest.mark.slow

RUN_OPTIONS = {"steps": 4, "weights": "none", "workers": 0, "cpu": True, "folds": 1, "augment": "none"}
TINY_SPACE = """
base: mobilenetv3_small
resolution: [16, 24, 48]
stem: {width: 8, activation: relu}
stages:
  - {width: 8, depth: 1, expansion: 1, kernel: 3, se: false, activation: relu}
  - {width: [8, 16, 24], depth: [1, 2], expansion: 0.5, kernel: 3, se: false, activation: [relu, hswish]}
last: {width: [16, 32], activation: relu}
head: {kind: [linear, projection], width: 16, shared: true}
"""


@dataclass(frozen=True)
class ExportedSearch:
    budget: Budget
    run_directory: Path
    export_directory: Path
    front: Front
    candidate: Candidate


@dataclass(frozen=True)
class BoardResult:
    """The test frames at each stage of the firmware: sensor samples, the C resize, and TFLite Micro."""

    frames: list[np.ndarray]
    samples: list[np.ndarray]
    pixels: np.ndarray
    logits: np.ndarray


def create_search_config(directory: Path, data_path: Path, budget_yaml: str) -> SearchConfig:
    (directory / "space.yaml").write_text(TINY_SPACE)
    (directory / "budget.yaml").write_text(budget_yaml)
    paths = {"budget": directory / "budget.yaml", "space": directory / "space.yaml", "out": directory / "run"}
    return SearchConfig(data=[data_path], trials=4, **paths, **RUN_OPTIONS)


def search_and_export(directory: Path, data_path: Path, budget_yaml: str) -> ExportedSearch:
    front = search(create_search_config(directory, data_path, budget_yaml))
    candidate = export(directory / "run", out=directory / "export").candidate
    budget = load_budget(directory / "budget.yaml")
    return ExportedSearch(budget, directory / "run", directory / "export", front, candidate)


@pytest.fixture(scope="module", autouse=True)
def disabled_final_report():
    """Skip rendering the report at the end of each run, which is slow."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nas.experiment.experiment.write_report", lambda _: [])
        yield


@pytest.fixture(scope="module")
def data_path(tmp_path_factory) -> Path:
    return write_manifest(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def npu_search(tmp_path_factory, data_path) -> ExportedSearch:
    """A search in which the surrogate for Vela underestimates latency by 30%."""

    def underestimate_latency(*arguments) -> Cost:
        cost = summarise_usage(*arguments)
        return cost.model_copy(update={"latency_ms": 0.7 * cost.latency_ms})

    directory = tmp_path_factory.mktemp("npu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nas.cost.screening.summarise_usage", underestimate_latency)
        return search_and_export(
            directory, data_path, "{target: ethos_u55_128, resize: hardware, max_latency_ms: 0.045}"
        )


@pytest.fixture(scope="module")
def vela_result(tmp_path_factory, npu_search: ExportedSearch):
    return run_vela(npu_search.export_directory / "model.tflite", tmp_path_factory.mktemp("vela"))


@pytest.fixture(scope="module", params=["bayer_gbrg", "grey"])
def sensor_search(request, tmp_path_factory, data_path) -> ExportedSearch:
    budget_yaml = f"sensor: {{size: 48x48, format: {request.param}, bits: 10}}"
    return search_and_export(tmp_path_factory.mktemp(request.param), data_path, budget_yaml)


@pytest.fixture(scope="module")
def board_result(tmp_path_factory, data_path, sensor_search: ExportedSearch) -> BoardResult:
    sensor = sensor_search.budget.sensor
    paths = load_frames([data_path]).split("test").table["path"]
    frames = [np.asarray(Image.open(path).convert("RGB")) for path in paths]
    samples = [simulate_sensor_rows(frame, sensor) for frame in frames]
    resolution = sensor_search.candidate.architecture.resolution
    pixels = resize_in_c(tmp_path_factory.mktemp("build"), sensor, resolution, list(map(bytes, samples)))
    content = (sensor_search.export_directory / "model.tflite").read_bytes()
    return BoardResult(frames, samples, pixels, run_micro(content, pixels, outputs=2, arena_bytes=1 << 18))


def test_npu_search_satisfies_budget_despite_surrogate_error(npu_search: ExportedSearch):
    trials = TrialLog(npu_search.run_directory).read_trials()
    assert len(trials) == 4
    assert all(network.cost.latency_ms <= 0.045 for network in (*trials, *npu_search.front.front))


def test_npu_front_cost_matches_vela(npu_search: ExportedSearch, vela_result):
    summary, _ = vela_result
    candidate = npu_search.candidate
    assert candidate in npu_search.front.front
    assert candidate.cost.latency_ms == pytest.approx(
        1000 * summary.inference_time * npu_search.budget.target.npu.factor
    )
    assert candidate.cost.sram_kib > summary.sram_memory_used
    assert sum(layer.latency_ms for layer in candidate.layers) == pytest.approx(candidate.cost.latency_ms)


def test_npu_export_contains_compiled_model(npu_search: ExportedSearch, vela_result):
    summary, compiled_path = vela_result
    assert (npu_search.export_directory / "model_vela.tflite").read_bytes() == compiled_path.read_bytes()
    header = (npu_search.export_directory / "firmware" / "nas_model.h").read_text()
    assert f"NAS_MODEL_BYTES {compiled_path.stat().st_size}\n" in header
    arena_kib = int(re.search(r"ARENA_BYTES (\d+)", header)[1]) / 1024
    assert summary.sram_memory_used < arena_kib < npu_search.candidate.cost.sram_kib


def test_npu_report_does_not_require_vela(npu_search: ExportedSearch, monkeypatch):
    monkeypatch.setitem(sys.modules, "ethosu.vela", None)
    # A cached result would hide a call of Vela.
    monkeypatch.setattr("nas.cost.cost._compile_untrained", lambda npu, _: vela.compile_for_npu(npu, b""))
    assert all(path.exists() for path in write_report([npu_search.run_directory]))


def test_infeasible_npu_budget_is_rejected(tmp_path, data_path):
    with pytest.raises(UserError, match=r"max_latency_ms is 0\.001, .* 0\.0"):
        search(create_search_config(tmp_path, data_path, "{target: ethos_u55_128, max_latency_ms: 0.001}"))


def test_scored_logits_match_firmware(sensor_search: ExportedSearch, board_result: BoardResult):
    logits = Logits.read_file(Run(sensor_search.run_directory).get_logits_path(sensor_search.candidate.id))
    assert np.array_equal(board_result.logits, np.hstack([*logits.test.values()]))


def test_search_adapts_input_to_sensor(sensor_search: ExportedSearch):
    channels, max_resolution = {"bayer_gbrg": (3, 24), "grey": (1, 48)}[sensor_search.budget.sensor.format]
    assert {candidate.architecture.channels for candidate in sensor_search.front.candidates} == {channels}
    assert sensor_search.front.scaling_baselines[-1].architecture.resolution == max_resolution


def test_simulated_sensor_causes_warning(sensor_search: ExportedSearch):
    assert "simulated_sensor" in [warning.code for warning in sensor_search.front.warnings]


def test_front_and_profile_include_resize(sensor_search: ExportedSearch):
    cost = sensor_search.candidate.cost
    assert 0 < cost.resize_ms < cost.latency_ms
    result = profile(sensor_search.export_directory, sensor_search.budget, tasks=sensor_search.front.tasks)
    assert result.cost.latency_ms == cost.latency_ms


def test_predict_matches_firmware(sensor_search: ExportedSearch, board_result: BoardResult, data_path):
    probabilities = predict(sensor_search.export_directory, [data_path], split="test").table["p_anomaly"]
    logit_differences = board_result.logits[:, -2].astype(int) - board_result.logits[:, -1]
    assert np.allclose(probabilities, 1 / (1 + np.exp(logit_differences / 16)))


def test_model_card_example_matches_firmware(sensor_search: ExportedSearch, board_result: BoardResult, monkeypatch):
    monkeypatch.chdir(sensor_search.export_directory)
    is_bayer = sensor_search.budget.sensor.format != "grey"
    Image.fromarray(board_result.samples[0] & 1023 if is_bayer else board_result.frames[0]).save("frame.png")
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[1], namespace)
    assert np.array_equal(np.rint(255 * namespace["pixels"][0]).transpose(1, 2, 0), board_result.pixels[0])


def test_export_rejects_different_sensor(sensor_search: ExportedSearch, tmp_path):
    with pytest.raises(UserError, match="48×48"):
        export(sensor_search.run_directory, out=tmp_path / "export", sensor=(64, 64))


def test_recipe_uses_budget_sensor_and_npu(tmp_path, data_path):
    (tmp_path / "budget.yaml").write_text("{target: ethos_u55_128, sensor: {size: 64x48, format: gray}}")
    paths = {"budget": tmp_path / "budget.yaml", "out": tmp_path / "run"}
    config = TrainConfig(data=[data_path], recipe="paper_organ", resolution=32, **paths, **RUN_OPTIONS)
    [candidate] = train_recipe(config).front
    assert candidate.architecture.channels == 1
    assert candidate.cost.resize_ms > 0
    assert export(tmp_path / "run", out=tmp_path / "export").candidate == candidate


def test_grey_network_inherits_rgb_network_function():
    rgb_network = Network(lower(EVERY_OP_ARCHITECTURE, PAPER_TASKS)).eval()
    grey_graph = lower(EVERY_OP_ARCHITECTURE.model_copy(update={"channels": 1}), PAPER_TASKS)
    grey_network = build_network(grey_graph, get_inheritable_state(rgb_network)).eval()
    frames = torch.rand(3, 1, 32, 32)
    torch.testing.assert_close(grey_network(frames), rgb_network(frames.expand(-1, 3, -1, -1)))


def test_resize_counts_against_budget():
    graph = lower(EVERY_OP_ARCHITECTURE, PAPER_TASKS)
    sensor = Sensor(size="320x320", format="Bayer-RGGB", bits=10)
    network_cost = Budget().estimate_deployed_cost(graph, ())
    total_cost = Budget(sensor=sensor).estimate_deployed_cost(graph, ())
    assert total_cost.latency_ms == network_cost.latency_ms + total_cost.resize_ms
    assert total_cost.resize_ms > network_cost.latency_ms / 2
    power_mw = network_cost.energy_uj / network_cost.latency_ms
    assert total_cost.energy_uj / total_cost.latency_ms == pytest.approx(power_mw)
    assert (total_cost.sram_kib - network_cost.sram_kib) * 1024 == 33 * 2 * 3 * 4 + 8 + 640  # sums, counters, a row
    budget = Budget(sensor=sensor, max_latency_ms=1.1 * network_cost.latency_ms)
    assert budget.get_violations(total_cost).keys() == {"latency_ms"}


def test_bayer_sensor_rejects_grey_frames_of_other_size(tmp_path):
    config = create_search_config(
        tmp_path, write_manifest(tmp_path / "grey"), "sensor: {size: 64x64, format: bayer_rggb}"
    )
    for path in tmp_path.glob("grey/*/*.png"):
        Image.open(path).convert("L").save(path)
    with pytest.raises(UserError, match=r"48×48.*one channel"):
        search(config)


@pytest.mark.parametrize(
    ("sensor_yaml", "pattern"),
    [
        ("{size: 321x320, format: bayer_rggb}", "even width"),
        ("{size: 320 by 320}", "'320 by 320'"),
        ("{size: 4x4}", "8 to 8192"),
        ("{size: 320x320, format: yuv}", "bayer_gbrg"),
        ("{size: 320x320, bits: 20}", "16"),
        ("{size: 320x320, format: rgb565, bits: 10}", "RGB565"),
        ("{size: 321x320, format: yuv422}", "even width"),
        ("{format: grey}", "size"),
    ],
)
def test_invalid_sensor_is_rejected(tmp_path, sensor_yaml, pattern):
    (tmp_path / "budget.yaml").write_text(f"sensor: {sensor_yaml}")
    with pytest.raises(UserError, match=f"sensor.*{pattern}"):
        load_budget(tmp_path / "budget.yaml")
