"""Launching the Metal kernels in `metal/`."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kimi.config import Activation
from mlx_kimi.kernels.native import FLOAT_KINDS
from mlx_kimi.memory import from_numpy
from mlx_kimi.quants import VQ, Affine, Dense, Encoding, Ggml, Mxfp4

THREADS = 256
POOLS = 4  # arrays that one dispatch can find experts in
JOB_TOKENS = 4  # vectors that share the decoding of a matrix

_PACKAGE = Path(__file__).parents[1]
SOURCES = _PACKAGE / "metal" if (_PACKAGE / "metal").is_dir() else _PACKAGE.parent / "metal"  # a wheel, or a clone

Defines = dict[str, int | float]
MatrixJob = tuple[int, Sequence[Sequence[int]], Sequence[int]]  # pool, offsets of each matrix's parts, rows of x


def decoder(encoding: Encoding, rows: int, cols: int) -> tuple[list[str], Defines]:
    """The headers that decode such a matrix, and the constants that specialize them."""
    headers = []
    match encoding:
        case Dense(dtype):
            name, defines = "dense", {"KIND": FLOAT_KINDS[dtype]}
        case Affine(bits, group, scale_dtype, centered):
            name, defines = (
                "affine",
                {"BITS": bits, "GROUP": group, "KIND": FLOAT_KINDS[scale_dtype], "CENTERED": int(centered)},
            )
        case Mxfp4():
            name, defines = "mxfp4", {}
        case VQ(stages, _, index_bits):
            name, defines = "vq", {"STAGES": stages, "BITS": index_bits}
        case Ggml(label, _, block, size):
            name, headers = "ggml", ["ggml_codes.h", "ggml_grids.h"]
            entries = 0 if encoding.table is None else len(encoding.table)
            defines = {f"IS_{label}": 1, "BLOCK": block, "SIZE": size, "BOOK_SIZE": entries}
        case _:
            raise TypeError(f"no Metal decoder for {encoding.name}")
    return [*headers, f"decode_{name}.h"], {"ROWS": rows, "COLS": cols, **defines}


@functools.cache
def compiled(
    name: str,
    headers: tuple[str, ...],
    defines: tuple[Any, ...],
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
) -> Any:
    lines = [f"#define {key} ({value!r}{'f' if isinstance(value, float) else ''})" for key, value in defines]
    header = "\n".join([*lines, *((SOURCES / file).read_text("utf-8") for file in ("common.h", *headers)), ""])
    source = (SOURCES / f"{name}.metal").read_text("utf-8")
    digest = hashlib.sha256((header + source).encode()).hexdigest()[:12]  # MLX knows a kernel by its name
    return mx.fast.metal_kernel(
        name=f"{name}_{digest}",
        input_names=list(inputs),
        output_names=list(outputs),
        source=source,
        header=header,
    )


def launch(
    name: str,
    defines: Mapping[str, int | float],
    inputs: Mapping[str, mx.array],
    outputs: Mapping[str, Sequence[int]],
    groups: tuple[int, int],
    threads: int = THREADS,
    headers: Sequence[str] = (),
) -> list[mx.array]:
    """Runs `name`.metal on a grid of threadgroups. The outputs are float32."""
    kernel = compiled(name, tuple(headers), tuple(defines.items()), tuple(inputs), tuple(outputs))
    return kernel(
        inputs=list(inputs.values()),
        output_shapes=list(outputs.values()),
        output_dtypes=[mx.float32] * len(outputs),
        grid=(groups[0] * threads, groups[1], 1),
        threadgroup=(threads, 1, 1),
    )


def activation_defines(activation: Activation) -> Defines:
    return {name.upper(): float(value) for name, value in activation._asdict().items()}


def codebook_input(encoding: Encoding, codebook: mx.array | None) -> mx.array:
    if isinstance(encoding, Ggml) and encoding.table is not None:
        return from_numpy(encoding.table.view(np.float16))  # its bytes, which the decoder reads as such
    # MLX puts inputs of fewer than eight elements in another address space.
    return from_numpy(np.zeros(8, np.float16)) if codebook is None else codebook


def _product_inputs(
    encoding: Encoding, x: mx.array, table: mx.array, pools: Sequence[mx.array], codebooks: Sequence[mx.array | None]
) -> dict[str, mx.array]:
    books = {"book0": codebook_input(encoding, codebooks[0]), "book1": codebook_input(encoding, codebooks[-1])}
    bound = {f"pool{i}": pools[min(i, len(pools) - 1)] for i in range(POOLS)}
    return {"x": x.astype(mx.float32), "jobs": table, **books, **bound}


def job_table(jobs: Sequence[MatrixJob], tokens: int) -> tuple[mx.array, int]:
    """matvec.metal's `jobs`, and the rows of its result."""
    table, written = [], 0
    for pool, matrices, rows in jobs:
        offsets = [offset for parts in (matrices[0], matrices[-1]) for offset in (*parts, 0, 0)[:3]]
        for start in range(0, len(rows), tokens):
            some = rows[start : start + tokens]
            table.append([pool, *offsets, len(some), written, *some, *[0] * (7 - len(some))])
            written += len(some)
    return from_numpy(np.array(table, np.uint64)), written


def matvec(
    x: mx.array,
    shape: tuple[Encoding, int, int],
    pools: Sequence[mx.array],
    codebooks: Sequence[mx.array | None],
    jobs: Sequence[MatrixJob],
    tokens: int,
    activation: Activation | None = None,
    in_trunk: bool = False,
) -> mx.array:
    """Each job's rows of x times its matrix, one after another; or the activation of its two matrices."""
    headers, defines = decoder(*shape)
    table, count = job_table(jobs, tokens)
    defines = {
        **defines,
        "MATRICES": len(codebooks),
        "TOKENS": tokens,
        **activation_defines(activation or Activation()),
    }
    defines["IN_TRUNK"] = int(in_trunk)
    inputs = _product_inputs(shape[0], x, table, pools, codebooks)
    tiles = -(-shape[1] // (64 if isinstance(shape[0], VQ) else 32))
    return launch("matvec", defines, inputs, {"y": (count, shape[1])}, (tiles, len(table)), headers=headers)[0]


def vq_lookup(
    x: mx.array,
    shape: tuple[Encoding, int, int],
    pools: Sequence[mx.array],
    codebooks: Sequence[mx.array | None],
    jobs: Sequence[MatrixJob],
) -> mx.array:
    """As `matvec`, for VQ3R jobs of one row and one matrix. With two codebooks, each serves half of the jobs."""
    headers, defines = decoder(*shape)
    table, count = job_table(jobs, 1)
    splits = 4  # so that a large GPU has enough groups
    inputs = _product_inputs(shape[0], x, table, pools, codebooks)
    grid = (splits * -(-shape[1] // (4 * THREADS)), count)
    (y,) = launch(
        "vq_lookup", {**defines, "SPLITS": splits}, inputs, {"y": (splits, count, shape[1])}, grid, headers=headers
    )
    return y.sum(axis=0)


def unpack(
    shape: tuple[Encoding, int, int], pool: mx.array, offsets: Sequence[int], codebook: mx.array | None
) -> mx.array:
    headers, defines = decoder(*shape)
    padded = from_numpy(np.array([*offsets, *[0] * (8 - len(offsets))], np.uint64))
    inputs = {"pool": pool, "offsets": padded, "codebook": codebook_input(shape[0], codebook)}
    return launch("unpack", defines, inputs, {"y": shape[1:]}, (-(-shape[1] // 64), 1), headers=headers)[0]
