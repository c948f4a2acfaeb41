"""The expert cache, which reads the experts that a layer lacks and hands all of them over as they become ready.

Within `one_pass`, each layer calls `request` with its routes, multiplies the experts that `batches` yields, and gives
each lazy result to `pin_until_evaluated`. A slot is pinned, and so cannot be evicted, while it is being filled and
until the last computation that reads it has been evaluated.
"""

import math
import time
from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_kimi.checkpoint.ranges import Share
from mlx_kimi.experts.lossy import Chooser
from mlx_kimi.experts.policy import Key, Policy
from mlx_kimi.experts.pool import SlotPool
from mlx_kimi.experts.prefetch import MAX_SWEEP_EVICTION, MIN_SWEEP_SHARE, Prefetcher
from mlx_kimi.experts.readers import THREADS, Read, Readers
from mlx_kimi.experts.remote import RemoteExperts
from mlx_kimi.experts.stats import Stats
from mlx_kimi.experts.store import slot_bytes

# The reads in flight at once during a prompt. Each evicts an expert, so a small number keeps a prompt from flushing the
# cache. More are allowed with several drives, and when decoding one token.
READ_AHEAD = 8

Observer = Callable[[int, np.ndarray], None]  # a callback that is given each layer's index and routes


class CachedExpert(NamedTuple):
    """An expert that has been read into a slot."""

    layer: int
    expert: int
    segment: int  # the index of the pool's segment that holds it
    offsets: Sequence[Sequence[int]]  # for gate, up and down: the byte offsets of its parts in that segment


