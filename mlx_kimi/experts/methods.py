"""The two ways to read from a file. Both fill the whole blocks that cover an extent.

A file closes when the last reference to it goes, so a read in progress never loses it.
"""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import sys
from pathlib import Path

import numpy as np

from mlx_kimi.checkpoint import Extent, files
from mlx_kimi.utils import memory
from mlx_kimi.utils.units import MiB

BLOCK = 4096  # uncached reads start and end on these, in the file and in memory
WINDOW = 2 * MiB  # of a mapping that one reader has in memory at a time
_MADV_POPULATE_READ = 22


def can_populate() -> bool:
    """Whether mapped pages can be read by a call that returns errors. Otherwise an error is a fatal signal."""
    return sys.platform == "linux" and memory.libc.madvise(None, 0, _MADV_POPULATE_READ) == 0


class DirectFile:
    """Reads past the system's file cache, where the filesystem allows it."""

    _descriptor = -1

    def __init__(self, path: Path) -> None:
        self._descriptor = files.open_file(path)
        self._bypass_cache(True)

    def __del__(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def read(self, extent: Extent, blocks: np.ndarray) -> None:
        skew = extent.offset % BLOCK
        widened = Extent(extent.path, extent.offset - skew, extent.size + skew)
        try:
            files.pread(self._descriptor, widened, blocks)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self._bypass_cache(False)  # the filesystem took the flag, but not the read
            files.pread(self._descriptor, widened, blocks)

    def _bypass_cache(self, on: bool) -> None:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_DIRECT if on else 0)


class MappedFile:
    """Copies from a mapping, and releases its pages at once so that they are no second copy against the budget."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size == 0:
                raise OSError("it is empty")
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._data = np.frombuffer(self._mapping, np.uint8)
        self._populate = can_populate()

    def read(self, extent: Extent, blocks: np.ndarray) -> None:
        first, end = extent.offset - extent.offset % BLOCK, extent.offset + extent.size
        if (size := min(len(self._data), self._mapping.size())) < end:
            raise files.too_short(extent.path, size, end)
        for window in range(first - first % WINDOW, end, WINDOW):
            start, stop = max(window, first), min(window + WINDOW, end)
            try:
                if self._populate and self._advise(start, stop, _MADV_POPULATE_READ):
                    code = ctypes.get_errno()
                    code = errno.EIO if code == errno.EFAULT else code  # what a failed page-in is called
                    raise OSError(code, os.strerror(code))
                blocks[start - first : stop - first] = self._data[start:stop]
            finally:  # the whole window, since the system maps a page's neighbours too
                self._advise(window, min(window + WINDOW, size), mmap.MADV_DONTNEED)

    def _advise(self, start: int, stop: int, advice: int) -> int:
        start -= start % mmap.PAGESIZE
        return memory.libc.madvise(memory.address(self._data) + start, stop - start, advice)
