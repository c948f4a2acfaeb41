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
    """The shape and encodings of a layer's experts. Gate and up are [inner, width], down is [width, inner]."""

    width: int
    inner: int
    gate: Encoding
    up: Encoding
    down: Encoding

    @classmethod
    def all_in(cls, width: int, inner: int, encoding: Encoding) -> "ExpertLayout":
        return cls(width, inner, encoding, encoding, encoding)

    @property
    def name(self) -> str:
        return "+".join(dict.fromkeys(encoding.name for encoding in (self.gate, self.up, self.down)))

    def by_matrix(self, parts: Sequence[T]) -> list[Sequence[T]]:
        """Divides what is listed for each of `parts` among gate, up and down."""
        return [parts[start:end] for start, end in self._spans]

    @cached_property
    def _spans(self) -> list[tuple[int, int]]:
        return list(pairwise(accumulate((len(e.parts(rows, cols)) for e, rows, cols in self.matrices), initial=0)))

    @property
    def matrices(self) -> tuple[tuple[Encoding, int, int], ...]:
        """(encoding, rows, cols) of gate, up and down."""
        return (
            (self.gate, self.inner, self.width),
            (self.up, self.inner, self.width),
            (self.down, self.width, self.inner),
        )

    @property
    def parts(self) -> list[Part]:
        return [part for encoding, rows, cols in self.matrices for part in encoding.parts(rows, cols)]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)
