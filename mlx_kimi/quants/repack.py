"""Three of GGUF's encodings are MLX's own with their bytes in another order. A trunk is held in MLX's."""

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
    stored, encoding = matrix.encoding, EQUIVALENTS[matrix.encoding]
    assert isinstance(stored, Ggml)
    scales, codes = np.split(memory.raw(matrix.parts[0]).reshape(-1, stored.size), [stored.size - 4 * stored.bits], 1)
    if stored.bits == 8:
        codes = codes ^ np.uint8(128)
    else:  # a byte holds weights j and j + 16 there, and two neighbours here
        even, odd = codes[:, 0::2], codes[:, 1::2]
        codes = np.concatenate([even & 15 | odd << 4, even >> 4 | odd & 240], axis=1)
    pairs = zip((codes, scales), encoding.parts(matrix.rows, matrix.cols), strict=True)
    parts = tuple(memory.from_bytes(np.ascontiguousarray(data).ravel(), *part) for data, part in pairs)
    return Matrix(encoding, matrix.rows, matrix.cols, parts)
