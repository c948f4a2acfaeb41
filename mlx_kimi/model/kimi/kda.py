"""Kimi Delta Attention: each head keeps a key × value matrix S, which decays and is corrected by each token.

    q, k, v = silu(causal convolution of a projection of x);  q and k to unit length, and q / sqrt(d)
    z = f_b f_a x + dt_bias,   A = exp(A_log),   β = σ(b_proj x)
    g = g_min σ(A z)  in K3,   g = -A softplus(z)  in Kimi-Linear

    S ← diag(exp g) S
    S ← S + β k (v - Sᵀ k)ᵀ
    out = o_proj (RMS(Sᵀ q) ⊙ σ(gate))

Everything between the projections is one operation, which `kernels/kda.py` defines.
"""

from functools import partial

import mlx.core as mx

from mlx_kimi.configs.kimi import KimiConfig
from mlx_kimi.kernels import Kernels, kda
from mlx_kimi.model.batching import join_batch, split_batch
from mlx_kimi.model.cache import RecurrentCache, State
from mlx_kimi.model.layers import Linear, Weight, project
from mlx_kimi.model.module import Module


class KDACache(RecurrentCache):
    """A KDA layer's recurrent state, in float32: the last inputs of its three convolutions, and each head's S."""

    def __init__(self, config: KimiConfig) -> None:
        heads, dim = config.kda_heads, config.kda_head_dim
        super().__init__(mx.zeros((3, config.conv_kernel_size - 1, heads * dim)), mx.zeros((heads, dim, dim)))


class KDA(Module):
    """A Kimi Delta Attention sublayer: linear attention, whose state does not grow with the sequence."""

    def __init__(self, config: KimiConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config = config
        self.kernels = kernels
        width, heads, dim = config.hidden_size, config.kda_heads, config.kda_head_dim
        channels = heads * dim
        self.q_proj, self.k_proj, self.v_proj = (Linear(width, channels, kernels) for _ in range(3))
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (Weight(channels, 1, config.conv_kernel_size) for _ in range(3))
        self.f_a_proj = Linear(width, dim, kernels)
        self.f_b_proj = Linear(dim, channels, kernels)
        self.A_log = mx.zeros(heads)
        self.dt_bias = mx.zeros(channels)
        self.b_proj = Linear(width, heads, kernels)
        if config.use_full_rank_gate:
            self.g_proj = Linear(width, channels, kernels)
        else:
            self.g_a_proj = Linear(width, dim, kernels)
            self.g_b_proj = Linear(dim, channels, kernels)
        self.o_norm = Weight(dim)
        self.o_proj = Linear(channels, width, kernels)

    def __call__(self, x: mx.array, cache: KDACache) -> mx.array:
        full_rank = self.config.use_full_rank_gate
        layers = self.q_proj, self.k_proj, self.v_proj, self.f_a_proj, self.b_proj
        q, k, v, decay, beta, gate = project(x, *layers, self.g_proj if full_rank else self.g_a_proj)
        inputs = kda.Inputs(q, k, v, self.f_b_proj(decay), beta, gate if full_rank else self.g_b_proj(gate))
        outputs = []
        for (sequence_cache,), rows in split_batch([cache], *inputs):
            outputs += sequence_cache.scan(partial(self._recurrence, kda.Inputs(*rows)), len(rows[0]))
        return self.o_proj(join_batch(outputs))

    def _recurrence(self, inputs: kda.Inputs, state: State, start: int, end: int) -> tuple[mx.array, State]:
        """Runs one sequence's tokens [start, end) from `state`. Returns their output and the new state."""
        if end - start < len(inputs.q):
            inputs = kda.Inputs(*(array[start:end] for array in inputs))
        convolutions = self.q_conv1d.weight, self.k_conv1d.weight, self.v_conv1d.weight
        weights = kda.Weights(*convolutions, self.A_log, self.dt_bias, self.o_norm.weight)
        output, *new_state = self.kernels.kda(
            inputs, weights, *state, self.config.gate_lower_bound, self.config.rms_norm_eps
        )
        return output, tuple(new_state)
