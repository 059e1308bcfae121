"""`nas search`, `nas train` and `nas paper`."""

import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nas.cli.data import AUGMENT, add_data_options
from nas.cli.help import GroupedCommand, group_options
from nas.cli.inference import add_rival_options

if TYPE_CHECKING:
    import pandas as pd
    from rich.table import Table

    from nas.experiment.config import RunConfig

type _Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_PATH = click.Path(path_type=Path)
_COUNT = click.IntRange(min=1)
_SEED = click.IntRange(0, 2**32)
_FOLD_COUNT = click.IntRange(1, 100)

_PAPER_TITLES = {2: "Table 2: localisation", 3: "Table 3: anomaly detection"}
_PAPER_COLUMNS = {  # the heading, the scale factor and the format of each column of tables.csv
    "accuracy": ("Acc.", 100, "{:.2f}"),
    "f1": ("F1", 100, "{:.2f}"),
    "precision": ("Prec.", 100, "{:.2f}"),
    "recall": ("Recall", 100, "{:.2f}"),
    "params": ("Params", 1e-6, "{:.2f}M"),
    "macs": ("MACs", 1e-6, "{:.1f}M"),
    "published_accuracy": ("Paper\nacc.", 100, "{:.2f}"),
    "published_f1": ("Paper\nF1", 100, "{:.2f}"),
}


def _add_option(flag: str, description: str, default: str = "", **attributes: Any) -> _Decorator:
    """Return a decorator that adds the option `flag`, whose help is `description` and the words for its `default`.

    `attributes` are those of `click.option`. The option's value is None unless it is passed, as the config classes
    resolve the defaults.
    """
    text = f"{description}  [default: {default}]" if default else description
    return click.option(flag, help=text, default=None, **attributes)


def _add_group(heading: str, *options: _Decorator) -> _Decorator:
    """Return a decorator that adds `options` to a command, under `heading` in its help."""

    def add_options(function: Callable[..., Any]) -> Callable[..., Any]:
        """Return the command `function` with the options."""
        for option in reversed(options):
            function = option(function)
        return group_options(heading)(function)

    return add_options


_CONFIG = _add_option(
    "--config",
    "Read any of these options from a YAML file, such as RUN/config.yaml. The command line overrides it.",
    type=_PATH,
    metavar="FILE",
)
_DATA = _add_option(
    "--data",
    "Read labelled frames from this manifest or data set; repeatable.",
    "simulated studies",
    multiple=True,
    type=_PATH,
)
_OUT = _add_option(
    "--out",
    "Write the run to this directory, or resume the run in it.",
    "a directory under reports/",
    type=_PATH,
    metavar="RUN",
)
_AUGMENT = _add_option(
    "--augment", "Augment the training frames in this mode.", "the recipe's, or chosen from the data", type=AUGMENT
)
_TRANSFORM_SWITCHES = [
    _add_option(flag, description, "unless it would erase a class's label")
    for flag, description in {
        "--mirror/--no-mirror": "Mirror the training frames at random.",
        "--rotate/--no-rotate": "Rotate the training frames at random.",
        "--random-crop/--no-random-crop": "Train on random crops of the frames.",
        "--colour-jitter/--no-colour-jitter": "Vary the brightness and the colour of the training frames.",
    }.items()
]
_SEED_OPTION = _add_option(
    "--seed", "Seed the proposals and the training. The split does not depend on it.", "0", type=_SEED
)
_add_hardware_options = _add_group(
    "Training hardware",
    _add_option(
        "--workers",
        "Run this many trials at once; 0 runs them in this process, without Ray.",
        "from the cores, GPUs and memory",
        type=click.IntRange(min=0),
    ),
    _add_option("--address", "Run the trials on the Ray cluster with this address.", metavar="HOST:PORT"),
    _add_option("--cpu/--no-cpu", "Train on the CPU, even if there is a GPU.", is_flag=True),
)
_add_recipe_options = _add_group(
    "Training",
    _add_option(
        "--budget", "Cost and score the network under this budget.", "the export's, or capsule_1M", metavar="FILE|NAME"
    ),
    _add_option(
        "--weights",
        "Start from ImageNet's weights, random ones, or a safetensors, .pth or .ckpt file with the names of timm, "
        "torchvision or an export's model.py.",
        "the export's, or imagenet",
        metavar="FILE|imagenet|none",
    ),
    _add_option("--epochs", "Train for this many passes over the training frames.", "the recipe's", type=_COUNT),
    _add_option("--steps", "Train for this many steps, instead of --epochs.", type=_COUNT),
    _add_option("--learning-rate", "Use this peak learning rate.", "the recipe's", type=float),
    _add_option(
        "--tune",
        "Run this many trials to tune the learning rate and the weight decay.",
        "0",
        type=click.IntRange(0, 1000),
    ),
    _add_option(
        "--sampler", "Propose those trials with Optuna's tpe, nsga2, gp or random sampler.", "tpe", metavar="NAME"
    ),
    _add_option(
        "--resolution", "Use an input of this many pixels a side.", "the recipe's, or the data's if lower", type=_COUNT
    ),
    _add_option(
        "--folds", "Cross-validate on this many folds of patients.", "4 if studies are few, or else 1", type=_FOLD_COUNT
    ),
    _AUGMENT,
    *_TRANSFORM_SWITCHES,
    _SEED_OPTION,
)


