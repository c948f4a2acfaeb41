"""The threads that read experts into slots. The model's drive has a few, and so has each mirror.

A mirror is a full or partial copy of the experts on another drive, which adds that drive's bandwidth.

A KeyboardInterrupt can be raised at any line of the thread that runs the model, so that thread takes no lock that it
could leave held. It uses only `SimpleQueue` and `with` on a plain lock, which are atomic.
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
from mlx_kimi.checkpoint.watch import FileWatch
from mlx_kimi.experts.gauge import Gauge
from mlx_kimi.experts.pool import SlotPool
from mlx_kimi.experts.store import ExpertStore, slot_bytes

THREADS = 4  # the number of reader threads for each drive
_OPEN_FILE_LIMIT = 4096
_POLL_SECONDS = 0.5  # how often to check whether a mirror has stalled, while waiting for a read


@dataclass(eq=False)
class Read:
    """A request to read one expert into a slot, and its outcome. A skipped read has neither offsets nor an error."""

    layer: int
    expert: int
    slot: int
    destination: np.ndarray | None  # the slot's bytes, until the read has finished
    wanted: bool = True  # Clearing this skips the read, unless a thread has already begun it.
    offsets: list[int] | None = None  # on success, the offset in the slot of each part of the expert
    size: int = 0  # on success, the expert's size in bytes
    error: BaseException | None = None


class DriveStats(NamedTuple):
    """How much has been read from the model's folder or from one mirror, and how fast."""

    folder: str
    bytes_read: int
    bytes_per_second: float  # the drive's recent speed while it was busy
    dropped: str | None  # the reason why this mirror is no longer used, or None while it is


