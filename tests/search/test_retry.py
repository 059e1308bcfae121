"""`train_with_retry`, with a stub in place of training."""

from types import SimpleNamespace

import pytest
from torch import nn

from nas.experiment import jobs
from nas.experiment.jobs import TrainingJob, TrainingResult, train_with_retry
from nas.space.architecture import load_architecture
from nas.training.loop import DivergedError, TrainingSchedule


def run_attempts(monkeypatch, margins, *, time_limit_s=None, on_step=None) -> TrainingResult:
    """Return the result of attempts that take 2 of 4 steps and have these probe `margins`. None diverges."""
    remaining_margins = list(margins)

    def train_network(context, files, job, on_step):
        if remaining_margins[0] is None:
            remaining_margins.pop(0)
            raise DivergedError("diverged")
        for step in (1, 2) if on_step else ():
            on_step(step)
        return nn.Linear(1, 1), None

    probe = SimpleNamespace(compute_auroc_margin=lambda _: remaining_margins.pop(0))
    monkeypatch.setattr(jobs, "train_network", train_network)
    monkeypatch.setattr(jobs, "_fit_linear_probe", lambda *_: probe)
    schedule = TrainingSchedule(steps=4, time_limit_s=time_limit_s)
    job = TrainingJob("t000", load_architecture("mobilenetv3_minimal"), schedule, seed=0)
    return train_with_retry(SimpleNamespace(follows_paper=False), {}, job, on_step)


@pytest.mark.parametrize(
    ("margins", "expected_margin", "expected_code"),
    [
        ([-0.1, None], -0.1, "below_linear_probe"),
        ([-0.1, -0.2], -0.1, "below_linear_probe"),
        ([None, 0.1], 0.1, "retrained_at_lower_rate"),
    ],
)
def test_best_finite_attempt_is_kept(monkeypatch, margins, expected_margin, expected_code):
    result = run_attempts(monkeypatch, margins)
    assert result.probe_margin == expected_margin
    assert [warning.code for warning in result.warnings] == [expected_code]


def test_two_diverged_attempts_raise(monkeypatch):
    with pytest.raises(DivergedError):
        run_attempts(monkeypatch, [None, None])


def test_steps_are_reported_under_time_limit(monkeypatch):
    steps = []
    result = run_attempts(monkeypatch, [0.1], time_limit_s=1, on_step=steps.append)
    assert (steps, result.step_fraction) == ([1, 2], 0.5)
