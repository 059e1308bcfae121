"""`Target`: one board with one runtime, and its linear model of CPU latency.

An operator's latency is the sum, over the terms of its kernel, of a work count times the target's coefficient.
"""

import re
from collections.abc import Mapping
from math import prod
from operator import not_
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from nas.errors import UserError
from nas.settings import (
    Number,
    Settings,
    extend_base_chain,
    locate_settings,
    merge_settings,
    read_yaml,
    suggest_name,
    validate_settings,
)
from nas.space.graph import ADD, CONV, DEPTHWISE, FULLY_CONNECTED, HARD_SWISH, MAX_POOL, MUL, POOL, RESHAPE, Op

Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]

# The int8 kernels, divided as CMSIS-NN dispatches them, and the units of work that each one is modelled in:
#   calls     1, for setup                           outputs   values to requantise and store
#   macs      multiply-accumulates                   inputs    values read, once per window that covers them
#   pixels    output positions                       taps      output positions times the window's area
#   weights   values summed once for the zero point  columns   values copied into the im2col buffer
#   vectors   iterations of the 16-wide inner loop   tails     MACs that remain after the unrolled loop
#   lone      MACs of an unpaired last pixel, which shares its weight loads with no other
#   rows      contiguous runs of values that are copied in one call
KERNEL_TERMS: dict[str, tuple[str, ...]] = {
    "pointwise": ("calls", "macs", "outputs", "weights", "vectors", "tails", "lone"),
    "dense": ("calls", "macs", "outputs", "tails"),
    "conv": ("calls", "macs", "outputs", "columns", "taps", "vectors", "tails"),
    "depthwise_3x3": ("calls", "outputs", "pixels"),
    "depthwise": ("calls", "macs", "outputs", "taps"),
    "depthwise_generic": ("macs",),
    "fully_connected": ("calls", "macs", "outputs"),
    "add": ("calls", "outputs"),
    "mul": ("calls", "outputs", "pixels"),
    "hard_swish": ("outputs",),
    "logistic": ("outputs",),
    "softmax": ("calls", "outputs"),
    "average_pool": ("calls", "inputs", "outputs", "taps"),
    "max_pool": ("inputs", "taps"),
    "mean": ("calls", "inputs", "outputs"),
    "pad": ("calls", "outputs", "rows"),
    "reshape": ("calls", "outputs"),
}

KernelWork = tuple[str, tuple[int, ...]]  # a kernel, and a count for each of its KERNEL_TERMS


