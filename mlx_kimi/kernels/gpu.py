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
MAX_SOURCES = 6  # The cache segments, matrices or pages that one dispatch can bind. See packed.h.
MIN_DEVICE_SIZE = 8  # MLX puts an input with fewer elements in the constant address space, not in device memory.
_PART_NAMES = ("codes", "scales", "biases")

_PACKAGE = Path(__file__).parents[1]
# A wheel has the sources inside the package, and a clone has them beside it.
SOURCES = _PACKAGE / "metal" if (_PACKAGE / "metal").is_dir() else _PACKAGE.parent / "metal"

Defines = dict[str, int]
Inputs = Mapping[str, mx.array | int | float]  # An int is passed as a uint32, and a float as a float32.


class KernelError(Exception):
    """A Metal kernel failed to compile or to launch."""


class Output(NamedTuple):
    """The shape and dtype of an array that a kernel writes."""

    shape: Sequence[int]
    dtype: mx.Dtype = mx.float32


class _Compiled(NamedTuple):
    call: Any
    signatures: set[object]  # The argument types that the kernel has run with. MLX compiles it again for new ones.


@functools.cache
def compiled(
    name: str,
    headers: tuple[str, ...],
    defines: tuple[tuple[str, int], ...],
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
) -> _Compiled:
    """Returns MLX's kernel object for `name`.metal, preceded by the #defines, common.h and `headers`."""
    lines = [f"#define {key} {value}" for key, value in defines]
    lines += [(SOURCES / file).read_text("utf-8") for file in ("common.h", *headers)]
    header = "\n".join(lines) + "\n"
    source = (SOURCES / f"{name}.metal").read_text("utf-8")
    digest = hashlib.sha256((header + source).encode()).hexdigest()[:12]  # MLX caches kernels by name alone.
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
    """Runs `name`.metal on a grid of threadgroups and returns its outputs. Raises KernelError if that fails."""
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
    """Turns any error from the compiler or the driver into a KernelError for the kernel `name`.

    An error that says that macOS stopped the GPU's work passes through, because the kernel is not at fault.
    """
    try:
        yield
    except Exception as error:
        if macos.is_gpu_abort(error):
            raise
        raise KernelError(f"{name}: {error}") from error


def evaluate_first_use(
    name: str, signature: object, used: set[object], inputs: Sequence[mx.array], results: Sequence[mx.array]
) -> None:
    """Evaluates a kernel's results at once if `signature` is not yet in `used`, and then adds it.

    MLX compiles a kernel when it first evaluates it, and a failure must surface while the caller can still fall back.
    """
    if signature not in used:
        mx.eval(inputs)
        with reporting_failure(name):
            mx.eval(results)
        used.add(signature)


def elementwise(name: str, arrays: Mapping[str, mx.array], constants: Inputs) -> mx.array:
    """Runs a kernel with one thread per element. The result has the shape and dtype of the first array."""
    first = next(iter(arrays.values()))
    inputs = {key: array.astype(first.dtype) for key, array in arrays.items()}
    outputs = {"y": Output(first.shape, first.dtype)}
    groups = ceil_div(first.size, THREADS), 1
    return launch(name, dtype_defines(first.dtype), {**inputs, **constants, "size": first.size}, outputs, groups)[0]


def dtype_defines(input_dtype: mx.Dtype, output_dtype: mx.Dtype | None = None) -> Defines:
    """Returns the #defines that tell a kernel the dtypes of its input and output activations."""
    return {"X_KIND": FLOAT_KINDS[input_dtype], "Y_KIND": FLOAT_KINDS[output_dtype or input_dtype]}


def bind_sources(sources: Sequence[Sequence[mx.array]]) -> dict[str, mx.array]:
    """Returns the kernel inputs codes0, scales0, biases0, codes1 and so on, for up to MAX_SOURCES weight sources.

    Each source is a list of its parts. The last source is repeated to fill the remaining inputs.
    """
    inputs = {}
    for i in range(MAX_SOURCES):
        source = sources[min(i, len(sources) - 1)]
        for name, part in zip(_PART_NAMES, source, strict=False):
            inputs[f"{name}{i}"] = in_device_memory(part)
    return inputs


def in_device_memory(array: mx.array) -> mx.array:
    """Returns the array, padded if it is so small that MLX would put it in constant memory."""
    return array if array.size >= MIN_DEVICE_SIZE else mx.pad(array.flatten(), (0, MIN_DEVICE_SIZE))


@functools.cache
def unused(dtype: mx.Dtype) -> mx.array:
    """Returns a placeholder array for a kernel input that the launch does not read."""
    array = mx.zeros(MIN_DEVICE_SIZE, dtype)
    mx.eval(array)  # Evaluate now: MLX cannot evaluate a lazy array from another thread.
    return array


@functools.cache
def activation_constants(activation: Activation) -> mx.array:
    """Returns the activation's caps and limit as the array `caps` that `activate` in common.h takes."""
    return from_numpy(np.array(activation, np.float32))


@functools.lru_cache(1024, typed=True)
def _scalar(value: float) -> mx.array:
    return mx.array(value, mx.float32 if isinstance(value, float) else mx.uint32)


def sources_digest() -> str:
    """Returns a short hash of all the Metal sources, which changes whenever a kernel does."""
    paths = sorted(path for path in SOURCES.iterdir() if path.suffix in (".metal", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def full_float32() -> AbstractContextManager[object]:
    """Returns a context that turns off TF32 on this thread. With TF32, an M5's float32 products keep only 11 bits."""
    return mx.config.scoped_update(MLX_ENABLE_TF32=0)


def may_round_float32() -> bool:
    """Whether MLX may use TF32 for float32 products on this thread, as it may outside `full_float32`."""
    return bool(mx.config.get("MLX_ENABLE_TF32", 1))
