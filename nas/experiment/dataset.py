"""The data of a run: read under the split that it inherits, sampled, divided into folds and checked."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from nas.cost.budget import Budget
from nas.data.digests import convert_to_rgb_digests
from nas.data.frames import FINGERPRINT_DIGEST_COLUMN, Frames
from nas.data.leakage import assign_unseen_folds, drop_held_out_duplicates, find_deferred_duplicates
from nas.data.load import load_frames, read_specified_training
from nas.data.patient_keys import KEY_FILE, write_run_keys
from nas.data.pixels import attach_sensor, inspect_images
from nas.data.split_record import SplitRecord
from nas.data.splits import NO_FOLD
from nas.data.verification import Verification
from nas.errors import UserError
from nas.experiment.budget import resolve_budget
from nas.experiment.config import BUILT_IN_WEIGHTS, RunConfig, SearchConfig, TrainConfig, read_stored_settings
from nas.experiment.framing import resolve_fit
from nas.files import PRIVATE_DIRECTORY, write_atomic
from nas.messages import Message
from nas.progress import Progress
from nas.run.folder import Run
from nas.run.records import SPLIT_FILE, DataSummary, RunSettings, read_export_manifest
from nas.scoring.scorer import Scorer
from nas.temporal.capsule import Capsule


class Fold(NamedTuple):
    """A `train` sample, and the `validation` frames of other studies that score a network trained on it."""

    train: Frames
    validation: Frames


@dataclass(frozen=True)
class Dataset:
    """The frames that a run trains, validates and tests on.

    Attributes:
        frames: The frames of all splits.
        fold: Fold 0, which the exported networks are trained and validated on.
        fold_indices: The fold that holds out each of `frames`, or `NO_FOLD`.
        test: The test split.
        max_resolution: The shortest side of any frame, or of the sensor's output or the `roi` if that is less.
        summary: The sizes of the splits.
        budget: The budget, without local paths, and with the frame size and the capsule's limits.
        scorer: The scorer for these tasks and this budget.
        anomalies: The findings that the user chose to count as anomalies.
        development: A sample of the training and validation splits, if the exported network is trained on both.
    """

    frames: Frames
    fold: Fold
    fold_indices: np.ndarray
    test: Frames
    max_resolution: int
    summary: DataSummary
    budget: Budget
    scorer: Scorer
    anomalies: tuple[str, ...]
    development: Frames | None = None

    @classmethod
    def from_frames(
        cls,
        config: RunConfig,
        frames: Frames,
        train: Frames,
        budget: Budget,
        fold_count: int,
        progress: Progress,
        *,
        capsule: Capsule | None = None,
        trained_mask: np.ndarray | None = None,
        has_module_weights: bool = False,
    ) -> Self:
        """Return the data set, after checking every image that will be read, so that errors precede any training.

        Args:
            config: The user's options.
            frames: The frames of all splits.
            train: The sample of the training split. Near-duplicates of held-out frames are dropped from it.
            budget: The run's budget.
            fold_count: The number of validation folds.
            progress: Receives the progress of the checks.
            capsule: The capsule model, if it is not to be loaded from the budget's reference.
            trained_mask: A boolean per row of `frames`: whether the initial weights trained on it. No fold holds those
                out. None if they trained on none.
            has_module_weights: Whether the initial weights are from `model.py`, whose training data is unknown.

        Raises:
            UserError: An image is unreadable, or there are too few patients for `fold_count`.
        """
        scorer = Scorer.from_budget(frames.tasks, budget, ordered=frames.ordered, capsule=capsule)
        fold_indices = assign_unseen_folds(frames, fold_count, trained_mask)
        validation = frames.split("val")
        test = frames.split("test")
        used_frames = [train, validation, test]
        unsampled_mask = (fold_indices > 0) & ~frames.table["path"].isin(train.table["path"]).to_numpy()
        if unsampled_mask.any():
            used_frames.append(frames.take(unsampled_mask))
        image_sizes = inspect_images(*used_frames, progress=progress)
        train, warnings = drop_held_out_duplicates(frames, train, progress)
        frames = frames.add_warnings(*warnings)
        sources = tuple(Path(path).name for path in config.data)
        summary = DataSummary.from_frames(frames, sources=sources, sensor_size=image_sizes.common_size)
        verification = _verify_inherited_weights(config, frames, budget)
        if has_module_weights:
            verification = (verification or Verification()).model_copy(update={"reason": "external_weights"})
        summary = summary.model_copy(update={"verification": verification})
        stored = read_stored_settings(config)
        budget = resolve_budget(
            budget,
            stored.budget if stored else None,
            frame_size=summary.sensor_size,
            capsule=scorer.capsule,
            tasks=frames.tasks,
        )
        budget = resolve_fit(budget, config, frames, train)
        frames = replace(frames, framing=budget.framing)
        train = replace(train, framing=budget.framing)
        budget = budget.model_copy(update={"capsule": Path(budget.capsule).name})  # a run names no local path
        max_resolution = min(image_sizes.min_side, budget.framing.get_max_resolution(budget.sensor))
        fold = Fold(train, replace(validation, framing=budget.framing))
        test = replace(test, framing=budget.framing)
        anomalies = config.options.anomalies
        return cls(frames, fold, fold_indices, test, max_resolution, summary, budget, scorer, anomalies)

    def add_development_sample(self, validation: Frames) -> Self:
        """Return a copy whose `development` is the training sample plus the `validation` frames.

        Validation frames that have a near-duplicate in the test split are omitted.
        """
        added_paths = validation.table["path"]
        added_paths = added_paths[~find_deferred_duplicates(self.frames, added_paths, self.test.table["path"])]
        table = self.frames.table
        mask = table["path"].isin(pd.concat([self.fold.train.table["path"], added_paths])) & (table["split"] != "test")
        return replace(self, development=self.frames.take(mask.to_numpy()))

    def build_resolution_limit_warning(self, consequence: str) -> Message:
        """Return a warning that says what sets `max_resolution`, followed by its `consequence`. It is not reported."""
        cause = "The smallest frame is"
        if self.budget.framing.get_max_resolution(self.budget.sensor) == self.max_resolution:
            cause = "The region of interest is" if self.budget.roi else "The sensor gives"
        return Message("resolution_limited", f"{cause} {self.max_resolution} px, so {consequence}.")

    def list_warnings(self) -> list[Message]:
        """Return the warnings from reading the data, any verification, and one for each task that cannot be tested."""
        warnings = list(self.frames.warnings)
        if verification := self.summary.verification:
            warnings.append(verification.describe_status())
        for task, class_counts in self.summary.splits["test"].tasks.items():
            if np.count_nonzero([*class_counts.values()]) < 2:
                text = f"The test studies hold under two {task} classes."
                warnings.append(Message("test_classes_missing", text, subject=task))
        return warnings

    def get_validation_frames(self) -> tuple[Frames, np.ndarray]:
        """Return the frames that some fold holds out for validation, and the fold index of each.

        The indices are integers of shape (frames,), in the order of those frames; 0 is the validation split.
        """
        mask = self.fold_indices != NO_FOLD
        return self.frames.take(mask), self.fold_indices[mask]

    def create_settings(self, **fields: Any) -> RunSettings:
        """Return the settings of a run on this data, with the other `fields` of `RunSettings`."""
        return RunSettings(
            budget=self.budget,
            capsule=self.scorer.capsule,
            tasks=self.frames.tasks,
            anomalies=self.anomalies,
            simulated=self.frames.simulated,
            fingerprint=self.frames.compute_fingerprint(),
            data=self.summary,
            folds=int(self.fold_indices.max()) + 1,
            **fields,
        )


def read_base_split(config: RunConfig, budget: Budget) -> SplitRecord | None:
    """Return the split that the run of `config` inherits from its `--from` run or base export, if there is one.

    For an export that records no split, it is the one that the data specifies when read for the sensor of `budget`.

    A run that has already stored its settings returns its own copy of that split.
    """
    path: Path | None = None
    if config.run.settings_path.exists():
        path = config.run.base_split_path
    elif isinstance(config, SearchConfig) and config.source:
        path = Run(Path(config.source)).find_split_path()
    elif isinstance(config, TrainConfig) and config.export_directory:
        if SPLIT_FILE not in read_export_manifest(config.export_directory).files:
            return read_specified_training(config.paths, config.options.with_sensor(budget.sensor))
        path = config.export_directory / SPLIT_FILE
    return SplitRecord.from_file(path) if path and path.exists() else None


def write_base_split(config: RunConfig, budget: Budget) -> None:
    """Store in the new run of `config` the split that it inherits under `budget`, if any, with its keys."""
    config.run.base_split_path.unlink(missing_ok=True)
    if base_split := read_base_split(config, budget):
        write_run_keys(config.run.path, base_split.keys)
        write_atomic(config.run.base_split_path, base_split.to_bytes())


def _verify_inherited_weights(config: RunConfig, frames: Frames, budget: Budget) -> Verification | None:
    """Return whether the weights that the run of `config` starts from have not seen the held-out `frames`.

    It is None if the run inherits no weights from another run or export.
    """
    record = read_base_split(config, budget)
    if record is None or (isinstance(config, TrainConfig) and (config.weights or "").lower() in BUILT_IN_WEIGHTS):
        return None
    if not (record.is_complete or record.has_held_out_images):  # it is the data's own split, so a match means nothing
        return Verification(reason="inherited")
    return record.verify_held_out(frames, (frames.table["split"] != "train").to_numpy())


def write_split_record(config: RunConfig, dataset: Dataset) -> None:
    """Write the split record of the run of `config`, merged with any earlier one and the inherited one, and its keys.

    If `dataset` has a development sample, the whole validation split is recorded as trained on too. If the inherited
    weights could not be verified, the record is marked as incomplete, which every later record inherits.
    """
    run = config.run
    train = dataset.development or dataset.fold.train
    record = SplitRecord.from_run(dataset.frames, train, with_validation=bool(dataset.development))
    for path in (run.find_split_path(), run.base_split_path):
        if path and path.exists():
            record |= SplitRecord.from_file(path)
    verification = dataset.summary.verification
    # Missing ids are a property of the data, which a later check detects again.
    is_complete = verification is None or verification.reason in (None, "no_patient_ids")
    write_run_keys(run.path, record.keys)
    write_atomic(run.split_path, replace(record, is_complete=is_complete).to_bytes())


def read_frames(config: RunConfig, progress: Progress, budget: Budget) -> Frames:
    """Return the frames of `config.data` under the inherited split, as the sensor of `budget` would capture them.

    Raises:
        UserError: The data is invalid, or the run is resumed without the key by which it matched inherited patients.
    """
    options = config.options.with_sensor(budget.sensor)
    record = read_base_split(config, budget)
    frames = load_frames(config.paths, options, previous_split=record, progress=progress)
    if config.run.settings_path.exists():
        stored = config.run.read_settings()
        if record and _needs_missing_key(record, frames, stored):
            raise UserError(
                f"{config.run.path}: its split depends on patient ids whose key is not on this machine; "
                f"copy its {PRIVATE_DIRECTORY}/{KEY_FILE} too, or set NAS_PATIENT_KEY to that file"
            )
        frames = _keep_stored_fingerprint(frames, stored)
    elif isinstance(config, SearchConfig) and config.source:
        source_settings = Run(Path(config.source)).read_settings()
        if not source_settings.provenance:  # an earlier release wrote it
            frames = _keep_stored_fingerprint(frames, source_settings)
    return attach_sensor(frames, budget.sensor, budget.framing)


def _needs_missing_key(record: SplitRecord, frames: Frames, stored: RunSettings) -> bool:
    """Return whether the `stored` run matched ids in `record` that `frames` now match by neither key nor image."""
    if not (record.lacks_key and stored.data.verification and stored.data.verification.matched_patients):
        return False
    return record.verify_held_out(frames, (frames.table["split"] != "train").to_numpy()).reason == "key_missing"


def _keep_stored_fingerprint(frames: Frames, stored: RunSettings) -> Frames:
    """Return `frames`, with the `stored` fingerprint if an earlier release computed it from their RGB video digests."""
    if frames.has_file_digests or replace(frames, tasks=stored.tasks).compute_fingerprint() == stored.fingerprint:
        return frames
    digests = convert_to_rgb_digests(frames.table["path"], frames.table["digest"].to_numpy())
    converted = replace(frames, table=frames.table.assign(**{FINGERPRINT_DIGEST_COLUMN: digests}))
    return converted if replace(converted, tasks=stored.tasks).compute_fingerprint() == stored.fingerprint else frames
