"""Which expert gets which slot. Numbers only: no weights, no files, no threads.

Under LRU a cache smaller than one token's experts never hits, since each is evicted just before its
layer comes round again. This policy evicts the expert least likely to be chosen by its layer's next
token, and of two that are as likely, the one whose layer is further off. The likelihood is a blend
of three averages of past use: over the last token or two, the last phrase, and the last page.

Likelihoods change one layer at a time, so each layer keeps its cached experts in a queue, sorted by likelihood. An
eviction compares only the heads of those queues, and takes no longer in a large cache than in a small one.
"""

import heapq
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

HALF_LIVES = np.array([0.5, 6.0, 100.0])  # the half-lives of the three moving averages, in tokens
BLEND = np.array([0.15, 0.35, 0.5])  # the weight of each moving average in the likelihood
_DECAY = 0.5 ** (1 / HALF_LIVES[:, None])
_GAIN = 1 - _DECAY  # what one use adds to each average

Key = tuple[int, int]  # (layer, expert)


class Policy:
    """The eviction policy. `slot_of` maps each cached expert to its slot, and a slot in `pinned` is never evicted."""

    def __init__(self, slot_sizes: Sequence[int], expert_sizes: Mapping[int, int], num_experts: int) -> None:
        """`expert_sizes` maps each MoE layer, in order, to its experts' size. Any large enough slot can hold one."""
        # A size class is the position of a slot's size among the distinct sizes, which are few.
        self._sizes = sorted(set(slot_sizes))
        self._class_of = [bisect_left(self._sizes, size) for size in slot_sizes]
        self._expert_sizes = expert_sizes
        # The first size class that is large enough for each layer's experts.
        self._first_class = {layer: bisect_left(self._sizes, size) for layer, size in expert_sizes.items()}
        # A layer's step is its position among the MoE layers.
        self._step_of = {layer: step for step, layer in enumerate(expert_sizes)}
        self._current_step = 0
        self._averages = np.zeros((len(expert_sizes), len(HALF_LIVES), num_experts))
        # Without this, NumPy would break ties differently on each processor.
        self._tie_breakers = 1e-12 * np.arange(num_experts, 0, -1)
        self._likelihood = np.zeros((len(expert_sizes), num_experts))
        self._unblended: set[int] = set()  # the steps whose averages have changed since their likelihoods were computed
        # A cached expert's value is its likelihood divided by `_discounts[current step, its step]`. `waits` is how soon
        # its layer runs again, as a fraction of a token.
        steps = np.arange(len(expert_sizes))
        waits = ((steps - steps[:, None] - 1) % len(steps) + 1) / len(steps)
        self._discounts = waits + 0.5
        self.restore(len(slot_sizes), [])

    def restore(self, num_slots: int, contents: Iterable[tuple[int, Key]]) -> None:
        """Resets the slots to hold these (slot, key) pairs, with nothing pinned. The averages of past use are kept."""
        num_steps, num_experts = self._likelihood.shape
        self.slot_of: dict[Key, int] = {}
        self.pinned: set[int] = set()
        self._keys: list[Key | None] = [None] * num_slots
        self._class_counts = [self._class_of[:num_slots].count(i) for i in range(len(self._sizes))]
        # The slot of each expert, or -1, by [size class, step, expert].
        self._slots = np.full((len(self._sizes), num_steps, num_experts), -1, np.int32)
        # Each (size class, step) has a queue of its cached experts. The head is the least likely, at the list's end.
        self._queues: dict[tuple[int, int], list[int]] = {}
        self._heads = np.full((len(self._sizes), num_steps), np.inf)  # the likelihood of each queue's head
        self._unsorted: set[int] = set()  # the steps whose queues are out of date
        for slot, key in contents:
            self._assign(slot, key)
        self._empty: list[list[int]] = [[] for _ in self._sizes]  # a heap of each size class's empty slots
        for slot, held in enumerate(self._keys):
            if held is None:
                self._empty[self._class_of[slot]].append(slot)

    def observe(self, layer: int, routes: np.ndarray) -> None:
        """Updates the averages with a layer's routes [tokens, top_k], as if the tokens had come one by one."""
        step = self._current_step = self._step_of[layer]
        averages = self._averages[step]
        tokens, top_k = routes.shape
        if tokens == 1:
            averages *= _DECAY
            averages[:, routes[0]] += _GAIN
        else:
            averages *= _DECAY**tokens
            ages = np.arange(tokens)[::-1].repeat(top_k)
            for average, decay, gain in zip(averages, _DECAY, _GAIN, strict=True):
                average += np.bincount(routes.ravel(), gain * decay**ages, len(average))
        self._unblended.add(step)

    def count_empty(self, layer: int) -> int:
        """Counts the empty slots that are large enough for a layer's experts."""
        return sum(map(len, self._empty[self._first_class[layer] :]))

    def count_unpinned(self, layer: int) -> int:
        """Counts the unpinned slots, empty or not, that are large enough for a layer's experts."""
        first = self._first_class[layer]
        return sum(self._class_counts[first:]) - sum(self._class_of[slot] >= first for slot in self.pinned)

    def claim(self, keys: Sequence[Key]) -> list[int]:
        """Assigns a slot to each of `keys`, evicting if need be, and returns those slots, pinned.

        The keys must all be of one layer. If too few slots are available, only the first keys get one.
        """
        if not keys:
            return []
        layer = keys[0][0]
        slots = self._take_empty(layer, len(keys))
        if len(slots) < len(keys) and self.slot_of:
            slots += self._evict(layer, len(keys) - len(slots))
        for slot, key in zip(slots, keys, strict=False):
            self._assign(slot, key)
        self.pinned.update(slots)
        return slots

    def likeliest_missing(self) -> Iterator[Key]:
        """Yields the experts that have been used lately but are not cached, the likeliest to be chosen first."""
        self._blend()
        layers = list(self._step_of)
        ranked = np.argsort(-self._likelihood, axis=None, kind="stable")
        for index in ranked[(self._likelihood > self._tie_breakers).ravel()[ranked]].tolist():
            step, expert = divmod(index, len(self._tie_breakers))
            if (layers[step], expert) not in self.slot_of:
                yield layers[step], expert

    def likelihoods(self, layer: int) -> np.ndarray:
        """Returns how likely a layer's next token is to choose each expert."""
        self._blend()
        return self._likelihood[self._step_of[layer]]

    def is_cached(self, layer: int) -> np.ndarray:
        """Returns whether each of a layer's experts has a slot."""
        return self._slots[:, self._step_of[layer]].max(axis=0) >= 0

    def ideal_placement(self, uses: Mapping[int, np.ndarray]) -> dict[Key, int]:
        """Returns a slot for each of the likeliest experts that have `uses`. Those that can stay where they are do.

        Which experts they are, and the sizes of their slots, does not depend on what is cached now.
        """
        self._blend()
        used = [(layer, expert) for layer, counts in uses.items() for expert in np.flatnonzero(counts).tolist()]
        used.sort(key=lambda key: -self._likelihood.item(self._step_of[key[0]], key[1]))
        room = list(self._class_counts)
        classes = {}
        for key in used:
            size_class = next((i for i in range(self._first_class[key[0]], len(room)) if room[i]), None)
            if size_class is not None:
                room[size_class] -= 1
                classes[key] = size_class
        placement = {key: slot for key, slot in self.slot_of.items() if classes.get(key) == self._class_of[slot]}
        free: list[list[int]] = [[] for _ in room]
        for slot in sorted(set(range(len(self._keys))) - set(placement.values()), reverse=True):
            free[self._class_of[slot]].append(slot)
        return placement | {key: free[size_class].pop() for key, size_class in classes.items() if key not in placement}

    def clear(self, slot: int) -> None:
        """Marks a slot as empty and unpinned."""
        if key := self._keys[slot]:
            self._vacate(slot)
            self._unsorted.add(self._step_of[key[0]])
            heapq.heappush(self._empty[self._class_of[slot]], slot)
        self.pinned.discard(slot)

    def _take_empty(self, layer: int, count: int) -> list[int]:
        """Takes up to `count` empty slots that are large enough for a layer's experts.

        Slots of exactly the right size come first, and then the lowest-numbered, so that unused memory stays untouched.
        """
        size = self._expert_sizes[layer]
        fitting = range(self._first_class[layer], len(self._sizes))
        slots: list[int] = []
        while len(slots) < count:
            firsts = [(self._sizes[i] != size, self._empty[i][0], i) for i in fitting if self._empty[i]]
            if not firsts:
                break
            *_, size_class = min(firsts)
            slots.append(heapq.heappop(self._empty[size_class]))
        return slots

    def _evict(self, layer: int, count: int) -> list[int]:
        """Evicts up to `count` experts of least value, from unpinned slots that are large enough for this layer's."""
        self._sort_queues()
        discounts = self._discounts[self._current_step]
        values = self._heads / discounts
        values[: self._first_class[layer]] = math.inf
        slots: list[int] = []
        while len(slots) < count:
            size_class, step = queue = divmod(int(values.argmin()), len(discounts))
            if values.item(queue) == math.inf:
                break
            slot = self._slots.item(size_class, step, self._queues[queue].pop())
            values[queue] = self._update_head(size_class, step) / discounts.item(step)
            if slot in self.pinned:
                self._unsorted.add(step)  # Sorting puts the expert back in its queue.
            else:
                self._vacate(slot)
                slots.append(slot)
        return slots

    def _blend(self) -> None:
        """Brings the likelihoods up to date. This is put off until they are needed, as hits never need them."""
        for step in self._unblended:
            self._likelihood[step] = BLEND @ self._averages[step] + self._tie_breakers
        self._unsorted |= self._unblended
        self._unblended.clear()

    def _sort_queues(self) -> None:
        """Rebuilds the queues that are out of date: those of the layers that have run since the last eviction."""
        self._blend()
        for step in self._unsorted:
            for size_class, slots in enumerate(self._slots[:, step]):
                (experts,) = (slots >= 0).nonzero()
                self._queues[size_class, step] = experts[self._likelihood[step][experts].argsort()[::-1]].tolist()
                self._update_head(size_class, step)
        self._unsorted.clear()

    def _update_head(self, size_class: int, step: int) -> float:
        """Records and returns the likelihood of a queue's head, which is infinite if the queue is empty."""
        queue = self._queues[size_class, step]
        likelihood = self._heads[size_class, step] = self._likelihood.item(step, queue[-1]) if queue else math.inf
        return likelihood

    def _assign(self, slot: int, key: Key) -> None:
        layer, expert = key
        step = self._step_of[layer]
        self.slot_of[key] = slot
        self._keys[slot] = key
        self._slots[self._class_of[slot], step, expert] = slot
        self._unsorted.add(step)

    def _vacate(self, slot: int) -> None:
        """Forgets a slot's expert. The caller must see to that expert's queue."""
        key = self._keys[slot]
        assert key is not None
        layer, expert = key
        del self.slot_of[key]
        self._keys[slot] = None
        self._slots[self._class_of[slot], self._step_of[layer], expert] = -1
