"""`PromptCacheFile`: the state file that a user names, which keeps earlier sequences up to a size."""

import os
import warnings
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from mlx_kimi.engine.model import Model
from mlx_kimi.engine.prefix_cache.checkpoints import UNRANKED, Ranks
from mlx_kimi.engine.prefix_cache.entry import Entry
from mlx_kimi.engine.prefix_cache.segments import Arrays, append_segment, write_segment
from mlx_kimi.engine.prefix_cache.state_file import PRIVATE, Contents, StateFile
from mlx_kimi.engine.prefix_cache.stored_sequence import StoredSequence, new_id
from mlx_kimi.text.prompt import common_prefix_length
from mlx_kimi.utils import durable
from mlx_kimi.utils.units import format_size

MAX_SEQUENCES = 256  # however small they are, since each prompt is compared with them all
_ENTRIES_WITH_EARLIER_TURNS = 6  # a sequence takes over the entries of its earlier turns only up to this many
_HEADER_BYTES_PER_ARRAY = 320  # at most
# To drop a sequence, the file is written again. So it drops more while it stays this full, to have room for a while.
_FULLNESS_AFTER_DROPPING = 0.75


class PromptCacheFile(StateFile):
    """A `Store` whose `write` adds to the file, and drops the least recently used sequences when that is full.

    A save appends only the arrays that the file lacks. The file is written again, without the arrays that no sequence
    needs, once those are a third of it or it would outgrow `max_bytes`. None for that keeps the file's last limit.
    """

    def __init__(self, model: Model, path: Path, max_bytes: int | None = None) -> None:
        super().__init__(model, path)
        self._max_bytes = max_bytes

    def write(self, entries: list[Entry], next_turn: int | None) -> None:
        new, new_arrays = self._describe(entries, next_turn)
        # The file is opened after the wait for other writers, so that what they have added is kept.
        with durable.drafting(Path(os.path.realpath(self.path)), PRIVATE) as draft, self._opened() as contents:
            max_bytes = self._max_bytes or contents.max_bytes
            arrays: Arrays = {**contents.arrays, **new_arrays}
            sequences = self._merged(_sharing_pages(new, new_arrays, contents), contents.sequences)
            kept = _within(sequences, arrays, max_bytes)
            self._store(kept, arrays, max_bytes, contents, draft)
        if dropped := sequences[len(kept) :]:
            limit = f"{MAX_SEQUENCES} prompts" if len(sequences) > MAX_SEQUENCES else format_size(max_bytes)
            way_out = "another file" if len(sequences) > MAX_SEQUENCES else "a larger prompt_cache_size"
            warnings.warn(
                f"{self.path} is full at {limit}, so it dropped the least recently used of its prompts: "
                f"{len(dropped)}, with {sum(len(each.key) for each in dropped):,} tokens. Give {way_out} to keep more.",
                stacklevel=2,
            )

    def _merged(self, new: StoredSequence, stored: list[StoredSequence]) -> list[StoredSequence]:
        """Returns the stored sequences with a new one, which comes first and replaces those that it supersedes."""
        usable = [each for each in stored if self.is_usable(each)]
        superseded = [each for each in stored if each.is_superseded_by(new.key, new.next_turn)]
        ranks, names = dict(new.ranks), dict(new.names)

        if longer := next((each for each in usable if each.key[: len(new.key)] == new.key), None):
            # The file has these tokens already, so that sequence only gains the entries that it lacks.
            ranks |= longer.ranks
            names = {role: name for role, name in names.items() if role.startswith("at")} | longer.names
            if (ranks, names) == (longer.ranks, longer.names):
                return [longer, *(each for each in stored if each is not longer)]
            superseded = [longer]
            new = replace(new, key=longer.key, next_turn=longer.next_turn)
        else:
            for earlier in superseded:
                if earlier in usable:
                    ranks = _with_entries_of(earlier, new, ranks)

        for other in usable:  # An entry that the file has is not written again.
            shared = common_prefix_length(other.key, new.key)
            for length in ranks.keys() & other.ranks.keys():
                if length <= shared:
                    names |= other.names_at(length)
        new = replace(new, ranks=ranks, names=names, id=new_id())
        return [new, *(each for each in stored if each not in superseded)]

    def _store(
        self, kept: list[StoredSequence], arrays: Arrays, max_bytes: int, contents: Contents, draft: durable.Draft
    ) -> None:
        """Makes `kept` the file's sequences, by appending to the file if it can, and otherwise through the draft."""
        added = [each for each in kept if each not in contents.sequences]
        is_same_set = not added and len(kept) == len(contents.sequences) and max_bytes == contents.max_bytes
        needed = {name: arrays[name] for each in kept for name in each.names.values()}
        missing = {name: array for name, array in needed.items() if name not in contents.arrays}
        size = contents.end + sum(array.nbytes for array in missing.values()) + _header_bytes(added, kept)
        can_append = (
            contents.end > 0
            and size <= min(max_bytes, 1.5 * _size(kept, arrays))
            and draft.is_locked
            and os.access(self.path, os.W_OK)
        )
        if is_same_set and (kept == contents.sequences or not can_append):  # a new order is not worth a new file
            return
        if can_append:
            with self.path.open("r+b") as file:
                append_segment(file, contents.end, self._metadata(added, kept) | {"max_bytes": max_bytes}, missing)
        else:
            write_segment(draft.file, self._metadata(kept, kept) | {"max_bytes": max_bytes}, needed)
            draft.publish()


