"""Choosing a token from logits. The filters are mlx-lm's, in its order; the random stream is the reply's own."""

import math
import numbers
import secrets
from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from mlx_kimi.errors import InputError
from mlx_kimi.kernels import native
from mlx_kimi.utils.memory import from_numpy

OutsideSampler = Callable[[mx.array], mx.array]  # from log-probabilities [1, vocabulary]
Processor = Callable[[mx.array, mx.array], mx.array]  # from all tokens so far, and logits [1, vocabulary]


def log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max()
    return shifted - np.float32(np.log(np.exp(shifted).sum(dtype=np.float64)))


def checked(name: str, value: object, low: float, high: float = math.inf, whole: bool = False) -> None:
    kind = numbers.Integral if whole else numbers.Real
    if not isinstance(value, kind) or not low <= value <= min(high, 2**64):  # type: ignore[operator]
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{name} must be a {'whole ' if whole else ''}number {span}, not {value!r:.40}.")


class Sampler:
    def __init__(
        self,
        temp: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        min_p: float = 0.0,
        seed: int | None = None,
        outside: OutsideSampler | None = None,
        processors: Sequence[Processor] | None = None,
    ) -> None:
        checked("temp", temp, 0)
        checked("top_p", top_p, 0, 1)
        checked("top_k", top_k, 0, whole=True)
        checked("min_p", min_p, 0, 1)
        checked("seed", 0 if seed is None else seed, 0, 2**63, whole=True)
        if outside is not None and (not callable(outside) or (temp, top_p, top_k, min_p, seed) != (0, 1, 0, 0, None)):
            raise InputError(
                "sampler must be a function, and replaces temp, top_p, top_k, min_p and seed. Leave those out."
            )
        if not isinstance(processors, list | tuple | None) or not all(map(callable, processors or ())):
            raise InputError("logits_processors must be a list of functions of (tokens, logits).")
        self._temp, self._top_p, self._top_k, self._min_p = temp, top_p, top_k, min_p
        self._seed, self._outside, self._processors = (
            secrets.randbits(63) if seed is None else seed,
            outside,
            processors or (),
        )

    def __call__(self, logits: mx.array, ids: list[int], with_logprobs: bool) -> tuple[int, mx.array | None]:
        """The token after `ids`, from logits [1, vocabulary]. As in mlx-lm, log-probabilities follow the processors."""
        scores = native.floats(logits)[0]
        for process in self._processors:  # on a copy, since they write into it, and a snapshot holds the original
            scores = native.floats(process(mx.array(ids), from_numpy(scores)[None])).ravel()
            if not math.isfinite(scores.max()):
                raise InputError("A logits processor left no token with a finite logit.")
        logprobs = from_numpy(log_softmax(scores)) if with_logprobs or self._outside else None
        token = int(self._outside(logprobs[None]).item()) if self._outside else self._choose(scores, len(ids))  # type: ignore[index, arg-type]
        return token, logprobs if with_logprobs else None

    def _choose(self, scores: np.ndarray, position: int) -> int:
        """Each position has its own random numbers, so a reply that is resumed goes on as it would have."""
        best = int(scores.argmax())
        if self._temp == 0:
            return best
        kept = self._filtered(scores - scores[best]).astype(np.float64)
        kept[best] = 0  # no filter may leave nothing
        return int((kept + self._temp * np.random.default_rng([position, self._seed]).gumbel(size=len(kept))).argmax())

    def _filtered(self, scores: np.ndarray) -> np.ndarray:
        top_p, top_k = 0 < self._top_p < 1, 0 < self._top_k < len(scores)
        if not (top_p or top_k or self._min_p):
            return scores
        from mlx_lm import sample_utils  # takes a second to import

        logprobs = from_numpy(log_softmax(scores))[None]
        if top_p:
            logprobs = sample_utils.apply_top_p(logprobs, self._top_p)
        if self._min_p:
            logprobs = sample_utils.apply_min_p(logprobs, self._min_p)
        if top_k:
            logprobs = sample_utils.apply_top_k(logprobs, self._top_k)
        return np.where(np.array(logprobs)[0] > -np.inf, scores, -np.inf)
