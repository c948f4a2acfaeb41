"""What the two Kimi chat formats share.

A prompt is a list of pieces, each encoded on its own. Only a `Marker` becomes a special token, so nothing that a user
writes can forge the structure.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from mlx_kimi.errors import InputError
from mlx_kimi.text.tokenizer import Message, as_text, landmarks


class Marker(str):
    """The name of a special token."""


class Image(NamedTuple):
    """The place of an image, and whatever its part gave for it."""

    source: object


Piece = str | Image | None  # None marks the end of a prefix that is worth a snapshot


@dataclass(frozen=True)
class Options:
    thinking: bool = True
    thinking_effort: str | None = "max"
    add_generation_prompt: bool = True
    tools: Sequence[Any] | None = None
    tool_choice: Any = None
    response_format: Mapping[str, Any] | None = None
    image_sizes: Sequence[tuple[int, int]] | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        known = [field.name for field in fields(cls)]
        if unknown := [name for name, value in given.items() if name not in known and value not in (None, [])]:
            raise InputError(f"The option {unknown[0]} is not supported. Chat options are {', '.join(known)}.")
        options = cls(**{name: value for name, value in given.items() if name in known})
        if not isinstance(options.response_format, Mapping | None):
            raise InputError('response_format must be an object, such as {"type": "json_object"}.')
        return options


class Call(NamedTuple):
    id: object
    name: str
    arguments: str | Mapping[str, Any] | None


def calls_of(message: Message) -> list[Call]:
    try:
        functions = [(call.get("id"), call.get("function", call)) for call in message.get("tool_calls") or ()]
        calls = [Call(own, as_text(function["name"]), function.get("arguments")) for own, function in functions]
        if all(isinstance(call.arguments, str | Mapping | None) for call in calls):
            return calls
    except (AttributeError, KeyError, TypeError):
        pass
    raise InputError('tool_calls must be a list of {"id": …, "function": {"name": …, "arguments": …}}.')


def as_json(value: object, compact: bool = False) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, sort_keys=compact, separators=(",", ":") if compact else None)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"Tools, their arguments and schemas must be plain JSON data: {error}.") from error


def declared(tools: object) -> str:
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) for tool in tools):
        raise InputError('tools must be a list of {"type": "function", "function": {"name": …, "parameters": …}}.')
    return as_json(tools, compact=True)


def with_landmarks(messages: Sequence[Message], rendered: Sequence[list[Piece]]) -> list[Piece]:
    marks = landmarks(messages)
    return [piece for i, own in enumerate([*rendered, []]) for piece in [None] * (i in marks) + own]
