"""Matrix products on packed (quantized) weights in Metal, shared by the linear layers, the experts and `per_head`.

A dispatch takes a table of jobs. Each job names a matrix among the arrays bound to the dispatch, which are called its
sources, and the vectors to multiply by that matrix. A `Product` is prepared from the jobs' sizes alone, so it serves
all matrices of one layout.
"""

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_kimi.configs.common import Activation
from mlx_kimi.kernels import gpu
from mlx_kimi.kernels.native import FLOAT_KINDS
from mlx_kimi.quants import VQ, Affine, Dense, Encoding, Ggml, MatrixLayout, Mxfp4, Mxfp8, Nvfp4
from mlx_kimi.utils.memory import from_numpy
from mlx_kimi.utils.units import ceil_div

_TABLE_ROWS = 4096  # The rows that one threadgroup of vq_table.metal computes.
_TABLE_SPLITS = 16  # vq_table.metal splits the columns into this many ranges, to give a large GPU enough threadgroups.
_PADDING = [(0,) * (3 - count) for count in range(4)]  # The zeros that follow this many of a matrix's three offsets.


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


# Where a matrix lies: the index of its source, and the byte offsets of its codes, scales and biases there.
Location = tuple[int, Sequence[int]]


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
    num_parts: int  # The arrays of one source: a separate matrix's parts, or 1 for a segment of the expert cache.

    @classmethod
    def of(cls, layout: MatrixLayout) -> "Operands":
        """Returns the operands in which each source is one matrix, with this layout's encoding and columns."""
        return cls(layout.encoding, layout.cols, len(layout.encoding.parts(layout.rows, layout.cols)))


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
        case Mxfp8() | Nvfp4():
            return Decoder(("decode_fp8.h",), {f"IS_{encoding.name.upper()}": 1}, 32)
        case VQ(stages, _, bits):
            return Decoder(("decode_vq.h",), {"STAGES": stages, "BITS": bits}, 8, stages << bits)
        case Ggml(label, _, weights, size):
            book_size = 0 if encoding.table is None else encoding.table.nbytes // 16
            if book_size:
                family = "iq4" if label.startswith("IQ4") else "iq"
            elif label.startswith("TQ"):
                family = "ternary"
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


def job_table(jobs: Sequence[Job]) -> mx.array:
    """Returns the jobs as an array of packed.h's `Job` structs."""
    words: list[int] = []
    for job in jobs:
        words += job[:5]
        for source, offsets in (job.matrices[0], job.matrices[-1]):
            words += (source, *offsets, *_PADDING[len(offsets)])
    return _as_array(words)


def vector_job_table(
    rows: int, x_stride: int, y_rows: Sequence[int], matrices: Sequence[tuple[int, Sequence[int], Sequence[int]]]
) -> mx.array:
    """Returns the `job_table` of jobs with one vector each, without the cost of making each `Job`.

    Job i reads x from i · `x_stride` and fills row `y_rows[i]` of the result. `matrices[i]` is its source, and the
    offsets there of its first and its last matrix. The jobs beyond the end of `matrices` copy.
    """
    padding = _PADDING[len(matrices[0][1])]
    words: list[int] = []
    for i, (source, first, last) in enumerate(matrices):
        words += (1, rows, i * x_stride, y_rows[i] * rows, rows, source, *first, *padding, source, *last, *padding)
    for y_row in y_rows[len(matrices) :]:
        words += (0, rows, 0, y_row * rows, rows, 0, 0, 0, 0, 0, 0, 0, 0)
    return _as_array(words)


def _as_array(words: list[int]) -> mx.array:
    return mx.array(memoryview(struct.pack(f"{len(words)}Q", *words)).cast("Q"))  # type: ignore[arg-type, unused-ignore]


def bind(
    encoding: Encoding, sources: Sequence[Sequence[mx.array]], codebooks: Sequence[mx.array | None] = (None,)
) -> list[mx.array]:
    """Returns the weights of a product as kernel inputs. `codebooks` are its matrix's, or those of its gate and up."""
    first, last = codebooks[0], codebooks[-1]
    books = _fixed_codebook(encoding) if first is None or last is None else [first, last]
    return books + gpu.bind_sources(sources)


class Product:
    """The dispatch that runs `jobs`. With an `activation`, each job has a gate and an up, which it combines.

    The default `kernel` is the one for the first job's number of vectors. Only MATVEC accepts jobs that copy.
    """

    def __init__(
        self,
        operands: Operands,
        jobs: Sequence[Job],
        x_dtype: mx.Dtype,
        output: gpu.Output,
        activation: Activation | None = None,
        x_stride: int | None = None,
        kernel: ProductKernel | None = None,
    ) -> None:
        kernel = kernel or kernel_for(jobs[0].vectors)
        x_stride = x_stride or operands.cols
        book_size = decoder(operands.encoding).book_size
        # A larger codebook gets more threads to share its copy. Otherwise, small threadgroups fill the cores better.
        threads = kernel.min_threads
        if book_size:
            threads = max(threads, 256 if book_size > 256 else 128)
        defines = {"THREADS": threads, "STAGED_BOOK_SIZE": book_size if book_size <= kernel.max_book_size else 0}
        defines |= gpu.dtype_defines(x_dtype, output.dtype)
        constants = _activation_inputs(activation)
        if kernel != MATVEC:
            constants = {**constants, "x_stride": x_stride}
            jobs = [tile for job in jobs for tile in _tiles(job, kernel.vectors, x_stride)]
        groups = ceil_div(max(job.rows for job in jobs) * kernel.threads_per_row, threads), len(jobs)
        self._jobs = job_table(jobs)
        self._previous = [gpu.unused(mx.float32)] if kernel == MATVEC else []
        variables = ["x", "jobs", "previous"] if kernel == MATVEC else ["x", "jobs"]
        self._dispatch = _dispatch(kernel.name, operands, defines, variables, constants, output, groups, threads)

    def __call__(
        self, x: mx.array, weights: Sequence[mx.array], jobs: mx.array | None = None, previous: mx.array | None = None
    ) -> mx.array:
        """Multiplies x by `weights`, which come from `bind`. `jobs` is a table of other jobs with the same sizes."""
        others = self._previous if previous is None else [previous]
        return self._dispatch(x, self._jobs if jobs is None else jobs, *others, *weights)[0]


