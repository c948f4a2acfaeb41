"""The routed experts' feed-forward, down · activation(gate · x, up · x), on packed weights in the expert cache.

`pools` are the cache's arrays, and each job locates one expert in them. `out` is float32 [tokens · top_k, width], with
a row for each (token, chosen expert) pair. A call fills the rows of its jobs and returns `out`, or an array that
replaces it. How a row is computed depends only on how many rows its expert has in the forward pass, so the row's bits
do not depend on which jobs share a call.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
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

# Returns the down projection's inputs, given the gate's and the up's outputs [rows, inner] and each row's expert.
CustomHidden = Callable[[mx.array, mx.array, np.ndarray], mx.array]


@dataclass(frozen=True, eq=False)
class Layer:
    """What all experts of one layer share: their layout, their activation and any VQ codebooks of gate, up and down."""

    layout: ExpertLayout
    activation: Activation
    codebooks: Sequence[mx.array | None] = (None, None, None)
    custom_hidden: CustomHidden | None = None  # replaces `activation`, for experts that have biases or another one

    @cached_property
    def fuses_gate_and_up(self) -> bool:
        """Whether gate and up have the same encoding, so that one call of a kernel can multiply both."""
        return self.layout.gate == self.layout.up

    @cached_property
    def float32_codebooks(self) -> list[np.ndarray | None]:
        """The codebooks as the C kernels take them."""
        return [None if book is None else native.aligned_floats(book) for book in self.codebooks]


class Job(NamedTuple):
    """One expert's place in the cache, and the rows of `out` that it fills."""

    pool: int  # The index in `pools` of the array that holds the expert.
    offsets: Sequence[Sequence[int]]  # For gate, up and down: the byte offsets of its codes, scales and biases.
    rows: np.ndarray
    expert: int = 0  # Its number in the layer.


