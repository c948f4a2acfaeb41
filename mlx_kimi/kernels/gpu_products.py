"""Metal's products with packed matrices, which the trunk, the experts and the per-head products share.

A dispatch takes a table of jobs. Each job names a matrix among its sources, and the vectors to multiply.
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

_TABLE_ROWS, _TABLE_SPLITS = 4096, 16  # of vq_table.metal. The splits give a large GPU enough threadgroups


class ProductKernel(NamedTuple):
    name: str
    vectors: int  # the most that share a decoded block
    threads_per_row: int  # a threadgroup's threads, over the rows that it computes
    min_threads: int
    max_book_size: int  # units of 16 bytes that it has room to stage in threadgroup memory


MATVEC = ProductKernel("matvec", 1, 4, 64, 2000)
MATVEC_BATCH = ProductKernel("matvec_batch", 16, 2, 64, 2000)
MATMUL = ProductKernel("matmul", 64, 4, 256, 768)


def kernel_for(vectors: int) -> ProductKernel:
    """The kernel for a matrix that has so many vectors. Each has its own rounding."""
    return MATVEC if vectors == 1 else MATVEC_BATCH if vectors <= MATVEC_BATCH.vectors else MATMUL


class Location(NamedTuple):
    source: int
    offsets: Sequence[int] = ()  # of its codes, scales and biases, in bytes


class Job(NamedTuple):
    """Some vectors times one matrix, or times an expert's gate and up. Starts and strides are elements.

    A job with no vectors copies its row of the result from `previous`.
    """

    vectors: int
    rows: int
    x_start: int
    y_start: int
    y_stride: int
    matrices: Sequence[Location]


class Operands(NamedTuple):
    """The matrices that one dispatch can reach. They have one encoding and one number of columns."""

    encoding: Encoding
    cols: int
    sources: Sequence[Sequence[mx.array]]  # the parts of each trunk matrix, or each segment of the expert cache
    codebooks: Sequence[mx.array | None]  # of a job's matrix, or of its gate and its up

    @classmethod
    def of(cls, *matrices: Matrix) -> "Operands":
        first = matrices[0]
        return cls(first.encoding, first.cols, [matrix.parts for matrix in matrices], [first.codebook])


class Decoder(NamedTuple):
    headers: tuple[str, ...]
    defines: gpu.Defines
    block_weights: int
    book_size: int = 0  # units of 16 bytes


@functools.cache
def decoder(encoding: Encoding) -> Decoder:
    """The headers that decode an encoding, and the constants that specialize them."""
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
            family = "iq" if book_size else "k" if label.endswith("_K") else "simple"
            defines = {f"IS_{label}": 1, "STRUCT_WEIGHTS": weights, "STRUCT_BYTES": size}
            return Decoder(("ggml.h", f"decode_ggml_{family}.h"), defines, 32, book_size)
    raise TypeError(f"no Metal decoder for {encoding.name}")


def covers(cols: int) -> bool:
    """Whether rows are whole blocks. Only floating-point matrices can fail this."""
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
    """Runs the jobs in one dispatch. With an `activation`, each has a gate and an up.

    The default `kernel` is the one for the first job's vectors. Only MATVEC takes jobs that copy.
    """
    kernel, x_stride = kernel or kernel_for(jobs[0].vectors), x_stride or operands.cols
    book_size = decoder(operands.encoding).book_size
    # The larger a codebook is, the more threads share its copy. Small groups otherwise fill a GPU's cores more evenly.
    threads = max(kernel.min_threads, 256 if book_size > 256 else 128 if book_size else 0)
    defines = {"THREADS": threads, "STAGED_BOOK_SIZE": book_size if book_size <= kernel.max_book_size else 0}
    inputs: dict[str, mx.array | float] = {"x": x, **_activation_inputs(activation)}
    if kernel == MATVEC:
        inputs["previous"] = gpu.unused(mx.float32) if previous is None else previous
    else:
        inputs["x_stride"] = x_stride
        jobs = [tile for job in jobs for tile in _tiles(job, kernel.vectors, x_stride)]
    groups = ceil_div(max(job.rows for job in jobs) * kernel.threads_per_row, threads)
    return _launch(
        kernel.name, operands, jobs, defines | gpu.kinds(x.dtype, output.dtype), inputs, output, groups, threads
    )


def multiply_by_table(
    x: mx.array,
    operands: Operands,
    jobs: Sequence[Job],
    output: gpu.Output,
    activation: Activation | None = None,
    previous: mx.array | None = None,
) -> mx.array:
    """As `multiply`, in two dispatches, for VQ3R jobs of one vector and as many rows. Those that copy come last."""
    rows, products, constants = jobs[0].rows, [job for job in jobs if job.vectors], _activation_inputs(activation)
    matrices = len(products[0].matrices)
    inputs: gpu.Inputs = {"x": x, "matrices": matrices, "splits": _TABLE_SPLITS}
    sums = gpu.Output((len(products), matrices, _TABLE_SPLITS, rows))
    groups = _TABLE_SPLITS * ceil_div(rows, _TABLE_ROWS)
    partial = _launch("vq_table", operands, products, gpu.kinds(x.dtype), inputs, sums, groups, 256, matrices)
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
    """As `multiply`, by the transpose of each job's matrix. All jobs have as many vectors."""
    groups = jobs[0].vectors * ceil_div(operands.cols, 4 * decoder(operands.encoding).block_weights)
    inputs: gpu.Inputs = {"x": x, "x_stride": x_stride}
    defines = gpu.kinds(x.dtype, output.dtype)
    return _launch("matvec_transposed", operands, jobs, defines, inputs, output, groups, gpu.SIMD_LANES)


