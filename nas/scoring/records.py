"""The results of scoring, as JSON records. Scores are in 0..1; a metric that the labels do not define is None."""

from collections.abc import Iterable, Iterator
from math import exp
from operator import not_
from typing import Annotated, Any, Literal, override

from pydantic import BaseModel, ConfigDict, Field, computed_field

from nas.cost.budget import Metric
from nas.messages import WarningRecord
from nas.task import ALARM, LOGIT_SCALE, Task
from nas.temporal.battery import ReplayResult
from nas.temporal.decoder import Decoder, Hmm
from nas.temporal.policy import Policy


class Record(BaseModel):
    """An immutable result that is stored as JSON. A field's alias is its JSON key."""

    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, defer_build=True, validate_by_name=True, serialize_by_alias=True
    )


class Interval(Record):
    """A 95% confidence interval from a bootstrap over patients."""

    low: float
    high: float


class ClassMetrics(Record):
    """The one-vs-rest metrics of one class."""

    frames: int
    precision: float
    recall: float
    f1: float
    auroc: float | None = None
    average_precision: float | None = None


class Metrics(Record):
    """One task's metrics, pooled over its labelled frames as scikit-learn defines them."""

    frames: int
    accuracy: float
    balanced_accuracy: float
    macro_precision: float
    macro_recall: float
    macro_f1: float
    weighted_precision: float
    weighted_recall: float
    weighted_f1: float
    auroc: float | None = None  # of the second class when there are two, otherwise the mean over classes
    average_precision: float | None = None
    sensitivity: float | None = None  # two classes only
    specificity: float | None = None
    classes: dict[str, ClassMetrics]  # every class of the task, in order
    confusion: list[list[int]]  # frame counts, with true classes in rows and predicted classes in columns


class TaskResult(Metrics):
    """One task's score, in which every study has equal weight, with its pooled metrics."""

    score: float
    interval: Interval | None = None
    studies: int
    absent: tuple[str, ...] = ()  # scored classes that these studies lack, which `score` omits


class SubsetScore(Record):
    """The score on a subset of the studies, such as those of one capsule system."""

    studies: int
    frames: int
    score: float
    tasks: dict[str, float]


class AlarmCounts(Record):
    """The numbers of anomalous and of normal frames, and of the misclassified frames among each."""

    anomalies: int
    false_negatives: Annotated[int, Field(alias="missed")]
    normal: int
    false_alarms: int


class StudyResult(Record):
    """The score of one study, over the tasks that it labels and the classes that it contains."""

    study: str
    frames: int
    score: float
    tasks: dict[str, float]
    alarms: AlarmCounts | None = None


class FindingRecall(Record):
    """The fraction of one finding's frames that were predicted anomalous."""

    frames: int
    studies: int
    recall: float


class Track(Record):
    """A run-length encoding: `values[i]` lasts for `lengths[i]` frames. A downsampled track is not `exact`."""

    values: list[int]
    lengths: list[int]
    exact: bool = True


class Timeline(Record):
    """The per-frame tracks of one study. Organ tracks hold class indices, the others 0 or 1; -1 is unlabelled."""

    study: str
    frames: int
    truth: Track | None = None  # the labelled organ
    raw: Track | None = None  # the predicted organ, before decoding
    decoded: Track | None = None
    sent: Track | None = None
    anomaly: Track | None = None  # the anomaly label
    alarm: Track | None = None  # the anomaly prediction


class StudyCounts(Record):
    """The input of the bootstrap, stored for paired comparisons. A row is one patient, or a group of patients."""

    key: str  # a digest of the labels: equal keys mean the same frames
    metric: Metric
    weights: dict[str, float]  # of each task in the score
    strata: list[int]  # the stratum of each row
    tasks: dict[str, list[list[list[float]]]]  # [row][count kind][class], as in `nas.scoring.metrics`

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    def restrict_to_tasks(self, task_names: Iterable[str]) -> StudyCounts:
        """Return the counts of only `task_names`, with the same rows and strata."""
        tasks = {name: self.tasks[name] for name in task_names}
        return self.model_copy(update={"tasks": tasks, "weights": {name: self.weights[name] for name in tasks}})


class StrideResult(Record):
    """The firmware's validation metrics and energy use at one inference stride."""

    stride: int
    score: float | None
    sensitivity: float | None
    lesions: int | None
    lesions_detected: int | None
    coverage: float | None
    energy_per_study_j: float
    saving: float  # the fraction of energy saved against sending every frame; negative if the network costs more
    battery_hours: float | None = None  # None in a record of an earlier release
    false_alarms_per_hour: float | None = None


