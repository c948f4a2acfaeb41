"""`Sequence`: one request's tokens, and the model state that has been computed for them."""

from collections import deque
from contextlib import suppress

import mlx.core as mx
import numpy as np

from mlx_kimi.engine.blocks import BatchEntry
from mlx_kimi.engine.outputs import TokenLogprobs
from mlx_kimi.engine.prefix_cache.cache import PrefixCache
from mlx_kimi.engine.prefix_cache.checkpoints import UNRANKED, Ranks, rank_checkpoints
from mlx_kimi.engine.prefix_cache.entry import Entry, Span, capture, new_sequence_id
from mlx_kimi.engine.recording import record
from mlx_kimi.engine.request import Request
from mlx_kimi.engine.runner import ModelRunner
from mlx_kimi.engine.sampler import log_softmax, token_logprobs
from mlx_kimi.experts.prefetch import MAX_PREFETCH_TOKENS
from mlx_kimi.kernels import native
from mlx_kimi.model.cache import LayerCache, TruncatableCache
from mlx_kimi.model.network import ImageEmbeddings
from mlx_kimi.utils.memory import from_numpy


class Sequence:
    """The first `num_computed` of `token_ids` are in the cache. Once all are, `logits` predicts the next token.

    A forward pass may run a draft beyond `token_ids`. While the appended tokens match the draft, their logits are
    already there. `roll_back` then removes the rest of the draft from the cache.
    """

    def __init__(self, request: Request, runner: ModelRunner, prefix_cache: PrefixCache) -> None:
        prompt, sampling = request.prompt, request.sampling
        self._request = request
        self._runner = runner
        self._prefix_cache = prefix_cache
        self._prompt = prompt
        self._is_prepared = sampling.max_tokens == 0  # it gets no reply, and is computed for later prompts' sake
        self._num_top_logprobs = sampling.prompt_logprobs
        self.prompt_logprobs: tuple[TokenLogprobs, ...] = ()
        self._checkpoints: Ranks = {}
        self.stored_fork = 0  # the most tokens that the prompt shares with a sequence on disk
        self.token_ids = list(prompt.ids)
        self.cache_key = request.cache_key()
        self._first_sampled: int | None = None  # the position of the first token that the model chose
        self.num_cached: int | None = None  # the tokens that the prefix cache supplied when it was first asked
        self.release()

    def release(self) -> None:
        """Frees the cache. If the sequence runs again, it starts from what the prefix cache still has of it."""
        self._id = new_sequence_id()
        self.cache: list[LayerCache] = []
        self.num_computed = 0
        self._logits: deque[mx.array] = deque()  # after the computed tokens, and then after each of the draft's
        self._draft: deque[int] = deque()  # the draft tokens that are in the cache, and not accepted yet
        self._recording: list[TruncatableCache] = []
        self._image_embeddings: dict[int, mx.array] = {}  # of the images that the next pass may need, by position

    def num_pending(self) -> int:
        """Returns how many tokens must be computed before there are `logits`. The first call asks the prefix cache."""
        if not self.cache:
            self._open_cache()
        return len(self.token_ids) - self.num_computed

    @property
    def logits(self) -> mx.array:
        """The logits [1, vocabulary] for the token after `token_ids`."""
        return self._logits[0]

    @property
    def is_scoring(self) -> bool:
        """Whether log-probabilities of the prompt are still wanted, which takes logits for every row of a pass."""
        return self._num_top_logprobs is not None and len(self.prompt_logprobs) < len(self._prompt.ids) - 1

    def accepts(self, token: int) -> bool:
        """Whether `token` is the draft's next one, so that appending it needs no forward pass."""
        return self.num_computed == len(self.token_ids) and bool(self._draft) and self._draft[0] == token

    @property
    def is_decoding(self) -> bool:
        """Whether the next pass has only a few tokens, none of them from before the first that the model chose."""
        is_in_reply = self._first_sampled is not None and self.num_computed >= self._first_sampled
        return is_in_reply and len(self.token_ids) - self.num_computed <= MAX_PREFETCH_TOKENS

    def append(self, token: int, is_after_sampling: bool = True) -> None:
        """`is_after_sampling` is false for the tokens that are resumed or forced before any is sampled."""
        if is_after_sampling and self._first_sampled is None:
            self._first_sampled = len(self.token_ids)
        if self.accepts(token):
            self._draft.popleft()
            self._logits.popleft()
            self.num_computed += 1
        self.token_ids.append(token)
        self.cache_key.append(self._request.cache_key_of(token) if is_after_sampling else token)

    def span(self, num_tokens: int = 0) -> Span:
        """Describes this sequence to the prefix cache, before a forward pass that computes so many of its tokens."""
        checkpoints = {} if self._is_truncatable else self._checkpoints
        return Span(self._id, self.cache_key, self.num_computed, self.num_computed + num_tokens, checkpoints)

    def begin_pass(self, num_tokens: int, draft: list[int], checkpoints: list[int]) -> BatchEntry:
        """Returns this sequence's part of a forward pass: its next `num_tokens` pending tokens, and then a draft."""
        end = self.num_computed + num_tokens
        self._draft = deque(draft)
        self._recording = record(self.cache, checkpoints, may_truncate=bool(draft)) if draft or checkpoints else []
        ids = self.token_ids[self.num_computed : end] + draft
        num_logits = len(ids) if self.is_scoring else 1 + len(draft)
        cache = self._recording or self.cache
        return BatchEntry(ids, cache, num_logits, self._images_before(end), self._request.routing, self.is_decoding)

    def end_pass(self, num_tokens: int, checkpoints: list[int], logits: mx.array) -> None:
        """Takes the logits of the pass that `begin_pass` described, and gives the new states to the prefix cache."""
        if self.is_scoring:
            logits = self._score(native.floats(logits))
        self.num_computed += num_tokens
        self._logits = deque(mx.split(logits, len(logits)) if self._draft else [logits])
        mx.eval(*self._logits)  # MLX cannot evaluate a lazy array from another thread
        for position in checkpoints:
            layers = capture(self._recording, position)
            self._prefix_cache.insert(
                Entry(self._id, self.cache_key, position, layers, rank=self._checkpoints[position])
            )
        if not self._draft:
            self._recording = []
            self._insert_latest_state()

    def abandon_pass(self) -> None:
        """Gives up the cache after a forward pass that did not finish, which leaves its layers out of step."""
        if self._runner.can_restore_cache:
            # Prefix cache entries share the append-only layers, and another thread could not evaluate them later.
            with suppress(Exception):
                mx.eval([layer.state for layer in self.cache if not layer.is_recurrent])
        self.release()

    def roll_back(self) -> None:
        """After a pass with a draft, cuts the rejected draft tokens out of the cache."""
        for layer in self._recording:
            layer.truncate(self.num_computed)
        self._recording = []
        self._draft = deque()
        self._logits = deque([self.logits])
        self._insert_latest_state()

    @property
    def _is_truncatable(self) -> bool:
        """Whether the cache can be cut back to any token, so that it needs no checkpoints inside a pass."""
        return self._runner.can_restore_cache and not any(layer.is_recurrent for layer in self.cache)

    def _score(self, logits: np.ndarray) -> mx.array:
        """Adds to `prompt_logprobs` from the logits of a pass's rows. Returns a copy of the last row's."""
        first = len(self.prompt_logprobs)  # a sequence that was released computes some rows again
        pairs = zip(logits[first - self.num_computed :], self._prompt.ids[first + 1 :], strict=False)
        num_top = self._num_top_logprobs or 0
        self.prompt_logprobs += tuple(token_logprobs(log_softmax(row), token, num_top) for row, token in pairs)
        return from_numpy(logits[-1:])

    def _open_cache(self) -> None:
        key = [] if self.is_scoring else self.cache_key  # the prefix cache has no logits for the tokens that it skips
        with self._runner.lock:
            match = self._prefix_cache.match(key, self.stored_fork)
            self._checkpoints = rank_checkpoints(self._prompt, match, self._is_prepared)
            if entry := self._prefix_cache.lookup(self._id, key, self._checkpoints):
                self.cache = entry.layers
                self.num_computed = entry.length
                self._logits = deque([] if entry.logits is None else [entry.logits])
            else:
                self.cache = self._runner.make_cache()
        if self.num_cached is None:
            self.num_cached = self.num_computed

    def _insert_latest_state(self) -> None:
        if self._runner.can_restore_cache:
            length = self.num_computed
            layers = capture(self.cache, length)
            rank = self._checkpoints.get(length, UNRANKED)
            is_temporary = rank == UNRANKED
            self._prefix_cache.insert(
                Entry(self._id, self.cache_key, length, layers, self.logits, is_temporary, rank, self._is_truncatable)
            )

    def _images_before(self, end: int) -> ImageEmbeddings:
        """Returns the image embeddings that lie between `num_computed` and `end`, with their positions in the pass.

        An image that spans several passes is encoded once, and kept until it has been passed.
        """
        start = self.num_computed
        needed = {at: image for at, image in self._prompt.images.items() if at < end and at + image.tokens > start}
        self._image_embeddings = {at: rows for at, rows in self._image_embeddings.items() if at in needed}
        for at, image in needed.items():
            if at not in self._image_embeddings:
                self._image_embeddings[at] = self._runner.embed_image(image)
        return [
            (max(0, at - start), rows[max(0, start - at) : end - at]) for at, rows in self._image_embeddings.items()
        ]
