"""The definition of a run's score, and its evaluation on any predictions: overall, by capsule system and by study."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from nas.cost.budget import Metric
from nas.messages import Message
from nas.scoring.intervals import MAX_ROWS, build_bootstrap_counts, compute_score_intervals, has_too_few_patients
from nas.scoring.kinds import Prediction, get_task_kind
from nas.scoring.labels import Labels, compute_labels_digest
from nas.scoring.metrics import SUPPORT, average_tasks, compute_pooled_metrics, score_counts, score_studies
from nas.scoring.records import AlarmCounts, Evaluation, StudyResult, SubsetScore, TaskResult, Timeline, Track
from nas.task import ALARM, Task, compute_task_weights, find_task

MAX_STUDIES = 100  # the number of study results, and of timelines, that a run stores for each network
_RUNS_PER_TRACK = 3000  # the run-length budget of one kind of track, divided among the studies
_RUNS_PER_STUDY_RANGE = (50, 400)
_EVENT_TRACKS = ("anomaly", "alarm")


@dataclass(frozen=True)
class Objective:
    """The score: the weighted mean over tasks of one metric, in which every study has equal weight.

    A task is tested by a set of labels if they include at least two of its classes. Untested tasks are not scored.
    """

    tasks: tuple[Task, ...]
    metric: Metric = "macro_f1"
    task_weights: Mapping[str, float] = field(default_factory=dict)  # by task or column; 1 by default

    @property
    def weights(self) -> dict[str, float]:
        """The weight of every task in the score, by name.

        It is the task's entry in `task_weights`, if it has one. Otherwise it is its column's entry, or 1, which the
        tasks of a multi-label column divide among them.
        """
        return {
            task.name: self.task_weights.get(task.name, fraction * self.task_weights.get(task.column, 1.0))
            for task, fraction in zip(self.tasks, compute_task_weights(self.tasks), strict=True)
        }

    def count_predictions(self, labels: Labels, predictions: Mapping[str, Prediction]) -> dict[str, np.ndarray]:
        """Return, by task name, counts of `predictions` against `labels`, of shape (studies, count kinds, classes).

        A task is omitted if it is not in `predictions`, or if `labels` has fewer than two of its scored classes.
        """
        counts = {
            task.name: get_task_kind(task).count_predictions(labels, predictions[task.name], self.metric)
            for task in self.tasks
            if task.name in predictions
        }
        return _select_tested(counts)

    def score_tasks(self, counts: Mapping[str, np.ndarray]) -> dict[str, float]:
        """Return the score of each task in the per-study `counts`, omitting tasks with fewer than two classes.

        `counts` maps task names to arrays of shape (studies, count kinds, classes).
        """
        tested = _select_tested(counts)
        return {name: float(score_counts(rows.sum(axis=0), self.metric)) for name, rows in tested.items()}

    def combine_scores(self, task_scores: Mapping[str, float]) -> float | None:
        """Return the weighted mean of `task_scores`, or None if none of these tasks has a positive weight."""
        has_weight = any(self.weights[name] for name in task_scores)
        return float(average_tasks(task_scores, self.weights)) if has_weight else None

    def score_predictions(self, labels: Labels, predictions: Mapping[str, Prediction]) -> float | None:
        """Return the score of `predictions` against `labels`, or None if no task with a weight is tested.

        A task is tested if `labels` has at least two of its classes.
        """
        return self.combine_scores(self.score_tasks(self.count_predictions(labels, predictions)))

    def compute_log_loss(
        self, labels: Labels, predictions: Mapping[str, Prediction], task_names: Collection[str]
    ) -> float | None:
        """Return the log loss of `predictions` against `labels`, in nats, as a weighted mean over `task_names`.

        The result is None if none of these tasks has a positive weight.
        """
        tasks = [task for task in self.tasks if task.name in task_names]
        losses = {task.name: get_task_kind(task).compute_log_loss(labels, predictions[task.name]) for task in tasks}
        return self.combine_scores(losses)

    def compute_task_results(self, labels: Labels, predictions: Mapping[str, Prediction]) -> dict[str, TaskResult]:
        """Return the metrics of `predictions` against `labels` for each tested task, without intervals.

        A task is tested if `labels` has at least two of its classes. Tasks that are not in `predictions` are omitted.
        """
        return self._build_task_results(labels, predictions, self.count_predictions(labels, predictions))

    def evaluate(self, labels: Labels, predictions: Mapping[str, Prediction]) -> Evaluation:
        """Return the score of `predictions` against `labels`, with intervals, task metrics and scores by device.

        The result also holds the log loss, the bootstrap counts, and warnings about absent classes, too few patients
        and untested tasks (those with fewer than two classes in `labels`). If no task with a weight is tested, its
        score is None and it has no metrics.
        """
        counts = self.count_predictions(labels, predictions)
        untested = tuple(task.name for task in self.tasks if task.name not in counts)
        warnings = []
        for name in untested:
            text = f"The {name} task is untested: these studies contain fewer than two of its classes."
            warnings.append(Message("untested_task", text, subject=name))
        evaluation = Evaluation(
            score=self.combine_scores(self.score_tasks(counts)),
            untested=untested,
            studies=len(labels.study_names),
            frames=round(labels.weight.sum()),
            patients=len(set(labels.patients)) or None,
            folds=max(labels.folds, default=0) + 1,
            warnings=tuple(warnings),
        )
        if evaluation.score is None:
            return evaluation
        patient_counts = {name: labels.sum_by_patient(rows) for name, rows in counts.items()}
        # A patient with several studies counts under the capsule system of the last one.
        devices = list(dict(zip(labels.patients, labels.devices, strict=False)).values()) or labels.devices
        digest = compute_labels_digest(labels)
        bootstrap_counts = build_bootstrap_counts(patient_counts, devices, digest, self.metric, self.weights)
        interval, task_intervals = compute_score_intervals(bootstrap_counts)
        results = self._build_task_results(labels, predictions, counts)
        small_tasks = [name for name in counts if self.weights[name] and has_too_few_patients(patient_counts[name])]
        fields = {
            "interval": interval,
            "log_loss": self.compute_log_loss(labels, predictions, counts),
            "few_studies": bool(small_tasks),
            "tasks": {name: results[name].model_copy(update={"interval": task_intervals[name]}) for name in results},
            "devices": self._score_by_capsule_system(labels, counts),
            "counts": bootstrap_counts,
            "warnings": (*warnings, *_build_sample_warnings(results, small_tasks)),
        }
        return evaluation.model_copy(update=fields)

    def _build_task_results(
        self, labels: Labels, predictions: Mapping[str, Prediction], counts: Mapping[str, np.ndarray]
    ) -> dict[str, TaskResult]:
        """Return, for each task in `counts`, its score, pooled metrics, labelled study count and absent classes.

        `counts` holds the per-study counts of `predictions` against `labels`. No interval is computed.
        Each task's counts have shape (studies, count kinds, classes).
        """
        results = {}
        scores = self.score_tasks(counts)
        for task in (task for task in self.tasks if task.name in counts):
            class_indices, probabilities = predictions[task.name]
            metrics = compute_pooled_metrics(
                task.classes,
                labels.targets[task.name],
                class_indices,
                probabilities=probabilities,
                weight=labels.weight,
            )
            assert metrics is not None
            has_class = counts[task.name][:, SUPPORT] > 0
            class_names, _ = get_task_kind(task).get_scored_classes()
            absent = tuple(name for index, name in enumerate(class_names) if not has_class[:, index].any())
            study_count = int(has_class.any(axis=1).sum())
            results[task.name] = TaskResult(
                **dict(metrics), score=scores[task.name], studies=study_count, absent=absent
            )
        return results

    def _score_by_capsule_system(self, labels: Labels, counts: Mapping[str, np.ndarray]) -> dict[str, SubsetScore]:
        """Return the score of each capsule system's studies in `labels`, from the per-study `counts` of each task.

        The result is empty if no study names a system. Otherwise studies without one are listed as `unknown`, and a
        system is omitted if its score is undefined.
        Each task's counts have shape (studies, count kinds, classes).
        """
        if not any(labels.devices):
            return {}
        subsets = {}
        frame_counts = labels.sum_by_study(labels.weight)
        for device in sorted(set(labels.devices)):
            study_mask = np.array(labels.devices) == device
            scores = self.score_tasks({name: rows[study_mask] for name, rows in counts.items()})
            if (score := self.combine_scores(scores)) is not None:
                frame_count = round(frame_counts[study_mask].sum())
                subset = SubsetScore(studies=int(study_mask.sum()), frames=frame_count, score=score, tasks=scores)
                subsets[device or "unknown"] = subset
        return subsets


def _select_tested(counts: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the `counts` of the tasks that have at least two classes. With one, a constant prediction is perfect.

    Each task's counts have shape (studies, count kinds, classes). A class is counted if any study has a label of it.
    """
    return {name: rows for name, rows in counts.items() if np.count_nonzero(rows[:, SUPPORT].sum(axis=0)) > 1}


