"""The options that control how data is read."""

from collections.abc import Callable, Sequence
from operator import not_
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field

from nas.data.names import LABEL, ORGANS, normalise_class, normalise_organ
from nas.sensor import Sensor
from nas.settings import Settings, normalise_name
from nas.task import ANOMALY, MULTI_LABEL, ORDERED, ORGAN, Task

Layout = Literal["manifest", "galar", "rhode_island", "kvasir_capsule", "cv2024", "classes"]


def _make_names_validator(normalise: Callable[[str], str]) -> AfterValidator:
    """Return a validator that applies `normalise` to each name in a tuple, and removes duplicates."""
    return AfterValidator(lambda names: tuple(dict.fromkeys(map(normalise, names))))


_ColumnName = Annotated[str, AfterValidator(normalise_name)]
_ColumnNames = Annotated[tuple[str, ...], _make_names_validator(normalise_name)]
_ClassNames = Annotated[tuple[str, ...], _make_names_validator(normalise_class)]
_OrganNames = Annotated[tuple[str, ...], _make_names_validator(normalise_organ)]


class DataOptions(Settings):
    """Options for reading data. The defaults suit every supported layout.

    Attributes:
        tasks: Manifest columns to learn, besides organ, anomaly and label.
        ignore_tasks: Tasks not to learn.
        column_headers: The manifest's header for each column that it spells differently, as `{"patient": "nhs_no"}`.
        ignore_columns: The headers of manifest columns not to read.
        anomalies: The findings that count as an anomaly; by default, every pathology.
        learned_anomalies: Whether `anomalies` come from a trained model, so that the data may lack some of them.
        organs: The organs in passage order; by default, mouth to colon.
        ordered: One more column to learn and decode, with its classes in the order in which a study passes them.
        multi_label: The columns that a trained model has as multi-label; None detects them from their cells.
        sensor_bits: The bit depth of a budget's sensor. Raw frames in 16-bit files may use only these bits.
        devices: Keep only the frames whose capsule system contains one of these strings.
        official_split: Keep a public data set's official split, although it shares patients.
        original_labels: Read Galar's first label release, even if the corrected one is present.
        skip_bad_images: Drop missing and corrupt images.
        layout: The layout to read; None detects it.
    """

    tasks: _ColumnNames = ()
    ignore_tasks: _ColumnNames = ()
    column_headers: dict[_ColumnName, _ColumnName] = Field(default_factory=dict, exclude_if=not_)
    ignore_columns: _ColumnNames = Field(default=(), exclude_if=not_)
    anomalies: _ClassNames = ()
    learned_anomalies: bool = Field(default=False, exclude=True)
    organs: _OrganNames = ()
    ordered: dict[_ColumnName, _ClassNames] = Field(default_factory=dict, exclude_if=not_)
    multi_label: tuple[str, ...] | None = Field(default=None, exclude=True)
    sensor_bits: int = Field(default=8, exclude=True)
    devices: _ClassNames = ()
    official_split: bool = False
    original_labels: bool = False
    skip_bad_images: bool = False
    layout: Layout | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        """The manifest columns that the user has named as tasks."""
        return (*self.tasks, *self.ordered)

    def with_sensor(self, sensor: Sensor | None) -> Self:
        """Return these options with the bit depth of `sensor`, if there is one.

        For an RGB565 sensor, `sensor_bits` is the constant `RGB565`.
        """
        if sensor is None:
            return self
        return self.model_copy(update={"sensor_bits": sensor.sample_bits})

    def with_learned_anomalies(self, findings: tuple[str, ...] | None) -> Self:
        """Return these options with the `findings` that a model learned as anomalies, unless `anomalies` is set."""
        if self.anomalies or not findings:
            return self
        return self.model_copy(update={"anomalies": findings, "learned_anomalies": True})


def build_task_options(tasks: Sequence[Task], options: DataOptions) -> DataOptions:
    """Return `options`, extended with the columns and class orders that reading the labels of `tasks` requires.

    Tasks in `options.ignore_tasks` are skipped, and an order that `options` already has takes precedence. The
    multi-label columns are fixed to those of `tasks`, unless `options.tasks` names further columns.
    """
    tasks = [task for task in tasks if task.column not in options.ignore_tasks]
    columns = [task.column for task in tasks if task.column not in (ORGAN, ANOMALY, LABEL)]
    update: dict[str, object] = {"tasks": tuple(dict.fromkeys((*columns, *options.tasks)))}
    multi_label_columns = tuple(task.column for task in tasks if task.kind == MULTI_LABEL)
    if multi_label_columns and set(options.tasks) <= set(columns):
        update["multi_label"] = multi_label_columns
    for task in tasks:
        if task.kind == ORDERED and task.name != ORGAN:
            update["ordered"] = options.ordered or {task.name: task.classes}
        elif task.kind == ORDERED and task.classes != tuple(name for name in ORGANS if name in task.classes):
            update["organs"] = options.organs or task.classes
    return options.model_copy(update=update)
