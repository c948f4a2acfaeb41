"""mlx_kimi's own network, made trainable: its experts in memory, and several sequences in a pass.

The modules take rows with no batch axis, so a batch is its sequences one after another, and the two operations that
look along a sequence are told its length.
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.configs.common import Activation
from mlx_kimi.configs.kimi import KimiConfig
from mlx_kimi.kernels import Kernels, kda, mla, plain_kernels
from mlx_kimi.model.kimi.kda import KDACache
from mlx_kimi.model.kimi.model import Kimi
from mlx_kimi.model.layers import FeedForward
from mlx_kimi.quants import Matrix

_differentiable: Any = mx.custom_function


@_differentiable
def _permute(rows: mx.array, order: mx.array) -> mx.array:
    return rows[order]


@_permute.vjp
def _permute_back(primals: tuple[mx.array, mx.array], cotangent: mx.array, _: mx.array) -> tuple[mx.array, mx.array]:
    """A gather, where MLX would scatter and add, one number at a time."""
    return cotangent[mx.argsort(primals[1])], mx.zeros_like(primals[1])


@_differentiable
def _tanh(x: mx.array) -> mx.array:
    """NumPy's is ten times as fast as MLX's on a CPU."""
    return mx.array(np.tanh(np.asarray(x)))


@_tanh.vjp
def _tanh_back(_: mx.array, cotangent: mx.array, y: mx.array) -> mx.array:
    return cotangent * (1 - y * y)


def _situ(gate: mx.array, up: mx.array, caps: Activation) -> mx.array:
    size = caps.gate_cap * caps.up_cap / 2
    return _tanh(gate / caps.gate_cap) * (_tanh(gate * 0.5) * size + size) * _tanh(up / caps.up_cap)


class HeldExperts(list):
    """Stands in for `StreamedExperts`. As a list, it gives its experts the release's names."""

    def __init__(self, config: KimiConfig, kernels: Kernels) -> None:
        shape = config.expert_width, config.moe_intermediate_size
        super().__init__(FeedForward(*shape, config.activation, kernels) for _ in range(config.num_experts))
        self.loads = np.zeros(config.num_experts, int)

    def request(self, routes: np.ndarray, guess: None) -> None:
        self.loads = np.bincount(routes.ravel(), minlength=len(self))

    def outputs(self, x: mx.array, routes: np.ndarray, meanwhile: mx.array) -> mx.array:
        order = mx.argsort(mx.array(routes.ravel()))
        groups = mx.split(_permute(mx.repeat(x, routes.shape[1], axis=0), order), self.loads.cumsum()[:-1].tolist())
        outputs = [expert(rows) for expert, rows in zip(self, groups, strict=True) if len(rows)]
        return _permute(mx.concatenate(outputs), mx.argsort(order))


class _WholeBatch:
    """Stands in for `LatentCache`."""

    def append(self, latents: mx.array) -> None:
        self.latents = latents

    def pages(self, width: int) -> mx.array:
        return self.latents


def _recurrence(state: mx.array, *sequences: mx.array) -> tuple[mx.array, mx.array]:
    """`kda.chunk` for all chunks at once, with the decays factored, which K3's bound on them keeps within float32."""
    heads, size = len(state), kda.CHUNK
    q, k, v, g, beta = (array.reshape(heads, -1, size, array.shape[-1]) for array in sequences)
    since_start = mx.exp(mx.tri(size) @ g)
    middle, last = since_start[:, :, size // 2 - 1 : size // 2], since_start[:, :, -1:]
    centred = since_start * mx.reciprocal(mx.stop_gradient(middle))
    keys = (k * mx.exp(mx.stop_gradient(mx.log(middle)) - mx.tri(size) @ g)).swapaxes(2, 3)
    power = -beta * ((k * centred) @ keys) * mx.tri(size, k=-1)
    inverse = mx.eye(size) + power
    for _ in range(size.bit_length() - 2):  # of a unit triangular matrix, by doubling
        power = power @ power
        inverse = inverse + inverse @ power
    reads, to_end = ((q * centred) @ keys) * mx.tri(size), keys * (last / mx.stop_gradient(middle)).swapaxes(2, 3)
    parts = inverse @ (beta * v), inverse @ (beta * k * since_start), q * since_start, reads, to_end, last
    state, outs = state[:, None], []
    for fresh, recalled, query, read, write, decay in zip(*(mx.split(p, q.shape[1], 1) for p in parts), strict=True):
        updates = fresh - recalled @ state
        outs.append(query @ state + read @ updates)
        state = state * decay.swapaxes(2, 3) + write @ updates
    return mx.concatenate(outs, axis=1).reshape(heads, -1, v.shape[-1]), state[:, 0]


class Trainable:
    def __init__(self, config: KimiConfig) -> None:
        kernels = plain_kernels()
        vars(kernels).update(activate=_situ, linear=self._linear, kda=self._kda, mla=self._mla)
        self.config, self.network = config, Kimi(config, kernels, mx.float32)
        embedding = self.network.model.embed_tokens
        embedding.weight = mx.zeros((config.vocab_size, config.hidden_size))
        embedding.look_up = lambda ids: embedding.weight[ids]
        self.mixtures: list[nn.Module] = [self.network.model.layers[i].block_sparse_moe for i in config.moe_layers]
        for mixture in self.mixtures:
            mixture.experts = HeldExperts(config, kernels)

    def hidden(self, ids: np.ndarray) -> mx.array:
        """What the output head reads, [sequences · length, width], for ids [sequences, length]."""
        self._shape, config = ids.shape, self.config
        cache: list[Any] = [
            KDACache(config) if i in config.kda_layers else _WholeBatch() for i in range(config.num_hidden_layers)
        ]
        with self.network.model.kernels.precision():
            return self.network.model(mx.array(ids.ravel()), cache)

    @staticmethod
    def _linear(x: mx.array, matrix: Matrix) -> mx.array:
        return x @ matrix.parts[0].T

    def _kda(self, x: kda.Inputs, w: kda.Weights, tail: mx.array, state: mx.array, *settings: Any) -> kda.Result:
        """Each sequence becomes more heads."""
        count, length = self._shape
        x = kda.Inputs(*(array.reshape(count, length, -1).swapaxes(0, 1).reshape(length, -1) for array in x))
        w = kda.Weights(*(mx.concatenate([array] * count) for array in w[:-1]), w.norm)  # type: ignore[call-arg]
        out, _, _ = kda.layer(_recurrence, x, w, mx.tile(tail, count), mx.tile(state, (count, 1, 1)), *settings)
        return out.reshape(length, count, -1).swapaxes(0, 1).reshape(count * length, -1), tail, state

    def _mla(self, q: mx.array, latents: mx.array, projections: mla.Projections, chosen: None) -> mx.array:
        (count, length), heads, rank, kernels = self._shape, q.shape[1], projections.rank, plain_kernels()
        absorbed = mla.absorb(kernels, q, projections) * q.shape[-1] ** -0.5
        keys, mask = latents.reshape(count, length, -1), mx.repeat(mx.tri(length) - 1, heads, axis=0) * 1e9
        scores = absorbed.reshape(count, length * heads, -1) @ keys.swapaxes(1, 2) + mask
        out = (mx.softmax(scores, axis=-1) @ keys[..., :rank]).reshape(-1, heads, rank)
        return kernels.per_head(out, projections.values, projections.value_rows, False)
