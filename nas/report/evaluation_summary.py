"""The summary of `nas evaluate`, for the terminal and evaluation.html."""

from collections.abc import Iterator
from contextlib import suppress
from statistics import fmean

from nas.errors import UserError
from nas.files import PRIVATE_DIRECTORY
from nas.report import formatting as fmt
from nas.report import statements
from nas.report.statements import Summary, SummaryItem
from nas.scoring.chance import beats_chance
from nas.scoring.evaluation_results import LABEL_REVIEW_FILE, EvaluationReport, ModelResult
from nas.temporal.capsule import load_capsule

_MAX_PERTURBATION_LOSS = 0.05  # of score, at mild or medium strength
_INVERTED_AUROC = 0.4  # below this, a standalone file's classes are probably in another order
_MIN_LEAD = 0.01  # of score; the cause of a smaller lead is not reported
_MAX_CURVE_FRACTION = 1 / 3  # a lead comes from the thresholds if the curves' lead is below this fraction of it
_SPLIT_NAMES = {"train": "training ", "val": "validation ", "test": "test ", "all": ""}


def summarize_evaluation(report: EvaluationReport) -> Summary:
    """Return the summary statements of the `nas evaluate` results in `report` by topic, without empty topics."""
    topics = {
        "Result": [*_describe_result(report), *_describe_threshold_leads(report), *_describe_untested(report)],
        "Evidence": _describe_evidence(report),
        "Errors": (item for model in report.ranked for item in _describe_misclassifications(model)),
        "Budget": (item for model in report.ranked for item in _describe_model_budget(model, report)),
        "Battery": (item for model in report.ranked for item in _describe_battery(model, report)),
        "Robustness": map(_describe_robustness, report.ranked if report.robustness_frames else ()),
        "Next step": _suggest_evaluation_steps(report),
    }
    return statements.drop_empty_topics(topics)


def get_study_noun(report: EvaluationReport) -> fmt.Noun:
    """Return what the text calls the studies of `report`: groups of files if the data has no study ids."""
    return fmt.get_study_noun(report.warnings)


def describe_scope(report: EvaluationReport) -> str:
    """Return the size of the data that `report` scored, such as `512 test frames of 8 studies`."""
    frames = fmt.format_count(report.frames, f"{_SPLIT_NAMES[report.split]}frame")
    patients = f" of {fmt.format_count(report.patients, 'patient')}" if report.patients < report.studies else ""
    return f"{frames} of {get_study_noun(report).format_count(report.studies)}{patients}"


def _is_better(model: ModelResult, other_name: str) -> bool:
    """Return whether `model` scores significantly higher than the model or baseline `other_name`; False if unknown."""
    return fmt.classify_difference(model.differences.get(other_name)) == "better"


def _describe_result(report: EvaluationReport) -> Iterator[SummaryItem]:
    """Yield the top score of `report`, and whether its model is significantly better than all other models.

    No model is named the best on too few studies. Warnings say if none beats chance or the image-free baselines, and if
    the top model is over budget or misses a requirement.
    """
    best, *others = report.ranked
    text = f"{best.name} scores {fmt.format_estimate(best.evaluation)} on {describe_scope(report)}."
    baseline = max(report.baselines, key=lambda baseline: baseline.score)
    if best.interval and all(beats_chance(model.evaluation) is False for model in report.models):
        yield SummaryItem("no_gain_over_chance", f"No model is significantly better than chance. {text}", True)
    elif best.interval and not any(_is_better(model, baseline.name) for model in report.models):
        prefix = "No model is significantly better than a prediction that ignores the image."
        yield SummaryItem("no_gain_over_baseline", f"{prefix} {text}", True)
    elif not others:
        yield SummaryItem("best_model", text)
    elif best.evaluation.few_studies:
        prefix = f"There are too few {get_study_noun(report).plural} to rank the models."
        scores = f"from {fmt.format_score(others[-1].score)} to {fmt.format_score(best.score)}"
        yield SummaryItem("too_few_to_rank", f"{prefix} They score {scores} on {describe_scope(report)}.", True)
    elif all(_is_better(best, other.name) for other in others):
        yield SummaryItem("best_model", f"{text} It is the best model.")
    else:
        yield SummaryItem("models_tie", f"No model is significantly the best. {text} That is the highest score.")
    if best.over_budget:
        yield SummaryItem("over_budget", f"{best.name} is over budget.", True)
    if any(requirement.met is False for requirement in best.requirements):
        yield SummaryItem("requirement_missed", f"{best.name} misses a requirement of the budget.", True)


