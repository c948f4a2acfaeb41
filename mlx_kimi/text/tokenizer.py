"""The interface of tokenizers, and the input checks that its implementations share.

A marker is a special token that gives a chat its structure, such as `<|im_end|>`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence, Set
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from mlx_kimi.errors import CheckpointError, InputError
from mlx_kimi.text.chat_options import with_tool_schemas
from mlx_kimi.text.parsers.base import DecodingParser, ReplyParser
from mlx_kimi.text.prompt import Prompt, ReplyStart
from mlx_kimi.text.rendered_chat import ChatIds, ChatText, RenderedChat

if TYPE_CHECKING:
    from llguidance import LLTokenizer

    from mlx_kimi.text.grammar import ReplyFormat

Message = Mapping[str, Any]
Rendered = TypeVar("Rendered", ChatIds, ChatText)

_NO_IMAGES = "This model takes no images. Kimi K3 does, and so does a GLM-5.2 GGUF that has its projector beside it."
# Byte-level vocabularies write a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {256 + i: byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
_CHARACTERS = {byte: character for character, byte in _BYTES.items()}


class Tokenizer(ABC):
    """Converts between text and token ids, and applies the model's chat template."""

    eos_token_ids: set[int]  # each of which ends a reply
    eos_token_id: int | None = None  # the one that the tokenizer's files name
    bos_token_id: int | None = None
    special_ids: Set[int] = frozenset()
    vocab_size: int  # with the markers. A model may pad its own vocabulary beyond it
    marker_ids: Set[int] = frozenset()  # of the markers that begin and end messages, and their parts
    takes_tools = False  # whether the chat template shows tools to the model
    chat_defaults: Mapping[str, Any]  # the model's defaults for chat options that the caller leaves out

    def encode(self, text: str, *, allow_special_tokens: bool = False, add_special_tokens: bool = True) -> list[int]:
        """The token ids of `text`. A marker's name in it is ordinary text, unless `allow_special_tokens` is set.

        Some tokenizers begin a text with a BOS token, which `add_special_tokens=False` leaves out. Kimi's add nothing.
        """
        if isinstance(text, ChatText):
            if text.added:
                return [*text.chat.ids, *self._encode(as_text(text.added), allow_special_tokens, False)]
            return _remembering(ChatIds(text.chat.ids), text.chat)
        return self._encode(as_text(text), allow_special_tokens, add_special_tokens)

    @abstractmethod
    def _encode(self, text: str, allow_special_tokens: bool, add_special_tokens: bool) -> list[int]: ...

    def encode_piece(self, text: str) -> list[int]:
        """The token ids of ordinary text in the middle of a sequence, where nothing may be added before it."""
        return self._encode(as_text(text), False, False)

    def decode(self, ids: Iterable[int] | int, *, skip_special_tokens: bool = False) -> str:
        tokens = as_ids([ids] if isinstance(ids, int | np.integer) else ids)
        return self._decode([token for token in tokens if not (skip_special_tokens and token in self.special_ids)])

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    def batch_decode(self, sequences: Iterable[Iterable[int]], *, skip_special_tokens: bool = False) -> list[str]:
        return [self.decode(ids, skip_special_tokens=skip_special_tokens) for ids in sequences]

    @property
    def eos_token(self) -> str | None:
        return None if self.eos_token_id is None else self.decode(self.eos_token_id)

    @property
    def bos_token(self) -> str | None:
        return None if self.bos_token_id is None else self.decode(self.bos_token_id)

    def convert_tokens_to_ids(self, token: str) -> int:
        """The id of the one token that has this text, which may be a marker's name."""
        ids = self.encode(token, allow_special_tokens=True, add_special_tokens=False)
        if len(ids) != 1:
            raise InputError(f"{token!r:.80} is not one token of this model. To stop at any text, use stop.")
        return ids[0]

    def add_eos_token(self, token: str | int) -> None:
        """Makes a token end replies. It is given by its text, or as in mlx-lm by its id."""
        self.eos_token_ids.add(int(token) if str(token).isdecimal() else self.convert_tokens_to_ids(str(token)))

    @property
    def chat_template(self) -> object:
        """The chat template's source, or None if there is none. Kimi's formats are code, and give a description."""
        return None

    @property
    def has_chat_template(self) -> bool:
        return self.chat_template is not None

    def check_model(self, config: Mapping[str, Any], vocab_size: int) -> None:  # noqa: B027
        """Raise if this tokenizer clearly does not belong to the model with this config and vocabulary size."""

    def token_bytes(self, token: int) -> bytes:
        """The bytes of one token's text, which may be only a part of a character's UTF-8."""
        return self.decode([token]).encode()

    def apply_chat_template(self, messages: Sequence[Message], **options: Any) -> Any:
        """The token ids of `messages` in the model's chat format, or with `tokenize=False`, its text.

        Either may be given as a prompt, and then means what the messages and these options would.
        """
        as_string = not options.pop("tokenize", True)
        as_dict = options.pop("return_dict", False)
        if options.pop("return_tensors", None):
            raise InputError("return_tensors is not supported. The ids come as a list, which mx.array takes.")
        options = with_tool_schemas(options)
        ids = self._chat_ids(messages, options)
        chat = RenderedChat([dict(message) for message in messages], options, tuple(ids))
        if as_string:
            return _remembering(ChatText(self.decode(ids)), chat)
        chat_ids = _remembering(ChatIds(ids), chat)
        return {"input_ids": chat_ids, "attention_mask": [1] * len(ids)} if as_dict else chat_ids

    @abstractmethod
    def _chat_ids(self, messages: Sequence[Message], options: Mapping[str, Any]) -> list[int]: ...

    def chat_prompt(
        self,
        messages: Sequence[Message],
        options: Mapping[str, Any],
        images: Sequence[object] | None,
        max_image_tokens: int | None,
    ) -> Prompt:
        """The prompt for a chat: its token ids, its images, and the positions that the prefix cache needs."""
        return Prompt(self._chat_ids(messages, options))

    def with_images(self, ids: list[int], images: Sequence[object], max_image_tokens: int | None) -> Prompt:
        """A prompt made of `images` and of token ids that hold one pad token for each image."""
        raise InputError(_NO_IMAGES)

    def reply_parser(self, options: Mapping[str, Any] | None, start: ReplyStart) -> ReplyParser:
        """A new parser for the reply to a chat with these options. With None, it parses a continuation of raw text."""
        return DecodingParser(self.decode)

    @property
    @abstractmethod
    def reply_format(self) -> "ReplyFormat":
        """The markup of a chat's replies, from which a grammar is made."""

    @cached_property
    def grammar_vocabulary(self) -> "LLTokenizer":
        """The vocabulary as llguidance needs it. Building it takes about a second."""
        from llguidance import LLTokenizer, TokenizerWrapper

        tokens = [self.token_bytes(token) for token in range(self.vocab_size)]
        eos_tokens = sorted(token for token in self.eos_token_ids if 0 <= token < self.vocab_size)
        if not eos_tokens:
            raise InputError("This model has no end-of-sequence token, so a reply's format cannot be enforced.")
        special = {*self.reply_format.markers.values(), *eos_tokens, *(i for i, text in enumerate(tokens) if not text)}

        def encode(text: bytes) -> list[int]:
            return self.encode_piece(text.decode())

        tokens = [text or b"<unused>" for text in tokens]
        vars(encode).update(
            tokens=tokens, special_token_ids=list(special), eos_token_id=eos_tokens[0], bos_token_id=None
        )
        vocabulary = LLTokenizer(TokenizerWrapper(encode), eos_token=eos_tokens)
        tokens.clear()  # llguidance has copied them
        return vocabulary


