"""mlx-lm's MoE architectures, with their experts, linear layers and attention replaced by mlx_kimi's."""

import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.mla import MultiLinear
from mlx_lm.models.switch_layers import SwitchGLU, SwitchMLP
from mlx_lm.utils import MODEL_ARCHITECTURE_REMAPPING, MODEL_REMAPPING

from mlx_kimi.configs.common import Activation
from mlx_kimi.errors import UnsupportedError
from mlx_kimi.experts import StreamedExperts
from mlx_kimi.kernels import Kernels
from mlx_kimi.model.batching import BatchedCache, consecutive_rows
from mlx_kimi.model.cache import LayerCache, RecurrentCache
from mlx_kimi.model.hosted import mla
from mlx_kimi.model.hosted.caches import as_append_only
from mlx_kimi.model.hosted.custom_experts import PROJECTIONS, CustomExperts
from mlx_kimi.model.hosted.expert_weights import reporting_weights
from mlx_kimi.model.hosted.feed_forwards import can_sweep, find_feed_forwards, run_in_blocks, weighted_sum
from mlx_kimi.model.hosted.layers import Head, ImageAwareEmbedding, PerHead, TiedEmbedding
from mlx_kimi.model.hosted.mixers import (
    CurrentPass,
    Part,
    PassCache,
    Sweep,
    can_split,
    find_mixers,
    parameter_names,
    split_by_part,
    submodules,
)
from mlx_kimi.model.hosted.projections import Projection, output_projection_name
from mlx_kimi.model.hosted.recurrent import opener_for
from mlx_kimi.model.hosted.routers import allow_lossy_routing
from mlx_kimi.model.hosted.shared_indexers import ReusingIndexer, record_choices
from mlx_kimi.model.layers import Linear
from mlx_kimi.model.network import Block, ImageEmbeddings, Network, OnProgress, part_of, take_rows


