"""Kimi K3's chat format. It is like XML, with special tokens in place of the angle brackets:

<|open|>message role="user"<|sep|>Hello<|close|>message<|sep|><|end_of_msg|>
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from mlx_kimi.errors import InputError
from mlx_kimi.text.chat import (
    Image,
    Marker,
    Options,
    Piece,
    ToolCall,
    as_json,
    join_messages,
    tool_calls_of,
    tools_json,
)
from mlx_kimi.text.chat_options import reasoning_of
from mlx_kimi.text.tokenizer import Message, as_text, text_parts
from mlx_kimi.text.tools.schemas import json_type

OPEN = Marker("<|open|>")
CLOSE = Marker("<|close|>")
SEP = Marker("<|sep|>")
END_OF_MESSAGE = Marker("<|end_of_msg|>")
MEDIA_BEGIN = Marker("<|media_begin|>")
MEDIA_CONTENT = Marker("<|media_content|>")
MEDIA_PAD = Marker("<|media_pad|>")
MEDIA_END = Marker("<|media_end|>")
IMAGE_PLACEHOLDER = "<|kimi_image_placeholder|>"
ROLES = ("system", "user", "assistant", "tool")
EFFORTS = ("low", "high", "max", None)

# These system messages must match the release's byte for byte. The first lists `medium`, although the release refuses
# that value.
_EFFORT_NOTICE = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response "
    "channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
_MORE_TOOLS = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.\n\n```json\n{}\n```"
)
_CHOICE = "The system is invoked with `tool_choice={}`.\nYou MUST {} in the next message."
_CHOICES = {"required": "call tools", "none": "NOT call any tools"}
_FORMAT = (
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
)
_SCHEMA = "\nThe JSON data must match the following schema:\n```json\n{}\n```"
_SPACE = re.compile(r"[ \t\n\r]*")


def escape(attribute: str) -> str:
    return attribute.replace("&", "&amp;").replace('"', "&quot;")


def opening(tag: str, **attributes: object) -> list[Piece]:
    """The pieces of an opening tag, with its attributes' values escaped."""
    pieces: list[Piece] = [OPEN, tag]
    for key, value in attributes.items():
        pieces += [f" {key}", '="', escape(as_text(value)), '"']
    return [*pieces, SEP]


def closing(tag: str) -> list[Piece]:
    """The pieces of a closing tag."""
    return [CLOSE, tag, SEP]


def image(width: int, height: int) -> list[str]:
    """The pieces that stand for one image. The image's embeddings later replace the single pad token."""
    return [MEDIA_BEGIN, f"image {width}x{height}", MEDIA_CONTENT, MEDIA_PAD, MEDIA_END]


def _element(tag: str, body: Sequence[Piece], **attributes: object) -> list[Piece]:
    return [*opening(tag, **attributes), *body, *closing(tag)]


def _message(body: Sequence[Piece], **attributes: object) -> list[Piece]:
    return [*_element("message", body, **attributes), END_OF_MESSAGE]


def _notice(kind: str, text: str) -> list[Piece]:
    """A system message that tells the model about a chat option."""
    return _message([text], role="system", type=kind)


def _content(content: object, options: Options) -> list[Piece]:
    """Render a message's content as text and images.

    `IMAGE_PLACEHOLDER` in the text stands for an image only if images were passed separately from the messages.
    """
    pieces: list[Piece] = []
    parts: Any = content if isinstance(content, list | tuple | None) else [{"type": "text", "text": content}]
    for part in parts or ():
        if isinstance(part, Mapping) and part.get("type") in ("image", "image_url"):
            pieces.append(Image(part.get(part["type"])))
            continue
        (text,) = text_parts([part])
        first, *others = text.split(IMAGE_PLACEHOLDER) if options.image_sizes else [text]
        pieces.append(first)
        for other in others:
            pieces += [Image(None), other]
    return pieces


