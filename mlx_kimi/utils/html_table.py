"""Tables for notebooks. They take their colours from the page, so they suit any theme."""

from collections.abc import Iterable, Sequence
from html import escape


def table(caption: str, rows: Iterable[Sequence[object]]) -> str:
    """Each row is a name and its values. All text is escaped."""

    def cell(i: int, value: object) -> str:
        tag = "td" if i else "th"
        return f'<{tag} style="text-align: left">{escape(str(value))}</{tag}>'

    body = "".join(f"<tr>{''.join(cell(*item) for item in enumerate(row))}</tr>" for row in rows)
    style = "caption-side: top; text-align: left; color: inherit; font-weight: bold"
    return f'<table style="margin-left: 0"><caption style="{style}">{escape(caption)}</caption>{body}</table>'
