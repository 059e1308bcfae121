from pathlib import Path

import pytest
from click.testing import CliRunner

from nas.cli.main import main
from nas.cost.budget import load_budget
from nas.cost.cost import estimate_cost
from nas.cost.target import Target, load_target
from nas.errors import UserError
from nas.settings import BUILT_IN_DIRECTORIES, get_built_in_path, list_built_in_names, to_yaml
from nas.space.architecture import load_architecture
from nas.space.lowering import lower
from nas.space.space import load_space
from nas.task import PAPER_TASKS

GRAPH = lower(load_architecture("mobilenetv3_minimal"), PAPER_TASKS)


def write_file(path: Path, text: str) -> Path:
    path.write_text(text)
    return path


def test_half_clock_doubles_latency_at_equal_energy(tmp_path):
    base = load_target("stm32l4r5_tflm")
    target = load_target(write_file(tmp_path / "slow.yaml", "base: stm32l4r5_tflm\nclock_mhz: 60\nsram_kib: 128"))
    cost = estimate_cost(GRAPH, target)
    base_cost = estimate_cost(GRAPH, base)
    assert (cost.latency_ms, cost.energy_uj) == pytest.approx((2 * base_cost.latency_ms, base_cost.energy_uj))
    assert (target.name, target.sram_kib, target.flash_kib) == ("slow", 128, base.flash_kib)
    assert load_target(write_file(tmp_path / "copy.yaml", to_yaml(target))) == target


def test_derived_target_claims_no_measurement():
    base = load_target("stm32l4r5_tflm")
    target = load_target({"base": base.name, "flash_kib": 512})
    assert (base.evidence.kind, base.power_measured) == ("silicon", True)
    assert (target.evidence.kind, target.evidence.models, target.power_measured) == ("derived", 0, False)
    cost = estimate_cost(GRAPH, target)
    assert (cost.uncalibrated_fraction, cost.latency_error) == (1, base.evidence.mean_error)


def test_twice_derived_target_names_measured_target():
    description = load_target({"base": "rp2350_tflm", "rounding": "double"}).evidence.format_description()
    assert description.startswith("derived from stm32u575_tflm and not timed")


def test_explicit_power_is_not_scaled():
    target = load_target({"base": "stm32l4r5_tflm", "clock_mhz": 60, "power_mw": 9, "power_measured": True})
    assert (target.power_mw, target.power_measured) == (9, True)


def test_clock_scales_npu_and_nested_keys_merge():
    npu = load_target({"base": "ethos_u55_128", "clock_mhz": 250, "npu": {"accelerator": "ethos-u55-64"}}).npu
    assert (npu.clock_mhz, npu.accelerator, npu.memory_mode) == (250, "ethos-u55-64", "Shared_Sram")


def test_base_paths_are_relative_to_their_file(tmp_path):
    (tmp_path / "boards").mkdir()
    write_file(tmp_path / "boards/a.yaml", "base: stm32l4r5_tflm\nclock_mhz: 60")
    write_file(tmp_path / "boards/b.yaml", "base: a.yaml\nrounding: double")
    target = load_budget(write_file(tmp_path / "budget.yaml", "target: {base: boards/b.yaml, clock_mhz: 30}")).target
    assert target.rounding == "double"
    assert target.ns_per_instruction == pytest.approx(4 * load_target("stm32l4r5_tflm").ns_per_instruction)


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("base: board.yaml", "its own base"),
        ("base: stm32h743", "base: .*'stm32h743_tflm'"),
        ("base: [1]", "base: expected"),
        ("base: stm32h743_tflm\nclock_mhz: 0", "clock_mhz"),
        ("base: stm32h743_tflm\nclock: 100", "'clock_mhz'"),
        ("base: stm32h743_tflm\nrounding: half", "rounding"),
        (to_yaml(load_target("stm32h743_tflm")).replace("clock_mhz: 480", "clock_mhz: 240", 1), "`base`"),
    ],
    ids=range(7),
)
def test_invalid_target_names_file_and_key(tmp_path, text, pattern):
    with pytest.raises(UserError, match=f"board.yaml: .*{pattern}"):
        load_target(write_file(tmp_path / "board.yaml", text))


def test_target_of_earlier_release_rounds_twice_and_has_no_clock(tmp_path):
    values = load_target("stm32h743_tflm").model_dump(exclude={"rounding": True, "clock_mhz": True})
    del values["evidence"]["clock_mhz"]
    target = Target.model_validate(values)
    assert target.rounding == "double"
    with pytest.raises(UserError, match="--clock-mhz"):
        load_target({"base": write_file(tmp_path / "old.yaml", to_yaml(target)), "clock_mhz": 100})


@pytest.mark.parametrize("name", list_built_in_names("target"))
def test_built_in_target_states_its_evidence(name):
    target = load_target(name)
    assert target.name == name
    assert target.clock_mhz
    assert target.evidence.sources
    assert target.rounding == ("single" if name.endswith("_tflm") else "double")


def test_space_inherits_omitted_keys(tmp_path):
    base = load_space("mobilenetv3_minimal")
    text = "base: mobilenetv3_minimal\nresolution: [32, 48]\nhead: {kind: linear}\nstages: [{}, {depth: 1}]"
    write_file(tmp_path / "narrow.yaml", text)
    space = load_space(write_file(tmp_path / "narrower.yaml", "base: narrow.yaml\nlast: {width: 96}"))
    changes = {"resolution": (32, 48), "head.kind": ("linear",), "stage2.depth": (1,), "last.width": (96,)}
    kept = {
        name: options for name, options in base.dimensions.items() if name[:6] not in ("stage3", "stage4", "stage5")
    }
    assert space.dimensions == kept | changes
    assert space.base == base.base
    assert load_space(space.model_dump(mode="json")) == space


def test_space_that_is_its_own_base_is_rejected(tmp_path):
    with pytest.raises(UserError, match="its own base"):
        load_space(write_file(tmp_path / "space.yaml", "base: space.yaml\nresolution: 32"))


def test_list_names_every_built_in_file():
    output = CliRunner().invoke(main, ["list"]).output
    assert all(name in output for kind in BUILT_IN_DIRECTORIES for name in list_built_in_names(kind))
    assert "capsule_1M" not in CliRunner().invoke(main, ["list", "targets"]).output


@pytest.mark.parametrize(
    ("argument", "kind", "name"),
    [
        ("capsule_1M", "budget", "capsule_1M"),
        ("mobilenetv3_small", "space", "mobilenetv3_small"),
        ("architectures/mobilenetv3_small", "architecture", "mobilenetv3_small"),
    ],
)
def test_show_prints_the_file(argument, kind, name):
    assert CliRunner().invoke(main, ["show", argument]).stdout == get_built_in_path(kind, name).read_text()


def test_show_suggests_a_name():
    result = CliRunner().invoke(main, ["show", "rp2350"])
    assert result.exit_code == 2
    assert "rp2350_tflm" in result.output
