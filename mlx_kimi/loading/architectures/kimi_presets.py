"""The configs of the published Kimi models."""

from typing import Any

import mlx.core as mx

from mlx_kimi.configs.kimi import KimiConfig
from mlx_kimi.kernels import reference_kernels
from mlx_kimi.loading.presets import BFLOAT16, Preset
from mlx_kimi.model.kimi.model import Kimi
from mlx_kimi.quants import Mxfp4


def _config(layers: int, heads: int, gates: dict[str, Any], **sizes: Any) -> dict[str, Any]:
    """Returns a config in which every fourth layer and the last have full attention, and the others have KDA."""
    full = [*range(4, layers, 4), layers]
    kda = {"full_attn_layers": full, "kda_layers": [i for i in range(1, layers) if i not in full]}
    return {
        "model_type": "kimi_linear",
        "vocab_size": 163840,
        "max_position_embeddings": 2**20,
        "num_hidden_layers": layers,
        "linear_attn_config": {**kda, "num_heads": heads, "head_dim": 128, **gates},
        "num_attention_heads": heads,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "mla_use_nope": True,
        "first_k_dense_replace": 1,
        **sizes,
    }


_K3 = _config(
    93,
    96,
    {"gate_lower_bound": -5.0, "use_full_rank_gate": True},
    hidden_size=7168,
    attn_res_block_size=12,
    hidden_act="situ",
    activation_situ_beta=4.0,
    activation_situ_linear_beta=25.0,
    q_lora_rank=1536,
    mla_use_output_gate=True,
    intermediate_size=33792,
    num_experts=896,
    num_experts_per_token=16,
    num_shared_experts=2,
    moe_intermediate_size=3072,
    routed_expert_hidden_size=3584,
    latent_moe_use_norm=True,
)
_LINEAR = _config(
    27,
    32,
    {},
    hidden_size=2304,
    hidden_act="silu",
    intermediate_size=9216,
    num_experts=256,
    num_experts_per_token=8,
    num_shared_experts=1,
    moe_intermediate_size=1024,
    routed_scaling_factor=2.446,
)
_K31 = _K3 | {"dsa_config": {"index_num_heads": 32, "index_head_dim": 128, "index_topk": 2048}}
_K3_VISION_WEIGHTS = 447_358_976


def _network(config: dict[str, Any]) -> Kimi:
    return Kimi(KimiConfig.from_dict(config), reference_kernels(), mx.float32)


PRESETS = {
    "kimi-k3": Preset(_K3, _network, BFLOAT16, (Mxfp4(),) * 3, _K3_VISION_WEIGHTS),
    "kimi-k3.1": Preset(_K31, _network, BFLOAT16, (Mxfp4(),) * 3, _K3_VISION_WEIGHTS),
    "kimi-linear": Preset(_LINEAR, _network, BFLOAT16, (BFLOAT16,) * 3),
}
