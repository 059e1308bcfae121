"""The stored JSON records: a run's `settings.json` and `front.json`, and an export's `export.json`."""
# ruff: noqa: RUF012  (pydantic copies defaults)

import json
from collections.abc import Iterator
from hashlib import file_digest, sha256
from html import escape
from operator import not_
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self, override

from pydantic import Field, computed_field

from nas.cost.budget import Budget
from nas.cost.cost import Cost, CountedCost, LayerCost
from nas.data.verification import Verification
from nas.errors import UserError
from nas.messages import Message, WarningRecord
from nas.run.log import COST_METRICS, TrialIds
from nas.run.migrations import FORMAT, read_record
from nas.run.recommendation import Recommendation, recommend_network
from nas.run.settings import Augment, LossSettings, RecipeTraining, SearchTraining, TrainingBudget
from nas.run.transforms import NO_RULES, TransformRules
from nas.scoring.records import Baseline, Comparison, Evaluation, OperatingPoint, Record, Requirement
from nas.space.architecture import Architecture
from nas.space.space import Space
from nas.task import Task
from nas.temporal.capsule import Capsule

if TYPE_CHECKING:
    import pandas as pd

    from nas.data.frames import Frames

# The ids of networks with a fixed role.
FINE_TUNING_BASELINE_ID = "plain"  # the network that one would train without a search
RETRAINED_ID = "retrained"  # the network that `nas train EXPORT` trains
BASE_EXPORT_ID = "previous"  # the network of that export

# The files of an export directory.
MANIFEST_FILE = "export.json"
TFLITE_FILE = "model.tflite"
VELA_FILE = "model_vela.tflite"
ONNX_FILE = "model.onnx"
INT8_ONNX_FILE = "model.int8.onnx"
SPLIT_FILE = "split.safetensors"

_SUMMARY_COLUMNS = ["id", "validation_score", "test_score", "latency_ms", "sram_kib", "flash_kib", "params"]
_MAX_SUMMARY_ROWS = 20

# An id is used in file names in the run directory, so it has no path separator and no leading dot.
NetworkId = Annotated[str, Field(pattern=r"^\w[\w.+-]*$", max_length=100)]


class Digests(Record):
    """The inputs that a candidate's metrics were measured on. Metrics of other inputs are never shown or exported."""

    weights: str
    operating: str  # the operating point
    frames: str  # the data's fingerprint


def compute_weights_digest(path: Path) -> str:
    """Return the first 32 hexadecimal digits of the SHA-256 of the weights file at `path`."""
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()[:32]


def compute_operating_digest(operating_point: OperatingPoint) -> str:
    """Return the first 32 hexadecimal digits of the SHA-256 of `operating_point` as JSON.

    `anomaly_probability` is omitted. So are defaults, so that a new field changes no stored digest.
    """
    values = operating_point.model_dump(mode="json", exclude_defaults=True, exclude={"anomaly_probability"})
    return sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


class Provenance(Record):
    """The software and the inputs that produced a run. It holds no path, and no name from the data.

    Attributes:
        nas_version: The version of `nas` that started the run.
        python_version: The version of Python.
        torch_version: The version of torch.
        seed: The seed of proposals and training.
        data_digest: The data's fingerprint, which covers its frames, labels and splits.
        weights: The kind of the starting weights: `imagenet`, `none`, `file`, `export` or `run` (for `--from`).
        weights_digest: The start of the SHA-256 of their file, in hexadecimal. None for random weights.
    """

    nas_version: str
    python_version: str
    torch_version: str
    seed: int
    data_digest: str
    weights: str
    weights_digest: str | None = None


class CostedNetwork(Record):
    """The fields of a candidate that are known before it is scored."""

    id: NetworkId
    label: str = ""
    architecture: Architecture | None  # None for a float-only network
    cost: Cost | CountedCost
    layers: list[LayerCost] = []
    over_budget: bool = False
    unpruned: bool = Field(default=False, exclude_if=not_)  # it is one of the front's `scaling_baselines`
    # The fraction of its training steps that it completed, which is below 1 if `--time` cut the training short.
    step_fraction: float = Field(default=1.0, exclude_if=lambda value: value == 1)


