"""The expert cache: hands a layer its experts as they become ready, and reads those that it lacks."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kimi.checkpoint.ranges import Share
from mlx_kimi.experts.policy import Key, Policy
from mlx_kimi.experts.pool import SlotPool
from mlx_kimi.experts.prefetch import Prefetcher
from mlx_kimi.experts.readers import THREADS, Read, Readers
from mlx_kimi.experts.store import slot_bytes
from mlx_kimi.utils.html_table import table
from mlx_kimi.utils.units import format_size

READ_AHEAD = 8  # reads under way during a prompt. Each evicts an expert, so a prompt cannot flush the cache.


@dataclass
class Stats:
    """Since the load. An expert that a pass needs is counted once, as one of the first three."""

    reused: int = 0  # it was in the cache
    prefetched: int = 0  # it was read on a guess
    missed: int = 0  # it was read on demand
    bytes_read: int = 0  # wrong guesses included

    @property
    def hit_rate(self) -> float:
        return self.reused / max(1, self.reused + self.prefetched + self.missed)

    def __add__(self, other: "Stats") -> "Stats":
        return Stats(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def __sub__(self, earlier: "Stats") -> "Stats":
        return Stats(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))

    def _repr_html_(self) -> str:
        counts = [(name, f"{getattr(self, name):,}") for name in ("reused", "prefetched", "missed")]
        return table("Experts", [*counts, ("hit rate", f"{self.hit_rate:.0%}"), ("read", format_size(self.bytes_read))])


Observer = Callable[[int, np.ndarray], None]  # told of each layer's routes


class ExpertCache:
    def __init__(self, readers: Readers, slot_sizes: Sequence[int], share: Share) -> None:
        """It serves the experts of `share` alone. For the others, `helpers` is set."""
        store = self.store = readers.store
        self.readers, self.stats, self.seconds_waited = readers, Stats(), 0.0
        self.helpers: Any = None
        self._own = {layer: share.experts(bank.count) for layer, bank in store.banks.items()}
        self._expert_count = sum(map(len, self._own.values()))
        self.uses = {layer: np.zeros(bank.count, np.int64) for layer, bank in store.banks.items()}
        self.observers: list[Observer] = []
        self.pool = SlotPool(slot_sizes)
        needs = {layer: slot_bytes(bank) for layer, bank in store.banks.items()}
        self._policy = Policy(slot_sizes, needs, max(bank.count for bank in store.banks.values()))
        self._lookahead = Prefetcher(self._own)
        # The truth about the pool, from which all else is rebuilt after an interrupt: an entry is removed
        # before its slot is written to, and added only once the read has succeeded.
        self._contents: dict[int, tuple[Key, list[int]]] = {}
        self._recover()

    def _recover(self) -> None:
        self.readers.abandon()
        mx.synchronize()
        self._policy.restore(len(self.pool), [(slot, key) for slot, (key, _) in self._contents.items()])
        self._reading: dict[Key, Read] = {}
        self._guessed: set[Key] = set()
        self._unread_guesses: list[Key] = []
        # The layer in hand. Each of its experts moves down this list.
        self._unread: list[Key] = []
        self._awaited: set[Key] = set()
        self._ready: list[int] = []
        self._in_use: list[int] = []
        self._reader: mx.array | None = None
        self._window = READ_AHEAD
        self._unsound = False

    @property
    def wants_prefetch(self) -> bool:
        """Not once every expert is in the cache."""
        return len(self._contents) < self._expert_count

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """Whatever ends a pass, at whatever line, the cache is sound for the next."""
        if self._unsound:
            self._recover()
        self._unsound = True
        try:
            yield
            self._release()
        except Exception:  # an interrupt does not wait for reads, which may be stalled. The next pass does
            self._recover()
            raise
        self._unsound = False

    def request(self, layer: int, routes: np.ndarray, guess: Sequence[int] = ()) -> None:
        """Starts reading what a layer's routes [tokens, top_k] need, then some of a `guess` at the next's."""
        self._release()
        self._collect(wait=False)
        for observer in self.observers:
            observer(layer, routes)
        np.add.at(self.uses[layer], routes.ravel(), 1)
        self._policy.observe(layer, routes)
        self._window = max(READ_AHEAD, THREADS * len(self.readers), routes.shape[1] * (len(routes) == 1))
        needed = [(layer, expert) for expert in sorted(set(routes.ravel().tolist())) if expert in self._own[layer]]
        self._lookahead.score(needed)
        for key in needed:
            if key not in self._policy.slot_of:
                self._unread.append(key)
                self.stats.missed += 1
                continue
            if key in self._reading:
                self._awaited.add(key)
            else:
                self._ready.append(self._policy.slot_of[key])
                self._policy.pinned[self._ready[-1]] = True
            if key in self._guessed or key in self._reading:
                self.stats.prefetched += 1
            else:
                self.stats.reused += 1
        for key, read in self._reading.items():
            read.wanted = key in self._awaited
        self._guessed = set()
        self._unread_guesses = self._lookahead.worth_reading(layer, guess, self._policy.slot_of)
        self._read_more()

    def batches(self) -> Iterator[list[tuple[int, int, list[int]]]]:
        """The requested experts, as (expert, segment, offsets of its parts). See `read_by`."""
        while self._ready or self._awaited or self._unread:
            self._collect(wait=False)
            self._read_more()
            while not self._ready:
                self._collect(wait=True)
                self._read_more()
            count = self._window if self._unread else len(self._ready)  # so that the drive is soon given more
            slots = [self._ready.pop() for _ in range(min(len(self._ready), count))]
            self._in_use += slots
            yield [self._locate(slot) for slot in slots]

    def read_by(self, array: mx.array) -> None:
        """Names the array whose evaluation reads every batch given so far. They stay pinned till then."""
        self._reader = array

    def commit(self, slots: int) -> None:
        """Between passes: takes the memory of the first slots from the system."""
        self._recover()
        self.pool.commit(slots)

    def shrink(self, least: int) -> bool:
        """Between passes: gives a segment back for good, unless that would leave fewer than `least` slots."""
        kept = [*self.pool.sizes(), 0][1]
        if kept < least:
            return False
        self._unsound = True
        self.readers.abandon()
        self._contents = {slot: entry for slot, entry in self._contents.items() if slot < kept}
        self.pool.drop_segment()
        self._recover()
        return True

    def close(self) -> None:
        self.readers.close()
        if self.helpers:
            self.helpers.close()
        mx.synchronize()
        self._reader, self.pool = None, SlotPool([])

    def _locate(self, slot: int) -> tuple[int, int, list[int]]:
        ((_, expert), offsets), (segment, start) = self._contents[slot], self.pool.place(slot)
        return expert, segment, [start + offset for offset in offsets]

    def _release(self) -> None:
        if self._reader is not None:
            mx.eval(self._reader)
        self._policy.pinned[self._in_use] = False
        self._in_use, self._reader = [], None

    def _read_more(self) -> None:
        keys = self._unread[: max(0, self._window - len(self._awaited))]
        if keys and self._in_use and self._needs_slots(keys):
            self._release()
        started = self._start(keys)
        self._awaited.update(started)
        del self._unread[: len(started)]
        if self._unread_guesses and not self._unread:  # guesses queue behind all of the layer's own reads
            self._guessed = set(self._start(self._unread_guesses))
            self._unread_guesses = []

    def _needs_slots(self, keys: list[Key]) -> bool:
        """Whether to wait for the GPU, which frees the slots that it reads, before reading `keys`.

        Empty slots need no wait. Nor do evictions, until a window's worth is in use: beyond that a prompt's layer
        would flush the cache.
        """
        empty, unpinned = self._policy.count_available(keys[0][0])
        return len(keys) > empty and (len(keys) > unpinned or len(self._in_use) >= self._window)

    def _start(self, keys: list[Key]) -> list[Key]:
        slots = self._policy.claim(keys)
        for key, slot in zip(keys, slots, strict=False):
            self._contents.pop(slot, None)
            self._reading[key] = Read(*key, slot, self.pool.view(slot))
        self.readers.submit([self._reading[key] for key in keys[: len(slots)]])
        return keys[: len(slots)]

    def _collect(self, wait: bool) -> None:
        began = time.perf_counter()
        reads = self.readers.finished(wait)
        self.seconds_waited += time.perf_counter() - began if wait else 0.0
        for read in reads:
            key = read.layer, read.expert
            awaited = key in self._awaited
            self._awaited.discard(key)
            del self._reading[key]
            if read.offsets is not None:
                self._contents[read.slot] = key, read.offsets
                self.stats.bytes_read += read.size
                self._policy.pinned[read.slot] = awaited
                if awaited:
                    self._ready.append(read.slot)
                continue
            self._policy.forget(read.slot)  # a guess that fails is no error until it is needed
            if awaited and read.error:
                self.store.close()
                raise read.error
            if awaited:
                self._unread.append(key)
