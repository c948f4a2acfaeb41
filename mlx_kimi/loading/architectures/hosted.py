"""Any other MoE that mlx-lm has code for. It runs as a hosted model: mlx-lm's network, with our experts and kernels."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx

from mlx_kimi.checkpoint import Checkpoint
from mlx_kimi.kernels import Kernels
from mlx_kimi.loading.blueprint import Blueprint, refuse_kv_bits
from mlx_kimi.loading.presets import Preset

PRESETS: dict[str, Preset] = {}


def matches(config: Mapping[str, Any]) -> bool:
    return True  # if mlx-lm does not know the model either, `blueprint` says so


def blueprint(checkpoint: Checkpoint, kernels: Kernels, dtype: mx.Dtype, kv_bits: int | None) -> Blueprint:
    refuse_kv_bits(kv_bits)
    from mlx_kimi.loading.architectures.hosted_blueprint import HostedBlueprint  # importing mlx-lm takes seconds

    return HostedBlueprint(checkpoint, kernels, dtype)
