"""The encoders that round each weight on its own: WASTE's trunk formats, and MXFP4. Each gives its encoding's parts."""

import numpy as np

from mlx_kimi.quants import mxfp4, symmetric

_MAGNITUDES = np.array(mxfp4.MAGNITUDES, np.float32)
_NEAREST = np.abs((np.arange(25)[:, None] + 0.5) / 4 - _MAGNITUDES).argmin(axis=1).astype(np.uint8)  # by quarters


def _squares(groups: np.ndarray) -> np.ndarray:
    return np.einsum("rgw,rgw->rg", groups, groups)[..., None]


def _pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Each row as a stream of bits, lowest first."""
    eights, words = codes.reshape(len(codes), -1, 8), np.uint64(0)
    for i in range(8):
        words = words | eights[..., i].astype("<u8") << np.uint64(bits * i)
    return np.ascontiguousarray(np.asarray(words)[..., None].view(np.uint8)[..., :bits])


def to_symmetric(weights: np.ndarray, bits: int) -> list[np.ndarray]:
    """Below 8 bits a scale may be negative, so that the code to spare, the lowest, serves a group's larger side.

    Nothing is clipped. That would lower the weights' error, but on Granite it raised the KL divergence by a third.
    """
    padded = np.pad(weights, [(0, 0), (0, -weights.shape[1] % symmetric.GROUP)])
    groups, top = padded.reshape(len(weights), -1, symmetric.GROUP), 2 ** (bits - 1) - 1
    bottom, high, low = -top if bits == 8 else -top - 1, groups.max(-1, keepdims=True), groups.min(-1, keepdims=True)
    upright, flipped = np.maximum(high / top, low / bottom), np.maximum(-low / top, -high / bottom)
    scales = np.where(flipped < upright, -flipped, upright).astype(np.float16)
    codes = np.rint(groups / np.where(scales == 0, 1, scales).astype(np.float32)).clip(bottom, top)
    codes = codes.astype(np.int8).reshape(len(weights), -1)
    return [codes if bits == 8 else _pack(codes - np.int8(bottom), bits), scales]


def to_mxfp4(weights: np.ndarray) -> tuple[list[np.ndarray], float]:
    """Also the squared error. Each group takes the better of the power that clips its largest weight and the next."""
    sizes = np.abs(weights).reshape(len(weights), -1, mxfp4.GROUP)
    lower = (np.frexp(sizes.max(-1, keepdims=True))[1] - 3).clip(-126, 126)
    codes = [_NEAREST[np.minimum(np.ldexp(sizes, 2 - power), 24).astype(np.uint8)] for power in (lower, lower + 1)]
    errors = [_squares(np.ldexp(_MAGNITUDES[own], lower + i) - sizes) for i, own in enumerate(codes)]
    higher = errors[1] < errors[0]
    signed = np.where(higher, codes[1], codes[0]).reshape(weights.shape) | (weights < 0).view(np.uint8) << 3
    parts = [signed[:, 0::2] | signed[:, 1::2] << 4, (lower + higher + 127).astype(np.uint8)]
    return parts, float(np.minimum(*errors).sum(dtype=np.float64))
