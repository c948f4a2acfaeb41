"""A message as HTML. The Markdown is rendered here, so that no front end ever takes a model's text as markup."""

from collections.abc import Mapping
from html import escape
from typing import Any

from markdown_it import MarkdownIt

# Without images, which a browser would fetch from wherever the text says.
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable("image")
_QUIET = 'style="opacity: 0.65; font-size: 0.9em"'


def as_text(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "[image] ") for part in content)


def as_html(message: Mapping[str, Any], footer: str = "", named: bool = False) -> str:
    parts = [f"<div {_QUIET}><b>{escape(str(message['role']))}</b></div>"] if named else []
    if reasoning := message.get("reasoning_content"):
        words = f"Reasoning, {len(reasoning.split()):,} words"
        parts.append(f"<details {_QUIET}><summary>{words}</summary>{_MARKDOWN.render(reasoning)}</details>")
    parts.append(_MARKDOWN.render(as_text(message)))
    for function in (call["function"] for call in message.get("tool_calls", ())):
        parts.append(f"<pre><code>{escape(function['name'])}({escape(str(function['arguments']))})</code></pre>")
    return f"<div>{''.join(parts)}<div {_QUIET}>{escape(footer)}</div></div>"
