"""mlx-lm's append-only KV caches, extended to follow the `LayerCache` protocol."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import CacheList, KVCache


class AppendOnlyKVCache(KVCache):
    """mlx-lm's plain KV cache, with the methods that the prefix cache and speculative decoding need."""

    is_recurrent = False

    def prefix(self, length: int) -> "AppendOnlyKVCache":
        other = AppendOnlyKVCache()
        other.restore([array[..., :length, :] for array in (self.keys, self.values)], length)
        return other

    def truncate(self, length: int) -> None:
        self.offset = length

    def restore(self, state: list[mx.array], offset: int) -> None:
        self.keys, self.values = state
        self.offset = offset


class AppendOnlyCacheList(CacheList):
    """Several KV caches of one layer, such as those of its attention and of its indexer."""

    is_recurrent = False

    @property
    def offset(self) -> int:
        return self.caches[0].offset

    @property
    def state(self) -> list[Any]:
        return [cache.state for cache in self.caches]

    def prefix(self, length: int) -> "AppendOnlyCacheList":
        return AppendOnlyCacheList(*(cache.prefix(length) for cache in self.caches))

    def truncate(self, length: int) -> None:
        for cache in self.caches:
            cache.truncate(length)

    def restore(self, state: list[list[mx.array]], offset: int) -> None:
        for cache, cache_state in zip(self.caches, state, strict=True):
            cache.restore(cache_state, offset)


def as_append_only(cache: Any) -> AppendOnlyKVCache | AppendOnlyCacheList | None:
    """Returns an empty `LayerCache` to replace one of mlx-lm's, or None for the kinds that overwrite their past."""
    if type(cache) is KVCache:
        return AppendOnlyKVCache()
    if type(cache) is CacheList and all(type(part) is KVCache for part in cache.caches):
        return AppendOnlyCacheList(*(AppendOnlyKVCache() for _ in cache.caches))
    return None
