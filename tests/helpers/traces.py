"""Seeded studies and network outputs with temporally correlated errors."""

from dataclasses import replace

import numpy as np
from scipy.signal import lfilter

from nas.task import LOGIT_SCALE, PAPER_TASKS
from nas.temporal.decoder import to_one_hot_logits
from nas.temporal.traces import Traces

ORGANS = PAPER_TASKS[0].classes
SMALL_INTESTINE = 3


def sample_organ_labels(rng, lengths):
    """Return one study's labels. Each organ's length is within a factor of two of its entry in `lengths`."""
    return np.repeat(np.arange(len(lengths)), np.ceil(lengths * 2 ** rng.uniform(-1, 1, len(lengths))).astype(int))


def simulate_hard_logits(rng, labels, *, class_count=5, burst_length=20, error_rate=0.13):
    """Return one-hot logits that are wrong in bursts."""
    segments = np.cumsum(rng.random(len(labels)) < 1 / burst_length)
    offsets = (rng.random(segments[-1] + 1) < error_rate) * rng.integers(1, class_count, segments[-1] + 1)
    return to_one_hot_logits((labels + offsets[segments]) % class_count, class_count)


def simulate_soft_logits(rng, labels, *, class_count=5, memory=20, signal=2.5):
    """Return logits with white noise, and AR(1) noise whose time constant is `memory` frames."""
    correlation = 1 - 1 / memory
    innovations = rng.normal(size=(len(labels), class_count))
    drift = lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], innovations, axis=0)
    nats = 1.5 * (signal * np.eye(class_count)[labels] + drift + 0.4 * rng.normal(size=drift.shape))
    return np.clip(np.rint(nats / LOGIT_SCALE), -128, 127).astype(np.int8)


def simulate_traces(
    seed, *, study_count=12, lengths=(10, 10, 300, 2000, 800), network=simulate_hard_logits, organs=ORGANS, **options
) -> Traces:
    """Return studies with organ logits from `network(**options)`, short lesions and an imperfect anomaly head."""
    rng = np.random.default_rng(seed)
    study_labels = [sample_organ_labels(rng, lengths) for _ in range(study_count)]
    labels = np.concatenate(study_labels)
    is_anomalous = np.repeat(rng.random(len(labels)) < 0.02, 4)[: len(labels)]
    margins = 40 * is_anomalous + rng.normal(-40, 15, len(labels))
    return Traces(
        logits=network(rng, labels, class_count=len(organs), **options),
        targets=labels,
        study=np.repeat(np.arange(study_count), list(map(len, study_labels))),
        organs=organs,
        anomaly_logits=np.stack([-margins / 2, margins / 2], axis=1).astype(np.int8),
        anomaly_targets=is_anomalous.astype(np.int8),
    )


def remove_organs(traces: Traces) -> Traces:
    """Return `traces` as a network without an organ task produces them."""
    return replace(traces, logits=traces.logits[:, :0], targets=np.full(len(traces.study), -1), organs=())
