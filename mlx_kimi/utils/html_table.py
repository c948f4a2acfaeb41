"""HTML tables for notebooks. They take their colours from the page, so they suit any theme."""

from collections.abc import Iterable, Sequence
from html import escape


def table(caption: str, rows: Iterable[Sequence[object]]) -> str:
    """Returns an HTML table in which the first cell of each row is that row's heading. All text is escaped."""
    body = "".join(map(_row, rows))
    style = "caption-side: top; text-align: left; color: inherit; font-weight: bold"
    return f'<table style="margin-left: 0"><caption style="{style}">{escape(caption)}</caption>{body}</table>'


def _row(values: Sequence[object]) -> str:
    cells = []
    for column, value in enumerate(values):
        tag = "th" if column == 0 else "td"
        cells.append(f'<{tag} style="text-align: left">{escape(str(value))}</{tag}>')
    return f"<tr>{''.join(cells)}</tr>"
