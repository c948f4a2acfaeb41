"""Routed experts, multiplied where they lie in the cache: down · activation(gate · x, up · x).

`out` is float32 [tokens · top_k, width], a row for each choice that a token made. A call fills the rows
of its jobs and returns `out`, or an array that replaces it. How a row is computed depends only on
how many rows its expert has in the pass, so its bits do not depend on which jobs share a call.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_kimi import memory
from mlx_kimi.checkpoint import ExpertForm
from mlx_kimi.config import Activation
from mlx_kimi.kernels import activate, gpu, linear, native
from mlx_kimi.quants import VQ, Matrix

_FEW_ON_METAL = 16  # rows of an expert; with more, it is unpacked for a matrix product
_FEW_FOR_TABLES = 8  # rows of a VQ expert that the CPU takes one at a time
_VECTORS_A_CALL = 64


@dataclass(frozen=True, eq=False)
class Layer:
    form: ExpertForm
    activation: Activation
    codebooks: Sequence[mx.array | None] = (None, None, None)

    @cached_property
    def wide_codebooks(self) -> list[np.ndarray | None]:
        return [None if book is None else native.aligned_floats(book) for book in self.codebooks]


class Job(NamedTuple):
    """One expert, and the rows of `out` that are its to fill."""

    pool: int
    offsets: Sequence[Sequence[int]]  # in bytes: the parts of gate, of up and of down
    rows: np.ndarray


def plain(out: mx.array, x: mx.array, layer: Layer, pools: Sequence[mx.array], jobs: Sequence[Job]) -> mx.array:
    def product(inputs: mx.array, job: Job, which: int) -> mx.array:
        (encoding, rows, cols), data = layer.form.matrices[which], memory.raw(pools[job.pool])
        places = zip(job.offsets[which], encoding.parts(rows, cols), strict=True)
        parts = tuple(memory.from_bytes(data[at : at + part.nbytes], *part) for at, part in places)
        y = linear.plain(inputs, Matrix(encoding, rows, cols, parts, layer.codebooks[which]))
        mx.eval(y)  # one decoded matrix at a time
        return y

    for job in jobs:
        inputs = x[memory.from_numpy(job.rows // (len(out) // len(x)))].astype(mx.float32)
        hidden = activate.plain(product(inputs, job, 0), product(inputs, job, 1), layer.activation)
        out[memory.from_numpy(job.rows)] = product(hidden, job, 2)
    return out


def cpu(
    library: native.Library,
    out: mx.array,
    x: mx.array,
    layer: Layer,
    pools: Sequence[mx.array],
    jobs: Sequence[Job],
) -> mx.array:
    form, inputs, results, top_k = layer.form, native.floats(x), np.asarray(out), len(out) // len(x)
    forms = [native.form(*matrix, library.input_bits) for matrix in form.matrices]
    bases = [memory.address(np.asarray(pool)) for pool in pools]

    def parts(job: Job, which: int) -> bytes:
        return native.parts([bases[job.pool] + offset for offset in job.offsets[which]], layer.wide_codebooks[which])

    def activated(both: np.ndarray) -> np.ndarray:
        hidden = np.empty_like(both[0])
        library.call("activate", both[0], both[1], *hidden.shape, *layer.activation, hidden)
        return hidden

    def one_by_one(vectors: Sequence[tuple[Job, int]]) -> None:
        count, rows = len(vectors), np.array([row for _, row in vectors])
        gates, ups, downs = (b"".join(parts(job, which) for job, _ in vectors) for which in range(3))
        both, y = np.empty((2, count, form.inner), np.float32), np.empty((count, form.width), np.float32)
        own, stride = (inputs, 0) if len(inputs) == 1 else (inputs[np.tile(rows // top_k, 2)], form.width)
        if form.gate == form.up:
            library.call("matvecs", forms[0], gates + ups, 2 * count, own, stride, both)
        else:
            library.call("matvecs", forms[0], gates, count, own, stride, both[0])
            library.call("matvecs", forms[1], ups, count, own, stride, both[1])
        library.call("matvecs", forms[2], downs, count, activated(both), form.inner, y)
        results[rows] = y

    def together(job: Job) -> None:
        own = inputs[job.rows // top_k]
        both, y = np.empty((2, len(own), form.inner), np.float32), np.empty_like(own)
        for which in range(2):
            linear.multiply(library, forms[which], parts(job, which), own, both[which])
        linear.multiply(library, forms[2], parts(job, 2), activated(both), y)
        results[job.rows] = y

    few = _FEW_FOR_TABLES if form.down == VQ() and library.variant == "avx512" else 1
    vectors = [(job, row) for job in jobs if len(job.rows) <= few for row in job.rows]
    for start in range(0, len(vectors), _VECTORS_A_CALL):
        one_by_one(vectors[start : start + _VECTORS_A_CALL])
    for job in jobs:
        if len(job.rows) > few:
            together(job)
    return out


def metal(
    out: mx.array, x: mx.array, layer: Layer, pools: Sequence[mx.array], jobs: Sequence[Job], tables: bool = False
) -> mx.array:
    """`tables` selects the second design for one token's VQ3R experts."""
    shapes, books, top_k = layer.form.matrices, layer.codebooks, len(out) // len(x)
    if layer.form.width % 8 or layer.form.inner % 8:
        return plain(out, x, layer, pools, jobs)

    def product(inputs: mx.array, job: Job, which: int) -> mx.array:
        return inputs @ gpu.unpack(shapes[which], pools[job.pool], job.offsets[which], books[which]).T

    if tables and len(x) == 1 and layer.form.gate == layer.form.up == layer.form.down == VQ():
        gates_and_ups = [(job.pool, job.offsets[which : which + 1], [0]) for which in (0, 1) for job in jobs]
        gate, up = mx.split(gpu.vq_lookup(x, shapes[0], pools, books[:2], gates_and_ups), 2)
        downs = [(job.pool, job.offsets[2:], [i]) for i, job in enumerate(jobs)]
        y = gpu.vq_lookup(activate.metal(gate, up, layer.activation), shapes[2], pools, books[2:], downs)
        out[memory.from_numpy(np.concatenate([job.rows for job in jobs]))] = y
    elif few := [job for job in jobs if len(job.rows) <= _FEW_ON_METAL]:
        tokens, ends = (
            1 if len(x) == 1 else gpu.JOB_TOKENS,
            np.cumsum([len(job.rows) for job in few]).tolist(),
        )
        second = [
            (job.pool, job.offsets[2:], range(end - len(job.rows), end)) for job, end in zip(few, ends, strict=True)
        ]

        def first(which: slice) -> mx.array:
            own = [(job.pool, job.offsets[which], (job.rows // top_k).tolist()) for job in few]
            return gpu.matvec(x, shapes[which.start], pools, books[which], own, tokens, layer.activation)

        if layer.form.gate == layer.form.up:
            hidden = first(slice(0, 2))
        else:
            hidden = activate.metal(first(slice(0, 1)), first(slice(1, 2)), layer.activation)
        out[memory.from_numpy(np.concatenate([job.rows for job in few]))] = gpu.matvec(
            hidden, shapes[2], pools, books[2:], second, tokens
        )
    for job in jobs:
        if len(job.rows) > _FEW_ON_METAL:
            inputs = x[memory.from_numpy(job.rows // top_k)].astype(mx.float32)
            hidden = activate.metal(product(inputs, job, 0), product(inputs, job, 1), layer.activation)
            out[memory.from_numpy(job.rows)] = product(hidden, job, 2)
            mx.eval(out)  # one unpacked expert at a time
    return out
