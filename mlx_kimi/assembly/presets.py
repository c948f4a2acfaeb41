"""The two releases, as checkpoints that have shapes but no files."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kimi.assembly.parameters import parameters
from mlx_kimi.checkpoint import Bank, Checkpoint, ExpertForm, Extent, Record, Tensor
from mlx_kimi.config import KimiConfig
from mlx_kimi.kernels import plain_kernels
from mlx_kimi.model.kimi import Kimi
from mlx_kimi.quants import Dense, Encoding, Mxfp4

_NOWHERE = Path()


def _config(layers: int, heads: int, gates: dict[str, Any], **sizes: Any) -> dict[str, Any]:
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
# The config, the experts' encoding, and the count of the vision tower's and projector's weights.
PRESETS: dict[str, tuple[dict[str, Any], Encoding, int]] = {
    "kimi-k3": (_K3, Mxfp4(), 447_358_976),
    "kimi-linear": (_LINEAR, Dense(mx.bfloat16), 0),
}


@dataclass
class _AbsentBank(Bank):
    def record(self, expert: int) -> Record:
        return Record((Extent(_NOWHERE, 0, self.form.nbytes),), ())

    def extent(self) -> tuple[int, int]:
        return self.form.nbytes, 1

    def check(self, expert: int, data: list[np.ndarray], checksum: bool) -> None:
        """There is nothing to read."""


def preset(name: str) -> Checkpoint:
    def tensor(shape: tuple[int, ...]) -> Tensor:
        return Tensor(shape, Dense(mx.bfloat16), (Extent(_NOWHERE, 0, 2 * math.prod(shape)),))

    config, encoding, vision = PRESETS[name]
    model = KimiConfig.from_dict(config)
    trunk = {p.name: tensor(p.shape) for p in parameters(Kimi(model, plain_kernels(), mx.float32))}
    form = ExpertForm(model.expert_width, model.moe_intermediate_size, encoding, encoding)
    banks: dict[int, Bank] = {layer: _AbsentBank(layer, model.num_experts, form) for layer in model.moe_layers}
    return Checkpoint(
        _NOWHERE, config, trunk, {"vision_tower": tensor((vision // 1024, 1024))} if vision else {}, banks
    )
