"""Replies as chat completions and as text completions."""

import codecs
import json
import secrets
import time
from collections.abc import Sequence
from typing import NamedTuple

from mlx_kimi.engine.outputs import TokenLogprobs
from mlx_kimi.engine.request import Request
from mlx_kimi.server.errors import ApiError
from mlx_kimi.server.events import Event, Reply, Token, Writer, logprobs_json
from mlx_kimi.server.requests import Served
from mlx_kimi.server.validation import Json


class _CompletionWriter(Writer):
    """What the two kinds of completion share. Each prompt has `n` consecutive choices."""

    trailer = "data: [DONE]\n\n"
    id_prefix: str
    chunk_object: str

    def __init__(
        self, served: Served, choices: Sequence[Request], n: int, has_logprobs: bool, include_usage: bool
    ) -> None:
        self._tokenizer = served.tokenizer
        self._choices = choices
        self._n = n
        self._has_logprobs = has_logprobs
        self._include_usage = include_usage
        self._replies = [Reply() for _ in choices]
        response_id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._header = {"id": response_id, "created": int(time.time()), "model": served.name}

    def end(self) -> list[Json]:
        return [self._envelope(self.chunk_object, []) | {"usage": self._usage()}] if self._include_usage else []

    def fail(self, error: ApiError) -> Json:
        return error.openai_body()

    def frame(self, chunk: Json) -> str:
        return f"data: {json.dumps(chunk)}\n\n"

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {**self._header, "object": kind, "choices": choices}

    def _chunk(self, index: int, content: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
        choice = {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}
        return self._envelope(self.chunk_object, [choice])

    def _finish_reason(self, index: int) -> str:
        reply = self._replies[index]
        if reply.last_step.finish_reason == "length":
            return "length"
        return "tool_calls" if reply.made_calls else "stop"

    def _num_generated(self) -> int:
        return sum(reply.last_step.generation_tokens for reply in self._replies)

    def _usage(self) -> Json:
        steps = [reply.last_step for reply in self._replies]
        prompt_tokens = sum(step.prompt_tokens for step in steps[:: self._n])
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._num_generated(),
            "total_tokens": prompt_tokens + self._num_generated(),
            "prompt_tokens_details": {"cached_tokens": sum(step.cached_tokens for step in steps[:: self._n])},
            "completion_tokens_details": {"reasoning_tokens": sum(step.reasoning_tokens for step in steps)},
        }


class ChatWriter(_CompletionWriter):
    id_prefix = "chatcmpl"
    chunk_object = "chat.completion.chunk"

    def start(self) -> list[Json]:
        return [self._chunk(i, {"delta": {"role": "assistant", "content": ""}}) for i in range(len(self._replies))]

    def keep_alive(self) -> Json:
        return self._chunk(0, {"delta": {}})

    def add(self, token: Token) -> list[Json]:
        reply = self._replies[token.choice]
        chunks = [
            self._chunk(token.choice, {"delta": delta}, self._logprobs(event.logprobs) if event.logprobs else None)
            for event in reply.add(token)
            if (delta := _delta(event, reply))
        ]
        if token.step.finish_reason:
            chunks.append(self._chunk(token.choice, {"delta": {}}, finish_reason=self._finish_reason(token.choice)))
        return chunks

    def whole(self) -> Json:
        choices = []
        for index, reply in enumerate(self._replies):
            calls = [
                {"id": part.call_id, "type": "function", "function": {"name": part.name, "arguments": part.text}}
                for part in reply.parts
                if part.kind == "tool_call"
            ]
            message: Json = {"role": "assistant", "content": reply.text_of("text") or (None if calls else "")}
            if reasoning := reply.text_of("reasoning"):
                message["reasoning_content"] = reasoning
            if calls:
                message["tool_calls"] = calls
            scores = [each for part in reply.parts for each in part.logprobs]
            logprobs = self._logprobs(scores) if self._has_logprobs else None
            reason = self._finish_reason(index)
            choices.append({"index": index, "message": message, "logprobs": logprobs, "finish_reason": reason})
        return self._envelope("chat.completion", choices) | {"usage": self._usage()}

    def _logprobs(self, scores: Sequence[TokenLogprobs]) -> Json:
        return {"content": [logprobs_json(each, self._tokenizer) for each in scores]}


