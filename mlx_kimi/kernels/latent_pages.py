"""Reading the pages of a latent cache as float32. Every page but the last has the same number of rows."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import mlx.core as mx
import numpy as np

from mlx_kimi.quants import Dense, Matrix
from mlx_kimi.utils.memory import from_numpy

if TYPE_CHECKING:
    from mlx_kimi.kernels import Kernels


def dequantize(kernels: "Kernels", page: Matrix) -> mx.array:
    """Returns a page as float32, without a copy if it is stored that way."""
    return page.parts[0] if page.encoding == Dense(mx.float32) else kernels.unpack(page)


def gather(kernels: "Kernels", pages: Sequence[Matrix], chosen: Sequence[np.ndarray], width: int) -> list[mx.array]:
    """Returns the latents at each token's chosen positions. A latent that several tokens chose is dequantized once."""
    union = np.unique(np.concatenate(chosen))
    found = []
    for i, page in enumerate(pages):
        rows = union[union // pages[0].rows == i] % pages[0].rows
        if len(rows):
            found.append(dequantize(kernels, page.take(from_numpy(rows))))
    latents = mx.concatenate(found) if found else mx.zeros((0, width))
    return [latents[from_numpy(np.searchsorted(union, rows))] if len(rows) else latents[:0] for rows in chosen]
