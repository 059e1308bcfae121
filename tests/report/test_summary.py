"""The recommendation of a run, and the decision summary that explains it."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from nas.data.verification import NO_RECORD
from nas.messages import Message
from nas.report import formatting as fmt
from nas.report.card import collect_deployment_messages
from nas.report.charts import draw_pareto_plot
from nas.report.plot_data import build_plot_data
from nas.report.runs import load_runs
from nas.report.summary import build_decision_summary, describe_battery
from nas.report.tables import build_alternative_table, build_cost_table
from nas.run.folder import Run
from nas.run.pareto import pick_candidate
from nas.run.recommendation import is_within_chance, with_budget_status
from nas.run.records import Candidate, CountedCost, Front
from nas.scoring.intervals import compare
from nas.scoring.objective import get_study_results
from nas.scoring.records import Interval, Requirement, Shortfall
from nas.scoring.scorer import Scorer
from nas.task import ANOMALY, PAPER_TASKS
from nas.temporal.capsule import load_capsule
from tests.helpers.report_runs import SyntheticScorer, add_rivals, cut_short, replace_best
from tests.helpers.synthetic_studies import generate_logits, make_labels, to_int8

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def front(finished_front: Front) -> Front:
    """A front whose fine-tuning baseline is a copy of its best point."""
    baseline = pick_candidate(finished_front).model_copy(update={"id": "plain"})
    return finished_front.model_copy(update={"finalists": [baseline], "references": [], "simulated": False})


def get_caveats(front: Front) -> dict[str, str]:
    return {item.code: item.text for item in build_decision_summary(front).caveats}


def get_recommendation(front: Front) -> tuple[str | None, str]:
    return front.recommendation.id, front.recommendation.reason


def test_front_file_stores_recommendation(finished_run, finished_front):
    stored = json.loads((finished_run / "front.json").read_bytes())
    assert stored["recommendation"] == {"id": pick_candidate(finished_front).id, "reason": "selected"}


def test_guessing_network_is_not_recommended(front: Front):
    """With balanced classes, guessing scores 0.5, and so beats the constant answer's 0.33."""
    scorer = SyntheticScorer(PAPER_TASKS[1:], front.budget, 12, "study")
    rng = np.random.default_rng(0)
    labels = replace(scorer.validation, targets={"anomaly": rng.integers(2, size=len(scorer.validation))})
    logits = to_int8({"anomaly": rng.normal(size=(len(labels), 2))})
    _, validation = scorer.scorer.fit(labels, logits, front.front[0].cost)
    baselines = scorer.scorer.evaluate_baselines(labels, labels, labels)
    assert compare(validation, baselines[0].validation).interval.low > 0
    guesser = front.front[0].model_copy(update={"validation": validation, "test": None})
    front = front.model_copy(update={"front": [guesser], "finalists": [], "baselines": baselines})
    assert get_recommendation(front) == (None, "no_gain_over_chance")
    assert "no_gain_over_chance" in [message.code for message in collect_deployment_messages(front, guesser)]


@pytest.mark.parametrize(
    ("score", "low", "frames", "network_count", "expected"),
    [
        (0.6, 0.52, 10_000, 1, False),
        (0.6, 0.52, 10_000, 20, True),  # the interval excludes chance only until the selection is allowed for
        (0.6, 0.58, 10_000, 20, False),
        (0.6, 0.58, 120, 20, True),  # 120 coin flips have a standard error of 0.046
        (0.9, 0.55, 120, 20, False),
    ],
)
def test_chance_allows_for_selection(float_only_run, score, low, frames, network_count, expected):
    validation = Run(float_only_run).pick().validation
    tasks = {name: task.model_copy(update={"score": score}) for name, task in validation.tasks.items()}
    changes = {"score": score, "interval": Interval(low=low, high=1), "frames": frames, "tasks": tasks}
    assert is_within_chance(validation.model_copy(update=changes), network_count) == expected


