"""`record`: what happens inside a model for each token of a text."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kimi.api.generate import stream_request
from mlx_kimi.api.requests import PromptInput, make_request
from mlx_kimi.engine.model import Model
from mlx_kimi.engine.outputs import Completion
from mlx_kimi.errors import InputError
from mlx_kimi.experts import StreamedExperts
from mlx_kimi.model.watching import watching
from mlx_kimi.text.tokenizer import Tokenizer
from mlx_kimi.utils import ipython
from mlx_kimi.utils.options import number


@dataclass(frozen=True, repr=False)
class Recording:
    """NumPy arrays with a row for each token: those of the prompt, and then any that were generated."""

    tokens: np.ndarray
    pieces: list[str]  # each token's text. A character of several tokens belongs to the last of them
    prompt_tokens: int  # how many of the tokens are the prompt's
    logprobs: np.ndarray  # of each token, given those before it. NaN for the first, and for one that was forced
    moe_layers: list[int]  # the layers that have routed experts, in the order of the next three arrays' second axis
    experts: np.ndarray  # [tokens, MoE layers, top_k]: the chosen experts
    weights: np.ndarray  # the same shape: their weights in the layer's sum
    # The same shape: whether the expert was read from disk for this token. The tokens of a prompt share a forward pass,
    # and a read counts for the first that needs it.
    misses: np.ndarray
    hidden_states: dict[int, np.ndarray]  # by layer: its output, float32 [tokens, width]

    def __repr__(self) -> str:
        shape = f"{len(self.moe_layers)} MoE layers, {self.experts.shape[2]} experts each"
        return f"<Recording of {len(self.tokens):,} tokens: {shape}; hidden states of {list(self.hidden_states)}>"


@ipython.brief_interrupt()
def record(
    model: Model,
    tokenizer: Tokenizer,
    prompt: PromptInput,
    max_tokens: int = 0,
    *,
    layers: Sequence[int] = (),
    **options: Any,
) -> Recording:
    """Runs a prompt, and up to `max_tokens` of its reply, and records each token's experts and log-probability.

    `layers` are those whose outputs are kept too, counted from 0, or from the end if negative. The plan does not count
    the recording's memory. `options` are those of `stream_generate`.
    """
    num_layers = len(model.runner.require_open().network.decoder_layers())
    if not isinstance(layers, list | tuple | range):
        raise InputError("layers must be a list, even of one.")
    chosen = sorted({number(-num_layers, num_layers - 1, whole=True)(each, "A layer") % num_layers for each in layers})
    # The last token of a reply is never run, so one more is asked for.
    options |= {"max_tokens": number(0, whole=True)(max_tokens, "max_tokens") + 1, "draft": "off"}
    options |= {"prompt_logprobs": 0, "top_logprobs": 0}
    request = make_request(model, tokenizer, prompt, **options)
    completion = Completion()
    logprobs = []
    with model.lock, _Recorder(model).attached(chosen) as recorder:
        if len(request.prompt.ids) == 1:  # It has no log-probabilities to compute, and might come from that cache.
            model.prefix_cache.clear()
        with closing(stream_request(model, tokenizer, replace(request, store=None))) as steps:
            for step in steps:
                completion.add(step)
                logprobs.append(step.logprob)
    assert completion.last_step
    experts = _by_token(recorder.routes)
    tokens = [*request.prompt.ids, *completion.tokens][: len(experts)]
    logprobs = [None, *(each.logprob for each in completion.last_step.prompt_logprobs), *logprobs]
    decoder = tokenizer.reply_parser(None, request.prompt.reply_start)
    return Recording(
        tokens=np.array(tokens),
        pieces=[decoder.add(token).text for token in tokens],
        prompt_tokens=len(request.prompt.ids),
        logprobs=np.array(logprobs[: len(tokens)], np.float32),
        moe_layers=sorted(recorder.routes),
        experts=experts,
        weights=_by_token(recorder.weights),
        misses=_by_token(recorder.misses),
        hidden_states={layer: np.concatenate(recorder.hidden_states[layer]) for layer in chosen},
    )


_ByLayer = dict[int, list[np.ndarray]]  # an array for each forward pass


def _by_token(passes: _ByLayer) -> np.ndarray:
    return np.stack([np.concatenate(passes[layer]) for layer in sorted(passes)], axis=1)


@dataclass
class _Recorder:
    """Collects the arrays of forward passes. A pass that scores its prompt is never a sweep, so rows come in order."""

    model: Model
    routes: _ByLayer = field(default_factory=partial(defaultdict, list))
    weights: _ByLayer = field(default_factory=partial(defaultdict, list))
    misses: _ByLayer = field(default_factory=partial(defaultdict, list))
    hidden_states: _ByLayer = field(default_factory=partial(defaultdict, list))

    @contextmanager
    def attached(self, layers: list[int]) -> Iterator["_Recorder"]:
        network = self.model.network
        with ExitStack() as stack:
            stack.enter_context(self.model.observing(self._on_routes))
            stack.enter_context(network.reporting_weights())
            for module in network.modules():
                if isinstance(module, StreamedExperts):
                    stack.callback(setattr, module, "on_weights", None)
                    module.on_weights = partial(self._on_weights, module.layer)
            for layer in layers:
                stack.enter_context(watching(network.decoder_layers()[layer], partial(self._on_layer, layer)))
            yield self

    def _on_routes(self, layer: int, routes: np.ndarray) -> None:
        misses = np.zeros(routes.shape, bool)
        experts, first_uses = np.unique(routes, return_index=True)
        misses.flat[first_uses] = [self.model.experts.must_read(layer, expert) for expert in experts.tolist()]
        self.routes[layer].append(routes.copy())
        self.misses[layer].append(misses)

    def _on_weights(self, layer: int, weights: mx.array) -> None:
        self.weights[layer].append(np.array(weights.astype(mx.float32)))

    def _on_layer(self, layer: int, _: object, arguments: tuple[Any, ...], result: Any) -> None:
        hidden = self.model.network.hidden_state(arguments, result)
        self.hidden_states[layer].append(np.array(hidden.astype(mx.float32)))
