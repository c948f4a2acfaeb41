"""`GenerationState`: one request inside the engine. It turns logits into tokens, and tokens into steps."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import mlx.core as mx
import numpy as np

from mlx_kimi.engine.constraint import Constraint
from mlx_kimi.engine.model import Model
from mlx_kimi.engine.outputs import Step
from mlx_kimi.engine.request import Request
from mlx_kimi.engine.sampler import Sampler, token_logprobs
from mlx_kimi.engine.sequence import Sequence
from mlx_kimi.engine.speculative.length_controller import DraftLengthController
from mlx_kimi.engine.stop_strings import Stops
from mlx_kimi.text.parsers.base import Delta
from mlx_kimi.text.tokenizer import Tokenizer
from mlx_kimi.utils.memory import from_numpy


class GenerationState:
    """A request's sequence, sampler, reply parser and counters."""

    def __init__(self, request_id: int, request: Request, model: Model, tokenizer: Tokenizer) -> None:
        self.id = request_id
        self.request = request
        self.sequence = Sequence(request, model.runner, model.prefix_cache)
        self.sampler = Sampler(request.sampling)
        self.draft_controller: DraftLengthController | None = None
        self.is_aborted = False  # by the caller, or by an error
        self.must_run_alone = False  # set after a shared forward pass has failed, to find whose failure that was
        self.last_pass = -1  # the number of the last forward pass that it had a part in
        self.num_sampled = 0
        self.seconds = 0.0  # spent on the prompt, and after the first sampled token, on decoding. The engine adds to it

        self._parser = tokenizer.reply_parser(request.chat_options, request.prompt.reply_start)
        self._constraint = Constraint(request.grammar, model.vocab_size) if request.grammar else None
        self._eos_token_ids = tokenizer.eos_token_ids
        self._stops = Stops(request.sampling.stop)
        self._forced_tokens = deque(request.resumed_tokens)  # the next tokens, which are not sampled
        self._num_generated = 0
        self._num_reasoning = 0
        self._num_timed = 0  # the tokens since the first sampled one, with it
        self._num_to_prefill: int | None = None
        self._prompt_tps = 0.0

        self._context_left = model.plan.context - len(request.prompt.ids) + 1  # the last token is never fed back
        max_tokens = request.sampling.max_tokens
        self.tokens_left = self._context_left if max_tokens is None else min(max_tokens, self._context_left)
        # A request for no tokens still computes its prompt if it has a store: that is how a prompt is prepared.
        self._only_prefills = max_tokens == 0 and request.store is not None
        self._last_step: Step | None = None  # that waits for the prompt

    @property
    def is_finished(self) -> bool:
        return self.is_aborted or not (self.tokens_left or self._only_prefills)

    def ready_steps(self) -> Iterator[Step]:
        """Yields the steps that need no further forward pass. Forced tokens are computed with the next pass."""
        if self._only_prefills:
            self._only_prefills = self.sequence.num_pending() > 0
            if self._last_step and not self._only_prefills and not self.is_aborted:
                self._time_prompt()
                yield replace(self._last_step, prompt_tps=self._prompt_tps)
        max_reasoning = self.request.sampling.max_thinking_tokens
        while self.tokens_left and not self.is_aborted:
            if not self._forced_tokens and max_reasoning is not None and self._num_reasoning >= max_reasoning:
                self._forced_tokens.extend(self._parser.end_of_thinking())
            if self._forced_tokens:
                yield self._step(self._forced_tokens.popleft(), None)
            elif forced := self._forced_by_grammar():
                step = self._step(*forced)
                self.sequence.num_pending()  # This looks the prompt up. With a token after it, no logits are needed.
                step = replace(step, cached_tokens=self._num_cached())
                if step.finish_reason and not self.num_sampled:
                    # The grammar has forced the whole reply. It ends once the next turn would find its prompt cached.
                    self._last_step = step
                    self._only_prefills = True
                    yield from self.ready_steps()
                else:
                    yield step
            elif self.sequence.num_pending():
                return
            else:
                yield self._step(*self.sample())

    def _forced_by_grammar(self) -> tuple[int, mx.array | None] | None:
        """Returns what `sample` would, if the grammar leaves no choice."""
        constraint, sampling = self._constraint, self.request.sampling
        token = constraint.forced_token if constraint else None
        if constraint is None or token is None or self.sequence.is_scoring:  # every step has the prompt's scores
            return None
        if not sampling.needs_logprobs:
            return token, None
        logprobs = np.full_like(constraint.allowed, -np.inf, np.float32)
        logprobs[token] = 0
        return token, from_numpy(logprobs)

    def sample(self) -> tuple[int, mx.array | None]:
        """Samples the next token. A draft has no say in this, so it cannot bias the reply: it only saves a pass."""
        began = time.perf_counter()
        sequence, constraint = self.sequence, self._constraint
        token, logprobs = self.sampler(sequence.logits, sequence.token_ids, constraint.allowed if constraint else None)
        if constraint:
            token = constraint.corrected(token)
        self.seconds += time.perf_counter() - began
        if not self.num_sampled:
            self._time_prompt()
        self.num_sampled += 1
        return token, logprobs

    def _time_prompt(self) -> None:
        num_computed = self.sequence.num_computed - (self.sequence.num_cached or 0)
        self._prompt_tps = num_computed / self.seconds if num_computed else 0.0
        self.seconds = 0.0

    def _num_cached(self) -> int:
        return min(self.sequence.num_cached or 0, len(self.request.prompt.ids))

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
        self._num_timed += self.num_sampled > 0
        if self._constraint:
            self._constraint.consume(token)
        is_eos = token in self._eos_token_ids
        is_last = is_eos or self.tokens_left == 1
        in_answer = not is_eos and self._parser.in_answer(token)
        delta = Delta() if is_eos else self._parser.add(token)
        if is_last:
            delta = delta.then(self._parser.finish(by_eos=is_eos))
        delta, has_all_calls = _within_call_limit(delta, self.request.max_tool_calls)
        text = self._stops.add(delta.text, is_last or has_all_calls or bool(delta.tool_call_parts))

        finish_reason = None
        limit: Literal["max_tokens", "context"] | None = None
        if is_eos or self._stops.found or has_all_calls:
            finish_reason = "stop"
        elif is_last:
            finish_reason = "length"
            limit = "context" if self._num_generated == self._context_left else "max_tokens"

        from_draft = self.sequence.accepts(token)
        self.tokens_left = 0 if finish_reason else self.tokens_left - 1
        if self.tokens_left:
            self.sequence.append(token, self.num_sampled > 0)
        sampling = self.request.sampling
        top = None
        if logprobs is not None and sampling.top_logprobs is not None:
            top = token_logprobs(np.asarray(logprobs), token, sampling.top_logprobs)
        return Step(
            token=token,
            text=text,
            reasoning=delta.reasoning,
            tool_calls=delta.tool_calls,
            finish_reason=finish_reason,
            limit=limit,
            logprobs=logprobs if sampling.logprobs else None,
            experts_per_token=self.request.routing.experts_per_token,
            prefer_cached=self.request.routing.prefer_cached,
            logprob=top.logprob if top else None,
            top_logprobs=top.top_logprobs if top else None,
            prompt_tokens=len(self.request.prompt.ids),
            cached_tokens=self._num_cached(),
            prompt_tps=self._prompt_tps,
            generation_tokens=self._num_generated,
            generation_tps=(self._num_timed - 1) / self.seconds if self.num_sampled > 1 else 0.0,
            from_draft=from_draft,
            in_answer=in_answer,
            tool_call_parts=delta.tool_call_parts,
            reasoning_tokens=self._num_reasoning,
            stop_string=self._stops.found,
            prompt_logprobs=self.sequence.prompt_logprobs,
        )


def _within_call_limit(delta: Delta, max_calls: int | None) -> tuple[Delta, bool]:
    """Returns a delta without the tool calls beyond a limit of 0 or 1, and whether the reply ends because of it."""
    if max_calls is None:
        return delta, False
    parts = tuple(part for part in delta.tool_call_parts if part["index"] < max_calls)
    ends = bool(delta.tool_calls) or len(parts) < len(delta.tool_call_parts)
    return delta._replace(tool_calls=delta.tool_calls[:max_calls], tool_call_parts=parts), ends
