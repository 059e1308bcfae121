"""The HTML pages, report.html and evaluation.html.

A page is one file with inline styles and scripts, and its content security policy forbids loading anything else.
Unless `names` is set, it shows pseudonyms for studies and only the public text of warnings. Templates are not
type-checked, so they receive text, numbers, this package's types and the evaluation results, but no run records.
"""

from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cache
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from nas.cost.cost import Cost
from nas.report import analysis, charts, evaluation_summary, layers, summary, tables
from nas.report import formatting as fmt
from nas.report.caveats import collect_caveats
from nas.report.plot_data import PALETTE, PlotData
from nas.report.privacy import collect_study_names, create_pseudonyms, format_warnings
from nas.report.runs import PATH_PLACEHOLDER, RunSummary, get_pick_names, quote_path
from nas.run.folder import Run
from nas.run.records import Candidate, Front
from nas.scoring.evaluation_results import EvaluationReport, ModelResult
from nas.scoring.objective import MAX_STUDIES, get_study_results
from nas.scoring.records import Evaluation, StudyResult
from nas.task import ALARM, ORDERED, Task, find_task

_MAX_MATRICES = 24  # confusion matrices per network; a multi-label column has one task for each label
_Context = dict[str, Any]  # template variables


def render_run_page(runs: Sequence[RunSummary], plot: PlotData, *, png: bytes) -> str:
    """Return report.html for `runs`. The image `png` replaces the interactive `plot` where scripts are disabled."""
    return render_page(
        "report.html.j2",
        [get_plotlyjs(), _read_asset("charts.js"), _read_asset("page.js")],
        runs=[_build_run_context(run) for run in runs],
        run_table=tables.build_run_table(runs),
        run_comparisons=tables.build_run_comparison_table(runs),
        plot=plot,
        script_data=_build_script_data(runs, plot),
        png=b64encode(png).decode(),
    )


def render_evaluation_page(report: EvaluationReport, output_directory: Path, *, names: bool) -> str:
    """Return the contents of evaluation.html for `report`, listing at most `MAX_STUDIES` studies per model.

    With `names`, the page shows study names and private details. Otherwise it shows pseudonyms, whose key and lookup
    table are written to `output_directory`.
    """
    models = report.models
    studies = collect_study_names(model.evaluation for model in models)
    for model in models:
        studies.update(result.study for result in model.studies[:MAX_STUDIES])
        studies.update(error.study for error in model.misclassifications)
    noun = evaluation_summary.get_study_noun(report)
    pseudonyms = {} if names else create_pseudonyms(studies, output_directory, noun.singular)
    anomaly_task = find_task(report.tasks, ALARM)
    detections = [model.lesions for model in models if model.lesions]
    model_contexts = []
    for model in models:
        worst_studies = model.studies[:MAX_STUDIES]
        context = _build_evaluation_context(
            model.evaluation, worst_studies, model.model_tasks, pseudonyms, noun, names=names
        )
        model_contexts.append((model, format_warnings(model.warnings, names=names), context))
    private_exclusions = [exclusion for exclusion in report.exclusions if names and exclusion.private_details]
    return render_page(
        "evaluation.html.j2",
        [],
        report=report,
        names=names,
        pseudonyms=pseudonyms,
        noun=noun,
        summary=evaluation_summary.summarize_evaluation(report),
        scope=evaluation_summary.describe_scope(report),
        score_definition=fmt.describe_score(report.budget, report.tasks),
        cost_model=fmt.describe_cost_model(report.budget),
        target_cost_count=sum(isinstance(model.cost, Cost) for model in models),
        curve_panels=list(_build_curve_panels(models)),
        has_anomaly_task=anomaly_task and anomaly_task.name in models[0].tasks,
        lesion_chart=detections and charts.render_lesion_chart(detections),
        robustness_charts=any(model.robustness for model in models) and charts.render_robustness_charts(models),
        model_contexts=model_contexts,
        warnings=format_warnings([*report.warnings, *private_exclusions, *models[0].evaluation.warnings], names=names),
    )