@pytest.mark.parametrize(("skill", "expected"), [(2.2, "selected"), (0, "no_gain_over_chance")])
def test_required_sensitivity_does_not_hide_informative_network(front: Front, skill, expected):
    """With 1% of anomalies, the threshold for a high sensitivity puts the score below the constant answer's."""
    tasks = PAPER_TASKS[1:]
    labels = make_labels({ANOMALY: (np.arange(12_000) % 100 == 0).astype(int)}, np.arange(12_000) // 1000)
    budget = front.budget.model_copy(update={"min_sensitivity": 0.99})
    scorer = Scorer.from_budget(tasks, budget, ordered=False)
    _, validation = scorer.fit(labels, generate_logits(labels, 0, tasks=tasks, skill=skill))
    baselines = scorer.evaluate_baselines(labels, labels)
    assert validation.score < baselines[0].validation.score
    network = front.front[0].model_copy(update={"validation": validation, "test": None})
    front = front.model_copy(update={"front": [network], "baselines": baselines, "budget": budget})
    assert front.recommendation.reason == expected


def test_network_at_baseline_level_is_not_recommended(front: Front):
    baseline = front.baselines[0].model_copy(update={"validation": pick_candidate(front).validation})
    assert get_recommendation(front.model_copy(update={"baselines": [baseline]})) == (None, "no_gain_over_baseline")


def test_empty_front_has_no_recommendation(front: Front):
    front = front.model_copy(update={"front": []})
    assert get_recommendation(front) == (None, "empty_front")
    assert build_decision_summary(front).headline.is_warning


def test_unattainable_requirement_is_not_recommended(front: Front):
    shortfall = Shortfall(name="min_battery_hours", required=20, achieved=9, best=11)
    warning = Message("requirement_unattainable", "The nearest point lasts 9 hours.")
    validation = pick_candidate(front).validation.model_copy(
        update={"shortfalls": (shortfall,), "warnings": (warning,)}
    )
    front = replace_best(front, validation=validation)
    assert get_recommendation(front) == (None, "requirements_not_met")
    assert "battery hours" in build_decision_summary(front).headline.text
    assert get_caveats(front)["requirement_unattainable"] == warning.text


@pytest.mark.parametrize(("ratio", "expected"), [(0.99, ""), (1.01, "over budget on battery life")])
def test_missed_battery_limit_is_over_budget(front: Front, ratio, expected):
    best = pick_candidate(front)
    hours = best.validation.battery.policy.battery_hours
    budget = front.budget.model_copy(update={"min_battery_hours": ratio * hours})
    best = with_budget_status(best, budget)
    assert best.over_budget == bool(expected)
    assert fmt.describe_violations(best, budget) == expected
    assert build_cost_table(best, budget).rows[-1][-1] == ("missed" if expected else "met")


def test_better_rival_that_misses_requirement_is_no_replacement(front: Front):
    best = pick_candidate(front)
    shortfall = Shortfall(name="min_lesion_sensitivity", required=0.95, achieved=0.5, best=0.5)
    validation = best.validation.model_copy(update={"shortfalls": (shortfall,)})
    rival = best.model_copy(update={"id": "rival1", "validation": validation})
    front = front.model_copy(update={"front": front.front[:1], "rivals": [rival]})
    assert get_recommendation(front) == (front.front[0].id, "selected")


@pytest.mark.parametrize("code", ["parent_time_limited", "teacher_skipped"])
def test_truncated_pretraining_recommends_resuming_in_new_run(front: Front, code):
    front = front.model_copy(update={"warnings": (Message(code, "The time limit ended it."),)})
    assert get_recommendation(front) == (pick_candidate(front).id, "resume_search")
    assert "--from" in build_decision_summary(front).next_step


def test_errors_state_frame_interval(front: Front):
    test = pick_candidate(front).test.model_copy(update={"stride": 2})
    assert "1 frame in 2" in build_decision_summary(replace_best(front, test=test)).facts["Errors"]


@pytest.mark.parametrize("step_fraction", [0, 0.5, 1])
def test_cut_short_search_recommends_resuming(front: Front, step_fraction):
    front = cut_short(front, step_fraction)
    best = pick_candidate(front)
    assert get_recommendation(front) == (best.id if step_fraction == 1 else None, "resume_search")
    assert ("training_cut_short" in get_caveats(front)) == (step_fraction < 1)
    assert "resume_search" in [message.code for message in collect_deployment_messages(front, best)]


def test_stored_cut_short_search_recommends_resuming(tmp_path):
    stored = json.loads((STORED / "cf8762a" / "front.json").read_bytes())
    best_id = Run(STORED / "cf8762a").pick().id
    note = f"The time allowed these only part of their steps, until the search is resumed: plain 0%, {best_id} 40%."
    (tmp_path / "front.json").write_text(json.dumps(stored | {"notes": [note]}))
    front = Run(tmp_path).read_front()
    assert get_recommendation(front) == (None, "resume_search")
    assert pick_candidate(front).step_fraction == 0.4


@pytest.mark.parametrize(("validation_lead", "is_contradiction"), [(0.001, True), (0, False), (-0.001, False)])
def test_only_reversed_ranking_is_contradiction(front: Front, validation_lead, is_contradiction):
    """The baseline is significantly better on test, and trails the best point by `validation_lead` on validation."""
    [baseline] = front.finalists
    validation = baseline.validation.model_copy(update={"score": baseline.validation.score - validation_lead})
    best = pick_candidate(front).model_copy(update={"test": front.front[0].test})
    changes = {"front": [best], "finalists": [baseline.model_copy(update={"validation": validation})]}
    front = front.model_copy(update=changes)
    assert get_recommendation(front) == (best.id, "selected")
    assert ("test_regression" in get_caveats(front)) == is_contradiction


def test_consistent_test_scores_have_no_contradiction(front):
    assert not {"test_regression", "score_drop", "few_studies", "no_patient_ids"} & set(get_caveats(front))


def test_facts_state_errors_battery_and_resize(front: Front):
    best = pick_candidate(front)
    front = replace_best(front, cost=best.cost.model_copy(update={"latency_ms": 8.8, "resize_ms": 7.75}))
    facts = build_decision_summary(front).facts
    false_negatives, true_positives = best.test.tasks["anomaly"].confusion[1]
    replay = best.test.battery
    assert f"misses {false_negatives} of {false_negatives + true_positives} anomalous frames" in facts["Errors"]
    assert "8.8 ms (inference 1.05, resize 7.75)" in facts["Cost"]
    assert f"{replay.policy.battery_hours:.1f} hours, against {replay.send_all.battery_hours:.1f}" in facts["Battery"]
    assert f"sends {replay.anomalies.lesions_sent} of {replay.anomalies.lesions} lesions" in facts["Battery"]
    assert f"{fmt.format_number(replay.anomalies.false_alarms_per_hour)} false alarms per hour" in facts["Battery"]


def test_unordered_data_has_battery_hours(front: Front):
    best = pick_candidate(front)
    capsule = load_capsule()
    front = replace_best(front, test=best.test.model_copy(update={"battery": None}))
    frame_uj = capsule.capture_uj + capsule.transmit_uj + best.cost.energy_uj
    power_w = frame_uj / 1e6 / capsule.seconds_per_frame + capsule.idle_mw / 1e3
    assert (
        build_decision_summary(front, capsule)
        .facts["Battery"]
        .startswith(f"{capsule.battery_j / power_w / 3600:.1f} hours")
    )


def test_missed_requirement_is_caveat_and_met_one_is_fact(front: Front):
    requirements = (
        Requirement(name="max_false_alarms_per_hour", required=10, test=30.5, met=False),
        Requirement(name="min_lesion_sensitivity", required=0.95, test=0.975, met=True),
    )
    front = replace_best(front, requirements=requirements)
    assert "30.5 (required: at most 10)" in get_caveats(front)["requirement_missed"]
    assert "97.5% (required: at least 95%)" in build_decision_summary(front).facts["Required"]


def test_file_groups_are_not_called_studies(front: Front):
    front = front.model_copy(update={"warnings": (Message("pseudo_studies", "There are no study ids."),)})
    decision = build_decision_summary(front)
    assert "no_patient_ids" in get_caveats(front)
    assert "12 test file groups" in decision.facts["Score"]


def test_unverified_split_is_caveat(front: Front):
    status = NO_RECORD.describe_status()
    assert get_caveats(front.model_copy(update={"warnings": (status,)}))[status.code] == status.text


def test_low_sensitivity_is_caveat(front: Front):
    assert "low_sensitivity" in get_caveats(replace_best(front, test=front.baselines[0].test))


@pytest.mark.parametrize(("headroom", "is_unverified"), [(1.02, True), (2, False)])
def test_limit_within_model_error_is_caveat(front: Front, headroom, is_unverified):
    budget = front.budget.model_copy(update={"max_latency_ms": headroom * pick_candidate(front).cost.latency_ms})
    assert ("limit_unverified" in get_caveats(front.model_copy(update={"budget": budget}))) == is_unverified


def test_stock_networks_are_named_for_their_architecture():
    front = Run(STORED / "cf8762a").read_front()
    assert fmt.get_display_name(front.references[0], front) == "MobileNetV3-Small at 64 px"
    assert fmt.get_display_name(front.fine_tuning_baseline, front) == "MobileNetV3-Small-Minimal at 64 px"


def test_rivals_are_compared_with_best(front):
    front = add_rivals(front)
    best = pick_candidate(front)
    rows = {row[0]: row for row in build_alternative_table(front, best).rows}
    difference = compare(best.validation, front.rivals[0].validation)
    assert rows["int8.tflite"][1] == f"{fmt.format_difference(difference)} better"
    assert all(cell.endswith(" tie") for cell in rows["float.onnx"][1:3])


def test_estimated_rival_cost_is_marked(front, finished_run):
    front = add_rivals(front)
    rival = front.rivals[0].model_copy(update={"cost": front.front[0].cost.model_copy(update={"is_estimate": True})})
    front = front.model_copy(update={"rivals": [rival]})
    assert "estimated" in build_alternative_table(front, pick_candidate(front)).rows[0][0]
    plot = build_plot_data([replace(load_runs([finished_run])[0], front=front)])
    assert [point.label for point in plot.points if point.kind == "rival"] == ["int8.tflite (estimated)"]


@pytest.mark.parametrize("obstacle", [None, "no cost", "unknown patients", "fewer tasks"])
def test_better_rival_replaces_best_only_if_verified(front: Front, obstacle):
    best = pick_candidate(front)
    validation = best.validation
    if obstacle == "fewer tasks":
        task = validation.tasks["anomaly"]
        counts = validation.counts.restrict_to_tasks(["anomaly"])
        validation = validation.model_copy(update={"tasks": {"anomaly": task}, "score": task.score, "counts": counts})
    rival = Candidate(
        id="rival1",
        label="model.onnx",
        architecture=None,
        cost=CountedCost(params=1, macs=1) if obstacle == "no cost" else best.cost,
        operating=best.operating,
        validation=validation,
        provenance_unknown=obstacle == "unknown patients",
    )
    front = front.model_copy(update={"front": front.front[:1], "rivals": [rival]})
    expected = (front.front[0].id, "selected") if obstacle else (None, "rival_is_better")
    assert get_recommendation(front) == expected
    assert ("rival_unverified" in get_caveats(front)) == bool(obstacle)


def test_rival_without_cost_is_plotted_as_line(front, finished_run):
    front = add_rivals(front)
    with_cost, without_cost = front.rivals
    plot = build_plot_data([replace(load_runs([finished_run])[0], front=front)])
    lines = draw_pareto_plot(plot).axes[1].lines
    assert plot.default_axis == "latency_ms"
    [markers] = [line.get_xydata().tolist() for line in lines if line.get_gid() == "rival-0"]
    assert markers == [[with_cost.cost.latency_ms, with_cost.test.score]]
    assert [without_cost.test.score] * 2 in [list(line.get_ydata()) for line in lines]


def test_battery_summary_prefers_cheaper_timer():
    front = Run(STORED / "478f362").read_front()
    for point in front.front:
        replay = point.validation.battery
        assert replay.timer.energy_per_study_j < replay.send_all.energy_per_study_j < replay.policy.energy_per_study_j
    assert [item.code for item in describe_battery(front)] == ["no_energy_saving", "timer_beats_networks"]


def test_study_scores_are_recovered_from_counts(front):
    test = pick_candidate(front).test
    results = get_study_results(test.model_copy(update={"worst_studies": ()}))
    assert [result.study for result in results] == [result.study for result in test.worst_studies]
    expected_scores = [result.score for result in test.worst_studies]
    assert [result.score for result in results] == pytest.approx(expected_scores, abs=1e-5)


def test_studies_without_stored_names_are_numbered(front):
    test = pick_candidate(front).test
    results = get_study_results(test.model_copy(update={"worst_studies": (), "timelines": ()}))
    worst_index = int(test.worst_studies[0].study.split()[1])
    assert results[0].study.startswith(f"no. {worst_index + 1} ")


@pytest.mark.parametrize(
    ("format_value", "value", "expected"),
    [
        (fmt.format_signed, -0.0004, "0.000"),
        (fmt.format_score, -0.0, "0.000"),
        (fmt.format_percent, -1e-5, "0.0%"),
        (fmt.format_energy_change, 1e-5, "0.0%"),
        (fmt.format_number, -1e-9, "0"),
    ],
)
def test_rounded_zero_has_no_sign(format_value, value, expected):
    assert format_value(value) == expected
