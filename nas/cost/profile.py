"""Estimates the cost of one architecture, `.tflite` file or ONNX file, and checks it against a budget."""

from collections.abc import Iterator, Sequence
from operator import not_
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from nas.cost.budget import Budget
from nas.cost.cost import Cost, CostRecord, LayerCost, estimate_cost, estimate_layer_costs
from nas.cost.target import Evidence
from nas.errors import UserError
from nas.messages import Message, WarningRecord
from nas.settings import validate_settings
from nas.space.architecture import Architecture, load_architecture
from nas.space.graph import Graph
from nas.space.lowering import lower
from nas.task import PAPER_TASKS, Task

if TYPE_CHECKING:
    from nas.tflite.reader import TfliteFile

_EXPORTED_MODEL = "model.tflite"
_UNSUPPORTED_SUFFIXES = (".pt", ".pth", ".safetensors", ".h5", ".keras", ".pb")
_LIMIT_NOUNS = {"latency_ms": "latency", "sram_kib": "SRAM", "energy_uj": "energy"}


class LimitCheck(CostRecord):
    """A network against one limit.

    Attributes:
        value: The predicted cost.
        checked_value: The value that is compared with `limit`. A latency includes the target's mean error.
        limit: The limit.
        is_satisfied: Whether the limit holds, or None if unsupported operators leave that undecided.
        is_unverified: Whether the cost model is too inexact to confirm that the limit holds.
    """

    value: float
    checked_value: float
    limit: float
    is_satisfied: Annotated[bool | None, Field(alias="holds")]
    is_unverified: Annotated[bool, Field(alias="unverified", exclude_if=not_)] = False


class Profile(WarningRecord):
    """The result of `nas profile`."""

    model: str
    target: str
    evidence: Evidence
    cost: Cost
    limits: dict[str, LimitCheck]
    fits: bool  # every limit is satisfied, with no unsupported operator
    layers: tuple[LayerCost, ...]


def profile(
    model: str | Path, budget: Budget, *, tasks: Sequence[Task] | None = None, resolution: int | None = None
) -> Profile:
    """Return the cost of a network on a budget's target, in total and per layer, and whether it is within the limits.

    Args:
        model: A built-in architecture's name, an architecture YAML file, an int8 `.tflite` file, an ONNX file, or a
            directory with a `model.tflite`. `nas.run.costs.profile_export` also reads an export's camera and tasks.
        budget: The target, the limits and the camera.
        tasks: The classifier heads. The default for an architecture is the paper's organ and anomaly tasks.
        resolution: An input size that overrides an architecture's, or sets an ONNX file's if that is dynamic.

    Raises:
        UserError: `model` cannot be read, or is incompatible with `resolution` or with the budget's sensor.
    """
    path = Path(model).expanduser()
    if path.suffix.lower() == ".onnx":
        return _profile_onnx(path, budget, tasks or (), resolution)
    file = _read_model_file(path, budget)
    if file and resolution:
        raise UserError(f"{model}: a .tflite file's resolution is fixed; omit --resolution")
    if tasks is None:
        tasks = () if file else PAPER_TASKS
    graph = file.graph if file else _lower_architecture(model, tasks, resolution, budget)
    return profile_graph(str(model), graph, budget, tasks, file=file)


def profile_graph(
    name: str,
    graph: Graph,
    budget: Budget,
    tasks: Sequence[Task],
    *,
    file: TfliteFile | None = None,
    stored_cost: Cost | None = None,
    battery_hours: float | None = None,
) -> Profile:
    """Return the profile, under `budget`, of the firmware that runs `graph` for `tasks`.

    `name` identifies the model in the result and in errors. `file`, its `.tflite` file, gives exact sizes.
    `stored_cost`, a total that a run or an export recorded under this budget, replaces the computed one.
    `battery_hours` is the result of a replay at that cost; without it, `min_battery_hours` is unverified.

    Raises:
        UserError: The budget's sensor cannot produce the input of `graph`, or Vela cannot compile it.
    """
    if budget.sensor and graph.input_shape != (graph.resolution, graph.resolution, budget.channels):
        raise UserError(
            f"{name}: its input is {'x'.join(map(str, graph.input_shape))}, which the resize cannot produce from the "
            f"budget's {budget.sensor.format_description()} sensor; pass a budget without `sensor`"
        )
    network_cost = estimate_cost(graph, budget.target, file=file)
    cost = stored_cost or budget.add_firmware_cost(network_cost, graph, tasks)
    limits = _check_limits(cost, budget)
    battery_warnings: list[Message] = []
    if budget.min_battery_hours and (energy_check := limits.get("energy_uj")) and energy_check.is_satisfied:
        limits["energy_uj"], battery_warnings = _check_battery(energy_check, budget.min_battery_hours, battery_hours)
    layers = tuple(estimate_layer_costs(graph, budget.target, file=file))
    return Profile(
        model=name,
        target=budget.target.name,
        evidence=budget.target.evidence,
        cost=cost,
        limits=limits,
        fits=all(limit.is_satisfied for limit in limits.values()),
        warnings=(
            *_explain_npu(file, budget, layers),
            *_explain_cost(cost, network_cost, budget, graph, tasks),
            *describe_unverified_limits(cost, budget),
            *battery_warnings,
        ),
        layers=layers,
    )


