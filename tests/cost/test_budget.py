from pathlib import Path

import pytest

from nas.cost.budget import Budget, load_budget
from nas.cost.cost import Cost, LayerCost, estimate_cost, estimate_layer_costs
from nas.cost.target import load_target
from nas.errors import UserError
from nas.settings import list_built_in_names, to_yaml
from nas.space.architecture import load_architecture
from nas.space.lowering import lower
from nas.space.space import load_space
from nas.task import PAPER_TASKS

GRAPH = lower(load_architecture("mobilenetv3_small"), PAPER_TASKS)


def parse_budget(directory: Path, text: str) -> Budget:
    (directory / "budget.yaml").write_text(text)
    return load_budget(directory / "budget.yaml")


@pytest.mark.parametrize("name", list_built_in_names("budget"))
def test_built_in_budget_round_trips_through_json(name):
    budget = load_budget(name)
    assert Budget.model_validate_json(budget.model_dump_json()) == budget


@pytest.mark.parametrize("name", list_built_in_names("budget"))
def test_built_in_budget_admits_only_part_of_space(name):
    budget = load_budget(name)
    space = load_space("mobilenetv3_small")
    smallest_graph = lower(space.build_architecture(space.get_smallest_choices()), PAPER_TASKS)
    assert not budget.get_violations(budget.estimate_deployed_cost(smallest_graph, PAPER_TASKS))
    assert budget.get_violations(budget.estimate_deployed_cost(GRAPH, PAPER_TASKS))


@pytest.mark.parametrize("name", list_built_in_names("target"))
def test_layer_costs_sum_to_total(name):
    target = load_target(name)
    cost = estimate_cost(GRAPH, target)
    layers = estimate_layer_costs(GRAPH, target)
    assert (cost.params, cost.macs) == (1_525_031, 55_493_568)  # torchvision's counts
    assert sum(layer.latency_ms for layer in layers) == pytest.approx(cost.latency_ms)
    uncalibrated_ms = sum(layer.latency_ms for layer in layers if not layer.is_calibrated)
    assert uncalibrated_ms / cost.latency_ms == pytest.approx(cost.uncalibrated_fraction)


@pytest.mark.parametrize("name", list_built_in_names("target"))
def test_cost_reports_target_evidence(name):
    target = load_target(name)
    assert not any(layer.is_calibrated for layer in estimate_layer_costs(GRAPH, target) if layer.kind == "HARD_SWISH")
    assert (estimate_cost(GRAPH, target).latency_error is None) == (target.evidence.kind == "emulator")


def test_cost_records_keep_stored_keys():
    target = load_target("stm32h743_tflm")
    cost_values = estimate_cost(GRAPH, target).model_dump() | {"unchecked_share": 0.5, "unpriced": ("TANH",)}
    assert Cost.model_validate(cost_values).model_dump() == cost_values
    layer_values = estimate_layer_costs(GRAPH, target)[0].model_dump() | {"checked": False, "falls_back": True}
    assert LayerCost.model_validate(layer_values).model_dump() == layer_values


def test_target_memory_bounds_limits(tmp_path):
    budget = parse_budget(tmp_path, "max_sram_kib: 9000\nmax_flash_kib: 1k")
    assert budget.get_limits() == {"sram_kib": 512, "flash_kib": 1000}


def test_reserves_are_subtracted_from_limits(tmp_path):
    text = "max_latency_ms: 500\nreserved_ms: 120\nmax_sram_kib: 256\nreserved_sram_kib: 56\nreserved_flash_kib: 48"
    assert parse_budget(tmp_path, text).get_limits() == {"latency_ms": 380, "sram_kib": 200, "flash_kib": 2000}


def test_limit_is_inclusive(tmp_path):
    cost = estimate_cost(GRAPH, load_target("stm32h743_tflm"))
    assert parse_budget(tmp_path, "max_params: 1,525,031").get_violations(cost) == {}
    assert parse_budget(tmp_path, "max_params: 1,525,030").get_violations(cost) == {"params": (1_525_031, 1_525_030)}


def test_decoder_cost_requires_organ_task():
    budget = load_budget("capsule_1M")
    network_cost = estimate_cost(GRAPH, budget.target)
    assert budget.estimate_deployed_cost(GRAPH, PAPER_TASKS[1:]) == network_cost
    assert budget.estimate_deployed_cost(GRAPH, PAPER_TASKS).sram_kib == network_cost.sram_kib + 1
    assert budget.estimate_deployed_cost(GRAPH, PAPER_TASKS).flash_kib > network_cost.flash_kib


def test_measured_power_overrides_assumed_power(tmp_path):
    assert parse_budget(tmp_path, "max_macs: 1M").estimate_deployed_cost(GRAPH, ()).energy_assumed
    cost = parse_budget(tmp_path, "max_energy_uj: 1k\npower_mw: 100").estimate_deployed_cost(GRAPH, ())
    assert cost.energy_uj == 100 * cost.latency_ms
    assert not cost.energy_assumed


def test_paths_are_relative_to_budget_file(tmp_path):
    (tmp_path / "board.yaml").write_text(to_yaml(load_target("stm32l4r5_tflm").model_copy(update={"name": "board"})))
    (tmp_path / "capsule.yaml").touch()
    budget = parse_budget(tmp_path, "target: board.yaml\ncapsule: capsule.yaml")
    assert budget.target.name == "board"
    assert budget.capsule == str((tmp_path / "capsule.yaml").resolve())


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("max_param: 1M", "'max_params'"),
        ("max_params: 1.5", "max_params"),
        ("max_latency_ms: 500 ms", "max_latency_ms: '500 ms'"),
        ("max_latency_ms: 0", "max_latency_ms: .* greater than 0"),
        ("max_sram_kib: .nan", "max_sram_kib"),
        ("max_energy_uj: 500", "`power_mw`"),
        ("reserved_sram_kib: 512", "reserved_sram_kib: 512 must be below"),
        ("max_latency_ms: 50\nreserved_ms: 50", "reserved_ms: 50 must be below"),
        ("target: stm32h743", "target: .*'stm32h743_tflm'"),
        ("target:", "target: expected a target file or one of"),
        ("capsule: missing.yaml", "capsule: missing.yaml"),
        ("cost_axis: speed", "cost_axis"),
        ("min_sensitivity: 95", "min_sensitivity"),
    ],
)
def test_invalid_budget_error_names_file_and_key(tmp_path, text, pattern):
    with pytest.raises(UserError, match=f"budget.yaml: .*{pattern}"):
        parse_budget(tmp_path, text)


@pytest.mark.parametrize(
    ("old", "new", "pattern"),
    [
        ("  hard_swish:", "  hardswish:", "'hardswish'.*'hard_swish'"),
        ("  hard_swish:", "  # hard_swish:", "hard_swish has no coefficient"),
        ("{calls:", "{cals:", "'cals'.*'calls'"),
    ],
)
def test_target_with_missing_coefficient_is_rejected(tmp_path, old, new, pattern):
    (tmp_path / "board.yaml").write_text(to_yaml(load_target("stm32h743_tflm")).replace(old, new))
    with pytest.raises(UserError, match=pattern):
        load_target(tmp_path / "board.yaml")
