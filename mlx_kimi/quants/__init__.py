"""Weight encodings (quantization formats). Each module defines what one stores and how to dequantize it in MLX."""

from mlx_kimi.quants.affine import Affine
from mlx_kimi.quants.dense import Dense
from mlx_kimi.quants.expert_layout import ExpertLayout
from mlx_kimi.quants.fp8 import Mxfp8, Nvfp4
from mlx_kimi.quants.ggml import GGML, Ggml
from mlx_kimi.quants.matrix import Encoding, Matrix, MatrixLayout, Part
from mlx_kimi.quants.mxfp4 import Mxfp4
from mlx_kimi.quants.symmetric import Symmetric
from mlx_kimi.quants.vq import VQ

__all__ = [
    "GGML",
    "VQ",
    "Affine",
    "Dense",
    "Encoding",
    "ExpertLayout",
    "Ggml",
    "Matrix",
    "MatrixLayout",
    "Mxfp4",
    "Mxfp8",
    "Nvfp4",
    "Part",
    "Symmetric",
]
