"""Multi-head latent attention, with no position encoding.

    [qn ; qs] = a head's query        [c ; ks] = kv_a_proj x, with c normalized        [kn ; v] = kv_b_proj c
    score = (qn · kn + qs · ks) / sqrt(d_n + d_s)

Only [c ; ks] is cached. With Uk and Uv a head's two row ranges of kv_b_proj, qn · kn = (Ukᵀ qn) · c and
the output is Uv Σ softmax(score) c, so keys and values are never expanded. The "rope" channels qs and
ks are never rotated.

In K3.1 a token attends only to the positions that an indexer chooses: see `sparse.py`.
"""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.config import Indexing, KimiConfig
from mlx_kimi.kernels import Kernels
from mlx_kimi.model import sparse
from mlx_kimi.model.latent_cache import LatentCache
from mlx_kimi.model.layers import Linear, RMSNorm
from mlx_kimi.model.stacked import apart

INNER_EPS = 1e-6  # of the two low-rank norms, whatever rms_norm_eps is


class Indexer(nn.Module):
    def __init__(self, config: KimiConfig, sizes: Indexing, kernels: Kernels) -> None:
        super().__init__()
        self.sizes, self.kernels = sizes, kernels
        self.wq_b = Linear(config.q_lora_rank or 0, sizes.heads * sizes.head_dim, kernels, least_bits=8)
        self.wk = Linear(config.hidden_size, sizes.head_dim, kernels, least_bits=8)
        self.k_norm = nn.LayerNorm(sizes.head_dim, eps=1e-5)
        self.weights_proj = Linear(config.hidden_size, sizes.heads, kernels, least_bits=8)

    def __call__(self, x: mx.array, q_latent: mx.array, keys: LatentCache) -> list[np.ndarray] | None:
        """The positions that each token attends to, or None while that is all of them."""
        keys.append(self.k_norm(self.wk(x).astype(mx.float32)))
        if keys.offset <= self.sizes.top:
            return None
        # The weights' constant factor is left out, since it changes no order.
        queries, weights = self.wq_b(q_latent).reshape(len(x), self.sizes.heads, -1), self.weights_proj(x)
        visible, chosen = range(keys.offset - len(x) + 1, keys.offset + 1), []
        for run in (slice(start, start + sparse.RUN) for start in range(0, len(x), sparse.RUN)):
            chosen += sparse.choose(queries[run], weights[run], keys, visible[run], self.sizes.top, self.kernels)
        return chosen


class MLA(nn.Module):
    def __init__(self, config: KimiConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config, self.kernels = config, kernels
        width, heads, rank = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
        queries = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
        if config.q_lora_rank:
            self.q_a_proj = Linear(width, config.q_lora_rank, kernels)
            self.q_a_layernorm = RMSNorm(config.q_lora_rank, INNER_EPS, kernels)
            self.q_b_proj = Linear(config.q_lora_rank, queries, kernels)
        else:
            self.q_proj = Linear(width, queries, kernels)
        self.kv_a_proj_with_mqa = Linear(width, rank + config.qk_rope_head_dim, kernels)
        self.kv_a_layernorm = RMSNorm(rank, INNER_EPS, kernels)
        if config.split_kv_b:
            self.k_b_proj = Linear(config.qk_nope_head_dim, heads * rank, kernels)
            self.v_b_proj = Linear(rank, heads * config.v_head_dim, kernels)
        else:
            self.kv_b_proj = Linear(rank, heads * (config.qk_nope_head_dim + config.v_head_dim), kernels)
        if config.indexing:
            self.indexer = Indexer(config, config.indexing, kernels)
        if config.mla_use_output_gate:
            self.g_proj = Linear(width, heads * config.v_head_dim, kernels)
        self.o_proj = Linear(heads * config.v_head_dim, width, kernels)

    def __call__(self, x: mx.array, *caches: LatentCache) -> mx.array:
        """The caches are of the latents and, in K3.1, of the indexer's keys."""
        config = self.config
        q_latent = self.q_a_layernorm(self.q_a_proj(x)) if config.q_lora_rank else x
        q = self.q_b_proj(q_latent) if config.q_lora_rank else self.q_proj(x)
        q = q.reshape(len(x), config.num_attention_heads, -1)
        c, ks = mx.split(self.kv_a_proj_with_mqa(x), [config.kv_lora_rank], axis=-1)
        latents = mx.concatenate([self.kv_a_layernorm(c), ks], axis=-1)
        blocks: list[mx.array] = []
        for (cache, *index_keys), (own_x, own_q_latent, own_q, own_latents) in apart(caches, x, q_latent, q, latents):
            for block in cache.blocks(len(own_x)):
                if blocks:
                    mx.eval(blocks[-1])  # so that only one block's temporaries are alive
                cache.append(own_latents[block])
                chosen = self.indexer(own_x[block], own_q_latent[block], *index_keys) if index_keys else None
                blocks.append(self._attend(own_q[block], cache, chosen))
        out = mx.concatenate(blocks).reshape(len(x), -1)
        return self.o_proj(out * mx.sigmoid(self.g_proj(x)) if config.mla_use_output_gate else out)

    def _attend(self, q: mx.array, cache: LatentCache, chosen: list[np.ndarray] | None) -> mx.array:
        """For the newest tokens of the cache."""
        config, per_head = self.config, self.kernels.per_head
        nope, values, scale = config.qk_nope_head_dim, config.v_head_dim, q.shape[-1] ** -0.5
        if config.split_kv_b:
            to_latent, from_latent = (
                (self.k_b_proj.matrix, range(config.kv_lora_rank), False),
                (self.v_b_proj.matrix, range(values)),
            )
        else:
            to_latent, from_latent = (
                (self.kv_b_proj.matrix, range(nope), True),
                (self.kv_b_proj.matrix, range(nope, nope + values)),
            )
        absorbed = mx.concatenate([per_head(q[..., :nope], *to_latent), q[..., nope:]], axis=-1)
        out = self._to_chosen(absorbed, cache, chosen, scale) if chosen else self._to_all(absorbed, cache, scale)
        return per_head(out.astype(q.dtype), *from_latent, False)

    def _to_all(self, q: mx.array, cache: LatentCache, scale: float) -> mx.array:
        pages = (
            self.kernels.latent_attention(q, page, self.config.kv_lora_rank, cache.offset - len(q) + 1 - first, scale)
            for first, page in cache.pages(q.shape[-1], self.kernels)
        )
        out, log_sum = next(pages)
        for page_out, page_log_sum in pages:  # each page counts by its share of the softmax's denominator
            out = out + mx.sigmoid(page_log_sum - log_sum) * (page_out - out)
            log_sum = mx.logaddexp(log_sum, page_log_sum)
            mx.async_eval(out, log_sum)
        return out

    def _to_chosen(self, q: mx.array, cache: LatentCache, chosen: list[np.ndarray], scale: float) -> mx.array:
        outs = []
        for start in range(0, len(q), sparse.RUN):
            for i, own in enumerate(
                sparse.gather(cache, chosen[start : start + sparse.RUN], q.shape[-1], self.kernels), start
            ):
                outs.append(
                    self.kernels.latent_attention(q[i : i + 1], own, self.config.kv_lora_rank, len(own), scale)[0]
                )
            mx.eval(outs[start:])
        return mx.concatenate(outs)
