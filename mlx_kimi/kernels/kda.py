"""Kimi Delta Attention (KDA) from its input projections up to its output projection, for one or more tokens.

That is the short convolutions, the gates, the delta-rule recurrence and the gated norm. The operation returns the
output [tokens, channels], the convolutions' last inputs (their "tail"), and the recurrent state after the last token.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlx_kimi.kernels import gpu, native

CHUNK = 16  # The number of tokens that the reference implementation processes at once.
_MAX_METAL_DIM = 128  # The widest head whose state fits in the registers of kda.metal.


class Inputs(NamedTuple):
    """The projections of the layer's input. All are [tokens, channels] but `beta`, which is [tokens, heads]."""

    q: mx.array
    k: mx.array
    v: mx.array
    decay: mx.array
    beta: mx.array
    gate: mx.array


class Weights(NamedTuple):
    """A KDA layer's weights other than its projections."""

    q_conv: mx.array  # [channels, 1, taps]
    k_conv: mx.array
    v_conv: mx.array
    a_log: mx.array  # [heads]
    dt_bias: mx.array  # [channels]
    norm: mx.array  # [head_dim]


Result = tuple[mx.array, mx.array, mx.array]


def step(
    state: mx.array, q: mx.array, k: mx.array, v: mx.array, g: mx.array, beta: mx.array
) -> tuple[mx.array, mx.array]:
    """Advances the recurrence by one token, and returns the output and the new state.

    The state is [heads, key width, value width]. The other arguments are [heads, 1, ·]. `g` is the log of the decay.
    """
    state = state * mx.exp(g).swapaxes(1, 2)
    state = state + k.swapaxes(1, 2) * (beta * (v - k @ state))
    return q @ state, state


def chunk(
    state: mx.array, q: mx.array, k: mx.array, v: mx.array, g: mx.array, beta: mx.array
) -> tuple[mx.array, mx.array]:
    """Does the work of `step` for several tokens, [heads, tokens, ·], reading and writing the state only once."""
    tokens = q.shape[1]
    # Decays from token i to token t are summed directly: exp(-Σg) overflows, and a difference of sums loses digits.
    later = mx.tri(tokens, k=-1)[..., None]
    keys = k[:, None] * mx.exp(mx.cumsum(g[:, :, None] * later, axis=1))  # [heads, t, i, channel]
    since_start = mx.exp(mx.cumsum(g, axis=1))
    recall = beta * mx.tril((keys @ k[..., None])[..., 0], k=-1)
    updates = beta * (v - (k * since_start) @ state)
    for i in range(tokens - 1):  # Solve a unit lower-triangular system by forward substitution.
        updates = updates - recall[..., i : i + 1] * updates[:, i : i + 1]
    out = (q * since_start) @ state + mx.tril((keys @ q[..., None])[..., 0]) @ updates
    return out, state * since_start[:, -1, :, None] + keys[:, -1].swapaxes(1, 2) @ updates


def recurrence(state: mx.array, *sequences: mx.array) -> tuple[mx.array, mx.array]:
    """Runs the recurrence over any number of tokens, a chunk at a time. `sequences` are q, k, v, g and beta."""
    tokens = sequences[0].shape[1]
    advance = chunk if tokens > 1 else step
    outs = []
    for start in range(0, tokens, CHUNK):
        out, state = advance(state, *(sequence[:, start : start + CHUNK] for sequence in sequences))
        outs.append(out)
        if tokens > CHUNK:
            mx.eval(out, state)
    return mx.concatenate(outs, axis=1), state


def reference(x: Inputs, w: Weights, tail: mx.array, state: mx.array, lower_bound: float | None, eps: float) -> Result:
    return layer(recurrence, x, w, tail, state, lower_bound, eps)


