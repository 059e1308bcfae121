"""`nas predict`, `nas evaluate` and `nas decode`, and the model options that other commands share."""

import functools
import json
import math
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nas.cli.data import add_data_options
from nas.cli.help import GroupedCommand, group_options
from nas.errors import UserError

if TYPE_CHECKING:
    from rich.table import Table

    from nas.export.predict import TaskMetrics
    from nas.temporal.battery import ReplayResult
    from nas.temporal.decode_file import DecodeResult

_PATH = click.Path(path_type=Path)
_FILE_PATH = click.Path(dir_okay=False, path_type=Path)
_MODEL_OPTIONS = [
    click.option(
        "--classes",
        multiple=True,
        metavar="TASK=A,B,C",
        help="A model file's classes, in the order of its output.  [default: sorted; normal before anomaly]",
    ),
    click.option(
        "--output-kind",
        type=click.Choice(["logits", "probabilities"]),
        help="What a model file outputs.  [default: inferred from its last operators]",
    ),
    click.option(
        "--outputs",
        metavar="TASK,...",
        help="The task of each output of a model file, or - to skip one.  [default: by name or size]",
    ),
    click.option(
        "--input-range",
        metavar="LOW,HIGH",
        help="The input values of black and white.  [default: from a quantised input, or 0,1]",
    ),
    click.option("--mean", metavar="R,G,B", help="Subtract this from a model file's input."),
    click.option("--std", metavar="R,G,B", help="Then divide the input by this."),
    click.option(
        "--threshold", metavar="P", help="A model file's binary threshold.  [default: fitted on validation studies]"
    ),
    click.option("--bgr", is_flag=True, help="A model file takes its channels in BGR order."),
    click.option(
        "--fit",
        type=click.Choice(["crop", "stretch", "pad"]),
        help="Fit a frame to a model file's input in this way.  [default: the budget's, or stretch]",
    ),
    click.option("--stretch", is_flag=True, help="Resize the whole frame for a model file, as --fit stretch does."),
]
_PREDICT_LABELS = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "macro_precision": "macro precision",
    "macro_recall": "macro recall",
    "macro_f1": "macro F1",
    "weighted_precision": "weighted precision",
    "weighted_recall": "weighted recall",
    "weighted_f1": "weighted F1",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "average_precision": "average precision",
    "auroc": "AUROC",
}
_DECODE_LABELS = {
    "studies": "Studies",
    "frames": "Frames",
    "sent_share": "Frames sent",
    "raw_accuracy": "Accuracy before decoding",
    "accuracy": "Accuracy",
    "raw_macro_f1": "Macro-F1 before decoding",
    "macro_f1": "Macro-F1",
    "coverage": "Small intestine sent, mean study",
    "worst_coverage": "Small intestine sent, worst study",
    "withheld_share": "Other frames withheld",
}


def add_model_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options of standalone model files to the command `function`, which receives them as `model_options`."""

    @functools.wraps(function)
    def parse_model_options(*args: Any, **arguments: Any) -> Any:
        """Call `function` with the model options replaced by `model_options`, a validated `ModelOptions`.

        Raise `click.BadParameter` for a `--classes` value without `=`, and `UserError` for another invalid value.
        """
        from nas.evaluation.options import ModelOptions
        from nas.settings import validate_settings

        specified = {name: value for name in ModelOptions.model_fields if (value := arguments.pop(name))}
        class_lists = specified.get("classes", ())
        if invalid := [text for text in class_lists if "=" not in text]:
            message = f"{invalid[0]!r}: expected a task and its classes, such as anomaly=normal,blood"
            raise click.BadParameter(message, param_hint="--classes")
        specified["classes"] = dict(text.split("=", 1) for text in class_lists)
        return function(
            *args, model_options=validate_settings(ModelOptions, specified, "the model's options"), **arguments
        )

    for option in reversed(_MODEL_OPTIONS):
        parse_model_options = option(parse_model_options)
    return group_options("External models")(parse_model_options)


def add_rival_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--rival` and the model options to the command `function`, which receives `rivals` and `model_options`."""
    description = "An external model to compare with, as `nas evaluate` takes it; repeatable."
    option = click.option("--rival", "rivals", multiple=True, type=_PATH, metavar="MODEL", help=description)
    return group_options("External models")(option(add_model_options(function)))


