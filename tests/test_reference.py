"""The generated reference pages, and the help text that they are generated from."""

import click
import pytest

from docs.reference.generate import render_pages
from nas.cli.help import GroupedCommand, group_options
from nas.cli.main import COMMANDS, main

MAX_UNGROUPED_OPTIONS = 6


def test_reference_pages_are_up_to_date():
    for path, text in render_pages().items():
        assert path.read_text("utf-8") == text, f"{path.name} is stale; run `make reference`"


def test_options_are_listed_under_merged_headings():
    @click.command(cls=GroupedCommand)
    @group_options("First")
    @click.option("--a")
    @group_options("Second")
    @click.option("--b")
    @click.option("--hidden", hidden=True)
    @group_options("First")
    @click.option("--c")
    def command(**_):
        pass

    lines = command.get_help(click.Context(command)).splitlines()[1:]
    expected = ["First:", "--a", "--c", "Second:", "--b", "Other", "--help"]
    assert [line.split()[0] for line in lines if line] == expected


@pytest.mark.parametrize("name", COMMANDS)
def test_command_groups_and_describes_its_options(name):
    command = main.get_command(click.Context(main), name)
    options = [option for option in command.params if isinstance(option, click.Option) and not option.hidden]
    assert isinstance(command, GroupedCommand) or len(options) <= MAX_UNGROUPED_OPTIONS
    for option in options:
        description = option.help.partition("  [default")[0]
        assert description.endswith(".") and len(description.split()) >= 3, option.name
