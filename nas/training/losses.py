"""The training loss: each task's cross-entropy or focal loss, weighted equally, by uncertainty or by DWA."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from nas.errors import UserError
from nas.run.settings import LossSettings
from nas.settings import suggest_name
from nas.task import PAPER_TASKS, UNKNOWN, Task, compute_task_weights
from nas.training.augmentation import MIXUP_COLUMN, swap_pairs

FOCAL_GAMMA = 2.0
_DISTILLATION_WEIGHT = 0.7
_DISTILLATION_TEMPERATURE = 2.0
_EPSILON = 1e-12


def compute_focal_loss(logits: Tensor, targets: Tensor, *, gamma: float = 0.0, smoothing: float = 0.0) -> Tensor:
    """Return -(1 - p)^`gamma` log p for each row of `logits`, where p is the probability of its class in `targets`.

    The loss is 0 where the target is UNKNOWN. With `gamma` 0 it is the cross-entropy with label `smoothing`, which is
    ignored for any other `gamma`.
    `logits` is (frames, classes), `targets` is (frames,) int64 class indices, and the result is (frames,).
    """
    loss = functional.cross_entropy(
        logits, targets, ignore_index=UNKNOWN, reduction="none", label_smoothing=0 if gamma else smoothing
    )
    # Without the clamp, an exponent below 1 has an infinite gradient at p = 1.
    return (-(-loss).expm1()).clamp(min=_EPSILON) ** gamma * loss if gamma else loss


def compute_distillation_loss(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return Hinton's loss for each frame: the KL divergence between the softened `teacher_logits` and `logits`.

    Both are (frames, classes) and are divided by `_DISTILLATION_TEMPERATURE`, whose square multiplies the result.
    """
    student = (logits / _DISTILLATION_TEMPERATURE).log_softmax(1)
    teacher = (teacher_logits / _DISTILLATION_TEMPERATURE).log_softmax(1)
    return _DISTILLATION_TEMPERATURE**2 * functional.kl_div(student, teacher, reduction="none", log_target=True).sum(1)


class MultiTaskLoss(nn.Module):
    """The weighted sum of the mean losses of `tasks`, configured by `settings` and with label `smoothing`.

    It never synchronises with the device, so a CUDA graph can capture it. The constructor raises UserError if
    `settings.focal` names an unknown task.
    """

    weights: Tensor  # the lambda of dynamic weight averaging (DWA)
    task_weights: Tensor  # the tasks of one multi-label column divide a weight of 1
    totals: Tensor  # each task's summed loss in this epoch
    counts: Tensor  # each task's number of labelled frames in this epoch
    previous: Tensor  # each task's mean loss in the previous epoch; 0 during the first

    def __init__(self, tasks: Sequence[Task], settings: LossSettings, *, smoothing: float = 0.0) -> None:
        super().__init__()
        names = [name for task in tasks for name in (task.name, task.column)]
        # The standard tasks are always valid, so that one recipe also serves data that lacks them.
        if invalid_names := settings.focal.keys() - {*names, *(task.name for task in PAPER_TASKS)}:
            name = min(invalid_names)
            raise UserError(f"loss.focal: the data has no task {name!r}; {suggest_name(name, names)}")
        self.settings = settings
        self._smoothing = smoothing
        self._class_counts = [len(task.classes) for task in tasks]
        self._gammas = [settings.focal.get(task.name, settings.focal.get(task.column, 0.0)) for task in tasks]
        self.log_sigma = nn.Parameter(torch.zeros(len(tasks))) if settings.weighting == "uncertainty" else None
        self.register_buffer("weights", torch.ones(len(tasks)))
        self.register_buffer("task_weights", torch.tensor(compute_task_weights(tasks)), persistent=False)
        for name in ("totals", "counts", "previous"):
            self.register_buffer(name, torch.zeros(len(tasks)))

    def forward(
        self,
        logits: Sequence[Tensor],
        labels: Tensor,
        transform_params: Tensor | None = None,
        teacher_logits: Tensor | None = None,
    ) -> Tensor:
        """Return the scalar loss of one batch.

        Each task's loss is averaged over the frames that have a label or teacher logits. For a frame with teacher
        logits, the distillation loss has the weight `_DISTILLATION_WEIGHT` and the label loss the remainder. In
        training mode, this also adds to the epoch's `totals` and `counts`.

        Args:
            logits: One (frames, classes) tensor for each task.
            labels: (frames, tasks) class indices, with UNKNOWN where a frame has no label.
            transform_params: The frames' augmentation parameters, whose mixup weights apply under distillation.
            teacher_logits: The teacher's logits for all tasks, concatenated; all zero for a frame that has none.
        """
        losses = self._compute_frame_losses(logits, labels)
        has_target = labels != UNKNOWN
        if transform_params is not None and teacher_logits is not None and teacher_logits.shape[1]:
            # A mixed crop has the labels of both its frames, and the teacher supplies a target for every task.
            partner_losses = self._compute_frame_losses(logits, swap_pairs(labels))
            losses = torch.lerp(losses, partner_losses, transform_params[:, MIXUP_COLUMN, None])
            task_logits = zip(logits, teacher_logits.split(self._class_counts, 1), strict=True)
            distillation_losses = torch.stack([compute_distillation_loss(*pair) for pair in task_logits], 1)
            has_teacher = teacher_logits.any(1, keepdim=True)
            losses = torch.lerp(losses, distillation_losses, _DISTILLATION_WEIGHT * has_teacher)
            has_target = has_teacher | has_target
        counts = has_target.sum(0)
        totals = losses.sum(0)
        if self.training:
            self.totals.add_(totals.detach())
            self.counts.add_(counts)
        means = totals / counts.clamp(min=1)
        if self.log_sigma is None:
            return (self.task_weights * self.weights * means).sum()
        # A task without labels must not contribute log sigma either, or its weight would grow without bound.
        return ((torch.exp(-self.log_sigma) * means + self.log_sigma) * self.task_weights * (counts > 0)).sum()

    def _compute_frame_losses(self, logits: Sequence[Tensor], labels: Tensor) -> Tensor:
        """Return the (frames, tasks) focal or cross-entropy losses of `logits`, with 0 where `labels` is UNKNOWN.

        `logits` has one (frames, classes) tensor per task, and `labels` is (frames, tasks) class indices.
        """
        losses = [
            compute_focal_loss(task_logits, targets, gamma=gamma, smoothing=self._smoothing)
            for task_logits, targets, gamma in zip(logits, labels.long().unbind(1), self._gammas, strict=True)
        ]
        return torch.stack(losses, 1)

    @torch.no_grad()
    def end_epoch(self) -> None:
        """Store each task's mean loss of this epoch in `previous`, reset the totals, and update any DWA weights.

        Dynamic weight averaging favours the tasks whose loss fell least. Its weights are equal for the first two
        epochs.
        """
        means = torch.where(self.counts > 0, self.totals / self.counts.clamp(min=1), self.previous)
        if self.settings.weighting == "dwa":
            ratios = torch.where(self.previous > 0, means / self.previous.clamp(min=_EPSILON), 1.0)
            self.weights.copy_(len(ratios) * torch.softmax(ratios / self.settings.temperature, 0))
        self.previous.copy_(means)
        self.totals.zero_()
        self.counts.zero_()