def describe_unverified_limits(cost: Cost, budget: Budget) -> list[Message]:
    """Return a warning for each limit of `budget` that `cost` satisfies but the cost model cannot confirm.

    Its subject is the `Cost` field. There are none if `cost` has unsupported operators, which have their own warning.
    """
    if cost.unsupported_ops:
        return []
    nouns = _LIMIT_NOUNS if budget.max_energy_uj else _LIMIT_NOUNS | {"energy_uj": "battery life"}
    return [
        Message("limit_unverified", f"The {nouns[key]} limit is unverified: {reason}.", subject=key)
        for key, reason in budget.get_unverified_limits(cost).items()
    ]


def _profile_onnx(path: Path, budget: Budget, tasks: Sequence[Task], resolution: int | None) -> Profile:
    """Return the estimated profile of the ONNX file at `path` after conversion to int8. See `profile`."""
    from nas.cost.onnx_graph import read_onnx_graph  # imports ONNX Runtime, which other models do not need

    graph = read_onnx_graph(path, resolution=resolution, for_npu=bool(budget.target.npu))
    result = profile_graph(str(path), graph, budget, tasks)
    warning = Message(
        "estimated_from_onnx",
        "Latency, SRAM, flash and energy are estimates for this model after conversion to int8. "
        "For a converter's actual result, profile its .tflite file.",
    )
    cost = result.cost.model_copy(update={"is_estimate": True})
    return result.model_copy(update={"cost": cost, "warnings": (warning, *result.warnings)})


def _read_model_file(path: Path, budget: Budget) -> TfliteFile | None:
    """Read the `.tflite` file or the export directory at `path`. Return None if `path` is neither.

    For an NPU `budget`, a compiled file is replaced by its source file if that is in the same directory. Raises
    UserError for another model format, such as a torch checkpoint, or for an invalid file.
    """
    if path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise UserError(f"{path}: cannot cost {path.suffix} files; pass an int8 .tflite, ONNX or architecture file")
    if (path / _EXPORTED_MODEL).is_file():
        path = path / _EXPORTED_MODEL
    if path.suffix.lower() not in (".tflite", ".lite"):
        return None
    from nas.cost.vela import read_source_tflite  # imports numpy, which an architecture does not need

    return read_source_tflite(path, budget.target.npu)


def _lower_architecture(name: str | Path, tasks: Sequence[Task], resolution: int | None, budget: Budget) -> Graph:
    """Load the architecture `name` and return its graph for `tasks`. Raise `UserError` if it is invalid.

    `resolution`, unless None, overrides the architecture's. A sensor in `budget` sets the input's channel count.
    """
    architecture = load_architecture(name)
    if budget.sensor:
        architecture = architecture.model_copy(update={"channels": budget.channels})
    if resolution is not None:
        values = architecture.model_dump() | {"resolution": resolution}
        architecture = validate_settings(Architecture, values, "--resolution")
    return lower(architecture, tasks)


def _check_limits(cost: Cost, budget: Budget) -> dict[str, LimitCheck]:
    """Compare `cost` with each limit of `budget`, by field. With unsupported ops, a value within it is undecided."""
    violations = budget.get_violations(cost)
    unverified = budget.get_unverified_limits(cost)
    status_if_within = None if cost.unsupported_ops else True
    return {
        key: LimitCheck(
            value=getattr(cost, key),
            checked_value=budget.get_checked_value(cost, key),
            limit=limit,
            is_satisfied=False if key in violations else status_if_within,
            is_unverified=key in unverified,
        )
        for key, limit in budget.get_limits().items()
    }


