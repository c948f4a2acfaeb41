"""One module for each GGUF architecture. Every module here is found without being listed.

A module has `GGUF_NAMES`, the values of `general.architecture` that it reads, and a function `read`, which turns the
file's keys and tensors into a config and a trunk.
"""

import functools
import pkgutil
from importlib import import_module
from types import ModuleType


@functools.cache
def readers() -> dict[str, ModuleType]:
    """Each GGUF architecture's module, by its name in `general.architecture`."""
    modules = [import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    return {name: module for module in modules for name in module.GGUF_NAMES}
