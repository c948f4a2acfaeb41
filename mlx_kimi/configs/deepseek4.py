"""The settings of DeepSeek-V4."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from mlx_kimi.configs.common import Keys
from mlx_kimi.errors import CheckpointError

INDEXED_RATIO = 4  # a layer that compresses by this has overlapping groups and an indexer


@dataclass(frozen=True)
class DeepseekV4Config:
    """The defaults are those of V4 Flash."""

    vocab_size: int = 129280
    hidden_size: int = 4096
    num_hidden_layers: int = 43
    rms_norm_eps: float = 1e-6
    hc_mult: int = 4
    hc_sinkhorn_iters: int = 20
    hc_eps: float = 1e-6
    # Attention
    num_attention_heads: int = 64
    head_dim: int = 512
    q_lora_rank: int = 1024
    o_groups: int = 8
    o_lora_rank: int = 1024
    sliding_window: int = 128
    compress_ratios: tuple[int, ...] = (0, 0, *(4, 128) * 20, 4)  # 0: the layer has only its window
    index_n_heads: int = 64
    index_head_dim: int = 128
    index_topk: int = 512
    qk_rope_head_dim: int = 64
    rope_theta: float = 10000.0
    compress_rope_theta: float = 160000.0
    yarn_factor: float = 16.0
    yarn_context: int = 65536
    yarn_beta_fast: float = 32.0
    yarn_beta_slow: float = 1.0
    # Feed-forward
    n_routed_experts: int = 256
    num_experts_per_tok: int = 6
    n_shared_experts: int = 1
    moe_intermediate_size: int = 2048
    routed_scaling_factor: float = 1.5
    num_hash_layers: int = 3
    swiglu_limits: tuple[float, ...] = (10.0,) * 43

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "DeepseekV4Config":
        keys, values = Keys(config), dict[str, Any]()
        for field in fields(cls):
            if field.type is int:
                values[field.name] = keys.count(field.name, field.default, least=field.name != "num_hash_layers")
            else:
                values[field.name] = (
                    keys.number(field.name, field.default)
                    if field.type is float
                    else tuple(keys.get(field.name, list, field.default))
                )
        c = cls(**values)
        rules = {
            "compress_ratios": len(c.compress_ratios) == c.num_hidden_layers
            and set(c.compress_ratios) <= set(range(4097)),
            "swiglu_limits": len(c.swiglu_limits) == c.num_hidden_layers
            and all(isinstance(x, int | float) and x >= 0 for x in c.swiglu_limits),
            "qk_rope_head_dim": c.qk_rope_head_dim % 2 == 0 and c.qk_rope_head_dim <= min(c.head_dim, c.index_head_dim),
            "rotary settings": min(c.rope_theta, c.compress_rope_theta) > 1
            and min(c.yarn_factor, c.yarn_beta_fast, c.yarn_beta_slow) > 0,
            "o_groups": c.num_attention_heads * c.head_dim % c.o_groups == 0,
            "num_experts_per_tok": c.num_experts_per_tok <= c.n_routed_experts,
        }
        if broken := [name for name, holds in rules.items() if not holds]:
            raise CheckpointError(f"The model's config has unusable {broken[0]}. Download the model again.")
        return c
