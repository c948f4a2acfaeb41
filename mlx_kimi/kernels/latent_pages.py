"""Reading a latent cache's pages as float32. All pages but the last have as many rows as the first."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import mlx.core as mx
import numpy as np

from mlx_kimi.quants import Dense, Matrix
from mlx_kimi.utils.memory import from_numpy

if TYPE_CHECKING:
    from mlx_kimi.kernels import Kernels


def dequantize(kernels: "Kernels", page: Matrix) -> mx.array:
    return page.parts[0] if page.encoding == Dense(mx.float32) else kernels.unpack(page)


def gather(kernels: "Kernels", pages: Sequence[Matrix], chosen: Sequence[np.ndarray], width: int) -> list[mx.array]:
    """The latents at each token's chosen positions. A latent that several have chosen is decoded once."""
    union, found = np.unique(np.concatenate(chosen)), []
    for i, page in enumerate(pages):
        if len(rows := union[union // pages[0].rows == i] % pages[0].rows):
            found.append(dequantize(kernels, page.take(from_numpy(rows))))
    latents = mx.concatenate(found) if found else mx.zeros((0, width))
    return [latents[from_numpy(np.searchsorted(union, rows))] if len(rows) else latents[:0] for rows in chosen]
