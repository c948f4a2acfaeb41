"""Raw access to the memory of MLX arrays, and measuring and limiting this process's memory use."""

import ctypes
import functools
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
# This lock is held during a distributed collective, so that MLX's buffer cache is left alone meanwhile. MLX changes
# that cache only once every stream is idle, and waits with the GIL held: for ever, if another rank has gone silent.
in_collective = threading.Lock()
_limits_lock = threading.RLock()  # guards MLX's memory limits, which apply to the whole process

_SMALL_ARRAY_BYTES = 1 << 19  # Below this size, copying from NumPy is faster than a trip through MLX's scheduler.
_ZEROS = np.zeros(_SMALL_ARRAY_BYTES, np.uint8)
_MADV_HUGEPAGE = 14


class _Unwritten(io.BytesIO):
    """A .npy stream that holds only a header. It reports the array's data as read, without writing any."""

    def readinto(self, buffer: Any) -> int:
        super().readinto(buffer)
        return len(buffer)


def from_numpy(values: np.ndarray) -> mx.array:
    """Copies a NumPy array into an MLX array.

    The copy goes through a memoryview, because `mx.array` can swallow a Ctrl-C when it is given a NumPy array.
    """
    return mx.array(values.data)  # type: ignore[arg-type, unused-ignore]


def allocate(shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
    """Returns an evaluated array with undefined contents, to be filled through `raw`.

    `mx.empty` writes zeros, which for a cache of many gigabytes takes seconds and commits every page. Loading from a
    stream that writes nothing is the only way to have MLX allocate without writing.
    """
    array = allocator(tuple(shape), dtype)()
    if array.dtype != dtype:
        array = array.view(dtype)
        mx.eval(array)
    return array


@functools.lru_cache(256)
def allocator(shape: tuple[int, ...], dtype: mx.Dtype = mx.float32) -> Callable[[], mx.array]:
    """Returns a function that allocates such arrays, as unsigned integers of the same size unless they are float32."""
    kind = "<f4" if dtype == mx.float32 else f"<u{dtype.size}"
    if math.prod(shape) * dtype.size < _SMALL_ARRAY_BYTES:
        zeros: Any = np.ndarray(shape, kind, _ZEROS).data
        return functools.partial(mx.array, zeros)
    return functools.partial(_allocate_unwritten, shape, kind)


def _allocate_unwritten(shape: tuple[int, ...], kind: str) -> mx.array:
    stream = _Unwritten()
    np.lib.format.write_array_header_1_0(stream, {"descr": kind, "fortran_order": False, "shape": shape})
    stream.seek(0)
    array: mx.array = mx.load(stream, format="npy")  # type: ignore[assignment]
    if sys.platform == "linux":  # Huge pages fill ten times as fast, and miss the TLB less.
        start = address(raw(array))
        libc.madvise(start - start % mmap.PAGESIZE, array.nbytes, _MADV_HUGEPAGE)
    return array


def view(array: mx.array) -> np.ndarray:
    """Evaluates an MLX array and returns a NumPy view of it, without a copy. bfloat16 appears as uint16.

    The view keeps the array's strides. NumPy has no bfloat16 type.
    """
    return np.asarray(array.view(mx.uint16) if array.dtype == mx.bfloat16 else array)


def raw(array: Any) -> np.ndarray:
    """Returns an array's bytes as a flat uint8 NumPy array.

    For a row-contiguous array the result shares its memory, and any thread may write to it. Otherwise it is a copy.
    """
    if not memoryview(array).c_contiguous:
        array = mx.contiguous(array)
    return np.frombuffer(array, np.uint8)


def from_bytes(data: np.ndarray, dtype: mx.Dtype, shape: Sequence[int]) -> mx.array:
    """Copies raw bytes into a new MLX array of the given dtype and shape."""
    return from_numpy(data.view(f"<u{dtype.size}").reshape(shape)).view(dtype)


def commit(data: np.ndarray) -> None:
    """Makes the system back `data` with physical memory, by touching each page. The contents stay the same.

    Do not call it while another thread writes to `data`.
    """
    data[:: mmap.PAGESIZE] |= 0


def address(array: np.ndarray | mx.array) -> int:
    """Returns the memory address of an array's first byte."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type, unused-ignore]
    except (TypeError, ValueError):  # The array is strided, read-only or empty. This way is five times as slow.
        return np.asarray(array).ctypes.data


def mac_resource_usage(pid: int) -> Sequence[int]:
    """Returns macOS's resource usage struct for a process, as 64-bit words."""
    usage = (ctypes.c_uint64 * 64)()  # struct rusage_info_v4, with room to spare
    libc.proc_pid_rusage(pid, 4, usage)
    return list(usage)


def held(pid: int | None = None) -> int:
    """Returns the bytes that a process uses now: resident size on Linux, physical footprint on macOS."""
    if sys.platform == "darwin":
        return mac_resource_usage(pid or os.getpid())[9]  # ri_phys_footprint
    return psutil.Process(pid).memory_info().rss


def peak() -> int:
    """Returns this process's peak memory use in bytes, measured as in `held`."""
    if sys.platform == "darwin":
        return mac_resource_usage(os.getpid())[30]  # ri_lifetime_max_phys_footprint
    with open("/proc/self/status", "rb") as status:  # noqa: PTH123
        # getrusage would be wrong here: its peak starts from the peak of the parent process.
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(b"VmHWM"))


def _unless_in_collective(action: Callable[[], Any], seconds: float) -> Any:
    """Runs `action` once no distributed collective is in progress, or skips it after waiting `seconds`."""
    deadline = time.monotonic() + seconds
    while in_collective.locked():
        if time.monotonic() >= deadline:
            return None
        time.sleep(0.001)
    with in_collective:
        return action()


def limit_buffer_cache(size: int) -> int | None:
    """Limits MLX's cache of freed buffers, and returns the previous limit, or None if a collective has blocked that."""
    return _unless_in_collective(lambda: mx.set_cache_limit(size), 10)


@contextmanager
def room_for_temporaries(size: int, buffer_cache_size: int) -> Iterator[None]:
    """Lets MLX's arrays and its cache of freed buffers together grow by `size` bytes within the block.

    MLX then reuses one layer's buffers in the next, where it would otherwise wire new ones. At the limit it lets the
    GPU catch up before it queues more work. Afterwards the buffer cache is limited to `buffer_cache_size` again.
    """
    with _limits_lock:
        usual_limit = mx.get_memory_limit()
        try:
            mx.set_memory_limit(mx.get_active_memory() + buffer_cache_size + size)
            limit_buffer_cache(size)
            yield
        finally:
            mx.set_memory_limit(usual_limit)
            limit_buffer_cache(buffer_cache_size)


def trim() -> None:
    """Returns the freed memory that MLX and malloc still hold to the operating system."""
    _unless_in_collective(mx.clear_cache, 0)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
