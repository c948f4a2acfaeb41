"""`DraftLengthController`: decides how many of a drafter's guesses are worth verifying.

In a streamed MoE a longer forward pass reads more experts, so a draft is far from free. Costs here are relative to a
forward pass without a draft, which yields one token. So a draft pays if its expected tokens exceed its cost.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

MIN_SPEEDUP = 1.05  # a draft is verified only if it promises this many times the speed of plain decoding
MIN_CHANCE = 0.25  # the drafter is asked for no more guesses once the chance of reaching them is below this
DECAY = 0.9  # of the record of wrong guesses, for each new guess: text is predictable in stretches
# Drafting stops while it has lost more time than its credit, in passes. The credit grows a little with every pass.
INITIAL_CREDIT = 3.0
MAX_CREDIT = 8.0
CREDIT_PER_PASS = 0.02


class Guess(NamedTuple):
    """One token of a draft."""

    token: int
    confidence: float  # the drafter's estimate that it is right, given that the guesses before it were


Drafter = Callable[[list[int]], Iterable[Guess]]  # takes all the tokens so far, and yields guesses at the next ones


class DraftLengthController:
    """One request's drafter, with estimates of its accuracy and of what drafts cost. Both are corrected as it runs."""

    def __init__(self, drafter: Drafter, max_length: int, sparsity: float) -> None:
        """`sparsity` is the share of a layer's experts that one token uses."""
        self.drafter = drafter
        self.max_length = max_length
        self._sparsity = sparsity
        self._misses = 0.0  # a decaying count of wrong guesses
        self._expected_misses = 0.0  # the same count, as the drafter's confidences predicted it
        self._plain_seconds = 0.0  # of a pass without a draft; 0 until one has been timed
        # Measured cost over modelled cost, for drafts of 1, 2-3, 4-7 and 8-15 tokens, by the length's bit count.
        self._relative_cost: dict[int, float] = {}
        self._credit = INITIAL_CREDIT
        # The last proposal. Guesses beyond its length were not verified, but are still scored.
        self._guesses: list[Guess] = []
        self._length = 0
        self._drafting_seconds = 0.0

    def propose(self, ids: list[int], max_length: int) -> list[int]:
        """Returns the draft that promises the most tokens for its cost. It is empty if none would pay."""
        began = time.perf_counter()
        self._guesses = []
        self._length = 0
        chance = 1.0  # that every guess so far is right
        expected_tokens = 1.0
        best_speedup = MIN_SPEEDUP
        overconfidence = (1 + self._misses) / (1 + self._expected_misses)
        for guess in islice(self.drafter(ids), min(max_length, self.max_length) if self._credit > 0 else 0):
            self._guesses.append(guess)
            chance *= max(0.0, 1 - (1 - guess.confidence) * overconfidence)
            expected_tokens += chance
            if chance < MIN_CHANCE or not self._plain_seconds:
                break
            speedup = expected_tokens / self._cost(len(self._guesses))
            if speedup > best_speedup:
                best_speedup = speedup
                self._length = len(self._guesses)
        self._drafting_seconds = time.perf_counter() - began
        return [guess.token for guess in self._guesses[: self._length]]

    def learn(self, tokens: Sequence[int], pass_seconds: float) -> None:
        """Updates the estimates from the tokens that followed the last proposal, and the time that its pass took."""
        for guess, token in zip(self._guesses, tokens, strict=False):
            self._misses = DECAY * self._misses + (guess.token != token)
            self._expected_misses = DECAY * self._expected_misses + 1 - guess.confidence
        if self._length:
            bucket = self._length.bit_length()
            relative_cost = pass_seconds / self._plain_seconds / self._modelled_cost(self._length)
            self._relative_cost[bucket] = (self._relative_cost.get(bucket, relative_cost) + relative_cost) / 2
            gain = len(tokens) - (pass_seconds + self._drafting_seconds) / self._plain_seconds
        elif self._plain_seconds:
            self._plain_seconds += (pass_seconds - self._plain_seconds) / 4
            gain = -self._drafting_seconds / self._plain_seconds
        else:  # a draft model has just read the prompt, and that time says nothing about what drafts will cost
            self._plain_seconds = pass_seconds
            gain = 0.0
        self._credit = min(self._credit + gain + CREDIT_PER_PASS, MAX_CREDIT)

    def _cost(self, length: int) -> float:
        """Returns the expected cost of a pass with a draft of this length.

        A length that was never timed is assumed to cost no more than the model says, but no less than a shorter one.
        """
        bucket = length.bit_length()
        if bucket in self._relative_cost:
            return self._relative_cost[bucket] * self._modelled_cost(length)
        optimistic = min([1, *self._relative_cost.values()]) * self._modelled_cost(length)
        shorter = [
            relative_cost * self._modelled_cost(2**other - 1)
            for other, relative_cost in self._relative_cost.items()
            if other < bucket
        ]
        return max([optimistic, *shorter])

    def _modelled_cost(self, length: int) -> float:
        """Returns a pass's cost by the number of different experts that its tokens need.

        The curve is fitted to published figures for K3, where 2, 4 and 8 tokens read as much as 1.66, 2.76 and 4.5.
        """
        independent_tokens = 1 + 0.66 * length**0.85
        return (1 - (1 - self._sparsity) ** independent_tokens) / self._sparsity
