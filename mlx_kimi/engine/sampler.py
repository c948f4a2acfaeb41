"""Choosing a token from logits. The penalties and the filters are mlx-lm's, applied in its order."""

import math

import mlx.core as mx
import numpy as np

from mlx_kimi.engine.outputs import TokenLogprobs
from mlx_kimi.engine.sampling_params import LogitsProcessor, SamplingParams
from mlx_kimi.errors import InputError
from mlx_kimi.kernels import native
from mlx_kimi.utils.memory import from_numpy


def log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max()
    return shifted - np.float32(np.log(np.exp(shifted).sum(dtype=np.float64)))


def token_logprobs(logprobs: np.ndarray, token: int, num_top: int) -> TokenLogprobs:
    """Picks a token's log-probability out of the whole vocabulary's, with those of the `num_top` likeliest tokens."""
    top = np.argpartition(-logprobs, min(num_top, len(logprobs) - 1))[:num_top].tolist()
    top.sort(key=lambda other: -logprobs[other])
    return TokenLogprobs(token, float(logprobs[token]), {other: float(logprobs[other]) for other in top})


def _penalties(params: SamplingParams) -> list[LogitsProcessor]:
    if not (params.logit_bias or params.repetition_penalty or params.presence_penalty or params.frequency_penalty):
        return []
    from mlx_lm.sample_utils import make_logits_processors  # importing it takes a second

    names = [name for name in params.names() if name.endswith(("_penalty", "_context_size"))]
    return make_logits_processors(params.logit_bias, **{name: getattr(params, name) for name in names})


class Sampler:
    """Samples one request's tokens.

    The random numbers depend only on the seed and the token's position. So, up to rounding, a reply is the same alone
    or in a batch, with or without drafts, and after it has been resumed.
    """

    def __init__(self, params: SamplingParams) -> None:
        self._params = params
        self._seed = params.seed
        if params.seed is None and params.temp:  # From MLX's generator, so that `mx.random.seed` repeats a reply.
            high, low = map(int, np.asarray(mx.random.randint(0, 2**31 - 1, (2,))))
            self._seed = high << 31 | low
        self._processors = [*_penalties(params), *params.logits_processors]

    def __call__(
        self, logits: mx.array, ids: list[int], allowed: np.ndarray | None = None
    ) -> tuple[int, mx.array | None]:
        """Returns the token after `ids`, from logits [1, vocabulary], and log-probabilities if they were asked for.

        As in mlx-lm, the log-probabilities are taken after the logits processors, and before the temperature. A
        grammar's `allowed` tokens count as the last processor.
        """
        params = self._params
        scores = native.floats(logits)[0]
        if self._processors:
            tokens = from_numpy(np.array(ids, np.int32))
            processed = from_numpy(scores)[None]  # a copy to write into: the prefix cache holds the original
            for process in self._processors:
                processed = process(tokens, processed.reshape(1, -1))
            scores = native.floats(processed).ravel()
        if allowed is not None:
            scores = np.where(allowed, scores, np.float32(-np.inf))
        if not math.isfinite(scores.max()):
            raise InputError("A logits processor or logit_bias left no possible token with a finite logit.")
        if params.sampler:
            token = int(np.array(params.sampler(from_numpy(log_softmax(scores))[None])).item())
        else:
            token = self._draw(scores, position=len(ids))
        return token, from_numpy(log_softmax(scores)) if params.needs_logprobs else None

    def _draw(self, scores: np.ndarray, position: int) -> int:
        """Samples by the Gumbel-max trick."""
        best = int(scores.argmax())
        if self._params.temp == 0:
            return best
        kept = self._filter(scores - scores[best]).astype(np.float64)
        kept[best] = 0  # the best token survives every filter
        noise = np.random.default_rng([position, self._seed or 0]).gumbel(size=len(kept))
        return int((kept + self._params.temp * noise).argmax())

    def _filter(self, scores: np.ndarray) -> np.ndarray:
        """Returns the scores, with minus infinity for the tokens that top-p, min-p or top-k rule out."""
        params = self._params
        has_top_p = 0 < params.top_p < 1
        has_top_k = 0 < params.top_k < len(scores)
        if not (has_top_p or has_top_k or params.min_p):
            return scores
        from mlx_lm import sample_utils  # importing it takes a second

        logprobs = from_numpy(log_softmax(scores))[None]
        if has_top_p:
            logprobs = sample_utils.apply_top_p(logprobs, params.top_p)
        if params.min_p:
            logprobs = sample_utils.apply_min_p(logprobs, params.min_p)
        if has_top_k:
            logprobs = sample_utils.apply_top_k(logprobs, params.top_k)
        return np.where(np.array(logprobs)[0] > -np.inf, scores, -np.inf)
