"""Matrix products on packed (quantized) weights in Metal, shared by the linear layers, the experts and `per_head`.

A dispatch takes a table of jobs. Each job names a matrix among the arrays bound to the dispatch, which are called its
sources, and the vectors to multiply by that matrix.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_kimi.configs.common import Activation
from mlx_kimi.kernels import gpu
from mlx_kimi.kernels.native import FLOAT_KINDS
from mlx_kimi.quants import VQ, Affine, Dense, Encoding, Ggml, Matrix, Mxfp4
from mlx_kimi.utils.memory import from_numpy
from mlx_kimi.utils.units import ceil_div

_TABLE_ROWS = 4096  # The rows that one threadgroup of vq_table.metal computes.
_TABLE_SPLITS = 16  # vq_table.metal splits the columns into this many ranges, to give a large GPU enough threadgroups.


class ProductKernel(NamedTuple):
    """One of the Metal kernels for matrix products, and the limits that decide how it is launched."""

    name: str
    vectors: int  # The maximum number of input vectors that share one decoded block of weights.
    threads_per_row: int  # A threadgroup's threads divided by the matrix rows that it computes.
    min_threads: int
    max_book_size: int  # The largest codebook that it can copy into threadgroup memory, in units of 16 bytes.


MATVEC = ProductKernel("matvec", 1, 4, 64, 2000)
MATVEC_BATCH = ProductKernel("matvec_batch", 16, 2, 64, 2000)
MATMUL = ProductKernel("matmul", 64, 4, 256, 768)


def kernel_for(vectors: int) -> ProductKernel:
    """Returns the kernel that multiplies a matrix by this many vectors. The three kernels round differently."""
    if vectors == 1:
        return MATVEC
    return MATVEC_BATCH if vectors <= MATVEC_BATCH.vectors else MATMUL


class Location(NamedTuple):
    """Where a matrix lies among a dispatch's sources."""

    source: int
    offsets: Sequence[int] = ()  # The byte offsets of the matrix's codes, scales and biases.


class Job(NamedTuple):
    """The product of some vectors with one matrix, or with an expert's gate and up. Starts and strides count elements.

    A job with no vectors copies its row of the result from the array `previous`.
    """

    vectors: int
    rows: int
    x_start: int
    y_start: int
    y_stride: int
    matrices: Sequence[Location]


class Operands(NamedTuple):
    """The matrices that one dispatch can read. They all have the same encoding and the same number of columns."""

    encoding: Encoding
    cols: int
    sources: Sequence[Sequence[mx.array]]  # The parts of each separate matrix, or each segment of the expert cache.
    codebooks: Sequence[mx.array | None]  # The codebook of a job's matrix, or those of its gate and its up.

    @classmethod
    def of(cls, *matrices: Matrix) -> "Operands":
        """Returns the operands in which each of `matrices` is one source."""
        first = matrices[0]
        return cls(first.encoding, first.cols, [matrix.parts for matrix in matrices], [first.codebook])


class Decoder(NamedTuple):
    """The Metal headers that decode one encoding, and the constants that specialize them."""

    headers: tuple[str, ...]
    defines: gpu.Defines
    block_weights: int  # The number of weights that are decoded at a time.
    book_size: int = 0  # The size of the codebook, in units of 16 bytes.


@functools.cache
def decoder(encoding: Encoding) -> Decoder:
    """Returns the Metal decoder of an encoding. Raises TypeError if there is none."""
    match encoding:
        case Dense(dtype):
            return Decoder(("decode_dense.h",), {"KIND": FLOAT_KINDS[dtype]}, 8)
        case Affine(bits, group, scale_dtype, centered):
            defines = {"BITS": bits, "GROUP": group, "KIND": FLOAT_KINDS[scale_dtype], "CENTERED": int(centered)}
            return Decoder(("decode_affine.h",), defines, 32)
        case Mxfp4():
            return Decoder(("decode_mxfp4.h",), {}, 32)
        case VQ(stages, _, bits):
            return Decoder(("decode_vq.h",), {"STAGES": stages, "BITS": bits}, 8, stages << bits)
        case Ggml(label, _, weights, size):
            book_size = 0 if encoding.table is None else encoding.table.nbytes // 16
            if book_size:
                family = "iq"
            elif label.endswith("_K"):
                family = "k"
            else:
                family = "simple"
            defines = {f"IS_{label}": 1, "STRUCT_WEIGHTS": weights, "STRUCT_BYTES": size}
            return Decoder(("ggml.h", f"decode_ggml_{family}.h"), defines, 32, book_size)
    raise TypeError(f"no Metal decoder for {encoding.name}")


def supports_width(cols: int) -> bool:
    """Whether rows of `cols` weights are whole blocks, as the kernels need. Quantized matrices always qualify."""
    return cols % 8 == 0


def multiply(
    x: mx.array,
    operands: Operands,
    jobs: Sequence[Job],
    output: gpu.Output,
    activation: Activation | None = None,
    previous: mx.array | None = None,
    x_stride: int | None = None,
    kernel: ProductKernel | None = None,
) -> mx.array:
    """Runs the jobs in one dispatch. With an `activation`, each job has a gate and an up, which it combines.

    The default `kernel` is the one for the first job's number of vectors. Only MATVEC accepts jobs that copy.
    """
    kernel = kernel or kernel_for(jobs[0].vectors)
    x_stride = x_stride or operands.cols
    book_size = decoder(operands.encoding).book_size
    # A larger codebook gets more threads to share its copy. Otherwise, small threadgroups fill the cores more evenly.
    threads = kernel.min_threads
    if book_size:
        threads = max(threads, 256 if book_size > 256 else 128)
    defines = {"THREADS": threads, "STAGED_BOOK_SIZE": book_size if book_size <= kernel.max_book_size else 0}
    inputs: dict[str, mx.array | float] = {"x": x, **_activation_inputs(activation)}
    if kernel == MATVEC:
        inputs["previous"] = gpu.unused(mx.float32) if previous is None else previous
    else:
        inputs["x_stride"] = x_stride
        jobs = [tile for job in jobs for tile in _tiles(job, kernel.vectors, x_stride)]
    groups = ceil_div(max(job.rows for job in jobs) * kernel.threads_per_row, threads)
    return _launch(
        kernel.name, operands, jobs, defines | gpu.dtype_defines(x.dtype, output.dtype), inputs, output, groups, threads
    )


