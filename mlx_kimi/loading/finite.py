"""Finding weights that are NaN or infinite, and naming their file."""

import mlx.core as mx

from mlx_kimi.checkpoint import Extent, files
from mlx_kimi.errors import CheckpointError
from mlx_kimi.utils import memory


def not_finite_error(extents: tuple[Extent, ...], what: str) -> CheckpointError:
    paths = " or ".join(dict.fromkeys(str(extent.path) for extent in extents))
    return CheckpointError(f"{paths}: {what} has weights that are not finite (NaN or infinite). {files.REDOWNLOAD}")


def is_finite(array: mx.array) -> bool:
    """Returns whether no value is NaN or infinite.

    It looks at the exponents' bits, since MLX is slow at this on a CPU and NumPy has no bfloat16.
    """
    exponent_mask = {mx.float32: 0x7F800000, mx.bfloat16: 0x7F80, mx.float16: 0x7C00}[array.dtype]
    bits = memory.raw(array).view(f"<u{array.dtype.size}")
    chunks = (bits[start : start + 2**22] for start in range(0, len(bits), 2**22))
    return all(((chunk & exponent_mask) != exponent_mask).all() for chunk in chunks)
