"""A reply on a terminal: its text as it comes, above a status line."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.cells import cell_len
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from mlx_kimi.cli.replies import harmless


class Screen:
    """Only the unfinished line is redrawn, so a long reply scrolls as ordinary output does."""

    def __init__(self, live: Live) -> None:
        self._live, self._line, self._dim = live, "", False

    def write(self, text: str, dim: bool = False) -> None:
        if text and dim != self._dim:
            self.end_line()
            self._dim = dim
        *whole, self._line = (self._line + harmless(text)).split("\n")
        while cell_len(self._line) >= (width := self._live.console.width) > 2:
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
    """Where there is no terminal, the answer goes to stdout and the reasoning to stderr."""

    def __init__(self) -> None:
        self._line, self._dim = "", False

    def write(self, text: str, dim: bool = False) -> None:
        if text and dim != self._dim:
            self.end_line()
            self._dim = dim
        print(text, end="", file=sys.stderr if self._dim else sys.stdout, flush=True)
        self._line = (self._line + text).rpartition("\n")[2]

    def status(self, text: str) -> None:
        """There is nowhere to redraw it."""


@contextmanager
def screen() -> Iterator[Screen]:
    console = Console()
    with Live(console=console, auto_refresh=False, transient=True) if console.is_interactive else nullcontext() as live:
        shown = Screen(live) if live else Pipe()
        try:
            yield shown
        finally:
            shown.end_line()
            shown.status("")
