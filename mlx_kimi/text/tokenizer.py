"""The interfaces of tokenizers and reply parsers, and the input checks that their implementations share.

A marker is a special token that gives a chat its structure, such as `<|im_end|>`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import takewhile
from operator import add
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlx_kimi.errors import CheckpointError, InputError
from mlx_kimi.text.prompt import ChatPositions, Prompt, common_prefix_length

Message = Mapping[str, Any]

# Made-up next turns, which show what a chat template does to a prompt when the conversation goes on.
_CALL = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {}}}
_USER_TURN = ({"role": "assistant", "content": "."}, {"role": "user", "content": "."})
_TOOL_TURN = (
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "name": "f", "content": "."},
)


class Delta(NamedTuple):
    """The output that one or more new tokens add to a reply."""

    reasoning: str = ""
    text: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()  # the tool calls that these tokens completed
    tool_call_parts: tuple[dict[str, Any], ...] = ()  # fragments of tool calls, as OpenAI's API streams them

    def then(self, later: "Delta") -> "Delta":
        """This delta and `later`, concatenated field by field."""
        return Delta(*map(add, self, later))


class ReplyParser(ABC):
    """Splits a stream of generated tokens into reasoning, answer text and tool calls, in whole characters."""

    @abstractmethod
    def add(self, token: int) -> Delta:
        """Consume the next token, and return the output that it adds to the reply."""

    @abstractmethod
    def finish(self) -> Delta:
        """Flush and return any buffered output, such as an incomplete character."""

    @property
    def thinking(self) -> bool:
        """Whether the reply is currently inside its reasoning section."""
        return False

    def in_answer(self, token: int) -> bool:
        """Whether `token`, if it came next, would be part of the answer's text."""
        return not self.thinking

    def end_of_thinking(self) -> list[int]:
        """The tokens that would close the reasoning and begin the answer. Empty if the model is not reasoning."""
        return []


class Tokenizer(ABC):
    """Converts between text and token ids, and applies the model's chat template."""

    eos_token_ids: set[int]
    marker_ids: Set[int] = frozenset()  # of the markers that begin and end messages, and their parts
    # The chat options, among tools, tool_choice and response_format, that the template supports as OpenAI's API does.
    supported_options: Set[str] = frozenset()
    chat_defaults: Mapping[str, Any]  # the model's defaults for chat options that the caller leaves out

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The token ids of `text`. The name of a special token in `text` is encoded as ordinary text."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str: ...

    def check_model(self, config: Mapping[str, Any], vocab_size: int) -> None:  # noqa: B027
        """Raise if this tokenizer clearly does not belong to the model with this config and vocabulary size."""

    def token_bytes(self, token: int) -> bytes:
        """The UTF-8 bytes of one token's text."""
        return self.decode([token]).encode()

    @abstractmethod
    def apply_chat_template(self, messages: Sequence[Message], **options: Any) -> list[int]:
        """The token ids of `messages`, rendered in the model's chat format."""

    def chat_prompt(
        self,
        messages: Sequence[Message],
        options: Mapping[str, Any],
        images: Sequence[object] | None,
        max_image_tokens: int | None,
    ) -> Prompt:
        """The prompt for a chat: its token ids, its images, and the positions that the prefix cache needs.

        A template does not say where a message ends. So each position is found by rendering fewer or more messages,
        and counting the tokens that this shares with the prompt.
        """
        ids = self.apply_chat_template(messages, **options)
        if images:
            return self.with_images(ids, images, max_image_tokens)

        def shared_with(others: Sequence[Message], if_refused: int) -> int:
            try:
                rendered = self.apply_chat_template(others, **{**options, "add_generation_prompt": False})
            except InputError:  # A template may refuse tool calls, or a conversation that has no user message.
                return if_refused
            return common_prefix_length(rendered, ids)

        system_count, count_before_last_user = leading_message_counts(messages)
        system_end = shared_with(messages[:system_count], 0)
        last_user_start = shared_with(messages[:count_before_last_user], system_end)
        messages_end = shared_with(messages, len(ids))
        next_user_turn = shared_with([*messages, *_USER_TURN], messages_end)
        next_turn = next_user_turn
        if options.get("tools") or messages[-1]["role"] == "tool":
            next_turn = shared_with([*messages, *_TOOL_TURN], messages_end)
        return Prompt(ids, ChatPositions(system_end, last_user_start, messages_end, next_turn, next_user_turn))

    def with_images(self, ids: list[int], images: Sequence[object], max_image_tokens: int | None) -> Prompt:
        """A prompt made of `images` and of token ids that hold one pad token for each image."""
        raise InputError("This model takes no images. Only Kimi K3 does.")

    @abstractmethod
    def reply_parser(self, options: Mapping[str, Any] | None) -> ReplyParser:
        """A new parser for the reply to a chat with these options. With None, it parses a continuation of raw text."""


