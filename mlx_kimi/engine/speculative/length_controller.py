"""How much of a drafter's guess is worth verifying. Costs are in plain passes, so a token is worth 1."""

import time
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

MARGIN = 1.05  # by which a draft must promise to beat plain decoding
HOPELESS = 0.25  # a chance of being reached, below which a guess is not asked for
MEMORY = 0.9  # of the guesses scored, from one to the next: text is predictable in stretches
CREDIT, MAX_CREDIT, INCOME = 3.0, 8.0, 0.02  # what drafting may lose: at first, at most, and more for each pass


class Guess(NamedTuple):
    token: int
    confidence: float  # that it is right, if those before it were


Drafter = Callable[[list[int]], Iterable[Guess]]  # from all the tokens so far


class Pacer:
    """Guesses are scored whether or not they were verified, and passes are timed. Both correct what is assumed."""

    def __init__(self, drafter: Drafter, most: int, sparsity: float) -> None:
        """`sparsity` is the share of a layer's experts that a token uses."""
        self._drafter, self._most, self._sparsity = drafter, most, sparsity
        self._misses = self._expected_misses = 0.0
        self._plain_seconds = 0.0
        self._dearness: dict[int, float] = {}  # over the usual cost, for drafts of 1, 2-3, 4-7 … tokens
        self._credit = CREDIT

    def draft(self, ids: list[int], most: int) -> list[int]:
        began, self._guesses, self._length = time.perf_counter(), list[Guess](), 0
        chance, tokens, best = 1.0, 1.0, MARGIN
        for guess in islice(self._drafter(ids), min(most, self._most)) if self._credit > 0 else ():
            self._guesses.append(guess)
            chance *= max(0.0, 1 - (1 - guess.confidence) * (1 + self._misses) / (1 + self._expected_misses))
            tokens += chance
            if chance < HOPELESS or not self._plain_seconds:
                break
            if (rate := tokens / self._cost(len(self._guesses))) > best:
                best, self._length = rate, len(self._guesses)
        self._drafting_seconds = time.perf_counter() - began
        return [guess.token for guess in self._guesses[: self._length]]

    def learn(self, tokens: Sequence[int], seconds: float) -> None:
        """What the last draft and its pass gave, and how long they took."""
        for guess, token in zip(self._guesses, tokens, strict=False):
            self._misses = MEMORY * self._misses + (guess.token != token)
            self._expected_misses = MEMORY * self._expected_misses + 1 - guess.confidence
        passing = seconds - self._drafting_seconds
        if self._length:
            kind, dearness = self._length.bit_length(), passing / self._plain_seconds / self._usual(self._length)
            self._dearness[kind] = (self._dearness.get(kind, dearness) + dearness) / 2
            gain = len(tokens) - seconds / self._plain_seconds
        elif self._plain_seconds:
            self._plain_seconds += (passing - self._plain_seconds) / 4
            gain = -self._drafting_seconds / self._plain_seconds
        else:  # a draft model has just read the prompt, which says nothing of what drafts will cost
            self._plain_seconds, gain = passing, 0.0
        self._credit = min(self._credit + gain + INCOME, MAX_CREDIT)

    def _cost(self, length: int) -> float:
        """A length that was not tried is no dearer than usual, unless a shorter one already cost more."""
        kind, timed = length.bit_length(), self._dearness.items()
        if kind in self._dearness:
            return self._dearness[kind] * self._usual(length)
        shorter = [dearness * self._usual(2**other - 1) for other, dearness in timed if other < kind]
        return max([min([1, *self._dearness.values()]) * self._usual(length), *shorter])

    def _usual(self, length: int) -> float:
        """By the experts that its rows need. For 2, 4 and 8 rows of K3, 1.66, 2.76 and 4.5 tokens' are published."""
        independent = 1 + 0.66 * length**0.85
        return (1 - (1 - self._sparsity) ** independent) / self._sparsity
