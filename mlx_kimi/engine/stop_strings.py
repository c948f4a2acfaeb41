"""Stop strings in text that arrives a piece at a time."""

from collections.abc import Sequence
from typing import Any

from mlx_kimi.errors import InputError


class Stops:
    """Lets text through up to the first stop string. What may be the start of one is held back."""

    def __init__(self, stops: str | Sequence[str] | None) -> None:
        self._stops: list[Any] = list(stops) if isinstance(stops, list | tuple) else [] if stops is None else [stops]
        if not all(isinstance(stop, str) and stop for stop in self._stops):
            raise InputError(f"stop must be a non-empty string or a list of them, not {stops!r}.")
        self._held = ""
        self.found = False

    def add(self, text: str, last: bool = False) -> str:
        if self.found:
            return ""
        text = self._held + text
        starts = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        if starts:
            self.found = True
            return text[: min(starts)]
        partial = (
            n for stop in self._stops for n in range(1, min(len(stop), len(text) + 1)) if text.endswith(stop[:n])
        )
        free = len(text) - (0 if last else max(partial, default=0))
        self._held = text[free:]
        return text[:free]
