"""The model card, which is the `README.md` of an export directory."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from nas.cost.vela import get_vela_options
from nas.messages import Message
from nas.report import formatting as fmt
from nas.report import layers, summary, tables
from nas.report.caveats import collect_caveats
from nas.report.privacy import format_warnings
from nas.report.statements import SummaryItem, describe_requirement
from nas.run.recommendation import find_obstacle
from nas.run.records import TFLITE_FILE, Candidate, ExportManifest, Front
from nas.scoring.records import threshold_to_probability
from nas.sensor import Sensor
from nas.temporal.forward_filter import BELIEF_ONE

_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&#~$!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


class FirmwareInfo(NamedTuple):
    """The sensor, the C symbol prefix and the tensor arena size that an export's `firmware/` was generated for."""

    sensor: Sensor
    prefix: str
    arena_bytes: int


def escape_markdown(text: str) -> str:
    """Return `text` as one line that Markdown renders literally, also inside a table."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", fmt.sanitize_text(text))


def collect_deployment_messages(front: Front, candidate: Candidate) -> list[Message]:
    """Return what a user must know before deploying `candidate`, a network of `front`.

    The messages cover simulated data, a negative recommendation, the requirements that it met, and its caveats.
    """
    items = [SummaryItem("simulated_data", fmt.SIMULATED_WARNING)] if front.simulated else []
    items += _describe_objections(front, candidate)
    items += [item for item in map(describe_requirement, candidate.requirements) if not item.is_warning]
    # The export reports the unverified limits itself, for the sensor that it was given.
    items += [item for item in collect_caveats(front, candidate) if item.code != "limit_unverified"]
    return [Message(item.code, item.text) for item in items]


def _describe_objections(front: Front, candidate: Candidate) -> Iterator[SummaryItem]:
    """Yield the recommendation of `front` if it is negative, and any other reason not to deploy `candidate`."""
    headline = summary.describe_recommendation(front)
    if headline.is_warning:
        yield headline
    obstacle = summary.describe_obstacle(front, candidate)
    if (code := find_obstacle(front, candidate)) and obstacle not in headline.text:
        yield SummaryItem(code, f"This network is not recommended: {obstacle}.", True)


def render_model_card(
    front: Front,
    candidate: Candidate,
    manifest: ExportManifest,
    firmware: FirmwareInfo | None,
    *,
    checks: Sequence[tuple[str, float, float]],
    check_frame_count: int,
    warnings: Sequence[Message],
    has_split_record: bool,
    names: bool,
) -> str:
    """Return Markdown that states what the exported network is, how it was measured, and how to run it.

    Args:
        front: The results of the run.
        candidate: The exported network.
        manifest: The contents of the export's `export.json`. It has no private names, so the template may read it.
        firmware: None for a float-only recipe.
        checks: The description, logit difference and tolerance of each numerical check of the exported files.
        check_frame_count: The number of synthetic frames that the checks ran on.
        warnings: Those of the export itself. The run's are added.
        has_split_record: Whether the export includes `split.safetensors`.
        names: Whether to show the data sources and the private details of warnings.
    """
    loader = PackageLoader("nas.report", "assets")
    environment = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["escape_markdown"] = escape_markdown
    evaluation = candidate.test or candidate.validation
    architecture = candidate.architecture
    name = fmt.get_display_name(candidate, front)
    noun = fmt.get_study_noun(front.warnings)
    caveats = collect_caveats(front, candidate, manifest.capsule)
    stated_texts = {item.text for item in caveats}
    other_warnings = [
        item for item in (*warnings, *front.warnings, *evaluation.warnings) if item.text not in stated_texts
    ]
    npu = front.budget.target.npu
    baseline_rows = [[row.label, *map(fmt.format_estimate, (row.validation, row.test))] for row in front.baselines]
    operating = manifest.operating
    thresholds = [
        (task, threshold, threshold_to_probability(threshold))
        for task in manifest.tasks
        if (threshold := operating.thresholds.get(task.name)) is not None
    ]
    return environment.get_template("model_card.md.j2").render(
        fmt=fmt,
        manifest=manifest,
        label=candidate.label if name == candidate.id else name,
        objections=list(_describe_objections(front, candidate)),
        facts=summary.describe_network(front, candidate, manifest.capsule),
        caveats=caveats,
        noun=noun,
        metric_definition=fmt.METRIC_DEFINITIONS[front.budget.metric],
        provenance=tables.Table(["Record", "Value"], list(fmt.describe_provenance(manifest.provenance).items())),
        score_definition=fmt.describe_score(front.budget, front.tasks),
        is_decoded=evaluation.decoded,
        folds_caveat=fmt.describe_folds(candidate.validation),
        split="test" if candidate.test else "validation",
        study_count=evaluation.studies,
        scores=tables.build_score_table(candidate),
        baselines=tables.Table(["Prediction that ignores the image", "Validation", "Test"], baseline_rows),
        metrics=tables.build_metric_table(evaluation.tasks),
        battery=evaluation.battery and tables.build_battery_table(evaluation.battery),
        policy=evaluation.battery and tables.build_policy_table(candidate, evaluation.battery),
        battery_warnings=format_warnings(evaluation.battery.warnings if evaluation.battery else (), names=names),
        strides=tables.build_stride_table(candidate),
        sources=front.data.sources if names else (),
        splits=tables.build_data_table(front.data, noun),
        warnings=format_warnings(other_warnings, names=names),
        costs=tables.build_cost_table(candidate, front.budget),
        violations=fmt.describe_violations(candidate, front.budget),
        cost_model=fmt.describe_cost_model(front.budget),
        firmware=firmware,
        framing=manifest.budget.framing,
        int8_onnx_score=evaluation.int8_onnx_score,
        thresholds=thresholds,
        send_probability=operating.policy and operating.policy.threshold / BELIEF_ONE,
        is_grey=architecture and architecture.channels == 1,
        backbone=architecture and fmt.BACKBONE_NAMES[architecture.backbone],
        architecture=architecture and layers.build_architecture_table(architecture, front.tasks),
        vela_command=" ".join(["vela", TFLITE_FILE, *get_vela_options(npu)]) if npu else "",
        has_split_record=has_split_record,
        checks=checks,
        check_frame_count=check_frame_count,
    )
