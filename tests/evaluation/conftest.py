from pathlib import Path

import pytest

from nas.data.frames import Frames
from nas.data.load import load_frames
from nas.evaluation.evaluate import evaluate
from nas.evaluation.options import ModelOptions
from nas.scoring.evaluation_results import EvaluationReport
from nas.scoring.records import Evaluation
from tests.helpers.evaluation_models import (
    HTML_INJECTION_NAME,
    write_colour_classifier,
    write_scored_export,
    write_studies,
)


@pytest.fixture(scope="session")
def manifest(tmp_path_factory) -> Path:
    return write_studies(tmp_path_factory.mktemp("studies"))


@pytest.fixture(scope="session")
def frames(manifest, private_cache) -> Frames:
    return load_frames([manifest])


@pytest.fixture(scope="session")
def exported(frames, tmp_path_factory) -> tuple[Path, Evaluation]:
    """An export directory, and the test result that its run would report."""
    return write_scored_export(frames, tmp_path_factory.mktemp("export") / "ours")


@pytest.fixture(scope="session")
def compared(exported, manifest, tmp_path_factory) -> tuple[EvaluationReport, Path]:
    """The evaluation of the export and a red detector with every option, and its output directory."""
    directory = tmp_path_factory.mktemp("compared")
    models = [exported[0], write_colour_classifier(directory / f"{HTML_INJECTION_NAME}.onnx")]
    options = ModelOptions(threshold=0.6)
    return evaluate(models, [manifest], out=directory, model_options=options, robustness=True, gallery=True), directory
