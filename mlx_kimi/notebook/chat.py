"""`Chat`: a conversation for notebooks and scripts, which displays each reply while it is being generated."""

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

_REDRAW_SECONDS = 0.15  # the shortest time between two updates of a cell's output


class Reply(str):
    """A model's reply. The string is the answer's text, and the reasoning and tool calls are attributes."""

    reasoning: str
    tool_calls: list[dict[str, Any]]
    cut_by: str | None  # what stopped the reply early, such as "max_tokens" or "context". None if it finished.
    _streamed_in_cell: int | None  # the execution number of the notebook cell that displayed the reply as it came

    def _ipython_display_(self) -> None:
        """Prints the reply as a cell's value, unless that cell has just streamed it and would show it twice."""
        if ipython.cell_number() != self._streamed_in_cell:
            print(self)


class Chat:
    """A conversation with a model. It keeps the messages, and displays each reply while it is being generated.

    `system` is the system message. `options` are `stream_generate`'s keyword arguments, and apply to every reply. A
    method that generates a reply takes the same options, for that reply only.
    """

    def __init__(self, model: Model, tokenizer: Tokenizer, system: str | None = None, **options: Any) -> None:
        self._conversation = Conversation(model, tokenizer, system, **options)

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The conversation so far, as a list of messages with a "role" and "content"."""
        return self._conversation.messages

    def send(self, text: str, images: Sequence[object] = (), **options: Any) -> Reply:
        """Sends a user message, and returns the reply. `chat(text)` does the same. Images are paths, bytes or PIL's."""
        if not isinstance(images, list | tuple):
            images = [images]
        return self._show(self._conversation.send(text, images, **options))

    __call__ = send

    def send_results(self, *results: str, **options: Any) -> Reply:
        """Sends one result for each of the last reply's tool calls, in their order, and returns the next reply."""
        return self._show(self._conversation.send_results(results, **options))

    def resume(self, **options: Any) -> Reply:
        """Continues the last reply, if a limit or an interrupt stopped it early. Returns the whole reply."""
        return self._show(self._conversation.resume(**options))

    def retry(self, **options: Any) -> Reply:
        """Discards the last reply, and generates another in its place."""
        return self._show(self._conversation.retry(**options))

    def undo(self) -> None:
        """Takes back the last message, with its reply."""
        self._conversation.undo()

    def reset(self) -> None:
        """Starts the conversation again, keeping only the system message."""
        self._conversation.reset()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves the messages to `path`, and the model's state to `path` + ".state", for `load` to read."""
        self._conversation.save(path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replaces the conversation with one that `save` wrote."""
        self._conversation.load(path)

    def _repr_html_(self) -> str:
        return "".join(as_html(message, show_role=True) for message in self.messages)

    def _show(self, steps: Steps) -> Reply:
        """Runs `steps` to the end, displaying the reply in the notebook's cell or else on stdout, and returns it."""
        conversation = self._conversation
        with (
            ipython.brief_interrupt("Interrupted. The reply so far is kept, and resume() continues it."),
            closing(steps),
        ):
            if ipython.in_notebook():
                self._stream_into_cell(steps)
            else:
                for step in steps:
                    print(step.text, end="\n" if step.finish_reason else "", flush=True)
                if conversation.cut_by:
                    print(_stopped_early_notice(conversation.cut_by), file=sys.stderr)
        message = conversation.messages[-1]
        reply = Reply(message["content"])
        reply.reasoning = message["reasoning_content"]
        reply.tool_calls = message.get("tool_calls", [])
        reply.cut_by = conversation.cut_by
        reply._streamed_in_cell = ipython.cell_number()
        return reply

    def _stream_into_cell(self, steps: Steps) -> None:
        from IPython.display import display

        def mime_bundle(message: dict[str, Any], footer: str) -> dict[str, str]:
            return {"text/html": as_html(message, footer=footer), "text/plain": as_text(message)}

        conversation = self._conversation
        update: Callable[..., None] = display(mime_bundle({}, "Reading the prompt…"), raw=True, display_id=True).update
        last_drawn = 0.0
        try:
            for _ in steps:
                if time.monotonic() - last_drawn > _REDRAW_SECONDS:
                    update(mime_bundle(conversation.messages[-1], conversation.status), raw=True)
                    last_drawn = time.monotonic()
        finally:
            message = conversation.messages[-1] if conversation.messages else {}
            footer = f"{conversation.status}. {_stopped_early_notice(conversation.cut_by)}"
            update(mime_bundle(message, footer), raw=True)


def _stopped_early_notice(cut_by: str | None) -> str:
    """Returns sentences on why a reply stopped early and how to continue it, or "" if it finished."""
    if not cut_by:
        return ""
    if cut_by == "context":
        return "Stopped because the context is full. Save the chat, and load it in a model with a larger context."
    cause = "max_tokens" if cut_by == "max_tokens" else "an interrupt"
    return f"Stopped by {cause}. Call resume() to continue the reply."
