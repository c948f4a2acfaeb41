"""Kimi K3 and K3.1 in their two GGUF layouts: antirez's, with the checkpoint's names, and llama.cpp's."""

import math
import re
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlx_kimi.checkpoint.gguf import common
from mlx_kimi.checkpoint.gguf.common import Keys
from mlx_kimi.checkpoint.ranges import Bank, Tensor

GGUF_NAMES = ("kimi-k3", "kimi-k31")
_PREFIX = "language_model."
_OUTER = common.OUTER | {"output_res_score": "model.output_attn_res_norm"}
_LAYER = {
    **common.LAYER,
    **common.mixture("block_sparse_moe"),
    "attn_res_score": "self_attention_res_norm",
    "ffn_res_score": "mlp_res_norm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "k_b", "v_b")},
    **{f"ssm_conv1d_{x}": f"self_attn.{x}_conv1d" for x in "qkv"},
    **{f"ssm_{x}": f"self_attn.{x}_proj" for x in ("f_a", "f_b", "g")},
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
    trunk = {}
    for name, tensor in common.renamed(tensors, _OUTER, _LAYER, "model.layers").items():
        if name.endswith("res_norm.weight"):  # the norm times the projection, which only ever meet as that product
            trunk[name.replace("res_norm", "res_proj")] = replace(tensor, shape=(1, tensor.cols), restore=mx.ones_like)
            tensor = replace(tensor, restore=mx.array)
        elif name.endswith("A_log"):  # stored as -exp(A_log)
            tensor = replace(tensor, shape=(math.prod(tensor.shape),), restore=lambda stored: mx.log(-stored))
        elif name.endswith("conv1d.weight"):
            tensor = replace(tensor, shape=(tensor.rows, 1, tensor.cols))
        elif name.endswith(("k_b_proj.weight", "v_b_proj.weight")):  # kv_b_proj's halves; the keys' is transposed
            tensor = replace(tensor, shape=(tensor.rows, tensor.cols))
        trunk[name] = tensor
    return trunk


def read(keys: Keys, tensors: dict[str, Tensor], banks: dict[int, Bank]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Sizes come from the tensors' shapes. What neither they nor the keys give is the release's."""
    if "token_embd.weight" in tensors:
        trunk = _from_llama_cpp(tensors)
    elif strange := [name for name in tensors if not name.startswith(_PREFIX)]:
        raise common.unknown(strange[0], tensors[strange[0]])
    else:
        trunk = {name.removeprefix(_PREFIX): tensor for name, tensor in tensors.items()}
    keys.require("expert_gating_func", 2)
    keys.require("expert_group_count", 0, 1)

    def first(ending: str) -> Tensor | None:
        return next((tensor for name, tensor in trunk.items() if re.search(rf"\.{ending}\.weight$", name)), None)

    def rows(ending: str) -> int:
        if (tensor := first(ending)) is None:
            raise KeyError(ending)
        return tensor.rows if len(tensor.shape) > 1 else tensor.cols

    layers, bank = keys.count("block_count", 1024), banks[min(banks)]
    kda = [i + 1 for i in range(layers) if f"model.layers.{i}.self_attn.A_log" in trunk]
    full = [i for i in range(1, layers + 1) if i not in kda]
    rank, values = rows("kv_a_layernorm"), trunk[f"model.layers.{full[0] - 1}.self_attn.o_proj.weight"].cols
    rope, split = rows("kv_a_proj_with_mqa") - rank, first("k_b_proj")
    heads = split.rows // rank if split else (rows("q_b_proj") - (rows("kv_b_proj") - values)) // rope
    text = {
        "model_type": "kimi_linear",
        "vocab_size": rows("embed_tokens"),
        "hidden_size": keys["embedding_length"],
        "num_hidden_layers": layers,
        "max_position_embeddings": keys.get("context_length"),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", 1e-5),
        "attn_res_block_size": keys.get("attn_res.block_size", 12),
        "hidden_act": "situ",
        "activation_situ_beta": keys.get("activation.situ_beta", 4.0),
        "activation_situ_linear_beta": keys.get("activation.situ_linear_beta", 25.0),
        "linear_attn_config": {
            "kda_layers": kda,
            "full_attn_layers": full,
            "num_heads": rows("b_proj"),
            "head_dim": rows("o_norm"),
            "short_conv_kernel_size": trunk[f"model.layers.{kda[0] - 1}.self_attn.q_conv1d.weight"].cols,
            "gate_lower_bound": keys.get("kda.gate_lower_bound", -5.0),
            "use_full_rank_gate": True,
        },
        "num_attention_heads": heads,
        "q_lora_rank": rows("q_a_layernorm"),
        "kv_lora_rank": rank,
        "qk_nope_head_dim": rows("q_b_proj") // heads - rope,
        "qk_rope_head_dim": rope,
        "v_head_dim": values // heads,
        "split_kv_b": bool(split),
        "mla_use_nope": True,
        "mla_use_output_gate": True,
        "first_k_dense_replace": bank.layer,
        "intermediate_size": rows("mlp.gate_proj"),
        "num_experts": keys["expert_count"],
        "num_experts_per_token": keys["expert_used_count"],
        "num_shared_experts": rows("shared_experts.gate_proj") // bank.layout.inner,
        "moe_intermediate_size": bank.layout.inner,
        "routed_expert_hidden_size": bank.layout.width,
        "latent_moe_use_norm": True,
        "moe_renormalize": keys.get("expert_weights_norm", True),
        "routed_scaling_factor": keys.get("expert_weights_scale", 1.0),
    }
    if first("indexer.wk"):
        sizes = {"index_num_heads": rows("indexer.weights_proj"), "index_head_dim": rows("indexer.wk")}
        text["dsa_config"] = sizes | {"index_topk": keys.get("attention.indexer.top_k", 2048)}
    return {"model_type": "kimi_k31" if "dsa_config" in text else "kimi_k3", "text_config": text}, trunk
