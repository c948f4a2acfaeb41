"""State that each token overwrites. It cannot be cut back, so a pass is told beforehand what will be asked of it."""

import copy
from collections.abc import Callable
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

    def rewind(self, length: int) -> None:
        """To a position within the last pass, which was tentative."""
        assert self.replay
        self.restore(self.state if length == self.offset else self.replay(length), length)

    def restore(self, state: Any, offset: int) -> None:
        self.state: tuple[mx.array, ...] = tuple(state)
        self.offset = offset
        self.marked: dict[int, Any] = {}  # positions within the next pass, at which it leaves its state here
        self.tentative = False  # whether that pass leaves a `replay`, which gives the state at any of its positions
        self.replay: Callable[[int], Any] | None = None


class History(RecurrentCache):
    """The last rows of a sequence. Those before its start are zeros."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__(mx.zeros((rows, width)))

    def extend(self, new: mx.array) -> mx.array:
        """Gives the rows that it held, and then the new ones."""
        rows, start = mx.concatenate([self.state[0], new.astype(mx.float32)]), self.offset

        def at(position: int) -> tuple[mx.array]:
            return (rows[mx.arange(len(rows) - len(new)) + (position - start)],)  # a copy, unlike a slice

        self.marked, self.replay = {mark: at(mark) for mark in self.marked}, at if self.tentative else None
        self.state, self.offset = at(start + len(new)), start + len(new)
        mx.async_eval(self.state, self.marked)
        return rows