def _check_budget(name: str | None) -> None:
    """Raise `UserError` if the budget `name` is set and invalid. Call it before the imports that take seconds."""
    if name:
        from nas.cost.budget import load_budget

        load_budget(name)


def _load_config[ConfigT: RunConfig](config_type: type[ConfigT], options: dict[str, Any]) -> ConfigT:
    """Return a config of `config_type` from the `--config` file, if any, and the command's `options` that were passed.

    Raises:
        UserError: An option is invalid, or the file requires one that is missing.
    """
    from nas.experiment.config_file import load_config

    overrides = {name: value for name, value in options.items() if value != ()}
    return load_config(config_type, overrides, overrides.pop("config", None))


@click.command("search", cls=GroupedCommand)
@_add_group(
    "Inputs and output",
    _add_option(
        "--budget",
        "Meet the limits of this budget, such as capsule_1M. Required, here or in --config.",
        metavar="FILE|NAME",
    ),
    _DATA,
    _OUT,
    _CONFIG,
    _add_option("--from", "Reuse the trained networks and the scores of this earlier run.", type=_PATH, metavar="RUN"),
)
@_add_group(
    "Search",
    _add_option("--space", "Search this space of architectures.", "mobilenetv3_minimal", metavar="FILE|NAME"),
    _add_option(
        "--trials", "Try this many architectures. Raise it to extend a run.", "48", type=click.IntRange(1, 100_000)
    ),
    _add_option("--time", "Finish within this time, such as 2h, 45m or 1h30m, scoring included.", metavar="DURATION"),
    _add_option(
        "--sampler", "Propose trials with ehvi, or with Optuna's tpe, nsga2, gp or random.", "ehvi", metavar="NAME"
    ),
    _add_option(
        "--standalone/--no-standalone",
        "Train every candidate in full, instead of pruning it from a parent network.",
        is_flag=True,
    ),
    _add_option("--tensorboard", "Log the trials for TensorBoard, in RUN/tune.", is_flag=True),
    _SEED_OPTION,
)
@_add_group(
    "Training",
    _add_option(
        "--weights",
        "Start from ImageNet's weights, random ones, or a safetensors, .pth or .ckpt file with the names of timm or "
        "torchvision.",
        "imagenet",
        metavar="FILE|imagenet|none",
    ),
    _add_option(
        "--steps",
        "Train the largest parent network for this many steps, and the rest in proportion.",
        "from the data and the hardware",
        type=_COUNT,
    ),
    _add_option(
        "--folds",
        "Cross-validate on this many folds of patients.",
        "1, or 4 for a required sensitivity",
        type=_FOLD_COUNT,
    ),
    _add_option("--augment", "Augment the training frames in this mode.", "chosen from the data", type=AUGMENT),
    *_TRANSFORM_SWITCHES,
    _add_option(
        "--weighting",
        "Weight the tasks' losses by this method; dwa is dynamic weight averaging.",
        "dwa",
        type=click.Choice(["dwa", "uncertainty", "equal"]),
    ),
    _add_option("--focal", "Use the focal loss for this task; repeatable.", "none", multiple=True, metavar="TASK|none"),
)
@_add_group(
    "Knowledge distillation",
    _add_option(
        "--teacher",
        "Distil from this teacher: any timm model, or MobileNetV3-Large.",
        "none",
        metavar="timm:NAME|imagenet|none",
    ),
    _add_option(
        "--teacher-weights", "Start the teacher from this checkpoint instead of the hub's weights.", metavar="FILE"
    ),
    _add_option("--unlabelled", "Let the teacher label these frames too; repeatable.", multiple=True, type=_PATH),
)
@_add_hardware_options
@add_data_options
@add_rival_options
def search_command(**options: Any) -> None:
    """Search for the int8 networks that score best for their cost, within a budget."""
    start_time = time.monotonic()  # the imports count towards --time
    _check_budget(options["budget"])
    from nas.cli.display import display_progress, print_summary
    from nas.experiment.config import SearchConfig

    config = _load_config(SearchConfig, options)
    if config.budget is None:
        raise click.UsageError("Missing option '--budget'. Pass a file, or a built-in name such as capsule_1M.")
    from nas.search.search import search

    try:
        with display_progress() as progress:
            search(config, progress=progress, start_time=start_time)
    except KeyboardInterrupt:
        click.echo("Stopped. The same command resumes the search.", err=True)
        raise SystemExit(130) from None
    print_summary([config.run.path], config.run.path / "report.html")


