"""Reading one expert from the model's files into a slot. Safe in any thread: nothing here touches MLX."""

import ctypes
import statistics
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from mlx_kimi.checkpoint import Bank, Extent, files
from mlx_kimi.errors import CheckpointError
from mlx_kimi.experts.methods import BLOCK, DirectFile, MappedFile, can_populate
from mlx_kimi.utils import memory
from mlx_kimi.utils.units import round_up

_TRIALS = 12  # reads by each method before "auto" settles on the faster


def slot_size(size: int, reads: int) -> int:
    """Room for an expert with each of its reads widened to whole blocks, in Apple's pages of 16 KiB."""
    return round_up(size + 2 * BLOCK * reads, 4 * BLOCK)


def slot_bytes(bank: Bank) -> int:
    return slot_size(*bank.max_bytes_and_reads())


def _cost() -> float:
    """A clock that counts processor time twice, since a copy takes a core from the kernels."""
    return time.perf_counter() + time.thread_time()


class ExpertStore:
    def __init__(self, banks: Mapping[int, Bank], io: str = "auto", verify: bool = False) -> None:
        self.banks = banks
        self.method = "direct" if io == "auto" and not can_populate() else io
        self._verify = verify
        self._files: dict[tuple[Path, str], DirectFile | MappedFile] = {}
        self._trials: dict[str, list[float]] = {"direct": [], "mmap": []}
        self._lock = threading.Lock()

    def read(self, layer: int, expert: int, slot: np.ndarray) -> tuple[list[int], int]:
        """Fills a block-aligned slot. Gives the offset in it of each part of the expert, and the expert's size."""
        bank, method, began = self.banks[layer], self._next_method(), _cost()
        record, starts, used = bank.record(expert), [], 0
        for extent in record.reads:
            skew = extent.offset % BLOCK
            blocks = slot[used : used + round_up(skew + extent.size, BLOCK)]
            self._fill(extent, blocks, method)
            if skew % 4:  # kernels load whole words, and some writers do not pad their headers
                ctypes.memmove(memory.address(blocks), memory.address(blocks) + skew, extent.size)
                skew = 0
            starts.append(used + skew)
            used += len(blocks)
        self._time_trial(method, _cost() - began)
        data = [slot[start : start + extent.size] for start, extent in zip(starts, record.reads, strict=True)]
        bank.check(expert, data, self._verify)
        return [starts[read] + offset for read, offset in record.places], sum(map(len, data))

    def close(self) -> None:
        """Files are opened when they are needed, so this also forgets those of a drive that went away."""
        self._files.clear()

    def _fill(self, extent: Extent, blocks: np.ndarray, method: str) -> None:
        if len(files.pieces(extent)) > 1:  # a few experts of a GGUF lie across two parts
            files.read(extent, blocks[extent.offset % BLOCK :])
            return
        key = extent.path, method
        if file := self._files.get(key):
            with suppress(OSError, CheckpointError):  # its drive may have gone and come back, so it is opened anew
                file.read(extent, blocks)
                return
        with files.reading(extent.path):
            file = self._files[key] = (MappedFile if method == "mmap" else DirectFile)(extent.path)
            file.read(extent, blocks)

    def _next_method(self) -> str:
        if self.method != "auto":
            return self.method
        return min(self._trials, key=lambda method: len(self._trials[method]))

    def _time_trial(self, method: str, seconds: float) -> None:
        with self._lock:
            if self.method == "auto":
                self._trials[method].append(seconds)
                if min(map(len, self._trials.values())) >= _TRIALS:
                    self.method = min(self._trials, key=lambda name: statistics.median(self._trials[name]))
