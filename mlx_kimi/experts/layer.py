"""One layer's routed experts, as a module that holds no weights."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_kimi.configs.common import Activation
from mlx_kimi.experts.cache import ExpertCache
from mlx_kimi.experts.prefetch import MAX_PREFETCH_TOKENS
from mlx_kimi.kernels import Kernels, experts, gpu
from mlx_kimi.utils import memory


def await_routes(x: mx.array, routes: mx.array, *others: mx.array | None) -> np.ndarray:
    """A layer's one wait for the GPU. `x` is the router's input, and `others` are evaluated with the routes.

    The router's own product keeps all its bits on any chip, so that a prompt's tokens choose as decoded ones would.
    """
    if routes.size > routes.shape[-1] and gpu.may_round_float32():
        mx.async_eval(x)  # at the precision of the rest of the pass
    with gpu.full_float32():
        mx.eval(x, routes, others)
    return np.array(routes).astype(int)


class StreamedExperts(nn.Module):
    """Called like mlx-lm's `SwitchGLU`. To work while the experts are read, call `request` and then `outputs`."""

    def __init__(
        self, layer: int, count: int, width: int, inner: int, activation: Activation, kernels: Kernels
    ) -> None:
        super().__init__()
        self.layer, self.count, self.width, self.inner = layer, count, width, inner
        self.activation, self.kernels = activation, kernels

    def attach(self, cache: ExpertCache) -> None:
        bank = cache.store.banks[self.layer]
        codebooks = [memory.from_numpy(book) for book in bank.codebooks] if bank.codebooks else (None, None, None)
        self._cache, self._weights = cache, experts.Layer(bank.layout, self.activation, codebooks)

    def __call__(self, x: mx.array, routes: mx.array) -> mx.array:
        """x [..., width] and routes [..., top_k] give each chosen expert's output, [..., top_k, width]."""
        rows = x.reshape(-1, self.width)
        chosen = await_routes(rows, routes).reshape(len(rows), -1)
        self.request(chosen)
        return self.outputs(rows, chosen).reshape(*routes.shape, self.width).astype(x.dtype)

    def wants_prefetch(self, num_tokens: int) -> bool:
        """Whether a guess at the next layer's experts is worth computing, in a forward pass of so many tokens."""
        return num_tokens <= MAX_PREFETCH_TOKENS and (self._cache.wants_prefetch or bool(self._cache.helpers))

    def request(self, routes: np.ndarray, guess: mx.array | np.ndarray | None = None) -> None:
        """Starts reading the experts of `routes`. `guess` is the next layer's likely choice, [tokens, top_k]."""
        # Every token's best guess comes first, then every token's second best, and so on.
        self._guess = () if guess is None else tuple(np.array(guess).T.ravel().astype(int).tolist())
        self._cache.request(self.layer, routes, self._guess)

    def outputs(self, x: mx.array, routes: np.ndarray, meanwhile: mx.array | None = None) -> mx.array:
        """Float32 [tokens · top_k, width]. Each output has its own row, so the order of arrival changes nothing."""
        mx.async_eval(x, meanwhile)
        from_helpers = self._cache.helpers and self._cache.helpers.ask(self, x, routes, self._guess)
        out, flat = memory.allocate((routes.size, self.width), mx.float32), routes.ravel()
        order = np.argsort(flat, kind="stable")
        starts = np.searchsorted(flat[order], np.arange(self.count + 1))  # of each expert's rows in `order`
        for batch in self._cache.batches():
            jobs = [
                experts.Job(segment, self._weights.layout.by_matrix(at), order[starts[expert] : starts[expert + 1]])
                for expert, segment, at in batch
            ]
            out = self.kernels.experts(out, x, self._weights, self._cache.pool.segments, jobs)
            self._cache.read_by(out)
        return from_helpers(out) if from_helpers else out

    def first_not_finite(self, routes: np.ndarray) -> int | None:
        """Finds a damaged expert among those of `routes`, by what each makes of a row of ones."""
        for number in np.unique(routes).tolist():
            if not mx.isfinite(self(mx.ones((1, self.width)), mx.array([[number]]))).all():
                return number
        return None