def _build_sample_warnings(results: Mapping[str, TaskResult], small_tasks: Sequence[str]) -> list[Message]:
    """Return warnings about the absent classes in `results`, and about `small_tasks`, which have too few patients."""
    warnings = []
    for name, result in results.items():
        if result.absent:
            text = f"The {name} score omits classes that are absent from these studies: {', '.join(result.absent)}."
            warnings.append(Message("absent_classes", text, subject=name))
    if small_tasks:
        sizes = ", ".join(f"{results[name].studies} for {name}" for name in small_tasks)
        text = f"There are too few studies ({sizes}), or too few of some class, for reliable intervals."
        warnings.append(Message("few_studies", text))
    return warnings


def evaluate_studies(
    objective: Objective, labels: Labels, predictions: Mapping[str, Prediction]
) -> tuple[StudyResult, ...]:
    """Return the score under `objective` of `predictions` in each study of `labels`, lowest first.

    Longer studies come first among ties. A study is omitted unless it labels a task that has a weight and at least two
    classes in `labels`. If the alarm task is predicted, each result includes its error counts.
    """
    counts = objective.count_predictions(labels, predictions)
    if not counts:
        return ()

    def count_frames(mask: np.ndarray | bool) -> list[int]:
        """Return the number of source frames in `mask` for each study, rounded. True selects every frame."""
        return np.rint(labels.sum_by_study(labels.weight * mask)).astype(int).tolist()

    alarm_counts: Sequence[AlarmCounts | None] = [None] * len(labels.study_names)
    if (task := find_task(objective.tasks, ALARM)) and task.name in predictions:
        is_positive = labels.targets[task.name] == 1
        is_negative = labels.targets[task.name] == 0
        is_flagged = predictions[task.name].class_indices == 1
        masks = is_positive, is_positive & ~is_flagged, is_negative, is_negative & is_flagged
        alarm_counts = [
            AlarmCounts(
                anomalies=positives, false_negatives=false_negatives, normal=negatives, false_alarms=false_positives
            )
            for positives, false_negatives, negatives, false_positives in zip(*map(count_frames, masks), strict=True)
        ]
    studies = list(zip(labels.study_names, count_frames(True), alarm_counts, strict=True))
    return _rank_studies(counts, objective.metric, objective.weights, studies)


