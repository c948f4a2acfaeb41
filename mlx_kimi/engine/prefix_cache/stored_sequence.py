"""`StoredSequence`: how one sequence's prefix cache entries are laid out as arrays in a state file.

Each array has a role: `keys` for the cache key, `shared/LAYER` for an append-only layer, and `atLENGTH/LAYER` and
`atLENGTH/logits` for an entry's recurrent layers and logits. Sequences that have the same entry share its arrays.
"""

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten

from mlx_kimi.engine.prefix_cache.checkpoints import Ranks
from mlx_kimi.engine.prefix_cache.entry import Entry, new_sequence_id
from mlx_kimi.engine.prefix_cache.segments import Metadata, StoredArray
from mlx_kimi.kernels import FIRST_ARITHMETIC
from mlx_kimi.text.prompt import common_prefix_length
from mlx_kimi.utils import memory

MIN_TRUNCATED_TOKENS = 16  # a whole KV cache is not read to use fewer of its tokens than this
_UNREAD_LOGITS = mx.array(0)  # stands for logits that are still in the file


def new_id() -> str:
    return secrets.token_hex(6)


@dataclass(frozen=True, eq=False)
class StoredSequence:
    """A sequence that is in a file, or is about to be written to one."""

    key: list[int]
    ranks: Ranks  # of its entries, by their lengths
    next_turn: int  # a later turn of the same conversation begins with this many of its tokens
    trunk_bits: int | None
    arithmetic: Any  # the version of the kernels' rounding
    names: dict[str, str]  # the name of each array in the file, by its role
    id: str = field(default_factory=new_id)

    @classmethod
    def from_json(cls, about: Metadata, arrays: Mapping[str, StoredArray]) -> Self:
        """Parses what `as_json` returned. Format version 1 has no id, ranks or next turn."""
        names = about["names"]
        if missing := set(names.values()) - arrays.keys():
            raise ValueError(f"{min(missing)} is missing")
        key = np.array(arrays[names["keys"]].read()).tolist()
        lengths = about["lengths"]
        ranks = dict(zip(lengths, about.get("ranks") or range(len(lengths), 0, -1), strict=True))
        next_turn = about.get("next_turn", max(lengths))
        if any(type(n) is not int or n < 0 for n in (*lengths, *ranks.values(), next_turn)) or max(lengths) != len(key):
            raise ValueError("its entries do not match its tokens")
        arithmetic = about.get("arithmetic", FIRST_ARITHMETIC)
        return cls(key, ranks, next_turn, about["trunk_bits"], arithmetic, names, about.get("id", ""))

    def as_json(self) -> Metadata:
        return {
            "id": self.id,
            "lengths": list(self.ranks),
            "ranks": list(self.ranks.values()),
            "next_turn": self.next_turn,
            "trunk_bits": self.trunk_bits,
            "arithmetic": self.arithmetic,
            "names": self.names,
        }

    @cached_property
    def headers(self) -> list[Entry]:
        """The entries without their layers, shortest first."""
        sequence_id = new_sequence_id()
        is_truncatable = not any(role.startswith("at") and not role.endswith("/logits") for role in self.names)
        headers = []
        for length, rank in sorted(self.ranks.items()):
            logits = _UNREAD_LOGITS if f"at{length}/logits" in self.names else None
            headers.append(Entry(sequence_id, self.key, length, [], logits, rank=rank, is_truncatable=is_truncatable))
        return headers

    def match_length(self, key: list[int]) -> int:
        """Returns how many tokens this sequence saves a prompt with this key."""
        longest = max(entry.match_length(key) for entry in self.headers)
        return longest if longest >= MIN_TRUNCATED_TOKENS or longest in self.ranks else 0

    def is_superseded_by(self, key: list[int], next_turn: int) -> bool:
        """Whether a sequence with this key continues this one, or is a later turn of its conversation."""
        shared = common_prefix_length(self.key, key)
        return shared == len(self.key) or (0 < self.next_turn <= shared and self.next_turn < next_turn)

    def names_at(self, length: int) -> dict[str, str]:
        """Returns the part of `names` that is for one entry."""
        return {role: name for role, name in self.names.items() if role.startswith(f"at{length}/")}

    def read(self, role: str, arrays: Mapping[str, StoredArray]) -> Any:
        """Reads and verifies the array, or the nested arrays, with a role. Returns None if there are none."""
        leaves = [(leaf, arrays[name].read()) for leaf, name in self.names.items() if leaf.split(".")[0] == role]
        return dict(tree_unflatten(leaves))[role] if leaves else None


def arrays_by_role(entries: list[Entry]) -> dict[str, mx.array]:
    """Returns the arrays of entries that are all prefixes of the last one. No state is copied."""
    longest = entries[-1]
    tree: dict[str, Any] = {"keys": memory.from_numpy(np.array(longest.key[: longest.length], np.int64))}
    for index, layer in enumerate(longest.layers):
        if layer.is_recurrent:
            tree |= {f"at{entry.length}/{index}": entry.layers[index].state for entry in entries}
        else:
            tree[f"shared/{index}"] = layer.prefix(longest.length).state
    tree |= {f"at{entry.length}/logits": entry.logits for entry in entries}
    return {role: value for role, value in tree_flatten(tree) if isinstance(value, mx.array)}


def best_match(sequences: Iterable[StoredSequence], key: list[int]) -> StoredSequence | None:
    """Returns the sequence that saves a prompt the most tokens, if any does. Of equals, the shortest reads fastest."""
    best = max(sequences, key=lambda sequence: (sequence.match_length(key), -len(sequence.key)), default=None)
    return best if best and best.match_length(key) else None