@click.command("evaluate", cls=GroupedCommand)
@click.argument("models", nargs=-1, required=True, type=_PATH, metavar="MODEL...")
@group_options("Evaluation")
@click.option(
    "--data", multiple=True, type=_PATH, help="A manifest or a data set to score on; repeatable.  [default: simulated]"
)
@click.option(
    "--out", required=True, type=_PATH, metavar="DIR", help="The directory to write the page and the results to."
)
@click.option(
    "--split",
    type=click.Choice(["test", "all", "val", "train"]),
    default="test",
    show_default=True,
    help="The split to score. `all` is every patient that no export has trained or validated on.",
)
@click.option("--budget", help="The budget that sets the metric, target and limits.  [default: the first export's]")
@click.option("--robustness", is_flag=True, help="Also score under dim light, white balance, blur, noise and JPEG.")
@group_options("Privacy")
@click.option("--gallery", is_flag=True, help="Show the most confident errors. The page then holds patient frames.")
@click.option("--names", is_flag=True, help="Show the real names of studies and files, not pseudonyms.")
@add_model_options
@add_data_options
def evaluate_command(models: tuple[Path, ...], data: tuple[Path, ...], out: Path, **arguments: Any) -> None:
    """Score models on the same held-out frames, and show where they fail.

    MODEL is a directory from `nas export`, a .tflite or .onnx file, or a YAML file with `file:` and its options.
    """
    from nas.cli.display import display_progress
    from nas.evaluation.evaluate import evaluate
    from nas.evaluation.output import REVIEW_PATH
    from nas.report.terminal import print_evaluation
    from nas.scoring.evaluation_results import PAGE_FILE, RESULTS_FILE

    with display_progress() as progress:
        report = evaluate(models, data, out=out, progress=progress, **arguments)
    print_evaluation(report)
    click.echo(f"\nWrote {out / PAGE_FILE}, with {RESULTS_FILE} and {REVIEW_PATH} in the same directory.")


@click.command("predict", cls=GroupedCommand)
@click.argument("model", type=_PATH)
@click.argument("data", nargs=-1, required=True, type=_PATH)
@group_options("Prediction")
@click.option("--out", required=True, type=_PATH, metavar="FILE", help="The .csv or .xlsx file to write.")
@click.option(
    "--split", type=click.Choice(["train", "val", "test"]), help="Run only this split. The run's patients keep theirs."
)
@click.option("--include-seen", is_flag=True, help="Also compute metrics on training and validation frames.")
@click.option("--float", "use_float", is_flag=True, help="Run the float ONNX file instead of the int8 network.")
@click.option("--json", "as_json", is_flag=True, help="Print the metrics as JSON.")
@add_data_options
def predict_command(model: Path, data: tuple[Path, ...], out: Path, as_json: bool, **arguments: Any) -> None:
    """Run MODEL, a directory from `nas export`, on DATA: a directory of images, a manifest or a data set."""
    from rich.console import Console

    from nas.cli.display import display_progress
    from nas.export.predict import predict
    from nas.report.formatting import SIMULATED_WARNING, format_count, sanitize_text

    with display_progress() as progress:
        result = predict(model, data, out=out, progress=progress, **arguments)
    lines = [warning.format_with_details() for warning in result.warnings]
    if as_json:
        tasks = {name: metrics.model_dump() for name, metrics in result.tasks.items()}
        metadata: dict[str, Any] = {
            "simulated": result.simulated,
            "model": result.model_file,
            "frames": len(result.table),
        }
        metadata["verification"] = result.verification and result.verification.model_dump()
        click.echo(json.dumps(metadata | {"tasks": tasks, "notes": lines}, indent=2))
        return
    for name, metrics in result.tasks.items():
        Console(markup=False, emoji=False, highlight=False).print(_build_metrics_table(name, metrics))
    if result.simulated:
        lines.append(SIMULATED_WARNING)
    lines.append(f"Wrote {out}: {format_count(len(result.table), 'frame')}, from {result.model_file}")
    for line in lines:
        click.echo(sanitize_text(line))
    if "decoded" in result.table:
        click.echo(f"Next: nas decode {shlex.quote(str(out))} --fit OTHER_STUDIES.csv --out decoded.csv")
    elif not result.tasks:
        click.echo("Next: add held-out frames with labels of two or more classes, and run this again for metrics.")
    elif (model / "firmware").is_dir():
        click.echo(f"Next: build {model / 'firmware'} as {model / 'README.md'} describes.")


def _build_metrics_table(task_name: str, task_metrics: TaskMetrics) -> Table:
    """Return a table of `task_metrics`, with a column per prediction source and a row per metric and class AUROC.

    A source that is None is omitted, as is a row for which the first source has no value.
    """
    from rich import box
    from rich.table import Column, Table

    from nas.report.formatting import MISSING, format_count, sanitize_text

    columns = {name: metrics for name, metrics in task_metrics if metrics is not None}
    title = sanitize_text(f"{task_name}, {format_count(task_metrics.network.frames, 'labelled frame')}")
    table = Table(Column(title), *(Column(name, justify="right") for name in columns), box=box.SIMPLE_HEAD)
    rows = [(label, [getattr(metrics, key) for metrics in columns.values()]) for key, label in _PREDICT_LABELS.items()]
    for name in task_metrics.network.classes:
        rows.append((f"  {name}", [metrics.classes[name].auroc for metrics in columns.values()]))
    for label, values in rows:
        if values[0] is not None:
            cells = [MISSING if value is None else f"{value:.4f}" for value in values]
            table.add_row(sanitize_text(label), *cells)
    return table


