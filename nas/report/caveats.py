"""The warnings that undermine a network's results, shown with its recommendation and on its model card."""

from collections.abc import Iterator

from nas.cost.cost import Cost
from nas.data.verification import SPLIT_NOT_VERIFIED
from nas.report import formatting as fmt
from nas.report import statements
from nas.report.comparisons import SPLITS, find_test_leader, get_drop_threshold
from nas.report.statements import SummaryItem
from nas.run.recommendation import find_better_rivals, find_replacement
from nas.run.records import Candidate, Front
from nas.scoring.chance import beats_chance
from nas.temporal.capsule import Capsule

# The stored warnings of a run that affect the decision to deploy. The others describe how the run was set up.
_DECISIVE_RUN_CODES = (
    "trials_time_limited",
    "finalists_skipped",
    "parent_time_limited",
    "teacher_skipped",
    "parent_not_converged",
    "below_linear_probe",
    "trained_on_validation",
    "export_split_unknown",
    "export_split_partial",
    SPLIT_NOT_VERIFIED,
)
_DECISIVE_VALIDATION_CODES = ("requirement_unattainable", "requirement_without_margin")


def collect_caveats(front: Front, network: Candidate, capsule: Capsule | None = None) -> list[SummaryItem]:
    """Return the warnings that undermine the results of `network`, a network of `front`, the most serious first.

    `capsule` gives the battery life if the network has no replay.
    """
    evaluation = network.test or network.validation
    items = [
        *_describe_training(front, network),
        *_describe_requirements(network),
        *statements.describe_low_recall(evaluation, front.tasks),
        *_describe_evidence(front, network),
        *_describe_battery_risk(front, network, capsule),
        *statements.describe_limits(network.cost, front.budget),
        *_describe_competitors(front, network),
        *_describe_retraining(front),
        *_describe_untested(network),
    ]
    return list(dict.fromkeys(items))


def _describe_training(front: Front, network: Candidate) -> Iterator[SummaryItem]:
    """Yield a warning if the training of `network` was cut short, then the decisive stored warnings of `front`."""
    if network.step_fraction < 1:
        text = f"The time limit cut its training short, at {network.step_fraction:.0%} of its steps."
        yield SummaryItem("training_cut_short", text, True)
    other_ids = {candidate.id for candidate in front.candidates} - {network.id}
    for warning in front.warnings:
        if warning.code in _DECISIVE_RUN_CODES and warning.subject not in other_ids:
            yield SummaryItem(warning.code, warning.text, True)
        elif warning.code == "finalists_time_limited" and network.step_fraction == 1:
            yield SummaryItem(warning.code, "The time limit cut the training of some networks short.", True)


def _describe_requirements(network: Candidate) -> Iterator[SummaryItem]:
    """Yield the requirements that `network` could not meet on validation, and those that did not hold on test."""
    for warning in network.validation.warnings:
        if warning.code in _DECISIVE_VALIDATION_CODES:
            yield SummaryItem(warning.code, warning.text, True)
    for item in map(statements.describe_requirement, network.requirements):
        if item.is_warning and network.test:
            yield item


def _describe_evidence(front: Front, network: Candidate) -> Iterator[SummaryItem]:
    """Yield the reasons why the scores of `network`, a network of `front`, may not hold for new patients."""
    test = network.test
    noun = fmt.get_study_noun(front.warnings)
    if noun is fmt.FILE_GROUP_NOUN:
        text = "The data has no patient ids, so it was split into groups of files. One patient may be in both "
        yield SummaryItem("no_patient_ids", f"{text}training and test, which inflates the scores.", True)
    evaluations = dict(zip(SPLITS, (network.validation, test), strict=True))
    counts = [f"{result.studies} for {split}" for split, result in evaluations.items() if result and result.few_studies]
    if counts:
        text = f"Too few {noun.plural}, overall or in a class, for reliable scores: {fmt.format_list(counts)}."
        yield SummaryItem("few_studies", text, True)
    if test is None or test.score is None:
        problem = "has no test score" if test else f"was not run on test {noun.plural}"
        yield SummaryItem("not_tested", f"It {problem}, so it is unproven on new patients.", True)
        return
    if beats_chance(network.validation) and beats_chance(test) is False:
        yield SummaryItem("test_at_chance", "On test, it is not significantly better than chance.", True)
    if test.score < (network.validation.score or 0) - get_drop_threshold(test):
        scores = f"{fmt.format_result_score(network.validation)} on validation to {fmt.format_result_score(test)}"
        yield SummaryItem("score_drop", f"Its score falls from {scores} on test.", True)
    if len(front.test_passes) > 1:
        text = f"The test split was scored {len(front.test_passes)} times, so test scores may be optimistic."
        yield SummaryItem("test_reused", text, True)


