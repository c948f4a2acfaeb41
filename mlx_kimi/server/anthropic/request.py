"""From the body of a Messages request to the engine's request."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from mlx_kimi.server.anthropic.writer import MessageWriter
from mlx_kimi.server.errors import ApiError
from mlx_kimi.server.images import Images
from mlx_kimi.server.requests import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ApiRequest,
    RequestBody,
    Served,
    Stops,
    function_tool,
    with_one_system_message,
    without_billing_header,
)
from mlx_kimi.server.validation import Count, Fields, Items, Json
from mlx_kimi.text.chat_options import THINKING_OPTIONS

_FIELD_NAMES = {"prompt": "messages", "response_format": "output_config.format"}


class Tool(Fields):
    type: Literal["custom"] = "custom"  # the other types run on Anthropic's servers, or are built into its models
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool = False
    defer_loading: bool = False  # whether the model is shown it only once a message refers to it

    def for_template(self) -> Json:
        return function_tool(self.name, self.description, self.input_schema, self.strict)


class Text(Fields):
    type: Literal["text"]
    text: str


class Base64Source(Fields):
    type: Literal["base64"]
    data: str


class Image(Fields):
    type: Literal["image"]
    source: Base64Source


class TextSource(Fields):
    type: Literal["text"]
    data: str


class Document(Fields):
    type: Literal["document"]
    source: TextSource
    title: str | None = None


class ToolReference(Fields):
    type: Literal["tool_reference"]
    name: str = Field(validation_alias="tool_name")


class ChangedTool(Fields):
    name: str = ""
    definition: Tool | None = None


class ToolChange(Fields):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


class Thought(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


Content = Text | Image | Document | ToolReference | ToolChange


class ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[Content, Field(discriminator="type")]] = ""
    is_error: bool = False


class InputMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Annotated[Content | Thought | ToolUse | ToolResult, Field(discriminator="type")]]


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None


class ToolChoice(Fields):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class OutputFormat(Fields):
    type: Literal["json_schema"]
    json_schema: Json = Field(validation_alias="schema")


class OutputConfig(Fields):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class MessagesBody(RequestBody):
    # `context_management` lets a server drop old turns' content. This one never does.
    ignored: ClassVar[Sequence[str]] = (
        *RequestBody.ignored,
        *("context_management", "diagnostics", "fallbacks", "user_profile_id", "workspace_id"),
    )
    neutral: ClassVar[Mapping[str, object]] = {"mcp_servers": []}

    messages: Annotated[Items[InputMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: str | Items[Text] = ""
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier place of `output_config.format`
    max_tokens: Annotated[int, Field(ge=1, le=2**63)] | None = None
    stop_sequences: Stops = Field(default_factory=list)

    def chat(self) -> list[Json]:
        """Returns the messages as chat templates take them. A last message of the assistant is to be continued."""
        texts = [self.system] if isinstance(self.system, str) else [block.text for block in self.system]
        system = filter(None, map(without_billing_header, texts))
        messages: list[Json] = [{"role": "system", "content": [_text(text)]} for text in system]
        images = Images()
        for i, message in enumerate(self.messages):
            messages += self._converted(message, f"messages[{i}].content", images)
        if len(messages) > 2 * MAX_MESSAGES:
            raise ApiError(f"There are more than {2 * MAX_MESSAGES:,} messages and tool results.", "messages")
        if messages and messages[-1]["role"] == "assistant":
            messages[-1] |= {"partial": True}
        return with_one_system_message(messages)

    def template_options(self, served: Served) -> Json:
        """Without `thinking` Anthropic's models do not reason, so here they do only if the server was told to."""
        choice = self.tool_choice
        choices = {"any": "required", "tool": {"type": "function", "function": {"name": choice.name}}}
        output_format = self.output_config.format or self.output_format
        thinking = self.thinking.type != "disabled" if self.thinking else served.defaults.get("thinking", False)
        is_left_to_kwargs = not self.thinking and self.chat_template_kwargs.keys() & THINKING_OPTIONS
        options: Json = {
            "thinking": None if is_left_to_kwargs else thinking,
            "reasoning_effort": self.output_config.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
            "tools": [tool.for_template() for tool in self.tools if not tool.defer_loading or tool.name == choice.name],
            "tool_choice": choices.get(choice.type, choice.type if self.tools else None),
            "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
        }
        if output_format:
            options["response_format"] = {"type": "json_schema", "json_schema": {"schema": output_format.json_schema}}
        return served.chat_options(options)

    def _converted(self, message: InputMessage, where: str, images: Images) -> Iterator[Json]:
        """Yields a message for each tool result, and then one with the other blocks."""
        blocks = [Text(type="text", text=message.content)] if isinstance(message.content, str) else message.content
        converted: Json = {"role": message.role, "content": []}
        for i, block in enumerate(blocks):
            if isinstance(block, Thought | ToolUse) != (message.role == "assistant") and not isinstance(block, Text):
                raise ApiError(f"{where}[{i}]: a {block.type} block cannot be the {message.role}'s.", f"{where}[{i}]")
            if isinstance(block, Thought):
                converted["reasoning_content"] = converted.get("reasoning_content", "") + block.thinking
            elif isinstance(block, ToolUse):
                call = {"id": block.id, "type": "function", "function": {"name": block.name, "arguments": block.input}}
                converted.setdefault("tool_calls", []).append(call)
            elif isinstance(block, ToolResult):
                result = [Text(type="text", text=block.content)] if isinstance(block.content, str) else block.content
                parts = [self._part(each, f"{where}[{i}].content[{j}]", images) for j, each in enumerate(result)]
                content = [_text("Error: "), *parts] if block.is_error else parts
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
            else:
                converted["content"].append(self._part(block, f"{where}[{i}]", images))
        if converted["content"] or not any(isinstance(block, ToolResult) for block in blocks):
            yield converted

    def _part(self, block: Content, where: str, images: Images) -> Json:
        """Returns a block as text or an image. A tool that is loaded later is shown in its place, as text.

        In the list of tools it would change the start of the prompt, and all of that would be computed again.
        """
        if isinstance(block, Text):
            return _text(block.text)
        if isinstance(block, Image):
            return images.part(f"data:;base64,{block.source.data}", where)
        if isinstance(block, Document):
            return _text(f"{block.title}\n\n{block.source.data}" if block.title else block.source.data)
        changed = block.tool if isinstance(block, ToolChange) else ChangedTool(name=block.name)
        if block.type == "tool_removal":
            return _text(f"The tool {changed.name} is no longer available.\n")
        tool = changed.definition or next((tool for tool in self.tools if tool.name == changed.name), None)
        if tool is None:
            raise ApiError(f"{where} refers to {changed.name!r:.80}, which is not one of the tools.", where)
        definition = json.dumps(tool.for_template()["function"], ensure_ascii=False)
        return _text(f"This tool is now available: {definition}\n")


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def parse_message(data: bytes | bytearray, served: Served) -> ApiRequest:
    body = MessagesBody.read(data)
    served.check_name(body.model)
    if body.max_tokens is None:
        raise ApiError("max_tokens: Field required.", "max_tokens")
    options = {
        "max_tokens": body.max_tokens,
        "max_thinking_tokens": body.thinking and body.thinking.budget_tokens,
        "stop": [stop for stop in body.stop_sequences if stop],
    }
    options |= body.sampling_options() | body.template_options(served)
    request = served.request(body.chat(), options, _FIELD_NAMES)
    return ApiRequest([request], MessageWriter(served.name, len(request.prompt.ids)), body.stream)


def count_tokens(data: bytes | bytearray, served: Served) -> Json:
    body = MessagesBody.read(data)
    served.check_name(body.model)
    body.sampling_options()  # which refuses unknown fields
    return {"input_tokens": served.count_tokens(body.chat(), body.template_options(served), _FIELD_NAMES)}
