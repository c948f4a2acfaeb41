"""The routed experts' feed-forward, down · activation(gate · x, up · x), on packed weights in the expert cache.

`pools` are the cache's arrays, and each job locates one expert in them. `out` is float32 [tokens · top_k, width], with
a row for each (token, chosen expert) pair. A call fills the rows of its jobs and returns `out`, or an array that
replaces it. How a row is computed depends only on how many rows its expert has in the forward pass, so the row's bits
do not depend on which jobs share a call.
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
from mlx_kimi.kernels.gpu_products import Location, Operands, Product, ProductKernel, TableProduct
from mlx_kimi.quants import VQ, ExpertLayout, Matrix
from mlx_kimi.utils import memory

MAX_DISPATCH_ROWS = 2048  # Rows in one grouped product on Metal. This bounds its temporaries and its duration.
# The rows that an expert needs before dequantizing it can pay. With fewer, writing and reading the dequantized weights
# costs more than any chip gains.
MIN_UNPACKED_ROWS = 128
UNPACKED_DTYPE = mx.bfloat16  # float16 would overflow in some models' hidden layers.
_GATE, _UP, _GATE_AND_UP, _DOWN = slice(0, 1), slice(1, 2), slice(0, 2), slice(2, 3)
_MAX_TABLE_ROWS = 8  # With AVX-512, a VQ3R expert with up to this many rows takes them one at a time, by look-up table.
_MAX_VECTORS_PER_CALL = 64


@dataclass(frozen=True, eq=False)
class Layer:
    """What all experts of one layer share: their layout, their activation and any VQ codebooks of gate, up and down."""

    layout: ExpertLayout
    activation: Activation
    codebooks: Sequence[mx.array | None] = (None, None, None)

    @cached_property
    def _float32_codebooks(self) -> list[np.ndarray | None]:
        return [None if book is None else native.aligned_floats(book) for book in self.codebooks]

    @cached_property
    def _parts_template(self) -> tuple[np.ndarray, np.ndarray]:
        """An expert's three `Parts` structs with only their codebooks set, and the word that each part goes in."""
        template = np.zeros((3, 4), np.int64)
        template[:, 3] = [0 if book is None else memory.address(book) for book in self._float32_codebooks]
        counts = [len(encoding.parts(rows, cols)) for encoding, rows, cols in self.layout.matrices]
        return template.reshape(1, -1), np.flatnonzero(np.arange(4) < np.array(counts)[:, None])

    def parts_structs(self, pools: Sequence[mx.array], jobs: Sequence["Job"]) -> np.ndarray:
        """Returns the C structs `Parts` that point to each job's gate, up and down, as words [3, jobs, 4]."""
        template, words = self._parts_template
        bases = [memory.address(pool) for pool in pools]
        addresses = [bases[job.pool] + offset for job in jobs for offsets in job.offsets for offset in offsets]
        structs = template.repeat(len(jobs), axis=0)
        structs[:, words] = np.array(addresses).reshape(len(jobs), len(words))
        return structs.reshape(-1, 3, 4).swapaxes(0, 1)


class Job(NamedTuple):
    """One expert's place in the cache, and the rows of `out` that it fills."""

    pool: int  # The index in `pools` of the array that holds the expert.
    offsets: Sequence[Sequence[int]]  # For gate, up and down: the byte offsets of its codes, scales and biases.
    rows: np.ndarray


