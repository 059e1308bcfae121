"""FuseCaps: a DenseNet embedding concatenated with that of an MLP over radiomics.

It is a float-only torch module with no Graph, so its cost is only counted, and it is exported to ONNX only.
"""

import logging
import threading
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from onnx import helper
from torch import Tensor, nn
from torchvision.models import DenseNet

from nas.cost.cost import CountedCost
from nas.data.frames import Frames
from nas.data.radiomics import FEATURE_COUNT, radiomics
from nas.experiment.experiment import Experiment
from nas.experiment.finalists import Finalist
from nas.export.onnx import build_onnx_metadata
from nas.files import write_atomic
from nas.host import isolate_host
from nas.inference.predictor import Predictor, Preprocessing
from nas.model.network import count_params_and_macs
from nas.model.storage import read_tensors
from nas.progress import SILENT, Progress
from nas.run.records import CostedNetwork
from nas.run.settings import FuseCapsSettings, Recipe
from nas.space.graph import INPUT
from nas.task import UNKNOWN, Task
from nas.training.batches import FrameDataset
from nas.training.device import select_device
from nas.training.inference import compute_logits

_MLP_WIDTH = 1024
_MLP_DROPOUT = 0.5
_MAX_Z_SCORE = 10.0  # the texture ratios of a blank frame are otherwise enormous


class FeatureScaler(nn.Module):
    """Standardises `feature_count` features. It is part of the network, so the exported file takes raw features."""

    mean: Tensor
    scale: Tensor

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_count))
        self.register_buffer("scale", torch.ones(feature_count))

    def fit(self, features: np.ndarray) -> None:
        """Set each column's mean and scale (1 / standard deviation) from `features`, of shape (frames, features).

        Values that are not finite are ignored. A constant feature gets scale 0.
        """
        finite = np.ma.masked_invalid(features.astype(np.float64))
        mean = finite.mean(0).filled(0)
        std = finite.std(0).filled(0)
        self.mean.copy_(torch.from_numpy(mean))
        self.scale.copy_(torch.from_numpy(np.divide(1, std, np.zeros_like(std), where=std > 1e-6 * abs(mean))))

    def forward(self, features: Tensor) -> Tensor:
        """Return the z-scores of `features` (frames, features), clamped to ±_MAX_Z_SCORE, with 0 for NaN."""
        z_scores = (features - self.mean) * self.scale
        return z_scores.masked_fill(z_scores.isnan(), 0).clamp(-_MAX_Z_SCORE, _MAX_Z_SCORE)


class FuseCaps(nn.Module):
    """The network of `settings`, with a classifier for each of `tasks`. With `feature_count` 0 it has no MLP."""

    def __init__(self, settings: FuseCapsSettings, tasks: Sequence[Task], *, feature_count: int = 0) -> None:
        super().__init__()
        growth = settings.growth
        width = settings.embedding
        # torchvision's transitions halve the channels, which is the paper's compression of 0.5.
        densenet = DenseNet(growth, (settings.layers,) * settings.blocks, 2 * growth, drop_rate=settings.dropout)
        self.trunk = nn.Sequential(densenet.features, nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.projection = nn.Sequential(
            nn.Linear(densenet.classifier.in_features, width), nn.BatchNorm1d(width), nn.ReLU()
        )
        self.standardise = FeatureScaler(feature_count)  # the attribute name is part of the stored tensor names
        self.mlp = _build_mlp(feature_count, width) if feature_count else None
        fused_width = 2 * width if feature_count else width
        self.classifiers = nn.ModuleList(nn.Linear(fused_width, len(task.classes)) for task in tasks)
        self.resolution = settings.resolution
        self.to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor, features: Tensor | None = None) -> list[Tensor]:
        """Return the logits of each task, of shape (frames, classes), for NCHW RGB `pixels` in 0..1.

        `features` are the raw radiomics, of shape (frames, `feature_count`). They are required if the network has an
        MLP, and otherwise are ignored and may be None.
        """
        embedding = self.projection(self.trunk(pixels.contiguous(memory_format=torch.channels_last)))
        if self.mlp is not None:
            embedding = torch.cat([embedding, self.mlp(self.standardise(features))], 1)
        return [classifier(embedding) for classifier in self.classifiers]

    def create_example_inputs(self, batch_size: int = 1) -> tuple[Tensor, ...]:
        """Return placeholder arguments of `forward` for `batch_size` frames, for counting and exporting.

        They are float zeros of shape (`batch_size`, 3, resolution, resolution) and, if the network has an MLP, the mean
        radiomics as (`batch_size`, features).
        """
        mean = self.standardise.mean
        pixels = mean.new_zeros(batch_size, 3, self.resolution, self.resolution)
        return (pixels,) if self.mlp is None else (pixels, mean.repeat(batch_size, 1))


