"""MLA's cache: one latent for each token, in pages, so that neither growing nor attending handles it whole."""

import mlx.core as mx

from mlx_kimi.configs.common import CACHE_STEP
from mlx_kimi.quants import Affine, Dense, Matrix
from mlx_kimi.utils.units import round_up

PAGE = 4096  # tokens


class LatentCache:
    """An append-only `LayerCache` of latents, which may be quantized."""

    is_recurrent = False

    def __init__(self, encoding: Dense | Affine, ratio: int = 1) -> None:
        """With a `ratio`, a latent stands for that many tokens, and whoever appends sets `offset`."""
        self.encoding, self.ratio = encoding, ratio
        self.restore(None, 0)

    def prefix(self, length: int) -> "LatentCache":
        """A cache of the first tokens. Full pages are shared, and the last is copied when it next grows."""
        other, rows = LatentCache(self.encoding, self.ratio), length // self.ratio
        pages = zip(range(0, rows, PAGE), self.state, strict=False)
        other.restore([[part[: rows - first] for part in page] for first, page in pages], length)
        return other

    def truncate(self, length: int) -> None:
        self.restore(self.state[: -(-(length // self.ratio) // PAGE)], length)

    def restore(self, state: list[list[mx.array]] | None, offset: int) -> None:
        self.state = state or []  # for each page, the parts of its encoding
        self.offset, self._rows = offset, offset // self.ratio

    def append(self, latents: mx.array) -> None:
        if len(latents) > (room := PAGE - self._rows % PAGE):
            self.append(latents[:room])
            self.append(latents[room:])
            return
        parts, start = self.encoding.encode(latents).parts, self._rows % PAGE
        if start == 0:
            self.state.append([part[:0] for part in parts])
        page, end = self.state[-1], start + len(latents)
        for i, part in enumerate(parts):
            if end > len(page[i]):
                page[i] = mx.pad(page[i], [(0, round_up(end, -(-CACHE_STEP // self.ratio)) - len(page[i])), (0, 0)])
            page[i][start:end] = part
        self.offset, self._rows = self.offset + len(latents), self._rows + len(latents)

    def pages(self, width: int) -> list[Matrix]:
        """The latents, in place and in their encoding."""
        return [
            Matrix(self.encoding, len(parts[0]), width, tuple(parts)).take(slice(self._rows - first))
            for first, parts in zip(range(0, self._rows, PAGE), self.state, strict=True)
        ]