class Candidate(CostedNetwork):
    """A fully trained network with its operating point and metrics.

    Attributes:
        id: Its name in the run, such as `t017` for a trial or `plain` for the fine-tuning baseline.
        architecture: Its layers. None for a float-only network or an external model.
        cost: The latency, memory and energy of one frame on the budget's target, and the parameter and MAC counts.
        operating: The thresholds, decoder and transmit policy that were chosen on validation studies.
        validation: Its score and metrics on the validation studies.
        test: The same on the test studies. None if it was not tested, as it is neither on the front nor a baseline.
        requirements: The budget's clinical requirements, and whether it met each on the test studies.
        digests: The inputs of its metrics. None if release 0.1.0 scored it.
        provenance_unknown: Whether it is an external model that may have been trained on the held-out patients.
    """

    operating: OperatingPoint
    validation: Evaluation
    test: Evaluation | None = None
    requirements: tuple[Requirement, ...] = ()
    digests: Digests | None = None
    provenance_unknown: Annotated[bool, Field(alias="unchecked", exclude_if=not_)] = False

    def get_cost_value(self, axis: str) -> float | None:
        """Return the candidate's value on the cost `axis`, or None if it was not measured or estimated.

        `axis` is a field of its `cost`, or `energy_per_study_j`, which is measured on the validation studies.
        """
        if axis == "energy_per_study_j":
            return self.validation.energy_per_study_j
        return getattr(self.cost, axis)

    def to_row(self) -> dict[str, Any]:
        """Return the id, resolution, scores and costs, by column name. A value that was not measured is None.

        `test_low` and `test_high` bound the 95% interval of `test_score`, and `test_<task>` is a task's test score.
        """
        test = self.test
        interval = test.interval if test else None
        row = {
            "id": self.id,
            "resolution": self.architecture.resolution if self.architecture else None,
            "validation_score": self.validation.score,
            "test_score": test.score if test else None,
            "test_low": interval.low if interval else None,
            "test_high": interval.high if interval else None,
            **{name: getattr(self.cost, name) for name in COST_METRICS},
            "energy_per_study_j": self.validation.energy_per_study_j,
            "over_budget": self.over_budget,
        }
        for task, result in test.tasks.items() if test else ():
            row.setdefault(f"test_{task}", result.score)
        return row

    @override
    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        """Yield the names and rounded values of the main columns, for pydantic's `repr` and `str`."""
        row = self.to_row()
        for name in _SUMMARY_COLUMNS:
            yield name, round(row[name], 3) if isinstance(row[name], float) else row[name]


class SplitSummary(Record):
    """The size of one split, before any sampling."""

    frames: int
    studies: int
    tasks: dict[str, dict[str, int]] = {}  # frame counts by task and class


class DataSummary(Record):
    """The data of a run. It holds no paths, so that a run can be shared."""

    sources: tuple[str, ...] = ()  # file or directory names
    ordered: bool = False
    sensor_size: tuple[int, int] | None = None  # the most common width and height
    splits: dict[str, SplitSummary] = {}
    # The check of the held-out patients against inherited weights: a base export or a --from run. None without them.
    verification: Verification | None = Field(default=None, exclude_if=not_)

    @classmethod
    def from_frames(
        cls, frames: Frames, *, sources: tuple[str, ...] = (), sensor_size: tuple[int, int] | None = None
    ) -> Self:
        """Return the summary of `frames`, which were read from `sources` and mostly have the size `sensor_size`.

        `sources` are file or directory names, and `sensor_size` is (width, height) in pixels.
        """
        splits = {}
        for name in ("train", "val", "test"):
            split = frames.split(name)
            tasks = {}
            for task in frames.tasks:
                labels = split.labels(task.name)
                tasks[task.name] = {label: int((labels == index).sum()) for index, label in enumerate(task.classes)}
            splits[name] = SplitSummary(frames=len(split), studies=split.table["study"].nunique(), tasks=tasks)
        return cls(sources=sources, ordered=frames.ordered, sensor_size=sensor_size, splits=splits)


class EvaluationPass(Record):
    """One evaluation on the test set. They are recorded because each further one biases the test scores."""

    trials: int  # the number that had finished
    ids: tuple[NetworkId, ...]  # of the candidates that were evaluated


