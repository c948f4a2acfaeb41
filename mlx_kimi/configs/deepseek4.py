"""DeepSeek-V4's hyperparameters."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from mlx_kimi.configs.common import Keys
from mlx_kimi.errors import CheckpointError

INDEXED_RATIO = 4  # A layer with this KV compression ratio has overlapping groups and an indexer.
FP8_BLOCK, FP4_BLOCK = 64, 32  # the channels that share a scale when activations are rounded


@dataclass(frozen=True)
class DeepseekV4Config:
    """The hyperparameters of a DeepSeek-V4 model. The defaults are those of V4 Flash."""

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
    compress_ratios: tuple[int, ...] = (0, 0, *(4, 128) * 20, 4)  # per layer; 0 means sliding window only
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

    @property
    def rounds_activations(self) -> bool:
        """Whether the official graph's rounding is defined for these sizes, as it is for every published model's."""
        unrotated = self.head_dim - self.qk_rope_head_dim
        has_hadamard = self.index_head_dim.bit_count() == 1 and self.index_head_dim >= FP4_BLOCK
        return unrotated > 0 and unrotated % FP8_BLOCK == 0 and has_hadamard

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "DeepseekV4Config":
        """Reads and validates a config. Absent keys take their defaults."""
        keys = Keys(config)
        values: dict[str, Any] = {}
        for field in fields(cls):
            if field.type is int:
                minimum = 0 if field.name == "num_hash_layers" else 1
                values[field.name] = keys.count(field.name, field.default, minimum=minimum)
            elif field.type is float:
                values[field.name] = keys.number(field.name, field.default)
            else:
                values[field.name] = tuple(keys.get(field.name, list, field.default))
        result = cls(**values)
        result._validate()
        return result

    def _validate(self) -> None:
        layers = self.num_hidden_layers
        ratios = self.compress_ratios
        limits = self.swiglu_limits
        rope_dim = self.qk_rope_head_dim
        is_valid = {
            "compress_ratios": len(ratios) == layers and set(ratios) <= set(range(4097)),
            "swiglu_limits": len(limits) == layers and all(isinstance(x, int | float) and x >= 0 for x in limits),
            "qk_rope_head_dim": rope_dim % 2 == 0 and rope_dim <= min(self.head_dim, self.index_head_dim),
            "rotary settings": (
                min(self.rope_theta, self.compress_rope_theta) > 1
                and min(self.yarn_factor, self.yarn_beta_fast, self.yarn_beta_slow) > 0
            ),
            "o_groups": self.num_attention_heads * self.head_dim % self.o_groups == 0,
            "num_experts_per_tok": self.num_experts_per_tok <= self.n_routed_experts,
        }
        if invalid := [name for name, valid in is_valid.items() if not valid]:
            raise CheckpointError(f"The model's config has unusable {invalid[0]}. Choose another build.")
