"""The token loop. It never runs a pass ahead: here a pass takes seconds, and the last would be wasted."""

import time
from collections import deque
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any, Literal

import mlx.core as mx

from mlx_kimi.decoding.context import Context
from mlx_kimi.decoding.sampling import Sampler
from mlx_kimi.decoding.stops import Stops
from mlx_kimi.runner import Model, Progress
from mlx_kimi.text.prompt import Prompt
from mlx_kimi.text.tokenizer import Delta, Reader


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


@dataclass(frozen=True)
class Rules:
    """How a reply is chosen, read and ended."""

    sample: Sampler
    reader: Reader
    stops: Stops
    end_ids: Set[int]
    max_tokens: int | None
    max_thinking_tokens: int | None
    begun: Sequence[int]
    logprobs: bool


def decode(model: Model, prompt: Prompt, rules: Rules, progress: Progress | None) -> Iterator[Step]:
    """Tokens that are given and not chosen cost no pass of their own: they go in with the next one."""
    context, reader, given, size = Context(model, prompt), rules.reader, deque(rules.begun), len(prompt.ids)
    room = model.plan.context - size + 1  # the last token is never fed back
    most = min(rules.max_tokens or room, room)
    prompt_tps, seconds, passes, thought = 0.0, 0.0, 0, 0
    for n in range(1, most + 1):
        if not given and rules.max_thinking_tokens is not None and thought >= rules.max_thinking_tokens:
            given.extend(reader.end_of_thinking())
        if given:
            token, logprobs = given.popleft(), None
        else:
            began = time.perf_counter()  # time spent by the caller does not count
            logits = context.logits(None if passes else progress)
            token, logprobs = rules.sample(logits, context.ids, rules.logprobs)
            if passes:
                seconds += time.perf_counter() - began
            else:
                prompt_tps = (context.done - context.reused) / (time.perf_counter() - began)
            passes += 1
        context.append(token)
        thought += reader.thinking
        ended = token in rules.end_ids
        new = Delta() if ended else reader.add(token)
        if ended or n == most:
            new = new.then(reader.finish())
        text = rules.stops.add(new.text, ended or n == most)
        reason = "stop" if ended or rules.stops.found else "length" if n == most else None
        yield Step(
            token=token,
            text=text,
            reasoning=new.reasoning,
            tool_calls=new.tool_calls,
            finish_reason=reason,
            limit=None if reason != "length" else "context" if n == room else "max_tokens",
            logprobs=logprobs,
            prompt_tokens=size,
            cached_tokens=min(context.reused, size),
            prompt_tps=prompt_tps,
            generation_tokens=n,
            generation_tps=(passes - 1) / seconds if seconds else 0.0,
        )
        if reason:
            return
