"""Encoding weights as VQ3R: codebooks that are fitted together, and a beam search over them."""

from collections.abc import Iterable
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_kimi.convert.weights import MLX_LOCK
from mlx_kimi.kernels import Kernels
from mlx_kimi.quants import VQ, Matrix
from mlx_kimi.quants.vq import BLOCK, VECTOR

STAGES, ENTRIES = 3, 256
SAMPLE = 300_000  # vectors that a set of codebooks is fitted on


class Effort(NamedTuple):
    beam: int
    refits: int
    refit_beam: int

    @property
    def searches(self) -> set[tuple[int, int]]:
        """The stages and the beam of each search that it makes."""
        return {(1, 1), (STAGES, self.refit_beam), (STAGES, self.beam)}


EFFORTS = (Effort(1, 0, 1), Effort(4, 6, 4), Effort(8, 12, 8), Effort(16, 14, 8), Effort(32, 36, 16))


def _normalized(weights: np.ndarray) -> np.ndarray:
    """Vectors [count, 8] of rows that have a mean square of 1."""
    size = np.sqrt(np.einsum("rc,rc->r", weights, weights) / weights.shape[1])
    return (weights / np.where(size > 0, size, 1)[:, None]).reshape(-1, VECTOR)


def _storable(books: np.ndarray) -> np.ndarray:
    """As float16, without subnormals, which WASTE reads as zero."""
    return np.where(np.abs(books) < 2**-14, 0, books).astype(np.float16)


def _refit(vectors: np.ndarray, indices: np.ndarray, books: np.ndarray) -> np.ndarray:
    """The least-squares codebooks for these indices, by Gauss-Seidel over the stages. Unused entries stay.

    Not by LAPACK, whose rounding depends on its threads, and whose threads would compete with the search's.
    """
    chosen, columns = np.ascontiguousarray(indices.T, np.intp), np.array(books.swapaxes(1, 2), np.float64, order="C")
    counts = [np.maximum(np.bincount(own, minlength=ENTRIES), 1) for own in chosen]
    for dimension in range(VECTOR):
        rests = vectors[:, dimension] - sum(book[dimension][own] for book, own in zip(columns, chosen, strict=True))
        for stage in [*range(len(books))] * min(len(books), 2):
            change = np.bincount(chosen[stage], rests, ENTRIES) / counts[stage]
            columns[stage, dimension] += change
            rests -= change[chosen[stage]]
    return columns.swapaxes(1, 2)


class Encoder:
    def __init__(self, kernels: Kernels, effort: int) -> None:
        self._kernels, self._effort = kernels, EFFORTS[effort]

    def fit(self, matrices: Iterable[np.ndarray], count: int) -> np.ndarray:
        """Codebooks, float16 [stage, entry, 8], for weights like those of these `count` matrices."""
        random, drawn = np.random.default_rng(0), []
        for weights in matrices:
            vectors = _normalized(weights)
            drawn.append(vectors[random.choice(len(vectors), min(len(vectors), -(-SAMPLE // count)), replace=False)])
        vectors = random.permutation(np.concatenate(drawn))
        rests, stages = vectors[: SAMPLE // 3], []
        for _ in range(STAGES):  # k-means, on what the stages before have left
            book = rests[random.choice(len(rests), ENTRIES, replace=len(rests) < ENTRIES)][None]
            for _ in range(10):
                book = _refit(rests, self._search(rests, book, 1), book)
            rests = rests - book[0, self._search(rests, book, 1)[:, 0]].astype(np.float32)
            stages.append(book)
        books, refits = _storable(np.concatenate(stages)), self._effort.refits
        for turn in range(refits):
            # A refit moves the entries only a little, so the early ones overshoot, on a part of the sample.
            early = turn < refits - 2
            some = (
                vectors[turn % 3 * len(vectors) // 3 :][: SAMPLE // 3]
                if early and len(vectors) > SAMPLE // 2
                else vectors
            )
            indices = self._search(some, books, self._effort.refit_beam)
            books = _storable(books + (1.8 if early else 1) * (_refit(some, indices, books) - books))
        return books

    def encode(self, weights: np.ndarray, books: np.ndarray) -> tuple[list[np.ndarray], float]:
        """The indices and the scales as they are stored, and the squared error."""
        rows, cols = weights.shape
        indices = np.zeros((-(-rows // BLOCK) * BLOCK, cols // VECTOR, STAGES), np.uint8)
        indices[:rows] = self._search(_normalized(weights), books, self._effort.beam).reshape(rows, -1, STAGES)
        blocked = np.ascontiguousarray(indices.view("V3").reshape(-1, BLOCK, cols // VECTOR).swapaxes(1, 2))
        blocked = blocked[..., None].view(np.uint8)
        with MLX_LOCK:
            parts = mx.array(blocked), mx.array(np.ones(rows, np.float16))
            decoded = np.asarray(self._kernels.unpack(Matrix(VQ(), rows, cols, parts, mx.array(books))))
        own, shared, new = (
            np.einsum("rc,rc->r", a, b) for a, b in ((weights, weights), (weights, decoded), (decoded,) * 2)
        )
        scales = (shared / np.maximum(new, 1e-30)).astype(np.float16)  # each row's best, now that its indices are known
        wide = scales.astype(np.float64)
        return [blocked, scales], float(np.maximum(own - 2 * wide * shared + wide**2 * new, 0).sum())

    def _search(self, vectors: np.ndarray, books: np.ndarray, beam: int) -> np.ndarray:
        with MLX_LOCK:
            found = np.asarray(self._kernels.search(mx.array(vectors), mx.array(books.astype(np.float32)), beam))
        return found.astype(np.uint8)
