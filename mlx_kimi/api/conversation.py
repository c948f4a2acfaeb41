"""`Conversation`: a chat's messages and its last reply. The terminal chat and the notebook's `Chat` only display it."""

import base64
import os
import time
import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Any

from mlx_kimi.api.generate import Steps, stream_request
from mlx_kimi.api.requests import make_request
from mlx_kimi.checkpoint import files
from mlx_kimi.engine.model import Model
from mlx_kimi.engine.outputs import Completion, Step
from mlx_kimi.engine.prefix_cache.state_file import StateFile
from mlx_kimi.engine.request import Request
from mlx_kimi.errors import Error, InputError, WriteError
from mlx_kimi.experts import Stats
from mlx_kimi.text.chat_options import THINKING_OPTIONS, as_schema
from mlx_kimi.text.tokenizer import Tokenizer, as_ids, checked_messages
from mlx_kimi.utils import durable
from mlx_kimi.utils.paths import expanded
from mlx_kimi.utils.units import GB

FORMAT_VERSION = 1
_KIND = "mlx_kimi conversation"
# These options decide the prompt, or how a reply's tokens are read. A resumed reply keeps its first values of them.
_FIXED_OPTIONS = (
    *THINKING_OPTIONS,
    *("chat_template_kwargs", "tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("stop", "max_image_tokens"),
)

Message = dict[str, Any]


@dataclass(frozen=True)
class _Turn:
    """A reply that has been asked for, and what the conversation becomes when the reply is kept."""

    history: list[Message]  # the messages before the reply
    request: Request
    options: dict[str, Any]  # those given for this reply alone
    fixed_options: dict[str, Any]
    min_tokens: int  # the reply replaces the earlier one only once it is this long, so an interrupt loses nothing


class Conversation:
    """`send`, `send_results`, `retry` and `resume` each return a reply's steps. However they end, the reply is kept."""

    def __init__(self, model: Model, tokenizer: Tokenizer, system: str | None = None, **options: Any) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.options = options
        self._system = system
        self.reset()

    def reset(self) -> None:
        """Forgets every message but the system prompt."""
        self.messages: list[Message] = [] if self._system is None else [{"role": "system", "content": self._system}]
        self.tokens: list[int] | None = None  # of the last reply
        self.cut_by: str | None = None  # why the last reply did not end: "max_tokens", "context" or "interrupt"
        self.status = ""  # a line of statistics about the last reply
        self._last_options: dict[str, Any] = {}
        self._fixed_options: dict[str, Any] = {}
        self._cache_key: list[int] = []  # of the last sequence that the model computed for this conversation

    def send(self, text: str, images: Sequence[object] = (), **options: Any) -> Steps:
        content = [*map(image_part, images), {"type": "text", "text": text}] if images else text
        return self._reply([*self.messages, {"role": "user", "content": content}], options)

    def send_results(self, results: Sequence[str], **options: Any) -> Steps:
        """Answers the last reply's tool calls, with one result for each."""
        calls = self.messages[-1].get("tool_calls", []) if self.messages else []
        if not calls or len(results) != len(calls):
            raise InputError(f"The last reply made {len(calls)} tool calls, and {len(results)} results were given.")
        pairs = zip(calls, results, strict=True)
        added = [{"role": "tool", "tool_call_id": call["id"], "content": result} for call, result in pairs]
        return self._reply(self.messages + added, options)

    def retry(self, **options: Any) -> Steps:
        """Replaces the last reply with a new one."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            raise InputError("There is no reply to make again.")
        return self._reply(self.messages[:-1], self._last_options | options, min_tokens=1)

    def undo(self) -> None:
        """Takes back the user's last message, with all that came after it."""
        positions = [i for i, message in enumerate(self.messages) if message["role"] == "user"]
        if not positions:
            raise InputError("There is no message to take back.")
        self.messages = self.messages[: positions[-1]]
        self.tokens = self.cut_by = None

    def set_system(self, text: str | None) -> None:
        """Replaces or removes the system prompt. The next reply computes the whole conversation again."""
        self._system = text
        others = dropwhile(lambda message: message["role"] == "system", self.messages)
        self.messages = [*([] if text is None else [{"role": "system", "content": text}]), *others]

    def resume(self, **options: Any) -> Steps:
        """Continues a reply that was cut. The steps start from its first token, and those that it had cost nothing."""
        if self.tokens is None or self.cut_by is None:
            raise InputError("There is no reply that was cut.")
        for name in _FIXED_OPTIONS:
            if name in options and as_schema(options[name]) != self._fixed_options.get(name):
                raise InputError(f"A reply goes on as it began, so {name} cannot change. Leave it out, or retry.")
        return self._reply(self.messages[:-1], self._last_options | options, len(self.tokens), self.tokens)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the messages, with their images, to FILE, and the model's state to FILE.state."""
        file = expanded(path)
        state = _state_path(file)
        durable.check_output_path(file)
        durable.check_output_path(state)
        if (file.exists() and file.stat().st_size) or state.exists():
            try:
                _read(file)
            except Error as error:
                taken = file if file.exists() else state
                raise InputError(f"{taken} exists and is not a saved conversation. Choose another name.") from error
        saved = {
            "kind": _KIND,
            "format_version": FORMAT_VERSION,
            "model": self.model.identity()["model"],
            "messages": self.messages,
            "tokens": self.tokens,
            "cut_by": self.cut_by,
            "options": self._fixed_options,
        }
        durable.write(file, durable.as_json(saved))
        try:
            if self.model.prefix_cache.prefixes_of(self._cache_key):
                self.model.prefix_cache.save(StateFile(self.model, state), self._cache_key)
            else:
                with durable.writing(state):
                    state.unlink(missing_ok=True)
        except WriteError as error:
            warnings.warn(f"The messages are saved, but the model's state is not. {error}", stacklevel=2)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replaces this conversation with a saved one. A state that cannot be used causes only a warning."""
        file = expanded(path)
        saved = _read(file)
        with files.parsing(file):
            messages = [dict(message) for message in checked_messages(saved["messages"])]
            tokens = None if saved["tokens"] is None else as_ids(saved["tokens"])
            fixed_options = {name: value for name, value in saved["options"].items() if name in _FIXED_OPTIONS}
            # Another model cannot continue a reply from this one's tokens.
            cut_by = saved["cut_by"] if saved["model"] == self.model.identity()["model"] else None
        self.reset()
        self.messages = messages
        self.tokens = tokens
        self.cut_by = cut_by
        self._fixed_options = fixed_options
        state = StateFile(self.model, _state_path(file))
        if state.path.exists() and state.path.stat().st_size:
            try:
                self.model.prefix_cache.load(state)
                self._cache_key = state.headers()[0].key
            except InputError as error:
                warnings.warn(f"The conversation is loaded, but will be read again. {error}", stacklevel=2)

    def _reply(
        self, history: list[Message], options: dict[str, Any], min_tokens: int = 0, resumed_tokens: Sequence[int] = ()
    ) -> Steps:
        """Starts a reply to `history`. Bad options raise here, before the conversation has changed."""
        settings = self.options | options
        if resumed_tokens:
            settings = {name: value for name, value in settings.items() if name not in _FIXED_OPTIONS}
            settings |= self._fixed_options
            if settings.get("max_tokens") not in (None, -1):  # the limit counts only the new tokens
                settings["max_tokens"] += len(resumed_tokens)
        request = make_request(self.model, self.tokenizer, history, begun=resumed_tokens, **settings)
        fixed_options = {name: as_schema(settings[name]) for name in _FIXED_OPTIONS if name in settings}
        turn = _Turn(history, request, options, fixed_options, min_tokens)
        return self._record(turn, stream_request(self.model, self.tokenizer, request))

    def _record(self, turn: _Turn, steps: Steps) -> Steps:
        """Passes the steps on, and keeps the conversation up to date with each."""
        completion = Completion()
        cache_key = turn.request.cache_key()
        stats_before = self.model.stats
        began = time.monotonic()
        self.status = ""
        self._keep(turn, completion)
        with closing(steps):
            for step in steps:
                completion.add(step)
                cache_key.append(step.token)
                self._keep(turn, completion)
                if step.prompt_tps or step.cached_tokens:  # the model has run, which it has not for resumed tokens
                    self._cache_key = cache_key
                if step.finish_reason:
                    self.cut_by = step.limit
                self.status = _status(step, self.model.stats - stats_before, time.monotonic() - began)
                yield step

    def _keep(self, turn: _Turn, completion: Completion) -> None:
        """Makes the reply so far the conversation's last message, if it is long enough to replace what is there."""
        if len(completion.tokens) < turn.min_tokens:
            return
        # One statement, so that an interrupt cannot leave the text and the tokens out of step.
        self.messages, self.tokens = [*turn.history, completion.as_message()], list(completion.tokens)
        self._last_options = turn.options
        self._fixed_options = turn.fixed_options
        self.cut_by = "max_tokens" if turn.request.sampling.max_tokens == 0 else "interrupt"


def image_part(source: object) -> dict[str, str]:
    """Returns a message part that holds an image's data, so that the conversation does not change when a file does."""
    from mlx_kimi.text.images.opening import ImageFile

    contents = ImageFile(source).contents()
    return {"type": "image", "image": f"data:image/*;base64,{base64.b64encode(contents).decode()}"}


def _status(step: Step, stats: Stats, seconds: float) -> str:
    return (
        f"{step.generation_tokens:,} tokens, {step.generation_tps:.3g} tok/s, {stats.hit_rate:.0%} hit rate, "
        f"disk {stats.bytes_read / GB / seconds:.2f} GB/s, "
        f"{step.cached_tokens:,} of {step.prompt_tokens:,} prompt tokens cached"
    )


def _state_path(file: Path) -> Path:
    return file.with_name(f"{file.name}.state")


def _read(file: Path) -> dict[str, Any]:
    try:
        saved = files.read_json(file)
    except Error as error:
        problem = "not a saved conversation, or is damaged" if os.path.lexists(file) else "missing"
        raise InputError(f"{file} is {problem}.") from error
    if (saved.get("kind"), saved.get("format_version")) != (_KIND, FORMAT_VERSION):
        raise InputError(f"{file} is not a conversation that this version of mlx_kimi saved.")
    return saved
