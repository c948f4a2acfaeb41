"""Reading a Kimi model's reply as its tokens come."""

import codecs
from collections.abc import Callable, Mapping

from mlx_kimi.text.chat import CLOSE, OPEN, SEP

_LONGEST_TAG = 256  # bytes; past this, the model has left a tag unfinished and is writing text


class ReplyReader:
    """Splits reasoning from the answer, and keeps `markers` and the tags between them out of both.

    It goes by ids: a marker spelled in ordinary tokens is text.
    """

    def __init__(self, token_bytes: Callable[[int], bytes], markers: Mapping[int, str], thinking: bool) -> None:
        self._token_bytes, self._markers, self._thinking = token_bytes, markers, thinking
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")  # a token can end within a character
        self._opened_by: str | None = None
        self._tag = b""

    def add(self, token: int) -> tuple[str, str]:
        marker = self._markers.get(token)
        if marker in (OPEN, CLOSE):
            self._opened_by, self._tag = marker, b""
            return self.finish()
        if marker == SEP and self._opened_by:
            name = self._tag.split(b" ")[0]
            if name == b"think" or (name, self._opened_by) == (b"response", OPEN):
                self._thinking = (name, self._opened_by) == (b"think", OPEN)
            self._opened_by = None
        if marker:
            return "", ""
        data = self._token_bytes(token)
        if self._opened_by:
            self._tag += data
            if len(self._tag) <= _LONGEST_TAG:
                return "", ""
            data, self._opened_by = self._tag, None
        return self._sorted(self._decoder.decode(data))

    def finish(self) -> tuple[str, str]:
        return self._sorted(self._decoder.decode(b"", final=True))

    def _sorted(self, text: str) -> tuple[str, str]:
        return (text, "") if self._thinking else ("", text)
