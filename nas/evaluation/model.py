"""Reading an export or a standalone model file, and binding it to the tasks of some data."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nas.cost.budget import Budget
from nas.cost.cost import Cost, CountedCost, LayerCost
from nas.cost.profile import profile
from nas.data.names import format_names
from nas.data.split_record import SplitRecord
from nas.errors import UserError
from nas.evaluation.heads import OutputHead, match_heads, merge_classes
from nas.evaluation.options import (
    DEFAULT_MODEL_OPTIONS,
    SKIPPED,
    ModelOptions,
    build_input_converter,
    describe_input,
    resolve_model_path,
)
from nas.files import compute_digest
from nas.inference.classifier import Classifier
from nas.inference.loading import load_classifier, load_export_predictor
from nas.inference.predictor import Predictor, Preprocessing
from nas.messages import Message
from nas.run.costs import with_export_camera
from nas.run.records import MANIFEST_FILE, SPLIT_FILE, ExportManifest, read_export_manifest
from nas.scoring.predictions import Outputs
from nas.sensor import DEFAULT_FRAMING, Framing, Sensor
from nas.settings import normalise_name
from nas.task import ALARM, MULTI_LABEL, ORGAN, Task


@contextmanager
def _prefix_errors(path: Path) -> Iterator[None]:
    """Start the message of any `UserError` with `path`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from error


@dataclass(frozen=True)
class ModelFile:
    """A model before any data is read. An export has a `manifest`, and a standalone file a `classifier`."""

    name: str
    path: Path
    options: ModelOptions = DEFAULT_MODEL_OPTIONS  # an export always has the defaults
    manifest: ExportManifest | None = None
    classifier: Classifier | None = None
    split_record: SplitRecord | None = None  # the images that it trained and validated on, if they are known

    @property
    def tasks(self) -> tuple[Task, ...]:
        """The tasks that it may predict. For a standalone file they may be incomplete, and may lack their classes."""
        if self.manifest:
            return self.manifest.tasks
        assert self.classifier
        outputs = self.classifier.output_specs if self.classifier.is_nas_export else ()
        classes = {output.name: output.classes for output in outputs}
        for name in (*self.options.outputs, *self.options.classes):
            if name != SKIPPED:
                classes.setdefault(name, ())
        return tuple(Task(normalise_name(name), classes[name], MULTI_LABEL if ":" in name else "") for name in classes)


def read_model_file(path: Path, options: ModelOptions) -> ModelFile:
    """Read `path`: an export directory, a `.tflite` or `.onnx` file with `options`, or a YAML file that names one.

    A YAML file's options replace `options`, and an export ignores them. A file has a split record only if it is still
    unchanged inside its export directory.

    Raises:
        UserError: The model is missing, damaged, or not an image classifier.
    """
    model_path, options = resolve_model_path(path.expanduser(), options)
    name = path.resolve().name if model_path == path.expanduser() else path.stem
    if model_path.is_dir():
        manifest = read_export_manifest(model_path)
        return ModelFile(name, model_path, manifest=manifest, split_record=_read_split(model_path, manifest.files))
    with _prefix_errors(model_path):
        classifier = load_classifier(model_path)
    split_record = None
    if classifier.is_nas_export and (model_path.parent / MANIFEST_FILE).is_file():  # it is still in its export
        digests = read_export_manifest(model_path.parent).files
        if compute_digest(model_path.read_bytes()) in digests.values():
            split_record = _read_split(model_path.parent, digests)
    return ModelFile(name, model_path, options, classifier=classifier, split_record=split_record)


def _read_split(export_directory: Path, file_names: Collection[str]) -> SplitRecord | None:
    """Return the split record in `export_directory`, or None if `file_names`, from its manifest, do not list one."""
    return SplitRecord.from_file(export_directory / SPLIT_FILE) if SPLIT_FILE in file_names else None


