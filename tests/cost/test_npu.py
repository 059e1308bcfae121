import sys
from pathlib import Path
from random import Random

import pytest
from ai_edge_litert import schema_py_generated as schema

from nas.cost.budget import Budget, load_budget
from nas.cost.calibrate import calibrate
from nas.cost.cost import estimate_cost, estimate_layer_costs
from nas.cost.profile import profile
from nas.cost.screening import create_cost_estimator
from nas.cost.target import Npu, load_target
from nas.errors import UserError
from nas.export.probes import write_probes
from nas.settings import list_built_in_names
from nas.space.lowering import lower
from nas.space.space import load_space
from nas.task import PAPER_TASKS, Task
from nas.tflite.quantisation import create_random_model
from nas.tflite.writer import to_tflite
from tests.helpers.export_runs import EVERY_OP_ARCHITECTURE
from tests.helpers.probe_harness import compile_harness
from tests.helpers.tflite_builder import TfliteBuilder
from tests.helpers.vela import U55_128, run_vela

TARGET = load_target("ethos_u55_128")
SPACE = load_space("mobilenetv3_minimal")
OTHER_CONFIGURATIONS = [
    ("ethos-u55-32", "Ethos_U55_Deep_Embedded", "Sram_Only"),
    ("ethos-u65-512", "Ethos_U65_High_End", "Dedicated_Sram_384KB"),
    ("ethos-u85-256", "Ethos_U85_SYS_Flash_High", "Shared_Sram"),
]


def create_npu_budget(configuration: tuple[str, str, str], clock_mhz: float = 500) -> Budget:
    accelerator, system_config, memory_mode = configuration
    npu = Npu(accelerator=accelerator, system_config=system_config, memory_mode=memory_mode, clock_mhz=clock_mhz)
    return Budget(target=TARGET.model_copy(update={"npu": npu}))


@pytest.fixture
def model_path(tmp_path) -> Path:
    """A model with a task name that needs CSV quoting, and one that equals an operator's name."""
    tasks = (Task('organ, "quoted"', ("a", "b", "c")), Task("pool", ("a", "b")))
    path = tmp_path / "model.tflite"
    path.write_bytes(to_tflite(create_random_model(lower(EVERY_OP_ARCHITECTURE, tasks))))
    return path


@pytest.fixture(scope="module")
def probe_directory(tmp_path_factory) -> Path:
    directory = tmp_path_factory.mktemp("probes")
    write_probes(directory, SPACE, Budget(target=TARGET, max_flash_kib=400), count=3)
    return directory


@pytest.mark.parametrize("configuration", [U55_128, *OTHER_CONFIGURATIONS])
def test_profile_matches_vela(model_path, tmp_path, configuration):
    summary, compiled_path = run_vela(model_path, tmp_path, configuration)
    budget = create_npu_budget(configuration, clock_mhz=160)
    source = profile(model_path, budget)
    assert source.cost.latency_ms == pytest.approx(summary.cycles_total / 160e3)
    assert 0 < source.cost.sram_kib - summary.sram_memory_used - summary.on_chip_flash_memory_used < 4
    assert source.cost.flash_kib == compiled_path.stat().st_size / 1024 + TARGET.runtime_flash_kib
    # Vela reports a convolution under the name of the activation that it fuses into it.
    assert all(layer.latency_ms > 0 for layer in source.layers if layer.macs)
    compiled = profile(compiled_path, budget)
    assert compiled.cost == source.cost
    assert compiled.fits


def test_compiled_file_without_source_has_no_latency(model_path, tmp_path):
    _, compiled_path = run_vela(model_path, tmp_path)
    expected_sram_kib = profile(model_path, create_npu_budget(U55_128)).cost.sram_kib
    for budget in (create_npu_budget(OTHER_CONFIGURATIONS[2]), Budget()):  # neither reproduces the compiled file
        result = profile(compiled_path, budget)
        assert result.cost.unsupported_ops == ("CUSTOM ethos-u",)
        assert not result.fits
        assert result.warnings[0].code == "compiled_without_source"
        assert result.cost.sram_kib == expected_sram_kib


