"""`ModelRunner`: runs forward passes of a loaded network, within the plan."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_kimi.engine.blocks import BatchEntry, even_ends, make_blocks
from mlx_kimi.engine.governor import MemoryGovernor
from mlx_kimi.errors import CheckpointError, ContextError, InputError, UnsupportedError
from mlx_kimi.experts import ExpertCache
from mlx_kimi.experts.cache import Observer
from mlx_kimi.experts.lossy import Chooser, RouterScores, choose
from mlx_kimi.experts.prefetch import MAX_PREFETCH_TOKENS
from mlx_kimi.kernels import Kernels, native
from mlx_kimi.kernels.gpu_products import MATMUL
from mlx_kimi.model.cache import LayerCache
from mlx_kimi.model.network import Network, OnProgress
from mlx_kimi.model.vision.encoder import Vision
from mlx_kimi.text.images import PromptImage
from mlx_kimi.utils import macos, memory
from mlx_kimi.utils.forks import require_unforked
from mlx_kimi.utils.routing_options import Routing

Routes = dict[int, np.ndarray]  # the experts that each layer chose, by the layer's index


class Weights(NamedTuple):
    """A loaded network, and the two things that the runner may need from its files after the load."""

    network: Network
    load_vision: Callable[[], Vision]
    # Given a pass's tokens and routes, raises an error that names the file of any weight that is not finite.
    require_finite: Callable[[list[int], Routes], None]


class ModelRunner:
    """Owns the network and its expert cache. `lock` lets one thread at a time use them."""

    def __init__(
        self,
        name: str,
        weights: Weights,
        experts: ExpertCache,
        kernels: Kernels,
        governor: MemoryGovernor,
        lock: threading.RLock,
    ) -> None:
        self._name = name
        self._weights: Weights | None = weights
        self._experts = experts
        self._kernels = kernels
        self._governor = governor
        self.lock = lock
        self.vision: Vision | None = None  # the first image loads it
        self.can_restore_cache = weights.network.can_restore_cache
        self.can_batch = weights.network.can_batch
        self._needs_settling = True  # whether a prompt has run since the last pass that preferred cached experts

    @property
    def is_open(self) -> bool:
        return self._weights is not None

    def require_open(self) -> Weights:
        require_unforked()
        if self._weights is None:
            raise InputError("The model is closed. Load it again.")
        return self._weights

    def make_cache(self) -> list[LayerCache]:
        cache = self.require_open().network.make_cache()
        if self.can_restore_cache:  # MLX cannot evaluate a lazy array from another thread, which may use this cache
            mx.eval([layer.state for layer in cache if layer.is_recurrent])
        return cache

    def check_tokens(self, ids: np.ndarray, cache: Sequence[LayerCache] = ()) -> None:
        """Raises unless `ids` are valid tokens that fit in the context, after those that `cache` has."""
        network, plan = self.require_open().network, self._governor.plan
        vocab_size = plan.footprint.vocab_size
        if len(ids) == 0:
            raise InputError("The prompt is empty. Give at least one token.")
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= vocab_size:
            raise InputError(f"Token ids must be whole numbers from 0 to {vocab_size - 1}.")
        cached_lengths = network.cached_lengths(cache)
        if len(cached_lengths) > 1:
            raise InputError("This cache was left half-updated by an interrupt or an error. Make a new one.")
        needed = max(cached_lengths, default=0) + len(ids)
        if needed > plan.context:
            raise ContextError.for_prompt(f"needs {needed:,} tokens", needed, plan.context)

    def routing_for(self, asked: Routing) -> Routing:
        """Returns a request's routing, which defaults to the load's. Raises if this model cannot follow it."""
        plan = self._governor.plan
        routing = asked.resolved(plan.footprint.top_k, plan.options)
        plan.footprint.require_routing(routing)
        if routing.is_lossy and not self.require_open().network.can_route_lossily:
            raise UnsupportedError(f"This model's router does not rank its experts, as {routing.as_flags()} needs.")
        return routing

    def pass_ends(self, num_tokens: int) -> list[int]:
        """Splits tokens into as few equal forward passes as the plan allows, since each reads the experts again."""
        return even_ends(num_tokens, self._governor.plan.pass_rows)

    def run_pass(
        self,
        batch: Sequence[BatchEntry],
        progress: OnProgress = lambda _: None,
        num_scored: int = 0,
        chooser: Chooser | None = None,
    ) -> list[mx.array]:
        """Runs one forward pass. Returns each entry's logits, [num_logits, vocabulary].

        `progress` is called now and then with the share of the pass that is done. It may raise to end the pass.
        `num_scored` is the number of prompt rows whose logits the plan must make room for. The entries must all have
        the same routing, unless `chooser` is given to choose the experts in its place.
        """
        ids = [token for entry in batch for token in entry.ids]
        routes: Routes = {}

        def remember(layer: int, chosen: np.ndarray) -> None:
            routes[layer] = chosen if len(chosen) == 1 else np.flatnonzero(np.bincount(chosen.ravel()))

        with self.lock:
            network = self.require_open().network
            self._governor.relieve_paging()
            self._governor.fit_expert_cache(len(ids), num_scored)
            with self.observing(remember), self._device_settings(len(ids)), self._routing_pass(batch[0], chooser):
                if all(len(entry.ids) <= MAX_PREFETCH_TOKENS for entry in batch):  # decoding, perhaps with drafts
                    self._experts.warm()
                logits = self._call_network(network, batch, progress)
                ends = list(accumulate(entry.num_logits for entry in batch))
                by_entry = list(mx.split(logits, ends[:-1])) if len(batch) > 1 else [logits]
                mx.eval(by_entry, [layer.state for entry in batch for layer in entry.cache])
            if len(ids) > len(logits):  # a prompt's temporaries are large, and decoding has no use for their buffers
                memory.trim()
            self._check_logits(native.floats(logits), ids, routes)
        return by_entry

    def embed_image(self, image: PromptImage) -> mx.array:
        """Returns an image's embeddings, [its tokens, hidden size]."""
        with self.lock:
            weights = self.require_open()
            self._governor.reserve_for_image(image.tokens)
            if self.vision is None:
                self.vision = weights.load_vision()
            with self._governor.lending(image.decoding_bytes, image.description):
                patches = image.patches()
            with self._device_settings(image.tokens):
                embeddings = self.vision(patches, image.grid)
            del patches
            memory.trim()
            return embeddings

    @contextmanager
    def observing(self, observer: Observer) -> Iterator[None]:
        """Within this block, `observer` is called with each MoE layer's index and its chosen experts."""
        self._experts.observers.append(observer)
        try:
            yield
        finally:
            self._experts.observers.remove(observer)

    def close(self) -> None:
        """Frees the weights and the expert cache, and stops the threads."""
        self._experts.close()
        parts = [self._weights.network if self._weights else None, self.vision]
        self._weights = self.vision = None
        for part in filter(None, parts):
            for module in part.modules():
                module.clear()  # a traceback may still refer to the module, and must not keep its weights
        native.stop_workers()

    @contextmanager
    def _routing_pass(self, entry: BatchEntry, chooser: Chooser | None) -> Iterator[None]:
        """The expert cache's `one_pass`, with an entry's routing. A prompt never prefers cached experts."""
        cache = self._experts
        routing = entry.routing if entry.is_decoding else replace(entry.routing, prefer_cached=None)
        prefers_cached = bool(routing.prefer_cached)

        def choose_from_cache(layer: int, router: RouterScores) -> np.ndarray:
            return choose(router, routing, cache.policy.is_cached(layer))

        with cache.one_pass(chooser or (choose_from_cache if routing.is_lossy else None), prefers_cached):
            if prefers_cached and self._needs_settling:
                cache.settle()
            if entry.routing.prefer_cached:
                self._needs_settling = not entry.is_decoding
            yield

    def _call_network(self, network: Network, batch: Sequence[BatchEntry], progress: OnProgress) -> mx.array:
        """Returns the logits that the batch asks for. A pass of more than one block is a sweep."""
        blocks = make_blocks(batch, self._governor.plan.block_rows)
        progress(0)

        def after_block(share_done: float) -> None:
            # A lazy cache would keep its block's temporaries alive.
            mx.eval([layer.state for entry in batch for layer in entry.cache])
            progress(share_done)

        def after_router(*_: object) -> None:
            if self._kernels.backend != "metal":  # malloc would keep the gaps between a growing cache's arrays
                memory.trim()

        if len(blocks) > 1:
            with self.observing(after_router):
                return network.sweep(blocks, after_block)
        ids, cache, logit_rows, images = blocks[0]
        num_layers = max(self._experts.store.banks) + 1
        with self.observing(lambda layer, _: progress((layer + 0.5) / num_layers)):  # a router is halfway in its layer
            return network(ids, cache, logit_rows, **({"images": images} if images else {}))

    @contextmanager
    def _device_settings(self, num_tokens: int) -> Iterator[None]:
        """Sets the precision for computing so many tokens, and turns GPU failures into clear errors.

        A long pass on a GPU never waits for its temporaries to be freed, so MLX is told how much they may take.
        """
        with macos.explaining_gpu_errors(), self._kernels.precision(), ExitStack() as stack:
            if self._kernels.backend == "metal" and num_tokens > MATMUL.vectors:
                plan = self._governor.plan
                room = plan.activation_bytes + plan.sweep_bytes(num_tokens) + plan.sequence_bytes(num_tokens)
                stack.enter_context(memory.room_for_temporaries(room, plan.buffer_cache_bytes))
            yield

    def _check_logits(self, logits: np.ndarray, ids: list[int], routes: Routes) -> None:
        """Raises if the logits are NaN or constant. Where it can, the error names the damaged weight."""
        with np.errstate(invalid="ignore"):
            high, low = logits.max(), logits.min()
        if not math.isfinite(high) or high == low:
            with self._experts.one_pass():
                self.require_open().require_finite(ids, routes)
            raise CheckpointError(
                f"The logits of {self._name} are {'all alike' if high == low else 'not finite (NaN)'}: its weights are "
                "damaged, or float16 overflowed. `mlx_kimi verify` names a damaged file; mend it and load again."
            )
