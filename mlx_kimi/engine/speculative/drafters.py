"""The drafters, which guess the next tokens: from repeats in the text so far, or with a small model."""

import copy
import re
import warnings
from collections.abc import Iterator
from itertools import count, cycle
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kimi.engine.sampler import log_softmax
from mlx_kimi.engine.speculative.length_controller import Guess
from mlx_kimi.kernels import native

DRAFT_WINDOW = 2048  # the most tokens that a draft model keeps in its cache
DRAFT_ROWS = 64  # a draft model reads a prompt this many tokens at a time

_NGRAM_LENGTHS = (32, 16, 12, 8, 6, 5, 4, 3, 2, 1)
_UNSTABLE_TOKENS = 4  # the last tokens of a text, which may merge differently once more text follows
_LAST_WORD = re.compile(r"(\s*[A-Za-z0-9]+|\s*[^\w\s]*\s*|.)\Z")
_VOCABULARY_PROBE = "The 12 quick foxes' naïve 你好, print(x)\n\n  end."


class NgramDrafter:
    """Prompt lookup: finds where the text's last tokens occurred before, and guesses what followed them there."""

    def __init__(self) -> None:
        self._text = ""  # one character for each token, so that `str.rfind` does the search

    def __call__(self, ids: list[int]) -> Iterator[Guess]:
        self._text += "".join(map(chr, ids[len(self._text) :]))
        text = self._text
        for length in _NGRAM_LENGTHS:
            start = text.rfind(text[-length:], 0, -1)
            if start >= 0:
                # What followed the match repeats without end, and the confidence grows with the match.
                for matched, token in zip(count(length), cycle(text[start + length :])):
                    yield Guess(ord(token), matched / (matched + 2.5))


class ModelDrafter:
    """Guesses with one of mlx-lm's models. If its vocabulary differs from the target model's, guesses go via text."""

    def __init__(self, network: Any, tokenizer: Any, target_tokenizer: Any, target_vocab_size: int) -> None:
        """Without a `tokenizer`, the draft model is taken to have the target model's vocabulary."""
        if tokenizer is not None and tokenizer.encode(_VOCABULARY_PROBE) == target_tokenizer.encode(_VOCABULARY_PROBE):
            tokenizer = None
        self._network = network
        self._tokenizer = tokenizer
        self._target_tokenizer = target_tokenizer
        self._target_vocab_size = target_vocab_size
        self._window_start = 0  # the position of the first of the target's tokens that the draft model reads
        self._cached_ids: list[int] = []
        self._cache: list[Any] = []

    def __call__(self, ids: list[int]) -> Iterator[Guess]:
        if self._network is None:
            return
        if len(ids) - self._window_start > DRAFT_WINDOW // 2:  # another vocabulary may need twice the tokens
            self._window_start = len(ids) - DRAFT_WINDOW // 4
        recent = ids[self._window_start :]
        try:
            for guess in self._greedy_guesses(recent) if self._tokenizer is None else self._guesses_via_text(recent):
                if guess.token >= self._target_vocab_size:
                    return
                yield guess
        except Exception as error:  # this is mlx-lm's code, and the reply does not depend on it
            self._network = None
            warnings.warn(f"The draft model failed, so the reply goes on without drafts: {error}", stacklevel=2)

    def _guesses_via_text(self, ids: list[int]) -> Iterator[Guess]:
        """Decodes the draft model's guesses, and encodes that text for the target model.

        The last word is held back, since its tokens depend on how it ends.
        """
        tokenizer, target = self._tokenizer, self._target_tokenizer
        draft_ids = tokenizer.encode(target.decode(ids))[-DRAFT_WINDOW:]
        if not draft_ids:
            return
        # Both tokenizers see a little of what came before, since some treat the start of a text in a special way.
        tail = draft_ids[-_UNSTABLE_TOKENS:]
        tail_characters = len(tokenizer.decode(tail))
        anchor = target.decode(ids[-_UNSTABLE_TOKENS:])
        target_ids = target.encode(anchor)
        anchor_length = len(target_ids)
        confidence = 1.0
        for guess in self._greedy_guesses(draft_ids):
            tail.append(guess.token)
            new_text = tokenizer.decode(tail)[tail_characters:]
            encoded = target.encode(anchor + _LAST_WORD.sub("", new_text, 1))
            if encoded[: len(target_ids)] != target_ids:  # the new text has changed tokens that were already guessed
                return
            for token in encoded[len(target_ids) :]:
                target_ids.append(token)
                yield Guess(token, confidence)
                confidence = 1.0
            confidence *= guess.confidence
            is_stuck_in_a_word = len(tail) > 8 * (len(target_ids) - anchor_length + _UNSTABLE_TOKENS)
            if confidence < 0.2 or is_stuck_in_a_word:
                return

    def _greedy_guesses(self, ids: list[int]) -> Iterator[Guess]:
        """Yields the draft model's greedy tokens. They go into a copy of its cache, as not every kind can be cut."""
        from mlx_lm.models.cache import make_prompt_cache

        stable = ids[:-1] if self._tokenizer is None else ids[:-_UNSTABLE_TOKENS]
        if not self._cache or stable[: len(self._cached_ids)] != self._cached_ids:
            self._cache = make_prompt_cache(self._network)
            self._cached_ids = []
        for start in range(len(self._cached_ids), len(stable), DRAFT_ROWS):
            self._network(mx.array([stable[start : start + DRAFT_ROWS]]), cache=self._cache)
            mx.eval([layer.state for layer in self._cache])
        self._cached_ids = stable
        cache = copy.deepcopy(self._cache)
        new_ids = ids[len(stable) :]
        while True:
            logprobs = log_softmax(native.floats(self._network(mx.array([new_ids]), cache=cache)[0, -1]))
            new_ids = [int(logprobs.argmax())]
            yield Guess(new_ids[0], float(np.nan_to_num(np.exp(logprobs.max()))))
