"""Costs stored results again, with no training: an export for `nas profile`, and a run's front for other targets."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nas.cost.budget import Budget
from nas.cost.cost import Cost
from nas.cost.profile import Profile, profile, profile_graph
from nas.cost.target import Target
from nas.run.records import TFLITE_FILE, Candidate, ExportManifest, Front, read_export_manifest
from nas.space.architecture import load_architecture
from nas.space.lowering import lower

_ARCHITECTURE_FILE = "architecture.yaml"
_CAMERA_KEYS = ("sensor", "frame_size", "resize", "fit", "roi")  # of a budget


class TargetCost(NamedTuple):
    """The `cost` of one `candidate` under a `budget` that has the run's limits and another target."""

    candidate: Candidate
    budget: Budget
    cost: Cost

    @property
    def misses_battery_limit(self) -> bool:
        """Whether the candidate's validation replay, with the same policy at `cost`, misses `min_battery_hours`."""
        replay = self.candidate.validation.battery
        run_energy_uj = self.candidate.cost.energy_uj
        if not (replay and run_energy_uj and self.budget.min_battery_hours):
            return False
        run_energy_j = replay.policy.energy_per_study_j
        energy_j = run_energy_j + replay.inference_per_study_j * (self.cost.energy_uj / run_energy_uj - 1)
        return replay.policy.battery_hours * run_energy_j < self.budget.min_battery_hours * energy_j


def find_export_manifest(path: Path, directory: Path) -> ExportManifest | None:
    """Return the manifest of the export `directory`, if it is int8 and `path` is that directory or one of its files."""
    manifest = read_export_manifest(directory)
    is_exported = path == directory or path.name in manifest.files
    return manifest if is_exported and manifest.int8 else None


def with_export_camera(budget: Budget, manifest: ExportManifest) -> Budget:
    """Return `budget` with the camera and the framing of the export `manifest`, for the keys that it does not set."""
    keys = set(_CAMERA_KEYS) - budget.model_fields_set
    if budget.sensor or budget.frame_size:
        keys -= {"sensor", "frame_size"}
    return budget.model_copy(update={key: getattr(manifest.budget, key) for key in keys})


def profile_export(path: str | Path, budget: Budget | None = None) -> Profile:
    """Return the profile of an export's firmware. Under the export's own budget, it has the model card's costs.

    Args:
        path: The export directory, or one of its model files.
        budget: The target, the limits and the camera. The default is the export's.

    Raises:
        UserError: `path` is not part of an export, or a file is damaged.
    """
    model_path = Path(path).expanduser()
    directory = model_path if model_path.is_dir() else model_path.parent
    manifest = read_export_manifest(directory)
    budget = budget or manifest.budget
    architecture_path = directory / _ARCHITECTURE_FILE
    if model_path.suffix == ".onnx" or not architecture_path.is_file():
        return profile(path, budget, tasks=manifest.tasks)
    file = None
    if budget.target.npu:  # Vela's result depends on the weights
        from nas.tflite.reader import read_tflite

        file = read_tflite(directory / TFLITE_FILE)
    graph = lower(load_architecture(architecture_path), manifest.tasks)
    stored_cost = manifest.cost if budget == manifest.budget and isinstance(manifest.cost, Cost) else None
    test_values = {requirement.name: requirement.test for requirement in manifest.requirements}
    battery_hours = test_values.get("min_battery_hours") if stored_cost else None
    return profile_graph(
        str(path), graph, budget, manifest.tasks, file=file, stored_cost=stored_cost, battery_hours=battery_hours
    )


def estimate_target_costs(front: Front, targets: Sequence[Target]) -> list[TargetCost]:
    """Return the cost of each int8 network on the Pareto front of `front`, on each of `targets`.

    The rows are ordered by network, and then by target. The run's own target keeps its stored costs. For another NPU,
    Vela compiles random weights.

    Raises:
        UserError: Vela is missing, or cannot compile a network.
    """
    budgets = [front.budget.with_target(target) for target in targets]
    rows = []
    for candidate in front.front or front.finalists:
        if not candidate.architecture or not isinstance(candidate.cost, Cost):
            continue
        graph = lower(candidate.architecture, front.tasks)
        for budget in budgets:
            cost = candidate.cost if budget is front.budget else budget.estimate_deployed_cost(graph, front.tasks)
            rows.append(TargetCost(candidate, budget, cost))
    return rows
