import numpy as np
import pytest
from sklearn.metrics import f1_score

from nas.data.frames import Frames
from nas.data.sampling import sample_balanced_validation, sample_training_frames, sample_validation_frames
from tests.helpers.manifests import count_classes, make_long_studies, split_rows

SHORT_ORGAN_COUNTS = [8 * 12, 6 * 12]


@pytest.fixture(scope="module")
def frames(tmp_path_factory) -> Frames:
    return split_rows(tmp_path_factory.mktemp("long"), make_long_studies())


@pytest.fixture(scope="module")
def one_study(frames: Frames) -> Frames:
    return frames.take(frames.table["study"] == "3")


def get_row_numbers(sample: Frames):
    return sample.table["given_path"].str.removesuffix(".png").astype(int)


def test_training_sample_follows_paper(frames):
    sample = sample_training_frames(frames, seed=0, max_frames=3000, min_frames=0)
    assert count_classes(sample, "anomaly") == {"normal": 1500, "anomaly": 1500}
    assert list(count_classes(sample, "organ").values())[:2] == SHORT_ORGAN_COUNTS
    assert (sample.table["findings"] == "polyp").sum() >= 0.9 * (frames.table["findings"] == "polyp").sum()


def test_seed_determines_training_sample(frames):
    samples = [sample_training_frames(frames, seed=seed, max_frames=3000, min_frames=0) for seed in (0, 0, 1)]
    assert samples[0].compute_fingerprint() == samples[1].compute_fingerprint() != samples[2].compute_fingerprint()


def test_no_study_dominates_anomalies(frames):
    def get_largest_fraction(sample: Frames):
        return sample.table["study"][sample.labels("anomaly") == 1].value_counts(normalize=True).max()

    assert get_largest_fraction(frames) > 0.7
    assert get_largest_fraction(sample_training_frames(frames, seed=0)) < 0.25


def test_training_sample_has_minimum_size(frames, one_study):
    assert len(sample_training_frames(one_study, seed=0)) == len(one_study)
    assert len(sample_training_frames(frames, seed=0)) == 10_000


def test_balanced_validation_has_equal_classes(one_study):
    counts = count_classes(sample_balanced_validation(one_study, seed=0), "anomaly")
    assert counts["normal"] == counts["anomaly"]


def test_frames_without_anomaly_labels_are_sampled_by_class(tmp_path):
    frames = split_rows(tmp_path, make_long_studies(4).drop(columns=["anomaly", "findings"]))
    sample = sample_training_frames(frames, seed=0, max_frames=956)
    assert list(count_classes(sample, "organ").values()) == [32, 24, 300, 300, 300]


@pytest.mark.parametrize("max_frames", [1, 20, 300, 3000])
def test_validation_sample_keeps_limit_order_and_weight(frames: Frames, max_frames):
    sample = sample_validation_frames(frames, max_frames=max_frames)
    assert 0.9 * max_frames <= len(sample) <= max_frames
    assert (np.diff(get_row_numbers(sample)) > 0).all()
    assert sample.table["weight"].sum() == pytest.approx(len(frames))


def test_validation_weights_reproduce_class_counts(frames):
    sample = sample_validation_frames(frames, max_frames=3000)
    keys = ["study", "label:organ", "label:anomaly"]
    np.testing.assert_allclose(sample.table.groupby(keys)["weight"].sum(), frames.table.groupby(keys).size())


def test_validation_sample_keeps_organ_transitions(frames):
    sample = sample_validation_frames(frames, max_frames=3000)
    transitions = np.flatnonzero(np.diff(frames.labels("organ")) > 0)
    window_paths = frames.table["path"].take((transitions[:, None] + np.arange(-5, 6)).ravel())
    assert set(window_paths) <= set(sample.table["path"])
    assert list(count_classes(sample, "organ").values())[:2] == SHORT_ORGAN_COUNTS


@pytest.mark.parametrize("task", ["organ", "anomaly"])
@pytest.mark.parametrize("error_rate", [0.05, 0.2])
def test_sampled_and_full_scores_agree(frames, task, error_rate):
    rng = np.random.default_rng(0)
    targets = frames.labels(task)
    bursts = np.arange(len(targets)) // 50
    is_error = rng.random(len(targets))[bursts] < error_rate
    predictions = np.where(is_error, rng.integers(0, targets.max() + 1, len(targets))[bursts], targets)

    def compute_score(sample: Frames):
        rows = get_row_numbers(sample)
        weights = sample.table["weight"] / sample.table.groupby("study")["weight"].transform("sum")
        return f1_score(targets[rows], predictions[rows], average="macro", sample_weight=weights)

    assert compute_score(sample_validation_frames(frames, max_frames=3000)) == pytest.approx(
        compute_score(frames), abs=0.02
    )
