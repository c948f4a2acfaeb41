"""WASTE's residual vector quantization: VQ3R, VQ2R, VQ4P and their relatives.

Eight weights of a row are the sum of one codebook vector from each stage, times the row's scale.
The indices of 64 rows are interleaved: [block of rows, position, row in block, byte].
"""

from dataclasses import dataclass

import mlx.core as mx

from mlx_kimi.quants.matrix import Encoding, Matrix, Part

VECTOR = 8
BLOCK = 64


@dataclass(frozen=True)
class VQ(Encoding):
    """The matrix's codebook is float16 [stages, 2^index_bits, 8], with zeros past `entries`."""

    stages: int = 3
    entries: int = 256
    index_bits: int = 8

    @property
    def name(self) -> str:
        return f"vq{self.stages}{'r' if self.index_bits == 8 else 'p'}"

    @property
    def codebook(self) -> Part:
        return Part(mx.float16, (self.stages, 1 << self.index_bits, VECTOR))

    def parts(self, rows: int, cols: int) -> tuple[Part, ...]:
        width = self.stages * self.index_bits // 8
        return Part(mx.uint8, (-(-rows // BLOCK), cols // VECTOR, BLOCK, width)), Part(mx.float16, (rows,))

    def decode(self, matrix: Matrix) -> mx.array:
        assert matrix.codebook is not None
        blocked, scales = matrix.parts
        indices = blocked.swapaxes(1, 2).flatten(0, 1)[: matrix.rows]  # [row, position, byte]
        if self.index_bits == 6:  # four indices in a little-endian 24-bit word
            word = (indices.astype(mx.uint32) << mx.array([0, 8, 16], mx.uint32)).sum(-1, keepdims=True)
            indices = (word >> mx.array([0, 6, 12, 18], mx.uint32)) & 63
        codebook = matrix.codebook.astype(mx.float32)
        vectors = codebook[0][indices[..., 0]]
        for stage in range(1, self.stages):
            vectors = vectors + codebook[stage][indices[..., stage]]
        return vectors.reshape(matrix.rows, matrix.cols) * scales.astype(mx.float32)[:, None]
