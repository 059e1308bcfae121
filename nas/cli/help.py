"""Headings for the options in a command's `--help`."""

from collections.abc import Callable
from typing import Any, override
from weakref import WeakKeyDictionary

import click

DEFAULT_HEADING = "Options"
_OTHER_HEADING = "Other options"

_headings: WeakKeyDictionary[click.Parameter, str] = WeakKeyDictionary()


def group_options[FunctionT: Callable[..., Any]](heading: str) -> Callable[[FunctionT], FunctionT]:
    """Return a decorator that lists the options below it under `heading`, down to the next `group_options`.

    Groups with the same heading are merged. The command must be a `GroupedCommand`.
    """

    def assign_heading(function: FunctionT) -> FunctionT:
        """Give `heading` to each option of the command `function` that has none, and return `function`."""
        for parameter in getattr(function, "__click_params__", ()):
            _headings.setdefault(parameter, heading)
        return function

    return assign_heading


class GroupedCommand(click.Command):
    """A click command whose help lists its options under the headings that `group_options` assigned."""

    @override
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write a section to `formatter` for each group of options."""
        for heading, rows in get_option_groups(ctx).items():
            with formatter.section(heading):
                formatter.write_dl(rows)


def get_option_groups(context: click.Context) -> dict[str, list[tuple[str, str]]]:
    """Return the usage and the description of each visible option of the command of `context`, by heading.

    Headings are in order of first use. Options without one, such as `--help`, come last.
    """
    groups: dict[str, list[tuple[str, str]]] = {}
    other_rows = []
    for parameter in context.command.get_params(context):
        row = parameter.get_help_record(context) if isinstance(parameter, click.Option) else None
        if row and parameter in _headings:
            groups.setdefault(_headings[parameter], []).append(row)
        elif row:
            other_rows.append(row)
    return groups | {_OTHER_HEADING if groups else DEFAULT_HEADING: other_rows}