def reference(out: mx.array, x: mx.array, layer: Layer, pools: Sequence[mx.array], jobs: Sequence[Job]) -> mx.array:
    def product(inputs: mx.array, job: Job, which: int) -> mx.array:
        encoding, rows, cols = layer.layout.matrices[which]
        data = memory.raw(pools[job.pool])
        places = zip(job.offsets[which], encoding.parts(rows, cols), strict=True)
        parts = tuple(memory.from_bytes(data[offset : offset + part.nbytes], *part) for offset, part in places)
        y = linear.reference(inputs, Matrix(encoding, rows, cols, parts, layer.codebooks[which]))
        mx.eval(y)  # Evaluate now, so that only one dequantized matrix is alive at a time.
        return y

    for job in jobs:
        top_k = len(out) // len(x)
        inputs = x[memory.from_numpy(job.rows // top_k)].astype(mx.float32)
        hidden = activate.reference(product(inputs, job, 0), product(inputs, job, 1), layer.activation)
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
    layout = layer.layout
    inputs = native.floats(x)
    results = np.asarray(out)
    top_k = len(out) // len(x)
    structs = [native.matrix_struct(*matrix, library.input_bits) for matrix in layout.matrices]
    parts = layer.parts_structs(pools, jobs)

    def activated(gate_up: np.ndarray) -> np.ndarray:
        hidden = np.empty_like(gate_up[0])
        library.call("activate", gate_up[0], gate_up[1], *hidden.shape, *layer.activation, hidden)
        return hidden

    def by_matvecs(indices: Sequence[int], rows: np.ndarray) -> None:
        """Fills each of `rows` with matrix-vector products, for the job at the same place in `indices`."""
        count = len(rows)
        gates, ups, downs = map(np.ndarray.tobytes, parts[:, indices])
        gate_up = np.empty((2, count, layout.inner), np.float32)
        y = np.empty((count, layout.width), np.float32)
        if len(inputs) == 1:  # Every expert reads the same token.
            row_inputs, stride = inputs, 0
        else:
            row_inputs, stride = inputs[np.tile(rows // top_k, 2)], layout.width
        if layout.gate == layout.up:
            library.call("matvecs", structs[0], gates + ups, 2 * count, row_inputs, stride, gate_up)
        else:
            library.call("matvecs", structs[0], gates, count, row_inputs, stride, gate_up[0])
            library.call("matvecs", structs[1], ups, count, row_inputs, stride, gate_up[1])
        library.call("matvecs", structs[2], downs, count, activated(gate_up), layout.inner, y)
        results[rows] = y

    def by_matmul(job: Job, job_parts: np.ndarray) -> None:
        """Fills all of one expert's rows, with matrix-matrix products."""
        row_inputs = inputs[job.rows // top_k]
        gate_up = np.empty((2, len(row_inputs), layout.inner), np.float32)
        y = np.empty_like(row_inputs)
        for which in range(2):
            linear.multiply(library, structs[which], job_parts[which].tobytes(), row_inputs, gate_up[which])
        linear.multiply(library, structs[2], job_parts[2].tobytes(), activated(gate_up), y)
        results[job.rows] = y

    max_matvec_rows = _MAX_TABLE_ROWS if layout.down == VQ() and library.variant == "avx512" else 1
    indices: list[int] = []
    rows: list[int] = []
    for i, job in enumerate(jobs):
        if len(job.rows) > max_matvec_rows:
            by_matmul(job, parts[:, i])
        else:
            indices += [i] * len(job.rows)
            rows += job.rows.tolist()
    for start in range(0, len(rows), _MAX_VECTORS_PER_CALL):
        call = slice(start, start + _MAX_VECTORS_PER_CALL)
        by_matvecs(indices[call], np.array(rows[call]))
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
    """Starts the experts' products on the GPU, and returns without waiting for them.

    With `tables`, a single token's VQ3R experts are multiplied by look-up table. With `unpack`, an expert with many
    rows is dequantized to 16 bits and multiplied by MLX, which changes the rounding. `tuning` chooses both.
    """
    layout = layer.layout
    if not (gpu_products.supports_width(layout.width) and gpu_products.supports_width(layout.inner)):
        return reference(out, x, layer, pools, jobs)
    if len(x) == 1:
        out = _one_token(out, x, layer, pools, jobs, tables and has_tables(layout))
        mx.async_eval(out)
        return out
    top_k = len(out) // len(x)
    by_kernel: dict[ProductKernel, list[Job]] = {}

    def compute(rows: np.ndarray, product: Callable[[mx.array], mx.array]) -> None:
        """Starts a product now, so that its temporaries are freed before the next product's are allocated.

        The assignment to `out` stays lazy. MLX holds on to an array that it is evaluating, so the next assignment would
        have to copy `out`.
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
            compute(rows, partial(grouped_outputs, layer=layer, pools=pools, jobs=batch, kernel=kernel))
    return out


def has_tables(layout: ExpertLayout) -> bool:
    """Whether the look-up table kernel, vq_table.metal, supports experts of this layout."""
    return layout.gate == layout.up == layout.down == VQ() and layout.width % 16 == layout.inner % 16 == 0


def metal_workspace(layout: ExpertLayout, rows: int) -> int:
    """Returns the peak bytes of `metal`'s temporaries, for a forward pass in which the experts have `rows` in all."""
    return 4 * min(rows, MAX_DISPATCH_ROWS) * (2 * layout.width + layout.inner) + 6 * layout.width * layout.inner


def _batches(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """Groups the jobs into batches of at most MAX_DISPATCH_ROWS rows, splitting any expert that has more."""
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


def _operands(layout: ExpertLayout, which: slice) -> Operands:
    """Returns the operands of a dispatch over the matrices that `which` selects among gate, up and down."""
    encoding, _, cols = layout.matrices[which.start]
    return Operands(encoding, cols, num_parts=1)


def _weights(layer: Layer, pools: Sequence[mx.array], which: slice) -> list[mx.array]:
    encoding, _, _ = layer.layout.matrices[which.start]
    return gpu_products.bind(encoding, [[pool] for pool in pools], layer.codebooks[which])


def _locations(job: Job, which: slice) -> list[Location]:
    return [(job.pool, offsets) for offsets in job.offsets[which]]


def _hidden(
    multiply: Callable[..., mx.array],
    x: mx.array,
    layer: Layer,
    pools: Sequence[mx.array],
    spans: Sequence[tuple[Job, int, int]],
) -> mx.array:
    """Returns activation(gate · x, up · x) for all spans, concatenated. A span is (job, first row of x, row count)."""
    layout = layer.layout
    width, inner = layout.width, layout.inner
    *starts, total = accumulate([count for _, _, count in spans], initial=0)

    def product(which: slice, activation: Activation | None) -> mx.array:
        jobs = [
            gpu_products.Job(count, inner, first * width, start * inner, inner, _locations(job, which))
            for (job, first, count), start in zip(spans, starts, strict=True)
        ]
        weights = _weights(layer, pools, which)
        return multiply(x, _operands(layout, which), weights, jobs, gpu.Output((total, inner)), activation)

    if layout.gate == layout.up:
        return product(_GATE_AND_UP, layer.activation)
    return activate.metal(product(_GATE, None), product(_UP, None), layer.activation)


def _one_token(
    out: mx.array, x: mx.array, layer: Layer, pools: Sequence[mx.array], jobs: Sequence[Job], tables: bool
) -> mx.array:
    """Returns `out` with the jobs' rows filled, for a forward pass of a single token.

    The down projection's dispatch also copies the other rows of `out`, so merging the results needs no extra dispatch.
    """
    width, inner = layer.layout.width, layer.layout.inner
    by_row = {row: job for job in jobs for row in job.rows.tolist()}

    def multiply(
        inputs: mx.array,
        operands: Operands,
        weights: list[mx.array],
        jobs: list[gpu_products.Job],
        output: gpu.Output,
        activation: Activation | None = None,
        previous: mx.array | None = None,
    ) -> mx.array:
        product = _one_token_product(operands, len(by_row), inputs.dtype, output, activation, tables)
        return product(inputs, weights, gpu_products.job_table(jobs), previous)

    hidden = _hidden(multiply, x, layer, pools, [(job, 0, 1) for job in by_row.values()])
    products = [
        gpu_products.Job(1, width, i * inner, row * width, width, _locations(job, _DOWN))
        for i, (row, job) in enumerate(by_row.items())
    ]
    anywhere = products[0].matrices
    copies = [
        gpu_products.Job(0, width, 0, row * width, width, anywhere) for row in range(len(out)) if row not in by_row
    ]
    weights = _weights(layer, pools, _DOWN)
    return multiply(
        hidden, _operands(layer.layout, _DOWN), weights, products + copies, gpu.Output(out.shape), None, out
    )


@gpu.prepared
def _one_token_product(
    operands: Operands, count: int, dtype: mx.Dtype, output: gpu.Output, activation: Activation | None, tables: bool
) -> Product | TableProduct:
    """Prepares a product that has a job for each row of `output`. The first `count` multiply, and the rest copy."""
    num_jobs, rows = output.shape
    matrices = [(0, ())] * (1 if activation is None else 2)
    jobs = [gpu_products.Job(int(i < count), rows, 0, 0, rows, matrices) for i in range(num_jobs)]
    return (TableProduct if tables else Product)(operands, jobs, dtype, output, activation)


def grouped_outputs(
    x: mx.array, layer: Layer, pools: Sequence[mx.array], jobs: Sequence[Job], kernel: ProductKernel
) -> mx.array:
    """Returns the outputs of several experts, which share their dispatches. x holds each job's input rows in turn."""

    def multiply(
        inputs: mx.array,
        operands: Operands,
        weights: list[mx.array],
        jobs: list[gpu_products.Job],
        output: gpu.Output,
        activation: Activation | None = None,
    ) -> mx.array:
        return Product(operands, jobs, inputs.dtype, output, activation, kernel=kernel)(inputs, weights)

    width, inner = layer.layout.width, layer.layout.inner
    starts = accumulate((len(job.rows) for job in jobs), initial=0)
    spans = [(job, start, len(job.rows)) for job, start in zip(jobs, starts, strict=False)]
    products = [
        gpu_products.Job(count, width, first * inner, first * width, width, _locations(job, _DOWN))
        for job, first, count in spans
    ]
    hidden = _hidden(multiply, x, layer, pools, spans)
    return multiply(
        hidden, _operands(layer.layout, _DOWN), _weights(layer, pools, _DOWN), products, gpu.Output(x.shape)
    )


def _unpacked(x: mx.array, layer: Layer, pools: Sequence[mx.array], job: Job) -> mx.array:
    """Returns one expert's outputs by dequantizing it for MLX's 16-bit matmul, which uses a chip's matrix units."""

    def product(inputs: mx.array, which: slice) -> mx.array:
        (location,) = _locations(job, which)
        _, rows, _ = layer.layout.matrices[which.start]
        weights = _weights(layer, pools, which)
        return inputs @ gpu_products.unpack(_operands(layer.layout, which), weights, location, rows, UNPACKED_DTYPE).T

    x = x.astype(UNPACKED_DTYPE)
    hidden = activate.metal(product(x, _GATE), product(x, _UP), layer.activation)
    return product(hidden, _DOWN).astype(mx.float32)
