"""Loads run directories, finished or not, for reporting."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nas.cost.budget import Budget
from nas.errors import UserError
from nas.report import formatting as fmt
from nas.run.folder import Run
from nas.run.log import Trial, TrialLog
from nas.run.pareto import PICKS, find_pareto_front, pick_candidate
from nas.run.records import Candidate, Front, RunSettings
from nas.space.space import Space
from nas.temporal.capsule import Capsule

PATH_PLACEHOLDER = "RUN"  # in an export command, it replaces a path that is private or ambiguous


@dataclass(frozen=True, eq=False)
class RunSummary:
    """The current contents of one run directory. `nas.report.privacy` prepares it for shareable output."""

    path: Path
    name: str
    metadata: Front | RunSettings  # either has the budget, the tasks, the data summary and the warnings
    front: Front | None  # None until the finalists are trained
    space: Space | None
    trials: list[Trial]
    planned_trial_count: int
    display_path: Path  # for export commands; it is never absolute
    capsule: Capsule | None = None  # None if the run did not record it
    show_names: bool = False  # whether a page may show data sources, private details and trial errors
    pseudonyms: Mapping[str, str] = field(default_factory=dict)  # by study name

    @property
    def budget(self) -> Budget:
        """The budget of the run."""
        return self.metadata.budget

    @property
    def candidates(self) -> list[Candidate]:
        """The fully trained networks, without rivals."""
        return self.front.candidates if self.front else []

    @property
    def scored_trials(self) -> list[Trial]:
        """The trials that have both a score and a cost."""
        return _filter_scored(self.trials)

    @property
    def best(self) -> Candidate | None:
        """The candidate that `--pick best` selects, if there is a front."""
        return pick_candidate(self.front) if self.front and self.front.front else None

    def format_progress(self) -> str:
        """Return the counts of finished and failed trials, or an empty string for a run without trials."""
        if len(self.trials) < self.planned_trial_count:
            text = f"{len(self.trials):,} of {self.planned_trial_count:,} trials"
        else:
            text = fmt.format_count(len(self.trials), "trial") if self.trials else ""
        failed_count = sum(trial.status == "failed" for trial in self.trials)
        return f"{text}, {failed_count:,} failed" if failed_count else text


def load_runs(paths: Sequence[Path]) -> list[RunSummary]:
    """Return one summary, with a unique name, for each distinct run directory in `paths`.

    Raises:
        UserError: `paths` is empty, or one of them is not a run directory.
    """
    if not paths:
        raise UserError("runs is empty; pass a directory that `nas search` or `nas train` wrote")
    unique_paths = {path.resolve(): path for path in paths}
    name_counts = Counter(path.name for path in unique_paths)
    names = [path.name if name_counts[path.name] == 1 else f"{path.parent.name}/{path.name}" for path in unique_paths]
    return disambiguate_paths(list(map(_load_run, unique_paths.values(), make_unique(names), strict=True)))


def disambiguate_paths(runs: Sequence[RunSummary]) -> list[RunSummary]:
    """Return `runs`, with a numbered placeholder such as `RUN_2` for each `display_path` that several share."""
    path_counts = Counter(run.display_path for run in runs)
    return [
        replace(run, display_path=Path(f"{PATH_PLACEHOLDER}_{number}")) if path_counts[run.display_path] > 1 else run
        for number, run in enumerate(runs, 1)
    ]


def make_unique(names: Sequence[str]) -> list[str]:
    """Return `names` sanitized, with the 1-based position appended to each one that occurs more than once."""
    unique_names = (name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1))
    return list(map(fmt.sanitize_text, unique_names))


def _load_run(path: Path, name: str) -> RunSummary:
    """Return the summary, called `name`, of the run directory `path`. Raise `UserError` if it is not one.

    `display_path` is relative to the working directory if the run is below it, and else the directory's name. A run
    with a front but no settings file has no space and 0 planned trials.
    """
    run = Run(path)
    front = run.read_front() if run.front_path.is_file() else None
    trials = TrialLog(path).read_trials()
    absolute_path = path.resolve()
    root = Path.cwd() if Path.cwd() in absolute_path.parents else absolute_path.parent
    display_path = absolute_path.relative_to(root)
    if front and not run.settings_path.is_file():
        return RunSummary(path, name, front, front, None, trials, 0, display_path)
    settings = run.read_settings()
    metadata = front or settings
    return RunSummary(
        path, name, metadata, front, settings.space, trials, settings.trials, display_path, settings.capsule
    )


def quote_path(path: Path) -> str:
    """Return `path` as one shell argument that cannot be parsed as an option."""
    text = path.as_posix()
    return shlex.quote(f"./{text}" if text.startswith("-") else text)


def get_cost(candidate: Candidate, key: str, split: str = "validation") -> float | None:
    """Return the cost `key` of `candidate`, or None if it is unknown. Only energy per study depends on `split`.

    `key` is a key of `COST_LABELS`, whose suffix is the unit, such as `latency_ms`. A stored cost of 0 is unknown.
    """
    if key == fmt.ENERGY_PER_STUDY and split == "test":
        return candidate.test.energy_per_study_j if candidate.test else None
    return candidate.get_cost_value(key) or None


def _filter_scored(trials: Sequence[Trial]) -> list[Trial]:
    """Return the `trials` that have both a proxy score and a cost value, in order."""
    return [trial for trial in trials if trial.score is not None and trial.cost_value is not None]


def find_trial_front(trials: Sequence[Trial]) -> list[Trial]:
    """Return the `trials` that are non-dominated in proxy score and cost, cheapest first."""
    trials = _filter_scored(trials)
    indices = find_pareto_front([trial.score or 0 for trial in trials], [trial.cost_value or 0 for trial in trials])
    return [trials[index] for index in indices]


def get_pick_names(front: Front) -> dict[str, list[str]]:
    """Return, by candidate id, the `--pick` names (best, knee, cheapest) that select it from `front`."""
    pick_names: dict[str, list[str]] = {}
    if front.front:
        for name in PICKS:
            pick_names.setdefault(pick_candidate(front, name).id, []).append(name)
    return pick_names
