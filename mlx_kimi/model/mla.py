"""Multi-head latent attention, with no position encoding.

    [qn ; qs] = a head's query        [c ; ks] = kv_a_proj x, with c normalized        [kn ; v] = kv_b_proj c
    score = (qn · kn + qs · ks) / sqrt(d_n + d_s)

Only [c ; ks] is cached. With Uk and Uv a head's two row ranges of kv_b_proj, qn · kn = (Ukᵀ qn) · c and
the output is Uv Σ softmax(score) c, so keys and values are never expanded. The "rope" channels qs and
ks are never rotated.
"""

import mlx.core as mx
import mlx.nn as nn

from mlx_kimi.config import KimiConfig
from mlx_kimi.kernels import Kernels
from mlx_kimi.model.latent_cache import LatentCache
from mlx_kimi.model.layers import Linear, RMSNorm

INNER_EPS = 1e-6  # of the two low-rank norms, whatever rms_norm_eps is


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
        self.kv_b_proj = Linear(rank, heads * (config.qk_nope_head_dim + config.v_head_dim), kernels)
        if config.mla_use_output_gate:
            self.g_proj = Linear(width, heads * config.v_head_dim, kernels)
        self.o_proj = Linear(heads * config.v_head_dim, width, kernels)

    def __call__(self, x: mx.array, cache: LatentCache) -> mx.array:
        config = self.config
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if config.q_lora_rank else self.q_proj(x)
        q = q.reshape(len(x), config.num_attention_heads, -1)
        c, ks = mx.split(self.kv_a_proj_with_mqa(x), [config.kv_lora_rank], axis=-1)
        latents = mx.concatenate([self.kv_a_layernorm(c), ks], axis=-1)
        blocks: list[mx.array] = []
        for block in cache.blocks(len(x)):
            if blocks:
                mx.eval(blocks[-1])  # so that only one block's temporaries are alive
            cache.append(latents[block])
            blocks.append(self._attend(q[block], cache))
        out = mx.concatenate(blocks).reshape(len(x), -1)
        return self.o_proj(out * mx.sigmoid(self.g_proj(x)) if config.mla_use_output_gate else out)

    def _attend(self, q: mx.array, cache: LatentCache) -> mx.array:
        """For the newest tokens of the cache."""
        config, kv_b = self.config, self.kv_b_proj.matrix
        nope, scale = config.qk_nope_head_dim, q.shape[-1] ** -0.5
        absorbed = self.kernels.per_head(q[..., :nope], kv_b, range(nope), True)
        absorbed = mx.concatenate([absorbed, q[..., nope:]], axis=-1)
        pages = (
            self.kernels.latent_attention(absorbed, page, config.kv_lora_rank, cache.offset - len(q) + 1 - first, scale)
            for first, page in cache.pages(absorbed.shape[-1], self.kernels)
        )
        out, log_sum = next(pages)
        for page_out, page_log_sum in pages:  # each page counts by its share of the softmax's denominator
            out = out + mx.sigmoid(page_log_sum - log_sum) * (page_out - out)
            log_sum = mx.logaddexp(log_sum, page_log_sum)
            mx.async_eval(out, log_sum)
        return self.kernels.per_head(out.astype(q.dtype), kv_b, range(nope, nope + config.v_head_dim), False)
