"""Synthetic study labels, and logits whose errors are correlated in time."""

import numpy as np

from nas.scoring.labels import Labels
from nas.task import ANOMALY, LOGIT_SCALE, ORGAN, PAPER_TASKS


def make_labels(targets, study, *, devices=None, findings=None) -> Labels:
    """Return labels from `targets`, which holds class indices by task, and from each frame's `study` index."""
    study = np.asarray(study)
    study_count = study.max() + 1
    return Labels(
        study=study,
        study_names=tuple(f"s{index}" for index in range(study_count)),
        targets={name: np.asarray(class_indices) for name, class_indices in targets.items()},
        weight=np.ones(len(study)),
        devices=devices or ("",) * study_count,
        findings=findings or {},
    )


def generate_labels(seed, *, studies=12, scale=1) -> Labels:
    """Return organ and anomaly labels of `studies` studies, with two capsule systems and two findings.

    `scale` multiplies the lengths of the organs and of the lesions.
    """
    rng = np.random.default_rng(seed)
    lengths = rng.integers([3, 3, 20, 100, 40], [8, 8, 60, 300, 150], (studies, 5)) * scale
    organs = np.repeat(np.tile(np.arange(5), studies), lengths.ravel())
    findings = np.repeat(rng.choice(3, len(organs), p=[0.9, 0.06, 0.04]), 5 * scale)[: len(organs)]
    return make_labels(
        {ORGAN: organs, ANOMALY: (findings > 0).astype(int)},
        np.repeat(np.arange(studies), lengths.sum(axis=1)),
        devices=tuple("ab"[index % 2] for index in range(studies)),
        findings={"blood": np.flatnonzero(findings == 1), "ulcer": np.flatnonzero(findings == 2)},
    )


def generate_logits(labels: Labels, seed, *, tasks=PAPER_TASKS, skill=2.5) -> dict[str, np.ndarray]:
    """Return noisy float logits for `tasks`, in which the class in `labels` has a mean lead of `skill`."""
    rng = np.random.default_rng(seed)
    outputs = {}
    for task in tasks:
        shape = (len(labels), len(task.classes))
        correlated_noise = np.repeat(rng.normal(size=shape), 4, axis=0)[: len(labels)]
        one_hot = labels.targets[task.name][:, None] == np.arange(shape[1])
        outputs[task.name] = (skill * one_hot + correlated_noise + 0.5 * rng.normal(size=shape)).astype(np.float32)
    return outputs


def to_int8(outputs) -> dict[str, np.ndarray]:
    """Return the float `outputs` as int8 logits."""
    return {name: np.rint(logits / LOGIT_SCALE).clip(-128, 127).astype(np.int8) for name, logits in outputs.items()}
