import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from nas.cli.main import main
from nas.cost.budget import Budget, load_budget
from nas.cost.profile import profile, profile_graph
from nas.cost.target import load_target
from nas.errors import UserError
from nas.experiment.budget import resolve_budget
from nas.export.folder import export
from nas.run.costs import estimate_target_costs, with_export_camera
from nas.run.folder import Run
from nas.run.records import read_export_manifest
from nas.search.feasible import check_feasible
from nas.space.architecture import load_architecture
from nas.space.lowering import lower
from nas.space.space import load_space
from nas.task import PAPER_TASKS
from nas.temporal.capsule import load_capsule
from tests.helpers.export_runs import make_run

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
GRAPH = lower(load_architecture("mobilenetv3_minimal").model_copy(update={"resolution": 32}), PAPER_TASKS)
CAPSULE = load_capsule()


def resolve(budget: Budget, stored: Budget | None = None, capsule=CAPSULE) -> Budget:
    return resolve_budget(budget, stored, frame_size=(320, 320), capsule=capsule, tasks=PAPER_TASKS)


def estimate(budget: Budget):
    return budget.estimate_deployed_cost(GRAPH, PAPER_TASKS)


def test_run_counts_resize_from_data_frames():
    cost = estimate(resolve(load_budget("capsule_1M")))
    assert cost == estimate(load_budget({"sensor": {"size": 320}}))
    assert cost.resize_ms > 0
    assert cost.inference_ms == pytest.approx(estimate(Budget()).latency_ms)


def test_frame_size_key_overrides_data():
    assert resolve(load_budget({"frame_size": "640x480"})).frame_size == (640, 480)


def test_hardware_resize_costs_nothing():
    assert estimate(resolve(load_budget({"resize": "hardware"}))) == estimate(Budget())


@pytest.mark.parametrize(
    ("ratio", "holds", "is_unverified"), [(1.02, False, False), (1.05, True, True), (2.1, True, False)]
)
def test_latency_limit_includes_recorded_error(ratio, holds, is_unverified):
    values = {"target": "stm32l4r5_tflm"}  # its mean error is 3.6%, and its worst 11.5%
    latency_ms = estimate(load_budget(values)).latency_ms
    result = profile("mobilenetv3_minimal", load_budget(values | {"max_latency_ms": ratio * latency_ms}), resolution=32)
    check = result.limits["latency_ms"]
    assert (check.value, check.checked_value) == pytest.approx((latency_ms, 1.036 * latency_ms))
    assert (check.is_satisfied, check.is_unverified, result.fits) == (holds, is_unverified, holds)


@pytest.mark.parametrize(
    ("target", "keys"),
    [("stm32h743_tflm", []), ("stm32h747_cubeai", ["sram_kib"]), ("cortex_m55_tflm", ["latency_ms"])],
)
def test_limit_with_poor_model_is_unverified(target, keys):
    result = profile("mobilenetv3_minimal", load_budget("capsule_1M", target=target), resolution=32, tasks=PAPER_TASKS)
    assert [warning.subject for warning in result.warnings if warning.code == "limit_unverified"] == keys


def test_latency_must_fit_frame_period():
    budget = resolve(load_budget({"reserved_ms": 1}), capsule=CAPSULE.model_copy(update={"seconds_per_frame": 0.002}))
    assert budget.get_violations(estimate(budget))["latency_ms"][1] == 1
    with pytest.raises(UserError, match=r"frame period(?s:.*)resize: hardware"):
        check_feasible(load_space("mobilenetv3_minimal"), PAPER_TASKS, budget)


def test_battery_hours_limit_energy():
    capsule = CAPSULE.model_copy(update={"strides": (1,)})
    hours = capsule.compute_max_battery_hours(estimate(resolve(Budget())).energy_uj, has_zones=True)
    for ratio, expected in ((0.99, []), (1.01, ["energy_uj"])):
        budget = resolve(load_budget({"min_battery_hours": ratio * hours}), capsule=capsule)
        assert list(budget.get_violations(estimate(budget))) == expected


@pytest.mark.parametrize(("hours", "expected"), [(None, (True, True)), (9, (True, False)), (7, (False, False))])
def test_profile_needs_replay_to_confirm_battery_limit(hours, expected):
    budget = resolve(load_budget({"min_battery_hours": 8, "power_mw": 10}))
    result = profile_graph("network", GRAPH, budget, PAPER_TASKS, battery_hours=hours)
    assert (result.fits, result.limits["energy_uj"].is_unverified) == expected


@pytest.mark.parametrize("values", [{"min_battery_hours": 1000}, {"reserved_ms": 500}], ids=str)
def test_impossible_capsule_limit_is_rejected(values):
    with pytest.raises(UserError, match=next(iter(values))):
        resolve(load_budget(values))