def _build_mlp(feature_count: int, width: int) -> nn.Sequential:
    """Return the radiomics MLP: `feature_count` inputs, _MLP_WIDTH hidden units and `width` outputs, with dropout."""
    return nn.Sequential(
        nn.Linear(feature_count, _MLP_WIDTH),
        nn.ReLU(),
        nn.Dropout(_MLP_DROPOUT),
        nn.Linear(_MLP_WIDTH, width),
        nn.Dropout(_MLP_DROPOUT),
    )


def build_fusecaps(recipe: Recipe, tasks: Sequence[Task], training_set: FrameDataset) -> FuseCaps:
    """Return the untrained network of `recipe` for `tasks`, with its feature scaler fitted to `training_set`."""
    assert recipe.fusecaps
    model = FuseCaps(recipe.fusecaps, tasks, feature_count=training_set.features.shape[1])
    model.standardise.fit(training_set.features)
    return model


def compute_recipe_features(recipe: Recipe, frames: Frames, progress: Progress = SILENT) -> np.ndarray:
    """Return the raw float32 radiomics of `frames` as (frames, features), with no columns if `recipe` uses none."""
    if not (recipe.fusecaps and recipe.fusecaps.radiomics):
        return np.zeros((len(frames), 0), np.float32)
    return radiomics(frames.table["path"], recipe.fusecaps.resolution, framing=frames.framing, progress=progress)


def convert_fusecaps_to_onnx(model: FuseCaps, tasks: Sequence[Task], *, simulated: bool) -> bytes:
    """Return `model` as an ONNX file with a dynamic batch size and one output for each of `tasks`.

    It takes float NCHW RGB pixels in 0..1 and, if the network has an MLP, raw `radiomics` as (batch, features). Each
    output is float logits (batch, classes). `simulated` goes in the metadata. `model` is left in evaluation mode.
    """
    example_inputs = model.eval().create_example_inputs(2)
    output_names = [task.name for task in tasks]
    input_names = [f"{name}_" if name in output_names else name for name in (INPUT, "radiomics")]
    logger = logging.getLogger("torch.onnx")
    with isolate_host(), warnings.catch_warnings(action="ignore"):
        logger.setLevel(logging.ERROR)
        program = torch.onnx.export(
            model,
            example_inputs,
            input_names=input_names[: len(example_inputs)],
            output_names=output_names,
            dynamic_shapes=[{0: "batch"}] * len(example_inputs),
            verbose=False,
        )
    assert program
    proto = program.model_proto
    for element in (proto.graph, *proto.graph.node, *proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        element.ClearField("metadata_props")  # stack traces, which contain local paths
    helper.set_model_props(proto, build_onnx_metadata(tasks, model.resolution, simulated=simulated))
    return proto.SerializeToString()


def load_fusecaps_finalist(experiment: Experiment) -> Finalist:
    """Return the trained FuseCaps network of `experiment` as a finalist, and write its ONNX file next to its weights.

    Its cost is only its parameters and MACs, so only those limits of the budget are checked.
    """
    settings = experiment.settings
    recipe = settings.recipe
    assert recipe.fusecaps
    uses_radiomics = recipe.fusecaps.radiomics
    model = FuseCaps(recipe.fusecaps, settings.tasks, feature_count=FEATURE_COUNT if uses_radiomics else 0)
    weights_path = experiment.run.weights(recipe.id)
    model.load_state_dict(read_tensors(weights_path))
    onnx_content = convert_fusecaps_to_onnx(model, settings.tasks, simulated=settings.simulated)
    write_atomic(weights_path.with_suffix(".onnx"), onnx_content)
    params, macs = count_params_and_macs(model, *model.create_example_inputs())
    limits = settings.budget.get_limits()
    network = CostedNetwork(
        id=recipe.id,
        label=recipe.label,
        architecture=None,
        cost=CountedCost(params=params, macs=macs),
        over_budget=params > limits.get("params", params) or macs > limits.get("macs", macs),
    )
    model_lock = threading.Lock()  # concurrent batches would compete for one module and one device's memory

    def run_network(pixels: np.ndarray, features: np.ndarray | None = None) -> list[np.ndarray]:
        """Return float logits (frames, classes) for each task, in order, running one batch at a time across threads.

        `pixels` is a uint8 NHWC RGB batch at the model's resolution. `features` are its raw radiomics, of shape
        (frames, features), or None if the recipe uses none.
        """
        no_labels = np.full((len(pixels), len(settings.tasks)), UNKNOWN)
        device = select_device(cpu=experiment.config.cpu)
        with model_lock:
            return compute_logits(
                model, FrameDataset({model.resolution: pixels}, no_labels, features=features, device=device)
            )

    def load_predictor() -> Predictor:
        """Return a predictor of the already loaded float `model`, for the sensor of the run's frames."""
        frames = experiment.dataset.frames
        preprocessing = Preprocessing(model.resolution, model.resolution, frames.sensor, framing=frames.framing)
        return Predictor(run_network, [task.name for task in settings.tasks], preprocessing, uses_radiomics)

    return Finalist(network, load_predictor, load_float_predictor=None, fold_loaders=[load_predictor])