def _describe_battery_risk(front: Front, network: Candidate, capsule: Capsule | None) -> Iterator[SummaryItem]:
    """Yield a warning if `network` empties `capsule` early, with the remedy if the budget of `front` lacks it."""
    evaluation = network.test or network.validation
    can_set_limit = evaluation.battery and not front.budget.min_battery_hours
    remedy = " Set min_battery_hours in the budget to exclude such networks." if can_set_limit else ""
    for item in statements.describe_battery_risk(evaluation, network.cost, capsule):
        yield item._replace(text=item.text + remedy)


def _describe_competitors(front: Front, network: Candidate) -> Iterator[SummaryItem]:
    """Yield a warning for each rival of `front` that beats `network` inconclusively, and one if test disagrees."""
    for rival in [] if find_replacement(front, network) else find_better_rivals(front, network):
        conditions = ["was not trained on the validation patients"] if rival.provenance_unknown else []
        if not isinstance(rival.cost, Cost):
            conditions.append("fits the target")
        if rival.validation.tasks.keys() < network.validation.tasks.keys():
            conditions.append("has all the tasks that you need")
        text = f"{fmt.get_display_name(rival, front)} is better on validation."
        yield SummaryItem("rival_unverified", f"{text} Keep it if it {fmt.format_list(conditions)}.", True)
    if leader := find_test_leader(front, network):
        text = f"Test contradicts validation: {fmt.get_display_name(leader, front)} is significantly better on test, "
        yield SummaryItem("test_regression", f"{text}with {fmt.format_result_score(leader.test)}.", True)


def _describe_retraining(front: Front) -> Iterator[SummaryItem]:
    """Yield the warnings on the comparison of `front` with the export that it was fine-tuned from, if there is one."""
    if not (gain := front.gain):
        return
    differences = {"test": gain.test, "validation": gain.validation}
    if not any(differences.values()):
        yield SummaryItem("gain_unknown", "It cannot be compared with the previous network, and may be worse.", True)
        return
    if gain.new_classes or len(front.tasks) > 1:
        differences |= {f"test ({task}, shared classes)": difference for task, difference in gain.tasks.items()}
    if losses := [name for name, comparison in differences.items() if comparison and comparison.difference < 0]:
        text = f"It scores worse than the previous network on {fmt.format_list(losses)}."
        yield SummaryItem("worse_than_previous", text, True)
    if gain.optimistically_biased:
        text = "The previous network may have trained on these patients, so its scores may be optimistic."
        yield SummaryItem("previous_biased", text, True)


def _describe_untested(network: Candidate) -> Iterator[SummaryItem]:
    """Yield the tasks and classes of `network` that were not tested or tuned, and any unscored frame interval."""
    if network.test:
        yield from statements.describe_untested_classes(network.test)
        if tasks := sorted(set(network.validation.untested) - set(network.test.untested)):
            text = f"Validation has fewer than two classes of {statements.format_names(tasks)}, so nothing was tuned."
            yield SummaryItem("task_not_tuned", text, True)
    policy = network.operating.policy
    if network.validation.stride is None and policy and policy.stride > 1:
        text = (
            f"It was scored on every frame, but the firmware runs it on 1 frame in {policy.stride}, and scores lower."
        )
        yield SummaryItem("stride_not_scored", f"{text} Repeat the run's command to score it again.", True)
