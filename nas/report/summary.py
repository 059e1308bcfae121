"""The summary of a run: the one source of its sentences for the terminal, report.html and the model card."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from nas.cost.cost import Cost
from nas.data.verification import SPLIT_VERIFIED
from nas.report import formatting as fmt
from nas.report import statements
from nas.report.caveats import collect_caveats
from nas.report.comparisons import compute_cost_factors, find_ties
from nas.report.statements import Summary, SummaryItem
from nas.run.pareto import pick_candidate
from nas.run.recommendation import TRUNCATED_PRETRAINING_CODES, Reason, find_obstacle, find_replacement
from nas.run.records import Candidate, Front
from nas.scoring.chance import compute_chance_score
from nas.temporal.capsule import Capsule

_MIN_COST_FACTOR = 1.1  # a smaller saving is within the error of the scores and of the cost model
_TIMER = "A timer, which sends frames by elapsed time and runs no network,"
_CHECK_LABELS = "Check the labels with nas data, then add patients or increase --steps."
_RESUME_IN_NEW_RUN = (
    "Resume the search in a new directory, as its pretraining is incomplete: repeat its command with --from this run, "
    "another --out, and a longer --time or none."
)
_NEXT_STEPS: dict[Reason, str] = {
    "empty_front": "Repeat the run's command, which scores the networks again.",
    "resume_search": "Resume the search: repeat its command, with a longer --time or none.",
    "not_scored": "Check the labels with nas data, then add validation patients.",
    "no_gain_over_chance": _CHECK_LABELS,
    "no_gain_over_baseline": _CHECK_LABELS,
    "over_budget": "Run nas search to find a network within the budget.",
    "requirements_not_met": "Relax the budget's requirements, add patients, or choose a faster target.",
    "rival_is_better": "Add patients, or increase --trials or --steps.",
}


@dataclass(frozen=True)
class DecisionSummary:
    """What a user needs to decide whether to deploy a run's best network.

    Attributes:
        headline: The recommendation, under the code of its reason.
        facts: The best network's score, errors, cost, battery life and met requirements, as sentences by label.
        caveats: The warnings that undermine those.
        next_step: What to do instead of exporting the network, or an empty string.
    """

    headline: SummaryItem
    facts: dict[str, str]
    caveats: list[SummaryItem]
    next_step: str


def build_decision_summary(front: Front, capsule: Capsule | None = None) -> DecisionSummary:
    """Return the decision summary of `front`. `capsule` gives the battery life of a run that has no replay."""
    headline = describe_recommendation(front)
    next_step = _NEXT_STEPS.get(front.recommendation.reason, "")
    if any(warning.code in TRUNCATED_PRETRAINING_CODES for warning in front.warnings):
        next_step = _RESUME_IN_NEW_RUN
    if not front.front:
        return DecisionSummary(headline, {}, [], next_step)
    best = pick_candidate(front)
    return DecisionSummary(
        headline, describe_network(front, best, capsule), collect_caveats(front, best, capsule), next_step
    )


def describe_recommendation(front: Front) -> SummaryItem:
    """Return the recommendation of `front` in words, under its reason's code. It is a warning unless `selected`."""
    recommendation = front.recommendation
    reason = recommendation.reason
    if reason == "empty_front":
        return SummaryItem(reason, "No network is recommended: the front is empty.", True)
    best = pick_candidate(front)
    name = fmt.format_name_and_id(best, front)
    if reason == "selected":
        return SummaryItem(reason, f"Recommended: {name}")
    if reason == "resume_search":
        status = f"The best network so far is {name}."
        if not recommendation.id:
            status = f"No network is recommended yet. {status}"
        return SummaryItem(reason, f"Resume the search, which --time cut short. {status}", True)
    return SummaryItem(reason, f"No network is recommended: {describe_obstacle(front, best)}.", True)


def describe_obstacle(front: Front, network: Candidate) -> str:
    """Return a clause on why `network`, a network of `front`, should not be deployed, or an empty string."""
    name = fmt.get_display_name(network, front)
    match find_obstacle(front, network):
        case "not_scored":
            return f"{name} has no validation score"
        case "no_gain_over_chance":
            chance_score = fmt.format_score(compute_chance_score(network.validation))
            scores = f"{fmt.format_result_score(network.validation)} against {chance_score} on validation"
            return f"{name} is not significantly better than chance ({scores})"
        case "no_gain_over_baseline":
            return f"{name} is not significantly better than a prediction that ignores the image"
        case "over_budget":
            return f"{name} is {fmt.describe_violations(network, front.budget)}"
        case "requirements_not_met":
            names = [fmt.REQUIREMENT_NAMES[shortfall.name] for shortfall in network.validation.shortfalls]
            return f"{name} does not meet the required {fmt.format_list(names)} on validation"
        case "rival_is_better" if rival := find_replacement(front, network):
            return f"keep {fmt.get_display_name(rival, front)}, which is better than {name} on validation"
    return ""


