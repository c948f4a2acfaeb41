"""Noticing that the system has started to page, which costs far more than a larger cache gains."""

import ctypes
import sys
import time

import psutil

from mlx_kimi.utils import macos, memory

INTERVAL = 5.0  # seconds between looks
GROWTH = 0.01  # of RAM: this much, paged out since the last look, is paging
# Of RAM, paged back in meanwhile. Wiring a model makes macOS compress idle programs, which is harmless until they wake.
MIN_PAGED_IN = 0.002


def paged_out() -> int:
    """Bytes in swap and, on macOS, in the compressor, where paging starts."""
    compressed = ctypes.c_uint64()
    if sys.platform == "darwin":
        size = ctypes.c_size_t(8)
        memory.libc.sysctlbyname(b"vm.compressor_bytes_used", ctypes.byref(compressed), ctypes.byref(size), None, 0)
    return psutil.swap_memory().used + compressed.value


class PagingWatch:
    def __init__(self, ram: int) -> None:
        self._ram = ram
        self.restart()

    def restart(self) -> None:
        """What happened until now was no fault of a running model."""
        self._time, self._level = time.monotonic(), paged_out()
        self._statistics = macos.vm_statistics()

    def paging(self) -> bool:
        if time.monotonic() - self._time < INTERVAL:
            return False
        level, before = self._level, self._statistics
        self.restart()
        now = self._statistics
        paged_in = not (before and now) or now.paged_in_bytes - before.paged_in_bytes > MIN_PAGED_IN * self._ram
        return paged_in and self._level - level > GROWTH * self._ram
