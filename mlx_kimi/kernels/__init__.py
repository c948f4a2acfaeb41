"""The operations that models are built from, one per file, and the choice of back end that runs them.

In each file, `reference` defines the operation in ordinary MLX. `cpu` (C) and `metal` are its fast implementations,
where it has them. A fast implementation passes any shape that it does not support on to `reference`.

An operation that is only a sequence of other operations is defined by `composed` instead, and exists so that Metal can
fuse the sequence. Each of its implementations takes the `Kernels` before the operation's own arguments.

Every operation computes in float32 and returns its result in the dtype of its input.
"""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import mlx.core as mx

from mlx_kimi.errors import InputError, UnsupportedError
from mlx_kimi.kernels import gpu, native
from mlx_kimi.utils.forks import require_unforked

BACKENDS = ("auto", "metal", "cpu", "ops")
# Versions of the kernels' rounding, which a saved prompt cache records. The first is the version of the C and reference
# kernels, and is assumed for a file that records none.
FIRST_ARITHMETIC = "1"
METAL_ARITHMETIC = "metal 2"  # Increase this whenever a Metal kernel's rounding changes.

Implementation = Callable[..., Any]


@dataclass(eq=False, repr=False)
class Kernels:
    """One implementation of each operation. Model code calls these without knowing which back end runs them."""

    backend: str
    exact: bool  # If false, a matrix product may round its operands to 16 bits where that is faster.
    accumulate: Callable[..., mx.array]
    activate: Callable[..., mx.array]
    add: Callable[..., mx.array]
    attention: Callable[..., mx.array]
    attention_residual: Callable[..., mx.array]
    combine: Callable[..., mx.array]
    experts: Callable[..., mx.array]
    gated_linear: Callable[..., mx.array]
    join: Callable[..., mx.array]
    kda: Callable[..., tuple[mx.array, mx.array, mx.array]]
    latent_attention: Callable[..., tuple[mx.array, mx.array]]
    linear: Callable[..., mx.array]
    linears: Callable[..., list[mx.array]]
    mla: Callable[..., mx.array]
    per_head: Callable[..., mx.array]
    residual_norm: Callable[..., tuple[mx.array, mx.array]]
    rms_norm: Callable[..., mx.array]
    route: Callable[..., tuple[mx.array, mx.array]]
    search: Callable[..., mx.array]
    sigmoid_gate: Callable[..., mx.array]
    split: Callable[..., list[mx.array]]
    top_positions: Callable[..., mx.array]
    unpack: Callable[..., mx.array]
    window_attention: Callable[..., tuple[mx.array, mx.array]]

    def __post_init__(self) -> None:
        self.fast: dict[str, Implementation] = {}  # The fast implementations in use, by operation.
        self.network_arithmetic = ""  # The version of the network's own rounding, if that has ever changed.

    @property
    def exact_arithmetic(self) -> str:
        """The version of this back end's rounding when no operands are rounded to 16 bits."""
        version = METAL_ARITHMETIC if self.backend == "metal" else FIRST_ARITHMETIC
        return f"{version} and {self.network_arithmetic}" if self.network_arithmetic else version

    @property
    def arithmetic(self) -> str:
        """The version of these kernels' rounding, which a saved prompt cache records."""
        rounds = self.backend == "metal" and not self.exact
        return f"{self.exact_arithmetic} with 16-bit operands" if rounds else self.exact_arithmetic

    def precision(self) -> AbstractContextManager[object]:
        """Returns the context manager in which to build and evaluate a forward pass. It disables TF32 if `exact`."""
        return gpu.full_float32() if self.exact else nullcontext()

    def use(self, operation: str, implementation: Implementation) -> None:
        """Installs a fast implementation of an operation. If its Metal kernel ever fails, the reference takes over."""

        def guarded(*arguments: Any) -> Any:
            if operation in self.fast:  # A caller may have kept this function from before a failure.
                try:
                    return implementation(*arguments)
                except gpu.KernelError as error:
                    self.fall_back(operation, f"{operation} failed ({one_line(error)})")
            return getattr(self, operation)(*arguments)

        self.fast[operation] = implementation
        setattr(self, operation, guarded if self.backend == "metal" else implementation)

    def use_definition(self, operation: str) -> None:
        """Makes an operation run as it is defined. A composed operation still uses its parts' fast implementations."""
        module = OPERATIONS[operation]
        self.fast.pop(operation, None)
        setattr(self, operation, partial(module.composed, self) if hasattr(module, "composed") else module.reference)

    def fall_back(self, operation: str, problem: str) -> None:
        """Stops using an operation's fast implementation, and warns the user of `problem`."""
        self.use_definition(operation)
        warnings.warn(
            f"The {self.backend} kernel {problem}. Using the reference implementation, which is slower. "
            "Please report this, with the output of `mlx_kimi doctor`.",
            stacklevel=3,
        )


# The module of each operation, by name. The operations are the fields of `Kernels` after `backend` and `exact`.
OPERATIONS: dict[str, ModuleType] = {
    field.name: import_module(f"{__name__}.{field.name}") for field in fields(Kernels)[2:]
}


def one_line(error: Exception) -> str:
    """Returns an error's message, such as a compiler's, on one line of at most 300 characters."""
    return " ".join(str(error).split())[:300]


def _with_definitions(backend: str, exact: bool) -> Kernels:
    unset: dict[str, Any] = dict.fromkeys(OPERATIONS)
    kernels = Kernels(backend, exact, **unset)
    for operation in OPERATIONS:
        kernels.use_definition(operation)
    return kernels


def reference_kernels() -> Kernels:
    """Returns the kernels of the "ops" back end, in which every operation is its reference implementation."""
    return _with_definitions("ops", exact=True)


def metal_kernels(exact: bool = True) -> Kernels:
    """Returns kernels that use Metal for every operation that has a Metal implementation."""
    kernels = _with_definitions("metal", exact)
    for name, module in OPERATIONS.items():
        if hasattr(module, "metal"):
            kernels.use(name, partial(module.metal, kernels) if hasattr(module, "composed") else module.metal)
    return kernels


def cpu_kernels(variant: str, exact: bool = True) -> Kernels:
    """Returns kernels that use the C code built for the instruction set `variant`, one of `native.VARIANTS`."""
    kernels = _with_definitions("cpu", exact)
    library = native.Library(variant, input_bits=24 if exact else 16)
    for name, module in OPERATIONS.items():
        if hasattr(module, "cpu"):
            leading = (library, kernels) if hasattr(module, "composed") else (library,)
            kernels.use(name, partial(module.cpu, *leading))
    return kernels


def select(backend: str, exact: bool = True) -> Kernels:
    """Returns the kernels of a back end, or for "auto" those of the fastest back end on this machine.

    If `exact` is false, a matrix product may round its inputs to 16 bits where that is faster.
    """
    require_unforked()
    if backend not in BACKENDS:
        raise InputError(f"backend {backend!r} is unknown. Choose from {', '.join(BACKENDS)}.")
    if backend == "ops":
        return reference_kernels()
    if backend != "cpu" and mx.metal.is_available():
        return metal_kernels(exact)
    if backend == "metal":
        raise UnsupportedError("The metal backend needs an Apple Silicon Mac. Use the backend auto.")
    if variants := native.variants():
        return cpu_kernels(variants[0], exact)
    absent = "The C kernels are not in this installation: they are built on Linux, where there is a C compiler."
    if backend == "cpu":
        raise UnsupportedError(f"{absent} Reinstall with one, or use the backend auto.")
    warnings.warn(f"{absent} Using plain MLX, which is many times slower.", stacklevel=2)
    return reference_kernels()
