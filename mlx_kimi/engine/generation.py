"""`GenerationState`: one request inside the engine. It turns logits into tokens, and tokens into steps."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Literal

import mlx.core as mx

from mlx_kimi.engine.model import Model
from mlx_kimi.engine.outputs import Step
from mlx_kimi.engine.request import Request
from mlx_kimi.engine.sampler import Sampler
from mlx_kimi.engine.sequence import Sequence
from mlx_kimi.engine.speculative.length_controller import DraftLengthController
from mlx_kimi.engine.stop_strings import Stops
from mlx_kimi.text.tokenizer import Delta, Tokenizer


class GenerationState:
    """A request's sequence, sampler, reply parser and counters."""

    def __init__(self, request_id: int, request: Request, model: Model, tokenizer: Tokenizer) -> None:
        self.id = request_id
        self.request = request
        self.sequence = Sequence(request.prompt, model.runner, model.prefix_cache, request.sampling.max_tokens == 0)
        self.sampler = Sampler(request.sampling)
        self.draft_controller: DraftLengthController | None = None
        self.is_aborted = False  # by the caller, or by an error
        self.must_run_alone = False  # set after a shared forward pass has failed, to find whose failure that was
        self.num_sampled = 0
        self.seconds = 0.0  # spent on the prompt, and after the first sampled token, on decoding. The engine adds to it

        self._parser = tokenizer.reply_parser(request.chat_options)
        self._eos_token_ids = tokenizer.eos_token_ids
        self._stops = Stops(request.sampling.stop)
        self._forced_tokens = deque(request.resumed_tokens)  # the next tokens, which are not sampled
        self._num_generated = 0
        self._num_reasoning = 0
        self._num_to_prefill: int | None = None
        self._prompt_tps = 0.0

        self._context_left = model.plan.context - len(request.prompt.ids) + 1  # the last token is never fed back
        max_tokens = request.sampling.max_tokens
        self.tokens_left = self._context_left if max_tokens is None else min(max_tokens, self._context_left)
        # A request for no tokens still computes its prompt if it has a store: that is how a prompt is prepared.
        self._only_prefills = max_tokens == 0 and request.store is not None

    @property
    def is_finished(self) -> bool:
        return self.is_aborted or not (self.tokens_left or self._only_prefills)

    def ready_steps(self) -> Iterator[Step]:
        """Yields the steps that need no further forward pass. Forced tokens are computed with the next pass."""
        if self._only_prefills:
            self._only_prefills = self.sequence.num_pending() > 0
        max_reasoning = self.request.sampling.max_thinking_tokens
        while self.tokens_left and not self.is_aborted:
            if not self._forced_tokens and max_reasoning is not None and self._num_reasoning >= max_reasoning:
                self._forced_tokens.extend(self._parser.end_of_thinking())
            if self._forced_tokens:
                yield self._step(self._forced_tokens.popleft(), None)
            elif self.sequence.num_pending():
                return
            else:
                yield self._step(*self.sample())

    def sample(self) -> tuple[int, mx.array | None]:
        """Samples the next token. A draft has no say in this, so it cannot bias the reply: it only saves a pass."""
        began = time.perf_counter()
        sequence = self.sequence
        token, logprobs = self.sampler(sequence.logits, sequence.token_ids)
        self.seconds += time.perf_counter() - began
        if not self.num_sampled:
            self._prompt_tps = (sequence.num_computed - (sequence.num_cached or 0)) / self.seconds
            self.seconds = 0.0
        self.num_sampled += 1
        return token, logprobs

    def report_progress(self, num_in_pass: int = 0) -> None:
        """Tells the request's callback how much of the prompt is computed, with `num_in_pass` of the running pass."""
        if self.request.on_progress and not self.num_sampled:
            pending = self.sequence.num_pending()
            if self._num_to_prefill is None:
                self._num_to_prefill = len(self.sequence.token_ids) - (self.sequence.num_cached or 0)
            self.request.on_progress(max(0, self._num_to_prefill - pending + num_in_pass), self._num_to_prefill)

    def _step(self, token: int, logprobs: mx.array | None) -> Step:
        """Adds a token to the reply, and decides whether the reply ends with it."""
        self._num_generated += 1
        self._num_reasoning += self._parser.thinking
        is_eos = token in self._eos_token_ids
        is_last = is_eos or self.tokens_left == 1
        in_answer = not is_eos and self._parser.in_answer(token)
        delta = Delta() if is_eos else self._parser.add(token)
        if is_last:
            delta = delta.then(self._parser.finish())
        text = self._stops.add(delta.text, is_last)

        finish_reason = None
        limit: Literal["max_tokens", "context"] | None = None
        if is_eos or self._stops.found:
            finish_reason = "stop"
        elif is_last:
            finish_reason = "length"
            limit = "context" if self._num_generated == self._context_left else "max_tokens"

        from_draft = self.sequence.accepts(token)
        self.tokens_left = 0 if finish_reason else self.tokens_left - 1
        if self.tokens_left:
            self.sequence.append(token)
        num_prompt = len(self.request.prompt.ids)
        return Step(
            token=token,
            text=text,
            reasoning=delta.reasoning,
            tool_calls=delta.tool_calls,
            finish_reason=finish_reason,
            limit=limit,
            logprobs=logprobs,
            prompt_tokens=num_prompt,
            cached_tokens=min(self.sequence.num_cached or 0, num_prompt),
            prompt_tps=self._prompt_tps,
            generation_tokens=self._num_generated,
            generation_tps=(self.num_sampled - 1) / self.seconds if self.num_sampled > 1 else 0.0,
            from_draft=from_draft,
            in_answer=in_answer,
            tool_call_parts=delta.tool_call_parts,
        )
