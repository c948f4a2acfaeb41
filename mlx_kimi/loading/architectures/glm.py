"""GLM-5 and GLM-5.2. They run as hosted models, so all that is particular to them here is a preset."""

from collections.abc import Mapping
from typing import Any

from mlx_kimi.checkpoint.gguf.architectures.glm import glm_5_2_indexers
from mlx_kimi.checkpoint.gguf.deepseek_family import SIGMOID_ROUTING
from mlx_kimi.loading.architectures import hosted
from mlx_kimi.loading.presets import Preset
from mlx_kimi.quants import GGML

_GLM = {
    "model_type": "glm_moe_dsa",
    "vocab_size": 154880,
    "hidden_size": 6144,
    "num_hidden_layers": 78,
    "max_position_embeddings": 2**20,
    "rms_norm_eps": 1e-5,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "attention_bias": False,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 8e6},
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "indexer_types": ["full" if has_indexer else "shared" for has_indexer in glm_5_2_indexers(78)],
    "first_k_dense_replace": 3,
    "intermediate_size": 12288,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
    **SIGMOID_ROUTING,
}


def matches(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") == _GLM["model_type"]


blueprint = hosted.blueprint
PRESETS = {"glm-5.2": Preset(_GLM, hosted.make_network, GGML["Q8_0"], (GGML["IQ2_XXS"],) * 3)}
