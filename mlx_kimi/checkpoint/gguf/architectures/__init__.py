"""The readers of GGUF architectures, one per module. A module in this folder is discovered automatically.

A module defines `GGUF_NAMES`, the values of `general.architecture` that it handles, and a function `read`, which turns
the file's metadata and tensors into a config and the trunk (the non-expert tensors).
"""

import functools
import pkgutil
from importlib import import_module
from types import ModuleType


@functools.cache
def readers() -> dict[str, ModuleType]:
    """Returns the reader module for each supported value of `general.architecture`."""
    modules = [import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    return {name: module for module in modules for name in module.GGUF_NAMES}