class TableProduct:
    """Computes what a `Product` does for VQ3R matrices, by look-up table, in two dispatches.

    Each job has one vector, and all have the same number of rows. Jobs that copy must come last.
    """

    def __init__(
        self,
        operands: Operands,
        jobs: Sequence[Job],
        x_dtype: mx.Dtype,
        output: gpu.Output,
        activation: Activation | None = None,
    ) -> None:
        rows = jobs[0].rows
        matrices = len(jobs[0].matrices)
        num_products = sum(job.vectors for job in jobs)
        constants: gpu.Inputs = {"matrices": matrices, "splits": _TABLE_SPLITS}
        sums = gpu.Output((num_products, matrices, _TABLE_SPLITS, rows))
        groups = _TABLE_SPLITS * ceil_div(rows, _TABLE_ROWS), matrices * num_products
        defines = gpu.dtype_defines(x_dtype)
        self._look_up = _dispatch("vq_table", operands, defines, ["x", "jobs"], constants, sums, groups, 256)
        variables = "partial", "jobs", "previous"
        constants = {"splits": _TABLE_SPLITS, **_activation_inputs(activation)}
        groups = ceil_div(rows, gpu.THREADS), len(jobs)
        self._sum = gpu.Dispatch(
            "vq_table_sum", {"PARTS": 1}, variables, constants, {"y": output}, groups, headers=["packed.h"]
        )

    def __call__(
        self, x: mx.array, weights: Sequence[mx.array], jobs: mx.array, previous: mx.array | None = None
    ) -> mx.array:
        (partial,) = self._look_up(x, jobs, *weights)
        return self._sum(partial, jobs, gpu.unused(mx.float32) if previous is None else previous)[0]


class TransposedProduct:
    """Multiplies each job's vectors by the transpose of its matrix. All jobs must have the same number of vectors."""

    def __init__(
        self, operands: Operands, jobs: Sequence[Job], x_dtype: mx.Dtype, output: gpu.Output, x_stride: int
    ) -> None:
        groups = jobs[0].vectors * ceil_div(operands.cols, 4 * decoder(operands.encoding).block_weights), len(jobs)
        constants: gpu.Inputs = {"x_stride": x_stride, "jobs": job_table(jobs)}
        defines = gpu.dtype_defines(x_dtype, output.dtype)
        self._dispatch = _dispatch(
            "matvec_transposed", operands, defines, ["x"], constants, output, groups, gpu.SIMD_LANES
        )

    def __call__(self, x: mx.array, weights: Sequence[mx.array]) -> mx.array:
        return self._dispatch(x, *weights)[0]


def unpack(operands: Operands, weights: Sequence[mx.array], location: Location, rows: int, dtype: mx.Dtype) -> mx.array:
    """Returns the matrix at `location` among `weights`, dequantized to `dtype`."""
    job = Job(vectors=1, rows=rows, x_start=0, y_start=0, y_stride=0, matrices=[location])
    return _unpack_dispatch(operands, rows, dtype)(job_table([job]), *weights)[0]


@gpu.prepared
def _unpack_dispatch(operands: Operands, rows: int, dtype: mx.Dtype) -> gpu.Dispatch:
    groups = ceil_div(rows * operands.cols, gpu.THREADS * decoder(operands.encoding).block_weights), 1
    output = gpu.Output((rows, operands.cols), dtype)
    return _dispatch("unpack", operands, gpu.dtype_defines(dtype), ["jobs"], {}, output, groups, gpu.THREADS)


def _dispatch(
    name: str,
    operands: Operands,
    defines: gpu.Defines,
    variables: Sequence[str],
    constants: gpu.Inputs,
    output: gpu.Output,
    groups: tuple[int, int],
    threads: int,
) -> gpu.Dispatch:
    """Prepares a kernel that reads packed matrices. It is called with `variables`, and then the arrays from `bind`."""
    decoder_headers, decoder_defines, _, _ = decoder(operands.encoding)
    defines = {**defines, **decoder_defines, "PARTS": operands.num_parts}
    variables = [*variables, "book0", "book1", *gpu.source_names(operands.num_parts)]
    constants = {**constants, "cols": operands.cols}
    headers = ["packed.h", *decoder_headers, "block.h", "fragments.h"]
    return gpu.Dispatch(name, defines, variables, constants, {"y": output}, groups, threads, headers)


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


@functools.cache
def _fixed_codebook(encoding: Encoding) -> list[mx.array]:
    """Returns both codebook inputs for matrices that have no codebook: a GGUF encoding's grid, or placeholders."""
    if isinstance(encoding, Ggml) and encoding.table is not None:
        return [from_numpy(encoding.table)] * 2
    return [gpu.unused(mx.float16)] * 2
