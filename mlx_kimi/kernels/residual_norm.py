"""The steps between two sublayers, fused: the residual addition, the attention residual, and the next RMS norm.

`terms` are one or two [tokens, width] arrays that add up to the residual sum. The operation returns that sum and its
normalized attention residual. If `mixing` is None, there is no attention residual and the sum itself is normalized.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import gpu, native
from mlx_kimi.utils.memory import from_numpy

if TYPE_CHECKING:
    from mlx_kimi.kernels import Kernels


class AttentionResidualInputs(NamedTuple):
    """The earlier residual sums and the scoring weights that `attention_residual` takes."""

    saved: mx.array  # [count, tokens, width]
    norm: mx.array
    proj: mx.array


def composed(
    kernels: "Kernels", terms: Sequence[mx.array], mixing: AttentionResidualInputs | None, weight: mx.array, eps: float
) -> tuple[mx.array, mx.array]:
    total = kernels.add(*terms) if len(terms) == 2 else terms[0]
    average = kernels.attention_residual(mixing.saved, total, mixing.norm, mixing.proj, eps) if mixing else total
    return total, kernels.rms_norm(average, weight, eps)


def cpu(
    library: native.Library,
    kernels: "Kernels",
    terms: Sequence[mx.array],
    mixing: AttentionResidualInputs | None,
    weight: mx.array,
    eps: float,
) -> tuple[mx.array, mx.array]:
    """Keeps one token's intermediate results in NumPy, which is faster than making MLX arrays of them."""
    tokens, width = terms[0].shape
    if tokens > 1 or terms[0].dtype != mx.float32:
        return composed(kernels, terms, mixing, weight, eps)
    total = terms[0]
    values = native.floats(total)
    if len(terms) == 2:
        values = values + native.floats(terms[1])
        total = from_numpy(values)
    if mixing:
        query = native.floats(mixing.norm) * native.floats(mixing.proj)
        current, values = values, np.empty(width, np.float32)
        library.call("attention_residual", mixing.saved, len(mixing.saved), current, query, 1, width, eps, values)
    y = native.allocate(1, width)
    library.call("rms_norm", values, weight, 1, width, eps, y)
    return total, y


def metal(
    kernels: "Kernels", terms: Sequence[mx.array], mixing: AttentionResidualInputs | None, weight: mx.array, eps: float
) -> tuple[mx.array, mx.array]:
    tokens, width = terms[0].shape
    dtype = terms[0].dtype
    if width < gpu.MIN_DEVICE_SIZE:
        return composed(kernels, terms, mixing, weight, eps)
    dispatch = _dispatch(tokens, width, dtype, len(terms), len(mixing.saved) if mixing else 0, eps)
    unread = terms[0], weight, weight  # Without an attention residual, any arrays of the right dtypes will do.
    total, normalized = dispatch(terms[0], terms[-1].astype(dtype), *(mixing or unread), weight)
    return total, normalized


@gpu.prepared
def _dispatch(tokens: int, width: int, dtype: mx.Dtype, terms: int, saved_count: int, eps: float) -> gpu.Dispatch:
    defines = {"WIDTH": width, **gpu.dtype_defines(dtype)}
    variables = "sum", "update", "saved", "score_norm", "score_proj", "weight"
    constants = {"terms": terms, "saved_count": saved_count, "eps": float(eps)}
    output = gpu.Output((tokens, width), dtype)
    return gpu.Dispatch("residual_norm", defines, variables, constants, {"new_sum": output, "y": output}, (tokens, 1))
