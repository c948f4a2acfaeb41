"""Writes tiny models of mlx-lm's MoE architectures, with random weights and a byte-level tokenizer."""

import importlib
import json

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map
from mlx_lm.utils import quantize_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

COMMON = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "max_position_embeddings": 512,
    "attention_bias": False,
    "eos_token_id": 256,
}
CONFIGS = {
    "granitemoe": {
        "num_local_experts": 6,
        "logits_scaling": 6.0,
        "attention_multiplier": 0.25,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.5,
        "attention_bias": True,
    },
    "qwen3_moe": {
        "num_experts": 6,
        "moe_intermediate_size": 96,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [1],
        "head_dim": 32,
        "tie_word_embeddings": False,
        "norm_topk_prob": True,
    },
    "deepseek_v3": {
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "moe_intermediate_size": 32,
        "first_k_dense_replace": 1,
        "n_group": 2,
        "topk_group": 1,
        "routed_scaling_factor": 2.5,
        "kv_lora_rank": 32,
        "q_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 8,
        "v_head_dim": 32,
    },
}
# Every other architecture of mlx-lm's that can be hosted. Windows are shorter than the tests' prompts.
_MOE = {
    **dict.fromkeys(["num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_shared_experts", "n_shared_experts", "n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 32),
    "head_dim": 16,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "tie_word_embeddings": False,
    "use_qk_norm": True,
    "partial_rotary_factor": 0.5,
    "rope_scaling": None,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
_MLA = {"kv_lora_rank": 64, "q_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
_YARN = {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 0.8, "original_max_position_embeddings": 16}
_SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_DELTA_NET = {
    **dict.fromkeys(["linear_num_value_heads", "linear_num_key_heads", "full_attention_interval"], 2),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 32),
    "linear_conv_kernel_dim": 4,
}
_BAILING = {"layer_group_size": 2, "group_norm_size": 2, "num_key_value_heads": 4}
_LONGCAT = _MLA | {
    "attention_method": "MLA",
    "zero_expert_type": "identity",
    "zero_expert_num": 2,
    "ffn_hidden_size": 64,
    "expert_ffn_hidden_size": 32,
    "moe_topk": 2,
    "num_layers": 2,
    "mla_scale_q_lora": True,
    "mla_scale_kv_lora": True,
    "kv_lora_rank": 32,
}
_MAMBA = {"mamba_d_conv": 4, "mamba_d_state": 32, "mamba_conv_bias": True, "mamba_proj_bias": False}
_OTHERS = {
    "Klear": {},
    "afmoe": _SLIDING | {"num_dense_layers": 1},
    "bailing_hybrid": _MLA | _BAILING,
    "bailing_moe": {},
    "bailing_moe_linear": _BAILING,
    "bailing_moe_v3": _MLA | _BAILING | {"moe_shared_expert_intermediate_size": 32, "head_dim": 32},
    "deepseek": {},
    "deepseek_v2": _MLA | {"rope_scaling": _YARN},
    "deepseek_v32": _MLA | {"rope_scaling": _YARN, "index_n_heads": 24, "index_head_dim": 32, "index_topk": 7},
    "dots1": {},
    "ernie4_5_moe": {"use_bias": False, "moe_k": 2},
    "exaone_moe": _SLIDING | {"is_moe_layer": [False, True, True]},
    "glm4_moe": {},
    "glm4_moe_lite": _MLA | {"q_lora_rank": None},
    "glm_moe_dsa": _MLA
    | {"index_n_heads": 24, "index_head_dim": 32, "index_topk": 7, "moe_layer_freq": 1, "topk_method": "noaux_tc"}
    | {"scoring_func": "sigmoid", "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "gpt_oss": _SLIDING,
    "granitemoehybrid": CONFIGS["granitemoe"]
    | _MAMBA
    | {"layer_types": ["mamba", "attention", "mamba"], "mamba_n_heads": 4, "mamba_d_head": 32, "mamba_n_groups": 1},
    "hunyuan": {
        "moe_topk": 2,
        "num_shared_expert": 1,
        "use_mixed_mlp_moe": True,
        "use_cla": True,
        "rope_scaling": {"type": "dynamic", "alpha": 10.0, "factor": 1.0},
        "cla_share_factor": 2,
        "tie_word_embeddings": True,
    },
    "jamba": _MAMBA
    | {"attn_layer_offset": 1, "attn_layer_period": 2, "expert_layer_offset": 0, "expert_layer_period": 2}
    | {"mamba_expand": 2},
    "laguna": _SLIDING,
    "lfm2_moe": {
        "use_expert_bias": True,
        "num_dense_layers": 1,
        "norm_eps": 1e-5,
        "conv_bias": False,
        "conv_L_cache": 3,
        "layer_types": ["conv", "full_attention", "conv"],
    },
    "longcat_flash": _LONGCAT,
    "longcat_flash_ngram": _LONGCAT | {"ngram_vocab_size_ratio": 2, "emb_neighbor_num": 3, "emb_split_num": 2},
    "mellum": _SLIDING
    | {"rope_parameters": {kind: {"rope_type": "default", "rope_theta": 1e4} for kind in _SLIDING["layer_types"]}},
    "mimo_v2_flash": {
        "hybrid_layer_pattern": [0, 1, 1],
        "moe_layer_freq": [0, 1, 1],
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
        "sliding_window_size": 5,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "layernorm_epsilon": 1e-5,
        "swa_rope_theta": 1e3,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 1,
        **dict.fromkeys(["v_head_dim", "swa_head_dim", "swa_v_head_dim"], 16),
    },
    "minimax": {"rotary_dim": 8},
    "mistral4": _MLA
    | {"rope_parameters": _YARN | {"rope_type": "yarn", "rope_theta": 1e4, "llama_4_scaling_beta": 0.1}},
    "mixtral": {},
    "olmoe": {},
    "phimoe": {"rope_scaling": {"short_factor": 1.0, "long_factor": 1.0, "short_mscale": 1.0, "long_mscale": 1.0}},
    "qwen2_moe": {},
    "qwen3_5_moe": _DELTA_NET,
    "qwen3_next": _DELTA_NET,
    "solar_open": {},
    "step3p5": _SLIDING
    | {"num_attention_groups": 2, "moe_top_k": 2, "share_expert_dim": 32, "swiglu_limits": [0, 0, 0.5]},
}
OTHERS = {name: _MOE | config for name, config in _OTHERS.items()}
_GEMMA = _SLIDING | {"enable_moe_block": True, "top_k_experts": 2, "num_kv_shared_layers": 1, "global_head_dim": 32}
_GEMMA |= {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 32, "tie_word_embeddings": True}
_MUSE = _SLIDING | {"post_norm_eps": 1e-6, "layer_rope_theta": [1e4, 0, 1e4], "moe_hidden_size": 32}
_MUSE |= {"rope_parameters": {"rope_theta": 1e4}, "final_logit_softcapping": 20.0, "output_multiplier": 1.0}
_MUSE |= {"num_shared_experts": 0}
_TEXT_MODELS = {  # of the architectures whose config has them under "text_config"
    "gemma4": _GEMMA,
    "kimi_k25": _MLA,
    "kimi_vl": _MLA,
    "llama4": {"attention_chunk_size": 8, "interleave_moe_layer_step": 1, "intermediate_size_mlp": 64}
    | {"num_experts_per_tok": 1, "num_hidden_layers": 4},
    "minimax_m3_vl": {"dense_intermediate_size": 64, "moe_layer_freq": [0, 1, 1]},
    "muse_spark": _MUSE,
    "qwen3_5": _DELTA_NET,
    "qwen3_vl_moe": {},
}
# These are only compared with mlx-lm in a plain run.
MORE = {name: {"text_config": COMMON | _MOE | text | {"model_type": name}} for name, text in _TEXT_MODELS.items()}
MORE["gemma4_text"] = _MOE | _GEMMA
MORE["deepseek_v41"] = _MOE | {
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
}
MORE["deepseek_v41"] |= {"sliding_window": 5, "compress_ratios": [0, 0, 0]}
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}<|turn|>assistant:"


def as_published(name, weights):
    """Converts weights from mlx-lm's names and shapes to those that the model's makers publish."""
    out = {}
    for key, value in weights.items():
        if name == "granitemoe" and "switch_mlp" in key:
            if "gate_proj" in key:
                fused = mx.concatenate([value, weights[key.replace("gate_proj", "up_proj")]], axis=1)
                out[key.replace("switch_mlp.gate_proj", "input_linear")] = fused
            elif "down_proj" in key:
                out[key.replace("switch_mlp.down_proj", "output_linear")] = value
        elif "switch_mlp" in key:
            out |= {key.replace("switch_mlp", f"experts.{i}"): value[i] for i in range(len(value))}
        elif "embed_q" in key:
            both = mx.concatenate([value.swapaxes(1, 2), weights[key.replace("embed_q", "unembed_out")]], axis=1)
            out[key.replace("embed_q", "kv_b_proj")] = both.flatten(0, 1)
        elif "unembed_out" not in key:
            out[key] = value
    return out


def write(folder, name, layout="published", rewrite=dict, quantize=None, **changes):
    """Writes a model of architecture `name`. `layout` is "published", or mlx-lm's "stacked", "affine" or "mxfp4".

    `quantize` has options for mlx-lm's `quantize_model`, and `rewrite` changes the weights before they are stored.
    """
    config = COMMON | (CONFIGS | OTHERS | MORE)[name] | {"model_type": name} | changes
    architecture = importlib.import_module(f"mlx_lm.models.{name}")
    mx.random.seed(0)
    model = architecture.Model(architecture.ModelArgs.from_dict(config))
    model.update(tree_map(lambda w: (w + mx.random.normal(w.shape) / 10).astype(mx.bfloat16), model.parameters()))
    if layout in ("affine", "mxfp4"):
        config["quantization"] = {"group_size": 32, "bits": 4, "mode": layout}
        nn.quantize(model, **config["quantization"])
    if quantize:
        model, config = quantize_model(model, config, **{"group_size": None, "bits": None} | quantize)
    weights = rewrite(dict(tree_flatten(model.parameters())))
    mx.save_safetensors(
        str(folder / "model.safetensors"), as_published(name, weights) if layout == "published" else weights
    )
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(
        models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|turn|>"])
    tokenizer.add_tokens(["<think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
