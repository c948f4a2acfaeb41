"""MLX's limits on cached and wired memory. They are the process's, so the last model to close restores them."""

import threading
import weakref

import mlx.core as mx

from mlx_kimi.utils import macos, memory

_lock = threading.Lock()
_holders: "weakref.WeakKeyDictionary[Limits, int]" = weakref.WeakKeyDictionary()  # with each one's cache limit
_original: list[int | None] = []  # the cache limit and the wired limit, while ours are in force


class Limits:
    """Wires MLX's memory and limits its cache of freed buffers, until `release` is called."""

    def __init__(self, buffer_cache_bytes: int) -> None:
        with _lock:
            _holders[self] = buffer_cache_bytes
            previous = [memory.limit_buffer_cache(buffer_cache_bytes), macos.wire_memory()]
            _original[:] = _original or previous

    def release(self) -> None:
        with _lock:
            if _holders.pop(self, None) is None:
                return
            if remaining := list(_holders.values()):
                memory.limit_buffer_cache(remaining[-1])
                return
            cache_limit, wired_limit = _original
            _original.clear()
            if cache_limit is not None:
                memory.limit_buffer_cache(cache_limit)
            if wired_limit is not None:
                mx.set_wired_limit(wired_limit)