class ExpertCache:
    """The cache of all layers' routed experts. It ties together the slot pool, the eviction policy and the readers.

    It serves only the experts in `share`. If those are not all of them, the loader sets `helpers` for the rest.
    """

    def __init__(self, readers: Readers, slot_sizes: Sequence[int], share: Share) -> None:
        self.readers = readers
        self.store = readers.store
        banks = self.store.banks
        self.stats = Stats()
        self.seconds_waited = 0.0  # the time spent blocked on reads
        self.helpers: RemoteExperts | None = None
        self.uses = {layer: np.zeros(bank.count, np.int64) for layer, bank in banks.items()}  # tokens, by expert
        self.observers: list[Observer] = []
        self.chooser: Chooser | None = None  # set during a pass with lossy routing
        self._is_repeatable = False
        self.pool = SlotPool(slot_sizes)
        self._expert_sizes = {layer: slot_bytes(bank) for layer, bank in banks.items()}
        self.policy = Policy(slot_sizes, self._expert_sizes, max(bank.count for bank in banks.values()))
        self.local_experts = {layer: share.experts(bank.count) for layer, bank in banks.items()}
        self._prefetcher = Prefetcher(self.local_experts)
        self._layers_since_read = 0  # the latest layers, in a row, that found all their experts cached
        # Each filled slot's expert. All other state is rebuilt from this after an interrupt, so an entry is removed
        # before its slot is written to, and added only after a successful read.
        self._contents: dict[int, CachedExpert] = {}
        self._bytes_to_warm = 0  # the memory that `resize` has given back since the last `warm`
        self._reset()

    def _reset(self) -> None:
        """Abandons all reads, waits for the GPU, and rebuilds the bookkeeping from `_contents`, with nothing pinned."""
        self.readers.abandon()
        mx.synchronize()
        self.policy.restore(len(self.pool), [(slot, cached[:2]) for slot, cached in self._contents.items()])
        self._in_flight: dict[Key, Read] = {}  # all submitted reads, including prefetches
        self._prefetched: set[Key] = set()  # the next layer's experts whose reads have been started
        self._to_prefetch: list[Key] = []  # the next layer's experts whose reads have not
        # Each expert of the current layer moves down through these four stages.
        self._to_read: list[Key] = []  # missing, with no read started; in order
        self._awaited: set[Key] = set()  # being read
        self._ready: list[int] = []  # the slots that are filled, but not yet yielded by `batches`
        self._in_use: list[int] = []  # the slots that have been yielded, and that `_pending_output` will read
        self._pending_output: mx.array | None = None
        self._max_in_flight = READ_AHEAD
        self._share_needed = 0.0  # of the current layer's experts
        self._needs_reset = False

    @property
    def wants_prefetch(self) -> bool:
        """Whether prefetching is likely to help, which it is not once a whole pass has needed no read."""
        return self._layers_since_read < len(self.local_experts) and not self._is_repeatable

    @contextmanager
    def one_pass(self, chooser: Chooser | None = None, is_repeatable: bool = False) -> Iterator[None]:
        """Wraps a forward pass, so that the cache is consistent for the next one however and wherever this one ends.

        What a repeatable pass leaves in the cache does not depend on when reads finish. It prefetches nothing, and
        each layer takes all its slots at once.
        """
        self.chooser = chooser
        self._is_repeatable = is_repeatable
        if self._needs_reset:
            self._reset()
        self._needs_reset = True
        try:
            yield
            self._release()
        except Exception:  # Not KeyboardInterrupt, which must not wait for stalled reads. The next pass resets instead.
            self._reset()
            raise
        self._needs_reset = False

    def must_read(self, layer: int, expert: int) -> bool:
        """Whether an expert of the layer that is being requested costs this machine a read, which may be a prefetch."""
        key = layer, expert
        is_reused = key in self.policy.slot_of and key not in self._in_flight and key not in self._prefetched
        return expert in self.local_experts[layer] and not is_reused

    def request(self, layer: int, routes: np.ndarray, predicted: Sequence[int] = ()) -> None:
        """Pins the cached experts among a layer's `routes` [tokens, top_k], and starts reading the missing ones.

        `predicted` is the next layer's likely experts, best first. Some of them may be prefetched afterwards.
        """
        self._release()
        self._collect(wait=False)
        for observer in self.observers:
            observer(layer, routes)
        np.add.at(self.uses[layer], routes.ravel(), 1)
        self.policy.observe(layer, routes)
        self._max_in_flight = max(READ_AHEAD, THREADS * len(self.readers))
        if len(routes) == 1 or self._is_repeatable:  # A single token's experts can all be read at once.
            self._max_in_flight = max(self._max_in_flight, routes.size)
        local_experts = self.local_experts[layer]
        needed = [(layer, expert) for expert in sorted(set(routes.ravel().tolist())) if expert in local_experts]
        self._prefetcher.score(needed)
        self._share_needed = len(needed) / len(local_experts)
        num_reused = 0
        for key in needed:
            slot = self.policy.slot_of.get(key)
            if slot is None:
                self._to_read.append(key)
                self.stats.missed += 1
            elif key in self._in_flight:
                self._awaited.add(key)
                self.stats.prefetched += 1
            else:
                self._ready.append(slot)
                if key in self._prefetched:
                    self.stats.prefetched += 1
                else:
                    num_reused += 1
        self.policy.pinned.update(self._ready)
        self.stats.reused += num_reused
        self._layers_since_read = self._layers_since_read + 1 if num_reused == len(needed) else 0
        for key, read in self._in_flight.items():
            read.wanted = key in self._awaited  # This cancels the wrong prefetches that no reader has begun.
        self._prefetched = set()
        self._to_prefetch = self._prefetcher.select(layer, predicted, self.policy.slot_of)
        self._read_more()

    def batches(self, stop: float = math.inf) -> Iterator[list[CachedExpert]]:
        """Yields the requested experts as they become ready. With `stop`, only those numbered below it.

        The caller must call `pin_until_evaluated` after each batch.
        """
        while self._has_experts_below(stop):
            if self._in_flight:
                self._collect(wait=False)
            self._read_more()
            while not (slots := self._ready_below(stop)):
                if self._in_flight:
                    self._collect(wait=True)
                else:
                    self._evict_last_ready()
                self._read_more()
            if self._to_read:  # Keep the batch short, so that the drive is soon given more reads.
                slots = slots[: self._max_in_flight]
            self._ready = sorted(set(self._ready).difference(slots))
            self._in_use += slots
            yield [self._contents[slot] for slot in slots]

    def pin_until_evaluated(self, output: mx.array) -> None:
        """Keeps all the batches yielded so far pinned until `output`, which must depend on them all, is evaluated."""
        self._pending_output = output

    def commit(self, slots: int) -> None:
        """Makes the system supply the memory of the first `slots` slots now. Call it between forward passes."""
        self._reset()
        self.pool.commit(slots)

    def read_ahead(self, layer: int) -> None:
        """Starts reading the experts of the layer after `layer`, in order, to keep the drive busy during attention.

        It does so only if `layer` needed most of its experts, since the next layer will need about as many.
        """
        next_layer = self._prefetcher.next_layer.get(layer)
        if next_layer is None or self._share_needed < MIN_SWEEP_SHARE:
            return
        self._release()
        keys = [(next_layer, expert) for expert in self.local_experts[next_layer]]
        cached = {self.policy.slot_of[key] for key in keys if key in self.policy.slot_of} - self.policy.pinned
        missing = [key for key in keys if key not in self.policy.slot_of]
        num_empty = self.policy.count_empty(next_layer)
        self.policy.pinned |= cached  # so that these reads do not evict them
        self._prefetched = set(self._start_reads(missing[: max(num_empty, int(MAX_SWEEP_EVICTION * len(self.pool)))]))
        self.policy.pinned -= cached

    def resize(self, num_slots: int) -> None:
        """Frees memory or takes it back, so that the cache has this many slots. Call it between forward passes."""
        if num_slots == len(self.pool):
            return
        self._needs_reset = True
        self._reset()  # so that nothing still reads or writes the memory that is freed
        self._needs_reset = True
        num_kept = self.pool.slots_kept_by(num_slots)
        self._contents = {slot: entry for slot, entry in self._contents.items() if slot < num_kept}
        self._bytes_to_warm += sum(self.pool.slot_sizes[len(self.pool) : num_slots])
        self.pool.resize(num_slots)
        self._reset()

    def warm(self) -> None:
        """Fills the memory that `resize` took back with the experts that were used most, and waits for those reads."""
        if not self._bytes_to_warm:
            return
        room, self._bytes_to_warm = self._bytes_to_warm, 0
        for layer, expert in self.policy.likeliest_missing():
            if expert in self.local_experts[layer] and self.policy.count_empty(layer):
                room -= self._expert_sizes[layer]
                if room < 0:
                    break
                self._start_reads([(layer, expert)])
        while self._in_flight:
            self._collect(wait=True)

    def settle(self) -> None:
        """Makes the cache hold exactly the likeliest experts, and waits for the reads. Call it within `one_pass`.

        What a prompt leaves behind depends on the order in which its reads finished. After this, it does not.
        """
        self._reset()
        self._needs_reset = True
        self._bytes_to_warm = 0
        placement = self.policy.ideal_placement(self.uses)
        self._contents = {slot: held for slot, held in self._contents.items() if placement.get(held[:2]) == slot}
        self.policy.restore(len(self.pool), [(slot, key) for key, slot in placement.items()])
        missing = {key: slot for key, slot in placement.items() if slot not in self._contents}
        self._in_flight = {key: Read(*key, slot, self.pool.view(slot)) for key, slot in missing.items()}
        self.readers.submit(list(self._in_flight.values()))
        while self._in_flight:
            self._collect(wait=True)

    def close(self) -> None:
        """Stops the reader threads and any other machines, and frees the pool."""
        self.readers.close()
        if self.helpers:
            self.helpers.close()
        mx.synchronize()
        self._pending_output = None
        self.pool = SlotPool([])

    def _has_experts_below(self, stop: float) -> bool:
        """Whether any requested expert that is numbered below `stop` is still to be yielded."""
        if any(self._contents[slot].expert < stop for slot in self._ready):
            return True
        return any(expert < stop for _, expert in (*self._awaited, *self._to_read[:1]))

    def _ready_below(self, stop: float) -> list[int]:
        """Returns the ready slots whose experts are numbered below `stop`."""
        return [slot for slot in self._ready if self._contents[slot].expert < stop]

    def _evict_last_ready(self) -> None:
        """Gives up the ready experts that are needed last, when they hold every slot and earlier ones must be read."""
        self._ready.sort(key=self._contents.__getitem__)
        for slot in self._ready[-self._max_in_flight :]:
            self._ready.remove(slot)
            insort(self._to_read, self._contents.pop(slot)[:2])
            self.policy.clear(slot)

    def _locate(self, read: Read, offsets: Sequence[int]) -> CachedExpert:
        """Returns where an expert lies that has just been read. `offsets` are those of its parts within its slot."""
        segment, start = self.pool.locate(read.slot)
        by_matrix = self.store.banks[read.layer].layout.by_matrix(tuple(start + offset for offset in offsets))
        return CachedExpert(read.layer, read.expert, segment, by_matrix)

    def _release(self) -> None:
        """Waits for the computation that reads the slots in use, and unpins them."""
        if self._pending_output is not None:
            mx.eval(self._pending_output)
        self.policy.pinned.difference_update(self._in_use)
        self._in_use = []
        self._pending_output = None

    def _read_more(self) -> None:
        """Starts as many of the current layer's reads as may be in flight, and the prefetches once none is left."""
        if keys := self._to_read[: max(0, self._max_in_flight - len(self._awaited))]:
            if self._in_use and self._should_release_before(keys):
                self._release()
            started = self._start_reads(keys)
            self._awaited.update(started)
            del self._to_read[: len(started)]
        if self._to_prefetch and not self._to_read:
            self._prefetched = set(self._start_reads(self._to_prefetch))
            self._to_prefetch = []

    def _should_release_before(self, keys: list[Key]) -> bool:
        """Whether to wait for the GPU to finish with the slots in use, and unpin them, before reading `keys`.

        Reading into empty slots needs no wait. Nor does evicting, until `_max_in_flight` slots are in use: beyond that,
        one layer of a prompt would flush the cache.
        """
        layer = keys[0][0]
        if len(keys) <= self.policy.count_empty(layer):
            return False
        return len(self._in_use) >= self._max_in_flight or len(keys) > self.policy.count_unpinned(layer)

    def _start_reads(self, keys: list[Key]) -> list[Key]:
        """Submits reads for as many of `keys` as can be given a slot, and returns those keys."""
        slots = self.policy.claim(keys)
        started = keys[: len(slots)]
        for key, slot in zip(started, slots, strict=True):
            self._contents.pop(slot, None)
            self._in_flight[key] = Read(*key, slot, self.pool.view(slot))
        self.readers.submit([self._in_flight[key] for key in started])
        return started

    def _collect(self, wait: bool) -> None:
        """Records the reads that have finished, after waiting for one if `wait`. Raises a needed read's error."""
        began = time.perf_counter()
        reads = self.readers.finished(wait)
        if wait:
            self.seconds_waited += time.perf_counter() - began
        for read in reads:
            key = read.layer, read.expert
            awaited = key in self._awaited
            self._awaited.discard(key)
            del self._in_flight[key]
            if read.offsets is not None:
                self._contents[read.slot] = self._locate(read, read.offsets)
                self.stats.bytes_read += read.size
                if awaited:
                    self._ready.append(read.slot)
                else:
                    self.policy.pinned.discard(read.slot)
                continue
            # The read failed or was skipped. For a prefetch, that is no error until the expert is needed.
            self.policy.clear(read.slot)
            if awaited and read.error:
                self.store.close()
                raise read.error
            if awaited:
                insort(self._to_read, key)