class ScoreDelta(Record):
    """The retrained network's score minus that of the base export, paired on the same patients.

    Attributes:
        validation: The difference on the validation split.
        test: The difference on the test split.
        tasks: The test difference for each task that both networks have, over the classes that both predict.
        new_classes: Whether the test frames have classes that the base export cannot predict.
        optimistically_biased: Whether the base export may have been trained on these patients.
    """

    validation: Comparison | None
    test: Comparison | None
    tasks: dict[str, Comparison] = {}
    new_classes: bool = False
    optimistically_biased: Annotated[bool, Field(alias="flattered")] = False


class Front(Record, WarningRecord):
    """The results of a run, as `front.json` stores them.

    Attributes:
        front: The candidates on the Pareto front, in order of increasing cost.
        finalists: The other fully trained candidates, which are dominated on validation.
        references: Networks that are shown for comparison and are never on the front, such as the paper's.
        rivals: External models, whose weights the run does not hold.
        gain: The comparison with the base export, after `nas train EXPORT`.
        baselines: The scores of predictions that use no image.
        test_passes: Every evaluation on the test set so far.
        provenance: The software and the inputs. None if the run did not record them.
        directory: The run directory, if a top-level function such as `nas.load_run` returned this. It is not stored.
    """

    format: int = FORMAT
    simulated: bool
    budget: Budget
    tasks: tuple[Task, ...]
    data: DataSummary
    front: list[Candidate]
    finalists: list[Candidate] = []
    references: list[Candidate] = []
    rivals: list[Candidate] = []
    gain: ScoreDelta | None = None
    baselines: list[Baseline] = []
    test_passes: Annotated[list[EvaluationPass], Field(alias="looks")] = []
    provenance: Provenance | None = None
    directory: Path | None = Field(default=None, exclude=True)

    @property
    def candidates(self) -> list[Candidate]:
        """Every network that has weights in the run."""
        return [*self.front, *self.finalists, *self.references]

    @computed_field(exclude_if=not_)  # type: ignore[prop-decorator]
    @property
    def scaling_baselines(self) -> list[Candidate]:
        """The unpruned network at each resolution that fits, lowest first. Each is on the front or a finalist."""
        unpruned = (candidate for candidate in self.candidates if candidate.unpruned)
        return sorted(unpruned, key=lambda candidate: candidate.cost.macs)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def recommendation(self) -> Recommendation:
        """The network to deploy, or the reason to deploy none."""
        return recommend_network(self)

    @property
    def fine_tuning_baseline(self) -> Candidate | None:
        """The pretrained network fine-tuned without a search, if the run has it."""
        return next((candidate for candidate in self.candidates if candidate.id == FINE_TUNING_BASELINE_ID), None)

    def to_dataframe(self, *, include_all: bool = False) -> pd.DataFrame:
        """Return a table with a row for each point of the Pareto front, cheapest first.

        Its columns are those of `Candidate.to_row`, then `role` (`front`, `finalist`, `reference` or `rival`),
        `recommended` and `simulated`.

        Args:
            include_all: Whether to add the other finalists, the references and the rivals.
        """
        import pandas as pd

        groups = {"front": self.front}
        if include_all:
            groups |= {"finalist": self.finalists, "reference": self.references, "rival": self.rivals}
        recommended_id = self.recommendation.id
        rows = []
        for role, candidates in groups.items():
            for candidate in candidates:
                is_recommended = role == "front" and candidate.id == recommended_id
                flags = {"role": role, "recommended": is_recommended, "simulated": self.simulated}
                rows.append(candidate.to_row() | flags)
        return pd.DataFrame(rows, columns=None if rows else _SUMMARY_COLUMNS)

    @override
    def __repr__(self) -> str:
        """Return a headline, and the main columns of the front as text."""
        table = self.to_dataframe()[_SUMMARY_COLUMNS].round(3)
        return f"{self._format_headline()}\n{table.to_string(index=False, max_rows=_MAX_SUMMARY_ROWS)}"

    @override
    def __str__(self) -> str:
        return repr(self)

    def _repr_html_(self) -> str:
        """Return the same as `repr`, as HTML for a notebook."""
        table = self.to_dataframe()[_SUMMARY_COLUMNS].round(3)
        return f"<p>{escape(self._format_headline())}</p>{table.to_html(index=False, max_rows=_MAX_SUMMARY_ROWS)}"

    def _format_headline(self) -> str:
        """Return a line with the size of the front, its target and metric, the recommendation and the warning count."""
        recommendation = self.recommendation
        studies = " of simulated studies" if self.simulated else ""
        return (
            f"Front({len(self.front)} on {self.budget.target.name}, scored by {self.budget.metric}{studies}; "
            f"recommended: {recommendation.id} ({recommendation.reason}); warnings: {len(self.warnings)})"
        )