def _remembering(rendered: Rendered, chat: RenderedChat) -> Rendered:
    rendered.chat = chat
    return rendered


def wrong_tokenizer_error(path: Path, evidence: str) -> CheckpointError:
    """The error for a tokenizer file that belongs to another model."""
    return CheckpointError(f"{path} is another model's tokenizer: {evidence}. Copy it from the model's release.")


def byte_level_bytes(token: str) -> bytes:
    """The bytes of a token, given as a byte-level BPE vocabulary spells it."""
    return token.translate(_BYTES).encode("latin-1", "replace")


def byte_level_token(data: bytes) -> str:
    """The inverse of `byte_level_bytes`."""
    return data.decode("latin-1").translate(_CHARACTERS)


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
                raise InputError(_NO_IMAGES)
            raise InputError(f'A content part of type {kind!r} is not supported. Use {{"type": "text", "text": …}}.')
    return [as_text(part.get("text")) for part in content]


class IdsOnly(Tokenizer):
    """A stand-in for a missing tokenizer. It refuses to encode text, and decodes token 123 as `<123>`."""

    def __init__(self, reason: str, eos_token_ids: set[int]) -> None:
        self.reason = reason  # a sentence for the user that says which file is missing
        self.eos_token_ids = eos_token_ids
        self.eos_token_id = min(eos_token_ids, default=None)

    def _encode(self, text: str, allow_special_tokens: bool, add_special_tokens: bool) -> list[int]:
        raise self._error()

    def _decode(self, ids: list[int]) -> str:
        return "".join(f"<{i}>" for i in ids)

    def _chat_ids(self, messages: Sequence[Message], options: Mapping[str, Any]) -> list[int]:
        raise self._error()

    @property
    def reply_format(self) -> "ReplyFormat":
        raise self._error()

    def _error(self) -> CheckpointError:
        return CheckpointError(f"{self.reason} Copy it from the model's release, or give the prompt as token ids.")
