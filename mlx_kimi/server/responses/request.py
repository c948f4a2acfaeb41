"""From the body of a Responses request to the engine's request."""

import base64
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, TypeAdapter

from mlx_kimi.server.errors import ApiError
from mlx_kimi.server.images import Images
from mlx_kimi.server.requests import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ApiRequest,
    NumLogprobs,
    RequestBody,
    Served,
    function_tool,
    given,
    with_one_system_message,
)
from mlx_kimi.server.responses.store import ResponseStore
from mlx_kimi.server.responses.writer import REASONING_PREFIX, ResponseWriter
from mlx_kimi.server.validation import Fields, Items, Json

_FIELD_NAMES = {"prompt": "input", "response_format": "text.format", "reasoning_effort": "reasoning.effort"}


class Text(Fields):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class Image(Fields):
    type: Literal["input_image"]
    image_url: str


Content = str | Items[Annotated[Text | Image, Field(discriminator="type")]]


class Message(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class Reasoning(Fields):
    type: Literal["reasoning"]
    content: Items[Text] = Field(default_factory=list)
    summary: Items[Text] = Field(default_factory=list)
    encrypted_content: str = ""

    def text(self) -> str:
        """The reasoning, from whichever field the client kept."""
        if not self.content and self.encrypted_content.startswith(REASONING_PREFIX):
            with suppress(ValueError):
                return base64.b64decode(self.encrypted_content.removeprefix(REASONING_PREFIX)).decode()
        return "".join(part.text for part in self.content or self.summary)


class FunctionCall(Fields):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class FunctionOutput(Fields):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


class ItemReference(Fields):
    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    """A message or a reference may leave its type out."""
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "item_reference" if item.keys() <= {"id", "type"} else "message"}
    return item


Item = Annotated[
    Message | Reasoning | FunctionCall | FunctionOutput | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]
_STORED_ITEMS = TypeAdapter(list[Item])


class Function(Fields):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Namespace(Fields):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Items[Function]


class WebSearch(Fields):
    """A tool that would run on OpenAI's servers. Codex always offers it, and is known by `external_web_access`."""

    type: Literal["web_search"]
    external_web_access: bool | None = None


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    json_schema: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(Fields):
    format: TextFormat = TextFormat()


class ReasoningOptions(Fields):
    effort: str | None = None


class ResponsesBody(RequestBody):
    neutral: ClassVar[Mapping[str, object]] = {"background": False, "truncation": "disabled"}
    # `max_tool_calls` counts only the tools that run on OpenAI's servers.
    ignored: ClassVar[Sequence[str]] = (*RequestBody.ignored, "max_tool_calls", "access_programs")

    input: str | Annotated[Items[Item], Field(max_length=MAX_MESSAGES)] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: Json | None = None
    include: Items[str] = Field(default_factory=list)
    max_output_tokens: Annotated[int, Field(ge=1, le=2**63)] | None = None
    top_logprobs: NumLogprobs = 0
    tools: Items[Annotated[Function | Namespace | WebSearch, Field(discriminator="type")]] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()

    def functions(self) -> Iterator[tuple[str | None, Function]]:
        """Yields each function that the model may call, after its namespace."""
        for i, tool in enumerate(self.tools):
            if isinstance(tool, Function):
                yield None, tool
            elif isinstance(tool, Namespace):
                yield from ((tool.name, function) for function in tool.tools)
            elif tool.external_web_access is None:
                raise ApiError(f"tools[{i}]: this server cannot search the web. Use a function tool.", f"tools[{i}]")
            else:
                warnings.warn("This server cannot search the web, so the model is not offered that tool.", stacklevel=1)

    def template_options(self, served: Served) -> Json:
        tools = [
            function_tool(_full_name(namespace, tool.name), tool.description, tool.parameters, tool.strict)
            for namespace, tool in self.functions()
        ]
        if len(tools) > MAX_TOOLS:
            raise ApiError(f"There are more than {MAX_TOOLS} tools.", "tools")
        choice, text_format = self.tool_choice, self.text.format
        if isinstance(choice, dict) and isinstance(choice.get("name"), str):
            choice = {"type": "function", "function": {"name": _full_name(choice.get("namespace"), choice["name"])}}
        response_format = {"type": text_format.type, "json_schema": {"schema": text_format.json_schema}}
        options = {
            "reasoning_effort": self.reasoning.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
            "tools": tools,
            "tool_choice": choice if tools or choice != "none" else None,
            "parallel_tool_calls": self.parallel_tool_calls and None,
            "response_format": None if text_format.type == "text" else response_format,
        }
        return served.chat_options(options)

    def settings(self) -> Json:
        """Returns the fields that a response repeats from its request."""
        names = {"instructions", "previous_response_id", "store", "metadata", "max_output_tokens", "temperature"}
        return {
            **self.model_dump(include={*names, "tool_choice", "parallel_tool_calls", "reasoning"}),
            **self.model_dump(include={"tools", "text"}, by_alias=True, exclude_none=True),
            "top_p": (self.model_extra or {}).get("top_p"),
        }


