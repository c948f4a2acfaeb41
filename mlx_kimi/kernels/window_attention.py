"""DeepSeek-V4's attention: each token of q [tokens, heads, width] attends to a sliding window and to a compressed past.

Each cached vector serves as both key and value, for all heads. The operation returns the outputs and the log of each
softmax's denominator. Every array is float32, except that the pages of the past may have another encoding.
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

_UNSEEN = 2**32 - 1  # A position beyond every page, which attention masks.


class Window(NamedTuple):
    """The uncompressed vectors of the most recent tokens."""

    vectors: mx.array  # [rows, width]
    rows: Sequence[range]  # For each token, the rows of `vectors` that it sees.


class Past(NamedTuple):
    """The cache of compressed vectors that summarize earlier tokens."""

    pages: Sequence[Matrix]
    visible: Sequence[int]  # For each token, how many vectors it sees, counted from the first.
    chosen: mx.array | None  # [tokens, top]: the positions that `top_positions` chose, or None to attend to all.


def composed(kernels: "Kernels", q: mx.array, window: Window, past: Past, scale: float) -> tuple[mx.array, mx.array]:
    """Attends one token at a time."""
    if past.chosen is None:
        positions = [np.arange(count) for count in past.visible]
    else:
        positions = [row[row < count] for row, count in zip(np.array(past.chosen), past.visible, strict=True)]
    width = q.shape[-1]
    results = []
    gathered = latent_pages.gather(kernels, past.pages, positions, width)
    for i, (rows, compressed) in enumerate(zip(window.rows, gathered, strict=True)):
        seen = mx.concatenate([window.vectors[rows.start : rows.stop], compressed])
        results.append(kernels.latent_attention(q[i : i + 1], seen, width, len(seen), scale))
    outputs, log_sums = zip(*results, strict=True)
    return mx.concatenate(list(outputs)), mx.concatenate(list(log_sums))


def metal(kernels: "Kernels", q: mx.array, window: Window, past: Past, scale: float) -> tuple[mx.array, mx.array]:
    """Attends for all tokens at once, without waiting. Each token gets a list of positions, with the window's first."""
    width = q.shape[-1]
    window_rows = len(window.vectors)
    if not latent_attention.metal_supports(width, width):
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
