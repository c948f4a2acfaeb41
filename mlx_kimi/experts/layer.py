"""One layer's routed experts, as a module that holds no weights and gets them from the expert cache."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.configs.common import Activation
from mlx_kimi.experts.cache import ExpertCache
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
    return np.array(routes).astype(int)


class StreamedExperts(nn.Module):
    """The `count` routed experts of one layer: gated MLPs with input size `width` and intermediate size `inner`.

    It can be called like mlx-lm's `SwitchGLU`. To do other work while the experts load, call `request`, then `outputs`.
    """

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
        self._kernel_layer = experts.Layer(bank.layout, self.activation, codebooks)

    def __call__(self, x: mx.array, routes: mx.array) -> mx.array:
        """Returns each chosen expert's output, [..., top_k, width], for x [..., width] and routes [..., top_k]."""
        rows = x.reshape(-1, self.width)
        chosen = await_routes(rows, routes).reshape(len(rows), -1)
        self.request(chosen)
        return self.outputs(rows, chosen).reshape(*routes.shape, self.width).astype(x.dtype)

    def wants_prefetch(self, num_tokens: int) -> bool:
        """Whether predicting the next layer's experts is worthwhile in a forward pass of this many tokens."""
        return num_tokens <= MAX_PREFETCH_TOKENS and (self._cache.wants_prefetch or bool(self._cache.helpers))

    def request(self, routes: np.ndarray, predicted: mx.array | np.ndarray | None = None) -> None:
        """Starts loading the experts of `routes`. `predicted` is the next layer's likely routes, [tokens, top_k]."""
        # Every token's best prediction comes first, then every token's second best, and so on.
        self._predicted = () if predicted is None else tuple(np.array(predicted).T.ravel().astype(int).tolist())
        self._cache.request(self.layer, routes, self._predicted)

    def outputs(self, x: mx.array, routes: np.ndarray, meanwhile: mx.array | None = None) -> mx.array:
        """Returns the outputs of the experts just requested, as float32 [tokens · top_k, width].

        Each output has a separate row, so the order in which the experts arrive changes nothing. `meanwhile` is an
        array for the GPU to compute while they load.
        """
        mx.async_eval(x, meanwhile)
        helpers = self._cache.helpers
        fill_remote_rows = helpers.submit(self, x, routes, self._predicted) if helpers else None
        out = memory.allocate((routes.size, self.width), mx.float32)
        # Expert e fills the rows order[starts[e] : starts[e + 1]].
        flat_routes = routes.ravel()
        order = np.argsort(flat_routes, kind="stable")
        starts = np.searchsorted(flat_routes[order], np.arange(self.count + 1))
        layout = self._kernel_layer.layout
        for batch in self._cache.batches():
            jobs = [
                experts.Job(segment, layout.by_matrix(offsets), order[starts[expert] : starts[expert + 1]])
                for expert, segment, offsets in batch
            ]
            out = self.kernels.experts(out, x, self._kernel_layer, self._cache.pool.segments, jobs)
            self._cache.pin_until_evaluated(out)
        return fill_remote_rows(out) if fill_remote_rows else out

    def first_not_finite(self, routes: np.ndarray) -> int | None:
        """Returns the first damaged expert in `routes`, if any: one that gives NaN or infinity for an input of ones."""
        for expert in np.unique(routes).tolist():
            if not mx.isfinite(self(mx.ones((1, self.width)), mx.array([[expert]]))).all():
                return expert
        return None