def multiply_by_table(
    x: mx.array,
    operands: Operands,
    jobs: Sequence[Job],
    output: gpu.Output,
    activation: Activation | None = None,
    previous: mx.array | None = None,
) -> mx.array:
    """Computes what `multiply` does for VQ3R matrices, by look-up table, in two dispatches.

    Each job has one vector, and all have the same number of rows. Jobs that copy must come last.
    """
    rows = jobs[0].rows
    products = [job for job in jobs if job.vectors]
    constants = _activation_inputs(activation)
    matrices = len(products[0].matrices)
    inputs: gpu.Inputs = {"x": x, "matrices": matrices, "splits": _TABLE_SPLITS}
    sums = gpu.Output((len(products), matrices, _TABLE_SPLITS, rows))
    groups = _TABLE_SPLITS * ceil_div(rows, _TABLE_ROWS)
    partial = _launch("vq_table", operands, products, gpu.dtype_defines(x.dtype), inputs, sums, groups, 256, matrices)
    inputs = {
        "partial": partial,
        "jobs": _job_table(jobs),
        "previous": gpu.unused(mx.float32) if previous is None else previous,
        "splits": _TABLE_SPLITS,
        **constants,
    }
    grid = ceil_div(rows, gpu.THREADS), len(jobs)
    return gpu.launch("vq_table_sum", {"PARTS": 1}, inputs, {"y": output}, grid, headers=["packed.h"])[0]


def multiply_transposed(
    x: mx.array, operands: Operands, jobs: Sequence[Job], output: gpu.Output, x_stride: int
) -> mx.array:
    """Multiplies each job's vectors by the transpose of its matrix. All jobs must have the same number of vectors."""
    groups = jobs[0].vectors * ceil_div(operands.cols, 4 * decoder(operands.encoding).block_weights)
    inputs: gpu.Inputs = {"x": x, "x_stride": x_stride}
    defines = gpu.dtype_defines(x.dtype, output.dtype)
    return _launch("matvec_transposed", operands, jobs, defines, inputs, output, groups, gpu.SIMD_LANES)


def unpack(operands: Operands, location: Location, rows: int, dtype: mx.Dtype) -> mx.array:
    """Returns the matrix at `location`, dequantized to `dtype`."""
    groups = ceil_div(rows * operands.cols, gpu.THREADS * decoder(operands.encoding).block_weights)
    job = Job(vectors=1, rows=rows, x_start=0, y_start=0, y_stride=0, matrices=[location])
    output = gpu.Output((rows, operands.cols), dtype)
    return _launch("unpack", operands, [job], gpu.dtype_defines(dtype), {}, output, groups, gpu.THREADS)


def _launch(
    name: str,
    operands: Operands,
    jobs: Sequence[Job],
    defines: gpu.Defines,
    inputs: gpu.Inputs,
    output: gpu.Output,
    row_groups: int,
    threads: int,
    groups_per_job: int = 1,
) -> mx.array:
    """Launches a kernel that reads packed matrices, adding the decoder, job table, codebooks and sources."""
    encoding, cols, sources, codebooks = operands
    decoder_headers, decoder_defines, _, _ = decoder(encoding)
    defines = {**defines, **decoder_defines, "PARTS": len(sources[0])}
    books = {"book0": _codebook(encoding, codebooks[0]), "book1": _codebook(encoding, codebooks[-1])}
    inputs = {**inputs, "jobs": _job_table(jobs), "cols": cols, **books, **gpu.bind_sources(sources)}
    headers = ["packed.h", *decoder_headers, "block.h", "fragments.h"]
    grid = row_groups, groups_per_job * len(jobs)
    return gpu.launch(name, defines, inputs, {"y": output}, grid, threads, headers)[0]


def _activation_inputs(activation: Activation | None) -> gpu.Inputs:
    return {"matrices": 1 if activation is None else 2, "caps": gpu.activation_constants(activation or Activation())}


def _tiles(job: Job, size: int, x_stride: int) -> list[Job]:
    """Splits a job into jobs of at most `size` vectors."""
    return [
        job._replace(
            vectors=min(size, job.vectors - first),
            x_start=job.x_start + first * x_stride,
            y_start=job.y_start + first * job.y_stride,
        )
        for first in range(0, job.vectors, size)
    ]


def _job_table(jobs: Sequence[Job]) -> mx.array:
    """Returns the jobs as an array of packed.h's `Job` structs."""
    words: list[int] = []
    for job in jobs:
        words += job[:5]
        for source, offsets in (job.matrices[0], job.matrices[-1]):
            words += (source, *offsets, 0, 0, 0)[:4]  # A matrix with fewer than three parts is padded with zeros.
    return from_numpy(np.array(words, np.uint64))


def _codebook(encoding: Encoding, codebook: mx.array | None) -> mx.array:
    if isinstance(encoding, Ggml) and encoding.table is not None:
        return _grid(encoding)
    return gpu.unused(mx.float16) if codebook is None else codebook


@functools.cache
def _grid(encoding: Ggml) -> mx.array:
    assert encoding.table is not None
    return from_numpy(encoding.table)
