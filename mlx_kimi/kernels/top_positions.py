"""Sparse attention's choice from scores [tokens, positions]: each token's `top` best positions, in ascending order.

Token i sees the first `visible[i]` positions, and among equal scores the earliest wins. The result is uint32
[tokens, top]. A token that sees fewer than `top` positions gets the first `top`, and attention masks the unseen ones.
"""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import native
from mlx_kimi.utils.memory import from_numpy


def reference(scores: mx.array, visible: Sequence[int], top: int) -> mx.array:
    seen = mx.arange(scores.shape[1]) < mx.array(list(visible))[:, None]
    return mx.sort(mx.argsort(mx.where(seen, -scores, mx.inf), axis=1)[:, :top], axis=1)  # MLX's sort is stable


def cpu(library: native.Library, scores: mx.array, visible: Sequence[int], top: int) -> mx.array:
    """Selects in NumPy, which can find the best scores without sorting them all."""
    rows = [_best(row[:count], top) for row, count in zip(native.floats(scores), visible, strict=True)]
    return from_numpy(np.array(rows, np.uint32))


def _best(scores: np.ndarray, top: int) -> np.ndarray:
    if len(scores) <= top:
        return np.arange(top)
    threshold = np.partition(scores, -top)[-top]
    above = np.flatnonzero(~(scores <= threshold))[:top]
    tied = np.flatnonzero(scores == threshold)[: top - len(above)]
    return np.sort(np.concatenate([above, tied]))
