"""DeepSeek-V4. Attribute names mirror the tensor names in its GGUF.

The model has hyper-connections: its residual is several parallel streams, [tokens, streams, width]. For each sublayer
F, a linear layer over all the streams gives three sets of weights, pre, post and comb, and then

    streams ← post ⊗ F(Σ pre · stream) + combᵀ streams        with comb made doubly stochastic by Sinkhorn iterations

A routed expert's weight is sqrt(softplus(logit)), normalized over the chosen experts. The first layers choose their
experts by token id, from a table, and the others by that score plus a bias.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.configs.common import Activation
from mlx_kimi.configs.deepseek4 import DeepseekV4Config
from mlx_kimi.experts import RoutedBlock, StreamedExperts, await_routes, evaluate_router
from mlx_kimi.experts.lossy import RouterScores
from mlx_kimi.kernels import Kernels
from mlx_kimi.model.batching import join_batch, split_batch
from mlx_kimi.model.cache import LayerCache
from mlx_kimi.model.deepseek4.attention import Attention
from mlx_kimi.model.layers import Embedding, Linear, RMSNorm, Weight
from mlx_kimi.model.network import Block, Network, OnProgress, part_of, take_rows
from mlx_kimi.utils.memory import from_numpy


def add_hyper_connection(module: nn.Module, name: str, num_logits: int, num_scales: int) -> None:
    """Gives `module` the parameters of a hyper-connection: a linear layer, a bias, and a scale for each set of weights.

    They are not a submodule, because the checkpoint's names for them are flat: `{name}_fn`, `_base` and `_scale`.
    """
    inputs = module.config.hc_mult * module.config.hidden_size
    module[f"{name}_fn"] = Linear(inputs, num_logits, module.kernels, min_bits=8)
    module[f"{name}_base"] = Weight(num_logits)
    module[f"{name}_scale"] = Weight(num_scales)


def read_streams(module: nn.Module, name: str, streams: mx.array) -> tuple[mx.array, mx.array]:
    """Mixes the residual streams into a sublayer's input, Σ pre · stream, with the hyper-connection `name`.

    Returns that input, [tokens, width], and one array of the post and comb logits, for `update_streams`.
    """
    config = module.config
    num_streams = config.hc_mult
    scales = module[f"{name}_scale"].weight
    logits = module[f"{name}_fn"](mx.fast.rms_norm(streams.flatten(1), None, config.rms_norm_eps))
    scale_index = mx.minimum(mx.arange(logits.shape[1]) // num_streams, 2)  # 0 for pre, 1 for post, 2 for comb
    logits = logits * scales[scale_index] + module[f"{name}_base"].weight
    pre = mx.sigmoid(logits[:, None, :num_streams]) + config.hc_eps
    return (pre @ streams)[:, 0], logits[:, num_streams:]


def update_streams(config: DeepseekV4Config, streams: mx.array, logits: mx.array, output: mx.array) -> mx.array:
    """Returns post ⊗ output + combᵀ streams, for a sublayer's `output` and the `logits` from `read_streams`."""
    num_streams = config.hc_mult

    def normalize(matrix: mx.array, axis: int) -> mx.array:
        return matrix / (matrix.sum(axis=axis, keepdims=True) + config.hc_eps)

    # Sinkhorn iterations normalize the rows and then the columns. In the first one, a softmax does the rows.
    comb = mx.softmax(logits[:, num_streams:].reshape(-1, num_streams, num_streams), axis=2) + config.hc_eps
    comb = normalize(comb, axis=1)
    for _ in range(config.hc_sinkhorn_iters - 1):
        comb = normalize(normalize(comb, axis=2), axis=1)
    post = 2 * mx.sigmoid(logits[:, :num_streams, None])
    return post * output[:, None] + comb.swapaxes(1, 2) @ streams


