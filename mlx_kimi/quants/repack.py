"""Lossless conversion of GGUF's Q8_0, Q4_0 and MXFP4 to MLX's encodings, which differ only in byte layout.

Trunk (non-expert) weights are held in memory in the MLX encoding.
"""

import numpy as np

from mlx_kimi.quants.affine import Affine
from mlx_kimi.quants.ggml import GGML, Ggml
from mlx_kimi.quants.matrix import Encoding, Matrix
from mlx_kimi.quants.mxfp4 import Mxfp4
from mlx_kimi.utils import memory

EQUIVALENTS: dict[Encoding, Encoding] = {
    GGML["Q8_0"]: Affine(8, 32, centered=True),
    GGML["Q4_0"]: Affine(4, 32, centered=True),
    GGML["MXFP4"]: Mxfp4(),
}


def repack(matrix: Matrix) -> Matrix:
    """Converts a matrix from a GGUF encoding in `EQUIVALENTS` to the matching MLX encoding."""
    stored = matrix.encoding
    encoding = EQUIVALENTS[stored]
    assert isinstance(stored, Ggml)
    blocks = memory.raw(matrix.parts[0]).reshape(-1, stored.size)
    scale_bytes = stored.size - 4 * stored.bits  # A block is one scale followed by 32 codes.
    scales, codes = np.split(blocks, [scale_bytes], 1)
    if stored.bits == 8:
        codes = codes ^ np.uint8(128)
    else:  # In GGUF a byte holds weights j and j + 16. In MLX it holds two neighbouring weights.
        even, odd = codes[:, 0::2], codes[:, 1::2]
        codes = np.concatenate([even & 15 | odd << 4, even >> 4 | odd & 240], axis=1)
    pairs = zip((codes, scales), encoding.parts(matrix.rows, matrix.cols), strict=True)
    parts = tuple(memory.from_bytes(np.ascontiguousarray(data).ravel(), *part) for data, part in pairs)
    return Matrix(encoding, matrix.rows, matrix.cols, parts)
