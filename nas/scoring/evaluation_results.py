"""The result of `nas evaluate`, as the typed records that `evaluation.json` stores and `evaluation.html` shows."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, computed_field

from nas.cost.budget import Budget
from nas.cost.cost import Cost, CountedCost
from nas.data.verification import NO_RECORD, Verification
from nas.messages import Message, WarningRecord
from nas.scoring.records import (
    Comparison,
    Evaluation,
    FindingRecall,
    Interval,
    OperatingPoint,
    Record,
    Requirement,
    StudyResult,
    SubsetScore,
    TaskResult,
)
from nas.task import Task
from nas.temporal.battery import ReplayResult

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
PAGE_FILE = "evaluation.html"
RESULTS_FILE = "evaluation.json"
LABEL_REVIEW_FILE = "label_review.csv"

ScoredSplit = Literal["train", "val", "test", "all"]
Points = list[tuple[float, float]]


class ClassCurves(Record):
    """The one-vs-rest curves of one class, pooled over frames and downsampled for plotting."""

    roc: Points  # (false positive rate, recall)
    precision_recall: Points  # (recall, precision)
    calibration: Points  # (mean predicted probability, observed frequency) of each bin
    calibration_error: float  # the expected calibration error
    # The values at the operating point.
    false_positive_rate: float
    recall: float
    precision: float


class LesionDetection(Record):
    """Lesion-level detection and false alarms.

    A lesion is a contiguous block of anomalous frames, and is detected if any of them is predicted positive.
    Each normal frame that is predicted positive is a false alarm.
    """

    lesion_count: Annotated[int, Field(alias="lesions")]
    detected_count: Annotated[int, Field(alias="caught")]
    false_alarms_per_hour: float
    hours: float
    clock_assumed: bool  # some frames have no timestamp, so the capsule's frame rate gave their duration
    curve: Points  # (false alarms per hour, fraction of lesions detected)


class PerturbationResult(Record):
    """The scores of the per-frame predictions, before temporal decoding, under one image perturbation."""

    kind: str  # "none" for unperturbed frames
    strength: int
    amount: str
    score: float
    change: Comparison | None  # against the unperturbed frames
    sensitivity: float | None
    specificity: float | None


class Misclassification(Record):
    """One frame whose predicted class differs from its label."""

    path: str
    study: str
    frame: int
    task: str
    label: str
    prediction: Annotated[str, Field(alias="answer")]
    probability: float  # of the predicted class
    images: tuple[str, ...] = Field(default=(), exclude=True)  # base64 JPEG: the frame, then any activation map


class NamedScores(Record):
    """The scores of one model or baseline on the scored frames."""

    name: str
    score: float
    interval: Interval | None
    tasks: dict[str, TaskResult]
    differences: dict[str, Comparison] = {}  # this score minus that of each other model and baseline, by name

    def __repr_args__(self) -> list[tuple[str, object]]:
        """Return the few fields that `repr` and `str` show."""
        return [("name", self.name), ("score", round(self.score, 4))]


class ModelResult(NamedScores, WarningRecord):
    """Everything that was measured for one model."""

    studies: tuple[StudyResult, ...]  # lowest score first
    devices: dict[str, SubsetScore]
    findings: dict[str, FindingRecall]
    is_standalone_file: Annotated[bool, Field(alias="bare")]  # a model file, not an export directory
    # The options left at defaults that the file cannot confirm, such as "--classes".
    assumed_options: Annotated[tuple[str, ...], Field(alias="assumed")]
    # Whether the scored patients were checked against a record of its training, and of its validation, patients.
    training_checked: Annotated[bool, Field(alias="checked")]
    validation_checked: bool
    verification: Verification = NO_RECORD  # of the held-out patients, against its split record
    cost: Cost | CountedCost
    over_budget: tuple[str, ...]  # the Cost keys that exceed their limits
    operating: OperatingPoint
    requirements: tuple[Requirement, ...]
    curves: dict[str, dict[str, ClassCurves]]  # by task and class
    lesions: LesionDetection | None
    robustness: tuple[PerturbationResult, ...] = ()
    misclassifications: Annotated[tuple[Misclassification, ...], Field(alias="mistakes")] = ()
    evaluation: Evaluation = Field(exclude=True)
    model_tasks: tuple[Task, ...] = Field(exclude=True)  # including the classes that the data lacks

    @computed_field  # type: ignore[prop-decorator]
    @property
    def battery(self) -> ReplayResult | None:
        """The replay of its policy on the scored studies; None without frame order or a cost on the target."""
        return self.evaluation.battery


class EvaluationReport(Record, WarningRecord):
    """The results of several models on the same frames. `models` is in the order in which they were passed."""

    format: int = FORMAT
    simulated: bool
    split: ScoredSplit
    frames: int
    studies: int
    patients: int
    budget: Budget
    tasks: tuple[Task, ...]
    models: list[ModelResult]
    baselines: list[NamedScores]
    robustness_frames: int = 0
    gallery: bool
    suspected_label_errors: Annotated[int, Field(alias="label_doubts")]  # the rows of LABEL_REVIEW_FILE
    review_digest: str  # of LABEL_REVIEW_FILE, so that an edited file is never replaced
    exclusions: tuple[Message, ...]  # the frames and tasks that were not scored, and why

    @computed_field  # type: ignore[prop-decorator]
    @property
    def left_out(self) -> tuple[str, ...]:
        """The text of `exclusions`, under its released JSON key."""
        return tuple(exclusion.text for exclusion in self.exclusions)

    @property
    def ranked(self) -> list[ModelResult]:
        """The models, highest score first."""
        return sorted(self.models, key=lambda model: -model.score)

    def __repr_args__(self) -> list[tuple[str, object]]:
        """Return the few fields that `repr` and `str` show."""
        return [(name, getattr(self, name)) for name in ("split", "frames", "patients", "simulated", "models")]

    def to_dataframe(self) -> pd.DataFrame:
        """Return a row for each model, with its score, 95% interval, task scores, verification, costs and battery."""
        import pandas as pd

        rows = []
        for model in self.models:
            row: dict[str, object] = {"name": model.name, "score": model.score}
            row["score_low"] = model.interval and model.interval.low
            row["score_high"] = model.interval and model.interval.high
            row |= {f"score_{name}": task.score for name, task in model.tasks.items()}
            row["verification"] = model.verification.status
            row |= {name: value for name, value in model.cost if isinstance(value, int | float)}
            if battery := model.battery:
                row["battery_hours"] = battery.policy.battery_hours
                row["send_all_battery_hours"] = battery.send_all.battery_hours
                if battery.anomalies:
                    row |= battery.anomalies.model_dump(include={"lesions", "lesions_sent", "false_alarms_per_hour"})
            rows.append(row)
        return pd.DataFrame(rows)
