"""K3's attention residual: a softmax-weighted average of earlier residual sums and the current one.

The candidates are `saved` [count, tokens, width] and `current` [tokens, width]. A candidate's score is
proj · RMSNorm(candidate; norm). The softmax of the scores weights the unnormalized candidates.
"""

import mlx.core as mx

from mlx_kimi.kernels import native


def reference(saved: mx.array, current: mx.array, norm: mx.array, proj: mx.array, eps: float) -> mx.array:
    candidates = mx.concatenate([saved, current[None]]).astype(mx.float32)
    scores = (mx.fast.rms_norm(candidates, norm, eps) * proj).sum(axis=-1, keepdims=True)
    return (mx.softmax(scores, axis=0) * candidates).sum(axis=0).astype(current.dtype)


def cpu(
    library: native.Library, saved: mx.array, current: mx.array, norm: mx.array, proj: mx.array, eps: float
) -> mx.array:
    y = native.allocate(*current.shape)
    query = native.floats(norm) * native.floats(proj)
    library.call("attention_residual", saved, len(saved), current, query, *current.shape, eps, y)
    return y.astype(current.dtype)
