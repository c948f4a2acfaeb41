"""From the body of a chat completion or a text completion to the engine's requests."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, Field, field_validator

from mlx_kimi.engine.request import Request
from mlx_kimi.server.errors import ApiError
from mlx_kimi.server.images import Images
from mlx_kimi.server.openai.writer import ChatWriter, Echo, TextWriter
from mlx_kimi.server.requests import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ApiRequest,
    NumLogprobs,
    RequestBody,
    Served,
    Stop,
    Stops,
    given,
    without_billing_header,
)
from mlx_kimi.server.validation import ClosedFields, Count, Fields, Items, Json
from mlx_kimi.text.chat_options import function_of

MAX_CHOICES = 256  # `n` times the number of prompts
MAX_TOKENS_IN_ALL = 2**20  # of the prompts of one request
_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's limit for a text completion that sets none
Limit = Annotated[int, Field(ge=-1, le=2**63)]  # -1 is llama.cpp's and mlx-lm's "no limit"


class TextPart(Fields):
    type: Literal["text"]
    text: str


class ImageUrl(Fields):
    url: str


class ImagePart(Fields):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Any] | None = None
    tools: list[Any] | None = None  # K3's way to add tools in the middle of a conversation
    partial: bool | None = None
    prefix: bool | None = None
    unsupported: Any = Field(None, validation_alias=AliasChoices("audio", "function_call", "images"), exclude=True)

    @field_validator("unsupported")
    @classmethod
    def _refuse(cls, value: Any) -> None:
        if value:
            raise ValueError("This is not supported")

    def for_template(self, where: str, images: Images) -> Json:
        """Returns the message with only its known fields, and with its images as bytes."""
        if self.content is None and self.role != "assistant" and not self.tools:
            raise ApiError(f"{where}.content must be a string or a list of parts.", f"{where}.content")
        role = "system" if self.role == "developer" else self.role
        clean = without_billing_header if role == "system" else str
        content: Any = self.content and clean(self.content) if isinstance(self.content, str) else self.content
        if isinstance(content, list):
            content = [
                {"type": "text", "text": clean(part.text)}
                if isinstance(part, TextPart)
                else images.part(getattr(part.image_url, "url", str(part.image_url)), f"{where}.content[{i}]")
                for i, part in enumerate(content)
            ]
        return given(vars(self)) | {"role": role, "content": content}


class Reasoning(ClosedFields):
    """OpenRouter's options for reasoning."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Count | None = None
    summary: str | None = None  # ignored, since all of the reasoning is returned
    exclude: Literal[False] = False


class Thinking(ClosedFields):
    """Moonshot's, DeepSeek's and Z.ai's options for reasoning."""

    type: Literal["enabled", "disabled", "adaptive"] | None = None
    effort: str | None = None
    budget_tokens: Count | None = None
    keep: Literal["all"] | None = None
    clear_thinking: bool | None = None


class StreamOptions(Fields):
    include_usage: bool = False


class CompletionBody(RequestBody):
    """The fields that chat completions and text completions share."""

    neutral: ClassVar[Mapping[str, object]] = {
        "best_of": 1,
        "echo": False,
        "suffix": "",
        "modalities": ["text"],
        "verbosity": "medium",
        "functions": [],
        "include_reasoning": True,
    }

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    stop: Stop | Stops = Field(default_factory=list)
    repeat_penalty: Annotated[float, Field(ge=0, le=100)] | None = None  # llama.cpp's name for repetition_penalty
    response_format: Json | None = None
    stream_options: StreamOptions = StreamOptions()
    parallel_tool_calls: bool = True

    def options(self, may_be_empty: bool = False) -> Json:
        for name in ("max_completion_tokens", "max_tokens"):
            if getattr(self, name) == 0 and not may_be_empty:
                raise ApiError(f"{name} must be at least 1.", name)
        kind = (self.response_format or {"type": "text"}).get("type")
        if kind not in ("text", "json_object", "json_schema"):
            raise ApiError("The type of response_format must be text, json_object or json_schema.", "response_format")
        options = {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "stop": [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop],
            "repetition_penalty": self.repeat_penalty,
            "response_format": None if kind == "text" else self.response_format,
        }
        return given(options) | self.sampling_options()

    def copies(self, request: Request) -> list[Request]:
        """Returns a request for each of `n` choices. With a seed, each has the next one."""
        sampling = request.sampling
        seeds = [None if sampling.seed is None else (sampling.seed + i) % 2**63 for i in range(self.n)]
        return [replace(request, sampling=replace(sampling, seed=seed)) for seed in seeds]


