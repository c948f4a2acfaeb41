"""Finding stop strings in text that arrives a piece at a time. Their length does not slow it."""

from collections.abc import Sequence


class _Matcher:
    """Follows how much of one string the text so far ends with, by the method of Knuth, Morris and Pratt."""

    def __init__(self, string: str) -> None:
        self.string = string
        self.length = 0  # of the longest start of the string that the text ends with
        # For each length that has been matched, the next shorter one. It grows only as far as a match does.
        self._fallbacks = [0, 0]

    def end_in(self, text: str) -> int | None:
        """Takes more text, and returns the position in it just after the string, if that has now appeared."""
        for position, character in enumerate(text, 1):
            self.length = self._extended(self.length, character)
            if self.length == len(self.string):
                return position
            if self.length == len(self._fallbacks):
                self._fallbacks.append(self._extended(self._fallbacks[-1], character))
        return None

    def _extended(self, length: int, character: str) -> int:
        while length and self.string[length] != character:
            length = self._fallbacks[length]
        return length + (self.string[length] == character)


class Stops:
    """Lets text through up to the first stop string. Text that may be the start of one is held back."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._matchers = [_Matcher(stop) for stop in stops]
        self.found: str | None = None

    def add(self, text: str, last: bool = False) -> str:
        """Takes the next piece, and returns the text that is now safe to show. The `last` piece holds nothing back."""
        if self.found or not self._matchers:
            return "" if self.found else text
        longest = max(self._matchers, key=lambda matcher: matcher.length)
        held = longest.length  # The text that is held back is this much of that one's string.
        ends = {matcher: matcher.end_in(text) for matcher in self._matchers}
        starts = {matcher.string: held + end - len(matcher.string) for matcher, end in ends.items() if end}
        if starts:
            self.found = min(starts, key=starts.__getitem__)
            safe = starts[self.found]
        else:
            for matcher in self._matchers if last else ():
                matcher.length = 0
            safe = held + len(text) - max(matcher.length for matcher in self._matchers)
        return longest.string[: min(safe, held)] + text[: max(0, safe - held)]
