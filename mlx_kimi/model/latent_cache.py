"""MLA's cache: one latent for each token, in pages, so that neither growing nor attending handles it whole."""

from collections.abc import Iterator

import mlx.core as mx

from mlx_kimi.memplan.plan import CACHE_STEP
from mlx_kimi.units import round_up

PAGE = 4096  # tokens


class LatentCache:
    def __init__(self) -> None:
        self.state: list[mx.array] = []
        self.offset = 0

    def blocks(self, tokens: int, most: int) -> list[slice]:
        """Cuts the next tokens into runs that each lie within one page."""
        starts = (
            [0, *range(-self.offset % most or most, tokens, most)]
            if tokens > self._room()
            else [*range(0, tokens, most)]
        )
        return [slice(start, end) for start, end in zip(starts, [*starts[1:], tokens], strict=True)]

    def append(self, latents: mx.array) -> None:
        start = self.offset % PAGE
        if start == 0:
            self.state.append(latents[:0])
        page, end = self.state.pop(), start + len(latents)
        if end > len(page):
            page = mx.pad(page, [(0, round_up(end, CACHE_STEP) - len(page)), (0, 0)])
        page[start:end] = latents
        self.state.append(page)
        self.offset += len(latents)

    def pages(self) -> Iterator[tuple[int, mx.array]]:
        """Each page's first position, and its latents."""
        for first, page in zip(range(0, self.offset, PAGE), self.state, strict=True):
            yield first, page[: self.offset - first]

    def _room(self) -> int:
        return PAGE - self.offset % PAGE
