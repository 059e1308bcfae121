"""`Budget`: the limits on a target, and the cost that they apply to, which adds the firmware's resize and decoder."""

from collections.abc import Mapping, Sequence
from copy import replace
from functools import lru_cache
from math import ceil
from operator import not_
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from nas.cost.cost import KIB, Cost, estimate_cost
from nas.cost.resize import ResizeCost, estimate_resize_cost
from nas.cost.target import NonNegative, Positive, Target, load_target
from nas.errors import UserError
from nas.sensor import SIDE_RANGE, Fit, Framing, Resize, Roi, Sensor, parse_size
from nas.settings import Count, Number, Settings, list_built_in_names, locate_settings, read_yaml, validate_settings
from nas.space.graph import Graph
from nas.task import ORDERED, Task

if TYPE_CHECKING:
    from nas.tflite.reader import TfliteFile

DEFAULT_TARGET = "stm32h743_tflm"

Axis = Literal["latency_ms", "energy_uj", "params", "macs", "sram_kib", "flash_kib", "energy_per_study_j"]
Metric = Literal["macro_f1", "balanced_accuracy", "accuracy", "auroc"]
PositiveCount = Annotated[Count, Field(gt=0)]
PositiveFraction = Annotated[Number, Field(gt=0, le=1)]

_RESERVE_KEYS = {"latency_ms": "reserved_ms", "sram_kib": "reserved_sram_kib", "flash_kib": "reserved_flash_kib"}

# Upper bounds on the organ decoder's state and code.
_DECODER_SRAM_KIB = 1
_DECODER_CODE_KIB = 3


@lru_cache(maxsize=16)
def _create_camera(frame_size: tuple[int, int], channels: int) -> Sensor:
    """Return an 8-bit sensor of `frame_size`, which is grey if `channels` is 1 and otherwise RGB."""
    return Sensor(size=frame_size, format="grey" if channels == 1 else "rgb")