def describe_network(front: Front, network: Candidate, capsule: Capsule | None) -> dict[str, str]:
    """Return, by label, sentences on the score, errors, cost, battery life, met requirements and history of `network`.

    `network` is a network of `front`. `capsule` gives the battery life if it has no replay.
    """
    evaluation = network.test or network.validation
    score = f"{fmt.format_result_score(network.validation)} on validation"
    if test := network.test:
        noun = fmt.get_study_noun(front.warnings)
        score = f"{fmt.format_estimate(test)} on {noun.format_count(test.studies, 'test')}, and {score}"
    facts = {"Score": f"{score} ({fmt.describe_score(front.budget, front.tasks)})."}
    if errors := statements.describe_errors(evaluation, front.tasks):
        facts["Errors"] = f"It {errors}."
    facts["Cost"] = f"{fmt.format_main_costs(network.cost)}."
    if isinstance(network.cost, Cost):
        facts["Battery"] = statements.describe_battery_life(evaluation, network.cost, capsule)
    requirements = map(statements.describe_requirement, network.requirements)
    if met_texts := [item.text for item in requirements if not item.is_warning]:
        facts["Required"] = " ".join(met_texts)
    if any(network is point for point in front.front) and (gain := _describe_gain(front)):
        facts["Retrained"] = gain
    for warning in front.warnings:
        if warning.code == SPLIT_VERIFIED:
            facts["Patients"] = warning.text
    return facts


def summarize_search(front: Front) -> Summary:
    """Return the statements on `front` that the decision summary omits, by topic, without empty topics."""
    if not front.front:
        return {}
    best = pick_candidate(front)
    topics = {
        "Search": [*_describe_search_gain(front, best), *describe_scaling_gain(front), *_describe_ties(front, best)],
        "Rivals": list(_describe_rival_warnings(front, best)),
        "Energy": describe_battery(front),
    }
    return statements.drop_empty_topics(topics)


def _describe_search_gain(front: Front, best: Candidate) -> Iterator[SummaryItem]:
    """Yield a statement if `best`, the best point of `front`, is a network that needs no search."""
    if best is front.fine_tuning_baseline or best.unpruned:
        text = f"The best network, {fmt.get_display_name(best, front)}, is unpruned: it needed no search."
        yield SummaryItem("no_search_gain", text)


def _describe_ties(front: Front, best: Candidate) -> Iterator[SummaryItem]:
    """Yield how many other points of `front` tie with `best` on validation; nothing for a front of one point."""
    if other_count := len(front.front) - 1:
        text = f"On validation, {fmt.get_display_name(best, front)} ties with {len(find_ties(front, best))} of "
        yield SummaryItem("front_ties", f"{text}{fmt.format_count(other_count, 'other point')} of the front.")


def _describe_gain(front: Front) -> str:
    """Return the score differences from the export that `front` was fine-tuned from; empty for any other run."""
    if not (gain := front.gain):
        return ""
    differences = {"test": gain.test, "validation": gain.validation}
    if gain.new_classes or len(front.tasks) > 1:
        differences |= {f"test ({task}, shared classes)": difference for task, difference in gain.tasks.items()}
    outcomes = [
        f"{name} {fmt.format_outcome(value, with_interval=False)}" for name, value in differences.items() if value
    ]
    return f"Gain over the previous network, on the same patients: {'; '.join(outcomes)}." if outcomes else ""


def describe_scaling_gain(front: Front) -> Iterator[SummaryItem]:
    """Yield how many times cheaper the searched points of `front` are than the unpruned network at equal test score.

    The factor is the geometric mean over the points. The statement is a warning if that is below `_MIN_COST_FACTOR`, or
    if no point reaches the unpruned network's lowest score. Nothing is yielded if no unpruned network has a test score.
    """
    if not any(baseline.test and baseline.test.score is not None for baseline in front.scaling_baselines):
        return
    factors = list(compute_cost_factors(front).values())
    if not factors:
        text = "No searched point reaches the test score of the unpruned network at its lowest resolution."
        yield SummaryItem("no_scaling_gain", text, True)
        return
    factor = geometric_mean(factors)
    is_cheaper = factor >= _MIN_COST_FACTOR
    basis = f"geometric mean of {len(factors)} factors, from {min(factors):.1f} to {max(factors):.1f}"
    if len(factors) == 1:
        basis = "from one point"
    text = (
        f"At equal test score, the searched points are {f'{factor:.1f} times' if is_cheaper else 'not'} cheaper in "
        f"{fmt.get_cost_noun(front.budget.cost_axis)} than the unpruned network ({basis})."
    )
    yield SummaryItem("scaling_gain" if is_cheaper else "no_scaling_gain", text, not is_cheaper)


