"""Tables for the sampler benchmark: random candidates that are trained and scored as trials."""

from dataclasses import replace
from functools import partial
from random import Random

from benchmarks.support.harness import RESULTS_DIRECTORY, get_manifest, load_or_compute, write_flowers_budget
from nas.experiment.config import SearchConfig
from nas.progress import SILENT
from nas.run.records import RunSettings
from nas.search.candidates import run_trial
from nas.search.feasible import FeasibleSet
from nas.search.preparation import create_search_experiment, prepare_session
from nas.search.pretraining import train_parents, train_teacher
from nas.search.search import open_workers

ROW_COUNT = 200


def sample_candidates(settings: RunSettings):
    """Return the choices of the cheapest architecture, and of random feasible ones of all sizes."""
    feasible = FeasibleSet(settings.space, settings.tasks, settings.budget)
    rng = Random(0)
    candidates = {}
    while len(candidates) < ROW_COUNT:
        relative_size = rng.random()
        if candidates:
            point = tuple(sum(rng.random() < relative_size for _ in range(1, size)) for size in feasible.sizes)
        else:
            point = feasible.cheapest
        if feasible.is_within_budget(point):
            candidates.setdefault(feasible.get_architecture(point), feasible.to_choices(point))
    return list(candidates.values())


def compute_table(name):
    """Train the parent networks on the data set `name`, and return the settings and the scored candidates."""
    config = SearchConfig(cpu=True, out=RESULTS_DIRECTORY / "sampler" / name)
    if name == "flowers":
        config = replace(config, data=[get_manifest("flowers")], budget=write_flowers_budget())
    experiment = create_search_experiment(config, SILENT)
    with experiment.open_run(), open_workers(config) as workers:
        session = prepare_session(experiment, workers, None)
        train_teacher(session)
        train_parents(session)
        settings = session.context.settings
        results = workers.map_jobs(run_trial, session.context, experiment.files, sample_candidates(settings))
        rows = sorted(([choices, result.score] for choices, result in results), key=str)
    return {"settings": settings.model_dump(mode="json"), "rows": rows}


def load_table(name):
    return load_or_compute(f"sampler/table-{name}", partial(compute_table, name))
