"""Showing a reply on a terminal: its text as it comes, above a status line."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.cells import cell_len
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from mlx_kimi.cli.replies import harmless


class Screen:
    """Writes a reply to a terminal. Only the last line is redrawn, so a long reply scrolls like ordinary output."""

    def __init__(self, live: Live) -> None:
        self._live = live
        self._line = ""  # the unfinished last line
        self._dim = False

    def write(self, text: str, dim: bool = False) -> None:
        if text and dim != self._dim:
            self.end_line()
            self._dim = dim
        *whole, self._line = (self._line + harmless(text)).split("\n")
        width = self._live.console.width
        while width > 2 and cell_len(self._line) >= width:  # wrap at a space, if there is one
            cut = self._line.rfind(" ", 1, width) + 1 or width // 2
            whole.append(self._line[:cut])
            self._line = self._line[cut:]
        for line in whole:
            self._live.console.print(self._styled(line))

    def end_line(self) -> None:
        if self._line:
            self.write("\n", self._dim)

    def status(self, text: str) -> None:
        self._live.update(Group(self._styled(self._line), Text(text, "reverse", no_wrap=True)), refresh=True)

    def _styled(self, line: str) -> Text:
        return Text(line, "dim italic" if self._dim else "")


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
