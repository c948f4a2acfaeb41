"""mlx_kimi's Kimi network, made trainable: its experts are in memory, and a forward pass takes several sequences.

The modules take rows with no batch axis, so a batch is its sequences concatenated. The two operations that mix
positions, KDA and MLA attention, are replaced by versions that know where each sequence ends.
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.configs.common import Activation
from mlx_kimi.configs.kimi import KimiConfig
from mlx_kimi.kernels import Kernels, kda, mla, reference_kernels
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
    """The gradient of a permutation, as a gather. MLX's default would scatter-add one number at a time."""
    return cotangent[mx.argsort(primals[1])], mx.zeros_like(primals[1])


@_differentiable
def _tanh(x: mx.array) -> mx.array:
    """tanh through NumPy, which is ten times as fast as MLX's on a CPU."""
    return mx.array(np.tanh(np.asarray(x)))


@_tanh.vjp
def _tanh_back(_: mx.array, cotangent: mx.array, y: mx.array) -> mx.array:
    return cotangent * (1 - y * y)


def _situ(gate: mx.array, up: mx.array, caps: Activation) -> mx.array:
    """K3's activation, SiTU, written with tanh alone."""
    size = caps.gate_cap * caps.up_cap / 2
    return _tanh(gate / caps.gate_cap) * (_tanh(gate * 0.5) * size + size) * _tanh(up / caps.up_cap)


class InMemoryExperts(list):
    """A trainable replacement for `StreamedExperts`. It is a list so that its parameters get the release's names."""

    is_lossy = False

    def __init__(self, config: KimiConfig, kernels: Kernels) -> None:
        shape = config.expert_width, config.moe_intermediate_size
        super().__init__(FeedForward(*shape, config.activation, kernels) for _ in range(config.num_experts))
        self.combine = kernels.combine
        self.loads = np.zeros(config.num_experts, int)  # the number of tokens routed to each expert in the last batch

    def wants_prefetch(self, num_tokens: int) -> bool:
        return False

    def request(self, routes: np.ndarray, guess: None) -> None:
        self.loads = np.bincount(routes.ravel(), minlength=len(self))

    def outputs(self, x: mx.array, routes: np.ndarray, meanwhile: mx.array) -> mx.array:
        order = mx.argsort(mx.array(routes.ravel()))
        groups = mx.split(_permute(mx.repeat(x, routes.shape[1], axis=0), order), self.loads.cumsum()[:-1].tolist())
        outputs = [expert(rows) for expert, rows in zip(self, groups, strict=True) if len(rows)]
        return _permute(mx.concatenate(outputs), mx.argsort(order))


class _WholeBatch:
    """A replacement for `LatentCache` that holds only the current batch's latents."""

    def append(self, latents: mx.array) -> None:
        self.latents = latents

    def pages(self, width: int) -> mx.array:
        return self.latents


def _recurrence(state: mx.array, *sequences: mx.array) -> tuple[mx.array, mx.array]:
    """The KDA recurrence of `kda.chunk`, computed for all chunks at once. Returns the outputs and the final state.

    The decay between two positions is split into one factor for each. K3 bounds its decays, so the factors fit float32.
    """
    heads, size = len(state), kda.CHUNK
    q, k, v, g, beta = (array.reshape(heads, -1, size, array.shape[-1]) for array in sequences)
    since_start = mx.exp(mx.tri(size) @ g)
    middle, last = since_start[:, :, size // 2 - 1 : size // 2], since_start[:, :, -1:]
    centred = since_start * mx.reciprocal(mx.stop_gradient(middle))
    keys = (k * mx.exp(mx.stop_gradient(mx.log(middle)) - mx.tri(size) @ g)).swapaxes(2, 3)
    power = -beta * ((k * centred) @ keys) * mx.tri(size, k=-1)
    inverse = mx.eye(size) + power
    for _ in range(size.bit_length() - 2):  # Invert the unit triangular matrix by repeated squaring.
        power = power @ power
        inverse = inverse + inverse @ power
    reads = ((q * centred) @ keys) * mx.tri(size)
    to_end = keys * (last / mx.stop_gradient(middle)).swapaxes(2, 3)
    parts = inverse @ (beta * v), inverse @ (beta * k * since_start), q * since_start, reads, to_end, last
    chunks = zip(*(mx.split(part, q.shape[1], 1) for part in parts), strict=True)
    state = state[:, None]
    outs = []
    for fresh, recalled, query, read, write, decay in chunks:
        updates = fresh - recalled @ state
        outs.append(query @ state + read @ updates)
        state = state * decay.swapaxes(2, 3) + write @ updates
    return mx.concatenate(outs, axis=1).reshape(heads, -1, v.shape[-1]), state[:, 0]


class Trainable:
    """A Kimi network whose kernels are differentiable and take a batch of sequences of equal length."""

    def __init__(self, config: KimiConfig) -> None:
        kernels = reference_kernels()
        vars(kernels).update(activate=_situ, linear=self._linear, kda=self._kda, mla=self._mla)
        self.config = config
        self.network = Kimi(config, kernels, mx.float32)
        embedding = self.network.model.embed_tokens
        embedding.weight = mx.zeros((config.vocab_size, config.hidden_size))
        embedding.look_up = lambda ids: embedding.weight[ids]
        self.mixtures: list[nn.Module] = [self.network.model.layers[i].block_sparse_moe for i in config.moe_layers]
        for mixture in self.mixtures:
            mixture.experts = InMemoryExperts(config, kernels)

    def hidden(self, ids: np.ndarray) -> mx.array:
        """The final hidden states, [sequences · length, width], for token ids [sequences, length]."""
        self._shape = ids.shape
        config = self.config
        cache: list[Any] = [
            KDACache(config) if i in config.kda_layers else _WholeBatch() for i in range(config.num_hidden_layers)
        ]
        with self.network.model.kernels.precision():
            return self.network.model(mx.array(ids.ravel()), cache)

    @staticmethod
    def _linear(x: mx.array, matrix: Matrix) -> mx.array:
        return x @ matrix.parts[0].T

    def _kda(self, x: kda.Inputs, w: kda.Weights, tail: mx.array, state: mx.array, *settings: Any) -> kda.Result:
        """Run a KDA layer on a batch, by treating the heads of all its sequences as the heads of one sequence."""
        count, length = self._shape
        x = kda.Inputs(*(array.reshape(count, length, -1).swapaxes(0, 1).reshape(length, -1) for array in x))
        w = kda.Weights(*(mx.concatenate([array] * count) for array in w[:-1]), w.norm)  # type: ignore[call-arg]
        out, _, _ = kda.layer(_recurrence, x, w, mx.tile(tail, count), mx.tile(state, (count, 1, 1)), *settings)
        return out.reshape(length, count, -1).swapaxes(0, 1).reshape(count * length, -1), tail, state

    def _mla(self, q: mx.array, latents: mx.array, projections: mla.Projections, chosen: None) -> mx.array:
        """Run causal MLA attention within each sequence of a batch."""
        count, length = self._shape
        heads = q.shape[1]
        rank = projections.rank
        kernels = reference_kernels()
        absorbed = mla.absorb(kernels, q, projections) * q.shape[-1] ** -0.5
        keys = latents.reshape(count, length, -1)
        mask = mx.repeat(mx.tri(length) - 1, heads, axis=0) * 1e9
        scores = absorbed.reshape(count, length * heads, -1) @ keys.swapaxes(1, 2) + mask
        out = (mx.softmax(scores, axis=-1) @ keys[..., :rank]).reshape(-1, heads, rank)
        return kernels.per_head(out, projections.values, projections.value_rows, False)
