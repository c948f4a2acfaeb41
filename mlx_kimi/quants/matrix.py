"""The interface that every weight encoding implements, and the class that holds an encoded matrix."""

import functools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx


class Part(NamedTuple):
    """The dtype and shape of one of the arrays (codes, scales or biases) that store an encoded matrix."""

    dtype: mx.Dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size


class Encoding(ABC):
    """A way to store a weight matrix: a quantization format, or unquantized floats."""

    @property
    @abstractmethod
    def name(self) -> str:
        """A short lower-case name for reports, such as "affine4"."""

    @abstractmethod
    def parts(self, rows: int, cols: int) -> tuple[Part, ...]:
        """Describes the arrays that store a [rows, cols] matrix: the codes, then any scales and biases."""

    @abstractmethod
    def decode(self, matrix: "Matrix") -> mx.array:
        """Dequantizes `matrix` to float32 [rows, cols]. This is the reference implementation."""

    def nbytes(self, rows: int, cols: int) -> int:
        """Returns the stored size in bytes of a [rows, cols] matrix."""
        return sum(part.nbytes for part in self.parts(rows, cols))


@dataclass(frozen=True, eq=False)
class MatrixLayout:
    """The encoding and shape of a matrix, without its weights.

    Matrices that are alike share one such object, which is hashed by identity and so makes a fast cache key.
    """

    encoding: Encoding
    rows: int
    cols: int


_shared_layout = functools.cache(MatrixLayout)


@dataclass(frozen=True, eq=False)
class Matrix:
    """An [out, in] weight matrix, held as the arrays that its encoding defines.

    Do not assign to those arrays' elements: the C kernels remember where they are, and would not see the change.
    """

    encoding: Encoding
    rows: int
    cols: int
    parts: tuple[mx.array, ...]
    codebook: mx.array | None = None  # for vector quantization (VQ) only

    @functools.cached_property
    def layout(self) -> MatrixLayout:
        return _shared_layout(self.encoding, self.rows, self.cols)

    def decode(self) -> mx.array:
        """Dequantizes the matrix to float32 [rows, cols]."""
        return self.encoding.decode(self)

    def take(self, rows: slice | mx.array) -> "Matrix":
        """Returns the selected rows, still encoded. It does not work for VQ, whose rows are interleaved."""
        parts = tuple(part[rows] for part in self.parts)
        return Matrix(self.encoding, parts[0].shape[0], self.cols, parts, self.codebook)
