"""Showing a reply on a terminal: its text as it comes, above a status line."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from markdown_it import MarkdownIt
from rich.console import Console, Group
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import SegmentLines
from rich.text import Text

from mlx_kimi.cli.replies import harmless

# HTML stays text, and so does an image's address.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable("image")


class Screen:
    """Writes a reply to a terminal, wrapped at words: the reasoning as dim text, and the answer as Markdown.

    Only the last paragraph or other block is redrawn, so a long reply scrolls like ordinary output.
    """

    def __init__(self, live: Live) -> None:
        self._live = live
        self._line = ""  # the source of the unfinished last block
        self._dim = False

    def write(self, text: str, dim: bool = False) -> None:
        if text and dim != self._dim:
            self.end_line()
            self._dim = dim
        self._line += harmless(text)
        if "\n" not in text:
            return
        *whole, rest = self._line.split("\n")
        num_finished = len(whole)
        if not self._dim:  # Only whole lines are looked at, since the start of one can seem to begin a block.
            starts = [token.map[0] for token in _PARSER.parse("\n".join(whole)) if token.map and token.level == 0]
            num_finished = starts[-1] if starts else 0
        if num_finished:
            self._live.console.print(self._rendered("\n".join(whole[:num_finished])))
            if not self._dim:
                self._live.console.line()
            self._line = "\n".join([*whole[num_finished:], rest])

    def end_line(self) -> None:
        if self._line.strip():
            self._live.console.print(self._rendered(self._line))
        self._line = ""

    def status(self, text: str) -> None:
        console = self._live.console
        lines = console.render_lines(self._rendered(self._line), pad=False)[-max(1, console.height - 2) :]
        self._live.update(Group(SegmentLines(lines, new_lines=True), Text(text, "reverse", no_wrap=True)), refresh=True)

    def _rendered(self, source: str) -> Text | Markdown:
        if self._dim:
            return Text(source, "dim italic")
        markdown = Markdown("", hyperlinks=False)  # A link shows its address.
        markdown.parsed = _PARSER.parse(source)
        return markdown


class Pipe(Screen):
    """Takes the screen's place where there is no terminal. The answer goes to stdout, and the reasoning to stderr."""

    def __init__(self) -> None:
        self._line = ""
        self._dim = False

    def write(self, text: str, dim: bool = False) -> None:
        if text and dim != self._dim:
            self.end_line()
            self._dim = dim
        print(text, end="", file=sys.stderr if self._dim else sys.stdout, flush=True)
        self._line = (self._line + text).rpartition("\n")[2]

    def end_line(self) -> None:
        if self._line:
            self.write("\n", self._dim)

    def status(self, text: str) -> None:
        """Does nothing, since a pipe cannot redraw a line."""


@contextmanager
def open_screen() -> Iterator[Screen]:
    console = Console()
    with Live(console=console, auto_refresh=False, transient=True) if console.is_interactive else nullcontext() as live:
        screen = Screen(live) if live else Pipe()
        try:
            yield screen
        finally:
            screen.end_line()
            screen.status("")
