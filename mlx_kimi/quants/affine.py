"""MLX's affine quantization: weight = scale · code + bias, with one scale and bias a group."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlx_kimi.quants.matrix import Encoding, Matrix, Part

GROUPS = (128, 64, 32)


@dataclass(frozen=True)
class Affine(Encoding):
    bits: int
    group: int
    scale_dtype: mx.Dtype = mx.float16
    centered: bool = False  # the middle code is zero, so the biases follow from the scales and are not held

    @property
    def name(self) -> str:
        return f"affine{self.bits}"

    @classmethod
    def widest(cls, bits: int, cols: int) -> "Affine | None":
        """The encoding with the largest group that divides a row, if any does."""
        return next((cls(bits, group) for group in GROUPS if cols % group == 0), None)

    def parts(self, rows: int, cols: int) -> tuple[Part, ...]:
        per_group = Part(self.scale_dtype, (rows, cols // self.group))
        return Part(mx.uint32, (rows, cols * self.bits // 32)), *[per_group] * (1 if self.centered else 2)

    def operands(self, parts: Sequence[mx.array], dtype: mx.Dtype) -> tuple[mx.array, mx.array, mx.array]:
        """Codes, scales and biases for MLX's ops, which compute in the type of the scales."""
        dtype = dtype if dtype == self.scale_dtype else mx.float32  # any other cast would change the weights
        scales = parts[1].astype(dtype)
        return parts[0], scales, scales * -(2 ** (self.bits - 1)) if self.centered else parts[2].astype(dtype)

    def decode(self, matrix: Matrix) -> mx.array:
        return mx.dequantize(*self.operands(matrix.parts, mx.float32), self.group, self.bits)

    def encode(self, weights: mx.array) -> Matrix:
        codes, scales, biases = mx.quantize(weights.astype(mx.float32), self.group, self.bits)
        parts = codes, scales.astype(self.scale_dtype), biases.astype(self.scale_dtype)
        return Matrix(self, weights.shape[0], weights.shape[1], parts)
