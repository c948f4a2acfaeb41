"""Detects that the system has started to page memory out, which costs far more than a larger expert cache gains."""

import ctypes
import sys
import time

import psutil

from mlx_kimi.utils import macos, memory

INTERVAL = 5.0  # the fewest seconds between two checks
MIN_PAGED_OUT = 0.01  # It counts as paging if more than this share of RAM was paged out since the last check.
# On macOS, more than this share of RAM must also have been paged back in. Wiring a model's memory makes macOS compress
# idle programs, which is harmless until they wake.
MIN_PAGED_IN = 0.002


def paged_out() -> int:
    """Returns the bytes that are in swap, plus those in macOS's memory compressor, which is where its paging starts."""
    compressed = ctypes.c_uint64()
    if sys.platform == "darwin":
        size = ctypes.c_size_t(8)
        memory.libc.sysctlbyname(b"vm.compressor_bytes_used", ctypes.byref(compressed), ctypes.byref(size), None, 0)
    return psutil.swap_memory().used + compressed.value


class PagingWatch:
    """Compares the amount of paged-out memory from one check to the next, on a machine with `ram` bytes."""

    def __init__(self, ram: int) -> None:
        self._ram = ram
        self.restart()

    def restart(self) -> None:
        """Takes a new baseline, so that whatever was paged out until now is not blamed on the running model."""
        self._time = time.monotonic()
        self._paged_out = paged_out()
        self._statistics = macos.vm_statistics()

    def paging(self) -> bool:
        """Returns whether the system has paged since the last check. It is False until INTERVAL seconds have passed."""
        if time.monotonic() - self._time < INTERVAL:
            return False
        paged_out_before = self._paged_out
        before = self._statistics
        self.restart()
        now = self._statistics
        if before and now and now.paged_in_bytes - before.paged_in_bytes <= MIN_PAGED_IN * self._ram:
            return False
        return self._paged_out - paged_out_before > MIN_PAGED_OUT * self._ram
