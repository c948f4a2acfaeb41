"""Converting, copying and verifying models. Start with `conversion.py`.

A container is a model folder in the format of WASTE, another engine for Kimi models. The trunk is all the weights but
the routed experts, and a quantized copy of it can be saved alone. A bank is one layer's experts. A mirror is a copy of
experts on another drive.
"""

import sys
from types import ModuleType
from typing import NoReturn

from mlx_kimi.errors import UnsupportedError


class _Package(ModuleType):
    def __call__(self, *_: object, **__: object) -> NoReturn:
        """`from mlx_kimi import convert` gives this package, where mlx-lm has a function."""
        raise UnsupportedError("Use mlx_lm.convert, whose builds run here, or the command `mlx_kimi convert`.")


sys.modules[__name__].__class__ = _Package