def _row_experts(jobs: Iterable[Job]) -> np.ndarray:
    """Returns the expert of each of the jobs' rows in turn."""
    return np.concatenate([np.full(len(job.rows), job.expert) for job in jobs])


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
        gate, up = product(inputs, job, 0), product(inputs, job, 1)
        if layer.custom_hidden:
            hidden = layer.custom_hidden(gate, up, _row_experts([job]))
        else:
            hidden = activate.reference(gate, up, layer.activation)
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
    top_k = len(results) // len(inputs)
    structs, max_matvec_rows = _cpu_settings(layout, library.variant, library.input_bits)
    bases = list(map(memory.address, pools))

    def parts(jobs: Sequence[Job], which: int) -> bytes:
        matrices = [(bases[pool], offsets[which]) for pool, offsets, _, _ in jobs]
        return native.parts_structs(matrices, layer.float32_codebooks[which])

    def activated(gate_up: np.ndarray, jobs: Sequence[Job]) -> np.ndarray:
        """`jobs` has a job for each row, or one for all."""
        gate, up = gate_up
        if layer.custom_hidden:
            row_experts = np.resize([job.expert for job in jobs], len(gate))
            return native.floats(layer.custom_hidden(mx.array(gate), mx.array(up), row_experts))
        hidden = np.empty(gate.shape, np.float32)
        library.call("activate", gate, up, *hidden.shape, *layer.activation, hidden)
        return hidden

    def by_matvecs(jobs: Sequence[Job], rows: np.ndarray) -> None:
        """Fills each of `rows` with matrix-vector products, for the job at the same place in `jobs`."""
        count = len(rows)
        gates, ups, downs = parts(jobs, 0), parts(jobs, 1), parts(jobs, 2)
        gate_up = np.empty((2, count, layout.inner), np.float32)
        y = np.empty((count, layout.width), np.float32)
        if len(inputs) == 1:  # Every expert reads the same token.
            row_inputs, stride = inputs, 0
        else:
            row_inputs, stride = inputs[np.tile(rows // top_k, 2)], layout.width
        if layer.fuses_gate_and_up:
            library.call("matvecs", structs[0], gates + ups, 2 * count, row_inputs, stride, gate_up)
        else:
            library.call("matvecs", structs[0], gates, count, row_inputs, stride, gate_up[0])
            library.call("matvecs", structs[1], ups, count, row_inputs, stride, gate_up[1])
        library.call("matvecs", structs[2], downs, count, activated(gate_up, jobs), layout.inner, y)
        results[rows] = y

    def by_matmul(job: Job) -> None:
        """Fills all of one expert's rows, with matrix-matrix products."""
        row_inputs = inputs[job.rows // top_k]
        gate_up = np.empty((2, len(row_inputs), layout.inner), np.float32)
        y = np.empty_like(row_inputs)
        for which in range(2):
            linear.multiply(library, structs[which], parts([job], which), row_inputs, gate_up[which])
        linear.multiply(library, structs[2], parts([job], 2), activated(gate_up, [job]), y)
        results[job.rows] = y

    vectors = [(job, row) for job in jobs if len(job.rows) <= max_matvec_rows for row in job.rows.tolist()]
    for start in range(0, len(vectors), _MAX_VECTORS_PER_CALL):
        call_jobs, rows = zip(*vectors[start : start + _MAX_VECTORS_PER_CALL], strict=True)
        by_matvecs(call_jobs, np.array(rows))
    for job in jobs:
        if len(job.rows) > max_matvec_rows:
            by_matmul(job)
    return out


@cache
def _cpu_settings(layout: ExpertLayout, variant: str, input_bits: int) -> tuple[list[bytes], int]:
    """Returns the C structs that describe gate, up and down, and the most rows that an expert takes one at a time."""
    structs = [native.matrix_struct(*matrix, input_bits) for matrix in layout.matrices]
    return structs, _MAX_TABLE_ROWS if layout.down == VQ() and variant == "avx512" else 1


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
        if unpack and not layer.custom_hidden and len(job.rows) >= MIN_UNPACKED_ROWS:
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


def _hidden(layer: Layer, jobs: Sequence[Job], product: Callable[[slice, Activation | None], mx.array]) -> mx.array:
    """Returns activation(gate · x, up · x). `product` multiplies x by the matrices that its slice selects."""
    if layer.custom_hidden:
        return layer.custom_hidden(product(_GATE, None), product(_UP, None), _row_experts(jobs))
    if layer.fuses_gate_and_up:
        return product(_GATE_AND_UP, layer.activation)
    return activate.metal(product(_GATE, None), product(_UP, None), layer.activation)


def _one_token(
    out: mx.array, x: mx.array, layer: Layer, pools: Sequence[mx.array], jobs: Sequence[Job], tables: bool
) -> mx.array:
    """Returns `out` with the jobs' rows filled, for a forward pass of a single token.

    The down projection's dispatch also copies the other rows of `out`, so merging the results needs no extra dispatch.
    """
    layout = layer.layout
    by_row = {row: job for job in jobs for row in job.rows.tolist()}
    count = len(by_row)

    def job_table(which: slice, rows: int, x_stride: int, y_rows: Sequence[int]) -> mx.array:
        first, last = which.start, which.stop - 1
        matrices = [(pool, offsets[first], offsets[last]) for pool, offsets, _, _ in by_row.values()]
        return gpu_products.vector_job_table(rows, x_stride, y_rows, matrices)

    def gate_or_up(which: slice, activation: Activation | None) -> mx.array:
        shape = count, layout.inner
        product = _one_token_product(_operands(layout, which), count, shape, x.dtype, activation, tables)
        return product(x, _weights(layer, pools, which), job_table(which, layout.inner, 0, range(count)))

    hidden = _hidden(layer, jobs, gate_or_up)
    out_rows = [*by_row, *[row for row in range(len(out)) if row not in by_row]]
    down = _one_token_product(_operands(layout, _DOWN), count, out.shape, hidden.dtype, None, tables)
    return down(hidden, _weights(layer, pools, _DOWN), job_table(_DOWN, layout.width, layout.inner, out_rows), out)


@gpu.prepared
def _one_token_product(
    operands: Operands, count: int, shape: tuple[int, ...], dtype: mx.Dtype, activation: Activation | None, tables: bool
) -> Product | TableProduct:
    """Prepares a product with a job for each row of its result. The first `count` multiply, and the rest copy."""
    num_jobs, rows = shape
    matrices = [(0, ())] * (1 if activation is None else 2)
    jobs = [gpu_products.Job(int(i < count), rows, 0, 0, rows, matrices) for i in range(num_jobs)]
    return (TableProduct if tables else Product)(operands, jobs, dtype, gpu.Output(shape), activation)


def grouped_outputs(
    x: mx.array, layer: Layer, pools: Sequence[mx.array], jobs: Sequence[Job], kernel: ProductKernel
) -> mx.array:
    """Returns the outputs of several experts, which share their dispatches. x holds each job's input rows in turn."""
    starts = list(accumulate((len(job.rows) for job in jobs), initial=0))

    def multiply(inputs: mx.array, which: slice, activation: Activation | None) -> mx.array:
        _, rows, cols = layer.layout.matrices[which.start]
        products = [
            gpu_products.Job(len(job.rows), rows, start * cols, start * rows, rows, _locations(job, which))
            for job, start in zip(jobs, starts, strict=False)
        ]
        output = gpu.Output((len(x), rows))
        product = Product(_operands(layer.layout, which), products, inputs.dtype, output, activation, kernel=kernel)
        return product(inputs, _weights(layer, pools, which))

    return multiply(_hidden(layer, jobs, partial(multiply, x)), _DOWN, None)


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
