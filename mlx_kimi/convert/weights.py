"""Reading a checkpoint's weights as dequantized NumPy arrays, one expert matrix or block of trunk rows at a time."""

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

MLX_LOCK = threading.Lock()  # Worker threads read files and run NumPy in parallel, but only one may use MLX at a time.
GATE, UP, DOWN = PROJECTIONS = range(3)  # the indices of an expert's three matrices


def sum_of_squares(weights: np.ndarray) -> float:
    return float(np.einsum("rc,rc->r", weights, weights).sum(dtype=np.float64))


def relative_error(sums: np.ndarray) -> float:
    """The norm of the error over the norm of the weights, from [sum of squared errors, sum of squared weights]."""
    return math.sqrt(sums[0] / max(sums[1], 1e-30))


class Expert:
    """One routed expert's stored bytes, read from disk and checked as far as the file format allows."""

    def __init__(self, bank: Bank, expert_id: int, kernels: Kernels) -> None:
        self._bank = bank
        self._id = expert_id
        self._kernels = kernels
        self._record = bank.record(expert_id)
        data = [files.read(extent) for extent in self._record.reads]
        bank.check(expert_id, data, checksum=True)
        places = zip(self._record.places, bank.layout.parts, strict=True)
        # The raw bytes of each stored array, such as a matrix's codes or its scales.
        self.parts = [data[read][start : start + part.nbytes] for (read, start), part in places]

    def matrix(self, projection: int) -> np.ndarray:
        """Dequantize the GATE, UP or DOWN matrix. Raises if one of its weights is not finite."""
        bank = self._bank
        encoding, rows, cols = bank.layout.matrices[projection]
        stored = zip(bank.layout.by_matrix(self.parts)[projection], encoding.parts(rows, cols), strict=True)
        with MLX_LOCK:
            parts = tuple(memory.from_bytes(data, *part) for data, part in stored)
            codebook = mx.array(bank.codebooks[projection]) if bank.codebooks else None
            weights = np.asarray(self._kernels.unpack(Matrix(encoding, rows, cols, parts, codebook)))
        return _require_finite(weights, f"{self._record.reads[0].path}: expert {self._id} of layer {bank.layer}")


def row_blocks(name: str, tensor: Tensor, kernels: Kernels) -> Iterator[tuple[range, np.ndarray]]:
    """Yield a trunk tensor in blocks, as row numbers and their dequantized weights. Raises if one is not finite."""
    block_rows = max(1, trunk.BLOCK_WEIGHTS // tensor.cols)
    for start in range(0, tensor.rows, block_rows):
        rows = range(start, min(start + block_rows, tensor.rows))
        matrix = trunk.read_rows(tensor, [rows])
        if isinstance(matrix.encoding, Symmetric) or matrix.encoding == Dense(mx.int32):
            weights = matrix.decode()
        else:
            weights = kernels.unpack(matrix)
        yield rows, _require_finite(np.asarray(weights), f"{tensor.extents[0].path}: {name}")


def _require_finite(weights: np.ndarray, what: str) -> np.ndarray:
    if not np.isfinite(weights).all():
        raise CheckpointError(f"{what} has weights that are not finite. {files.REDOWNLOAD}")
    return weights
