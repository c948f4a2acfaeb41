"""The attention-residual average of `saved` [count, tokens, width] and `current` [tokens, width].

A candidate's score is proj · RMS(candidate; norm). The softmax of the scores weights the raw candidates.
"""

import mlx.core as mx

from mlx_kimi.kernels import native


def plain(saved: mx.array, current: mx.array, norm: mx.array, proj: mx.array, eps: float) -> mx.array:
    candidates = mx.concatenate([saved, current[None]]).astype(mx.float32)
    scores = (mx.fast.rms_norm(candidates, norm, eps) * proj).sum(axis=-1, keepdims=True)
    return (mx.softmax(scores, axis=0) * candidates).sum(axis=0).astype(current.dtype)


def cpu(
    library: native.Library, saved: mx.array, current: mx.array, norm: mx.array, proj: mx.array, eps: float
) -> mx.array:
    y, into = native.output(*current.shape)
    arrays = native.floats(saved), len(saved), native.floats(current), native.floats(norm) * native.floats(proj)
    library.call("mix", *arrays, *current.shape, eps, into)
    return native.as_type(y, current.dtype)
