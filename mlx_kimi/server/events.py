"""The one stream of events that every dialect writes from.

A reply is a series of parts: reasoning, text and tool calls. Each part starts, grows by deltas, and ends before the
next one starts. A whole response is the sum of the same events that a stream would have sent.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mlx_kimi.engine.outputs import Step, TokenLogprobs
from mlx_kimi.server.errors import ApiError
from mlx_kimi.server.validation import Json
from mlx_kimi.text import Tokenizer

PartKind = Literal["reasoning", "text", "tool_call"]
_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


class Token(NamedTuple):
    """A step as it crosses from the model's thread to the event loop. MLX arrays cannot, so it has none."""

    choice: int
    step: Step
    logprobs: TokenLogprobs | None


@dataclass
class Part:
    kind: PartKind
    index: int  # among the reply's parts
    text: str = ""  # for a tool call, its arguments as JSON
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    call_id: str = ""
    name: str = ""
    is_cut: bool = False  # whether the reply reached a limit inside it


class Event(NamedTuple):
    type: Literal["start", "delta", "end"]
    part: Part
    text: str = ""
    logprobs: tuple[TokenLogprobs, ...] = ()


class Reply:
    """One choice's parts so far."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.last_step: Step  # there is one once a token has been added
        self.made_calls = False  # whether any tool call is finished

    def text_of(self, kind: PartKind) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def add(self, token: Token) -> Iterator[Event]:
        """Yields a token's events. Each part is as it was at its event until the next is asked for."""
        step = self.last_step = token.step
        self.made_calls |= bool(step.tool_calls)
        fragments = list(step.tool_call_parts)
        while fragments and "id" not in fragments[0]:  # the open call goes on before anything else starts
            yield from self._extend("tool_call", fragments.pop(0)["function"]["arguments"])
        if step.reasoning:
            yield from self._extend("reasoning", step.reasoning)
        logprobs = (token.logprobs,) if token.logprobs and step.in_answer else ()
        if step.text or logprobs:
            yield from self._extend("text", step.text, logprobs)
        for fragment in fragments:
            if "id" in fragment:
                yield from self._start("tool_call", fragment["id"], fragment["function"]["name"])
            else:
                yield from self._extend("tool_call", fragment["function"]["arguments"])
        if step.finish_reason and self.parts:
            self.parts[-1].is_cut = step.finish_reason == "length"
            yield Event("end", self.parts[-1])

    def _start(self, kind: PartKind, call_id: str = "", name: str = "") -> Iterator[Event]:
        if self.parts:
            yield Event("end", self.parts[-1])
        self.parts.append(Part(kind, len(self.parts), call_id=call_id, name=name))
        yield Event("start", self.parts[-1])

    def _extend(self, kind: PartKind, text: str, logprobs: tuple[TokenLogprobs, ...] = ()) -> Iterator[Event]:
        if not self.parts or self.parts[-1].kind != kind:
            yield from self._start(kind)
        part = self.parts[-1]
        part.text += text
        part.logprobs += logprobs
        yield Event("delta", part, text, logprobs)


class Writer(ABC):
    """Writes one HTTP request's replies in a dialect. It is given every token, whether or not its chunks are sent."""

    @abstractmethod
    def start(self) -> list[Json]:
        """Returns the chunks that open a stream."""

    @abstractmethod
    def add(self, token: Token) -> list[Json]:
        """Takes a token, and returns its chunks."""

    @abstractmethod
    def keep_alive(self) -> Json:
        """Returns a chunk that says nothing. Some clients do not count a comment in the stream as a sign of life."""

    @abstractmethod
    def end(self) -> list[Json]:
        """Returns the chunks that close a stream, once every choice has ended."""

    @abstractmethod
    def fail(self, error: ApiError) -> Json:
        """Returns the chunk that closes a stream after an error."""

    @abstractmethod
    def whole(self) -> Json:
        """Returns the response to a request that is not streamed, once every choice has ended."""

    def frame(self, chunk: Json) -> str:
        """Returns a chunk as a server-sent event."""
        return f"event: {chunk['type']}\ndata: {json.dumps(chunk)}\n\n"

    trailer = ""  # what follows a stream's last chunk


def logprobs_json(logprobs: TokenLogprobs, tokenizer: Tokenizer) -> Json:
    """Returns a token's log-probability and the likeliest alternatives, in OpenAI's shape."""

    def entry(token: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": max(logprob, _MIN_LOGPROB), "bytes": list(data)}

    return entry(*logprobs[:2]) | {"top_logprobs": [entry(*top) for top in logprobs.top_logprobs.items()]}
