"""The settings of K3's vision tower and projector. The defaults are the release's."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from mlx_kimi.configs.common import Keys
from mlx_kimi.errors import UnsupportedError

MERGE = 2  # a token is a square of this many patches a side
_COMPUTED = {
    "activation_func": "gelu_pytorch_tanh",
    "attn_bias": False,
    "linear_bias": False,
    "patch_embed_proj_bias": False,
    "merge_kernel_size": [MERGE, MERGE],
    "merge_type": "sd2_tpool",
    "mlp_type": "mlp2",
    "mm_projector_type": "patchmergerv2",
    "norm_type": "rmsnorm",
    "pos_emb_interpolation_mode": "bilinear",
    "pos_emb_type": "divided_fixed",
    "projector_hidden_act": "gelu",
}


@dataclass(frozen=True)
class VisionConfig:
    patch_size: int = 14
    init_pos_emb_height: int = 64
    init_pos_emb_width: int = 64
    vt_hidden_size: int = 1024
    qkv_hidden_size: int = 1536
    vt_num_attention_heads: int = 12
    vt_num_hidden_layers: int = 27
    vt_intermediate_size: int = 4096
    text_hidden_size: int = 7168
    projector_ln_eps: float = 1e-5

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "VisionConfig":
        keys = Keys(Keys(config).get("vision_config", dict, {}))
        if asked := [
            f"{k} = {keys.values[k]!r}" for k, value in _COMPUTED.items() if keys.values.get(k, value) != value
        ]:
            raise UnsupportedError(f"The vision_config asks for {', '.join(asked)}, which mlx_kimi does not compute.")
        return cls(**{f.name: (keys.count if f.type is int else keys.number)(f.name, f.default) for f in fields(cls)})
