"""Scalar quantizers, for a container's symmetric trunk formats, a calibrated affine trunk, and MXFP4."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mlx_kimi.quants import Affine, mxfp4, symmetric

_MAGNITUDES = np.array(mxfp4.MAGNITUDES, np.float32)
# _NEAREST[i] is the MXFP4 code that is nearest to every magnitude from i / 4 up to (i + 1) / 4.
_NEAREST = np.abs((np.arange(25)[:, None] + 0.5) / 4 - _MAGNITUDES).argmin(axis=1).astype(np.uint8)
# A search rounds with each of these multiples of the scale that just spans a group, and then fits the scale again.
_SYMMETRIC_FACTORS = (1.03, 1.0, 0.97, 0.94, 0.91, 0.88)
_AFFINE_FACTORS = (1.0, 0.95, 0.9, 0.85)
_TINY = np.float32(1e-30)


class _Fit(NamedTuple):
    """Groups of weights as codes · scale + bias."""

    codes: np.ndarray
    scales: np.ndarray
    biases: np.ndarray


def _group_dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("rgw,rgw->rg", a, b)[..., None]


def _group_sums_of_squares(groups: np.ndarray) -> np.ndarray:
    return _group_dots(groups, groups)


def _grouped(array: np.ndarray, size: int) -> np.ndarray:
    return np.pad(array, [(0, 0), (0, -array.shape[1] % size)]).reshape(len(array), -1, size)


def _error_weights(groups: np.ndarray, importance: np.ndarray | None) -> np.ndarray:
    """Returns how much each weight's squared error counts. Those of a group add up to 1.

    `importance` is the mean square of each column's input. Without it, large weights count most. If all counted alike
    the search would clip those, which lowers the weights' error and yet raises Granite's KL divergence.
    """
    if importance is None:
        counts = np.square(groups) + 0.2 * _group_sums_of_squares(groups) / groups.shape[-1] + _TINY
    else:
        counts = _grouped(importance[None], groups.shape[-1]) + 1e-3 * importance.mean() + _TINY
    return np.broadcast_to(counts / counts.sum(-1, keepdims=True), groups.shape)


def _least_error(groups: np.ndarray, counts: np.ndarray, candidates: Iterator[_Fit]) -> _Fit:
    """Returns, for each group, the candidate with the least weighted error."""
    least = np.float32(np.inf)
    best: Any = (0, 0, 0)
    for codes, scales, biases in candidates:
        errors = codes * scales + biases - groups
        error = _group_dots(counts * errors, errors)
        best = [np.where(error < least, new, old) for new, old in zip((codes, scales, biases), best, strict=True)]
        least = np.fmin(least, error)
    return _Fit(*best)


def _pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Pack each row of codes into a stream of bytes, `bits` bits for each code, lowest bit first."""
    eights = codes.reshape(len(codes), -1, 8)  # Eight codes fill exactly `bits` bytes.
    words = np.uint64(0)
    for i in range(8):
        words = words | eights[..., i].astype("<u8") << np.uint64(bits * i)
    return np.ascontiguousarray(np.asarray(words)[..., None].view(np.uint8)[..., :bits])


def to_symmetric(
    weights: np.ndarray, bits: int, searches: bool = False, importance: np.ndarray | None = None
) -> list[np.ndarray]:
    """Quantize a matrix to signed integers with one scale for each group. Returns the packed codes and the scales.

    Below 8 bits there is one more negative code than positive ones. So a group whose largest weight is positive may
    get a negative scale, which gives the extra code to that side. Unless it `searches`, no weight is clipped.
    """
    groups = _grouped(weights, symmetric.GROUP)
    max_code = 2 ** (bits - 1) - 1
    min_code = -max_code if bits == 8 else -max_code - 1
    high, low = groups.max(-1, keepdims=True), groups.min(-1, keepdims=True)
    scale_if_positive = np.maximum(high / max_code, low / min_code)
    scale_if_negative = np.maximum(-low / max_code, -high / min_code)
    scales = np.where(scale_if_negative < scale_if_positive, -scale_if_negative, scale_if_positive).astype(np.float16)
    spanning = np.where(scales == 0, 1, scales).astype(np.float32)

    def rounded(factor: float) -> np.ndarray:
        return np.rint(groups / (factor * spanning)).clip(min_code, max_code)

    def refitted(codes: np.ndarray) -> _Fit:
        weighted = counts * codes
        fitted = _group_dots(weighted, groups) / (_group_dots(weighted, codes) + _TINY)
        return _Fit(codes, fitted.astype(np.float16), np.zeros_like(fitted))

    if searches:
        counts = _error_weights(groups, importance)
        codes, scales, _ = _least_error(groups, counts, map(refitted, map(rounded, _SYMMETRIC_FACTORS)))
    else:
        codes = rounded(1)
    codes = codes.astype(np.int8).reshape(len(weights), -1)
    return [codes if bits == 8 else _pack(codes - np.int8(min_code), bits), scales]


def to_affine(weights: np.ndarray, encoding: Affine, importance: np.ndarray) -> list[np.ndarray]:
    """Quantize a matrix as MLX stores it, with searched scales. Returns the packed codes, scales and biases."""
    groups = _grouped(weights, encoding.group)
    counts = _error_weights(groups, importance)
    max_code = 2**encoding.bits - 1
    high, low = groups.max(-1, keepdims=True), groups.min(-1, keepdims=True)
    mean = _group_dots(counts, groups)

    def fitted(factor: float) -> _Fit:
        step = factor * (high - low) / max_code + _TINY
        codes = np.rint((groups - (high + low) / 2) / step + max_code / 2).clip(0, max_code)
        mean_code = _group_dots(counts, codes)
        centered = codes - mean_code
        weighted = counts * centered
        scales = (_group_dots(weighted, groups - mean) / (_group_dots(weighted, centered) + 1e-9)).astype(np.float16)
        return _Fit(codes, scales, (mean - scales * mean_code).astype(np.float16))

    codes, scales, biases = _least_error(groups, counts, map(fitted, _AFFINE_FACTORS))
    return [_pack(codes.astype(np.uint8).reshape(len(weights), -1), encoding.bits), scales, biases]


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