class Hosted(Network):
    """A `Network` that wraps one of mlx-lm's models, `inner`.

    The model starts as mlx-lm builds it, with lazy weights. Its modules must be replaced before it is called.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.architecture = _import_private_copy(config)
        self.inner = self.architecture.Model(self.architecture.ModelArgs.from_dict(config))
        self.inner.eval()
        kinds = set(map(type, self.inner.modules()))
        if SwitchGLU not in kinds:
            reason = "experts without a gate" if SwitchMLP in kinds else "no routed experts that are stacked"
            raise UnsupportedError(
                f"mlx-lm's {config['model_type']} has {reason}, so mlx_kimi has nothing to stream. Run it with mlx-lm."
            )
        self.current = CurrentPass()
        indexer_types = config.get("indexer_types") or ()
        if "shared" in indexer_types:
            for layer, indexer_type in zip(self.inner.layers, indexer_types, strict=True):
                if indexer_type == "shared":
                    layer.self_attn.indexer = ReusingIndexer(self.current)
        self.mixers = tuple(find_mixers(self.inner))
        examples = {type(mixer): mixer for mixer in reversed(self.mixers)}.items()
        names = {kind: output_projection_name(mixer, len(parameter_names(mixer)) - 1) for kind, mixer in examples}
        self.output_projections = tuple(mixer[name] for mixer in self.mixers if (name := names[type(mixer)]))
        self.mla_modules = tuple(filter(mla.is_supported, self.mixers))
        indexers = (attention.indexer for attention in self.mla_modules if "indexer" in attention)
        self.indexers = tuple(indexer for indexer in indexers if not isinstance(indexer, ReusingIndexer))
        originals = make_prompt_cache(self.inner)
        self.openers = tuple(map(opener_for, originals))
        are_append_only = [as_append_only(cache) is not None for cache in originals]
        are_known = [plain or opener for plain, opener in zip(are_append_only, self.openers, strict=True)]
        # Batches and recurrent states both need mixers that can run on a part of the pass.
        self.can_batch = all(are_known) and all(map(can_split, self.mixers))
        self.can_restore_cache = self.can_batch or all(are_append_only)
        self.architecture.aggregate_expert_outputs = weighted_sum  # type: ignore[attr-defined]
        self.feed_forwards = tuple(find_feed_forwards(self.inner))
        self.can_sweep = self.can_batch and can_sweep(self.inner, self.feed_forwards)

    def __call__(
        self, ids: mx.array, cache: list[Any], logit_rows: np.ndarray | None, images: ImageEmbeddings = ()
    ) -> mx.array:
        if self.can_batch:
            cache = self._pass_caches([cache], [slice(0, len(ids))])
        return self._call_inner(ids, cache, logit_rows, None, images)

    def sweep(self, blocks: Sequence[Block], progress: OnProgress) -> mx.array:
        """Calls mlx-lm's model once with all the rows. Its mixers and feed-forward modules divide them again."""
        rows = consecutive_rows([len(block.ids) for block in blocks])
        wanted = [
            span.start + (np.arange(len(block.ids)) if block.logit_rows is None else block.logit_rows)
            for block, span in zip(blocks, rows, strict=True)
        ]
        num_steps = len(self.mixers) + len(self.feed_forwards)
        steps = (part_of(progress, step, num_steps) for step in range(num_steps))
        ids = mx.concatenate([block.ids for block in blocks])
        cache = self._pass_caches([block.cache for block in blocks], rows)
        images = [
            (span.start + at, image) for block, span in zip(blocks, rows, strict=True) for at, image in block.images
        ]
        return self._call_inner(ids, cache, np.concatenate(wanted), Sweep(rows, steps), images)

    def _pass_caches(self, caches: Sequence[Sequence[Any]], rows: Sequence[slice]) -> list[PassCache]:
        """Returns a cache for each layer of mlx-lm's model, given each block's caches and rows."""
        return [
            PassCache(
                [part for cache, span in zip(caches, rows, strict=True) for part in _parts(cache[i], span)], opener
            )
            for i, opener in enumerate(self.openers)
        ]

    def _call_inner(
        self,
        ids: mx.array,
        cache: list[Any],
        logit_rows: np.ndarray | None,
        sweep: Sweep | None,
        images: ImageEmbeddings,
    ) -> mx.array:
        for head in self.heads:
            head.logit_rows = logit_rows
        self.current.sweep = sweep
        self.current.images = images
        try:
            logits = self.inner(ids[None], cache=cache)[0]
        finally:  # Neither may keep this pass's arrays alive.
            self.current.sweep = self.current.shared = None
            self.current.images = ()
            self.current.chosen.clear()
        return logits if self.heads else take_rows(logits, logit_rows)  # mlx-lm's own output layer computes every row.

    def make_cache(self) -> list[LayerCache]:
        caches: list[LayerCache] = []
        for original in make_prompt_cache(self.inner):
            if (append_only := as_append_only(original)) is not None:
                caches.append(append_only)
            else:
                caches.append(RecurrentCache() if self.can_restore_cache else original)
        return caches

    def decoder_layers(self) -> list[nn.Module]:
        return self.inner.layers

    def hidden_state(self, arguments: tuple[Any, ...], result: Any) -> mx.array:
        return (result[0] if isinstance(result, tuple) else result)[0]  # without the batch axis

    def reporting_weights(self) -> AbstractContextManager[None]:
        return reporting_weights(self.inner)

    def cached_lengths(self, cache: Sequence[LayerCache]) -> set[int]:
        return {layer.offset for layer in cache if hasattr(layer, "offset")}  # mlx-lm's recurrent caches have none.

    def replace_modules(self, stored: set[str], kernels: Kernels, dtype: mx.Dtype) -> None:
        """Replaces the model's attention function, routed experts, linear layers and embedding with mlx_kimi's.

        `stored` names the weights that the checkpoint holds exactly as the model expects them. A linear layer or an
        embedding whose weight is not among them stays mlx-lm's.
        """

        def attention(
            q: mx.array, k: mx.array, v: mx.array, cache: Any, scale: float, mask: Any, sinks: Any = None
        ) -> mx.array:
            return kernels.attention(q, k, v, scale, mask, sinks)

        self.architecture.scaled_dot_product_attention = attention  # type: ignore[attr-defined]
        originals = {path: module for path, module in self.inner.named_modules() if isinstance(module, SwitchGLU)}
        streamed = {path: _streamed_experts(path, module, stored, kernels) for path, module in originals.items()}
        self.can_route_lossily = sum(map(self._adapt_router, streamed.values())) == len(streamed)
        self._adapt_modules(kernels)
        modules = dict(self.inner.named_modules())
        is_tied = not any(path.endswith("lm_head") for path in modules)
        expert_counts = {module.gate_proj.num_experts for module in modules.values() if isinstance(module, SwitchGLU)}
        in_mixers = {id(module) for mixer in self.mixers for module in mixer.modules()}
        outputs = set(map(id, self.output_projections))
        current = self.current
        for path, module in modules.items():
            new: nn.Module
            if isinstance(module, SwitchGLU):
                new = streamed[path]
            elif f"{path}.weight" not in stored or type(module) not in (nn.Linear, nn.Embedding, MultiLinear):
                continue
            elif isinstance(module, MultiLinear):
                heads, rows, cols = module.weight.shape
                new = PerHead(cols, heads * rows, kernels)
                new.heads = heads
            elif isinstance(module, nn.Linear):
                rows, cols = module.weight.shape
                if path.endswith("lm_head"):
                    new = Head(cols, rows, kernels, min_bits=8)
                else:
                    is_router = rows in expert_counts
                    kind = Projection if id(module) in in_mixers else Linear
                    new = kind(cols, rows, kernels, min_bits=8 if is_router else 4)
                if isinstance(new, Projection):
                    new.shared = lambda: current.shared
                    new.is_output = id(module) in outputs
                if "bias" in module:
                    new.bias = module.bias
            elif is_tied:
                new = TiedEmbedding(module.weight.shape[1], len(module.weight), kernels, min_bits=8)
                new.dtype = dtype
            else:
                new = ImageAwareEmbedding(len(module.weight), module.weight.shape[1], dtype)
                new.current = current
            self.replace(path, new)
        self.output_projections = ()  # mlx-lm's, which are now replaced
        self.heads = tuple(module for module in self.inner.modules() if isinstance(module, Head))
        if not self.heads:  # mlx-lm's own output layer would compute logits for every row of a sweep.
            self.can_sweep = False

    def _adapt_router(self, experts: StreamedExperts) -> bool:
        """Makes a layer's router follow lossy passes. Returns whether that router was found."""
        layer = self.inner.layers[experts.layer]
        others = (child for child in submodules(layer) if not any(child is mixer for mixer in self.mixers))
        return any(allow_lossy_routing(module, experts) for child in others for module in child.modules())

    def _adapt_modules(self, kernels: Kernels) -> None:
        """Changes how the mixers and feed-forward modules compute. Each change wraps the ones before it."""
        for attention in self.mla_modules:
            mla.use_mla_kernel(attention, kernels)
            kernels.network_arithmetic = mla.ARITHMETIC
        for indexer in self.indexers:
            mla.use_indexer_kernels(indexer, kernels)
            record_choices(indexer, self.current)
        if self.can_batch:
            for mixer in self.mixers:
                split_by_part(mixer, self.current)
        if self.can_sweep:
            for module in self.feed_forwards:
                run_in_blocks(module, self.current)

    def replace(self, path: str, module: nn.Module) -> None:
        """Puts `module` at a dotted path in the wrapped model, such as "model.layers.0.mlp.gate"."""
        *parents, name = (int(key) if key.isdigit() else key for key in path.split("."))
        parent = self.inner
        for key in parents:
            parent = parent[key]
        parent[name] = module


