"""The operations that models are made of, one a file.

In each file `plain` is the definition, in MLX. `cpu` (C) and `metal` are its fast implementations, where it has them.
An operation that is a sequence of others is defined by `composed` instead, and exists so that Metal can fuse them.
Both of its implementations take the `Kernels` first.
All compute in float32 and answer in the type of their input. An implementation hands a shape that it does not cover to
`plain`.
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

BACKENDS = ("auto", "metal", "cpu", "ops")
FIRST_ARITHMETIC = "1"  # of the C and plain kernels, and of every saved state that names none
METAL_ARITHMETIC = "metal 2"  # raise it whenever a Metal kernel's rounding changes

Implementation = Callable[..., Any]


@dataclass(eq=False, repr=False)
class Kernels:
    """One implementation of each operation. Model code calls these, and never asks which they are."""

    backend: str
    exact: bool  # unless so, a product may round its operands to 16 bits where that is faster
    activate: Callable[..., mx.array]
    add: Callable[..., mx.array]
    attention: Callable[..., mx.array]
    combine: Callable[..., mx.array]
    experts: Callable[..., mx.array]
    gated_linear: Callable[..., mx.array]
    kda: Callable[..., tuple[mx.array, mx.array, mx.array]]
    latent_attention: Callable[..., tuple[mx.array, mx.array]]
    linear: Callable[..., mx.array]
    linears: Callable[..., list[mx.array]]
    mix: Callable[..., mx.array]
    mla: Callable[..., mx.array]
    per_head: Callable[..., mx.array]
    residual_norm: Callable[..., tuple[mx.array, mx.array]]
    rms_norm: Callable[..., mx.array]
    route: Callable[..., tuple[mx.array, mx.array]]
    search: Callable[..., mx.array]
    sigmoid_gate: Callable[..., mx.array]
    top_positions: Callable[..., mx.array]
    unpack: Callable[..., mx.array]
    window_attention: Callable[..., tuple[mx.array, mx.array]]

    def __post_init__(self) -> None:
        self.fast: dict[str, Implementation] = {}  # of the operations that do not run as they are defined

    @property
    def exact_arithmetic(self) -> str:
        return METAL_ARITHMETIC if self.backend == "metal" else FIRST_ARITHMETIC

    @property
    def arithmetic(self) -> str:
        """The version of these kernels' rounding, which a saved state records."""
        rounds = self.backend == "metal" and not self.exact
        return f"{self.exact_arithmetic} with 16-bit operands" if rounds else self.exact_arithmetic

    def precision(self) -> AbstractContextManager[object]:
        """The context in which a pass is built and evaluated."""
        return gpu.full_float32() if self.exact else nullcontext()

    def use(self, operation: str, implementation: Implementation) -> None:
        """Adopts a fast implementation. If one of its Metal kernels ever fails, the plain one takes over."""

        def guarded(*arguments: Any) -> Any:
            if operation in self.fast:  # a caller may have kept this function from before a failure
                try:
                    return implementation(*arguments)
                except gpu.KernelError as error:
                    self.fall_back(operation, f"{operation} failed ({brief(error)})")
            return getattr(self, operation)(*arguments)

        self.fast[operation] = implementation
        setattr(self, operation, guarded if self.backend == "metal" else implementation)

    def use_definition(self, operation: str) -> None:
        """Gives up any fast implementation. A composed operation keeps those of its parts."""
        module = OPERATIONS[operation]
        self.fast.pop(operation, None)
        setattr(self, operation, partial(module.composed, self) if hasattr(module, "composed") else module.plain)

    def fall_back(self, operation: str, problem: str) -> None:
        self.use_definition(operation)
        warnings.warn(
            f"The {self.backend} kernel {problem}. Using the plain form, which is slower. "
            "Please report this, with the output of `mlx_kimi doctor`.",
            stacklevel=3,
        )


OPERATIONS: dict[str, ModuleType] = {
    field.name: import_module(f"{__name__}.{field.name}") for field in fields(Kernels)[2:]
}


def brief(error: Exception) -> str:
    """A compiler's message, on one line."""
    return " ".join(str(error).split())[:300]


def _as_defined(backend: str, exact: bool) -> Kernels:
    unset: dict[str, Any] = dict.fromkeys(OPERATIONS)
    kernels = Kernels(backend, exact, **unset)
    for operation in OPERATIONS:
        kernels.use_definition(operation)
    return kernels


def plain_kernels() -> Kernels:
    return _as_defined("ops", exact=True)


def metal_kernels(exact: bool = True) -> Kernels:
    kernels = _as_defined("metal", exact)
    for name, module in OPERATIONS.items():
        if hasattr(module, "metal"):
            kernels.use(name, partial(module.metal, kernels) if hasattr(module, "composed") else module.metal)
    return kernels


def cpu_kernels(variant: str, exact: bool = True) -> Kernels:
    kernels, library = _as_defined("cpu", exact), native.Library(variant, 24 if exact else 16)
    for name, module in OPERATIONS.items():
        if hasattr(module, "cpu"):
            kernels.use(name, partial(module.cpu, library))
    return kernels


def select(backend: str, exact: bool = True) -> Kernels:
    """Unless `exact`, a product may round its inputs to 16 bits where that is faster."""
    if backend not in BACKENDS:
        raise InputError(f"backend {backend!r} is unknown. Choose from {', '.join(BACKENDS)}.")
    if backend == "ops":
        return plain_kernels()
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
    return plain_kernels()
