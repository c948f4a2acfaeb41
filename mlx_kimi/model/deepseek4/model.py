"""DeepSeek-V4. Names mirror its GGUF's.

The residual is several streams, [tokens, streams, width]. Around each sublayer F, a projection of them all gives

    streams ← post ⊗ F(Σ pre · stream) + combᵀ streams          with comb made doubly stochastic by Sinkhorn's rounds

Experts are weighed by sqrt(softplus(logit)). The first layers choose them by token id, from a table.
"""

from itertools import islice
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.configs.common import Activation
from mlx_kimi.configs.deepseek4 import DeepseekV4Config
from mlx_kimi.experts import StreamedExperts, await_routes
from mlx_kimi.kernels import Kernels
from mlx_kimi.model.batching import join_batch, split_batch
from mlx_kimi.model.cache import LayerCache
from mlx_kimi.model.deepseek4.attention import Attention
from mlx_kimi.model.layers import Embedding, Linear, RMSNorm, Weight
from mlx_kimi.model.network import Network
from mlx_kimi.utils.memory import from_numpy


def add_mixer(module: nn.Module, name: str, outputs: int, scales: int) -> None:
    module[f"{name}_fn"] = Linear(
        module.config.hc_mult * module.config.hidden_size, outputs, module.kernels, min_bits=8
    )
    module[f"{name}_base"], module[f"{name}_scale"] = Weight(outputs), Weight(scales)


def mixed(module: nn.Module, name: str, streams: mx.array) -> tuple[mx.array, mx.array]:
    """The streams' weighted sum, and the logits of post and comb."""
    count, scale = module.config.hc_mult, module[f"{name}_scale"].weight
    logits = module[f"{name}_fn"](mx.fast.rms_norm(streams.flatten(1), None, module.config.rms_norm_eps))
    logits = logits * scale[mx.minimum(mx.arange(logits.shape[1]) // count, 2)] + module[f"{name}_base"].weight
    return ((mx.sigmoid(logits[:, None, :count]) + module.config.hc_eps) @ streams)[:, 0], logits[:, count:]


def updated(config: DeepseekV4Config, streams: mx.array, logits: mx.array, update: mx.array) -> mx.array:
    count, eps = config.hc_mult, config.hc_eps
    comb = mx.softmax(logits[:, count:].reshape(-1, count, count), axis=2) + eps
    for axis in [1, *(2, 1) * (config.hc_sinkhorn_iters - 1)]:
        comb = comb / (comb.sum(axis=axis, keepdims=True) + eps)
    return 2 * mx.sigmoid(logits[:, :count, None]) * update[:, None] + comb.swapaxes(1, 2) @ streams


class Block(Attention):
    def __init__(self, config: DeepseekV4Config, index: int, kernels: Kernels, dtype: mx.Dtype) -> None:
        super().__init__(config, config.compress_ratios[index], kernels)
        c, width, inner = config, config.hidden_size, config.moe_intermediate_size
        self.dtype, self.activation = dtype, Activation(limit=float(c.swiglu_limits[index]))
        for site in ("attn", "ffn"):
            add_mixer(self, f"hc_{site}", (2 + c.hc_mult) * c.hc_mult, 3)
            self[f"{site}_norm"] = RMSNorm(width, c.rms_norm_eps, kernels)
        self.ffn_gate_inp = Linear(width, c.n_routed_experts, kernels, min_bits=8)
        if index < c.num_hash_layers:
            self.ffn_gate_tid2eid = Weight(c.vocab_size, c.num_experts_per_tok)
        else:
            self.exp_probs_b = nn.Module()
            self.exp_probs_b.bias = mx.zeros(c.n_routed_experts)
        self.experts = StreamedExperts(index, c.n_routed_experts, width, inner, self.activation, kernels)
        self.ffn_gate_shexp, self.ffn_up_shexp = (Linear(width, c.n_shared_experts * inner, kernels) for _ in range(2))
        self.ffn_down_shexp = Linear(c.n_shared_experts * inner, width, kernels)

    def __call__(self, streams: mx.array, ids: mx.array, caches: dict[str, Any]) -> mx.array:
        x, logits = mixed(self, "hc_attn", streams)
        sequences = split_batch(list(caches.values()), self.attn_norm(x).astype(self.dtype))
        attended = [self.attend(rows, dict(zip(caches, own, strict=True))) for own, (rows,) in sequences]
        streams = updated(self.config, streams, logits, join_batch(attended))
        x, logits = mixed(self, "hc_ffn", streams)
        return updated(self.config, streams, logits, self.mixture(self.ffn_norm(x).astype(self.dtype), ids))

    def mixture(self, x: mx.array, ids: mx.array) -> mx.array:
        scores = mx.sqrt(mx.logaddexp(self.ffn_gate_inp(x.astype(mx.float32)), 0))
        if "ffn_gate_tid2eid" in self:
            chosen = self.ffn_gate_tid2eid.weight[ids].astype(mx.uint32)
        else:
            chosen = mx.argsort(-(scores + self.exp_probs_b.bias), axis=1)[:, : self.config.num_experts_per_tok]
        weights = mx.take_along_axis(scores, chosen, axis=1)
        weights = weights / (weights.sum(axis=1, keepdims=True) + 1e-20) * self.config.routed_scaling_factor
        routes = await_routes(x, chosen, weights)
        self.experts.request(routes)
        hidden = self.kernels.gated_linear(x, self.ffn_gate_shexp.matrix, self.ffn_up_shexp.matrix, self.activation)
        shared = self.ffn_down_shexp(hidden)
        return self.kernels.combine(self.experts.outputs(x, routes, meanwhile=shared), weights) + shared


class DeepseekV4(Network):
    def __init__(self, config: DeepseekV4Config, kernels: Kernels, dtype: mx.Dtype) -> None:
        super().__init__()
        self.config, self.kernels, self.dtype = config, kernels, dtype
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, mx.float32)  # the streams' type
        self.blk = [Block(config, index, kernels, dtype) for index in range(config.num_hidden_layers)]
        add_mixer(self, "output_hc", config.hc_mult, 1)
        self.output_norm = RMSNorm(config.hidden_size, config.rms_norm_eps, kernels)
        self.output = Linear(config.hidden_size, config.vocab_size, kernels, min_bits=8)
        self.cache_names = tuple(tuple(block.make_caches(dtype)) for block in self.blk)

    def __call__(self, ids: mx.array, cache: list[Any], logit_rows: np.ndarray | None) -> mx.array:
        streams, caches = mx.repeat(self.embed_tokens(ids)[:, None], self.config.hc_mult, axis=1), iter(cache)
        for block, names in zip(self.blk, self.cache_names, strict=True):
            streams = block(streams, ids, dict(zip(names, islice(caches, len(names)), strict=True)))
        return self.output(
            self.output_norm(
                mixed(self, "output_hc", streams if logit_rows is None else streams[from_numpy(logit_rows)])[0]
            )
        )

    def make_cache(self) -> list[LayerCache]:
        return [cache for block in self.blk for cache in block.make_caches(self.dtype).values()]
