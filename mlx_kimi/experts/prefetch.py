"""Decides which of the next layer's predicted experts to read early."""

from collections.abc import Container, Mapping, Sequence
from itertools import pairwise

from mlx_kimi.experts.policy import Key

# Prefetching is for forward passes of up to this many tokens, such as a batch or a draft. A prompt keeps the drive busy
# without it.
MAX_PREFETCH_TOKENS = 16
TOP_FRACTION = 0.4  # Only this fraction of the predicted experts, the best, is used. The rest are wrong too often.
MAX_READS = 4  # There is time for about this many prefetches before the next layer's router has chosen.
MIN_PRECISION = 0.5  # The break-even point: a wrong read can delay the right ones by as long as a right one saves.
# A sweep reads the next layer's experts without a prediction, if the layer before needed this share of its experts.
MIN_SWEEP_SHARE = 0.7
MAX_SWEEP_EVICTION = 0.5  # Those reads may take this share of the cache. The likeliest experts keep the rest.


class Prefetcher:
    """Selects experts to prefetch, but only while most of its recent candidates have turned out to be needed.

    Candidates are scored whether or not they were read, so prefetching resumes when the predictions improve.
    """

    def __init__(self, local_experts: Mapping[int, range]) -> None:
        """`local_experts` maps each MoE layer, in order, to the experts that this machine reads."""
        self._local_experts = local_experts
        self.next_layer = dict(pairwise(local_experts))
        self._candidates: list[Key] = []
        self.precision = 0.7  # a moving average of the fraction of candidates that were needed

    def score(self, needed: Container[Key]) -> None:
        """Updates `precision` by comparing the latest candidates with the experts that their layer really needs."""
        for key in self._candidates:
            self.precision += ((key in needed) - self.precision) / 32
        self._candidates = []

    def select(self, layer: int, predicted: Sequence[int], cached: Container[Key]) -> list[Key]:
        """Returns the experts to prefetch for the MoE layer after `layer`, from its `predicted` ones, best first."""
        best = dict.fromkeys(predicted[: round(TOP_FRACTION * len(predicted))])  # in order, without duplicates
        candidates = []
        for expert in best:
            next_layer = self.next_layer[layer]  # The last layer has none, but neither has it predictions.
            if (next_layer, expert) not in cached and expert in self._local_experts[next_layer]:
                candidates.append((next_layer, expert))
        self._candidates = candidates[:MAX_READS]
        return self._candidates if self.precision >= MIN_PRECISION else []
