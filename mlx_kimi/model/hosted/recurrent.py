"""Lets mlx-lm's modules run on the state of a `RecurrentCache`, in place of the caches that overwrite their past.

A module expects a cache object that it may change, but a recurrent state must never change, since prefix cache entries
share it. So each call of a module gets a new *working cache* that starts from the state, and the next state is then
taken from it.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import ArraysCache, RotatingKVCache

from mlx_kimi.model.cache import State


class WorkingCache(Protocol):
    """The cache that one of mlx-lm's modules is given for one call."""

    def make_mask(self, tokens: int, **options: Any) -> mx.array | str | None:
        """Returns the mask for the call. The options are those of mlx-lm's `make_mask`."""

    def next_state(self) -> State:
        """Returns the state after the call. Its arrays are not slices that would keep the call's temporaries alive."""


Opener = Callable[[State, int], WorkingCache]  # makes a working cache from the state after so many tokens


class _Arrays(ArraysCache):
    """The working cache of linear attention, a state-space layer or a convolution."""

    def __init__(self, size: int, state: State, offset: int) -> None:
        super().__init__(size)
        for i, array in enumerate(state):
            self[i] = copy.copy(array)  # This shares the data, but an assignment to the copy leaves `array` as it is.

    def make_mask(self, tokens: int, **options: Any) -> None:
        """These layers use a mask only to skip padding, and there is none."""

    def next_state(self) -> State:
        return tuple(mx.contiguous(array) for array in self.cache)


class _Window:
    """The working cache of sliding-window attention. The state is the last `size` keys and values, oldest first."""

    def __init__(self, size: int, state: State, offset: int) -> None:
        self._size = size
        self._arrays = state
        self.offset = offset

    @property
    def _visible(self) -> int:
        """The number of cached tokens that the next token can see."""
        return min(self.offset, self._size - 1)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> State:
        arrays: State = keys, values
        if self._visible:
            pairs = zip(self._arrays, arrays, strict=True)
            arrays = tuple(mx.concatenate([old[:, :, -self._visible :], new], axis=2) for old, new in pairs)
        self._arrays = arrays
        self.offset += keys.shape[2]
        return arrays

    def make_mask(self, tokens: int, **options: Any) -> mx.array | str | None:
        window = options.get("window_size") or self._size
        if self._visible + tokens > window or options.get("return_array"):
            return create_causal_mask(tokens, self._visible, window)
        return "causal" if tokens > 1 else None

    def next_state(self) -> State:
        return tuple(mx.contiguous(array[:, :, -self._size :]) for array in self._arrays)


def is_window(cache: Any) -> bool:
    """Whether one of mlx-lm's caches keeps only its last `max_size` tokens."""
    return type(cache) is RotatingKVCache and not cache.keep


def opener_for(cache: Any) -> Opener | None:
    """Returns what makes working caches in place of one of mlx-lm's caches, or None if it is of no recurrent kind."""
    if type(cache) is ArraysCache:
        return partial(_Arrays, len(cache.cache))
    return partial(_Window, cache.max_size) if is_window(cache) else None
