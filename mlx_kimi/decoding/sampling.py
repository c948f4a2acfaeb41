"""Choosing a token from logits. The filters are mlx-lm's, in its order; the random stream is the reply's own."""

import math
import numbers

import mlx.core as mx
import numpy as np

from mlx_kimi.errors import CheckpointError, InputError
from mlx_kimi.kernels import native


def checked(name: str, value: object, low: float, high: float = math.inf, whole: bool = False) -> None:
    kind = numbers.Integral if whole else numbers.Real
    if not isinstance(value, kind) or not low <= float(value) <= high or math.isinf(value):
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{name} must be a {'whole ' if whole else ''}number {span}, not {value!r}.")


class Sampler:
    def __init__(self, temp: float, top_p: float, top_k: int, min_p: float, seed: int | None) -> None:
        checked("temp", temp, 0)
        checked("top_p", top_p, 0, 1)
        checked("top_k", top_k, 0, whole=True)
        checked("min_p", min_p, 0, 1)
        checked("seed", seed or 0, 0, 2**63, whole=True)
        self._temp, self._top_p, self._top_k, self._min_p = temp, top_p, top_k, min_p
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: mx.array) -> int:
        """From logits [1, vocabulary]."""
        scores = native.floats(logits)[0]
        best = int(scores.argmax())
        if not math.isfinite(scores[best]):
            raise CheckpointError(
                "The model's logits are not finite: its weights are damaged, or float16 overflowed. "
                "Load it with verify and with dtype float32."
            )
        if self._temp == 0:
            return best
        kept = self._filtered(scores - scores[best]).astype(np.float64)
        kept[best] = 0  # no filter may leave nothing
        return int((kept + self._temp * self._random.gumbel(size=len(kept))).argmax())

    def _filtered(self, scores: np.ndarray) -> np.ndarray:
        top_p, top_k = 0 < self._top_p < 1, 0 < self._top_k < len(scores)
        if not (top_p or top_k or self._min_p):
            return scores
        from mlx_lm import sample_utils  # takes a second to import

        logprobs = mx.array(scores - np.log(np.exp(scores).sum()))[None]
        if top_p:
            logprobs = sample_utils.apply_top_p(logprobs, self._top_p)
        if self._min_p:
            logprobs = sample_utils.apply_min_p(logprobs, self._min_p)
        if top_k:
            logprobs = sample_utils.apply_top_k(logprobs, self._top_k)
        return np.where(np.array(logprobs)[0] > -np.inf, scores, -np.inf)
