"""DeepSeek-V4's attention: each token of q [tokens, heads, width] attends to a sliding window and to a compressed past.

A vector is its own key and value, for all heads. Gives the outputs, and the log of each softmax's denominator. All is
float32 but the `pages` of the past.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import latent_attention, latent_pages
from mlx_kimi.quants import Dense, Matrix
from mlx_kimi.utils.memory import from_numpy

if TYPE_CHECKING:
    from mlx_kimi.kernels import Kernels

_UNSEEN = 2**32 - 1  # a position beyond every page


class Window(NamedTuple):
    vectors: mx.array  # [rows, width]
    rows: Sequence[range]  # that each token sees


class Past(NamedTuple):
    pages: Sequence[Matrix]
    visible: Sequence[int]  # how many of its first vectors each token can see
    chosen: mx.array | None  # [tokens, top]: those that an indexer chose, as from `top_positions`. None for all


def composed(kernels: "Kernels", q: mx.array, window: Window, past: Past, scale: float) -> tuple[mx.array, mx.array]:
    """A token at a time."""
    if past.chosen is None:
        positions = [np.arange(count) for count in past.visible]
    else:
        positions = [row[row < count] for row, count in zip(np.array(past.chosen), past.visible, strict=True)]
    width, results = q.shape[-1], []
    gathered = latent_pages.gather(kernels, past.pages, positions, width)
    for i, (rows, compressed) in enumerate(zip(window.rows, gathered, strict=True)):
        seen = mx.concatenate([window.vectors[rows.start : rows.stop], compressed])
        results.append(kernels.latent_attention(q[i : i + 1], seen, width, len(seen), scale))
    outputs, log_sums = zip(*results, strict=True)
    return mx.concatenate(list(outputs)), mx.concatenate(list(log_sums))


def metal(kernels: "Kernels", q: mx.array, window: Window, past: Past, scale: float) -> tuple[mx.array, mx.array]:
    """All tokens at once, with no wait. Each token lists its positions, among which the window's come first."""
    width, window_rows = q.shape[-1], len(window.vectors)
    if not latent_attention.metal_covers(width, width):
        return composed(kernels, q, window, past, scale)
    listed = np.full((len(q), max(map(len, window.rows))), _UNSEEN, np.uint32)
    for token_positions, rows in zip(listed, window.rows, strict=True):
        token_positions[: len(rows)] = rows
    chosen = from_numpy(listed)
    if count := max(past.visible):
        positions = mx.arange(count, dtype=mx.uint32) if past.chosen is None else past.chosen
        seen = positions < from_numpy(np.array(past.visible, np.uint32)[:, None])
        chosen = mx.concatenate([chosen, mx.where(seen, positions + window_rows, mx.array(_UNSEEN, mx.uint32))], axis=1)
    first_page = Dense(mx.float32).encode(window.vectors)
    return latent_attention.over_pages(q, q, past.pages, width, window_rows + count, scale, chosen, first_page)