class ChatBody(CompletionBody):
    messages: Annotated[Items[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    tools: Annotated[Items[Json], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    reasoning_effort: str | None = None
    thinking_effort: str | None = None
    reasoning: Reasoning = Reasoning()
    thinking: bool | Thinking | None = None
    enable_thinking: bool | None = Field(None, validation_alias=AliasChoices("enable_thinking", "think"))
    thinking_budget: Count | None = None
    preserve_thinking: bool | None = None

    @field_validator("tools")
    @classmethod
    def _only_functions(cls, tools: list[Json]) -> list[Json]:
        """The tools stay as they came, because a template shows their fields in that order."""
        for tool in tools:
            if (
                tool.get("type") != "function"
                or "function" not in tool
                or type(function_of(tool).get("name")) is not str
            ):
                raise ValueError('Each must be {"type": "function", "function": {"name": …}}')
        return tools

    def template_options(self) -> Json:
        thinking = self.thinking if isinstance(self.thinking, Thinking) else Thinking()
        switches = [self.enable_thinking, self.reasoning.enabled, thinking.type and thinking.type != "disabled"]
        switches = [switch for switch in [*switches, self.thinking] if isinstance(switch, bool)]
        keeping = {"clear_thinking": thinking.clear_thinking, "preserve_thinking": self.preserve_thinking}
        if thinking.keep:
            keeping["preserve_thinking"] = True
        return {
            "thinking": all(switches) if switches else None,
            "reasoning_effort": self.reasoning_effort
            or self.reasoning.effort
            or thinking.effort
            or self.thinking_effort,
            "chat_template_kwargs": given(keeping) | self.chat_template_kwargs,
            "tools": self.tools,
            "tool_choice": self.tool_choice if self.tools or self.tool_choice != "none" else None,
            "parallel_tool_calls": self.parallel_tool_calls and None,
            "continue_final_message": self.continue_final_message or None,
        }

    def max_thinking_tokens(self) -> int | None:
        limits = [getattr(self.thinking, "budget_tokens", None), self.reasoning.max_tokens, self.thinking_budget]
        return min((limit for limit in limits if limit is not None), default=None)


class TextBody(CompletionBody):
    prompt: str | Items[int] | Items[str] | Items[Items[int]] = ""
    logprobs: NumLogprobs | None = None
    echo: bool = False
    allow_special_tokens: bool | None = None


def parse_chat(data: bytes | bytearray, served: Served) -> ApiRequest:
    body = ChatBody.read(data)
    served.check_name(body.model)
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    images = Images()
    messages = [message.for_template(f"messages[{i}]", images) for i, message in enumerate(body.messages)]
    is_continued = body.continue_final_message or body.messages[-1].partial or body.messages[-1].prefix
    if body.add_generation_prompt is False and not is_continued:
        raise ApiError("add_generation_prompt can be false only with continue_final_message.", "add_generation_prompt")
    options = {"max_thinking_tokens": body.max_thinking_tokens(), "logprobs": body.logprobs} | body.options()
    options |= served.chat_options(body.template_options())
    choices = body.copies(served.request(messages, options, {"prompt": "messages"}))
    writer = ChatWriter(served, choices, body.n, body.logprobs, body.stream_options.include_usage)
    return ApiRequest(choices, writer, body.stream, body.top_logprobs if body.logprobs else None)


def parse_text(data: bytes | bytearray, served: Served) -> ApiRequest:
    body = TextBody.read(data)
    served.check_name(body.model)
    is_one = isinstance(body.prompt, str) or all(isinstance(item, int) for item in body.prompt)
    prompts: Sequence[Any] = [body.prompt] if is_one else body.prompt
    if len(prompts) * body.n > MAX_CHOICES:
        raise ApiError(f"The number of prompts times n must be at most {MAX_CHOICES}.", "prompt")
    if body.chat_template_kwargs:
        raise ApiError("chat_template_kwargs is only for a chat.", "chat_template_kwargs")
    options = body.options(may_be_empty=body.echo)
    only_echoes = options.get("max_tokens") == 0
    if only_echoes:
        options["max_tokens"] = 1  # a step carries the prompt's log-probabilities. Its token is not sent
    options.setdefault("max_tokens", served.defaults.get("max_tokens", _DEFAULT_COMPLETION_TOKENS))
    options |= {"logprobs": body.logprobs is not None, "allow_special_tokens": body.allow_special_tokens}
    if body.echo:
        options["prompt_logprobs"] = body.logprobs
    choices, echoes = [], []
    num_tokens = 0
    for prompt in prompts:
        request = served.request(prompt, options, {"prompt": "prompt"})
        choices += body.copies(request)
        num_tokens += len(request.prompt.ids)
        if num_tokens > (limit := max(MAX_TOKENS_IN_ALL, served.model.plan.context)):
            raise ApiError(f"The prompts have more than the limit of {limit:,} tokens in all. Send fewer.", "prompt")
        if body.echo:
            text = prompt if isinstance(prompt, str) else served.tokenizer.decode(prompt)
            echoes += [Echo(text, only_echoes)] * body.n
    writer = TextWriter(served, choices, body.n, body.logprobs is not None, body.stream_options.include_usage, echoes)
    return ApiRequest(choices, writer, body.stream, body.logprobs)