def _describe_threshold_leads(report: EvaluationReport) -> Iterator[SummaryItem]:
    """Yield a warning for each model of `report` that trails the top one in score, but hardly in its curves.

    The curves are summarised by AUROC and average precision, which depend on no threshold.
    """
    best, *others = report.ranked
    for other in others:
        pairs = [(result, other.tasks[task]) for task, result in best.tasks.items() if task in other.tasks]
        pairs = [pair for pair in pairs if all(result.auroc is not None for result in pair)]
        lead = best.score - other.score
        if not pairs or lead < _MIN_LEAD:
            continue
        aurocs = [fmean(result.auroc or 0 for result in results) for results in zip(*pairs, strict=True)]
        precision_lead = fmean(
            (first.average_precision or 0) - (second.average_precision or 0) for first, second in pairs
        )
        # Near 1, a small lead in AUROC can be a large fraction of the remaining error.
        has_relative_lead = (aurocs[0] - aurocs[1]) * (1 - other.score) > _MAX_CURVE_FRACTION * lead * (1 - aurocs[1])
        if max(aurocs[0] - aurocs[1], precision_lead) < _MAX_CURVE_FRACTION * lead and not has_relative_lead:
            text = (
                f"The lead of {best.name} over {other.name} comes from the decision thresholds, not the curves: AUROC, "
                f"which needs no threshold, is {fmt.format_score(aurocs[0])} against {fmt.format_score(aurocs[1])}."
            )
            yield SummaryItem("lead_from_thresholds", text, True)


def _describe_untested(report: EvaluationReport) -> Iterator[SummaryItem]:
    """Yield the tasks and classes that any model of `report` predicts, and that these frames do not test."""
    items = [item for model in report.models for item in statements.describe_untested_classes(model.evaluation)]
    yield from dict.fromkeys(items)


def _describe_misclassifications(model: ModelResult) -> Iterator[SummaryItem]:
    """Yield the frame errors and any lesion detections of `model`.

    For a model file that is not an export, a warning on class order follows for each task with an AUROC below
    `_INVERTED_AUROC`.
    """
    text = f"{model.name} {statements.describe_errors(model.evaluation, model.model_tasks)}."
    if lesions := model.lesions:
        text += f" It detects {lesions.detected_count:,} of {fmt.format_count(lesions.lesion_count, 'lesion')}, "
        text += f"at {fmt.format_number(lesions.false_alarms_per_hour)} false alarms per hour."
    yield SummaryItem("errors", text)
    for task, result in model.tasks.items():
        if model.is_standalone_file and result.auroc is not None and result.auroc < _INVERTED_AUROC:
            text = f"{model.name} has an AUROC of {fmt.format_score(result.auroc)} on {task}. Check its --classes."
            yield SummaryItem("classes_inverted", text, True)


def _describe_model_budget(model: ModelResult, report: EvaluationReport) -> Iterator[SummaryItem]:
    """Yield whether `model` fits the budget of `report`, then its result on each requirement that was measured."""
    costs = fmt.format_main_costs(model.cost)
    if model.over_budget:
        items = [SummaryItem("over_budget", f"{costs}. It is {fmt.format_violations(model.over_budget)}.", True)]
    else:
        items = [SummaryItem("costs", f"{costs}.")]
    items += statements.describe_limits(model.cost, report.budget)
    measured = [requirement for requirement in model.requirements if requirement.test is not None]
    for item in (*items, *map(statements.describe_requirement, measured)):
        yield item._replace(text=f"{model.name}: {item.text}")


