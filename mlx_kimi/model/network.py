"""The interface between an architecture's equations and the engine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.model.cache import LayerCache

ImageEmbeddings = Sequence[tuple[int, mx.array]]  # (position, embeddings that replace the tokens' from there on)


class Network(nn.Module, ABC):
    """A text model, from token ids to logits. One with a vision encoder also takes `images: ImageEmbeddings`."""

    # Some of mlx-lm's caches do not follow `LayerCache`. They only run forwards, so their model has no prefix cache,
    # saved state or speculative decoding.
    can_restore_cache = True
    can_batch = True  # whether one forward pass can hold several sequences: see `batching.py`

    @abstractmethod
    def __call__(self, ids: mx.array, cache: list[Any], logit_rows: np.ndarray | None) -> mx.array:
        """Returns logits [tokens, vocabulary], or only the rows `logit_rows` of them, and advances the cache.

        `cache` has an item for each that `make_cache` returns: that `LayerCache`, or a `BatchedCache` of them.
        """

    @abstractmethod
    def make_cache(self) -> list[LayerCache]:
        """Returns the empty caches of a new sequence."""

    def cached_lengths(self, cache: Sequence[LayerCache]) -> set[int]:
        """Returns the layers' token counts, which differ only after a forward pass that did not finish."""
        return {layer.offset for layer in cache}
