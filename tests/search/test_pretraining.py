"""A parent's training as a sequence of checkpointed jobs."""

from collections.abc import Iterator
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load

from nas.model.storage import build_network
from nas.progress import SILENT
from nas.search import pretraining
from nas.search.planning import plan_parents
from nas.search.preparation import Session, create_search_experiment, prepare_session
from nas.search.pretraining import ParentState, advance_parent
from nas.search.search import SearchConfig
from nas.search.workers import InlineWorkers
from nas.training.inference import compute_logits
from nas.training.loop import Trainer, TrainingSchedule
from tests.helpers.layouts import write_manifest
from tests.helpers.synthetic_search import TINY_SPACE


@pytest.fixture(scope="module")
def session(tmp_path_factory) -> Iterator[Session]:
    directory = tmp_path_factory.mktemp("parents")
    (directory / "space.yaml").write_text(TINY_SPACE.replace("mobilenetv3_small", "mobilenetv3_minimal"))
    options = {"weights": "none", "augment": "none", "cpu": True, "out": directory / "run"}
    config = SearchConfig(data=[write_manifest(directory / "data")], space=directory / "space.yaml", **options)
    experiment = create_search_experiment(config, SILENT)
    with experiment.open_run():
        yield prepare_session(experiment, InlineWorkers(), None)


def train_first_parent(session: Session, schedule: TrainingSchedule) -> list[ParentState]:
    """Return the state after each job of the first parent."""
    job = replace(plan_parents(session.experiment)[0], schedule=schedule)
    files = session.experiment.files
    states = [advance_parent(session.context, files, job)]
    while not states[-1].is_finished:
        states.append(advance_parent(session.context, files, replace(job, checkpoint=states[-1].tensors)))
    return states


def test_checkpoints_do_not_change_weights(session: Session, monkeypatch):
    schedule = TrainingSchedule(steps=4, batch_size=8)
    [uninterrupted] = train_first_parent(session, schedule)
    monkeypatch.setattr(pretraining, "CHECKPOINT_SECONDS", 0)
    states = train_first_parent(session, schedule)
    assert [state.step_count for state in states] == [1, 2, 3, 4, 4]
    torch.testing.assert_close(load(states[-1].tensors), load(uninterrupted.tensors), atol=0, rtol=0)


@pytest.mark.parametrize("weight", [torch.nan, 0.0], ids=["diverged", "not_converged"])
def test_failed_parent_retrains_at_lower_rate(session: Session, monkeypatch, weight):
    step = Trainer.run_step

    def step_with_fault(trainer: Trainer, *arguments):
        step(trainer, *arguments)
        if trainer.schedule.learning_rate > 0.005:
            trainer.model.layers["stem"].weight.data.fill_(weight)

    monkeypatch.setattr(Trainer, "run_step", step_with_fault)
    monkeypatch.setattr(pretraining, "MIN_CONVERGENCE_CHECK_FRAMES", 0)
    *_, state = train_first_parent(session, TrainingSchedule(steps=50, learning_rate=0.009, augment="none"))
    assert state.attempt == 1
    network = build_network(plan_parents(session.experiment)[0].graphs[0], load(state.tensors))
    training_set = session.context.load_training_set(session.experiment.files, 32)
    assert (compute_logits(network, training_set)[0].argmax(1) == training_set.labels[:, 0]).mean() > 0.8
