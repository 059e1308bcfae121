"""Rich renderables for the terminal, in which users' text is never parsed as markup."""

from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from nas.report import formatting as fmt
from nas.report import tables
from nas.report.statements import SummaryItem

_MAX_PADDED_COLUMNS = 9  # with more, padding would exceed 80 characters


def render_line(text: str, style: str = "") -> Text:
    """Return `text` in the Rich `style`, with markup not parsed and non-printable characters replaced by spaces."""
    return Text(fmt.sanitize_text(text), style=style)


def render_item(item: SummaryItem) -> Text:
    """Return the text of `item`, in yellow if it is a warning."""
    return render_line(item.text, "yellow" if item.is_warning else "")


def render_table(table: tables.Table, *, text_column_count: int = 1, styles: Sequence[str] = ()) -> Table:
    """Return `table` with `text_column_count` left-aligned columns, then right-aligned ones.

    Only the left-aligned columns wrap, so that no number is truncated. `styles` are the Rich styles of the first rows.
    """
    right_padding = 1 if len(table.headers) <= _MAX_PADDED_COLUMNS else 0
    rich_table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, right_padding, 0, 0))
    for index, header in enumerate(table.headers):
        is_text = index < text_column_count
        title = Text("\n".join(map(fmt.sanitize_text, header.split("\n")[:2])))
        rich_table.add_column(title, justify="left" if is_text else "right", overflow="fold", no_wrap=not is_text)
    for index, row in enumerate(table.rows):
        rich_table.add_row(*map(render_line, row), style=styles[index] if index < len(styles) else "")
    return rich_table


def render_topics(topics: Mapping[str, Iterable[RenderableType]]) -> Table:
    """Return a grid with each key of `topics` in bold, next to its lines."""
    grid = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2, 0, 0))
    for topic, lines in topics.items():
        grid.add_row(render_line(topic), Group(*lines))
    return grid


def render_warning_list(texts: Iterable[str]) -> Table:
    """Return `texts` in yellow, each after a `!` and with a hanging indent."""
    grid = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 1, 0, 0))
    for text in texts:
        grid.add_row("!", render_line(text), style="yellow")
    return grid
