"""The interface of reply parsers, and the parts that they share."""

import codecs
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from operator import add
from typing import Any, NamedTuple


class Delta(NamedTuple):
    """The output that one or more new tokens add to a reply."""

    reasoning: str = ""
    text: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()  # the tool calls that these tokens completed
    tool_call_parts: tuple[dict[str, Any], ...] = ()  # fragments of tool calls, as OpenAI's API streams them

    def then(self, later: "Delta") -> "Delta":
        """This delta and `later`, concatenated field by field."""
        return Delta(*map(add, self, later))


class ReplyParser(ABC):
    """Splits a stream of generated tokens into reasoning, answer text and tool calls, in whole characters."""

    thinking = False  # whether the reply is now inside its reasoning

    @abstractmethod
    def add(self, token: int) -> Delta:
        """Consume the next token, and return the output that it adds to the reply."""

    @abstractmethod
    def finish(self, by_eos: bool = False) -> Delta:
        """Return all that is still held back. A tool call that is open counts as finished only `by_eos`."""

    def in_answer(self, token: int) -> bool:
        """Whether `token`, if it came next, would be part of the answer's text."""
        return not self.thinking

    def end_of_thinking(self) -> list[int]:
        """The tokens that would close the reasoning and begin the answer. Empty if the model is not reasoning."""
        return []


class TextParser(ReplyParser):
    """The parser for a continuation of raw text, for tokens that are byte strings. A marker appears as its name."""

    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes = token_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")  # A token can end within a character.

    def add(self, token: int) -> Delta:
        return self._on_text(self._decoder.decode(self._token_bytes(token)))

    def finish(self, by_eos: bool = False) -> Delta:
        return self._flush()

    def _flush(self) -> Delta:
        """Give up on an incomplete character."""
        return self._on_text(self._decoder.decode(b"", final=True))

    def _on_text(self, text: str) -> Delta:
        """Assign newly decoded text to the current part of the reply."""
        return Delta(text=text)


class DecodingParser(ReplyParser):
    """The parser for a continuation of raw text, for any tokenizer.

    A token's text can depend on its neighbour, so new tokens are decoded together with the ones just before them.
    """

    def __init__(self, decode: Callable[[Iterable[int]], str]) -> None:
        self._decode = decode
        self._previous: list[int] = []  # the tokens whose text was returned last
        self._pending: list[int] = []  # tokens that do not end in a whole character yet

    def add(self, token: int) -> Delta:
        self._pending.append(token)
        unfinished = self._decode(self._previous + self._pending).endswith("\ufffd")
        return Delta() if unfinished else self.finish()

    def finish(self, by_eos: bool = False) -> Delta:
        before = self._decode(self._previous)
        after = self._decode(self._previous + self._pending)
        self._previous, self._pending = self._pending, []
        return Delta(text=after[len(before) :])


class ToolCallStream:
    """Makes the deltas for a reply's tool calls: fragments as OpenAI's API streams them, and then each whole call."""

    def __init__(self) -> None:
        self._index = -1
        self._header: dict[str, Any] = {}
        self._arguments = ""

    def begin(self, name: str, call_id: str | None = None) -> Delta:
        """Start the next call, and return the fragment with its name and id. Most formats leave the id to us."""
        self._index += 1
        self._arguments = ""
        function = {"name": name, "arguments": ""}
        self._header = {"id": call_id or f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
        return Delta(tool_call_parts=({"index": self._index, **self._header},))

    def update(self, arguments: str) -> Delta:
        """Return a fragment with the new end of `arguments`, which must start with the text given last time."""
        new_text = arguments[len(self._arguments) :]
        self._arguments = arguments
        if not new_text:
            return Delta()
        return Delta(tool_call_parts=({"index": self._index, "function": {"arguments": new_text}},))

    def end(self, arguments: str) -> Delta:
        """Return the last fragment of the current call, and the call itself."""
        function = self._header["function"] | {"arguments": arguments}
        return self.update(arguments).then(Delta(tool_calls=(self._header | {"function": function},)))


def longest_partial_match(text: str, strings: Iterable[str]) -> int:
    """The length of the longest start of one of `strings`, short of its whole, that `text` ends with."""
    starts = (string[:length] for string in strings for length in range(1, min(len(string), len(text) + 1)))
    return max((len(start) for start in starts if text.endswith(start)), default=0)
