"""The types and helpers that the chat formats of Kimi K3 and Kimi-Linear share.

A format renders a chat as a list of pieces, and each piece is encoded separately. Only a `Marker` becomes a special
token, so no text that a user writes can forge the chat's structure.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import chain, pairwise
from typing import Any, NamedTuple

from mlx_kimi.errors import InputError
from mlx_kimi.text.chat_options import KEEPS_REASONING, NEAREST_EFFORTS, standard_response_format, unknown_effort_error
from mlx_kimi.text.tokenizer import Message, as_text, leading_message_counts


class Marker(str):
    """The name of a special token."""


class Image(NamedTuple):
    """The place of an image in a rendered chat."""

    source: object  # the path, URL or data in the message, or None if the image is passed separately


# A rendered chat has four pieces that are None. They stand at the first four of its `ChatPositions`.
Piece = str | Image | None


@dataclass(frozen=True)
class Options:
    """The keyword options of `apply_chat_template` for Kimi models."""

    thinking: bool = True
    thinking_effort: str | None = "max"
    add_generation_prompt: bool = True
    tools: Sequence[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    response_format: Mapping[str, Any] | None = None
    image_sizes: Sequence[tuple[int, int]] | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        """Build the options from keyword arguments. An unknown name is refused, unless its value is None or []."""
        values = dict(given)
        known = [field.name for field in fields(cls)]
        if "reasoning_effort" in values:
            if values["reasoning_effort"] not in NEAREST_EFFORTS:
                raise unknown_effort_error()
            values["thinking_effort"] = NEAREST_EFFORTS[values.pop("reasoning_effort")]
        for name, value in values.pop("chat_template_kwargs", {}).items():
            if KEEPS_REASONING.get(name) is not value:  # which both formats always do
                values[f"chat_template_kwargs.{name}"] = value
        if unknown := [name for name, value in values.items() if name not in known and value not in (None, [])]:
            message = f"The option {unknown[0]:.80} is not supported. Chat options are {', '.join(known)}."
            raise InputError(message, option=f"{unknown[0]:.80}")
        values["response_format"] = standard_response_format(values.get("response_format"))
        return cls(**{name: value for name, value in values.items() if name in known})


class ToolCall(NamedTuple):
    """One tool call in an assistant's message."""

    id: object
    name: str
    arguments: str | Mapping[str, Any] | None


def tool_calls_of(message: Message) -> list[ToolCall]:
    """A message's tool calls, checked. A call's name and arguments may be inside "function" or at its top level."""
    try:
        calls = []
        for call in message.get("tool_calls") or ():
            function = call.get("function", call)
            calls.append(ToolCall(call.get("id"), as_text(function["name"]), function.get("arguments")))
        if all(isinstance(call.arguments, str | Mapping | None) for call in calls):
            return calls
    except (AttributeError, KeyError, TypeError):
        pass
    raise InputError('tool_calls must be a list of {"id": …, "function": {"name": …, "arguments": …}}.')


def as_json(value: object, compact: bool = False) -> str:
    """`value` as JSON text. With `compact`, keys are sorted and separators have no spaces."""
    try:
        return json.dumps(value, ensure_ascii=False, sort_keys=compact, separators=(",", ":") if compact else None)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"Tools, their arguments and schemas must be plain JSON data: {error}.") from error


def tools_json(tools: object) -> str:
    """Check a list of tool definitions, and return it as the compact JSON that goes into a prompt."""
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) for tool in tools):
        raise InputError('tools must be a list of {"type": "function", "function": {"name": …, "parameters": …}}.')
    return as_json(tools, compact=True)


def join_messages(messages: Sequence[Message], rendered: Sequence[list[Piece]]) -> list[Piece]:
    """Concatenate the rendered messages, with None after the system's, before the last user message, and at the end."""
    pieces: list[Piece] = []
    for start, end in pairwise([0, *leading_message_counts(messages), len(messages)]):
        pieces += chain.from_iterable(rendered[start:end])
        pieces.append(None)
    return pieces
