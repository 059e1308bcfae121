"""The expected values are computed by hand from the equations, for probabilities that are powers of two."""

import math

import pytest
import torch

from nas.errors import UserError
from nas.run.settings import LossSettings
from nas.task import Task
from nas.training.losses import MultiTaskLoss, compute_focal_loss

TASKS = (Task("organ", ("a", "b", "c")), Task("anomaly", ("normal", "anomaly")))
LN2 = math.log(2)
# The true classes get 1/2 and 1/4 for organ, a mean loss of 1.5 ln 2; 1/2 and 1/8 for anomaly, 2 ln 2.
LOGITS = [torch.tensor([[2.0, 1, 1], [2, 1, 1]]).log(), torch.tensor([[1.0, 1], [7, 1]]).log()]
LABELS = torch.tensor([[0, 0], [1, 1]])


def create_loss(weighting, **settings) -> MultiTaskLoss:
    return MultiTaskLoss(TASKS, LossSettings(weighting=weighting, **{"focal": {}} | settings))


def run_epoch(loss, organ_bits, anomaly_bits):
    """Run an epoch whose task losses are `organ_bits` and `anomaly_bits` times ln 2. None is an unlabelled task."""
    p = 2.0**-organ_bits
    q = 2.0 ** -(anomaly_bits or 1)
    logits = [torch.tensor([[p, 1 - p, 0]]).log(), torch.tensor([[q, 1 - q]]).log()]
    loss(logits, torch.tensor([[0, -1 if anomaly_bits is None else 0]]))
    loss.end_epoch()


def test_equal_weighting_sums_cross_entropies():
    assert create_loss("equal")(LOGITS, LABELS).item() == pytest.approx(3.5 * LN2)


def test_default_loss_is_cross_entropy():
    assert MultiTaskLoss(TASKS, LossSettings())(LOGITS, LABELS).item() == pytest.approx(3.5 * LN2)


def test_focal_loss_applies_only_to_its_task():
    focal = ((1 / 2) ** 2 * LN2 + (7 / 8) ** 2 * 3 * LN2) / 2
    loss = MultiTaskLoss(TASKS, LossSettings(focal={"anomaly": 2}))
    assert loss(LOGITS, LABELS).item() == pytest.approx(1.5 * LN2 + focal)


def test_uncertainty_weighting_follows_equation_1():
    loss = create_loss("uncertainty")
    loss.log_sigma.data = torch.tensor([2.0, 0.25]).log()
    value = loss(LOGITS, LABELS)
    assert value.item() == pytest.approx(1.5 * LN2 / 2 + LN2 + 2 * LN2 * 4 - 2 * LN2)
    value.backward()
    assert loss.log_sigma.grad.tolist() == pytest.approx([1 - 0.75 * LN2, 1 - 8 * LN2])


def test_dwa_follows_equation_2():
    loss = create_loss("dwa", temperature=0.5)
    run_epoch(loss, 4, 2)
    assert loss.weights.tolist() == [1, 1]
    run_epoch(loss, 2, 2)  # w = (1/2, 1), so w / T = (1, 2)
    organ = 2 / (1 + math.e)
    anomaly = 2 * math.e / (1 + math.e)
    assert loss.weights.tolist() == pytest.approx([organ, anomaly])
    assert loss(LOGITS, LABELS).item() == pytest.approx((1.5 * organ + 2 * anomaly) * LN2)


def test_dwa_ignores_epoch_without_labels():
    loss = create_loss("dwa")
    run_epoch(loss, 2, 4)
    run_epoch(loss, 2, None)
    assert loss.weights.tolist() == pytest.approx([1, 1])
    run_epoch(loss, 1, 2)  # both losses have halved since their last labelled epoch
    assert loss.weights.tolist() == pytest.approx([1, 1])


def test_dwa_ignores_evaluation_batches():
    loss = create_loss("dwa")
    run_epoch(loss, 2, 4)
    loss.eval()(LOGITS, LABELS)
    run_epoch(loss.train(), 1, 2)
    assert loss.weights.tolist() == pytest.approx([1, 1])


def test_buffers_keep_their_addresses_for_cuda_graphs():
    loss = create_loss("dwa")
    addresses = [buffer.data_ptr() for buffer in loss.buffers()]
    run_epoch(loss, 4, 2)
    run_epoch(loss, 2, 2)
    assert [buffer.data_ptr() for buffer in loss.buffers()] == addresses


def test_unknown_label_adds_no_loss():
    assert create_loss("equal")(LOGITS, torch.tensor([[-1, 0], [1, -1]])).item() == pytest.approx(3 * LN2)


@pytest.mark.parametrize("weighting", ["equal", "uncertainty", "dwa"])
def test_unlabelled_task_gets_no_gradient(weighting):
    loss = create_loss(weighting, focal={"anomaly": 0.5})
    logits = [scores.clone().requires_grad_() for scores in LOGITS]
    value = loss(logits, torch.tensor([[0, -1], [1, -1]]))
    value.backward()
    assert value.item() == pytest.approx(1.5 * LN2)
    assert not logits[1].grad.any()
    assert all(parameter.grad[1] == 0 for parameter in loss.parameters())


@pytest.mark.parametrize("gamma", [0.5, 2])
def test_focal_gradients_are_finite_at_certainty(gamma):
    logits = torch.tensor([[200.0, -200], [-200, 200]], requires_grad=True)
    compute_focal_loss(logits, torch.tensor([0, 0]), gamma=gamma).sum().backward()
    assert logits.grad.flatten().tolist() == pytest.approx([0, 0, -1, 1])


def test_misspelt_focal_task_is_rejected():
    with pytest.raises(UserError, match=r"'anomly'.*'anomaly'"):
        create_loss("dwa", focal={"anomly": 2})


def test_default_settings_accept_any_tasks():
    assert MultiTaskLoss(TASKS[:1], LossSettings())(LOGITS[:1], LABELS[:, :1]).item() == pytest.approx(1.5 * LN2)
