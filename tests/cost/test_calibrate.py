import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path
from random import Random

import pytest
from click.testing import CliRunner, Result

from benchmarks.targets import BOARDS, fit_instructions, fit_target
from nas.cli.main import main
from nas.cost.budget import Budget, load_budget
from nas.cost.calibrate import Calibration, calibrate, find_calibrated_kernels, fit_speed
from nas.cost.cost import estimate_cost
from nas.cost.target import Target, load_target
from nas.errors import UserError
from nas.export.probes import write_probes
from nas.space.graph import ADD, Op
from nas.space.lowering import lower
from nas.space.space import load_space
from nas.task import PAPER_TASKS
from nas.tflite.reader import read_tflite
from tests.helpers.probe_harness import compile_harness
from tests.helpers.tflite_builder import TfliteBuilder

BASE = load_target("stm32l4r5_tflm")
# A simulated board: half the speed, with a faster hard-swish and a slower 5x5 depthwise convolution.
BOARD = BASE.model_copy(
    update={"ns_per_instruction": 2 * BASE.ns_per_instruction, "factors": {"hard_swish": 0.3, "depthwise": 1.6}}
)


def run_calibrate(*arguments) -> Result:
    return CliRunner().invoke(main, ["calibrate", *map(str, arguments)])


def write_measurements(directory: Path, rows: Iterable[tuple]) -> Path:
    path = directory / "times.csv"
    path.write_text("\n".join(["file,latency_ms", *(f"{file},{latency_ms}" for file, latency_ms in rows)]))
    return path


def calibrate_rows(directory: Path, rows: Iterable[tuple]) -> Calibration:
    return calibrate(write_measurements(directory, rows), BASE, name="board")


@pytest.fixture(scope="module")
def probe_directory(tmp_path_factory) -> Path:
    directory = tmp_path_factory.mktemp("probes")
    result = run_calibrate("--probes", directory, "--budget", "capsule_256k")
    assert result.exit_code == 0, result.output
    return directory


@pytest.fixture(scope="module")
def latencies(probe_directory) -> dict[Path, float]:
    """Each probe's latency on `BOARD`, with measurement noise."""
    rng = Random(0)
    return {
        path: estimate_cost(read_tflite(path).graph, BOARD).latency_ms * rng.gauss(1, 0.005)
        for path in sorted(probe_directory.glob("*.tflite"))
    }


@pytest.fixture(scope="module")
def fitted_target(tmp_path_factory, latencies) -> Target:
    directory = tmp_path_factory.mktemp("fitted")
    options = ["--target", BASE.name, "--out", directory / "board.yaml", "--power-mw", 12, "--sram-kib", 256]
    result = run_calibrate(write_measurements(directory, latencies.items()), *options)
    assert result.exit_code == 0, result.output
    return load_target(directory / "board.yaml")


@pytest.fixture(scope="module")
def two_batch_directory(tmp_path_factory) -> Path:
    """Two probes for a chip whose flash holds only one at a time."""
    directory = tmp_path_factory.mktemp("two_batches")
    budget = Budget(target=BASE, max_flash_kib=BASE.runtime_flash_kib + 40)
    assert write_probes(directory, load_space("mobilenetv3_small"), budget, count=2) == 2
    return directory


def test_fit_instructions_recovers_coefficients():
    counts = [(Op("", ADD, (), (), (size,)), 700 + 81 * size) for size in (10, 300, 50_000)]
    assert fit_instructions(counts) == {"add": {"calls": 700, "outputs": 81}}


def test_fit_speed_weights_fast_and_slow_models_equally():
    models = [{"conv": 1.0}, {"conv": 1000.0}]
    assert fit_speed(models, [2, 2200]).scale == pytest.approx(fit_speed(models, [2.2, 2000]).scale)


def test_negligible_kernel_is_not_calibrated():
    assert find_calibrated_kernels([{"conv": 99.5, "pad": 0.5}, {"conv": 9, "add": 1}]) == ("conv", "add")


def test_built_in_targets_match_measurements(reference_data):
    assert [fit_target(name) for name in BOARDS] == [load_target(name) for name in BOARDS]


def test_probes_satisfy_budget(latencies):
    budget = load_budget("capsule_256k")
    assert len(latencies) == 12
    assert not any(
        budget.get_violations(budget.estimate_deployed_cost(read_tflite(path).graph, ())) for path in latencies
    )


def test_probes_span_latency_range(latencies):
    assert max(latencies.values()) > 10 * min(latencies.values())


def test_probe_directory_is_not_overwritten(probe_directory):
    assert run_calibrate("--probes", probe_directory).exit_code == 2


def test_options_are_stored_in_target(fitted_target: Target):
    assert (fitted_target.name, fitted_target.power_mw, fitted_target.sram_kib) == ("board", 12, 256)
    assert fitted_target.power_measured


