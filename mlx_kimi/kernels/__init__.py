"""The operations that models are made of, one a file.

In each file `plain` is the definition, in MLX. `cpu` (C) and `metal` are its fast forms, where it has
them. All compute in float32 and answer in the type of their input. A form hands a shape that it
does not cover to `plain`.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from importlib import import_module
from types import ModuleType

import mlx.core as mx

from mlx_kimi.errors import InputError, UnsupportedError
from mlx_kimi.kernels import native

BACKENDS = ("auto", "metal", "cpu", "ops")


@dataclass(eq=False, repr=False)
class Kernels:
    """One form of each operation. Model code calls these, and never asks which forms they are."""

    backend: str
    activate: Callable[..., mx.array]
    add: Callable[..., mx.array]
    attention: Callable[..., mx.array]
    combine: Callable[..., mx.array]
    experts: Callable[..., mx.array]
    kda: Callable[..., tuple[mx.array, mx.array, mx.array]]
    latent_attention: Callable[..., tuple[mx.array, mx.array]]
    linear: Callable[..., mx.array]
    mix: Callable[..., mx.array]
    per_head: Callable[..., mx.array]
    rms_norm: Callable[..., mx.array]
    route: Callable[..., tuple[mx.array, mx.array]]
    search: Callable[..., mx.array]
    unpack: Callable[..., mx.array]


OPERATIONS: dict[str, ModuleType] = {
    field.name: import_module(f"{__name__}.{field.name}") for field in fields(Kernels)[1:]
}


def plain_kernels() -> Kernels:
    return Kernels("ops", **{name: module.plain for name, module in OPERATIONS.items()})


def metal_kernels() -> Kernels:
    return Kernels("metal", **{name: getattr(module, "metal", module.plain) for name, module in OPERATIONS.items()})


def cpu_kernels(variant: str, exact: bool = True) -> Kernels:
    library = native.Library(variant, 24 if exact else 16)
    return Kernels("cpu", **{name: partial(module.cpu, library) for name, module in OPERATIONS.items()})


def select(backend: str, exact: bool = True) -> Kernels:
    """Unless `exact`, a product may round its inputs to 16 bits where that is faster."""
    if backend not in BACKENDS:
        raise InputError(f"backend {backend!r} is unknown. Choose from {', '.join(BACKENDS)}.")
    if backend == "ops":
        return plain_kernels()
    if backend != "cpu" and mx.metal.is_available():
        return metal_kernels()
    if backend == "metal":
        raise UnsupportedError("The metal backend needs an Apple Silicon Mac. Use the backend auto.")
    if variants := native.variants():
        return cpu_kernels(variants[0], exact)
    absent = "The C kernels are not in this installation: they are built on Linux, where there is a C compiler."
    if backend == "cpu":
        raise UnsupportedError(f"{absent} Reinstall with one, or use the backend auto.")
    warnings.warn(f"{absent} Using plain MLX, which is many times slower.", stacklevel=2)
    return plain_kernels()
