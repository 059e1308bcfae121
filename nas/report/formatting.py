"""Text formatting of scores, costs and their caveats, shared by the terminal, the plots, the pages and the card."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nas.cost.budget import Budget
from nas.cost.cost import Cost
from nas.messages import Message
from nas.run.migrations import LEGACY_REFERENCE_ID
from nas.run.pareto import BEST_SCORE_TOLERANCE
from nas.run.recommendation import misses_battery_limit
from nas.run.records import BASE_EXPORT_ID, Candidate, CountedCost, Front, Provenance
from nas.scoring.records import Baseline, Comparison, Evaluation, Interval, TaskResult
from nas.task import Task

MISSING = "–"
UNTESTED = "untested"
SIMULATED_WARNING = "Simulated data: these scores say nothing about real patients."
PICK_DEFINITIONS = {
    "best": f"the cheapest network within {BEST_SCORE_TOLERANCE} of the highest validation score",
    "knee": "the point of diminishing returns",
    "cheapest": "the lowest cost",
}
TIE_DEFINITION = "A tie means that the 95% interval of the score difference includes zero."
ENERGY_PER_STUDY = "energy_per_study_j"
REQUIREMENT_NAMES = {
    "min_sensitivity": "sensitivity",
    "coverage": "small-intestine coverage",
    "min_battery_hours": "battery hours",
    "min_lesion_sensitivity": "lesion sensitivity",
    "max_false_alarms_per_hour": "false alarms per hour",
}
_METRIC_NAMES = {"macro_f1": "macro-F1", "balanced_accuracy": "balanced accuracy", "auroc": "AUROC"}
METRIC_DEFINITIONS = {
    "macro_f1": "Macro-F1 is the mean over classes of F1, the harmonic mean of precision and recall.",
    "balanced_accuracy": "Balanced accuracy is the mean over classes of the recall.",
    "accuracy": "Accuracy is the fraction of frames that are classified correctly.",
    "auroc": "AUROC is the area under the ROC curve, which depends on no threshold.",
}
BACKBONE_NAMES = {
    "minimal": "MobileNetV3-Small-Minimal",
    "half": "MobileNetV3-Small 0.5×",
    "small": "MobileNetV3-Small",
    "large": "MobileNetV3-Large",
}
_MAX_SCORE_COLUMNS = 4  # of the data; the definition of the score gives the count of any more


class Noun(NamedTuple):
    """The name of the unit by which the data was split, and its definition."""

    singular: str
    plural: str
    definition: str

    def format_count(self, count: int, adjective: str = "") -> str:
        """Return `count` with any `adjective` and the noun, such as `12 test studies`."""
        return " ".join(filter(None, (f"{count:,}", adjective, self.singular if count == 1 else self.plural)))


STUDY_NOUN = Noun("study", "studies", "A study is one capsule's recording.")
FILE_GROUP_NOUN = Noun("file group", "file groups", "A file group is a block of consecutive files, not a patient.")


def get_study_noun(warnings: Iterable[Message]) -> Noun:
    """Return `FILE_GROUP_NOUN` if a run's or an evaluation's `warnings` say that it has no ids, else `STUDY_NOUN`."""
    return FILE_GROUP_NOUN if any(warning.code == "pseudo_studies" for warning in warnings) else STUDY_NOUN


class CostLabel(NamedTuple):
    """The display name of a cost, and its unit, which is empty for a count."""

    name: str
    unit: str = ""


COST_LABELS = {
    "latency_ms": CostLabel("Latency", "ms"),
    "macs": CostLabel("MACs"),
    "params": CostLabel("Parameters"),
    "sram_kib": CostLabel("SRAM", "KiB"),
    "flash_kib": CostLabel("Flash", "KiB"),
    "energy_uj": CostLabel("Energy", "µJ"),
    ENERGY_PER_STUDY: CostLabel("Energy per study", "J"),
}


def sanitize_text(text: str) -> str:
    """Return `text` with a space in place of each non-printable character, such as a newline or a terminal escape."""
    return "".join(character if character.isprintable() else " " for character in text)


def format_list(items: Iterable[str]) -> str:
    """Return `items` as `a, b and c`. Raise `ValueError` if there are none."""
    *leading_items, last_item = items
    return f"{', '.join(leading_items)} and {last_item}" if leading_items else last_item


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Return `count` with the noun `singular` or `plural`, which defaults to `singular` plus `s`."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_number(value: float | None) -> str:
    """Return `value` with three significant digits and at most six decimals, or `MISSING` for None.

    From a magnitude of 100 it is an integer with thousands separators. It never has an exponent or trailing decimal
    zeros.
    """
    if value is None:
        return MISSING
    rounded = float(f"{value:.3g}")
    return f"{value:,.0f}" if abs(rounded) >= 100 else f"{rounded:z.6f}".rstrip("0").rstrip(".")


def format_si(value: float) -> str:
    """Return `value` with the SI prefix k, M or G, such as `1.02M` for 1,020,000; with none below 1,000."""
    for factor, prefix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if float(f"{value:.3g}") >= factor:
            return format_number(value / factor) + prefix
    return format_number(value)


def format_signed(value: float, digits: int = 3) -> str:
    """Return `value` with `digits` decimals, and with a sign unless it rounds to zero."""
    return f"{value:+.{digits}f}".replace("-", "−") if round(value, digits) else f"{0:.{digits}f}"


def format_percent(fraction: float | None, digits: int = 1) -> str:
    """Return `fraction` as a percentage with `digits` decimals, or `MISSING` for None."""
    return MISSING if fraction is None else f"{fraction:z.{digits}%}"


def format_energy_change(saving: float) -> str:
    """Return the signed percentage change in energy for a fractional `saving`, such as `−25%` for 0.25."""
    return format_signed(-100 * saving, digits=1 if abs(saving) < 0.1 else 0) + "%"


def format_score(score: float | None) -> str:
    """Return `score` with three decimals, or `MISSING` for None."""
    return MISSING if score is None else f"{score:z.3f}"


def format_result_score(result: Evaluation | TaskResult | None) -> str:
    """Return the score of `result`: `UNTESTED` if it has none, and `MISSING` if there is no result."""
    if result is None:
        return MISSING
    return UNTESTED if result.score is None else format_score(result.score)


def format_interval(interval: Interval | None) -> str:
    """Return `interval` as `low–high` with three decimals, or `MISSING` for None."""
    return MISSING if interval is None else f"{interval.low:.3f}–{interval.high:.3f}"


def format_estimate(result: Evaluation | TaskResult | None) -> str:
    """Return the score of `result`, followed by its confidence interval if it has one.

    The text is `UNTESTED` if `result` has no score, and `MISSING` if it is None.
    """
    interval = f" ({format_interval(result.interval)})" if result and result.interval else ""
    return format_result_score(result) + interval


def format_difference(comparison: Comparison | None) -> str:
    """Return the signed score difference of `comparison` and its paired interval if any, or `MISSING` for None."""
    if comparison is None:
        return MISSING
    interval = comparison.interval
    bounds = f" ({format_signed(interval.low)} to {format_signed(interval.high)})" if interval else ""
    return format_signed(comparison.difference) + bounds


def classify_difference(comparison: Comparison | None) -> str:
    """Return `better` or `worse` if the first model of `comparison` differs significantly, and else `tie`.

    The result is `MISSING` if `comparison` is None or has no interval.
    """
    if comparison is None or comparison.interval is None:
        return MISSING
    if not comparison.distinct:
        return "tie"
    return "better" if comparison.interval.low > 0 else "worse"


def format_outcome(comparison: Comparison | None, *, with_interval: bool = True) -> str:
    """Return the difference of `comparison`, then `better`, `worse` or `tie` if it has an interval.

    The interval is shown if `with_interval` is true. The result is `MISSING` for None.
    """
    if comparison is None:
        return MISSING
    difference = format_difference(comparison) if with_interval else format_signed(comparison.difference)
    return f"{difference} {classify_difference(comparison)}" if comparison.interval else difference


def format_requirement_value(name: str, value: float) -> str:
    """Return a `value` of the requirement `name`: a rate or hours as a number, and a fraction as a percentage."""
    return format_number(value) if "hour" in name else f"{round(100 * value, 2):g}%"


def describe_score(budget: Budget, tasks: Sequence[Task]) -> str:
    """Return the definition of the score of `tasks` under `budget`, such as `mean macro-F1 of organ and anomaly`."""
    columns = dict.fromkeys(sanitize_text(task.column) for task in tasks)
    subject = format_list(columns) if len(columns) <= _MAX_SCORE_COLUMNS else f"{len(columns)} tasks"
    definition = f"{_METRIC_NAMES.get(budget.metric, budget.metric)} of {subject}"
    if len(tasks) == 1:
        return definition
    weights = {budget.task_weights.get(task.name, budget.task_weights.get(task.column, 1)) for task in tasks}
    return f"mean {definition}" if len(weights) == 1 else f"weighted mean {definition}"


def describe_folds(validation: Evaluation) -> str:
    """Return the caveat on a cross-validated `validation`, or an empty string if it has one fold."""
    if validation.folds == 1:
        return ""
    return (
        f"Validation has {validation.folds} folds. Briefly trained networks of the same architecture score all but "
        "the first, which lowers the validation metrics."
    )


def get_display_name(network: Candidate | Baseline, front: Front) -> str:
    """Return the name of `network`, a network of `front`.

    A stock network is named for its architecture, such as `MobileNetV3-Small at 224 px`, and a rival or an image-free
    baseline by its label. A searched or user-defined network has only its id.
    """
    if isinstance(network, Baseline) or any(network is rival for rival in front.rivals):
        return sanitize_text(network.label or network.id)
    is_reference = any(network is reference for reference in front.references)
    if is_reference and network.id == BASE_EXPORT_ID:
        return "previous export"
    is_stock = network.unpruned or network is front.fine_tuning_baseline
    if (architecture := network.architecture) and (is_stock or (is_reference and network.id == LEGACY_REFERENCE_ID)):
        return f"{BACKBONE_NAMES[architecture.backbone]} at {architecture.resolution} px"
    return network.id


def format_name_and_id(network: Candidate, front: Front) -> str:
    """Return the id of `network` as `--pick` takes it, with its name in `front` or else its input resolution."""
    name = get_display_name(network, front)
    if name != network.id:
        return f"{name} ({network.id})"
    return f"{name} ({network.architecture.resolution} px input)" if network.architecture else name


def get_cost_noun(key: str) -> str:
    """Return the name of the cost `key` for use inside a sentence: lower case, unless it is an acronym."""
    name = COST_LABELS[key].name
    return name if name[1].isupper() else name.lower()


def format_cost_value(key: str, value: float | None) -> str:
    """Return a `value` of the cost `key` without its unit: with an SI prefix for a count, and `MISSING` for None."""
    return format_number(value) if value is None or COST_LABELS[key].unit else format_si(value)


def format_cost(key: str, value: float | None, cost: Cost | CountedCost | None = None) -> str:
    """Return a `value` of the cost `key` with its unit, or `MISSING` for None.

    If `cost` is a `Cost`, a latency is followed by its model error and uncalibrated fraction, and an energy by
    `(assumed power)` where that applies. A float model's assumed int8 cost is followed by `(estimated)` instead.
    """
    if value is None:
        return MISSING
    text = f"{format_cost_value(key, value)} {COST_LABELS[key].unit}".rstrip()
    if isinstance(cost, Cost) and cost.is_estimate and COST_LABELS[key].unit:
        return f"{text} (estimated)"
    if isinstance(cost, Cost) and key == "latency_ms":
        return f"{text} ({format_latency_uncertainty([cost])})"
    if isinstance(cost, Cost) and key.startswith("energy") and cost.energy_assumed:
        return f"{text} (assumed power)"
    return text


def format_main_costs(cost: Cost | CountedCost) -> str:
    """Return the latency, SRAM and flash of `cost`, or its parameters and MACs if it is not for a target.

    A latency that includes the firmware's resize is followed by its two parts.
    """
    if not isinstance(cost, Cost):
        return f"{format_si(cost.params)} parameters and {format_si(cost.macs)} MACs"
    memory = f"{format_cost('sram_kib', cost.sram_kib)} of SRAM and {format_cost('flash_kib', cost.flash_kib)} of flash"
    latency = format_cost("latency_ms", cost.latency_ms)
    if cost.resize_ms:
        latency += f" (inference {format_number(cost.inference_ms)}, resize {format_number(cost.resize_ms)})"
    return f"{latency}, {memory}" + (", as estimated for an int8 form" if cost.is_estimate else "")


def format_latency_error(cost: Cost) -> str:
    """Return the relative error of the latency model behind `cost`, such as `±3.1%`, or `error unknown`."""
    return "error unknown" if cost.latency_error is None else f"±{cost.latency_error:.1%}"


def format_latency_uncertainty(costs: Sequence[Cost]) -> str:
    """Return a phrase such as `±3.1%, 0–12% uncalibrated` for one or more `costs` on the same target.

    It has the latency model's error, and the range of the fraction of latency from operators never timed on silicon.
    """
    fractions = sorted(cost.uncalibrated_fraction for cost in costs)
    bounds = dict.fromkeys(f"{100 * fraction:.0f}" for fraction in (fractions[0], fractions[-1]))
    return f"{format_latency_error(costs[0])}, {'–'.join(bounds)}% uncalibrated"


def describe_cost_model(budget: Budget) -> str:
    """Return sentences on how latency and energy are estimated for the target of `budget`."""
    target = budget.target
    if budget.power_mw is not None:
        power = f"the budget's {format_number(budget.power_mw)}"
    else:
        power = f"{'a measured' if target.power_measured else 'an assumed'} {format_number(target.power_mw)}"
    return (
        f"Latency is modelled for {sanitize_text(target.name)}: {target.evidence.format_description()}. "
        f"Uncalibrated operators were never timed on that chip. Energy is latency times {power} mW. "
        f"{describe_resize(budget)}"
    )


def describe_resize(budget: Budget) -> str:
    """Return a sentence on whether the costs under `budget` include the resize of the camera's frame."""
    if budget.resize == "hardware":
        return "The camera is assumed to deliver the network's input size, so there is no resize."
    if frame_size := (budget.sensor.size if budget.sensor else budget.frame_size):
        return f"Costs include the firmware's resize from {frame_size[0]}×{frame_size[1]} frames."
    return "Costs exclude the firmware's resize, as the run recorded no frame size."


