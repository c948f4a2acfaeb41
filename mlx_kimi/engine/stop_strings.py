"""Finding stop strings in text that arrives a piece at a time."""

from collections.abc import Sequence

from mlx_kimi.text.parsers.base import longest_partial_match


class Stops:
    """Lets text through up to the first stop string. Text that may be the start of one is held back."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def add(self, text: str, last: bool = False) -> str:
        """Takes the next piece, and returns the text that is now safe to show. The `last` piece holds nothing back."""
        if self.found:
            return ""
        text = self._held + text
        self.found = min((stop for stop in self._stops if stop in text), key=text.find, default=None)
        if self.found:
            return text[: text.find(self.found)]
        safe_length = len(text) if last else len(text) - longest_partial_match(text, self._stops)
        self._held = text[safe_length:]
        return text[:safe_length]
