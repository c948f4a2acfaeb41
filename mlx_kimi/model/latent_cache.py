"""MLA's cache: one latent for each token, in pages, so that neither growing nor attending handles it whole."""

from collections.abc import Iterator
from itertools import pairwise

import mlx.core as mx

from mlx_kimi.kernels import Kernels
from mlx_kimi.memplan.sizes import CACHE_STEP, QUERY_BLOCK
from mlx_kimi.quants import Affine, Dense, Matrix
from mlx_kimi.units import round_up

PAGE = 4096  # tokens


class LatentCache:
    def __init__(self, encoding: Dense | Affine) -> None:
        self.encoding = encoding
        self.state: list[list[mx.array]] = []  # for each page, the parts of its encoding
        self.offset = 0

    def prefix(self, length: int) -> "LatentCache":
        """A cache of the first tokens. Full pages are shared, and the last is copied when it next grows."""
        other = LatentCache(self.encoding)
        pages = zip(range(0, length, PAGE), self.state, strict=False)
        other.restore([[part[: length - first] for part in page] for first, page in pages], length)
        return other

    def restore(self, state: list[list[mx.array]], offset: int) -> None:
        self.state, self.offset = state, offset

    def blocks(self, tokens: int) -> list[slice]:
        """Cuts the next tokens into the runs that attend at a time. Each lies within one page."""
        crosses = self.offset % PAGE + tokens > PAGE
        first = -self.offset % QUERY_BLOCK if crosses else 0
        return [slice(*ends) for ends in pairwise([0, *range(first or QUERY_BLOCK, tokens, QUERY_BLOCK), tokens])]

    def append(self, latents: mx.array) -> None:
        parts, start = self.encoding.encode(latents).parts, self.offset % PAGE
        if start == 0:
            self.state.append([part[:0] for part in parts])
        page, end = self.state[-1], start + len(latents)
        for i, part in enumerate(parts):
            if end > len(page[i]):
                page[i] = mx.pad(page[i], [(0, round_up(end, CACHE_STEP) - len(page[i])), (0, 0)])
            page[i][start:end] = part
        self.offset += len(latents)

    def pages(self, width: int, kernels: Kernels) -> Iterator[tuple[int, mx.array]]:
        """Each page's first position, and its latents as float32."""
        for first, parts in zip(range(0, self.offset, PAGE), self.state, strict=True):
            page = Matrix(self.encoding, len(parts[0]), width, tuple(parts)).take(slice(self.offset - first))
            yield first, page.parts[0] if self.encoding == Dense(mx.float32) else kernels.unpack(page)
