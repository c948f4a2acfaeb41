"""All of Kimi Delta Attention between its projections, for one token or a run of them.

Gives the gated output [tokens, channels], and the convolutions' tail and the state after the last token.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlx_kimi.kernels import gpu, native

CHUNK = 16  # tokens that the plain form takes at once
_MAX_METAL_DIM = 128  # whose state fits in the registers of kda.metal


class Inputs(NamedTuple):
    """The projections of the layer's input. All are [tokens, channels] but `beta`, which is [tokens, heads]."""

    q: mx.array
    k: mx.array
    v: mx.array
    decay: mx.array
    beta: mx.array
    gate: mx.array


class Weights(NamedTuple):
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
    """The recurrence. The state is [heads, key, value], and the rest are [heads, 1, ·]."""
    state = state * mx.exp(g).swapaxes(1, 2)
    state = state + k.swapaxes(1, 2) * (beta * (v - k @ state))
    return q @ state, state


def chunk(
    state: mx.array, q: mx.array, k: mx.array, v: mx.array, g: mx.array, beta: mx.array
) -> tuple[mx.array, mx.array]:
    """The same recurrence for [heads, tokens, ·], regrouped so that the state is read and written once."""
    tokens = q.shape[1]
    # Decays from token i to token t are summed directly: exp(-Σg) overflows, and a difference of sums loses digits.
    later = mx.tri(tokens, k=-1)[..., None]
    keys = k[:, None] * mx.exp(mx.cumsum(g[:, :, None] * later, axis=1))  # [heads, t, i, channel]
    since_start = mx.exp(mx.cumsum(g, axis=1))
    recall = beta * mx.tril((keys @ k[..., None])[..., 0], k=-1)
    updates = beta * (v - (k * since_start) @ state)
    for i in range(tokens - 1):  # a unit lower-triangular system
        updates = updates - recall[..., i : i + 1] * updates[:, i : i + 1]
    out = (q * since_start) @ state + mx.tril((keys @ q[..., None])[..., 0]) @ updates
    return out, state * since_start[:, -1, :, None] + keys[:, -1].swapaxes(1, 2) @ updates


def recurrence(state: mx.array, *sequences: mx.array) -> tuple[mx.array, mx.array]:
    """Of any length, a chunk at a time."""
    tokens, outs = sequences[0].shape[1], []
    for start in range(0, tokens, CHUNK):
        out, state = (chunk if tokens > 1 else step)(state, *(s[:, start : start + CHUNK] for s in sequences))
        outs.append(out)
        if tokens > CHUNK:
            mx.eval(out, state)
    return mx.concatenate(outs, axis=1), state


def plain(x: Inputs, w: Weights, tail: mx.array, state: mx.array, lower_bound: float | None, eps: float) -> Result:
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
    """`recur` is a parameter because training needs a recurrence that evaluates nothing."""
    (tokens, _), (heads, dim, _) = x.q.shape, state.shape

    def by_head(array: mx.array) -> mx.array:
        return array.astype(mx.float32).reshape(tokens, heads, -1).swapaxes(0, 1)

    def unit(array: mx.array) -> mx.array:
        return array * mx.rsqrt(array.square().sum(axis=-1, keepdims=True) + 1e-6)

    history = mx.concatenate([tail, mx.stack([x.q, x.k, x.v])], axis=1)  # [3, taps - 1 + tokens, channels]
    taps = mx.stack([w.q_conv, w.k_conv, w.v_conv]).transpose(3, 0, 2, 1)
    mixed = sum((tap * history[:, j : j + tokens] for j, tap in enumerate(taps)), mx.array(0.0))
    q, k, v = map(by_head, mixed * mx.sigmoid(mixed))
    z, rate = by_head(x.decay + w.dt_bias), mx.exp(w.a_log)[:, None, None]
    g = lower_bound * mx.sigmoid(rate * z) if lower_bound else -rate * mx.logaddexp(z, 0.0)
    out, state = recur(state, unit(q) * dim**-0.5, unit(k), v, g, mx.sigmoid(by_head(x.beta)))
    gated = mx.fast.rms_norm(out, w.norm, eps) * mx.sigmoid(by_head(x.gate))
    new_tail = history[:, mx.arange(tokens, history.shape[1])]  # a copy: a slice would keep all the history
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
        return plain(x, w, tail, state, lower_bound, eps)
    (out, new_tail, new_state), into = zip(*(native.output(*a.shape) for a in (x.q, tail, state)), strict=True)
    sizes = len(x.q), heads, dim, tail.shape[1] + 1
    library.call_with_struct("kda", *map(native.floats, (*x, *w, tail, state)), *into, *sizes, lower_bound or 0.0, eps)
    return native.as_type(out, x.q.dtype), new_tail, new_state


def metal(x: Inputs, w: Weights, tail: mx.array, state: mx.array, lower_bound: float | None, eps: float) -> Result:
    """Three dispatches, of which only the recurrence takes the tokens one after another."""
    (tokens, _), (heads, dim, _), dtype = x.q.shape, state.shape, x.q.dtype
    if dim % 8 or dim > _MAX_METAL_DIM or tail.size == 0:
        return plain(x, w, tail, state, lower_bound, eps)
    defines, taps = {"DIM": dim, **gpu.kinds(dtype)}, {"TAPS": tail.shape[1] + 1}

    inputs: dict[str, mx.array | float] = {name: getattr(x, name) for name in ("q", "k", "v", "decay", "beta")}
    inputs |= {name: getattr(w, name) for name in ("q_conv", "k_conv", "v_conv", "a_log", "dt_bias")}
    inputs |= {"tail": tail, "lower_bound": float(lower_bound or 0)}
    shapes = {"prepared": (tokens, heads, 4, dim), "rates": (tokens, heads), "new_tail": tail.shape}
    outputs = {name: gpu.Output(shape) for name, shape in shapes.items()}
    prepared, rates, tail = gpu.launch("kda_inputs", defines | taps, inputs, outputs, (heads, tokens), gpu.SIMD_LANES)

    inputs = {"prepared": prepared, "rates": rates, "state": state}
    outputs = {"y": gpu.Output(x.q.shape), "new_state": gpu.Output(state.shape)}
    threads = math.gcd(4 * dim, gpu.THREADS)
    out, state = gpu.launch("kda", {"DIM": dim}, inputs, outputs, (heads * 4 * dim // threads, 1), threads)

    inputs = {"outputs": out, "gate": x.gate, "norm": w.norm, "eps": float(eps)}
    outputs = {"y": gpu.Output(x.q.shape, dtype)}
    return gpu.launch("kda_output", defines, inputs, outputs, (tokens * heads, 1), gpu.SIMD_LANES)[0], tail, state
