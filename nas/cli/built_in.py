"""`nas list` and `nas show`, which print the built-in YAML files."""

from itertools import takewhile
from typing import TYPE_CHECKING

import click

from nas.errors import UserError

if TYPE_CHECKING:
    from nas.settings import SettingsKind

_KINDS: dict[str, SettingsKind] = {
    "budgets": "budget",
    "targets": "target",
    "capsules": "capsule",
    "spaces": "space",
    "architectures": "architecture",
    "recipes": "recipe",
}


@click.command("list")
@click.argument("kind", required=False, type=click.Choice(list(_KINDS)))
def list_command(kind: str | None) -> None:
    """List the built-in files of one kind, or of all kinds, each with a short description."""
    from nas.settings import list_built_in_names

    formatter = click.get_current_context().make_formatter()
    for plural in [kind] if kind else _KINDS:
        names = list_built_in_names(_KINDS[plural])
        with formatter.section(plural):
            formatter.write_dl([(name, _describe_built_in(_KINDS[plural], name)) for name in names])
    click.echo(formatter.getvalue())
    click.echo("Next: nas show NAME")


def _describe_built_in(kind: SettingsKind, name: str) -> str:
    """Return the board and evidence of the built-in target `name`, or for another `kind` its file's first sentence."""
    from nas.cost.target import load_target
    from nas.settings import get_built_in_path

    path = get_built_in_path(kind, name)
    if kind == "target":
        target = load_target(path)
        return f"{target.board}, {target.runtime}; {target.evidence.format_description()}."
    comment_lines = takewhile(lambda line: line.startswith("#"), path.read_text(encoding="utf-8").splitlines())
    comment = " ".join(line.lstrip("# ") for line in comment_lines)
    sentence, separator, _ = comment.partition(". ")
    return sentence + separator.strip()


@click.command("show")
@click.argument("name")
def show_command(name: str) -> None:
    """Print the built-in YAML file NAME, to read it or to copy it.

    If two kinds have that name, select one as in `nas show architectures/mobilenetv3_small`.
    """
    from nas.settings import get_built_in_path, list_built_in_names, suggest_name

    prefix, _, stem = name.removesuffix(".yaml").rpartition("/")
    if prefix and prefix not in _KINDS:
        raise UserError(f"{name}: unknown kind {prefix!r}; {suggest_name(prefix, list(_KINDS))}")
    names = {plural: list_built_in_names(_KINDS[plural]) for plural in ([prefix] if prefix else _KINDS)}
    matches = [plural for plural in names if stem in names[plural]]
    if not matches:
        valid_names = sorted(set().union(*names.values()))
        raise UserError(f"{name}: no such built-in file; {suggest_name(stem, valid_names)}")
    click.echo(get_built_in_path(_KINDS[matches[0]], stem).read_text(encoding="utf-8"), nl=False)
    for plural in matches[1:]:
        click.echo(f"# This is {matches[0]}/{stem}. See also: nas show {plural}/{stem}", err=True)
