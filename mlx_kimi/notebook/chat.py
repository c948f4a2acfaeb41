"""`Chat`: a conversation whose replies appear as they are written."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from mlx_kimi.api.conversation import Conversation
from mlx_kimi.api.generate import Steps
from mlx_kimi.engine.model import Model
from mlx_kimi.notebook.rendering import as_html, as_text
from mlx_kimi.text import Tokenizer
from mlx_kimi.utils import ipython

_REDRAW = 0.15  # seconds


class Reply(str):
    """The answer's text, with the rest of the reply as attributes."""

    reasoning: str
    tool_calls: list[dict[str, Any]]
    cut_by: str | None  # "max_tokens" or "context", if it did not end
    _shown_by: int | None  # the number of the cell that streamed it

    def _ipython_display_(self) -> None:
        """Nothing, as the value of the cell that has just streamed it."""
        if ipython.cell_number() != self._shown_by:
            print(self)


class Chat:
    """`options` are those of `stream_generate`. Each method takes them too, for one reply."""

    def __init__(self, model: Model, tokenizer: Tokenizer, system: str | None = None, **options: Any) -> None:
        self._conversation = Conversation(model, tokenizer, system, **options)

    @property
    def messages(self) -> list[dict[str, Any]]:
        return self._conversation.messages

    def send(self, text: str, images: Sequence[object] = (), **options: Any) -> Reply:
        """Also `chat(text)`. Images are paths, bytes or PIL images."""
        return self._show(
            self._conversation.send(text, images if isinstance(images, list | tuple) else [images], **options)
        )

    __call__ = send

    def send_results(self, *results: str, **options: Any) -> Reply:
        """One for each of the last reply's tool calls, in their order."""
        return self._show(self._conversation.send_results(results, **options))

    def resume(self, **options: Any) -> Reply:
        """Goes on with a reply that a limit or an interrupt cut, and gives the whole of it."""
        return self._show(self._conversation.resume(**options))

    def retry(self, **options: Any) -> Reply:
        """Replaces the last reply."""
        return self._show(self._conversation.retry(**options))

    def reset(self) -> None:
        self._conversation.reset()

    def save(self, path: str | os.PathLike[str]) -> None:
        self._conversation.save(path)

    def load(self, path: str | os.PathLike[str]) -> None:
        self._conversation.load(path)

    def _repr_html_(self) -> str:
        return "".join(as_html(message, named=True) for message in self.messages)

    def _show(self, steps: Steps) -> Reply:
        own = self._conversation
        with closing(steps):
            if ipython.in_notebook():
                self._into_the_cell(steps)
            else:
                for step in steps:
                    print(step.text, end="\n" if step.finish_reason else "", flush=True)
                if own.cut_by:
                    print(_cut(own.cut_by), file=sys.stderr)
        message = own.messages[-1]
        reply = Reply(message["content"])
        reply.reasoning, reply.tool_calls = message["reasoning_content"], message.get("tool_calls", [])
        reply.cut_by, reply._shown_by = own.cut_by, ipython.cell_number()
        return reply

    def _into_the_cell(self, steps: Steps) -> None:
        from IPython.display import display

        def bundle(message: dict[str, Any], footer: str) -> dict[str, str]:
            return {"text/html": as_html(message, footer=footer), "text/plain": as_text(message)}

        own, drawn = self._conversation, 0.0
        update: Callable[..., None] = display(bundle({}, "Reading the prompt…"), raw=True, display_id=True).update
        try:
            for _ in steps:
                if time.monotonic() - drawn > _REDRAW:
                    update(bundle(own.messages[-1], own.status), raw=True)
                    drawn = time.monotonic()
        finally:
            update(bundle(own.messages[-1] if own.messages else {}, f"{own.status}. {_cut(own.cut_by)}"), raw=True)


def _cut(by: str | None) -> str:
    if by == "context":
        return "Cut by the context. Save the chat, and load it in a model with a larger one."
    return f"Cut by {by if by == 'max_tokens' else 'an interrupt'}: resume() goes on." if by else ""
