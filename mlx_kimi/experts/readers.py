"""The threads that fill slots, a few for each drive.

An interrupt can land anywhere in the thread that owns the model, so that thread takes no lock that it
could leave held: it uses only `SimpleQueue` and `with` on a plain lock, which are atomic.
"""

import resource
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np

from mlx_kimi.checkpoint.copies import MirrorBank
from mlx_kimi.experts.gauge import Gauge
from mlx_kimi.experts.pool import SlotPool
from mlx_kimi.experts.store import ExpertStore, slot_bytes

THREADS = 4
_OPEN_FILES = 4096
_LOOK = 0.5  # seconds between looks at whether a mirror has stalled


@dataclass(eq=False)
class Read:
    layer: int
    expert: int
    slot: int
    into: np.ndarray | None
    wanted: bool = True  # cleared to skip it, if no reader has begun it
    # The outcome. A read that was skipped has neither offsets nor an error.
    offsets: list[int] | None = None
    size: int = 0
    error: BaseException | None = None


class DriveStats(NamedTuple):
    folder: str
    bytes_read: int
    bytes_per_second: float  # lately, while it was busy
    dropped: str | None  # why a mirror is no longer read


class Drive:
    """Begins reads in the order of their submission."""

    fault: str | None = None

    def __init__(self, folder: Path, store: ExpertStore) -> None:
        self.folder, self.store, self.gauge = folder, store, Gauge()
        self.owed: dict[Read, SimpleQueue[Read]] = {}  # each read that it still has to hand back, and where to
        self._waiting: SimpleQueue[Read | None] = SimpleQueue()
        self._writing = [threading.Lock() for _ in range(THREADS)]  # held while a thread may write to a slot
        self._threads = [
            threading.Thread(target=self._serve, args=(number,), name="mlx_kimi reader", daemon=True)
            for number in range(THREADS)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def holds(self, read: Read) -> bool:
        return True

    def submit(self, read: Read, finished: SimpleQueue[Read]) -> None:
        self.owed[read] = finished
        self._waiting.put(read)

    def recall(self) -> list[Read]:
        """Takes back the reads that it owes. When this returns, none is writing to its slot, and none will."""
        owed, self.owed = self.owed, {}
        for lock in self._writing:
            with lock:
                pass
        return list(owed)

    def close(self) -> None:
        self.owed = {}
        for _ in self._threads:
            self._waiting.put(None)
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():  # the collector can run in any thread
                thread.join(_LOOK)  # it may be stuck for good. Its view keeps its slot's memory
        self.store.close()

    def _serve(self, number: int) -> None:
        while read := self._waiting.get():
            self._fill(read, number)

    def _fill(self, read: Read, number: int) -> None:
        with self._writing[number]:
            if read in (owed := self.owed):
                try:
                    if read.wanted and read.into is not None:
                        read.offsets, read.size = self._timed(read, read.into)
                except BaseException as error:  # the owner raises it; dying here would leave it waiting
                    read.error = error
                read.into = None
                owed.pop(read).put(read)

    def _timed(self, read: Read, into: np.ndarray) -> tuple[list[int], int]:
        began, size = self.gauge.begin(), 0
        try:
            offsets, size = self.store.read(read.layer, read.expert, into)
            return offsets, size
        finally:
            self.gauge.end(began, size)


class Mirror(Drive):
    """Reads into buffers of its own and then copies, so that a read that never ends holds no slot."""

    def __init__(self, folder: Path, banks: Mapping[int, MirrorBank]) -> None:
        self._banks, self._buffers = banks, SlotPool([max(map(slot_bytes, banks.values()))] * THREADS)
        self._views = [self._buffers.view(number) for number in range(THREADS)]
        super().__init__(folder, ExpertStore(banks, "direct"))

    def holds(self, read: Read) -> bool:
        return self._banks[read.layer].holds(read.expert)

    def close(self) -> None:
        super().close()
        self._buffers, self._views = SlotPool([]), []

    def _fill(self, read: Read, number: int) -> None:
        offsets, size, used = None, 0, slot_bytes(self._banks[read.layer])
        try:
            if read.wanted and read in self.owed and not self.fault:
                offsets, size = self._timed(read, self._views[number])
        except BaseException as error:  # the read counts as skipped, and goes to another drive
            self.fault = self.fault or str(error) or repr(error)
        with self._writing[number]:
            if read in (owed := self.owed):
                if offsets is not None and read.into is not None:
                    read.into[:used], read.offsets, read.size = self._views[number][:used], offsets, size
                read.into = None
                owed.pop(read).put(read)


def _allow_open_files() -> None:
    """Each drive keeps a file open for each layer, and macOS starts a process with a limit of 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES if hard < 0 else min(_OPEN_FILES, hard), hard))


def _close_all(drives: Sequence[Drive]) -> None:
    for drive in drives:
        drive.close()


class Readers:
    def __init__(self, folder: Path, store: ExpertStore, mirrors: Mapping[Path, Mapping[int, MirrorBank]]) -> None:
        self.store = store
        _allow_open_files()
        self._drives: list[Drive] = []
        self.close = weakref.finalize(self, _close_all, self._drives)  # before any thread starts
        self._drives += [Drive(folder, store), *(Mirror(*mirror) for mirror in mirrors.items())]
        self._in_use = list(self._drives)
        for drive in self._drives:
            drive.start()
        self._finished: SimpleQueue[Read] = SimpleQueue()

    def __len__(self) -> int:
        return len(self._in_use)

    def submit(self, reads: Sequence[Read]) -> None:
        """Each goes where it would end first, so that they all end together. Those with less choice go first."""
        choices = {read: [drive for drive in self._in_use if drive.holds(read)] for read in reads}
        for read in sorted(reads, key=lambda read: len(choices[read])):
            drive = min(choices[read], key=lambda drive: drive.gauge.seconds_for(len(drive.owed) + 1))
            drive.submit(read, self._finished)

    def finished(self, wait: bool) -> list[Read]:
        reads = self._drop_faulty()
        while wait and not reads:
            try:
                reads = [self._finished.get(timeout=_LOOK)]
            except Empty:
                reads = self._drop_faulty(_LOOK)
        with suppress(Empty):
            while True:
                reads.append(self._finished.get_nowait())
        return reads + self._drop_faulty()

    def abandon(self) -> None:
        """Forgets every read. When this returns, none is writing to its slot, and none will."""
        self._finished = SimpleQueue()
        for drive in self._drives:
            drive.recall()

    def stats(self) -> list[DriveStats]:
        return [DriveStats(str(d.folder), d.gauge.bytes_read, d.gauge.speed, d.fault) for d in self._drives]

    def _drop_faulty(self, waited: float = 0.0) -> list[Read]:
        """Gives the reads of the mirrors that it drops, as skipped."""
        skipped = []
        for mirror in self._in_use[1:]:
            if fault := mirror.fault or mirror.gauge.trouble(waited):
                mirror.fault = fault
                self._in_use.remove(mirror)
                skipped += mirror.recall()
                mirror.store.close()  # so that its drive can be ejected
                warnings.warn(f"The mirror {mirror.folder} is no longer used. {fault}", stacklevel=2)
        return skipped
