"""Reads IBM's Granite MoE GGUFs into the config and tensor names of mlx-lm's `granitemoe`."""

from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_kimi.checkpoint.gguf import common
from mlx_kimi.checkpoint.gguf.common import Keys
from mlx_kimi.checkpoint.ranges import Bank, Tensor

GGUF_NAMES = ("granitemoe",)
_LAYER = {
    **common.LAYER,
    **{f"attn_{letter}": f"self_attn.{letter}_proj" for letter in "qkv"},
    "ffn_gate_inp": "block_sparse_moe.router.layer",
}


def _restore_row_order(heads: int, stored: mx.array) -> mx.array:
    """Undoes llama.cpp's reordering of queries and keys, which puts row i of a head's second half after its row i."""
    return stored.reshape(heads, -1, 2, *stored.shape[1:]).swapaxes(1, 2).reshape(stored.shape)


def read(keys: Keys, tensors: dict[str, Tensor], banks: dict[int, Bank]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the model's config and its non-expert tensors."""
    keys.require("rope.scaling.type", "none")
    heads = keys.count("attention.head_count", 4096)
    kv_heads = keys.get("attention.head_count_kv", heads)
    layers = keys.count("block_count", 1024)
    trunk = common.renamed(tensors, common.OUTER, _LAYER, "model.layers")
    for layer in range(layers):
        for letter, count in (("q", heads), ("k", kv_heads)):
            name = f"model.layers.{layer}.self_attn.{letter}_proj.weight"
            trunk[name] = replace(trunk[name], restore=partial(_restore_row_order, count))
    return {
        "model_type": "granitemoe",
        "vocab_size": trunk["model.embed_tokens.weight"].rows,
        "hidden_size": keys["embedding_length"],
        "num_hidden_layers": layers,
        "max_position_embeddings": keys["context_length"],
        "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "attention_bias": False,
        "rope_theta": keys["rope.freq_base"],
        "intermediate_size": banks[min(banks)].layout.inner,
        "num_local_experts": keys["expert_count"],
        "num_experts_per_tok": keys.count("expert_used_count", keys["expert_count"]),
        "attention_multiplier": keys["attention.scale"],
        "embedding_multiplier": keys["embedding_scale"],
        "residual_multiplier": keys["residual_scale"],
        "logits_scaling": keys["logit_scale"],
        "tie_word_embeddings": "lm_head.weight" not in trunk,
    }, trunk
