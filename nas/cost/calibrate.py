"""Fits the speed of a target's latency model to a board's timings, given as `.tflite` files and their latencies.

The model's instruction counts come from an emulator; benchmarks/targets.py fits those.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import nnls

from nas.cost.cost import NPU_KERNEL, estimate_resources
from nas.cost.target import KERNEL_TERMS, Evidence, Target
from nas.cost.vela import read_source_tflite
from nas.errors import UserError
from nas.messages import Message
from nas.settings import validate_settings
from nas.tables import check_cells, parse_floats, read_table

_FILE_COLUMN = "file"
_LATENCY_COLUMNS = ("latency_ms", "ms", "measured_ms", "time_ms", "milliseconds")
_MIN_LATENCY_MS = 1e-3
_MAX_LATENCY_MS = 1e7
_MAX_FILES = 500
_MIN_MODELS_PER_KERNEL_FIT = 8  # fewer support only one speed for all kernels
_OUTLIER_ERROR = 0.25
_IMPLAUSIBLE_SCALE = 50
_MIN_CALIBRATED_FRACTION = 0.02  # a kernel is calibrated if it takes this fraction of a model that was timed on silicon
# The prior's weight: a model's residual (about 3%) over a kernel's deviation from the common speed (about 30%).
_SHRINKAGE = 0.1
_MIN_FACTOR = 0.05

KernelTimes = Mapping[str, float]  # one model's predicted time in each kernel


class SpeedFit(NamedTuple):
    """Measured time divided by predicted time: `scale` for all kernels, and additional `factors` for some."""

    scale: float
    factors: dict[str, float]

    def predict(self, kernel_times: KernelTimes) -> float:
        """Return the board's time for a model whose uncalibrated prediction is `kernel_times`.

        `kernel_times` maps each kernel's name to its time, and the result has the same unit.
        """
        return self.scale * sum(time * self.factors.get(kernel, 1) for kernel, time in kernel_times.items())


class Timing(NamedTuple):
    """The measured and predicted latencies of one distinct network."""

    file: str
    measured_ms: float  # the median of its rows
    base_ms: float  # predicted by the base target
    leave_one_out_ms: float | None  # predicted by a fit to the other networks; None if there are no others

    @property
    def error(self) -> float | None:
        """`leave_one_out_ms / measured_ms - 1`, positive for an overestimate; None if there is no prediction."""
        return None if self.leave_one_out_ms is None else self.leave_one_out_ms / self.measured_ms - 1


class Calibration(NamedTuple):
    """The fitted target, and its leave-one-out prediction of each network."""

    target: Target
    timings: list[Timing]
    warnings: list[Message]


class _TimedNetwork(NamedTuple):
    file: str
    kernel_ms: KernelTimes
    latencies_ms: list[float]


def round_significant(value: float) -> float:
    """Round `value` to four significant digits, which exceeds the precision of every measurement here."""
    return float(f"{value:.4g}")


def find_calibrated_kernels(models: Iterable[KernelTimes]) -> tuple[str, ...]:
    """Return the kernels that take at least 2% of the time of any of `models`, in `KERNEL_TERMS` order.

    Each model maps a kernel's name to its predicted time, in any one unit.
    """
    kernels: set[str] = set()
    for times in models:
        kernels.update(kernel for kernel in times if times[kernel] >= _MIN_CALIBRATED_FRACTION * sum(times.values()))
    return tuple(kernel for kernel in KERNEL_TERMS if kernel in kernels)


def fit_speed(models: Sequence[KernelTimes], measured: Sequence[float], *, per_kernel: bool = False) -> SpeedFit:
    """Fit the predicted times of `models` to their `measured` times, by least squares on the relative error.

    The result has one scale for all kernels. With `per_kernel`, each kernel that takes at least 2% of a model's time
    also gets a positive factor, regularised towards 1 to limit overfitting.
    Each model maps a kernel's name to its time. `measured` has one total per model, in the same order and unit.
    """
    ratios = np.array([sum(times.values()) for times in models]) / measured
    scale = float(ratios.sum() / (ratios @ ratios))
    if not per_kernel:
        return SpeedFit(scale, {})
    # The unknowns are each calibrated kernel's speed, and then the common speed of the other kernels.
    kernels = find_calibrated_kernels(models)
    fractions = np.array([[times.get(kernel, 0) for kernel in kernels] for times in models]) / np.c_[measured] * scale
    design = np.c_[fractions, ratios * scale - fractions.sum(axis=1)]
    prior = _SHRINKAGE * np.c_[np.eye(len(kernels)), -np.ones(len(kernels))]
    speeds, _ = nnls(np.r_[design, prior], np.r_[np.ones(len(models)), np.zeros(len(kernels))])
    *kernel_speeds, common_speed = np.maximum(speeds, _MIN_FACTOR).tolist()
    factors = {kernel: speed / common_speed for kernel, speed in zip(kernels, kernel_speeds, strict=True)}
    return SpeedFit(scale * common_speed, factors)


def predict_leave_one_out(
    models: Sequence[KernelTimes], measured: Sequence[float], index: int, *, per_kernel: bool = False
) -> float:
    """Return the time of `models[index]` that `fit_speed` predicts from the other models' `measured` times.

    Each model maps a kernel's name to its time. `measured` has one total per model, in the unit of the result.
    """
    other_models = [*models[:index], *models[index + 1 :]]
    other_times = [*measured[:index], *measured[index + 1 :]]
    return fit_speed(other_models, other_times, per_kernel=per_kernel).predict(models[index])


def calibrate(
    measurements: Path,
    base: Target,
    *,
    name: str,
    power_mw: float | None = None,
    sram_kib: float | None = None,
    flash_kib: float | None = None,
    clock_mhz: float | None = None,
) -> Calibration:
    """Fit a target to a board's measured latencies.

    One speed is fitted for all kernels, or only the NPU's factor if `base` has an NPU. A CPU also gets per-kernel
    factors from 8 distinct networks upwards. The result holds the new target, each network's leave-one-out prediction
    and any warnings. No file is written.

    Args:
        measurements: A table with the columns `file` and `latency_ms`. File paths are relative to the table.
        base: The target to rescale, which supplies the instruction counts and every value that is not passed.
        name: The new target's name.
        power_mw: The board's measured power during inference.
        sram_kib: The board's largest contiguous block of SRAM.
        flash_kib: The board's flash size.
        clock_mhz: The board's CPU clock during the measurements, which a target that derives from it scales from.

    Raises:
        UserError: A row is invalid, or names a file whose latency `base` cannot predict in full.
    """
    networks, warnings = _read_measurements(measurements, base)
    models = [network.kernel_ms for network in networks]
    measured = [median(network.latencies_ms) for network in networks]
    per_kernel = len(models) >= _MIN_MODELS_PER_KERNEL_FIT and not base.npu
    speed = fit_speed(models, measured, per_kernel=per_kernel)
    timings = []
    for index, network in enumerate(networks):
        predicted_ms = None
        if len(models) > 1:
            predicted_ms = predict_leave_one_out(models, measured, index, per_kernel=per_kernel)
        timings.append(Timing(network.file, measured[index], sum(network.kernel_ms.values()), predicted_ms))
    errors = [abs(timing.error) for timing in timings if timing.error is not None]
    values: dict[str, Any] = base.model_dump() | {
        "name": name,
        "board": f"calibrated from {base.board.removeprefix('calibrated from ')}",
        "clock_mhz": clock_mhz,
        "power_measured": power_mw is not None,  # the base's power is only an assumption for this board
    }
    values["evidence"] = Evidence(
        kind="silicon",
        clock_mhz=clock_mhz,
        models=len(timings),
        mean_error=round(fmean(errors), 4) if errors else None,
        max_error=round(max(errors), 4) if errors else None,
        checked=(NPU_KERNEL,) if base.npu else find_calibrated_kernels(models),
        sources=(f"speed: {measurements.name}", f"instructions, memory and the runtime's size: {base.name}"),
    )
    overrides = {"power_mw": power_mw, "sram_kib": sram_kib, "flash_kib": flash_kib}
    values |= {key: value for key, value in overrides.items() if value is not None}
    if base.npu:  # NPU timings do not measure the CPU
        values["npu"]["factor"] = round_significant(base.npu.factor * speed.scale)
    else:
        values["ns_per_instruction"] = round_significant(base.ns_per_instruction * speed.scale)
        for kernel, factor in speed.factors.items():
            values["factors"][kernel] = round_significant(base.factors.get(kernel, 1) * factor)
    warnings.extend(_diagnose_fit(timings, speed.scale, base))
    return Calibration(validate_settings(Target, values, name), timings, warnings)


def _read_measurements(path: Path, base: Target) -> tuple[list[_TimedNetwork], list[Message]]:
    """Return the distinct networks that the table at `path` times, with their kernel times on `base`, and warnings.

    Rows whose files have equal predicted kernel times merge into one network. Rows without a latency are skipped, with
    a warning if that omits a file.

    Raises UserError if a column is missing, a row or its file is invalid, no row has a latency, or there are more than
    `_MAX_FILES` files.
    """
    table = read_table(path, required_columns={_FILE_COLUMN})
    column = next((name for name in _LATENCY_COLUMNS if name in table), None)
    if column is None:
        raise UserError(f"{path}: no column named latency_ms; add one, with each file's latency in milliseconds")
    latencies = parse_floats(table, column)
    is_timed = ~np.isnan(latencies)
    is_out_of_range = (latencies < _MIN_LATENCY_MS) | (latencies > _MAX_LATENCY_MS)
    check_cells(table, column, is_out_of_range, f"expected {_MIN_LATENCY_MS} to {_MAX_LATENCY_MS:,.0f} milliseconds")
    lacks_file = is_timed & (table[_FILE_COLUMN] == "").to_numpy()
    check_cells(table, _FILE_COLUMN, lacks_file, "name the .tflite file that was timed")
    if not is_timed.any():
        raise UserError(f"{path}: no row has a {column}; fill in the latencies that your board measured")
    files = table[_FILE_COLUMN][is_timed]
    if files.nunique() > _MAX_FILES:
        raise UserError(f"{path}: it names more than {_MAX_FILES} files; a dozen different networks are enough")
    kernel_times = {}
    for row, file in files.drop_duplicates().items():
        try:
            kernel_times[file] = _predict_kernel_times(path.parent, file, base)
        except UserError as error:
            raise UserError(f"{path}: row {row}: {error}") from error
    # Repeated rows and duplicate files count as one network, or they would leak into each other's leave-one-out fit.
    networks: dict[frozenset[tuple[str, float]], _TimedNetwork] = {}
    for file, latency_ms in zip(files, latencies[is_timed].tolist(), strict=True):
        key = frozenset(kernel_times[file].items())
        networks.setdefault(key, _TimedNetwork(file, kernel_times[file], [])).latencies_ms.append(latency_ms)
    warnings = []
    if untimed_files := sorted(set(table[_FILE_COLUMN]) - set(files) - {""}):
        warnings.append(Message("untimed_files", "Files with no latency were skipped.", ", ".join(untimed_files)))
    return list(networks.values()), warnings


def _predict_kernel_times(directory: Path, name: str, base: Target) -> KernelTimes:
    """Return the milliseconds per kernel that `base` predicts for the `.tflite` file `name` in `directory`.

    Raises UserError if the file is unreadable, is compiled and has no source file, or has operators that lack a cost
    model or fall back from the NPU to the CPU.
    """
    file = read_source_tflite(directory / name.replace("\\", "/"), base.npu)
    usage = estimate_resources(file.graph, base, file)
    if file.is_compiled:
        raise UserError(
            f"{name} is compiled, and has no cycle counts; name its source file, "
            "and pass the NPU that it was compiled for as --target"
        )
    if base.npu and (cpu_kernels := sorted(usage.kernel_ms.keys() - {NPU_KERNEL})):
        raise UserError(
            f"{name} has ops that fall back to the CPU ({', '.join(cpu_kernels)}), whose time would be attributed to "
            "the NPU; remove the row, or time a file without them"
        )
    if usage.unsupported_ops:
        raise UserError(
            f"{name} has ops with no cost model ({', '.join(usage.unsupported_ops)}), whose time would be attributed "
            "to the others; remove the row, or time a file without them"
        )
    return usage.kernel_ms


def _diagnose_fit(timings: list[Timing], scale: float, base: Target) -> Iterator[Message]:
    """Yield a warning for each problem of a fit whose latencies are `scale` times those of `base`.

    The problems are too few `timings` for per-kernel factors on a CPU, a `scale` that suggests the wrong unit, and a
    worst leave-one-out error above `_OUTLIER_ERROR`.
    """
    if len(timings) < _MIN_MODELS_PER_KERNEL_FIT and not base.npu:
        text = f"With fewer than {_MIN_MODELS_PER_KERNEL_FIT} different networks, all kernels share one speed."
        yield Message("single_speed_fit", text)
    if not 1 / _IMPLAUSIBLE_SCALE < scale < _IMPLAUSIBLE_SCALE:
        text = f"The latencies are {scale:.3g} times the base target's. Check that they are in milliseconds."
        yield Message("implausible_latency_scale", text)
    worst = max(timings, key=lambda timing: abs(timing.error or 0))
    if abs(worst.error or 0) > _OUTLIER_ERROR:
        yield Message(
            "latency_outlier",
            f"One file has a leave-one-out error of {worst.error:+.0%}. Check that every file ran with the same clock "
            "and memory, that the base target has the same kind of core, and the latency of that file.",
            worst.file,
        )
