"""The top-level Python API. Each function imports only what it needs, and leaves the host program's state as it was."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from nas.errors import UserError
from nas.host import isolate_host
from nas.progress import SILENT, Progress

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler
    from ray.tune import Callback

    from nas.cost.budget import Budget
    from nas.data.inputs import DataArgument
    from nas.experiment.config import RunConfig
    from nas.export.folder import ExportResult
    from nas.export.predict import PredictionResult
    from nas.report.review import StudyReview
    from nas.run.records import Front
    from nas.scoring.evaluation_results import EvaluationReport

type PathArgument = str | os.PathLike[str]
type SettingsArgument = PathArgument | Mapping[str, Any]
type ModelArgument = PathArgument | ExportResult


class DataArguments(TypedDict, total=False):
    """How to read the data. These are the fields of `nas.data.options.DataOptions`."""

    tasks: Sequence[str]
    ignore_tasks: Sequence[str]
    column_headers: Mapping[str, str]
    ignore_columns: Sequence[str]
    anomalies: Sequence[str]
    organs: Sequence[str]
    ordered: Mapping[str, Sequence[str]]
    devices: Sequence[str]
    official_split: bool
    original_labels: bool
    skip_bad_images: bool
    layout: str


class ModelArguments(DataArguments, total=False):
    """Adds how to run a `.tflite` or ONNX file: the fields of `nas.evaluation.options.ModelOptions`."""

    outputs: Sequence[str]
    classes: Mapping[str, Sequence[str]]
    output_kind: Literal["logits", "probabilities"]
    input_range: Sequence[float]
    mean: Sequence[float]
    std: Sequence[float]
    bgr: bool
    stretch: bool
    fit: Literal["crop", "stretch", "pad"]
    threshold: float


class RunArguments(ModelArguments, total=False):
    """Adds the options that `nas search` and `nas train` share."""

    seed: int
    steps: int
    folds: int
    weights: PathArgument
    augment: Literal["capsule", "photo", "none"]
    mirror: bool
    rotate: bool
    random_crop: bool
    colour_jitter: bool
    sampler: str | BaseSampler
    callbacks: Sequence[Callback]
    workers: int
    address: str
    cpu: bool
    rivals: ModelArgument | Sequence[ModelArgument]


class SearchArguments(RunArguments, total=False):
    """Adds the options of `nas search`. `source` is `--from`, and `seconds` is `--time` as a number."""

    space: SettingsArgument
    trials: int
    time: str
    seconds: float
    source: PathArgument | Front
    teacher: PathArgument
    teacher_weights: PathArgument
    unlabelled: DataArgument
    weighting: Literal["dwa", "uncertainty", "equal"]
    temperature: float
    focal: Sequence[str] | Mapping[str, float]
    standalone: bool
    tensorboard: bool


class TrainArguments(RunArguments, total=False):
    """Adds the options of `nas train`."""

    all: bool
    tune: int
    epochs: int
    learning_rate: float
    resolution: int


@isolate_host()
def run_search(
    budget: SettingsArgument | Budget | None = None,
    data: DataArgument | None = None,
    *,
    out: PathArgument | None = None,
    config: PathArgument | None = None,
    progress: bool | Progress = True,
    **options: Unpack[SearchArguments],
) -> Front:
    """Search for the int8 networks that score best for their cost, as `nas search` does.

    Args:
        budget: A built-in name, a YAML file, or a dict with that file's keys. The default is `capsule_1M`.
        data: A manifest, a data set's directory or a DataFrame with a manifest's columns, or a list of them. By
            default, studies are simulated.
        out: The run directory. An existing run is resumed. The default is a directory under `reports/`.
        config: A YAML file of options, such as a run's `config.yaml`. The other arguments override it.
        progress: Whether to show progress in the terminal or the notebook, or a `Progress` that receives it.
        **options: Any other option of `nas search`, such as `trials=64` or `time="2h"`.

    Returns:
        The run's results.

    Raises:
        UserError: An option or the data is invalid, or `out` holds a run with other settings.
    """
    start_time = monotonic()  # the imports count towards the time limit
    from nas.experiment.config import SearchConfig

    with _open_config(SearchConfig, config, {**options, "budget": budget, "data": data, "out": out}) as search_config:
        from nas.search.search import search

        with _open_progress(progress) as receiver:
            front = search(search_config, progress=receiver, start_time=start_time)
        return front.model_copy(update={"directory": search_config.run.path.resolve()})


@isolate_host()
def train_model(
    recipe: SettingsArgument | ExportResult | None = None,
    data: DataArgument | None = None,
    *,
    budget: SettingsArgument | Budget | None = None,
    out: PathArgument | None = None,
    config: PathArgument | None = None,
    progress: bool | Progress = True,
    **options: Unpack[TrainArguments],
) -> Front:
    """Train one network in full, as `nas train` does.

    Args:
        recipe: A recipe or an architecture, as a built-in name, a YAML file or a dict; or an export to fine-tune.
        data: The labelled frames, as for `run_search`.
        budget: The budget, as for `run_search`. The default is the export's, or `capsule_1M`.
        out: The run directory. An existing run is resumed. The default is a directory under `reports/`.
        config: A YAML file of options, such as a run's `config.yaml`. The other arguments override it.
        progress: Whether to show progress in the terminal or the notebook, or a `Progress` that receives it.
        **options: Any other option of `nas train`, such as `epochs=10`.

    Returns:
        The run's results, with the trained network as its only point.

    Raises:
        UserError: An option or the data is invalid, `out` holds a run with other settings, or training diverged.
    """
    from nas.experiment.config import TrainConfig

    arguments = {**options, "recipe": recipe, "budget": budget, "data": data, "out": out}
    with _open_config(TrainConfig, config, arguments) as train_config:
        from nas.recipes.train import train_recipe

        with _open_progress(progress) as receiver:
            front = train_recipe(train_config, progress=receiver)
        return front.model_copy(update={"directory": train_config.run.path.resolve()})


@isolate_host()
def load_run(run: PathArgument) -> Front:
    """Read the results of a finished run, without importing torch.

    Args:
        run: A directory that `nas search` or `nas train` wrote.

    Returns:
        The run's results.

    Raises:
        UserError: The directory holds no finished run, or its files are damaged.
    """
    from nas.run.folder import Run

    directory = _get_path(run, "run")
    return Run(directory).read_front().model_copy(update={"directory": directory.resolve()})


@isolate_host()
def export_model(
    run: PathArgument | Front,
    out: PathArgument,
    *,
    pick: str = "best",
    sensor: str | int | tuple[int, int] | None = None,
    min_sensitivity: float | None = None,
    stride: int | None = None,
    prefix: str = "nas",
    names: bool = False,
) -> ExportResult:
    """Write one network of a run as TFLite, ONNX, PyTorch and C, with a model card, as `nas export` does.

    Args:
        run: A run directory, or the result of `run_search`, `train_model` or `load_run`.
        out: A new or empty directory, or an earlier export.
        pick: `best`, `knee`, `cheapest` or a candidate's id.
        sensor: The camera's frame size, such as `(320, 240)` or `"320x240"`. The default is the run's.
        min_sensitivity: Lowers the anomaly threshold until this sensitivity is expected on new patients.
        stride: Runs the network on one frame in this many. The default is the run's.
        prefix: The start of the firmware's file names and symbols.
        names: Whether the model card may name the data's files and columns.

    Returns:
        The exported network, the files that were written, and their checks.

    Raises:
        UserError: An argument is invalid, the run is incomplete, or a file of yours in `out` would be lost.
        ExportError: The files do not compute what the trained network does.
    """
    from nas.sensor import parse_size

    run_directory = _get_path(run, "run")
    try:
        size: Any = None if sensor is None else parse_size(sensor)
    except ValueError as error:
        raise UserError(f"sensor: {error}") from error
    if min_sensitivity is not None and not 0 < min_sensitivity <= 1:
        raise UserError(f"min_sensitivity is {min_sensitivity}; pass a fraction above 0 and at most 1")
    if stride is not None and not (isinstance(stride, int) and stride >= 1):
        raise UserError(f"stride is {stride!r}; pass an integer of 1 or more")
    from nas.export.folder import export

    return export(
        run_directory,
        out=_get_path(out, "out"),
        pick=pick,
        sensor=size,
        min_sensitivity=min_sensitivity,
        stride=stride,
        prefix=prefix,
        names=names,
    )


@isolate_host()
def evaluate_models(
    models: ModelArgument | Sequence[ModelArgument],
    data: DataArgument = (),
    *,
    out: PathArgument | None = None,
    split: Literal["test", "all", "val", "train"] = "test",
    budget: SettingsArgument | Budget | None = None,
    robustness: bool = False,
    gallery: bool = False,
    names: bool = False,
    progress: bool | Progress = True,
    **options: Unpack[ModelArguments],
) -> EvaluationReport:
    """Score models on the same held-out frames, as `nas evaluate` does.

    Args:
        models: One model or a list. Each is an export, a `.tflite` or `.onnx` file, or a YAML file that describes one.
        data: The labelled frames, as for `run_search`.
        out: The directory for the page, the results and the labels to review. By default, nothing is written.
        split: The split to score. `all` is every patient that no model has trained or validated on.
        budget: Sets the metric, the target and the limits. The default is the first export's.
        robustness: Whether to score under dim light, other white balance, blur, noise and JPEG compression too.
        gallery: Whether the page shows the most confident errors. It then holds patients' frames.
        names: Whether the page shows the real names of studies and files.
        progress: Whether to show progress in the terminal or the notebook, or a `Progress` that receives it.
        **options: How to read `data`, and how to run the models that are not exports.

    Returns:
        The scores, curves and errors of each model.

    Raises:
        UserError: A model, an option or the data is unusable, or a file of yours in `out` would be lost.
    """
    from nas.data.options import DataOptions
    from nas.evaluation.evaluate import evaluate
    from nas.evaluation.options import ModelOptions
    from nas.experiment.options import parse_records

    _check_split(split, ["test", "all", "val", "train"])
    data_options, model_options = parse_records(options, [DataOptions, ModelOptions], "evaluate_models")
    with _open_progress(progress) as receiver:
        return evaluate(
            _list_paths(models, "models"),
            data,
            out=None if out is None else _get_path(out, "out"),
            split=split,
            budget=budget,
            options=data_options,
            model_options=model_options,
            robustness=robustness,
            gallery=gallery,
            names=names,
            progress=receiver,
        )


@isolate_host()
def predict_frames(
    model: ModelArgument,
    data: DataArgument,
    *,
    out: PathArgument | None = None,
    split: Literal["train", "val", "test"] | None = None,
    include_seen: bool = False,
    use_float: bool = False,
    progress: bool | Progress = True,
    **options: Unpack[DataArguments],
) -> PredictionResult:
    """Run an exported network on frames, with its thresholds and its decoder, as `nas predict` does.

    Args:
        model: An export directory, or the result of `export_model`.
        data: A directory of images, a manifest, a DataFrame, or a uint8 RGB array of shape (frames, height, width, 3).
        out: A `.csv` or `.xlsx` file for the predictions. By default, nothing is written.
        split: Keeps only the frames of this split.
        include_seen: Whether the metrics include frames that the network was trained or validated on.
        use_float: Whether to run the float ONNX file instead of the int8 network.
        progress: Whether to show progress in the terminal or the notebook, or a `Progress` that receives it.
        **options: How to read `data`.

    Returns:
        A row of predictions for each frame, and metrics if the frames have labels.

    Raises:
        UserError: The export, an option or the data is unusable, or a file of yours at `out` would be lost.
    """
    from nas.data.options import DataOptions
    from nas.experiment.options import parse_records
    from nas.export.predict import predict

    _check_split(split, ["train", "val", "test", None])
    (data_options,) = parse_records(options, [DataOptions], "predict_frames")
    with _open_progress(progress) as receiver:
        return predict(
            _get_path(model, "model"),
            data,
            out=None if out is None else _get_path(out, "out"),
            options=data_options,
            split=split,
            include_seen=include_seen,
            use_float=use_float,
            progress=receiver,
        )


@isolate_host()
def review_study(
    model: ModelArgument,
    data: DataArgument,
    *,
    out: PathArgument,
    progress: bool | Progress = True,
    **options: Unpack[DataArguments],
) -> StudyReview:
    """Replay an exported network and its transmit policy over one study, and write a page, as `nas review` does.

    Args:
        model: An export directory, or the result of `export_model`.
        data: One study: a video, a directory of frames, a manifest, a DataFrame or an array. It needs no labels.
        out: The directory for `review.html`, which holds patient images.
        progress: Whether to show progress in the terminal or the notebook, or a `Progress` that receives it.
        **options: How to read `data`.

    Returns:
        Each captured frame's organ and alarm, whether it is sent, and the study's energy.

    Raises:
        UserError: The export or the data is unusable, the data has several studies, or `out` holds other files.
    """
    from nas.data.inputs import open_data
    from nas.data.options import DataOptions
    from nas.evaluation import review
    from nas.experiment.options import parse_records

    (data_options,) = parse_records(options, [DataOptions], "review_study")
    with open_data(data) as paths, _open_progress(progress) as receiver:
        if len(paths) != 1:
            raise UserError(f"data: it has {len(paths)} data sets, expected 1; pass one study")
        return review.review_study(
            _get_path(model, "model"), paths[0], out=_get_path(out, "out"), options=data_options, progress=receiver
        )


def _check_split(split: str | None, valid_splits: Sequence[str | None]) -> None:
    """Raise `UserError` if `split` is not one of `valid_splits`."""
    if split not in valid_splits:
        raise UserError(f"split is {split!r}; pass one of {', '.join(map(repr, valid_splits))}")


def _get_path(argument: object, name: str) -> Path:
    """Return the string or path `argument` with `~` expanded, or the directory of a result.

    Raises:
        UserError: `argument`, the value of the parameter `name`, is neither.
    """
    path = getattr(argument, "directory", argument)
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"{name}: it is a {type(argument).__name__}; pass a path, or a result of these functions")
    return Path(path).expanduser()


def _list_paths(argument: object, name: str) -> list[Path]:
    """Return the path of `argument`, or of each item if it is a list or a tuple, as `_get_path` does for `name`."""
    items = argument if isinstance(argument, list | tuple) else [argument]
    return [_get_path(item, name) for item in items]


def _open_progress(progress: bool | Progress) -> AbstractContextManager[Progress]:
    """Return a context manager that yields `progress` itself, a display if it is True, or a silent one if false."""
    if isinstance(progress, Progress) or not progress:
        return nullcontext(progress or SILENT)
    from nas.cli.display import display_progress

    return display_progress()


@contextmanager
def _open_config[ConfigT: RunConfig](
    config_type: type[ConfigT], path: PathArgument | None, arguments: dict[str, Any]
) -> Iterator[ConfigT]:
    """Yield a config of `config_type` from the file at `path`, if any, and `arguments`.

    Data that is in memory is written to a private temporary directory, which is deleted on exit.

    Raises:
        UserError: An argument is unknown or invalid.
    """
    from nas.cost.budget import Budget
    from nas.data.inputs import write_data
    from nas.experiment.config_file import load_config

    if isinstance(arguments["budget"], Budget):
        arguments["budget"] = arguments["budget"].model_dump(mode="json", exclude_defaults=True)
    for name in ("recipe", "source"):
        if hasattr(arguments.get(name), "directory"):
            arguments[name] = _get_path(arguments[name], name)
    if rivals := arguments.get("rivals"):
        arguments["rivals"] = _list_paths(rivals, "rivals")
    with tempfile.TemporaryDirectory(prefix="nas-") as directory:
        for name in ("data", "unlabelled"):
            if arguments.get(name) is not None:
                # A run's default directory is named after the data's directory.
                arguments[name] = write_data(arguments[name], Path(directory, name, "dataframe"))
        yield load_config(config_type, arguments, None if path is None else _get_path(path, "config"))
