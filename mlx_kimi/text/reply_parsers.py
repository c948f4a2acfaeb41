"""Streaming parsers for the replies of Kimi models.

Markers are recognized by token id. A marker's name that the model spells out in ordinary tokens is just text.
"""

import codecs
import json
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from mlx_kimi.text.k3_format import CLOSE, OPEN, SEP
from mlx_kimi.text.linear_format import ARGUMENTS, CALL_BEGIN, CALL_END, CALLS_BEGIN, CALLS_END
from mlx_kimi.text.tokenizer import Delta, ReplyParser

_MAX_TAG_BYTES = 1024  # A longer tag is one that the model left unfinished, so its bytes are treated as text.


class _ToolCallStream:
    """Makes the deltas for a reply's tool calls: fragments as OpenAI's API streams them, and then each whole call."""

    def __init__(self) -> None:
        self._index = -1
        self._header: dict[str, Any] = {}
        self._arguments = ""

    def begin(self, call_id: str, name: str) -> Delta:
        """Start the next call, and return the fragment with its id and name."""
        self._index += 1
        self._arguments = ""
        self._header = {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
        return Delta(tool_call_parts=({"index": self._index, **self._header},))

    def update(self, arguments: str) -> Delta:
        """Return a fragment with the new end of `arguments`, which must start with the text given last time."""
        new_text = arguments[len(self._arguments) :]
        self._arguments = arguments
        if not new_text:
            return Delta()
        return Delta(tool_call_parts=({"index": self._index, "function": {"arguments": new_text}},))

    def end(self) -> Delta:
        """Return the current call, complete."""
        function = self._header["function"] | {"arguments": self._arguments}
        return Delta(tool_calls=(self._header | {"function": function},))


class TextParser(ReplyParser):
    """The reply parser for a continuation of raw text. A special token appears in the text as its name."""

    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes = token_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")  # A token can end within a character.

    def add(self, token: int) -> Delta:
        return self._on_text(self._decoder.decode(self._token_bytes(token)))

    def finish(self) -> Delta:
        return self._on_text(self._decoder.decode(b"", final=True))

    def _on_text(self, text: str) -> Delta:
        """Assign newly decoded text to the current part of the reply."""
        return Delta(text=text)


class LinearParser(TextParser):
    """The reply parser for a Kimi-Linear chat. It separates the answer's text from the tool calls."""

    def __init__(self, token_bytes: Callable[[int], bytes], markers: Mapping[int, str]) -> None:
        super().__init__(token_bytes)
        self._markers = markers
        self._in_calls_section = False
        self._calls = _ToolCallStream()
        self._call_fields: list[str] = []  # the open tool call so far: [], [id] or [id, arguments]

    def in_answer(self, token: int) -> bool:
        return token not in self._markers and not self._in_calls_section

    def add(self, token: int) -> Delta:
        marker = self._markers.get(token)
        if marker is None:
            return super().add(token)
        flushed = self.finish()
        fields = self._call_fields
        if marker in (CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END):
            self._in_calls_section = marker != CALLS_END
            self._call_fields = [""] if marker == CALL_BEGIN else []
        elif marker == ARGUMENTS and len(fields) == 1:
            fields.append("")
            call_id = fields[0].strip()  # such as "functions.get_weather:0"
            return self._calls.begin(call_id, re.sub(r"^functions\.|:\d+$", "", call_id))
        if marker == CALL_END and len(fields) == 2:
            return flushed.then(self._calls.end())
        return flushed

    def _on_text(self, text: str) -> Delta:
        if self._call_fields:
            self._call_fields[-1] += text
        if len(self._call_fields) == 2:
            return self._calls.update(self._call_fields[1])
        return Delta() if self._in_calls_section else Delta(text=text)


class K3Parser(TextParser):
    """The reply parser for a K3 chat. It separates the reasoning, the answer's text and the tool calls.

    A reply may skip an element or fail to close one: an opening tag ends every open element that cannot contain it.
    """

    def __init__(
        self,
        token_bytes: Callable[[int], bytes],
        markers: Mapping[int, str],
        thinking: bool,
        end_of_thinking: list[int],
    ) -> None:
        super().__init__(token_bytes)
        self._markers = markers
        self._end_of_thinking = end_of_thinking
        self._element = "think" if thinking else "response"  # the name of the innermost open element
        self._tag_marker = ""  # OPEN or CLOSE while a tag is being read, and otherwise empty
        self._tag = b""  # the bytes of that tag so far
        self._calls = _ToolCallStream()
        self._tool: str | None = None  # the open call's tool: None outside a call, and empty if the call names none
        self._arguments: list[tuple[dict[str, str], list[str]]] = []  # each argument's attributes and pieces of text

    @property
    def thinking(self) -> bool:
        return self._element == "think"

    def in_answer(self, token: int) -> bool:
        return self._element in ("response", "message") and not self._tag_marker and token not in self._markers

    def end_of_thinking(self) -> list[int]:
        already_closing = self._tag_marker == CLOSE and b"think".startswith(self._tag)
        return self._end_of_thinking if self.thinking and not already_closing else []

    def add(self, token: int) -> Delta:
        marker = self._markers.get(token)
        if marker in (OPEN, CLOSE):
            self._tag_marker = marker
            self._tag = b""
            return self.finish()
        if marker == SEP and self._tag_marker:
            opens = self._tag_marker == OPEN
            self._tag_marker = ""
            return self._on_tag(self._tag.decode("utf-8", "replace"), opens)
        if marker:
            return Delta()
        if not self._tag_marker:
            return super().add(token)
        self._tag += self._token_bytes(token)
        if len(self._tag) <= _MAX_TAG_BYTES:
            return Delta()
        self._tag_marker = ""
        return self._on_text(self._decoder.decode(self._tag))

    def _on_tag(self, tag: str, opens: bool) -> Delta:
        """Handle a complete opening or closing tag. Unknown tags are ignored."""
        name = tag.strip().partition(" ")[0]
        pairs = re.findall(r'(\w+)="([^"]*)"', tag)
        attributes = {key: value.replace("&quot;", '"').replace("&amp;", "&") for key, value in pairs}
        if name in ("argument", "json") and self._tool is not None:
            return self._on_argument_tag(name, attributes, opens)
        if name in ("think", "response", "tools", "call", "message"):
            return self._on_section_tag(name, attributes, opens)
        return Delta()

    def _on_argument_tag(self, name: str, attributes: dict[str, str], opens: bool) -> Delta:
        """Handle a tag inside a tool call. An element with no key holds all the arguments as one JSON object."""
        has_key = name == "argument" and "key" in attributes
        if opens and (has_key or not self._arguments):
            self._element = "argument"
            self._arguments.append((attributes if name == "argument" else {}, []))
        else:  # The tag closes an argument, or opens a whole object after other arguments, which is ignored.
            self._element = "call"
        return self._calls.update(self._arguments_json()) if self._tool else Delta()

    def _on_section_tag(self, name: str, attributes: dict[str, str], opens: bool) -> Delta:
        """Handle a tag that moves to another part of the reply, and so may complete a tool call or begin one."""
        delta = Delta()
        closes_call = name == "call" and not opens
        if self._tool and (self._element == "call" or closes_call):
            self._element = "call"
            delta = self._calls.update(self._arguments_json(complete=True)).then(self._calls.end())
        if opens:
            self._element = name
        else:
            self._element = "tools" if closes_call else "response"
        self._tool = attributes.get("tool", "") if self._element == "call" else None
        self._arguments = []
        if self._tool:
            delta = delta.then(self._calls.begin(f"call_{secrets.token_hex(12)}", self._tool))
        return delta

    def _arguments_json(self, complete: bool = False) -> str:
        """The open call's arguments as JSON text, up to the point that later tokens cannot change.

        Each value keeps the model's spelling, so that the next prompt repeats exactly the same tokens. Only a string
        is included before its end, because any other value may turn out not to be JSON and then needs quotes.
        """
        members = []
        for i, (attributes, pieces) in enumerate(self._arguments, 1):
            value = "".join(pieces)
            if "key" not in attributes:
                return value
            is_string = attributes.get("type", "string") == "string"
            if self._element == "argument" and i == len(self._arguments):  # This argument is still being written.
                value = json.dumps(value, ensure_ascii=False)[:-1] if is_string else ""
            elif is_string or not _is_json(value):
                value = json.dumps(value, ensure_ascii=False)
            members.append(f"{json.dumps(attributes['key'], ensure_ascii=False)}: {value}")
        if complete:
            return "{" + ", ".join(members) + "}"
        return "{" + ", ".join(members) if members else ""

    def _on_text(self, text: str) -> Delta:
        if self._element == "argument":
            self._arguments[-1][1].append(text)
            return self._calls.update(self._arguments_json()) if self._tool else Delta()
        if self._element in ("call", "tools"):
            return Delta()
        return Delta(reasoning=text) if self.thinking else Delta(text=text)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
