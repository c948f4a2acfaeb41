"""What every tokenizer offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from itertools import takewhile
from operator import add
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlx_kimi.errors import CheckpointError, InputError
from mlx_kimi.text.prompt import Prompt, common_prefix_length

Message = Mapping[str, Any]


class Delta(NamedTuple):
    """What a reply gained."""

    reasoning: str = ""
    text: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()
    tool_call_parts: tuple[dict[str, Any], ...] = ()

    def then(self, later: "Delta") -> "Delta":
        return Delta(*map(add, self, later))


class ReplyParser(ABC):
    """Turns a reply's tokens into its parts as they come, in whole characters."""

    @abstractmethod
    def add(self, token: int) -> Delta: ...

    @abstractmethod
    def finish(self) -> Delta:
        """What was still held back."""

    @property
    def thinking(self) -> bool:
        return False

    def in_answer(self, token: int) -> bool:
        """Whether, if it came next, it would be part of the answer's text."""
        return not self.thinking

    def end_of_thinking(self) -> list[int]:
        """The tokens that would close the reasoning and begin the answer, if the model is reasoning."""
        return []


class Tokenizer(ABC):
    eos_token_ids: set[int]
    follows: Set[str] = frozenset()  # of tools, tool_choice and response_format, those that work as in OpenAI's API
    chat_defaults: Mapping[str, Any]  # the model's own choice of chat options, where the caller makes none

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Marker strings in `text` stay ordinary text."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str: ...

    def check_model(self, config: Mapping[str, Any], vocab_size: int) -> None:  # noqa: B027
        """Raises if it is plainly another model's."""

    def token_bytes(self, token: int) -> bytes:
        return self.decode([token]).encode()

    @abstractmethod
    def apply_chat_template(self, messages: Sequence[Message], **options: Any) -> list[int]: ...

    def chat_prompt(
        self,
        messages: Sequence[Message],
        options: Mapping[str, Any],
        images: Sequence[object] | None,
        max_image_tokens: int | None,
    ) -> Prompt:
        """Its marks are found by rendering the start of the conversation alone."""
        ids, checkpoints = self.apply_chat_template(messages, **options), []
        for count in sorted(landmarks(messages)):
            with suppress(InputError):  # a template may refuse a conversation that has no user
                start = self.apply_chat_template(messages[:count], **{**options, "add_generation_prompt": False})
                checkpoints.append(common_prefix_length(start, ids))
        return self.with_images(ids, images, max_image_tokens) if images else Prompt(ids, checkpoints)

    def with_images(self, ids: list[int], images: Sequence[object], max_image_tokens: int | None) -> Prompt:
        raise InputError("This model takes no images. Only Kimi K3 does.")

    @abstractmethod
    def reply_parser(self, options: Mapping[str, Any] | None) -> ReplyParser:
        """For a reply to a chat with these options, or with None for the continuation of raw text."""


def foreign(path: Path, sign: str) -> CheckpointError:
    return CheckpointError(f"{path} is another model's tokenizer: {sign}. Copy it from the model's release.")


def as_ids(ids: Iterable[int]) -> list[int]:
    """From a list, a NumPy array or an MLX array."""
    try:
        array = np.array(ids if hasattr(ids, "shape") else list(ids))
        if array.ndim == 1 and (array.dtype.kind in "iu" or array.size == 0):
            return array.tolist()
    except (TypeError, ValueError):
        pass
    raise InputError("Token ids must be a flat sequence of whole numbers.")


def as_text(text: object) -> str:
    """Lone surrogates, which a command line in another encoding leaves behind, become U+FFFD."""
    if not isinstance(text, str):
        raise InputError(f"Expected text, not {type(text).__name__}.")
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def checked_messages(messages: object) -> Sequence[Message]:
    if not isinstance(messages, list | tuple) or not all(isinstance(m, Mapping) and "role" in m for m in messages):
        raise InputError('Messages must be a list such as [{"role": "user", "content": "Hello"}].')
    return messages


def landmarks(messages: Sequence[Message]) -> set[int]:
    """Counts of messages that later prompts often share: the system's at the start, and all before the user's last."""
    roles = [message["role"] for message in messages]
    leading = len(list(takewhile(lambda role: role == "system", roles)))
    return {leading, max((i for i, role in enumerate(roles) if role == "user"), default=leading)}


def text_parts(content: object) -> list[str]:
    """A message's content: null, a string, or a list of parts."""
    if content is None:
        return []
    if not isinstance(content, list | tuple):
        return [as_text(content)]
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") != "text":
            kind = part.get("type") if isinstance(part, Mapping) else part
            if kind in ("image", "image_url"):
                raise InputError("This model takes no images. Only Kimi K3 does.")
            raise InputError(f'A content part of type {kind!r} is not supported. Use {{"type": "text", "text": …}}.')
    return [as_text(part.get("text")) for part in content]


class IdsOnly(Tokenizer):
    """For a model that came without a tokenizer. It takes token ids, and writes them as <123>."""

    def __init__(self, absent: str, eos_token_ids: set[int]) -> None:
        self.absent, self.eos_token_ids = absent, eos_token_ids

    def encode(self, text: str) -> list[int]:
        raise CheckpointError(f"{self.absent} Copy it from the model's release, or give the prompt as token ids.")

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(f"<{i}>" for i in as_ids(ids))

    def apply_chat_template(self, messages: Sequence[Message], **options: Any) -> list[int]:
        return self.encode("")

    def reply_parser(self, options: Mapping[str, Any] | None) -> ReplyParser:
        return DecodingParser(self)


class DecodingParser(ReplyParser):
    """Works with any tokenizer, by decoding the newest tokens together with those just before them."""

    def __init__(self, tokenizer: Tokenizer, hidden: Iterable[int] = ()) -> None:
        self._tokenizer, self._hidden = tokenizer, set(hidden)
        self._shown: list[int] = []
        self._held: list[int] = []

    def in_answer(self, token: int) -> bool:
        return token not in self._hidden and not self.thinking

    def add(self, token: int) -> Delta:
        if token in self._hidden:
            return Delta()
        self._held.append(token)
        unfinished = self._tokenizer.decode(self._shown + self._held).endswith("\ufffd")
        return Delta() if unfinished else self.finish()

    def finish(self) -> Delta:
        before, after = self._tokenizer.decode(self._shown), self._tokenizer.decode(self._shown + self._held)
        self._shown, self._held = self._held, []
        return Delta(text=after[len(before) :])
