"""Exporting one candidate of a run as a self-contained directory."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nas.cost.budget import Budget
from nas.cost.cost import Cost
from nas.cost.vela import compile_for_npu, get_vela_version
from nas.errors import UserError
from nas.export.camera_cost import apply_frame_size, describe_cost_gaps
from nas.export.check import (
    CHECK_FRAME_COUNT,
    ExportError,
    OutputCheck,
    check_model_files,
    check_resize,
    check_scores,
    draw_check_frames,
)
from nas.export.destination import read_exported_digests, write_export
from nas.export.firmware import DEFAULT_PREFIX, check_prefix, compute_firmware_arena_bytes, generate_firmware_sources
from nas.export.onnx import read_preprocessing, to_onnx
from nas.export.torch_module import generate_module_files
from nas.inference.onnx import OnnxModel
from nas.messages import Message
from nas.model.storage import load_network
from nas.report.card import FirmwareInfo, collect_deployment_messages, render_model_card
from nas.run.folder import Run
from nas.run.outputs import HeldOutLabels, Logits
from nas.run.pareto import pick_candidate
from nas.run.recommendation import with_budget_status
from nas.run.records import (
    INT8_ONNX_FILE,
    ONNX_FILE,
    SPLIT_FILE,
    TFLITE_FILE,
    VELA_FILE,
    Candidate,
    CountedCost,
    ExportManifest,
    Front,
)
from nas.scoring.scorer import Scorer
from nas.sensor import SIDE_RANGE, Sensor, get_delivered_sensor
from nas.settings import to_yaml, validate_settings
from nas.space.lowering import lower
from nas.task import ALARM, ANOMALY, find_task
from nas.temporal.capsule import Capsule
from nas.tflite.reader import parse_tflite
from nas.tflite.writer import to_tflite

Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class ExportResult:
    """What an export wrote, and what the user should know about it."""

    candidate: Candidate
    manifest: ExportManifest
    paths: list[Path]
    checks: list[OutputCheck]
    warnings: list[Message]
    directory: Path

    def __repr__(self) -> str:
        counts = f"{len(self.paths)} files, {len(self.warnings)} warnings"
        return f"ExportResult({str(self.directory)!r}, {counts}: {self.candidate})"

    def to_dataframe(self) -> pd.DataFrame:
        """Return a table with one row: the scores and costs of the exported network."""
        return pd.DataFrame([self.candidate.to_row()])


@dataclass(frozen=True)
class _ModelFiles:
    """The files of an export that hold the network, by relative path, with their cost, checks and warnings.

    `firmware` is None for a float-only network. `feature_count` is the number of radiomics features that it takes.
    """

    files: dict[str, bytes]
    resolution: int
    cost: Cost | CountedCost
    firmware: FirmwareInfo | None
    checks: list[OutputCheck]
    warnings: list[Message]
    feature_count: int = 0


def export(
    run: Path,
    *,
    pick: str = "best",
    out: Path,
    sensor: Size | None = None,
    min_sensitivity: float | None = None,
    stride: int | None = None,
    names: bool = False,
    prefix: str = DEFAULT_PREFIX,
) -> ExportResult:
    """Build the files of one candidate, verify them by running them, and only then write them.

    Args:
        run: The run directory, which is not changed.
        pick: `best`, `knee`, `cheapest` or a candidate's id.
        out: A new or empty directory, or an earlier export.
        sensor: The camera's width and height. The default is the budget's sensor, or the size of the data's frames.
        min_sensitivity: Sets another anomaly threshold. The metrics are recomputed from the run's stored logits.
        stride: Runs the network on every `stride`-th frame. The metrics are recomputed likewise.
        names: Whether the model card may name the data's files and columns.
        prefix: The start of the firmware's file names and symbols.

    Raises:
        UserError: An argument is invalid, the run is incomplete, or a file of the user's in `out` would be lost.
        ExportError: The files do not compute what the trained network does.
    """
    check_prefix(prefix)
    stored_run = Run(run)
    front = stored_run.read_front()
    candidate = pick_candidate(front, pick, source=stored_run.front_path)
    read_exported_digests(out)  # rejects another program's directory before any work is done
    weights_path = stored_run.weights(candidate.id)
    if not candidate.architecture:
        weights_path = weights_path.with_suffix(".onnx")
    if not weights_path.is_file():
        raise UserError(f"{weights_path}: no such file; copy the complete run directory")
    run_cost = candidate.cost
    front, candidate = apply_frame_size(front, candidate, sensor, weights_path)
    is_battery_stale = candidate.cost != run_cost and candidate.validation.battery
    can_rescore = stored_run.get_logits_path(candidate.id).is_file()
    if min_sensitivity is not None or stride is not None or (is_battery_stale and can_rescore):
        front, candidate = _change_operating_point(stored_run, front, candidate, min_sensitivity, stride)

    if candidate.architecture:
        model = _build_int8_files(weights_path, front, candidate, sensor, prefix)
    else:
        model = _read_float_only_files(weights_path, front, candidate, sensor)
    if isinstance(model.cost, Cost):
        candidate = with_budget_status(candidate.model_copy(update={"cost": model.cost}), front.budget)
    model.warnings.extend(describe_cost_gaps(front, candidate))
    manifest = ExportManifest(
        id=candidate.id,
        simulated=front.simulated,
        tasks=front.tasks,
        resolution=model.resolution,
        sensor_size=model.firmware.sensor.size if model.firmware else None,
        int8=candidate.architecture is not None,
        features=model.feature_count,
        operating=candidate.operating,
        requirements=candidate.requirements,
        digests=candidate.digests,
        provenance=front.provenance,
        cost=candidate.cost,
        budget=front.budget.model_copy(update={"capsule": Path(front.budget.capsule).name}),  # no local path
        **_read_training_settings(stored_run, stride),
    )
    files = dict(model.files)
    if split_path := stored_run.find_split_path():
        files[SPLIT_FILE] = split_path.read_bytes()
    files["README.md"] = render_model_card(
        front,
        candidate,
        manifest,
        model.firmware,
        checks=model.checks,
        check_frame_count=CHECK_FRAME_COUNT,
        warnings=model.warnings,
        has_split_record=bool(split_path),
        names=names,
    ).encode()
    paths = write_export(out, files, manifest)
    warnings = collect_deployment_messages(front, candidate)
    return ExportResult(candidate, manifest, paths, model.checks, [*warnings, *model.warnings], out)


def _change_operating_point(
    run: Run, front: Front, candidate: Candidate, min_sensitivity: float | None, stride: int | None
) -> tuple[Front, Candidate]:
    """Return copies of `front` and `candidate`, refitted and rescored from the logits that `run` has stored.

    `min_sensitivity` replaces the budget's, and `stride` the capsule's strides; None keeps the run's value. The front's
    `gain`, the score delta of a retraining, is dropped, as it was measured at the run's operating point.

    Raises:
        UserError: An option is invalid or does not apply to this network, or the stored logits are stale.
    """
    if min_sensitivity is not None and not find_task(front.tasks, ALARM):
        raise UserError("--min-sensitivity: this run has no anomaly task; omit the option")
    if min_sensitivity is not None and ANOMALY in candidate.validation.untested:
        raise UserError("--min-sensitivity: the validation studies lack an anomaly class, so no threshold can be set")
    if stride is not None and not candidate.validation.battery:
        raise UserError("--stride: this network has no transmit policy, so it runs on every frame; omit the option")
    budget = front.budget
    capsule = run.read_settings().capsule
    digests = candidate.digests
    labels = HeldOutLabels.read_file(run.labels_path)
    logits_path = run.get_logits_path(candidate.id)
    logits = Logits.read_file(logits_path)
    is_current = (
        digests
        and digests.weights == logits.weights_digest
        and digests.frames == logits.fingerprint == labels.fingerprint
    )
    if not is_current or not capsule:
        raise UserError(f"{logits_path}: these logits are from other weights or frames; repeat the run's command")
    if min_sensitivity is not None:
        budget = validate_settings(Budget, dict(budget) | {"min_sensitivity": min_sensitivity}, "--min-sensitivity")
    if stride is not None:
        capsule = validate_settings(Capsule, dict(capsule) | {"strides": [stride]}, "--stride")
    scorer = Scorer.from_budget(front.tasks, budget, ordered=front.data.ordered, capsule=capsule)
    return front.model_copy(update={"budget": budget, "gain": None}), logits.score_network(candidate, scorer, labels)


def _resolve_sensor(
    requested_size: Size | None, front: Front, resolution: int, channels: int
) -> tuple[Sensor, list[Message]]:
    """Return the sensor whose rows the firmware takes, and at most one warning about its size.

    It is the budget's sensor if `front` has one. Otherwise its (width, height) is `requested_size`, else the size of
    the data's frames, else `resolution` on each side; it is greyscale if `channels` is 1, and else RGB. The warning
    says that the size is unknown, is below `resolution`, or differs from the data's.

    Raises:
        UserError: `requested_size` differs from the budget's sensor or from the size that a resizing camera delivers,
            or a side is outside `SIDE_RANGE`.
    """
    if requested_size and front.budget.resize == "hardware":
        if requested_size != (resolution, resolution):
            raise UserError(
                f"--sensor: this run's budget has `resize: hardware`, so the camera delivers {resolution}x{resolution} "
                "frames; omit the option, or search with --from and a budget without that key"
            )
        requested_size = None
    if sensor := front.budget.sensor:
        if requested_size not in (None, sensor.size):
            raise UserError(
                f"--sensor: this run's scores and costs are for its budget's {sensor.format_description()} sensor; "
                "omit the option, or search with --from and a budget that names the other sensor"
            )
        return sensor, []
    data_size = front.data.sensor_size
    size = requested_size or front.budget.frame_size or data_size or (resolution, resolution)
    size_text = f"{size[0]}x{size[1]}"
    if any(side not in SIDE_RANGE for side in size):
        raise UserError(
            f"--sensor {size_text}: expected a width and a height of {SIDE_RANGE[0]} to {SIDE_RANGE[-1]} pixels"
        )
    warnings = []
    if not requested_size and not data_size:
        text = f"The run records no frame size, so the firmware takes {size_text}; set the camera's with --sensor."
        warnings.append(Message("sensor_size_unknown", text))
    elif size != data_size and min(size) < resolution:
        text = f"The {size_text} sensor has less detail than the {resolution} px input, so expect lower scores."
        warnings.append(Message("sensor_too_small", text))
    elif data_size and size != data_size:
        text = f"The firmware takes {size_text} frames, and the scores come from {data_size[0]}x{data_size[1]} frames."
        warnings.append(Message("sensor_size_differs", text))
    return Sensor(size=size, format="grey" if channels == 1 else "rgb"), warnings


def _build_int8_files(
    weights_path: Path, front: Front, candidate: Candidate, sensor_size: Size | None, prefix: str
) -> _ModelFiles:
    """Build and verify, in memory, the model files and firmware of `candidate` from the weights at `weights_path`.

    `sensor_size` is the requested (width, height), or None for the run's. `prefix` starts the firmware's names. For an
    NPU target, Vela's output is included and the cost is recomputed, with a warning if it has changed.

    Raises:
        UserError: The weights are unreadable or not finite, or `sensor_size` is invalid.
        ExportError: A model file or the firmware's resize fails verification.
    """
    assert candidate.architecture
    tasks = front.tasks
    target = front.budget.target
    graph = lower(candidate.architecture, tasks)
    sensor, warnings = _resolve_sensor(sensor_size, front, graph.resolution, graph.channels)
    framing = front.budget.framing
    framing.check_frame_size(sensor.size, "--sensor")
    network = load_network(weights_path, graph)
    if not all(tensor.isfinite().all() for tensor in network.state_dict().values()):
        raise UserError(f"{weights_path}: some weights are NaN or infinite; copy the run directory again")
    quantised_model = network.to_quantised_model()
    custom_sensor = None if sensor == Sensor(size=sensor.size) else sensor
    float_network = network.to_float_network()
    build_onnx = partial(to_onnx, tasks=tasks, simulated=front.simulated, sensor=custom_sensor, framing=framing)
    tflite = to_tflite(quantised_model, target.rounding)
    files = {
        "architecture.yaml": to_yaml(candidate.architecture).encode(),
        "model.safetensors": weights_path.read_bytes(),
        ONNX_FILE: build_onnx(float_network.to_quantised_model()),
        INT8_ONNX_FILE: build_onnx(quantised_model, quantised=True),
        TFLITE_FILE: tflite,
    }
    files |= generate_module_files(float_network, tasks, read_preprocessing(files[ONNX_FILE]))
    checks = check_model_files(network, files)
    warnings += check_scores(candidate.test)
    check_resize(sensor, graph.resolution, framing)
    cost = candidate.cost
    if target.npu:
        files[VELA_FILE] = compile_for_npu(target.npu, tflite).file.content
        cost = front.budget.estimate_deployed_cost(graph, tasks, file=parse_tflite(tflite))
        if cost != candidate.cost:
            text = f"Vela {get_vela_version()} compiles it differently than in the run. These costs are the new file's."
            warnings.append(Message("vela_cost_changed", text))
    sources = generate_firmware_sources(
        tflite,
        graph,
        tasks,
        candidate.operating,
        sensor=sensor,
        target=target,
        framing=framing,
        prefix=prefix,
        simulated=front.simulated,
    )
    files |= {f"firmware/{name}": text.encode() for name, text in sources.items()}
    delivered_sensor = get_delivered_sensor(sensor, graph.resolution, framing)
    firmware = FirmwareInfo(delivered_sensor, prefix, compute_firmware_arena_bytes(tflite, graph, target))
    return _ModelFiles(files, graph.resolution, cost, firmware, checks, warnings)


def _read_float_only_files(path: Path, front: Front, candidate: Candidate, sensor_size: Size | None) -> _ModelFiles:
    """Return the ONNX file at `path` as the only model file of `candidate`, after running it on two test frames.

    The result has no firmware, and a warning that says so.

    Raises:
        UserError: `sensor_size` is not None, the file cannot be loaded, or its outputs do not match `front.tasks`.
        ExportError: An output is not finite.
    """
    if sensor_size:
        raise UserError(f"{path.stem}: this recipe has no int8 form and so no firmware; omit --sensor")
    content = path.read_bytes()
    try:
        model = OnnxModel(content)
    except UserError as error:
        raise UserError(f"{path}: ONNX Runtime cannot load it; copy the run directory again") from error
    logits = model.run(draw_check_frames(2, model.resolution), np.zeros((2, model.feature_count)))
    if [task_logits.shape[1] for task_logits in logits] != [len(task.classes) for task in front.tasks]:
        raise UserError(f"{path}: its outputs are not this run's tasks; copy the run directory again")
    if not np.isfinite(np.hstack(logits)).all():
        raise ExportError(f"{ONNX_FILE} has outputs that are NaN or infinite")
    warnings = [Message("float_only", "This recipe has no int8 form and no firmware.")]
    return _ModelFiles({ONNX_FILE: content}, model.resolution, candidate.cost, None, [], warnings, model.feature_count)


def _read_training_settings(run: Run, stride: int | None) -> dict[str, Any]:
    """Return the manifest fields that `nas train` fine-tunes with: the capsule, augmentation, loss and anomalies.

    `stride`, unless it is None, replaces the capsule's strides. The result is empty if `run` has no settings file.
    """
    if not run.settings_path.is_file():
        return {}
    settings = run.read_settings()
    capsule = settings.capsule
    if capsule and stride:
        capsule = capsule.model_copy(update={"strides": (stride,)})
    training = settings.training
    return {
        "capsule": capsule,
        "augment": training.augment,
        "transforms": training.transforms,
        "loss": training.loss,
        "anomalies": settings.anomalies,
    }
