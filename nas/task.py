"""Classification tasks, and the scale of the logits that a network outputs for them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import SerializerFunctionWrapHandler, model_serializer

ORGAN = "organ"
ANOMALY = "anomaly"
UNKNOWN = -1  # the class index of a frame that has no label for a task

# The kinds of task, which `nas.scoring` implements. Data has at most one ordered task and one alarm.
CLASSES = "classes"
BINARY = "binary"
ALARM = "alarm"
ORDERED = "ordered"
MULTI_LABEL = "multi_label"  # one label of a column that may list several, named like `findings:blood`
_KIND_BY_NAME = {ORGAN: ORDERED, ANOMALY: ALARM}

# Every int8 output is a logit in steps of this size with zero point 0, so decoders and thresholds need no rescaling.
LOGIT_SCALE = 1 / 16


@dataclass(frozen=True)
class Task:
    """One classification head. An ordered task lists its classes in the order in which a study passes through them."""

    name: str
    classes: tuple[str, ...]
    kind: str = field(default="", repr=False)  # by default, inferred from the name and the class count

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", self.kind or self._default_kind)

    @property
    def column(self) -> str:
        """The manifest column of its labels: `name`, or for a multi-label task such as `findings:blood`, `findings`."""
        return self.name.partition(":")[0] if self.kind == MULTI_LABEL else self.name

    @property
    def _default_kind(self) -> str:
        """ORDERED if `name` is `organ`, ALARM if it is `anomaly`, else BINARY for two classes, else CLASSES."""
        return _KIND_BY_NAME.get(self.name, BINARY if len(self.classes) == 2 else CLASSES)

    @model_serializer(mode="wrap")
    def _omit_default_kind(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Return the fields from `serialise`, without `kind` if it equals the inferred default."""
        return {key: value for key, value in serialise(self).items() if (key, value) != ("kind", self._default_kind)}


def find_task(tasks: Iterable[Task], kind: str) -> Task | None:
    """Return the first of `tasks` that has this `kind`, or None."""
    return next((task for task in tasks if task.kind == kind), None)


def compute_task_weights(tasks: Sequence[Task]) -> list[float]:
    """Return the weight of each of `tasks`: 1 divided by the number of tasks that have its column."""
    columns = [task.column for task in tasks]
    return [1 / columns.count(column) for column in columns]


PAPER_TASKS = (
    Task(ORGAN, ("mouth", "esophagus", "stomach", "small intestine", "colon")),
    Task(ANOMALY, ("normal", "anomaly")),
)
