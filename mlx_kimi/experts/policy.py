"""Which expert gets which slot. Numbers only: no weights, no files, no threads.

Under LRU a cache smaller than one token's experts never hits, since each is evicted just before its
layer comes round again. This policy evicts the expert least likely to be chosen by its layer's next
token, and of two that are as likely, the one whose layer is further off. The likelihood is a blend
of three averages of past use: over the last token or two, the last phrase, and the last page.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

HALF_LIVES = np.array([0.5, 6.0, 100.0])  # the half-lives of the three moving averages, in tokens
BLEND = np.array([0.15, 0.35, 0.5])  # the weight of each moving average in the likelihood
_DECAY = 0.5 ** (1 / HALF_LIVES)

Key = tuple[int, int]  # (layer, expert)


class Policy:
    """The eviction policy. `slot_of` maps each cached expert to its slot, and a slot in `pinned` is never evicted."""

    def __init__(self, slot_sizes: Sequence[int], expert_sizes: Mapping[int, int], num_experts: int) -> None:
        """`expert_sizes` maps each MoE layer, in order, to its experts' size. Any large enough slot can hold one."""
        self._slot_sizes = np.array(slot_sizes)
        self._expert_sizes = expert_sizes
        # A layer's step is its position among the MoE layers.
        self._step_of = {layer: step for step, layer in enumerate(expert_sizes)}
        self._current_step = 0
        self._averages = np.zeros((len(expert_sizes), len(HALF_LIVES), num_experts))
        self._likelihood = np.zeros((len(expert_sizes), num_experts))
        # Without this, NumPy would break ties differently on each processor.
        self._tie_breakers = 1e-12 * np.arange(num_experts, 0, -1)
        self.restore(len(slot_sizes), [])

    def restore(self, num_slots: int, contents: Iterable[tuple[int, Key]]) -> None:
        """Resets the slots to hold these (slot, key) pairs, with nothing pinned. The averages of past use are kept."""
        self.slot_of: dict[Key, int] = {}
        self.pinned = np.zeros(num_slots, bool)
        self._keys: list[Key | None] = [None] * num_slots
        # The same keys as arrays, for `claim`. An empty slot's expert is -1.
        self._slot_step = np.zeros(num_slots, int)
        self._slot_expert = np.full(num_slots, -1)
        for slot, key in contents:
            self._assign(slot, key)

    def observe(self, layer: int, routes: np.ndarray) -> None:
        """Updates the averages with a layer's routes [tokens, top_k], as if the tokens had come one by one."""
        self._current_step = self._step_of[layer]
        averages = self._averages[self._current_step]
        tokens, top_k = routes.shape
        averages *= _DECAY[:, None] ** tokens
        if tokens == 1:
            averages[:, routes[0]] += (1 - _DECAY)[:, None]
        else:
            ages = np.arange(tokens)[::-1].repeat(top_k)
            for average, decay in zip(averages, _DECAY, strict=True):
                average += np.bincount(routes.ravel(), (1 - decay) * decay**ages, len(average))
        self._likelihood[self._current_step] = BLEND @ averages + self._tie_breakers

    def count_available(self, layer: int) -> tuple[int, int]:
        """Counts the unpinned slots that are large enough for a layer's experts. Returns (empty ones, all of them)."""
        available = ~self.pinned & (self._slot_sizes[: len(self.pinned)] >= self._expert_sizes[layer])
        return int(np.count_nonzero(available & (self._slot_expert < 0))), int(np.count_nonzero(available))

    def claim(self, keys: Sequence[Key]) -> list[int]:
        """Assigns a slot to each of `keys`, evicting if need be, and returns those slots, pinned.

        The keys must all be of one layer. If too few slots are available, only the first keys get one.
        """
        if not keys:
            return []
        layer = keys[0][0]
        spare_bytes = self._slot_sizes[: len(self.pinned)] - self._expert_sizes[layer]
        unavailable = self.pinned | (spare_bytes < 0)
        count = min(len(keys), len(unavailable) - int(np.count_nonzero(unavailable)))
        if count == 0:
            return []
        # The slots of least value are taken. `wait` is how soon a slot's layer runs again, as a fraction of a token.
        num_steps = len(self._step_of)
        wait = ((self._slot_step - self._current_step - 1) % num_steps + 1) / num_steps
        value = self._likelihood[self._slot_step, self._slot_expert] / (wait + 0.5)
        # Empty slots get negative values, so they are taken before anything is evicted. Slots of exactly the right size
        # come first, and then the lowest-numbered, so that unused memory stays untouched.
        empty = np.flatnonzero(self._slot_expert < 0)
        value[empty] = empty - len(value) * np.where(spare_bytes[empty] == 0, 2, 1)
        value[unavailable] = np.inf
        slots = np.argpartition(value, count - 1)[:count].tolist()
        for slot, key in zip(slots, keys, strict=False):
            self.clear(slot)
            self._assign(slot, key)
        self.pinned[slots] = True
        return slots

    def likeliest_missing(self) -> Iterator[Key]:
        """Yields the experts that have been used lately but are not cached, the likeliest to be chosen first."""
        layers = list(self._step_of)
        ranked = np.argsort(-self._likelihood, axis=None, kind="stable")
        for index in ranked[(self._likelihood > self._tie_breakers).ravel()[ranked]].tolist():
            step, expert = divmod(index, len(self._tie_breakers))
            if (layers[step], expert) not in self.slot_of:
                yield layers[step], expert

    def clear(self, slot: int) -> None:
        """Marks a slot as empty and unpinned."""
        key = self._keys[slot]
        if key is not None:
            del self.slot_of[key]
        self._keys[slot] = None
        self._slot_expert[slot] = -1
        self.pinned[slot] = False

    def _assign(self, slot: int, key: Key) -> None:
        layer, expert = key
        self.slot_of[key] = slot
        self._keys[slot] = key
        self._slot_step[slot] = self._step_of[layer]
        self._slot_expert[slot] = expert
