"""The `nas` command: imports only the requested subcommand, and reports invalid input in one message."""

import errno
import logging
import sys
from importlib import import_module
from io import TextIOWrapper
from typing import Any, override

import click

from nas.errors import UserError
from nas.host import isolate_host

# For each subcommand, its module in `nas.cli` and its summary. The module defines `<name>_command`.
COMMANDS = {
    "search": ("training", "Search for the best int8 networks that meet a budget."),
    "report": ("report", "Show a run's front, and rewrite its plot and page."),
    "export": ("export", "Write a network as TFLite, ONNX and C."),
    "profile": ("cost", "Estimate a network's cost on a board, layer by layer."),
    "calibrate": ("cost", "Fit a target to timings from your own board."),
    "list": ("built_in", "List the built-in budgets, targets, spaces and recipes."),
    "show": ("built_in", "Print a built-in YAML file."),
    "data": ("data", "Show what was read from a data set."),
    "cache": ("data", "Show or clear the cache of decoded frames."),
    "train": ("training", "Train one architecture or recipe."),
    "paper": ("training", "Run the multi-task paper's recipes and print its tables."),
    "predict": ("inference", "Run an exported network over frames."),
    "review": ("review", "Replay an export over one study, and write a page on which to review it."),
    "evaluate": ("inference", "Score any models on held-out patients, and show their errors."),
    "decode": ("inference", "Decode any model's organ predictions."),
}


def _enable_verbose_logging(context: click.Context, parameter: click.Parameter, verbose: bool) -> None:
    """If `verbose`, send the `nas` logger's debug records to standard error until the command ends."""
    if not verbose:
        return
    logger = logging.getLogger("nas")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)

    @context.find_root().call_on_close
    def restore_logger() -> None:
        """Remove the handler and restore the logger's previous level."""
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


_add_verbose_option = click.option(
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=_enable_verbose_logging,
    help="Log stage timings and tracebacks to standard error.",
)


class _LazyGroup(click.Group):
    """A click group that imports a subcommand's module only when that subcommand is requested."""

    @override
    def main(self, *args: Any, **kwargs: Any) -> Any:
        """Run the program. Output escapes any character that its encoding lacks, as cp1252 lacks most."""
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        with isolate_host():
            return super().main(*args, **kwargs)

    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the subcommand names, in the order of `COMMANDS`."""
        return list(COMMANDS)

    @override
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Return the subcommand `cmd_name`, or None if it is unknown.

        The first call imports its module, adds the `--verbose` option and registers it.
        """
        if cmd_name in COMMANDS and cmd_name not in self.commands:
            module_name, _ = COMMANDS[cmd_name]
            command = getattr(import_module(f"nas.cli.{module_name}"), f"{cmd_name}_command")
            self.add_command(_add_verbose_option(command), cmd_name)
        return self.commands.get(cmd_name)

    @override
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the help's list of subcommands from the summaries in `COMMANDS`, without importing them."""
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    @override
    def invoke(self, ctx: click.Context) -> Any:
        """Run the subcommand. On a `UserError` or an `OSError`, print its message to standard error and exit with 2.

        The traceback is logged at debug level. A `BrokenPipeError` propagates, for click to handle.
        """
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (UserError, OSError) as error:
            logging.getLogger(__name__).debug("The command failed.", exc_info=True)
            message = f"Error: {error}"
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                message += "; free some space, and run the same command again"
            click.echo(message, err=True)
            ctx.exit(2)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="nas")
def main() -> None:
    """Hardware-aware neural architecture search for capsule endoscopy."""