@click.command("decode", cls=GroupedCommand)
@click.argument("predictions", type=_FILE_PATH)
@group_options("Input and output")
@click.option("--fit", type=_FILE_PATH, help="Labelled predictions of other studies.  [default: cross-fit PREDICTIONS]")
@click.option("--out", type=_FILE_PATH, required=True, help="The CSV or xlsx file to write.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@group_options("Decoder")
@click.option("--offline", is_flag=True, help="Use the paper's Viterbi decoder, which reads the whole study.")
@click.option("--lag", type=click.IntRange(min=0), help="Use the paper's Viterbi with this many frames of look-ahead.")
@click.option("--organs", help="The organs in passage order, comma-separated.  [default: from the data]")
@click.option("--coverage", default=0.995, show_default=True, help="The fraction of the small intestine to send.")
@group_options("Battery simulation")
@click.option("--inference-uj", type=float, help="The energy per inference: select a stride and simulate the battery.")
@click.option("--capsule", help="A capsule's name or file, for that simulation.  [default: research_capsule]")
def decode_command(
    predictions: Path,
    out: Path,
    offline: bool,
    organs: str | None,
    inference_uj: float | None,
    capsule: str | None,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Decode any model's organ predictions, and decide which frames a capsule would send.

    PREDICTIONS has the columns study and frame, then predicted or p_<organ>, and organ where there are labels.
    Fit on studies that the model did not train on.
    """
    from nas.temporal.capsule import load_capsule
    from nas.temporal.decode_file import decode_file

    if inference_uj is not None and not 0 <= inference_uj < math.inf:
        raise UserError(f"--inference-uj is {inference_uj:g}; pass the microjoules of one inference, 0 or more")
    if capsule and inference_uj is None:
        raise UserError("--capsule is for the battery simulation; add --inference-uj with the energy per inference")
    result = decode_file(
        predictions,
        out=out,
        offline=offline,
        organs=[name.strip() for name in organs.split(",")] if organs else None,
        inference_uj=inference_uj,
        capsule=load_capsule(capsule) if capsule else None,
        **arguments,
    )
    metrics = _compute_decoding_metrics(result)
    notes = [warning.format_with_details() for warning in result.warnings]
    if as_json:
        battery = result.battery and result.battery.model_dump()
        click.echo(json.dumps({"out": str(out), **metrics, "battery": battery, "notes": notes}, indent=2))
        return
    for key, value in metrics.items():
        text = f"{value:,}" if isinstance(value, int) else f"{value:.2%}"
        click.echo(f"{_DECODE_LABELS[key]:<36}{text:>10}")
    if result.battery:
        _print_battery_table(result.battery)
    click.echo("\n".join(["", *notes, f"Wrote {out}, with the columns decoded and transmit."]))
    if offline:
        click.echo("Next: run it without --offline, which uses frames that a capsule has not yet captured.")
    else:
        click.echo(
            "Next: add --offline to compare with the paper's decoder, or --inference-uj to simulate the battery."
        )


def _compute_decoding_metrics(result: DecodeResult) -> dict[str, Any]:
    """Return the counts, transmitted fractions, accuracy and macro-F1 of `result`, keyed as in `_DECODE_LABELS`.

    `raw_` keys are before decoding. Rates are fractions from 0 to 1. A metric whose labels are missing is omitted.
    """
    from nas.scoring.metrics import compute_pooled_metrics
    from nas.temporal.battery import compute_transmission_metrics

    traces = result.traces
    metrics: dict[str, Any] = {"studies": len(traces.devices), "frames": len(traces.study)}
    metrics |= compute_transmission_metrics(traces, result.transmit * traces.frame_counts)._asdict()
    for prefix, predicted in (("raw_", traces.logits.argmax(axis=1)), ("", result.decoded)):
        if pooled := compute_pooled_metrics(traces.organs, traces.targets, predicted):
            metrics |= {f"{prefix}accuracy": pooled.accuracy, f"{prefix}macro_f1": pooled.macro_f1}
    return {key: metrics[key] for key in _DECODE_LABELS if metrics.get(key) is not None}


def _print_battery_table(battery: ReplayResult) -> None:
    """Print the energy per study, battery life and coverage of the policy in `battery`.

    Two more rows have those of a timer alone and of sending every frame.
    """
    click.echo(f"\n{'':<18}{'J per study':>12}{'battery, h':>12}{'small intestine':>17}")
    for name, row in (("This policy", battery.policy), ("Timer only", battery.timer), ("Send all", battery.send_all)):
        coverage = "" if row.coverage is None else f"{row.coverage:.2%}"
        click.echo(f"{name:<18}{row.energy_per_study_j:>12.3f}{row.battery_hours:>12.1f}{coverage:>17}")
