"""Minimal run records, for tests that need no trained network."""

from nas.cost.budget import Budget
from nas.cost.cost import Cost
from nas.run.records import Candidate, DataSummary, Front, RunSettings
from nas.scoring.records import Evaluation, OperatingPoint
from nas.space.architecture import load_architecture
from nas.task import PAPER_TASKS

_REQUIRED_FIELDS = {"simulated": True, "budget": Budget(), "tasks": PAPER_TASKS, "data": DataSummary()}


def make_candidate(network_id: str, score: float, latency_ms: int) -> Candidate:
    """Return a candidate whose MACs fall as `latency_ms` rises, and whose test score falls as `score` rises."""
    return Candidate(
        id=network_id,
        architecture=load_architecture("mobilenetv3_small"),
        cost=Cost(params=1, macs=1000 - latency_ms, latency_ms=latency_ms, sram_kib=1, flash_kib=1, energy_uj=100),
        operating=OperatingPoint(),
        validation=Evaluation(score=score, studies=10),
        test=Evaluation(score=1 - score),
    )


def make_front(**fields) -> Front:
    """Return a front of three candidates and a reference, with these `fields` replaced."""
    front = [make_candidate("t001", 0.6, 10), make_candidate("t002", 0.88, 25), make_candidate("t003", 0.9, 400)]
    return Front(**_REQUIRED_FIELDS | {"front": front, "references": [make_candidate("paper", 0.95, 900)]} | fields)


def make_settings(**fields) -> RunSettings:
    """Return run settings with these `fields`."""
    return RunSettings(**_REQUIRED_FIELDS | fields)