@cache
def _get_environment() -> Environment:
    """Return the cached Jinja environment of the pages, which escapes HTML and replaces non-printable characters."""
    environment = Environment(
        loader=PackageLoader("nas.report", "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: fmt.sanitize_text(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals.update(fmt=fmt, tables=tables, analysis=analysis, palette=PALETTE)
    return environment


def render_page(template: str, page_scripts: Sequence[str], **variables: Any) -> str:
    """Return the HTML of `template`, which extends base.html.j2, rendered with `variables`.

    page.css, timelines.js, tables.js and then the JavaScript sources `page_scripts` are inlined. The template also
    receives each script's SHA-256 hash, for the content security policy.
    """
    scripts = [_read_asset("timelines.js"), _read_asset("tables.js"), *page_scripts]
    variables["style"] = Markup(_read_asset("page.css"))
    variables["scripts"] = list(map(Markup, scripts))
    variables["script_hashes"] = [b64encode(sha256(script.encode()).digest()).decode() for script in scripts]
    return _get_environment().get_template(template).render(variables)


def _read_asset(name: str) -> str:
    """Return the text of the file `name` in `nas/report/assets`."""
    return files("nas.report").joinpath("assets", name).read_text(encoding="utf-8")


def _build_script_data(runs: Sequence[RunSummary], plot: PlotData) -> dict[str, Any]:
    """Return the data that page.js reads: `plot`, each network's layers and export command, and each trial's blocks.

    The key of a network or a trial is `RUN_INDEX-ID`. `default_key` is that of the best candidate of the first of
    `runs` that has candidates, or empty.
    """
    networks = {}
    trials = {}
    for index, run in enumerate(runs):
        if front := run.front:
            for network in (*front.candidates, *front.rivals):
                networks[f"{index}-{network.id}"] = {
                    "name": fmt.get_display_name(network, front),
                    "layers": [part.model_dump(by_alias=True) for part in layers.collect_latency_parts(network)],
                    "brief": _describe_briefly(network),
                    "export": _build_export_context(run, front, network),
                    "latency_error": fmt.format_latency_error(network.cost) if isinstance(network.cost, Cost) else "",
                }
        for trial in run.scored_trials:
            trials[f"{index}-{trial.id}"] = layers.build_architecture_table(trial.architecture, run.metadata.tasks)
    best_keys = (f"{index}-{(run.best or run.candidates[0]).id}" for index, run in enumerate(runs) if run.candidates)
    return {"plot": asdict(plot), "default_key": next(best_keys, ""), "networks": networks, "trials": trials}


def _describe_briefly(network: Candidate) -> str:
    """Return one line with the scores and the main costs of `network`."""
    scores = f"{fmt.format_result_score(network.validation)} on validation"
    if network.test:
        scores += f", {fmt.format_result_score(network.test)} on test"
    return f"{scores}; {fmt.format_main_costs(network.cost)}."


def _build_run_context(run: RunSummary) -> _Context:
    """Return the template variables of `run`. Those of its trained networks are under `front`, if it has one.

    Data sources, private warning details and trial error texts are included only if `run.show_names` is true.
    """
    target = run.budget.target
    data = run.metadata.data
    best_network = analysis.find_best_network(run)
    noun = fmt.get_study_noun(run.metadata.warnings)
    trained_ids = {candidate.id for candidate in run.candidates}
    return {
        "name": run.name,
        "is_simulated": run.metadata.simulated,
        "platform": f"{target.board}, {target.runtime}",
        "sources": data.sources if run.show_names else (),
        "progress": run.format_progress(),
        "target": target.name,
        "cost_axis": run.budget.cost_axis,
        "front": run.front and _build_front_context(run, run.front),
        "noun": noun,
        "trial_ids": [trial.id for trial in run.scored_trials if trial.id not in trained_ids],
        "provenance": fmt.describe_provenance(run.metadata.provenance),
        "has_space": run.space is not None,
        "scored_trial_count": len(run.scored_trials),
        "choice_effects": analysis.estimate_choice_effects(run),
        "best_id": best_network and best_network.id,
        "limit_usages": analysis.compute_limit_usage(run),
        "splits": tables.build_data_table(data, noun),
        "warnings": format_warnings(run.metadata.warnings, names=run.show_names),
        "cost_model": fmt.describe_cost_model(run.budget),
        # An exception's text can contain any path or name.
        "trial_errors": {trial.id: trial.error if run.show_names else "" for trial in run.trials if trial.error},
    }


def _build_front_context(run: RunSummary, front: Front) -> _Context:
    """Return the template variables of `front`: its decision, its comparisons and the table of networks.

    `groups` has the networks' variables under `front`, `rivals`, `references` and `finalists`. `baselines` has the
    label and score cells of each image-free baseline.
    """
    best = run.best
    columns = tables.build_cost_columns(front, run.capsule)

    def build_network(network: Candidate) -> _Context:
        """Return the template variables of `network`; no model is built. `cells` has its scores and costs as text."""
        cells = [*tables.format_score_cells(network, best), *(column.format_cell(network) for column in columns)]
        return _build_network_context(run, front, network) | {"cells": cells}

    groups = {"front": front.front, "rivals": front.rivals}
    groups |= {"references": front.references, "finalists": front.finalists}
    return {
        "decision": summary.build_decision_summary(front, run.capsule),
        "has_picks": len(front.front) > 1,
        "best_name": best and fmt.get_display_name(best, front),
        "alternatives": best and tables.build_alternative_table(front, best),
        "search_summary": summary.summarize_search(front),
        "metric_definition": fmt.METRIC_DEFINITIONS[front.budget.metric],
        "score_definition": fmt.describe_score(front.budget, front.tasks),
        "folds_caveat": fmt.describe_folds(front.candidates[0].validation) if front.candidates else "",
        "cost_columns": columns,
        "groups": {group: list(map(build_network, networks)) for group, networks in groups.items()},
        "baselines": [(baseline.label, tables.format_score_cells(baseline, best)) for baseline in front.baselines],
    }


def _build_export_context(run: RunSummary, front: Front, network: Candidate) -> _Context | None:
    """Return the `nas export` shell `command` for `network`, a network of `run` and its `front`; None for a rival.

    `hint` says that the weights file is missing, else that the placeholder path must be replaced, else in which
    directory to run the command. `obstacle` says why the network should not be deployed, or is empty.
    """
    if any(network is rival for rival in front.rivals):
        return None
    path = run.display_path
    hint = f"Run it in the directory that contains “{path.parts[0]}”."
    if not Run(run.path).weights(network.id).is_file():
        hint = "This needs its weights, which this copy of the run lacks."
    elif path.name.startswith(PATH_PLACEHOLDER):
        hint = f"Replace {path} with the directory of the run “{run.name}”."
    obstacle = summary.describe_obstacle(front, network) or (
        "its training was cut short" if network.step_fraction < 1 else ""
    )
    output_directory = quote_path(path / f"export-{network.id}")
    command = f"nas export {quote_path(path)} --pick {network.id} --out {output_directory}"
    return {"command": command, "hint": hint, "obstacle": obstacle and f"Not recommended: {obstacle}."}


def _build_network_context(run: RunSummary, front: Front, network: Candidate) -> _Context:
    """Return the template variables of the details of `network`, a candidate or rival of `front` in `run`.

    They cover its scores, costs, comparisons, architecture, battery simulation and export command. Metrics are those of
    the test split, or of validation if it is untested. Warnings of both splits are included.
    """
    name = fmt.get_display_name(network, front)
    cost = network.cost
    test = network.test
    evaluation = test or network.validation
    studies = get_study_results(test) if test else ()
    replay = evaluation.battery
    architecture = network.architecture
    noun = fmt.get_study_noun(front.warnings)
    latency_parts = layers.collect_latency_parts(network)
    missed_names = [requirement.name for requirement in network.requirements if requirement.met is False]
    warnings = list(evaluation.warnings)
    warnings += [item.add_prefix("Validation: ") for item in network.validation.warnings if item not in warnings]
    return {
        "id": network.id,
        "name": name,
        "label": network.label if name == network.id else "",
        "resolution": architecture and architecture.resolution,
        "step_fraction": network.step_fraction,
        "picks": get_pick_names(front).get(network.id, []) if len(front.front) > 1 else [],
        "violations": fmt.describe_violations(network, front.budget),
        "missed_requirements": [fmt.REQUIREMENT_NAMES[name] for name in missed_names],
        "has_target_cost": isinstance(cost, Cost),
        "is_estimate": isinstance(cost, Cost) and cost.is_estimate,
        "is_power_assumed": isinstance(cost, Cost) and cost.energy_assumed,
        "split": "test" if test else "validation",
        "facts": summary.describe_network(front, network, run.capsule),
        "caveats": collect_caveats(front, network, run.capsule),
        "export": _build_export_context(run, front, network),
        "scores": tables.build_score_table(network),
        "anomaly_probability": network.operating.anomaly_probability,
        "comparisons": tables.build_comparison_table(network, front),
        "costs": tables.build_cost_table(network, front.budget),
        "architecture": architecture and layers.build_architecture_table(architecture, front.tasks),
        "layer_extremes": layers.describe_layer_extremes(latency_parts) if latency_parts else "",
        "layer_table": layers.build_layer_table(latency_parts),
        "latency": fmt.format_cost("latency_ms", cost.latency_ms, cost),
        "sram": fmt.format_cost("sram_kib", cost.sram_kib),
        "evaluation": _build_evaluation_context(
            evaluation, studies, front.tasks, run.pseudonyms, noun, names=run.show_names
        ),
        "warnings": format_warnings(warnings, names=run.show_names),
        "battery_tables": replay and [tables.build_battery_table(replay), tables.build_policy_table(network, replay)],
        "battery_warnings": format_warnings(replay.warnings if replay else (), names=run.show_names),
        "strides": tables.build_stride_table(network),
    }


def _build_evaluation_context(
    evaluation: Evaluation,
    studies: Sequence[StudyResult],
    tasks: Sequence[Task],
    pseudonyms: Mapping[str, str],
    noun: fmt.Noun,
    *,
    names: bool,
) -> _Context:
    """Return the argument of the `render_tasks` and `render_studies` macros: the tables and timelines of `evaluation`.

    `studies` are the rows of the study table and set the order of the timelines; other timelines come last. A study
    appears under its name in `pseudonyms`, or under its real name if it has none. `noun` names the studies, and `names`
    shows the names of capsule systems.
    """
    results = tables.get_task_results(evaluation, tasks)
    float_results = {f"{name}, in float": result for name, result in evaluation.float_tasks.items()}
    causal_results = {name: result for name, result in results.items() if result is not evaluation.viterbi_organ}
    matrices = {
        name: result for name, result in causal_results.items() if len(result.classes) <= tables.MAX_MATRIX_CLASSES
    }
    confusion_tables = [
        tables.build_confusion_table(name, result) for name, result in causal_results.items() if name not in matrices
    ]
    scores = {result.study: f", score {fmt.format_score(result.score)}" for result in studies}
    ranks = {study: rank for rank, study in enumerate(scores)}
    timelines = []
    for timeline in sorted(evaluation.timelines, key=lambda timeline: ranks.get(timeline.study, len(ranks))):
        name = fmt.sanitize_text(pseudonyms.get(timeline.study, timeline.study))
        caption = f"{scores.get(timeline.study, '')}, {timeline.frames:,} frames"
        timelines.append(timeline.model_dump(exclude_none=True, by_alias=True) | {"study": name, "caption": caption})
    organ_task = find_task(tasks, ORDERED)
    return {
        "study_count": evaluation.studies,
        "uses_auroc": evaluation.counts and evaluation.counts.metric == "auroc",
        "is_decoded": evaluation.decoded,
        "is_strided": evaluation.stride is not None,
        "has_viterbi": evaluation.viterbi_organ is not None,
        "metrics": tables.build_metric_table(results | float_results),
        "confusions": [(name, list(result.classes), result.confusion) for name, result in matrices.items()][
            :_MAX_MATRICES
        ],
        "subsets": [*confusion_tables, *tables.build_subset_tables(evaluation, noun, names=names)],
        "noun": noun,
        "study_table": tables.build_study_table(studies, list(evaluation.tasks), pseudonyms, noun),
        "organs": list(map(fmt.sanitize_text, organ_task.classes)) if organ_task else [],
        "timelines": timelines,
    }


def _build_curve_panels(models: Sequence[ModelResult]) -> Iterator[_Context]:
    """Yield the template variables of the precision-recall, ROC and calibration charts of each task of `models`.

    A task with one curve, of the same class in every model, has one panel for all models. Any other has one panel per
    model, limited to the `len(PALETTE)` classes with the lowest F1.
    """
    for task, class_curves in models[0].curves.items():
        if len(class_curves) == 1 and all(model.curves[task].keys() == class_curves.keys() for model in models):
            (name,) = class_curves
            title = task if name in (task, "present") else f"{task}: {name}"
            yield _build_curve_panel(title, task, [(model.name, model, name) for model in models])
            continue
        for model in models:
            f1_scores = {name: model.tasks[task].classes[name].f1 for name in model.curves[task]}
            worst_classes = sorted(f1_scores, key=f1_scores.__getitem__)[: len(PALETTE)]
            suffix = f": the worst {len(worst_classes)} classes" if len(worst_classes) < len(f1_scores) else ""
            entries = [(name, model, name) for name in f1_scores if name in worst_classes]
            yield _build_curve_panel(f"{task}, by {model.name}{suffix}", task, entries)


def _build_curve_panel(title: str, task: str, entries: Sequence[tuple[str, ModelResult, str]]) -> _Context:
    """Return the charts and the legend table of `entries`, each a label, a model and a class of `task`."""
    curves = [model.curves[task][name] for _, model, name in entries]
    rows = []
    for (label, model, name), curve in zip(entries, curves, strict=True):
        metrics = model.tasks[task].classes[name]
        scores = map(fmt.format_score, (metrics.auroc, metrics.average_precision, curve.calibration_error))
        rates = map(fmt.format_percent, (curve.recall, curve.precision, curve.false_positive_rate))
        rows.append([label, *scores, *rates])
    headers = ["", "AUROC", "Avg. precision", "Calibration error", "Recall", "Precision", "False positives"]
    return {"title": title, "legend": tables.Table(headers, rows), "charts": charts.render_class_curves(curves)}
