"""One layer's routed experts, as a module that holds no weights and gets them from the expert cache."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.configs.common import Activation
from mlx_kimi.experts.cache import CachedExpert, ExpertCache
from mlx_kimi.experts.groups import expert_groups
from mlx_kimi.experts.lossy import RouterScores
from mlx_kimi.experts.prefetch import MAX_PREFETCH_TOKENS
from mlx_kimi.kernels import Kernels, experts, gpu
from mlx_kimi.utils import memory


def await_routes(x: mx.array, routes: mx.array, *others: mx.array | None) -> np.ndarray:
    """Evaluates a router's choice of experts and returns it in NumPy. This is a layer's one wait for the GPU.

    `x` is the router's input, and `others` are evaluated together with the routes. The router's matrix product runs in
    full float32 on every chip, so that a prompt's tokens choose the same experts as decoded tokens would.
    """
    has_several_tokens = routes.size > routes.shape[-1]
    if has_several_tokens and gpu.may_round_float32():
        mx.async_eval(x)  # Start on `x` first, so that it is computed at the precision of the rest of the forward pass.
    with gpu.full_float32():
        mx.eval(x, routes, others)
    return np.array(routes, int)


def evaluate_router(*arrays: mx.array) -> list[np.ndarray]:
    """For lossy routing, which chooses on the host: evaluates a router's float32 results, as `await_routes` would."""
    with gpu.full_float32():
        mx.eval(arrays)
    return [np.array(array) for array in arrays]


class RoutedBlock(NamedTuple):
    """One block of a sweep, as it arrives at a layer's routed experts."""

    x: mx.array  # the experts' input, [tokens, width]
    routes: np.ndarray  # the chosen experts, [tokens, top_k]
    weights: mx.array  # their weights in each token's sum, [tokens, top_k]


