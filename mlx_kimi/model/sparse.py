"""Sparse attention's choice of positions, as K3.1 and DeepSeek-V4 make it.

score(position) = Σ over heads of weight · relu(query · key);   the best `top` visible ones are attended to
"""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import Kernels
from mlx_kimi.memory import from_numpy
from mlx_kimi.model.latent_cache import LatentCache

RUN = 8  # queries that choose, and whose positions are gathered, at a time


def choose(
    queries: mx.array, weights: mx.array, keys: LatentCache, visible: Sequence[int], top: int, kernels: Kernels
) -> list[np.ndarray]:
    """For queries [tokens, heads, width] and weights [tokens, heads], each token's positions, in order."""
    if max(visible) <= top:
        return [np.arange(count) for count in visible]
    queries, weights = queries.astype(mx.float32), weights.astype(mx.float32)[:, None]
    pages = [weights @ mx.maximum(kernels.linear(queries, page), 0) for page in keys.matrices(queries.shape[-1])]
    scores = np.array(mx.concatenate(pages, axis=-1))[:, 0]
    return [_best(row[:count], top) for row, count in zip(scores, visible, strict=True)]


def _best(scores: np.ndarray, top: int) -> np.ndarray:
    """Among equals, the earliest."""
    if len(scores) <= top:
        return np.arange(len(scores))
    least = np.partition(scores, -top)[-top]
    above = np.flatnonzero(~(scores <= least))[:top]
    return np.sort(np.concatenate([above, np.flatnonzero(scores == least)[: top - len(above)]]))


def gather(cache: LatentCache, chosen: list[np.ndarray], width: int, kernels: Kernels) -> list[mx.array]:
    """Each token's rows of a cache, as float32. A row that several have chosen is decoded once."""
    union = np.unique(np.concatenate(chosen))
    rows = cache.rows(union, width, kernels)
    return [rows[from_numpy(np.searchsorted(union, own))] if len(own) else rows[:0] for own in chosen]
