"""The rounding that DeepSeek-V4 was trained with, and that its official graph repeats at inference.

A KV vector's channels without RoPE pass through FP8. The indexer's queries and keys pass through a Hadamard transform,
which spreads their outliers, and then through FP4. Each block of channels has the smallest power-of-two scale that
brings it within the format's range.
"""

from typing import NamedTuple

import mlx.core as mx

from mlx_kimi.configs.deepseek4 import FP4_BLOCK, FP8_BLOCK

ARITHMETIC = "DeepSeek-V4 2"  # Increase this whenever the rounding changes.
_EXPONENT_BITS, _MANTISSA_BITS = 0x7F800000, 0x007FFFFF  # of a float32


class _Format(NamedTuple):
    block: int
    largest: float
    smallest_normal: float
    mantissa_bits: int
    min_block_peak: float  # A block's scale is never less than it would be for a largest magnitude of this.


_E4M3 = _Format(FP8_BLOCK, 448.0, 2.0**-6, 3, 1e-4)
_E2M1 = _Format(FP4_BLOCK, 6.0, 1.0, 1, 6 * 2.0**-120)


def _round(x: mx.array, to: _Format) -> mx.array:
    """Returns the nearest values of a format, with ties to even, in float32."""
    blocks = x.astype(mx.float32).reshape(-1, to.block)
    magnitudes = mx.abs(blocks)
    ratio = mx.maximum(magnitudes.max(axis=1, keepdims=True), to.min_block_peak) * (1 / to.largest)
    scale = ((ratio.view(mx.uint32) + _MANTISSA_BITS) & _EXPONENT_BITS).view(mx.float32)  # rounded up to a power of two
    binade = (mx.maximum(magnitudes, scale * to.smallest_normal).view(mx.uint32) & _EXPONENT_BITS).view(mx.float32)
    step = binade * 2.0**-to.mantissa_bits
    return (mx.round(blocks / step) * step).reshape(x.shape)


def round_kv(x: mx.array, rope_width: int) -> mx.array:
    """Rounds KV vectors [..., width], apart from their last `rope_width` channels."""
    return mx.concatenate([_round(x[..., :-rope_width], _E4M3), x[..., -rope_width:]], axis=-1)


def round_for_indexer(x: mx.array) -> mx.array:
    """Transforms and rounds the indexer's queries or keys. The transform alone would change no score."""
    return _round(mx.hadamard_transform(x.astype(mx.float32)), _E2M1)
