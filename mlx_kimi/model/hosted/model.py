"""mlx-lm's MoE architectures, with their experts, linear layers and attention replaced by ours."""

import importlib
import importlib.util
import inspect
import re
from collections.abc import Mapping, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.mla import MultiLinear
from mlx_lm.models.switch_layers import SwiGLU, SwitchGLU
from mlx_lm.utils import MODEL_REMAPPING

from mlx_kimi.configs.common import Activation
from mlx_kimi.errors import UnsupportedError
from mlx_kimi.experts import StreamedExperts
from mlx_kimi.kernels import Kernels
from mlx_kimi.model.batching import BatchedCache
from mlx_kimi.model.cache import LayerCache
from mlx_kimi.model.hosted import shared_indexers
from mlx_kimi.model.hosted.caches import as_layer_cache
from mlx_kimi.model.layers import Embedding, Linear
from mlx_kimi.model.network import Network
from mlx_kimi.utils.memory import from_numpy


class Head(Linear):
    """The output layer, which needs only the rows that are wanted. A tied one is the embedding too."""

    logit_rows: np.ndarray | None = None

    def as_linear(self, x: mx.array) -> mx.array:
        return super().__call__(x if self.logit_rows is None else x[:, from_numpy(self.logit_rows)])

    __call__ = as_linear


class TiedEmbedding(Head):
    dtype: mx.Dtype

    def __call__(self, ids: mx.array) -> mx.array:
        return self.matrix.take(ids.flatten()).decode().reshape(*ids.shape, -1).astype(self.dtype)