def wrong_tokenizer_error(path: Path, evidence: str) -> CheckpointError:
    """The error for a tokenizer file that belongs to another model."""
    return CheckpointError(f"{path} is another model's tokenizer: {evidence}. Copy it from the model's release.")


def as_ids(ids: Iterable[int]) -> list[int]:
    """Check token ids given as a list, a NumPy array or an MLX array, and return them as a list."""
    try:
        array = np.array(ids if hasattr(ids, "shape") else list(ids))
        if array.ndim == 1 and (array.dtype.kind in "iu" or array.size == 0):
            return array.tolist()
    except (TypeError, ValueError):
        pass
    raise InputError("Token ids must be a flat sequence of whole numbers.")


def as_text(text: object) -> str:
    """Check that `text` is a string, and return it with lone surrogates replaced by U+FFFD.

    Python leaves such surrogates in command-line arguments that were typed in another encoding.
    """
    if not isinstance(text, str):
        raise InputError(f"Expected text, not {type(text).__name__}.")
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def checked_messages(messages: object) -> Sequence[Message]:
    """Return `messages` after checking that it is a list of mappings that each have a role."""
    if isinstance(messages, list | tuple) and all(isinstance(item, Mapping) and "role" in item for item in messages):
        return messages
    raise InputError('Messages must be a list such as [{"role": "user", "content": "Hello"}].')


def leading_message_counts(messages: Sequence[Message]) -> tuple[int, int]:
    """The number of leading system messages, and the number of messages before the last user message."""
    roles = [message["role"] for message in messages]
    system_count = len(list(takewhile(lambda role: role == "system", roles)))
    last_user = max((i for i, role in enumerate(roles) if role == "user"), default=system_count)
    return system_count, last_user


def text_parts(content: object) -> list[str]:
    """The strings in a message's content, which is None, a string, or a list of text parts. Other parts raise."""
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
    """A stand-in for a missing tokenizer. It refuses to encode text, and decodes token 123 as `<123>`."""

    def __init__(self, reason: str, eos_token_ids: set[int]) -> None:
        self.reason = reason  # a sentence for the user that says which file is missing
        self.eos_token_ids = eos_token_ids

    def encode(self, text: str) -> list[int]:
        raise CheckpointError(f"{self.reason} Copy it from the model's release, or give the prompt as token ids.")

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(f"<{i}>" for i in as_ids(ids))

    def apply_chat_template(self, messages: Sequence[Message], **options: Any) -> list[int]:
        return self.encode("")

    def reply_parser(self, options: Mapping[str, Any] | None) -> ReplyParser:
        return DecodingParser(self)


class DecodingParser(ReplyParser):
    """A reply parser that works with any tokenizer, and leaves the tokens in `hidden` out of the text.

    A token's text can depend on its neighbour, so new tokens are decoded together with the ones just before them.
    """

    def __init__(self, tokenizer: Tokenizer, hidden: Iterable[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._hidden = set(hidden)
        self._previous: list[int] = []  # the tokens whose text was returned last
        self._pending: list[int] = []  # tokens that do not end in a whole character yet

    def in_answer(self, token: int) -> bool:
        return token not in self._hidden and not self.thinking

    def add(self, token: int) -> Delta:
        if token in self._hidden:
            return Delta()
        self._pending.append(token)
        unfinished = self._tokenizer.decode(self._previous + self._pending).endswith("\ufffd")
        return Delta() if unfinished else self.finish()

    def finish(self) -> Delta:
        before = self._tokenizer.decode(self._previous)
        after = self._tokenizer.decode(self._previous + self._pending)
        self._previous, self._pending = self._pending, []
        return Delta(text=after[len(before) :])
