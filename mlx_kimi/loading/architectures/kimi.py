"""Kimi K3 and Kimi-Linear, matched with a checkpoint."""

import math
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
from mlx_kimi.memplan.footprint import ActivationCosts
from mlx_kimi.model import sparse_attention
from mlx_kimi.model.kimi.kda import KDACache
from mlx_kimi.model.kimi.model import Kimi
from mlx_kimi.model.latent_cache import PAGE
from mlx_kimi.quants import Affine, Dense


class KimiBlueprint(Blueprint):
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, dtype: mx.Dtype, kv_bits: int | None) -> None:
        self.config, self._dtype = KimiConfig.from_dict(checkpoint.config), dtype
        self._latent_width = self.config.kv_lora_rank + self.config.qk_rope_head_dim
        self._latents: dict[int | None, Dense | Affine | None] = {
            None: Dense(dtype),
            32: Dense(mx.float32),
            16: Dense(mx.float16),
            8: Affine.with_largest_group(8, self._latent_width),
        }
        if self._latents[kv_bits] is None:
            raise UnsupportedError(
                f"kv_bits 8 needs latents in groups of 32, and this model's are {self._latent_width} wide."
            )
        if not self.config.moe_layers:
            raise UnsupportedError(f"{checkpoint.folder} has no routed experts: see its first_k_dense_replace.")
        network = Kimi(self.config, kernels, dtype, self._latents[kv_bits])
        tensors = {name: self._a_log(t) if name.endswith(".A_log") else t for name, t in checkpoint.trunk.items()}
        super().__init__(checkpoint, network, network, tensors, kernels)
        if unused := sorted(checkpoint.banks.keys() - self.banks.keys()):
            raise UnsupportedError(f"{checkpoint.folder} has experts in layer {unused[0]}, where its config has none.")

    def _a_log(self, tensor: Tensor) -> Tensor:
        """One number a head: K3 pads them with zeros, and Kimi-Linear stores them as [1, 1, heads, 1]."""
        heads = self.config.kda_heads
        if not isinstance(tensor.encoding, Dense) or math.prod(tensor.shape) < heads:
            return tensor
        return replace(
            tensor,
            shape=(heads,),
            extents=(tensor.extents[0]._replace(size=tensor.encoding.nbytes(1, heads)),),
        )

    def read_small(self, name: str, tensor: Tensor) -> mx.array:
        array = super().read_small(name, tensor)
        if name.endswith(("layernorm.weight", "model.norm.weight")) and not np.array(array).any():
            raise CheckpointError(f"{tensor.extents[0].path} is unfinished: {name} is all zeros. {files.REDOWNLOAD}")
        return array

    def kernel_use(self, trunk_bits: int | None) -> KernelUse:
        c, use = self.config, super().kernel_use(trunk_bits)
        use = replace(use, router=(c.num_experts, c.num_experts_per_token), residual_width=c.hidden_size)
        if c.kda_layers:
            use = replace(use, kda=(c.kda_heads, c.kda_head_dim, c.conv_kernel_size))
        if c.indexing:  # its keys are multiplied as a matrix
            use = replace(use, trunk=list(dict.fromkeys([*use.trunk, self.network.index_keys])))
        if use.per_head:
            use = replace(use, latents=(c.kv_lora_rank, self._latent_width), latent_cache=self.network.latents)
            use = replace(use, head_widths=(c.qk_nope_head_dim + c.qk_rope_head_dim, c.v_head_dim))
        return use

    def _is_per_head(self, name: str) -> bool:
        return name.endswith((".kv_b_proj.weight", ".k_b_proj.weight", ".v_b_proj.weight"))

    def costs(self) -> ActivationCosts:
        c = self.config
        width, heads, latent = c.hidden_size, c.num_attention_heads, self._latent_width
        saved = -(-c.num_hidden_layers // c.attn_res_block_size) if c.attn_res_block_size else 0
        inner, top_k, layer_state = c.moe_intermediate_size, c.num_experts_per_token, KDACache(c).nbytes
        # Floats that each row holds at the peak of each kind of sublayer, beside the residual stream.
        peaks = (
            6 * c.kda_heads * c.kda_head_dim,
            heads * (c.qk_nope_head_dim + c.qk_rope_head_dim + 4 * c.v_head_dim),
            3 * c.intermediate_size * (len(c.moe_layers) < c.num_hidden_layers),
            (top_k + 3) * c.expert_width + 3 * inner + 4 * c.num_experts,
            3 * inner * c.num_shared_experts,
            saved * width,  # a block starts
        )
        mla_layers = c.num_hidden_layers - len(c.kda_layers)
        index = c.indexing or Indexing(0, 0, 0)
        scores = 4 * sparse_attention.RUN * (2 * index.heads * PAGE + 3 * index.top * latent)
        return ActivationCosts(
            state=len(c.kda_layers) * layer_state,
            per_token=mla_layers * self.network.latents.nbytes(1, latent),
            per_token_at_8_bits=mla_layers * (self._latents[8] or self.network.latents).nbytes(1, latent),
            per_row=(4 if self._dtype == mx.float32 else 6) * ((saved + 4) * width + max(peaks)),
            per_score=0,
            per_block_row=4 * heads * 4 * latent,
            workspace=8 * PAGE * latent + layer_state + 16 * c.vocab_size + scores,
            attention_flops=2 * mla_layers * (index.heads * index.head_dim or heads * (latent + c.kv_lora_rank)),
            index_per_token=mla_layers * self.network.index_keys.nbytes(1, index.head_dim)
            + 12 * sparse_attention.RUN * bool(c.indexing),
            per_draft_row=4 * len(c.kda_layers) * c.kda_heads * (5 * c.kda_head_dim + 1),
            mla_shape=mla.Shape(heads, c.kv_lora_rank, c.qk_nope_head_dim, c.qk_rope_head_dim, c.v_head_dim),
        )

    @property
    def top_k(self) -> int:
        return self.config.num_experts_per_token


matches = is_kimi
blueprint = KimiBlueprint
PRESETS = kimi_presets.PRESETS
