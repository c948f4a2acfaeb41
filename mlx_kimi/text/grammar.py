"""The grammar of a reply that must follow a schema or call a tool, written in llguidance's dialect of Lark.

llguidance compiles JSON schemas itself. What is added here is each model's markup around the JSON, and the arguments
of the syntaxes that write them as elements.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from mlx_kimi.text.chat_options import OutputRules
from mlx_kimi.text.tools.schemas import Schema, SchemaError, alternatives, detached, type_of
from mlx_kimi.text.tools.syntax import HOLE, CallSyntax

_ANY_TEXT = "/(?s:.*)/"
_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_DAY = r"[0-9]{2}(0[48]|[2468][048]|[13579][26])-02-29|([02468][048]|[13579][26])00-02-29"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
# The formats of a string without quotes. llguidance has its own for strings in JSON.
_FORMATS = {
    "date": f"{_DATE}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"({_DATE}|{_LEAP_DAY})T{_TIME}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})+",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
# A string's schema may have rules that concern only other types. These concern a string, and are not implemented.
_UNSUPPORTED_FOR_STRINGS = ("not", "if", "oneOf", "$dynamicRef")
_SUPPORTED_FOR_ARGUMENTS = ("type", "properties", "required", "additionalProperties")


@dataclass(frozen=True)
class ReplyFormat:
    """The markup of a model's replies, as far as a grammar needs it."""

    markers: Mapping[str, int]
    calls: CallSyntax | None
    reasoning_start: str | None = None  # the marker with which the model itself may begin to reason
    reasoning_end: str | None = None  # the marker that ends the reasoning
    after_reasoning: str | None = None  # what follows that marker. None allows up to two line breaks
    answer_end: str = ""
    reply_end: str = ""


class Rule(str):
    """An expression of the grammar, where a plain string would be text to be written as it is."""


def reply_grammar(
    rules: OutputRules,
    reply_format: ReplyFormat,
    after_reasoning: bool,
    continues_answer: bool,
    compiles: Callable[[str], bool],
) -> str:
    """Returns the grammar of a reply's answer and calls. Raises a `SchemaError` for a strict tool that has none.

    The schema of a tool that is not strict is enforced only if a call is required, and `compiles` says that it can be.
    """
    writer = _Writer(reply_format.markers, any_spacing=continues_answer)
    syntax, answer_end = reply_format.calls, reply_format.answer_end
    options: list[str] = []
    text = writer.without(_ANY_TEXT, syntax.starts if syntax else ())
    if not rules.must_call and rules.schema is None:
        options.append(writer.text_until(text, answer_end))
    elif not rules.must_call:
        options.append(f"{writer.json(rules.schema)} {writer.fill(answer_end)}")

    if syntax and rules.functions and rules.max_calls != 0:
        arguments = []
        for function in rules.functions:
            schema = function.get("parameters") or {"type": "object", "properties": {}, "additionalProperties": False}
            is_enforced = function.get("strict") or (rules.must_call and _can_enforce(schema, reply_format, compiles))
            arguments.append((function["name"], writer.arguments(syntax, schema if is_enforced else {})))
        if rules.schema is None and (continues_answer or not rules.must_call):
            start = writer.either([writer.text_until(text, answer_end + each) for each in syntax.starts])
        else:
            start = writer.fill(answer_end + syntax.start)
        options.append(f"{start} {writer.calls(syntax, arguments, rules.max_calls)}")

    lead = ""
    if after_reasoning:
        lead = r"/\n{1,2}/?" if reply_format.after_reasoning is None else writer.fill(reply_format.after_reasoning)
    return writer.grammar(f"{lead} {writer.either(options)} {writer.fill(reply_format.reply_end)}")


def _can_enforce(schema: object, reply_format: ReplyFormat, compiles: Callable[[str], bool]) -> bool:
    assert reply_format.calls
    writer = _Writer(reply_format.markers, any_spacing=False)
    try:
        return compiles(writer.grammar(writer.arguments(reply_format.calls, schema)))
    except SchemaError:
        return False


