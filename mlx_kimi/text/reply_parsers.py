"""Reading a Kimi model's reply as its tokens come. It goes by ids: a marker spelled in ordinary tokens is text."""

import codecs
import json
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from mlx_kimi.text.k3_format import CLOSE, OPEN, SEP
from mlx_kimi.text.linear_format import ARGUMENTS, CALL_BEGIN, CALL_END, CALLS_BEGIN, CALLS_END
from mlx_kimi.text.tokenizer import Delta, ReplyParser

_LONGEST_TAG = 1024  # bytes; past this, the model has left a tag unfinished and is writing text


class _Calls:
    """Tells of tool calls as they grow, in the shape of OpenAI's streamed deltas, and of each when it is whole."""

    def __init__(self) -> None:
        self._index, self._head, self._arguments = -1, dict[str, Any](), ""

    def begin(self, call_id: str, name: str) -> Delta:
        self._index, self._arguments = self._index + 1, ""
        self._head = {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
        return Delta(tool_call_parts=({"index": self._index, **self._head},))

    def grow(self, arguments: str) -> Delta:
        """To these, which start with those so far."""
        new, self._arguments = arguments[len(self._arguments) :], arguments
        return Delta(tool_call_parts=({"index": self._index, "function": {"arguments": new}},) if new else ())

    def end(self) -> Delta:
        return Delta(tool_calls=(self._head | {"function": self._head["function"] | {"arguments": self._arguments}},))


class TextParser(ReplyParser):
    """For raw text, in which a marker is shown by its name."""

    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes = token_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")  # a token can end within a character

    def add(self, token: int) -> Delta:
        return self._place(self._decoder.decode(self._token_bytes(token)))

    def finish(self) -> Delta:
        return self._place(self._decoder.decode(b"", final=True))

    def _place(self, text: str) -> Delta:
        return Delta(text=text)


class LinearParser(TextParser):
    def __init__(self, token_bytes: Callable[[int], bytes], markers: Mapping[int, str]) -> None:
        super().__init__(token_bytes)
        self._markers, self._among_calls, self._calls = markers, False, _Calls()
        self._call: list[str] = []  # its id, and then its arguments

    def in_answer(self, token: int) -> bool:
        return token not in self._markers and not self._among_calls

    def add(self, token: int) -> Delta:
        if (marker := self._markers.get(token)) is None:
            return super().add(token)
        held, call = self.finish(), self._call
        if marker in (CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END):
            self._among_calls, self._call = marker != CALLS_END, [""] * (marker == CALL_BEGIN)
        elif marker == ARGUMENTS and len(call) == 1:
            call.append("")
            return self._calls.begin(call[0].strip(), re.sub(r"^functions\.|:\d+$", "", call[0].strip()))
        return held.then(self._calls.end()) if marker == CALL_END and len(call) == 2 else held

    def _place(self, text: str) -> Delta:
        if self._call:
            self._call[-1] += text
        if len(self._call) == 2:
            return self._calls.grow(self._call[1])
        return Delta() if self._among_calls else Delta(text=text)


class K3Parser(TextParser):
    """Opening an element ends whatever was open and cannot hold it, so a reply may skip or fail to close one."""

    def __init__(
        self, token_bytes: Callable[[int], bytes], markers: Mapping[int, str], thinking: bool, to_answer: list[int]
    ) -> None:
        super().__init__(token_bytes)
        self._markers, self._to_answer = markers, to_answer
        self._inside = "think" if thinking else "response"
        self._opened_by, self._tag = "", b""
        self._calls = _Calls()
        self._tool: str | None = None
        self._arguments: list[tuple[dict[str, str], list[str]]] = []  # the attributes and the text of each

    @property
    def thinking(self) -> bool:
        return self._inside == "think"

    def in_answer(self, token: int) -> bool:
        return self._inside in ("response", "message") and not self._opened_by and token not in self._markers

    def end_of_thinking(self) -> list[int]:
        ending = self._opened_by == CLOSE and b"think".startswith(self._tag)
        return self._to_answer if self.thinking and not ending else []

    def add(self, token: int) -> Delta:
        marker = self._markers.get(token)
        if marker in (OPEN, CLOSE):
            self._opened_by, self._tag = marker, b""
            return self.finish()
        if marker == SEP and self._opened_by:
            opens, self._opened_by = self._opened_by == OPEN, ""
            return self._meet(self._tag.decode("utf-8", "replace"), opens)
        if marker:
            return Delta()
        if not self._opened_by:
            return super().add(token)
        self._tag += self._token_bytes(token)
        if len(self._tag) <= _LONGEST_TAG:
            return Delta()
        self._opened_by = ""
        return self._place(self._decoder.decode(self._tag))

    def _meet(self, tag: str, opens: bool) -> Delta:
        name, pairs = tag.strip().partition(" ")[0], re.findall(r'(\w+)="([^"]*)"', tag)
        attributes = {key: value.replace("&quot;", '"').replace("&amp;", "&") for key, value in pairs}
        new = Delta()
        if name in ("argument", "json") and self._tool is not None:
            self._inside = "argument" if opens else "call"
            if opens and ((name == "argument" and "key" in attributes) or not self._arguments):
                self._arguments.append((attributes if name == "argument" else {}, []))
            elif opens:  # a whole object, where there are members already
                self._inside = "call"
            new = self._calls.grow(self._joined()) if self._tool else new
        elif name in ("think", "response", "tools", "call", "message"):
            if self._tool and (self._inside == "call" or (name, opens) == ("call", False)):
                self._inside = "call"
                new = self._calls.grow(self._joined(whole=True)).then(self._calls.end())
            self._inside = name if opens else "tools" if name == "call" else "response"
            self._tool, self._arguments = attributes.get("tool", "") if self._inside == "call" else None, []
            if self._tool:
                new = new.then(self._calls.begin(f"call_{secrets.token_hex(12)}", self._tool))
        return new

    def _joined(self, whole: bool = False) -> str:
        """As much of a JSON object as is certain, with each value as the model wrote it, so that the next prompt
        repeats its very tokens. Only a string is certain before its end: anything else may turn out not to be JSON.
        """
        members = []
        for i, (attributes, pieces) in enumerate(self._arguments, 1):
            value, is_string = "".join(pieces), attributes.get("type", "string") == "string"
            if "key" not in attributes:
                return value
            if self._inside == "argument" and i == len(self._arguments):
                value = json.dumps(value, ensure_ascii=False)[:-1] if is_string else ""
            elif is_string or not _is_json(value):
                value = json.dumps(value, ensure_ascii=False)
            members.append(f"{json.dumps(attributes['key'], ensure_ascii=False)}: {value}")
        return "{" + ", ".join(members) + "}" * whole if members or whole else ""

    def _place(self, text: str) -> Delta:
        if self._inside == "argument":
            self._arguments[-1][1].append(text)
            return self._calls.grow(self._joined()) if self._tool else Delta()
        if self._inside in ("call", "tools"):
            return Delta()
        return Delta(reasoning=text) if self.thinking else Delta(text=text)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
