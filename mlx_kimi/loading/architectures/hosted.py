"""Any other MoE that mlx-lm has code for. It runs as a hosted model: mlx-lm's network, with our experts and kernels."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_kimi.checkpoint import Checkpoint
from mlx_kimi.checkpoint.gguf.deepseek_family import SIGMOID_ROUTING
from mlx_kimi.kernels import Kernels, reference_kernels
from mlx_kimi.loading.blueprint import Blueprint, refuse_kv_bits
from mlx_kimi.loading.presets import TWO_BIT_EXPERTS, Preset
from mlx_kimi.quants import GGML

_KIMI_K2 = {
    "model_type": "kimi_k2",
    "vocab_size": 163840,
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "max_position_embeddings": 2**17,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 384,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    **SIGMOID_ROUTING,
}


def make_network(config: dict[str, Any]) -> nn.Module:
    """Returns mlx-lm's network for a preset's config, with no weights."""
    from mlx_kimi.model.hosted.model import Hosted  # importing mlx-lm takes seconds

    network = Hosted(config)
    network.replace_modules(set(), reference_kernels(), mx.float32)
    return network.inner


PRESETS = {"kimi-k2": Preset(_KIMI_K2, make_network, GGML["Q8_0"], TWO_BIT_EXPERTS)}


def matches(config: Mapping[str, Any]) -> bool:
    return True  # if mlx-lm does not know the model either, `blueprint` says so


def blueprint(checkpoint: Checkpoint, kernels: Kernels, dtype: mx.Dtype, kv_bits: int | None) -> Blueprint:
    refuse_kv_bits(kv_bits)
    from mlx_kimi.loading.architectures.hosted_blueprint import HostedBlueprint  # importing mlx-lm takes seconds

    return HostedBlueprint(checkpoint, kernels, dtype)
