"""What all encodings have in common."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import mlx.core as mx


class Part(NamedTuple):
    """One of the arrays that hold an encoded matrix."""

    dtype: mx.Dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size


class Encoding(ABC):
    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def parts(self, rows: int, cols: int) -> tuple[Part, ...]:
        """The codes, then the scales and the biases if there are any."""

    @abstractmethod
    def decode(self, matrix: "Matrix") -> mx.array:
        """The weights, float32 [rows, cols]."""

    def nbytes(self, rows: int, cols: int) -> int:
        return sum(part.nbytes for part in self.parts(rows, cols))


@dataclass(frozen=True, eq=False)
class Matrix:
    """An [out, in] matrix in its encoded form."""

    encoding: Encoding
    rows: int
    cols: int
    parts: tuple[mx.array, ...]
    codebook: mx.array | None = None

    def decode(self) -> mx.array:
        return self.encoding.decode(self)

    def take(self, rows: slice | mx.array) -> "Matrix":
        """Some of the rows. Not for VQ, whose rows are interleaved."""
        parts = tuple(part[rows] for part in self.parts)
        return replace(self, rows=parts[0].shape[0], parts=parts)
