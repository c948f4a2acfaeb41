"""The reply parser for K3's chat format."""

import json
import re
from collections.abc import Callable, Mapping

from mlx_kimi.text.k3_format import CLOSE, OPEN, SEP
from mlx_kimi.text.parsers.base import Delta, TextParser, ToolCallStream
from mlx_kimi.text.tools.partial_json import closable_prefix, completed, is_json

_MAX_TAG_BYTES = 1024  # A longer tag is one that the model left unfinished.
_NAMES = ("think", "response", "tools", "call", "argument", "json", "message")
_ATTRIBUTES = r'(?P<attributes>(?:\s+\w+="[^"]*")*)'
_TAG = re.compile(rf"\s*(?P<name>{'|'.join(_NAMES)}){_ATTRIBUTES}")
_UNKNOWN_TAG = re.compile(rf"[a-z_]+{_ATTRIBUTES}")
_CUT_ATTRIBUTE = re.compile(r' (?:\w+(?:=(?:"[^"]*)?)?)?')


class K3Parser(TextParser):
    """Separates the reasoning, the answer's text and the tool calls.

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
        self.thinking = thinking
        self._markers = markers
        self._end_of_thinking = end_of_thinking
        self._element = "think" if thinking else "response"  # the name of the innermost open element
        self._tag_marker = ""  # OPEN or CLOSE while a tag is being read, and otherwise empty
        self._tag = b""  # the bytes of that tag so far
        self._reasoning = ""  # of the open think element
        self._stray = ""  # text among the calls that belongs to no argument. It joins the answer at the next call's end
        self._calls = ToolCallStream()
        self._in_call = False
        self._arguments: list[tuple[dict[str, str], list[str]]] = []  # each argument's attributes and pieces of text

    def in_answer(self, token: int) -> bool:
        return self._element in ("response", "message") and not self._tag_marker and token not in self._markers

    def end_of_thinking(self) -> list[int]:
        already_closing = self._tag_marker == CLOSE and b"think".startswith(self._tag)
        return self._end_of_thinking if self.thinking and not already_closing else []

    def add(self, token: int) -> Delta:
        marker = self._markers.get(token)
        if marker in (OPEN, CLOSE):
            delta = self._end_tag().then(self._flush())
            self._tag_marker = marker
            return delta
        if marker == SEP:
            return self._end_tag(is_whole=True)
        if marker:
            return Delta()
        if not self._tag_marker:
            return super().add(token)
        self._tag += self._token_bytes(token)
        return self._end_tag() if len(self._tag) > _MAX_TAG_BYTES else Delta()

    def finish(self, by_eos: bool = False) -> Delta:
        delta = self._end_tag().then(self._flush())
        if self._in_call and by_eos:
            delta = delta.then(self._end_call(was_left_open=True))
        elif self._in_call:
            delta = delta.then(self._calls.update(self._arguments_json(holds_back=False)))
        return delta.then(self._take_stray())

    def _end_tag(self, is_whole: bool = False) -> Delta:
        """Act on the tag that was being read. If its `SEP` is missing, what follows the tag itself is text."""
        if not self._tag_marker:
            return Delta()
        opens = self._tag_marker == OPEN
        text = self._decoder.decode(self._tag)
        self._tag_marker = ""
        self._tag = b""
        tag = _TAG.match(text)
        if tag is None:
            is_markup = _UNKNOWN_TAG.fullmatch(text) if is_whole else any(name.startswith(text) for name in _NAMES)
            return Delta() if is_markup else self._on_text(text)
        name, rest = tag["name"], text[tag.end() :]
        if opens and name in ("call", "argument", "json") and not is_whole and _CUT_ATTRIBUTE.fullmatch(rest):
            return Delta()
        pairs = re.findall(r'(\w+)="([^"]*)"', tag["attributes"])
        attributes = {key: value.replace("&quot;", '"').replace("&amp;", "&") for key, value in pairs}
        on_tag = self._on_argument_tag if name in ("argument", "json") else self._on_section_tag
        return on_tag(name, attributes, opens).then(self._on_text(rest if rest.strip() else ""))

    def _on_argument_tag(self, name: str, attributes: dict[str, str], opens: bool) -> Delta:
        """Handle a tag inside a tool call. An element with no key holds all the arguments as one JSON object."""
        if not self._in_call:
            return Delta()
        has_key = name == "argument" and "key" in attributes
        if opens and (not self._arguments or (has_key and "key" in self._arguments[0][0])):
            self._element = "argument"
            self._arguments.append((attributes if has_key else {}, []))
        else:  # The tag closes an argument, or mixes a whole object with other arguments.
            self._element = "call"
        return self._calls.update(self._arguments_json())

    def _on_section_tag(self, name: str, attributes: dict[str, str], opens: bool) -> Delta:
        """Handle a tag that moves to another part of the reply, and so may complete a tool call or begin one."""
        delta = self._end_call(was_left_open=self._element == "argument") if self._in_call else Delta()
        if self.thinking and not opens and name in ("response", "message"):
            # After a long prompt K3 often answers at once, in the think element that the prompt opened.
            delta = Delta(text=self._reasoning)
        self._reasoning = ""
        if opens:
            self._element = name
        else:
            self._element = "tools" if name == "call" else "response"
        self.thinking = self._element == "think"
        delta = delta.then(self._take_stray())
        if self._element == "call" and attributes.get("tool"):
            self._in_call = True
            delta = delta.then(self._calls.begin(attributes["tool"]))
        return delta

    def _end_call(self, was_left_open: bool) -> Delta:
        self._element = "call"
        arguments = self._arguments_json(holds_back=False)
        if not self._arguments or "key" in self._arguments[0][0]:
            arguments = (arguments or "{") + "}"
        elif not arguments.strip():
            arguments += "{}"
        elif was_left_open:
            arguments, rest = completed(arguments)
            self._stray += rest
        self._in_call = False
        self._arguments = []
        return self._calls.end(arguments)

    def _take_stray(self) -> Delta:
        stray, self._stray = self._stray, ""
        return Delta(text=stray if stray.strip() else "")

    def _arguments_json(self, holds_back: bool = True) -> str:
        """The open call's arguments as JSON text, without the closing brace. It `holds_back` what may still change.

        Each value keeps the model's spelling, so that the next prompt repeats exactly the same tokens. Only a string
        is included before its end, because any other value may turn out not to be JSON and then needs quotes.
        """
        members = []
        for i, (attributes, pieces) in enumerate(self._arguments, 1):
            value = "".join(pieces)
            if "key" not in attributes:
                return closable_prefix(value)[0] if holds_back else value
            is_string = attributes.get("type", "string") == "string"
            is_open = self._element == "argument" and i == len(self._arguments)
            if is_open and is_string:
                value = json.dumps(value, ensure_ascii=False)[:-1]
            elif is_open:
                value = "" if holds_back else value
            elif is_string or not is_json(value):
                value = json.dumps(value, ensure_ascii=False)
            members.append(f"{json.dumps(attributes['key'], ensure_ascii=False)}: {value}")
        return "{" + ", ".join(members) if members else ""

    def _on_text(self, text: str) -> Delta:
        if self._element == "argument":
            self._arguments[-1][1].append(text)
            return self._calls.update(self._arguments_json())
        if self._element in ("call", "tools"):
            self._stray += text
            return Delta()
        if self.thinking:
            self._reasoning += text
            return Delta(reasoning=text)
        return Delta(text=text)
