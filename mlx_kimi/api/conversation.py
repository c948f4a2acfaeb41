"""A conversation's messages, and what can be done to its last reply. The terminal and the notebook only show it."""

import base64
import os
import time
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from mlx_kimi.api.generate import stream_generate
from mlx_kimi.checkpoint import files
from mlx_kimi.engine.generation import Step
from mlx_kimi.engine.prefix_cache import state_file
from mlx_kimi.engine.runner import Model
from mlx_kimi.errors import Error, InputError
from mlx_kimi.text.tokenizer import Tokenizer, as_ids, checked_messages
from mlx_kimi.utils import durable
from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.units import GB

FORMAT_VERSION = 1
_KIND = "mlx_kimi conversation"
# The options under which a reply's tokens mean what they do.
_SHAPING = ("thinking", "thinking_effort", "tools", "tool_choice", "response_format", "stop", "max_image_tokens")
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
        self._shape: dict[str, Any] = {}  # the last reply's options among _SHAPING
        self._run: list[int] = []  # the keys of its snapshots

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
        return self._reply(self.messages[:-1], [], self._last_options | options, replace_at=1)

    def resume(self, **options: Any) -> Steps:
        """The steps start from the reply's first token. Those that it already had cost nothing."""
        if self.tokens is None or self.cut_by is None:
            raise InputError("There is no reply that was cut.")
        if changed := [name for name in _SHAPING if name in options and options[name] != self._shape.get(name)]:
            raise InputError(f"A reply goes on as it began, so {changed[0]} cannot change. Leave it out, or retry.")
        return self._reply(self.messages[:-1], self.tokens, self._last_options | options, len(self.tokens))

    def _reply(
        self, history: list[dict[str, Any]], begun: list[int], options: dict[str, Any], replace_at: int = 0
    ) -> Steps:
        """The conversation changes once the reply has `replace_at` tokens, so an interrupt loses no earlier one."""
        settings = self.options | options
        if begun:
            settings = {name: value for name, value in settings.items() if name not in _SHAPING} | self._shape
            if settings.get("max_tokens") not in (None, -1):
                settings["max_tokens"] += len(begun)
        stream = stream_generate(self.model, self.tokenizer, history, begun=begun, **settings)  # checks them at once

        def keep(reply: dict[str, Any], tokens: list[int]) -> None:
            if len(tokens) == replace_at:
                self.messages, self.tokens, self._last_options = [*history, reply], tokens, options
                self._shape = {name: settings[name] for name in _SHAPING if name in settings}
                self.cut_by = "max_tokens" if settings.get("max_tokens") == 0 else "interrupt"

        return self._recorded(stream, keep)

    def _recorded(self, stream: Steps, keep: Callable[[dict[str, Any], list[int]], None]) -> Steps:
        reply: dict[str, Any] = {"role": "assistant", "content": "", "reasoning_content": ""}
        tokens, before, began = list[int](), self.model.stats, time.monotonic()
        self.status = ""
        keep(reply, tokens)
        with closing(stream):
            for step in stream:
                tokens.append(step.token)
                reply["content"] += step.text
                reply["reasoning_content"] += step.reasoning
                if step.tool_calls:
                    reply.setdefault("tool_calls", []).extend(step.tool_calls)
                keep(reply, tokens)
                if step.prompt_tps or step.cached_tokens:  # the model has run
                    self._run = self.model.snapshots.newest_keys()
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
        file = expanded(path)
        durable.check_place(file)
        durable.check_place(state := _state_of(file))
        if (file.exists() and file.stat().st_size) or state.exists():
            try:
                _read(file)
            except Error as error:
                taken = file if file.exists() else state
                raise InputError(f"{taken} exists and is not a saved conversation. Choose another name.") from error
        saved = {"kind": _KIND, "format_version": FORMAT_VERSION, "model": self.model.identity()["model"]}
        saved |= {"messages": self.messages, "tokens": self.tokens, "cut_by": self.cut_by, "options": self._shape}
        durable.write(file, durable.as_json(saved))
        if self.model.snapshots.along(self._run):
            state_file.save(self.model, state, self._run)
        else:
            with durable.writing(state):
                state.unlink(missing_ok=True)

    def load(self, path: str | os.PathLike[str]) -> None:
        file = expanded(path)
        saved = _read(file)
        with files.parsing(file):
            messages, tokens = [dict(message) for message in checked_messages(saved["messages"])], saved["tokens"]
            tokens, same = None if tokens is None else as_ids(tokens), saved["model"] == self.model.identity()["model"]
            shape = {name: value for name, value in saved["options"].items() if name in _SHAPING}
            cut_by = saved["cut_by"] if same else None
        self.reset()
        self.messages, self.tokens, self.cut_by, self._shape = messages, tokens, cut_by, shape
        try:
            if _state_of(file).exists():
                self._run = state_file.restore(self.model, _state_of(file))
        except InputError as error:
            warnings.warn(f"The conversation is loaded, but will be read again. {error}", stacklevel=2)


def image_part(source: object) -> dict[str, str]:
    """It holds the image itself, so that the conversation does not change when the file does."""
    from mlx_kimi.text.images.opening import as_file, open_image

    open_image(source)
    return {"type": "image", "image": f"data:image/*;base64,{base64.b64encode(as_file(source)).decode()}"}


def _state_of(file: Path) -> Path:
    return file.with_name(f"{file.name}.state")


def _read(file: Path) -> dict[str, Any]:
    try:
        saved = files.read_json(file)
    except Error as error:
        raise InputError(
            f"{file} is {'not a saved conversation, or is damaged' if os.path.lexists(file) else 'missing'}."
        ) from error
    if (saved.get("kind"), saved.get("format_version")) != (_KIND, FORMAT_VERSION):
        raise InputError(f"{file} is not a conversation that this version of mlx_kimi saved.")
    return saved
