"""MLX's affine quantization: weight = scale · code + bias, with one scale and one bias per group of weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlx_kimi.quants.matrix import Encoding, Matrix, Part

GROUPS = (128, 64, 32)


@dataclass(frozen=True)
class Affine(Encoding):
    """Affine quantization with `bits` bits per code, and `group` consecutive weights of a row per scale."""

    bits: int
    group: int
    scale_dtype: mx.Dtype = mx.float16
    centered: bool = False  # if set, the middle code means zero, so biases are derived from scales and not stored

    @property
    def name(self) -> str:
        return f"affine{self.bits}"

    @classmethod
    def with_largest_group(cls, bits: int, cols: int) -> "Affine | None":
        """Returns the encoding with the largest group size that divides `cols`, or None if no group size does."""
        return next((cls(bits, group) for group in GROUPS if cols % group == 0), None)

    def parts(self, rows: int, cols: int) -> tuple[Part, ...]:
        codes = Part(mx.uint32, (rows, cols * self.bits // 32))
        scales = biases = Part(self.scale_dtype, (rows, cols // self.group))
        return (codes, scales) if self.centered else (codes, scales, biases)

    def operands(self, parts: Sequence[mx.array], dtype: mx.Dtype) -> tuple[mx.array, mx.array, mx.array]:
        """Returns (codes, scales, biases) for MLX's quantized ops, which compute in the dtype of the scales.

        Scales and biases come in `dtype` if they are stored in it, and otherwise in float32: any other cast would
        change the weights.
        """
        if dtype != self.scale_dtype:
            dtype = mx.float32
        scales = parts[1].astype(dtype)
        biases = scales * -(2 ** (self.bits - 1)) if self.centered else parts[2].astype(dtype)
        return parts[0], scales, biases

    def decode(self, matrix: Matrix) -> mx.array:
        return mx.dequantize(*self.operands(matrix.parts, mx.float32), self.group, self.bits)

    def encode(self, weights: mx.array) -> Matrix:
        """Quantizes a [rows, cols] array of weights."""
        codes, scales, biases = mx.quantize(weights.astype(mx.float32), self.group, self.bits)
        parts = codes, scales.astype(self.scale_dtype), biases.astype(self.scale_dtype)
        return Matrix(self, weights.shape[0], weights.shape[1], parts)
