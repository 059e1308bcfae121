"""What a search trains: its teacher, parents, baselines and finalists, with their steps and learning rates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, inf, log
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from nas.experiment.jobs import INITIAL_WEIGHTS_KEY, TrainingJob, estimate_host_work
from nas.model.pretrained import get_pretrained_architecture, get_unpruned_architecture
from nas.model.teacher import get_timm_name
from nas.run.log import Trial, TrialLog
from nas.run.pareto import find_pareto_front
from nas.run.records import FINE_TUNING_BASELINE_ID, RunSettings
from nas.search.feasible import FeasibleSet
from nas.space.architecture import Architecture
from nas.space.graph import Graph
from nas.space.lowering import lower
from nas.training.loop import TrainingSchedule

if TYPE_CHECKING:  # workers import this module, and need no report or data reader
    from nas.experiment.experiment import Experiment

TEACHER = "teacher"
_TEACHER_FROZEN_LAYERS = ("stem", "s1", "s2", "s3")  # they take 40% of its training time, and gain nothing from it
_TEACHER_RESOLUTIONS = (96, 128)  # small frames are upscaled, since its last feature maps would be a pixel or two
_TEACHER_LEARNING_RATE = 5e-4
_TIMM_TEACHER_LEARNING_RATE = 1e-4  # low enough for transformers
_CLASSIFIER_RATE_FACTOR = 10  # for a classifier that starts from random weights

_PARENT_LEARNING_RATE = 1e-3
_MAX_PARENT_STEP_FACTOR = 2.5  # of `TrainingBudget.steps`, for a parent of low resolutions
_TRIAL_STEP_FRACTION = 1 / 50  # of `TrainingBudget.steps`
_MAX_TRIAL_STEPS = 40
# A finalist trains for this fraction of a parent's time, multiplied by its pruning factor up to the maximum:
# the less that pruning removes, the less there is to recover.
_FINALIST_TIME_FRACTION = 1 / 14
_MAX_FINALIST_TIME_FACTOR = 2
_MAX_FINALIST_STEP_FACTOR = 1.5  # of `TrainingBudget.steps`
_STANDALONE_STEP_FACTOR = 4
# A network's peak learning rate is this times its pruning factor, up to the maximum.
_UNPRUNED_LEARNING_RATE = 6e-4
_MAX_LEARNING_RATE = 3e-3
_FULL_RATE_STEPS = 400  # for fewer steps, the learning rate is proportional to the square root of their number
_HALF_BATCH_RESOLUTION = 128  # above it, the batch size is halved so that two finalists fit in 4 GiB

_PLAIN_RESOLUTION = 96
_MIN_PLAIN_RESOLUTION = 32
_BAND_COST_RATIO = 1.4  # of a band's upper to its lower edge, unless that gives too few bands
_MIN_BAND_COUNT = 8
_TRIALS_PER_FINALIST = 3
_MIN_FINALIST_COUNT = 4
_SIGNIFICANT_SCORE_GAP = 0.1  # between two trials; training noise seldom exceeds it
_SEEDS_PER_RUN = 100_000  # the most trials that a run may have


@dataclass(frozen=True)
class ParentJob:
    """A parent to train, from the initial weights or from `checkpoint`."""

    resolutions: tuple[int, ...]  # of the networks that are pruned from it
    graphs: tuple[Graph, ...]  # its steps cycle through these
    schedule: TrainingSchedule
    checkpoint: bytes | None = None


def get_parent_key(resolution: int) -> str:
    """Return the key, among a job's files, of the parent that networks of `resolution` are pruned from."""
    return f"parent{resolution}"


def group_resolutions(resolutions: Sequence[int]) -> list[tuple[int, ...]]:
    """Split the ascending `resolutions` into a lower and an upper half, each of which gets a parent.

    The lower half has the middle element of an odd count. A single resolution gives one group.
    """
    middle = (len(resolutions) + 1) // 2
    return [tuple(group) for group in (resolutions[:middle], resolutions[middle:]) if group]


