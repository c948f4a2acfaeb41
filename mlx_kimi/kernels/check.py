"""The self-check: each fast implementation against its definition, on this device."""

from collections.abc import Iterable

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import Implementation, Kernels, brief, gpu, plain_kernels
from mlx_kimi.kernels.cases import Case
from mlx_kimi.kernels.samples import Arguments
from mlx_kimi.utils import macos


def _run(implementation: Implementation, arguments: Arguments) -> list[np.ndarray]:
    with gpu.full_float32():
        results = implementation(*arguments())
        arrays = results if isinstance(results, tuple | list) else [results]
        return [np.array(array.astype(mx.float32)) for array in arrays]


def error(implementation: Implementation, plain: Implementation, arguments: Arguments) -> float:
    """The largest difference from the plain form, relative to its largest value. NaN if there is one."""
    pairs = zip(_run(implementation, arguments), _run(plain, arguments), strict=True)
    return float(np.max([np.abs(got - wanted).max() / (np.abs(wanted).max() or 1) for got, wanted in pairs]))


def fault(implementation: Implementation, case: Case) -> str | None:
    """What is wrong with an implementation in this case, if anything."""
    try:
        difference = error(implementation, getattr(plain_kernels(), case.operation), case.arguments)
    except Exception as failure:  # whatever a compiler or a driver raises
        if macos.is_stopped_work(failure):
            raise
        return f"failed ({brief(failure)})"
    return None if difference <= case.tolerance else f"disagrees with its plain form (relative error {difference:.1e})"


def self_check(kernels: Kernels, cases: Iterable[Case]) -> None:
    """Replaces each fast implementation that fails a case by the plain one, with a warning."""
    for case in cases:
        if case.operation in kernels.fast and (problem := fault(kernels.fast[case.operation], case)):
            name = f"{case.operation} ({case.description})" if case.description else case.operation
            kernels.fall_back(case.operation, f"{name} {problem}")
        del case  # its pool may be gigabytes, and the next is made before the loop lets go of it
