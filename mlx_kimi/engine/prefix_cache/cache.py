"""`PrefixCache`: keeps the state of earlier sequences, so that a prompt computes only the tokens that are new."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Protocol

import mlx.core as mx

from mlx_kimi.engine.governor import MemoryGovernor
from mlx_kimi.engine.prefix_cache.entry import Entry, Span

MAX_ENTRIES = 24  # however much room there is, since a lookup compares them all
_ENTRIES_PER_SEQUENCE = 4  # more are allowed for each further sequence of a batch

# Given the entries in a file, without their layers and the shortest first, returns the lengths of those to read.
Selector = Callable[[list[Entry]], list[int]]


class Store(Protocol):
    """A place on disk for prefix cache entries: a `StateFile` or a `StateFolder`."""

    def read(self, key: list[int] | None, select: Selector) -> list[Entry]:
        """Finds the stored sequence that suits `key` best, and returns the entries of it that `select` chooses."""

    def write(self, entries: list[Entry]) -> None:
        """Stores entries that are all prefixes of the last one."""


class _Priority(IntEnum):
    """What an entry is worth. The lowest is evicted first."""

    EARLIER_TURN = 0  # of a running sequence, which has a later entry
    IDLE = 1  # of a sequence that is not running; the least recently used goes first
    LATEST = 2  # a running sequence's state before the pass, to go back to after an interrupt
    CHECKPOINT = 3  # at one of a running sequence's checkpoint positions
    NEEDED_NEXT = 4  # the first waiting request can continue from it


class PrefixCache:
    """Its memory is what the plan reserves for sequences and entries, less what the running sequences use so far."""

    def __init__(self, governor: MemoryGovernor, lock: threading.RLock) -> None:
        self._governor = governor
        self._lock = lock
        self.entries: list[Entry] = []  # the least recently used first

    def clear(self) -> None:
        self.entries = []

    def match_length(self, key: list[int]) -> int:
        """Returns how many tokens of a prompt `lookup` would find. It changes nothing."""
        return max((entry.length for entry in self.entries if entry.can_continue(key)), default=0)

    def prefixes_of(self, key: list[int]) -> list[Entry]:
        """Returns the entries that are prefixes of `key`, one for each length, shortest first."""
        by_length = {entry.length: entry for entry in self.entries if entry.is_prefix_of(key)}
        return [by_length[length] for length in sorted(by_length)]

    def lookup(self, sequence_id: int, key: list[int]) -> Entry | None:
        """Returns the longest entry that a new sequence can continue from, with layers that it may write to.

        Every entry that matches moves to the new sequence and shares its append-only layers. The old sequence's can
        then be freed, once its other entries are evicted.
        """
        matches = [entry for entry in self.entries if entry.can_continue(key)]
        if not matches:
            return None
        matches.sort(key=lambda entry: (entry.length, entry.logits is not None))
        longest = matches[-1]
        cache = [layer.prefix(longest.length) for layer in longest.layers]
        mx.eval([layer.state for layer in cache])
        for entry in matches:
            layers = [old if old.is_recurrent else new for old, new in zip(entry.layers, cache, strict=True)]
            self.entries.remove(entry)
            self.insert(replace(entry, sequence_id=sequence_id, key=key, layers=layers, is_temporary=False))
        return replace(self.entries[-1], layers=cache)

    def insert(self, new: Entry) -> None:
        """Adds an entry, in place of its sequence's temporary entry and of any that has the same length."""

        def is_replaced(entry: Entry) -> bool:
            return entry.sequence_id == new.sequence_id and (entry.is_temporary or entry.length == new.length)

        self.entries = [*(entry for entry in self.entries if not is_replaced(entry)), new]

    def evict(
        self, running: Sequence[Span] = (), reserved_bytes: int = 0, next_key: list[int] | None = None
    ) -> dict[int, list[int]]:
        """Drops entries until the rest fit beside the running sequences and `reserved_bytes`.

        The checkpoints inside the coming forward pass compete for the room too. Returns the positions of those that
        won, by sequence id. `next_key` is the cache key of the request that will start next.
        """
        spans = {span.sequence_id: span for span in running}
        planned = _planned_entries(running)
        candidates = self.entries + planned
        room = self._governor.plan.prefix_cache_room(*(span.end for span in running)) - reserved_bytes
        kept = self._first_that_fit(candidates, spans, room)
        if len(kept) < len(candidates):
            by_priority = sorted(candidates, key=lambda entry: _priority(entry, spans, next_key))
            kept = self._first_that_fit(by_priority[::-1], spans, room)
        self.entries = [entry for entry in self.entries if entry in kept]
        positions = defaultdict(list)
        for entry in planned:
            if entry in kept:
                positions[entry.sequence_id].append(entry.length)
        return positions

    def load(self, store: Store, key: list[int] | None = None, running: Sequence[Span] = ()) -> None:
        """Reads from a store the entries that a prompt can continue from, or with no key, all that there is room for.

        Nothing is read if memory already has as long a match.
        """

        def select(stored: list[Entry]) -> list[int]:
            sequence_id, stored_key = stored[0].sequence_id, stored[0].key
            lengths = [entry.length for entry in stored if key is None or entry.can_continue(key)]
            if not lengths or lengths[-1] <= self.match_length(stored_key if key is None else key):
                return []
            # The longest entry takes the place of a running sequence. The others compete as its checkpoints.
            span = Span(sequence_id, stored_key, 0, len(stored_key), lengths[:-1])
            return [*self.evict([*running, span])[sequence_id], lengths[-1]]

        with self._lock:
            for entry in store.read(key, select):
                self.insert(entry)

    def save(self, store: Store, key: list[int]) -> None:
        """Writes the entries that are prefixes of `key` to a store, if there are any."""
        with self._lock:
            if entries := self.prefixes_of(key):
                store.write(entries)

    def _first_that_fit(self, entries: list[Entry], running: dict[int, Span], room: int) -> set[Entry]:
        """Returns as many of the first entries as fit in `room` bytes. An idle sequence's KV cache counts once."""
        plan = self._governor.plan
        paid_for = set(running)
        kept = set()
        for entry in entries[: MAX_ENTRIES + _ENTRIES_PER_SEQUENCE * max(0, len(running) - 1)]:
            room -= plan.footprint.prefix_entry_bytes
            if entry.sequence_id not in paid_for:
                paid_for.add(entry.sequence_id)
                room -= plan.kv_bytes(len(entry.key))
            if room < 0:
                break
            kept.add(entry)
        return kept


def _planned_entries(running: Sequence[Span]) -> list[Entry]:
    """Returns an entry without layers for each checkpoint inside the pass. Sequences with one prefix get one entry."""
    planned: dict[tuple[int, ...], Entry] = {}
    for span in running:
        for position in sorted(span.checkpoints):
            if span.start < position < span.end:
                planned.setdefault(tuple(span.key[:position]), Entry(span.sequence_id, span.key, position, []))
    return list(planned.values())


def _priority(entry: Entry, running: dict[int, Span], next_key: list[int] | None) -> tuple[_Priority, int]:
    """Returns an entry's rank for eviction. Within a priority, a running sequence's shorter entries go first."""
    span = running.get(entry.sequence_id)
    will_be_replaced = span is not None and entry.is_temporary
    if next_key is not None and entry.can_continue(next_key) and not will_be_replaced:
        return _Priority.NEEDED_NEXT, entry.length
    if span is None:
        return _Priority.IDLE, 0
    if entry.length in span.checkpoints:
        return _Priority.CHECKPOINT, entry.length
    return _Priority.LATEST if entry.length == span.start else _Priority.EARLIER_TURN, entry.length
