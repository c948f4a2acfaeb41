"""The expert cache's memory: a few large arrays, the segments, which are allocated once and cut into slots."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_kimi.checkpoint.files import PAGE
from mlx_kimi.utils import memory

SEGMENTS = 4  # A Metal dispatch binds every segment, so this must not exceed `gpu.MAX_SOURCES`.


class SlotPool:
    """Page-aligned slots of the given sizes in bytes, in MLX arrays that the kernels read in place.

    Only reader threads write to the slots, and only through NumPy views, since an MLX assignment would move the array.
    """

    def __init__(self, slot_sizes: Sequence[int]) -> None:
        self.slot_sizes = slot_sizes
        self.segments: list[mx.array] = []
        self._segment_bytes: list[np.ndarray] = []  # a writable view of each segment
        self._locations: list[tuple[int, int]] = []  # each slot's segment, and its byte offset there
        self._num_committed = 0
        if not slot_sizes:
            return
        for i, sizes in enumerate(np.array_split(slot_sizes, min(SEGMENTS, len(slot_sizes)))):
            # Each row is one page, since MLX's dimensions are 32-bit. The extra row is room to align the first slot.
            self.segments.append(memory.allocate((int(sizes.sum()) // PAGE + 1, PAGE // 4), mx.uint32))
            self._segment_bytes.append(memory.raw(self.segments[i]))
            start = -memory.address(self._segment_bytes[i]) % PAGE
            self._locations += [(i, start + offset) for offset in (sizes.cumsum() - sizes).tolist()]

    def __len__(self) -> int:
        return len(self._locations)

    def sizes(self) -> list[int]:
        """Returns the number of slots now, then after dropping one segment, and so on until one segment is left."""
        return [sum(segment < kept for segment, _ in self._locations) for kept in range(len(self.segments), 0, -1)]

    def locate(self, slot: int) -> tuple[int, int]:
        """Returns the index of a slot's segment, and the slot's byte offset in that segment."""
        return self._locations[slot]

    def view(self, slot: int) -> np.ndarray:
        """Returns a slot's bytes as a writable NumPy array."""
        segment, offset = self._locations[slot]
        return self._segment_bytes[segment][offset : offset + self.slot_sizes[slot]]

    def commit(self, slots: int) -> None:
        """Makes the system supply the memory of the first `slots` slots now, instead of page by page during reads."""
        for slot in range(self._num_committed, min(slots, len(self))):
            memory.commit(self.view(slot))
            self._num_committed = slot + 1

    def drop_segment(self) -> None:
        """Frees the last segment, and with it the highest-numbered slots."""
        self.segments.pop()
        self._segment_bytes.pop()
        self._locations = [(segment, offset) for segment, offset in self._locations if segment < len(self.segments)]
