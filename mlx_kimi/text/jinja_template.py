"""`ChatTemplate`: a hosted model's Jinja chat template, and what it needs of messages and options."""

import inspect
import re
import secrets
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from mlx_kimi.errors import InputError
from mlx_kimi.text.chat import as_json, tool_calls_of
from mlx_kimi.text.chat_options import (
    KEEPS_REASONING,
    NEAREST_EFFORTS,
    decoded_arguments,
    reasoning_of,
    standard_response_format,
    unknown_effort_error,
    with_standard_thinking,
)
from mlx_kimi.text.tokenizer import Message, as_text, text_parts
from mlx_kimi.text.tools.syntax import GRANITE_3, CallSyntax, find_syntax


class ChatTemplate:
    """Renders through transformers, which runs the template in Jinja's sandbox."""

    def __init__(self, tokenizer: Any, marker_pattern: re.Pattern[str], image_markers: str | None = None) -> None:
        """`image_markers` is what stands for an image, if the model takes any. The template is shown it as text."""
        self._image_markers = image_markers
        self._tokenizer = tokenizer
        self._marker_pattern = marker_pattern
        template = tokenizer.chat_template or ""
        self._source = "\n".join(template.values()) if isinstance(template, Mapping) else str(template)
        self._words = set(re.findall(r"\w+", self._source))

    def reads(self, variable: str) -> bool:
        return variable in self._words

    def mentions(self, text: str) -> bool:
        return text in self._source

    @cached_property
    def call_syntax(self) -> CallSyntax | None:
        return find_syntax(self._source, self._tokenizer)

    def variables(self, defaults: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
        """Turns chat options into the template's variables. It warns of those that the template has no use for."""
        variables = {"add_generation_prompt": True, **defaults, **with_standard_thinking(options)}
        if variables.get("response_format") is not None:
            variables["response_format"] = standard_response_format(variables["response_format"])
        if "thinking" in variables:
            variables["enable_thinking"] = variables["thinking"]
        if effort := variables.get("reasoning_effort") or variables.get("thinking_effort"):
            variables["reasoning_effort"] = variables["thinking_effort"] = self._nearest_effort(str(effort))

        unread = ["tools"] if variables.get("tools") and not self.reads("tools") else []
        if effort and not (self.reads("reasoning_effort") or self.reads("thinking_effort")):
            unread.append("reasoning_effort")
        if "thinking" in variables and self.mentions("<think>") and not self._words & {"thinking", "enable_thinking"}:
            unread.append("thinking")
        for name, value in variables.pop("chat_template_kwargs", {}).items():
            spellings = self._spellings(str(name), value)
            variables |= spellings
            if not spellings:
                unread.append(f"{name!r:.40}")
        if unread and self._source:
            warnings.warn(f"This model's chat template does not read {', '.join(unread[:8])}.", stacklevel=2)
        return variables

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> tuple[str, str]:
        """Returns the chat as text, and its guard: a random word that stands inside each marker name of the caller's.

        So only the markers that the template writes are found in the text. Remove the guard before encoding the rest.
        """
        if not self._source:
            raise InputError("This model has no chat template. Continue raw text with --ignore-chat-template.")
        guard = secrets.token_hex(16)

        def guarded(value: Any) -> Any:
            if isinstance(value, str):
                return self._marker_pattern.sub(lambda match: match[0][0] + guard + match[0][1:], as_text(value))
            if isinstance(value, Mapping):
                return {guarded(key): guarded(item) for key, item in value.items()}
            return [guarded(item) for item in value] if isinstance(value, list | tuple) else value

        image_word = secrets.token_hex(16)
        if self._image_markers:
            messages = [_with_images_as(image_word, message) for message in messages]
        prepared = guarded([_prepared(message) for message in messages])
        if not self.reads("tool_calls") and self.mentions(GRANITE_3.start):
            for message in prepared:  # Granite 3's template expects past calls in the content, as the model wrote them
                if calls := [call["function"] for call in message.get("tool_calls") or ()]:
                    message["content"] += GRANITE_3.start + as_json(calls)
        if self.mentions("message.thinking"):
            for message in prepared:  # gpt-oss's template takes a past call's reasoning, unless it has content too
                if message.get("reasoning_content") and not message["content"]:
                    message["thinking"] = message["reasoning_content"]
        try:
            text = self._tokenizer.apply_chat_template(prepared, **guarded(variables) | {"tokenize": False})
        except Exception as error:  # A template can raise any type of exception.
            raise InputError(f"The model's chat template refuses these messages: {error}") from error
        return text.replace(image_word, self._image_markers or ""), guard

    def _nearest_effort(self, effort: str) -> str:
        """A template tests for a few efforts, and takes any other as its default, which may be the opposite."""
        quoted = set(re.findall(r"(?<=[\"'])\w+(?=[\"'])", self._source))
        if effort in quoted:
            return effort
        if effort not in NEAREST_EFFORTS:
            raise unknown_effort_error()
        return NEAREST_EFFORTS[effort] if NEAREST_EFFORTS[effort] in quoted else effort

    def _spellings(self, name: str, value: object) -> dict[str, object]:
        """Returns the variables that one of `chat_template_kwargs` sets, of those that the template reads."""
        arguments = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages"} - {"documents"}
        if name in arguments:
            raise InputError(f"{name} cannot be set in chat_template_kwargs.", option=f"chat_template_kwargs.{name}")
        spellings = {name: value}
        if name in KEEPS_REASONING and isinstance(value, bool):
            keeps = value == KEEPS_REASONING[name]
            spellings = {other: keeps == keeping for other, keeping in KEEPS_REASONING.items()}
        return {other: value for other, value in spellings.items() if self.reads(other)}


def image_sources(messages: Sequence[Message]) -> list[object]:
    """The path, URL or data of each image part, in order."""
    contents = (message["content"] for message in messages if isinstance(message.get("content"), list | tuple))
    return [part.get(part["type"]) for content in contents for part in content if _is_image(part)]


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def _with_images_as(text: str, message: Message) -> Message:
    if not isinstance(message.get("content"), list | tuple):
        return message
    parts = [{"type": "text", "text": text} if _is_image(part) else part for part in message["content"]]
    return {**message, "content": parts}


def _prepared(message: Message) -> dict[str, Any]:
    """A message as templates expect it: its content is a string, and its calls' arguments are objects."""
    prepared = {**message, "content": "".join(text_parts(message.get("content")))}
    if reasoning := reasoning_of(message):
        prepared["reasoning_content"] = reasoning
    if calls := tool_calls_of(message):
        prepared["tool_calls"] = [
            {"type": "function", **given, "function": {"name": name, "arguments": decoded_arguments(arguments)}}
            for given, (_, name, arguments) in zip(message["tool_calls"], calls, strict=True)
        ]
    return prepared