def format_violations(keys: Sequence[str]) -> str:
    """Return a phrase such as `over budget on SRAM and flash` for the cost `keys`, or an empty string for none."""
    return f"over budget on {format_list(map(get_cost_noun, keys))}" if keys else ""


def describe_violations(candidate: Candidate, budget: Budget) -> str:
    """Return a phrase that names the limits of `budget` that `candidate` exceeds, or an empty string if it fits."""
    if not candidate.over_budget:
        return ""
    if isinstance(candidate.cost, Cost):
        keys = list(budget.get_violations(candidate.cost))
    else:
        keys = [key for key, limit in budget.get_limits().items() if (candidate.get_cost_value(key) or 0) > limit]
    nouns = list(map(get_cost_noun, keys))
    if misses_battery_limit(candidate, budget):
        nouns.append("battery life")
    return f"over budget on {format_list(nouns)}" if nouns else "over budget"


def describe_provenance(provenance: Provenance | None) -> dict[str, str]:
    """Return the versions, seed and digests of `provenance` by label; empty if a run did not record them."""
    if provenance is None:
        return {}
    versions = f"nas {provenance.nas_version}, Python {provenance.python_version}, torch {provenance.torch_version}"
    weights = ", digest ".join(filter(None, (provenance.weights, provenance.weights_digest)))
    return {
        "Versions": versions,
        "Seed": str(provenance.seed),
        "Data digest": provenance.data_digest,
        "Starting weights": weights,
    }
