"""K3's chat format: elements with attributes, between four markers."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from mlx_kimi.errors import InputError
from mlx_kimi.text.chat import Call, Image, Marker, Options, Piece, as_json, calls_of, declared, with_landmarks
from mlx_kimi.text.tokenizer import Message, as_text, text_parts

OPEN, CLOSE, SEP, END_OF_MESSAGE = map(Marker, ("<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"))
MEDIA_BEGIN, MEDIA_CONTENT, MEDIA_PAD, MEDIA_END = (
    Marker(f"<|media_{x}|>") for x in ("begin", "content", "pad", "end")
)
PLACEHOLDER = "<|kimi_image_placeholder|>"
ROLES = ("system", "user", "assistant", "tool")
EFFORTS = ("low", "high", "max", None)

# The notices are part of the format, to the byte. This one names `medium`, which the release refuses all the same.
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
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", type(None): "null", list: "array"}
_SPACE = re.compile(r"[ \t\n\r]*")


def opening(tag: str, **attributes: object) -> list[Piece]:
    pieces: list[Piece] = [OPEN, tag]
    for key, value in attributes.items():
        pieces += [f" {key}", '="', as_text(value).replace("&", "&amp;").replace('"', "&quot;"), '"']
    return [*pieces, SEP]


def closing(tag: str) -> list[Piece]:
    return [CLOSE, tag, SEP]


def image(width: int, height: int) -> list[str]:
    return [MEDIA_BEGIN, f"image {width}x{height}", MEDIA_CONTENT, MEDIA_PAD, MEDIA_END]


def _element(tag: str, body: Sequence[Piece], **attributes: object) -> list[Piece]:
    return [*opening(tag, **attributes), *body, *closing(tag)]


def _message(body: Sequence[Piece], **attributes: object) -> list[Piece]:
    return [*_element("message", body, **attributes), END_OF_MESSAGE]


def _notice(kind: str, text: str) -> list[Piece]:
    return _message([text], role="system", type=kind)


def _content(content: object, options: Options) -> list[Piece]:
    """The placeholder stands for an image only where images are supplied beside the messages."""
    pieces: list[Piece] = []
    parts: Any = content if isinstance(content, list | tuple | None) else [{"type": "text", "text": content}]
    for part in parts or ():
        if isinstance(part, Mapping) and part.get("type") in ("image", "image_url"):
            pieces.append(Image(part.get(part["type"])))
            continue
        (text,) = text_parts([part])
        first, *others = text.split(PLACEHOLDER) if options.image_sizes else [text]
        pieces += [first, *(piece for other in others for piece in (Image(None), other))]
    return pieces


def _members(text: str) -> Iterator[tuple[str, object, str]]:
    """Key, value and the value's source text, for a JSON object at the start of `text`."""
    decoder = json.JSONDecoder(strict=False)

    def skip(at: int) -> int:
        return _SPACE.match(text, at).end()  # type: ignore[union-attr]

    if not isinstance(decoder.raw_decode(text, at := skip(0))[0], dict):
        raise ValueError("not an object")
    while text[at] != "}" and text[at := skip(at + 1)] != "}":
        key, at = decoder.raw_decode(text, at)
        value, at = decoder.raw_decode(text, start := skip(skip(at) + 1))
        yield key, value, text[start:at]
        at = skip(at)


def _arguments(arguments: object, options: Options) -> list[Piece]:
    if isinstance(arguments, Mapping):
        arguments = as_json(dict(arguments))
    try:
        members = list(_members(as_text(arguments))) if arguments else []
    except (ValueError, RecursionError):
        return _element("json", _content(arguments, options), type="object")
    pieces: list[Piece] = []
    for key, value, source in members:
        body = _content(value if isinstance(value, str) else source, options)
        pieces += _element("argument", body, key=key, type=_TYPES.get(type(value), "object"))
    return pieces


def _turn(message: Message, options: Options) -> list[Piece]:
    role, named = message["role"], {"name": message["name"]} if message.get("name") else {}
    if role not in ROLES:
        raise InputError(f"The role {role!r} is not supported. Use {', '.join(ROLES)}.")
    if role == "system" and message.get("tools"):
        return _notice("tool-declare", _MORE_TOOLS.format(declared(message["tools"])))
    body = _content(message.get("content"), options)
    if role == "assistant":
        reasoning = _content(message.get("reasoning_content") or message.get("reasoning"), options)
        body = (_element("think", reasoning) if options.thinking else []) + _element("response", body)
        calls: list[Piece] = []
        for i, call in enumerate(calls_of(message), 1):
            calls += _element("call", _arguments(call.arguments, options), tool=call.name, index=str(i))
        body += _element("tools", calls) if calls else []
    return _message(body, role=role, **named)


def _results(run: list[Message], calls: list[Call], first: int, options: Options) -> Iterator[list[Piece]]:
    """Consecutive tool messages. If each names one of the calls, they go in the calls' order."""
    ids = [call.id for call in calls]
    matched = all(message.get("tool_call_id") in ids and message.get("tool_call_id") is not None for message in run)
    for i, message in enumerate(sorted(run, key=lambda m: ids.index(m["tool_call_id"])) if matched else run, first):
        name = calls[ids.index(message["tool_call_id"])].name if matched else message.get("tool") or message.get("name")
        if not name and i >= len(calls):
            raise InputError("A tool's result matches no call of the assistant. Give it a tool_call_id or a name.")
        yield _message(
            _content(message.get("content"), options), role="tool", tool=name or calls[i].name, index=str(i + 1)
        )


def _turns(messages: Sequence[Message], options: Options) -> list[list[Piece]]:
    turns: list[list[Piece]] = []
    calls, results = list[Call](), 0
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results:
            turns += _results(run, calls, results, options)
            results += len(run)
        for message in () if are_results else run:
            turns.append(_turn(message, options))
            if message["role"] == "assistant":
                calls, results = calls_of(message), 0
    return turns


def render(messages: Sequence[Message], options: Options) -> list[Piece]:
    if options.thinking and options.thinking_effort not in EFFORTS:
        raise InputError(f"thinking_effort {options.thinking_effort!r} is unknown. Choose low, high, max or None.")
    pieces = _notice("tool-declare", _TOOLS.format(declared(options.tools))) if options.tools else []
    if options.thinking and options.thinking_effort:
        pieces += _notice("thinking-effort", _EFFORT_NOTICE.format(options.thinking_effort))
    pieces += with_landmarks(messages, _turns(messages, options))
    if options.tool_choice in tuple(_CHOICES):
        pieces += _notice("tool-choice", _CHOICE.format(options.tool_choice, _CHOICES[options.tool_choice]))
    wanted = options.response_format or {}
    if wanted.get("type") in ("json_object", "json_schema"):
        schema = wanted.get("json_schema")
        schema = schema.get("schema", schema) if isinstance(schema, Mapping) else schema
        rest = _SCHEMA.format(as_json(schema, compact=True)) if wanted["type"] == "json_schema" else ""
        pieces += _notice("response-format", _FORMAT.format(wanted["type"]) + rest)
    if options.add_generation_prompt:
        pieces += opening("message", role="assistant") + opening("think" if options.thinking else "response")
    return pieces