def get_study_results(evaluation: Evaluation) -> tuple[StudyResult, ...]:
    """Return the study results of `evaluation`, lowest score first.

    These are its stored `worst_studies`, at most MAX_STUDIES. If it stores none, as for validation, they are computed
    from its bootstrap counts when those have one row per study, and are otherwise empty. Computed results have no alarm
    counts, and without timelines have numbered names and a frame count of 0.
    """
    counts = evaluation.counts
    if evaluation.worst_studies or not (counts and len(counts.strata) == evaluation.studies <= MAX_ROWS):
        return evaluation.worst_studies
    studies = [(timeline.study, timeline.frames, None) for timeline in evaluation.timelines]
    if len(studies) < evaluation.studies:
        studies = [(f"no. {number} in the data's order", 0, None) for number in range(1, evaluation.studies + 1)]
    task_counts = {name: np.array(rows) for name, rows in counts.tasks.items()}
    return _rank_studies(task_counts, counts.metric, counts.weights, studies)


def _rank_studies(
    counts: Mapping[str, np.ndarray],
    metric: Metric,
    weights: Mapping[str, float],
    studies: Sequence[tuple[str, int, AlarmCounts | None]],
) -> tuple[StudyResult, ...]:
    """Return each study's `metric`, averaged over tasks by `weights`, lowest first and longest first among ties.

    `studies` holds the name, frame count and alarm counts of each row of the tasks' `counts`. A study that labels no
    task with a weight is omitted.
    Each task's counts have shape (studies, count kinds, classes).
    """
    task_scores = {name: score_studies(rows, metric) for name, rows in counts.items()}
    scores = average_tasks(task_scores, weights)
    results = []
    for row, (study, frame_count, alarms) in enumerate(studies):
        if not np.isnan(scores[row]):
            tasks = {name: values[row] for name, values in task_scores.items() if not np.isnan(values[row])}
            results.append(StudyResult(study=study, frames=frame_count, score=scores[row], tasks=tasks, alarms=alarms))
    return tuple(sorted(results, key=lambda result: (round(result.score, 9), -result.frames)))


