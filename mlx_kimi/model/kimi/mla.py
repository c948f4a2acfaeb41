"""Multi-head latent attention, with no position encoding.

    [qn ; qs] = a head's query        [c ; ks] = kv_a_proj x, with c normalized        [kn ; v] = kv_b_proj c
    score = (qn · kn + qs · ks) / sqrt(d_n + d_s)

Only [c ; ks] is cached. With Uk and Uv a head's two row ranges of kv_b_proj, qn · kn = (Ukᵀ qn) · c and
the output is Uv Σ softmax(score) c, so keys and values need not be expanded. The "rope" channels qs and
ks are never rotated. Everything between the projections is one operation, which `kernels/mla.py` defines.

In K3.1 a token attends only to the positions that an indexer chooses: see `model/sparse_attention.py`.
"""

from collections.abc import Iterator, Sequence

import mlx.core as mx
import mlx.nn as nn

from mlx_kimi.configs.kimi import Indexing, KimiConfig
from mlx_kimi.kernels import Kernels, mla
from mlx_kimi.model import latent_cache, sparse_attention
from mlx_kimi.model.batching import join_batch, split_batch
from mlx_kimi.model.latent_cache import LatentCache
from mlx_kimi.model.layers import Linear, RMSNorm, project
from mlx_kimi.model.module import Module

INNER_EPS = 1e-6  # the epsilon of the two norms on the low-rank latents, whatever the config's rms_norm_eps is


class Indexer(Module):
    """K3.1's indexer: a few small attention heads that choose the positions that each token attends to."""

    def __init__(self, config: KimiConfig, sizes: Indexing, kernels: Kernels) -> None:
        super().__init__()
        self.sizes = sizes
        self.kernels = kernels
        self.wq_b = Linear(config.q_lora_rank or 0, sizes.heads * sizes.head_dim, kernels, min_bits=8)
        self.wk = Linear(config.hidden_size, sizes.head_dim, kernels, min_bits=8)
        self.k_norm = nn.LayerNorm(sizes.head_dim, eps=1e-5)
        self.weights_proj = Linear(config.hidden_size, sizes.heads, kernels, min_bits=8)

    def __call__(self, x: mx.array, q_latent: mx.array, keys: LatentCache) -> mx.array | None:
        """Caches the tokens' keys. Returns their chosen positions [tokens, top], or None if all positions fit."""
        keys.append(self.k_norm(self.wk(x).astype(mx.float32)))
        if keys.offset <= self.sizes.top:
            return None
        queries = self.wq_b(q_latent).reshape(len(x), self.sizes.heads, -1)
        weights = self.weights_proj(x)  # Their constant factor is left out, since it does not change the ranking.
        visible = range(keys.offset - len(x) + 1, keys.offset + 1)
        pages = keys.pages(self.sizes.head_dim)
        return sparse_attention.choose_positions(queries, weights, pages, visible, self.sizes.top, self.kernels)


class MLA(Module):
    """A multi-head latent attention sublayer."""

    def __init__(self, config: KimiConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config = config
        self.kernels = kernels
        width, heads, rank = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
        query_width = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
        if config.q_lora_rank:
            self.q_a_proj = Linear(width, config.q_lora_rank, kernels)
            self.q_a_layernorm = RMSNorm(config.q_lora_rank, INNER_EPS, kernels)
            self.q_b_proj = Linear(config.q_lora_rank, query_width, kernels)
        else:
            self.q_proj = Linear(width, query_width, kernels)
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
        """Returns the attention's output. `caches` is the latent cache and, in K3.1, the indexer's key cache."""
        config = self.config
        layers = [self.q_a_proj if config.q_lora_rank else self.q_proj, self.kv_a_proj_with_mqa]
        if config.mla_use_output_gate:
            layers.append(self.g_proj)
        q, compressed, *gate = project(x, *layers)
        q_latent = x
        if config.q_lora_rank:
            q_latent = self.q_a_layernorm(q)
            q = self.q_b_proj(q_latent)
        q = q.reshape(len(x), config.num_attention_heads, -1)
        c, ks = self.kernels.split(compressed, config.kv_lora_rank)
        latents = self.kernels.join(self.kv_a_layernorm(c), ks)
        sequences = split_batch(caches, x, q_latent, q, latents)
        out = join_batch([block for seq_caches, rows in sequences for block in self._attend(rows, *seq_caches)])
        out = out.reshape(len(x), -1)
        return self.o_proj(self.kernels.sigmoid_gate(out, *gate) if gate else out)

    def _attend(
        self, rows: Sequence[mx.array], cache: LatentCache, index_keys: LatentCache | None = None
    ) -> Iterator[mx.array]:
        """Yields one sequence's output. With an indexer, that comes a block of tokens at a time, to bound memory."""
        x, q_latent, q, latents = rows
        blocks = [slice(None)] if index_keys is None else mla.query_blocks(cache.offset, len(x), latent_cache.PAGE)
        for block in blocks:
            cache.append(latents[block])
            chosen = None if index_keys is None else self.indexer(x[block], q_latent[block], index_keys)
            out = self.kernels.mla(q[block], cache.pages(latents.shape[1]), self.projections, chosen)
            if len(blocks) > 1:
                # Evaluate now, so that this block's temporaries are freed before the next block's are allocated.
                mx.async_eval(out)
            yield out

    @property
    def projections(self) -> mla.Projections:
        """Uk and Uv, which a checkpoint stores either as two matrices or as row ranges of kv_b_proj."""
        config = self.config
        key_dim, value_dim = config.qk_nope_head_dim, config.v_head_dim
        if config.split_kv_b:
            keys = self.k_b_proj.matrix
            return mla.Projections(keys, range(config.kv_lora_rank), False, self.v_b_proj.matrix, range(value_dim))
        both = self.kv_b_proj.matrix
        return mla.Projections(both, range(key_dim), True, both, range(key_dim, key_dim + value_dim))