class Layer(Attention):
    """A decoder layer: attention and then a mixture of experts, each within a hyper-connection."""

    def __init__(self, config: DeepseekV4Config, index: int, kernels: Kernels, dtype: mx.Dtype) -> None:
        super().__init__(config, config.compress_ratios[index], kernels)
        self.dtype = dtype
        self.activation = Activation(limit=float(config.swiglu_limits[index]))
        width, inner, num_experts = config.hidden_size, config.moe_intermediate_size, config.n_routed_experts
        for sublayer in ("attn", "ffn"):
            add_hyper_connection(self, f"hc_{sublayer}", (2 + config.hc_mult) * config.hc_mult, num_scales=3)
            self[f"{sublayer}_norm"] = RMSNorm(width, config.rms_norm_eps, kernels)
        self.ffn_gate_inp = Linear(width, num_experts, kernels, min_bits=8)  # the router
        if index < config.num_hash_layers:
            self.ffn_gate_tid2eid = Weight(config.vocab_size, config.num_experts_per_tok)  # token id to expert ids
        else:
            self.exp_probs_b = nn.Module()
            self.exp_probs_b.bias = mx.zeros(num_experts)
        self.experts = StreamedExperts(index, num_experts, width, inner, self.activation, kernels)
        shared_inner = config.n_shared_experts * inner
        self.ffn_gate_shexp = Linear(width, shared_inner, kernels)
        self.ffn_up_shexp = Linear(width, shared_inner, kernels)
        self.ffn_down_shexp = Linear(shared_inner, width, kernels)

    def __call__(self, streams: mx.array, ids: mx.array, caches: dict[str, Any]) -> mx.array:
        streams, logits, x = self._add_attention(streams, caches)
        routes, weights = self._route(x, ids)
        self.experts.request(routes)
        shared = self._shared_experts(x)
        y = self.experts.combine(self.experts.outputs(x, routes, meanwhile=shared), weights)
        return update_streams(self.config, streams, logits, y + shared)

    def sweep(
        self, streams: list[mx.array], ids: Sequence[mx.array], caches: Sequence[dict[str, Any]], progress: OnProgress
    ) -> None:
        """Does the same for all the blocks of rows of a long pass, and replaces each block's item of `streams`."""
        routed = []
        waiting: deque[tuple[mx.array, mx.array]] = deque()
        for i in range(len(streams)):
            streams[i], logits, x = self._add_attention(streams[i], caches[i])
            routed.append(RoutedBlock(x, *self._route(x, ids[i])))
            waiting.append((logits, self._shared_experts(x)))
            mx.eval(waiting[-1])
            progress((i + 1) / len(streams) / 2)  # The routed experts are about half of the work.
        for i, y in enumerate(self.experts.weighted_sums(routed, part_of(progress, 1, 2))):
            logits, shared = waiting.popleft()
            streams[i] = update_streams(self.config, streams[i], logits, y + shared)
            mx.eval(streams[i])

    def _add_attention(self, streams: mx.array, caches: dict[str, Any]) -> tuple[mx.array, mx.array, mx.array]:
        """Returns the streams after attention, and the second sublayer's hyper-connection logits and input."""
        x, logits = read_streams(self, "hc_attn", streams)
        sequences = split_batch(list(caches.values()), self.attn_norm(x).astype(self.dtype))
        attended = [
            self.attend(rows, dict(zip(caches, sequence_caches, strict=True))) for sequence_caches, (rows,) in sequences
        ]
        streams = update_streams(self.config, streams, logits, join_batch(attended))
        x, logits = read_streams(self, "hc_ffn", streams)
        return streams, logits, self.ffn_norm(x).astype(self.dtype)

    def _route(self, x: mx.array, ids: mx.array) -> tuple[np.ndarray, mx.array]:
        """Returns the chosen experts and their weights, both [tokens, top_k]."""
        scores = mx.sqrt(mx.logaddexp(self.ffn_gate_inp(x.astype(mx.float32)), 0))
        top_k = self.config.num_experts_per_tok
        if "ffn_gate_tid2eid" in self:  # The token's id decides, so lossy routing can only leave the weakest out.
            chosen = self.ffn_gate_tid2eid.weight[ids].astype(mx.uint32)
            keys = scores + mx.put_along_axis(mx.full(scores.shape, -mx.inf), chosen, mx.array(0.0), axis=1)
        else:
            keys = scores + self.exp_probs_b.bias
            chosen = mx.argsort(-keys, axis=1)[:, :top_k]
        if self.experts.is_lossy:
            host_keys, host_scores = evaluate_router(keys, scores)
            chosen = from_numpy(self.experts.choose(RouterScores(host_keys, host_scores, top_k)))
        weights = mx.take_along_axis(scores, chosen, axis=1)
        weights = weights / (weights.sum(axis=1, keepdims=True) + 1e-20) * self.config.routed_scaling_factor
        return await_routes(x, chosen, weights), weights

    def _shared_experts(self, x: mx.array) -> mx.array:
        hidden = self.kernels.gated_linear(x, self.ffn_gate_shexp.matrix, self.ffn_up_shexp.matrix, self.activation)
        return self.ffn_down_shexp(hidden)


