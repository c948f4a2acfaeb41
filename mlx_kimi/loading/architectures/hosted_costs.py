"""Works out the memory that a hosted model's caches and attention take, for code whose equations we do not know."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from mlx_kimi.configs.common import CACHE_STEP
from mlx_kimi.kernels import attention, mla
from mlx_kimi.kernels.cases import KernelUse
from mlx_kimi.memplan.footprint import FLOAT32_BYTES, ActivationCosts
from mlx_kimi.model import sparse_attention
from mlx_kimi.model.hosted.mla import shape_of
from mlx_kimi.model.hosted.model import Hosted
from mlx_kimi.model.hosted.recurrent import is_window


class Trace(NamedTuple):
    """What building a forward pass of mlx-lm's unchanged model shows about it."""

    state_bytes: int  # the recurrent state, other than the keys and values of sliding windows
    window_values: int  # the numbers that all sliding windows hold when they are full
    values_per_token: int  # the numbers that the other caches gain with each token
    head_widths: tuple[int, int]  # of attention's queries and of its values
    mask_ndim: int  # 0 means no mask array, 2 one mask for all heads, and more a mask for each head


def trace(network: Hosted) -> Trace:
    """Builds the lazy graphs of two forward passes, and never evaluates them. No module may be replaced yet."""
    head_widths = [KernelUse().head_widths]
    masks = []
    attend = getattr(network.architecture, "scaled_dot_product_attention", None)

    def record(*arguments: Any, **options: Any) -> mx.array:
        masks.append(options.get("mask", arguments[-1]))
        head_widths.append((arguments[0].shape[-1], arguments[2].shape[-1]))
        return attend(*arguments, **options)  # type: ignore[misc]

    network.architecture.scaled_dot_product_attention = record  # type: ignore[attr-defined]
    cache = make_prompt_cache(network.inner)
    windows = list(filter(is_window, cache)) if network.can_restore_cache else []
    others = [layer for layer in cache if layer not in windows]
    sizes = []
    for _ in range(2):
        network.inner(mx.zeros((1, CACHE_STEP), mx.int32), cache=cache)
        sizes.append(sum(layer.nbytes for layer in others))
    # What the second pass added is KV cache. The rest of what the first pass left is recurrent state.
    growth = sizes[1] - sizes[0]
    # If the network never called this attention function, assume the most costly kind of mask.
    mask_ndim = max((getattr(mask, "ndim", 0) for mask in masks), default=4)
    return Trace(
        state_bytes=max(0, sizes[0] - growth),
        window_values=sum(each.max_size * (each.keys[:, :, 0].size + each.values[:, :, 0].size) for each in windows),
        values_per_token=growth // (FLOAT32_BYTES * CACHE_STEP),
        head_widths=head_widths[-1],
        mask_ndim=max(mask_ndim, 2) if windows else mask_ndim,  # A window needs a mask once the context outgrows it.
    )


def with_plain_attention(costs: ActivationCosts, traced: Trace, config: Mapping[str, Any]) -> ActivationCosts:
    """Adds the costs of attention that mlx-lm's own code computes."""
    heads = config.get("num_attention_heads", 64)
    kv_heads = config.get("num_key_value_heads") or heads
    expanded = 0
    if "kv_lora_rank" in config:  # For a prompt, MLA expands one layer's latents into keys and values.
        expanded = FLOAT32_BYTES * heads * (config["qk_nope_head_dim"] + config["v_head_dim"])
    if traced.mask_ndim == 0:
        per_score = 0
    elif traced.mask_ndim == 2:
        per_score = 3  # the mask alone, which all heads share, and the two comparisons that make it
    else:
        per_score = 3 * FLOAT32_BYTES * heads  # Every head's scores are held whole, in up to three copies.
    block_of_scores = 3 * FLOAT32_BYTES * attention.BLOCK_SCORES if per_score else 0
    return costs._replace(
        per_token=costs.per_token + expanded,
        per_score=per_score,
        workspace=costs.workspace + block_of_scores,
        attention_flops=2 * traced.values_per_token * heads // kv_heads,
    )


def with_mla(costs: ActivationCosts, network: Hosted, dtype: mx.Dtype) -> ActivationCosts:
    """Adds the costs of the attention modules that `model/hosted/mla.py` computes."""
    modules, indexers = network.mla_modules, network.indexers
    shape = shape_of(modules[0])
    latent_width = shape.rank + shape.shared_width
    # One layer's latents are joined, and converted if they are not float32. A decoded token holds each head's scores.
    per_token = latent_width * (dtype.size if dtype == mx.float32 else dtype.size + FLOAT32_BYTES)
    per_token += 3 * FLOAT32_BYTES * shape.heads
    costs = costs._replace(
        per_token=costs.per_token + per_token,
        per_block_row=4 * FLOAT32_BYTES * shape.heads * latent_width,  # absorbed queries and outputs, with their copies
        workspace=costs.workspace + 3 * FLOAT32_BYTES * attention.BLOCK_SCORES,
        attention_flops=2 * len(modules) * shape.heads * (latent_width + shape.rank),
        mla_shape=shape,
    )
    if not indexers:
        return costs
    heads, width, top = indexers[0].n_heads, indexers[0].head_dim, indexers[0].index_topk
    # A query that is choosing its positions has each head's score before and after ReLU, and three copies of their sum.
    scores = FLOAT32_BYTES * sparse_attention.QUERY_CHUNK * (2 * heads + 3)
    selected_latents = 3 * FLOAT32_BYTES * mla.SPARSE_BLOCK * top * latent_width
    return costs._replace(
        per_token=costs.per_token + scores,
        per_row=costs.per_row + 3 * mx.uint32.size * top,  # the chosen positions, in up to three copies
        per_sweep_row=costs.per_sweep_row and costs.per_sweep_row + mx.uint32.size * top,  # Later layers reuse those.
        workspace=costs.workspace + selected_latents,
        attention_flops=2 * len(indexers) * heads * width,  # Only the indexers' scoring visits every earlier token.
        chosen_flops=costs.attention_flops,
        max_chosen=top,
    )