def _describe_battery(model: ModelResult, report: EvaluationReport) -> Iterator[SummaryItem]:
    """Yield the battery life of `model` in the capsule of the budget of `report`, and whether it lasts a study."""
    capsule = None
    with suppress(UserError):  # an export may name a capsule file that this machine lacks
        capsule = load_capsule(report.budget.capsule)
    text = statements.describe_battery_life(model.evaluation, model.cost, capsule)
    for item in (
        SummaryItem("battery_life", text),
        *statements.describe_battery_risk(model.evaluation, model.cost, capsule),
    ):
        yield item._replace(text=f"{model.name}: {item.text}")


def _describe_robustness(model: ModelResult) -> SummaryItem:
    """Return a statement on the largest score loss of `model` under image perturbations, or that none were applied.

    It is a warning if a perturbation below the highest strength loses at least `_MAX_PERTURBATION_LOSS`; the loss that
    it quotes is then the largest of those.
    """
    if not model.robustness:
        return SummaryItem("not_perturbed", f"{model.name} takes radiomics of stored files, so it was not perturbed.")
    clean, *results = model.robustness
    moderate_results = [result for result in results if result.strength < results[-1].strength]
    failures = [result for result in moderate_results if clean.score - result.score >= _MAX_PERTURBATION_LOSS]
    worst = min(failures or results, key=lambda result: result.score)
    sensitivity = "" if worst.sensitivity is None else f", sensitivity {fmt.format_score(worst.sensitivity)}"
    drop = f"its per-frame score falls from {fmt.format_score(clean.score)} to {fmt.format_score(worst.score)}"
    drop += f" ({worst.kind}, {worst.amount}{sensitivity})."
    if failures:
        kinds = fmt.format_list(dict.fromkeys(result.kind for result in failures))
        return SummaryItem("not_robust", f"{model.name} is sensitive to {kinds}. Up to medium strength, {drop}", True)
    text = f"{model.name} loses under {_MAX_PERTURBATION_LOSS} up to medium strength. At worst, {drop}"
    return SummaryItem("robust", text)


def _describe_evidence(report: EvaluationReport) -> Iterator[SummaryItem]:
    """Yield whether the patients of `report` are verified as held out from each model's data, then other caveats.

    Those are the exclusions, assumed model options and too few studies.
    """
    if report.split in ("train", "val"):
        text = f"These are {_SPLIT_NAMES[report.split]}frames, so the scores say little about new patients."
        yield SummaryItem("not_held_out", text, True)
    elif all(model.verification.is_verified and not model.verification.is_by_id_only for model in report.models):
        yield SummaryItem("held_out", "According to their records, no model trained or validated on these patients.")
    for model in report.models:
        status = model.verification.describe_status()
        if report.split not in ("train", "val") or not model.verification.is_verified:
            yield SummaryItem(status.code, f"{model.name}: {status.text}", not model.verification.is_verified)
    for exclusion in report.exclusions:
        yield SummaryItem(exclusion.code, exclusion.text)
    for model in report.models:
        if model.assumed_options:
            text = f"{model.name} was run with the default {fmt.format_list(model.assumed_options)}."
            yield SummaryItem("options_assumed", f"{text} If it was trained with other values, pass those.", True)
    if report.models[0].evaluation.few_studies:
        text = f"Too few {get_study_noun(report).plural}, overall or in a class, for reliable scores."
        yield SummaryItem("few_studies", text, True)


def _suggest_evaluation_steps(report: EvaluationReport) -> Iterator[SummaryItem]:
    """Yield advice to review suspected label errors, and to add `--robustness` or `--gallery` if `report` lacks it."""
    if report.suspected_label_errors:
        errors = fmt.format_count(report.suspected_label_errors, "suspected label error")
        path = f"{PRIVATE_DIRECTORY}/{LABEL_REVIEW_FILE}"
        yield SummaryItem("review_labels", f"Review the {errors} in {path}, most confident first.")
    if not report.robustness_frames:
        yield SummaryItem("add_robustness", "Add --robustness to score degraded images.")
    if not report.gallery:
        yield SummaryItem("add_gallery", "Add --gallery to see the most confident errors.")
