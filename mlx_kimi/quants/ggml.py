"""GGUF's block encodings. A row is a run of blocks, each with its own codes and scales.

Each function gives a block's weights from formulas for where the fields of weight `i` lie in it.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from mlx_kimi.quants.matrix import Encoding, Matrix, Part
from mlx_kimi.quants.mxfp4 import MAGNITUDES
from mlx_kimi.utils.memory import from_numpy

Index = np.ndarray | int


class Blocks:
    def __init__(self, data: mx.array, table: np.ndarray | None) -> None:
        self._data, self._table = data, table

    def bits(self, byte: Index, shift: Index = 0, count: int = 8) -> mx.array:
        """[blocks, weights]: `count` bits, from bit `shift` of `byte` on. They may reach into the next byte."""
        byte, shift = np.broadcast_arrays(np.atleast_1d(byte + shift // 8), shift % 8)
        value = self._data[:, from_numpy(byte)].astype(mx.int32)
        if shift.max() + count > 8:
            value = (
                value | self._data[:, from_numpy(np.minimum(byte + 1, self._data.shape[1] - 1))].astype(mx.int32) << 8
            )
        return value >> from_numpy(shift.astype(np.int32)) & (1 << count) - 1

    def signed(self, byte: Index) -> mx.array:
        return (self.bits(byte) ^ 128) - 128

    def half(self, byte: int) -> mx.array:
        return _half(self.bits(byte, 0, 16))

    def grid(self, entry: mx.array, width: int = 8) -> mx.array:
        assert self._table is not None
        return from_numpy(self._table.ravel())[entry * width + mx.arange(256) % width].astype(mx.float32)


def _half(bits: mx.array) -> mx.array:
    return bits.astype(mx.uint16).view(mx.float16).astype(mx.float32)


def _signs(seven: mx.array) -> mx.array:
    """Seven bits stand for eight signs, of which an even number are negative."""
    return from_numpy(SIGNS.ravel())[seven * 8 + mx.arange(256) % 8]


SIGNS = np.array([[1 - 2 * ((s | s.bit_count() << 7) >> j & 1) for j in range(8)] for s in range(128)], np.int8)


def _q8_0(b: Blocks, i: np.ndarray) -> mx.array:
    return b.half(0) * b.signed(2 + i)


def _q4_0(b: Blocks, i: np.ndarray) -> mx.array:
    return b.half(0) * (b.bits(2 + i % 16, i // 16 * 4, 4) - 8)


def _mxfp4(b: Blocks, i: np.ndarray) -> mx.array:
    values = mx.array([*MAGNITUDES, *(-m for m in MAGNITUDES)])
    return (b.bits(0) << 23).view(mx.float32) * values[b.bits(1 + i % 16, i // 16 * 4, 4)]


def _two_bits(b: Blocks, start: int, i: np.ndarray) -> mx.array:
    return b.bits(start + i // 128 * 32 + i % 32, i // 32 % 4 * 2, 2)


def _q2_k(b: Blocks, i: np.ndarray) -> mx.array:
    return b.half(80) * b.bits(i // 16, 0, 4) * _two_bits(b, 16, i) - b.half(82) * b.bits(i // 16, 4, 4)


def _q3_k(b: Blocks, i: np.ndarray) -> mx.array:
    s = i // 16
    scale = b.bits(96 + s % 8, s // 8 * 4, 4) | b.bits(104 + s % 4, s // 4 * 2, 2) << 4
    return b.half(108) * (scale - 32) * ((_two_bits(b, 32, i) | b.bits(i % 32, i // 32, 1) << 2) - 4)


def _with_minimum(b: Blocks, i: np.ndarray, codes: mx.array) -> mx.array:
    """Q4_K and Q5_K: the first four scales have a byte each, and lend their top bits to the last four."""
    s = i // 32 % 4
    scale, least = (
        mx.where(from_numpy(i) < 128, b.bits(at + s, 0, 6), b.bits(12 + s, at - 4, 4) | b.bits(at + s, 6, 2) << 4)
        for at in (4, 8)
    )
    return b.half(0) * scale * codes - b.half(2) * least


def _q4_k(b: Blocks, i: np.ndarray) -> mx.array:
    return _with_minimum(b, i, b.bits(16 + i // 64 * 32 + i % 32, i // 32 % 2 * 4, 4))


def _q5_k(b: Blocks, i: np.ndarray) -> mx.array:
    low = b.bits(48 + i // 64 * 32 + i % 32, i // 32 % 2 * 4, 4)
    return _with_minimum(b, i, low | b.bits(16 + i % 32, i // 32, 1) << 4)


def _q6_k(b: Blocks, i: np.ndarray) -> mx.array:
    codes = b.bits(i // 128 * 64 + i % 64, i // 64 % 2 * 4, 4) | _two_bits(b, 128, i) << 4
    return b.half(208) * b.signed(192 + i // 16) * (codes - 32)


def _iq2_xxs(b: Blocks, i: np.ndarray) -> mx.array:
    at, octet = 2 + i // 32 * 8, i // 8 % 4
    scale = b.half(0) * (2 * b.bits(at + 7, 4, 4) + 1) / 8
    return scale * b.grid(b.bits(at + octet)) * _signs(b.bits(at + 4, 7 * octet, 7))


def _iq2_xs(b: Blocks, i: np.ndarray) -> mx.array:
    at, scale = 2 + i // 8 * 2, b.half(0) * (2 * b.bits(66, i // 16 * 4, 4) + 1) / 8
    return scale * b.grid(b.bits(at, 0, 9)) * _signs(b.bits(at, 9, 7))


def _iq3_xxs(b: Blocks, i: np.ndarray) -> mx.array:
    at = 66 + i // 32 * 4
    scale = b.half(0) * (2 * b.bits(at + 3, 4, 4) + 1) / 4
    return scale * b.grid(b.bits(2 + i // 4), 4) * _signs(b.bits(at, 7 * (i // 8 % 4), 7))


def _ternary(b: Blocks, d: mx.array, scale: mx.array, entry: mx.array, below: mx.array) -> mx.array:
    return d * (2 * scale + 1) * ((b.grid(entry) - 8) / 8 + (1 - 2 * below) / 8)


def _iq1_s(b: Blocks, i: np.ndarray) -> mx.array:
    at = 34 + i // 32 * 2
    entry = b.bits(2 + i // 8) | b.bits(at, 3 * (i // 8 % 4), 3) << 8
    return _ternary(b, b.half(0), b.bits(at, 12, 3), entry, b.bits(at, 15, 1))


def _iq1_m(b: Blocks, i: np.ndarray) -> mx.array:
    d = _half(b.bits(49, 4, 4) | b.bits(51, 4, 4) << 4 | b.bits(53, 4, 4) << 8 | b.bits(55, 4, 4) << 12)
    entry, scale = b.bits(i // 8) | b.bits(32, i // 8 * 4, 3) << 8, b.bits(48 + i // 64 * 2, i // 16 % 4 * 3, 3)
    return _ternary(b, d, scale, entry, b.bits(32, i // 8 * 4 + 3, 1))


@dataclass(frozen=True)
class Ggml(Encoding):
    label: str
    id: int  # GGUF's number for it
    block: int  # weights
    size: int  # and their bytes
    bits: int  # of a code
    halves: tuple[int, ...]  # where a block's float16 scales are
    weights: Callable[[Blocks, np.ndarray], mx.array] = field(repr=False)

    @property
    def name(self) -> str:
        return self.label.lower()

    @functools.cached_property
    def table(self) -> np.ndarray | None:
        """An IQ encoding's grid, a byte a value and eight to a row. IQ1's -1, 0 and 1 are 0, 8 and 16."""
        if not self.label.startswith("IQ"):
            return None
        from gguf import quants  # takes half a second to import

        own = getattr(quants, self.label)
        own.init_grid()
        return (8 * own.grid + 8 if self.bits == 1 else own.grid).astype(np.uint8).reshape(-1, 8)

    def parts(self, rows: int, cols: int) -> tuple[Part, ...]:
        return (Part(mx.uint8, (rows, cols // self.block * self.size)),)

    def decode(self, matrix: Matrix) -> mx.array:
        blocks = Blocks(matrix.parts[0].reshape(-1, self.size), self.table)
        return self.weights(blocks, np.arange(self.block)).reshape(matrix.rows, matrix.cols)


GGML = {
    encoding.label: encoding
    for encoding in (
        Ggml("Q4_0", 2, 32, 18, 4, (0,), _q4_0),
        Ggml("Q8_0", 8, 32, 34, 8, (0,), _q8_0),
        Ggml("Q2_K", 10, 256, 84, 2, (80, 82), _q2_k),
        Ggml("Q3_K", 11, 256, 110, 3, (108,), _q3_k),
        Ggml("Q4_K", 12, 256, 144, 4, (0, 2), _q4_k),
        Ggml("Q5_K", 13, 256, 176, 5, (0, 2), _q5_k),
        Ggml("Q6_K", 14, 256, 210, 6, (208,), _q6_k),
        Ggml("IQ2_XXS", 16, 256, 66, 2, (0,), _iq2_xxs),
        Ggml("IQ2_XS", 17, 256, 74, 2, (0,), _iq2_xs),
        Ggml("IQ3_XXS", 18, 256, 98, 3, (0,), _iq3_xxs),
        Ggml("IQ1_S", 19, 256, 50, 1, (0,), _iq1_s),
        Ggml("IQ1_M", 29, 256, 56, 1, (), _iq1_m),
        Ggml("MXFP4", 39, 32, 17, 4, (), _mxfp4),
    )
}
