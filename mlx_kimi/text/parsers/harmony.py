"""The reply parser for OpenAI's harmony format, which gpt-oss writes.

A reply is a series of messages. Each has a header, which names its channel and any tool that it calls, and then a body.
The `analysis` channel is the reasoning.
"""

import re
from collections.abc import Callable, Iterable, Mapping

from mlx_kimi.text.parsers.base import DecodingParser, Delta, ReplyParser, ToolCallStream
from mlx_kimi.text.prompt import ReplyStart
from mlx_kimi.text.tools.partial_json import completed, is_json

END, BODY = "<|end|>", "<|message|>"
ENDS_OF_TURN = ("<|return|>", "<|call|>")
MARKERS = frozenset({"<|start|>", "<|channel|>", BODY, END, *ENDS_OF_TURN})
REASONING_HEADER = "<|channel|>analysis<|message|>"
ANSWER_HEADER = "<|channel|>final<|message|>"
AFTER_REASONING = "<|start|>assistant" + ANSWER_HEADER


class HarmonyParser(ReplyParser):
    """A call comes in one piece, once its message has ended. One whose arguments are not JSON becomes text."""

    def __init__(
        self,
        decode: Callable[[Iterable[int]], str],
        markers: Mapping[int, str],
        start: ReplyStart,
        end_of_thinking: list[int],
    ) -> None:
        self.thinking = start.is_reasoning
        self._decode = decode
        self._decoder = DecodingParser(decode)
        self._markers = markers
        self._end_of_thinking = end_of_thinking
        self._calls = ToolCallStream()
        self._header: list[int] | None = None if start.is_reasoning or start.is_answering else []
        self._tool: str | None = None  # that the open message calls
        self._arguments = ""

    def in_answer(self, token: int) -> bool:
        return not (self.thinking or self._tool or self._header is not None or token in self._markers)

    def end_of_thinking(self) -> list[int]:
        return self._end_of_thinking if self.thinking else []

    def add(self, token: int) -> Delta:
        name = self._markers.get(token)
        if name == END:
            return self.finish(by_eos=True)
        if self._header is None:
            return Delta() if name else self._on_text(self._decoder.add(token).text)
        if name == BODY:
            header = self._decode(self._header)
            recipient = re.search(r"\bto=(?:functions\.)?([^\s<]+)", header)
            self._tool = recipient[1] if recipient else None
            self.thinking = not self._tool and "<|channel|>analysis" in header
            self._header = None
        else:
            self._header.append(token)
        return Delta()

    def finish(self, by_eos: bool = False) -> Delta:
        delta = self._on_text(self._decoder.finish().text)
        tool, text = self._tool, self._arguments
        self._header, self._tool, self._arguments, self.thinking = [], None, "", False
        arguments, rest = completed(text.strip() or "{}")
        if tool and by_eos and is_json(arguments):
            return Delta(text=rest).then(self._calls.begin(tool)).then(self._calls.end(arguments))
        return delta.then(Delta(text=text))

    def _on_text(self, text: str) -> Delta:
        if self._tool:
            self._arguments += text
            return Delta()
        return Delta(reasoning=text) if self.thinking else Delta(text=text)
