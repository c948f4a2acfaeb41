"""How the indexer of sparse attention, in K3.1, DeepSeek-V4 and GLM, chooses the positions that a token attends to.

    score(position) = Σ over heads of weight · relu(query · key)

A token attends to the `top` positions with the highest scores, among those that it can see.
"""

from collections.abc import Sequence

import mlx.core as mx

from mlx_kimi.kernels import Kernels
from mlx_kimi.quants import Matrix

QUERY_CHUNK = 8  # tokens in a chunk. Scores are computed for one chunk at a time, to bound their memory


def choose_positions(
    queries: mx.array, weights: mx.array, keys: Sequence[Matrix], visible: Sequence[int], top: int, kernels: Kernels
) -> mx.array:
    """Returns the chosen positions [tokens, top] for queries [tokens, heads, width] and weights [tokens, heads].

    `keys` is the pages of the indexer's cache, and token i can see the first `visible[i]` of their rows.
    `kernels/top_positions.py` says what happens if those are too few.
    """
    queries = queries.astype(mx.float32)
    weights = weights.astype(mx.float32)[:, None]
    chosen = []
    for start in range(0, len(queries), QUERY_CHUNK):
        chunk = slice(start, start + QUERY_CHUNK)
        page_scores = [weights[chunk] @ mx.maximum(kernels.linear(queries[chunk], page), 0) for page in keys]
        chosen.append(kernels.top_positions(mx.concatenate(page_scores, axis=-1)[:, 0], visible[chunk], top))
        mx.async_eval(chosen[-1])  # Evaluate now, so that this chunk's scores are freed before the next are computed.
    return mx.concatenate(chosen)
