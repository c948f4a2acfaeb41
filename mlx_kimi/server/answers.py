"""Steps, in the shapes of OpenAI's replies. A whole reply is the sum of the chunks that would have been streamed."""

import secrets
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlx_kimi.engine.generation import Step
from mlx_kimi.server.parsing import Asked
from mlx_kimi.text import Tokenizer

Json = dict[str, Any]
_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for a log-probability that JSON cannot hold


@dataclass(frozen=True)
class Piece:
    """A step without its arrays, which stay in the model's thread."""

    step: Step
    logprobs: Json | None  # as a chat has them


def logprobs_of(step: Step, top: int | None, tokenizer: Tokenizer) -> Json | None:
    """For the answer's tokens only. They are the model's own, before the temperature and the filters."""
    if top is None or step.logprobs is None or not step.in_answer:
        return None
    scores = np.array(step.logprobs)

    def entry(token: int) -> Json:
        data, score = tokenizer.token_bytes(token), max(float(scores[token]), _IMPOSSIBLE)
        return {"token": data.decode(errors="replace"), "logprob": score, "bytes": list(data)}

    best = np.argpartition(-scores, top)[:top].tolist()
    return entry(step.token) | {"top_logprobs": list(map(entry, sorted(best, key=lambda token: -scores[token])))}


class Answer:
    def __init__(self, asked: Asked, model: str) -> None:
        self._asked, self._steps, self._logprobs = asked, list[Step](), list[Json]()
        self._offsets, self._length = list[int](), 0  # of those tokens in the text, and of the text
        name = f"{'chatcmpl' if asked.chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}

    def opening(self) -> Json:
        return self._chunk({"role": "assistant", "content": ""})

    def empty(self) -> Json:
        return self._chunk({})

    def add(self, piece: Piece) -> Json | None:
        """The chunk, if there is anything to tell."""
        step, known = piece.step, len(self._logprobs)
        self._steps.append(step)
        if piece.logprobs:
            self._logprobs.append(piece.logprobs)
            self._offsets.append(self._length)
        self._length += len(step.text)
        delta = {"content": step.text, "reasoning_content": step.reasoning, "tool_calls": step.tool_call_parts}
        delta = {name: value for name, value in delta.items() if value}
        return self._chunk(delta, self._scores(known) if piece.logprobs else None) if delta or piece.logprobs else None

    def closing(self) -> list[Json]:
        usage = self.empty() | {"choices": [], "usage": self._usage()}
        return [self._chunk({}, None, self._finish_reason()), *[usage] * self._asked.include_usage]

    def whole(self) -> Json:
        text, calls = "".join(step.text for step in self._steps), dict[int, Json]()
        for part in (part for step in self._steps for part in step.tool_call_parts):
            if "id" in part:
                calls[part["index"]] = {"id": part["id"], "type": "function", "function": dict(part["function"])}
            else:
                calls[part["index"]]["function"]["arguments"] += part["function"]["arguments"]
        message: Json = {"role": "assistant", "content": text or (None if calls else "")}
        if reasoning := "".join(step.reasoning for step in self._steps):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = list(calls.values())
        said = {"message": message} if self._asked.chat else {"text": text}
        scores = None if self._asked.top_logprobs is None else self._scores(0)
        return self._shaped("chat.completion", said, scores, self._finish_reason()) | {"usage": self._usage()}

    def _chunk(self, delta: Json, scores: Json | None = None, reason: str | None = None) -> Json:
        said = {"delta": delta} if self._asked.chat else {"text": delta.get("content", "")}
        return self._shaped("chat.completion.chunk", said, scores, reason)

    def _shaped(self, kind: str, said: Json, scores: Json | None, reason: str | None) -> Json:
        choice = {"index": 0, **said, "logprobs": scores, "finish_reason": reason}
        return {**self._head, "object": kind if self._asked.chat else "text_completion", "choices": [choice]}

    def _scores(self, start: int) -> Json:
        entries = self._logprobs[start:]
        if self._asked.chat:
            return {"content": entries}
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{own["token"]: own["logprob"] for own in e["top_logprobs"][::-1]} for e in entries],
            "text_offset": self._offsets[start:],
        }

    def _finish_reason(self) -> str:
        called, reason = any(step.tool_calls for step in self._steps), self._steps[-1].finish_reason
        return "length" if reason == "length" else "tool_calls" if called else "stop"

    def _usage(self) -> Json:
        last = self._steps[-1]
        return {
            "prompt_tokens": last.prompt_tokens,
            "completion_tokens": last.generation_tokens,
            "total_tokens": last.prompt_tokens + last.generation_tokens,
            "prompt_tokens_details": {"cached_tokens": last.cached_tokens},
        }