def layer(
    recur: Callable[..., tuple[mx.array, mx.array]],
    x: Inputs,
    w: Weights,
    tail: mx.array,
    state: mx.array,
    lower_bound: float | None,
    eps: float,
) -> Result:
    """Computes the whole operation in MLX, with `recur` as its recurrence.

    The recurrence is a parameter because training needs one that evaluates no arrays.
    """
    tokens, _ = x.q.shape
    heads, dim, _ = state.shape

    def by_head(array: mx.array) -> mx.array:
        return array.astype(mx.float32).reshape(tokens, heads, -1).swapaxes(0, 1)

    def unit(array: mx.array) -> mx.array:
        return array * mx.rsqrt(array.square().sum(axis=-1, keepdims=True) + 1e-6)

    history = mx.concatenate([tail, mx.stack([x.q, x.k, x.v])], axis=1)  # [3, taps - 1 + tokens, channels]
    taps = mx.stack([w.q_conv, w.k_conv, w.v_conv]).transpose(3, 0, 2, 1)
    convolved = sum((tap * history[:, j : j + tokens] for j, tap in enumerate(taps)), mx.array(0.0))
    q, k, v = map(by_head, convolved * mx.sigmoid(convolved))
    z = by_head(x.decay + w.dt_bias)
    rate = mx.exp(w.a_log)[:, None, None]
    g = lower_bound * mx.sigmoid(rate * z) if lower_bound else -rate * mx.logaddexp(z, 0.0)
    out, state = recur(state, unit(q) * dim**-0.5, unit(k), v, g, mx.sigmoid(by_head(x.beta)))
    gated = mx.fast.rms_norm(out, w.norm, eps) * mx.sigmoid(by_head(x.gate))
    new_tail = history[:, mx.arange(tokens, history.shape[1])]  # Copy: a slice would keep all the history alive.
    return gated.swapaxes(0, 1).reshape(tokens, -1).astype(x.q.dtype), new_tail, state


def cpu(
    library: native.Library,
    x: Inputs,
    w: Weights,
    tail: mx.array,
    state: mx.array,
    lower_bound: float | None,
    eps: float,
) -> Result:
    heads, dim, _ = state.shape
    if dim % native.LANES or dim > 256 or tail.shape[1] > 64:
        return reference(x, w, tail, state, lower_bound, eps)
    out, new_tail, new_state = [native.allocate(*array.shape) for array in (x.q, tail, state)]
    arrays = *x, *w, tail, state, out, new_tail, new_state
    sizes = len(x.q), heads, dim, tail.shape[1] + 1
    library.call_with_struct("kda", arrays, *sizes, float(lower_bound or 0), eps)
    return out.astype(x.q.dtype), new_tail, new_state


def metal(x: Inputs, w: Weights, tail: mx.array, state: mx.array, lower_bound: float | None, eps: float) -> Result:
    """Runs three dispatches: the inputs, the recurrence and the output. Only the recurrence is sequential in tokens."""
    heads, dim, _ = state.shape
    if dim % 8 or dim > _MAX_METAL_DIM or tail.size == 0:
        return reference(x, w, tail, state, lower_bound, eps)
    prepare, recur, finish = _dispatches(len(x.q), heads, dim, tail.shape[1] + 1, x.q.dtype, lower_bound, eps)
    prepared, rates, tail = prepare(*x[:-1], *w[:-1], tail)
    out, state = recur(prepared, rates, state)
    return finish(out, x.gate, w.norm)[0], tail, state


@gpu.prepared
def _dispatches(
    tokens: int, heads: int, dim: int, taps: int, dtype: mx.Dtype, lower_bound: float | None, eps: float
) -> tuple[gpu.Dispatch, gpu.Dispatch, gpu.Dispatch]:
    channels = heads * dim
    defines = {"DIM": dim, **gpu.dtype_defines(dtype)}

    variables = [*Inputs._fields[:-1], *Weights._fields[:-1], "tail"]  # The gate and the norm are for the output.
    constants = {"lower_bound": float(lower_bound or 0)}
    shapes = {"prepared": (tokens, heads, 4, dim), "rates": (tokens, heads), "new_tail": (3, taps - 1, channels)}
    outputs = {name: gpu.Output(shape) for name, shape in shapes.items()}
    groups = heads, tokens
    prepare = gpu.Dispatch(
        "kda_inputs", defines | {"TAPS": taps}, variables, constants, outputs, groups, gpu.SIMD_LANES
    )

    outputs = {"y": gpu.Output((tokens, channels)), "new_state": gpu.Output((heads, dim, dim))}
    threads = math.gcd(4 * dim, gpu.THREADS)
    groups = 4 * channels // threads, 1
    recur = gpu.Dispatch("kda", {"DIM": dim}, ["prepared", "rates", "state"], {}, outputs, groups, threads)

    variables = ["outputs", "gate", "norm"]
    outputs = {"y": gpu.Output((tokens, channels), dtype)}
    groups = tokens * heads, 1
    finish = gpu.Dispatch("kda_output", defines, variables, {"eps": float(eps)}, outputs, groups, gpu.SIMD_LANES)
    return prepare, recur, finish