class Budget(Settings):
    """Hard limits on a target, and how networks within them are scored. Only the target's memory always applies."""

    target: Target = Field(default_factory=lambda: load_target(DEFAULT_TARGET))
    sensor: Sensor | None = Field(default=None, exclude_if=not_)
    # The (width, height) of the camera's RGB frames, if there is no `sensor`. A run sets it to the data's by default.
    frame_size: Annotated[tuple[int, int], BeforeValidator(parse_size)] | None = Field(default=None, exclude_if=not_)
    resize: Resize = "firmware"
    fit: Fit = "auto"
    roi: Roi | None = None
    as_displayed: bool = True  # apply the files' EXIF orientation, video rotation and sample aspect ratio
    max_params: PositiveCount | None = None
    max_macs: PositiveCount | None = None
    max_latency_ms: Positive | None = None
    max_sram_kib: Positive | None = None
    max_flash_kib: Positive | None = None
    max_energy_uj: Positive | None = None
    # Subtracted from those limits, for the rest of the firmware.
    reserved_sram_kib: NonNegative = 0
    reserved_flash_kib: NonNegative = 0
    reserved_ms: NonNegative = 0
    power_mw: Positive | None = None  # measured by the user; overrides the target's
    cost_axis: Axis = "latency_ms"

    metric: Metric = "macro_f1"
    task_weights: dict[str, NonNegative] = Field(default_factory=dict)  # the default weight is 1
    min_sensitivity: PositiveFraction | None = None
    min_battery_hours: Positive | None = None
    min_lesion_sensitivity: PositiveFraction | None = None
    max_false_alarms_per_hour: NonNegative | None = None
    coverage: PositiveFraction = 0.995  # of the small intestine's frames, which the capsule must transmit
    capsule: str = "research_capsule"

    # A run computes these, and replaces any value that a budget file gives them.
    frame_period_ms: Positive | None = Field(default=None, exclude_if=not_)  # the capsule's; it limits the latency
    battery_energy_uj: Positive | None = Field(default=None, exclude_if=not_)  # what `min_battery_hours` leaves
    has_latency_margin: bool = Field(default=True, exclude_if=bool)  # false in the records of earlier releases

    @field_validator("target", mode="before")
    @classmethod
    def _resolve_target(cls, value: object) -> object:
        """Load `value` if it is a target's name, path or dict with a `base`. Reject types that are not targets."""
        if not isinstance(value, str | Path | dict | Target):
            raise ValueError(f"expected a target file or one of {', '.join(list_built_in_names('target'))}")
        if isinstance(value, Target) or (isinstance(value, dict) and "base" not in value):
            return value
        return load_target(value)

    @model_validator(mode="after")
    def _validate_limits(self) -> Self:
        """Raise ValueError if an energy limit has no measured power, or if a reserve is not below its limit.

        Power is known if `power_mw` is set or `target.power_measured` is true.
        """
        if self.max_energy_uj is not None and self.power_mw is None and not self.target.power_measured:
            raise ValueError(
                f"max_energy_uj: the power of {self.target.name} is assumed, not measured; "
                "add `power_mw` from your board, or choose a target whose power was measured"
            )
        for key, limit in self.get_limits().items():
            if limit <= 0:
                reserve_key = _RESERVE_KEYS[key]
                reserved = getattr(self, reserve_key)
                raise ValueError(f"{reserve_key}: {reserved:g} must be below the {limit + reserved:g} available")
        return self

    @model_validator(mode="after")
    def _validate_frames(self) -> Self:
        """Raise ValueError if `frame_size` is invalid or is set with `sensor`, or if `roi` does not suit the sensor."""
        if self.frame_size and self.sensor:
            raise ValueError("frame_size: `sensor` already has a size; omit one of the two keys")
        if self.frame_size and any(side not in SIDE_RANGE for side in self.frame_size):
            sides = f"{SIDE_RANGE[0]} to {SIDE_RANGE[-1]} pixels"
            raise ValueError(f"frame_size: expected sides of {sides}, not {self.frame_size}")
        if not self.roi or not self.sensor:
            return self
        left, top, width, height = self.roi
        if left + width > self.sensor.size[0] or top + height > self.sensor.size[1]:
            raise ValueError(f"roi: {list(self.roi)} extends beyond the {self.sensor.format_description()} sensor")
        if self.sensor.mosaic and any(value % 2 for value in self.roi):
            raise ValueError(f"roi: a Bayer sensor requires four even values, not {list(self.roi)}")
        return self

    @property
    def framing(self) -> Framing:
        """How a frame becomes the network's input. An unresolved `fit: auto` stretches."""
        fit = "stretch" if self.fit == "auto" else self.fit
        return Framing(fit=fit, roi=self.roi, resize=self.resize, as_displayed=self.as_displayed)

    def get_limits(self) -> dict[str, float]:
        """Return the limits by `Cost` field: the lower of the budget's and the target's, minus the reserve.

        SRAM, excluding the runtime's, and flash are always present. Other fields are present only if they are limited.
        The frame period also limits the latency, and `min_battery_hours` the energy.
        """
        sram_kib = self.target.sram_kib - self.target.runtime_sram_kib
        flash_kib = self.target.flash_kib
        latency_ms = min(filter(None, (self.max_latency_ms, self.frame_period_ms)), default=None)
        limits = {
            "params": self.max_params,
            "macs": self.max_macs,
            "latency_ms": None if latency_ms is None else latency_ms - self.reserved_ms,
            "sram_kib": min(self.max_sram_kib or sram_kib, sram_kib) - self.reserved_sram_kib,
            "flash_kib": min(self.max_flash_kib or flash_kib, flash_kib) - self.reserved_flash_kib,
            "energy_uj": min(filter(None, (self.max_energy_uj, self.battery_energy_uj)), default=None),
        }
        return {key: limit for key, limit in limits.items() if limit is not None}

    def describe_limit(self, key: str) -> str:
        """Return a clause with the limit on the `Cost` field `key` and its origin, such as `max_macs is 1,000`."""
        limit = self.get_limits()[key]
        if limit == getattr(self, f"max_{key}"):
            return f"max_{key} is {limit:,.10g}"
        if key == "energy_uj":
            return f"min_battery_hours of {self.min_battery_hours:g} leaves {limit:,.1f} uJ for each inference"
        if key == "latency_ms" and limit == (self.frame_period_ms or 0) - self.reserved_ms:
            return f"the capsule's frame period leaves {limit:,.10g} ms"
        return f"max_{key} is {limit:,.10g} (what the chip, its runtime and the reserves leave)"

    def describe_latency(self, cost: Cost) -> str:
        """Return a sentence on what the checked latency of `cost` has besides the inference, or "" if nothing."""
        parts = []
        if error_ms := self.get_checked_value(cost, "latency_ms") - cost.latency_ms:
            parts.append(f"{error_ms:,.2f} ms for the target's mean error")
        if cost.resize_ms:
            parts.append(f"{cost.resize_ms:,.2f} ms for the resize (see `frame_size` and `resize: hardware`)")
        return f"The latency includes {', and '.join(parts)}." if parts else ""

    def with_frame_size(self, frame_size: tuple[int, int] | None) -> Self:
        """Return a copy that costs the resize from frames of `frame_size`, a (width, height).

        The budget itself is returned if it has a `sensor`, or if the firmware cannot take that size.
        """
        if self.sensor or not frame_size or any(side not in SIDE_RANGE for side in frame_size):
            return self
        return self.model_copy(update={"frame_size": frame_size})

    def with_target(self, target: Target) -> Self:
        """Return a copy with the same limits on `target`. `power_mw` is dropped if that is another board."""
        if target == self.target:
            return self
        return self.model_copy(update={"target": target, "power_mw": None, "has_latency_margin": True})

    def get_camera(self, graph: Graph) -> Sensor | None:
        """Return the sensor whose frames the firmware resizes for `graph`: `sensor`, or else one of `frame_size`.

        It is None if neither is set, or if the input of `graph` is not a square image.
        """
        if self.sensor:
            return self.sensor
        is_square_image = graph.input_shape in [(graph.resolution, graph.resolution, count) for count in (1, 3)]
        if not self.frame_size or not is_square_image:
            return None
        return _create_camera(self.frame_size, graph.channels)

    @property
    def channels(self) -> Literal[1, 3]:
        """The channel count of a network's input: the sensor's, or 3 without a sensor."""
        return self.sensor.channels if self.sensor else 3

    def estimate_deployed_cost(self, graph: Graph, tasks: Sequence[Task], *, file: TfliteFile | None = None) -> Cost:
        """Return the cost of the firmware that runs `graph` for `tasks`. Its `.tflite` `file` gives exact sizes.

        It is the network's cost, plus the resize from `get_camera`, and the decoder if a task is ordered.
        """
        return self.add_firmware_cost(estimate_cost(graph, self.target, file=file), graph, tasks)

    def add_firmware_cost(self, network_cost: Cost, graph: Graph, tasks: Sequence[Task]) -> Cost:
        """Return `network_cost` plus the firmware's, with the energy at this budget's power.

        That adds the resize from `get_camera` to the input of `graph`, and the decoder if one of `tasks` is ordered.
        """
        camera = self.get_camera(graph)
        resize = estimate_resize_cost(camera, graph.resolution, self.framing) if camera else ResizeCost(0, 0, 0)
        resize_ms = resize.instructions * self.target.ns_per_instruction / 1e6
        latency_ms = network_cost.latency_ms + resize_ms
        sram_kib = network_cost.sram_kib + resize.sram_bytes / KIB
        flash_kib = network_cost.flash_kib + resize.flash_bytes / KIB
        if organ_count := sum(len(task.classes) for task in tasks if task.kind == ORDERED):
            table_bytes = 4 * organ_count**2 * (organ_count + 2)
            sram_kib += _DECODER_SRAM_KIB
            flash_kib += _DECODER_CODE_KIB + ceil(table_bytes / KIB)
        uncalibrated_fraction = network_cost.uncalibrated_fraction
        if resize_ms:
            uncalibrated_fraction = (uncalibrated_fraction * network_cost.latency_ms + resize_ms) / latency_ms
        return replace(
            network_cost,
            latency_ms=latency_ms,
            sram_kib=sram_kib,
            flash_kib=flash_kib,
            energy_uj=latency_ms * (self.power_mw or self.target.power_mw),
            uncalibrated_fraction=uncalibrated_fraction,
            energy_assumed=network_cost.energy_assumed and self.power_mw is None,
            resize_ms=resize_ms,
        )

    def get_checked_value(self, cost: Cost, key: str) -> float:
        """Return the field `key` of `cost` as it is compared with its limit. The latency includes its mean error."""
        if key == "latency_ms" and self.has_latency_margin:
            return cost.latency_ms * (1 + (cost.latency_error or 0))
        return getattr(cost, key)

    def get_violations(self, cost: Cost) -> dict[str, tuple[float, float]]:
        """Return the checked value and the limit of each field of `cost` that exceeds it. Empty if the network fits.

        The result maps the field's name to (`get_checked_value`, limit), both in the unit that ends that name.
        """
        checks = {key: (self.get_checked_value(cost, key), limit) for key, limit in self.get_limits().items()}
        return {key: (value, limit) for key, (value, limit) in checks.items() if value > limit}

    def get_unverified_limits(self, cost: Cost) -> dict[str, str]:
        """Return, by field, a clause that says why a limit that `cost` satisfies may still be exceeded on the board."""
        limits = self.get_limits()
        reasons = {}
        if "latency_ms" in limits and (reason := self._explain_latency_risk(cost, limits["latency_ms"])):
            reasons["latency_ms"] = reason
        if not self.target.uses_tflite_micro:
            reasons["sram_kib"] = "the figure is TFLite Micro's arena, and this runtime plans its memory differently"
        if "energy_uj" in limits and cost.energy_assumed:
            reasons["energy_uj"] = "the target's power is assumed, not measured"
        if cost.unsupported_ops:
            reasons = dict.fromkeys(limits, "some operators have no cost model")
        violations = self.get_violations(cost)
        return {key: reason for key, reason in reasons.items() if key not in violations}

    def _explain_latency_risk(self, cost: Cost, limit_ms: float) -> str | None:
        """Return why the latency of `cost` may exceed `limit_ms` despite its margin, or None if nothing suggests so."""
        if cost.latency_error is None:
            return "the error of this target's latency model is unknown"
        max_error = self.target.evidence.max_error or cost.latency_error
        if cost.latency_ms * (1 + max_error) > limit_ms:
            return f"the headroom is below the target's worst recorded error, {max_error:.1%}"
        if cost.latency_ms * (1 + cost.uncalibrated_fraction) > limit_ms:
            return "the headroom is below the time in code that was never timed on this board"
        return None


