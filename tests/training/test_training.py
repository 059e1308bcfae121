import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from nas.model.network import Network
from nas.model.storage import load_network, module_to_safetensors
from nas.training.augmentation import augment_pixels, normalise_pixels
from nas.training.batches import FrameDataset, TeacherCache
from nas.training.inference import build_teacher_cache, compute_logits, read_teacher_cache, serialise_teacher_cache
from nas.training.loop import DivergedError, TrainingSchedule, train_module
from tests.helpers.networks import (
    SMALL_GRAPH,
    create_colour_dataset,
    create_loss,
    fit_small_network,
    generate_colour_frames,
)

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
SCHEDULE = TrainingSchedule(steps=80, learning_rate=5e-3)
PIXELS, LABELS = generate_colour_frames()


@pytest.fixture(scope="module")
def teacher() -> Network:
    return fit_small_network(create_colour_dataset(), SCHEDULE, int8=False)


@pytest.fixture(scope="module")
def student_dataset(teacher) -> FrameDataset:
    """A dataset with a teacher cache. Its first 64 frames have an organ label, and no frame has an anomaly label."""
    labels = np.full_like(LABELS, -1)
    labels[:64, 0] = LABELS[:64, 0]
    dataset = FrameDataset({48: PIXELS}, labels, balanced=True)
    dataset.teacher_cache = build_teacher_cache(teacher, dataset, crop_count=1024, augment="photo", seed=0)
    return dataset


@pytest.mark.parametrize("device", DEVICES)
def test_int8_network_learns_from_partial_labels(device):
    labels = LABELS.copy()
    labels[::2, 0] = -1
    labels[1::2, 1] = -1
    dataset = FrameDataset({48: PIXELS}, labels, device=device)
    network = fit_small_network(dataset, SCHEDULE)
    for task_index, logits in enumerate(compute_logits(network, dataset)):
        assert logits.dtype == np.int8
        assert (logits.argmax(1) == LABELS[:, task_index]).mean() > 0.95


def test_each_epoch_is_a_new_permutation():
    dataset = FrameDataset({8: np.zeros((12, 8, 8, 3), np.uint8)}, np.arange(12)[:, None])
    rows = torch.cat([dataset.sample_batch(8, 8, seed=3, step=step).labels[:, 0] for step in range(3)]).tolist()
    assert sorted(rows[:12]) == sorted(rows[12:]) == list(range(12))
    assert rows[:12] != rows[12:]


def test_non_finite_weights_raise_diverged_error():
    network = Network(SMALL_GRAPH)
    network.get_layer(SMALL_GRAPH.ops[0]).weight.data[0] = torch.nan
    with pytest.raises(DivergedError):
        train_module(
            network,
            create_loss(),
            create_colour_dataset(8),
            TrainingSchedule(steps=2, batch_size=4),
            resolution=48,
            seed=0,
        )


def test_zero_time_limit_runs_one_step():
    steps = []
    schedule = TrainingSchedule(steps=1000, batch_size=4, time_limit_s=0)
    dataset = create_colour_dataset(8)
    train_module(Network(SMALL_GRAPH), create_loss(), dataset, schedule, resolution=48, seed=0, on_step=steps.append)
    assert steps == [1]


def test_teacher_cache_includes_unlabelled_frames(student_dataset: FrameDataset):
    assert (student_dataset.teacher_cache.rows >= 64).mean() == 0.5


def test_teacher_cache_round_trips_under_its_stored_names(tmp_path):
    shard = TeacherCache(np.arange(2), np.ones((2, 10), np.float32), np.zeros((2, 7), np.float32))
    path = tmp_path / "cache.safetensors"
    path.write_bytes(serialise_teacher_cache([shard, shard]))
    assert set(load_file(path)) == {"rows", "moves", "logits"}
    for actual, array in zip(read_teacher_cache(path), shard, strict=True):
        assert np.array_equal(actual, np.concatenate([array, array]))


def test_batch_combines_cached_and_new_crops(teacher, student_dataset: FrameDataset):
    batch = student_dataset.sample_batch(48, 32, seed=1, step=3)
    with torch.no_grad():
        expected = torch.cat(teacher(augment_pixels(batch.pixels, batch.transform_params)), 1)
    assert len(batch.teacher_logits) == 32
    torch.testing.assert_close(batch.teacher_logits[:22], expected[:22])
    assert not batch.teacher_logits[22:].any()


def test_student_learns_unlabelled_task_from_teacher(student_dataset: FrameDataset):
    student = fit_small_network(student_dataset, SCHEDULE, seed=1)
    assert (compute_logits(student, student_dataset)[1].argmax(1) == LABELS[:, 1]).mean() > 0.95


def test_float_network_has_statistics_without_rounding(tmp_path):
    dataset = create_colour_dataset(32)
    trained = fit_small_network(dataset, TrainingSchedule(steps=4))
    (tmp_path / "weights").write_bytes(module_to_safetensors(trained))
    network = load_network(tmp_path / "weights", SMALL_GRAPH).to_float_network()
    pixels = normalise_pixels(dataset.get_pixels(48, np.arange(32)))
    with torch.no_grad():
        network.momentum = 1
        stored_statistics = network.get_norm_statistics()
        network.train()(pixels)
    torch.testing.assert_close(stored_statistics, network.get_norm_statistics(), atol=1e-4, rtol=1e-3)
    assert not torch.allclose(stored_statistics, trained.get_norm_statistics(), atol=1e-4, rtol=1e-3)
