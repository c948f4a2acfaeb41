"""The reply parser for the chat format of Kimi-Linear and Kimi K2."""

import re
from collections.abc import Callable, Mapping

from mlx_kimi.text.linear_format import ARGUMENTS, CALL_BEGIN, CALL_END, CALLS_BEGIN, CALLS_END
from mlx_kimi.text.parsers.base import Delta, TextParser, ToolCallStream
from mlx_kimi.text.parsers.hosted import THINK_END, THINK_START
from mlx_kimi.text.tools.partial_json import closable_prefix, completed


class LinearParser(TextParser):
    """Separates the answer's text from the tool calls, and from the reasoning of a model that has <think>."""

    def __init__(self, token_bytes: Callable[[int], bytes], markers: Mapping[int, str]) -> None:
        super().__init__(token_bytes)
        self._markers = markers
        self._in_calls_section = False
        self._calls = ToolCallStream()
        self._pending = ""  # text in the section, outside any arguments: a call's id, if its arguments follow
        self._arguments: str | None = None  # of the open call

    def in_answer(self, token: int) -> bool:
        return token not in self._markers and not self._in_calls_section and not self.thinking

    def end_of_thinking(self) -> list[int]:
        return [token for token, name in self._markers.items() if name == THINK_END] if self.thinking else []

    def add(self, token: int) -> Delta:
        marker = self._markers.get(token)
        if marker is None:
            return super().add(token)
        delta = self._flush()
        if marker in (THINK_START, THINK_END) and not self._in_calls_section:
            self.thinking = marker == THINK_START
        elif marker == ARGUMENTS and self._pending.strip():
            call_id = self._pending.strip()  # such as "functions.get_weather:0"
            self._pending = ""
            self._arguments = ""
            return delta.then(self._calls.begin(re.sub(r"^functions\.|:\d+$", "", call_id) or call_id, call_id))
        elif marker in (CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END):
            self._in_calls_section = marker != CALLS_END
            self.thinking = False
            return delta.then(self._end_call(was_left_open=marker != CALL_END))
        return delta

    def finish(self, by_eos: bool = False) -> Delta:
        delta = self._flush()
        if self._arguments is not None and not by_eos:
            return delta.then(self._calls.update(self._arguments))
        if not by_eos and ("functions.".startswith(self._pending) or re.fullmatch(r"functions\.\S*", self._pending)):
            return delta  # a limit cut the call's id
        return delta.then(self._end_call(was_left_open=True))

    def _end_call(self, was_left_open: bool) -> Delta:
        """Complete the open call, if there is one. Text that turned out to be no part of a call joins the answer."""
        arguments, stray = self._arguments, self._pending
        self._arguments = None
        self._pending = ""
        if arguments is None:
            return Delta(text=stray if stray.strip() else "")
        if not arguments.strip():
            arguments = "{}"
        elif was_left_open:
            arguments, stray = completed(arguments)
        return self._calls.end(arguments).then(Delta(text=stray))

    def _on_text(self, text: str) -> Delta:
        if self._arguments is not None:
            self._arguments += text
            return self._calls.update(closable_prefix(self._arguments)[0])
        if self._in_calls_section:
            self._pending += text
            return Delta()
        return Delta(reasoning=text) if self.thinking else Delta(text=text)
