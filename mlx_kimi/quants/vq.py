"""The WASTE format's residual vector quantization (VQ) of experts: VQ3R, VQ2R, VQ4P and their relatives.

Each run of eight weights in a row is the sum of one codebook vector from each stage, times the row's scale.
The indices of 64 rows are interleaved, with the axes [block of rows, position in row, row in block, byte].
"""

from dataclasses import dataclass

import mlx.core as mx

from mlx_kimi.quants.matrix import Encoding, Matrix, Part
from mlx_kimi.utils.units import ceil_div

VECTOR = 8  # weights per codebook vector
BLOCK = 64  # rows whose indices are interleaved


@dataclass(frozen=True)
class VQ(Encoding):
    """Residual vector quantization with `stages` codebooks of `entries` vectors each."""

    stages: int = 3
    entries: int = 256
    index_bits: int = 8

    @property
    def name(self) -> str:
        return f"vq{self.stages}{'r' if self.index_bits == 8 else 'p'}"

    @property
    def codebook(self) -> Part:
        """The dtype and shape of a matrix's codebooks: float16 [stages, 2^index_bits, 8], zero past `entries`."""
        return Part(mx.float16, (self.stages, 1 << self.index_bits, VECTOR))

    def parts(self, rows: int, cols: int) -> tuple[Part, ...]:
        bytes_per_vector = self.stages * self.index_bits // 8
        indices = Part(mx.uint8, (ceil_div(rows, BLOCK), cols // VECTOR, BLOCK, bytes_per_vector))
        return indices, Part(mx.float16, (rows,))

    def decode(self, matrix: Matrix) -> mx.array:
        assert matrix.codebook is not None
        blocked, scales = matrix.parts
        indices = blocked.swapaxes(1, 2).flatten(0, 1)[: matrix.rows]  # [row, position, byte]
        if self.index_bits == 6:  # Four indices are packed in a little-endian 24-bit word.
            word = (indices.astype(mx.uint32) << mx.array([0, 8, 16], mx.uint32)).sum(-1, keepdims=True)
            indices = (word >> mx.array([0, 6, 12, 18], mx.uint32)) & 63
        codebook = matrix.codebook.astype(mx.float32)
        vectors = codebook[0][indices[..., 0]]
        for stage in range(1, self.stages):
            vectors = vectors + codebook[stage][indices[..., stage]]
        return vectors.reshape(matrix.rows, matrix.cols) * scales.astype(mx.float32)[:, None]
