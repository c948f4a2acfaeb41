"""The mixture of experts.

s = σ(gate x);   the top K of s + bias are chosen;   w = factor · s / Σ s over those
y = Σ w F_e(x)                     in Kimi-Linear
y = up RMS(Σ w F_e(down x))        in K3, whose experts work in a narrower, latent space
out = y + F_shared(x)
"""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.config import KimiConfig
from mlx_kimi.experts import StreamedExperts
from mlx_kimi.kernels import Kernels
from mlx_kimi.model.layers import FeedForward, Linear, RMSNorm


class Router(Linear):
    def __init__(self, config: KimiConfig, kernels: Kernels) -> None:
        super().__init__(config.hidden_size, config.num_experts, kernels, least_bits=8)
        self.config = config
        self.e_score_correction_bias = mx.zeros(config.num_experts)

    def choose(self, x: mx.array) -> tuple[mx.array, mx.array]:
        """Experts and their weights, [tokens, K], best first. The bias chooses but does not weigh."""
        config = self.config
        scores = mx.sigmoid(self(x.astype(mx.float32)))
        chosen = mx.argsort(-self.e_score_correction_bias - scores, axis=-1)[:, : config.num_experts_per_token]
        weights = mx.take_along_axis(scores, chosen, axis=-1)
        if config.moe_renormalize and config.num_experts_per_token > 1:
            weights = weights / (weights.sum(axis=-1, keepdims=True) + 1e-20)
        return chosen, weights * config.routed_scaling_factor


class MoE(nn.Module):
    def __init__(self, config: KimiConfig, layer: int, kernels: Kernels) -> None:
        super().__init__()
        self.config = config
        width, latent, inner = config.hidden_size, config.expert_width, config.moe_intermediate_size
        self.gate = Router(config, kernels)
        self.experts = StreamedExperts(layer, config.num_experts, latent, inner, config.activation, kernels)
        if config.routed_expert_hidden_size:
            self.routed_expert_down_proj = Linear(width, latent, kernels)
            self.routed_expert_up_proj = Linear(latent, width, kernels)
            if config.latent_moe_use_norm:
                self.routed_expert_norm = RMSNorm(latent, config.rms_norm_eps, kernels)
        if config.num_shared_experts:
            self.shared_experts = FeedForward(width, config.num_shared_experts * inner, config.activation, kernels)

    def __call__(self, x: mx.array) -> mx.array:
        chosen, weights = self.gate.choose(x)
        routes = np.array(chosen)  # the layer's one wait for the GPU
        self.experts.request(routes)

        # What needs no routed expert is computed while they are read.
        z = self.routed_expert_down_proj(x) if "routed_expert_down_proj" in self else x
        shared = self.shared_experts(x) if "shared_experts" in self else mx.zeros_like(x)
        mx.async_eval(z, shared)

        outputs = self.experts.outputs(z, routes).reshape(*routes.shape, -1)
        y = (weights[:, None] @ outputs)[:, 0].astype(x.dtype)
        if "routed_expert_norm" in self:
            y = self.routed_expert_norm(y)
        return shared + (self.routed_expert_up_proj(y) if "routed_expert_up_proj" in self else y)
