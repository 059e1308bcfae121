"""The inference loop: row order, shared decoding, features and perturbations, across batch boundaries."""

from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from nas.data.frames import Frames
from nas.data.load import load_frames
from nas.inference import predictor
from nas.inference.predictor import Predictor, Preprocessing, predict_frames
from nas.progress import Progress
from nas.sensor.perturbations import PERTURBATIONS
from tests.helpers.evaluation_models import write_studies


@pytest.fixture(scope="module")
def frames(tmp_path_factory) -> Frames:
    return load_frames([write_studies(tmp_path_factory.mktemp("studies"))]).take(np.arange(30))


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(predictor, "_MAX_BATCH_SIZE", 7)


def create_identity_predictor(resolution):
    """Return a predictor whose output `pixels` is its flattened input."""

    def flatten_pixels(pixels):
        return [pixels.reshape(len(pixels), -1)]

    return Predictor(flatten_pixels, ["pixels"], Preprocessing(resolution, resolution))


def read_expected_pixels(frames: Frames, resolution):
    images = [Image.open(path) for path in frames.table["path"]]
    return [np.ravel(image.resize((resolution, resolution), Image.Resampling.BILINEAR)) for image in images]


def test_predictors_receive_their_pixels_in_order(frames: Frames):
    resolutions = [8, 16, 8]
    results = predict_frames([create_identity_predictor(resolution) for resolution in resolutions], frames)
    for resolution, outputs in zip(resolutions, results, strict=True):
        assert np.array_equal(outputs["pixels"], read_expected_pixels(frames, resolution))


def test_frames_are_decoded_once(frames: Frames, monkeypatch):
    open_image = Mock(wraps=Image.open)
    monkeypatch.setattr(Image, "open", open_image)
    predict_frames([create_identity_predictor(8), create_identity_predictor(16)], frames)
    assert open_image.call_count == len(frames)


def test_progress_is_reported_once_per_batch(frames: Frames):
    progress = Mock(Progress)
    predict_frames([create_identity_predictor(8)] * 2, frames, progress=progress, stage="Stage")
    expected = [("Stage", done, 30) for done in (7, 14, 21, 28, 30)]
    assert [call.args for call in progress.advance.call_args_list] == expected


def test_radiomics_stay_aligned_with_frames(frames: Frames, monkeypatch):
    monkeypatch.setattr(predictor, "radiomics", Mock(return_value=np.arange(30)[:, None]))

    def return_features(pixels, features):
        assert len(pixels) == len(features)
        return [features]

    feature_predictor = Predictor(return_features, ["row"], Preprocessing(8, 8), uses_radiomics=True)
    _, outputs = predict_frames([create_identity_predictor(8), feature_predictor], frames)
    assert outputs["row"].ravel().tolist() == list(range(30))


def test_perturbations_are_interleaved_and_independent_of_other_frames(frames: Frames):
    predictors = [create_identity_predictor(8)]
    perturbations = [None, *PERTURBATIONS]
    (all_outputs,) = predict_frames(predictors, frames, perturbations=perturbations)
    (last_outputs,) = predict_frames(predictors, frames.take([29]), perturbations=perturbations)
    assert np.array_equal(all_outputs["pixels"][:: len(perturbations)], read_expected_pixels(frames, 8))
    assert np.array_equal(all_outputs["pixels"][-len(perturbations) :], last_outputs["pixels"])
