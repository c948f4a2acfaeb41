"""Which expert gets which slot. Numbers only: no weights, no files, no threads.

Under LRU a cache smaller than one token's experts never hits, since each is evicted just before its
layer comes round again. This policy evicts the expert least likely to be chosen by its layer's next
token, and of two that are as likely, the one whose layer is further off. The likelihood is a blend
of three averages of past use: over the last token or two, the last phrase, and the last page.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

HALF_LIVES = np.array([0.5, 6.0, 100.0])  # in tokens
BLEND = np.array([0.15, 0.35, 0.5])
_DECAY = 0.5 ** (1 / HALF_LIVES)

Key = tuple[int, int]  # (layer, expert)


class Policy:
    def __init__(self, slot_sizes: Sequence[int], layers: Mapping[int, int], experts: int) -> None:
        """`layers` gives the size of each one's experts. An expert can have any slot that is large enough."""
        self._slot_sizes, self._expert_sizes = np.array(slot_sizes), layers
        self._turns = {layer: turn for turn, layer in enumerate(layers)}
        self._use = np.zeros((len(layers), len(HALF_LIVES), experts))
        self._likelihood = np.zeros((len(layers), experts))
        self._ties = 1e-12 * np.arange(experts, 0, -1)  # NumPy would break them differently on each processor
        self._turn = 0
        self.restore(len(slot_sizes), [])

    def restore(self, slots: int, contents: Iterable[tuple[int, Key]]) -> None:
        """Starts again from these (slot, key) pairs, with nothing pinned. Past use is kept."""
        self.slot_of: dict[Key, int] = {}
        self.pinned = np.zeros(slots, bool)
        self._keys: list[Key | None] = [None] * slots
        self._held_turn, self._held_expert = np.zeros(slots, int), np.full(slots, -1)
        for slot, key in contents:
            self._assign(slot, key)

    def observe(self, layer: int, routes: np.ndarray) -> None:
        """Takes note of a layer's choices, [tokens, top_k]. A prompt counts as its tokens would one by one."""
        self._turn = self._turns[layer]
        use, (tokens, top_k) = self._use[self._turn], routes.shape
        use *= _DECAY[:, None] ** tokens
        if tokens == 1:
            use[:, routes[0]] += (1 - _DECAY)[:, None]
        else:
            ages = np.arange(tokens)[::-1].repeat(top_k)
            for average, decay in zip(use, _DECAY, strict=True):
                average += np.bincount(routes.ravel(), (1 - decay) * decay**ages, len(average))
        self._likelihood[self._turn] = BLEND @ use + self._ties

    def count_available(self, layer: int) -> tuple[int, int]:
        """The slots that a layer's experts could claim: the empty ones, and all of them."""
        available = ~self.pinned & (self._slot_sizes[: len(self.pinned)] >= self._expert_sizes[layer])
        return int(np.count_nonzero(available & (self._held_expert < 0))), int(np.count_nonzero(available))

    def claim(self, keys: Sequence[Key]) -> list[int]:
        """Pinned slots for as many of `keys` as can have one, in their order. They are of one layer."""
        if not keys:
            return []
        spare = self._slot_sizes[: len(self.pinned)] - self._expert_sizes[keys[0][0]]
        barred = self.pinned | (spare < 0)
        count = min(len(keys), len(barred) - int(np.count_nonzero(barred)))
        if count == 0:
            return []
        wait = ((self._held_turn - self._turn - 1) % len(self._turns) + 1) / len(self._turns)  # in tokens
        worth = self._likelihood[self._held_turn, self._held_expert] / (wait + 0.5)
        empty = np.flatnonzero(self._held_expert < 0)
        # Those of just this size first, and then the lowest, so that unused memory stays untouched.
        worth[empty] = empty - len(worth) * (1 + (spare[empty] == 0))
        worth[barred] = np.inf
        slots = np.argpartition(worth, count - 1)[:count].tolist()
        for slot, key in zip(slots, keys, strict=False):
            self.forget(slot)
            self._assign(slot, key)
        self.pinned[slots] = True
        return slots

    def forget(self, slot: int) -> None:
        if (key := self._keys[slot]) is not None:
            del self.slot_of[key]
        self._keys[slot], self._held_expert[slot], self.pinned[slot] = None, -1, False

    def _assign(self, slot: int, key: Key) -> None:
        self.slot_of[key], self._keys[slot] = slot, key
        self._held_turn[slot], self._held_expert[slot] = self._turns[key[0]], key[1]