def build_timelines(
    labels: Labels, tracks: Mapping[str, np.ndarray], *, preferred_studies: Sequence[str] = ()
) -> tuple[Timeline, ...]:
    """Return the timelines of up to MAX_STUDIES studies of `labels` that have several frames, in the data's order.

    `tracks` holds per-frame values, keyed by the fields of Timeline. `preferred_studies` are selected before others.

    Each track is run-length encoded, and downsampled if it exceeds a limit of 50 to 400 runs, which falls with the
    number of studies. The result is empty if `tracks` is.
    """
    slices = {
        name: rows
        for name, rows in zip(labels.study_names, labels.study_slices, strict=True)
        if rows.stop > rows.start + 1
    }
    names = [name for name in dict.fromkeys((*preferred_studies, *slices)) if name in slices][:MAX_STUDIES]
    if not names or not tracks:
        return ()
    max_runs = int(np.clip(_RUNS_PER_TRACK // len(names), *_RUNS_PER_STUDY_RANGE))
    timelines = []
    for name in sorted(names, key=lambda name: slices[name].start):
        rows = slices[name]
        encoded = {key: encode_track(tracks[key][rows], max_runs, keep_events=key in _EVENT_TRACKS) for key in tracks}
        timelines.append(Timeline(study=name, frames=rows.stop - rows.start, **encoded))
    return tuple(timelines)


def encode_track(values: np.ndarray, max_runs: int, *, keep_events: bool = False) -> Track:
    """Return the run-length encoding of `values`. If it exceeds `max_runs`, downsample to that many equal bins.

    A bin takes the value of its middle frame, because a majority vote would hide flicker. With `keep_events` it takes
    its maximum, so that no lesion or alarm is lost.
    `values` holds one integer or boolean for each frame of one study. The result's lengths are in frames.
    """
    values = values.astype(np.int64)
    frame_count = len(values)
    starts = np.arange(frame_count)
    is_exact = np.count_nonzero(np.diff(values)) < max_runs
    if not is_exact:
        edges = np.arange(max_runs + 1) * frame_count // max_runs
        starts = edges[:-1]
        values = np.maximum.reduceat(values, starts) if keep_events else values[(starts + edges[1:]) // 2]
    is_run_start = np.append(True, values[1:] != values[:-1])
    lengths = np.diff(starts[is_run_start], append=frame_count)
    return Track(values=values[is_run_start].tolist(), lengths=lengths.tolist(), exact=bool(is_exact))
