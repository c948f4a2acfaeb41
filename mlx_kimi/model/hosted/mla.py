"""mlx-lm's multi-head latent attention (MLA), computed with `kernels.mla` when there are several new tokens.

For several tokens, mlx-lm expands the keys and values of every head and holds scores [heads, tokens, context], and so
does the indexer of its sparse attention. For GLM-5.2 that would take more memory than the trunk. The code here uses the
modules' own weights, norms and RoPE, and fills their caches with the same arrays. A single token stays with mlx-lm,
which reads the cache in place.
"""

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_kimi.kernels import Kernels, mla
from mlx_kimi.model.layers import Linear
from mlx_kimi.model.sparse_attention import choose_positions
from mlx_kimi.quants import Dense, Matrix

ARITHMETIC = "hosted MLA 2"  # Increase this whenever the rounding of this file's code changes.
# The classes of mlx-lm whose equations `_attend` implements.
_CLASS_NAMES = ("DeepseekV3Attention", "DeepseekV32Attention", "Glm4MoeLiteAttention", "LongcatFlashMLA")


def is_supported(module: nn.Module) -> bool:
    """Whether this is an attention module, as mlx-lm built it, that `use_mla_kernel` can take."""
    return type(module).__name__ in _CLASS_NAMES


def shape_of(attention: nn.Module) -> mla.Shape:
    """Returns the sizes of a supported attention module."""
    value_width = attention.v_head_dim
    heads = getattr(attention, "num_heads", None) or attention.num_attention_heads
    return mla.Shape(heads, attention.kv_lora_rank, attention.qk_nope_head_dim, attention.qk_rope_head_dim, value_width)


def use_mla_kernel(attention: nn.Module, kernels: Kernels) -> None:
    """Changes how a supported attention module computes several tokens.

    The mask is then ignored. These models' masks are always causal.
    """

    class KernelAttention(type(attention)):  # type: ignore[misc]
        def __call__(self, x: mx.array, mask: Any, cache: Any) -> mx.array:
            return super().__call__(x, mask, cache) if x.shape[1] == 1 else _attend(self, x, cache, kernels)

    object.__setattr__(attention, "__class__", KernelAttention)


def use_indexer_kernels(indexer: nn.Module, kernels: Kernels) -> None:
    """Changes how the indexer of a supported attention module computes several tokens."""

    class KernelIndexer(type(indexer)):  # type: ignore[misc]
        def __call__(self, x: mx.array, q_latent: mx.array, mask: Any, cache: Any) -> mx.array | None:
            if x.shape[1] == 1:
                return super().__call__(x, q_latent, mask, cache)
            return _choose(self, x, q_latent, cache, kernels)

    object.__setattr__(indexer, "__class__", KernelIndexer)


def _attend(attention: nn.Module, x: mx.array, cache: Any, kernels: Kernels) -> mx.array:
    """Returns the output for x [1, tokens, hidden size]. With an indexer, `cache` is the latents' and the indexer's."""
    heads, rank, key_width, _, value_width = shape_of(attention)
    tokens = x.shape[1]
    latent_cache = cache[0] if "indexer" in attention else cache
    position = latent_cache.offset

    if "q_proj" in attention:
        q_latent = x
        q = attention.q_proj(x)
    else:
        q_latent = attention.q_a_layernorm(attention.q_a_proj(x))
        q = attention.q_b_proj(q_latent)
    q = q.reshape(tokens, heads, -1)
    q = mx.concatenate([q[..., :key_width], _rotate(attention.rope, q[..., key_width:], position)], axis=-1)
    # The kernel divides scores by the root of the queries' width. YaRN and LongCat ask for a further factor.
    factor = attention.scale * math.sqrt(q.shape[-1]) * (getattr(attention, "mla_scale_q_lora", None) or 1)
    if not math.isclose(factor, 1):
        q = (q.astype(mx.float32) * factor).astype(q.dtype)

    # mlx-lm caches the compressed part of a latent as the key, and the rotated part as the value.
    compressed, shared = mx.split(attention.kv_a_proj_with_mqa(x)[None], [rank], axis=-1)
    compressed = attention.kv_a_layernorm(compressed)
    if latent_factor := getattr(attention, "mla_scale_kv_lora", None):
        compressed = compressed * latent_factor
    cached_parts = latent_cache.update_and_fetch(compressed, attention.rope(shared, position))
    latents = _as_matrix(mx.concatenate(cached_parts, axis=-1))

    chosen = attention.indexer(x, q_latent, None, cache[1]) if "indexer" in attention else None
    keys, values = _head_matrices(attention.embed_q), _head_matrices(attention.unembed_out)
    projections = mla.Projections(keys, range(rank), False, values, range(value_width))
    out = kernels.mla(q, [latents], projections, None if chosen is None else chosen[0, 0])
    return attention.o_proj(out.reshape(1, tokens, -1))


def _choose(indexer: nn.Module, x: mx.array, q_latent: mx.array, cache: Any, kernels: Kernels) -> mx.array | None:
    """Caches the tokens' keys. Returns their chosen positions [1, 1, tokens, top], or None if all positions fit."""
    position = cache.offset
    new_keys = indexer.rope(indexer.k_norm(indexer.wk(x))[None], position)
    keys, _ = cache.update_and_fetch(new_keys, mx.zeros_like(new_keys))  # A KV cache must have values too.
    if cache.offset <= indexer.index_topk:
        return None
    queries = _rotate(indexer.rope, indexer.wq_b(q_latent).reshape(x.shape[1], indexer.n_heads, -1), position)
    weights = indexer.weights_proj(x)[0]  # Their constant factor is left out, since it does not change the ranking.
    visible = range(position + 1, cache.offset + 1)
    return choose_positions(queries, weights, [_as_matrix(keys)], visible, indexer.index_topk, kernels)[None, None]


def _rotate(rope: nn.Module, x: mx.array, position: int) -> mx.array:
    """Applies one of mlx-lm's RoPE modules to x [tokens, heads, width], whose first token is at `position`."""
    return rope(x.swapaxes(0, 1)[None], position)[0].swapaxes(0, 1)


def _as_matrix(array: mx.array) -> Matrix:
    return Dense(array.dtype).encode(array.flatten(0, -2))


def _head_matrices(projection: nn.Module) -> Matrix:
    """Returns the heads' matrices, stacked. A projection that was computed at load is still mlx-lm's `MultiLinear`."""
    return projection.matrix if isinstance(projection, Linear) else _as_matrix(projection.weight)
