"""The per-layer cache protocol: what a layer remembers about one sequence between forward passes.

There are two kinds. An append-only cache, such as a KV cache, keeps something for every token, so any prefix of it is
still there. A recurrent cache holds a state of fixed size that each token overwrites.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeVar

import mlx.core as mx

State = tuple[mx.array, ...]
Output = TypeVar("Output")
# Runs the tokens [start, end) of a forward pass from a state. Returns their output and the state after them.
Recurrence = Callable[[State, int, int], tuple[Output, State]]


class LayerCache(Protocol):
    """One layer's cache for one sequence."""

    is_recurrent: bool

    @property
    def offset(self) -> int:
        """The number of tokens that the cache has seen."""

    @property
    def state(self) -> Any:
        """The cache's arrays, in nested lists or tuples, as the engine evaluates and saves them."""

    def prefix(self, length: int) -> "LayerCache":
        """Returns an independent cache of the first `length` tokens. For a recurrent cache, that must be all."""

    def restore(self, state: Any, offset: int) -> None:
        """Replaces the contents with a saved `state` of `offset` tokens."""


class TruncatableCache(LayerCache, Protocol):
    """A cache that can drop its last tokens. Every append-only cache can."""

    def truncate(self, length: int) -> None:
        """Keeps only the first `length` tokens."""


class RecurrentCache:
    """A `LayerCache` whose state each token overwrites. A layer advances it only through `scan`."""

    is_recurrent = True
    state: State
    offset: int

    def __init__(self, *state: mx.array) -> None:
        self.restore(state, 0)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.state)

    def scan(self, recurrence: Recurrence[Output], num_tokens: int) -> list[Output]:
        """Advances the state over new tokens. Returns their outputs in chunks, since a caller may split the tokens."""
        output, self.state = recurrence(self.state, 0, num_tokens)
        self.offset += num_tokens
        return [output]

    def prefix(self, length: int) -> Self:
        assert length == self.offset, "earlier states have been overwritten"
        return copy.copy(self)

    def restore(self, state: Sequence[mx.array], offset: int) -> None:
        self.state = tuple(state)
        self.offset = offset
