"""A conversation's messages, and what can be done to its last reply. The terminal and the notebook only show it."""

import base64
import os
import time
import warnings
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from mlx_kimi import durable
from mlx_kimi.checkpoint import files
from mlx_kimi.decoding import state_file
from mlx_kimi.decoding.loop import Step
from mlx_kimi.errors import Error, InputError
from mlx_kimi.generate import stream_generate
from mlx_kimi.runner import Model
from mlx_kimi.text.tokenizer import Tokenizer, as_ids, checked_messages
from mlx_kimi.units import GB

FORMAT_VERSION = 1
_KIND = "mlx_kimi conversation"
Steps = Generator[Step, None, None]


class Conversation:
    """Each of `send`, `send_results`, `retry` and `resume` gives steps. However those end, the reply so far is kept."""

    def __init__(self, model: Model, tokenizer: Tokenizer, system: str | None = None, **options: Any) -> None:
        self.model, self.tokenizer, self.options, self._system = model, tokenizer, options, system
        self.reset()

    def reset(self) -> None:
        self.messages: list[dict[str, Any]] = (
            [] if self._system is None else [{"role": "system", "content": self._system}]
        )
        self.tokens: list[int] | None = None  # of the last reply
        self.cut_by: str | None = None  # "max_tokens", "context" or "interrupt", if it did not end
        self.status = ""
        self._last_options: dict[str, Any] = {}

    def send(self, text: str, images: Sequence[object] = (), **options: Any) -> Steps:
        parts = [*map(image_part, images), {"type": "text", "text": text}]
        return self._reply([*self.messages, {"role": "user", "content": parts if images else text}], [], options)

    def send_results(self, results: Sequence[str], **options: Any) -> Steps:
        calls = self.messages[-1].get("tool_calls", []) if self.messages else []
        if not calls or len(results) != len(calls):
            raise InputError(f"The last reply made {len(calls)} tool calls, and {len(results)} results were given.")
        pairs = zip(calls, results, strict=True)
        added = [{"role": "tool", "tool_call_id": call["id"], "content": result} for call, result in pairs]
        return self._reply(self.messages + added, [], options)

    def retry(self, **options: Any) -> Steps:
        if self.tokens is None:
            raise InputError("There is no reply to make again.")
        return self._reply(self.messages[:-1], [], self._last_options | options)

    def resume(self, **options: Any) -> Steps:
        """The steps start from the reply's first token. Those that it already had cost nothing."""
        if self.tokens is None or self.cut_by is None:
            raise InputError("There is no reply that was cut.")
        return self._reply(self.messages[:-1], self.tokens, self._last_options | options)

    def _reply(self, history: list[dict[str, Any]], begun: list[int], options: dict[str, Any]) -> Steps:
        settings = self.options | options
        if settings.get("max_tokens") not in (None, -1) and begun:
            settings["max_tokens"] += len(begun)
        stream = stream_generate(
            self.model, self.tokenizer, history, begun=begun, **settings
        )  # raises before any change
        self._last_options = options
        return self._recorded(stream, history, len(begun))

    def _recorded(self, stream: Steps, history: list[dict[str, Any]], repeated: int) -> Steps:
        reply: dict[str, Any] = {"role": "assistant", "content": "", "reasoning_content": ""}
        tokens, before, began = list[int](), self.model.stats, time.monotonic()

        def keep() -> None:
            self.messages, self.tokens, self.cut_by = [*history, reply], tokens, "interrupt"

        self.status = ""
        if not repeated:
            keep()
        with closing(stream):
            for step in stream:
                tokens.append(step.token)
                reply["content"] += step.text
                reply["reasoning_content"] += step.reasoning
                if step.tool_calls:
                    reply.setdefault("tool_calls", []).extend(step.tool_calls)
                if len(tokens) == repeated:  # until now, the old record had more
                    keep()
                if step.finish_reason:
                    self.cut_by = step.limit
                stats = self.model.stats - before
                self.status = (
                    f"{len(tokens):,} tokens, {step.generation_tps:.3g} tok/s, {stats.hit_rate:.0%} hit rate, "
                    f"disk {stats.bytes_read / GB / (time.monotonic() - began):.2f} GB/s, "
                    f"{step.cached_tokens:,} of {step.prompt_tokens:,} prompt tokens cached"
                )
                yield step

    def save(self, path: str | os.PathLike[str]) -> None:
        """The messages with their images, and beside them the model's state, as FILE.state."""
        file = Path(path).expanduser()
        state_file.check_place(file)
        if file.exists() and file.stat().st_size:
            try:
                _read(file)
            except Error as error:
                raise InputError(f"{file} exists and is not a saved conversation. Choose another name.") from error
        saved = {"kind": _KIND, "format_version": FORMAT_VERSION, "model": self.model.identity()["model"]}
        saved |= {"messages": self.messages, "tokens": self.tokens, "cut_by": self.cut_by}
        durable.write(file, durable.as_json(saved | {"thinking": self._thinking()}))
        state_file.save(self.model, _state_of(file))

    def load(self, path: str | os.PathLike[str]) -> None:
        file = Path(path).expanduser()
        saved = _read(file)
        with files.parsing(file):
            messages, tokens = [dict(message) for message in checked_messages(saved["messages"])], saved["tokens"]
            tokens, same = None if tokens is None else as_ids(tokens), saved["model"] == self.model.identity()["model"]
            cut_by, thinking = saved["cut_by"] if same else None, saved["thinking"]
        self.messages, self.tokens, self.cut_by = messages, tokens, cut_by
        self._last_options = {} if thinking is None else {"thinking": thinking}  # a cut reply resumes as it began
        try:
            if _state_of(file).exists():
                state_file.restore(self.model, _state_of(file))
        except InputError as error:
            warnings.warn(f"The conversation is loaded, but will be read again. {error}", stacklevel=2)

    def _thinking(self) -> bool | None:
        return (self.options | self._last_options).get("thinking")


def image_part(source: object) -> dict[str, str]:
    """It holds the image itself, so that the conversation does not change when the file does."""
    from mlx_kimi.images.opening import as_file, open_image

    open_image(source)
    return {"type": "image", "image": f"data:image/*;base64,{base64.b64encode(as_file(source)).decode()}"}


def _state_of(file: Path) -> Path:
    return file.with_name(f"{file.name}.state")


def _read(file: Path) -> dict[str, Any]:
    try:
        saved = files.read_json(file)
    except Error as error:
        raise InputError(
            f"{file} is {'not a saved conversation, or is damaged' if file.exists() else 'missing'}."
        ) from error
    if (saved.get("kind"), saved.get("format_version")) != (_KIND, FORMAT_VERSION):
        raise InputError(f"{file} is not a conversation that this version of mlx_kimi saved.")
    return saved
