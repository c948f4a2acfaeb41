"""The KV cache of latent attention: one vector, the latent, for each token.

The latents are kept in pages, so that neither appending nor attending has to copy or dequantize the whole cache.
"""

import mlx.core as mx

from mlx_kimi.configs.common import CACHE_STEP
from mlx_kimi.quants import Affine, Dense, Matrix
from mlx_kimi.utils.units import ceil_div, round_up

PAGE = 4096  # the number of latents in a full page


class LatentCache:
    """An append-only `LayerCache` of latents, which may be quantized.

    `state` is the list of pages. A page is the list of its encoding's arrays, such as codes, scales and biases.
    """

    is_recurrent = False

    def __init__(self, encoding: Dense | Affine, ratio: int = 1) -> None:
        """`ratio` is the number of tokens that one latent stands for.

        With a ratio above 1, `append` cannot count tokens, so the caller must set `offset` after appending.
        """
        self.encoding = encoding
        self.ratio = ratio
        self.restore(None, 0)

    def prefix(self, length: int) -> "LatentCache":
        """Returns a cache of the first `length` tokens. Pages are shared, and the last is copied when it next grows."""
        other = LatentCache(self.encoding, self.ratio)
        rows = length // self.ratio
        pages = zip(range(0, rows, PAGE), self.state, strict=False)
        other.restore([[part[: rows - first_row] for part in page] for first_row, page in pages], length)
        return other

    def truncate(self, length: int) -> None:
        num_pages = ceil_div(length // self.ratio, PAGE)
        self.restore(self.state[:num_pages], length)

    def restore(self, state: list[list[mx.array]] | None, offset: int) -> None:
        self.state = state or []
        self.offset = offset
        self._rows = offset // self.ratio

    def append(self, latents: mx.array) -> None:
        """Encodes and stores latents [rows, width]. The last page grows by `CACHE_STEP` tokens at a time."""
        start = self._rows % PAGE
        room = PAGE - start
        if len(latents) > room:
            self.append(latents[:room])
            self.append(latents[room:])
            return
        parts = self.encoding.encode(latents).parts
        if start == 0:
            self.state.append([part[:0] for part in parts])
        page = self.state[-1]
        end = start + len(latents)
        for i, part in enumerate(parts):
            if end > len(page[i]):
                capacity = round_up(end, ceil_div(CACHE_STEP, self.ratio))
                page[i] = mx.pad(page[i], [(0, capacity - len(page[i])), (0, 0)])
            page[i][start:end] = part
        self.offset += len(latents)
        self._rows += len(latents)

    def pages(self, width: int) -> list[Matrix]:
        """Returns the cached latents as one matrix for each page, without copying or dequantizing them."""
        return [
            Matrix(self.encoding, len(parts[0]), width, tuple(parts)).take(slice(self._rows - first_row))
            for first_row, parts in zip(range(0, self._rows, PAGE), self.state, strict=True)
        ]
