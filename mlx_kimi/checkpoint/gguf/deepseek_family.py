"""What the GGUFs of DeepSeek-V3, Kimi K2 and GLM-5 share: latent attention, and routers with a selection bias."""

from typing import Any

from mlx_kimi.checkpoint.gguf import common
from mlx_kimi.checkpoint.gguf.common import Keys
from mlx_kimi.checkpoint.ranges import Bank, Tensor

LAYER = {
    **common.LAYER,
    **common.mixture("mlp"),
    "attn_q": "self_attn.q_proj",
    "attn_kv_b": "self_attn.kv_b_proj",
    "attn_k_b": "self_attn.embed_q",
    "attn_v_b": "self_attn.unembed_out",
}
SIGMOID_ROUTING = {
    "moe_layer_freq": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
}


def rope(keys: Keys) -> dict[str, Any]:
    """Returns the config's `rope_parameters`, with YaRN scaling if the file asks for it."""
    keys.require("rope.scaling.type", "none", "yarn")
    rope = {"rope_type": "default", "rope_theta": keys["rope.freq_base"]}
    if keys.get("rope.scaling.type") != "yarn":
        return rope
    mscale = 10 * keys.get("rope.scaling.yarn_log_multiplier", 0)
    rope |= {
        "rope_type": "yarn",
        "factor": keys["rope.scaling.factor"],
        "original_max_position_embeddings": keys["rope.scaling.original_context_length"],
        "beta_fast": keys.get("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": keys.get("rope.scaling.yarn_beta_slow", 1),
    }
    if mscale:
        rope |= {"mscale": mscale, "mscale_all_dim": mscale}
    return rope


def read(
    keys: Keys, tensors: dict[str, Tensor], banks: dict[int, Bank], layers: int
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the shared keys of mlx-lm's config, and the trunk of the first `layers` layers under mlx-lm's names."""
    used = {name: tensor for name, tensor in tensors.items() if (common.split_name(name)[0] or 0) < layers}
    trunk = common.renamed(common.without_whole_kv_b(used), common.OUTER, LAYER, "model.layers")
    attention = "model.layers.0.self_attn."
    rank = trunk[attention + "kv_a_layernorm.weight"].cols
    if attention + "embed_q.weight" in trunk:
        heads, _, key_width = trunk[attention + "embed_q.weight"].shape
        value_width = trunk[attention + "unembed_out.weight"].shape[1]
    else:  # Older builds have kv_b_proj whole.
        heads = keys.count("attention.head_count", 4096)
        value_width = trunk[attention + "o_proj.weight"].cols // heads
        key_width = trunk[attention + "kv_b_proj.weight"].rows // heads - value_width
    return {
        "vocab_size": trunk["model.embed_tokens.weight"].rows,
        "hidden_size": keys["embedding_length"],
        "num_hidden_layers": layers,
        "max_position_embeddings": keys["context_length"],
        "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "attention_bias": False,
        "q_lora_rank": keys.get("attention.q_lora_rank") or None,
        "kv_lora_rank": rank,
        "qk_nope_head_dim": key_width,
        "qk_rope_head_dim": keys["rope.dimension_count"],
        "v_head_dim": value_width,
        "first_k_dense_replace": min(banks),
        "intermediate_size": keys["feed_forward_length"],
        "moe_intermediate_size": banks[min(banks)].layout.inner,
        **SIGMOID_ROUTING,
        "n_routed_experts": keys["expert_count"],
        "n_shared_experts": keys.get("expert_shared_count") or None,
        "num_experts_per_tok": keys.count("expert_used_count", keys["expert_count"]),
        "n_group": keys.get("expert_group_count") or 1,
        "topk_group": keys.get("expert_group_used_count") or 1,
        "norm_topk_prob": keys.get("expert_weights_norm", True),
        "routed_scaling_factor": keys.get("expert_weights_scale", 1.0),
    }, trunk