class JobPlanner:
    """Builds the training jobs of a search with these `settings`.

    Steps are scaled by `estimate_host_work`, so that the parents take about equal times on a CPU, and each finalist a
    fixed fraction of that time.
    """

    def __init__(self, settings: RunSettings) -> None:
        assert settings.space and settings.training_budget
        self._settings = settings
        self._space = settings.space
        self._steps = settings.training_budget.steps
        self._batch_size = settings.training_budget.batch
        highest_group = group_resolutions(self._space.resolution)[-1]
        self._parent_work = fmean(map(estimate_host_work, self._build_parent_graphs(highest_group)))

    def plan_parent(self, resolutions: tuple[int, ...]) -> ParentJob:
        """Return the job of the parent for the ascending `resolutions`.

        Its steps are those of the training budget, scaled so that it takes as long as the parent of the space's highest
        resolutions, by a factor of at most _MAX_PARENT_STEP_FACTOR.
        """
        graphs = self._build_parent_graphs(resolutions)
        step_factor = min(self._parent_work / fmean(map(estimate_host_work, graphs)), _MAX_PARENT_STEP_FACTOR)
        schedule = self._build_schedule(step_factor * self._steps, _PARENT_LEARNING_RATE)
        return ParentJob(resolutions, graphs, replace(schedule, classifier_rate_factor=_CLASSIFIER_RATE_FACTOR))

    def plan_teacher(self, frame_resolution: int) -> TrainingJob:
        """Return the job that fine-tunes the teacher, for frames whose shortest side is `frame_resolution`.

        It trains in float for half the training budget's steps, with its early layers frozen. Its input is the
        higher of _TEACHER_RESOLUTIONS if `frame_resolution` reaches that, and otherwise the lower.
        """
        lowest, highest = _TEACHER_RESOLUTIONS
        resolution = highest if frame_resolution >= highest else lowest
        architecture = get_pretrained_architecture("large").model_copy(update={"resolution": resolution})
        seed = self._settings.seed
        if timm_name := get_timm_name(self._settings.search.teacher):
            schedule = self._build_schedule(self._steps / 2, _TIMM_TEACHER_LEARNING_RATE)
            schedule = replace(schedule, classifier_rate_factor=_CLASSIFIER_RATE_FACTOR)
            return TrainingJob(TEACHER, architecture, schedule, seed, TEACHER, int8=False, timm_name=timm_name)
        schedule = self._build_schedule(self._steps / 2, _TEACHER_LEARNING_RATE)
        return TrainingJob(TEACHER, architecture, schedule, seed, TEACHER, int8=False, frozen=_TEACHER_FROZEN_LAYERS)

    def plan_trial(self, architecture: Architecture, seed: int) -> TrainingJob:
        """Return the job that trains `architecture` with `seed` in float, for a proxy score.

        It takes _TRIAL_STEP_FRACTION of the training budget's steps, up to _MAX_TRIAL_STEPS. In a standalone search,
        which has no parents, it takes a finalist's steps.
        """
        job = replace(self.plan_finalist("trial", architecture, seed), int8=False)
        if self._settings.standalone:
            return job
        steps = min(_TRIAL_STEP_FRACTION * self._steps, _MAX_TRIAL_STEPS)
        return replace(job, schedule=self._build_pruned_schedule(architecture, steps))

    def plan_finalist(self, network_id: str, architecture: Architecture, seed: int) -> TrainingJob:
        """Return the job that fully trains `architecture` with `seed`, as the finalist or baseline `network_id`.

        The job prunes the parent of its resolution, distils from any teacher, and ends in int8. It takes
        _FINALIST_TIME_FRACTION of a parent's time, multiplied by the pruning factor up to _MAX_FINALIST_TIME_FACTOR,
        and at most _MAX_FINALIST_STEP_FACTOR times the training budget's steps. In a standalone search it starts from
        the initial weights, uses the maximum time factor, takes _STANDALONE_STEP_FACTOR times the steps, and is checked
        for convergence.
        """
        work = estimate_host_work(lower(architecture, self._settings.tasks))
        standalone = self._settings.standalone
        time_factor = min(self._compute_pruning_factor(architecture), _MAX_FINALIST_TIME_FACTOR)
        time_fraction = _FINALIST_TIME_FRACTION * (_MAX_FINALIST_TIME_FACTOR if standalone else time_factor)
        step_factor = min(time_fraction * self._parent_work / work, _MAX_FINALIST_STEP_FACTOR)
        steps = step_factor * self._steps * (_STANDALONE_STEP_FACTOR if standalone else 1)
        schedule = self._build_pruned_schedule(architecture, steps)
        start = INITIAL_WEIGHTS_KEY if standalone else get_parent_key(architecture.resolution)
        return TrainingJob(
            network_id, architecture, schedule, seed, start, prune=True, distil=True, check_convergence=standalone
        )

    def _build_parent_graphs(self, resolutions: Sequence[int]) -> tuple[Graph, ...]:
        """Return the unpruned graphs, lowest resolution first, for the ascending `resolutions` of the space.

        They cover every option in that range, and the adjacent option at each end if there is one.
        """
        options = self._space.resolution
        extended = options[max(options.index(resolutions[0]) - 1, 0) : options.index(resolutions[-1]) + 2]
        architectures = (get_unpruned_architecture(self._space.base, resolution) for resolution in extended)
        return tuple(lower(architecture, self._settings.tasks) for architecture in architectures)

    def _compute_pruning_factor(self, architecture: Architecture) -> float:
        """Return the unpruned network's MACs at this resolution over those of `architecture`, and at least 1."""
        unpruned = get_unpruned_architecture(architecture, architecture.resolution)
        return max(lower(unpruned, self._settings.tasks).macs / lower(architecture, self._settings.tasks).macs, 1)

    def _build_pruned_schedule(self, architecture: Architecture, steps: float) -> TrainingSchedule:
        """Return the schedule of `steps` steps for the pruned `architecture`.

        The learning rate is proportional to the pruning factor, up to _MAX_LEARNING_RATE, and is reduced for fewer than
        _FULL_RATE_STEPS steps. Above _HALF_BATCH_RESOLUTION, the batch size is halved and the steps are doubled.
        """
        learning_rate = min(_UNPRUNED_LEARNING_RATE * self._compute_pruning_factor(architecture), _MAX_LEARNING_RATE)
        schedule = self._build_schedule(steps, learning_rate * min(steps / _FULL_RATE_STEPS, 1) ** 0.5)
        if architecture.resolution > _HALF_BATCH_RESOLUTION:
            return replace(schedule, steps=2 * schedule.steps, batch_size=schedule.batch_size // 2)
        return schedule

    def _build_schedule(self, steps: float, learning_rate: float) -> TrainingSchedule:
        """Return a schedule of `steps`, rounded and at least 2, with the search's batch size and augmentation."""
        steps = max(2, round(steps))
        training = self._settings.search
        return TrainingSchedule(
            steps=steps,
            batch_size=self._batch_size,
            learning_rate=learning_rate,
            augment=training.augment,
            transforms=training.transforms,
        )


def plan_teacher(experiment: Experiment) -> TrainingJob | None:
    """Return the teacher's job, or None if `experiment` uses no teacher or has finished that stage."""
    if not experiment.run.get_initial_weights_path(TEACHER).exists() or experiment.run.teacher_logits_path.exists():
        return None
    return JobPlanner(experiment.settings).plan_teacher(experiment.dataset.max_resolution)


def plan_parents(experiment: Experiment) -> list[ParentJob]:
    """Return the parents that `experiment` lacks, for the resolutions at which some network satisfies the budget.

    The list is empty for a standalone search, which has no parents.
    """
    settings = experiment.settings
    assert settings.space
    if settings.standalone:
        return []
    feasible = FeasibleSet(settings.space, settings.tasks, settings.budget)
    cheapest = feasible.to_choices(feasible.cheapest)
    options = settings.space.resolution
    highest = max(
        option for option in options if feasible.is_within_budget(feasible.to_point(cheapest | {"resolution": option}))
    )
    covered = set().union(*experiment.run.find_parents())
    planner = JobPlanner(settings)
    jobs = []
    for group in group_resolutions(options[: options.index(highest) + 1]):
        if missing := tuple(resolution for resolution in group if resolution not in covered):
            jobs.append(planner.plan_parent(missing))
    return jobs


def plan_finalists(experiment: Experiment, trials: Sequence[Trial]) -> list[TrainingJob]:
    """Return the jobs of the baselines and of the finalists among `trials`, in order of priority.

    Networks that `experiment` has already trained for all their steps are omitted.

    The order is the best trial, the baseline `plain`, the other finalists, and the other baselines. A trial with a
    baseline's architecture is not eligible.
    """
    settings = experiment.settings
    assert settings.training_budget
    planner = JobPlanner(settings)
    baselines = compute_baselines(settings)
    seed = settings.seed * _SEEDS_PER_RUN
    plain, *other_baselines = (planner.plan_finalist(*baseline, seed) for baseline in baselines.items())
    eligible_trials = [trial for trial in trials if trial.architecture not in baselines.values()]
    finalists = [
        planner.plan_finalist(trial.id, trial.architecture, seed + 1 + trial.number)
        for trial in select_finalists(eligible_trials, settings.training_budget.finalists)
    ]
    jobs = [*finalists[:1], plain, *finalists[1:], *other_baselines]
    return [job for job in jobs if experiment.read_step_fraction(job.id) < 1]


def find_trained_networks(experiment: Experiment) -> dict[str, Architecture]:
    """Return, by id, the finalists and baselines whose weights the run of `experiment` holds."""
    run = experiment.run
    networks = {trial.id: trial.architecture for trial in TrialLog(run.path).read_trials()}
    networks |= compute_baselines(experiment.settings)
    if run.front_path.exists():  # an earlier release trained other baselines
        for candidate in run.read_front().candidates:
            assert candidate.architecture
            networks[candidate.id] = candidate.architecture
    return {network_id: networks[network_id] for network_id in filter(experiment.read_step_fraction, networks)}


def count_finalists(trial_count: int) -> int:
    """Return the maximum number of finalists for `trial_count` trials: one per _TRIALS_PER_FINALIST.

    The result is at least _MIN_FINALIST_COUNT, or `trial_count` if that is less.
    """
    return max(trial_count // _TRIALS_PER_FINALIST, min(trial_count, _MIN_FINALIST_COUNT))


def select_finalists(trials: Sequence[Trial], max_count: int) -> list[Trial]:
    """Return up to `max_count` of `trials`: the best in each of that many equal bands of log cost, dominated or not.

    Failed trials are ignored. The count is also capped by `count_finalists`, and by the number of bands of
    _BAND_COST_RATIO that span the costs, taken as at least _MIN_BAND_COUNT.

    Proxy scores favour networks that learn quickly, and saturate on a few easy studies, so they are compared only
    between trials of similar cost. The best trial comes first, and then always the one furthest in cost from those
    already selected. A band without trials is replaced by a trial that is not the best of its band. A selection that
    scores over _SIGNIFICANT_SCORE_GAP below a cheaper trial is replaced by an unselected point of the Pareto front
    within half a band, if there is one.
    """
    scored = [trial for trial in trials if trial.cost_value]
    scores = [trial.score or 0 for trial in scored]
    costs = [log(trial.cost_value or 1) for trial in scored]
    lowest_cost = min(costs, default=0)
    span = max(costs, default=0) - lowest_cost + 1e-9
    count = min(max_count, count_finalists(len(scored)), max(_MIN_BAND_COUNT, ceil(span / log(_BAND_COST_RATIO))))
    ranked = sorted(range(len(scored)), key=lambda row: (-scores[row], scored[row].log_loss or inf, -costs[row]))
    best_by_band = {int(count * (costs[row] - lowest_cost) / span): row for row in reversed(ranked)}
    selected = ranked[:1]

    def get_priority(row: int) -> tuple[bool, float]:
        """Return whether `scored[row]` is the best of its band, and its log-cost distance to the nearest selection."""
        return row in best_by_band.values(), min(abs(costs[row] - costs[other]) for other in selected)

    while len(selected) < count:
        selected.append(max((row for row in ranked if row not in selected), key=get_priority))
    # A clearly dominated selection is replaced by a nearby point of the front, such as the next band's second best.
    front = find_pareto_front(scores, costs)
    for index, row in enumerate(selected):
        nearby = [
            other for other in front if other not in selected and abs(costs[other] - costs[row]) < span / count / 2
        ]
        front_score = max(scores[other] for other in front if costs[other] <= costs[row])
        if nearby and scores[row] + _SIGNIFICANT_SCORE_GAP < front_score:
            selected[index] = nearby[0]
    return [scored[row] for row in selected]


def compute_baselines(settings: RunSettings) -> dict[str, Architecture]:
    """Return, by id and with `plain` first, the networks that one would train without the search of `settings`.

    `plain` is the unpruned network at 96 px, or at the highest lower resolution that satisfies the budget. If none
    does, it is the space's largest network, shrunk into the budget. The others are the unpruned network at each other
    resolution of the space that satisfies the budget.
    """
    space = settings.space
    assert space
    build_unpruned = partial(get_unpruned_architecture, space.base)

    def is_within_budget(architecture: Architecture) -> bool:
        """Return whether the deployed cost of `architecture`, with the run's tasks, satisfies the run's budget."""
        cost = settings.budget.estimate_deployed_cost(lower(architecture, settings.tasks), settings.tasks)
        return not settings.budget.get_violations(cost)

    highest = min(_PLAIN_RESOLUTION, space.resolution[-1])
    plain_resolutions = range(highest, min(highest, _MIN_PLAIN_RESOLUTION) - 1, -8)
    plain = next(filter(is_within_budget, map(build_unpruned, plain_resolutions)), None)
    plain = plain or _shrink_largest(FeasibleSet(space, settings.tasks, settings.budget), highest)
    baselines = {FINE_TUNING_BASELINE_ID: plain}
    for architecture in map(build_unpruned, space.resolution):
        if architecture != plain and is_within_budget(architecture):
            baselines[f"{FINE_TUNING_BASELINE_ID}{architecture.resolution}"] = architecture
    return baselines


def find_resolutions(settings: RunSettings) -> set[int]:
    """Return the resolutions of the space of `settings`, and those of its baselines."""
    assert settings.space
    return {*settings.space.resolution, *(baseline.resolution for baseline in compute_baselines(settings).values())}


def _shrink_largest(feasible: FeasibleSet, resolution: int) -> Architecture:
    """Return the space's largest network at the option nearest to `resolution`, shrunk into the budget.

    It starts from the space's first head kind, and the result is deterministic.
    """
    space = feasible.space
    nearest_resolution = min(space.resolution, key=lambda option: abs(option - resolution))
    largest = feasible.to_point(
        space.get_largest_choices() | {"resolution": nearest_resolution, "head.kind": space.head.kind[0]}
    )
    rng = np.random.default_rng(0)
    point = feasible.shrink_point(largest, rng)
    while not feasible.is_confirmed_feasible(point):
        point = feasible.shrink_point(point, rng, max_cost=0.95 * feasible.estimate_cost_value(point))
    return feasible.get_architecture(point)
