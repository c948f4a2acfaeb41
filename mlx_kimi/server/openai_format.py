"""A reply in the shapes of OpenAI's API: as streamed chunks, or as one response that is the sum of those chunks."""

import secrets
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlx_kimi.engine.outputs import Completion, Step
from mlx_kimi.server.parsing import ApiRequest
from mlx_kimi.text import Tokenizer

Json = dict[str, Any]
_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


@dataclass(frozen=True)
class TokenEvent:
    """A step as it crosses from the model's thread to the event loop. MLX arrays cannot, so its logprobs are JSON."""

    step: Step
    logprobs: Json | None  # in the shape that chat completions have


def format_logprobs(step: Step, top_count: int | None, tokenizer: Tokenizer) -> Json | None:
    """Returns a token's log-probability and the likeliest alternatives. Only the answer's tokens have them."""
    if top_count is None or step.logprobs is None or not step.in_answer:
        return None
    scores = np.array(step.logprobs)

    def entry(token: int) -> Json:
        data = tokenizer.token_bytes(token)
        logprob = max(float(scores[token]), _MIN_LOGPROB)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    best = sorted(np.argpartition(-scores, top_count)[:top_count].tolist(), key=lambda token: -scores[token])
    return entry(step.token) | {"top_logprobs": [entry(token) for token in best]}


class ResponseBuilder:
    """Collects one request's tokens, and formats them as a chat completion or a text completion."""

    def __init__(self, request: ApiRequest, model_name: str) -> None:
        self._request = request
        self._completion = Completion()
        self._logprobs: list[Json] = []
        self._text_offsets: list[int] = []  # where the token of each of those begins in the text
        response_id = f"{'chatcmpl' if request.is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._header = {"id": response_id, "created": int(time.time()), "model": model_name}

    def first_chunk(self) -> Json:
        return self._chunk({"role": "assistant", "content": ""})

    def empty_chunk(self) -> Json:
        return self._chunk({})

    def add(self, event: TokenEvent) -> Json | None:
        """Adds a token to the reply. Returns its chunk, unless the token gives a client nothing new."""
        step = event.step
        if event.logprobs:
            self._logprobs.append(event.logprobs)
            self._text_offsets.append(len(self._completion.text))
        self._completion.add(step)
        parts = {"content": step.text, "reasoning_content": step.reasoning, "tool_calls": step.tool_call_parts}
        delta = {name: value for name, value in parts.items() if value}
        if event.logprobs:
            return self._chunk(delta, self._logprobs_from(len(self._logprobs) - 1))
        return self._chunk(delta) if delta else None

    def last_chunks(self) -> list[Json]:
        """Returns the chunk with the finish reason, and then the one with the usage if that was asked for."""
        chunks = [self._chunk({}, finish_reason=self._finish_reason())]
        if self._request.include_usage:
            chunks.append(self.empty_chunk() | {"choices": [], "usage": self._usage()})
        return chunks

    def whole_response(self) -> Json:
        completion = self._completion
        calls = list(completion.streamed_tool_calls.values())
        message: Json = {"role": "assistant", "content": completion.text or (None if calls else "")}
        if completion.reasoning:
            message["reasoning_content"] = completion.reasoning
        if calls:
            message["tool_calls"] = calls
        content = {"message": message} if self._request.is_chat else {"text": completion.text}
        logprobs = None if self._request.top_logprobs is None else self._logprobs_from(0)
        return self._envelope("chat.completion", content, logprobs, self._finish_reason()) | {"usage": self._usage()}

    def _chunk(self, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
        content = {"delta": delta} if self._request.is_chat else {"text": delta.get("content", "")}
        return self._envelope("chat.completion.chunk", content, logprobs, finish_reason)

    def _envelope(self, chat_object: str, content: Json, logprobs: Json | None, finish_reason: str | None) -> Json:
        choice = {"index": 0, **content, "logprobs": logprobs, "finish_reason": finish_reason}
        kind = chat_object if self._request.is_chat else "text_completion"
        return {**self._header, "object": kind, "choices": [choice]}

    def _logprobs_from(self, start: int) -> Json:
        entries = self._logprobs[start:]
        if self._request.is_chat:
            return {"content": entries}
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            # Reversed, so that of two tokens with the same text the likelier one is kept.
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in entry["top_logprobs"][::-1]} for entry in entries
            ],
            "text_offset": self._text_offsets[start:],
        }

    def _finish_reason(self) -> str:
        if self._completion.finish_reason == "length":
            return "length"
        return "tool_calls" if self._completion.tool_calls else "stop"

    def _usage(self) -> Json:
        last = self._completion.last_step
        assert last, "a reply has at least one token"
        return {
            "prompt_tokens": last.prompt_tokens,
            "completion_tokens": last.generation_tokens,
            "total_tokens": last.prompt_tokens + last.generation_tokens,
            "prompt_tokens_details": {"cached_tokens": last.cached_tokens},
        }
