"""A run in progress: its validated configuration and data, and the writes that a search and a recipe share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from nas.data.disk_cache import RecordCache, evict, get_cache_limit
from nas.data.leakage import select_fold_training_rows
from nas.data.pixels import cache_pixels
from nas.experiment.config import RunConfig, resume_settings
from nas.experiment.config_file import write_config
from nas.experiment.dataset import Dataset, Fold, write_base_split, write_split_record
from nas.experiment.jobs import TrainingContext, TrainingResult
from nas.experiment.provenance import create_provenance, list_version_warnings
from nas.experiment.rivals import score_rivals
from nas.files import write_atomic
from nas.messages import Message
from nas.model.storage import read_step_fraction
from nas.progress import Progress
from nas.report.write import write_report
from nas.run.folder import lock_run_directory
from nas.run.records import RunSettings
from nas.scoring.labels import Labels
from nas.training.device import convert_memory_errors


class Experiment[ConfigT: RunConfig]:
    """A run that has passed every check. Constructing it writes nothing to the run directory.

    Attributes:
        config: The user's options.
        run: The run directory.
        settings: The resolved settings; the stored ones if the run is resumed.
        dataset: The frames.
        progress: Receives progress and warnings.
        files: The large files that training jobs read, by key.
        rivals: The external models, already scored.
    """

    def __init__(self, config: ConfigT, settings: RunSettings, dataset: Dataset, progress: Progress) -> None:
        self.config = config
        self.run = config.run
        if not self.run.settings_path.exists():
            settings = settings.model_copy(update={"provenance": create_provenance(config, settings)})
        self.settings = resume_settings(config, settings)
        self._has_written_config = False
        self.dataset = dataset
        self.progress = progress
        self.files: dict[str, Path] = {}
        self._pixel_caches: list[RecordCache] = []  # a cache is not evicted while it is referenced
        # These are scored first, so that a model that cannot be run is rejected before any training.
        validation, _ = dataset.get_validation_frames()
        self.rivals = score_rivals(
            config, validation, dataset.test, dataset.budget, dataset.scorer, progress, all_frames=dataset.frames
        )

    @contextmanager
    def open_run(self) -> Iterator[None]:
        """Lock the run directory for the duration of the block.

        On entry, `settings` is merged again with the stored settings, and stale metrics are removed from `front.json`.
        On exit without an error, the disk cache is evicted down to its size limit, and the report is written.

        Raises:
            UserError: Another command holds the lock or has written different settings, or the block runs out of
                memory.
        """
        with lock_run_directory(self.run.path), convert_memory_errors():
            self.settings = resume_settings(self.config, self.settings)  # they may have changed before the lock
            self.settings = self.settings.add_warnings(*list_version_warnings(self.settings.provenance))
            self.run.invalidate_metrics()
            yield
            self._pixel_caches.clear()
            evict(down_to=get_cache_limit())
            write_report([self.run.path])

    def cache_fold(self, fold: Fold, resolutions: Sequence[int]) -> TrainingContext:
        """Cache the pixels of `fold` on disk at `resolutions`, and return the context of the jobs that train on it.

        The cache files are added to `files` under keys such as `train96` and `validation96`, and are protected from
        eviction until `open_run` exits.
        """
        pixel_rows = {}
        is_cluster = bool(self.config.address)  # its nodes copy whole files, which must then hold no other frames
        for split, frames in fold._asdict().items():
            stage = f"Caching {split} frames"
            caches = cache_pixels(frames, resolutions, exact=is_cluster, progress=self.progress, stage=stage)
            self._pixel_caches += caches.values()
            for resolution, cache in caches.items():
                self.files[f"{split}{resolution}"] = cache.path
                pixel_rows[f"{split}{resolution}"] = cache.rows
        return TrainingContext(
            settings=self.settings,
            scorer=self.dataset.scorer,
            train_labels=fold.train.get_label_matrix(),
            validation_labels=Labels.from_frames(fold.validation),
            pixel_rows=pixel_rows,
            fold_rows=select_fold_training_rows(self.dataset.frames, self.dataset.fold_indices, fold),
            cpu=self.config.cpu,
        )

    def save_settings(self, *warnings: Message, **changes: object) -> None:
        """Report `warnings` to `progress`, add them and the field `changes` to `settings`, and write the settings.

        `config.yaml` is written too.
        A new run first stores the split that it inherits. The run's own split record is written if it does not exist.
        """
        for warning in warnings:
            self.progress.report_warning(warning)
        self.settings = RunSettings.model_validate(dict(self.settings.add_warnings(*warnings)) | changes)
        if not self.run.settings_path.exists():
            write_base_split(self.config, self.dataset.budget)
        self.run.write_settings(self.settings)
        if changes or not self._has_written_config:
            write_config(self.config, self.settings, self.dataset.max_resolution)
            self._has_written_config = True
        if not self.run.split_path.exists():
            write_split_record(self.config, self.dataset)

    def add_warning(self, warning: Message) -> None:
        """Report and store `warning`, unless the run already has it."""
        if warning not in self.settings.warnings:
            self.save_settings(warning)

    def record_truncated_training(self, warning: Message) -> None:
        """Save the settings with `warning` and `training.cut_short`: `--time` stopped a parent or teacher early."""
        self.save_settings(warning, training=self.settings.training.model_copy(update={"cut_short": True}))

    def store_network(self, result: TrainingResult, network_id: str) -> None:
        """Write all weights of `result` under `network_id`, save its warnings, and invalidate that id's stored metrics.

        Nothing is done if the weights already stored there completed a larger fraction of their steps.
        """
        if result.step_fraction < self.read_step_fraction(network_id):
            return
        self.save_settings(*result.warnings)
        self.run.invalidate_metrics(network_id)
        if result.validation_weights:
            write_atomic(self.run.get_validation_weights_path(network_id), result.validation_weights)
        if result.float_weights:
            write_atomic(self.run.weights(f"{network_id}.float"), result.float_weights)
        for fold, weights in enumerate(result.fold_weights, 1):
            write_atomic(self.run.weights(network_id, fold), weights)
        write_atomic(self.run.weights(network_id), result.weights)  # last, as it marks the training as complete

    def read_step_fraction(self, network_id: str) -> float:
        """Return the fraction of its planned steps that the stored `network_id` took, or 0 if it is not stored.

        It counts as stored only if the weights of every fold exist.
        """
        is_stored = all(self.run.weights(network_id, fold).exists() for fold in range(self.settings.folds))
        return read_step_fraction(self.run.weights(network_id)) if is_stored else 0
