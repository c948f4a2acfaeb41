"""Sparse attention's choice of positions, as K3.1 and DeepSeek-V4 make it.

score(position) = Σ over heads of weight · relu(query · key);   the best `top` visible ones are attended to
"""

from collections.abc import Sequence

import mlx.core as mx

from mlx_kimi.kernels import Kernels
from mlx_kimi.model.latent_cache import LatentCache

RUN = 8  # queries that choose at a time


def choose(
    queries: mx.array, weights: mx.array, keys: LatentCache, visible: Sequence[int], top: int, kernels: Kernels
) -> mx.array:
    """For queries [tokens, heads, width] and weights [tokens, heads], each token's positions: see `top_positions`."""
    queries, weights = queries.astype(mx.float32), weights.astype(mx.float32)[:, None]
    pages = [weights @ mx.maximum(kernels.linear(queries, page), 0) for page in keys.pages(queries.shape[-1])]
    chosen = kernels.top_positions(mx.concatenate(pages, axis=-1)[:, 0], visible, top)
    mx.async_eval(chosen)  # in order, so that one run's scores are freed before the next's are made
    return chosen
