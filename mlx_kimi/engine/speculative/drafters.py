"""Guessing the next tokens: from the text so far, or with a small model."""

import copy
import re
import warnings
from collections.abc import Iterator
from itertools import count, cycle, takewhile
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kimi.engine.sampler import log_softmax
from mlx_kimi.engine.speculative.length_controller import Guess
from mlx_kimi.kernels import native
from mlx_kimi.memplan.sizes import DRAFT_ROWS, DRAFT_WINDOW

_MATCHES = (32, 16, 12, 8, 6, 5, 4, 3, 2, 1)  # tokens at the end that are looked for
_UNSETTLED = 4  # tokens at the end of a text, which what follows may merge in another way
_LAST_WORD = re.compile(r"(\s*[A-Za-z0-9]+|\s*[^\w\s]*\s*|.)\Z")
_SAMPLE = "The 12 quick foxes' naïve 你好, print(x)\n\n  end."


class Ngrams:
    """What followed the last time that the text ended as it does now."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that Python does the search

    def __call__(self, ids: list[int]) -> Iterator[Guess]:
        text = self._text = self._text + "".join(map(chr, ids[len(self._text) :]))
        for length in _MATCHES:
            if (at := text.rfind(text[-length:], 0, -1)) >= 0:
                for matched, token in zip(count(length), cycle(text[at + length :])):
                    yield Guess(ord(token), matched / (matched + 2.5))


class SmallModel:
    """One of mlx-lm's, for one reply. Unless it has the large model's vocabulary, the two are matched through text."""

    def __init__(self, network: Any, own: Any, large: Any, vocab_size: int) -> None:
        """`own` and `large` are the two tokenizers. Without its own, it is taken to have the other's."""
        self._network, self._large, self._vocab_size = network, large, vocab_size
        self._own = None if own is None or own.encode(_SAMPLE) == large.encode(_SAMPLE) else own
        self._start = 0  # of the large model's tokens, the first that it reads
        self._read: list[int] = []
        self._cache: list[Any] = []

    def __call__(self, ids: list[int]) -> Iterator[Guess]:
        if len(ids) - self._start > DRAFT_WINDOW // 2:  # its own vocabulary may take twice the tokens
            self._start = len(ids) - DRAFT_WINDOW // 4
        recent = ids[self._start :]
        guesses = self._through_text(recent) if self._own else self._continue(recent)
        try:
            yield from takewhile(
                lambda guess: guess.token < self._vocab_size, guesses if self._network is not None else ()
            )
        except Exception as error:  # mlx-lm's code. The reply does not depend on it
            self._network = None
            warnings.warn(f"The draft model failed, so the reply goes on without drafts: {error}", stacklevel=2)

    def _through_text(self, ids: list[int]) -> Iterator[Guess]:
        """The last word is held back, since its tokens depend on how it ends."""
        assert self._own
        own = self._own.encode(self._large.decode(ids))[-DRAFT_WINDOW:]
        # Both tokenizers see a little of what came before, since some treat the start of a text in a special way.
        tail, anchor = own[-_UNSETTLED:], self._large.decode(ids[-_UNSETTLED:])
        skipped, before = len(self._own.decode(tail)), self._large.encode(anchor)
        given, confidence = list(before), 1.0
        for guess in self._continue(own) if own else ():
            tail.append(guess.token)
            text = self._own.decode(tail)[skipped:]
            large = self._large.encode(anchor + _LAST_WORD.sub("", text, 1))
            if large[: len(given)] != given:
                return
            for token in large[len(given) :]:
                given.append(token)
                yield Guess(token, confidence)
                confidence = 1.0
            confidence *= guess.confidence
            if confidence < 0.2 or len(tail) > 8 * (len(given) - len(before) + _UNSETTLED):
                return

    def _continue(self, ids: list[int]) -> Iterator[Guess]:
        """Its greedy tokens. They go through a copy of the cache, since not every kind can be cut back."""
        from mlx_lm.models.cache import make_prompt_cache

        settled = ids[: -_UNSETTLED if self._own else -1]
        if not self._cache or settled[: len(self._read)] != self._read:
            self._cache, self._read = make_prompt_cache(self._network), []
        for start in range(len(self._read), len(settled), DRAFT_ROWS):
            self._network(mx.array([settled[start : start + DRAFT_ROWS]]), cache=self._cache)
            mx.eval([layer.state for layer in self._cache])
        self._read, cache, new = settled, copy.deepcopy(self._cache), ids[len(settled) :]
        while True:
            logprobs = log_softmax(native.floats(self._network(mx.array([new]), cache=cache)[0, -1]))
            new = [int(logprobs.argmax())]
            yield Guess(new[0], float(np.nan_to_num(np.exp(logprobs.max()))))