def count_kernel_work(op: Op) -> KernelWork | None:
    """Return the kernel that runs `op` and a count for each of its `KERNEL_TERMS`, or None if no kernel models `op`.

    The result is (kernel name, counts), with the counts in the order of `KERNEL_TERMS[kernel]`.
    """
    outputs = prod(op.shape)
    if op.kind == CONV:
        return _count_conv_work(op, outputs)
    if op.kind == DEPTHWISE:
        return _count_depthwise_work(op, outputs)
    if op.kind in (HARD_SWISH, "LOGISTIC"):
        return op.kind.lower(), (outputs,)
    if op.kind in (ADD, RESHAPE, "SOFTMAX"):
        return op.kind.lower(), (1, outputs)
    if op.kind == MUL:
        return "mul", (1, outputs, outputs // op.shape[-1])
    if op.kind in (POOL, MAX_POOL):
        inputs = outputs * prod(op.kernel)
        taps = inputs // op.shape[-1]
        return ("average_pool", (1, inputs, outputs, taps)) if op.kind == POOL else ("max_pool", (inputs, taps))
    if op.kind == FULLY_CONNECTED:
        return "fully_connected", (1, op.macs, outputs)
    if op.kind == "MEAN":
        return "mean", (1, prod(op.input_shapes[0]), outputs)
    return ("pad", (1, outputs, op.shape[0])) if op.kind == "PAD" else None


def _count_conv_work(op: Op, outputs: int) -> KernelWork:
    """Return the kernel and the work counts of the convolution `op`, which has `outputs` output values.

    The kernel is `dense` for a 1x1 window with one output pixel, `pointwise` for any other 1x1 window, else `conv`.
    The result is (kernel name, counts), with one count per entry of `KERNEL_TERMS[kernel]`, in that order.
    """
    area = prod(op.kernel)
    pixels = outputs // op.shape[-1]
    depth = area * op.input_shapes[0][-1] // op.groups
    macs = outputs * depth
    vectors = outputs * -(-depth // 16)
    if area == 1 and pixels == 1:  # each weight is used once, so only this kernel is bound by flash bandwidth
        return "dense", (1, macs, outputs, outputs * (depth % 16))
    if area == 1:
        weights = op.shape[-1] * depth
        return "pointwise", (1, macs, outputs, weights, vectors, outputs * (depth % 16), weights * (pixels % 2))
    return "conv", (1, macs, outputs, pixels * depth, pixels * area, vectors, outputs * (depth % 4))


def _count_depthwise_work(op: Op, outputs: int) -> KernelWork:
    """Return the kernel and the work counts of the depthwise convolution `op`, which has `outputs` output values.

    The kernel is `depthwise_generic` if `op` is dilated or changes the channel count, else `depthwise_3x3` for a 3x3
    window, else `depthwise`.
    The result is (kernel name, counts), with one count per entry of `KERNEL_TERMS[kernel]`, in that order.
    """
    area = prod(op.kernel)
    pixels = outputs // op.shape[-1]
    if op.dilated or op.shape[-1] != op.input_shapes[0][-1]:
        return "depthwise_generic", (outputs * area,)
    if op.kernel == (3, 3):
        return "depthwise_3x3", (1, outputs, pixels)
    return "depthwise", (1, outputs * area, outputs, pixels * area)


class Evidence(Settings):
    """The measurements behind a target's latency model, and the model's error."""

    kind: Literal["silicon", "similar silicon", "emulator", "derived"]
    base: str | None = Field(default=None, exclude_if=not_)  # the target that a derived one has its errors from
    clock_mhz: Positive | None = Field(default=None, exclude_if=not_)  # at which the target's speed and power hold
    models: Annotated[int, Field(ge=0)] = 0  # the number that were timed on silicon
    mean_error: NonNegative | None = None  # relative, on models held out from the fit
    max_error: NonNegative | None = None
    checked: tuple[str, ...] = ()  # the calibrated kernels: those that took a measurable fraction of a timed model
    notes: tuple[str, ...] = ()  # caveats, as free text
    sources: tuple[str, ...] = ()

    def format_description(self) -> str:
        """Return the model count and the error as one clause, for tables and model cards."""
        if self.kind == "emulator":
            return "emulator only, error unknown"
        if self.kind == "derived":
            summary = f"derived from {self.base or 'another target'} and not timed itself"
        else:
            summary = f"{self.models} {'model' if self.models == 1 else 'models'} timed on {self.kind}"
        if self.mean_error is None:
            return f"{summary}, error unknown"
        worst = "" if self.max_error is None else f" (worst {self.max_error:.1%})"
        scope = f"on {self.base or 'that target'}" if self.kind == "derived" else "on held-out models"
        return f"{summary}, mean error {self.mean_error:.1%}{worst} {scope}"


class Npu(Settings):
    """An Arm Ethos-U configuration, with the names that Vela and its `Arm/vela.ini` use."""

    accelerator: Annotated[str, Field(pattern=r"^ethos-u\d+-\d+$")]
    system_config: Annotated[str, Field(pattern=r"^\w+$")]
    memory_mode: Annotated[str, Field(pattern=r"^\w+$")]
    clock_mhz: Positive
    factor: Positive = 1  # the measured latency divided by Vela's estimate


class Target(Settings):
    """The parameters that determine the cost of a graph on one board."""

    name: str
    board: str
    runtime: str
    clock_mhz: Positive | None = Field(default=None, exclude_if=not_)  # of the CPU; None if it is unknown
    npu: Npu | None = Field(default=None, exclude_if=not_)  # if set, `instructions` applies only to CPU fallbacks
    helium: bool = False  # Arm's vector extension, whose kernels need more scratch memory
    rounding: Literal["single", "double"] = "double"  # of the runtime's fixed-point requantisation
    sram_kib: Positive  # the largest contiguous block, because the arena is one array
    flash_kib: Positive
    runtime_sram_kib: NonNegative = 0  # the runtime's use of that block, excluding the arena
    runtime_flash_kib: NonNegative = 0
    power_mw: Positive  # during inference
    power_measured: bool = False
    evidence: Evidence
    instructions: dict[str, dict[str, NonNegative]]  # per unit of work, by kernel and term
    ns_per_instruction: Positive
    factors: dict[str, Positive] = Field(default_factory=dict)  # multiplies `ns_per_instruction`, by kernel

    @model_validator(mode="after")
    def _validate_kernels(self) -> Self:
        """Raise ValueError for an unknown kernel or term, or a kernel with no non-zero `instructions` coefficient."""
        for key, kernels in (("instructions", self.instructions), ("factors", self.factors)):
            for kernel in kernels:
                if kernel not in KERNEL_TERMS:
                    raise ValueError(f"{key}: unknown kernel {kernel!r}; {suggest_name(kernel, list(KERNEL_TERMS))}")
        for kernel, terms in KERNEL_TERMS.items():
            if not any(self.instructions.get(kernel, {}).values()):
                raise ValueError(f"instructions: {kernel} has no coefficient; copy its line from a built-in target")
            for term in self.instructions[kernel]:
                if term not in terms:
                    raise ValueError(f"instructions.{kernel}: unknown term {term!r}; {suggest_name(term, list(terms))}")
        return self

    @model_validator(mode="after")
    def _validate_clock(self) -> Self:
        """Raise ValueError if `clock_mhz` was edited in a complete target, where it would not change any cost."""
        if self.clock_mhz != self.evidence.clock_mhz:
            raise ValueError(
                f"clock_mhz is {self.clock_mhz}, but evidence.clock_mhz, at which the speed and the power hold, is "
                f"{self.evidence.clock_mhz}; to change the clock, write a target with the keys `base` and `clock_mhz`"
            )
        return self

    @property
    def uses_tflite_micro(self) -> bool:
        """Whether `runtime` is TFLite Micro, the only runtime whose memory planner the SRAM model reproduces."""
        return bool(re.search(r"lite\W?(rt)?\W?micro|tflm", self.runtime, re.IGNORECASE))

    def compute_coefficients_ms(self) -> dict[str, list[float]]:
        """Return, by kernel name, the milliseconds per unit of each term, in `KERNEL_TERMS[kernel]` order."""
        coefficients = {}
        for kernel, terms in KERNEL_TERMS.items():
            instruction_ms = self.ns_per_instruction * self.factors.get(kernel, 1) / 1e6
            coefficients[kernel] = [self.instructions[kernel].get(term, 0) * instruction_ms for term in terms]
        return coefficients


class _ClockOverride(Settings):
    """The `clock_mhz` of a derived target, which is validated before the base is scaled to it."""

    clock_mhz: Positive


def load_target(source: str | Path | Mapping[str, Any], *, relative_to: Path | None = None) -> Target:
    """Return the target that `source` describes.

    A target with the key `base`, another target's name or path, inherits every key that it omits. It does not inherit
    the claim that its speed or power was measured. Its `clock_mhz` scales the base's speed and power.

    Args:
        source: A built-in name, a YAML file, or the keys of such a file.
        relative_to: The directory at which a relative path starts. The default is the working directory.

    Raises:
        UserError: The target or its base is missing or invalid.
    """
    if isinstance(source, Mapping):
        return _parse_target(source, "target", relative_to, ())
    return _load_target_file(locate_settings("target", source, relative_to=relative_to), ())


def _load_target_file(path: Path, chain: tuple[Path, ...]) -> Target:
    """Return the target in the file `path`, by default named after it. `chain` holds the files that derive from it."""
    chain = extend_base_chain(chain, path)
    return _parse_target({"name": path.stem} | read_yaml(path), path, path.parent, chain)


def _parse_target(values: Mapping[str, Any], source: object, directory: Path | None, chain: tuple[Path, ...]) -> Target:
    """Return the target with `values`, whose `base`, if any, is relative to `directory`. Errors name `source`."""
    if "base" not in values:
        return validate_settings(Target, dict(values), source)
    overrides = dict(values)
    base_name = overrides.pop("base")
    if not isinstance(base_name, str | Path):
        raise UserError(f"{source}: base: expected a target's name or file, not {base_name!r}")
    try:
        base = _load_target_file(locate_settings("target", base_name, relative_to=directory), chain)
    except UserError as error:
        raise UserError(f"{source}: base: {error}") from error
    inherited = _inherit_values(base)
    if "clock_mhz" in overrides:
        clock_mhz = validate_settings(_ClockOverride, {"clock_mhz": overrides.pop("clock_mhz")}, source).clock_mhz
        inherited = merge_settings(inherited, _scale_to_clock(base, clock_mhz, source))
    return validate_settings(Target, merge_settings(inherited, overrides), source)


def _inherit_values(base: Target) -> dict[str, Any]:
    """Return the keys that a target inherits from `base`: its figures and errors, with no claim of a measurement."""
    measured_name = base.evidence.base or base.name  # the errors of a derived base are themselves inherited
    evidence = {"kind": "derived", "base": measured_name, "models": 0, "checked": (), "notes": ()}
    changes = {"name": f"{base.name}_derived", "board": f"derived from {base.name}", "power_measured": False}
    return merge_settings(base.model_dump(), changes | {"evidence": evidence})


def _scale_to_clock(base: Target, clock_mhz: float, source: object) -> dict[str, Any]:
    """Return the keys of `base` that change at `clock_mhz`, for equal cycle counts and equal energy per cycle.

    Raises:
        UserError: The clock of `base` is unknown. The message names `source`.
    """
    if base.clock_mhz is None:
        raise UserError(
            f"{source}: clock_mhz: the clock of its base {base.name} is unknown; "
            "calibrate that target again with --clock-mhz, or set `ns_per_instruction` instead"
        )
    ratio = clock_mhz / base.clock_mhz
    return {
        "board": f"derived from {base.name} ({clock_mhz:g} MHz)",
        "clock_mhz": clock_mhz,
        "npu": {"clock_mhz": base.npu.clock_mhz * ratio} if base.npu else None,
        "power_mw": base.power_mw * ratio,
        "evidence": {"clock_mhz": clock_mhz},
        "ns_per_instruction": base.ns_per_instruction / ratio,
    }