class PerHead(Linear):
    """mlx-lm's `MultiLinear`, a matrix for each head, in any encoding."""

    heads: int

    def __call__(self, x: mx.array, transpose: bool = True) -> mx.array:
        if x.shape[1] == self.heads:
            rows = range(self.rows // self.heads)
            return self.kernels.per_head(x[0].swapaxes(0, 1), self.matrix, rows, not transpose).swapaxes(0, 1)[None]
        weights = self.kernels.unpack(self.matrix).reshape(self.heads, -1, self.cols).astype(x.dtype)
        return x @ (weights.swapaxes(1, 2) if transpose else weights)  # every head has the same input


def _is_usual(attention: nn.Module | None) -> bool:
    return attention is not None and list(inspect.signature(attention.__call__).parameters) == ["x", "mask", "cache"]


def _take_stacked(attention: nn.Module, turn: SimpleNamespace) -> None:
    """Has it attend for one sequence after another, where a pass has several."""

    class InTurn(type(attention)):  # type: ignore[misc]
        def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
            if not isinstance(cache, BatchedCache):
                turn.sequence = 0
                return super().__call__(x, mask, cache)
            outs = []
            for i, (rows, own) in enumerate(zip(cache.rows, cache.caches, strict=True)):
                turn.sequence = i
                outs.append(super().__call__(x[:, rows], mask[i], own))
            return mx.concatenate(outs, axis=1)

    object.__setattr__(attention, "__class__", InTurn)


class Hosted(Network):
    """Starts as mlx-lm's own model, with lazy weights. `adopt` then replaces its parts."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.architecture = _private_copy(config.get("model_type"))
        self.inner = self.architecture.Model(self.architecture.ModelArgs.from_dict(config))
        turn = SimpleNamespace(sequence=0)
        if "shared" in (kinds := config.get("indexer_types") or ()):
            shared_indexers.share(self.inner.layers, kinds, turn)
        attentions = [layer.get("self_attn") for layer in self.inner.layers]
        self.can_restore_cache = all(as_layer_cache(cache) is not None for cache in make_prompt_cache(self.inner))
        self.can_batch = self.can_restore_cache and all(map(_is_usual, attentions))
        for attention in attentions if self.can_batch else ():
            _take_stacked(attention, turn)
        self.inner.eval()

    def __call__(self, ids: mx.array, cache: list[Any], logit_rows: np.ndarray | None) -> mx.array:
        for head in self.heads:
            head.logit_rows = logit_rows
        logits = self.inner(ids[None], cache=cache)[0]
        return logits if logit_rows is None or self.heads else logits[from_numpy(logit_rows)]

    def make_cache(self) -> list[LayerCache]:
        caches = make_prompt_cache(self.inner)
        return [cache if (ours := as_layer_cache(cache)) is None else ours for cache in caches]

    def cached_lengths(self, cache: Sequence[LayerCache]) -> set[int]:
        return {layer.offset for layer in cache if hasattr(layer, "offset")}  # mlx-lm's recurrent caches do not count

    def adopt(self, stored: set[str], kernels: Kernels, dtype: mx.Dtype) -> None:
        """`stored` names the weights that the checkpoint holds just as the model wants them."""

        def attention(
            q: mx.array, k: mx.array, v: mx.array, cache: Any, scale: float, mask: Any, sinks: Any = None
        ) -> mx.array:
            return kernels.attention(q, k, v, scale, mask, sinks)

        self.architecture.scaled_dot_product_attention = attention  # type: ignore[attr-defined]
        modules = dict(self.inner.named_modules())
        tied = not any(path.endswith("lm_head") for path in modules)
        routed = {module.gate_proj.num_experts for module in modules.values() if isinstance(module, SwitchGLU)}
        for path, module in modules.items():
            new: nn.Module
            if isinstance(module, SwitchGLU):
                new = _streamed(path, module, kernels)
            elif f"{path}.weight" not in stored or type(module) not in (nn.Linear, nn.Embedding, MultiLinear):
                continue
            elif isinstance(module, MultiLinear):
                heads, rows, cols = module.weight.shape
                new = PerHead(cols, heads * rows, kernels)
                new.heads = heads
            elif isinstance(module, nn.Linear):
                rows, cols = module.weight.shape
                kind = Head if path.endswith("lm_head") else Linear
                new = kind(cols, rows, kernels, min_bits=8 if kind is Head or rows in routed else 4)
                if "bias" in module:
                    new.bias = module.bias
            elif tied:
                new = TiedEmbedding(module.weight.shape[1], len(module.weight), kernels, min_bits=8)
                new.dtype = dtype
            else:
                new = Embedding(len(module.weight), module.weight.shape[1], dtype)
            self.replace(path, new)
        self.heads = tuple(module for module in self.inner.modules() if isinstance(module, Head))

    def replace(self, path: str, module: nn.Module) -> None:
        *parents, name = (int(key) if key.isdigit() else key for key in path.split("."))
        parent = self.inner
        for key in parents:
            parent = parent[key]
        parent[name] = module


def _private_copy(model_type: object) -> ModuleType:
    """The architecture's module, run afresh so that changing its attention affects no other user of mlx-lm."""
    name = f"mlx_lm.models.{MODEL_REMAPPING.get(str(model_type), model_type)}"
    spec = importlib.util.find_spec(name) if str(model_type).isidentifier() else None
    if spec is None or spec.loader is None:
        raise UnsupportedError(
            f"The model's model_type is {model_type!r}, which neither mlx_kimi nor the installed mlx-lm knows."
        )
    importlib.import_module(name)  # dataclasses look their module up by name
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _streamed(path: str, module: SwitchGLU, kernels: Kernels) -> StreamedExperts:
    layer = re.search(r"layers\.(\d+)\.", path)
    if (
        not layer
        or type(module) is not SwitchGLU
        or type(module.activation) is not SwiGLU
        or "bias" in module.gate_proj
    ):
        raise UnsupportedError(
            f"The experts at {path} are not plain SwiGLU without biases, so mlx_kimi cannot stream them."
        )
    count, inner, width = module.gate_proj.weight.shape
    return StreamedExperts(int(layer[1]), count, width, inner, Activation(), kernels)