class StreamedExperts(nn.Module):
    """The `count` routed experts of one layer: gated MLPs with input size `width` and intermediate size `inner`.

    It can be called like mlx-lm's `SwitchGLU`. To do other work while the experts load, call `request`, then `outputs`.
    A sweep calls `weighted_sums` instead, which never holds all of a token's outputs.
    """

    custom_hidden: experts.CustomHidden | None = None
    on_weights: Callable[[mx.array], None] | None = None  # is told the weights [tokens, top_k] of a pass of one block

    def __init__(
        self, layer: int, count: int, width: int, inner: int, activation: Activation, kernels: Kernels
    ) -> None:
        super().__init__()
        self.layer = layer
        self.count = count
        self.width = width
        self.inner = inner
        self.activation = activation
        self.kernels = kernels

    def attach(self, cache: ExpertCache) -> None:
        """Connects the layer to the cache that supplies its weights. The loader calls this before any forward pass."""
        bank = cache.store.banks[self.layer]
        codebooks = [memory.from_numpy(book) for book in bank.codebooks] if bank.codebooks else (None, None, None)
        self._cache = cache
        self._kernel_layer = experts.Layer(bank.layout, self.activation, codebooks, self.custom_hidden)

    def __call__(self, x: mx.array, routes: mx.array) -> mx.array:
        """Returns each chosen expert's output, [..., top_k, width], for x [..., width] and routes [..., top_k]."""
        rows = x.reshape(-1, self.width)
        chosen = await_routes(rows, routes).reshape(len(rows), -1)
        self.request(chosen)
        return self.outputs(rows, chosen).reshape(*routes.shape, self.width).astype(x.dtype)

    @property
    def is_lossy(self) -> bool:
        """Whether this pass's experts are to come from `choose`, and not from the model's own rule."""
        return self._cache.chooser is not None

    def choose(self, router: RouterScores) -> np.ndarray:
        assert self._cache.chooser
        return self._cache.chooser(self.layer, router)

    def wants_prefetch(self, num_tokens: int) -> bool:
        """Whether predicting the next layer's experts is worthwhile in a forward pass of this many tokens."""
        return num_tokens <= MAX_PREFETCH_TOKENS and (self._cache.wants_prefetch or bool(self._cache.helpers))

    def request(self, routes: np.ndarray, predicted: mx.array | np.ndarray | None = None) -> None:
        """Starts loading the experts of `routes`. `predicted` is the next layer's likely routes, [tokens, top_k]."""
        # Every token's best prediction comes first, then every token's second best, and so on.
        self._predicted = () if predicted is None else tuple(np.array(predicted, int).T.ravel().tolist())
        self._cache.request(self.layer, routes, self._predicted)

    def read_ahead(self) -> None:
        """In a sweep, starts reading the next layer's experts. Call it once this layer's outputs are evaluated."""
        self._cache.read_ahead(self.layer)

    def outputs(self, x: mx.array, routes: np.ndarray, meanwhile: mx.array | None = None) -> mx.array:
        """Returns the outputs of the experts just requested, as float32 [tokens · top_k, width].

        Each output has a separate row, so the order in which the experts arrive changes nothing. `meanwhile` is an
        array for the GPU to compute while they load.
        """
        mx.async_eval(x, meanwhile)
        helpers = self._cache.helpers
        fill_remote_rows = helpers.submit(self, x, routes, self._predicted) if helpers else None
        out = self._multiply(x, routes.ravel(), self._cache.batches())
        return fill_remote_rows(out) if fill_remote_rows else out

    def combine(self, outputs: mx.array, weights: mx.array) -> mx.array:
        """Returns each token's weighted sum of what `outputs` returned."""
        if self.on_weights:
            self.on_weights(weights)
        return self.kernels.combine(outputs, weights)

    def weighted_sums(self, blocks: list[RoutedBlock], progress: Callable[[float], None]) -> list[mx.array]:
        """Returns Σ weight · expert(x) for each block of a sweep, in float32. Each expert is read at most once.

        `blocks` is emptied, so that its arrays are freed. `progress` is called with the share of the work that is done.
        """
        block_ends = list(accumulate(len(block.x) for block in blocks))
        routes = np.concatenate([block.routes for block in blocks])
        weights = np.concatenate([np.array(block.weights) for block in blocks])
        x = mx.concatenate([block.x for block in blocks])
        mx.eval(x)
        blocks.clear()
        self.request(routes)
        helpers = self._cache.helpers
        add_remote_sums = helpers.submit_sums(self, x, routes, weights) if helpers else None
        sums = self._local_sums(x, routes, weights, progress)
        self.read_ahead()
        if add_remote_sums:
            sums = add_remote_sums(sums)
        return [sums[start:end] for start, end in zip([0, *block_ends], block_ends, strict=False)]

    def _local_sums(
        self, x: mx.array, routes: np.ndarray, weights: np.ndarray, progress: Callable[[float], None]
    ) -> mx.array:
        """Sums the outputs of this machine's experts, adding them in the order of the experts' numbers."""
        top_k = routes.shape[1]
        routes, weights = routes.ravel(), weights.ravel()  # a row is a token with one of its experts
        local = self._cache.local_experts[self.layer]
        rows = np.flatnonzero((local.start <= routes) & (routes < local.stop))
        rows = rows[np.argsort(routes[rows], kind="stable")]
        counts = np.bincount(routes[rows])
        starts = np.append(0, counts.cumsum())
        sums = mx.zeros(x.shape, mx.float32)
        for group, num_parts in expert_groups(counts):
            group_rows = rows[starts[group.start] : starts[group.stop]]
            batches: Iterable[list[CachedExpert]] = self._cache.batches(group.stop)
            if num_parts > 1:  # The group is a single expert, which every part needs.
                batches = list(batches)
            num_done = starts[group.start]
            for part in np.array_split(group_rows, num_parts):
                tokens = part // top_k
                outputs = self._multiply(x[memory.from_numpy(tokens)], routes[part], batches)
                sums = self.kernels.accumulate(sums, outputs, tokens, weights[part])
                mx.eval(sums)  # Evaluate now, so that these outputs are freed before the next are allocated.
                num_done += len(part)
                progress(num_done / len(rows))
        return sums

    def _multiply(self, x: mx.array, routes: np.ndarray, batches: Iterable[list[CachedExpert]]) -> mx.array:
        """Returns a row of output for each of the flat `routes`, filled where its expert is among `batches`."""
        out = memory.allocate((len(routes), self.width), mx.float32)
        order = routes.argsort(kind="stable")  # the rows, grouped by expert
        ranked = routes[order].tolist()
        for batch in batches:
            jobs = [
                experts.Job(segment, offsets, order[bisect_left(ranked, expert) : bisect_right(ranked, expert)], expert)
                for _, expert, segment, offsets in batch
            ]
            out = self.kernels.experts(out, x, self._kernel_layer, self._cache.pool.segments, jobs)
            self._cache.pin_until_evaluated(out)
        return out

    def first_not_finite(self, routes: np.ndarray) -> int | None:
        """Returns the first damaged expert in `routes`, if any: one that gives NaN or infinity for an input of ones."""
        for expert in np.unique(routes).tolist():
            if not mx.isfinite(self(mx.ones((1, self.width)), mx.array([[expert]]))).all():
                return expert
        return None