class Drive:
    """The reader threads of one folder. They begin reads in the order in which those were submitted."""

    fault: str | None = None  # the reason why a mirror was dropped. The model's drive never is.

    def __init__(self, folder: Path, store: ExpertStore) -> None:
        self.folder = folder
        self.store = store
        self.gauge = Gauge()
        self.pending: dict[Read, SimpleQueue[Read]] = {}  # each unfinished read, and the queue that it will be put in
        self._queue: SimpleQueue[Read | None] = SimpleQueue()  # None stops a thread.
        self._write_locks = [threading.Lock() for _ in range(THREADS)]  # held while a thread may write to a slot
        self._threads = [
            threading.Thread(target=self._serve, args=(index,), name="mlx_kimi reader", daemon=True)
            for index in range(THREADS)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def holds(self, read: Read) -> bool:
        """Whether this drive has the expert that `read` asks for."""
        return True

    def submit(self, read: Read, finished: SimpleQueue[Read]) -> None:
        """Queues a read. It is put in `finished` once it has succeeded, failed or been skipped."""
        self.pending[read] = finished
        self._queue.put(read)

    def cancel(self) -> list[Read]:
        """Cancels and returns the pending reads. When this returns, none is writing to its slot, and none will."""
        cancelled, self.pending = self.pending, {}
        for lock in self._write_locks:
            with lock:  # Taking the lock waits for a write that is in progress.
                pass
        for read in cancelled:
            read.destination = None  # An idle thread still refers to its last read, which must not keep memory alive.
        return list(cancelled)

    def close(self) -> None:
        """Stops the threads and closes the files."""
        self.pending = {}
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            # The garbage collector may call this method from any thread, including one of these.
            if thread.is_alive() and thread is not threading.current_thread():
                # A thread may be stuck for good. That is safe to leave, since its view keeps its slot's memory alive.
                thread.join(_POLL_SECONDS)
        self.store.close()

    def _serve(self, thread_index: int) -> None:
        while read := self._queue.get():
            self._fill(read, thread_index)

    def _fill(self, read: Read, thread_index: int) -> None:
        """Carries out a read and reports its outcome, unless it has been cancelled."""
        with self._write_locks[thread_index]:
            pending = self.pending  # `cancel` may replace the attribute at any moment.
            if read in pending:
                try:
                    if read.wanted and read.destination is not None:
                        read.offsets, read.size = self._timed_read(read, read.destination)
                except BaseException as error:  # The model's thread raises it. Dying here would leave that one waiting.
                    read.error = error
                read.destination = None
                pending.pop(read).put(read)

    def _timed_read(self, read: Read, buffer: np.ndarray) -> tuple[list[int], int]:
        began = self.gauge.begin()
        size = 0
        try:
            offsets, size = self.store.read(read.layer, read.expert, buffer)
            return offsets, size
        finally:
            self.gauge.end(began, size)


class Mirror(Drive):
    """The reader threads of a mirror.

    Each thread reads into a private buffer and then copies to the slot, so that a read that never ends blocks no slot.
    """

    def __init__(self, folder: Path, banks: Mapping[int, MirrorBank]) -> None:
        self._banks = banks
        self._buffer_pool = SlotPool([max(map(slot_bytes, banks.values()))] * THREADS)
        self._buffers = [self._buffer_pool.view(index) for index in range(THREADS)]
        # A mirror that has checksums may be enlarged while it is in use.
        plain_copies = {path for bank in banks.values() if bank.checksums is None for path in bank.places.values()}
        watch = FileWatch(path for path in plain_copies if path.exists())
        super().__init__(folder, ExpertStore(banks, "direct", watch=watch))

    def holds(self, read: Read) -> bool:
        return self._banks[read.layer].holds(read.expert)

    def close(self) -> None:
        super().close()
        self._buffer_pool = SlotPool([])
        self._buffers = []

    def _fill(self, read: Read, thread_index: int) -> None:
        offsets, size = None, 0
        used = slot_bytes(self._banks[read.layer])
        try:
            if read.wanted and read in self.pending and not self.fault:
                offsets, size = self._timed_read(read, self._buffers[thread_index])
        except BaseException as error:  # The read counts as skipped, so the cache will submit it to another drive.
            self.fault = self.fault or str(error) or repr(error)
        with self._write_locks[thread_index]:
            pending = self.pending  # `cancel` may replace the attribute at any moment.
            if read in pending:
                if offsets is not None and read.destination is not None:
                    read.destination[:used] = self._buffers[thread_index][:used]
                    read.offsets, read.size = offsets, size
                read.destination = None
                pending.pop(read).put(read)


def _raise_open_file_limit() -> None:
    """Lets the process open more files. Each drive keeps one open for each layer, and macOS's default limit is 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILE_LIMIT:  # A negative limit means that there is none.
        limit = _OPEN_FILE_LIMIT if hard < 0 else min(_OPEN_FILE_LIMIT, hard)
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))


def _close_all(drives: Sequence[Drive]) -> None:
    for drive in drives:
        drive.close()


class Readers:
    """Spreads reads over the model's drive and its mirrors, and drops a mirror that fails, stalls or slows down."""

    def __init__(self, folder: Path, store: ExpertStore, mirrors: Mapping[Path, Mapping[int, MirrorBank]]) -> None:
        self.store = store
        _raise_open_file_limit()
        self._drives: list[Drive] = []
        # The finalizer is registered before any thread starts, so that an interrupt here cannot leak a thread.
        self.close = weakref.finalize(self, _close_all, self._drives)
        self._drives += [Drive(folder, store), *(Mirror(path, banks) for path, banks in mirrors.items())]
        self._active = list(self._drives)  # the model's drive first, and then the mirrors that have not been dropped
        for drive in self._drives:
            drive.start()
        self._finished: SimpleQueue[Read] = SimpleQueue()

    def __len__(self) -> int:
        """The number of drives in use."""
        return len(self._active)

    def submit(self, reads: Sequence[Read]) -> None:
        """Gives each read to the drive that would finish it first, so that the drives all finish at about one time.

        The reads that the fewest drives can serve are assigned first.
        """
        candidates = {read: [drive for drive in self._active if drive.holds(read)] for read in reads}
        for read in sorted(reads, key=lambda read: len(candidates[read])):
            drive = min(candidates[read], key=lambda drive: drive.gauge.seconds_for(len(drive.pending) + 1))
            drive.submit(read, self._finished)

    def finished(self, wait: bool) -> list[Read]:
        """Returns the reads that have succeeded, failed or been skipped. With `wait`, blocks until there is one."""
        reads = self._drop_faulty_mirrors()
        while wait and not reads:
            try:
                reads = [self._finished.get(timeout=_POLL_SECONDS)]
            except Empty:
                reads = self._drop_faulty_mirrors(_POLL_SECONDS)
        with suppress(Empty):
            while True:
                reads.append(self._finished.get_nowait())
        return reads + self._drop_faulty_mirrors()

    def abandon(self) -> None:
        """Forgets every read, finished or not. When this returns, none is writing to its slot, and none will."""
        self._finished = SimpleQueue()
        for drive in self._drives:
            drive.cancel()

    def stats(self) -> list[DriveStats]:
        """Returns the statistics of the model's drive, followed by each mirror's."""
        return [
            DriveStats(str(drive.folder), drive.gauge.bytes_read, drive.gauge.speed, drive.fault)
            for drive in self._drives
        ]

    def _drop_faulty_mirrors(self, waited: float = 0.0) -> list[Read]:
        """Stops using each faulty mirror, with a warning. Returns those mirrors' pending reads, as skipped."""
        skipped = []
        for mirror in self._active[1:]:
            if fault := mirror.fault or mirror.gauge.detect_fault(waited):
                mirror.fault = fault
                self._active.remove(mirror)
                skipped += mirror.cancel()
                mirror.store.close()  # so that the user can eject its drive
                warnings.warn(f"The mirror {mirror.folder} is no longer used. {fault}", stacklevel=2)
        return skipped
