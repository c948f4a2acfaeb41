"""Reads Kimi K3, K3.1 and Kimi-Linear GGUFs, in llama.cpp's layout or in antirez's, which keeps the original names."""

import math
import re
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlx_kimi.checkpoint.gguf import common
from mlx_kimi.checkpoint.gguf.common import Keys
from mlx_kimi.checkpoint.ranges import Bank, Tensor

GGUF_NAMES = ("kimi-k3", "kimi-k31", "kimi-linear")
_PREFIX = "language_model."
_OUTER = common.OUTER | {"output_res_score": "model.output_attn_res_norm"}
_LAYER = {
    **common.LAYER,
    **common.mixture("block_sparse_moe"),
    "attn_res_score": "self_attention_res_norm",
    "ffn_res_score": "mlp_res_norm",
    **{f"attn_{stem}": f"self_attn.{stem}_proj" for stem in ("q", "k", "v", "k_b", "v_b")},
    **{f"ssm_conv1d_{stem}": f"self_attn.{stem}_conv1d" for stem in "qkv"},
    **{f"ssm_{stem}": f"self_attn.{stem}_proj" for stem in ("f_a", "f_b", "g", "g_a", "g_b")},
    "attn_gate": "self_attn.g_proj",
    "ssm_a": "self_attn.A_log",
    "ssm_dt.bias": "self_attn.dt_bias",
    "ssm_beta": "self_attn.b_proj",
    "ssm_norm": "self_attn.o_norm",
    "ffn_routed_down": "block_sparse_moe.routed_expert_down_proj",
    "ffn_routed_up": "block_sparse_moe.routed_expert_up_proj",
    "ffn_routed_norm": "block_sparse_moe.routed_expert_norm",
}


