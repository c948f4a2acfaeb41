"""The token loop. It never runs a pass ahead: here a pass takes seconds, and the last would be wasted."""

import time
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import count

from mlx_kimi.decoding.sampling import Sampler
from mlx_kimi.decoding.stops import Stops
from mlx_kimi.runner import Model, Progress
from mlx_kimi.text.tokenizer import Reader


@dataclass(frozen=True)
class Step:
    """One generated token. The token that ends a reply is a step too, and adds no text."""

    token: int
    text: str  # what the answer gained, in whole characters
    reasoning: str  # what the model's thinking gained
    finish_reason: str | None  # on the last step, "stop" or "length"
    prompt_tokens: int
    prompt_tps: float
    generation_tokens: int
    generation_tps: float  # of the passes after the prompt's; 0 on the first step


def decode(
    model: Model,
    prompt: Sequence[int],
    max_tokens: int | None,
    sample: Sampler,
    reader: Reader,
    stops: Stops,
    end_ids: Set[int],
    progress: Progress | None,
) -> Iterator[Step]:
    room = model.plan.context - len(prompt) + 1  # the last token is never fed back
    limit = room if max_tokens is None else min(max_tokens, room)
    if room > 0:
        model.prepare(len(prompt), max_tokens)
    cache, began = model.make_cache(), time.perf_counter()
    token = sample(model.next_logits(prompt, cache, progress))
    prompt_tps, seconds = len(prompt) / (time.perf_counter() - began), 0.0
    for n in count(1):
        reasoning, text = ("", "") if token in end_ids else reader.add(token)
        last = token in end_ids or n == limit
        if last:
            held_reasoning, held_text = reader.finish()
            reasoning, text = reasoning + held_reasoning, text + held_text
        text = stops.add(text, last)
        reason = "stop" if stops.found or token in end_ids else "length" if last else None
        yield Step(token, text, reasoning, reason, len(prompt), prompt_tps, n, (n - 1) / seconds if seconds else 0.0)
        if reason:
            return
        began = time.perf_counter()  # time spent by the caller does not count
        token = sample(model.next_logits([token], cache))
        seconds += time.perf_counter() - began
