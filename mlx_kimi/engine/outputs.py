"""What the engine produces: a `Step` for each token, and the `Completion` that steps add up to."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import mlx.core as mx

from mlx_kimi.utils import memory
from mlx_kimi.utils.units import GB

ToolCall = dict[str, Any]  # in the shape of OpenAI's API


class TokenLogprobs(NamedTuple):
    """A token's log-probability where it stands, and those of the likeliest tokens there, the best first."""

    token: int
    logprob: float
    top_logprobs: dict[int, float]


@dataclass(frozen=True)
class Step:
    """One generated token. An end-of-sequence token is a step too, with only the text that was still held back."""

    token: int
    text: str  # the answer's new text, in whole characters
    reasoning: str  # the new text of the model's reasoning
    tool_calls: tuple[ToolCall, ...]  # the tool calls that this token completed
    finish_reason: str | None  # "stop" or "length" on the last step, and None before it
    limit: Literal["max_tokens", "context"] | None  # the limit that cut the reply, if the reason is "length"
    logprobs: mx.array | None  # [vocabulary], if they were asked for. Resumed and inserted tokens have none
    prompt_tokens: int
    cached_tokens: int  # the prompt tokens that came from the prefix cache
    prompt_tps: float  # tokens a second, over the prompt tokens that were computed
    generation_tokens: int  # the reply's length so far, with this token
    generation_tps: float  # tokens a second since the first token, and so 0 on the first step
    from_draft: bool  # whether speculative decoding had guessed this token
    in_answer: bool  # whether the token is part of the answer's text, and not a marker, reasoning or a tool call
    tool_call_parts: tuple[dict[str, Any], ...]  # new fragments of tool calls, as OpenAI streams them
    reasoning_tokens: int = 0  # how many of `generation_tokens` are reasoning
    stop_string: str | None = None  # the one that ended the reply, if one did
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()  # if they were asked for: of each prompt token but the first
    logprob: float | None = None  # of this token, with the option `top_logprobs`
    top_logprobs: dict[int, float] | None = None  # with that option: those of the likeliest tokens, the best first
    experts_per_token: int | None = None  # these two are None unless the reply's routing is lossy
    prefer_cached: float | None = None

    @property
    def peak_memory(self) -> float:
        """The most memory that the process has used so far, in GB."""
        return memory.peak() / GB


class Output(NamedTuple):
    """One result of `Engine.step`: a request's next token, or the error that ended the request."""

    request_id: int
    result: Step | Exception


@dataclass
class Completion:
    """A reply so far: the sum of its steps."""

    tokens: list[int] = field(default_factory=list)
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # the finished calls
    # The calls as a client would join them from a stream, by their index. The last may be unfinished.
    streamed_tool_calls: dict[int, ToolCall] = field(default_factory=dict)
    drafted_tokens: int = 0
    last_step: Step | None = None  # it has the token counts and the speeds

    @property
    def finish_reason(self) -> str | None:
        return self.last_step.finish_reason if self.last_step else None

    def as_message(self) -> dict[str, Any]:
        """Returns the reply as the assistant's message in a chat."""
        message = {"role": "assistant", "content": self.text, "reasoning_content": self.reasoning}
        return message | ({"tool_calls": self.tool_calls} if self.tool_calls else {})

    def add(self, step: Step) -> None:
        self.tokens.append(step.token)
        self.text += step.text
        self.reasoning += step.reasoning
        self.tool_calls += step.tool_calls
        self.drafted_tokens += step.from_draft
        self.last_step = step
        for part in step.tool_call_parts:
            if "id" in part:
                call = {"id": part["id"], "type": "function", "function": dict(part["function"])}
                self.streamed_tool_calls[part["index"]] = call
            else:
                self.streamed_tool_calls[part["index"]]["function"]["arguments"] += part["function"]["arguments"]
