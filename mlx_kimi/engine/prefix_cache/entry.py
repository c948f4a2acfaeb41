"""A prefix cache entry: the model's state after the first tokens of a sequence.

A recurrent state cannot be cut back, so each entry holds a copy of it, and a prompt can continue only from the
positions that have an entry. Append-only caches only grow, so the entries of a sequence share them. If a model has no
other caches, its entries are truncatable: a prompt can continue from any of their tokens.

Entries are matched by their cache key: the sequence's token ids, with an image's hash in place of each of its tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import mlx.core as mx

from mlx_kimi.engine.prefix_cache.checkpoints import UNRANKED, Ranks
from mlx_kimi.model.cache import LayerCache
from mlx_kimi.text.prompt import common_prefix_length

new_sequence_id = count().__next__


@dataclass(frozen=True, eq=False)
class Entry:
    """The state after `length` tokens. Entries with the same `sequence_id` share `key` and their append-only layers."""

    sequence_id: int
    key: list[int]  # the cache key of the whole sequence, which may be longer than `length`
    length: int
    layers: list[LayerCache]
    logits: mx.array | None = None  # for the next token; None if the state was taken inside a forward pass
    is_temporary: bool = False  # whether the sequence's next entry replaces this one
    rank: int = UNRANKED  # among its sequence's checkpoints
    is_truncatable: bool = False

    def is_prefix_of(self, key: list[int]) -> bool:
        return self.key[: self.length] == key[: self.length]

    def can_continue(self, key: list[int]) -> bool:
        """Whether a prompt with this key can start here. Without logits, it must have a token left to compute."""
        min_length = self.length if self.logits is not None else self.length + 1
        return len(key) >= min_length and self.is_prefix_of(key)

    def match_length(self, key: list[int]) -> int:
        """Returns how many tokens this entry saves a prompt with this key."""
        if self.can_continue(key):
            return self.length
        if self.is_truncatable:
            return min(common_prefix_length(self.key, key), self.length, len(key) - 1)
        return 0


class Span(NamedTuple):
    """A running sequence, and the tokens [start, end) that the next forward pass computes for it."""

    sequence_id: int
    key: list[int]
    start: int
    end: int
    checkpoints: Ranks  # the positions that later prompts are likely to continue from


def capture(cache: Sequence[LayerCache], length: int) -> list[LayerCache]:
    """Returns the layers for an entry: a copy of each recurrent cache at `length`, and the append-only ones as is."""
    layers = [layer.prefix(length) if layer.is_recurrent else layer for layer in cache]
    mx.eval([layer.state for layer in layers])  # MLX cannot evaluate a lazy array from another thread
    return layers