def _parts(cache: Any, block: slice) -> list[Part]:
    """Returns a part for each sequence of a block, given the block's cache for one layer and its rows in the pass."""
    if isinstance(cache, BatchedCache):
        return list(map(Part, consecutive_rows(cache.counts, block.start), cache.caches))
    return [Part(block, cache)]


def _import_private_copy(config: Mapping[str, Any]) -> ModuleType:
    """Returns a fresh copy of mlx-lm's module for a model, so that patching it affects no other user of mlx-lm."""
    model_type = config.get("model_type")
    by_class = (MODEL_ARCHITECTURE_REMAPPING.get((model_type, name)) for name in config.get("architectures") or ())
    name = f"mlx_lm.models.{next(filter(None, by_class), MODEL_REMAPPING.get(str(model_type), model_type))}"
    spec = importlib.util.find_spec(name) if str(model_type).isidentifier() else None
    if spec is None or spec.loader is None:
        raise UnsupportedError(
            f"The model's model_type is {model_type!r}, which neither mlx_kimi nor the installed mlx-lm knows."
        )
    importlib.import_module(name)  # The module's dataclasses look it up by name, so it must be in `sys.modules` too.
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _streamed_experts(path: str, module: SwitchGLU, stored: set[str], kernels: Kernels) -> StreamedExperts:
    """Returns the replacement for one layer's routed experts."""
    layer = int(next(key for key in path.split(".") if key.isdigit()))
    scaled = {name for name in PROJECTIONS if f"{path}.{name}.global_scale" in stored}
    if scaled or "bias" in module.gate_proj or type(module.activation).__name__ not in ("SwiGLU", "PreciseSwiGLU"):
        return CustomExperts(layer, module, scaled, kernels)
    count, inner, width = module.gate_proj.weight.shape
    return StreamedExperts(layer, count, width, inner, Activation(), kernels)
