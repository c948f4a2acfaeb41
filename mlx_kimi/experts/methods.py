"""The two ways to read an expert from a file: an uncached `pread`, or a copy from a memory mapping.

Both fill a buffer that stands for the whole blocks that cover an extent, so the extent's first byte lands at
`extent.offset % BLOCK`. A file is closed when the last reference to it goes, so it never closes under a read.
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

BLOCK = 4096  # An uncached read must start and end on a multiple of this, both in the file and in memory.
WINDOW = 2 * MiB  # the part of a mapping that one reader thread has in memory at a time
_MADV_POPULATE_READ = 22


def can_populate() -> bool:
    """Whether a mapping can be paged in by a call that returns errors. If not, a failed read kills the process."""
    return sys.platform == "linux" and memory.libc.madvise(None, 0, _MADV_POPULATE_READ) == 0


class DirectFile:
    """A file whose reads bypass the system's file cache, where the filesystem allows that."""

    _descriptor = -1

    def __init__(self, path: Path) -> None:
        self._descriptor = files.open_file(path)
        self._bypass_cache(True)

    def __del__(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def read(self, extent: Extent, blocks: np.ndarray) -> None:
        """Reads `extent` into `blocks`, starting from the block boundary before it."""
        misalignment = extent.offset % BLOCK
        aligned = Extent(extent.path, extent.offset - misalignment, extent.size + misalignment)
        try:
            files.pread(self._descriptor, aligned, blocks)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self._bypass_cache(False)  # The filesystem accepted O_DIRECT, but refuses to read with it.
            files.pread(self._descriptor, aligned, blocks)

    def _bypass_cache(self, enabled: bool) -> None:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_DIRECT if enabled else 0)


class MappedFile:
    """A file that is read by copying from a memory mapping.

    The mapped pages are released at once, so that they do not count against the memory budget as a second copy.
    """

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size == 0:
                raise OSError("it is empty")
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._data = np.frombuffer(self._mapping, np.uint8)
        self._populate = can_populate()

    def read(self, extent: Extent, blocks: np.ndarray) -> None:
        """Copies `extent` into `blocks`, starting from the block boundary before it."""
        first = extent.offset - extent.offset % BLOCK
        end = extent.offset + extent.size
        size = min(len(self._data), self._mapping.size())  # The file may have shrunk since it was mapped.
        if size < end:
            raise files.too_short(extent.path, size, end)
        for window in range(first - first % WINDOW, end, WINDOW):
            start, stop = max(window, first), min(window + WINDOW, end)
            try:
                if self._populate and self.advise(start, stop, _MADV_POPULATE_READ):
                    code = ctypes.get_errno()
                    if code == errno.EFAULT:  # This is how `madvise` reports that a page could not be read.
                        code = errno.EIO
                    raise OSError(code, os.strerror(code))
                blocks[start - first : stop - first] = self._data[start:stop]
            finally:  # Release the whole window, since the system maps a page's neighbours too.
                self.advise(window, min(window + WINDOW, size), mmap.MADV_DONTNEED)

    def advise(self, start: int, stop: int, advice: int) -> int:
        """Calls `madvise` on the bytes [start, stop) of the mapping. Returns 0, or -1 with `errno` set."""
        start -= start % mmap.PAGESIZE
        return memory.libc.madvise(memory.address(self._data) + start, stop - start, advice)