def test_fallback_op_uses_cpu_model(tmp_path):
    model = TfliteBuilder([16, 16, 8])
    x = model.add_conv(model.add_conv(model.input, 8, 3), 8, 3, stride=5)
    model.add_op("L2_NORMALIZATION", [model.add_conv(x, 8)], options=schema.L2NormOptionsT())
    path = model.write_file(tmp_path / "model.tflite")
    result = profile(path, create_npu_budget(U55_128))
    cpu_result = profile(path, Budget(target=TARGET.model_copy(update={"npu": None})))
    summary, _ = run_vela(path, tmp_path)
    assert [layer.is_cpu_fallback for layer in result.layers] == [False, True, False, True]
    assert result.cost.latency_ms == pytest.approx(summary.cycles_total / 500e3 + cpu_result.layers[1].latency_ms)
    assert result.cost.unsupported_ops == ("L2_NORMALIZATION",)
    assert result.warnings[0].code == "cpu_fallback"
    assert not result.fits


@pytest.mark.parametrize("name", list_built_in_names("space"))
@pytest.mark.parametrize(
    "configuration", [U55_128, *(pytest.param(other, marks=pytest.mark.slow) for other in OTHER_CONFIGURATIONS)]
)
def test_built_in_space_has_no_cpu_fallback(name, configuration):
    space = load_space(name)
    samples = [space.get_smallest_choices() | {"resolution": size, "head.kind": "fusion"} for size in space.resolution]
    for index in range(4):
        samples.append({key: options[index % len(options)] for key, options in space.dimensions.items()})
    samples.append(space.get_largest_choices() | {"head.kind": "fusion"})
    for choices in samples:
        layers = estimate_layer_costs(
            lower(space.build_architecture(choices), PAPER_TASKS), create_npu_budget(configuration).target
        )
        assert not any(layer.is_cpu_fallback for layer in layers)


def test_surrogate_approximates_vela_on_held_out_networks():
    budget = load_budget("capsule_npu")
    rng = Random(1)
    predict_cost = create_cost_estimator(budget, SPACE, PAPER_TASKS)
    for _ in range(6):
        graph = lower(SPACE.build_architecture(SPACE.sample_choices(rng)), PAPER_TASKS)
        expected = budget.estimate_deployed_cost(graph, PAPER_TASKS)
        for key in ("latency_ms", "sram_kib", "flash_kib"):
            assert getattr(predict_cost(graph), key) == pytest.approx(getattr(expected, key), rel=0.25)


@pytest.mark.parametrize(
    ("configuration", "pattern"),
    [
        (("ethos-u55-100", *U55_128[1:]), "choose from ethos-u55-32"),
        ((U55_128[0], "Ethos_U55", "Shared_Sram"), "Ethos_U55.*--list-configs"),
        ((*U55_128[:2], "Dedicated_Sram"), "arena_mem_area"),
    ],
)
def test_invalid_configuration_is_rejected(model_path, configuration, pattern):
    with pytest.raises(UserError, match=pattern):
        profile(model_path, create_npu_budget(configuration))


def test_missing_vela_error_names_package(model_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ethosu.vela", None)
    with pytest.raises(UserError, match="pip install ethos-u-vela"):
        profile(model_path, create_npu_budget(U55_128, clock_mhz=123))


def test_harness_embeds_compiled_probes(probe_directory, tmp_path):
    compile_harness("g++", probe_directory, tmp_path, "-c")
    first_bytes = (probe_directory / "probe01_vela.tflite").read_bytes()[:32]
    assert ",".join(map(str, first_bytes)) in (probe_directory / "batch1.h").read_text()


def test_calibration_scales_only_npu(probe_directory, tmp_path):
    rows = ["file,latency_ms"]
    for name in ("probe01.tflite", "probe02_vela.tflite", "probe03.tflite"):
        summary, _ = run_vela(probe_directory / name.replace("_vela", ""), tmp_path)
        rows.append(f"{name},{summary.inference_time * 1500}")
    (probe_directory / "measurements.csv").write_text("\n".join(rows))

    board = calibrate(probe_directory / "measurements.csv", TARGET, name="board").target

    graph = lower(EVERY_OP_ARCHITECTURE, PAPER_TASKS)
    cost = estimate_cost(graph, board)
    assert cost.latency_ms == pytest.approx(1.5 * estimate_cost(graph, TARGET).latency_ms / TARGET.npu.factor, rel=1e-3)
    assert cost.uncalibrated_fraction == 0
    assert board.ns_per_instruction == TARGET.ns_per_instruction
