"""The self-check, which compares each fast implementation with its reference implementation on this device."""

from collections.abc import Iterable

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import Implementation, Kernels, gpu, one_line, reference_kernels
from mlx_kimi.kernels.cases import Case
from mlx_kimi.kernels.samples import Arguments
from mlx_kimi.utils import macos


def _run(implementation: Implementation, arguments: Arguments) -> list[np.ndarray]:
    with gpu.full_float32():
        results = implementation(*arguments())
        arrays = results if isinstance(results, tuple | list) else [results]
        return [np.array(array.astype(mx.float32)) for array in arrays]


def relative_error(implementation: Implementation, reference: Implementation, arguments: Arguments) -> float:
    """Returns the largest difference from the reference's result, divided by that result's largest magnitude.

    The error is NaN if either result contains a NaN.
    """
    pairs = zip(_run(implementation, arguments), _run(reference, arguments), strict=True)
    return float(np.max([np.abs(got - wanted).max() / (np.abs(wanted).max() or 1) for got, wanted in pairs]))


def find_fault(implementation: Implementation, case: Case) -> str | None:
    """Runs an implementation on one case. Returns a description of how it failed, or None if it passed."""
    try:
        difference = relative_error(implementation, getattr(reference_kernels(), case.operation), case.arguments)
    except Exception as failure:  # A compiler or a driver may raise anything.
        if macos.is_gpu_abort(failure):
            raise
        return f"failed ({one_line(failure)})"
    if difference <= case.tolerance:
        return None
    return f"disagrees with its reference implementation (relative error {difference:.1e})"


def self_check(kernels: Kernels, cases: Iterable[Case]) -> None:
    """Replaces each fast implementation that fails a case with the reference implementation, and warns the user."""
    for case in cases:
        if case.operation in kernels.fast:
            problem = find_fault(kernels.fast[case.operation], case)
            if problem:
                name = f"{case.operation} ({case.description})" if case.description else case.operation
                kernels.fall_back(case.operation, f"{name} {problem}")
        del case  # A case can hold gigabytes, and the loop would keep it alive while the next one is built.
