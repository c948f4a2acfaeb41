"""A reply as one of Anthropic's messages."""

import hashlib
import secrets
from contextlib import suppress

from pydantic_core import from_json

from mlx_kimi.server.errors import ApiError
from mlx_kimi.server.events import Event, Part, Reply, Token, Writer
from mlx_kimi.server.validation import Json
from mlx_kimi.text.chat_options import decoded_arguments

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_call": ("input_json_delta", "partial_json"),
}
_LIMITS = {"max_tokens": "max_tokens", "context": "model_context_window_exceeded"}


class MessageWriter(Writer):
    def __init__(self, model_name: str, prompt_tokens: int) -> None:
        self._reply = Reply()
        self._empty_message: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(prompt_tokens, 0, 0),  # how much of the prompt is cached is known only later
        }

    def start(self) -> list[Json]:
        return [{"type": "message_start", "message": self._empty_message}]

    def keep_alive(self) -> Json:
        return {"type": "ping"}

    def add(self, token: Token) -> list[Json]:
        return [chunk | {"index": event.part.index} for event in self._reply.add(token) for chunk in _chunks(event)]

    def end(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._stop(), "usage": self._usage()}, {"type": "message_stop"}]

    def fail(self, error: ApiError) -> Json:
        return error.anthropic_body()

    def whole(self) -> Json:
        content = list(map(_block, self._reply.parts))
        return self._empty_message | self._stop() | {"content": content, "usage": self._usage()}

    def _stop(self) -> Json:
        step = self._reply.last_step
        if step.limit:
            reason = _LIMITS[step.limit]
        elif step.stop_string:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if self._reply.made_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": step.stop_string}

    def _usage(self) -> Json:
        step = self._reply.last_step
        return _usage(step.prompt_tokens, step.cached_tokens, step.generation_tokens)


def _usage(prompt_tokens: int, cached_tokens: int, output_tokens: int) -> Json:
    """Unlike OpenAI's, this count of input tokens leaves out the cached ones."""
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": output_tokens,
    }


def _chunks(event: Event) -> list[Json]:
    part = event.part
    if event.type == "start":
        return [{"type": "content_block_start", "content_block": _block(part)}]
    if event.type == "delta":
        kind, field = _DELTAS[part.kind]
        return [{"type": "content_block_delta", "delta": {"type": kind, field: event.text}}]
    signature = {"type": "content_block_delta", "delta": {"type": "signature_delta", "signature": _signature(part)}}
    return [signature, {"type": "content_block_stop"}] if part.kind == "reasoning" else [{"type": "content_block_stop"}]


def _block(part: Part) -> Json:
    if part.kind == "text":
        return {"type": "text", "text": part.text}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": _signature(part)}
    arguments = decoded_arguments(part.text)
    if part.is_cut:
        with suppress(ValueError):
            arguments = from_json(part.text, allow_partial=True)  # as Anthropic's SDK reads a stream that is cut
    return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": arguments}


def _signature(part: Part) -> str:
    """Clients send back only the reasoning that has a signature. This server does not check it."""
    return hashlib.sha256(part.text.encode()).hexdigest() if part.text else ""
