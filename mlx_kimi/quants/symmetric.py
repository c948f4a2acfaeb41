"""The WASTE format's trunk encodings Q8G, Q4G and Q3G: signed integers, with one float16 scale per 128 weights.

No kernel multiplies them directly, because each converts without loss to an affine encoding.
"""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlx_kimi.quants.affine import Affine
from mlx_kimi.quants.matrix import Encoding, Matrix, Part
from mlx_kimi.utils import memory
from mlx_kimi.utils.units import round_up

GROUP = 128


@dataclass(frozen=True)
class Symmetric(Encoding):
    """Symmetric integer quantization: weight = scale · signed code. Rows are padded to whole groups of 128."""

    bits: int

    @property
    def name(self) -> str:
        return f"q{self.bits}g"

    @property
    def affine(self) -> Affine:
        """The affine encoding that represents the same weights exactly."""
        return Affine(self.bits, GROUP, centered=True)

    def parts(self, rows: int, cols: int) -> tuple[Part, ...]:
        codes, scales = self.affine.parts(rows, round_up(cols, GROUP))
        if self.bits == 3:  # Each row ends in one spare byte.
            codes = Part(mx.uint8, (rows, 4 * codes.shape[1] + 1))
        return codes, scales

    def to_affine(self, matrix: Matrix) -> Matrix:
        """Converts `matrix` without loss to the affine encoding. Its rows stay padded to whole groups."""
        codes, scales = matrix.parts
        if self.bits == 8:  # 8-bit codes are two's complement. Codes with fewer bits are already offset, as MLX's are.
            codes = memory.from_numpy(memory.view(codes) ^ np.uint32(0x80808080))
        elif self.bits == 3:
            codes = mx.contiguous(codes[:, :-1]).view(mx.uint32)
        return Matrix(self.affine, matrix.rows, round_up(matrix.cols, GROUP), (codes, scales))

    def decode(self, matrix: Matrix) -> mx.array:
        return self.to_affine(matrix).decode()[:, : matrix.cols]