class Shortfall(Record):
    """A requirement of the budget that validation could not meet together with the others."""

    name: str  # the budget's key
    required: float
    achieved: float  # at the selected operating point, which is the nearest
    best: float  # at any operating point, ignoring the other requirements


class Evaluation(Record, WarningRecord):
    """One network's results on one split. Fields describe the int8 firmware, unless named `float_*` or `raw_*`."""

    score: float | None  # None if no task with a weight was tested
    log_loss: float | None = None  # breaks ties between scores
    untested: tuple[str, ...] = ()  # tasks of which these studies contain fewer than two classes
    stride: int | None = None  # of the scored predictions; None if every frame was scored, regardless of the policy
    folds: int = 1
    interval: Interval | None = None  # None if the studies cannot be resampled
    studies: int = 0
    patients: int | None = None  # set only if there are fewer patients than studies
    frames: int = 0
    few_studies: bool = False  # too few for a reliable interval
    tasks: dict[str, TaskResult] = {}  # organs after causal decoding, when `decoded`
    float_score: float | None = None
    int8_onnx_score: float | None = None
    float_tasks: dict[str, TaskResult] = {}
    decoded: bool = False
    raw_organ: TaskResult | None = None  # per-frame predictions, before decoding
    viterbi_organ: TaskResult | None = None  # the paper's non-causal decoder
    pathologies: dict[str, FindingRecall] = {}
    devices: dict[str, SubsetScore] = {}  # empty unless the data names devices
    battery: ReplayResult | None = None
    energy_per_study_j: float | None = None
    strides: tuple[StrideResult, ...] = ()  # validation only
    shortfalls: tuple[Shortfall, ...] = ()  # validation only
    worst_studies: tuple[StudyResult, ...] = ()  # test only: up to 100, worst first
    timelines: tuple[Timeline, ...] = ()  # of `worst_studies`, in the data's order, if frames are ordered
    counts: StudyCounts | None = None

    @override
    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        """Yield only the main values for pydantic's `repr` and `str`, as the others fill many screens."""
        yield from ((name, getattr(self, name)) for name in ("score", "interval", "studies", "frames"))
        yield "tasks", {name: result.score for name, result in self.tasks.items()}


class Requirement(Record):
    """A limit that the budget sets for a metric. `test` and `met` are None if the metric was not tested."""

    name: str  # the budget's key
    required: float
    test: float | None
    met: bool | None

    @property
    def is_maximum(self) -> bool:
        """Whether `required` is an upper limit."""
        return self.name.startswith("max_")


class OperatingPoint(Record):
    """The thresholds, decoders and policy fitted on validation data. Test scores and the firmware both use them."""

    anomaly_threshold: int | None = None  # positive if int(logit[1]) - int(logit[0]) >= this, on the int8 outputs
    thresholds: dict[str, int] = Field(default_factory=dict, exclude_if=not_)  # likewise, of the other binary tasks
    decoder: Decoder | None = None  # the policy's, or one for stride 1 if every frame was scored
    policy: Policy | None = None  # None if the firmware classifies and sends every frame, and decodes nothing
    hmm: Hmm | None = None  # for the paper's Viterbi decoder

    @computed_field  # type: ignore[prop-decorator]
    @property
    def anomaly_probability(self) -> float | None:
        """`anomaly_threshold` as a softmax probability."""
        return None if self.anomaly_threshold is None else threshold_to_probability(self.anomaly_threshold)

    def get_threshold(self, task: Task) -> int | None:
        """Return the threshold of `task`, or None if it has none.

        It is the lowest margin that is predicted positive: the second logit minus the first, in LOGIT_SCALE steps.
        """
        return self.anomaly_threshold if task.kind == ALARM else self.thresholds.get(task.name)


def threshold_to_probability(threshold: int) -> float:
    """Return `threshold` as a softmax probability, midway between two int8 steps so that it suits float outputs.

    `threshold` is on the second logit minus the first, in LOGIT_SCALE steps. The probability is the second class's.
    """
    return 1 / (1 + exp(-(threshold - 0.5) * LOGIT_SCALE))


class ProxyScore(Record):
    """A trial's score on the validation sample, without intervals or pooled metrics."""

    score: float | None
    log_loss: float | None
    tasks: dict[str, float]
    energy_per_study_j: float | None = None  # only when it is the cost axis


class Baseline(Record):
    """The results of a predictor that uses no image."""

    id: Literal["constant", "elapsed_time"]
    label: str
    validation: Evaluation
    test: Evaluation | None = None


class Comparison(Record):
    """One score minus another, with an interval from a paired bootstrap."""

    difference: float
    interval: Interval | None
    few_studies: bool

    @property
    def distinct(self) -> bool:
        """Whether the interval excludes zero."""
        return self.interval is not None and not self.interval.low <= 0 <= self.interval.high
