"""The encoder for VQ3R and VQ2R, WASTE's residual vector quantizations at 3 and 2 bits per weight.

Each vector of 8 weights is stored as the sum of one entry from each of that many codebooks, called stages, and each row
has a scale. The codebooks are fitted jointly, and a beam search chooses the entries.
"""

from collections.abc import Iterable
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_kimi.convert.weights import MLX_LOCK
from mlx_kimi.kernels import Kernels
from mlx_kimi.quants import VQ, Matrix
from mlx_kimi.quants.vq import BLOCK, VECTOR
from mlx_kimi.utils.units import ceil_div, round_up

ENTRIES = 256  # the number of entries in each codebook
SAMPLE = 300_000  # the number of vectors that a set of codebooks is fitted on


class Effort(NamedTuple):
    """The amount of search that one level of `--effort` stands for."""

    beam: int  # the beam width for encoding the weights
    refits: int  # the number of rounds in which the codebooks are refitted jointly
    refit_beam: int  # the beam width during those rounds

    def searches(self, stages: int) -> set[tuple[int, int]]:
        """The (stages, beam width) of every search that the encoder runs at this effort."""
        return {(1, 1), (stages, self.refit_beam), (stages, self.beam)}


EFFORTS = (Effort(1, 0, 1), Effort(4, 6, 4), Effort(8, 12, 8), Effort(16, 14, 8), Effort(32, 36, 16))


def _row_dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("rc,rc->r", a, b)


def _normalized_vectors(weights: np.ndarray) -> np.ndarray:
    """Scale each row to an RMS of 1, and cut the rows into vectors: [count, 8]."""
    rms = np.sqrt(_row_dots(weights, weights) / weights.shape[1])
    return (weights / np.where(rms > 0, rms, 1)[:, None]).reshape(-1, VECTOR)


def _to_float16(codebooks: np.ndarray) -> np.ndarray:
    """Round codebooks to float16 for storage. Subnormal values become zero, because WASTE reads them as zero."""
    return np.where(np.abs(codebooks) < 2**-14, 0, codebooks).astype(np.float16)


def _refit(vectors: np.ndarray, indices: np.ndarray, codebooks: np.ndarray) -> np.ndarray:
    """Fit the codebooks to fixed `indices` by least squares, with Gauss-Seidel sweeps over the stages.

    Unused entries keep their values. LAPACK is avoided because its rounding depends on its number of threads, and
    because those threads would compete with the search's.
    """
    chosen = np.ascontiguousarray(indices.T, np.intp)  # [stage, vector]
    columns = np.array(codebooks.swapaxes(1, 2), np.float64, order="C")  # [stage, dimension, entry]
    counts = [np.maximum(np.bincount(entries, minlength=ENTRIES), 1) for entries in chosen]
    sweeps = min(len(codebooks), 2)
    for dimension in range(VECTOR):
        decoded = sum(codebook[dimension][entries] for codebook, entries in zip(columns, chosen, strict=True))
        residuals = vectors[:, dimension] - decoded
        for _ in range(sweeps):
            for stage in range(len(codebooks)):
                change = np.bincount(chosen[stage], residuals, ENTRIES) / counts[stage]
                columns[stage, dimension] += change
                residuals -= change[chosen[stage]]
    return columns.swapaxes(1, 2)


class Encoder:
    """Fits codebooks, and encodes matrices with them. `effort` is an index into `EFFORTS`."""

    def __init__(self, kernels: Kernels, effort: int, stages: int = 3) -> None:
        self._stages = stages
        self._kernels = kernels
        self._effort = EFFORTS[effort]

    def fit(self, matrices: Iterable[np.ndarray], count: int) -> np.ndarray:
        """Fit codebooks, float16 [stage, entry, 8], to vectors sampled from `matrices`, of which there are `count`."""
        random = np.random.default_rng(0)
        samples = []
        for weights in matrices:
            vectors = _normalized_vectors(weights)
            sample_size = min(len(vectors), ceil_div(SAMPLE, count))
            samples.append(vectors[random.choice(len(vectors), sample_size, replace=False)])
        vectors = random.permutation(np.concatenate(samples))
        codebooks = self._initial_codebooks(vectors[: SAMPLE // 3], random)
        refits = self._effort.refits
        for i in range(refits):
            # A refit moves the entries only a little. So all but the last two take a longer step, and to save time
            # they use only a third of the sample.
            early = i < refits - 2
            batch = vectors
            if early and len(vectors) > SAMPLE // 2:
                start = i % 3 * len(vectors) // 3
                batch = vectors[start : start + SAMPLE // 3]
            indices = self._search(batch, codebooks, self._effort.refit_beam)
            step_size = 1.8 if early else 1
            codebooks = _to_float16(codebooks + step_size * (_refit(batch, indices, codebooks) - codebooks))
        return codebooks

    def encode(self, weights: np.ndarray, codebooks: np.ndarray) -> tuple[list[np.ndarray], float]:
        """Encode a matrix. Returns its indices and row scales in their stored layout, and the sum of squared errors."""
        rows, cols = weights.shape
        indices = np.zeros((round_up(rows, BLOCK), cols // VECTOR, self._stages), np.uint8)
        found = self._search(_normalized_vectors(weights), codebooks, self._effort.beam)
        indices[:rows] = found.reshape(rows, -1, self._stages)
        # Rows are stored in interleaved blocks. Viewing a vector's indices as one item moves them together.
        blocked = np.ascontiguousarray(
            indices.view(f"V{self._stages}").reshape(-1, BLOCK, cols // VECTOR).swapaxes(1, 2)
        )
        blocked = blocked[..., None].view(np.uint8)
        with MLX_LOCK:
            parts = mx.array(blocked), mx.array(np.ones(rows, np.float16))
            decoded = np.asarray(self._kernels.unpack(Matrix(VQ(self._stages), rows, cols, parts, mx.array(codebooks))))
        # For a row w that decodes to d, the best scale is s = w·d / d·d, and the squared error is |w - s d|².
        ww, wd, dd = _row_dots(weights, weights), _row_dots(weights, decoded), _row_dots(decoded, decoded)
        scales = (wd / np.maximum(dd, 1e-30)).astype(np.float16)
        s = scales.astype(np.float64)
        return [blocked, scales], float(np.maximum(ww - 2 * s * wd + s**2 * dd, 0).sum())

    def _initial_codebooks(self, vectors: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Fit each stage by k-means, on the residuals that the stages before it leave."""
        residuals = vectors
        stages = []
        for _ in range(self._stages):
            codebook = residuals[random.choice(len(residuals), ENTRIES, replace=len(residuals) < ENTRIES)][None]
            for _ in range(10):
                codebook = _refit(residuals, self._search(residuals, codebook, 1), codebook)
            residuals = residuals - codebook[0, self._search(residuals, codebook, 1)[:, 0]].astype(np.float32)
            stages.append(codebook)
        return _to_float16(np.concatenate(stages))

    def _search(self, vectors: np.ndarray, codebooks: np.ndarray, beam: int) -> np.ndarray:
        """The best codebook entries that a beam search finds for each vector: uint8 [vector, stage]."""
        with MLX_LOCK:
            found = np.asarray(self._kernels.search(mx.array(vectors), mx.array(codebooks.astype(np.float32)), beam))
        return found.astype(np.uint8)
