"""Builds the network of Kimi K3 or Kimi-Linear for a checkpoint, and works out the memory that running it takes."""

import math
import warnings
from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlx_kimi.checkpoint import Checkpoint, Tensor, files
from mlx_kimi.configs.kimi import Indexing, KimiConfig, is_kimi
from mlx_kimi.errors import CheckpointError, UnsupportedError
from mlx_kimi.kernels import Kernels, mla
from mlx_kimi.kernels.cases import KernelUse
from mlx_kimi.loading.architectures import kimi_presets
from mlx_kimi.loading.blueprint import Blueprint
from mlx_kimi.memplan.footprint import FLOAT32_BYTES, ActivationCosts
from mlx_kimi.model import sparse_attention
from mlx_kimi.model.kimi.kda import KDACache
from mlx_kimi.model.kimi.model import Kimi
from mlx_kimi.model.latent_cache import PAGE
from mlx_kimi.quants import Affine, Dense
from mlx_kimi.utils.units import ceil_div


class KimiBlueprint(Blueprint):
    """A Kimi K3, K3.1 or Kimi-Linear network that has no weights yet, paired with its checkpoint."""

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, dtype: mx.Dtype, kv_bits: int | None) -> None:
        self.config = KimiConfig.from_dict(checkpoint.config)
        if unknown := self.config.unknown_keys:
            warnings.warn(
                f"The config of {checkpoint.origin} has keys that mlx_kimi does not know, and ignores: "
                f"{', '.join(map(repr, unknown)):.400}. If they change the model's arithmetic, its output is wrong.",
                stacklevel=1,
            )
        self._dtype = dtype
        self._latent_width = self.config.kv_lora_rank + self.config.qk_rope_head_dim
        # The encoding of MLA's KV cache for each value of `kv_bits`. It is None if this model cannot have that one.
        self._latent_encodings: dict[int | None, Dense | Affine | None] = {
            None: Dense(dtype),
            32: Dense(mx.float32),
            16: Dense(mx.float16),
            8: Affine.with_largest_group(8, self._latent_width),
        }
        if self._latent_encodings[kv_bits] is None:
            raise UnsupportedError(
                f"kv_bits 8 needs latents in groups of 32, and this model's are {self._latent_width} wide."
            )
        if not self.config.moe_layers:
            raise UnsupportedError(f"{checkpoint.folder} has no routed experts: see its first_k_dense_replace.")
        network = Kimi(self.config, kernels, dtype, self._latent_encodings[kv_bits])
        tensors = {
            name: self._trim_a_log(tensor) if name.endswith(".A_log") else tensor
            for name, tensor in checkpoint.trunk.items()
        }
        super().__init__(checkpoint, network, network, tensors, kernels)

    def _trim_a_log(self, tensor: Tensor) -> Tensor:
        """Returns KDA's `A_log` as a vector with one number for each head.

        K3 pads that vector with zeros, and Kimi-Linear stores it as [1, 1, heads, 1].
        """
        heads = self.config.kda_heads
        if not isinstance(tensor.encoding, Dense) or math.prod(tensor.shape) < heads:
            return tensor
        return replace(
            tensor,
            shape=(heads,),
            extents=(tensor.extents[0]._replace(size=tensor.encoding.nbytes(1, heads)),),
        )

    def read_array(self, name: str, tensor: Tensor) -> mx.array:
        array = super().read_array(name, tensor)
        if name.endswith(("layernorm.weight", "model.norm.weight")) and not np.array(array).any():
            raise CheckpointError(f"{tensor.extents[0].path} is unfinished: {name} is all zeros. {files.REDOWNLOAD}")
        return array

    def kernel_use(self, trunk_bits: int | None) -> KernelUse:
        config = self.config
        use = super().kernel_use(trunk_bits)
        use = replace(use, router=(config.num_experts, config.num_experts_per_token), residual_width=config.hidden_size)
        if config.kda_layers:
            use = replace(use, kda=(config.kda_heads, config.kda_head_dim, config.conv_kernel_size))
        if config.indexing:  # The indexer's cached keys go through the same kernel as a weight matrix.
            use = replace(use, trunk=list(dict.fromkeys([*use.trunk, self.network.index_keys])))
        if use.per_head:  # The model has MLA layers.
            use = replace(
                use,
                latents=(config.kv_lora_rank, self._latent_width),
                latent_cache=self.network.latents,
                head_widths=(config.qk_nope_head_dim + config.qk_rope_head_dim, config.v_head_dim),
            )
        return use

    def _is_per_head(self, name: str) -> bool:
        return name.endswith((".kv_b_proj.weight", ".k_b_proj.weight", ".v_b_proj.weight"))

    def costs(self) -> ActivationCosts:
        config = self.config
        heads = config.num_attention_heads
        latent_width = self._latent_width
        kda_layers = len(config.kda_layers)
        mla_layers = config.num_hidden_layers - kda_layers
        kda_state_bytes = KDACache(config).nbytes  # of one layer
        latents_at_8_bits = self._latent_encodings[8] or self.network.latents
        indexer = config.indexing or Indexing(heads=0, head_dim=0, top=0)

        # The temporaries that do not depend on the length of the forward pass.
        latent_pages = 2 * FLOAT32_BYTES * PAGE * latent_width  # A page of the KV cache is copied as it grows.
        logits = 4 * FLOAT32_BYTES * config.vocab_size  # with the copies that sampling makes
        page_scores = 2 * indexer.heads * PAGE  # the indexer's scores for one query and one page, before and after ReLU
        selected_latents = 3 * indexer.top * latent_width  # copies of the latents that one query attends to
        sparse_attention_bytes = FLOAT32_BYTES * sparse_attention.QUERY_CHUNK * (page_scores + selected_latents)

        index_per_token = mla_layers * self.network.index_keys.nbytes(1, indexer.head_dim)
        if config.indexing:  # Each query that is choosing its positions has up to three copies of a token's score.
            index_per_token += 3 * FLOAT32_BYTES * sparse_attention.QUERY_CHUNK

        # The multiply-adds in one layer for each earlier token. With an indexer, only its scoring visits every token.
        multiply_adds = indexer.heads * indexer.head_dim or heads * (latent_width + config.kv_lora_rank)
        # To roll a draft token back, each KDA head keeps its inputs: q, k, v, the decay and the gate, and one β.
        kda_inputs = config.kda_heads * (5 * config.kda_head_dim + 1)
        # With 16-bit activations, a value may be held both in 16 bits and in float32.
        bytes_per_value = FLOAT32_BYTES if self._dtype == mx.float32 else FLOAT32_BYTES + 2
        return ActivationCosts(
            state=kda_layers * kda_state_bytes,
            per_token=mla_layers * self.network.latents.nbytes(1, latent_width),
            per_token_at_8_bits=mla_layers * latents_at_8_bits.nbytes(1, latent_width),
            per_row=bytes_per_value * self._peak_values_per_token(),
            per_sweep_row=self._sweep_bytes_per_token(),
            per_score=0,
            per_block_row=4 * FLOAT32_BYTES * heads * latent_width,  # absorbed queries and outputs, with a copy of each
            workspace=latent_pages + kda_state_bytes + logits + sparse_attention_bytes,
            attention_flops=2 * mla_layers * multiply_adds,
            chosen_flops=2 * mla_layers * heads * (latent_width + config.kv_lora_rank),
            max_chosen=indexer.top,
            index_per_token=index_per_token,
            per_draft_row=FLOAT32_BYTES * kda_layers * kda_inputs,
            mla_shape=mla.Shape(
                heads, config.kv_lora_rank, config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
            ),
        )

    @property
    def _residual_blocks(self) -> int:
        """The hidden states that attention residuals keep for a token: one for each block of layers."""
        config = self.config
        return ceil_div(config.num_hidden_layers, config.attn_res_block_size) if config.attn_res_block_size else 0

    def _sweep_bytes_per_token(self) -> int:
        """Returns what exists for every token of a sweep while a layer's routed experts run."""
        config = self.config
        hidden_states = self._residual_blocks + 2  # with the running sum, and the shared experts' output
        activations = hidden_states * config.hidden_size + config.expert_width  # with the routed experts' input
        return self._dtype.size * activations + FLOAT32_BYTES * config.expert_width  # and the sum of their outputs

    def _peak_values_per_token(self) -> int:
        """Returns the most activation values that one token of a block holds at any moment."""
        config = self.config
        blocks = self._residual_blocks
        residuals = (blocks + 4) * config.hidden_size

        # Only one sublayer runs at a time, so the largest of these is what adds to the residuals.
        kda = 6 * config.kda_heads * config.kda_head_dim  # q, k, v, the decay, the gate and the output
        query_width = config.qk_nope_head_dim + config.qk_rope_head_dim
        attention = config.num_attention_heads * (query_width + 4 * config.v_head_dim)
        has_dense_layers = len(config.moe_layers) < config.num_hidden_layers
        dense_mlp = 3 * config.intermediate_size if has_dense_layers else 0
        expert_mlp = 3 * config.moe_intermediate_size  # the gate, the up projection and their product
        expert_outputs = (config.num_experts_per_token + 3) * config.expert_width
        router_scores = 4 * config.num_experts
        routed_experts = expert_outputs + expert_mlp + router_scores
        shared_experts = expert_mlp * config.num_shared_experts
        new_block = blocks * config.hidden_size  # The kept hidden states are copied when a block starts.
        return residuals + max(kda, attention, dense_mlp, routed_experts, shared_experts, new_block)

    @property
    def top_k(self) -> int:
        return self.config.num_experts_per_token


# What the registry of architectures looks for in this module.
matches = is_kimi
blueprint = KimiBlueprint
PRESETS = kimi_presets.PRESETS