@click.command("train", cls=GroupedCommand)
@click.argument("recipe", metavar="[RECIPE|EXPORT]", required=False)
@_add_group("Inputs and output", _DATA, _OUT, _CONFIG)
@_add_recipe_options
@_add_group(
    "Training",
    _add_option("--all/--no-all", "Also train the exported network on the validation patients.", is_flag=True),
)
@_add_hardware_options
@add_data_options
@add_rival_options
def train_command(**options: Any) -> None:
    """Train one network in full.

    RECIPE is a recipe or an architecture, as a YAML file or a built-in name such as paper_dwa_focal, fusecaps or
    mobilenetv3_small_linear. EXPORT is a directory that `nas export` wrote: its weights are fine-tuned under its
    budget and split, and the change in score is reported. With --config, the file may name either.
    """
    _check_budget(options["budget"])
    from nas.cli.display import display_progress, print_summary
    from nas.experiment.config import TrainConfig

    config = _load_config(TrainConfig, options)
    from nas.recipes.train import train_recipe

    with display_progress() as progress:
        train_recipe(config, progress=progress)
    print_summary([config.run.path], config.run.path / "report.html")


@click.command("paper", cls=GroupedCommand)
@_add_group("Inputs and output", _DATA, _OUT)
@_add_recipe_options
@_add_hardware_options
@add_data_options
def paper_command(**options: Any) -> None:
    """Train the five models of "Seeing More with Less", and print its Tables 2 and 3.

    To reproduce the paper, pass the Galar directory as --data, and --tune 30.
    """
    from rich.console import Console

    from nas.cli.display import display_progress
    from nas.experiment.config import TrainConfig
    from nas.recipes.paper import run_paper

    with display_progress() as progress:
        tables = run_paper(_load_config(TrainConfig, options | {"recipe": "paper"}), progress=progress)
    studies = "simulated test studies" if tables.simulated else "test studies"
    for number, rows in tables.rows.groupby("table"):
        Console().print(_build_paper_table(f"{_PAPER_TITLES[number]}, % on {studies}", rows))
        click.echo()
    click.echo("Float networks. The HMM decodes each complete study. The Paper columns are as published, on Galar.")
    for warning in tables.warnings:
        click.echo(warning.format_with_details())
    click.echo(f"Wrote {tables.path}, and a run for each recipe in the same directory")
    click.echo("Next: " + shlex.join(["nas", "report", str(tables.runs[0])]))


def _build_paper_table(title: str, rows: pd.DataFrame) -> Table:
    """Return a table of `rows` of tables.csv, with the `_PAPER_COLUMNS`: scores in percent, and counts in millions.

    A missing value is a dash. A row that was decoded has `+ HMM` after its model's name.
    """
    from rich import box
    from rich.table import Column, Table

    columns = [Column(heading, justify="right", no_wrap=True) for heading, _, _ in _PAPER_COLUMNS.values()]
    table = Table("", *columns, title=title, title_justify="left", box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    for _, row in rows.iterrows():
        values = row.dropna()
        cells = [
            template.format(values[name] * scale) if name in values else "–"
            for name, (_, scale, template) in _PAPER_COLUMNS.items()
        ]
        table.add_row(f"{row['model']} + HMM" if row["hmm"] else row["model"], *cells)
    return table
