"""The mixture of experts.

s = σ(gate x);   the top K of s + bias are chosen;   w = factor · s / Σ s over those
y = Σ w F_e(x)                     in Kimi-Linear
y = up RMS(Σ w F_e(down x))        in K3, whose experts work in a narrower, latent space
out = y + F_shared(x)
"""

import mlx.core as mx
import mlx.nn as nn

from mlx_kimi.configs.kimi import KimiConfig
from mlx_kimi.experts import StreamedExperts, await_routes
from mlx_kimi.kernels import Kernels
from mlx_kimi.model.layers import FeedForward, Linear, RMSNorm, project


class Router(Linear):
    def __init__(self, config: KimiConfig, kernels: Kernels) -> None:
        super().__init__(config.hidden_size, config.num_experts, kernels, min_bits=8)
        self.config = config
        self.e_score_correction_bias = mx.zeros(config.num_experts)

    def choose(self, logits: mx.array) -> tuple[mx.array, mx.array]:
        """Experts and their weights, [tokens, K], best first."""
        top_k, factor = self.config.num_experts_per_token, self.config.routed_scaling_factor
        renormalize = self.config.moe_renormalize and top_k > 1
        return self.kernels.route(logits, self.e_score_correction_bias, top_k, renormalize, factor)


class MoE(nn.Module):
    def __init__(self, config: KimiConfig, layer: int, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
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

    def __call__(self, x: mx.array, following: "MoE | None") -> mx.array:
        # Neighbouring layers see much the same input, so the next one's router can guess from this one's.
        guesses = following and self.experts.wants_prefetch(len(x))
        routers = [self.gate, following.gate] if following and guesses else [self.gate]
        logits = project(x.astype(mx.float32), *routers)
        chosen, weights = self.gate.choose(logits[0])
        guess = routers[1].choose(logits[1])[0] if guesses else None
        routes = await_routes(x, chosen, guess)
        self.experts.request(routes, guess)

        # What needs no routed expert is computed while they are read.
        z = self.routed_expert_down_proj(x) if "routed_expert_down_proj" in self else x
        shared = self.shared_experts(x) if "shared_experts" in self else mx.zeros_like(x)
        y = self.kernels.combine(self.experts.outputs(z, routes, meanwhile=shared), weights).astype(x.dtype)
        if "routed_expert_norm" in self:
            y = self.routed_expert_norm(y)
        return self.kernels.add(shared, self.routed_expert_up_proj(y) if "routed_expert_up_proj" in self else y)
