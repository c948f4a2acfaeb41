"""States that a later prompt can continue from.

KDA's state cannot be rewound, so each snapshot holds its own. An attention cache only ever grows, so the snapshots
of one run share that run's, and each stands for a prefix of it. They share its list of keys in the same way, and
that list is what identifies the run. A key is a token id, or an image's `key` for each of its rows.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from mlx_kimi.memplan import Plan
from mlx_kimi.model.cache import RecurrentCache

MAX_HELD = 24


@dataclass(frozen=True, eq=False)
class Snapshot:
    keys: list[int]
    length: int
    layers: list[Any]
    logits: mx.array | None  # for the next token, unless it was taken within a pass
    passing: bool = False  # the run's next snapshot replaces it

    def serves(self, keys: list[int]) -> bool:
        return self.length + (self.logits is None) <= len(keys) and self.keys[: self.length] == keys[: self.length]


def layers_at(cache: list[Any], length: int) -> list[Any]:
    """What a snapshot holds of a run's cache."""
    layers = [layer.prefix(length) if isinstance(layer, RecurrentCache) else layer for layer in cache]
    mx.eval([layer.state for layer in layers])  # another thread could not
    return layers


class Snapshots:
    def __init__(self) -> None:
        self.held: list[Snapshot] = []  # the least recently used first

    def add(self, new: Snapshot) -> None:
        replaced = [s for s in self.held if s.keys is new.keys and (s.passing or s.length == new.length)]
        self.held = [*(s for s in self.held if s not in replaced), new]

    def newest_keys(self) -> list[int]:
        return self.held[-1].keys if self.held else []

    def along(self, keys: list[int]) -> list[Snapshot]:
        """Those of the starts of `keys`, the shortest first."""
        found = {s.length: s for s in self.held if s.keys[: s.length] == keys[: s.length]}
        return [found[length] for length in sorted(found)]

    def resume(self, keys: list[int]) -> Snapshot | None:
        """The longest that serves, with a new cache for the run that `keys` is. All that serve join that run."""
        serving = sorted((s for s in self.held if s.serves(keys)), key=lambda s: (s.length, s.logits is not None))
        if not serving:
            return None
        cache = [layer.prefix(serving[-1].length) for layer in serving[-1].layers]
        mx.eval([layer.state for layer in cache])
        for old in serving:
            layers = [
                own if isinstance(own, RecurrentCache) else new for own, new in zip(old.layers, cache, strict=True)
            ]
            self.held.remove(old)
            self.add(replace(old, keys=keys, layers=layers, passing=False))
        return replace(self.held[-1], layers=cache)

    def make_room(
        self, plan: Plan, room: int, keys: list[int], done: int, end: int, marks: Collection[int]
    ) -> list[int]:
        """Before a run's pass from `done` to `end`. Gives the marks within that pass that fit in `room` bytes.

        First to go are the run's earlier turns, then other runs, then its state before this pass, then its marks.
        """

        def worth(s: Snapshot) -> tuple[int, int]:
            if s.keys is not keys:
                return 1, 0
            return 3 if s.length in marks else 2 if s.length == done else 0, s.length

        planned = [Snapshot(keys, mark, [], None) for mark in marks if done < mark < end]
        kept = sorted(self.held + planned, key=worth)[-MAX_HELD:]
        while kept:
            others = {id(s.keys): len(s.keys) for s in kept if s.keys is not keys}
            if len(kept) * plan.footprint.snapshot_bytes + sum(map(plan.latent_bytes, others.values())) <= room:
                break
            del kept[0]
        self.held = [s for s in self.held if s in kept]
        return sorted(s.length for s in planned if s in kept)
