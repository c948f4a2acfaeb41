"""MLX's two encodings that use 8-bit floats (E4M3): MXFP8 for its codes, and NVFP4 for its scales."""

from dataclasses import dataclass

import mlx.core as mx

from mlx_kimi.quants.matrix import Encoding, Matrix, Part
from mlx_kimi.quants.mxfp4 import e2m1_values, powers_of_two


def _e4m3_values(codes: mx.array) -> mx.array:
    """Returns the values of uint8 codes. Their bits, moved into a float16, give those values over 256."""
    bits = codes.astype(mx.uint16)
    return ((bits & 128) << 8 | (bits & 127) << 7).view(mx.float16).astype(mx.float32) * 256


@dataclass(frozen=True)
class Mxfp8(Encoding):
    """8-bit floats. Every 32 weights share a power-of-two scale."""

    @property
    def name(self) -> str:
        return "mxfp8"

    def parts(self, rows: int, cols: int) -> tuple[Part, ...]:
        return Part(mx.uint32, (rows, cols // 4)), Part(mx.uint8, (rows, cols // 32))

    def decode(self, matrix: Matrix) -> mx.array:
        codes, scales = matrix.parts
        values = _e4m3_values(codes.view(mx.uint8)).reshape(matrix.rows, -1, 32)
        return (values * powers_of_two(scales)[..., None]).reshape(matrix.rows, matrix.cols)


@dataclass(frozen=True)
class Nvfp4(Encoding):
    """MXFP4's codes, of which every 16 share an 8-bit float as their scale. The kernels need rows of 32 n weights."""

    @property
    def name(self) -> str:
        return "nvfp4"

    def parts(self, rows: int, cols: int) -> tuple[Part, ...]:
        return Part(mx.uint32, (rows, cols // 8)), Part(mx.uint8, (rows, cols // 16))

    def decode(self, matrix: Matrix) -> mx.array:
        codes, scales = matrix.parts
        values = e2m1_values(codes).reshape(matrix.rows, -1, 16)
        return (values * _e4m3_values(scales)[..., None]).reshape(matrix.rows, matrix.cols)