def _full_name(namespace: object, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _chat(items: Sequence[Item], num_stored: int) -> list[Json]:
    """Returns items as chat messages. The reasoning, text and calls of one reply become one message."""
    images = Images()
    messages: list[Json] = []

    def parts(content: Content, where: str) -> list[Json]:
        blocks = [Text(type="text", text=content)] if isinstance(content, str) else content
        return [
            {"type": "text", "text": block.text}
            if isinstance(block, Text)
            else images.part(block.image_url, f"{where}[{j}]")
            for j, block in enumerate(blocks)
        ]

    def reply() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for i, item in enumerate(items, -num_stored):
        if isinstance(item, Reasoning):
            reply()["reasoning_content"] = reply().get("reasoning_content", "") + item.text()
        elif isinstance(item, FunctionCall):
            function = {"name": _full_name(item.namespace, item.name), "arguments": item.arguments}
            reply().setdefault("tool_calls", []).append({"id": item.call_id, "type": "function", "function": function})
        elif isinstance(item, FunctionOutput):
            content = parts(item.output, f"input[{i}].output")
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        elif isinstance(item, Message) and item.role == "assistant":
            reply()["content"] += parts(item.content, f"input[{i}].content")
        elif isinstance(item, Message):
            role = "user" if item.role == "user" else "system"
            messages.append({"role": role, "content": parts(item.content, f"input[{i}].content")})
    return messages


def parse_response(data: bytes | bytearray, served: Served, store: ResponseStore) -> ApiRequest:
    body = ResponsesBody.read(data)
    served.check_name(body.model)
    previous = body.previous_response_id
    items: list[Item] = _STORED_ITEMS.validate_python(
        store.get(previous, "previous_response_id").items if previous else []
    )
    num_stored = len(items)
    new_items = (
        [Message(type="message", role="user", content=body.input)] if isinstance(body.input, str) else body.input
    )
    referenced: dict[str, list[Item]] = {}  # so that repeating a reference takes no more memory
    for i, item in enumerate(new_items):
        if isinstance(item, ItemReference):
            if item.id not in referenced:
                referenced[item.id] = _STORED_ITEMS.validate_python([store.item(item.id, f"input[{i}].id")])
            items += referenced[item.id]
        else:
            items.append(item)
    if not 0 < len(items) <= MAX_MESSAGES:
        raise ApiError(f"The conversation must have 1 to {MAX_MESSAGES:,} items.", "input")

    system = [{"role": "system", "content": [{"type": "text", "text": body.instructions}]}] if body.instructions else []
    messages = with_one_system_message(system + _chat(items, num_stored))
    has_logprobs = body.top_logprobs > 0 or "message.output_text.logprobs" in body.include
    options = given({"max_tokens": body.max_output_tokens, "logprobs": has_logprobs}) | body.sampling_options()
    request = served.request(messages, options | body.template_options(served), _FIELD_NAMES)
    writer = ResponseWriter(
        served,
        body.settings(),
        {_full_name(space, tool.name): (space, tool.name) for space, tool in body.functions() if space},
        has_reasoning_copy="reasoning.encrypted_content" in body.include,
        save=partial(store.put, input_items=[item.model_dump() for item in items]) if body.store else None,
    )
    return ApiRequest([request], writer, body.stream, body.top_logprobs if has_logprobs else None)
