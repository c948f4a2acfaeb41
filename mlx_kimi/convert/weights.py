"""A checkpoint's weights as NumPy arrays, an expert's matrix or a block of trunk rows at a time."""

import math
import threading
from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from mlx_kimi.checkpoint import Bank, Tensor, files, trunk
from mlx_kimi.errors import CheckpointError
from mlx_kimi.kernels import Kernels
from mlx_kimi.quants import Dense, Matrix, Symmetric
from mlx_kimi.utils import memory

MLX_LOCK = threading.Lock()  # jobs overlap their reads and their NumPy, but use MLX one at a time


def squared(weights: np.ndarray) -> float:
    return float(np.einsum("rc,rc->r", weights, weights).sum(dtype=np.float64))


def relative_error(sums: np.ndarray) -> float:
    """From the sums of the squared errors and of the squared weights."""
    return math.sqrt(sums[0] / max(sums[1], 1e-30))


class Expert:
    """Read and checked as far as its format allows. Its matrices are 0 (gate), 1 (up) and 2 (down)."""

    def __init__(self, bank: Bank, number: int, kernels: Kernels) -> None:
        self._bank, self._number, self._kernels, self._record = bank, number, kernels, bank.record(number)
        data = [files.read(extent) for extent in self._record.reads]
        bank.check(number, data, checksum=True)
        places = zip(self._record.places, bank.layout.parts, strict=True)
        self.parts = [data[read][at : at + part.nbytes] for (read, at), part in places]

    def matrix(self, which: int) -> np.ndarray:
        bank = self._bank
        encoding, rows, cols = bank.layout.matrices[which]
        own = bank.layout.by_matrix(self.parts)[which]
        with MLX_LOCK:
            parts = (memory.from_bytes(data, *part) for data, part in zip(own, encoding.parts(rows, cols), strict=True))
            book = mx.array(bank.codebooks[which]) if bank.codebooks else None
            weights = np.asarray(self._kernels.unpack(Matrix(encoding, rows, cols, tuple(parts), book)))
        return _finite(weights, f"{self._record.reads[0].path}: expert {self._number} of layer {bank.layer}")


def row_blocks(name: str, tensor: Tensor, kernels: Kernels) -> Iterator[tuple[range, np.ndarray]]:
    step = max(1, trunk.BLOCK_WEIGHTS // tensor.cols)
    for start in range(0, tensor.rows, step):
        rows = range(start, min(start + step, tensor.rows))
        matrix = trunk.read_rows(tensor, [rows])
        weights = (
            matrix.decode()
            if isinstance(matrix.encoding, Symmetric) or matrix.encoding == Dense(mx.int32)
            else kernels.unpack(matrix)
        )
        yield rows, _finite(np.asarray(weights), f"{tensor.extents[0].path}: {name}")


def _finite(weights: np.ndarray, what: str) -> np.ndarray:
    if not np.isfinite(weights).all():
        raise CheckpointError(f"{what} has weights that are not finite. {files.AGAIN}")
    return weights
