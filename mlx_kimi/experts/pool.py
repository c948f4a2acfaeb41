"""The cache's memory: a few large arrays, allocated once and cut into slots."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_kimi.checkpoint.files import PAGE
from mlx_kimi.utils import memory

SEGMENTS = 4  # a Metal dispatch binds them all, so at most gpu.MAX_SOURCES


class SlotPool:
    """Only reader threads write to it, and never through MLX: an assignment would move the array."""

    def __init__(self, slot_sizes: Sequence[int]) -> None:
        self.slot_sizes = slot_sizes
        self._committed = 0
        self.segments: list[mx.array] = []
        self._places: list[tuple[int, int]] = []
        self._bytes: list[np.ndarray] = []
        for i, sizes in enumerate(np.array_split(slot_sizes, min(SEGMENTS, len(slot_sizes))) if slot_sizes else []):
            # Rows of one page, since MLX's dimensions are 32-bit; and one to spare, to align the first slot.
            self.segments.append(memory.allocate((int(sizes.sum()) // PAGE + 1, PAGE // 4), mx.uint32))
            self._bytes.append(memory.raw(self.segments[i]))
            start = -memory.address(self._bytes[i]) % PAGE
            self._places += [(i, start + offset) for offset in (sizes.cumsum() - sizes).tolist()]

    def __len__(self) -> int:
        return len(self._places)

    def sizes(self) -> list[int]:
        """Its count of slots now, and after each further segment is dropped."""
        return [sum(place[0] < kept for place in self._places) for kept in range(len(self.segments), 0, -1)]

    def place(self, slot: int) -> tuple[int, int]:
        """The slot's segment, and its byte offset there."""
        return self._places[slot]

    def view(self, slot: int) -> np.ndarray:
        segment, offset = self._places[slot]
        return self._bytes[segment][offset : offset + self.slot_sizes[slot]]

    def commit(self, slots: int) -> None:
        """Has the system supply the first slots' memory now, and not a page at a time during reads."""
        for slot in range(self._committed, min(slots, len(self))):
            memory.commit(self.view(slot))
            self._committed = slot + 1

    def drop_segment(self) -> None:
        """Gives up the last segment, and so the highest slots."""
        self.segments.pop()
        self._bytes.pop()
        self._places = [place for place in self._places if place[0] < len(self.segments)]
