"""GGUF's block encodings. A row of weights is a run of blocks, and each block holds codes and their scales.

Each encoding has a reference dequantizer, such as `_q4_k(blocks, i)`. `i` is the array of weight positions in a block,
and the formulas give the byte and bit at which each field of weight `i` is stored.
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
    """Reads bit fields from all of a matrix's blocks at once. `data` is uint8 [blocks, bytes per block]."""

    def __init__(self, data: mx.array, table: np.ndarray | None) -> None:
        self._data = data
        self._table = table

    def bits(self, byte: Index, shift: Index = 0, count: int = 8) -> mx.array:
        """Returns the `count`-bit field that starts `shift` bits into `byte`, as int32 [blocks, weights].

        A field may reach into the next byte.
        """
        byte, shift = np.broadcast_arrays(np.atleast_1d(byte + shift // 8), shift % 8)
        value = self._data[:, from_numpy(byte)].astype(mx.int32)
        if shift.max() + count > 8:
            next_byte = np.minimum(byte + 1, self._data.shape[1] - 1)
            value = value | (self._data[:, from_numpy(next_byte)].astype(mx.int32) << 8)
        return (value >> from_numpy(shift.astype(np.int32))) & ((1 << count) - 1)

    def signed(self, byte: Index) -> mx.array:
        """Returns the signed 8-bit integer stored at `byte`."""
        return (self.bits(byte) ^ 128) - 128

    def half(self, byte: int) -> mx.array:
        """Returns the float16 stored at `byte`, as float32."""
        return _half(self.bits(byte, 0, 16))

    def grid(self, entry: mx.array, width: int = 8) -> mx.array:
        """Looks up each weight in an IQ encoding's codebook (its "grid"), where one entry covers `width` weights."""
        assert self._table is not None
        return from_numpy(self._table.ravel())[entry * width + mx.arange(256) % width].astype(mx.float32)


def _half(bits: mx.array) -> mx.array:
    return bits.astype(mx.uint16).view(mx.float16).astype(mx.float32)


def _signs(sign_codes: mx.array) -> mx.array:
    """Expands 7-bit sign codes to ±1 per weight. A code covers eight weights, an even number of them negative."""
    return from_numpy(SIGNS.ravel())[sign_codes * 8 + mx.arange(256) % 8]


# The eight signs of each 7-bit sign code. The eighth sign is the parity of the other seven.
SIGNS = np.array([[1 - 2 * ((s | s.bit_count() << 7) >> j & 1) for j in range(8)] for s in range(128)], np.int8)
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # of each 4-bit code


def _q8_0(blocks: Blocks, i: np.ndarray) -> mx.array:
    return blocks.half(0) * blocks.signed(2 + i)


def _nibbles(blocks: Blocks, start: int, i: np.ndarray) -> mx.array:
    """Returns each weight's 4-bit field. In every 16 bytes from `start`, byte j holds weights j and j + 16 of 32."""
    return blocks.bits(start + i // 32 * 16 + i % 16, i // 16 % 2 * 4, 4)


def _q4_0(blocks: Blocks, i: np.ndarray) -> mx.array:
    return blocks.half(0) * (_nibbles(blocks, 2, i) - 8)


def _q4_1(blocks: Blocks, i: np.ndarray) -> mx.array:
    return blocks.half(0) * _nibbles(blocks, 4, i) + blocks.half(2)


def _q5_0(blocks: Blocks, i: np.ndarray) -> mx.array:
    return blocks.half(0) * ((_nibbles(blocks, 6, i) | blocks.bits(2, i, 1) << 4) - 16)


def _q5_1(blocks: Blocks, i: np.ndarray) -> mx.array:
    return blocks.half(0) * (_nibbles(blocks, 8, i) | blocks.bits(4, i, 1) << 4) + blocks.half(2)


def _iq4_nl(blocks: Blocks, i: np.ndarray) -> mx.array:
    return blocks.half(0) * mx.array(IQ4_VALUES)[_nibbles(blocks, 2, i)]


def _iq4_xs(blocks: Blocks, i: np.ndarray) -> mx.array:
    scale = blocks.bits(4, i // 32 * 4, 4) | blocks.bits(2, i // 32 * 2, 2) << 4
    return blocks.half(0) * (scale - 32) * mx.array(IQ4_VALUES)[_nibbles(blocks, 8, i)]


def _mxfp4(blocks: Blocks, i: np.ndarray) -> mx.array:
    values = mx.array([*MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES)])
    return (blocks.bits(0) << 23).view(mx.float32) * values[_nibbles(blocks, 1, i)]


def _two_bits(blocks: Blocks, start: int, i: np.ndarray) -> mx.array:
    """Returns each weight's 2-bit field from the 64 bytes at `start`, in the order that the K-quants use."""
    return blocks.bits(start + i // 128 * 32 + i % 32, i // 32 % 4 * 2, 2)


def _q2_k(blocks: Blocks, i: np.ndarray) -> mx.array:
    return blocks.half(80) * blocks.bits(i // 16, 0, 4) * _two_bits(blocks, 16, i) - blocks.half(82) * blocks.bits(
        i // 16, 4, 4
    )


def _q3_k(blocks: Blocks, i: np.ndarray) -> mx.array:
    s = i // 16
    scale = blocks.bits(96 + s % 8, s // 8 * 4, 4) | blocks.bits(104 + s % 4, s // 4 * 2, 2) << 4
    return blocks.half(108) * (scale - 32) * ((_two_bits(blocks, 32, i) | blocks.bits(i % 32, i // 32, 1) << 2) - 4)


def _with_minimum(blocks: Blocks, i: np.ndarray, codes: mx.array) -> mx.array:
    """Dequantizes Q4_K or Q5_K `codes`, in which every 32 weights have a 6-bit scale and a 6-bit minimum.

    The first four scales (and minimums) have a byte each, whose top two bits belong to the last four.
    """
    s = i // 32 % 4

    def six_bits(offset: int) -> mx.array:
        first_four = blocks.bits(offset + s, 0, 6)
        last_four = blocks.bits(12 + s, offset - 4, 4) | blocks.bits(offset + s, 6, 2) << 4
        return mx.where(from_numpy(i) < 128, first_four, last_four)

    scale, minimum = six_bits(4), six_bits(8)
    return blocks.half(0) * scale * codes - blocks.half(2) * minimum


def _q4_k(blocks: Blocks, i: np.ndarray) -> mx.array:
    return _with_minimum(blocks, i, blocks.bits(16 + i // 64 * 32 + i % 32, i // 32 % 2 * 4, 4))


def _q5_k(blocks: Blocks, i: np.ndarray) -> mx.array:
    low = blocks.bits(48 + i // 64 * 32 + i % 32, i // 32 % 2 * 4, 4)
    return _with_minimum(blocks, i, low | blocks.bits(16 + i % 32, i // 32, 1) << 4)


def _q6_k(blocks: Blocks, i: np.ndarray) -> mx.array:
    codes = blocks.bits(i // 128 * 64 + i % 64, i // 64 % 2 * 4, 4) | _two_bits(blocks, 128, i) << 4
    return blocks.half(208) * blocks.signed(192 + i // 16) * (codes - 32)


def _iq2_xxs(blocks: Blocks, i: np.ndarray) -> mx.array:
    offset = 2 + i // 32 * 8
    octet = i // 8 % 4
    scale = blocks.half(0) * (2 * blocks.bits(offset + 7, 4, 4) + 1) / 8
    return scale * blocks.grid(blocks.bits(offset + octet)) * _signs(blocks.bits(offset + 4, 7 * octet, 7))


def _iq2_xs(blocks: Blocks, i: np.ndarray) -> mx.array:
    offset = 2 + i // 8 * 2
    scale = blocks.half(0) * (2 * blocks.bits(66, i // 16 * 4, 4) + 1) / 8
    return scale * blocks.grid(blocks.bits(offset, 0, 9)) * _signs(blocks.bits(offset, 9, 7))


def _iq3_xxs(blocks: Blocks, i: np.ndarray) -> mx.array:
    offset = 66 + i // 32 * 4
    scale = blocks.half(0) * (2 * blocks.bits(offset + 3, 4, 4) + 1) / 4
    return scale * blocks.grid(blocks.bits(2 + i // 4), 4) * _signs(blocks.bits(offset, 7 * (i // 8 % 4), 7))


def _iq2_s(blocks: Blocks, i: np.ndarray) -> mx.array:
    scale = blocks.half(0) * (2 * blocks.bits(74, i // 16 * 4, 4) + 1) / 8
    entry = blocks.bits(2 + i // 8) | blocks.bits(66, i // 8 * 2, 2) << 8
    return scale * blocks.grid(entry) * (1 - 2 * blocks.bits(34, i, 1))


def _iq3_s(blocks: Blocks, i: np.ndarray) -> mx.array:
    scale = blocks.half(0) * (2 * blocks.bits(106, i // 32 * 4, 4) + 1)
    entry = blocks.bits(2 + i // 4) | blocks.bits(66, i // 4, 1) << 8
    return scale * blocks.grid(entry, 4) * (1 - 2 * blocks.bits(74, i, 1))


def _tq1_0(blocks: Blocks, i: np.ndarray) -> mx.array:
    """A byte is a fraction of 256, whose first digits in base 3 are codes. The bytes are in groups of 32, 16 and 4."""
    groups = [i < 160, i < 240]
    byte = np.select(groups, [i % 32, 32 + i % 16], 48 + i % 4)
    digit = np.select(groups, [i // 32, (i - 160) // 16], (i - 240) // 4)
    return blocks.half(52) * (((blocks.bits(byte) * from_numpy(3**digit) & 255) * 3 >> 8) - 1)


def _tq2_0(blocks: Blocks, i: np.ndarray) -> mx.array:
    return blocks.half(64) * (_two_bits(blocks, 0, i) - 1)


def _ternary(blocks: Blocks, block_scale: mx.array, scale: mx.array, entry: mx.array, below: mx.array) -> mx.array:
    """Dequantizes IQ1 weights: a codebook value of -1, 0 or 1, plus 1/8 (minus if `below`), times the scales."""
    return block_scale * (2 * scale + 1) * ((blocks.grid(entry) - 8) / 8 + (1 - 2 * below) / 8)


def _iq1_s(blocks: Blocks, i: np.ndarray) -> mx.array:
    offset = 34 + i // 32 * 2
    entry = blocks.bits(2 + i // 8) | blocks.bits(offset, 3 * (i // 8 % 4), 3) << 8
    return _ternary(blocks, blocks.half(0), blocks.bits(offset, 12, 3), entry, blocks.bits(offset, 15, 1))


def _iq1_m(blocks: Blocks, i: np.ndarray) -> mx.array:
    block_scale = _half(
        blocks.bits(49, 4, 4) | blocks.bits(51, 4, 4) << 4 | blocks.bits(53, 4, 4) << 8 | blocks.bits(55, 4, 4) << 12
    )
    entry = blocks.bits(i // 8) | blocks.bits(32, i // 8 * 4, 3) << 8
    scale = blocks.bits(48 + i // 64 * 2, i // 16 % 4 * 3, 3)
    return _ternary(blocks, block_scale, scale, entry, blocks.bits(32, i // 8 * 4 + 3, 1))


@dataclass(frozen=True)
class Ggml(Encoding):
    """One of GGUF's block encodings, such as Q4_K."""

    label: str  # GGUF's name for the type
    id: int  # GGUF's number for the type
    block: int  # weights per block
    size: int  # bytes per block
    bits: int  # bits per code
    halves: tuple[int, ...]  # the byte offsets of a block's float16 scales
    weights: Callable[[Blocks, np.ndarray], mx.array] = field(repr=False)  # the reference dequantizer

    @property
    def name(self) -> str:
        return self.label.lower()

    @functools.cached_property
    def table(self) -> np.ndarray | None:
        """The codebook of an IQ encoding as uint8 [n, 8], or None for other encodings.

        IQ1's values -1, 0 and 1 are stored as 0, 8 and 16. IQ4's has two float16 values for each byte of codes.
        """
        if self.label.startswith("IQ4"):
            high, low = np.divmod(np.arange(256), 16)
            return np.array(IQ4_VALUES, np.float16)[np.stack([low, high], axis=1)].view(np.uint8).reshape(-1, 8)
        if not self.label.startswith("IQ"):
            return None
        from gguf import quants  # Imported late, because it takes half a second.

        quant_type = getattr(quants, self.label)
        quant_type.init_grid()
        grid = 8 * quant_type.grid + 8 if self.bits == 1 else quant_type.grid
        return grid.astype(np.uint8).reshape(-1, 8)

    def parts(self, rows: int, cols: int) -> tuple[Part, ...]:
        return (Part(mx.uint8, (rows, cols // self.block * self.size)),)

    def decode(self, matrix: Matrix) -> mx.array:
        blocks = Blocks(matrix.parts[0].reshape(-1, self.size), self.table)
        return self.weights(blocks, np.arange(self.block)).reshape(matrix.rows, matrix.cols)


GGML = {
    encoding.label: encoding
    for encoding in (
        Ggml("Q4_0", 2, 32, 18, 4, (0,), _q4_0),
        Ggml("Q4_1", 3, 32, 20, 4, (0, 2), _q4_1),
        Ggml("Q5_0", 6, 32, 22, 5, (0,), _q5_0),
        Ggml("Q5_1", 7, 32, 24, 5, (0, 2), _q5_1),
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
        Ggml("IQ4_NL", 20, 32, 18, 4, (0,), _iq4_nl),
        Ggml("IQ3_S", 21, 256, 110, 3, (0,), _iq3_s),
        Ggml("IQ2_S", 22, 256, 82, 2, (0,), _iq2_s),
        Ggml("IQ4_XS", 23, 256, 136, 4, (0,), _iq4_xs),
        Ggml("IQ1_M", 29, 256, 56, 1, (), _iq1_m),
        Ggml("TQ1_0", 34, 256, 54, 2, (52,), _tq1_0),
        Ggml("TQ2_0", 35, 256, 66, 2, (64,), _tq2_0),
        Ggml("MXFP4", 39, 32, 17, 4, (), _mxfp4),
    )
}
