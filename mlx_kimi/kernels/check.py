"""The self-check: each fast form against its plain form, on this device."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kimi.checkpoint import ExpertForm
from mlx_kimi.kernels import OPERATIONS, Kernels
from mlx_kimi.kernels.samples import Arguments, Samples
from mlx_kimi.quants import Encoding

# A sound kernel is within 1e-5, and a broken one is off by a tenth or more. In between are MLX's own
# matrix products on M5 chips, which round float32 to 11 bits unless MLX_ENABLE_TF32 is 0.
TOLERANCE = 5e-3


Form = Callable[..., Any]


def _run(form: Form, arguments: Arguments) -> list[np.ndarray]:
    results = form(*arguments())
    return [np.array(array.astype(mx.float32)) for array in (results if isinstance(results, tuple) else [results])]


def error(form: Form, plain: Form, arguments: Arguments) -> float:
    """The largest difference from the plain form, relative to its largest value. NaN if there is one."""
    pairs = zip(_run(form, arguments), _run(plain, arguments), strict=True)
    return float(np.max([np.abs(got - wanted).max() / np.abs(wanted).max() for got, wanted in pairs]))


def fault(form: Form, plain: Form, arguments: Arguments) -> str | None:
    try:
        difference = error(form, plain, arguments)
    except Exception as failure:  # whatever a compiler or a driver raises
        return f"failed ({' '.join(str(failure).split())[:300]})"
    return None if difference <= TOLERANCE else f"disagrees with its plain form (relative error {difference:.1e})"


def self_check(
    kernels: Kernels, trunk: Sequence[Encoding], forms: Sequence[ExpertForm], encoding: bool = False
) -> None:
    """Replaces each form that fails on such weights by the plain one, with a warning.

    Only what `encoding` weights uses is checked, or only what running a model does.
    """
    for operation, description, arguments in Samples().cases(trunk, forms):
        form, plain = getattr(kernels, operation), OPERATIONS[operation].plain
        used = operation == "unpack" or (operation == "search") == encoding
        if used and form is not plain and (problem := fault(form, plain, arguments)):
            setattr(kernels, operation, plain)
            name = f"{operation} ({description})" if description else operation
            warnings.warn(
                f"The {kernels.backend} kernel {name} {problem}. Using the plain form, which is slower. "
                "Please report this, with the output of `mlx_kimi doctor`.",
                stacklevel=2,
            )
