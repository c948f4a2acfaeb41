"""Reads GLM-5 and GLM-5.2 GGUFs (`glm-dsa`) into the config and tensor names of mlx-lm's `glm_moe_dsa`."""

from typing import Any

from mlx_kimi.checkpoint.gguf import common
from mlx_kimi.checkpoint.gguf.common import Keys
from mlx_kimi.checkpoint.ranges import Bank, Tensor

GGUF_NAMES = ("glm-dsa",)
_LAYER = {
    **common.LAYER,
    **common.mixture("mlp"),
    "attn_k_b": "self_attn.embed_q",
    "attn_v_b": "self_attn.unembed_out",
}
GLM_ROUTING = {
    "moe_layer_freq": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
}


def glm_5_2_indexers(layers: int) -> list[bool]:
    """Returns, for each layer of GLM-5.2, whether it has an indexer: the first three do, and then every fourth."""
    return [max(i - 2, 0) % 4 == 0 for i in range(layers)]


def _layers_with_indexer(keys: Keys, tensors: dict[str, Tensor], layers: int) -> list[bool]:
    """Returns, for each layer, whether it runs a sparse-attention indexer.

    In GLM-5 every layer does. In GLM-5.2 most layers reuse the selection of the last layer that has one. Some GLM-5.2
    builds copy the indexer's tensors to all layers without saying so, and only the context length tells them from
    GLM-5.
    """
    stated = keys.get("attention.indexer.types")
    if stated is not None:
        return list(map(bool, stated[:layers]))
    present = [f"blk.{i}.indexer.attn_k.weight" in tensors for i in range(layers)]
    if all(present) and layers == 78 and keys["context_length"] >= 2**20:
        return glm_5_2_indexers(layers)
    return present


def _rope(keys: Keys) -> dict[str, Any]:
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


def _count_layers(keys: Keys, tensors: dict[str, Tensor], banks: dict[int, Bank]) -> int:
    """Returns the number of layers, without the final multi-token prediction layers, which a build may omit."""
    blocks = keys.count("block_count", 1024)
    numbered = {name: common.split_name(name)[0] or 0 for name in tensors}
    for name, number in numbered.items():
        if number >= blocks:
            raise common.unknown(name, tensors[name])
    layers = min((number for name, number in numbered.items() if ".nextn." in name), default=max(banks) + 1)
    if not blocks - keys.get("nextn_predict_layers", 0) <= layers <= blocks:
        raise ValueError(f"it has {layers} layers, and its block_count is {blocks}")
    return layers


def read(keys: Keys, tensors: dict[str, Tensor], banks: dict[int, Bank]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the model's config and its non-expert tensors."""
    keys.require("expert_gating_func", 2)  # 2 means that router scores are a sigmoid.
    layers = _count_layers(keys, tensors, banks)
    has_indexer = _layers_with_indexer(keys, tensors, layers)

    def is_used(name: str) -> bool:
        """Returns False for the tensors of multi-token prediction layers, and of indexers that do not run."""
        number, rest = common.split_name(name)
        return number is None or (number < layers and (has_indexer[number] or not rest.startswith("indexer.")))

    used = {name: tensor for name, tensor in tensors.items() if is_used(name)}
    trunk = common.renamed(used, common.OUTER, _LAYER, "model.layers")
    heads, rank, nope_dim = trunk["model.layers.0.self_attn.embed_q.weight"].shape
    inner = banks[min(banks)].layout.inner
    return {
        "model_type": "glm_moe_dsa",
        "vocab_size": trunk["model.embed_tokens.weight"].rows,
        "hidden_size": keys["embedding_length"],
        "num_hidden_layers": layers,
        "max_position_embeddings": keys["context_length"],
        "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "attention_bias": False,
        "q_lora_rank": keys["attention.q_lora_rank"],
        "kv_lora_rank": rank,
        "qk_nope_head_dim": nope_dim,
        "qk_rope_head_dim": keys["rope.dimension_count"],
        "v_head_dim": trunk["model.layers.0.self_attn.unembed_out.weight"].shape[1],
        "rope_parameters": _rope(keys),
        "index_n_heads": keys["attention.indexer.head_count"],
        "index_head_dim": keys["attention.indexer.key_length"],
        "index_topk": keys.count("attention.indexer.top_k", 2**31),
        "indexer_types": ["full" if full else "shared" for full in has_indexer],
        "first_k_dense_replace": min(banks),
        "intermediate_size": keys["feed_forward_length"],
        "moe_intermediate_size": inner,
        **GLM_ROUTING,
        "n_routed_experts": keys["expert_count"],
        "n_shared_experts": keys.get("expert_shared_count") or None,
        "num_experts_per_tok": keys.count("expert_used_count", keys["expert_count"]),
        "n_group": keys.get("expert_group_count") or 1,
        "topk_group": keys.get("expert_group_used_count") or 1,
        "norm_topk_prob": keys.get("expert_weights_norm", True),
        "routed_scaling_factor": keys.get("expert_weights_scale", 1.0),
    }, trunk
