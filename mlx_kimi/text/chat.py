"""The chat formats of Kimi K3 and Kimi-Linear.

A prompt is a list of pieces, each encoded on its own. Only a `Marker` becomes a special token, so
nothing that a user writes can forge the structure.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from mlx_kimi.errors import InputError
from mlx_kimi.text.tokenizer import Message, as_text, text_parts


class Marker(str):
    """The name of a special token."""


OPEN, CLOSE, SEP, END_OF_MESSAGE = map(Marker, ("<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"))
MIDDLE, END_OF_TURN = map(Marker, ("<|im_middle|>", "<|im_end|>"))
ROLES = ("system", "user", "assistant")
EFFORTS = ("low", "high", "max", None)

# Part of the format, to the byte. It names `medium`, which the release refuses all the same.
_EFFORT_NOTICE = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response "
    "channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)


@dataclass(frozen=True)
class Options:
    thinking: bool = True
    thinking_effort: str | None = "max"
    add_generation_prompt: bool = True

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        known = [field.name for field in fields(cls)]
        if unknown := [name for name, value in given.items() if name not in known and value not in (None, [])]:
            raise InputError(f"The option {unknown[0]} is not supported. Chat options are {', '.join(known)}.")
        return cls(**{name: value for name, value in given.items() if name in known})


def _role(message: Message) -> str:
    if message["role"] not in ROLES:
        raise InputError(f"The role {message['role']!r} is not supported. Use {', '.join(ROLES)}.")
    if message.get("tool_calls") or message.get("tools"):
        raise InputError("Tools are not supported. Remove tools and tool_calls from the messages.")
    return message["role"]


def _open(tag: str, **attributes: str) -> list[str]:
    pieces = [OPEN, tag]
    for key, value in attributes.items():
        pieces += [f" {key}", '="', value.replace("&", "&amp;").replace('"', "&quot;"), '"']
    return [*pieces, SEP]


def _element(tag: str, body: list[str], **attributes: str) -> list[str]:
    return [*_open(tag, **attributes), *body, CLOSE, tag, SEP]


def _message(body: list[str], **attributes: str) -> list[str]:
    return [*_element("message", body, **attributes), END_OF_MESSAGE]


def k3(messages: Sequence[Message], options: Options) -> list[str]:
    pieces: list[str] = []
    if options.thinking and options.thinking_effort not in EFFORTS:
        raise InputError(f"thinking_effort {options.thinking_effort!r} is unknown. Choose low, high, max or None.")
    if options.thinking and options.thinking_effort:
        pieces += _message([_EFFORT_NOTICE.format(options.thinking_effort)], role="system", type="thinking-effort")
    for message in messages:
        role, body = _role(message), text_parts(message.get("content"))
        if role == "assistant":
            reasoning = text_parts(message.get("reasoning_content") or message.get("reasoning"))
            body = (_element("think", reasoning) if options.thinking else []) + _element("response", body)
        pieces += _message(body, role=role, **({"name": as_text(message["name"])} if message.get("name") else {}))
    if options.add_generation_prompt:
        pieces += _open("message", role="assistant") + _open("think" if options.thinking else "response")
    return pieces


def kimi_linear(messages: Sequence[Message], options: Options) -> list[str]:
    """This model does not think, so the thinking options change nothing."""
    pieces: list[str] = []
    for message in messages:
        role, body = _role(message), "".join(text_parts(message.get("content")))
        pieces += [Marker(f"<|im_{role}|>"), as_text(message.get("name") or role), MIDDLE, body, END_OF_TURN]
    return pieces + ([Marker("<|im_assistant|>"), "assistant", MIDDLE] if options.add_generation_prompt else [])