class RunSettings(Record, WarningRecord):
    """The settings of a run, as `settings.json` stores them. They are written before any training.

    Attributes:
        space: The search space. None for `nas train`.
        capsule: The capsule model that the budget names. None if the run did not record it.
        anomalies: The findings from `--anomaly`. None if the run did not record them.
        fingerprint: The data's fingerprint.
        window: Proposal n depends on the results of the trials up to n - `window`.
        trials: The requested number of trials.
        sampler: The sampler's name, or the class name of a custom sampler.
        training_budget: How much a search trains. None for `nas train`.
        trial_ids: The ids that trials inherit from the `--from` run.
        provenance: The software and the inputs. None if the run did not record them.
    """

    format: int = FORMAT
    space: Space | None = None
    budget: Budget
    capsule: Capsule | None = None
    tasks: tuple[Task, ...]
    anomalies: tuple[str, ...] | None = None
    simulated: bool
    fingerprint: str = ""
    data: DataSummary
    seed: int = 0
    folds: int = 1
    window: int = 1
    trials: int = 0
    sampler: str = "ehvi"
    training_budget: Annotated[TrainingBudget | None, Field(alias="effort")] = None
    training: SearchTraining | RecipeTraining = Field(default_factory=SearchTraining)
    standalone: bool = False
    trial_ids: TrialIds = Field(default_factory=TrialIds, exclude_if=lambda ids: not ids.inherited)
    provenance: Provenance | None = None

    @property
    def search(self) -> SearchTraining:
        """`training`, for a run of `nas search`."""
        assert isinstance(self.training, SearchTraining)
        return self.training

    @property
    def recipe(self) -> RecipeTraining:
        """`training`, for a run of `nas train`."""
        assert isinstance(self.training, RecipeTraining)
        return self.training

    def add_warnings(self, *warnings: Message) -> Self:
        """Return a copy that also has these `warnings`, without duplicates."""
        return self.model_copy(update={"warnings": tuple(dict.fromkeys((*self.warnings, *warnings)))})


class ExportManifest(Record):
    """One exported network, as `export.json` describes it, with every setting chosen on validation studies."""

    format: int = FORMAT
    id: str
    simulated: bool
    tasks: tuple[Task, ...]  # in the order of the outputs
    resolution: int
    sensor_size: tuple[int, int] | None = None  # the width and height that the firmware takes
    int8: bool = True  # False for a float-only recipe, which has only the float ONNX file
    features: int = 0  # radiomics features per frame, which such a recipe may take as a second input
    operating: OperatingPoint
    requirements: tuple[Requirement, ...] = ()
    digests: Digests | None = None  # of the weights and frames that its metrics were measured on
    provenance: Provenance | None = None  # of its run; None if the run did not record it
    cost: Cost | CountedCost
    budget: Budget
    # The settings that `nas train` needs to fine-tune it. Each is None if the run did not record it.
    capsule: Capsule | None = None
    augment: Augment | None = None
    transforms: TransformRules = Field(default=NO_RULES, exclude_if=not_)
    loss: LossSettings | None = None
    anomalies: tuple[str, ...] | None = None  # the findings that count as anomalies; empty for every pathology
    files: dict[str, str] = Field(default_factory=dict)  # the SHA-256 of every other file, by relative path


def read_export_manifest(directory: Path) -> ExportManifest:
    """Return the manifest of the export in `directory`. Raise `UserError` if it is missing or damaged."""
    path = directory / MANIFEST_FILE
    if not path.is_file():
        problem = f"it has no {MANIFEST_FILE}" if directory.is_dir() else "no such directory"
        raise UserError(f"{directory}: {problem}; pass a directory that `nas export` wrote")
    return read_record(ExportManifest, path, if_damaged="export again", if_other_format="export again")
