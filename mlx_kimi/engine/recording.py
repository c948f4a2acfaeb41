"""Getting at the recurrent states inside a forward pass, which the pass would otherwise overwrite.

The prefix cache needs the state at its checkpoint positions. Speculative decoding needs the state after the last
accepted token, which is known only once the pass has ended.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, cast

import mlx.core as mx

from mlx_kimi.model.cache import LayerCache, Output, Recurrence, RecurrentCache, State, TruncatableCache


class RecordingCache:
    """Stands in for a `RecurrentCache` during one forward pass, and adds `prefix` and `truncate` within that pass."""

    is_recurrent = True

    def __init__(self, cache: RecurrentCache, checkpoints: Sequence[int], may_truncate: bool) -> None:
        self._cache = cache
        self._checkpoints = checkpoints
        self._may_truncate = may_truncate
        self._recorded: dict[int, RecurrentCache] = {}
        self._state_at: Callable[[int], State] | None = None

    @property
    def offset(self) -> int:
        return self._cache.offset

    @property
    def state(self) -> State:
        return self._cache.state

    def scan(self, recurrence: Recurrence[Output], num_tokens: int) -> list[Output]:
        """Runs the recurrence in chunks that end at the checkpoint positions, and keeps the state at each of those.

        A sweep calls this once for each block. A pass that may be truncated has only one.
        """
        first, before = self.offset, self.state
        if self._may_truncate:
            # Keep the recurrence's inputs and replay them. For K3 they take a twenty-fifth of a state for each token,
            # and a replay needs no projections.
            self._state_at = lambda position: recurrence(before, 0, position - first)[1]
        outputs = []
        inside = [position - first for position in self._checkpoints if first < position < first + num_tokens]
        for start, end in pairwise([0, *inside, num_tokens]):
            output, state = recurrence(self.state, start, end)
            outputs.append(output)
            self.restore(state, first + end)
            if self.offset in self._checkpoints:
                self._recorded[self.offset] = self._cache.prefix(self.offset)
                mx.async_eval(state)  # a lazy state would keep its block's temporaries alive
        return outputs

    def prefix(self, length: int) -> RecurrentCache:
        """Returns the cache as it was at a checkpoint position, or as it is now."""
        return self._cache.prefix(length) if length == self.offset else self._recorded[length]

    def truncate(self, length: int) -> None:
        assert self._state_at, "the pass kept nothing to replay"
        if length != self.offset:
            self.restore(self._state_at(length), length)

    def restore(self, state: Any, offset: int) -> None:
        self._cache.restore(state, offset)


def record(cache: Sequence[LayerCache], checkpoints: Sequence[int], may_truncate: bool) -> list[TruncatableCache]:
    """Returns a sequence's caches for one forward pass, with each recurrent one wrapped in a `RecordingCache`."""
    return [
        RecordingCache(cast(RecurrentCache, layer), checkpoints, may_truncate)
        if layer.is_recurrent
        else cast(TruncatableCache, layer)
        for layer in cache
    ]
