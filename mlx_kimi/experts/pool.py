"""The expert cache's memory: a few large arrays, the segments, which are cut into slots."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_kimi.checkpoint.files import PAGE
from mlx_kimi.utils import memory

SEGMENTS = 4  # A Metal dispatch binds every segment, so this must not exceed `gpu.MAX_SOURCES`.


class _Memory(NamedTuple):
    """All that a pool has allocated. It is replaced whole, so that an interrupt cannot leave it half updated."""

    segments: list[mx.array]
    segment_bytes: list[np.ndarray]  # a writable view of each segment
    locations: list[tuple[int, int]]  # each slot's segment, and its byte offset there


class SlotPool:
    """Page-aligned slots of the given sizes in bytes, in MLX arrays that the kernels read in place.

    Only reader threads write to the slots, and only through NumPy views, since an MLX assignment would move the array.
    """

    def __init__(self, slot_sizes: Sequence[int]) -> None:
        self.slot_sizes = slot_sizes
        lengths = [len(part) for part in np.array_split(slot_sizes, SEGMENTS) if len(part)]
        self._boundaries = list(accumulate(lengths, initial=0))  # each segment's first slot, and then the last's end
        self._memory = _Memory([], [], [])
        self._num_committed = 0
        self.resize(len(slot_sizes))

    def __len__(self) -> int:
        return len(self._memory.locations)

    @property
    def segments(self) -> list[mx.array]:
        return self._memory.segments

    def sizes(self) -> list[int]:
        """Returns the number of slots with every segment, then without the last, and so on until one is left."""
        return self._boundaries[:0:-1]

    def locate(self, slot: int) -> tuple[int, int]:
        """Returns the index of a slot's segment, and the slot's byte offset in that segment."""
        return self._memory.locations[slot]

    def view(self, slot: int) -> np.ndarray:
        """Returns a slot's bytes as a writable NumPy array."""
        segment, offset = self._memory.locations[slot]
        return self._memory.segment_bytes[segment][offset : offset + self.slot_sizes[slot]]

    def commit(self, slots: int) -> None:
        """Makes the system supply the memory of the first `slots` slots now, instead of page by page during reads."""
        for slot in range(self._num_committed, min(slots, len(self))):
            memory.commit(self.view(slot))
            self._num_committed = slot + 1

    def slots_kept_by(self, num_slots: int) -> int:
        """Returns how many of the first slots keep their contents in a `resize`: those of the untouched segments."""
        return max(boundary for boundary in self._boundaries if boundary <= min(num_slots, len(self)))

    def resize(self, num_slots: int) -> None:
        """Frees or allocates memory, so that the pool has the first `num_slots` of `slot_sizes`."""
        num_kept = self.slots_kept_by(num_slots)
        first_new = self._boundaries.index(num_kept)
        self._num_committed = min(self._num_committed, num_kept)
        if num_kept < len(self):
            self._memory = _Memory(
                self.segments[:first_new], self._memory.segment_bytes[:first_new], self._memory.locations[:num_kept]
            )
            memory.trim()
        for start, end in pairwise(self._boundaries[first_new:]):
            if start < num_slots:
                self._add_segment(np.array(self.slot_sizes[start : min(end, num_slots)]))

    def _add_segment(self, slot_sizes: np.ndarray) -> None:
        # Each row is one page, since MLX's dimensions are 32-bit. The extra row is room to align the first slot.
        segment = memory.allocate((int(slot_sizes.sum()) // PAGE + 1, PAGE // 4), mx.uint32)
        data = memory.raw(segment)
        start = -memory.address(data) % PAGE
        segments, segment_bytes, locations = self._memory
        added = [(len(segments), start + offset) for offset in (slot_sizes.cumsum() - slot_sizes).tolist()]
        self._memory = _Memory([*segments, segment], [*segment_bytes, data], locations + added)
