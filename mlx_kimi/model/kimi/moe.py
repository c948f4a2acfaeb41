"""Kimi's mixture of experts. F_e is routed expert e, a gated MLP, and F_shared is the shared experts.

    s = σ(gate x);   the K experts with the highest s + bias are chosen;   w = factor · s / Σ s over the chosen
    y = Σ w F_e(x)                     in Kimi-Linear
    y = up RMS(Σ w F_e(down x))        in K3, whose experts work in a smaller, latent space
    out = y + F_shared(x)

The routed experts' weights are not held here: see `StreamedExperts`.
"""

from collections import deque
from collections.abc import Iterable, Iterator

import mlx.core as mx
import numpy as np

from mlx_kimi.configs.kimi import KimiConfig
from mlx_kimi.experts import RoutedBlock, StreamedExperts, await_routes, evaluate_router
from mlx_kimi.experts.lossy import RouterScores
from mlx_kimi.kernels import Kernels
from mlx_kimi.model.layers import FeedForward, Linear, RMSNorm, project
from mlx_kimi.model.module import Module
from mlx_kimi.model.network import OnProgress
from mlx_kimi.utils.memory import from_numpy


class Router(Linear):
    """The linear layer that gives a logit for each expert, with the bias that is used only for choosing among them."""

    def __init__(self, config: KimiConfig, kernels: Kernels) -> None:
        super().__init__(config.hidden_size, config.num_experts, kernels, min_bits=8)
        self.config = config
        self.e_score_correction_bias = mx.zeros(config.num_experts)

    def choose(self, logits: mx.array) -> tuple[mx.array, mx.array]:
        """Returns the chosen experts and their weights w. Both are [tokens, K], with the best expert first."""
        top_k = self.config.num_experts_per_token
        factor = self.config.routed_scaling_factor
        return self.kernels.route(logits, self.e_score_correction_bias, top_k, self._renormalizes, factor)

    def choose_lossily(self, logits: mx.array, experts: StreamedExperts) -> tuple[mx.array, mx.array]:
        """Returns the same for the experts that a lossy pass chooses."""
        scores, bias = evaluate_router(mx.sigmoid(logits), self.e_score_correction_bias)
        routes = experts.choose(RouterScores(scores + bias, scores, self.config.num_experts_per_token))
        weights = np.take_along_axis(scores, routes, axis=1)
        total = weights.sum(axis=1, keepdims=True) + 1e-20 if self._renormalizes else 1
        return from_numpy(routes), from_numpy(weights / total * self.config.routed_scaling_factor)

    @property
    def _renormalizes(self) -> bool:
        return self.config.moe_renormalize and self.config.num_experts_per_token > 1


class MoE(Module):
    """A mixture-of-experts sublayer: the router, the routed experts and the shared experts."""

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

    def __call__(self, x: mx.array, next_moe: "MoE | None") -> mx.array:
        # Neighbouring layers see much the same input, so applying the next layer's router to this layer's input
        # predicts which experts to prefetch. The prediction never affects the output.
        routers = [self.gate]
        if next_moe and self.experts.wants_prefetch(len(x)):
            routers.append(next_moe.gate)
        logits = project(x.astype(mx.float32), *routers)
        chosen, weights = self._choose(logits[0])
        predicted = routers[1].choose(logits[1])[0] if len(routers) > 1 else None
        routes = await_routes(x, chosen, predicted)
        self.experts.request(routes, predicted)

        # The down projection and the shared experts are computed while the routed experts load.
        z, shared = self._down_and_shared(x)
        return self._up(self.experts.combine(self.experts.outputs(z, routes, meanwhile=shared), weights), shared)

    def sweep(self, blocks: Iterable[mx.array], progress: OnProgress) -> Iterator[mx.array]:
        """Yields the output for each block of rows. The routed experts run once, on all the blocks together."""
        routed = []
        shared_outputs: deque[mx.array] = deque()
        for x in blocks:
            chosen, weights = self._choose(self.gate(x.astype(mx.float32)))
            routes = await_routes(x, chosen, weights)
            z, shared = self._down_and_shared(x)
            mx.eval(z, shared)
            routed.append(RoutedBlock(z, routes, weights))
            shared_outputs.append(shared)
        for y in self.experts.weighted_sums(routed, progress):
            yield self._up(y, shared_outputs.popleft())

    def _choose(self, logits: mx.array) -> tuple[mx.array, mx.array]:
        return self.gate.choose_lossily(logits, self.experts) if self.experts.is_lossy else self.gate.choose(logits)

    def _down_and_shared(self, x: mx.array) -> tuple[mx.array, mx.array]:
        """Returns the routed experts' input, and the shared experts' output."""
        z = self.routed_expert_down_proj(x) if "routed_expert_down_proj" in self else x
        return z, self.shared_experts(x) if "shared_experts" in self else mx.zeros_like(x)

    def _up(self, y: mx.array, shared: mx.array) -> mx.array:
        """Returns the sublayer's output, from the weighted sum of the routed experts and from the shared experts."""
        y = y.astype(shared.dtype)
        if "routed_expert_norm" in self:
            y = self.routed_expert_norm(y)
        return self.kernels.add(shared, self.routed_expert_up_proj(y) if "routed_expert_up_proj" in self else y)
