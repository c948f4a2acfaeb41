"""MXFP4: 4-bit floats, packed low nibble first. Every 32 weights share a power-of-two scale."""

from dataclasses import dataclass

import mlx.core as mx

from mlx_kimi.quants.matrix import Encoding, Matrix, Part

GROUP = 32
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def e2m1_values(codes: mx.array) -> mx.array:
    """Returns the values of packed 4-bit floats, as [rows, bytes, 2]."""
    pairs = codes.view(mx.uint8)
    code_values = mx.array([*MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES)])
    return code_values[mx.stack([pairs & 15, pairs >> 4], axis=-1)]


def powers_of_two(exponents: mx.array) -> mx.array:
    """Returns 2^(exponent - 127), in which 2^-127 becomes 0."""
    return (exponents.astype(mx.uint32) << 23).view(mx.float32)


@dataclass(frozen=True)
class Mxfp4(Encoding):
    """The MXFP4 encoding as MLX stores it: one array of packed codes, and one of 8-bit exponents."""

    @property
    def name(self) -> str:
        return "mxfp4"

    def parts(self, rows: int, cols: int) -> tuple[Part, ...]:
        return Part(mx.uint32, (rows, cols // 8)), Part(mx.uint8, (rows, cols // GROUP))

    def decode(self, matrix: Matrix) -> mx.array:
        codes, scales = matrix.parts
        values = e2m1_values(codes).reshape(matrix.rows, -1, GROUP)
        return (values * powers_of_two(scales)[..., None]).reshape(matrix.rows, matrix.cols)
