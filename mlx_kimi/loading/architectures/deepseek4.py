"""Builds DeepSeek-V4's network for a checkpoint, and works out the memory that running it takes."""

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
from mlx_kimi.memplan.footprint import FLOAT32_BYTES, ActivationCosts
from mlx_kimi.model import sparse_attention
from mlx_kimi.model.deepseek4 import rounding
from mlx_kimi.model.deepseek4.model import DeepseekV4
from mlx_kimi.model.latent_cache import PAGE
from mlx_kimi.quants import GGML, Dense


class DeepseekV4Blueprint(Blueprint):
    """A DeepSeek-V4 network that has no weights yet, paired with its checkpoint."""

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, dtype: mx.Dtype, kv_bits: int | None) -> None:
        refuse_kv_bits(kv_bits)
        self.config = DeepseekV4Config.from_dict(checkpoint.config)
        self._dtype = dtype
        network = DeepseekV4(self.config, kernels, dtype)
        if self.config.rounds_activations:
            kernels.network_arithmetic = rounding.ARITHMETIC
        super().__init__(checkpoint, network, network, checkpoint.trunk, kernels)

    def _is_drafting(self, layer: int) -> bool:
        return layer >= self.config.num_hidden_layers

    def read_array(self, name: str, tensor: Tensor) -> mx.array:
        array = super().read_array(name, tensor)
        # The first layers choose their experts from a table that maps a token id to expert ids.
        if "tid2eid" in name and not np.isin(array, range(self.config.n_routed_experts)).all():
            raise CheckpointError(
                f"{tensor.extents[0].path}: {name} names an expert that is not there. {files.REDOWNLOAD}"
            )
        return array

    def kernel_use(self, trunk_bits: int | None) -> KernelUse:
        use = super().kernel_use(trunk_bits)
        # The indexer's cached keys go through the same kernel as a weight matrix.
        trunk = list(dict.fromkeys([*use.trunk, Dense(self._dtype)]))
        return replace(use, trunk=trunk, latents=(self.config.head_dim, self.config.head_dim))

    def _is_per_head(self, name: str) -> bool:
        return name.endswith(".attn_output_a.weight")

    def costs(self) -> ActivationCosts:
        """A layer with a compression ratio r caches one vector for each r tokens. A ratio of 0 caches only a window."""
        config = self.config
        ratios = config.compress_ratios
        layers = self.network.blk
        indexed_layers = ratios.count(INDEXED_RATIO)
        query_width = config.num_attention_heads * config.head_dim
        index_query_width = config.index_n_heads * config.index_head_dim

        # The sliding windows and the compressors' recent inputs have a fixed size. Caches that grow have no `nbytes`.
        caches = [cache for layer in layers for cache in layer.make_caches(self._dtype).values()]
        state = sum(getattr(cache, "nbytes", 0) for cache in caches)

        # For each token of context: the compressed vectors, and what the queries that attend at a time gather of them
        # in a layer that has no indexer, and so attends to them all.
        cached_values = sum(config.head_dim / ratio for ratio in ratios if ratio)
        unindexed_share = max((1 / ratio for ratio in ratios if ratio not in (0, INDEXED_RATIO)), default=0)
        gathered_bytes = FLOAT32_BYTES * (sparse_attention.QUERY_CHUNK + 2) * config.head_dim * unindexed_share
        per_token = int(self._dtype.size * cached_values + gathered_bytes) + 1

        # For each compressed vector: the indexers' keys, and three copies of its score for each query that is choosing.
        index_keys = indexed_layers * self._dtype.size * config.index_head_dim
        index_scores = 3 * FLOAT32_BYTES * sparse_attention.QUERY_CHUNK

        # The floats that each token of a block holds: the residual streams, and the larger of two sublayers.
        residual_streams = 4 * config.hc_mult * config.hidden_size
        compressor = 24 * config.head_dim
        attention = 3 * query_width + index_query_width + compressor
        expert_outputs = (config.num_experts_per_tok + 3) * config.hidden_size
        expert_mlp = 3 * config.moe_intermediate_size  # the gate, the up projection and their product
        router_scores = 4 * config.n_routed_experts
        moe = expert_outputs + expert_mlp + router_scores

        # What exists for every token of a sweep: the streams with their mixing logits, the routed experts' input and
        # sum, and the shared experts' output.
        swept_values = (config.hc_mult + 3) * config.hidden_size + (2 + config.hc_mult) * config.hc_mult

        # The floats that each of the queries that attend at a time holds, however long the forward pass is.
        page_scores = 2 * config.index_n_heads * PAGE  # the indexer's scores for one page, before and after ReLU
        selected_vectors = 3 * config.index_topk * config.head_dim  # copies of the vectors that the query attends to
        per_query = page_scores + selected_vectors + 8 * query_width
        logits = 4 * FLOAT32_BYTES * config.vocab_size  # with the copies that sampling makes

        # The operations for each earlier token: attention to all the compressed vectors, or else the indexer's scoring.
        unindexed_values = sum(config.head_dim / ratio for ratio in ratios if ratio > INDEXED_RATIO)
        unindexed_flops = int(4 * config.num_attention_heads * unindexed_values)
        indexer_flops = 2 * indexed_layers * index_query_width // INDEXED_RATIO

        # To roll a draft token back, each layer keeps what the token added to its window and to its two compressors.
        window_inputs = 5 * config.head_dim + 4 * config.index_head_dim
        return ActivationCosts(
            state=state,
            per_token=per_token,
            per_token_at_8_bits=per_token,
            per_row=FLOAT32_BYTES * (residual_streams + max(attention, moe)),
            per_sweep_row=FLOAT32_BYTES * swept_values,
            per_score=0,
            per_block_row=0,
            workspace=FLOAT32_BYTES * sparse_attention.QUERY_CHUNK * per_query + logits,
            attention_flops=unindexed_flops + indexer_flops,
            chosen_flops=4 * indexed_layers * query_width // INDEXED_RATIO,
            max_chosen=config.index_topk * INDEXED_RATIO,
            index_per_token=(index_keys + index_scores) // INDEXED_RATIO,
            per_draft_row=FLOAT32_BYTES * len(layers) * window_inputs,
        )

    @property
    def top_k(self) -> int:
        return self.config.num_experts_per_tok


def matches(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") == "deepseek4"


def _network(config: dict[str, Any]) -> DeepseekV4:
    return DeepseekV4(DeepseekV4Config.from_dict(config), reference_kernels(), mx.float32)


blueprint = DeepseekV4Blueprint
_FLASH = {"model_type": "deepseek4", "max_position_embeddings": 2**20}  # The config's defaults are V4 Flash's.
_PRO = _FLASH | {
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "o_groups": 16,
    "compress_ratios": [128, *[128, 4] * 30],
    "index_topk": 1024,
    "n_routed_experts": 384,
    "moe_intermediate_size": 3072,
    "routed_scaling_factor": 2.5,
    "swiglu_limits": [10.0] * 61,
}
PRESETS = {
    "deepseek-v4": Preset(_FLASH, _network, GGML["Q8_0"], TWO_BIT_EXPERTS),
    "deepseek-v4-pro": Preset(_PRO, _network, GGML["Q8_0"], TWO_BIT_EXPERTS),
}
