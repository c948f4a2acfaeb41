"""One of mlx-lm's models, matched with a checkpoint."""

from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_kimi.checkpoint import Checkpoint, Tensor, trunk
from mlx_kimi.configs.common import CACHE_STEP, Keys, text_config
from mlx_kimi.errors import CheckpointError, Error, UnsupportedError
from mlx_kimi.experts import ExpertCache
from mlx_kimi.kernels import Kernels, attention
from mlx_kimi.kernels.cases import KernelUse
from mlx_kimi.loading.blueprint import Blueprint
from mlx_kimi.memplan.footprint import ActivationCosts
from mlx_kimi.model.hosted.model import Head, Hosted, PerHead
from mlx_kimi.model.layers import Linear
from mlx_kimi.quants import Dense
from mlx_kimi.utils.units import Progress

_TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts")


class HostedBlueprint(Blueprint):
    """mlx-lm's `sanitize` renames and rearranges tensors. Run on lazy placeholders, it shows which pass through
    untouched and can be streamed in; the few that it derives (DeepSeek's absorbed projections) are made at load.
    """

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, dtype: mx.Dtype) -> None:
        self._dtype, self._derived = dtype, dict[str, mx.array]()
        self._blanks = {name: mx.zeros(tensor.shape) for name, tensor in checkpoint.trunk.items()}
        model_type = checkpoint.config.get("model_type")
        if Keys(text_config(checkpoint.config)).count("num_hidden_layers", 1) > len(checkpoint.trunk):
            raise CheckpointError("The model's config has more layers than it has tensors. Restore its own config.")
        try:
            network = Hosted(checkpoint.config)
            self._trace(network)
            sanitized = _sanitize(network, self._blanks)
        except Error:
            raise
        except Exception as error:  # mlx-lm's code, on a config that nobody has checked
            raise UnsupportedError(
                f"mlx-lm cannot build a {model_type} model from {checkpoint.folder}: {type(error).__name__}: {error}"
            ) from error
        if not checkpoint.banks:
            raise UnsupportedError(
                f"{checkpoint.folder} has no routed experts that mlx_kimi can stream. Run it with mlx-lm."
            )
        if not any(path.endswith("lm_head") for path, _ in network.named_modules()):
            sanitized.pop("lm_head.weight", None)  # a copy of the tied embedding
        origins = {id(blank): name for name, blank in self._blanks.items()}
        stored = {name: origins[id(array)] for name, array in sanitized.items() if id(array) in origins}
        self._untouched = set(stored.values())
        network.adopt(set(stored), kernels, dtype)
        tensors = {
            name: checkpoint.trunk[stored[name]] if name in stored else Tensor(array.shape, Dense(mx.float32), ())
            for name, array in sanitized.items()
        }
        modules = network.inner.named_modules()
        self._per_head_names = {f"{path}.weight" for path, module in modules if isinstance(module, PerHead)}
        for name in self._per_head_names:
            tensors[name] = replace(tensors[name], shape=(tensors[name].rows, tensors[name].cols))
        super().__init__(checkpoint, network, network.inner, tensors, kernels)

    def _trace(self, network: Hosted) -> None:
        """Learns the caches' sizes, and whether attention scores are held whole, from a graph that is never run."""
        self._head_widths = KernelUse().head_widths
        masks, attend = [], getattr(network.architecture, "scaled_dot_product_attention", None)

        def record(*arguments: Any, **options: Any) -> mx.array:
            masks.append(options.get("mask", arguments[-1]))
            self._head_widths = arguments[0].shape[-1], arguments[2].shape[-1]
            return attend(*arguments, **options)  # type: ignore[misc]

        network.architecture.scaled_dot_product_attention = record  # type: ignore[attr-defined]
        cache: list[Any] = network.make_cache()  # mlx-lm's caches, which all know their size
        sizes = []
        for _ in range(2):
            network.inner(mx.zeros((1, CACHE_STEP), mx.int32), cache=cache)
            sizes.append(sum(layer.nbytes for layer in cache))
        self._state, self._floats_per_token = (
            max(0, 2 * sizes[0] - sizes[1]),
            (sizes[1] - sizes[0]) // (4 * CACHE_STEP),
        )
        self._mask_rank = max((getattr(mask, "ndim", 0) for mask in masks), default=4)

    @property
    def top_k(self) -> int:
        config = text_config(self.checkpoint.config)
        return next((config[key] for key in _TOP_K_KEYS if isinstance(config.get(key), int)), self._streamed[0].count)

    def kernel_use(self, trunk_bits: int | None) -> KernelUse:
        return replace(super().kernel_use(trunk_bits), head_widths=self._head_widths)

    def _is_per_head(self, name: str) -> bool:
        return name in self._per_head_names

    def costs(self) -> ActivationCosts:
        config, experts = text_config(self.checkpoint.config), self._streamed[0]
        heads = config.get("num_attention_heads", 64)
        widest = max(
            m.rows for m in self.network.modules() if isinstance(m, Linear) and not isinstance(m, Head | PerHead)
        )
        per_token = self._floats_per_token * self._dtype.size
        per_token += per_token // len(self.network.inner.layers)  # a layer's cache is copied as it grows
        if "kv_lora_rank" in config:  # and for a prompt, one layer's latents are expanded
            per_token += 4 * heads * (config["qk_nope_head_dim"] + config["v_head_dim"])
        return ActivationCosts(
            state=self._state,
            per_token=per_token,
            per_token_at_8_bits=per_token,
            per_row=4 * ((2 * self.top_k + 6) * experts.width + 3 * experts.inner + 4 * widest),
            per_score=0 if self._mask_rank == 0 else 2 if self._mask_rank == 2 else 12 * heads,
            per_block_row=0,
            workspace=12 * attention.BLOCK_SCORES * (self._mask_rank > 0) + 16 * self.vocab_size,
            attention_flops=2 * self._floats_per_token * heads // (config.get("num_key_value_heads") or heads),
        )

    def read_small(self, name: str, tensor: Tensor) -> mx.array:
        array = trunk.read_array(tensor) if tensor.extents else self._derived.pop(name)
        keep = getattr(self.network.inner, "cast_predicate", lambda _: True)
        return mx.contiguous(array.astype(self._dtype if keep(name) else mx.float32))

    def fill(self, trunk_bits: int | None, cache: ExpertCache, progress: Progress) -> nn.Module:
        needed = {name for name, tensor in self._tensors.items() if not tensor.extents}
        if needed:
            sources = {n: trunk.read_array(t) for n, t in self.checkpoint.trunk.items() if n not in self._untouched}
            sanitized = _sanitize(self.network, self._blanks | sources)
            self._derived = {name: sanitized[name] for name in needed}
            del sources, sanitized
        return super().fill(trunk_bits, cache, progress)


def _sanitize(network: Hosted, weights: dict[str, mx.array]) -> dict[str, mx.array]:
    return getattr(network.inner, "sanitize", dict)(dict(weights))