class _Writer:
    """Collects a grammar's rules. Each method adds what it needs, and returns an expression."""

    def __init__(self, markers: Mapping[str, int], any_spacing: bool) -> None:
        """Without `any_spacing`, JSON has one space after each comma and colon, so that more of it is forced."""
        self._markers = markers
        self._marker_pattern = re.compile(f"({'|'.join(map(re.escape, sorted(markers, key=len)[::-1])) or '(?!)'})")
        self._json_style: Schema = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        if any_spacing:
            self._json_style = {"whitespace_pattern": r"[ \t\r\n]{1,40}"}
        self._names: dict[str, str] = {}  # by their definitions

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for body, name in self._names.items())])

    def either(self, options: Sequence[str]) -> Rule:
        if not options:
            raise SchemaError("no value satisfies it")
        return self._define("rule", " | ".join(options))

    def fill(self, template: str, **holes: str) -> Rule:
        """The expression for a template. Markers count in the template, and not in the text that fills its holes."""
        parts: list[str] = []
        for i, piece in enumerate(HOLE.split(template)):
            parts += [holes[piece]] if i % 2 else self._split(piece)
        expressions: list[str] = []
        for is_rule, group in groupby(parts, lambda part: isinstance(part, Rule)):
            run = list(group)
            expressions += run if is_rule else [_literal("".join(run))]
        return Rule(" ".join(expressions))

    def without(self, text: str, strings: Sequence[str]) -> str:
        """A terminal that matches what `text` does, unless it has one of `strings`. No text has a marker anyway."""
        for string in strings:
            if string and not self._marker_pattern.search(string):
                text = f"({text} & ~({_ANY_TEXT} {_literal(string.strip())} {_ANY_TEXT}))"
        return text

    def text_until(self, text: str, closer: str) -> Rule:
        """The expression for text that matches the terminal `text`, and then for `closer`.

        The lexer never backtracks, so the text and the closer's first ordinary characters have to be one terminal.
        """
        parts = self._split(closer)
        lead = parts.pop(0) if parts and not isinstance(parts[0], Rule) else ""
        terminal = self._define("TEXT", f"{text} {_literal(lead)}" if lead else text)
        return Rule(" ".join([terminal, *(part if isinstance(part, Rule) else _literal(part) for part in parts)]))

    def json(self, schema: Any) -> Rule:
        if not isinstance(schema, Mapping):
            raise SchemaError(f"{schema!r:.40} is not a schema")
        return self._define("json", f"%json {json.dumps({**schema, 'x-guidance': self._json_style})}")

    def calls(self, syntax: CallSyntax, functions: Sequence[tuple[str, Rule]], max_calls: int | None) -> Rule:
        """The expression for a reply's calls, from just after the syntax's `start`."""

        def call(index: str) -> Rule:
            assert syntax.call
            calls = [self.fill(syntax.call, name=syntax.escape(n), index=index, arguments=a) for n, a in functions]
            return self.either(calls)

        any_index = Rule("/[0-9]{1,4}/")
        calls: str = call("1" if 'index="' in (syntax.call or "") else any_index)  # K3 counts from 1 in each reply
        if max_calls != 1:
            calls += f" ({self.fill(syntax.between)} {call(any_index)})*"
        return self.fill(syntax.calls + syntax.end, calls=Rule(calls))

    def arguments(self, syntax: CallSyntax, schema: Any) -> Rule:
        """The expression for a call's arguments. They come in the order of the schema's properties."""
        if syntax.argument is None:
            return self.json({"type": "object", **schema} if isinstance(schema, Mapping) else schema)
        objects = [rules for rules in alternatives(schema, schema) if rules["type"] == "object"]
        return self.either([self._elements(syntax, rules, schema) for rules in objects])

    def _elements(self, syntax: CallSyntax, rules: Schema, root: object) -> str:
        if unsupported := [key for key in rules if key not in _SUPPORTED_FOR_ARGUMENTS]:
            raise SchemaError(f"this model writes each argument by itself, so {unsupported[0]} cannot be checked")
        properties, required = rules.get("properties", {}), rules.get("required", [])
        others = rules.get("additionalProperties", "properties" not in rules)
        if not (isinstance(properties, Mapping) and isinstance(required, list)):
            raise SchemaError("properties must be an object, and required a list")
        properties = {**properties, **{str(key): others or True for key in required if str(key) not in properties}}
        elements = [
            self._element(syntax, syntax.escape(key), value, root) + ("" if key in required else "?")
            for key, value in properties.items()
            if value is not False or key in required
        ]
        if others is not False:
            key = " & ".join([r"/[\w.$-]{1,64}/", *(f"~{_literal(key)}" for key in properties)])
            elements.append(self._element(syntax, self._define("TEXT", key), others, root) + "*")
        return " ".join(elements) or '""'

    def _element(self, syntax: CallSyntax, key: str, schema: object, root: object) -> Rule:
        assert syntax.argument
        opener, _, closer = syntax.argument.partition("{value}")
        options = []
        for rules in alternatives(schema, root):
            if rules["type"] == "string":
                value: str = self.text_until(self.without(_string_terminal(rules), [closer]), closer)
            else:
                value = f"{self.json(detached(rules, root))} {self.fill(closer)}"
            options.append(
                (rules["type"], f"{self.fill(opener, key=key, type=syntax.type_name(type_of(rules)))} {value}")
            )
        # Without a {type}, text and JSON would compete for the same characters. Any text includes every JSON value.
        has_any_text = {"type": "string"} in alternatives(schema, root) and "{type}" not in opener
        return self.either([option for kind, option in options if kind == "string" or not has_any_text])

    def _split(self, text: str) -> list[str]:
        """Splits text into ordinary pieces, and a `Rule` for each marker."""
        pieces = self._marker_pattern.split(text)  # which puts the markers at the odd indices
        return [Rule(f"<[{self._markers[piece]}]>") if i % 2 else piece for i, piece in enumerate(pieces) if piece]

    def _define(self, kind: str, body: str) -> Rule:
        """Names an expression. In Lark, a name in capitals is a terminal."""
        return Rule(self._names.setdefault(body, f"{kind}_{len(self._names)}"))


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _regex(pattern: str) -> str:
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
    return "/" + re.sub(r"\\.|[/\n\r]", lambda found: escapes.get(found[0], found[0]), pattern) + "/"


