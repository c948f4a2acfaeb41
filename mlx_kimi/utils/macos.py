"""macOS support for a program that uses most of the Mac's memory: paging statistics, wired memory and GPU errors."""

import ctypes
import mmap
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from mlx_kimi.errors import GPUError
from mlx_kimi.utils import memory

_HOST_VM_INFO64 = 4
_COUNT, _TOTAL = ctypes.c_uint32, ctypes.c_uint64


class VmStatistics(ctypes.Structure):
    """The macOS kernel's `vm_statistics64` struct, up to the last field that we read. Sizes are in pages."""

    _fields_ = (
        ("free", _COUNT),
        ("active", _COUNT),
        ("inactive", _COUNT),
        ("wired", _COUNT),
        ("event_totals", _TOTAL * 9),
        ("purgeable", _COUNT),
        ("speculative", _COUNT),
        ("decompressions", _TOTAL),
        ("compressions", _TOTAL),
        ("swap_ins", _TOTAL),
        ("swap_outs", _TOTAL),
        ("compressor", _COUNT),
        ("throttled", _COUNT),
        ("external", _COUNT),
        ("internal", _COUNT),
        ("uncompressed", _TOTAL),
    )

    @property
    def available_bytes(self) -> int:
        """The memory that a program can take without causing paging.

        It includes the file cache, even the pages that macOS counts as "active", as it does after a download.
        """
        return (self.free - self.speculative + self.external + self.purgeable) * mmap.PAGESIZE

    @property
    def paged_in_bytes(self) -> int:
        """The bytes brought back from compressed memory and from swap since the Mac started."""
        return (self.decompressions + self.swap_ins) * mmap.PAGESIZE


def vm_statistics() -> VmStatistics | None:
    """Returns the Mac's virtual memory statistics, or None on another system or if the call fails."""
    if not hasattr(memory.libc, "host_statistics64"):
        return None
    statistics = VmStatistics()
    words = ctypes.c_uint32(ctypes.sizeof(VmStatistics) // 4)
    host = memory.libc.mach_host_self()
    failed = memory.libc.host_statistics64(host, _HOST_VM_INFO64, ctypes.byref(statistics), ctypes.byref(words))
    return None if failed else statistics


def wire_memory() -> int | None:
    """Tells MLX to wire its arrays (lock them in RAM), and returns the previous limit. Off a Mac, it returns None.

    macOS would otherwise page them out between tokens.
    """
    if sys.platform != "darwin":
        return None
    major_version = int(platform.mac_ver()[0].partition(".")[0] or 0)
    if 0 < major_version < 15:
        warnings.warn("MLX wires memory from macOS 15 on. Without that, a large model is very slow.", stacklevel=4)
    return mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))


def is_gpu_abort(error: Exception) -> bool:
    """Returns whether `error` is MLX's report that macOS aborted a GPU command buffer."""
    return "Command buffer execution failed" in str(error)


@contextmanager
def explaining_gpu_errors() -> Iterator[None]:
    """Turns MLX's report of an aborted GPU command buffer into a GPUError that says what to do."""
    try:
        yield
    except RuntimeError as error:
        if not is_gpu_abort(error):
            raise
        if "ImpactingInteractivity" in str(error).replace(" ", ""):
            advice = (
                "Its watchdog does that when the display has had to wait for the GPU. Put the display to sleep "
                "(`pmset displaysleepnow`), or close programs that draw a lot, and try again."
            )
        elif "OutOfMemory" in str(error):
            advice = "The GPU ran out of memory. Close other programs, or give a smaller budget."
        else:
            advice = "Try again. If it recurs, use the backend ops, and report it with the output of `mlx_kimi doctor`."
        raise GPUError(f"macOS stopped the model's work on the GPU ({str(error).strip()}). {advice}") from error