def _from_llama_cpp(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gives llama.cpp's tensors their original names and shapes, and undoes its converter's changes to values."""
    trunk = {}
    for name, tensor in common.renamed(common.without_whole_kv_b(tensors), _OUTER, _LAYER, "model.layers").items():
        if name.endswith("res_norm.weight"):
            # llama.cpp stores the product of an attention residual's norm and projection weights. The model uses only
            # that product, so it serves as the norm, and the projection becomes all ones.
            trunk[name.replace("res_norm", "res_proj")] = replace(tensor, shape=(1, tensor.cols), restore=mx.ones_like)
            tensor = replace(tensor, restore=mx.array)
        elif name.endswith("A_log"):  # llama.cpp stores -exp(A_log).
            tensor = replace(tensor, shape=(math.prod(tensor.shape),), restore=lambda stored: mx.log(-stored))
        elif name.endswith("conv1d.weight"):
            tensor = replace(tensor, shape=(tensor.rows, 1, tensor.cols))
        elif name.endswith(("k_b_proj.weight", "v_b_proj.weight")):  # kv_b_proj's two halves; k_b is transposed
            tensor = replace(tensor, shape=(tensor.rows, tensor.cols))
        trunk[name] = tensor
    return trunk


def read(keys: Keys, tensors: dict[str, Tensor], banks: dict[int, Bank]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the model's config and its non-expert tensors.

    Sizes come from the tensors' shapes. A setting that neither the shapes nor the metadata give takes the value that it
    has in the released K3.
    """
    if "token_embd.weight" in tensors:
        trunk = _from_llama_cpp(tensors)
    elif unknown := [name for name in tensors if not name.startswith(_PREFIX)]:
        raise common.unknown(unknown[0], tensors[unknown[0]])
    else:
        trunk = {name.removeprefix(_PREFIX): tensor for name, tensor in tensors.items()}
    keys.require("expert_gating_func", 2)  # 2 means that router scores are a sigmoid.
    keys.require("expert_group_count", 0, 1)

    def first(ending: str) -> Tensor | None:
        """Returns the first tensor whose name ends in `.{ending}.weight`, if there is one."""
        return next((tensor for name, tensor in trunk.items() if re.search(rf"\.{ending}\.weight$", name)), None)

    def rows(ending: str) -> int:
        """Returns the number of rows of `first(ending)`, or its length if it is a vector."""
        if (tensor := first(ending)) is None:
            raise KeyError(ending)
        return tensor.rows if len(tensor.shape) > 1 else tensor.cols

    layers = keys.count("block_count", 1024)
    bank = banks[min(banks)]
    # config.json counts layers from 1.
    kda_layers = [i + 1 for i in range(layers) if f"model.layers.{i}.self_attn.A_log" in trunk]
    mla_layers = [i for i in range(1, layers + 1) if i not in kda_layers]
    kv_rank = rows("kv_a_layernorm")
    attention = f"model.layers.{mla_layers[0] - 1}.self_attn"
    value_width = trunk[f"{attention}.o_proj.weight"].cols  # heads · v_head_dim
    rope_dim = rows("kv_a_proj_with_mqa") - kv_rank
    k_b_proj = first("k_b_proj")
    query_rows = rows("q_b_proj") if first("q_b_proj") else trunk[f"{attention}.q_proj.weight"].rows
    if k_b_proj:
        heads = k_b_proj.rows // kv_rank
    else:  # q_b_proj has heads · (nope + rope) rows, and kv_b_proj has heads · (nope + v_head_dim).
        rope_rows = query_rows - (rows("kv_b_proj") - value_width)
        heads = rope_rows // rope_dim
    kda = {
        "kda_layers": kda_layers,
        "full_attn_layers": mla_layers,
        "num_heads": rows("b_proj"),
        "head_dim": rows("o_norm"),
        "short_conv_kernel_size": trunk[f"model.layers.{kda_layers[0] - 1}.self_attn.q_conv1d.weight"].cols,
    }
    text = {
        "model_type": "kimi_linear",
        "vocab_size": rows("embed_tokens"),
        "hidden_size": keys["embedding_length"],
        "num_hidden_layers": layers,
        "max_position_embeddings": keys.get("context_length"),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", 1e-5),
        "hidden_act": "silu",
        "linear_attn_config": kda,
        "num_attention_heads": heads,
        "q_lora_rank": rows("q_a_layernorm") if first("q_a_layernorm") else None,
        "kv_lora_rank": kv_rank,
        "qk_nope_head_dim": query_rows // heads - rope_dim,
        "qk_rope_head_dim": rope_dim,
        "v_head_dim": value_width // heads,
        "split_kv_b": bool(k_b_proj),
        "mla_use_nope": True,
        "first_k_dense_replace": bank.layer,
        "intermediate_size": rows("mlp.gate_proj"),
        "num_experts": keys["expert_count"],
        "num_experts_per_token": keys["expert_used_count"],
        "num_shared_experts": rows("shared_experts.gate_proj") // bank.layout.inner,
        "moe_intermediate_size": bank.layout.inner,
        "moe_renormalize": keys.get("expert_weights_norm", True),
        "routed_scaling_factor": keys.get("expert_weights_scale", 1.0),
    }
    if keys.prefix == "kimi-linear":
        return text, trunk
    text |= {
        "attn_res_block_size": keys.get("attn_res.block_size", 12),
        "hidden_act": "situ",
        "activation_situ_beta": keys.get("activation.situ_beta", 4.0),
        "activation_situ_linear_beta": keys.get("activation.situ_linear_beta", 25.0),
        "linear_attn_config": kda
        | {"gate_lower_bound": keys.get("kda.gate_lower_bound", -5.0), "use_full_rank_gate": True},
        "mla_use_output_gate": True,
        "routed_expert_hidden_size": bank.layout.width,
        "latent_moe_use_norm": True,
    }
    if first("indexer.wk"):
        sizes = {"index_num_heads": rows("indexer.weights_proj"), "index_head_dim": rows("indexer.wk")}
        text["dsa_config"] = sizes | {"index_topk": keys.get("attention.indexer.top_k", 2048)}
    return {"model_type": "kimi_k31" if "dsa_config" in text else "kimi_k3", "text_config": text}, trunk