def _string_terminal(rules: Schema) -> str:
    """The terminal for a string without quotes."""
    if unsupported := [key for key in _UNSUPPORTED_FOR_STRINGS if key in rules]:
        raise SchemaError(f"{unsupported[0]} cannot be checked for a string that this model writes without quotes")
    conditions = [_ANY_TEXT]
    if "enum" in rules:
        conditions.append(f"({' | '.join(map(_literal, rules['enum']))})")
    if "minLength" in rules or "maxLength" in rules:
        low, high = rules.get("minLength", 0), rules.get("maxLength")
        if type(low) is not int or type(high) not in (int, type(None)):
            raise SchemaError("minLength and maxLength must be whole numbers")
        conditions.append(f"/(?s:.{{{low},{'' if high is None else high}}})/")
    if "format" in rules:
        if str(rules["format"]) not in _FORMATS:
            raise SchemaError(f"the format {rules['format']!r:.40} is not one of {', '.join(_FORMATS)}")
        conditions.append(_regex(_FORMATS[rules["format"]]))
    if "pattern" in rules:
        conditions.append(_regex(_whole_string_pattern(str(rules["pattern"]))))
    return f"({' & '.join(conditions[1:] or conditions)})"


def _whole_string_pattern(pattern: str) -> str:
    """Turns a schema's pattern, which may match anywhere, into one that must match the whole string."""
    branches, depth = [""], 0
    for token in re.findall(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL):
        depth += (token == "(") - (token == ")")
        if token == "|" and depth == 0:
            branches.append("")
        else:
            branches[-1] += "[0-9]" if token == r"\d" else token  # in a schema, other scripts' digits do not count
    anchored = []
    for branch in branches:
        has_end = re.search(r"(?<!\\)(\\\\)*\$\Z", branch)
        body = branch.removeprefix("^").removesuffix("$" if has_end else "")
        anchored.append(f"{'' if branch.startswith('^') else '(?s:.*)'}(?:{body}){'' if has_end else '(?s:.*)'}")
    return "|".join(anchored)
