"""Deciding which guesses at the next layer's experts are worth a read."""

from collections.abc import Container, Mapping, Sequence
from itertools import pairwise

from mlx_kimi.experts.policy import Key

MAX_PREFETCH_TOKENS = 16  # in a pass: a batch or a draft. A prompt keeps the drive busy without guesses
SHARE = 0.4  # of a guess, best first, that is considered: past it, a router's guesses are wrong too often
MAX_READS = 4  # about as many as there is time for before the next layer knows its own mind
MIN_PRECISION = 0.5  # a wrong read can delay the right ones by as long as a right one saves


class Prefetcher:
    """Scores guesses whether or not they are acted on, and acts only while they are mostly right."""

    def __init__(self, own: Mapping[int, range]) -> None:
        """For each layer, the experts that are this machine's to read."""
        self._own, self._following = own, dict(pairwise(own))
        self._pending: list[Key] = []
        self.precision = 0.7

    def score(self, needed: Container[Key]) -> None:
        for key in self._pending:
            self.precision += ((key in needed) - self.precision) / 32
        self._pending = []

    def worth_reading(self, layer: int, guess: Sequence[int], cached: Container[Key]) -> list[Key]:
        best = ((self._following[layer], expert) for expert in dict.fromkeys(guess[: round(SHARE * len(guess))]))
        self._pending = [key for key in best if key not in cached and key[1] in self._own[key[0]]][:MAX_READS]
        return self._pending if self.precision >= MIN_PRECISION else []
