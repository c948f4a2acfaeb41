"""A tokenized prompt, with its images and the positions at which its prefixes are worth caching."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from mlx_kimi.errors import InputError
from mlx_kimi.text.images import PromptImage


class ChatPositions(NamedTuple):
    """The lengths, in tokens, of the prefixes of a chat's prompt that later prompts are likely to share."""

    system_end: int  # the tools and the leading system messages
    last_user_start: int  # everything before the last user message
    messages_end: int  # all the messages, without what the format puts after them
    # What is unchanged once a reply and the results of its tool calls are added. That is less than the whole prompt if
    # the format ends it with a notice, or begins a new reply in another way than it writes an old one.
    next_turn: int
    next_user_turn: int  # what is unchanged once a user message is added, at which some templates rewrite earlier turns


class ReplyStart(NamedTuple):
    """Where in its reply a chat's prompt leaves the model."""

    is_reasoning: bool = False
    may_reason: bool = False  # whether it is left to the model to begin reasoning
    answer: str = ""  # the text of a last message that the reply continues
    is_answering: bool = False  # whether the prompt has opened the answer, in a format that gives it a header


class Document(NamedTuple):
    """The tokens [start, end) of a long text, which may end with a question."""

    start: int
    end: int
    last_break: int | None  # the position of the last line break, if that is in the second half

    @property
    def length(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class Prompt:
    """The model's input for one request."""

    ids: list[int]  # token ids, in which an image's pad token is repeated once for each of its embeddings
    chat: ChatPositions | None = None  # None for raw text or token ids
    images: dict[int, PromptImage] = field(default_factory=dict)  # images, keyed by the position of their first pad
    document: Document | None = None  # the last message, if that is long and is the user's
    other_document: Document | None = None  # the longest of the other messages after the system prompt
    reply_start: ReplyStart = field(default_factory=ReplyStart)

    @classmethod
    def expand_images(
        cls, ids: list[int], chat: ChatPositions | None, pad: int | None, in_order: Sequence[PromptImage]
    ) -> "Prompt":
        """Build a prompt by repeating each image's single `pad` token once for each of the image's embeddings.

        The chat's positions are shifted to match.
        """
        pads = [position for position, token in enumerate(ids) if token == pad]
        check_image_count(len(pads), len(in_order))
        images = dict(zip(pads, in_order, strict=True))

        def shifted(position: int) -> int:
            return position + sum(image.tokens - 1 for at, image in images.items() if at < position)

        expanded: list[int] = []
        for position, token in enumerate(ids):
            if position in images:
                expanded += [token] * images[position].tokens
            else:
                expanded.append(token)
        return cls(
            expanded,
            ChatPositions(*map(shifted, chat)) if chat else None,
            {shifted(position): image for position, image in images.items()},
        )

    def cache_key(self) -> list[int]:
        """The prompt's key in the prefix cache: its ids, with each image's pads replaced by a hash of the image.

        The ids alone would not tell two images apart.
        """
        key = list(self.ids)
        for start, image in self.images.items():
            key[start : start + image.tokens] = [image.key] * image.tokens
        return key


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))


def check_image_count(places: int, images: int) -> None:
    if places != images:
        raise InputError(f"The prompt has places for {places} images, and {images} were given. Give one for each.")
