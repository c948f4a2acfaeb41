"""Compiling and launching the Metal kernels in `metal/`."""

import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_kimi.configs.common import Activation
from mlx_kimi.kernels.native import FLOAT_KINDS
from mlx_kimi.utils import macos
from mlx_kimi.utils.memory import from_numpy
from mlx_kimi.utils.units import ceil_div

THREADS = 256
SIMD_LANES = 32
MAX_SOURCES = 6  # cache segments, matrices or pages that one dispatch binds: see packed.h
MIN_DEVICE_SIZE = 8  # MLX puts an input with fewer elements in another address space
_PART_NAMES = ("codes", "scales", "biases")

_PACKAGE = Path(__file__).parents[1]
SOURCES = _PACKAGE / "metal" if (_PACKAGE / "metal").is_dir() else _PACKAGE.parent / "metal"  # a wheel, or a clone

Defines = dict[str, int]
Inputs = Mapping[str, mx.array | int | float]  # an int becomes a uint32 and a float a float32


class KernelError(Exception):
    """A Metal kernel failed to compile or to launch."""


class Output(NamedTuple):
    shape: Sequence[int]
    dtype: mx.Dtype = mx.float32


class _Compiled(NamedTuple):
    call: Any
    signatures: set[object]  # the types of the arguments that it has run with. MLX compiles each anew


@functools.cache
def compiled(
    name: str,
    headers: tuple[str, ...],
    defines: tuple[tuple[str, int], ...],
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
) -> _Compiled:
    lines = [f"#define {key} {value}" for key, value in defines]
    header = "\n".join([*lines, *((SOURCES / file).read_text("utf-8") for file in ("common.h", *headers)), ""])
    source = (SOURCES / f"{name}.metal").read_text("utf-8")
    digest = hashlib.sha256((header + source).encode()).hexdigest()[:12]  # MLX knows a kernel by its name
    kernel = mx.fast.metal_kernel(
        name=f"{name}_{digest}", input_names=list(inputs), output_names=list(outputs), source=source, header=header
    )
    return _Compiled(kernel, set())


def launch(
    name: str,
    defines: Defines,
    inputs: Inputs,
    outputs: Mapping[str, Output],
    groups: tuple[int, int],
    threads: int = THREADS,
    headers: Sequence[str] = (),
) -> list[mx.array]:
    """Runs `name`.metal on a grid of threadgroups. Raises KernelError if it cannot."""
    arrays = [value if isinstance(value, mx.array) else _scalar(value) for value in inputs.values()]
    dtypes = [output.dtype for output in outputs.values()]
    signature = (*dtypes, *((array.dtype, array.size < MIN_DEVICE_SIZE) for array in arrays))
    with reporting_failure(f"{name}.metal"):
        kernel = compiled(name, tuple(headers), tuple(defines.items()), tuple(inputs), tuple(outputs))
        results = kernel.call(
            inputs=arrays,
            output_shapes=[output.shape for output in outputs.values()],
            output_dtypes=dtypes,
            grid=(groups[0] * threads, groups[1], 1),
            threadgroup=(threads, 1, 1),
        )
    evaluate_first_use(f"{name}.metal", signature, kernel.signatures, arrays, results)
    return results


@contextmanager
def reporting_failure(name: str) -> Iterator[None]:
    """Turns whatever a compiler or a driver raises into a KernelError. Work that macOS stopped is no kernel's fault."""
    try:
        yield
    except Exception as error:
        if macos.is_stopped_work(error):
            raise
        raise KernelError(f"{name}: {error}") from error


def evaluate_first_use(
    name: str, signature: object, used: set[object], inputs: Sequence[mx.array], results: Sequence[mx.array]
) -> None:
    """MLX compiles a kernel when it first evaluates it, and a failure must show while there is still a fallback."""
    if signature not in used:
        mx.eval(inputs)
        with reporting_failure(name):
            mx.eval(results)
        used.add(signature)


def elementwise(name: str, arrays: Mapping[str, mx.array], constants: Inputs) -> mx.array:
    """Runs a kernel that has a thread for each element. The result has the shape and type of the first array."""
    first = next(iter(arrays.values()))
    inputs = {key: array.astype(first.dtype) for key, array in arrays.items()}
    outputs, groups = {"y": Output(first.shape, first.dtype)}, (ceil_div(first.size, THREADS), 1)
    return launch(name, kinds(first.dtype), {**inputs, **constants, "size": first.size}, outputs, groups)[0]


def kinds(input_dtype: mx.Dtype, output_dtype: mx.Dtype | None = None) -> Defines:
    """The defines that give the types of a kernel's activations."""
    return {"X_KIND": FLOAT_KINDS[input_dtype], "Y_KIND": FLOAT_KINDS[output_dtype or input_dtype]}


def bind_sources(sources: Sequence[Sequence[mx.array]]) -> dict[str, mx.array]:
    """The inputs for up to MAX_SOURCES sources, each a list of parts. The last source fills the places left."""
    return {
        f"{name}{i}": in_device_memory(part)
        for i in range(MAX_SOURCES)
        for name, part in zip(_PART_NAMES, sources[min(i, len(sources) - 1)], strict=False)
    }


def in_device_memory(array: mx.array) -> mx.array:
    """The array, padded if it is so small that MLX would put it in constant memory."""
    return array if array.size >= MIN_DEVICE_SIZE else mx.pad(array.flatten(), (0, MIN_DEVICE_SIZE))


@functools.cache
def unused(dtype: mx.Dtype) -> mx.array:
    """Stands in for an input that a launch does not read."""
    array = mx.zeros(MIN_DEVICE_SIZE, dtype)
    mx.eval(array)  # MLX cannot evaluate a lazy array from another thread
    return array


@functools.cache
def caps(activation: Activation) -> mx.array:
    """The constants of `activate` in common.h."""
    return from_numpy(np.array(activation, np.float32))


@functools.lru_cache(1024, typed=True)
def _scalar(value: float) -> mx.array:
    return mx.array(value, mx.float32 if isinstance(value, float) else mx.uint32)


def sources_digest() -> str:
    """Changes whenever a kernel does."""
    paths = sorted(path for path in SOURCES.iterdir() if path.suffix in (".metal", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def full_float32() -> AbstractContextManager[object]:
    """While this thread is within it, MLX's float32 products keep all their bits. An M5 otherwise keeps 11."""
    return mx.config.scoped_update(MLX_ENABLE_TF32=0)


def may_round_float32() -> bool:
    """Whether this thread is outside `full_float32`."""
    return bool(mx.config.get("MLX_ENABLE_TF32", 1))
