"""State that each token overwrites. It cannot be rewound, so it is kept at the positions that are asked for."""

import copy
from typing import Any, Self

import mlx.core as mx


class RecurrentCache:
    def __init__(self, *state: mx.array) -> None:
        self.restore(state, 0)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.state)

    def prefix(self, length: int) -> Self:
        """A cache of the first tokens: all of them, or those up to a mark."""
        other = copy.copy(self)
        other.restore(self.state if length == self.offset else self.marked[length], length)
        return other

    def restore(self, state: Any, offset: int) -> None:
        self.state: tuple[mx.array, ...] = tuple(state)
        self.offset = offset
        self.marked: dict[int, Any] = {}  # positions within the next pass, at which it leaves its state here


class History(RecurrentCache):
    """The last rows of a sequence. Those before its start are zeros."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__(mx.zeros((rows, width)))

    def extend(self, new: mx.array) -> mx.array:
        """Gives the rows that it held, and then the new ones."""
        rows, held = mx.concatenate([self.state[0], new.astype(mx.float32)]), mx.arange(len(self.state[0]))
        self.marked = {mark: (rows[held + (mark - self.offset)],) for mark in self.marked}  # copies, unlike slices
        self.state, self.offset = (rows[held + len(new)],), self.offset + len(new)
        mx.async_eval(self.state, self.marked)
        return rows
