"""A reply as a response of OpenAI's Responses API."""

import base64
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import count

from mlx_kimi.engine.outputs import TokenLogprobs
from mlx_kimi.server.errors import ApiError
from mlx_kimi.server.events import Event, Part, Reply, Token, Writer, logprobs_json
from mlx_kimi.server.requests import Served
from mlx_kimi.server.validation import Json

# Some clients send back only a reasoning item's `encrypted_content`. Ours is this prefix, and the text in base64.
REASONING_PREFIX = "mlx_kimi.1:"
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "tool_call": "fc"}
_EVENT_NAMES = {"reasoning": "reasoning_text", "text": "output_text", "tool_call": "function_call_arguments"}


class ResponseWriter(Writer):
    def __init__(
        self,
        served: Served,
        settings: Json,
        namespaced: Mapping[str, tuple[str, str]],
        has_reasoning_copy: bool,
        save: Callable[[Json], None] | None,
    ) -> None:
        """`namespaced` has the namespace and the name of a function, by the one name that the model knows it by."""
        self._tokenizer = served.tokenizer
        self._namespaced = namespaced
        self._has_reasoning_copy = has_reasoning_copy
        self._save = save
        self._reply = Reply()
        self._key = secrets.token_hex(16)
        self._sequence_numbers = count()
        self._unfinished = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": served.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **settings,
        }

    def start(self) -> list[Json]:
        return [self._chunk("created", response=self._unfinished), self.keep_alive()]

    def keep_alive(self) -> Json:
        return self._chunk("in_progress", response=self._unfinished)

    def add(self, token: Token) -> list[Json]:
        return [chunk for event in self._reply.add(token) for chunk in self._chunks(event)]

    def end(self) -> list[Json]:
        response = self.whole()
        return [self._chunk(response["status"], response=response)]

    def fail(self, error: ApiError) -> Json:
        details = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        # OpenAI's SDK raises only for an "error" at the top.
        response = self._unfinished | {"status": "failed", "error": details}
        return self._chunk("failed", response=response, **error.openai_body())

    def whole(self) -> Json:
        step = self._reply.last_step
        response = self._unfinished | {
            "status": "incomplete" if step.limit else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if step.limit else None,
            "output": list(map(self._item, self._reply.parts)),
            "usage": {
                "input_tokens": step.prompt_tokens,
                "input_tokens_details": {"cached_tokens": step.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": step.generation_tokens,
                "output_tokens_details": {"reasoning_tokens": step.reasoning_tokens},
                "total_tokens": step.prompt_tokens + step.generation_tokens,
            },
        }
        if self._save:
            self._save(response)
        return response

    def _chunk(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers), **fields}

    def _chunks(self, event: Event) -> list[Json]:
        part = event.part
        place: Json = {"item_id": self._item_id(part), "output_index": part.index}
        if part.kind != "tool_call":
            place["content_index"] = 0
        name = _EVENT_NAMES[part.kind]
        scores = event.logprobs if event.type == "delta" else part.logprobs
        extra = {"logprobs": self._logprobs(scores)} if part.kind == "text" else {}
        if event.type == "delta":
            return [self._chunk(f"{name}.delta", **place, delta=event.text, **extra)]

        item = self._item(part)
        if event.type == "start":
            empty: Json = item | {"status": "in_progress"} | ({} if part.kind == "tool_call" else {"content": []})
            chunks = [self._chunk("output_item.added", output_index=part.index, item=empty)]
            return chunks + [self._chunk("content_part.added", **place, part=each) for each in item.get("content", ())]
        whole = {"arguments": part.text, "name": item["name"]} if part.kind == "tool_call" else {"text": part.text}
        chunks = [self._chunk(f"{name}.done", **place, **whole, **extra)]
        chunks += [self._chunk("content_part.done", **place, part=each) for each in item.get("content", ())]
        return [*chunks, self._chunk("output_item.done", output_index=part.index, item=item)]

    def _item_id(self, part: Part) -> str:
        return f"{_ID_PREFIXES[part.kind]}_{part.index}_{self._key}"

    def _item(self, part: Part) -> Json:
        item: Json = {"id": self._item_id(part), "status": "incomplete" if part.is_cut else "completed"}
        if part.kind == "text":
            text = {
                "type": "output_text",
                "text": part.text,
                "annotations": [],
                "logprobs": self._logprobs(part.logprobs),
            }
            return item | {"type": "message", "role": "assistant", "content": [text]}
        if part.kind == "reasoning":
            if self._has_reasoning_copy and part.text:
                item["encrypted_content"] = REASONING_PREFIX + base64.b64encode(part.text.encode()).decode()
            return item | {
                "type": "reasoning",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": part.text}],
            }
        item |= {"type": "function_call", "call_id": part.call_id, "name": part.name, "arguments": part.text}
        if part.name in self._namespaced:
            item["namespace"], item["name"] = self._namespaced[part.name]
        return item

    def _logprobs(self, scores: Sequence[TokenLogprobs]) -> list[Json]:
        return [logprobs_json(each, self._tokenizer) for each in scores]