def _sharing_pages(new: StoredSequence, new_arrays: dict[str, mx.array], contents: Contents) -> StoredSequence:
    """Has a sequence use the pages of its KV cache that the most similar stored one has too, such as a document's."""
    similar = max(contents.sequences, key=lambda each: common_prefix_length(each.key, new.key), default=None)
    if similar is None or similar.key[: len(new.key)] == new.key:  # `_merged` takes all the pages of the latter
        return new
    same = {
        role: name
        for role, name in similar.names.items()
        if role.startswith("shared/")
        and role in new.names
        and contents.arrays[name].equals(new_arrays[new.names[role]])
    }
    return replace(new, names=new.names | same)


def _with_entries_of(earlier: StoredSequence, new: StoredSequence, ranks: Ranks) -> Ranks:
    """Adds to a new sequence's ranks the checkpoints of one that it supersedes, which may have left the memory by now.

    An entry keeps the best rank that it has had, so that a document's outlasts the turns that follow it.
    """
    shared = common_prefix_length(earlier.key, new.key)
    inherited = {length: rank for length, rank in earlier.ranks.items() if length <= shared and rank != UNRANKED}
    lacking = sorted(inherited.keys() - ranks.keys(), key=lambda length: (inherited[length], length))
    if earlier.next_turn != new.next_turn:  # or else it is the same prompt, with more of its reply
        del lacking[max(0, _ENTRIES_WITH_EARLIER_TURNS - len(ranks)) :]
    return {at: min(ranks.get(at, UNRANKED), inherited.get(at, UNRANKED)) for at in [*ranks, *lacking]}


def _within(sequences: list[StoredSequence], arrays: Arrays, max_bytes: int) -> list[StoredSequence]:
    """Returns as many of the first sequences as a file of this size is to keep, and at least one."""

    def fullness(count: int) -> float:
        return max(_size(sequences[:count], arrays) / max_bytes, count / MAX_SEQUENCES)

    count = len(sequences)
    if fullness(count) > 1:
        while count > 1 and (fullness(count) > 1 or fullness(count - 1) >= _FULLNESS_AFTER_DROPPING):
            count -= 1
    return sequences[:count]


def _size(sequences: list[StoredSequence], arrays: Arrays) -> int:
    """Returns the most bytes that a new file of these sequences takes."""
    names = {name for sequence in sequences for name in sequence.names.values()}
    return sum(arrays[name].nbytes for name in names) + _header_bytes(sequences, sequences)


def _header_bytes(added: list[StoredSequence], kept: list[StoredSequence]) -> int:
    return 1024 + 32 * len(kept) + _HEADER_BYTES_PER_ARRAY * sum(len(sequence.names) + 1 for sequence in added)