def _json_members(text: str) -> Iterator[tuple[str, object, str]]:
    """Yield the key, the value and the value's source text for each member of the JSON object that starts `text`."""
    decoder = json.JSONDecoder(strict=False)

    def skip_space(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    position = skip_space(0)
    if not isinstance(decoder.raw_decode(text, position)[0], dict):
        raise ValueError("not an object")
    while text[position] != "}":
        position = skip_space(position + 1)  # Step over the opening brace, or over a comma.
        if text[position] == "}":
            break
        key, key_end = decoder.raw_decode(text, position)
        start = skip_space(skip_space(key_end) + 1)  # Step over the colon.
        value, end = decoder.raw_decode(text, start)
        yield key, value, text[start:end]
        position = skip_space(end)


def _arguments(arguments: object, options: Options) -> list[Piece]:
    """Render a tool call's arguments, one element each. Text that is not a JSON object becomes one `json` element."""
    if isinstance(arguments, Mapping):
        arguments = as_json(dict(arguments))
    try:
        members = list(_json_members(as_text(arguments))) if arguments else []
    except (ValueError, RecursionError):
        return _element("json", _content(arguments, options), type="object")
    pieces: list[Piece] = []
    for key, value, source in members:
        body = _content(value if isinstance(value, str) else source, options)
        pieces += _element("argument", body, key=key, type=json_type(value))
    return pieces


def _turn(message: Message, options: Options) -> list[Piece]:
    """Render one system, user or assistant message."""
    role = message["role"]
    if role not in ROLES:
        raise InputError(f"The role {role!r} is not supported. Use {', '.join(ROLES)}.")
    if role == "system" and message.get("tools"):
        return _notice("tool-declare", _MORE_TOOLS.format(tools_json(message["tools"])))
    body = _content(message.get("content"), options)
    if role == "assistant":
        reasoning = _content(reasoning_of(message), options)
        body = _element("response", body)
        if options.thinking:
            body = _element("think", reasoning) + body
        calls: list[Piece] = []
        for i, call in enumerate(tool_calls_of(message), 1):
            calls += _element("call", _arguments(call.arguments, options), tool=call.name, index=str(i))
        if calls:
            body += _element("tools", calls)
    if message.get("name"):
        return _message(body, role=role, name=message["name"])
    return _message(body, role=role)


def _tool_results(
    results: list[Message], calls: list[ToolCall], first_index: int, options: Options
) -> Iterator[list[Piece]]:
    """Render consecutive tool messages. If each has the id of one of `calls`, they are sorted into the calls' order.

    `first_index` is the number of results that these calls have received already.
    """
    call_ids = [call.id for call in calls]
    result_ids = [message.get("tool_call_id") for message in results]
    matched = all(result_id is not None and result_id in call_ids for result_id in result_ids)
    if matched:
        results = sorted(results, key=lambda message: call_ids.index(message["tool_call_id"]))
    for i, message in enumerate(results, first_index):
        if matched:
            name: object = calls[call_ids.index(message["tool_call_id"])].name
        else:
            name = message.get("tool") or message.get("name")
        if not name and i >= len(calls):
            raise InputError("A tool's result matches no call of the assistant. Give it a tool_call_id or a name.")
        body = _content(message.get("content"), options)
        yield _message(body, role="tool", tool=name or calls[i].name, index=str(i + 1))


def _turns(messages: Sequence[Message], options: Options) -> list[list[Piece]]:
    """Render every message, giving one list of pieces for each."""
    turns: list[list[Piece]] = []
    calls: list[ToolCall] = []  # the tool calls of the latest assistant message
    result_count = 0
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = list(group)
            turns += _tool_results(results, calls, result_count, options)
            result_count += len(results)
            continue
        for message in group:
            turns.append(_turn(message, options))
            if message["role"] == "assistant":
                calls = tool_calls_of(message)
                result_count = 0
    return turns


def render(messages: Sequence[Message], options: Options) -> list[Piece]:
    """Render a whole chat in K3's format, with the system messages that its options call for."""
    if options.thinking and options.thinking_effort not in EFFORTS:
        raise InputError(f"thinking_effort {options.thinking_effort!r} is unknown. Choose low, high, max or None.")
    pieces: list[Piece] = []
    if options.tools:
        pieces += _notice("tool-declare", _TOOLS.format(tools_json(options.tools)))
    if options.thinking and options.thinking_effort:
        pieces += _notice("thinking-effort", _EFFORT_NOTICE.format(options.thinking_effort))
    pieces += join_messages(messages, _turns(messages, options))
    reply_start: list[Piece] = []
    if options.add_generation_prompt:
        reply_start = opening("message", role="assistant") + opening("think" if options.thinking else "response")
    if notices := _last_notices(options):  # In the next turn they move to its end, so it keeps only the messages.
        return [*pieces, None, *notices, *reply_start]
    return [*pieces, *reply_start, None]


def continuation(reasoning: str, answer: str, options: Options) -> list[Piece]:
    """Render the start of a reply, to follow the generation prompt. With no answer yet, the reasoning stays open."""
    if not options.thinking:
        return [answer]
    return [reasoning, *closing("think"), *opening("response"), answer] if answer else [reasoning]


def _last_notices(options: Options) -> list[Piece]:
    """Render the system messages that follow the conversation, and say what the next reply must be."""
    pieces: list[Piece] = []
    if options.tool_choice in tuple(_CHOICES):  # A tuple, because tool_choice may be an unhashable dict.
        pieces += _notice("tool-choice", _CHOICE.format(options.tool_choice, _CHOICES[options.tool_choice]))
    response_format = options.response_format or {}
    if response_format.get("type") in ("json_object", "json_schema"):
        instruction = _FORMAT.format(response_format["type"])
        if response_format["type"] == "json_schema":
            schema = response_format.get("json_schema")
            if isinstance(schema, Mapping):
                schema = schema.get("schema", schema)
            instruction += _SCHEMA.format(as_json(schema, compact=True))
        pieces += _notice("response-format", instruction)
    return pieces
