"""Round-to-nearest quantizers, for a container's symmetric trunk formats and for MXFP4."""

import numpy as np

from mlx_kimi.quants import mxfp4, symmetric

_MAGNITUDES = np.array(mxfp4.MAGNITUDES, np.float32)
# _NEAREST[i] is the MXFP4 code that is nearest to every magnitude from i / 4 up to (i + 1) / 4.
_NEAREST = np.abs((np.arange(25)[:, None] + 0.5) / 4 - _MAGNITUDES).argmin(axis=1).astype(np.uint8)


def _group_sums_of_squares(groups: np.ndarray) -> np.ndarray:
    return np.einsum("rgw,rgw->rg", groups, groups)[..., None]


def _pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Pack each row of codes into a stream of bytes, `bits` bits for each code, lowest bit first."""
    eights = codes.reshape(len(codes), -1, 8)  # Eight codes fill exactly `bits` bytes.
    words = np.uint64(0)
    for i in range(8):
        words = words | eights[..., i].astype("<u8") << np.uint64(bits * i)
    return np.ascontiguousarray(np.asarray(words)[..., None].view(np.uint8)[..., :bits])


def to_symmetric(weights: np.ndarray, bits: int) -> list[np.ndarray]:
    """Quantize a matrix to signed integers with one scale for each group. Returns the packed codes and the scales.

    Below 8 bits there is one more negative code than positive ones. So a group whose largest weight is positive may
    get a negative scale, which gives the extra code to that side.

    Outliers are not clipped. Clipping lowers the weights' error, but on Granite it raised the KL divergence by a third.
    """
    padded = np.pad(weights, [(0, 0), (0, -weights.shape[1] % symmetric.GROUP)])
    groups = padded.reshape(len(weights), -1, symmetric.GROUP)
    max_code = 2 ** (bits - 1) - 1
    min_code = -max_code if bits == 8 else -max_code - 1
    high, low = groups.max(-1, keepdims=True), groups.min(-1, keepdims=True)
    scale_if_positive = np.maximum(high / max_code, low / min_code)
    scale_if_negative = np.maximum(-low / max_code, -high / min_code)
    scales = np.where(scale_if_negative < scale_if_positive, -scale_if_negative, scale_if_positive).astype(np.float16)
    codes = np.rint(groups / np.where(scales == 0, 1, scales).astype(np.float32)).clip(min_code, max_code)
    codes = codes.astype(np.int8).reshape(len(weights), -1)
    return [codes if bits == 8 else _pack(codes - np.int8(min_code), bits), scales]


def to_mxfp4(weights: np.ndarray) -> tuple[list[np.ndarray], float]:
    """Quantize a matrix to MXFP4. Returns the packed codes and the exponents, and the sum of squared errors.

    Each group tries two power-of-two scales, and keeps the one with less error: the scale that may clip its largest
    weight, and the next one up.
    """
    magnitudes = np.abs(weights).reshape(len(weights), -1, mxfp4.GROUP)
    lower = (np.frexp(magnitudes.max(-1, keepdims=True))[1] - 3).clip(-126, 126)
    codes, errors = [], []
    for exponent in (lower, lower + 1):
        nearest = _NEAREST[np.minimum(np.ldexp(magnitudes, 2 - exponent), 24).astype(np.uint8)]
        codes.append(nearest)
        errors.append(_group_sums_of_squares(np.ldexp(_MAGNITUDES[nearest], exponent) - magnitudes))
    use_higher = errors[1] < errors[0]
    signed = np.where(use_higher, codes[1], codes[0]).reshape(weights.shape) | (weights < 0).view(np.uint8) << 3
    parts = [signed[:, 0::2] | signed[:, 1::2] << 4, (lower + use_higher + 127).astype(np.uint8)]
    return parts, float(np.minimum(*errors).sum(dtype=np.float64))
