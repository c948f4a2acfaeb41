"""The registry of architectures: which code runs a checkpoint, and which presets `plan` knows.

To add an architecture, write its equations under `model/`, and a module in `architectures/` that has:

    matches(config) -> bool                                    whether a checkpoint's config is of this architecture
    blueprint(checkpoint, kernels, dtype, kv_bits) -> Blueprint
    PRESETS: dict[str, Preset]                                 its published models, which may be none

Then add the module's name to `ARCHITECTURES`. For GGUF files, also put a reader in `checkpoint/gguf/architectures/`.
"""

import functools
from importlib import import_module
from types import ModuleType

import mlx.core as mx

from mlx_kimi.checkpoint import Checkpoint
from mlx_kimi.kernels import Kernels
from mlx_kimi.loading.blueprint import Blueprint
from mlx_kimi.loading.presets import Preset

# The first that matches is used.
ARCHITECTURES = (
    "kimi",
    "glm",
    "deepseek4",
    "hosted",  # matches every config, and runs mlx-lm's code for it
)


@functools.cache
def _modules() -> list[ModuleType]:
    return [import_module(f"mlx_kimi.loading.architectures.{name}") for name in ARCHITECTURES]


def blueprint(checkpoint: Checkpoint, kernels: Kernels, dtype: mx.Dtype, kv_bits: int | None = None) -> Blueprint:
    """Returns the checkpoint's network, without weights. It raises if the tensors do not match the config."""
    with checkpoint.naming_config_in_errors():
        architecture = next(module for module in _modules() if module.matches(checkpoint.config))
        return architecture.blueprint(checkpoint, kernels, dtype, kv_bits)


def presets() -> dict[str, Preset]:
    """Returns every architecture's presets, by name."""
    return {name: preset for module in _modules() for name, preset in module.PRESETS.items()}
