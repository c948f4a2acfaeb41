"""Renders a chat message as HTML or as plain text.

Markdown is rendered here, and not by the notebook, so that a browser never takes a model's text for HTML.
"""

from collections.abc import Mapping
from html import escape
from typing import Any

from markdown_it import MarkdownIt

# Images are disabled, since a browser would fetch them from whatever address the model wrote.
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable("image")
_MUTED_STYLE = 'style="opacity: 0.65; font-size: 0.9em"'


def as_text(message: Mapping[str, Any]) -> str:
    """Returns a message's content as plain text, with "[image]" in the place of each image."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "[image] ") for part in content)


def as_html(message: Mapping[str, Any], footer: str = "", show_role: bool = False) -> str:
    """Returns a message as HTML: its reasoning, collapsed, then its content, its tool calls and `footer`."""
    parts = []
    if show_role:
        parts.append(f"<div {_MUTED_STYLE}><b>{escape(str(message['role']))}</b></div>")
    if reasoning := message.get("reasoning_content"):
        label = f"Reasoning, {len(reasoning.split()):,} words"
        parts.append(f"<details {_MUTED_STYLE}><summary>{label}</summary>{_MARKDOWN.render(reasoning)}</details>")
    parts.append(_MARKDOWN.render(as_text(message)))
    for call in message.get("tool_calls", ()):
        function = call["function"]
        parts.append(f"<pre><code>{escape(function['name'])}({escape(str(function['arguments']))})</code></pre>")
    return f"<div>{''.join(parts)}<div {_MUTED_STYLE}>{escape(footer)}</div></div>"
