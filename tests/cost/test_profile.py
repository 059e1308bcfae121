import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner, Result

from nas.cli.main import main
from tests.helpers.tflite_builder import TfliteBuilder, build_every_op_model


def run_profile(*arguments) -> Result:
    return CliRunner().invoke(main, ["profile", *map(str, arguments)])


def run_profile_json(*arguments) -> dict:
    return json.loads(run_profile(*arguments, "--json").output)


@pytest.fixture
def unsupported_model_path(tmp_path) -> Path:
    model = TfliteBuilder([8, 8, 8])
    model.add_op("TANH", [model.add_conv(model.input, 8, name="[bold]{0}")])
    return model.write_file(tmp_path / "model.tflite")


def test_violated_budget_exits_1():
    result = run_profile("mobilenetv3_small", "--budget", "capsule_1M")
    assert result.exit_code == 1
    for text in ("Over capsule_1M: Parameters, Latency.", "mean error", "assumed"):
        assert text in result.output


def test_satisfied_budget_exits_0():
    assert run_profile("mobilenetv3_small_linear", "--budget", "capsule_1M", "--resolution", 96).exit_code == 0


def test_violation_without_budget_exits_0():
    result = run_profile("mobilenetv3_large", "--target", "cortex_m55_tflm")
    assert result.exit_code == 0
    assert "Over the chip's memory" in result.output
    assert "emulator only" in result.output


def test_target_option_overrides_budget():
    result = run_profile("mobilenetv3_small_linear", "--budget", "capsule_1M", "--target", "stm32l4r5_tflm", "--json")
    assert result.exit_code == 1
    assert json.loads(result.output)["target"] == "stm32l4r5_tflm"


def test_json_has_cost_limits_and_notes():
    profile = run_profile_json("mobilenetv3_small_linear", "--budget", "capsule_1M", "--target", "stm32l4r5_tflm")
    assert (profile["cost"]["params"], profile["cost"]["macs"]) == (931_047, 54_900_608)  # torchvision's counts
    assert profile["fits"] is False
    assert profile["limits"]["params"]["holds"] is True
    assert profile["limits"]["latency_ms"]["holds"] is False
    assert {type(note) for note in profile["notes"]} == {str}


def test_task_option_sets_heads():
    profile = run_profile_json("mobilenetv3_small", "--task", "label=1000")
    assert profile["cost"]["params"] == 2_542_856  # torchvision's ImageNet model


def test_export_directory_uses_actual_file_size(tmp_path):
    path = build_every_op_model().write_file(tmp_path / "model.tflite")
    cost = run_profile_json(path)["cost"]
    path.write_bytes(path.read_bytes() + bytes(2048))
    assert run_profile_json(tmp_path)["cost"] == cost | {"flash_kib": cost["flash_kib"] + 2}


def test_unsupported_op_is_printed_as_lower_bound(unsupported_model_path):
    result = run_profile(unsupported_model_path, "--budget", "capsule_1M")
    assert result.exit_code == 1
    for text in ("No cost model for TANH", "at least", "unknown", "[bold]{0}"):
        assert text in result.output


def test_unsupported_op_leaves_limits_undecided(unsupported_model_path):
    profile = run_profile_json(unsupported_model_path, "--budget", "capsule_1M")
    assert profile["cost"]["unpriced"] == ["TANH"]
    assert profile["layers"][1]["latency_ms"] is None
    assert {limit["holds"] for limit in profile["limits"].values()} == {None}
    assert profile["warnings"][0]["code"] == "unsupported_ops"


@pytest.mark.parametrize(("limit", "expected"), [(64, False), (128, None)])
def test_compiled_file_sram_includes_scratch_tensor(reference_data, tmp_path, limit, expected):
    (tmp_path / "budget.yaml").write_text(f"max_sram_kib: {limit}")
    path = reference_data / "tflite" / "tflm_person_detect_vela.tflite"
    sram = run_profile_json(path, "--budget", tmp_path / "budget.yaml")["limits"]["sram_kib"]
    # Vela plans all other tensors inside one of 74,464 bytes, and the interpreter's persistent data is additional.
    assert 74_464 < sram["value"] * 1024 < 74_464 + 4096
    assert sram["holds"] is expected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["mobilenetv3_smal"], "'mobilenetv3_small'"),
        (["missing.tflite"], "missing.tflite: no such file"),
        (["model.pth"], "cannot cost .pth files"),
        (["mobilenetv3_small", "--resolution", 100], "multiple of 8"),
        (["mobilenetv3_small", "--task", "organ"], "such as organ=5"),
        (["mobilenetv3_small", "--budget", "capsule_64k", "--target", "stm32h743_tflm"], "`power_mw`"),
    ],
)
def test_invalid_input_exits_2(arguments, expected):
    result = run_profile(*arguments)
    assert result.exit_code == 2
    assert expected in result.output


def test_profile_avoids_slow_imports(tmp_path):
    path = build_every_op_model().write_file(tmp_path / "model.tflite")
    script = (
        "import sys; from nas.cli.main import main; main(sys.argv[1:], standalone_mode=False);"
        "assert not {'torch', 'pandas', 'scipy', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, "profile", path], check=True, capture_output=True)