def test_calibration_recovers_kernel_speeds(fitted_target: Target):
    assert "hard_swish" in fitted_target.evidence.checked
    assert fitted_target.evidence.mean_error < 0.04
    space = load_space("mobilenetv3_small")
    for seed in range(20):
        graph = lower(space.build_architecture(space.sample_choices(Random(seed))), PAPER_TASKS)
        expected_ms = estimate_cost(graph, BOARD).latency_ms
        assert estimate_cost(graph, fitted_target).latency_ms == pytest.approx(expected_ms, rel=0.07)


def test_leave_one_out_prediction_detects_outlier(tmp_path, latencies):
    path = next(iter(latencies))
    correct = calibrate_rows(tmp_path, latencies.items())
    with_outlier = calibrate_rows(tmp_path, (latencies | {path: 3 * latencies[path]}).items())
    assert with_outlier.timings[0].leave_one_out_ms == correct.timings[0].leave_one_out_ms
    assert not correct.warnings
    [warning] = with_outlier.warnings
    assert (warning.code, warning.private_details) == ("latency_outlier", str(path))
    assert path.name not in warning.text


def test_duplicate_files_count_as_one_network(tmp_path, latencies):
    path = next(iter(latencies))
    shutil.copy(path, tmp_path / "duplicate.tflite")
    target = calibrate_rows(tmp_path, [(path, 10), ("duplicate.tflite", 11), (path, 90)]).target
    assert estimate_cost(read_tflite(path).graph, target).latency_ms == pytest.approx(11, rel=0.001)
    assert (target.evidence.models, target.evidence.mean_error) == (1, None)
    assert not target.power_measured


def test_untimed_file_is_skipped_with_warning(tmp_path, latencies):
    warnings = calibrate_rows(tmp_path, [next(iter(latencies.items())), ("untimed.tflite", "")]).warnings
    assert [warning.code for warning in warnings] == ["untimed_files", "single_speed_fit"]
    assert warnings[0].private_details == "untimed.tflite"


def test_microsecond_latencies_cause_warning(tmp_path, latencies):
    result = calibrate_rows(tmp_path, [(path, 1000 * latency_ms) for path, latency_ms in latencies.items()])
    assert result.warnings[0].code == "implausible_latency_scale"


@pytest.mark.parametrize(
    ("row", "pattern"),
    [
        (("a.tflite", ""), "no row has a latency_ms"),
        (("a.tflite", 0), "row 2: latency_ms .*'0'"),
        (("a.tflite", "Invoke failed"), "row 2: latency_ms .*'Invoke failed'"),
        (("", 3), "row 2: file .*empty"),
        (("a.tflite", 3), "row 2: .*a.tflite: no such file"),
        (("tanh.tflite", 3), r"row 2: tanh.tflite .*\(TANH\)"),
    ],
)
def test_invalid_row_error_names_row(tmp_path, row, pattern):
    model = TfliteBuilder([8])
    model.add_op("TANH", [model.input])
    model.write_file(tmp_path / "tanh.tflite")
    with pytest.raises(UserError, match=f"times.csv: {pattern}"):
        calibrate_rows(tmp_path, [row])


def test_out_does_not_overwrite_other_file(tmp_path, latencies):
    path = tmp_path / "budget.yaml"
    path.write_text("max_params: 1M")
    assert run_calibrate(write_measurements(tmp_path, latencies.items()), "--out", path).exit_code == 2
    assert path.read_text() == "max_params: 1M"


def test_harness_prints_row_per_probe(two_batch_directory, tmp_path):
    (tmp_path / "main.cc").write_text(
        'extern "C" int nas_run_probes(unsigned); int main() { return nas_run_probes(120000000); }'
    )
    output = ""
    for header in ("batch1.h", "batch2.h"):
        options = ["main.cc", "-DPROBE_CYCLES()=now", f'-DPROBE_BATCH="{header}"', "-o", "harness"]
        compile_harness("g++", two_batch_directory, tmp_path, *options)
        output += subprocess.run([tmp_path / "harness"], check=True, capture_output=True, text=True).stdout
    shutil.copytree(two_batch_directory, tmp_path / "probes")
    (tmp_path / "probes/measurements.csv").write_text(output)
    timings = calibrate(tmp_path / "probes/measurements.csv", BASE, name="board").timings
    expected = [("probe01.tflite", 10.288), ("probe02.tflite", 10.288)]
    assert [(timing.file, timing.measured_ms) for timing in timings] == expected


def test_harness_compiles_for_cortex_m(two_batch_directory, tmp_path):
    options = ["-mcpu=cortex-m7", "-mthumb", "-c", "-o", "harness.o"]
    compile_harness("arm-none-eabi-g++", two_batch_directory, tmp_path, *options)
    assert b"nas_run_probes" in (tmp_path / "harness.o").read_bytes()
