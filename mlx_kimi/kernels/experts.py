"""Routed experts, multiplied where they lie in the cache: down · activation(gate · x, up · x).

`out` is float32 [tokens · top_k, width], a row for each choice that a token made. A call fills the rows
of its jobs and returns `out`, or an array that replaces it. How a row is computed depends only on
how many rows its expert has in the pass, so its bits do not depend on which jobs share a call.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_kimi.configs.common import Activation
from mlx_kimi.kernels import activate, gpu, gpu_products, linear, native
from mlx_kimi.kernels.gpu_products import Location, Operands, ProductKernel
from mlx_kimi.quants import VQ, ExpertLayout, Matrix
from mlx_kimi.utils import memory

MAX_DISPATCH_ROWS = 2048  # of a grouped product on Metal, which bounds its temporaries and its time
MIN_UNPACKED_ROWS = 128  # of an expert. With fewer, writing and reading its weights costs more than any chip gains
UNPACKED_DTYPE = mx.bfloat16  # float16 would overflow in some models' hidden layers
_GATE, _UP, _GATE_AND_UP, _DOWN = slice(0, 1), slice(1, 2), slice(0, 2), slice(2, 3)
_FEW_FOR_TABLES = 8  # rows of a VQ expert that the CPU takes one at a time
_VECTORS_A_CALL = 64


@dataclass(frozen=True, eq=False)
class Layer:
    layout: ExpertLayout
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
        (encoding, rows, cols), data = layer.layout.matrices[which], memory.raw(pools[job.pool])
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
    layout, inputs, results, top_k = layer.layout, native.floats(x), np.asarray(out), len(out) // len(x)
    structs = [native.matrix_struct(*matrix, library.input_bits) for matrix in layout.matrices]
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
        both, y = np.empty((2, count, layout.inner), np.float32), np.empty((count, layout.width), np.float32)
        own, stride = (inputs, 0) if len(inputs) == 1 else (inputs[np.tile(rows // top_k, 2)], layout.width)
        if layout.gate == layout.up:
            library.call("matvecs", structs[0], gates + ups, 2 * count, own, stride, both)
        else:
            library.call("matvecs", structs[0], gates, count, own, stride, both[0])
            library.call("matvecs", structs[1], ups, count, own, stride, both[1])
        library.call("matvecs", structs[2], downs, count, activated(both), layout.inner, y)
        results[rows] = y

    def together(job: Job) -> None:
        own = inputs[job.rows // top_k]
        both, y = np.empty((2, len(own), layout.inner), np.float32), np.empty_like(own)
        for which in range(2):
            linear.multiply(library, structs[which], parts(job, which), own, both[which])
        linear.multiply(library, structs[2], parts(job, 2), activated(both), y)
        results[job.rows] = y

    few = _FEW_FOR_TABLES if layout.down == VQ() and library.variant == "avx512" else 1
    vectors = [(job, row) for job in jobs if len(job.rows) <= few for row in job.rows]
    for start in range(0, len(vectors), _VECTORS_A_CALL):
        one_by_one(vectors[start : start + _VECTORS_A_CALL])
    for job in jobs:
        if len(job.rows) > few:
            together(job)
    return out


def metal(
    out: mx.array,
    x: mx.array,
    layer: Layer,
    pools: Sequence[mx.array],
    jobs: Sequence[Job],
    tables: bool = False,
    unpack: bool = False,
) -> mx.array:
    """Starts the work, and never waits. `tables` selects the second design for one token's VQ3R experts, and
    `unpack` the second design for experts with many rows, which rounds to 16 bits.
    """
    layout = layer.layout
    if not (gpu_products.covers(layout.width) and gpu_products.covers(layout.inner)):
        return plain(out, x, layer, pools, jobs)
    if len(x) == 1:
        out = _one_token(out, x, layer, pools, jobs, tables and has_tables(layout))
        mx.async_eval(out)
        return out
    top_k, by_kernel = len(out) // len(x), dict[ProductKernel, list[Job]]()

    def compute(rows: np.ndarray, product: Callable[[mx.array], mx.array]) -> None:
        """Starts the product now, in its turn, so that its temporaries are freed before the next's are made.

        The assignment stays lazy: MLX holds on to an array that it is evaluating, so the next one would copy `out`.
        """
        outputs = product(x[memory.from_numpy(rows // top_k)])
        mx.async_eval(outputs)
        out[memory.from_numpy(rows)] = outputs

    for job in jobs:
        if unpack and len(job.rows) >= MIN_UNPACKED_ROWS:
            compute(job.rows, partial(_unpacked, layer=layer, pools=pools, job=job))
        else:
            by_kernel.setdefault(gpu_products.kernel_for(len(job.rows)), []).append(job)
    for kernel, group in by_kernel.items():
        for batch in _batches(group):
            rows = np.concatenate([job.rows for job in batch])
            compute(rows, partial(_grouped, layer=layer, pools=pools, jobs=batch, kernel=kernel))
    return out


def has_tables(layout: ExpertLayout) -> bool:
    """Whether the table design takes such experts."""
    return layout.gate == layout.up == layout.down == VQ() and layout.width % 16 == layout.inner % 16 == 0


def metal_workspace(layout: ExpertLayout, rows: int) -> int:
    """The most bytes that `metal` holds beside the outputs, for a pass in which experts have so many rows in all."""
    return 4 * min(rows, MAX_DISPATCH_ROWS) * (2 * layout.width + layout.inner) + 6 * layout.width * layout.inner


def _batches(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """The jobs in batches of at most MAX_DISPATCH_ROWS rows. An expert with more is cut."""
    batch: list[Job] = []
    room = MAX_DISPATCH_ROWS
    for job in jobs:
        for start in range(0, len(job.rows), MAX_DISPATCH_ROWS):
            piece = job._replace(rows=job.rows[start : start + MAX_DISPATCH_ROWS])
            if len(piece.rows) > room:
                yield batch
                batch, room = [], MAX_DISPATCH_ROWS
            batch.append(piece)
            room -= len(piece.rows)
    if batch:
        yield batch


def _operands(layer: Layer, pools: Sequence[mx.array], which: slice) -> Operands:
    """`which` selects among gate, up and down."""
    encoding, _, cols = layer.layout.matrices[which.start]
    return Operands(encoding, cols, [[pool] for pool in pools], layer.codebooks[which])


def _locations(job: Job, which: slice) -> list[Location]:
    return [Location(job.pool, offsets) for offsets in job.offsets[which]]


def _hidden(
    multiply: Callable[..., mx.array],
    x: mx.array,
    layer: Layer,
    pools: Sequence[mx.array],
    spans: Sequence[tuple[Job, int, int]],
) -> mx.array:
    """activation(gate · x, up · x) for each span, one after another. A span is an expert, a row of x and a count."""
    layout = layer.layout
    *starts, total = accumulate((count for _, _, count in spans), initial=0)

    def product(which: slice, activation: Activation | None) -> mx.array:
        jobs = [
            gpu_products.Job(
                count, layout.inner, first * layout.width, start * layout.inner, layout.inner, _locations(job, which)
            )
            for (job, first, count), start in zip(spans, starts, strict=True)
        ]
        return multiply(x, _operands(layer, pools, which), jobs, gpu.Output((total, layout.inner)), activation)

    if layout.gate == layout.up:
        return product(_GATE_AND_UP, layer.activation)
    return activate.metal(product(_GATE, None), product(_UP, None), layer.activation)


def _one_token(
    out: mx.array, x: mx.array, layer: Layer, pools: Sequence[mx.array], jobs: Sequence[Job], tables: bool
) -> mx.array:
    """The last dispatch also copies the other rows of `out`, so a batch of experts needs none to be merged."""
    multiply = gpu_products.multiply_by_table if tables else gpu_products.multiply
    width, inner, by_row = (
        layer.layout.width,
        layer.layout.inner,
        {row: job for job in jobs for row in job.rows.tolist()},
    )
    hidden = _hidden(multiply, x, layer, pools, [(job, 0, 1) for job in by_row.values()])
    products = [
        gpu_products.Job(1, width, i * inner, row * width, width, _locations(job, _DOWN))
        for i, (row, job) in enumerate(by_row.items())
    ]
    copies = [products[0]._replace(vectors=0, y_start=row * width) for row in range(len(out)) if row not in by_row]
    return multiply(hidden, _operands(layer, pools, _DOWN), products + copies, gpu.Output(out.shape), None, out)


def _grouped(
    x: mx.array, layer: Layer, pools: Sequence[mx.array], jobs: Sequence[Job], kernel: ProductKernel
) -> mx.array:
    """The outputs for x, which holds each job's rows in turn."""
    multiply, width, inner = partial(gpu_products.multiply, kernel=kernel), layer.layout.width, layer.layout.inner
    starts = accumulate((len(job.rows) for job in jobs), initial=0)
    spans = [(job, start, len(job.rows)) for job, start in zip(jobs, starts, strict=False)]
    products = [
        gpu_products.Job(count, width, first * inner, first * width, width, _locations(job, _DOWN))
        for job, first, count in spans
    ]
    hidden = _hidden(multiply, x, layer, pools, spans)
    return multiply(hidden, _operands(layer, pools, _DOWN), products, gpu.Output(x.shape))


def _unpacked(x: mx.array, layer: Layer, pools: Sequence[mx.array], job: Job) -> mx.array:
    """One expert's outputs by MLX's own 16-bit product, which uses the matrix units of chips that have them."""

    def product(inputs: mx.array, which: slice) -> mx.array:
        (location,), (_, rows, _) = _locations(job, which), layer.layout.matrices[which.start]
        return inputs @ gpu_products.unpack(_operands(layer, pools, which), location, rows, UNPACKED_DTYPE).T

    x = x.astype(UNPACKED_DTYPE)
    return product(activate.metal(product(x, _GATE), product(x, _UP), layer.activation), _DOWN).astype(mx.float32)
