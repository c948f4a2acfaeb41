"""DeepSeek-V4, matched with a checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kimi.checkpoint import Checkpoint, Tensor, files
from mlx_kimi.configs.deepseek4 import INDEXED_RATIO, DeepseekV4Config
from mlx_kimi.errors import CheckpointError
from mlx_kimi.kernels import Kernels, reference_kernels
from mlx_kimi.kernels.cases import KernelUse
from mlx_kimi.loading.blueprint import Blueprint, refuse_kv_bits
from mlx_kimi.loading.presets import TWO_BIT_EXPERTS, Preset
from mlx_kimi.memplan.footprint import ActivationCosts
from mlx_kimi.model import sparse_attention
from mlx_kimi.model.deepseek4.model import DeepseekV4
from mlx_kimi.model.latent_cache import PAGE
from mlx_kimi.quants import GGML, Dense


class DeepseekV4Blueprint(Blueprint):
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, dtype: mx.Dtype, kv_bits: int | None) -> None:
        refuse_kv_bits(kv_bits)
        self.config, self._dtype = DeepseekV4Config.from_dict(checkpoint.config), dtype
        network = DeepseekV4(self.config, kernels, dtype)
        super().__init__(checkpoint, network, network, checkpoint.trunk, kernels)

    def read_small(self, name: str, tensor: Tensor) -> mx.array:
        array = super().read_small(name, tensor)
        if "tid2eid" in name and not np.isin(array, range(self.config.n_routed_experts)).all():
            raise CheckpointError(
                f"{tensor.extents[0].path}: {name} names an expert that is not there. {files.REDOWNLOAD}"
            )
        return array

    def kernel_use(self, trunk_bits: int | None) -> KernelUse:
        use = super().kernel_use(trunk_bits)
        trunk = list(dict.fromkeys([*use.trunk, Dense(self._dtype)]))  # the indexer's keys are multiplied as a matrix
        return replace(use, trunk=trunk, latents=(self.config.head_dim, self.config.head_dim))

    def _is_per_head(self, name: str) -> bool:
        return name.endswith(".attn_output_a.weight")

    def costs(self) -> ActivationCosts:
        c, size, blocks = self.config, self._dtype.size, self.network.blk
        heads, indexed = c.num_attention_heads * c.head_dim, c.compress_ratios.count(INDEXED_RATIO)
        compressed = sum(c.head_dim / ratio for ratio in c.compress_ratios if ratio)
        whole = max((1 / ratio for ratio in c.compress_ratios if ratio not in (0, INDEXED_RATIO)), default=0)
        per_token = (
            int(size * compressed + 4 * (sparse_attention.RUN + 2) * c.head_dim * whole) + 1
        )  # and what a run gathers
        mixture = (c.num_experts_per_tok + 3) * c.hidden_size + 3 * c.moe_intermediate_size + 4 * c.n_routed_experts
        return ActivationCosts(
            state=sum(getattr(own, "nbytes", 0) for block in blocks for own in block.make_caches(self._dtype).values()),
            per_token=per_token,
            per_token_at_8_bits=per_token,
            per_row=4
            * (
                4 * c.hc_mult * c.hidden_size
                + max(3 * heads + c.index_n_heads * c.index_head_dim + 24 * c.head_dim, mixture)
            ),
            per_score=0,
            per_block_row=0,
            workspace=4
            * sparse_attention.RUN
            * (2 * c.index_n_heads * PAGE + 3 * c.index_topk * c.head_dim + 8 * heads)
            + 16 * c.vocab_size,
            attention_flops=int(
                4 * c.num_attention_heads * sum(c.head_dim / r for r in c.compress_ratios if r > INDEXED_RATIO)
            )
            + 2 * indexed * c.index_n_heads * c.index_head_dim // INDEXED_RATIO,
            index_per_token=(indexed * size * c.index_head_dim + 12 * sparse_attention.RUN) // INDEXED_RATIO,
            per_draft_row=4 * len(blocks) * (5 * c.head_dim + 4 * c.index_head_dim),
        )

    @property
    def top_k(self) -> int:
        return self.config.num_experts_per_tok


def matches(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") == "deepseek4"


def _flash_network(config: dict[str, Any]) -> DeepseekV4:
    return DeepseekV4(DeepseekV4Config(), reference_kernels(), mx.float32)  # the config's defaults are V4 Flash's


blueprint = DeepseekV4Blueprint
_FLASH = {"model_type": "deepseek4", "max_position_embeddings": 2**20}
PRESETS = {"deepseek-v4": Preset(_FLASH, _flash_network, GGML["Q8_0"], TWO_BIT_EXPERTS)}
