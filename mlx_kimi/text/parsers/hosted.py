"""The reply parser for a chat with any model other than Kimi's."""

from collections.abc import Callable, Iterable, Mapping, Set

from mlx_kimi.text.parsers.base import DecodingParser, Delta, ReplyParser, ToolCallStream, longest_partial_match
from mlx_kimi.text.tools.reading import MARK, BlockReader, unmarked

THINK_START, THINK_END = "<think>", "</think>"


class HostedParser(ReplyParser):
    """Separates the reasoning between <think> and </think>, and with a `reader`, the tool calls.

    A block of calls is read once it has ended, so each call comes in one piece. A broken block becomes text.
    """

    def __init__(
        self,
        decode: Callable[[Iterable[int]], str],
        markers: Mapping[int, str],
        hidden: Set[int],
        reader: BlockReader | None,
        thinking: bool,
    ) -> None:
        """`hidden` are the markers that are left out of the text."""
        self.thinking = thinking
        self._decoder = DecodingParser(decode)
        self._markers = markers
        self._hidden = hidden
        self._think_tags = {name: token for token, name in markers.items() if name in (THINK_START, THINK_END)}
        if len(self._think_tags) < 2:
            self._think_tags = {}
        self._reader = reader
        self._calls = ToolCallStream()
        self._held = ""  # what is or may become the start of a block, with the whitespace before it
        self._block: str | None = None  # the text of the open block
        self._follows_call = False  # whether nothing but whitespace has come since a call

    def in_answer(self, token: int) -> bool:
        is_structure = token in self._hidden or token in self._think_tags.values() or self._opens_block(token)
        return not (is_structure or self.thinking or self._block is not None)

    def end_of_thinking(self) -> list[int]:
        return [self._think_tags[THINK_END]] if self.thinking else []

    def add(self, token: int) -> Delta:
        name = self._markers.get(token)
        if name in self._think_tags and self._block is None:
            flushed = self._on_text(self._decoder.finish().text)
            self.thinking = name == THINK_START
            return flushed
        if name is not None and (self._block is not None or self._opens_block(token)):
            flushed = self._on_text(self._decoder.finish().text)
            self.thinking = False  # a model may begin a call without closing its reasoning
            if self._block is None and self._reader and not self._held.endswith("<"):
                self._held += self._reader.starts[0].partition(MARK)[
                    0
                ]  # that "<" came in the reasoning, or was dropped
            return flushed.then(self._on_text(MARK + name))
        if token in self._hidden:
            return Delta()
        return self._on_text(self._decoder.add(token).text)

    def finish(self, by_eos: bool = False) -> Delta:
        delta = self._on_text(self._decoder.finish().text)
        if self._reader and self._block is not None:
            return delta.then(self._end_block(self._reader, "", is_finished=by_eos))
        held, self._held = self._held, ""
        return delta if self._follows_call and not held.strip() else delta.then(Delta(text=unmarked(held)))

    def _opens_block(self, token: int) -> bool:
        starts = self._reader.starts if self._reader and token in self._markers else ()
        return any(MARK + self._markers[token] in start for start in starts)

    def _on_text(self, text: str) -> Delta:
        reader = self._reader
        if self.thinking:
            return Delta(reasoning=text)
        if reader is None:
            return Delta(text=text)
        if self._block is not None:
            self._block += text
            if not reader.end or reader.end not in self._block:
                return Delta()
            self._block, _, after = self._block.partition(reader.end)
            return self._end_block(reader, reader.end, is_finished=True).then(self._on_text(after))

        text = self._held + text
        start = min((start for start in reader.starts if start in text), key=text.find, default="")
        before, _, after = text.partition(start) if start else (text, "", "")
        if start:
            shown = before.rstrip()
            self._block = ""
        else:
            shown = text[: len(text) - longest_partial_match(text, reader.starts)].rstrip()
        self._held = (before + start)[len(shown) :]
        self._follows_call = self._follows_call and not shown
        delta = Delta(text=unmarked(shown))
        return delta.then(self._on_text(after)) if start else delta

    def _end_block(self, reader: BlockReader, end: str, is_finished: bool) -> Delta:
        """Returns the open block's calls. If it has none, its text is returned."""
        block, start = self._block or "", self._held
        self._block = None
        self._held = ""
        calls, rest = reader.read(block) if is_finished else ([], "")
        self._follows_call = bool(calls)
        delta = Delta(text=rest if calls else unmarked(start + block + end))
        for call in calls:
            delta = delta.then(self._calls.begin(call.name, call.id)).then(self._calls.end(call.arguments))
        return delta