def test_resolved_budget_round_trips_as_dict():
    budget = resolve(load_budget({"target": {"base": "stm32u575_tflm", "clock_mhz": 80}, "min_battery_hours": 8}))
    assert load_budget(budget.model_dump(mode="json", exclude_defaults=True)) == budget
    assert load_budget(budget) == budget


@pytest.mark.parametrize("release", ["478f362", "cf8762a"])
def test_stored_run_resumes_with_its_costs(release):
    run = Run(STORED_DIRECTORY / release)
    stored = run.read_settings().budget
    budget = resolve(load_budget("capsule_1M"), stored)
    assert budget == stored
    front = run.read_front()
    candidate = front.front[0]
    cost = budget.estimate_deployed_cost(lower(candidate.architecture, front.tasks), front.tasks)
    assert (cost.latency_ms, cost.sram_kib) == pytest.approx((candidate.cost.latency_ms, candidate.cost.sram_kib))
    assert budget.get_checked_value(cost, "latency_ms") == cost.latency_ms


def test_resumed_run_does_not_adopt_another_target():
    stored = Run(STORED_DIRECTORY / "cf8762a").read_settings().budget
    edited = load_target("stm32h743_tflm").model_copy(update={"rounding": "double"})
    for target in (edited, load_target("stm32l4r5_tflm")):
        assert resolve(Budget(target=target), stored).target == target


def test_profile_of_stored_export_has_its_stored_cost():
    directory = STORED_DIRECTORY / "exports/cf8762a"
    result = json.loads(CliRunner().invoke(main, ["profile", str(directory), "--json"]).output)
    assert result["cost"] == read_export_manifest(directory).cost.model_dump(mode="json")
    result = json.loads(CliRunner().invoke(main, ["profile", str(directory), "--sensor", "320", "--json"]).output)
    assert result["cost"]["resize_ms"] > 0


def test_budget_inherits_only_unset_camera_keys_from_export():
    manifest = read_export_manifest(STORED_DIRECTORY / "exports/cf8762a")
    manifest = manifest.model_copy(update={"budget": manifest.budget.with_frame_size((64, 48))})
    assert with_export_camera(load_budget("capsule_256k"), manifest).frame_size == (64, 48)
    budget = with_export_camera(load_budget({"sensor": {"size": 320}}), manifest)
    assert (budget.sensor.size, budget.frame_size, budget.fit) == ((320, 320), None, "crop")


def test_front_is_costed_on_other_targets():
    front = Run(STORED_DIRECTORY / "cf8762a").read_front()
    slow = load_target({"base": "stm32h743_tflm", "clock_mhz": 120, "sram_kib": 4})
    own_row, slow_row, *_ = estimate_target_costs(front, [front.budget.target, slow])
    assert own_row.cost == front.front[0].cost
    assert slow_row.cost.latency_ms == pytest.approx(4 * own_row.cost.latency_ms)
    assert list(slow_row.budget.get_violations(slow_row.cost)) == ["sram_kib"]


@pytest.mark.parametrize(("ratio", "expected"), [(0.99, False), (1.01, True)])
def test_battery_limit_is_checked_on_other_targets(ratio, expected):
    front = Run(STORED_DIRECTORY / "cf8762a").read_front()
    target = load_target({"base": "stm32h743_tflm", "power_mw": 2 * front.budget.target.power_mw})
    replay = front.front[0].validation.battery
    hours = replay.policy.battery_hours / (1 + replay.inference_per_study_j / replay.policy.energy_per_study_j)
    budget = front.budget.model_copy(update={"min_battery_hours": ratio * hours})
    row, *_ = estimate_target_costs(front.model_copy(update={"budget": budget}), [target])
    assert row.misses_battery_limit == expected


def test_report_prints_a_row_for_each_target():
    arguments = ["report", str(STORED_DIRECTORY / "cf8762a"), "--target", "rp2350_tflm", "--target", "nrf54l15_tflm"]
    result = CliRunner().invoke(main, arguments)
    point_count = len(Run(STORED_DIRECTORY / "cf8762a").read_front().front)
    assert result.exit_code == 0
    assert result.output.count("rp2350_tflm ") == result.output.count("nrf54l15_tflm ") == point_count


@pytest.mark.slow
def test_export_for_larger_sensor_is_over_budget_in_card_and_profile(tmp_path):
    make_run(tmp_path / "run")
    front_path = Run(tmp_path / "run").front_path
    front = json.loads(front_path.read_text())
    front["budget"]["max_latency_ms"] = 1.1 * max(point["cost"]["latency_ms"] for point in front["front"])
    front_path.write_text(json.dumps(front))

    exported = export(tmp_path / "run", out=tmp_path / "export", sensor=(640, 640))

    assert exported.candidate.over_budget
    for name in ("", "model.tflite"):
        result = json.loads(CliRunner().invoke(main, ["profile", str(tmp_path / "export" / name), "--json"]).output)
        assert result["cost"] == exported.manifest.cost.model_dump(mode="json")
        assert result["limits"]["latency_ms"]["holds"] is False
