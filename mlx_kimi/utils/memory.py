"""MLX arrays as raw memory, and what the system charges this process for it."""

import ctypes
import io
import math
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import numpy as np
import psutil

libc = ctypes.CDLL(None, use_errno=True)
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
# MLX changes its buffer cache only once every stream is idle, and waits for that with the GIL held. During a
# collective with a rank that has gone silent, that would be for ever.
in_collective = threading.Lock()
_limits = threading.RLock()  # MLX's limits are the whole process's

_SMALL = 1 << 19  # below this, copying from NumPy beats a trip through MLX's scheduler
_MADV_HUGEPAGE = 14


class _Unwritten(io.BytesIO):
    """A .npy stream that claims to have filled the array after its header."""

    def readinto(self, buffer: Any) -> int:
        super().readinto(buffer)
        return len(buffer)


def from_numpy(values: np.ndarray) -> mx.array:
    """A copy. `mx.array` of a NumPy array can swallow a Ctrl-C, which it does not of a memoryview."""
    return mx.array(values.data)  # type: ignore[arg-type, unused-ignore]


def allocate(shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
    """An evaluated array with undefined contents, to be filled through `raw`.

    `mx.empty` writes zeros, which for a cache of many gigabytes takes seconds and commits every
    page. Loading from a stream that writes nothing is the one way to have MLX only allocate.
    """
    kind, size = "<f4" if dtype == mx.float32 else f"<u{dtype.size}", math.prod(shape) * dtype.size
    if size < _SMALL:
        array = from_numpy(np.empty(shape, kind))
    else:
        stream = _Unwritten()
        np.lib.format.write_array_header_1_0(stream, {"descr": kind, "fortran_order": False, "shape": tuple(shape)})
        stream.seek(0)
        array = mx.load(stream, format="npy")  # type: ignore[assignment]
        if sys.platform == "linux":  # huge pages fill ten times as fast, and miss the TLB less
            start = address(raw(array))
            libc.madvise(start - start % mmap.PAGESIZE, size, _MADV_HUGEPAGE)
    if array.dtype != dtype:
        array = array.view(dtype)
        mx.eval(array)
    return array


def view(array: mx.array) -> np.ndarray:
    """The array's own memory, evaluated, with its strides. NumPy lacks bfloat16, so that comes as uint16."""
    return np.asarray(array.view(mx.uint16) if array.dtype == mx.bfloat16 else array)


def raw(array: Any) -> np.ndarray:
    """The bytes of an array. If it is row-contiguous they are its own memory, writable from any thread."""
    if not memoryview(array).c_contiguous:
        array = mx.contiguous(array)
    return np.frombuffer(array, np.uint8)


def from_bytes(data: np.ndarray, dtype: mx.Dtype, shape: Sequence[int]) -> mx.array:
    """A copy of some bytes, as an array."""
    return from_numpy(data.view(f"<u{dtype.size}").reshape(shape)).view(dtype)


def commit(data: np.ndarray) -> None:
    """Touches each page, and changes nothing. Not while another thread writes there."""
    data[:: mmap.PAGESIZE] |= 0


def address(array: np.ndarray) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))  # five times as fast, where it works
    except (TypeError, ValueError):
        return array.ctypes.data


def _mac_usage(pid: int) -> Sequence[int]:
    usage = (ctypes.c_uint64 * 64)()  # struct rusage_info_v4, with room to spare
    libc.proc_pid_rusage(pid, 4, usage)
    return list(usage)


def held(pid: int | None = None) -> int:
    """Bytes charged to a process now: resident size on Linux, physical footprint on macOS."""
    if sys.platform == "darwin":
        return _mac_usage(pid or os.getpid())[9]  # ri_phys_footprint
    return psutil.Process(pid).memory_info().rss


def peak() -> int:
    """The most that this process has held."""
    if sys.platform == "darwin":
        return _mac_usage(os.getpid())[30]  # ri_lifetime_max_phys_footprint
    with open("/proc/self/status", "rb") as status:  # noqa: PTH123
        # Not getrusage: its figure starts from that of the process that launched this one.
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(b"VmHWM"))


def _unless_in_collective(action: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while in_collective.locked():
        if time.monotonic() >= deadline:
            return
        time.sleep(0.001)
    with in_collective:
        action()


def limit_buffer_cache(size: int) -> None:
    _unless_in_collective(lambda: mx.set_cache_limit(size), 10)


@contextmanager
def room_for_temporaries(size: int, buffer_cache_size: int) -> Iterator[None]:
    """Within this, MLX's arrays and its freed buffers may together grow by `size`.

    MLX then reuses a layer's buffers in the next, where it would otherwise wire new ones. And at the limit it lets the
    GPU catch up before it queues more. Afterwards the freed buffers are held to `buffer_cache_size` again.
    """
    with _limits:
        usual_limit = mx.get_memory_limit()
        try:
            mx.set_memory_limit(mx.get_active_memory() + buffer_cache_size + size)
            limit_buffer_cache(size)
            yield
        finally:
            mx.set_memory_limit(usual_limit)
            limit_buffer_cache(buffer_cache_size)


def trim() -> None:
    """Hands freed memory back to the system."""
    _unless_in_collective(mx.clear_cache, 0)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
