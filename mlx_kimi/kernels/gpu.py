"""Compiling and launching the Metal kernels in `metal/`.

The GPU waits while Python builds a layer's graph. So all that depends only on a launch's shapes is worked out once, as
a `Dispatch`, which every later layer and token reuses.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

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
_MAX_PREPARED = 512  # The shapes that one function remembers. A model has some twenty for each number of tokens.

_PACKAGE = Path(__file__).parents[1]
# A wheel has the sources inside the package, and a clone has them beside it.
SOURCES = _PACKAGE / "metal" if (_PACKAGE / "metal").is_dir() else _PACKAGE.parent / "metal"

Defines = dict[str, int]
Inputs = Mapping[str, mx.array | int | float]  # An int is passed as a uint32, and a float as a float32.
_Function = TypeVar("_Function", bound=Callable[..., Any])


class KernelError(Exception):
    """A Metal kernel failed to compile or to launch."""


class Output(NamedTuple):
    """The shape and dtype of an array that a kernel writes."""

    shape: tuple[int, ...]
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


class Dispatch:
    """A launch of `name`.metal on a grid of threadgroups, with everything fixed except the inputs named in `variables`.

    Every call must pass those with the same dtypes, since only the first call is checked for a failure to compile.
    """

    def __init__(
        self,
        name: str,
        defines: Defines,
        variables: Sequence[str],
        constants: Inputs,
        outputs: Mapping[str, Output],
        groups: tuple[int, int],
        threads: int = THREADS,
        headers: Sequence[str] = (),
    ) -> None:
        self.name = name
        self.variables = variables
        self.constants = constants
        self._definition = name, tuple(headers), tuple(defines.items()), (*variables, *constants), tuple(outputs)
        self._constant_arrays = [
            value if isinstance(value, mx.array) else _scalar(value) for value in constants.values()
        ]
        self._shapes = [output.shape for output in outputs.values()]
        self._dtypes = [output.dtype for output in outputs.values()]
        self._grid = groups[0] * threads, groups[1], 1
        self._threadgroup = threads, 1, 1
        self._checked: _Compiled | None = None  # The kernel that is known to run with this dispatch's types.

    def __call__(self, *arrays: mx.array) -> list[mx.array]:
        """Returns the kernel's outputs for these values of the variables. Raises KernelError if the launch fails."""
        inputs = [*arrays, *self._constant_arrays]
        try:
            kernel = compiled(*self._definition)
            results: list[mx.array] = kernel.call(
                inputs=inputs,
                output_shapes=self._shapes,
                output_dtypes=self._dtypes,
                grid=self._grid,
                threadgroup=self._threadgroup,
            )
        except Exception:
            with reporting_failure(f"{self.name}.metal"):  # Entering this for every launch would be slow.
                raise
        if kernel is not self._checked:
            signature = (*self._dtypes, *((array.dtype, array.size < MIN_DEVICE_SIZE) for array in inputs))
            evaluate_first_use(f"{self.name}.metal", signature, kernel.signatures, inputs, results)
            self._checked = kernel
        return results


def prepared(function: _Function) -> _Function:
    """Caches a function that prepares dispatches. It takes shapes and dtypes, and its result must hold no weights."""
    return cast(_Function, functools.lru_cache(_MAX_PREPARED)(function))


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


def elementwise(name: str, variables: Sequence[str], constants: Inputs, output: Output) -> Dispatch:
    """Prepares a kernel that has one thread for each element of `output`, and inputs of the same shape and dtype."""
    size = math.prod(output.shape)
    groups = ceil_div(size, THREADS), 1
    return Dispatch(name, dtype_defines(output.dtype), variables, {**constants, "size": size}, {"y": output}, groups)


def dtype_defines(input_dtype: mx.Dtype, output_dtype: mx.Dtype | None = None) -> Defines:
    """Returns the #defines that tell a kernel the dtypes of its input and output activations."""
    return {"X_KIND": FLOAT_KINDS[input_dtype], "Y_KIND": FLOAT_KINDS[output_dtype or input_dtype]}


def source_names(num_parts: int) -> list[str]:
    """Returns the names of the kernel inputs that `bind_sources` fills: codes0, scales0, biases0, codes1 and so on."""
    return [f"{name}{i}" for i in range(MAX_SOURCES) for name in _PART_NAMES[:num_parts]]


def bind_sources(sources: Sequence[Sequence[mx.array]]) -> list[mx.array]:
    """Returns the kernel inputs for up to MAX_SOURCES weight sources, each of which is a list of its parts.

    The last source is repeated to fill the remaining inputs.
    """
    arrays = [in_device_memory(part) for source in sources for part in source]
    return arrays + arrays[-len(sources[0]) :] * (MAX_SOURCES - len(sources))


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