def load_budget(source: str | Path | Mapping[str, Any] | Budget, *, target: str | Path | None = None) -> Budget:
    """Return the budget that `source` describes. Paths in a file are relative to its directory.

    Args:
        source: A built-in name, a YAML file, the keys of such a file, or a budget.
        target: A target's path or built-in name, which overrides the budget's.

    Raises:
        UserError: The budget, its target or its capsule is missing or invalid.
    """
    if isinstance(source, Budget):
        source = {key: getattr(source, key) for key in source.model_fields_set}
    if isinstance(source, Mapping):
        return _parse_budget(dict(source), "budget", None, target)
    path = locate_settings("budget", source)
    return _parse_budget(read_yaml(path), path, path.parent, target)


def _parse_budget(values: dict[str, Any], source: object, directory: Path | None, target: str | Path | None) -> Budget:
    """Return the budget with `values`, whose paths start at `directory`, on `target` if set. Errors name `source`."""
    if target is not None:
        values["target"] = load_target(target)
    key = "target"
    try:
        if isinstance(values.get(key), str | Path | dict):
            values[key] = load_target(values[key], relative_to=directory)
        key = "capsule"
        if isinstance(values.get(key), str | Path) and values[key] not in list_built_in_names("capsule"):
            values[key] = str(locate_settings("capsule", values[key], relative_to=directory).resolve())
    except UserError as error:
        raise UserError(f"{source}: {key}: {str(error).removeprefix(f'{key}: ')}") from error
    return validate_settings(Budget, values, source)


def create_target_budget(target: str | Path | None = None) -> Budget:
    """Return a budget whose only limits are the memory sizes of `target`, a path or a built-in name.

    None selects `DEFAULT_TARGET`. Raises UserError if the target is missing or invalid.
    """
    return validate_settings(Budget, {"target": load_target(target or DEFAULT_TARGET)}, target)
