"""`PrefixCache`: keeps the state of earlier sequences, so that a prompt computes only the tokens that are new."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Protocol

import mlx.core as mx

from mlx_kimi.engine.governor import MemoryGovernor
from mlx_kimi.engine.prefix_cache.checkpoints import FIRST_SPARE_RANK, LATEST_RANK, UNRANKED, Match, Ranks
from mlx_kimi.engine.prefix_cache.entry import Entry, Span
from mlx_kimi.memplan.sizes import MAX_KEPT_ENTRIES
from mlx_kimi.text.prompt import common_prefix_length

_ENTRIES_PER_SEQUENCE = 4  # more are allowed for each further sequence of a batch
_IDLE_WEIGHT = 4  # the most recent idle sequence's best entry is worth as much as a running sequence's fourth

# Given the entries in a file, without their layers and the shortest first, returns the lengths of those to read.
Selector = Callable[[list[Entry]], list[int]]


class Store(Protocol):
    """A place on disk for prefix cache entries: a `StateFile`, a `PromptCacheFile` or a `StateFolder`."""

    def cache_keys(self) -> list[list[int]]:
        """Returns the cache key of each stored sequence."""

    def read(self, key: list[int] | None, select: Selector) -> list[Entry]:
        """Finds the stored sequence that suits `key` best, and returns the entries of it that `select` chooses."""

    def write(self, entries: list[Entry], next_turn: int | None) -> None:
        """Stores entries that are all prefixes of the last one. `next_turn` is their prompt's, if that is known."""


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
        return max((entry.match_length(key) for entry in self.entries), default=0)

    def match(self, key: list[int], stored_fork: int) -> Match:
        """Compares a prompt with the cached sequences. `stored_fork` is the most that it shares with one on disk."""
        matches = self._matches(key)
        keys = {entry.sequence_id: entry.key for entry in self.entries}.values()
        fork = max([stored_fork, *(common_prefix_length(key, other) for other in keys)])
        return Match([entry.length for entry in matches], fork, bool(matches) and matches[-1].logits is not None)

    def prefixes_of(self, key: list[int]) -> list[Entry]:
        """Returns the entries that are prefixes of `key`, one for each length, shortest first."""
        by_length = {entry.length: entry for entry in self.entries if entry.is_prefix_of(key)}
        return [by_length[length] for length in sorted(by_length)]

    def lookup(self, sequence_id: int, key: list[int], ranks: Ranks) -> Entry | None:
        """Returns the longest entry that a new sequence can continue from, with layers that it may write to.

        Every entry that matches moves to the new sequence, takes its rank there, and shares its append-only layers.
        The old sequence's can then be freed, once its other entries are evicted.
        """
        matches = self._matches(key)
        if not matches:
            return None
        longest = matches[-1]
        cache = [layer.prefix(longest.length) for layer in longest.layers]
        mx.eval([layer.state for layer in cache])
        self.entries = [entry for entry in self.entries if entry not in matches]
        for entry in matches:
            layers = [old if old.is_recurrent else new for old, new in zip(entry.layers, cache, strict=True)]
            rank = ranks.get(entry.length, UNRANKED)
            self.insert(replace(entry, sequence_id=sequence_id, key=key, layers=layers, is_temporary=False, rank=rank))
        return replace(self.entries[-1], layers=cache)

    def insert(self, new: Entry) -> None:
        """Adds an entry, in place of its sequence's temporary entry and of any that has the same length."""

        def is_replaced(entry: Entry) -> bool:
            return entry.sequence_id == new.sequence_id and (entry.is_temporary or entry.length == new.length)

        self.entries = [*(entry for entry in self.entries if not is_replaced(entry)), new]

    def latest_states(self, running_ids: Collection[int]) -> list[Entry]:
        """Returns what idle conversations' next turns would continue from. Long and recent ones come first.

        That is the latest checkpoint of each, and then the end of each one's reply, which a client may not send back.
        """
        by_sequence = defaultdict(list)
        for entry in reversed(self.entries):
            if entry.sequence_id not in running_ids:
                by_sequence[entry.sequence_id].append(entry)
        weighted = list(enumerate(by_sequence.values(), _IDLE_WEIGHT))
        weighted.sort(key=lambda pair: pair[0] / max(entry.length for entry in pair[1]))
        checkpoints = [_latest_checkpoint(entries) for _, entries in weighted]
        reply_ends = [max(entries, key=lambda entry: entry.length) for _, entries in weighted]
        return list(dict.fromkeys(checkpoints + reply_ends))[:MAX_KEPT_ENTRIES]

    def bytes_of(self, entries: Sequence[Entry]) -> int:
        """Returns the memory of idle sequences' entries. A sequence's KV cache counts once."""
        plan = self._governor.plan
        lengths = {entry.sequence_id: len(entry.key) for entry in entries}
        return len(entries) * plan.footprint.prefix_entry_bytes + sum(map(plan.kv_bytes, lengths.values()))

    def evict(
        self,
        running: Sequence[Span] = (),
        reserved_bytes: int = 0,
        next_key: list[int] | None = None,
        protected: Sequence[Entry] = (),
    ) -> dict[int, list[int]]:
        """Drops entries until the rest fit beside the running sequences and `reserved_bytes`.

        The checkpoints inside the coming forward pass compete for the room too. Returns the positions of those that
        won, by sequence id. `next_key` is the cache key of the request that will start next. The `protected` entries
        give way only to the first running sequence's latest checkpoint.
        """
        spans = {span.sequence_id: span for span in running}
        planned = _planned_entries(running)
        candidates = self.entries + planned
        room = self._governor.plan.prefix_cache_room(*(span.end for span in running)) - reserved_bytes
        kept = self._first_that_fit(candidates, spans, room)
        if len(kept) < len(candidates):
            ordered = _by_value(self.entries, planned, spans, next_key)
            if protected:
                by_sequence = ([entry for entry in ordered if entry.sequence_id == each] for each in spans)
                own = [_latest_checkpoint(entries) for entries in by_sequence if entries]
                ordered = list(dict.fromkeys([*own[:1], *protected, *own, *ordered]))
            kept = self._first_that_fit(ordered, spans, room)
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
            wanted = stored_key if key is None else key
            saved_tokens = {entry: entry.length if key is None else entry.match_length(key) for entry in stored}
            best = max(stored, key=saved_tokens.__getitem__)
            if saved_tokens[best] <= self.match_length(wanted):
                return []
            # The best entry takes the place of a running sequence. The shorter ones compete as its checkpoints.
            shorter = {entry.length: entry.rank for entry in stored if entry.length < best.length}
            span = Span(sequence_id, stored_key, 0, len(stored_key), shorter)
            return [*self.evict([*running, span])[sequence_id], best.length]

        with self._lock:
            for entry in store.read(key, select):
                self.insert(entry)

    def save(self, store: Store, key: list[int], next_turn: int | None = None) -> None:
        """Writes to a store the entries that are prefixes of `key`: the shortest, the longest and the checkpoints."""
        with self._lock:
            if entries := self.prefixes_of(key):
                ends = (entries[0], entries[-1])
                store.write([entry for entry in entries if entry.rank != UNRANKED or entry in ends], next_turn)

    def _matches(self, key: list[int]) -> list[Entry]:
        """Returns the entries that a prompt can continue from, shortest first. The last may be a truncated copy."""
        matches = [entry for entry in self.entries if entry.can_continue(key)]
        matches.sort(key=lambda entry: (entry.length, entry.logits is not None))
        length = self.match_length(key)
        if length > (matches[-1].length if matches else 0):
            source = next(entry for entry in self.entries if entry.match_length(key) == length)
            matches.append(replace(source, length=length, logits=None))
        return matches

    def _first_that_fit(self, entries: list[Entry], running: dict[int, Span], room: int) -> set[Entry]:
        """Takes, in order, each entry that still fits in `room` bytes. An idle sequence's KV cache counts once."""
        plan = self._governor.plan
        max_entries = MAX_KEPT_ENTRIES + _ENTRIES_PER_SEQUENCE * max(0, len(running) - 1)
        paid_for = set(running)
        kept: set[Entry] = set()
        for entry in entries:
            size = plan.footprint.prefix_entry_bytes
            if entry.sequence_id not in paid_for:
                size += plan.kv_bytes(len(entry.key))
            if size <= room and len(kept) < max_entries:
                room -= size
                paid_for.add(entry.sequence_id)
                kept.add(entry)
        return kept


