"""The encoding of unquantized weights."""

from dataclasses import dataclass

import mlx.core as mx

from mlx_kimi.quants.matrix import Encoding, Matrix, Part


@dataclass(frozen=True)
class Dense(Encoding):
    """Unquantized weights, stored as one array of `dtype`."""

    dtype: mx.Dtype

    @property
    def name(self) -> str:
        return str(self.dtype).removeprefix("mlx.core.")

    def parts(self, rows: int, cols: int) -> tuple[Part, ...]:
        return (Part(self.dtype, (rows, cols)),)

    def encode(self, weights: mx.array) -> Matrix:
        return Matrix(self, weights.shape[0], weights.shape[1], (weights.astype(self.dtype),))

    def decode(self, matrix: Matrix) -> mx.array:
        return matrix.parts[0].astype(mx.float32)
