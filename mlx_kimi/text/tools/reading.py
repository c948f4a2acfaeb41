"""Reading the calls in a finished block of a hosted model's reply.

mlx-lm's parsers do it where there is one. Its parsers for elements strip a string's whitespace, which would damage a
file that an agent edits, and skip what they do not recognize. So there they only decide the type of a doubtful value.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

from mlx_kimi.text.chat_options import function_of
from mlx_kimi.text.tools.partial_json import completed, is_json
from mlx_kimi.text.tools.schemas import JSON_TYPES, argument_types, json_type
from mlx_kimi.text.tools.syntax import HOLE, CallSyntax

# In the text of a reply, this stands before the name of each real marker. No decoded text has a lone surrogate.
MARK = "\ud800"
_HOLE_PATTERNS = {"name": f"[^<{MARK}]+?", "key": f"[^<\n{MARK}]*?", "index": r"\d+", "type": r"\w+"}


class Call(NamedTuple):
    name: str
    arguments: str  # JSON text
    id: str | None = None


def unmarked(text: str) -> str:
    return text.replace(MARK, "")


class BlockReader:
    """Reads blocks of one syntax. `mark` puts `MARK` before each of the tokenizer's markers in a string."""

    def __init__(self, syntax: CallSyntax, tools: Sequence[Any], mark: Callable[[str], str]) -> None:
        self.starts = tuple(map(mark, syntax.starts))
        self.end = mark(syntax.end)
        self._syntax = syntax
        self._tools = tools
        self._schemas = {str(function.get("name")): function.get("parameters") for function in map(function_of, tools)}
        self._mark = mark

    def read(self, block: str) -> tuple[list[Call], str]:
        """Returns a block's calls and any text left over. What its end left open is closed. No calls: it is broken."""
        call = self._syntax.call
        try:
            if call is None:
                return self._parsed(block), ""
            if call.startswith('{"'):
                whole, rest = completed(unmarked(block))
                return self._parsed(whole), rest
            read = [self._read_call(match) for match in self._matches(call, block)]
        except Exception:  # mlx-lm's parsers raise many types of exception
            return [], ""
        return [call for call, _ in read], "".join(rest for _, rest in read)

    def _read_call(self, match: re.Match[str]) -> tuple[Call, str]:
        syntax, name = self._syntax, match["name"].strip()
        assert syntax.call
        if syntax.argument is None:
            arguments, rest = completed(unmarked(match["arguments"]).strip() or "{}")
            (call,) = self._parsed(_filled(syntax.call, {**match.groupdict(), "arguments": arguments}))
            return call, rest
        elements = list(self._matches(syntax.argument, match["arguments"]))
        if name not in self._schemas and re.search(r"\s|\{", name):  # GLM sometimes writes a call as JSON
            (call,) = self._parsed(name)
            if elements or call.name not in self._schemas:
                raise ValueError("the call has lost its markers")
            return call, ""
        values = {element["key"].strip(): self._value(name, element) for element in elements}
        return Call(name, _dumped(values)), ""

    def _value(self, name: str, element: re.Match[str]) -> object:
        """The value of one argument. The element says whether it is a string, or else the tool's schema does."""
        syntax, key, text = self._syntax, element["key"].strip(), unmarked(element["value"])
        if "type" in element.groupdict():
            return json.loads(text) if element["type"] != syntax.type_name("string") and is_json(text) else text
        types = argument_types(self._schemas.get(name), key)
        if is_json(text) and json_type(json.loads(text)) in types - {"string"}:
            return json.loads(text)
        if "string" in types and types != set(JSON_TYPES):
            return text
        assert syntax.call and syntax.argument
        alone = _filled(syntax.call, {"name": name, "arguments": _filled(syntax.argument, {"key": key, "value": text})})
        with suppress(Exception):
            value = json.loads(self._parsed(alone)[0].arguments)[key]
            return text if isinstance(value, str) else value
        return text

    def _parsed(self, text: str) -> list[Call]:
        if self._syntax.mlx_lm_parser:
            parser = import_module(f"mlx_lm.tool_parsers.{self._syntax.mlx_lm_parser}")
            found = parser.parse_tool_call(unmarked(text), list(self._tools))
        else:
            found = json.loads(text)
        calls = []
        for call in found if isinstance(found, list) else [found]:
            arguments = call.get("arguments", call.get("parameters")) or {}
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            if not (isinstance(call["name"], str) and call["name"] and isinstance(arguments, dict)):
                raise ValueError("not a call")
            calls.append(Call(call["name"], _dumped(arguments), call.get("id")))
        return calls

    def _matches(self, template: str, text: str) -> Iterator[re.Match[str]]:
        """Yields the consecutive uses of a template that make up `text`. The last may lack its closing tag."""
        pattern = self._pattern(template)
        position = 0
        while text[position:].strip():
            match = pattern.match(text, position)
            if match is None:
                raise ValueError("the text does not follow the syntax")
            yield match
            position = match.end()

    def _pattern(self, template: str) -> re.Pattern[str]:
        """A template's regular expression. It is lenient about whitespace, except where that is part of a value."""
        *pieces, body, closer = HOLE.split(self._mark(template))
        pattern = r"\s*"
        for i, piece in enumerate(pieces):
            if i % 2:  # `split` puts the holes at the odd indices
                pattern += f"(?P<{piece}>{_HOLE_PATTERNS[piece]})"
            else:
                pattern += r"\s*".join(map(re.escape, re.split(rf"\n|(?<=>)(?={MARK}?<)", piece)))
        if body == "value" and pieces[-1].endswith("\n"):
            pattern = pattern.removesuffix(r"\s*") + r"\n?"
        if not closer:  # then nothing but the first argument ends the name
            return re.compile(rf"{pattern}(?P<{body}>[<{MARK}].*|)\Z", re.DOTALL)
        line_break = r"\n?" if closer.startswith("\n") else ""
        return re.compile(rf"{pattern}(?P<{body}>.*?){line_break}(?:{re.escape(closer.strip())}|\Z)", re.DOTALL)


def _filled(template: str, values: Mapping[str, str]) -> str:
    return HOLE.sub(lambda hole: values[hole[1]], template)


def _dumped(arguments: Mapping[str, Any]) -> str:
    return json.dumps(arguments, ensure_ascii=False, allow_nan=False)