def _check_battery(check: LimitCheck, min_hours: float, hours: float | None) -> tuple[LimitCheck, list[Message]]:
    """Return the satisfied energy `check`, revised for whether a replay's `hours` reach `min_hours`, and any warning.

    The energy limit alone is only a necessary condition. `hours` is None if there is no replay.
    """
    if hours is None:
        text = "min_battery_hours is unverified: it also depends on the frames that are sent, which a run measures."
        return check.model_copy(update={"is_unverified": True}), [Message("battery_unverified", text)]
    if hours >= min_hours:
        return check, []
    text = f"The battery lasted {hours:.1f} hours on the test studies, and min_battery_hours is {min_hours:g}."
    changes = {"is_satisfied": False, "is_unverified": False}
    return check.model_copy(update=changes), [Message("battery_limit_missed", text)]


def _explain_npu(file: TfliteFile | None, budget: Budget, layers: Sequence[LayerCost]) -> Iterator[Message]:
    """Yield the NPU messages: that `file` is compiled and has no latency, or which `layers` fall back to the CPU.

    If `file` is None, one more says that the weights are random. A CPU target gets none, unless `file` is compiled.
    """
    if file and file.is_compiled:
        yield Message(
            "compiled_without_source",
            "Vela compiled this file, so it has no cycle counts. For its latency, profile the source file, or keep "
            "both in one directory as NAME.tflite and NAME_vela.tflite, and select the target it was compiled for.",
        )
    elif budget.target.npu:
        if kinds := sorted({layer.kind for layer in layers if layer.is_cpu_fallback}):
            yield Message("cpu_fallback", f"These ops fall back to the CPU: {', '.join(kinds)}.")
        else:
            yield Message("all_ops_on_npu", "Every op runs on the NPU.")
        if not file:
            yield Message("untrained_weights", "Vela compresses trained weights slightly more than these random ones.")


def _explain_cost(
    cost: Cost, network_cost: Cost, budget: Budget, graph: Graph, tasks: Sequence[Task]
) -> Iterator[Message]:
    """Yield messages on what `cost` omits (unsupported ops) and includes (heads, resize, decoder and runtime).

    `network_cost` is the cost of `graph` without the firmware. The target's caveats follow last.
    """
    if cost.unsupported_ops:
        yield Message(
            "unsupported_ops",
            f"No cost model for {', '.join(cost.unsupported_ops)}: every value is a lower bound, "
            "because the latency, MACs, weights, code and scratch memory of those ops are unknown.",
        )
    if graph.tasks and tasks:
        heads = ", ".join(f"{task.name} ({len(task.classes)} classes)" for task in tasks)
        yield Message("heads_included", "The cost includes one head per task.", heads)
    resized_cost = budget.add_firmware_cost(network_cost, graph, ())
    camera = budget.get_camera(graph)
    if budget.resize == "hardware":
        yield Message("hardware_resize", "The camera delivers the network's input size (`resize: hardware`).")
    elif not camera:
        text = "The resize is not included, because the camera is unknown. Pass --sensor WxH to include it."
        yield Message("resize_not_included", text)
    else:
        yield Message(
            "resize_included",
            f"The resize from {camera.format_description()} is included: {cost.resize_ms:,.2f} ms, "
            f"{resized_cost.sram_kib - network_cost.sram_kib:.1f} KiB of SRAM "
            f"and {resized_cost.flash_kib - network_cost.flash_kib:.1f} KiB of flash.",
        )
    decoded_cost = budget.add_firmware_cost(network_cost, graph, tasks)
    if decoded_cost.sram_kib > resized_cost.sram_kib:
        yield Message(
            "decoder_included",
            f"The organ decoder is included: {decoded_cost.sram_kib - resized_cost.sram_kib:.0f} KiB of SRAM "
            f"and {decoded_cost.flash_kib - resized_cost.flash_kib:.0f} KiB of flash.",
        )
    runtime_kib = budget.target.runtime_flash_kib
    yield Message(
        "runtime_included",
        f"Flash includes {runtime_kib:g} KiB for the runtime. "
        f"The model file is {network_cost.flash_kib - runtime_kib:,.1f} KiB.",
    )
    for text in budget.target.evidence.notes:
        yield Message("target_note", text)