def _delta(event: Event, reply: Reply) -> Json | None:
    part = event.part
    if part.kind != "tool_call":
        return (
            {"content" if part.kind == "text" else "reasoning_content": event.text} if event.type == "delta" else None
        )
    call: Json = {"index": sum(other.kind == "tool_call" for other in reply.parts[: part.index])}
    if event.type == "start":
        call |= {"id": part.call_id, "type": "function", "function": {"name": part.name, "arguments": ""}}
    else:
        call["function"] = {"arguments": event.text}
    return None if event.type == "end" else {"tool_calls": [call]}


class Echo(NamedTuple):
    """A prompt that is to be sent back before its continuation."""

    text: str
    is_alone: bool  # whether no continuation is wanted


class TextWriter(_CompletionWriter):
    id_prefix = "cmpl"
    chunk_object = "text_completion"

    def __init__(
        self,
        served: Served,
        choices: Sequence[Request],
        n: int,
        has_logprobs: bool,
        include_usage: bool,
        echoes: Sequence[Echo],
    ) -> None:
        super().__init__(served, choices, n, has_logprobs, include_usage)
        self._echoes = echoes
        self._only_echoes = any(echo.is_alone for echo in echoes)
        self._texts = [""] * len(choices)
        self._scores: list[list[Json]] = [[] for _ in choices]  # each has a token's value for each column

    def start(self) -> list[Json]:
        return [self.keep_alive()]

    def keep_alive(self) -> Json:
        return self._chunk(0, {"text": ""})

    def add(self, token: Token) -> list[Json]:
        index, step = token.choice, token.step
        text = "".join(event.text for event in self._replies[index].add(token))
        scores = self._scores[index]
        num_sent, length_sent = len(scores), len(self._texts[index])
        if self._echoes and step.generation_tokens == 1:
            self._texts[index] = self._echoes[index].text
            if self._has_logprobs:
                scores += self._prompt_scores(self._choices[index].prompt.ids[0], step.prompt_logprobs)
        if not self._only_echoes:
            # lm-eval takes the last entry after an echo to be the generated token's, even if that is the end token.
            if token.logprobs and (step.in_answer or self._echoes):
                scores.append(self._score(token.logprobs, len(self._texts[index])))
            self._texts[index] += text
        chunks = []
        if scores[num_sent:] or self._texts[index][length_sent:]:
            logprobs = _columns(scores[num_sent:]) if self._has_logprobs else None
            chunks.append(self._chunk(index, {"text": self._texts[index][length_sent:]}, logprobs))
        if step.finish_reason:
            chunks.append(self._chunk(index, {"text": ""}, finish_reason=self._finish_reason(index)))
        return chunks

    def whole(self) -> Json:
        choices = []
        for index, (text, scores) in enumerate(zip(self._texts, self._scores, strict=True)):
            logprobs = _columns(scores) if self._has_logprobs else None
            reason = self._finish_reason(index)
            choices.append({"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason})
        return self._envelope(self.chunk_object, choices) | {"usage": self._usage()}

    def _finish_reason(self, index: int) -> str:
        return "length" if self._only_echoes else super()._finish_reason(index)

    def _num_generated(self) -> int:
        return 0 if self._only_echoes else super()._num_generated()

    def _prompt_scores(self, first_token: int, others: Sequence[TokenLogprobs]) -> list[Json]:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        scores = []
        offset = 0
        for logprobs in (TokenLogprobs(first_token, 0.0, {}), *others):
            scores.append(self._score(logprobs, offset))
            offset += len(decoder.decode(self._tokenizer.token_bytes(logprobs.token)))
        scores[0] |= {"token_logprobs": None, "top_logprobs": None}  # nothing predicts the first token
        return scores

    def _score(self, logprobs: TokenLogprobs, offset: int) -> Json:
        entry = logprobs_json(logprobs, self._tokenizer)
        # Reversed, so that of two tokens with the same text the likelier one is kept.
        top = {other["token"]: other["logprob"] for other in entry["top_logprobs"][::-1]}
        return {
            "tokens": entry["token"],
            "token_logprobs": entry["logprob"],
            "top_logprobs": top,
            "text_offset": offset,
        }


def _columns(scores: Sequence[Json]) -> Json:
    names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    return {name: [score[name] for score in scores] for name in names}
