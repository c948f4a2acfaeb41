"""Reads one expert from the model's files into a slot. This is safe in any thread, since nothing here touches MLX."""

import ctypes
import statistics
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from mlx_kimi.checkpoint import Bank, Extent, files
from mlx_kimi.checkpoint.watch import FileWatch
from mlx_kimi.errors import CheckpointError
from mlx_kimi.experts.methods import BLOCK, DirectFile, MappedFile, can_populate
from mlx_kimi.utils import memory
from mlx_kimi.utils.units import round_up

_TRIAL_READS = 12  # With io="auto", each read method is timed on this many reads before the faster one is chosen.


def slot_size(size: int, reads: int) -> int:
    """Returns the bytes of a slot for an expert of `size` bytes that is stored in `reads` separate extents.

    There is room to extend each extent to whole blocks, and the total is a multiple of Apple's 16 KiB page.
    """
    return round_up(size + 2 * BLOCK * reads, 4 * BLOCK)


def slot_bytes(bank: Bank) -> int:
    """Returns the bytes of a slot that can hold any expert of one layer."""
    return slot_size(*bank.max_bytes_and_reads())


def _cost_clock() -> float:
    """Returns elapsed time plus this thread's CPU time, which counts twice since it takes a core from the kernels."""
    return time.perf_counter() + time.thread_time()


class ExpertStore:
    """The experts in a checkpoint's files. `banks` gives each layer's, and `verify` checks their stored checksums.

    `io` is the read method: "direct", "mmap", or "auto", which tries both where mapping is safe and keeps the faster.
    A read fails if `watch` sees that its file has changed.
    """

    def __init__(
        self, banks: Mapping[int, Bank], io: str = "auto", verify: bool = False, watch: FileWatch | None = None
    ) -> None:
        self.watch = watch or FileWatch(())
        self.banks = banks
        self.method = "direct" if io == "auto" and not can_populate() else io
        self._verify = verify
        self._files: dict[tuple[Path, str], DirectFile | MappedFile] = {}
        self._trial_costs: dict[str, list[float]] = {"direct": [], "mmap": []}
        self._lock = threading.Lock()

    def read(self, layer: int, expert: int, slot: np.ndarray) -> tuple[list[int], int]:
        """Reads an expert into a block-aligned slot. Returns the offset there of each of its parts, and its size."""
        bank = self.banks[layer]
        method = self._next_method()
        began = _cost_clock()
        record = bank.record(expert)
        starts = []  # where each extent begins in the slot
        used = 0
        for extent in record.reads:
            misalignment = extent.offset % BLOCK
            blocks = slot[used : used + round_up(misalignment + extent.size, BLOCK)]
            self._read_extent(extent, blocks, method)
            if misalignment % 4:  # The kernels load whole 32-bit words, and some writers do not pad their headers.
                ctypes.memmove(memory.address(blocks), memory.address(blocks) + misalignment, extent.size)
                misalignment = 0
            starts.append(used + misalignment)
            used += len(blocks)
        self._record_trial(method, _cost_clock() - began)
        data = [slot[start : start + extent.size] for start, extent in zip(starts, record.reads, strict=True)]
        bank.check(expert, data, self._verify)
        self.watch.require_unchanged({piece.path for extent in record.reads for piece in files.pieces(extent)})
        return [starts[read] + offset for read, offset in record.places], sum(map(len, data))

    def close(self) -> None:
        """Closes all files. A later read reopens what it needs, so this also recovers from an unplugged drive."""
        self._files.clear()

    def _read_extent(self, extent: Extent, blocks: np.ndarray, method: str) -> None:
        if len(files.pieces(extent)) > 1:  # A few experts of a split GGUF lie across two of its files.
            files.read(extent, blocks[extent.offset % BLOCK :])
            return
        key = extent.path, method
        if file := self._files.get(key):
            # If this fails, the file is opened again below, since its drive may have been unplugged and reconnected.
            with suppress(OSError, CheckpointError):
                file.read(extent, blocks)
                return
        with files.reading(extent.path):
            file = MappedFile(extent.path) if method == "mmap" else DirectFile(extent.path)
            self._files[key] = file
            file.read(extent, blocks)

    def _next_method(self) -> str:
        """Returns the read method to use. While "auto" is undecided, that is the one with fewer trials."""
        if self.method != "auto":
            return self.method
        return min(self._trial_costs, key=lambda method: len(self._trial_costs[method]))

    def _record_trial(self, method: str, cost: float) -> None:
        """Records a read's cost while "auto" is undecided, and decides once both methods have had enough trials."""
        with self._lock:
            if self.method == "auto":
                self._trial_costs[method].append(cost)
                if min(map(len, self._trial_costs.values())) >= _TRIAL_READS:
                    self.method = min(self._trial_costs, key=lambda name: statistics.median(self._trial_costs[name]))
