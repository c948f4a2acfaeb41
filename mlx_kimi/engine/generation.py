"""One reply: from logits to tokens, and from tokens to steps."""

import time
from collections import deque
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any, Literal

import mlx.core as mx

from mlx_kimi.engine.runner import Model
from mlx_kimi.engine.sampler import Sampler
from mlx_kimi.engine.sequence import Context
from mlx_kimi.engine.stop_strings import Stops
from mlx_kimi.text.prompt import Prompt
from mlx_kimi.text.tokenizer import Delta, ReplyParser


@dataclass(frozen=True)
class Step:
    """One generated token. The token that ends a reply is a step too, and adds no text."""

    token: int
    text: str  # what the answer gained, in whole characters
    reasoning: str  # what the model's thinking gained
    tool_calls: tuple[dict[str, Any], ...]  # those that this token completed, in OpenAI's shape
    finish_reason: str | None  # on the last step, "stop" or "length"
    limit: Literal["max_tokens", "context"] | None  # with "length", which one cut the reply
    logprobs: mx.array | None  # [vocabulary], if they were asked for and the model chose the token
    prompt_tokens: int
    cached_tokens: int  # of those, how many a snapshot had
    prompt_tps: float  # of the others
    generation_tokens: int
    generation_tps: float  # of the passes after the prompt's; 0 on the first step
    from_draft: bool  # whether a draft had this token
    in_answer: bool  # whether it is part of the answer's text, and not a marker, reasoning or a tool call
    tool_call_parts: tuple[dict[str, Any], ...]  # what calls gained, in the shape of OpenAI's streamed deltas


@dataclass(frozen=True)
class Rules:
    """How a reply is chosen, read and ended."""

    sample: Sampler
    reader: ReplyParser
    stops: Stops
    end_ids: Set[int]
    max_tokens: int | None
    max_thinking_tokens: int | None
    begun: Sequence[int]
    logprobs: bool


class Reply:
    def __init__(self, model: Model, prompt: Prompt, rules: Rules, alone: bool = True) -> None:
        self.context, self._rules, self._size = Context(model, prompt, alone), rules, len(prompt.ids)
        self._room = model.plan.context - self._size + 1  # the last token is never fed back
        self._most = self._room if rules.max_tokens is None else min(rules.max_tokens, self._room)
        self.left = self._most  # tokens that it may still have; 0 once it has ended
        self.chosen = 0  # tokens that were sampled
        self.seconds = 0.0  # of its passes, since the first such token. Whoever runs them adds to it
        self._given, self._thought, self._prompt_tps = deque(rules.begun), 0, 0.0

    def steps(self) -> list[Step]:
        """All that need no further pass. Tokens that are given, and not chosen, go in with the next one."""
        rules, context, steps = self._rules, self.context, []
        while self.left:
            if not self._given and rules.max_thinking_tokens is not None and self._thought >= rules.max_thinking_tokens:
                self._given.extend(rules.reader.end_of_thinking())
            if not self._given and context.pending():
                break
            steps.append(self._step(self._given.popleft(), None) if self._given else self._step(*self._choose()))
        return steps

    def _choose(self) -> tuple[int, mx.array | None]:
        """A draft has no say in this, so it cannot bias a reply: it only spares a pass, when it had the same token."""
        began, context = time.perf_counter(), self.context
        choice = self._rules.sample(context.logits, context.ids, self._rules.logprobs)
        self.seconds += time.perf_counter() - began
        if not self.chosen:
            self._prompt_tps, self.seconds = (context.done - context.reused) / self.seconds, 0.0
        self.chosen += 1
        return choice

    def _step(self, token: int, logprobs: mx.array | None) -> Step:
        rules, reader, count = self._rules, self._rules.reader, self._most - self.left + 1
        self._thought += reader.thinking
        ended, last = token in rules.end_ids, self.left == 1
        in_answer = not ended and reader.in_answer(token)
        new = Delta() if ended else reader.add(token)
        if ended or last:
            new = new.then(reader.finish())
        text = rules.stops.add(new.text, ended or last)
        reason = "stop" if ended or rules.stops.found else "length" if last else None
        from_draft, self.left = self.context.foresaw(token), 0 if reason else self.left - 1
        if self.left:
            self.context.append(token)
        return Step(
            token=token,
            text=text,
            reasoning=new.reasoning,
            tool_calls=new.tool_calls,
            finish_reason=reason,
            limit=None if reason != "length" else "context" if count == self._room else "max_tokens",
            logprobs=logprobs,
            prompt_tokens=self._size,
            cached_tokens=min(self.context.reused, self._size),
            prompt_tps=self._prompt_tps,
            generation_tokens=count,
            generation_tps=(self.chosen - 1) / self.seconds if self.chosen > 1 else 0.0,
            from_draft=from_draft,
            in_answer=in_answer,
            tool_call_parts=new.tool_call_parts,
        )
