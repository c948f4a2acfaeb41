"""What `apply_chat_template` returns: token ids or text that remember the chat that they stand for.

So a reply to either is the reply to the messages, with its reasoning and tool calls told apart. And the text is never
encoded again, which could turn a marker's name in a user's message into that marker.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class RenderedChat(NamedTuple):
    messages: Sequence[Mapping[str, Any]]
    options: Mapping[str, Any]
    ids: tuple[int, ...]


class ChatIds(list[int]):
    """A chat's token ids. Once changed, they are ordinary ids."""

    chat: RenderedChat


class ChatText(str):
    """A chat's text. What is added to it with `+` is ordinary text, and any other change gives an ordinary string."""

    chat: RenderedChat
    added = ""

    def __add__(self, other: str) -> "ChatText":
        joined = ChatText(super().__add__(other))
        joined.chat = self.chat
        joined.added = self.added + other
        return joined


def chat_to_answer(prompt: object) -> RenderedChat | None:
    """Returns the chat that a prompt stands for, if it is unchanged and ends where a reply begins."""
    if not isinstance(prompt, ChatIds | ChatText):
        return None
    is_unchanged = not prompt.added if isinstance(prompt, ChatText) else tuple(prompt) == prompt.chat.ids
    options = prompt.chat.options
    awaits_reply = options.get("add_generation_prompt", True) or options.get("continue_final_message")
    return prompt.chat if is_unchanged and awaits_reply else None