def unpack(operands: Operands, location: Location, rows: int, dtype: mx.Dtype) -> mx.array:
    """One matrix, as floating-point numbers."""
    groups = ceil_div(rows * operands.cols, gpu.THREADS * decoder(operands.encoding).block_weights)
    job, output = Job(1, rows, 0, 0, 0, [location]), gpu.Output((rows, operands.cols), dtype)
    return _launch("unpack", operands, [job], gpu.kinds(dtype), {}, output, groups, gpu.THREADS)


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
    encoding, cols, sources, codebooks = operands
    decoder_headers, decoder_defines, _, _ = decoder(encoding)
    defines = {**defines, **decoder_defines, "PARTS": len(sources[0])}
    books = {"book0": _codebook(encoding, codebooks[0]), "book1": _codebook(encoding, codebooks[-1])}
    inputs = {**inputs, "jobs": _job_table(jobs), "cols": cols, **books, **gpu.bind_sources(sources)}
    headers = ["packed.h", *decoder_headers, "block.h", "fragments.h"]
    grid = row_groups, groups_per_job * len(jobs)
    return gpu.launch(name, defines, inputs, {"y": output}, grid, threads, headers)[0]


def _activation_inputs(activation: Activation | None) -> gpu.Inputs:
    return {"matrices": 1 if activation is None else 2, "caps": gpu.caps(activation or Activation())}


def _tiles(job: Job, size: int, x_stride: int) -> list[Job]:
    return [
        job._replace(
            vectors=min(size, job.vectors - first),
            x_start=job.x_start + first * x_stride,
            y_start=job.y_start + first * job.y_stride,
        )
        for first in range(0, job.vectors, size)
    ]


def _job_table(jobs: Sequence[Job]) -> mx.array:
    """The jobs as packed.h's structs."""
    words: list[int] = []
    for job in jobs:
        words += job[:5]
        for source, offsets in (job.matrices[0], job.matrices[-1]):
            words += (source, *offsets, 0, 0, 0)[:4]
    return from_numpy(np.array(words, np.uint64))


def _codebook(encoding: Encoding, codebook: mx.array | None) -> mx.array:
    if isinstance(encoding, Ggml) and encoding.table is not None:
        return _grid(encoding)
    return gpu.unused(mx.float16) if codebook is None else codebook


@functools.cache
def _grid(encoding: Ggml) -> mx.array:
    assert encoding.table is not None
    return from_numpy(encoding.table)
