"""Reads Kimi K2.x and DeepSeek-V3 GGUFs (`deepseek2`) into the config and tensor names of mlx-lm's `deepseek_v3`."""

from typing import Any

from mlx_kimi.checkpoint.gguf import common, deepseek_family
from mlx_kimi.checkpoint.gguf.common import Keys
from mlx_kimi.checkpoint.ranges import Bank, Tensor
from mlx_kimi.errors import UnsupportedError

GGUF_NAMES = ("deepseek2",)


def read(keys: Keys, tensors: dict[str, Tensor], banks: dict[int, Bank]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the model's config and its non-expert tensors."""
    keys.require("expert_gating_func", 2)  # 2 means that router scores are a sigmoid.
    if f"blk.{min(banks)}.exp_probs_b.bias" not in tensors:
        raise UnsupportedError(
            f"{banks[min(banks)].files()[0]} has DeepSeek-V2's softmax router. Of deepseek2 GGUFs, mlx_kimi runs those "
            "of DeepSeek-V3 and Kimi K2. Use an MLX build of this model."
        )
    config, trunk = deepseek_family.read(keys, tensors, banks, common.count_layers(keys, tensors, banks))
    rope = deepseek_family.rope(keys)
    return config | {
        "model_type": "deepseek_v3",
        "rope_theta": rope["rope_theta"],
        "rope_scaling": rope if rope["rope_type"] == "yarn" else None,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
    }, trunk
