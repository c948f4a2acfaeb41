"""The layout of one routed expert: the shapes and encodings of its three matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TypeVar

from mlx_kimi.quants.matrix import Encoding, Part

T = TypeVar("T")


@dataclass(frozen=True)
class ExpertLayout:
    """The shapes and encodings of a layer's experts. Gate and up are [inner, width], and down is [width, inner]."""

    width: int  # the size of an expert's input and output
    inner: int  # an expert's intermediate size
    gate: Encoding
    up: Encoding
    down: Encoding

    @classmethod
    def uniform(cls, width: int, inner: int, encoding: Encoding) -> "ExpertLayout":
        """Returns a layout whose three matrices all use `encoding`."""
        return cls(width, inner, encoding, encoding, encoding)

    @property
    def name(self) -> str:
        """The distinct encodings' names joined by "+", such as "iq2_xxs+q2_k"."""
        return "+".join(dict.fromkeys(encoding.name for encoding in (self.gate, self.up, self.down)))

    def by_matrix(self, parts: Sequence[T]) -> list[Sequence[T]]:
        """Splits a sequence that has one item per entry of `self.parts` into the items of gate, up and down."""
        return [parts[start:end] for start, end in self._spans]

    @cached_property
    def _spans(self) -> list[tuple[int, int]]:
        """The (start, end) indices in `self.parts` of gate, up and down."""
        counts = [len(encoding.parts(rows, cols)) for encoding, rows, cols in self.matrices]
        return list(pairwise(accumulate(counts, initial=0)))

    @property
    def matrices(self) -> tuple[tuple[Encoding, int, int], ...]:
        """The (encoding, rows, cols) of the gate, up and down matrices, in that order."""
        return (
            (self.gate, self.inner, self.width),
            (self.up, self.inner, self.width),
            (self.down, self.width, self.inner),
        )

    @property
    def parts(self) -> list[Part]:
        """The dtype and shape of every array that stores one expert: gate's arrays, then up's, then down's."""
        return [part for encoding, rows, cols in self.matrices for part in encoding.parts(rows, cols)]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)
