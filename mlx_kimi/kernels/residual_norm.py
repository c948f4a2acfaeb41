"""All that lies between two sublayers: the residual sum, its attention-residual average, and the next sublayer's norm.

`terms` are one or two [tokens, width] arrays, which add up to the residual sum. Gives that sum, and the
normalized average. Without `mixing`, the average is the sum itself.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import mlx.core as mx

from mlx_kimi.kernels import gpu

if TYPE_CHECKING:
    from mlx_kimi.kernels import Kernels


class Mixing(NamedTuple):
    """The other arguments of `mix`."""

    saved: mx.array  # [count, tokens, width]
    norm: mx.array
    proj: mx.array


def composed(
    kernels: "Kernels", terms: Sequence[mx.array], mixing: Mixing | None, weight: mx.array, eps: float
) -> tuple[mx.array, mx.array]:
    total = kernels.add(*terms) if len(terms) == 2 else terms[0]
    average = kernels.mix(mixing.saved, total, mixing.norm, mixing.proj, eps) if mixing else total
    return total, kernels.rms_norm(average, weight, eps)


def metal(
    kernels: "Kernels", terms: Sequence[mx.array], mixing: Mixing | None, weight: mx.array, eps: float
) -> tuple[mx.array, mx.array]:
    (tokens, width), dtype = terms[0].shape, terms[0].dtype
    if width < gpu.MIN_DEVICE_SIZE:
        return composed(kernels, terms, mixing, weight, eps)
    inputs: gpu.Inputs = {
        "sum": terms[0],
        "update": terms[-1].astype(dtype),
        "terms": len(terms),
        "saved": mixing.saved if mixing else terms[0],
        "saved_count": len(mixing.saved) if mixing else 0,
        "score_norm": mixing.norm if mixing else weight,
        "score_proj": mixing.proj if mixing else weight,
        "weight": weight,
        "eps": float(eps),
    }
    output = gpu.Output((tokens, width), dtype)
    defines = {"WIDTH": width, **gpu.kinds(dtype)}
    total, normalized = gpu.launch("residual_norm", defines, inputs, {"new_sum": output, "y": output}, (tokens, 1))
    return total, normalized