class DeepseekV4(Network):
    """The whole model, from token ids to logits. The streams are float32, and `dtype` is the sublayers' input type."""

    def __init__(self, config: DeepseekV4Config, kernels: Kernels, dtype: mx.Dtype) -> None:
        super().__init__()
        self.config = config
        self.kernels = kernels
        self.dtype = dtype
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, mx.float32)
        self.blk = [Layer(config, index, kernels, dtype) for index in range(config.num_hidden_layers)]
        add_hyper_connection(self, "output_hc", config.hc_mult, num_scales=1)  # This one has only the pre weights.
        self.output_norm = RMSNorm(config.hidden_size, config.rms_norm_eps, kernels)
        self.output = Linear(config.hidden_size, config.vocab_size, kernels, min_bits=8)
        # The engine holds all the caches in one flat list. These names regroup it by layer.
        self.cache_names = tuple(tuple(layer.make_caches(dtype)) for layer in self.blk)

    def __call__(self, ids: mx.array, cache: list[Any], logit_rows: np.ndarray | None) -> mx.array:
        streams = self._embed(ids)
        for layer, caches in zip(self.blk, self._by_layer(cache), strict=True):
            streams = layer(streams, ids, caches)
        return self._logits(take_rows(streams, logit_rows))

    def sweep(self, blocks: Sequence[Block], progress: OnProgress) -> mx.array:
        ids = [block.ids for block in blocks]
        streams = [self._embed(block_ids) for block_ids in ids]
        caches = zip(*(self._by_layer(block.cache) for block in blocks), strict=True)
        for index, layer_caches in enumerate(caches):
            self.blk[index].sweep(streams, ids, layer_caches, part_of(progress, index, len(self.blk)))
        wanted = (take_rows(streams.pop(0), block.logit_rows) for block in blocks)
        return mx.concatenate([self._logits(rows) for rows in wanted if len(rows)])

    def decoder_layers(self) -> list[Layer]:
        return self.blk

    def make_cache(self) -> list[LayerCache]:
        return [cache for layer in self.blk for cache in layer.make_caches(self.dtype).values()]

    def _embed(self, ids: mx.array) -> mx.array:
        return mx.repeat(self.embed_tokens(ids)[:, None], self.config.hc_mult, axis=1)

    def _by_layer(self, cache: list[Any]) -> Iterator[dict[str, Any]]:
        remaining = iter(cache)
        for names in self.cache_names:
            yield dict(zip(names, islice(remaining, len(names)), strict=True))

    def _logits(self, streams: mx.array) -> mx.array:
        hidden, _ = read_streams(self, "output_hc", streams)
        return self.output(self.output_norm(hidden))
