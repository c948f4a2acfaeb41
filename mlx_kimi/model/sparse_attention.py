"""How the indexer of sparse attention, in K3.1 and DeepSeek-V4, chooses the positions that a token attends to.

    score(position) = Σ over heads of weight · relu(query · key)

A token attends to the `top` positions with the highest scores, among those that it can see.
"""

from collections.abc import Sequence

import mlx.core as mx

from mlx_kimi.kernels import Kernels
from mlx_kimi.model.latent_cache import LatentCache

QUERY_CHUNK = 8  # tokens in a chunk. Scores are computed for one chunk at a time, to bound their memory


def choose_positions(
    queries: mx.array, weights: mx.array, keys: LatentCache, visible: Sequence[int], top: int, kernels: Kernels
) -> mx.array:
    """Returns the chosen positions [tokens, top] for queries [tokens, heads, width] and weights [tokens, heads].

    Token i can see the first `visible[i]` keys. `kernels/top_positions.py` says what happens if those are too few.
    """
    queries = queries.astype(mx.float32)
    weights = weights.astype(mx.float32)[:, None]
    page_scores = [weights @ mx.maximum(kernels.linear(queries, page), 0) for page in keys.pages(queries.shape[-1])]
    chosen = kernels.top_positions(mx.concatenate(page_scores, axis=-1)[:, 0], visible, top)
    mx.async_eval(chosen)  # Evaluate now, so that this chunk's scores are freed before the next chunk's are computed.
    return chosen