class ModelCost(NamedTuple):
    """A model's total cost, its per-layer costs if it was profiled, and the limits of those figures."""

    cost: Cost | CountedCost
    layers: Sequence[LayerCost] = ()
    warnings: tuple[Message, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Model(Predictor):
    """A model file that is bound to the tasks of some data. It predicts the logits of `tasks`, not its raw outputs.

    Attributes:
        file: The model as it was read.
        heads: One for each task of the data that the model predicts, followed by an export's other tasks.
        warnings: How the file was interpreted, and what could not be checked.
    """

    file: ModelFile
    heads: tuple[OutputHead, ...]
    warnings: tuple[Message, ...] = ()

    @property
    def name(self) -> str:
        """The name under which it is reported."""
        return self.file.name

    @property
    def tasks(self) -> tuple[Task, ...]:
        """The task of each head."""
        return tuple(head.task for head in self.heads)

    @property
    def reorderable_columns(self) -> tuple[str, ...]:
        """The tasks and multi-label columns whose class order neither the file nor the user specifies."""
        classifier = self.file.classifier
        if not classifier:
            return ()
        specified = {normalise_name(task) for task in self.file.options.classes}
        tasks = [head.task for head in self.heads if not classifier.output_specs[head.output_index].classes]
        if classifier.is_nas_export:  # it has the standard order of the standard tasks
            tasks = [task for task in tasks if task.kind not in (ALARM, MULTI_LABEL) and task.name != ORGAN]
        return tuple(dict.fromkeys(task.column for task in tasks if normalise_name(task.column) not in specified))

    @property
    def has_assumed_scaling(self) -> bool:
        """Whether it is a third-party file whose input scaling the user did not specify."""
        classifier = self.file.classifier
        options = self.file.options
        return bool(classifier and not (classifier.is_nas_export or options.input_range or options.has_normalisation))

    @property
    def has_assumed_fit(self) -> bool:
        """Whether it is a standalone file whose `fit` the user did not specify."""
        return bool(self.file.classifier) and not (self.file.options.fit or self.file.options.stretch)

    @property
    def assumed_options(self) -> tuple[str, ...]:
        """The options, of `--classes` and `--input-range`, whose defaults were used but the file cannot confirm."""
        assumed = ["--classes"] if self.reorderable_columns else []
        classifier = self.file.classifier
        if classifier and self.has_assumed_scaling and classifier.input_spec.dtype.kind == "f":
            assumed.append("--input-range")
        return tuple(assumed)

    def predict_batch(self, *inputs: np.ndarray) -> Outputs:
        """Return, by task name, each head's logits for one batch, of shape (frames, the task's classes).

        `inputs` are the preprocessed uint8 images, of shape (frames, height, width, channels), followed by their
        radiomic features if the model takes them. Logits are float, or int8 in LOGIT_SCALE steps. Raise `UserError` if
        an output is not finite, or is an invalid probability.
        """
        with _prefix_errors(self.file.path):
            outputs = self.run_network(*inputs)
            return {head.task.name: head.compute_logits(outputs) for head in self.heads}

    def restrict_to_tasks(self, tasks: Sequence[Task]) -> Model:
        """Return it with only the heads of `tasks`. An export keeps all, since one may set the stride of the others."""
        if self.file.manifest:
            return self
        names = {task.name for task in tasks}
        return replace(self, heads=tuple(head for head in self.heads if head.task.name in names))

    def compute_cost(self, budget: Budget) -> ModelCost:
        """Return its cost on the target of `budget`, including the resize from the budget's frame size.

        An export keeps its own camera and framing, and returns its stored cost if that is for the same hardware or if
        it is float-only. An ONNX file's cost is an estimate for int8. A standalone file that cannot be profiled has
        only its parameter and MAC counts, with a warning that gives the cause.

        Raises:
            UserError: An int8 export cannot be profiled on the target.
        """
        manifest = self.file.manifest
        classifier = self.file.classifier
        if manifest:
            budget = with_export_camera(budget, manifest).with_frame_size(budget.frame_size)
            if not manifest.int8 or _has_same_hardware(manifest.budget, budget):
                return ModelCost(manifest.cost)
        # The sensor's unpacking and resize are costed only for an input that the firmware could produce.
        is_square = self.preprocessing.width == self.preprocessing.height
        if not is_square or (classifier and classifier.input_spec.channels != budget.channels):
            budget = budget.model_copy(update={"sensor": None})
        try:
            result = profile(self.file.path, budget, tasks=self.tasks)
        except UserError as error:
            if not classifier:
                raise
            cause = str(error).removeprefix(f"{self.file.path}: ").replace(str(self.file.path), self.name)
            text = f"It has no latency, SRAM or flash on the target: {cause}."
            return ModelCost(classifier.counted_cost, warnings=(Message("cost_unknown", text),))
        warnings = [warning for warning in result.warnings if warning.code == "estimated_from_onnx"]
        if result.cost.unsupported_ops:
            text = f"Its cost omits {format_names(result.cost.unsupported_ops)}, which the cost model does not support."
            warnings.append(Message("cost_incomplete", text))
        return ModelCost(result.cost, result.layers, tuple(warnings))


def _has_same_hardware(first: Budget, second: Budget) -> bool:
    """Return whether two budgets have equal `target`, `power_mw` and `frame_size`."""
    fields = {"target", "power_mw", "frame_size"}
    return first.model_dump(include=fields) == second.model_dump(include=fields)


def bind_model(
    file: ModelFile, tasks: Sequence[Task], sensor: Sensor | None, framing: Framing = DEFAULT_FRAMING
) -> Model:
    """Bind `file` to the data's `tasks`. A standalone file gets `sensor` and `framing`, and an export its own.

    The result can be run, and maps the file's outputs to the classes of `tasks`. It has a warning for each task of
    which the model lacks a class.

    Raises:
        UserError: The model's outputs cannot be matched to `tasks`, or its options do not suit its input.
    """
    model = (
        _bind_export(file, file.manifest, tasks)
        if file.manifest
        else _bind_standalone_file(file, tasks, sensor, framing)
    )
    warnings = list(model.warnings)
    for head in model.heads:
        if missing := [name for name in head.task.classes if name not in head.classes]:
            text = f"It has no {head.task.name} class for {format_names(missing)}, so it misclassifies all such frames."
            warnings.append(Message("model_lacks_classes", text, subject=head.task.name))
    return replace(model, warnings=tuple(warnings))


def _bind_export(file: ModelFile, manifest: ExportManifest, tasks: Sequence[Task]) -> Model:
    """Load the network of the export `file`, with a head for each task of `manifest`.

    The heads of the data's `tasks` come first, in that order, and gain the classes that only the data has. An export
    that was trained on simulated studies gets a warning.
    """
    predictor = load_export_predictor(file.path, manifest)
    data_tasks = {task.name: task for task in tasks}
    with _prefix_errors(file.path):
        heads = [
            OutputHead(merge_classes(data_tasks.get(task.name, task), task.classes), task.classes, index)
            for index, task in enumerate(manifest.tasks)
        ]
    positions = {name: position for position, name in enumerate(data_tasks)}
    heads.sort(key=lambda head: positions.get(head.task.name, len(positions)))
    warnings = (Message("trained_on_simulation", "It was trained on simulated studies."),) if manifest.simulated else ()
    return Model(**vars(predictor), file=file, heads=tuple(heads), warnings=warnings)


def create_runner(classifier: Classifier, options: ModelOptions) -> Callable[[np.ndarray], list[np.ndarray]]:
    """Return a function that runs `classifier` on uint8 NHWC pixels, converted as `options` specify.

    Raises:
        UserError: `options` do not suit the classifier's input.
    """
    convert_pixels = build_input_converter(classifier.input_spec, options)
    return lambda pixels: classifier.run_batch(convert_pixels(pixels))


def _bind_standalone_file(file: ModelFile, tasks: Sequence[Task], sensor: Sensor | None, framing: Framing) -> Model:
    """Return `file` as a model with a head for each of `tasks` that it predicts, and a warning on how it is read.

    Frames pass through a simulation of `sensor`, unless it is None, and `framing`. `file.options` convert them.
    """
    classifier = file.classifier
    assert classifier
    spec = classifier.input_spec
    framing = file.options.apply_fit(framing)
    with _prefix_errors(file.path):
        run_network = create_runner(classifier, file.options)
        heads = match_heads(classifier.output_specs, tasks, file.options, sort_classes=not classifier.is_nas_export)
    outputs = "; ".join(f"{head.task.name} as {head.kind} of {format_names(head.classes)}" for head in heads)
    text = f"Its input was {describe_input(spec, file.options, framing)}, and its outputs were read for {outputs}."
    if sensor:
        text += f" It receives frames from the budget's {sensor.format_description()} sensor."
    return Model(
        run_network=run_network,
        output_names=[output.name for output in classifier.output_specs],
        preprocessing=Preprocessing(spec.width, spec.height, sensor, spec.channels == 1, framing),
        file=file,
        heads=tuple(heads),
        warnings=(Message("model_interpretation", text), *classifier.warnings),
    )