def _describe_rival_warnings(front: Front, best: Candidate) -> Iterator[SummaryItem]:
    """Yield the test warnings of each rival that `best` does not also have."""
    shared_warnings = best.test.warnings if best.test else ()
    for rival in front.rivals:
        for warning in rival.test.warnings if rival.test else ():
            if warning not in shared_warnings:
                yield SummaryItem(warning.code, f"{fmt.get_display_name(rival, front)}: {warning.text}")


def describe_battery(front: Front) -> list[SummaryItem]:
    """Return statements on the validation energy of the front points and finalists of `front`.

    The first compares a network with sending every frame. The second compares the timer, a policy that runs no network,
    with both. If no network has a battery simulation, the list is empty.
    """
    networks = [*front.front, *front.finalists]
    replays = [(network.validation.battery, network) for network in networks if network.validation.battery]
    if not replays:
        return []
    replay, network = max(replays, key=lambda pair: pair[0].saving)
    code = "energy_saving" if replay.saving > 0 else "no_energy_saving"
    text = f"The most efficient network, {network.id}, {_format_saving(replay.saving)}."
    item = _describe_stride_saving(networks) or SummaryItem(code, text, replay.saving <= 0)
    policy = network.operating.policy
    if replay.timer.coverage is None or (policy and policy.is_triage):  # a timer serves only to find the intestine
        return [item]
    if replay.timer.energy_per_study_j >= replay.send_all.energy_per_study_j:
        return [item, SummaryItem("no_timer_saving", f"{_TIMER} saves no energy.")]
    timer_saving = 1 - replay.timer.energy_per_study_j / replay.send_all.energy_per_study_j
    text = f"{_TIMER} {_format_saving(timer_saving)}. It detects nothing, and sends "
    text += f"{fmt.format_percent(replay.timer.coverage)} of the small intestine"
    if network.test and network.test.battery:
        text += f" ({fmt.format_percent(network.test.battery.timer.coverage)} on test)"
    if timer_saving <= replay.saving:
        return [item, SummaryItem("network_beats_timer", f"{text}. {network.id} saves more.")]
    return [item, SummaryItem("timer_beats_networks", f"{text}. No network saves as much.", True)]


def _format_saving(saving: float) -> str:
    """Return a phrase like `uses 25.0% less energy than sending every frame` for 0.25; `more` unless `saving` > 0."""
    return f"uses {abs(saving):.1%} {'less' if saving > 0 else 'more'} energy than sending every frame"


def _describe_stride_saving(networks: Sequence[Candidate]) -> SummaryItem | None:
    """Return a statement on the network and frame interval that save energy, or None if only interval 1 was scored.

    Of the pairs among `networks` that save energy on validation, it prefers a network's selected interval, then a
    tested network, then the highest score. If none saves energy, it names the pair closest to saving. It is a warning
    unless a selected interval saves energy.
    """
    options = [(result, network) for network in networks for result in network.validation.strides]
    if all(result.stride == 1 for result, _ in options):
        return None
    if saving_options := [option for option in options if option[0].saving > 0]:
        # The interval that the run selected loses no score, so it is preferred to any other.
        selected_options = [option for option in saving_options if option[0].stride == option[1].validation.stride]
        options = selected_options or saving_options
        result, network = max(options, key=lambda option: (bool(option[1].test), option[0].score or 0))
    else:
        result, network = max(options, key=lambda option: option[0].saving)
    text = f"{network.id} at frame interval {result.stride} scores {fmt.format_score(result.score)}"
    text += f" and {_format_saving(result.saving)}"
    if result.saving <= 0:
        max_interval = max(option[0].stride for option in options)
        text = f"No network saves energy at any frame interval up to {max_interval}: {text}."
        return SummaryItem("no_energy_saving", text, True)
    if result.stride == network.validation.stride:
        return SummaryItem("energy_saving", f"{text}, on validation.")
    if result.lesions:
        text += f", and detects {result.lesions_detected:,} of {result.lesions:,} validation lesions"
    text += f" (--pick {network.id} --stride {result.stride})"
    text = f"No network saves energy at its selected frame interval. {text}."
    return SummaryItem("energy_saving_needs_stride", text, True)