def _latest_checkpoint(entries: list[Entry]) -> Entry:
    """Returns the one of a sequence's entries that its next turn is sure to be able to use."""
    return max(entries, key=lambda entry: (entry.rank < FIRST_SPARE_RANK, entry.length))


def _planned_entries(running: Sequence[Span]) -> list[Entry]:
    """Returns an entry without layers for each checkpoint inside the pass. Sequences with one prefix get one entry."""
    planned: dict[tuple[int, ...], Entry] = {}
    for span in running:
        for position, rank in sorted(span.checkpoints.items()):
            if span.start < position < span.end:
                entry = Entry(span.sequence_id, span.key, position, [], rank=rank)
                planned.setdefault(tuple(span.key[:position]), entry)
    return list(planned.values())


def _by_value(
    entries: list[Entry], planned: list[Entry], running: dict[int, Span], next_key: list[int] | None
) -> list[Entry]:
    """Sorts existing and planned entries, with the one that is most worth keeping first.

    The first is the one that the next request will continue from. The others go by their rank, which is multiplied for
    an idle sequence, and the more the longer it has been idle. So a running sequence has its best checkpoints, but its
    lesser ones do not push out the best of other conversations.
    """
    by_recency = dict.fromkeys(entry.sequence_id for entry in reversed(entries) if entry.sequence_id not in running)
    weights = {sequence_id: weight for weight, sequence_id in enumerate(by_recency, _IDLE_WEIGHT)}
    latest = {entry.sequence_id: entry for entry in sorted(entries, key=lambda entry: entry.length)}

    def cost(entry: Entry) -> tuple[int, int, bool, int]:
        weight = weights.get(entry.sequence_id, 1)
        is_latest = entry is latest.get(entry.sequence_id)
        rank = min(entry.rank, LATEST_RANK) if is_latest else entry.rank
        return rank * weight, weight, not is_latest, -entry.length

    ordered = sorted(entries + planned, key=cost)
    if next_key is not None:
        lasting = [entry for entry in ordered if not (entry.is_temporary and entry.sequence_id in running)]
        needed = max(lasting, key=lambda entry: entry.match_length(next_key), default=None)
        if needed and needed.match_length(next_key):
            ordered.remove(needed)
            ordered.insert(0, needed)
    return ordered
