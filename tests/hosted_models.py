"""Writes tiny models of mlx-lm's MoE architectures, with random weights and a byte-level tokenizer."""

import importlib
import json

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map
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


def write(folder, name, layout="published"):
    """Writes a model of architecture `name`. `layout` is "published", or mlx-lm's "stacked", "affine" or "mxfp4"."""
    config = COMMON | CONFIGS[name] | {"model_type": name}
    architecture = importlib.import_module(f"mlx_lm.models.{name}")
    mx.random.seed(0)
    model = architecture.Model(architecture.ModelArgs.from_dict(config))
    model.update(tree_map(lambda w: (w + mx.random.normal(w.shape) / 10).astype(mx.bfloat16), model.parameters()))
    if layout in ("affine", "mxfp4"):
        config["quantization"] = {"group_size": 32, "bits": 4, "mode": layout}
        nn.quantize(model, **config["quantization"])
    weights = dict(tree_flatten(model.parameters()))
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
