"""Fitting a checkpoint to a network: checking that they match, stating what that needs, and filling it."""

import mlx.core as mx

from mlx_kimi.checkpoint import Checkpoint
from mlx_kimi.configs.kimi import is_kimi
from mlx_kimi.errors import UnsupportedError
from mlx_kimi.kernels import Kernels
from mlx_kimi.loading.architectures.deepseek4 import DeepseekV4Blueprint
from mlx_kimi.loading.architectures.kimi import KimiBlueprint
from mlx_kimi.loading.blueprint import Blueprint

__all__ = ["Blueprint", "blueprint"]


def blueprint(checkpoint: Checkpoint, kernels: Kernels, dtype: mx.Dtype, kv_bits: int | None = None) -> Blueprint:
    with checkpoint.naming_its_config():
        return _of_its_kind(checkpoint, kernels, dtype, kv_bits)


def _of_its_kind(checkpoint: Checkpoint, kernels: Kernels, dtype: mx.Dtype, kv_bits: int | None) -> Blueprint:
    if is_kimi(checkpoint.config):
        return KimiBlueprint(checkpoint, kernels, dtype, kv_bits)
    if kv_bits is not None:
        raise UnsupportedError(
            "kv_bits is for the latent cache of Kimi models. For this one, dtype bfloat16 halves the cache."
        )
    if checkpoint.config.get("model_type") == "deepseek4":
        return DeepseekV4Blueprint(checkpoint, kernels, dtype)
    from mlx_kimi.loading.architectures.hosted import HostedBlueprint  # importing mlx-lm takes seconds

    return HostedBlueprint(checkpoint, kernels, dtype)
