"""Adds weighted expert outputs to their tokens' running sums, in the order of the rows.

For each row i in turn, sums[tokens[i]] += weights[i] · outputs[i]. `sums` is [all tokens, width] and `outputs` is
[rows, width], both float32. A call returns `sums`, or an array that replaces it.
"""

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import native
from mlx_kimi.utils.memory import from_numpy


def _rounds(tokens: np.ndarray) -> list[np.ndarray]:
    """Returns the rows that are the first of their token, then those that are the second, and so on.

    No token occurs twice in a round, so a round can be added in parallel without leaving the order to chance.
    """
    by_token = np.argsort(tokens, kind="stable")
    sorted_tokens = tokens[by_token]
    occurrence = np.arange(len(tokens)) - np.searchsorted(sorted_tokens, sorted_tokens)
    return [by_token[occurrence == i] for i in range(occurrence.max() + 1)]


def reference(sums: mx.array, outputs: mx.array, tokens: np.ndarray, weights: np.ndarray) -> mx.array:
    weighted = outputs * from_numpy(weights)[:, None]
    for rows in _rounds(tokens):
        sums = sums.at[from_numpy(tokens[rows])].add(weighted[from_numpy(rows)])
    return sums


def cpu(
    library: native.Library, sums: mx.array, outputs: mx.array, tokens: np.ndarray, weights: np.ndarray
) -> mx.array:
    """Adds in place with NumPy, since MLX's scatter on a CPU takes one element at a time."""
    totals = np.asarray(sums)
    for token, weight, output in zip(tokens.tolist(), weights, native.floats(outputs), strict=True):
        totals[token] += weight * output
    return sums
