"""The interface between an architecture's equations and the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.model.cache import LayerCache
from mlx_kimi.utils.memory import from_numpy

ImageEmbeddings = Sequence[tuple[int, mx.array]]  # (position, embeddings that replace the tokens' from there on)
OnProgress = Callable[[float], None]  # is told the share of some work that is done, and may raise to end that work


class Block(NamedTuple):
    """Consecutive rows of a forward pass. The fields are the arguments of `Network.__call__`."""

    ids: mx.array
    cache: list[Any]  # a sequence that goes on in the next block has the same caches there
    logit_rows: np.ndarray | None  # None means all rows. It may be empty.
    images: ImageEmbeddings = ()


def take_rows(x: mx.array, rows: np.ndarray | None) -> mx.array:
    """Returns the rows of `x` whose logits are wanted. None means all."""
    return x if rows is None else x[from_numpy(rows)]


def part_of(progress: OnProgress, index: int, count: int) -> OnProgress:
    """Returns the callback for part `index` of work that has `count` parts of about equal length."""
    return lambda share_done: progress((index + share_done) / count)


class Network(nn.Module, ABC):
    """A text model, from token ids to logits. One with a vision encoder also takes `images: ImageEmbeddings`."""

    # Some of mlx-lm's caches do not follow `LayerCache`. They only run forwards, so their model has no prefix cache,
    # saved state or speculative decoding.
    can_restore_cache = True
    can_batch = True  # whether one forward pass can hold several sequences: see `batching.py`
    can_route_lossily = True  # whether its routers follow `StreamedExperts.choose`

    @abstractmethod
    def __call__(self, ids: mx.array, cache: list[Any], logit_rows: np.ndarray | None) -> mx.array:
        """Returns logits [tokens, vocabulary], or only the rows `logit_rows` of them, and advances the cache.

        `cache` has an item for each that `make_cache` returns: that `LayerCache`, or a `BatchedCache` of them.
        """

    def sweep(self, blocks: Sequence[Block], progress: OnProgress) -> mx.array:
        """Runs a long forward pass, and returns the logits that its blocks ask for.

        All the blocks go through one layer before the next, so that each expert is read once, and only one block's
        temporaries exist at a time. It is called only if the blueprint's costs have a `per_sweep_row`.
        """
        raise NotImplementedError

    @abstractmethod
    def make_cache(self) -> list[LayerCache]:
        """Returns the empty caches of a new sequence."""

    @abstractmethod
    def decoder_layers(self) -> Sequence[nn.Module]: ...

    def hidden_state(self, arguments: tuple[Any, ...], result: Any) -> mx.array:
        """Returns a layer's output, [tokens, ...], given the arguments and the result of a call of that layer."""
        return result

    def reporting_weights(self) -> AbstractContextManager[None]:
        """Within this block, every `StreamedExperts` calls its `on_weights`."""
        return nullcontext()

    def cached_lengths(self, cache: Sequence[LayerCache]) -> set[int]:
        """Returns the layers' token counts, which differ only after a forward pass that did not finish."""
        return {layer.offset for layer in cache}
