"""Reads DeepSeek-V4 GGUFs (`deepseek4`). Their tensor names come from antirez's ds4, and our model keeps them."""

import re
from dataclasses import replace
from typing import Any

from mlx_kimi.checkpoint.gguf import common
from mlx_kimi.checkpoint.gguf.common import Keys
from mlx_kimi.checkpoint.ranges import Bank, Tensor

GGUF_NAMES = ("deepseek4",)
# Other converters' names for tensors, without the layer's prefix and the ".weight", which some leave out.
_OTHER_NAMES = {
    "attn_kv_latent": "attn_kv",
    "exp_probs_b": "exp_probs_b.bias",
    **{f"hc_head_{part}": f"output_hc_{part}" for part in ("fn", "base", "scale")},
    **{
        f"{other}_{part}": f"{ours}_compressor_{part}"
        for other, ours in (("attn_compress", "attn"), ("indexer.compress", "indexer"))
        for part in ("kv", "gate", "ape", "norm")
    },
}
_DRAFTING_BLOCK = re.compile(r"mtp\.\d+\..+")  # Other builds number that block as a layer after the last.


def _with_standard_names(tensors: dict[str, Tensor], layers: int) -> dict[str, Tensor]:
    """Returns the tensors under ds4's names, without those of the block for multi-token prediction."""
    drafting = list(filter(_DRAFTING_BLOCK.fullmatch, tensors))
    if drafting and not any(name.endswith("_exps.weight") for name in drafting):
        raise ValueError(f"it has {drafting[0]}, but which layer holds the rest of that drafting block is not stated")
    result: dict[str, Tensor] = {}
    for stored_name, tensor in tensors.items():
        number, rest = common.split_name(stored_name)
        if (number or 0) >= layers or _DRAFTING_BLOCK.fullmatch(stored_name):
            continue
        stem = rest.removesuffix(".weight")
        stem = _OTHER_NAMES.get(stem, stem)
        if stem == "attn_output_a":  # It may have an axis for its groups.
            tensor = replace(tensor, shape=(tensor.rows, tensor.cols))
        name = stored_name.removesuffix(rest) + (stem if stem.endswith(".bias") else f"{stem}.weight")
        if result.setdefault(name, tensor) is not tensor:
            raise ValueError(f"it has {name} under two names")
    return result


def read(keys: Keys, tensors: dict[str, Tensor], banks: dict[int, Bank]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the model's config and its non-expert tensors."""
    keys.require("attention.head_count_kv", 1)
    keys.require("expert_group_count", 0, 1)
    keys.require("expert_weights_norm", True)
    keys.require("expert_gating_func", 4)  # 4 means that router scores are the square root of a softplus.
    layers = common.count_layers(keys, tensors, banks)
    tensors = _with_standard_names(tensors, layers)
    # Sizes that the tensors show are taken from them, since converters differ in those keys.
    hash_layers = sum(f"blk.{i}.ffn_gate_tid2eid.weight" in tensors for i in range(layers))
    grouped_output = tensors["blk.0.attn_output_a.weight"]
    output_groups = tensors["blk.0.attn_q_b.weight"].rows // grouped_output.cols
    limits = keys["swiglu_clamp_exp"]
    keys.require("swiglu_clamp_shexp", limits)
    if absent := set(range(layers)) - banks.keys():
        raise KeyError(f"blk.{min(absent)}.ffn_gate_exps.weight")

    def is_used(name: str) -> bool:
        """Returns False for the router bias of a hash layer, which picks experts by token id and needs no bias."""
        number, rest = common.split_name(name)
        return number is None or rest != "exp_probs_b.bias" or number >= hash_layers

    config = {
        "model_type": "deepseek4",
        "vocab_size": tensors["token_embd.weight"].rows,
        "hidden_size": keys["embedding_length"],
        "num_hidden_layers": layers,
        "max_position_embeddings": keys.get("context_length"),
        "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "hc_mult": tensors["output_hc_base.weight"].cols,
        "hc_sinkhorn_iters": keys.count("hyper_connection.sinkhorn_iterations", 1000),
        "hc_eps": keys["hyper_connection.epsilon"],
        "num_attention_heads": keys["attention.head_count"],
        "head_dim": keys["attention.key_length"],
        "q_lora_rank": keys["attention.q_lora_rank"],
        "o_groups": output_groups,
        "o_lora_rank": grouped_output.rows // output_groups,
        "sliding_window": keys.count("attention.sliding_window", 2**16),
        "compress_ratios": keys["attention.compress_ratios"][:layers],
        "index_n_heads": keys["attention.indexer.head_count"],
        "index_head_dim": keys["attention.indexer.key_length"],
        "index_topk": keys["attention.indexer.top_k"],
        "qk_rope_head_dim": keys["rope.dimension_count"],
        "rope_theta": keys["rope.freq_base"],
        "compress_rope_theta": keys["attention.compress_rope_freq_base"],
        "yarn_factor": keys["rope.scaling.factor"],
        "yarn_context": keys.get("rope.scaling.original_context_length", 65536),
        "yarn_beta_fast": keys.get("rope.scaling.yarn_beta_fast", 32.0),
        "yarn_beta_slow": keys.get("rope.scaling.yarn_beta_slow", 1.0),
        "n_routed_experts": keys["expert_count"],
        "num_experts_per_tok": keys["expert_used_count"],
        "n_shared_experts": keys["expert_shared_count"],
        "moe_intermediate_size": banks[0].layout.inner,
        "routed_scaling_factor": keys["expert_weights_scale"],
        "num_hash_layers": hash_layers,
        "swiglu_limits": limits[:layers] if isinstance(limits, list) else [limits] * layers,
    }
    tensors["embed_tokens.weight"] = tensors.pop("token_embd.weight")
    return config, {name: tensor for name, tensor in tensors.items() if is_used(name)}
