"""Replaying one study, which needs no labels, as a network's firmware would run it."""

from collections.abc import Sequence

import numpy as np

from nas.scoring.labels import Labels
from nas.scoring.predictions import Outputs, build_sequences
from nas.scoring.records import OperatingPoint
from nas.task import ORDERED, UNKNOWN, Task, find_task
from nas.temporal.battery import ReplayResult, replay, run_policy
from nas.temporal.capsule import Capsule
from nas.temporal.policy import Policy, Schedule


def get_firmware_policy(tasks: Sequence[Task], operating_point: OperatingPoint, capsule: Capsule) -> Policy:
    """Return the policy that the firmware of a network with `tasks` runs at `operating_point`.

    Without a stored policy that suits `tasks`, it classifies and sends every frame, at the frame rate of `capsule`.
    """
    policy = operating_point.policy
    if policy and bool(policy.decoder) == bool(find_task(tasks, ORDERED)):
        return policy
    return Policy(anomaly_threshold=operating_point.anomaly_threshold, frame_period_s=capsule.seconds_per_frame)


def replay_study(
    tasks: Sequence[Task],
    operating_point: OperatingPoint,
    outputs: Outputs,
    *,
    capsule: Capsule,
    inference_uj: float,
    duration_s: np.ndarray | None = None,
) -> tuple[Schedule, ReplayResult]:
    """Run the firmware's policy over the consecutive frames of one study.

    Args:
        tasks: The network's tasks.
        operating_point: Its thresholds and policy.
        outputs: By task name, its logits of shape (frames, classes): float, or int8 in LOGIT_SCALE steps.
        capsule: The energy model.
        inference_uj: The energy of one inference with its resize, in µJ.
        duration_s: The duration of each frame of a video, which is then sampled at the capsule's frame rate. With None,
            each frame is one frame period.

    Returns:
        The decisions, with one entry per frame of `outputs`, and the energy. Metrics that need labels are None.
    """
    frame_count = len(outputs[tasks[0].name])
    labels = Labels(
        study=np.zeros(frame_count, np.int32),
        study_names=("study",),
        targets={task.name: np.full(frame_count, UNKNOWN) for task in tasks},
        weight=np.ones(frame_count),
        devices=("",),
        duration_s=duration_s,
    )
    traces = build_sequences(tasks, labels, outputs)
    policy = get_firmware_policy(tasks, operating_point, capsule)
    return run_policy(policy, traces), replay(policy, traces, capsule, inference_uj=inference_uj)
